"""A worked example on real data: ``python -m pymc_priorcv``.

Four years of Microsoft's monthly returns are regressed on those of seven other technology
stocks and two indices. The predictors are few enough to fit and correlated enough for the prior
on their coefficients to matter. The prices are sample data that ship with matplotlib.
"""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm
from matplotlib.cbook import get_sample_data

from . import check_priors, cross_validate, describe_priors, select_prior


def stock_returns() -> pd.DataFrame:
    """The last 48 monthly log returns, standardised."""
    path = str(get_sample_data("Stocks.csv", asfileobj=False))
    prices = pd.read_csv(path, comment="#", index_col="Date", parse_dates=True).dropna()
    monthly = prices[pd.DatetimeIndex(prices.index).day == 1]
    returns = monthly.apply(np.log).diff().tail(48)
    return (returns - returns.mean()) / returns.std()


def main() -> None:
    argparse.ArgumentParser(prog="python -m pymc_priorcv", description=__doc__).parse_args()
    plt.switch_backend("agg")
    returns = stock_returns()
    others = returns.drop(columns="MSFT")
    with pm.Model(coords={"stock": others.columns}) as model:
        beta = pm.Normal("beta", 0, 10, dims="stock")
        pm.Normal("MSFT", others.to_numpy() @ beta, pm.HalfNormal("sigma", 1), observed=returns["MSFT"].to_numpy())
    figure, (left, middle, right) = plt.subplots(1, 3, figsize=(16, 5), layout="constrained")
    print("Microsoft's monthly returns are regressed on those of seven other stocks and two indices.")
    print(f"The priors are\n{describe_priors(model)}")

    print("\n1. Does its link to the NASDAQ index depend on the priors?\n")
    link = {"link to NASDAQ": lambda draws: draws["beta"].sel(stock="^IXIC")}
    check = check_priors(model, quantities=link, scenarios={"beta.sigma = 0.2": {"beta.sigma": 0.2}}, random_seed=1)
    print(check)
    check.plot_scenarios(ax=left)

    print("\n2. How well does the model predict a month that it has not seen?\n")
    held_out = cross_validate(model, quantities=link, random_seed=1)
    print(held_out)
    held_out.plot(ax=middle)

    print("\n3. How wide should the prior on the coefficients be, to predict best?\n")
    result = select_prior(model, {"beta.sigma": np.geomspace(0.02, 10, 40)}, random_seed=1)
    print(result)
    result.plot(ax=right)

    path = Path("prior_selection.png")
    figure.savefig(path, dpi=100)
    print(f"\nThe three plots are in {path.resolve()}")


if __name__ == "__main__":
    main()
