"""Continuous ranges of hyperparameters, seen as the unit cube."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy.stats import qmc

from .grid import Axis, Grid, Row, is_numeric, key_groups, number_label

MAX_HYPERPARAMETERS = 500


class Box:
    """``bounds`` as the user gave them. A range that is all positive is searched on a log scale."""

    def __init__(self, bounds: Any) -> None:
        if not isinstance(bounds, Mapping):
            raise TypeError("bounds must be a dict such as {'beta.sigma': (0.01, 10)}.")
        self.groups = key_groups(bounds)
        pairs = [_pair(" = ".join(keys), pair) for keys, pair in zip(self.groups, bounds.values())]
        self.shapes = [low.shape for low, _ in pairs]
        self.low, self.high = (np.concatenate([pair[side].ravel() for pair in pairs]) for side in (0, 1))
        self.size = len(self.low)
        if self.size > MAX_HYPERPARAMETERS:
            raise ValueError(
                f"bounds has {self.size:,} hyperparameters, and the limit is {MAX_HYPERPARAMETERS}. "
                "Share values between them, or give them a hyperprior."
            )
        self.names = [
            " = ".join(keys) + (f"[{', '.join(map(str, index))}]" if shape else "")
            for keys, shape in zip(self.groups, self.shapes)
            for index in np.ndindex(shape)
        ]
        self._log = self.low > 0
        self._ends = [np.where(self._log, np.log(np.where(self._log, end, 1)), end) for end in (self.low, self.high)]

    def values(self, point: np.ndarray) -> np.ndarray:
        scaled = self._ends[0] + point * (self._ends[1] - self._ends[0])
        inside = np.where(self._log, np.exp(np.where(self._log, scaled, 0)), scaled)
        return np.where(point <= 0, self.low, np.where(point >= 1, self.high, inside))

    def row(self, point: np.ndarray) -> Row:
        parts = np.split(self.values(point), np.cumsum([int(np.prod(shape)) for shape in self.shapes]))
        return {
            key: part.reshape(shape) if shape else part.item()
            for keys, shape, part in zip(self.groups, self.shapes, parts)
            for key in keys
        }

    def pull_back(self, point: np.ndarray, slopes: Mapping[str, np.ndarray]) -> np.ndarray:
        """A gradient in the keys, which may have been broadcast, as a gradient in the cube."""
        parts = [sum(_sum_to(slopes[key], shape) for key in keys) for keys, shape in zip(self.groups, self.shapes)]
        stretch = (self._ends[1] - self._ends[0]) * np.where(self._log, self.values(point), 1)
        return np.concatenate([np.ravel(part) for part in parts]) * stretch

    def design(self) -> np.ndarray:
        """Points to start from: the diagonal, and for a few hyperparameters a spread over the cube."""
        diagonal = np.linspace(0, 1, 25 if self.size == 1 else 13)[:, None].repeat(self.size, 1)
        if 1 < self.size <= 4:
            return np.r_[diagonal, qmc.Sobol(self.size, scramble=False).random(32)[2:]]
        return diagonal

    def profiles(self, center: np.ndarray) -> np.ndarray:
        """The centre, then each hyperparameter moved alone. With many, the moves stay close."""
        points = [center]
        for axis, here in enumerate(center):
            steps = (
                np.linspace(0, 1, 25 if self.size == 1 else 15) if self.size <= 4 else here + np.linspace(-0.3, 0.3, 7)
            )
            for step in np.unique(steps.clip(0, 1)):
                if abs(step - here) > 1e-9:
                    points.append(np.where(np.arange(self.size) == axis, step, center))
        return np.array(points)

    def grid(self, points: np.ndarray, current: Sequence[Any]) -> Grid:
        """The points as a grid. ``current`` has the present value of each group's first key."""
        values = np.array([self.values(point) for point in points])
        now = np.concatenate([_position(value, shape) for value, shape in zip(current, self.shapes)])
        axes = [
            Axis(name, column, [number_label(x, 4) for x in column], here)
            for name, column, here in zip(self.names, values.T, now)
        ]
        return Grid([self.row(point) for point in points], axes)


def _pair(name: str, pair: Any) -> tuple[np.ndarray, np.ndarray]:
    try:
        low, high = np.broadcast_arrays(*(np.asarray(end, dtype=float) for end in pair))
    except (TypeError, ValueError) as error:
        raise ValueError(f"The bounds of {name!r} must be (low, high): two numbers, or two arrays.") from error
    if not low.size or not (np.isfinite(low) & np.isfinite(high) & (low < high)).all():
        raise ValueError(f"The bounds of {name!r} must be finite, with low below high; got {pair!r}.")
    return low, high


def _sum_to(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    array = array.sum(tuple(range(array.ndim - len(shape))))
    return array.sum(tuple(i for i, size in enumerate(shape) if size == 1), keepdims=True)


def _position(value: Any, shape: tuple[int, ...]) -> np.ndarray:
    if is_numeric(value) and len(np.unique(value)) == 1:
        return np.full(shape, np.ravel(value)[0], dtype=float).ravel()
    return np.ravel(value) if is_numeric(value) and np.shape(value) == shape else np.full(shape, np.nan).ravel()
