"""The ways to score a grid. Each returns a loss in nats per candidate."""

import functools

import arviz as az
import numpy as np
import nutpie
import pymc as pm

import pymc_priorcv as pcv
from pymc_priorcv.upstream import compat

from .cases import model_of


def _loo(idata):
    found = az.loo(idata)
    return -(found.elpd if compat.ARVIZ_1 else found.elpd_loo)


def usual(case, grid, seed):
    losses = []
    for number, scale in enumerate(grid):
        model = model_of(case, scale)
        options = {"model": model, "progressbar": False}
        idata = pm.sample(nuts_sampler="nutpie", chains=4, random_seed=1000 * seed + number, **options)
        pm.compute_log_likelihood(idata, **options)
        losses.append(_loo(idata))
    return np.array(losses)


def expert(case, grid, seed, compiled=None):
    compiled = compiled or nutpie.compile_pymc_model(model_of(case, as_data=True))
    losses = []
    for number, scale in enumerate(grid):
        options = {"chains": 4, "seed": 1000 * seed + number, "progress_bar": False, "save_warmup": False}
        posterior = compat.group(nutpie.sample(compiled.with_data(scale=scale), **options), "posterior")
        terms = case.pointwise({name: x.values.reshape(-1, *x.shape[2:]) for name, x in posterior.items()})
        pointwise = posterior[[]].assign(y=(("chain", "draw", "i"), terms.reshape(4, 1000, -1)))
        losses.append(_loo(compat.container({"posterior": posterior, "log_likelihood": pointwise})))
    return np.array(losses)


def table(case, grid, seed, **options):
    return pcv.select_prior(model_of(case), {case.key: grid}, random_seed=seed, progressbar=False, **options).table


def library(case, grid, seed, **options):
    found = table(case, grid, seed, **options)
    return -found["elpd_diff"].where(found["reliable"]).to_numpy()


def reweight(case, grid, seed):
    return library(case, grid, seed, method="reweight")


def by_group(case, grid, seed):
    return library(case, grid, seed, groups=case.groups)


def ten_folds(case, grid, seed):
    return library(case, grid, seed, method="reweight", cv=10)


def hundred_origins(case, grid, seed):
    return library(case, grid, seed, method="reweight", cv=pcv.future(100))


@functools.cache
def fitted(case):
    model = model_of(case)
    return model, pm.sample(nuts_sampler="nutpie", chains=4, random_seed=1, model=model, progressbar=False)


def check(case, grid, seed, **options):
    pcv.check_priors(*fitted(case), random_seed=seed, progressbar=False, **options)


def check_by_sampling(case, grid, seed):
    check(case, grid, seed, method="reweight")


def waicr(case, grid, seed):
    return library(case, grid, seed, criterion="waicr")


def optimizer(case, grid, seed):
    found = pcv.optimize_prior(model_of(case), {case.key: (case.low, case.high)}, random_seed=seed, progressbar=False)
    return found.best[case.key]


def mle_and_hessian(case, grid, seed):
    """PyMC's own optimiser and Hessian, under a prior too wide to matter."""
    model = model_of(case, 1e4)
    point = pm.find_MAP(model=model, progressbar=False)
    model.compile_d2logp(negate_output=False)({x.name: point[x.name] for x in model.value_vars})
