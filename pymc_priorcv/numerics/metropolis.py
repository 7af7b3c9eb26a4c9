"""Move many draws at once by Metropolis steps, which bring them nearer to a density and never further from it.

References
----------
ter Braak (2006), A Markov chain Monte Carlo version of the genetic algorithm differential evolution.
"""

from collections.abc import Callable

import numpy as np

#: From (draws, parameters) to their (draws,) log-density.
LogDensity = Callable[[np.ndarray], np.ndarray]
#: From (draws, parameters) and a generator to symmetric proposals for their changes.
Proposer = Callable[[np.ndarray, np.random.Generator], np.ndarray]

STEPS = 40


def moved(draws: np.ndarray, log_density: LogDensity, propose: Proposer, rng: np.random.Generator) -> np.ndarray:
    """Each of the (draws, parameters) after ``STEPS`` steps of its own."""
    current = log_density(draws)
    for _ in range(STEPS):
        proposals = draws + propose(draws, rng)
        proposed = log_density(proposals)
        with np.errstate(invalid="ignore"):
            is_accepted = -rng.exponential(size=len(draws)) < proposed - current
        draws, current = np.where(is_accepted[:, None], proposals, draws), np.where(is_accepted, proposed, current)
    return draws


def differences(draws: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The difference of two other draws times 2.38 / √(2 d), which is the best step for a normal in d dimensions."""
    return 2.38 / np.sqrt(2 * draws.shape[1]) * (rng.permutation(draws) - rng.permutation(draws))


def jumps(is_discrete: np.ndarray, draws: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A whole jump of one discrete parameter. Its log length is uniform, up to ten times the range of the draws."""
    places = rng.choice(np.flatnonzero(is_discrete), len(draws))
    lengths = np.floor((10 * (1 + np.ptp(draws, axis=0)[places])) ** rng.random(len(draws)))
    result = np.zeros(draws.shape)
    result[np.arange(len(draws)), places] = rng.choice([-1, 1], len(draws)) * lengths
    return result
