"""The derivatives that the expansion needs, by automatic differentiation and with no d³ array.

Throughout, l_i is the log-likelihood of unit i of n, L is their sum, ψ is the log prior, and D_v is the derivative
along a direction v in the d unconstrained parameters. A matrix is built from its products with directions, a row
at a time.
"""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import disconnected_grad

from pymc_priorcv.core.aliases import Variable
from pymc_priorcv.core.errors import NotRegularError, listing
from pymc_priorcv.model.density.joint import NO_DERIVATIVE, Density, Hyper, chunks, plain_gradient, total
from pymc_priorcv.model.graph.layout import Layout, join
from pymc_priorcv.model.graph.program import Program, building
from pymc_priorcv.model.graph.rewrites import depends, stable_slopes
from pymc_priorcv.numerics.mle import Likelihood
from pymc_priorcv.upstream import compat

#: The expansion builds (d, d) matrices a row at a time, and decomposes one for every candidate.
MAX_PARAMETERS = 1000
#: Up to this many directions, a loop is done sooner than a graph is vectorised.
_FEW_ROWS = 40
#: Programs are tried with the parameters moved over this range from the start, where many are zero or equal.
_TRIAL_MOVES = (0.01, 0.02)
#: So many characters of PyTensor's error are quoted. The rest can be a whole graph.
_QUOTED = 120


