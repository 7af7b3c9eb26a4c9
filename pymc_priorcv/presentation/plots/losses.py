"""The main plot: how much worse than the best each candidate predicts."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..view import View, plain
from .canvas import LOSS, along, ink, is_near, legend, panels, returned, zoom

#: A dot plot shows this many of the leading candidates.
_DOTS = 30
#: A curve has room for this many markers.
_MARKERS = 60


def plot_losses(view: View, criteria: Sequence[str], ax: Any) -> Any:
    overlays = {name: view.gaps(name) for name in criteria if name != view.criterion}
    sizes = [len(set(view.labels[view.rows, axis])) for axis in range(len(view.axes))]
    varied = [axis for axis, size in enumerate(sizes) if size > 1] or [0]
    if len(varied) == 2 and not view.tuned and not overlays and 2 * len(view.rows) > np.prod(sizes):
        axes = panels(ax, 1, size=(7.5, 5.2))
        _heat_map(axes[0], view, *varied)
    elif not any(view.ordered(axis) for axis in varied):
        axes = panels(ax, 1, size=(7.5, 1.8 + 0.3 * min(len(view.rows), _DOTS)))
        _dots(axes[0], view, overlays)
    else:
        many = len(varied) > 9
        axes = panels(ax, len(varied), 6 if many else 3, (2.6, 2.0) if many else (4.0, 3.4))
        lines = [view.line(axis) if view.tuned else _profile(view, axis) for axis in varied]
        top = max(zoom(view, rows) for rows in lines)
        for panel, axis, rows in zip(axes, varied, lines):
            _curve(panel, view, rows, axis, overlays, top)
        if len(axes) > 1 and ax is None:
            axes[0].figure.supylabel(f"{view.criterion}: {LOSS}")
            others = "holds the rest at their optimum" if view.tuned else "shows the best over the other keys"
            axes[0].figure.suptitle(f"Each panel {others}")
        else:
            axes[0].set_ylabel(f"{view.criterion}: {LOSS}")
    legend(axes)
    return returned(axes)


def _numerical(view: View) -> str:
    return f"{'error of integration' if view.integrated else 'Monte Carlo error'} (± 2 mcse)"


def _profile(view: View, axis: int) -> np.ndarray:
    """For each value along an axis, its best row; reliable ones first."""
    ranked = view.ranked
    first = np.unique(view.labels[ranked, axis].astype(str), return_index=True)[1]
    return view.in_order(np.sort(ranked[first]), axis)


def _curve(ax: Any, view: View, rows: np.ndarray, axis: int, overlays: dict[str, np.ndarray], top: float) -> None:
    x, trusted = along(ax, view, rows, axis), view.reliable[rows]
    gap, style = np.where(trusted, view.gap[rows], np.nan), "-" if view.ordered(axis) else "none"
    for error, color, alpha, name in (
        (view.dse, "C0", 0.18, "data error (± 1 dse)"),
        (2 * view.mcse, "C1", 0.5, _numerical(view)),
    ):
        if np.nansum(error[rows]) > 0 and view.ordered(axis):
            ax.fill_between(x, gap - error[rows], gap + error[rows], color=color, alpha=alpha, linewidth=0, label=name)
        elif np.nansum(error[rows]) > 0:
            ax.vlines(x, gap - error[rows], gap + error[rows], color=color, alpha=alpha, linewidth=8, label=name)
    ax.plot(
        x,
        gap,
        color="C0",
        linestyle=style,
        marker="o" if len(rows) <= _MARKERS else None,
        markersize=3.5,
        label=view.criterion,
    )
    for number, (name, gaps) in enumerate(overlays.items()):
        ax.plot(
            x,
            gaps[rows],
            color=f"C{number + 2}",
            linestyle="--" if view.ordered(axis) else "none",
            marker=None if view.ordered(axis) else "s",
            label=name,
        )
    for number, gaps in enumerate([gap, *(gaps[rows] for gaps in overlays.values())]):
        if len(off := x[gaps > top][:: -(-len(rows) // _MARKERS)]):
            heights, label = np.full(len(off), (0.97 - 0.04 * number) * top), None if number else "off the scale"
            ax.plot(off, heights, "^", color=f"C{number and number + 1}", markersize=5, label=label)
    if not trusted.all():
        heights = np.nan_to_num(view.gap[rows][~trusted], nan=top).clip(-0.3 * top, 0.97 * top)
        ax.plot(x[~trusted], heights, "x", color="0.5", markersize=5, label="unreliable")
    if view.decided and view.best in rows:
        ax.plot(x[rows == view.best], [0], "*", color=ink(), markersize=13, label=view.title)
    row = view.current
    if (
        row is not None
        and np.isfinite(here := view.positions[row, axis])
        and is_near(here, x, ax.get_xscale() == "log")
    ):
        ax.axvline(here, color=ink(), linestyle="--", linewidth=1, label="current prior")
    elif row is not None and view.reliable[row] and -0.35 * top < view.gap[row] < top:
        ax.axhline(view.gap[row], color=ink(), linestyle="--", linewidth=1, label="current prior")
    ax.axhline(0, color=ink(), linewidth=0.5, alpha=0.4)
    ax.set_ylim(-0.35 * top, top)


def _dots(ax: Any, view: View, overlays: dict[str, np.ndarray]) -> None:
    rows = view.ranked[:_DOTS]
    single = len(view.axes) == 1
    names = [view.labels[row, 0] if single else view.name(row) for row in rows]
    if view.current is not None:
        rows, names = np.r_[rows, view.current], [*names, "current prior"]
    y, trusted = -np.arange(len(rows)), view.reliable[rows]
    gap = view.gap[rows]
    right = max(zoom(view, rows), min(np.nan_to_num(gap + view.dse[rows]).max() * 1.1, 2.5 * zoom(view, rows)))
    if np.nansum(view.dse[rows]) > 0:
        ax.hlines(
            y,
            gap - view.dse[rows],
            gap + view.dse[rows],
            color="C0",
            alpha=0.25,
            linewidth=9,
            label="data error (± 1 dse)",
        )
    if np.nansum(view.mcse[rows]) > 0:
        ax.hlines(
            y, gap - 2 * view.mcse[rows], gap + 2 * view.mcse[rows], color="C1", linewidth=3, label=_numerical(view)
        )
    shown = np.nan_to_num(gap, nan=right).clip(-0.45 * right, 0.98 * right)
    for chosen, marker, color, name in (
        (trusted & (gap <= right), "o", "C0", view.criterion),
        (trusted & (gap > right), ">", "C0", "off the scale"),
        (~trusted, "x", "0.5", "unreliable"),
    ):
        if chosen.any():
            ax.plot(shown[chosen], y[chosen], marker, color=color, label=name)
    for number, (name, gaps) in enumerate(overlays.items()):
        ax.plot(gaps[rows], y - 0.2, "s", markersize=4, color=f"C{number + 2}", label=name)
        if (off := gaps[rows] > right).any():
            ax.plot(np.full(off.sum(), 0.98 * right), y[off] - 0.2, ">", markersize=4, color=f"C{number + 2}")
    if view.decided:
        ax.plot([0], [0], "*", color=ink(), markersize=13, label=view.title)
    ax.axvline(0, color=ink(), linewidth=0.5, alpha=0.4)
    ax.set_yticks(y, [plain(name) for name in names], size="small")
    ax.set(xlim=(-0.5 * right, right), ylim=(y[-1] - 0.6, 0.6), xlabel=f"{view.criterion}: {LOSS}")
    if single:
        ax.set_title(plain(view.axes[0]))


def _heat_map(ax: Any, view: View, *pair: int) -> None:
    places, current = [], []
    for axis, along_it in zip(pair, (ax.yaxis, ax.xaxis)):
        rows = view.in_order(view.rows, axis)
        labels = list(dict.fromkeys(view.labels[rows, axis]))
        number = {label: i for i, label in enumerate(labels)}
        places.append(np.array([number[label] for label in view.labels[view.rows, axis]]))
        ticks = range(0, len(labels), -(-len(labels) // (8 if view.ordered(axis) else 30)))
        along_it.set_ticks(ticks, [plain(labels[i]) for i in ticks], size="small")
        along_it.set_label_text(plain(view.axes[axis]))
        here = np.nan if view.current is None else view.positions[view.current, axis]
        values = np.unique(view.positions[rows, axis])
        current.append(
            np.interp(here, values, np.arange(len(values)), np.nan, np.nan) if view.ordered(axis) else np.nan
        )
    y, x = places
    trusted, image = view.reliable[view.rows], np.full((y.max() + 1, x.max() + 1), np.nan)
    image[y, x] = np.where(trusted, view.gap[view.rows], np.nan)
    top = zoom(view, view.rows)
    mesh = ax.pcolormesh(np.arange(x.max() + 2) - 0.5, np.arange(y.max() + 2) - 0.5, image, vmin=0, vmax=top)
    ax.figure.colorbar(
        mesh, ax=ax, extend="max" if (image > top).any() else "neither", label=f"{view.criterion}: {LOSS}"
    )
    ax.grid(False)
    marks = {"markerfacecolor": "white", "markeredgecolor": "black"}
    if not trusted.all():
        ax.plot(x[~trusted], y[~trusted], "x", color="0.5", label="unreliable")
    if np.isfinite(current).all():
        ax.plot(current[1], current[0], "o", markersize=10, label="current prior", **marks)
    if view.decided:
        ax.plot(x[view.rows == view.best], y[view.rows == view.best], "*", markersize=17, label=view.title, **marks)
