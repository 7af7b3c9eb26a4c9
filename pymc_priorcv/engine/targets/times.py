"""Each observation's time: as the user gives it, or as the model's labels do."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import tzinfo
from typing import Any

import numpy as np
import pandas as pd

from pymc_priorcv.core.errors import listing
from pymc_priorcv.model.density.dependence import predictors
from pymc_priorcv.model.editing.keys import Keys
from pymc_priorcv.model.graph.layout import Entry
from pymc_priorcv.model.space import Space

from .calendar import agrees_with_rows, calendar_times, dates, is_dated, numbers

#: An indicator has two values too, so a shorter coordinate is not matched with the predictors.
_FEWEST_TIMES = 3


class UnclearTimeError(ValueError):
    """The model does not say in which order its observations came. The message has the cause and the fix."""


@dataclass(frozen=True)
class Timeline:
    """The observations in time.

    Attributes
    ----------
    ranks
        (observations,): each one's place among the distinct times.
    times
        The distinct times in order, as dates or as floats.
    dims
        The scored variables' dimensions along which time changes.
    zone
        The time zone of the user's dates, if they had one. ``times`` are then in UTC.
    """

    ranks: np.ndarray
    times: pd.Index
    dims: frozenset[str]
    zone: tzinfo | None = None

    def count_before(self, date: pd.Timestamp) -> int:
        """Count the distinct times before a date. One with no time zone is read in that of the data."""
        if not isinstance(self.times, pd.DatetimeIndex):
            raise ValueError("start is a date, and the observations have none. Pass time=, or a number of time points.")
        if self.zone is None:
            return int((self.times < date.tz_localize(None)).sum())
        return int((self.times < (date if date.tz else date.tz_localize(self.zone)).tz_convert(None)).sum())

    @property
    def labels(self) -> np.ndarray:
        """The distinct times as a result stores them: numbers, or ISO text."""
        if isinstance(self.times, pd.DatetimeIndex):
            return np.array([date.isoformat() for date in self.times], dtype=object)
        return self.times.to_numpy(float)


def timeline(space: Space, time: Any = None) -> Timeline:
    """Place each observation in time, by ``time``, which is as in :func:`future`, or else by the model's labels."""
    observations = space.observations
    if time is None:
        times = _times_in_model(space)
    else:
        times = _orderable(observations.lined_up(space.source.column(time), "time"))
    ranks, distinct = pd.factorize(times, sort=True)

    by_row = np.full(observations.rows.size, np.nan)
    if len(ranks) == len(by_row):  # The rows with missing values have times too.
        by_row[:] = ranks
        ranks = ranks[observations.present]
    else:
        by_row[observations.present] = ranks
    dims = set()
    for names, own in zip(observations.dims, observations.rows.split(by_row)):
        for axis, name in enumerate(names[: own.ndim]):
            if name and (np.fmax.reduce(own, axis) > np.fmin.reduce(own, axis)).any():
                dims.add(name)
    coords = space.candidates[0].variant.terms.model.coords
    given = [coords.get(dim) for dim in dims] if time is None else [space.source.column(time)]
    firsts = [np.ravel(np.asarray(coords.get(x) if isinstance(x, str) else x, dtype=object))[0] for x in given]
    zone = next((first.tzinfo for first in firsts if getattr(first, "tzinfo", None)), None)
    return Timeline(ranks, distinct, frozenset(dims), zone)


def contradicted(space: Space, ranks: np.ndarray) -> list[str]:
    """Return a warning if the model has dates for the observations, and no set of them agrees with these ranks."""
    observations, against = space.observations, []
    if len(observations.rows.entries) > 1:
        return []
    [variable] = observations.rows.entries
    for name, times in _times_elsewhere(space, variable, np.arange(variable.size)):
        if isinstance(times, pd.DatetimeIndex):
            by_time = pd.Series(times[observations.present]).groupby(ranks)
            if (by_time.max().to_numpy()[:-1] <= by_time.min().to_numpy()[1:]).all():
                return []
            against.append(name)
    return [
        f"By the dates in {name!r}, some forecasts are trained on rows that come after their tests. If those dates are "
        f"the times, pass time={name!r} to pcv.future."
        for name in against[:1]
    ]


def _orderable(labels: np.ndarray) -> pd.Index:
    """Return the user's times as dates or numbers. Other text is refused, since it would sort alphabetically."""
    for read in (dates, numbers, calendar_times):
        if (times := read(labels)) is not None:
            return times
    raise ValueError(
        f"time must hold numbers, dates or ISO dates as text, so that its order is clear; got {labels[0]!r}. "
        "Convert it, as with pd.to_datetime."
    )


