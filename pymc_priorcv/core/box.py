"""Continuous ranges of hyperparameters, seen as the unit cube."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy.stats import qmc

from .grid import Align, Axis, Grid, Row, as_given, is_numeric, key_groups, number_label

#: Each hyperparameter adds a profile to the result, and far fewer than this already overfit.
MAX_HYPERPARAMETERS = 500
#: Up to this many hyperparameters, it is affordable to start from all over the cube, and to profile whole ranges.
_FEW = 4
#: The points along the range of a single hyperparameter. They are the result's curve, so they are close together.
_ALONG_ONE = 25
#: With more hyperparameters: the starting points on the diagonal, and the points of each whole profile.
_ON_DIAGONAL, _ON_PROFILE = 13, 15
#: The length of the Sobol sequence of further starting points. It is balanced only at a power of two.
_SOBOL = 32
#: The moves of a profile among many hyperparameters, as shares of the range.
_NEARBY_MOVES = np.linspace(-0.3, 0.3, 7)
#: A move smaller than this is rounding, and would only repeat the centre.
_ROUNDING = 1e-9
#: Significant digits of a label: enough to tell the optimum from the points of its profile.
_DIGITS = 4


class Box:
    """The user's ``bounds``, with each scalar hyperparameter as one coordinate u of the unit cube.

    A range that is all positive is searched on a log scale, and any other on a linear one::

        value = low * (high / low) ** u        value = low + u * (high - low)
    """

    def __init__(self, bounds: Any, align: Align = as_given) -> None:
        if not isinstance(bounds, Mapping):
            raise TypeError("bounds must be a dict such as {'beta.sigma': (0.01, 10)}.")
        #: For each entry of ``bounds``: the keys that share its value, and the shape of that value.
        self.groups = key_groups(bounds)
        titles = [" = ".join(keys) for keys in self.groups]
        ranges = [_shared_range(keys, pair, align) for keys, pair in zip(self.groups, bounds.values())]
        self.shapes = [low.shape for low, _ in ranges]

        #: (size,): the ends of each coordinate's range.
        self.low = np.concatenate([low.ravel() for low, _ in ranges])
        self.high = np.concatenate([high.ravel() for _, high in ranges])
        self.size = len(self.low)
        if self.size > MAX_HYPERPARAMETERS:
            raise ValueError(
                f"bounds has {self.size:,} hyperparameters, and the limit is {MAX_HYPERPARAMETERS}. "
                "Share values between them, or give them a hyperprior."
            )
        self.names = [name for title, shape in zip(titles, self.shapes) for name in _names_of_entries(title, shape)]

        self._on_log_scale = self.low > 0
        self._origin = self._to_search_scale(self.low)
        self._width = self._to_search_scale(self.high) - self._origin

    def _to_search_scale(self, values: np.ndarray) -> np.ndarray:
        return np.log(values, out=values.copy(), where=self._on_log_scale)

    def values(self, point: np.ndarray) -> np.ndarray:
        """Return the hyperparameters' values at a point of the unit cube.

        On a face of the cube they are the user's bounds, without rounding.
        """
        scaled = self._origin + point * self._width
        values = np.exp(scaled, out=scaled, where=self._on_log_scale)
        values = np.where(point >= 1, self.high, values)
        return np.where(point <= 0, self.low, values)

    def row(self, point: np.ndarray) -> Row:
        """Return the candidate at a point of the unit cube, as ``{key: value}``."""
        ends = np.cumsum([math.prod(shape) for shape in self.shapes])
        row: Row = {}
        for keys, shape, entries in zip(self.groups, self.shapes, np.split(self.values(point), ends)):
            for key in keys:
                row[key] = entries.reshape(shape) if shape else entries.item()
        return row

    def pull_back(self, point: np.ndarray, slopes: Mapping[str, np.ndarray]) -> np.ndarray:
        """Convert a gradient in the keys' values to a gradient in the cube's coordinates, by the chain rule.

        A coordinate's slope is d value / du times the sum of the slopes of all entries that take its value,
        whether by sharing or by broadcasting.
        """
        in_values = []
        for keys, shape in zip(self.groups, self.shapes):
            in_values.append(np.ravel(sum(_sum_to(slopes[key], shape) for key in keys)))
        derivative_of_values = self._width * np.where(self._on_log_scale, self.values(point), 1)
        return np.concatenate(in_values) * derivative_of_values

    def design(self) -> np.ndarray:
        """Return the (points, size) at which a search starts: the cube's diagonal, and some Sobol points.

        The Sobol points are added only for two to ``_FEW`` hyperparameters.
        """
        steps = np.linspace(0, 1, _ALONG_ONE if self.size == 1 else _ON_DIAGONAL)
        diagonal = np.repeat(steps[:, None], self.size, axis=1)
        if self.size == 1 or self.size > _FEW:
            return diagonal
        # The sequence begins with a corner and the centre, which the diagonal has.
        spread = qmc.Sobol(self.size, scramble=False).random(_SOBOL)[2:]
        return np.concatenate([diagonal, spread])

    def profiles(self, center: np.ndarray) -> np.ndarray:
        """Return ``center``, followed by points at which one hyperparameter alone is moved, as (points, size)."""
        points = [center]
        for axis, here in enumerate(center):
            for position in self._along_profile(here):
                if abs(position - here) > _ROUNDING:
                    point = center.astype(float)
                    point[axis] = position
                    points.append(point)
        return np.array(points)

    def _along_profile(self, here: float) -> np.ndarray:
        """Return one profile's positions: all of [0, 1], or with many hyperparameters only those near ``here``."""
        if self.size > _FEW:
            return np.unique(np.clip(here + _NEARBY_MOVES, 0, 1))
        return np.linspace(0, 1, _ALONG_ONE if self.size == 1 else _ON_PROFILE)

    def grid(self, points: np.ndarray, current: Sequence[Any]) -> Grid:
        """Return the points as a grid of candidates. ``current`` has the present value of each group's first key."""
        values = np.array([self.values(point) for point in points])
        present = np.concatenate([_entries(value, shape) for value, shape in zip(current, self.shapes)])
        axes = [
            Axis(name, column, [number_label(value, _DIGITS) for value in column], here)
            for name, column, here in zip(self.names, values.T, present)
        ]
        return Grid([self.row(point) for point in points], axes)


