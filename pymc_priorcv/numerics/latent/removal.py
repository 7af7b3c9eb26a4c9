"""Take factors out of a Gaussian posterior, and correct expectation propagation to first order.

The symbols e, v, t, g and u are those of ``propagation``.

References
----------
Opper, Paquet and Winther (2013), Perturbative corrections for approximate inference in Gaussian latent
variable models.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from .designs import Dense, Normal, Pattern, scatter, summed, weighted_products

#: k! for the orders k = 1 to 4 of the Hermite polynomials.
FACTORIALS = np.array([1.0, 2, 6, 24])


def hermite_moments(shift: np.ndarray, excess: np.ndarray | float = 0.0) -> list[np.ndarray]:
    """Return the means of the Hermite polynomials under a normal: E[Heₖ(z)] for k = 1 to 4.

    z has the mean ``shift`` and the variance 1 + ``excess``.

    An excess of -1 gives the polynomials themselves.
    """
    square = shift * shift
    third = shift * (square + 3 * excess)
    fourth = square * (square + 6 * excess) + 3 * excess * excess
    return [shift, square + excess, third, fourth]


@dataclass(frozen=True)
class Sites:
    """A posterior with its (nodes, n) factors exp(height + g u - t u² / 2), and η's variances v."""

    design: Dense
    gaussian: Normal
    v: np.ndarray
    t: np.ndarray
    g: np.ndarray


@dataclass(frozen=True)
class Partners:
    """The sites whose marginals are tracked while other sites are left out, for the first-order corrections."""

    index: np.ndarray
    #: (nodes, n, partners): the covariance of every site's η with theirs.
    covariance: np.ndarray

    @classmethod
    def of(cls, sites: Sites, index: np.ndarray) -> "Partners":
        """Take the sites in ``index`` as the partners, and compute their covariance with every site."""
        covariance_with_x = sites.gaussian.times_covariance(sites.design.rows(index)).mT
        return cls(index, sites.design.times(covariance_with_x))


