"""How each criterion behaves over many data sets from an assumed truth."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from .errors import PriorSelectionWarning, counted
from .grid import is_numeric
from .model.editing.keys import Keys
from .model.editing.source import Source
from .model.graph.digests import digest
from .model.graph.program import building
from .model.space import Space
from .presentation.plots.study import plot_study
from .presentation.study_tables import choices, summary
from .problem import Problem
from .questions.evaluation import check_request
from .questions.replicates import Plan, checked_data, collect, draw_replicate, run_replicate
from .questions.sweep import PathLike, check_grid, open_checkpoint
from .sampling.checkpoint import Checkpoint
from .sampling.runner import Runner, Task, as_executor
from .settings import make_settings, whole_number

#: Data sets are simulated and sent off this many at a time, to bound memory.
_AT_ONCE = 64


class PriorStudy:
    """The result of :func:`simulation_study`.

    Attributes
    ----------
    scores : xarray.DataArray
        Every criterion on every data set, as (dataset, candidate, criterion).
    notes : list of str
    """

    def __init__(self, data: xr.Dataset, notes: Sequence[str]) -> None:
        self._data, self.scores, self.notes = data, data["score"], list(notes)

    @cached_property
    def choices(self) -> pd.DataFrame:
        """One row per data set and criterion: the chosen candidate, and the generalization loss that follows."""
        return choices(self._data)

    @cached_property
    def table(self) -> pd.DataFrame:
        """One row per criterion: the distribution of its choice, and the mean loss that follows."""
        return summary(self._data, self.choices)

    def plot(self, *, ax: Any = None) -> np.ndarray:
        """Six panels of differences from the reference candidate, with one line per data set."""
        return plot_study(self._data, int(self._data.attrs["reference"]), ax)

    def __repr__(self) -> str:
        head = f"Choices of {self._data.attrs['axis']} over {counted(self._data.sizes['dataset'], 'data set')}"
        return "\n".join([head, self.table.to_string(float_format="{:.4g}".format), *self.notes])


def simulation_study(
    model: Any,
    grid: Mapping[Any, Any] | Sequence[Mapping[Any, Any]],
    simulate: Callable[[np.random.Generator], Mapping[str, Any]],
    *,
    datasets: int = 200,
    test_size: int = 1000,
    include: Sequence[str] = (),
    method: str = "auto",
    reference: int | Mapping[str, Any] | None = None,
    var_names: Sequence[str] | None = None,
    groups: Any = None,
    executor: Executor | None = None,
    checkpoint: PathLike | None = None,
    random_seed: Any = None,
    progressbar: bool = True,
    **options: Any,
) -> PriorStudy:
    """Repeat a selection over simulated data sets, compiling the model once.

    Parameters
    ----------
    model, grid
        As in :func:`select_prior`.
    simulate
        Given a NumPy generator, returns one data set from the assumed truth, as
        ``{observed variable or pm.Data name: values}`` in the shapes that the model has.
    datasets
        How many data sets to draw.
    test_size
        The generalization loss is measured on at least this many fresh observations each time.
    include
        Further criteria: ``["waicrs"]``.
    reference
        The candidate from which the plot takes differences, as a row number or a dict. By default
        the current prior if the grid has it, and otherwise the middle row.
    **options
        ``log_normalizer``, ``max_refits``, ``draws``, ``tune``, ``chains``, ``cores`` and
        ``target_accept``. These and the other arguments are as in :func:`select_prior`.
    """
    asked = [include] if isinstance(include, str) else include
    columns = ["free_energy", *(name for name in asked if name != "generalization")]
    settings = make_settings("loo", columns, method, random_seed, **options)
    datasets, test_size = whole_number("datasets", datasets, 1), whole_number("test_size", test_size, 1)
    if not callable(simulate):
        raise TypeError("simulate must be a function from a NumPy generator to a dict of data.")
    source, executor = Source(model), as_executor(executor)
    with building():
        parsed = source.parse(grid)
        keys = source.keys or Keys(source.build(parsed.rows[0]))
        example = checked_data(keys, simulate(np.random.default_rng(0)))
        if shared := set(example) & set(parsed.keys):
            raise ValueError(f"{sorted(shared)} is both swept and simulated. Keep it in one.")
        check_grid(source, parsed.rows, settings, var_names, groups)
        space = Space(source, parsed.rows, var_names, groups, example)
    check_request(Problem(space, settings, space.candidates))
    base = _reference(reference, space)
    integrals = [float(space.log_integral(c, settings.log_normalizer)[0]) for c in space.candidates]
    functions = {"simulate": digest(example), "log_normalizer": digest(integrals)}
    stored, settings = open_checkpoint(
        checkpoint, space, settings, "study", test_size, [c.key for c in space.candidates], optional=functions
    )

    plan, runner = Plan(Problem(space, settings, space.candidates), datasets), Runner(executor, stored, "data set")
    tests = -(-test_size // space.observations.layout.size)
    results: dict[int, dict[str, np.ndarray]] = {}
    with runner.showing(progressbar, datasets):
        for first in range(0, datasets, _AT_ONCE):
            numbers = range(first, min(first + _AT_ONCE, datasets))
            jobs = [draw_replicate(simulate, keys, settings.stream(4, number), tests) for number in numbers]
            tasks = [Task(f"dataset-{n}", run_replicate, plan, job) for n, job in zip(numbers, jobs)]
            if stored:
                _check_stored(stored, tasks)
            done = runner.run(tasks)
            results |= {number: arrays for number, arrays in zip(numbers, done) if arrays is not None}
    doubts = space.warnings + runner.warnings()
    if not results:
        raise RuntimeError(" ".join(doubts))
    for doubt in doubts:
        warnings.warn(doubt, PriorSelectionWarning, stacklevel=2)
    data = collect(plan, parsed, results, base)
    empty = [str(name) for name in data["criterion"].to_numpy() if not data["trusted"].sel(criterion=name).any()]
    absent = [f"Never reliable here: {', '.join(empty)}. select_prior on one data set gives the reason."] * bool(empty)
    notes = doubts + space.notes + absent
    if stored and "log_normalizer" in stored.unchecked:
        notes.append(
            "The checkpoint did not record its log_normalizer. Its free energies hold only if that is unchanged."
        )
    return PriorStudy(data, notes)


def _check_stored(stored: Checkpoint, tasks: Sequence[Task]) -> None:
    """Two simulators may agree on one data set, so each stored result names its own."""
    for task in tasks:
        arrays = stored.get(task.name) or {}
        if "data" in arrays and arrays["data"].item() != task.job.identity:
            raise stored.mismatch("simulate")


def _reference(reference: Any, space: Space) -> int:
    rows = space.candidates
    if reference is None:
        same = [i for i, c in enumerate(rows) if space.current and _matches(c.row, space.current.row)]
        return same[0] if same else len(rows) // 2
    if isinstance(reference, Mapping):
        same = [i for i, c in enumerate(rows) if _matches(c.row, reference)]
    else:
        same = [int(reference)] if isinstance(reference, int | np.integer) and 0 <= reference < len(rows) else []
    if not same:
        raise ValueError(f"reference={reference!r} is not in the grid. Give a row number from 0 to {len(rows) - 1}.")
    return same[0]


def _matches(row: Mapping[str, Any], values: Mapping[str, Any]) -> bool:
    return row.keys() == values.keys() and all(
        np.allclose(row[key], value, rtol=1e-9, atol=1e-12) if is_numeric(row[key]) else _equal(row[key], value)
        for key, value in values.items()
    )


def _equal(first: Any, second: Any) -> bool:
    return first == second if isinstance(first, str) else first is second
