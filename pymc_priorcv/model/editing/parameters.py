"""Read and replace the parameters of one random variable, under the names that users write."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.timeseries import RandomWalkRV
from pytensor.tensor.elemwise import DimShuffle

from pymc_priorcv.core.aliases import Node, Variable
from pymc_priorcv.model.graph.program import evaluate
from pymc_priorcv.upstream.optional import DIMS_RV, DIMS_TRANSPOSE
from pymc_priorcv.upstream.pymc import Hurdle, PackedLKJ, is_logit_normal

from .families import CHI_SQUARED, FAMILIES, Family, Form, family_of


@dataclass(frozen=True)
class Parameter:
    """One parameter of a variable.

    ``sources`` are the stored parameters that it is computed from. ``core_ndim`` counts its
    axes per draw, and is None when it cannot take a larger shape than it has.
    """

    family: str
    name: str
    expression: Variable
    sources: tuple[Variable, ...]
    core_ndim: int | None
    form: Form | None = None


@dataclass(frozen=True)
class Parts:
    """The parts of a random variable: its family, parameters and inner distributions, and a way to rebuild it.

    ``stored`` has a graph for each of the family's stored parameters, and ``inner`` the distributions inside the
    variable, by key prefix. ``build(stored, inner)`` makes a like variable from others. ``fixed`` has the further
    arguments with which it was written.
    """

    family: Family
    stored: list[Variable]
    build: Callable[[list[Variable], dict[str, Variable]], Variable]
    core_ndims: list[int] | None = None
    inner: dict[str, Variable] = field(default_factory=dict)
    fixed: dict[str, object] = field(default_factory=dict)


def parameters(rv: Variable) -> dict[str, Parameter]:
    """Every parameter of ``rv`` that has a name."""
    parts = take_apart(rv)
    if parts is None:
        return {}
    named = {}
    for prefix, inner in parts.inner.items():
        for name, parameter in parameters(inner).items():
            named[prefix + name] = replace(parameter, core_ndim=None)
    family = parts.family
    stored = dict(zip(family.stored, parts.stored))
    core = dict(zip(family.stored, parts.core_ndims or []))
    for name, value in stored.items():
        if not name.startswith("_"):
            named[name] = Parameter(family.name, name, value, (value,), core.get(name))
    for form in _forms(parts):
        sources = tuple(stored[name] for name in form.stored)
        values = form.read(*(x.astype("float64") for x in sources))
        for name, value in zip(form.names, values):
            named.setdefault(name, Parameter(family.name, name, value, sources, core.get(form.stored[0]), form))
    return named


def with_parameters(rv: Variable, values: Mapping[str, Variable]) -> Variable:
    """A new variable like ``rv``, with the named parameters replaced."""
    parts = take_apart(rv)
    assert parts is not None
    forms = _forms(parts)
    own_names = set(parts.family.stored).union(*(form.names for form in forms))
    own = own_names & set(values)
    nested = set(values) - own
    inner = dict(parts.inner)
    for prefix, variable in parts.inner.items():
        inner_values = {name: values[prefix + name] for name in parameters(variable) if prefix + name in nested}
        if inner_values:
            inner[prefix] = with_parameters(variable, inner_values)

    stored = dict(zip(parts.family.stored, parts.stored))
    direct = own & set(stored)
    if derived := own - direct:
        fitting = [form for form in forms if derived <= set(form.names) and direct.isdisjoint(form.stored)]
        if not fitting:
            raise ValueError(
                f"{parts.family.name} cannot take {' and '.join(sorted(own))} together: "
                "they are different ways to write the same thing. Sweep one form."
            )
        form = fitting[0]
        present = form.read(*(stored[name].astype("float64") for name in form.stored))
        written = form.write(*(values.get(name, old) for name, old in zip(form.names, present)))
        stored.update(zip(form.stored, written))
    stored.update({name: values[name] for name in direct})
    return parts.build(list(stored.values()), inner)


def rebuilt(node: Node, inputs: list[Variable]) -> Variable | None:
    """Rebuild the random variable of ``node`` on inputs of other types. Return None if its family is unknown."""
    rv = node.default_output()
    parts = take_apart(rv)
    if parts is None:
        return None
    new = dict(zip(node.inputs, inputs))
    stored = [new.get(x, x) for x in parts.stored]
    inner = {prefix: new.get(x, x) for prefix, x in parts.inner.items()}
    return parts.build(stored, inner)


def family_name(rv: Variable) -> str:
    """The name of the variable's distribution."""
    parts = take_apart(rv)
    return parts.family.name if parts else type(rv.owner.op).__name__.removesuffix("RV")


