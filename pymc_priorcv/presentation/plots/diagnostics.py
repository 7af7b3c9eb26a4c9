"""Where the estimates can be trusted, along one key."""

from typing import Any

import numpy as np

from ...policy import K_LIMIT, MAX_CURVATURE, MAX_SHIFT
from ..view import View
from .canvas import along, ink, legend_beside, mark_best, panels, pick_axis, returned


def plot_diagnostics(view: View, key: str | None, ax: Any) -> Any:
    axis, data = pick_axis(view, key), view.data
    rows = view.line(axis)
    drawers = [_sample_size, _pareto_k] * ("ess" in data) + [_integration] * ("nodes" in data)
    drawers += [_expansion] * ("shift" in data)
    axes = panels(ax, len(drawers), 1, (7.5, 2.5), sharex=True)
    for panel, draw in zip(axes, drawers):
        x = along(panel, view, rows, axis)
        draw(panel, view, rows, x, "-" if view.ordered(axis) else "none")
        mark_best(panel, view, rows, x)
        legend_beside(panel)
        if ax is None:
            panel.label_outer()
    return returned(axes)


def _sample_size(ax: Any, view: View, rows: np.ndarray, x: np.ndarray, style: str) -> None:
    sizes = view.data["ess"].to_numpy()[rows]
    ax.plot(x, sizes, color="C0", linestyle=style, marker=".", label="weights")
    for chosen, marker, color, name in (
        (view.data["fits"].to_numpy()[rows] > 0, "D", "C1", "anchor"),
        (~view.reliable[rows], "x", ink(), "unreliable"),
    ):
        if chosen.any():
            ax.plot(x[chosen], sizes[chosen], marker, color=color, label=name)
    ax.set_ylabel("effective\nsample size")
    ax.set_ylim(bottom=0)


def _pareto_k(ax: Any, view: View, rows: np.ndarray, x: np.ndarray, style: str) -> None:
    ks = {
        name: view.data[column].to_numpy()[rows]
        for name, column in (("weights", "pareto_k"), ("worst left out", "loo_pareto_k"))
    }
    for number, (name, k) in enumerate(ks.items()):
        if not np.isnan(k).all():
            ax.plot(x, k.clip(max=1.45), "o", markersize=4, color=f"C{number}", label=name)
    ax.axhline(K_LIMIT, color=ink(), linestyle="--", linewidth=1, label="limit")
    ax.text(
        0.01, 0.96, "no dot: no tail heavy enough to matter", transform=ax.transAxes, va="top", size="small", alpha=0.7
    )
    ax.set(ylabel="Pareto k", ylim=(-0.1, 1.5))


def _integration(ax: Any, view: View, rows: np.ndarray, x: np.ndarray, style: str) -> None:
    errors = {"against the best": view.mcse[rows], "of the approximation": view.data["approximation"].to_numpy()[rows]}
    for number, (name, error) in enumerate(errors.items()):
        ax.plot(x, error, color=f"C{number}", linestyle=style, marker=".", label=name)
    if (doubted := ~view.reliable[rows]).any():
        ax.plot(x[doubted], np.zeros(doubted.sum()), "x", color=ink(), label="unreliable", clip_on=False)
    ax.set_ylabel("error of\nintegration (nats)")
    ax.set_ylim(bottom=0)


def _expansion(ax: Any, view: View, rows: np.ndarray, x: np.ndarray, style: str) -> None:
    for number, (name, limit) in enumerate((("shift", MAX_SHIFT), ("curvature", MAX_CURVATURE))):
        ax.plot(
            x,
            (view.data[name].to_numpy()[rows] / limit).clip(1e-6),
            color=f"C{number}",
            linestyle=style,
            marker=".",
            label=name,
        )
    trusted = view.data["trusted"].sel(criterion="waicr").to_numpy()[rows]
    ax.plot(
        x[trusted],
        np.full(trusted.sum(), 0.04),
        "s",
        markersize=4,
        color="C2",
        transform=ax.get_xaxis_transform(),
        label="waicr reliable",
    )
    ax.axhline(1, color=ink(), linestyle="--", linewidth=1, label="limit")
    ax.set(yscale="log", ylabel="prior strength\n÷ limit")
