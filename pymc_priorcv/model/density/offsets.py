"""Find the standard variables of non-centred forms, whose priors nobody chose."""

from collections.abc import Callable

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.traversal import io_toposort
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
    """The standard variables that reach the rest of the model only through a product with a random scale."""
    found = []
    thetas, data = [np.asarray(x.get_value()) for x in terms.shared], dict(terms.observed.values())

    def at_start(*graphs: Variable) -> list[np.ndarray]:
        return Program([*terms.values, *terms.thetas.values()], terms.bound(graphs))(*terms.start, *thetas)

    for rv, value in zip(terms.model.free_RVs, terms.values):
        if len(terms.values) > 1 and _is_standard(rv):
            users = [x for name, x in (terms.priors | terms.pointwise).items() if name != rv.name]
            clients: dict[Variable, list[Node]] = {}
            for node in io_toposort(list(data), users):
                for x in () if isinstance(node.op, Shape | Shape_i) else node.inputs:
                    clients.setdefault(x, []).append(node)
            others = [x for x in terms.values if x is not value]
            found += [rv.name] * _is_scaled(value, clients, degrees(users, [value]), others, at_start)
    return found


def _is_standard(rv: Variable) -> bool:
    named = parameters(rv)
    wanted = _STANDARD.get(named["sigma" if "sigma" in named else "b"].family) if {"sigma", "b"} & set(named) else None
    if not wanted or is_random(graphs := [named[name].expression for name in wanted]):
        return False
    return all((x == value).all() for x, value in zip(evaluate(as_tensors(graphs)), wanted.values()))


def _is_scaled(
    start: Variable,
    clients: dict[Variable, list[Node]],
    degree: dict[Variable, float],
    others: list[Variable],
    at_start: Callable[..., list[np.ndarray]],
) -> bool:
    """Follow each use through linear steps. A scale is positive and no larger than what it scales, or a square root."""
    pending, scaled = [start], False
    while pending:
        for node in clients.get(variable := pending.pop(), ()):
            partners = [x for x in node.inputs if x not in degree and getattr(x, "dtype", "").startswith("float")]
            random = [x for x in partners if depends([x], others)]
            if degree.get(node.outputs[0]) != 1:
                return False
            if isinstance(node.op, Elemwise) and node.op != pt.mul:
                if random:
                    return False
            elif random and not isinstance(node.op, Join | IncSubtensor):
                own, scale = at_start(variable, random[0])
                square = scale.ndim > 1 and scale.shape[-1] == scale.shape[-2]
                if not (scale.size <= own.size and (scale >= 0).all() and scale.any() if node.op == pt.mul else square):
                    return False
                scaled = True
                continue
            pending += node.outputs
    return scaled
