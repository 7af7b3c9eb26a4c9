"""How the posterior moves with a hyperparameter."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...errors import unknown
from ...policy import AS_GOOD, INTERVAL
from ..view import View, plain
from .canvas import along, ink, is_near, legend, mark_best, panels, pick_axis, returned

#: By default this many variables are shown. A panel shades up to _SHADED lines, and of more picks out _PICKED.
_VARIABLES, _SHADED, _PICKED = 6, 8, 5


def plot_paths(view: View, var_names: Sequence[str] | None, key: str | None, ax: Any) -> Any:
    if "posterior_mean" not in view.data:
        raise ValueError(
            "Posterior paths need draws, and this result has none. Use a sampled criterion, such as 'loo'."
        )
    axis = pick_axis(view, key)
    rows = view.line(axis)
    sources = [*([_quantities(view, rows)] if "estimate" in view.data else []), _parameters(view, rows)]
    names = list(dict.fromkeys(sources[0][1]))[:_VARIABLES] if var_names is None else var_names
    chosen = []
    for name in names:
        matches = ([i for i, pair in enumerate(zip(*source[:2])) if name in pair] for source in sources)
        chosen.append(next((pair for pair in zip(sources, matches) if pair[1]), None))
        if chosen[-1] is None:
            raise unknown("variable", name, dict.fromkeys(owner for source in sources for owner in source[1]))

    axes = panels(ax, len(names), size=(4.8, 3.6))
    for panel, name, ((labels, owners, values, band), found) in zip(axes, names, filter(None, chosen)):
        x = along(panel, view, rows, axis)
        _lines(panel, x, values[:, :, found], [labels[i][len(owners[i]) :] for i in found], view.ordered(axis))
        _marks(panel, view, rows, x, axis)
        panel.set(title=plain(name), ylabel=f"mean {band}")
    legend(axes)
    return returned(axes)


def _quantities(view: View, rows: np.ndarray) -> tuple:
    """Labels, their variables, (3, rows, labels) centres and bands, and what the bands are."""
    values = view.data["estimate"].sel(statistic=["mean", "lower", "upper"]).to_numpy()[rows].transpose(2, 0, 1)
    return list(view.data["quantity"].values), list(view.data["owner"].values), values, f"and {INTERVAL:.0%} interval"


def _parameters(view: View, rows: np.ndarray) -> tuple:
    labels = [str(label) for label in view.data["parameter"].to_numpy()]
    served = view.data["trusted"].sel(criterion="waic").to_numpy()[rows] | view.reliable[rows]
    mean, sd = (
        np.where(served[:, None], view.data[name].to_numpy()[rows], np.nan)
        for name in ("posterior_mean", "posterior_sd")
    )
    owners = [label[: label.rfind("[")] if label.endswith("]") else label for label in labels]
    return labels, owners, np.array([mean, mean - sd, mean + sd]), "± 1 sd"


def _lines(panel: Any, x: np.ndarray, values: np.ndarray, texts: list[str], ordered: bool) -> None:
    """Of many lines, those that move most get a colour, a band and a label."""
    mean, lower, upper = values
    moved = np.nan_to_num(np.fmax.reduce(mean, axis=0) - np.fmin.reduce(mean, axis=0))
    picked = list(range(len(texts))) if len(texts) <= _SHADED else np.argsort(-moved)[:_PICKED].tolist()
    style, ends = "-" if ordered else "o", []
    for i in range(len(texts)):
        if i not in picked:
            panel.plot(x, mean[:, i], style, color="0.6", alpha=0.5, linewidth=0.7, markersize=2, zorder=1.5)
            continue
        color = f"C{picked.index(i)}"
        panel.plot(x, mean[:, i], style, color=color, linewidth=1.5)
        band = panel.fill_between if ordered else panel.vlines
        band(x, lower[:, i], upper[:, i], color=color, alpha=0.13 if ordered else 0.5, linewidth=0 if ordered else 2)
        if len(texts) > 1 and len(known := mean[np.isfinite(mean[:, i]), i]):
            ends.append((known[-1], texts[i], color))
    low, high = panel.get_ylim()
    height = -np.inf
    for end, text, color in sorted(ends):
        height = max((end - low) / (high - low), height + 0.055)
        panel.text(1.01, height, plain(text), transform=panel.transAxes, color=color, va="center", size="small")
    if low < 0 < high:
        panel.axhline(0, color=ink(), linewidth=0.5, alpha=0.4)


def _marks(panel: Any, view: View, rows: np.ndarray, x: np.ndarray, axis: int) -> None:
    mark_best(panel, view, rows, x)
    here = np.nan if view.current is None else view.positions[view.current, axis]
    if view.ordered(axis) and np.isfinite(here) and is_near(here, x, panel.get_xscale() == "log"):
        panel.axvline(here, color=ink(), linestyle="--", linewidth=1, label="current prior")
    good = view.reliable[rows] & (view.gap[rows] <= AS_GOOD)
    if good.any():
        strip = {
            "color": "C2",
            "linewidth": 6,
            "marker": "s",
            "markersize": 5,
            "alpha": 0.6,
            "label": "predicts as well",
        }
        style = "-" if view.ordered(axis) else "none"
        panel.plot(x, np.where(good, 0.015, np.nan), linestyle=style, transform=panel.get_xaxis_transform(), **strip)
