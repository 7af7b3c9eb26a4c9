"""Operations that hold a graph of their own, run for all draws at once.

PyTensor's Python code runs a whole loop for each draw in turn. Here each step runs for every draw.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.ops import FromFunctionOp
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.op import HasInnerGraph, Op
from pytensor.graph.traversal import toposort
from pytensor.raise_op import CheckAndRaise
from pytensor.scalar.basic import Composite
from pytensor.scalar.loop import ScalarLoop
from pytensor.scalar.math import GammaLn, Sigmoid, Softplus
from pytensor.scan.op import Scan, ScanInfo
from pytensor.tensor import TensorType, constant
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import Elemwise

from .kernels import Kernel
from .rewrites import inner_graph, is_named_formula, stable_slopes

if TYPE_CHECKING:
    from .program import Program

Linker = Callable[[Sequence[Variable], Sequence[Variable]], "Program"]
Arrays = list[np.ndarray]

#: The modules of PyTensor's arithmetic and indexing.
_SIMPLE_MODULES = {
    "pytensor.scalar.basic",
    *(f"pytensor.tensor.{name}" for name in ("basic", "elemwise", "math", "shape", "subtensor")),
}


def loop_kernel(node: Apply, link: Linker) -> Kernel | None:
    """Return a kernel for a node that holds a graph, or None if it has no special one.

    The kernel gives the list of the node's outputs. ``link`` turns the inner graph into a ``Program``.
    """
    op = node.op
    if not all(isinstance(x.type, TensorType) for x in [*node.inputs, *node.outputs]):
        return None
    if isinstance(op, Elemwise) and isinstance(op.scalar_op, ScalarLoop):
        return _scalar_loop(node, link(*_on_vectors(op.scalar_op)))
    if isinstance(op, OpFromGraph):
        return link(*_body(op))
    if isinstance(op, Blockwise) and isinstance(op.core_op, OpFromGraph):
        return _blockwise(node, partial(_rows, link(*_body(op.core_op))))
    if isinstance(op, Blockwise) and isinstance(op.core_op, Scan) and _has_fixed_steps(node):
        return _blockwise(node, partial(_scan, op.core_op.info, link(*_body(op.core_op))))
    return None


def is_slow(node: Apply) -> bool:
    """Whether the node is or holds a loop, or Python code that must be called once for each point."""
    op = getattr(node.op, "core_op", node.op)
    op = getattr(op, "scalar_op", op)
    if isinstance(op, OpFromGraph | Composite):
        return any(map(is_slow, toposort(op.inner_outputs, blockers=op.inner_inputs)))
    built_in = type(op).__module__.startswith("pytensor.") or isinstance(op, CheckAndRaise)
    return not built_in or isinstance(op, FromFunctionOp | HasInnerGraph)


def has_simple_gradient(node: Apply) -> bool:
    """Whether the node is arithmetic, indexing or a usual link, whose gradient is known to be no slower than itself."""
    op = getattr(node.op, "scalar_op", node.op)
    return type(op).__module__ in _SIMPLE_MODULES or isinstance(op, CheckAndRaise | GammaLn | Sigmoid | Softplus)


def _body(op: Op) -> tuple[list[Variable], list[Variable]]:
    """Return the inputs and outputs of an operation's inner graph, rewritten for numerical stability.

    The graph may be a gradient, which needs the rewrites that PyTensor would give it.
    """
    inputs, outputs = inner_graph(op)
    if not is_named_formula(op):
        outputs = stable_slopes(outputs)
    return inputs, outputs


def _rows(body: "Program", args: Arrays, batched: Sequence[bool]) -> Arrays:
    """The body's outputs for every row of the inputs that are ``batched``."""
    over = [i for i, is_batched in enumerate(batched) if is_batched]
    return body.map(*([x] for x in args), over=over)


def _on_vectors(op: ScalarLoop) -> tuple[list[Variable], list[Variable]]:
    """The inputs and outputs of a scalar operation's graph, with a vector in place of each scalar."""
    inputs = [TensorType(x.dtype, (None,))() for x in op.inputs]
    vectors = dict(zip(op.inputs, inputs))

    def vector(x: Variable) -> Variable:
        return vectors[x] if x in vectors else constant(np.array([x.data], dtype=x.dtype))

    for node in toposort(op.outputs, blockers=op.inputs):
        vectors.update(zip(node.outputs, Elemwise(node.op).make_node(*map(vector, node.inputs)).outputs))
    return inputs, [vector(x) for x in op.outputs]


def _scalar_loop(node: Apply, body: "Program") -> Kernel:
    """Return a kernel that runs a scalar loop on all the elements of its inputs at once.

    An example is the series for the gradient of an incomplete gamma or beta function.
    """
    is_while = node.op.scalar_op.is_while

    def apply(*args: np.ndarray) -> Arrays:
        shape = np.broadcast_shapes(*map(np.shape, args))
        results = _iterate(body, is_while, *(np.broadcast_to(x, shape).ravel() for x in args))
        return [x.reshape(shape).astype(output.dtype) for x, output in zip(results, node.outputs)]

    return apply


