"""Posterior summaries of the user's quantities, from any points."""

from collections.abc import Callable
from functools import partial

import numpy as np

from .. import policy
from ..numerics.summaries import STATISTICS, summarise
from ..points.posteriors import Posteriors

#: Where skewness is not corrected, this share of it counts as error in the mean, in standard deviations.
_SKEW_DOUBT = 0.1
_SD, _MCSE = STATISTICS.index("sd"), STATISTICS.index("mcse")
#: The statistics that skewness moves most.
_SHAPE = np.isin(STATISTICS, ("lower", "upper", "p_positive"))


def summaries(posteriors: Posteriors) -> np.ndarray:
    """(candidates, quantities, statistics), with NaN for what cannot be trusted."""
    quantities, candidates = posteriors.problem.quantities, posteriors.candidates
    assert quantities is not None
    sample = posteriors.points.sample(posteriors)
    result = np.empty((len(candidates), len(quantities.owners), len(STATISTICS)))
    for rows in quantities.alike(candidates):
        values = quantities.at(candidates[rows[0]], sample.draws)
        result[rows] = summarise(sample.weights[rows], values, sample.errors)
    if sample.unsettled is not None:
        result[sample.unsettled] = np.nan
    if sample.skewness is not None:
        bias = _SKEW_DOUBT * sample.skewness * np.nan_to_num(result[..., _SD])
        result[..., _MCSE] = np.hypot(result[..., _MCSE], bias)
        too_skewed = ~(sample.skewness < policy.TOO_SKEWED)
        result[too_skewed[..., None] & _SHAPE] = np.nan
    result[:, _following_undrawn(posteriors, partial(quantities.at, candidates[0]))] = np.nan
    return result


def parameter_paths(posteriors: Posteriors) -> tuple[list[str], np.ndarray, np.ndarray]:
    """The labels of the parameters and small Deterministics, and their (candidates, labels) means and sds."""
    example = posteriors.points.example
    density = example.density
    mean, sd = (values.copy() for values in posteriors.parameters)
    unknown = _following_undrawn(posteriors, partial(density.tracked, hyper=example.hyper))
    mean[:, unknown] = sd[:, unknown] = np.nan
    return [*density.natural_layout.labels, *density.derived_layout.labels], mean, sd


def resampled(draws: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """A systematic sample of the weighted draws."""
    quantiles = (np.arange(policy.RESAMPLED) + 0.5) / policy.RESAMPLED
    return draws[np.cumsum(weights)[:-1].searchsorted(quantiles)]


def _following_undrawn(posteriors: Posteriors, function: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """The columns of a function of (draws, parameters) that change with parameters that were never drawn."""
    points = posteriors.points
    if not len(points.undrawn):
        return np.zeros(0, int)
    draws = np.tile(points.draws[posteriors.draw_weights[0].argmax()], (2, 1))
    draws[1, points.undrawn] += 1
    before, after = function(draws)
    return np.flatnonzero(~np.isclose(before, after, rtol=0, atol=0, equal_nan=True))