def _forms(parts: Parts) -> tuple[Form, ...]:
    """Return the other parametrisations in which this distribution may be written."""
    if parts.family.name == "Gamma" and _is_constant(parts.stored[1], 2.0):
        return (*parts.family.forms, CHI_SQUARED)
    if parts.family.name.startswith("Mv") and hasattr(parts.stored[0].type, "dims"):
        return ()
    return parts.family.forms


def _is_constant(expression: Variable, value: float) -> bool:
    """Whether the expression is a literal that equals ``value``, perhaps with axes added for broadcasting."""
    while expression.owner and len(expression.owner.inputs) == 1 and not hasattr(expression.type, "dims"):
        if hasattr(expression.owner.inputs[0], "data"):
            return bool(np.all(evaluate([expression])[0] == value))
        if not isinstance(expression.owner.op, DimShuffle):
            break
        expression = expression.owner.inputs[0]
    return False


def take_apart(rv: Variable) -> Parts | None:
    """The variable's parts, or None where its operation is not a known distribution."""
    node, op = rv.owner, rv.owner.op
    if family := family_of(op):
        return Parts(family, list(op.dist_params(node)), _plain_builder(node), list(op.ndims_params))
    if DIMS_RV.matches(op) and (family := family_of(op.core_op)):
        return _labelled(node, family)
    if DIMS_TRANSPOSE.matches(op):
        order = rv.type.dims
        return Parts(Family("", ()), [], lambda _, inner: inner[""].transpose(*order), inner={"": node.inputs[0]})
    if type(op) in _NESTED:
        return _NESTED[type(op)](node)
    return None


def _random_walk(node: Node) -> Parts:
    """Take a random walk apart into the distributions of its innovations and of its initial value."""
    init, innovation, *others = node.inputs

    def build(_: list[Variable], inner: dict[str, Variable]) -> Variable:
        return node.clone_with_new_inputs([inner["init_dist."], inner[""], *others]).default_output()

    return Parts(Family("RandomWalk", ()), [], build, inner={"": innovation, "init_dist.": init})


def _autoregression(node: Node) -> Parts:
    """Take an AR variable apart into its coefficients, its noise sd and the distribution of its initial values."""
    op = node.op
    rho, sigma, init, steps = node.inputs[:4]

    def build(stored: list[Variable], inner: dict[str, Variable]) -> Variable:
        return pm.AR.rv_op(*stored, inner["init_dist."], steps, op.ar_order, op.constant_term)

    family = Family("AR", ("rho", "sigma"), FAMILIES[pm.Normal.rv_type].forms)
    return Parts(family, [rho, sigma], build, inner={"init_dist.": init}, fixed={"constant": op.constant_term})


def _truncated(node: Node) -> Parts:
    op = node.op
    *base_inputs, lower, upper = node.inputs
    base = op.base_rv_op.make_node(*base_inputs).default_output()

    def build(stored: list[Variable], inner: dict[str, Variable]) -> Variable:
        size = op.base_rv_op.size_param(base.owner)
        return pm.Truncated.rv_op(inner[""], *stored, max_n_steps=op.max_n_steps, size=size)

    return Parts(Family("Truncated", ("lower", "upper")), [lower, upper], build, inner={"": base})


def _censored(node: Node) -> Parts:
    base, *bounds = node.inputs

    def build(stored: list[Variable], inner: dict[str, Variable]) -> Variable:
        return node.op.rv_op(inner[""], *stored)

    return Parts(Family("Censored", ("lower", "upper")), bounds, build, inner={"": base})


