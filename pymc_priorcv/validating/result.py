"""What a cross-validation returns."""

import os
import warnings
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pymc_priorcv.core import policy
from pymc_priorcv.core.errors import PriorSelectionWarning, counted, unknown
from pymc_priorcv.core.files import writable
from pymc_priorcv.core.settings import whole_number
from pymc_priorcv.engine.sampling.display import waiting
from pymc_priorcv.output import document, html, words
from pymc_priorcv.output.elpd import elpd_data
from pymc_priorcv.output.view import View

from . import plots, report, summary, tables
from .saving import first_draws, write_validation
from .validator import Validator

_PLOTS = ("predictions", "calibration", "scores", "influence")
#: A summary computes the scores and influence of at most so many values, if new draws take under so many seconds.
_PRINTED_VALUES, _PRINTED_SECONDS = 5000, 2.0
#: A file has so many draws of each prediction, or as many as make so many values.
_SAVED_DRAWS, _SAVED_VALUES = 1000, 5_000_000


class Validation:
    """The result of :func:`cross_validate`. Print it for a summary.

    Predictions, scores and influence are computed on first use, with no new fit. A result from :func:`load` has all
    of them, but no model.

    Attributes
    ----------
    notes : list of str
        Every warning, and what the scores do and do not measure.

    Examples
    --------
    The examples of the members continue from this one.

    >>> import pymc as pm
    >>> import pymc_priorcv as pcv
    >>> with pm.Model() as model:
    ...     mu = pm.Normal("mu", 0, 10)
    ...     y = pm.Normal("y", mu, 1, observed=[0.3, -0.4, 1.1, 0.6, 0.2, 0.9, -0.1, 0.5, 1.4, 4.0])
    >>> held_out = pcv.cross_validate(model, random_seed=1, progressbar=False)
    >>> print(held_out)
    Held out: 10 observations, with no new fit (integration)
    elpd:     -17.3 ± 5.1 (numerical error 0.00)
    ...
    """

    def __init__(
        self, data: xr.Dataset, notes: Sequence[str], parts: Mapping[str, xr.Dataset], live: Validator | None = None
    ) -> None:
        self._view, self._parts, self._live = View(data), dict(parts), live
        self.notes = list(notes)

    def _part(self, name: str) -> xr.Dataset:
        """Return a dataset such as "tests" or "influence", from the file or computed once."""
        if name not in self._parts:
            if self._live is None:
                raise ValueError(f"This file has no {name}: there were none, or too many to save.")
            with waiting(f"Computing the held-out {name.replace('_', ' ')}", self._live.progressbar):
                self._parts[name] = getattr(self._live, name)()
        return self._parts[name]

    @cached_property
    def table(self) -> pd.DataFrame:
        """The score of each unit.

        Returns
        -------
        pandas.DataFrame
            One row per observation or group, or with ``cv`` per tested observation, in the data's order. ``elpd`` is
            the log of its held-out predictive density, and ``mcse`` the numerical error of that. Then come whether it
            is ``reliable``, ``how`` it was computed, and its number of ``observations``.

        Examples
        --------
        >>> held_out.table["elpd"].idxmin()
        'y[9]'
        """
        return tables.table(self._view)

    def elpd(self) -> Any:
        """Give the pointwise scores, for ``az.compare`` beside other validations or results of ``az.loo``.

        Returns
        -------
        ELPDData
            ArviZ's own class. Its Pareto k is NaN where no importance weights were used. If any unit is unreliable,
            this warns, and sets the result's ``warning``.

        Examples
        --------
        >>> import arviz as az
        >>> with pm.Model() as other:
        ...     y = pm.Normal("y", pm.Normal("mu", -1, 0.1), 1, observed=model.rvs_to_values[y].data)
        >>> az.compare({"this": held_out.elpd(), "other": pcv.cross_validate(other, progressbar=False).elpd()}).index[0]
        'this'
        """
        if unreliable := int((~self.table["reliable"]).sum()):
            _warn(f"The scores of {counted(unreliable, 'unit')} cannot be trusted, and so neither can a comparison.")
        ks = self._part("pareto_k")["pareto_k"].to_numpy()
        return elpd_data(self._view, 0, ks if (~np.isnan(ks)).any() else None)

    def predictions(self, draws: int = 1000) -> xr.Dataset:
        """Draw each observation with its unit, or its fold, held out.

        Parameters
        ----------
        draws : int
            The number of draws over all chains. Their product with the number of observations may be 50 million.

        Returns
        -------
        xarray.Dataset
            Each scored variable, with ``chain``, ``draw`` and the model's own dimensions. An observation that is not
            tested has NaN. So has one whose prediction cannot be trusted or drawn, with a warning. One that several
            folds test takes its draws from each in turn. The values of one group or one fold are drawn jointly, so
            their draws may be added up.

        Examples
        --------
        >>> dict(held_out.predictions()["y"].sizes)
        {'chain': 4, 'draw': 250, 'y_dim_0': 10}
        """
        draws = whole_number("draws", draws, 1)
        result = self._live.predictions(draws) if self._live else first_draws(self._part("predictions"), draws)
        if missing := result.attrs.pop("missing"):
            _warn(f"{counted(missing, 'prediction')} could not be drawn or cannot be trusted, and the draws are NaN.")
        return result

    @cached_property
    def scores(self) -> pd.DataFrame:
        """How good the held-out predictions are.

        Returns
        -------
        pandas.DataFrame
            One row per scored variable: the total ``elpd``; the ``rmse`` and ``mae`` of the predictive mean; the mean
            ``crps``; ``brier`` for binary data; and the ``coverage`` of the central 90% interval. Each has a standard
            error over data sets, as in ``rmse_se``, that allows for groups and time. Then come ``reliable``,
            and a ``note`` that says why any score is withheld, or how it allows for censoring.
            Where a group spans several variables, its ``elpd`` cannot be split among them, and is only in ``table``.

        Examples
        --------
        >>> held_out.scores[["elpd", "rmse", "coverage"]].round(1)
                  elpd  rmse  coverage
        variable
        y        -17.3   1.3       0.9
        """
        frame = tables.scores(self._view, self._part("tests"))
        if not frame["reliable"].all():
            # One level is that of the cached property.
            _warn("Some of these scores cannot be trusted: see the column 'reliable'.", stacklevel=4)
        return frame

    @cached_property
    def horizons(self) -> pd.DataFrame:
        """How good the forecasts are, by how far ahead they look.

        Returns
        -------
        pandas.DataFrame
            One row per variable and number of time points ``ahead``: the number of ``tests``, their mean ``elpd``, and
            their ``rmse``, ``mae``, ``crps`` and ``coverage``. A score that ``scores`` withholds is NaN.

        Examples
        --------
        >>> ahead = pcv.cross_validate(model, cv=pcv.future(6, horizon=2), random_seed=1, progressbar=False)
        >>> ahead.horizons["tests"].to_dict()
        {('y', 1): 4, ('y', 2): 3}
        """
        if not self._view.data.attrs["horizon"] or "ahead" not in self._part("tests"):
            raise ValueError("This validation has no forecasts by horizon. Run it with cv=pcv.future(start, horizon).")
        return tables.horizons(self._view, self._part("tests"))

    @cached_property
    def influence(self) -> pd.DataFrame:
        """The posterior of each quantity with each unit left out.

        Returns
        -------
        pandas.DataFrame
            One row per ``unit`` and ``quantity``: the ``mean``, ``sd``, and interval from ``lower`` to ``upper``.
            ``shift`` is the move of the mean in sds of the whole posterior, and ``mcse`` the mean's numerical error.
            With ``cv``, the units are the folds. What cannot be trusted is NaN.

        Examples
        --------
        >>> held_out.influence[["unit", "quantity", "mean"]].tail(1).round(1)
           unit quantity  mean
        9  y[9]       mu   0.5
        """
        return tables.influence(self._part("influence"))

    def plot(self, kind: str = "predictions", names: Sequence[str] | str | None = None, *, ax: Any = None) -> Any:
        """Plot the held-out predictions, their calibration, the scores by unit, or each unit's influence.

        Parameters
        ----------
        kind : {"predictions", "calibration", "scores", "influence"}
            What to plot. Predictions are shown against the observations, and forecasts along time.
        names : str or list of str, optional
            The variables to show, or for ``influence`` the quantities, with a panel each. By default, up to six.
        ax : matplotlib Axes or array of them, optional
            Where to draw, with one for each panel. By default, a new figure.

        Returns
        -------
        matplotlib Axes, or an array of them if there are several panels

        Examples
        --------
        >>> held_out.plot("influence").get_title()
        'mu'
        """
        if kind not in _PLOTS:
            raise unknown("kind of plot", kind, _PLOTS)
        names = [names] if isinstance(names, str) else names
        if kind == "scores":
            return plots.plot_scores(self.table, ax)
        if kind == "influence":
            return plots.plot_influence(self.influence, tables.by_interest(self._part("influence")), names, ax)
        draw = plots.plot_predictions if kind == "predictions" else plots.plot_calibration
        return draw(tables.for_plots(self._view, self._part("tests")), names, ax)

    def report(self, path: str | os.PathLike | None = None) -> str:
        """Describe the validation for a paper.

        Parameters
        ----------
        path : str or path, optional
            A file to write it to, whose name ends in ``.md``, ``.txt`` or ``.html``. HTML has the plots inside.

        Returns
        -------
        str
            The method, the summary, the scores and the units that are predicted worst, in Markdown.

        Examples
        --------
        >>> print(held_out.report())
        # Cross-validation
        ...
        """
        file, tests = document.report_file(path), self._part("tests")
        scores = tables.scores(self._view, tests)
        can_plot = bool((tests["trusted"] & (tests["obstacle"] == "") & ~tests["certain"]).any())
        blocks = report.blocks(self._view, self._lines(), self.table, scores, self.plot if can_plot else None)
        return document.publish(report.TITLE, blocks, file)

    def save(self, path: str | os.PathLike) -> None:
        """Write one netCDF file, which :func:`load` reads back. It has up to 1,000 draws of each prediction.

        Parameters
        ----------
        path : str or path
            A file in a folder that exists. Any file of that name is replaced.

        Examples
        --------
        >>> held_out.save("held_out.nc")
        >>> pcv.load("held_out.nc").scores.equals(held_out.scores)
        True
        """
        write_validation(writable(path), self._view.data, self.notes, self._saved_parts())

    def _saved_parts(self) -> dict[str, xr.Dataset]:
        """Return the datasets that a file keeps, computing those that are missing and not too large."""
        parts = self._parts
        if live := self._live:
            names = [
                "pareto_k",
                "design",
                "estimates",
                "tests",
                *(["influence"] if live.influence_rows <= policy.MAX_INFLUENCE else []),
            ]
            parts = {name: self._part(name) for name in names}
            if live.has_data and (draws := min(_SAVED_DRAWS, _SAVED_VALUES // live.size)):
                parts["predictions"] = live.predictions(draws)
        return parts

    def __reduce__(self) -> tuple:
        """Pickle only what :meth:`save` keeps."""
        return Validation, (self._view.data, self.notes, self._saved_parts())

    def _lines(self) -> list[words.Line]:
        """Return the printed summary, as (heading, text) lines.

        Scores and influence are not computed for it if that would be slow, or if the call was stopped.
        """
        live, is_stopped = self._live, "stopped" in self._view.data.attrs
        is_quick = live and not is_stopped and live.size <= _PRINTED_VALUES and live.seconds_to_draw < _PRINTED_SECONDS
        scores = tables.scores(self._view, self._part("tests")) if "tests" in self._parts or is_quick else None
        moves = self._parts.get("influence")
        if moves is None and live and is_quick and live.influence_rows <= policy.MAX_INFLUENCE:
            moves = self._part("leading_influence")
        ahead = self.horizons if scores is not None and "ahead" in self._part("tests") else None
        return summary.lines(self._view, scores, ahead, moves, self.notes[: self._view.data.attrs["warnings"]])

    def __repr__(self) -> str:
        return words.as_text(self._lines())

    def _repr_html_(self) -> str:
        rows = [["unit", "elpd", "mcse", "reliable", "how"]]
        for unit, elpd, mcse, is_reliable, how, _ in self.table.sort_values("elpd").head(10).itertuples():
            rows.append([unit, f"{elpd:.2f}", f"{mcse:.2f}", "yes" if is_reliable else "no", how])
        return html.page(self._lines(), "The units that are predicted worst", rows, self.notes)


def _warn(message: str, stacklevel: int = 3) -> None:
    warnings.warn(message, PriorSelectionWarning, stacklevel=stacklevel)


def validate(live: Validator, progressbar: bool) -> Validation:
    """Run a validator, and return its result. Warnings point at the user's line of code."""
    live.run(progressbar)
    for doubt in live.doubts:
        warnings.warn(doubt, PriorSelectionWarning, stacklevel=3)
    return result_of(live)


def result_of(live: Validator) -> Validation:
    """Return the result of a validator that has been run."""
    notes = [*live.doubts, *words.worth_reading(View(live.data), live.notes)]
    return Validation(live.data.assign_attrs(warnings=len(live.doubts)), notes, {}, live)
