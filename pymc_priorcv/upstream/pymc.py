"""PyMC's private names."""

from collections.abc import Mapping, Sequence

from pymc.distributions.custom import CustomSymbolicDistRV
from pymc.distributions.mixture import _BaseMixtureRV, _Hurdle
from pymc.distributions.multivariate import _LKJCholeskyCov, quaddist_chol
from pymc.distributions.timeseries import GARCH11RV, AutoRegressiveRV, EulerMaruyamaRV, RandomWalkRV
from pymc.distributions.transforms import _default_transform
from pymc.sampling.mcmc import assign_step_methods
from pymc.step_methods.compound import BlockedStep

from pymc_priorcv.core.aliases import Model, Op, Transform, Variable

#: The operation behind every mixture. Its inputs are a generator, the weights and the components.
BaseMixtureRV = _BaseMixtureRV
#: The distribution behind ``pm.HurdleGamma`` and ``pm.HurdleLogNormal``.
Hurdle = _Hurdle
#: The distribution behind ``pm.LKJCholeskyCov``: that of the packed Cholesky factor.
PackedLKJ = _LKJCholeskyCov
#: The time series whose log-density is a sum over steps.
SERIES = (AutoRegressiveRV, EulerMaruyamaRV, GARCH11RV, RandomWalkRV)


def step_methods_for(model: Model) -> set[type[BlockedStep]]:
    """The step methods that ``pm.sample`` will choose. It refuses options for any other."""
    _, chosen = assign_step_methods(model)
    return {method for method, variables in chosen.items() if variables}


def mahalanobis(residual: Variable, scale: Variable) -> tuple[Variable, Variable, Variable]:
    """Return graphs of the squared Mahalanobis distance of a residual, and of two properties of its scale matrix.

    Those are half its log determinant, and whether it is positive definite.
    """
    return quaddist_chol(residual, 0, scale)


def default_transform(rv: Variable) -> Transform | None:
    """The transform that PyMC gives this distribution when the user names none."""
    return _default_transform(rv.owner.op, rv)


def set_dims(model: Model, coords: Mapping[str, Sequence | None], lengths: Mapping[str, Variable]) -> None:
    """Give an empty model its dimensions. ``add_coord`` refuses some lengths, and makes new variables of others."""
    model._coords, model._dim_lengths = dict(coords), dict(lengths)


def competence(step: type[BlockedStep], rv: Variable) -> int:
    """How well a step method suits a variable that has a gradient, as ``pm.sample`` ranks it."""
    return step._competence(rv, True)[0]


def is_logit_normal(op: Op) -> bool:
    """Whether the operation is a LogitNormal. PyMC makes a new class for each, so they share only a name and a base."""
    return isinstance(op, CustomSymbolicDistRV) and type(op).__name__ == "LogitNormal"
