"""Posterior summaries of some quantities under many sets of weights on the same points."""

from collections.abc import Callable

import numpy as np
from scipy.special import ndtr, ndtri

from pymc_priorcv.core import policy

from . import tails

STATISTICS = ("mean", "sd", "lower", "upper", "p_positive", "mcse", "median", "p_above", "p_mcse")

#: (rows,) errors of means, from the (rows, points) influences and whether each row has whole values.
Errors = Callable[[np.ndarray, np.ndarray], np.ndarray]

#: A tail's index is read beyond the quantiles that leave this mass outside, on either side.
TAIL = 0.025
#: For its error, the mass above the null value is smoothed over this many sds.
_SMOOTHING = 0.25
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


def probabilities(ci_prob: float) -> np.ndarray:
    """Return the probabilities of the interval's lower end, the median, its upper end, and the starts of the tails."""
    return np.array([(1 - ci_prob) / 2, 0.5, (1 + ci_prob) / 2, TAIL, 1 - TAIL])


def independent_errors(influence: np.ndarray, _whole: np.ndarray) -> np.ndarray:
    """The ``Errors`` of independent draws."""
    return np.linalg.norm(influence, axis=1)


def summarise(
    weights: np.ndarray,
    values: np.ndarray,
    errors: Errors,
    null: np.ndarray | float = 0,
    ci_prob: float = policy.INTERVAL,
) -> np.ndarray:
    """Return the posterior ``STATISTICS`` of each quantity under each row of weights.

    The result is (rows, quantities, statistics), from normalised (rows, points) weights and (points, quantities)
    values.

    ``lower`` and ``upper`` enclose the central mass ``ci_prob``. ``p_above`` is the mass above each quantity's
    ``null``, and ``p_mcse`` its error.

    A moment is NaN where the tail is too heavy for it to exist, and the sd also where its own error is large.
    All statistics are NaN where the mean's error is large beside the sd, or where values that are not finite
    hold any real mass.
    """
    step = max(1, _CACHED // weights.size)
    null = np.broadcast_to(null, values.shape[1])
    parts = [slice(first, first + step) for first in range(0, values.shape[1], step)]
    wanted = probabilities(ci_prob)
    summaries = [_summarise(weights, values[:, part].T.copy(), errors, null[part], wanted) for part in parts]
    return np.concatenate(summaries, axis=1)


def _summarise(
    weights: np.ndarray, values: np.ndarray, errors: Errors, null: np.ndarray, wanted: np.ndarray
) -> np.ndarray:
    """Compute :func:`summarise` for one batch of quantities.

    ``values`` is (quantities, points), and is overwritten. Each statistic is (rows, quantities).
    """
    undefined = _replace_non_finite(weights, values)
    is_whole = (values == values.round()).all(1)

    mean = weights @ values.T
    deviations = values - mean[..., None]
    influence = weights[:, None] * deviations
    variance_terms = np.multiply(deviations, influence, out=deviations)
    sd = np.sqrt(variance_terms.sum(2))
    mcse = errors(influence.reshape(mean.size, -1), np.tile(is_whole, len(weights))).reshape(mean.shape).copy()

    has_atoms = is_whole | (values == 0).any(1)
    lower, median, upper, low_tail, high_tail, p_positive = _quantiles(weights, values, has_atoms, wanted)
    p_above, excess = p_positive, values - null[:, None]
    if null.any():
        *_, p_above = _quantiles(weights, excess, has_atoms | (excess == 0).any(1), wanted)
    # One width serves all the rows, and an interval's width is finite where an sd is not.
    width = np.fmin.reduce(high_tail - low_tail, axis=0) / (2 * ndtri(1 - TAIL))
    is_above = np.where(is_whole[:, None], excess > 0, ndtr(excess / (_SMOOTHING * width + _TINY)[:, None]))
    on_mass = weights[:, None] * (is_above - (weights @ is_above.T)[..., None])
    p_mcse = errors(on_mass.reshape(mean.size, -1), np.tile(is_whole, len(weights))).reshape(mean.shape).copy()

    # The tail is examined only where one point holds much of the variance.
    reach = np.maximum(high_tail - median, median - low_tail)
    dominated = (variance_terms.max(2) > tails.SHARE * sd**2) & (reach > 0)
    tail_index = np.zeros(mean.shape)
    for row, quantity in np.argwhere(dominated):
        offsets = values[quantity] - median[row, quantity]
        tail_index[row, quantity] = _tail_index(weights[row], offsets, reach[row, quantity])

    # The influence of a point on log sd is w (z² - 1) / 2.
    on_log_sd = (variance_terms / (sd**2 + _TINY)[..., None] - weights[:, None]) / 2
    sd_error = errors(on_log_sd.reshape(mean.size, -1), np.zeros(mean.size, bool)).reshape(mean.shape)

    # An indicator's sd follows from its mean, and a constant's is zero.
    is_indicator = is_whole & (np.ptp(values, axis=1) <= 1)
    sd_error[is_indicator | (sd <= _ROUNDING * np.abs(mean))] = 0
    result = np.stack([mean, sd, lower, upper, p_positive, mcse, median, p_above, p_mcse], axis=2)
    result[undefined] = np.nan
    return trusted_only(result, tail_index, sd_error, is_indicator)


def trusted_only(
    summary: np.ndarray, tail_index: np.ndarray, sd_error: np.ndarray, is_indicator: np.ndarray | bool = False
) -> np.ndarray:
    """Set to NaN those of the (..., statistics) that do not exist or are imprecise. ``sd_error`` is relative."""
    mean, sd, mcse = (summary[..., STATISTICS.index(name)] for name in ("mean", "sd", "mcse"))
    # A tail of index k has moments only below order 1 / k.
    has_sd, has_mean = tail_index <= policy.FINITE_VARIANCE, tail_index <= policy.FINITE_MEAN
    imprecise = has_mean & (mcse > policy.ESTIMATE_ERROR * unit_of_errors(sd, is_indicator) + _ROUNDING * np.abs(mean))
    sd[~has_sd | (sd_error > policy.SD_ERROR)] = np.nan
    mean[~has_mean] = mcse[~has_mean] = np.nan
    summary[imprecise] = np.nan
    return summary


def unit_of_errors(sd: np.ndarray, is_indicator: np.ndarray | bool) -> np.ndarray:
    """Return what an estimate's error is held against: its sd, but not less than a floor for a probability."""
    return np.maximum(sd, policy.LEAST_INDICATOR_SD * is_indicator)


def _replace_non_finite(weights: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Overwrite the values that are not finite with their quantity's first finite value.

    Return a (rows, quantities) mask of where they held more than a negligible mass.
    """
    non_finite = ~(np.abs(values) < _HUGE)
    if not non_finite.any():
        return np.zeros((len(weights), len(values)), dtype=bool)
    first_finite = values[np.arange(len(values)), non_finite.argmin(1)]
    fill = np.nan_to_num(first_finite).clip(-_HUGE, _HUGE)  # A quantity may have no finite value at all.
    values[:] = np.where(non_finite, fill[:, None], values)
    return weights @ non_finite.T > _NEGLIGIBLE


def _tail_index(weights: np.ndarray, offsets: np.ndarray, reach: float) -> float:
    """Return Hill's tail index of one quantity, from its weighted offsets from the median.

    It is the mean of log(|offset| / reach) over the mass beyond ``reach``, the distance to the further of the tails.
    """
    beyond = np.abs(offsets) > reach
    log_excess = np.log(np.abs(offsets[beyond]) / reach)
    return float(weights[beyond] @ log_excess / max(weights[beyond].sum(), TAIL))


def _quantiles(weights: np.ndarray, values: np.ndarray, has_atoms: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Return the quantile at each ``wanted`` probability, and then the mass above zero, each as (rows, quantities).

    A distribution with atoms is read as it is. Any other is interpolated on the probit scale, where a normal's
    distribution function is straight, since a few nodes of a quadrature may stand for all of it.
    """
    order = np.argsort(values, axis=1)
    levels = np.array([quantity[own] for quantity, own in zip(values, order)])
    cdf = weights.take(order, axis=1)
    np.cumsum(cdf, axis=2, out=cdf)
    last_of_ties = np.column_stack([levels[:, 1:] != levels[:, :-1], np.ones(len(levels), dtype=bool)])

    # The quantities whose values all differ are read together.
    result, is_plain = np.empty((len(wanted) + 1, *cdf.shape[:2])), last_of_ties.all(axis=1) & ~has_atoms
    if is_plain.any():
        result[:] = _read(levels, cdf, wanted, interpolate=True)
    for quantity in np.flatnonzero(~is_plain):
        own, distinct = slice(quantity, quantity + 1), last_of_ties[quantity]
        result[..., own] = _read(
            levels[own, distinct], cdf[:, own, distinct], wanted, interpolate=not has_atoms[quantity]
        )
    return result


def _read(levels: np.ndarray, cdf: np.ndarray, wanted: np.ndarray, interpolate: bool) -> np.ndarray:
    """Read the statistics of :func:`_quantiles` off distribution functions.

    ``levels`` is (quantities, levels): each quantity's distinct values, in order. ``cdf`` is
    (rows, quantities, levels): the mass up to and including each.
    """
    shape, count = cdf.shape[:2], levels.shape[1]
    # From here on there is a line for each pair of a row and a quantity.
    cdf, quantity = cdf.reshape(-1, count), np.tile(np.arange(shape[1]), shape[0])[:, None]
    # (lines, wanted): the first level at which the distribution function reaches each probability.
    reached = np.array([line[:-1].searchsorted(wanted) for line in cdf])
    first_positive = np.array([own.searchsorted(0, "right") for own in levels])[quantity]
    above_zero = 1 - np.take_along_axis(cdf, first_positive - 1, axis=1) / cdf[:, -1:]
    above_zero[first_positive == 0] = 1
    if not interpolate or count == 1:
        return np.column_stack([levels[quantity, reached], above_zero]).T.reshape(-1, *shape)

    # A quantile is linear in the probit, between the two levels that enclose its probability.
    probits = ndtri(wanted)
    above = np.where(_probit(cdf, reached) < probits, reached + 1, reached).clip(1, count - 1)
    low, high = _probit(cdf, above - 1), _probit(cdf, above)
    share = ((probits - low) / (high - low).clip(_TINY)).clip(0, 1)
    quantiles = levels[quantity, above - 1] + share * (levels[quantity, above] - levels[quantity, above - 1])

    # So is the probit of the mass below zero, where there are levels on both sides.
    lines = np.flatnonzero((first_positive > 0) & (first_positive < count))
    neighbours = first_positive.clip(1, count - 1) + np.array([-1, 0])
    (negative, positive), (low, high) = levels[quantity, neighbours][lines].T, _probit(cdf, neighbours)[lines].T
    above_zero[lines, 0] = ndtr((high * negative - low * positive) / (positive - negative))
    return np.column_stack([quantiles, above_zero]).T.reshape(-1, *shape)


def _probit(cdf: np.ndarray, at: np.ndarray) -> np.ndarray:
    """Return Φ⁻¹ of the mass below each of the values at the (lines, m) indices ``at``, plus half of its own mass."""
    lines = np.arange(len(cdf))[:, None]
    below = cdf[lines, at - 1] * (at > 0)
    return ndtri(((cdf[lines, at] + below) / 2).clip(_LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY))
