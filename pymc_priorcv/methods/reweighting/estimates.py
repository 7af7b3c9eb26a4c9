"""What one pass over a block's pooled points gives for some candidates."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from ...model.candidate import Candidate
from ...numerics.moments import Moments
from ...problem import Problem
from . import evidence
from .folded import Folded, FoldReview
from .heavy_tails import review_tails
from .modes import Mode
from .pooled import Pooled
from .unseen import unseen_mass


class Estimates:
    """Every array has one row per candidate.

    Tails are smoothed at the log weights ``reference``, by default those of the best of these candidates.
    """

    def __init__(
        self,
        problem: Problem,
        pooled: Pooled,
        candidates: Sequence[Candidate],
        modes: Sequence[Mode],
        reference: np.ndarray | None,
    ) -> None:
        self.problem, self.pooled, self.candidates = problem, pooled, candidates
        log_weights, self.log_z = pooled.log_weights(candidates)
        self.moments = Moments(log_weights, pooled.stream(), pooled.low, pooled.high)
        self.weights, draws = self.moments.weights, problem.settings.total_draws
        self.covered, self.ess, self.pareto_k = pooled.coverage(candidates, self.weights, draws)

        origin = pooled.tracked[0]
        self.mean = self.weights @ pooled.tracked
        self.sd = np.sqrt((self.weights @ np.square(pooled.tracked - origin) - np.square(self.mean - origin)).clip(0))

        raw = self.moments.iscv()
        best = np.where(self.covered, np.nan_to_num(raw.sum(1), nan=np.inf), np.inf).argmin()
        self.reference = log_weights[best].copy() if reference is None else reference
        self.loo, self.tails = review_tails(pooled, candidates, self.moments, self.covered, draws, self.reference)
        self.unseen = unseen_mass(
            pooled, candidates, log_weights, self.log_z, raw, self.tails.refitted, modes, lambda: self.evidence[0]
        )
        self.folded: Folded | None = None
        self.folds = FoldReview([[] for _ in candidates], np.zeros(len(candidates)))
        if problem.scheme:
            self.folded, levels = Folded(pooled, problem.splits, log_weights), self.evidence[0] if modes else self.log_z
            self.folds = self.folded.review(candidates, self.covered, draws, self.log_z, modes, levels)

    @cached_property
    def evidence(self) -> tuple[np.ndarray, ...]:
        """Each candidate's log evidence, its influence by point, and its errors from the bridges."""
        return evidence.levels(self.pooled).apply(self.pooled, self.weights, self.log_z)
