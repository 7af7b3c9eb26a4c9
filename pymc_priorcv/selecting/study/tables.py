"""A simulation study as data frames."""

import numpy as np
import pandas as pd
import xarray as xr

from pymc_priorcv.core.criteria import GENERALIZATION


def choices(data: xr.Dataset) -> pd.DataFrame:
    """Each criterion's best reliable candidate on each data set, and the generalization loss that follows.

    ``excess`` is the loss beyond that of the one candidate that is best on average.
    """
    loss = data["score"].sel(criterion=GENERALIZATION.name).to_numpy()
    oracle = _best_on_average(loss)
    frames = []
    for name in data["criterion"].drop_sel(criterion=GENERALIZATION.name).to_numpy():
        column = data.sel(criterion=name)
        scores = column["score"].where(column["trusted"]).fillna(np.inf).to_numpy()
        # A data set on which no candidate is reliable has no choice.
        datasets = np.flatnonzero(np.isfinite(scores).any(axis=1))
        rows = scores[datasets].argmin(axis=1)
        columns = {
            "criterion": str(name),
            "dataset": data["dataset"].to_numpy()[datasets],
            "row": rows,
            "chosen": data["label"].to_numpy()[rows],
            "generalization": loss[datasets, rows],
            "excess": loss[datasets, rows] - loss[datasets, oracle],
        }
        columns.update(zip(_value_columns(data), data["positions"].to_numpy()[rows].T))
        frames.append(pd.DataFrame(columns))
    chosen = pd.concat(frames, ignore_index=True)
    # A key whose values are not numbers has a column of NaN.
    return chosen if chosen.empty else chosen.dropna(axis=1, how="all")


def _best_on_average(loss: np.ndarray) -> int:
    """Return the candidate with the least total of (data sets, candidates) losses, among those scored most often."""
    times_scored = np.isfinite(loss).sum(axis=0)
    totals = np.where(times_scored == times_scored.max(), np.nansum(loss, axis=0), np.inf)
    return int(totals.argmin())


def _value_columns(data: xr.Dataset) -> list[str]:
    keys = data["key"].to_numpy()
    return ["value"] if len(keys) == 1 else [f"value of {key}" for key in keys]


def summary(data: xr.Dataset, chosen: pd.DataFrame) -> pd.DataFrame:
    """Summarise the data frame of :func:`choices` over the data sets, with a row for each criterion."""
    by_criterion = chosen.groupby("criterion", sort=False)
    columns = {
        "datasets": by_criterion.size(),
        "commonest": by_criterion["chosen"].agg(lambda labels: labels.mode().iloc[0]),
    }
    for name in _value_columns(data):
        if name in chosen:
            of_key = name.removeprefix("value")
            columns[f"mean{of_key}"] = by_criterion[name].mean()
            columns[f"sd{of_key}"] = by_criterion[name].std()
    if "generalization" in chosen:
        columns["generalization"] = by_criterion["generalization"].mean()
    if "excess" in chosen:
        columns["excess"] = by_criterion["excess"].mean()
        columns["excess_se"] = by_criterion["excess"].sem()
    return pd.DataFrame(columns)
