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
    """
    counts = (whole_number(name, x, 1) for name, x in (("start", start), ("horizon", horizon), ("step", step)))
    return Future(next(counts), next(counts), next(counts), time)


def split_for(cv: Any) -> Split:
    return Split.SERIES if isinstance(cv, Future) else Split.SOLE


def is_dated(labels: Any) -> bool:
    return labels is not None and len(labels) > 1 and isinstance(labels[0], datetime.date | np.datetime64 | pd.Period)


def time_ranks(future: Future, space: Space) -> tuple[np.ndarray, np.ndarray]:
    """Each observation's place among the distinct times, and those times as numbers or ISO text."""
    observations, series = space.observations, space.candidates[0].variant.terms.series
    if future.time is not None:
        given = observations.lined_up(space.source.column(future.time), "time")
    else:
        parts = [_own_time(item, item.name in series) for item in observations.rows.entries]
        if len({(dims[:1], x.dtype.kind) for dims, x in zip(observations.dims, parts)}) > 1 or (
            len(parts) > 1 and not observations.dims[0]
        ):
            raise ValueError(
                "The observed variables share no dimension, so their order in time is unknown. Give pcv.future a time "
                "for each observation, the variables end to end."
            )
        given = np.concatenate(parts)
    ranks, labels = pd.factorize(_orderable(given), sort=True)
    ranks = ranks if len(ranks) == observations.layout.size else ranks[observations.present]
    for item, own in zip(observations.layout.entries, observations.layout.split(ranks)):
        if item.name in series and not (np.diff(own, axis=-1) > 0).all():
            raise ValueError(f"time must increase along the steps of the series {item.name!r}. Sort the data.")
    if isinstance(labels, pd.DatetimeIndex):
        return ranks, np.array([x.isoformat() for x in labels.tz_localize(None)], dtype=object)
    return ranks, labels.to_numpy(float)


def _own_time(item: Entry, is_series: bool) -> np.ndarray:
    axes = [axis for axis, labels in enumerate(item.coords) if is_dated(labels)]
    long = [len(item.shape) - 1] if is_series else [axis for axis, size in enumerate(item.shape) if size > 1]
    if len(axes or long) != 1:
        raise ValueError(
            f"{item.name!r} has shape {item.shape}, and which axis is time is unknown. Give pcv.future a time for "
            "each observation, or give that axis a datetime coordinate."
        )
    [axis] = axes or long
    labels = np.array(item.coords[axis], dtype=object) if axes else np.arange(item.shape[axis])
    if axes and not isinstance(labels[0], datetime.date | pd.Period):
        labels = pd.DatetimeIndex(np.array(item.coords[axis])).to_numpy(object)
    return labels[np.indices(item.shape)[axis].ravel()]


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
