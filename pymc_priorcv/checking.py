"""Check every prior of a model, with no grid."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd

from .checks.audit import Audit, chosen_priors, criterion_for, only_unscored
from .checks.ranges import first_rows
from .clock import Clock
from .errors import PriorSelectionWarning, counted, listing, unknown
from .model.editing.scales import Scale
from .model.editing.source import Source
from .model.graph.program import building
from .model.space import Space
from .presentation import html, units, verdict
from .presentation.findings import Finding, Kind
from .presentation.plots.findings import plot_findings
from .presentation.view import View
from .questions.sweep import PathLike, Sweep
from .result import PriorSelection
from .settings import make_settings
from .targets.forecasts import split_for

#: The summary spells out this many findings, and names this many untested priors.
_SPELT_OUT, _UNTESTED_NAMED = 8, 4
#: The findings that call for attention, the gravest first.
_HEADINGS = {Kind.CONFLICT: "Conflict", Kind.CHANGE: "Change", Kind.SENSITIVE: "Depends", Kind.UNKNOWN: "Unknown"}


class PriorCheck:
    """The result of :func:`check_priors`. Print it for a summary, and index it by a key for that prior's sweep.

    Attributes
    ----------
    untested : dict
        The priors that could not be varied or that reach no data, with the reason.
    notes : list of str
        Every warning, and why any value is NaN.

    Examples
    --------
    The examples of the members continue from this one.

    >>> import pymc as pm
    >>> import pymc_priorcv as pcv
    >>> with pm.Model() as model:
    ...     mu = pm.Normal("mu", 0, 10)
    ...     y = pm.Normal("y", mu, 1, observed=[0.3, -0.4, 1.1, 0.6, 0.2, 0.9, -0.1, 0.5, 1.4, 2.0])
    >>> check = pcv.check_priors(model, progressbar=False)
    >>> print(check)
    Checked:  1 prior by loo on 10 observations, with integration and no sampling
    Harmless: mu.sigma
    """

    def __init__(
        self,
        findings: Mapping[str, Finding],
        selections: Mapping[str, Callable[[], PriorSelection]],
        untested: Mapping[str, str],
        notes: Sequence[str],
        overall: View,
        indirect: Mapping[str, Sequence[str]] | None = None,
    ) -> None:
        by_falling_shift = sorted(findings, key=lambda key: -findings[key].least_shift)
        self._findings = {key: findings[key] for key in by_falling_shift}
        self._selections = dict(selections)
        self._opened: dict[str, PriorSelection] = {}
        #: The rows of all of the priors together.
        self._overall = overall
        #: The priors that are checked at those that set their scale.
        self._indirect = dict(indirect or {})
        self.untested = dict(untested)
        self.notes = list(notes)

    @cached_property
    def table(self) -> pd.DataFrame:
        """The finding on each prior.

        Returns
        -------
        pandas.DataFrame
            One row per key, by falling ``shift``. That is the largest move of any ``quantity`` when the prior's scale
            is halved or doubled, in posterior sds, and ``mcse`` is its numerical error. ``gain`` is how many nats
            better the best scale predicts, with its standard error ``dse``. Then come the ``finding`` and ``advice``,
            and ``gain_mcse``, the numerical error of ``gain``.

        Examples
        --------
        >>> check.table.loc["mu.sigma", "finding"]
        'harmless'
        """
        rows = [
            (f.shift, f.mcse, f.quantity, f.gain, f.dse, f.kind.value, f.advice, f.gain_mcse)
            for f in self._findings.values()
        ]
        columns = ["shift", "mcse", "quantity", "gain", "dse", "finding", "advice", "gain_mcse"]
        return pd.DataFrame(rows, pd.Index(list(self._findings), name="key"), columns)

    def __getitem__(self, key: str) -> PriorSelection:
        """Give the sweep along one prior's scale.

        A finding needs only differences between scales. Where that left the scores themselves unreliable, they are
        completed now, which may take fits, unless the check had ``max_fits`` or ``max_time``.

        Parameters
        ----------
        key : str
            A key from the index of ``table``.

        Returns
        -------
        PriorSelection

        Examples
        --------
        >>> check["mu.sigma"].plot_paths().get_title()
        'mu'
        """
        if key not in self._selections:
            raise KeyError(*unknown("key of this check", key, self._selections).args)
        if key not in self._opened:
            self._opened[key] = self._selections[key]()
        return self._opened[key]

    def plot(self, *, ax: Any = None) -> np.ndarray:
        """Plot how far each prior moves the estimates, and what its best scale would gain in prediction.

        Parameters
        ----------
        ax : array of two matplotlib Axes, optional
            Where to draw. By default, a new figure.

        Returns
        -------
        array of two matplotlib Axes

        Examples
        --------
        >>> shifts, gains = check.plot()
        """
        return plot_findings(self._findings, ax)

    def _lines(self) -> list[verdict.Line]:
        """The summary: the findings that call for attention, the gravest first, and then the rest by name."""
        lines = [("Checked", f"{counted(len(self._findings), 'prior')} {verdict.basis(self._overall)}")]
        lines += units.lines(self._overall)

        alarms = []
        for kind, heading in _HEADINGS.items():
            alarms += [(heading, f"{key}: {found.advice}") for key, found in self._of_kind(kind).items()]
        lines += alarms[:_SPELT_OUT]
        if len(alarms) > _SPELT_OUT:
            lines.append(("More", f"{len(alarms) - _SPELT_OUT} in .table"))

        harmless = self._of_kind(Kind.HARMLESS)
        lines += [("Close", f"{key}: {found.advice}") for key, found in harmless.items() if found.rivals]
        if clear := {key: found for key, found in harmless.items() if not found.rivals}:
            text = listing(clear)
            if unjudged := [key for key, found in clear.items() if np.isnan(found.gain)]:
                text += f" (prediction could not be judged{'' if len(unjudged) == len(clear) else ' for some'})"
            lines.append(("Harmless", text))
        if self._indirect:
            routes = [f"{name} (through {listing(setters)})" for name, setters in self._indirect.items()]
            lines.append(("Indirect", listing(routes, _UNTESTED_NAMED)))
        if self.untested:
            reasons = [f"{name} ({why})" for name, why in self.untested.items()]
            lines.append(("Untested", listing(reasons, _UNTESTED_NAMED)))
        return lines + verdict.time_line(self._overall)

    def _of_kind(self, kind: Kind) -> dict[str, Finding]:
        return {key: found for key, found in self._findings.items() if found.kind is kind}

    def __repr__(self) -> str:
        return verdict.as_text(self._lines())

    def _repr_html_(self) -> str:
        table = [["key", "shift", "mcse", "quantity", "gain", "dse", "finding"]]
        for key, found in self._findings.items():
            shift, mcse, gain, dse = (f"{number:.2f}" for number in (found.shift, found.mcse, found.gain, found.dse))
            table.append([key, shift, mcse, found.quantity, gain, dse, found.kind.value])
        return html.page(self._lines(), "Every prior", table, self.notes)


def check_priors(
    model: Any,
    idata: Any = None,
    quantities: Any = None,
    *,
    method: str = "auto",
    var_names: Sequence[str] | None = None,
    groups: Any = None,
    cv: Any = None,
    max_time: float | None = None,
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
        An MCMC fit of the model. The check starts from its draws, which settle most priors with no new fit.
    quantities
        The conclusions: names of variables, or ``{label: function}``. By default, the top-level parameters.
    method, var_names, groups, cv, max_time, executor, checkpoint, random_seed, progressbar
        As in :func:`select_prior`.
    **options
        ``max_fits``, ``max_refits``, ``draws``, ``tune``, ``chains``, ``cores`` and ``target_accept``,
        as in :func:`select_prior`.

    Returns
    -------
    PriorCheck
        A finding on each prior. Print it for a summary.

    Examples
    --------
    This prior is narrow, and far from the data.

    >>> import pymc as pm
    >>> import pymc_priorcv as pcv
    >>> with pm.Model() as model:
    ...     mu = pm.Normal("mu", -1, 0.2)
    ...     y = pm.Normal("y", mu, 1, observed=[0.3, -0.4, 1.1, 0.6, 0.2, 0.9, -0.1, 0.5, 1.4, 2.0])
    >>> print(pcv.check_priors(model, progressbar=False))
    Checked:  1 prior by loo on 10 observations, with integration and no sampling
    Conflict: mu.sigma: in conflict with the data: check its centre, or widen it. ...
    """
    clock = Clock(max_time)
    settings = make_settings(None, (), method, random_seed, has_folds=cv is not None, has_quantities=True, **options)
    settings = replace(settings, auditing=True)
    source = Source(model)
    if source.keys is None:
        assert source.function is not None
        source = Source(source.function())
    keys = source.keys
    assert keys is not None
    with building():
        coverage = chosen_priors(keys, var_names)
        scales, untested = coverage.scales, coverage.untested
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
        clock,
    )
    if not (sweep.problem.quantities and sweep.problem.quantities.owners):
        raise ValueError("The model's parameters are too many to follow. Name some quantities.")
    sweep.problem.quantities.needed = sweep.problem.quantities.needed or "median"
    audit = Audit(sweep, {scale: only_unscored(keys, scale, var_names) for scale in scales})
    with sweep.store.runner.showing(progressbar):
        audit.run()
    by_design = {note for scale in scales for note in keys.held_fixed(scale.key, [])}
    overall, notes, doubts = audit.finish()
    notes = [note for note in notes if note not in by_design]
    for doubt in doubts:
        warnings.warn(doubt, PriorSelectionWarning, stacklevel=2)

    findings = {scale.key: audit.outcomes[scale].finding for scale in scales}
    selections = {scale.key: partial(_selection, audit, scale, doubts + notes, progressbar) for scale in scales}
    return PriorCheck(findings, selections, untested, doubts + notes, View(overall), coverage.indirect)


def _selection(audit: Audit, scale: Scale, notes: list[str], progressbar: bool) -> PriorSelection:
    data, own_notes = audit.sweep_along(scale, progressbar)
    return PriorSelection(data, list(dict.fromkeys(notes + own_notes)), audit.sweep, audit.outcomes[scale].rows)
