"""Lay scores out as one labelled dataset: all that tables, verdicts, plots and files need.

docs/api.md describes its variables, since it is also the format of a saved result.
"""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr

from ..criteria import Criterion, Scale
from ..grid import Grid, is_numeric
from ..model.candidate import Candidate
from ..model.editing import distributions
from ..problem import Problem
from ..scoring.scores import Scores
from .evaluation import winner


def nats_per_score(problem: Problem, criterion: Criterion) -> float:
    """Scores are means over what is predicted, except for those that are totals."""
    sizes = {Scale.UNITS: problem.observations.count, Scale.TEST_POINTS: problem.tested, Scale.TOTAL: 1}
    sizes[Scale.FOLDS] = len(problem.splits.tested) if problem.scheme else 0
    return float(sizes[criterion.scale])


def assemble(
    problem: Problem, rows: Sequence[Candidate], scores: Scores, grid: Grid, fits: int, head_start: float = 0.0
) -> xr.Dataset:
    """One entry for each of ``rows``, which the grid describes, and a last one for any current prior."""
    criterion, observations, criteria = problem.settings.criterion, problem.observations, problem.settings.columns
    index = problem.places([*rows, *([problem.current] if problem.current else [])])
    in_grid, column = np.arange(len(index)) < len(rows), scores.columns[criterion]
    nats, reliable = column.nats[index], column.trusted[index]
    best = winner(nats, reliable, in_grid, head_start)

    scheme = problem.scheme if criterion.scale is Scale.FOLDS else None
    clustering = (scheme.clusters, scheme.horizon) if scheme else (None, 0)
    scale = [nats_per_score(problem, c) for c in criteria]
    one, two = ("candidate",), ("candidate", "criterion")
    variables: dict[str, Any] = {
        "score": (two, np.transpose([scores.columns[c].nats[index] for c in criteria]) / scale),
        "trusted": (two, np.transpose([scores.columns[c].trusted[index] for c in criteria])),
        "nats_per_score": ("criterion", scale),
        "elpd_diff": (one, nats[best] - nats),
        "dse": (one, column.dse(index[best], *clustering)[index]),
        "mcse": (one, np.where(reliable, column.mcse(index[best])[index], np.nan)),
        "reliable": (one, reliable),
        "problem": (one, np.array([str(column.status[i] or "") for i in index], dtype=object)),
        "in_grid": (one, in_grid),
        "prior": (one, index),
    }
    coords: dict[str, Any] = {"criterion": [c.name for c in criteria]}
    _add_grid(variables, coords, grid, problem.current)
    if column.pointwise is not None:
        variables["pointwise"] = (("candidate", "unit"), column.pointwise[index])
        labels = [f"holdout[{i}]" for i in range(problem.tested)]
        labels = labels if criterion.scale is Scale.TEST_POINTS else list(observations.labels)
        coords["unit"] = np.array(labels, dtype=object)
    if scheme and column.pointwise is not None:
        coords["unit"] = np.array(observations.layout.labels, dtype=object)[scheme.splits.tested]
        variables |= {"fold": ("unit", scheme.splits.fold_of), "cluster": ("unit", scheme.clusters)}
        variables |= {} if scheme.times is None else {"time": ("unit", scheme.times)}
    entries = observations.layout.entries
    dataset = xr.Dataset(variables, coords).merge(scores.details.isel(candidate=index, missing_dims="ignore"))
    return dataset.assign_attrs(
        criterion=criterion.name,
        method=scores.details.attrs.get("method", problem.settings.method),
        asked=" ".join(c.name for c in problem.settings.asked),
        best=best,
        units=observations.count,
        unit_noun=observations.noun,
        tested=problem.tested,
        folds=scheme.splits.count if scheme else 0,
        horizon=clustering[1],
        start=scheme.future.start if scheme and scheme.future else 0,
        shape=json.dumps(entries[0].shape if len(entries) == 1 else [observations.layout.size]),
        fits=fits,
        center=best,
        tuned=0,
    )


def _add_grid(variables: dict[str, Any], coords: dict[str, Any], grid: Grid, current: Candidate | None) -> None:
    labels: dict[int, str] = {}

    def text(value: Any) -> str:
        if is_numeric(value) or isinstance(value, str | bool | None):
            return json.dumps(value.tolist() if isinstance(value, np.ndarray) else value)
        if id(value) not in labels:
            labels[id(value)] = json.dumps(distributions.label(value))
        return labels[id(value)]

    values = [[text(row[key]) for key in grid.keys] for row in grid.rows]
    positions, names = [axis.positions for axis in grid.axes], [axis.labels for axis in grid.axes]
    if current:
        values.append([text(current.row.get(key, "current")) for key in grid.keys])
        positions = [np.r_[axis.positions, axis.current] for axis in grid.axes]
        names = [[*axis.labels, "current"] for axis in grid.axes]
    variables["value"] = (("candidate", "key"), np.array(values, dtype=object))
    variables["position"] = (("candidate", "axis"), np.reshape(positions, (len(grid.axes), len(values))).T)
    variables["label"] = (("candidate", "axis"), np.array(names, dtype=object).reshape(len(grid.axes), len(values)).T)
    coords |= {"key": grid.keys, "axis": [axis.name for axis in grid.axes]}
