"""Find the variables x that are Gaussian given the rest, which are called the *outer* parameters."""

import contextlib
import copy
from collections.abc import Collection
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pymc as pm
from pytensor.tensor.basic import Join
from pytensor.tensor.math import Sum

from pymc_priorcv.core import policy
from pymc_priorcv.core.aliases import Model, Variable
from pymc_priorcv.core.errors import NotLatentError, listing
from pymc_priorcv.model.candidate import Candidate
from pymc_priorcv.model.density.domain import feasible_start
from pymc_priorcv.model.density.joint import plain_gradient, total
from pymc_priorcv.model.graph.degrees import degrees
from pymc_priorcv.model.graph.program import Program, building
from pymc_priorcv.model.graph.rewrites import depends, unchecked

from .sites import Graphs, Site, sites_of

#: Priors that are not Normal but log-concave, and so can be treated as further terms of the likelihood.
_SITE_PRIORS = (pm.Laplace.rv_type, pm.Logistic.rv_type)


class _Choice(NamedTuple):
    """The names of the variables in x, and the terms that x enters: as sites, or as its Gaussian prior."""

    names: list[str]
    sites: list[Site]
    quadratic: list[Variable]


class Structure:
    """A density written as a latent Gaussian model: its Gaussian variables x, its outer parameters and its sites.

    The constructor raises NotLatentError if the density has no such form.

    Attributes
    ----------
    latent, outer
        The indices of x and of the outer parameters in the vector of parameters.
    idle
        The indices of imputed values that nothing depends on. They integrate to one, and are in neither.
    sites
        The scored terms, followed by any others that x enters and that are not Gaussian in it.
    obstacles
        For the name of each outer parameter, why it is not in x.
    """

    def __init__(self, candidate: Candidate) -> None:
        density, model = candidate.density, candidate.variant.terms.model
        start, blamed = feasible_start(density, candidate.hyper)
        if start is None:
            raise NotLatentError(f"the log-likelihood of {listing(blamed)} is NaN or infinite")
        self.density, self.start = density, start
        self.graphs = Graphs(density, candidate.hyper, start)
        self._values = dict(zip((rv.name for rv in model.free_RVs), density.values))
        self._places = {name: np.arange(at.start, at.stop) for name, at in zip(self._values, density.layout.slices)}

        priors, self._scored, natural_values = self._read_terms(candidate)
        idle = [name for name in self._values if self._is_idle(name, priors)]
        used = [name for name in self._values if name not in idle]
        self._priors = {name: term for name, term in priors.items() if name not in idle}
        self._entrywise_priors = self._read_entrywise_priors(model)

        not_real = density.discrete | density.periodic
        if refused := [name for name in used if not_real[self._places[name]].any()]:
            raise NotLatentError(f"{listing(map(repr, refused))} is discrete or circular")

        unbounded = [name for name in used if _is_linear(natural_values[name], self._values[name])]
        if density.factorised:
            choice, self.obstacles = self._choose(unbounded)
        else:
            choice, self.obstacles = _Choice([], [], []), dict.fromkeys(used, "the likelihood is one joint term")
        self.obstacles |= {name: "it has a bounded prior" for name in used if name not in unbounded}
        #: Whether nodes can cover all the parameters, so that none need be Gaussian.
        self.is_small = 0 < len(self._places_of(used)) <= policy.PLAIN_DIMENSIONS
        if density.factorised and not choice.names and not self.is_small:
            reasons = listing((f"{name!r}: {why}" for name, why in self.obstacles.items()), 3)
            raise NotLatentError(f"no variable is Gaussian given the rest ({reasons})")

        self._used, self.idle = used, self._places_of(idle)
        self._adopt(choice)

    def _adopt(self, choice: _Choice) -> None:
        """Set the attributes that follow from a choice of the variables in x."""
        self.sites, self._quadratic, self._latent_names = choice.sites, choice.quadratic, choice.names
        self.x = [value for name, value in self._values.items() if name in choice.names]
        self.outer_names = [name for name in self._used if name not in choice.names]
        self.latent = self._places_of(choice.names)
        self.outer = self._places_of(self.outer_names)

    @cached_property
    def of_largest(self) -> "Structure":
        """The structure of this density in which x is only the largest of the Gaussian variables."""
        return self._restricted(self._latent_names[:1])

    @cached_property
    def of_none(self) -> "Structure":
        """The structure of this density in which x is empty, and every parameter is an outer one."""
        return self._restricted([])

    def _restricted(self, names: list[str]) -> "Structure":
        """Return the structure of this density in which x has only the named variables."""
        if names == self._latent_names:
            return self
        other = copy.copy(self)
        for derived in ("prior", "prior_slope", "outer_prior", "of_largest", "of_none"):
            vars(other).pop(derived, None)
        with building():
            other._adopt(self._with_latent(names) if names else _Choice([], [], []))
        return other

    def _read_terms(
        self, candidate: Candidate
    ) -> tuple[dict[str, Variable], list[tuple[Variable, str]], dict[str, Variable]]:
        """Return simplified graphs: the prior terms, the scored terms, and each variable on its own scale.

        The first and last are keyed by name, and the scored terms are paired with their names.
        """
        density, terms = self.density, candidate.variant.terms
        # The raw graphs come in that same order.
        raw = iter(density.raw)
        priors = [next(raw) for _ in density.priors]
        scored, scored_names = [], []
        for name in terms.pointwise:
            term = next(raw)
            pieces = _pieces(unchecked([term])[0]) if name in terms.series.keys() - terms.filtered else [term]
            scored += pieces
            scored_names += [name for _ in pieces]
        natural_values = [next(raw) for _ in self._values]

        # They are simplified together, so that they go on sharing their common parts.
        simplified = iter(self.graphs.simplified([*priors, *scored, *natural_values]))
        return (
            {name: next(simplified) for name in density.priors},
            [(next(simplified), name) for name in scored_names],
            {name: next(simplified) for name in self._values},
        )

    def _read_entrywise_priors(self, model: Model) -> dict[str, Variable]:
        """Return the unsummed prior terms that may become sites: log-concave priors, and unscored data."""
        names = {rv.name for rv in model.observed_RVs}
        for rv in model.free_RVs:
            if type(getattr(rv.owner.op, "core_op", rv.owner.op)) in _SITE_PRIORS:
                names.add(rv.name)
        terms = {}
        for name, raw in zip(self.density.priors, self.density.raw):
            if name in names:
                terms[name] = raw.owner.inputs[0] if isinstance(raw.owner.op, Sum) else raw
        return dict(zip(terms, self.graphs.simplified(list(terms.values()))))

    def _is_idle(self, name: str, priors: dict[str, Variable]) -> bool:
        """Whether this is an imputed value that enters no term but its own."""
        if name not in self.density.imputed:
            return False
        scored = [term for term, _ in self._scored]
        other_priors = [term for other, term in priors.items() if other != name]
        return not depends([*scored, *other_priors], [self._values[name]])

    def _places_of(self, names: Collection[str]) -> np.ndarray:
        """Return the indices of the named variables in the vector of parameters, in ascending order."""
        places = [own for name, own in self._places.items() if name in names]
        return np.concatenate([np.zeros(0, int), *places])

    def _choose(self, names: list[str]) -> tuple[_Choice, dict[str, str]]:
        """Put as many of these variables in x as can be there together. Return that, and why each other one cannot.

        If not all can be, they are taken one at a time, the largest first.
        """
        obstacles = {}
        for name in names:
            prior = self._priors[name]
            if name not in self._entrywise_priors and degrees([prior], [self._values[name]]).get(prior, 0) > 2:
                obstacles[name] = "its prior is not Normal"
        eligible = [name for name in names if name not in obstacles]
        eligible.sort(key=lambda name: -len(self._places[name]))
        with contextlib.suppress(NotLatentError):
            return self._with_latent(eligible), obstacles
        choice = _Choice([], [], [])
        for name in eligible:
            try:
                choice = self._with_latent([*choice.names, name])
            except NotLatentError as error:
                obstacles[name] = str(error)
        return choice, obstacles

    def _with_latent(self, names: list[str]) -> _Choice:
        """Sort the terms into sites and Gaussian prior terms, with the named variables as x.

        Raises NotLatentError if a term is neither.
        """
        x = [self._values[name] for name in names]
        quadratic, unscored = [], {}
        for name, term in self._priors.items():
            if not depends([term], x):
                continue
            if self.graphs.is_polynomial(term, x, 2):
                quadratic.append(term)
            elif name in self._entrywise_priors:
                unscored[self._entrywise_priors[name]] = name
            else:
                raise NotLatentError(f"the density of {name!r} is not Gaussian in it")
        return _Choice(names, sites_of(self.graphs, [*self._scored, *unscored.items()], x), quadratic)

    @cached_property
    def prior(self) -> Program:
        """A program with two outputs: x's Gaussian log prior, and the model's own sum of the terms that x enters.

        The second is used to check the structure.
        """
        inner = [self.density.priors[name] for name, term in self._priors.items() if depends([term], self.x)]
        return self.density.program([total(self._quadratic), total([*inner, *self.density.fitted])])

    @cached_property
    def prior_slope(self) -> Program:
        """The gradient of x's Gaussian log prior, which is linear in x."""
        with building():
            slopes = self.graphs.fixed(plain_gradient(total(self._quadratic), self.x))
        return self.density.program(slopes)

    @cached_property
    def outer_prior(self) -> Program:
        """The sum of the prior's terms that x does not enter."""
        outer = [self.density.priors[name] for name, term in self._priors.items() if not depends([term], self.x)]
        return self.density.program([total(outer)])


def _is_linear(graph: Variable, value: Variable) -> bool:
    return degrees([graph], [value]).get(graph) == 1


def _pieces(steps: Variable) -> list[Variable]:
    """Split the concatenated terms of a time series into their parts, since its start has a formula of its own."""
    if steps.ndim != 1 or steps.owner is None or not isinstance(steps.owner.op, Join):
        return [steps]
    joined = [part for part in steps.owner.inputs if part.ndim]  # A scalar input is the axis.
    return [piece for part in joined for piece in _pieces(part)]
