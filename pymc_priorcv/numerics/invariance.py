"""Test whether draws come from a density that is known up to a constant.

One Metropolis step from a true draw gives a pair whose order cannot be told, so the change in any
statistic is symmetric about zero. From other draws the step drifts towards the density. This needs
no gradient, and holds at kinks and walls.
"""

from collections.abc import Callable

import numpy as np
from scipy import linalg, stats

#: The chance that true draws fail. They then cost one new fit.
FALSE_ALARM = 1e-3
_BATCHES = 40
#: Changes are clipped here, so that a few large ones cannot hide a steady drift.
_CLIP = 3.0
#: With more parameters than this, the proposal has no correlations.
_DENSE = 1000


def is_invariant(points: np.ndarray, log_density: Callable[[np.ndarray], np.ndarray]) -> bool:
    """Whether (chain, draw, parameter) draws are consistent with the density."""
    rng, size = np.random.default_rng(0), points.shape[-1]
    if (np.ptp(points, axis=(0, 1)) == 0).any():
        return False
    # The proposal for each half is fitted to the other, so that it does not depend on the draw that it moves.
    halves = [half.reshape(-1, size) for half in np.array_split(points, 2, axis=1)]
    # Long steps show the most, but with many parameters only short ones are accepted.
    steps = (1.0, 0.5, min(0.2, size**-0.5))
    batches = np.concatenate([_drifts(own, other, log_density, steps, rng) for own, other in (halves, halves[::-1])])
    error = batches.std(0, ddof=1) / np.sqrt(len(batches))
    # Half of the false alarms go to the two statistics of the whole density, and half to those of each parameter.
    tests = len(steps) * np.r_[2, 2, np.full(2 * size, 2 * size)]
    limit = stats.t.isf(FALSE_ALARM / 4 / tests, len(batches) - 1)
    return bool((np.abs(batches.mean(0)) <= limit * error).all())


def _drifts(
    draws: np.ndarray,
    others: np.ndarray,
    log_density: Callable[[np.ndarray], np.ndarray],
    steps: tuple[float, ...],
    rng: np.random.Generator,
) -> np.ndarray:
    """(batch, step, statistic): the mean change under a proposal that keeps a Gaussian fitted to ``others``.

    The statistics are the log ratio of the density to that Gaussian, which exposes Gaussian
    approximations, the log-density, and each whitened parameter and its square.
    """
    center, scale = others.mean(0), np.maximum(others.std(0), 1e-150)
    root = _correlation_root((others - center) / scale)
    white = (draws - center) / scale
    if root is not None:
        white = linalg.solve_triangular(root, white.T, lower=True).T
    level, drifts = log_density(draws), []
    for step in steps:
        moved = np.sqrt(1 - step**2) * white + step * rng.normal(size=white.shape)
        rise = log_density(center + scale * (moved if root is None else moved @ root.T)) - level
        ratio = rise + (moved**2 - white**2).sum(1) / 2
        accepted = -rng.exponential(size=len(draws)) < ratio
        changes = np.where(accepted[:, None], np.c_[ratio, rise, moved - white, moved**2 - white**2], 0)
        drifts.append([batch.mean(0) for batch in np.array_split(changes.clip(-_CLIP, _CLIP), _BATCHES // 2)])
    return np.swapaxes(drifts, 0, 1)


def _correlation_root(standard: np.ndarray) -> np.ndarray | None:
    """The Cholesky factor of the correlations, shrunk as far as there are too few draws to know them."""
    count, size = standard.shape
    if size > _DENSE:
        return None
    shrinkage = 1e-9 if count > 10 * size else size / (size + count)
    return np.linalg.cholesky((1 - shrinkage) * standard.T @ standard / count + shrinkage * np.eye(size))
