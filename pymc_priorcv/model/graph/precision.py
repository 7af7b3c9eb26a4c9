"""Convert graphs from single to double precision.

Derivatives, integrals and the checks on them all need more than float32's seven digits. So a model that has any
float32 in it is scored through a float64 copy of its graphs, while the model itself keeps its types.
"""

import copy
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager

import numpy as np
import pytensor
from pytensor.compile import SharedVariable
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.op import Op
from pytensor.graph.traversal import ancestors, toposort
from pytensor.scalar.basic import Cast
from pytensor.scan.op import Scan
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.random.op import RNGConsumerOp

from pymc_priorcv.core.aliases import Model

from .rewrites import depends, inner_graph

_SINGLE = ("float16", "float32")


def is_single(item: object) -> bool:
    """Whether an array, a type or an operation has floats of less than double precision."""
    return str(getattr(item, "dtype", None)) in _SINGLE


def as_double(array: np.ndarray) -> np.ndarray:
    """The array in float64 if it has shorter floats, and otherwise as it is."""
    return array.astype("float64") if is_single(array) else array


def in_precision_of(*variables: Variable) -> AbstractContextManager:
    """Set ``floatX`` to suit these random variables. PyMC needs that to rebuild them, their transforms or densities."""
    has_single = any(is_single(x.type) for x in variables)
    return pytensor.config.change_flags(floatX="float32" if has_single else "float64")


def has_single_precision(model: Model) -> bool:
    """Whether any variable or data of the model are in single precision, or are cast to it.

    Single numbers do not count: PyTensor stores the 0.5 of any model as a float32.
    """
    roots = [*model.basic_RVs, *model.potentials, *model.deterministics]
    for x in ancestors([*roots, *(model.rvs_to_values[rv] for rv in model.observed_RVs)]):
        if not is_single(x.type):
            continue
        if x in model.basic_RVs or isinstance(x, SharedVariable):
            return True
        if isinstance(x, Constant) and x.data.size > 1:
            return True
        if x.owner and _is_cast(x.owner) and depends([x], model.free_RVs):
            return True
    return False


def in_double(outputs: Sequence[Variable], replacements: Mapping[Variable, Variable]) -> list[Variable]:
    """Copy the graphs with these replacements, with all data in float64 and with no casts to less precision.

    This is the double-precision form of ``substitute``. Each replacement must be in float64 too.
    """
    memo = dict(replacements)

    def lifted(x: Variable) -> Variable:
        if x not in memo and isinstance(x, Constant | SharedVariable) and is_single(x.type):
            memo[x] = data_in_double(x)
        return memo.get(x, x)

    for node in toposort(outputs, blockers=list(memo)):
        inputs = [lifted(x) for x in node.inputs]
        if inputs != list(node.inputs) or any(is_single(x.type) for x in node.outputs):
            for old, new in zip(node.outputs, node_in_double(node, inputs)):
                memo.setdefault(old, new)
    return [lifted(x) for x in outputs]


def data_in_double(data: Constant | SharedVariable) -> Variable:
    """A float64 copy of a constant or a shared variable."""
    kind = data.type.clone(dtype="float64")
    if isinstance(data, Constant):
        return type(data)(kind, data.data.astype("float64"), data.name)
    return type(data)(type=kind, value=data.get_value().astype("float64"), strict=False, name=data.name)


def node_in_double(node: Apply, inputs: list[Variable]) -> list[Variable]:
    """Apply the node's operation to inputs that have been converted to float64, and return its outputs."""
    if not any(is_single(x.type) for x in [*node.inputs, *node.outputs]):
        return list(node.clone_with_new_inputs(inputs).outputs)
    if _is_cast(node) and is_single(node.outputs[0].type):
        return [inputs[0].astype("float64")]
    op = _op_in_double(node.op)
    if op is not node.op:
        # A function of small integers, such as the log of an int8, is still a float32.
        inputs = [x.astype("float64") if is_single(x.type) else x for x in inputs]
    try:
        return list(op.make_node(*inputs).outputs)
    except TypeError:
        # The operation has its types built in, as a user's own may. It alone stays in single precision.
        as_before = [new.astype(old.dtype) if is_single(old.type) else new for old, new in zip(node.inputs, inputs)]
        return list(node.clone_with_new_inputs(as_before).outputs)


def _op_in_double(op: Op) -> Op:
    """Return a version of the operation for float64 inputs.

    Most operations take any type and are returned as they are, but some hold a type or a typed graph.
    """
    if isinstance(op, Blockwise):
        core = _op_in_double(op.core_op)
        return op if core is op.core_op else Blockwise(core, signature=op.signature)
    if isinstance(op, Scan):
        return Scan(*_body_in_double(op), op.info, mode=op.mode, truncate_gradient=op.truncate_gradient, name=op.name)
    if isinstance(op, OpFromGraph) and not isinstance(op, RNGConsumerOp):
        return OpFromGraph(*_body_in_double(op), inline=True, on_unused_input="ignore")
    if is_single(op):
        op = copy.copy(op)
        op.dtype = "float64"
    return op


def _body_in_double(op: Op) -> tuple[list[Variable], list[Variable]]:
    """The inputs and outputs of the graph that an operation holds, with every float a float64."""
    inputs, outputs = inner_graph(op)
    doubles = [x.type.clone(dtype="float64")() if is_single(x.type) else x for x in inputs]
    outputs = in_double(outputs, dict(zip(inputs, doubles)))
    return doubles, [x.astype("float64") if is_single(x.type) else x for x in outputs]


def _is_cast(node: Apply) -> bool:
    return isinstance(getattr(node.op, "scalar_op", node.op), Cast)
