"""Points away from a sample, with weights that estimate the mass that the sample has missed.

Importance weights say nothing of places where there are no draws. So points are proposed there: draws stretched
outwards, and draws around any other mode that an optimiser finds. Their proposal density is known, so a sum of their
weights estimates the mass that they can reach. It errs upwards where several moves reach one place.

The argument ``level`` is a function that gives the log density, and ``slope`` one that gives its gradient. A point's
*volume* is its weight in an integral: ∫ f ≈ Σ volume × f(point).

References
----------
Riedmiller and Braun (1993), A direct adaptive method for faster backpropagation learning: the RPROP algorithm.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.stats import chi2, norm

from .frames import Frame

#: (points, parameters) -> (points,) log densities, or (points, parameters) gradients.
Field = Callable[[np.ndarray], np.ndarray]

#: A sample's box reaches this share of its width beyond its outermost points.
_MARGIN = 0.1
#: It leaves out at most this much of a normal posterior.
_NORMAL_MASS_BEYOND = 0.003
#: Factors by which a draw's distance from the centre grows, and steps of a whole-numbered parameter.
_STRETCHES = np.array([4.0, 16, 64, 512, 4096])
_STEPS = np.array([1.0, -1, 3, -3, 10, -10, 50, -50])
#: Regressions among the parameters are used only with more than this many draws for each. With fewer they are noise.
_DRAWS_PER_PARAMETER = 20
#: The share of stretches that follow those regressions, as a ridge would. The rest move one parameter alone.
_ALONG_REGRESSION = 0.5
#: Keeps a parameter that never moves from dividing zero by zero.
_TINY = 1e-300

#: The iterations of a search for a mode, and its first step as a share of the scale. Doubling from that step to the
#: scale of the starts takes 20 iterations.
_ROUNDS, _FIRST_STEP = 60, 1e-6
#: After its first overshoot a parameter is near its peak, and its steps grow only by this factor.
_CAUTIOUS_GROWTH = 1.3
#: With no gradient, the first step is this share of the scale, and one that fails is multiplied by the second number.
_FIRST_TRIAL, _AFTER_FAILURE = 0.3, -0.6
#: A search with no gradient moves one parameter at a time. It gets the iterations of at most this many parameters,
#: which bounds its cost.
_MOST_TRIAL_PARAMETERS = 3

#: Where on a segment the density is read, to find a dip. A narrow mode's dip is close to its end.
_ALONG = np.array([*np.geomspace(1e-4, 0.2, 6), 0.35, 0.5, 0.65, 0.8, 0.9])
#: In nats. A shallower dip does not part two modes.
_LEAST_DIP = 0.1

#: The mass of a bump's ellipsoid, within which its draws are kept.
_BUMP_MASS = 0.95
#: A normal's log density falls by this much at one standard deviation.
_FALL_AT_ONE_SD = 0.5
#: The search for a width starts at this share of the scale, and bisects its log by these steps, to within a tenth.
_FIRST_WIDTH, _BISECTIONS = 1e-4, 12 / 2 ** np.arange(8)
#: Limits on the curvature in units of those widths: no axis of a bump is over 100 of them, or under a tenth.
_CURVATURES = (1e-4, 1e2)


def box(points: np.ndarray, discrete: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the lower and upper limits of the region that a sample of (points, parameters) covers.

    That is each parameter's range, with a margin unless the parameter is discrete.

    A normal posterior always has a little mass beyond its draws, and over many parameters that adds up. So the box
    reaches at least as far as it takes to hold nearly all of one.
    """
    low, high = points.min(0), points.max(0)
    margin = np.where(discrete, 0, _MARGIN * (high - low))
    reach = np.where(discrete, 0, norm.isf(_NORMAL_MASS_BEYOND / (2 * max(len(low), 1))) * points.std(0))
    return np.minimum(low - margin, points.mean(0) - reach), np.maximum(high + margin, points.mean(0) + reach)


