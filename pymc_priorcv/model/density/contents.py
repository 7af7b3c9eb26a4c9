"""Detect from a model's graphs whether its scored terms count many trials each, or are weighted.

These findings only describe a score to its reader. No number depends on them.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import pytensor.scalar as ps
from pymc.logprob.utils import CheckParameterValue
from pytensor.graph.traversal import toposort
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.basic import MakeVector, ScalarFromTensor
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.math import All, Dot, Sum
from pytensor.tensor.shape import Reshape, SpecifyShape

from pymc_priorcv.core.aliases import Node, Variable
from pymc_priorcv.model.graph.program import Program
from pymc_priorcv.model.graph.rewrites import checks, depends

from .normalizer import is_normalised
from .terms import Terms

#: PyMC's Binomial, BetaBinomial, Multinomial and DirichletMultinomial all check their number of trials in these
#: words. The check stays in the graph wherever the density is used: in a mixture, a CustomDist or a Potential.
_CHECK_OF_TRIALS = "n >= 0"
#: Operations that pass a log-density on, so that a weight on their first input is a weight on their result.
_PASSING = (CheckAndRaise, DimShuffle, Reshape, SpecifyShape, Sum, ps.Cast, ps.Identity, ps.Neg)


class Contents:
    """Finds the numbers of trials and the weights in one model's terms, at one value of its hyperparameters."""

    def __init__(self, terms: Terms, hyper: Sequence[np.ndarray]) -> None:
        self.terms, self.hyper = terms, hyper[: len(terms.hypers)]
        self._observed = [stand_in for stand_in, _ in terms.observed.values()]
        #: The variables that depend on the parameters. All others are *fixed*.
        self._varying = set(terms.values)
        for node in toposort(list(terms.pointwise.values())):
            if not self._varying.isdisjoint(node.inputs):
                self._varying.update(node.outputs)

    def _values(self, fixed: Sequence[Variable]) -> list[np.ndarray]:
        """Evaluate graphs that do not depend on the parameters."""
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
        """Search back through a term's graph for a fixed factor that weights it. Return its absolute value, or None."""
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


def _is_pymc_density(term: Variable) -> bool:
    """Whether the term is a result of ``pm.logp``, perhaps summed. Those end in a check of their parameters."""
    while term.owner and isinstance(term.owner.op, Sum | DimShuffle):
        term = term.owner.inputs[0]
    return term.owner is not None and isinstance(term.owner.op, CheckParameterValue)
