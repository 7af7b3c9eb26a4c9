"""Forecasts: the order of the observations in time."""

import datetime
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ..model.density.splitting import Split
from ..model.graph.layout import Entry
from ..model.space import Space
from ..settings import whole_number


@dataclass(frozen=True, eq=False)
class Future:
    """See :func:`future`."""

    start: int
    horizon: int
    step: int
    time: Any


def future(start: int, horizon: int = 1, step: int = 1, time: Any = None) -> Future:
    """Folds for ``cv=`` that score forecasts: train on the past, and test on what follows.

    Parameters
    ----------
    start
        How many time points the first fold trains on.
    horizon
        How many time points each fold tests. Those near the end test what is left.
    step
        How many time points the origin moves on from fold to fold.
    time
        A number or a date for each observation, for panels and unsorted rows, or the name of a
        coordinate or a Bambi column that has them. By default, the observed variable's datetime
        coordinate, or else the order of its rows.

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
    Scored:   3 candidates by cv on 7 forecasts up to 2 steps ahead from 4 origins, ...
    """
    start = whole_number("start", start, 1)
    horizon = whole_number("horizon", horizon, 1)
    step = whole_number("step", step, 1)
    return Future(start, horizon, step, time)


def split_for(cv: Any) -> Split:
    """How joint terms of the likelihood are split. Forecasts need a term for each step of a series."""
    return Split.SERIES if isinstance(cv, Future) else Split.SOLE


def is_dated(labels: Any) -> bool:
    """Whether a coordinate's labels are two or more dates."""
    return labels is not None and len(labels) > 1 and isinstance(labels[0], datetime.date | np.datetime64 | pd.Period)


def time_ranks(future: Future, space: Space) -> tuple[np.ndarray, np.ndarray]:
    """Each observation's place among the distinct times, and those times as numbers or ISO text."""
    observations = space.observations
    series = space.candidates[0].variant.terms.series
    if future.time is None:
        times = _times_in_model(space)
    else:
        times = observations.lined_up(space.source.column(future.time), "time")
    ranks, distinct = pd.factorize(_orderable(times), sort=True)
    if len(ranks) != observations.layout.size:  # The rows with missing values have times too.
        ranks = ranks[observations.present]

    for variable, own in zip(observations.layout.entries, observations.layout.split(ranks)):
        if variable.name in series and not (np.diff(own, axis=-1) > 0).all():
            raise ValueError(f"time must increase along the steps of the series {variable.name!r}. Sort the data.")
    if isinstance(distinct, pd.DatetimeIndex):
        return ranks, np.array([date.isoformat() for date in distinct.tz_localize(None)], dtype=object)
    return ranks, distinct.to_numpy(float)


def _times_in_model(space: Space) -> np.ndarray:
    """The times of all observed variables, end to end. Several variables must have a first dimension in common."""
    observations = space.observations
    series = space.candidates[0].variant.terms.series
    parts = [_times_of(variable, variable.name in series) for variable in observations.rows.entries]
    clocks = {(dims[:1], times.dtype.kind) for dims, times in zip(observations.dims, parts)}
    if len(parts) > 1 and (len(clocks) > 1 or not observations.dims[0]):
        raise ValueError(
            "The observed variables share no dimension, so their order in time is unknown. Give pcv.future a time "
            "for each observation, the variables end to end."
        )
    return np.concatenate(parts)


def _times_of(variable: Entry, is_series: bool) -> np.ndarray:
    """For each entry of an observed variable: its date if it has one, or else its place along the axis of time."""
    axis = _time_axis(variable, is_series)
    places = np.indices(variable.shape)[axis].ravel()
    if not any(is_dated(labels) for labels in variable.coords):
        return places
    dates = np.array(variable.coords[axis], dtype=object)
    if not isinstance(dates[0], datetime.date | pd.Period):  # NumPy's dates become pandas' timestamps.
        dates = pd.DatetimeIndex(np.array(variable.coords[axis])).to_numpy(object)
    return dates[places]


def _time_axis(variable: Entry, is_series: bool) -> int:
    """The axis with dates; failing that, the last axis of a series, or the only one with several entries."""
    if dated := [axis for axis, labels in enumerate(variable.coords) if is_dated(labels)]:
        axes = dated
    elif is_series:
        axes = [len(variable.shape) - 1]
    else:
        axes = [axis for axis, size in enumerate(variable.shape) if size > 1]
    if len(axes) != 1:
        raise ValueError(
            f"{variable.name!r} has shape {variable.shape}, and which axis is time is unknown. Give pcv.future a time "
            "for each observation, or give that axis a datetime coordinate."
        )
    return axes[0]


def _orderable(labels: np.ndarray) -> pd.Index:
    """Numbers or dates. Text would sort by its letters, so it must be ISO dates."""
    index = pd.Index(labels.tolist() if labels.dtype == object else labels)
    if isinstance(index, pd.PeriodIndex):
        return index.to_timestamp()
    if isinstance(index, pd.TimedeltaIndex):
        return index.total_seconds()
    if isinstance(index, pd.DatetimeIndex) or pd.api.types.is_numeric_dtype(index):
        return index
    try:
        return pd.to_datetime(index, format="ISO8601", utc=True)
    except (ValueError, TypeError):
        raise ValueError(
            f"time must hold numbers, dates or ISO dates as text, so that its order is clear; got {labels[0]!r}. "
            "Convert it, as with pd.to_datetime."
        ) from None
