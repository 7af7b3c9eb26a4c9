"""The matrix A of a linear predictor η = A x + c, dense or sparse, and the Gaussian that it informs."""

from dataclasses import dataclass, field, replace
from functools import cached_property, reduce

import numpy as np
from scipy import sparse
from scipy.linalg import lapack

#: A tall matrix is multiplied in strips of this many rows, which stay in the cache.
_STRIP = 2048
#: From this many parameters on, it pays to look for a diagonal part of the precision.
_WIDE = 200


@dataclass(frozen=True)
class Gaussian:
    """``mean`` is (nodes, d), and ``root`` @ ``root``ᵀ the covariance. All is NaN at a node that has none.

    ``log_det`` is that of the precision, and ``condition`` bounds its condition number at a unit diagonal.
    """

    mean: np.ndarray
    root: np.ndarray
    log_det: np.ndarray
    condition: np.ndarray
    #: The columns of ``root`` that have entries off the diagonal, if they are few.
    full: np.ndarray | None = None

    @classmethod
    def of(cls, precision: np.ndarray, shift: np.ndarray) -> "Gaussian":
        """From exp(shift · x - xᵀ precision x / 2)."""
        if shift.shape[1] >= _WIDE:
            linked = (precision != 0).any(0)
            hubs = linked.sum(1) > len(linked) // 4
            if 0 < hubs.sum() < len(hubs) // 4 and (linked.sum(1) - linked[:, hubs].sum(1))[~hubs].max() == 1:
                return cls._of_arrow(precision, shift, np.flatnonzero(hubs), np.flatnonzero(~hubs))
        scale = np.diagonal(precision, axis1=1, axis2=2) ** -0.5
        root = precision * scale[:, None] * scale[:, :, None]
        for matrix, finite in zip(root, np.isfinite(root).all((1, 2))):
            factor, failed = lapack.dpotrf(matrix.T, lower=True, overwrite_a=True) if finite else (matrix, 1)
            matrix[:] = np.nan if failed else lapack.dtrtri(factor, lower=True, overwrite_c=True)[0].T
        condition = np.einsum("bij,bij->bi", root, root).max(1)
        root *= scale[:, :, None]
        log_det = -2 * np.log(np.diagonal(root, axis1=1, axis2=2)).sum(1)
        return cls((root @ (shift[:, None] @ root).mT)[..., 0], root, log_det, condition)

    @classmethod
    def _of_arrow(cls, precision: np.ndarray, shift: np.ndarray, hubs: np.ndarray, rest: np.ndarray) -> "Gaussian":
        """Where all but some ``hubs`` are independent given those, as random intercepts are."""
        own, links = precision[:, rest, rest], precision[:, rest[:, None], hubs]
        slopes = links / own[..., None]
        small = cls.of(precision[:, hubs[:, None], hubs] - links.mT @ slopes, shift[:, hubs])
        columns, root = np.empty((*shift.shape, len(hubs))), np.zeros(precision.shape)
        columns[:, hubs], columns[:, rest] = small.root, -slopes @ small.root
        root[:, :, hubs], root[:, rest, rest] = columns, own**-0.5
        mean, variance = (columns @ (shift[:, None] @ columns).mT)[..., 0], np.square(columns).sum(2)
        mean[:, rest] += shift[:, rest] / own
        variance[:, rest] += 1 / own
        condition = (variance * np.diagonal(precision, axis1=1, axis2=2)).max(1)
        return cls(mean, root, small.log_det + np.log(own).sum(1), condition, hubs)

    @cached_property
    def covariance(self) -> np.ndarray:
        if self.full is None:
            return self.root @ self.root.mT
        columns, rest = self.root[:, :, self.full], np.delete(np.arange(self.mean.shape[1]), self.full)
        covariance = columns @ columns.mT.copy()
        covariance[:, rest, rest] += np.square(self.root[:, rest, rest])
        return covariance


@dataclass(frozen=True)
class Dense:
    """``values`` is (nodes, n, d), with one node where A is the same at all."""

    values: np.ndarray

    def take(self, nodes: np.ndarray) -> "Dense":
        return self if len(self.values) == 1 else replace(self, values=self.values[nodes])

    def times(self, x: np.ndarray) -> np.ndarray:
        """A x, from (nodes, d, columns) to (nodes, n, columns)."""
        return self.values @ x

    def back(self, r: np.ndarray) -> np.ndarray:
        """Aᵀ r, from (nodes, n) to (nodes, d)."""
        return (r[:, None] @ self.values)[:, 0]

    def gram(self, t: np.ndarray) -> np.ndarray:
        """(nodes, d, d): Aᵀ diag(t) A."""
        parts = ((self.values[:, rows] * t[:, rows, None]).mT @ self.values[:, rows] for rows in self._strips())
        return reduce(np.add, parts)

    def _strips(self) -> list[slice]:
        return [slice(first, first + _STRIP) for first in range(0, self.values.shape[1], _STRIP)]

    def rows(self, index: np.ndarray | slice) -> np.ndarray:
        """(nodes, *index, d): some rows of A."""
        return self.values[:, index]

    def variances(self, gaussian: Gaussian) -> np.ndarray:
        """(nodes, n): the diagonal of A Σ Aᵀ."""
        whites = (self.values[:, rows] @ gaussian.root for rows in self._strips())
        return np.concatenate([np.einsum("bnd,bnd->bn", white, white) for white in whites], axis=1)

    def blocks(self, gaussian: Gaussian, index: np.ndarray) -> np.ndarray:
        """(nodes, blocks, m, m): the parts of A Σ Aᵀ for the rows in each of the (blocks, m) index."""
        white = (self.values[:, index.ravel()] @ gaussian.root).reshape(len(gaussian.root), *index.shape, -1)
        return white @ white.mT


