"""The terms at draws of all the parameters: each unit's log-likelihood."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from pymc_priorcv.core.criteria import Basis
from pymc_priorcv.engine.conditionals.hard_units import UnitConditional
from pymc_priorcv.engine.points.base import Chunks, PointTerms
from pymc_priorcv.engine.problem import Problem
from pymc_priorcv.engine.sampling.fit import Fit
from pymc_priorcv.model.candidate import Candidate
from pymc_priorcv.model.density.joint import chunks
from pymc_priorcv.numerics.averages import LogMeans, Means, PartlySubsampled, Weights

from .pooled import Pooled

#: Held-out terms are passed on in chunks of about this many values. Each chunk costs a log for every sum.
_HOLDOUT_CHUNK = 2_000_000
#: This share of a subsample is spread evenly, since a point may weigh far more once a unit is left out.
_EVENLY = 0.2
#: A subsample has at least so many points of each fit. Where a family has less than this share of its weight on a
#: fit, the plain log-likelihood is used there in place of integrals.
_FEWEST_POINTS, _NO_WEIGHT = 20, 0.01


class PlainTerms(PointTerms):
    """Each unit's log-likelihood at the pooled draws, with nothing integrated out.

    The values are streamed from the fits, which keep them only if there is room.
    """

    def __init__(self, problem: Problem, pooled: Pooled) -> None:
        self.problem, self.pooled = problem, pooled
        self.highest = np.max([fit.high for fit in pooled.fits], axis=0)
        self.bounds = np.min([fit.low for fit in pooled.fits], axis=0), self.highest

    def _by_fit(self, stream: Callable[[Fit], Iterable[tuple[slice, np.ndarray]]]) -> Chunks:
        """Yield each fit's chunks in turn, with their slices shifted to index the pooled draws."""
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


class IntegratedTerms(PlainTerms):
    """The terms at the pooled draws, where some units are left out by a conditional, under one family's prior.

    Integrals are costly, so they are taken at a subsample. A point's chance of being in it follows its largest weight
    under any of the family, and its weight is divided by that chance. A unit with a fit of its own needs no integral.
    """

    def __init__(
        self, problem: Problem, pooled: Pooled, conditional: UnitConditional, family: Sequence[Candidate]
    ) -> None:
        super().__init__(problem, pooled)
        columns = [place for place, unit in enumerate(conditional.units) if unit not in pooled.refitted]
        self.integrated = [conditional.units[place] for place in columns]
        self.conditional_kind = conditional.kind
        largest = np.nan_to_num(pooled.weights(family)).max(axis=0)
        chances = conditional.most_points * ((1 - _EVENLY) * largest / largest.sum() + _EVENLY / len(largest))
        places, log_factors, values = [], [], []
        for fit, first, share in zip(pooled.fits, pooled.firsts, pooled.shares(largest[None])[0]):
            own = chances[first : first + len(fit.points)].clip(_FEWEST_POINTS / len(fit.points)).clip(max=1)
            subsample = conditional.at_fit(family[0], fit, own, integrate=share > _NO_WEIGHT)
            places.append(first + subsample.places)
            log_factors.append(-np.log(subsample.chances[subsample.places]))
            values.append(subsample.held_out[:, columns])
        self._places, self._log_factors, self._values = map(np.concatenate, (places, log_factors, values))

    def held_out(self) -> Chunks:
        for part, plain in super().held_out():
            values = plain.copy()
            values[:, self.integrated] = self.highest[self.integrated]
            yield part, values

    def with_integrals(self, plain: Means) -> Means:
        weights = Weights.normalised(plain.weights.logs[:, self._places] + self._log_factors)
        subsample = LogMeans(weights, lambda: [(slice(0, len(self._places)), self._values)], power=-1)
        return PartlySubsampled(plain, subsample, self.integrated, self._places)

    def log_ratios(self, basis: Basis, columns: Sequence[int], points: int) -> Iterator[tuple[int, np.ndarray]]:
        place_of = {unit: place for place, unit in enumerate(self.integrated)} if basis is Basis.LEAVE_OUT else {}
        yield from super().log_ratios(basis, [column for column in columns if column not in place_of], points)
        for unit in (column for column in columns if column in place_of):
            yield unit, self._at_subsample(self._log_factors - self._values[:, place_of[unit]])

    def log_sampling_factors(self, unit: int) -> np.ndarray | float:
        return self._at_subsample(self._log_factors) if unit in self.integrated else 0.0

    def _at_subsample(self, logs: np.ndarray) -> np.ndarray:
        """Expand log values at the subsample to all the points, with minus infinity at the others."""
        result = np.full(len(self.pooled.points), -np.inf)
        result[self._places] = logs
        return result
