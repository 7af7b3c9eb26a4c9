"""How each criterion behaves over many data sets from an assumed truth."""

import math
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from pymc_priorcv.core.clock import Clock
from pymc_priorcv.core.criteria import FREE_ENERGY, GENERALIZATION, LOO
from pymc_priorcv.core.errors import PriorSelectionWarning
from pymc_priorcv.core.grid import is_numeric
from pymc_priorcv.core.settings import Settings, Stream, make_settings, whole_number
from pymc_priorcv.engine.evaluator import check_request
from pymc_priorcv.engine.problem import Problem
from pymc_priorcv.engine.sampling.checkpoint import Checkpoint, checksum, is_same
from pymc_priorcv.engine.sampling.job import Arrays
from pymc_priorcv.engine.sampling.runner import Runner, Task, as_executor
from pymc_priorcv.engine.sweep import PathLike, check_grid, open_checkpoint
from pymc_priorcv.model.editing.keys import Keys
from pymc_priorcv.model.editing.source import Source
from pymc_priorcv.model.graph.digests import digest
from pymc_priorcv.model.graph.program import building
from pymc_priorcv.model.space import Space

from .replicates import Plan, checked_data, collect, draw_replicate, run_replicate
from .result import PriorStudy

#: Data sets are simulated and sent off this many at a time, to bound memory.
_AT_ONCE = 64
#: The relative and absolute difference up to which a value is that of a row of the grid, but for rounding.
_RELATIVE_ROUNDING, _ABSOLUTE_ROUNDING = 1e-9, 1e-12
#: In nats. Two computations of one score differ by less.
_SAME_SCORE = 0.5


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
    log_normalizer: Callable[[dict[str, Any]], float] | None = None,
    max_refits: int = 100,
    max_fits: int | None = None,
    max_time: float | None = None,
    executor: Executor | None = None,
    checkpoint: PathLike | None = None,
    random_seed: Any = None,
    progressbar: bool = True,
    draws: int = 1000,
    tune: int | None = None,
    chains: int = 4,
    cores: int | None = None,
    target_accept: float = 0.8,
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
    method, var_names, groups, executor, checkpoint, random_seed, progressbar
        As in :func:`select_prior`. An executor spreads the data sets, and a checkpoint keeps each one's scores.
    max_time
        As in :func:`select_prior`. The study then holds the data sets that were finished.
    log_normalizer, max_refits, max_fits, draws, tune, chains, cores, target_accept
        As in :func:`select_prior`. The budgets are for each data set.

    Returns
    -------
    PriorStudy
        What each criterion chose on each data set, and how well that choice predicted.

    Examples
    --------
    The true mean is 2, so a prior that holds it near zero should lose.

    >>> import pymc as pm
    >>> import pymc_priorcv as pcv
    >>> with pm.Model() as model:
    ...     mu = pm.Normal("mu", 0, 10)
    ...     y = pm.Normal("y", mu, 1, observed=[0.3, -0.4, 1.1, 0.6, 0.2, 0.9, -0.1, 0.5, 1.4, 2.0])
    >>> def simulate(rng):
    ...     return {"y": rng.normal(2, 1, size=10)}
    >>> grid = {"mu.sigma": [0.1, 3]}
    >>> study = pcv.simulation_study(model, grid, simulate, datasets=3, test_size=50, random_seed=1, progressbar=False)
    >>> study.choices.query("criterion == 'loo'")["value"].tolist()
    [3.0, 3.0, 3.0]
    """
    clock = Clock(max_time)
    asked = [include] if isinstance(include, str) else include
    # Each replicate adds the generalization loss itself, with its own test data.
    columns = [FREE_ENERGY.name, *(name for name in asked if name != GENERALIZATION.name)]
    settings = make_settings(
        LOO.name,
        columns,
        method,
        random_seed,
        log_normalizer=log_normalizer,
        max_refits=max_refits,
        max_fits=max_fits,
        draws=draws,
        tune=tune,
        chains=chains,
        cores=cores,
        target_accept=target_accept,
    )
    datasets = whole_number("datasets", datasets, 1)
    test_size = whole_number("test_size", test_size, 1)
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
    reference_row = _reference_row(reference, space)
    stored, settings = _open_checkpoint(checkpoint, space, settings, example, test_size)

    plan = Plan(Problem(space, settings, space.candidates), datasets)
    runner = Runner(executor, stored, "data set", clock)
    test_sets = math.ceil(test_size / space.observations.layout.size)

    def task_for(number: int) -> Task:
        replicate = draw_replicate(simulate, keys, settings.stream(Stream.DATA, number), test_sets)
        return Task(f"dataset-{number}", run_replicate, plan, replicate)

    if stored and not stored.is_checked:
        _check_scores(stored, map(task_for, range(datasets)))
    with runner.showing(progressbar, datasets):
        results = _run_in_batches(task_for, datasets, runner, stored)
    doubts = clock.warnings() + space.warnings + runner.warnings()
    if not results and (runner.failures or not clock.is_up):
        raise RuntimeError(" ".join(doubts))
    for doubt in doubts:
        warnings.warn(doubt, PriorSelectionWarning, stacklevel=2)
    data = collect(plan, parsed, results, reference_row)
    return PriorStudy(data, doubts + space.notes + _notes(data))


def _open_checkpoint(
    path: PathLike | None, space: Space, settings: Settings, example: Arrays, test_size: int
) -> tuple[Checkpoint | None, Settings]:
    """Open a study's checkpoint, if there is a path, and return it with the settings to use.

    The checkpoint recognises the user's functions by what they return. ``example`` is one result of ``simulate``.
    """
    log_integrals = [float(space.log_integral(candidate, settings.log_normalizer)[0]) for candidate in space.candidates]
    functions = {"simulate": [checksum(example[name]) for name in sorted(example)], "log_normalizer": log_integrals}
    return open_checkpoint(path, space, settings, ["study", test_size], functions)


def _run_in_batches(
    task_for: Callable[[int], Task], datasets: int, runner: Runner, stored: Checkpoint | None
) -> dict[int, Arrays]:
    """Score the data sets a batch at a time until the time is up, and return the results by number of data set.

    Data sets that failed are left out.
    """
    results = {}
    for first in range(0, datasets, _AT_ONCE):
        if runner.clock.is_up:
            runner.clock.miss(runner.noun, datasets - first)
            break
        numbers = range(first, min(first + _AT_ONCE, datasets))
        tasks = [task_for(number) for number in numbers]
        if stored:
            _check_stored(stored, tasks)
        for place, arrays in runner.run(tasks).items():
            if arrays is not None:
                results[numbers[place]] = arrays
    return results


def _check_stored(stored: Checkpoint, tasks: Sequence[Task]) -> None:
    """Raise if a stored result was computed on other data than its task has now.

    Two simulators may agree on one data set, so each stored result identifies its own: by checksums, or in format 1 by
    a digest.
    """
    for task in tasks:
        replicate = task.job
        if (data := (stored.get(task.name) or {}).get("data")) is None:
            continue
        present = digest(replicate.train, replicate.tests) if data.dtype.kind == "U" else replicate.checksums
        if not is_same(data.tolist(), present):
            raise stored.mismatch("simulate")


def _check_scores(stored: Checkpoint, tasks: Iterable[Task]) -> None:
    """Score the first stored data set again, by the quickest method, and raise if its scores have changed.

    A checkpoint of format 1 has no other record of which model it was made with.
    """
    for task in tasks:
        if (before := stored.get(task.name)) is None:
            continue
        problem = task.subject.problem
        plan = Plan(replace(problem, settings=replace(problem.settings, method="auto")), 1)
        now = run_replicate(plan, task.job)
        if before["nats"].shape != now["nats"].shape:
            raise stored.mismatch("grid or setting")
        differences = (before["nats"] - now["nats"])[before["trusted"] & now["trusted"]]
        if (np.abs(differences) > _SAME_SCORE).any():
            raise stored.mismatch("model, grid, simulate or log_normalizer")
        return


def _notes(data: xr.Dataset) -> list[str]:
    """Return a note that names the criteria that were never reliable, if there are any."""
    notes = []
    never = [str(name) for name in data["criterion"].to_numpy() if not data["trusted"].sel(criterion=name).any()]
    if never and data.sizes["dataset"]:
        notes.append(f"Never reliable here: {', '.join(never)}. select_prior on one data set gives the reason.")
    return notes


def _reference_row(reference: Any, space: Space) -> int:
    """The row that ``reference`` names. By default that of the current prior, or else the middle one."""
    count = len(space.candidates)
    if reference is None:
        current = _row_with(space.current.row, space) if space.current else None
        return count // 2 if current is None else current
    if isinstance(reference, int | np.integer) and 0 <= reference < count:
        return int(reference)
    if isinstance(reference, Mapping):
        with building():
            values = {key: space.source.align(key, value) for key, value in reference.items()}
        if (row := _row_with(values, space)) is not None:
            return row
    raise ValueError(f"reference={reference!r} is not in the grid. Give a row number from 0 to {count - 1}.")


def _row_with(values: Mapping[str, Any], space: Space) -> int | None:
    """Return the first row of the grid that has these keys and values, or None."""
    for number, candidate in enumerate(space.candidates):
        if candidate.row.keys() == values.keys() and all(_is_same(candidate.row[key], values[key]) for key in values):
            return number
    return None


def _is_same(in_grid: Any, asked: Any) -> bool:
    if is_numeric(in_grid):
        return np.allclose(in_grid, asked, rtol=_RELATIVE_ROUNDING, atol=_ABSOLUTE_ROUNDING)
    if isinstance(in_grid, str):
        return in_grid == asked
    return in_grid is asked
