"""Refuse forecasts whose model would see the future: by running against time, or through data that are not scored."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from pytensor.compile import SharedVariable
from pytensor.graph.traversal import ancestors
from pytensor.scan.op import Scan
from pytensor.tensor.basic import Join
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.shape import Reshape

from pymc_priorcv.core.aliases import Model, Variable
from pymc_priorcv.model.density.dependence import moved_terms, predictors
from pymc_priorcv.model.density.normalizer import nested_nodes
from pymc_priorcv.model.density.terms import Terms
from pymc_priorcv.model.editing.keys import Keys
from pymc_priorcv.model.graph.layout import entry
from pymc_priorcv.model.graph.program import evaluate, observed_value
from pymc_priorcv.model.graph.rewrites import as_tensors, depends, is_random
from pymc_priorcv.model.space import Space
from pymc_priorcv.upstream.pymc import SERIES

from .calendar import calendar_times, is_increasing
from .lags import holds_later_values
from .times import Timeline

#: This many observed values, spread over time, are changed in turn to see which terms follow them.
_PROBES = 5


def check_direction(space: Space, ranks: np.ndarray) -> None:
    """Refuse a scored variable whose terms are given its own later values. ``ranks`` is as in ``Timeline``."""
    layout = space.observations.layout
    for variant in dict.fromkeys(c.variant for c in space.candidates):
        terms = variant.terms
        for variable, own in zip(layout.entries, layout.split(ranks)):
            name = variable.name
            if name in terms.series:
                if not (np.diff(own, axis=-1) > 0).all():
                    raise ValueError(f"time must increase along the steps of the series {name!r}. Sort the data.")
            elif name in terms.observed and _is_given_later_values(terms, name, own.ravel().astype(int)):
                raise ValueError(
                    f"The terms of {name!r} are given its own later values, as when lags or a scan follow rows that "
                    "are not in order of time. Sort the data, oldest first, before building the model."
                )


def _is_given_later_values(terms: Terms, name: str, ranks: np.ndarray) -> bool:
    """Whether a term changes with a later observed value, or has a copy of one among its predictors."""
    rv = terms.model.named_vars[name]
    data = observed_value(terms.model, rv)
    in_order = (np.diff(ranks) >= 0).all()
    if in_order or data.size != len(ranks):
        return False
    places = np.argsort(ranks)[np.linspace(0, len(ranks) - 1, _PROBES).astype(int)]
    for place, moved in zip(places, moved_terms(terms, name, data, places)):
        if moved.size == len(ranks) and (ranks[moved.ravel()] < ranks[place]).any():
            return True
    tables = predictors(terms.model, rv, data.shape) + _slices_of_own_data(terms.model, rv, data)
    return bool(tables) and holds_later_values(np.hstack(tables), data.ravel(), ranks)


def _slices_of_own_data(model: Model, rv: Variable, data: np.ndarray) -> list[np.ndarray]:
    """Return the predictors, each (entries, 1), that the model computes from the variable's own data, as ``y[:-1]``."""
    containers = [x for x in ancestors([model.rvs_to_values[rv]]) if isinstance(x, SharedVariable) and x.ndim]
    if not containers:
        return []
    inputs = ancestors(rv.owner.inputs, blockers=model.basic_RVs)
    computed = [x for x in inputs if getattr(x, "ndim", None) == data.ndim and depends([x], containers)]
    values = evaluate(as_tensors([x for x in computed if not is_random([x])]))
    return [value.reshape(-1, 1) for value in values if value.shape == data.shape]


def check_latent_series(space: Space) -> None:
    """Refuse an unobserved series whose steps run against the dates or years that label them."""
    model = space.candidates[0].variant.terms.model
    for rv, axis in _latent_series(model):
        dims = model.named_vars_to_dims.get(rv.name) or ()
        dim = dims[axis] if len(dims) == rv.ndim else None
        times = calendar_times(model.coords.get(dim))
        if times is not None and not is_increasing(times):
            raise ValueError(
                f"time must increase along the steps of the series {rv.name!r}, and {dim!r} does not. Sort the data, "
                "or give pcv.future a time to score the model as it stands."
            )


