"""The printed summary of a comparison, and its method in words."""

from collections.abc import Container, Mapping

import numpy as np
import pandas as pd

from pymc_priorcv.core import policy
from pymc_priorcv.core.errors import counted, listing
from pymc_priorcv.core.grid import number_label
from pymc_priorcv.output import remarks, words
from pymc_priorcv.output.view import View
from pymc_priorcv.output.words import Line, nats

from .ranking import Ranking

TITLE = "Comparison of models"
COLUMNS = (
    "se is the standard error of the elpd. elpd_diff is the difference from the best model, dse its standard error, "
    "and mcse its numerical error. rmse and mae are the root mean square and mean absolute errors of the predictive "
    "mean, crps is the continuous ranked probability score, and brier the Brier score: lower is better. coverage is "
    f"the share of observations within their {policy.PREDICTION_INTERVAL:.0%} intervals. It is higher for counts, "
    "whose intervals include their ends."
)
#: With fewer units than this, the normal approximation to a difference is rough.
_FEW_UNITS = 100
#: So many models, and so many quantities, get a line.
_MODELS, _QUANTITIES = 8, 3


def lines(ranking: Ranking, views: Mapping[str, View], estimates: pd.DataFrame | None) -> list[Line]:
    """Return the printed summary, as (heading, text) lines."""
    view, rivals = ranking.first, range(1, int(ranking.reliable.sum()))
    result = [("Best", _verdict(ranking)), *(_on_rival(ranking, row) for row in rivals[:_MODELS])]
    result += [("Few units", text) for row in rivals[:_MODELS] if (text := _on_carriers(ranking, row))]
    for name in np.array(ranking.names)[~ranking.reliable]:
        why = views[name].problems[0] or "some scores cannot be trusted"
        result.append(("Unknown", f"{name} is not ranked, and may be better: {why}"))
    if estimates is not None:
        trusted = estimates[estimates["model"].isin(np.array(ranking.names)[ranking.reliable])]
        shared = [(label, rows) for label, rows in trusted.groupby("quantity", sort=False) if len(rows) > 1]
        worse = np.array(ranking.names)[ranking.is_clearly_worse].tolist()
        result += [("Estimate", _on_quantity(str(label), rows, worse)) for label, rows in shared[:_QUANTITIES]]
    result.append(
        ("Compared", f"{counted(len(views), 'model')} by {words.criterion_in_words(view)}, on {words.tested(view)}")
    )
    count = len(np.unique(view.data["cluster"])) if "cluster" in view.data else view.data.sizes["unit"]
    if len(rivals) and count < _FEW_UNITS:
        result.append(("Caution", f"with under {_FEW_UNITS} units, the standard errors are rough, and often too small"))
    by_line: dict[Line, list[str]] = {}
    for name, own in views.items():
        for line in [*words.stop_line(own), *remarks.lines(own), *words.time_line(own)]:
            by_line.setdefault(line, []).append(name)
    for (heading, text), names in by_line.items():
        result.append((heading, text if len(names) == len(views) else f"in {listing(names)}, {text}"))
    return result + words.on_nats(result)


def _verdict(ranking: Ranking) -> str:
    names, count = np.array(ranking.names), int(ranking.reliable.sum())
    if count < 2:
        return "not known, since fewer than two models could be judged"
    among = "" if count == len(names) else "of those that could be judged, "
    close = names[1:count][~ranking.is_clearly_worse[1:count]]
    if not len(close):
        return f"{among}{names[0]} predicts clearly better than {names[1] if count == 2 else 'every other'}"
    return f"{among}{names[0]} leads, but the data cannot tell it from {listing(close)}"


def _on_rival(ranking: Ranking, row: int) -> Line:
    own, is_worse = ranking.table.iloc[row], ranking.is_clearly_worse[row]
    error = f"± {nats(own['dse'])}" if np.isfinite(own["dse"]) else "with no standard error"
    text = f"{ranking.names[row]} is {nats(-own['elpd_diff'])} nats behind ({error})"
    if -own["elpd_diff"] < policy.DECISIVE * own["mcse"]:
        text += f", which is within the numerical error of {nats(own['mcse'])}"
    elif policy.DECISIVE * own["dse"] < -own["elpd_diff"] < policy.CLEAR_LEAD:
        text += f", and under {policy.CLEAR_LEAD:g} nats is too little to rely on"
    return "Worse" if is_worse else "Not clear", text


def _on_carriers(ranking: Ranking, row: int) -> str:
    """Say which few units give most of a notable lead, and what is left without them, or return ""."""
    gaps, units = ranking.gaps[row], ranking.carriers(row)
    if -gaps.sum() < policy.CLEAR_LEAD or not len(units):
        return ""
    rest, labels = -np.delete(gaps, units).sum(), ranking.first.data["unit"].values[units]
    left = f"it leads by {nats(rest)}" if rest >= 0 else f"it trails by {nats(-rest)}"
    lead = f"the lead of {ranking.names[0]} over {ranking.names[row]}"
    others = len(gaps) - len(units)
    return f"over half of {lead} comes from {listing(labels, len(labels))}. On the other {others:,}, {left}"


def _on_quantity(label: str, rows: pd.DataFrame, worse: Container[str]) -> str:
    """Give a quantity under the two models in which it is least and greatest, and mark any that is clearly worse."""
    known = rows.dropna(subset="mean").sort_values("mean")
    if len(known) < 2:
        return f"{label} is withheld under {listing(rows['model'][rows['mean'].isna()])}"
    texts = []
    for own in known.iloc[[0, -1]].itertuples():
        interval = f" ({number_label(own.lower)} to {number_label(own.upper)})" if np.isfinite(own.upper) else ""
        model = f"{own.model}{' (a clearly worse model)' if own.model in worse else ''}"
        texts.append(f"{number_label(own.mean)}{interval} under {model}")
    return f"{label} runs from {texts[0]} to {texts[1]}"


def method(ranking: Ranking) -> str:
    view = ranking.first
    return (
        f"We compared the models by {words.criterion_in_words(view)}, on {words.tested(view)}, with pymc_priorcv. The "
        "elpd is the sum of the log predictive densities of what was held out, so that higher is better. Differences "
        "are paired, and a figure after ± is a standard error over data sets that allows for groups and time. A model "
        f"is called better if it leads by over {policy.CLEAR_LEAD:g} nats and by over two errors. p_worse is the "
        "normal approximation to the probability that a model predicts worse than the best, and the weights are those "
        "of stacking, which are no probabilities."
    )
