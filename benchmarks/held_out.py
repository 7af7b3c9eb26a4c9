"""How often cross_validate marks a wrong elpd reliable, or gives a wrong held-out mean or sd, on generated problems.

`python -m benchmarks.held_out FIRST COUNT [START]` prints a line for each seed, then the totals. With the start `fit`
the model is sampled first, and with `alone` it is not.
"""

import sys
import time
import warnings

import numpy as np
import pandas as pd

import pymc_priorcv as pcv

from . import problems
from .generated import ERRORS, SLACK

#: A prediction is wrong when its mean is off by so many sds, or its sd by this share.
MEAN_SLACK, SD_SLACK = 0.25, 0.2


def prediction_error(found, exact):
    """The share of predictions that are given, and their largest error as a multiple of its slack."""
    [draws], (mean, sd) = found.predictions(4000).values(), exact
    # The draws of an outcome that is all but certain may never differ.
    spread = np.maximum(sd, 0.2) if draws.dtype.kind == "i" else sd
    of_means = np.abs(draws.mean(["chain", "draw"]) - mean) / spread / MEAN_SLACK
    of_sds = np.abs(draws.std(["chain", "draw"]) - sd) / spread / SD_SLACK
    return float(of_means.notnull().mean()), float(np.nanmax(np.r_[0, of_means, of_sds]))


def _validated(problem, row, seed, start):
    options = {"random_seed": seed, "cores": 1, "progressbar": False}
    [(key, values)] = problem.grid.items()
    swept = pcv.select_prior(problem.model, {key: [values[row]]}, criterion="waic", **options)
    model = swept.model(0)
    idata = swept.idata(0) if start == "fit" and not model.discrete_value_vars else None
    began = time.process_time()
    found = pcv.cross_validate(model, idata, **problem.options, **options)
    seconds = time.process_time() - began
    return found, seconds, *(prediction_error(found, problem.predictive(row)) if problem.predictive else (1.0, 0.0))


def trial(seed, start="alone"):
    """Of one of the problem's priors, taken at random."""
    problem = problems.generate(seed)
    row = np.random.default_rng(seed).integers(len(problem.exact))
    with warnings.catch_warnings(action="ignore"):
        found, seconds, given, error = _validated(problem, row, seed, start)
    table = found.table
    off = abs(table["elpd"].sum() + problem.exact[row] + problem.constant)
    return {
        "seed": seed,
        "kind": problems.KINDS[seed % len(problems.KINDS)].__name__,
        "reliable": table["reliable"].mean(),
        "off": off,
        "excess": off - ERRORS * found._view.data.attrs["level_mcse"] if table["reliable"].all() else 0.0,
        "given": given,
        "prediction_error": error,
        "seconds": seconds,
        "how": ", ".join(table["how"].unique()),
    }


def run(first=0, count=140, start="alone"):
    rows = []
    for seed in range(first, first + count):
        rows.append(trial(seed, start))
        print(*(f"{x:.2f}" if isinstance(x, float) else x for x in rows[-1].values()), sep=" | ", flush=True)
    frame = pd.DataFrame(rows)
    wrong = ~((frame["excess"] <= SLACK) & (frame["prediction_error"] <= 1))
    answered = (frame["reliable"] == 1) & (frame["given"] == 1)
    print(f"{wrong.sum()} wrong and {answered.sum()} answered, of {count}")


if __name__ == "__main__":
    run(*map(int, sys.argv[1:3]), *sys.argv[3:])