def _latent_series(model: Model) -> Iterator[tuple[Variable, int]]:
    """Yield the free variables that are time series, scans or the steps of a running sum, each with its time axis."""
    for rv in model.free_RVs:
        if isinstance(rv.owner.op, SERIES):
            yield rv, -rv.owner.op.ndim_supp
        elif rv.ndim and any(isinstance(node.op, Scan) for node in nested_nodes(model, rv)):
            yield rv, 0
    computed = [x for x in ancestors(model.observed_RVs) if x.owner]
    # Any other operation may put the steps in another order before they are summed.
    reordering = [x for x in computed if not isinstance(x.owner.op, Elemwise | DimShuffle | Reshape | Join)]
    for total in computed:
        if isinstance(total.owner.op, CumOp):
            for steps in ancestors(total.owner.inputs, blockers=reordering):
                if steps in model.free_RVs and steps.ndim == total.ndim:
                    yield steps, total.owner.op.axis or 0


def check_unscored(space: Space, line: Timeline, first_tested: int) -> None:
    """Refuse observed variables outside ``var_names`` that may have values from the first tested rank of time on.

    Their terms count as prior, so every fold trains on all of them.
    """
    for model, scored in {c.variant.terms.model: c.variant.terms.pointwise for c in space.candidates}.items():
        for rv in _informative(model, [model.named_vars[name] for name in scored]):
            name = rv.name.removesuffix("_observed")
            if name not in model.named_vars:
                name = rv.name
            if sign := _sign_of_future(Keys(model), rv, name, line, first_tested):
                raise ValueError(
                    f"{name!r} is outside var_names and {sign}, so every forecast would be trained on its future. "
                    "Add it to var_names, to forecast it too. To test only some variables, add it and give cv pairs "
                    "of indices, which run through the variables end to end."
                )


def _informative(model: Model, scored: list[Variable]) -> list[Variable]:
    """Return the unscored observed variables that share free variables with the scored ones, even indirectly."""
    others = [x for x in model.observed_RVs + model.potentials if x not in scored]
    if not others:
        return []
    parents = {x: _free_parents(model, x) for x in scored + others}
    reached = set().union(*(parents[x] for x in scored))
    for _ in others:  # No chain of links is longer than this.
        reached = reached.union(*(parents[x] for x in others if parents[x] & reached))
    return [x for x in others if x in model.observed_RVs and parents[x] & reached]


def _free_parents(model: Model, term: Variable) -> set[Variable]:
    """Return the free variables that a term depends on, other than through an observed variable, which is constant."""
    blockers = [rv for rv in model.observed_RVs if rv is not term]
    return set(ancestors([term], blockers)) & set(model.free_RVs)


def _sign_of_future(keys: Keys, rv: Variable, name: str, line: Timeline, first_tested: int) -> str:
    """Why an observed variable seems to run on into the tested times, or an empty string.

    ``name`` is that of the whole variable, if ``rv`` is the observed part of one with missing values.
    """
    model = keys.model
    variable = entry(model, name, keys.value(model.named_vars[name]))
    dims = model.named_vars_to_dims.get(name) or ()
    if shared := line.dims.intersection(dims):
        return f"shares the dimension {min(shared)!r} with the forecasts"
    own_times = [times for labels in variable.coords if (times := calendar_times(labels)) is not None]
    if own_times:
        if all(_ends_before(times, line, first_tested) for times in own_times):
            return ""
        return "has times of its own that are not known to end before the first test"
    if isinstance(rv.owner.op, SERIES):
        return "is a time series"
    if len(line.times) in variable.shape or len(line.ranks) == variable.size:
        return "has a value for each time"
    for parent in model.free_RVs:
        parent_dims = model.named_vars_to_dims.get(parent.name) or ()
        over_time = (
            isinstance(parent.owner.op, SERIES)
            or not line.dims.isdisjoint(parent_dims)
            or len(line.times) in keys.start[parent].shape
        )
        if over_time and parent in _free_parents(model, rv):
            return f"depends on {parent.name!r}, which runs over time"
    return ""


def _ends_before(times: pd.Index, line: Timeline, rank: int) -> bool:
    """Whether the times are of the timeline's kind, and all come before the one of this rank."""
    comparable = times.dtype.kind == line.times.dtype.kind and calendar_times(line.times) is not None
    return comparable and bool(times.max() < line.times[rank])
