"""Named arrays laid end to end in one vector."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from pymc import Model


@dataclass(frozen=True)
class Entry:
    """The name, shape and dtype of one array in a layout. ``coords`` holds the labels along each axis, or None."""

    name: str
    shape: tuple[int, ...]
    dtype: str = "float64"
    coords: tuple[Sequence[object] | None, ...] = ()

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def labels(self) -> list[str]:
        """Return a label for each scalar of the array, such as ``beta[a, 0]``."""
        if not self.shape:
            return [self.name]
        coords = self.coords or (None,) * len(self.shape)
        axes = [range(size) if values is None else values for size, values in zip(self.shape, coords)]
        return [f"{self.name}[{', '.join(map(str, index))}]" for index in itertools.product(*axes)]


def entry(model: Model, name: str, value: np.ndarray, like: str | None = None) -> Entry:
    """An entry with the coordinates that the model gives the variable ``like``, where they fit."""
    dims = model.named_vars_to_dims.get(like or name) or ()
    labels = [model.coords.get(dim) for dim in dims] + [None] * value.ndim
    coords = []
    for axis_labels, size in zip(labels, value.shape):
        fits = axis_labels is not None and len(axis_labels) == size
        coords.append(axis_labels if fits else None)
    return Entry(name, value.shape, str(value.dtype), tuple(coords))


@dataclass(frozen=True)
class Layout:
    """The order and shapes of named arrays that are laid end to end in one flat vector."""

    entries: tuple[Entry, ...]

    @cached_property
    def slices(self) -> list[slice]:
        ends = list(itertools.accumulate(item.size for item in self.entries))
        return [slice(end - item.size, end) for item, end in zip(self.entries, ends)]

    @cached_property
    def labels(self) -> list[str]:
        return [label for item in self.entries for label in item.labels()]

    @cached_property
    def size(self) -> int:
        return sum(item.size for item in self.entries)

    def split(self, flat: np.ndarray) -> list[np.ndarray]:
        """Cut a flat vector, or each row of a matrix, into the layout's arrays."""
        return [
            np.ascontiguousarray(flat[..., place], dtype=item.dtype).reshape(flat.shape[:-1] + item.shape)
            for item, place in zip(self.entries, self.slices)
        ]


def join(arrays: Sequence[np.ndarray], batch: int = 1) -> np.ndarray:
    """Flatten the arrays and concatenate them, keeping their first ``batch`` axes."""
    flat = [np.reshape(x, (*x.shape[:batch], math.prod(x.shape[batch:]))) for x in arrays]
    if len(flat) == 1:  # This saves a copy.
        return np.asarray(flat[0], dtype=float)
    return np.concatenate(flat, axis=-1, dtype=float)
