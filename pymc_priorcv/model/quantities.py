"""The quantities of interest, as functions of points."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

from .. import policy
from ..errors import listing, unknown
from . import probing
from .candidate import Candidate
from .density.domain import trial_points
from .density.joint import Density, chunks
from .density.offsets import offsets
from .editing.centring import reported
from .editing.keys import Keys
from .editing.scales import has_hyperprior
from .graph.digests import digest
from .graph.layout import Entry, join
from .graph.program import Program, building
from .graph.rewrites import depends, is_random
from .space import Space

Function = Callable[[xr.Dataset], xr.DataArray]


def labelled(model: Any, arrays: Mapping[str, np.ndarray], leading: tuple[str, ...]) -> xr.Dataset:
    """Arrays under the model's dimensions and coordinates, after some ``leading`` dimensions."""
    variables, coords = {}, dict[str, Any]()
    for name, value in arrays.items():
        given = [*(model.named_vars_to_dims.get(name) or ()), *[None] * value.ndim]
        own: dict[str, Any] = dict(zip(leading, map(np.arange, value.shape)))
        for axis, (dim, size) in enumerate(zip(given, value.shape[len(leading) :])):
            labels = model.coords.get(dim)
            if dim is None or dim in own or (labels is not None and len(labels) != size):
                dim, labels = f"{name}_dim_{axis}", None
            own[dim] = np.arange(size) if labels is None else _index(labels)
        variables[name] = (list(own), value)
        coords |= own
    return xr.Dataset(variables, coords)


def _index(labels: Any) -> Any:
    return [str(x) for x in labels] if any(isinstance(x, tuple) for x in labels) else list(labels)


