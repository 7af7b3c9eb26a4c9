"""Other priors for a variable, which a check may try in its place: with a bound moved, with heavier tails, or weak."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from pymc_priorcv.core import policy
from pymc_priorcv.core.aliases import Variable
from pymc_priorcv.core.grid import Row
from pymc_priorcv.model.graph.rewrites import is_random

from .clone import added_transform
from .keys import Keys
from .parameters import family_name, parameters, take_apart, with_parameters

#: For a family that starts at zero: the same shape on both sides of zero, from its parameters by name.
_MIRRORED: dict[str, Callable[[dict[str, Variable]], Variable]] = {
    "HalfNormal": lambda own: pm.Normal.dist(0, own["sigma"]),
    "HalfStudentT": lambda own: pm.StudentT.dist(nu=own["nu"], mu=0, sigma=own["sigma"]),
    "HalfCauchy": lambda own: pm.Cauchy.dist(0, own["beta"]),
    "Exponential": lambda own: pm.Laplace.dist(0, own["scale"]),
    "HalfFlat": lambda own: pm.Flat.dist(),
}
_WITH_BOUNDS = ("Uniform", "TruncatedNormal", "Truncated")
_SIDES = {"lower": -1, "upper": 1}
#: A bound is moved out until the range is this many times as wide.
_WIDER = 10
#: A LogitNormal is about flat at this sigma. Beyond it, its mass piles up at both ends.
_FLAT_LOGIT = 1.5
#: With this shape or less, an InverseGamma is about flat in the log of its variable.
_FLAT_SHAPE = 0.25


@dataclass(frozen=True)
class Bound:
    """One end of a prior's support. ``side`` is "lower" or "upper", and ``width`` is infinite with no other end."""

    rv: Variable
    side: str
    value: np.ndarray
    width: np.ndarray

    @property
    def outwards(self) -> int:
        """The direction that leads out of the support: -1 for a lower bound, and 1 for an upper one."""
        return _SIDES[self.side]

    def releases(self) -> Iterator[tuple[Variable, np.ndarray | None]]:
        """Yield priors whose support extends past this bound, the widest first, each with its new bound or None.

        The later ones stop at 0 or ±1, where the domain of a scale, a probability or a correlation ends.
        """
        family, own = family_name(self.rv), _expressions(self.rv)
        if family in _MIRRORED:
            yield _MIRRORED[family](own), None
        elif np.isfinite(self.width).all():
            far = self.value + self.outwards * (_WIDER - 1) * self.width
            ends = [x for x in (1.0, 0.0, -1.0)[:: self.outwards] if np.all((x - self.value) * (far - x) > 0)]
            for end in (far, *map(np.array, ends)):
                yield with_parameters(self.rv, {self.side: pt.constant(end)}), end
        elif family == "TruncatedNormal":
            yield pm.Normal.dist(own["mu"], own["sigma"]), None
        elif parts := take_apart(self.rv):
            yield parts.inner[""], None


def _expressions(rv: Variable) -> dict[str, Variable]:
    return {name: parameter.expression for name, parameter in parameters(rv).items()}


def can_replace(keys: Keys, rv: Variable) -> bool:
    """Whether another continuous family can take the variable's place."""
    return rv.dtype.startswith("float") and not hasattr(rv.type, "dims") and added_transform(keys.model, rv) is None


def bounds(keys: Keys, rv: Variable) -> list[Bound]:
    """Return the fixed bounds of a prior at which its density does not fall to zero.

    Such a bound may cut off values that the likelihood favours.
    """
    family = family_name(rv)
    if not can_replace(keys, rv) or family not in (*_MIRRORED, *_WITH_BOUNDS):
        return []
    if family in _MIRRORED:
        return [Bound(rv, "lower", np.zeros(()), np.array(np.inf))]
    own = _expressions(rv)
    if is_random([own[side] for side in _SIDES]):
        return []
    ends = {side: keys.value(own[side]).astype(float) for side in _SIDES}
    width = ends["upper"] - ends["lower"]
    return [Bound(rv, side, end, width) for side, end in ends.items() if np.isfinite(end).all()]


def with_heavy_tails(rv: Variable) -> Variable:
    """Return a Student-t prior with the centre and the scale of this Normal variable."""
    own = _expressions(rv)
    return pm.StudentT.dist(nu=policy.HEAVY_TAILS, mu=own["mu"], sigma=own["sigma"])


def weakened(keys: Keys, key: str, widened: Callable[[float], object]) -> Row:
    """Return the values, by key, that make a prior weakly informative, or an empty dict if none are known.

    ``key`` sets the prior's scale, and ``widened(factor)`` gives its value for a prior that many times as wide.

    Most are simply widened. Those that would then pile up at the ends of their support are made about flat.
    """
    parameter = keys.target(key).parameter
    assert parameter is not None
    family, stem = parameter.family, key.rpartition(".")[0]

    def present(names: Sequence[str]) -> list[np.ndarray]:
        return [keys.current(f"{stem}.{name}") for name in names]

    if family in ("Gamma", "InverseGamma", "Beta"):
        alpha, beta = present(["alpha", "beta"])
        if alpha is None or beta is None:
            return {}
        if family == "Gamma":
            shape = np.minimum(alpha, 1)
            alpha, beta = shape, shape * beta / alpha / policy.WEAK
        elif family == "InverseGamma":
            share = np.minimum(_FLAT_SHAPE / alpha, 1)
            alpha, beta = share * alpha, share * beta
        else:
            alpha, beta = np.minimum(alpha, 1), np.minimum(beta, 1)
        return {f"{stem}.alpha": alpha, f"{stem}.beta": beta}
    if family in ("Dirichlet", "LKJCorr", "LKJCholeskyCov"):
        return {key: np.minimum(keys.current(key), 1)}
    if family == "LogitNormal":
        return {key: np.maximum(keys.current(key), _FLAT_LOGIT)}
    if family in ("StickBreakingWeights", "Mixture"):  # Other weights give another prior, and no weaker one.
        return {}
    return {key: widened(policy.WEAK)}
