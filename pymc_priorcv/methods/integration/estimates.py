"""Summaries of the quantities, from the draws of x at each node."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from ... import policy
from ...conditionals.base import Solver
from ...conditionals.gaussian.latent import LatentSolver
from ...model.candidate import Candidate
from ...numerics import tails
from ...numerics.latent.designs import scatter
from ...numerics.summaries import STATISTICS
from ...scoring.scores import summaries
from .nodes import Nodes

#: A point with less weight than this under every candidate is skipped.
_WEIGHTLESS = 1e-9
#: Where skewness is not corrected, this share of it counts as error, in standard deviations.
_SKEW_DOUBT = 0.1
_SD, _ERROR = STATISTICS.index("sd"), STATISTICS.index("mcse")
_SHAPE = np.isin(STATISTICS, ("lower", "upper", "p_positive"))


def estimates(solver: Solver, candidates: Sequence[Candidate], nodes: Nodes, plain: np.ndarray) -> np.ndarray:
    """(candidates, quantities, statistics). ``plain`` is their (candidates, points) weights under the Gaussians."""
    cloud, problem = nodes.cloud, solver.problem
    assert problem.quantities is not None
    weights, skew = plain, plain @ nodes.solved["skew"][cloud.node]
    if cloud.log_ratio.any():
        true = plain * np.exp(np.nan_to_num(cloud.log_ratio, nan=-np.inf).clip(max=300))
        true /= true.sum(1, keepdims=True)
        usable = tails.effective_size(true) > policy.REWEIGHTED_SHARE * tails.effective_size(plain)
        weights, skew = np.where(usable[:, None], true, plain), np.where(usable, 0, skew)
    kept = np.flatnonzero((weights > _WEIGHTLESS).any(0) | (np.arange(len(cloud.node)) == 0))
    used, first, pair = np.unique(cloud.pair[kept], return_index=True, return_inverse=True)
    by_pair, by_node = scatter(pair, len(used)), scatter(cloud.node[kept[first]], len(nodes.outer))
    masses = by_node @ (by_pair @ weights[:, kept].T)
    pairs, heaviest, peaks = np.bincount(cloud.node) / 2, masses.max(), masses.argmax(0)

    def errors(influence: np.ndarray, whole: np.ndarray) -> np.ndarray:
        at_pairs = by_pair @ influence.T
        at_nodes = (by_node @ at_pairs).T
        within = np.einsum("pr,pr->r", at_pairs, at_pairs) - at_nodes**2 @ (1 / pairs)
        # A step in the outer parameters can fall anywhere between two nodes, and sub-lattices may agree by luck.
        step = whole * heaviest * np.abs(at_nodes).sum(1)
        return np.sqrt(np.square(nodes.errors(at_nodes)).sum(1) + within.clip(0) + step**2)

    result = summaries(problem, candidates, cloud.points[kept], weights.take(kept, 1), errors)
    result[nodes.unsettled(masses.T) > 1] = np.nan
    for node in np.unique(peaks[skew > policy.SKEWED]) if isinstance(solver, LatentSolver) else ():
        rows = np.flatnonzero((skew > policy.SKEWED) & (peaks == node))
        own = _skewness(solver, candidates[rows[0]], nodes.outer[node])  # type: ignore[arg-type]
        result[rows, :, _ERROR] = np.hypot(
            result[rows, :, _ERROR], _SKEW_DOUBT * own * np.nan_to_num(result[rows, :, _SD])
        )
        result[rows] = np.where(np.outer(~(own < policy.TOO_SKEWED), _SHAPE), np.nan, result[rows])
    result[:, solver.structure.follows_idle(partial(problem.quantities.at, candidates[0]))] = np.nan
    return result


def _skewness(solver: LatentSolver, candidate: Candidate, outer: np.ndarray) -> np.ndarray:
    """(quantities,): the skewness that the Gaussian lacks at one node. Each site adds its own, times correlation³."""
    assert solver.problem.quantities is not None
    batch = solver.batch([candidate], outer[None])
    latent = solver.latent(batch)
    sites, e = solver.sites(latent, *solver.factors(batch, latent))
    mean, root = sites.gaussian.mean, sites.gaussian.root
    up, down = (solver.problem.quantities.at(candidate, batch.points(mean + s * root.mT)[0]) for s in (1, -1))
    directions = (up - down) / np.linalg.norm(up - down, axis=0).clip(1e-300)
    correlations = sites.design.times(root @ directions)[0] / np.sqrt(sites.v[0, :, None])
    return np.abs(solver.refine(batch, sites, e)[1].third[0] @ correlations**3)
