"""Draw new values of the observations, each from the very distribution whose density is scored.

That is the model's own random draw, unless a term is given other observed values. A step of a series is then drawn
given the observed past, and an entry of a joint term given the entries in training.
"""

from collections.abc import Callable, Sequence

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.custom import CustomDistRV
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.random.type import RandomType

from ...aliases import Variable
from ..graph.layout import join
from ..graph.program import Program
from ..graph.rewrites import is_random, simplify, substitute
from .dependence import terms_interact
from .splitting import steps
from .terms import Terms

#: Each free variable at some points, on its own scale.
Naturals = Sequence[np.ndarray]
#: From those, some flat positions in a variable's data and a generator, to (points, positions) draws.
Drawer = Callable[[Naturals, np.ndarray, np.random.Generator], np.ndarray]

#: A log-density is a parabola if it is within this share of one, so many sds of the data away on both sides.
_QUADRATIC, _FAR = 1e-6, 20
#: A term that changes by less than this has only been rounded differently.
_ROUNDING = 1e-10


def simulator(terms: Terms, graphs: Sequence[Variable]) -> Callable[[Sequence, np.random.Generator], list[np.ndarray]]:
    """Random graphs as a function of one value of the ``naturals`` and the ``hypers``, and of a generator."""
    generators = [x for x in ancestors(graphs) if x.owner is None and isinstance(x.type, RandomType)]
    program = Program([*terms.naturals, *terms.hypers.values(), *generators], graphs)
    return lambda values, rng: program(*values, *rng.spawn(len(generators)))


def drawer(terms: Terms, name: str, hyper: Sequence[np.ndarray]) -> Drawer:
    """For an observed variable that is no joint term. Graphs are built."""
    hyper = hyper[: len(terms.hypers)]
    data, graphs = dict(zip(terms.observed, terms.data(hyper))), dict(zip(terms.observed, terms.simulators))
    others = {x: pt.constant(data[other].astype(x.dtype)) for other, x in graphs.items() if other != name}
    [graph] = substitute([graphs[name]], others, retype=True)
    op = graph.owner.op
    if name in terms.filtered:
        return _of_filter(terms, graph, hyper)
    if name in terms.series or terms_interact(terms, name, data[name]):
        return _NormalSteps(terms, name, hyper)
    is_plain = isinstance(op, RandomVariable) and not isinstance(op, CustomDistRV)
    if is_plain and not is_random(op.dist_params(graph.owner)):
        return _all_at_once(terms, graph, hyper, data[name].shape)
    return _point_by_point(terms, graph, hyper, data[name].shape)


def _of_naturals(terms: Terms, graphs: Sequence[Variable]) -> Program:
    return Program([*terms.naturals, *terms.hypers.values()], graphs)


def _all_at_once(terms: Terms, graph: Variable, hyper: Sequence[np.ndarray], shape: tuple[int, ...]) -> Drawer:
    """Compute the distribution's parameters at all the points, and draw only the observations that are asked for."""
    op = graph.owner.op
    program = _of_naturals(terms, op.dist_params(graph.owner))
    batch_shape = shape[: len(shape) - op.ndim_supp]
    entries = int(np.prod(shape[len(batch_shape) :]))

    def draw(naturals: Naturals, positions: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        observations, column = np.unique(positions // entries, return_inverse=True)
        index, parameters = np.unravel_index(observations, batch_shape or (1,)), []
        for values, ndim in zip(program.map(naturals, hyper), op.ndims_params):
            core = values.shape[values.ndim - ndim :]
            padded = np.expand_dims(values, tuple(range(1, 2 + len(index) + ndim - values.ndim)))
            whole = np.broadcast_to(padded, (len(values), *(batch_shape or (1,)), *core))
            parameters.append(whole[:, *index])  # type: ignore[arg-type]
        drawn = np.asarray(op.rng_fn(rng, *parameters, parameters[0].shape[:2]))
        return drawn.reshape(len(drawn), len(observations), entries)[:, column, positions % entries]

    return draw


def _point_by_point(terms: Terms, graph: Variable, hyper: Sequence[np.ndarray], shape: tuple[int, ...]) -> Drawer:
    simulate = simulator(terms, [graph])

    def draw(naturals: Naturals, positions: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        data_sets = (simulate([*point, *hyper], rng)[0] for point in zip(*naturals))
        return np.array([np.broadcast_to(data, shape).ravel()[positions] for data in data_sets])

    return draw


def _of_filter(terms: Terms, graph: Variable, hyper: Sequence[np.ndarray]) -> Drawer:
    """A Kalman filter gives each time's mean and covariance, given the past."""
    means, covariances, *_ = graph.owner.inputs
    program = _of_naturals(terms, [means, pt.diagonal(covariances, axis1=-2, axis2=-1)])

    def draw(naturals: Naturals, positions: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        mean, variance = (join([values])[:, positions] for values in program.map(naturals, hyper))
        return rng.normal(mean, np.sqrt(variance))

    return draw


class _NormalSteps:
    """Where a step is normal given the past, its term is a parabola in its value. The draws of other steps are NaN.

    Values that are further apart than the series' memory are moved together.
    """

    def __init__(self, terms: Terms, name: str, hyper: Sequence[np.ndarray]) -> None:
        stand_in, data = terms.observed[name]
        term = steps(terms.pointwise[name], terms.series[name]) if name in terms.series else terms.pointwise[name]
        others = {x: values for x, values in terms.observed.values() if x is not stand_in}
        graphs = simplify(substitute([term], others))
        self._program = Program([*terms.values, *terms.hypers.values(), stand_in], graphs)
        self._forward = _of_naturals(terms, terms.forward)
        self._hyper, [self._data] = hyper, Program(list(terms.hypers.values()), [data])(*hyper)
        self._step = self._data.std() or 1.0

    def _terms(self, points: Naturals, positions: np.ndarray | list[int], steps: int) -> np.ndarray:
        """(points, terms), with some values moved by so many steps."""
        data = self._data.copy()
        data.flat[positions] += steps * self._step
        return join(self._program.map(points, self._hyper, [data]))

    def __call__(self, naturals: Naturals, positions: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        points, size = self._forward.map(naturals, self._hyper), self._data.size
        here, result = self._terms(points, [], 0), np.full((len(points[0]), len(positions)), np.nan)
        if here.shape[1] != size or self._data.dtype.kind != "f":
            return result
        stride = 1
        for place in (0, size // 2):
            reached = np.flatnonzero((np.abs(self._terms(points, [place], 1) - here) > _ROUNDING).any(axis=0))
            stride = max(stride, 1 + int(np.abs(reached - place).max(initial=0)))
        for remainder in np.unique(positions % stride):
            columns = np.flatnonzero(positions % stride == remainder)
            own = positions[columns]
            change = {k: self._terms(points, own, k)[:, own] - here[:, own] for k in (-_FAR, -1, 1, _FAR)}
            slope, precision = (change[1] - change[-1]) / 2, -(change[1] + change[-1])
            misfit = sum(np.abs(change[k] - k * slope + k**2 * precision / 2) for k in (-_FAR, _FAR))
            is_normal = misfit < _QUADRATIC * _FAR**2 * precision
            moves = slope / precision + rng.standard_normal(precision.shape) / np.sqrt(precision)
            result[:, columns] = np.where(is_normal, self._data.flat[own] + self._step * moves, np.nan)
        return result
