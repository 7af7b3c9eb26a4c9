"""Lay an outcome out as one labelled dataset: all that tables, verdicts, plots and files need.

docs/api.md describes its variables, since it is also the format of a saved result.
"""

import json
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr

from ..errors import counted
from ..grid import Grid, is_numeric
from ..model.candidate import Candidate, describe
from ..model.density.observations import Observations
from ..model.editing import distributions
from ..settings import ASYMPTOTIC, Settings
from .outcome import Outcome

#: Posterior paths are kept for this many candidates times parameters.
_MAX_PATHS = 2_000_000


def search_tolerance(hyperparameters: int) -> float:
    """A search's optimum stands unless a point on its profiles is better by this many nats."""
    return 0.01 * hyperparameters**0.5


def nats_per_score(criteria: Sequence[str], observations: Observations, tested: int) -> list[float]:
    """Scores are means over what is predicted, except the free energy, which is a total."""
    sizes = {"free_energy": 1, "generalization": tested}
    return [float(sizes.get(name, observations.count)) for name in criteria]


def assemble(
    outcome: Outcome,
    grid: Grid,
    rows: Sequence[Candidate],
    current: Candidate | None,
    settings: Settings,
    fits: int,
    searched: bool,
    tested: int,
) -> xr.Dataset:
    """One entry per row of the grid, and a last one for the current prior if there is one.

    After a search, the first row is its optimum. ``tested`` counts the held-out points.
    """
    criterion, observations = settings.criterion, rows[0].density.observations
    index = outcome.places([*rows, *([current] if current else [])])
    in_grid = np.arange(len(index)) < len(rows)
    problems = np.array(outcome.problems[criterion], dtype=object)[index]
    nats = outcome.nats[criterion][index]
    reliable = (problems == "") & np.isfinite(nats)
    eligible = reliable & in_grid if (reliable & in_grid).any() else in_grid & np.isfinite(nats)
    best = int(np.where(eligible, nats, np.inf).argmin())
    if searched and reliable[0] and nats[0] <= nats[best] + search_tolerance(len(grid.axes)):
        best = 0
    dse, mcse = (x[index] for x in outcome.errors(criterion, index[best]))

    scale = dict(zip(settings.columns, nats_per_score(settings.columns, observations, tested)))
    one, two = ("candidate",), ("candidate", "criterion")
    variables: dict[str, Any] = {
        "score": (two, np.transpose([outcome.nats[name][index] / scale[name] for name in scale])),
        "trusted": (two, np.transpose([outcome.trusted(name)[index] for name in scale])),
        "nats_per_score": ("criterion", list(scale.values())),
        "elpd_diff": (one, nats[best] - nats),
        "dse": (one, dse),
        "mcse": (one, np.where(reliable, mcse, np.nan)),
        "reliable": (one, reliable),
        "problem": (one, problems),
        "in_grid": (one, in_grid),
        "prior": (one, index),
    }
    coords: dict[str, Any] = {"criterion": list(scale)}
    _add_grid(variables, coords, grid, current)
    if outcome.scores:
        _add_sampled(variables, coords, outcome, index, criterion)
        coords["unit"] = _unit_labels(criterion, observations.labels, variables)
    dataset = xr.Dataset(variables, {name: value for name, value in coords.items() if value is not None})
    if outcome.asymptotics and "waicr" in outcome.prior_terms:
        terms = outcome.prior_terms["waicr"]
        dataset = dataset.assign(shift=(one, terms.shift[index]), curvature=(one, terms.curvature[index]))
        dataset = dataset.merge(outcome.asymptotics.tensors)
    alone = settings.sampling and len({c.block for c in rows}) == len({c.key for c in rows}) > 1
    return dataset.assign_attrs(
        criterion=criterion,
        method="refit" if alone else settings.method,
        best=best,
        units=observations.count,
        unit_noun=observations.noun,
        tested=tested,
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
    variables["position"] = (("candidate", "axis"), np.transpose(positions))
    variables["label"] = (("candidate", "axis"), np.array(names, dtype=object).T)
    coords |= {"key": grid.keys, "axis": [axis.name for axis in grid.axes]}


def _add_sampled(
    variables: dict[str, Any], coords: dict[str, Any], outcome: Outcome, index: np.ndarray, criterion: str
) -> None:
    scores = [outcome.scores[i] for i in index]
    for name in dict.fromkeys(name for score in scores for name in score.diagnostics):
        variables[name] = ("candidate", np.array([s.diagnostics.get(name, np.nan) for s in scores], dtype=float))
    variables["training_loss"] = ("candidate", outcome.nats["training"][index])
    sizes = {len(score.pointwise) for score in scores if score.pointwise is not None}
    if sizes and criterion not in ASYMPTOTIC:
        blank = np.full(max(sizes), np.nan)
        variables["pointwise"] = (
            ("candidate", "unit"),
            np.array([blank if s.pointwise is None else s.pointwise for s in scores]),
        )
    layouts = {id(s.paths[0]): s.paths[0] for s in scores if s.paths}
    names = list(dict.fromkeys(name for labels in layouts.values() for name in labels))[: _MAX_PATHS // len(scores)]
    column = {name: i for i, name in enumerate(names)}
    places = {key: np.array([column.get(name, len(names)) for name in labels]) for key, labels in layouts.items()}
    paths = np.full((2, len(scores), len(names) + 1), np.nan)
    for row, score in enumerate(scores):
        if score.paths:
            paths[:, row, places[id(score.paths[0])]] = score.paths[1:]
    variables["posterior_mean"] = (("candidate", "parameter"), paths[0, :, :-1])
    variables["posterior_sd"] = (("candidate", "parameter"), paths[1, :, :-1])
    coords["parameter"] = np.array(names, dtype=object)


def _unit_labels(criterion: str, labels: Sequence[str], variables: dict[str, Any]) -> Any:
    if "pointwise" not in variables:
        return None
    size = variables["pointwise"][1].shape[1]
    return np.array([f"holdout[{i}]" for i in range(size)] if criterion == "generalization" else labels, dtype=object)


def unreliable(dataset: xr.Dataset, rows: Sequence[Candidate]) -> list[str]:
    """A message, if any candidates of the grid are unreliable, with the commonest reasons."""
    problems = dataset["problem"].to_numpy()[: len(rows)]
    common = Counter(problem for problem in problems if problem).most_common()
    messages = []
    for problem, count in common[:4]:
        hit = [rows[i] for i in np.flatnonzero(problems == problem).tolist()]
        shown = " | ".join(describe(c.row) for c in hit[:2]) + (" | …" if count > 2 else "")
        messages.append(f"{counted(count, 'candidate')} ({shown}): {problem}")
    if len(common) > 4:
        messages.append(f"{counted(sum(count for _, count in common[4:]), 'other')}: see diagnostics")
    return [f"Unreliable, and so unable to win: {'; '.join(messages)}."] if messages else []
