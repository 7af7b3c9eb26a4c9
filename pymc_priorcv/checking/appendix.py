"""The sensitivity appendix of a paper."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import xarray as xr

from pymc_priorcv.core import policy
from pymc_priorcv.core.errors import counted
from pymc_priorcv.core.grid import number_label
from pymc_priorcv.output import remarks, words
from pymc_priorcv.output.document import Block, Figure, Heading, Items, Table

from . import conclusions, summary
from .conclusions import CURRENT, WEAK, Role, Tipping
from .findings import Kind
from .plot_findings import plot_findings
from .plot_scenarios import plot_scenarios, plot_tipping
from .record import Record

TITLE = "Sensitivity to the priors"
#: So many quantities get a row, so many a table of their own, and so many a plot of their tipping point.
_LISTED, _TABULATED, _PLOTTED = 40, 6, 3
_INTERVAL = f"{policy.INTERVAL:.0%} interval"


def blocks(record: Record) -> list[Block]:
    """Return the appendix as a list of document blocks: the title, and then each section under its heading."""
    data, order = record.scenarios, conclusions.by_stake(record.scenarios)
    sections: dict[str, Sequence[Block]] = {
        "Conclusions": _conclusions(record, order),
        "Priors": [Items(record.priors)],
        "What was varied": _findings(record),
        "Estimates under each scenario": _scenarios(data, order[:_TABULATED]),
        "Tipping points": _tipping(data, order[:_LISTED]),
        "What could not be judged": _gaps(record),
        "Method": _method(record),
    }
    return [Heading(TITLE, 1), *(block for title, own in sections.items() for block in (Heading(title), *own))]


def _number(value: float, digits: int = 2) -> str:
    return "not known" if np.isnan(value) else number_label(value, digits)


def _probability(value: float) -> str:
    """Format a probability to three decimals, with "< 0.001" and "> 0.999" at the ends, and "" for NaN."""
    text = "" if np.isnan(value) else f"{value:.3f}"
    return {"0.000": "< 0.001", "1.000": "> 0.999"}.get(text, text)


def _conclusions(record: Record, order: np.ndarray) -> list[Block]:
    """Write the section "Conclusions": a statement on each leading quantity, and a table of estimates.

    ``order`` lists the quantities, with those that the priors move most first.
    """
    data, frame, noun = record.scenarios, conclusions.table(record.scenarios), record.scenarios.attrs["unit_noun"]
    conflicts = list(record.of_kind(Kind.CONFLICT))
    kinds = "; ".join(f"{kind.value}: {len(own)}" for kind in Kind if (own := record.of_kind(kind)))
    rows = [["Quantity", f"Mean ({_INTERVAL})", "Prior share", f"Worth, in {noun}s"]]
    for quantity in np.sort(order[:_LISTED]):
        share, worth = frame[["prior_share", "worth"]].to_numpy()[quantity]
        figures = ["not known"] * 2 if np.isnan(share) else [f"{round(100 * share)}%", _number(round(worth, 1))]
        rows.append([frame.index[quantity], summary.estimate(data, 0, quantity), *figures])
    rest = f" The other {len(order) - _LISTED} quantities move less." if len(order) > _LISTED else ""
    statements = [summary.conclusion(data, quantity, conflicts) for quantity in order[:_PLOTTED]]
    for row in conclusions.rows_with(data, Role.ASKED):
        statements.append(f"Under the scenario {summary.under_scenario(data, row, order[0])}")
    return [
        Items([f"{statement}." for statement in statements]),
        f"The check covered {counted(len(record.findings), 'prior')}{f' ({kinds})' if kinds else ''}.",
        Table(rows),
        "Intervals are equal-tailed credible intervals. The prior share is 1 - (the posterior variance) / (that with "
        f"every prior weak), and the worth is the number of {noun}s that would add as much precision. Both depend on "
        f"the quantity's scale, and differ between a ratio and its logarithm. A share can be negative.{rest}",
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
            "halved or doubled. The gain is how much better the best scale tried would predict, in nats of log "
            "predictive density over all the data, with its standard error.",
            Table(rows),
            Figure(
                partial(plot_findings, record.findings, None),
                "Each prior's shift and gain. Dotted lines are the limits of the findings.",
            ),
        ]
    routes = [f"{name} is checked through {', '.join(setters)}." for name, setters in record.indirect.items()]
    return [*result, Items(routes)] if routes else result


def _scenarios(data: xr.Dataset, quantities: np.ndarray) -> list[Block]:
    """Write the section that defines the scenarios, and gives these quantities' estimates under each."""
    names, labels = data["scenario"].to_numpy(), data["quantity"].to_numpy()
    defined = conclusions.rows_with(data, Role.WEAK, Role.ASKED)
    caption = f"Means and {_INTERVAL}s. The band is the current interval, and a dashed line the null value."
    result: list[Block] = [
        Items([f"{names[row]}: {data['prior'].values[row] or 'not computed'}." for row in defined]),
        Figure(partial(plot_scenarios, data, list(labels[quantities]), None), caption),
    ]
    for quantity in quantities:
        rows = [["Scenario", f"Mean ({_INTERVAL})", f"P(above {number_label(data['null'][quantity])})"]]
        for row in conclusions.shown_rows(data):
            above = data["estimate"].sel(statistic="p_above")[row, quantity].item()
            rows.append([names[row], summary.estimate(data, row, quantity), _probability(above)])
        result += [Heading(labels[quantity], 3), Table(rows)]
    return result


