"""Minimise a criterion in the hyperparameters by reweighting fixed points, and renew the points as the search moves.

The points' *reach* at a candidate is their effective number, as a share of that of a well-covered posterior. A penalty
keeps each descent where the reach is large enough.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from pymc_priorcv.core import policy
from pymc_priorcv.core.criteria import Basis
from pymc_priorcv.engine.points.base import Points
from pymc_priorcv.engine.points.posteriors import Posteriors
from pymc_priorcv.engine.scoring.estimators import ESTIMATORS
from pymc_priorcv.engine.surface import Surface, minimise
from pymc_priorcv.model.candidate import Candidate
from pymc_priorcv.numerics import tails

#: A descent that ends with more reach than this was not stopped by the penalty, which acts just below SEARCH_REACH.
WITHIN_REACH = 1.05 * policy.SEARCH_REACH
#: The penalty, in nats, on the squared log of the shortfall in effective points.
_STIFFNESS = 5
#: The most steps of one descent.
_STEPS = 60
#: In the unit cube. Differences are taken over this step, which is long beside the noise of an iterative solve.
#: A descent that moves less has stalled.
_DIFFERENCE = 2e-3
#: With differences, a descent stops at a step that gains less than this share of its whole gain, or of a nat.
_LEAST_GAIN = 1e-4


def descend(surface: Surface, start: np.ndarray, points_near: Callable[[Candidate], Points | None]) -> np.ndarray:
    """Return a point of the unit cube near ``start`` where the criterion is least.

    Each round gets points for the present candidate, and minimises the penalised criterion on them. The rounds end once
    the search stalls, or stops without being held back by the penalty.
    """
    point = start
    for _ in range(policy.SEARCH_MOVES):
        points, before = points_near(surface.candidate(point)), point
        if points is None:
            break
        if _has_gradient(surface, points):
            point = minimise(partial(objective, surface, points), point, _STEPS)
        else:
            baseline = _penalised(surface, points, point)
            point = minimise(partial(_by_differences, surface, points, baseline), point, _STEPS, _LEAST_GAIN)
        stalled = np.abs(point - before).max() < _DIFFERENCE
        if stalled or _reach(_posterior(surface, points, point)) > WITHIN_REACH:
            break
    return point


def _has_gradient(surface: Surface, points: Points) -> bool:
    """Whether the hyperparameters enter the criterion through the prior's weights alone."""
    settings = surface.problem.settings
    if settings.log_normalizer and settings.criterion.basis is Basis.EVIDENCE:
        return False
    corners = np.zeros(surface.box.size), np.ones(surface.box.size)
    return all(points.terms.serves(surface.candidate(corner)) for corner in corners)


def _posterior(surface: Surface, points: Points, point: np.ndarray) -> Posteriors:
    """Return the points weighted for the candidate at this point of the cube, without Pareto smoothing."""
    candidate = surface.candidate(point)
    own = points if points.terms.serves(candidate) else points.moved_to(candidate)
    return Posteriors(own, [candidate], smoothing=False)


def _reach(posterior: Posteriors) -> float:
    """Return the effective number of points, as a share of that of a well-covered posterior."""
    return float(tails.effective_size(posterior.weights.values[0])) / posterior.points.fit_size


def _shortfall(posterior: Posteriors) -> float:
    """Return the log of the factor by which the reach falls short of ``policy.SEARCH_REACH``, or zero."""
    return max(0.0, np.log(policy.SEARCH_REACH) - np.log(_reach(posterior)))


def objective(surface: Surface, points: Points, point: np.ndarray) -> tuple[float, np.ndarray]:
    """Return the criterion in nats plus the penalty for too few effective points, and its gradient in the cube.

    The gradient is Σₛ influenceₛ ∇ log prior(θₛ). The penalty is c max(0, log(wanted / n))², where n = 1 / Σ w²,
    and the derivative of log n in a point's log weight is 2 (w - n w²).
    """
    posterior = _posterior(surface, points, point)
    [candidate], [weights] = posterior.candidates, posterior.weights.values
    loss, shortfall = ESTIMATORS[surface.problem.settings.criterion](posterior), _shortfall(posterior)
    of_log_size = 2 * (weights - tails.effective_size(weights) * np.square(weights))
    influence = loss.influence()[0] - 2 * _STIFFNESS * shortfall * of_log_size
    slopes = candidate.density.hyper_gradient(points.locations, influence, candidate.hyper)
    return loss.parts.sum() + _STIFFNESS * shortfall**2, surface.pull_back(point, slopes)


def _penalised(surface: Surface, points: Points, point: np.ndarray) -> float:
    """Return the value of :func:`objective`, without its gradient."""
    posterior = _posterior(surface, points, point)
    loss = ESTIMATORS[surface.problem.settings.criterion](posterior)
    return loss.parts.sum() + _STIFFNESS * _shortfall(posterior) ** 2


def _by_differences(surface: Surface, points: Points, baseline: float, point: np.ndarray) -> tuple[float, np.ndarray]:
    """Return the penalised criterion less ``baseline``, and its gradient by central differences within the cube."""
    gradient = np.empty(len(point))
    for axis, step in enumerate(_DIFFERENCE * np.eye(len(point))):
        above, below = (point + step).clip(0, 1), (point - step).clip(0, 1)
        rise = _penalised(surface, points, above) - _penalised(surface, points, below)
        gradient[axis] = rise / (above[axis] - below[axis])
    return _penalised(surface, points, point) - baseline, gradient
