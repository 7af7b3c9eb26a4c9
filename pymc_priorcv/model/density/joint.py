"""A model's prior and likelihood as functions of unconstrained points and hyperparameters."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property

import numpy as np
import pytensor.tensor as pt
from pymc.logprob.transforms import CircularTransform
from pytensor.gradient import NullTypeGradError, grad
from pytensor.graph.traversal import io_toposort
from pytensor.graph.utils import MethodNotDefined

from ...aliases import Transform, Variable
from ...numerics.folds.splits import Splits
from ...upstream.optional import DIMS_CIRCULAR
from ..graph.digests import identity, signature
from ..graph.kernels import is_factorisation
from ..graph.layout import Layout, entry, join
from ..graph.loops import is_slow
from ..graph.program import Program, building
from ..graph.rewrites import cut_at_zero, depends, simplify, stable_slopes, substitute
from .groups import GroupLabels
from .observations import Observations, find_observations
from .splitting import steps
from .terms import Terms

Theta = tuple[np.ndarray, ...]

#: What PyTensor raises when an operation has no derivative.
NO_DERIVATIVE = (NullTypeGradError, MethodNotDefined, NotImplementedError)
#: A unit's log-likelihood is taken as no lower than this. Without the unit it can reach -1e100, and
#: adding it and taking it off again would then round all the other terms away.
FLOOR = -1e10
#: Deterministics with more entries than this get no posterior path.
MAX_TRACKED = 100
#: Up to this many entries, factorising a matrix at every point costs no more than the rest of a density.
_SMALL_MATRIX = 400


def chunks(rows: int, width: int) -> Iterator[slice]:
    """Slices of rows that are small enough for the cache, yet tall enough for matrix products."""
    step = int(np.clip(200_000 // max(width, 1), max(1, min(64, 6_400_000 // max(width, 1))), 8192))
    return (slice(first, min(first + step, rows)) for first in range(0, rows, step))


def gradient(cost: Variable, inputs: Sequence[Variable]) -> list[Variable]:
    """The gradient of a scalar, finite wherever PyMC's compiled one is."""
    return stable_slopes(plain_gradient(cut_at_zero(cost, inputs), inputs))


def plain_gradient(cost: Variable, inputs: Sequence[Variable]) -> list[Variable]:
    """The gradient with no rewrites: quick to build and fit to differentiate again, but NaN at 0 * inf."""
    return grad(cost, list(inputs), disconnected_inputs="ignore", return_disconnected="zero")


def total(graphs: Sequence[Variable]) -> Variable:
    return sum((x.sum().astype("float64") for x in graphs), pt.constant(np.float64(0)))


def graphs_of(terms: Terms) -> list[Variable]:
    """Every graph that a density uses, in the order in which it unpacks them."""
    groups = (terms.priors.values(), terms.pointwise.values(), terms.backward, terms.deterministics.values())
    return terms.bound([*terms.elliptical, *(x for group in groups for x in group), terms.jacobian, *terms.forward])


def _is_circular(transform: Transform | None) -> bool:
    return isinstance(transform, CircularTransform) or DIMS_CIRCULAR.matches(transform)


