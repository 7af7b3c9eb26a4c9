"""Which leave-out estimates can be trusted, which need smoothing, and which need a fit of their own."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ...model.candidate import Candidate
from ...numerics import moments as criteria
from ...numerics import tails
from .pooled import LOOSEST, Sample

#: Tails with a k above this are smoothed.
_SMOOTH_FROM = 0.5
#: A leave-out posterior needs this effective sample size, as a fraction of one fit's draws.
_FEWEST = 0.02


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
    sample: Sample,
    candidates: Sequence[Candidate],
    moments: criteria.Moments,
    covered: np.ndarray,
    draws: int,
    loo: np.ndarray,
) -> Tails:
    """Check the leave-out weights of each covered candidate and each suspect unit. Smooths ``loo`` in place."""
    assert sample.reference is not None
    count, fewest = len(candidates), _FEWEST * draws
    found = Tails([{} for _ in candidates], np.full(count, np.nan), np.zeros(count), {})
    fitted = {fit.state.name for fit in sample.fits}
    refitted = {fit.state.left_out for fit in sample.fits if fit.state.left_out is not None}
    suspects = moments.suspects(fewest)
    suspects[:, list(refitted)] = True
    suspects &= covered[:, None]
    whole = sample.shares(moments.weights)
    # What the candidate's own weights hide is lacking with and without a unit, and cancels.
    shared = tails.hill(moments.weights)[1] if suspects.any() else np.zeros(count)
    for unit, column in _columns(sample, np.flatnonzero(suspects.any(0)).tolist()):
        if unit not in refitted:
            smoothed = criteria.smoothed_loss(moments.weights, sample.reference, column, _SMOOTH_FROM)
            loo[:, unit] = loo[:, unit] if smoothed is None else smoothed
        rows = np.flatnonzero(suspects[:, unit])
        left = moments.leave_out_weights(rows, column)
        k, hidden = tails.hill(left)
        shares = sample.shares(left)
        if unit in refitted:
            found.refitted[unit] = np.zeros(whole.shape)
            found.refitted[unit][rows] = shares
        # A fit of this very posterior bounds its weights, whatever k says.
        own = np.array([(candidates[row].key, unit, 0.0) in fitted for row in rows.tolist()])
        heavy = ~own & ((k > tails.HILL_LIMIT) | (tails.effective_size(left) < fewest))
        loose = ~(sample.looseness(shares, whole[rows]) <= LOOSEST)
        found.worst[rows] = np.fmax(found.worst[rows], np.where(own, np.nan, k))
        found.hidden[rows] += np.where(own, 0, (hidden - shared[rows]).clip(0))
        for row, value in zip(rows[heavy | loose], k[heavy | loose]):
            found.heavy[row][unit] = value
    return found


def _columns(sample: Sample, units: list[int]) -> Iterator[tuple[int, np.ndarray]]:
    step = max(1, 10_000_000 // len(sample.points))
    for first in range(0, len(units), step):
        yield from zip(units[first : first + step], sample.columns(units[first : first + step]))
