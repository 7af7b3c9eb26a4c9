"""Posterior summaries of some quantities under many sets of weights on the same points."""

from collections.abc import Callable

import numpy as np
from scipy.special import ndtr, ndtri

from .. import policy
from . import tails

STATISTICS = ("mean", "sd", "lower", "upper", "p_positive", "mcse", "median")

#: (rows,) errors of means, from the (rows, points) influences and whether each row has whole values.
Errors = Callable[[np.ndarray, np.ndarray], np.ndarray]

#: The mass beyond each end of the interval, and the probabilities of its lower end, the median and its upper end.
_TAIL = (1 - policy.INTERVAL) / 2
_PROBABILITIES = np.array([_TAIL, 0.5, 1 - _TAIL])
#: A value from this size on counts as not finite, since sums of its square could overflow.
_HUGE = 1e100
#: Values that are not finite may hold this much of the mass.
_NEGLIGIBLE = 1e-6
#: An error below this share of the mean is rounding, and is allowed even for a constant, whose sd is zero.
_ROUNDING = 1e-12
#: Probabilities are kept this far from 0 and 1, where the probit is infinite.
_LEAST_PROBABILITY = 1e-12
#: Keeps neighbouring points with no mass from dividing zero by zero.
_TINY = 1e-300
#: Quantities are taken together while rows times points times their number is below this, and so fits in the cache.
_CACHED = 60_000


