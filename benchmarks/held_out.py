"""How often cross_validate gives a wrong elpd, prediction or influence as reliable, on generated problems.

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
from .generated import ERRORS, ESTIMATE_SLACK, SLACK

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


def unit_errors(found, exact):
    """The largest error of a reliable unit's elpd beyond the mcse allowed, the share of ``influence`` that is given,
    and its largest error as a multiple of the slack."""
    (elpd, moments), table = exact, found.table
    excess = ((table["elpd"] - elpd).abs() - ERRORS * table["mcse"])[table["reliable"]]
    given, errors = [], [np.zeros(1)]
    for name, (mean, sd) in moments.items():
        rows = found.influence.query(f"quantity in {[name, f'{name}[0]']}")
        spread = np.maximum(sd, 1e-9)
        errors.append(((rows["mean"] - mean).abs() - ERRORS * rows["mcse"]) / spread / ESTIMATE_SLACK[0])
        errors.append((rows["sd"] - sd).abs() / spread / ESTIMATE_SLACK[1])
        given += rows["mean"].notna().tolist()
    return np.max(excess.to_numpy(), initial=0.0), np.mean(given or 1), np.nanmax(np.concatenate(errors))


def _validated(problem, row, seed, start):
    options = {"random_seed": seed, "cores": 1, "progressbar": False}
    [(key, values)] = problem.grid.items()
    swept = pcv.select_prior(problem.model, {key: [values[row]]}, criterion="waic", **options)
    model = swept.model(0)
    idata = swept.idata(0) if start == "fit" else None
    began = time.process_time()
    found = pcv.cross_validate(model, idata, quantities=list(problem.estimates) or None, **problem.options, **options)
    seconds = time.process_time() - began
    return found, seconds, *(prediction_error(found, problem.predictive(row)) if problem.predictive else (1.0, 0.0))


def trial(kind, seed, start="alone"):
    """Of one of the problem's priors, taken at random."""
    problem = problems.generate(kind, seed)
    row = np.random.default_rng(seed).integers(len(problem.exact))
    with warnings.catch_warnings(action="ignore"):
        found, seconds, given, error = _validated(problem, row, seed, start)
    table = found.table
    of_units, influence, influence_error = unit_errors(found, problem.by_unit(row)) if problem.by_unit else (0, 1, 0)
    off = abs(table["elpd"].sum() + problem.exact[row] + problem.constant)
    return {
        "seed": seed,
        "kind": kind.__name__,
        "reliable": table["reliable"].mean(),
        "off": off,
        "excess": off - ERRORS * found._view.data.attrs["level_mcse"] if table["reliable"].all() else 0.0,
        "unit_excess": of_units,
        "given": min(given, influence),
        "influence_error": influence_error,
        "prediction_error": error,
        "seconds": seconds,
        "how": ", ".join(table["how"].unique()),
    }


def run(first=0, count=140, start="alone"):
    rows = []
    for seed in range(first, first + count):
        rows.append(trial(problems.KINDS[seed % len(problems.KINDS)], seed, start))
        print(*(f"{x:.2f}" if isinstance(x, float) else x for x in rows[-1].values()), sep=" | ", flush=True)
    frame = pd.DataFrame(rows)
    scores_hold = (frame[["excess", "unit_excess"]] <= SLACK).all(axis=1)
    wrong = ~(scores_hold & (frame[["prediction_error", "influence_error"]] <= 1).all(axis=1))
    answered = (frame["reliable"] == 1) & (frame["given"] >= 0.8)
    print("Wrong:", *frame["seed"][wrong])
    print(f"{wrong.sum()} wrong and {answered.sum()} answered, of {count}")


if __name__ == "__main__":
    run(*map(int, sys.argv[1:3]), *sys.argv[3:])
