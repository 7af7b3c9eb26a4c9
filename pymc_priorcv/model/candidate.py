"""Candidates, and the model structures that they share."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from pymc_priorcv.core.aliases import Variable
from pymc_priorcv.core.grid import Row, is_numeric, number_label
from pymc_priorcv.core.status import Status

from .density.conditional import ConditionalDensity
from .density.joint import Density, Hyper, graphs_of
from .density.normalizer import log_integral
from .density.terms import Terms
from .editing import distributions
from .graph.digests import digest, signature, skeleton
from .graph.rewrites import depends, placeholder


@dataclass(eq=False)
class Variant:
    """One structure of the model: one choice of distributions, or one result of the function that builds it."""

    terms: Terms
    density: Density = field(init=False)
    #: The values of the float constants in which it differs from the other variants of its density.
    lifted: Hyper = ()
    #: Equal for variants whose likelihood is the same function of the same unconstrained space.
    likelihood: str = ""
    #: The positions of the hyperparameters that reach the likelihood or move a support.
    reaching: tuple[int, ...] = ()
    #: The log of the integral of the model's density, or NaN and the reason that it is unknown.
    log_integral: tuple[float, Status] = (0.0, None)


@dataclass(frozen=True, eq=False)
class Candidate:
    """One prior. Candidates with the same ``block`` differ by a ratio of priors and nothing else.

    ``row`` is the user's dict, ``hyper`` has the values of the hyperparameters, and ``key`` is a digest of the prior.
    """

    row: Row
    variant: Variant
    hyper: Hyper
    key: str
    block: str

    @property
    def density(self) -> Density:
        return self.variant.density

    @classmethod
    def of(cls, row: Row, variant: Variant, own: Hyper) -> "Candidate":
        """The candidate with these values of the variant's own hyperparameters, ``variant.terms.hypers``."""
        hyper = (*own, *variant.lifted)
        block = variant.likelihood
        if variant.reaching:
            block = digest(variant.likelihood, [_rounded(own[i]) for i in variant.reaching])
        return cls(
            row, variant, hyper, key=digest(variant.density.signature, [_rounded(x) for x in hyper]), block=block
        )

    def with_values(self, values: Mapping[str, np.ndarray]) -> "Candidate":
        """Return a candidate of the same variant, with other values for some hyperparameters."""
        pairs = zip(self.variant.terms.hypers, self.hyper)
        own = tuple(np.full_like(old, values[key]) if key in values else old for key, old in pairs)
        return Candidate.of(self.row, self.variant, own)


def _rounded(value: np.ndarray) -> np.ndarray:
    """Round to about twelve digits, so that values which differ only in how they were computed are one candidate."""
    mantissa, exponent = np.frexp(np.asarray(value, float))
    return np.asarray(np.ldexp(mantissa.round(12), exponent))


def describe(row: Row) -> str:
    """Return a candidate's row as text, such as "sigma = 2", or "the current prior" if the row is empty."""
    texts = {k: number_label(v, 6) if is_numeric(v) else distributions.label(v) for k, v in row.items()}
    return ", ".join(f"{key} = {text}" for key, text in texts.items()) or "the current prior"


class _Member(NamedTuple):
    """A variant, its graphs, and their float constants, which are in the same order for variants of one structure."""

    variant: Variant
    graphs: list[Variable]
    floats: list[Variable]


def share_densities(examples: dict[Variant, Hyper], groups: Any) -> None:
    """Give each variant its density, the digest of its likelihood and the log integral of its prior.

    Variants that differ only in their float constants share one density, which takes those constants as inputs.

    ``examples`` has one valid value of each variant's own hyperparameters.
    """
    by_structure: dict[tuple, list[_Member]] = {}
    for variant in examples:
        terms = variant.terms
        shapes = [(item.name, item.shape) for item in terms.layout.entries]
        _identify_likelihood(variant, shapes)
        variant.log_integral = log_integral(terms)
        graphs = graphs_of(terms)
        operations, floats = skeleton([*terms.values, *terms.naturals, *terms.hypers.values()], graphs)
        structure = (operations, *shapes, *terms.deterministics, *terms.series)
        by_structure.setdefault(structure, []).append(_Member(variant, graphs, floats))

    for members in by_structure.values():
        first = members[0].variant
        lifted = _lift_constants(members)
        kind = ConditionalDensity if first.terms.elliptical else Density
        density = kind(first.terms, members[0].graphs, lifted, (*examples[first], *first.lifted), groups)
        for member in members:
            member.variant.density = density


def _identify_likelihood(variant: Variant, shapes: list[tuple]) -> None:
    """Record in the variant a digest of its likelihood, and which hyperparameters enter that likelihood.

    These are its ``likelihood`` and ``reaching``. The transforms count as part of the likelihood.
    """
    terms = variant.terms
    hypers = list(terms.hypers.values())
    graphs = terms.bound([*terms.pointwise.values(), *terms.backward])
    variant.reaching = tuple(i for i, x in enumerate(hypers) if depends(graphs, [x]))
    used = [*terms.values, *(hypers[i] for i in variant.reaching)]
    variant.likelihood = digest(shapes, variant.reaching, signature(used, graphs))


def _lift_constants(members: list[_Member]) -> dict[Variable, Variable]:
    """Return a graph input for each of the first member's float constants in which the members differ.

    Each variant's own values of those constants are stored in its ``lifted``.
    """
    first = members[0]
    differing = []
    for i, constant in enumerate(first.floats):
        if not all(np.array_equal(constant.data, other.floats[i].data, equal_nan=True) for other in members):
            differing.append(i)
    for member in members:
        member.variant.lifted = tuple(np.array(member.floats[i].data, dtype=float) for i in differing)
    return {first.floats[i]: placeholder(value) for i, value in zip(differing, first.variant.lifted)}
