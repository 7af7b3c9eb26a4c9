"""The terms at draws of all the parameters: each unit's log-likelihood."""

from collections.abc import Callable, Iterable

import numpy as np

from ...conditionals.own import OwnParameters
from ...model.candidate import Candidate
from ...model.density.joint import chunks
from ...problem import Problem
from ...sampling.fit import Fit
from ..base import Chunks, PointTerms
from .pooled import Pooled

#: Held-out terms are passed on in chunks of about this many values. Each chunk costs a log for every sum.
_HOLDOUT_CHUNK = 2_000_000


class PlainTerms(PointTerms):
    """They are streamed from the fits, which keep them only if there is room."""

    def __init__(self, problem: Problem, pooled: Pooled) -> None:
        self.problem, self.pooled = problem, pooled
        self.highest = np.max([fit.high for fit in pooled.fits], axis=0)
        self.bounds = np.min([fit.low for fit in pooled.fits], axis=0), self.highest

    def _by_fit(self, stream: Callable[[Fit], Iterable[tuple[slice, np.ndarray]]]) -> Chunks:
        for first, fit in zip(self.pooled.firsts, self.pooled.fits):
            for part, values in stream(fit):
                yield slice(first + part.start, first + part.stop), values

    def held_out(self) -> Chunks:
        return self._by_fit(Fit.unit_terms)

    # At a single value of the parameters these are all the log-likelihood, and it has no variance.
    log_mean = mean = held_out

    def variance(self) -> Chunks:
        return iter(())

    def folds(self) -> Chunks:
        return self._by_fit(lambda fit: fit.log_ratios(self.problem.splits))

    def holdout(self) -> Chunks:
        assert self.problem.tests is not None
        tests, points = self.problem.tests(self.pooled.candidate), self.pooled.points
        step = max(1, _HOLDOUT_CHUNK // self.problem.tested)
        for first in range(0, len(points), step):
            own, columns = points[first : first + step], []
            for density, hyper in tests:
                parts = chunks(len(own), density.observations.layout.size)
                columns.append(np.concatenate([density.log_likelihood_by_point(own[part], hyper) for part in parts]))
            yield slice(first, first + len(own)), np.concatenate(columns, axis=1)


class OwnTerms(PlainTerms):
    """The same, but that some units are left out with their own parameters integrated, under a candidate's prior."""

    def __init__(self, problem: Problem, pooled: Pooled, own: OwnParameters, candidate: Candidate) -> None:
        super().__init__(problem, pooled)
        self.integrated, self._values = own.units, own.held_out(candidate, pooled.points)
        low, high = np.array(self.bounds)
        low[own.units] = np.minimum(low[own.units], self._values.min(axis=0))
        high[own.units] = np.maximum(high[own.units], self._values.max(axis=0))
        self.bounds = low, high

    def held_out(self) -> Chunks:
        for part, plain in super().held_out():
            values = plain.copy()
            values[:, self.integrated] = self._values[part]
            yield part, values
