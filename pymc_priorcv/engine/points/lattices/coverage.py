"""Whether the nodes cover each candidate's posteriors, and where they are lacking."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import compress
from typing import TYPE_CHECKING

import numpy as np

from pymc_priorcv.core import policy
from pymc_priorcv.core.criteria import Basis
from pymc_priorcv.core.errors import counted, listing
from pymc_priorcv.core.status import Reason, Status
from pymc_priorcv.engine.points.base import Review
from pymc_priorcv.engine.points.posteriors import Posteriors
from pymc_priorcv.engine.problem import Problem
from pymc_priorcv.numerics import tails

from . import precision, trials
from .nodes import Nodes

if TYPE_CHECKING:
    from .lattices import Lattices


@dataclass(frozen=True)
class NodeNeeds:
    """Where one candidate needs further nodes, for the planner.

    Attributes
    ----------
    thinnest, basis, column
        The least effective number of nodes among the posteriors that its score rests on, and which that is.
    ridge_hints
        The nodes that are heavy although far from every centre, with their weight in effective nodes.
    unsampled
        The trial nodes that show mass where no lattice has nodes, each with the share of a posterior's mass or
        variance that an ordinary node would hold there.
    unsettled
        By lattice, the largest error of a mean, an sd or a mass above zero, as a multiple of the estimates' tolerance.
    """

    thinnest: float
    basis: Basis = Basis.POSTERIOR
    column: int = 0
    ridge_hints: Mapping[int, float] = field(default_factory=dict)
    unsampled: Mapping[int, float] = field(default_factory=dict)
    unsettled: np.ndarray | float = 0.0


def review(points: "Lattices", posteriors: Posteriors, basis: Basis) -> Review:
    """Diagnose whether the nodes cover each candidate's posteriors, and say where it needs more.

    Every posterior needs a few effective nodes for each dimension, and no trial node may show mass that the lattices
    miss.
    """
    problem, weights = points.problem, points.by_node(posteriors.weights.values)
    sizes = {Basis.POSTERIOR: tails.effective_size(weights)[:, None]}
    if problem.predicts:
        sizes[Basis.LEAVE_OUT] = posteriors.leave_out.effective_sizes
    if problem.scheme:
        sizes[Basis.FOLDS] = posteriors.folds.effective_sizes
    # One node is exact, so it must pass in spite of rounding.
    fewest = min(policy.FEWEST_NODES * (1 + points.dimensions), 0.99 * len(points.nodes))
    doubts = {kind: [_too_few(problem, kind, thin) for thin in ~(own >= fewest)] for kind, own in sizes.items()}
    shares = trials.shares(points, posteriors, without_data=problem.predicts)
    for kind in shares.of_mass:
        for row in np.flatnonzero(shares.lacks_mass(kind)).tolist():
            doubts[kind][row] = doubts[kind][row] or Reason.FEW_NODES("the far parts of its posterior")

    if basis is Basis.HOLDOUT:
        sizes[basis] = posteriors.holdout.effective_sizes
    if basis is not Basis.LEAVE_OUT:
        sizes.pop(Basis.LEAVE_OUT, None)
    is_claim = np.tile(problem.quantities.is_claim, 2) if problem.quantities and problem.quantities.owners else False
    tolerance = np.where(is_claim, policy.FINE_CLAIM, policy.FINE)
    of_signs = (precision.of_signs(points, posteriors.weights.values) / tolerance).max(axis=2)
    unsettled = np.fmax(precision.of_moments(points, weights), of_signs)
    needs = [
        NodeNeeds(*thinnest, hints, unsampled, own)
        for thinnest, hints, unsampled, own in zip(
            _thinnest(sizes), _ridge_hints(points.nodes, weights), shares.unsampled(basis), unsettled
        )
    ]
    log_evidence = np.where(sizes[Basis.POSTERIOR][:, 0] >= fewest, posteriors.weights.log_total, np.nan)
    diagnostics = {"log_evidence": log_evidence}
    if problem.goal.compares_with_current:
        diagnostics["log_evidence_mcse"] = np.linalg.norm(posteriors.log_evidence[1], axis=1)
    return Review(doubts, {}, diagnostics, needs)


def _thinnest(sizes: Mapping[Basis, np.ndarray]) -> list[tuple[float, Basis, int]]:
    """Return, for each candidate, its smallest effective number of nodes, and the basis and column that have it."""
    known = {kind: np.nan_to_num(values, nan=np.inf) for kind, values in sizes.items()}
    by_basis = [[(row.min(), kind, int(row.argmin())) for row in values] for kind, values in known.items()]
    return [min(own, key=lambda least: least[0]) for own in zip(*by_basis)]


def _too_few(problem: Problem, basis: Basis, thin: np.ndarray) -> Status:
    """Return a doubt that names the posteriors marked as ``thin``, with too few effective nodes, or None if none is."""
    if not thin.any():
        return None
    if basis is Basis.LEAVE_OUT:
        labels = list(compress(problem.observations.labels, thin))
        return Reason.FEW_NODES(f"the posterior without {listing(labels)}")
    if basis is Basis.FOLDS:
        return Reason.FEW_NODES(counted(len(np.unique(problem.splits.owners[thin])), "fold"))
    return Reason.FEW_NODES("its posterior")


def _ridge_hints(nodes: Nodes, weights: np.ndarray) -> list[dict[int, float]]:
    """Return, for each candidate, the heavy nodes far from every lattice's centre, which suggest a curved ridge.

    Each comes with its weight in effective nodes. Few nodes fall on such a ridge, so the lattice's error does not show
    it, but those that do are heavy.
    """
    if nodes.outer.shape[1] <= policy.DENSE_DIMENSIONS:
        return [{} for _ in weights]
    distances = np.min([lattice.peak.distance(nodes.outer) for lattice in nodes.lattices], axis=0)
    heaviness = weights * tails.effective_size(weights)[:, None]
    hints = (distances > policy.RIDGE_DISTANCE) & (heaviness > policy.RIDGE_WEIGHT)
    return [dict(zip(np.flatnonzero(own).tolist(), row[own])) for row, own in zip(heaviness, hints)]
