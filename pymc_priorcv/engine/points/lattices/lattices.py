"""Quadrature over the outer parameters: the nodes of some lattices, solved for one family or a few similar ones.

A family's candidates differ only in the prior of the outer parameters, and share every solve. A node θ has the
weight p(θ) p(y | θ) × volume, where the volume is the inverse of the density of nodes there.

Where solves are cheap, most of a family's cost is the handling of small arrays. So neighbours share their nodes, and
are solved and scored together. The *points* are then each family's nodes in turn, and a candidate has weight only at
those of its own family.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy import sparse

from pymc_priorcv.core import policy
from pymc_priorcv.core.criteria import Basis
from pymc_priorcv.engine.conditionals.base import Conditional, Solution
from pymc_priorcv.engine.points.base import Points, PointTerms, Review, Sample
from pymc_priorcv.engine.points.posteriors import Posteriors
from pymc_priorcv.engine.points.solved import Solved
from pymc_priorcv.model.candidate import Candidate
from pymc_priorcv.numerics import tails
from pymc_priorcv.numerics.frames import Frame
from pymc_priorcv.numerics.latent.cubature import Lattice
from pymc_priorcv.numerics.latent.designs import scatter

from . import coverage, samples, trials
from .inner import InnerDraws, solve_with_draws
from .nodes import Nodes


@dataclass(eq=False)
class Lattices(Points):
    """Lattice nodes as weighted points. ``terms`` has the solutions at the ``nodes``, for each family in turn.

    Attributes
    ----------
    inner, extremes
        For each family: its draws of the inner parameters, and a few candidates whose priors span its own.
    uncovered
        Normal approximations to parts of ridges that were found, but for which no lattice could be afforded.
    cleared
        The trial nodes whose region proved to have no real mass.
    """

    terms: Solved
    nodes: Nodes
    inner: Sequence[InnerDraws]
    extremes: Sequence[Sequence[Candidate]]
    uncovered: Sequence[Frame] = ()
    cleared: Sequence[int] = ()
    #: The working candidates' log priors are kept, so that after a refinement only the new nodes are read.
    _log_priors: dict[Candidate, np.ndarray] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.conditional, self.example = self.terms.conditional, self.terms.candidate
        self.problem, self.name, self.lattices = self.conditional.problem, self.example.key, self.nodes.lattices
        self.count, self.dimensions = self.terms.outer.shape
        self.undrawn = self.conditional.undrawn

    @classmethod
    def laid(
        cls,
        conditional: Conditional,
        extremes: Sequence[Sequence[Candidate]],
        lattices: Sequence[Lattice],
        places: Sequence[np.ndarray] = (),
    ) -> Self:
        """Build the points by solving the nodes of some lattices, with trial nodes on their rays and at ``places``."""
        nodes, examples = (
            Nodes.of(lattices, [*trials.rays(conditional, extremes, lattices), *places]),
            _first(extremes),
        )
        solution, inner = solve_with_draws(conditional, examples, nodes.outer, _pairs_per_node(conditional, lattices))
        return cls(_solved(conditional, examples, nodes, solution), nodes, inner, extremes)

    def refined(self, lattices: Sequence[Lattice]) -> Self:
        """Return points for ``lattices``, which are these with some doubled and others appended.

        Only the new nodes are solved.
        """
        conditional, examples = self.conditional, _first(self.extremes)
        nodes = self.nodes.refined(lattices, trials.rays(conditional, self.extremes, lattices[len(self.lattices) :]))
        added = nodes.outer[len(self.nodes) :]
        solution, more = solve_with_draws(conditional, examples, added, _pairs_per_node(conditional, lattices))
        solution = Solution.joined([self.terms.raw, solution])
        if len(examples) > 1:
            numbers = np.arange(len(examples))
            family = np.append(numbers.repeat(len(self.nodes)), numbers.repeat(len(added)))
            solution = solution.take(np.argsort(family, kind="stable"))
        inner = [draws.followed_by(new) for draws, new in zip(self.inner, more)]
        terms = _solved(conditional, examples, nodes, solution)
        return replace(self, terms=terms, nodes=nodes, inner=inner, _log_priors=dict(self._log_priors))

    def with_terms(self, terms: PointTerms) -> Self:
        assert isinstance(terms, Solved)
        return replace(self, terms=terms)

    def moved_to(self, candidate: Candidate) -> Self:
        solution, inner = solve_with_draws(self.conditional, [candidate], self.nodes.outer, pairs=1)
        moved = type(self)(
            _solved(self.conditional, [candidate], self.nodes, solution), self.nodes, inner, [[candidate]]
        )
        moved.fit_size = self.fit_size
        return moved

    @cached_property
    def fit_size(self) -> float:  # type: ignore[override]
        return float(tails.effective_size(Posteriors(self, [self.example]).weights.values)[0])

    # --- Families.

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {self.conditional.family(example): number for number, example in enumerate(_first(self.extremes))}

    def family_of(self, candidates: Sequence[Candidate]) -> np.ndarray:
        """Return the index of each candidate's family, as (candidates,)."""
        if len(self.extremes) == 1:
            return np.zeros(len(candidates), int)
        return np.array([self._numbers[self.conditional.family(candidate)] for candidate in candidates])

    def by_family(self, values: np.ndarray) -> np.ndarray:
        """Reshape (points, ...) values to (families, nodes, ...)."""
        return values.reshape(len(self.extremes), len(self.nodes), *values.shape[1:])

    def by_node(self, values: np.ndarray) -> np.ndarray:
        """Reduce (rows, points) values to (rows, nodes). Each row must be zero outside one family, as weights are."""
        return values.reshape(len(values), len(self.extremes), -1).sum(axis=1)

    def of_family(self, number: int) -> Self:
        """The points of one family alone."""
        if len(self.extremes) == 1:
            return self
        extremes, own = self.extremes[number], self.by_family(np.arange(self.count))[number]
        terms = _solved(self.conditional, extremes[:1], self.nodes, self.terms.raw.take(own))
        return replace(self, terms=terms, inner=[self.inner[number]], extremes=[extremes])

    def apart(self, posteriors: Posteriors) -> Iterator[tuple[np.ndarray, Posteriors]]:
        if len(self.extremes) == 1:
            yield from super().apart(posteriors)
            return
        family = self.family_of(posteriors.candidates)
        for number in np.unique(family):
            rows = np.flatnonzero(family == number)
            yield rows, Posteriors(self.of_family(number), [posteriors.candidates[row] for row in rows.tolist()])

    # --- Weights, and the error of a weighted sum.

    def log_weights(self, candidates: Sequence[Candidate]) -> np.ndarray:
        family = self.family_of(candidates)
        log_evidence = self.by_family(self.terms.solution.log_evidence)[family]
        result = np.full((len(candidates), len(self.extremes), len(self.nodes)), -np.inf)
        result[np.arange(len(candidates)), family] = self.log_priors(candidates) + log_evidence + self.nodes.log_volumes
        return result.reshape(len(candidates), -1)

    def log_priors(self, candidates: Sequence[Candidate]) -> np.ndarray:
        """Return each candidate's log prior of the outer parameters at each node, as (candidates, nodes)."""
        known = [self._log_priors.get(candidate, np.zeros(0)) for candidate in candidates]
        result, first = np.empty((len(candidates), len(self.nodes))), min(map(len, known))
        result[:, :first] = [values[:first] for values in known]
        if first < len(self.nodes):
            result[:, first:] = self.conditional.outer_log_priors(candidates, self.nodes.outer[first:])
            for candidate, values in zip(candidates, result):
                if candidate in self._log_priors or len(self._log_priors) < policy.WORKING:
                    self._log_priors[candidate] = values
        return result

    def errors(self, influence: np.ndarray) -> np.ndarray:
        return self.nodes.errors(self.by_node(influence))

    def log_evidence(self, posteriors: Posteriors) -> tuple[np.ndarray, np.ndarray]:
        return posteriors.weights.log_total, self.errors(posteriors.weights.values)

    def review(self, posteriors: Posteriors, basis: Basis) -> Review:
        return coverage.review(self, posteriors, basis)

    # --- Draws of all the parameters.

    @cached_property
    def draws(self) -> np.ndarray:
        return np.concatenate([draws.values for draws in self.inner]) if len(self.inner) > 1 else self.inner[0].values

    @cached_property
    def _point_of_draw(self) -> np.ndarray:
        return np.concatenate([number * len(self.nodes) + draws.node for number, draws in enumerate(self.inner)])

    @cached_property
    def _shares(self) -> np.ndarray:
        """Each draw's share of its point's weight, as (draws,). The draws at a failed point have none."""
        shares = np.concatenate([draws.share for draws in self.inner])
        return np.where(self.terms.failed[self._point_of_draw], 0, shares)

    @property
    def locations(self) -> np.ndarray:
        return self.draws[np.searchsorted(self._point_of_draw, np.arange(self.count))]

    @cached_property
    def signs(self) -> list[np.ndarray]:
        """Whether each quantity is positive, and above its null value, at two antithetic draws of each point.

        There are two (points, 2 × quantities) masks: one at each point's first draw, and one at its opposite. The
        columns for being positive come first.
        """
        quantities = self.problem.quantities
        assert quantities is not None
        first = np.searchsorted(self._point_of_draw, np.arange(self.count))
        opposite = first + np.bincount(self._point_of_draw) // 2
        values = [quantities.at(self.example, self.draws[rows]) for rows in (first, opposite)]
        return [np.hstack([own > 0, own > quantities.null]) for own in values]

    def draw_weights(self, weights: np.ndarray) -> np.ndarray:
        result = weights[:, self._point_of_draw] * self._shares
        return result / result.sum(axis=1, keepdims=True)

    def draw_log_weights(self, logs: np.ndarray) -> np.ndarray:
        return logs[:, self._point_of_draw] + np.log(self._shares)

    def draw_means(self, weights: np.ndarray, values: np.ndarray) -> np.ndarray:
        sound = np.where(self.terms.failed, 0, weights)
        return sound @ (self._averaging @ values) / sound.sum(axis=1, keepdims=True)

    @cached_property
    def _averaging(self) -> sparse.csr_array:
        """The sparse (points, draws) matrix that takes the mean of each point's draws, which are consecutive."""
        starts = np.searchsorted(self._point_of_draw, np.arange(self.count + 1))
        return sparse.csr_array((self._shares, np.arange(starts[-1]), starts))

    def by_point(self, values: np.ndarray) -> np.ndarray:
        return (scatter(self._point_of_draw, self.count) @ values.T).T

    def sample(self, posteriors: Posteriors) -> Sample:
        return samples.sample(self, posteriors)


def _first(extremes: Sequence[Sequence[Candidate]]) -> list[Candidate]:
    """Return the first candidate of each family."""
    return [own[0] for own in extremes]


def _solved(conditional: Conditional, examples: Sequence[Candidate], nodes: Nodes, solution: Solution) -> Solved:
    outer = np.tile(nodes.outer, (len(examples), 1))
    return Solved(conditional, examples[0], outer, solution, families=len(examples))


def _pairs_per_node(conditional: Conditional, lattices: Sequence[Lattice]) -> int:
    """Return how many antithetic pairs of inner draws each node gets from the budget of draws."""
    if conditional.gives_marginals:
        return 1
    return max(1, policy.INNER_DRAWS // (2 * max(1, sum(lattice.count for lattice in lattices))))
