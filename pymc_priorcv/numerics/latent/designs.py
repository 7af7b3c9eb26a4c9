"""The design matrix A of a linear predictor η = A x + c, dense or sparse, and the posterior of x.

There are n entries of η, the *sites*, and d entries of x, whose covariance is Σ.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np
from scipy import sparse

from .gaussian import Gaussian

#: A tall matrix is multiplied in strips of this many rows, which stay in the cache.
_STRIP = 2048


@dataclass(frozen=True)
class Dense:
    """``values`` is (nodes, n, d), with one node where A is the same at all."""

    values: np.ndarray

    def take(self, nodes: np.ndarray) -> "Dense":
        if len(self.values) == 1:
            return self
        return replace(self, values=self.values[nodes])

    def times(self, x: np.ndarray) -> np.ndarray:
        """A x, from (nodes, d, columns) to (nodes, n, columns)."""
        return self.values @ x

    def transposed_times(self, r: np.ndarray) -> np.ndarray:
        """Aᵀ r, from (nodes, n) to (nodes, d)."""
        return (r[:, None] @ self.values)[:, 0]

    def gram(self, t: np.ndarray) -> np.ndarray:
        """Aᵀ diag(t) A, from (nodes, n) to (nodes, d, d)."""
        parts = ((self.values[:, rows] * t[:, rows, None]).mT @ self.values[:, rows] for rows in self._strips())
        return reduce(np.add, parts)

    def _strips(self) -> list[slice]:
        return [slice(first, first + _STRIP) for first in range(0, self.values.shape[1], _STRIP)]

    def rows(self, index: np.ndarray | slice) -> np.ndarray:
        """(nodes, *index, d): some rows of A."""
        return self.values[:, index]

    def variances(self, gaussian: Gaussian) -> np.ndarray:
        """(nodes, n): the diagonal of A Σ Aᵀ."""
        parts = []
        for rows in self._strips():
            white = self.values[:, rows] @ gaussian.root
            parts.append(np.einsum("bnd,bnd->bn", white, white))
        return np.concatenate(parts, axis=1)

    def blocks(self, gaussian: Gaussian, index: np.ndarray) -> np.ndarray:
        """(nodes, blocks, m, m): the parts of A Σ Aᵀ for the rows in each of the (blocks, m) index."""
        white = self.values[:, index.ravel()] @ gaussian.root
        white = white.reshape(len(gaussian.root), *index.shape, -1)
        return white @ white.mT


@dataclass(frozen=True)
class Pattern:
    """The (n, k) columns in which each row of A may have entries, out of ``size``. A column may be repeated."""

    columns: np.ndarray
    size: int

    @cached_property
    def sum_by_column(self) -> sparse.csr_array:
        """(d, n k): adds each entry into its column."""
        return scatter(self.columns, self.size)

    @cached_property
    def sum_by_pair(self) -> sparse.csr_array:
        """(d², n k²): adds each product of two entries of a row into their pair of columns."""
        return scatter(self.columns[:, :, None] * self.size + self.columns[:, None], self.size**2)


def scatter(places: np.ndarray, size: int) -> sparse.csr_array:
    """(size, items): 1 at each item's place, so that a product with it sums the items by place."""
    return sparse.csr_array((np.ones(places.size), (places.ravel(), np.arange(places.size))), (size, places.size))


def summed(adder: sparse.csr_array, items: np.ndarray) -> np.ndarray:
    """(nodes, size): each node's items, flattened and summed by a matrix from ``scatter``."""
    return (adder @ items.reshape(len(items), -1).T).T