def _shared_range(keys: tuple[str, ...], pair: Any, align: Align) -> tuple[np.ndarray, np.ndarray]:
    """Return the checked (low, high) of some keys that share a value, in the order of the model's labels."""
    name = " = ".join(keys)
    ends = list(pair) if np.iterable(pair) else []
    first, *others = (_checked_range(name, tuple(align(key, end) for end in ends) or pair) for key in keys)
    if not all(np.array_equal(first, other) for other in others):
        raise ValueError(f"The keys {name!r} have their labels in different orders. Give each its own bounds.")
    return first


def _checked_range(name: str, pair: Any) -> tuple[np.ndarray, np.ndarray]:
    """Check the user's (low, high), and return them as two arrays of one shape."""
    try:
        low, high = np.broadcast_arrays(*(np.asarray(end, dtype=float) for end in pair))
    except (TypeError, ValueError) as error:
        raise ValueError(f"The bounds of {name!r} must be (low, high): two numbers, or two arrays.") from error
    if not low.size or not (np.isfinite(low) & np.isfinite(high) & (low < high)).all():
        raise ValueError(f"The bounds of {name!r} must be finite, with low below high; got {pair!r}.")
    return low, high


def _names_of_entries(name: str, shape: tuple[int, ...]) -> list[str]:
    if not shape:
        return [name]
    return [f"{name}{list(index)}" for index in np.ndindex(shape)]


def _sum_to(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Sum over the axes along which something of this shape was broadcast."""
    added = tuple(range(array.ndim - len(shape)))
    stretched = tuple(axis for axis, size in enumerate(shape) if size == 1)
    return array.sum(axis=added).sum(axis=stretched, keepdims=True)


def _entries(value: Any, shape: tuple[int, ...]) -> np.ndarray:
    """Flatten a key's present value to one entry for each of its coordinates, or NaN if it does not fit ``shape``."""
    size = math.prod(shape)
    if is_numeric(value):
        if len(np.unique(value)) == 1:
            return np.full(size, np.ravel(value)[0], dtype=float)
        if np.shape(value) == shape:
            return np.ravel(value)
    return np.full(size, np.nan)
