"""Each quantity's interval under a check's scenarios, and along one prior's scale."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr

from pymc_priorcv.core.errors import unknown
from pymc_priorcv.core.grid import number_label
from pymc_priorcv.core.policy import INTERVAL
from pymc_priorcv.output.canvas import ink, legend, log_axis, panels, returned
from pymc_priorcv.output.estimates import Moves
from pymc_priorcv.output.view import plain

from . import conclusions
from .conclusions import Role, Tipping

_COLORS = {Role.CURRENT: "C0", Role.WEAK: "C2", Role.ASKED: "C1", Role.OTHER: "C3", Role.SCALE: "0.5"}
#: By default so many quantities are shown. There is room for so many of the priors' variations, and for a name of
#: so many characters.
_QUANTITIES, _VARIATIONS, _LONGEST_NAME = 6, 16, 36
#: An interval may reach beyond the panel if it is this many times as wide as the current one.
_WIDEST = 6


def _places(data: xr.Dataset, names: Sequence[str]) -> list[int]:
    """Return the numbers of the quantities that have these labels, or that belong to these variables."""
    labels, owners, places = list(data["quantity"].values), list(data["owner"].values), []
    for name in names:
        if not (own := [place for place, both in enumerate(zip(labels, owners)) if name in both]):
            raise unknown("quantity", name, dict.fromkeys([*owners, *labels]))
        places += own
    return places


def plot_scenarios(data: xr.Dataset, quantities: Sequence[str] | None, ax: Any) -> Any:
    """Draw a forest plot for each quantity, with its mean and interval under each scenario."""
    places = _places(data, quantities) if quantities else conclusions.by_stake(data)[:_QUANTITIES].tolist()
    rows = _rows(data, places)
    moves, y = Moves.of(data, rows, 0), -np.arange(len(rows))
    colors = [_COLORS[Role(role)] for role in data["role"].values[rows]]
    axes = panels(ax, len(places), size=(3.4, 1.1 + 0.24 * len(rows)), sharey=True)
    for panel, place in zip(axes, places):
        centre, lower, upper = moves.centre[:, place], moves.lower[:, place], moves.upper[:, place]
        panel.hlines(y, lower, upper, colors, linewidth=2)
        panel.scatter(centre, y, color=colors, s=22, zorder=3)
        if np.isfinite(upper[0]):
            panel.axvspan(lower[0], upper[0], color="C0", alpha=0.1, linewidth=0)
            _limit_to_the_narrow(panel, lower, upper)
        if data["can_tip"][place] and panel.get_xlim()[0] < moves.null[place] < panel.get_xlim()[1]:
            panel.axvline(moves.null[place], color=ink(), linestyle="--", linewidth=1)
        for height in y[np.isnan(centre)]:
            where = panel.get_yaxis_transform()
            panel.text(0.5, height, "not judged", transform=where, ha="center", va="center", size="small", alpha=0.7)
        panel.set(title=plain(moves.labels[place]), ylim=(y[-1] - 0.7, 0.7), xlabel=f"mean and {INTERVAL:.0%} interval")
        panel.set_yticks(y, [plain(_shortened(name)) for name in data["scenario"].values[rows]], size="small")
    return returned(axes)


def _rows(data: xr.Dataset, places: Sequence[int]) -> np.ndarray:
    """Return the rows to plot: of the other scales, those that move these quantities most, and all other scenarios."""
    shown = conclusions.shown_rows(data)
    scales = np.intersect1d(shown, conclusions.rows_with(data, Role.SCALE))
    moves = Moves.of(data, np.append(0, scales), 0)
    size = (np.abs(moves.lower[1:] - moves.lower[0]) + np.abs(moves.upper[1:] - moves.upper[0])) / moves.spread
    return np.setdiff1d(shown, scales[np.argsort(-np.nan_to_num(size[:, places]).max(axis=1))[_VARIATIONS:]])


def _limit_to_the_narrow(panel: Any, lower: np.ndarray, upper: np.ndarray) -> None:
    """Set the x limits to fit the intervals, leaving out any that contains the current one and is far wider.

    Such an interval would squeeze the rest. It runs off the panel instead, and still shows.
    """
    is_wide = upper - lower > _WIDEST * (upper[0] - lower[0])
    fits = np.isfinite(upper) & ~(is_wide & (lower < lower[0]) & (upper > upper[0]))
    low, high = lower[fits].min(), upper[fits].max()
    if high > low:
        panel.set_xlim(low - 0.08 * (high - low), high + 0.08 * (high - low))


def _shortened(name: str) -> str:
    return name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 1]}…"


def plot_tipping(data: xr.Dataset, quantity: str | None, key: str | None, ax: Any) -> Any:
    """Plot one quantity's mean and interval along one prior's scale, and mark any tipping point."""
    keys = conclusions.varied_keys(data)
    if not keys:
        raise ValueError("No prior of this model has a scale to plot along. Use plot_scenarios.")
    if key is not None and key not in keys:
        raise unknown("key", key, keys)
    tipping = Tipping.of(data, None if key is None else [key])
    places = np.array(_places(data, [quantity])) if quantity else conclusions.by_stake(data)
    place = places[np.nan_to_num(np.abs(tipping.step[places]), nan=np.inf).argmin()]
    key = key or tipping.key[place] or max(keys, key=lambda own: _reach(data, own, place))

    rows = np.append(0, np.flatnonzero(data["key"].to_numpy() == key))
    present = data["present"][rows[1]].item()
    x = np.append(present, data["value"][rows[1:]])
    moves, x = Moves.of(data, rows[np.argsort(x)], 0), np.sort(x)
    [panel] = axes = panels(ax, 1)
    panel.fill_between(x, moves.lower[:, place], moves.upper[:, place], alpha=0.2, label=f"{INTERVAL:.0%} interval")
    panel.plot(x, moves.centre[:, place], marker=".", color="C0")
    panel.axvline(present, color=ink(), linestyle=":", linewidth=1, label="current prior")
    if data["can_tip"][place]:
        panel.axhline(moves.null[place], color=ink(), linestyle="--", linewidth=1, label="null value")
    if tipping.key[place]:
        label = f"tipping point, {number_label(tipping.value[place], 2)}"
        panel.plot(tipping.value[place], moves.null[place], "o", color="C3", label=label)
    log_axis(panel, x)
    multiple = " (× current)" if conclusions.is_multiple(data, key) else ""
    panel.set(xlabel=plain(key) + multiple, ylabel=plain(moves.labels[place]))
    legend(axes)
    return panel


def _reach(data: xr.Dataset, key: str, place: int) -> float:
    """Return how far the two ends of a quantity's interval move, in sum, between half and twice a scale."""
    moves = Moves.of(data, np.flatnonzero((data["key"] == key) & (np.abs(data["step"]) == 1)), 0)
    return float(np.nan_to_num(np.ptp(moves.lower[:, place]) + np.ptp(moves.upper[:, place])))
