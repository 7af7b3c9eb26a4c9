"""The algebra of Watanabe's expansion: CV(prior) - CV(flat) = M(log prior) / n² + O(1 / n³).

References
----------
Watanabe (2015), Bayesian cross validation and WAIC for predictive prior design in regular
asymptotic theory, arXiv:1503.07970.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.linalg import eigh


@dataclass(frozen=True)
class Expansion:
    """The tensors A, B and C of the expansion, at the MLE in unconstrained coordinates. They involve no prior.

    ``directions`` has columns v with vᵀJv = 1 and F v = kappa J v. ``C`` includes the
    log-Jacobian's cross term, so that "flat" means flat in the model's own parameters.

    J is the mean negative Hessian of the ``count`` units' log-likelihoods, and F the mean outer product of their
    gradients. ``directions`` is (d, d), and ``kappa`` and ``C`` are (d,).
    """

    count: int
    directions: np.ndarray
    kappa: np.ndarray
    C: np.ndarray

    @property
    def A(self) -> np.ndarray:
        """The (d, d) tensor of the term that is quadratic in the log prior's gradient: J⁻¹ / 2."""
        return self.directions @ self.directions.T / 2

    @property
    def B(self) -> np.ndarray:
        """The (d, d) tensor that multiplies the log prior's Hessian: (J⁻¹ + J⁻¹ F J⁻¹) / 2."""
        return (self.directions * (1 + self.kappa) / 2) @ self.directions.T

    def relation(self, slope: np.ndarray, curvature: np.ndarray) -> np.ndarray:
        """Return M, which is to leading order n² times a prior's effect on the mean cross-validation loss.

        M = gᵀAg + tr(BH) + Cᵀg, from the gradient g (..., d) and Hessian H (..., d, d) of the log prior.
        """
        return ((slope @ self.A) * slope).sum(-1) + (curvature * self.B).sum((-1, -2)) + slope @ self.C

    def shift(self, slope: np.ndarray) -> np.ndarray:
        """How far a prior of gradient g (..., d) moves the posterior, in standard deviations: √(gᵀJ⁻¹g / n)."""
        return np.linalg.norm(slope @ self.directions, axis=-1) / np.sqrt(self.count)

    def relative_curvature(self, curvature: np.ndarray) -> np.ndarray:
        """Return the log prior's Hessian H in units of the log-likelihood's, as (..., d, d).

        It is VᵀHV / n, with V the directions.
        """
        return self.directions.T @ curvature @ self.directions / self.count


def expand(
    count: int,
    J: np.ndarray,
    F: np.ndarray,
    third: Callable[[np.ndarray, np.ndarray], np.ndarray],
    jacobian_slope: np.ndarray,
) -> Expansion:
    """Build the tensors of the expansion from the likelihood's derivatives at the MLE, with no d³ array.

    ``third(V, w)`` is the sum over the rows v of V of the gradient of
    mean((D_v l)² / 2 + w D_v D_v l), with l the pointwise log-likelihood.

    J, the mean negative Hessian of l, and F, the mean outer product of its gradient, are (d, d).
    """
    scale = 1 / np.sqrt(np.diag(J))
    kappa, vectors = eigh(F * np.outer(scale, scale), J * np.outer(scale, scale))
    directions = vectors * scale[:, None]
    third_order = third(directions.T, (1 + kappa) / 2)
    # With V the directions, V Vᵀ is J⁻¹.
    C = directions @ (directions.T @ (third_order + jacobian_slope))
    return Expansion(count, directions, kappa, C)
