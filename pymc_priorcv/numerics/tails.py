"""Diagnostics of importance weights and of chains.

References
----------
Hill (1975), A simple general approach to inference about the tail of a distribution.
Vehtari, Simpson, Gelman, Yao and Gabry (2024), Pareto smoothed importance sampling.
"""

import numpy as np

from pymc_priorcv.core.policy import FINITE_MEAN, HILL_LIMIT
from pymc_priorcv.upstream import compat

#: When the largest weight holds less than this share of the sum of squares, the tail is no danger,
#: whatever k says. With a true k above 0.7 that share is almost always far larger.
SHARE = 0.02
#: Nor is it when no weight is above this. With k near 1 the largest is about 1 / log(draws).
SLIGHT = 0.005
#: Fewer draws than this get the same limit on k, 0.5, below which the weights' variance is finite.
_FEWEST_DRAWS = 100
#: Weights are raised to this, so that their logs are finite.
_TINY = 1e-300

#: ArviZ sorts all that it is given, so it gets only the largest weights: this many times √S of the S.
#: It fits at most a fifth of those, which leaves room for the usual tail of 3 √S.
_PASSED_TO_ARVIZ = 16
#: A Pareto fit needs five weights above its threshold. They are tied if they differ by less than the second number.
_SHORTEST_TAIL, _TIED = 6, 1e-9
#: Where the fit fails, an effective sample size above this shows that ties were the cause, and no heavy tail.
_MANY_EFFECTIVE = 50
#: Smoothing raises no log weight by more than this, so that the factor cannot overflow.
_LARGEST_LOG_FACTOR = 50

#: Hill's estimate reads the largest 1.5 √S weights, half as many as PSIS does, within these limits.
_HILL_TAIL, _HILL_TAIL_LIMITS = 1.5, (30, 120)
#: It also reads a tail this many times shorter, whose estimate is lowered by the second number for its noise.
_SHORT_TAIL_RATIO, _SHORT_TAIL_ALLOWANCE = 5, 0.3


def effective_size(weights: np.ndarray) -> np.ndarray:
    """Kish's effective sample size, 1 / Σ w², of normalised (..., points) weights."""
    return np.nan_to_num(1 / np.einsum("...s,...s->...", weights, weights))


def k_limit(draws: float) -> float:
    """Return the largest Pareto k that is reliable with S draws: min(1 - 1 / log₁₀ S, 0.7), with S at least 100."""
    return min(1 - 1 / np.log10(max(draws, _FEWEST_DRAWS)), FINITE_MEAN)


def smooth(weights: np.ndarray) -> tuple[np.ndarray | None, float]:
    """Pareto-smooth (points,) weights, and return the factor by which each changes, and the Pareto k.

    Constant or tied weights have no tail, and give (None, 0). A few weights that hold everything give (None, ∞).
    """
    count = min(len(weights), int(_PASSED_TO_ARVIZ * np.sqrt(len(weights))))
    top = np.argpartition(weights, -count)[-count:]
    largest = np.sort(weights[top])[-_SHORTEST_TAIL:]
    if not largest[0] > 0:
        return None, np.inf
    if largest[-1] - largest[0] <= _TIED * largest[-1]:
        return None, 0.0
    with np.errstate(all="ignore"):
        raw = np.log(np.maximum(weights[top] / largest[-1], _TINY))
        # With this efficiency, ArviZ takes the tail that it would take of all the weights.
        smoothed, k = compat.pareto_smooth(raw, count / len(weights))
    if not np.isfinite(k):
        tied = effective_size(weights) > _MANY_EFFECTIVE
        return None, (0.0 if tied else np.inf)
    # ArviZ also normalises. The smallest weight is outside the tail, so its change is that constant alone.
    change = smoothed - raw
    log_factor = change - change[raw.argmin()]
    factor = np.ones(len(weights))
    factor[top] = np.exp(log_factor.clip(max=_LARGEST_LOG_FACTOR))
    return factor, k


def stands_out(weights: np.ndarray) -> bool:
    """Whether the largest of the normalised (points,) weights dominates: max w² / Σ w² is above ``SHARE``."""
    return bool(weights.max() ** 2 * effective_size(weights) > SHARE)


def danger(weights: np.ndarray) -> float:
    """Return the Pareto k of normalised (points,) weights, or NaN when their tail is too light to matter.

    Weights that are not finite give infinity.
    """
    if not np.isfinite(weights[0]):
        return np.inf
    if not stands_out(weights):
        return np.nan
    _, k = smooth(weights)
    return k


def hill(weights: np.ndarray, sampled: int | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Return Hill's estimate of Pareto k for each row of normalised weights, and the tail mass that the sample misses.

    With w₁ ≥ w₂ ≥ …, k = mean log(wⱼ / wₘ) over the m largest. Its variance is a quarter of that of
    the fit in PSIS, which passes one tail in six whose true k is 1. A shorter tail is read too,
    for when a few weights are far larger than the rest, which are nearly equal.

    The largest weight is expected near wₘ mᵏ, and a Pareto tail exceeds that by the mass wₘ mᵏ k / (1 - k).
    The hidden mass is half of this: a typical sample lacks that much.

    ``sampled`` is the number of points in use, if the rest have no weight by design.
    """
    points = weights.shape[1] if sampled is None else sampled
    count = min(int(np.clip(_HILL_TAIL * np.sqrt(points), *_HILL_TAIL_LIMITS)), points)
    largest = np.sort(np.partition(weights, -count)[:, -count:])
    log_largest = np.log(largest.clip(_TINY))
    long_tail = _hill_estimate(log_largest, count)
    short_tail = _hill_estimate(log_largest, count // _SHORT_TAIL_RATIO)
    k = np.maximum(long_tail, short_tail - _SHORT_TAIL_ALLOWANCE)

    limited = long_tail.clip(max=HILL_LIMIT)
    expected_largest = np.exp(log_largest[:, 0]) * count**limited
    hidden = expected_largest * limited / (1 - limited) / 2
    return np.nan_to_num(k, nan=np.inf), hidden


def _hill_estimate(ascending_logs: np.ndarray, count: int) -> np.ndarray:
    """Return the mean excess of each row's ``count`` largest logs over the least of those."""
    return ascending_logs[:, -count:].mean(1) - ascending_logs[:, -count]


def convergence(draws: np.ndarray) -> tuple[float, float]:
    """The largest R-hat and the smallest bulk effective sample size of (chain, draw, quantity).

    ArviZ's versions are slow. They are computed for the last quantity, and for those that cheap measures rank worst.
    """
    even_length = draws.shape[1] // 2 * 2
    varies = draws.std((0, 1)) > 0
    draws = draws[:, :even_length, varies]
    if not draws.size:
        return np.inf, 0.0
    chains, _, quantities = draws.shape
    scaled = (draws - draws.mean((0, 1))) / draws.std((0, 1))
    half_chains = scaled.reshape(2 * chains, -1, quantities)
    location_gap = half_chains.mean(1).var(0)
    scale_gap = np.abs(half_chains).mean(1).var(0)
    autocorrelation = (scaled[:, 1:] * scaled[:, :-1]).mean((0, 1))
    worst = {int(measure.argmax()) for measure in (location_gap, scale_gap, autocorrelation)}
    with np.errstate(all="ignore"):
        results = [compat.rhat_and_ess(draws[..., i]) for i in sorted(worst | {quantities - 1})]
    rhats, sizes = zip(*results)
    return float(np.nanmax([1, *rhats])), float(np.nanmin([np.inf, *sizes]))
