"""How the posterior moves with a hyperparameter."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...errors import unknown
from ..view import View, plain
from .canvas import along, legend_beside, mark_best, panels, pick_axis, returned

#: By default this many variables are shown. A panel labels and shades up to _LABELLED lines.
_VARIABLES, _LABELLED = 6, 10


def plot_paths(view: View, var_names: Sequence[str] | None, key: str | None, ax: Any) -> Any:
    if "posterior_mean" not in view.data:
        raise ValueError(
            "Posterior paths need draws, and this result has none. Use a sampled criterion, such as 'loo'."
        )
    labels = [str(label) for label in view.data["parameter"].to_numpy()]
    owners = [label[: label.rfind("[")] if label.endswith("]") else label for label in labels]
    names = list(dict.fromkeys(owners))[:_VARIABLES] if var_names is None else var_names
    columns = [[i for i, pair in enumerate(zip(labels, owners)) if name in pair] for name in names]
    for name, found in zip(names, columns):
        if not found:
            raise unknown("variable", name, dict.fromkeys(owners))

    axis = pick_axis(view, key)
    rows, ordered = view.line(axis), view.ordered(axis)
    served = view.data["trusted"].sel(criterion="waic").to_numpy()[rows] | view.reliable[rows]
    mean, sd = (
        np.where(served[:, None], view.data[name].to_numpy()[rows], np.nan)
        for name in ("posterior_mean", "posterior_sd")
    )
    axes = panels(ax, len(names), size=(4.8, 3.6))
    for panel, name, found in zip(axes, names, columns):
        x, few = along(panel, view, rows, axis), len(found) <= _LABELLED
        lines = []
        for number, i in enumerate(found):
            color = f"C{number}" if few else "C0"
            lines += panel.plot(
                x,
                mean[:, i],
                "-" if ordered else "o",
                color=color,
                alpha=1 if few else 0.35,
                linewidth=1.5 if few else 0.8,
            )
            if few:
                band = panel.fill_between if ordered else panel.vlines
                band(
                    x,
                    mean[:, i] - sd[:, i],
                    mean[:, i] + sd[:, i],
                    color=color,
                    alpha=0.13 if ordered else 0.5,
                    linewidth=0 if ordered else 2,
                )
        mark_best(panel, view, rows, x)
        panel.set_title(plain(name))
        panel.set_ylabel("posterior mean" + " ± 1 sd" * few)
        if few and len(found) > 1:
            texts = [plain(labels[i][len(owners[i]) :]) for i in found]
            legend_beside(panel, lines, texts, handlelength=1)
    return returned(axes)
