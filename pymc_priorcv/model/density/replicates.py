"""Draw new values of the observations, each from the very distribution whose density is scored.

That is the model's own random draw, unless a term is given other observed values. A stretch of a series is then
simulated forward from the observed past.
"""

from collections.abc import Callable, Sequence

import numpy as np
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.type import RandomType

from pymc_priorcv.core.aliases import Variable
from pymc_priorcv.model.graph.layout import join
from pymc_priorcv.model.graph.program import Program
from pymc_priorcv.model.graph.rewrites import is_random, simplify, substitute

from .batches import Batched, batched
from .dependence import terms_interact
from .splitting import steps
from .state_space import one_step_moments
from .terms import Terms

#: Each free variable at some points, on its own scale.
Naturals = Sequence[np.ndarray]
#: A drawer returns (points, positions) replicates of an observed variable. It takes the naturals, some flat positions
#: in the variable's data, a label for each, and a generator. Positions with one label are held out together.
Drawer = Callable[[Naturals, np.ndarray, np.ndarray, np.random.Generator], np.ndarray]

#: A log-density counts as a parabola if it matches one to this relative error, this many sds of the data to each side.
_QUADRATIC, _FAR = 1e-6, 20
#: A term that changes by less than this has only been rounded differently.
_ROUNDING = 1e-10


def simulator(terms: Terms, graphs: Sequence[Variable]) -> Callable[[Sequence, np.random.Generator], list[np.ndarray]]:
    """Return a function that draws from random graphs.

    It takes one list with a value for each of the ``naturals`` and the ``hypers``, and a random generator.
    """
    generators = [x for x in ancestors(graphs) if x.owner is None and isinstance(x.type, RandomType)]
    program = Program([*terms.naturals, *terms.hypers.values(), *generators], graphs)
    return lambda values, rng: program(*values, *rng.spawn(len(generators)))


def drawer(terms: Terms, name: str, graph: Variable, hyper: Sequence[np.ndarray]) -> Drawer:
    """Return a function that draws replicates of one observed variable, by the method that suits its distribution.

    ``graph`` simulates the variable, which must not be one joint MvNormal or MvStudentT term. This builds graphs.
    """
    hyper = hyper[: len(terms.hypers)]
    data = dict(zip(terms.observed, terms.data(hyper)))[name]
    if name in terms.filtered:
        return _of_filter(terms, graph, hyper)
    if name in terms.series or terms_interact(terms, name, data):
        return _NormalSteps(terms, name, hyper)
    if (distribution := batched(graph)) and not is_random(distribution.parameters):
        return _all_at_once(terms, distribution, hyper, data.shape, graph.owner.op.ndim_supp)
    return _point_by_point(terms, graph, hyper, data.shape)


def _of_naturals(terms: Terms, graphs: Sequence[Variable]) -> Program:
    """Return the graphs as a function of the free variables on their own scale and of the hyperparameters."""
    return Program([*terms.naturals, *terms.hypers.values()], graphs)


