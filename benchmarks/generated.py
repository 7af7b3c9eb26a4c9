"""How often a score marked reliable, or an estimate that is given, is wrong, on problems drawn at random.

`python -m benchmarks.generated FIRST COUNT [METHOD [SOURCE]]` prints a line for each seed, then the totals. The source
is `problems`, `curved` or `folds`.
"""

import sys
import time
import warnings

import numpy as np
import pandas as pd

import pymc_priorcv as pcv

from . import curved, folds, problems

#: A reliable candidate is wrong when it is off by more than this many mcse, plus this many nats.
ERRORS, SLACK = 4, 0.05
#: An estimate is wrong when its mean is off by as many mcse plus the first number of sds, its sd by the second
#: as a share, or its p_positive by the third.
ESTIMATE_SLACK = np.array([0.05, 0.15, 0.05])
SOURCES = {"problems": problems, "curved": curved, "folds": folds}


def judge_estimates(result, problem):
    """The share of means that are given, and the largest error of any estimate as a multiple of its slack."""
    given, errors = [], [np.zeros(1)]
    for name, (mean, sd, p_positive) in problem.estimates.items():
        rows = result.estimates.query(f"quantity in {[name, f'{name}[0]']}")[: len(mean)]
        beyond_mcse = ((rows["mean"] - mean).abs() - ERRORS * rows["mcse"]) / sd
        own = np.column_stack([beyond_mcse, (rows["sd"] / sd - 1).abs(), (rows["p_positive"] - p_positive).abs()])
        errors.append((own / ESTIMATE_SLACK).ravel())
        given += rows["mean"].notna().tolist()
    return np.mean(given or 1), np.nanmax(np.concatenate(errors))


def trial(seed, method="auto", source=problems):
    """The share of reliable candidates, their largest error beyond the mcse allowed, and the effort."""
    problem, start = source.generate(seed), time.process_time()
    options = {"quantities": list(problem.estimates) or None} | problem.options
    with warnings.catch_warnings(action="ignore"):
        result = pcv.select_prior(
            problem.model, problem.grid, method=method, random_seed=seed, cores=1, progressbar=False, **options
        )
    table = result.table.assign(exact=problem.exact).query("reliable")
    errors = (table["elpd_diff"] + table["exact"] - table["exact"][table["elpd_diff"] == 0].min()).abs()
    given, estimate_error = judge_estimates(result, problem)
    return {
        "seed": seed,
        "kind": source.KINDS[seed % len(source.KINDS)].__name__,
        "reliable": len(table) / len(problem.exact),
        "excess": np.max((errors - ERRORS * table["mcse"]).to_numpy(), initial=0.0),
        "given": given,
        "estimate_error": estimate_error,
        "seconds": time.process_time() - start,
        "work": str(result).splitlines()[0].rpartition(", ")[2],
        "problem": next(filter(None, result.diagnostics["problem"]), "")[:90],
    }


def run(first=0, count=300, method="auto", source="problems"):
    rows = []
    for seed in range(first, first + count):
        rows.append(trial(seed, method, SOURCES[source]))
        print(*(f"{x:.2f}" if isinstance(x, float) else x for x in rows[-1].values()), sep=" | ", flush=True)
    frame = pd.DataFrame(rows)
    frame["wrong"] = ~((frame["excess"] <= SLACK) & (frame["estimate_error"] <= 1))
    frame["answered"] = (frame["reliable"] >= 0.8) & (frame["given"] >= 0.8)
    print(frame.groupby("kind")[["wrong", "answered", "reliable", "seconds"]].mean().round(2))
    print(f"{frame['wrong'].sum()} wrong and {frame['answered'].sum()} answered, of {count}")


if __name__ == "__main__":
    run(*map(int, sys.argv[1:3]), *sys.argv[3:])
