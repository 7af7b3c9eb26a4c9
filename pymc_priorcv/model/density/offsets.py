"""Find the standard variables of non-centred forms, whose priors nobody chose."""

import pytensor.tensor as pt
from pytensor.graph.traversal import toposort
from pytensor.tensor.basic import Join
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.shape import Shape, Shape_i
from pytensor.tensor.subtensor import IncSubtensor

from ...aliases import Node, Variable
from ..editing.parameters import parameters
from ..graph.degrees import degrees
from ..graph.program import Program, evaluate
from ..graph.rewrites import as_tensors, depends, is_random
from .terms import Terms

#: The parameters of a standard variable.
_STANDARD = {
    "Normal": {"mu": 0, "sigma": 1},
    "StudentT": {"mu": 0, "sigma": 1},
    "Laplace": {"mu": 0, "b": 1},
    "ZeroSumNormal": {"sigma": 1},
    "ICAR": {"sigma": 1},
}


def offsets(terms: Terms) -> list[str]:
    """The standard variables that reach the rest of the model only through a product with a random scale.

    An example is ``z`` in ``mu + tau * z``, with z ~ Normal(0, 1) and a prior on tau.
    """
    if len(terms.values) < 2:
        return []
    pairs = zip(terms.model.free_RVs, terms.values)
    return [rv.name for rv, value in pairs if _is_standard(rv) and _is_scaled(terms, rv.name, value)]


def _is_standard(rv: Variable) -> bool:
    """Whether the variable has a family of ``_STANDARD``, with the constant parameters listed there."""
    named = parameters(rv)
    scale = named.get("sigma", named.get("b"))
    if scale is None or scale.family not in _STANDARD:
        return False
    standard = _STANDARD[scale.family]
    graphs = [named[name].expression for name in standard]
    if is_random(graphs):
        return False
    values = evaluate(as_tensors(graphs))
    return all((value == expected).all() for value, expected in zip(values, standard.values()))


def _is_scaled(terms: Terms, name: str, value: Variable) -> bool:
    """Whether the variable is used, and every use leads through linear steps to a product with a random scale."""
    other_terms = [graph for owner, graph in (terms.priors | terms.pointwise).items() if owner != name]
    other_values = [x for x in terms.values if x is not value]
    clients = _clients(terms, other_terms)
    degree = degrees(other_terms, [value])
    pending, scaled = [value], False
    while pending:
        variable = pending.pop()
        for node in clients.get(variable, ()):
            if degree.get(node.outputs[0]) != 1:
                return False
            operands = [x for x in node.inputs if x not in degree and getattr(x, "dtype", "").startswith("float")]
            random_operands = [x for x in operands if depends([x], other_values)]
            only_arranges = isinstance(node.op, Join | IncSubtensor)
            if only_arranges or not random_operands:
                pending += node.outputs
            elif _applies_scale(terms, node, variable, random_operands[0]):
                scaled = True
            else:
                return False
    return scaled


def _clients(terms: Terms, graphs: list[Variable]) -> dict[Variable, list[Node]]:
    """For each variable in the graphs, the nodes that use its value, and not just its shape."""
    stand_ins = [stand_in for stand_in, _ in terms.observed.values()]
    clients: dict[Variable, list[Node]] = {}
    for node in toposort(graphs, blockers=stand_ins):
        if not isinstance(node.op, Shape | Shape_i):
            for variable in node.inputs:
                clients.setdefault(variable, []).append(node)
    return clients


def _applies_scale(terms: Terms, node: Node, variable: Variable, operand: Variable) -> bool:
    """Whether the node multiplies ``variable`` by a scale, as judged at the model's starting point.

    In an elementwise product a scale is non-negative, not all zero, and has no more entries than the variable.
    In any other product it is a square matrix, such as a Cholesky factor.
    """
    if isinstance(node.op, Elemwise) and node.op != pt.mul:
        return False
    program = Program([*terms.values, *terms.hypers.values()], terms.bound([variable, operand]))
    value, scale = program(*terms.start, *terms.hyper_values())
    if node.op == pt.mul:
        return bool(scale.size <= value.size and (scale >= 0).all() and scale.any())
    return scale.ndim > 1 and scale.shape[-1] == scale.shape[-2]
