"""Evaluate the outer parameters' posterior all over their prior, to find starts for the search for modes.

References
----------
Törn and Viitanen (1994), Topographical global optimization using pre-sampled points.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.spatial import cKDTree
from scipy.stats import qmc

from pymc_priorcv.engine.conditionals.base import Conditional
from pymc_priorcv.model.candidate import Candidate
from pymc_priorcv.numerics.frames import Frame
from pymc_priorcv.numerics.latent.ascent import ascend

#: A prior's mode is sought for so many rounds. A flat prior has none, and its width triples in each.
_PRIOR_ROUNDS = 24
#: The points spread this much wider than the prior's normal approximation, since its tails may be heavier.
_WIDENING = 1.5
#: In nats. The evidence counts as flat where it is this close to its median.
_LEVEL = 1e-3


@dataclass(frozen=True)
class Scan:
    """The result of evaluating the log posterior at points spread over a ``region``.

    Attributes
    ----------
    summits
        The points that stand above their neighbours, highest first, each as wide as its gap to the nearest.
    level
        The share of the points at which the evidence is flat.
    """

    region: Frame
    summits: list[Frame]
    level: float


@dataclass(frozen=True)
class Scanner:
    """Scans one candidate's posterior of the outer parameters, given all the data or one ``fold``'s training set."""

    conditional: Conditional
    candidate: Candidate
    fold: int | None
    rng: np.random.Generator

    @cached_property
    def prior(self) -> Frame:
        """The normal approximation to the outer parameters' prior. It needs no draws, and takes in any Potential."""

        def log_prior(_: np.ndarray, points: np.ndarray) -> np.ndarray:
            return self.conditional.outer_log_prior(self.candidate, points[0])[None]

        start = Frame(self.conditional.start[self.conditional.outer], np.eye(len(self.conditional.outer)))
        return next((peak for _, peak, _ in ascend(log_prior, [start], np.zeros(1, int), _PRIOR_ROUNDS)), start)

    def everywhere(self, count: int) -> Scan:
        """Scan all the outer parameters over their prior, at about ``count`` points."""
        return self._scan(self.prior, np.arange(len(self.prior.centre)), count)

    def along(self, axis: int, peak: Frame, count: int) -> Scan:
        """Scan one parameter over its prior, with the others held at a mode."""
        is_axis = np.arange(len(peak.centre)) == axis
        sds = np.linalg.norm(np.where(is_axis[:, None], self.prior.root, peak.root), axis=1)
        return self._scan(
            Frame(np.where(is_axis, self.prior.centre, peak.centre), np.diag(sds)), np.array([axis]), count
        )

    def _scan(self, region: Frame, axes: np.ndarray, count: int) -> Scan:
        """Evaluate the log posterior at about ``count`` quasi-random points, and find the local maxima among them.

        The points spread along these ``axes`` of the region.
        """
        normals = qmc.MultivariateNormalQMC(np.zeros(len(axes)), rng=self.rng)
        white = _WIDENING * normals.random(2 ** round(np.log2(count)))
        points = region.centre + white @ region.root[:, axes].T
        heights = self.conditional.log_posterior([self.candidate] * len(points), points, self.fold)
        possible = np.isfinite(heights)
        if not possible.any():
            return Scan(region, [], 0)
        evidence = (heights - self.conditional.outer_log_prior(self.candidate, points))[possible]

        # Each point is its own nearest neighbour.
        gaps, neighbours = cKDTree(white).query(white, k=1 + 2 * len(axes))
        is_summit = possible & (heights >= heights[neighbours].max(axis=1))
        if len(axes) == 1:  # Both neighbours of a point on a line may lie on one side of it.
            order = np.argsort(white[:, 0])
            in_order = np.pad(heights[order], 1, constant_values=-np.inf)
            is_summit[order] = in_order[1:-1] > np.maximum(in_order[:-2], in_order[2:])
        is_scanned = np.isin(np.arange(len(region.centre)), axes)
        summits = [
            Frame(points[row], region.root * np.where(is_scanned, gaps[row, 1], 1))
            for row in np.argsort(-heights)
            if is_summit[row]
        ]
        return Scan(region, summits, float(np.mean(np.abs(evidence - np.median(evidence)) < _LEVEL)))
