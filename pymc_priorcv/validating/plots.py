"""Plots of a validation.

References
----------
Cameron, Gelbach and Miller (2008), Bootstrap-based improvements for inference with clustered errors.
Czado, Gneiting and Held (2009), Predictive model assessment for count data.
Haider, Hoehn, Davis and Greiner (2020), Effective ways to build and evaluate individual survival distributions.
Dimitriadis, Gneiting and Jordan (2021), Stable reliability diagrams for probabilistic classifiers.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy.optimize import isotonic_regression
from scipy.stats import kstwo

from pymc_priorcv.core import policy
from pymc_priorcv.core.errors import unknown
from pymc_priorcv.output.canvas import ink, legend, panels, returned
from pymc_priorcv.output.view import plain

#: So many variables or quantities get a panel.
_PANELS = 6
#: So many units are all named, in a panel that stands alone or among others. Of more, the few that stand out are.
_NAMED, _NAMED_AMONG_OTHERS, _STANDING_OUT = 25, 12, 2
#: A band comes from so many simulated data sets.
_SIMULATED = 400
_BAND = 0.95


def _by_variable(
    draw: Callable[[Any, pd.DataFrame], None], tests: xr.Dataset, names: Sequence[str] | None, ax: Any
) -> Any:
    """Call ``draw`` on a panel for each variable, with its predictions that are trusted and are not categories."""
    cells = tests.to_dataframe()
    cells = cells[cells["trusted"] & cells["mean"].notna() & ~cells["nominal"]]
    if cells.empty:
        raise ValueError("No variable has predictions on a line that can be trusted. Try plot('scores').")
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
    """Return the names that were asked for, after checking them, or by default the first few options."""
    for name in asked or ():
        if name not in options:
            raise unknown(noun, name, options)
    return asked or options[:_PANELS]


def plot_predictions(tests: xr.Dataset, names: Sequence[str] | None, ax: Any) -> Any:
    """Plot each variable's held-out predictions against its observations, or along time for forecasts."""
    return _by_variable(_against_observed, tests.assign(nominal=tests["nominal"] | tests["angle"]), names, ax)


def _against_observed(ax: Any, cells: pd.DataFrame) -> None:
    """Draw one variable's predictive means and intervals, coloured by whether they cover the observed value.

    Binary data get histograms of the predicted probability instead, one for each outcome.
    """
    if cells["zero_or_one"].all():
        for value in (0, 1):
            chances = cells["mean"][cells["observed"] == value]
            ax.hist(chances, np.linspace(0, 1, 21), alpha=0.6, label=f"observed {value}")
        ax.set(xlabel="held-out chance of a 1", ylabel="observations")
        return
    opacity = min(0.6, 40 / len(cells) + 0.05)
    for side, marker, word in ((1, ">", "least"), (-1, "<", "most")):
        if not (own := cells[cells["censored"] == side]).empty:
            label = f"mean, where the value is only known to be at {word} this"
            ax.plot(own["time" if "time" in cells else "observed"], own["mean"], marker, color="C7", ms=4, label=label)
    cells = cells[cells["censored"] == 0]
    is_covered = cells["observed"].between(cells["lower"], cells["upper"])
    interval = f"{policy.PREDICTION_INTERVAL:.0%} interval"
    along = "time" if "time" in cells else "observed"
    for own, colour, label in ((cells[is_covered], "C0", "covers"), (cells[~is_covered], "C3", "misses")):
        ax.vlines(own[along].to_numpy(), own["lower"], own["upper"], color=colour, alpha=opacity, linewidth=1)
        ax.plot(own[along].to_numpy(), own["mean"], ".", color=colour, label=f"mean, with a {interval} that {label}")
    if along == "time":
        ax.plot(cells["time"].to_numpy(), cells["observed"], "x", color=ink(), markersize=4, label="observed")
        ax.set(xlabel="time", ylabel="forecast")
        return
    ax.axline([cells["observed"].mean()] * 2, slope=1, color=ink(), linestyle="--", linewidth=1)
    ax.set(xlabel="observed", ylabel="predicted, held out")


def plot_calibration(tests: xr.Dataset, names: Sequence[str] | None, ax: Any) -> Any:
    """Plot the calibration of each variable's held-out predictions."""
    return _by_variable(_calibration, tests, names, ax)


