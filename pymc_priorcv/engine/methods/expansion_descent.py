"""Minimise WAICR or WAICRS over a box of hyperparameters, within the region where the expansion is reliable."""

from collections.abc import Sequence

import numpy as np

from pymc_priorcv.core.policy import MAX_CURVATURE, MAX_SHIFT
from pymc_priorcv.engine.surface import Surface, minimise
from pymc_priorcv.model.density.domain import stack
from pymc_priorcv.watanabe.tensors import Expansion
from pymc_priorcv.watanabe.waicr import Asymptotics

#: The expansion's limits act as penalties that begin at this share of them. The penalties are so stiff that a
#: minimum stays inside the limits themselves.
_INSIDE, _STIFFNESS = 0.97, 1e3
#: L-BFGS takes at most this many steps.
_STEPS = 300
#: From a minimum that cannot be trusted, these shares of the way back to the start are tried. Most are short,
#: because the loss is lowest near the minimum.
_RETREATS = np.concatenate([[0], np.geomspace(0.002, 1, 30)])
#: A limit holds the search back if the loss still falls by more than this, in nats per side of the cube, and a step
#: of this share of a side downhill cannot be trusted.
_LEAST_SLOPE, _STEP_BEYOND = 1e-2, 0.02


class Descent:
    """Minimise M / n over the unit cube that stands for a box of hyperparameters. M is the mean over ``expansions``."""

    def __init__(self, surface: Surface, asymptotics: Asymptotics, expansions: Sequence[Expansion]) -> None:
        self.surface, self.asymptotics, self.expansions = surface, asymptotics, expansions
        self.A = np.mean([e.A for e in expansions], axis=0)
        self.B = np.mean([e.B for e in expansions], axis=0)
        self.C = np.mean([e.C for e in expansions], axis=0)

    def run(self, start: np.ndarray) -> np.ndarray:
        """Return the minimum found from ``start`` or, if it is untrusted, the best trusted point on the line back."""
        point = minimise(self.objective, start, _STEPS)
        # The penalties know nothing of a prior's kinks and spikes, so the minimum may lie near one.
        path = start + (1 - _RETREATS)[:, None] * (point - start)
        if self._is_trusted(path[0]):
            return point
        return path[self._losses(path).argmin()]

    def is_limited(self, point: np.ndarray) -> bool:
        """Whether the loss goes on falling from this point into priors for which the expansion is unreliable."""
        _, slope = self.objective(point, stiffness=0)
        steepest = np.abs(slope).max()
        if not steepest > _LEAST_SLOPE:  # Or it is NaN.
            return False
        beyond = (point - _STEP_BEYOND * slope / steepest).clip(0, 1)
        return not self._is_trusted(beyond)

    def _is_trusted(self, point: np.ndarray) -> bool:
        return bool(np.isfinite(self._losses(point[None])[0]))

    def _losses(self, points: np.ndarray) -> np.ndarray:
        """Return M at each point of the cube, as (points,), or infinity where it cannot be trusted."""
        terms = self.asymptotics.prior_terms(self.surface.at(points).contenders, self.expansions)
        return np.where([bool(doubt) for doubt in terms.status()], np.inf, terms.relation.mean(1))

    def objective(self, point: np.ndarray, stiffness: float = _STIFFNESS) -> tuple[float, np.ndarray]:
        """Return M / n plus the penalties for too strong a prior, and its gradient in the cube.

        The value depends on the hyperparameters only through the log prior's gradient g (d,) and Hessian H (d, d)
        at the MLE. So its derivatives in g and H are found here, and PyTensor completes the chain rule.
        """
        asymptotics, hyper = self.asymptotics, self.surface.candidate(point).hyper
        derivatives, count = asymptotics.derivatives, asymptotics.count
        [slope], [hessian] = derivatives.prior_terms(asymptotics.mle, stack([hyper]))
        if not np.isfinite(hessian).all():
            return np.inf, np.zeros(len(point))
        loss = (slope @ self.A @ slope + (self.B * hessian).sum() + self.C @ slope) / count
        shift_penalty, shift_by_slope = _shift_penalty(asymptotics.expansion, slope, stiffness)
        curvature_penalty, curvature_by_hessian = _curvature_penalty(asymptotics.expansion, hessian, stiffness)
        by_slope = (2 * self.A @ slope + self.C) / count + shift_by_slope
        by_hessian = self.B / count + curvature_by_hessian
        gradient = derivatives.hyper_gradient(asymptotics.mle, hyper, by_slope, by_hessian)
        return loss + shift_penalty + curvature_penalty, self.surface.pull_back(point, gradient)


def _shift_penalty(expansion: Expansion, slope: np.ndarray, stiffness: float) -> tuple[float, np.ndarray]:
    """Return the penalty on a prior that moves the mode too far, and its derivative in the prior's gradient g.

    It is ``stiffness`` times the squared excess of the shift s = √(2 gᵀAg / n) over its limit.
    """
    shift = expansion.shift(slope)
    excess = float(shift - _INSIDE * MAX_SHIFT)
    if excess > 0:
        # The derivative of s in g is 2 A g / (n s).
        return stiffness * excess**2, 4 * stiffness * excess * expansion.A @ slope / (expansion.count * shift)
    return 0.0, np.zeros(len(slope))


def _curvature_penalty(expansion: Expansion, hessian: np.ndarray, stiffness: float) -> tuple[float, np.ndarray]:
    """Return the penalty on a prior that is too curved, and its derivative in the prior's Hessian H.

    It is ``stiffness`` times the summed squared excess of the eigenvalues of VᵀHV / n over their limit.
    """
    eigenvalues, eigenvectors = np.linalg.eigh(expansion.relative_curvature(hessian))
    excess = np.sign(eigenvalues) * (np.abs(eigenvalues) - _INSIDE * MAX_CURVATURE).clip(min=0)
    # The derivative in H of the eigenvalue with eigenvector u is (V u)(V u)ᵀ / n.
    vectors = expansion.directions @ eigenvectors
    return stiffness * excess @ excess, 2 * stiffness * (vectors * excess) @ vectors.T / expansion.count
