"""A model's prior and likelihood as functions of unconstrained points and hyperparameters."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

import numpy as np
import pytensor.tensor as pt
from pymc.logprob.transforms import CircularTransform, LogOddsTransform, LogTransform
from pytensor.gradient import NullTypeGradError, grad
from pytensor.graph.traversal import ancestors, toposort
from pytensor.graph.utils import MethodNotDefined
from pytensor.tensor.math import Sum

from pymc_priorcv.core.aliases import Node, Transform, Variable
from pymc_priorcv.model.editing.roles import imputed
from pymc_priorcv.model.graph.digests import signature
from pymc_priorcv.model.graph.kernels import is_factorisation
from pymc_priorcv.model.graph.layout import Layout, entry, join
from pymc_priorcv.model.graph.loops import has_simple_gradient, is_slow
from pymc_priorcv.model.graph.program import Program, building
from pymc_priorcv.model.graph.rewrites import cut_at_zero, depends, simplify, stable_slopes, substitute
from pymc_priorcv.model.graph.rounding import LAST_PLACES, rounded_otherwise
from pymc_priorcv.numerics.folds.splits import Splits
from pymc_priorcv.upstream.optional import DIMS_CIRCULAR

from .groups import GroupLabels
from .observations import Observations, find_observations
from .splitting import steps
from .terms import Terms

#: The values of a density's hyperparameters, in the order of ``Density.hypers``.
Hyper = tuple[np.ndarray, ...]

#: What PyTensor raises when an operation has no derivative.
NO_DERIVATIVE = (NullTypeGradError, MethodNotDefined, NotImplementedError)
#: A unit's log-likelihood is taken as no lower than this. Without the unit it can reach -1e100, and
#: adding it and taking it off again would then round all the other terms away.
FLOOR = -1e10
#: Deterministics with more entries than this are not tracked, and so get no posterior path.
MAX_TRACKED = 100
#: Up to this many entries, factorising a matrix at every point costs no more than the rest of a density.
_SMALL_MATRIX = 400
#: Stands in for a log-likelihood of minus infinity, so that sums and ratios of terms stay finite.
_IMPOSSIBLE = -1e100
#: A chunk has about this many entries, to stay in the processor's cache.
_CACHED_ENTRIES = 200_000
#: Wide rows still come this many at a time, as matrix products need, but with at most this many entries in all.
_FEWEST_ROWS, _MOST_ENTRIES = 64, 6_400_000
#: Narrow rows come at most this many at a time.
_MOST_ROWS = 8192


def chunks(rows: int, width: int) -> Iterator[slice]:
    """Slices of a (rows, width) array that are small enough for the cache, yet tall enough for matrix products."""
    width = max(width, 1)
    fewest = max(1, min(_FEWEST_ROWS, _MOST_ENTRIES // width))
    step = int(np.clip(_CACHED_ENTRIES // width, fewest, _MOST_ROWS))
    return (slice(first, min(first + step, rows)) for first in range(0, rows, step))


def gradient(cost: Variable, inputs: Sequence[Variable]) -> list[Variable]:
    """The gradient of a scalar, finite wherever PyMC's compiled one is."""
    return stable_slopes(plain_gradient(cut_at_zero(cost, inputs), inputs))


def plain_gradient(cost: Variable, inputs: Sequence[Variable]) -> list[Variable]:
    """Return the gradient with no rewrites. It is quick to build and to differentiate again, but NaN at 0 * inf."""
    return grad(cost, list(inputs), disconnected_inputs="ignore", return_disconnected="zero")


def total(graphs: Sequence[Variable]) -> Variable:
    """The sum of every entry of the graphs, in double precision."""
    return sum((x.sum().astype("float64") for x in graphs), pt.constant(np.float64(0)))


def graphs_of(terms: Terms) -> list[Variable]:
    """Every graph that a density uses, in the order in which it unpacks them."""
    graphs = [
        *terms.elliptical,
        *terms.priors.values(),
        *terms.pointwise.values(),
        *terms.backward,
        *terms.deterministics.values(),
        terms.jacobian,
        *terms.forward,
    ]
    return terms.bound(graphs)


