"""Run a PyTensor graph with NumPy, for one point or a batch, with no compiler.

Densities and derivatives are called a few times on large arrays, so C or numba would spend far
longer compiling than they save. Only the sampler, with its many small calls, goes to numba.
"""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pytensor
from numpy.typing import ArrayLike
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.op import Op
from pytensor.graph.replace import vectorize_graph
from pytensor.graph.traversal import io_toposort
from pytensor.tensor import TensorType, second
from pytensor.tensor.shape import Shape, Shape_i

from ...aliases import Model
from .kernels import Kernel, kernel
from .loops import loop_kernel
from .rewrites import as_tensors

#: Held while graphs are built: PyTensor's settings and PyMC's caches are shared between threads.
LOCK = threading.RLock()

Linked = Callable[..., list[np.ndarray]]

#: A batch has as many rows as keep its intermediate values within this many bytes.
_BATCH_BYTES = 64 * 2**20


@contextlib.contextmanager
def building() -> Iterator[None]:
    """Build graphs without a C compiler for constant folding, and without recording tracebacks."""
    with LOCK, pytensor.config.change_flags(cxx="", traceback__limit=0), np.errstate(all="ignore"):
        yield


def evaluate(outputs: Sequence[Variable]) -> list[np.ndarray]:
    """The values of a graph that has only constants and shared variables as inputs."""
    with building():
        return _link([], outputs)()


def observed_value(model: Model, rv: Variable) -> np.ndarray:
    """The present data of an observed variable, whether they are a constant or computed from ``pm.Data``."""
    return evaluate(as_tensors([model.rvs_to_values[rv]]))[0]


