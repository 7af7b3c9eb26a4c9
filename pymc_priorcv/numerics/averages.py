"""Posterior expectations for many candidates at once, from weighted points.

An expectation is a product of (candidates, points) weights with a (points, columns) matrix. That matrix
arrives in chunks of points, and is never held whole.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np

from .pooling import normalise

#: Each call starts a pass over the points. It gives chunks: a slice of the points, and their (points, columns) values.
Stream = Callable[[], Iterable[tuple[slice, np.ndarray]]]

#: A column that spans more than this is summed in logs. Centred, its fourth power would overflow.
WIDE_SPAN = 300.0
#: A column that spans less than this can be exponentiated in single precision, which ends near exp(±87).
_SINGLE_SPAN = 150.0
#: A column that spans less than this changes no weight by a factor above 20, and so adds no heavy tail.
_NARROW_SPAN = 3.0
#: In a scaled product, factors are raised to this log, since subnormal numbers are slow. A sum that is
#: not well above the error of doing so, exp(-350) ≈ 1e-152 for each term, is computed again in logs.
_LEAST_LOG, _LEAST_SUM = -350.0, 1e-130


@dataclass(frozen=True)
class Weights:
    """Normalised (candidates, points) weights, with their logs and the log of each row's sum before normalising.

    The ``logs`` are kept, because a point whose weight underflows can still carry a leave-out posterior.
    """

    values: np.ndarray
    logs: np.ndarray
    log_total: np.ndarray

    @classmethod
    def normalised(cls, logs: np.ndarray) -> "Weights":
        """Build the weights from unnormalised (candidates, points) log weights."""
        values, log_total = normalise(logs)
        return cls(values, logs - log_total[:, None], log_total)

    def tilted(self, rows: np.ndarray, log_ratio: np.ndarray) -> np.ndarray:
        """Multiply some rows of weights by exp(log_ratio), and normalise them again.

        ``log_ratio`` is (points,), and the result is (rows, points).
        """
        if not np.ptp(log_ratio) <= WIDE_SPAN:
            return normalise(self.logs[rows] + log_ratio)[0]
        products = self.values[rows] * np.exp(log_ratio - log_ratio.max())
        return products / products.sum(axis=1, keepdims=True)

    def centred(self, weighted: np.ndarray) -> np.ndarray:
        """Subtract the part of weighted values that self-normalisation cancels.

        The result is v - w Σv, for (candidates, points) weighted values v and the weights w.
        """
        return weighted - self.values * weighted.sum(axis=1, keepdims=True)


class LogMeans:
    """The log posterior mean of r = exp(power × f), for each candidate and each column of a stream of f.

    ``values`` holds log E[r], as (candidates, columns). Sums are taken in logs, so f may have any range.

    Each column also defines a tilted posterior, with weights w r / E[r]. Where f is a unit's log-likelihood
    and the power is -1, that is the posterior without the unit. ``strata`` are the first points of some
    stretches, such as fits, that no chunk straddles.
    """

    def __init__(self, weights: Weights, stream: Stream, power: float = 1.0, strata: Sequence[int] = (0,)) -> None:
        self.weights, self._stream, self._power, self._strata = weights, stream, power, strata
        self._by_stratum = self._log_sums(1)
        self.values = reduce(np.logaddexp, self._by_stratum)

    def _log_sums(self, order: int) -> list[np.ndarray]:
        """Return log Σ (w r)^order within each stratum, as one (candidates, columns) array for each."""
        sums: dict[int, np.ndarray] = {}
        for part, f in self._stream():
            stratum = bisect_right(self._strata, part.start)
            added = log_product(order * self.weights.logs[:, part], order * self._power * f)
            sums[stratum] = np.logaddexp(sums[stratum], added) if stratum in sums else added
        return list(sums.values())

    @cached_property
    def shares(self) -> np.ndarray:
        """The share of each tilted posterior's mass in each stratum, as (candidates, columns, strata)."""
        return normalise(np.stack(self._by_stratum, axis=-1))[0]

    @cached_property
    def effective_sizes(self) -> np.ndarray:
        """Kish's effective sample size of each tilted posterior, (Σ w r)² / Σ (w r)², as (candidates, columns)."""
        return np.exp(2 * self.values - reduce(np.logaddexp, self._log_sums(2)))

    @cached_property
    def largest_weights(self) -> np.ndarray:
        """An upper bound on each tilted posterior's largest weight: the weights' 4-norm, as (candidates, columns)."""
        return np.exp(reduce(np.logaddexp, self._log_sums(4)) / 4 - self.values)

    def influence(self, multiples: np.ndarray | None = None) -> np.ndarray:
        """Return the derivative of Σⱼ mⱼ log E[rⱼ] in each point's log weight, as (candidates, points).

        That is Σⱼ mⱼ w (rⱼ / E[rⱼ] - 1). The (columns,) multiples m are 1 by default.
        """
        if multiples is None:
            multiples = np.ones(self.values.shape[1])
        scales = np.log(np.abs(multiples)) - self.values
        result = -multiples.sum() * self.weights.values
        for part, f in self._stream():
            for sign in np.unique(np.sign(multiples)):
                columns = np.sign(multiples) == sign
                summed = log_product(scales[:, columns], self._power * f[:, columns].T)
                result[:, part] += sign * np.exp(self.weights.logs[:, part] + summed)
        return result


