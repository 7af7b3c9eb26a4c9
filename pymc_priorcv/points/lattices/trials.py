"""Check the lattices at places that their nodes do not reach.

Nodes say nothing of places where none falls. So some *trial* nodes lie far out. They have no volume, but show what
weight a node would have there. While that is small everywhere, the lattices miss little and their errors are honest.
A place where it is large is *bare*, and needs a lattice of its own.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from ... import policy
from ...conditionals.base import Conditional
from ...criteria import Basis
from ...model.candidate import Candidate
from ...numerics.latent.ascent import Peak
from ...numerics.latent.cubature import Lattice, log_spacings
from ..posteriors import Posteriors
from .precision import moments

if TYPE_CHECKING:
    from .lattices import Lattices

#: A trial node is not worth solving where every prior is this many nats lower than at the lattice's centre.
_RULED_OUT = 30
#: Nor is a ray along which every posterior has fallen this far by its second point. A normal one falls by 72.
_FALLEN = 40


def rays(conditional: Conditional, candidates: Sequence[Candidate], lattices: Sequence[Lattice]) -> list[np.ndarray]:
    """For each lattice, the (points, k) places on its peak's rays at which some candidate may have mass."""
    return [_worth_trying(conditional, candidates, lattice.peak) for lattice in lattices]


def _worth_trying(conditional: Conditional, candidates: Sequence[Candidate], peak: Peak) -> np.ndarray:
    places = peak.rays()
    every = np.vstack([peak.centre, *places])
    priors = np.array([conditional.outer_log_prior(candidate, every) for candidate in candidates])
    rise = (priors[:, 1:] - priors[:, :1]).reshape(len(candidates), *places.shape[:2])

    # The candidates share one evidence. Where it is undefined, the ray is kept.
    read = np.vstack([peak.centre, places[1]])
    heights = conditional.log_posterior([candidates[0]] * len(read), read)
    of_evidence = np.where(np.isfinite(heights[1:]), heights[1:] - heights[0] - rise[0, 1], np.nan)
    has_fallen = (rise[:, 1] + of_evidence < -_FALLEN).all(axis=0)
    return places[(rise > -_RULED_OUT).any(axis=0) & ~has_fallen]


@dataclass(frozen=True)
class Shares:
    """(candidates, trials) shares that an ordinary node would hold, were it at one of the trial ``nodes``.

    ``of_mass`` is the largest among the posteriors of each basis, and ``of_variance`` among the outer parameters.
    """

    nodes: np.ndarray
    of_mass: Mapping[Basis, np.ndarray]
    of_variance: np.ndarray
    most_variance: float = policy.BARE

    def lacks_mass(self, basis: Basis) -> np.ndarray:
        return np.asarray((self.of_mass[basis] > policy.BARE).any(axis=1))

    @property
    def lacks_variance(self) -> np.ndarray:
        return np.asarray((self.of_variance > self.most_variance).any(axis=1))

    def bare(self, row: int, basis: Basis) -> dict[int, float]:
        """The bare places that matter to one candidate's estimates or to its score on this basis, by node."""
        of_mass = [shares[row] for kind, shares in self.of_mass.items() if kind in (Basis.POSTERIOR, basis)]
        largest = np.fmax.reduce([np.zeros(len(self.nodes)), *of_mass])
        is_bare = (largest > policy.BARE) | (self.of_variance[row] > self.most_variance)
        return dict(zip(self.nodes[is_bare].tolist(), np.fmax(largest, self.of_variance[row])[is_bare]))


def shares(points: "Lattices", posteriors: Posteriors) -> Shares:
    """With qₗ a lattice's density of nodes, a node at θ would have the weight ω = p(θ | y) / Σₗ qₗ.

    Without some data that is ω r / E[r], for the ratio r of the two posteriors. At z standard deviations from a
    parameter's mean, its share of the variance is ω z².
    """
    nodes = np.setdiff1d(np.flatnonzero((points.nodes.rank < 0) & ~points.terms.failed), points.cleared).astype(int)
    if not len(nodes):
        return Shares(nodes, {}, np.zeros((len(posteriors.candidates), 0)))
    places, solution = points.nodes.outer[nodes], points.terms.solution
    priors = np.array([points.log_prior(candidate)[nodes] for candidate in posteriors.candidates])
    log_masses = priors + solution.log_evidence[nodes] + log_spacings(points.lattices, places)
    log_weights = log_masses - posteriors.weights.log_total[:, None]

    of_mass = {Basis.POSTERIOR: np.exp(log_weights)}
    log_ratios = {Basis.LEAVE_OUT: -solution.held_out[nodes]}
    if solution.folds is not None:
        log_ratios[Basis.FOLDS] = solution.folds[nodes]
    for basis, own in log_ratios.items():
        largest = [(own - log_means).max(axis=1) for log_means in posteriors.tilted(basis).values]
        of_mass[basis] = np.exp(log_weights + largest)

    mean, sd = moments(posteriors.weights.values, points.nodes.outer)
    furthest = (np.abs(places - mean[:, None]) / sd[:, None]).max(axis=2)
    most_variance = policy.BARE_ON_A_LINE if points.dimensions == 1 else policy.BARE
    return Shares(nodes, of_mass, of_mass[Basis.POSTERIOR] * np.square(furthest), most_variance)