def stretch(
    draws: np.ndarray, axes: np.ndarray, discrete: np.ndarray, count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Propose ``count`` points in the tails, by moving random draws outwards along one parameter each.

    ``draws`` is (draws, parameters), and ``axes`` has the indices of the parameters that may be chosen.

    A continuous parameter's distance from the mean is multiplied by a random factor, and a discrete one takes a
    random step. If x' comes from a draw x of p, then volume f(x') / p(x) is its term in an integral of f, where

        volume = Jacobian × share × (kinds of move) × (axes) / count.

    The Jacobian is the factor, and the shares of all the factors at a place sum to one. So the terms of
    one continuous axis sum to an unbiased estimate of the integral. Several axes may each count the same
    place, and so may the steps of a discrete axis, whose share is one. The sum is then an upper estimate.

    Returns
    -------
    The (count, parameters) new points, the (count,) indices of their draws, and their (count,) log volumes.
    """
    axis = np.resize(rng.permutation(axes), count)
    source = rng.integers(len(draws), size=count)
    factor = rng.choice(_STRETCHES, count)
    step = rng.choice(_STEPS, count)
    is_discrete = discrete[axis]

    offsets = draws - draws.mean(0)
    offset = offsets[source, axis]
    distance = np.where(is_discrete, step, (factor - 1) * offset)
    points = draws[source] + distance[:, None] * _directions(offsets, axis, discrete, rng)

    reach = factor * offset / draws.std(0).clip(_TINY)[axis]
    stretched_volume = len(_STRETCHES) * factor * _share_of_factor(reach, factor)
    volume = np.where(is_discrete, len(_STEPS), stretched_volume) * len(axes) / count
    return points, source, np.log(volume)


def _directions(offsets: np.ndarray, axis: np.ndarray, discrete: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the direction in which each draw is moved, as (moves, parameters).

    It is 1 on the move's own axis, and elsewhere 0 or the slope of a regression on that axis.
    """
    draws, parameters = offsets.shape
    directions = np.zeros((len(axis), parameters))
    if draws > _DRAWS_PER_PARAMETER * parameters:
        products = offsets.T @ offsets
        products[:, discrete] = 0
        slopes = products / np.diag(products).clip(_TINY)[:, None]
        follows = ~discrete[axis] & (rng.random(len(axis)) < _ALONG_REGRESSION)
        directions[follows] = slopes[axis[follows]]
    directions[np.arange(len(axis)), axis] = 1
    return directions


def _share_of_factor(reach: np.ndarray, factor: np.ndarray) -> np.ndarray:
    """Return the share of a point's weight that belongs to the stretch factor that produced it.

    The point is ``reach`` standard deviations out. Each factor's share is in proportion to its chance of landing there,
    were p normal.
    """
    own = norm.pdf(reach / factor) / factor
    total = (norm.pdf(reach[:, None] / _STRETCHES) / _STRETCHES).sum(1)
    return (own / total.clip(_TINY)).clip(_TINY)


