"""A centre and a square root of a covariance: the one way in which the package says where a posterior lies."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class Frame:
    """A location and scale, which define standardised coordinates z by x = centre + root z.

    Under a normal approximation, ``root`` is a square root of the covariance and z is standard normal.

    ``centre`` is (..., k), and ``root`` is (..., k, k).
    """

    centre: np.ndarray
    root: np.ndarray

    def at(self, z: np.ndarray) -> np.ndarray:
        """Return the points x = centre + root z, for (..., k) coordinates z."""
        return self.centre + times(self.root, z)

    def coordinates(self, points: np.ndarray) -> np.ndarray:
        """The (..., k) coordinates z of some points."""
        offsets = points - self.centre
        if self.root.ndim == 2:
            return np.linalg.solve(self.root, offsets.T).T
        return np.linalg.solve(self.root, offsets[..., None])[..., 0]

    def distance(self, points: np.ndarray) -> np.ndarray:
        """Return the Mahalanobis distance |z| of each of the (..., k) points from the centre, as (...,)."""
        return np.linalg.norm(self.coordinates(points), axis=-1)


def times(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Multiply each of (..., k, k) matrices by its (..., k) vector. For tiny ones, column by column is fastest."""
    size = matrices.shape[-1]
    return sum(matrices[..., k] * vectors[..., k, None] for k in range(size))  # type: ignore[return-value]