class Program:
    """A graph as a function of NumPy arrays. Shapes must be the same in every call."""

    def __init__(self, inputs: Sequence[Variable], outputs: Sequence[Variable]) -> None:
        self.inputs, self.outputs = list(inputs), list(outputs)
        self._linked: dict[tuple[bool, ...], Linked] = {}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_linked": {}}

    def __call__(self, *args: object) -> list[np.ndarray]:
        if () not in self._linked:
            with building():
                self._linked[()] = _link(self.inputs, self.outputs)
        return self._linked[()](*args)

    def map(self, *groups: Iterable[ArrayLike], over: Sequence[int] = (0,)) -> list[np.ndarray]:
        """Evaluate many rows at once.

        The inputs come in consecutive groups. Those in the groups numbered ``over`` have a leading
        batch axis, and so has every output.
        """
        args = [np.asarray(x) for group in groups for x in group]
        batched = tuple(number in over for number, group in enumerate(groups) for _ in group)
        if not any(batched):
            return [np.asarray(out)[None] for out in self(*args)]
        if batched not in self._linked:
            with building():
                self._linked[batched] = self._vectorize(args, batched)
        rows = len(args[batched.index(True)])
        return [np.broadcast_to(out, (rows, *out.shape[1:])) for out in self._linked[batched](*args)]

    def _vectorize(self, args: list[np.ndarray], batched: tuple[bool, ...]) -> Linked:
        def loop(*args: np.ndarray) -> list[np.ndarray]:
            rows = range(len(args[batched.index(True)]))
            results = [self(*(x[i] if b else x for x, b in zip(args, batched))) for i in rows]
            return [np.stack(column) for column in zip(*results)]

        trial = [x[[0, len(x) // 2, -1]] if b else x for x, b in zip(args, batched)]
        expected = loop(*trial)
        inputs = [TensorType(x.dtype, (None, *x.type.shape))() if b else x for x, b in zip(self.inputs, batched)]
        # Not every operation can be vectorised. The loop is slower, and gives the same numbers.
        with contextlib.suppress(Exception):
            fixed = fix_shapes(self.inputs, self.outputs, [x[0] if b else x for x, b in zip(trial, batched)])
            outputs = vectorize_graph(fixed, {a: b for a, b in zip(self.inputs, inputs) if a is not b})
            outputs = [new[None] if new.ndim == old.ndim else new for old, new in zip(fixed, outputs)]
            fast = _link(inputs, outputs)
            three_rows: list[int] = []
            if all(map(_agree, fast(*trial, held=three_rows), expected)):
                two_rows: list[int] = []
                fast(*(x[:2] if b else x for x, b in zip(trial, batched)), held=two_rows)
                row_bytes = np.subtract(three_rows, two_rows).max(initial=1)
                return _in_batches(fast, batched, max(1, int(_BATCH_BYTES // row_bytes)))
        return _in_batches(loop, batched, 1)


def _in_batches(function: Linked, batched: tuple[bool, ...], step: int) -> Linked:
    """Give the function at most ``step`` rows at a time."""

    def run(*args: np.ndarray) -> list[np.ndarray]:
        rows = len(args[batched.index(True)])
        if rows <= step:
            return function(*args)
        results: list[np.ndarray] = []
        for first in range(0, rows, step):
            parts = function(*(x[first : first + step] if b else x for x, b in zip(args, batched)))
            results = results or [np.empty((rows, *part.shape[1:]), part.dtype) for part in parts]
            for result, part in zip(results, parts):
                result[first : first + step] = part
        return results

    return run


def _kernel(node: Apply) -> Kernel:
    loop = loop_kernel(node, Program)
    if loop is None:
        return kernel(node)
    return loop if len(node.outputs) > 1 else lambda *args: loop(*args)[0]


def _agree(got: np.ndarray, want: np.ndarray) -> bool:
    size = np.abs(want[np.isfinite(want)].astype(float)).max(initial=1.0)
    return got.shape[1:] == want.shape[1:] and np.allclose(got, want, 1e-6, 1e-8 * size, equal_nan=True)


def fix_shapes(
    inputs: Sequence[Variable], outputs: Sequence[Variable], example: Sequence[np.ndarray]
) -> list[Variable]:
    """Replace every shape, and whatever else is constant, by its value.

    ``example`` has one value for each input, and the result holds only for inputs of those shapes.
    Gradients use ``second(like, x)`` for the shape of ``like``, which then need not be computed.
    """
    nodes = io_toposort(inputs, outputs)
    shapes = [node.outputs[0] for node in nodes if isinstance(node.op, Shape | Shape_i)]
    likes = {node: node.inputs[0].shape for node in nodes if node.op == second}
    shapes += likes.values()
    memo = {x: x.type.make_constant(np.asarray(v)) for x, v in zip(shapes, _link(inputs, shapes)(*example))}
    for node in nodes:
        if node.outputs[0] in memo:
            continue
        args = [memo.get(x, x) for x in node.inputs]
        if node in likes:
            args[0] = args[0].type.make_constant(np.broadcast_to(np.zeros((), args[0].dtype), memo[likes[node]].data))
        first = node.outputs[0].type
        small = len(node.outputs) == 1 and isinstance(first, TensorType) and first.dtype.startswith("int")
        if small and all(isinstance(x, Constant) for x in args):
            value = np.asarray(_kernel(node)(*(x.data for x in args)), dtype=first.dtype)
            memo[node.outputs[0]] = first.make_constant(value)
        elif args != node.inputs:
            memo.update(zip(node.outputs, node.clone_with_new_inputs(args).outputs))
    return [memo.get(x, x) for x in outputs]


def _link(inputs: Sequence[Variable], outputs: Sequence[Variable]) -> Linked:
    """Order the nodes, fold the constant ones, merge the repeated ones, and free dead values."""
    slots = {x: i for i, x in enumerate(inputs)}
    start: list[Any] = [None] * len(inputs)
    known: set[int] = set()
    scalars: dict[tuple, int] = {}
    merged: dict[tuple[Op, tuple[int, ...]], list[int]] = {}
    steps = []

    def store(value: object, constant: bool) -> int:
        start.append(value)
        if constant:
            known.add(len(start) - 1)
        return len(start) - 1

    def slot(x: Variable) -> int:
        if x not in slots:
            value = x.data if isinstance(x, Constant) else x.get_value(borrow=True)
            if isinstance(value, np.ndarray) and value.size == 1:
                key = (value.dtype, value.shape, value.item())
                slots[x] = scalars[key] = scalars[key] if key in scalars else store(value, True)
            else:
                slots[x] = store(value, True)
        return slots[x]

    for node in io_toposort(inputs, outputs):
        sources = tuple(slot(x) for x in node.inputs)
        if (node.op, sources) not in merged:
            if known.issuperset(sources):
                result = _kernel(node)(*(start[i] for i in sources))
                targets = [store(value, True) for value in (result if len(node.outputs) > 1 else [result])]
            else:
                targets = [store(None, False) for _ in node.outputs]
                steps.append((_kernel(node), sources, targets))
            merged[node.op, sources] = targets
        slots.update(zip(node.outputs, merged[node.op, sources]))
    wanted = [slot(x) for x in outputs]
    last_use = {i: number for number, (_, sources, _) in enumerate(steps) for i in sources}
    plan = [
        (function, sources, targets, [i for i in sources if last_use[i] == number and i not in wanted])
        for number, (function, sources, targets) in enumerate(steps)
    ]
    start = [value if i in last_use or i in wanted else None for i, value in enumerate(start)]
    lock = threading.Lock()

    def run(*args: object, held: list[int] | None = None) -> list[np.ndarray]:
        """The outputs. ``held`` receives the bytes that are in use after each step."""
        values = [*args, *start[len(args) :]]
        with lock, np.errstate(all="ignore"):
            for function, sources, targets, dead in plan:
                result = function(*[values[i] for i in sources])
                for i, value in zip(targets, result if len(targets) > 1 else [result]):
                    values[i] = value
                if held is not None:
                    held.append(sum(x.nbytes for x in values if isinstance(x, np.ndarray)))
                for i in dead:
                    values[i] = None
        return [np.asarray(values[i]) for i in wanted]

    return run
