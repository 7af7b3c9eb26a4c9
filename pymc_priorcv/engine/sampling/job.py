"""What a sampler is asked for, and what it gives."""

from dataclasses import dataclass

import numpy as np

from pymc_priorcv.core import policy
from pymc_priorcv.model.density.joint import Hyper

#: ``points`` as (chain, draw, parameter) in unconstrained space, and statistics as (chain, draw).
Arrays = dict[str, np.ndarray]
#: Up to this many parameters ``root`` is a matrix. Beyond it, a product with one at each step costs too much.
DENSE = 150


@dataclass(frozen=True)
class Job:
    """One fit. The sampler moves in coordinates v, where the point is ``centre + root @ v``.

    Attributes
    ----------
    weights
        (observations,): multiplies each one's log-likelihood. A zero leaves it out.
    root
        A matrix, or its diagonal alone if there are more than ``DENSE`` parameters.
    draws, thin
        Each chain makes ``draws * thin`` draws, and keeps one in ``thin``.
    native
        Whether the density is compiled by numba. Otherwise NumPy runs it.
    correlated
        Whether tuning should look for correlations that the root may have missed.
    depth
        A trajectory has at most two to this power of steps.
    starts
        (chains, parameters) points at which an ensemble of short chains may start.
    """

    hyper: Hyper
    weights: np.ndarray
    centre: np.ndarray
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
    depth: int = policy.DEPTH
    starts: np.ndarray | None = None

    def thinned(self, values: np.ndarray) -> np.ndarray:
        """Thin (chain, draw, ...) values, keeping the last of every ``thin`` draws."""
        return values[:, self.thin - 1 :: self.thin]


def has_diverged(arrays: Arrays) -> bool:
    """Whether too many of a fit's transitions diverged for its draws to be used."""
    return bool(arrays["diverging"].mean() > policy.DIVERGENT_LIMIT)


def unit_root(size: int) -> np.ndarray:
    """The identity, in the form that ``Job.root`` has for so many parameters."""
    return np.eye(size) if size <= DENSE else np.ones(size)
