"""Turn one PyTensor node into a plain NumPy function, here called its kernel.

PyTensor's Python linker calls a few common operations once per element or per draw. Those get
whole-array versions here, and every other operation runs its own ``perform``.
``python -m benchmarks evaluator`` measures what each one gains.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pytensor
from pytensor.compile.mode import Mode
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.op import HasInnerGraph
from pytensor.link.vm import VMLinker
from pytensor.scalar.basic import Add, Cast, Clip, Mul, Second, Switch
from pytensor.scalar.math import Log1mexp, Softplus, TriGamma
from pytensor.tensor import TensorType, dmatrix, dvector, lvector
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.linalg import solve_triangular
from pytensor.tensor.math import Dot
from pytensor.tensor.subtensor import AdvancedIncSubtensor, IncSubtensor
from scipy import sparse, special

from pymc_priorcv.upstream import compat

from .rewrites import UNSOUND_REWRITES

Kernel = Callable[..., Any]

#: A kernel of many steps works on this many numbers at a time, so that they stay in the cache.
_CACHED = 8192
#: Substitution across a batch beats a call of LAPACK for each system only while the systems are small. This is
#: the most entries of one right-hand side for which it is used.
_SMALL_SYSTEM = 400
#: The class lives in another module in each major version of PyTensor.
_SOLVE_TRIANGULAR = type(solve_triangular(dmatrix(), dmatrix()).owner.op.core_op)
#: PyTensor 2 has a class of its own for a single vector of indices.
_SCATTERS = (AdvancedIncSubtensor, type(dvector()[lvector()].inc(1.0).owner.op))


def _softplus(x: np.ndarray) -> np.ndarray:
    """Compute log(1 + eˣ) as max(x, 0) + log(1 + exp(-|x|)), which cannot overflow."""
    if np.size(x) > _CACHED:
        flat, result = x.ravel(), np.empty(x.size, x.dtype)
        for first in range(0, x.size, _CACHED):
            result[first : first + _CACHED] = _softplus(flat[first : first + _CACHED])
        return result.reshape(x.shape)
    # log1p is three times slower than log. The last term puts back what 1 + small rounds away.
    small = np.exp(-np.abs(x))
    rounded = 1 + small
    return np.log(rounded) + np.maximum(x, 0) + (small - (rounded - 1))


def _log1mexp(x: np.ndarray) -> np.ndarray:
    """log(1 - eˣ) for x ≤ 0, by the form that is accurate on each side of -log 2.

    Mächler (2012), Accurately computing log(1 - exp(-|a|)).
    """
    return np.where(x < -np.log(2), np.log1p(-np.exp(x)), np.log(-np.expm1(x)))


def _second(like: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Broadcast ``x`` against ``like``. Gradients are full of this operation, and it mostly changes nothing."""
    return x if np.shape(like) == np.shape(x) else np.broadcast_to(x, np.broadcast(like, x).shape)


#: Scalar operations that name no NumPy function, or one that takes only two terms. Only PyTensor 2 is slow
#: without the first three.
_SCALAR: dict[type, Kernel] = {
    Add: lambda *terms: functools.reduce(np.add, terms),
    Mul: lambda *terms: functools.reduce(np.multiply, terms),
    Cast: lambda x: x,
    Clip: np.clip,
    Second: _second,
    Softplus: _softplus,
    Log1mexp: _log1mexp,
    TriGamma: lambda x: special.polygamma(1, x),
}


def kernel(node: Apply) -> Kernel:
    """Return a NumPy function of the node's inputs that gives its output, or a list when there are several."""
    op = node.op
    fast = None
    if isinstance(op, Elemwise) and len(node.outputs) == 1:
        fast = _elemwise(node)
    elif isinstance(getattr(op, "core_op", op), compat.IfElse):
        fast = _chosen_branch(node)
    elif isinstance(op, Blockwise) and isinstance(op.core_op, Dot):
        fast = _batched_dot(node)
    elif isinstance(op, Blockwise) and isinstance(op.core_op, _SCATTERS):
        fast = _batched_assignment(node) if op.core_op.set_instead_of_inc else _batched_scatter(node)
    elif isinstance(op, Blockwise) and isinstance(op.core_op, IncSubtensor):
        fast = _batched_assignment(node)
    elif isinstance(op, Blockwise) and isinstance(op.core_op, _SOLVE_TRIANGULAR):
        fast = _batched_substitution(node)
    return fast or _perform(node)


