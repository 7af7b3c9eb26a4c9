"""The base class for leaving out *hard* units, for which plain importance sampling fails, by integrals at each draw."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pymc_priorcv.engine.sampling.fit import Fit
from pymc_priorcv.model import probing
from pymc_priorcv.model.candidate import Candidate
from pymc_priorcv.model.graph.digests import digest

from .base import Conditional


@dataclass(frozen=True)
class Subsample:
    """A subsample of a fit's points, with the units' leave-out log-densities there.

    ``chances`` has each point's probability of being chosen, ``places`` the indices of those that were, and
    ``held_out`` their (places, units) values.
    """

    chances: np.ndarray
    places: np.ndarray
    held_out: np.ndarray


class UnitConditional(ABC):
    """Integrates some parameters out at each draw, to steady the leave-out weights of some units.

    It is for candidates with one density. With u the integrated parameters and r the rest, E[1 / p(unit | u, r)] is the
    same as E[1 / p(unit | r, the other units)], whose terms vary far less.

    Attributes
    ----------
    units
        The units that it can leave out.
    most_points
        The number of draws at which it can be afforded.
    reaching
        The indices of the hyperparameters that enter the integrals.
    kind
        The conditional that does the work, if the same parameters are integrated for every unit.
    """

    units: Sequence[int]
    most_points: int
    reaching: Sequence[int]
    kind: type[Conditional] | None = None

    def __init__(self) -> None:
        self._solved: dict[tuple[str, Fit], Subsample] = {}

    def family(self, candidate: Candidate) -> str:
        """Return a key that is equal for candidates that share the integrals."""
        return digest([candidate.hyper[place] for place in self.reaching])

    def at_fit(self, candidate: Candidate, fit: Fit, chances: np.ndarray, integrate: bool) -> Subsample:
        """Return the units' leave-out log-densities at a systematic sample of a fit's points.

        ``chances`` has the (points,) inclusion probabilities. Without ``integrate``, the plain log-likelihood is
        returned. An earlier sample is reused, unless these weights would make it less than half as precise.
        """
        places = np.flatnonzero(np.diff(np.floor(np.cumsum(chances) + 0.5), prepend=0))
        if not integrate:
            return Subsample(chances, places, probing.unit_terms(candidate, fit.points[places])[:, self.units])
        earlier = self._solved.get(key := (self.family(candidate), fit))
        if earlier is None or np.sum(chances**2 / earlier.chances) > 2 * chances.sum():
            self._solved[key] = Subsample(chances, places, self.held_out(candidate, fit.points[places]))
        return self._solved[key]

    def predicted(self, candidate: Candidate, points: np.ndarray) -> np.ndarray:
        """Return the same log-densities as :meth:`held_out`, at draws of a fit that left the unit out."""
        return self.held_out(candidate, points)

    @abstractmethod
    def held_out(self, candidate: Candidate, points: np.ndarray) -> np.ndarray:
        """Return log p(unit | r, the other units) under a candidate's prior, at draws of a posterior.

        The result is (points, ``units``).
        """
