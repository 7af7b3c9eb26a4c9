"""Diagnostics of importance weights and of chains."""

import numpy as np

from .. import compat
from ..policy import HILL_LIMIT, K_LIMIT

#: When the largest weight holds less than this share of the sum of squares, the tail is no danger,
#: whatever k says. With a true k above 0.7 that share is almost always far larger.
SHARE = 0.02
#: Nor is it when no weight is above this. With k near 1 the largest is about 1 / log(draws).
SLIGHT = 0.005


def effective_size(weights: np.ndarray) -> np.ndarray:
    """Kish's effective sample size, 1 / Σ w², of normalised (..., points) weights."""
    return np.nan_to_num(1 / np.einsum("...s,...s->...", weights, weights))


def k_limit(draws: float) -> float:
    """The largest Pareto k that S draws can bear: min(1 - 1 / log₁₀ S, 0.7), with S at least 100."""
    return min(1 - 1 / np.log10(max(draws, 100)), K_LIMIT)


def smooth(weights: np.ndarray) -> tuple[np.ndarray | None, float]:
    """The factor by which Pareto smoothing changes each of (points,) weights, and k.

    Constant or tied weights have no tail, and give (None, 0).
    """
    # ArviZ sorts all that it is given, so it is given only the tail and a margin.
    count = min(len(weights), int(16 * np.sqrt(len(weights))))
    top = np.argpartition(weights, -count)[-count:]
    largest = np.sort(weights[top])[-6:]
    if not largest[0] > 0:
        return None, np.inf
    if largest[-1] - largest[0] <= 1e-9 * largest[-1]:
        return None, 0.0
    with np.errstate(all="ignore"):
        raw = np.log(np.maximum(weights[top] / largest[-1], 1e-300))
        smoothed, k = compat.pareto_smooth(raw, count / len(weights))
    if not np.isfinite(k):
        # The fit fails on ties, as with discrete parameters, and when a few weights hold everything.
        return None, 0.0 if effective_size(weights) > 50 else np.inf
    factor = np.ones(len(weights))
    change = smoothed - raw
    factor[top] = np.exp((change - change[raw.argmin()]).clip(max=50))
    return factor, k


def stands_out(weights: np.ndarray) -> bool:
    """Whether max w² / Σ w² is above ``SHARE``, for normalised (points,) weights."""
    return bool(weights.max() ** 2 * effective_size(weights) > SHARE)


def danger(weights: np.ndarray) -> float:
    """Pareto k of normalised (points,) weights, or NaN when their tail is too light to matter."""
    if not np.isfinite(weights[0]):
        return np.inf
    return smooth(weights)[1] if stands_out(weights) else np.nan


def hill(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Hill's estimate of Pareto k for each row of normalised weights, and the mass that such a tail hides.

    With w₁ ≥ w₂ ≥ …, k = mean log(wⱼ / wₘ) over the m largest. Its variance is a quarter of that of
    the fit in PSIS, which passes one tail in six whose true k is 1. A shorter tail is read too, with
    an allowance for its noise, for when a few weights tower over a flat rest. The hidden mass is
    half of the tail's excess over its expected largest weight: a typical sample lacks that much.
    """
    count = min(int(np.clip(1.5 * np.sqrt(weights.shape[1]), 30, 120)), weights.shape[1])
    top = np.log(np.sort(np.partition(weights, -count)[:, -count:]).clip(1e-300))
    long, short = (top[:, -m:].mean(1) - top[:, -m] for m in (count, count // 5))
    k = long.clip(max=HILL_LIMIT)
    return np.nan_to_num(np.maximum(long, short - 0.3), nan=np.inf), np.exp(top[:, 0]) * count**k * k / (1 - k) / 2


def convergence(draws: np.ndarray) -> tuple[float, float]:
    """The largest R-hat and the smallest bulk effective sample size of (chain, draw, quantity).

    ArviZ's versions are computed for the few quantities that cheap ones rank worst.
    """
    draws = draws[:, : draws.shape[1] // 2 * 2, draws.std((0, 1)) > 0]
    if not draws.size:
        return np.inf, 0.0
    scaled = (draws - draws.mean((0, 1))) / draws.std((0, 1))
    halves = scaled.reshape(2 * len(draws), -1, draws.shape[2])
    signs = (halves.mean(1).var(0), np.abs(halves).mean(1).var(0), (scaled[:, 1:] * scaled[:, :-1]).mean((0, 1)))
    worst = {int(sign.argmax()) for sign in signs} | {draws.shape[2] - 1}
    with np.errstate(all="ignore"):
        rhats, sizes = zip(*(compat.rhat_and_ess(draws[..., i]) for i in sorted(worst)))
    return float(np.nanmax([1, *rhats])), float(np.nanmin([np.inf, *sizes]))