class Blocks:
    """Leave blocks of sites out of a Gaussian posterior in closed form, and give each block's held-out density.

    The blocks are (blocks, m) sets of sites. All results follow from expectations of the product f =
    exp(gᵀu - uᵀT u / 2) of a block's factors.

    Under the posterior u is N(0, C), and T is the diagonal of the block's t. With M = T C,

        log E[f]   = (gᵀC (I + M)⁻¹ g - log |I + M|) / 2
        log E[1/f] = (gᵀC (I - M)⁻¹ g - log |I - M|) / 2.

    The block's density given all other sites is 1 / E[1/f], so no refit is needed. Each result is
    (nodes, blocks), and leaves out the sum of the factors' heights.

    A block may have more sites than there are parameters. Then u = W z for a standard normal z, and the
    same formulas hold for z with the smaller M = WᵀT W, C = I, and Wᵀg in place of g.
    """

    def __init__(self, sites: Sites, index: np.ndarray) -> None:
        self.sites, self.index = sites, index
        t, g = sites.t[:, index, None], sites.g[:, index, None]
        block_size, parameters = index.shape[1], sites.gaussian.mean.shape[1]
        self._by_parameter = block_size > max(1, parameters)
        if self._by_parameter:
            W = sites.design.rows(index) @ sites.gaussian.root[:, None]
            white_g = W.mT @ g
            self._remove(M=W.mT @ (t * W), g=white_g, Cg=white_g)
        elif block_size == 1:
            C = sites.v[:, index, None]
            self._remove(M=t * C, g=g, Cg=C * g)
        else:
            C = sites.design.blocks(sites.gaussian, index)
            self._remove(M=t * C, g=g, Cg=C @ g)

    def _remove(self, M: np.ndarray, g: np.ndarray, Cg: np.ndarray) -> None:
        """Compute and store each block's held-out log density, and (I - M)⁻¹.

        ``M`` is (nodes, blocks, m, m), and the vectors are (nodes, blocks, m, 1).
        """
        self._M, self._g, self._Cg = M, g, Cg
        self._inverse, log_mean_inverse = self._log_mean(power=-1)
        #: The log density of each block given all other sites.
        self.held_out = -log_mean_inverse

    def _log_mean(self, power: int) -> tuple[np.ndarray, np.ndarray]:
        """Return (I + power M)⁻¹ and log E[f ** power], for a power of ±1.

        The log is NaN if the determinant is negative.
        """
        identity = np.eye(self._M.shape[-1])
        matrix = identity + power * self._M
        if len(identity) == 1:
            inverse, log_det = 1 / matrix, np.log(matrix[..., 0, 0])
        else:
            signs, log_det = np.linalg.slogdet(np.nan_to_num(matrix))
            positive = signs > 0
            inverse = np.linalg.inv(np.where(positive[..., None, None], matrix, identity))
            log_det = np.where(positive, log_det, np.nan)
        quadratic = (self._Cg * _product(inverse, self._g)).sum((2, 3))
        return inverse, (quadratic - log_det) / 2

    @property
    def inflation(self) -> np.ndarray:
        """The largest factor by which leaving out each block widens a variance, and so magnifies rounding."""
        return np.abs(np.diagonal(self._inverse, axis1=2, axis2=3)).max(2)

    def moments(self) -> np.ndarray:
        """Return the posterior mean and variance of each block's log f, and log E[f], as (3, nodes, blocks).

        E[log f] = -tr M / 2, and V[log f] = gᵀC g + tr M² / 2.
        """
        mean = -np.trace(self._M, axis1=2, axis2=3) / 2
        variance = (self._Cg * self._g).sum((2, 3)) + (self._M * self._M.mT).sum((2, 3)) / 2
        _, log_mean = self._log_mean(power=1)
        return np.array([mean, variance, log_mean])

    def effect(self, partners: Partners) -> tuple[np.ndarray, np.ndarray]:
        """Return how far leaving out each block moves each partner's mean, and how much variance it adds.

        Both are (nodes, blocks, partners).

        With c the covariance of the block with the partner, these are -cᵀ(I - M)⁻¹ g and cᵀ(I - M)⁻¹ T c.
        """
        if self._by_parameter:
            c = (self.sites.design.rows(partners.index) @ self.sites.gaussian.root).mT[:, None]
            Tc = self._M @ c
        else:
            c = partners.covariance[:, self.index]
            Tc = self.sites.t[:, self.index, None] * c
        shift = -(c * _product(self._inverse, self._g)).sum(2)
        widening = (c * _product(self._inverse, Tc)).sum(2)
        return shift, widening


def _product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """a @ b, which for many 1 × 1 matrices is faster entry by entry."""
    return a * b if a.shape[-1] == 1 else a @ b


class Nesting:
    """The few parameters that each group of sites depends on, as under a sparse design with effects for each group."""

    def __init__(self, pattern: Pattern, group_of: np.ndarray) -> None:
        # The distinct pairs of a group and a column that it reaches, in the order of the groups.
        pairs, pair_of_entry = np.unique(group_of[:, None] * pattern.size + pattern.columns, return_inverse=True)
        group, column = np.divmod(pairs, pattern.size)
        slot = np.arange(len(pairs)) - np.searchsorted(group, group)
        #: (groups, slots): the parameters that each group reaches, padded with its first.
        self.used = column[slot == 0, None].repeat(slot.max() + 1, axis=1)
        self.used[group, slot] = column
        # (n, k): where each entry of the design falls in its group's row of `used`, and in the flattened whole.
        self._slots = slot[pair_of_entry].reshape(pattern.columns.shape)
        self._places = group_of[:, None] * self.used.shape[1] + self._slots

    @cached_property
    def sum_by_slot(self) -> sparse.csr_array:
        """The matrix that adds each entry of the design into its group and slot."""
        return scatter(self._places, self.used.size)

    @cached_property
    def sum_by_pair(self) -> sparse.csr_array:
        """The matrix that adds each product of two entries of a row into their group and pair of slots."""
        slots = self.used.shape[1]
        return scatter(self._places[:, :, None] * slots + self._slots[:, None], self.used.size * slots)


