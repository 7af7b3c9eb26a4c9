"""How often a candidate marked reliable is wrong, on problems drawn at random.

`python -m benchmarks.generated FIRST COUNT [METHOD [folds]]` prints a line for each seed, then the totals.
"""

import sys
import time
import warnings

import numpy as np
import pandas as pd

import pymc_priorcv as pcv

from . import folds, problems

#: A reliable candidate is wrong when it is off by more than this many mcse, plus this many nats.
ERRORS, SLACK = 4, 0.05


def trial(seed, method="auto", source=problems):
    """The share of reliable candidates, their largest error beyond the mcse allowed, and the effort."""
    problem, start = source.generate(seed), time.process_time()
    with warnings.catch_warnings(action="ignore"):
        result = pcv.select_prior(
            problem.model, problem.grid, method=method, random_seed=seed, cores=1, progressbar=False, **problem.options
        )
    table = result.table.assign(exact=problem.exact).query("reliable")
    errors = (table["elpd_diff"] + table["exact"] - table["exact"][table["elpd_diff"] == 0].min()).abs()
    return {
        "seed": seed,
        "kind": source.KINDS[seed % len(source.KINDS)].__name__,
        "reliable": len(table) / len(problem.exact),
        "excess": np.max((errors - ERRORS * table["mcse"]).to_numpy(), initial=0.0),
        "seconds": time.process_time() - start,
        "work": str(result).splitlines()[0].rpartition(", ")[2],
        "problem": next(filter(None, result.diagnostics["problem"]), "")[:90],
    }


def run(first=0, count=300, method="auto", by_folds=False):
    rows = []
    for seed in range(first, first + count):
        rows.append(trial(seed, method, folds if by_folds else problems))
        print(*(f"{x:.2f}" if isinstance(x, float) else x for x in rows[-1].values()), sep=" | ", flush=True)
    frame = pd.DataFrame(rows)
    frame = frame.assign(wrong=~(frame["excess"] <= SLACK), answered=frame["reliable"] >= 0.8)
    print(frame.groupby("kind")[["wrong", "answered", "reliable", "seconds"]].mean().round(2))
    print(f"{frame['wrong'].sum()} wrong and {frame['answered'].sum()} answered, of {count}")


if __name__ == "__main__":
    run(*map(int, sys.argv[1:3]), *sys.argv[3:])
