"""How often a forecast's predictor is refused: features of the series' past, and columns that are known ahead."""

import numpy as np
import pandas as pd
from scipy.signal import lfilter

from pymc_priorcv.engine.targets.lags import made_from_near_lags

FEATURES = {
    "rounded": lambda y: y.round(),
    "indicator": lambda y: y > y.median(),
    "mean so far": lambda y: y.expanding().mean(),
    "rolling median": lambda y: y.rolling(5).median(),
    "rolling sd": lambda y: y.rolling(6).std(),
    "change": lambda y: y.diff(),
    "smoother": lambda y: y.ewm(span=6).mean(),
}


def refusals(size, horizon, seed):
    """For a series with a trend, a season, a step, an outside cause, and autocorrelated noise."""
    rng, t = np.random.default_rng(seed), np.arange(size)
    weather, noise = lfilter([1], [1, -0.8], rng.normal(size=(2, size)))
    known = {"trend": t / size, "season": np.sin(t / 2), "step": t > size / 2, "weather": weather / 2}
    y = pd.Series(noise + sum(known.values()))
    columns = {("known ahead", name): column for name, column in known.items()}
    for name, feature in FEATURES.items():
        columns["near lags", name], columns["far lags", name] = feature(y.shift()), feature(y.shift(horizon))
    return {
        label: made_from_near_lags(np.array(x, float)[:, None], y.to_numpy(), t, t - horizon + 1, horizon) is not None
        for label, x in columns.items()
    }


def run(seeds=100):
    for size, horizon in ((60, 3), (150, 12), (600, 12)):
        shares = pd.DataFrame([refusals(size, horizon, seed) for seed in range(seeds)]).mean()
        by_kind = shares.groupby([kind for kind, _ in shares.index]).agg(["mean", "min", "max"])
        print(f"{size} rows, horizon {horizon}", by_kind.round(3), sep="\n")


if __name__ == "__main__":
    run()
