"""A result as data frames, and as the objects that ArviZ takes."""

import numpy as np
import pandas as pd

from pymc_priorcv.core.criteria import FREE_ENERGY, WAICR, MeanOver
from pymc_priorcv.output.view import View, plain
from pymc_priorcv.upstream import compat

#: The diagnostics of sampling, each with its value where nothing was sampled.
_OF_SAMPLING = {
    "fits": 0.0,
    "ess": np.nan,
    "pareto_k": np.nan,
    "loo_pareto_k": np.nan,
    "rhat": np.nan,
    "divergences": 0.0,
}
_DIAGNOSTICS = (*_OF_SAMPLING, "nodes", "approximation", "free_energy_mcse", "shift", "curvature")


def table(view: View) -> pd.DataFrame:
    """Return the data frame of ``PriorSelection.table``: each candidate's keys, scores and difference from the best."""
    columns = dict(zip(view.criteria, view.data["score"].to_numpy().T))
    for name in ("elpd_diff", "dse", "mcse", "reliable"):
        columns[name] = view.data[name].to_numpy()
    return beside_keys(view, columns)


def diagnostics(view: View) -> pd.DataFrame:
    """Return the data frame of ``PriorSelection.diagnostics``: each candidate's keys, checks and any problem."""
    columns = {}
    for name in _DIAGNOSTICS:
        if name in view.data:
            columns[name] = view.data[name].to_numpy()
        elif name in _OF_SAMPLING and "nodes" in view.data:
            # Under "auto", the columns must not depend on which method was chosen.
            columns[name] = np.full(view.count, _OF_SAMPLING[name])
    if FREE_ENERGY.name not in view.criteria:
        columns.pop("free_energy_mcse", None)
    columns["waicr_reliable"] = view.trusted(WAICR.name)
    columns["reliable"] = view.reliable
    columns["problem"] = view.problems
    return beside_keys(view, columns)


def beside_keys(view: View, columns: dict[str, np.ndarray]) -> pd.DataFrame:
    """Return a data frame of the grid's keys and then these columns. A key named like a column gets "_value" added."""
    keys = pd.DataFrame([view.values(row) for row in range(view.count)])
    keys = keys.rename(columns={key: f"{key}_value" for key in view.keys if key in columns})
    in_grid = pd.DataFrame({name: values[: view.count] for name, values in columns.items()})
    return pd.concat([keys, in_grid], axis=1)


def comparison(view: View, max_rows: int | None) -> pd.DataFrame:
    """The frame that ``az.compare`` would give, thinned evenly over the ranks."""
    ranked = view.ranked[np.isfinite(view.gap[view.ranked])]
    ranks = np.arange(len(ranked))
    if max_rows is not None and len(ranked) > max_rows:
        # The unreliable candidates rank last, and appear only where the reliable ones leave room.
        eligible = max(int(view.reliable[ranked].sum()), max_rows)
        ranks = np.linspace(0, eligible - 1, max_rows).round().astype(int)
    rows = ranked[ranks]

    loss = view.totals(view.criterion)[rows]
    error = effective_parameters = np.full(len(rows), np.nan)
    if "pointwise" in view.data:
        error = view.total_error(view.data["pointwise"].to_numpy()[rows])
        if view.kind.mean_over is MeanOver.UNITS:
            effective_parameters = loss - view.data["training_loss"].to_numpy()[rows]
    frame = pd.DataFrame(
        {
            "rank": ranks,
            "elpd": -loss,
            "p": effective_parameters,
            "elpd_diff": 0.0 - view.gap[rows],
            "se": error,
            "dse": view.dse[rows],
            "mcse": view.mcse[rows],
            "warning": ~view.reliable[rows],
        },
        index=[plain(view.name(row)) for row in rows],
    )
    return compat.comparison(frame)
