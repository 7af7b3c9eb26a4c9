"""ISCV, WAIC and DIC for many candidates at once, from a stream of log-likelihood draws.

Every posterior expectation is a product of the (candidates, points) weights with a
(points, units) matrix, which arrives in chunks and is never held whole.
"""

from collections.abc import Iterable

import numpy as np

from . import tails
from .pooling import normalise

Stream = Iterable[tuple[slice, np.ndarray]]

#: Units whose log-likelihood spans more than this could overflow, and are summed in logs.
_WILD = 300.0
#: Units whose log-likelihood spans less than this cannot have a heavy tail of their own.
_MILD = 3.0


class Moments:
    """Posterior moments of each unit's log-likelihood l, for each candidate.

    ``low`` and ``high`` bound l over all the points. Each result is (candidates, units).
    """

    def __init__(self, weights: np.ndarray, stream: Stream, low: np.ndarray, high: np.ndarray) -> None:
        self.weights, self.center = weights, (low + high) / 2
        self.wild = np.flatnonzero(high - low > _WILD)
        self.rough = np.flatnonzero(high - low > _MILD)
        self._narrow = (high - low).max() < 150
        sums = np.zeros((4, len(weights), len(low)))
        powers = np.zeros((2, len(weights), len(self.rough)))
        in_logs = np.full((2, len(weights), len(self.wild)), -np.inf)
        for part, values in stream:
            w, offset = weights[:, part], values - self.center
            ratio = self._ratio(offset)
            for total, term in zip(sums, (ratio, 1 / ratio, offset, offset * offset)):
                total += w @ term
            if len(self.rough):
                w2, r2 = w * w, np.square(ratio if len(self.rough) == len(low) else ratio.take(self.rough, 1))
                powers[0] += w2 @ r2
                powers[1] += (w2 * w2) @ (r2 * r2)
            for column, unit in enumerate(self.wild):
                for total, sign in zip(in_logs, (-1, 1)):
                    found = normalise(_log(w) + sign * offset[:, unit])[1]
                    total[:, column] = np.logaddexp(total[:, column], found)
        with np.errstate(all="ignore"):
            self._pair_size = sums[0][:, self.rough] ** 2 / powers[0]
            self._pair_share = np.sqrt(powers[1]) / powers[0]
            np.log(sums[:2], out=sums[:2])
        sums[:2, :, self.wild] = in_logs
        self._log_ratio, self._log_density, self._mean, self.variance = sums
        self.variance -= self._mean**2

    def _ratio(self, offset: np.ndarray) -> np.ndarray:
        if self._narrow:
            # Four times faster, and its rounding is the same for every candidate.
            return np.exp(np.negative(offset, dtype=np.float32)).astype(float)
        return np.exp(-np.clip(offset, -_WILD / 2, _WILD / 2))

    def iscv(self) -> np.ndarray:
        return self._log_ratio - self.center

    def training_loss(self) -> np.ndarray:
        """Minus the log of the posterior mean likelihood."""
        return -self._log_density - self.center

    def waic(self) -> np.ndarray:
        return self.training_loss() + self.variance

    def dic(self, plug_in: np.ndarray) -> np.ndarray:
        """``plug_in`` is the log-likelihood at each candidate's posterior mean."""
        return plug_in - 2 * (self._mean + self.center)

    def suspects(self, fewest: float) -> np.ndarray:
        """(candidates, units): the leave-out weights that may have a heavy tail or too few draws."""
        result = np.zeros(self.variance.shape, dtype=bool)
        result[:, self.rough] = ~((self._pair_share <= tails.SHARE) & (self._pair_size >= fewest))
        result[:, self.wild] = True
        return result

    def influence(self, criterion: str, stream: Stream) -> np.ndarray:
        """(candidates, points): each point's first-order part in the error of a criterion's total."""
        inverse = criterion in ("loo", "iscv")
        sign, log_mean = (1, self._log_ratio) if inverse else (-1, self._log_density)
        scale = np.exp(-np.clip(log_mean, -_WILD, _WILD))
        scale[:, self.wild] = 0
        result = np.empty_like(self.weights)
        for part, values in stream:
            w, offset = self.weights[:, part], values - self.center
            found = sign * w * (scale @ self._ratio(sign * offset).T)
            for unit in self.wild:
                found += sign * np.exp(_log(w) - sign * offset[:, unit] - log_mean[:, unit, None])
            if criterion == "waic":
                found += w * (np.square(offset).sum(1) - 2 * self._mean @ offset.T)
            result[:, part] = found
        return centered(result, self.weights)


def centered(weighted: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Take from weighted values, in place, their weighted mean, as self-normalisation does."""
    weighted -= weights * weighted.sum(1, keepdims=True)
    return weighted


def leave_out_weights(weights: np.ndarray, log_likelihood: np.ndarray) -> np.ndarray:
    """Normalised weights for the posterior without one unit."""
    if np.ptp(log_likelihood) > _WILD:
        return normalise(_log(weights) - log_likelihood)[0]
    ratios = weights * np.exp(log_likelihood.min() - log_likelihood)
    return ratios / ratios.sum(-1, keepdims=True)


def smoothed_loss(
    weights: np.ndarray, reference: np.ndarray, log_likelihood: np.ndarray, least_k: float
) -> np.ndarray | None:
    """One unit's leave-out loss for every candidate, Pareto-smoothed at the ``reference`` weights.

    All candidates share one correction of the tail draws, so smoothing adds no noise to their
    differences. Returns None when k is below ``least_k``.
    """
    raw = leave_out_weights(reference, log_likelihood)
    correction, k = tails.smooth(raw) if tails.stands_out(raw) else (None, 0.0)
    if correction is None or k < least_k or np.ptp(log_likelihood) > _WILD:
        return None
    low = log_likelihood.min()
    return _log(weights @ (correction * np.exp(low - log_likelihood))) - _log(weights @ correction) - low


def _log(x: np.ndarray) -> np.ndarray:
    with np.errstate(divide="ignore"):
        return np.log(x)
