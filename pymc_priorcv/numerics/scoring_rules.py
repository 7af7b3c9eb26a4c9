"""What is scored of a forecast that is given as draws.

References
----------
Gneiting and Raftery (2007), Strictly proper scoring rules, prediction, and estimation.
Zamo and Naveau (2018), Estimation of the continuous ranked probability score with limited information.
"""

import numpy as np


def describe(draws: np.ndarray, observed: np.ndarray, mass: float) -> dict[str, np.ndarray]:
    """For each column of (m, values) draws: the mean, sd, central interval, shares below the value, and CRPS.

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
    }
    return {name: np.where(np.isnan(ordered[-1]), np.nan, values) for name, values in result.items()}
