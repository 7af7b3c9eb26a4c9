"""Refuse forecasts whose predictors are made from observed values that come after their origin."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from .. import policy
from ..errors import listing
from ..model.density.dependence import observed_sources, predictors
from ..model.density.terms import Terms
from ..model.graph.program import observed_value
from ..model.space import Space
from .forecasts import Future

#: Predictors are explained by the series' own lags on at most this many rows.
_ROWS = 2000
#: A column with fewer values than this, such as a seasonal dummy, may follow a lag's order by chance.
_FEWEST_VALUES = 10
#: A regression on k lags is fitted only to at least 2k rows and this many more, so that no fit is exact by chance.
_SPARE_ROWS = 8
#: The near lags explain a column if they cut its residual to this share. It is above zero to allow for rounded data.
_EXPLAINED = 2e-3
#: A residual below this share of the column's own size is rounding error: the far lags explain the column.
_ROUNDING = 1e-6
#: A column holds earlier values if it does so in this share of all the rows, and in this share of those where it
#: equals an observed value. Matches by chance come from the future as often as from the past.
_SHARE_OF_ROWS, _SHARE_OF_MATCHES = 1 / 3, 0.8
#: Keeps 0 / 0 at zero.
_TINY = 1e-300
#: Marks a row that has no earlier one, as pandas' ``get_indexer`` does.
_NONE = -1


def check_lags(future: Future, space: Space, ranks: np.ndarray) -> None:
    """Refuse a horizon at which a test would be given observed values from after its origin.

    ``ranks`` has each observation's place among the distinct times.
    """
    if future.horizon <= 1:
        return
    layout = space.observations.layout
    places = {item.name: place for item, place in zip(layout.entries, layout.slices)}
    for variant in dict.fromkeys(c.variant for c in space.candidates):
        for name in variant.terms.filtered:
            raise ValueError(
                f"{name!r} is a state-space model, whose Kalman filter predicts each time from all the earlier ones. "
                f"It has no density for horizon={future.horizon}. Use horizon=1."
            )
        for name in variant.terms.observed:
            own_ranks = ranks[places.get(name, slice(0))]
            sources = observed_sources(variant.terms, name, lags=False)
            if sources or _has_lagged_predictor(variant.terms, name, own_ranks, future):
                raise ValueError(
                    f"The terms of {name!r} take observed values of {listing(map(repr, sources or [name]))} as "
                    f"predictors. With horizon={future.horizon}, those between the origin and a test would be used, "
                    "so it would be no forecast. Use horizon=1, or only lags of at least the horizon. If the model has "
                    "no lags, its rows are not in order of time: pass time= to pcv.future."
                )


def _has_lagged_predictor(terms: Terms, name: str, ranks: np.ndarray, future: Future) -> bool:
    """Whether an array that predicts the variable was computed from its recent values, outside the model."""
    model = terms.model
    rv = model.named_vars[name]
    data = observed_value(model, rv)
    if data.size != len(ranks):
        return False
    tables = predictors(model, rv, data.shape)
    return bool(tables) and _has_near_lag(np.hstack(tables), data.ravel(), ranks, future)


def _has_near_lag(table: np.ndarray, data: np.ndarray, ranks: np.ndarray, future: Future) -> bool:
    """Whether a column of the (observations, columns) table is made from values within the horizon before it.

    A *near* lag is shorter than the horizon, and any other is *far*. A column may be a linear combination of lags,
    a monotone function of one lag, or a choice among the earlier values.
    """
    table, data = table.astype(float), data.astype(float)
    transforms = _transforms(data)
    for previous in _previous_rows(ranks):
        history = _lagged_rows(previous)
        rows, earlier = history[:, 0], history[:, 1:]
        if not earlier.size:
            continue
        columns, before = np.nan_to_num(table[rows]), np.nan_to_num(table[earlier[:, 0]])
        if _is_combination(columns, before, [series[earlier] for series in transforms], future.horizon):
            return True
        # A trend is monotone in the lags of any series that is itself monotone in time.
        is_trend = _is_monotone(columns, ranks[rows])
        for lagged in earlier.T[: future.horizon - 1]:
            if (_is_monotone(columns, data[lagged]) & ~is_trend).any():
                return True
    return _is_picked(table, data, ranks, future)


def _transforms(data: np.ndarray) -> list[np.ndarray]:
    """The series, and those of its usual transforms that differ from it and have finite squares."""
    with np.errstate(all="ignore"):
        transforms = [data, np.log(data), np.log1p(data), np.exp(data), np.abs(data), data**2]
        return _distinct([series for series in transforms if np.isfinite(series * series).all()])


def _previous_rows(ranks: np.ndarray) -> list[np.ndarray]:
    """For each way to read the rows as series, the (observations,) row that comes one time earlier, or ``_NONE``.

    In a panel sorted by time, it has the same place among its time's rows. In one sorted by series, it is the row
    above. For a single sorted series the two ways agree, and one is returned.
    """
    place = pd.Series(ranks).groupby(ranks).cumcount().to_numpy()
    by_time_and_place = pd.MultiIndex.from_arrays([ranks, place])
    same_place = by_time_and_place.get_indexer(pd.MultiIndex.from_arrays([ranks - 1, place]))
    above = np.arange(len(ranks)) - 1
    return _distinct([same_place, np.where(ranks[above] == ranks - 1, above, _NONE)])


def _distinct(arrays: list[np.ndarray]) -> list[np.ndarray]:
    kept: list[np.ndarray] = []
    for array in arrays:
        if not any(np.array_equal(array, other) for other in kept):
            kept.append(array)
    return kept


def _lagged_rows(previous: np.ndarray) -> np.ndarray:
    """(rows, 1 + lags): evenly spaced rows that have every lag, each followed by its rows at lags 1, 2, ..."""
    lags = [np.arange(len(previous))]
    for lag in range(1, policy.LONGEST_LAG + 1):
        earlier = np.where(lags[-1] == _NONE, _NONE, previous[lags[-1]])
        if np.count_nonzero(earlier != _NONE) < 2 * lag + _SPARE_ROWS:
            break
        lags.append(earlier)
    complete = np.transpose(lags)[lags[-1] != _NONE]
    return complete[:: 1 + len(complete) // _ROWS]


def _is_combination(columns: np.ndarray, before: np.ndarray, designs: list[np.ndarray], horizon: int) -> bool:
    """Whether, for some (rows, lags) design, all the lags explain a column and the far ones alone do not.

    Each of the (rows, columns) ``columns`` is regressed on the lags, which explains a copy or a moving average.
    It is also regressed on the lags and its own value one time ``before``, which explains a running sum or an
    exponential smoother.
    """
    responses = np.hstack([columns, before])
    responses -= responses.mean(0)
    sizes = np.linalg.norm(responses[:, : columns.shape[1]], axis=0)
    for design in designs:
        centred = design - design.mean(0)
        with_all = _residual_sizes(responses, centred)
        with_far = _residual_sizes(responses, centred[:, horizon - 1 :])
        if ((with_all < _EXPLAINED * with_far) & (with_far > _ROUNDING * sizes)).any():
            return True
    return False


def _residual_sizes(responses: np.ndarray, design: np.ndarray) -> np.ndarray:
    """(2, columns): the norm of each column's residuals given the design, and given its own value before as well.

    ``responses`` has the columns, and then their values before. By the Frisch-Waugh-Lovell theorem, the second
    regression is that of the column's residuals on those of its value before, so one solve serves both.
    """
    residuals = responses - design @ np.linalg.lstsq(design, responses)[0]
    now, before = np.hsplit(residuals, 2)
    slopes = (now * before).sum(0) / (before * before).sum(0).clip(min=_TINY)
    return np.linalg.norm([now, now - slopes * before], axis=1)


def _is_monotone(columns: np.ndarray, values: np.ndarray) -> np.ndarray:
    """(columns,): those that only rise, or only fall, with the values, as a root or a cap of them does."""
    steps = np.diff(columns[np.argsort(values, kind="stable")], axis=0)
    rises, falls = (steps > 0).sum(0), (steps < 0).sum(0)
    return (np.minimum(rises, falls) == 0) & (rises + falls >= _FEWEST_VALUES)


def _is_picked(table: np.ndarray, data: np.ndarray, ranks: np.ndarray, future: Future) -> bool:
    """Whether a column holds earlier values themselves, and some are from a test's origin or later.

    This finds a rolling maximum or median, and lags in a shuffled panel. Only a value that was observed once
    can be traced to its time.
    """
    # The origins are start + k step. A row is first tested from the earliest one whose horizon reaches it.
    out_of_reach = (ranks - future.horizon + 1 - future.start).clip(min=0)
    earliest_origin = future.start + future.step * np.ceil(out_of_reach / future.step)
    return any(
        (source_time >= earliest_origin[rows]).any() for rows, source_time in _copies_of_past(table, data, ranks)
    )


def holds_later_values(table: np.ndarray, data: np.ndarray, ranks: np.ndarray) -> bool:
    """Whether a column is a copy of the series' later values, as a lag is that was made on rows stored newest first."""
    if any(_copies_of_past(table, data, -ranks)):
        return True
    # Counts repeat, and cannot be traced to their times. A copy of the very next value shows without that.
    for following in _previous_rows(-ranks):
        rows = np.flatnonzero(following != _NONE)
        later = data[following[rows]]
        if np.count_nonzero(later != data[rows]) >= _FEWEST_VALUES and (later == table[rows].T).all(axis=1).any():
            return True
    return False


def _copies_of_past(table: np.ndarray, data: np.ndarray, ranks: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each column that holds earlier values: a mask of the rows that do, and the times of those values."""
    distinct, first_row, counts = np.unique(data, return_index=True, return_counts=True)
    for column in table.T:
        match = distinct.searchsorted(column).clip(max=len(distinct) - 1)
        traced = (distinct[match] == column) & (counts[match] == 1)
        source_time = ranks[first_row[match]]
        from_past = traced & (source_time < ranks)
        if from_past.sum() > max(_SHARE_OF_ROWS * len(data), _SHARE_OF_MATCHES * traced.sum()):
            yield from_past, source_time[from_past]
