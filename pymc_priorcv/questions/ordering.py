"""Notice data that are ordered in time, for which leaving out points measures interpolation."""

import contextlib

import numpy as np
import xarray as xr
from pytensor.graph.traversal import ancestors
from pytensor.scan.op import Scan
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.random.type import RandomGeneratorType

from .. import policy
from ..criteria import Scale
from ..model.candidate import Candidate
from ..model.density.terms import Terms
from ..model.graph.program import Program, building
from ..model.graph.rewrites import depends
from ..problem import Problem
from ..targets.forecasts import is_dated
from ..upstream.pymc import SERIES

#: A residual is an observation's rank among this many simulated ones. A running sum this long is a walk.
_SIMULATED, _LONG = 12, 20


def sign_of_time(problem: Problem, data: xr.Dataset) -> str:
    """What suggests time, where single observations were left out and nothing else was tested; or an empty string."""
    plain = problem.observations.group_of is None and not problem.scheme and not problem.tests
    if not plain or problem.settings.criterion.scale is not Scale.UNITS:
        return ""
    best = int(data.attrs["best"])
    candidate = problem.rows[best]
    terms = candidate.variant.terms
    if series := [rv.name for rv in terms.model.basic_RVs if isinstance(rv.owner.op, SERIES)]:
        return f"{series[0]!r} is a time series"
    if dated := [dim for dim, labels in terms.model.coords.items() if is_dated(labels)]:
        return f"the coordinate {dated[0]!r} holds dates"
    with building():
        if _has_recursion(candidate):
            return "the model has a running sum or a recursion"
        # The entries of a joint term are correlated by design.
        has_residuals = "posterior_mean" in data and not terms.elliptical
        if has_residuals and (correlation := _serial(candidate, data["posterior_mean"][best].to_numpy())):
            return f"the residuals are correlated in row order ({correlation:.2f})"
    return ""


def _has_recursion(candidate: Candidate) -> bool:
    density = candidate.density
    nodes = [x for x in ancestors(density.fitted) if x.owner and isinstance(x.owner.op, CumOp | Scan)]
    lengths = [x.shape[getattr(x.owner.op, "axis", 0) or 0] for x in nodes if x.ndim and depends([x], density.values)]
    return any(x >= _LONG for x in density.program(lengths)(*density.layout.split(density.start), *candidate.theta))


def _serial(candidate: Candidate, mean: np.ndarray) -> float:
    """The largest correlation of neighbouring residuals at the posterior mean, if it is clearly positive, or zero."""
    found = [0.0]
    with contextlib.suppress(Exception):  # A CustomDist may not simulate, and a mean may be outside the domain.
        for residuals in _residuals(candidate.variant.terms, candidate, mean):
            centred = residuals - residuals.mean()
            correlation = centred[1:] @ centred[:-1] / (centred @ centred)
            if correlation > max(policy.SERIAL_CORRELATION, policy.SERIAL_ERRORS / np.sqrt(len(centred))):
                found.append(float(correlation))
    return max(found)


def _residuals(terms: Terms, candidate: Candidate, mean: np.ndarray) -> list[np.ndarray]:
    generators = [x for x in ancestors(terms.simulators) if x.owner is None and isinstance(x.type, RandomGeneratorType)]
    own, rng = candidate.theta[: len(terms.thetas)], np.random.default_rng(0)
    simulate = Program([*terms.naturals, *terms.thetas.values(), *generators], terms.simulators)
    naturals = terms.natural_layout.split(np.nan_to_num(mean[: terms.natural_layout.size]))
    simulated = zip(*(simulate(*naturals, *own, *rng.spawn(len(generators))) for _ in range(_SIMULATED)))
    return [np.sign(x - np.array(sets, float)).mean(0) for x, sets in zip(terms.data(own), simulated) if x.ndim == 1]
