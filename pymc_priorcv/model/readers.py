"""Evaluate variables and the user's functions of them at points, as labelled draws."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pymc_priorcv.core.errors import listing
from pymc_priorcv.model.candidate import Candidate
from pymc_priorcv.model.density.domain import trial_points
from pymc_priorcv.model.editing.centring import reported
from pymc_priorcv.model.graph.layout import Entry, join
from pymc_priorcv.model.graph.program import Program
from pymc_priorcv.model.graph.rewrites import depends

Function = Callable[[xr.Dataset], xr.DataArray]
#: A user's function is tried on these of the trial points: six at a moderate distance from the start.
_TRIAL_DRAWS = slice(20, 26)
#: It is then tried on these of the six alone, where it must give the same values.
_SUBSET = [1, 3, 4]
#: Two values of a function that agree to this share differ only by rounding.
_ROUNDING = 1e-9
#: So many characters of a function's own error are quoted.
_QUOTED = 100


def labelled(model: Any, arrays: Mapping[str, np.ndarray], leading: tuple[str, ...]) -> xr.Dataset:
    """Return the arrays as a Dataset with the model's dimensions and coordinates, after some ``leading`` ones."""
    variables = {}
    coords: dict[str, Any] = {}
    for name, value in arrays.items():
        axes = _axes(model, name, value.shape, leading)
        variables[name] = (list(axes), value)
        coords |= axes
    return xr.Dataset(variables, coords)


def _axes(model: Any, name: str, shape: tuple[int, ...], leading: tuple[str, ...]) -> dict[str, Any]:
    """Return the labels along each axis of a variable, by the name of the axis.

    An axis that no dimension of the model fits is named as ArviZ names it.
    """
    axes: dict[str, Any] = {dim: np.arange(size) for dim, size in zip(leading, shape)}
    dims = model.named_vars_to_dims.get(name) or ()
    for axis, size in enumerate(shape[len(leading) :]):
        dim = dims[axis] if axis < len(dims) else None
        labels = model.coords.get(dim)
        wrong_length = labels is not None and len(labels) != size
        if dim is None or dim in axes or wrong_length:
            dim, labels = f"{name}_dim_{axis}", None
        axes[dim] = np.arange(size) if labels is None else _index(labels)
    return axes


def _index(labels: Any) -> Any:
    """The labels as a list, or as dates. Tuples, as from a MultiIndex, become text."""
    if len(labels) and isinstance(index := pd.Index(list(labels), tupleize_cols=False), pd.DatetimeIndex):
        return index
    return [str(x) for x in labels] if any(isinstance(x, tuple) for x in labels) else list(labels)


class Reader:
    """Evaluates the quantities under one density. Only the variables that they use are computed."""

    def __init__(self, candidate: Candidate, wanted: Mapping[str, str | Function]) -> None:
        density, self.model = candidate.density, candidate.variant.terms.model
        free = {item.name: graph for item, graph in zip(density.natural_layout.entries, density.backward)}
        graphs = reported(self.model, free | density.deterministics)
        self.wanted = {label: x for label, x in wanted.items() if callable(x) or x in graphs}
        named = [x for x in self.wanted.values() if isinstance(x, str)]
        functions = {label: x for label, x in self.wanted.items() if callable(x)}

        # A trial on a few points checks the functions, and shows their shapes and which variables they read.
        available = list(graphs) if functions else named
        points = trial_points(density)[_TRIAL_DRAWS]
        trial = density.program([graphs[name] for name in available])
        draws = self._draws(dict(zip(available, trial.map(density.layout.split(points), candidate.hyper))))
        results = {label: _tried(label, function, draws) for label, function in functions.items()}
        self.names = _needed(named, functions, draws, results, available)
        self.program: Program = density.program([graphs[name] for name in self.names])

        #: The places of the hyperparameters on which the quantities depend.
        self.hyperparameters = [i for i, x in enumerate(density.hypers) if depends(self.program.outputs, [x])]
        #: How many numbers are computed at each point.
        self.width = sum(draws[name].size for name in self.names) // len(points)
        self.owners: dict[str, str] = {}
        #: The names or labels whose values are true and false.
        self.boolean: set[str] = set()
        for label, x in self.wanted.items():
            value = draws[x] if isinstance(x, str) else results[label]
            self.owners |= dict.fromkeys(_labels(label, value), label)
            if value.dtype == bool:
                self.boolean.add(label)

    def _draws(self, values: Mapping[str, np.ndarray]) -> xr.Dataset:
        """Return arrays that have a row for each point as a posterior Dataset with one chain."""
        return labelled(self.model, {name: x[None] for name, x in values.items()}, ("chain", "draw"))

    def __call__(self, points: np.ndarray, candidate: Candidate) -> np.ndarray:
        """Evaluate the quantities at the points, as (points, scalars) in the order of ``owners``."""
        values = dict(zip(self.names, self.program.map(candidate.density.layout.split(points), candidate.hyper)))
        draws = self._draws(values) if any(map(callable, self.wanted.values())) else xr.Dataset()
        parts = []
        for quantity in self.wanted.values():
            if isinstance(quantity, str):
                parts.append(values[quantity])
            else:
                parts.append(quantity(draws).transpose("chain", "draw", ...).to_numpy()[0])
        return join(parts)


