"""Control variates from the score, by Stein's identity.

For a smooth density p and a vector field g, div g + g · ∇log p has expectation zero. The noise in
cross-validation is close to a quadratic in the parameters, along the directions that the data
inform, and linear fields cancel just that.
"""

import numpy as np
from scipy.linalg import qr

#: Up to this many parameters the fields use full matrices. Beyond it, estimating d² entries from
#: the draws that they then correct would bias the result, so only the diagonal is used.
_DENSE = 12


def spanning(weights: np.ndarray, most: int) -> np.ndarray:
    """The numbers of at most ``most`` rows of (candidates, points) weights that best span the rest, by pivoted QR."""
    gram = weights @ weights.T
    sizes = np.sqrt(np.diag(gram))
    triangle, order = qr(gram / np.outer(sizes, sizes), mode="r", pivoting=True)
    pivots = np.abs(np.diag(triangle))
    return order[pivots > 1e-9 * pivots[0]][:most]


def stein(weights: np.ndarray, points: np.ndarray, likelihood_score: np.ndarray, score: np.ndarray) -> np.ndarray:
    """(controls, points): weighted terms whose sums have expectation zero under one candidate.

    Each is w (div g + g · ∇log p), for a linear field g(x) = M (x - mean). ``weights`` is (points,), and
    the points and both gradients are (points, parameters).
    """
    center, size = weights @ points, points.shape[1]
    offsets = points - center
    weighted = offsets * weights[:, None]
    # `informed` is the posterior covariance times the likelihood's curvature: how much the data decide.
    if size <= _DENSE:
        informed = -weighted.T @ likelihood_score
        matrices = (np.eye(size), informed, informed @ informed)
        terms = [np.trace(m) + np.einsum("sd,sd->s", offsets @ m.T, score) for m in matrices]
    else:
        diagonals = np.vander(-np.einsum("sd,sd->d", weighted, likelihood_score), 3)
        terms = list((diagonals.sum(0) + (offsets * score) @ diagonals).T)
    pull = offsets @ (weights @ likelihood_score) @ weighted
    return np.nan_to_num(np.array([*terms, score @ pull])) * weights
