"""Refuse forecasts whose predictors are made from observed values that come after their origin."""

import numpy as np
import pandas as pd

from .. import policy
from ..errors import listing
from ..model.density.dependence import observed_sources, predictors
from ..model.graph.program import evaluate
from ..model.graph.rewrites import as_tensors
from ..model.space import Space
from .forecasts import Future

#: Predictors are explained by the series' own lags on at most this many rows.
_ROWS = 2000
#: A column with fewer values than this, such as a seasonal dummy, may follow a lag's order by chance.
_FEWEST_VALUES = 10


def check_lags(future: Future, space: Space, ranks: np.ndarray) -> None:
    """Refuse a horizon at which a test would be given observed values from after its origin."""
    layout = space.observations.layout
    places = dict(zip((item.name for item in layout.entries), layout.slices))
    for terms in (variant.terms for variant in dict.fromkeys(c.variant for c in space.candidates)):
        for name in terms.observed if future.horizon > 1 else ():
            rv, sources = terms.model.named_vars[name], observed_sources(terms, name, lags=False)
            data, own = evaluate(as_tensors([terms.model.rvs_to_values[rv]]))[0], ranks[places.get(name, slice(0))]
            tables = predictors(terms.model, rv, data.shape) if data.size == len(own) else []
            if sources or (tables and _has_near_lag(np.hstack(tables), data.ravel(), own, future)):
                raise ValueError(
                    f"The terms of {name!r} take observed values of {listing(map(repr, sources or [name]))} as "
                    f"predictors. With horizon={future.horizon}, those between the origin and a test would be used, "
                    "so it would be no forecast. Use horizon=1, or only lags of at least the horizon."
                )


def _has_near_lag(table: np.ndarray, data: np.ndarray, ranks: np.ndarray, future: Future) -> bool:
    """Whether a column of the (observations, columns) table is made from values within the horizon before it."""
    table, data, every = table.astype(float), data.astype(float), np.arange(len(data))
    # A series' earlier row is the one above, or the one with the same place among its time's rows.
    place = pd.Series(ranks).groupby(ranks).cumcount().to_numpy()
    alike = pd.MultiIndex.from_arrays([ranks, place]).get_indexer(pd.MultiIndex.from_arrays([ranks - 1, place]))
    above = np.where(ranks[every - 1] == ranks - 1, every - 1, -1)
    with np.errstate(all="ignore"):
        forms = [data, np.log(data), np.log1p(data), np.exp(data), np.abs(data), data**2]
        forms = [x for x in forms if np.isfinite(x * x).all()]
    for lags in (_lagged_rows(alike), _lagged_rows(above)):
        if lags.shape[1] < 2:
            continue
        columns, before = np.nan_to_num(table[lags[:, 0]]), np.nan_to_num(table[lags[:, 1]])
        if any(_is_combination(columns, before, x[lags[:, 1:]], future.horizon) for x in forms):
            return True
        trends = _follows(columns, ranks[lags[:, 0]])
        if any((_follows(columns, data[near]) & ~trends).any() for near in lags.T[1 : future.horizon]):
            return True
    return _is_picked(table, data, ranks, future)


def _lagged_rows(previous: np.ndarray) -> np.ndarray:
    """(rows, 1 + lags): some rows with a long past, each followed by its earlier rows. -1 in ``previous`` is none."""
    lags = [np.arange(len(previous))]
    while len(lags) <= policy.LONGEST_LAG:
        earlier = np.where(lags[-1] < 0, -1, previous[lags[-1]])
        if (earlier >= 0).sum() < 2 * len(lags) + 8:
            break
        lags.append(earlier)
    complete = np.transpose(lags)[lags[-1] >= 0]
    return complete[:: 1 + len(complete) // _ROWS]


def _is_combination(columns: np.ndarray, before: np.ndarray, lagged: np.ndarray, horizon: int) -> bool:
    """Whether all the (rows, lags) values explain a column, and the far ones do not.

    They do a copy or a moving average. With the column's own value ``before``, they do a running sum or a smoother.
    """
    columns, before, lagged = (x - x.mean(0) for x in (columns, before, lagged))

    def unexplained(design: np.ndarray) -> np.ndarray:
        """(2, columns): the size of the residuals, without the value before and with it."""
        rest, own = (x - design @ np.linalg.lstsq(design, x)[0] for x in (columns, before))
        slopes = (rest * own).sum(0) / (own * own).sum(0).clip(1e-300)
        return np.linalg.norm([rest, rest - slopes * own], axis=1)

    near, far = unexplained(lagged), unexplained(lagged[:, horizon - 1 :])
    return bool(((near < 2e-3 * far) & (far > 1e-6 * np.linalg.norm(columns, axis=0))).any())


def _follows(columns: np.ndarray, values: np.ndarray) -> np.ndarray:
    """(columns,): those that only rise, or only fall, with the values, as a root or a cap of them does."""
    steps = np.diff(columns[np.argsort(values, kind="stable")], axis=0)
    rises, falls = (steps > 0).sum(0), (steps < 0).sum(0)
    return (np.minimum(rises, falls) == 0) & (rises + falls >= _FEWEST_VALUES)


def _is_picked(table: np.ndarray, data: np.ndarray, ranks: np.ndarray, future: Future) -> bool:
    """Whether a column holds earlier values themselves, and some are from a test's origin or later.

    This finds a rolling maximum or median, and lags in a shuffled panel.
    """
    distinct, first, counts = np.unique(data, return_index=True, return_counts=True)
    skipped = (ranks - future.horizon + 1 - future.start).clip(0)
    earliest_origin = future.start + future.step * np.ceil(skipped / future.step)
    for column in table.T:
        match = distinct.searchsorted(column).clip(max=len(distinct) - 1)
        traced, source = (distinct[match] == column) & (counts[match] == 1), ranks[first[match]]
        earlier = traced & (source < ranks)
        if earlier.sum() > max(len(data) / 3, 0.8 * traced.sum()) and (source >= earliest_origin)[earlier].any():
            return True
    return False
