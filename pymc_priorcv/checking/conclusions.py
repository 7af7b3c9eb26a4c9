"""The tables of a check that say how each claim and each quantity depends on the priors."""

import numpy as np
import pandas as pd
import xarray as xr

from pymc_priorcv.core import policy
from pymc_priorcv.output.estimates import COLUMNS, Moves

from .layout import CURRENT, shown_rows
from .tipping import Tipping


def _index(data: xr.Dataset, dimension: str) -> pd.Index:
    return pd.Index(list(map(str, data[dimension].values)), name=dimension)


def _nullable(values: np.ndarray, is_known: np.ndarray) -> pd.arrays.BooleanArray:
    return pd.arrays.BooleanArray(values, ~is_known)


def estimates(data: xr.Dataset) -> pd.DataFrame:
    """Return the data frame of ``PriorCheck.estimates``, with a row for each scenario and quantity."""
    values = data["estimate"].sel(statistic=COLUMNS).to_numpy().reshape(-1, len(COLUMNS))
    index = pd.MultiIndex.from_product([_index(data, "scenario"), _index(data, "quantity")])
    return pd.DataFrame(values, index, COLUMNS).reset_index()


def scenarios(data: xr.Dataset) -> pd.DataFrame:
    """Return the data frame of ``PriorCheck.scenarios``."""
    conflict = data["conflict"].to_numpy()
    columns = {
        "log_bayes_factor": data["log_bayes_factor"].to_numpy(),
        "mcse": data["log_bayes_factor_mcse"].to_numpy(),
        "conflict": _nullable(conflict == 1, np.isfinite(conflict)),
        "counts": data["counts"].to_numpy(),
    }
    return pd.DataFrame(columns, _index(data, "scenario"))


def table(data: xr.Dataset) -> pd.DataFrame:
    """Return the data frame of ``PriorCheck.conclusions``, with a row for each quantity."""
    current, share, points = data["estimate"].sel(scenario=CURRENT), prior_share(data), Tipping.of(data)
    worth = data.attrs["units"] * share / np.where(share < 1, 1 - share, np.nan)
    columns = {name: current.sel(statistic=name).to_numpy() for name in ("mean", "lower", "upper")}
    columns |= {"prior_share": share, "worth": worth, "tipping_key": points.key.tolist(), "tipping_value": points.value}
    columns["searched"] = np.round(2**points.searched, 6)
    columns |= {f"prior_{name}": data["implied"].sel(statistic=name).to_numpy() for name in ("lower", "upper")}
    return pd.DataFrame(columns, _index(data, "quantity"))


def counted_moves(data: xr.Dataset) -> Moves:
    """Return the quantities under the current prior, and then under those tried that the data allow."""
    return Moves.of(data, np.flatnonzero(data["counts"]), 0)


def robust(moves: Moves) -> pd.arrays.BooleanArray:
    """Return whether each conclusion is the same under all these priors.

    It is missing if that is not known: where an estimate is withheld, or a margin is within two errors of zero.
    """
    is_clear = np.abs(moves.margins).min(axis=2) > policy.DECISIVE * moves.margin_errors
    flips = moves.flips.any(axis=0)
    return _nullable(np.asarray(~flips), (moves.flips & is_clear & is_clear[0]).any(axis=0) | is_clear.all(axis=0))


def claims(data: xr.Dataset) -> pd.DataFrame:
    """Return the data frame of ``PriorCheck.claims``."""
    moves, points = counted_moves(data), Tipping.of(data)
    columns = {
        "probability": moves.centre[0],
        "mcse": data["estimate"].sel(scenario=CURRENT, statistic="mcse").to_numpy(),
        "threshold": moves.threshold,
        "holds": _nullable(moves.holds[0], moves.is_known[0]),
        "lowest": np.fmin.reduce(moves.centre),
        "highest": np.fmax.reduce(moves.centre),
        "robust": robust(moves),
        "tipping_key": points.key.tolist(),
        "tipping_value": points.value,
    }
    return pd.DataFrame(columns, _index(data, "quantity").rename("claim"))[moves.is_claim]


@np.errstate(all="ignore")
def prior_share(data: xr.Dataset) -> np.ndarray:
    """Return the share of each quantity's posterior precision that comes from the priors, as (quantities,).

    With V its posterior variance, it is the larger of two lower bounds, kept within 0 and 1:

        1 - V / (its variance with every prior weak),    and    V / (its variance under the priors alone).

    The second is noisier, and is first lowered by two of its errors. The share is NaN for a claim, where a variance is
    withheld, and where some prior could not be weakened and the second bound does not cover it.
    """
    now, weak = data["estimate"].sel(statistic="sd").to_numpy()[:2]
    implied = data["implied"].to_dataset("statistic")
    by_weakening = np.where(now == weak, 0, 1 - np.square(now / weak))
    # A normal's variance has √2 times the relative error that its mean has in sds.
    error = np.sqrt(2) * (implied["mcse"] / implied["sd"]).to_numpy()
    by_priors = np.square(now / implied["sd"].to_numpy()) * (1 - policy.DECISIVE * error)
    is_covered = implied["upper"].notnull().to_numpy() | (not data.attrs["not_weakened"])
    is_known = is_covered & np.isfinite(by_weakening) & data["threshold"].isnull().to_numpy()
    return np.where(is_known, np.fmax(by_weakening, by_priors).clip(0, 1), np.nan)


def by_stake(data: xr.Dataset) -> np.ndarray:
    """Return the quantities' numbers: the claims first, and within each kind those that a prior flips.

    Then the order is by the largest move of an end of the interval, in sds, under any scenario that a reader is shown.
    """
    moves = Moves.of(data, shown_rows(data), 0)
    ends = np.fmax(np.abs(moves.lower - moves.lower[0]), np.abs(moves.upper - moves.upper[0])) / moves.spread
    return np.lexsort([-np.nan_to_num(ends).max(axis=0), ~counted_moves(data).flips.any(axis=0), ~moves.is_claim])
