"""Line up the user's labels, of groups or of times, with the scored terms."""

from collections.abc import Hashable, Sequence
from typing import TypeAlias

import numpy as np
import pandas as pd
import xarray as xr

from pymc_priorcv.core.errors import listing
from pymc_priorcv.model.graph.layout import Entry

#: One label per observation, as the user gave them.
GroupLabels: TypeAlias = Sequence | np.ndarray | pd.Index | pd.Series | pd.DataFrame | xr.DataArray

#: What NumPy makes of a missing value in an array of text.
_MISSING_AS_TEXT = ("nan", "NaT", "<NA>")


def flat_labels(
    groups: GroupLabels, entries: Sequence[Entry], dims: Sequence[Hashable], what: str
) -> tuple[np.ndarray, np.ndarray]:
    """Return the user's labels as a flat array in the order of the scored terms, and a mask of the missing ones.

    ``entries`` has each scored variable's shape, missing values included, and ``dims`` the first one's dimensions.
    ``what`` names the argument.
    """
    if len(entries) == 1 and isinstance(groups, xr.DataArray | pd.DataFrame | pd.Series):
        groups = _aligned(groups, entries[0], dims, what)
    labels = np.asarray(groups)
    _check_shape(labels.shape, entries, what)
    # A list keeps its NaN only as objects.
    objects = np.asarray(groups, dtype=object).ravel()
    missing = pd.isna(objects) | pd.Series(objects, dtype=object).isin(_MISSING_AS_TEXT).to_numpy()
    if np.ma.isMaskedArray(groups):
        missing |= np.ma.getmaskarray(groups).ravel()
    return labels.ravel(), missing


def _check_shape(shape: tuple[int, ...], entries: Sequence[Entry], what: str) -> None:
    """Refuse labels that are neither flat nor in the shape of the scored terms.

    For several variables of one shape, the labels may have a first axis that runs over the variables.
    """

    def squeezed(sizes: Sequence[int]) -> list[int]:
        return [size for size in sizes if size != 1]

    is_flat = len(squeezed(shape)) <= 1
    one_shape = len({item.shape for item in entries}) == 1
    matches_terms = one_shape and squeezed(shape) == squeezed((len(entries), *entries[0].shape))
    if not is_flat and not matches_terms:
        shapes = listing(f"{item.name}: {item.shape}" for item in entries)
        raise ValueError(
            f"{what} has shape {shape}, which is not that of the observations ({shapes}). Transpose or reshape it "
            "to match, or give one flat list in the order of the observations."
        )


def _aligned(
    groups: xr.DataArray | pd.DataFrame | pd.Series, item: Entry, dims: Sequence[Hashable], what: str
) -> np.ndarray:
    """Return labelled groups as an array in the model's order of dimensions and coordinates.

    An axis whose labels are not the model's is read by position.
    """
    dims = list(dims[: len(item.shape)])
    coords = {dim: pd.Index(labels) for dim, labels in zip(dims, item.coords) if labels is not None}
    array = groups if isinstance(groups, xr.DataArray) else _as_array(groups, dims, coords)
    misplaced = any(given in dims and given != expected for given, expected in zip(array.dims, dims))
    if set(array.dims) == set(dims):
        array = array.transpose(*dims)
    elif array.ndim == len(dims) and misplaced:
        raise ValueError(f"{what} has the dimensions {array.dims}, and {item.name!r} has {tuple(dims)}. Match them.")
    for dim, labels in coords.items():
        if dim in array.indexes and _same_labels(array.indexes[dim], labels):
            array = array.isel({dim: array.indexes[dim].get_indexer(labels)})
    return array.to_numpy()


def _as_array(groups: pd.DataFrame | pd.Series, dims: list[Hashable], coords: dict[Hashable, pd.Index]) -> xr.DataArray:
    """The pandas object as an array whose axes are named after the model's dimensions, where they match one."""
    level_per_dim = groups.ndim == 1 and len(dims) > 1 and set(groups.index.names) == set(dims)
    if level_per_dim:
        return groups.astype(object).to_xarray().reindex(coords)
    axes: list[Hashable] = []
    labels = {}
    for number, index in enumerate(groups.axes):
        unused = [dim for dim in _matching_dims(index, dims, coords) if dim not in axes]
        if unused:
            axes.append(unused[0])
            labels[unused[0]] = index.to_numpy()
        else:
            axes.append(f"axis {number}")
    return xr.DataArray(groups.to_numpy(), labels, axes)


def _matching_dims(index: pd.Index, dims: list[Hashable], coords: dict[Hashable, pd.Index]) -> list[Hashable]:
    """The dimensions with the index's name, then those with its labels. Integers may be row numbers, and match none."""
    matches: list[Hashable] = [dim for dim in dims if dim is not None and dim == index.name]
    if not pd.api.types.is_integer_dtype(index):
        matches += [dim for dim, labels in coords.items() if _same_labels(index, labels)]
    return matches


def _same_labels(first: pd.Index, second: pd.Index) -> bool:
    return first.is_unique and len(first) == len(second) and set(first) == set(second)
