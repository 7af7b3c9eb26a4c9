"""Bayes factors against quadrature, beside other tools: `python -m benchmarks.factors FIRST COUNT`.

Also what a Bayes factor and a comparison cost.
"""

import resource
import sys
import time
import warnings

import arviz as az
import numpy as np
import pymc as pm

import pymc_priorcv as pcv

from . import analyses
from .analyses import Prior, rebuilt
from .everyday import in_a_new_process, timed
from .statements import STARTS, as_fit

KINDS = [*analyses.KINDS, analyses.Slope, analyses.Studies]
QUIET = {"cores": 1, "progressbar": False}
#: By name: the kind of analysis, its priors on b and s, and the parameter that is tested against zero.
CASES = {
    "A t test": (analyses.Sample, Prior("Cauchy", {"alpha": 0, "beta": 0.7}), Prior("HalfNormal", {"sigma": 2}), "b"),
    "A regression": (analyses.Slope, Prior("Normal", {"mu": 0, "sigma": 1}), Prior("HalfNormal", {"sigma": 2}), "b"),
    "A logistic regression": (analyses.Arms, *[Prior("Normal", {"mu": 0, "sigma": 1.5})] * 2, "b"),
    "A variance component": (
        analyses.Studies,
        Prior("Normal", {"mu": 0, "sigma": 1}),
        Prior("HalfNormal", {"sigma": 0.5}),
        "s",
    ),
}


def trial(kind, seed, start):
    """The share of the curve that is reliable, and its largest error beyond four of its own errors."""
    rng = np.random.default_rng(seed)
    analysis = kind(rng)
    # The null may lie far in a tail, or on the edge of the support.
    name, value = "b", round(float(rng.choice([0, analysis.estimate + 8 * analysis.error * rng.uniform(-1, 1)])), 3)
    if kind is analyses.Studies and rng.random() < 0.5:
        name, value = "s", 0
    idata = None if start == "alone" else as_fit(analysis.draws(rng))
    method = "reweight" if start.endswith("reweighting") else "auto"
    with warnings.catch_warnings(action="ignore"):
        found = pcv.bayes_factor(
            analysis.model(), idata, against={name: value}, method=method, random_seed=seed, **QUIET
        )
    excess = [abs(found.log_value - analysis.log_bayes_factor(analysis.priors, name, value)) - 4 * found.mcse]
    for _, row in found.table.iterrows():
        priors = rebuilt(
            analysis.priors, ", ".join(f"{key} = {np.asarray(x).tolist()}" for key, x in row.iloc[:-3].items())
        )
        excess.append(abs(row["log_bayes_factor"] - analysis.log_bayes_factor(priors, name, value)) - 4 * row["mcse"])
    return found.table["reliable"].mean() * np.isfinite(found.log_value), np.nanmax([-np.inf, *excess])


def run(first=0, count=200):
    wrong, answered = [], 0
    for seed in range(first, first + count):
        kind, start, began = KINDS[seed % len(KINDS)], STARTS[seed % len(STARTS)], time.process_time()
        reliable, excess = trial(kind, seed, start)
        wrong, answered = wrong + [seed] * int(excess > 0.05), answered + (reliable >= 0.8)
        figures = f"{reliable:.2f} | {excess:.3f} | {time.process_time() - began:.1f} s"
        print(seed, kind.__name__, start, figures, sep=" | ", flush=True)
    print("Wrong:", *wrong)
    print(f"{len(wrong)} wrong and {answered} answered, of {count}")


def savage_dickey(model, idata, name):
    idata["prior"] = pm.sample_prior_predictive(4000, model=model, random_seed=1)["prior"]
    return np.log(float(az.bayes_factor(idata, name, 0)[name].sel(bf_type="BF10")))


def by_smc(analysis, name):
    """The difference of two runs' log marginal likelihoods, each the mean of two chains."""
    with pm.Model() as null:
        analysis.observe(*(0.0 if own == name else analysis.priors[own].make(own) for own in "bs"))
    runs = [pm.sample_smc(chains=2, model=own, random_seed=1, **QUIET) for own in (analysis.model(), null)]
    logs = [[np.array(list(x), float) for x in run["sample_stats"]["log_marginal_likelihood"].values] for run in runs]
    first, second = (np.mean([x.ravel()[np.isfinite(x.ravel())][-1] for x in own]) for own in logs)
    return first - second


def cost(case):
    """One row of the table, from a process with empty caches."""
    warnings.simplefilter("ignore")
    kind, *priors, name = CASES[case]
    analysis = kind(np.random.default_rng(4))
    analysis.priors = dict(zip("bs", priors))
    model, exact = analysis.model(), analysis.log_bayes_factor(analysis.priors, name, 0)
    idata, fit = timed(lambda: pm.sample(chains=4, model=model, nuts_sampler="nutpie", random_seed=1, **QUIET))
    ours, seconds = timed(lambda: pcv.bayes_factor(model, idata, against={name: 0}, random_seed=1, **QUIET).log_value)
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    cells = [f"{ours - exact:+.3f} in {seconds:.1f}"]
    for other in (lambda: savage_dickey(model, idata, name), lambda: by_smc(analysis, name)):
        try:
            value, spent = timed(other)
            cells.append(f"{value - exact:+.2f} in {spent:.1f}")
        except ValueError as error:
            cells.append(f"fails: {str(error)[:60]}")
    return f"| {case} | {exact:.1f} | {fit:.1f} | {' | '.join(cells)} | {memory:.1f} |"


def costs():
    print("| Test | Exact log | A fit, s | `bayes_factor` | Savage-Dickey | `pm.sample_smc` | Peak GB |")
    for case in CASES:
        print(in_a_new_process(cost, case), flush=True)


def cost_of_comparing():
    """Four Poisson regressions with 500 rows, each with its fit."""
    rng, pairs = np.random.default_rng(0), {}
    X = np.c_[np.ones(500), rng.normal(size=(500, 4))]
    y = rng.poisson(np.exp(X @ [1, 0.3, 0.1, 0.05, 0]))
    for columns in range(2, 6):
        with pm.Model() as model:
            pm.Poisson("y", pm.math.exp(X[:, :columns] @ pm.Normal("b", 0, 1, shape=columns)), observed=y)
        pairs[f"{columns} columns"] = (
            model,
            pm.sample(chains=4, model=model, nuts_sampler="nutpie", random_seed=1, **QUIET),
        )
    for _ in range(2):  # The first round warms the caches of both.
        _, apart = timed(lambda: [str(pcv.cross_validate(*pair, random_seed=1, **QUIET)) for pair in pairs.values()])
        _, together = timed(lambda: pcv.compare(pairs, random_seed=1, **QUIET).table)
    print(f"Four printed validations take {apart:.1f} s, and a comparison with its table {together:.1f} s")


if __name__ == "__main__":
    run(*map(int, sys.argv[1:3]))
