"""Refuse forecasts whose predictors are made from observed values that come after their origin.

A *near* lag is shorter than the horizon, and any other is *far*.

References
----------
Granger (1969), Investigating causal relations by econometric models and cross-spectral methods.
"""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from scipy import stats

from pymc_priorcv.core import policy
from pymc_priorcv.core.errors import listing
from pymc_priorcv.model.density.dependence import observed_sources, predictors
from pymc_priorcv.model.density.terms import Terms
from pymc_priorcv.model.graph.program import observed_value
from pymc_priorcv.model.space import Space
from pymc_priorcv.numerics.folds.splits import Splits

#: Predictors are explained by the series' own lags on at most this many rows.
_ROWS = 2000
#: A column that differs from the next observed value in fewer rows than this may equal it by chance.
_FEWEST_VALUES = 10
#: A regression on k lags is fitted only to at least 2k rows and this many more, so that no fit is exact by chance.
_SPARE_ROWS = 8
#: The test is given this many lags, and then one for so many rows.
_GIVEN_LAGS, _ROWS_PER_LAG = 4, 10
#: The chance that some column of a model is refused although none has to do with the series' past.
_FALSE_ALARM = 1e-3
#: The near lags must also explain this share of what is left of the column. In a long series, far less is significant.
_LEAST_EXPLAINED = 0.05
#: A residual below this share of the column's own size is rounding error.
_ROUNDING = 1e-6
#: A column holds earlier values if it does so in this share of all the rows, and in this share of those where it
#: equals an observed value. Matches by chance come from the future as often as from the past.
_SHARE_OF_ROWS, _SHARE_OF_MATCHES = 1 / 3, 0.8
#: Marks a row that has no earlier one, as pandas' ``get_indexer`` does.
_NONE = -1


def check_lags(splits: Splits, space: Space, ranks: np.ndarray, known_ahead: bool = False) -> None:
    """Refuse folds in which a test would be given observed values from after its origin.

    ``ranks`` has each observation's place among the distinct times. With ``known_ahead``, the user vouches for the
    columns that were computed outside the model.
    """
    last_trained = np.array([ranks[trained].max() for trained in splits.trained])[splits.fold_of]
    # A time with no observation leaks nothing, so an origin is the first observed time after the training data.
    times = np.unique(ranks)
    origins = times[times.searchsorted(last_trained, "right")]
    horizon = int((ranks[splits.tested] - origins).max()) + 1
    if horizon <= 1:
        return
    earliest_origin = np.full(len(ranks), np.inf)
    np.minimum.at(earliest_origin, splits.tested, origins)
    layout = space.observations.layout
    places = {item.name: place for item, place in zip(layout.entries, layout.slices)}
    leak = f"With tests up to {horizon} steps ahead, values from after the origin would be used"
    for variant in dict.fromkeys(c.variant for c in space.candidates):
        _check_graph(variant.terms, horizon, leak)
        for name in () if known_ahead else variant.terms.observed:
            own = places.get(name, slice(0))
            column = _lagged_predictor(variant.terms, name, ranks[own], earliest_origin[own], horizon)
            if column is not None:
                raise ValueError(
                    f"A predictor of {name!r}, whose last values are {listing(f'{x:.4g}' for x in column[-3:])}, "
                    f"follows the recent values of {name!r} itself. {leak}, so it would be no forecast. Use horizon=1, "
                    "or only lags of at least the horizon. If its values really are known that far ahead, pass "
                    "known_ahead=True to pcv.future."
                )


def _check_graph(terms: Terms, horizon: int, leak: str) -> None:
    """Refuse a model that itself computes its terms from observed values."""
    for name in terms.filtered:
        raise ValueError(
            f"{name!r} is a state-space model, whose Kalman filter predicts each time from all the earlier ones. "
            f"It has no density for horizon={horizon}. Use horizon=1."
        )
    for name in terms.observed:
        if sources := observed_sources(terms, name, lags=False):
            raise ValueError(
                f"The terms of {name!r} take observed values of {listing(map(repr, sources))} as predictors. {leak}, "
                "so it would be no forecast. Use pcv.future with horizon=1."
            )


