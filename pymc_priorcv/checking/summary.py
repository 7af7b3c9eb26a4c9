"""The printed verdict of a check: its conclusions first, and then the findings that call for attention."""

import numpy as np
import xarray as xr

from pymc_priorcv.core import policy
from pymc_priorcv.core.errors import counted, listing
from pymc_priorcv.core.grid import number_label
from pymc_priorcv.output import remarks, words
from pymc_priorcv.output.estimates import Moves
from pymc_priorcv.output.words import Line

from . import conclusions
from .conclusions import PENDING, WEAK, Role, Tipping
from .findings import Kind
from .record import Record

#: The summary spells out so many quantities, scenarios and findings, and names so many untested priors.
_QUANTITIES, _SCENARIOS, _SPELT_OUT, _UNTESTED_NAMED = 2, 4, 8, 4
#: The findings that call for attention, the gravest first.
_HEADINGS = {Kind.CONFLICT: "Conflict", Kind.CHANGE: "Change", Kind.SENSITIVE: "Depends", Kind.UNKNOWN: "Unknown"}
#: A smaller share of the precision is not worth a figure, and may be noise.
_SLIGHT_SHARE = 0.05


def lines(record: Record) -> list[Line]:
    """Return the printed summary of a check, as (heading, text) lines."""
    view = record.view
    checked = ("Checked", f"{counted(len(record.findings), 'prior')} {words.basis(view)}")
    result = [*_on_conclusions(record), checked, *words.stop_line(view), *remarks.lines(view), *_on_findings(record)]
    if indirect := {name: setters for name, setters in record.indirect.items() if name not in record.findings}:
        routes = [f"{name} (through {listing(setters)})" for name, setters in indirect.items()]
        result.append(("Indirect", listing(routes, _UNTESTED_NAMED)))
    if record.untested:
        reasons = [f"{name} ({why})" for name, why in record.untested.items()]
        result.append(("Untested", listing(reasons, _UNTESTED_NAMED)))
    return result + words.time_line(view) + words.on_nats(result)


def _on_findings(record: Record) -> list[Line]:
    """Return the lines on the findings: first those that call for attention, and then the harmless priors."""
    alarms = []
    for kind, heading in _HEADINGS.items():
        alarms += [(heading, f"{key}: {found.advice}") for key, found in record.of_kind(kind).items()]
    result = alarms[:_SPELT_OUT]
    if len(alarms) > _SPELT_OUT:
        result.append(("More", f"{len(alarms) - _SPELT_OUT} in .table"))

    harmless = record.of_kind(Kind.HARMLESS)
    result += [("Close", f"{key}: {found.advice}") for key, found in harmless.items() if found.rivals]
    if clear := {key: found for key, found in harmless.items() if not found.rivals}:
        scope = ["if halved or doubled, with no sign of a wrong scale, centre, tail or bound"]
        if unjudged := [key for key, found in clear.items() if np.isnan(found.gain)]:
            scope.append(f"prediction could not be judged{'' if len(unjudged) == len(clear) else ' for some'}")
        result.append(("Harmless", f"{listing(clear)} ({'; '.join(scope)})"))
    return result


def _on_conclusions(record: Record) -> list[Line]:
    """Return the lines on the quantities that the priors move most, the user's scenarios, and "all weak"."""
    data, conflicts = record.scenarios, list(record.of_kind(Kind.CONFLICT))
    leading = conclusions.by_stake(data)[:_QUANTITIES]
    result = [("Estimate", conclusion(data, quantity, conflicts)) for quantity in leading]
    if others := data.sizes["quantity"] - len(leading):
        result.append(("Estimate", f"{others} more, which the priors move less, in .conclusions"))

    for row in conclusions.rows_with(data, Role.ASKED)[:_SCENARIOS]:
        result.append(("Scenario", under_scenario(data, row, leading[0])))
    if data.attrs.get("lacks_null") and not data["can_tip"].all():
        one_sided = listing(data["quantity"].values[~data["can_tip"].values], 3)
        result.append(("Null", f"{one_sided} cannot cross zero, and so cannot tip. If it is a ratio, pass null=1"))
    if (problem := data["problem"].sel(scenario=WEAK).item()) == PENDING:
        result.append(("All weak", "not computed yet, since it may need a new fit. .conclusions does that"))
    elif problem:
        result.append(("All weak", f"could not be judged: {problem}"))
    return result


