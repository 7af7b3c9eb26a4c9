"""The terms at draws of all the parameters: each unit's log-likelihood."""

from collections.abc import Callable, Iterable, Sequence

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
#: The largest share of a posterior on one fit's points that counts as none.
_NO_WEIGHT = 1e-3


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
    """The same, but that some units are left out with their own parameters integrated, under one family's prior.

    A unit with a fit of its own needs none of that. Nor do the points of a fit on which the family has no weight.
    """

    def __init__(self, problem: Problem, pooled: Pooled, own: OwnParameters, family: Sequence[Candidate]) -> None:
        super().__init__(problem, pooled)
        columns = [place for place, unit in enumerate(own.units) if unit not in pooled.refitted]
        self.integrated = [own.units[place] for place in columns]
        shares = np.nan_to_num(pooled.shares(pooled.weights(family))).max(axis=0)
        weighty = [fit for fit, share in zip(pooled.fits, shares) if share > _NO_WEIGHT]
        self._values = {fit: own.held_out(family[0], fit)[:, columns] for fit in weighty}
        low, high = np.array(self.bounds)
        for values in self._values.values():
            low[self.integrated] = np.minimum(low[self.integrated], values.min(axis=0))
            high[self.integrated] = np.maximum(high[self.integrated], values.max(axis=0))
        self.bounds = low, high

    def held_out(self) -> Chunks:
        return self._by_fit(self._held_out_at)

    def _held_out_at(self, fit: Fit) -> Chunks:
        for part, plain in fit.unit_terms():
            values = plain.copy()
            if fit in self._values:
                values[:, self.integrated] = self._values[fit][part]
            yield part, values
