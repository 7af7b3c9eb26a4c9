"""The generated problems under folds and forecasts, and a marginal GP among them."""

from dataclasses import replace

import numpy as np
import pymc as pm

import pymc_priorcv as pcv

from . import problems
from .problems import N, Problem, normal_evidence


def marginal_gp(rng):
    n, grid = rng.integers(12, 30), np.sort(rng.uniform(-2, 1.5, 5))
    x = np.sort(rng.uniform(0, 6, n))
    y = np.sin(rng.choice([0.5, 2]) * x) + 0.4 * rng.normal(size=n)
    with pm.Model() as model:
        kernel = pm.gp.cov.ExpQuad(1, pm.LogNormal("ell", 0, 0.5))
        pm.gp.Marginal(cov_func=kernel).marginal_likelihood("y", x[:, None], y, sigma=pm.LogNormal("s", -1, 0.5))
    ell, s = (v.reshape(-1, 1, 1) for v in np.meshgrid(np.linspace(-5, 4.5, 77), np.linspace(-3.6, 1.4, 51)))
    covariances = np.exp(-np.square((x[:, None] - x) / np.exp(ell)) / 2) + (np.exp(2 * s) + 1e-6) * np.eye(n)
    priors = np.array([(N(ell, centre, 0.5) + N(s, -1, 0.5)).ravel() for centre in grid])
    return Problem(model, {"ell.mu": grid}, np.zeros(5), {}, normal_evidence(covariances, y, priors))


KINDS = [*(kind for kind in problems.KINDS if kind is not problems.random_effects), marginal_gp]


def generate(kind, seed):
    """A few random folds, a few contiguous blocks, or forecasts."""
    rng = np.random.default_rng(seed)
    problem = kind(rng)
    rows, form = np.arange(problem.model.observed_RVs[0].type.shape[0]), rng.integers(3)
    if form < 2:
        tests = np.array_split(rows if form else rng.permutation(rows), min(len(rows), rng.integers(2, 6)))
        cv = folds = [(np.setdiff1d(rows, test), test) for test in tests]
    else:
        start, horizon, step = rng.integers(max(2, len(rows) // 5), len(rows)), rng.choice([1, 4]), rng.choice([1, 3])
        cv, folds = pcv.future(start, horizon, step), [(rows[:t], rows[t : t + horizon]) for t in rows[start::step]]
    evidence = problem.evidence
    repeats = np.bincount(np.concatenate([test for _, test in folds]))
    exact = 0.0
    for train, test in folds:
        trained = evidence(train)
        exact += sum((trained - evidence(np.r_[train, j])) / repeats[j] for j in test)
    return replace(problem, exact=exact, options=problem.options | {"cv": cv}, columns={})
