"""Summaries of the quantities, from the draws of x at each node."""

from collections.abc import Sequence

import numpy as np

from ... import policy
from ...model.candidate import Candidate
from ...numerics import tails
from ...numerics.latent.designs import scatter
from ...numerics.summaries import STATISTICS
from ..scores import summaries
from .nodes import Nodes
from .solvers.base import Solver

#: A point with less weight than this under every candidate is skipped.
_WEIGHTLESS = 1e-9
#: Where skewness is not corrected, this share of it counts as error, in standard deviations.
_SKEW_DOUBT = 0.1
_SD, _ERROR = STATISTICS.index("sd"), STATISTICS.index("mcse")


def estimates(solver: Solver, candidates: Sequence[Candidate], nodes: Nodes, plain: np.ndarray) -> np.ndarray:
    """(candidates, quantities, statistics). ``plain`` is their (candidates, points) weights under the Gaussians."""
    cloud, problem = nodes.cloud, solver.problem
    assert problem.quantities is not None
    weights, skew = plain, plain @ nodes.solved["skew"][cloud.node]
    if solver.reweighs and cloud.log_ratio.any():
        true = plain * np.exp(np.nan_to_num(cloud.log_ratio, nan=-np.inf).clip(max=300))
        true /= true.sum(1, keepdims=True)
        usable = tails.effective_size(true) > policy.REWEIGHTED_SHARE * tails.effective_size(plain)
        weights, skew = np.where(usable[:, None], true, plain), np.where(usable, 0, skew)
    kept = np.flatnonzero((weights > _WEIGHTLESS).any(0) | (np.arange(len(cloud.node)) == 0))
    used, first, pair = np.unique(cloud.pair[kept], return_index=True, return_inverse=True)
    by_pair, by_node = scatter(pair, len(used)), scatter(cloud.node[kept[first]], len(nodes.outer))
    pairs, heaviest = np.bincount(cloud.node) / 2, (by_node @ (by_pair @ weights[:, kept].T)).max()

    def errors(influence: np.ndarray, whole: np.ndarray) -> np.ndarray:
        at_pairs = by_pair @ influence.T
        at_nodes = (by_node @ at_pairs).T
        within = np.einsum("pr,pr->r", at_pairs, at_pairs) - at_nodes**2 @ (1 / pairs)
        # A step in the outer parameters can fall anywhere between two nodes, and sub-lattices may agree by luck.
        step = whole * heaviest * np.abs(at_nodes).sum(1)
        return np.sqrt(np.square(nodes.errors(at_nodes)).sum(1) + within.clip(0) + step**2)

    result = summaries(problem, candidates, cloud.points[kept], weights.take(kept, 1), errors)
    doubt = _SKEW_DOUBT * skew[:, None] * np.nan_to_num(result[..., _SD])
    result[..., _ERROR] = np.hypot(result[..., _ERROR], doubt)
    result[~(skew < policy.TOO_SKEWED)] = np.nan
    if len(idle := solver.structure.idle):  # Imputed values were never drawn.
        points = np.tile(solver.structure.graphs.start, (2, 1))
        points[1, idle] += 1
        result[:, ~np.isclose(*problem.quantities.at(candidates[0], points), 0, 0, equal_nan=True)] = np.nan
    return result
