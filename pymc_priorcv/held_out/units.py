"""What is known of each unit's score: its error, whether it can be trusted, and how it was computed."""

from collections.abc import Iterator
from itertools import groupby

import numpy as np

from .. import compat, policy
from ..criteria import Basis
from ..model import probing
from ..model.density.joint import chunks
from ..model.folds import Fold
from ..numerics import tails
from ..numerics.pooling import normalise
from ..points.draws.draws import Draws, FitNeeds
from ..points.posteriors import Posteriors
from ..problem import Problem
from ..scoring.assessment import Score
from ..scoring.estimators import ESTIMATORS

WEIGHTED, REFITTED, INTEGRATED, MISSING = "importance sampling", "refit", "integration", "not computed"
OWN, GAUSSIAN = "own parameters integrated", "Gaussian part integrated"
#: The errors of so many units are computed together.
_TOGETHER = 256


def count(problem: Problem) -> int:
    """The number of units that are tested: observations or groups, or under ``cv`` the tested observations."""
    return len(problem.splits.first_tests) if problem.scheme else problem.observations.count


def unit_of_tests(problem: Problem) -> np.ndarray:
    """(tests,), under ``cv``."""
    return np.unique(problem.splits.tested, return_inverse=True)[1]


def reliable(problem: Problem, score: Score, is_trusted: bool) -> np.ndarray:
    """(units,). Where the only doubt is about some units' weights, it does not extend to the others."""
    result, needs = np.full(count(problem), is_trusted), score.needs
    if is_trusted or not isinstance(needs, FitNeeds) or score.doubts.get(Basis.POSTERIOR) or score.pointwise is None:
        return result
    doubted = list(needs.heavy)
    if problem.scheme:
        splits, columns = problem.splits, np.array(needs.unreached, dtype=int)
        tests = np.isin(splits.fold_of, columns) | np.isin(splits.count + np.arange(len(splits.tested)), columns)
        doubted = unit_of_tests(problem)[tests].tolist()
    if doubted:
        result = np.isfinite(score.pointwise)
        result[doubted] = False
    return result


def how(problem: Problem, posteriors: Posteriors | None) -> np.ndarray:
    """(units,) words."""
    if posteriors is None:
        return np.full(count(problem), MISSING, dtype=object)
    points, terms = posteriors.points, posteriors.terms
    if not isinstance(points, Draws):
        return np.full(count(problem), INTEGRATED, dtype=object)
    result = np.full(count(problem), GAUSSIAN if points.conditional else WEIGHTED, dtype=object)
    if problem.scheme:
        fitted = {fit.state.fold for fit in points.pooled.fits}
        has_fit = np.array([Fold.on(trained) in fitted for trained in problem.splits.trained])
        result[unit_of_tests(problem)[has_fit[problem.splits.fold_of]]] = REFITTED
    else:
        result[list(terms.integrated)] = GAUSSIAN if terms.conditional_kind else OWN
        result[list(points.pooled.refitted)] = REFITTED
    return result


def errors(problem: Problem, posteriors: Posteriors | None) -> np.ndarray:
    """(units,): the Monte Carlo error of each score, with that of any approximation."""
    if posteriors is None:
        return np.full(count(problem), np.nan)
    parts, rows = [], []
    for influence in _of_tests(posteriors) if problem.scheme else _of_units(posteriors):
        rows.append(influence)
        if len(rows) == _TOGETHER:
            parts.append(posteriors.points.errors(np.array(rows)))
            rows = []
    if rows:
        parts.append(posteriors.points.errors(np.array(rows)))
    noise = np.linalg.norm(np.concatenate(parts), axis=1)
    if not problem.scheme:
        noise[_streamed_order(posteriors)] = noise.copy()
    return np.hypot(noise, _approximation(posteriors))


def _streamed_order(posteriors: Posteriors) -> list[int]:
    """The integrated units come last."""
    integrated = sorted(posteriors.terms.integrated)
    return [*np.setdiff1d(np.arange(posteriors.problem.observations.count), integrated).tolist(), *integrated]


def tilted(posteriors: Posteriors, basis: Basis, columns: list[int]) -> Iterator[tuple[int, np.ndarray]]:
    """The (points,) weights of some of a basis's posteriors."""
    for column, log_ratio in posteriors.terms.log_ratios(basis, columns, posteriors.points.count):
        yield column, posteriors.weights.tilted(np.zeros(1, int), log_ratio)[0]


def _of_units(posteriors: Posteriors) -> Iterator[np.ndarray]:
    """A point's influence on a unit's score is its weight without the unit, less its weight with it."""
    [whole] = posteriors.weights.values
    for unit, without in tilted(posteriors, Basis.LEAVE_OUT, _streamed_order(posteriors)):
        factors = posteriors.terms.log_sampling_factors(unit)
        yield without - (normalise(posteriors.weights.logs[0] + factors)[0] if np.ndim(factors) else whole)


def _of_tests(posteriors: Posteriors) -> Iterator[np.ndarray]:
    """On a test's score it is its weight in the fold with that test added, less its weight in the fold."""
    splits = posteriors.problem.splits
    of_folds = dict(tilted(posteriors, Basis.FOLDS, list(range(splits.count))))
    of_tests = tilted(posteriors, Basis.FOLDS, list(range(splits.count, splits.width)))
    for _, own in groupby(of_tests, key=lambda pair: splits.tested[pair[0] - splits.count]):
        yield np.mean([weights - of_folds[splits.owners[column]] for column, weights in own], axis=0)


def _approximation(posteriors: Posteriors) -> np.ndarray | float:
    """The share of the change at the other order that counts as error, or all of it where that is large."""
    if (other_order := posteriors.terms.other_order) is None:
        return 0.0
    terms, share = other_order
    estimator = ESTIMATORS[posteriors.problem.settings.target]
    other = Posteriors(posteriors.points.with_terms(terms), posteriors.candidates)
    [change] = np.abs(estimator(other).parts - estimator(posteriors).parts)
    return change * np.clip(change / policy.LARGE_CORRECTION, share, 1)


def pareto_k(problem: Problem, posteriors: Posteriors | None) -> np.ndarray:
    """(units,): that of the importance weights by which each was left out, and NaN where none were used.

    With one fit of this very prior, the weights are those of its own draws, as in ``az.loo``.
    """
    result, method = np.full(count(problem), np.nan), how(problem, posteriors)
    if posteriors is None or problem.scheme or not isinstance(posteriors.points, Draws):
        return result
    [candidate], fits = posteriors.candidates, posteriors.points.history.anchors_at(posteriors.candidates[0])
    of_own_draws = (method == WEIGHTED) & bool(fits)
    if of_own_draws.any():
        pieces = 1 + len(result) * fits[0].count // policy.MAX_PREDICTED
        for units in np.array_split(np.flatnonzero(of_own_draws), pieces):
            parts = chunks(fits[0].count, problem.observations.layout.size)
            terms = np.concatenate([probing.unit_terms(candidate, fits[0].draws[part])[:, units] for part in parts])
            result[units] = [_k_of(-column) for column in terms.T]
    others = np.flatnonzero((method != REFITTED) & ~of_own_draws).tolist()
    for unit, weights in tilted(posteriors, Basis.LEAVE_OUT, others):
        _, result[unit] = tails.smooth(weights[weights > 0])
    return result


def _k_of(log_ratios: np.ndarray) -> float:
    """Ratios that are all the same have no tail."""
    return compat.pareto_smooth(log_ratios, 1.0)[1] if np.ptp(log_ratios) else np.nan
