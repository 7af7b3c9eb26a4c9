"""Build the null model, in which some variables are fixed and every other prior stays as it is."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from pymc_priorcv.core.aliases import Model, Variable
from pymc_priorcv.core.errors import unknown
from pymc_priorcv.model.editing import alignment
from pymc_priorcv.model.editing.clone import Edit, annotations, without
from pymc_priorcv.model.editing.keys import Keys
from pymc_priorcv.model.editing.parameters import family_name, parameters
from pymc_priorcv.model.editing.scales import scale_of
from pymc_priorcv.model.graph.rewrites import depends, substitute, with_dims

#: A null model with no parameter gets this one, on which nothing depends, since the engine needs one.
_STAND_IN = "(no parameter)"
#: At a scale of zero, these families are at their centre, or at zero if they have none.
_CENTRED = ("Normal", "StudentT", "Laplace", "Logistic", "Cauchy", "ZeroSumNormal", "HalfNormal", "HalfCauchy")
_INSTEAD = "Pass the null as a second model."


def fixed_values(keys: Keys, against: Mapping[str, Any]) -> dict[Variable, np.ndarray]:
    """Check the user's ``{variable: value}``, and return each free variable's value in its full shape."""
    model, values = keys.model, {}
    if not against:
        raise ValueError("against must fix some variable, as {'effect': 0} does, or be a second model.")
    for name, value in against.items():
        rv = keys.named(name) if isinstance(name, str) else None
        if rv not in model.free_RVs:
            error = unknown("free variable", name, [x.name for x in model.free_RVs])
            raise ValueError(f"{error} To fix one entry, or what is computed, pass the null as a second model.")
        if name in annotations(model).renamed and any(annotations(model).centring.values()):
            raise ValueError(f"Bambi puts the prior of {name!r} on a centred intercept. {_INSTEAD}")
        if alignment.is_labelled(value):
            raise TypeError(f"Give the null value of {name!r} as a number, or as an array in the model's order.")
        shape = keys.start[rv].shape
        try:
            values[rv] = np.broadcast_to(np.asarray(value, float), shape)
        except (TypeError, ValueError):
            raise ValueError(f"The null value of {name!r} must be a number, or have the shape {shape}.") from None
        if not (np.isfinite(values[rv]).all() and np.allclose(values[rv], values[rv].astype(rv.dtype))):
            raise ValueError(f"The null value of {name!r} must be finite, and whole if the variable is.")
    return values


def null_model(keys: Keys, values: Mapping[Variable, np.ndarray]) -> Model:
    """Return the model with some variables fixed.

    A variable whose scale is then zero is fixed at its centre. One that no longer reaches any data is left out.
    """
    model = keys.model
    constants = {rv: _like(rv, pt.constant(value.astype(rv.dtype))) for rv, value in values.items()}
    edits: dict[Variable, Edit] = {rv: partial(_itself, constant) for rv, constant in constants.items()}
    for rv in model.free_RVs:
        if rv not in edits and (scale := scale_of(rv)) is not None and depends([scale], constants):
            is_zero = keys.value(substitute([scale], constants)[0], fill=0.5) == 0
            if is_zero.any() and not is_zero.all():
                raise ValueError(f"The null gives only some entries of {rv.name!r} a scale of zero. {_INSTEAD}")
            if is_zero.all():
                edits[rv] = partial(_at_centre, rv, keys.start[rv].shape)
    null = without(model, edits, ())
    terms = [*null.observed_RVs, *null.potentials]
    if idle := [rv for rv in null.free_RVs if not depends(terms, [rv])]:
        null = without(null, {}, idle)
    if not null.free_RVs:
        with null:
            pm.Normal(_STAND_IN)
    return null


def _like(rv: Variable, tensor: Variable) -> Variable:
    """Give a tensor the type of a variable, so that it can take that variable's place."""
    dims = getattr(rv.type, "dims", None)
    return rv.type.filter_variable(tensor) if dims is None else with_dims(tensor, dims)


def _itself(constant: Variable, _copy: Callable[[Variable], Variable]) -> Variable:
    return constant


def _at_centre(rv: Variable, shape: tuple[int, ...], copy: Callable[[Variable], Variable]) -> Variable:
    """Return the graph that a variable with a scale of zero equals."""
    named = parameters(rv)
    centre = named.get("mu") or named.get("alpha")
    if hasattr(rv.type, "dims") or family_name(rv) not in _CENTRED:
        raise ValueError(f"The null gives {rv.name!r} a scale of zero. {_INSTEAD}")
    value = copy(centre.expression) if centre else pt.zeros(())
    return _like(rv, (value + np.zeros(shape)).astype(rv.dtype))
