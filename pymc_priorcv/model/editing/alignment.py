"""Put a Series, DataFrame or DataArray in the order of the model's dimensions and coordinates.

Each axis of the value is matched with a dimension by its name, or else by its labels, or else by its position.
An axis with no labels of its own, or with pandas' default row numbers, is read by position.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import xarray as xr

from pymc_priorcv.core.aliases import Model, Variable
from pymc_priorcv.core.errors import listing

from .keys import Keys

Labelled: TypeAlias = pd.Series | pd.DataFrame | xr.DataArray
#: The dimension of each axis of an array in the model, or None where it has no name.
Dims = Sequence[str | None]

#: An error shows this many labels.
_SHOWN = 4


@dataclass(frozen=True)
class _Axis:
    """One axis of the user's value. With ``numbered``, its labels are only the positions 0, 1, ..."""

    name: Hashable
    labels: pd.Index
    numbered: bool


class _Rows:
    """Tracks the axes of new data that count observations, to put them in one order.

    Such an axis may have labels that the model lacks.
    """

    def __init__(self, model: Model) -> None:
        self._of_parameters = {dim for rv in model.free_RVs for dim in _dims_of(model, rv) if dim}
        self._of_observations = {dim for rv in model.observed_RVs for dim in _dims_of(model, rv) if dim}
        self._seen: list[_Axis] = []
        #: The lengths of the axes whose order was changed.
        self.reordered: set[int] = set()

    def lie_at(self, dims: Dims, place: int) -> bool:
        """Whether the axis at ``place`` counts observations.

        It does if it is the first axis or a dimension of an observed variable, and no free variable has it.
        """
        return (place == 0 or dims[place] in self._of_observations) and dims[place] not in self._of_parameters

    def order(self, axis: _Axis, in_model: pd.Index | None, what: str) -> np.ndarray:
        """Return the indices that put this axis in the model's order, if the model has the same labels.

        Otherwise the order is that of an earlier axis with the same labels, or else its own.
        """
        earlier = next((other for other in self._seen if _has_labels(axis, other.labels)), None)
        if _has_labels(axis, in_model):
            wanted = in_model
        elif earlier is not None:
            wanted = earlier.labels
        else:
            wanted = None
            self._seen.append(axis)
        order = _order(axis, wanted, None, what)
        if (np.diff(order) < 0).any():
            self.reordered.add(len(order))
        return order


def is_labelled(value: Any) -> bool:
    return isinstance(value, Labelled) and value.ndim > 0


def for_key(keys: Keys, key: str, value: Labelled) -> np.ndarray:
    """Return a labelled value of a grid's key, or one end of its bounds, as an array in the model's order."""
    model, target = keys.model, keys.target(key)
    variable, parameter = target.variable, target.parameter
    dims, what = _dims_of(model, variable), f"A value of {key!r}"
    if parameter is None:
        return _aligned(value, dims, model, what)

    op = variable.owner.op
    batch_ndim = len(dims) - (getattr(getattr(op, "core_op", op), "ndim_supp", 0) or 0)
    batch, support = dims[:batch_ndim], dims[batch_ndim:]
    own_dims = getattr(parameter.expression.type, "dims", None)
    if own_dims is not None and len(own_dims) >= value.ndim:  # A parameter of pymc.dims keeps its own dimensions.
        return _aligned(value, own_dims, model, what)
    if parameter.core_ndim is None:  # An inner distribution may add axes, such as a mixture's components.
        dims = batch + [None] * (parameter.expression.ndim - batch_ndim)
    else:  # Both axes of a covariance run along the variable's last dimension.
        dims = batch + (support[-1:] or [None]) * parameter.core_ndim
    array = _aligned(value, dims, model, what)
    if own_dims is not None and array.ndim > value.ndim:  # pymc.dims does not broadcast an axis of length one.
        return np.broadcast_to(array, keys.start[variable].shape)
    return array


