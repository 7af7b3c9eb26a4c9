"""Short fits with nothing to compile: many chains of Hamiltonian Monte Carlo, which take their steps together.

Further fits lie close to the user's fit. So each chain can start at one of its draws, in coordinates that they
whiten, and needs hardly any tuning. NumPy takes little longer for a step of all the chains than for a step of one,
and such a fit costs about as much as one by NUTS, less the compilation. NUTS takes over if the chains do not mix.

References
----------
Neal (2011), MCMC using Hamiltonian dynamics.
Hoffman and Sountsov (2022), Tuning-free generalized Hamiltonian Monte Carlo.
Margossian and others (2025), Nested R-hat: assessing the convergence of MCMC when running many short chains.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from pymc_priorcv.core import policy
from pymc_priorcv.model.density.joint import Density
from pymc_priorcv.model.graph.layout import join
from pymc_priorcv.model.probing import guarded
from pymc_priorcv.numerics import tails

from . import nuts
from .job import Arrays, Job, has_diverged

#: From (chains, parameters) points to their log posterior and its gradient.
LogDensity = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]

#: So many short chains are laid end to end for each of a job's. Any that fail to mix then show as autocorrelation.
MEMBERS = 8
#: Tuning has stages of so many iterations. Between them the moves are whitened again, at most so many times.
_STAGE, _MOST_WHITENINGS = 14, 4
#: That ends once the step has this size, or has grown by less than this factor.
_GOOD_STEP, _WORTHWHILE = 0.15, 1.3
#: Correlations need so many points for each parameter. Their eigenvalues are at least this share of the largest.
_POINTS_PER_PARAMETER, _LEAST_EIGENVALUE = 4, 1e-12
#: The first step size, in standard deviations. Its log changes by this multiple of the excess acceptance.
_FIRST_STEP, _GAIN = 0.25, 2.0
#: A trajectory's length is uniform up to half a period of a unit normal, which leaves such draws uncorrelated.
_LONGEST_TIME = np.pi
#: A trajectory has at most so many steps.
_MOST_STEPS = 128
#: A trajectory whose energy grows by more than this has diverged, as in NUTS.
_DIVERGENT = 1000
#: With this share of effective draws, tuning has lasted for three autocorrelation times, and the starts are forgotten.
_LEAST_EFFECTIVE = 0.1
#: A further run is this many times as long as seems to be needed.
_MARGIN = 1.3


@dataclass(frozen=True)
class Chains:
    """Each chain's point, with its log posterior (``level``) and the gradient of that (``slope``)."""

    points: np.ndarray
    level: np.ndarray
    slope: np.ndarray


@dataclass(frozen=True)
class Transition:
    """The chains after an iteration, each one's chance of acceptance, and whether its trajectory diverged."""

    chains: Chains
    acceptance: np.ndarray
    diverging: np.ndarray


@dataclass(frozen=True)
class Kernel:
    """An HMC transition in whitened coordinates, the *moves* v, for which a point changes by ``root @ v``.

    ``root`` is as in :class:`Job`.
    """

    log_density: LogDensity
    root: np.ndarray
    step: float

    def _in_points(self, moves: np.ndarray) -> np.ndarray:
        """Convert (chains, parameters) moves to changes in the points."""
        return moves @ self.root.T if self.root.ndim == 2 else moves * self.root

    def _in_moves(self, slope: np.ndarray) -> np.ndarray:
        """Convert gradients in the points to gradients in the moves."""
        return slope @ self.root if self.root.ndim == 2 else slope * self.root

    def __call__(self, start: Chains, rng: np.random.Generator) -> Transition:
        """Advance every chain by one HMC iteration.

        Leapfrog steps from a normal momentum p are accepted with the chance min(1, exp(-ΔH)), where H = p²/2 - log
        p(x).
        """
        steps = min(_MOST_STEPS, math.ceil(rng.uniform(0, _LONGEST_TIME) / self.step))
        first_momentum = rng.standard_normal(start.points.shape)
        momentum, end = first_momentum, start
        for _ in range(steps):
            momentum = momentum + self.step / 2 * self._in_moves(end.slope)
            points = end.points + self.step * self._in_points(momentum)
            end = Chains(points, *self.log_density(points))
            momentum = momentum + self.step / 2 * self._in_moves(end.slope)

        energy_error = start.level - end.level + (momentum**2 - first_momentum**2).sum(axis=1) / 2
        energy_error[~np.isfinite(energy_error)] = np.inf
        acceptance = np.exp(-energy_error.clip(min=0))
        accepted = rng.random(len(acceptance)) < acceptance
        chains = Chains(
            np.where(accepted[:, None], end.points, start.points),
            np.where(accepted, end.level, start.level),
            np.where(accepted[:, None], end.slope, start.slope),
        )
        return Transition(chains, acceptance, energy_error > _DIVERGENT)

    def whitened(self, visited: Sequence[Chains]) -> "Kernel":
        """Return the kernel with moves in which these chains' points and gradients are spread alike.

        With A the covariance of the points and B that of the gradients, the new covariance Σ solves Σ B Σ = A. For a
        normal posterior that is its own, however few the points. Without a matrix ``root`` only the scales change.
        """
        points, slopes = (np.concatenate([getattr(chains, x) for chains in visited]) for x in ("points", "slope"))
        moves = np.linalg.solve(self.root, points.T).T if self.root.ndim == 2 else points / self.root
        slopes = self._in_moves(slopes)
        scales = np.sqrt(moves.std(axis=0) / slopes.std(axis=0))
        if not (np.isfinite(scales).all() and scales.all()):
            return self
        if self.root.ndim == 1 or len(points) < _POINTS_PER_PARAMETER * len(scales):
            return replace(self, root=self.root * scales)
        of_moves, of_slopes = (np.atleast_2d(np.cov(x.T)) for x in (moves / scales, slopes * scales))
        root = _power(of_slopes, 1 / 2)
        inverse = np.linalg.inv(root)
        covariance = inverse @ _power(root @ of_moves @ root, 1 / 2) @ inverse
        return replace(self, root=self.root * scales @ _power(covariance, 1 / 2))


