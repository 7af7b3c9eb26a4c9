"""What the plots share: making axes, scales, and marks."""

import math
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from ...errors import unknown
from ..view import View, is_geometric, plain

LOSS = "nats worse than the best"


def ink() -> Any:
    return plt.rcParams["text.color"]


def panels(ax: Any, count: int, columns: int = 3, size: tuple[float, float] = (4.0, 3.0), **options: Any) -> np.ndarray:
    """``count`` axes as a flat array: the user's, or those of a new figure."""
    if ax is not None:
        axes = np.ravel(np.asarray(ax, dtype=object))
        if len(axes) < count:
            raise ValueError(f"This plot has {count} panels, and ax holds {len(axes)}. Pass more axes, or none.")
        return axes[:count]
    columns = min(columns, count)
    rows = math.ceil(count / columns)
    figsize = (max(7.5, size[0] * columns), max(4.2, size[1] * rows))
    axes = plt.subplots(rows, columns, figsize=figsize, layout="constrained", squeeze=False, **options)[1].ravel()
    for spare in axes[count:]:
        spare.remove()
    return axes[:count]


def returned(axes: np.ndarray) -> Any:
    return axes[0] if len(axes) == 1 else axes


def scale_x(ax: Any, name: str, positions: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Set up an x axis for these candidates, and return their places on it."""
    multiples = str(labels[0]).endswith("×")
    ax.set_xlabel(plain(name) + " (× current)" * multiples)
    if not np.isfinite(positions).all():
        ax.set_xticks(range(len(labels)), [plain(text) for text in labels], rotation=25, ha="right", size="small")
        return np.arange(len(labels), dtype=float)
    if is_geometric(np.unique(positions)):
        ax.set_xscale("log")
        decades = np.log10(positions.max() / positions.min())
        ax.xaxis.set_major_locator(LogLocator(subs=(1,) if decades > 1.6 else (1, 2, 5)))
        ax.xaxis.set_major_formatter(FuncFormatter(lambda x, _: f"{x:g}"))
        ax.xaxis.set_minor_formatter(NullFormatter())
    return positions


def along(ax: Any, view: View, rows: np.ndarray, axis: int) -> np.ndarray:
    return scale_x(ax, view.axes[axis], view.positions[rows, axis], view.labels[rows, axis])


def pick_axis(view: View, key: str | None) -> int:
    """The axis that a key names; by default the one with the most values."""
    if key is None:
        return max(range(len(view.axes)), key=lambda axis: len(view.line(axis)))
    for axis, name in enumerate(view.axes):
        if key == name or key in name.split(" = "):
            return axis
    raise unknown("key", key, view.axes)


def mark_best(ax: Any, view: View, rows: np.ndarray, x: np.ndarray) -> None:
    if view.decided and view.best in rows:
        ax.axvline(x[rows == view.best][0], color=ink(), linestyle=":", linewidth=1, label=view.title)


def is_near(value: float, x: np.ndarray, log: bool) -> bool:
    """Whether the x axis can take in a value without squeezing the grid."""
    if log and value <= 0:
        return False
    value, x = (np.log(value), np.log(x)) if log else (value, x)
    return bool(x.min() - np.ptp(x) / 2 <= value <= x.max() + np.ptp(x) / 2)


def zoom(view: View, rows: np.ndarray) -> float:
    """A top for the loss axis that shows the shape near the best, however bad the worst is."""
    trusted = rows[view.reliable[rows]] if view.decided else rows
    gaps = view.gap[trusted][np.isfinite(view.gap[trusted])]
    if not len(gaps) or gaps.max() <= 0:
        return 1.0
    typical = max(4 * np.quantile(gaps, 0.6, method="lower"), 1.5 * gaps[gaps > 0].min())
    return float(1.15 * min(gaps.max(), typical if len(gaps) < 8 else min(typical, max(8.0, 4 * np.sort(gaps)[3]))))


def legend_beside(ax: Any, *entries: Any, **options: Any) -> None:
    ax.legend(*entries, fontsize="small", loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, **options)


def legend(axes: np.ndarray) -> None:
    """One legend for some axes: under a figure of our own making, and otherwise on the first axes."""
    found = {label: handle for ax in axes for handle, label in zip(*ax.get_legend_handles_labels())}
    figure = axes[0].figure
    if (
        sum(ax.get_label() != "<colorbar>" for ax in figure.axes) == len(axes)
        and type(figure.get_layout_engine()).__name__ == "ConstrainedLayoutEngine"
    ):
        figure.legend(found.values(), found, loc="outside lower center", ncols=4, frameon=False, fontsize="small")
    else:
        axes[0].legend(found.values(), found, fontsize="small")
