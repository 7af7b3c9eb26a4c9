"""The section "Method" of a check's appendix: what was done, by which rules, and how precisely."""

import numpy as np

from pymc_priorcv.core import policy
from pymc_priorcv.core.errors import counted
from pymc_priorcv.core.grid import number_label
from pymc_priorcv.model.editing.paths import ODDS_PER_STEP
from pymc_priorcv.output import remarks, words
from pymc_priorcv.output.document import Block, Heading, Items, Table
from pymc_priorcv.output.estimates import Moves

from .layout import WEAK, shown_rows
from .record import Record

_VARIED = (
    "Each prior's scale was halved and doubled in turn about its centre, and the odds of a mixture's first part were "
    f"divided and multiplied by {ODDS_PER_STEP}. Far scales, moved bounds and Student-t tails were tried where the "
    f'posterior pointed to them. In "{WEAK}", every scale is at least {policy.WEAK} times as wide, or its prior about '
    f"flat. Tipping points were sought up to a factor of {policy.TIPPING_FACTOR}, or less where that is stated, one "
    "prior at a time, and interpolated between computed posteriors."
)
_RULES = [
    f"The data allow a variation unless its log Bayes factor against the current prior is below -{policy.CONFLICT:g}, "
    f"or it predicts worse by over {policy.CLEARLY_WORSE:g} nats and two standard errors. A scenario is contradicted "
    f"if its log Bayes factor is below -{policy.CONFLICT:g} after allowing for its greater width.",
    f"conflict: a wider prior raises the log marginal likelihood by over {policy.CONFLICT:g}.",
    f"change: another scale predicts better by over {policy.CLEARLY_WORSE:g} nats.",
    "sensitive: a variation that the data allow flips a claim or an interval's cover of its null value, moves a "
    f"quantity by over {policy.LARGE_MOVE} posterior standard deviations, or changes its interval's width by a factor "
    f"of {policy.WIDER}.",
    "harmless: none of these. A scale further off can still tip a conclusion, and the scenarios do not count here.",
    "With V a quantity's posterior variance, its prior share is the larger of 1 - V / (its variance with every prior "
    "weak) and V / (its variance under the priors alone).",
]
_DIAGNOSTICS = (
    "Importance weights were accepted only with enough effective draws and a Pareto k below 0.7 (Vehtari, Simpson, "
    "Gelman, Yao and Gabry, 2024, Pareto smoothed importance sampling, JMLR 25). Otherwise a prior got a fit of its "
    f"own, or its estimates were withheld. A fit was used only with R-hat below {policy.RHAT_LIMIT}, allowing for "
    f"chance in short chains, and under {policy.DIVERGENT_LIMIT:.1%} of divergences."
)


def method(record: Record) -> list[Block]:
    """Write how the priors were varied and compared, the rules of the findings, the errors, versions and notes."""
    view, attrs = record.view, record.scenarios.attrs
    methods = dict.fromkeys([view.data.attrs["method"], *attrs["methods"].split()])
    computed = [words.METHODS_IN_WORDS[name] for name in methods]
    if len(computed) > 1:
        computed = [text.replace("The posteriors", "Some posteriors") for text in computed]
    paragraph = [
        f"Priors were compared by {words.criterion_in_words(view)}, on {words.tested(view)}.",
        *(words.capitalised(remark.fact) for remark in remarks.remarks(view)),
        *computed,
        *([_DIAGNOSTICS] if set(methods) != {"integrate"} else []),
        *(["The check started from the fit that was supplied."] if attrs["from_a_fit"] else []),
        f"The findings needed {counted(int(view.data.attrs['fits']), 'new fit')}.",
    ]
    result: list[Block] = [_VARIED, " ".join(paragraph), Items(_RULES), *_errors(record)]
    result.append(f"Software: {record.provenance['versions']}. Seed: {record.provenance['seed']}.")
    notes = words.worth_reading(view, record.notes)
    return [*result, Heading("Notes", 3), Items(notes)] if notes else result


def _errors(record: Record) -> list[Block]:
    """Tabulate the largest numerical standard error of each kind of figure, over the scenarios that are shown."""
    data = record.scenarios.isel(scenario=shown_rows(record.scenarios))
    moves, errors = Moves.of(data, np.arange(data.sizes["scenario"]), 0), data["estimate"].sel(statistic="mcse").values
    in_own_sds = errors / np.fmax(data["estimate"].sel(statistic="sd").values, moves.width).clip(1e-300)
    of_masses = data["estimate"].sel(statistic="p_mcse").values
    by_kind = {
        "A posterior mean, in standard deviations": in_own_sds[:, ~moves.is_claim],
        "The probability of a claim": errors[:, moves.is_claim],
        "The probability above a null value": of_masses[:, ~moves.is_claim],
        "A shift, in standard deviations": np.array([found.mcse for found in record.findings.values()]),
        "A gain, in nats": np.array([found.gain_mcse for found in record.findings.values()]),
        "A log Bayes factor": data["log_bayes_factor_mcse"].values,
    }
    rows = [["Figure", "Largest numerical standard error"]]
    for name, values in by_kind.items():
        if np.isfinite(values).any():
            largest = values[np.isfinite(values)].max()
            rows.append([name, number_label(largest, 1) if largest >= 1e-4 else "under 0.0001"])
    return [Table(rows)] if len(rows) > 1 else []
