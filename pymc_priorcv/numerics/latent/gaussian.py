"""A batch of multivariate normals, from their precisions."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.linalg import lapack


@dataclass(frozen=True)
class Gaussian:
    """``mean`` is (nodes, d), and ``root`` @ ``root``ᵀ the covariance. All is NaN at a node that has none.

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
        root = _inverse_roots(precision * scale[:, None] * scale[:, :, None])
        condition = np.einsum("bij,bij->bi", root, root).max(1)
        root *= scale[:, :, None]
        log_det = -2 * np.log(np.diagonal(root, axis1=1, axis2=2)).sum(1)
        return cls(_times_covariance(root, shift), root, log_det, condition)

    def deviations(self, normals: np.ndarray) -> np.ndarray:
        """(nodes, rows, d) draws less the mean, from standard normal ones."""
        return normals @ self.root.mT

    def times_covariance(self, rows: np.ndarray) -> np.ndarray:
        """(nodes, rows, d) vectors times the covariance."""
        return self.deviations(rows @ self.root)

    def submatrices(self, index: np.ndarray) -> np.ndarray:
        """(nodes, sets, m, m): the rows and columns of the covariance in each of the (sets, m) index."""
        return self.covariance[:, index[:, :, None], index[:, None]]

    @cached_property
    def covariance(self) -> np.ndarray:
        """(nodes, d, d)."""
        return self.root @ self.root.mT


def _inverse_roots(matrices: np.ndarray) -> np.ndarray:
    """Overwrite each of the (nodes, d, d) matrices L Lᵀ with L⁻ᵀ, or with NaN if it is not positive definite."""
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


def _times_covariance(root: np.ndarray, vector: np.ndarray) -> np.ndarray:
    """(nodes, d): root rootᵀ vector."""
    return (root @ (vector[:, None] @ root).mT)[..., 0]
