"""Integrate over a few parameters by lattice rules, laid over the peaks that ``ascent`` finds.

References
----------
Hickernell, Hong, L'Ecuyer and Lemieux (2000), Extensible lattice sequences for quasi-Monte Carlo quadrature.
Veach and Guibas (1995), Optimally combining sampling techniques for Monte Carlo rendering.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import betaln, stdtrit

from pymc_priorcv.numerics.frames import Frame


class _Rule(NamedTuple):
    """The number whose powers generate a lattice, and the Student-t that the lattice is mapped to."""

    generator: int
    freedom: int
    scale: float


#: By dimension. The last is used for all higher ones. The generators keep the shortest dual vector longest over all
#: counts up to _PERIOD. The Student-t's gave the least error for the variance of normal and log-gamma densities.
_RULES = {
    1: _Rule(generator=1, freedom=4, scale=2.5),
    2: _Rule(generator=3997, freedom=4, scale=2.5),
    3: _Rule(generator=4045, freedom=8, scale=2.3),
    4: _Rule(generator=4597, freedom=8, scale=2.1),
    5: _Rule(generator=6397, freedom=8, scale=1.7),
    6: _Rule(generator=6397, freedom=8, scale=1.5),
    7: _Rule(generator=6739, freedom=8, scale=1.3),
}
_PERIOD = 8192
#: The binary digits of a point's number. A lattice repeats itself after 2 ** _DIGITS points.
_DIGITS = 16
#: A lattice's points fall into this many equal sub-lattices, the *cosets*, whose disagreement gives the error.
COSETS = 8
#: Where lattices overlap, each is weighted by this power of its density, so that it counts little where it is sparse.
_POWER = 4
#: Up to this many dimensions a lattice is far better than its cosets are. Beyond it they are as good as independent.
_FEW_DIMENSIONS = 2
#: The spread of independent cosets gets this margin, for the rare, large weights that they lack.
_COSET_MARGIN = 1.5
#: In few dimensions a quarter of a lattice is far worse than the whole, so the gaps between quarters count this little.
_QUARTER_WEIGHT = 0.05
#: A lattice's outskirts begin so many standard deviations from its centre. Their error has so many terms.
_OUTSKIRTS, _OUTSKIRT_TERMS = 4, 8


@dataclass(frozen=True)
class Lattice:
    """The first ``count`` points, a power of two, of a shifted rank-one lattice mapped to a product of Student-t's.

    With a the generator, φ the radical inverse in base two and F the Student-t's distribution function, point i is

        centre + root F⁻¹((φ(i) (1, a, a², …) + shift) mod 1).

    An integrand divided by so heavy a tail vanishes at the unit cube's faces. It is then periodic, and the error
    falls far faster than for random points.
    """

    peak: Frame
    shift: np.ndarray
    count: int

    @property
    def _rule(self) -> _Rule:
        return _RULES[min(len(self.shift), max(_RULES))]

    def points(self, first: int = 0) -> np.ndarray:
        """Return the lattice's points from index ``first`` on, as (count - first, k).

        Doubling the count keeps the earlier points.
        """
        rule = self._rule
        generating_vector = [pow(rule.generator, axis, _PERIOD) for axis in range(len(self.shift))]
        cube = (_radical_inverse(np.arange(first, self.count))[:, None] * generating_vector + self.shift) % 1
        white = rule.scale * stdtrit(rule.freedom, cube)
        return self.peak.centre + white @ self.peak.root.T

    def _log_students(self, points: np.ndarray) -> np.ndarray:
        """Return the log of the Student-t's density along each axis, per standard deviation, as (k, points)."""
        white = np.linalg.solve(self.peak.root, (points - self.peak.centre).T)
        _, freedom, scale = self._rule
        log_peak = -np.log(scale * np.sqrt(freedom)) - betaln(freedom / 2, 0.5)
        return log_peak - (freedom + 1) / 2 * np.log1p(np.square(white / scale) / freedom)

    def log_density(self, points: np.ndarray) -> np.ndarray:
        """Return the log of the number of the lattice's nodes per unit volume at each point, as (points,)."""
        return self._log_students(points).sum(0) - np.linalg.slogdet(self.peak.root)[1] + np.log(self.count)

    def has_gaps(self, points: np.ndarray) -> np.ndarray:
        """Whether each point lies far out, where the lattice's rows are over one sd apart, as (points,)."""
        rows = self.count ** (1 / len(self.shift))
        return (self.peak.distance(points) > _OUTSKIRTS) & (rows * np.exp(self._log_students(points).min(0)) < 1)


def _radical_inverse(numbers: np.ndarray) -> np.ndarray:
    """Reflect each integer's binary digits about the radix point: 0, 1, 2, 3, 4 give 0, 1/2, 1/4, 3/4, 1/8."""
    digits = (numbers[:, None] >> np.arange(_DIGITS)) & 1
    return digits @ 0.5 ** np.arange(1, _DIGITS + 1)


def log_volumes(lattices: Sequence[Lattice], points: np.ndarray, owners: np.ndarray) -> np.ndarray:
    """Return each point's log quadrature weight, as (points,). ``owners`` has the index of each point's lattice.

    With qₗ the number of lattice l's points per unit volume, one of its points has the volume 1 / qₗ, of which
    it keeps the share qₗ⁴ / Σₘ qₘ⁴. This is the power heuristic of multiple importance sampling.
    """
    log_densities = np.array([lattice.log_density(points) for lattice in lattices])
    own = log_densities[owners, np.arange(len(points))]
    return (_POWER - 1) * own - np.logaddexp.reduce(_POWER * log_densities)


def log_spacings(lattices: Sequence[Lattice], points: np.ndarray) -> np.ndarray:
    """Return the log of the volume that a node would have at each point, -log Σₗ qₗ, as (points,).

    qₗ is the number of lattice l's nodes per unit volume.
    """
    return -np.logaddexp.reduce([lattice.log_density(points) for lattice in lattices])


def contrasts(size: int) -> np.ndarray:
    """Return the (cosets, terms) matrix that turns the cosets' parts of an integral into the terms of its error.

    ``size`` is the integral's number of dimensions.

    The error is the norm of the terms. In many dimensions they are the cosets' deviations from their mean.
    In few, mostly the gap between the lattice's two halves counts.
    """
    if size > _FEW_DIMENSIONS:
        return _COSET_MARGIN * (np.eye(COSETS) - 1 / COSETS)
    halves = np.array([1, 1, 1, 1, -1, -1, -1, -1])
    first_quarters = np.array([1, 1, -1, -1, 0, 0, 0, 0])
    last_quarters = np.array([0, 0, 0, 0, 1, 1, -1, -1])
    return np.column_stack([halves, _QUARTER_WEIGHT * first_quarters, _QUARTER_WEIGHT * last_quarters])


def outskirts(lattices: Sequence[Lattice], points: np.ndarray, owners: np.ndarray) -> np.ndarray:
    """Return a (points, terms) matrix for further terms of the error, which count far points as independent draws.

    Only an integral in two dimensions has such terms.

    Far out, a lattice's points lie in rows with wide gaps, and both of its halves may have the same gaps. Each term
    sums those points' parts with random signs, so that the squared norm estimates the sum of their squares.
    """
    if points.shape[1] != _FEW_DIMENSIONS:
        return np.zeros((len(points), 0))
    has_gaps = np.array([lattice.has_gaps(points) for lattice in lattices])[owners, np.arange(len(points))]
    signs = np.random.default_rng(0).choice([-1, 1], (len(points), _OUTSKIRT_TERMS))
    return signs * has_gaps[:, None] / np.sqrt(_OUTSKIRT_TERMS)