class Derivatives:
    """The derivatives of a model's log-likelihood and log prior, in the parameters that the likelihood uses.

    Those are the *active* parameters. Imputed missing values are set aside.

    ``pointwise`` and ``data`` replace the density's likelihood by one with further inputs. An argument ``flat``
    is a vector (d,) of the active parameters, as ``layout`` orders them.
    """

    def __init__(
        self, density: Density, pointwise: Sequence[Variable] | None = None, data: Sequence[Variable] = ()
    ) -> None:
        if not density.factorised:
            raise NotRegularError("its likelihood is one joint term, which does not factorise")
        self.density, self.data = density, list(data)
        self.pointwise = list(density.fitted if pointwise is None else pointwise)
        #: The places of the variables that are differentiated, among the density's.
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
            raise NotRegularError(f"it has {size:,} parameters, and WAICR's limit is {MAX_PARAMETERS:,}")
        #: The inputs that hold a direction v, one for each active variable.
        self.directions = [x.type() for x in self.values]
        #: The number of observations, whatever the groups.
        self.width = density.observations.layout.size

    def point(self, flat: np.ndarray) -> list[np.ndarray]:
        """Return the values of all the density's variables: ``flat`` for the active ones, and else the start."""
        start = self.density.start
        values = self.density.layout.split(np.broadcast_to(start, (*flat.shape[:-1], len(start))))
        for i, value in zip(self.active, self.layout.split(flat)):
            values[i] = value
        return values

    def active_part(self, point: np.ndarray) -> np.ndarray:
        """Extract the (d,) active parameters from one of the density's points."""
        values = self.density.layout.split(point)
        return join([values[i] for i in self.active], 0)

    def program(self, make: Callable[[], list[Variable]], more: Sequence[Variable] = ()) -> Program:
        """Turn the graphs that ``make`` builds into a callable program.

        Its inputs are the point, the hyperparameters, any data, and ``more``. If its values at a trial point are not
        finite, the graphs are first rewritten to be numerically stable.
        """
        with building():
            try:
                outputs = make()
            except NO_DERIVATIVE as error:
                detail = str(error)[:_QUOTED]
                raise NotRegularError(f"PyTensor cannot differentiate it three times ({detail})") from error
            further = [*self.data, *more]
            program = self.density.program(outputs, further)
            # Rewriting third derivatives takes longer than the rest of the expansion, and few models need it.
            ones = [np.ones(x.type.shape, x.dtype) for x in further]
            trial = program(*self._trial_point, *self.density.example, *ones)
            if all(np.isfinite(x).all() for x in trial):
                return program
            return self.density.program(stable_slopes(outputs), further)

    @cached_property
    def _trial_point(self) -> list[np.ndarray]:
        """A point near the start, where nothing is zero by chance."""
        return self.point(self.active_part(self.density.start) + np.linspace(*_TRIAL_MOVES, self.layout.size))

    def along(self, slopes: Sequence[Variable]) -> Variable:
        """The inner product of a gradient with the direction v."""
        return total([slope * direction for slope, direction in zip(slopes, self.directions)])

    @cached_property
    def _units(self) -> list[Variable]:
        """The graphs of the units' log-likelihoods l_i, as one or more arrays.

        An array that depends on no parameter is left out.
        """
        units, group_of = self.pointwise, self.density.observations.group_of
        if group_of is not None:
            flat = pt.concatenate([x.ravel() for x in self.pointwise])
            units = [pt.zeros(self.count)[group_of].inc(flat)]
        return [x for x in units if depends([x], self.values)]

    @cached_property
    def _slopes(self) -> list[Variable]:
        """The graphs of the total log-likelihood's gradient, ∇L."""
        return plain_gradient(total(self.pointwise), self.values)

    @cached_property
    def _scores(self) -> list[Variable]:
        """The graphs of each unit's directional derivative D_v l_i, in the shapes of ``_units``."""
        return [self._directional(x) for x in self._units]

    def _directional(self, graph: Variable) -> Variable:
        """Return the derivative D_v of each entry of the graph along the direction v."""
        return compat.pushforward(graph, self.values, self.directions)

    @cached_property
    def _curvature(self) -> list[Variable]:
        """The graphs of the total log-likelihood's Hessian times the direction, ∇²L v."""
        return plain_gradient(self.along(self._slopes), self.values)

    @cached_property
    def _first(self) -> Program:
        """The program for the total log-likelihood L and its gradient ∇L."""
        return self.program(lambda: [total(self.pointwise), *self._slopes])

    @cached_property
    def second(self) -> Program:
        """The program for the total log-likelihood's Hessian times a direction, ∇²L v."""
        return self.program(lambda: self._curvature, self.directions)

    @cached_property
    def _outer(self) -> Program:
        """The program for the summed outer products of the units' gradients times a direction, Σ ∇l_i ∇l_iᵀ v.

        This is the gradient of Σ s_i l_i, with the s_i = D_v l_i held constant.
        """

        def make() -> list[Variable]:
            weighted = [unit * disconnected_grad(score) for unit, score in zip(self._units, self._scores)]
            return plain_gradient(total(weighted), self.values)

        return self.program(make, self.directions)

    @cached_property
    def third(self) -> Program:
        """The program for the third-order term of the tensor C, along one direction v.

        It is the gradient of Σ (D_v l_i)² / 2 + weight D_v D_v L. Its last inputs are v and the weight.
        """
        weight = pt.dscalar()

        def make() -> list[Variable]:
            squares = total([score * score for score in self._scores])
            return plain_gradient(squares / 2 + weight * self.along(self._curvature), self.values)

        return self.program(make, [*self.directions, weight])

    def _rows(
        self, program: Program, flat: np.ndarray, hyper: Hyper, directions: np.ndarray, *more: np.ndarray
    ) -> np.ndarray:
        """Evaluate a program at each row of ``directions`` and of the further inputs, and divide by n: (rows, d)."""
        fixed = [*self.point(flat), *hyper]
        results = []
        if len(directions) <= _FEW_ROWS:
            for direction, *rest in zip(directions, *more):
                results.append(join(program(*fixed, *self.layout.split(direction), *rest), 0))
            return np.array(results) / self.count
        for part in chunks(len(directions), self.width):
            varying = [*self.layout.split(directions[part]), *(x[part] for x in more)]
            results.append(join(program.map(fixed, varying, over=(1,))))
        return np.concatenate(results) / self.count

    def likelihood(self, hyper: Hyper) -> Likelihood:
        """Return the mean negative log-likelihood and its derivatives, as the functions that ``find_mle`` needs.

        They are -L / n with its gradient, its Hessian J = -∇²L / n, and F = Σ ∇l_i ∇l_iᵀ / n.
        """
        axes = np.eye(self.layout.size)

        def value_and_slope(flat: np.ndarray) -> tuple[float, np.ndarray]:
            value, *slopes = self._first(*self.point(flat), *hyper)
            return -float(value) / self.count, -join(slopes, 0) / self.count

        def symmetric(program: Program, flat: np.ndarray) -> np.ndarray:
            rows = self._rows(program, flat, hyper, axes)
            return (rows + rows.T) / 2

        names = []
        for natural, unconstrained in zip(self.natural_layout.entries, self.layout.entries):
            names += [natural.name] * unconstrained.size
        return Likelihood(
            self.count,
            names,
            value_and_slope,
            hessian=lambda flat: -symmetric(self.second, flat),
            outer_scores=lambda flat: symmetric(self._outer, flat),
        )

    def third_order(self, flat: np.ndarray, hyper: Hyper, rows: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return the (d,) sum of ``third`` / n over the directions in ``rows``, each with its weight."""
        return self._rows(self.third, flat, hyper, rows, weights).sum(0)

    @cached_property
    def _log_prior(self) -> Variable:
        """The log prior on the parameters' own scale, as a function of the unconstrained point."""
        imputed = [x for x in self.density.values if x not in self.values]
        priors = [x for x in self.density.priors.values() if not depends([x], imputed)]
        return total(priors) - self.density.jacobian

    @cached_property
    def _prior_slopes(self) -> list[Variable]:
        return plain_gradient(self._log_prior, self.values)

    @cached_property
    def _prior_value(self) -> Program:
        return self.program(lambda: [self._log_prior])

    @cached_property
    def _prior_first(self) -> Program:
        """The program for the log prior's gradient, ∇ψ."""
        return self.program(lambda: self._prior_slopes)

    @cached_property
    def _prior_second(self) -> Program:
        """The program for the log prior's Hessian times a direction, ∇²ψ v."""
        return self.program(lambda: plain_gradient(self.along(self._prior_slopes), self.values), self.directions)

    def prior_terms(self, flat: np.ndarray, hypers: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """The gradient (rows, d) and Hessian (rows, d, d) of the log prior, for stacked hyperparameters."""
        size, point = self.layout.size, self.point(flat)
        rows = len(hypers[0]) if hypers else 1
        slope = join(self._prior_first.map(point, hypers, over=(1,)))
        # Each row of hyperparameters is paired with each coordinate axis.
        repeated = [np.repeat(x, size, axis=0) for x in hypers]
        axes = self.layout.split(np.tile(np.eye(size), (rows, 1)))
        hessian = join(self._prior_second.map(point, repeated, axes, over=(1, 2)))
        return slope, hessian.reshape(rows, size, size)

    def prior_values(self, flats: np.ndarray, hypers: list[np.ndarray]) -> np.ndarray:
        """Evaluate the log prior at each point under each row of stacked hyperparameters, as (rows, points)."""
        rows = len(hypers[0]) if hypers else 1
        repeated = [np.repeat(x, len(flats), axis=0) for x in hypers]
        points = self.point(np.tile(flats, (rows, 1)))
        [values] = self._prior_value.map(points, repeated, over=(0, 1))
        return values.reshape(rows, -1)

    @cached_property
    def _hyper(self) -> Program:
        """The program for the gradient in the hyperparameters of c D_v ψ + D_w D_v ψ.

        Its last inputs are v, w and c.
        """
        w, c = [x.type() for x in self.values], pt.dscalar()

        def make() -> list[Variable]:
            first = self.along(self._prior_slopes)
            second = total([x * y for x, y in zip(plain_gradient(first, self.values), w)])
            return plain_gradient(c * first + second, self.density.hypers)

        return self.program(make, [*self.directions, *w, c])

    def hyper_gradient(self, flat: np.ndarray, hyper: Hyper, a: np.ndarray, W: np.ndarray) -> list[np.ndarray]:
        """The gradient in the hyperparameters of aᵀ∇ψ + tr(W ∇²ψ), for a fixed a (d,) and symmetric W (d, d).

        It is the sum over j of ``_hyper``, with v the j-th axis, w the j-th row of W, and c = a_j.
        """
        rows = [*self.layout.split(np.eye(len(a))), *self.layout.split(W), a]
        return [x.sum(0) for x in self._hyper.map([*self.point(flat), *hyper], rows, over=(1,))]

    @cached_property
    def _own_scale(self) -> Program:
        """The program for each active variable on its constrained scale, then D_v of each, then D_v D_v of each."""

        def make() -> list[Variable]:
            naturals = [self.density.backward[i] for i in self.active]
            first = [self._directional(x) for x in naturals]
            second = [self._directional(x) if depends([x], self.values) else 0 * x for x in first]
            return [*naturals, *first, *second]

        return self.program(make, self.directions)

    @cached_property
    def _jacobian(self) -> Program:
        return self.program(lambda: [self.density.jacobian, *plain_gradient(self.density.jacobian, self.values)])

    def log_jacobian(self, flat: np.ndarray, hyper: Hyper) -> tuple[float, np.ndarray]:
        """The log-Jacobian of the transforms, and its gradient (d,)."""
        value, *slopes = self._jacobian(*self.point(flat), *hyper)
        return float(value), join(slopes, 0)

    def on_own_scale(self, flat: np.ndarray, hyper: Hyper, rows: np.ndarray) -> list[np.ndarray]:
        """The parameters on their own scale, and their first and second derivatives along each row."""
        parts = self._own_scale.map([*self.point(flat), *hyper], self.layout.split(rows), over=(1,))
        count = len(self.active)
        return [join(parts[:count]), join(parts[count : 2 * count]), join(parts[2 * count :])]


def _active(density: Density) -> list[int]:
    """Return the indices of the variables that the likelihood uses.

    Raises NotRegularError if one of them is discrete, or if there are others. But for imputed data, any others mean a
    hierarchical model.
    """
    names = [item.name for item in density.natural_layout.entries]
    active, unused = [], []
    for i, (name, value) in enumerate(zip(names, density.values)):
        others = [term for owner, term in density.priors.items() if owner != name]
        if depends(density.fitted, [value]):
            active.append(i)
        elif name not in density.imputed or depends(others, [value]):
            unused.append(name)
    if unused:
        raise NotRegularError(
            f"the scored likelihood does not involve {listing(map(repr, unused))}, as in a hierarchical model"
        )
    if discrete := [names[i] for i in active if not density.values[i].dtype.startswith("float")]:
        raise NotRegularError(f"{listing(map(repr, discrete))} is discrete")
    return active
