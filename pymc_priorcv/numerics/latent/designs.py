"""The design matrix A of a linear predictor η = A x + c, dense or sparse, and the posterior of x.

There are n entries of η, the *sites*, and d entries of x, whose covariance is Σ.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np
from scipy import sparse

from .arrows import Arrow, ArrowGaussian
from .gaussian import Gaussian

Normal = Gaussian | ArrowGaussian

#: A tall matrix is multiplied in strips of this many rows, which stay in the cache.
_STRIP = 2048
#: Likewise, nodes are multiplied together while the product has about this many values.
_CACHED = 60_000


@dataclass(frozen=True)
class Dense:
    """A dense design matrix A at each node. ``values`` is (nodes, n, d), with one node where A is the same at all."""

    values: np.ndarray

    def take(self, nodes: np.ndarray) -> "Dense":
        """Return the matrix at these nodes only."""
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
        if len(self.values) == 1 and t.size and (t == t[:, :1]).all():  # As in a regression with one noise.
            return t[:, :1, None] * (self.values.mT @ self.values)
        parts = ((self.values[:, rows] * t[:, rows, None]).mT @ self.values[:, rows] for rows in self._strips())
        return reduce(np.add, parts)

    def _strips(self) -> list[slice]:
        return [slice(first, first + _STRIP) for first in range(0, max(1, self.values.shape[1]), _STRIP)]

    def rows(self, index: np.ndarray | slice) -> np.ndarray:
        """Return some rows of A, as (nodes, *index, d)."""
        return self.values[:, index]

    def variances(self, gaussian: Normal) -> np.ndarray:
        """Return the variance of each entry of η, the diagonal of A Σ Aᵀ, as (nodes, n)."""
        root, (_, n, d) = gaussian.root, self.values.shape
        values, result = np.broadcast_to(self.values, (len(root), n, d)), np.empty((len(root), n))
        step = max(1, _CACHED // max(1, n * d))
        for nodes in (slice(first, first + step) for first in range(0, len(root), step)):
            for rows in self._strips():
                white = values[nodes, rows] @ root[nodes]
                result[nodes, rows] = np.einsum("bnd,bnd->bn", white, white)
        return result

    def blocks(self, gaussian: Normal, index: np.ndarray) -> np.ndarray:
        """Return the covariance of η within each block of sites, as (nodes, blocks, m, m).

        These are the parts of A Σ Aᵀ for the rows in each of the (blocks, m) index.
        """
        white = self.values[:, index.ravel()] @ gaussian.root
        white = white.reshape(len(gaussian.root), *index.shape, -1)
        return white @ white.mT


@dataclass(frozen=True)
class Pattern:
    """The sparsity pattern of A: the (n, k) columns in which each row may have entries, out of ``size``.

    A column may be repeated. A slot that is ``empty`` holds zero, whichever column it names.
    """

    columns: np.ndarray
    size: int
    empty: np.ndarray | bool = False

    @cached_property
    def sum_by_column(self) -> sparse.csr_array:
        """The (d, n k) matrix that adds each entry of A into its column."""
        return scatter(self.columns, self.size)

    @cached_property
    def sum_by_pair(self) -> sparse.csr_array:
        """The (d², n k²) matrix that adds each product of two entries of a row into their pair of columns."""
        return scatter(self.columns[:, :, None] * self.size + self.columns[:, None], self.size**2)

    @property
    def filled(self) -> sparse.csr_array:
        """The (n, d) matrix that is 1 where A may have an entry."""
        rows, slots = np.nonzero(~np.broadcast_to(self.empty, self.columns.shape))
        return sparse.csr_array((np.ones(len(rows)), (rows, self.columns[rows, slots])), (len(self.columns), self.size))


class Packing:
    """The indices that map a sparse design and a sparse prior into a packed arrow precision (see ``arrows``).

    No row may repeat a column.
    """

    def __init__(self, arrow: Arrow, design: Pattern, prior: Pattern) -> None:
        self.arrow = arrow
        #: The pairs of slots in a row of the design, each once.
        self._first, self._second = np.triu_indices(design.columns.shape[1])
        # What is zero may fall anywhere, and two leaves meet only in an empty slot.
        self._places = arrow.places(design.columns[:, self._first], design.columns[:, self._second]).T.clip(0)
        self._sum_products = scatter(self._places, arrow.length).tocsc()
        rows = np.arange(prior.size)[:, None]
        self._in_lower = (arrow.rank[rows] >= arrow.rank[prior.columns]) & ~np.asarray(prior.empty)
        self._prior_places = arrow.places(rows, prior.columns)[self._in_lower]

    @classmethod
    def of(cls, design: Pattern | None, prior: Pattern | None) -> "Packing | None":
        """Build the packing, or return None unless both matrices are sparse and form an arrow that saves time."""
        if design is None or prior is None:
            return None
        arrow = Arrow.of((design.filled.T @ design.filled + prior.filled + prior.filled.T).tocsr())
        return cls(arrow, design, prior) if arrow else None

    def _products(self, values: np.ndarray) -> np.ndarray:
        """Multiply each pair of entries in each row of the design's (nodes, n, k) values, giving (nodes, pairs, n)."""
        by_slot = np.ascontiguousarray(values.mT)
        return by_slot[:, self._first] * by_slot[:, self._second]

    def precision(self, prior: np.ndarray, values: np.ndarray, t: np.ndarray) -> np.ndarray:
        """Return the posterior precision, the prior's plus Aᵀ diag(t) A, packed as (nodes, length).

        ``prior`` and ``values`` are the stored entries of the prior's precision and of A.
        """
        products = (self._products(values) * t[:, None]).reshape(len(t), -1)
        packed = np.array([self._sum_products @ own for own in products])
        packed[:, self._prior_places] += prior[:, self._in_lower]
        return packed

    def variances(self, values: np.ndarray, gaussian: ArrowGaussian) -> np.ndarray:
        """Return the variances of η, the diagonal of A Σ Aᵀ, as (nodes, n). A pair of different slots counts twice."""
        terms = gaussian.packed.take(self._places, axis=1) * self._products(values)
        return np.where(self._first == self._second, 1.0, 2.0) @ terms


