"""Some sites laid end to end: their predictor, and their terms as functions of it."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from ...model.density.joint import Density, plain_gradient, total
from ...model.graph.program import Program, building
from ...numerics.latent.propagation import Rule, Terms, hermite, stretched
from .batch import Batch
from .structure import Site


class Likelihood:
    """``approximated`` has the places of the terms that are not quadratic."""

    def __init__(self, density: Density, sites: Sequence[Site]) -> None:
        self.density, self.sites = density, list(sites)
        self.size = sum(site.size for site in sites)
        self.approximated = np.flatnonzero(
            np.repeat([not site.gaussian for site in sites], [site.size for site in sites])
        )
        self.concave = all(site.concave for site in sites)
        self.predictor = density.program([site.predictor for site in sites])
        self._values = density.program([site.graph for site in sites], [site.stand_in for site in sites])

    @cached_property
    def non_gaussian(self) -> "Likelihood":
        """The approximated sites alone."""
        return Likelihood(self.density, [site for site in self.sites if not site.gaussian])

    @property
    def rules(self) -> tuple[Rule, Rule]:
        """One to iterate with, and a finer one to finish with. The more sites, the less each departs from a normal."""
        for most, coarse, fine in ((40, stretched(33), stretched(81)), (300, stretched(25), stretched(49))):
            if len(self.approximated) <= most:
                return coarse, fine
        return (hermite(12), stretched(33)) if len(self.approximated) <= 2000 else (hermite(6), hermite(11))

    def terms(self, batch: Batch) -> Terms:
        return lambda nodes, eta: self._run(self._values, batch.take(nodes), eta)

    def values(self, batch: Batch, eta: np.ndarray) -> np.ndarray:
        """(nodes, n): the terms at one predictor for each node."""
        return self._run(self._values, batch, eta[:, None])[:, 0]

    def exact_factors(self, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        """(nodes, n) t and ν of the quadratic terms, whose slope is ν - t η. They are zero for the others."""
        if len(self.approximated) == self.size:
            return np.zeros((len(batch), self.size)), np.zeros((len(batch), self.size))
        far = 2.0**60
        slopes = self._run(self._slopes, batch, np.broadcast_to([[0], [far]], (len(batch), 2, self.size)))
        return (slopes[:, 0] - slopes[:, 1]) / far, slopes[:, 0].copy()

    @cached_property
    def _slopes(self) -> Program:
        stand_ins = [site.stand_in for site in self.sites]
        with building():
            slopes = plain_gradient(total([site.graph for site in self.sites if site.gaussian]), stand_ins)
        return self.density.program(slopes, stand_ins)

    def _run(self, program: Program, batch: Batch, eta: np.ndarray) -> np.ndarray:
        parts = np.split(eta, np.cumsum([site.size for site in self.sites[:-1]], dtype=int), axis=2)
        shaped = [part.reshape(*eta.shape[:2], *site.stand_in.type.shape) for part, site in zip(parts, self.sites)]
        return batch.run(program, None, shaped, self.size)
