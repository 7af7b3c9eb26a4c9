"""Move the draws of a model with discrete parameters to the far values that a chain of short steps seldom reaches.

A switch point often has a slight mode far from the main one, with other values of the rates. It holds little of the
mass, but much of the variance. Every move here leaves the posterior as it is.
"""

from functools import partial

import numpy as np
from scipy import stats
from scipy.special import log_softmax

from pymc_priorcv.model.density.joint import Density, Hyper
from pymc_priorcv.model.probing import weighted_log_posterior
from pymc_priorcv.numerics import metropolis
from pymc_priorcv.numerics.frames import Frame
from pymc_priorcv.numerics.latent.ascent import ascend

#: One discrete parameter is enumerated this far beyond its draws, if there are at most so many other parameters.
_REACH, _MOST_CONTINUOUS = 150, 6
#: The proposals have so many degrees of freedom, and each draw is offered so many.
_FREEDOM, _OFFERS = 5, 8


@np.errstate(all="ignore")
def refreshed(density: Density, hyper: Hyper, weights: np.ndarray, draws: np.ndarray, seed: int) -> np.ndarray:
    """The (draws, parameters) after Metropolis steps, under these weights of the observations."""
    rng, log_density = np.random.default_rng(seed), partial(weighted_log_posterior, density, hyper, weights)
    is_discrete = density.discrete
    if is_discrete.sum() == 1 and 0 < (~is_discrete).sum() <= _MOST_CONTINUOUS and not density.periodic.any():
        draws = _by_enumeration(log_density, draws, int(is_discrete.argmax()), rng)
    return metropolis.moved(draws, log_density, partial(metropolis.jumps, is_discrete), rng)


def _by_enumeration(
    log_density: metropolis.LogDensity, draws: np.ndarray, place: int, rng: np.random.Generator
) -> np.ndarray:
    """Independence Metropolis steps, from Laplace's approximation at each value of the parameter at ``place``.

    A value is proposed in proportion to its approximate mass, and then the other parameters from Student's t about
    their mode given that value.
    """
    values, rest = draws[:, place], np.delete(draws, place, axis=1)
    tried = np.unique(np.add.outer(np.unique(values), np.arange(-_REACH, _REACH + 1)))

    def at(numbers: np.ndarray, others: np.ndarray) -> np.ndarray:
        points = np.insert(np.concatenate(others), place, tried[numbers].repeat(others.shape[1]), axis=1)
        return np.nan_to_num(log_density(points), nan=-np.inf, neginf=-np.inf).reshape(others.shape[:2])

    start = Frame(rest.mean(axis=0), np.diag(rest.std(axis=0)))
    if not (rest.std(axis=0).all() and (found := ascend(at, [start] * len(tried), np.arange(len(tried))))):
        return draws
    numbers, modes, log_masses = zip(*found)
    support, log_shares = tried[list(numbers)], log_softmax(log_masses)
    centres, roots = np.array([mode.centre for mode in modes]), np.array([mode.root for mode in modes])

    def log_ratio(points: np.ndarray) -> np.ndarray:
        """log p - log q, which is infinite where q proposes nothing."""
        own = support.searchsorted(points[:, place]).clip(max=len(support) - 1)
        white = np.linalg.solve(roots[own], (np.delete(points, place, axis=1) - centres[own])[..., None])[..., 0]
        log_q = log_shares[own] + stats.t.logpdf(white, _FREEDOM).sum(axis=1) - np.linalg.slogdet(roots)[1][own]
        return np.where(support[own] == points[:, place], log_density(points) - log_q, np.inf)

    current = log_ratio(draws)
    for _ in range(_OFFERS):
        own = rng.choice(len(support), len(draws), p=np.exp(log_shares))
        others = centres[own] + (roots[own] @ rng.standard_t(_FREEDOM, (*rest.shape, 1)))[..., 0]
        proposals = np.insert(others, place, support[own], axis=1)
        proposed = log_ratio(proposals)
        is_accepted = -rng.exponential(size=len(draws)) < proposed - current
        draws, current = np.where(is_accepted[:, None], proposals, draws), np.where(is_accepted, proposed, current)
    return draws