class Density:
    """The compiled form of one model structure, shared by all the candidates that have it.

    ``graphs`` are those of :func:`graphs_of`. ``lifted`` turns some of their constants into
    further hyperparameters, and ``example`` is one valid value of them all.
    """

    #: Whether the scored terms sum to the log-likelihood.
    factorised = True

    def __init__(
        self,
        terms: Terms,
        graphs: list[Variable],
        lifted: Mapping[Variable, Variable],
        example: Theta,
        groups: GroupLabels | None,
    ) -> None:
        self.layout, self.natural_layout = terms.layout, terms.natural_layout
        self.values, self.naturals = terms.values, terms.naturals
        self.thetas = [*terms.thetas.values(), *lifted.values()]
        self.start, self.example = join(terms.start, 0), example
        inputs, raw = [*self.values, *self.naturals, *self.thetas], substitute(graphs, lifted, retype=True)
        self._elliptical, self.raw = raw[: len(terms.elliptical)], raw[len(terms.elliptical) :]
        self.identity = identity(inputs, self.raw)
        for place, name in enumerate(terms.pointwise, len(terms.priors)):
            if name in terms.series:
                self.raw[place] = steps(self.raw[place], terms.series[name])
        #: Stricter than ``identity``, which checkpoints store. This is the key for anything compiled.
        self.signature = signature(inputs, [*self._elliptical, *self.raw])
        parts = iter(simplify(self.raw[: -len(self.values)]))
        self.priors = {name: next(parts) for name in terms.priors}
        #: These terms sum to the log-likelihood.
        self.fitted = [next(parts) for _ in terms.pointwise]
        self.backward = [next(parts) for _ in terms.backward]
        self.deterministics = {name: next(parts) for name in terms.deterministics}
        self.jacobian = next(parts)
        self.forward = self.raw[-len(self.values) :]

        self._fitted = self.program(self.fitted)
        self.observations: Observations = find_observations(terms, self._fitted(*terms.start, *example), groups)
        swept = [x for x in self.priors.values() if depends([x], self.thetas)]
        self._swept = self.program([total(swept)])
        self._fixed = self.program([total([x for x in self.priors.values() if x not in swept])])
        self._backward = self.program(self.backward)
        self._forward = Program([*self.naturals, *self.thetas], self.forward)

        shared = [x for x in self.thetas if depends(self.fitted + self.backward, [x])]
        steady = {k: x for k, x in self.deterministics.items() if not depends([x], set(self.thetas) - set(shared))}
        at_start = dict(zip(steady, self.program(list(steady.values()))(*terms.start, *example)))
        small = [name for name, value in at_start.items() if value.size <= MAX_TRACKED]
        self.derived_layout = Layout(tuple(entry(terms.model, name, at_start[name]) for name in small))
        self._tracked = self.program(self.backward + [steady[name] for name in small])

        def flags(test: Callable[[Variable], bool]) -> np.ndarray:
            return np.repeat([test(rv) for rv in terms.model.free_RVs], [e.size for e in self.layout.entries])

        transforms = terms.model.rvs_to_transforms
        self.periodic = flags(lambda rv: _is_circular(transforms[rv]))
        self.discrete = flags(lambda rv: not rv.dtype.startswith("float"))

    def program(self, outputs: Sequence[Variable], more: Sequence[Variable] = ()) -> Program:
        """A function of the point, the hyperparameters and any further inputs."""
        return Program([*self.values, *self.thetas, *more], outputs)

    def weighted(self, weights: Sequence[Variable]) -> list[Variable]:
        """The fitted terms under a weight for each scored observation, in the shapes of the scored terms."""
        return [weight * term for weight, term in zip(weights, self.fitted)]

    @property
    def smooth(self) -> bool:
        """Whether the posterior is a density on the whole real space."""
        return not (self.discrete.any() or self.periodic.any())

    def by_variable(self, points: np.ndarray, theta: Theta) -> list[np.ndarray]:
        """Each scored term at each point, in its own shape."""
        return self._fitted.map(self.layout.split(points), theta)

    def log_likelihood_by_point(self, points: np.ndarray, theta: Theta) -> np.ndarray:
        """(points, observations), whatever the groups."""
        return join(self.by_variable(points, theta))

    def log_likelihood(self, points: np.ndarray, theta: Theta) -> np.ndarray:
        """(points, units). Callers pass the points in :func:`chunks`."""
        return self.observations.by_unit(self.log_likelihood_by_point(points, theta))

    def total_log_likelihood(self, points: np.ndarray, theta: Theta) -> np.ndarray:
        rows = chunks(len(points), self.observations.layout.size)
        return np.concatenate([self.log_likelihood(points[part], theta).sum(1) for part in rows])

    def on_splits(
        self, points: np.ndarray, theta: Theta, splits: Splits, units: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Given each fold's training data: the (points, folds) log-likelihood of the rest, and that of each test.

        ``units`` is ``log_likelihood``, if known. No unit counts as less than ``FLOOR``.
        """
        observations = self.observations
        terms = units if observations.group_of is None else None
        terms = self.log_likelihood_by_point(points, theta) if terms is None else terms
        if not (terms.min() * terms.shape[1] > FLOOR and terms.max() < np.inf):
            terms = np.where(np.isfinite(terms), terms.clip(-1e100), -1e100)
            terms *= (FLOOR / observations.by_unit(terms).clip(max=FLOOR))[:, observations.unit_of]
        return splits.dropped(terms), terms[:, splits.tested]

    def log_prior(self, points: np.ndarray, thetas: Sequence[Theta]) -> np.ndarray:
        """(candidates, points): everything in the log posterior but the scored terms."""
        result = np.empty((len(thetas), len(points)))
        for part in chunks(len(points), self.layout.size):
            values = self.layout.split(points[part])
            fixed = self._fixed.map(values, thetas[0])[0]
            for row, theta in enumerate(thetas):
                result[row, part] = self._swept.map(values, theta)[0] + fixed
        return np.nan_to_num(result, copy=False, nan=-np.inf, posinf=-np.inf, neginf=-np.inf)

    def log_prior_at(self, points: np.ndarray, thetas: Sequence[np.ndarray]) -> np.ndarray:
        """The log prior of stacked hyperparameters, each at its own point."""
        values = self.layout.split(points)
        return np.add(*(part.map(values, thetas, over=(0, 1))[0] for part in (self._swept, self._fixed)))

    def natural(self, points: np.ndarray, theta: Theta) -> list[np.ndarray]:
        """The free variables on their own scale."""
        return self._backward.map(self.layout.split(points), theta)

    def tracked(self, points: np.ndarray, theta: Theta) -> np.ndarray:
        """The free variables on their own scale, then the small Deterministics."""
        return self._flat(self._tracked, points, theta)

    def unconstrained(self, naturals: np.ndarray, theta: Theta) -> np.ndarray:
        return join(self._forward.map(self.natural_layout.split(naturals), theta))

    def _flat(self, program: Program, points: np.ndarray, theta: Theta) -> np.ndarray:
        rows = chunks(len(points), max(self.observations.layout.size, self.layout.size))
        return np.concatenate([join(program.map(self.layout.split(points[part]), theta)) for part in rows])

    def _differentiate(self, cost: Variable, inputs: Sequence[Variable]) -> Program | None:
        if self.discrete.any():
            return None
        with building():
            try:
                return self.program(gradient(cost, inputs))
            except NO_DERIVATIVE:
                return None

    @cached_property
    def _likelihood_score(self) -> Program | None:
        return self._differentiate(total(self.fitted), self.values)

    @cached_property
    def _prior_score(self) -> Program | None:
        return self._differentiate(total(list(self.priors.values())), self.values)

    @property
    def differentiable(self) -> bool:
        return self._likelihood_score is not None and self._prior_score is not None

    @cached_property
    def slow(self) -> bool:
        """Whether each point needs a loop, a call of Python code or a large matrix factorised, in value or score."""
        scores: list[Variable] = []
        with building(), contextlib.suppress(*NO_DERIVATIVE):
            scores = (
                [] if self.discrete.any() else plain_gradient(total([*self.priors.values(), *self.fitted]), self.values)
            )
        varying, nodes = set(self.values), []
        for node in io_toposort([], [*self.priors.values(), *self.fitted, *scores]):
            if not varying.isdisjoint(node.inputs):
                varying.update(node.outputs)
                nodes.append(node)
        if any(map(is_slow, nodes)):
            return True
        matrices = [node.inputs[0] for node in nodes if is_factorisation(node) and node.inputs[0] in varying]
        sizes = self.program([x.size for x in matrices])(*self.layout.split(self.start), *self.example)
        return any(size > _SMALL_MATRIX for size in sizes)

    @property
    def cheap_scores(self) -> bool:
        """Whether both scores at tens of thousands of points cost little beside a fit. Never decided by timing."""
        return self.differentiable and not self.slow

    def likelihood_score(self, points: np.ndarray, theta: Theta) -> np.ndarray:
        """The gradient of the total log-likelihood at each point."""
        assert self._likelihood_score is not None
        return self._flat(self._likelihood_score, points, theta)

    def prior_score(self, points: np.ndarray, theta: Theta) -> np.ndarray:
        assert self._prior_score is not None
        rows = chunks(len(points), self.layout.size)
        return np.concatenate([join(self._prior_score.map(self.layout.split(points[r]), theta)) for r in rows])

    @cached_property
    def _hyper_score(self) -> Program | None:
        return self._differentiate(total(list(self.priors.values())), self.thetas)

    def hyper_gradient(self, points: np.ndarray, weights: np.ndarray, theta: Theta) -> list[np.ndarray]:
        """The weighted sum over points of the log prior's gradient in the hyperparameters."""
        if self._hyper_score is None:
            raise ValueError("PyTensor cannot differentiate the prior in these keys. Use select_prior.")
        slopes = self._hyper_score.map(self.layout.split(points), theta)
        return [np.tensordot(weights, np.nan_to_num(slope), 1) for slope in slopes]
