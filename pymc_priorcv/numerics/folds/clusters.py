"""The standard error over data sets of a total whose parts may be correlated.

References
----------
Andrews and Monahan (1992), An improved heteroskedasticity and autocorrelation consistent
covariance matrix estimator.
"""

import numpy as np

#: The most autocorrelation that prewhitening takes out, as in that paper.
_PERSISTENT = 0.97


def total_error(parts: np.ndarray, clusters: np.ndarray | None = None, horizon: int = 0) -> np.ndarray:
    """(rows,) from (rows, parts). Parts with one number in ``clusters`` may be correlated in any way.

    With a ``horizon``, clusters are times in order, and forecasts that many times apart may share an origin.
    """
    sums = parts - parts.mean(1, keepdims=True)
    if clusters is not None:
        order = np.argsort(clusters, kind="stable")
        firsts = np.unique(clusters[order], return_index=True)[1]
        if len(firsts) < 2:
            return np.full(len(parts), np.nan)
        sums = np.add.reduceat(sums[:, order], firsts, axis=1)
    variance, times = np.square(sums).sum(1), sums.shape[1]
    if not horizon or times < 4:
        return np.sqrt(variance)
    lagged = (sums[:, 1:] * sums[:, :-1]).sum(1) / variance.clip(1e-300)
    # A short series understates its own autocorrelation by about this much.
    slope = (lagged + (1 + 3 * lagged) / times).clip(0, min(_PERSISTENT, 1 - 2 / times))
    white = sums[:, 1:] - slope[:, None] * sums[:, :-1]
    width = min(horizon + int(times ** (1 / 3)), times // 2)
    spread = np.square(white).sum(1)
    for lag in range(1, width):
        spread += 2 * (1 - lag / width) * (white[:, lag:] * white[:, :-lag]).sum(1)
    return np.sqrt(np.clip(spread / (1 - width / times) / (1 - slope) ** 2, variance, times * variance))
