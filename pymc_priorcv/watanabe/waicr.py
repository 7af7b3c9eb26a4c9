"""WAICR and WAICRS: score every candidate from derivatives at the MLE, with no sampling.

``tensors.py`` defines M and the tensors A, B and C. WAICR takes them from the n observed units, and WAICRS
from data simulated at the MLE. In both, M / n is a prior's total leave-one-out loss less that of a flat prior.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import xarray as xr

from pymc_priorcv.core import policy
from pymc_priorcv.core.errors import NotRegularError, listing
from pymc_priorcv.core.policy import MAX_CURVATURE, MAX_SHIFT, REMAINDERS
from pymc_priorcv.core.status import Reason, Status
from pymc_priorcv.model.candidate import Candidate
from pymc_priorcv.model.density.domain import feasible_start, stack
from pymc_priorcv.model.density.joint import Density
from pymc_priorcv.model.space import Space
from pymc_priorcv.numerics.mle import Likelihood, find_mle

from . import tensors
from .derivatives import Derivatives
from .simulation import Simulation
from .tensors import Expansion

#: WAICRS averages this many batches of simulated data. Their spread is its error.
_BATCHES = 8
#: A first batch has this many simulated units for each parameter, and this many in all, so that J is well estimated.
_UNITS_PER_PARAMETER, _FEWEST_UNITS = 200, 2500
#: Data sets are drawn one by one, so a batch has at most this many, however small they are.
_MOST_SETS = 20_000
#: The simulation's error is measured on about this many of the candidates, evenly spaced.
_PROBES = 200
#: A second round aims below the tolerance by this factor, because the first one's error is itself an estimate.
_MARGIN = 1.2
#: Candidates are expanded together in batches whose Hessians have about this many entries.
_HESSIAN_ENTRIES = 150_000
#: The MLE must lie this many standard errors inside its bounds. The refusal gives the number in words.
_ERRORS_FROM_BOUND = 2
#: So many characters of an unexpected error are quoted.
_QUOTED = 120


@dataclass(frozen=True)
class PriorTerms:
    """Each candidate's M, and the diagnostics of whether it can be trusted.

    Attributes
    ----------
    relation
        (candidates, expansions): M. It is NaN for a prior that excludes the MLE.
    slope
        (candidates, d): the log prior's gradient at the MLE.
    shift
        (candidates,): how far the prior moves the posterior, in standard deviations.
    curvature
        (candidates,): the log prior's largest curvature, as a share of the log-likelihood's.
    remainder
        (candidates,): the log prior's largest departure from its quadratic, as a share of ``policy.REMAINDERS``.
    """

    relation: np.ndarray
    slope: np.ndarray
    shift: np.ndarray
    curvature: np.ndarray
    remainder: np.ndarray

    def status(self) -> list[Status]:
        """For each candidate, why its M cannot be trusted, or None."""
        too_strong = (self.shift > MAX_SHIFT) | (self.curvature > MAX_CURVATURE)
        smooth = (self.remainder <= 1) & np.isfinite(self.relation).all(axis=1)
        status: list[Status] = []
        for is_too_strong, is_smooth in zip(too_strong, smooth):
            if is_too_strong:
                status.append(Reason.TOO_STRONG())
            elif not is_smooth:
                status.append(Reason.NOT_SMOOTH())
            else:
                status.append(None)
        return status


def derivatives_of(space: Space, density: Density) -> Derivatives:
    """Return the density's ``Derivatives``, which are built once and cached in the space."""
    return space.derived((Derivatives, density), lambda: Derivatives(density))


@contextlib.contextmanager
def _failure_is_refusal() -> Iterator[None]:
    """Turn any exception in the block into a NotRegularError.

    An operation may raise anything when it is differentiated further than a sampler needs.
    """
    try:
        yield
    except NotRegularError:
        raise
    except Exception as error:
        first_line, _, _ = str(error).strip().partition("\n")
        detail = f"{type(error).__name__}: {first_line[:_QUOTED]}"
        raise NotRegularError(f"WAICR's derivatives could not be computed ({detail})") from error


def _check_interior(likelihood: Likelihood, jacobian_slope: np.ndarray, covariance: np.ndarray) -> None:
    """Refuse an MLE so near a bound that the posterior cannot be close to normal."""
    # For a log or logit transform, this product is one standard error over the distance to the bound.
    nearness = np.abs(jacobian_slope) * np.sqrt(np.diag(covariance))
    too_near = nearness > 1 / _ERRORS_FROM_BOUND
    if too_near.any():
        names = likelihood.blame(too_near.astype(float))
        raise NotRegularError(f"the MLE of {names} is within two standard errors of a boundary")


