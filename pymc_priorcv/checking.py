"""Check every prior of a model, with no grid."""

import warnings
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from .errors import PriorSelectionWarning, counted, listing, unknown
from .grid import Grid
from .model.editing.source import Source
from .model.graph.program import building
from .model.space import Space
from .presentation import html, verdict
from .presentation.findings import Finding, Kind, finding
from .presentation.plots.findings import plot_findings
from .presentation.view import View
from .questions import dataset
from .questions.audit import Audit, chosen_priors, criterion_for, first_rows, log_evidence_along
from .questions.sweep import PathLike, Sweep
from .result import PriorSelection
from .settings import make_settings
from .targets.forecasts import split_for

#: The summary spells out this many findings.
_SPELT_OUT = 8


class PriorCheck:
    """The result of :func:`check_priors`. Print it for a summary, and index it by a key for that prior's sweep.

    Attributes
    ----------
    untested : dict
        The priors that could not be varied, with the reason.
    notes : list of str
    """

    def __init__(
        self,
        findings: Mapping[str, Finding],
        selections: Mapping[str, PriorSelection],
        untested: Mapping[str, str],
        notes: Sequence[str],
        overall: View,
    ) -> None:
        self._findings = dict(sorted(findings.items(), key=lambda item: -item[1].least_shift))
        self._selections, self._overall = dict(selections), overall
        self.untested, self.notes = dict(untested), list(notes)

    @cached_property
    def table(self) -> pd.DataFrame:
        """One row per prior, by falling ``shift``: the ``quantity`` that moves, the ``gain``, and ``advice``."""
        rows = [(x.shift, x.mcse, x.quantity, x.gain, x.dse, x.kind.value, x.advice) for x in self._findings.values()]
        columns = ["shift", "mcse", "quantity", "gain", "dse", "finding", "advice"]
        return pd.DataFrame(rows, pd.Index(list(self._findings), name="key"), columns)

    def __getitem__(self, key: str) -> PriorSelection:
        if key not in self._selections:
            raise KeyError(*unknown("key of this check", key, self._selections).args)
        return self._selections[key]

    def plot(self, *, ax: Any = None) -> np.ndarray:
        """Two panels: how far each prior moves the estimates, and what its best scale would gain in prediction."""
        return plot_findings(self._findings, ax)

    def _lines(self) -> list[tuple[str, str]]:
        lines = [("Checked", f"{counted(len(self._findings), 'prior')} {verdict.basis(self._overall)}")]
        alarms = [(key, x) for kind in Kind for key, x in self._findings.items() if x.kind is kind]
        harmless = {key: x for key, x in alarms if x.kind is Kind.HARMLESS}
        alarms = [(key, x) for key, x in alarms if key not in harmless]
        headings = {Kind.SENSITIVE: "Depends"}
        lines += [(headings.get(x.kind, x.kind.value.title()), f"{key}: {x.advice}") for key, x in alarms[:_SPELT_OUT]]
        lines += [("More", f"{len(alarms) - _SPELT_OUT} in .table")] * (len(alarms) > _SPELT_OUT)
        if harmless:
            unjudged = " (prediction could not be judged)" * any(np.isnan(x.gain) for x in harmless.values())
            lines.append(("Harmless", listing(harmless) + unjudged))
        if self.untested:
            lines.append(("Untested", listing((f"{name} ({why})" for name, why in self.untested.items()), 4)))
        return lines + verdict.time_line(self._overall)

    def __repr__(self) -> str:
        return verdict.as_text(self._lines())

    def _repr_html_(self) -> str:
        rows = [
            (key, f"{x.shift:.2f}", f"{x.mcse:.2f}", x.quantity, f"{x.gain:.2f}", f"{x.dse:.2f}", x.kind.value)
            for key, x in self._findings.items()
        ]
        return html.page(self._lines(), "Every prior", [("key", *self.table.columns[:-1]), *rows], self.notes)


def check_priors(
    model: Any,
    idata: Any = None,
    quantities: Any = None,
    *,
    method: str = "auto",
    var_names: Sequence[str] | None = None,
    groups: Any = None,
    cv: Any = None,
    executor: Executor | None = None,
    checkpoint: PathLike | None = None,
    random_seed: Any = None,
    progressbar: bool = True,
    **options: Any,
) -> PriorCheck:
    """Find which priors matter: for the conclusions, and for prediction.

    Each prior's scale is varied about its centre, one prior at a time.

    Parameters
    ----------
    model
        As in :func:`select_prior`. A function is called with its defaults.
    idata
        An MCMC fit of the model. It saves a fit wherever the check samples.
    quantities
        The conclusions: names of variables, or ``{label: function}``. By default, the top-level parameters.
    **options
        ``max_fits``, ``max_refits``, ``draws``, ``tune``, ``chains``, ``cores`` and ``target_accept``.
        These and the other arguments are as in :func:`select_prior`.
    """
    settings = make_settings(None, (), method, random_seed, has_folds=cv is not None, has_quantities=True, **options)
    settings = replace(settings, auditing=True)
    source = Source(model)
    if source.keys is None:
        assert source.function is not None
        source = Source(source.function())
    keys = source.keys
    assert keys is not None
    with building():
        scales, untested = chosen_priors(keys, var_names)
        if not scales:
            reasons = listing(f"{name} ({why})" for name, why in untested.items())
            raise ValueError(f"No prior has a scale that can be varied: {reasons}. Give select_prior a grid.")
        space = Space(source, first_rows(keys, scales), var_names, groups, split=split_for(cv))
    sweep = Sweep(
        space,
        replace(settings, criterion=criterion_for(space, settings)),
        None,
        idata,
        executor,
        checkpoint,
        cv,
        quantities,
    )
    if not (sweep.problem.quantities and sweep.problem.quantities.owners):
        raise ValueError("The model's parameters are too many to follow. Name some quantities.")
    sweep.problem.quantities.needed = sweep.problem.quantities.needed or "median"
    audit = Audit(sweep, scales)
    with sweep.store.runner.showing(progressbar):
        problem, scores = audit.run()
    overall, notes, doubts = sweep.finish(problem, scores, Grid([{}] * len(problem.rows), []), expected=True)
    by_design = {note for scale in scales for note in keys.held_fixed(scale.key, [])}
    notes = [note for note in notes if note not in by_design]
    findings, selections = {}, {}
    for scale in scales:
        rows = audit.rows(scale)
        data = dataset.assemble(problem, rows, scores, audit.grid(scale), int(overall.attrs["fits"]))
        evidence = log_evidence_along(scale, data)[: len(rows)]
        data = data.drop_vars("log_evidence", errors="ignore").assign_attrs(ordered=overall.attrs["ordered"])
        findings[scale.key] = finding(View(data), sorted(audit.steps[scale]), evidence)
        selections[scale.key] = PriorSelection(data, doubts + notes, sweep, rows)
    for doubt in doubts:
        warnings.warn(doubt, PriorSelectionWarning, stacklevel=2)
    return PriorCheck(findings, selections, untested, doubts + notes, View(overall))
