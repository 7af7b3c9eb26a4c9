"""Run a PyTensor graph with NumPy, for one point or a batch, with no compiler.

Densities and derivatives are called a few times on large arrays, so C or numba would spend far
longer compiling than they save. Only the sampler, with its many small calls, goes to numba.
"""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import pytensor
from numpy.typing import ArrayLike
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.op import Op
from pytensor.graph.replace import vectorize_graph
from pytensor.graph.traversal import toposort
from pytensor.tensor import TensorType, second
from pytensor.tensor.shape import Shape, Shape_i

from pymc_priorcv.core.aliases import Model
from pymc_priorcv.core.clock import check_time

from .kernels import Kernel, by_pytensor, kernel
from .loops import is_slow, loop_kernel
from .rewrites import as_tensors
from .shapes import moving_shapes

#: Held while graphs are built: PyTensor's settings and PyMC's caches are shared between threads.
LOCK = threading.RLock()

Linked = Callable[..., list[np.ndarray]]

#: A batch has as many rows as keep its intermediate values within this many bytes.
_BATCH_BYTES = 64 * 2**20
#: A vectorised graph is used if it gives the results of single points to this relative difference, or to this
#: share of the largest of them. It sums in another order, so it rounds differently.
_RELATIVE_TOLERANCE, _ABSOLUTE_TOLERANCE = 1e-6, 1e-8


@contextlib.contextmanager
def building() -> Iterator[None]:
    """Build graphs without a C compiler for constant folding, and without recording tracebacks.

    The library's own graphs are in double precision, whatever the user's ``floatX`` is.
    """
    with LOCK, pytensor.config.change_flags(cxx="", traceback__limit=0, floatX="float64"), np.errstate(all="ignore"):
        yield


def evaluate(outputs: Sequence[Variable]) -> list[np.ndarray]:
    """The values of a graph that has only constants and shared variables as inputs."""
    return Program([], outputs)()


def observed_value(model: Model, rv: Variable) -> np.ndarray:
    """The present data of an observed variable, whether they are a constant or computed from ``pm.Data``."""
    return evaluate(as_tensors([model.rvs_to_values[rv]]))[0]


