"""What a simulation study returns."""

import json
import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pymc_priorcv.core.errors import counted
from pymc_priorcv.core.files import writable
from pymc_priorcv.output import document, html, storage
from pymc_priorcv.output.console import printable
from pymc_priorcv.output.document import Block, Figure, Heading, Items, table_of
from pymc_priorcv.output.storage import STUDY_FORMAT, VERSIONS

from .plot import plot_study
from .tables import choices, summary


class PriorStudy:
    """The result of :func:`simulation_study`. Print it for its table.

    Attributes
    ----------
    scores : xarray.DataArray
        Every criterion on every data set, as (dataset, candidate, criterion).
    notes : list of str
        Every warning, and any criterion that was never reliable.

    Examples
    --------
    The examples of the members continue from this one.

    >>> import pymc as pm
    >>> import pymc_priorcv as pcv
    >>> with pm.Model() as model:
    ...     mu = pm.Normal("mu", 0, 10)
    ...     y = pm.Normal("y", mu, 1, observed=[0.3, -0.4, 1.1, 0.6, 0.2, 0.9, -0.1, 0.5, 1.4, 2.0])
    >>> def simulate(rng):
    ...     return {"y": rng.normal(2, 1, size=10)}
    >>> grid = {"mu.sigma": [0.1, 3]}
    >>> study = pcv.simulation_study(model, grid, simulate, datasets=3, test_size=50, random_seed=1, progressbar=False)
    >>> study.scores.sel(criterion="waic").shape
    (3, 2)
    """

    def __init__(self, data: xr.Dataset, notes: Sequence[str]) -> None:
        self._data = data
        self.scores = data["score"]
        self.notes = list(notes)

    @cached_property
    def choices(self) -> pd.DataFrame:
        """What each criterion chose on each data set.

        Returns
        -------
        pandas.DataFrame
            One row per data set and criterion: the ``row`` of the grid that was ``chosen``, the ``generalization`` loss
            that follows, and its ``excess`` over that of the candidate that is best on average.

        Examples
        --------
        >>> study.choices.query("criterion == 'waic'")["row"].tolist()
        [1, 1, 1]
        """
        return choices(self._data)

    @cached_property
    def table(self) -> pd.DataFrame:
        """How each criterion chose over all of the data sets.

        Returns
        -------
        pandas.DataFrame
            One row per criterion: its ``commonest`` choice, the ``mean`` and ``sd`` of its choices, and the means of
            ``generalization`` and ``excess``, with the standard error of the last.

        Examples
        --------
        >>> study.table.loc["loo", "commonest"]
        '3'
        """
        return summary(self._data, self.choices)

    def plot(self, *, ax: Any = None) -> np.ndarray:
        """Plot each criterion's differences from the reference candidate, with one line per data set.

        Parameters
        ----------
        ax : array of six matplotlib Axes, optional
            Where to draw. By default, a new figure.

        Returns
        -------
        array of six matplotlib Axes

        Examples
        --------
        >>> [panel.get_title() for panel in study.plot()]
        ['ISCV', 'WAIC', 'WAICR', 'DIC', 'Free energy', 'Generalization loss']
        """
        return plot_study(self._data, int(self._data.attrs["reference"]), ax)

    def report(self, path: str | os.PathLike | None = None) -> str:
        """Describe the study for a paper.

        Parameters
        ----------
        path : str or path, optional
            A file to write it to, whose name ends in ``.md``, ``.txt`` or ``.html``. HTML has the plots inside.

        Returns
        -------
        str
            What was simulated, the table and the notes, in Markdown.

        Examples
        --------
        >>> print(study.report())
        # Choices of mu.sigma over 3 data sets
        ...
        """
        method = (
            "Each criterion chose a prior on each simulated data set. The generalization loss is minus the mean log "
            "predictive density of fresh data under that choice, and the excess is its distance from that of the prior "
            "which is best on average."
        )
        blocks: list[Block] = [Heading(self._title, 1), method, table_of(self.table)]
        if self._data.sizes["dataset"]:
            blocks.append(Figure(self.plot, "Each criterion along the priors, with one line for each data set."))
        blocks += [Items(self.notes)] if self.notes else []
        return document.publish(self._title, blocks, document.report_file(path))

    def save(self, path: str | os.PathLike) -> None:
        """Write one netCDF file, which :func:`load` reads back.

        Parameters
        ----------
        path : str or path
            A file in a folder that exists. Any file of that name is replaced.

        Examples
        --------
        >>> study.save("study.nc")
        >>> pcv.load("study.nc").table.equals(study.table)
        True
        """
        attrs = {"format": STUDY_FORMAT, "format_version": VERSIONS[STUDY_FORMAT], "notes": json.dumps(self.notes)}
        storage.write_groups(writable(path), {"/": self._data.assign_attrs(attrs)})

    @property
    def _title(self) -> str:
        return f"Choices of {self._data.attrs['axis']} over {counted(self._data.sizes['dataset'], 'data set')}"

    def __repr__(self) -> str:
        return printable("\n".join([self._title, self.table.to_string(float_format="{:.4g}".format), *self.notes]))

    def _repr_html_(self) -> str:
        return html.page([("Study", self._title)], "Each criterion", table_of(self.table).rows, self.notes)


def read_study(path: str | os.PathLike) -> PriorStudy:
    """The study that :meth:`PriorStudy.save` wrote."""
    path = Path(path).expanduser()
    data = storage.read_group(path, "/")
    storage.unstamp(path, data, STUDY_FORMAT)
    with storage.reading(path):
        return PriorStudy(data, json.loads(data.attrs.pop("notes")))
