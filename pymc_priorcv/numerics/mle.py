"""Find the maximum likelihood estimate, and say why when the expansion does not hold there.

The *loss* is the mean negative log-likelihood of the n units. J is its Hessian, and F the mean outer product of the
units' gradients. A *root* is a (d, d) matrix R with RᵀJR close to I. Searches run over z in x + R z, where the
units of the parameters do not matter and a length of 1 / √n is one standard error.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import minimize

from pymc_priorcv.core.errors import NotRegularError, listing

#: A matrix with unit diagonal is singular, to rounding, if it has an eigenvalue below this.
_SINGULAR = 1e-12
#: A message names the variables that a direction moves by at least this share of its largest entry.
_NAMED_SHARE = 0.05
#: The log-Jacobian's gradient is probed this far from the start, because a logit's is zero at the centre.
_OFF_CENTRE = 0.1
#: F may be singular at the start by chance, as where a coefficient is zero. So this many points are tried,
#: random steps of at most this scale apart.
_RANK_TRIALS, _RANK_STEP = 3, 0.3
#: The search is restarted with a new Hessian at most this many times.
_ROUNDS = 6
#: L-BFGS runs until rounding stops it, or until it is time to restart it with a new Hessian.
_LBFGS_OPTIONS = {"maxiter": 200, "ftol": 1e-15, "gtol": 1e-10}
#: Losses and gradients are capped here, so that the line search does not overflow.
_LARGEST = 1e10
#: Where the loss is not finite, L-BFGS is given a quadratic penalty around its start, with this coefficient.
_PENALTY = 1e3
#: There are at most this many Newton steps. In standard errors, each must be shorter than the first limit, for the
#: loss to be quadratic, and the last shorter than the second.
_NEWTON_STEPS, _NEWTON_REACH, _CONVERGED = 8, 0.01, 1e-5
#: After Newton steps shorter than this in z, the Hessian from before them is still right.
_UNMOVED = 1e-9
#: Past this many units times parameters, the shape is checked only for so many parameters: the least certain ones.
_CHECK_ALL, _CHECKED = 1e6, 8
#: A regular log-likelihood is 1/2 lower at one standard error from the MLE. It must be lower by this much.
_LEAST_DROP = 0.01
#: A huge standard error can step over a flat stretch, so these shares of it are tried too, while they exceed 1.
_SHORTER = (1e-3, 1e-6)
#: The curvature between the points this many standard errors to each side must be the Hessian's, to this share.
_SECANT_STEP, _CURVATURE_ERROR = 1 / 8, 0.1


@dataclass(frozen=True)
class Likelihood:
    """The mean negative log-likelihood of ``count`` units, and the names of its coordinates."""

    count: int
    names: list[str]
    value_and_slope: Callable[[np.ndarray], tuple[float, np.ndarray]]
    #: J at a point.
    hessian: Callable[[np.ndarray], np.ndarray]
    #: F at a point.
    outer_scores: Callable[[np.ndarray], np.ndarray]
    #: Whether all the data are whole numbers.
    discrete: bool = False

    def blame(self, direction: np.ndarray) -> str:
        """List, for an error message, the names of the variables that a direction mostly moves."""
        large = np.flatnonzero(np.abs(direction) >= _NAMED_SHARE * np.abs(direction).max())
        return listing(dict.fromkeys(repr(self.names[i]) for i in large))


def find_mle(
    likelihood: Likelihood, start: np.ndarray, log_jacobian: Callable[[np.ndarray], tuple[float, np.ndarray]]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Find the MLE, and return it (d,) with J and F (d, d) there.

    Raises NotRegularError unless it is finite, unique and smooth.

    ``log_jacobian`` gives the log-Jacobian of the parameters' transforms, and its gradient.
    """
    point, root = _identified(likelihood, start)
    try:
        return _search(likelihood, point, root)
    except NotRegularError:
        _, jacobian_slope = log_jacobian(point + _OFF_CENTRE)
        has_bounds = jacobian_slope.any()
        if not has_bounds:
            raise

    # From a poor start the search can stall on a plateau near a bound. The log-Jacobian repels it.
    def with_barrier(x: np.ndarray) -> tuple[float, np.ndarray]:
        value, slope = likelihood.value_and_slope(x)
        barrier, barrier_slope = log_jacobian(x)
        return value - barrier / likelihood.count, slope - barrier_slope / likelihood.count

    point = _descend(replace(likelihood, value_and_slope=with_barrier), point, root)
    _, root = _inverse_root(np.nan_to_num(likelihood.outer_scores(point)))
    return _search(likelihood, point, root)


