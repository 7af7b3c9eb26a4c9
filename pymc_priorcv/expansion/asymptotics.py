"""WAICR and WAICRS: score every candidate from derivatives at the MLE, with no sampling."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import xarray as xr

from .. import policy
from ..errors import NotRegularError, listing
from ..model.candidate import Candidate
from ..model.density.derivatives import Derivatives
from ..model.density.domain import feasible_start, stack
from ..model.density.joint import Density
from ..model.graph.layout import join
from ..model.space import Space
from ..numerics import expansion
from ..numerics.expansion import Expansion
from ..numerics.mle import find_mle
from ..policy import MAX_CURVATURE, MAX_SHIFT, REMAINDERS
from ..status import Reason, Status
from .simulation import Simulation

#: WAICRS averages this many batches of simulated data. Their spread is its error.
_BATCHES = 8


@dataclass(frozen=True)
class PriorTerms:
    """Each candidate's M, by expansion, and the signs of whether it can be trusted."""

    relation: np.ndarray
    slope: np.ndarray
    shift: np.ndarray
    curvature: np.ndarray
    remainder: np.ndarray

    def status(self) -> list[Status]:
        strong = (self.shift > MAX_SHIFT) | (self.curvature > MAX_CURVATURE)
        rough = ~(self.remainder <= 1) | ~np.isfinite(self.relation).all(1)
        options = [None, Reason.TOO_STRONG(), Reason.NOT_SMOOTH()]
        return [options[i] for i in np.where(strong, 1, 2 * rough)]


def derivatives_of(space: Space, density: Density) -> Derivatives:
    return space.derived((Derivatives, density), lambda: Derivatives(density))


@contextlib.contextmanager
def _failure_is_refusal() -> Iterator[None]:
    """An operation may raise anything when it is differentiated further than a sampler needs."""
    try:
        yield
    except NotRegularError:
        raise
    except Exception as error:
        detail = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:120]}"
        raise NotRegularError(f"its expansion could not be computed ({detail})") from error