def is_factorisation(node: Apply) -> bool:
    """Whether the node is linear algebra on its first input, a matrix, other than a product."""
    op = getattr(node.op, "core_op", node.op)
    return bool(getattr(op, "gufunc_signature", None)) and not isinstance(op, Dot) and node.inputs[0].ndim >= 2


def _array_function(node: Apply) -> Kernel | None:
    """The function of whole arrays that does an elementwise node's work, if there is one."""
    scalar_op = node.op.scalar_op
    if type(scalar_op) in _SCALAR:
        return _SCALAR[type(scalar_op)]
    spec = getattr(scalar_op, "nfunc_spec", None)
    if not spec:
        return None
    path, input_count, _ = spec
    if input_count != len(node.inputs):
        return None
    module = special if "scipy" in path else np
    return getattr(module, path.rpartition(".")[2], None)


def _elemwise(node: Apply) -> Kernel | None:
    """Return a kernel that calls NumPy or SciPy directly for an elementwise node, or None if neither can do it.

    At a single point, the checks in ``perform`` cost more than the work.
    """
    function = _array_function(node)
    if function is None:
        return None
    dtype = node.outputs[0].dtype
    # NumPy would take the log of an int8 in half precision, so inputs are widened first. That does not apply
    # to the condition of a switch, or to the input from which ``second`` takes only a shape.
    first = 1 if isinstance(node.op.scalar_op, Switch | Second) else 0
    widen = [i for i, x in enumerate(node.inputs) if i >= first and x.dtype != dtype and dtype != "bool"]

    def apply(*args: np.ndarray) -> np.ndarray:
        if widen:
            args = tuple(np.asarray(x).astype(dtype) if i in widen else x for i, x in enumerate(args))
        return np.asarray(function(*args), dtype=dtype)

    return apply


def _chosen_branch(node: Apply) -> Kernel:
    """Return a kernel for ``ifelse`` that chooses between two branches that have both been computed.

    Its inputs are the condition, and then each branch's values.
    """
    count = len(node.outputs)

    def choose(condition: np.ndarray, yes: np.ndarray, no: np.ndarray) -> np.ndarray:
        if not isinstance(node.op, Blockwise):
            return yes if condition else no
        return np.where(condition.reshape(condition.shape + (1,) * (yes.ndim - condition.ndim)), yes, no)

    def apply(condition: np.ndarray, *branches: np.ndarray) -> Any:
        chosen = [choose(condition, yes, no) for yes, no in zip(branches[:count], branches[count:])]
        return chosen[0] if count == 1 else chosen

    return apply


