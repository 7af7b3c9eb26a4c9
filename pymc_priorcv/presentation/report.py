"""A paragraph on what was done, and a sensitivity table, in Markdown."""

import re

import numpy as np

from ..criteria import Scale
from ..errors import counted
from ..grid import number_label
from ..policy import AS_GOOD, INTERVAL
from . import estimates, verdict
from .view import View

#: The table has room for this many priors, and this many quantities.
_ROWS, _QUANTITIES = 12, 3
_NAMES = {
    "cv": "cross-validation",
    "loo": "leave-one-out cross-validation",
    "iscv": "leave-one-out cross-validation",
    "waicr": "WAICR, an asymptotic approximation to cross-validation",
    "waicrs": "WAICRS, an asymptotic approximation to cross-validation",
    "free_energy": "their marginal likelihood",
    "generalization": "their predictions of held-out data",
}
_ROUTES = {
    "integrate": "The posteriors were computed by numerical integration, with expectation propagation for any terms "
    "that are not Gaussian.",
    "reweight": "The posteriors were computed by importance sampling from the pooled draws of MCMC fits.",
    "refit": "Each prior's posterior was sampled by MCMC.",
}


def as_markdown(view: View) -> str:
    return f"{_paragraph(view)}\n\n{_table(view)}"


def _paragraph(view: View) -> str:
    doubted = int((~view.reliable[view.rows]).sum())
    keys = ", ".join(map(_escaped, view.axes))
    work = f"We searched over {keys}" if view.tuned else f"We compared {counted(len(view.rows), 'setting')} of {keys}"
    name = _NAMES.get(view.criterion, view.kind.title)
    if view.kind.scale is Scale.UNITS and view.data.attrs["unit_noun"] == "group":
        name = name.replace("one-out", "one-group-out")
    sentences = [f"{work} by {name}, on {verdict.tested(view)}, with pymc\\_priorcv. The other priors were held fixed."]
    sentences += [] if view.kind.asymptotic else [_ROUTES[view.data.attrs["method"]]]
    if doubted:
        sentences.append(f"{doubted} of the {len(view.rows)} settings scored failed its checks, and are not reported.")
    if view.decided and not view.by_elimination:
        good = int((view.reliable & (view.gap <= AS_GOOD))[view.rows].sum()) - 1
        sentences.append(
            f"The best score was at {_escaped(view.name(view.best))}, with {counted(good, 'other setting')} within "
            f"{AS_GOOD} nats of it. That score is optimistic, since the same data chose it."
        )
        sentences += [f"{_escaped(text[0].upper() + text[1:])}." for _, text in estimates.line(view)]
    else:
        sentences.append("No setting could be named the best.")
    if view.data.attrs.get("ordered"):
        sentences.append("The data appear to be ordered in time, so the scores measure interpolation, not forecasts.")
    return " ".join(sentences)


def _table(view: View) -> str:
    rows = view.in_order(view.rows[view.reliable[view.rows]], 0)
    rows = rows[np.unique(np.linspace(0, len(rows) - 1, min(len(rows), _ROWS)).round().astype(int))]
    priors = view.data["prior"].to_numpy()
    same = (priors == priors[-1]) | np.isclose(view.positions, view.positions[-1], rtol=1e-9, atol=0).all(1)
    current = None if view.current is None else int(np.argmax(same))
    marked = [row for row in (view.best, current) if row is not None and view.reliable[row]]
    rows = view.in_order(np.union1d(rows, marked).astype(int), 0)
    columns = {
        "Prior": [_escaped(view.name(row)) + " (current)" * bool(row == current != view.current) for row in rows],
        "Difference in nats (± standard error)": [
            f"{0.0 - view.gap[row]:.2f}" + f" ± {view.dse[row]:.2f}" * bool(view.dse[row] > 0) for row in rows
        ],
    }
    if "estimate" in view.data and len(rows):
        moves = estimates.Moves.of(view, rows, view.best)
        for quantity in np.sort(np.argsort(-np.nan_to_num(moves.size), kind="stable")[:_QUANTITIES]):
            values = view.data["estimate"].sel(statistic=["mean", "lower", "upper"]).to_numpy()[rows, quantity]
            texts = [["withheld" if np.isnan(x) else number_label(x) for x in row] for row in values]
            heading = f"{_escaped(moves.labels[quantity])}: mean ({INTERVAL:.0%} interval)"
            columns[heading] = [f"{mean} ({lower} to {upper})" for mean, lower, upper in texts]
    lines = [list(columns), ["---"] * len(columns), *zip(*columns.values())]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _escaped(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|$#&~])", r"\\\1", " ".join(text.split()))
