"""Where the estimates can be trusted, along one key."""

from typing import Any

import numpy as np

from pymc_priorcv.core.criteria import WAICR
from pymc_priorcv.core.policy import FINITE_MEAN, MAX_CURVATURE, MAX_SHIFT
from pymc_priorcv.output.canvas import along, ink, legend_beside, line_style, mark_best, panels, pick_axis, returned
from pymc_priorcv.output.view import View

#: The range of the axis of Pareto k. A larger k is drawn just inside it, at _LARGEST_K.
_K_AXIS, _LARGEST_K = (-0.1, 1.5), 1.45
#: A flat prior has a strength of zero, which a log axis cannot show. It is drawn at this share of the limit.
_WEAKEST = 1e-6


def plot_diagnostics(view: View, key: str | None, ax: Any) -> Any:
    """Plot the diagnostics along one key, with a panel for each kind that the result has."""
    axis = pick_axis(view, key)
    rows = view.line(axis)
    drawers = []
    if "ess" in view.data:
        drawers += [_sample_size, _pareto_k]
    if "nodes" in view.data:
        drawers.append(_integration)
    if "shift" in view.data:
        drawers.append(_expansion)
    if not drawers:
        raise ValueError("No candidate was scored, so there are no diagnostics to plot. See notes.")

    axes = panels(ax, len(drawers), columns=1, size=(7.5, 2.5), sharex=True)
    for panel, draw in zip(axes, drawers):
        x = along(panel, view, rows, axis)
        draw(panel, view, rows, x, line_style(view, axis))
        mark_best(panel, view, rows, x)
        legend_beside(panel)
        if ax is None:
            panel.label_outer()
    return returned(axes)


def _sample_size(ax: Any, view: View, rows: np.ndarray, x: np.ndarray, style: str) -> None:
    """Plot the effective sample size of each candidate's weights, and mark those that were fitted or are unreliable."""
    ess = view.data["ess"].to_numpy()[rows]
    ax.plot(x, ess, color="C0", linestyle=style, marker=".", label="weights")
    fitted, unreliable = view.data["fits"].to_numpy()[rows] > 0, ~view.reliable[rows]
    if fitted.any():
        ax.plot(x[fitted], ess[fitted], "D", color="C1", label="fitted here")
    if unreliable.any():
        ax.plot(x[unreliable], ess[unreliable], "x", color=ink(), label="unreliable")
    ax.set_ylabel("effective\nsample size")
    ax.set_ylim(bottom=0)


def _pareto_k(ax: Any, view: View, rows: np.ndarray, x: np.ndarray, style: str) -> None:
    """Plot the Pareto k of each candidate's weights, and the worst among its leave-out weights, against the limit."""
    for column, color, label in (("pareto_k", "C0", "weights"), ("loo_pareto_k", "C1", "worst left out")):
        k = view.data[column].to_numpy()[rows]
        if not np.isnan(k).all():
            ax.plot(x, k.clip(max=_LARGEST_K), "o", markersize=4, color=color, label=label)
    ax.axhline(FINITE_MEAN, color=ink(), linestyle="--", linewidth=1, label="limit")
    remark = "no dot: no tail heavy enough to matter"
    ax.text(0.01, 0.96, remark, transform=ax.transAxes, va="top", size="small", alpha=0.7)
    ax.set(ylabel="Pareto k", ylim=_K_AXIS)


def _integration(ax: Any, view: View, rows: np.ndarray, x: np.ndarray, style: str) -> None:
    """Plot the whole error of each difference from the best, and the size of the corrections to each score itself."""
    approximation = view.data["approximation"].to_numpy()[rows]
    ax.plot(x, view.mcse[rows], color="C0", linestyle=style, marker=".", label="against the best")
    ax.plot(x, approximation, color="C1", linestyle=style, marker=".", label="of the score itself")
    unreliable = x[~view.reliable[rows]]
    if len(unreliable):
        ax.plot(unreliable, np.zeros(len(unreliable)), "x", color=ink(), label="unreliable", clip_on=False)
    ax.set_ylabel("error of\nintegration (nats)")
    ax.set_ylim(bottom=0)


def _expansion(ax: Any, view: View, rows: np.ndarray, x: np.ndarray, style: str) -> None:
    """Plot each prior's shift and curvature as shares of WAICR's limits, and mark where WAICR is reliable."""
    for column, limit, color in (("shift", MAX_SHIFT, "C0"), ("curvature", MAX_CURVATURE, "C1")):
        strength = view.data[column].to_numpy()[rows] / limit
        ax.plot(x, strength.clip(min=_WEAKEST), color=color, linestyle=style, marker=".", label=column)
    trusted = x[view.trusted(WAICR.name)[rows]]
    near_bottom, on_axis = np.full(len(trusted), 0.04), ax.get_xaxis_transform()
    ax.plot(trusted, near_bottom, "s", markersize=4, color="C2", transform=on_axis, label="waicr reliable")
    ax.axhline(1, color=ink(), linestyle="--", linewidth=1, label="limit")
    ax.set(yscale="log", ylabel="prior strength\n÷ limit")
