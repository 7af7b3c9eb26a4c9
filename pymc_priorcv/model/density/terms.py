"""Split a model's log-density into its prior and its pointwise likelihood, as graphs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pytensor.tensor as pt

from ...aliases import Model, Variable
from ...errors import listing
from ...upstream.pymc import SERIES
from ..editing.start import natural_start
from ..graph.layout import Layout, entry
from ..graph.program import Program, evaluate
from ..graph.rewrites import as_tensors, freeze, is_random, placeholder, substitute, with_dims
from .splitting import Split, elliptical_parts, splittable


@dataclass(frozen=True)
class Terms:
    """The graphs of one model. Everything but the listed inputs is a constant.

    Attributes
    ----------
    values, naturals
        Inputs: the free variables in unconstrained space, and on their own scale.
    thetas
        Inputs: the hyperparameters, by key.
    shared
        The variables that hold those hyperparameters in ``model``.
    observed
        For each scored observed variable, the input that stands for its data, and the data's graph.
    priors
        By name, each term that is not scored, Jacobian included.
    pointwise
        By name, each scored term, one value per observation.
    backward, forward
        The free variables on their own scale from ``values``, and the way back from ``naturals``.
    series
        The number of steps of each series whose term is to be scored step by step.
    elliptical
        Where one MvNormal or MvStudentT is all that is scored: its residual, scale and any degrees of freedom.
    """

    model: Model
    layout: Layout
    natural_layout: Layout
    start: list[np.ndarray]
    values: list[Variable]
    naturals: list[Variable]
    thetas: dict[str, Variable]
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
    elliptical: list[Variable]

    def bound(self, graphs: Sequence[Variable]) -> list[Variable]:
        """The graphs with the observed data in place."""
        return substitute(graphs, dict(self.observed.values()))

    def data(self, theta: Sequence[np.ndarray]) -> list[np.ndarray]:
        """The values of the scored observed variables, at a candidate's hyperparameters."""
        program = Program(list(self.thetas.values()), [graph for _, graph in self.observed.values()])
        return program(*theta[: len(self.thetas)])


def build_terms(model: Model, shared: Mapping[str, Variable], scored: Sequence[str], split: Split) -> Terms:
    """The graphs of ``model``, a private copy whose hyperparameters are the ``shared`` variables."""
    free = model.free_RVs
    start = natural_start(model)
    thetas = {key: placeholder(np.asarray(x.get_value()), key) for key, x in shared.items()}
    inputs = {x: _standing_for(x, thetas[key]) for key, x in shared.items()}

    def finish(graphs: Sequence[Variable], more: Mapping[Variable, Variable]) -> list[Variable]:
        return as_tensors(freeze(substitute(graphs, inputs | dict(more))))

    naturals = [placeholder(value.astype(rv.dtype), rv.name) for rv, value in zip(free, start)]
    on_own_scale = {rv: _standing_for(rv, x) for rv, x in zip(free, naturals)}
    on_own_scale |= {rv: freeze([model.rvs_to_values[rv]])[0] for rv in model.observed_RVs}
    transformed = [(rv, model.rvs_to_transforms[rv]) for rv in free]
    forward = finish([t.forward(rv, *rv.owner.inputs) if t else rv for rv, t in transformed], on_own_scale)
    present = [np.asarray(x.get_value()) for x in shared.values()]
    unconstrained = Program([*naturals, *thetas.values()], forward)(*start, *present)
    unconstrained = [np.nan_to_num(x, posinf=0, neginf=0).astype(rv.dtype) for rv, x in zip(free, unconstrained)]
    value_vars = [model.rvs_to_values[rv] for rv in free]
    values = [placeholder(x, var.name) for x, var in zip(unconstrained, value_vars)]
    points = {var: _standing_for(var, x) for var, x in zip(value_vars, values)}

    targets = [model.named_vars[name] for name in scored if model.named_vars[name] in model.observed_RVs]
    simulators = finish(targets, {rv: x for rv, x in on_own_scale.items() if rv not in targets})
    observed, data = {}, {rv: model.rvs_to_values[rv] for rv in targets}
    for rv, value in data.items():
        stand_in = placeholder(evaluate(as_tensors([value]))[0], rv.name)
        observed[rv.name] = (stand_in, finish([value], {})[0])
        model.rvs_to_values[rv] = rv.type()
        points[model.rvs_to_values[rv]] = _standing_for(rv, stand_in)
    shapes = {name: x.type.shape for name, (x, _) in observed.items()}
    joint = splittable(model, scored, shapes, split)
    series = {rv.name: shapes[rv.name][-rv.owner.op.ndim_supp] for rv in joint if isinstance(rv.owner.op, SERIES)}
    try:
        parts = [x for rv in joint if not series for x in elliptical_parts(rv, model.rvs_to_values[rv])]
        parts = model.replace_rvs_by_values(parts) if parts else []
        sources = model.basic_RVs + model.potentials
        logps = model.logp(vars=sources, sum=False)
        jacobians = [t.log_jac_det(model.rvs_to_values[rv], *rv.owner.inputs).sum() for rv, t in transformed if t]
        others = model.replace_rvs_by_values([*free, *model.deterministics, *jacobians])
    except (NotImplementedError, RuntimeError, ValueError) as error:
        raise ValueError(f"PyMC cannot build this model's log-density, so it cannot be scored: {error}") from error
    finally:
        model.rvs_to_values.update(data)

    graphs = finish([*parts, *logps, *others], points)
    elliptical, graphs = graphs[: len(parts)], graphs[len(parts) :]
    named = dict(zip((x.name for x in sources), graphs))
    if noisy := [name for name, graph in named.items() if is_random([graph])]:
        raise ValueError(
            f"The log-density of {listing(map(repr, noisy))} is random, as with a Simulator or an unregistered "
            ".dist(). Cross-validation needs an exact one: make each random input a variable of the model."
        )
    rest = graphs[len(sources) :]
    return Terms(
        model=model,
        layout=Layout(tuple(entry(model, v.name, x, rv.name) for v, x, rv in zip(values, unconstrained, free))),
        natural_layout=Layout(tuple(entry(model, rv.name, x.astype(rv.dtype)) for rv, x in zip(free, start))),
        start=unconstrained,
        values=values,
        naturals=naturals,
        thetas=thetas,
        shared=list(shared.values()),
        observed=observed,
        priors={name: graph.sum() for name, graph in named.items() if name not in scored},
        pointwise={name: named[name] for name in scored},
        jacobian=sum(rest[len(free) + len(model.deterministics) :], pt.constant(np.float64(0))),
        backward=rest[: len(free)],
        forward=forward,
        deterministics={
            x.name: graph for x, graph in zip(model.deterministics, rest[len(free) :]) if not is_random([graph])
        },
        simulators=simulators,
        series=series,
        elliptical=elliptical,
    )


def _standing_for(variable: Variable, tensor: Variable) -> Variable:
    """``tensor`` with the dimension names of ``variable``, if it has any."""
    return with_dims(tensor, getattr(variable.type, "dims", None))
