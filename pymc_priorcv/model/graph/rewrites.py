"""Substitute in graphs, and simplify them."""

from collections.abc import Iterable, Mapping, Sequence
from functools import reduce

import numpy as np
import pytensor.tensor as pt
from pymc.logprob.utils import CheckParameterValue, local_check_parameter_to_ninf_switch
from pytensor.compile import SharedVariable
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.op import Op
from pytensor.graph.rewriting.basic import in2out, node_rewriter, out2in
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.graph.traversal import ancestors, toposort
from pytensor.scalar.basic import EQ, LE, Log1p, Mul, Neg, Sub, Switch
from pytensor.scalar.math import Sigmoid, Softplus
from pytensor.tensor import TensorType
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.random.op import RNGConsumerOp
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.rewriting.math import local_pow_specialize
from pytensor.tensor.rewriting.shape import ShapeFeature
from pytensor.tensor.subtensor import AdvancedSubtensor

from pymc_priorcv.upstream import compat

#: In PyTensor 2 the first of these rewrites can fail on a valid gradient, and the second may never stop.
UNSOUND_REWRITES = () if compat.PYMC_6 else ("local_merge_alloc", "local_zero_div")


def depends(outputs: Iterable[Variable], inputs: Iterable[Variable], blockers: Sequence[Variable] = ()) -> bool:
    """Whether any of ``inputs`` feeds any of ``outputs``, other than by way of the ``blockers``."""
    return not set(inputs).isdisjoint(ancestors(list(outputs), blockers))


def substitute(
    outputs: Sequence[Variable], replacements: Mapping[Variable, Variable], retype: bool = False
) -> list[Variable]:
    """Return the graphs with some variables replaced. Only the part that depends on those is copied.

    With ``retype``, a node whose inputs change type is built anew to find its outputs' types.
    """
    memo = dict(replacements)
    for node in toposort(outputs, blockers=list(memo)):
        inputs = [memo.get(x, x) for x in node.inputs]
        if any(new is not old for new, old in zip(inputs, node.inputs)):
            for old, new in zip(node.outputs, node.clone_with_new_inputs(inputs, strict=not retype).outputs):
                memo.setdefault(old, new)
    return [memo.get(x, x) for x in outputs]


def as_tensors(outputs: Sequence[Variable]) -> list[Variable]:
    """Convert graphs that may use the labelled tensors of ``pymc.dims`` into graphs of plain tensors."""
    tensors = [x.values if hasattr(x.type, "dims") else x for x in outputs]
    if any(hasattr(x.type, "dims") for x in ancestors(tensors)):
        return list(rewrite_graph(_copy(tensors), include=("lower_xtensor",)).outputs)
    return tensors


def with_dims(tensor: Variable, dims: Sequence[str] | None) -> Variable:
    """Return the tensor as a labelled one of ``pymc.dims``, or unchanged when ``dims`` is None."""
    if dims is None:
        return tensor
    from pytensor.xtensor import as_xtensor  # May warn on import, so only for those who use it.

    return as_xtensor(tensor, dims=dims)


def freeze(outputs: Sequence[Variable], keep: Iterable[Variable] = ()) -> list[Variable]:
    """Replace shared variables by constants that hold their present values."""
    keep = set(keep)
    shared = [
        x
        for x in ancestors(list(outputs), blockers=keep)
        if isinstance(x, SharedVariable) and x not in keep and not isinstance(x.type, RandomType)
    ]
    return substitute(outputs, {x: x.type.constant_type(x.type, x.get_value()) for x in shared})


def checks(outputs: Sequence[Variable]) -> list[Apply]:
    """The nodes that check a distribution's parameters."""
    nodes = (x.owner for x in ancestors(list(outputs)) if x.owner)
    return [node for node in nodes if isinstance(node.op, CheckParameterValue)]


def unchecked(outputs: Sequence[Variable]) -> list[Variable]:
    """The graph without its parameter checks."""
    result = list(outputs)
    while nodes := checks(result):
        result = substitute(result, {node.outputs[0]: node.inputs[0] for node in nodes})
    return result


