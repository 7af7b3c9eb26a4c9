"""The planner's rules for lattices. Each rule returns the work that it asks for, or None."""

from collections.abc import Iterator, Sequence

import numpy as np

from pymc_priorcv.core import policy
from pymc_priorcv.engine.scoring.assessment import Score
from pymc_priorcv.model.candidate import Candidate

from .progress import Budget, LatticeProgress, Progress, Question
from .work import AddLattice, CoverUnsampled, DoubleLattices, FollowRidge, Work

#: A lattice is doubled if its error is at least this share of the worst one's.
_BLAMED = 1 / 3
#: The error is expected to fall as this power of the number of nodes: faster than for random points, slower than 1.
_CONVERGENCE = 0.75
#: Nodes are cheap while no more than this share of the usual budget is spent.
_CHEAP = 0.25


def first_nodes(dimensions: int) -> int:
    """The number of nodes with which a lattice starts."""
    return policy.FIRST_NODES[min(dimensions, len(policy.FIRST_NODES)) - 1]


def _with_lattices(groups: Sequence[Progress]) -> Iterator[tuple[int, LatticeProgress, Sequence[Score]]]:
    """Yield the index, progress and scores of each group that has lattices and up-to-date scores."""
    for number, group in enumerate(groups):
        if isinstance(group, LatticeProgress) and group.counts and group.scores:
            yield number, group, group.scores


def cover(question: Question, groups: Sequence[Progress], budget: Budget) -> Work | None:
    """Ask for a further lattice over the posterior with the fewest effective nodes, if they are too few."""
    for number, group, scores in _with_lattices(groups):
        count, thinnest = first_nodes(group.dimensions), min(scores, key=lambda score: score.needs.thinnest)
        affordable = len(group.counts) < policy.MAX_LATTICES and sum(group.counts) + count <= group.most
        if affordable and thinnest.needs.thinnest < policy.THIN_NODES * count:
            return AddLattice(number, thinnest.candidate, thinnest.needs.basis, thinnest.needs.column)
    return None


def cover_unsampled(question: Question, groups: Sequence[Progress], budget: Budget) -> Work | None:
    """Ask for a lattice over a region that a trial node shows to lack nodes.

    Of the trial nodes that have not been followed up, take the one with the largest share of a posterior's mass or
    variance.
    """
    for number, group, scores in _with_lattices(groups):
        unsampled = [
            CoverUnsampled(number, node, score.candidate, share)
            for score in scores
            for node, share in score.needs.unsampled.items()
            if node not in group.followed
        ]
        if unsampled and len(group.counts) < policy.MAX_PATCHES and sum(group.counts) < group.utmost:
            return max(unsampled, key=lambda work: work.share)
    return None


def follow_ridges(question: Question, groups: Sequence[Progress], budget: Budget) -> Work | None:
    """Ask to look for a ridge at the heaviest nodes that hint at one, each under the candidate that weights it most."""
    for number, group, scores in _with_lattices(groups):
        if group.ridges_sought:
            continue
        hints = [
            (weight, node, score.candidate) for score in scores for node, weight in score.needs.ridge_hints.items()
        ]
        heaviest: dict[int, Candidate] = {}
        for _, node, candidate in sorted(hints, key=lambda hint: -hint[0]):
            if node not in group.followed:
                heaviest.setdefault(node, candidate)
        if heaviest:
            return FollowRidge(number, list(heaviest.items())[: policy.RIDGE_TRIALS])
    return None


def double(question: Question, groups: Sequence[Progress], budget: Budget) -> Work | None:
    """Ask to double the lattices with most error, until every candidate's error is small beside its gap to the best.

    Past the usual budget of nodes, go on only for a candidate whose score would be withheld, and that ``group.utmost``
    nodes are expected to make precise enough.
    """
    for number, group, scores in _with_lattices(groups):
        nodes, losses = sum(group.counts), np.array([score.loss for score in scores])
        gaps = losses - min(losses.min(), group.best)
        noise = np.nan_to_num([score.noise for score in scores]).reshape(len(scores), len(group.counts), -1)
        by_lattice, errors = np.linalg.norm(noise, axis=2), np.linalg.norm(noise, axis=(1, 2))
        # In many dimensions a thin tail shows only late, so cheap nodes are still spent on the smaller error.
        easy = group.dimensions <= policy.DENSE_DIMENSIONS or nodes <= _CHEAP * group.most
        wanted = (policy.CUBATURE_ERROR if easy else policy.DEAR_CUBATURE_ERROR) + policy.CUBATURE_SHARE * gaps
        unsettled = np.array([np.broadcast_to(score.needs.unsettled, len(group.counts)) for score in scores])
        excess = np.nan_to_num(by_lattice / wanted[:, None])
        if question.needs_estimates or (easy and group.dimensions <= policy.PLAIN_DIMENSIONS):
            excess = np.concatenate([excess, unsettled])
        blame = excess.max(axis=0)
        worst = np.flatnonzero(blame > _BLAMED * blame.max()).tolist()
        after = nodes + sum(group.counts[lattice] for lattice in worst)

        shortfall = errors / (policy.INTEGRATION_ERROR + policy.INTEGRATION_SHARE * gaps)
        if question.needs_estimates:
            shortfall = np.fmax(shortfall, np.linalg.norm(unsettled, axis=1))
        savable = (shortfall > 1) & (shortfall < (group.utmost / nodes) ** _CONVERGENCE)
        as_a_rule = (np.linalg.norm(excess, axis=1) > 1).any() and after <= group.most
        if worst and after <= group.utmost and (as_a_rule or savable.any()):
            return DoubleLattices(number, worst)
    return None
