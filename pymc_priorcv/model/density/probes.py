"""Evaluate the terms of a model's log-density at a few points, for questions about its form. Nothing is compiled."""

from collections.abc import Sequence

import numpy as np

from pymc_priorcv.core.aliases import Variable
from pymc_priorcv.model.graph.program import Program
from pymc_priorcv.model.graph.rewrites import unchecked

from .terms import Terms

#: One array for each free variable, in unconstrained space.
Point = list[np.ndarray]


class Probe:
    """Evaluates some graphs of ``terms`` at a point, with the model's own data and hyperparameters."""

    def __init__(self, terms: Terms, graphs: Sequence[Variable]) -> None:
        self._program = Program([*terms.values, *terms.hypers.values()], unchecked(terms.bound(graphs)))
        self._hyper = terms.hyper_values()

    def __call__(self, point: Point) -> list[np.ndarray]:
        return self._program(*point, *self._hyper)


def near_start(terms: Terms, spread: float, rng: np.random.Generator) -> Point:
    """The starting point, with Normal noise of sd ``spread`` on its continuous variables."""
    return [np.asarray(x + rng.normal(0, spread, x.shape), x.dtype) if x.dtype.kind == "f" else x for x in terms.start]
