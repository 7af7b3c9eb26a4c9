"""What a grid's keys mean in a model, and the model with other values in their place."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.graph.traversal import ancestors

from pymc_priorcv.core.aliases import Model, Variable
from pymc_priorcv.core.errors import listing, unknown
from pymc_priorcv.core.grid import is_kept, is_numeric, number_label
from pymc_priorcv.model.graph.precision import has_single_precision, in_precision_of, is_single
from pymc_priorcv.model.graph.program import evaluate, observed_value
from pymc_priorcv.model.graph.rewrites import as_tensors, depends, substitute, with_dims
from pymc_priorcv.upstream import compat

from . import distributions
from .clone import Edit, annotations, copy_model, copy_of
from .parameters import Parameter, parameters, with_parameters
from .start import natural_start

#: Two values for every random variable, to see whether an expression moves with them. Both are valid as a
#: scale and as a probability.
_TRIAL_VALUES = (0.3, 0.45)
#: An expression that moves by less than this, relatively, has moved only by rounding.
_ROUNDING = 1e-9


@dataclass(frozen=True)
class Target:
    """Where a key points: a ``pm.Data``, a parameter of a variable, or a whole variable."""

    variable: Variable
    path: str | None = None
    parameter: Parameter | None = None


class Keys:
    """Looks up keys in one model, which it never changes.

    If the model is a snapshot, ``adopt`` brings into it a distribution that refers to the user's variables.
    """

    def __init__(
        self,
        model: Model,
        aliases: Mapping[str, str] | None = None,
        adopt: Callable[[Variable], Variable] | None = None,
    ) -> None:
        self.model, self.adopt = model, adopt
        self.aliases = dict(aliases or {}) | annotations(model).renamed
        self._targets: dict[str, Target] = {}
        self.multiples: set[str] = set()

    @cached_property
    def start(self) -> dict[Variable, np.ndarray]:
        """A value for every random variable: the starting value of a free one, and the data of an observed one."""
        observed = [observed_value(self.model, rv) for rv in self.model.observed_RVs]
        return dict(zip(self.model.free_RVs + self.model.observed_RVs, natural_start(self.model) + observed))

    def sweepable(self) -> dict[str, Any]:
        """Return the current value of every numeric key of a prior, and of every scalar setting of the likelihood."""
        model = self.model
        priors = set(ancestors(model.free_RVs + model.potentials))
        likelihood = set(ancestors(model.observed_RVs))
        keys = []
        for data in model.data_vars:
            is_setting = data in priors or (data in likelihood and data.ndim == 0)
            if is_setting and not self.is_observed(data):
                keys.append(data.name)
        shown = {new: old for old, new in annotations(model).renamed.items()}
        for rv in model.free_RVs + model.observed_RVs:
            for path, parameter in parameters(rv).items():
                key = f"{shown.get(rv.name, rv.name)}.{path}"
                self._targets[key] = Target(rv, path, parameter)
                value = self.current(key)
                if value is not None and np.isfinite(value).all() and (rv in priors or np.ndim(value) == 0):
                    keys.append(key)
        return {key: self.current(key) for key in keys}

    def is_observed(self, variable: Variable) -> bool:
        """Whether the variable is an observed one, or holds data from which observed values are computed."""
        observed = self.model.observed_RVs
        return variable in observed or depends([self.model.rvs_to_values[rv] for rv in observed], [variable])

    def named(self, name: str) -> Variable:
        """The variable of this name, with or without the prefix of a named model, or None."""
        variables = self.model.named_vars
        name = self.aliases.get(name, name)
        matches = [name] if name in variables else [full for full in variables if full.endswith(f"::{name}")]
        if len(matches) > 1:
            raise ValueError(f"{name!r} could mean {listing(map(repr, matches))}. Use the full name.")
        return variables[matches[0]] if matches else None

    def target(self, key: str) -> Target:
        """Return the data, parameter or whole variable that the key names. Raise if it names none."""
        if key not in self._targets:
            self._targets[key] = self._find(key)
        return self._targets[key]

    def _find(self, key: str) -> Target:
        """Look a key up in the model. If it cannot be swept, raise an error that suggests keys that can."""
        model, variable = self.model, self.named(key)
        if variable in model.data_vars or variable in model.basic_RVs:
            return Target(variable)
        # A variable's name may hold dots too, so each dot is tried as its end, the last first.
        computed = variable
        dots = [i for i, letter in enumerate(key) if letter == "."]
        for dot in reversed(dots):
            owner, path = self.named(key[:dot]), key[dot + 1 :]
            if owner in model.basic_RVs:
                named = parameters(owner)
                if path in named:
                    return Target(owner, path, named[path])
                if not named:
                    raise ValueError(
                        f"The parameters of {owner.name!r} cannot be reached by name. Put the value in a "
                        "pm.Data, sweep whole distributions, or pass a function that builds the model."
                    )
            elif owner is not None:
                computed = owner
        if computed is not None:
            parents = {x.name for x in ancestors([computed]) if x in model.free_RVs or x in model.data_vars}
            options = [k for k in self.sweepable() if k in parents or k.rpartition(".")[0] in parents]
            raise ValueError(
                f"{computed.name!r} is computed from other variables and has no prior of its own, so "
                f"{key!r} cannot be swept. Sweep what it is made from: {listing(map(repr, options))}."
            )
        of_its_variable = [known for known in self.sweepable() if known.startswith(f"{key.rpartition('.')[0]}.")]
        raise unknown("key", key, of_its_variable or [*self.sweepable(), *(rv.name for rv in model.free_RVs)])

    def take_as_multiple(self, key: str) -> None:
        """If the key's parameter is random, record that the key's values multiply it instead of replacing it."""
        if (parameter := self.target(key).parameter) and self._is_random(parameter):
            self.multiples.add(key)

    def current(self, key: str) -> Any:
        """The key's value in the model; None for a whole variable or a random parameter."""
        if key in self.multiples:
            return 1.0
        target = self.target(key)
        if target.parameter is None:
            if target.variable not in self.model.data_vars:
                return None
            value = np.asarray(target.variable.get_value())
        else:
            value = self.value(target.parameter.expression)
            if self._is_random(target.parameter):
                return None
        value = self._as_written(value)
        return float(value.item()) if value.size == 1 else np.array(value, dtype=float).squeeze()

    @cached_property
    def _single(self) -> bool:
        return has_single_precision(self.model)

    def _as_written(self, value: np.ndarray) -> np.ndarray:
        """Convert a float32 model's value to float64 by way of its decimal text, so that its 0.1 equals a grid's."""
        return value.astype(str).astype(float) if is_single(value) and self._single else value

    def value(self, expression: Variable, fill: float | None = None) -> np.ndarray:
        """A graph's value, with every random variable at its start or at ``fill``."""
        constants = {}
        for rv in ancestors([expression], blockers=self.start):
            if rv in self.start:
                value = self.start[rv] if fill is None else np.full_like(self.start[rv], fill)
                constants[rv] = rv.type.constant_type(rv.type, value.astype(rv.dtype))
        return evaluate(as_tensors(substitute([expression], constants)))[0]

    def _is_random(self, parameter: Parameter) -> bool:
        """Whether the parameter's value depends on a random variable of the model."""
        random = [depends([source], self.model.basic_RVs) for source in parameter.sources]
        if len(random) == 1 or not any(random):
            return any(random)
        # In Gamma(mu=m, sigma=1) both stored parameters are random, yet sigma is not.
        first, second = (self.value(parameter.expression, fill) for fill in _TRIAL_VALUES)
        return not np.allclose(first, second, rtol=_ROUNDING, atol=0)

    def arrays(self, key: str, values: Sequence[Any], own: Any = None) -> np.ndarray:
        """Check a numeric key's values, and stack them in the shape that the model needs.

        When ``own`` is given, the model's present value follows as a last, unchecked row.
        """
        target = self.target(key)
        for value in values:
            if not is_numeric(value):
                raise TypeError(
                    f"{key!r} takes numbers, not {distributions.label(value)}. To try whole "
                    "distributions, use a variable's name as the key."
                )
        if key in self.multiples:
            present = np.ones(())
            widest: tuple[int, ...] = ()
        elif target.parameter is None:
            present = np.asarray(target.variable.get_value())
            widest = present.shape
        else:
            present = self.value(target.parameter.expression)
            widest = self._check_parameter(key, target, present.shape, values)
        shapes = {np.shape(value) for value in values}
        for shape in shapes:
            if not distributions.broadcasts_to(shape, widest):
                fits = f"a number or an array of shape {widest}" if widest else "single numbers"
                raise ValueError(f"{key!r} has a value of shape {shape}, but it takes {fits}.")
        if own is not None:
            values = [*values, self._as_written(present)]
        stacked = np.empty((len(values), *np.broadcast_shapes(present.shape, *shapes)))
        for row, value in enumerate(values):
            stacked[row] = value
        is_integer_data = target.parameter is None and present.dtype.kind in "iub"
        if is_integer_data and (stacked % 1 == 0).all():
            return stacked.astype(present.dtype)
        return stacked

    def _check_parameter(self, key: str, target: Target, shape: tuple, values: Sequence[Any]) -> tuple:
        """Refuse what cannot be swept, and return the largest shape that the parameter may take."""
        parameter = target.parameter
        assert parameter is not None
        if self._is_random(parameter):
            raise self._random_parameter_error(key, parameter)
        is_matrix = parameter.core_ndim == 2
        for value in values:
            if is_matrix and np.ndim(value) < 2:
                raise ValueError(f"{key!r} takes matrices. To scale the present one, use times([...]).")
            if parameter.form is not None and not is_matrix and np.min(value) <= 0:
                raise ValueError(f"{key!r} must be positive, but one value is {number_label(value)}.")
        if parameter.core_ndim is None:
            return shape
        variable_shape = self.start[target.variable].shape
        op = target.variable.owner.op
        event_ndim = getattr(getattr(op, "core_op", op), "ndim_supp", 0)
        batch_shape = variable_shape[: len(variable_shape) - event_ndim]
        return batch_shape + shape[len(shape) - parameter.core_ndim :]

    def _random_parameter_error(self, key: str, parameter: Parameter) -> ValueError:
        """Return the error for a key whose parameter is random, with advice on what to sweep instead."""
        parents = random_parents(self.model, parameter)
        sentences = [f"{key!r} is itself random: it comes from {listing(repr(rv.name) for rv in parents)}."]
        # A variable that also enters the likelihood, as the noise does, is not this one's hyperprior.
        if not any(reaches_data(self.model, rv) for rv in parents):
            prefixes = tuple(f"{rv.name}." for rv in parents)
            options = listing(repr(other) for other in self.sweepable() if other.startswith(prefixes))
            sentences.append(
                f"Sweep that hyperprior instead: {options}." if options else "Sweep that hyperprior instead."
            )
        sentences.append(f"To scale that expression, use {{{key!r}: times([...])}}.")
        return ValueError(" ".join(sentences))

    def check_family(self, key: str, values: Sequence[object]) -> list[str]:
        """Check the values of a key that names a variable, and return any notes."""
        rv = self.target(key).variable
        if not all(is_kept(value) or distributions.is_distribution(value) for value in values):
            options = listing(f"'{key}.{name}'" for name in parameters(rv))
            raise TypeError(
                f"{key!r} is a variable, so its values must be distributions such as pm.Normal.dist(0, 1)."
                + (f" For numbers, name a parameter: {options}." if options else "")
            )
        if hasattr(rv.type, "dims"):
            raise ValueError(f"To change the family of {key!r}, from pymc.dims, pass a function that builds the model.")
        parents = [x.name for x in ancestors(rv.owner.inputs) if x in self.model.free_RVs]
        if not parents:
            return []
        return [f"The families replace the whole prior of {key!r}, its link to {listing(map(repr, parents))} included."]

    def held_fixed(self, key: str, swept: Sequence[str]) -> list[str]:
        """Return notes that say which other parameter stays fixed while this key is swept, as sigma does for mu.

        A note is needed because the model does not record which parametrisation the user wrote.
        """
        parameter = self.target(key).parameter
        names = parameter.form.names if parameter and parameter.form else ()
        stem = key.rpartition(".")[0]
        swept_together = [other for other in swept if other.rpartition(".")[0] == stem]
        if len(names) < 2 or len(swept_together) > 1:
            return []
        return [f"Sweeping {key!r} holds {stem}.{name} fixed." for name in names if f"{stem}.{name}" != key]

    def needs_constant(self, key: str) -> bool:
        """Whether each value of a numeric key needs a graph of its own."""
        target = self.target(key)
        if target.parameter is not None:
            return (target.parameter.family, target.parameter.name) in compat.CONSTANT_ONLY
        if not target.variable.dtype.startswith(("int", "uint")):
            return False
        # Integer data may set a variable's size, which is a vector of int64 among its inputs.
        inputs = [x for rv in self.model.basic_RVs for x in rv.owner.inputs]
        sizes = [x for x in inputs if getattr(x, "ndim", 0) == 1 and x.dtype == "int64"]
        return depends(sizes, [target.variable])

    def edit(self, values: Mapping[str, Any], symbolic: Sequence[str] = ()) -> tuple[Model, dict[str, Variable]]:
        """Return a copy of the model with these values, and the shared variables that hold the ``symbolic`` keys.

        What is in single precision stays so.
        """
        edits: dict[Variable, Edit] = {}
        changes: dict[Variable, dict[str, Edit]] = {}
        shared, observed, new_families = {}, {}, []
        for key, value in values.items():
            target = self.target(key)
            variable = target.variable
            if is_kept(value):
                continue
            if isinstance(value, np.ndarray) and is_single(variable.type):
                value = value.astype(variable.dtype)
            if target.parameter is not None:
                new = pytensor.shared(value, shape=value.shape) if key in symbolic else pt.constant(value)
                changes.setdefault(variable, {})[str(target.path)] = partial(self._parameter, key, new)
                shared[key] = new
            elif variable in self.model.free_RVs:
                with in_precision_of(variable):
                    dist = distributions.resized(key, value, self.start[variable].shape)
                dist = self.adopt(dist) if self.adopt else dist
                edits[variable] = copy_of(dist)
                new_families.append(variable)
            elif variable in self.model.data_vars:
                kind = variable.type.clone(dtype=str(value.dtype))
                shared[key] = type(variable)(type=kind, value=value.copy(), strict=False)
                edits[variable] = _exactly(shared[key])
            else:
                shared[key] = observed[variable] = pytensor.shared(value.copy())
        for variable, change in changes.items():
            if variable in edits:
                raise ValueError(f"The grid sets both {variable.name!r} and one of its parameters. Keep one.")
            edits[variable] = partial(_changed, variable, change)
        return copy_model(self.model, edits, observed, tuple(new_families)), {key: shared[key] for key in symbolic}

    def _parameter(self, key: str, value: Variable, copy_graph: Callable[[Variable], Variable]) -> Variable:
        """Return the graph of a key's new parameter: ``value``, or for a multiple ``value`` times the old one."""
        target = self.target(key)
        assert target.parameter is not None
        if key in self.multiples:
            return copy_graph(target.parameter.expression) * value
        return _with_dims_of(value, target)


