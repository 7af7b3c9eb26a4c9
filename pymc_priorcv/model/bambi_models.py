"""Bambi models, by duck typing: Bambi is never imported here."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pymc as pm

from ..grid import is_numeric
from . import distributions
from .parameters import family_name, parameters
from .program import evaluate

#: Parameters that say the same thing, of which a prior may hold only one.
_SAME = ({"sigma", "tau"}, {"sigma", "lam"}, {"lam", "scale"})


def is_bambi(model: Any) -> bool:
    return any(cls.__module__.startswith("bambi.") and cls.__name__ == "Model" for cls in type(model).__mro__)


def built(model: Any) -> Any:
    """A built copy of the model, which itself stays as it was."""
    model = copy.copy(model)
    with pm.Model(model=None):  # Or the new model would join one in whose block we were called.
        model.build()
    return model


def _priors(model: Any) -> Iterator[tuple[tuple[str, ...], str, Any, Any]]:
    """For each term: its place in a ``priors`` dict, its variable's name, its prior, and the term."""
    parent = model.family.likelihood.parent
    for name, component in model.conditional_parameters.items():
        for key, term in component.terms.items():
            yield (key,) if name == parent else (name, key), term.alias or term.name, term.prior, term
    for name, component in model.marginal_parameters.items():
        yield (name,), component.alias or name, component.prior, component


def _variables(model: Any) -> Iterator[tuple[tuple[str, ...], str, str | None]]:
    """For each prior and hyperprior: its term's place, its variable's name, and its argument in the term."""
    for place, variable, prior, term in _priors(model):
        if isinstance(prior, Mapping):
            yield from ((place, f"{variable}_{argument}", argument) for argument in prior)
        elif hasattr(prior, "args"):
            yield place, variable, None
            renamed = getattr(term, "hyperprior_alias", {})
            for argument, value in prior.args.items():
                if hasattr(value, "args"):
                    yield place, f"{variable}_{renamed.get(argument, argument)}", argument


def aliases(model: Any) -> dict[str, str]:
    """Term names, and "term.argument" for hyperpriors, with the PyMC variables that they stand for."""
    names = {}
    for place, variable, argument in _variables(model):
        for term in {"_".join(place), ".".join(place)}:
            for name in (f"{term}.{argument}", f"{term}_{argument}") if argument else (term,):
                names[name] = variable
    return names


def priors_for(model: Any, changes: Mapping[tuple[str, str | None], Any]) -> dict[str, Any]:
    """Every prior of the model as Bambi's ``priors`` argument, with changes by (variable, parameter)."""
    priors = {place: _fixed(prior) for place, _, prior, _ in _priors(model) if prior is not None}
    places = {variable: (place, argument) for place, variable, argument in _variables(model)}
    for (variable, name), value in changes.items():
        if variable not in places:
            raise ValueError(f"{variable!r} is internal to Bambi, so no priors argument can set it. Use best_model.")
        place, argument = places[variable]
        holder: Any = priors
        slot: Any = place
        if argument:
            holder, slot = getattr(priors[place], "args", priors[place]), argument
        if name is None:
            holder[slot] = _as_bambi(value, type(holder[slot]))
            continue
        for other in {other for same in _SAME if name in same for other in same}:
            if holder[slot].name != "Wald":
                holder[slot].args.pop(other, None)
        holder[slot].update(**{name: np.asarray(value, dtype=float) if is_numeric(value) else value})
    result: dict[str, Any] = {}
    for place, prior in priors.items():
        (result.setdefault(place[0], {}) if len(place) == 2 else result)[place[-1]] = prior
    return result


def _fixed(prior: Any) -> Any:
    """A copy that Bambi will not rescale."""
    if isinstance(prior, Mapping):
        return {name: _fixed(value) for name, value in prior.items()}
    prior = copy.copy(prior)
    if hasattr(prior, "args"):
        prior.auto_scale, prior.args = False, _fixed(prior.args)
    return prior


def _as_bambi(value: Any, prior_class: Any) -> Any:
    if isinstance(value, prior_class):
        return _fixed(value)
    rv = distributions.as_pymc(value)
    found = parameters(rv)
    arguments = {name: evaluate([found[name].expression])[0] for name in distributions.written_names(rv)}
    return prior_class(family_name(rv), auto_scale=False, **arguments)
