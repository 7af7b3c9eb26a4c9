"""A density whose likelihood is one MvNormal or MvStudentT, scored by each entry's density given the others."""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
import pytensor.tensor as pt

from pymc_priorcv.core.aliases import Variable
from pymc_priorcv.model.graph.layout import join
from pymc_priorcv.model.graph.program import Program, building
from pymc_priorcv.model.graph.rewrites import simplify
from pymc_priorcv.numerics.folds.conditionals import Elliptical, Replicated
from pymc_priorcv.numerics.folds.splits import Splits
from pymc_priorcv.upstream.pymc import mahalanobis

from .joint import FLOOR, Density, Hyper

#: Scale matrices are factorised in batches of about this many entries.
_BATCH = 100_000


class ConditionalDensity(Density):
    """A density whose likelihood is one multivariate normal or Student t, scored entry by entry.

    The scored terms are the conditionals log p(y_i | y_-i, parameters), whose sum is not the log-likelihood.
    """

    factorised = False

    @cached_property
    def _parts(self) -> Program:
        """A program for the residual (n,), the scale matrix (n, n) and any degrees of freedom (1,) of a Student t."""
        size = self.observations.layout.size
        with building():
            residual, scale, *freedom = self._elliptical
            parts = [residual.reshape((size,)), scale.reshape((size, size))]
            parts += [nu.reshape((1,)) for nu in freedom]
            return self.program(simplify([part.astype("float64") for part in parts]))

    def _gather(self, function: Callable[[Elliptical], Sequence[np.ndarray]], points: np.ndarray, hyper: Hyper) -> list:
        """Apply ``function`` to the joint distribution at each point. Each of its results has a row for each point."""
        batch_size = max(1, _BATCH // self.observations.layout.size**2)
        results = []
        for batch in np.split(points, range(batch_size, len(points), batch_size)):
            with np.errstate(all="ignore"):
                joint = Elliptical(*self._parts.map(self.layout.split(batch), hyper))
                results.append(function(joint))
            del joint  # Its matrices would otherwise be held while the next batch's are made.
        return [np.concatenate(batches) for batches in zip(*results)]

    def by_variable(self, points: np.ndarray, hyper: Hyper) -> list[np.ndarray]:
        [conditionals] = self._gather(lambda joint: [joint.singly()], points, hyper)
        return self.observations.layout.split(conditionals)

    def log_likelihood(self, points: np.ndarray, hyper: Hyper) -> np.ndarray:
        if self.observations.group_of is None:
            return self.log_likelihood_by_point(points, hyper)
        groups = [np.flatnonzero(self.observations.group_of == unit) for unit in range(self.observations.count)]
        by_group = self._gather(lambda joint: [joint.without(group)[0] for group in groups], points, hyper)
        return np.transpose(by_group)

    def total_log_likelihood(self, points: np.ndarray, hyper: Hyper) -> np.ndarray:
        return join(self._fitted.map(self.layout.split(points), hyper))[:, 0].copy()

    def on_splits(
        self, points: np.ndarray, hyper: Hyper, splits: Splits, units: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        dropped, predicted = self._gather(lambda joint: joint.on_splits(splits), points, hyper)
        return dropped, predicted.clip(FLOOR)

    def replicated(
        self, points: np.ndarray, hyper: Hyper, splits: Splits | None, rng: np.random.Generator
    ) -> np.ndarray:
        """Draw a replicate of each test observation, and return it minus the observed value, as (points, tests).

        Each draw is conditional on its fold's training set or, with no ``splits``, on the other units.
        """

        def drawn(joint: Elliptical) -> list[np.ndarray]:
            joint, group_of = Replicated(joint.residual, joint.scale, joint.freedom, rng), self.observations.group_of
            if splits is not None:
                return [joint.on_splits(splits)[1]]
            if group_of is None:
                return [joint.singly()]
            result = np.empty(joint.residual.shape)
            for unit in range(self.observations.count):
                _, result[:, group_of == unit] = joint.without(np.flatnonzero(group_of == unit))
            return [result]

        return self._gather(drawn, points, hyper)[0]

    def weighted(self, weights: Sequence[Variable]) -> list[Variable]:
        """The marginal log-density of the entries whose weight is one. The other weights must be zero.

        A dropped entry gets a residual of 0 and its row and column of the identity matrix. It then adds nothing to
        the squared Mahalanobis distance q or to log det S, and the graph keeps its shapes. With k entries kept:

            normal:    -(q + k log 2π) / 2 - log det S / 2
            Student t: log Γ((ν + k) / 2) - log Γ(ν / 2) - k log(πν) / 2 - (ν + k) log(1 + q / ν) / 2 - log det S / 2
        """
        residual, scale, *freedom = self._parts.outputs
        kept = pt.as_tensor(weights[0]).ravel()
        masked = scale * kept * kept[:, None] + np.eye(self.observations.layout.size) * (1 - kept)
        distance, half_log_det, definite = mahalanobis(residual * kept, masked)
        size = kept.sum()
        if freedom:
            nu = freedom[0][0]
            log_density = pt.gammaln((nu + size) / 2) - pt.gammaln(nu / 2) - size * pt.log(np.pi * nu) / 2
            log_density -= (nu + size) * pt.log1p(distance / nu) / 2
        else:
            log_density = -(distance + size * np.log(2 * np.pi)) / 2
        return [pt.switch(definite, log_density - half_log_det, -np.inf)]