def _exactly(variable: Variable) -> Edit:
    """Return the edit that puts this very variable in place, and not a copy of it."""
    return lambda _: variable


def _changed(rv: Variable, change: Mapping[str, Edit], copy_graph: Callable[[Variable], Variable]) -> Variable:
    """Return a copy of the random variable with the parameters in ``change`` replaced."""
    copied, values = copy_graph(rv), {path: edit(copy_graph) for path, edit in change.items()}
    with in_precision_of(rv):
        return with_parameters(copied, values)


def _with_dims_of(value: Variable, target: Target) -> Variable:
    """Give a new parameter the dimension names of a ``pymc.dims`` variable."""
    assert target.parameter is not None
    dims = getattr(target.parameter.expression.type, "dims", None)
    if dims is not None and len(dims) != value.ndim:
        dims = target.variable.type.dims[target.variable.ndim - value.ndim :]
    return with_dims(value, dims)


def random_parents(model: Model, parameter: Parameter) -> list[Variable]:
    """The free variables from which a parameter is computed."""
    return [x for x in ancestors([parameter.expression], model.free_RVs) if x in model.free_RVs]


def reaches_data(model: Model, rv: Variable) -> bool:
    """Whether a free variable enters a likelihood other than through further free variables."""
    return rv in ancestors(model.observed_RVs, blockers=model.free_RVs)
