"""What a check, its report, a validation and a sweep cost beside the fit: `python -m benchmarks.everyday [NAME ...]`.

Each model is sampled in a process of its own, with empty caches. Costs are CPU time, in those fits.
"""

import multiprocessing
import os
import resource
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy.special import expit

import pymc_priorcv as pcv

QUIET = {"random_seed": 1, "cores": 1, "progressbar": False}


def meta_analysis(rng):
    """Binary outcomes in both arms of 14 trials"""
    size, control = rng.integers(30, 400, 14), rng.normal(-1.5, 0.6, 14)
    events = rng.binomial(size, expit([control, control + rng.normal(-0.4, 0.3, 14)]))
    baseline = pm.Normal("baseline", -1, 2, shape=14)
    effect = pm.Normal("effect", 0, 1) + pm.HalfNormal("tau", 0.5) * pm.Normal("z", shape=14)
    pm.Binomial("control", size, logit_p=baseline, observed=events[0])
    pm.Binomial("treated", size, logit_p=baseline + effect, observed=events[1])
    return "tau.sigma", {}


def crossed_answers(rng):
    """80 people answer 20 questions, by person"""
    person, question = np.indices((80, 20)).reshape(2, -1)
    x = rng.normal(size=1600)
    y = rng.random(1600) < expit(0.4 * x + rng.normal(0, 1.2, 80)[person] + rng.normal(0.5, 0.7, 20)[question])
    people = pm.HalfNormal("people", 2) * pm.Normal("z", shape=80)
    questions = pm.HalfNormal("questions", 2) * pm.Normal("w", shape=20)
    logit = pm.Normal("a", 0, 2) + pm.Normal("b", 0, 1) * x + people[person] + questions[question]
    pm.Bernoulli("y", logit_p=logit, observed=y)
    return "people.sigma", {"groups": person}


def varying_slopes(rng):
    """Intercepts and slopes for 60 groups of 700 rows"""
    group, x = rng.choice(60, 700, p=rng.dirichlet(np.full(60, 2))), rng.normal(size=700)
    y = rng.normal(1, 0.4, 60)[group] + rng.normal(-0.5, 0.25, 60)[group] * x + rng.normal(0, 0.8, 700)
    a, b = (pm.Normal(k, 0, 5) + pm.HalfNormal(f"tau_{k}", 1) * pm.Normal(f"z_{k}", shape=60) for k in "ab")
    pm.Normal("y", a[group] + b[group] * x, pm.HalfNormal("sigma", 1), observed=y)
    return "tau_b.sigma", {}


def excess_zeros(rng):
    """600 zero-inflated counts"""
    X = rng.normal(size=(600, 3))
    y = rng.poisson(np.exp(1 + X @ [0.3, -0.2, 0])) * (rng.random(600) < 0.7)
    rate = pt.exp(pm.Normal("a", 0, 2) + X @ pm.Normal("b", 0, 1, shape=3))
    pm.ZeroInflatedPoisson("y", pm.Beta("psi", 2, 2), rate, observed=y)
    return "b.sigma", {}


def survival(rng):
    """Censored Weibull times of 300 patients"""
    treated = np.arange(300) % 2
    times = 10 * np.exp(0.4 * treated) * rng.weibull(1.3, 300)
    scale = pt.exp(pm.Normal("a", 2, 1) + pm.Normal("effect", 0, 0.5) * treated)
    pm.Censored("y", pm.Weibull.dist(pm.LogNormal("shape", 0, 0.5), scale), None, 18, observed=times.clip(max=18))
    return "effect.sigma", {"quantities": ["effect"]}


def local_level(rng):
    """A drifting level, on 150 months"""
    y = rng.normal(0, 0.15, 150).cumsum() + rng.normal(0, 0.5, 150)
    level = pm.Normal("start", 0, 2) + pm.HalfNormal("drift", 0.5) * pm.Normal("z", shape=150).cumsum()
    pm.Normal("y", level, pm.HalfNormal("sigma", 1), observed=y)
    return "drift.sigma", {}


