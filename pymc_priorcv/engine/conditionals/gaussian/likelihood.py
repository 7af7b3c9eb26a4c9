"""Evaluate the log-likelihood terms of some sites, concatenated, as functions of their linear predictor η."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from pymc_priorcv.model.density.joint import Density, plain_gradient, total
from pymc_priorcv.model.graph.program import Program, building
from pymc_priorcv.numerics.latent.propagation import Rule, Terms, hermite, stretched

from .batch import Batch
from .sites import Site

#: Up to each number of approximated sites: a quadrature rule to iterate with, and a finer one to finish with.
#: The more sites there are, the less each tilted density departs from a normal, and the more each point costs.
_RULES = {
    40: (stretched(33), stretched(81)),
    300: (stretched(25), stretched(49)),
    2000: (hermite(12), stretched(33)),
    np.inf: (hermite(6), hermite(11)),
}
#: A quadratic's slope is read this far out, so that its slope at zero rounds away.
_FAR = 2.0**60


class SiteTerms:
    """The n terms of some sites, as functions of (nodes, ..., n) predictors."""

    def __init__(self, density: Density, sites: Sequence[Site]) -> None:
        self.density, self.sites = density, list(sites)
        sizes = [site.size for site in sites]
        self.size = sum(sizes)
        #: The indices of the terms that are not quadratic.
        self.approximated = np.flatnonzero(np.repeat([not site.gaussian for site in sites], sizes))
        self.concave = all(site.concave for site in sites)
        self.predictor = density.program([site.predictor for site in sites])
        self._values = density.program([site.graph for site in sites], [site.stand_in for site in sites])

    @cached_property
    def non_gaussian(self) -> "SiteTerms":
        """The terms of only those sites that are not quadratic, and so are approximated."""
        return SiteTerms(self.density, [site for site in self.sites if not site.gaussian])

    @property
    def rules(self) -> tuple[Rule, Rule]:
        """A quadrature rule to iterate with, and a finer one to finish with."""
        return next(rules for most, rules in _RULES.items() if len(self.approximated) <= most)

    def terms(self, batch: Batch) -> Terms:
        """Return a function that evaluates the terms, given indices of nodes and (nodes, points, n) predictors."""
        return lambda nodes, eta: self._run(self._values, batch.take(nodes), eta)

    def values(self, batch: Batch, eta: np.ndarray) -> np.ndarray:
        """Return the (nodes, n) terms at one vector of predictors for each node."""
        return self._run(self._values, batch, eta[:, None])[:, 0]

    def exact_factors(self, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        """Return the (nodes, n) t and ν of the quadratic terms, whose slope is ν - t η, and zero for the others."""
        if len(self.approximated) == self.size:
            return np.zeros((len(batch), self.size)), np.zeros((len(batch), self.size))
        eta = np.broadcast_to([[0], [_FAR]], (len(batch), 2, self.size))
        slopes = self._run(self._quadratic_slopes, batch, eta)
        at_zero, far_out = slopes[:, 0], slopes[:, 1]
        return (at_zero - far_out) / _FAR, at_zero.copy()

    @cached_property
    def _quadratic_slopes(self) -> Program:
        """A program for the derivative of each quadratic term in its predictor."""
        stand_ins = [site.stand_in for site in self.sites]
        with building():
            slopes = plain_gradient(total([site.graph for site in self.sites if site.gaussian]), stand_ins)
        return self.density.program(slopes, stand_ins)

    def _run(self, program: Program, batch: Batch, eta: np.ndarray) -> np.ndarray:
        """Evaluate a program of the sites' stand-ins at (nodes, points, n) predictors, giving the same shape."""
        boundaries = np.cumsum([site.size for site in self.sites[:-1]], dtype=int)
        parts = np.split(eta, boundaries, axis=2)
        shaped = [part.reshape(*eta.shape[:2], *site.stand_in.type.shape) for part, site in zip(parts, self.sites)]
        return batch.run(program, None, shaped, self.size)
