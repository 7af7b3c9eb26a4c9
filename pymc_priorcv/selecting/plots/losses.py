"""The main plot: how much worse than the best each candidate predicts."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from pymc_priorcv.output.canvas import along, ink, legend, line_style, mark_current, panels, returned
from pymc_priorcv.output.view import View, plain

#: By the name of a further criterion, each row's gap by it.
Overlays = dict[str, np.ndarray]

_DATA_ERROR = "± 1 standard error over data sets"
#: A dot plot shows this many of the leading candidates.
_DOTS = 30
#: A curve has room for this many markers.
_MARKERS = 60
#: With more curves than this, the panels are smaller and there are more to a row.
_LARGE_PANELS = 9
#: A side of a heat map has room for this many labels of numbers, and this many of other values.
_NUMBER_TICKS, _OTHER_TICKS = 8, 30
#: A curve's axis reaches below zero by this share of its top, to show the bands and any better current prior.
_BELOW_ZERO = 0.35
#: From this many candidates on, a grid is fine enough to show the shape of its minimum within _NEAR_BEST nats.
_FINE_GRID, _NEAR_BEST = 8, 8.0


def plot_losses(view: View, criteria: Sequence[str], ax: Any) -> Any:
    """Plot how many nats worse than the best each candidate is, with further ``criteria`` overlaid.

    A grid over two keys gives a heat map, values without an order a dot plot, and anything else a curve per key.
    """
    overlays = {name: view.gaps(name) for name in criteria if name != view.criterion}
    sizes = [len(set(view.labels[view.rows, axis])) for axis in range(len(view.axes))]
    varied = [axis for axis, size in enumerate(sizes) if size > 1] or [0]

    # A list of candidates may fill only a few cells of the product of its values.
    if len(varied) == 2 and not view.tuned and not overlays and len(view.rows) > np.prod(sizes) / 2:
        axes = panels(ax, 1, size=(7.5, 5.2))
        _heat_map(axes[0], view, *varied)
    elif not any(view.ordered(axis) for axis in varied):
        axes = panels(ax, 1, size=(7.5, 1.8 + 0.3 * min(len(view.rows), _DOTS)))
        _dots(axes[0], view, overlays)
    else:
        axes = _curves(ax, view, varied, overlays)
    legend(axes)
    return returned(axes)


def _loss_label(view: View) -> str:
    return f"{view.criterion}: nats worse than the best"


def _numerical_error_label(view: View) -> str:
    return "± 2 errors of integration" if view.integrated else "± 2 Monte Carlo errors"


def _overlay_color(number: int) -> str:
    """Return an overlaid criterion's colour. The cycle's first two are for the ranking criterion and its error."""
    return f"C{number + 2}"


def _largest_gap_shown(view: View, rows: np.ndarray) -> float:
    """Return an upper limit for the loss axis that shows the shape near the best, however bad the worst is.

    It is a few times the typical gap, so that most candidates show and so does the runner-up. On a fine grid
    it is lower still, as long as the four best stay well inside. It never goes far past the worst.
    """
    if view.decided:
        rows = rows[view.reliable[rows]]
    gaps = np.sort(view.gap[rows][np.isfinite(view.gap[rows])])
    if not len(gaps) or gaps[-1] <= 0:
        return 1.0
    typical, runner_up, worst = np.quantile(gaps, 0.6, method="lower"), gaps[gaps > 0][0], gaps[-1]
    end = max(4 * typical, 1.5 * runner_up)
    if len(gaps) >= _FINE_GRID:
        fourth_best = gaps[3]
        end = min(end, max(_NEAR_BEST, 4 * fourth_best))
    return float(1.15 * min(end, worst))


def _curves(ax: Any, view: View, varied: list[int], overlays: Overlays) -> np.ndarray:
    """Draw a panel for each of the ``varied`` axes, all on one scale of loss, and return the panels."""
    if len(varied) > _LARGE_PANELS:
        axes = panels(ax, len(varied), columns=6, size=(2.6, 2.0))
    else:
        axes = panels(ax, len(varied), columns=3, size=(4.0, 3.4))
    lines = [view.line(axis) if view.tuned else _profile(view, axis) for axis in varied]
    top = max(_largest_gap_shown(view, rows) for rows in lines)
    for panel, axis, rows in zip(axes, varied, lines):
        _curve(panel, view, rows, axis, overlays, top)

    if len(axes) > 1 and ax is None:
        others = "holds the rest at their optimum" if view.tuned else "shows the best over the other keys"
        axes[0].figure.supylabel(_loss_label(view))
        axes[0].figure.suptitle(f"Each panel {others}")
    else:
        axes[0].set_ylabel(_loss_label(view))
    return axes


def _profile(view: View, axis: int) -> np.ndarray:
    """Return the best row for each value along an axis, in order. A reliable row is preferred."""
    _, first = np.unique(view.labels[view.ranked, axis].astype(str), return_index=True)
    return view.in_order(np.sort(view.ranked[first]), axis)


def _curve(ax: Any, view: View, rows: np.ndarray, axis: int, overlays: Overlays, top: float) -> None:
    """Draw the loss of these rows along one axis, up to ``top``, with error bands and marks for best and current."""
    x, ordered = along(ax, view, rows, axis), view.ordered(axis)
    reliable = view.reliable[rows]
    gap = np.where(reliable, view.gap[rows], np.nan)
    bottom = -_BELOW_ZERO * top

    _band(ax, x, gap, view.dse[rows], ordered, color="C0", alpha=0.18, label=_DATA_ERROR)
    _band(ax, x, gap, 2 * view.mcse[rows], ordered, color="C1", alpha=0.5, label=_numerical_error_label(view))
    marker = "o" if len(rows) <= _MARKERS else None
    ax.plot(x, gap, color="C0", linestyle=line_style(view, axis), marker=marker, markersize=3.5, label=view.criterion)
    overlay_style = {"linestyle": "--"} if ordered else {"linestyle": "none", "marker": "s"}
    for number, (name, gaps) in enumerate(overlays.items()):
        ax.plot(x, gaps[rows], color=_overlay_color(number), label=name, **overlay_style)

    # What is off the scale is marked just under the top, each criterion a little lower than the last.
    every = math.ceil(len(rows) / _MARKERS)
    _arrows(ax, x[gap > top][::every], 0.97 * top, color="C0", label="off the scale")
    for number, gaps in enumerate(overlays.values()):
        _arrows(ax, x[gaps[rows] > top][::every], (0.93 - 0.04 * number) * top, color=_overlay_color(number))
    if not reliable.all():
        heights = np.nan_to_num(view.gap[rows][~reliable], nan=top).clip(-0.3 * top, 0.97 * top)
        ax.plot(x[~reliable], heights, "x", color="0.5", markersize=5, label="unreliable")

    if view.decided and view.best in rows:
        ax.plot(x[rows == view.best], [0], "*", color=ink(), markersize=13, label=view.title)
    # A current prior that has no place on the x axis is shown by its loss.
    marked, current = mark_current(ax, view, axis, x), view.current
    if not marked and current is not None and view.reliable[current] and bottom < view.gap[current] < top:
        ax.axhline(view.gap[current], color=ink(), linestyle="--", linewidth=1, label="current prior")
    ax.axhline(0, color=ink(), linewidth=0.5, alpha=0.4)
    ax.set_ylim(bottom, top)


def _band(ax: Any, x: np.ndarray, gap: np.ndarray, error: np.ndarray, ordered: bool, **style: Any) -> None:
    """Draw ``gap ± error``, shaded along ordered values and as bars at others. Draw nothing if there is no error."""
    if np.nansum(error) <= 0:
        return
    if ordered:
        ax.fill_between(x, gap - error, gap + error, linewidth=0, **style)
    else:
        ax.vlines(x, gap - error, gap + error, linewidth=8, **style)


def _arrows(ax: Any, x: np.ndarray, height: float, **style: Any) -> None:
    if len(x):
        ax.plot(x, np.full(len(x), height), "^", markersize=5, **style)


def _dots(ax: Any, view: View, overlays: Overlays) -> None:
    """Draw a dot plot of the losses: the leading candidates one under another, and then the current prior."""
    rows = view.ranked[:_DOTS]
    one_key = len(view.axes) == 1
    names = [view.labels[row, 0] if one_key else view.name(row) for row in rows]
    if view.current is not None:
        rows = np.append(rows, view.current)
        names.append("current prior")
    y = -np.arange(len(rows))
    gap, dse, mcse, reliable = view.gap[rows], view.dse[rows], view.mcse[rows], view.reliable[rows]

    # The axis stretches to take in the error bars, within limits.
    end = _largest_gap_shown(view, rows)
    right = np.clip(1.1 * np.nan_to_num(gap + dse).max(), end, 2.5 * end)
    inside_right = 0.98 * right

    if np.nansum(dse) > 0:
        ax.hlines(y, gap - dse, gap + dse, color="C0", alpha=0.25, linewidth=9, label=_DATA_ERROR)
    if np.nansum(mcse) > 0:
        ax.hlines(y, gap - 2 * mcse, gap + 2 * mcse, color="C1", linewidth=3, label=_numerical_error_label(view))
    x = np.nan_to_num(gap, nan=right).clip(-0.45 * right, inside_right)
    for chosen, marker, color, label in (
        (reliable & (gap <= right), "o", "C0", view.criterion),
        (reliable & (gap > right), ">", "C0", "off the scale"),
        (~reliable, "x", "0.5", "unreliable"),
    ):
        if chosen.any():
            ax.plot(x[chosen], y[chosen], marker, color=color, label=label)
    for number, (name, gaps) in enumerate(overlays.items()):
        color, just_below = _overlay_color(number), y - 0.2
        ax.plot(gaps[rows], just_below, "s", markersize=4, color=color, label=name)
        off_scale = just_below[gaps[rows] > right]
        if len(off_scale):
            ax.plot(np.full(len(off_scale), inside_right), off_scale, ">", markersize=4, color=color)

    if view.decided:
        ax.plot([0], [0], "*", color=ink(), markersize=13, label=view.title)
    ax.axvline(0, color=ink(), linewidth=0.5, alpha=0.4)
    ax.set_yticks(y, [plain(name) for name in names], size="small")
    ax.set(xlim=(-0.5 * right, right), ylim=(y[-1] - 0.6, 0.6), xlabel=_loss_label(view))
    if one_key:
        ax.set_title(plain(view.axes[0]))


def _heat_map(ax: Any, view: View, vertical: int, horizontal: int) -> None:
    """Draw the losses as a heat map over two axes of the grid, with a cell for each candidate."""
    y, current_y = _side_of_heat_map(ax.yaxis, view, vertical)
    x, current_x = _side_of_heat_map(ax.xaxis, view, horizontal)
    reliable = view.reliable[view.rows]
    image = np.full((y.max() + 1, x.max() + 1), np.nan)
    image[y, x] = np.where(reliable, view.gap[view.rows], np.nan)

    top = _largest_gap_shown(view, view.rows)
    y_edges, x_edges = (np.arange(cells + 1) - 0.5 for cells in image.shape)
    mesh = ax.pcolormesh(x_edges, y_edges, image, vmin=0, vmax=top)
    ax.figure.colorbar(mesh, ax=ax, extend="max" if (image > top).any() else "neither", label=_loss_label(view))
    ax.grid(False)

    on_any_color = {"markerfacecolor": "white", "markeredgecolor": "black"}
    if not reliable.all():
        ax.plot(x[~reliable], y[~reliable], "x", color="0.5", label="unreliable")
    if np.isfinite([current_x, current_y]).all():
        ax.plot(current_x, current_y, "o", markersize=10, label="current prior", **on_any_color)
    if view.decided:
        best = view.rows == view.best
        ax.plot(x[best], y[best], "*", markersize=17, label=view.title, **on_any_color)


def _side_of_heat_map(side: Any, view: View, axis: int) -> tuple[np.ndarray, float]:
    """Label one side. Returns the cell of each of ``view.rows`` along it, and the current prior's place or NaN."""
    rows, ordered = view.in_order(view.rows, axis), view.ordered(axis)
    labels = list(dict.fromkeys(view.labels[rows, axis]))
    room = _NUMBER_TICKS if ordered else _OTHER_TICKS
    ticks = range(0, len(labels), math.ceil(len(labels) / room))
    side.set_ticks(ticks, [plain(labels[tick]) for tick in ticks], size="small")
    side.set_label_text(plain(view.axes[axis]))

    cell_of = {label: cell for cell, label in enumerate(labels)}
    cells = np.array([cell_of[label] for label in view.labels[view.rows, axis]])
    if view.current is None or not ordered:
        return cells, np.nan
    values = np.unique(view.positions[rows, axis])
    current = np.interp(view.positions[view.current, axis], values, np.arange(len(values)), left=np.nan, right=np.nan)
    return cells, float(current)
