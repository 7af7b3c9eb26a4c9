"""The nodes of one family: candidates that differ only in the prior of the outer parameters, and share every solve.

A node θ has the weight p(θ) p(y | θ) × volume, where the volume is the inverse of the density of nodes there.
"""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress
from typing import Self

import numpy as np

from ... import policy
from ...conditionals.base import Conditional, Solution
from ...criteria import Basis
from ...errors import counted, listing
from ...model.candidate import Candidate
from ...numerics import tails
from ...numerics.latent import cubature
from ...numerics.latent.ascent import Peak
from ...numerics.latent.cubature import COSETS, Lattice
from ...numerics.latent.designs import scatter
from ...numerics.pooling import normalise
from ...status import Reason, Status
from ..base import Points, PointTerms, Review, Sample
from ..posteriors import Posteriors
from ..solved import Solved
from . import precision, trials
from .inner import InnerDraws, enough_draws, solve_with_draws

#: For speed, estimates leave out a draw that has a smaller share of the mass and the variance under every candidate.
_WEIGHTLESS = 1e-9


@dataclass(frozen=True)
class NodeNeeds:
    """Where one candidate lacks nodes.

    Attributes
    ----------
    thinnest, basis, column
        The least effective number of nodes among the posteriors that its score rests on, and which that is.
    ridge_hints
        The nodes that are heavy although far from every centre, with their weight in effective nodes.
    bare
        The trial nodes at bare places, with the share of a posterior's mass or variance that a node there would hold.
    unsettled
        By lattice, the largest error of a mean, an sd or a mass above zero, as a multiple of what estimates can bear.
    """

    thinnest: float
    basis: Basis = Basis.POSTERIOR
    column: int = 0
    ridge_hints: Mapping[int, float] = field(default_factory=dict)
    bare: Mapping[int, float] = field(default_factory=dict)
    unsettled: np.ndarray | float = 0.0


@dataclass(frozen=True)
class Nodes:
    """(nodes, k) values, each with the number of its lattice and its rank in that. A trial node's rank is -1."""

    outer: np.ndarray
    lattice: np.ndarray
    rank: np.ndarray

    @classmethod
    def added(cls, lattices: Sequence[Lattice], before: Sequence[Lattice] = ()) -> Self:
        """The nodes that ``lattices`` have, and their earlier forms lacked."""
        firsts = [old.count for old in before] + [0] * (len(lattices) - len(before))
        ranks = [np.arange(first, lattice.count) for lattice, first in zip(lattices, firsts)]
        outer = np.concatenate([lattice.points(first) for lattice, first in zip(lattices, firsts)])
        return cls(outer, np.repeat(np.arange(len(lattices)), [len(x) for x in ranks]), np.concatenate(ranks))

    @classmethod
    def on_trial(cls, places: np.ndarray, lattices: Sequence[Lattice]) -> Self:
        """Each belongs to the lattice that is densest there."""
        owners = np.argmax([lattice.log_density(places) for lattice in lattices], axis=0)
        return cls(places, owners, np.full(len(places), -1))

    def followed_by(self, more: Self) -> Self:
        outer = np.concatenate([self.outer, more.outer])
        return type(self)(outer, np.append(self.lattice, more.lattice), np.append(self.rank, more.rank))


