"""Evaluate a candidate's density at arbitrary points, where it may be undefined or an operation may raise."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from pymc_priorcv.core import policy
from pymc_priorcv.numerics.folds.splits import Splits

from .candidate import Candidate
from .density.joint import FLOOR, Density, Hyper, chunks
from .folds import Fold


def guarded(function: Callable[[np.ndarray], np.ndarray], points: np.ndarray, width: int) -> np.ndarray:
    """Evaluate the function at the points, with NaN at each point where it raises. The shape is (points, width).

    A batch that raises is halved until those points are found.
    """
    if not len(points):
        return np.zeros((0, width))
    try:
        with warnings.catch_warnings(action="ignore"):
            return function(points)
    except MemoryError:
        raise
    except Exception:
        if len(points) == 1:
            return np.full((1, width), np.nan)
        return np.concatenate([guarded(function, half, width) for half in np.array_split(points, 2)])


def unit_terms(candidate: Candidate, points: np.ndarray) -> np.ndarray:
    """Return each unit's log-likelihood at each point, as (points, units).

    Finite values below ``FLOOR`` are raised to it.
    """
    density = candidate.density
    values = guarded(lambda x: density.log_likelihood(x, candidate.hyper), points, density.observations.count)
    if values.min(initial=0) >= FLOOR:
        return values
    return np.where(np.isfinite(values) & (values < FLOOR), FLOOR, values)


def dropped(
    candidate: Candidate, points: np.ndarray, folds: Sequence[Fold], terms: np.ndarray | None = None
) -> np.ndarray:
    """Return the log-likelihood of the data that each fold leaves out, as (folds, points).

    ``terms`` is the result of :func:`unit_terms`, if it is already known.
    """
    result = np.empty((len(folds), len(points)))
    by_observation = [i for i, fold in enumerate(folds) if fold.by_observation]
    by_unit = [i for i, fold in enumerate(folds) if not fold.by_observation]
    if by_observation:
        trained = np.array([folds[i].weights(candidate.density.observations) > 0 for i in by_observation])
        result[by_observation] = -log_ratios(candidate, points, Splits(trained), terms).T
    if by_unit:
        if terms is None:
            terms = unit_terms(candidate, points)
        units = [folds[i].dropped[0] for i in by_unit]
        result[by_unit] = terms[:, units].T
    return result


def log_ratios(candidate: Candidate, points: np.ndarray, splits: Splits, terms: np.ndarray | None = None) -> np.ndarray:
    """Return the log importance ratios of :meth:`Splits.log_ratios` at each point, as (points, width).

    A ratio that cannot be computed is set to ``FLOOR``, so that its point gets no weight.
    """

    def ratios(x: np.ndarray) -> np.ndarray:
        # The known terms are those of all the points, and do not fit a halved batch.
        known = terms if len(x) == len(points) else None
        return splits.log_ratios(*candidate.density.on_splits(x, candidate.hyper, splits, known))

    values = guarded(ratios, points, splits.width)
    return np.where(np.isnan(values), FLOOR, values)


def summed(candidate: Candidate, points: np.ndarray, terms: np.ndarray) -> np.ndarray:
    """Return the total log-likelihood at each point, as (points,), given the units' log-likelihoods in ``terms``.

    If the likelihood does not factorise, the terms do not sum to it, and it is evaluated anew.
    """
    if candidate.density.factorised:
        return terms.sum(1)
    return np.where(terms.min(1) > FLOOR, log_likelihood(candidate, points), -np.inf)


def log_priors(candidates: Sequence[Candidate], points: np.ndarray) -> np.ndarray:
    """Return each candidate's log prior density at each point, as (candidates, points).

    It is minus infinity where it is undefined, and where an angle lies outside [-π, π].
    """
    result = np.empty((len(candidates), len(points)))
    for density in dict.fromkeys(c.density for c in candidates):
        rows = [i for i, c in enumerate(candidates) if c.density is density]
        hypers = [candidates[i].hyper for i in rows]
        result[rows] = guarded(lambda x: density.log_prior(x, hypers).T, points, len(rows)).T  # noqa: B023
        past_first_turn = (np.abs(points[:, density.periodic]) > np.pi).any(axis=1)
        result[:, past_first_turn] = -np.inf
    result[np.isnan(result)] = -np.inf
    return result


def log_priors_of(name: str, candidates: Sequence[Candidate], points: np.ndarray) -> list[np.ndarray]:
    """Return one variable's (points,) log prior under each candidate, or NaN where it raises.

    Candidates that agree in that prior get the very same array.
    """
    found: dict[tuple, np.ndarray] = {}
    result = []
    for candidate in candidates:
        density, hyper = candidate.density, candidate.hyper
        key = density, *(np.asarray(hyper[place]).tobytes() for place in density.hypers_of_priors[name])
        if key not in found:
            found[key] = guarded(partial(density.log_prior_of, name, hyper=hyper), points, 1)[:, 0]
        result.append(found[key])
    return result


def log_prior_ratios(candidates: Sequence[Candidate], points: np.ndarray) -> np.ndarray:
    """Return each candidate's log prior minus that of the first candidate, as (candidates, points)."""
    density = candidates[0].density
    if all(c.density is density for c in candidates):
        return density.log_prior_ratios(points, [c.hyper for c in candidates])
    logs = log_priors(candidates, points)
    return logs - logs[0]