def _calibration(ax: Any, cells: pd.DataFrame) -> None:
    """Draw the share of the observations below each predicted quantile, minus that quantile's probability.

    Binary data get a reliability diagram instead.

    A discrete value's rank is spread evenly from P(X < y) to P(X ≤ y), and a censored one's over the ranks that it may
    have had. The band is the range of the curve when each cluster's part in it takes a random sign. It is at least
    Kolmogorov's for the ranks that are known exactly.
    """
    band = {"color": "C0", "alpha": 0.2, "linewidth": 0, "label": f"{_BAND:.0%} band, if calibrated"}
    if cells["zero_or_one"].all():
        _reliability(ax, cells.sort_values("mean"), band)
        return
    levels, below, at_most = np.linspace(0, 1, 201), cells["below"].to_numpy(), cells["at_most"].to_numpy()
    widths = np.maximum(at_most - below, np.finfo(float).eps)
    cluster, signs = _random_signs(cells)
    excesses = (np.clip((level - below) / widths, 0, 1) - level for level in levels)
    by_cluster = np.column_stack([np.bincount(cluster, excess) for excess in excesses]) / len(cells)
    ax.plot(levels, by_cluster.sum(axis=0), color="C0", label="observed")
    of_known_ranks = kstwo.ppf(_BAND, len(cells)) * np.sqrt(1 - widths.mean())
    half_width = max(of_known_ranks, np.quantile(np.abs(signs @ by_cluster).max(axis=1), _BAND))
    ax.fill_between(levels, -np.minimum(levels, half_width), np.minimum(1 - levels, half_width), **band)
    ax.axhline(0, color=ink(), linestyle="--", linewidth=1)
    ax.set(xlabel="level of the predicted quantile", ylabel="excess share of data below it")


def _random_signs(cells: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """Draw the signs of a wild cluster bootstrap.

    Return each cell's cluster number as (cells,), and the signs as (simulated, clusters).
    """
    cluster, distinct = pd.factorize(cells["cluster"])
    return cluster, np.random.default_rng(0).choice(np.array([-1, 1], np.int8), (_SIMULATED, len(distinct)))


def _reliability(ax: Any, cells: pd.DataFrame, band: dict[str, Any]) -> None:
    """Draw a reliability diagram: the isotonic regression of binary outcomes on their predicted probabilities.

    The band holds the curves of outcomes drawn from those chances, and of residuals with a random sign per cluster.
    """
    chances, tie, counts = np.unique(cells["mean"], return_inverse=True, return_counts=True)

    def curve(outcomes: np.ndarray) -> np.ndarray:
        return isotonic_regression(np.bincount(tie, outcomes) / counts, weights=counts).x

    rng, observed, predicted = np.random.default_rng(0), cells["observed"].to_numpy(), chances[tie]
    cluster, signs = _random_signs(cells)
    drawn = [curve(rng.random(len(tie)) < predicted) for _ in range(_SIMULATED)]
    flipped = [curve(predicted + own[cluster] * (observed - predicted)) for own in signs]
    lower, upper = np.quantile([drawn, flipped], [(1 - _BAND) / 2, (1 + _BAND) / 2], axis=1).clip(0, 1)
    ax.plot(chances, curve(observed), color="C0", label="observed")
    ax.fill_between(chances, lower.min(axis=0), upper.max(axis=0), **band)
    ax.plot([0, 1], [0, 1], color=ink(), linestyle="--", linewidth=1)
    ax.set(xlabel="held-out chance of a 1", ylabel="share of ones")


def plot_scores(table: pd.DataFrame, ax: Any) -> Any:
    """Plot each unit's elpd per observation, and mark the units that cannot be trusted.

    A group's elpd is divided by its size, which would otherwise be all that the plot shows.
    """
    [panel], places, is_reliable = panels(ax, 1), np.arange(len(table)), table["reliable"].to_numpy()
    elpd = (table["elpd"] / table["observations"]).to_numpy()
    panel.plot(places[is_reliable], elpd[is_reliable], "o", markersize=4)
    if not is_reliable.all():
        panel.plot(places[~is_reliable], elpd[~is_reliable], "x", color="C3", label="cannot be trusted")
        legend(np.array([panel]))
    _name_units(panel, list(table.index), elpd, -elpd, _NAMED)
    panel.set_ylabel("elpd per observation (higher is better)")
    return panel


def plot_influence(moves: pd.DataFrame, quantities: list[str], names: Sequence[str] | None, ax: Any) -> Any:
    """Plot how far each quantity moves, in sds, when each unit is left out, with a panel for each quantity."""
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
        _name_units(panel, list(own["unit"]), shifts, np.abs(shifts), _NAMED if len(axes) == 1 else _NAMED_AMONG_OTHERS)
        panel.set(title=plain(name), ylabel="move when left out (sd)")
    if moves["shift"][moves["quantity"].isin(names)].isna().any():
        legend(axes)
    return returned(axes)


def _name_units(ax: Any, labels: list[str], values: np.ndarray, sizes: np.ndarray, room: int) -> None:
    """Label every unit on the x axis if there is ``room``, and else annotate the few with the largest ``sizes``."""
    if len(labels) <= room:
        ax.set_xticks(range(len(labels)), list(map(plain, labels)), rotation=60, ha="right", size="small")
        return
    ax.set_xlabel("what is left out, in the data's order")
    for place in np.argsort(-sizes)[: min(_STANDING_OUT, np.isfinite(sizes).sum())]:
        ax.annotate(plain(labels[place]), (place, values[place]), (4, 2), textcoords="offset points", size="small")
