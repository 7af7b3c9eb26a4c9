"""The sensitivity appendix of a paper."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import pandas as pd
import xarray as xr

from pymc_priorcv.core.errors import counted
from pymc_priorcv.core.grid import number_label
from pymc_priorcv.output import words
from pymc_priorcv.output.document import Block, Figure, Heading, Items, Table
from pymc_priorcv.output.estimates import interval_name, probability_label

from . import conclusions
from .findings import Kind
from .layout import WEAK, Role, rows_with, shown_rows
from .method import method
from .plot_findings import plot_findings
from .plot_scenarios import plot_scenarios, plot_tipping
from .record import Record
from .statements import Statements, estimate, tipping_label
from .tipping import FURTHEST, Tipping, varied_keys

TITLE = "Sensitivity to the priors"
#: So many quantities get a row, so many a table of their own, and so many a sentence and a plot of their tipping point.
_LISTED, _TABULATED, _PLOTTED = 40, 6, 3
#: From this share of a quantity's precision on, the report says that the priors give it.
_LARGE_SHARE = 0.25


def blocks(record: Record) -> list[Block]:
    """Return the appendix as a list of document blocks: the title, and then each section under its heading."""
    data, order = record.scenarios, conclusions.by_stake(record.scenarios)
    statements = Statements(data, list(record.of_kind(Kind.CONFLICT)))
    sections: dict[str, Sequence[Block]] = {
        "Conclusions": _conclusions(record, statements, order),
        "Priors": [Items(record.priors)],
        "What was varied": _findings(record),
        "Estimates under each scenario": _scenarios(data, order[:_TABULATED]),
        "Tipping points": _tipping(statements, order[:_LISTED]),
        "What was not tested or could not be judged": _gaps(record, statements.tipping),
        "Method": method(record),
    }
    return [Heading(TITLE, 1), *(block for title, own in sections.items() for block in (Heading(title), *own))]


def _number(value: float, digits: int = 2) -> str:
    return "not known" if np.isnan(value) else number_label(value, digits)


def _yes_or_no(value: object) -> str:
    return "not known" if value is pd.NA else "yes" if value else "no"


def _conclusions(record: Record, statements: Statements, order: np.ndarray) -> list[Block]:
    """Write the section "Conclusions": a statement on each claim and leading quantity, and the tables of both."""
    data, shares, is_claim = record.scenarios, conclusions.prior_share(record.scenarios), statements.moves.is_claim
    claims, others = order[is_claim[order]], order[~is_claim[order]]
    texts = [data.attrs["fault_of_fit"].removesuffix(".")] if data.attrs["fault_of_fit"] else []
    for quantity in [*claims[:_LISTED], *others[:_PLOTTED]]:
        texts.append(statements.on(quantity))
        if shares[quantity] >= _LARGE_SHARE and not statements.conflicts:
            texts[-1] += f". The priors give about {_percent(shares[quantity])} of its precision, or more"
    texts += [f"Under the scenario {statements.under_scenario(row, order[0])}" for row in rows_with(data, Role.ASKED)]
    kinds = "; ".join(f"{kind.value}: {len(own)}" for kind in Kind if (own := record.of_kind(kind)))
    return [
        Items([f"{text}." for text in texts]),
        f"The check covered {counted(len(record.findings), 'prior')}{f' ({kinds})' if kinds else ''}.",
        *(_claims(data) if len(claims) else ()),
        *(_estimates(data, others) if len(others) else ()),
    ]


def _percent(share: float) -> str:
    return "not known" if np.isnan(share) else f"{min(99, round(100 * share))}%"


def _claims(data: xr.Dataset) -> list[Block]:
    rows = [["Claim", "Probability", "Needs", "Holds", "Lowest", "Highest", "Robust"]]
    for label, own in conclusions.claims(data).head(_LISTED).iterrows():
        now, low, high = (
            "withheld" if np.isnan(p) else probability_label(p, own["threshold"])
            for p in own[["probability", "lowest", "highest"]]
        )
        rows.append(
            [label, now, f"{own['threshold']:g}", _yes_or_no(own["holds"]), low, high, _yes_or_no(own["robust"])]
        )
    return [Table(rows), "A claim is robust if it holds, or fails, under all the priors tried that the data allow."]


def _estimates(data: xr.Dataset, quantities: np.ndarray) -> list[Block]:
    frame, noun, interval = conclusions.table(data), data.attrs["unit_noun"], interval_name(data)
    rows = [["Quantity", f"Mean ({interval})", f"{interval} of the priors alone", "Prior share", f"Worth, in {noun}s"]]
    for quantity in np.sort(quantities[:_LISTED]):
        share, worth, lower, upper = frame[["prior_share", "worth", "prior_lower", "prior_upper"]].to_numpy()[quantity]
        implied = "not known" if np.isnan(upper) else f"{number_label(lower, 2)} to {number_label(upper, 2)}"
        rows.append(
            [frame.index[quantity], estimate(data, 0, quantity), implied, _percent(share), _number(round(worth, 1))]
        )
    rest = f" The other {len(quantities) - _LISTED} quantities are left out." if len(quantities) > _LISTED else ""
    return [
        Table(rows),
        "Intervals are equal-tailed credible intervals. The prior share is a lower bound on the part of the posterior "
        f"precision that the priors give, and the worth is the number of {noun}s that would give as much. A small "
        f"share does not show that the priors leave an estimate where it is: its range does. "
        "The priors' own interval is not known where they are improper, or their tails too heavy to settle it. "
        f"A ratio's share differs from that of its logarithm, which is the more telling.{rest}",
    ]


def _findings(record: Record) -> list[Block]:
    """Write the section "What was varied": a table and a plot of the finding on each prior."""
    result: list[Block] = ["No prior has a scale or a bound to vary."]
    if record.findings:
        rows = [["Prior", "Finding", "Shift (sd)", "Gain (nats)", "Details"]]
        for key, found in record.findings.items():
            gain = "not known" if np.isnan(found.gain) else f"{found.gain:.1f} ± {found.dse:.1f}"
            rows.append([key, found.kind.value, _number(round(found.shift, 2)), gain, found.advice])
        result = [
            "The shift is the largest move of a quantity, in posterior standard deviations, when a prior's scale is "
            "halved or doubled. For a claim it is twice the move of its probability. The gain is how much better the "
            "best scale tried would predict, in nats of log predictive density over all the data, with its standard "
            "error.",
            Table(rows),
            Figure(
                partial(plot_findings, record.findings, None),
                "Each prior's shift and gain. Dotted lines are the limits of the findings.",
            ),
        ]
    routes = [f"{name} is checked through {', '.join(setters)}." for name, setters in record.indirect.items()]
    return [*result, Items(routes)] if routes else result


def _scenarios(data: xr.Dataset, quantities: np.ndarray) -> list[Block]:
    """Write the section that defines the scenarios, and gives their evidence and these quantities' estimates."""
    names, labels, shown = data["scenario"].to_numpy(), data["quantity"].to_numpy(), shown_rows(data)
    definitions = [
        f"{names[row]}: {data['prior'].values[row] or 'not computed'}."
        for row in rows_with(data, Role.WEAK, Role.ASKED)
    ]
    evidence = [["Scenario", "Log Bayes factor", "Contradicted by the data", "Counts for the ranges"]]
    for name, own in conclusions.scenarios(data).iloc[shown[1:]].iterrows():
        factor = "not known" if np.isnan(own["log_bayes_factor"]) else f"{own['log_bayes_factor']:.1f}"
        evidence.append([name, factor, _yes_or_no(own["conflict"]), _yes_or_no(own["counts"])])
    caption = f"Means and {interval_name(data)}s, or probabilities. A dashed line is the null value or the threshold."
    result: list[Block] = [
        Items(definitions),
        Table(evidence),
        "A prior that is merely wider is never contradicted. A variation counts only if it also predicts about as "
        "well.",
        Figure(partial(plot_scenarios, data, list(labels[quantities]), None), caption),
    ]
    for quantity in quantities:
        rows = [["Scenario", "Probability"], *([names[row], estimate(data, row, quantity)] for row in shown)]
        if np.isnan(data["threshold"][quantity]):
            rows[0][1:] = [f"Mean ({interval_name(data)})", f"P(above {number_label(data['null'][quantity])})"]
            for cells, above in zip(rows[1:], data["estimate"].sel(statistic="p_above").values[shown, quantity]):
                cells.append("" if np.isnan(above) else probability_label(above))
        result += [Heading(labels[quantity], 3), Table(rows)]
    return result


