"""Summaries and scores, such as the CRPS, of a forecast that is given as draws.

References
----------
Gneiting and Raftery (2007), Strictly proper scoring rules, prediction, and estimation.
Zamo and Naveau (2018), Estimation of the continuous ranked probability score with limited information.
"""

import numpy as np

#: A tail is read from at most so many draws, and from at most this share of those that differ from the median.
_TAIL_DRAWS, _TAIL_SHARE = 50, 0.25


def describe(draws: np.ndarray, observed: np.ndarray, mass: float) -> dict[str, np.ndarray]:
    """Summarise and score each column of (m, values) predictive draws against its observed value.

    The result has the mean, the sd, the ends of the central interval of this ``mass``, the shares of draws below and at
    most the observed value, the CRPS and the tail index. All are NaN for a column with a NaN.

    The CRPS is E|X - y| - E|X - X'| / 2. With the draws in order, the second term is Σ (2i - m - 1) xᵢ / (m (m - 1)).
    """
    ordered, m = np.sort(draws, axis=0), len(draws)
    lower, upper = np.quantile(ordered, [(1 - mass) / 2, (1 + mass) / 2], axis=0, method="inverted_cdf")
    spread = (2 * np.arange(1, m + 1) - m - 1) @ ordered / (m * (m - 1))
    result = {
        "mean": ordered.mean(axis=0),
        "sd": ordered.std(axis=0),
        "lower": lower,
        "upper": upper,
        "below": (ordered < observed).mean(axis=0),
        "at_most": (ordered <= observed).mean(axis=0),
        "crps": np.abs(ordered - observed).mean(axis=0) - spread,
        "tail": _tail_index(ordered),
    }
    return {name: np.where(np.isnan(ordered[-1]), np.nan, values) for name, values in result.items()}


def _tail_index(ordered: np.ndarray) -> np.ndarray:
    """Return Hill's tail index of each column's distances from its median, as (values,).

    The draws must be sorted. With an index of one or more, the distribution has no mean.

    Draws at the median itself, such as the zeros of a rare count, are no part of the tail.
    """
    distances = np.abs(ordered - ordered[len(ordered) // 2])
    counts = (_TAIL_SHARE * np.count_nonzero(distances, axis=0)).astype(int).clip(max=_TAIL_DRAWS)
    largest = -np.sort(-distances, axis=0)[: _TAIL_DRAWS + 1]
    threshold = np.take_along_axis(largest, counts[None], axis=0)
    return np.log(np.fmax(largest / threshold, 1)).sum(axis=0) / counts.clip(1)
