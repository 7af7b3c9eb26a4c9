"""What a comparison of models returns."""

import json
import os
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pymc_priorcv.core.errors import unknown
from pymc_priorcv.core.files import writable
from pymc_priorcv.output import document, html, storage, words
from pymc_priorcv.output.estimates import COLUMNS
from pymc_priorcv.validating import tables
from pymc_priorcv.validating.result import Validation
from pymc_priorcv.validating.saving import groups_of, read_validation

from . import plots, summary
from .labels import labels_of_units
from .pairing import paired
from .ranking import Ranking

_PLOTS = ("differences", "units")


class Comparison:
    """The result of :func:`compare`. Print it for a summary.

    Attributes
    ----------
    validations : dict
        Each model's :class:`Validation`, by name.
    notes : list of str
        The notes of all of them.

    Examples
    --------
    The examples of the members continue from this one.

    >>> import numpy as np
    >>> import pymc as pm
    >>> import pymc_priorcv as pcv
    >>> x = np.linspace(-1, 1, 40)
    >>> def build(has_slope):
    ...     with pm.Model() as model:
    ...         pm.Normal("y", has_slope * pm.Normal("b", 0, 5) * x, 1, observed=2 * x + np.sin(40 * x))
    ...     return model
    >>> models = pcv.compare({"flat": build(0), "line": build(1)}, random_seed=1, progressbar=False)
    >>> print(models)
    Best:     line predicts clearly better than flat...
    """

    def __init__(
        self, validations: Mapping[str, Validation], orders: Mapping[str, np.ndarray], named: Sequence[str] = ()
    ) -> None:
        self.validations, self._orders = dict(validations), orders
        #: The labels of the quantities that the user named.
        self._named = list(named)
        self._ranking = Ranking({name: own._view for name, own in validations.items()}, orders)
        self.notes = [f"{name}: {note}" for name, own in validations.items() for note in own.notes]

    @cached_property
    def table(self) -> pd.DataFrame:
        """The models, from the best to the worst.

        Returns
        -------
        pandas.DataFrame
            One row per model: its ``elpd`` with the standard error ``se``; ``elpd_diff`` from the best, with its
            standard error ``dse`` over data sets and its numerical error ``mcse``; ``p_worse``, the probability that
            it predicts worse than the best; its stacking ``weight``; and whether it is ``reliable``. An unreliable
            model comes last, and is compared with none. Then come the other scores of :attr:`Validation.scores`.

        Examples
        --------
        >>> models.table["weight"].round(1).to_dict()
        {'line': 1.0, 'flat': 0.0}
        """
        scores = {}
        for name, own in self.validations.items():
            frame = tables.scores(own._view, own._part("tests"))
            frame = frame[list(tables.SCORES[1:])].where(frame["reliable"], axis=0)
            scores[name] = {
                score if len(frame) == 1 else f"{score} of {variable}": value
                for variable, row in frame.iterrows()
                for score, value in row.items()
            }
        return self._ranks.join(pd.DataFrame.from_dict(scores, orient="index"))

    @cached_property
    def _ranks(self) -> pd.DataFrame:
        """The columns of the table that need no predictions."""
        return self._ranking.table.assign(weight=self._ranking.weights(), reliable=self._ranking.reliable)

    def by(self, labels: Any) -> pd.DataFrame:
        """Break the differences down, to see where the best model wins.

        Parameters
        ----------
        labels
            What ``groups`` takes, for the first model that was given: a label for each observation, or a column's or a
            dimension's name. It may also be a dict from each group's name to its label. A Series whose index has
            the units' or the observations' labels is matched by those. A group must lie within one label.

        Returns
        -------
        pandas.DataFrame
            By label and model: ``elpd_diff`` against the overall best, its ``dse``, and the number of ``units``.

        Examples
        --------
        >>> models.by(np.where(abs(x) > 0.5, "far", "near"))["elpd_diff"].round(0).loc["far", "flat"] < -20
        np.True_
        """
        return self._ranking.by(labels_of_units(next(iter(self.validations.values())), labels))

    @cached_property
    def estimates(self) -> pd.DataFrame:
        """The posterior of each quantity under each model that has it.

        Returns
        -------
        pandas.DataFrame
            With the columns of :attr:`PriorSelection.estimates`, and ``model`` in place of ``candidate``.

        Examples
        --------
        >>> models.estimates[["model", "quantity", "mean"]].head(1).round(0)
          model quantity  mean
        0  line        b   2.0
        """
        frames = {
            name: self.validations[name]._part("estimates")["whole"].to_pandas()[COLUMNS].rename(index=str)
            for name in self._ranking.names
        }
        frame = pd.concat(frames, names=["model", "quantity"]).rename_axis(columns=None).reset_index()
        return frame[frame["quantity"].isin(self._named)].reset_index(drop=True) if self._named else frame

    def plot(self, kind: str = "differences", *, by: Any = None, ax: Any = None) -> Any:
        """Plot each model's difference from the best, or where that arises.

        Parameters
        ----------
        kind : {"differences", "units"}
            The totals with two standard errors, or their running sums over the units in the data's order.
        by : optional
            As in :meth:`by`. The totals are then shown for each label.
        ax : matplotlib Axes, optional
            Where to draw. By default, a new figure.

        Returns
        -------
        matplotlib Axes

        Examples
        --------
        >>> models.plot().get_xlabel()
        'elpd less that of line (± 2 standard errors)'
        """
        if kind not in _PLOTS:
            raise unknown("kind of plot", kind, _PLOTS)
        if not self._ranking.reliable.any():
            raise ValueError("No model's scores can be trusted, so there is no difference to plot.")
        if by is not None:
            return plots.plot_by(self.by(by), ax)
        return (
            plots.plot_differences(self._ranking, ax) if kind == "differences" else plots.plot_units(self._ranking, ax)
        )

    def report(self, path: str | os.PathLike | None = None) -> str:
        """Describe the comparison for a paper.

        Parameters
        ----------
        path : str or path, optional
            A file to write it to, whose name ends in ``.md``, ``.txt`` or ``.html``. HTML has the plots inside.

        Returns
        -------
        str
            The method, the summary, the table and any named quantities, in Markdown.

        Examples
        --------
        >>> print(models.report())
        # Comparison of models
        ...
        """
        file = document.report_file(path)
        blocks: list[document.Block] = [document.Heading(summary.TITLE, 1), summary.method(self._ranking)]
        blocks.append(document.Items([f"{heading}: {text}" for heading, text in self._lines()]))
        blocks += [document.Heading("Scores"), document.table_of(self.table.dropna(axis=1, how="all")), summary.COLUMNS]
        if self._ranking.reliable.sum() > 1:
            blocks.append(document.Figure(self.plot, "Each model's difference from the best."))
            blocks.append(document.Figure(partial(self.plot, "units"), "Where the differences arise."))
        if self._named:
            estimates = self.estimates.set_index(["quantity", "model"]).sort_index(level=0, sort_remaining=False)
            blocks += [document.Heading("Estimates"), document.table_of(estimates[["mean", "sd", "lower", "upper"]])]
        return document.publish(summary.TITLE, blocks, file)

    def save(self, path: str | os.PathLike) -> None:
        """Write one netCDF file with all the validations, which :func:`load` reads back.

        Parameters
        ----------
        path : str or path
            A file in a folder that exists. Any file of that name is replaced.

        Examples
        --------
        >>> models.save("models.nc")
        >>> pcv.load("models.nc").table.equals(models.table)
        True
        """
        file, kind = writable(path), storage.COMPARISON_FORMAT
        attrs = {"names": json.dumps(list(self.validations)), "named": json.dumps(self._named)}
        groups = {"/": xr.Dataset(attrs=attrs | {"format": kind, "format_version": storage.VERSIONS[kind]})}
        for number, own in enumerate(self.validations.values()):
            groups |= groups_of(own._view.data, own.notes, own._saved_parts(), f"model_{number}")
        storage.write_groups(file, groups)

    def __reduce__(self) -> tuple:
        return Comparison, (self.validations, self._orders, self._named)

    def _lines(self) -> list[words.Line]:
        views = {name: own._view for name, own in self.validations.items()}
        return summary.lines(self._ranking, views, self.estimates if self._named else None)

    def __repr__(self) -> str:
        return words.as_text(self._lines())

    def _repr_html_(self) -> str:
        return html.page(self._lines(), "Every model", document.table_of(self._ranks).rows, self.notes)


def read_comparison(path: str | os.PathLike) -> Comparison:
    path = Path(path).expanduser()
    root = storage.read_group(path, "/")
    storage.unstamp(path, root, storage.COMPARISON_FORMAT)
    names = json.loads(root.attrs["names"])
    validations = {name: Validation(*read_validation(path, f"model_{number}")) for number, name in enumerate(names)}
    return Comparison(validations, paired(validations), json.loads(root.attrs["named"]))
