"""What each route to a sample costs, in CPU seconds with empty caches, on a job that it is chosen for."""

import time
import warnings
from dataclasses import replace

import numpy as np
import pymc as pm

from pymc_priorcv.engine.sampling import ensemble, nuts
from pymc_priorcv.engine.sampling.job import Job
from pymc_priorcv.model.editing.source import Source
from pymc_priorcv.model.space import Space

from .everyday import in_a_new_process

#: By name: the draws and tuning steps of a chain, the number of chains, and the number of fits.
JOBS = {
    "one short fit": (200, 150, 2, 1),
    "two fits beside the user's": (250, 200, 4, 2),
    "six full fits": (1000, 400, 4, 6),
}
ROUTES = ("compiled NUTS", "NUTS in NumPy", "ensemble in NumPy")


def seconds(name, route):
    """On a logistic regression with 200 rows and 10 coefficients, from a normal approximation to its posterior."""
    warnings.simplefilter("ignore")
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 10))
    with pm.Model() as model:
        pm.Bernoulli("y", logit_p=X @ pm.Normal("b", 0, 1, shape=10), observed=rng.random(200) < 0.5)
    [candidate] = Space(Source(model), [{}]).candidates
    (draws, tune, chains, fits), root = JOBS[name], np.linalg.cholesky(np.linalg.inv(X.T @ X / 4 + np.eye(10)))
    job = Job(candidate.hyper, np.ones(200), np.zeros(10), root, 1, draws, tune, chains, 1, 0.8, route == ROUTES[0])
    starts = rng.normal(size=(ensemble.MEMBERS * chains, 10)) @ root.T
    sample = ensemble.sample if route == ROUTES[2] else nuts.sample
    began = time.process_time()
    for seed in range(fits):
        sample(candidate.density, replace(job, seed=seed, starts=starts))
    return time.process_time() - began


def run():
    print(f"| Job | {' | '.join(ROUTES)} |")
    for name in JOBS:
        print(
            f"| {name} | {' | '.join(f'{in_a_new_process(seconds, name, route):.1f}' for route in ROUTES)} |",
            flush=True,
        )


if __name__ == "__main__":
    run()
