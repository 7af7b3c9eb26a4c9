"""Notice data that are ordered in time, for which leaving out points measures interpolation."""

import xarray as xr
from pytensor.graph.traversal import ancestors
from pytensor.scan.op import Scan
from pytensor.tensor.extra_ops import CumOp

from pymc_priorcv.core.criteria import MeanOver
from pymc_priorcv.engine.problem import Problem
from pymc_priorcv.engine.targets.calendar import is_dated
from pymc_priorcv.model.candidate import Candidate
from pymc_priorcv.model.density.state_space import is_state_space
from pymc_priorcv.model.graph.program import building
from pymc_priorcv.model.graph.rewrites import depends
from pymc_priorcv.upstream.pymc import SERIES

#: A running sum of this many steps is a walk in time. A shorter one may be cut points or an ordered effect.
_LONG = 20


def sign_of_time(problem: Problem, data: xr.Dataset) -> str:
    """Return a phrase for what suggests that the data are ordered in time, or an empty string.

    It is sought only where single observations were left out, and nothing else was tested.
    """
    tests_more = problem.observations.group_of is not None or problem.scheme or problem.tests
    if tests_more or problem.settings.criterion.mean_over is not MeanOver.UNITS:
        return ""
    candidate = problem.contenders[int(data.attrs["best"])]
    terms = candidate.variant.terms
    for variable in terms.model.basic_RVs:
        if isinstance(variable.owner.op, SERIES) or is_state_space(variable):
            return f"{variable.name!r} is a time series"
    for dimension, labels in terms.model.coords.items():
        if is_dated(labels):
            return f"the coordinate {dimension!r} holds dates"
    for column, values in problem.space.source.columns().items():
        if is_dated(values):
            return f"the column {column!r} holds dates"
    with building():
        return "the model has a running sum or a recursion" if _has_recursion(candidate) else ""


def _has_recursion(candidate: Candidate) -> bool:
    """Whether the fitted values rest on a long cumulative sum or scan of the parameters."""
    density = candidate.density
    lengths = []
    for variable in ancestors(density.fitted):
        is_recursion = variable.owner and isinstance(variable.owner.op, CumOp | Scan)
        if is_recursion and variable.ndim and depends([variable], density.values):
            # A scan runs along its first axis, and so does the sum of a flattened array, whose axis is None.
            axis = getattr(variable.owner.op, "axis", None) or 0
            lengths.append(variable.shape[axis])
    evaluate = density.program(lengths)
    return any(length >= _LONG for length in evaluate(*density.layout.split(density.start), *candidate.hyper))
