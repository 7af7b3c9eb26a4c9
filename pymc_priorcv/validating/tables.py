"""A validation's data frames: the units, the scores of the predictions, and the influence."""

import json

import numpy as np
import pandas as pd
import xarray as xr

from pymc_priorcv.core import policy
from pymc_priorcv.core.errors import counted
from pymc_priorcv.core.policy import INTERVAL
from pymc_priorcv.numerics.folds.clusters import total_error
from pymc_priorcv.output.estimates import sds_in
from pymc_priorcv.output.view import View

SCORES = ("elpd", "rmse", "mae", "crps", "brier", "coverage")
#: Each score but the elpd is the mean of one of the :func:`losses`.
_LOSS_OF = {"rmse": "squared", "mae": "absolute", "crps": "crps", "brier": "squared", "coverage": "covered"}
#: Errors about a predictive mean are withheld if its own Monte Carlo variance is above this share of their squares.
_NOISY_MEAN = 0.05


def table(view: View) -> pd.DataFrame:
    """Return the data frame of ``Validation.table``: each unit's elpd, its error, and how it was computed."""
    data = view.data
    columns = {"elpd": -data["pointwise"][0], "mcse": data["unit_mcse"], "reliable": data["unit_reliable"]}
    frame = pd.DataFrame({name: values.to_numpy() for name, values in columns.items()})
    frame["how"] = list(map(str, data["how"].values))
    frame["observations"] = data["unit_size"].to_numpy()
    return frame.set_axis(pd.Index(list(map(str, data["unit"].values)), name="unit"))


def _clusters(data: xr.Dataset) -> np.ndarray:
    """Return each unit's cluster, as (units,). The values of units in the same cluster may be correlated."""
    return data["cluster"].to_numpy() if "cluster" in data else np.arange(data.sizes["unit"])