class Program:
    """A graph as a function of NumPy arrays. Shapes must be the same in every call."""

    def __init__(self, inputs: Sequence[Variable], outputs: Sequence[Variable]) -> None:
        self.inputs, self.outputs = list(inputs), list(outputs)
        #: By which inputs have a batch axis. The function of a single point is under ().
        self._linked: dict[tuple[bool, ...], Linked] = {}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_linked": {}}

    def __call__(self, *args: object) -> list[np.ndarray]:
        if () not in self._linked:
            with building():
                self._linked[()] = _or_by_pytensor(self.inputs, self.outputs)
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
        rows = _row_count(args, batched)
        return [np.broadcast_to(out, (rows, *out.shape[1:])) for out in self._linked[batched](*args)]

    def _vectorize(self, args: list[np.ndarray], batched: tuple[bool, ...]) -> Linked:
        """Return a function that evaluates the graph on a batch of rows.

        It runs the vectorised graph if that is right on three trial rows, and otherwise loops over the rows.
        """

        def row_by_row(*args: np.ndarray) -> list[np.ndarray]:
            results = [self(*_take(args, batched, row)) for row in range(_row_count(args, batched))]
            return [np.stack(column) for column in zip(*results)]

        trial = _take(args, batched, [0, _row_count(args, batched) // 2, -1])
        expected = row_by_row(*trial)
        if _is_ragged([x for x, is_batched in zip(self.inputs, batched) if is_batched], self.outputs):
            return _in_batches(row_by_row, batched, 1)
        # Not every operation can be vectorised. The loop is slower, and gives the same numbers.
        with contextlib.suppress(Exception):
            vectorized = _link(*self._batched_graph(_take(trial, batched, 0), batched))
            bytes_of_three: list[int] = []
            if all(map(_agree, vectorized(*trial, held=bytes_of_three), expected)):
                bytes_of_two: list[int] = []
                vectorized(*_take(trial, batched, slice(2)), held=bytes_of_two)
                row_bytes = np.subtract(bytes_of_three, bytes_of_two).max(initial=1)
                step = max(1, int(_BATCH_BYTES // row_bytes))
                return _in_batches(_or_by_halves(vectorized, row_by_row, batched), batched, step)
        return _in_batches(row_by_row, batched, 1)

    def _batched_graph(
        self, example: Sequence[np.ndarray], batched: tuple[bool, ...]
    ) -> tuple[list[Variable], list[Variable]]:
        """Vectorise the graph, and return its inputs and outputs with a leading batch axis.

        That axis has length one in an output that does not vary.
        """
        with_axis = {
            x: TensorType(x.dtype, (None, *x.type.shape))() for x, is_batched in zip(self.inputs, batched) if is_batched
        }
        single = fix_shapes(self.inputs, self.outputs, example)
        vectorized = vectorize_graph(single, with_axis)
        outputs = [new[None] if new.ndim == old.ndim else new for old, new in zip(single, vectorized)]
        return [with_axis.get(x, x) for x in self.inputs], outputs


def _row_count(args: Sequence[np.ndarray], batched: tuple[bool, ...]) -> int:
    return len(args[batched.index(True)])


def _take(args: Sequence[np.ndarray], batched: tuple[bool, ...], rows: int | slice | list[int]) -> list[np.ndarray]:
    """These rows of the batched arguments, and the others whole."""
    return [x[rows] if is_batched else x for x, is_batched in zip(args, batched)]


def _in_batches(function: Linked, batched: tuple[bool, ...], step: int) -> Linked:
    """Wrap the function so that it is called on at most ``step`` rows at a time, and the results are joined."""

    def run(*args: np.ndarray) -> list[np.ndarray]:
        count = _row_count(args, batched)
        if count <= step:
            return function(*args)
        results: list[np.ndarray] = []
        for first in range(0, count, step):
            rows = slice(first, first + step)
            parts = function(*_take(args, batched, rows))
            if first == 0:
                results = [np.empty((count, *part.shape[1:]), part.dtype) for part in parts]
            for result, part in zip(results, parts):
                result[rows] = part
        return results

    return run


def _or_by_halves(vectorized: Linked, row_by_row: Linked, batched: tuple[bool, ...]) -> Linked:
    """Wrap ``vectorized`` so that a batch that raises is retried in halves, down to single points.

    A single point that raises goes to ``row_by_row``, and only an error there reaches the caller.
    """

    def run(*args: np.ndarray) -> list[np.ndarray]:
        count = _row_count(args, batched)
        with contextlib.suppress(Exception):
            return vectorized(*args)
        return row_by_row(*args) if count == 1 else _in_batches(run, batched, (count + 1) // 2)(*args)

    return run


def _or_by_pytensor(inputs: Sequence[Variable], outputs: Sequence[Variable]) -> Linked:
    """Return the graph as a NumPy function that falls back on PyTensor's own function wherever it raises.

    PyTensor computes only what the outputs need. It skips a branch that is not taken, and an array of which only the
    shape is read, and so succeeds where either would raise.
    """
    own, theirs = cache(partial(_link, inputs, outputs)), cache(partial(by_pytensor, inputs, list(outputs)))
    with contextlib.suppress(Exception):
        own()

    def run(*args: object) -> list[np.ndarray]:
        try:
            return own()(*args)
        except Exception:
            with contextlib.suppress(Exception), building():
                return [np.array(x) for x in theirs()(*args)]
            raise

    return run


def _is_ragged(batched: Sequence[Variable], outputs: Sequence[Variable]) -> bool:
    """Whether some shape in the graph may differ between the rows of a batch.

    Shapes that come from loops or from the user's own code are assumed not to differ.
    """
    moving = moving_shapes(batched, outputs)
    return any(moving.isdisjoint(x.owner.inputs) and not is_slow(x.owner) for x in moving)


def _kernel(node: Apply) -> Kernel:
    """Return the NumPy function for a node: its loop kernel if it has one, and otherwise its plain kernel."""
    loop = loop_kernel(node, Program)
    if loop is None:
        return kernel(node)
    if len(node.outputs) > 1:
        return loop
    return lambda *args: loop(*args)[0]


def _agree(got: np.ndarray, want: np.ndarray) -> bool:
    """Whether a vectorised result equals the row-by-row one, up to rounding."""
    if got.shape[1:] != want.shape[1:]:
        return False
    largest = np.abs(want[np.isfinite(want)].astype(float)).max(initial=1.0)
    return np.allclose(got, want, rtol=_RELATIVE_TOLERANCE, atol=_ABSOLUTE_TOLERANCE * largest, equal_nan=True)


def fix_shapes(
    inputs: Sequence[Variable], outputs: Sequence[Variable], example: Sequence[np.ndarray]
) -> list[Variable]:
    """Replace every shape that depends on no value, and every integer computed from constants, by its value.

    ``example`` has one value for each input, and the result holds only for inputs of those shapes.
    Gradients use ``second(like, x)`` for the shape of ``like``, which then need not be computed.
    """
    nodes, moving = list(toposort(outputs, blockers=inputs)), moving_shapes(inputs, outputs)
    steady = [node for node in nodes if moving.isdisjoint(node.inputs[:1])]
    shapes = [node.outputs[0] for node in steady if isinstance(node.op, Shape | Shape_i)]
    shape_of_like = {node: node.inputs[0].shape for node in steady if node.op == second}
    shapes += shape_of_like.values()
    values = Program(inputs, shapes)(*example)
    memo = {x: x.type.make_constant(np.asarray(value)) for x, value in zip(shapes, values)}
    for node in nodes:
        if node.outputs[0] in memo:
            continue
        args = [memo.get(x, x) for x in node.inputs]
        if node in shape_of_like:
            zeros = np.broadcast_to(np.zeros((), args[0].dtype), memo[shape_of_like[node]].data)
            args[0] = args[0].type.make_constant(zeros)
        kind = node.outputs[0].type
        is_integer = len(node.outputs) == 1 and isinstance(kind, TensorType) and kind.dtype.startswith("int")
        if is_integer and all(isinstance(x, Constant) for x in args):
            value = np.asarray(_kernel(node)(*(x.data for x in args)), dtype=kind.dtype)
            memo[node.outputs[0]] = kind.make_constant(value)
        elif args != node.inputs:
            memo.update(zip(node.outputs, node.clone_with_new_inputs(args).outputs))
    return [memo.get(x, x) for x in outputs]


class _Step(NamedTuple):
    """One call of a kernel, with the slots of its inputs and outputs."""

    function: Kernel
    sources: tuple[int, ...]
    targets: list[int]


class _Schedule:
    """The steps that evaluate a graph, over a list of values in which each variable has a slot.

    The inputs have the first slots. Constant nodes are evaluated here, and repeated nodes share their slots.
    """

    def __init__(self, inputs: Sequence[Variable], outputs: Sequence[Variable]) -> None:
        #: The value of each constant, and None in the other slots.
        self.values: list[Any] = [None] * len(inputs)
        self.steps: list[_Step] = []
        self._slots = {x: i for i, x in enumerate(inputs)}
        self._constants: set[int] = set()
        self._scalars: dict[tuple, int] = {}
        targets: dict[tuple[Op, tuple[int, ...]], list[int]] = {}
        for node in toposort(outputs, blockers=inputs):
            sources = tuple(map(self._slot, node.inputs))
            if (node.op, sources) not in targets:
                targets[node.op, sources] = self._add(node, sources)
            self._slots.update(zip(node.outputs, targets[node.op, sources]))
        self.output_slots = list(map(self._slot, outputs))

    def _add(self, node: Apply, sources: tuple[int, ...]) -> list[int]:
        """Evaluate or schedule a node, and give the slots of its outputs."""
        function = _kernel(node)
        if self._constants.issuperset(sources):
            result = function(*(self.values[i] for i in sources))
            results = result if len(node.outputs) > 1 else [result]
            return [self._store_constant(value) for value in results]
        targets = [self._store(None) for _ in node.outputs]
        self.steps.append(_Step(function, sources, targets))
        return targets

    def _slot(self, x: Variable) -> int:
        """Return the slot of a variable. A constant or shared variable is stored when it is first seen."""
        if x not in self._slots:
            self._slots[x] = self._store_leaf(x.data if isinstance(x, Constant) else x.get_value(borrow=True))
        return self._slots[x]

    def _store_leaf(self, value: object) -> int:
        """Store the value of a constant or a shared variable, and return its slot.

        Equal scalars share a slot, so that the nodes which use them are seen to be repeats.
        """
        if not isinstance(value, np.ndarray) or value.size != 1:
            return self._store_constant(value)
        key = (value.dtype, value.shape, value.item())
        if key not in self._scalars:
            self._scalars[key] = self._store_constant(value)
        return self._scalars[key]

    def _store_constant(self, value: object) -> int:
        slot = self._store(value)
        self._constants.add(slot)
        return slot

    def _store(self, value: object) -> int:
        self.values.append(value)
        return len(self.values) - 1


def _link(inputs: Sequence[Variable], outputs: Sequence[Variable]) -> Linked:
    """A function that runs the graph's steps, and frees each value after its last use."""
    schedule = _Schedule(inputs, outputs)
    wanted = schedule.output_slots
    last_use = {slot: number for number, step in enumerate(schedule.steps) for slot in step.sources}
    plan = []
    for number, step in enumerate(schedule.steps):
        finished = [slot for slot in step.sources if last_use[slot] == number and slot not in wanted]
        plan.append((*step, finished))
    constants = [value if slot in last_use or slot in wanted else None for slot, value in enumerate(schedule.values)]
    lock = threading.Lock()

    def run(*args: object, held: list[int] | None = None) -> list[np.ndarray]:
        """Evaluate the graph. If ``held`` is given, the bytes in use after each step are appended to it."""
        check_time()
        values = [*args, *constants[len(args) :]]
        in_use = 0 if held is None else sum(getattr(x, "nbytes", 0) for x in values)
        with lock, np.errstate(all="ignore"):
            for function, sources, targets, finished in plan:
                result = function(*[values[i] for i in sources])
                if len(targets) == 1:
                    values[targets[0]] = result
                else:
                    for i, value in zip(targets, result):
                        values[i] = value
                if held is not None:
                    in_use += sum(getattr(values[i], "nbytes", 0) for i in targets)
                    held.append(in_use)
                    in_use -= sum(getattr(values[i], "nbytes", 0) for i in set(finished))
                for i in finished:
                    values[i] = None
        return [np.asarray(values[i]) for i in wanted]

    return run
