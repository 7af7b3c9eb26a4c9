"""Minimise a criterion over a box of hyperparameters, with its gradient."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.optimize import approx_fprime, minimize

from ..errors import NotRegularError
from ..model.candidate import Candidate
from ..model.density.domain import stack
from ..numerics import moments as criteria
from ..numerics import tails
from ..numerics.expansion import MAX_CURVATURE, MAX_SHIFT, Expansion
from ..sampling.fit import State
from .box import Box
from .dataset import search_tolerance
from .expansion.asymptotics import SIMULATION_ERROR, Asymptotics
from .outcome import Outcome, refusal
from .sweep import Sweep

_STARTS, _RESTARTS = 4, 3
#: A search by reweighting stays where the effective sample size is this fraction of a fit's draws,
_REACH = 0.25
#: and moves its anchor at most this often.
_MOVES = 8
#: The expansion's limits act as penalties that begin just inside them.
_INSIDE, _STIFFNESS = 0.97, 1e3


class Search(ABC):
    """Descends from several starts. Subclasses give the objective, in nats."""

    def __init__(self, sweep: Sweep, box: Box) -> None:
        self.sweep, self.box, self.criterion = sweep, box, sweep.settings.criterion
        self.base = sweep.space.candidates[0]

    def candidate(self, point: np.ndarray) -> Candidate:
        row = self.box.row(point)
        return replace(self.base.with_values(row), row=row)

    def _in_cube(self, point: np.ndarray, slopes: Sequence[np.ndarray]) -> np.ndarray:
        return self.box.pull_back(point, dict(zip(self.base.variant.terms.thetas, slopes)))

    @abstractmethod
    def objective(self, point: np.ndarray) -> tuple[float, np.ndarray]: ...

    @abstractmethod
    def descend(self, start: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def losses(self, points: np.ndarray) -> np.ndarray:
        """The criterion at each point, and infinity where it cannot be trusted."""

    @abstractmethod
    def score(self, rows: Sequence[Candidate]) -> Outcome: ...

    def limited(self, point: np.ndarray) -> bool:
        """Whether the criterion would go on falling, were it reliable further out."""
        return False

    def _minimize(self, start: np.ndarray, iterations: int) -> np.ndarray:
        # L-BFGS-B first steps a unit length, so the cube is stretched to make that a small move.
        def stretched(x: np.ndarray) -> tuple[float, np.ndarray]:
            with np.errstate(all="ignore"):
                value, slope = self.objective(x / 20)
            finite = np.isfinite(value) and np.isfinite(slope).all()
            return (value, slope / 20) if finite else (1e12, np.zeros_like(x))

        options = {"maxiter": iterations, "maxfun": 2 * iterations, "ftol": 1e-11, "gtol": 1e-5}
        found = minimize(
            stretched, 20 * start, jac=True, method="L-BFGS-B", bounds=[(0, 20)] * len(start), options=options
        )
        return found.x / 20

    def run(self) -> tuple[np.ndarray, list[Candidate], Outcome]:
        """The optimum and its profiles, with their scores. A better point on a profile is a new start."""
        optimum = self._from_design()
        for attempt in range(_RESTARTS + 1):
            points = self.box.profiles(optimum)
            rows = [self.candidate(point) for point in points]
            outcome = self.score(rows)
            scores = np.where(outcome.trusted(self.criterion), outcome.nats[self.criterion], np.inf)
            losses = scores[outcome.places(rows)]
            leader = int(losses.argmin())
            if attempt == _RESTARTS or losses[0] <= losses[leader] + search_tolerance(self.box.size):
                break
            optimum = self.descend(points[leader])
        return points, rows, outcome

    def _from_design(self) -> np.ndarray:
        design = self.box.design()
        losses = self.losses(design)
        distances = np.linalg.norm(design[:, None] - design, axis=2)
        nearest = distances <= 1.5 * np.sort(distances, axis=1)[:, 1:2]
        valleys = [i for i in np.argsort(losses) if np.isfinite(losses[i]) and losses[i] <= losses[nearest[i]].min()]
        starts = design[valleys[:_STARTS] or [len(design) - 1]]
        found = np.array([*(self.descend(start) for start in starts), starts[0]])
        return found[0] if len(starts) == 1 and self.box.size == 1 else found[self.losses(found).argmin()]


class SampledSearch(Search):
    """Reweights the pooled fits, and adds one whenever the search leaves their reach."""

    def score(self, rows: Sequence[Candidate]) -> Outcome:
        return self.sweep.score(rows)

    def losses(self, points: np.ndarray) -> np.ndarray:
        candidates = {c.key: c for c in map(self.candidate, points)}
        scores = self.sweep.engine.run(list(candidates.values()), set(candidates))
        found = [scores[self.candidate(point).key] for point in points]
        return np.array([np.inf if s.problem else s.totals[self.criterion] for s in found])

    def descend(self, start: np.ndarray) -> np.ndarray:
        engine, point = self.sweep.engine, start
        block = engine.block(self.base)
        for _ in range(_MOVES):
            if not block.fits or block.sample is None:
                break
            point = self._minimize(point, 60)
            candidate = self.candidate(point)
            size = tails.effective_size(block.sample.weights([candidate])[0][0])
            if size > 1.05 * _REACH * engine.scorer.draws or State(candidate).name in block.tried:
                break
            engine.fitter.fit([(block, State(candidate))])
        return point

    def objective(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        candidate, engine = self.candidate(point), self.sweep.engine
        sample = engine.block(candidate).sample
        assert sample is not None
        log_weights, log_z = sample.log_weights([candidate])
        weights = np.exp(log_weights)
        extra = np.zeros(len(point))
        if self.criterion == "free_energy":
            value, direct = self._log_integral(point) - log_z[0], -weights[0]
            if self.sweep.settings.log_normalizer:
                extra = approx_fprime(point, self._log_integral, np.where(point < 0.5, 1e-7, -1e-7))
        else:
            moments = criteria.Moments(log_weights, sample.stream(), sample.low, sample.high)
            value = (moments.waic() if self.criterion == "waic" else moments.iscv()).sum()
            # A point's influence is also the criterion's derivative in that point's log prior.
            direct = moments.influence(self.criterion, sample.stream())[0]
        size = tails.effective_size(weights[0])
        excess = max(0.0, np.log(_REACH * engine.scorer.draws / size))
        direct = direct + 20 * excess * (size * weights[0] ** 2 - weights[0])
        slopes = candidate.density.hyper_gradient(sample.points, direct, candidate.theta)
        return value + 5 * excess**2, self._in_cube(point, slopes) + extra

    def _log_integral(self, point: np.ndarray) -> float:
        return self.sweep.engine.scorer.log_integral(self.candidate(point))


class AsymptoticSearch(Search):
    """Follows the expansion, and stays where it is reliable."""

    def __init__(self, sweep: Sweep, box: Box) -> None:
        super().__init__(sweep, box)
        candidates = sweep.space.candidates
        try:
            self.found = Asymptotics(candidates, sweep.tools)
            self.expansions: Sequence[Expansion] = [self.found.expansion]
            if self.criterion == "waicrs":
                self.expansions = self.found.self_averaged(candidates, sweep.settings.stream(3), SIMULATION_ERROR)
        except NotRegularError as error:
            raise refusal(self.criterion, error) from None
        self.A, self.B, self.C = (np.mean([getattr(e, name) for e in self.expansions], axis=0) for name in "ABC")

    def score(self, rows: Sequence[Candidate]) -> Outcome:
        return self.sweep.score(rows, self.found, {self.criterion: self.expansions})

    def losses(self, points: np.ndarray) -> np.ndarray:
        terms = self.found.prior_terms([self.candidate(point) for point in points], self.expansions)
        return np.where([bool(p) for p in terms.problems()], np.inf, terms.relation.mean(1) / self.found.count)

    def descend(self, start: np.ndarray) -> np.ndarray:
        point = self._minimize(start, 300)
        # The penalties know nothing of kinks and spikes. Fall back along the path until none is near.
        path = start + (1 - np.r_[0, np.geomspace(0.002, 1, 30)])[:, None] * (point - start)
        return point if np.isfinite(self.losses(path[:1])[0]) else path[self.losses(path).argmin()]

    def limited(self, point: np.ndarray) -> bool:
        slope = self.objective(point, penalised=False)[1]
        beyond = (point - 0.02 * slope / max(np.abs(slope).max(), 1e-300)).clip(0, 1)
        return bool(np.abs(slope).max() > 1e-2 and np.isinf(self.losses(beyond[None])[0]))

    def objective(self, point: np.ndarray, penalised: bool = True) -> tuple[float, np.ndarray]:
        stiffness = _STIFFNESS * penalised
        theta, found, count = self.candidate(point).theta, self.found, self.found.count
        slope, hessian = (x[0] for x in found.derivatives.prior_terms(found.mle, stack([theta])))
        if not np.isfinite(hessian).all():
            return np.inf, np.zeros(len(point))
        value = (slope @ self.A @ slope + (self.B * hessian).sum() + self.C @ slope) / count
        a, W = (2 * self.A @ slope + self.C) / count, self.B / count

        shift = found.expansion.shift(slope)
        if (over := shift - _INSIDE * MAX_SHIFT) > 0:
            value += stiffness * over**2
            a = a + 4 * stiffness * over * found.expansion.A @ slope / (count * shift)
        sizes, vectors = np.linalg.eigh(found.expansion.relative_curvature(hessian))
        overs = np.sign(sizes) * (np.abs(sizes) - _INSIDE * MAX_CURVATURE).clip(0)
        vectors = found.expansion.directions @ vectors
        value += stiffness * overs @ overs
        W = W + 2 * stiffness * (vectors * overs) @ vectors.T / count
        return value, self._in_cube(point, found.derivatives.hyper_gradient(found.mle, theta, a, W))
