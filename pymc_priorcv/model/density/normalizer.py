"""The integral of a model's density, which the free energy needs.

A distribution counts as normalised only if it is listed here, and so is all that is nested in it.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import pymc as pm
import pytensor.scalar as ps
from pymc.distributions.distribution import PartialObservedRV
from pymc.distributions.timeseries import RandomWalk
from pymc.distributions.transforms import Ordered
from pymc.logprob.abstract import MeasurableOp
from pymc.logprob.transforms import LogTransform
from pytensor.graph.op import HasInnerGraph
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.op import RNGConsumerOp

from pymc_priorcv.core.aliases import Model, Node, Op, Transform, Variable
from pymc_priorcv.core.status import Doubt, Reason, Status
from pymc_priorcv.model.editing.clone import added_transform
from pymc_priorcv.model.graph.rewrites import is_random
from pymc_priorcv.upstream import compat
from pymc_priorcv.upstream.optional import MARGINAL_SUM
from pymc_priorcv.upstream.pymc import Hurdle, PackedLKJ, default_transform, is_logit_normal

from .terms import Terms


def _classes(*distributions: type[pm.Distribution]) -> frozenset[type]:
    """Return the distributions' operation classes. They are matched exactly: a subclass may have another density."""
    return frozenset(distribution.rv_type for distribution in distributions)


_UNIVARIATE = _classes(
    pm.AsymmetricLaplace, pm.Beta, pm.Cauchy, pm.ExGaussian, pm.Exponential, pm.Gamma, pm.Gumbel, pm.HalfCauchy,
    pm.HalfNormal, pm.HalfStudentT, pm.Interpolated, pm.InverseGamma, pm.Kumaraswamy, pm.Laplace, pm.Logistic,
    pm.LogNormal, pm.Moyal, pm.Normal, pm.Pareto, pm.Rice, pm.SkewNormal, pm.SkewStudentT, pm.StudentT,
    pm.Triangular, pm.TruncatedNormal, pm.Uniform, pm.VonMises, pm.Wald, pm.Weibull,
    pm.Bernoulli, pm.BetaBinomial, pm.Binomial, pm.Categorical, pm.DiscreteUniform, pm.DiscreteWeibull, pm.Geometric,
    pm.HyperGeometric, pm.NegativeBinomial, pm.Poisson,
)  # fmt: skip
_MULTIVARIATE = _classes(
    pm.Dirichlet, pm.DirichletMultinomial, pm.KroneckerNormal, pm.MatrixNormal, pm.Multinomial, pm.MvNormal,
    pm.MvStudentT, pm.StickBreakingWeights, pm.ZeroSumNormal,
)  # fmt: skip
if compat.MATRICES_ARE_NORMALISED:
    _MULTIVARIATE |= _classes(pm.LKJCorr, PackedLKJ, pm.Wishart)
#: Normalised if the distributions that they are made from are.
_COMPOSED = _classes(pm.AR, pm.EulerMaruyama, pm.GARCH11, pm.Mixture, pm.Truncated, RandomWalk) | {PartialObservedRV}
#: With point masses: right for data, but an integral over a real parameter misses them.
_WITH_ATOMS = _classes(pm.Censored, pm.DiracDelta, Hurdle)
#: Applied to a random variable, these give it point masses.
_MAKES_ATOMS = (ps.Clip, ps.Floor, ps.Ceil, ps.RoundHalfToEven, type(ps.maximum), type(ps.minimum))
#: These have no transform of their own, so in ``pymc.dims`` any transform on them is the user's.
_UNBOUNDED = _classes(pm.Cauchy, pm.Laplace, pm.Logistic, pm.MvNormal, pm.Normal, pm.StudentT)
_IMPROPER = _classes(pm.Flat, pm.HalfFlat, pm.ICAR)
_LACKS_A_CONSTANT = _classes(pm.CAR, pm.ICAR)


def log_integral(terms: Terms) -> tuple[float, Status]:
    """Return the log of the integral of the model's density over parameters and data, and a status.

    If the integral is unknown, the log is NaN and the status gives the reason. Otherwise the status is None.
    """
    model = terms.model
    for doubt in unnormalised(terms).values():
        return math.nan, doubt
    for rv in model.observed_RVs:
        if not is_normalised(model, rv):
            return math.nan, Reason.UNKNOWN_INTEGRAL("likelihood", rv.name)
    return log_share_in_order(terms), None


def unnormalised(terms: Terms) -> dict[str, Doubt]:
    """Return, by name, the terms of the prior whose integral is not known, with the reason."""
    model = terms.model
    doubts = {x.name: Reason.POTENTIAL(x.name) for x in model.potentials if x.name not in terms.pointwise}
    for rv in model.free_RVs:
        if any(type(_core(node.op)) in _IMPROPER for node in nested_nodes(model, rv)):
            doubts[rv.name] = Reason.IMPROPER(rv.name)
        elif not is_normalised(model, rv):
            doubts[rv.name] = Reason.UNKNOWN_INTEGRAL("density", rv.name)
        elif is_restricted(model, rv) and not _is_only_ordered(model, rv):
            doubts[rv.name] = Reason.RESTRICTED(rv.name)
    return doubts


