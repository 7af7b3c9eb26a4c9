"""The gradient and the Hessian of a log density by central differences, for Newton's method."""

import numpy as np

#: Differences are cut off here, so that products of them do not overflow.
_LARGEST = 1e100


def stencil(size: int, step: float) -> np.ndarray:
    """Return the offsets at which to evaluate a function of k = ``size`` variables for its central differences.

    They are (k (k + 1), k): along each axis, then along the sum of each pair of axes, then all of those reversed.
    """
    axes = np.eye(size)
    first, second = np.triu_indices(size, 1)
    forward = step * np.concatenate([axes, axes[first] + axes[second]])
    return np.concatenate([forward, -forward])


def derivatives(differences: np.ndarray, size: int, step: float) -> tuple[np.ndarray, np.ndarray]:
    """Estimate a function's (..., k) gradient and (..., k, k) negative Hessian H by central differences.

    ``differences`` is (..., steps): the change in the function at each offset of :func:`stencil`.

    The curvature along eᵢ + eⱼ is Hᵢᵢ + Hⱼⱼ + 2 Hᵢⱼ, which gives the entries off the diagonal.
    """
    forward, backward = np.split(differences.clip(-_LARGEST, _LARGEST), 2, axis=-1)
    slope = (forward - backward)[..., :size] / (2 * step)
    directional = -(forward + backward) / step**2
    diagonal, along_pairs = directional[..., :size], directional[..., size:]
    i, j = np.triu_indices(size, 1)
    curvature = diagonal[..., None] * np.eye(size)
    curvature[..., i, j] = curvature[..., j, i] = (along_pairs - diagonal[..., i] - diagonal[..., j]) / 2
    return slope, curvature
