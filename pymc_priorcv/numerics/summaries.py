"""Posterior summaries of some quantities under many sets of weights on the same points."""

from collections.abc import Callable

import numpy as np
from scipy.special import ndtr, ndtri

from .. import policy
from . import tails

STATISTICS = ("mean", "sd", "lower", "upper", "p_positive", "mcse", "median")

#: (rows,) errors of means, from the (rows, points) influences and whether each row has whole values.
Errors = Callable[[np.ndarray, np.ndarray], np.ndarray]

_TAIL = (1 - policy.INTERVAL) / 2
#: Values that are not finite may hold this much of the mass.
_NEGLIGIBLE = 1e-6
#: Quantities are taken together while rows times points times their number is below this.
_CACHED = 60_000


def summarise(weights: np.ndarray, values: np.ndarray, errors: Errors) -> np.ndarray:
    """(rows, quantities, statistics), from normalised (rows, points) weights and (points, quantities) values.

    What cannot be trusted is NaN.
    """
    step = max(1, _CACHED // weights.size)
    parts = (values[:, first : first + step].T.copy() for first in range(0, values.shape[1], step))
    return np.concatenate([_summarise(weights, part, errors) for part in parts], axis=1)


def _summarise(weights: np.ndarray, values: np.ndarray, errors: Errors) -> np.ndarray:
    """``values`` is (quantities, points), and is overwritten."""
    lost, undefined = ~(np.abs(values) < 1e100), np.zeros((len(weights), len(values)), dtype=bool)
    if lost.any():
        undefined = weights @ lost.T > _NEGLIGIBLE
        values[:] = np.where(
            lost, np.nan_to_num(values[np.arange(len(values)), lost.argmin(1), None]).clip(-1e100, 1e100), values
        )
    whole, mean = (values == values.round()).all(1), weights @ values.T
    squares = values - mean[..., None]
    influence = weights[:, None] * squares
    squares *= influence
    sd, error = np.sqrt(squares.sum(2)), errors(influence.reshape(mean.size, -1), np.resize(whole, mean.size))
    stepped = whole | ~values.all(1)
    lower, median, upper, positive = np.stack([_quantiles(weights, *own) for own in zip(values, stepped)], axis=2)
    result = np.stack([mean, sd, lower, upper, positive, error.reshape(mean.shape), median], axis=2)
    reach = np.maximum(upper - median, median - lower)
    for place in map(tuple, np.argwhere((squares.max(2) > tails.SHARE * sd**2) & (reach > 0))):
        index = _tail_index(weights[place[0]], values[place[1]] - median[place], reach[place])
        result[place][[[], [1], [0, 1, 5]][np.searchsorted([policy.NO_SD, policy.NO_MEAN], index)]] = np.nan
    result[undefined | (result[..., 5] > policy.ESTIMATE_ERROR * sd + 1e-12 * np.abs(mean))] = np.nan
    return result


def _tail_index(weights: np.ndarray, offsets: np.ndarray, reach: float) -> float:
    """Hill's estimate from the mass beyond the interval's further end."""
    beyond = np.abs(offsets) > reach
    return float(weights[beyond] @ np.log(np.abs(offsets[beyond]) / reach) / max(weights[beyond].sum(), _TAIL))


def _quantiles(weights: np.ndarray, values: np.ndarray, stepped: bool) -> np.ndarray:
    """(4, rows): the interval's lower end, the median, its upper end, and the mass above zero.

    Unless the distribution is ``stepped``, it is interpolated on the probit scale: a few nodes may stand for all of it.
    """
    order = np.argsort(values)
    levels, below = values[order], np.cumsum(weights.take(order, 1), axis=1)
    if not (last := np.append(levels[1:] != levels[:-1], True)).all():
        levels, below = levels[last], below[:, last]
    wanted, zero = np.array([_TAIL, 0.5, 1 - _TAIL]), int(levels.searchsorted(0, "right"))
    positive = (1 - below[:, zero - 1] / below[:, -1]) if zero else np.ones(len(below))
    rows, places = np.arange(len(below))[:, None], np.array([row[:-1].searchsorted(wanted) for row in below])
    if stepped or len(levels) < 2:
        return np.vstack([levels[places].T, positive])

    def probit(at: np.ndarray) -> np.ndarray:
        """Of the mass below a level, with half of its own."""
        return ndtri(((below[rows, at] + below[rows, at - 1] * (at > 0)) / 2).clip(1e-12, 1 - 1e-12))

    after = (places + (probit(places) < ndtri(wanted))).clip(1, len(levels) - 1)
    low, high = probit(after - 1), probit(after)
    share = ((ndtri(wanted) - low) / (high - low).clip(1e-300)).clip(0, 1)
    if 0 < zero < len(levels):
        pair = np.array([zero - 1, zero])
        positive = ndtr(-probit(pair) @ (np.abs(levels[pair[::-1]]) / (levels[zero] - levels[zero - 1])))
    return np.vstack([(levels[after - 1] + share * (levels[after] - levels[after - 1])).T, positive])