def _cholesky_covariance(node: Node) -> Parts:
    """Take an LKJCholeskyCov variable apart into its eta and the distribution of its standard deviations."""
    _, n, eta, scales = node.inputs

    def build(stored: list[Variable], inner: dict[str, Variable]) -> Variable:
        return node.op.rv_op(n, stored[0], inner["sd_dist."])

    return Parts(Family("LKJCholeskyCov", ("eta",)), [eta], build, inner={"sd_dist.": scales}, fixed={"n": n})


def _mixture(node: Node) -> Parts:
    _, weights, *components = node.inputs
    prefixes = [""] if len(components) == 1 else [f"comp_dists.{i}." for i in range(len(components))]

    def build(stored: list[Variable], inner: dict[str, Variable]) -> Variable:
        return pm.Mixture.rv_op(stored[0], *inner.values())

    return Parts(Family("Mixture", ("w",)), [weights], build, inner=dict(zip(prefixes, components)))


def _hurdle(node: Node) -> Parts:
    """Take a hurdle variable apart into its probability psi and the distribution of its non-zero values.

    PyMC writes it as a mixture of a zero and that distribution, which is truncated if it is discrete.
    """
    _, weights, zero, nonzero = node.inputs
    truncation = take_apart(nonzero) if isinstance(nonzero.owner.op, pm.Truncated.rv_type) else None
    base = truncation.inner[""] if truncation else nonzero

    def build(stored: list[Variable], inner: dict[str, Variable]) -> Variable:
        [psi] = stored
        nonzero = truncation.build(truncation.stored, inner) if truncation else inner[""]
        return Hurdle.rv_op(pt.stack([1 - psi, psi], axis=-1), zero, nonzero)

    return Parts(Family(f"Hurdle{family_name(base)}", ("psi",)), [weights[..., 1]], build, inner={"": base})


#: The distributions that hold other distributions, by the exact class of their operation.
_NESTED: dict[type, Callable[[Node], Parts]] = {
    RandomWalkRV: _random_walk,
    pm.AR.rv_type: _autoregression,
    pm.Truncated.rv_type: _truncated,
    pm.Censored.rv_type: _censored,
    PackedLKJ.rv_type: _cholesky_covariance,
    pm.Mixture.rv_type: _mixture,
    Hurdle.rv_type: _hurdle,
}


def _plain_builder(node: Node) -> Callable[[list[Variable], dict[str, Variable]], Variable]:
    """Return the ``build`` function for a distribution that holds no other distributions."""
    op = node.op

    def build(stored: list[Variable], _: dict[str, Variable]) -> Variable:
        if is_logit_normal(op):
            return pm.LogitNormal.dist(*stored, size=op.size_param(node))
        if isinstance(op, pm.SymbolicRandomVariable):
            return op.rebuild_rv(*stored, size=op.size_param(node))
        return op.make_node(op.rng_param(node), op.size_param(node), *stored).default_output()

    return build


def _labelled(node: Node, family: Family) -> Parts:
    """Take apart a variable of ``pymc.dims``, whose parameters have named dimensions."""
    op, core = node.op, node.op.core_op
    first = 1 + len(op.extra_dims)  # The parameters follow the generator and the sizes of the extra dimensions.

    def build(stored: list[Variable], _: dict[str, Variable]) -> Variable:
        taken = {dim for value in stored for dim in value.type.dims}
        extra = {dim: size for dim, size in zip(op.extra_dims, node.inputs[1:first]) if dim not in taken}
        new_core = core
        if isinstance(core, pm.SymbolicRandomVariable):
            slots = core.dist_params(core.make_node(*core.inner_inputs))
            typed = [slot.type.clone(dtype=value.dtype)() for slot, value in zip(slots, stored)]
            new_core = core.rebuild_rv(*typed).owner.op
        new_op = type(op)(core_op=new_core, core_dims=op.core_dims, extra_dims=tuple(extra), name=op.name)
        new = new_op.make_node(node.inputs[0], *extra.values(), *stored).default_output()
        return new.transpose(*node.default_output().type.dims)

    return Parts(family, node.inputs[first:], build, list(core.ndims_params))
