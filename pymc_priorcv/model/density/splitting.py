"""Find the joint terms that can be scored entry by entry, and take a series' log-density apart."""

from collections.abc import Sequence
from enum import Enum, auto

import pymc as pm
import pytensor.tensor as pt
from pymc.logprob.utils import CheckParameterValue
from pytensor.tensor.math import Sum

from pymc_priorcv.core import policy
from pymc_priorcv.core.aliases import Model, Variable
from pymc_priorcv.upstream.pymc import SERIES

from .state_space import is_state_space


class Split(Enum):
    """Which joint terms are scored entry by entry.

    ``NONE`` splits none. ``SOLE`` splits a joint term if it is all that is scored, and ``SERIES`` also splits every
    time series. Both of these split every state-space model.
    """

    NONE = auto()
    SOLE = auto()
    SERIES = auto()


def splittable(model: Model, scored: Sequence[str], shapes: dict[str, tuple[int, ...]], split: Split) -> list[Variable]:
    """Return the observed variables whose joint log-density is to be scored entry by entry.

    ``shapes`` has the shape of each one's data.
    """
    if split is Split.NONE:
        return []
    chosen = []
    for name, shape in shapes.items():
        op = model.named_vars[name].owner.op
        series = isinstance(op, SERIES)
        if is_state_space(model.named_vars[name]):
            chosen.append(model.named_vars[name])
        if not series and not isinstance(op, pm.MvNormal.rv_type | pm.MvStudentT.rv_type):
            continue
        batch_shape = shape[: len(shape) - op.ndim_supp]
        is_one_term = all(size == 1 for size in batch_shape)
        sole = len(scored) == 1 and is_one_term and max(shape) > 1
        if sole and not series and shape[-1] > policy.MAX_JOINT:
            continue
        if sole or (series and split is Split.SERIES):
            chosen.append(model.named_vars[name])
    return chosen


def elliptical_parts(rv: Variable, value: Variable) -> list[Variable]:
    """The residual, the scale matrix and any degrees of freedom of one observed MvNormal or MvStudentT."""
    *freedom, mean, scale = rv.owner.op.dist_params(rv.owner)
    return [value - mean, scale, *freedom]


def steps(total: Variable, length: int) -> Variable:
    """Split a series' total log-density into its ``length`` terms, one per step, along a new last axis.

    PyMC writes ``total`` as the log-density of the initial values plus a sum over the later steps, perhaps inside
    parameter checks. Initial values with one joint density get it at the last of them, and zero before.
    """
    node = total.owner
    if isinstance(node.op, CheckParameterValue):
        return node.op(steps(node.inputs[0], length), *node.inputs[1:])
    if isinstance(node.op, Sum):
        return node.inputs[0]
    initial = node.inputs[0]
    later = steps(node.inputs[1], length)
    if _sums_entries(initial):
        return pt.concatenate([initial.owner.inputs[0], later], axis=-1)
    zeros = pt.zeros((*later.shape[:-1], length - later.shape[-1] - 1))
    initial_steps = pt.concatenate([zeros, initial[..., None]], axis=-1)
    return pt.concatenate([initial_steps, later], axis=-1)


def _sums_entries(graph: Variable) -> bool:
    """Whether the graph is a sum over exactly one axis."""
    return isinstance(graph.owner.op, Sum) and graph.owner.inputs[0].ndim == graph.ndim + 1