class Quantities:
    """``asked`` is names of variables, ``{label: function or name}``, or None for the top-level parameters."""

    def __init__(self, space: Space, asked: Any, candidates: int) -> None:
        #: The statistic whose lack is worth a second method.
        self.needed = None if asked is None else "upper"
        self.notes: list[str] = []
        self._readers: dict[Density, _Reader] = {}
        self._keys = Keys(
            space.candidates[0].variant.terms.model, space.source.keys.aliases if space.source.keys else None
        )
        if asked is None:
            self._wanted: dict[str, str | Function] = {name: name for name in self._top_level(space, candidates)}
        else:
            self._wanted = self._checked(asked)
        readers = [self._reader(c) for c in [*space.candidates, *filter(None, [space.current])]]
        #: Each scalar's label, and the name or label that it belongs to.
        self.owners = {label: owner for reader in readers for label, owner in reader.owners.items()}
        if len(self.owners) > policy.MAX_QUANTITIES or len(self.owners) * candidates > policy.MAX_ESTIMATES:
            raise ValueError(
                f"{len(self.owners):,} quantities under {candidates:,} candidates exceed the limits: "
                f"{policy.MAX_QUANTITIES:,} quantities, and {policy.MAX_ESTIMATES:,} for the product. Ask for fewer, "
                "with a function that selects or averages."
            )

    def _top_level(self, space: Space, candidates: int) -> list[str]:
        terms = space.candidates[0].variant.terms
        sizes = {item.name: item.size for item in terms.natural_layout.entries if not item.name.endswith("_unobserved")}
        hidden = offsets(terms)
        top = [rv.name for rv in terms.model.free_RVs if rv.name in sizes and rv.name not in hidden]
        top = [name for name in top if not has_hyperprior(terms.model, terms.model.named_vars[name])] or list(sizes)
        most = min(policy.MAX_QUANTITIES, max(policy.UNASKED_ESTIMATES // candidates, 10))
        most *= candidates <= policy.UNASKED_CANDIDATES
        by_size = sorted(top, key=sizes.__getitem__)
        if large := [name for name, total in zip(by_size, np.cumsum([sizes[n] for n in by_size])) if total > most]:
            self.notes.append(f"estimates leaves out {listing(map(repr, large))}, for size. Name it in quantities.")
        return [name for name in top if name not in large]

    def _checked(self, asked: Any) -> dict[str, str | Function]:
        if isinstance(asked, str) or not isinstance(asked, Mapping):
            names = [asked] if isinstance(asked, str) or not np.iterable(asked) else list(asked)
            asked = {name if isinstance(name, str) else None: name for name in names}
        if not asked or not all(isinstance(k, str) and (isinstance(v, str) or callable(v)) for k, v in asked.items()):
            raise TypeError("quantities must be names of variables, or a dict from labels to functions of the draws.")
        model, wanted = self._keys.model, dict(asked)
        options = [x.name for x in model.free_RVs + model.deterministics if not is_random([x], model.basic_RVs)]
        for label, name in asked.items():
            if isinstance(name, str):
                wanted[label] = name if name in options else getattr(self._keys.named(name), "name", None)
                if wanted[label] not in options:
                    raise unknown("quantity", name, options)
        return wanted

    def _reader(self, candidate: Candidate) -> "_Reader":
        if candidate.density not in self._readers:
            with building():
                self._readers[candidate.density] = _Reader(candidate, self._wanted)
        return self._readers[candidate.density]

    def alike(self, candidates: Sequence[Candidate]) -> list[list[int]]:
        """The places of the candidates under which the quantities are the same functions of a point."""
        places: dict[tuple, list[int]] = {}
        for place, c in enumerate(candidates):
            followed = digest([c.theta[i] for i in self._reader(c).follows])
            places.setdefault((c.density, followed), []).append(place)
        return list(places.values())

    def at(self, candidate: Candidate, points: np.ndarray) -> np.ndarray:
        """(points, quantities), and NaN for those that the candidate's model lacks."""
        reader, values = self._reader(candidate), np.full((len(points), len(self.owners)), np.nan)
        place = {label: i for i, label in enumerate(self.owners)}
        for part in chunks(len(points), reader.width) if reader.owners else ():
            own = probing.guarded(lambda x: reader(x, candidate), points[part], len(reader.owners))
            values[part, [place[label] for label in reader.owners]] = own
        return values


class _Reader:
    """The quantities under one density. Only the variables that they use are computed."""

    def __init__(self, candidate: Candidate, wanted: Mapping[str, str | Function]) -> None:
        density, self.model = candidate.density, candidate.variant.terms.model
        graphs = dict(zip((e.name for e in density.natural_layout.entries), density.backward)) | density.deterministics
        graphs = reported(self.model, graphs)
        self.wanted = {label: x for label, x in wanted.items() if callable(x) or x in graphs}
        used = [x for x in self.wanted.values() if isinstance(x, str)]
        functions = {label: x for label, x in self.wanted.items() if callable(x)}
        names = list(graphs) if functions else used
        points = trial_points(density)[20:26]
        values = density.program([graphs[name] for name in names]).map(density.layout.split(points), candidate.theta)
        draws = self._draws(dict(zip(names, values)))
        results = {label: _tried(label, function, draws) for label, function in functions.items()}
        for label, function in functions.items():
            used += [name for name in names if not _gives(function, draws.drop_vars(name), results[label])]
        self.names = list(dict.fromkeys(used))
        self.program: Program = density.program([graphs[name] for name in self.names])
        for label, function in functions.items():
            if not _gives(function, draws[self.names], results[label]):
                self.names, self.program = names, density.program(list(graphs.values()))
        #: The hyperparameters on which the quantities depend.
        self.follows = [i for i, x in enumerate(density.thetas) if depends(self.program.outputs, [x])]
        self.width = sum(draws[name].size for name in self.names) // len(points)
        self.owners = {
            scalar: label
            for label, x in self.wanted.items()
            for scalar in _labels(label, draws[x] if isinstance(x, str) else results[label])
        }

    def _draws(self, values: Mapping[str, np.ndarray]) -> xr.Dataset:
        return labelled(self.model, {name: x[None] for name, x in values.items()}, ("chain", "draw"))

    def __call__(self, points: np.ndarray, candidate: Candidate) -> np.ndarray:
        values = dict(zip(self.names, self.program.map(candidate.density.layout.split(points), candidate.theta)))
        draws = self._draws(values) if any(map(callable, self.wanted.values())) else xr.Dataset()
        parts = (
            values[x] if isinstance(x, str) else x(draws).transpose("chain", "draw", ...).to_numpy()[0]
            for x in self.wanted.values()
        )
        return join(list(parts))


def _labels(label: str, value: xr.DataArray) -> list[str]:
    dims = [dim for dim in value.dims if dim not in ("chain", "draw")]
    coords = tuple(list(value.get_index(dim)) for dim in dims)
    coords = tuple(labels if len(set(labels)) == len(labels) else [*range(len(labels))] for labels in coords)
    return Entry(label, tuple(map(len, coords)), coords=coords).labels()


def _tried(label: str, function: Function, draws: xr.Dataset) -> xr.DataArray:
    """The function's value on a few draws, after checking that it can be weighted."""
    try:
        result = function(draws)
    except Exception as error:
        raise ValueError(
            f"The quantity {label!r} failed on the posterior ({type(error).__name__}: {str(error)[:100]}). It is given "
            f"an xarray.Dataset of {listing(map(repr, draws.data_vars))}."
        ) from error
    if (
        not isinstance(result, xr.DataArray)
        or not {"chain", "draw"} <= set(result.dims)
        or result.dtype.kind not in "biuf"
    ):
        raise TypeError(f"The quantity {label!r} must give a DataArray of numbers that keeps chain and draw.")
    if not _gives(function, draws.isel(draw=[1, 3, 4]), result.isel(draw=[1, 3, 4])):
        raise ValueError(
            f"The quantity {label!r} is random or mixes draws, as a mean over them does. Each prior weights the draws "
            "in its own way, so compute it from each draw alone."
        )
    return result


def _gives(function: Function, draws: xr.Dataset, expected: xr.DataArray) -> bool:
    try:
        return np.shape(result := function(draws)) == expected.shape and np.allclose(result, expected, 1e-9, 0, True)
    except Exception:  # It needs a variable that is not there.
        return False
