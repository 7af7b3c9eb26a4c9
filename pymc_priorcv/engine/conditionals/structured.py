"""The base class of the conditionals that read the model's graph as a latent Gaussian :class:`Structure`."""

import copy
from abc import abstractmethod
from collections.abc import Sequence
from typing import Self

import numpy as np

from pymc_priorcv.core.errors import NotLatentError, listing
from pymc_priorcv.engine.problem import Problem
from pymc_priorcv.model.candidate import Candidate
from pymc_priorcv.model.graph.digests import digest
from pymc_priorcv.model.graph.program import building
from pymc_priorcv.model.graph.rewrites import depends

from .base import Conditional, Solution
from .gaussian.batch import Batch
from .gaussian.structure import Structure

#: Points are solved in chunks of about this many values, which stay in the cache, or more if calls are costly.
_CHUNK = 1_500_000
#: Candidates' priors are read together while their points hold about this many values of the parameters.
_PRIOR_VALUES = 100_000


class Structured(Conditional):
    """A conditional that takes its inner and outer parameters from a :class:`Structure`, and solves in batches."""

    def __init__(self, problem: Problem, candidates: Sequence[Candidate]) -> None:
        super().__init__(problem, candidates)
        self.structure = structure = self._structure(candidates)
        self.inner, self.outer, self.start = structure.latent, structure.outer, structure.start
        #: For each hyperparameter, whether the candidates differ in it.
        self.varying = [_differ(values) for values in zip(*(c.hyper for c in candidates))]
        self._reaching_x = [
            place
            for place, hyperparameter in enumerate(self.density.hypers)
            if self.varying[place] and depends(structure.prior.outputs, [hyperparameter])
        ]
        self._families: dict[str, str] = {}
        #: The observations that the evidence rests on.
        self.trained = np.ones(problem.observations.layout.size, dtype=bool)

    def _structure(self, candidates: Sequence[Candidate]) -> Structure:
        return structure_of(self.problem, candidates)

    def trained_on(self, trained: np.ndarray) -> Self:
        """Return a shallow copy that conditions only on the observations in this mask."""
        other = copy.copy(self)
        other.trained = trained
        return other

    def family(self, candidate: Candidate) -> str:
        if candidate.key not in self._families:
            values = [candidate.hyper[place] for place in self._reaching_x]
            self._families[candidate.key] = digest(candidate.block, values)
        return self._families[candidate.key]

    def batch(self, candidates: Sequence[Candidate], outer: np.ndarray) -> Batch:
        """Pair (points, k) values of θ with the candidates' hyperparameters, as a :class:`Batch`.

        The points are split into equal consecutive runs, one for each candidate.
        """
        numbers = {candidate: number for number, candidate in enumerate(dict.fromkeys(candidates))}
        of_point = np.repeat([numbers[candidate] for candidate in candidates], len(outer) // len(candidates))
        hypers = []
        for values, varies in zip(zip(*(c.hyper for c in numbers)), self.varying):
            if varies and len(values) > 1:
                hypers.append(np.array(values)[of_point])
            else:
                hypers.append(np.broadcast_to(values, (len(outer), *values[0].shape)) if varies else values[0])
        return Batch(self.structure, outer, hypers, self.varying)

    def outer_log_prior(self, candidate: Candidate, outer: np.ndarray) -> np.ndarray:
        return self._outer_log_prior(self.batch([candidate], outer))

    def outer_log_priors(self, candidates: Sequence[Candidate], outer: np.ndarray) -> np.ndarray:
        step, parts = max(1, _PRIOR_VALUES // (len(outer) * len(self.start))), []
        for first in range(0, len(candidates), step):
            some = candidates[first : first + step]
            parts.append(self._outer_log_prior(self.batch(some, np.tile(outer, (len(some), 1)))))
        return np.concatenate(parts).reshape(len(candidates), -1)

    def log_posterior(self, candidates: Sequence[Candidate], outer: np.ndarray, fold: int | None = None) -> np.ndarray:
        own = self if fold is None else self.trained_on(self.problem.splits.trained[fold])
        batch = self.batch(candidates, outer)
        result = self._outer_log_prior(batch)
        possible = np.flatnonzero(np.isfinite(result))
        for part in self._chunks(len(possible)):
            result[possible[part]] += own._log_evidence(batch.take(possible[part]))
        return np.where(np.isfinite(result), result, -np.inf)

    def solve(self, candidate: Candidate, outer: np.ndarray, normals: np.ndarray) -> Solution:
        return self.solve_each([candidate], outer, normals)

    def solve_each(self, candidates: Sequence[Candidate], outer: np.ndarray, normals: np.ndarray) -> Solution:
        batch = self.batch(candidates, np.tile(outer, (len(candidates), 1)))
        node = np.arange(len(batch)) % len(outer)
        parts = [self._solve(candidates[0], batch.take(part), normals[node[part]]) for part in self._chunks(len(batch))]
        return Solution.joined(parts)

    def draws_given(
        self, trained: np.ndarray, candidate: Candidate, outer: np.ndarray, normals: np.ndarray
    ) -> np.ndarray:
        own, batch = self.trained_on(trained), self.batch([candidate], outer)
        return np.concatenate([own._draws(batch.take(part), normals[part]) for part in self._chunks(len(batch))])

    def _draws(self, batch: Batch, normals: np.ndarray) -> np.ndarray:
        """Return (points, draws, d) draws of x, given the training observations. This default is for an empty x."""
        return normals

    def describe_outer(self) -> str:
        structure = self.structure
        names = listing((f"{name!r} ({why})" for name, why in structure.obstacles.items()), 3)
        return f"{len(self.outer)} parameters are not Gaussian: {names}"

    def _outer_log_prior(self, batch: Batch) -> np.ndarray:
        values = batch.run(self.structure.outer_prior, np.zeros((1, 1, len(self.inner))))[:, 0, 0]
        return np.where(np.isfinite(values), values, -np.inf)

    def _chunks(self, count: int) -> list[slice]:
        """Split ``count`` points into slices that are each small enough to solve at once."""
        step = max(1, int(_CHUNK * self.costs.overhead) // (self._values_per_point + self.problem.width))
        return [slice(first, first + step) for first in range(0, count, step)]

    @property
    @abstractmethod
    def _values_per_point(self) -> int:
        """About how many values a point needs while it is solved."""

    @abstractmethod
    def _log_evidence(self, batch: Batch) -> np.ndarray:
        """Return the (points,) log evidence log p(y | θ) of the training observations, with no corrections."""

    @abstractmethod
    def _solve(self, candidate: Candidate, batch: Batch, normals: np.ndarray) -> Solution:
        """Integrate x out at one chunk of points. See :meth:`Conditional.solve`."""


def _differ(values: Sequence[np.ndarray]) -> bool:
    """Return whether the arrays are not all equal."""
    return not np.array_equal(values, np.broadcast_to(values[0], (len(values), *values[0].shape)))


def structure_of(problem: Problem, candidates: Sequence[Candidate]) -> Structure:
    """Return the cached :class:`Structure` of candidates with one density. Raises NotLatentError if there is none."""
    middle = candidates[len(candidates) // 2]
    structure = problem.space.derived((Structure, middle.density), lambda: _structure_or_obstacle(middle))
    if isinstance(structure, str):
        raise NotLatentError(structure)
    return structure


def _structure_or_obstacle(candidate: Candidate) -> Structure | str:
    """Return the candidate's structure, or the reason why it has none.

    The reason is returned and not raised, so that it is cached too.
    """
    try:
        with building():
            return Structure(candidate)
    except NotLatentError as error:
        return str(error)
