"""Digests that tell whether two graphs are the same."""

import hashlib
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

import cloudpickle
import numpy as np
from pytensor.compile.ops import FromFunctionOp
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.op import HasInnerGraph, Op
from pytensor.graph.traversal import io_toposort
from pytensor.tensor import TensorType


def skeleton(
    inputs: Sequence[Variable], outputs: Sequence[Variable], strict: bool = False
) -> tuple[str, list[Constant]]:
    """A digest of a graph that ignores the values of its float constants, and those constants.

    With ``strict`` it also covers the inputs' types and what operations hold beside their properties.
    """
    names = {x: f"input {i} {x.type!r}" if strict else f"input {i}" for i, x in enumerate(inputs)}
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

    for number, node in enumerate(io_toposort(list(inputs), list(outputs))):
        lines.append((_describe(node.op, strict), [name(x) for x in node.inputs]))
        names.update({x: f"node {number} {i}" for i, x in enumerate(node.outputs)})
    return digest(lines, [name(x) for x in outputs]), floats


def identity(inputs: Sequence[Variable], outputs: Sequence[Variable]) -> str:
    """A digest of a graph's operations and constants. Checkpoints store it, so its value must never change."""
    shape, floats = skeleton(inputs, outputs)
    return digest(shape, [x.data.astype(float) for x in floats])


def signature(inputs: Sequence[Variable], outputs: Sequence[Variable]) -> str:
    """A digest that is equal only for graphs that compute the same function of the same types: a key for caches."""
    shape, floats = skeleton(inputs, outputs, strict=True)
    types = [repr(x.type) for node in io_toposort(list(inputs), list(outputs)) for x in node.outputs]
    return digest(shape, [repr(x.type) for x in inputs], types, [x.data for x in floats])


def digest(*parts: object) -> str:
    """A digest of arrays, texts and numbers that is the same in every process."""
    return hashlib.blake2b(_describe(parts).encode(), digest_size=16).hexdigest()


def _describe(item: Any, strict: bool = False) -> str:
    if item is None or isinstance(item, str | int | float | np.generic | slice):
        return repr(item)
    if isinstance(item, np.ndarray):
        return f"{item.dtype}{item.shape}{hashlib.blake2b(item.tobytes(), digest_size=16).hexdigest()}"
    if isinstance(item, list | tuple):
        return "(" + ",".join(_describe(part, strict) for part in item) + ")"
    if isinstance(item, Mapping):
        return _describe(sorted(item.items()), strict)
    kind = type(item)
    if isinstance(item, type):
        return f"{item.__module__}.{item.__qualname__}"
    if isinstance(item, FromFunctionOp):
        # Its own pickle is just the function's name, which a notebook may have bound to other code since.
        return _pickled(vars(item) if strict else item)
    if not kind.__module__.startswith(("pytensor.", "pymc.")):
        return _pickled(item)
    if not isinstance(item, Op):
        return f"{kind.__name__} {item}"
    props = _describe([getattr(item, prop) for prop in getattr(item, "__props__", ())], strict)
    if strict:
        props += _hidden_state(item)
    if isinstance(item, HasInnerGraph):
        inner = (signature if strict else identity)(item.inner_inputs, item.inner_outputs)
        return f"{kind.__name__}{props}{inner}{getattr(item, 'info', '')}"
    return f"{kind.__name__}{props}{item}"


def _hidden_state(op: Op) -> str:
    """The public numbers, texts and arrays that an operation holds, whether or not it calls them properties."""
    plain = str | int | float | np.generic | np.ndarray
    state = {name: x for name, x in vars(op).items() if isinstance(x, plain) and not name.startswith("_")}
    return _describe([type(op), state])


def _pickled(item: object) -> str:
    """A user's own operation may hold data or code that only its pickle shows."""
    try:
        return hashlib.blake2b(cloudpickle.dumps(item), digest_size=16).hexdigest()
    except (TypeError, AttributeError, ValueError, cloudpickle.pickle.PicklingError):
        return uuid.uuid4().hex
