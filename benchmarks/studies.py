"""Watanabe's simulation study, and what tuning many hyperparameters costs on new data."""

import time

import numpy as np
import pymc as pm
from scipy.special import gammaln

import pymc_priorcv as pcv


def slides(datasets=200):
    with pm.Model() as model:
        m, s = pm.Flat("m"), pm.HalfFlat("s")
        pm.Potential("prior", pm.Data("mu", 0.0) * pm.math.log(s) - 0.01 * s * (m**2 + 1) / 2)
        pm.Normal("y", m, tau=s, observed=np.zeros(25))

    def log_normalizer(candidate):
        shape = candidate["mu"] + 0.5
        return np.log(2 * np.pi / 0.01) / 2 + gammaln(shape) - shape * np.log(0.005) if shape > 0 else np.inf

    start = time.perf_counter()
    study = pcv.simulation_study(
        model,
        {"mu": np.linspace(-2.5, 2.5, 101).round(2)},
        lambda rng: {"y": rng.normal(1, 1, 25)},
        datasets=datasets,
        include=["waicrs"],
        log_normalizer=log_normalizer,
        random_seed=1,
        progressbar=False,
    )
    print(study, f"\n{time.perf_counter() - start:.0f} s")
    return study


def overfitting(datasets=20, n=300, d=50):
    """Gains over a scale of 10, in nats per n points: as WAICR sees them, and exactly on new data."""
    gains, seconds = [], []
    for seed in range(datasets):
        rng = np.random.default_rng(seed)
        X, truth, test = rng.normal(size=(n, d)), rng.normal(0, 0.2, d), rng.normal(size=(20_000, d))
        y = X @ truth + rng.normal(size=n)
        with pm.Model() as model:
            pm.Normal("y", X @ pm.Normal("beta", 0, 10, shape=d), 1, observed=y)

        def loss(scale, X=X, y=y, test=test, truth=truth):
            cov = np.linalg.inv(X.T @ X + np.diag(np.broadcast_to(scale, d) ** -2.0))
            spread = 1 + (test @ cov * test).sum(1)
            return n * np.mean(np.log(spread) + (1 + (test @ (cov @ X.T @ y - truth)) ** 2) / spread) / 2

        row = []
        for low in (0.02, np.full(d, 0.02)):
            start = time.perf_counter()
            found = pcv.optimize_prior(model, {"beta.sigma": (low, 10)}, criterion="waicr")
            row += [
                -n * found.table["waicr"][found.table["reliable"]].min(),
                loss(10.0) - loss(found.best["beta.sigma"]),
            ]
        gains.append(row)
        seconds.append(time.perf_counter() - start)
    mean, error = np.mean(gains, 0), np.std(gains, 0, ddof=1) / np.sqrt(datasets)
    print("| Tuned | Apparent gain | Gain on new data |\n|---|---|---|")
    for name, i in (("one scale", 0), (f"{d} scales", 2)):
        print(f"| {name} | {mean[i]:.1f} ± {error[i]:.1f} | {mean[i + 1]:.1f} ± {error[i + 1]:.1f} |")
    print(f"{np.median(seconds):.1f} s per search over {d} scales")
