"""What a Bayes factor returns."""

import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pymc_priorcv.core.files import writable
from pymc_priorcv.output import document, estimates, html, storage
from pymc_priorcv.output.view import View
from pymc_priorcv.output.words import as_text
from pymc_priorcv.selecting.tables import beside_keys

from . import words
from .plot import plot_curves


class BayesFactor:
    """The result of :func:`bayes_factor`. Print it for a summary.

    Attributes
    ----------
    value, log_value : float
        The Bayes factor for the model against the null under the current prior, and its natural log. Both are NaN if
        they cannot be trusted.
    mcse : float
        The numerical error of the log.
    notes : list of str
        Every warning, and why any value is NaN.

    Examples
    --------
    The examples of the members continue from this one.

    >>> import pymc as pm
    >>> import pymc_priorcv as pcv
    >>> with pm.Model() as model:
    ...     mu = pm.Normal("mu", 0, 1)
    ...     y = pm.Normal("y", mu, 1, observed=[0.3, -0.4, 1.1, 0.6, 0.2, 0.9, -0.1, 0.5, 1.4, 2.0])
    >>> factor = pcv.bayes_factor(model, against={"mu": 0}, progressbar=False)
    >>> print(factor)
    Factor:   2.06 for the model against mu = 0: weak evidence for the model...
    """

    def __init__(self, data: xr.Dataset, notes: Sequence[str]) -> None:
        self._view, self.notes = View(data), list(notes)
        self.log_value, self.mcse = float(data["log_bayes_factor"][-1]), float(data["log_bayes_factor_mcse"][-1])
        with np.errstate(over="ignore"):
            self.value = float(np.exp(self.log_value))

    @cached_property
    def table(self) -> pd.DataFrame:
        """The Bayes factor under each prior of the grid.

        Returns
        -------
        pandas.DataFrame
            One row per prior: its keys, the ``log_bayes_factor``, its numerical error ``mcse``, and whether it is
            ``reliable``. One that is not has NaN.

        Examples
        --------
        >>> factor.table[["mu.sigma", "log_bayes_factor"]].tail(1).round(1)
            mu.sigma  log_bayes_factor
        12       8.0              -1.1
        """
        names = {"log_bayes_factor": "log_bayes_factor", "mcse": "log_bayes_factor_mcse", "reliable": "reliable"}
        return beside_keys(self._view, {column: self._view.data[name].to_numpy() for column, name in names.items()})

    @cached_property
    def estimates(self) -> pd.DataFrame:
        """The posterior of the tested variables under each prior of the model.

        Returns
        -------
        pandas.DataFrame
            As :attr:`PriorSelection.estimates`. Each ``candidate`` is a row of ``table``.

        Examples
        --------
        >>> factor.estimates["mean"].round(2).tolist()[6]
        0.59
        """
        return estimates.table(self._view)

    def plot(self, *, ax: Any = None) -> Any:
        """Plot the Bayes factor along each key, with the current prior and the usual bands of evidence.

        Parameters
        ----------
        ax : matplotlib Axes or array of them, optional
            Where to draw, with one for each key. By default, a new figure.

        Returns
        -------
        matplotlib Axes, or an array of them if there are several keys

        Examples
        --------
        >>> factor.plot().get_xlabel()
        'mu.sigma'
        """
        return plot_curves(self._view, ax)

    def report(self, path: str | os.PathLike | None = None) -> str:
        """Describe the Bayes factor for a paper.

        Parameters
        ----------
        path : str or path, optional
            A file to write it to, whose name ends in ``.md``, ``.txt`` or ``.html``. HTML has the plot inside.

        Returns
        -------
        str
            The method, the summary and the table, in Markdown.

        Examples
        --------
        >>> print(factor.report())
        # Bayes factor
        ...
        """
        file = document.report_file(path)
        blocks: list[document.Block] = [document.Heading(words.TITLE, 1), words.method(self._view)]
        blocks.append(document.Items([f"{heading}: {text}" for heading, text in words.lines(self._view)]))
        if self._view.reliable.any():
            blocks.append(document.Figure(self.plot, "The Bayes factor along the prior."))
        blocks += [document.Heading("Under each prior"), document.table_of(self.table.rename_axis("prior"))]
        return document.publish(words.TITLE, blocks, file)

    def save(self, path: str | os.PathLike) -> None:
        """Write one netCDF file, which :func:`load` reads back.

        Parameters
        ----------
        path : str or path
            A file in a folder that exists. Any file of that name is replaced.

        Examples
        --------
        >>> factor.save("factor.nc")
        >>> pcv.load("factor.nc").value == factor.value
        True
        """
        kind = storage.BAYES_FACTOR_FORMAT
        root = xr.Dataset(attrs={"format": kind, "format_version": storage.VERSIONS[kind]})
        storage.write_groups(writable(path), {"/": root, "priors": storage.stamped(self._view.data, self.notes)})

    def __reduce__(self) -> tuple:
        return BayesFactor, (self._view.data, self.notes)

    def __repr__(self) -> str:
        return as_text(words.lines(self._view))

    def _repr_html_(self) -> str:
        rows = document.table_of(self.table.rename_axis("prior")).rows
        return html.page(words.lines(self._view), "Under each prior", rows, self.notes)


def read_bayes_factor(path: str | os.PathLike) -> BayesFactor:
    path = Path(path).expanduser()
    storage.unstamp(path, storage.read_group(path, "/"), storage.BAYES_FACTOR_FORMAT)
    return BayesFactor(*storage.read(path, "priors"))
