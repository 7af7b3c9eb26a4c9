"""A batch of multivariate normals, from their precisions."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.linalg import lapack

#: Up to this size, many matrices are factorised sooner together, a row at a time, than by a call of LAPACK for each.
#: They are many from so many for each row on.
_SMALL, _MANY_FOR_EACH_ROW = 12, 8


@dataclass(frozen=True)
class Gaussian:
    """A multivariate normal at each node, held as its mean and a square root of its covariance.

    ``mean`` is (nodes, d), and ``root`` @ ``root``ᵀ the covariance. All is NaN at a node whose precision is not
    positive definite.

    ``log_det`` is that of the precision. ``condition`` is the largest variance inflation factor, maxᵢ Σᵢᵢ Σ⁻¹ᵢᵢ.
    It is within a factor d² of the condition number of the precision at a unit diagonal.
    """

    mean: np.ndarray
    root: np.ndarray
    log_det: np.ndarray
    condition: np.ndarray

    @classmethod
    def of(cls, precision: np.ndarray, shift: np.ndarray) -> "Gaussian":
        """The density that is proportional to exp(shift · x - xᵀ precision x / 2), from (nodes, d, d) and (nodes, d).

        The precision is scaled to a unit diagonal by D. With D precision D = L Lᵀ, the root is D L⁻ᵀ.
        """
        scale = np.diagonal(precision, axis1=1, axis2=2) ** -0.5
        scaled = precision * scale[:, None]
        scaled *= scale[:, :, None]
        root = _inverse_roots(scaled)
        condition = np.einsum("bij,bij->bi", root, root).max(1)
        root *= scale[:, :, None]
        log_det = -2 * np.log(np.diagonal(root, axis1=1, axis2=2)).sum(1)
        return cls(_times_covariance(root, shift), root, log_det, condition)

    def deviations(self, normals: np.ndarray) -> np.ndarray:
        """Turn (nodes, rows, d) standard normal draws into draws of this normal, less its mean."""
        return normals @ self.root.mT

    def times_covariance(self, rows: np.ndarray) -> np.ndarray:
        """Multiply (nodes, rows, d) vectors by the covariance."""
        return self.deviations(rows @ self.root)

    def submatrices(self, index: np.ndarray) -> np.ndarray:
        """Return the covariance of each set of parameters in the (sets, m) index, as (nodes, sets, m, m)."""
        return self.covariance[:, index[:, :, None], index[:, None]]

    @property
    def variances(self) -> np.ndarray:
        """The marginal variances, as (nodes, d)."""
        return np.einsum("bij,bij->bi", self.root, self.root)

    @cached_property
    def covariance(self) -> np.ndarray:
        """The covariance matrices, as (nodes, d, d)."""
        return self.root @ self.root.mT


def _inverse_roots(matrices: np.ndarray) -> np.ndarray:
    """Return the inverse transposed Cholesky factor L⁻ᵀ of each of the (nodes, d, d) matrices L Lᵀ.

    It is NaN for a matrix that is not positive definite. The matrices may be overwritten.
    """
    count, size, _ = matrices.shape
    if size <= _SMALL and count >= _MANY_FOR_EACH_ROW * size:
        return _inverse_roots_together(matrices)
    for matrix, finite in zip(matrices, np.isfinite(matrices).all((1, 2))):
        if not finite:
            matrix[:] = np.nan
            continue
        # The transpose has Fortran's order, so LAPACK makes no copy.
        factor, failed = lapack.dpotrf(matrix.T, lower=True, overwrite_a=True)
        if failed:
            matrix[:] = np.nan
        else:
            matrix[:] = lapack.dtrtri(factor, lower=True, overwrite_c=True)[0].T
    return matrices


def _inverse_roots_together(matrices: np.ndarray) -> np.ndarray:
    """Return L⁻ᵀ for many small matrices M = L Lᵀ at once, or NaN for one that is not positive definite.

    It uses the outer product form of Cholesky's method on [M | I]. Eliminating below the diagonal leaves [Lᵀ | L⁻¹].
    """
    count, size, _ = matrices.shape
    rows = np.zeros((size, 2 * size, count))
    rows[:, :size], rows[:, size:] = matrices.transpose(1, 2, 0), np.eye(size)[..., None]
    with np.errstate(all="ignore"):
        for j in range(size):
            live = slice(j, size + j + 1)
            rows[j, live] /= np.sqrt(rows[j, j])
            rows[j + 1 :, live] -= rows[j, j + 1 : size, None] * rows[j, live]
    roots = np.ascontiguousarray(rows[:, size:].transpose(2, 1, 0))
    roots[~np.isfinite(roots).all(axis=(1, 2))] = np.nan
    return roots


def _times_covariance(root: np.ndarray, vector: np.ndarray) -> np.ndarray:
    """Multiply each node's vector by its covariance root rootᵀ, giving (nodes, d)."""
    return (root @ (vector[:, None] @ root).mT)[..., 0]