def horseshoe(rng):
    """A horseshoe on 30 coefficients of 80 rows"""
    X = rng.normal(size=(80, 30))
    y = rng.random(80) < expit(X[:, :3] @ [1.2, -0.9, 0.6])
    scale = pm.HalfCauchy("tau", 0.1) * pm.HalfStudentT("lam", nu=3, sigma=1, shape=30)
    weights = pm.Normal("z", shape=30) * scale / pt.sqrt(1 + scale**2 / 4)
    pm.Bernoulli("y", logit_p=pm.Normal("a", 0, 2) + X @ weights, observed=y)
    return "tau.beta", {"quantities": ["a", "tau"]}


def marketing_mix(rng):
    """Two saturating channels, over 100 weeks"""
    spend = rng.gamma(2, 0.25, (100, 2)) * (rng.random((100, 2)) < 0.7)
    y = 0.5 + np.tanh(spend * [2, 1.2]) @ [0.25, 0.15] + rng.normal(0, 0.04, 100)
    sales = pm.HalfNormal("ceiling", 1, shape=2) * pt.tanh(spend * pm.Gamma("speed", 3, 1.5, shape=2))
    pm.Deterministic("returns", sales.sum(0) / spend.sum(0))
    pm.Normal("y", pm.Normal("base", 0, 1) + sales.sum(1), pm.HalfNormal("sigma", 0.5), observed=y)
    return "ceiling.sigma", {"quantities": ["returns"]}


CASES = [meta_analysis, crossed_answers, varying_slopes, excess_zeros, survival, local_level, horseshoe, marketing_mix]


def timed(function):
    began = time.process_time()
    return function(), time.process_time() - began


def printed(result):
    str(result)
    return result


def measure(case):
    """Return the fit's seconds, each step's cost in fits, the peak GB, and the number of missing answers."""
    warnings.simplefilter("ignore")
    with pm.Model() as model:
        key, options = case(np.random.default_rng(0))
    options |= QUIET
    idata, fit = timed(lambda: pm.sample(chains=4, target_accept=0.95, nuts_sampler="nutpie", model=model, **QUIET))
    check, checking = timed(lambda: printed(pcv.check_priors(model, idata, **options)))
    _, reporting = timed(check.report)
    held_out, validating = timed(lambda: printed(pcv.cross_validate(model, idata, **options)))
    sweep, sweeping = timed(lambda: printed(pcv.select_prior(model, {key: np.geomspace(0.1, 3, 10)}, **options)))
    missing = [
        check.table["finding"] == "unknown",
        check.estimates.query("scenario == 'all weak'")["lower"].isna(),
        ~held_out.table["reliable"],
        ~sweep.table["reliable"],
    ]
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return fit, np.array([checking, reporting, validating, sweeping]) / fit, memory, [int(x.sum()) for x in missing]


def in_a_new_process(function, *args):
    with tempfile.TemporaryDirectory() as cache:
        os.environ["PYTENSOR_FLAGS"] = f"base_compiledir={cache}"
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(function, *args).result()


def run(*names):
    print("| Model | A fit, s | Check | Its report | Validation | Sweep | Peak GB |")
    rows = []
    for case in (case for case in CASES if not names or case.__name__ in names):
        fit, costs, memory, missing = in_a_new_process(measure, case)
        rows.append(costs)
        cells = [f"{cost:.2f}" + f" ({count} missing)" * bool(count) for cost, count in zip(costs, missing)]
        print(f"| {case.__doc__} | {fit:.0f} | {' | '.join(cells)} | {memory:.1f} |", flush=True)
    print(f"| The median | | {' | '.join(f'{x:.2f}' for x in np.median(rows, axis=0))} | |")


if __name__ == "__main__":
    run(*sys.argv[1:])
