"""What the conditionals share that read the model's graph as a latent Gaussian :class:`Structure`."""

import copy
from abc import abstractmethod
from collections.abc import Sequence
from typing import Self

import numpy as np

from ..errors import NotLatentError, listing
from ..model.candidate import Candidate
from ..model.graph.digests import digest
from ..model.graph.program import building
from ..model.graph.rewrites import depends
from ..problem import Problem
from .base import Conditional, Solution
from .gaussian.batch import Batch
from .gaussian.structure import Structure

#: Points are solved in chunks of about this many values, which stay in the processor's cache.
_CHUNK = 1_500_000


class Structured(Conditional):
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
        #: The observations that the evidence rests on.
        self.trained = np.ones(problem.observations.layout.size, dtype=bool)

    def _structure(self, candidates: Sequence[Candidate]) -> Structure:
        return structure_of(self.problem, candidates)

    def trained_on(self, trained: np.ndarray) -> Self:
        other = copy.copy(self)
        other.trained = trained
        return other

    def family(self, candidate: Candidate) -> str:
        return digest(candidate.block, [candidate.hyper[place] for place in self._reaching_x])

    def batch(self, candidates: Sequence[Candidate], outer: np.ndarray) -> Batch:
        """With one candidate for all the points, or one for each."""
        hypers = []
        for values, varies in zip(zip(*(c.hyper for c in candidates)), self.varying):
            hypers.append(np.broadcast_to(values, (len(outer), *values[0].shape)) if varies else values[0])
        return Batch(self.structure, outer, hypers, self.varying)

    def outer_log_prior(self, candidate: Candidate, outer: np.ndarray) -> np.ndarray:
        return self._outer_log_prior(self.batch([candidate], outer))

    def log_posterior(self, candidates: Sequence[Candidate], outer: np.ndarray, fold: int | None = None) -> np.ndarray:
        own = self if fold is None else self.trained_on(self.problem.splits.trained[fold])
        batch = self.batch(candidates, outer)
        result = self._outer_log_prior(batch)
        possible = np.flatnonzero(np.isfinite(result))
        for part in self._chunks(len(possible)):
            result[possible[part]] += own._log_evidence(batch.take(possible[part]))
        return np.where(np.isfinite(result), result, -np.inf)

    def solve(self, candidate: Candidate, outer: np.ndarray, normals: np.ndarray) -> Solution:
        batch = self.batch([candidate], outer)
        parts = [self._solve(candidate, batch.take(part), normals[part]) for part in self._chunks(len(outer))]
        return Solution.joined(parts)

    def describe_outer(self) -> str:
        structure = self.structure
        names = listing((f"{name!r} ({why})" for name, why in structure.obstacles.items()), 3)
        return f"{len(self.outer)} parameters are not Gaussian: {names}"

    def _outer_log_prior(self, batch: Batch) -> np.ndarray:
        values = batch.run(self.structure.outer_prior, np.zeros((1, 1, len(self.inner))))[:, 0, 0]
        return np.where(np.isfinite(values), values, -np.inf)

    def _chunks(self, count: int) -> list[slice]:
        step = max(1, _CHUNK // (self._values_per_point + self.problem.width))
        return [slice(first, first + step) for first in range(0, count, step)]

    @property
    @abstractmethod
    def _values_per_point(self) -> int:
        """About how many values a point needs while it is solved."""

    @abstractmethod
    def _log_evidence(self, batch: Batch) -> np.ndarray:
        """(points,): log p(y | θ) for the trained observations, with no corrections."""

    @abstractmethod
    def _solve(self, candidate: Candidate, batch: Batch, normals: np.ndarray) -> Solution: ...


def _differ(values: Sequence[np.ndarray]) -> bool:
    return any(not np.array_equal(value, values[0]) for value in values[1:])


def structure_of(problem: Problem, candidates: Sequence[Candidate]) -> Structure:
    """For candidates with one density. Raises NotLatentError where it has none."""
    middle = candidates[len(candidates) // 2]
    structure = problem.space.derived((Structure, middle.density), lambda: _structure_or_obstacle(middle))
    if isinstance(structure, str):
        raise NotLatentError(structure)
    return structure


def _structure_or_obstacle(candidate: Candidate) -> Structure | str:
    """An obstacle is returned and not raised, so that it is remembered too."""
    try:
        with building():
            return Structure(candidate)
    except NotLatentError as error:
        return str(error)
