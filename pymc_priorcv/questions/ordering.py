"""Notice data that are ordered in time, for which leaving out points measures interpolation."""

import contextlib

import numpy as np
import xarray as xr
from pytensor.graph.traversal import ancestors
from pytensor.scan.op import Scan
from pytensor.tensor.extra_ops import CumOp

from .. import policy
from ..criteria import Scale
from ..model.candidate import Candidate
from ..model.density.replicates import simulator
from ..model.graph.program import building
from ..model.graph.rewrites import depends
from ..problem import Problem
from ..targets.calendar import is_dated
from ..upstream.optional import KALMAN_FILTER
from ..upstream.pymc import SERIES

#: A residual is an observation's rank among this many simulated ones, which is enough to show a correlation.
_SIMULATED = 12
#: A running sum of this many steps is a walk in time. A shorter one may be cut points or an ordered effect.
_LONG = 20


def sign_of_time(problem: Problem, data: xr.Dataset) -> str:
    """What suggests time, where single observations were left out and nothing else was tested; or an empty string."""
    tests_more = problem.observations.group_of is not None or problem.scheme or problem.tests
    if tests_more or problem.settings.criterion.scale is not Scale.UNITS:
        return ""
    best = int(data.attrs["best"])
    candidate = problem.contenders[best]
    terms = candidate.variant.terms
    for variable in terms.model.basic_RVs:
        if isinstance(variable.owner.op, SERIES) or KALMAN_FILTER.matches(variable.owner.op):
            return f"{variable.name!r} is a time series"
    for dimension, labels in terms.model.coords.items():
        if is_dated(labels):
            return f"the coordinate {dimension!r} holds dates"
    for column, values in problem.space.source.columns().items():
        if is_dated(values):
            return f"the column {column!r} holds dates"
    with building():
        if _has_recursion(candidate):
            return "the model has a running sum or a recursion"
        # The entries of a joint term are correlated by design.
        if "posterior_mean" not in data or terms.elliptical:
            return ""
        correlation = _serial_correlation(candidate, data["posterior_mean"][best].to_numpy())
    return f"the residuals are correlated in row order ({correlation:.2f})" if correlation else ""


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


def _serial_correlation(candidate: Candidate, mean: np.ndarray) -> float:
    """The largest lag-one autocorrelation of any variable's residuals, if it is clearly positive, or else zero.

    For n centred residuals e it is sum(e[t] * e[t - 1]) / sum(e[t] ** 2). Without serial dependence, its standard
    error is about 1 / sqrt(n).
    """
    largest = 0.0
    with contextlib.suppress(Exception):  # A CustomDist may not simulate, and a mean may be outside the domain.
        for residuals in _residuals(candidate, mean):
            centred = residuals - residuals.mean()
            correlation = centred[1:] @ centred[:-1] / (centred @ centred)
            if correlation > max(policy.SERIAL_CORRELATION, policy.SERIAL_ERRORS / np.sqrt(len(centred))):
                largest = max(largest, float(correlation))
    return largest


def _residuals(candidate: Candidate, mean: np.ndarray) -> list[np.ndarray]:
    """For each observed vector: the mean of sign(observed - simulated), with the parameters at their posterior mean.

    This is a rank between -1 and 1, and so suits any likelihood.
    """
    terms = candidate.variant.terms
    simulate = simulator(terms, terms.simulators)
    parameters = terms.natural_layout.split(np.nan_to_num(mean[: terms.natural_layout.size]))
    hyperparameters = candidate.hyper[: len(terms.hypers)]
    rng = np.random.default_rng(0)
    data_sets = [simulate([*parameters, *hyperparameters], rng) for _ in range(_SIMULATED)]

    residuals = []
    for observed, simulated in zip(terms.data(hyperparameters), zip(*data_sets)):
        if observed.ndim == 1:
            residuals.append(np.sign(observed - np.array(simulated, float)).mean(axis=0))
    return residuals
