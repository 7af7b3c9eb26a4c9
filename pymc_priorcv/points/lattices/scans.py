"""Read the posterior of the outer parameters all over their prior, to find where a climb should start.

References
----------
Törn and Viitanen (1994), Topographical global optimization using pre-sampled points.
"""

from dataclasses import dataclass

import numpy as np
from scipy.spatial import cKDTree
from scipy.stats import qmc

from ...conditionals.base import Conditional
from ...model.candidate import Candidate
from ...numerics.latent.ascent import Peak, ascend

#: A prior's peak is climbed to for so many rounds. A flat prior has none, and its width triples in each.
_PRIOR_ROUNDS = 10
#: The points spread this much wider than the prior's normal approximation, since its tails may be heavier.
_WIDENING = 1.5


@dataclass(frozen=True)
class Scan:
    """The ``summits`` are the points that stand above their neighbours, highest first, each as wide as its gap."""

    prior: Peak
    summits: list[Peak]


def prior_peak(conditional: Conditional, candidate: Candidate) -> Peak:
    """The normal approximation to the outer parameters' prior. It needs no draws, and takes in any Potential."""

    def level(_: np.ndarray, points: np.ndarray) -> np.ndarray:
        return conditional.outer_log_prior(candidate, points[0])[None]

    start = Peak(conditional.start[conditional.outer], np.eye(len(conditional.outer)))
    return next((peak for _, peak, _ in ascend(level, [start], np.zeros(1, int), _PRIOR_ROUNDS)), start)


def scan(
    conditional: Conditional, candidate: Candidate, fold: int | None, count: int, rng: np.random.Generator
) -> Scan:
    """At about ``count`` quasi-random points, under all the data or under one fold."""
    prior, size = prior_peak(conditional, candidate), len(conditional.outer)
    white = _WIDENING * qmc.MultivariateNormalQMC(np.zeros(size), rng=rng).random(2 ** round(np.log2(count)))
    points = prior.centre + white @ prior.root.T
    heights = conditional.log_posterior([candidate] * len(points), points, fold)
    # Each point is its own nearest neighbour.
    gaps, neighbours = cKDTree(white).query(white, k=1 + 2 * size)
    is_summit = np.isfinite(heights) & (heights >= heights[neighbours].max(axis=1))
    highest_first = [row for row in np.argsort(-heights) if is_summit[row]]
    return Scan(prior, [Peak(points[row], gaps[row, 1] * prior.root) for row in highest_first])
