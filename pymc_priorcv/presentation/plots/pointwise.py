"""Which observations or groups drive the difference between two candidates."""

from typing import Any

import numpy as np

from ...criteria import Scale
from ..view import View, plain
from .canvas import ink, panels

_NAMED = 5


def plot_pointwise(view: View, first: Any, second: Any, ax: Any) -> Any:
    if "pointwise" not in view.data:
        raise ValueError(f"{view.criterion!r} is not a sum over observations. Use criterion='loo' for this plot.")
    one = view.find(first)
    if second is None:
        priors = view.data["prior"].to_numpy()
        differs = view.current is not None and priors[view.current] != priors[one]
        other = view.find("current") if differs else int(view.rows[np.nan_to_num(view.gap[view.rows]).argmax()])
    else:
        other = view.find(second)
    losses = view.data["pointwise"].to_numpy()
    gain = losses[other] - losses[one]
    if not np.isfinite(gain).all():
        raise ValueError("One of these candidates has no finite score. See diagnostics for the reason.")

    [panel] = panels(ax, 1)
    error, x = view.total_error(gain[None])[0], np.arange(len(gain))
    labels = view.data["unit"].to_numpy()
    noun = view.data.attrs["unit_noun"] if view.kind.scale is Scale.UNITS else "test point"
    if "time" in view.data:
        _, first_test, cluster = np.unique(view.data["cluster"].to_numpy(), return_index=True, return_inverse=True)
        gain, x = np.bincount(cluster, gain), view.data["time"].to_numpy()[first_test]
        x, noun = x if x.dtype.kind == "f" else np.array(x.tolist(), "datetime64[us]"), "time"
    dense = len(gain) > 2000
    for chosen, color, row in ((gain >= 0, "C0", one), (gain < 0, "C1", other)):
        if len(gain) <= 300:
            panel.vlines(x[chosen], 0, gain[chosen], color=color, linewidth=1, alpha=0.6)
        name = plain(view.name(row, 2)) + " (unreliable)" * (not view.reliable[row])
        panel.plot(
            x[chosen],
            gain[chosen],
            "o",
            color=color,
            markersize=1.5 if dense else 3.5,
            rasterized=dense,
            label=f"favours {name}",
        )
    for i in () if "time" in view.data else _named(gain):
        name = plain(str(labels[i]))
        panel.annotate(
            name,
            (i, gain[i]),
            (0, 5 if gain[i] > 0 else -5),
            textcoords="offset points",
            ha="center",
            va="bottom" if gain[i] > 0 else "top",
            size="small",
        )
    panel.axhline(0, color=ink(), linewidth=0.5)
    panel.margins(y=0.18)
    panel.set(xlabel=noun, ylabel=f"difference in {view.criterion} (nats)")
    panel.set_title(f"In all: {gain.sum():.2f} ± {error:.2f} nats")
    panel.legend(fontsize="small", loc="upper center", bbox_to_anchor=(0.5, -0.16), ncols=2, frameon=False)
    return panel


def _named(gain: np.ndarray) -> list[int]:
    """The units that matter most, without those whose names would collide with a greater one's."""
    chosen: list[int] = []
    for i in np.argsort(-np.abs(gain))[:_NAMED]:
        if all(abs(i - j) > 0.12 * len(gain) or abs(gain[i] - gain[j]) > 0.06 * np.ptp(gain) for j in chosen):
            chosen.append(int(i))
    return chosen
