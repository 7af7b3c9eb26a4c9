"""Which terms are scored, what counts as one observation, and how observations are grouped."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
import pymc as pm
from pymc.data import MinibatchIndexRV, MinibatchOp
from pymc.distributions.custom import CustomSymbolicDistRV
from pymc.distributions.distribution import PartialObservedRV, inline_symbolic_random_variable
from pymc.distributions.truncated import TruncatedRV
from pymc.logprob.abstract import MeasurableOp
from pymc.variational.minibatch_rv import MinibatchRandomVariable
from pytensor.graph.traversal import ancestors
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.random.op import RandomVariable

from pymc_priorcv.core.aliases import Model, Variable
from pymc_priorcv.core.errors import listing, unknown
from pymc_priorcv.model.editing.keys import Keys
from pymc_priorcv.model.editing.roles import Imputation, imputations
from pymc_priorcv.model.graph.layout import Entry, Layout, entry
from pymc_priorcv.model.graph.program import Program
from pymc_priorcv.model.graph.rewrites import as_tensors, is_random

from .groups import GroupLabels, flat_labels
from .normalizer import untruncated
from .state_space import check_release, is_state_space
from .terms import Terms

_MINIBATCHES = (MinibatchIndexRV, MinibatchOp, MinibatchRandomVariable)


def scored_names(keys: Keys, var_names: Sequence[str] | str | None) -> list[str]:
    """The observed variables and Potentials to score, in the model's order."""
    model = keys.model
    options = [x.name for x in model.observed_RVs + model.potentials]
    if var_names is None:
        names = [rv.name for rv in model.observed_RVs]
    else:
        asked = [var_names] if isinstance(var_names, str) else var_names
        observed_part = {imputation.whole: imputation.observed for imputation in imputations(model)}
        names = []
        for name in asked:
            full_name = getattr(keys.named(name), "name", name)
            if (match := observed_part.get(full_name, full_name)) not in options:
                raise unknown("observed variable or Potential", name, options)
            names.append(match)
    if not names:
        raise ValueError(
            "The model has nothing observed, so there is nothing to predict. Add observed=..., or name "
            "the Potential that is its likelihood in var_names."
        )
    if not model.free_RVs:
        raise ValueError("The model has no free variables, so it has no prior to choose.")
    for rv in model.observed_RVs:
        _check_observed(model, rv)
    _check_separate(model, names)
    return [name for name in options if name in names]


def check_shapes(keys: Keys) -> None:
    """Refuse observed data that are smaller than their own parameters."""
    for rv in keys.model.observed_RVs:
        data_shape = keys.start[rv].shape
        if is_state_space(rv):
            check_release(rv.name, data_shape)
            continue
        term_shape = _without_support(rv, data_shape)
        with contextlib.suppress(ValueError):  # PyMC has its own error for shapes that cannot broadcast.
            term_shape = np.broadcast_shapes(term_shape, *_batch_shapes(keys, rv, len(term_shape)))
        _check_broadcast(rv.name, data_shape, term_shape, rv)


def _support_ndim(rv: Variable) -> int:
    """The number of axes of one observation: 0 for a Normal, and 1 for an MvNormal or a state-space model."""
    if is_state_space(rv):
        return 1
    return getattr(rv.owner.op, "ndim_supp", 0) or 0


