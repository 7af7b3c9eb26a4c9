"""Show how much of a graph's value is rounding, by computing it again with other rounding errors.

Far in a parameter's tail a log-density may be a difference of huge terms, such as log Γ(a + t) - log Γ(a) at a = 10¹⁸,
and keep none of its digits. Digits are lost only in sums, so only their terms are changed.
"""

from collections.abc import Sequence

import numpy as np
from pytensor.graph.traversal import toposort
from pytensor.scalar.basic import Add, Sub

from pymc_priorcv.core.aliases import Variable

#: Each term shrinks by up to this many units in its last place. Two terms then seldom shrink alike.
LAST_PLACES = 32


def rounded_otherwise(outputs: Sequence[Variable], inputs: Sequence[Variable], seed: int) -> list[Variable]:
    """The graphs, with each term of a sum that depends on the inputs shrunk by a random few units in its last place."""
    rng, changed = np.random.default_rng(seed), {x: x for x in inputs}
    for node in toposort(outputs, blockers=inputs):
        if changed.keys().isdisjoint(node.inputs):
            continue
        arguments = [changed.get(x, x) for x in node.inputs]
        if isinstance(getattr(node.op, "scalar_op", None), Add | Sub):
            factors = 1 - np.finfo(float).epsneg * np.resize(rng.permutation(LAST_PLACES), len(arguments))
            arguments = [x * factor if x.dtype == "float64" else x for x, factor in zip(arguments, factors)]
        changed.update(zip(node.outputs, node.clone_with_new_inputs(arguments).outputs))
    return [changed.get(x, x) for x in outputs]