def _power(matrix: np.ndarray, exponent: float) -> np.ndarray:
    """Raise a symmetric matrix to a power, with its eigenvalues kept positive."""
    values, vectors = np.linalg.eigh(matrix)
    return vectors * values.clip(_LEAST_EIGENVALUE * values.max()) ** exponent @ vectors.T


def sample(density: Density, job: Job) -> Arrays:
    """Sample by many short chains from the job's ``starts``, and fall back on NUTS if they fail to mix.

    The result is as from :func:`nuts.sample`, but only one by NUTS has ``n_steps``.
    """
    with np.errstate(all="ignore"):
        return _run(_log_density(density, job), job) or nuts.sample(density, job)


def _log_density(density: Density, job: Job) -> LogDensity:
    """Return the function from (chains, parameters) points to the job's log posterior and its gradient."""
    program, masks = nuts.numpy_program(density), density.observations.layout.split(job.weights)

    def value_and_slope(points: np.ndarray) -> np.ndarray:
        return join(program.map(density.layout.split(points), job.hyper, masks))

    def log_density(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        values = guarded(value_and_slope, points, 1 + density.layout.size)
        return values[:, 0], values[:, 1:]

    return log_density


def _run(log_density: LogDensity, job: Job) -> Arrays | None:
    """Tune and sample. Return None if the chains diverge, or would need too many steps to mix.

    A run that mixes slowly serves as further tuning, and the next is longer and thinned.
    """
    assert job.starts is not None
    rng = np.random.default_rng(job.seed)
    kernel, chains = Kernel(log_density, job.root, _FIRST_STEP), Chains(job.starts, *log_density(job.starts))
    kernel, visited = _tuned(kernel, chains, job.target_accept, rng)
    for _ in range(_MOST_WHITENINGS):
        before = kernel.step
        kernel, visited = _tuned(kernel.whitened(visited[_STAGE // 2 :]), visited[-1], job.target_accept, rng)
        if kernel.step > _GOOD_STEP or kernel.step < _WORTHWHILE * before:
            break

    length, thin, steps_left = math.ceil(job.draws / MEMBERS), 1, float(policy.ENSEMBLE_STEPS)
    while (steps_left := steps_left - length * thin * _LONGEST_TIME / 2 / kernel.step) > 0:
        transitions = [kernel(visited[-1], rng)]
        while len(transitions) < length * thin:
            transitions.append(kernel(transitions[-1].chains, rng))
        arrays = _end_to_end(transitions[thin - 1 :: thin], job)
        if not np.isfinite(arrays["lp"]).all() or has_diverged(arrays):
            return None
        if (slowness := _slowness(arrays)) <= 1:
            return arrays
        visited = [transition.chains for transition in transitions]
        kernel, visited = _tuned(kernel.whitened(visited), visited[-1], job.target_accept, rng)
        thin = math.ceil(thin * _MARGIN * slowness)
    return None


def _end_to_end(transitions: Sequence[Transition], job: Job) -> Arrays:
    """Lay the members' draws end to end, as the job's chains."""

    def laid(by_iteration: list[np.ndarray]) -> np.ndarray:
        by_member = np.stack(by_iteration, axis=1)
        return by_member.reshape(job.chains, -1, *by_member.shape[2:])[:, : job.draws]

    return {
        "points": laid([t.chains.points for t in transitions]),
        "lp": laid([t.chains.level for t in transitions]),
        "diverging": laid([t.diverging for t in transitions]),
    }


def _tuned(kernel: Kernel, chains: Chains, target: float, rng: np.random.Generator) -> tuple[Kernel, list[Chains]]:
    """Run one stage of tuning the step size, towards a mean acceptance of ``target``.

    Return the tuned kernel, and the chains after each iteration.
    """
    visited, log_steps = [], []
    for _ in range(_STAGE):
        transition = kernel(chains, rng)
        chains = transition.chains
        kernel = replace(kernel, step=kernel.step * np.exp(_GAIN * (transition.acceptance.mean() - target)))
        visited.append(chains)
        log_steps.append(np.log(kernel.step))
    return replace(kernel, step=np.exp(np.mean(log_steps[_STAGE // 2 :]))), visited


def _slowness(arrays: Arrays) -> float:
    """Return by what factor the chains are too short, for their R-hat or for their effective draws."""
    rhat, ess = tails.convergence(np.dstack([arrays["points"], arrays["lp"]]))
    factors = (rhat - 1) / (policy.RHAT_LIMIT - 1), _LEAST_EFFECTIVE * arrays["lp"].size / ess
    return float(np.nan_to_num(np.max(factors), nan=policy.ENSEMBLE_STEPS, posinf=policy.ENSEMBLE_STEPS))
