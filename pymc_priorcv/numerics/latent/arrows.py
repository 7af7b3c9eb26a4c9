"""A batch of normals in which many parameters are independent given the others, so that no (d, d) matrix is needed.

Call those the r *leaves*, and the others the h *hubs*. Random intercepts are leaves given the slopes, and of crossed
effects one factor's are, given the other's. The precision is then an *arrow* [[H, Bᵀ], [B, D]] with D diagonal.
The hubs have the marginal precision H - Bᵀ D⁻¹ B. Given them, the leaves have the variances D⁻¹, and means that
move by -D⁻¹ B times the hubs. That takes r h² operations in place of d³.

An arrow's entries are *packed* in a vector: the (d, h) columns of the hubs, and then the (r,) diagonal of the leaves.
Its rows have the hubs first.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from .gaussian import Gaussian

#: An arrow saves time from so many parameters on, if this share of them are leaves.
_FEWEST_PARAMETERS, _LEAST_SHARE = 24, 1 / 3


@dataclass(frozen=True)
class Arrow:
    """A split of the parameters into hubs and leaves, as the indices of each."""

    hubs: np.ndarray
    leaves: np.ndarray

    @classmethod
    def of(cls, links: sparse.csr_array) -> "Arrow | None":
        """Choose the leaves from a precision's (d, d) sparsity pattern, or return None if that would save no time.

        The parameters with the fewest links become leaves first.
        """
        size = links.shape[0]
        if size < _FEWEST_PARAMETERS:
            return None
        is_hub, is_leaf = np.zeros((2, size), dtype=bool)
        for place in np.argsort(np.diff(links.indptr), kind="stable"):
            if not is_hub[place]:
                is_hub[links.indices[links.indptr[place] : links.indptr[place + 1]]] = True
                is_leaf[place] = True
        is_leaf[0] &= not is_leaf.all()  # One hub at least spares every formula an empty case.
        if is_leaf.mean() < _LEAST_SHARE:
            return None
        return cls(np.flatnonzero(~is_leaf), np.flatnonzero(is_leaf))

    @cached_property
    def rank(self) -> np.ndarray:
        """Each parameter's row in the arrow, where the hubs come first, as (d,)."""
        return np.argsort(np.append(self.hubs, self.leaves))

    @property
    def length(self) -> int:
        """The number of packed entries."""
        return len(self.rank) * len(self.hubs) + len(self.leaves)

    def places(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Return the index in the packed vector of each pair of parameters' entry, on or below the diagonal.

        Two different leaves have no entry, and give -1.
        """
        h, ranks = len(self.hubs), (self.rank[first], self.rank[second])
        row, column = np.maximum(*ranks), np.minimum(*ranks)
        on_diagonal = np.where(row == column, len(self.rank) * h + row - h, -1)
        return np.where(column < h, row * h + column, on_diagonal)


class ArrowGaussian:
    """A batch of normals whose precision is an arrow, with the same methods as :class:`Gaussian`.

    It is built from a (nodes, length) packed precision, of which H has only its lower triangle.
    """

    def __init__(self, arrow: Arrow, precision: np.ndarray, shift: np.ndarray) -> None:
        self.arrow, h = arrow, len(arrow.hubs)
        columns = precision[:, : -len(arrow.leaves)].reshape(len(precision), -1, h)
        lower, B, D = columns[:, :h], columns[:, h:], precision[:, -len(arrow.leaves) :]
        self._diagonal = np.concatenate([np.diagonal(lower, axis1=1, axis2=2), D], axis=1)
        self._sd = D**-0.5
        #: (nodes, r, h): D^(-1/2) B.
        self._white = white = B * self._sd[..., None]

        white_shift = shift[:, arrow.leaves] * self._sd
        hub_shift = shift[:, arrow.hubs] - (white_shift[:, None] @ white)[:, 0]
        self._marginal = Gaussian.of(lower + np.tril(lower, -1).mT - white.mT @ white, hub_shift)
        self.mean = self._with_leaves(self._marginal.mean[:, None], white_shift[:, None])[:, 0]
        self.log_det = self._marginal.log_det + np.log(D).sum(axis=1)

    def _with_leaves(self, hubs: np.ndarray, white_leaves: np.ndarray) -> np.ndarray:
        """Complete values of the hubs with those of the leaves given them, as (nodes, rows, d).

        ``hubs`` is (nodes, rows, h). ``white_leaves`` is (nodes, rows, r): the part of each leaf that does not depend
        on the hubs, in its conditional standard deviations.
        """
        leaves = (white_leaves - hubs @ self._white.mT) * self._sd[:, None]
        return np.concatenate([hubs, leaves], axis=2)[..., self.arrow.rank]

    def deviations(self, normals: np.ndarray) -> np.ndarray:
        return self._with_leaves(
            self._marginal.deviations(normals[..., self.arrow.hubs]), normals[..., self.arrow.leaves]
        )

    def times_covariance(self, rows: np.ndarray) -> np.ndarray:
        white = rows[..., self.arrow.leaves] * self._sd[:, None]
        return self._with_leaves(
            self._marginal.times_covariance(rows[..., self.arrow.hubs] - white @ self._white), white
        )

    @cached_property
    def packed(self) -> np.ndarray:
        """The covariance at the places where the precision has entries, packed as (nodes, length)."""
        (nodes, r, h), of_hubs = self._white.shape, self._marginal.covariance
        crossed = self._white @ of_hubs
        variances = np.square(self._sd) * (1 + np.einsum("brh,brh->br", crossed, self._white))
        crossed *= -self._sd[..., None]
        return np.concatenate([of_hubs.reshape(nodes, h * h), crossed.reshape(nodes, r * h), variances], axis=1)

    @property
    def variances(self) -> np.ndarray:
        every = np.arange(len(self.arrow.rank))
        return self.packed[:, self.arrow.places(every, every)]

    @cached_property
    def condition(self) -> np.ndarray:
        return (self.variances * self._diagonal[:, self.arrow.rank]).max(axis=1)

    def submatrices(self, index: np.ndarray) -> np.ndarray:
        places = self.arrow.places(index[:, :, None], index[:, None])
        if (places < 0).any():
            return self.covariance[:, index[:, :, None], index[:, None]]
        return self.packed[:, places]

    @cached_property
    def root(self) -> np.ndarray:
        return self.deviations(np.eye(len(self.arrow.rank))[None]).mT

    @cached_property
    def covariance(self) -> np.ndarray:
        return self.times_covariance(np.eye(len(self.arrow.rank))[None])
