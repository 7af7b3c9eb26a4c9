"""Take factors out of a Gaussian posterior, and correct expectation propagation to first order.

A site's tilted density departs from its Gaussian marginal by hₖ = E[Heₖ(u / √v)], for the Hermite
polynomials k = 1 to 4. Two sites with correlation ρ add Σₖ hᵢₖ hⱼₖ ρᵏ / k! to the log evidence, and a
site j adds Σₖ hⱼₖ E[Heₖ] / k! under any other Gaussian (Opper, Paquet and Winther, 2013).
"""

from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np
from scipy import sparse

from .designs import Dense, Gaussian, Pattern, scatter

FACTORIALS = np.array([1.0, 2, 6, 24])


def hermite_moments(shift: np.ndarray, excess: np.ndarray | float = 0.0) -> list[np.ndarray]:
    """E[Heₖ(z)] for k = 1 to 4, where z is normal with this mean and the variance 1 + excess."""
    square = shift * shift
    return [shift, square + excess, shift * (square + 3 * excess), square * (square + 6 * excess) + 3 * excess * excess]


@dataclass(frozen=True)
class Sites:
    """A posterior with its (nodes, n) factors exp(height + g u - t u² / 2), and η's variances v."""

    design: Dense
    gaussian: Gaussian
    v: np.ndarray
    t: np.ndarray
    g: np.ndarray


@dataclass(frozen=True)
class Partners:
    """Some sites that are watched while others are removed. ``covariance`` is (nodes, n, partners)."""

    index: np.ndarray
    covariance: np.ndarray

    @classmethod
    def of(cls, sites: Sites, index: np.ndarray) -> "Partners":
        root = sites.gaussian.root
        return cls(index, sites.design.times(root @ (sites.design.rows(index) @ root).mT))


class Blocks:
    """(blocks, m) sets of sites. Each result is (nodes, blocks), and leaves out the sum of the heights.

    With C the covariance of a block's η and T its precisions, all rests on M = T C. Where a block has more
    sites than there are parameters, the same is done with the (d, d) matrix that has M's eigenvalues.
    """

    def __init__(self, sites: Sites, index: np.ndarray) -> None:
        self.sites, self.index = sites, index
        t, g, root = sites.t[:, index, None], sites.g[:, index, None], sites.gaussian.root
        self.by_parameter = index.shape[1] > max(1, root.shape[1])
        if self.by_parameter:
            white = sites.design.rows(index) @ root[:, None]
            self.matrix, self.left = white.mT @ (t * white), white.mT @ g
            self.right = self.left
        else:
            C = sites.v[:, index, None] if index.shape[1] == 1 else sites.design.blocks(sites.gaussian, index)
            self.matrix, self.left, self.right = t * C, _product(C, g), g
        #: (I - M)⁻¹, and the log of E[1 / factors] negated: the block's density given all the rest.
        self.inverse, self.held_out = self._integral(-1)

    def _integral(self, sign: int) -> tuple[np.ndarray, np.ndarray]:
        """(I ± M)⁻¹ and ± log E[factors^±1] = ∓ log |I ± M| / 2 ± gᵀ C (I ± M)⁻¹ g / 2."""
        matrix = np.eye(self.matrix.shape[-1]) + sign * self.matrix
        if matrix.shape[-1] == 1:
            inverse, log_det = 1 / matrix, np.log(matrix[..., 0, 0])
        else:
            signs, log_det = np.linalg.slogdet(np.nan_to_num(matrix))
            inverse = np.linalg.inv(np.where((signs > 0)[..., None, None], matrix, np.eye(matrix.shape[-1])))
            log_det = np.where(signs > 0, log_det, np.nan)
        return inverse, sign * ((self.left * _product(inverse, self.right)).sum((2, 3)) - log_det) / 2

    @property
    def inflation(self) -> np.ndarray:
        """The most by which removal widens the posterior's variance, and so magnifies rounding."""
        return np.abs(np.diagonal(self.inverse, axis1=2, axis2=3)).max(2)

    def moments(self) -> np.ndarray:
        """(3, nodes, blocks): the mean and variance of the factors' log, and the log of their mean."""
        variance = (self.left * self.right).sum((2, 3)) + (self.matrix * self.matrix.mT).sum((2, 3)) / 2
        return np.array([-np.trace(self.matrix, axis1=2, axis2=3) / 2, variance, self._integral(1)[1]])

    def effect(self, partners: Partners) -> tuple[np.ndarray, np.ndarray]:
        """(nodes, blocks, partners): how far removal moves each one's mean, and how much variance it adds."""
        if self.by_parameter:
            cross = (self.sites.design.rows(partners.index) @ self.sites.gaussian.root).mT[:, None]
            pulled = self.matrix @ cross
        else:
            cross = partners.covariance[:, self.index]
            pulled = self.sites.t[:, self.index, None] * cross
        return -(cross * _product(self.inverse, self.right)).sum(2), (cross * _product(self.inverse, pulled)).sum(2)


