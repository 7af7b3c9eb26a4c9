"""Does check_priors find one bad prior among several, and stay quiet when there is none? ArviZ's psense is beside it.

Each kind of model is compiled once, and takes its data and priors as ``pm.Data``.
"""

import contextlib
import functools

import arviz as az
import numpy as np
import nutpie
import pandas as pd
import pymc as pm
import xarray as xr
from scipy import stats
from scipy.special import expit

import pymc_priorcv as pcv
from pymc_priorcv import compat

ROWS, GROUP = 200, np.arange(200) % 20
NAMES = [f"b{i}" for i in range(5)]
KINDS = ("normal", "logistic", "poisson", "hierarchy")
#: psense's own threshold for a sensitive prior.
PSENSE = 0.05


@functools.cache
def compiled(kind):
    with pm.Model() as model:
        X, y = pm.Data("X", np.zeros((ROWS, 5))), pm.Data("data", np.ones(ROWS))
        centre, scale = pm.Data("centre", np.zeros(5)), pm.Data("scale", np.ones(5))
        eta = X @ pm.math.stack([pm.Normal(name, centre[i], scale[i]) for i, name in enumerate(NAMES)])
        if kind == "hierarchy":
            eta += (pm.HalfNormal("tau", 2.5) * pm.Normal("z", shape=20))[GROUP]
        if kind == "logistic":
            pm.Bernoulli("y", logit_p=eta, observed=y)
        elif kind == "poisson":
            pm.Poisson("y", pm.math.exp(eta), observed=y)
        else:
            pm.Normal("y", eta, pm.HalfNormal("sigma", 2.5), observed=y)
    return model, nutpie.compile_pymc_model(model)


def generate(seed, planted):
    """The kind, its data, and the variable whose prior is too tight or misplaced, if any."""
    rng, kind = np.random.default_rng([seed, planted]), KINDS[seed % len(KINDS)]
    X = np.c_[np.ones(ROWS), rng.normal(size=(ROWS, 4)) + 0.5 * rng.normal(size=(ROWS, 1))]
    truth = rng.choice([-1, 1], 5) * rng.uniform(0.3, 0.9, 5) * (0.6 if kind == "poisson" else 1)
    eta = X @ truth + (kind == "hierarchy") * rng.normal(0, 0.6, 20)[GROUP]
    options = {"logistic": rng.random(ROWS) < expit(eta), "poisson": rng.poisson(np.exp(eta))}
    centre, scale, bad = np.zeros(5), rng.choice([2.5, 5.0, 10.0], 5), rng.integers(5)
    if planted and seed // len(KINDS) % 2:
        scale[bad] = abs(truth[bad]) / rng.uniform(3, 8)
    elif planted:
        scale[bad] = rng.uniform(0.2, 0.5)
        centre[bad] = truth[bad] + rng.choice([-1, 1]) * rng.uniform(3.5, 6) * scale[bad]
    y = options.get(kind, eta + rng.normal(size=ROWS))
    return kind, {"X": X, "data": 1.0 * y, "centre": centre, "scale": scale}, NAMES[bad]


def psense(idata, data):
    """Each variable's sensitivity to power-scaling all the chosen priors."""
    draws = compat.group(idata, "posterior")
    priors = {name: stats.norm.logpdf(draws[name], *args) for name, *args in zip(NAMES, data["centre"], data["scale"])}
    priors |= {name: stats.halfnorm.logpdf(draws[name], 0, 2.5) for name in ("tau", "sigma") if name in draws}
    log_prior = xr.Dataset({name: (("chain", "draw"), x) for name, x in priors.items()}, draws[NAMES].coords)
    # The column that is read does not depend on the likelihood.
    groups = {"posterior": draws[list(priors)], "log_prior": log_prior, "log_likelihood": log_prior}
    with contextlib.redirect_stdout(None):
        return az.psense_summary(compat.container(groups), round_to=6)["prior"]


def trial(seed, planted):
    kind, data, bad = generate(seed, planted)
    model, sampler = compiled(kind)
    pm.set_data(data, model=model)
    idata = nutpie.sample(sampler.with_data(**data), chains=4, seed=seed, progress_bar=False, save_warmup=False)
    table, theirs = pcv.check_priors(model, idata, random_seed=seed, progressbar=False).table, psense(idata, data)
    return {
        "planted": planted,
        "check_priors: first": table.index[0] == f"{bad}.sigma",
        "check_priors: alarm": (table["finding"] != "harmless").any(),
        "psense: first": theirs.idxmax() == bad,
        "psense: alarm": theirs.max() > PSENSE,
    }


def run(count=30):
    print(
        pd.DataFrame([trial(seed, planted) for planted in (1, 0) for seed in range(count)]).groupby("planted").sum().T
    )