def log_share_in_order(terms: Terms) -> float:
    """Return the log of the prior mass that is left when exchangeable variables are kept in order.

    Each of the k! orders of k entries is equally likely.
    """
    pairs = zip(terms.model.free_RVs, terms.natural_layout.entries)
    shapes = [item.shape for rv, item in pairs if _is_only_ordered(terms.model, rv)]
    return -float(sum(np.prod(shape[:-1]) * math.lgamma(shape[-1] + 1) for shape in shapes))


def is_restricted(model: Model, rv: Variable) -> bool:
    """Whether the user added a transform, which may cut off some of the variable's support."""
    return _restriction(model, rv) is not None


def _is_only_ordered(model: Model, rv: Variable) -> bool:
    transform = _restriction(model, rv)
    return type(transform) is Ordered and not getattr(transform, "positive", False) and _is_exchangeable(rv)


def is_normalised(model: Model, rv: Variable) -> bool:
    """Whether the variable's density is known to integrate to one, whatever its parents are."""
    real_parameter = rv in model.free_RVs and rv.dtype.startswith("float")
    return all(_keeps_unit_mass(model, node, real_parameter) for node in nested_nodes(model, rv))


def _keeps_unit_mass(model: Model, node: Node, real_parameter: bool) -> bool:
    """Whether one node of a variable is known to leave its integral at one."""
    op = _core(node.op)
    makes_atoms = isinstance(getattr(op, "scalar_op", None), _MAKES_ATOMS) and _acts_on_draws(model, node)
    if type(op) in _WITH_ATOMS or makes_atoms:
        return not real_parameter
    if type(op) is PackedLKJ.rv_type:
        # The standard deviations are kept positive, which cuts off any mass that their prior has below zero.
        positive_scales = isinstance(default_transform(node.inputs[-1]), LogTransform)
        return type(op) in _MULTIVARIATE and positive_scales
    if not _has_density(op) or _is_derived(op):
        return True
    return type(op) in _UNIVARIATE | _MULTIVARIATE | _COMPOSED


def lacks_a_constant(model: Model, rv: Variable) -> bool:
    """Whether PyMC is known to leave a constant out of the variable's density."""
    return any(type(_core(node.op)) in _LACKS_A_CONSTANT for node in nested_nodes(model, rv))


def nested_nodes(model: Model, rv: Variable) -> Iterator[Node]:
    """The nodes between a variable and its parents, and those inside them from which a density is derived."""
    return _nodes([rv], [x for x in model.basic_RVs if x is not rv])


def _nodes(outputs: Sequence[Variable], parents: Sequence[Variable]) -> Iterator[Node]:
    """Yield the nodes between ``parents`` and ``outputs``, and those inside them from which a density is derived."""
    stop = set(parents)
    computed = [x for x in ancestors(outputs, blockers=stop) if x.owner and x not in stop]
    for node in dict.fromkeys(x.owner for x in computed):
        yield node
        op = _core(node.op)
        if type(op) is pm.Truncated.rv_type:
            yield from _nodes(untruncated(node).outputs, node.inputs)
        elif isinstance(op, HasInnerGraph) and (_is_derived(op) or not _has_density(op)):
            yield from _nodes(op.inner_outputs, ())


def untruncated(node: Node) -> Node:
    """The distribution inside a ``pm.Truncated``, whose last two inputs are the bounds."""
    return _core(node.op).base_rv_op.make_node(*node.inputs[:-2])


def _core(op: Op) -> Op:
    """The plain operation behind one of ``pymc.dims``."""
    return getattr(op, "core_op", op)


def _has_density(op: Op) -> bool:
    return isinstance(op, MeasurableOp | RNGConsumerOp)


def _is_derived(op: Op) -> bool:
    """Whether the density follows from the inner graph: by PyMC's inference, or by pymc-extras' exact sum."""
    return getattr(op, "inline_logprob", False) or MARGINAL_SUM.matches(op)


def _acts_on_draws(model: Model, node: Node) -> bool:
    """Whether the node acts on the variable's own randomness, and not only on its parents."""
    return is_random(node.inputs, model.basic_RVs)


def _restriction(model: Model, rv: Variable) -> Transform | None:
    """The transform that the user added, which may cut off some of the support."""
    transform = model.rvs_to_transforms[rv]
    if not hasattr(rv.type, "dims") or transform is None:
        return added_transform(model, rv)
    kinds = [type(_core(node.op)) for node in nested_nodes(model, rv) if _has_density(_core(node.op))]
    outermost = kinds[0]
    return transform if outermost in _UNBOUNDED else added_transform(model, rv)


def _is_exchangeable(rv: Variable) -> bool:
    """Whether the entries along the last axis are independent and identically distributed, given the parents."""
    op = rv.owner.op
    if type(op) is pm.Truncated.rv_type and type(op.base_rv_op) in _UNIVARIATE:
        bounds = rv.owner.inputs[-2:]
        return _is_exchangeable(untruncated(rv.owner).default_output()) and all(map(_is_shared, bounds))
    if type(op) not in _UNIVARIATE and not is_logit_normal(op):
        return False
    return all(map(_is_shared, op.dist_params(rv.owner)))


def _is_shared(parameter: Variable) -> bool:
    """Whether the parameter's shape gives it one value for the whole last axis."""
    return parameter.ndim == 0 or parameter.type.shape[-1] == 1
