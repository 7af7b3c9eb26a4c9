"""How a graph depends on some of its inputs: as what polynomial, and through which single variables."""

import math
from collections.abc import Sequence

import numpy as np
import pytensor.scalar as ps
from pytensor.graph.basic import Constant
from pytensor.graph.traversal import io_toposort
from pytensor.tensor.elemwise import CAReduce, Elemwise
from pytensor.tensor.math import Dot, Sum
from pytensor.tensor.sort import SortOp

from ...aliases import Node, Variable
from .kernels import is_factorisation

_LINEAR = (ps.Add, ps.Sub, ps.Neg, ps.Identity, ps.Cast, ps.Second, ps.Switch)


def degrees(outputs: Sequence[Variable], inputs: Sequence[Variable]) -> dict[Variable, float]:
    """The degree in ``inputs`` of each variable that depends on them: infinite where it is no polynomial.

    An operation that is not known is taken as linear, so a finite degree needs a numerical check.
    """
    known: dict[Variable, float] = dict.fromkeys(inputs, 1)
    for node in io_toposort([], list(outputs)):
        if any(own := [known.get(x, 0) for x in node.inputs]):
            for output in node.outputs:
                known[output] = _degree(node, own) if getattr(output, "dtype", "").startswith("float") else math.inf
    return known


def _degree(node: Node, inputs: list[float]) -> float:
    op = getattr(node.op, "core_op", node.op)
    if not isinstance(op, Elemwise):
        curved = isinstance(op, CAReduce | SortOp) and not isinstance(op, Sum)
        curved |= is_factorisation(node) and bool(inputs[0])
        return math.inf if curved else sum(inputs) if isinstance(op, Dot) else max(inputs)
    if isinstance(op.scalar_op, _LINEAR):
        return max(inputs)
    if isinstance(op.scalar_op, ps.Mul) or (isinstance(op.scalar_op, ps.TrueDiv) and not inputs[1]):
        return sum(inputs)
    last = node.inputs[-1]
    squares = isinstance(op.scalar_op, ps.Pow) and isinstance(last, Constant) and np.all(last.data == 2)
    return 2 * inputs[0] if squares or isinstance(op.scalar_op, ps.Sqr) else math.inf


def bottlenecks(output: Variable, inputs: Sequence[Variable]) -> list[Variable]:
    """The variables through which every path from ``inputs`` to ``output`` passes, the earliest first."""
    passed = {x: [x] for x in inputs}
    for node in io_toposort([], [output]):
        if paths := [passed[x] for x in node.inputs if x in passed]:
            common = [x for x in paths[0] if all(x in path for path in paths[1:])]
            passed |= {x: [*common, x] for x in node.outputs}
    return passed.get(output, [])
