"""What a user should know about a result, whichever method scored it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pymc_priorcv.core import policy
from pymc_priorcv.core.criteria import DIC, FREE_ENERGY, WAIC
from pymc_priorcv.core.errors import counted, listing
from pymc_priorcv.core.status import Reason
from pymc_priorcv.engine.problem import Problem
from pymc_priorcv.engine.scoring.scores import Scores
from pymc_priorcv.model.candidate import Candidate, describe

#: A message names this many candidates that have no free energy.
_NAMED_WITHOUT_EVIDENCE = 3
#: The message on unreliable candidates gives this many reasons, each with this many of its candidates.
_REASONS, _NAMED_PER_REASON = 4, 2


def model_notes(problem: Problem, scores: Scores) -> list[str]:
    """Return the notes that say why values are NaN, and what the scores do and do not measure."""
    if not problem.settings.needs_posterior:
        return []
    notes = _on_evidence(problem, scores) if FREE_ENERGY in problem.settings.columns else []
    if problem.observations.count < 2:
        return ["The pointwise criteria are NaN: the likelihood is a single joint term.", *notes]
    notes += _on_likelihood(problem)
    notes += _on_folds(problem)
    notes += _on_estimates(problem, scores)
    notes += _on_waic(problem, scores)
    return notes


def _on_evidence(problem: Problem, scores: Scores) -> list[str]:
    """Return notes on the free energy: for which candidates it is NaN and why, and what it covers."""
    grid = [candidate for candidate, contends in zip(problem.candidates, problem.contending) if contends]
    doubts = [doubt for _, doubt in map(problem.log_integral, grid)]
    notes = []
    for doubt, affected in _by_reason(grid, doubts).items():
        where = ""
        if len(affected) < len(grid):
            where = f" for {listing((describe(candidate.row) for candidate in affected), _NAMED_WITHOUT_EVIDENCE)}"
        note = FREE_ENERGY.note(f"NaN{where}: {doubt}.")
        if not problem.settings.log_normalizer and doubt.reason is not Reason.CIRCULAR:
            note += " If it is proper, give log_normalizer."
        notes.append(note)

    terms = grid[0].variant.terms
    has_unscored_data = any(variable.name in terms.priors for variable in terms.model.observed_RVs)
    if has_unscored_data and scores.columns[FREE_ENERGY].trusted.any():
        notes.append("free_energy covers every observed variable, including those outside var_names.")
    if problem.settings.criterion is FREE_ENERGY:
        notes.append("dse is NaN: the free energy is not a sum over observations.")
    return notes


def _on_likelihood(problem: Problem) -> list[str]:
    """Return notes on joint terms that count as one observation, and on why DIC is NaN."""
    first = problem.contenders[0]
    observed = first.variant.terms.observed
    notes = []
    with_one_term = [entry.name for entry in problem.observations.layout.entries if entry.size == 1]
    joint = [name for name in with_one_term if name in observed and np.prod(observed[name][0].type.shape) > 1]
    if joint:
        notes.append(f"{listing(map(repr, joint))} is one joint term, and counts as a single observation.")
    if not first.density.smooth:
        notes.append(DIC.note("NaN: discrete or circular parameters have no usable posterior mean."))
    if not first.density.factorised:
        notes.append(DIC.note("NaN: the likelihood does not factorise."))
    return notes


def _on_folds(problem: Problem) -> list[str]:
    """Return a note if forecasts span too few horizons for ``dse`` to be accurate."""
    scheme = problem.scheme
    if not (scheme and scheme.future):
        return []
    periods = len(np.unique(scheme.clusters)) // scheme.future.horizon
    if periods >= policy.FEW_PERIODS:
        return []
    return [f"dse is rough, and may be too small: the tests span under {periods + 1} horizons."]


def _on_estimates(problem: Problem, scores: Scores) -> list[str]:
    """A note on the estimates that are withheld although their candidate is reliable."""
    if "estimate" not in scores.details:
        return []
    reliable = scores.columns[problem.settings.target].trusted
    withheld = scores.details["estimate"][reliable].isnull()
    has_no_interval = scores.details["threshold"].notnull() & withheld["statistic"].isin(["lower", "upper"])
    withheld = (withheld & ~has_no_interval).any(["candidate", "statistic"])
    names = dict.fromkeys(scores.details["owner"].to_numpy()[withheld])
    if not names:
        return []
    return [
        f"Some estimates of {listing(map(repr, names))} are NaN: the quantity is undefined at some draws, its "
        "tails are too heavy for a mean or an sd, it is too skewed for integration's interval, "
        "or its error is too large."
    ]


def _on_waic(problem: Problem, scores: Scores) -> list[str]:
    """Return a note if WAIC does the ranking and some pointwise variance of the log-likelihood is large."""
    if problem.settings.criterion is not WAIC or "waic_variance" not in scores.details:
        return []
    if not (scores.details["waic_variance"][problem.contending] > policy.WAIC_VARIANCE).any():
        return []
    return [
        f"Some pointwise variances exceed {policy.WAIC_VARIANCE}, so WAIC may stray from cross-validation. "
        "Prefer 'loo'."
    ]


def unreliable(problem: Problem, scores: Scores, rows: Sequence[Candidate] = ()) -> list[str]:
    """A message, if any candidates of the grid, or of these rows of it, are unreliable, with the commonest reasons."""
    status, rows = scores.columns[problem.settings.criterion].status, rows or problem.contenders
    by_reason = _by_reason(rows, [str(status[place] or "") for place in problem.places(rows)])
    if not by_reason:
        return []
    commonest_first = sorted(by_reason, key=lambda reason: -len(by_reason[reason]))

    parts = []
    for reason in commonest_first[:_REASONS]:
        affected = by_reason[reason]
        names = [describe(candidate.row) for candidate in affected[:_NAMED_PER_REASON]]
        if len(affected) > _NAMED_PER_REASON:
            names.append("…")
        parts.append(f"{counted(len(affected), 'candidate')} ({' | '.join(names)}): {reason}")
    if others := sum(len(by_reason[reason]) for reason in commonest_first[_REASONS:]):
        parts.append(f"{counted(others, 'other')}: see diagnostics")
    return [f"Unreliable, and so unable to win: {'; '.join(parts)}."]


def _by_reason(candidates: Sequence[Candidate], reasons: Sequence[Any]) -> dict[Any, list[Candidate]]:
    """The candidates that have a reason against them, grouped by it in order of appearance."""
    groups: dict[Any, list[Candidate]] = {}
    for candidate, reason in zip(candidates, reasons):
        if reason:
            groups.setdefault(reason, []).append(candidate)
    return groups
