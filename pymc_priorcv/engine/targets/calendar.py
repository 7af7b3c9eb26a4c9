"""Read labels as times, where they say plainly that they are."""

import datetime
import re
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

#: Whole numbers in this range are taken for years. Others may be row numbers, which sorting leaves in any order.
_FIRST_YEAR, _LAST_YEAR = 1600, 2200
#: The start of an ISO date, with the year first: 2020-03, 2020/03/01 or 20200301.
_ISO_DATE = re.compile(r"\d{4}[-/]\d|\d{4}\.\d+\.\d|(1[6-9]|2[01])\d{6}($|T)")
_ISO_WEEK = re.compile(r"\d{4}-?W\d\d")
_QUARTER = re.compile(r"\d{4}[- ]?Q[1-4]|Q[1-4][- ]?\d{4}")


def dates(labels: Any) -> pd.DatetimeIndex | None:
    """The labels as dates, if all are dates, periods, or text for ISO dates, ISO weeks or quarters."""
    if labels is None or not len(labels):
        return None
    try:
        if all(isinstance(label, str) for label in labels):
            found = _dates_from_text([str(label) for label in labels])
        elif all(isinstance(label, pd.Period) for label in labels):
            found = pd.DatetimeIndex([label.start_time for label in labels])
        elif all(isinstance(label, datetime.date | np.datetime64) for label in labels):
            found = pd.to_datetime(list(labels), utc=True)
        else:
            return None
    except ValueError:
        return None
    return None if found is None or found.hasnans else found.tz_localize(None)


def _dates_from_text(texts: list[str]) -> pd.DatetimeIndex | None:
    """Parse texts that are all quarters, all ISO weeks or all ISO dates, and return None for any others."""
    if all(_QUARTER.fullmatch(text) for text in texts):
        year_first = [text[2:].strip("- ") + text[:2] if text.startswith("Q") else text for text in texts]
        return pd.PeriodIndex([re.sub("[- ]", "", text) for text in year_first], freq="Q").to_timestamp()
    if all(_ISO_WEEK.fullmatch(text) for text in texts):
        return pd.to_datetime([datetime.date.fromisoformat(text) for text in texts])
    if all(_ISO_DATE.match(text) for text in texts):
        return pd.to_datetime(texts, format="ISO8601", utc=True)
    return None


def is_dated(labels: Any) -> bool:
    """Whether a coordinate's labels are two or more dates."""
    return dates(labels) is not None and len(labels) > 1


def numbers(labels: Any) -> pd.Index | None:
    """The labels as floats, if all are numbers, numbers as text, or durations, which count in seconds."""
    if labels is None:
        return None
    index = pd.Index(list(labels), tupleize_cols=False)
    if isinstance(index, pd.TimedeltaIndex):
        return index.total_seconds()
    if isinstance(index, pd.DatetimeIndex | pd.PeriodIndex):
        return None
    try:
        return index.astype(float)
    except (TypeError, ValueError):
        return None


def calendar_times(labels: Any) -> pd.Index | None:
    """Return the labels as dates, years or durations, or None if they are none of these.

    For tuples, as in a stacked panel, return the part that holds times, if exactly one does.
    """
    if labels is None or len(labels) < 2:
        return None
    if all(isinstance(label, tuple) for label in labels):
        parts = [times for part in zip(*labels) if (times := calendar_times(part)) is not None]
        return parts[0] if len(parts) == 1 else None
    if (found := dates(labels)) is not None:
        return found
    values = numbers(labels)
    if values is None:
        return None
    are_years = ((values >= _FIRST_YEAR) & (values <= _LAST_YEAR)).all()
    return values if are_years or isinstance(labels[0], datetime.timedelta | np.timedelta64) else None


def is_increasing(values: Any) -> bool:
    """Whether each value is above the one before it."""
    index = pd.Index(values)
    return index.is_monotonic_increasing and index.is_unique


def agrees_with_rows(labels: Sequence[Any]) -> bool:
    """Whether labels that are not plainly times give no reason to doubt the order in which they stand.

    They agree if some reading of them increases, as of "week 9", "week 10", or if none can be made, as of names.
    """
    if (values := numbers(labels)) is not None:
        return is_increasing(values)
    if isinstance(labels[0], tuple):
        return False
    texts = [str(label) for label in labels]
    numbers_within = [[int(digits) for digits in re.findall(r"\d+", text)] for text in texts]
    readings: list[Any] = list(zip(*numbers_within))
    for day_first in (False, True):
        with warnings.catch_warnings(action="ignore"):  # pandas warns of formats that it has to guess.
            guessed = pd.to_datetime(texts, format="mixed", dayfirst=day_first, utc=True, errors="coerce")
        if not guessed.hasnans:
            readings.append(guessed)
    if not readings and not any(numbers_within):
        return len(set(texts)) == len(texts)
    return any(map(is_increasing, readings))
