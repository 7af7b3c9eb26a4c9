"""The quantities of interest, as functions of points."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pymc_priorcv.core import policy
from pymc_priorcv.core.aliases import Variable
from pymc_priorcv.core.errors import listing, unknown

from . import probing
from .candidate import Candidate
from .density.domain import trial_points
from .density.joint import Density, chunks
from .density.offsets import offsets
from .editing.centring import reported
from .editing.keys import Keys
from .editing.roles import imputed, terms_reached
from .editing.scales import has_hyperprior
from .graph.digests import digest
from .graph.layout import Entry, join
from .graph.program import Program, building
from .graph.rewrites import depends, is_random
from .space import Space

Function = Callable[[xr.Dataset], xr.DataArray]

#: When the user names no quantities, each candidate's share of ``policy.UNASKED_ESTIMATES`` is raised to this many.
_FEWEST_UNASKED = 10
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


class Quantities:
    """The scalars whose posterior is summarised under each candidate.

    ``asked`` is names of variables, ``{label: function or name}``, or None for the top-level parameters.
    ``candidates`` is how many candidates there will be. With ``informed``, the top-level parameters are only those
    that reach data. ``null`` is a number, or ``{label: number}``.
    """

    def __init__(self, space: Space, asked: Any, candidates: int, informed: bool = False, null: Any = None) -> None:
        #: Whether the user named them.
        self.are_named = asked is not None
        self.notes: list[str] = []
        #: Whether the user named the quantities, and no null value.
        self.lacks_null = asked is not None and null is None
        self._readers: dict[Density, _Reader] = {}
        aliases = space.source.keys.aliases if space.source.keys else None
        self._keys = Keys(space.candidates[0].variant.terms.model, aliases)
        if asked is None:
            names = self._top_level(space, candidates, informed)
            self._wanted: dict[str, str | Function] = {name: name for name in names}
        else:
            self._wanted = self._checked(asked)
        readers = [self._reader(candidate) for candidate in space.candidates]
        if space.current is not None:
            readers.append(self._reader(space.current))
        #: Each scalar's label, and the name or label that it belongs to.
        self.owners = {label: owner for reader in readers for label, owner in reader.owners.items()}
        if len(self.owners) > policy.MAX_QUANTITIES or len(self.owners) * candidates > policy.MAX_ESTIMATES:
            raise ValueError(
                f"{len(self.owners):,} quantities under {candidates:,} candidates exceed the limits: "
                f"{policy.MAX_QUANTITIES:,} quantities, and {policy.MAX_ESTIMATES:,} for the product. Ask for fewer, "
                "with a function that selects or averages."
            )
        #: (quantities,): the value of each that means no effect.
        self.null = _null_values(null, self.owners)

    def _top_level(self, space: Space, candidates: int, informed: bool) -> list[str]:
        """Choose the default quantities: the free variables that have no hyperprior and are not non-centred offsets.

        If they have too many scalars in all, the largest are left out and a note says so.
        """
        terms = space.candidates[0].variant.terms
        model = terms.model
        left_out = imputed(model)
        if informed:
            left_out |= {rv.name for rv in model.free_RVs if not terms_reached(model, rv)}
        sizes = {item.name: item.size for item in terms.natural_layout.entries if item.name not in left_out}
        standard = offsets(terms)
        names = [name for name in sizes if name not in standard and not has_hyperprior(model, model.named_vars[name])]
        if not names:
            names = list(sizes)
        by_size = sorted(names, key=lambda name: sizes[name])
        running_totals = np.cumsum([sizes[name] for name in by_size])
        room = _room_unasked(candidates)
        too_large = [name for name, total in zip(by_size, running_totals) if total > room]
        if too_large:
            self.notes.append(f"estimates leaves out {listing(map(repr, too_large))}, for size. Name it in quantities.")
        return [name for name in names if name not in too_large]

    def _checked(self, asked: Any) -> dict[str, str | Function]:
        """Check the user's ``quantities``, and return by label each function or the model's name for each variable."""
        wanted = _by_label(asked)
        model = self._keys.model
        options = [x.name for x in model.free_RVs + model.deterministics if not is_random([x], model.basic_RVs)]
        for label, name in wanted.items():
            if isinstance(name, str) and name not in options:
                variable = self._keys.named(name)
                if variable is None or variable.name not in options:
                    raise unknown("quantity", name, options)
                wanted[label] = variable.name
        return wanted

    def _reader(self, candidate: Candidate) -> "_Reader":
        if candidate.density not in self._readers:
            with building():
                self._readers[candidate.density] = _Reader(candidate, self._wanted)
        return self._readers[candidate.density]

    def alike(self, candidates: Sequence[Candidate]) -> list[list[int]]:
        """Group the candidates' indices, so that in each group the quantities are the same functions of a point."""
        places: dict[tuple, list[int]] = {}
        for place, candidate in enumerate(candidates):
            relevant = [candidate.hyper[i] for i in self._reader(candidate).hyperparameters]
            places.setdefault((candidate.density, digest(relevant)), []).append(place)
        return list(places.values())

    def entries(self, candidate: Candidate, x: Sequence[Variable]) -> np.ndarray | None:
        """Return the index in a point of each quantity that is an entry of the variables ``x``, as (quantities,).

        The other quantities get -1. The result is None if any of those may depend on ``x``.
        """
        reader, density = self._reader(candidate), candidate.density
        graphs = dict(zip(reader.names, reader.program.outputs))
        has_functions = any(map(callable, reader.wanted.values()))
        if depends([graph for graph in graphs.values() if has_functions or graph not in x], x):
            return None
        places: dict[str, int] = {}
        for owner, name in reader.wanted.items():
            if isinstance(name, str) and graphs[name] in x:
                first = density.layout.slices[density.values.index(graphs[name])].start
                labels = [label for label, own in reader.owners.items() if own == owner]
                places |= {label: first + number for number, label in enumerate(labels)}
        return np.array([places.get(label, -1) for label in self.owners], dtype=int)

    def at(self, candidate: Candidate, points: np.ndarray) -> np.ndarray:
        """Evaluate the quantities at unconstrained points, as (points, quantities).

        NaN stands for a quantity that the candidate's model lacks, and for all at a point where a function raises.
        """
        reader = self._reader(candidate)
        values = np.full((len(points), len(self.owners)), np.nan)
        if not reader.owners:
            return values
        column_of = {label: i for i, label in enumerate(self.owners)}
        columns = [column_of[label] for label in reader.owners]
        for part in chunks(len(points), reader.width):
            values[part, columns] = probing.guarded(lambda x: reader(x, candidate), points[part], len(columns))
        return values


