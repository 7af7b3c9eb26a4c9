"""What is known of each unit's score: its error, whether it can be trusted, and how it was computed."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, islice

import numpy as np

from pymc_priorcv.core import policy
from pymc_priorcv.core.criteria import Basis
from pymc_priorcv.core.status import Reason
from pymc_priorcv.engine.points.draws.draws import Draws, FitNeeds
from pymc_priorcv.engine.points.posteriors import Posteriors
from pymc_priorcv.engine.problem import Problem
from pymc_priorcv.engine.sampling.fit import State
from pymc_priorcv.model.folds import Fold
from pymc_priorcv.numerics import tails
from pymc_priorcv.numerics.pooling import normalise

from .assessment import Score
from .estimators import ESTIMATORS

WEIGHTED, REFITTED, INTEGRATED, MISSING = "importance sampling", "refit", "integration", "not computed"
OWN, GAUSSIAN = "own parameters integrated", "normal parameters integrated"
#: The errors of so many units are computed together.
_TOGETHER = 256


@dataclass(frozen=True)
class UnitScores:
    """The one record of each unit: its (units,) score, error and status. The table and the predictions both read it.

    Attributes
    ----------
    noise
        (units, terms): the sum of some rows has the terms of the error of those units' total.
    bias
        The part of the total's error that allows for unseen mass and for approximations.
    sources
        The weighted points that the scores came from, each with the (units,) that it gave.
    """

    elpd: np.ndarray
    mcse: np.ndarray
    reliable: np.ndarray
    total_error: float
    noise: np.ndarray
    bias: float = 0.0
    sources: Sequence[tuple[Posteriors, np.ndarray]] = ()

    @classmethod
    @np.errstate(all="ignore")
    def of(cls, problem: Problem, score: Score, is_trusted: bool) -> "UnitScores":
        """Build the record from one candidate's completed score.

        A unit with a direct estimate from a fit without it takes that, if its own is unreliable or has a larger error.
        """
        if score.posteriors is None or score.pointwise is None:
            unknown = np.full(count(problem), np.nan)
            return cls(unknown, unknown, np.zeros(len(unknown), bool), np.nan, unknown[:, None])
        elpd, reliable = -score.pointwise, _reliable(problem, score, is_trusted)
        noise, apart = _noise(problem, score.posteriors), np.zeros(len(elpd))
        for unit, value, error in from_refits(score.posteriors):
            if not reliable[unit] or error < np.linalg.norm(noise[unit]):
                elpd[unit], noise[unit], apart[unit] = value, 0, error
                reliable[unit] |= unit in score.needs.heavy and not score.doubts.get(Basis.POSTERIOR)
        mcse = np.linalg.norm(np.column_stack([noise, apart, _approximation(score.posteriors)]), axis=1)
        bias = replace(score.error, terms=score.error.terms[len(score.noise) :]).size
        total_error = float(np.linalg.norm([*noise.sum(axis=0), *apart, bias]))
        sources = [(score.posteriors, np.ones(len(elpd), bool))]
        return cls(elpd, np.where(reliable, mcse, np.nan), reliable, total_error, noise, bias, sources)

    def mended_by(self, other: "UnitScores | None") -> "UnitScores":
        """Return a record that takes the ``other`` score for each unit that is imprecise here and precise there.

        Draws and integration fail at different units: draws at one that moves the posterior much, and a Gaussian
        approximation at one with few data. The errors of those that are taken may share a bias, so they are summed.
        """
        if other is None or not self.sources:
            return self
        taken = ~(self.mcse <= policy.UNIT_ERROR_WANTED) & (other.mcse <= policy.UNIT_ERROR_WANTED)
        if not taken.any():
            return self
        kept, noise = ~taken, self.noise[~taken]
        beyond_noise = np.sqrt((self.mcse[kept] ** 2 - np.square(noise).sum(axis=1)).clip(0))
        terms = [*noise.sum(axis=0), *np.nan_to_num(beyond_noise), self.bias, other.mcse[taken].sum()]
        return UnitScores(
            elpd=np.where(taken, other.elpd, self.elpd),
            mcse=np.where(taken, other.mcse, self.mcse),
            reliable=self.reliable | taken,
            total_error=float(np.linalg.norm(terms)),
            noise=np.where(taken[:, None], 0, self.noise),
            bias=self.bias,
            sources=[(posteriors, kept & own) for posteriors, own in self.sources]
            + [(posteriors, taken & own) for posteriors, own in other.sources],
        )

    @property
    def how(self) -> np.ndarray:
        """The way in which each unit's score was computed, in words, as (units,)."""
        return self._gathered(_how, MISSING)

    @property
    @np.errstate(all="ignore")
    def pareto_k(self) -> np.ndarray:
        """The Pareto k of each unit's leave-out importance weights, as (units,), and NaN where none were used."""
        return self._gathered(_pareto_k, np.nan)

    @property
    def is_imprecise(self) -> bool:
        """Whether a unit is unreliable, or an error is too large.

        The errors that count are the total's, and those of the units whose own parameters were integrated out.
        """
        is_precise = (
            self.total_error <= policy.TOTAL_ERROR_WANTED
            and (self.mcse[self.how == OWN] <= policy.UNIT_ERROR_WANTED).all()
        )
        return not (is_precise and self.reliable.all())

    @property
    def badness(self) -> tuple[int, int, float]:
        """A sort key, least for the best result: the counts of unreliable and of unscored units, then the error."""
        return int((~self.reliable).sum()), int(np.isnan(self.elpd).sum()), self.total_error

    def _gathered(self, of_source: Callable[[Posteriors], np.ndarray], missing: object) -> np.ndarray:
        """Apply ``of_source`` to each source, and return the (units,) values, each from the source that scored it."""
        result = np.full(len(self.elpd), missing, dtype=float if isinstance(missing, float) else object)
        for posteriors, own in self.sources:
            result[own] = of_source(posteriors)[own]
        return result