def _without_support(rv: Variable, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The part of the data's shape that counts observations."""
    return shape[: len(shape) - _support_ndim(rv)]


def _batch_shapes(keys: Keys, rv: Variable, ndim: int) -> Iterator[tuple[int, ...]]:
    """The shapes over which the parameters vary, in ``rv`` and in the distributions that it is made from."""
    node, op = rv.owner, rv.owner.op
    # Each parameter comes with the number of its axes that belong to one draw.
    if isinstance(op, TruncatedRV):
        lower, upper = node.inputs[-2:]
        parameters = [(untruncated(node).default_output(), 0), (lower, 0), (upper, 0)]
    elif isinstance(op, CustomSymbolicDistRV):
        # Its own parameters may have axes that no signature declares, so look at the graph inside.
        inlined = inline_symbolic_random_variable.transform(None, node)
        parameters = [(inlined[rv.index], 0)] if inlined else []
    elif isinstance(op, Elemwise):
        parameters = [(x, 0) for x in node.inputs]
    elif isinstance(op, RandomVariable | pm.SymbolicRandomVariable) and op.ndims_params is not None:
        parameters = list(zip(op.dist_params(node), op.ndims_params))
    else:
        return
    # A mixture's components and a walk's steps lie along further axes, which are not the data's.
    extra_ndim = max(rv.ndim - _support_ndim(rv) - ndim, 0)
    for parameter, core_ndim in parameters:
        if is_random([parameter], keys.model.basic_RVs):
            yield from _batch_shapes(keys, parameter, ndim)
        else:
            batch_ndim = max(parameter.ndim - core_ndim - extra_ndim, 0)
            yield keys.value(parameter).shape[:batch_ndim]


def _check_separate(model: Model, names: Sequence[str]) -> None:
    """Refuse a scored variable that shares one joint density with others. PyMC gives it all to the first of them."""
    for rv in model.observed_RVs:
        together = [x.name for x in rv.owner.outputs if x in model.basic_RVs]
        if rv.name in names and len(together) > 1 and isinstance(rv.owner.op, MeasurableOp):
            raise ValueError(
                f"{listing(map(repr, together))} have one joint density, as after marginalize, so {rv.name!r} has no "
                "terms of its own to score. Pass the model from before marginalize, or write them as one "
                "observed pm.Mixture."
            )


def _check_observed(model: Model, rv: Variable) -> None:
    """Refuse minibatches, and multivariate data with missing entries."""
    minibatch = any(x.owner and isinstance(x.owner.op, _MINIBATCHES) for x in ancestors([rv]))
    if minibatch or is_random([model.rvs_to_values[rv]]):
        raise ValueError(
            f"{rv.name!r} uses minibatches or total_size, which rescale each observation's log-likelihood. "
            "Give the model its full data, without total_size."
        )
    if isinstance(rv.owner.op, PartialObservedRV) and _support_ndim(rv.owner.inputs[0]) > 0:
        raise ValueError(
            f"{rv.name!r} is multivariate with missing entries, and PyMC cannot score the observed entries "
            "apart from the imputed ones. Drop the incomplete rows, or observe them through their marginal."
        )


@dataclass(frozen=True)
class Observations:
    """The scored terms laid end to end. A *unit* is what is left out: one observation, or one group.

    Attributes
    ----------
    layout
        The observations. Missing entries of the data are not among them.
    rows, present
        The data with their missing entries, and the (rows,) mask of the entries that were observed.
    dims
        The names of each scored variable's dimensions.
    group_of, group_names
        With groups: the (observations,) number of each one's group, and the groups' labels.
    """

    layout: Layout
    rows: Layout
    present: np.ndarray
    dims: tuple[tuple[str | None, ...], ...]
    group_of: np.ndarray | None = None
    group_names: tuple[str, ...] = ()

    @property
    def count(self) -> int:
        """The number of units."""
        return self.layout.size if self.group_of is None else len(self.group_names)

    @property
    def labels(self) -> Sequence[str]:
        """The label of each unit."""
        return self.layout.labels if self.group_of is None else self.group_names

    @property
    def noun(self) -> str:
        return "observation" if self.group_of is None else "group"

    def lined_up(self, labels: GroupLabels | str, what: str) -> np.ndarray:
        """Check the user's labels, and return them as a flat array in the order of the data.

        ``what`` names the argument in errors. If ``labels`` is a string, it names a dimension whose coordinates are
        used.

        There is one for each row if every row was given one, and otherwise one for each observation.
        """
        if isinstance(labels, str):
            labels = self._along(labels)
        given, missing = flat_labels(labels, self.rows.entries, self.dims[0], what)
        if len(given) not in (self.rows.size, self.layout.size):
            sizes = listing(f"{item.name}: {item.size}" for item in self.layout.entries)
            raise ValueError(
                f"{what} has {len(given)} labels for {self.layout.size} observations ({sizes}). Give one each, "
                "such as a column of your data frame."
            )
        unlabelled = missing[self.present] if len(given) == self.rows.size else missing
        if unlabelled.any():
            first = self.layout.labels[int(unlabelled.argmax())]
            raise ValueError(f"{what} has no label for {first}. Label every one. The text 'nan' counts as no label.")
        # Any label that is still missing belongs to a row that was not observed.
        return given[self.present] if missing.any() else given

    def _along(self, dim: str) -> np.ndarray:
        """Each row's coordinate in a dimension."""
        parts = []
        for item, dims in zip(self.rows.entries, self.dims):
            if dim not in dims[: len(item.shape)]:
                raise ValueError(f"{item.name!r} has no dimension {dim!r}. Give one label for each observation.")
            axis = dims.index(dim)
            labels = pd.Series(list(item.coords[axis] or range(item.shape[axis]))).to_numpy()
            parts.append(labels[np.indices(item.shape)[axis].ravel()])
        return np.concatenate(parts)

    @cached_property
    def _sorted(self) -> tuple[np.ndarray, np.ndarray]:
        """The order that sorts the observations by group, and where each group starts in it."""
        assert self.group_of is not None
        order = np.argsort(self.group_of, kind="stable")
        return order, np.searchsorted(self.group_of[order], np.arange(self.count))

    def by_unit(self, pointwise: np.ndarray) -> np.ndarray:
        """Sum pointwise values within each unit, along the last axis."""
        if self.group_of is None:
            return pointwise
        order, starts = self._sorted
        return np.add.reduceat(pointwise[..., order], starts, axis=-1)

    @property
    def unit_of(self) -> np.ndarray:
        """The index of each observation's unit, as (observations,)."""
        return np.arange(self.count) if self.group_of is None else self.group_of


def find_observations(terms: Terms, pointwise: Sequence[np.ndarray], groups: GroupLabels | None) -> Observations:
    """Build the ``Observations`` from the values of the scored terms, and group them if ``groups`` is given.

    A variable with more terms than data points is refused.
    """
    described = [_describe_terms(terms, name, value) for name, value in zip(terms.pointwise, pointwise)]
    observed, rows, present = zip(*described)
    dims = tuple(tuple(terms.model.named_vars_to_dims.get(item.name) or ()) for item in rows)
    observations = Observations(Layout(observed), Layout(rows), np.concatenate(present), dims)
    if groups is None:
        return observations
    labels = observations.lined_up(groups, "groups")
    if len(labels) != observations.layout.size:
        labels = labels[observations.present]
    codes, names = pd.factorize(labels)
    if len(names) < 2:
        raise ValueError("groups has a single label, so leaving it out leaves no data. Use two or more groups.")
    return replace(observations, group_of=codes, group_names=tuple(map(str, names)))


def _describe_terms(terms: Terms, name: str, value: np.ndarray) -> tuple[Entry, Entry, np.ndarray]:
    """Return one scored variable's part of ``Observations.layout``, ``rows`` and ``present``.

    ``value`` is its pointwise log-likelihood at some point.
    """
    model = terms.model
    if terms.elliptical:
        # The one joint term is scored entry by entry.
        value = np.zeros(terms.observed[name][0].type.shape)
    elif name in terms.observed and name not in terms.series:
        _check_broadcast(name, terms.observed[name][0].type.shape, value.shape, model.named_vars[name])
    imputation = next((x for x in imputations(model) if x.observed == name), None)
    if name in terms.filtered:
        present = np.asarray(terms.filtered[name].any(axis=1))
        rows = entry(model, name, present.astype(float))
    elif imputation is not None and value.ndim == 1:
        present, rows = _not_missing(terms, imputation)
    else:
        observed = entry(model, name, value.astype(float))
        return observed, observed, np.ones(value.size, dtype=bool)
    indices = [label.removeprefix(f"{rows.name}[").removesuffix("]") for label in np.array(rows.labels())[present]]
    return Entry(rows.name, value.shape, coords=(indices,)), rows, present


def _check_broadcast(name: str, data: tuple[int, ...], terms: tuple[int, ...], rv: Variable) -> None:
    """Refuse more terms than observations. ``data`` and ``terms`` are shapes."""
    if np.prod(terms) > np.prod(_without_support(rv, data)):
        raise ValueError(
            f"The data of {name!r} have shape {data}, but its log-likelihood has shape {terms}: they broadcast "
            "against the parameters, so each point counts many times. Match the shapes, as with ravel()."
        )


def _not_missing(terms: Terms, imputation: Imputation) -> tuple[np.ndarray, Entry]:
    """The flat mask of a partly imputed variable's observed entries, and the whole variable's description.

    The observed entries are those that stay as they are when the imputed values move.
    """
    free_names = [item.name for item in terms.natural_layout.entries]
    name, imputed = imputation.whole, free_names.index(imputation.missing)
    moved = list(terms.start)
    moved[imputed] = moved[imputed] + 1
    joined = Program([*terms.values, *terms.hypers.values()], as_tensors(terms.bound([terms.deterministics[name]])))
    hypers = [np.ones(x.type.shape, x.dtype) for x in terms.hypers.values()]
    [before] = joined(*terms.start, *hypers)
    [after] = joined(*moved, *hypers)
    return (before == after).ravel(), entry(terms.model, name, before)