class NestedBlocks(Blocks):
    """Leave out groups of sites of any sizes at once, each in the few parameters that it depends on.

    It gives the results of :class:`Blocks`, but has no ``effect``.

    With A a group's rows of the design, Aᵀg and AᵀT A take the places of g and T, and C is the parameters' covariance.
    """

    def __init__(self, sites: Sites, nesting: Nesting) -> None:
        values = sites.design.values
        shape = (len(sites.t), *nesting.used.shape, -1)
        g = summed(nesting.sum_by_slot, values * sites.g[..., None]).reshape(shape)
        T = summed(nesting.sum_by_pair, weighted_products(values, sites.t)).reshape(shape)
        C = sites.gaussian.submatrices(nesting.used)
        self._remove(M=T @ C, g=g, Cg=C @ g)


class Corrections:
    """First-order corrections for the tilted densities' departures from their Gaussian marginals.

    Site i departs by hᵢₖ = E[Heₖ(u / √v)], for the Hermite polynomials k = 1 to 4. Two sites with the correlation ρ
    add Σₖ hᵢₖ hⱼₖ ρᵏ / k! to the log evidence. Under any other Gaussian, site j adds Σₖ hⱼₖ E[Heₖ] / k!.

    Parameters
    ----------
    h
        (4, nodes, n): the departures.
    index, weights
        (partners,): the sites j that the sums run over, and the number of sites that each stands for.
    """

    def __init__(self, sites: Sites, h: np.ndarray, index: np.ndarray, weights: np.ndarray) -> None:
        self.partners = Partners.of(sites, index)
        #: (nodes, 1, partners): the standard deviation of each partner's η.
        self.sd = np.sqrt(sites.v[:, None, index])
        #: (4, nodes, 1, partners): hⱼₖ / k!, times the partner's weight.
        self.sources = h[:, :, None, index] * weights / FACTORIALS[:, None, None, None]

        self._rho = rho = self.partners.covariance / self.sd
        rho /= np.sqrt(sites.v)[..., None]
        rho[:, index, np.arange(len(index))] = 0  # No site is its own partner.
        self._h, felt, power = h, [], rho.copy()
        for source in self.sources:
            felt.append((power @ source.mT)[..., 0])
            power *= rho

        #: (4, nodes, n): Σⱼ hⱼₖ ρᵏ / k!. The true marginal of η is its tilted one times 1 + Σₖ feltₖ Heₖ.
        self.felt = np.array(felt)
        #: (nodes, n): E[He₃], the skewness, of each tilted density and of that marginal.
        self.third = h[2]
        self.skewness = h[2] + FACTORIALS[2] * self.felt[2]
        #: (nodes, n): what the pairs of each site add to the log evidence. The whole sum counts each pair twice.
        self.by_site = (h * self.felt).sum(axis=0)

    @cached_property
    def _pairs(self) -> np.ndarray:
        """Each pair of sites' part of ``by_site``, by Horner's rule, as (nodes, n, partners)."""
        result = np.zeros(self._rho.shape)
        for own, source in zip(self._h[::-1], self.sources[::-1]):
            result = (result + own[..., None] * source) * self._rho
        return result

    def held_out(self, blocks: Blocks) -> np.ndarray:
        """Return the first-order correction to the held-out log densities ``blocks.held_out``, as (nodes, blocks).

        That is the log evidence with the block less that without it. The first has the pairs that involve the block.
        In the second the other sites' marginals have moved, so that each adds a term of its own.
        """
        if blocks.index.shape[1] == 1:
            return self._singly(blocks.sites)[:, blocks.index[:, 0]]
        in_block = (blocks.index[:, :, None] == self.partners.index).any(1)
        # A pair within the block is met from both of its ends.
        with_block = self._pairs[:, blocks.index].sum(2) * np.where(in_block, 0.5, 1.0)
        shift, widening = blocks.effect(self.partners)
        moments = hermite_moments(shift / self.sd, widening / self.sd**2)
        without_block = sum(moment * source for moment, source in zip(moments, self.sources))
        return (with_block - np.where(in_block, 0, without_block)).sum(2)

    def _singly(self, sites: Sites) -> np.ndarray:
        """Return the correction to each single site's held-out log density, as (nodes, n).

        A partner's E[Heₖ] is then ρᵏ times that of the site's cavity.
        """
        inflation = 1 / (1 - sites.t * sites.v)
        of_cavity = hermite_moments(-sites.g * np.sqrt(sites.v) * inflation, sites.t * sites.v * inflation)
        return self.by_site - (self.felt * of_cavity).sum(axis=0)
