"""Which observations or groups drive the difference between two candidates."""

from typing import Any

import numpy as np

from pymc_priorcv.core.criteria import MeanOver
from pymc_priorcv.output.canvas import ink, panels
from pymc_priorcv.output.view import View, plain

#: At most this many units are named.
_NAMED = 5
#: The room that a name takes, as shares of the width and of the height of the data.
_NAME_WIDTH, _NAME_HEIGHT = 0.12, 0.06
#: Up to this many points get stems, which would otherwise merge.
_STEMS = 300
#: More points than this are drawn small, and as pixels, so that a vector file stays light.
_DENSE = 2000


def plot_pointwise(view: View, first: Any, second: Any, ax: Any) -> Any:
    """Plot the difference between two candidates' log predictive densities, for each unit or each forecast time.

    A point is above zero where ``first`` predicts better.
    """
    if np.isnan(view.gap).all():
        raise ValueError("No candidate was scored, so there is nothing to compare. See notes.")
    if "pointwise" not in view.data:
        raise ValueError(f"{view.criterion!r} is not a sum over observations. Use criterion='loo' for this plot.")
    one = view.find(first)
    other = _default_rival(view, one) if second is None else view.find(second)
    losses = view.data["pointwise"].to_numpy()
    gain = losses[other] - losses[one]
    if not np.isfinite(gain).all():
        raise ValueError("One of these candidates has no finite score. See diagnostics for the reason.")
    error = view.total_error(gain[None])[0]

    [panel] = panels(ax, 1)
    if "time" in view.data:
        x, gain = _by_time(view, gain)
        noun = "time"
    else:
        x = np.arange(len(gain))
        noun = view.data.attrs["unit_noun"] if view.kind.mean_over is MeanOver.UNITS else "test point"
        _name_largest(panel, gain, view.data["unit"].to_numpy())

    dense = len(gain) > _DENSE
    for chosen, color, row in ((gain >= 0, "C0", one), (gain < 0, "C1", other)):
        if len(gain) <= _STEMS:
            panel.vlines(x[chosen], 0, gain[chosen], color=color, linewidth=1, alpha=0.6)
        label = f"favours {plain(view.name(row, most=2))}"
        if not view.reliable[row]:
            label += " (unreliable)"
        size = 1.5 if dense else 3.5
        panel.plot(x[chosen], gain[chosen], "o", color=color, markersize=size, rasterized=dense, label=label)

    panel.axhline(0, color=ink(), linewidth=0.5)
    panel.margins(y=0.18)
    panel.set(xlabel=noun, ylabel=f"difference in {view.criterion} (nats)")
    panel.set_title(f"In all: {gain.sum():.2f} ± {error:.2f} nats")
    panel.legend(fontsize="small", loc="upper center", bbox_to_anchor=(0.5, -0.16), ncols=2, frameon=False)
    return panel


def _default_rival(view: View, row: int) -> int:
    """Return the row to compare with ``row``: the current prior, or the worst if there is none or ``row`` is it."""
    if view.current is not None and view.priors[view.current] != view.priors[row]:
        return view.current
    return int(view.rows[np.nan_to_num(view.gap[view.rows]).argmax()])


def _by_time(view: View, gain: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The times that were forecast, and the total of the (tests,) gains at each."""
    _, first_test, time_of_test = np.unique(view.data["cluster"].to_numpy(), return_index=True, return_inverse=True)
    times = view.data["time"].to_numpy()[first_test]
    if times.dtype.kind != "f":  # Dates are stored as ISO text.
        times = np.array(times.tolist(), "datetime64[us]")
    return times, np.bincount(time_of_test, gain)


def _name_largest(panel: Any, gain: np.ndarray, labels: np.ndarray) -> None:
    """Name the units that matter most, except those whose names would collide with a greater one's."""
    width, height = _NAME_WIDTH * len(gain), _NAME_HEIGHT * np.ptp(gain)
    named: list[int] = []
    for unit in np.argsort(-np.abs(gain))[:_NAMED]:
        if any(abs(unit - other) <= width and abs(gain[unit] - gain[other]) <= height for other in named):
            continue
        named.append(unit)
        above = gain[unit] > 0
        panel.annotate(
            plain(str(labels[unit])),
            (unit, gain[unit]),
            xytext=(0, 5 if above else -5),
            textcoords="offset points",
            ha="center",
            va="bottom" if above else "top",
            size="small",
        )
