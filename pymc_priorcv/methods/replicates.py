"""Repeat a sweep on simulated data sets, with the model compiled once."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import xarray as xr

from ..errors import unknown
from ..grid import Grid
from ..model.editing.keys import Keys
from ..model.graph.digests import digest
from ..model.space import Space
from ..sampling.job import Arrays
from ..sampling.runner import Runner
from ..settings import Settings
from .dataset import nats_per_score
from .expansion.asymptotics import Tools
from .outcome import Outcome, add_asymptotic, add_sampled, distinct
from .reweighting.generalization import held_out_loss
from .reweighting.method import Engine

#: WAICRS's simulation error in a study, in nats. The study averages over it.
_TOLERANCE = 0.01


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


@dataclass
class Plan:
    """What the replicates share. A worker keeps it, and with it all that was compiled."""

    space: Space
    settings: Settings
    count: int

    @cached_property
    def tools(self) -> Tools:
        return Tools()


def run_replicate(plan: Plan, replicate: Replicate) -> Arrays:
    """``nats`` and ``trusted`` as (candidates, criteria), with the generalization loss last.

    That loss is for a test set as large as the training set. ``data`` identifies the replicate.
    """
    space, settings = plan.space, replace(plan.settings, seed=replicate.seed)
    rows = [c.with_values(replicate.train) for c in space.candidates]
    outcome, keys = Outcome(distinct(rows)), {c.key for c in rows}
    add_asymptotic(outcome, settings, keys, plan.tools, tolerance=_TOLERANCE)
    engine = Engine(space, settings, Runner(), repeats=plan.count)
    add_sampled(outcome, space, engine, keys)

    losses = dict.fromkeys(keys, np.nan)
    for name, block in engine.blocks.items():
        members = [c for c, s in zip(outcome.candidates, outcome.scores) if s.block == name and s.covered]
        if members and block.sample:
            tests = [(members[0].density, members[0].with_values(data).theta) for data in replicate.tests]
            found = held_out_loss(block.sample, block.sample.weights(members)[0], tests)[0]
            losses.update(zip((c.key for c in members), found.mean(1) * space.observations.layout.size))
    index, loss = outcome.places(rows), np.array([losses[c.key] for c in rows])
    return {
        "data": np.array(replicate.identity),
        "nats": np.transpose([*(outcome.nats[name][index] for name in settings.columns), loss]),
        "trusted": np.transpose([*(outcome.trusted(name)[index] for name in settings.columns), np.isfinite(loss)]),
    }


def collect(plan: Plan, grid: Grid, results: dict[int, Arrays], reference: int) -> xr.Dataset:
    """The results of :func:`run_replicate`, by number of data set, as one labelled dataset."""
    space, names = plan.space, [*plan.settings.columns, "generalization"]
    scale = nats_per_score(names, space.observations, space.observations.layout.size)
    dims, axis = ("dataset", "candidate", "criterion"), " and ".join(axis.name for axis in grid.axes)
    labels = [", ".join(texts) for texts in zip(*(axis.labels for axis in grid.axes))]
    integrals = [space.log_integral(c, plan.settings.log_normalizer) for c in space.candidates]
    return xr.Dataset(
        {
            "score": (dims, np.array([found["nats"] for found in results.values()]) / scale),
            "trusted": (dims, np.array([found["trusted"] for found in results.values()])),
            "positions": (("candidate", "key"), np.transpose([axis.positions for axis in grid.axes])),
            "improper": ("candidate", ["improper" in reason for _, reason in integrals]),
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
