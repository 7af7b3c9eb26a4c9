"""Find the peaks and ridges of a log density in a few dimensions, from its values alone.

A *peak* is a mode with its normal approximation. A *patch* is a normal approximation to one stretch of a ridge. The
argument ``level`` is a function that gives the log density. A *run* is Newton's method from one start. Many are made at
once, because the density is cheapest in batches.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from pymc_priorcv.numerics.differences import derivatives, stencil
from pymc_priorcv.numerics.frames import Frame

#: Given the indices of some runs and a (runs, points, k) array, the (runs, points) log densities.
Level = Callable[[np.ndarray, np.ndarray], np.ndarray]

# Lengths are in the standard deviations of a run's own normal approximation, and gains are in nats.

#: The step of the finite differences. It is long, so that noise in the log density matters little.
_DIFFERENCE_STEP = 0.5
#: Added to a curvature before dividing by it, since a flat direction has none.
_LEAST_CURVATURE = 1e-9
#: Newton's step is at most this long on each axis, since it has no bound where the curvature is slight.
_LONGEST_STEP = 10
#: These multiples of Newton's step are tried, and the best is taken.
_STEP_MULTIPLES = np.array([4.0, 1.0, 0.2])
#: In one round a standard deviation changes by a factor between these, since the curvature is only local.
_MOST_SHRINKAGE, _MOST_GROWTH = 0.1, 3
#: A run that gains this much is far below its peak. The curvature there says little of the peak's width, so
#: its standard deviations may shrink only by the second number.
_LARGE_GAIN, _MOST_SHRINKAGE_FAR_BELOW = 30, 0.7
#: Where the differences reach outside the support, they shrink by this factor.
_SHRINKAGE_AT_EDGE = 0.2
#: A run has converged when it gains no more than this, and no log standard deviation changes by more than this.
_CONVERGED_GAIN, _CONVERGED_LOG_RESIZE = 0.05, 0.7
#: Runs that are closer than this are on the same peak.
_SAME_PEAK = 1.5
#: Patches along a ridge aim this far apart. One that ends up nearer than the second has slid back: the ridge ends.
_STRIDE, _SHORTEST_STRIDE = 4.0, 1
#: A patch starts near its peak and with nearly the right shape, so it gets few rounds.
_PATCH_ROUNDS = 12
#: Rays have points at these distances. The nearest is where a first lattice's nodes end.
RAY = 6.0 * 2.0 ** np.arange(11)
#: A profile starts this far out, and ends so many nats below the peak or after so many steps. A normal's ends at once.
_FIRST_PROFILE, _PROFILE_DEPTH, _PROFILE_STEPS = 5.0, 12, 10
#: A patch at a far point is this share of its distance long, so that with its tails it reaches back to the peak.
_PATCH_LENGTH = 0.25


def rays_from(peak: Frame, axes: np.ndarray | slice = slice(None)) -> np.ndarray:
    """Return points at the distances ``RAY`` from a mode, both ways along each of these axes, as (distances, rays, k).

    On one ray the other parameters follow their regression on the axis, and on another they are held fixed.
    """
    sds = np.linalg.norm(peak.root, axis=1)
    steps = peak.root[axes] @ peak.root.T / sds[axes, None]
    if len(sds) > 1:
        steps = np.concatenate([steps, np.diag(sds)[axes]])
    return peak.centre + np.multiply.outer(RAY, np.concatenate([steps, -steps]))


def ascend(
    level: Level, starts: Sequence[Frame], owners: np.ndarray, rounds: int = 60
) -> list[tuple[int, Frame, float]]:
    """Find the modes that Newton's method reaches from all the starts at once, with their normal approximations.

    Each round takes finite differences in the coordinates z of x = centre + root z, steps uphill, and rescales
    the root so that the curvature in z becomes the identity. A start where the density is not finite is dropped.

    Parameters
    ----------
    owners
        (starts,) labels. Runs with the same label are on the same density, and merge when they meet.

    Returns
    -------
    For each peak: its owner, its normal approximation, and its log mass log p(centre) + log |root|.
    That is Laplace's approximation to the log integral, less (k / 2) log 2π.
    """
    centres = np.array([start.centre for start in starts])
    roots = np.array([start.root for start in starts])
    size = centres.shape[1]
    steps = stencil(size, _DIFFERENCE_STEP)
    heights = level(np.arange(len(starts)), centres[:, None])[:, 0]
    kept = np.isfinite(heights)
    climbing = kept.copy()
    for _ in range(rounds):
        rows = np.flatnonzero(climbing)
        if not len(rows):
            break

        differences = level(rows, centres[rows, None] + steps @ roots[rows].mT) - heights[rows, None]
        at_edge = ~np.isfinite(differences).all(1)
        differences[at_edge] = 0
        slope, curvature = derivatives(differences, size, _DIFFERENCE_STEP)
        eigenvalues, axes = np.linalg.eigh(curvature)

        step = _newton_step(slope, eigenvalues, axes, roots[rows])
        trials = centres[rows, None] + _STEP_MULTIPLES[:, None] * step[:, None]
        reached = np.nan_to_num(level(rows, trials), nan=-np.inf, neginf=-np.inf)
        best = trials[np.arange(len(rows)), reached.argmax(1)]
        gain = reached.max(1) - heights[rows]
        centres[rows[gain > 0]] = best[gain > 0]
        heights[rows] += gain.clip(0)

        resize = _resizing(eigenvalues, at_edge, gain)
        roots[rows] = roots[rows] @ ((axes * resize[:, None]) @ axes.mT)
        climbing[rows] = (gain > _CONVERGED_GAIN) | (np.abs(np.log(resize)).max(1) > _CONVERGED_LOG_RESIZE)
        collapsed = rows[_has_collapsed(roots[rows])]
        kept[collapsed] = climbing[collapsed] = False

        has_rivals = np.bincount(owners, kept)[owners] > 1
        for row in rows[(kept & has_rivals)[rows]]:
            higher = kept & (owners == owners[row]) & (heights >= heights[row])
            higher[row] = False
            if higher.any() and Frame(centres[row], roots[row]).distance(centres[higher]).min() < _SAME_PEAK:
                kept[row] = climbing[row] = False

    log_masses = heights + np.linalg.slogdet(roots)[1]
    return [(int(owners[row]), Frame(centres[row], roots[row]), float(log_masses[row])) for row in np.flatnonzero(kept)]


def _has_collapsed(roots: np.ndarray) -> np.ndarray:
    """Whether rounding has made each run's root singular, whatever the parameters' units, as (runs,)."""
    scaled = np.nan_to_num(roots / np.linalg.norm(roots, axis=2, keepdims=True))
    return np.linalg.matrix_rank(scaled) < roots.shape[1]


def _newton_step(slope: np.ndarray, eigenvalues: np.ndarray, axes: np.ndarray, roots: np.ndarray) -> np.ndarray:
    """Return each run's Newton step in the original coordinates, as (runs, k), with its length limited.

    It uses the absolute eigenvalues, and so leads uphill at a saddle too.
    """
    slope_on_axes = np.einsum("bk,bkj->bj", slope, axes)
    least = np.abs(slope_on_axes) / _LONGEST_STEP + _LEAST_CURVATURE
    step_on_axes = slope_on_axes / np.maximum(np.abs(eigenvalues), least)
    return np.einsum("bij,bjk,bk->bi", roots, axes, step_on_axes)


def _resizing(eigenvalues: np.ndarray, at_edge: np.ndarray, gain: np.ndarray) -> np.ndarray:
    """Return the factor by which to rescale each run's standard deviation along each axis, as (runs, k).

    It is 1 / √curvature, within limits.
    """
    factors = (np.abs(eigenvalues) + _LEAST_CURVATURE) ** -0.5
    factors[at_edge] = _SHRINKAGE_AT_EDGE
    least = np.where(gain > _LARGE_GAIN, _MOST_SHRINKAGE_FAR_BELOW, _MOST_SHRINKAGE)
    return factors.clip(least[:, None], _MOST_GROWTH)


def follow_ridge(level: Level, start: Frame, towards: np.ndarray, least: float, most: int) -> list[Frame]:
    """Follow the ridge that leaves a mode towards a (k,) point, and return at most ``most`` normal patches along it.

    Each patch is the peak of the density times a normal penalty, which holds it a stride beyond the last patch and
    leaves it free to move sideways. So it lies on the ridge, has the ridge's width there, and is about one standard
    deviation of the last patch long. The patches end when their log mass falls below ``least``.
    """
    patches: list[Frame] = []
    last = start
    while len(patches) < most:
        heading = np.linalg.solve(last.root, towards - last.centre)
        heading /= np.linalg.norm(heading)
        target = last.centre + _STRIDE * last.root @ heading
        penalised = partial(_penalised, level, target, np.linalg.solve(last.root.T, heading))
        found = ascend(penalised, [Frame(target, last.root)], np.zeros(1, int), _PATCH_ROUNDS)
        if not found:
            break
        [(_, patch, log_mass)] = found
        slid_back = last.distance(patch.centre[None])[0] < _SHORTEST_STRIDE
        if slid_back or log_mass + len(heading) * np.log(2 * np.pi) / 2 < least:
            break
        patches.append(patch)
        towards = 2 * patch.centre - last.centre  # Straight on.
        last = patch
    return patches


def profiles(level: Level, peak: Frame) -> np.ndarray:
    """Return (points, k) along each parameter's profile, in both directions from a mode.

    A profile holds one parameter ever further out, and maximises the density over the others.

    Each such path, a *crest*, is followed until it has fallen well below the peak.
    ``level`` must be the same for all runs.
    """
    size, covariance = len(peak.centre), peak.root @ peak.root.T
    axes = np.tile(np.arange(size), 2)
    others = np.array([np.delete(np.arange(size), axis) for axis in axes])
    whitening = np.linalg.inv(peak.root)
    roots = np.array([np.linalg.inv(np.linalg.qr(whitening[:, own], mode="r")) for own in others])
    steps = _FIRST_PROFILE * covariance / np.sqrt(np.diag(covariance))[:, None]
    last = np.tile(peak.centre, (2 * size, 1))
    places = last + np.concatenate([steps, -steps])
    least = level(np.zeros(1, int), peak.centre[None, None])[0, 0] - _PROFILE_DEPTH

    def with_one_held(crests: np.ndarray, runs: np.ndarray, free: np.ndarray) -> np.ndarray:
        points = np.repeat(places[crests[runs], None], free.shape[1], axis=1)
        np.put_along_axis(points, others[crests[runs], None], free, axis=2)
        return level(np.zeros(len(points), int), points)

    crests, found = np.arange(2 * size), []
    for _ in range(_PROFILE_STEPS):
        starts = [Frame(places[crest, others[crest]], roots[crest]) for crest in crests]
        for crest, top, _ in ascend(partial(with_one_held, crests), starts, crests, _PATCH_ROUNDS):
            places[crest, others[crest]], roots[crest] = top.centre, top.root
        found.append(places[crests])
        crests = crests[level(np.zeros(len(crests), int), places[crests, None])[:, 0] > least]
        if not len(crests):
            break
        # Straight on, and half as far again from the peak.
        distances = np.abs((places - peak.centre)[np.arange(2 * size), axes])
        headings = (places - last) / np.abs((places - last)[np.arange(2 * size), axes])[:, None]
        last, places = places, places + headings * distances[:, None] / 2
    return np.concatenate(found)


def patch_at(level: Level, peak: Frame, target: np.ndarray) -> Frame | None:
    """Fit a normal patch to the plateau or ridge on which a (k,) point lies, far from a mode, or return None.

    A penalty holds Newton's method at that distance, where it finds the ridge's top and its width. The patch is then
    lengthened along the ridge, whose direction is Σ a for the run's covariance Σ and the penalty's direction a.
    """
    heading = np.linalg.solve(peak.root, target - peak.centre)
    distance = np.linalg.norm(heading)
    if len(target) == 1:
        return Frame(target, _PATCH_LENGTH * distance * peak.root)
    along = np.linalg.solve(peak.root.T, heading / distance)
    held = partial(_penalised, level, target, along)
    for _, patch, _ in ascend(held, [Frame(target, peak.root)], np.zeros(1, int), _PATCH_ROUNDS):
        crest = patch.root @ patch.root.T @ along
        rows = np.vstack([patch.root.T, _PATCH_LENGTH * distance * crest / (crest @ along)])
        return Frame(patch.centre, np.transpose(np.linalg.qr(rows, mode="r")))
    return None


def _penalised(level: Level, target: np.ndarray, along: np.ndarray, rows: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return the log density less a penalty that holds x near ``target`` in one direction.

    It is log p(x) - ((x - target) · along)² / 2.
    """
    return level(rows, points) - ((points - target) @ along) ** 2 / 2
