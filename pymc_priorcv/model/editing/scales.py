"""Find the priors that a person chose, and the key by which each one's scale is varied about a fixed centre."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from scipy.sparse.csgraph import connected_components

from pymc_priorcv.core.aliases import Model, Variable
from pymc_priorcv.core.errors import listing
from pymc_priorcv.model.graph.rewrites import depends
from pymc_priorcv.upstream import compat

from .alternatives import bounds
from .keys import Keys, random_parents, reaches_data
from .parameters import Parameter, family_name, parameters, take_apart, with_parameters
from .paths import Path, PositiveMean, Proportion, Scale, Shift, Weight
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
#: The families whose centre is the mean of a positive number.
_POSITIVE = ("Gamma", "InverseGamma", "Wald", "Poisson", "NegativeBinomial")
#: Why a family's scale is not varied.
_REASONS = {
    **dict.fromkeys(("Flat", "HalfFlat"), "a flat prior has no scale"),
    **dict.fromkeys(("Uniform", "Triangular", "Pareto"), "its scale moves its bounds; sweep those with select_prior"),
}
_CENTRE = "a centre is moved only by .tipping(key)"
_SHAPE = "a shape or a bound; try others in scenarios"
_NO_DATA = "it reaches no data, so whatever is computed from it rests on its prior"


@dataclass(frozen=True)
class CheckedPriors:
    """How a check covers each prior. A free variable is in just one of the first four, unless it is imputed."""

    #: The scales, and the weights of mixtures.
    scales: list[Path]
    #: The Uniforms, which have only their bounds to check.
    bounded: list[str]
    #: By name, the variables whose priors set this one's scale, and are checked in its place.
    indirect: dict[str, list[str]]
    #: By name, why a prior is not checked.
    untested: dict[str, str]
    #: The free variables, imputed ones aside, on which an observed variable or a Potential depends.
    reaching: list[str]
    #: By key, why each other hyperparameter of the checked priors is not varied.
    unvaried: dict[str, str] = field(default_factory=dict)

    @property
    def spreads(self) -> tuple[str, ...]:
        """The variables that set the scales of others."""
        return tuple(dict.fromkeys(name for setters in self.indirect.values() for name in setters))


def find_scales(keys: Keys, offsets: Mapping[str, Sequence[str]]) -> CheckedPriors:
    """Find the prior scales to vary, and record how every other prior is checked, or why it is not.

    ``offsets`` has, for each standard variable of a non-centred form, the variables that set its scale.
    """
    model, missing = keys.model, imputed(keys.model)
    scales: list[Path] = []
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
        elif hyperpriors := scale_hyperpriors(model, rv):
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


def scale_hyperpriors(model: Model, rv: Variable) -> list[str]:
    """The free variables from which the variable's scale is computed."""
    scales = [x for x in parameters(rv).values() if x.name == _SCALES.get(x.family, ("", 0))[0]]
    return list(dict.fromkeys(parent.name for x in scales for parent in random_parents(model, x)))


def _scale(keys: Keys, rv: Variable, path: str, parameter: Parameter) -> Path | None:
    """The scale or the weights that this parameter sets, or None if it sets neither or a hyperprior sets it."""
    key, (name, power) = f"{rv.name}.{path}", _SCALES.get(parameter.family, ("", 0))
    if parameter.family == "Mixture":
        return Weight(key) if np.ndim(keys.current(key)) else None
    if parameter.name != name:
        return None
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


def centres(keys: Keys, rv: Variable) -> list[Path]:
    """Return a path for each fixed centre of a variable's prior."""
    named, paths = parameters(rv), list[Path]()
    for path, parameter in named.items():
        key = f"{rv.name}.{path}"
        if parameter.name != ("alpha" if parameter.family == "Cauchy" else "mu") or not _is_fixed(keys, key):
            continue
        name, power = _SCALES.get(parameter.family, ("", 0))
        if parameter.family == "Beta":
            paths.append(Proportion(key))
        elif parameter.family in _POSITIVE:
            paths.append(PositiveMean(key))
        elif scale := named.get(path.removesuffix(parameter.name) + name):
            values = keys.value(scale.expression)
            values = np.diagonal(values, axis1=-2, axis2=-1) if scale.core_ndim == 2 else values
            paths.append(Shift(key, float(np.mean(values ** (1 / power)))))
    return paths


def _is_fixed(keys: Keys, key: str) -> bool:
    """Whether a key is a hyperparameter: it has finite values, and no prior of its own."""
    value = keys.current(key)
    return value is not None and bool(np.isfinite(value).all())


def unvaried(keys: Keys, priors: CheckedPriors, offsets: Container[str]) -> dict[str, str]:
    """Return, by key, why each other hyperparameter of the checked priors is not varied.

    Of the ways to write a prior, it is read in the one that has its scale.
    """
    varied, reasons = {path.key for path in priors.scales}, {}
    for name in priors.reaching:
        if name in priors.untested or name in priors.bounded or name in offsets:
            continue
        rv = keys.model.named_vars[name]
        named = {f"{name}.{path}": parameter for path, parameter in parameters(rv).items()}
        own = [key for key, parameter in named.items() if parameter.form is None]
        for key, parameter in named.items():
            if key in varied and parameter.form:
                stem = key.removesuffix(parameter.name)
                own = [x for x in own if x.removeprefix(stem) not in parameter.form.stored]
                own += [stem + x for x in parameter.form.names]
        of_centres = {path.key for path in centres(keys, rv)}
        for key in own:
            if key not in varied and _is_fixed(keys, key):
                reasons[key] = _CENTRE if key in of_centres else _SHAPE
    return reasons


def scale_of(rv: Variable) -> Variable | None:
    """Return the graph of a variable's scale, if its family stores one."""
    own = parameters(rv).get(_SCALES.get(family_name(rv), ("", 0))[0])
    return own.expression if own and own.form is None and _SCALES[own.family][1] == 1 else None


def widened(prior: Variable, factor: float) -> Variable:
    """Return a distribution with its scale multiplied by a factor, if it has a location and a scale."""
    values = {
        path: parameter.expression * factor
        for path, parameter in parameters(prior).items()
        if _SCALES.get(parameter.family) == (parameter.name, 1) and parameter.form is None
    }
    return with_parameters(prior, values) if values else prior


def has_hyperprior(model: Model, rv: Variable) -> bool:
    """Whether the variable's prior depends on a free variable that enters no likelihood directly."""
    parents = (x for x in model.free_RVs if x is not rv and depends(rv.owner.inputs, [x]))
    return any(not reaches_data(model, parent) for parent in parents)