def _all_at_once(
    terms: Terms, distribution: Batched, hyper: Sequence[np.ndarray], shape: tuple[int, ...], ndim_supp: int
) -> Drawer:
    """Return a drawer that computes the distribution's parameters at all the points at once.

    It then draws only the observations that are asked for.
    """
    program = _of_naturals(terms, distribution.parameters)
    batch_shape = shape[: len(shape) - ndim_supp]
    entries = int(np.prod(shape[len(batch_shape) :]))

    def draw(naturals: Naturals, positions: np.ndarray, _: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        observations, column = np.unique(positions // entries, return_inverse=True)
        index, parameters = np.unravel_index(observations, batch_shape or (1,)), []
        for values, ndim in zip(program.map(naturals, hyper), distribution.ndims):
            core = values.shape[values.ndim - ndim :]
            padded = np.expand_dims(values, tuple(range(1, 2 + len(index) + ndim - values.ndim)))
            whole = np.broadcast_to(padded, (len(values), *(batch_shape or (1,)), *core))
            parameters.append(whole[:, *index].reshape(-1, *core))  # type: ignore[arg-type]
        drawn = distribution.draw(rng, parameters)
        return drawn.reshape(-1, len(observations), entries)[:, column, positions % entries]

    return draw


def _point_by_point(terms: Terms, graph: Variable, hyper: Sequence[np.ndarray], shape: tuple[int, ...]) -> Drawer:
    """Return a drawer that simulates the whole variable at each point in turn, and keeps the positions asked for."""
    simulate = simulator(terms, [graph])

    def draw(naturals: Naturals, positions: np.ndarray, _: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        data_sets = (simulate([*point, *hyper], rng)[0] for point in zip(*naturals))
        return np.array([np.broadcast_to(data, shape).ravel()[positions] for data in data_sets])

    return draw


def _of_filter(terms: Terms, graph: Variable, hyper: Sequence[np.ndarray]) -> Drawer:
    """Return a drawer for a state-space model.

    At each time it draws all the series together, from their normal distribution given the observed past.
    """
    program = _of_naturals(terms, one_step_moments(graph))

    def draw(naturals: Naturals, positions: np.ndarray, _: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        mean, covariance = program.map(naturals, hyper)
        variances, axes = np.linalg.eigh(covariance)
        shocks = np.sqrt(variances.clip(0)) * rng.standard_normal(mean.shape)
        return join([mean + (axes @ shocks[..., None])[..., 0]])[:, positions]

    return draw


class _NormalSteps:
    """A drawer for a series whose steps are normal given the past. The draws of any other steps are NaN.

    The log-density of a normal step is a parabola in its value, from which its mean and precision are read.

    A *run* is some steps that are held out together, and each within the series' memory of the last. Its steps are
    drawn in turn, each given the draws before it. Runs that are further apart than the memory are drawn side by side.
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

    def _terms(self, points: Naturals, data: np.ndarray, positions: np.ndarray | list[int], steps: int) -> np.ndarray:
        """Return the log-density terms after the data at ``positions`` are shifted, as (points, terms).

        ``data`` has a flat row for each point, and the shift is ``steps`` standard deviations of the observed data.
        """
        moved = data.copy()
        moved[:, positions] += steps * self._step
        return join(self._program.map(points, self._hyper, [moved.reshape(-1, *self._data.shape)], over=(0, 2)))

    def __call__(
        self, naturals: Naturals, positions: np.ndarray, labels: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        points, size = self._forward.map(naturals, self._hyper), self._data.size
        observed = np.tile(self._data.ravel(), (len(points[0]), 1))
        result = np.full((len(observed), len(positions)), np.nan)
        if self._data.dtype.kind != "f" or (here := self._terms(points, observed, [], 0)).shape[1] != size:
            return result
        memory = 0
        for place in (0, size // 2):
            is_reached = (np.abs(self._terms(points, observed, [place], 1) - here) > _ROUNDING).any(axis=0)
            memory = max(memory, int(np.abs(np.flatnonzero(is_reached) - place).max(initial=0)))
        for runs in _side_by_side(positions, labels, memory):
            data = observed.copy()
            for turn in range(max(map(len, runs))):
                columns = [run[turn] for run in runs if turn < len(run)]
                result[:, columns] = drawn = self._drawn(points, data, positions[columns], rng)
                data[:, positions[columns]] = np.where(np.isnan(drawn), data[:, positions[columns]], drawn)
            for run in runs:  # What follows a step that cannot be drawn is not known either.
                result[:, run] += 0 * np.cumsum(result[:, run], axis=1)
        return result

    def _drawn(self, points: Naturals, data: np.ndarray, positions: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Draw the steps at ``positions``, each given the data before it, as (points, positions).

        The steps must be too far apart to affect each other's terms. One whose term is no parabola gets NaN.
        """
        here = self._terms(points, data, [], 0)[:, positions]
        change = {k: self._terms(points, data, positions, k)[:, positions] - here for k in (-_FAR, -1, 1, _FAR)}
        slope, precision = (change[1] - change[-1]) / 2, -(change[1] + change[-1])
        misfit = sum(np.abs(change[k] - k * slope + k**2 * precision / 2) for k in (-_FAR, _FAR))
        is_normal = misfit < _QUADRATIC * _FAR**2 * precision
        moves = slope / precision + rng.standard_normal(precision.shape) / np.sqrt(precision)
        return np.where(is_normal, data[:, positions] + self._step * moves, np.nan)


def _side_by_side(positions: np.ndarray, labels: np.ndarray, memory: int) -> list[list[np.ndarray]]:
    """Cut the positions into runs, and sort the runs into sets that can be drawn at the same time.

    The runs of a set are more than ``memory`` steps apart. Each run is an array of indices into ``positions``, in the
    order of the series.
    """
    order = np.lexsort((positions, labels))
    breaks = (np.diff(labels[order]) != 0) | (np.diff(positions[order]) > memory)
    sets: list[list[np.ndarray]] = []
    for run in sorted(np.split(order, 1 + np.flatnonzero(breaks)), key=lambda run: positions[run[0]]):
        free = (own for own in sets if positions[run[0]] - positions[own[-1][-1]] > memory)
        if (own := next(free, None)) is None:
            sets.append([run])
        else:
            own.append(run)
    return sets
