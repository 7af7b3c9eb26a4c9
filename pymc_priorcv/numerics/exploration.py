"""Points away from a sample, with weights that estimate the mass that the sample has missed.

Importance weights say nothing of places where there are no draws. Scouts go there. Their proposal
density is known, so a sum of their weights is unbiased for the mass that they can reach, and by
Markov's inequality seldom far above the truth.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.stats import chi2, norm

#: (points, parameters) -> (points,) log densities, or (points, parameters) gradients.
Field = Callable[[np.ndarray], np.ndarray]

#: Factors by which a draw's distance from the centre grows, and steps of a whole-numbered parameter.
_STRETCHES = np.array([4.0, 16, 64, 512, 4096])
_STEPS = np.array([1.0, -1, 3, -3, 10, -10, 50, -50])
#: A sample's box reaches this share of its width beyond its outermost points.
_MARGIN = 0.1
#: Rounds of a climb. Doubling from its first step to the scale of the starts takes 20.
_ROUNDS, _FIRST_STEP = 60, 1e-6
#: Where on a segment the density is read, to find a dip. A narrow mode's dip is close to its end.
_ALONG = np.r_[np.geomspace(1e-4, 0.2, 6), 0.35, 0.5, 0.65, 0.8, 0.9]


def box(points: np.ndarray, discrete: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The lowest and highest value of each parameter that (points, parameters) can speak for."""
    low, high = points.min(0), points.max(0)
    margin = np.where(discrete, 0, _MARGIN * (high - low))
    return low - margin, high + margin


def stretch(
    draws: np.ndarray, axes: np.ndarray, discrete: np.ndarray, count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Move draws outwards along one of the ``axes`` each: the scouts, their draws' numbers, and log volumes.

    A scout x' of a draw x from p has the weight volume * f(x') / p(x) in an integral of f, where
    volume = Jacobian * share * kinds of move / count. The stretches share each place by their chance
    of reaching it. Half of the moves take the other parameters along, by their regression on the one that moves.

    ``draws`` is (draws, parameters). The results are (count, parameters), (count,) and (count,).
    """
    axis = np.resize(rng.permutation(axes), count)
    source, whole = rng.integers(len(draws), size=count), discrete[axis]
    factor, offsets = rng.choice(_STRETCHES, count), draws - draws.mean(0)
    distance = np.where(whole, rng.choice(_STEPS, count), (factor - 1) * offsets[source, axis])
    directions = np.zeros((count, draws.shape[1]))
    if len(draws) > 20 * draws.shape[1]:
        covariance = offsets.T @ offsets * ~discrete
        together = ~whole & (rng.random(count) < 0.5)
        directions[together] = (covariance / np.diag(covariance).clip(1e-300)[:, None])[axis[together]]
    directions[np.arange(count), axis] = 1
    reach = factor * offsets[source, axis] / draws.std(0).clip(1e-300)[axis]
    share = norm.pdf(reach / factor) / factor / (norm.pdf(reach[:, None] / _STRETCHES) / _STRETCHES).sum(1).clip(1e-300)
    volume = np.where(whole, len(_STEPS), len(_STRETCHES) * factor * share.clip(1e-300)) * len(axes) / count
    return draws[source] + distance[:, None] * directions, source, np.log(volume)


def climb(slope: Field, starts: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """Go uphill from all the (starts, parameters) at once, by the signs of the gradient (Rprop).

    Steps begin tiny, so that a start inside a spike stays in it, and double until they overshoot.
    """
    points, steps = starts.copy(), np.broadcast_to(_FIRST_STEP * scale, starts.shape)
    last, growth = np.zeros(starts.shape), np.full(starts.shape, 2.0)
    for _ in range(_ROUNDS):
        signs = np.sign(np.nan_to_num(slope(points)))
        turned = signs * last < 0
        steps = steps * np.where(turned, 0.5, np.where(signs * last > 0, growth, 1))
        growth[turned], last = 1.3, np.where(turned, 0, signs)
        points += last * steps
    return points


def climb_by_trial(level: Field, starts: np.ndarray, scale: np.ndarray, discrete: np.ndarray) -> np.ndarray:
    """Go uphill with no gradient: try a step along one parameter, then lengthen it, or shorten and reverse it.

    The starts and the result are (starts, parameters). ``scale`` and ``discrete`` are (parameters,).
    """
    points, levels, steps = starts.copy(), level(starts), np.tile(0.3 * scale, (len(starts), 1))
    for axis in np.resize(np.arange(len(scale)), _ROUNDS * min(len(scale), 3)):
        trial, step = points.copy(), steps[:, axis]
        trial[:, axis] += np.sign(step) * np.ceil(np.abs(step)) if discrete[axis] else step
        reached = level(trial)
        better = reached > levels
        points[better], levels[better] = trial[better], reached[better]
        steps[:, axis] *= np.where(better, 2, -0.6)
    return points


def dips(level: Field, ends: np.ndarray, home: np.ndarray, discrete: np.ndarray) -> np.ndarray:
    """Whether the density falls below both ends on the way from each of (ends, parameters) to ``home``."""
    path = ends + np.r_[0, 1, _ALONG][:, None, None] * (home - ends)
    levels = level(np.where(discrete, path.round(), path).reshape(-1, len(home))).reshape(-1, len(ends))
    return levels[2:].min(0) < levels[:2].min(0) - 0.1


@dataclass(frozen=True)
class Bump:
    """A normal distribution at a mode: ``center + root @ z`` in the ``free`` parameters, the others held."""

    center: np.ndarray
    free: np.ndarray
    root: np.ndarray

    def holds(self, points: np.ndarray) -> np.ndarray:
        """Whether each of (points, parameters) lies in the ellipsoid that has 95% of its mass."""
        offsets = points - self.center
        white = offsets[:, self.free] @ np.linalg.inv(self.root).T
        near = np.square(white).sum(1) <= chi2.ppf(0.95, max(len(self.root), 1))
        return near & ~offsets[:, ~self.free].any(1)

    def draw(self, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Draws in that ellipsoid, and their log volumes: minus the log of count times their density."""
        white, points = rng.standard_normal((count, len(self.root))), np.tile(self.center, (count, 1))
        points[:, self.free] += white @ self.root.T
        log_volume = np.linalg.slogdet(self.root)[1] - norm.logpdf(white).sum(1) - np.log(count)
        inside = self.holds(points)
        return points[inside], log_volume[inside]


