"""What a model's terms hold, as far as their graphs show: many trials, weights, or data outside an observed variable.

These findings only describe a score to its reader. No number depends on them.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
import pytensor.scalar as ps
from pymc.logprob.utils import CheckParameterValue
from pytensor.compile.ops import FromFunctionOp
from pytensor.graph.traversal import ancestors, toposort
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor import TensorConstant, TensorType
from pytensor.tensor.basic import Alloc, MakeVector, ScalarFromTensor
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.math import All, Dot, Sum
from pytensor.tensor.shape import Reshape, SpecifyShape

from pymc_priorcv.core.aliases import Node, Variable
from pymc_priorcv.model.graph.digests import digest
from pymc_priorcv.model.graph.program import Program
from pymc_priorcv.model.graph.rewrites import checks, depends

from .normalizer import is_normalised
from .terms import Terms

#: PyMC's Binomial, BetaBinomial, Multinomial and DirichletMultinomial all check their number of trials in these
#: words. The check stays in the graph wherever the density is used: in a mixture, a CustomDist or a Potential.
_CHECK_OF_TRIALS = "n >= 0"
#: Operations that pass a log-density on, so that a weight on their first input is a weight on their result.
_PASSING = (CheckAndRaise, DimShuffle, Reshape, SpecifyShape, Sum, ps.Cast, ps.Identity, ps.Neg)
#: Operations whose further inputs are shapes or conditions, and never data.
_SHAPING = (Alloc, CheckAndRaise, Reshape, SpecifyShape)
_SCALING = (ps.Abs, ps.Mul, ps.Pow, ps.Sqr, ps.TrueDiv)
_LOGARITHMS = (ps.Log, ps.Log1p, ps.Softplus)


class Contents:
    """Reads the terms of one model, at one value of its own hyperparameters."""

    def __init__(self, terms: Terms, hyper: Sequence[np.ndarray]) -> None:
        self.terms, self.hyper = terms, hyper[: len(terms.hypers)]
        self._observed = [stand_in for stand_in, _ in terms.observed.values()]
        #: The variables that depend on the parameters. All others are *fixed*.
        self._varying = set(terms.values)
        for node in toposort([*terms.pointwise.values(), *terms.priors.values()]):
            if not self._varying.isdisjoint(node.inputs):
                self._varying.update(node.outputs)

    def _values(self, fixed: Sequence[Variable]) -> list[np.ndarray]:
        program = Program(list(self.terms.hypers.values()), self.terms.bound(fixed))
        return program(*self.hyper)

    def most_trials(self, name: str) -> int:
        """The largest number of trials in a row of a scored term, or 1 if its rows do not count trials."""
        counts = []
        for node in checks([self.terms.pointwise[name]]):
            if _CHECK_OF_TRIALS in node.op.msg.split(", "):
                counts += [x for x in _checked_integers(node.inputs[1:]) if x not in self._varying]
        return max((int(values.max(initial=1)) for values in self._values(counts)), default=1)

    def weights(self, name: str) -> np.ndarray | None:
        """The fixed factors by which a scored term multiplies its log-densities, if they are not all 1."""
        model = self.terms.model
        if name in self.terms.observed and is_normalised(model, model.named_vars[name]):
            return None
        return self._weights_of(self.terms.pointwise[name])

    def _weights_of(self, term: Variable) -> np.ndarray | None:
        if term.owner is None:
            return None
        operation = _operation(term.owner)
        operands = term.owner.inputs[1:] if isinstance(operation, ps.Switch) else term.owner.inputs
        varying = [x for x in operands if x in self._varying]
        if len(varying) != 1:
            return None
        if isinstance(operation, ps.Mul | Dot):
            factors = [x for x in operands if x not in varying and not depends([x], self._observed)]
            for factor in self._values(factors):
                # In a formula that is written out, a single number such as -0.5 is part of the density.
                is_weight = factor.size > 1 or _is_pymc_density(varying[0])
                has_one_sign = (factor >= 0).all() or (factor <= 0).all()
                if is_weight and has_one_sign and (np.abs(factor) != 1).any():
                    return np.abs(factor)
        if isinstance(operation, (*_PASSING, ps.Mul, ps.TrueDiv, ps.Add, ps.Sub, ps.Switch)):
            return self._weights_of(varying[0])
        return None

    def holds_data(self, name: str) -> bool:
        """Whether an unscored Potential looks like a likelihood, and not like a constraint or a penalty."""
        term = self.terms.priors[name]
        nodes = self._varying_nodes([term])
        return (
            depends([term], self._observed)
            or any(map(_is_black_box, nodes))
            or self._reads_an_array(nodes)
            or self._is_density_of_a_constant(nodes)
        )

    def _varying_nodes(self, graphs: Sequence[Variable]) -> list[Node]:
        return [node for node in toposort(graphs) if node.outputs[0] in self._varying]

    def _arrays(self, nodes: Sequence[Node]) -> list[tuple[Node, np.ndarray]]:
        """Each fixed array with unequal entries that one of the nodes combines with the parameters."""
        operands = [
            (node, x)
            for node in nodes
            for x in node.inputs
            if x not in self._varying and not isinstance(node.op, _SHAPING) and _comes_from_an_array(x)
        ]
        values = self._values([x for _, x in operands])
        return [(node, value) for (node, _), value in zip(operands, values) if (value.ravel() != value.flat[:1]).any()]

    @cached_property
    def _known_arrays(self) -> set[str]:
        """Digests of the arrays that the model's variables use, such as the predictors in a constrained mean."""
        named = self.terms.priors | self.terms.pointwise
        nodes = self._varying_nodes([named[rv.name] for rv in self.terms.model.basic_RVs])
        return {digest(value) for _, value in self._arrays(nodes)}

    def _reads_an_array(self, nodes: Sequence[Node]) -> bool:
        """Whether the nodes use an array of their own, other than a penalty's matrix or list of neighbours."""
        logarithms = [node.outputs[0] for node in nodes if isinstance(_operation(node), _LOGARITHMS)]
        for node, value in self._arrays(nodes):
            if digest(value) in self._known_arrays or _is_penalty_matrix(node, value):
                continue
            is_index = "Subtensor" in type(node.op).__name__ and value.dtype.kind != "f"
            # The winners and losers of games are indices too, but of probabilities whose logarithm is taken.
            if not is_index or depends(logarithms, node.outputs):
                return True
        return False

    def _is_density_of_a_constant(self, nodes: Sequence[Node]) -> bool:
        """Whether the nodes hold a log-density or log-cdf at a fixed value, such as a single measurement.

        The graph does not mark the value. But PyMC either tests it against the support, or subtracts a location
        from it.
        """
        densities = [
            node.outputs[0] for node in nodes if isinstance(_operation(node), CheckParameterValue | ps.Erfc | ps.Erfcx)
        ]
        inside = self._varying_nodes(densities)
        # A residual is scaled or squared, where a normalising constant less the rest is only added.
        scaled = {x for node in inside if isinstance(_operation(node), _SCALING) for x in node.inputs}
        for node in inside:
            operation, first = _operation(node), node.inputs[0]
            if first in self._varying:
                continue
            if isinstance(operation, ps.Switch):
                branches = self._values([x for x in node.inputs[1:] if x not in self._varying])
                if any(np.isneginf(branch).all() for branch in branches):
                    return True
            # 1 - p is a complement, and no residual.
            if isinstance(operation, ps.Sub) and node.outputs[0] in scaled and (self._values([first])[0] != 1).any():
                return True
        return False