def _needed(
    named: list[str],
    functions: Mapping[str, Function],
    draws: xr.Dataset,
    results: Mapping[str, xr.DataArray],
    available: list[str],
) -> list[str]:
    """Return the variables that must be computed: the ``named`` ones, and those that the functions use.

    A function uses a variable if it fails, or its result on the draws changes, when that variable is removed.
    """
    needed = list(named)
    for label, function in functions.items():
        needed += [name for name in available if not _gives(function, draws.drop_vars(name), results[label])]
    needed = list(dict.fromkeys(needed))
    # A function that can use either of two variables needs neither alone, and yet fails without both.
    enough = all(_gives(function, draws[needed], results[label]) for label, function in functions.items())
    return needed if enough else available


def _labels(label: str, value: xr.DataArray) -> list[str]:
    """A label for each scalar of one draw. An axis whose coordinates repeat is numbered instead."""
    coords = []
    for dim in value.dims:
        if dim not in ("chain", "draw"):
            labels = list(value.get_index(dim))
            distinct = len(set(labels)) == len(labels)
            coords.append(labels if distinct else list(range(len(labels))))
    return Entry(label, tuple(map(len, coords)), coords=tuple(coords)).labels()


def _tried(label: str, function: Function, draws: xr.Dataset) -> xr.DataArray:
    """Run a user's function on a few draws, check that it gives numbers from each draw alone, and return them."""
    try:
        result = function(draws)
    except Exception as error:
        detail = f"{type(error).__name__}: {str(error)[:_QUOTED]}"
        raise ValueError(
            f"The quantity {label!r} failed on the posterior ({detail}). It is given "
            f"an xarray.Dataset of {listing(map(repr, draws.data_vars))}."
        ) from error
    if (
        not isinstance(result, xr.DataArray)
        or not {"chain", "draw"} <= set(result.dims)
        or result.dtype.kind not in "biuf"
    ):
        raise TypeError(f"The quantity {label!r} must give a DataArray of numbers that keeps chain and draw.")
    if not _gives(function, draws.isel(draw=_SUBSET), result.isel(draw=_SUBSET)):
        raise ValueError(
            f"The quantity {label!r} is random or mixes draws, as a mean over them does. Each prior weights the draws "
            "in its own way, so compute it from each draw alone."
        )
    return result


def _gives(function: Function, draws: xr.Dataset, expected: xr.DataArray) -> bool:
    """Whether the function runs on these draws, and gives the expected values."""
    try:
        result = function(draws)
        same_shape = np.shape(result) == expected.shape
        return same_shape and np.allclose(result, expected, rtol=_ROUNDING, atol=0, equal_nan=True)
    except Exception:  # It needs a variable that is not there.
        return False
