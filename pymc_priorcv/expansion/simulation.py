"""Simulate a model's own data at a point, and differentiate the likelihood of those data."""

import numpy as np
from pymc.pytensorf import compile as compile_function
from pymc.pytensorf import reseed_rngs
from pytensor.compile.mode import Mode
from pytensor.tensor.random.type import RandomType

from ..errors import NotRegularError, listing
from ..model.candidate import Candidate
from ..model.density.derivatives import Derivatives
from ..model.density.joint import chunks
from ..model.graph.layout import join
from ..model.graph.program import LOCK, building
from ..model.graph.rewrites import simplify, substitute


class Simulation:
    """Replicate data sets under one likelihood."""

    def __init__(self, candidate: Candidate) -> None:
        terms, density = candidate.variant.terms, candidate.density
        if fixed := [name for name in terms.pointwise if name not in terms.observed]:
            raise NotRegularError(f"the Potential {listing(map(repr, fixed))} cannot simulate its own data")
        if terms.series:
            raise NotRegularError(f"the steps of {listing(map(repr, terms.series))} cannot be simulated one by one")
        self.terms = terms
        inputs = dict(zip([*terms.values, *terms.thetas.values()], [*density.values, *density.thetas]))
        with building():
            pointwise = simplify(substitute(list(terms.pointwise.values()), inputs))
            self.derivatives = Derivatives(density, pointwise, [x for x, _ in terms.observed.values()])
            self._draw = compile_function(
                [*terms.naturals, *terms.thetas.values()],
                terms.simulators,
                mode=Mode(linker="py", optimizer="merge"),
                on_unused_input="ignore",
            )

    def draw(self, candidate: Candidate, mle: np.ndarray, count: int, seed: int) -> list[np.ndarray]:
        """``count`` data sets for each observed variable."""
        density = self.derivatives.density
        naturals = [x[0] for x in density.natural(join(self.derivatives.point(mle), 0)[None], candidate.theta)]
        args = [*naturals, *candidate.theta[: len(self.terms.thetas)]]
        with LOCK:
            reseed_rngs([x for x in self._draw.get_shared() if isinstance(x.type, RandomType)], seed)
            try:
                sets = [self._draw(*args) for _ in range(count)]
            except NotImplementedError as error:
                raise NotRegularError("its likelihood cannot simulate data: give it a random method") from error
        kinds = self.derivatives.data
        return [
            np.stack([np.broadcast_to(x, kind.type.shape) for x in xs]).astype(kind.dtype)
            for xs, kind in zip(zip(*sets), kinds)
        ]

    def mean(
        self, order: int, candidate: Candidate, mle: np.ndarray, data: list[np.ndarray], rows: np.ndarray
    ) -> np.ndarray:
        """The second- or third-order term along each row, averaged over units and data sets."""
        derivatives = self.derivatives
        program, weight = (derivatives.second, []) if order == 2 else (derivatives.third, [np.float64(1)])
        fixed, result = [*derivatives.point(mle), *candidate.theta], np.zeros(rows.shape)
        for part in chunks(len(data[0]), derivatives.width):
            for i, row in enumerate(rows):
                found = program.map(
                    fixed, [x[part] for x in data], [*derivatives.layout.split(row), *weight], over=(1,)
                )
                result[i] += join(found).sum(0)
        return result / (len(data[0]) * derivatives.count)
