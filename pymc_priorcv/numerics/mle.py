"""Find the maximum likelihood estimate, and say why when the expansion cannot stand on it."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import minimize

from ..errors import NotRegularError, listing

_SINGULAR = 1e-12


@dataclass(frozen=True)
class Likelihood:
    """The mean negative log-likelihood of ``count`` units, and the names of its coordinates."""

    count: int
    names: list[str]
    value_and_slope: Callable[[np.ndarray], tuple[float, np.ndarray]]
    hessian: Callable[[np.ndarray], np.ndarray]
    outer_scores: Callable[[np.ndarray], np.ndarray]
    #: Whether all the data are whole numbers.
    discrete: bool = False

    def blame(self, direction: np.ndarray) -> str:
        """The variables that a direction mostly moves."""
        large = np.flatnonzero(np.abs(direction) >= 0.05 * np.abs(direction).max())
        return listing(dict.fromkeys(repr(self.names[i]) for i in large))


def find_mle(
    likelihood: Likelihood, start: np.ndarray, log_jacobian: Callable[[np.ndarray], tuple[float, np.ndarray]]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The MLE (d,), with J and F (d, d) there. Raises NotRegularError unless it is finite, unique and smooth.

    J is the Hessian of the mean negative log-likelihood, and F the mean outer product of the units' gradients.
    """
    point, root = _identified(likelihood, start)
    try:
        return _climb(likelihood, point, root)
    except NotRegularError:
        if not log_jacobian(point + 0.1)[1].any():
            raise

    # From a poor start the search can stall on a plateau near a bound. The log-Jacobian repels it.
    def with_barrier(x: np.ndarray) -> tuple[float, np.ndarray]:
        (value, slope), (barrier, push) = likelihood.value_and_slope(x), log_jacobian(x)
        return value - barrier / likelihood.count, slope - push / likelihood.count

    point = _descend(replace(likelihood, value_and_slope=with_barrier), point, root)
    return _climb(likelihood, point, _inverse_root(np.nan_to_num(likelihood.outer_scores(point)))[1])


