"""Convert between the intercept that Bambi samples and the one that it reports.

Bambi samples the intercept of centred predictors, and reports under the same name that of the raw ones.
"""

from collections.abc import Mapping
from typing import Any

import pymc as pm

from pymc_priorcv.core.aliases import Model

from .clone import Annotations, annotations, copy_model

#: Added to the name of the intercept that is sampled, once the reported one has taken its place.
SUFFIX = "_centered"


def shifts(model: Model, values: Mapping[str, Any], leading: tuple[int, ...] = ()) -> dict[str, Any]:
    """By how much each centred intercept exceeds the reported one: Σ_j mean(x_j) β_j over its predictors.

    ``values`` are arrays or graphs by name, and ``leading`` is the shape of their axes of chains and draws.
    """
    result = {}
    for intercept, terms in annotations(model).centring.items():
        parts = []
        for name, means in terms.items():
            coefficients = values[name].reshape((*leading, len(means), -1))  # (..., predictor, response)
            parts.append((coefficients * means[:, None]).sum(-2))
        result[intercept] = sum(parts[1:], parts[0]).reshape(values[intercept].shape)
    return result


def reported(model: Model, values: Mapping[str, Any], leading: tuple[int, ...] = ()) -> dict[str, Any]:
    """The values with each intercept as Bambi reports it, and the centred one under a name of its own."""
    result = dict(values)
    for name, shift in shifts(model, values, leading).items():
        result[name] = values[name] - shift
        result[name + SUFFIX] = values[name]
    return result


def as_reported(model: Model) -> Model:
    """Return the model with each intercept as Bambi reports it, and the centred one under a name of its own.

    One posterior then fits both this model and Bambi's ``predict``.
    """
    centring = annotations(model).centring
    if not centring:
        return model
    model = copy_model(model)
    for name, shift in shifts(model, model.named_vars).items():
        rv, dims = model.named_vars.pop(name), model.named_vars_to_dims.pop(name, None)
        rv.name = name + SUFFIX
        value = model.rvs_to_values[rv]
        value.name = value.name.replace(name, rv.name, 1)
        model.add_named_variable(rv, dims)
        pm.Deterministic(name, rv - shift, model=model, dims=dims)
    model.priorcv_annotations = Annotations(renamed={name: name + SUFFIX for name in centring})
    return model
