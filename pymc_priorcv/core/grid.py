"""Parse and validate the user's grid of hyperparameter values, and label its candidates."""

import itertools
import math
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

#: A larger grid is refused before it is expanded, so that a huge product or an endless iterator cannot fill memory.
MAX_CANDIDATES = 100_000
#: A label shows this many entries of an array.
_SHOWN_ENTRIES = 6
#: Labels write numbers below 10 to this power without an exponent, as Python's ``g`` format does.
_PLAIN_DIGITS = 6
#: The significant digits that are tried in turn for an axis's labels. 17 tell any two doubles apart.
_LABEL_DIGITS = (3, 4, 5, 6, 9, 17)

Row = dict[str, Any]
#: From a key and one of its values to that value in the model's order.
Align = Callable[[str, Any], Any]
#: As the value of a key that names a variable: its prior as it stands.
KEPT = "current"


@dataclass(frozen=True)
class Times:
    """Multiples of a key's current value. Made by :func:`times`."""

    factors: tuple[float, ...]


def times(factors: Iterable[float]) -> Times:
    """Sweep multiples of a key's current value, which may be a vector.

    Where the parameter is an expression of other variables, the key's values are factors of that expression.

    Parameters
    ----------
    factors
        The numbers by which to multiply it.

    Returns
    -------
    Times
        To give as a key's values in a grid.

    Examples
    --------
    >>> import pymc as pm
    >>> import pymc_priorcv as pcv
    >>> with pm.Model() as model:
    ...     mu = pm.Normal("mu", 0, 10)
    ...     y = pm.Normal("y", mu, 1, observed=[0.3, -0.4, 1.1, 0.6, 0.2, 0.9, -0.1, 0.5, 1.4, 2.0])
    >>> result = pcv.select_prior(model, {"mu.sigma": pcv.times([0.01, 0.1, 1])}, progressbar=False)
    >>> result.table["mu.sigma"].tolist()
    [0.1, 1.0, 10.0]
    """
    values = [_clean("times()", value) for value in _as_list("times()", factors)]
    if not all(isinstance(value, int | float) for value in values):
        raise TypeError("times() takes a list of numbers, such as times([0.1, 1, 10]).")
    return Times(tuple(map(float, values)))


@dataclass(frozen=True)
class Axis:
    """One direction of the grid. ``positions`` is NaN where the values have no order."""

    name: str
    positions: np.ndarray
    labels: list[str]
    current: float = math.nan


@dataclass(frozen=True)
class Grid:
    """The candidates in the user's order, and the axes along which they are shown."""

    rows: list[Row]
    axes: list[Axis]

    @property
    def keys(self) -> list[str]:
        return list(self.rows[0])


@dataclass(frozen=True)
class _Column:
    """One key of the user's grid, or one tuple of keys: for each of its values a part of a row, and its axis."""

    parts: list[Row]
    axis: Axis


def is_numeric(value: Any) -> bool:
    """Whether a cleaned grid value is a number or an array of numbers."""
    return isinstance(value, int | float | np.ndarray) and not isinstance(value, bool)


def is_kept(value: Any) -> bool:
    """Whether a grid value is ``KEPT``, which asks for a variable's prior as it stands."""
    return isinstance(value, str) and value == KEPT


def number_label(value: Any, digits: int = 3) -> str:
    """A short text for a number or an array."""
    array = np.asarray(value, dtype=float)
    if array.ndim == 0:
        rounded = float(f"{float(array):.{digits}g}")
        return f"{rounded:.{max(digits, _PLAIN_DIGITS)}g}"
    shown = [number_label(item, digits) for item in array.ravel()[:_SHOWN_ENTRIES]]
    if array.size > _SHOWN_ENTRIES:
        shown.append("…")
    return f"[{', '.join(shown)}]"


def as_given(key: str, value: Any) -> Any:
    """Return the value unchanged. This is the ``Align`` for values that are read by position."""
    return value


