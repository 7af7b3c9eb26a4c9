"""A result as data frames."""

import json
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from .. import compat
from ..criteria import Scale
from .view import View, plain

_DIAGNOSTICS = (
    "fits",
    "ess",
    "pareto_k",
    "loo_pareto_k",
    "rhat",
    "divergences",
    "nodes",
    "approximation",
    "free_energy_mcse",
    "shift",
    "curvature",
)


def _frame(view: View, columns: dict[str, np.ndarray]) -> pd.DataFrame:
    """The keys, then the columns. A key with the name of a column gets the suffix "_value"."""
    keys = pd.DataFrame([view.values(row) for row in range(view.count)])
    keys = keys.rename(columns={key: f"{key}_value" for key in view.keys if key in columns})
    return pd.concat([keys, pd.DataFrame({name: x[: view.count] for name, x in columns.items()})], axis=1)


def table(view: View) -> pd.DataFrame:
    columns = dict(zip(view.criteria, view.data["score"].to_numpy().T))
    return _frame(
        view, columns | {name: view.data[name].to_numpy() for name in ("elpd_diff", "dse", "mcse", "reliable")}
    )


def diagnostics(view: View) -> pd.DataFrame:
    columns = {name: view.data[name].to_numpy() for name in _DIAGNOSTICS if name in view.data}
    if "nodes" in columns:
        # Programs may read the columns of a sampled result from any result.
        blank = np.full(len(view.reliable), np.nan)
        columns = (
            dict.fromkeys(_DIAGNOSTICS[:6], blank)
            | dict.fromkeys(("fits", "divergences"), np.zeros(len(blank)))
            | columns
        )
    if "free_energy" not in view.criteria:
        columns.pop("free_energy_mcse", None)
    columns["waicr_reliable"] = view.data["trusted"].sel(criterion="waicr").to_numpy()
    return _frame(view, columns | {"reliable": view.reliable, "problem": view.data["problem"].to_numpy()})


def comparison(view: View, max_rows: int | None) -> pd.DataFrame:
    """The frame that ``az.compare`` would give, thinned evenly over the ranks."""
    rows = view.ranked[np.isfinite(view.gap[view.ranked])]
    ranks = np.arange(len(rows))
    if max_rows is not None and len(rows) > max_rows:
        pool = max(int(view.reliable[rows].sum()), max_rows)
        ranks = np.linspace(0, pool - 1, max_rows).round().astype(int)
    rows, data = rows[ranks], view.data
    column = data.sel(criterion=view.criterion)
    nats = (column["score"] * column["nats_per_score"]).to_numpy()[rows]
    spread = penalty = np.full(len(rows), np.nan)
    if "pointwise" in data:
        spread = view.total_error(data["pointwise"].to_numpy()[rows])
        if view.kind.scale is Scale.UNITS:
            penalty = nats - data["training_loss"].to_numpy()[rows]
    frame = pd.DataFrame(
        {
            "rank": ranks,
            "elpd": -nats,
            "p": penalty,
            "elpd_diff": 0.0 - view.gap[rows],
            "se": spread,
            "dse": view.dse[rows],
            "mcse": view.mcse[rows],
            "warning": ~view.reliable[rows],
        },
        index=[plain(view.name(row)) for row in rows],
    )
    return compat.comparison(frame)


def elpd(view: View, row: int) -> Any:
    """One candidate's pointwise scores, as ArviZ holds them."""
    data, attrs = view.data, view.data.attrs
    if "pointwise" not in data or not view.kind.predictive:
        raise ValueError(f"{view.criterion!r} has no pointwise predictive scores. Use criterion='loo', or cv=.")
    values, shape = -data["pointwise"].to_numpy()[row], json.loads(attrs.get("shape", "[]"))
    # ArviZ subtracts two models' scores by position, so they take the observed variable's shape where they can.
    whole = shape and np.prod(shape) == len(values) == len(set(data["unit"].to_numpy()))
    pointwise = xr.DataArray(values, {"unit": data["unit"].to_numpy()})
    pointwise = xr.DataArray(values.reshape(shape)) if whole and len(shape) > 1 else pointwise
    penalty = -values.sum() - data["training_loss"][row].item() if view.kind.scale is Scale.UNITS else np.nan
    folds = int(attrs.get("folds", 0)) or int(view.kind.scale is Scale.TEST_POINTS)
    forecast = (int(attrs["start"]), int(attrs["horizon"])) if attrs.get("horizon") else None
    return compat.elpd_data(
        pointwise, view.total_error(values[None])[0], penalty, not view.reliable[row], folds, forecast
    )
