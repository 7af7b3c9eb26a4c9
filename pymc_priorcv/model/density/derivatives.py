"""The derivatives that the expansion needs, by automatic differentiation and with no d³ array."""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import disconnected_grad

from ... import compat
from ...aliases import Variable
from ...errors import NotRegularError, listing
from ...numerics.mle import Likelihood
from ..graph.layout import Layout, join
from ..graph.program import Program, building
from ..graph.rewrites import depends, stable_slopes
from .joint import NO_DERIVATIVE, Density, Theta, chunks, plain_gradient, total

MAX_PARAMETERS = 1000
#: Up to this many directions, a loop is done sooner than a graph is vectorised.
_FEW_ROWS = 40


class Derivatives:
    """Derivatives in the parameters that the likelihood uses. Imputed missing values are set aside.

    ``pointwise`` and ``data`` replace the density's likelihood by one with further inputs.
    """

    def __init__(
        self, density: Density, pointwise: Sequence[Variable] | None = None, data: Sequence[Variable] = ()
    ) -> None:
        if not density.factorised:
            raise NotRegularError("its likelihood is one joint term, which does not factorise")
        self.density, self.data = density, list(data)
        self.pointwise = list(density.fitted if pointwise is None else pointwise)
        self.active = _active(density)
        self.values = [density.values[i] for i in self.active]
        self.layout = Layout(tuple(density.layout.entries[i] for i in self.active))
        self.natural_layout = Layout(tuple(density.natural_layout.entries[i] for i in self.active))
        self.count, size = density.observations.count, self.layout.size
        if self.count == 1:
            raise NotRegularError("its likelihood is a single term")
        if size >= self.count:
            raise NotRegularError(f"it has {size} parameters and only {self.count} {density.observations.noun}s")
        if size > MAX_PARAMETERS:
            raise NotRegularError(f"it has {size:,} parameters, and the expansion's limit is {MAX_PARAMETERS:,}")
        self.directions = [x.type() for x in self.values]
        self.width = density.observations.layout.size

    def point(self, flat: np.ndarray) -> list[np.ndarray]:
        """All the density's variables, with these values for the active ones."""
        values = self.density.layout.split(
            np.broadcast_to(self.density.start, (*flat.shape[:-1], len(self.density.start)))
        )
        for i, value in zip(self.active, self.layout.split(flat)):
            values[i] = value
        return values

    def program(self, make: Callable[[], list[Variable]], more: Sequence[Variable] = ()) -> Program:
        """A function of the point, the hyperparameters, any data, and ``more``."""
        with building():
            try:
                outputs = make()
            except NO_DERIVATIVE as error:
                raise NotRegularError(f"PyTensor cannot differentiate it three times ({str(error)[:120]})") from error
            further = [*self.data, *more]
            program = self.density.program(outputs, further)
            # Rewriting third derivatives takes longer than the rest of the expansion, and few models need it.
            trial = program(
                *self._trial_point, *self.density.example, *(np.ones(x.type.shape, x.dtype) for x in further)
            )
            if all(np.isfinite(x).all() for x in trial):
                return program
            return self.density.program(stable_slopes(outputs), further)

    @cached_property
    def _trial_point(self) -> list[np.ndarray]:
        """A point near the start, where nothing is zero by chance."""
        start = self.density.layout.split(self.density.start)
        return self.point(join([start[i] for i in self.active], 0) + np.linspace(0.01, 0.02, self.layout.size))

    def along(self, slopes: Sequence[Variable]) -> Variable:
        return total([slope * direction for slope, direction in zip(slopes, self.directions)])

    @cached_property
    def _units(self) -> list[Variable]:
        observations = self.density.observations
        if observations.group_of is None:
            return self.pointwise
        flat = pt.concatenate([x.ravel() for x in self.pointwise])
        return [pt.zeros(self.count)[observations.group_of].inc(flat)]

    @cached_property
    def _slopes(self) -> list[Variable]:
        return plain_gradient(total(self.pointwise), self.values)

    @cached_property
    def _scores(self) -> list[Variable]:
        """Each unit's derivative along the direction."""
        used = [x for x in self._units if depends([x], self.values)]
        return [compat.pushforward(x, self.values, self.directions) for x in used]

    @cached_property
    def _curvature(self) -> list[Variable]:
        return plain_gradient(self.along(self._slopes), self.values)

    @cached_property
    def _first(self) -> Program:
        return self.program(lambda: [total(self.pointwise), *self._slopes])

    @cached_property
    def second(self) -> Program:
        """The total log-likelihood's Hessian times a direction."""
        return self.program(lambda: self._curvature, self.directions)

    @cached_property
    def _outer(self) -> Program:
        def make() -> list[Variable]:
            used = [x for x in self._units if depends([x], self.values)]
            return plain_gradient(total([x * disconnected_grad(s) for x, s in zip(used, self._scores)]), self.values)

        return self.program(make, self.directions)

    @cached_property
    def third(self) -> Program:
        """The gradient of the sum of (D l)² / 2 + weight * D D l along a direction."""
        weight = pt.dscalar()

        def make() -> list[Variable]:
            squares = total([score * score for score in self._scores])
            return plain_gradient(squares / 2 + weight * self.along(self._curvature), self.values)

        return self.program(make, [*self.directions, weight])

    def _rows(
        self, program: Program, flat: np.ndarray, theta: Theta, rows: np.ndarray, *more: np.ndarray
    ) -> np.ndarray:
        fixed = [*self.point(flat), *theta]
        if len(rows) <= _FEW_ROWS:
            each = (program(*fixed, *self.layout.split(row), *rest) for row, *rest in zip(rows, *more))
            return np.array([join(slopes, 0) for slopes in each]) / self.count
        parts = [
            join(program.map(fixed, [*self.layout.split(rows[part]), *(x[part] for x in more)], over=(1,)))
            for part in chunks(len(rows), self.width)
        ]
        return np.concatenate(parts) / self.count

    def likelihood(self, theta: Theta) -> Likelihood:
        axes = np.eye(self.layout.size)

        def value_and_slope(flat: np.ndarray) -> tuple[float, np.ndarray]:
            value, *slopes = self._first(*self.point(flat), *theta)
            return -float(value) / self.count, -join(slopes, 0) / self.count

        def matrix(program: Program, flat: np.ndarray) -> np.ndarray:
            rows = self._rows(program, flat, theta, axes)
            return (rows + rows.T) / 2

        names = [e.name for e, own in zip(self.natural_layout.entries, self.layout.entries) for _ in range(own.size)]
        return Likelihood(
            self.count, names, value_and_slope, lambda x: -matrix(self.second, x), lambda x: matrix(self._outer, x)
        )

    def third_order(self, flat: np.ndarray, theta: Theta, rows: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return self._rows(self.third, flat, theta, rows, weights).sum(0)

    @cached_property
    def _log_prior(self) -> Variable:
        """The log prior on the parameters' own scale, as a function of the unconstrained point."""
        idle = [x for x in self.density.values if x not in self.values]
        return total([x for x in self.density.priors.values() if not depends([x], idle)]) - self.density.jacobian

    @cached_property
    def _prior_slopes(self) -> list[Variable]:
        return plain_gradient(self._log_prior, self.values)

    @cached_property
    def _prior(self) -> tuple[Program, Program, Program]:
        return (
            self.program(lambda: [self._log_prior]),
            self.program(lambda: self._prior_slopes),
            self.program(lambda: plain_gradient(self.along(self._prior_slopes), self.values), self.directions),
        )

    def prior_terms(self, flat: np.ndarray, thetas: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """The gradient (rows, d) and Hessian (rows, d, d) of the log prior, for stacked hyperparameters."""
        size, rows, point = self.layout.size, len(thetas[0]) if thetas else 1, self.point(flat)
        slope = join(self._prior[1].map(point, thetas, over=(1,)))
        repeated = [np.repeat(x, size, axis=0) for x in thetas]
        axes = self.layout.split(np.tile(np.eye(size), (rows, 1)))
        return slope, join(self._prior[2].map(point, repeated, axes, over=(1, 2))).reshape(rows, size, size)

    def prior_values(self, flats: np.ndarray, thetas: list[np.ndarray]) -> np.ndarray:
        """(rows of hyperparameters, points): the log prior."""
        rows = len(thetas[0]) if thetas else 1
        repeated = [np.repeat(x, len(flats), axis=0) for x in thetas]
        return self._prior[0].map(self.point(np.tile(flats, (rows, 1))), repeated, over=(0, 1))[0].reshape(rows, -1)

    @cached_property
    def _hyper(self) -> Program:
        partners, share = [x.type() for x in self.values], pt.dscalar()

        def make() -> list[Variable]:
            along = self.along(self._prior_slopes)
            bent = total([x * y for x, y in zip(plain_gradient(along, self.values), partners)])
            return plain_gradient(share * along + bent, self.density.thetas)

        return self.program(make, [*self.directions, *partners, share])

    def hyper_gradient(self, flat: np.ndarray, theta: Theta, a: np.ndarray, W: np.ndarray) -> list[np.ndarray]:
        """The gradient in the hyperparameters of a · ∇ψ + W : ∇²ψ, with ψ the log prior."""
        rows = [*self.layout.split(np.eye(len(a))), *self.layout.split(W), a]
        return [x.sum(0) for x in self._hyper.map([*self.point(flat), *theta], rows, over=(1,))]

    @cached_property
    def _chart(self) -> tuple[Program, Program]:
        def make() -> list[Variable]:
            naturals = [self.density.backward[i] for i in self.active]
            first = [compat.pushforward(x, self.values, self.directions) for x in naturals]
            bent = [
                compat.pushforward(x, self.values, self.directions) if depends([x], self.values) else 0 * x
                for x in first
            ]
            return [*naturals, *first, *bent]

        return self.program(make, self.directions), self.program(
            lambda: [self.density.jacobian, *plain_gradient(self.density.jacobian, self.values)]
        )

    def log_jacobian(self, flat: np.ndarray, theta: Theta) -> tuple[float, np.ndarray]:
        value, *slopes = self._chart[1](*self.point(flat), *theta)
        return float(value), join(slopes, 0)

    def on_own_scale(self, flat: np.ndarray, theta: Theta, rows: np.ndarray) -> list[np.ndarray]:
        """The parameters on their own scale, and their first and second derivatives along each row."""
        parts = self._chart[0].map([*self.point(flat), *theta], self.layout.split(rows), over=(1,))
        count = len(self.active)
        return [join(parts[i : i + count]) for i in range(0, 3 * count, count)]


def _active(density: Density) -> list[int]:
    """The variables that the likelihood uses. Any others, but for imputed data, mean a hierarchy."""
    names = [item.name for item in density.natural_layout.entries]
    active, idle = [], []
    for i, (name, value) in enumerate(zip(names, density.values)):
        others = [term for owner, term in density.priors.items() if owner != name]
        if depends(density.fitted, [value]):
            active.append(i)
        elif not name.endswith("_unobserved") or depends(others, [value]):
            idle.append(name)
    if idle:
        raise NotRegularError(
            f"the scored likelihood does not involve {listing(map(repr, idle))}, as in a hierarchical model"
        )
    if whole := [names[i] for i in active if not density.values[i].dtype.startswith("float")]:
        raise NotRegularError(f"{listing(map(repr, whole))} is discrete")
    return active
