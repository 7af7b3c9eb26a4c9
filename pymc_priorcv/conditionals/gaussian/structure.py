"""Find the variables x that are Gaussian given the rest, and the linear predictor of each term."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.tensor.basic import Join
from pytensor.tensor.math import Sum

from ...aliases import Variable
from ...errors import NotLatentError, listing
from ...model.candidate import Candidate
from ...model.density.domain import feasible_start
from ...model.density.joint import Density, Theta, plain_gradient, total
from ...model.graph.degrees import bottlenecks, degrees
from ...model.graph.program import Program, building, fix_shapes
from ...model.graph.rewrites import depends, placeholder, simplify, substitute, unchecked

#: Priors that are not Normal but log-concave, and so can be treated as further terms of the likelihood.
_SITE_PRIORS = (pm.Laplace.rv_type, pm.Logistic.rv_type)


@dataclass(frozen=True)
class Site:
    """Terms that are each a function of one entry of ``predictor``. In ``graph``, ``stand_in`` takes its place."""

    predictor: Variable
    stand_in: Variable
    graph: Variable
    gaussian: bool
    concave: bool

    @property
    def size(self) -> int:
        return int(np.prod(self.stand_in.type.shape))


class Graphs:
    """A density's terms at fixed shapes, and a point at which to check what the graphs suggest."""

    def __init__(self, density: Density, theta: Theta, start: np.ndarray) -> None:
        self.density, self.theta, self.rng = density, theta, np.random.default_rng(0)
        self.start = start + 0.05 * self.rng.normal(size=len(start)) * ~density.discrete

    def fixed(self, graphs: Sequence[Variable]) -> list[Variable]:
        density = self.density
        return fix_shapes([*density.values, *density.thetas], graphs, [*density.layout.split(self.start), *self.theta])

    def bare(self, raw: Sequence[Variable]) -> list[Variable]:
        """Without PyMC's checks of parameters, which spoil every term when one fails."""
        return self.fixed(simplify(unchecked(raw))) if raw else []

    def at(self, graph: Variable, stand_in: Variable | None = None, rows: Iterable[Any] = ()) -> np.ndarray:
        """The graph at the start; or, flat, for each of some values of a stand-in."""
        program = self.density.program([graph], [] if stand_in is None else [stand_in])
        args = [*self.density.layout.split(self.start), *self.theta]
        if stand_in is None:
            return program(*args)[0]
        return np.array([program(*args, np.resize(row, stand_in.type.shape))[0].ravel() for row in rows])

    def is_polynomial(self, graph: Variable, x: Sequence[Variable], degree: int) -> bool:
        """Whether differences of one order more vanish, along a short and a long random line."""
        if degrees([graph], x).get(graph, 0) > degree:
            return False
        density, program = self.density, self.density.program([graph])
        moving = np.repeat([value in x for value in density.values], [e.size for e in density.layout.entries])
        for scale in (0.7, 300):
            line = self.start + np.arange(-1, degree + 1)[:, None] * scale * moving * self.rng.normal(size=len(moving))
            if not _vanish(np.array([program(*density.layout.split(point), *self.theta)[0] for point in line])):
                return False
        return True

    def site(self, bare: Variable, x: Sequence[Variable]) -> Site | None:
        """The term as a function of the earliest linear variable that it reads entry by entry."""
        shape = self.at(bare).shape
        degree = degrees([bare], x)
        if bare not in degree:
            return Site(pt.zeros(shape), placeholder(np.zeros(shape)), bare, True, True)
        for predictor in (node for node in bottlenecks(bare, x) if degree[node] == 1):
            own = self.at(predictor).shape
            spreads = len(own) == len(shape) and all(a in (1, b) for a, b in zip(own, shape))
            if not spreads and np.prod(own) != np.prod(shape):
                continue
            stand_in = placeholder(np.zeros(shape if spreads else own))
            with contextlib.suppress(ValueError, TypeError, AssertionError, IndexError):  # Its shape does not fit.
                [graph] = substitute([bare], {predictor: stand_in}, retype=True)
                if self._is_entrywise(graph, stand_in) and self.is_polynomial(predictor, x, 1):
                    full = pt.broadcast_to(predictor, stand_in.type.shape) if own != stand_in.type.shape else predictor
                    return Site(full, stand_in, graph, *self._shape_of(graph, stand_in))
        return None

    def _is_entrywise(self, graph: Variable, stand_in: Variable) -> bool:
        """Whether each term reads its own entry alone, and is finite for either sign of it."""
        size = int(np.prod(stand_in.type.shape))
        first, second = self.rng.uniform(0.2, 2, size), self.rng.uniform(-2, -0.2, size)
        masks = np.arange(size) >> np.arange(max(1, size - 1).bit_length())[:, None] & 1
        masks = np.r_[masks, 1 - masks].astype(bool)
        values = self.at(graph, stand_in, [first, second, *np.where(masks, first, second)])
        if values.shape[1] != size or not np.isfinite(values).all():
            return False
        return np.allclose(values[2:], np.where(masks, *values[:2]), rtol=1e-11, atol=0)

    def _shape_of(self, graph: Variable, stand_in: Variable) -> tuple[bool, bool]:
        """Whether the terms are quadratic, and whether they are concave."""
        if degrees([graph], [stand_in])[graph] <= 2:
            lines = (self.at(graph, stand_in, np.arange(-1.0, 3) * scale) for scale in (0.7, 300))
            if all(map(_vanish, lines)):
                return True, True
        line = np.sinh(np.linspace(-16, 16, 41)) / 10
        slopes = np.diff(self.at(graph, stand_in, line), axis=0) / np.diff(line)[:, None]
        return False, not (np.diff(slopes, axis=0) > 1e-4 * np.abs(slopes[1:]) + 1e-12)[np.isfinite(slopes[:-1])].any()


