"""A density whose likelihood is one MvNormal or MvStudentT, scored by each entry's density given the others."""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
import pytensor.tensor as pt

from ...aliases import Variable
from ...numerics.folds.conditionals import Elliptical
from ...numerics.folds.splits import Splits
from ...upstream.pymc import mahalanobis
from ..graph.layout import join
from ..graph.program import Program, building
from ..graph.rewrites import simplify
from .joint import FLOOR, Density, Theta

#: Scale matrices are factorised in batches of about this many entries.
_BATCH = 100_000


class ConditionalDensity(Density):
    factorised = False

    @cached_property
    def _parts(self) -> Program:
        size = self.observations.layout.size
        with building():
            residual, scale, *freedom = self._elliptical
            parts = [residual.reshape((size,)), scale.reshape((size, size)), *(x.reshape((1,)) for x in freedom)]
            return self.program(simplify([x.astype("float64") for x in parts]))

    def _gather(self, function: Callable[[Elliptical], Sequence[np.ndarray]], points: np.ndarray, theta: Theta) -> list:
        """Each of the function's results, with a row for each point."""
        step, results = max(1, _BATCH // self.observations.layout.size**2), []
        for own in np.split(points, range(step, len(points), step)):
            with np.errstate(all="ignore"):
                results.append(function(Elliptical(*self._parts.map(self.layout.split(own), theta))))
        return [np.concatenate(x) for x in zip(*results)]

    def by_variable(self, points: np.ndarray, theta: Theta) -> list[np.ndarray]:
        return self.observations.layout.split(self._gather(lambda x: [x.singly()], points, theta)[0])

    def log_likelihood(self, points: np.ndarray, theta: Theta) -> np.ndarray:
        if self.observations.group_of is None:
            return self.log_likelihood_by_point(points, theta)
        groups = [np.flatnonzero(self.observations.group_of == unit) for unit in range(self.observations.count)]
        return np.transpose(self._gather(lambda x: [x.without(group)[0] for group in groups], points, theta))

    def total_log_likelihood(self, points: np.ndarray, theta: Theta) -> np.ndarray:
        return join(self._fitted.map(self.layout.split(points), theta))[:, 0].copy()

    def on_splits(
        self, points: np.ndarray, theta: Theta, splits: Splits, units: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        dropped, predicted = self._gather(lambda x: x.on_splits(splits), points, theta)
        return dropped, predicted.clip(FLOOR)

    def weighted(self, weights: Sequence[Variable]) -> list[Variable]:
        """The marginal density of the entries whose weight is one. The others' must be zero."""
        (residual, scale, *freedom), kept = self._parts.outputs, pt.as_tensor(weights[0]).ravel()
        masked = scale * kept * kept[:, None] + np.eye(self.observations.layout.size) * (1 - kept)
        distance, log_root, definite = mahalanobis(residual * kept, masked)
        size = kept.sum()
        if freedom:
            nu = freedom[0][0]
            level = pt.gammaln((nu + size) / 2) - pt.gammaln(nu / 2) - size * pt.log(np.pi * nu) / 2
            level -= (nu + size) * pt.log1p(distance / nu) / 2
        else:
            level = -(distance + size * np.log(2 * np.pi)) / 2
        return [pt.switch(definite, level - log_root, -np.inf)]
