"""Where the nodes of some lattices lie, the volume that each stands for, and the error of a sum over them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from pymc_priorcv.numerics.latent import cubature
from pymc_priorcv.numerics.latent.cubature import COSETS, Lattice


@dataclass(frozen=True)
class Nodes:
    """The nodes of some lattices, and the trial nodes.

    ``outer`` has their (nodes, k) values, ``lattice`` the index of each one's lattice, and ``rank`` its index within
    that. A trial node's rank is -1.

    With no outer parameters there are no lattices, and one node.
    """

    lattices: Sequence[Lattice]
    outer: np.ndarray
    lattice: np.ndarray
    rank: np.ndarray

    @classmethod
    def of(cls, lattices: Sequence[Lattice], trials: Sequence[np.ndarray]) -> Self:
        if not lattices:
            return cls([], np.zeros((1, 0)), np.zeros(1, int), np.zeros(1, int))
        none = cls([], np.zeros((0, len(lattices[0].shift))), np.zeros(0, int), np.zeros(0, int))
        return none.refined(lattices, trials)

    def refined(self, lattices: Sequence[Lattice], trials: Sequence[np.ndarray]) -> Self:
        """Return these nodes, followed by those that ``lattices`` have gained, and by new trial nodes.

        Each array in ``trials`` has (points, k) locations.
        """
        outer, owners, ranks = [self.outer], [self.lattice], [self.rank]
        for number, lattice in enumerate(lattices):
            first = self.lattices[number].count if number < len(self.lattices) else 0
            outer.append(lattice.points(first))
            owners.append(np.full(lattice.count - first, number))
            ranks.append(np.arange(first, lattice.count))
        if trials:
            places = np.vstack(trials)
            outer.append(places)
            # A trial node belongs to the lattice that is densest there.
            owners.append(np.argmax([lattice.log_density(places) for lattice in lattices], axis=0))
            ranks.append(np.full(len(places), -1))
        return type(self)(lattices, np.concatenate(outer), np.concatenate(owners), np.concatenate(ranks))

    def __len__(self) -> int:
        return len(self.outer)

    @cached_property
    def log_volumes(self) -> np.ndarray:
        """The log of the volume that each node stands for in a sum, as (nodes,). A trial node has no volume."""
        if not self.lattices:
            return np.zeros(1)
        return np.where(self.rank < 0, -np.inf, cubature.log_volumes(self.lattices, self.outer, self.lattice))

    @cached_property
    def log_spacings(self) -> np.ndarray:
        """The log of the volume that an ordinary node would have at each node's location, as (nodes,)."""
        return cubature.log_spacings(self.lattices, self.outer)

    def errors(self, influence: np.ndarray) -> np.ndarray:
        """Return the (rows, terms) components of the quadrature error of estimates with (rows, nodes) influences.

        Each lattice's terms come in turn. They contrast its cosets, which are interleaved sub-lattices.
        """
        return influence @ self._contrasts

    @cached_property
    def _contrasts(self) -> np.ndarray:
        """The (nodes, terms) matrix that takes influences to the components of their error."""
        if not self.lattices:
            return np.zeros((1, 0))
        counts = np.array([lattice.count for lattice in self.lattices])
        cosets = self.rank.clip(0) * COSETS // counts[self.lattice]
        contrasts = cubature.contrasts(self.outer.shape[1])[cosets]
        contrasts = np.column_stack([contrasts, cubature.outskirts(self.lattices, self.outer, self.lattice)])
        result = np.zeros((len(self), len(self.lattices), contrasts.shape[1]))
        result[np.arange(len(self)), self.lattice] = contrasts
        return result.reshape(len(self), -1)


def doubled(lattices: Sequence[Lattice], numbers: Sequence[int]) -> list[Lattice]:
    """Return the lattices, with twice as many nodes in those whose index is in ``numbers``."""
    return [replace(x, count=2 * x.count) if number in numbers else x for number, x in enumerate(lattices)]
