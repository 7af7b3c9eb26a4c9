"""Plots of a validation.

References
----------
Czado, Gneiting and Held (2009), Predictive model assessment for count data.
Dimitriadis, Gneiting and Jordan (2021), Stable reliability diagrams for probabilistic classifiers.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy.optimize import isotonic_regression
from scipy.stats import kstwo

from ... import policy
from ...errors import unknown
from ..view import plain
from .canvas import ink, legend, panels, returned

#: So many variables or quantities get a panel. So many units are all named, and of more the few that stand out.
_PANELS, _NAMED, _STANDING_OUT = 6, 25, 2
#: The band of a reliability curve comes from so many data sets, simulated from the predictions.
_SIMULATED = 200
_BAND = 0.95


def _by_variable(
    draw: Callable[[Any, pd.DataFrame], None], tests: xr.Dataset, names: Sequence[str] | None, ax: Any
) -> Any:
    cells = tests.to_dataframe()
    cells = cells[cells["trusted"] & cells["mean"].notna() & ~cells["nominal"]]
    if cells.empty:
        raise ValueError("No variable has numeric predictions that can be trusted. Try plot('scores').")
    names = _chosen(names, list(cells["variable"].unique()), "variable")
    axes = panels(ax, len(names))
    for panel, name in zip(axes, names):
        own = cells[cells["variable"] == name]
        draw(panel, own)
        missing = int((tests["variable"] == name).sum()) - len(own)
        panel.set_title(plain(name) + (f" ({missing:,} not shown, which cannot be trusted)" if missing else ""))
    legend(axes)
    return returned(axes)


def _chosen(asked: Sequence[str] | None, options: list[str], noun: str) -> Sequence[str]:
    for name in asked or ():
        if name not in options:
            raise unknown(noun, name, options)
    return asked or options[:_PANELS]


def plot_predictions(tests: xr.Dataset, names: Sequence[str] | None, ax: Any) -> Any:
    """Forecasts, whose ``tests`` have a time, are shown along it."""
    return _by_variable(_against_observed, tests, names, ax)


def _against_observed(ax: Any, cells: pd.DataFrame) -> None:
    if cells["zero_or_one"].all():
        for value in (0, 1):
            chances = cells["mean"][cells["observed"] == value]
            ax.hist(chances, np.linspace(0, 1, 21), alpha=0.6, label=f"observed {value}")
        ax.set(xlabel="held-out chance of a 1", ylabel="observations")
        return
    is_covered, opacity = cells["observed"].between(cells["lower"], cells["upper"]), min(0.6, 40 / len(cells) + 0.05)
    interval = f"{policy.PREDICTION_INTERVAL:.0%} interval"
    along = "time" if "time" in cells else "observed"
    for own, colour, label in ((cells[is_covered], "C0", "covers it"), (cells[~is_covered], "C3", "misses it")):
        ax.vlines(own[along].to_numpy(), own["lower"], own["upper"], color=colour, alpha=opacity, linewidth=1)
        ax.plot(own[along].to_numpy(), own["mean"], ".", color=colour, label=f"mean, whose {interval} {label}")
    if along == "time":
        ax.plot(cells["time"].to_numpy(), cells["observed"], "x", color=ink(), markersize=4, label="observed")
        ax.set(xlabel="time", ylabel="forecast")
        return
    ax.axline([cells["observed"].mean()] * 2, slope=1, color=ink(), linestyle="--", linewidth=1)
    ax.set(xlabel="observed", ylabel="predicted, held out")


def plot_calibration(tests: xr.Dataset, names: Sequence[str] | None, ax: Any) -> Any:
    return _by_variable(_calibration, tests, names, ax)


def _calibration(ax: Any, cells: pd.DataFrame) -> None:
    """The share of the observations below each predicted quantile, less its level.

    A discrete value's rank is spread evenly from P(X < y) to P(X ≤ y).
    """
    band = {"color": "C0", "alpha": 0.2, "linewidth": 0, "label": f"{_BAND:.0%} band, if calibrated and independent"}
    if cells["zero_or_one"].all():
        _reliability(ax, cells.sort_values("mean"), band)
        return
    levels, below, at_most = np.linspace(0, 1, 201), cells["below"].to_numpy(), cells["at_most"].to_numpy()
    widths = np.maximum(at_most - below, np.finfo(float).eps)
    shares = np.array([np.clip((level - below) / widths, 0, 1).mean() for level in levels])
    ax.plot(levels, shares - levels, color="C0", label="observed")
    half_width = kstwo.ppf(_BAND, len(cells))
    ax.fill_between(levels, -np.minimum(levels, half_width), np.minimum(1 - levels, half_width), **band)
    ax.axhline(0, color=ink(), linestyle="--", linewidth=1)
    ax.set(xlabel="level of the predicted quantile", ylabel="share observed below it, less the level")


def _reliability(ax: Any, cells: pd.DataFrame, band: dict[str, Any]) -> None:
    """The increasing curve that best gives the share of ones from their predicted chance."""
    chances, tie, counts = np.unique(cells["mean"], return_inverse=True, return_counts=True)

    def curve(outcomes: np.ndarray) -> np.ndarray:
        return isotonic_regression(np.bincount(tie, outcomes) / counts, weights=counts).x

    rng = np.random.default_rng(0)
    simulated = [curve(rng.random(len(tie)) < chances[tie]) for _ in range(_SIMULATED)]
    ax.plot(chances, curve(cells["observed"].to_numpy()), color="C0", label="observed")
    ax.fill_between(chances, *np.quantile(simulated, [(1 - _BAND) / 2, (1 + _BAND) / 2], axis=0), **band)
    ax.plot([0, 1], [0, 1], color=ink(), linestyle="--", linewidth=1)
    ax.set(xlabel="held-out chance of a 1", ylabel="share of ones")


def plot_scores(table: pd.DataFrame, ax: Any) -> Any:
    [panel], places, is_reliable = panels(ax, 1), np.arange(len(table)), table["reliable"].to_numpy()
    panel.plot(places[is_reliable], table["elpd"][is_reliable], "o", markersize=4)
    if not is_reliable.all():
        panel.plot(places[~is_reliable], table["elpd"][~is_reliable], "x", color="C3", label="cannot be trusted")
        legend(np.array([panel]))
    _name_units(panel, list(table.index), table["elpd"].to_numpy(), -table["elpd"].to_numpy())
    panel.set_ylabel("elpd, held out (higher is better)")
    return panel


def plot_influence(moves: pd.DataFrame, quantities: list[str], names: Sequence[str] | None, ax: Any) -> Any:
    if not quantities:
        raise ValueError("There are no quantities. Name some in quantities=.")
    names = _chosen(names, quantities, "quantity")
    axes = panels(ax, len(names), sharey=True)
    for panel, name in zip(axes, names):
        own = moves[moves["quantity"] == name]
        places, shifts = np.arange(len(own)), own["shift"].to_numpy()
        panel.vlines(places, 0, shifts, linewidth=1)
        panel.plot(places, shifts, "o", markersize=4)
        if np.isnan(shifts).any():
            panel.plot(places[np.isnan(shifts)], np.zeros(np.isnan(shifts).sum()), "x", color="C3", label="not known")
        panel.axhline(0, color=ink(), linewidth=1)
        _name_units(panel, list(own["unit"]), shifts, np.abs(shifts))
        panel.set(title=plain(name), ylabel="move when left out (sd)")
    if moves["shift"][moves["quantity"].isin(names)].isna().any():
        legend(axes)
    return returned(axes)


def _name_units(ax: Any, labels: list[str], values: np.ndarray, sizes: np.ndarray) -> None:
    if len(labels) <= _NAMED:
        ax.set_xticks(range(len(labels)), list(map(plain, labels)), rotation=60, ha="right", size="small")
        return
    ax.set_xlabel("what is left out, in the data's order")
    for place in np.argsort(-sizes)[: min(_STANDING_OUT, np.isfinite(sizes).sum())]:
        ax.annotate(plain(labels[place]), (place, values[place]), (4, 2), textcoords="offset points", size="small")
