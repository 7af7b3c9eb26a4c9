"""Which leave-out estimates can be trusted, which need smoothing, and which need a fit of their own."""

from collections.abc import Iterator

import numpy as np

from ..numerics import criteria, tails
from .block import Sample

#: Tails with a k above this are smoothed.
_SMOOTH_FROM = 0.5
#: A leave-out posterior needs this effective sample size, and this overlap with the other fits,
#: as fractions of one fit's draws.
_FEWEST, LEAST_OVERLAP = 0.02, 0.002


def review_tails(
    sample: Sample, moments: criteria.Moments, covered: np.ndarray, draws: int, loo: np.ndarray
) -> tuple[list[dict[int, float]], np.ndarray]:
    """Each candidate's untrustworthy units with their k, and its largest k. Smooths ``loo`` in place."""
    assert sample.reference is not None
    weights, fewest = moments.weights, _FEWEST * draws
    heavy: list[dict[int, float]] = [{} for _ in weights]
    worst = np.full(len(weights), np.nan)
    suspects = moments.suspects(fewest) & covered[:, None]
    refitted = {fit.state.left_out for fit in sample.fits if fit.state.left_out is not None}
    leader = tails.leaders(weights) if suspects.any() else np.zeros(0, dtype=int)
    for unit, column in _columns(sample, np.flatnonzero(suspects.any(0)).tolist()):
        if unit not in refitted:
            smoothed = criteria.smoothed_loss(weights, sample.reference, column, _SMOOTH_FROM)
            loo[:, unit] = loo[:, unit] if smoothed is None else smoothed
        for row in np.unique(leader[suspects[:, unit]]):
            left = criteria.leave_out_weights(weights[row], column)
            size = tails.effective_size(left)
            if unit in refitted and size > 3 * fewest:
                continue  # The unit's own fit bounds these weights, whatever k says.
            k = tails.danger(left)
            for member in np.flatnonzero((leader == row) & covered):
                worst[member] = np.fmax(worst[member], k)
                if k > tails.k_limit(draws) or size < fewest:
                    heavy[member][unit] = k
    for unit in refitted:
        if any(overlap < LEAST_OVERLAP * draws for *_, overlap in sample.ladder(unit)):
            for found in heavy:
                found.setdefault(unit, np.inf)
    return heavy, worst


def _columns(sample: Sample, units: list[int]) -> Iterator[tuple[int, np.ndarray]]:
    step = max(1, 10_000_000 // len(sample.points))
    for first in range(0, len(units), step):
        yield from zip(units[first : first + step], sample.columns(units[first : first + step]))
