"""How the CPU time grows when a job is ten times as large. Each pair runs in a process of its own, after a warm-up."""

import json
import resource
import subprocess
import sys
import time
import warnings

import numpy as np
import pymc as pm

import pymc_priorcv as pcv

from . import cases

OPTIONS = {"random_seed": 1, "cores": 1, "progressbar": False}


def crossed_effects(count):
    """Ten candidates, with ten observations for each effect. One factor has four fifths of the effects."""
    rng, levels, n = np.random.default_rng(0), {"a": count * 4 // 5, "b": count // 5}, 10 * count
    index = {name: rng.integers(size, size=n) for name, size in levels.items()}
    y = rng.normal(0, 0.5, levels["a"])[index["a"]] + rng.normal(0, 0.3, levels["b"])[index["b"]] + rng.normal(size=n)
    with pm.Model() as model:
        mean = pm.Normal("mu", 0, 5)
        for name, size in levels.items():
            mean += (pm.HalfNormal(f"tau_{name}", 1) * pm.Normal(f"z_{name}", shape=size))[index[name]]
        pm.Normal("y", mean, pm.HalfNormal("sigma", 1), observed=y)
    return pcv.select_prior(model, {"tau_a.sigma": np.geomspace(0.03, 3, 10)}, **OPTIONS).table["reliable"].mean()


def forecast_origins(count):
    """Ten candidates of a regression, which forecast the second half of the data one step ahead."""
    case = cases.regression(2 * count, 6)
    result = pcv.select_prior(cases.model_of(case), {case.key: case.grid(10)}, cv=pcv.future(count), **OPTIONS)
    return result.table["reliable"].mean()


def priors(count):
    """A check, with no fit, of a regression with 300 rows, and a prior for the noise and for each coefficient."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(300, count - 1))
    y = X @ rng.normal(0, 0.5, count - 1) + rng.normal(size=300)
    with pm.Model() as model:
        weights = [pm.Normal(f"b{i}", 0, 5) for i in range(count - 1)]
        pm.Normal("y", X @ pm.math.stack(weights), pm.HalfNormal("sigma", 3), observed=y)
    return (pcv.check_priors(model, **OPTIONS).table["finding"] != "unknown").mean()


#: Each job gives the share of its rows that were judged. These are the smaller sizes.
SIZES = {crossed_effects: 50, forecast_origins: 200, priors: 10}


def measure(name):
    warnings.simplefilter("ignore")
    [job] = [job for job in SIZES if job.__name__ == name]
    job(SIZES[job])
    seconds, judged = [], []
    for size in (SIZES[job], 10 * SIZES[job]):
        start = time.process_time()
        judged.append(job(size))
        seconds.append(time.process_time() - start)
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)
    return [*seconds, seconds[1] / seconds[0], memory, min(judged)]


def run():
    print("| What grows | From | CPU s | Ten times as many | Ratio | Peak GB | Judged |")
    print("|---" * 7 + "|")
    for job, size in SIZES.items():
        command = [sys.executable, "-m", "benchmarks.scaling", job.__name__]
        done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True)
        figures = [f"{x:.3g}" for x in json.loads(done.stdout.splitlines()[-1])]
        print("|", " | ".join([job.__name__.replace("_", " "), str(size), *figures]), "|", flush=True)


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1])))
