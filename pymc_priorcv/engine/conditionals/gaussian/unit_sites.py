"""Each unit's leave-out density, and the moments of its log-likelihood, under a latent Gaussian fit."""

from dataclasses import dataclass, replace

import numpy as np

from pymc_priorcv.model.density.observations import Observations
from pymc_priorcv.numerics.latent.designs import Pattern
from pymc_priorcv.numerics.latent.propagation import Tilted
from pymc_priorcv.numerics.latent.removal import Blocks, Corrections, NestedBlocks, Nesting, Sites

#: A corrected marginal is a tilted density times a polynomial, which is held above this so that it stays a density.
_LEAST_FACTOR = 0.05


@dataclass(frozen=True)
class UnitTerms:
    """Each unit's leave-out log-density and the moments of its log-likelihood.

    They are (points, orders, units) arrays, named as in :class:`Solution`. ``inflation`` is the (points,) sum of
    ``Blocks.inflation``, by which removing units magnifies rounding.
    """

    held_out: np.ndarray
    mean: np.ndarray
    variance: np.ndarray
    log_mean: np.ndarray
    inflation: np.ndarray


class UnitSites:
    """Groups the sites by unit, to remove each unit from the posterior. Units of one size are handled together."""

    def __init__(self, observations: Observations, pattern: Pattern | None, exact: bool, sites: int) -> None:
        self.observations, unit_of = observations, observations.unit_of
        sizes, order = np.bincount(unit_of), np.argsort(unit_of, kind="stable")
        firsts = np.cumsum(sizes) - sizes
        #: For each size: the numbers of its units, and their (units, size) sites.
        self.by_size = []
        for size in np.unique(sizes):
            units = np.flatnonzero(sizes == size)
            self.by_size.append((units, order[firsts[units, None] + np.arange(size)]))
        #: Groups of Normal terms that each reach fewer parameters than they have terms are worked in those parameters.
        self.nesting = None
        if exact and pattern and len(sizes) < len(unit_of) == sites:
            nesting = Nesting(pattern, unit_of)
            if nesting.used.size < len(unit_of):
                self.nesting = nesting

    def values(self, parameters: int) -> int:
        """Return about how many array values the removal of the units needs at one point."""
        return sum(index.size * min(index.shape[1], parameters) for _, index in self.by_size)

    def terms(
        self, sites: Sites, heights: np.ndarray, corrections: Corrections | None, tilted: Tilted | None
    ) -> UnitTerms:
        """Compute each unit's leave-out log-density and the moments of its log-likelihood.

        The factors' ``heights`` are (points, orders, sites). An exact fit has no corrections or tilted densities.

        A unit's log-likelihood is the sum of its heights, plus a quadratic in x whose integrals ``Blocks`` gives.
        """
        if self.nesting:
            nested, height = NestedBlocks(sites, self.nesting), self.observations.by_unit(heights)
            mean, variance, log_mean = nested.moments()[:, :, None]
            held_out = height + nested.held_out[:, None]
            return UnitTerms(held_out, height + mean, variance, height + log_mean, nested.inflation.sum(axis=1))

        shape = (*heights.shape[:2], self.observations.count)
        held_out, moments, inflation = np.empty(shape), np.empty((3, *shape)), np.zeros(len(heights))
        excess = _excess(sites, heights[:, 1], corrections, tilted) if corrections and tilted else None
        for units, index in self.by_size:
            blocks, height = Blocks(sites, index), heights[:, :, index].sum(axis=3)
            held_out[:, :, units] = height + blocks.held_out[:, None]
            own = blocks.moments()[:, :, None] + np.array([height, np.zeros(height.shape), height])
            if corrections and excess is not None:
                held_out[:, 1, units] += corrections.held_out(blocks)
                # A group's moments are amended site by site, which is not exact. Only the second order
                # has the amendment, so that it counts as error.
                amended = slice(0 if index.shape[1] == 1 else 1, None)
                own[:, :, amended] += excess[:, :, amended][..., index].sum(axis=4)
            moments[..., units] = own
            inflation += blocks.inflation.sum(axis=1)
        return UnitTerms(held_out, moments[0], moments[1], moments[2], inflation)


def _excess(sites: Sites, heights: np.ndarray, corrections: Corrections, tilted: Tilted) -> np.ndarray:
    """Return how much each true term's E[l], V[l] and log E[exp l] exceed those of its Gaussian factor.

    The result is (3, points, orders, sites).

    The first order averages over the tilted density, and the second over that times 1 + Σₖ feltₖ Heₖ.
    """
    of_factors = Blocks(sites, np.arange(heights.shape[1])[:, None]).moments()
    of_factors[[0, 2]] += heights
    # 1 + Σₖ feltₖ Heₖ(z), by Horner's rule.
    first, second, third, fourth = corrections.felt[:, :, None]
    z = tilted.offsets / np.sqrt(sites.v)[:, None]
    factor = fourth * z
    for coefficient in (third, second - 6 * fourth, first - 3 * third):
        factor += coefficient
        factor *= z
    factor += 1 - second + 3 * fourth
    corrected = tilted.weights * np.maximum(factor, _LEAST_FACTOR, out=factor)

    terms = np.where(tilted.weights > 0, tilted.terms, heights[:, None])
    highest, excess = terms.max(axis=1), []
    likelihoods = np.exp(terms - highest[:, None])
    for weights in (tilted.weights, corrected / corrected.sum(axis=1, keepdims=True)):
        marginal = replace(tilted, weights=weights)
        mean = marginal.mean(terms)
        variance = marginal.mean(np.square(terms - mean[:, None]))
        excess.append(np.array([mean, variance, np.log(marginal.mean(likelihoods)) + highest]) - of_factors)
    return np.stack(excess, axis=2)