@dataclass(frozen=True)
class Pattern:
    """The (n, k) columns in which each row of A may have entries, out of ``size``."""

    columns: np.ndarray
    size: int

    @cached_property
    def singles(self) -> sparse.csr_array:
        return scatter(self.columns, self.size)

    @cached_property
    def pairs(self) -> sparse.csr_array:
        return scatter(self.columns[:, :, None] * self.size + self.columns[:, None], self.size**2)


def scatter(places: np.ndarray, size: int) -> sparse.csr_array:
    return sparse.csr_array((np.ones(places.size), (places.ravel(), np.arange(places.size))), (size, places.size))


@dataclass(frozen=True)
class Sparse(Dense):
    """``values`` is (nodes, n, k), at the pattern's columns."""

    pattern: Pattern

    def times(self, x: np.ndarray) -> np.ndarray:
        return (self.values[:, :, None] @ x[:, self.pattern.columns])[:, :, 0]

    def back(self, r: np.ndarray) -> np.ndarray:
        return (self.pattern.singles @ (self.values * r[..., None]).reshape(len(r), -1).T).T

    def gram(self, t: np.ndarray) -> np.ndarray:
        products = (self.values * t[..., None])[..., None] * self.values[:, :, None]
        return (self.pattern.pairs @ products.reshape(len(t), -1).T).T.reshape(len(t), self.pattern.size, -1)

    def rows(self, index: np.ndarray | slice) -> np.ndarray:
        return _spread(self.values[:, index], self.pattern.columns[index], self.pattern.size)

    def variances(self, gaussian: Gaussian) -> np.ndarray:
        columns = self.pattern.columns
        local = gaussian.covariance[:, columns[:, :, None], columns[:, None]]
        return (np.einsum("bnjk,bnk->bnj", local, np.broadcast_to(self.values, local.shape[:3])) * self.values).sum(2)

    def blocks(self, gaussian: Gaussian, index: np.ndarray) -> np.ndarray:
        # A group's rows share most of their columns, so only those few rows of Σ are gathered.
        columns, values = self.pattern.columns[index].reshape(len(index), -1), self.values[:, index]
        order = np.argsort(columns, axis=1)
        slots = np.empty_like(order)
        ranks = np.cumsum(np.diff(np.take_along_axis(columns, order, 1), axis=1, prepend=-1) > 0, axis=1) - 1
        np.put_along_axis(slots, order, ranks, 1)
        used = np.zeros((len(index), slots.max() + 1), dtype=int)
        np.put_along_axis(used, slots, columns, 1)
        local = _spread(values, slots.reshape(*index.shape, -1), used.shape[1])
        return local @ gaussian.covariance[:, used[:, :, None], used[:, None]] @ local.mT


def _spread(values: np.ndarray, columns: np.ndarray, size: int) -> np.ndarray:
    """Dense rows of this size, from (nodes, ..., k) values at (..., k) columns."""
    rows, places = np.zeros((*values.shape[:-1], size)), np.indices(columns.shape[:-1])
    for slot in range(columns.shape[-1]):
        rows[(slice(None), *places, columns[..., slot])] += values[..., slot]
    return rows


@dataclass(frozen=True)
class Latent:
    """The prior exp(shift · x - xᵀ precision x / 2), and the predictor design x + offset."""

    precision: np.ndarray
    shift: np.ndarray
    design: Dense
    offset: np.ndarray
    #: The factors last asked for, with their posterior. Updates end on the ones that are then used.
    _last: list = field(default_factory=list)

    def take(self, nodes: np.ndarray) -> "Latent":
        precision = self.precision if len(self.precision) == 1 else self.precision[nodes]
        return Latent(precision, self.shift[nodes], self.design.take(nodes), self.offset[nodes])

    def posterior(self, t: np.ndarray, nu: np.ndarray) -> tuple[Gaussian, np.ndarray]:
        """Under a factor exp(ν η - t η² / 2) for each of the (nodes, n) sites: x's Gaussian, and η's mean."""
        if not (self._last and np.array_equal(t, self._last[0]) and np.array_equal(nu, self._last[1])):
            shift = self.shift + self.design.back(nu - t * self.offset)
            gaussian = Gaussian.of(self.precision + self.design.gram(t), shift)
            means = self.design.times(gaussian.mean[..., None])[..., 0] + self.offset
            self._last[:] = t.copy(), nu.copy(), gaussian, means
        return self._last[2], self._last[3]
