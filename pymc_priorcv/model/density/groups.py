"""Line up the user's labels, of groups or of times, with the scored terms."""

from collections.abc import Hashable, Sequence
from typing import TypeAlias

import numpy as np
import pandas as pd
import xarray as xr

from ...errors import listing
from ..graph.layout import Entry

#: One label per observation, as the user gave them.
GroupLabels: TypeAlias = Sequence | np.ndarray | pd.Index | pd.Series | pd.DataFrame | xr.DataArray

#: What NumPy makes of a missing value in an array of text.
_MISSING_AS_TEXT = ("nan", "NaT", "<NA>")


def flat_labels(
    groups: GroupLabels, entries: Sequence[Entry], dims: Sequence[Hashable], what: str
) -> tuple[np.ndarray, np.ndarray]:
    """The labels in the order of the terms, and which of them are missing.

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
    """Labels are flat, or have the terms' own shape, with a first axis for several variables of one shape."""

    def squeezed(sizes: Sequence[int]) -> list[int]:
        return [size for size in sizes if size != 1]

    alike = len({item.shape for item in entries}) == 1
    if len(squeezed(shape)) > 1 and not (alike and squeezed(shape) == squeezed((len(entries), *entries[0].shape))):
        shapes = listing(f"{item.name}: {item.shape}" for item in entries)
        raise ValueError(
            f"{what} has shape {shape}, which is not that of the observations ({shapes}). Transpose or reshape it "
            "to match, or give one flat list in the order of the observations."
        )


def _aligned(
    groups: xr.DataArray | pd.DataFrame | pd.Series, item: Entry, dims: Sequence[Hashable], what: str
) -> np.ndarray:
    """Labelled groups in the model's order of dimensions and coordinates. Unrelated labels count by position."""
    dims = list(dims[: len(item.shape)])
    coords = {dim: pd.Index(labels) for dim, labels in zip(dims, item.coords) if labels is not None}
    array = groups if isinstance(groups, xr.DataArray) else _as_array(groups, dims, coords)
    if set(array.dims) == set(dims):
        array = array.transpose(*dims)
    elif array.ndim == len(dims) and any(dim in dims and dim != own for dim, own in zip(array.dims, dims)):
        raise ValueError(f"{what} has the dimensions {array.dims}, and {item.name!r} has {tuple(dims)}. Match them.")
    for dim, labels in coords.items():
        if dim in array.indexes and _same_labels(array.indexes[dim], labels):
            array = array.isel({dim: array.indexes[dim].get_indexer(labels)})
    return array.to_numpy()


def _as_array(groups: pd.DataFrame | pd.Series, dims: list[Hashable], coords: dict[Hashable, pd.Index]) -> xr.DataArray:
    """A frame's axis stands for a dimension if it has its name, or its labels and those are not row numbers."""
    if groups.ndim == 1 and len(dims) > 1 and set(groups.index.names) == set(dims):
        return groups.astype(object).to_xarray().reindex(coords)
    axes: dict[Hashable, np.ndarray | None] = {}
    for number, index in enumerate(groups.axes):
        named = [dim for dim in dims if dim is not None and dim == index.name]
        if not pd.api.types.is_integer_dtype(index):
            named += [dim for dim, labels in coords.items() if _same_labels(index, labels)]
        dim = next((dim for dim in named if dim not in axes), None)
        axes[f"axis {number}" if dim is None else dim] = None if dim is None else index.to_numpy()
    return xr.DataArray(groups.to_numpy(), {dim: x for dim, x in axes.items() if x is not None}, list(axes))


def _same_labels(first: pd.Index, second: pd.Index) -> bool:
    return first.is_unique and len(first) == len(second) and set(first) == set(second)
