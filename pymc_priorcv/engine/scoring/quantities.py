"""Posterior summaries of the user's quantities, from any points."""

from collections.abc import Callable
from functools import partial

import numpy as np

from pymc_priorcv.core import policy
from pymc_priorcv.engine.points.posteriors import Posteriors
from pymc_priorcv.numerics.moves import MOVES, move_errors
from pymc_priorcv.numerics.summaries import STATISTICS, summarise, unit_of_errors

#: Where skewness is not corrected, this share of it counts as error in the mean, in standard deviations.
_SKEW_DOUBT = 0.1
#: An sd below this share of the mean is rounding.
_ROUNDING = 1e-9
_MEAN, _SD, _MCSE, _P_MCSE = (STATISTICS.index(name) for name in ("mean", "sd", "mcse", "p_mcse"))
_MASSES = [STATISTICS.index(name) for name in ("p_positive", "p_above")]
#: The statistics that skewness moves most.
_SHAPE = np.isin(STATISTICS, ("lower", "upper", "p_positive", "p_above"))


def summaries(posteriors: Posteriors) -> np.ndarray:
    """Return the posterior summaries as (candidates, quantities, statistics), with NaN for what cannot be trusted."""
    rows, parts = zip(*((rows, _summaries(own)) for rows, own in posteriors.points.apart(posteriors)))
    return np.concatenate(parts)[np.argsort(np.concatenate(rows))]


def _summaries(posteriors: Posteriors) -> np.ndarray:
    """Compute :func:`summaries` for candidates that share one weighted sample.

    Possible biases are added to the Monte Carlo error, and a statistic that they may spoil is set to NaN.
    """
    quantities, candidates = posteriors.problem.quantities, posteriors.candidates
    assert quantities is not None
    is_claim, ci_prob = quantities.is_claim, posteriors.problem.settings.ci_prob
    sample = posteriors.points.sample(posteriors)
    result = np.empty((len(candidates), len(quantities.owners), len(STATISTICS)))
    drawn = np.arange(len(quantities.owners))
    if sample.known is not None:
        known, summary = sample.known
        result[:, known], drawn = summary, np.delete(drawn, known)
    for rows in quantities.alike(candidates) if len(drawn) else []:
        values = quantities.at(candidates[rows[0]], sample.draws)
        result[np.ix_(np.asarray(rows), drawn)] = summarise(
            sample.weights[rows], values[:, drawn], sample.errors, quantities.null[drawn], ci_prob
        )
        if sample.other_weights is not None:
            shift = (sample.other_weights[rows] - sample.weights[rows]) @ np.nan_to_num(values)
            result[rows] = _allowing_for(shift, result[rows], is_claim)
        if sample.beyond is not None:
            points, weights = sample.beyond
            result[rows] = _allowing_for_unseen(
                weights[rows], quantities.at(candidates[rows[0]], points), result[rows], is_claim
            )
    if sample.unsettled is not None:
        result[sample.unsettled] = np.nan
    if sample.errors_of_signs is not None:
        errors = np.split(sample.errors_of_signs, 2, axis=1)
        for statistic, error in zip(_MASSES, errors):
            result[..., statistic] = np.where(error > policy.COARSE, np.nan, result[..., statistic])
        result[..., _P_MCSE] = np.maximum(result[..., _P_MCSE], errors[1])
    if sample.skewness is not None:
        bias = _SKEW_DOUBT * sample.skewness * np.nan_to_num(result[..., _SD])
        result[..., _MCSE] = np.hypot(result[..., _MCSE], bias)
        too_skewed = ~(sample.skewness < policy.TOO_SKEWED)
        result[too_skewed[..., None] & _SHAPE] = np.nan
    result[:, following_undrawn(posteriors, partial(quantities.at, candidates[0]))] = np.nan
    # A claim's mean is its mass above zero.
    result[is_claim & np.isnan(result[..., _MASSES[0]])] = np.nan
    return quantities.without_intervals_of_claims(result)


