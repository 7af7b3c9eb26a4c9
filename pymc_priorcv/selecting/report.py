"""A paragraph on what was done, and a sensitivity table."""

from collections.abc import Callable
from typing import Any

import numpy as np

from pymc_priorcv.core.errors import counted
from pymc_priorcv.core.grid import number_label
from pymc_priorcv.core.policy import AS_GOOD
from pymc_priorcv.output import estimates, remarks, words
from pymc_priorcv.output.document import Block, Figure, Table
from pymc_priorcv.output.view import View
from pymc_priorcv.output.words import METHODS_IN_WORDS, capitalised, criterion_in_words

from .estimates import estimate_line

#: The table has room for this many priors, and this many quantities.
_ROWS, _QUANTITIES = 12, 3
#: The relative difference up to which a value of the grid is the current one, but for rounding.
_ROUNDING = 1e-9


def blocks(view: View, draw: Callable[[], Any]) -> list[Block]:
    """Return a sweep's report: a paragraph, a table, and the plot from ``draw`` if any candidate is reliable."""
    figures = [Figure(draw, "How much worse than the best each prior predicts.")] if view.decided else []
    return [" ".join([*_method(view), *_outcome(view)]), _table(view), *figures]


def _method(view: View) -> list[str]:
    """Sentences on what was compared, and how."""
    keys = ", ".join(view.axes)
    work = f"We searched over {keys}" if view.tuned else f"We compared {counted(len(view.rows), 'setting')} of {keys}"
    sentences = [
        f"{work} by {criterion_in_words(view)}, on {words.tested(view)}, with pymc_priorcv.",
        *(capitalised(remark.fact) for remark in remarks.remarks(view)),
        "The other priors were held fixed.",
    ]
    if not view.kind.asymptotic:
        sentences.append(METHODS_IN_WORDS[view.data.attrs["method"]])
    if failed := len(view.unreliable_rows):
        sentences.append(f"{failed} of the {len(view.rows)} settings scored failed its checks, and are not reported.")
    return sentences


def _outcome(view: View) -> list[str]:
    """Sentences on the winner, and on what its score means."""
    if view.decided and not view.by_elimination:
        others = counted(int(view.as_good[view.rows].sum()) - 1, "other setting")
        sentences = [
            f"The best score was at {view.name(view.best)}, with {others} within {AS_GOOD} nats of it.",
            "That score is optimistic, since the same data chose it.",
        ]
        for _, text in estimate_line(view):
            sentences.append(capitalised(text))
    else:
        sentences = ["No setting could be named the best."]
    if view.data.attrs.get("ordered"):
        sentences.append("The data appear to be ordered in time, so the scores measure interpolation, not forecasts.")
    return sentences


def _table(view: View) -> Table:
    """Return the sensitivity table: some priors, their differences from the best, and the estimates under each."""
    current = _row_of_current(view)
    rows = _rows_shown(view, current)
    names, differences = [], []
    for row in rows:
        name = view.name(row)
        if row == current and row < view.count:
            name += " (current)"
        difference = f"{0.0 - view.gap[row]:.2f}"
        if view.dse[row] > 0:
            difference += f" ± {view.dse[row]:.2f}"
        names.append(name)
        differences.append(difference)

    columns = {"Prior": names, "Difference in nats (± standard error)": differences}
    if "estimate" in view.data and len(rows):
        columns |= _columns_of_estimates(view, rows)
    return Table([list(columns), *zip(*columns.values())])


def _row_of_current(view: View) -> int | None:
    """The first row with the current prior's values, which is in the grid if the grid has them."""
    if view.current is None:
        return None
    same_prior = view.priors == view.priors[view.current]
    same_position = np.isclose(view.positions, view.positions[view.current], rtol=_ROUNDING, atol=0).all(axis=1)
    return int(np.argmax(same_prior | same_position))


def _rows_shown(view: View, current: int | None) -> np.ndarray:
    """Choose the table's rows: reliable ones spread evenly along the first axis, with the best and the current."""
    reliable = view.in_order(view.rows[view.reliable[view.rows]], 0)
    places = np.linspace(0, len(reliable) - 1, min(len(reliable), _ROWS)).round().astype(int)
    essential = [row for row in (view.best, current) if row is not None and view.reliable[row]]
    return view.in_order(np.union1d(reliable[places], essential).astype(int), 0)


def _columns_of_estimates(view: View, rows: np.ndarray) -> dict[str, list[str]]:
    """Return a column of means and intervals for each of the quantities that move most, by its heading."""
    moves = estimates.Moves.of(view.data, rows, view.best)
    moving_most = np.argsort(-np.nan_to_num(moves.size), kind="stable")[:_QUANTITIES]
    summaries = view.data["estimate"].sel(statistic=["mean", "lower", "upper"]).to_numpy()
    columns = {}
    for quantity in np.sort(moving_most):
        if moves.is_claim[quantity]:
            columns[f"{moves.labels[quantity]}: probability"] = list(map(_number, summaries[rows, quantity, 0]))
            continue
        heading = f"{moves.labels[quantity]}: mean ({estimates.interval_name(view.data)})"
        columns[heading] = [
            f"{_number(mean)} ({_number(lower)} to {_number(upper)})"
            for mean, lower, upper in summaries[rows, quantity]
        ]
    return columns


def _number(value: float) -> str:
    return "withheld" if np.isnan(value) else number_label(value)
