"""Repeat a sweep on simulated data sets, with the model compiled once."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xarray as xr

from pymc_priorcv.core import policy
from pymc_priorcv.core.clock import check_time
from pymc_priorcv.core.criteria import GENERALIZATION, Criterion
from pymc_priorcv.core.errors import unknown
from pymc_priorcv.core.grid import Grid
from pymc_priorcv.core.status import Reason
from pymc_priorcv.engine.evaluator import Evaluator
from pymc_priorcv.engine.problem import Problem
from pymc_priorcv.engine.results.dataset import nats_per_score
from pymc_priorcv.engine.sampling.checkpoint import checksum
from pymc_priorcv.engine.sampling.job import Arrays
from pymc_priorcv.engine.sampling.runner import Runner
from pymc_priorcv.engine.sampling.store import FitStore
from pymc_priorcv.model.candidate import Candidate
from pymc_priorcv.model.editing import alignment
from pymc_priorcv.model.editing.keys import Keys


def checked_data(keys: Keys, data: Any) -> Arrays:
    """Check one simulated data set, and return it in the shapes and types of the model's own data."""
    if not isinstance(data, Mapping) or not data:
        raise TypeError("simulate must return a dict from observed variables or pm.Data names to arrays.")
    aligned = alignment.for_data(keys, data, "simulate")
    checked = {name: _checked_values(keys, name, values) for name, values in aligned.items()}
    if not any(keys.is_observed(keys.named(name)) for name in checked):
        raise ValueError("simulate replaces no observed values. Return the observed variable too.")
    return checked


def _checked_values(keys: Keys, name: str, values: Any) -> np.ndarray:
    """Check that one variable's simulated values are finite and fit the model, and convert them to its type."""
    model, variable = keys.model, keys.named(name)
    if variable in model.observed_RVs:
        shape = keys.start[variable].shape
    elif variable in model.data_vars:
        shape = variable.get_value().shape
    else:
        raise unknown("simulated variable", name, [known.name for known in model.observed_RVs + model.data_vars])

    values = np.asarray(values)
    if values.shape != shape or not np.isfinite(values).all():
        raise ValueError(
            f"simulate must give {name!r} finite values of shape {shape}, as in the model; got shape {values.shape}."
        )
    converted = np.array(values, dtype=variable.dtype, order="C")
    if not variable.dtype.startswith("float") and not np.array_equal(converted, values):
        raise ValueError(f"simulate gave {name!r} fractions, but the model holds integers there.")
    return converted


@dataclass(frozen=True)
class Replicate:
    """A data set to train on, and further ones of the same size on which to measure the generalization loss."""

    seed: int
    train: Arrays
    tests: list[Arrays]

    @property
    def checksums(self) -> np.ndarray:
        return np.array([checksum(data[name]) for data in (self.train, *self.tests) for name in sorted(data)])


def draw_replicate(simulate: Callable[[np.random.Generator], Any], keys: Keys, seed: int, tests: int) -> Replicate:
    """Simulate one training set, and then ``tests`` test sets, from one seed."""
    rng = np.random.default_rng(seed)
    train = checked_data(keys, simulate(rng))
    return Replicate(seed, train, [checked_data(keys, simulate(rng)) for _ in range(tests)])


@dataclass(frozen=True)
class Plan:
    """What ``count`` replicates share. A worker keeps it, and with it all that was compiled."""

    problem: Problem
    count: int


def run_replicate(plan: Plan, replicate: Replicate) -> Arrays:
    """Score every candidate on one simulated data set, and return a dict of arrays.

    ``nats`` and ``trusted`` are (candidates, criteria), with the generalization loss last. That loss is for a test set
    as large as the training set. ``data`` has the checksums that identify the replicate.
    """
    space, settings = plan.problem.space, plan.problem.settings
    include = (*settings.include, GENERALIZATION)
    settings = replace(settings, seed=replicate.seed, include=include, simulation_error=policy.STUDY_SIMULATION_ERROR)

    def tests(candidate: Candidate) -> list:
        return [(candidate.density, candidate.with_values(data).hyper) for data in replicate.tests]

    trained = [candidate.with_values(replicate.train) for candidate in space.candidates]
    problem = Problem(space, settings, trained, tests=tests)
    scores = Evaluator(FitStore(space, settings, Runner(), repeats=plan.count)).evaluate(problem)
    check_time()  # A study keeps no sweep that was cut short.

    index = problem.places(problem.contenders)
    columns = [scores.columns[criterion] for criterion in _criteria(plan)]
    nats = np.transpose([column.nats[index] for column in columns])
    trusted = np.transpose([column.trusted[index] for column in columns])
    nats[:, -1] = np.where(trusted[:, -1], nats[:, -1] / len(replicate.tests), np.nan)
    return {"data": replicate.checksums, "nats": nats, "trusted": trusted}


def _criteria(plan: Plan) -> list[Criterion]:
    """Return the criteria in the order of the columns of a replicate's arrays."""
    return [*plan.problem.settings.columns, GENERALIZATION]


def collect(plan: Plan, grid: Grid, results: dict[int, Arrays], reference: int) -> xr.Dataset:
    """Combine the results of :func:`run_replicate`, given by number of data set, into one labelled dataset."""
    problem = plan.problem
    factors = [nats_per_score(problem, criterion) for criterion in problem.settings.columns]
    factors.append(problem.observations.layout.size)
    dims = ("dataset", "candidate", "criterion")
    # The shape is spelt out for a study that finished no data set.
    shape = (len(results), len(problem.contenders), len(factors))
    variables = {
        "score": (dims, np.reshape([arrays["nats"] for arrays in results.values()], shape) / factors),
        "trusted": (dims, np.array([arrays["trusted"] for arrays in results.values()], bool).reshape(shape)),
        "positions": (("candidate", "key"), np.transpose([axis.positions for axis in grid.axes])),
        "improper": ("candidate", [_is_improper(problem, candidate) for candidate in problem.contenders]),
    }

    # A plot has one x axis. With several keys, the candidates stand along it in the order of the grid.
    keys = [axis.name for axis in grid.axes]
    title = " and ".join(keys)
    labels = [", ".join(texts) for texts in zip(*(axis.labels for axis in grid.axes))]
    positions = grid.axes[0].positions if len(keys) == 1 else np.full(len(labels), np.nan)
    coords = {
        "dataset": list(results),
        "criterion": [criterion.name for criterion in _criteria(plan)],
        "key": keys,
        "label": ("candidate", labels),
        "position": ("candidate", positions),
    }
    attributes = {"axis": title, "reference": reference, "reference_label": f"{title} = {labels[reference]}"}
    return xr.Dataset(variables, coords, attributes)


def _is_improper(problem: Problem, candidate: Candidate) -> bool:
    _, doubt = problem.log_integral(candidate)
    return doubt is not None and doubt.reason in (Reason.IMPROPER, Reason.DECLARED_IMPROPER)