def _vanish(values: np.ndarray) -> bool:
    """Whether the highest difference along the first axis is rounding."""
    return bool((np.abs(np.diff(values, len(values) - 1, axis=0)) <= 1e-8 * np.abs(values).max(0) + 1e-12).all())


class Structure:
    """A density as a latent Gaussian model. Raises NotLatentError where it is none.

    ``latent`` and ``outer`` are the places of x and of the other parameters in a point. Imputed values
    that nothing depends on are in neither: they integrate to one. The scored ``sites`` come first.
    """

    def __init__(self, candidate: Candidate) -> None:
        density, model = candidate.density, candidate.variant.terms.model
        start, blamed = feasible_start(density, candidate.theta)
        if start is None:
            raise NotLatentError(f"the log-likelihood of {listing(blamed)} is NaN or infinite")
        self.density, self.start, self.graphs = density, start, Graphs(density, candidate.theta, start)
        graphs, values = self.graphs, dict(zip((rv.name for rv in model.free_RVs), density.values))
        first, last = len(density.priors), len(density.priors) + len(density.fitted)
        terms = candidate.variant.terms
        pieces = [
            (piece, name)
            for name, raw in zip(terms.pointwise, density.raw[first:last])
            for piece in (_unjoined(unchecked([raw])[0]) if name in terms.series else [raw])
        ]
        fixed = graphs.bare([*density.raw[:first], *(x for x, _ in pieces), *density.raw[last : last + len(values)]])
        priors, self._scored = dict(zip(density.priors, fixed)), fixed[first : -len(values)]
        self._names = dict(zip(self._scored, (name for _, name in pieces)))
        idle = [
            name
            for name, value in values.items()
            if name.endswith("_unobserved")
            and not depends([*self._scored, *(term for other, term in priors.items() if other != name)], [value])
        ]
        self._priors = {name: term for name, term in priors.items() if name not in idle}
        rough = [rv.name for rv in model.free_RVs if type(getattr(rv.owner.op, "core_op", rv.owner.op)) in _SITE_PRIORS]
        unsummed = {
            name: raw.owner.inputs[0] if isinstance(raw.owner.op, Sum) else raw
            for name, raw in zip(density.priors, density.raw)
            if name in [*rough, *(rv.name for rv in model.observed_RVs)]
        }
        self._unsummed = dict(zip(unsummed, graphs.bare(list(unsummed.values()))))

        places = dict(zip(values, (np.arange(part.start, part.stop) for part in density.layout.slices)))
        used = [name for name in values if name not in idle]
        if whole := [name for name in used if (density.discrete | density.periodic)[places[name]].any()]:
            raise NotLatentError(f"{listing(map(repr, whole))} is discrete or circular")
        linear = [
            name
            for name, own_scale in zip(values, fixed[-len(values) :])
            if name in used and degrees([own_scale], [values[name]]).get(own_scale) == 1
        ]
        joint: tuple = ([], [], [], dict.fromkeys(used, "the likelihood is one joint term"))
        parts = self._largest({name: values[name] for name in linear}, places) if density.factorised else joint
        chosen, self.sites, self._quadratic, self.obstacles = parts
        self.outer_names = [name for name in used if name not in chosen]
        self.obstacles |= {name: "it has a bounded prior" for name in used if name not in linear}
        if not chosen and density.factorised:
            reasons = listing((f"{name!r}: {why}" for name, why in self.obstacles.items()), 3)
            raise NotLatentError(f"no variable is Gaussian given the rest ({reasons})")
        self.x = [values[name] for name in values if name in chosen]
        self.latent, self.outer, self.idle = (
            np.concatenate([np.zeros(0, int), *(places[name] for name in values if name in names)])
            for names in (chosen, self.outer_names, idle)
        )

    def follows_idle(self, quantities: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """The columns of a (points, quantities) function that depend on imputed values, which are never drawn."""
        if not len(self.idle):
            return np.zeros(0, int)
        points = np.tile(self.graphs.start, (2, 1))
        points[1, self.idle] += 1
        before, after = quantities(points)
        return np.flatnonzero(~np.isclose(before, after, 0, 0, equal_nan=True))

    def _largest(self, values: dict[str, Variable], places: dict[str, np.ndarray]) -> tuple:
        """Take variables into x, the largest first. Gives their names, the sites, x's prior, and the obstacles."""
        obstacles = {}
        for name, value in values.items():
            own = self._priors[name]
            if name not in self._unsummed and degrees([own], [value]).get(own, 0) > 2:
                obstacles[name] = "its prior is not Normal"
        names = sorted((name for name in values if name not in obstacles), key=lambda name: -len(places[name]))
        with contextlib.suppress(NotLatentError):
            return names, *self._split([values[name] for name in names]), obstacles
        chosen: list[str] = []
        parts: tuple = ([], [])
        for name in names:
            try:
                parts = self._split([values[other] for other in [*chosen, name]])
                chosen.append(name)
            except NotLatentError as error:
                obstacles[name] = str(error)
        return chosen, *parts, obstacles

    def _split(self, x: list[Variable]) -> tuple[list[Site], list[Variable]]:
        """The sites, and the terms of x's Gaussian prior."""
        quadratic, unscored = [], {}
        for name, bare in self._priors.items():
            if not depends([bare], x):
                continue
            if self.graphs.is_polynomial(bare, x, 2):
                quadratic.append(bare)
            elif name in self._unsummed:
                unscored[self._unsummed[name]] = name
            else:
                raise NotLatentError(f"the density of {name!r} is not Gaussian in it")
        return sites_of(
            self.graphs, [*((term, self._names[term]) for term in self._scored), *unscored.items()], x
        ), quadratic

    @cached_property
    def prior(self) -> Program:
        """x's Gaussian log prior; then, for a check, the true value of all the terms that differ between nodes."""
        inner = [self.density.priors[name] for name, term in self._priors.items() if depends([term], self.x)]
        return self.density.program([total(self._quadratic), total([*inner, *self.density.fitted])])

    @cached_property
    def prior_slope(self) -> Program:
        with building():
            slopes = self.graphs.fixed(plain_gradient(total(self._quadratic), self.x))
        return self.density.program(slopes)

    @cached_property
    def outer_prior(self) -> Program:
        """The terms that x does not enter."""
        outer = [self.density.priors[name] for name, term in self._priors.items() if not depends([term], self.x)]
        return self.density.program([total(outer)])


def _unjoined(steps: Variable) -> list[Variable]:
    """The stretches of one series' steps. Its start and the rest have different formulas."""
    if steps.ndim == 1 and isinstance(steps.owner and steps.owner.op, Join):
        return [piece for part in steps.owner.inputs if part.ndim for piece in _unjoined(part)]
    return [steps]


def sites_of(graphs: Graphs, terms: Iterable[tuple[Variable, str]], x: Sequence[Variable]) -> list[Site]:
    sites = []
    for term, name in terms:
        if (site := graphs.site(term, x)) is None:
            raise NotLatentError(f"{name!r} does not depend on it through one unbounded linear predictor")
        sites += [site] * bool(site.size)
    return sites
