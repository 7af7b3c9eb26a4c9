"""What the plots share: making axes, scales, and marks."""

import math
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from pymc_priorcv.core.errors import unknown

from .view import View, is_geometric, is_multiple, plain

#: The least width and height of a figure, in inches, which leave room for a legend of four columns below it.
_LEAST_WIDTH, _LEAST_HEIGHT = 7.5, 4.2
#: A log axis of up to this many decades has too few powers of ten, and is also marked at 2 and 5 times them.
_FEW_DECADES = 2.1


def ink() -> Any:
    """The colour of text in the active style, for marks that must show on light and dark backgrounds."""
    return plt.rcParams["text.color"]


def panels(ax: Any, count: int, columns: int = 3, size: tuple[float, float] = (4.0, 3.0), **options: Any) -> np.ndarray:
    """Return ``count`` axes as a flat array: the user's ``ax``, or those of a new figure with ``size`` inches each."""
    if ax is not None:
        axes = np.ravel(np.asarray(ax, dtype=object))
        if len(axes) < count:
            raise ValueError(f"This plot has {count} panels, and ax holds {len(axes)}. Pass more axes, or none.")
        return axes[:count]
    columns = min(columns, count)
    rows = math.ceil(count / columns)
    width, height = size
    figsize = (max(_LEAST_WIDTH, width * columns), max(_LEAST_HEIGHT, height * rows))
    _, grid = plt.subplots(rows, columns, figsize=figsize, layout="constrained", squeeze=False, **options)
    axes = grid.ravel()
    for spare in axes[count:]:
        spare.remove()
    return axes[:count]


def returned(axes: np.ndarray) -> Any:
    """Return a single axes as itself, and several as an array, as every public plot does."""
    return axes[0] if len(axes) == 1 else axes


def scale_x(ax: Any, name: str, positions: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Set up an x axis for these candidates, and return their places on it."""
    ax.set_xlabel(f"{plain(name)} (× current)" if is_multiple(labels[0]) else plain(name))
    if not np.isfinite(positions).all():
        ax.set_xticks(range(len(labels)), [plain(text) for text in labels], rotation=25, ha="right", size="small")
        return np.arange(len(labels), dtype=float)
    if is_geometric(np.unique(positions)):
        log_axis(ax, positions)
    return positions


def log_axis(ax: Any, positions: np.ndarray, which: str = "x") -> None:
    """Put an axis on a log scale with plain numbers, and with extra ticks if the positions span few decades."""
    ax.set(**{f"{which}scale": "log"})
    axis, decades = getattr(ax, f"{which}axis"), np.log10(positions.max() / positions.min())
    ticks = (1,) if decades > _FEW_DECADES else (1, 2, 5) if decades > 1 else (1, 1.5, 2, 3, 5, 7)
    axis.set_major_locator(LogLocator(subs=ticks))
    axis.set_major_formatter(FuncFormatter(lambda x, _: f"{x:g}"))
    axis.set_minor_formatter(NullFormatter())


def along(ax: Any, view: View, rows: np.ndarray, axis: int) -> np.ndarray:
    """Set up an x axis for some rows of a result along one axis of its grid, and return their places on it."""
    return scale_x(ax, view.axes[axis], view.positions[rows, axis], view.labels[rows, axis])


def line_style(view: View, axis: int) -> str:
    """Return a solid line style if the values along this axis have an order, and otherwise no line."""
    return "-" if view.ordered(axis) else "none"


def pick_axis(view: View, key: str | None) -> int:
    """Return the number of the grid's axis that a key names, or by default of the one with the most values."""
    if key is None:
        return max(range(len(view.axes)), key=lambda axis: len(view.line(axis)))
    for axis, name in enumerate(view.axes):
        # Keys that share a value have one axis, named "first = second".
        if key == name or key in name.split(" = "):
            return axis
    raise unknown("key", key, view.axes)


def mark_best(ax: Any, view: View, rows: np.ndarray, x: np.ndarray) -> None:
    """Draw a dotted vertical line at the best candidate, if it is reliable and among these rows."""
    if view.decided and view.best in rows:
        ax.axvline(x[rows == view.best][0], color=ink(), linestyle=":", linewidth=1, label=view.title)


def mark_current(ax: Any, view: View, axis: int, x: np.ndarray) -> bool:
    """Draw a line at the current prior's value, unless that would squeeze the grid. Returns whether it was drawn."""
    if view.current is None:
        return False
    value = view.positions[view.current, axis]
    if not np.isfinite(value) or not _is_near(value, x, ax.get_xscale() == "log"):
        return False
    ax.axvline(value, color=ink(), linestyle="--", linewidth=1, label="current prior")
    return True


def _is_near(value: float, x: np.ndarray, log: bool) -> bool:
    """Whether a value lies within half of the width of the grid from it."""
    if log:
        if value <= 0:
            return False
        value, x = np.log(value), np.log(x)
    margin = np.ptp(x) / 2
    return bool(x.min() - margin <= value <= x.max() + margin)


def legend_beside(ax: Any) -> None:
    ax.legend(fontsize="small", loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)


def legend(axes: np.ndarray) -> None:
    """Draw one legend for some axes: under the figure if they fill it and it can make room, or else on the first."""
    handles = {}
    for ax in axes:
        for handle, label in zip(*ax.get_legend_handles_labels()):
            handles[label] = handle
    figure = axes[0].figure
    in_figure = [ax for ax in figure.axes if ax.get_label() != "<colorbar>"]
    if len(in_figure) == len(axes) and isinstance(figure.get_layout_engine(), ConstrainedLayoutEngine):
        figure.legend(handles.values(), handles, loc="outside lower center", ncols=4, frameon=False, fontsize="small")
    else:
        axes[0].legend(handles.values(), handles, fontsize="small")