class BoundedLogMeans:
    """Log posterior means as in :class:`LogMeans`, for a stream whose columns lie between ``low`` and ``high``.

    The known bounds allow plain matrix products, which are far faster than sums in logs.

    ``effective_sizes`` and ``largest_weights`` are measured only where the bounds leave them in doubt. A narrow
    column gets values that pass any test, and a wide one values that fail.
    """

    def __init__(self, weights: Weights, stream: Stream, power: float, low: np.ndarray, high: np.ndarray) -> None:
        self.weights, self._stream, self._power = weights, stream, power
        span = abs(power) * (high - low)
        self._centre = (low + high) / 2
        self._single = span.max() < _SINGLE_SPAN
        self._wide = np.flatnonzero(span > WIDE_SPAN)
        self._measured = np.flatnonzero((span > _NARROW_SPAN) & (span <= WIDE_SPAN))

        self._sums = np.zeros((len(weights.values), len(low)))
        for part, f in stream():
            self._sums += weights.values[:, part] @ self._ratios(f)
        self.values = np.log(self._sums) + power * self._centre
        if len(self._wide):
            self._in_logs = LogMeans(weights, self._wide_stream, power)
            self.values[:, self._wide] = self._in_logs.values

    def _wide_stream(self) -> Iterator[tuple[slice, np.ndarray]]:
        return ((part, f[:, self._wide]) for part, f in self._stream())

    def _ratios(self, f: np.ndarray, columns: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Return r = exp(power × (f - centre)), where each column's centre is the midpoint of its bounds.

        The ratios of the wide columns are clipped, and not used.
        """
        exponents = f[:, columns] - self._centre[columns]
        if self._single:
            # Four times faster, and its rounding is the same for every candidate.
            return np.exp(np.multiply(exponents, self._power, dtype=np.float32)).astype(float)
        return np.exp(np.clip(self._power * exponents, -WIDE_SPAN / 2, WIDE_SPAN / 2))

    @cached_property
    def _norms(self) -> tuple[np.ndarray, np.ndarray]:
        """The 2-norm and the 4-norm of the tilted weights, each (candidates, columns).

        A narrow column gets 0 for both, and a wide one gets 1.
        """
        squares, fourths = np.zeros((2, len(self._sums), len(self._measured)))
        if len(self._measured):
            for part, f in self._stream():
                w2, r2 = np.square(self.weights.values[:, part]), np.square(self._ratios(f, self._measured))
                squares += w2 @ r2
                fourths += np.square(w2) @ np.square(r2)
        two, four = np.zeros((2, *self._sums.shape))
        two[:, self._measured] = np.sqrt(squares) / self._sums[:, self._measured]
        four[:, self._measured] = fourths**0.25 / self._sums[:, self._measured]
        two[:, self._wide] = four[:, self._wide] = 1
        return two, four

    @property
    def effective_sizes(self) -> np.ndarray:
        with np.errstate(divide="ignore"):
            return 1 / np.square(self._norms[0])

    @property
    def largest_weights(self) -> np.ndarray:
        return self._norms[1]

    def influence(self) -> np.ndarray:
        """Return the derivative of Σⱼ log E[rⱼ] in each point's log weight, as (candidates, points)."""
        scales = 1 / self._sums
        scales[:, self._wide] = 0
        result = np.empty_like(self.weights.values)
        for part, f in self._stream():
            result[:, part] = self.weights.values[:, part] * (scales @ self._ratios(f).T)
        result = self.weights.centred(result)
        if len(self._wide):
            result += self._in_logs.influence()
        return result


class PartlySubsampled:
    """Log means of which some ``columns`` come from a subsample: the points at ``places``, with weights of their own.

    Those columns are constant in ``whole``, so they add nothing to its influence.
    """

    def __init__(self, whole: "Means", subsample: LogMeans, columns: Sequence[int], places: np.ndarray) -> None:
        self._whole, self._subsample, self._places = whole, subsample, places
        self.weights: Weights = whole.weights
        self.values: np.ndarray = whole.values.copy()
        self.effective_sizes: np.ndarray = whole.effective_sizes.copy()
        self.largest_weights: np.ndarray = whole.largest_weights.copy()
        self.values[:, columns] = subsample.values
        self.effective_sizes[:, columns] = subsample.effective_sizes
        self.largest_weights[:, columns] = subsample.largest_weights

    def influence(self) -> np.ndarray:
        result = self._whole.influence()
        result[:, self._places] += self._subsample.influence()
        return result


Means = LogMeans | BoundedLogMeans | PartlySubsampled


class Moments:
    """The (candidates, columns) ``mean`` and ``variance`` of quantities that may also vary within each point.

    By the law of total variance, V[l] = E[v] + V[m], where m and v are the mean and variance at a point.
    Sums are taken about ``origin``, (columns,) values of the size of the means, to keep their digits.
    """

    def __init__(self, weights: Weights, means: Stream, variances: Stream, origin: np.ndarray) -> None:
        self.weights, self._means, self._variances, self._origin = weights, means, variances, origin
        first, second = np.zeros((2, len(weights.values), len(origin)))
        for part, m in means():
            offsets = m - origin
            first += weights.values[:, part] @ offsets
            second += weights.values[:, part] @ np.square(offsets)
        for part, v in variances():
            second += weights.values[:, part] @ v
        self.mean = origin + first
        self.variance = second - np.square(first)

    def mean_influence(self) -> np.ndarray:
        """Return the derivative of the summed means Σⱼ E[lⱼ] in each point's log weight, as (candidates, points)."""
        totals = np.concatenate([(m - self._origin).sum(axis=1) for _, m in self._means()])
        return self.weights.centred(self.weights.values * totals)

    def variance_influence(self) -> np.ndarray:
        """Return the derivative of the summed variances Σⱼ V[lⱼ] in each point's log weight.

        The result is (candidates, points). A point adds Σⱼ (mⱼ - E[lⱼ])² + vⱼ to that sum.
        """
        added, shifts = np.empty_like(self.weights.values), self.mean - self._origin
        for part, m in self._means():
            offsets = m - self._origin
            added[:, part] = np.square(offsets).sum(axis=1) - 2 * shifts @ offsets.T
        for part, v in self._variances():
            added[:, part] += v.sum(axis=1)
        return self.weights.centred(self.weights.values * added)


def log_product(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Multiply two matrices that are given as logs: return log(exp(left) @ exp(right)), at any range of values.

    ``left`` is (rows, k) and ``right`` is (k, columns). One scaled matrix product gives most entries, and those that
    underflow in it are computed again in logs.
    """
    if not right.size:
        return np.full((len(left), right.shape[1]), -np.inf)
    if len(right) == 1:
        return left + right
    # The largest entry of each column of `left` moves over to `right`, which keeps most sums in range.
    common = np.nan_to_num(left.max(axis=0), neginf=-1e300)
    first, second = left - common, right + common[:, None]
    row_scales = np.nan_to_num(first.max(axis=1, keepdims=True), neginf=0)
    column_scales = np.nan_to_num(second.max(axis=0, keepdims=True), neginf=0)
    scaled = _exponentiated(first, row_scales) @ _exponentiated(second, column_scales)
    result = np.log(scaled) + row_scales + column_scales
    lost = ~(scaled > _LEAST_SUM)
    for row in np.flatnonzero(lost.any(axis=1)):
        result[row, lost[row]] = normalise(left[row, :, None] + right[:, lost[row]], axis=0)[1]
    return result


def _exponentiated(logs: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """Overwrite ``logs`` with exp(logs - scales), floored at exp(_LEAST_LOG), and return it.

    The arrays are large, and new memory costs as much as the arithmetic.
    """
    logs -= scales
    return np.exp(np.maximum(logs, _LEAST_LOG, out=logs), out=logs)