def _tipping(statements: Statements, quantities: np.ndarray) -> list[Block]:
    """Write the section "Tipping points": a table for these quantities, and plots for the first few that have one."""
    data, tipping, moves = statements.data, statements.tipping, statements.moves
    rows = [["Conclusion", "Now", "Tipping point", "Its numerical error"]]
    for quantity in quantities[data["can_tip"].to_numpy()[quantities]]:
        holds, null = moves.holds[0, quantity], moves.null_label(quantity)
        state = f"its interval {'excludes' if holds else 'covers'} {null}"
        if moves.is_claim[quantity]:
            state = "holds" if holds else "fails"
        place, error = f"none within a factor of {number_label(2 ** tipping.searched[quantity])}", ""
        if tipping.key[quantity]:
            place, error = statements.place(quantity), number_label(tipping.error[quantity], 1)
        elif not tipping.searched[quantity]:
            place = "not known"
        rows.append([moves.labels[quantity], state if moves.is_known[0, quantity] else "not known", place, error])
    if len(rows) == 1 or not varied_keys(data):
        return ["No quantity can lie on both sides of its null value." if len(rows) == 1 else "No scale was varied."]
    figures = [
        Figure(partial(plot_tipping, data, moves.labels[q], None, None), f"{moves.labels[q]} along {tipping.key[q]}.")
        for q in [quantity for quantity in quantities if tipping.key[quantity]][:_PLOTTED]
    ]
    meaning = (
        "A tipping point is the nearest scale or mixture weight of any one prior at which a claim's probability "
        f"crosses its threshold, or a {interval_name(data)} starts or stops covering the null value. The data may "
        "reject it."
    )
    return [meaning, Table(rows), *_along_centres(data, quantities[:_PLOTTED]), *figures]


