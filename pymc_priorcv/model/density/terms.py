"""Split a model's log-density into its prior and its pointwise likelihood, as graphs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice

import numpy as np
import pytensor.tensor as pt

from pymc_priorcv.core.aliases import Model, Variable
from pymc_priorcv.core.errors import listing, one_line
from pymc_priorcv.model.editing.start import natural_start
from pymc_priorcv.model.graph.layout import Layout, entry
from pymc_priorcv.model.graph.precision import as_double, has_single_precision, in_double, in_precision_of
from pymc_priorcv.model.graph.program import Program, observed_value
from pymc_priorcv.model.graph.rewrites import as_tensors, freeze, is_random, placeholder, substitute, with_dims
from pymc_priorcv.upstream.pymc import SERIES

from .splitting import Split, elliptical_parts, splittable
from .state_space import is_state_space, seen_by_filter, terms_by_time


@dataclass(frozen=True)
class Terms:
    """The graphs of one model. Everything but the listed inputs is a constant, and no input is a float32.

    Attributes
    ----------
    layout, natural_layout
        The names and shapes of the free variables in unconstrained space, and on their own scale.
    start
        The free variables' starting values, in unconstrained space.
    values, naturals
        Inputs: the free variables in unconstrained space, and on their own scale.
    hypers
        Inputs: the hyperparameters, by key.
    shared
        The variables that hold those hyperparameters in ``model``.
    observed
        For each scored observed variable, the input that stands for its data, and the data's graph.
    priors
        By name, each term that is not scored, Jacobian included.
    pointwise
        By name, each scored term, one value per observation.
    jacobian
        The log-Jacobian of all the transforms.
    backward, forward
        The free variables on their own scale from ``values``, and the way back from ``naturals``.
    deterministics
        By name, the Deterministics that are functions of ``values``, with no randomness of their own.
    simulators
        For each scored observed variable, a random draw of its data given ``naturals``.
    series
        The number of steps of each series whose term is to be scored step by step.
    filtered
        For each series that is a state-space model, whose terms need no splitting: a (times, series) mask of the
        values that are not missing. A time that has none has no term.
    elliptical
        Where one MvNormal or MvStudentT is all that is scored: its residual, scale and any degrees of freedom.
    """

    model: Model
    layout: Layout
    natural_layout: Layout
    start: list[np.ndarray]
    values: list[Variable]
    naturals: list[Variable]
    hypers: dict[str, Variable]
    shared: list[Variable]
    observed: dict[str, tuple[Variable, Variable]]
    priors: dict[str, Variable]
    pointwise: dict[str, Variable]
    jacobian: Variable
    backward: list[Variable]
    forward: list[Variable]
    deterministics: dict[str, Variable]
    simulators: list[Variable]
    series: dict[str, int]
    filtered: dict[str, np.ndarray]
    elliptical: list[Variable]

    def bound(self, graphs: Sequence[Variable]) -> list[Variable]:
        """Return the graphs with the observed data substituted for the inputs that stand for them."""
        return substitute(graphs, dict(self.observed.values()))

    def hyper_values(self) -> list[np.ndarray]:
        """The values that the model itself holds for ``hypers``."""
        return [as_double(np.asarray(x.get_value())) for x in self.shared]

    def data(self, hyper: Sequence[np.ndarray]) -> list[np.ndarray]:
        """The values of the scored observed variables, at a candidate's hyperparameters."""
        program = Program(list(self.hypers.values()), [graph for _, graph in self.observed.values()])
        return program(*hyper[: len(self.hypers)])


