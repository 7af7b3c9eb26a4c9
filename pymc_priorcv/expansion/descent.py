"""Follow the expansion over a box, and stay where it is reliable."""

from collections.abc import Sequence

import numpy as np

from ..model.density.domain import stack
from ..numerics.expansion import Expansion
from ..policy import MAX_CURVATURE, MAX_SHIFT
from ..surface import Surface, minimise
from .asymptotics import Asymptotics

#: The expansion's limits act as penalties that begin just inside them.
_INSIDE, _STIFFNESS = 0.97, 1e3


class Descent:
    def __init__(self, surface: Surface, asymptotics: Asymptotics, expansions: Sequence[Expansion]) -> None:
        self.surface, self.asymptotics, self.expansions = surface, asymptotics, expansions
        self.A, self.B, self.C = (np.mean([getattr(e, name) for e in expansions], axis=0) for name in "ABC")

    def run(self, start: np.ndarray) -> np.ndarray:
        point = minimise(self.objective, start, 300)
        # The penalties know nothing of kinks and spikes. Fall back along the path until none is near.
        path = start + (1 - np.r_[0, np.geomspace(0.002, 1, 30)])[:, None] * (point - start)
        return point if np.isfinite(self._losses(path[:1])[0]) else path[self._losses(path).argmin()]

    def is_limited(self, point: np.ndarray) -> bool:
        slope = self.objective(point, stiffness=0)[1]
        beyond = (point - 0.02 * slope / max(np.abs(slope).max(), 1e-300)).clip(0, 1)
        return bool(np.abs(slope).max() > 1e-2 and np.isinf(self._losses(beyond[None])[0]))

    def _losses(self, points: np.ndarray) -> np.ndarray:
        terms = self.asymptotics.prior_terms(self.surface.at(points).rows, self.expansions)
        return np.where([bool(doubt) for doubt in terms.status()], np.inf, terms.relation.mean(1))

    def objective(self, point: np.ndarray, stiffness: float = _STIFFNESS) -> tuple[float, np.ndarray]:
        """M / n with its penalties, and the gradient, which is that of a · ∇ψ + W : ∇²ψ at fixed a and W."""
        asymptotics, theta = self.asymptotics, self.surface.candidate(point).theta
        expansion, derivatives, count = asymptotics.expansion, asymptotics.derivatives, asymptotics.count
        slope, hessian = (x[0] for x in derivatives.prior_terms(asymptotics.mle, stack([theta])))
        if not np.isfinite(hessian).all():
            return np.inf, np.zeros(len(point))
        value = (slope @ self.A @ slope + (self.B * hessian).sum() + self.C @ slope) / count
        a, W = (2 * self.A @ slope + self.C) / count, self.B / count

        shift = expansion.shift(slope)
        if (over := shift - _INSIDE * MAX_SHIFT) > 0:
            value += stiffness * over**2
            a = a + 4 * stiffness * over * expansion.A @ slope / (count * shift)
        sizes, vectors = np.linalg.eigh(expansion.relative_curvature(hessian))
        overs = np.sign(sizes) * (np.abs(sizes) - _INSIDE * MAX_CURVATURE).clip(0)
        vectors = expansion.directions @ vectors
        value += stiffness * overs @ overs
        W = W + 2 * stiffness * (vectors * overs) @ vectors.T / count
        return value, self.surface.pull_back(point, derivatives.hyper_gradient(asymptotics.mle, theta, a, W))
