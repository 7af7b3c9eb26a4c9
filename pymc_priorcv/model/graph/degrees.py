"""How a graph depends on some of its inputs: as what polynomial, and through which single variables."""

import math
from collections.abc import Sequence

import numpy as np
import pytensor.scalar as ps
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Constant
from pytensor.graph.traversal import toposort
from pytensor.tensor.elemwise import CAReduce, Elemwise
from pytensor.tensor.math import Dot, Sum
from pytensor.tensor.sort import SortOp
from pytensor.tensor.special import LogSoftmax, Softmax

from pymc_priorcv.core.aliases import Node, Variable

from .kernels import is_factorisation

#: Elementwise operations whose degree is the highest of their inputs'.
_LINEAR = (ps.Add, ps.Sub, ps.Neg, ps.Identity, ps.Cast, ps.Second, ps.Switch)


def degrees(outputs: Sequence[Variable], inputs: Sequence[Variable]) -> dict[Variable, float]:
    """The degree in ``inputs`` of each variable that depends on them: infinite where it is no polynomial.

    An operation that is not known is taken as linear, so a finite degree needs a numerical check.
    """
    return _propagated(outputs, dict.fromkeys(inputs, 1))


def _propagated(outputs: Sequence[Variable], known: dict[Variable, float]) -> dict[Variable, float]:
    """Add the degrees of the variables that depend on the ``known`` ones, through inner graphs too."""
    for node in toposort(outputs):
        input_degrees = [known.get(x, 0) for x in node.inputs]
        if not any(input_degrees):
            continue
        if isinstance(op := getattr(node.op, "core_op", node.op), OpFromGraph):
            inner = _propagated(op.inner_outputs, {x: own for x, own in zip(op.inner_inputs, input_degrees) if own})
            known |= {x: max(1, inner.get(own, 0)) for x, own in zip(node.outputs, op.inner_outputs)}
        else:
            for output in node.outputs:
                is_real = getattr(output, "dtype", "").startswith("float")
                known[output] = _degree(node, input_degrees) if is_real else math.inf
    return known


def _degree(node: Node, input_degrees: list[float]) -> float:
    """The degree of a node's outputs. Products add their inputs' degrees, and linear maps keep the highest."""
    op = getattr(node.op, "core_op", node.op)
    if isinstance(op, Elemwise):
        return _elementwise_degree(node, op.scalar_op, input_degrees)
    if isinstance(op, CAReduce | SortOp | Softmax | LogSoftmax) and not isinstance(op, Sum):
        return math.inf
    if is_factorisation(node) and input_degrees[0]:
        return math.inf
    return sum(input_degrees) if isinstance(op, Dot) else max(input_degrees)


def _elementwise_degree(node: Node, op: ps.ScalarOp, input_degrees: list[float]) -> float:
    """Return the polynomial degree of an elementwise node's output, or infinity if it is no polynomial."""
    if isinstance(op, _LINEAR):
        return max(input_degrees)
    divides_by_constant = isinstance(op, ps.TrueDiv) and not input_degrees[1]
    if isinstance(op, ps.Mul) or divides_by_constant:
        return sum(input_degrees)
    exponent = node.inputs[-1]
    is_second_power = isinstance(op, ps.Pow) and isinstance(exponent, Constant) and np.all(exponent.data == 2)
    if isinstance(op, ps.Sqr) or is_second_power:
        return 2 * input_degrees[0]
    return math.inf


def bottlenecks(output: Variable, inputs: Sequence[Variable]) -> list[Variable]:
    """The variables through which every path from ``inputs`` to ``output`` passes, the earliest first.

    These are the output's dominators. A variable's dominators are itself and those that all its parents share.
    """
    dominators = {x: [x] for x in inputs}
    for node in toposort([output]):
        by_parent = [dominators[x] for x in node.inputs if x in dominators]
        if by_parent:
            first, *others = by_parent
            common = [x for x in first if all(x in other for other in others)]
            dominators |= {x: [*common, x] for x in node.outputs}
    return dominators.get(output, [])
