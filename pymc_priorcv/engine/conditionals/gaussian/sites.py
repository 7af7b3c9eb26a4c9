"""Write each term of a likelihood as a function of one entry of a linear predictor.

The graphs only suggest such a form, so each suggestion is then checked on numbers.
"""

import contextlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytensor.tensor as pt

from pymc_priorcv.core.aliases import Variable
from pymc_priorcv.core.errors import NotLatentError
from pymc_priorcv.model.density.joint import Density, Hyper
from pymc_priorcv.model.graph.degrees import bottlenecks, degrees
from pymc_priorcv.model.graph.program import fix_shapes
from pymc_priorcv.model.graph.rewrites import indexed_first, placeholder, simplify, substitute, unchecked

#: Checks are made this far from the model's start, whose zeros and ties could hide a dependence.
_JITTER = 0.05
#: A polynomial is checked on steps of both these lengths. The long ones reach kinks and limits that are far out.
_STEPS = (0.7, 300)
#: A difference is rounding if it is below this share of the values, plus the second number.
_RELATIVE_ROUNDING, _ABSOLUTE_ROUNDING = 1e-8, 1e-12
#: A term is read at predictors of these sizes, where any usual link is finite. The other entries may move it by
#: only the last number, as a share.
_MODERATE, _UNMOVED = (0.2, 2), 1e-11
#: Concavity is checked at these predictors, which are close together near zero and reach about ±400,000.
_CONCAVITY_GRID = np.sinh(np.linspace(-16, 16, 41)) / 10
#: A slope may rise by this share of itself, since a straight tail's slope is noisy that far out.
_SLOPE_NOISE = 1e-4


@dataclass(frozen=True)
class Site:
    """Terms that are each a function of one entry of ``predictor``. In ``graph``, ``stand_in`` takes its place."""

    predictor: Variable
    stand_in: Variable
    graph: Variable
    #: Whether the terms are quadratic in the predictor, and whether they are concave.
    gaussian: bool
    concave: bool

    @property
    def size(self) -> int:
        return int(np.prod(self.stand_in.type.shape))