def parse(
    grid: Any,
    current: Callable[[str], Any],
    label: Callable[[Any], str],
    kept: Callable[[str], Any],
    align: Align = as_given,
) -> Grid:
    """Validate the user's grid, which is a dict, a list of dicts or a table, and expand it into its candidates.

    ``current`` gives a key's present value, or None, and ``label`` names a non-numeric value.
    ``kept`` gives the value of a key that a candidate leaves out, and ``align`` puts a value in the model's order.
    """
    if isinstance(grid, Mapping):
        return _product(grid, current, label, align)
    if hasattr(grid, "to_dict") and hasattr(grid, "columns"):
        grid = grid.to_dict("records")
    if isinstance(grid, Sequence) and not isinstance(grid, str):
        return _listed(grid, current, label, kept, align)
    raise TypeError(
        f"grid must be a dict such as {{'beta.sigma': [0.1, 1, 10]}}, or a list of dicts; got {type(grid).__name__}."
    )


def _product(grid: Mapping, current: Callable[[str], Any], label: Callable[[Any], str], align: Align) -> Grid:
    """Build the grid of every combination of the keys' values, with the last key changing fastest."""
    known_lengths = [len(values) for values in grid.values() if isinstance(values, Sized) and np.iterable(values)]
    _check_size(math.prod(known_lengths))
    columns = [_column(keys, values, current, label, align) for keys, values in zip(key_groups(grid), grid.values())]
    lengths = [len(column.parts) for column in columns]
    _check_size(math.prod(lengths))
    rows = [_merged(parts) for parts in itertools.product(*(column.parts for column in columns))]
    index = np.indices(lengths).reshape(len(columns), -1)  # (column, row): which of its values each row takes.
    axes = []
    for column, picks in zip(columns, index):
        axis = column.axis
        axes.append(Axis(axis.name, axis.positions[picks], [axis.labels[i] for i in picks], axis.current))
    return Grid(rows, axes)


def _listed(
    grid: Sequence, current: Callable[[str], Any], label: Callable[[Any], str], kept: Callable[[str], Any], align: Align
) -> Grid:
    """Build the grid that has one candidate for each dict of a list."""
    _check_size(len(grid))
    if not all(isinstance(row, Mapping) for row in grid):
        raise TypeError("A grid given as a list must hold one dict per candidate: [{'beta.sigma': 1}, ...].")
    if any(row.keys() != grid[0].keys() for row in grid):
        grid = _completed(grid, kept)
    first = grid[0] if grid else {}
    columns = [
        _column(keys, [row[key] for row in grid], current, label, align) for keys, key in zip(key_groups(first), first)
    ]
    rows = [_merged(parts) for parts in zip(*(column.parts for column in columns))]
    return Grid(rows, [column.axis for column in columns])


def _completed(rows: Sequence[Mapping], kept: Callable[[str], Any]) -> list[Row]:
    """Give every row all the keys that any row has, filled in by ``kept``, and write out tuples of keys."""
    given = []
    for row in rows:
        groups = key_groups(row) if row else []
        given.append(_merged(dict.fromkeys(keys, value) for keys, value in zip(groups, row.values())))
    names = _merged(given).keys()
    return [{key: row[key] if key in row else kept(key) for key in names} for row in given]


def _merged(parts: Iterable[Row]) -> Row:
    return {key: value for part in parts for key, value in part.items()}


def key_groups(grid: Mapping) -> list[tuple[str, ...]]:
    """The grid's keys, each as the tuple of names that share its values."""
    if not grid:
        raise ValueError("The grid is empty. Give at least one key: hyperparameters(model) lists them.")
    groups = [key if isinstance(key, tuple) else (key,) for key in grid]
    flat = [key for keys in groups for key in keys]
    if not all(groups) or not all(isinstance(key, str) for key in flat):
        raise TypeError(f"Grid keys must be names, or tuples of names that share a value; got {list(grid)}.")
    if repeated := {key for key in flat if flat.count(key) > 1}:
        raise ValueError(f"The grid sets {sorted(repeated)} more than once. Name each key once.")
    return groups