def _batched_dot(node: Apply) -> Kernel | None:
    """Return a kernel for a batched product of matrices, or None if the operands are not matrices.

    When only one side is batched, it takes one matrix product, and not one per draw.
    """
    if [len(core) for core in node.op.inputs_sig] != [2, 2]:
        return None

    def apply(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        if _is_one_matrix(b):
            stacked_rows = a.reshape(-1, a.shape[-1])
            return (stacked_rows @ b.reshape(b.shape[-2:])).reshape(*a.shape[:-1], b.shape[-1])
        if _is_one_matrix(a):  # A B = (Bᵀ Aᵀ)ᵀ
            return apply(b.swapaxes(-1, -2), a.swapaxes(-1, -2)).swapaxes(-1, -2)
        return a @ b

    return apply


def _is_one_matrix(batch: np.ndarray) -> bool:
    return batch.size == batch.shape[-2] * batch.shape[-1]


def _batched_scatter(node: Apply) -> Kernel | None:
    """Return a kernel that does ``x[index] += y`` for every draw at once, or None if the node has another form.

    This is the gradient of a varying intercept.
    With x as (draw, group) and y as (draw, observation), that is x + y Z, where Z[i, index[i]] = 1.
    """
    accumulates = not getattr(node.op.core_op, "ignore_duplicates", False)
    on_vectors = [len(sig) for sig in node.op.inputs_sig] == [1, 1, 1] and node.outputs[0].ndim == 2
    if not accumulates or not on_vectors:
        return None
    general = _perform(node)

    def apply(x: np.ndarray, y: np.ndarray, index: np.ndarray) -> np.ndarray:
        if len(index) != 1 or index.dtype == bool or y.shape[1] != index.size:
            return general(x, y, index)
        observations, groups = index.size, x.shape[1]
        places = (np.arange(observations), index[0].astype(int) % groups)
        membership = sparse.csr_array((np.ones(observations), places), shape=(observations, groups))
        return x + y @ membership

    return apply


def _batched_assignment(node: Apply) -> Kernel | None:
    """Return a kernel that assigns to part of an array for every draw at once, or None if it cannot.

    It covers ``x[slices] = y`` or ``+= y``, as in an ordered transform, and ``x[index] = y``.
    """
    batch_ndim = node.op.batch_ndim(node)
    same_slices = all(all(x.type.broadcastable[:batch_ndim]) for x in node.inputs[2:])
    if node.outputs[0].dtype != "float64" or not same_slices:
        return None
    general, replaces = _perform(node), node.op.core_op.set_instead_of_inc
    one_draw = (1,) * batch_ndim

    def apply(x: np.ndarray, y: np.ndarray, *index: np.ndarray) -> np.ndarray:
        x_batch, x_core = x.shape[:batch_ndim], x.shape[batch_ndim:]
        y_batch, y_core = y.shape[:batch_ndim], y.shape[batch_ndim:]
        size = math.prod(y_core)
        # Assigning the numbers 1, 2, ... to zeros shows where each entry of y goes.
        numbers = np.arange(1.0, size + 1).reshape(one_draw + y_core)
        source = general(np.zeros(one_draw + x_core), numbers, *index).reshape(x_core).astype(int)
        assigned = source > 0
        moved = y.reshape(*y_batch, size)[..., source[assigned] - 1]
        result = np.broadcast_to(x, np.broadcast_shapes(x_batch, y_batch) + x_core).copy()
        result[..., assigned] = moved if replaces else result[..., assigned] + moved
        return result

    return apply


def _batched_substitution(node: Apply) -> Kernel:
    """Return a kernel that solves many small triangular systems A x = b at once.

    A multivariate normal has one such system per draw and observation.

    Row by row, for the whole batch, x_i = (b_i - Σ_j A_ij x_j) / A_ii, where j runs over the rows already solved.
    """
    core, general = node.op.core_op, _perform(node)

    def apply(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        columns = b[..., None] if core.b_ndim == 1 else b
        size = a.shape[-1]
        batch = np.broadcast_shapes(a.shape[:-2], columns.shape[:-2])
        if math.prod(batch) < size or size * columns.shape[-1] > _SMALL_SYSTEM:
            return general(a, b)
        x = np.empty(batch + columns.shape[-2:], node.outputs[0].dtype)
        order = range(size) if core.lower else reversed(range(size))
        for i in order:
            solved = slice(i) if core.lower else slice(i + 1, size)
            rest = columns[..., i, :] - np.einsum("...j,...jk->...k", a[..., i, solved], x[..., solved, :])
            x[..., i, :] = rest if core.unit_diagonal else rest / a[..., i, i, None]
        return x[..., 0] if core.b_ndim == 1 else x

    return apply


def by_pytensor(inputs: Sequence[Variable], outputs: Variable | Sequence[Variable]) -> Kernel:
    """Return PyTensor's own function of a graph, with its rewrites and lazy branches, but with no compiler."""
    mode = Mode(VMLinker(use_cloop=False, c_thunks=False), "fast_run")
    mode = mode.excluding("fusion", "cxx_only", "BlasOpt", *UNSOUND_REWRITES)
    return pytensor.function(list(inputs), outputs, mode, on_unused_input="ignore", allow_input_downcast=True)


def _perform(node: Apply) -> Kernel:
    """Return a kernel that runs PyTensor's own Python code for the node."""
    single = len(node.outputs) == 1
    if isinstance(node.op, HasInnerGraph) or isinstance(getattr(node.op, "core_op", None), HasInnerGraph):
        inputs = [x.type() for x in node.inputs]
        outputs = node.clone_with_new_inputs(inputs).outputs
        # The graph inside may be a gradient, which is NaN at 0 * inf unless it is rewritten.
        return by_pytensor(inputs, outputs[0] if single else outputs)
    node.op.prepare_node(node, None, None, "py")
    is_tensor = [type(x.type) is TensorType for x in node.inputs]

    def apply(*args: Any) -> Any:
        cells: list[list[Any]] = [[None] for _ in node.outputs]
        node.op.perform(node, [np.asarray(x) if tensor else x for x, tensor in zip(args, is_tensor)], cells)
        return cells[0][0] if single else [cell[0] for cell in cells]

    return apply