def climb(slope: Field, starts: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """Maximise the log density from all the (starts, parameters) at once, and return the end points.

    The steps use only the signs of the gradient (Rprop).

    Steps begin tiny, so that a start inside a spike stays in it, and double until they overshoot.
    After an overshoot a parameter rests for one round, and its step is halved.
    """
    points = starts.copy()
    steps = np.broadcast_to(_FIRST_STEP * scale, starts.shape).copy()
    growth = np.full(starts.shape, 2.0)
    heading = np.zeros(starts.shape)
    for _ in range(_ROUNDS):
        signs = np.sign(np.nan_to_num(slope(points)))
        onward, overshot = signs * heading > 0, signs * heading < 0
        steps[onward] *= growth[onward]
        steps[overshot] /= 2
        growth[overshot] = _CAUTIOUS_GROWTH
        heading = np.where(overshot, 0, signs)
        points += heading * steps
    return points


def climb_by_trial(level: Field, starts: np.ndarray, scale: np.ndarray, discrete: np.ndarray) -> np.ndarray:
    """Maximise the log density from all the starts with no gradient, and return the end points.

    Try a step along one parameter. Lengthen it if it gains, and else shorten and reverse it.

    The starts and the result are (starts, parameters). ``scale`` and ``discrete`` are (parameters,).
    """
    points, levels = starts.copy(), level(starts)
    steps = np.tile(_FIRST_TRIAL * scale, (len(starts), 1))
    parameters = len(scale)
    for trial_number in range(_ROUNDS * min(parameters, _MOST_TRIAL_PARAMETERS)):
        axis = trial_number % parameters
        step = steps[:, axis]
        if discrete[axis]:
            step = np.sign(step) * np.ceil(np.abs(step))
        trial = points.copy()
        trial[:, axis] += step
        reached = level(trial)
        better = reached > levels
        points[better], levels[better] = trial[better], reached[better]
        steps[:, axis] *= np.where(better, 2, _AFTER_FAILURE)
    return points


def dips(level: Field, ends: np.ndarray, home: np.ndarray, discrete: np.ndarray) -> np.ndarray:
    """Return whether a dip in the density separates each of (ends, parameters) from ``home``, as (ends,).

    A dip is a place on the segment between the two where the log density is over ``_LEAST_DIP`` below that at both.
    """
    fractions = np.array([0, 1, *_ALONG])
    path = ends + fractions[:, None, None] * (home - ends)
    path = np.where(discrete, path.round(), path)
    levels = level(path.reshape(-1, len(home))).reshape(len(fractions), len(ends))
    at_ends, between = levels[:2], levels[2:]
    return between.min(0) < at_ends.min(0) - _LEAST_DIP


@dataclass(frozen=True, eq=False)
class Bump(Frame):
    """A normal distribution at a mode: ``centre + root @ z`` in the ``free`` parameters, the others held."""

    free: np.ndarray

    def holds(self, points: np.ndarray) -> np.ndarray:
        """Whether each of (points, parameters) lies in the ellipsoid that has 95% of its mass."""
        distance = Frame(self.centre[self.free], self.root).distance(points[:, self.free])
        near = distance**2 <= chi2.ppf(_BUMP_MASS, max(len(self.root), 1))
        moved_held = (points != self.centre)[:, ~self.free].any(1)
        return near & ~moved_held

    def draw(self, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Make ``count`` draws, and return those in the 95% ellipsoid, with their log volumes -log(count × density)."""
        white = rng.standard_normal((count, len(self.root)))
        points = np.tile(self.centre, (count, 1))
        points[:, self.free] += white @ self.root.T
        log_volume = np.linalg.slogdet(self.root)[1] - norm.logpdf(white).sum(1) - np.log(count)
        inside = self.holds(points)
        return points[inside], log_volume[inside]


def bump_at(level: Field, slope: Field | None, peak: np.ndarray, scale: np.ndarray, free: np.ndarray) -> Bump:
    """Fit a normal approximation at the mode ``peak``.

    Its width along each axis is the distance at which the log density has fallen by half a nat.

    With a gradient, its differences over those widths give the correlations, and a Newton step.
    ``peak``, ``scale`` and the mask ``free`` are (parameters,).
    """
    if not free.any():
        return Bump(peak, np.zeros((0, 0)), free)
    axes = np.eye(len(peak))[free]
    height = level(peak[None])[0]
    widths = _FIRST_WIDTH * scale[free]
    for log_step in _BISECTIONS:
        steps = widths[:, None] * axes
        higher_side = level(np.concatenate([peak + steps, peak - steps])).reshape(2, -1).max(0)
        too_narrow = height - higher_side < _FALL_AT_ONE_SD
        widths = widths * np.exp(np.where(too_narrow, log_step, -log_step))
    if slope is None:
        return Bump(peak, np.diag(widths), free)

    # From here on, slopes and curvatures are in units of the widths.
    steps = widths[:, None] * axes
    gradients = slope(np.concatenate([peak[None], peak - steps, peak + steps]))
    slopes = np.nan_to_num(gradients, posinf=0, neginf=0) @ steps.T
    behind, ahead = np.split(slopes[1:], 2)
    curvature = (behind - ahead) / 2
    eigenvalues, eigenvectors = np.linalg.eigh((curvature + curvature.T) / 2)
    root = eigenvectors / np.sqrt(np.abs(eigenvalues).clip(*_CURVATURES))
    newton = peak + root @ (slopes[0] @ root) @ steps
    centre = newton if level(newton[None])[0] > height else peak
    return Bump(centre, widths[:, None] * root, free)
