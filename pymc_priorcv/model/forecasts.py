"""Forecasts: the order of the observations in time, and whether their predictors are known ahead."""

import datetime
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from .. import policy
from ..errors import listing
from ..settings import whole_number
from .density.dependence import observed_sources, predictors
from .density.splitting import Split
from .graph.layout import Entry
from .graph.program import evaluate
from .graph.rewrites import as_tensors
from .space import Space

#: Predictors are explained by the series' own lags on at most this many rows.
_ROWS = 2000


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


def check_lags(future: Future, space: Space, ranks: np.ndarray) -> None:
    """Refuse a horizon at which a test would be given observed values from after its origin."""
    layout = space.observations.layout
    places = dict(zip((item.name for item in layout.entries), layout.slices))
    for terms in (variant.terms for variant in dict.fromkeys(c.variant for c in space.candidates)):
        for name in terms.observed if future.horizon > 1 else ():
            rv, sources = terms.model.named_vars[name], observed_sources(terms, name, lags=False)
            data, own = evaluate(as_tensors([terms.model.rvs_to_values[rv]]))[0], ranks[places.get(name, slice(0))]
            tables = predictors(terms.model, rv, data.shape) if data.size == len(own) else []
            if sources or (tables and _has_near_lag(np.hstack(tables), data.ravel(), own, future.horizon)):
                raise ValueError(
                    f"The terms of {name!r} take observed values of {listing(map(repr, sources or [name]))} as "
                    f"predictors. With horizon={future.horizon}, those between the origin and a test would be used, "
                    "so it would be no forecast. Use horizon=1, or only lags of at least the horizon."
                )


def _has_near_lag(table: np.ndarray, data: np.ndarray, ranks: np.ndarray, horizon: int) -> bool:
    """Whether a column is made from values less than ``horizon`` times earlier."""
    table, data, rows = table.astype(float), data.astype(float), np.arange(len(data))
    # A series' earlier row is the one above, or the one with the same place among its time's rows.
    place = pd.Series(ranks).groupby(ranks).cumcount().to_numpy()
    alike = pd.MultiIndex.from_arrays([ranks, place]).get_indexer(pd.MultiIndex.from_arrays([ranks - 1, place]))
    above = np.where(ranks[rows - 1] == ranks - 1, rows - 1, -1)
    with np.errstate(all="ignore"):
        forms = [x for x in (data, np.log(data), np.log1p(data), np.exp(data)) if np.isfinite(x * x).all()]
    if any(_is_combination(table, x, previous, horizon) for x in forms for previous in (alike, above)):
        return True
    # In a shuffled panel only the values themselves show where they came from.
    distinct, first, counts = np.unique(data, return_index=True, return_counts=True)
    for column in table.T:
        match = distinct.searchsorted(column).clip(max=len(distinct) - 1)
        gaps = (ranks - ranks[first[match]])[(distinct[match] == column) & (counts[match] == 1)]
        if len(gaps) > len(data) / 3 and 0 < np.median(gaps) < horizon and np.mean(gaps == np.median(gaps)) > 0.8:
            return True
    return False


def _is_combination(table: np.ndarray, data: np.ndarray, previous: np.ndarray, horizon: int) -> bool:
    """Whether all the lags explain a column, as they do a copy or a moving average, and the far ones do not."""
    lags = [np.arange(len(data))]
    while len(lags) <= policy.LONGEST_LAG:
        earlier = np.where(lags[-1] < 0, -1, previous[lags[-1]])
        if (earlier >= 0).sum() < 2 * len(lags) + 8:
            break
        lags.append(earlier)
    rows = np.flatnonzero(lags[-1] >= 0)
    rows = rows[:: 1 + len(rows) // _ROWS]
    columns, design = np.nan_to_num(table[rows]), data[np.array(lags)[1:, rows].T]
    columns, design = columns - columns.mean(0), design - design.mean(0)
    near, far = (
        np.linalg.norm(columns - x @ np.linalg.lstsq(x, columns)[0], axis=0) for x in (design, design[:, horizon - 1 :])
    )
    return bool(((near < 2e-3 * far) & (far > 1e-6 * np.linalg.norm(columns, axis=0))).any())
