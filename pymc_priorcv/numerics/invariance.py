"""Test whether draws come from a density that is known up to a constant.

One Metropolis step from a true draw gives a pair whose order cannot be told, so the change in any
statistic is symmetric about zero. From other draws the step drifts towards the density. This needs
no gradient, and holds at kinks and at the bounds of the support.
"""

from collections.abc import Callable

import numpy as np
from scipy import linalg, stats

#: The chance that true draws fail. They then cost one new fit.
FALSE_ALARM = 1e-3
#: Errors come from the means of this many batches of consecutive draws, which allows for their autocorrelation.
_BATCHES = 40
#: Changes are clipped here, so that a few large ones cannot hide a steady drift.
_CLIP = 3.0
#: With more parameters than this, the proposal has no correlations.
_DENSE = 1000
#: The lengths of the proposals, where 1 is an independent draw. Long steps show the most, but with many parameters
#: only short ones are accepted, so the last is cut to 1 / √parameters.
_LONG, _MEDIUM, _SHORT = 1.0, 0.5, 0.2
#: With more draws per parameter than this, correlations are shrunk only by enough to keep them positive definite.
_DRAWS_PER_PARAMETER, _LEAST_SHRINKAGE = 10, 1e-9
#: A parameter that stands still gets this scale, whose inverse can still be squared.
_SMALLEST_SCALE = 1e-150


def is_invariant(points: np.ndarray, log_density: Callable[[np.ndarray], np.ndarray]) -> bool:
    """Whether (chain, draw, parameter) draws are consistent with the density.

    Each statistic's mean change, at each length of step, gets a two-sided t test against zero. Bonferroni's
    correction keeps the chance of any false alarm below ``FALSE_ALARM``.
    """
    rng, size = np.random.default_rng(0), points.shape[-1]
    if (np.ptp(points, axis=(0, 1)) == 0).any():
        return False
    steps = (_LONG, _MEDIUM, min(_SHORT, size**-0.5))
    # The proposal for each half is fitted to the other, so that it does not depend on the draw that it moves.
    first, second = (half.reshape(-1, size) for half in np.array_split(points, 2, axis=1))
    batches = np.concatenate(
        [_drifts(first, second, log_density, steps, rng), _drifts(second, first, log_density, steps, rng)]
    )
    error = batches.std(0, ddof=1) / np.sqrt(len(batches))
    # Half of the false alarms go to the two statistics of the whole density, and half to those of each parameter.
    family_sizes = np.array([2, 2 * size])
    tests_in_family = len(steps) * np.repeat(family_sizes, family_sizes)
    one_tail = FALSE_ALARM / 2 / tests_in_family / 2
    limit = stats.t.isf(one_tail, len(batches) - 1)
    return bool((np.abs(batches.mean(0)) <= limit * error).all())


def _drifts(
    draws: np.ndarray,
    others: np.ndarray,
    log_density: Callable[[np.ndarray], np.ndarray],
    steps: tuple[float, ...],
    rng: np.random.Generator,
) -> np.ndarray:
    """Take a Metropolis step from each draw, and return the mean change in some statistics, by batch of draws.

    The result is (batch, step, statistic). The proposal leaves invariant a Gaussian that is fitted to ``others``.

    The statistics are the log ratio of the density to that Gaussian, which exposes Gaussian
    approximations, the log-density, and each whitened parameter and its square.

    From a whitened draw z, a step s proposes z' = √(1 - s²) z + s ε with ε standard normal. That is reversible
    under the Gaussian, so it is accepted with probability min(1, exp(r)), where
    r = log p(z') - log p(z) + (|z'|² - |z|²) / 2.
    """
    center, scale = others.mean(0), np.maximum(others.std(0), _SMALLEST_SCALE)
    root = _correlation_root((others - center) / scale)
    white = (draws - center) / scale
    if root is not None:
        white = linalg.solve_triangular(root, white.T, lower=True).T
    current = log_density(draws)
    drifts = []
    for step in steps:
        moved = np.sqrt(1 - step**2) * white + step * rng.normal(size=white.shape)
        correlated = moved if root is None else moved @ root.T
        density_change = log_density(center + scale * correlated) - current
        square_change = moved**2 - white**2
        log_ratio = density_change + square_change.sum(1) / 2
        # The log of a uniform variable is minus an exponential one.
        accepted = -rng.exponential(size=len(draws)) < log_ratio
        proposed = np.column_stack([log_ratio, density_change, moved - white, square_change])
        changes = np.where(accepted[:, None], proposed, 0).clip(-_CLIP, _CLIP)
        drifts.append([batch.mean(0) for batch in np.array_split(changes, _BATCHES // 2)])
    return np.swapaxes(drifts, 0, 1)


def _correlation_root(standard: np.ndarray) -> np.ndarray | None:
    """Return the Cholesky factor of the correlations of standardised draws, or None past ``_DENSE`` parameters.

    The correlations are shrunk towards zero where there are too few draws to estimate them.
    """
    count, size = standard.shape
    if size > _DENSE:
        return None
    shrinkage = _LEAST_SHRINKAGE if count > _DRAWS_PER_PARAMETER * size else size / (size + count)
    return np.linalg.cholesky((1 - shrinkage) * standard.T @ standard / count + shrinkage * np.eye(size))
