"""A criterion as a function on the unit cube, for a method to descend."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import minimize

from pymc_priorcv.core.box import Box
from pymc_priorcv.model.candidate import Candidate

from .problem import Problem

#: L-BFGS-B first steps a unit length, so the cube is stretched to make that a small move.
_STRETCH = 20
#: In nats. It stands for an undefined value, from which a line search backs away as it cannot from infinity.
_UNDEFINED = 1e12


@dataclass(frozen=True)
class Surface:
    """Maps points of the unit cube to candidates, so that a criterion can be minimised over the cube.

    The candidates of ``problem`` share one density, whose hyperparameters range over ``box``.
    """

    problem: Problem
    box: Box

    def candidate(self, point: np.ndarray) -> Candidate:
        """Return the candidate whose hyperparameters this point of the cube stands for."""
        row = self.box.row(point)
        return replace(self.problem.contenders[0].with_values(row), row=row)

    def at(self, points: np.ndarray) -> Problem:
        """Return the problem of scoring only the candidates at these (points, hyperparameters) of the cube."""
        return self.problem.only([self.candidate(point) for point in points])

    def pull_back(self, point: np.ndarray, slopes: Sequence[np.ndarray]) -> np.ndarray:
        """Convert a gradient in the density's hyperparameters to a gradient in the cube's coordinates."""
        return self.box.pull_back(point, dict(zip(self.problem.contenders[0].variant.terms.hypers, slopes)))


def minimise(
    objective: Callable[[np.ndarray], tuple[float, np.ndarray]],
    start: np.ndarray,
    steps: int,
    least_gain: float = 1e-11,
) -> np.ndarray:
    """Minimise an objective over the unit cube by L-BFGS-B, and return the point that is reached.

    ``objective`` returns a value and its gradient. The search takes at most ``steps`` iterations, and stops once a
    step's relative gain is below ``least_gain``.
    """

    def stretched(x: np.ndarray) -> tuple[float, np.ndarray]:
        with np.errstate(all="ignore"):
            value, slope = objective(x / _STRETCH)
        if np.isfinite(value) and np.isfinite(slope).all():
            return value, slope / _STRETCH
        return _UNDEFINED, np.zeros_like(x)

    options = {"maxiter": steps, "maxfun": 2 * steps, "ftol": least_gain, "gtol": 1e-5}
    bounds = [(0, _STRETCH)] * len(start)
    result = minimize(stretched, _STRETCH * start, jac=True, method="L-BFGS-B", bounds=bounds, options=options)
    return result.x / _STRETCH