def scatter(places: np.ndarray, size: int) -> sparse.csr_array:
    """Return the (size, items) matrix with 1 at each item's place. A product with it sums the items by place."""
    return sparse.csr_array((np.ones(places.size), (places.ravel(), np.arange(places.size))), (size, places.size))


def summed(adder: sparse.csr_array, items: np.ndarray) -> np.ndarray:
    """Flatten each node's items and sum them by a matrix from :func:`scatter`, giving (nodes, size)."""
    return (adder @ items.reshape(len(items), -1).T).T


@dataclass(frozen=True)
class Sparse(Dense):
    """A sparse design matrix A at each node, whose methods give the same results as those of :class:`Dense`.

    ``values`` is (nodes, n, k), at the pattern's columns.
    """

    pattern: Pattern
    packing: Packing | None = None

    def times(self, x: np.ndarray) -> np.ndarray:
        if x.shape[2] == 1:
            return np.einsum("...k,...k->...", self.values, x[..., 0].take(self.pattern.columns, axis=1))[..., None]
        return (self.values[:, :, None] @ x[:, self.pattern.columns])[:, :, 0]

    def transposed_times(self, r: np.ndarray) -> np.ndarray:
        return summed(self.pattern.sum_by_column, self.values * r[..., None])

    def gram(self, t: np.ndarray) -> np.ndarray:
        products = weighted_products(self.values, t)
        return summed(self.pattern.sum_by_pair, products).reshape(len(t), self.pattern.size, -1)

    def rows(self, index: np.ndarray | slice) -> np.ndarray:
        return _dense_rows(self.values[:, index], self.pattern.columns[index], self.pattern.size)

    def variances(self, gaussian: Normal) -> np.ndarray:
        if self.packing and isinstance(gaussian, ArrowGaussian):
            return self.packing.variances(self.values, gaussian)
        covariances = gaussian.submatrices(self.pattern.columns)
        values = np.broadcast_to(self.values, covariances.shape[:3])
        return (np.einsum("bnjk,bnk->bnj", covariances, values) * self.values).sum(2)

    def blocks(self, gaussian: Normal, index: np.ndarray) -> np.ndarray:
        # A block's rows share most of their columns, so only those few rows of Σ are gathered.
        used, slots = _distinct_by_row(self.pattern.columns[index].reshape(len(index), -1))
        rows = _dense_rows(self.values[:, index], slots.reshape(*index.shape, -1), used.shape[1])
        return rows @ gaussian.submatrices(used) @ rows.mT


