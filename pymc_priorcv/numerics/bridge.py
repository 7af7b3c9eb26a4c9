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

#: The proposal has correlations only with more than this many draws for each parameter. With fewer they are noise.
_DRAWS_PER_PARAMETER = 5
#: Correlations are shrunk by this much, so that collinear draws still give a positive definite covariance.
_JITTER = 1e-9
#: Draws from the proposal for each from the posterior. They are independent, and need no sampler.
_PROPOSAL_MULTIPLE = 2
#: In nats. This far beyond all the log ratios, each term of the bridge's equation is 0 or 1, so its root is inside.
_BRACKET = 50
#: Far proposals can make that bracket as wide as a float allows, and it may have to be halved all the way.
_MOST_STEPS = 3000
#: The posterior's draws are autocorrelated, so their error comes from the means of this many batches.
_BATCHES = 20


class _Proposal:
    """The proposal distribution of bridge sampling, fitted to (draws, parameters) posterior draws.

    It is a normal over the continuous coordinates, times an independent frequency table for each discrete one.
    """

    def __init__(self, draws: np.ndarray, discrete: np.ndarray) -> None:
        self.continuous = ~discrete
        self.tables = {int(j): np.unique(draws[:, j], return_counts=True) for j in np.flatnonzero(discrete)}
        self.count = len(draws)
        self.mean = draws[:, self.continuous].mean(0)
        offsets = draws[:, self.continuous] - self.mean
        covariance = offsets.T @ offsets / self.count
        variances = np.diag(np.diag(covariance))
        kept = 1 - _JITTER if self.count > _DRAWS_PER_PARAMETER * len(self.mean) else 0.0
        self.root = np.linalg.cholesky(kept * covariance + (1 - kept) * variances)

    def draw(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Return (count, parameters) independent draws from the proposal."""
        points = np.empty((count, len(self.continuous)))
        points[:, self.continuous] = self.mean + rng.standard_normal((count, len(self.mean))) @ self.root.T
        for j, (values, counts) in self.tables.items():
            points[:, j] = rng.choice(values, count, p=counts / self.count)
        return points

    def log_density(self, points: np.ndarray) -> np.ndarray:
        """Return the proposal's normalised log density at (points, parameters), as (points,)."""
        scaled = solve_triangular(self.root, (points[:, self.continuous] - self.mean).T, lower=True)
        result = -(np.square(scaled).sum(0) + len(self.mean) * np.log(2 * np.pi)) / 2
        result -= np.log(np.diag(self.root)).sum()
        for j, (values, counts) in self.tables.items():
            with np.errstate(divide="ignore"):
                result += np.log((points[:, j, None] == values) @ counts / self.count)
        return result


def log_evidence(
    draws: np.ndarray, log_density: Callable[[np.ndarray], np.ndarray], discrete: np.ndarray, rng: np.random.Generator
) -> tuple[float, float]:
    """Estimate the log evidence by bridge sampling, and return it with its standard error.

    ``draws`` are (chain, draw, parameter) posterior draws. If the equation below has no root, the result is (NaN, ∞).

    The first half of each chain fits the proposal, and the second half is bridged to it.

    With q the proposal and r = log(n₁ p / (n₂ q)) at n₁ posterior and n₂ proposal draws, log Z solves
    Σ_proposal expit(r - log Z) = Σ_posterior expit(log Z - r). ``discrete`` is a (parameter,) mask.
    """
    half, size = draws.shape[1] // 2, draws.shape[2]
    proposal = _Proposal(draws[:, :half].reshape(-1, size), discrete)
    posterior_draws = draws[:, half:].reshape(-1, size)
    proposal_draws = proposal.draw(rng, _PROPOSAL_MULTIPLE * len(posterior_draws))

    def log_ratio(points: np.ndarray) -> np.ndarray:
        return log_density(points) - proposal.log_density(points) + np.log(len(posterior_draws) / len(proposal_draws))

    at_posterior = log_ratio(posterior_draws)
    at_proposal = log_ratio(proposal_draws)
    at_proposal[np.isnan(at_proposal)] = -np.inf  # The proposal may leave the posterior's support.

    def imbalance(log_z: float) -> float:
        return float(expit(at_proposal - log_z).sum() - expit(log_z - at_posterior).sum())

    log_ratios = np.concatenate([at_posterior, at_proposal])
    finite = log_ratios[np.isfinite(log_ratios)]
    low, high = finite.min(initial=np.inf) - _BRACKET, finite.max(initial=-np.inf) + _BRACKET
    if not imbalance(low) > 0 > imbalance(high):
        return np.nan, np.inf
    log_z = brentq(imbalance, low, high, maxiter=_MOST_STEPS)
    return float(log_z), _standard_error(expit(at_proposal - log_z), expit(log_z - at_posterior))


def _standard_error(proposal_terms: np.ndarray, posterior_terms: np.ndarray) -> float:
    """Return the standard error of log Z, from the terms on the two sides of the bridge's equation.

    It is the error of the log of the ratio of the two sides' means. Their squared relative errors add.
    """
    batch_means = np.array([batch.mean() for batch in np.array_split(posterior_terms, _BATCHES)])
    from_proposal = proposal_terms.var() / proposal_terms.mean() ** 2 / len(proposal_terms)
    from_posterior = batch_means.var(ddof=1) / posterior_terms.mean() ** 2 / _BATCHES
    return float(np.sqrt(from_proposal + from_posterior))
