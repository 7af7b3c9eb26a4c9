"""Cross-validation by folds, from pooled draws.

A test's loss is log E[r] - log E[r p], where r turns the posterior into its fold's, and p is its
likelihood. Each of the two is a *target*, whose weights must be checked.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import logsumexp

from ... import policy
from ...model import probing
from ...model.candidate import Candidate
from ...model.density.joint import chunks
from ...model.folds import Fold
from ...numerics import tails
from ...numerics.folds.splits import Splits
from ...numerics.moments import log_product
from ...numerics.pooling import normalise
from ...sampling.fit import State
from .modes import Mode
from .pooled import Pooled
from .unseen import scouted

#: The weights of a pass over the points are held for this many values of its suspect targets.
_HELD = 10_000_000
#: Unseen mass below this is not worth placing.
_TRIFLE = 1e-4


@dataclass(frozen=True)
class FoldReview:
    """For each candidate: its targets that cannot be trusted, the worst first, and the nats that its sample hides."""

    needy: list[list[int]]
    hidden: np.ndarray


def fold_of_target(splits: Splits, target: int) -> Fold:
    if target < splits.count:
        return Fold.on(splits.trained[target])
    trained = splits.trained[splits.fold_of[target - splits.count]].copy()
    trained[splits.tested[target - splits.count]] = True
    return Fold.on(trained)


class Folded:
    """``log_weights`` is (candidates, points), normalised."""

    def __init__(self, pooled: Pooled, splits: Splits, log_weights: np.ndarray) -> None:
        self.pooled, self.splits, self.log_weights = pooled, splits, log_weights
        by_fit = np.full((len(pooled.fits), len(log_weights), splits.width), -np.inf)
        for k, part, ratios in self._stream():
            np.logaddexp(by_fit[k], log_product(log_weights[:, part], ratios), out=by_fit[k])
        #: (candidates, targets, fits) shares of each target's weights, and (candidates, targets) log means.
        self.shares, self.log_means = normalise(by_fit.transpose(1, 2, 0))
        self.losses = splits.losses(self.log_means)

    def _stream(self) -> Iterator[tuple[int, slice, np.ndarray]]:
        offset = 0
        for k, fit in enumerate(self.pooled.fits):
            for part, ratios in fit.ratios(self.splits):
                yield k, slice(part.start + offset, part.stop + offset), ratios
            offset += len(fit.points)

    def influence(self) -> np.ndarray:
        """(candidates, points): each point's first-order part in the error of the total."""
        result, count = np.empty(self.log_weights.shape), self.splits.count
        scale = np.log(np.abs(self.splits.multiples)) - self.log_means
        for _, part, ratios in self._stream():
            folds, tests = (log_product(scale[:, s], ratios[:, s].T) for s in (slice(count), slice(count, None)))
            result[:, part] = np.exp(self.log_weights[:, part] + folds) - np.exp(self.log_weights[:, part] + tests)
        return result

    @cached_property
    def _powers(self) -> tuple[np.ndarray, np.ndarray]:
        """(candidates, targets): the effective sample size, and a bound on the largest weight."""
        sums = np.full((2, *self.log_means.shape), -np.inf)
        for _, part, ratios in self._stream():
            for total, power in zip(sums, (2, 4)):
                np.logaddexp(total, log_product(power * self.log_weights[:, part], power * ratios), out=total)
        return np.nan_to_num(np.exp(2 * self.log_means - sums[0])), np.exp(sums[1] / 4 - self.log_means)

    def noisiest(self, row: int) -> tuple[Fold, ...]:
        """The folds whose further fits would most cut a candidate's error."""
        count = self.splits.count
        order = np.argsort(self._powers[0][row, :count] / self.splits.multiples[:count])
        return tuple(fold_of_target(self.splits, int(fold)) for fold in order[: policy.MAX_EXTRA])

    def review(
        self,
        candidates: Sequence[Candidate],
        covered: np.ndarray,
        draws: int,
        log_z: np.ndarray,
        modes: Sequence[Mode],
        log_evidence: np.ndarray,
    ) -> FoldReview:
        splits, pooled, (sizes, peaks) = self.splits, self.pooled, self._powers
        is_fold = np.arange(splits.width) < splits.count
        own = self._own(candidates)
        bad = ~own & (sizes < draws * np.where(is_fold, policy.FOLD_COVERAGE, policy.LEAVE_OUT_COVERAGE))
        hidden, suspects = np.zeros(sizes.shape), covered[:, None] & ~own & ~bad & ~(peaks <= tails.SLIGHT)
        for target, column in self._columns(np.flatnonzero(suspects.any(0))):
            rows = np.flatnonzero(suspects[:, target])
            k, hidden[rows, target] = tails.hill(normalise(self.log_weights[rows] + column)[0])
            bad[rows, target] = k > policy.HILL_LIMIT
        bad |= ~(pooled.torn(self.shares) <= policy.LOOSEST)
        links = pooled.looseness(self.shares[:, splits.fold_of], self.shares[:, splits.count :])
        bad[:, splits.count :] |= ~(links <= policy.LOOSEST)
        unseen = self._unseen(candidates, log_z, modes, log_evidence)
        bad |= unseen > policy.UNSEEN
        # A fit to a fold often serves its tests too, so those wait.
        bad[:, splits.count :] &= ~bad[:, splits.fold_of]
        needy = [sorted(np.flatnonzero(row).tolist(), key=size.__getitem__) for row, size in zip(bad, sizes)]
        lacking = np.abs(hidden @ splits.multiples) + np.abs(np.log1p(unseen) @ splits.multiples)
        return FoldReview(needy, lacking)

    def _own(self, candidates: Sequence[Candidate]) -> np.ndarray:
        """(candidates, targets): whether that very posterior was fitted, which bounds its weights."""
        splits, own = self.splits, np.zeros(self.log_means.shape, dtype=bool)
        sizes = splits.trained.sum(1)
        for state in {fit.state for fit in self.pooled.fits if fit.state.fold.unit is None}:
            trained = state.fold.weights(state.candidate.density.observations) > 0
            within = np.where((splits.trained & ~trained).any(1), -1, trained.sum() - sizes)
            same = np.r_[within == 0, (within[splits.fold_of] == 1) & trained[splits.tested]]
            own[[State(c, state.fold) == state for c in candidates]] |= same
        return own

    def _columns(self, targets: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        step = max(1, _HELD // len(self.pooled.points))
        for chosen in (targets[first : first + step] for first in range(0, len(targets), step)):
            yield from zip(chosen.tolist(), np.concatenate([ratios[:, chosen] for _, _, ratios in self._stream()]).T)

    def _unseen(
        self, candidates: Sequence[Candidate], log_z: np.ndarray, modes: Sequence[Mode], log_evidence: np.ndarray
    ) -> np.ndarray:
        """(candidates, targets): the most mass, relative to that seen, that any scouts find beyond a target's fits."""
        pooled, largest = self.pooled, np.zeros(self.log_means.shape)
        rests = self.shares >= policy.RESTS
        fits = [k for k, fit in enumerate(pooled.fits) if fit.state.fold.unit is None]
        for scouts, logs, seen in scouted(pooled, fits, modes, candidates, self.log_weights, log_z, log_evidence):
            mass = np.zeros(largest.shape)
            for part in chunks(len(scouts.points), self.splits.width):
                ratios = probing.log_ratios(pooled.candidate, scouts.points[part], self.splits)
                added = np.exp((log_product(logs[:, part], ratios) - self.log_means).clip(max=50))
                for target in np.flatnonzero((added > _TRIFLE).any(0)) if seen is not None else ():
                    kept = np.where(rests[:, target] @ seen[:, part], -np.inf, logs[:, part])  # type: ignore[index]
                    added[:, target] = np.exp(
                        (logsumexp(kept + ratios[:, target], 1) - self.log_means[:, target]).clip(max=50)
                    )
                mass += np.nan_to_num(added)
            largest = np.fmax(largest, mass)
        return largest