def log_likelihood(candidate: Candidate, points: np.ndarray) -> np.ndarray:
    """Return the total log-likelihood at each point, as (points,), with minus infinity where it is undefined."""
    density = candidate.density
    if density.factorised:
        totals = np.empty(len(points))
        for part in chunks(len(points), density.observations.layout.size):
            totals[part] = unit_terms(candidate, points[part]).sum(1)
    else:
        totals = guarded(lambda x: density.total_log_likelihood(x, candidate.hyper)[:, None], points, 1)[:, 0]
    return np.where(np.isfinite(totals), totals, -np.inf)


def log_posterior(candidate: Candidate, points: np.ndarray) -> np.ndarray:
    """Return the unnormalised log posterior density at each point, as (points,)."""
    result = log_priors([candidate], points)[0]
    possible = np.isfinite(result)
    result[possible] += log_likelihood(candidate, points[possible])
    return result


def has_digits(candidate: Candidate, points: np.ndarray) -> np.ndarray:
    """Return whether the log posterior at each point is not swamped by rounding error, as (points,).

    Where this is false, a high log posterior means nothing.
    """
    [rounding] = guarded(lambda x: candidate.density.rounding(x, candidate.hyper), points, 1).T
    return ~(np.isfinite(rounding) & (rounding > policy.MOST_ROUNDING))


def slopes(candidates: Sequence[Candidate], points: np.ndarray) -> np.ndarray:
    """Return the gradient of the log posterior at each point, as (points, parameters).

    The candidates share a likelihood. The points are cut into equal consecutive parts, one for each candidate.
    """

    def evaluated(score: Callable[..., np.ndarray], candidate: Candidate, part: np.ndarray) -> np.ndarray:
        return guarded(lambda x: score(x, candidate.hyper), part, points.shape[1])

    parts = np.split(points, len(candidates))
    priors = [evaluated(c.density.prior_score, c, part) for c, part in zip(candidates, parts)]
    likelihood = evaluated(candidates[0].density.likelihood_score, candidates[0], points)
    return likelihood + np.concatenate(priors)


def weighted_log_posterior(density: Density, hyper: Hyper, weights: np.ndarray, points: np.ndarray) -> np.ndarray:
    """(points,): the log posterior with a weight on each observation's log-likelihood, and NaN where it raises."""
    is_used = weights > 0

    def at(part: np.ndarray) -> np.ndarray:
        terms = density.log_likelihood_by_point(part, hyper)[:, is_used]
        return (density.log_prior(part, [hyper])[0] + terms @ weights[is_used])[:, None]

    return np.concatenate([guarded(at, points[rows], 1)[:, 0] for rows in chunks(len(points), len(weights))])
