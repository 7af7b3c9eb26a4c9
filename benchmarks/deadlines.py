"""How long after ``max_time`` a call returns, on each route. Every call here would take far longer without it."""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pymc as pm

import pymc_priorcv as pcv

from . import cases

LIMITS = (1, 4)


def _sweep(case, candidates, **options):
    return partial(pcv.select_prior, cases.model_of(case), {case.key: case.grid(candidates)}, **options)


def _switch_point():
    counts = np.random.default_rng(0).poisson(3, 100)
    with pm.Model() as model:
        switch, rates = pm.DiscreteUniform("switch", 0, 99), pm.Exponential("rate", 1, shape=2)
        pm.Poisson("y", pm.math.where(np.arange(100) < switch, rates[0], rates[1]), observed=counts)
    return partial(pcv.select_prior, model, {"rate.lam": [0.3, 1, 3]}, draws=5000)


def routes(pool):
    small, model = cases.regression(), cases.model_of(cases.regression())
    logistic, gp = cases.logistic(20_000, 20), cases.marginal_gp(300)

    def simulate(rng):
        return {"y": rng.normal(size=50)}

    return {
        "integration, 400 families": _sweep(small, 400, method="integrate"),
        "integration, a marginal GP on 300 points": _sweep(gp, 20, method="integrate"),
        "integration, 20,000 observations in 1,000 groups": _sweep(cases.hierarchy(20_000, 1000), 20),
        "integration, logistic (20,000, 20)": _sweep(logistic, 100, method="integrate"),
        "reweighting, 5,000 candidates": _sweep(small, 5000, method="reweight"),
        "refit, 200 candidates": _sweep(small, 200, method="refit"),
        "refit on two threads": _sweep(small, 200, method="refit", executor=pool),
        "one long nutpie fit": _sweep(small, 5, method="reweight", tune=2_000_000),
        "PyMC's step methods": _switch_point(),
        "WAICRS, logistic (20,000, 100)": _sweep(cases.logistic(20_000, 100), 100, criterion="waicrs"),
        "a search": partial(pcv.optimize_prior, cases.model_of(cases.logistic(5000, 10)), {"beta.sigma": (0.05, 10)}),
        "a check": partial(pcv.check_priors, cases.model_of(gp)),
        "a study": partial(pcv.simulation_study, model, {small.key: small.grid(10)}, simulate),
    }


def run():
    """A first call compiles the sampler, where there is one, and is not shown."""
    print("| Route |", " | ".join(f"Seconds past max_time={limit}" for limit in LIMITS), "|")
    print("|---" * (1 + len(LIMITS)) + "|")
    with ThreadPoolExecutor(2) as pool:
        for name, call in routes(pool).items():
            cells = []
            for limit in (2, *LIMITS):
                start = time.perf_counter()
                result = call(max_time=limit, random_seed=1, progressbar=False)
                late = time.perf_counter() - start - limit
                cells.append(f"{late:.1f}" if any("Stopped" in note for note in result.notes) else "finished")
            print("|", " | ".join([name, *cells[1:]]), "|", flush=True)