def _iterate(body: "Program", is_while: bool, steps: np.ndarray, *args: np.ndarray) -> Arrays:
    """Run a scalar loop. Return each element's final state and, for a while loop, whether it met its condition.

    ``steps`` has each element's limit on steps. ``args`` are the state, and then the loop's constants. The body
    gives the next state, and for a while loop that condition last. Finished elements drop out.
    """
    carried = len(body.outputs) - 1 if is_while else len(body.outputs)
    results = [x.copy() for x in args[:carried]]
    if is_while:
        results.append(np.zeros(len(steps), bool))
    running = np.flatnonzero(steps > 0)
    state = [x[running] for x in args]
    step = 0
    while running.size:
        step += 1
        updated = [x if x.shape == running.shape else np.broadcast_to(x, running.shape) for x in body(*state)]
        state[:carried] = updated[:carried]
        done = steps[running] <= step
        if is_while:
            done = done | updated[-1]
        if done.any():
            for result, x in zip(results, updated):
                result[running[done]] = x[done]
            running = running[~done]
            state = [x[~done] for x in state]
    return results


def _blockwise(node: Apply, run: Callable[[Arrays, list[bool]], Arrays]) -> Kernel:
    """Return a kernel that flattens a Blockwise node's batch axes, calls ``run``, and restores those axes.

    ``run`` gets one batch axis on the inputs that vary, and none on the others.
    """
    axes = node.op.batch_ndim(node)
    batched = [not all(x.type.broadcastable[:axes]) for x in node.inputs]

    def apply(*args: np.ndarray) -> Arrays:
        batch = np.broadcast_shapes(*(np.shape(x)[:axes] for x in args))
        flat = []
        for x, varies in zip(map(np.asarray, args), batched):
            core = x.shape[axes:]
            if varies:
                flat.append(np.broadcast_to(x, batch + core).reshape(math.prod(batch), *core))
            else:
                flat.append(x.reshape(core))
        return [x.reshape(batch + x.shape[1:]) for x in run(flat, batched)]

    return apply


def _has_fixed_steps(node: Apply) -> bool:
    """Whether a batch of Scans all take the same number of steps, and carry nothing but their traces."""
    info = node.op.core_op.info
    return all(node.inputs[0].type.broadcastable) and not info.as_while and not info.n_untraced_sit_sot


def _scan(info: ScanInfo, body: "Program", args: Arrays, batched: list[bool]) -> Arrays:
    """Run a Scan for all draws at once, and return its outputs as (draw, step, ...).

    Its inputs are the number of steps, the sequences, the traces that feed back, the lengths of
    those that do not, and the constants. A trace is a ring buffer that begins with its initial
    values, so one that is shorter than the loop keeps its last steps. A tap is an offset in steps.
    """
    steps = int(args[0])
    draws = max((len(x) for x, is_batched in zip(args, batched) if is_batched), default=1)
    first_trace = 1 + info.n_seqs
    first_length = first_trace + len(info.tap_array)
    first_constant = first_length + info.n_nit_sot
    constants = args[first_constant:]

    # Sequences and traces get the step as their first axis.
    sequences = [x.swapaxes(0, 1) if is_batched else x for x, is_batched in zip(args[1:first_trace], batched[1:])]
    traces = []
    for x, is_batched in zip(args[first_trace:first_length], batched[first_trace:]):
        shape = x.shape[1:] if is_batched else x.shape
        traces.append(np.broadcast_to(x, (draws, *shape)).swapaxes(0, 1).copy())
    lengths = [len(trace) for trace in traces] + [int(x.flat[0]) for x in args[first_length:first_constant]]
    initial_counts = [-min(taps) for taps in info.tap_array] + [0] * info.n_nit_sot

    # The (trace, tap) of each input and output of the body. Only the first traces, which gradients use, are
    # written anywhere but at the present step.
    reads = [(i, tap) for i, taps in enumerate(info.tap_array) for tap in taps]
    writes = [(i, tap) for i, taps in enumerate(info.mit_mot_out_slices) for tap in taps]
    writes += [(i, 0) for i in range(info.n_mit_mot, len(lengths))]
    body_batched = batched[1:first_trace] + [True] * len(reads) + batched[first_constant:]

    def place(trace: int, step: int) -> int:
        return (initial_counts[trace] + step) % lengths[trace]

    for step in range(steps):
        present = [x[step] for x in sequences]
        past = [traces[i][place(i, step + tap)] for i, tap in reads]
        # A result may be a view of a trace that an earlier result is about to overwrite.
        results = [x.copy() for x in _rows(body, [*present, *past, *constants], body_batched)]
        for (i, tap), result in zip(writes, results):
            if i == len(traces):  # A trace that does not feed back gets its shape from its first value.
                traces.append(np.zeros((lengths[i], draws, *result.shape[1:]), result.dtype))
            traces[i][place(i, step + tap)] = result

    # Clear what the loop did not reach, and put a buffer that has wrapped round in order.
    for i in range(info.n_mit_mot, len(traces)):
        end = initial_counts[i] + steps
        traces[i][end:] = 0
        if end > lengths[i]:
            traces[i] = np.roll(traces[i], -end, axis=0)
    return [trace.swapaxes(0, 1) for trace in traces]
