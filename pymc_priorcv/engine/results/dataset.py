"""Lay scores out as one labelled dataset: all that tables, verdicts, plots and files need.

docs/reference/files.md describes its variables, since it is also the format of a saved result.
"""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr

from pymc_priorcv.core.criteria import Criterion, MeanOver
from pymc_priorcv.core.grid import Grid, Row, is_numeric
from pymc_priorcv.engine.evaluator import winner
from pymc_priorcv.engine.problem import Problem
from pymc_priorcv.engine.scoring.scores import Scores
from pymc_priorcv.engine.targets.schemes import Scheme
from pymc_priorcv.model.candidate import Candidate
from pymc_priorcv.model.editing import distributions

from .scope import scope

#: By name, as ``xr.Dataset`` takes them: (dimensions, values), or the labels of the dimension of that name.
Variables = dict[str, Any]
#: The details that are read only to compare with the current prior. No result keeps them.
FOR_FINDINGS = ("log_evidence", "log_evidence_mcse", "gain_mcse", "move_mcse")


def nats_per_score(problem: Problem, criterion: Criterion) -> float:
    """Return the divisor that turns a criterion's total in nats into its reported score.

    It is the number of things predicted, or 1 for a criterion that is reported as a total.
    """
    if criterion.mean_over is MeanOver.UNITS:
        return float(problem.observations.count)
    if criterion.mean_over is MeanOver.TEST_POINTS:
        return float(problem.tested)
    if criterion.mean_over is MeanOver.FOLDS:
        return float(len(problem.splits.first_tests)) if problem.scheme else 0.0
    return 1.0


def assemble(
    problem: Problem, rows: Sequence[Candidate], scores: Scores, grid: Grid, fits: int, head_start: float = 0.0
) -> xr.Dataset:
    """Build the result's dataset from the scores, and pick the winner.

    It has one entry for each of ``rows``, which the grid describes, and a last one for any current prior. The first row
    is the best unless another leads it by more than ``head_start`` nats.
    """
    settings, observations = problem.settings, problem.observations
    # For each entry, the place of its prior among those that were scored.
    index = problem.places([*rows, problem.current] if problem.current else rows)
    in_grid = np.arange(len(index)) < len(rows)
    column = scores.columns[settings.criterion]
    nats, reliable = column.nats[index], column.trusted[index]
    best = winner(nats, reliable, in_grid, head_start)

    # Folds shape the errors and the pointwise scores only where they do the ranking.
    scheme = problem.scheme if settings.criterion.mean_over is MeanOver.FOLDS else None
    clusters, horizon = (scheme.clusters, scheme.horizon) if scheme else (None, 0)
    comparison = {
        "elpd_diff": nats[best] - nats,
        "dse": column.dse(index[best], clusters, horizon)[index],
        "mcse": np.where(reliable, column.mcse(index[best])[index], np.nan),
        "reliable": reliable,
        "problem": _texts([str(column.status[place] or "") for place in index]),
        "in_grid": in_grid,
        "prior": index,
    }
    variables = _criteria(problem, scores, index)
    variables |= {name: ("candidate", values) for name, values in comparison.items()}
    variables |= _grid(grid, problem.current)
    if column.pointwise is not None:
        variables["pointwise"] = (("candidate", "unit"), column.pointwise[index])
        variables |= _tests_in_folds(problem, scheme) if scheme else _units(problem)

    details = scores.details.isel(candidate=index, missing_dims="ignore")
    entries = observations.layout.entries
    attributes = {
        "criterion": settings.criterion.name,
        "method": scores.details.attrs.get("method", settings.by_sampling().method),
        "asked": " ".join(criterion.name for criterion in settings.asked),
        "best": best,
        "units": observations.count,
        "unit_noun": observations.noun,
        "scope": scope(problem),
        "tested": problem.tested,
        "folds": scheme.splits.count if scheme else 0,
        "tests": len(scheme.splits.tested) if scheme else 0,
        "horizon": horizon,
        "start": scheme.future.start if scheme and scheme.future else 0,
        "shape": json.dumps(entries[0].shape if len(entries) == 1 else [observations.layout.size]),
        "fits": fits,
        "center": best,
        "tuned": 0,
    }
    return xr.Dataset(variables).merge(details).assign_attrs(attributes)