@dataclass(frozen=True)
class Sparse(Dense):
    """``values`` is (nodes, n, k), at the pattern's columns. Each method gives what it does for the dense matrix."""

    pattern: Pattern

    def times(self, x: np.ndarray) -> np.ndarray:
        return (self.values[:, :, None] @ x[:, self.pattern.columns])[:, :, 0]

    def transposed_times(self, r: np.ndarray) -> np.ndarray:
        return summed(self.pattern.sum_by_column, self.values * r[..., None])

    def gram(self, t: np.ndarray) -> np.ndarray:
        products = weighted_products(self.values, t)
        return summed(self.pattern.sum_by_pair, products).reshape(len(t), self.pattern.size, -1)

    def rows(self, index: np.ndarray | slice) -> np.ndarray:
        return _dense_rows(self.values[:, index], self.pattern.columns[index], self.pattern.size)

    def variances(self, gaussian: Gaussian) -> np.ndarray:
        covariances = submatrices(gaussian.covariance, self.pattern.columns)
        values = np.broadcast_to(self.values, covariances.shape[:3])
        return (np.einsum("bnjk,bnk->bnj", covariances, values) * self.values).sum(2)

    def blocks(self, gaussian: Gaussian, index: np.ndarray) -> np.ndarray:
        # A block's rows share most of their columns, so only those few rows of Σ are gathered.
        used, slots = _distinct_by_row(self.pattern.columns[index].reshape(len(index), -1))
        rows = _dense_rows(self.values[:, index], slots.reshape(*index.shape, -1), used.shape[1])
        return rows @ submatrices(gaussian.covariance, used) @ rows.mT


def weighted_products(values: np.ndarray, t: np.ndarray) -> np.ndarray:
    """(nodes, n, k, k): tᵢ aᵢ aᵢᵀ for each row aᵢ of the (nodes, n, k) values."""
    return (values * t[..., None])[..., None] * values[:, :, None]


def submatrices(matrix: np.ndarray, index: np.ndarray) -> np.ndarray:
    """(nodes, sets, m, m): the rows and columns of a (nodes, d, d) matrix in each of the (sets, m) index."""
    return matrix[:, index[:, :, None], index[:, None]]


def _distinct_by_row(columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """``np.unique`` with its inverse, for each row at once. The distinct values are padded with zeros."""
    order = np.argsort(columns, axis=1)
    is_new = np.diff(np.take_along_axis(columns, order, 1), axis=1, prepend=-1) > 0
    inverse = np.empty_like(order)
    np.put_along_axis(inverse, order, np.cumsum(is_new, axis=1) - 1, 1)
    distinct = np.zeros((len(columns), inverse.max() + 1), dtype=int)
    np.put_along_axis(distinct, inverse, columns, 1)
    return distinct, inverse


def _dense_rows(values: np.ndarray, columns: np.ndarray, size: int) -> np.ndarray:
    """(nodes, ..., size), from (nodes, ..., k) values at (..., k) columns."""
    rows = np.zeros((*values.shape[:-1], size))
    row_index = np.indices(columns.shape[:-1])
    for slot in range(columns.shape[-1]):
        rows[(slice(None), *row_index, columns[..., slot])] += values[..., slot]
    return rows


class _Posterior(NamedTuple):
    t: np.ndarray
    nu: np.ndarray
    gaussian: Gaussian
    means: np.ndarray


@dataclass
class Latent:
    """The prior exp(shift · x - xᵀ precision x / 2), and the predictor η = design x + offset."""

    precision: np.ndarray
    shift: np.ndarray
    design: Dense
    offset: np.ndarray
    #: The posterior last asked for. Expectation propagation ends on the one that its caller then needs.
    _last: _Posterior | None = field(default=None, init=False, repr=False)

    def take(self, nodes: np.ndarray) -> "Latent":
        precision = self.precision if len(self.precision) == 1 else self.precision[nodes]
        return Latent(precision, self.shift[nodes], self.design.take(nodes), self.offset[nodes])

    def posterior(self, t: np.ndarray, nu: np.ndarray) -> tuple[Gaussian, np.ndarray]:
        """The posterior of x and the (nodes, n) means of η, under a factor exp(ν η - t η² / 2) for each site.

        The factors add Aᵀ diag(t) A to the precision, and Aᵀ (ν - t c) to the shift.
        """
        last = self._last
        if last is not None and np.array_equal(t, last.t) and np.array_equal(nu, last.nu):
            return last.gaussian, last.means
        shift = self.shift + self.design.transposed_times(nu - t * self.offset)
        gaussian = Gaussian.of(self.precision + self.design.gram(t), shift)
        means = self.design.times(gaussian.mean[..., None])[..., 0] + self.offset
        self._last = _Posterior(t.copy(), nu.copy(), gaussian, means)
        return gaussian, means
