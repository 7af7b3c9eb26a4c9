"""What a sampler is asked for, and what it gives."""

from dataclasses import dataclass

import numpy as np

from ..model.density.joint import Theta

#: ``points`` as (chain, draw, parameter) in unconstrained space, and statistics as (chain, draw).
Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Job:
    """One fit. The sampler moves in coordinates v, where the point is ``center + root @ v``.

    ``weights`` multiplies each observation's log-likelihood. With ``native`` the
    density is compiled by numba, and otherwise run by NumPy. One draw in ``thin`` is kept.
    ``correlated`` asks tuning to find correlations that the root may have missed.
    """

    theta: Theta
    weights: np.ndarray
    center: np.ndarray
    root: np.ndarray
    seed: int
    draws: int
    tune: int
    chains: int
    cores: int | None
    target_accept: float
    native: bool
    thin: int = 1
    correlated: bool = False


#: Up to this many parameters ``root`` is a matrix, and beyond it a diagonal.
DENSE = 150


def unit_root(size: int) -> np.ndarray:
    return np.eye(size) if size <= DENSE else np.ones(size)
