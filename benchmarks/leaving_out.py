"""cross_validate beside az.loo, its moment matching, and a refit for each flagged unit, against exact answers.

Each model has a process of its own, with empty compilation caches. Times are CPU seconds on one core.
"""

import logging
import os
import resource
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import arviz as az
import numpy as np
import nutpie
import pymc as pm
import xarray as xr
from scipy import stats
from scipy.special import expit, logsumexp

import pymc_priorcv as pcv

from .problems import N, linear_given, over_nodes


@dataclass(frozen=True)
class Case:
    """``build`` makes the model, with a ``pm.Data`` that weights the observations if it is given true."""

    build: Callable
    exact: float
    groups: np.ndarray | None = None


def observe(distribution, y, weighted):
    if weighted:
        pm.Potential("y", pm.Data("weights", np.ones(len(y))) * pm.Deterministic("terms", pm.logp(distribution, y)))
    else:
        pm.modelcontext(None).register_rv(distribution, "y", observed=y)


def with_effects(y, groups, distribution, log_likelihood, centre):
    """Each group's predictor is normal about a mean. ``log_likelihood`` takes (nodes, 1) predictors."""

    def build(weighted):
        with pm.Model() as model:
            effects = pm.Normal("mu", centre, 1) + pm.HalfNormal("tau", 1) * pm.Normal("z", shape=len(set(groups)))
            observe(distribution(effects[groups]), y, weighted)
        return model

    edges = centre + np.linspace(-12, 12, 4801)
    terms = log_likelihood((edges[1:] + edges[:-1])[:, None] / 2) @ np.eye(groups.max() + 1)[groups]
    mu, tau = (v.ravel() for v in np.meshgrid(centre + np.linspace(-2.5, 2.5, 101), np.arange(0.0125, 3.5, 0.025)))
    held = np.concatenate(
        [
            np.log(np.diff(stats.norm.cdf(edges, m[:, None], t[:, None])) @ np.exp(terms) + 1e-300)
            for m, t in zip(np.array_split(mu, 20), np.array_split(tau, 20))
        ]
    )
    return Case(build, -over_nodes([N(mu, centre) + N(tau) + held.sum(1)], held)[0], groups)


def meta_analysis(rng):
    """Twenty trials' estimates, with known standard errors."""
    errors = np.exp(rng.uniform(np.log(0.05), np.log(0.6), 20))
    y = rng.normal(-0.3, np.hypot(0.5, errors))
    return with_effects(y, np.arange(20), lambda x: pm.Normal.dist(x, errors), lambda x: N(y, x, errors), 0)


def effect_per_count(rng):
    y = rng.poisson(np.exp(rng.normal(2.5, 0.8, 60)))
    log_likelihood = lambda x: stats.poisson.logpmf(y, np.exp(x))  # noqa: E731
    return with_effects(y, np.arange(60), lambda x: pm.Poisson.dist(pm.math.exp(x)), log_likelihood, 2)


def glmm_by_group(rng):
    groups = np.arange(600) // 20
    offset = rng.normal(0, 0.5, 600)
    y = 1 * (rng.random(600) < expit(rng.normal(0.3, 1.2, 30)[groups] + offset))
    log_likelihood = lambda x: stats.bernoulli.logpmf(y, expit(x + offset)).clip(-1e3)  # noqa: E731
    return with_effects(y, groups, lambda x: pm.Bernoulli.dist(logit_p=x + offset), log_likelihood, 0)


def ridge(rng, rows, columns, outlier):
    X = rng.normal(size=(rows, columns))
    y = X @ rng.normal(0, 0.4, columns) + rng.normal(size=rows) + outlier * (np.arange(rows) == 0)

    def build(weighted):
        with pm.Model() as model:
            observe(pm.Normal.dist(X @ pm.Normal("b", 0, 1, shape=columns), pm.LogNormal("s", 0, 0.5)), y, weighted)
        return model

    logs = np.linspace(-1.5, 2, 71)
    evidence, held = map(np.array, zip(*(linear_given(X, y, 1, np.exp(x), None) for x in logs)))
    return Case(build, -over_nodes([evidence + N(logs, 0, 0.5)], held)[0])