class Graphs:
    """Simplifies a density's graphs, and checks their form numerically at a point near the model's start."""

    def __init__(self, density: Density, hyper: Hyper, start: np.ndarray) -> None:
        self.density, self.hyper = density, hyper
        self.rng = np.random.default_rng(0)
        jitter = _JITTER * self.rng.normal(size=len(start))
        self.start = start + np.where(density.discrete, 0, jitter)

    def _arguments(self, point: np.ndarray) -> list[np.ndarray]:
        return [*self.density.layout.split(point), *self.hyper]

    def fixed(self, graphs: Sequence[Variable]) -> list[Variable]:
        """The graphs with constant shapes."""
        return fix_shapes([*self.density.values, *self.density.hypers], graphs, self._arguments(self.start))

    def simplified(self, raw: Sequence[Variable]) -> list[Variable]:
        """Return the graphs simplified, with constant shapes, and without PyMC's checks of parameters.

        Those checks would spoil every term when one fails.
        """
        if not raw:
            return []
        return self.fixed(simplify(indexed_first(unchecked(raw))))

    def _shape_at_start(self, graph: Variable) -> tuple[int, ...]:
        return self.density.program([graph])(*self._arguments(self.start))[0].shape

    def _terms_at(self, graph: Variable, stand_in: Variable, predictors: Iterable[Any]) -> np.ndarray:
        """Evaluate the graph at some values of its stand-in, each a scalar or a flat array: (predictors, terms)."""
        program, arguments = self.density.program([graph], [stand_in]), self._arguments(self.start)
        shaped = (np.resize(predictor, stand_in.type.shape) for predictor in predictors)
        return np.array([program(*arguments, predictor)[0].ravel() for predictor in shaped])

    def is_polynomial(self, graph: Variable, x: Sequence[Variable], degree: int) -> bool:
        """Whether the graph has at most this degree in x: differences of one order more vanish along random lines."""
        if degrees([graph], x).get(graph, 0) > degree:
            return False
        density, program = self.density, self.density.program([graph])
        in_x = np.repeat([value in x for value in density.values], [entry.size for entry in density.layout.entries])
        for step in _STEPS:
            direction = in_x * self.rng.normal(size=len(in_x))
            line = self.start + step * np.arange(-1, degree + 1)[:, None] * direction
            values = np.array([program(*self._arguments(point))[0] for point in line])
            if not _highest_difference_vanishes(values):
                return False
        return True

    def site(self, term: Variable, x: Sequence[Variable]) -> Site | None:
        """Write a term as a :class:`Site`, or return None if it has no such form.

        The predictor is the earliest variable of its graph that is linear in x and that it reads entry by entry.
        """
        shape = self._shape_at_start(term)
        degree = degrees([term], x)
        if term not in degree:  # It does not depend on x, so any predictor will do.
            return Site(pt.zeros(shape), placeholder(np.zeros(shape)), term, gaussian=True, concave=True)
        for predictor in bottlenecks(term, x):
            if degree[predictor] != 1:
                continue
            site = self._site_through(predictor, term, shape, x)
            if site is not None:
                return site
        return None

    def _site_through(
        self, predictor: Variable, term: Variable, term_shape: tuple[int, ...], x: Sequence[Variable]
    ) -> Site | None:
        """Return the term as a site with this predictor, or None if the shapes or numerical checks rule that out."""
        shape = self._shape_at_start(predictor)
        broadcasts = len(shape) == len(term_shape) and all(own in (1, full) for own, full in zip(shape, term_shape))
        if not broadcasts and np.prod(shape) != np.prod(term_shape):
            return None
        stand_in = placeholder(np.zeros(term_shape if broadcasts else shape))
        # Any of these errors means that the stand-in's shape does not fit the rest of the graph.
        with contextlib.suppress(ValueError, TypeError, AssertionError, IndexError):
            [graph] = substitute([term], {predictor: stand_in}, retype=True)
            if self._is_entrywise(graph, stand_in) and self.is_polynomial(predictor, x, 1):
                gaussian = self._is_quadratic(graph, stand_in)
                if not gaussian and self._seems_flat(graph, stand_in):
                    return None
                if shape != stand_in.type.shape:
                    predictor = pt.broadcast_to(predictor, stand_in.type.shape)
                return Site(predictor, stand_in, graph, gaussian, concave=gaussian or self._is_concave(graph, stand_in))
        return None

    def _is_entrywise(self, graph: Variable, stand_in: Variable) -> bool:
        """Whether each term reads its own entry alone, and is finite for either sign of it.

        Where a positive and a negative predictor are mixed, the terms must mix in the same way.
        """
        size = int(np.prod(stand_in.type.shape))
        low, high = _MODERATE
        positive, negative = self.rng.uniform(low, high, size), self.rng.uniform(-high, -low, size)
        masks = _separating_masks(size)
        values = self._terms_at(graph, stand_in, [positive, negative, *np.where(masks, positive, negative)])
        if values.shape[1] != size or not np.isfinite(values).all():
            return False
        at_positive, at_negative, at_mixtures = values[0], values[1], values[2:]
        return np.allclose(at_mixtures, np.where(masks, at_positive, at_negative), rtol=_UNMOVED, atol=0)

    def _is_quadratic(self, graph: Variable, stand_in: Variable) -> bool:
        if degrees([graph], [stand_in])[graph] > 2:
            return False
        four_points = np.arange(-1.0, 3)
        return all(_highest_difference_vanishes(self._terms_at(graph, stand_in, step * four_points)) for step in _STEPS)

    def _seems_flat(self, graph: Variable, stand_in: Variable) -> bool:
        """Whether the terms are the same far out on both sides and near zero, as beside a narrow bump."""
        values = self._terms_at(graph, stand_in, _CONCAVITY_GRID[[0, len(_CONCAVITY_GRID) // 2, -1]])
        return bool((np.abs(values - values[0]) <= _RELATIVE_ROUNDING * np.abs(values[0])).all())

    def _is_concave(self, graph: Variable, stand_in: Variable) -> bool:
        """Whether no term's slope rises from a finite value, along the grid."""
        values = self._terms_at(graph, stand_in, _CONCAVITY_GRID)
        slopes = np.diff(values, axis=0) / np.diff(_CONCAVITY_GRID)[:, None]
        rises = np.diff(slopes, axis=0) > _SLOPE_NOISE * np.abs(slopes[1:]) + _ABSOLUTE_ROUNDING
        return not (rises & np.isfinite(slopes[:-1])).any()


def _separating_masks(size: int) -> np.ndarray:
    """Return (masks, size) masks such that any two entries differ in some mask.

    They are each binary digit of the entries' indices, and its complement.
    """
    digits = np.arange(max(1, size - 1).bit_length())
    masks = ((np.arange(size) >> digits[:, None]) & 1).astype(bool)
    return np.concatenate([masks, ~masks])


def _highest_difference_vanishes(values: np.ndarray) -> bool:
    """Whether m values along the first axis lie on a polynomial of degree m - 2, but for rounding."""
    difference = np.diff(values, len(values) - 1, axis=0)
    return bool((np.abs(difference) <= _RELATIVE_ROUNDING * np.abs(values).max(0) + _ABSOLUTE_ROUNDING).all())


def sites_of(graphs: Graphs, terms: Iterable[tuple[Variable, str]], x: Sequence[Variable]) -> list[Site]:
    """The site of each named term that is not empty. Raises NotLatentError for a term that has none."""
    sites = []
    for term, name in terms:
        site = graphs.site(term, x)
        if site is None:
            raise NotLatentError(f"{name!r} does not depend on it through one unbounded linear predictor")
        if site.size:
            sites.append(site)
    return sites