def _times_in_model(space: Space) -> pd.Index:
    """Return each row's time by the model's labels, or else by its position, for all scored variables end to end.

    Several variables must have a dimension in common.
    """
    observations = space.observations
    series = space.candidates[0].variant.terms.series
    parts, time_dims = [], set()
    for variable, dims in zip(observations.rows.entries, observations.dims):
        axis = _time_axis(variable, variable.name in series)
        dim = dims[axis] if axis < len(dims) else None
        places = np.indices(variable.shape)[axis].ravel()
        times = _labelled_times(variable, axis, dim)
        if times is None:
            _check_no_other_order(space, variable, places)
            times = pd.RangeIndex(variable.shape[axis])
        parts.append(times[places])
        time_dims.add(dim)

    first_dims = {dims[0] if dims else None for dims in observations.dims}
    share_a_dim = any(len(names) == 1 and None not in names for names in (time_dims, first_dims))
    if len(parts) > 1 and not (share_a_dim and len({times.dtype.kind for times in parts}) == 1):
        raise UnclearTimeError(
            "The observed variables share no dimension, so their order in time is unknown. Give pcv.future a time "
            "for each observation, the variables end to end."
        )
    return parts[0].append(parts[1:])


def _time_axis(variable: Entry, is_series: bool) -> int:
    """Return the axis along which a variable runs in time, and raise if that is unclear.

    It is the axis with dates; or else the last axis of a series, the axis with years, or the only one longer than 1.
    """
    dated = [axis for axis, labels in enumerate(variable.coords) if is_dated(labels)]
    of_series = [len(variable.shape) - 1] if is_series else []
    with_years = [axis for axis, labels in enumerate(variable.coords) if calendar_times(labels) is not None]
    long = [axis for axis, size in enumerate(variable.shape) if size > 1]
    axes = dated or of_series or with_years or long
    if len(axes) != 1:
        raise UnclearTimeError(
            f"{variable.name!r} has shape {variable.shape}, and which axis is time is unknown. Give pcv.future a time "
            "for each observation, or give that axis a datetime coordinate."
        )
    return axes[0]


def _labelled_times(variable: Entry, axis: int, dim: str | None) -> pd.Index | None:
    """The times that the labels along an axis give, or None if they leave only the order of the rows."""
    labels = variable.coords[axis]
    if labels is None:
        return None
    if (times := calendar_times(labels)) is not None:
        return times
    # Row numbers are whole, so labels with fractions were measured.
    if (values := numbers(labels)) is not None and not values.hasnans and (values % 1).any():
        return values
    if agrees_with_rows(labels):
        return None
    raise UnclearTimeError(
        f"The labels of {dim!r} ({listing(labels, 3)}) do not increase along the rows of {variable.name!r}, and "
        f"are neither ISO dates nor years, so the order in time is unknown. If they are times, pass time={dim!r} to "
        "pcv.future, after making any text into dates. If the rows are in order, pass their numbers as time."
    )


def _check_no_other_order(space: Space, variable: Entry, places: np.ndarray) -> None:
    """Refuse to take rows for times where the model has times elsewhere, and none of them follows the rows.

    ``places`` has each entry's position along the axis in question.
    """
    against = []
    for name, times in _times_elsewhere(space, variable, places):
        if np.array_equal(pd.factorize(times, sort=True)[0], places):
            return
        against.append(name)
    if against:
        raise UnclearTimeError(
            f"{against[0]!r} holds times, which repeat or go back along the rows of {variable.name!r}, as in a panel "
            f"or in unsorted data. Give pcv.future a time for each observation, such as time={against[0]!r}, or the "
            "rows' numbers if they are in order."
        )


def _times_elsewhere(space: Space, variable: Entry, places: np.ndarray) -> Iterator[tuple[str, Any]]:
    """Yield (name, a time for each entry) for each Bambi column, ``pm.Data`` or coordinate that may hold times."""
    model = space.candidates[0].variant.terms.model
    keys = Keys(model)
    containers = {data.name: np.ravel(data.get_value()) for data in model.data_vars if not keys.is_observed(data)}
    for name, values in (space.source.columns() | containers).items():
        is_measurement = name == variable.name or (values.dtype.kind == "f" and (values % 1).any())
        if len(values) == variable.size and not is_measurement and (times := calendar_times(values)) is not None:
            yield name, times

    rv = model.named_vars.get(f"{variable.name}_observed", model.named_vars[variable.name])
    for dim, labels in model.coords.items():
        times = calendar_times(labels)
        if times is None or len(times) < _FEWEST_TIMES:
            continue
        # A predictor with one value for each of those times is taken to point at them.
        pointers = []
        for table in predictors(model, rv, variable.shape):
            for column in table.T:
                distinct, codes = np.unique(column, return_inverse=True)
                is_index = np.array_equal(distinct, np.arange(len(times)))
                if is_index or len(distinct) == len(times) <= places.max():
                    pointers.append(codes)
        if not pointers and len(times) == places.max() + 1:
            pointers.append(places)
        for codes in pointers:
            yield dim, times[codes]
