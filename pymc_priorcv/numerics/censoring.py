"""Score predictions of values that are censored from above, at bounds that are known only where they were reached.

T is a value and C its bound. What is seen is y = min(T, C), and whether T ≥ C. G(t) is P(C > t).

References
----------
Graf, Schmoor, Sauerbrei and Schumacher (1999), Assessment and comparison of prognostic classification schemes for
survival data.
Gerds and Schumacher (2006), Consistent estimation of the expected Brier score in general survival models with
right-censored event times.
"""

import numpy as np
from scipy.stats import rankdata

#: The score's integral ends where G falls below this, so that no weight is above its inverse.
_LEAST_FOLLOWED = 0.1


def _still_followed(y: np.ndarray, is_censored: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct censoring bounds that were reached, and the Kaplan-Meier estimate of G at each."""
    bounds, counts = np.unique(y[is_censored], return_counts=True)
    at_risk = len(y) - np.sort(y).searchsorted(bounds)
    return bounds, np.cumprod(1 - counts / at_risk)


class WeightedCrps:
    """The CRPS of right-censored values, with inverse probability of censoring weights.

    It is the Brier score of T ≤ t, integrated over t, with each known answer weighted by 1 / P(it is known):

        ∫ F(t)² 1{t < y} / G(t) + (1 - F(t))² 1{y ≤ t, not censored} / G(y) dt.

    F is the predicted distribution of T. Without censoring this is the CRPS. It is proper if C is independent of T and
    of the predictors. The integral ends where G falls below ``_LEAST_FOLLOWED``.
    """

    def __init__(self, y: np.ndarray, is_censored: np.ndarray) -> None:
        bounds, followed = _still_followed(y, is_censored)
        count = int(np.sum(followed >= _LEAST_FOLLOWED))
        self._end = np.append(bounds, np.inf)[count]
        # G is one up to the first bound, which any earlier knot states.
        self._knots, self._followed = np.append(y.min() - 1, bounds[:count]), np.append(1.0, followed[:count])
        self._areas = np.append(0, np.cumsum(np.diff(self._knots) / self._followed[:-1]))

    def _stretch(self, t: np.ndarray) -> np.ndarray:
        """Return the index of the interval between knots that holds each t. G is constant on each interval."""
        return (self._knots.searchsorted(t, "right") - 1).clip(0)

    def _area(self, t: np.ndarray) -> np.ndarray:
        """Return the integrated weight H(t) = ∫ ds / G(s), up to t or the end of the score's range if sooner."""
        t = np.minimum(t, self._end)
        stretch = self._stretch(t)
        return self._areas[stretch] + (t - self._knots[stretch]) / self._followed[stretch]

    def __call__(self, draws: np.ndarray, y: np.ndarray, is_censored: np.ndarray) -> np.ndarray:
        """Return the (values,) scores of the observed ``y``, from (m, values) predictive draws of T.

        F² is the distribution of the larger of two draws, and 1 - (1 - F)² that of the smaller. So the two parts are
        E[(H(y) - H(larger))⁺] and E[(smaller - y)⁺] / G(y).
        """
        ordered, m = np.sort(draws, axis=0), len(draws)
        is_larger = 2 * np.arange(m) / (m * (m - 1))
        before = is_larger @ (self._area(y) - self._area(ordered)).clip(0)
        after = is_larger[::-1] @ (np.minimum(ordered, self._end) - y).clip(0)
        return before + np.where(is_censored, 0, after / self._followed[self._stretch(y)])


def dependence(y: np.ndarray, is_censored: np.ndarray, predictor: np.ndarray) -> float:
    """Return a z statistic for whether censoring depends on a predictor.

    It is the score test of Cox's model for C, on the predictor's ranks: a standard normal if they are independent.
    """
    order = np.argsort(-y, kind="stable")
    ranks = rankdata(predictor) / len(y) - 0.5
    at_risk = len(y) - np.sort(y).searchsorted(y[is_censored])
    mean, square = (np.cumsum(ranks[order] ** power)[at_risk - 1] / at_risk for power in (1, 2))
    variance = (square - mean**2).sum()
    return float((ranks[is_censored] - mean).sum() / np.sqrt(variance)) if variance > 1e-9 else 0.0
