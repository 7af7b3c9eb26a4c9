"""What a sweep or a search returns."""

import os
import warnings
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import pandas as pd
import xarray as xr

from pymc_priorcv.core.errors import PriorSelectionWarning
from pymc_priorcv.core.grid import is_kept
from pymc_priorcv.engine.sweep import Sweep
from pymc_priorcv.model import exports
from pymc_priorcv.model.candidate import Candidate
from pymc_priorcv.model.editing.centring import as_reported
from pymc_priorcv.model.graph.program import building
from pymc_priorcv.output import document, estimates, storage, words
from pymc_priorcv.output.elpd import elpd_data
from pymc_priorcv.output.view import View
from pymc_priorcv.validating.result import Validation, validate
from pymc_priorcv.validating.validator import Validator

from . import report, tables, verdict
from .cautions import cautions
from .plots.diagnostics import plot_diagnostics
from .plots.losses import plot_losses
from .plots.paths import plot_paths
from .plots.pointwise import plot_pointwise

#: A row number of the table, a dict of values, a label from ``compare()``, "best" or "current".
Which = int | str | Mapping[str, Any]


class PriorSelection:
    """The result of :func:`select_prior` or :func:`optimize_prior`. Print it for the verdict.

    A result from :func:`load` has everything but the models and their posteriors.

    Examples
    --------
    The examples of the members continue from this one.

    >>> import pymc as pm
    >>> import pymc_priorcv as pcv
    >>> with pm.Model() as model:
    ...     mu = pm.Normal("mu", 0, 10)
    ...     y = pm.Normal("y", mu, 1, observed=[0.3, -0.4, 1.1, 0.6, 0.2, 0.9, -0.1, 0.5, 1.4, 2.0])
    >>> result = pcv.select_prior(model, {"mu.sigma": [0.1, 0.3, 1, 3]}, progressbar=False)
    >>> print(result)
    Scored:   4 candidates by loo on 10 observations, with integration and no sampling
    Best:     mu.sigma = 1
    ...
    """

    def __init__(
        self, data: xr.Dataset, notes: Sequence[str], sweep: Sweep | None = None, rows: Sequence[Candidate] = ()
    ) -> None:
        self._view = View(data)
        self._notes = tuple(notes)
        #: What holds the models and the fits, and the candidate of each row. A loaded result has neither.
        self._sweep = sweep
        self._rows = list(rows)
        if sweep and sweep.space.current:
            self._rows.append(sweep.space.current)

    @property
    def best(self) -> dict[str, Any]:
        """The best reliable candidate.

        Where unreliable candidates may be better, the sweep warns, and the verdict calls this one only leading.

        Returns
        -------
        dict
            ``{key: value}``, as in the grid.

        Raises
        ------
        ValueError
            If no candidate is reliable.

        Examples
        --------
        >>> result.best
        {'mu.sigma': 1.0}
        """
        row = self._find("best")
        return dict(self._rows[row].row) if self._rows else self._view.values(row)

    @cached_property
    def table(self) -> pd.DataFrame:
        """The score of each candidate.

        Returns
        -------
        pandas.DataFrame
            One row per candidate: its keys, and its loss by each criterion. ``elpd_diff`` is its difference from the
            best in nats, ``dse`` the standard error of that over data sets, and ``mcse`` its numerical error. Only a
            candidate that is ``reliable`` can win.

        Examples
        --------
        >>> result.table[["mu.sigma", "elpd_diff", "reliable"]].round(1)
           mu.sigma  elpd_diff  reliable
        0       0.1       -1.1      True
        1       0.3       -0.2      True
        2       1.0        0.0      True
        3       3.0       -0.0      True
        """
        return tables.table(self._view)

    @cached_property
    def diagnostics(self) -> pd.DataFrame:
        """What ``reliable`` rests on.

        Returns
        -------
        pandas.DataFrame
            One row per candidate: its keys, the checks of the method that scored it, and the ``problem`` if any.

        Examples
        --------
        >>> result.diagnostics["problem"].tolist()
        ['', '', '', '']
        """
        return tables.diagnostics(self._view)

    @cached_property
    def estimates(self) -> pd.DataFrame:
        """The posterior of each quantity under each candidate.

        Returns
        -------
        pandas.DataFrame
            One row per candidate and quantity: ``mean``, ``sd``, a 95% interval from ``lower`` to ``upper``,
            ``p_positive``, the mean's ``mcse``, and ``p_above``, the mass above ``null``. What cannot be trusted is
            NaN. A current prior that the grid lacks follows as the candidate ``len(table)``.

        Examples
        --------
        >>> result.estimates[["candidate", "quantity", "mean", "sd"]].head(2).round(2)
           candidate quantity  mean    sd
        0          0       mu  0.06  0.10
        1          1       mu  0.31  0.22
        """
        return estimates.table(self._view)

    @property
    def notes(self) -> list[str]:
        """Every warning, and why any value is NaN.

        Returns
        -------
        list of str

        Examples
        --------
        >>> result.notes
        [...]
        """
        return list(self._notes)

    @property
    def expansion(self) -> xr.Dataset | None:
        """The maximum likelihood estimate, and the tensors from which WAICR is computed.

        Returns
        -------
        xarray.Dataset or None
            ``mle``, ``A``, ``B`` and ``C`` on the parameters' own scale, or None where WAICR does not hold.

        Examples
        --------
        >>> round(result.expansion["mle"].item(), 2)
        0.65
        """
        if "mle" not in self._view.data:
            return None
        tensors = self._view.data[["mle", "A", "B", "C"]].copy(deep=True)
        tensors.attrs = {"coordinates": "the model's own, untransformed parameters"}
        return tensors

    @cached_property
    def best_model(self) -> Any:
        """The model with the chosen prior.

        Returns
        -------
        pymc.Model

        Examples
        --------
        >>> pcv.describe_priors(result.best_model)
        mu ~ Normal(mu=0, sigma=1)
        """
        return self.model("best")

    @cached_property
    def best_idata(self) -> Any:
        """The posterior of ``best_model``, made on first use.

        Returns
        -------
        xarray.DataTree, or arviz.InferenceData on PyMC 5
            As from :meth:`idata`.

        Examples
        --------
        >>> result.best_idata.posterior["mu"].shape
        (4, 1000)
        """
        return self.idata("best")

    @property
    def bambi_priors(self) -> dict[str, Any]:
        """For a Bambi model: all its priors, with the chosen values.

        Returns
        -------
        dict
            To pass to ``bambi.Model`` as ``priors=``.

        Raises
        ------
        ValueError
            If Bambi would not build from them the model that was scored.

        Examples
        --------
        >>> import bambi as bmb
        >>> import pandas as pd
        >>> data = pd.DataFrame({"x": [-2, -1, -1, 0, 0, 1, 1, 2], "y": [-1.1, 0.3, -1.2, 0.4, -0.6, 1.3, 0.1, 0.9]})
        >>> chosen = pcv.select_prior(bmb.Model("y ~ x", data), {"x.sigma": [0.01, 1, 100]}, progressbar=False)
        >>> chosen.bambi_priors["x"]
        Normal(mu: 0.0, sigma: 1.0)
        """
        source = self._live().space.source
        if source.bambi is None or source.keys is None:
            raise ValueError("bambi_priors needs a result of a Bambi model. Use best or best_model.")
        if source.keys.multiples & set(self.best):
            raise ValueError("A multiple of a hyperprior cannot be written as a bmb.Prior. Use best_model.")
        changes = {}
        for key, value in self.best.items():
            if not is_kept(value):
                target = source.keys.target(key)
                changes[target.variable.name, target.path] = value
        with building():
            model, _ = self._swept("best")
            return exports.bambi_priors(model, changes, source.bambi)

    @property
    def model_config(self) -> dict[str, Any]:
        """The chosen priors as pymc-extras' ``Prior`` objects.

        Returns
        -------
        dict
            By the name of the variable, within a copy of the model's own ``model_config`` if it has one.

        Raises
        ------
        ValueError
            If they would not build the model that was scored.

        Examples
        --------
        >>> result.model_config
        {'mu': Prior("Normal", mu=0, sigma=1.0)}
        """
        with building():
            return exports.model_config(*self._swept("best"), self._live().space.source.priors)

    def code(self, candidate: Which = "best") -> str:
        """Write a candidate's prior as PyMC code.

        Parameters
        ----------
        candidate : int, dict or str
            A row number of the table, a dict of values, a label from :meth:`compare`, "best" or "current".

        Returns
        -------
        str
            A line for each variable that the grid's keys change.

        Raises
        ------
        ValueError
            If the lines would not build the model that was scored.

        Examples
        --------
        >>> print(result.code())
        mu = pm.Normal('mu', mu=0, sigma=1.0)
        """
        with building():
            model, names = self._swept(candidate)
            keys = self._live().space.source.keys
            assert keys is not None
            return exports.code(model, names, keys.model)

    def report(self, path: str | os.PathLike | None = None) -> str:
        """Describe the comparison for a paper.

        Parameters
        ----------
        path : str or path, optional
            A file to write it to, whose name ends in ``.md``, ``.txt`` or ``.html``. HTML has the plots inside.

        Returns
        -------
        str
            A paragraph on the method and a sensitivity table, in Markdown.

        Examples
        --------
        >>> print(result.report())
        We compared 4 settings of mu.sigma by leave-one-out cross-validation, on 10 observations, ...
        """
        file = document.report_file(path)
        return document.publish("A comparison of priors", report.blocks(self._view, self.plot), file)

    def model(self, candidate: Which) -> Any:
        """Build the model with any candidate's prior.

        Parameters
        ----------
        candidate : int, dict or str
            A row number of the table, a dict of values, a label from :meth:`compare`, "best" or "current".

        Returns
        -------
        pymc.Model

        Examples
        --------
        >>> pcv.describe_priors(result.model({"mu.sigma": 0.3}))
        mu ~ Normal(mu=0, sigma=0.3)
        """
        space = self._live().space
        with building():
            return as_reported(space.model(self._rows[self._find(candidate)]))

    def idata(self, candidate: Which) -> Any:
        """Draw from any candidate's posterior, at the cost of at most one fit.

        Parameters
        ----------
        candidate : int, dict or str
            A row number of the table, a dict of values, a label from :meth:`compare`, "best" or "current".

        Returns
        -------
        xarray.DataTree, or arviz.InferenceData on PyMC 5
            The draws, with ``log_likelihood`` and the data. A warning says if they cannot be trusted.

        Examples
        --------
        >>> result.idata("best").log_likelihood["y"].shape
        (4, 1000, 10)
        """
        idata, problem = self._live().idata(self._rows[self._find(candidate)])
        if problem:
            warnings.warn(f"This fit cannot be trusted: {problem}.", PriorSelectionWarning, stacklevel=2)
        return idata

    def compare(self, max_rows: int | None = 20) -> pd.DataFrame:
        """Rank the candidates as ``az.compare`` would.

        Parameters
        ----------
        max_rows : int or None
            The most rows to give: the best, and others spread evenly over the ranks. None gives all.

        Returns
        -------
        pandas.DataFrame
            For ``az.plot_compare``, with the columns and signs of the installed ArviZ.

        Examples
        --------
        >>> result.compare(max_rows=2).index.tolist()
        ['mu.sigma = 1', 'mu.sigma = 0.1']
        """
        if max_rows is not None and max_rows < 1:
            raise ValueError(f"max_rows must be at least 1, or None for all; got {max_rows}.")
        return tables.comparison(self._view, max_rows)

    def elpd(self, candidate: Which = "best") -> Any:
        """Give a candidate's pointwise scores, for ``az.compare`` with other models.

        Parameters
        ----------
        candidate : int, dict or str
            A row number of the table, a dict of values, a label from :meth:`compare`, "best" or "current".

        Returns
        -------
        ELPDData
            ArviZ's own class. A warning says if the scores cannot be trusted.

        Examples
        --------
        >>> import arviz as az
        >>> az.compare({"narrow": result.elpd(0), "best": result.elpd()}).index.tolist()
        ['best', 'narrow']
        """
        row = self._find(candidate)
        scores = elpd_data(self._view, row)
        if problem := self._view.problems[row]:
            warnings.warn(f"These scores cannot be trusted: {problem}.", PriorSelectionWarning, stacklevel=2)
        return scores

    def validation(self, candidate: Which = "best") -> Validation:
        """Cross-validate one candidate, on the sweep's units or folds and from its fits.

        Parameters
        ----------
        candidate : int, dict or str
            A row number of the table, a dict of values, a label from :meth:`compare`, "best" or "current".

        Returns
        -------
        Validation
            As from :func:`cross_validate`.

        Examples
        --------
        >>> result.validation().scores["elpd"].round(1).item()
        -12.3
        """
        sweep = self._live()
        return validate(Validator(sweep, sweep.validation_of(self._rows[self._find(candidate)])), progressbar=False)

    def plot(self, criteria: Sequence[str] | str = (), *, ax: Any = None) -> Any:
        """Plot each candidate's loss against the best.

        One key gives a curve, two a heat map, more a profile each, and families a dot plot.

        Parameters
        ----------
        criteria : str or list of str
            Further columns of the table to overlay.
        ax : matplotlib Axes or array of them, optional
            Where to draw, with one for each panel. By default, a new figure.

        Returns
        -------
        matplotlib Axes, or an array of them if there are several panels

        Examples
        --------
        >>> result.plot(["waic", "dic"]).get_ylabel()
        'loo: nats worse than the best'
        """
        return plot_losses(self._view, _listed(criteria), ax)

    def plot_diagnostics(self, key: str | None = None, *, ax: Any = None) -> Any:
        """Plot the weights' diagnostics or the error of integration, and WAICR's reach, along one key.

        Parameters
        ----------
        key : str, optional
            The key on the x axis. The others stay at their best values. By default, the key with the most values.
        ax : matplotlib Axes or array of them, optional
            Where to draw, with one for each panel. By default, a new figure.

        Returns
        -------
        matplotlib Axes, or an array of them if there are several panels

        Examples
        --------
        >>> integration, expansion = result.plot_diagnostics("mu.sigma")
        """
        return plot_diagnostics(self._view, key, ax)

    def plot_paths(
        self, var_names: Sequence[str] | str | None = None, key: str | None = None, *, ax: Any = None
    ) -> Any:
        """Plot how the posterior moves along one key.

        Parameters
        ----------
        var_names : str or list of str, optional
            The quantities or other variables to show, with a panel each. By default, the first six quantities.
        key : str, optional
            The key on the x axis. The others stay at their best values. By default, the key with the most values.
        ax : matplotlib Axes or array of them, optional
            Where to draw, with one for each panel. By default, a new figure.

        Returns
        -------
        matplotlib Axes, or an array of them if there are several panels

        Examples
        --------
        >>> result.plot_paths("mu").get_ylabel()
        'mean and 95% interval'
        """
        return plot_paths(self._view, _listed(var_names) if var_names else None, key, ax)

    def plot_pointwise(self, first: Which = "best", second: Which | None = None, *, ax: Any = None) -> Any:
        """Plot each observation's or group's part in the difference between two candidates.

        Parameters
        ----------
        first, second : int, dict or str
            Two candidates, named as in :meth:`model`. A point above zero favours ``first``. By default ``second`` is
            the current prior, or the worst candidate when that is ``first``.
        ax : matplotlib Axes, optional
            Where to draw. By default, a new figure.

        Returns
        -------
        matplotlib Axes

        Examples
        --------
        >>> result.plot_pointwise("best", {"mu.sigma": 0.1}).get_title()
        'In all: 1.10 ± 1.12 nats'
        """
        return plot_pointwise(self._view, first, second, ax)

    def save(self, path: str | os.PathLike) -> None:
        """Write one netCDF file, which :func:`load` reads back. It holds neither the model nor draws.

        Parameters
        ----------
        path : str or path
            A file in a folder that exists. Any file of that name is replaced.

        Examples
        --------
        >>> result.save("result.nc")
        >>> pcv.load("result.nc").best
        {'mu.sigma': 1.0}
        """
        storage.write(path, self._view.data, self._notes)

    def __reduce__(self) -> tuple:
        """Pickle only what :meth:`save` keeps."""
        return PriorSelection, (self._view.data, self._notes)

    def __repr__(self) -> str:
        return words.as_text(verdict.verdict(self._view, self._notes))

    def _repr_html_(self) -> str:
        lines = verdict.verdict(self._view, notes=())
        return verdict.as_html(self._view, lines, words.worth_reading(self._view, self._notes))

    def _find(self, candidate: Which) -> int:
        """Return the row of the candidate that the user named. Raise for "best" if no candidate is reliable."""
        if isinstance(candidate, str) and candidate == "best" and not self._view.decided:
            raise ValueError(cautions(self._view)[0])
        if isinstance(candidate, Mapping):
            # The dataset has only the labels of distributions, so the user's own objects are looked for first.
            for number, own in enumerate(self._rows):
                if own.row.keys() == candidate.keys() and all(own.row[key] is candidate[key] for key in candidate):
                    return number
            if self._sweep and self._sweep.space.source.keys:
                with building():
                    candidate = {key: self._sweep.space.source.align(key, value) for key, value in candidate.items()}
        return self._view.find(candidate)

    def _swept(self, candidate: Which) -> tuple[Any, list[str]]:
        """A candidate's model, and the names of the variables that its keys change."""
        space = self._live().space
        chosen = self._rows[self._find(candidate)]
        keys = space.source.keys
        if keys is None:
            raise ValueError("The model came from a function. Call that with the values of best.")
        return space.model(chosen), [keys.target(key).variable.name for key in chosen.row]

    def _live(self) -> Sweep:
        """Return the sweep that holds the models and fits. Raise for a loaded result, which has none."""
        if self._sweep is None:
            raise ValueError("A loaded result holds no model. Put the values of best into your own, and sample it.")
        return self._sweep


def conclude(
    sweep: Sweep, rows: Sequence[Candidate], data: xr.Dataset, notes: list[str], doubts: list[str]
) -> PriorSelection:
    """Warn of each doubt and each caution about the winner, and return the result.

    The warnings point at the user's own line of code.
    """
    doubts = doubts + cautions(View(data))
    for doubt in doubts:
        warnings.warn(doubt, PriorSelectionWarning, stacklevel=3)
    return PriorSelection(data, doubts + notes, sweep, rows)


def _listed(names: Sequence[str] | str) -> list[str]:
    return [names] if isinstance(names, str) else list(names)
