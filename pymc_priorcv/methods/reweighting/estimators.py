"""How each criterion is estimated from pooled draws."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from ... import criteria
from ...model import probing
from ...model.density.joint import chunks
from ...numerics.moments import centered
from ...status import Status
from .estimates import Estimates
from .generalization import held_out_loss


@dataclass(frozen=True)
class Estimate:
    """``parts`` is (candidates, units) in nats. ``errors`` gives (candidates, terms), and is called for the target."""

    parts: np.ndarray
    errors: Callable[[], np.ndarray]
    diagnostics: Mapping[str, np.ndarray] = field(default_factory=dict)
    impossible: Status = None


def _from_moments(estimates: Estimates, parts: np.ndarray, inverse: bool) -> Estimate:
    pooled = estimates.pooled
    return Estimate(parts, lambda: pooled.pool.errors(estimates.moments.influence(inverse, pooled.stream())))


def dic(estimates: Estimates) -> Estimate:
    """l(E[w]) - 2 E[l], with the mean taken on the parameters' own scale. Only a smooth posterior has one."""
    pooled, density, weights = estimates.pooled, estimates.pooled.density, estimates.weights
    if not (density.smooth and density.factorised):
        return Estimate(np.full(estimates.loo.shape, np.nan), lambda: np.full((len(weights), 1), np.nan))
    means = density.unconstrained(estimates.mean[:, : density.natural_layout.size], pooled.theta)
    at_means = [probing.unit_terms(pooled.candidate, means[part]) for part in chunks(len(means), len(pooled.low))]

    def errors() -> np.ndarray:
        through_mean = np.zeros(1)
        if density.differentiable:
            through_mean = np.nan_to_num(density.likelihood_score(means, pooled.theta)) @ pooled.points.T
        return pooled.pool.errors(centered(weights * (through_mean - 2 * pooled.total), weights))

    return Estimate(estimates.moments.dic(np.concatenate(at_means)), errors)


def free_energy(estimates: Estimates) -> Estimate:
    """The log of the prior's integral, less the log evidence. Its errors are the pool's batches, then the bridges."""
    log_evidence, influence, bridges = estimates.evidence
    totals = np.array([estimates.problem.log_integral(c)[0] for c in estimates.candidates]) - log_evidence
    errors = np.c_[estimates.pooled.pool.errors(np.nan_to_num(-influence)), bridges]
    return Estimate(totals[:, None], lambda: errors, {"free_energy_mcse": np.linalg.norm(errors, axis=1)})


def generalization(estimates: Estimates) -> Estimate:
    assert estimates.problem.tests is not None
    pooled, tests = estimates.pooled, estimates.problem.tests(estimates.candidates[0])
    losses, influence, impossible = held_out_loss(pooled, estimates.weights, tests, with_influence=True)
    return Estimate(losses, lambda: pooled.pool.errors(np.asarray(influence)), impossible=impossible)


def by_folds(estimates: Estimates) -> Estimate:
    folded = estimates.folded
    assert folded is not None
    return Estimate(folded.losses, lambda: estimates.pooled.pool.errors(folded.influence()))


ESTIMATORS: dict[criteria.Criterion, Callable[[Estimates], Estimate]] = {
    criteria.CV: by_folds,
    criteria.LOO: lambda estimates: _from_moments(estimates, estimates.loo, inverse=True),
    criteria.ISCV: lambda estimates: _from_moments(estimates, estimates.moments.iscv(), inverse=True),
    criteria.WAIC: lambda estimates: _from_moments(estimates, estimates.moments.waic(), inverse=False),
    criteria.DIC: dic,
    criteria.FREE_ENERGY: free_energy,
    criteria.GENERALIZATION: generalization,
}
