"""A batch of multivariate normals, from their precisions."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.linalg import lapack

#: From this many parameters on, it pays to look for a diagonal part of the precision.
_MANY_PARAMETERS = 200
#: A parameter is a hub if it is linked to more than this share of all. Hubs are factorised densely, so an
#: arrow saves work only while they too are less than this share.
_HUB_SHARE = 0.25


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
    #: The columns of ``root`` that have entries off the diagonal, if they are few.
    hubs: np.ndarray | None = None

    @classmethod
    def of(cls, precision: np.ndarray, shift: np.ndarray) -> "Gaussian":
        """The density that is proportional to exp(shift · x - xᵀ precision x / 2), from (nodes, d, d) and (nodes, d).

        The precision is scaled to a unit diagonal by D. With D precision D = L Lᵀ, the root is D L⁻ᵀ.
        """
        is_hub = _find_hubs(precision) if shift.shape[1] >= _MANY_PARAMETERS else None
        if is_hub is not None:
            return cls._of_arrow(precision, shift, np.flatnonzero(is_hub), np.flatnonzero(~is_hub))
        scale = np.diagonal(precision, axis1=1, axis2=2) ** -0.5
        root = _inverse_roots(precision * scale[:, None] * scale[:, :, None])
        condition = np.einsum("bij,bij->bi", root, root).max(1)
        root *= scale[:, :, None]
        log_det = -2 * np.log(np.diagonal(root, axis1=1, axis2=2)).sum(1)
        return cls(_times_covariance(root, shift), root, log_det, condition)

    @classmethod
    def _of_arrow(cls, precision: np.ndarray, shift: np.ndarray, hubs: np.ndarray, rest: np.ndarray) -> "Gaussian":
        """The same, where the ``rest`` are independent given the ``hubs``, as random intercepts are given the slopes.

        With the precision [[H, Bᵀ], [B, D]] and D diagonal, the hubs have the marginal precision H - Bᵀ D⁻¹ B.
        Given them, the rest have the variances D⁻¹, and means that move by -D⁻¹ B times the hubs.
        """
        diagonal = precision[:, rest, rest]
        links = precision[:, rest[:, None], hubs]
        slopes = links / diagonal[..., None]
        marginal = cls.of(precision[:, hubs[:, None], hubs] - links.mT @ slopes, shift[:, hubs])

        hub_columns = np.empty((*shift.shape, len(hubs)))
        hub_columns[:, hubs] = marginal.root
        hub_columns[:, rest] = -slopes @ marginal.root
        root = np.zeros(precision.shape)
        root[:, :, hubs] = hub_columns
        root[:, rest, rest] = diagonal**-0.5

        mean = _times_covariance(hub_columns, shift)
        mean[:, rest] += shift[:, rest] / diagonal
        variance = np.square(hub_columns).sum(2)
        variance[:, rest] += 1 / diagonal
        condition = (variance * np.diagonal(precision, axis1=1, axis2=2)).max(1)
        return cls(mean, root, marginal.log_det + np.log(diagonal).sum(1), condition, hubs)

    @cached_property
    def covariance(self) -> np.ndarray:
        """(nodes, d, d)."""
        if self.hubs is None:
            return self.root @ self.root.mT
        hub_columns = self.root[:, :, self.hubs]
        rest = np.delete(np.arange(self.mean.shape[1]), self.hubs)
        covariance = hub_columns @ hub_columns.mT.copy()
        covariance[:, rest, rest] += np.square(self.root[:, rest, rest])
        return covariance


def _find_hubs(precision: np.ndarray) -> np.ndarray | None:
    """A (d,) mask of a few parameters without which the precision is diagonal, or None if there are no such."""
    linked = (precision != 0).any(0)
    link_counts = linked.sum(1)
    limit = int(_HUB_SHARE * len(linked))
    is_hub = link_counts > limit
    if not 0 < is_hub.sum() < limit:
        return None
    links_to_rest = link_counts - linked[:, is_hub].sum(1)
    only_to_itself = links_to_rest[~is_hub].max() == 1
    return is_hub if only_to_itself else None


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