def indexed_first(outputs: Sequence[Variable]) -> list[Variable]:
    """Write each f(x)[index] as f(x[index]), so that a link which is applied by group is applied by observation."""
    memo: dict[Variable, Variable] = {}
    for node in toposort(outputs):
        inputs = [memo.get(x, x) for x in node.inputs]
        links = []
        while isinstance(node.op, AdvancedSubtensor) and (own := inputs[0].owner) and _is_link(own):
            links.append(own.op)
            inputs[0] = own.inputs[0]
        if links:
            memo[node.outputs[0]] = reduce(lambda x, link: link(x), reversed(links), node.op(*inputs))
        elif any(new is not old for new, old in zip(inputs, node.inputs)):
            memo.update(zip(node.outputs, node.clone_with_new_inputs(inputs).outputs))
    return [memo.get(x, x) for x in outputs]


def _is_link(node: Apply) -> bool:
    return isinstance(node.op, Elemwise) and len(node.inputs) == len(node.outputs) == 1


def simplify(outputs: Sequence[Variable]) -> list[Variable]:
    """Make log-densities safe to differentiate three times, and minus infinity outside their domain."""
    graph = _copy(outputs)
    in2out(local_check_parameter_to_ninf_switch, _failed_check_is_nan).rewrite(graph)
    # Without this, a logit gives NaN at large values.
    compat.stabilize(graph)
    in2out(_log_of_complement, _complement_is_zero).rewrite(graph)
    # Without this, the third derivative of a square is NaN at an exactly zero residual.
    in2out(local_pow_specialize).rewrite(graph)
    out2in(_share_branches, _sigmoid_is_bounded).rewrite(graph)
    return list(graph.outputs)


def stable_slopes(slopes: Sequence[Variable]) -> list[Variable]:
    """Rewrite derivatives as PyTensor's compiler would, so that a branch not taken adds 0 and not 0 * inf."""
    graph = _copy(slopes)
    graph.attach_feature(ShapeFeature())
    out2in(_inline).rewrite(graph)
    rewrite_graph(graph, include=("canonicalize", "stabilize"), exclude=UNSOUND_REWRITES)
    in2out(local_pow_specialize).rewrite(graph)
    return list(graph.outputs)


def cut_at_zero(cost: Variable, inputs: Sequence[Variable]) -> Variable:
    """Rewrite ``cost`` so that no gradient in ``inputs`` passes through a product with a setting that is zero.

    A setting is a hyperparameter, or is computed from hyperparameters and constants alone. Each product s x with
    a setting s becomes switch(s ≠ 0, s x, 0). PyMC knows such a factor as a constant, and drops the product.
    Here it is known only at run time, and the gradient of sqrt(s x) would be 0 * inf.
    """
    varying = set(inputs)
    settings = {x for x in ancestors([cost]) if x.owner is None and not isinstance(x, Constant)} - varying
    memo: dict[Variable, Variable] = {}
    for node in toposort([cost]):
        if not varying.isdisjoint(node.inputs):
            varying.update(node.outputs)
            new_node = node.clone_with_new_inputs([memo.get(x, x) for x in node.inputs])
            memo.update(zip(node.outputs, new_node.outputs))
            if node.op == pt.mul:
                [product] = node.outputs
                for factor in node.inputs:
                    if factor in settings:
                        memo[product] = pt.switch(pt.neq(factor, 0), memo[product], 0)
        elif not settings.isdisjoint(node.inputs):
            settings.update(node.outputs)
    return memo.get(cost, cost)


def inner_graph(op: Op) -> tuple[list[Variable], list[Variable]]:
    """The inputs and outputs of the graph that an operation holds."""
    # PyTensor 3 freezes inner graphs, and frozen nodes cannot be copied.
    graph = op.fgraph.unfreeze() if hasattr(op.fgraph, "unfreeze") else op.fgraph
    return list(graph.inputs), list(graph.outputs)


def is_named_formula(op: Op) -> bool:
    """Whether the operation is a subclass of OpFromGraph, like logsumexp. Rewriting its graph gives it back."""
    return isinstance(op, OpFromGraph) and type(op) is not OpFromGraph


@node_rewriter([OpFromGraph])
def _inline(_: FunctionGraph, node: Apply) -> list[Variable] | None:
    """Replace an operation by the graph that it holds, so that other rewrites see through it."""
    if is_named_formula(node.op):
        return None
    inputs, outputs = inner_graph(node.op)
    return substitute(outputs, dict(zip(inputs, node.inputs)), retype=True)


