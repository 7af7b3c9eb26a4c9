"""Some candidates' posteriors as weights on shared points, and the expectations that criteria are made of."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from pymc_priorcv.core.criteria import Basis
from pymc_priorcv.model.candidate import Candidate
from pymc_priorcv.numerics.averages import BoundedLogMeans, LogMeans, Means, Moments, Stream, Weights

from .base import Points


class Posteriors:
    """The posteriors of some candidates, as weights on shared points, with the expectations that criteria need.

    Each expectation has a row for each candidate, and is computed when it is first asked for.

    Below, θ is a point and lᵢ a unit's log-likelihood. A search turns ``smoothing`` off, since Pareto
    smoothing has no derivative.
    """

    def __init__(self, points: Points, candidates: Sequence[Candidate], smoothing: bool = True) -> None:
        self.points, self.candidates, self.smoothing = points, candidates, smoothing
        self.problem, self.terms = points.problem, points.terms
        self.weights = Weights.normalised(points.log_weights(candidates))

    @cached_property
    def leave_out(self) -> Means:
        """Each unit's leave-out loss, -log p(yᵢ | the other units) = log E[1 / p(yᵢ | the other units, θ)]."""
        return self.terms.with_integrals(self._over_units(self.terms.held_out, power=-1))

    @cached_property
    def predictive(self) -> Means:
        """log E[exp lᵢ]: each unit's log predictive density, with the unit in the fit."""
        return self._over_units(self.terms.log_mean, power=1)

    @cached_property
    def moments(self) -> Moments:
        """The posterior mean E[lᵢ] and variance V[lᵢ] of each unit's log-likelihood."""
        return Moments(self.weights, self.terms.mean, self.terms.variance, self.terms.highest)

    @cached_property
    def folds(self) -> LogMeans:
        """The log of the posterior mean, log E[r], of each importance ratio r of :meth:`Splits.log_ratios`."""
        return LogMeans(self.weights, self.terms.folds, strata=self.points.strata)

    @cached_property
    def holdout(self) -> LogMeans:
        """The log predictive density of each held-out point."""
        return LogMeans(self.weights, self.terms.holdout)

    def tilted(self, basis: Basis) -> Means:
        """Return the means of a basis's importance ratios: ``leave_out``, ``folds`` or ``holdout``.

        Reweighting (tilting) by those ratios gives the posteriors of the basis.
        """
        if basis is Basis.LEAVE_OUT:
            return self.leave_out
        return self.folds if basis is Basis.FOLDS else self.holdout

    @cached_property
    def log_evidence(self) -> tuple[np.ndarray, np.ndarray]:
        """Each candidate's log evidence and its error. See :meth:`Points.log_evidence`."""
        return self.points.log_evidence(self)

    @cached_property
    def draw_weights(self) -> np.ndarray:
        return self.points.draw_weights(self.weights.values)

    @cached_property
    def heaviest_draw(self) -> int:
        """The index of the draw that has the largest weight under the first candidate."""
        return int(self.points.draw_weights(self.weights.values[:1]).argmax())

    @cached_property
    def parameters(self) -> tuple[np.ndarray, np.ndarray]:
        """The means and standard deviations of ``Points.tracked``."""
        origin = self.points.tracked[self.heaviest_draw]
        offsets = self.points.tracked - origin
        shift = self.points.draw_means(self.weights.values, offsets)
        variance = self.points.draw_means(self.weights.values, np.square(offsets, out=offsets)) - np.square(shift)
        return origin + shift, np.sqrt(variance.clip(0))

    def _over_units(self, stream: Stream, power: float) -> Means:
        """Return log E[exp(power × term)] for each unit of a stream, using the terms' bounds if there are any."""
        if self.terms.bounds is None:
            return LogMeans(self.weights, stream, power)
        return BoundedLogMeans(self.weights, stream, power, *self.terms.bounds)