def bump_at(level: Field, slope: Field | None, peak: np.ndarray, scale: np.ndarray, free: np.ndarray) -> Bump:
    """The bump whose width along each axis is where the density has fallen by half a nat.

    With a gradient, its differences over those widths give the correlations, and a Newton step.

    ``peak``, ``scale`` and the mask ``free`` are (parameters,).
    """
    axes, top = np.eye(len(peak))[free], level(peak[None])[0]
    if not len(axes):
        return Bump(peak, free, np.zeros((0, 0)))
    widths = 1e-4 * scale[free]
    for reach in 12 / 2 ** np.arange(8):  # Bisect the log of each width.
        steps = widths[:, None] * axes
        fall = top - level(np.r_[peak + steps, peak - steps]).reshape(2, -1).max(0)
        widths = widths * np.exp(np.where(fall < 0.5, reach, -reach))
    if slope is None:
        return Bump(peak, free, np.diag(widths))
    steps = widths[:, None] * axes
    slopes = np.nan_to_num(slope(np.r_[peak[None], peak - steps, peak + steps]), posinf=0, neginf=0) @ steps.T
    curvature = np.subtract(*np.split(slopes[1:], 2)) / 2
    sizes, vectors = np.linalg.eigh((curvature + curvature.T) / 2)
    shape = vectors / np.sqrt(np.abs(sizes).clip(1e-4, 1e2))
    newton = peak + shape @ (slopes[0] @ shape) @ steps
    return Bump(newton if level(newton[None])[0] > top else peak, free, widths[:, None] * shape)