def _lagged_predictor(
    terms: Terms, name: str, ranks: np.ndarray, origins: np.ndarray, horizon: int
) -> np.ndarray | None:
    """Return a predictor of the variable that was computed from its near lags outside the model, or None."""
    rv = terms.model.named_vars[name]
    data = observed_value(terms.model, rv)
    if data.size != len(ranks) or not (tables := predictors(terms.model, rv, data.shape)):
        return None
    return made_from_near_lags(np.hstack(tables), data.ravel(), ranks, origins, horizon)


def made_from_near_lags(
    table: np.ndarray, data: np.ndarray, ranks: np.ndarray, origins: np.ndarray, horizon: int
) -> np.ndarray | None:
    """The first column of an (observations, columns) table that follows the near lags of the data, or None.

    ``origins`` has the earliest origin from which each observation is tested. A column of earlier values themselves is
    traced to their times, and any other gets Granger's test.
    """
    table, data = np.unique(np.nan_to_num(table.astype(float)), axis=1), data.astype(float)
    histories = [_History(data, previous, horizon) for previous in _previous_rows(ranks)]
    for column in table.T:
        copies = list(_copies_of_past(column[:, None], data, ranks))
        if any((source_time >= origins[rows]).any() for rows, source_time in copies):
            return column
        is_traced = any(rows.mean() > _SHARE_OF_MATCHES and len(set(times)) > _FEWEST_VALUES for rows, times in copies)
        if not is_traced and any(history.explains(column, _FALSE_ALARM / table.shape[1]) for history in histories):
            return column
    return None


