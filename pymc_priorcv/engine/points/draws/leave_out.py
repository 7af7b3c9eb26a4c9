"""Which leave-out weights can be trusted, which need smoothing, and which need a fit of their own."""

from dataclasses import dataclass

import numpy as np

from pymc_priorcv.core import policy
from pymc_priorcv.core.criteria import Basis
from pymc_priorcv.engine.points.posteriors import Posteriors
from pymc_priorcv.engine.sampling.fit import State
from pymc_priorcv.model.folds import Fold
from pymc_priorcv.numerics import tails
from pymc_priorcv.numerics.averages import WIDE_SPAN
from pymc_priorcv.numerics.pooling import normalise

from .pooled import Pooled

#: Bounds on the inverse of the weight at which a bridge starts: it has a few steps at least, and finitely many.
_BRIDGE_RANGE = (16, 1e7)
#: A round of bridging splits the gaps that have at least this share of the variance allowed, or else the widest.
_WIDE_GAP = 1 / 3


@dataclass(frozen=True)
class LeaveOutReview:
    """The diagnosis of the leave-out importance weights. Each member but the last has an entry for each candidate.

    Attributes
    ----------
    heavy
        The units that cannot be trusted, with their Pareto k.
    worst, hidden
        The largest k, and the nats that the tails hide.
    bridges
        For the units whose leave-out fit is poorly linked to the rest: the fits that would link it.
    refitted
        For each unit with fits of its own: the (candidates, fits) shares of its leave-out weights.
    """

    heavy: list[dict[int, float]]
    worst: np.ndarray
    hidden: np.ndarray
    bridges: list[dict[int, list[State]]]
    refitted: dict[int, np.ndarray]


def review_leave_out(pooled: Pooled, posteriors: Posteriors, covered: np.ndarray) -> LeaveOutReview:
    """Find the units whose leave-out weights w / p(yᵢ) cannot be trusted, for each covered candidate.

    Only the units that a cheap screen suspects, or that have a fit of their own, are examined.

    Weights are trusted if their tail is light and enough draws are effective, or if that very posterior was fitted.
    Either way the fits on which they rest must be linked to those of the candidate's own posterior.
    """
    candidates, weights, count = posteriors.candidates, posteriors.weights, len(covered)
    fitted, refitted = {fit.state for fit in pooled.fits}, pooled.refitted
    review = LeaveOutReview(
        [{} for _ in candidates], np.full(count, np.nan), np.zeros(count), [{} for _ in candidates], {}
    )
    if not posteriors.problem.predicts:
        return review
    suspects = _suspects(posteriors)
    suspects[:, list(refitted)] = True
    suspects &= covered[:, None]
    if not suspects.any():
        return review
    own_shares = pooled.shares(weights.values)
    # What a candidate's own weights hide is lacking both with and without a unit, and cancels.
    _, own_hidden = tails.hill(weights.values)
    units = np.flatnonzero(suspects.any(axis=0)).tolist()
    for unit, log_ratio in posteriors.terms.log_ratios(Basis.LEAVE_OUT, units, len(pooled.points)):
        rows = np.flatnonzero(suspects[:, unit])
        tilted = weights.tilted(rows, log_ratio)
        (k, hidden), shares = tails.hill(tilted, int((log_ratio > -np.inf).sum())), pooled.shares(tilted)
        # A fit of this very posterior bounds its weights, whatever k says.
        bounded = np.array([State(candidates[row], Fold.without(unit)) in fitted for row in rows.tolist()])
        heavy = ~bounded & is_hard(k, tails.effective_size(tilted), posteriors)
        unlinked = ~(pooled.variance_between(shares, own_shares[rows]) <= policy.LINK_VARIANCE)
        review.worst[rows] = np.fmax(review.worst[rows], np.where(bounded, np.nan, k))
        review.hidden[rows] += np.where(bounded, 0, (hidden - own_hidden[rows]).clip(0))
        for row, value in zip(rows[heavy | unlinked], k[heavy | unlinked]):
            review.heavy[row][unit] = value
        if unit in refitted:
            review.refitted[unit] = np.zeros(own_shares.shape)
            review.refitted[unit][rows] = shares
            for row, without in zip(rows[unlinked], shares[unlinked]):
                if states := _bridge(pooled, unit, own_shares[row], without):
                    review.bridges[row][unit] = states
    return review


def is_hard(k: np.ndarray, effective_size: np.ndarray, posteriors: Posteriors) -> np.ndarray:
    """Whether weights that leave a unit out have too heavy a tail, or too few effective draws, to be trusted."""
    fewest = policy.LEAVE_OUT_COVERAGE * posteriors.points.fit_size
    return (k > posteriors.problem.goal.most_k) | (effective_size < fewest)


