"""Draw from a distribution at many values of its parameters at once, in NumPy.

This covers the plain distributions and the mixtures of them, such as zero-inflated and hurdle ones.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np
from pymc.distributions.custom import CustomDistRV
from pymc.distributions.distribution import DiracDeltaRV
from pymc.distributions.truncated import TruncatedRV
from pytensor.tensor.random.op import RandomVariable

from pymc_priorcv.core.aliases import Variable
from pymc_priorcv.upstream.pymc import BaseMixtureRV


@dataclass(frozen=True)
class Batched:
    """The graphs of a distribution's ``parameters``, the number of core axes of each, and a function that draws.

    ``draw`` takes a generator and the parameters, each as (draws, ...core), and returns (draws, ...support).
    """

    parameters: Sequence[Variable]
    ndims: Sequence[int]
    draw: Callable[[np.random.Generator, Sequence[np.ndarray]], np.ndarray]


def batched(graph: Variable) -> Batched | None:
    """Return a way to draw a random variable in batches, or None if its distribution has none."""
    op, inputs = graph.owner.op, graph.owner.inputs
    if isinstance(op, RandomVariable) and not isinstance(op, CustomDistRV):
        return _plain(op, op.dist_params(graph.owner))
    if isinstance(op, DiracDeltaRV):
        return Batched(inputs[1:], [0], lambda _, values: values[0])
    if isinstance(op, TruncatedRV) and isinstance(op.base_rv_op, RandomVariable) and graph.dtype.startswith("int"):
        return _by_rejection(_plain(op.base_rv_op, inputs[2:-2]), inputs[-2:], op.max_n_steps)
    if isinstance(op, BaseMixtureRV) and op.ndim_supp == 0 and len(inputs) > 3:
        components = [own for own in map(batched, inputs[2:]) if own]
        return _mixture(inputs[1], components) if len(components) == len(inputs[2:]) else None
    return None


def _plain(op: RandomVariable, parameters: Sequence[Variable]) -> Batched:
    return Batched(
        parameters, op.ndims_params, lambda rng, values: np.asarray(op.rng_fn(rng, *values, (len(values[0]),)))
    )


def _by_rejection(base: Batched, bounds: Sequence[Variable], tries: int) -> Batched:
    """Draw again each value that lies outside the bounds. One that still does after so many tries is NaN."""

    def draw(rng: np.random.Generator, values: Sequence[np.ndarray]) -> np.ndarray:
        *parameters, lower, upper = values
        result, left = np.full(len(lower), np.nan), np.arange(len(lower))
        for _ in range(tries):
            if not len(left):
                break
            drawn = base.draw(rng, [own[left] for own in parameters])
            is_inside = (drawn >= lower[left]) & (drawn <= upper[left])
            result[left[is_inside]], left = drawn[is_inside], left[~is_inside]
        return result

    return Batched([*base.parameters, *bounds], [*base.ndims, 0, 0], draw)


def _mixture(weights: Variable, components: Sequence[Batched]) -> Batched:
    """Choose a component for each draw by its weights, and draw from that one."""

    def draw(rng: np.random.Generator, values: Sequence[np.ndarray]) -> np.ndarray:
        remaining = iter(values)
        totals = next(remaining).cumsum(axis=1)
        chosen = (totals[:, :-1] <= rng.random((len(totals), 1)) * totals[:, -1:]).sum(axis=1)
        result = np.empty(len(chosen))
        for number, component in enumerate(components):
            rows = chosen == number
            result[rows] = component.draw(rng, [own[rows] for own in islice(remaining, len(component.ndims))])
        return result

    parameters = [weights, *(x for own in components for x in own.parameters)]
    return Batched(parameters, [1, *(ndim for own in components for ndim in own.ndims)], draw)
