"""A simulation study as data frames."""

import numpy as np
import pandas as pd
import xarray as xr


def choices(data: xr.Dataset) -> pd.DataFrame:
    """Each criterion's best reliable candidate on each data set. ``excess`` is the loss beyond that of
    the one candidate that is best on average."""
    loss = data["score"].sel(criterion="generalization").to_numpy()
    complete = np.isfinite(loss).mean(0) >= np.isfinite(loss).mean(0).max()
    oracle = np.where(complete, np.nansum(loss, axis=0), np.inf).argmin()
    frames = []
    for name in data["criterion"].to_numpy()[:-1]:
        column = data.sel(criterion=name)
        scores = np.nan_to_num(column["score"].where(column["trusted"]).to_numpy(), nan=np.inf, posinf=np.inf)
        sets = np.flatnonzero(np.isfinite(scores).any(1))
        rows = scores[sets].argmin(1)
        found = {"criterion": str(name), "dataset": data["dataset"].to_numpy()[sets], "row": rows}
        found |= {"chosen": data["label"].to_numpy()[rows], "generalization": loss[sets, rows]}
        found["excess"] = loss[sets, rows] - loss[sets, oracle]
        values = dict(zip(_columns(data), data["positions"].to_numpy()[rows].T))
        frames.append(pd.DataFrame(found | values))
    return pd.concat(frames, ignore_index=True).dropna(axis=1, how="all")


def _columns(data: xr.Dataset) -> list[str]:
    keys = data["key"].to_numpy()
    return ["value"] if len(keys) == 1 else [f"value of {key}" for key in keys]


def summary(data: xr.Dataset, chosen: pd.DataFrame) -> pd.DataFrame:
    by_criterion = chosen.groupby("criterion", sort=False)
    columns = {"datasets": by_criterion.size(), "commonest": by_criterion["chosen"].agg(lambda x: x.mode().iloc[0])}
    for name in (name for name in _columns(data) if name in chosen):
        suffix = name.removeprefix("value")
        columns |= {f"mean{suffix}": by_criterion[name].mean(), f"sd{suffix}": by_criterion[name].std()}
    for name in (name for name in ("generalization", "excess") if name in chosen):
        columns[name] = by_criterion[name].mean()
    if "excess" in chosen:
        columns["excess_se"] = by_criterion["excess"].sem()
    return pd.DataFrame(columns)