def _search(likelihood: Likelihood, point: np.ndarray, root: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Search for the MLE from a (d,) point, and return it with J and F, or raise NotRegularError.

    Each round runs L-BFGS in coordinates that the last Hessian whitens, and then Newton's method.
    """
    for _ in range(_ROUNDS):
        point = _descend(likelihood, point, root)
        J = likelihood.hessian(point)
        if not np.isfinite(J).all():
            break
        eigenvalues, root = _inverse_root(J)
        if eigenvalues[0] < _SINGULAR:
            continue
        mle = _newton(likelihood, point, root)
        if mle is None:
            continue
        _check_shape(likelihood, mle, root)
        if np.linalg.norm(np.linalg.solve(root, mle - point)) > _UNMOVED:
            J = likelihood.hessian(mle)
        return mle, J, likelihood.outer_scores(mle)

    # The search failed. A loss with gradients but no curvature is piecewise linear.
    uncurved = np.diag(J) == 0
    if np.isfinite(J).all() and uncurved.any() and (np.diag(likelihood.outer_scores(point)) > _SINGULAR).all():
        raise _not_smooth(likelihood.blame(uncurved.astype(float)))
    if np.isfinite(root).all():
        _check_shape(likelihood, point, root)
    raise NotRegularError("the search for the MLE did not reach a point with a positive-definite Hessian")


def _inverse_root(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the eigenvalues (d,) of a matrix M scaled to unit diagonal, and an inverse square root R (d, d) of M.

    RᵀMR = I where M is positive definite. Otherwise R uses the eigenvalues' absolute values, with a floor.
    """
    scale = 1 / np.sqrt(np.where(np.diag(matrix) == 0, 1, np.abs(np.diag(matrix))))
    eigenvalues, vectors = np.linalg.eigh(matrix * scale * scale[:, None])
    return eigenvalues, scale[:, None] * vectors / np.sqrt(np.maximum(np.abs(eigenvalues), _SINGULAR))


def _identified(likelihood: Likelihood, start: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Find a (d,) point near ``start`` where F has full rank, and return it with F's inverse root.

    Raises NotRegularError if none is found, which rejects most irregular models at once.
    """
    rng, point = np.random.default_rng(0), start
    for _ in range(_RANK_TRIALS):
        outer = likelihood.outer_scores(point)
        F = np.nan_to_num(outer, posinf=0, neginf=0)
        eigenvalues, root = _inverse_root(F)
        if eigenvalues[0] > _SINGULAR * eigenvalues[-1]:
            return point, root
        trial = point + _RANK_STEP * rng.standard_normal(len(point)) / np.sqrt(np.maximum(np.diag(F), 1))
        if np.isfinite(likelihood.value_and_slope(trial)[0]):
            point = trial
    if not np.isfinite(outer).all():
        raise NotRegularError("the likelihood's derivatives are not finite near the starting point")
    # The directions in which no unit's log-likelihood changes, with each parameter scaled by its own gradients.
    scale = np.sqrt(np.where(np.diag(F) > 0, np.diag(F), 1))
    null_space = (root * scale[:, None])[:, eigenvalues <= _SINGULAR * eigenvalues[-1]]
    raise NotRegularError(
        f"the likelihood alone does not identify {likelihood.blame(np.linalg.norm(null_space, axis=1))}, as in a "
        "hierarchical model or with exactly collinear predictors"
    )


def _descend(likelihood: Likelihood, start: np.ndarray, root: np.ndarray) -> np.ndarray:
    """Minimise the loss over start + root @ z by L-BFGS, and return the (d,) point found.

    Where the loss is not finite, a penalty pushes the search back towards the start.
    """
    start_loss, _ = likelihood.value_and_slope(start)

    def objective(z: np.ndarray) -> tuple[float, np.ndarray]:
        loss, slope = likelihood.value_and_slope(start + root @ z)
        if np.isfinite(loss) and np.isfinite(slope).all():
            return min(loss - start_loss, _LARGEST), np.clip(slope @ root, -_LARGEST, _LARGEST)
        return _PENALTY * (1 + z @ z), 2 * _PENALTY * z

    found = minimize(objective, np.zeros_like(start), jac=True, method="L-BFGS-B", options=dict(_LBFGS_OPTIONS))
    return start + root @ found.x


def _newton(likelihood: Likelihood, point: np.ndarray, root: np.ndarray) -> np.ndarray | None:
    """The (d,) point after Newton steps x -= root rootᵀ slope(x), or None when they do not converge."""
    length = np.inf
    for _ in range(_NEWTON_STEPS):
        step = likelihood.value_and_slope(point)[1] @ root
        previous, length = length, np.linalg.norm(step) * np.sqrt(likelihood.count)
        if not length < _NEWTON_REACH:  # Or it is NaN.
            return None
        if length > previous / 2:  # The steps have stopped shrinking.
            break
        point = point - root @ step
    return point if length < _CONVERGED else None


def _check_shape(likelihood: Likelihood, point: np.ndarray, root: np.ndarray) -> None:
    """Raise NotRegularError unless the log-likelihood falls away from the MLE as its Hessian says it does.

    With Σ = J⁻¹ / n, it is tried along Σ_j / √Σ_jj for each parameter j. That step moves the parameter by one
    standard error and the others to their conditional optimum, so the total curvature along it should be 1.
    """
    covariance = root @ root.T / likelihood.count
    errors = np.sqrt(np.diag(covariance))
    chosen = np.arange(len(point))
    if len(point) * likelihood.count > _CHECK_ALL:
        chosen = np.argsort(-errors)[:_CHECKED]
    steps = covariance[chosen] / errors[chosen, None]
    names = [repr(likelihood.names[j]) for j in chosen]
    least_loss, _ = likelihood.value_and_slope(point)
    for step, name in zip(steps, names):
        if _is_flat(likelihood, point, step, least_loss):
            reason = (
                f"the likelihood does not fall away from its maximum in {name}: it is flat there, "
                "or highest on a boundary or at infinity"
            )
            if likelihood.discrete:
                reason += ", as when the data are separated"
            raise NotRegularError(reason)
    for step, name in zip(steps, names):
        curvature = _secant_curvature(likelihood, point, step)
        if not np.isfinite(curvature):
            raise NotRegularError(f"the MLE of {name} lies on the boundary of its domain")
        if abs(curvature - 1) > _CURVATURE_ERROR:
            raise _not_smooth(name)


def _is_flat(likelihood: Likelihood, point: np.ndarray, step: np.ndarray, least_loss: float) -> bool:
    """Whether the total log-likelihood fails to drop by ``_LEAST_DROP``, to either side along the step."""
    shares = [1.0] + [share for share in _SHORTER if np.abs(share * step).max() > 1]
    for sign in (1, -1):
        for share in shares:
            loss, _ = likelihood.value_and_slope(point + sign * share * step)
            if likelihood.count * (loss - least_loss) < _LEAST_DROP:
                return True
    return False


def _secant_curvature(likelihood: Likelihood, point: np.ndarray, step: np.ndarray) -> float:
    """The second derivative of the total loss along the step, by a central difference of its gradient."""
    _, ahead = likelihood.value_and_slope(point + _SECANT_STEP * step)
    _, behind = likelihood.value_and_slope(point - _SECANT_STEP * step)
    return float(likelihood.count / (2 * _SECANT_STEP) * (ahead - behind) @ step)


def _not_smooth(names: str) -> NotRegularError:
    """The error for a kink in the named variables."""
    return NotRegularError(f"the likelihood is not smooth in {names}, as with a Laplace or an absolute value")