@node_rewriter([CheckParameterValue])
def _failed_check_is_nan(_: FunctionGraph, node: Apply) -> list[Variable] | None:
    """Give NaN where a check on a parameter itself would raise, so that one point cannot stop a whole batch."""
    value, *conditions = node.inputs
    if node.op.can_be_replaced_by_ninf or not value.dtype.startswith("float"):
        return None
    return [pt.switch(pt.all(conditions), value, np.array(np.nan, value.dtype))]


def _scalar_class(variable: Variable) -> type:
    """The class of the elementwise operation that gives the variable, or NoneType."""
    op = variable.owner.op if variable.owner else None
    return type(getattr(op, "scalar_op", None))


@node_rewriter([Elemwise])
def _log_of_complement(_: FunctionGraph, node: Apply) -> list[Variable] | None:
    """Write log1p(-1 * sigmoid(x)), which is minus infinity from x = 37, as -softplus(x). PyTensor 2 misses it."""
    if _scalar_class(node.outputs[0]) is not Log1p or _scalar_class(node.inputs[0]) is not Mul:
        return None
    sign, *factors = node.inputs[0].owner.inputs
    if not _is_all(sign, -1) or list(map(_scalar_class, factors)) != [Sigmoid]:
        return None
    result = -pt.softplus(factors[0].owner.inputs[0])
    return [result] if node.outputs[0].type.is_super(result.type) else None


@node_rewriter([Elemwise])
def _complement_is_zero(_: FunctionGraph, node: Apply) -> list[Variable] | None:
    """Write 1 - sigmoid(x) == 0, which PyMC 5's Binomial tests and rounding makes true from x = 37, as x == inf."""
    if _scalar_class(node.outputs[0]) is not EQ or _scalar_class(node.inputs[0]) is not Sub:
        return None
    one, probability = node.inputs[0].owner.inputs
    if not (_is_all(one, 1) and _is_all(node.inputs[1], 0) and _scalar_class(probability) is Sigmoid):
        return None
    result = pt.eq(probability.owner.inputs[0], np.inf)
    return [result] if node.outputs[0].type.is_super(result.type) else None


def _is_all(variable: Variable, value: float) -> bool:
    return isinstance(variable, Constant) and bool((variable.data == value).all())


@node_rewriter([Elemwise])
def _share_branches(_: FunctionGraph, node: Apply) -> list[Variable] | None:
    """Write switch(y, f(-x), f(x)) as f(sign * x), which halves the cost of a logistic likelihood."""
    if _scalar_class(node.outputs[0]) is not Switch or not isinstance(node.inputs[0], Constant):
        return None
    condition, yes, no = node.inputs
    outer = []
    while _scalar_class(yes) is _scalar_class(no) and _scalar_class(yes) in (Neg, Softplus):
        outer.append(yes.owner.op)
        yes, no = yes.owner.inputs[0], no.owner.inputs[0]
    if _scalar_class(yes) is not Neg or yes.owner.inputs[0] is not no:
        return None
    result = np.where(condition.data, -1.0, 1.0) * no
    for op in reversed(outer):
        result = op(result)
    return [result] if node.outputs[0].type.is_super(result.type) else None


@node_rewriter([Elemwise])
def _sigmoid_is_bounded(_: FunctionGraph, node: Apply) -> list[Variable] | None:
    """Write the check sigmoid(x) <= 1, which costs an exponential, as x <= inf. Both fail only for NaN."""
    if _scalar_class(node.outputs[0]) is not LE or _scalar_class(node.inputs[0]) is not Sigmoid:
        return None
    value, bound = node.inputs
    if not isinstance(bound, Constant) or bound.data.size != 1 or bound.data.item() != 1:
        return None
    return [pt.le(value.owner.inputs[0], np.inf)]


def _copy(outputs: Sequence[Variable]) -> FunctionGraph:
    """Return a copy of the graphs that rewrites may change. It shares their inputs."""
    return FunctionGraph(outputs=list(outputs), clone=True, copy_inputs=False, copy_orphans=False)


def is_random(graphs: Sequence[Variable], given: Sequence[Variable] = ()) -> bool:
    """Whether evaluating the graphs would draw random numbers, once the variables in ``given`` have values."""
    drawn = (x for x in ancestors(list(graphs), blockers=given) if x not in given)
    return any(x.owner and isinstance(x.owner.op, RNGConsumerOp) for x in drawn)


def placeholder(value: np.ndarray, name: str | None = None) -> Variable:
    """A graph input with the type and the fixed shape of ``value``."""
    return TensorType(str(value.dtype), value.shape)(name)