class Asymptotics:
    """The expansion of one likelihood. Raises NotRegularError where it does not hold."""

    @_failure_is_refusal()
    def __init__(self, candidates: Sequence[Candidate], space: Space) -> None:
        if len({c.block for c in candidates}) > 1:
            raise NotRegularError("the candidates differ in their likelihood or support, not just in their prior")
        self.base, self.space = candidates[0], space
        theta, self.derivatives = self.base.theta, derivatives_of(space, self.base.density)
        start, blamed = feasible_start(self.base.density, theta)
        if start is None:
            raise NotRegularError(f"the log-likelihood of {listing(blamed)} is NaN or infinite")
        values = self.base.density.layout.split(start)
        discrete = all(not x.dtype.startswith("float") for x, _ in self.base.variant.terms.observed.values())
        likelihood = replace(self.derivatives.likelihood(theta), discrete=discrete)
        with np.errstate(all="ignore"):
            start = join([values[i] for i in self.derivatives.active], 0)
            self.mle, J, F = find_mle(likelihood, start, lambda x: self.derivatives.log_jacobian(x, theta))
        self.count = self.derivatives.count
        self._jacobian_slope = self.derivatives.log_jacobian(self.mle, theta)[1]
        self.expansion = expansion.expand(
            self.count, J, F, lambda *args: self.derivatives.third_order(self.mle, theta, *args), self._jacobian_slope
        )
        if not np.isfinite(self.expansion.C).all():
            raise NotRegularError("the likelihood's third derivatives are not finite at the MLE")
        covariance = 2 * self.expansion.A / self.count
        errors = np.sqrt(np.diag(covariance))
        # For a log or logit transform, this product is one standard error over the distance to the bound.
        if (close := np.abs(self._jacobian_slope) * errors > 0.5).any():
            raise NotRegularError(
                f"the MLE of {likelihood.blame(1.0 * close)} is within two standard errors of a boundary"
            )
        reaches = [sign * reach for reach in REMAINDERS for sign in (1, -1)]
        self._steps = np.concatenate([reach * covariance / errors[:, None] for reach in reaches])
        self._allowed = np.repeat([REMAINDERS[abs(reach)] for reach in reaches], len(errors))
        rows = np.r_[self.expansion.directions.T, self.expansion.C[None]]
        self._on_own_scale = self.derivatives.on_own_scale(self.mle, theta, rows)

    @_failure_is_refusal()
    def prior_terms(self, candidates: Sequence[Candidate], expansions: Sequence[Expansion]) -> PriorTerms:
        size = len(self.mle)
        found = PriorTerms(
            *(np.empty((len(candidates), *shape)) for shape in ((len(expansions),), (size,), (), (), ()))
        )
        step = max(1, 150_000 // size**2)
        for density in dict.fromkeys(c.density for c in candidates):
            derivatives = derivatives_of(self.space, density)
            every = [i for i, c in enumerate(candidates) if c.density is density]
            for rows in (every[first : first + step] for first in range(0, len(every), step)):
                thetas = stack([candidates[i].theta for i in rows])
                slope, hessian = derivatives.prior_terms(self.mle, thetas)
                levels = derivatives.prior_values(self.mle + np.r_[np.zeros((1, size)), self._steps], thetas)
                with np.errstate(all="ignore"):
                    taylor = slope @ self._steps.T + (self._steps @ hessian * self._steps).sum(-1) / 2
                    found.remainder[rows] = (np.abs(levels[:, 1:] - levels[:, :1] - taylor) / self._allowed).max(1)
                    relative = np.nan_to_num(self.expansion.relative_curvature(hessian), posinf=0, neginf=0)
                    found.curvature[rows] = np.abs(np.linalg.eigvalsh(relative)).max(1)
                    found.slope[rows], found.shift[rows] = slope, self.expansion.shift(slope)
                    possible = np.where(np.isfinite(levels[:, :1]), 0, np.nan)
                    found.relation[rows] = np.transpose([e.relation(slope, hessian) for e in expansions]) + possible
        return found

    @_failure_is_refusal()
    def self_averaged(self, candidates: Sequence[Candidate], seed: int, tolerance: float) -> list[Expansion]:
        """Independent estimates of the expansion under the fitted model. Their spread is their error."""
        base = self.base
        simulation = self.space.derived((Simulation, base.variant), lambda: Simulation(base))
        size, width = len(self.mle), self.derivatives.width
        seeds = iter(np.random.default_rng(seed).integers(2**31, size=4 * _BATCHES).tolist())
        probes = candidates[:: max(1, len(candidates) // 200)]

        def batch(sets: int) -> Expansion:
            data = simulation.draw(base, self.mle, sets, next(seeds))
            J = -simulation.mean(2, base, self.mle, data, np.eye(size))
            J = (J + J.T) / 2
            if not np.isfinite(J).all() or np.linalg.eigvalsh(J)[0] <= 0:
                raise NotRegularError("the information matrix of its simulated data is not positive definite")

            def third(rows: np.ndarray, _: np.ndarray) -> np.ndarray:
                return simulation.mean(3, base, self.mle, data, rows).sum(0)

            # Under the model itself, F equals J.
            return expansion.expand(self.count, J, J, third, self._jacobian_slope)

        sets = max(1, 200 * size // self.count, 2500 // self.count)
        most = max(sets, int(min(policy.SIMULATION_BUDGET / (_BATCHES * width * size), 20_000)))
        found = [batch(sets) for _ in range(_BATCHES)]
        terms = self.prior_terms(probes, found)
        trusted = terms.relation[[not doubt for doubt in terms.status()]] / self.count
        if len(trusted):
            gaps = trusted - trusted[trusted.mean(1).argmin()]
            error = gaps[gaps.mean(1) < policy.AS_GOOD].std(1, ddof=1).max() / np.sqrt(_BATCHES)
            if error > tolerance and most > sets:
                found = [batch(min(most, int(sets * (1.2 * error / tolerance) ** 2))) for _ in range(_BATCHES)]
        return found

    @property
    def peak(self) -> tuple[Candidate, np.ndarray, np.ndarray] | None:
        """The likelihood's centre and shape, where the data are so many that a fit should start there."""
        size = len(self.mle)
        large = self.derivatives.width * size >= policy.START_AT_MLE and size == len(self.base.density.start)
        return (self.base, self.mle, self.expansion.directions.T / self.count**0.5) if large else None

    @cached_property
    def tensors(self) -> xr.Dataset:
        """The MLE and A, B, C on the parameters' own scale, where M needs no Jacobian."""
        found = self.expansion
        value, first, second = self._on_own_scale
        moved, weight = first[:-1], (1 + found.kappa) / 2
        labels, square = self.derivatives.natural_layout.labels, ("coordinate", "coordinate_2")
        return xr.Dataset(
            {
                "mle": ("coordinate", value[0]),
                "A": (square, moved.T @ moved / 2),
                "B": (square, moved.T * weight @ moved),
                "C": ("coordinate", first[-1] + weight @ second[:-1]),
            },
            dict.fromkeys(square, labels),
        )
