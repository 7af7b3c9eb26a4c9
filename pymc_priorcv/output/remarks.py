"""Say what was scored, wherever that is not simply each observation of one likelihood."""

import json
from collections.abc import Iterable
from typing import NamedTuple

from pymc_priorcv.core.criteria import FREE_ENERGY
from pymc_priorcv.core.errors import counted, listing
from pymc_priorcv.core.grid import number_label

from .view import View


class Remark(NamedTuple):
    """A fact about the scores, and how to change it. A report gives only the fact."""

    heading: str
    fact: str
    advice: str


def lines(view: View) -> list[tuple[str, str]]:
    """Return the remarks as (heading, text) lines of a printed summary, each with its advice."""
    return [(remark.heading, f"{remark.fact}. {remark.advice}") for remark in remarks(view)]


def remarks(view: View) -> list[Remark]:
    """Return the remarks that apply to a result. A file that lacks the attribute ``scope`` has none."""
    if "scope" not in view.data.attrs:
        return []
    scope = json.loads(view.data.attrs["scope"])
    found = []
    if restored := scope.get("restored"):
        fact = f"the model holds other values of {_quoted(restored)} than its fit had, and the fit's were scored"
        found.append(Remark("Data", fact, "To score the model's present data, pass the model without a fit"))
    if names := view.data.attrs.get("own_units"):
        fact = f"the scores and predictions of {names} are in the data's own units, and not the model's"
        found.append(Remark("Units", fact, "The elpd has the Jacobian in it"))
    if view.data.attrs["horizon"]:
        fact = "the forecasts take each predictor's future values as known"
        found.append(Remark("Assumes", fact, "Lag or leave out any that would not be"))
    # With groups, the user has chosen the unit, and the first line names it.
    if scope["trials"] and view.data.attrs["unit_noun"] != "group":
        found.append(_on_trials(scope["trials"]))
    if scope["weights"]:
        found.append(_on_weights(scope["weights"]))
    if len(scope["scored"]) > 1:
        counts = listing(f"{name!r} ({counted(size, 'observation')})" for name, size in scope["scored"].items())
        found.append(Remark("Pooled", f"the score adds up {counts}", "To score only some, pass var_names="))
    if scope["unscored"]:
        found.append(_on_unscored(scope["unscored"], view))
    if scope["potentials"]:
        found.append(_on_potentials(scope["potentials"]))
    return found


def _on_trials(trials: dict[str, int]) -> Remark:
    fact = (
        f"each observation of {_quoted(trials)} is a row of up to {max(trials.values()):,} trials, "
        "which are left out together"
    )
    return Remark("Unit", fact, "To leave out one trial, give each its own row, as with Bernoulli or Categorical")


def _on_weights(weights: dict[str, list[float]]) -> Remark:
    least = number_label(min(low for low, _ in weights.values()))
    greatest = number_label(max(high for _, high in weights.values()))
    span = least if least == greatest else f"{least} to {greatest}"
    fact = f"each observation of {_quoted(weights)} is a row with a weight ({span}), and is left out with all of it"
    return Remark("Unit", fact, "If weights count cases, repeat the rows instead, to leave out one case")


def _on_unscored(names: list[str], view: View) -> Remark:
    subject = f"{_quoted(names)} {'are' if len(names) > 1 else 'is'}"
    fact = f"{subject} in the fit, but not scored"
    if view.kind is FREE_ENERGY:
        fact = f"{subject} in the fit and in free_energy, but not scored by the other criteria"
    return Remark("Unscored", fact, _how_to_score(names))


def _on_potentials(names: list[str]) -> Remark:
    if len(names) > 1:
        fact = f"the Potentials {_quoted(names)} count as prior, and are never left out"
    else:
        fact = f"the Potential {_quoted(names)} counts as prior, and is never left out"
    return Remark(
        "Unscored", fact, "One that is a likelihood belongs in var_names=, with an entry for each observation"
    )


def _how_to_score(names: list[str]) -> str:
    return f"To score {'them, add them' if len(names) > 1 else 'it, add it'} to var_names="


def _quoted(names: Iterable[str]) -> str:
    return listing(map(repr, names))
