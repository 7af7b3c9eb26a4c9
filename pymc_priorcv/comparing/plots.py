"""The differences between models, and where they arise."""

from typing import Any

import numpy as np
import pandas as pd

from pymc_priorcv.core.policy import DECISIVE
from pymc_priorcv.output.canvas import ink, legend, panels
from pymc_priorcv.output.view import plain

from .ranking import Ranking

#: There is room for so many labels along the units, and for so many sets of units.
_TICKS, _SETS = 8, 40


def _mark_best(panel: Any, best: str) -> None:
    panel.axvline(0, color=ink(), linestyle="--", linewidth=1)
    panel.set_xlabel(f"elpd less that of {plain(best)} (± {DECISIVE} standard errors)")


def _in_legend(name: str) -> str:
    """Matplotlib leaves out of a legend any label that starts with an underscore."""
    return f" {plain(name)}"


def plot_differences(ranking: Ranking, ax: Any) -> Any:
    """Plot each model's difference in elpd from the best, with two standard errors."""
    table, y = ranking.table, -np.arange(len(ranking.names))
    [panel] = panels(ax, 1, size=(7.5, 1.5 + 0.45 * len(y)))
    panel.errorbar(table["elpd_diff"], y, xerr=DECISIVE * table["dse"], fmt="o", color="C0")
    # Beside one large difference, the small ones could not be read off the axis.
    for height, row in list(zip(y, table.itertuples()))[1 : ranking.reliable.sum()]:
        text = f"{row.elpd_diff:,.1f} ± {DECISIVE * row.dse:,.1f}"
        panel.annotate(text, (row.elpd_diff, height), (-4, 5), textcoords="offset points", ha="right", size="small")
    for height in y[~ranking.reliable]:
        panel.text(
            0.5, height, "not judged", transform=panel.get_yaxis_transform(), ha="center", va="center", alpha=0.7
        )
    panel.set_yticks(y, list(map(plain, ranking.names)))
    panel.set_ylim(y[-1] - 0.7, 0.7)
    _mark_best(panel, ranking.names[0])
    return panel


def plot_units(ranking: Ranking, ax: Any) -> Any:
    """Plot the running sum of each model's differences from the best. A step shows a unit that carries much of it."""
    [panel] = axes = panels(ax, 1)
    labels = ranking.first.data["unit"].values
    for name, gaps in zip(ranking.names[1 : ranking.reliable.sum()], ranking.gaps[1:]):
        panel.step(np.arange(len(gaps)), np.cumsum(gaps), where="post", label=_in_legend(name))
    panel.axhline(0, color=ink(), linestyle="--", linewidth=1, label=_in_legend(ranking.names[0]))
    ticks = np.unique(np.linspace(0, len(labels) - 1, _TICKS).astype(int))
    panel.set_xticks(ticks, [plain(str(label)) for label in labels[ticks]], rotation=25, ha="right", size="small")
    panel.set(xlabel="unit, in the order of the data", ylabel="running sum of the difference in elpd")
    legend(axes)
    return panel


def plot_by(table: pd.DataFrame, ax: Any) -> Any:
    """Plot the differences within each set of units, from the table of ``Comparison.by``."""
    labels, (best, *others) = (table.index.unique(level) for level in ("label", "model"))
    if len(labels) > _SETS:
        raise ValueError(f"There is room for {_SETS} labels, and by has {len(labels):,}. Use plot('units'), or .by.")
    [panel] = axes = panels(ax, 1, size=(7.5, 1.8 + 0.15 * len(table)))
    y = -np.arange(len(labels))
    for offset, name in zip(np.linspace(0.3, -0.3, len(others) + 2)[1:-1], others):
        own = table.xs(name, level="model")
        panel.errorbar(own["elpd_diff"], y + offset, xerr=DECISIVE * own["dse"], fmt="o", label=_in_legend(name))
    panel.set_yticks(y, [plain(str(label)) for label in labels])
    panel.set_ylim(y[-1] - 0.7, 0.7)
    _mark_best(panel, best)
    legend(axes)
    return panel
