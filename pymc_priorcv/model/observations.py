"""Which terms are scored, what counts as one observation, and how observations are grouped."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.op import RandomVariable

from ..errors import listing, unknown
from .graphs import as_tensors
from .keys import Keys
from .layout import Entry, Layout, entry
from .program import Program
from .terms import Terms, is_random


def scored_names(keys: Keys, var_names: Sequence[str] | str | None) -> list[str]:
    """The observed variables and Potentials to score, in the model's order."""
    model = keys.model
    options = [x.name for x in model.observed_RVs + model.potentials]
    if var_names is None:
        names = [rv.name for rv in model.observed_RVs]
    else:
        names = []
        for name in [var_names] if isinstance(var_names, str) else var_names:
            found = [x.name for x in (keys.named(name), keys.named(f"{name}_observed")) if x is not None]
            if not set(found) & set(options):
                raise unknown("observed variable or Potential", name, options)
            names += found
    if not names:
        raise ValueError(
            "The model has nothing observed, so there is nothing to predict. Add observed=..., or name "
            "the Potential that is its likelihood in var_names."
        )
    if not model.free_RVs:
        raise ValueError("The model has no free variables, so it has no prior to choose.")
    for rv in model.observed_RVs:
        _check_observed(model, rv)
    return [name for name in options if name in names]


def check_shapes(keys: Keys) -> None:
    """Refuse observed data that are smaller than their own parameters."""
    for rv in keys.model.observed_RVs:
        if isinstance(rv.owner.op, RandomVariable):
            op, data = rv.owner.op, keys.start[rv].shape
            shapes = [keys.value(p).shape[: p.ndim - n] for p, n in zip(op.dist_params(rv.owner), op.ndims_params)]
            with contextlib.suppress(ValueError):  # PyMC has its own error for shapes that cannot broadcast.
                shapes = [np.broadcast_shapes(data[: len(data) - op.ndim_supp], *shapes)]
            _check_broadcast(rv.name, data, shapes[0] if shapes else (), rv)


def _check_observed(model: Any, rv: Any) -> None:
    kind = type(rv.owner.op).__name__
    minibatch = any(x.owner and "Minibatch" in type(x.owner.op).__name__ for x in ancestors([rv]))
    if minibatch or is_random([model.rvs_to_values[rv]]):
        raise ValueError(
            f"{rv.name!r} uses minibatches or total_size, which rescale each observation's log-likelihood. "
            "Give the model its full data, without total_size."
        )
    if kind == "PartialObservedRV" and getattr(rv.owner.inputs[0].owner.op, "ndim_supp", 0) > 0:
        raise ValueError(
            f"{rv.name!r} is multivariate with missing entries, and PyMC cannot score the observed entries "
            "apart from the imputed ones. Drop the incomplete rows, or observe them through their marginal."
        )


@dataclass(frozen=True)
class Observations:
    """The scored terms laid end to end. A *unit* is what is left out: one observation, or one group."""

    layout: Layout
    group_of: np.ndarray | None = None
    group_names: tuple[str, ...] = ()

    @property
    def count(self) -> int:
        return self.layout.size if self.group_of is None else len(self.group_names)

    @property
    def labels(self) -> Sequence[str]:
        return self.layout.labels if self.group_of is None else self.group_names

    @property
    def noun(self) -> str:
        return "observation" if self.group_of is None else "group"

    @cached_property
    def _sorted(self) -> tuple[np.ndarray, np.ndarray]:
        assert self.group_of is not None
        order = np.argsort(self.group_of, kind="stable")
        return order, np.searchsorted(self.group_of[order], np.arange(self.count))

    def by_unit(self, pointwise: np.ndarray) -> np.ndarray:
        """Sum the last axis within units."""
        if self.group_of is None:
            return pointwise
        order, starts = self._sorted
        return np.add.reduceat(pointwise[..., order], starts, axis=-1)

    def mask(self, left_out: int | None, kept: float = 0.0) -> np.ndarray:
        """Each observation's weight in a fit: one, but ``kept`` in the unit that is left out."""
        units = np.arange(self.count) if self.group_of is None else self.group_of
        return np.where(units == left_out, kept, 1.0)


def find_observations(terms: Terms, pointwise: Sequence[np.ndarray], groups: Any) -> Observations:
    """Label the values of the scored terms, after checking that there is one per data point."""
    model, entries, kept = terms.model, [], []
    for name, value in zip(terms.pointwise, pointwise):
        if name in terms.observed:
            _check_broadcast(name, terms.observed[name][0].type.shape, value.shape, model.named_vars[name])
        whole = name.removesuffix("_observed")
        if value.ndim == 1 and f"{whole}_unobserved" in model.named_vars:
            present, full = _not_missing(terms, whole)
            labels = [label[len(whole) + 1 : -1] for label in np.array(full.labels())[present]]
            entries.append(Entry(whole, value.shape, coords=(labels,)))
            kept.append(present)
        else:
            entries.append(entry(model, name, value.astype(float)))
            kept.append(np.ones(value.size, dtype=bool))
    layout = Layout(tuple(entries))
    if groups is None:
        return Observations(layout)

    given, present = np.asarray(groups).ravel(), np.concatenate(kept)
    if len(given) == len(present):
        given = given[present]
    if len(given) != layout.size:
        sizes = listing(f"{item.name}: {item.size}" for item in entries)
        raise ValueError(f"groups has {len(given)} labels for {layout.size} observations ({sizes}). Give one each.")
    codes, names = pd.factorize(given)
    if (codes < 0).any():
        raise ValueError(f"groups has no label for {layout.labels[int(np.argmin(codes))]}. Label every one.")
    if len(names) < 2:
        raise ValueError("groups has a single label, so leaving it out leaves no data. Use two or more groups.")
    return Observations(layout, codes, tuple(map(str, names)))


def _check_broadcast(name: str, data: tuple[int, ...], terms: tuple[int, ...], rv: Any) -> None:
    points = data[: len(data) - getattr(rv.owner.op, "ndim_supp", 0)]
    if np.prod(terms) > np.prod(points):
        raise ValueError(
            f"The data of {name!r} have shape {data}, but its log-likelihood has shape {terms}: they broadcast "
            "against the parameters, so each point counts many times. Match the shapes, as with ravel()."
        )


def _not_missing(terms: Terms, name: str) -> tuple[np.ndarray, Entry]:
    """Which entries of a partly imputed variable were observed."""
    model = terms.model
    parts = [model.named_vars[f"{name}_{part}"] for part in ("observed", "unobserved")]
    imputed = next(item for item in terms.natural_layout.entries if item.name == parts[1].name)
    [joined] = terms.bound([terms.deterministics[name]])
    inputs = [*terms.values, *terms.thetas.values()]
    place = terms.natural_layout.entries.index(imputed)
    thetas = [np.ones(x.type.shape, x.dtype) for x in terms.thetas.values()]
    program = Program(inputs, as_tensors([joined]))
    moved = [x + 1 if i == place else x for i, x in enumerate(terms.start)]
    before, after = (program(*point, *thetas)[0] for point in (terms.start, moved))
    return (before == after).ravel(), entry(model, name, before)