def _column(
    keys: tuple[str, ...], values: Any, current: Callable[[str], Any], label: Callable[[Any], str], align: Align
) -> _Column:
    """Validate and label the values of one key, or of a tuple of keys that share them, and build their axis."""
    name = " = ".join(keys)
    present = {key: current(key) for key in keys}
    if isinstance(values, Times):
        for key, value in present.items():
            if not is_numeric(value) or not np.any(value):
                raise ValueError(f"times() needs a non-zero current value, and {key!r} has none. List values.")
        parts = [{key: factor * value for key, value in present.items()} for factor in values.factors]
        labels = [f"{text}×" for text in _number_labels(values.factors)]
        return _Column(parts, Axis(name, np.array(values.factors), labels, 1.0))

    # Keys that share a value may each have its labels in another order.
    parts = [{key: _clean(name, align(key, value)) for key in keys} for value in _as_list(name, values)]
    cleaned = [part[keys[0]] for part in parts]
    if all(is_numeric(value) and np.ndim(value) == 0 for value in cleaned):
        position = _common_number(list(present.values()))
        return _Column(parts, Axis(name, np.array(cleaned, dtype=float), _number_labels(cleaned), position))
    labels = [number_label(value) if is_numeric(value) else label(value) for value in cleaned]
    return _Column(parts, Axis(name, np.full(len(cleaned), np.nan), _tell_apart(labels, cleaned)))


def _common_number(values: Sequence[Any]) -> float:
    """The one number that every entry of every value equals, or NaN if there is none."""
    if not all(map(is_numeric, values)):
        return math.nan
    distinct = np.unique(np.concatenate([np.ravel(value) for value in values]))
    return float(distinct[0]) if len(distinct) == 1 else math.nan


def _number_labels(values: Sequence[float]) -> list[str]:
    """The shortest labels that keep different numbers apart."""
    distinct = set(values)
    for digits in _LABEL_DIGITS:
        labels = {value: number_label(value, digits) for value in distinct}
        if len(set(labels.values())) == len(distinct):
            break
    return [labels[value] for value in values]


def _tell_apart(labels: list[str], values: list[Any]) -> list[str]:
    """Append " #2", " #3" and so on to labels, where different arrays would otherwise share one."""
    seen: dict[str, list[bytes]] = {}
    result = []
    for text, value in zip(labels, values):
        content = value.tobytes() if isinstance(value, np.ndarray) else b""
        known = seen.setdefault(text, [])
        if content not in known:
            known.append(content)
        result.append(text if content == known[0] else f"{text} #{known.index(content) + 1}")
    return result


def _as_list(name: str, values: Any) -> list[Any]:
    """Return a key's values as a list. Raises unless they are a collection that is neither empty nor too large."""
    # The rows of a table keep their labels.
    if isinstance(values, pd.DataFrame):
        values = (row for _, row in values.iterrows())
    elif hasattr(values, "to_numpy") and np.ndim(values) < 2:
        values = values.to_numpy()
    if isinstance(values, str | bytes | Mapping) or hasattr(values, "owner") or not np.iterable(values):
        raise TypeError(f"The values of {name!r} must be a list or array; for one value write [value].")
    items = list(itertools.islice(values, MAX_CANDIDATES + 1))
    _check_size(len(items))
    if not items:
        raise ValueError(f"The grid is empty: {name!r} has no values. Give at least one.")
    return items


def _clean(name: str, value: Any) -> Any:
    """Convert a number to a Python number and a numeric array to float64, and return anything else as it is.

    Raises for a ragged array, a number that is not finite, or a ``times()``.
    """
    if isinstance(value, Times):
        raise TypeError(f"times() stands for all the values of a key: write {{{name!r}: times([...])}}.")
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if not (isinstance(value, numbers.Real | list | tuple | range | np.ndarray) or hasattr(value, "to_numpy")):
        return value
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"A value of {name!r} is ragged: {value!r}. Give a rectangular array.") from error
    if array.dtype.kind not in "iuf":
        return value
    if array.dtype.kind == "f" and array.dtype.itemsize < 8:
        # By way of the decimal text, so that float32(0.1) is the 0.1 that the user wrote.
        array = array.astype(str).astype(float)
    if not np.isfinite(array).all():
        raise ValueError(f"{name!r} has the value {number_label(array)}. Remove NaN and infinite values.")
    return array.item() if array.ndim == 0 else np.array(array, dtype=float, order="C")


def _check_size(size: int) -> None:
    if size > MAX_CANDIDATES:
        raise ValueError(
            f"The grid has at least {size:,} candidates, and the limit is {MAX_CANDIDATES:,}. "
            "Use fewer values, or search continuous ranges with optimize_prior."
        )
