"""Simulate a model's own data at a point, and differentiate the likelihood of those data."""

import numpy as np
from pymc.pytensorf import compile as compile_function
from pymc.pytensorf import reseed_rngs
from pytensor.compile.mode import Mode
from pytensor.tensor.random.type import RandomType

from pymc_priorcv.core.errors import NotRegularError, listing
from pymc_priorcv.model.candidate import Candidate
from pymc_priorcv.model.density.joint import chunks
from pymc_priorcv.model.graph.layout import join
from pymc_priorcv.model.graph.program import LOCK, Program, building
from pymc_priorcv.model.graph.rewrites import simplify, substitute

from .derivatives import Derivatives


class Simulation:
    """Replicate data sets under one likelihood, which is differentiated with the data as inputs."""

    def __init__(self, candidate: Candidate) -> None:
        terms, density = candidate.variant.terms, candidate.density
        if potentials := [name for name in terms.pointwise if name not in terms.observed]:
            raise NotRegularError(f"the Potential {listing(map(repr, potentials))} cannot simulate its own data")
        if terms.series:
            raise NotRegularError(f"the steps of {listing(map(repr, terms.series))} cannot be simulated one by one")
        self.terms = terms
        inputs = dict(zip([*terms.values, *terms.hypers.values()], [*density.values, *density.hypers]))
        with building():
            pointwise = simplify(substitute(list(terms.pointwise.values()), inputs))
            self.derivatives = Derivatives(density, pointwise, [x for x, _ in terms.observed.values()])
            self._draw = compile_function(
                [*terms.naturals, *terms.hypers.values()],
                terms.simulators,
                mode=Mode(linker="py", optimizer="merge"),
                on_unused_input="ignore",
            )

    def draw(self, candidate: Candidate, mle: np.ndarray, count: int, seed: int) -> list[np.ndarray]:
        """Simulate ``count`` data sets at the MLE: an array for each observed variable, with a new first axis."""
        density = self.derivatives.density
        point = join(self.derivatives.point(mle), 0)
        naturals = [x[0] for x in density.natural(point[None], candidate.hyper)]
        args = [*naturals, *candidate.hyper[: len(self.terms.hypers)]]
        with LOCK:
            reseed_rngs([x for x in self._draw.get_shared() if isinstance(x.type, RandomType)], seed)
            try:
                sets = [self._draw(*args) for _ in range(count)]
            except NotImplementedError as error:
                raise NotRegularError("its likelihood cannot simulate data: give it a random method") from error
        data = []
        for stand_in, draws in zip(self.derivatives.data, zip(*sets)):
            stacked = np.stack([np.broadcast_to(draw, stand_in.type.shape) for draw in draws])
            data.append(stacked.astype(stand_in.dtype))
        return data

    def information(self, candidate: Candidate, mle: np.ndarray, data: list[np.ndarray]) -> np.ndarray:
        """Estimate the (d, d) Fisher information J from simulated data.

        It is the negative Hessian of a unit's log-likelihood, averaged over units and data sets.
        """
        J = -self._mean(self.derivatives.second, candidate, mle, data, np.eye(len(mle)))
        return (J + J.T) / 2

    def third_order(
        self, candidate: Candidate, mle: np.ndarray, data: list[np.ndarray], directions: np.ndarray
    ) -> np.ndarray:
        """Return :meth:`Derivatives.third_order` averaged over data sets, as (d,). F equals J, so every weight is 1."""
        weight = np.float64(1)
        return self._mean(self.derivatives.third, candidate, mle, data, directions, weight).sum(0)

    def _mean(
        self,
        program: Program,
        candidate: Candidate,
        mle: np.ndarray,
        data: list[np.ndarray],
        directions: np.ndarray,
        *more: np.float64,
    ) -> np.ndarray:
        """Evaluate a program for each row of ``directions``, averaged over units and data sets, as (rows, d)."""
        derivatives, sets = self.derivatives, len(data[0])
        fixed = [*derivatives.point(mle), *candidate.hyper]
        totals = np.zeros(directions.shape)
        for part in chunks(sets, derivatives.width):
            batch = [x[part] for x in data]
            for row, direction in enumerate(directions):
                by_set = program.map(fixed, batch, [*derivatives.layout.split(direction), *more], over=(1,))
                totals[row] += join(by_set).sum(0)
        return totals / (sets * derivatives.count)