def count(problem: Problem) -> int:
    """The number of units that are tested: observations or groups, or under ``cv`` the tested observations."""
    return len(problem.splits.first_tests) if problem.scheme else problem.observations.count


def unit_of_tests(problem: Problem) -> np.ndarray:
    """Under ``cv``, return for each test the index of its observation among those tested, as (tests,)."""
    return np.unique(problem.splits.tested, return_inverse=True)[1]


def _reliable(problem: Problem, score: Score, is_trusted: bool) -> np.ndarray:
    """Return a (units,) mask of the scores that can be trusted.

    Where the only doubt is about some units' weights or approximations, it does not extend to the others.
    """
    result, needs = np.full(count(problem), is_trusted), score.needs
    if is_trusted or score.doubts.get(Basis.POSTERIOR):
        return result
    doubted = list(score.misapproximated) if score.status and score.status.reason is Reason.NOT_GAUSSIAN else []
    if isinstance(needs, FitNeeds) and problem.scheme:
        splits, columns = problem.splits, np.array(needs.unreached, dtype=int)
        tests = np.isin(splits.fold_of, columns) | np.isin(splits.count + np.arange(len(splits.tested)), columns)
        doubted += unit_of_tests(problem)[tests].tolist()
    elif isinstance(needs, FitNeeds):
        doubted += [*needs.heavy, *score.misapproximated]
    if doubted:
        result = np.isfinite(np.asarray(score.pointwise))
        result[doubted] = False
    return result


def _how(posteriors: Posteriors) -> np.ndarray:
    """Name the way in which these points give each unit's score, as (units,), for :attr:`UnitScores.how`."""
    problem, points, terms = posteriors.problem, posteriors.points, posteriors.terms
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


def _noise(problem: Problem, posteriors: Posteriors) -> np.ndarray:
    """Return the (units, terms) Monte Carlo error of each unit's score, in the form of :meth:`Points.errors`.

    The sum of some rows has the terms of the error of those units' total.
    """
    influences, parts = _of_tests(posteriors) if problem.scheme else _of_units(posteriors), []
    while rows := list(islice(influences, _TOGETHER)):
        parts.append(posteriors.points.errors(np.array(rows)))
    noise = np.concatenate(parts)
    return noise if problem.scheme else noise[np.argsort(_streamed_order(posteriors))]


