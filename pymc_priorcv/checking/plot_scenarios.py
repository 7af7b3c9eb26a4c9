"""Each quantity's interval under a check's scenarios, and along one prior's scale."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr

from pymc_priorcv.core.errors import unknown
from pymc_priorcv.output.canvas import ink, legend, log_axis, panels, returned
from pymc_priorcv.output.estimates import Moves, interval_name
from pymc_priorcv.output.view import plain

from . import conclusions
from .layout import Role, rows_with, shown_rows
from .statements import tipping_label
from .tipping import Tipping, varied_keys

_COLORS = {
    Role.CURRENT: "C0",
    Role.WEAK: "C2",
    Role.ASKED: "C1",
    Role.OTHER: "C3",
    Role.SCALE: "0.5",
    Role.WEIGHT: "0.5",
}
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
    """Draw a forest plot for each quantity, with its mean and interval or its probability under each scenario."""
    places = _places(data, quantities) if quantities else conclusions.by_stake(data)[:_QUANTITIES].tolist()
    rows = _rows(data, places)
    moves, y = Moves.of(data, rows, 0), -np.arange(len(rows))
    colors = [_COLORS[Role(role)] for role in data["role"].values[rows]]
    marks = np.where(data["conflict"].values[rows] == 1, " (contradicted)", "")
    names = [plain(_shortened(name)) + mark for name, mark in zip(data["scenario"].values[rows], marks)]
    axes = panels(ax, len(places), size=(3.4, 1.1 + 0.24 * len(rows)), sharey=True)
    for panel, place in zip(axes, places):
        centre, lower, upper = moves.centre[:, place], moves.lower[:, place], moves.upper[:, place]
        panel.hlines(y, lower, upper, colors, linewidth=2)
        panel.scatter(centre, y, color=colors, s=22, zorder=3)
        is_ratio = _is_ratio(moves, place)
        if is_ratio:
            log_axis(panel, np.array([np.nanmin(lower), np.nanmax(upper)]))
        if np.isfinite(upper[0]):
            panel.axvspan(lower[0], upper[0], color="C0", alpha=0.1, linewidth=0)
            _limit_to_the_narrow(panel, lower, upper, is_ratio)
        level = _level(moves, place)
        if moves.is_claim[place] or (data["can_tip"][place] and panel.get_xlim()[0] < level < panel.get_xlim()[1]):
            panel.axvline(level, color=ink(), linestyle="--", linewidth=1)
        for height in y[np.isnan(centre)]:
            where = panel.get_yaxis_transform()
            panel.text(0.5, height, "not judged", transform=where, ha="center", va="center", size="small", alpha=0.7)
        shown = "probability" if moves.is_claim[place] else f"mean and {interval_name(data)}"
        panel.set(title=plain(moves.labels[place]), ylim=(y[-1] - 0.7, 0.7), xlabel=shown)
        panel.set_yticks(y, names, size="small")
    return returned(axes)


def _is_ratio(moves: Moves, place: int) -> bool:
    """Whether a quantity is a ratio, and so needs a log axis: it is positive, and its null value is 1."""
    lower = moves.lower[:, place]
    return bool(moves.null[place] == 1 and np.isfinite(lower).any() and np.nanmin(lower) > 0)


def _level(moves: Moves, place: int) -> float:
    """Return what a conclusion is held against: a claim's threshold, or else the null value."""
    return moves.threshold[place] if moves.is_claim[place] else moves.null[place]


def _rows(data: xr.Dataset, places: Sequence[int]) -> np.ndarray:
    """Return the rows to plot: of the other scales, those that move these quantities most, and all other scenarios."""
    shown = shown_rows(data)
    scales = np.intersect1d(shown, rows_with(data, Role.SCALE, Role.WEIGHT))
    moves = Moves.of(data, np.append(0, scales), 0)
    size = np.abs(moves.margins[1:] - moves.margins[0]).sum(axis=2)
    return np.setdiff1d(shown, scales[np.argsort(-np.nan_to_num(size[:, places]).max(axis=1))[_VARIATIONS:]])


