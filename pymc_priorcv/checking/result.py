"""What a check of priors returns."""

import os
import warnings
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pymc_priorcv.core.errors import PriorSelectionWarning, listing, unknown
from pymc_priorcv.core.files import writable
from pymc_priorcv.output import document, html, storage, words
from pymc_priorcv.selecting.result import PriorSelection

from . import appendix, conclusions, summary
from .live import LiveCheck
from .plot_findings import plot_findings
from .plot_scenarios import plot_scenarios, plot_tipping
from .record import Record
from .saving import write_check
from .tipping import FURTHEST, Tipping


class PriorCheck:
    """The result of :func:`check_priors`. Print it for a summary, and index it by a key for that prior's sweep.

    Any table but ``table`` completes the scenario "all weak". ``conclusions``, ``claims``, ``report``, ``save`` and
    ``plot_tipping`` also complete the search for tipping points. That may take fits, unless the check had ``max_fits``
    or ``max_time``. A result from :func:`load` has everything but the models.

    Attributes
    ----------
    untested : dict
        The priors and hyperparameters that were not varied, with the reason.
    notes : list of str
        Every warning, and why any value is NaN.

    Examples
    --------
    The examples of the members continue from this one.

    >>> import pymc as pm
    >>> import pymc_priorcv as pcv
    >>> with pm.Model() as model:
    ...     mu = pm.Normal("mu", 0, 2)
    ...     y = pm.Normal("y", mu, 1, observed=[0.3, -0.4, 1.1, 0.6, 0.2, 0.9, -0.1, 0.5, 1.4, 2.0])
    >>> check = pcv.check_priors(model, progressbar=False)
    >>> print(check)
    Estimate: mu is 0.634 (95% interval 0.022 to 1.25). Its mean is from 0.591 to 0.65 under the nearby ...
    """

    def __init__(self, record: Record, sweeps: Mapping[str, PriorSelection], live: LiveCheck | None = None) -> None:
        self._record, self._sweeps, self._live = record, dict(sweeps), live
        self.untested = dict(record.untested)
        self.notes = list(record.notes)
        self._searched: set[str] = set()

    @property
    def _complete(self) -> Record:
        """The record, after the scenario "all weak" and the search for tipping points have been completed."""
        if self._live and not self._record.scenarios.attrs["is_complete"]:
            self._take(self._live.completed(self._record))
        return self._record

    @property
    def _with_weak(self) -> Record:
        """The record, after the scenario "all weak" has been scored."""
        if self._live:
            self._take(self._live.with_weak(self._record))
        return self._record

    def _take(self, record: Record) -> None:
        """Replace the record by one with more in it, and warn if that work has found the user's fit to be wrong."""
        if record is self._record:
            return
        fault = record.scenarios.attrs["fault_of_fit"]
        if fault and not self._record.scenarios.attrs["fault_of_fit"]:
            warnings.warn(fault, PriorSelectionWarning, stacklevel=4)
            self._sweeps.clear()
        self._record, self.notes, self.untested = record, list(record.notes), dict(record.untested)
        for name in ("table", "conclusions", "claims", "scenarios", "estimates"):
            vars(self).pop(name, None)

    @cached_property
    def table(self) -> pd.DataFrame:
        """The finding on each prior.

        Returns
        -------
        pandas.DataFrame
            One row per key: any conflicts first, the likeliest cause at the top, and then by falling ``shift``. That is
            the largest move of any ``quantity`` when the prior's scale is halved or doubled, in posterior sds, and
            ``mcse`` is its numerical error. ``gain`` is how many nats better the best scale predicts, with its standard
            error ``dse``. Then come the ``finding`` and ``advice``, and ``gain_mcse``, the numerical error of ``gain``.

        Examples
        --------
        >>> check.table.loc["mu.sigma", "finding"]
        'sensitive'
        """
        findings = self._record.findings
        rows = [
            (f.shift, f.mcse, f.quantity, f.gain, f.dse, f.kind.value, f.advice, f.gain_mcse) for f in findings.values()
        ]
        columns = ["shift", "mcse", "quantity", "gain", "dse", "finding", "advice", "gain_mcse"]
        return pd.DataFrame(rows, pd.Index(list(findings), name="key"), columns)

    @cached_property
    def conclusions(self) -> pd.DataFrame:
        """What each quantity rests on.

        Returns
        -------
        pandas.DataFrame
            One row per quantity: its ``mean``, and its interval from ``lower`` to ``upper``. ``prior_share`` is a lower
            bound on the share of its precision that the priors give, and ``worth`` is n × share / (1 - share), in
            observations or groups. ``tipping_value`` is the nearest value of one prior's scale or weight,
            ``tipping_key``, at which the interval starts or stops covering ``null``. They are NaN and empty if there is
            none within the factor ``searched``, which is how far every scale was followed, up to
            100. ``prior_lower`` and ``prior_upper`` are the interval that the priors alone imply. A claim has its
            probability as its mean, and no interval or share.

        Examples
        --------
        >>> check.conclusions[["prior_share", "worth", "tipping_key", "tipping_value"]].round(2)
                  prior_share  worth tipping_key  tipping_value
        quantity
        mu               0.02   0.25    mu.sigma           1.0
        """
        return conclusions.table(self._complete.scenarios)

    @cached_property
    def claims(self) -> pd.DataFrame:
        """Whether each claim holds, and whether that depends on the priors.

        Returns
        -------
        pandas.DataFrame
            One row per claim: its ``probability`` with the numerical error ``mcse``, its ``threshold``, and whether it
            ``holds``. ``lowest`` and ``highest`` are its probabilities over the :attr:`scenarios` that count. It is
            ``robust`` if ``holds`` is the same under all of those, which is missing where that is not known.
            ``tipping_key`` and ``tipping_value`` are as in :attr:`conclusions`.

        Examples
        --------
        >>> claimed = pcv.check_priors(model, claims={"up": lambda d: d["mu"] > 0}, threshold=0.9, progressbar=False)
        >>> claimed.claims[["probability", "holds", "lowest", "robust"]].round(2)
               probability  holds  lowest  robust
        claim
        up            0.98   True    0.97    True
        """
        return conclusions.claims(self._complete.scenarios)

    @cached_property
    def scenarios(self) -> pd.DataFrame:
        """What the data say of each scenario.

        Returns
        -------
        pandas.DataFrame
            One row per scenario: its ``log_bayes_factor`` against the current prior, its numerical error ``mcse``, and
            whether it is in ``conflict`` with the data. Being wider is no conflict. A scenario ``counts`` for the
            ranges and for ``robust`` if it is "all weak", one of yours, or a variation on which a finding rests, and
            the data allow it. The others were scored only in search of a gain or a tipping point.

        Examples
        --------
        >>> check.scenarios.loc[["mu.sigma = 1"], ["log_bayes_factor", "conflict"]].round(2)
                      log_bayes_factor  conflict
        scenario
        mu.sigma = 1              0.52     False
        """
        return conclusions.scenarios(self._with_weak.scenarios)

    def tipping(self, key: str) -> pd.Series:
        """Find the nearest value of one hyperparameter at which each claim or interval flips.

        This may take fits, unless the check had ``max_fits`` or ``max_time``. It warns if the search was cut short.

        Parameters
        ----------
        key : str
            A prior's scale, its centre, or a mixture's ``w``, for which the value is the first part's weight. For an
            array it is a multiple of the current one, or what is added to a centre.

        Returns
        -------
        pandas.Series
            By claim and quantity. It is NaN where there is none within a factor of 100, or within 99 scales of a
            centre.

        Examples
        --------
        >>> check.tipping("mu.mu").round(1)
        quantity
        mu   -0.9
        Name: mu.mu, dtype: float64
        """
        data = self._along(key)
        found = Tipping.of(data, [key])
        if (is_short := np.isnan(found.value) & (found.searched < FURTHEST)).any():
            labels = listing(data["quantity"].values[is_short])
            message = f"{key} could not be followed all the way, so a tipping point of {labels} may have been missed."
            warnings.warn(message, PriorSelectionWarning, stacklevel=2)
        return pd.Series(found.value, pd.Index(list(map(str, data["quantity"].values)), name="quantity"), name=key)

    def _along(self, key: str) -> xr.Dataset:
        """Return the scenarios, after a search along one key if the model is still at hand."""
        record = self._complete
        if self._live and key not in self._searched:
            self._take(self._live.searched_along(record, key))
            self._searched.add(key)
        keys = [str(own) for own in dict.fromkeys(self._record.scenarios["key"].values) if own]
        if key not in keys:
            raise ValueError(f"{unknown('key of this check', key, keys)} To follow a centre, do so before saving.")
        return self._record.scenarios

    @cached_property
    def estimates(self) -> pd.DataFrame:
        """The posterior of each quantity under each scenario.

        Returns
        -------
        pandas.DataFrame
            With the columns of :attr:`PriorSelection.estimates`, and ``scenario`` in place of ``candidate``:
            "current", "all weak", the user's, and each prior's variations.

        Examples
        --------
        >>> check.estimates[["scenario", "mean", "p_above"]].head(2).round(2)
           scenario  mean  p_above
        0   current  0.63     0.98
        1  all weak  0.65     0.98
        """
        return conclusions.estimates(self._with_weak.scenarios)

    def __getitem__(self, key: str) -> PriorSelection:
        """Give the sweep along one prior's scale, or for a Uniform the priors that were tried.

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
        if key not in self._record.findings:
            raise KeyError(*unknown("key of this check", key, self._record.findings).args)
        if key not in self._sweeps and self._live:
            self._sweeps[key] = PriorSelection(*self._live.sweep_along(key, self.notes))
        return self._sweeps[key]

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
        return plot_findings(self._record.findings, ax)

    def plot_scenarios(self, quantities: Sequence[str] | str | None = None, *, ax: Any = None) -> Any:
        """Plot a forest of each quantity's interval across the scenarios.

        Parameters
        ----------
        quantities : str or list of str, optional
            Labels or variables, with a panel for each scalar. By default, the six that the priors move most.
        ax : matplotlib Axes or array of them, optional
            Where to draw, with one for each panel. By default, a new figure.

        Returns
        -------
        matplotlib Axes, or an array of them if there are several panels

        Examples
        --------
        >>> check.plot_scenarios("mu").get_title()
        'mu'
        """
        return plot_scenarios(
            self._with_weak.scenarios, [quantities] if isinstance(quantities, str) else quantities, ax
        )

    def plot_tipping(self, quantity: str | None = None, key: str | None = None, *, ax: Any = None) -> Any:
        """Plot a claim's probability or a quantity's interval along one hyperparameter, with the tipping point marked.

        Parameters
        ----------
        quantity : str, optional
            A label. By default, the claim or else the quantity with the nearest tipping point.
        key : str, optional
            As in :meth:`tipping`. By default, that of the tipping point, or else the scale that moves the quantity
            most.
        ax : matplotlib Axes, optional
            Where to draw. By default, a new figure.

        Returns
        -------
        matplotlib Axes

        Examples
        --------
        >>> check.plot_tipping("mu").get_xlabel()
        'mu.sigma'
        """
        return plot_tipping(self._complete.scenarios if key is None else self._along(key), quantity, key, ax)

    def report(self, path: str | os.PathLike | None = None) -> str:
        """Write the sensitivity appendix of a paper.

        Parameters
        ----------
        path : str or path, optional
            A file to write it to, whose name ends in ``.md``, ``.txt`` or ``.html``. HTML has the plots inside.

        Returns
        -------
        str
            The appendix in Markdown.

        Examples
        --------
        >>> print(check.report("appendix.html"))
        # Sensitivity to the priors
        ...
        """
        file = document.report_file(path)
        return document.publish(appendix.TITLE, appendix.blocks(self._complete), file)

    def save(self, path: str | os.PathLike) -> None:
        """Write one netCDF file, which :func:`load` reads back. It holds neither the model nor draws.

        Parameters
        ----------
        path : str or path
            A file in a folder that exists. Any file of that name is replaced.

        Examples
        --------
        >>> check.save("check.nc")
        >>> pcv.load("check.nc").conclusions.equals(check.conclusions)
        True
        """
        file = writable(path)
        write_check(file, self._complete, self._saved_sweeps())

    def _saved_sweeps(self) -> list[storage.Saved]:
        """Return the dataset and notes of each prior's sweep as they stand, in the order of the findings."""
        sweeps: list[storage.Saved] = []
        for key in self._complete.findings:
            if key in self._sweeps or not self._live:
                sweeps.append((self._sweeps[key]._view.data, self._sweeps[key].notes))
            else:
                sweeps.append(self._live.sweep_so_far(key, self.notes))
        return sweeps

    def __reduce__(self) -> tuple:
        """Pickle only what :meth:`save` keeps."""
        sweeps = {key: PriorSelection(*sweep) for key, sweep in zip(self._complete.findings, self._saved_sweeps())}
        return PriorCheck, (self._complete, sweeps)

    def __repr__(self) -> str:
        return words.as_text(summary.lines(self._record))

    def _repr_html_(self) -> str:
        table = [["key", "shift", "mcse", "quantity", "gain", "dse", "gain_mcse", "finding"]]
        for key, found in self._record.findings.items():
            shift, mcse, *gains = (
                f"{x:.2f}" for x in (found.shift, found.mcse, found.gain, found.dse, found.gain_mcse)
            )
            table.append([key, shift, mcse, found.quantity, *gains, found.kind.value])
        return html.page(summary.lines(self._record), "Every prior", table, self.notes)
