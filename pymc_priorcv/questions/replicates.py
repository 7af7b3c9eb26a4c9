"""Repeat a sweep on simulated data sets, with the model compiled once."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xarray as xr

from .. import policy
from ..criteria import GENERALIZATION
from ..errors import unknown
from ..grid import Grid
from ..model.editing.keys import Keys
from ..model.graph.digests import digest
from ..problem import Problem
from ..sampling.job import Arrays
from ..sampling.runner import Runner
from ..sampling.store import FitStore
from ..status import Reason
from .dataset import nats_per_score
from .evaluation import Evaluator


def checked_data(keys: Keys, data: Any) -> Arrays:
    """One simulated data set, in the shapes and types of the model's own."""
    model = keys.model
    if not isinstance(data, Mapping) or not data:
        raise TypeError("simulate must return a dict from observed variables or pm.Data names to arrays.")
    checked = {}
    for name, given in data.items():
        variable = keys.named(name)
        if variable not in model.data_vars and variable not in model.observed_RVs:
            raise unknown("simulated variable", name, [x.name for x in model.observed_RVs + model.data_vars])
        present = keys.start[variable] if variable in model.observed_RVs else variable.get_value()
        value = np.asarray(given)
        if value.shape != present.shape or not np.isfinite(value).all():
            raise ValueError(
                f"simulate must give {name!r} finite values of shape {present.shape}, as in the model; "
                f"got shape {value.shape}."
            )
        checked[name] = np.array(value, dtype=variable.dtype, order="C")
        if not variable.dtype.startswith("float") and not np.array_equal(checked[name], value):
            raise ValueError(f"simulate gave {name!r} fractions, but the model holds integers there.")
    if not any(keys.is_observed(keys.named(name)) for name in checked):
        raise ValueError("simulate replaces no observed values. Return the observed variable too.")
    return checked


@dataclass(frozen=True)
class Replicate:
    seed: int
    train: Arrays
    tests: list[Arrays]

    @property
    def identity(self) -> str:
        return digest(self.train, self.tests)


def draw_replicate(simulate: Callable[[np.random.Generator], Any], keys: Keys, seed: int, tests: int) -> Replicate:
    rng = np.random.default_rng(seed)
    train, *rest = (checked_data(keys, simulate(rng)) for _ in range(1 + tests))
    return Replicate(seed, train, rest)


@dataclass(frozen=True)
class Plan:
    """What ``count`` replicates share. A worker keeps it, and with it all that was compiled."""

    problem: Problem
    count: int


def run_replicate(plan: Plan, replicate: Replicate) -> Arrays:
    """``nats`` and ``trusted`` as (candidates, criteria), with the generalization loss last.

    That loss is for a test set as large as the training set. ``data`` identifies the replicate.
    """
    space, settings = plan.problem.space, plan.problem.settings
    include = (*settings.include, GENERALIZATION)
    settings = replace(settings, seed=replicate.seed, include=include, simulation_error=policy.STUDY_SIMULATION_ERROR)
    problem = Problem(
        space,
        settings,
        [c.with_values(replicate.train) for c in space.candidates],
        tests=lambda c: [(c.density, c.with_values(data).theta) for data in replicate.tests],
    )
    scores = Evaluator(FitStore(space, settings, Runner(), repeats=plan.count)).evaluate(problem)
    index, columns = problem.places(problem.rows), [scores.columns[c] for c in settings.columns]
    nats, trusted = np.transpose([c.nats[index] for c in columns]), np.transpose([c.trusted[index] for c in columns])
    nats[:, -1] = np.where(trusted[:, -1], nats[:, -1] / len(replicate.tests), np.nan)
    return {"data": np.array(replicate.identity), "nats": nats, "trusted": trusted}


def collect(plan: Plan, grid: Grid, results: dict[int, Arrays], reference: int) -> xr.Dataset:
    """The results of :func:`run_replicate`, by number of data set, as one labelled dataset."""
    problem, criteria = plan.problem, plan.problem.settings.columns
    names = [c.name for c in (*criteria, GENERALIZATION)]
    scale = [*(nats_per_score(problem, c) for c in criteria), problem.observations.layout.size]
    dims, axis = ("dataset", "candidate", "criterion"), " and ".join(axis.name for axis in grid.axes)
    labels = [", ".join(texts) for texts in zip(*(axis.labels for axis in grid.axes))]
    reasons = [doubt and doubt.reason for _, doubt in map(problem.log_integral, problem.rows)]
    return xr.Dataset(
        {
            "score": (dims, np.array([found["nats"] for found in results.values()]) / scale),
            "trusted": (dims, np.array([found["trusted"] for found in results.values()])),
            "positions": (("candidate", "key"), np.transpose([axis.positions for axis in grid.axes])),
            "improper": ("candidate", [reason in (Reason.IMPROPER, Reason.DECLARED_IMPROPER) for reason in reasons]),
        },
        {
            "dataset": list(results),
            "criterion": names,
            "key": [axis.name for axis in grid.axes],
            "label": ("candidate", labels),
            "position": ("candidate", grid.axes[0].positions if len(grid.axes) == 1 else np.full(len(labels), np.nan)),
        },
        {"axis": axis, "reference": reference, "reference_label": f"{axis} = {labels[reference]}"},
    )