def for_plots(view: View, tests: xr.Dataset) -> xr.Dataset:
    """Prepare the tests for plots: drop those with one possible value, and add ``cluster`` and any ``time``.

    Forecasts of h steps have correlated errors within h - 1 times of each other, so a cluster spans 2 h - 1 times.
    """
    tests = tests.isel(cell=~tests["certain"].to_numpy())
    span = max(1, 2 * int(view.data.attrs["horizon"]) - 1)
    tests = tests.assign(cluster=("cell", _clusters(view.data)[tests["unit"]] // span))
    if "time" not in view.data:
        return tests
    times = view.data["time"].to_numpy()[tests["unit"]]
    if times.dtype.kind != "f":
        times = pd.to_datetime(times, utc=True, format="ISO8601").tz_localize(None).to_numpy()
    return tests.assign(time=("cell", times))


def losses(tests: xr.Dataset) -> pd.DataFrame:
    """Return a row for each observed value, with its ``variable`` and ``unit``, and its mean losses over its tests."""
    cells = tests.to_dataframe()
    error = cells["mean"] - cells["observed"]
    is_covered = cells["observed"].between(cells["lower"], cells["upper"])
    cells = cells.assign(squared=error**2, absolute=error.abs(), covered=is_covered.where(cells["mean"].notna()))
    cells["noise"] = cells["sd"] ** 2 / tests.attrs["draws"]
    columns = [
        "squared",
        "absolute",
        "crps",
        "covered",
        "noise",
        "tail",
        "trusted",
        "censored",
        "certain",
        "zero_or_one",
    ]
    by_value = cells[columns].astype(float).groupby([cells["variable"], cells["unit"], cells["place"]], sort=False)
    return by_value.mean().where(by_value.count().eq(by_value.size(), axis=0)).reset_index()


def scores(view: View, tests: xr.Dataset) -> pd.DataFrame:
    """Return the data frame of ``Validation.scores``: each variable's scores, with their standard errors."""
    data, by_value, rows = view.data, losses(tests), {}
    clusters, obstacles = _clusters(data), dict(zip(tests["variable"].values, tests["obstacle"].values))
    horizon, variable_of = int(data.attrs["horizon"]), data["unit_variable"].to_numpy()
    for name in json.loads(data.attrs["scope"])["scored"]:
        own, is_own = by_value[by_value["variable"] == name], variable_of == name
        row = dict.fromkeys([f"{score}{suffix}" for score in SCORES for suffix in ("", "_se")], np.nan)
        if is_own.any() and is_own[own["unit"]].all():
            elpd = -data["pointwise"].to_numpy()[:, is_own]
            row |= {"elpd": elpd.sum(), "elpd_se": total_error(elpd, clusters[is_own], horizon)[0]}
        uncertain = own[own["certain"] == 0]
        suited, remark = _suited_scores(uncertain, str(obstacles.get(name, "it is a Potential, which has no values")))
        for score in suited:
            values = uncertain[_LOSS_OF[score]].to_numpy()[None]
            row[score] = values.mean()
            row[f"{score}_se"] = total_error(values, clusters[uncertain["unit"]], horizon)[0] / values.size
        row["rmse"] **= 0.5
        row["rmse_se"] /= 2 * row["rmse"] or np.nan
        remarks = [remark] if remark else []
        if suited and (certain := len(own) - len(uncertain)):
            remarks.append(f"leaving aside {counted(certain, 'value')} that could have been no other")
        is_reliable = data["unit_reliable"].to_numpy()[np.append(np.flatnonzero(is_own), own["unit"])].all()
        is_trusted = (own["trusted"][own["squared"].notna()] == 1).all()
        rows[name] = row | {"reliable": bool(is_reliable and is_trusted), "note": "; ".join(remarks)}
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("variable")


def horizons(view: View, tests: xr.Dataset) -> pd.DataFrame:
    """Return the data frame of ``Validation.horizons``: the mean scores of the tests that look equally far ahead."""
    overall, rows = scores(view, tests), {}
    for (name, ahead), cells in tests.to_dataframe().groupby(["variable", "ahead"]).indices.items():
        own = tests.isel(cell=cells)
        values, is_reliable = losses(own).query("certain == 0"), overall.loc[name, "reliable"]
        elpd = own["elpd"].values[np.unique(own["test"], return_index=True)[1]]
        row = {score: values[_LOSS_OF[score]].mean() for score in ("rmse", "mae", "crps", "coverage")}
        row = {
            score: value if is_reliable and np.isfinite(overall.loc[name, score]) else np.nan
            for score, value in row.items()
        }
        rows[name, int(ahead)] = (
            {"tests": len(elpd), "elpd": elpd.mean() if is_reliable else np.nan} | row | {"rmse": row["rmse"] ** 0.5}
        )
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis(["variable", "ahead"])


def _suited_scores(own: pd.DataFrame, obstacle: str) -> tuple[list[str], str]:
    """The scores besides the elpd that suit a variable's values, and why any others are withheld."""
    if obstacle or own.empty:
        return [], f"none but elpd, since {obstacle or 'no value could have been any other'}"
    if own["censored"].any():
        return ["crps"], "weighted for censoring, under which RMSE, MAE and coverage are not known"
    if own["tail"].median() > policy.FINITE_MEAN or own["noise"].sum() > _NOISY_MEAN * own["squared"].sum():
        return ["crps", "coverage"], "no RMSE or MAE, since the predictions' tails are too heavy to settle their mean"
    return ["crps", "coverage", "rmse", "mae", *(["brier"] if (own["zero_or_one"] == 1).all() else [])], ""


def influence(data: xr.Dataset) -> pd.DataFrame:
    """Return the data frame of ``Validation.influence``: each quantity's posterior with each unit left out.

    For the shift, the median replaces a mean that is NaN, and the sd of a normal with the same interval replaces
    such an sd.
    """
    whole, without = (data[name].to_dataset("statistic") for name in ("whole", "without"))
    spread = whole["sd"].fillna((whole["upper"] - whole["lower"]) / sds_in(data.attrs.get("ci_prob", INTERVAL)))
    move = (without["mean"] - whole["mean"]).fillna(without["median"] - whole["median"])
    columns = without[["mean", "sd", "lower", "upper"]].assign(shift=move / spread, mcse=without["mcse"])
    return columns.to_dataframe(["unit", "quantity"]).reset_index().astype({"unit": str, "quantity": str})


def by_interest(data: xr.Dataset) -> list[str]:
    """Return the quantities' labels, ordered by the largest move that leaving out a unit causes."""
    moves, labels = influence(data), data["quantity"].to_numpy()
    largest = moves["shift"].abs().groupby(moves["quantity"]).max().reindex(labels).to_numpy()
    return list(map(str, labels[in_order_of_interest(data["owner"].values.tolist(), largest, data.sizes["unit"])]))


def in_order_of_interest(owners: list[str], moves: np.ndarray, units: int) -> np.ndarray:
    """Return the quantities' indices by falling move, given the variable that each belongs to.

    The entries of a variable that has one for most units come last, since each unit is bound to move its own.
    """
    entries = pd.Series(owners).groupby(owners).transform("size").to_numpy()
    return np.lexsort((-moves, 2 * entries > max(2, units)))