def summarise(weights: np.ndarray, values: np.ndarray, errors: Errors) -> np.ndarray:
    """(rows, quantities, statistics), from normalised (rows, points) weights and (points, quantities) values.

    A moment is NaN where the tail is too heavy for it to exist, and the sd also where its own error is large.
    All statistics are NaN where the mean's error is large beside the sd, or where values that are not finite
    hold any real mass.
    """
    step = max(1, _CACHED // weights.size)
    parts = (values[:, first : first + step].T.copy() for first in range(0, values.shape[1], step))
    return np.concatenate([_summarise(weights, part, errors) for part in parts], axis=1)


def _summarise(weights: np.ndarray, values: np.ndarray, errors: Errors) -> np.ndarray:
    """``values`` is (quantities, points), and is overwritten. Each statistic is (rows, quantities)."""
    undefined = _replace_non_finite(weights, values)
    is_whole = (values == values.round()).all(1)

    mean = weights @ values.T
    deviations = values - mean[..., None]
    influence = weights[:, None] * deviations
    variance_terms = np.multiply(deviations, influence, out=deviations)
    sd = np.sqrt(variance_terms.sum(2))
    mcse = errors(influence.reshape(mean.size, -1), np.tile(is_whole, len(weights))).reshape(mean.shape).copy()

    has_atoms = is_whole | (values == 0).any(1)
    quantiles = [_quantiles(weights, quantity, atoms) for quantity, atoms in zip(values, has_atoms)]
    lower, median, upper, p_positive = np.stack(quantiles, axis=2)

    # The tail is examined only where one point holds much of the variance.
    reach = np.maximum(upper - median, median - lower)
    dominated = (variance_terms.max(2) > tails.SHARE * sd**2) & (reach > 0)
    tail_index = np.zeros(mean.shape)
    for row, quantity in np.argwhere(dominated):
        offsets = values[quantity] - median[row, quantity]
        tail_index[row, quantity] = _tail_index(weights[row], offsets, reach[row, quantity])

    # The influence of a point on log sd is w (z² - 1) / 2.
    on_log_sd = (variance_terms / (sd**2 + _TINY)[..., None] - weights[:, None]) / 2
    sd_error = errors(on_log_sd.reshape(mean.size, -1), np.zeros(mean.size, bool)).reshape(mean.shape)

    # A tail of index k has moments only below order 1 / k.
    has_sd, has_mean = tail_index <= policy.NO_SD, tail_index <= policy.NO_MEAN
    imprecise = has_mean & (mcse > policy.ESTIMATE_ERROR * sd + _ROUNDING * np.abs(mean))
    # An indicator's sd follows from its mean, and a constant's is zero.
    needs_no_check = (is_whole & (np.ptp(values, axis=1) <= 1)) | (sd <= _ROUNDING * np.abs(mean))
    sd[~has_sd | ((sd_error > policy.SD_ERROR) & ~needs_no_check)] = np.nan
    mean[~has_mean] = mcse[~has_mean] = np.nan
    result = np.stack([mean, sd, lower, upper, p_positive, mcse, median], axis=2)
    result[undefined | imprecise] = np.nan
    return result


def _replace_non_finite(weights: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Overwrite them with their quantity's first finite value. Returns the (rows, quantities) where they had mass."""
    non_finite = ~(np.abs(values) < _HUGE)
    if not non_finite.any():
        return np.zeros((len(weights), len(values)), dtype=bool)
    first_finite = values[np.arange(len(values)), non_finite.argmin(1)]
    fill = np.nan_to_num(first_finite).clip(-_HUGE, _HUGE)  # A quantity may have no finite value at all.
    values[:] = np.where(non_finite, fill[:, None], values)
    return weights @ non_finite.T > _NEGLIGIBLE


def _tail_index(weights: np.ndarray, offsets: np.ndarray, reach: float) -> float:
    """Hill's estimate: the mean of log(|offset| / reach) over the mass beyond the interval's further end."""
    beyond = np.abs(offsets) > reach
    log_excess = np.log(np.abs(offsets[beyond]) / reach)
    return float(weights[beyond] @ log_excess / max(weights[beyond].sum(), _TAIL))


def _quantiles(weights: np.ndarray, values: np.ndarray, has_atoms: bool) -> np.ndarray:
    """(4, rows): the interval's lower end, the median, its upper end, and the mass above zero.

    A distribution with atoms is read as it is. Any other is interpolated on the probit scale, where a normal's
    distribution function is straight, since a few nodes of a quadrature may stand for all of it.
    """
    levels, cdf = _distribution(weights, values)
    # (rows, 3): the first level at which the distribution function reaches each probability.
    reached = np.array([row[:-1].searchsorted(_PROBABILITIES) for row in cdf])
    interpolate = not has_atoms and len(levels) > 1
    quantiles = _interpolated_quantiles(levels, cdf, reached) if interpolate else levels[reached]
    return np.vstack([quantiles.T, _mass_above_zero(levels, cdf, interpolate)])


def _distribution(weights: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct values in order, and the (rows, levels) mass at or below each."""
    order = np.argsort(values)
    levels, cdf = values[order], np.cumsum(weights.take(order, 1), axis=1)
    last_of_ties = np.append(levels[1:] != levels[:-1], True)
    if last_of_ties.all():
        return levels, cdf
    return levels[last_of_ties], cdf[:, last_of_ties]


def _probit(cdf: np.ndarray, at: np.ndarray) -> np.ndarray:
    """Φ⁻¹ of the mass below each of some levels, with half of the level's own. ``at`` is (rows, m) or (m,)."""
    rows = np.arange(len(cdf))[:, None]
    below = cdf[rows, at - 1] * (at > 0)
    return ndtri(((cdf[rows, at] + below) / 2).clip(_LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY))


def _interpolated_quantiles(levels: np.ndarray, cdf: np.ndarray, reached: np.ndarray) -> np.ndarray:
    """(rows, 3): linear in the probit, between the two levels that enclose each probability."""
    wanted = ndtri(_PROBABILITIES)
    above = np.where(_probit(cdf, reached) < wanted, reached + 1, reached).clip(1, len(levels) - 1)
    below = above - 1
    low, high = _probit(cdf, below), _probit(cdf, above)
    share = ((wanted - low) / (high - low).clip(_TINY)).clip(0, 1)
    return levels[below] + share * (levels[above] - levels[below])


def _mass_above_zero(levels: np.ndarray, cdf: np.ndarray, interpolate: bool) -> np.ndarray:
    first_positive = int(levels.searchsorted(0, "right"))
    if first_positive == 0:
        return np.ones(len(cdf))
    if not interpolate or first_positive == len(levels):
        return 1 - cdf[:, first_positive - 1] / cdf[:, -1]
    neighbours = np.array([first_positive - 1, first_positive])
    negative, positive = levels[neighbours]
    shares = np.array([positive, -negative]) / (positive - negative)
    return ndtr(-_probit(cdf, neighbours) @ shares)