def _tipping(data: xr.Dataset, quantities: np.ndarray) -> list[Block]:
    """Write the section "Tipping points": a table for these quantities, and plots for the first few that have one."""
    tipping, labels = Tipping.of(data), data["quantity"].to_numpy()
    now = data["estimate"].sel(scenario=CURRENT, statistic=["lower", "upper"]).to_numpy()
    rows = [["Quantity", "Null value", "Its interval now", "Tipping point"]]
    for quantity in np.sort(quantities[data["can_tip"].to_numpy()[quantities]]):
        (lower, upper), null, key = now[quantity], data["null"][quantity].item(), tipping.key[quantity]
        state = "not known" if np.isnan(upper) else "covers it" if lower <= null <= upper else "excludes it"
        place = f"none within a factor of {number_label(2 ** tipping.searched[quantity], 2)}"
        if key:
            factor = number_label(2 ** tipping.step[quantity], 2)
            value = "" if conclusions.is_multiple(data, key) else f" = {number_label(tipping.value[quantity])}"
            place = f"{key}{value}, at {factor} times the prior's scale"
        elif not tipping.searched[quantity]:
            place = "not known"
        rows.append([labels[quantity], number_label(null), state, place])
    if len(rows) == 1:
        return ["No quantity can lie on both sides of its null value."]
    figures = [
        Figure(partial(plot_tipping, data, labels[q], None, None), f"{labels[q]} along {tipping.key[q]}.")
        for q in [quantity for quantity in quantities if tipping.key[quantity]][:_PLOTTED]
    ]
    meaning = f"the nearest scale of any one prior at which the {_INTERVAL} starts or stops covering the null value"
    return [f"A tipping point is {meaning}.", Table(rows), *figures]


def _gaps(record: Record) -> list[Block]:
    """Write the section that lists the priors, scenarios and tipping points that could not be judged."""
    data = record.scenarios
    texts = [text for _, text in words.stop_line(record.view)]
    texts += [f"{key}: {found.advice}" for key, found in record.of_kind(Kind.UNKNOWN).items()]
    texts += [f"{key}: its effect on prediction" for key, found in record.findings.items() if np.isnan(found.gain)]
    texts += [f"{name} was not tested: {why}" for name, why in record.untested.items()]
    for row in conclusions.shown_rows(data):
        if problem := data["problem"].values[row]:
            texts.append(f"The estimates under {data['scenario'].values[row]}: {problem}")
    searched = Tipping.of(data).searched[np.isnan(Tipping.of(data).step)].min(initial=np.inf)
    if round(2**searched, 6) < policy.TIPPING_FACTOR:
        texts.append(f"Some tipping points beyond a factor of {number_label(2**searched, 2)}")
    return [Items([f"{text}." for text in texts])] if texts else ["Nothing."]


def _method(record: Record) -> list[Block]:
    """Write the section "Method": how the priors were compared, the rules of the findings, versions and notes."""
    view = record.view
    paragraph = [
        "Each prior's scale was varied in turn. Far scales, moved bounds and Student-t tails were tried where the "
        f'posterior pointed to them. In "{WEAK}", every scale is {policy.WEAK} times as wide, or its prior about flat.',
        f"Priors were compared by {words.criterion_in_words(view)}, on {words.tested(view)}.",
        *(words.capitalised(remark.fact) for remark in remarks.remarks(view)),
        words.METHODS_IN_WORDS[view.data.attrs["method"]],
        f"The findings needed {counted(int(view.data.attrs['fits']), 'new fit')}.",
    ]
    rules = [
        f"conflict: a wider prior raises the log marginal likelihood by over {policy.CONFLICT:g}.",
        f"change: another scale predicts better by over {policy.CLEARLY_WORSE:g} nats.",
        "sensitive: halving or doubling its scale, or a change that the posterior pointed to, is not rejected by the "
        f"data and moves a quantity by over {policy.LARGE_MOVE} standard deviations, changes its interval's width by a "
        f"factor of {policy.WIDER}, or moves it half as far and changes whether its interval covers the null value.",
        "harmless: none of these. A scale further off can still tip a conclusion, and the scenarios do not count here.",
    ]
    result: list[Block] = [" ".join(paragraph), Items(rules)]
    result.append(f"Software: {record.provenance['versions']}. Seed: {record.provenance['seed']}.")
    notes = words.worth_reading(view, record.notes)
    return [*result, Heading("Notes", 3), Items(notes)] if notes else result