def from_refits(posteriors: Posteriors) -> Iterator[tuple[int, float, float]]:
    """Yield (unit, elpd, error) for each unit that has both a fit without it and a conditional.

    The elpd is log E[p(unit | r, the other units)], where r is the parameters that are not integrated out. A unit whose
    Pareto k is too high even so is skipped.

    The mean is over that fit alone, so it needs no link to the fit of all the data, however far apart the two are.
    """
    points, [candidate] = posteriors.points, posteriors.candidates
    if not isinstance(points, Draws) or (conditional := points.own.get(candidate.density)) is None:
        return
    for fit in points.pooled.fits:
        unit = fit.state.fold.unit
        if unit is not None and unit in conditional.units and fit.state == State(candidate, Fold.without(unit)):
            logs = conditional.predicted(candidate, fit.draws)[:, list(conditional.units).index(unit)]
            weights, log_total = normalise(logs)
            [k], [hidden] = tails.hill(weights[None])
            if k <= posteriors.problem.goal.most_k:
                by_batch = np.bincount(fit.batches(), weights - 1 / fit.count)
                yield unit, float(log_total - np.log(fit.count)), float(np.hypot(np.linalg.norm(by_batch), hidden))


def _streamed_order(posteriors: Posteriors) -> list[int]:
    """Return the units in the order in which their log ratios are computed: the integrated ones come last."""
    integrated = sorted(posteriors.terms.integrated)
    return [*np.setdiff1d(np.arange(posteriors.problem.observations.count), integrated).tolist(), *integrated]


def tilted(posteriors: Posteriors, basis: Basis, columns: list[int]) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each column with the (points,) weights of its posterior, such as the one without a unit or a fold."""
    for column, log_ratio in posteriors.terms.log_ratios(basis, columns, posteriors.points.count):
        yield column, posteriors.weights.tilted(np.zeros(1, int), log_ratio)[0]


def _of_units(posteriors: Posteriors) -> Iterator[np.ndarray]:
    """Yield each point's influence on each unit's score: its weight without the unit, less its weight with it."""
    [whole] = posteriors.weights.values
    for unit, without in tilted(posteriors, Basis.LEAVE_OUT, _streamed_order(posteriors)):
        factors = posteriors.terms.log_sampling_factors(unit)
        yield without - (normalise(posteriors.weights.logs[0] + factors)[0] if np.ndim(factors) else whole)


def _of_tests(posteriors: Posteriors) -> Iterator[np.ndarray]:
    """Under ``cv``, yield each point's influence on each tested observation's score.

    For one test it is the point's weight in the fold with that test added, less its weight in the fold. An
    observation's tests are averaged.
    """
    splits = posteriors.problem.splits
    of_folds = dict(tilted(posteriors, Basis.FOLDS, list(range(splits.count))))
    of_tests = tilted(posteriors, Basis.FOLDS, list(range(splits.count, splits.width)))
    for _, own in groupby(of_tests, key=lambda pair: splits.tested[pair[0] - splits.count]):
        yield np.mean([weights - of_folds[splits.owners[column]] for column, weights in own], axis=0)


def _approximation(posteriors: Posteriors) -> np.ndarray:
    """Return the (units,) error of an approximation, from each score's change when it is taken to another order.

    A share of that change counts as error, or all of it where it is large.
    """
    if (other_order := posteriors.terms.other_order) is None:
        return np.zeros(count(posteriors.problem))
    terms, share = other_order
    estimator = ESTIMATORS[posteriors.problem.settings.target]
    other = Posteriors(posteriors.points.with_terms(terms), posteriors.candidates)
    [change] = np.abs(estimator(other).parts - estimator(posteriors).parts)
    return change * np.clip(change / policy.LARGE_CORRECTION, share, 1)


def _pareto_k(posteriors: Posteriors) -> np.ndarray:
    """Return the (units,) Pareto k of the leave-out weights, by Hill's estimator.

    That is the estimate which decides whether a unit is hard.
    """
    result = np.full(count(posteriors.problem), np.nan)
    if not posteriors.problem.scheme and isinstance(posteriors.points, Draws):
        weighted = np.flatnonzero(_how(posteriors) != REFITTED).tolist()
        for unit, weights in tilted(posteriors, Basis.LEAVE_OUT, weighted):
            [result[unit]], _ = tails.hill(weights[weights > 0][None])
    return result
