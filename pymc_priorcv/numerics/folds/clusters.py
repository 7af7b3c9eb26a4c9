"""The standard error over data sets of a total whose parts may be correlated.

References
----------
Newey and West (1987), A simple, positive semi-definite, heteroskedasticity and autocorrelation consistent
covariance matrix.
Andrews and Monahan (1992), An improved heteroskedasticity and autocorrelation consistent
covariance matrix estimator.
"""

import numpy as np

#: The most autocorrelation that prewhitening takes out, as in Andrews and Monahan.
_MOST_AUTOCORRELATION = 0.97
#: A shorter series leaves no room for a lag in a window of half its length, and its times count as independent.
_FEWEST_TIMES = 4
#: Keeps a series with no variance from dividing zero by zero.
_TINY = 1e-300


def total_error(parts: np.ndarray, clusters: np.ndarray | None = None, horizon: int = 0) -> np.ndarray:
    """Return the cluster-robust standard error of the sum of each row of (rows, parts), as (rows,).

    With s the sums of the centred parts within clusters, it is √(Σ s²). A single cluster gives NaN.

    Parameters
    ----------
    clusters
        (parts,) labels. Parts with the same label may be correlated in any way. By default each is alone.
    horizon
        If positive, the clusters are times in order, and forecasts that many times apart may share an origin.
        The error then allows for autocorrelation.
    """
    sums = parts - parts.mean(1, keepdims=True)
    if clusters is not None:
        order = np.argsort(clusters, kind="stable")
        _, firsts = np.unique(clusters[order], return_index=True)
        if len(firsts) < 2:
            return np.full(len(parts), np.nan)
        sums = np.add.reduceat(sums[:, order], firsts, axis=1)
    variance = np.square(sums).sum(1)
    times = sums.shape[1]
    if horizon and times >= _FEWEST_TIMES:
        # The bounds are those of independent times, and of perfectly correlated ones.
        variance = np.clip(_long_run_variance(sums, horizon), variance, times * variance)
    return np.sqrt(variance)


def _long_run_variance(series: np.ndarray, horizon: int) -> np.ndarray:
    """Estimate the variance of the sum of each centred, autocorrelated (rows, times) series, as (rows,).

    This is Newey and West's estimate, after prewhitening.

    With r the residuals of an AR(1) of slope ρ, and a window of L lags in T times, it is

        Σ_{|lag| < L} (1 - |lag| / L) Σₜ rₜ rₜ₊lag / ((1 - L / T) (1 - ρ)²),

    where 1 - L / T makes up for the centring.
    """
    times = series.shape[1]
    autocorrelation = _lagged_products(series, 1) / np.square(series).sum(1).clip(_TINY)
    # A short series understates its own autocorrelation by about (1 + 3 ρ) / T.
    unbiased = autocorrelation + (1 + 3 * autocorrelation) / times
    slope = unbiased.clip(0, min(_MOST_AUTOCORRELATION, 1 - 2 / times))
    residuals = series[:, 1:] - slope[:, None] * series[:, :-1]

    window = min(horizon + int(times ** (1 / 3)), times // 2)
    variance = np.square(residuals).sum(1)
    for lag in range(1, window):
        variance += 2 * (1 - lag / window) * _lagged_products(residuals, lag)
    return variance / (1 - window / times) / (1 - slope) ** 2


def _lagged_products(series: np.ndarray, lag: int) -> np.ndarray:
    return (series[:, lag:] * series[:, :-lag]).sum(1)
