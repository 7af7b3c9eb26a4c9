"""The request for forecasts."""

from dataclasses import dataclass
from datetime import date
from typing import Any

import numpy as np
import pandas as pd

from pymc_priorcv.core.settings import whole_number
from pymc_priorcv.model.density.splitting import Split


@dataclass(frozen=True, eq=False)
class Future:
    """See :func:`future`."""

    start: int | pd.Timestamp
    horizon: int
    step: int
    time: Any
    known_ahead: bool = False


def future(start: Any, horizon: int = 1, step: int = 1, time: Any = None, *, known_ahead: bool = False) -> Future:
    """Folds for ``cv=`` that score forecasts: train on the past, and test on what follows.

    Parameters
    ----------
    start
        How many time points the first fold trains on, or the first date to forecast.
    horizon
        How many time points each fold tests. Those near the end test what is left.
    step
        How many time points the origin moves on from fold to fold.
    time
        A number or a date for each observation, for panels and unsorted rows, or the name of a
        coordinate or a Bambi column that has them. By default, the dates or years that label the observed
        variable, or else the order of its rows. Labels that leave the order in doubt are refused.
    known_ahead
        A predictor that follows the series' own values within the horizon, as a lag or a running mean does, is refused.
        Pass True if every predictor really is known that far ahead.

    Returns
    -------
    Future
        To pass as ``cv=``.

    Examples
    --------
    Train on the first six observations and forecast the next two, then on seven, and so on.

    >>> import pymc as pm
    >>> import pymc_priorcv as pcv
    >>> with pm.Model() as model:
    ...     mu = pm.Normal("mu", 0, 10)
    ...     y = pm.Normal("y", mu, 1, observed=[0.3, -0.4, 1.1, 0.6, 0.2, 0.9, -0.1, 0.5, 1.4, 2.0])
    >>> folds = pcv.future(start=6, horizon=2)
    >>> print(pcv.select_prior(model, {"mu.sigma": [0.1, 10, 100]}, cv=folds, progressbar=False))
    Scored:   3 candidates by cv on 7 forecasts up to 2 steps ahead from 4 origins (averaged for each of 4 ...
    """
    start = (
        _date(start) if isinstance(start, str | date | np.datetime64 | pd.Period) else whole_number("start", start, 1)
    )
    horizon = whole_number("horizon", horizon, 1)
    step = whole_number("step", step, 1)
    if not isinstance(known_ahead, bool):
        raise TypeError(f"known_ahead must be True or False; got {known_ahead!r}.")
    return Future(start, horizon, step, time, known_ahead)


def _date(start: Any) -> pd.Timestamp:
    """Return a date, a period's first day or an ISO date in text as a timestamp."""
    try:
        result = start.start_time if isinstance(start, pd.Period) else pd.to_datetime(start, format="ISO8601")
    except ValueError:
        result = pd.NaT
    if result is pd.NaT:
        raise ValueError(f"start must be a number of time points, or a date such as '2024-01-31'; got {start!r}.")
    return result


def split_for(cv: Any) -> Split:
    """Return how to split joint terms of the likelihood for this ``cv``. Forecasts need a term for each time step."""
    return Split.SERIES if isinstance(cv, Future) else Split.SOLE
