"""Find the shapes in a graph that depend on the values of its inputs."""

from collections.abc import Sequence

import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.traversal import toposort
from pytensor.tensor import TensorType
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.shape import Shape, Shape_i

from ... import compat
from .rewrites import depends


def moving_shapes(inputs: Sequence[Variable], outputs: Sequence[Variable]) -> set[Variable]:
    """The variables whose shape may change with the values of ``inputs``, as that of ``x[x > cut]`` does.

    A shape stays if its type states it, or if PyTensor can infer it from shapes that stay and from constants.
    """
    varying: set[Variable] = set(inputs)
    moving: set[Variable] = set()
    for node in toposort(outputs, blockers=inputs):
        reads_only_a_shape = isinstance(node.op, Shape | Shape_i) and node.inputs[0] not in moving
        if reads_only_a_shape or varying.isdisjoint(node.inputs):
            continue
        varying.update(node.outputs)
        unstated = [x for x in node.outputs if isinstance(x.type, TensorType) and None in x.type.shape]
        if unstated and (not moving.isdisjoint(node.inputs) or _shape_reads_values(node, varying)):
            moving.update(unstated)
    return moving


def _shape_reads_values(node: Apply, varying: set[Variable]) -> bool:
    """Whether the shape of an output depends on the value of a varying input, or cannot be inferred."""
    if isinstance(node.op, Elemwise):
        return False
    inputs = [x.type() if x in varying else x for x in node.inputs]
    copy = node.clone_with_new_inputs(inputs)
    lengths = [tuple(pt.lscalar() for _ in range(x.ndim)) if isinstance(x.type, TensorType) else None for x in inputs]
    try:
        shapes = compat.infer_shape(copy, lengths)
    except Exception:  # Each operation has its own way to say that it cannot.
        return True
    inferred = [length for shape in shapes for length in shape or () if isinstance(length, Variable)]
    stand_ins = [new for new, old in zip(inputs, node.inputs) if old in varying]
    # An operation may ask an input for its shape again, which reads no value.
    asked_again = [x for own in toposort(inferred) for x in own.outputs if _is_shape_of(own, stand_ins)]
    return depends(inferred, stand_ins, blockers=asked_again)


def _is_shape_of(node: Apply, variables: Sequence[Variable]) -> bool:
    return isinstance(node.op, Shape | Shape_i) and node.inputs[0] in variables
