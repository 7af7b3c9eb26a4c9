"""Does check_priors find one bad prior among several, and stay quiet when there is none? ArviZ's psense is beside it.

A fault counts if it moves some estimate by half an sd from a fit with a sound prior. Each structure is compiled once,
and takes its data and priors as ``pm.Data``.
"""

import functools
import itertools
import logging
import sys
import time
import warnings

import arviz as az
import numpy as np
import nutpie
import pandas as pd
import pymc as pm
import xarray as xr
from scipy import stats
from scipy.special import expit

import pymc_priorcv as pcv
from pymc_priorcv.upstream import compat

ROWS, GROUPS = 200, 20
GROUP = np.arange(ROWS) % GROUPS
NAMES = [f"b{i}" for i in range(5)]
LIKELIHOODS = ("normal", "logistic", "poisson", "hierarchy")
FAULTS = ("tight", "shut out", "misplaced", "wrong sign", "binding bound", "tight groups", "light tails")
#: The prior of b1 in a sound model.
SHAPES = ("Normal", "HalfNormal", "Uniform")
#: psense's own threshold for a sensitive prior.
PSENSE = 0.05


@functools.cache
def compiled(likelihood, shape, heavy_tails=False):
    with pm.Model() as model:
        X, y = pm.Data("X", np.zeros((ROWS, 5))), pm.Data("data", np.ones(ROWS))
        centre, scale = pm.Data("centre", np.zeros(5)), pm.Data("scale", np.ones(6))
        priors = {
            "Normal": lambda i: pm.Normal(NAMES[i], centre[i], scale[i]),
            "HalfNormal": lambda i: pm.HalfNormal(NAMES[i], scale[i]),
            "Uniform": lambda i: pm.Uniform(NAMES[i], centre[i] - scale[i], centre[i] + scale[i]),
        }
        eta = X @ pm.math.stack([priors[shape if i == 1 else "Normal"](i) for i in range(5)])
        if likelihood == "hierarchy":
            z = pm.StudentT("z", nu=4, shape=GROUPS) if heavy_tails else pm.Normal("z", shape=GROUPS)
            eta += (pm.HalfNormal("tau", scale[5]) * z)[GROUP]
        if likelihood == "logistic":
            pm.Bernoulli("y", logit_p=eta, observed=y)
        elif likelihood == "poisson":
            pm.Poisson("y", pm.math.exp(eta), observed=y)
        else:
            pm.Normal("y", eta, pm.HalfNormal("sigma", 2.5), observed=y)
    return model, nutpie.compile_pymc_model(model)


def log_uniform(rng, low, high):
    return np.exp(rng.uniform(np.log(low), np.log(high)))


def generate(seed, fault):
    """The likelihood, the shape of b1's prior, the data with sound priors and with the fault, and whose that is.

    Each fault ranges from mild to gross.
    """
    rng = np.random.default_rng([seed, FAULTS.index(fault) + 1 if fault else 0])
    likelihood = "hierarchy" if fault in FAULTS[-2:] else rng.choice(LIKELIHOODS).item()
    X = np.c_[np.ones(ROWS), rng.normal(size=(ROWS, 4)) + 0.5 * rng.normal(size=(ROWS, 1))]
    truth = rng.choice([-1, 1], 5) * rng.uniform(0.3, 0.9, 5) * (0.6 if likelihood == "poisson" else 1)
    truth[1] = -log_uniform(rng, 0.05, 0.9) if fault == "wrong sign" else abs(truth[1])
    effects = rng.normal(0, 0.6, GROUPS)
    if fault == "light tails":
        effects[0] = 0.6 * log_uniform(rng, 4, 15)
    eta = X @ truth + (likelihood == "hierarchy") * effects[GROUP]
    options = {"logistic": rng.random(ROWS) < expit(eta), "poisson": rng.poisson(np.exp(eta))}
    y = options.get(likelihood, eta + rng.normal(size=ROWS))

    sound = {"X": X, "data": 1.0 * y, "centre": np.zeros(5), "scale": np.append(rng.choice([2.5, 5, 10], 5), 2.5)}
    centre, scale, bad = sound["centre"].copy(), sound["scale"].copy(), rng.integers(5)
    shape, name = "Normal", NAMES[bad]
    if fault == "tight":
        scale[bad] = abs(truth[bad]) / log_uniform(rng, 1.5, 10)
    elif fault == "shut out":
        scale[bad] = abs(truth[bad]) / log_uniform(rng, 30, 1e5)
    elif fault == "misplaced":
        scale[bad] = rng.uniform(0.2, 0.5)
        centre[bad] = truth[bad] + rng.choice([-1, 1]) * log_uniform(rng, 1.5, 8) * scale[bad]
    elif fault == "wrong sign":
        shape, name = "HalfNormal", "b1"
    elif fault == "binding bound":
        shape, name, scale[1] = "Uniform", "b1", truth[1] / log_uniform(rng, 0.9, 10)
    elif fault == "tight groups":
        name, scale[5] = "tau", log_uniform(rng, 1e-4, 0.4)
    elif fault == "light tails":
        name = "z"
    else:
        shape = rng.choice(SHAPES).item()
    return likelihood, shape, sound, sound | {"centre": centre, "scale": scale}, name