class Lattices(Points):
    """With no outer parameters there are no lattices, and one node.

    ``extremes`` are a few candidates whose priors span the family's. ``uncovered`` has the patches of ridges that
    were found, but could not be afforded. ``cleared`` has the trial nodes whose region proved to have no real mass.
    """

    terms: Solved
    cleared: Sequence[int] = ()

    def __init__(
        self,
        terms: Solved,
        lattices: Sequence[Lattice],
        nodes: Nodes,
        inner: InnerDraws,
        extremes: Sequence[Candidate] = (),
        uncovered: Sequence[Peak] = (),
    ) -> None:
        self.terms, self.lattices, self.nodes, self.inner = terms, lattices, nodes, inner
        self.extremes, self.uncovered = extremes, uncovered
        self.conditional, self.example, self.problem = terms.conditional, terms.candidate, terms.conditional.problem
        self.name, self.count, self.dimensions = terms.candidate.key, len(nodes.outer), nodes.outer.shape[1]
        drawn = np.append(self.conditional.inner, self.conditional.outer)
        self.undrawn = np.setdiff1d(np.arange(len(self.conditional.start)), drawn)
        self._log_volumes = cubature.log_volumes(lattices, nodes.outer, nodes.lattice) if lattices else np.zeros(1)
        self._log_volumes[nodes.rank < 0] = -np.inf
        self._log_priors: dict[Candidate, np.ndarray] = {}

    @classmethod
    def laid(
        cls,
        conditional: Conditional,
        extremes: Sequence[Candidate],
        lattices: Sequence[Lattice],
        places: Sequence[np.ndarray] = (),
    ) -> Self:
        """Solve the nodes of some lattices for a family, with trial nodes on their rays and at further ``places``."""
        nodes, example = Nodes(np.zeros((1, 0)), np.zeros(1, int), np.zeros(1, int)), extremes[0]
        if lattices:
            far = np.vstack([*trials.rays(conditional, extremes, lattices), *places])
            nodes = Nodes.added(lattices).followed_by(Nodes.on_trial(far, lattices))
        solution, inner = solve_with_draws(conditional, example, nodes.outer, _pairs_per_node(lattices))
        return cls(Solved(conditional, example, nodes.outer, solution), lattices, nodes, inner, extremes)

    def refined(self, lattices: Sequence[Lattice]) -> Self:
        """With some lattices doubled, and others appended. Only the new nodes are solved."""
        added = Nodes.added(lattices, self.lattices)
        if rays := trials.rays(self.conditional, self.extremes, lattices[len(self.lattices) :]):
            added = added.followed_by(Nodes.on_trial(np.vstack(rays), lattices))
        nodes = self.nodes.followed_by(added)
        solution, inner = solve_with_draws(self.conditional, self.example, added.outer, _pairs_per_node(lattices))
        terms = Solved(self.conditional, self.example, nodes.outer, Solution.joined([self.terms.raw, solution]))
        refined = type(self)(terms, lattices, nodes, self.inner.followed_by(inner), self.extremes, self.uncovered)
        refined._log_priors, refined.cleared = dict(self._log_priors), self.cleared
        return refined

    def lacking(self, patches: Sequence[Peak]) -> Self:
        other = copy.copy(self)
        other.uncovered = [*self.uncovered, *patches]
        return other

    def clearing(self, node: int) -> Self:
        other = copy.copy(self)
        other.cleared = [*self.cleared, node]
        return other

    def with_terms(self, terms: PointTerms) -> Self:
        assert isinstance(terms, Solved)
        other = copy.copy(self)
        other.terms = terms
        return other

    def moved_to(self, candidate: Candidate) -> Self:
        solution, inner = solve_with_draws(self.conditional, candidate, self.nodes.outer, pairs=1)
        terms = Solved(self.conditional, candidate, self.nodes.outer, solution)
        moved = type(self)(terms, self.lattices, self.nodes, inner)
        moved.yardstick = self.yardstick
        return moved

    @cached_property
    def yardstick(self) -> float:  # type: ignore[override]
        return float(tails.effective_size(Posteriors(self, [self.example]).weights.values)[0])

    def log_weights(self, candidates: Sequence[Candidate]) -> np.ndarray:
        priors = np.array([self.log_prior(candidate) for candidate in candidates])
        return priors + (self.terms.solution.log_evidence + self._log_volumes)

    def log_prior(self, candidate: Candidate) -> np.ndarray:
        """(nodes,). The working candidates' are kept, so that after a refinement only the new nodes are read."""
        values = self._log_priors.get(candidate, np.zeros(0))
        if len(values) < self.count:
            values = np.append(values, self.conditional.outer_log_prior(candidate, self.nodes.outer[len(values) :]))
        if candidate in self._log_priors or len(self._log_priors) < policy.WORKING:
            self._log_priors[candidate] = values
        return values

    def errors(self, influence: np.ndarray) -> np.ndarray:
        return influence @ self._contrasts

    @cached_property
    def _contrasts(self) -> np.ndarray:
        """(nodes, terms): each lattice's terms in turn, which contrast its sub-lattices."""
        if not self.lattices:
            return np.zeros((1, 0))
        counts = np.array([lattice.count for lattice in self.lattices])
        cosets = self.nodes.rank.clip(0) * COSETS // counts[self.nodes.lattice]
        contrasts = cubature.contrasts(self.dimensions)
        result = np.zeros((self.count, len(self.lattices), contrasts.shape[1]))
        result[np.arange(self.count), self.nodes.lattice] = contrasts[cosets]
        return result.reshape(self.count, -1)

    def log_evidence(self, posteriors: Posteriors) -> tuple[np.ndarray, np.ndarray]:
        return posteriors.weights.log_total, self.errors(posteriors.weights.values)

    # --- Whether the nodes suffice.

    def review(self, posteriors: Posteriors, basis: Basis) -> Review:
        """Every posterior needs a few effective nodes for each dimension."""
        weights = posteriors.weights.values
        sizes = {Basis.POSTERIOR: tails.effective_size(weights)[:, None]}
        sizes[Basis.LEAVE_OUT] = posteriors.leave_out.effective_sizes
        if self.problem.scheme:
            sizes[Basis.FOLDS] = posteriors.folds.effective_sizes
        # One node is exact, so it must pass in spite of rounding.
        fewest = min(policy.FEWEST_NODES * (1 + self.dimensions), 0.99 * self.count)
        doubts = {kind: [self._too_few(kind, ~(row >= fewest)) for row in own] for kind, own in sizes.items()}
        shares = trials.shares(self, posteriors)
        for kind in shares.of_mass:
            for row in np.flatnonzero(shares.lacks_mass(kind)).tolist():
                doubts[kind][row] = doubts[kind][row] or Reason.FEW_NODES("the far parts of its posterior")

        if basis is Basis.HOLDOUT:
            sizes[basis] = posteriors.holdout.effective_sizes
        if basis is not Basis.LEAVE_OUT:
            del sizes[Basis.LEAVE_OUT]
        needs = []
        to_refine = np.fmax(
            precision.of_moments(self, weights), precision.of_signs(self, weights).max(axis=2) / policy.FINE
        )
        for row, (hints, unsettled) in enumerate(zip(self._ridge_hints(weights), to_refine)):
            nodes = {kind: np.nan_to_num(values[row], nan=np.inf) for kind, values in sizes.items()}
            kind = min(nodes, key=lambda kind: nodes[kind].min())
            bare = shares.bare(row, basis)
            needs.append(NodeNeeds(nodes[kind].min(), kind, int(nodes[kind].argmin()), hints, bare, unsettled))
        covered = sizes[Basis.POSTERIOR][:, 0] >= fewest
        return Review(doubts, {}, {"log_evidence": np.where(covered, posteriors.weights.log_total, np.nan)}, needs)

    def _too_few(self, basis: Basis, thin: np.ndarray) -> Status:
        if not thin.any():
            return None
        if basis is Basis.LEAVE_OUT:
            labels = list(compress(self.problem.observations.labels, thin))
            return Reason.FEW_NODES(f"the posterior without {listing(labels)}")
        if basis is Basis.FOLDS:
            return Reason.FEW_NODES(counted(len(np.unique(self.problem.splits.owners[thin])), "fold"))
        return Reason.FEW_NODES("its posterior")

    def _ridge_hints(self, weights: np.ndarray) -> list[dict[int, float]]:
        """Few nodes fall on a curved ridge, so the lattice's error does not show it. Those that do are heavy."""
        if self.dimensions <= policy.DENSE_DIMENSIONS:
            return [{} for _ in weights]
        distances = np.min([lattice.peak.distance(self.nodes.outer) for lattice in self.lattices], axis=0)
        heaviness = weights * tails.effective_size(weights)[:, None]
        hints = (distances > policy.RIDGE_DISTANCE) & (heaviness > policy.RIDGE_WEIGHT)
        return [dict(zip(np.flatnonzero(own).tolist(), row[own])) for row, own in zip(heaviness, hints)]

    def _misses_a_ridge(self, posteriors: Posteriors) -> np.ndarray:
        """(candidates,): whether an uncovered patch has some mass under it, by Laplace's approximation."""
        if not self.uncovered:
            return np.zeros(len(posteriors.candidates), dtype=bool)
        centres = np.array([patch.centre for patch in self.uncovered])
        log_volumes = np.array([np.linalg.slogdet(np.sqrt(2 * np.pi) * patch.root)[1] for patch in self.uncovered])
        heights = [self.conditional.log_posterior([c] * len(centres), centres) for c in posteriors.candidates]
        return (heights + log_volumes).max(axis=1) - posteriors.weights.log_total > policy.RIDGE_MASS

    # --- Draws of all the parameters.

    @property
    def draws(self) -> np.ndarray:
        return self.inner.values

    @property
    def locations(self) -> np.ndarray:
        return self.draws[np.searchsorted(self.inner.node, np.arange(self.count))]

    @cached_property
    def signs(self) -> list[np.ndarray]:
        """Two (nodes, quantities) masks of what is positive: at each node's first draw, and at that draw's opposite."""
        assert self.problem.quantities is not None
        first = np.searchsorted(self.inner.node, np.arange(self.count))
        opposite = first + np.bincount(self.inner.node) // 2
        return [self.problem.quantities.at(self.example, self.draws[rows]) > 0 for rows in (first, opposite)]

    def draw_weights(self, weights: np.ndarray) -> np.ndarray:
        shares = np.where(self.terms.failed[self.inner.node], 0, self.inner.share)
        result = weights[:, self.inner.node] * shares
        return result / result.sum(axis=1, keepdims=True)

    def by_point(self, values: np.ndarray) -> np.ndarray:
        return (scatter(self.inner.node, self.count) @ values.T).T

    def sample(self, posteriors: Posteriors) -> Sample:
        other, weights = copy.copy(self), np.where(self.terms.failed, 0, posteriors.weights.values)
        other.inner = enough_draws(self.conditional, self.example, self.nodes.outer, self.inner, weights)
        return other._sample(posteriors)

    def _sample(self, posteriors: Posteriors) -> Sample:
        weights, reweighted = self.inner.reweighted(self.draw_weights(posteriors.weights.values))
        masses = self.by_point(weights)
        mean, sd = precision.moments(np.nan_to_num(masses), self.nodes.outer)
        squares = [(np.square(self.nodes.outer - m) / s**2).sum(axis=1) for m, s in zip(mean, sd)]
        weighty = (weights * (1 + np.nan_to_num(squares))[:, self.inner.node] > _WEIGHTLESS).any(axis=0)
        weighty[0] = True  # Never an empty sample, even where all weights are undefined.
        kept = np.flatnonzero(weighty)
        imprecise = np.linalg.norm(precision.of_moments(self, masses), axis=1) > 1
        return Sample(
            draws=self.draws[kept],
            weights=weights.take(kept, axis=1),
            errors=self.inner.errors(kept, self.errors, np.nan_to_num(masses).max()),
            unsettled=imprecise | trials.shares(self, posteriors).lacks_variance | self._misses_a_ridge(posteriors),
            coarse=precision.of_signs(self, masses).max(axis=1, initial=0) > policy.COARSE,
            skewness=self._skewness(posteriors, masses, reweighted),
            other_weights=self._under_other_order(weights[:, kept], self.inner.node[kept]),
        )

    def _under_other_order(self, weights: np.ndarray, nodes: np.ndarray) -> np.ndarray | None:
        """The (rows, draws) weights of draws at these nodes, with the doubted share of the change in their evidence."""
        if self.terms.other_order is None:
            return None
        other, share = self.terms.other_order
        change = other.solution.log_evidence - self.terms.solution.log_evidence
        return normalise(np.log(weights) + share * change[nodes])[0]

    def _skewness(self, posteriors: Posteriors, masses: np.ndarray, reweighted: np.ndarray) -> np.ndarray | None:
        """Measured at a candidate's heaviest node, if its predictors are skewed and its draws were not reweighted."""
        if self.terms.solution.skewness is None or self.problem.quantities is None:
            return None
        skewed = (masses @ self.terms.solution.skewness > policy.SKEWED) & ~reweighted
        result, heaviest = np.zeros((len(masses), len(self.problem.quantities.owners))), masses.argmax(axis=1)
        for node in np.unique(heaviest[skewed]):
            rows = np.flatnonzero(skewed & (heaviest == node))
            result[rows] = self.conditional.skewness(posteriors.candidates[rows[0]], self.nodes.outer[node])
        return result


def doubled(lattices: Sequence[Lattice], numbers: Sequence[int]) -> list[Lattice]:
    return [replace(x, count=2 * x.count) if number in numbers else x for number, x in enumerate(lattices)]


def _pairs_per_node(lattices: Sequence[Lattice]) -> int:
    return max(1, policy.INNER_DRAWS // (2 * max(1, sum(lattice.count for lattice in lattices))))