CASES = {
    "meta-analysis": meta_analysis,
    "Poisson, an effect per count": effect_per_count,
    "ridge with an outlier": lambda rng: ridge(rng, 30, 12, 9),
    "GLMM by group": glmm_by_group,
    "sound weights, 300 rows": lambda rng: ridge(rng, 300, 5, 0),
}


def timed(function):
    start = time.process_time()
    return function(), time.process_time() - start


def by_arviz(model, idata, groups):
    pm.compute_log_likelihood(idata, model=model, progressbar=False)
    terms = idata["log_likelihood"]["y"]
    if groups.max() + 1 < len(groups):
        summed = terms.groupby(xr.DataArray(groups, dims=terms.dims[-1], name="group")).sum()
        idata["log_likelihood"] = xr.Dataset({"y": summed})
    return az.loo(idata, pointwise=True)


def by_refits(case, groups, plain):
    """As az.reloo does, but with the sampler compiled only once."""
    flagged, elpd = np.flatnonzero(plain.pareto_k > 0.7), plain.elpd_i.to_numpy().copy()
    sampler = nutpie.compile_pymc_model(case.build(True)) if len(flagged) else None
    for unit in flagged:
        fit = nutpie.sample(
            sampler.with_data(weights=1.0 * (groups != unit)), chains=4, cores=1, seed=1, progress_bar=False
        )
        terms = fit["posterior"]["terms"].to_numpy()[..., groups == unit].sum(-1)
        elpd[unit] = logsumexp(terms) - np.log(terms.size)
    return elpd.sum()


def measure(name):
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    case, common = CASES[name](np.random.default_rng(0)), {"cores": 1, "random_seed": 1, "progressbar": False}
    model = case.build(False)
    idata, fit = timed(lambda: pm.sample(chains=4, target_accept=0.95, nuts_sampler="nutpie", model=model, **common))
    ours, seconds = timed(lambda: pcv.cross_validate(model, idata, groups=case.groups, **common))
    _, with_scores = timed(lambda: str(ours))
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)
    groups = np.arange(len(ours.table)) if case.groups is None else case.groups
    plain, plain_seconds = timed(lambda: by_arviz(model, idata, groups))
    cells = [f"{fit:.0f}", f"{plain.elpd - case.exact:+.2f} in {plain_seconds:.1f}"]
    if groups.max() + 1 < len(groups):
        cells.append("does not apply")
    else:
        matched, more = timed(lambda: az.loo(idata, pointwise=True, moment_match=True, model=model))
        cells.append(f"{matched.elpd - case.exact:+.2f} in {plain_seconds + more:.1f}")
    refitted, more = timed(lambda: by_refits(case, groups, plain))
    cells.append(f"{refitted - case.exact:+.2f} in {plain_seconds + more:.1f}")
    error = ours.table["elpd"].sum() - case.exact if ours.table["reliable"].all() else np.nan
    print("|", " | ".join([name, *cells, f"{error:+.2f} in {seconds:.1f}", f"{with_scores:.1f}", f"{memory:.2f}"]), "|")


def run():
    print("| Model | A fit, s | az.loo | Moment matching | Refits | Ours | Its summary, s | Peak GB |")
    print("|---" * 8 + "|", flush=True)
    for name in CASES:
        with tempfile.TemporaryDirectory() as cache:
            env = os.environ | {"PYTENSOR_FLAGS": f"base_compiledir={cache}", "NUMBA_CACHE_DIR": cache}
            subprocess.run([sys.executable, "-m", "benchmarks.leaving_out", name], env=env, check=False)


if __name__ == "__main__":
    measure(sys.argv[1])
