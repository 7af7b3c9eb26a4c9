"""How often a score in a reliable row, or an estimate that is given, is wrong, on problems drawn at random.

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
#: A column has no mcse. Its total is wrong when it is off by so many nats, plus this share of its gap to the best.
COLUMN_SLACK, COLUMN_SHARE = 0.5, 0.05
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


def judge_columns(result, problem, exact):
    """The largest error of any column in a reliable row, as a multiple of its slack."""
    table, errors = result.table, [np.zeros(1)]
    for name, losses in exact.items():
        if "cv" not in problem.options:
            found = table[name] * (1 if name == "free_energy" else result._view.data.attrs["units"])
            slack = COLUMN_SLACK + COLUMN_SHARE * (losses - losses.min())
            errors.append((np.abs(found - losses) / slack)[table["reliable"]])
    return np.nanmax(np.concatenate(errors))


def trial(kind, seed, method="auto", source=problems, criterion=None):
    """The share of reliable candidates, their largest error beyond the mcse allowed, and the effort.

    The criterion ranks the candidates if its exact values are known.
    """
    problem, start = source.generate(kind, seed), time.process_time()
    exact = problem.columns | dict.fromkeys(["loo", "iscv"], problem.exact + problem.constant)
    options = {"quantities": list(problem.estimates) or None, "include": list(problem.columns)} | problem.options
    criterion = criterion if criterion in problem.columns else None
    with warnings.catch_warnings(action="ignore"):
        common = {"method": method, "random_seed": seed, "cores": 1, "progressbar": False}
        result = pcv.select_prior(problem.model, problem.grid, criterion=criterion, **common, **options)
    table = result.table.assign(exact=exact[criterion or "loo"]).query("reliable")
    errors = (table["elpd_diff"] + table["exact"] - table["exact"][table["elpd_diff"] == 0].min()).abs()
    given, estimate_error = judge_estimates(result, problem)
    return {
        "seed": seed,
        "kind": kind.__name__,
        "criterion": criterion or "loo",
        "reliable": len(table) / len(problem.exact),
        "excess": np.max((errors - ERRORS * table["mcse"]).to_numpy(), initial=0.0),
        "column_error": judge_columns(result, problem, exact),
        "given": given,
        "estimate_error": estimate_error,
        "seconds": time.process_time() - start,
        "work": str(result).splitlines()[0].rpartition(", ")[2],
        "problem": next(filter(None, result.diagnostics["problem"]), "")[:90],
    }


def run(first=0, count=300, method="auto", source="problems"):
    """Consecutive seeds go through the kinds in turn, and half of the rounds ask for another criterion."""
    rows, kinds = [], SOURCES[source].KINDS
    for seed in range(first, first + count):
        round_, place = divmod(seed, len(kinds))
        rows.append(trial(kinds[place], seed, method, SOURCES[source], [None, "waic", None, "free_energy"][round_ % 4]))
        print(*(f"{x:.2f}" if isinstance(x, float) else x for x in rows[-1].values()), sep=" | ", flush=True)
    frame = pd.DataFrame(rows)
    frame["wrong"] = ~((frame["excess"] <= SLACK) & (frame["estimate_error"] <= 1) & (frame["column_error"] <= 1))
    frame["answered"] = (frame["reliable"] >= 0.8) & (frame["given"] >= 0.8)
    print(frame.groupby("kind")[["wrong", "answered", "reliable", "seconds"]].mean().round(2))
    print("Wrong:", *frame["seed"][frame["wrong"]])
    print(f"{frame['wrong'].sum()} wrong and {frame['answered'].sum()} answered, of {count}")


if __name__ == "__main__":
    run(*map(int, sys.argv[1:3]), *sys.argv[3:])
