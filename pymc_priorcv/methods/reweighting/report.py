"""Gather the candidates' scores into columns, with what a user should know about the fits."""

from collections.abc import Sequence

import numpy as np

from ... import policy
from ...criteria import CV, FREE_ENERGY, Criterion, Need, Scale
from ...errors import counted, listing
from ...problem import Problem
from ...sampling.fit import Fit
from ...sampling.history import History
from ...scoring.scores import Column, Scores, diagnostic_details, estimate_details, path_details, stacked
from ...status import Reason, Status
from .scoring import Score


def report(problem: Problem, scores: Sequence[Score], fits: Sequence[Fit]) -> Scores:
    """``scores`` follow the problem's candidates, and ``fits`` are those in use."""
    details = diagnostic_details([s.diagnostics for s in scores]).merge(path_details([s.path for s in scores]))
    details = details.merge(estimate_details(problem, [s.summary for s in scores]))
    if problem.observations.count < 2:
        details["training_loss"] *= np.nan
    alone = len({c.block for c in problem.rows}) == len({c.key for c in problem.rows}) > 1
    grid = [score for score, contends in zip(scores, problem.contending) if contends]
    impossible = next((s.impossible for s in scores if s.impossible), None)
    return Scores(
        {criterion: _column(problem, scores, criterion) for criterion in problem.settings.columns_with(Need.POSTERIOR)},
        details.assign_attrs(method="refit" if alone else problem.settings.method),
        _notes(problem, grid, fits),
        [f"generalization is not finite: {impossible}."] if impossible else [],
    )


def _column(problem: Problem, scores: Sequence[Score], criterion: Criterion) -> Column:
    applies = problem.observations.count > 1 or criterion.scale is not Scale.UNITS
    nats = np.array([s.totals.get(criterion, np.nan) if applies else np.nan for s in scores])
    if criterion is not problem.settings.target:
        return Column(nats, [_status(score, criterion, total) for score, total in zip(scores, nats)])
    return Column(nats, [s.status for s in scores], [s.error for s in scores], stacked([s.pointwise for s in scores]))


def _status(score: Score, criterion: Criterion, total: float) -> Status:
    """The status under a criterion on which no fits were spent."""
    if not score.covered:
        return score.status
    if score.heavy and criterion.leaves_out:
        return score.tail_doubt(History())
    if criterion is CV and score.fold_doubt:
        return score.fold_doubt
    return None if np.isfinite(total) else Reason.UNDEFINED(criterion.name)


def _notes(problem: Problem, grid: Sequence[Score], fits: Sequence[Fit]) -> list[str]:
    settings, labels, notes = problem.settings, problem.observations.labels, []
    if (blocks := len({c.block for c in problem.rows})) > 1:
        notes.append(
            "The swept values reach the likelihood or move a support, so a ratio of priors does not connect them: "
            f"they were fitted in {blocks} separate sets."
        )
    if left := sorted({fit.state.fold.unit for fit in fits if fit.state.fold.unit is not None}):
        notes.append(f"High Pareto k was repaired by fits without {listing(labels[i] for i in left)}.")
    heavy = sorted({unit for score in grid for unit in score.heavy})
    if heavy and not settings.target.leaves_out and len(labels) > 1:
        notes.append(
            f"loo and iscv are inaccurate for {listing(labels[i] for i in heavy)}, whose Pareto k is "
            "high. They are repaired only under criterion='loo'."
        )
    if divergences := sum(fit.divergences for fit in fits):
        notes.append(
            f"The fits in use had {counted(divergences, 'divergence')}. A higher target_accept may remove them."
        )
    if (rhat := max(s.diagnostics.get("rhat", 1) for s in grid)) > policy.RHAT_NOTE:
        notes.append(f"R-hat reaches {rhat:.3f} in the fits in use. More draws would lower it.")
    bridged = [s for s in grid if s.covered and np.isfinite(s.totals.get(FREE_ENERGY, np.nan))]
    if errors := [s.diagnostics["free_energy_mcse"] for s in bridged]:
        notes.append(
            f"The level of free_energy, from bridge sampling, has a Monte Carlo error of up to {max(errors):.2g} nats."
        )
    return notes
