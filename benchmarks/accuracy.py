"""Regret, and the honesty of mcse, over seeds, beside a loop of independent fits."""

import numpy as np
import nutpie

from . import cases, contenders


def run(seeds=20):
    print("| Case | Regret: loop | Method | Regret | Within 2 mcse | Root mean square of error ÷ mcse |")
    print("|---" * 6 + "|")
    for name, case, size in (
        ("regression (50, 6)", cases.regression(), 20),
        ("logistic (300, 3)", cases.logistic(), 15),
        ("hierarchy (150, 15)", cases.hierarchy(150, 15), 10),
    ):
        grid = case.grid(size)
        exact = np.array([case.exact(scale) for scale in grid])
        # Compiling once changes the loop's cost, not its estimates.
        compiled = nutpie.compile_pymc_model(cases.model_of(case, as_data=True))
        loop = np.mean([exact[contenders.expert(case, grid, seed, compiled).argmin()] for seed in range(seeds)])
        for method in ("integrate", "reweight"):
            ours, scores = [], []
            for seed in range(seeds):
                table = contenders.table(case, grid, seed, method=method)
                best = table["elpd_diff"].where(table["reliable"]).idxmax()
                ours.append(exact[best] - exact.min())
                scores += list(((exact - exact[best] + table["elpd_diff"]) / table["mcse"]).drop(best).dropna())
            within, spread = np.mean(np.abs(scores) < 2), np.sqrt(np.mean(np.square(scores)))
            figures = f"{loop - exact.min():.4f} | {method} | {np.mean(ours):.4f} | {within:.0%} | {spread:.2f}"
            print(f"| {name} | {figures} |", flush=True)
