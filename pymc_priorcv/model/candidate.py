"""Candidates, and the model structures that they share."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..grid import Row, is_numeric, number_label
from ..status import Status
from .density.conditional import ConditionalDensity
from .density.joint import Density, Theta, graphs_of
from .density.normalizer import log_integral
from .density.terms import Terms
from .editing import distributions
from .graph.digests import digest, identity, skeleton
from .graph.rewrites import depends, placeholder


@dataclass(eq=False)
class Variant:
    """One structure of the model: a family, or one result of the function that builds it."""

    terms: Terms
    density: Density = field(init=False)
    lifted: Theta = ()
    #: Equal for variants whose likelihood is the same function of the same unconstrained space.
    likelihood: str = ""
    #: The positions of the hyperparameters that reach the likelihood or move a support.
    reaching: tuple[int, ...] = ()
    log_integral: tuple[float, Status] = (0.0, None)


@dataclass(frozen=True, eq=False)
class Candidate:
    """One prior. Candidates with the same ``block`` differ by a ratio of priors and nothing else."""

    row: Row
    variant: Variant
    theta: Theta
    key: str
    block: str

    @property
    def density(self) -> Density:
        return self.variant.density

    @classmethod
    def of(cls, row: Row, variant: Variant, own: Theta) -> "Candidate":
        theta = (*own, *variant.lifted)
        block = digest(variant.likelihood, [own[i] for i in variant.reaching]) if variant.reaching else None
        return cls(row, variant, theta, digest(variant.density.identity, theta), block or variant.likelihood)

    def with_values(self, values: Mapping[str, np.ndarray]) -> "Candidate":
        """The same structure with other values for some hyperparameters."""
        pairs = zip(self.variant.terms.thetas, self.theta)
        own = tuple(np.broadcast_to(values.get(key, old), old.shape).astype(old.dtype) for key, old in pairs)
        return Candidate.of(self.row, self.variant, own)


def describe(row: Row) -> str:
    """A candidate in words."""
    texts = {k: number_label(v, 6) if is_numeric(v) else distributions.label(v) for k, v in row.items()}
    return ", ".join(f"{key} = {text}" for key, text in texts.items()) or "the current prior"


def share_densities(examples: dict[Variant, Theta], groups: Any) -> None:
    """Give variants that differ only in their float constants one density, with those as inputs."""
    alike: dict[tuple, list[tuple[Variant, list[Any], list[Any]]]] = {}
    likelihoods: dict[str, list[str]] = {}
    identities: dict[str, list[str]] = {}
    for variant in examples:
        terms = variant.terms
        thetas, graphs = list(terms.thetas.values()), graphs_of(terms)
        likelihood = terms.bound([*terms.pointwise.values(), *terms.backward])
        variant.reaching = tuple(i for i, x in enumerate(thetas) if depends(likelihood, [x]))
        shapes = [(item.name, item.shape) for item in terms.layout.entries]
        inputs = [*terms.values, *thetas]
        name = digest(shapes, identity(inputs, likelihood))
        used = [*terms.values, *(thetas[i] for i in variant.reaching)]
        variant.likelihood = _unique(name, skeleton(used, likelihood, strict=True)[0], likelihoods)
        variant.log_integral = log_integral(terms)
        shape, floats = skeleton([*terms.values, *terms.naturals, *thetas], graphs, strict=True)
        alike.setdefault((shape, *shapes, *terms.deterministics, *terms.series), []).append((variant, graphs, floats))
    for members in alike.values():
        first, graphs, floats = members[0]
        differ = [
            i
            for i, constant in enumerate(floats)
            if any(not np.array_equal(constant.data, other[i].data, equal_nan=True) for _, _, other in members)
        ]
        for variant, _, own in members:
            variant.lifted = tuple(np.array(own[i].data, dtype=float) for i in differ)
        lifted = {floats[i]: placeholder(value) for i, value in zip(differ, first.lifted)}
        density = (ConditionalDensity if first.terms.elliptical else Density)(
            first.terms, graphs, lifted, (*examples[first], *first.lifted), groups
        )
        density.identity = _unique(density.identity, density.signature, identities)
        for variant, _, _ in members:
            variant.density = density


def _unique(name: str, strict: str, taken: dict[str, list[str]]) -> str:
    """``name``, which checkpoints store, or another if it already stands for a graph with another ``strict`` digest."""
    meanings = taken.setdefault(name, [])
    if strict not in meanings:
        meanings.append(strict)
    return name if strict == meanings[0] else digest(name, meanings.index(strict))