def _room_unasked(candidates: int) -> int:
    """How many scalars are estimated when the user names none."""
    if candidates > policy.UNASKED_CANDIDATES:
        return 0
    return min(policy.MAX_QUANTITIES, max(policy.UNASKED_ESTIMATES // candidates, _FEWEST_UNASKED))


def _null_values(null: Any, owners: Mapping[str, str]) -> np.ndarray:
    """Return the null value of each scalar quantity, from the user's ``null``.

    A scalar's own label prevails over that of its variable. Those that are not named get zero.
    """
    if null is None:
        return np.zeros(len(owners))
    is_labelled = hasattr(null, "keys")
    given = dict(null) if is_labelled else dict.fromkeys(owners, null)
    for label, value in given.items():
        if label not in owners and label not in owners.values():
            raise unknown("quantity in null", label, dict.fromkeys([*owners.values(), *owners]))
        number = np.asarray(value)
        if number.ndim or number.dtype.kind not in "iuf" or not np.isfinite(number):
            raise ValueError(f"null must be a finite number, or a dict from labels to such numbers; got {value!r}.")
    return np.array([given.get(label, given.get(owner, 0)) for label, owner in owners.items()], dtype=float)


def _by_label(asked: Any) -> dict[str, str | Function]:
    """The user's ``quantities`` as a dict. A name that comes with no label is its own."""
    if isinstance(asked, Mapping):
        pairs = list(asked.items())
    elif isinstance(asked, str) or not np.iterable(asked):
        pairs = [(asked, asked)]
    else:
        pairs = [(name, name) for name in asked]
    valid = all(isinstance(label, str) and (isinstance(x, str) or callable(x)) for label, x in pairs)
    if not pairs or not valid:
        raise TypeError("quantities must be names of variables, or a dict from labels to functions of the draws.")
    return dict(pairs)


class _Reader:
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
        for label, x in self.wanted.items():
            value = draws[x] if isinstance(x, str) else results[label]
            self.owners |= dict.fromkeys(_labels(label, value), label)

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
