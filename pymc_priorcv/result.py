"""What a sweep or a search returns."""

import os
import warnings
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import pandas as pd
import xarray as xr

from .errors import PriorSelectionWarning
from .grid import is_kept
from .model.candidate import Candidate
from .model.editing import writing
from .model.editing.centring import as_reported
from .model.graph.program import building
from .presentation import estimates, html, report, storage, tables, verdict
from .presentation.plots.diagnostics import plot_diagnostics
from .presentation.plots.losses import plot_losses
from .presentation.plots.paths import plot_paths
from .presentation.plots.pointwise import plot_pointwise
from .presentation.view import View
from .questions.sweep import Sweep

#: A row number of the table, a dict of values, a label from ``compare()``, "best" or "current".
Which = int | str | Mapping[str, Any]


class PriorSelection:
    """The result of :func:`select_prior` or :func:`optimize_prior`. Print it for the verdict.

    A result from :func:`load` has everything but the models and their posteriors.
    """

    def __init__(
        self, data: xr.Dataset, notes: Sequence[str], sweep: Sweep | None = None, rows: Sequence[Candidate] = ()
    ) -> None:
        self._view, self._notes, self._sweep, self._rows = View(data), tuple(notes), sweep, list(rows)
        if sweep and sweep.space.current:
            self._rows.append(sweep.space.current)

    @property
    def best(self) -> dict[str, Any]:
        """``{key: value}`` of the best reliable candidate. Raises ValueError when none is reliable.

        Where unreliable candidates may be better, the sweep warns, and the verdict calls this one only leading.
        """
        row = self._find("best")
        return dict(self._rows[row].row) if self._rows else self._view.values(row)

    @cached_property
    def table(self) -> pd.DataFrame:
        """One row per candidate: its keys, each criterion, and its difference from the best in nats."""
        return tables.table(self._view)

    @cached_property
    def diagnostics(self) -> pd.DataFrame:
        """One row per candidate: what ``reliable`` rests on, and the ``problem`` where there is one."""
        return tables.diagnostics(self._view)

    @cached_property
    def estimates(self) -> pd.DataFrame:
        """One row per candidate and quantity: ``mean``, ``sd``, a 95% interval, ``p_positive`` and the mean's ``mcse``.

        What cannot be trusted is NaN. A current prior that the grid lacks follows as the candidate ``len(table)``.
        """
        return estimates.table(self._view)

    @property
    def notes(self) -> list[str]:
        """Every warning, and why any value is NaN."""
        return list(self._notes)

    @property
    def expansion(self) -> xr.Dataset | None:
        """``mle``, ``A``, ``B`` and ``C`` on the parameters' own scale, or None where WAICR does not hold."""
        if "mle" not in self._view.data:
            return None
        tensors = self._view.data[["mle", "A", "B", "C"]].copy(deep=True)
        tensors.attrs = {"coordinates": "the model's own, untransformed parameters"}
        return tensors

    @cached_property
    def best_model(self) -> Any:
        """A plain PyMC model with the chosen prior."""
        return self.model("best")

    @cached_property
    def best_idata(self) -> Any:
        """The posterior of ``best_model``, with ``log_likelihood``. Made on first use."""
        return self.idata("best")

    @property
    def bambi_priors(self) -> dict[str, Any]:
        """For a Bambi model: all its priors with the chosen values, to pass as ``priors=``."""
        source = self._live().space.source
        if source.bambi is None or source.keys is None:
            raise ValueError("bambi_priors needs a result of a Bambi model. Use best or best_model.")
        if source.keys.multiples & set(self.best):
            raise ValueError("A multiple of a hyperprior cannot be written as a bmb.Prior. Use best_model.")
        targets = [(source.keys.target(key), value) for key, value in self.best.items() if not is_kept(value)]
        changes = {(target.variable.name, target.path): value for target, value in targets}
        with building():
            return source.bambi.changed(self._swept("best")[0], changes)

    @property
    def model_config(self) -> dict[str, Any]:
        """The chosen priors as pymc-extras' ``Prior`` objects, within a copy of the model's own ``model_config``."""
        with building():
            return writing.model_config(*self._swept("best"), self._live().space.source.priors)

    def code(self, candidate: Which = "best") -> str:
        """Lines of PyMC code that give the model a candidate's prior."""
        with building():
            return writing.code(*self._swept(candidate))

    def report(self) -> str:
        """A paragraph on the method and a sensitivity table, in Markdown."""
        return writing.Text(report.as_markdown(self._view))

    def _swept(self, candidate: Which) -> tuple[Any, list[str]]:
        """A candidate's model, and the names of the variables that its keys change."""
        space, chosen = self._live().space, self._rows[self._find(candidate)]
        if (keys := space.source.keys) is None:
            raise ValueError("The model came from a function. Call that with the values of best.")
        return space.model(chosen), [keys.target(key).variable.name for key in chosen.row]

    def model(self, candidate: Which) -> Any:
        """A plain PyMC model with any candidate's prior."""
        space = self._live().space
        with building():
            return as_reported(space.model(self._rows[self._find(candidate)]))

    def idata(self, candidate: Which) -> Any:
        """Any candidate's posterior with ``log_likelihood``, for ArviZ. Costs at most one fit."""
        idata, problem = self._live().idata(self._rows[self._find(candidate)])
        if problem:
            warnings.warn(f"This fit cannot be trusted: {problem}.", PriorSelectionWarning, stacklevel=2)
        return idata

    def compare(self, max_rows: int | None = 20) -> pd.DataFrame:
        """A frame for ``az.plot_compare``: the best, then up to ``max_rows`` spread over the ranks."""
        if max_rows is not None and max_rows < 1:
            raise ValueError(f"max_rows must be at least 1, or None for all; got {max_rows}.")
        return tables.comparison(self._view, max_rows)

    def elpd(self, candidate: Which = "best") -> Any:
        """A candidate's pointwise scores as ArviZ's ``ELPDData``, for ``az.compare`` with other models."""
        row = self._find(candidate)
        scores = tables.elpd(self._view, row)
        if problem := self._view.data["problem"].to_numpy()[row]:
            warnings.warn(f"These scores cannot be trusted: {problem}.", PriorSelectionWarning, stacklevel=2)
        return scores

    def plot(self, criteria: Sequence[str] | str = (), *, ax: Any = None) -> Any:
        """Plot each candidate's loss against the best, with further ``criteria`` overlaid.

        One key gives a curve, two a heat map, more a profile each, and families a dot plot.
        """
        return plot_losses(self._view, _listed(criteria), ax)

    def plot_diagnostics(self, key: str | None = None, *, ax: Any = None) -> Any:
        """Plot the weights' diagnostics or the error of integration, and WAICR's reach, along one key."""
        return plot_diagnostics(self._view, key, ax)

    def plot_paths(
        self, var_names: Sequence[str] | str | None = None, key: str | None = None, *, ax: Any = None
    ) -> Any:
        """Plot how the quantities, or other variables, move along one key."""
        return plot_paths(self._view, _listed(var_names) if var_names else None, key, ax)

    def plot_pointwise(self, first: Which = "best", second: Which | None = None, *, ax: Any = None) -> Any:
        """Plot each observation's or group's part in the difference between two candidates.

        ``second`` defaults to the current prior, or to the worst candidate when that is ``first``.
        """
        return plot_pointwise(self._view, first, second, ax)

    def save(self, path: str | os.PathLike) -> None:
        """Write one netCDF file, which :func:`load` reads back."""
        storage.write(path, self._view.data, self._notes)

    def __repr__(self) -> str:
        return verdict.as_text(verdict.verdict(self._view, self._notes))

    def _repr_html_(self) -> str:
        return html.as_html(self._view, verdict.verdict(self._view, ()), verdict.worth_reading(self._view, self._notes))

    def _find(self, candidate: Which) -> int:
        if isinstance(candidate, str) and candidate == "best" and not self._view.decided:
            raise ValueError(verdict.cautions(self._view)[0])
        if isinstance(candidate, Mapping):
            for number, row in enumerate(c.row for c in self._rows):
                if row.keys() == candidate.keys() and all(row[key] is candidate[key] for key in row):
                    return number
        return self._view.find(candidate)

    def _live(self) -> Sweep:
        if self._sweep is None:
            raise ValueError("A loaded result holds no model. Put the values of best into your own, and sample it.")
        return self._sweep


def conclude(
    sweep: Sweep, rows: Sequence[Candidate], data: xr.Dataset, notes: list[str], doubts: list[str]
) -> PriorSelection:
    """Warn of each doubt, from the user's own line, and wrap the dataset."""
    doubts = doubts + verdict.cautions(View(data))
    for doubt in doubts:
        warnings.warn(doubt, PriorSelectionWarning, stacklevel=3)
    return PriorSelection(data, doubts + notes, sweep, rows)


def load(path: str | os.PathLike) -> PriorSelection:
    """Read a result written by :meth:`PriorSelection.save`, on either PyMC stack."""
    return PriorSelection(*storage.read(path))


def _listed(names: Sequence[str] | str) -> list[str]:
    return [names] if isinstance(names, str) else list(names)