class Nesting:
    """Groups of sites that each reach few parameters. ``used`` has those, as (groups, most), padded with zeros."""

    def __init__(self, pattern: Pattern, group_of: np.ndarray) -> None:
        pairs, inverse = np.unique(group_of[:, None] * pattern.size + pattern.columns, return_inverse=True)
        group, column = np.divmod(pairs, pattern.size)
        slot = np.arange(len(pairs)) - np.searchsorted(group, group)
        self.used = np.zeros((group[-1] + 1, slot.max() + 1), dtype=int)
        self.used[group, slot] = column
        self.slots = slot[inverse].reshape(pattern.columns.shape)
        self.places = group_of[:, None] * self.used.shape[1] + self.slots

    @cached_property
    def sums(self) -> tuple[sparse.csr_array, sparse.csr_array]:
        """Add the design's entries, and their products within rows, into each group's own parameters."""
        most = self.used.shape[1]
        pairs = self.places[:, :, None] * most + self.slots[:, None]
        return scatter(self.places, self.used.size), scatter(pairs, self.used.size * most)


class NestedBlocks(Blocks):
    """All the groups at once, each in the few parameters that it reaches. It has no ``effect``."""

    def __init__(self, sites: Sites, nesting: Nesting) -> None:
        values, used, nodes = sites.design.values, nesting.used, len(sites.t)
        products = (values * sites.t[..., None])[..., None] * values[:, :, None]
        g, T = (
            (total @ x.reshape(nodes, -1).T).T.reshape(nodes, *used.shape, -1)
            for total, x in zip(nesting.sums, (values * sites.g[..., None], products))
        )
        C = sites.gaussian.covariance[:, used[:, :, None], used[:, None]]
        self.matrix, self.left, self.right = T @ C, C @ g, g
        self.inverse, self.held_out = self._integral(-1)


def _product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return a * b if a.shape[-1] == 1 else a @ b


class Corrections:
    """First-order corrections from the (4, nodes, n) departures h. ``weights`` scales up a sample of partners."""

    def __init__(self, sites: Sites, h: np.ndarray, index: np.ndarray, weights: np.ndarray) -> None:
        self.partners, self.sd = Partners.of(sites, index), np.sqrt(sites.v[:, None, index])
        self.sources = h[:, :, None, index] * weights / FACTORIALS[:, None, None, None]
        rho = self.partners.covariance / self.sd / np.sqrt(sites.v)[..., None]
        rho[:, index, np.arange(len(index))] = 0
        square = rho * rho
        terms = [power * source for power, source in zip((rho, square, square * rho, square * square), self.sources)]
        #: (4, nodes, n): the true marginal of η is its tilted one times 1 + Σₖ felt Heₖ.
        self.felt = np.array([term.sum(2) for term in terms])
        #: (nodes, n): the skewness of each tilted density, and of that marginal.
        self.third, self.skewness = h[2], h[2] + FACTORIALS[2] * self.felt[2]
        #: (nodes, n, partners): each pair's part of the log evidence.
        self.pairs = reduce(np.add, (term * own[..., None] for term, own in zip(terms, h)))

    def held_out(self, blocks: Blocks) -> np.ndarray:
        """(nodes, blocks): the pairs that a block takes with it, less what the other sites add without it."""
        inside = (blocks.index[:, :, None] == self.partners.index).any(1)
        shift, widening = blocks.effect(self.partners)
        moments = hermite_moments(shift / self.sd, widening / self.sd**2)
        without = sum(moment * source for moment, source in zip(moments, self.sources))
        return (self.pairs[:, blocks.index].sum(2) * (1 - inside / 2) - np.where(inside, 0, without)).sum(2)
