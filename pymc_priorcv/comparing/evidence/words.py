"""A Bayes factor in words: its size, its range along the prior, and where it changes sides."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from pymc_priorcv.core import policy
from pymc_priorcv.core.errors import counted
from pymc_priorcv.core.grid import number_label
from pymc_priorcv.output import words
from pymc_priorcv.output.estimates import interval_name
from pymc_priorcv.output.view import View, is_multiple
from pymc_priorcv.output.words import Line

TITLE = "Bayes factor"
_MODERATE = 3
#: The usual bands of evidence, by the factor at which each starts (Jeffreys, 1961; Lee and Wagenmakers, 2013).
BANDS = {1: "weak", _MODERATE: "moderate", 10: "strong", 30: "very strong", 100: "extreme"}
#: Beyond this power of ten, a factor is written by its exponent. So many tested quantities get a line.
_PLAIN_DIGITS, _QUANTITIES = 4, 3


def factor_label(log_value: float) -> str:
    """Write a Bayes factor from its log: to three digits, or as a power of ten."""
    power = log_value / np.log(10)
    return number_label(10**power) if abs(power) < _PLAIN_DIGITS else f"10^{round(power, 1):g}"


def null_label(view: View) -> str:
    return view.data.attrs["null"] or "the second model"


def strength(log_value: float) -> str:
    """Name the band of evidence, and its side."""
    band = [name for start, name in BANDS.items() if abs(log_value) >= np.log(start)][-1]
    return f"{band} evidence for the {'model' if log_value > 0 else 'null'}"


def curves(view: View, axis: int) -> Iterator[tuple[np.ndarray, bool]]:
    """Yield each set of rows that differ only along one axis, and whether its other keys are as they are now."""
    others, now = np.delete(view.labels[view.rows], axis, axis=1), np.delete(view.positions[-1], axis)
    for labels in dict.fromkeys(map(tuple, others)):
        rows = view.in_order(view.rows[(others == np.array(labels, dtype=object)).all(axis=1)], axis)
        if len(rows) > 1:
            yield rows, np.allclose(np.delete(view.positions[rows[0]], axis), now)


def crossings(x: np.ndarray, logs: np.ndarray) -> np.ndarray:
    """Return the places where a curve crosses zero, interpolated in log x if all x are positive."""
    is_positive = (x > 0).all()
    x = np.log(x) if is_positive else x
    first = np.flatnonzero(logs[:-1] * logs[1:] < 0)
    places = x[first] + (x[first + 1] - x[first]) * logs[first] / (logs[first] - logs[first + 1])
    return np.exp(places) if is_positive else places


def lines(view: View) -> list[Line]:
    """Return the printed summary, as (heading, text) lines."""
    data = view.data
    value, error = data["log_bayes_factor"].values[-1], data["log_bayes_factor_mcse"].values[-1]
    text = f"withheld: {view.problems[-1]}"
    if np.isfinite(value):
        inverse = f", or {factor_label(-value)} for the null" if value < 0 else ""
        verdict = strength(value) if abs(value) > policy.DECISIVE * error else "no evidence for either"
        numerical = f"{error:.2f}" if error >= 0.01 else "under 0.01"
        text = f"{factor_label(value)} for the model against {null_label(view)}{inverse}: {verdict}"
        text += f", under the current prior (its log is {value:.2f}, with a numerical error of {numerical})"
    result = [("Factor", text), *_on_curves(view)]
    if "estimate" in data:
        for label, own in (
            pd.DataFrame(data["estimate"][-1].to_pandas()).dropna(subset=["mean", "upper"]).head(_QUANTITIES).iterrows()
        ):
            ends = f"{interval_name(data)} {number_label(own['lower'])} to {number_label(own['upper'])}"
            result.append(("Estimate", f"under the model, {label} is {number_label(own['mean'])} ({ends})"))
    return result + words.stop_line(view)


def _on_curves(view: View) -> list[Line]:
    logs = view.data["log_bayes_factor"].values
    if len(view.rows) < 2:
        return [("Range", "no prior was varied. Pass a grid to see how the factor depends on one")]
    known, result = view.rows[np.isfinite(logs[view.rows])], []
    if len(known) > 1:
        low, high = (
            f"{factor_label(logs[row])} at {_place(view, row)}" for row in known[np.argsort(logs[known])[[0, -1]]]
        )
        result.append(("Range", f"from {low} to {high}, over {counted(len(known), 'prior')}"))
        result.append(("Sides", _on_sides(view, logs, known)))
    if len(unknown := view.unreliable_rows):
        result.append(("Unknown", f"{counted(len(unknown), 'prior')} could not be judged: {view.problems[unknown[0]]}"))
    return result


def _place(view: View, row: int) -> str:
    """Name a prior by the keys in which it differs from the current one."""
    differs = ~np.isclose(view.positions[row], view.positions[-1], atol=0)
    parts = [f"{axis} = {label}" for axis, label, own in zip(view.axes, view.labels[row], differs) if own]
    return ", ".join(parts) or "the current prior"


def _on_sides(view: View, logs: np.ndarray, known: np.ndarray) -> str:
    if (logs[known] > 0).all() or (logs[known] < 0).all():
        text = f"it favours the {'model' if logs[known[0]] > 0 else 'null'} under all of those"
        weakest = known[np.abs(logs[known]).argmin()]
        if abs(logs[weakest]) < np.log(_MODERATE):
            return f"{text}, but only weakly at {_place(view, weakest)}. Under other priors it may change sides"
        return text
    places = []
    for axis in (axis for axis in range(len(view.axes)) if view.ordered(axis)):
        for rows in (rows for rows, is_current in curves(view, axis) if is_current):
            mark, found = (
                "×" * is_multiple(view.labels[rows[0], axis]),
                crossings(view.positions[rows, axis], logs[rows]),
            )
            places += [f"{view.axes[axis]} = {number_label(x, 2)}{mark}" for x in found]
    if not places:
        return "it favours the model under some of those, and the null under others"
    return f"it changes sides at about {' and '.join(places)}"


def method(view: View) -> str:
    ways = {"integrate": "numerical integration"}
    of_model, of_null = (
        ways.get(view.data.attrs[x], "bridge sampling from MCMC draws") for x in ("method", "null_method")
    )
    return (
        f"The Bayes factor is the marginal likelihood of the model over that of the null, which is {null_label(view)}. "
        f"We computed the first by {of_model} and the second by {of_null}, with pymc_priorcv. Improper priors and "
        "constants that both models share cancel. The words for its strength start at factors of 1, 3, 10, 30 and 100."
    )