def under_scenario(data: xr.Dataset, row: int, quantity: int) -> str:
    """Describe one quantity's estimate under one of the user's scenarios, and whether that changes the conclusion."""
    text = f"{data['scenario'].values[row]}: {data['quantity'].values[quantity]} {_is(data, row, quantity)}"
    moves = Moves.of(data, np.array([0, row]), 0)
    now, then = moves.clearance[:, quantity]
    if now * then < 0:
        text += f", so the interval {'excludes' if then > 0 else 'covers'} {moves.null_label(quantity)}, unlike now"
    return text


def conclusion(data: xr.Dataset, quantity: int, conflicts: list[str]) -> str:
    """Describe one quantity: its estimate, how much of its precision the priors give, and any tipping point."""
    now = estimate(data, 0, quantity).replace("(", f"({policy.INTERVAL:.0%} interval ")
    sentences = [f"{data['quantity'].values[quantity]} is {now}"]
    moves, share = Moves.of(data, np.arange(2), 0), conclusions.prior_share(data)[quantity]
    if conflicts:
        sentences.append(f"It is in doubt while the prior {conflicts[0]} is in conflict with the data")
    elif share == 1:
        sentences.append("The data alone do not fix it")
    elif share >= _SLIGHT_SHARE:
        worth = number_label(data.attrs["units"] * share / (1 - share), 2)
        like = f", as {worth} {data.attrs['unit_noun']}s would" if data.attrs["units"] > 1 else ""
        sentences.append(f"The priors give {min(99, round(100 * share))}% of its precision{like}")
    elif np.isfinite(share):
        sentences.append(f"The priors give under {_SLIGHT_SHARE:.0%} of its precision")
    if share < 1 and moves.size[quantity] > policy.LARGE_MOVE:
        sentences.append(f"With every prior weak it {_is(data, 1, quantity)}")

    tipping = Tipping.of(data)
    if tipping.key[quantity] and not conflicts:
        verb = "cover" if moves.clearance[0, quantity] > 0 else "exclude"
        sentences.append(f"The interval would {verb} {moves.null_label(quantity)} {_place(data, tipping, quantity)}")
    return ". ".join(sentences)


def _place(data: xr.Dataset, tipping: Tipping, quantity: int) -> str:
    """Say where a quantity's tipping point lies, as "if <key> were <value> (it is <current value>)".

    Until the search has looked between two scales that are a doubling apart, this names the further one.
    """
    key, steps = tipping.key[quantity], (tipping.near[quantity], tipping.far[quantity])
    times = "×" if conclusions.is_multiple(data, key) else ""
    far = data.isel(scenario=np.flatnonzero((data["key"] == key) & (data["step"] == steps[1]))[0])
    place = number_label(far["value"])
    if abs(steps[1] - steps[0]) < 1:
        place = f"{'above' if far['value'] > far['present'] else 'below'} {number_label(tipping.value[quantity], 2)}"
    return f"if {key} were {place}{times} (it is {number_label(far['present'])}{times})"


def estimate(data: xr.Dataset, row: int, quantity: int) -> str:
    """Format a quantity's mean and interval under one scenario. The median replaces a mean that does not exist."""
    mean, median, lower, upper = data["estimate"][row, quantity].sel(statistic=["mean", "median", "lower", "upper"])
    centre = number_label(mean) if np.isfinite(mean) else f"median {number_label(median)}"
    if np.isnan(median):
        return "withheld"
    return f"{centre} ({number_label(lower)} to {number_label(upper)})" if np.isfinite(upper) else centre


def _is(data: xr.Dataset, row: int, quantity: int) -> str:
    return f"is {estimate(data, row, quantity)}"