def fit(structure, data, seed):
    """As a user would, it samples again if a chain got stuck."""
    sampler = compiled(*structure)[1].with_data(**data)
    for attempt in range(seed, seed + 5):
        idata = nutpie.sample(sampler, chains=4, cores=1, seed=attempt, target_accept=0.9, progress_bar=False)
        if az.rhat(top_level(idata)).to_array().max() < 1.05:
            break
    return idata


def top_level(idata):
    draws = compat.group(idata, "posterior")
    return draws[[name for name in (*NAMES, "tau", "sigma") if name in draws]]


def psense(idata, shape, data):
    """Each variable's sensitivity to power-scaling all the chosen priors."""
    draws = top_level(idata)
    centres, scales = [*data["centre"], 0, 0], [*data["scale"], 2.5]
    priors = dict(zip((*NAMES, "tau", "sigma"), map(stats.norm, centres, scales)))
    logs = {name: priors[name].logpdf(draws[name]) * (name != "b1" or shape != "Uniform") for name in draws}
    log_prior = xr.Dataset({name: (("chain", "draw"), x) for name, x in logs.items()}, draws.coords)
    # The column that is read does not depend on the likelihood.
    groups = {"posterior": draws, "log_prior": log_prior, "log_likelihood": log_prior}
    return az.psense_summary(compat.container(groups), round_to=6)["prior"]


def timed(function):
    start = time.process_time()
    return function(), time.process_time() - start


def trial(seed, fault):
    """None if the fault moves no estimate by half an sd."""
    likelihood, shape, sound, data, name = generate(seed, fault)
    idata = fit((likelihood, shape), data, seed)
    if fault:
        reference = fit((likelihood, "Normal", True) if name == "z" else (likelihood, "Normal"), sound, seed)
        planted, reference = top_level(idata), top_level(reference)
        if np.abs((planted.mean() - reference.mean()) / planted.std()).to_array().max() < 0.5:
            return None
    model = compiled(likelihood, shape)[0]
    pm.set_data(data, model=model)
    table, ours = timed(lambda: pcv.check_priors(model, idata, random_seed=seed, cores=1, progressbar=False).table)
    theirs, their_seconds = timed(lambda: psense(idata, shape, data))
    alarms = [key.split(".")[0] for key in table.index[table["finding"].isin(["conflict", "change", "sensitive"])]]
    return {
        "fault": fault or "none",
        "models": 1,
        "check: alarm": name in alarms if fault else bool(alarms),
        "check: named first": alarms[:1] == [name] and bool(fault),
        "check: unknown": (table["finding"] == "unknown").any(),
        "check: seconds": ours,
        "psense: alarm": theirs.max() > PSENSE,
        "psense: named first": theirs.max() > PSENSE and theirs.idxmax() == name and bool(fault),
        "psense: seconds": their_seconds,
    }


def trials(faults, count, first):
    """So many that count, with the faults in turn. Each one that the check gets wrong is printed."""
    rows = []
    for seed, fault in zip(itertools.count(first), itertools.cycle(faults)):
        if row := trial(seed, fault):
            rows.append(row)
            if row["check: alarm"] != bool(fault):
                print(f"wrong: seed {seed}, fault {fault}", flush=True)
        if len(rows) == count:
            return rows


def run(count=100, first=0):
    logging.disable(logging.WARNING)
    frame = pd.DataFrame(trials(FAULTS, count, first) + trials([None], count, first))
    how = {column: "median" if "seconds" in column else "sum" for column in frame if column != "fault"}
    print(frame.groupby("fault", sort=False).agg(how).round(2).to_string())


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    run(*map(int, sys.argv[1:]))
