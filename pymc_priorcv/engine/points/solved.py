"""The terms that a conditional gives at some points."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
from scipy.spatial import cKDTree

from pymc_priorcv.core import policy
from pymc_priorcv.core.criteria import Basis
from pymc_priorcv.core.status import Reason, Status
from pymc_priorcv.engine.conditionals.base import Conditional, Solution
from pymc_priorcv.model.candidate import Candidate
from pymc_priorcv.numerics.averages import log_product

from .base import Chunks, PointTerms, Review
from .posteriors import Posteriors

#: At far points the moments of the log-likelihood are clipped to this and its square, so that sums stay finite.
_LARGEST_MEAN = 1e100
#: Families count as so far apart that a point stands in for another family's only if all of those failed.
_BETWEEN_FAMILIES = 1e9


class Solved(PointTerms):
    """The terms that a conditional's ``solution`` gives at the (points, k) values ``outer`` of the outer parameters.

    Where a solve ``failed``, the solution at the nearest point that did not fail is used.

    With several ``families``, each has an equal run of consecutive points, and ``candidate`` belongs to the first.

    Several ``families`` have an equal stretch of the points each, and the ``candidate`` is of the first.
    """

    def __init__(
        self,
        conditional: Conditional,
        candidate: Candidate,
        outer: np.ndarray,
        solution: Solution,
        strata: Sequence[int] = (0,),
        families: int = 1,
    ) -> None:
        self.conditional, self.candidate, self.outer, self.strata = conditional, candidate, outer, strata
        self.conditional_kind = type(conditional)
        self.raw, self.failed = solution, solution.failed
        self.families = families
        self.solution = solution
        if self.failed.any() and not self.failed.all():
            self.solution = solution.take(_nearest_sound(outer, self.failed, families))
        self._doubt: list[Status] = []

    def _chunks(self, values: np.ndarray | None) -> Chunks:
        assert values is not None
        for first, end in zip(self.strata, [*self.strata[1:], len(values)]):
            yield slice(first, end), values[first:end]

    def held_out(self) -> Chunks:
        return self._chunks(self.solution.held_out)

    def log_mean(self) -> Chunks:
        return self._chunks(self.solution.log_mean)

    def mean(self) -> Chunks:
        return self._chunks(self.solution.mean.clip(-_LARGEST_MEAN, _LARGEST_MEAN))

    def variance(self) -> Chunks:
        return self._chunks(self.solution.variance.clip(max=_LARGEST_MEAN**2))

    def folds(self) -> Chunks:
        return self._chunks(self.solution.folds)

    def holdout(self) -> Chunks:
        return self._chunks(self.solution.holdout)

    @cached_property
    def highest(self) -> np.ndarray:  # type: ignore[override]
        return self.solution.mean.max(axis=0)

    @cached_property
    def other_order(self) -> "tuple[Solved, float] | None":  # type: ignore[override]
        if self.solution.other_order is None:
            return None
        other = Solved(
            self.conditional, self.candidate, self.outer, self.solution.other_order, self.strata, self.families
        )
        other.failed = self.failed
        return other, self.conditional.order_doubt

    def serves(self, candidate: Candidate) -> bool:
        return self.conditional.family(candidate) == self.conditional.family(self.candidate)

    def review(self, posteriors: Posteriors) -> Review:
        """Withhold scores that have too much weight on failed points, and report the bias from those and rounding."""
        weights = posteriors.weights.values
        lost = weights @ self.failed
        doubts = {Basis.POSTERIOR: _where_lost(lost)}
        if self.solution.folds is not None and self.failed.any():
            at_failed = log_product(posteriors.weights.logs[:, self.failed], self.solution.folds[self.failed])
            doubts[Basis.FOLDS] = _where_lost(np.exp(at_failed - posteriors.folds.values).max(axis=1))
        rounding = np.zeros(len(weights))
        if self.solution.rounding is not None:
            rounding = weights @ self.solution.rounding
        bias = np.column_stack([rounding, policy.LOST_EFFECT * lost])
        return Review(
            doubts, dict.fromkeys(Basis, bias), {"nodes": np.full(len(weights), len(self.outer) // self.families)}
        )

    def doubt(self, posteriors: Posteriors) -> Status:
        """Run the conditional's own check of its solutions, and return its objection or None.

        It runs once, with the weights of the first and last candidate of the first call. Later calls reuse the result.
        """
        if not self._doubt:
            weights = posteriors.weights.values[[0, -1]]
            self._doubt.append(self.conditional.doubt(self.candidate, self.outer, weights))
        return self._doubt[0]


def without_draws(solution: Solution) -> Solution:
    """Drop the draws of x and their log ratios, so that solutions with different numbers of draws can be joined."""
    other = solution.other_order and without_draws(solution.other_order)
    return replace(solution, inner=solution.inner[:, :0].copy(), log_ratios=None, other_order=other)


def _where_lost(masses: np.ndarray) -> list[Status]:
    """Return a doubt for each candidate whose mass at failed points is too large, and None for the others."""
    return [None if mass < policy.LOST else Reason.FAILED_NODES() for mass in masses]


def _nearest_sound(outer: np.ndarray, failed: np.ndarray, families: int) -> np.ndarray:
    """Return (points,) indices: each point's own, or if its solve failed, that of the nearest that did not.

    Distances are measured in interquartile ranges.
    """
    lower, upper = np.percentile(outer, [25, 75], axis=0)
    family = np.arange(families).repeat(len(outer) // families)
    scaled = np.column_stack([outer / (upper - lower + 1e-300), _BETWEEN_FAMILIES * family])
    sound, result = np.flatnonzero(~failed), np.arange(len(failed))
    _, nearest = cKDTree(scaled[sound]).query(scaled[failed])
    result[failed] = sound[nearest]
    return result
