"""The Monte Carlo error of a change in an estimate, between two sets of weights on the same draws.

Close priors share most of their noise, so it is far smaller than the error of either estimate.
"""

from collections.abc import Callable

import numpy as np

#: What moves, in the order of the last axis.
MOVES = ("mean", "log_width")

#: The density at an end of the interval is read between quantiles this share of the tail's mass to either side.
_SPAN = 0.6


def move_errors(
    weights: np.ndarray,
    values: np.ndarray,
    reference_weights: np.ndarray,
    reference_values: np.ndarray,
    errors: Callable[[np.ndarray], np.ndarray],
    ci_prob: float,
) -> np.ndarray:
    """Return the Monte Carlo errors of how far each quantity's mean and log interval width move from a reference.

    The result is (rows, quantities, moves). ``weights`` is (rows, draws) and ``reference_weights`` is (draws,), each
    with its (draws, quantities) values.

    ``errors`` gives the (rows,) errors of estimates from their (rows, draws) influences.
    """
    result = np.empty((len(weights), values.shape[1], len(MOVES)))
    tail = (1 - ci_prob) / 2
    for quantity, (own, reference) in enumerate(zip(values.T, reference_values.T)):
        differences = _influences(weights, own, tail) - _influences(reference_weights[None], reference, tail)
        result[:, quantity] = errors(differences.reshape(-1, len(own))).reshape(len(weights), -1)
    return result


def _influences(weights: np.ndarray, values: np.ndarray, tail: float) -> np.ndarray:
    """Return each draw's contribution to the error of the mean, and of the log of the interval's width.

    The result is (rows, moves, draws).

    The first is w (x - mean). A draw moves an end of the interval outwards by w (1 if it is beyond, less the
    tail's mass), over the density there.
    """
    values = np.nan_to_num(values, posinf=0, neginf=0)
    order = np.argsort(values)
    span = _SPAN * tail
    probabilities = np.add.outer([tail, 1 - tail], [-span, 0, span])
    result = np.empty((len(weights), len(MOVES), len(values)))
    for row, own in enumerate(weights):
        lower, upper = values[order[np.cumsum(own[order])[:-1].searchsorted(probabilities)]]
        outwards = np.ptp(lower) * ((values < lower[1]) - tail) + np.ptp(upper) * ((values > upper[1]) - tail)
        on_log_width = np.nan_to_num(outwards / (2 * span * (upper[1] - lower[1])), posinf=0, neginf=0)
        result[row] = own * (values - own @ values), own * on_log_width
    return result