def _limit_to_the_narrow(panel: Any, lower: np.ndarray, upper: np.ndarray, on_log_axis: bool) -> None:
    """Set the x limits to fit the intervals, leaving out any that contains the current one and is far wider.

    Such an interval would squeeze the rest. It runs off the panel instead, and still shows.
    """
    if on_log_axis:
        lower, upper = np.log(lower), np.log(upper)
    is_wide = upper - lower > _WIDEST * (upper[0] - lower[0])
    fits = np.isfinite(upper) & ~(is_wide & (lower < lower[0]) & (upper > upper[0]))
    low, high = lower[fits].min(), upper[fits].max()
    if high > low:
        limits = np.array([low, high]) + 0.08 * (high - low) * np.array([-1, 1])
        panel.set_xlim(np.exp(limits) if on_log_axis else limits)


def _shortened(name: str) -> str:
    return name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 1]}…"


def plot_tipping(data: xr.Dataset, quantity: str | None, key: str | None, ax: Any) -> Any:
    """Plot a claim's probability, or a quantity's mean and interval, along one key, and mark any tipping point."""
    if key is None and not varied_keys(data):
        raise ValueError("No prior of this model has a scale to plot along. Use plot_scenarios.")
    tipping = Tipping.of(data, None if key is None else [key])
    places = np.array(_places(data, [quantity])) if quantity else conclusions.by_stake(data)
    if (claims := places[np.isfinite(data["threshold"].values[places])]).size:
        places = claims
    place = places[np.nan_to_num(np.abs(tipping.step[places]), nan=np.inf).argmin()]
    key = key or tipping.key[place] or max(varied_keys(data), key=lambda own: _reach(data, own, place))

    rows = np.append(0, np.flatnonzero(data["key"].to_numpy() == key))
    present, mark, role = (data[name].values[rows[1]] for name in ("present", "mark", "role"))
    x = np.append(present, data["value"][rows[1:]])
    moves, x = Moves.of(data, rows[np.argsort(x)], 0), np.sort(x)
    [panel] = axes = panels(ax, 1)
    label, level = plain(moves.labels[place]), _level(moves, place)
    if not moves.is_claim[place]:
        panel.fill_between(x, moves.lower[:, place], moves.upper[:, place], alpha=0.2, label=interval_name(data))
    panel.plot(x, moves.centre[:, place], marker=".", color="C0")
    panel.axvline(present, color=ink(), linestyle=":", linewidth=1, label="current prior")
    if data["can_tip"][place]:
        name = "threshold" if moves.is_claim[place] else "null value"
        panel.axhline(level, color=ink(), linestyle="--", linewidth=1, label=name)
    if tipping.key[place]:
        panel.plot(
            tipping.value[place], level, "o", color="C3", label=f"tipping point, {tipping_label(tipping, place)}"
        )
    if role == Role.SCALE.value or mark == "×":
        log_axis(panel, x)
    if _is_ratio(moves, place):
        log_axis(panel, np.array([np.nanmin(moves.lower[:, place]), np.nanmax(moves.upper[:, place])]), "y")
    note = {"×": " (× current)", "": ", first part" if role == Role.WEIGHT.value else ""}.get(
        mark, f" ({mark.strip()})"
    )
    panel.set(xlabel=plain(key) + note, ylabel=f"probability of {label}" if moves.is_claim[place] else label)
    legend(axes)
    return panel


def _reach(data: xr.Dataset, key: str, place: int) -> float:
    """Return how far a conclusion's margins move, in sum, between one step down and one step up."""
    moves = Moves.of(data, np.flatnonzero((data["key"] == key) & (np.abs(data["step"]) == 1)), 0)
    return float(np.nan_to_num(np.ptp(moves.margins[:, place], axis=0).sum()))
