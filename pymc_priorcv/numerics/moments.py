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

    ``log_weights`` is (candidates, points), normalised. It comes in logs because a point whose
    weight underflows can still carry a leave-out posterior. ``low`` and ``high`` bound l over all
    the points. Each result is (candidates, units).
    """

    def __init__(self, log_weights: np.ndarray, stream: Stream, low: np.ndarray, high: np.ndarray) -> None:
        self.log_weights, self.weights = log_weights, np.exp(log_weights)
        self.center = np.maximum((low + high) / 2, high - _WILD / 2)
        self.wild = np.flatnonzero(high - low > _WILD)
        self.rough = np.flatnonzero(high - low > _MILD)
        self._narrow = (high - low).max() < 150
        sums = np.zeros((4, len(log_weights), len(low)))
        powers = np.zeros((2, len(log_weights), len(self.rough)))
        in_logs = np.full((2, len(log_weights), len(self.wild)), -np.inf)
        for part, values in stream:
            w, offset = self.weights[:, part], values - self.center
            ratio = self._ratio(offset)
            for total, term in zip(sums, (ratio, 1 / ratio, offset, offset * offset)):
                total += w @ term
            if len(self.rough):
                w2, r2 = w * w, np.square(ratio if len(self.rough) == len(low) else ratio.take(self.rough, 1))
                powers[0] += w2 @ r2
                powers[1] += (w2 * w2) @ (r2 * r2)
            for total, sign in zip(in_logs, (-1, 1)):
                np.logaddexp(total, log_product(log_weights[:, part], sign * offset[:, self.wild]), out=total)
        with np.errstate(all="ignore"):
            self._pair_size = sums[0][:, self.rough] ** 2 / powers[0]
            self._pair_peak = powers[1] ** 0.25 / sums[0][:, self.rough]
            np.log(sums[:2], out=sums[:2])
        sums[:2, :, self.wild] = in_logs
        self._log_ratio, self._log_density, self._mean, self.variance = sums
        self.variance -= self._mean**2

    def _ratio(self, offset: np.ndarray) -> np.ndarray:
        """exp(-offset) for (points, units) centred log-likelihoods, kept from overflowing."""
        if self._narrow:
            # Four times faster, and its rounding is the same for every candidate.
            return np.exp(np.negative(offset, dtype=np.float32)).astype(float)
        return np.exp(-np.clip(offset, -_WILD / 2, _WILD / 2))

    def iscv(self) -> np.ndarray:
        """log E[exp(-l)]: the leave-out loss by importance sampling."""
        return self._log_ratio - self.center

    def training_loss(self) -> np.ndarray:
        """-log E[exp(l)]: minus the log of the posterior mean likelihood."""
        return -self._log_density - self.center

    def waic(self) -> np.ndarray:
        """-log E[exp(l)] + Var[l]."""
        return self.training_loss() + self.variance

    def dic(self, plug_in: np.ndarray) -> np.ndarray:
        """plug_in - 2 E[l], where ``plug_in`` (candidates, units) is l at each candidate's posterior mean."""
        return plug_in - 2 * (self._mean + self.center)

    def suspects(self, fewest: float) -> np.ndarray:
        """(candidates, units): the leave-out weights that may have a heavy tail or too few draws."""
        result = np.zeros(self.variance.shape, dtype=bool)
        result[:, self.rough] = ~((self._pair_peak <= tails.SLIGHT) & (self._pair_size >= fewest))
        result[:, self.wild] = True
        return result

    def leave_out_weights(self, rows: np.ndarray, log_likelihood: np.ndarray) -> np.ndarray:
        """(rows, points): normalised weights w / p for the posterior without a unit whose likelihood is p."""
        if np.ptp(log_likelihood) > _WILD:
            return normalise(self.log_weights[rows] - log_likelihood)[0]
        ratios = self.weights[rows] * np.exp(log_likelihood.min() - log_likelihood)
        return ratios / ratios.sum(1, keepdims=True)

    def influence(self, inverse: bool, stream: Stream) -> np.ndarray:
        """(candidates, points): each point's first-order part in the error of a criterion's total."""
        sign, log_mean = (1, self._log_ratio) if inverse else (-1, self._log_density)
        scale = np.exp(-np.clip(log_mean, -_WILD, _WILD))
        scale[:, self.wild] = 0
        result = np.empty_like(self.weights)
        for part, values in stream:
            w, offset = self.weights[:, part], values - self.center
            contribution = sign * w * (scale @ self._ratio(sign * offset).T)
            if len(self.wild):
                summed = log_product(-log_mean[:, self.wild], -sign * offset[:, self.wild].T)
                contribution += sign * np.exp(self.log_weights[:, part] + summed)
            if not inverse:
                contribution += w * (np.square(offset).sum(1) - 2 * self._mean @ offset.T)
            result[:, part] = contribution
        return centered(result, self.weights)


def centered(weighted: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """v - w Σ v along each row of (rows, points) weighted values v, in place, as self-normalisation does."""
    weighted -= weights * weighted.sum(1, keepdims=True)
    return weighted


def log_product(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """log(exp(left) @ exp(right)) for (rows, k) and (k, columns), at any range of values.

    One scaled matrix product serves, but for the entries that underflow in it.
    """
    if not right.size:
        return np.full((len(left), right.shape[1]), -np.inf)
    # The largest entry of each column of `left` moves over to `right`, which keeps most sums in range.
    common = np.nan_to_num(left.max(0), neginf=-1e300)
    first, second = left - common, right + common[:, None]
    rows, columns = (np.nan_to_num(x.max(axis, keepdims=True), neginf=0) for x, axis in ((first, 1), (second, 0)))
    scaled = np.exp((first - rows).clip(-350)) @ np.exp((second - columns).clip(-350))
    result, lost = np.log(scaled) + rows + columns, ~(scaled > 1e-130)
    for row in np.flatnonzero(lost.any(1)):
        result[row, lost[row]] = normalise(left[row, :, None] + right[:, lost[row]], axis=0)[1]
    return result


def smoothed_loss(
    weights: np.ndarray, reference: np.ndarray, log_likelihood: np.ndarray, least_k: float
) -> np.ndarray | None:
    """One unit's leave-out loss for every candidate, Pareto-smoothed at the log weights ``reference``.

    All candidates share one correction of the tail draws, so smoothing adds no noise to their
    differences. Returns None when k is below ``least_k``.

    The result is (candidates,): log(Σ w c exp(-l) / Σ w c), for (candidates, points) weights w, and
    the correction c and log-likelihood l of each point.
    """
    if np.ptp(log_likelihood) > _WILD:
        return None
    raw = normalise(reference - log_likelihood)[0]
    correction, k = tails.smooth(raw) if tails.stands_out(raw) else (None, 0.0)
    if correction is None or k < least_k:
        return None
    low = log_likelihood.min()
    return _log(weights @ (correction * np.exp(low - log_likelihood))) - _log(weights @ correction) - low


def _log(x: np.ndarray) -> np.ndarray:
    """log x, with no warning at zero."""
    with np.errstate(divide="ignore"):
        return np.log(x)
