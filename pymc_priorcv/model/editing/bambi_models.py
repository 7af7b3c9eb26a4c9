"""Build Bambi models, and read and write their priors. Bambi is optional, so it is imported only for annotations."""

import copy
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pymc as pm

from pymc_priorcv.core.aliases import Model, Variable
from pymc_priorcv.model.graph.rewrites import is_random
from pymc_priorcv.upstream.optional import BAMBI_MODEL

from . import distributions
from .clone import Annotations, added_transform
from .families import FAMILIES, LOGIT_NORMAL, WRITTEN
from .parameters import family_name, parameters
from .writing import constant

if TYPE_CHECKING:
    import bambi as bmb

#: A term's keys in Bambi's ``priors``: its name, after that of its parameter unless that is the family's main one.
Place = tuple[str, ...]

#: The series of Bambi releases whose internals this module relies on.
SERIES = "0.21"
#: Families that their named parameters describe in full.
_WRITABLE = {family.name for family in (*FAMILIES.values(), LOGIT_NORMAL) if WRITTEN.isdisjoint(family.stored)}
#: Arguments of a prior that are not parameters of its distribution.
_OPTIONS = ("initval", "n_zerosum_axes", "shape", "transform", "default_transform")


def is_bambi(model: object) -> bool:
    return BAMBI_MODEL.matches(model)


def built(model: "bmb.Model") -> "bmb.Model":
    """A built copy of the model, which itself stays as it was."""
    version = sys.modules["bambi"].__version__
    if not version.startswith(f"{SERIES}."):
        raise ValueError(
            f"Bambi {version} is not supported. Install Bambi {SERIES}, which needs PyMC 6, or build the model and "
            "pass model.backend.model."
        )
    model = _detached(model)
    with pm.Model(model=None):  # Or the new model would join one in whose block we were called.
        model.build()
    model.backend.model.root.priorcv_annotations = Annotations(centring=_centring(model))
    return model


def _detached(model: "bmb.Model") -> "bmb.Model":
    """A copy with its own terms and priors, which Bambi changes as it builds. It shares the design matrices."""
    model = copy.copy(model)
    model._added_priors = {}
    model._components = {name: copy.copy(component) for name, component in model._components.items()}
    for component in model._components.values():
        component.spec = model
    for component in model.conditional_parameters.values():
        component.terms = {name: copy.copy(term) for name, term in component.terms.items()}
    for _, _, prior, term in _priors(model):
        if prior is not None:
            term.prior = _unscaled_copy(prior)
    return model


def _centring(model: "bmb.Model") -> dict[str, dict[str, np.ndarray]]:
    """For each intercept of centred predictors, the predictors' means by the name of their coefficients."""
    if not model.center_predictors:
        return {}
    centring = {}
    for component in model.conditional_parameters.values():
        intercept, terms = component.intercept_term, component.common_terms.values()
        if intercept and terms:
            means = {term.alias or term.name: np.column_stack([term.data]).mean(0) for term in terms}
            centring[intercept.alias or intercept.name] = means
    return centring


def _priors(model: "bmb.Model") -> Iterator[tuple[Place, str, Any, Any]]:
    """Yield for each term its place in a ``priors`` dict, its variable's name, its prior, and the term itself."""
    parent = model.family.likelihood.parent
    for name, component in model.conditional_parameters.items():
        for key, term in component.terms.items():
            place = (key,) if name == parent else (name, key)
            yield place, term.alias or term.name, term.prior, term
    for name, component in model.marginal_parameters.items():
        yield (name,), component.alias or name, component.prior, component


def _variables(model: "bmb.Model") -> Iterator[tuple[Place, str, str | None]]:
    """Yield for each prior and hyperprior its term's place, its variable's name, and its argument in the term."""
    for place, variable, prior, term in _priors(model):
        if isinstance(prior, Mapping):
            yield from ((place, f"{variable}_{argument}", argument) for argument in prior)
        elif hasattr(prior, "args"):
            yield place, variable, None
            renamed = getattr(term, "hyperprior_alias", {})
            for argument, value in prior.args.items():
                if hasattr(value, "args"):
                    yield place, f"{variable}_{renamed.get(argument, argument)}", argument


def aliases(model: "bmb.Model") -> dict[str, str]:
    """Return the name of the PyMC variable for each term name, and for each "term.argument" of a hyperprior."""
    names = {}
    for place, variable, argument in _variables(model):
        for term in {"_".join(place), ".".join(place)}:
            if argument:
                names[f"{term}.{argument}"] = variable
                names[f"{term}_{argument}"] = variable
            else:
                names[term] = variable
    return names


