"""A reweighted criterion and its gradient in the hyperparameters."""

import numpy as np
from scipy.optimize import approx_fprime

from ... import policy
from ...criteria import CV, FREE_ENERGY
from ...numerics import tails
from ...numerics.moments import Moments
from ...surface import Surface
from .folded import Folded
from .pooled import Pooled

#: The penalty, in nats, on the squared log of the shortfall in coverage.
_STIFFNESS = 5


def coverage_at(surface: Surface, pooled: Pooled, point: np.ndarray) -> float:
    """The effective sample size at a point of the cube, as a fraction of one fit's draws."""
    weights = pooled.weights([surface.candidate(point)])[0][0]
    return float(tails.effective_size(weights)) / surface.problem.settings.total_draws


def objective(surface: Surface, pooled: Pooled, point: np.ndarray) -> tuple[float, np.ndarray]:
    """The criterion in nats, penalised beyond the fits' reach, and its gradient in the cube.

    A draw's influence is also the criterion's derivative in that draw's log prior.
    """
    problem, candidate = surface.problem, surface.candidate(point)
    criterion = problem.settings.criterion
    log_weights, log_z = pooled.log_weights([candidate])
    [weights], extra = np.exp(log_weights), np.zeros(len(point))

    def log_integral(at: np.ndarray) -> float:
        return problem.log_integral(surface.candidate(at))[0]

    if criterion is FREE_ENERGY:
        value, influence = log_integral(point) - log_z[0], -weights
        if problem.settings.log_normalizer:
            extra = approx_fprime(point, log_integral, np.where(point < 0.5, 1e-7, -1e-7))
    elif criterion is CV:
        folded = Folded(pooled, problem.splits, log_weights)
        value, influence = folded.losses.sum(), folded.influence()[0]
    else:
        moments = Moments(log_weights, pooled.stream(), pooled.low, pooled.high)
        value = (moments.iscv() if criterion.leaves_out else moments.waic()).sum()
        influence = moments.influence(criterion.leaves_out, pooled.stream())[0]
    size = tails.effective_size(weights)
    excess = max(0.0, np.log(policy.SEARCH_REACH * problem.settings.total_draws / size))
    influence = influence + 4 * _STIFFNESS * excess * (size * weights**2 - weights)
    slopes = candidate.density.hyper_gradient(pooled.points, influence, candidate.theta)
    return value + _STIFFNESS * excess**2, surface.pull_back(point, slopes) + extra
