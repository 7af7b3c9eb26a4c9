"""A worked example on real data: ``python -m pymc_priorcv``.

Four years of Microsoft's monthly returns are regressed on those of seven other technology
stocks and two indices. The predictors are few enough to fit and correlated enough for the prior
on their coefficients to matter. The prices are sample data that ship with matplotlib.
"""

import argparse
from pathlib import Path

import matplotlib
import numpy as np
import pandas as pd
import pymc as pm
from matplotlib.cbook import get_sample_data

from . import select_prior


def stock_returns() -> pd.DataFrame:
    """The last 48 monthly log returns, standardised."""
    path = str(get_sample_data("Stocks.csv", asfileobj=False))
    prices = pd.read_csv(path, comment="#", index_col="Date", parse_dates=True).dropna()
    monthly = prices[pd.DatetimeIndex(prices.index).day == 1]
    returns = monthly.apply(np.log).diff().tail(48)
    return (returns - returns.mean()) / returns.std()


def main() -> None:
    argparse.ArgumentParser(prog="python -m pymc_priorcv", description=__doc__).parse_args()
    matplotlib.use("agg")
    returns = stock_returns()
    others = returns.drop(columns="MSFT")
    with pm.Model(coords={"stock": others.columns}) as model:
        beta = pm.Normal("beta", 0, 10, dims="stock")
        pm.Normal("MSFT", others.to_numpy() @ beta, pm.HalfNormal("sigma", 1), observed=returns["MSFT"].to_numpy())

    print("How wide should the prior on the coefficients be, to predict Microsoft's returns from other stocks'?\n")
    result = select_prior(model, {"beta.sigma": np.geomspace(0.02, 10, 40)}, random_seed=1)
    print(result)
    path = Path("prior_selection.png")
    result.plot().figure.savefig(path, dpi=110)
    print(f"\nThe plot is in {path.resolve()}")


if __name__ == "__main__":
    main()
