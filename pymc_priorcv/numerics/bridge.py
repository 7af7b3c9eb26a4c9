"""The log of a posterior's normalising constant, by bridge sampling.

References
----------
Meng and Wong (1996), Simulating ratios of normalizing constants via a simple identity.
"""

from collections.abc import Callable

import numpy as np
from scipy.linalg import solve_triangular
from scipy.optimize import brentq
from scipy.special import expit


class _Proposal:
    """A normal over the continuous coordinates, times independent tables over the discrete ones."""

    def __init__(self, draws: np.ndarray, discrete: np.ndarray) -> None:
        self.smooth = ~discrete
        self.tables = {int(j): np.unique(draws[:, j], return_counts=True) for j in np.flatnonzero(discrete)}
        self.count = len(draws)
        self.mean = draws[:, self.smooth].mean(0)
        offsets = draws[:, self.smooth] - self.mean
        covariance = offsets.T @ offsets / self.count
        keep = 1 - 1e-9 if self.count > 5 * len(self.mean) else 0.0
        self.root = np.linalg.cholesky(keep * covariance + (1 - keep) * np.diag(np.diag(covariance)))

    def draw(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """(count, parameters) independent draws."""
        points = np.empty((count, len(self.smooth)))
        points[:, self.smooth] = self.mean + rng.standard_normal((count, len(self.mean))) @ self.root.T
        for j, (values, counts) in self.tables.items():
            points[:, j] = rng.choice(values, count, p=counts / self.count)
        return points

    def log_density(self, points: np.ndarray) -> np.ndarray:
        """(points,): the normalised log density at (points, parameters)."""
        scaled = solve_triangular(self.root, (points[:, self.smooth] - self.mean).T, lower=True)
        result = -(np.square(scaled).sum(0) + len(self.mean) * np.log(2 * np.pi)) / 2
        result -= np.log(np.diag(self.root)).sum()
        for j, (values, counts) in self.tables.items():
            with np.errstate(divide="ignore"):
                result += np.log((points[:, j, None] == values) @ counts / self.count)
        return result


def log_evidence(
    draws: np.ndarray, log_density: Callable[[np.ndarray], np.ndarray], discrete: np.ndarray, rng: np.random.Generator
) -> tuple[float, float]:
    """The estimate and its standard error, from (chain, draw, parameter) posterior draws.

    The first half of each chain fits the proposal, and the second half is bridged to it.

    With q the proposal and r = log(n₁ p / (n₂ q)) at n₁ posterior and n₂ proposal draws, log Z solves
    Σ_proposal expit(r - log Z) = Σ_posterior expit(log Z - r). ``discrete`` is a (parameter,) mask.
    """
    half, size = draws.shape[1] // 2, draws.shape[2]
    proposal = _Proposal(draws[:, :half].reshape(-1, size), discrete)
    held = draws[:, half:].reshape(-1, size)
    fresh = proposal.draw(rng, 2 * len(held))
    shift = np.log(len(held) / len(fresh))
    ours, theirs = (log_density(x) - proposal.log_density(x) + shift for x in (held, fresh))
    theirs = np.nan_to_num(theirs, nan=-np.inf, posinf=np.inf, neginf=-np.inf)

    def imbalance(log_z: float) -> float:
        return float(expit(theirs - log_z).sum() - expit(log_z - ours).sum())

    finite = np.r_[ours, theirs][np.isfinite(np.r_[ours, theirs])]
    low, high = finite.min(initial=np.inf) - 50, finite.max(initial=-np.inf) + 50
    if not imbalance(low) > 0 > imbalance(high):
        return np.nan, np.inf
    log_z = brentq(imbalance, low, high)
    theirs, ours = expit(theirs - log_z), expit(log_z - ours)
    batches = np.array([batch.mean() for batch in np.array_split(ours, 20)])
    variance = theirs.var() / theirs.mean() ** 2 / len(theirs) + batches.var(ddof=1) / ours.mean() ** 2 / 20
    return float(log_z), float(np.sqrt(variance))