def _rows_alike(hypers: Sequence[Hyper], places: Sequence[int]) -> list[list[int]]:
    """Group the candidates' indices by the values of their hyperparameters at the positions ``places``."""
    rows: dict[tuple[bytes, ...], list[int]] = {}
    for row, hyper in enumerate(hypers):
        rows.setdefault(tuple(hyper[place].tobytes() for place in places), []).append(row)
    return list(rows.values())


def _is_circular(transform: Transform | None) -> bool:
    return isinstance(transform, CircularTransform) or DIMS_CIRCULAR.matches(transform)


def _downstream(outputs: Sequence[Variable], inputs: Sequence[Variable]) -> tuple[list[Node], set[Variable]]:
    """The nodes of a graph that depend on ``inputs``, and the variables that do."""
    nodes, variables = [], set(inputs)
    for node in toposort(outputs):
        if not variables.isdisjoint(node.inputs):
            nodes.append(node)
            variables.update(node.outputs)
    return nodes, variables


class Density:
    """The compiled form of one model structure, shared by all the candidates that have it.

    ``graphs`` are those of :func:`graphs_of`. ``lifted`` turns some of their constants into
    further hyperparameters, and ``example`` is one valid value of them all.

    A *point* is a vector of the free variables in unconstrained space, as ``layout`` orders them, and ``points``
    is a (points, parameters) array. A *score* is the gradient of a log-density with respect to the point.
    """

    #: Whether the scored terms sum to the log-likelihood.
    factorised = True

    def __init__(
        self,
        terms: Terms,
        graphs: list[Variable],
        lifted: Mapping[Variable, Variable],
        example: Hyper,
        groups: GroupLabels | None,
    ) -> None:
        self.layout, self.natural_layout = terms.layout, terms.natural_layout
        self.values, self.naturals = terms.values, terms.naturals
        #: The names of the free variables that are missing data.
        self.imputed = imputed(terms.model)
        self.hypers = [*terms.hypers.values(), *lifted.values()]
        self.start, self.example = join(terms.start, 0), example

        inputs = [*self.values, *self.naturals, *self.hypers]
        graphs = substitute(graphs, lifted, retype=True)
        self._elliptical = graphs[: len(terms.elliptical)]
        #: The other graphs before any rewrite: the prior's terms first, and then the scored ones.
        self.raw = graphs[len(terms.elliptical) :]
        for place, name in enumerate(terms.pointwise, start=len(terms.priors)):
            if name in terms.series and name not in terms.filtered:
                self.raw[place] = steps(self.raw[place], terms.series[name])
        #: Equal only for densities that compute the same function. This is the key for anything compiled.
        self.signature = signature(inputs, [*self._elliptical, *self.raw])

        simplified = iter(simplify(self.raw[: -len(self.values)]))
        self.priors = {name: next(simplified) for name in terms.priors}
        #: These terms sum to the log-likelihood.
        self.fitted = [next(simplified) for _ in terms.pointwise]
        self.backward = [next(simplified) for _ in terms.backward]
        self.deterministics = {name: next(simplified) for name in terms.deterministics}
        self.jacobian = next(simplified)
        self.forward = self.raw[-len(self.values) :]

        self._fitted = self.program(self.fitted)
        self.observations: Observations = find_observations(terms, self._fitted(*terms.start, *example), groups)
        # The terms of the prior that hold no hyperparameter are computed once for all candidates.
        swept = [x for x in self.priors.values() if depends([x], self.hypers)]
        self._swept = self.program([total(swept)])
        self._fixed = self.program([total([x for x in self.priors.values() if x not in swept])])
        self._single_priors: dict[str, Program] = {}
        self._backward = self.program(self.backward)
        self._forward = Program([*self.naturals, *self.hypers], self.forward)

        self.derived_layout, self.derived = self._trackable(terms)
        self._tracked = self.program(self.backward + self.derived)

        free, transforms = terms.model.free_RVs, terms.model.rvs_to_transforms
        sizes = [item.size for item in self.layout.entries]
        #: (parameters,) masks of the angles, and of the whole numbers.
        self.periodic = np.repeat([_is_circular(transforms[rv]) for rv in free], sizes)
        self.discrete = np.repeat([not rv.dtype.startswith("float") for rv in free], sizes)
        #: A mask of the logs and logits, whose variables are positive.
        self.positive = np.repeat([isinstance(transforms[rv], LogTransform | LogOddsTransform) for rv in free], sizes)
        #: By name, the inputs that are the logs of their variables.
        self.on_log_scale = {rv.name: x for rv, x in zip(free, self.values) if isinstance(transforms[rv], LogTransform)}

    def _trackable(self, terms: Terms) -> tuple[Layout, list[Variable]]:
        """Return the layout and the graphs of the Deterministics to track.

        They are the small ones that are the same function of a point for all candidates that share a fit.
        """
        prior_only = [x for x in self.hypers if not depends(self.fitted + self.backward, [x])]
        common = {name: graph for name, graph in self.deterministics.items() if not depends([graph], prior_only)}
        at_start = self.program(list(common.values()))(*terms.start, *self.example)
        small = {name: value for name, value in zip(common, at_start) if value.size <= MAX_TRACKED}
        layout = Layout(tuple(entry(terms.model, name, value) for name, value in small.items()))
        return layout, [common[name] for name in small]

    def program(self, outputs: Sequence[Variable], more: Sequence[Variable] = ()) -> Program:
        """Return the graphs as a function of the point, the hyperparameters and any further inputs in ``more``."""
        return Program([*self.values, *self.hypers, *more], outputs)

    def weighted(self, weights: Sequence[Variable]) -> list[Variable]:
        """Return the graphs of the log-likelihood terms, each multiplied by its observation's weight.

        The weights have the shapes of the scored terms.
        """
        return [weight * term for weight, term in zip(weights, self.fitted)]

    @property
    def smooth(self) -> bool:
        """Whether the posterior is a density on the whole real space: no parameter is discrete or an angle."""
        return not (self.discrete.any() or self.periodic.any())

    def by_variable(self, points: np.ndarray, hyper: Hyper) -> list[np.ndarray]:
        """Return the pointwise log-likelihood of each scored variable at each point, in that variable's shape."""
        return self._fitted.map(self.layout.split(points), hyper)

    def log_likelihood_by_point(self, points: np.ndarray, hyper: Hyper) -> np.ndarray:
        """Return each observation's log-likelihood at each point, as (points, observations), ignoring any groups."""
        return join(self.by_variable(points, hyper))

    def log_likelihood(self, points: np.ndarray, hyper: Hyper) -> np.ndarray:
        """Return each unit's log-likelihood at each point, as (points, units).

        Callers pass the points in :func:`chunks`.
        """
        return self.observations.by_unit(self.log_likelihood_by_point(points, hyper))

    def total_log_likelihood(self, points: np.ndarray, hyper: Hyper) -> np.ndarray:
        """Return the log-likelihood of all the scored data at each point, as (points,)."""
        rows = chunks(len(points), self.observations.layout.size)
        return np.concatenate([self.log_likelihood(points[part], hyper).sum(1) for part in rows])

    def on_splits(
        self, points: np.ndarray, hyper: Hyper, splits: Splits, units: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the log-likelihood of what each fold drops, (points, folds), and of each test, (points, tests).

        Both are given the fold's training data. ``units`` is ``log_likelihood``, if known. No unit counts as
        less than ``FLOOR``.
        """
        observations = self.observations
        if units is not None and observations.group_of is None:
            terms = units
        else:
            terms = self.log_likelihood_by_point(points, hyper)
        # This is false for NaN too.
        in_range = terms.min() * terms.shape[1] > FLOOR and terms.max() < np.inf
        if not in_range:
            terms = np.where(np.isfinite(terms), terms.clip(min=_IMPOSSIBLE), _IMPOSSIBLE)
            # The terms of a unit below the floor shrink in proportion, until they sum to it.
            shrinkage = FLOOR / observations.by_unit(terms).clip(max=FLOOR)
            terms *= shrinkage[:, observations.unit_of]
        return splits.dropped(terms), terms[:, splits.tested]

    def log_prior(self, points: np.ndarray, hypers: Sequence[Hyper]) -> np.ndarray:
        """Return each candidate's log prior at each point, as (candidates, points).

        This is everything in the log posterior but the scored terms, so it includes the Jacobian of the transforms.
        """
        result = np.empty((len(hypers), len(points)))
        alike = [(program, _rows_alike(hypers, places)) for places, program in self._swept_by_hyperparameters.items()]
        for part in chunks(len(points), self.layout.size):
            values = self.layout.split(points[part])
            result[:, part] = self._fixed.map(values, hypers[0])[0]
            for program, rows_by_value in alike:
                for rows in rows_by_value:
                    result[rows, part] += program.map(values, hypers[rows[0]])[0]
        return np.nan_to_num(result, copy=False, nan=-np.inf, posinf=-np.inf, neginf=-np.inf)

    def log_prior_ratios(self, points: np.ndarray, hypers: Sequence[Hyper]) -> np.ndarray:
        """Return each candidate's log prior minus that of the first, as (candidates, points).

        Only the terms in which the candidates differ are computed.
        """
        result, values = np.zeros((len(hypers), len(points))), self.layout.split(points)
        for places, program in self._swept_by_hyperparameters.items():
            if len(rows_by_value := _rows_alike(hypers, places)) > 1:
                for rows in rows_by_value:
                    result[rows] += program.map(values, hypers[rows[0]])[0]
        return np.nan_to_num(result - result[0], nan=-np.inf, posinf=-np.inf, neginf=-np.inf)

    @cached_property
    def _swept_by_hyperparameters(self) -> dict[tuple[int, ...], Program]:
        """Programs that each sum the prior terms that depend on one set of hyperparameters, by that set's positions.

        Each is computed once for all the candidates that agree in them, as most do when one prior is varied at a time.
        """
        terms: dict[tuple[int, ...], list[Variable]] = {}
        for name, term in self.priors.items():
            if places := self.hypers_of_priors[name]:
                terms.setdefault(places, []).append(term)
        if len(terms) == 1:
            return dict.fromkeys(terms, self._swept)
        with building():
            return {places: self.program([total(own)]) for places, own in terms.items()}

    @cached_property
    def hypers_of_priors(self) -> dict[str, tuple[int, ...]]:
        """By name, the positions of the hyperparameters on which each term of the prior depends."""
        inputs = {name: set(ancestors([term])) for name, term in self.priors.items()}
        return {name: tuple(place for place, x in enumerate(self.hypers) if x in own) for name, own in inputs.items()}

    def log_prior_of(self, name: str, points: np.ndarray, hyper: Hyper) -> np.ndarray:
        """Return one variable's log prior at each point, as (points, 1). That of a log has no Jacobian."""
        if name not in self._single_priors:
            with building():
                jacobian = self.on_log_scale[name].sum() if name in self.on_log_scale else 0
                self._single_priors[name] = self.program([self.priors[name] - jacobian])
        return self._flat(self._single_priors[name], points, hyper)

    def log_prior_at(self, points: np.ndarray, hypers: Sequence[np.ndarray]) -> np.ndarray:
        """Return the log prior at each point, under the matching row of the stacked hyperparameters, as (points,)."""
        values = self.layout.split(points)
        [swept] = self._swept.map(values, hypers, over=(0, 1))
        [fixed] = self._fixed.map(values, hypers, over=(0, 1))
        return swept + fixed

    @cached_property
    def _prior_by_entry(self) -> Program:
        """The terms of the prior before their sums, with an entry for each independent draw."""
        sums = self.raw[: len(self.priors)]
        with building():
            return self.program(
                simplify([x.owner.inputs[0] if x.owner and isinstance(x.owner.op, Sum) else x for x in sums])
            )

    def log_prior_by_entry(self, points: np.ndarray, hyper: Hyper) -> np.ndarray:
        """Return the terms of the log prior at each point before they are summed, as (points, ``prior_entries``)."""
        return join(self._prior_by_entry.map(self.layout.split(points), hyper))

    @cached_property
    def prior_entries(self) -> int:
        """The number of terms in the log prior before they are summed."""
        return sum(x.size for x in self._prior_by_entry(*self.layout.split(self.start), *self.example))

    @cached_property
    def _rounding_errors(self) -> Program:
        """A program for the change in the log posterior when its sums are rounded differently.

        It gives two such changes, since one may be zero by chance where few digits are left.
        """
        with building():
            whole = total([*self.priors.values(), *self.fitted])
            return self.program([whole - rounded_otherwise([whole], self.values, seed)[0] for seed in range(2)])

    def rounding(self, points: np.ndarray, hyper: Hyper) -> np.ndarray:
        """Estimate the rounding error of the log posterior at each point, in nats, as (points, 1)."""
        return np.abs(self._flat(self._rounding_errors, points, hyper)).max(axis=1, keepdims=True) / (LAST_PLACES / 4)

    def natural(self, points: np.ndarray, hyper: Hyper) -> list[np.ndarray]:
        """Transform unconstrained points to the free variables on their own scale, with an array for each variable."""
        return self._backward.map(self.layout.split(points), hyper)

    def tracked(self, points: np.ndarray, hyper: Hyper) -> np.ndarray:
        """Return a row for each point, with the free variables on their own scale and then the small Deterministics."""
        return self._flat(self._tracked, points, hyper)

    def unconstrained(self, naturals: np.ndarray, hyper: Hyper) -> np.ndarray:
        """Transform rows of the free variables on their own scale to unconstrained (points, parameters)."""
        return join(self._forward.map(self.natural_layout.split(naturals), hyper))

    def _flat(self, program: Program, points: np.ndarray, hyper: Hyper) -> np.ndarray:
        """Evaluate a program at the points in chunks, and lay its outputs end to end, as (points, entries)."""
        rows = chunks(len(points), max(self.observations.layout.size, self.layout.size))
        return np.concatenate([join(program.map(self.layout.split(points[part]), hyper)) for part in rows])

    def _differentiate(self, cost: Variable, inputs: Sequence[Variable]) -> Program | None:
        """The gradient of a scalar, or None if the model is discrete or PyTensor cannot derive it."""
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
        """Whether both the log-likelihood and the log prior have a gradient in the point."""
        return self._likelihood_score is not None and self._prior_score is not None

    @cached_property
    def slow(self) -> bool:
        """Whether the log-density or its gradient is costly to evaluate.

        It is if each point needs a loop, a call of Python code, or the factorisation of a large matrix.
        """
        terms = [*self.priors.values(), *self.fitted]
        scores: list[Variable] = []
        is_simple = all(map(has_simple_gradient, _downstream(terms, self.values)[0]))
        if not (is_simple or self.discrete.any()):
            with building(), contextlib.suppress(*NO_DERIVATIVE):
                scores = plain_gradient(total(terms), self.values)
        nodes, varying = _downstream([*terms, *scores], self.values)
        if any(map(is_slow, nodes)):
            return True
        matrices = [node.inputs[0] for node in nodes if is_factorisation(node) and node.inputs[0] in varying]
        sizes = self.program([x.size for x in matrices])(*self.layout.split(self.start), *self.example)
        return any(size > _SMALL_MATRIX for size in sizes)

    @property
    def cheap_scores(self) -> bool:
        """Whether the gradients of the log prior and log-likelihood exist and are cheap.

        At tens of thousands of points they then cost little beside a fit. This is never decided by timing.
        """
        return self.differentiable and not self.slow

    def likelihood_score(self, points: np.ndarray, hyper: Hyper) -> np.ndarray:
        """The gradient of the total log-likelihood at each point."""
        assert self._likelihood_score is not None
        return self._flat(self._likelihood_score, points, hyper)

    def prior_score(self, points: np.ndarray, hyper: Hyper) -> np.ndarray:
        """The gradient of the log prior at each point."""
        assert self._prior_score is not None
        rows = chunks(len(points), self.layout.size)
        return np.concatenate([join(self._prior_score.map(self.layout.split(points[part]), hyper)) for part in rows])

    @cached_property
    def _hyper_score(self) -> Program | None:
        return self._differentiate(total(list(self.priors.values())), self.hypers)

    def hyper_gradient(self, points: np.ndarray, weights: np.ndarray, hyper: Hyper) -> list[np.ndarray]:
        """The weighted sum over points of the log prior's gradient in the hyperparameters."""
        if self._hyper_score is None:
            raise ValueError("PyTensor cannot differentiate the prior in these keys. Use select_prior.")
        slopes = self._hyper_score.map(self.layout.split(points), hyper)
        return [np.tensordot(weights, np.nan_to_num(slope), axes=1) for slope in slopes]
