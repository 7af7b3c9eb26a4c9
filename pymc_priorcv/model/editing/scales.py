"""The priors that a person chose, and the key by which each one's scale is varied about a fixed centre."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from ...aliases import Model, Variable
from ..graph.rewrites import depends
from .keys import Keys, random_parents, reaches_data
from .parameters import Parameter, family_name, parameters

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


@dataclass(frozen=True)
class Scale:
    """At ``factor`` times the prior's scale, ``key`` has ``factor ** power`` times its value."""

    key: str
    power: int


def find_scales(keys: Keys, offsets: Collection[str]) -> tuple[list[Scale], dict[str, str]]:
    """The scales, and by name why each other prior has none. A scale that a hyperprior sets is tested there."""
    model = keys.model
    scales, untested = [], {}
    for rv in model.free_RVs:
        if rv.name in offsets or rv.name.endswith("_unobserved"):
            continue
        found = [_scale(keys, rv, path, parameter) for path, parameter in parameters(rv).items()]
        own = [scale for scale in found if scale is not None]
        scales += own
        if not own and not has_hyperprior(model, rv):
            family = family_name(rv)
            untested[rv.name] = _REASONS.get(family, f"no scale is known for {family}")
    return scales, untested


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
    return Scale(key, power)


def has_hyperprior(model: Model, rv: Variable) -> bool:
    """Whether some free variable serves only to describe this one, and others like it."""
    parents = (x for x in model.free_RVs if x is not rv and depends(rv.owner.inputs, [x]))
    return any(not reaches_data(model, parent) for parent in parents)
