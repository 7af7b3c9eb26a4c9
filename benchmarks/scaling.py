"""How each step's CPU time and the peak memory grow with ten times the rows, groups, priors or draws.

The model is a regression with group effects and known noise. Its posterior is drawn exactly, so no sampler is timed.
"""

import resource
import warnings

import numpy as np
import pymc as pm

import pymc_priorcv as pcv

from .everyday import QUIET, in_a_new_process, printed, timed
from .statements import as_fit

SMALL = {"rows": 500, "groups": 10, "priors": 5, "draws": 2000}


def fitted(rows, groups, priors, draws):
    """The model, with a prior for each coefficient and one for the groups, and a fit of it."""
    rng, group = np.random.default_rng(0), np.arange(rows) % groups
    X = rng.normal(size=(rows, priors - 1))
    design = np.c_[X, np.eye(groups)[group]]
    y = design @ rng.normal(0, 0.5, design.shape[1]) + rng.normal(size=rows)
    with pm.Model() as model:
        weights = pm.math.stack([pm.Normal(f"b{i}", 0, 5) for i in range(priors - 1)])
        pm.Normal("y", X @ weights + pm.Normal("effect", 0, 0.7, shape=groups)[group], 1, observed=y)
    scales = np.repeat([5, 0.7], [priors - 1, groups])
    covariance = np.linalg.inv(design.T @ design + np.diag(scales**-2.0))
    sample = rng.multivariate_normal(covariance @ design.T @ y, covariance, draws)
    return model, as_fit({f"b{i}": sample[:, i] for i in range(priors - 1)} | {"effect": sample[:, priors - 1 :]})


def steps(sizes):
    model, idata = fitted(**sizes)
    check, checking = timed(lambda: printed(pcv.check_priors(model, idata, **QUIET)))
    _, reporting = timed(check.report)
    held_out, validating = timed(lambda: printed(pcv.cross_validate(model, idata, **QUIET)))
    assert (check.table["finding"] != "unknown").all() and held_out.table["reliable"].all()
    return np.array([checking, reporting, validating, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20])


def measure(name):
    warnings.simplefilter("ignore")
    steps(SMALL)  # A warm-up.
    return steps(SMALL), steps(SMALL | {name: 10 * SMALL[name]})


def run():
    print("| What grows | Check, s | Its report, s | Validation, s | Peak GB |")
    for name, size in SMALL.items():
        cells = [f"{a:.1f} to {b:.1f} ({b / a:.1f}×)" for a, b in zip(*in_a_new_process(measure, name))]
        print(f"| {size:,} to {10 * size:,} {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    run()
