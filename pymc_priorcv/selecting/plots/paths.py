"""How the posterior moves with a hyperparameter."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pymc_priorcv.core.criteria import WAIC
from pymc_priorcv.core.errors import unknown
from pymc_priorcv.output.canvas import (
    along,
    ink,
    legend,
    line_style,
    mark_best,
    mark_current,
    panels,
    pick_axis,
    returned,
)
from pymc_priorcv.output.estimates import interval_name, value_range
from pymc_priorcv.output.view import View, plain

#: By default this many variables are shown.
_VARIABLES = 6
#: A panel has room to shade this many lines. Of more, it picks out the _PICKED that move most.
_SHADED, _PICKED = 8, 5
#: The height of a line of small text, as a share of a panel's.
_LINE_OF_TEXT = 0.055


@dataclass(frozen=True)
class _Paths:
    """Posterior summaries of some scalars, each as (rows, scalars)."""

    #: Each scalar's label, such as "beta[0]", and the variable that it belongs to.
    labels: list[str]
    owners: list[str]
    mean: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    #: What ``lower`` and ``upper`` are, in words.
    band: str

    def named(self, name: str) -> "_Paths":
        """The scalars of one variable, or the one scalar with this label."""
        kept = [i for i, names in enumerate(zip(self.labels, self.owners)) if name in names]
        return replace(
            self,
            labels=[self.labels[i] for i in kept],
            owners=[self.owners[i] for i in kept],
            mean=self.mean[:, kept],
            lower=self.lower[:, kept],
            upper=self.upper[:, kept],
        )


def plot_paths(view: View, var_names: Sequence[str] | None, key: str | None, ax: Any) -> Any:
    """Plot the posterior along one key, with a panel for each variable and a line for each of its entries."""
    if "posterior_mean" not in view.data:
        raise ValueError(
            "Posterior paths need draws, and this result has none. Use a sampled criterion, such as 'loo'."
        )
    axis = pick_axis(view, key)
    rows = view.line(axis)
    # The quantities come first, since they have intervals where the parameters have only sds.
    sources = [_quantities(view, rows)] if "estimate" in view.data else []
    sources.append(_parameters(view, rows))
    if var_names is None:
        var_names = list(dict.fromkeys(sources[0].owners))[:_VARIABLES]
    chosen = [_find(name, sources) for name in var_names]
    if not chosen:
        raise ValueError("There is no posterior path to plot: no variable was named, or no candidate was scored.")

    axes = panels(ax, len(chosen), size=(4.8, 3.6))
    for panel, name, paths in zip(axes, var_names, chosen):
        x = along(panel, view, rows, axis)
        _lines(panel, x, paths, view.ordered(axis))
        _marks(panel, view, rows, x, axis)
        panel.set(title=plain(name), ylabel=f"mean {paths.band}")
    legend(axes)
    return returned(axes)


def _find(name: str, sources: Sequence[_Paths]) -> _Paths:
    """Return the paths of a variable or scalar from the first source that has it, or raise."""
    for source in sources:
        paths = source.named(name)
        if paths.labels:
            return paths
    raise unknown("variable", name, dict.fromkeys(owner for source in sources for owner in source.owners))


def _quantities(view: View, rows: np.ndarray) -> _Paths:
    """Return the mean and interval of each quantity at these rows."""
    estimates = view.data["estimate"]
    mean, lower, upper = (estimates.sel(statistic=name).to_numpy()[rows] for name in ("mean", "lower", "upper"))
    labels, owners = list(view.data["quantity"].values), list(view.data["owner"].values)
    return _Paths(labels, owners, mean, lower, upper, f"and {interval_name(view.data)}")


def _parameters(view: View, rows: np.ndarray) -> _Paths:
    """Return the mean ± 1 sd of each parameter at these rows, with NaN where the posterior cannot be trusted."""
    labels = [str(label) for label in view.data["parameter"].to_numpy()]
    owners = [label[: label.rfind("[")] if label.endswith("]") else label for label in labels]
    # WAIC is in every sampled table and needs only the full posterior, so that is sound wherever WAIC is trusted.
    sound = (view.trusted(WAIC.name) | view.reliable)[rows, None]
    mean = np.where(sound, view.data["posterior_mean"].to_numpy()[rows], np.nan)
    sd = view.data["posterior_sd"].to_numpy()[rows]
    return _Paths(labels, owners, mean, mean - sd, mean + sd, "± 1 sd")


def _lines(panel: Any, x: np.ndarray, paths: _Paths, ordered: bool) -> None:
    """Draw each scalar's path. Of many, only those that move most get a colour, a band and a label."""
    count = len(paths.labels)
    picked = list(range(count))
    if count > _SHADED:
        picked = np.argsort(-np.nan_to_num(value_range(paths.mean)))[:_PICKED].tolist()
    style = "-" if ordered else "o"

    ends = []
    for i, mean in enumerate(paths.mean.T):
        if i not in picked:
            panel.plot(x, mean, style, color="0.6", alpha=0.5, linewidth=0.7, markersize=2, zorder=1.5)
            continue
        color = f"C{picked.index(i)}"
        panel.plot(x, mean, style, color=color, linewidth=1.5)
        if ordered:
            panel.fill_between(x, paths.lower[:, i], paths.upper[:, i], color=color, alpha=0.13, linewidth=0)
        else:
            panel.vlines(x, paths.lower[:, i], paths.upper[:, i], color=color, alpha=0.5, linewidth=2)
        known = mean[np.isfinite(mean)]
        if count > 1 and len(known):
            subscript = paths.labels[i][len(paths.owners[i]) :]
            ends.append((known[-1], subscript, color))
    _label_ends(panel, ends)

    low, high = panel.get_ylim()
    if low < 0 < high:
        panel.axhline(0, color=ink(), linewidth=0.5, alpha=0.4)


def _label_ends(panel: Any, ends: list[tuple[float, str, str]]) -> None:
    """Write each (value, text, colour) to the right of the panel, pushed up where it would overlap the one below."""
    low, high = panel.get_ylim()
    height = -np.inf
    for value, text, color in sorted(ends):
        height = max((value - low) / (high - low), height + _LINE_OF_TEXT)
        panel.text(1.01, height, plain(text), transform=panel.transAxes, color=color, va="center", size="small")


def _marks(panel: Any, view: View, rows: np.ndarray, x: np.ndarray, axis: int) -> None:
    """Mark the best and the current prior with lines, and those that predict as well with a strip along the bottom."""
    mark_best(panel, view, rows, x)
    if view.ordered(axis):
        mark_current(panel, view, axis, x)
    if view.as_good[rows].any():
        panel.plot(
            x,
            np.where(view.as_good[rows], 0.015, np.nan),
            transform=panel.get_xaxis_transform(),
            linestyle=line_style(view, axis),
            linewidth=6,
            marker="s",
            markersize=5,
            color="C2",
            alpha=0.6,
            label="predicts as well",
        )
