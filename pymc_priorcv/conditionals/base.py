"""What every solver is."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Self

import numpy as np

from ..model.candidate import Candidate
from ..problem import Problem
from .gaussian.batch import Batch
from .gaussian.structure import Structure

#: By name, arrays with a row for each node. Those that approximation affects are (nodes, 2, ...), without and with the
#: first-order correction; where all is exact they are (nodes, 1, ...).
Solved = dict[str, np.ndarray]

#: Nodes are solved in chunks of about this many values.
_CHUNK = 1_500_000


class Solver(ABC):
    """For candidates with one density. ``size`` is the number of parameters that it integrates out."""

    #: Whether every term is concave in those, and whether every site partners the corrections.
    concave = complete = True

    def __init__(self, problem: Problem, structure: Structure, candidates: Sequence[Candidate]) -> None:
        self.problem, self.structure, self.size = problem, structure, len(structure.latent)
        thetas = list(zip(*(c.theta for c in candidates)))
        self.varying = [any(not np.array_equal(x, column[0]) for x in column[1:]) for column in thetas]
        #: The observations that ``level`` rests on.
        self.trained = np.ones(problem.observations.layout.size, dtype=bool)

    def trained_on(self, trained: np.ndarray) -> Self:
        other = copy.copy(self)
        other.trained = trained
        return other

    def batch(self, candidates: Sequence[Candidate], outer: np.ndarray) -> Batch:
        """One candidate for all the nodes, or one for each."""
        columns = zip(zip(*(c.theta for c in candidates)), self.varying)
        thetas = [np.broadcast_to(x, (len(outer), *x[0].shape)) if varies else x[0] for x, varies in columns]
        return Batch(self.structure, outer, thetas, self.varying)

    def level(self, batch: Batch) -> np.ndarray:
        """(nodes,): the log posterior of the outer parameters, with no corrections."""
        levels = self.outer_prior(batch)
        possible = np.flatnonzero(np.isfinite(levels))
        parts = [self._level(part) for part in self._chunks(batch.take(possible))]
        levels[possible] += np.concatenate([np.zeros(0), *parts])
        return np.where(np.isfinite(levels), levels, -np.inf)

    def outer_prior(self, batch: Batch) -> np.ndarray:
        return batch.run(self.structure.outer_prior, np.zeros((1, 1, self.size)))[:, 0, 0].copy()

    def outer_priors(self, candidates: Sequence[Candidate], outer: np.ndarray) -> np.ndarray:
        """(candidates, nodes)."""
        priors = np.array([self.outer_prior(self.batch([c], outer)) for c in candidates])
        return np.where(np.isfinite(priors), priors, -np.inf)

    def solve(self, candidate: Candidate, outer: np.ndarray, draws: np.ndarray) -> Solved:
        """What the criteria need at each of the (nodes, k), and x at (nodes, draws, d) standard normal ``draws``."""
        parts, first = [], 0
        for batch in self._chunks(self.batch([candidate], outer)):
            parts.append(self._solve(candidate, batch, draws[first : first + len(batch)]))
            first += len(batch)
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    def _chunks(self, batch: Batch) -> list[Batch]:
        step = max(1, _CHUNK // (self._values + self.problem.width))
        return [batch.take(slice(first, first + step)) for first in range(0, len(batch), step)]

    @property
    @abstractmethod
    def _values(self) -> int:
        """About how many values a node needs while it is solved."""

    @property
    @abstractmethod
    def seconds(self) -> tuple[float, float]:
        """Rough costs on one core, from sizes alone: of a node, and of a sampler's step."""

    @abstractmethod
    def _level(self, batch: Batch) -> np.ndarray:
        """(nodes,): the log evidence of the trained observations."""

    @abstractmethod
    def _solve(self, candidate: Candidate, batch: Batch, draws: np.ndarray) -> Solved: ...
