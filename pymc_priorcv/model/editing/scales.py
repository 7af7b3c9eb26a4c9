"""Find the priors that a person chose, and the key by which each one's scale is varied about a fixed centre."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.sparse.csgraph import connected_components

from pymc_priorcv.core.aliases import Model, Variable
from pymc_priorcv.core.errors import listing
from pymc_priorcv.model.graph.rewrites import depends
from pymc_priorcv.upstream import compat

from .alternatives import bounds
from .keys import Keys, random_parents, reaches_data
from .parameters import Parameter, family_name, parameters, take_apart
from .roles import imputed, terms_reached

#: For each family: a parameter, and the power of the scale to which it is proportional. A family on the positive
#: numbers with one parameter has no centre but zero.
_SCALES: dict[str, tuple[str, int]] = {
    **dict.fromkeys(
        ("Normal", "HalfNormal", "LogNormal", "LogitNormal", "TruncatedNormal", "SkewNormal"), ("sigma", 1)
    ),
    **dict.fromkeys(("StudentT", "HalfStudentT", "SkewStudentT", "ZeroSumNormal", "ICAR", "AR"), ("sigma", 1)),
    **dict.fromkeys(("Gamma", "InverseGamma", "ExGaussian", "Moyal", "Rice"), ("sigma", 1)),
    **dict.fromkeys(("Cauchy", "HalfCauchy", "Gumbel", "Weibull"), ("beta", 1)),
    **dict.fromkeys(("LKJCorr", "LKJCholeskyCov"), ("eta", -2)),
    "Laplace": ("b", 1),
    "AsymmetricLaplace": ("b", -1),
    "Logistic": ("s", 1),
    "Exponential": ("lam", -1),
    "Wald": ("lam", -2),
    "Beta": ("nu", -2),
    "Dirichlet": ("a", -2),
    "StickBreakingWeights": ("alpha", 1),
    "VonMises": ("kappa", -2),
    "MvNormal": ("cov", 2),
    "MvStudentT": ("scale", 2),
    "MatrixNormal": ("rowchol", 1),
    "CAR": ("tau", -2),
}
#: Why a family's scale is not varied.
_REASONS = {
    **dict.fromkeys(("Flat", "HalfFlat"), "a flat prior has no scale"),
    **dict.fromkeys(("Uniform", "Triangular", "Pareto"), "its scale moves its bounds; sweep those with select_prior"),
}
_NO_DATA = "it reaches no data, so whatever is computed from it rests on its prior"


@dataclass(frozen=True)
class Scale:
    """The key that sets a prior's scale: at ``factor`` times the scale, it has ``factor ** power`` times its value.

    PyMC's density is then too high by ``factor ** excess``. That is NaN where it lacks some other constant.
    """

    key: str
    power: int
    excess: float = 0.0


@dataclass(frozen=True)
class CheckedPriors:
    """How a check covers each prior. A free variable is in just one of the first four, unless it is imputed."""

    scales: list[Scale]
    #: The Uniforms, which have only their bounds to check.
    bounded: list[str]
    #: By name, the variables whose priors set this one's scale, and are checked in its place.
    indirect: dict[str, list[str]]
    #: By name, why a prior is not checked.
    untested: dict[str, str]
    #: The free variables, imputed ones aside, on which an observed variable or a Potential depends.
    reaching: list[str]


def find_scales(keys: Keys, offsets: Mapping[str, Sequence[str]]) -> CheckedPriors:
    """Find the prior scales to vary, and record how every other prior is checked, or why it is not.

    ``offsets`` has, for each standard variable of a non-centred form, the variables that set its scale.
    """
    model, missing = keys.model, imputed(keys.model)
    scales: list[Scale] = []
    varied, bounded, untested, setters = set(), [], {}, {}
    for rv in model.free_RVs:
        if rv.name in missing:
            continue
        if not terms_reached(model, rv):
            untested[rv.name] = _NO_DATA
        elif rv.name in offsets:
            setters[rv.name] = list(offsets[rv.name])
        elif own := [scale for path, x in parameters(rv).items() if (scale := _scale(keys, rv, path, x))]:
            scales += own
            varied.add(rv.name)
        elif family_name(rv) == "Uniform" and bounds(keys, rv):
            bounded.append(rv.name)
        elif hyperpriors := _scale_hyperpriors(model, rv):
            setters[rv.name] = hyperpriors
        else:
            family = family_name(rv)
            untested[rv.name] = _REASONS.get(family, f"no scale is known for {family}")

    # A hyperprior may itself be checked only through another.
    covered = {*varied, *bounded}
    while more := {name for name, parents in setters.items() if covered.intersection(parents)} - covered:
        covered |= more
    indirect = {}
    for name, parents in setters.items():
        if name in covered:
            indirect[name] = [parent for parent in parents if parent in covered]
        else:
            untested[name] = f"its scale is set by {listing(parents)}, which is untested"
    reaching = [rv.name for rv in model.free_RVs if rv.name not in missing and untested.get(rv.name) != _NO_DATA]
    return CheckedPriors(scales, bounded, indirect, untested, reaching)


def _scale_hyperpriors(model: Model, rv: Variable) -> list[str]:
    """The free variables from which the variable's scale is computed."""
    scales = [x for x in parameters(rv).values() if x.name == _SCALES.get(x.family, ("", 0))[0]]
    return list(dict.fromkeys(parent.name for x in scales for parent in random_parents(model, x)))


def _scale(keys: Keys, rv: Variable, path: str, parameter: Parameter) -> Scale | None:
    """The scale that this parameter sets, or None if it sets none or a hyperprior sets it."""
    name, power = _SCALES.get(parameter.family, ("", 0))
    if parameter.name != name:
        return None
    key = f"{rv.name}.{path}"
    if keys.current(key) is None:
        # A multiple of the noise, as in a horseshoe, is a choice of its own.
        if parameter.form or not all(reaches_data(keys.model, x) for x in random_parents(keys.model, parameter)):
            return None
        keys.take_as_multiple(key)
    elif not np.isfinite(keys.current(key)).all():
        # An InverseGamma may have no variance.
        return Scale(f"{key.removesuffix(name)}beta", 1) if parameter.family == "InverseGamma" else None
    return Scale(key, power, _excess(keys, rv, parameter))


def _excess(keys: Keys, rv: Variable, parameter: Parameter) -> float:
    """Return the power of the scale factor by which PyMC's prior density is too high, or NaN if that is unknown.

    An ICAR's density lacks the factor sigma^-rank, where the rank is the number of its regions minus that of its
    connected components.
    So the evidence rises with any hyperprior's scale that sets that sigma. PyMC 5's LKJ lacks a function of eta.
    """
    if family_name(rv) == "ICAR" and (parts := take_apart(rv)):
        neighbours = keys.value(parts.stored[0])
        return len(neighbours) - connected_components(neighbours)[0]
    fields = [x for x in keys.model.free_RVs if family_name(x) == "ICAR"]
    sets_a_field = any(rv in random_parents(keys.model, parameters(x)["sigma"]) for x in fields)
    return np.nan if sets_a_field or (parameter.name == "eta" and not compat.MATRICES_ARE_NORMALISED) else 0.0


def has_hyperprior(model: Model, rv: Variable) -> bool:
    """Whether the variable's prior depends on a free variable that enters no likelihood directly."""
    parents = (x for x in model.free_RVs if x is not rv and depends(rv.owner.inputs, [x]))
    return any(not reaches_data(model, parent) for parent in parents)
