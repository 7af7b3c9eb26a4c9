"""A centre and a square root of a covariance: the one way in which the package says where a posterior lies."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class Frame:
    """The coordinates z of x = centre + root z. Under a normal approximation, z is standard normal.

    ``centre`` is (..., k), and ``root`` is (..., k, k).
    """

    centre: np.ndarray
    root: np.ndarray

    def at(self, z: np.ndarray) -> np.ndarray:
        """The points x with these (..., k) coordinates."""
        return self.centre + times(self.root, z)

    def coordinates(self, points: np.ndarray) -> np.ndarray:
        """The (..., k) coordinates z of some points."""
        offsets = points - self.centre
        if self.root.ndim == 2:
            return np.linalg.solve(self.root, offsets.T).T
        return np.linalg.solve(self.root, offsets[..., None])[..., 0]

    def distance(self, points: np.ndarray) -> np.ndarray:
        """(...,): the Mahalanobis distance |z| of some points from the centre."""
        return np.linalg.norm(self.coordinates(points), axis=-1)


def times(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Many products of tiny matrices and vectors, which are fastest column by column."""
    return sum(matrices[..., k] * vectors[..., k, None] for k in range(matrices.shape[-1]))  # type: ignore[return-value]