def for_data(keys: Keys, values: Mapping[str, Any], what: str) -> dict[str, Any]:
    """Return new data, by the name of their variables, with each labelled value put in the model's order.

    Rows may have labels that the model lacks. The values are then paired with each other by those labels.
    """
    model, rows, result = keys.model, _Rows(keys.model), dict(values)
    by_position = []
    for name, value in values.items():
        if (variable := keys.named(name)) is None or not variable.ndim:
            continue
        dims = _dims_of(model, variable)
        if is_labelled(value):
            result[name] = _aligned(value, dims, model, f"{what}[{name!r}]", rows)
        if not is_labelled(value) or all(axis.numbered for axis in _axes(value, dims)[1]):
            sizes = np.shape(result[name])
            by_position += [(name, size) for place, size in enumerate(sizes[: len(dims)]) if rows.lie_at(dims, place)]
    for name, size in by_position:
        if size in rows.reordered:
            raise ValueError(
                f"{what}[{name!r}] has no labels, and other values have their rows in another order than the model or "
                "each other, so its own order is unknown. Label all the values, or none."
            )
    return result


def check_argument(model: Model, key: str, value: Labelled) -> None:
    """Refuse an argument of a model function whose labels are a coordinate's, in another order."""
    _, axes = _axes(value, ())
    for axis in axes:
        dim = _coordinate_for(axis, model, key)
        if dim is not None and not axis.labels.equals(_labels(model, dim)):
            raise ValueError(
                f"A value of {key!r} does not have the labels of {dim!r} in their order, and a model function is "
                "given plain arrays. Reindex it, or pass the model itself."
            )


def _dims_of(model: Model, variable: Variable) -> list[str | None]:
    dims = list(model.named_vars_to_dims.get(variable.name) or ())
    return dims + [None] * (variable.ndim - len(dims))


def _labels(model: Model, dim: Hashable) -> pd.Index | None:
    labels = model.coords.get(dim)
    return None if labels is None else pd.Index(list(labels))


def _aligned(value: Labelled, dims: Dims, model: Model, what: str, rows: _Rows | None = None) -> np.ndarray:
    """The value as an array that broadcasts against one with these dimensions. ``what`` names it in errors."""
    array, axes = _axes(value, dims)
    if len(axes) > len(dims):  # The check of shapes has the better message.
        return array
    places = _places(axes, dims, model)
    for number, (axis, place) in enumerate(zip(axes, places)):
        dim = dims[place] if _labels(model, dims[place]) is not None else _coordinate_for(axis, model, what)
        wanted = _labels(model, dim)
        if rows is not None and rows.lie_at(dims, place):
            order = rows.order(axis, wanted, what)
        else:
            _check_match(value, axis, dims[place], model, what)
            order = _order(axis, wanted, dim, what)
        array = array.take(order, axis=number)

    in_order = array.transpose(np.argsort(places))
    lacking = [place - min(places) for place in range(min(places), len(dims)) if place not in places]
    return np.expand_dims(in_order, tuple(lacking))


def _axes(value: Labelled, dims: Dims) -> tuple[np.ndarray, list[_Axis]]:
    """The value's numbers and its axes. A Series with a level for each of several dimensions is unstacked."""
    if isinstance(value, pd.Series) and value.index.nlevels > 1 and set(value.index.names) <= set(dims) - {None}:
        value = value.to_xarray()
    if isinstance(value, xr.DataArray):
        names, indexes = list(value.dims), [value.get_index(dim) for dim in value.dims]
    else:
        names, indexes = [index.name for index in value.axes], value.axes
    axes = []
    for name, index in zip(names, indexes):
        chosen = name in dims and name is not None and (not isinstance(value, xr.DataArray) or name in value.coords)
        axes.append(_Axis(name, index, index.equals(pd.RangeIndex(len(index))) and not chosen))
    return value.to_numpy(), axes


def _places(axes: Sequence[_Axis], dims: Dims, model: Model) -> list[int]:
    """Return for each axis the position of its dimension, matched by name and then by labels.

    Axes that match none take the last free positions, as in NumPy.
    """
    places: dict[int, int] = {}
    free = list(range(len(dims)))
    for by_name in (True, False):
        for number, axis in reversed(list(enumerate(axes))):
            if by_name:
                matches = [place for place in free if axis.name is not None and dims[place] == axis.name]
            else:
                matches = [place for place in free if _shares_labels(axis, _labels(model, dims[place]))]
            if matches and number not in places:
                places[number] = matches[-1]
                free.remove(matches[-1])
    for number in reversed(range(len(axes))):
        if number not in places:
            places[number] = free.pop()
    return [places[number] for number in range(len(axes))]


