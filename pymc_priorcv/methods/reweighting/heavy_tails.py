"""Which leave-out estimates can be trusted, which need smoothing, and which need a fit of their own."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ... import policy
from ...model.candidate import Candidate
from ...model.folds import Fold
from ...numerics import tails
from ...numerics.moments import Moments, smoothed_loss
from ...sampling.fit import State
from .pooled import Pooled


@dataclass(frozen=True)
class Tails:
    """For each candidate: its untrustworthy units with their k, its largest k, and the nats that its tails hide.

    ``refitted`` has, for each unit with fits of its own, the (candidates, fits) shares of its leave-out weights.
    """

    heavy: list[dict[int, float]]
    worst: np.ndarray
    hidden: np.ndarray
    refitted: dict[int, np.ndarray]


def review_tails(
    pooled: Pooled,
    candidates: Sequence[Candidate],
    moments: Moments,
    covered: np.ndarray,
    draws: int,
    reference: np.ndarray,
) -> tuple[np.ndarray, Tails]:
    """Check each covered candidate's leave-out weights for each suspect unit, and give the smoothed losses."""
    count, fewest, loo = len(candidates), policy.LEAVE_OUT_COVERAGE * draws, moments.iscv()
    review = Tails([{} for _ in candidates], np.full(count, np.nan), np.zeros(count), {})
    fitted = {fit.state for fit in pooled.fits}
    refitted = {fit.state.fold.unit for fit in pooled.fits if fit.state.fold.unit is not None}
    suspects = moments.suspects(fewest)
    suspects[:, list(refitted)] = True
    suspects &= covered[:, None]
    whole = pooled.shares(moments.weights)
    # What the candidate's own weights hide is lacking with and without a unit, and cancels.
    shared = tails.hill(moments.weights)[1] if suspects.any() else np.zeros(count)
    for unit, column in _columns(pooled, np.flatnonzero(suspects.any(0)).tolist()):
        if unit not in refitted:
            smoothed = smoothed_loss(moments.weights, reference, column, policy.SMOOTH_FROM)
            loo[:, unit] = loo[:, unit] if smoothed is None else smoothed
        rows = np.flatnonzero(suspects[:, unit])
        left = moments.leave_out_weights(rows, column)
        k, hidden = tails.hill(left)
        shares = pooled.shares(left)
        if unit in refitted:
            review.refitted[unit] = np.zeros(whole.shape)
            review.refitted[unit][rows] = shares
        # A fit of this very posterior bounds its weights, whatever k says.
        own = np.array([State(candidates[row], Fold.without(unit)) in fitted for row in rows.tolist()])
        heavy = ~own & ((k > policy.HILL_LIMIT) | (tails.effective_size(left) < fewest))
        loose = ~(pooled.looseness(shares, whole[rows]) <= policy.LOOSEST)
        review.worst[rows] = np.fmax(review.worst[rows], np.where(own, np.nan, k))
        review.hidden[rows] += np.where(own, 0, (hidden - shared[rows]).clip(0))
        for row, value in zip(rows[heavy | loose], k[heavy | loose]):
            review.heavy[row][unit] = value
    return loo, review


def _columns(pooled: Pooled, units: list[int]) -> Iterator[tuple[int, np.ndarray]]:
    step = max(1, 10_000_000 // len(pooled.points))
    for first in range(0, len(units), step):
        yield from zip(
            units[first : first + step], pooled.dropped([Fold.without(i) for i in units[first : first + step]])
        )