def _suspects(posteriors: Posteriors) -> np.ndarray:
    """Return a (candidates, units) mask of the leave-out weights that may have a heavy tail or too few draws."""
    means, fewest = posteriors.leave_out, policy.LEAVE_OUT_COVERAGE * posteriors.points.fit_size
    return ~((means.largest_weights <= tails.SLIGHT) & (means.effective_sizes >= fewest))


def _bridge(pooled: Pooled, unit: int, whole: np.ndarray, without: np.ndarray) -> list[State]:
    """Return the tempered fits that would link the posteriors with and without a unit.

    ``whole`` and ``without`` are the (fits,) shares of those posteriors' weights.

    The unit's log-likelihood enters with a weight from 0 to 1. Each wide gap between the weights that have
    been fitted is split at its geometric mean. There are none unless ``without`` rests on a leave-out fit.
    """
    end = pooled.fits[int(without.argmax())]
    if end.state.fold != Fold.without(unit) or not pooled.density.factorised:
        return []
    fit_at = {
        fit.state.fold.weight: k
        for k, fit in enumerate(pooled.fits)
        if fit.state.fold.unit == unit and fit.state.candidate.key == end.state.candidate.key
    }
    steps = sorted(fit_at)
    shares = np.vstack([np.eye(len(pooled.fits))[[fit_at[step] for step in steps]], whole])
    gaps = pooled.variance_between(shares[1:], shares[:-1])
    steps.append(1.0)
    # Zero has no geometric mean. In its place stands a weight at which the unit hardly moves the posterior.
    misfit = max(fit.high[unit] for fit in pooled.fits) - np.median(end.dropped([end.state.fold]))
    steps[0] = min(1 / np.clip(misfit, *_BRIDGE_RANGE), steps[1] / 4)
    wide = np.flatnonzero(gaps >= min(gaps.max(), _WIDE_GAP * policy.LINK_VARIANCE))
    return [State(end.state.candidate, Fold.without(unit, float(np.sqrt(steps[i] * steps[i + 1])))) for i in wide]


class Smoothing:
    """Pareto smoothing of leave-out weights (Vehtari and others, 2024), with one correction for all candidates.

    The correction c of each draw is found under the candidate that leads among ``posteriors``. Sharing it adds no
    noise to differences. A unit's loss is then log(Σ w c / p) - log(Σ w c), where p is its likelihood.
    """

    def __init__(self, pooled: Pooled, posteriors: Posteriors) -> None:
        sizes = tails.effective_size(posteriors.weights.values)
        totals = np.nan_to_num(posteriors.leave_out.values.sum(axis=1), nan=np.inf)
        leader = np.where(sizes >= policy.COVERAGE * posteriors.points.fit_size, totals, np.inf).argmin()
        self.log_weights = posteriors.weights.logs[leader].copy()
        self.units = sorted(
            set(np.flatnonzero(_suspects(posteriors)[leader]).tolist())
            - pooled.refitted
            - set(posteriors.terms.integrated)
        )

    def losses(self, posteriors: Posteriors) -> np.ndarray:
        """Return the (candidates, units) leave-out losses, smoothed for the units whose weights have a heavy tail."""
        losses = posteriors.leave_out.values.copy()
        for unit, log_ratio in posteriors.terms.log_ratios(Basis.LEAVE_OUT, self.units, len(self.log_weights)):
            smoothed = smoothed_loss(posteriors.weights.values, self.log_weights, log_ratio, policy.FINITE_VARIANCE)
            if smoothed is not None:
                losses[:, unit] = smoothed
        return losses


def smoothed_loss(weights: np.ndarray, leader: np.ndarray, log_ratio: np.ndarray, least_k: float) -> np.ndarray | None:
    """Return one unit's Pareto-smoothed leave-out loss under each of the (candidates, points) weights.

    The smoothing is fitted under the log weights ``leader``. The result is None if its k is below ``least_k``, if no
    weight stands out, or if the log ratios span too wide a range.
    """
    if np.ptp(log_ratio) > WIDE_SPAN:
        return None
    tilted, _ = normalise(leader + log_ratio)
    if not tails.stands_out(tilted):
        return None
    correction, k = tails.smooth(tilted)
    if correction is None or k < least_k:
        return None
    highest = log_ratio.max()
    return highest + np.log(weights @ (correction * np.exp(log_ratio - highest))) - np.log(weights @ correction)