def _climb(likelihood: Likelihood, point: np.ndarray, root: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The MLE, J and F from a (d,) point, by descents in coordinates that the last Hessian whitens."""
    for _ in range(6):
        point = _descend(likelihood, point, root)
        J = likelihood.hessian(point)
        if not np.isfinite(J).all():
            break
        sizes, root = _inverse_root(J)
        if sizes[0] < _SINGULAR:
            continue
        maximum = _polish(likelihood, point, root)
        if maximum is not None:
            moved = np.linalg.norm(np.linalg.solve(root, maximum - point))
            _check_shape(likelihood, maximum, root)
            return maximum, likelihood.hessian(maximum) if moved > 1e-9 else J, likelihood.outer_scores(maximum)
    if np.isfinite(J).all() and (np.diag(J) == 0).any() and (np.diag(likelihood.outer_scores(point)) > 1e-12).all():
        raise _not_smooth(likelihood.blame((np.diag(J) == 0).astype(float)))
    if np.isfinite(root).all():
        _check_shape(likelihood, point, root)
    raise NotRegularError("the search for the MLE did not reach a point with a positive-definite Hessian")


def _inverse_root(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The eigenvalues (d,) of a matrix M scaled to unit diagonal, and R (d, d) with RᵀMR = I as far as M allows."""
    scale = 1 / np.sqrt(np.where(np.diag(matrix) == 0, 1, np.abs(np.diag(matrix))))
    sizes, vectors = np.linalg.eigh(matrix * scale * scale[:, None])
    return sizes, scale[:, None] * vectors / np.sqrt(np.maximum(np.abs(sizes), _SINGULAR))


def _identified(likelihood: Likelihood, start: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A (d,) point where F has full rank, and F's inverse root. That fails at once for most irregular models."""
    rng, point = np.random.default_rng(0), start
    for _ in range(3):
        outer = likelihood.outer_scores(point)
        F = np.nan_to_num(outer, posinf=0, neginf=0)
        sizes, root = _inverse_root(F)
        if sizes[0] > _SINGULAR * sizes[-1]:
            return point, root
        trial = point + 0.3 * rng.standard_normal(len(point)) / np.sqrt(np.maximum(np.diag(F), 1))
        point = trial if np.isfinite(likelihood.value_and_slope(trial)[0]) else point
    if not np.isfinite(outer).all():
        raise NotRegularError("the likelihood's derivatives are not finite near the starting point")
    flat = (root * np.sqrt(np.where(np.diag(F) > 0, np.diag(F), 1))[:, None])[:, sizes <= _SINGULAR * sizes[-1]]
    raise NotRegularError(
        f"the likelihood alone does not identify {likelihood.blame(np.linalg.norm(flat, axis=1))}, as in a "
        "hierarchical model or with exactly collinear predictors"
    )


def _descend(likelihood: Likelihood, start: np.ndarray, root: np.ndarray) -> np.ndarray:
    """The (d,) minimum that L-BFGS finds over start + root @ z. Where values are not finite, it is pushed back."""
    level = likelihood.value_and_slope(start)[0]

    def objective(moves: np.ndarray) -> tuple[float, np.ndarray]:
        value, slope = likelihood.value_and_slope(start + root @ moves)
        if np.isfinite(value) and np.isfinite(slope).all():
            return min(value - level, 1e10), np.clip(slope @ root, -1e10, 1e10)
        return 1e3 * (1 + moves @ moves), 2e3 * moves

    options = {"maxiter": 200, "ftol": 1e-15, "gtol": 1e-10}
    return start + root @ minimize(objective, 0 * start, jac=True, method="L-BFGS-B", options=options).x


def _polish(likelihood: Likelihood, point: np.ndarray, root: np.ndarray) -> np.ndarray | None:
    """The (d,) point after Newton steps x -= root rootᵀ slope(x), or None when they do not settle."""
    size = np.inf
    for _ in range(8):
        step = likelihood.value_and_slope(point)[1] @ root
        previous, size = size, np.linalg.norm(step) * np.sqrt(likelihood.count)
        if not size < 0.01:
            return None
        if size > previous / 2:
            break
        point = point - root @ step
    return point if size < 1e-5 else None


def _check_shape(likelihood: Likelihood, point: np.ndarray, root: np.ndarray) -> None:
    """The log-likelihood must fall away from the MLE, as its Hessian says it does."""
    covariance = root @ root.T / likelihood.count
    errors = np.sqrt(np.diag(covariance))
    # Each parameter's own direction, one standard error long. Large models try the loosest few.
    chosen = np.argsort(-errors)[:8] if len(point) * likelihood.count > 1e6 else np.arange(len(point))
    steps = covariance[chosen] / errors[chosen, None]
    level = likelihood.value_and_slope(point)[0]
    names = np.eye(len(point))[chosen]
    for step, name in zip(steps, names):
        trials = (
            point + sign * reach * step
            for sign in (1, -1)
            for reach in (1, 1e-3, 1e-6)
            if reach == 1 or np.abs(reach * step).max() > 1
        )
        if any(likelihood.count * (likelihood.value_and_slope(x)[0] - level) < 0.01 for x in trials):
            raise NotRegularError(
                f"the likelihood does not fall away from its maximum in {likelihood.blame(name)}: it is flat there, "
                "or highest on a boundary or at infinity" + ", as when the data are separated" * likelihood.discrete
            )
    for step, name in zip(steps, names):
        ahead, behind = (likelihood.value_and_slope(point + sign * step / 8)[1] for sign in (1, -1))
        measured = likelihood.count * 4 * (ahead - behind) @ step
        if not np.isfinite(measured):
            raise NotRegularError(f"the MLE of {likelihood.blame(name)} lies on the boundary of its domain")
        if abs(measured - 1) > 0.1:
            raise _not_smooth(likelihood.blame(name))


def _not_smooth(names: str) -> NotRegularError:
    """The error for a kink in the named variables."""
    return NotRegularError(f"the likelihood is not smooth in {names}, as with a Laplace or an absolute value")
