"""What kind of value an observed variable has: a number, a class, an angle, or a time that may be censored."""

from dataclasses import dataclass

import numpy as np
import pymc as pm
import pytensor.scalar as ps
import pytensor.tensor as pt
from pymc.distributions.censored import CensoredRV
from pytensor.graph.traversal import ancestors
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.shape import SpecifyShape
from scipy.stats import rankdata

from pymc_priorcv.core.aliases import Op, Variable
from pymc_priorcv.model.graph.program import Program
from pymc_priorcv.model.graph.rewrites import depends, is_random, substitute
from pymc_priorcv.upstream.pymc import CustomSymbolicDistRV, Hurdle

from .joint import Hyper
from .normalizer import is_normalised, nested_nodes
from .terms import Terms

#: These may make whole numbers of a continuous variable.
_ROUNDING = (ps.Floor, ps.Ceil, ps.RoundHalfToEven)


def simulation_graph(terms: Terms, name: str, hyper: Hyper) -> Variable:
    """Return the graph of a random draw of one observed variable, given the ``naturals`` and the others' data."""
    data, graphs = dict(zip(terms.observed, terms.data(hyper))), dict(zip(terms.observed, terms.simulators))
    others = {x: pt.constant(data[other].astype(x.dtype)) for other, x in graphs.items() if other != name}
    return substitute([graphs[name]], others, retype=True)[0]


def _distributions(graph: Variable) -> list[Op]:
    """The operations in a draw, with those behind a truncation or a ``CustomDist``."""
    ops = [x.owner.op for x in ancestors([graph]) if x.owner]
    truncated = [op.base_rv_op for op in ops if isinstance(op, pm.Truncated.rv_type)]
    return ops + truncated + [op.inner_outputs[0].owner.op for op in ops if isinstance(op, CustomSymbolicDistRV)]


def is_categorical(graph: Variable) -> bool:
    return any(isinstance(op, pm.Categorical.rv_type) for op in _distributions(graph))


def is_angle(graph: Variable) -> bool:
    return any(isinstance(op, pm.VonMises.rv_type) for op in _distributions(graph))


@dataclass(frozen=True)
class Censoring:
    """The censoring of a variable. The arrays have an entry for each of its values.

    Attributes
    ----------
    latent
        A random draw of the values before they are censored.
    lower, upper
        The bounds that are known ahead, and so belong to a prediction. The others are infinite here.
    side
        1 where a value is censored from above by one of those others, -1 where it is from below, and else 0.
    is_whole
        Whether every value is censored, so that those which are not must be another variable's.
    distribution
        The random variable that is censored, whose parameters hold the predictors.
    """

    latent: Variable
    lower: np.ndarray
    upper: np.ndarray
    side: np.ndarray
    is_whole: bool
    distribution: Variable


def censoring(terms: Terms, graph: Variable, data: np.ndarray, hyper: Hyper) -> Censoring | None:
    """Return the censoring of a variable, from its :func:`simulation_graph`.

    The result is None unless the variable is a ``pm.Censored`` whose bounds are data.
    """
    censored = graph
    while isinstance(censored.owner.op, DimShuffle | SpecifyShape):
        censored = censored.owner.inputs[0]
    if not isinstance(censored.owner.op, CensoredRV):
        return None
    distribution, *bounds = censored.owner.inputs
    if is_random(bounds) or depends(bounds, terms.naturals):
        return None

    def in_its_place(x: Variable) -> Variable:
        return substitute([graph], {censored: pt.atleast_Nd(x, n=censored.ndim)}, retype=True)[0]

    found = Program(list(terms.hypers.values()), list(map(in_its_place, bounds)))(*hyper[: len(terms.hypers)])
    values, (lower, upper) = data.ravel(), (np.broadcast_to(x, data.shape).ravel().astype(float) for x in found)
    known_lower, known_upper = -_known_ahead(-values, -lower), _known_ahead(values, upper)
    side = 1 * ((values >= upper) & (values < known_upper)) - 1 * ((values <= lower) & (values > known_lower))
    is_whole = bool(((values >= upper) | (values <= lower)).all())
    return Censoring(in_its_place(distribution), known_lower, known_upper, side, is_whole, distribution)


def _known_ahead(values: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """Return the upper censoring bounds that were fixed before the values were seen, and infinity for the others.

    A model needs only the bounds of the censored values, so the rest are often a stand-in, such as infinity or the
    value plus one. Such bounds give the outcome away. Bounds count as fixed ahead if they are all equal, or if they are
    finite and vary among the uncensored values, and not merely with the value. Failing that, if every censored value
    equals the largest value, that is taken as the bound of all.
    """
    is_censored = values >= bounds
    if (bounds == bounds[0]).all():
        return bounds
    of_the_rest = rankdata(bounds[~is_censored])
    vary = len(np.unique(of_the_rest)) > 1 and not np.array_equal(of_the_rest, rankdata(values[~is_censored]))
    if vary and np.isfinite(bounds).all():
        return bounds
    has_one_ceiling = is_censored.any() and (values[is_censored] == values.max()).all()
    return np.full(len(values), values.max() if has_one_ceiling else np.inf)


def is_mass(terms: Terms, name: str, values: np.ndarray, censored: Censoring | None) -> np.ndarray:
    """Return 1 for each observed value whose likelihood is a mass, 0 for a density, and NaN where that is not known."""
    rv, flat = terms.model.named_vars[name], values.ravel()
    if not rv.dtype.startswith("float"):
        return np.ones(len(flat))
    ops = [node.op for node in nested_nodes(terms.model, rv)]
    if any(isinstance(getattr(op, "scalar_op", None), _ROUNDING) for op in ops) and (flat == flat.round()).all():
        return np.full(len(flat), np.nan)
    result = np.zeros(len(flat)) if is_normalised(terms.model, rv) else np.where(flat == flat.round(), np.nan, 0)
    if any(type(op) is Hurdle.rv_type for op in ops):
        result[flat == 0] = 1
    if censored:
        result[(censored.side != 0) | (flat <= censored.lower) | (flat >= censored.upper)] = 1
    return result
