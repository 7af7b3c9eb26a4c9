"""Time each contender in a process of its own, cold and then warm.

Cold is the first call, with empty compilation caches. Warm is a later call in that process, with
the library's own cache of samplers emptied, so that it compiles as a new model would.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
import warnings

import numpy as np

#: (contender, case, its sizes, candidates). The first row of each set is its fit_size.
SMALL = [
    [
        ("usual", "regression", (50, 6), 1),
        ("expert", "regression", (50, 6), 40),
        ("library", "regression", (50, 6), 40),
        ("reweight", "regression", (50, 6), 40),
        ("library", "regression", (50, 6), 1000),
        ("waicr", "regression", (50, 6), 1000),
        ("optimizer", "regression", (50, 6), 40),
    ],
    [
        ("usual", "hierarchy", (900, 85), 1),
        ("library", "hierarchy", (900, 85), 20),
        ("reweight", "hierarchy", (900, 85), 20),
    ],
    [("usual", "logistic", (3000, 3), 1), ("optimizer", "logistic", (3000, 3), 40)],
    [
        ("usual", "regression", (200, 6), 1),
        ("ten_folds", "regression", (200, 6), 20),
        ("hundred_origins", "regression", (200, 6), 20),
    ],
]
CHECKS = [
    [
        ("usual", "ten_priors", (5,), 1),
        *((name, "ten_priors", (scale,), 1) for scale in (5, 0.1) for name in ("check", "check_by_sampling")),
    ]
]
LARGE = [
    [("mle_and_hessian", "logistic", (100_000, 200), 1), ("waicr", "logistic", (100_000, 200), 100)],
    [("usual", "logistic", (100_000, 50), 1), ("library", "logistic", (100_000, 50), 100)],
    [("usual", "hierarchy", (20_000, 1000), 1), ("by_group", "hierarchy", (20_000, 1000), 20)],
    [("library", "marginal_gp", (500,), 20)],
]


def measure(contender, name, sizes, candidates, warm_calls):
    from pymc_priorcv.engine.sampling import nuts

    from . import cases, contenders

    warnings.simplefilter("ignore")
    case = getattr(cases, name)(*sizes)
    grid, seconds = case.grid(candidates) if candidates > 1 else [1.0], []
    cpu_seconds = []
    if contender.startswith("check"):
        contenders.fitted(case)
    for seed in range(1 + warm_calls):
        nuts._COMPILED.clear()
        start, cpu_start = time.perf_counter(), time.process_time()
        found = getattr(contenders, contender)(case, grid, seed)
        seconds.append(time.perf_counter() - start)
        cpu_seconds.append(time.process_time() - cpu_start)
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)
    regret = error = np.nan
    if case.exact and candidates > 1 and contender not in ("ten_folds", "hundred_origins"):
        chosen = found if np.ndim(found) == 0 else grid[np.nanargmin(found)]
        step = max(1, candidates // 40)
        exact = np.array([case.exact(scale) for scale in grid[::step]])
        regret = max(0, case.exact(chosen) - exact.min())
        if np.ndim(found):
            error = np.nanstd((found[::step] - exact)[exact < exact.min() + 0.5])
    warm, warm_cpu = (np.median(own[1:]) if warm_calls else np.nan for own in (seconds, cpu_seconds))
    return [seconds[0], warm, memory, regret, error, warm_cpu]


def run(sets, warm_calls):
    times = "Cold s | Warm s | Against the first"
    print(f"| Work | Method | Candidates | {times} | Peak GB | Regret | Curve error | Warm CPU s |")
    print("|---" * 10 + "|")
    for rows in sets:
        fit_size = None
        for row in rows:
            with tempfile.TemporaryDirectory() as cache:
                env = os.environ | {"PYTENSOR_FLAGS": f"base_compiledir={cache}", "NUMBA_CACHE_DIR": cache}
                command = [sys.executable, "-m", "benchmarks.speed", json.dumps([*row, warm_calls])]
                done = subprocess.run(command, env=env, capture_output=True, text=True)
            if done.returncode:
                print(f"| {row} failed with status {done.returncode}: {done.stderr[-300:]!r} |", flush=True)
                continue
            cold, warm, *rest = json.loads(done.stdout.splitlines()[-1])
            taken = warm if warm_calls else cold
            fit_size = fit_size or taken
            figures = ["" if np.isnan(x) else f"{x:.3g}" for x in (cold, warm, taken / fit_size, *rest)]
            print("|", " | ".join([f"{row[1]} {row[2]}", row[0], str(row[3]), *figures]), "|", flush=True)


if __name__ == "__main__":
    print(json.dumps(measure(*json.loads(sys.argv[1]))))