def build_terms(model: Model, shared: Mapping[str, Variable], scored: Sequence[str], split: Split) -> Terms:
    """Build the graphs of a model's prior terms, pointwise log-likelihood and transforms.

    ``model`` is a private copy, whose hyperparameters are the ``shared`` variables. ``scored`` names the terms of the
    likelihood, and ``split`` says which joint terms are scored entry by entry.
    """
    free = model.free_RVs
    replace = in_double if has_single_precision(model) else substitute
    start = [as_double(value.astype(rv.dtype)) for rv, value in zip(free, natural_start(model))]
    current_values = [as_double(np.asarray(x.get_value())) for x in shared.values()]
    hypers = {key: placeholder(value, key) for key, value in zip(shared, current_values)}
    hyper_inputs = {x: _standing_for(x, hypers[key]) for key, x in shared.items()}

    def detach(graphs: Sequence[Variable], inputs: Mapping[Variable, Variable]) -> list[Variable]:
        """The graphs as functions of the hyperparameters and ``inputs``, with everything else constant."""
        detached = replace(graphs, hyper_inputs | dict(inputs))
        try:
            return as_tensors(freeze(detached))
        except ValueError as error:
            raise ValueError(
                f"The shapes of the model's data do not fit together ({one_line(error)}). If pm.set_data changed them "
                "for a prediction, put them back, or pass a fit that has them in its constant_data."
            ) from None

    # The free variables on their own scale, and the way from there to unconstrained space.
    naturals = [placeholder(value, rv.name) for rv, value in zip(free, start)]
    natural_inputs = {rv: _standing_for(rv, x) for rv, x in zip(free, naturals)}
    for rv in model.observed_RVs:
        [natural_inputs[rv]] = freeze(replace([model.rvs_to_values[rv]], {}))
    forward = detach([_transformed(model, rv) for rv in free], natural_inputs)
    unconstrained = Program([*naturals, *hypers.values()], forward)(*start, *current_values)
    unconstrained = [np.nan_to_num(x, posinf=0, neginf=0).astype(own.dtype) for own, x in zip(start, unconstrained)]

    # The free variables in unconstrained space.
    value_vars = [model.rvs_to_values[rv] for rv in free]
    values = [placeholder(x, var.name) for x, var in zip(unconstrained, value_vars)]
    value_inputs = {var: _standing_for(var, x) for var, x in zip(value_vars, values)}

    # The scored data become inputs too, so that other data can take their place.
    scored_rvs = [model.named_vars[name] for name in scored if model.named_vars[name] in model.observed_RVs]
    simulators = detach(scored_rvs, {rv: x for rv, x in natural_inputs.items() if rv not in scored_rvs})
    observed = {}
    for rv in scored_rvs:
        data = as_double(observed_value(model, rv))
        observed[rv.name] = (placeholder(data, rv.name), detach([model.rvs_to_values[rv]], {})[0])
    data_vars = {rv: rv.type() for rv in scored_rvs}
    value_inputs |= {var: _standing_for(rv, observed[rv.name][0]) for rv, var in data_vars.items()}

    shapes = {name: stand_in.type.shape for name, (stand_in, _) in observed.items()}
    joint = splittable(model, scored, shapes, split)
    filtered = {rv.name: seen_by_filter(model, rv) for rv in joint if is_state_space(rv)}
    in_steps = [rv for rv in joint if isinstance(rv.owner.op, SERIES) or rv.name in filtered]
    series = {rv.name: shapes[rv.name][-rv.owner.op.ndim_supp] for rv in in_steps}
    elliptical_rvs = [] if series else joint

    # One substitution for all the graphs keeps the parts that they share.
    with in_precision_of(*free):
        groups = _pymc_graphs(model, data_vars, elliptical_rvs)
    detached = detach([graph for group in groups for graph in group], value_inputs)
    elliptical, logps, backward, deterministics, jacobians = _regrouped(detached, groups)
    named = {x.name: logp for x, logp in zip(model.basic_RVs + model.potentials, logps)}
    named |= {name: named[name][np.flatnonzero(seen.any(axis=1))] for name, seen in filtered.items()}
    _check_not_random(named)
    return Terms(
        model=model,
        layout=Layout(tuple(entry(model, v.name, x, rv.name) for v, x, rv in zip(values, unconstrained, free))),
        natural_layout=Layout(tuple(entry(model, rv.name, x) for rv, x in zip(free, start))),
        start=unconstrained,
        values=values,
        naturals=naturals,
        hypers=hypers,
        shared=list(shared.values()),
        observed=observed,
        priors={name: graph.sum() for name, graph in named.items() if name not in scored},
        pointwise={name: named[name] for name in scored},
        jacobian=sum(jacobians, pt.constant(np.float64(0))),
        backward=backward,
        forward=forward,
        deterministics={
            x.name: graph for x, graph in zip(model.deterministics, deterministics) if not is_random([graph])
        },
        simulators=simulators,
        series=series,
        filtered=filtered,
        elliptical=elliptical,
    )


def _transformed(model: Model, rv: Variable) -> Variable:
    """A free variable in unconstrained space, as a function of itself and its parents."""
    transform = model.rvs_to_transforms[rv]
    return transform.forward(rv, *rv.owner.inputs) if transform else rv


def _pymc_graphs(
    model: Model, data_vars: Mapping[Variable, Variable], elliptical_rvs: Sequence[Variable]
) -> list[list[Variable]]:
    """Return five lists of graphs in PyMC's value variables, with ``data_vars`` in place of the scored data.

    They are the elliptical parts, the log-density of each variable and Potential, the free variables on their own
    scale, the Deterministics, and the log-Jacobian of each transform.
    """
    data = {rv: model.rvs_to_values[rv] for rv in data_vars}
    model.rvs_to_values.update(data_vars)
    try:
        elliptical = [part for rv in elliptical_rvs for part in elliptical_parts(rv, model.rvs_to_values[rv])]
        if elliptical:
            elliptical = model.replace_rvs_by_values(elliptical)
        logps = model.logp(vars=model.basic_RVs + model.potentials, sum=False)
        logps[: len(model.basic_RVs)] = map(partial(terms_by_time, model), model.basic_RVs, logps)
        jacobians = []
        for rv in model.free_RVs:
            if transform := model.rvs_to_transforms[rv]:
                jacobians.append(transform.log_jac_det(model.rvs_to_values[rv], *rv.owner.inputs).sum())
        groups = [model.free_RVs, model.deterministics, jacobians]
        replaced = model.replace_rvs_by_values([graph for group in groups for graph in group])
    except (NotImplementedError, RuntimeError, ValueError) as error:
        raise ValueError(f"PyMC cannot build this model's log-density, so it cannot be scored: {error}") from error
    finally:
        model.rvs_to_values.update(data)
    return [elliptical, logps, *_regrouped(replaced, groups)]


def _regrouped(graphs: Sequence[Variable], groups: Sequence[Sequence[Variable]]) -> list[list[Variable]]:
    """The graphs cut into consecutive lists, each as long as one of ``groups``."""
    remaining = iter(graphs)
    return [list(islice(remaining, len(group))) for group in groups]


def _check_not_random(logps: Mapping[str, Variable]) -> None:
    if random := [name for name, graph in logps.items() if is_random([graph])]:
        raise ValueError(
            f"The log-density of {listing(map(repr, random))} is random, as with a Simulator or an unregistered "
            ".dist(). Cross-validation needs an exact one: make each random input a variable of the model."
        )


def _standing_for(variable: Variable, tensor: Variable) -> Variable:
    """``tensor`` with the dimension names of ``variable``, if it has any."""
    return with_dims(tensor, getattr(variable.type, "dims", None))
