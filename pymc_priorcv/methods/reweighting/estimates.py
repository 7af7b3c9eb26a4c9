"""What one pass over a block's pooled points gives for some candidates."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from ...model import probing
from ...model.candidate import Candidate
from ...model.density.joint import chunks
from ...numerics import moments as criteria
from . import evidence
from .heavy_tails import review_tails
from .modes import Mode
from .pooled import Sample
from .unseen import unseen_mass

#: The quantities that are sums over the units.
POINTWISE = ("loo", "iscv", "waic", "dic", "training")


class Estimates:
    """Every array has one row per candidate. ``draws`` is the size of one fit."""

    def __init__(self, sample: Sample, candidates: Sequence[Candidate], draws: int, modes: Sequence[Mode]) -> None:
        self.sample = sample
        log_weights, self.log_z = sample.log_weights(candidates)
        self.moments = criteria.Moments(log_weights, sample.stream(), sample.low, sample.high)
        self.weights = self.moments.weights
        self.covered, self.ess, self.pareto_k = sample.coverage(candidates, self.weights, draws)

        origin = sample.tracked[0]
        self.mean = self.weights @ sample.tracked
        self.sd = np.sqrt((self.weights @ np.square(sample.tracked - origin) - np.square(self.mean - origin)).clip(0))

        self._loo = self.moments.iscv()
        if sample.reference is None:
            totals = np.where(self.covered, np.nan_to_num(self._loo.sum(1), nan=np.inf), np.inf)
            sample.reference = log_weights[totals.argmin()].copy()
        self.tails = review_tails(sample, candidates, self.moments, self.covered, draws, self._loo)
        losses, refitted = self.moments.iscv(), self.tails.refitted
        self.unseen = unseen_mass(
            sample, candidates, log_weights, self.log_z, losses, refitted, modes, lambda: self.evidence[0]
        )

    @cached_property
    def evidence(self) -> tuple[np.ndarray, ...]:
        """Each candidate's log evidence, its influence by point, and its errors from the bridges."""
        return evidence.levels(self.sample).apply(self.sample, self.weights, self.log_z)

    def pointwise(self, name: str) -> np.ndarray:
        """Each unit's part of one of the ``POINTWISE`` quantities, in nats."""
        if name == "loo":
            return self._loo
        moments = self.moments
        return {"iscv": moments.iscv, "waic": moments.waic, "dic": self._dic, "training": moments.training_loss}[name]()

    def influence(self, criterion: str) -> np.ndarray:
        """Each point's first-order part in the error of a pointwise criterion's total."""
        sample, density = self.sample, self.sample.density
        if criterion != "dic":
            return self.moments.influence(criterion, sample.stream())
        through_mean = np.zeros(1)
        if density.differentiable:
            through_mean = np.nan_to_num(density.likelihood_score(self._plug_in, sample.theta)) @ sample.points.T
        return criteria.centered(self.weights * (through_mean - 2 * sample.total), self.weights)

    def _dic(self) -> np.ndarray:
        density, points = self.sample.density, self._plug_in
        parts = [
            probing.unit_terms(self.sample.candidate, points[p]) for p in chunks(len(points), len(self.sample.low))
        ]
        return self.moments.dic(np.concatenate(parts) + (0 if density.smooth else np.nan))

    @cached_property
    def _plug_in(self) -> np.ndarray:
        """The posterior means on the parameters' own scale, as unconstrained points."""
        density = self.sample.density
        if not density.smooth:
            return np.tile(self.sample.points[0], (len(self.mean), 1))  # No such mean exists, and DIC is left NaN.
        return density.unconstrained(self.mean[:, : density.natural_layout.size], self.sample.theta)
