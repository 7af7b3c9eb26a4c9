"""Check the lattices at places that their nodes do not reach.

Nodes say nothing of places where none falls. So some *trial* nodes lie far out. They have no volume, but show what
weight a node would have there. While that is small everywhere, the lattices miss little and their errors are honest.
Where it is large, the lattices miss real mass. Such a region is called *unsampled*, and needs a lattice of its own.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from pymc_priorcv.core import policy
from pymc_priorcv.core.criteria import Basis
from pymc_priorcv.engine.conditionals.base import Conditional
from pymc_priorcv.engine.points.posteriors import Posteriors
from pymc_priorcv.model.candidate import Candidate
from pymc_priorcv.numerics.frames import Frame
from pymc_priorcv.numerics.latent.ascent import rays_from
from pymc_priorcv.numerics.latent.cubature import Lattice

from .precision import moments

if TYPE_CHECKING:
    from .lattices import Lattices

#: A trial node is not worth solving where every prior is this many nats lower than at the lattice's centre.
_RULED_OUT = 30
#: Nor is a ray along which every posterior has fallen this far by its second point. A normal one falls by 72.
_FALLEN = 40


def rays(
    conditional: Conditional, families: Sequence[Sequence[Candidate]], lattices: Sequence[Lattice]
) -> list[np.ndarray]:
    """Return, for each lattice, the (points, k) locations of trial nodes on straight rays from its centre.

    Only those at which one of these candidates may have mass are kept.
    """
    return [_worth_trying(conditional, families, lattice.peak) for lattice in lattices]


def _worth_trying(conditional: Conditional, families: Sequence[Sequence[Candidate]], peak: Frame) -> np.ndarray:
    """Return the points on a mode's rays, except where every prior, or every posterior on the ray, is negligible."""
    places, candidates = rays_from(peak), [candidate for family in families for candidate in family]
    priors = conditional.outer_log_priors(candidates, np.vstack([peak.centre, *places]))
    rise = (priors[:, 1:] - priors[:, :1]).reshape(len(candidates), *places.shape[:2])

    # A family has one evidence, which is read under its first candidate. Where it is undefined, the ray is kept.
    read, sizes = np.vstack([peak.centre, places[1]]), [len(family) for family in families]
    each = [family[0] for family in families for _ in read]
    heights = conditional.log_posterior(each, np.tile(read, (len(families), 1))).reshape(len(families), -1)
    of_first_prior = rise[np.cumsum(sizes) - sizes, 1]
    of_evidence = np.where(np.isfinite(heights[:, 1:]), heights[:, 1:] - heights[:, :1] - of_first_prior, np.nan)
    has_fallen = (rise[:, 1] + of_evidence.repeat(sizes, axis=0) < -_FALLEN).all(axis=0)
    return places[(rise > -_RULED_OUT).any(axis=0) & ~has_fallen]


@dataclass(frozen=True)
class Shares:
    """The shares of a posterior's mass and variance that an ordinary node would hold at each of the trial ``nodes``.

    The arrays are (candidates, trials).

    ``of_mass`` is the largest among the posteriors of each basis, and ``of_variance`` among the outer parameters.
    """

    nodes: np.ndarray
    of_mass: Mapping[Basis, np.ndarray]
    of_variance: np.ndarray
    most_variance: float = policy.UNSAMPLED_SHARE

    def lacks_mass(self, basis: Basis) -> np.ndarray:
        """Return whether each candidate has a trial node with too large a share of the mass, on this basis."""
        return np.asarray((self.of_mass[basis] > policy.UNSAMPLED_SHARE).any(axis=1))

    @property
    def lacks_variance(self) -> np.ndarray:
        """Whether each candidate has a trial node with too large a share of an outer parameter's variance."""
        return np.asarray((self.of_variance > self.most_variance).any(axis=1))

    def unsampled(self, basis: Basis) -> list[dict[int, float]]:
        """Return, for each candidate, the trial nodes that show missed mass, each with its largest share.

        Only those count that matter to its estimates, or to its score on this basis.
        """
        of_mass = [shares for kind, shares in self.of_mass.items() if kind in (Basis.POSTERIOR, basis)]
        largest = np.fmax.reduce([np.zeros(self.of_variance.shape), *of_mass])
        is_unsampled = (largest > policy.UNSAMPLED_SHARE) | (self.of_variance > self.most_variance)
        shares = np.fmax(largest, self.of_variance)
        return [dict(zip(self.nodes[own].tolist(), row[own])) for own, row in zip(is_unsampled, shares)]


def shares(points: "Lattices", posteriors: Posteriors, without_data: bool = True) -> Shares:
    """Compute the share of each posterior's mass and variance that an ordinary node would hold at each trial node.

    With qₗ a lattice's density of nodes, a node at θ would have the weight ω = p(θ | y) / Σₗ qₗ.

    Without some data that is ω r / E[r], for the ratio r of the two posteriors. At z standard deviations from a
    parameter's mean, its share of the variance is ω z². A failed node shows nothing. The posteriors that leave
    data out are included only if ``without_data`` is set.
    """
    on_trial = points.nodes.rank < 0
    on_trial[list(points.cleared)] = False
    nodes = np.flatnonzero(on_trial)
    if not len(nodes):
        return Shares(nodes, {}, np.zeros((len(posteriors.candidates), 0)))
    solution, family = points.terms.solution, points.family_of(posteriors.candidates)

    def at_trials(values: np.ndarray) -> np.ndarray:
        return points.by_family(values)[:, nodes]

    log_masses = points.log_priors(posteriors.candidates)[:, nodes] + at_trials(solution.log_evidence)[family]
    log_weights = log_masses + points.nodes.log_spacings[nodes] - posteriors.weights.log_total[:, None]
    log_weights[at_trials(points.terms.failed)[family]] = -np.inf

    of_mass = {Basis.POSTERIOR: np.exp(log_weights)}
    for basis, sign, values in ((Basis.LEAVE_OUT, -1, solution.held_out), (Basis.FOLDS, 1, solution.folds)):
        if without_data and values is not None:
            log_ratios, log_means = sign * at_trials(values), posteriors.tilted(basis).values
            largest = [(log_ratios[number] - own).max(axis=1) for number, own in zip(family, log_means)]
            of_mass[basis] = np.exp(log_weights + largest)

    mean, sd = moments(points.by_node(posteriors.weights.values), points.nodes.outer)
    furthest = (np.abs(points.nodes.outer[nodes] - mean[:, None]) / sd[:, None]).max(axis=2)
    most_variance = policy.UNSAMPLED_SHARE_ON_A_LINE if points.dimensions == 1 else policy.UNSAMPLED_SHARE
    return Shares(nodes, of_mass, of_mass[Basis.POSTERIOR] * np.square(furthest), most_variance)
