"""The Bayes factor along the prior, over the usual bands of evidence."""

from typing import Any

import numpy as np
from matplotlib.ticker import FixedLocator, FuncFormatter, MaxNLocator

from pymc_priorcv.output.canvas import along, ink, legend, line_style, panels, returned
from pymc_priorcv.output.view import View, plain

from .words import BANDS, curves, factor_label, null_label

#: A band is named if it takes this share of the panel's height.
_NAMED = 0.05


def plot_curves(view: View, ax: Any) -> Any:
    """Plot the log Bayes factor, with a panel for each key of the grid."""
    logs = view.data["log_bayes_factor"].values
    if not np.isfinite(logs).any():
        raise ValueError("No Bayes factor could be trusted, so there is none to plot.")
    axes = panels(ax, max(1, len(view.axes)), size=(5.2, 4.0), sharey=True)
    for axis, panel in enumerate(axes):
        now = view.positions[-1, axis] if view.axes else 0
        for rows, is_current in curves(view, axis) if view.axes else ():
            style = {"linestyle": line_style(view, axis), "alpha": 1 if is_current else 0.4}
            panel.plot(along(panel, view, rows, axis), logs[rows], marker=".", color="C0", **style)
        if np.isfinite(now):
            panel.plot(now, logs[-1], "o", color="C3", label="current prior")
        else:
            panel.axhline(logs[-1], color="C3", linestyle=":", label="current prior")
        _bands(panel, np.nanmin(logs), np.nanmax(logs))
    if not view.axes:
        axes[0].set_xticks([])
    axes[0].set_ylabel(f"Bayes factor against {plain(null_label(view))}")
    legend(axes)
    return returned(axes)


def _bands(panel: Any, least: float, most: float) -> None:
    """Set up a y axis of logs that is marked in factors, and shade and name the bands of evidence."""
    starts = np.log(list(BANDS))
    low, high = min(least, -starts[1]), max(most, starts[1])
    low, high = low - 0.08 * (high - low), high + 0.08 * (high - low)
    for sign, side, color in ((1, "model", "C2"), (-1, "null", "C1")):
        ends = np.clip(sign * np.append(starts, np.inf), low, high)
        for number, (name, start, end) in enumerate(zip(BANDS.values(), ends, ends[1:])):
            panel.axhspan(start, end, color=color, alpha=0.04 + 0.04 * number, linewidth=0)
            if abs(end - start) > _NAMED * (high - low):
                where = {"transform": panel.get_yaxis_transform(), "ha": "right", "va": "center"}
                panel.text(0.99, (start + end) / 2, f"{name}, for the {side}", size="small", alpha=0.6, **where)
    panel.axhline(0, color=ink(), linewidth=0.8)
    ticks = np.append(-starts[1:], starts)
    if max(high, -low) > 2 * starts[-1]:
        ticks = np.log(10) * MaxNLocator(6, integer=True).tick_values(low / np.log(10), high / np.log(10))
    panel.yaxis.set_major_locator(FixedLocator(ticks.tolist()))
    panel.yaxis.set_major_formatter(FuncFormatter(lambda y, _: f"1/{factor_label(-y)}" if y < 0 else factor_label(y)))
    panel.set_ylim(low, high)
