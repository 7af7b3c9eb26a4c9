"""Coordinates in which a posterior is nearly white, for its chains to move in."""

from dataclasses import dataclass

import numpy as np

from .job import DENSE


@dataclass(frozen=True)
class Frame:
    """A point is ``center + root @ v``. Tuning is shorter where these are ``accurate``."""

    center: np.ndarray
    root: np.ndarray
    accurate: bool = False


def root_of(rows: np.ndarray, correlated: bool = True) -> np.ndarray:
    """A square root of the covariance ``rows.T @ rows``, or of its diagonal, in the form that a fit takes."""
    scale = np.maximum(np.linalg.norm(rows, axis=0), 1e-12)
    if len(scale) > DENSE or not correlated:
        return scale if len(scale) > DENSE else np.diag(scale)
    # The symmetric root keeps each coordinate close to its parameter, for nutpie's own adaptation.
    sizes, vectors = np.linalg.eigh((rows / scale).T @ (rows / scale))
    return scale[:, None] * (vectors * np.sqrt(sizes.clip(1e-10))) @ vectors.T