def _criteria(problem: Problem, scores: Scores, index: np.ndarray) -> Variables:
    """Return the variables that hold each candidate's score under each criterion, and whether it is trusted.

    An untrusted score is NaN, except in the ranking column, whose rows are marked as unreliable, and in those of the
    expansion, which are exact as formulas.
    """
    criteria = problem.settings.columns
    columns = [scores.columns[criterion] for criterion in criteria]
    factors = [nats_per_score(problem, criterion) for criterion in criteria]
    totals = [
        np.where(
            column.trusted | (criterion is problem.settings.criterion or criterion.asymptotic), column.nats, np.nan
        )
        for criterion, column in zip(criteria, columns)
    ]
    return {
        "criterion": [criterion.name for criterion in criteria],
        "score": (("candidate", "criterion"), np.transpose(totals)[index] / factors),
        "trusted": (("candidate", "criterion"), np.transpose([column.trusted[index] for column in columns])),
        "nats_per_score": ("criterion", factors),
    }


def _units(problem: Problem) -> Variables:
    """Return the label of each pointwise score: a held-out point, an observation or a group."""
    if problem.settings.criterion.mean_over is MeanOver.TEST_POINTS:
        return {"unit": _texts([f"holdout[{number}]" for number in range(problem.tested)])}
    return {"unit": _texts(list(problem.observations.labels))}


def _tests_in_folds(problem: Problem, scheme: Scheme) -> Variables:
    """Each tested observation's label, first fold and cluster, and for a forecast its time."""
    first = scheme.splits.first_tests
    variables: Variables = {
        "unit": _texts(problem.observations.layout.labels)[scheme.splits.tested[first]],
        "fold": ("unit", scheme.splits.fold_of[first]),
        "cluster": ("unit", scheme.clusters),
    }
    if scheme.times is not None:
        variables["time"] = ("unit", scheme.times)
    return variables


def _grid(grid: Grid, current: Candidate | None) -> Variables:
    """Each candidate's values as JSON, and its position and label along each axis."""
    rows = list(grid.rows)
    positions = [axis.positions for axis in grid.axes]
    labels = [axis.labels for axis in grid.axes]
    if current:
        rows.append({key: current.row.get(key, "current") for key in grid.keys})
        positions = [np.append(axis.positions, axis.current) for axis in grid.axes]
        labels = [[*axis.labels, "current"] for axis in grid.axes]
    # The shape is spelt out for a grid without axes.
    shape = (len(grid.axes), len(rows))
    return {
        "key": grid.keys,
        "axis": [axis.name for axis in grid.axes],
        "value": (("candidate", "key"), _values_as_json(rows, grid.keys)),
        "position": (("candidate", "axis"), np.reshape(positions, shape).T),
        "label": (("candidate", "axis"), _texts(labels).reshape(shape).T),
    }


def _values_as_json(rows: Sequence[Row], keys: Sequence[str]) -> np.ndarray:
    """Return the grid's values as JSON texts, shaped (rows, keys).

    A distribution or other object is given by its label, which is slow to make and so made once.
    """
    labels: dict[int, str] = {}

    def as_json(value: Any) -> str:
        if is_numeric(value) or isinstance(value, str | bool | None):
            return json.dumps(value.tolist() if isinstance(value, np.ndarray) else value)
        if id(value) not in labels:
            labels[id(value)] = json.dumps(distributions.label(value))
        return labels[id(value)]

    return _texts([[as_json(row[key]) for key in keys] for row in rows])


def _texts(texts: Any) -> np.ndarray:
    """An array of strings of any length."""
    return np.array(texts, dtype=object)