def weighted_products(values: np.ndarray, t: np.ndarray) -> np.ndarray:
    """Return the weighted outer product tᵢ aᵢ aᵢᵀ of each row aᵢ of (nodes, n, k) values, as (nodes, n, k, k)."""
    return (values * t[..., None])[..., None] * values[:, :, None]


def _distinct_by_row(columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """``np.unique`` with its inverse, for each row at once. The distinct values are padded with the least."""
    order = np.argsort(columns, axis=1)
    is_new = np.diff(np.take_along_axis(columns, order, 1), axis=1, prepend=-1) > 0
    inverse = np.empty_like(order)
    np.put_along_axis(inverse, order, np.cumsum(is_new, axis=1) - 1, 1)
    distinct = columns.min(axis=1, keepdims=True).repeat(inverse.max() + 1, axis=1)
    np.put_along_axis(distinct, inverse, columns, 1)
    return distinct, inverse


def _dense_rows(values: np.ndarray, columns: np.ndarray, size: int) -> np.ndarray:
    """Expand sparse rows to dense (nodes, ..., size) ones, from (nodes, ..., k) values at (..., k) columns."""
    rows = np.zeros((*values.shape[:-1], size))
    row_index = np.indices(columns.shape[:-1])
    for slot in range(columns.shape[-1]):
        rows[(slice(None), *row_index, columns[..., slot])] += values[..., slot]
    return rows


class _Posterior(NamedTuple):
    t: np.ndarray
    nu: np.ndarray
    gaussian: Normal
    means: np.ndarray


@dataclass
class Latent:
    """The Gaussian part of a model at each node: the prior of x, and the linear predictor η = design x + offset.

    The prior is proportional to exp(shift · x - xᵀ precision x / 2).
    """

    precision: Dense
    shift: np.ndarray
    design: Dense
    offset: np.ndarray
    #: The posterior last asked for. Expectation propagation ends on the one that its caller then needs.
    _last: _Posterior | None = field(default=None, init=False, repr=False)

    def take(self, nodes: np.ndarray) -> "Latent":
        return Latent(self.precision.take(nodes), self.shift[nodes], self.design.take(nodes), self.offset[nodes])

    def posterior(self, t: np.ndarray, nu: np.ndarray) -> tuple[Normal, np.ndarray]:
        """The posterior of x and the (nodes, n) means of η, under a factor exp(ν η - t η² / 2) for each site.

        The factors add Aᵀ diag(t) A to the precision, and Aᵀ (ν - t c) to the shift.
        """
        last = self._last
        if last is not None and np.array_equal(t, last.t) and np.array_equal(nu, last.nu):
            return last.gaussian, last.means
        shift = self.shift + self.design.transposed_times(nu - t * self.offset)
        gaussian: Normal
        if isinstance(self.design, Sparse) and (packing := self.design.packing):
            precision = packing.precision(self.precision.values, self.design.values, t)
            gaussian = ArrowGaussian(packing.arrow, precision, shift)
        else:
            gaussian = Gaussian.of(self.precision.rows(slice(None)) + self.design.gram(t), shift)
        means = self.design.times(gaussian.mean[..., None])[..., 0] + self.offset
        self._last = _Posterior(t.copy(), nu.copy(), gaussian, means)
        return gaussian, means