def _has_labels(axis: _Axis, labels: pd.Index | None) -> bool:
    """Whether the axis has just these labels, in any order."""
    return labels is not None and len(labels) == len(axis.labels) and set(labels) == set(axis.labels)


def _shares_labels(axis: _Axis, labels: pd.Index | None) -> bool:
    """Whether the axis has just these labels, and they identify a dimension.

    The integers 0, 1, ... do not, since any dimension may have them.
    """
    return _has_labels(axis, labels) and set(axis.labels) != set(range(len(axis.labels)))


def _coordinate_for(axis: _Axis, model: Model, what: str) -> str | None:
    """Return the name of the model's coordinate that has this axis's name or labels, or None.

    This is for an axis whose dimension the model does not name.
    """
    if axis.numbered:
        return None
    if _labels(model, axis.name) is not None:
        return str(axis.name)
    matches = [dim for dim in model.coords if _shares_labels(axis, _labels(model, dim))]
    if len({tuple(model.coords[dim]) for dim in matches}) > 1:
        raise ValueError(f"{what} has the labels of {listing(map(repr, matches))}. Name its index after one of them.")
    return matches[0] if matches else None


def _check_match(value: Labelled, axis: _Axis, dim: str | None, model: Model, what: str) -> None:
    """Refuse an axis that stands in the place of ``dim`` but is plainly another dimension, or may be misordered."""
    labels, positions = _labels(model, dim), pd.RangeIndex(len(axis.labels))
    is_shuffled = _has_labels(axis, positions) and not axis.labels.equals(positions)
    if is_shuffled and labels is None and _coordinate_for(axis, model, what) is None:
        raise _numbers_or_labels(what)
    if dim is None or axis.name == dim or _shares_labels(axis, labels):
        return
    if axis.name in model.coords:
        raise ValueError(f"{what} has the dimension {axis.name!r} where the model has {dim!r}. Match them.")
    # A row of a table remembers its own label.
    if isinstance(value, xr.DataArray):
        own = [coordinate.item() for coordinate in value.coords.values() if not coordinate.ndim]
    else:
        own = [value.name] if isinstance(value, pd.Series) else []
    if labels is not None and any(isinstance(name, str) and name in set(labels) for name in own):
        raise ValueError(f"{what} is one entry along {dim!r} of a table. Transpose that, to a row for each value.")


def _order(axis: _Axis, wanted: pd.Index | None, dim: str | None, what: str) -> np.ndarray:
    """The position along the axis of each wanted label."""
    given = axis.labels
    if wanted is None or given.equals(wanted):
        return np.arange(len(given))
    if axis.numbered and _has_labels(axis, wanted):
        raise _numbers_or_labels(what)
    # Naming an index does not make its row numbers into labels where the model's are text or dates.
    if axis.numbered or (given.equals(pd.RangeIndex(len(given))) and not pd.api.types.is_integer_dtype(wanted)):
        return np.arange(len(given))
    if not given.is_unique:
        raise ValueError(f"{what} repeats labels, so it cannot be aligned. Give a plain array in the model's order.")
    order = given.get_indexer(wanted)
    faults = []
    if (order < 0).any():
        faults.append(f"lacks {listing(map(repr, wanted[order < 0]), _SHOWN)}")
    if len(extra := given.delete(order[order >= 0])):
        faults.append(f"has {listing(map(repr, extra), _SHOWN)} besides")
    if faults:
        raise ValueError(
            f"{what} does not have the labels of {dim!r}: it {', and '.join(faults)}. Give it one entry for each "
            "label, or give a plain array in the model's order."
        )
    return order


def _numbers_or_labels(what: str) -> ValueError:
    """Return the error for shuffled integers 0, 1, ..., which could be either labels or positions."""
    return ValueError(
        f"{what} meets the numbers 0, 1, ... in another order, and they may be labels or mere positions. Put both in "
        "one order, or give a plain array."
    )
