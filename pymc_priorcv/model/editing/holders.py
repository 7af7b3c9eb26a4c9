"""Objects of other packages that hold a PyMC model, and perhaps its fit."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from pytensor.compile import SharedVariable
from pytensor.graph.traversal import ancestors

from pymc_priorcv.core.aliases import Model, Variable
from pymc_priorcv.core.errors import listing
from pymc_priorcv.model.graph.program import observed_value
from pymc_priorcv.upstream import compat
from pymc_priorcv.upstream.pymc import set_dims

#: The attributes under which packages keep their model, which may be a property, their fit and their priors.
_MODELS = ("model", "pymc_model")
_FITS = ("idata", "traces")
_PRIORS = ("model_config", "priors")
#: Observations count as the same to this relative difference, which passes rounding to single precision.
_SAME_DATA = 1e-6


def held_model(holder: Any) -> Model | None:
    """The one ``pm.Model`` among an object's attributes, or None."""
    attributes = {name: getattr(holder, name, None) for name in _MODELS} | dict(getattr(holder, "__dict__", {}))
    models = {id(x): name for name, x in attributes.items() if isinstance(x, pm.Model)}
    if len(models) > 1:
        raise ValueError(
            f"This {type(holder).__name__} holds several models: {listing(map(repr, models.values()))}. Pass one."
        )
    return attributes[next(iter(models.values()))] if models else None


def held_fit(*holders: Any) -> Any:
    """The first trace with a posterior among the objects' attributes, or None."""
    fits = (getattr(holder, name, None) for holder in holders for name in _FITS)
    return next((fit for fit in fits if compat.group(fit, "posterior") is not None), None)


def held_priors(*holders: Any) -> Mapping[str, Any]:
    """The first mapping of priors among the objects' attributes, or an empty one."""
    found = (getattr(holder, name, None) for holder in holders for name in _PRIORS)
    return next((priors for priors in found if isinstance(priors, Mapping)), {})


def restore_data(model: Model, fit: Any) -> list[str]:
    """Put the fit's data back in a private copy of its model, and return the names of those that had changed.

    To predict, people and packages put new predictors and dummy observations in a model, and leave them there.
    """
    changed, coords = [], dict(model.coords)
    for data, array in _recorded_data(model, fit).items():
        present = np.asarray(data.get_value())
        value = array.to_numpy() if present.ndim else array.to_numpy().reshape(())
        if not np.array_equal(present, value, equal_nan=present.dtype.kind == "f"):
            data.set_value(np.array(value, dtype=present.dtype, order="C"))
            changed.append(data.name)
            for dim in array.dims:
                if isinstance(model.dim_lengths.get(dim), SharedVariable):
                    model.dim_lengths[dim].set_value(array.sizes[dim])
                    coords[dim] = tuple(array.get_index(dim))
    set_dims(model, coords, model.dim_lengths)
    if others := other_observations(model, fit):
        raise ValueError(
            "The model holds other observations than its own fit had, and they cannot be put back: idata was fitted to "
            f"other values of {listing(map(repr, others))}. Pass the model as it was fitted, before any prediction."
        )
    return changed


def _recorded_data(model: Model, fit: Any) -> dict[Variable, xr.DataArray]:
    """The value that the fit recorded for each ``pm.Data``."""
    constants = compat.group(fit, "constant_data") or xr.Dataset()
    recorded = {data: constants[data.name] for data in model.data_vars if data.name in constants}
    if not other_observations(model, fit):  # Then a container that they are computed from is right as it is.
        return recorded
    observed = compat.group(fit, "observed_data") or xr.Dataset()
    for rv in model.observed_RVs:
        sources = [x for x in ancestors([model.rvs_to_values[rv]]) if x in model.data_vars and x not in recorded]
        if rv.name in observed and len(sources) == 1:
            recorded[sources[0]] = observed[rv.name]
    return recorded


def other_observations(model: Model, fit: Any) -> list[str]:
    """The observed variables whose values differ from those that the fit recorded."""
    recorded = compat.group(fit, "observed_data") or xr.Dataset()
    names = []
    for rv in model.observed_RVs:
        if rv.name not in recorded:
            continue
        present, fitted = observed_value(model, rv).ravel(), recorded[rv.name].to_numpy().ravel()
        if present.size != fitted.size or not np.allclose(present, fitted, rtol=_SAME_DATA, atol=0):
            names.append(rv.name)
    return names


def target_scale(model: Model) -> dict[str, np.ndarray]:
    """Return, by observed variable, the factors by which pymc-marketing divided its data, in that variable's shape."""
    if not {"target_scale", "target_data"} <= {data.name for data in model.data_vars}:
        return {}
    scale, target = (
        xr.DataArray(model[name].get_value(), dims=model.named_vars_to_dims.get(name) or ())
        for name in ("target_scale", "target_data")
    )
    result = {}
    for rv in (rv for rv in model.observed_RVs if set(model.named_vars_to_dims.get(rv.name) or ()) == set(target.dims)):
        dims = model.named_vars_to_dims[rv.name]
        factors = scale.broadcast_like(target).transpose(*dims).to_numpy()
        if np.allclose(observed_value(model, rv) * factors, target.transpose(*dims), rtol=_SAME_DATA):
            result[rv.name] = factors
    return result
