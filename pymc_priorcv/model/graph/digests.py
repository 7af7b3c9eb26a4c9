"""Digests that tell whether two graphs are the same."""

import hashlib
import uuid
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import cloudpickle
import numpy as np
from pytensor.compile.ops import FromFunctionOp
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.op import HasInnerGraph, Op
from pytensor.graph.traversal import toposort
from pytensor.tensor import TensorType


def skeleton(inputs: Sequence[Variable], outputs: Sequence[Variable]) -> tuple[str, list[Constant]]:
    """Return a digest of a graph that ignores the values of its float constants, and a list of those constants."""
    names = {x: f"input {i} {x.type!r}" for i, x in enumerate(inputs)}
    floats: list[Constant] = []
    lines = []

    def name(x: Variable) -> str:
        if x not in names:
            data = x.data if isinstance(x, Constant) else None
            if type(x.type) is TensorType and data is not None and data.dtype.kind == "f":
                names[x] = f"float {len(floats)} {data.shape}"
                floats.append(x)
            else:
                names[x] = _describe(data)
        return names[x]

    for number, node in enumerate(toposort(outputs, blockers=inputs)):
        lines.append((_describe(node.op), [name(x) for x in node.inputs]))
        names.update({x: f"node {number} {i}" for i, x in enumerate(node.outputs)})
    return digest(lines, [name(x) for x in outputs]), floats


def signature(inputs: Sequence[Variable], outputs: Sequence[Variable]) -> str:
    """A digest that is equal only for graphs that compute the same function of the same types: a key for caches."""
    shape, floats = skeleton(inputs, outputs)
    types = [repr(x.type) for node in toposort(outputs, blockers=inputs) for x in node.outputs]
    return digest(shape, [repr(x.type) for x in inputs], types, [x.data for x in floats])


def digest(*parts: object) -> str:
    """A digest of arrays, texts and numbers that is the same in every process."""
    return _hash(_describe(parts).encode())


def _hash(content: bytes) -> str:
    return hashlib.blake2b(content, digest_size=16).hexdigest()


@cache
def _name(dtype: np.dtype) -> str:
    """Return the name of a dtype. It is cached because NumPy is slow to write it."""
    return str(dtype)


def _describe(item: Any) -> str:
    """A text that stands for the item's content. For arrays it must not change: checkpoints name folds by it."""
    if item is None or isinstance(item, str | int | float | np.generic | slice):
        return repr(item)
    if isinstance(item, np.ndarray):
        return f"{_name(item.dtype)}{item.shape}{_hash(item.tobytes())}"
    if isinstance(item, list | tuple):
        return "(" + ",".join(_describe(part) for part in item) + ")"
    if isinstance(item, Mapping):
        return _describe(sorted(item.items()))
    kind = type(item)
    if isinstance(item, type):
        return f"{item.__module__}.{item.__qualname__}"
    if isinstance(item, FromFunctionOp):
        # Its own pickle is just the function's name, which a notebook may have bound to other code since.
        return _pickled(vars(item))
    if not kind.__module__.startswith(("pytensor.", "pymc.")):
        return _pickled(item)
    if not isinstance(item, Op):
        return f"{kind.__name__} {item}"
    return _describe_op(item)


def _describe_op(op: Op) -> str:
    """Return a text that identifies an operation by its class, its properties and any graph that it holds."""
    props = _describe([getattr(op, prop) for prop in getattr(op, "__props__", ())]) + _hidden_state(op)
    if isinstance(op, HasInnerGraph):
        return f"{type(op).__name__}{props}{signature(op.inner_inputs, op.inner_outputs)}{getattr(op, 'info', '')}"
    return f"{type(op).__name__}{props}{op}"


def _hidden_state(op: Op) -> str:
    """Describe the public numbers, texts and arrays in an operation, whether or not it calls them properties."""
    plain = str | int | float | np.generic | np.ndarray
    state = {name: x for name, x in vars(op).items() if isinstance(x, plain) and not name.startswith("_")}
    return _describe([type(op), state])


def _pickled(item: object) -> str:
    """A digest of the item's pickle, which alone shows the data or code in a user's own operation.

    An item that cannot be pickled gets a random one, and so equals nothing.
    """
    try:
        return _hash(cloudpickle.dumps(item))
    except (TypeError, AttributeError, ValueError, cloudpickle.pickle.PicklingError):
        return uuid.uuid4().hex