def _operation(node: Node) -> object:
    """The node's operation, or the one that it applies to each entry or block."""
    op = getattr(node.op, "core_op", node.op)
    return getattr(op, "scalar_op", op) if not isinstance(op, All | Sum) else op


def _checked_integers(conditions: Sequence[Variable]) -> Iterator[Variable]:
    """Each integer x for which the conditions, or those that they join, include x >= something."""
    for condition in conditions:
        if condition.owner is None:
            continue
        operation, inputs = _operation(condition.owner), condition.owner.inputs
        if isinstance(operation, ps.GE) and "int" in inputs[0].dtype:
            yield inputs[0]
        elif isinstance(operation, All | MakeVector | ScalarFromTensor):
            yield from _checked_integers(inputs)


def _comes_from_an_array(fixed: Variable) -> bool:
    """Whether a dense tensor is made from a constant array, and not only from numbers, keys or observed values."""
    constants = [x for x in ancestors([fixed]) if isinstance(x, TensorConstant)]
    return type(fixed.type) is TensorType and any(x.data.size > 1 for x in constants)


def _is_pymc_density(term: Variable) -> bool:
    """Whether the term is a result of ``pm.logp``, perhaps summed. Those end in a check of their parameters."""
    while term.owner and isinstance(term.owner.op, Sum | DimShuffle):
        term = term.owner.inputs[0]
    return term.owner is not None and isinstance(term.owner.op, CheckParameterValue)


def _is_black_box(node: Node) -> bool:
    """Whether the node calls the user's own code, which may hold anything, and mostly is a likelihood."""
    operation = _operation(node)
    return isinstance(operation, FromFunctionOp) or not type(operation).__module__.startswith(("pytensor.", "pymc."))


def _is_penalty_matrix(node: Node, value: np.ndarray) -> bool:
    """Whether the node multiplies by a square matrix, or by one that takes differences."""
    matrix = value.squeeze()
    if matrix.ndim != 2 or hasattr(node.op, "scalar_op"):
        return False
    is_banded_difference = (matrix == 0).any() and any(np.allclose(matrix.sum(axis), 0) for axis in (0, 1))
    return bool(matrix.shape[0] == matrix.shape[1] or is_banded_difference)
