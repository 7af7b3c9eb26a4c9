"""Whole distributions as grid values: PyMC's, PreliZ's, and the priors of pymc-extras and Bambi."""

import inspect
from typing import TYPE_CHECKING, Any

import numpy as np
import pymc as pm
from pymc.distributions.shape_utils import change_dist_size
from pymc.pytensorf import constant_fold
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.op import RandomVariable

from pymc_priorcv.core.aliases import Variable
from pymc_priorcv.core.grid import number_label
from pymc_priorcv.model.graph.program import evaluate

from .clone import added_transform
from .parameters import family_name, parameters

if TYPE_CHECKING:
    import bambi as bmb

#: The usual keywords of the families that PyMC stores in another form.
_PREFERRED = {
    "Exponential": ("lam",),
    "Gamma": ("alpha", "beta"),
    "NegativeBinomial": ("mu", "alpha"),
    "Rice": ("nu", "sigma"),
}


def is_distribution(value: object) -> bool:
    """Whether ``value`` is one of the kinds of distribution that a grid may hold."""
    if hasattr(value, "owner"):
        return isinstance(getattr(value.owner, "op", None), RandomVariable | pm.SymbolicRandomVariable)
    return hasattr(value, "to_pymc") or hasattr(value, "create_variable") or hasattr(value, "auto_scale")


def as_pymc(value: Any) -> Variable:
    """Convert any kind of distribution that a grid may hold into an unnamed PyMC variable."""
    if hasattr(value, "owner"):
        if value.name:
            raise ValueError(f"{value.name!r} is a variable of a model. Use the .dist() form in a grid.")
        return value
    dims = [dim for dim in getattr(value, "dims", None) or () if dim]
    with pm.Model(model=None, coords={dim: [0] for dim in dims}) as scratch:
        if hasattr(value, "to_pymc"):  # PreliZ
            rv = value.to_pymc("prior")
        elif hasattr(value, "create_variable"):  # pymc-extras
            plain = value.deepcopy()
            plain.dims = ()
            rv = plain.create_variable("prior")
        elif any(hasattr(arg, "auto_scale") for arg in value.args.values()):  # Bambi, with a hyperprior
            rv = None
        else:
            rv = _from_bambi(value)
    if scratch.free_RVs != [rv] or scratch.potentials or added_transform(scratch, rv):
        raise ValueError(
            f"{value} has a hyperprior or a transform of its own, so it changes the model's variables. "
            "Pass a function that builds the model from the prior."
        )
    rv.name = None
    return rv


def _from_bambi(prior: "bmb.Prior") -> Variable:
    """Create the PyMC variable for a Bambi prior.

    As in Bambi, a prior's own ``dist`` is called if it has one, and its name is then ignored.
    """
    if getattr(prior, "dist", None) is None:
        return getattr(pm, prior.name)("prior", **prior.args)
    accepted = inspect.signature(prior.dist).parameters
    unsized = {name: None for name in ("dims", "shape") if name in accepted}
    return prior.dist("prior", **unsized | prior.args)


def resized(key: str, value: object, shape: tuple[int, ...]) -> Variable:
    """Return the distribution as a PyMC variable of this shape, or raise if it does not fit the shape."""
    dist = as_pymc(value)
    sizes = constant_fold(tuple(dist.shape), raise_not_constant=False)
    own = tuple(int(size) for size in sizes if not isinstance(size, Variable))
    event_ndim = dist.owner.op.ndim_supp
    batch_ndim = len(shape) - event_ndim
    # The axes of one draw of a multivariate distribution cannot be broadcast.
    if batch_ndim < 0 or not broadcasts_to(own, shape) or own[len(own) - event_ndim :] != shape[batch_ndim:]:
        raise ValueError(f"{label(value)} has shape {own}, which does not fit {key!r} of shape {shape}.")
    return change_dist_size(dist, shape[:batch_ndim])


def broadcasts_to(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    trailing_axes = zip(reversed(shape), reversed(target))
    return len(shape) <= len(target) and all(size in (1, wanted) for size, wanted in trailing_axes)


def label(value: Any) -> str:
    """A readable name for any grid value that is not a number."""
    if not is_distribution(value):
        return str(getattr(value, "__name__", value))
    if hasattr(value, "owner") and value.name:
        return value.name
    try:
        rv = as_pymc(value)
    except ValueError:
        return str(value)
    named = parameters(rv)
    keywords = [f"{name}={_text(named[name].expression)}" for name in written_names(rv)]
    return f"{family_name(rv)}({', '.join(keywords)})"


def written_names(rv: Variable) -> list[str]:
    """The parameters with which this distribution is usually written."""
    family = family_name(rv)
    if family in _PREFERRED:
        return list(_PREFERRED[family])
    return [name for name, parameter in parameters(rv).items() if parameter.form is None]


def _text(expression: Variable) -> str:
    """Return a parameter's value as text. If it is random, return the name of a variable in it, or "random"."""
    for variable in ancestors([expression]):
        if is_distribution(variable):
            return variable.name or "random"
    value = evaluate([expression])[0]
    return number_label(value.flat[0] if len(np.unique(value)) == 1 else value)