def _along_centres(data: xr.Dataset, quantities: np.ndarray) -> list[Block]:
    """List these quantities' tipping points along the centres that the user asked for."""
    texts = []
    for key in dict.fromkeys(data["key"].values[rows_with(data, Role.CENTRE)]):
        tipping = Tipping.of(data, [key])
        for quantity in (quantity for quantity in quantities if tipping.key[quantity]):
            error = f", with a numerical error of {number_label(tipping.error[quantity], 1)}"
            texts.append(
                f"{data['quantity'].values[quantity]} tips at {key} = {tipping_label(tipping, quantity)}{error}."
            )
    return [Items(texts)] if texts else []


def _gaps(record: Record, tipping: Tipping) -> list[Block]:
    """Write the section that lists the priors, scenarios and tipping points that were not tried or not judged."""
    data = record.scenarios
    texts = [text for _, text in words.stop_line(record.view)]
    texts += [f"{key}: {found.advice}" for key, found in record.of_kind(Kind.UNKNOWN).items()]
    texts += [f"{key}: its effect on prediction" for key, found in record.findings.items() if np.isnan(found.gain)]
    texts += [f"Not varied: {', '.join(names)} ({why})" for why, names in record.untested_by_reason().items()]
    if data.attrs["not_weakened"]:
        texts.append(f'Left as it is in "{WEAK}", since it cannot be weakened: {data.attrs["not_weakened"]}')
    for row in shown_rows(data):
        if problem := data["problem"].values[row]:
            texts.append(f"The estimates under {data['scenario'].values[row]}: {problem}")
    # A nearer tipping point may lie along a key that could not be followed as far.
    needed = np.fmin(np.abs(tipping.step), FURTHEST)
    if (short := tipping.searched < needed - 1e-6).any():
        texts.append(f"Some tipping points beyond a factor of {number_label(2 ** tipping.searched[short].min(), 2)}")
    texts.append("The likelihood, and priors of other families than those named above")
    return [Items([f"{text}." for text in texts])]
