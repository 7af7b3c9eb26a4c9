"""Simulated problems, with exact leave-one-out losses in nats where those can be had."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pymc as pm
from scipy import stats
from scipy.optimize import minimize
from scipy.special import log_expit, logsumexp


@dataclass(frozen=True)
class Case:
    """``build`` takes the swept scale. ``pointwise`` is the log-likelihood of a dict of flat draws."""

    build: Callable
    key: str
    low: float
    high: float
    pointwise: Callable
    exact: Callable | None
    groups: np.ndarray | None = None

    def grid(self, size):
        return np.geomspace(self.low, self.high, size)


def _given_scales(design, y, prior_sd, sigma):
    """The log evidence and each log p(y_i | the rest) of a Gaussian linear model."""
    precision = design.T @ design / sigma**2 + np.diag(prior_sd**-2.0)
    gain = np.linalg.solve(precision, design.T).T / sigma**2
    residual, free = y - gain @ (design.T @ y), 1 - (gain * design).sum(1)
    volume = np.linalg.slogdet(precision)[1] / 2 + np.log(prior_sd).sum() + len(y) * np.log(sigma)
    return -y @ residual / (2 * sigma**2) - volume, stats.norm.logpdf(residual, 0, sigma * np.sqrt(free)) + np.log(free)


def _integrate(log_mass, held_out):
    return (logsumexp(log_mass[:, None] - held_out, axis=0) - logsumexp(log_mass)).sum()


def regression(n=50, d=6):
    rng = np.random.default_rng(0)
    X = 0.6 * rng.normal(size=(n, d)) + 0.8 * rng.normal(size=(n, 1))
    y = X @ rng.normal(0, 0.25, d) + 0.5 * rng.normal(size=n)

    def build(scale):
        beta = pm.Normal("beta", 0, scale, shape=d)
        pm.Normal("y", X @ beta, pm.HalfNormal("sigma", 1), observed=y)

    def exact(scale):
        sigmas = np.geomspace(0.2, 2, 150)
        evidence, held_out = map(np.array, zip(*(_given_scales(X, y, np.full(d, scale), s) for s in sigmas)))
        return _integrate(evidence + stats.halfnorm.logpdf(sigmas) + np.log(sigmas), held_out)

    def pointwise(draws):
        return stats.norm.logpdf(y, draws["beta"] @ X.T, draws["sigma"][:, None])

    return Case(build, "beta.sigma", 0.05, 10, pointwise, exact if n <= 1000 else None)


def logistic(n=300, d=3):
    rng = np.random.default_rng(1)
    X = rng.normal(size=(n, d))
    sign = np.where(X @ rng.normal(0, 1 / np.sqrt(d), d) + rng.logistic(size=n) > 0, 1, -1)

    def build(scale):
        pm.Bernoulli("y", logit_p=X @ pm.Normal("beta", 0, scale, shape=d), observed=sign > 0)

    def pointwise(draws):
        return log_expit(draws["beta"] @ X.T * sign)

    def exact(scale):
        mode = minimize(lambda b: b @ b / (2 * scale**2) - pointwise({"beta": b}).sum(), np.zeros(d)).x
        step = 1 / np.sqrt(n / 6 + scale**-2)
        nodes = mode + step * 0.7 * (np.indices([21] * d).reshape(d, -1).T - 10)
        terms = pointwise({"beta": nodes})
        return _integrate(terms.sum(1) + stats.norm.logpdf(nodes, 0, scale).sum(1), terms)

    return Case(build, "beta.sigma", 0.05, 10, pointwise, exact if d <= 3 else None)


def hierarchy(n=900, groups=85):
    rng = np.random.default_rng(2)
    group = np.r_[np.arange(groups), rng.choice(groups, n - groups, p=rng.dirichlet(np.ones(groups)))]
    X = np.c_[np.ones(n), rng.random(n) < 0.2]
    y = X @ [1.4, -0.6] + rng.normal(0, 0.35, groups)[group] + rng.normal(0, 0.75, n)
    nodes = []

    def build(scale):
        effect = pm.HalfNormal("tau", scale) * pm.Normal("z", shape=groups)
        pm.Normal("y", X @ pm.Normal("beta", 0, 5, shape=2) + effect[group], pm.HalfNormal("sigma", 1), observed=y)

    def exact(scale):
        if not nodes:
            design = np.c_[X, np.eye(groups)[group]]
            for tau in np.geomspace(1e-4, 2, 110):
                for sigma in 0.77 * np.exp(np.linspace(-6, 6, 19) / np.sqrt(2 * n)):
                    nodes.append((tau, sigma, *_given_scales(design, y, np.r_[5, 5, np.full(groups, tau)], sigma)))
        tau, sigma, evidence, held_out = map(np.array, zip(*nodes))
        prior = stats.halfnorm.logpdf(tau, 0, scale) + stats.halfnorm.logpdf(sigma) + np.log(tau * sigma)
        return _integrate(evidence + prior, held_out)

    def pointwise(draws):
        mean = draws["beta"] @ X.T + (draws["tau"][:, None] * draws["z"])[:, group]
        return stats.norm.logpdf(y, mean, draws["sigma"][:, None])

    return Case(build, "tau.sigma", 0.03, 3, pointwise, exact if n <= 1000 else None, group)


def marginal_gp(n=500):
    rng = np.random.default_rng(3)
    x = rng.uniform(0, 10, n)
    y = np.sin(x) + 0.3 * rng.normal(size=n)

    def build(scale):
        kernel = pm.HalfNormal("eta", scale) ** 2 * pm.gp.cov.Matern52(1, pm.LogNormal("ell", 0, 1))
        pm.gp.Marginal(cov_func=kernel).marginal_likelihood("y", x[:, None], y, sigma=pm.HalfNormal("sigma", 1))

    return Case(build, "eta.sigma", 0.1, 10, None, None)


def ten_priors(scale=5.0):
    """A regression with a prior for each of nine coefficients and the noise. The first has this scale."""
    rng = np.random.default_rng(4)
    X = rng.normal(size=(300, 9))
    y = X @ np.linspace(1, -0.5, 9) + rng.normal(size=300)

    def build(_):
        weights = [pm.Normal(f"b{i}", 0, 5.0 if i else scale) for i in range(9)]
        pm.Normal("y", X @ pm.math.stack(weights), pm.HalfNormal("sigma", 3), observed=y)

    return Case(build, "b0.sigma", 1, 1, None, None)


def model_of(case, scale=1.0, as_data=False):
    with pm.Model() as model:
        case.build(pm.Data("scale", scale) if as_data else scale)
    return model