def _remainder_steps(covariance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The (steps, d) moves from the MLE at which a log prior is compared with its quadratic, and the nats allowed.

    Each parameter moves to both sides by each distance of ``policy.REMAINDERS``, and the others follow it by their
    regression on it.
    """
    errors = np.sqrt(np.diag(covariance))
    steps, allowed = [], []
    for distance, nats in REMAINDERS.items():
        for sign in (1, -1):
            steps.append(sign * distance * covariance / errors[:, None])
            allowed.append(np.full(len(errors), nats))
    return np.concatenate(steps), np.concatenate(allowed)


class Asymptotics:
    """The MLE and Watanabe's expansion of one likelihood, from which the candidates' priors are scored.

    Raises NotRegularError where the expansion does not hold.
    """

    @_failure_is_refusal()
    def __init__(self, candidates: Sequence[Candidate], space: Space) -> None:
        if len({c.block for c in candidates}) > 1:
            raise NotRegularError("the candidates differ in their likelihood or support, not just in their prior")
        self.base, self.space = candidates[0], space
        hyper = self.base.hyper
        self.derivatives = derivatives = derivatives_of(space, self.base.density)
        self.count = derivatives.count
        start, impossible = feasible_start(self.base.density, hyper)
        if start is None:
            raise NotRegularError(f"the log-likelihood of {listing(impossible)} is NaN or infinite")

        observed = self.base.variant.terms.observed.values()
        discrete = not any(stand_in.dtype.startswith("float") for stand_in, _ in observed)
        likelihood = replace(derivatives.likelihood(hyper), discrete=discrete)
        with np.errstate(all="ignore"):
            self.mle, J, F = find_mle(
                likelihood, derivatives.active_part(start), lambda x: derivatives.log_jacobian(x, hyper)
            )

        _, self._jacobian_slope = derivatives.log_jacobian(self.mle, hyper)
        third_order = partial(derivatives.third_order, self.mle, hyper)
        self.expansion = tensors.expand(self.count, J, F, third_order, self._jacobian_slope)
        if not np.isfinite(self.expansion.C).all():
            raise NotRegularError("the likelihood's third derivatives are not finite at the MLE")

        covariance = 2 * self.expansion.A / self.count
        _check_interior(likelihood, self._jacobian_slope, covariance)
        self._steps, self._allowed = _remainder_steps(covariance)
        directions_and_c = np.vstack([self.expansion.directions.T, self.expansion.C])
        self._on_own_scale = derivatives.on_own_scale(self.mle, hyper, directions_and_c)

    @_failure_is_refusal()
    def prior_terms(self, candidates: Sequence[Candidate], expansions: Sequence[Expansion]) -> PriorTerms:
        """Each candidate's M under each of the expansions. The diagnostics are those of the observed data."""
        count, size = len(candidates), len(self.mle)
        terms = PriorTerms(
            relation=np.empty((count, len(expansions))),
            slope=np.empty((count, size)),
            shift=np.empty(count),
            curvature=np.empty(count),
            remainder=np.empty(count),
        )
        points = self.mle + np.vstack([np.zeros(size), self._steps])
        for density, rows in _batches(candidates, max(1, _HESSIAN_ENTRIES // size**2)):
            derivatives = derivatives_of(self.space, density)
            hypers = stack([candidates[i].hyper for i in rows])
            slope, hessian = derivatives.prior_terms(self.mle, hypers)
            log_priors = derivatives.prior_values(points, hypers)
            at_mle, at_steps = log_priors[:, :1], log_priors[:, 1:]
            with np.errstate(all="ignore"):
                relation = np.transpose([e.relation(slope, hessian) for e in expansions])
                terms.relation[rows] = np.where(np.isfinite(at_mle), relation, np.nan)
                terms.slope[rows] = slope
                terms.shift[rows] = self.expansion.shift(slope)
                terms.curvature[rows] = self._largest_curvature(hessian)
                terms.remainder[rows] = self._remainder(at_steps - at_mle, slope, hessian)
        return terms

    def _largest_curvature(self, hessian: np.ndarray) -> np.ndarray:
        """Return each log prior's largest curvature as a share of the log-likelihood's, as (rows,).

        It is the largest absolute eigenvalue of (n J)⁻¹ H, for (rows, d, d) Hessians H of log priors.
        """
        relative = np.nan_to_num(self.expansion.relative_curvature(hessian), posinf=0, neginf=0)
        return np.abs(np.linalg.eigvalsh(relative)).max(1)

    def _remainder(self, changes: np.ndarray, slope: np.ndarray, hessian: np.ndarray) -> np.ndarray:
        """Return how far each log prior departs from its quadratic approximation at the MLE, as (rows,).

        It is the largest |change - gᵀs - sᵀHs / 2| over the steps s, as a share of what is allowed there.
        """
        quadratic = slope @ self._steps.T + (self._steps @ hessian * self._steps).sum(-1) / 2
        return (np.abs(changes - quadratic) / self._allowed).max(1)

    @_failure_is_refusal()
    def self_averaged(self, candidates: Sequence[Candidate], seed: int, tolerance: float) -> list[Expansion]:
        """Return independent estimates of the expansion from data simulated at the MLE, for WAICRS.

        Their spread is their error.

        A first round measures the error. If it is above ``tolerance``, in nats, a second round takes its place,
        with as many data sets as an error that falls like 1 / √sets calls for and the budget allows.
        """
        simulation = self.space.derived((Simulation, self.base.variant), lambda: Simulation(self.base))
        first_seeds, second_seeds = np.random.default_rng(seed).integers(2**31, size=(2, _BATCHES)).tolist()
        size = len(self.mle)
        sets = max(1, _UNITS_PER_PARAMETER * size // self.count, _FEWEST_UNITS // self.count)
        expansions = [self._simulated(simulation, sets, batch_seed) for batch_seed in first_seeds]

        error = self._simulation_error(candidates, expansions)
        affordable = int(min(policy.SIMULATION_BUDGET / (_BATCHES * self.derivatives.width * size), _MOST_SETS))
        if error > tolerance and affordable > sets:
            sets = min(affordable, int(sets * (_MARGIN * error / tolerance) ** 2))
            expansions = [self._simulated(simulation, sets, batch_seed) for batch_seed in second_seeds]
        return expansions

    def _simulated(self, simulation: Simulation, sets: int, seed: int) -> Expansion:
        """The expansion whose means are taken over ``sets`` data sets, simulated at the MLE."""
        data = simulation.draw(self.base, self.mle, sets, seed)
        J = simulation.information(self.base, self.mle, data)
        if not np.isfinite(J).all() or np.linalg.eigvalsh(J)[0] <= 0:
            raise NotRegularError("the information matrix of its simulated data is not positive definite")

        def third_order(directions: np.ndarray, _weights: np.ndarray) -> np.ndarray:
            return simulation.third_order(self.base, self.mle, data, directions)

        # Under the model itself, F equals J.
        return tensors.expand(self.count, J, J, third_order, self._jacobian_slope)

    def _simulation_error(self, candidates: Sequence[Candidate], expansions: Sequence[Expansion]) -> float:
        """Return the error that simulation leaves in the ranking of the best candidates, in nats.

        It is the largest standard error of the gap between the best trusted candidate and one about as good.
        """
        probes = candidates[:: max(1, len(candidates) // _PROBES)]
        terms = self.prior_terms(probes, expansions)
        trusted = [not doubt for doubt in terms.status()]
        if not any(trusted):
            return 0.0
        losses = terms.relation[trusted] / self.count
        gaps = losses - losses[losses.mean(1).argmin()]
        close = gaps[gaps.mean(1) < policy.AS_GOOD]
        return close.std(1, ddof=1).max() / np.sqrt(len(expansions))

    @property
    def peak(self) -> tuple[Candidate, np.ndarray, np.ndarray] | None:
        """A start for fits to large data: a candidate, the MLE, and R with RᵀR = Σ, or None if the data are few.

        Σ = J⁻¹ / n is the MLE's covariance. It is None with imputed data too, since the MLE is then no complete point.
        """
        size = len(self.mle)
        large = self.derivatives.width * size >= policy.START_AT_MLE
        complete = size == len(self.base.density.start)
        if not (large and complete):
            return None
        return self.base, self.mle, self.expansion.directions.T / self.count**0.5

    @cached_property
    def tensors(self) -> xr.Dataset:
        """The MLE and A, B, C on the parameters' own scale, where M needs no Jacobian.

        With h the map to that scale, and w = (1 + kappa) / 2 for each direction v, the chain rule gives
        A = Σ D_v h D_v hᵀ / 2, B = Σ w D_v h D_v hᵀ, and C = D_C h + Σ w D_v D_v h.
        """
        # There is a row for each direction, and a last one for the unconstrained C.
        value, first, second = self._on_own_scale
        directions, along_c = first[:-1], first[-1]
        weight = (1 + self.expansion.kappa) / 2
        labels, square = self.derivatives.natural_layout.labels, ("coordinate", "coordinate_2")
        return xr.Dataset(
            {
                "mle": ("coordinate", value[0]),
                "A": (square, directions.T @ directions / 2),
                "B": (square, directions.T * weight @ directions),
                "C": ("coordinate", along_c + weight @ second[:-1]),
            },
            dict.fromkeys(square, labels),
        )


def _batches(candidates: Sequence[Candidate], size: int) -> Iterator[tuple[Density, list[int]]]:
    """Yield each density with the indices of its candidates, at most ``size`` at a time."""
    for density in dict.fromkeys(c.density for c in candidates):
        places = [i for i, c in enumerate(candidates) if c.density is density]
        for first in range(0, len(places), size):
            yield density, places[first : first + size]