class Priors:
    """A copy of a Bambi model's priors as the user passed them, from which changed priors are written."""

    def __init__(self, model: "bmb.Model") -> None:
        self._priors = {place: _unscaled_copy(prior) for place, _, prior, _ in _priors(model) if prior is not None}
        self._places = {variable: (place, argument) for place, variable, argument in _variables(model)}
        self._model = _detached(model)
        #: The HSGP terms whose predictors Bambi scales only for as long as it is given no priors for them.
        self._automatic = {
            place
            for place, _, _, term in _priors(model)
            if getattr(term, "automatic_priors", False) and term.scale is None
        }

    def __getstate__(self) -> dict[str, Any]:
        """Workers need no Bambi model, and its formula holds the user's whole namespace."""
        return self.__dict__ | {"_model": None}

    def rebuilt(self, priors: Mapping[str, Any]) -> Model:
        """The PyMC model that the same call of ``bmb.Model`` would build with these ``priors``."""
        model = _detached(self._model)
        for place, _, _, term in _priors(model):
            if hasattr(term, "automatic_priors"):
                term.automatic_priors = place[-1] not in (priors.get(place[0], {}) if len(place) == 2 else priors)
        model.set_priors(priors)
        return built(model).backend.model

    def alternative(self, variables: Sequence[str]) -> str:
        """Return the advice for the error that is raised if exported priors for these variables build another model."""
        if self._automatic.isdisjoint(self._places[variable][0] for variable in variables):
            return "Use best_model."
        return (
            "Bambi stops scaling the predictors of an HSGP term once it is given priors. Write scale=True in hsgp() "
            "and select again, or use best_model."
        )

    def changed(self, chosen: Model, changes: Mapping[tuple[str, str | None], Any]) -> dict[str, Any]:
        """Every prior as Bambi's ``priors`` argument.

        ``changes`` is by (variable, parameter), and ``chosen`` is the PyMC model that has them.
        """
        priors = _unscaled_copy(self._priors)
        for (variable, name), value in changes.items():
            if variable not in self._places:
                raise ValueError(
                    f"{variable!r} is internal to Bambi, so no priors argument can set it. Use best_model."
                )
            place, argument = self._places[variable]
            rv = chosen.named_vars[variable]
            if argument:
                hyperpriors = getattr(priors[place], "args", priors[place])
                hyperpriors[argument] = _changed_prior(hyperpriors[argument], chosen, rv, name, value)
            else:
                priors[place] = _changed_prior(priors[place], chosen, rv, name, value)
        left_to_bambi = self._automatic - {self._places[variable][0] for variable, _ in changes}
        result: dict[str, Any] = {}
        for place, prior in priors.items():
            if place in left_to_bambi:
                continue
            if len(place) == 2:
                result.setdefault(place[0], {})[place[1]] = prior
            else:
                result[place[0]] = prior
        return result


def _changed_prior(old: "bmb.Prior", chosen: Model, rv: Variable, name: str | None, value: Any) -> "bmb.Prior":
    """The prior with ``value`` for its parameter ``name``, or replaced by ``value`` if there is no name."""
    has_hyperprior = any(hasattr(arg, "args") for arg in old.args.values())
    if name is not None and has_hyperprior and getattr(old, "dist", None) is None:
        _set_parameter(old, rv, name, value)
        return old
    new = _unscaled_copy(value) if isinstance(value, type(old)) else _as_bambi(rv, type(old))
    if name is not None:
        new.args |= {key: old.args[key] for key in _OPTIONS if key in old.args}
    elif (transform := added_transform(chosen, rv)) is not None:
        new.args["transform"] = transform
        if "initval" in old.args:
            new.args["initval"] = old.args["initval"]
    return new


def _set_parameter(prior: "bmb.Prior", rv: Variable, name: str, value: np.ndarray) -> None:
    """Set one parameter of a prior that has a hyperprior, and remove the other parametrisations of it."""
    named = parameters(rv)
    form = named[name].form
    partners = form.names if form else ()
    for other in (set(prior.args) & set(named)) - {name, *partners}:
        if set(named[other].sources) & set(named[name].sources):
            if hasattr(prior.args[other], "args") or len(named[other].sources) > 1 or len(partners) > 1:
                raise ValueError(
                    f"The prior of {rv.name!r} is written with {other!r}, so it cannot also take {name!r}. "
                    "Sweep a parameter that it is written with, or use best_model."
                )
            del prior.args[other]
    prior.update(**{name: np.asarray(value, dtype=float)})


def _unscaled_copy(prior: Any) -> Any:
    """Copy a prior, or a list or dict of priors, so that it shares no arrays and Bambi will not rescale it."""
    if isinstance(prior, list):
        return [_unscaled_copy(value) for value in prior]
    if isinstance(prior, Mapping):
        return {name: _unscaled_copy(value) for name, value in prior.items()}
    prior = copy.copy(prior)
    if hasattr(prior, "args"):
        prior.auto_scale = False
        prior.args = _unscaled_copy(prior.args)
    return prior


def _as_bambi(rv: Variable, prior_class: type["bmb.Prior"]) -> "bmb.Prior":
    """Return the variable's distribution as a ``bmb.Prior``.

    It is written in one parametrisation only, since PyMC ignores some parameters when others are given.
    """
    named, family = parameters(rv), family_name(rv)
    expressions = {name: named[name].expression for name in distributions.written_names(rv)}
    if family not in _WRITABLE or is_random(list(expressions.values())):
        raise ValueError(f"The chosen prior of {rv.name!r} cannot be written as a bmb.Prior. Use best_model.")
    return prior_class(family, auto_scale=False, **{name: constant(x) for name, x in expressions.items()})