def errors_of_moves(posteriors: Posteriors) -> np.ndarray | None:
    """Return the Monte Carlo errors of the estimates' changes from the current prior.

    The shape is (candidates, quantities, moves). Return None unless the current prior shares the draws.
    """
    points, problem, candidates = posteriors.points, posteriors.problem, posteriors.candidates
    if (reference := points.reference_weights()) is None:
        return None
    assert problem.quantities is not None and problem.current is not None

    def errors(influence: np.ndarray) -> np.ndarray:
        return np.linalg.norm(points.errors(influence), axis=1)

    now = problem.quantities.at(problem.current, points.draws)
    result = np.empty((len(candidates), now.shape[1], len(MOVES)))
    for rows in problem.quantities.alike(candidates):
        values = problem.quantities.at(candidates[rows[0]], points.draws)
        result[rows] = move_errors(
            np.nan_to_num(posteriors.draw_weights[rows]), values, reference, now, errors, problem.settings.ci_prob
        )
    return result


def _allowing_for(shift: np.ndarray, summary: np.ndarray, is_claim: np.ndarray) -> np.ndarray:
    """Add a possible (rows, quantities) bias of the means to their Monte Carlo error, in place.

    Where it is large beside the sd, the whole summary becomes NaN.
    """
    summary[..., _MCSE] = np.hypot(summary[..., _MCSE], shift)
    unit = unit_of_errors(summary[..., _SD], is_claim)
    varies = unit > _ROUNDING * np.abs(summary[..., _MEAN])
    summary[varies & (np.abs(shift) > policy.ESTIMATE_BIAS * unit)] = np.nan
    return summary


def _allowing_for_unseen(
    weights: np.ndarray, values: np.ndarray, summary: np.ndarray, is_claim: np.ndarray
) -> np.ndarray:
    """Allow in the summaries for posterior mass where no draw is, given its ``weights`` and the ``values`` there.

    Mass w at a distance d from the mean would add w d to the mean, which counts as bias, and w d² to the variance.
    Where that is large, the sd becomes NaN.
    """
    for own_weights, own in zip(weights, summary):
        offsets = np.nan_to_num(values - own[:, _MEAN])
        own[:] = _allowing_for(own_weights @ offsets, own, is_claim)
        own[own_weights @ np.square(offsets) > policy.UNSEEN_VARIANCE * np.square(own[:, _SD]), _SD] = np.nan
    return summary


def parameter_paths(posteriors: Posteriors) -> tuple[list[str], np.ndarray, np.ndarray]:
    """Return the labels of the parameters and small Deterministics, and their (candidates, labels) means and sds."""
    example = posteriors.points.example
    density = example.density
    mean, sd = (values.copy() for values in posteriors.parameters)
    unknown = following_undrawn(posteriors, partial(density.tracked, hyper=example.hyper))
    mean[:, unknown] = sd[:, unknown] = np.nan
    return [*density.natural_layout.labels, *density.derived_layout.labels], mean, sd


def resampled(draws: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return equally weighted draws, by systematic resampling of the weighted ones."""
    quantiles = (np.arange(policy.RESAMPLED) + 0.5) / policy.RESAMPLED
    return draws[np.cumsum(weights)[:-1].searchsorted(quantiles)]


def following_undrawn(posteriors: Posteriors, function: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Return the indices of the outputs of ``function`` that change with parameters which were never drawn.

    ``function`` takes (draws, parameters), and returns a column for each output.
    """
    points = posteriors.points
    if not len(points.undrawn):
        return np.zeros(0, int)
    draws = np.tile(points.draws[posteriors.heaviest_draw], (2, 1))
    draws[1, points.undrawn] += 1
    before, after = function(draws)
    return np.flatnonzero(~np.isclose(before, after, rtol=0, atol=0, equal_nan=True))
