"""Control variates from the score, by Stein's identity.

For a smooth density p and a vector field g, div g + g · ∇log p has expectation zero. The noise in
cross-validation is close to a quadratic in the parameters, along the directions that the data
inform, and linear fields cancel just that.

References
----------
Mira, Solgi and Imparato (2013), Zero variance Markov chain Monte Carlo for Bayesian estimators.
"""

import numpy as np
from scipy.linalg import qr

#: Up to this many parameters the fields use full matrices. Beyond it, estimating d² entries from
#: the draws that they then correct would bias the result, so only the diagonal is used.
_DENSE = 12
#: A row whose pivot is below this share of the first is a combination of those before it, but for rounding.
_LEAST_PIVOT = 1e-9


def spanning(weights: np.ndarray, most: int) -> np.ndarray:
    """Return the indices of at most ``most`` rows of (candidates, points) weights that best span the rest.

    They are chosen by pivoted QR.
    """
    gram = weights @ weights.T
    norms = np.sqrt(np.diag(gram))
    triangle, order = qr(gram / np.outer(norms, norms), mode="r", pivoting=True)
    pivots = np.abs(np.diag(triangle))
    return order[pivots > _LEAST_PIVOT * pivots[0]][:most]


def stein(weights: np.ndarray, points: np.ndarray, likelihood_score: np.ndarray, score: np.ndarray) -> np.ndarray:
    """Return four control variates for one candidate's posterior p, as (4, points) weighted terms.

    The terms are w (div g + g · ∇log p), and each row's sum has expectation zero. ``score`` is ∇log p.

    Let Σ be the posterior covariance, and K = Σ times the likelihood's mean curvature: the share of the precision
    that the data give. Three fields are g(x) = M (x - mean), for M = I, K and K². The fourth is the constant
    Σ E[∇log likelihood]. ``weights`` is (points,), and the points and both gradients are (points, parameters).
    """
    parameters = points.shape[1]
    offsets = points - weights @ points
    weighted_offsets = offsets * weights[:, None]
    if parameters <= _DENSE:
        K = -weighted_offsets.T @ likelihood_score
        linear = [np.trace(M) + np.einsum("sd,sd->s", offsets @ M.T, score) for M in (np.eye(parameters), K, K @ K)]
    else:
        K_diagonal = -np.einsum("sd,sd->d", weighted_offsets, likelihood_score)
        powers = np.vander(K_diagonal, 3)
        linear = list((powers.sum(0) + (offsets * score) @ powers).T)
    constant_field = offsets @ (weights @ likelihood_score) @ weighted_offsets
    return np.nan_to_num(np.array([*linear, score @ constant_field])) * weights
