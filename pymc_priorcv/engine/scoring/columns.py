"""Gather the candidates' scores into columns, and their details into a dataset."""

from collections.abc import Mapping, Sequence

import numpy as np
import xarray as xr

from pymc_priorcv.core import policy
from pymc_priorcv.core.criteria import Criterion, MeanOver, Need
from pymc_priorcv.core.status import Reason
from pymc_priorcv.engine.problem import Problem
from pymc_priorcv.numerics.moves import MOVES
from pymc_priorcv.numerics.summaries import STATISTICS

from .assessment import Score
from .gains import gain_error
from .scores import Column, Path, Scores


def gathered(problem: Problem, scores: Sequence[Score]) -> Scores:
    """Gather the candidates' scores into a column for each criterion, and a dataset of details.

    ``scores`` are completed, and in the order of the problem's candidates.
    """
    details = xr.merge(
        [
            _diagnostics([score.diagnostics for score in scores]),
            _paths([score.path for score in scores]),
            _estimates(problem, [score.summary for score in scores]),
        ]
    )
    if problem.goal.compares_with_current:
        details = details.assign(_against_current(problem, scores))
    if problem.observations.count < 2:
        details["training_loss"] *= np.nan
    columns = {c: _column(problem, scores, c) for c in problem.settings.columns_with(Need.POSTERIOR)}
    impossible = next((score.impossible for score in scores if score.impossible), None)
    warnings = [f"generalization is not finite: {impossible}."] if impossible else []
    return Scores(columns, details, warnings=warnings, sample=scores[0].sample, first=scores[0])


def _column(problem: Problem, scores: Sequence[Score], criterion: Criterion) -> Column:
    """Return one criterion's column. Only the target's has errors and pointwise losses."""
    if criterion.mean_over is MeanOver.UNITS and problem.observations.count < 2:
        return Column(np.full(len(scores), np.nan), [Reason.ONE_TERM()] * len(scores))
    nats = np.array([score.totals.get(criterion, np.nan) for score in scores])
    status = [score.status_under(criterion) for score in scores]
    if criterion is not problem.settings.target:
        return Column(nats, status)
    return Column(nats, status, [score.error for score in scores], _stacked([score.pointwise for score in scores]))


def _against_current(problem: Problem, scores: Sequence[Score]) -> dict[str, tuple]:
    """Return the errors of each candidate's gain over the current prior, and of the changes in its estimates."""
    assert problem.current is not None
    current, basis = scores[problem.places([problem.current])[0]], problem.settings.target.basis
    variables: dict[str, tuple] = {"gain_mcse": ("candidate", [gain_error(score, current, basis) for score in scores])}
    if problem.quantities:
        blank = np.full((len(problem.quantities.owners), len(MOVES)), np.nan)
        errors = [blank if score.move_errors is None else score.move_errors for score in scores]
        variables["move_mcse"] = (("candidate", "quantity", "move"), errors)
    return variables


def _stacked(rows: Sequence[np.ndarray | None]) -> np.ndarray | None:
    """The rows as one array, with NaN for those that are missing, or None if all are."""
    present = [row for row in rows if row is not None]
    if not present:
        return None
    blank = np.full(present[0].shape, np.nan)
    return np.array([blank if row is None else row for row in rows])


def _diagnostics(rows: Sequence[Mapping[str, float]]) -> xr.Dataset:
    """Each candidate's diagnostics, and NaN for those that it lacks."""
    names = dict.fromkeys(["training_loss", *(name for row in rows for name in row)])
    return xr.Dataset({name: ("candidate", [float(row.get(name, np.nan)) for row in rows]) for name in names})


def _paths(paths: Sequence[Path | None]) -> xr.Dataset:
    """Each candidate's posterior means and standard deviations, and NaN for parameters that it lacks."""
    layouts = {id(path[0]): path[0] for path in paths if path}
    names = list(dict.fromkeys(name for labels in layouts.values() for name in labels))
    names = names[: policy.MAX_PATHS // len(paths)]
    # Parameters past the limit go to one further column, which is dropped.
    column = {name: place for place, name in enumerate(names)}
    columns = {key: np.array([column.get(name, len(names)) for name in labels]) for key, labels in layouts.items()}
    means, sds = np.full((2, len(paths), len(names) + 1), np.nan)
    for row, path in enumerate(paths):
        if path:
            labels, mean, sd = path
            means[row, columns[id(labels)]], sds[row, columns[id(labels)]] = mean, sd
    dims = ("candidate", "parameter")
    variables = {"posterior_mean": (dims, means[:, :-1]), "posterior_sd": (dims, sds[:, :-1])}
    return xr.Dataset(variables, {"parameter": np.array(names, dtype=object)})


def _estimates(problem: Problem, rows: Sequence[np.ndarray | None]) -> xr.Dataset:
    """Each candidate's summaries, and NaN for those that it lacks."""
    if problem.quantities is None or not problem.quantities.owners:
        return xr.Dataset()
    owners = problem.quantities.owners
    blank = np.full((len(owners), len(STATISTICS)), np.nan)
    variables = {
        "estimate": (("candidate", "quantity", "statistic"), [blank if row is None else row for row in rows]),
        "owner": ("quantity", np.array(list(owners.values()), dtype=object)),
        "null": ("quantity", problem.quantities.null),
        "threshold": ("quantity", problem.quantities.threshold),
        "ci_prob": ((), problem.settings.ci_prob),
    }
    return xr.Dataset(variables, {"quantity": np.array(list(owners), dtype=object), "statistic": list(STATISTICS)})
