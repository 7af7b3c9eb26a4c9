"""The printed verdict of a check: its conclusions first, and then the findings that call for attention."""

import numpy as np

from pymc_priorcv.core.errors import counted, listing
from pymc_priorcv.output import remarks, words
from pymc_priorcv.output.words import Line

from . import conclusions
from .findings import Kind
from .layout import PENDING, WEAK, Role, rows_with
from .record import Record
from .statements import Statements

#: The summary spells out so many claims, quantities, scenarios and findings, and names so many untested priors.
_CLAIMS, _QUANTITIES, _SCENARIOS, _SPELT_OUT, _UNTESTED_NAMED = 4, 2, 4, 8, 4
#: The findings that call for attention, the gravest first.
_HEADINGS = {Kind.CONFLICT: "Conflict", Kind.CHANGE: "Change", Kind.SENSITIVE: "Sensitive", Kind.UNKNOWN: "Unknown"}


def lines(record: Record) -> list[Line]:
    """Return the printed summary of a check, as (heading, text) lines."""
    view, fault = record.view, record.scenarios.attrs["fault_of_fit"]
    checked = f"{counted(len(record.findings), 'prior')} {words.basis(view)}"
    if indirect := {name: setters for name, setters in record.indirect.items() if name not in record.findings}:
        routes = [f"{name} through {listing(setters)}" for name, setters in indirect.items()]
        checked += f"; also {listing(routes, _UNTESTED_NAMED)}"
    result = [("Warning", fault.removesuffix("."))] if fault else []
    result += [("Warning", note.removesuffix(".")) for note in record.notes if note.startswith("idata was not used")]
    result += [*_on_conclusions(record), *_on_findings(record), ("Checked", checked)]
    result += [*words.stop_line(view), *remarks.lines(view)]
    if groups := [f"{listing(names, _UNTESTED_NAMED)} ({why})" for why, names in record.untested_by_reason().items()]:
        more = "; more in .untested" if len(groups) > _UNTESTED_NAMED else ""
        result.append(("Untested", "; ".join(groups[:_UNTESTED_NAMED]) + more))
    return result + words.time_line(view) + words.on_nats(result)


def _on_findings(record: Record) -> list[Line]:
    """Return the lines on the findings: first those that call for attention, and then the harmless priors."""
    alarms = []
    for kind, heading in _HEADINGS.items():
        flipping_first = sorted(
            record.of_kind(kind).items(), key=lambda pair: kind is Kind.SENSITIVE and not pair[1].flips
        )
        alarms += [(heading, f"{key}: {found.advice}") for key, found in flipping_first]
    result = alarms[:_SPELT_OUT]
    if len(alarms) > _SPELT_OUT:
        result.append(("More", f"{len(alarms) - _SPELT_OUT} in .table"))

    harmless = record.of_kind(Kind.HARMLESS)
    result += [("Borderline", f"{key}: {found.advice}") for key, found in harmless.items() if found.rivals]
    if clear := {key: found for key, found in harmless.items() if not found.rivals}:
        scope = ["if any scale is halved or doubled, with no sign of a wrong scale, centre, tail or bound"]
        if unjudged := [key for key, found in clear.items() if np.isnan(found.gain)]:
            scope.append(f"prediction could not be judged{'' if len(unjudged) == len(clear) else ' for some'}")
        result.append(("Harmless", f"{listing(sorted(clear))} ({'; '.join(scope)})"))
    return result


def _on_conclusions(record: Record) -> list[Line]:
    """Return the lines on the claims, the quantities that the priors move most, the user's scenarios and "all weak"."""
    data, statements = record.scenarios, Statements(record.scenarios, list(record.of_kind(Kind.CONFLICT)))
    order = conclusions.by_stake(data)
    claims, others = order[statements.moves.is_claim[order]], order[~statements.moves.is_claim[order]]
    result = []
    kinds = [
        ("Claim", claims, _CLAIMS, "claims"),
        ("Estimate", others, 1 if len(claims) else _QUANTITIES, "conclusions"),
    ]
    for heading, quantities, most, table in kinds:
        result += [(heading, statements.on(quantity)) for quantity in quantities[:most]]
        if len(quantities) > most:
            result.append((heading, f"{len(quantities) - most} more in .{table}"))

    for row in rows_with(data, Role.ASKED)[:_SCENARIOS]:
        result.append(("Scenario", statements.under_scenario(row, order[0])))
    if data.attrs.get("lacks_null") and not data["can_tip"].all():
        one_sided = listing(data["quantity"].values[~data["can_tip"].values], 3)
        result.append(("Null", f"{one_sided} cannot cross zero, and so cannot tip. If it is a ratio, pass null=1"))
    if (problem := data["problem"].sel(scenario=WEAK).item()) == PENDING:
        result.append(("All weak", "not computed yet, since it may need a new fit. .conclusions does that"))
    elif problem:
        result.append(("All weak", f"could not be judged: {problem}"))
    elif data.attrs["not_weakened"]:
        result.append(("All weak", f"leaves as it is what cannot be weakened: {data.attrs['not_weakened']}"))
    return result
