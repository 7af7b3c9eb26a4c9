"""State-space models of pymc-extras, whose terms are the densities of each time given the past."""

import importlib.metadata

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from packaging.version import Version
from pytensor.graph.traversal import ancestors
from pytensor.scan.op import Scan
from pytensor.tensor.random.op import RandomVariable

from pymc_priorcv.core.aliases import Model, Variable
from pymc_priorcv.model.graph.program import observed_value
from pymc_priorcv.model.graph.rewrites import inner_graph, substitute
from pymc_priorcv.upstream.optional import KALMAN_FILTER, STATIONARY_VAR

#: Before this release, the Kalman likelihood of several series is wrong.
_RIGHT_FOR_SEVERAL = Version("0.15.1")


def is_state_space(rv: Variable) -> bool:
    return KALMAN_FILTER.matches(rv.owner.op) or STATIONARY_VAR.matches(rv.owner.op)


def check_release(name: str, shape: tuple[int, ...]) -> None:
    """Refuse (times, series) data whose likelihood the installed pymc-extras gets wrong."""
    installed = Version(importlib.metadata.version("pymc-extras"))
    if shape[-1] > 1 and installed < _RIGHT_FOR_SEVERAL:
        raise ValueError(
            f"{name!r} has {shape[-1]} series, and pymc-extras {installed} gets their likelihood wrong. "
            f"Install pymc-extras {_RIGHT_FOR_SEVERAL} or later."
        )


def one_step_moments(rv: Variable) -> list[Variable]:
    """The (times, series) mean and the (times, series, series) covariance of each time, given the observed past."""
    inputs, outputs = inner_graph(rv.owner.op)
    [normal] = {x.owner for x in ancestors(outputs) if x.owner and isinstance(x.owner.op, RandomVariable)}
    return substitute(normal.op.dist_params(normal), dict(zip(inputs, rv.owner.inputs)), retype=True)


def terms_by_time(model: Model, rv: Variable, log_density: Variable) -> Variable:
    """Return a stationary vector autoregression's log-density of each time given the past, as (times,).

    PyMC's ``log_density`` of it is the sum of those terms. For any other variable, that is returned as it is.
    """
    if not STATIONARY_VAR.matches(rv.owner.op):
        return log_density
    mean, covariance = model.replace_rvs_by_values(one_step_moments(rv))
    return pm.logp(pm.MvNormal.dist(mean, covariance), model.rvs_to_values[rv])


def seen_by_filter(model: Model, rv: Variable) -> np.ndarray:
    """Return a (times, series) mask of the values that a Kalman filter uses.

    The filter skips NaN, and values that equal a marker for missing data, such as -9999.
    """
    data = observed_value(model, rv)
    scans = {x.owner.op for x in ancestors([rv], model.free_RVs) if x.owner and isinstance(x.owner.op, Scan)}
    missing = np.isnan(data)
    for node in (node for scan in scans for node in scan.fgraph.apply_nodes):
        if node.op == pt.eq and node.inputs[0].dtype.startswith("float"):
            missing |= data == pt.get_underlying_scalar_constant_value(node.inputs[1], raise_not_constant=False)
    return ~missing
