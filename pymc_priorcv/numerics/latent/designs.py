"""The matrix A of a linear predictor η = A x + c, dense or sparse, and the Gaussian that it informs."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.linalg import lapack


@dataclass(frozen=True)
class Gaussian:
    """``mean`` is (nodes, d), and ``root`` @ ``root``ᵀ the covariance. All is NaN at a node that has none.

    ``log_det`` is that of the precision, and ``condition`` bounds its condition number at a unit diagonal.
    """

    mean: np.ndarray
    root: np.ndarray
    log_det: np.ndarray
    condition: np.ndarray

    @classmethod
    def of(cls, precision: np.ndarray, shift: np.ndarray) -> "Gaussian":
        """From exp(shift · x - xᵀ precision x / 2)."""
        scale = np.diagonal(precision, axis1=1, axis2=2) ** -0.5
        root = precision * scale[:, None] * scale[:, :, None]
        for matrix, finite in zip(root, np.isfinite(root).all((1, 2))):
            factor, failed = lapack.dpotrf(matrix.T, lower=True, overwrite_a=True) if finite else (matrix, 1)
            matrix[:] = np.nan if failed else lapack.dtrtri(factor, lower=True, overwrite_c=True)[0].T
        condition = np.einsum("bij,bij->bi", root, root).max(1)
        root *= scale[:, :, None]
        log_det = -2 * np.log(np.diagonal(root, axis1=1, axis2=2)).sum(1)
        return cls((root @ (shift[:, None] @ root).mT)[..., 0], root, log_det, condition)

    @cached_property
    def covariance(self) -> np.ndarray:
        return self.root @ self.root.mT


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
        return (self.values * t[..., None]).mT @ self.values

    def rows(self, index: np.ndarray | slice) -> np.ndarray:
        """(nodes, *index, d): some rows of A."""
        return self.values[:, index]

    def variances(self, gaussian: Gaussian) -> np.ndarray:
        """(nodes, n): the diagonal of A Σ Aᵀ."""
        white = self.values @ gaussian.root
        return np.einsum("bnd,bnd->bn", white, white)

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
        return _scatter(self.columns, self.size)

    @cached_property
    def pairs(self) -> sparse.csr_array:
        return _scatter(self.columns[:, :, None] * self.size + self.columns[:, None], self.size**2)


def _scatter(places: np.ndarray, size: int) -> sparse.csr_array:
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

    def take(self, nodes: np.ndarray) -> "Latent":
        precision = self.precision if len(self.precision) == 1 else self.precision[nodes]
        return Latent(precision, self.shift[nodes], self.design.take(nodes), self.offset[nodes])

    def posterior(self, t: np.ndarray, nu: np.ndarray) -> tuple[Gaussian, np.ndarray]:
        """Under a factor exp(ν η - t η² / 2) for each of the (nodes, n) sites: x's Gaussian, and η's mean."""
        gaussian = Gaussian.of(
            self.precision + self.design.gram(t), self.shift + self.design.back(nu - t * self.offset)
        )
        return gaussian, self.design.times(gaussian.mean[..., None])[..., 0] + self.offset