class _History:
    """Tests whether a predictor was computed from the near lags of a series or a panel.

    ``previous`` has each row's predecessor in time.
    """

    def __init__(self, data: np.ndarray, previous: np.ndarray, horizon: int) -> None:
        self._data, self._previous, self._horizon = data, previous, horizon
        earlier = [np.where(previous == _NONE, np.arange(len(data)), previous)]
        while len(earlier) < _GIVEN_LAGS:
            earlier.append(earlier[0][earlier[-1]])
        recent = np.transpose(earlier)
        # A column may follow the series' level, or its distance from a centre, as a rolling sd does.
        centres = (np.median(data), data[recent[:, 0]], data[recent].mean(axis=1))
        aspects = [data, *(_normal_scores(np.abs(data - centre)) for centre in centres)]
        # Their innovations are tested, since two smooth curves would seem to explain each other.
        designs = [np.column_stack([np.ones(len(data)), aspect[recent]]) for aspect in aspects]
        self._innovations = [_normal_scores(_residuals(*pair)) for pair in zip(aspects, designs)]

    def explains(self, column: np.ndarray, level: float) -> bool:
        """Whether the near lags help to predict the column, at the significance ``level``.

        They may only reflect a season that the column shares. So they must still help, at the square root of that
        level, in a regression that controls for many lags.
        """
        many = int(np.clip(len(column) // _ROWS_PER_LAG, _GIVEN_LAGS, policy.LONGEST_LAG))
        is_significant = self._granger(column, _GIVEN_LAGS) < level and self._granger(column, many) < level**0.5
        return is_significant and not (self._is_known_earlier(column) or self._is_spline(column))

    def _granger(self, column: np.ndarray, lags: int) -> float:
        """Return Granger's p-value for the near lags, given ``lags`` lags of the column and as many far lags.

        It is the least over the series' several innovations, with Bonferroni's correction.
        """
        rows = _lagged_rows(self._previous, self._horizon - 1 + lags)
        now, earlier = column[rows[:, 0]], rows[:, 1:]
        near, far = earlier[:, : self._horizon - 1], earlier[:, self._horizon - 1 :]
        given = np.column_stack([np.ones(len(now)), column[earlier[:, :lags]], self._data[far]])
        if not near.size or _is_exact(now, given):
            return 1.0
        p_values = [_p_value(now, np.hstack([given, x[far[:, :_GIVEN_LAGS]]]), x[near]) for x in self._innovations]
        return len(p_values) * min(p_values)

    def _is_known_earlier(self, column: np.ndarray) -> bool:
        """Whether the column repeats exactly, as a calendar does, or is a linear function of any far lags."""
        rows = _lagged_rows(self._previous, policy.LONGEST_LAG + self._horizon)
        now, earlier = column[rows[:, 0]], rows[:, 1:]
        repeats = np.isclose(column[earlier], now[:, None], rtol=_ROUNDING).all(axis=0).any()
        far = self._data[earlier[:, self._horizon - 1 :]]
        return repeats or _is_exact(now, np.column_stack([np.ones(len(now)), column[earlier[:, 0]], far]))

    def _is_spline(self, column: np.ndarray) -> bool:
        """Whether the column is a polynomial of time in most of the rows where it changes, as a ramp or a spline is."""
        recent = column[_lagged_rows(self._previous, _GIVEN_LAGS)]
        recent = recent[recent[:, 0] != recent[:, 1]]
        differences = (np.diff(recent, order)[:, 0] for order in range(2, recent.shape[1]))
        change = np.abs(recent[:, 0] - recent[:, 1])
        return bool(len(recent)) and any((np.abs(own) < _ROUNDING * change).mean() > 0.5 for own in differences)


def _normal_scores(values: np.ndarray) -> np.ndarray:
    return stats.norm.ppf(stats.rankdata(values) / (len(values) + 1))


def _residuals(responses: np.ndarray, design: np.ndarray) -> np.ndarray:
    """Return the residuals of the least-squares regression of the responses on the design."""
    scaled = design / np.linalg.norm(design, axis=0).clip(np.finfo(float).tiny)
    return responses - scaled @ np.linalg.lstsq(scaled, responses)[0]


def _is_exact(response: np.ndarray, design: np.ndarray) -> bool:
    """Whether the design explains the response but for a few rows, as its own lags do a step or a spline."""
    kept = np.argsort(np.abs(_residuals(response, design)))[:-_GIVEN_LAGS]
    return not np.ptp(response) or bool(_residuals(response[kept], design[kept]).std() <= _ROUNDING * response.std())


def _p_value(response: np.ndarray, given: np.ndarray, tested: np.ndarray) -> float:
    """Return the p-value for adding the ``tested`` columns to a regression of the response on the ``given`` ones.

    It is the least p-value of the F tests that add the first 1, 2, 3, ... columns, times the number of tests.

    With f residual degrees of freedom, the share that k columns of noise explain is Beta(k / 2, (f - k) / 2).
    """
    freedom = len(response) - given.shape[1]
    residuals = _residuals(np.column_stack([response, tested[:, : max(0, freedom - _SPARE_ROWS)]]), given)
    left, added = residuals[:, 0], residuals[:, 1:]
    if not (added.size and left.any()):
        return 1.0
    explained = np.cumsum((left @ np.linalg.qr(added).Q) ** 2) / (left @ left)
    k = np.arange(1, len(explained) + 1)
    p_values = stats.beta.sf(explained, k / 2, (freedom - k) / 2)
    return len(k) * float(p_values[explained - k / freedom > _LEAST_EXPLAINED].min(initial=1))


def _previous_rows(ranks: np.ndarray) -> list[np.ndarray]:
    """Find each row's predecessor in time, or ``_NONE``: one (observations,) array for each way to read the rows.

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


def _lagged_rows(previous: np.ndarray, most: int) -> np.ndarray:
    """Return a (rows, 1 + lags) table of row indices: a row, and then its rows at lags 1, 2, ... ``most``.

    The rows are evenly spaced among those that have every lag. A short series gets fewer lags.
    """
    lags = [np.arange(len(previous))]
    for lag in range(1, most + 1):
        earlier = np.where(lags[-1] == _NONE, _NONE, previous[lags[-1]])
        if np.count_nonzero(earlier != _NONE) < 2 * lag + _SPARE_ROWS:
            break
        lags.append(earlier)
    complete = np.transpose(lags)[lags[-1] != _NONE]
    return complete[:: 1 + len(complete) // _ROWS]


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
    """For each column that copies earlier observed values, yield a mask of those rows, and the values' times."""
    distinct, first_row, counts = np.unique(data, return_index=True, return_counts=True)
    for column in table.T:
        match = distinct.searchsorted(column).clip(max=len(distinct) - 1)
        traced = (distinct[match] == column) & (counts[match] == 1)
        source_time = ranks[first_row[match]]
        from_past = traced & (source_time < ranks)
        if from_past.sum() > max(_SHARE_OF_ROWS * len(data), _SHARE_OF_MATCHES * traced.sum()):
            yield from_past, source_time[from_past]
