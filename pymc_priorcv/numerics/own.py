"""Estimate the ratio of two small integrals without bias, for many draws and blocks at once.

A *block* is a few parameters u with the unnormalised conditional density f, and g is the same without some terms.
A proposal q is fitted to each, and a lattice of N points is laid on q's probability scale. Then

    Ẑ = mean of f(uⱼ) / q(uⱼ)

is unbiased for ∫ f du if the lattice has a random shift. If instead it passes through a draw of f, then 1 / Ẑ is
unbiased for 1 / ∫ f du: the lattice's points form a group, so the draw is any one of them with a chance in
proportion to f / q. The ratio ∫ g du / ∫ f du therefore has noise, but no bias that could add up over the blocks.
A poor proposal shows as a heavy tail in the ratios, like any other.

Arrays are (draws, blocks, ...), and u has m entries.
"""

from collections.abc import Callable

import numpy as np

from .differences import derivatives, stencil
from .frames import Frame, times
from .pooling import normalise

#: From (draws, blocks, m) values of u to the (draws, blocks) log f.
LogDensity = Callable[[np.ndarray], np.ndarray]

#: By m: the number of points of a Korobov lattice, and its generator.
_LATTICES = {1: (9, 1), 2: (13, 5), 3: (31, 12), 4: (31, 12)}
LARGEST_BLOCK = max(_LATTICES)
#: Newton's method takes at most so many rounds, and ends once this share of each block's proposals has converged. Each
#: of the others gives a ratio that is mostly too small, and now and then huge.
_ROUNDS, _SETTLED_SHARE = 10, 0.995
#: A proposal has converged once it has taken a step below so many sds, and changed its precision by less than this
#: factor. The next change would be far smaller, and the proposal's heavy tails allow for it.
_SETTLED_STEP, _SETTLED_FACTOR = 2, 8
#: In one round the precision changes by at most this factor, since the curvature may be near zero by chance.
_LARGEST_FACTOR = 400
#: A round whose step went downhill, or reached an undefined density, narrows the proposal by this factor.
_RETREAT = 3
#: Probabilities are kept this far from 0 and 1, where the quantile is infinite.
_LEAST_PROBABILITY = 1e-12


def probabilities(proposal: Frame, u: np.ndarray) -> np.ndarray:
    """The proposal's distribution function at u, along each axis.

    Its coordinates t are independent Student t variables with 2 degrees of freedom. Their tails are heavy, and their
    distribution function is ½ + t / (2 √(2 + t²)).
    """
    t = proposal.coordinates(u)
    return 0.5 + t / (2 * np.sqrt(2 + t**2))


def evaluations(size: int) -> int:
    """Return about how many evaluations of the density one integral over ``size`` parameters costs.

    It counts three rounds of fitting the proposal, and one lattice.
    """
    return 3 * (1 + len(stencil(size, 1))) + _LATTICES[size][0]


class Integral:
    """An importance sampling estimate Ẑ of ∫ f du, on a lattice. ``log_value`` is log Ẑ.

    The lattice is shifted so that it has a point at the probabilities ``through``.
    """

    def __init__(self, log_f: LogDensity, proposal: Frame, through: np.ndarray) -> None:
        self._proposal, self._through = proposal, through
        count, _ = _LATTICES[through.shape[-1]]
        log_ratios = np.empty((count, *through.shape[:-1]))
        for number in range(count):
            t = self._point(number)
            log_q = -1.5 * np.log(2 + t**2) @ np.ones(t.shape[-1])
            log_ratios[number] = log_f(proposal.at(t)) - log_q
        self._shares, log_sum = normalise(log_ratios, axis=0)
        self.log_value = log_sum - np.log(count) + np.linalg.slogdet(proposal.root)[1]

    def _point(self, number: int | np.ndarray) -> np.ndarray:
        """Return the lattice's point of this index, in the proposal's Student t coordinates."""
        size = self._through.shape[-1]
        count, generator = _LATTICES[size]
        step = generator ** np.arange(size) % count / count
        p = ((self._through + number * step) % 1).clip(_LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY)
        return (2 * p - 1) / np.sqrt(2 * p * (1 - p))

    def draw(self, rng: np.random.Generator) -> np.ndarray:
        """Pick one of the lattice's points, with a chance in proportion to f / q. Weighted by Ẑ, it is a draw of f."""
        numbers = (self._shares.cumsum(axis=0) < rng.random(self._shares.shape[1:])).sum(axis=0)
        return self._proposal.at(self._point(numbers[..., None]))


def fitted(log_f: LogDensity, proposal: Frame) -> Frame:
    """Return the proposal moved to the mode of f and scaled to the curvature there, by Newton's method.

    The derivatives are differences over one standard deviation, which suit a skewed f better than exact ones.
    """
    size = proposal.centre.shape[-1]
    last_centre, last_height = proposal.centre, np.full(proposal.centre.shape[:-1], -np.inf)
    for _ in range(_ROUNDS):
        height = log_f(proposal.centre)
        differences = np.stack([log_f(proposal.at(step)) - height for step in stencil(size, 1)], axis=-1)
        slope, precision = derivatives(differences, size, 1)
        defined = np.isfinite(differences).all(axis=-1)
        # A step may lose half a nat, since differences do not vanish at the very peak of a skewed f.
        overshot = ~(height > last_height - 0.5)
        retreats = overshot | ~defined
        slope[retreats], precision[retreats] = 0, _RETREAT**2 * np.eye(slope.shape[-1])

        factors, axes = np.linalg.eigh(precision)
        factors = np.abs(factors).clip(1 / _LARGEST_FACTOR)
        along_axes = times(axes.mT, slope) / factors
        step = times(axes, along_axes)
        rescaling = (axes / np.sqrt(factors.clip(max=_LARGEST_FACTOR))[..., None, :]) @ axes.mT
        base = np.where(overshot[..., None], (proposal.centre + last_centre) / 2, proposal.centre)
        last_centre = np.where(overshot[..., None], last_centre, proposal.centre)
        last_height = np.where(overshot, last_height, height)
        proposal = Frame(Frame(base, proposal.root).at(step), proposal.root @ rescaling)

        settled = (np.abs(along_axes) < _SETTLED_STEP) & (np.abs(np.log(factors)) < np.log(_SETTLED_FACTOR))
        if (settled.all(axis=-1) & ~retreats).mean(axis=0).min() > _SETTLED_SHARE:
            break
    return proposal
