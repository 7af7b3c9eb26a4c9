"""Integrate over a few parameters: climb to the peaks, and lay lattices over them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.special import logsumexp, stdtrit
from scipy.stats import t as student

#: Given the numbers of some climbers and a (climbers, points, k) array, the (climbers, points) log densities.
Level = Callable[[np.ndarray, np.ndarray], np.ndarray]

#: By dimension, from one: the number whose powers generate the lattice, and the degrees of freedom and width of the
#: Student-t that it is mapped to. The generators keep the shortest dual vector longest over all counts up to _PERIOD.
#: The rest gave the least error for the variance of normal and log-gamma densities.
_RULES = ((1, 4, 2.5), (3997, 4, 2.5), (4045, 8, 2.3), (4597, 8, 2.1), (6397, 8, 1.7), (6397, 8, 1.5), (6739, 8, 1.3))
_PERIOD = 8192
#: A lattice's points fall into this many equal sub-lattices, whose disagreement gives the error.
COSETS = 8
#: Differences are taken over this many standard deviations, and these multiples of Newton's step are tried.
_STEP, _TRIALS = 0.5, np.array([4.0, 1.0, 0.2])
#: Patches along a ridge aim this many standard deviations apart.
_STRIDE = 4.0


@dataclass(frozen=True)
class Peak:
    """A centre, and a (k, k) root of the covariance there."""

    centre: np.ndarray
    root: np.ndarray

    def distance(self, points: np.ndarray) -> np.ndarray:
        """(points,), in standard deviations."""
        return np.linalg.norm(np.linalg.solve(self.root, (points - self.centre).T), axis=0)


def ascend(level: Level, starts: Sequence[Peak], owners: np.ndarray, rounds: int = 60) -> list[tuple[int, Peak, float]]:
    """Climb from all the starts at once by Newton's method, with differences in each climber's own frame.

    Gives each peak with its owner and its log mass, were it normal. Climbers with one owner merge when they meet.
    """
    x, roots = np.array([s.centre for s in starts]), np.array([s.root for s in starts])
    size = x.shape[1]
    i, j = np.triu_indices(size, 1)
    stencil = _STEP * np.r_[np.eye(size), np.eye(size)[i] + np.eye(size)[j]]
    heights = level(np.arange(len(x)), x[:, None])[:, 0]
    kept = np.isfinite(heights)
    going = kept.copy()
    for _ in range(rounds):
        if not len(rows := np.flatnonzero(going)):
            break
        around = level(rows, x[rows, None] + np.r_[stencil, -stencil] @ roots[rows].mT) - heights[rows, None]
        blind = ~np.isfinite(around).all(1)
        up, down = np.split(np.where(blind[:, None], 0, around).clip(-1e100, 1e100), 2, axis=1)
        slope, bend = (up - down)[:, :size] / (2 * _STEP), -(up + down) / _STEP**2
        curvature = bend[:, :size, None] * np.eye(size)
        curvature[:, i, j] = curvature[:, j, i] = (bend[:, size:] - bend[:, i] - bend[:, j]) / 2
        sizes, axes = np.linalg.eigh(curvature)
        along = np.einsum("bk,bkj->bj", slope, axes)
        move = along / np.maximum(np.abs(sizes), np.abs(along) / 10 + 1e-9)
        direction = np.einsum("bij,bjk,bk->bi", roots[rows], axes, move)
        trials = x[rows, None] + _TRIALS[:, None] * direction[:, None]
        reached = np.nan_to_num(level(rows, trials), nan=-np.inf, neginf=-np.inf)
        gain = reached.max(1) - heights[rows]
        x[rows[gain > 0]] = trials[np.arange(len(rows)), reached.argmax(1)][gain > 0]
        heights[rows] += gain.clip(0)
        # Far below a peak the curvature says little of its width, and the frame must not shrink to nothing.
        resize = np.where(blind[:, None], 0.2, (np.abs(sizes) + 1e-9) ** -0.5).clip(
            np.where(gain > 30, 0.7, 0.1)[:, None], 3
        )
        roots[rows] = roots[rows] @ (axes * resize[:, None] @ axes.mT)
        going[rows] = (gain > 0.05) | (np.abs(np.log(resize)).max(1) > 0.7)
        for row in rows:
            others = np.flatnonzero(
                kept & (owners == owners[row]) & (heights >= heights[row]) & (np.arange(len(x)) != row)
            )
            if len(others) and Peak(x[row], roots[row]).distance(x[others]).min() < 1.5:
                kept[row] = going[row] = False
    masses = heights + np.linalg.slogdet(roots)[1]
    return [(int(owners[row]), Peak(x[row], roots[row]), float(masses[row])) for row in np.flatnonzero(kept)]


def follow_ridge(level: Level, start: Peak, towards: np.ndarray, least: float, most: int) -> list[Peak]:
    """Normal patches along the ridge that leaves a peak towards a point, while their log mass is above ``least``.

    Each is the peak of the density times a unit normal across the way, a stride beyond the last. So it lies on the
    ridge, has its width there, and is about one standard deviation of the last patch long.
    """
    patches: list[Peak] = []
    last = start
    while len(patches) < most:
        way = np.linalg.solve(last.root, towards - last.centre)
        way /= np.linalg.norm(way)
        target, across = last.centre + _STRIDE * last.root @ way, np.linalg.solve(last.root.T, way)
        found = ascend(partial(_tethered, level, target, across), [Peak(target, last.root)], np.zeros(1, int), 12)
        if not found or last.distance(found[0][1].centre[None])[0] < 1:
            break
        _, patch, mass = found[0]
        if mass + len(way) * np.log(2 * np.pi) / 2 < least:
            break
        patches.append(patch)
        last, towards = patch, 2 * patch.centre - last.centre
    return patches


def _tethered(level: Level, target: np.ndarray, across: np.ndarray, rows: np.ndarray, points: np.ndarray) -> np.ndarray:
    return level(rows, points) - ((points - target) @ across) ** 2 / 2


@dataclass(frozen=True)
class Lattice:
    """The first ``count`` points, a power of two, of a shifted rank-one lattice mapped to a product of Student-t's.

    The integrand over so heavy a tail vanishes at the cube's faces. It is then periodic, and the error
    falls far faster than for random points.
    """

    peak: Peak
    shift: np.ndarray
    count: int

    @property
    def _rule(self) -> tuple[int, int, float]:
        return _RULES[min(len(self.shift), len(_RULES)) - 1]

    def points(self, first: int = 0) -> np.ndarray:
        """(count - first, k). Doubling the count keeps the earlier points."""
        reversed_bits = (np.arange(first, self.count)[:, None] >> np.arange(16) & 1) @ 0.5 ** np.arange(1, 17)
        generator, freedom, width = self._rule
        cube = (
            reversed_bits[:, None] * [pow(generator, axis, _PERIOD) for axis in range(len(self.shift))] + self.shift
        ) % 1
        return self.peak.centre + width * stdtrit(freedom, cube) @ self.peak.root.T

    def log_density(self, points: np.ndarray) -> np.ndarray:
        """(points,): the log of the number of its points per unit volume."""
        white = np.linalg.solve(self.peak.root, (points - self.peak.centre).T)
        spread = student.logpdf(white, self._rule[1], scale=self._rule[2]).sum(0)
        return spread - np.linalg.slogdet(self.peak.root)[1] + np.log(self.count)


def log_volumes(lattices: Sequence[Lattice], points: np.ndarray, owners: np.ndarray) -> np.ndarray:
    """(points,): each point's weight in an integral.

    Lattices share a place by the fourth power of their densities, so that none answers for where its points are sparse.
    """
    densities = np.array([lattice.log_density(points) for lattice in lattices])
    return 3 * densities[owners, np.arange(len(points))] - logsumexp(4 * densities, axis=0)


def contrasts(size: int) -> np.ndarray:
    """(cosets, terms): maps the cosets' parts of an integral over ``size`` dimensions to the terms of its error.

    In many dimensions the cosets are as good as independent, and get a margin for rare, large weights. In
    few, a coarser lattice is far worse than the whole, and mostly the gap between the two halves counts.
    """
    if size > 2:
        return 1.5 * (np.eye(COSETS) - 1 / COSETS)
    return np.c_[np.repeat([1, -1], 4), 0.05 * np.repeat([[1, 0], [-1, 0], [0, 1], [0, -1]], 2, axis=0)]
