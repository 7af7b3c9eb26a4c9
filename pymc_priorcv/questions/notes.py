"""What a user should know about a result, whichever method scored it."""

from collections import Counter

import numpy as np

from .. import policy
from ..criteria import DIC, FREE_ENERGY, WAIC
from ..errors import counted, listing
from ..model.candidate import describe
from ..problem import Problem
from ..scoring.scores import Scores
from ..status import Reason


def model_notes(problem: Problem, scores: Scores) -> list[str]:
    settings, observations, first = problem.settings, problem.observations, problem.rows[0]
    if not settings.sampling:
        return []
    notes = _evidence_notes(problem, scores) if FREE_ENERGY in settings.columns else []
    if observations.count < 2:
        return ["The pointwise criteria are NaN: the likelihood is a single joint term.", *notes]
    data = first.variant.terms.observed
    singles = [item.name for item in observations.layout.entries if item.size == 1 and item.name in data]
    if joint := [name for name in singles if np.prod(data[name][0].type.shape) > 1]:
        notes.append(f"{listing(map(repr, joint))} is one joint term, and counts as a single observation.")
    if not first.density.smooth:
        notes.append(DIC.note("NaN: discrete or circular parameters have no usable posterior mean."))
    if not first.density.factorised:
        notes.append(DIC.note("NaN: the likelihood does not factorise."))
    others = [rv.name for rv in first.variant.terms.model.observed_RVs if rv.name not in data]
    if problem.scheme and others:
        notes.append(f"{listing(map(repr, others))} is outside var_names, so every fold trains on all of it.")
    if problem.scheme and (future := problem.scheme.future):
        caveat = " One that is made from the series' own recent values makes them look too good." * (future.horizon > 1)
        notes.append(f"Forecasts take each predictor's future values as known.{caveat}")
        if (periods := len(np.unique(problem.scheme.clusters)) // future.horizon) < policy.FEW_PERIODS:
            notes.append(f"dse is rough, and may be too small: the tests span under {periods + 1} horizons.")
    if "estimate" in scores.details:
        gaps = scores.details["estimate"].isnull().any("statistic")[scores.columns[settings.target].trusted]
        if names := list(dict.fromkeys(scores.details["owner"].to_numpy()[gaps.any("candidate")])):
            notes.append(
                f"Some estimates of {listing(map(repr, names))} are NaN: the quantity is undefined at some draws, its "
                "tails are too heavy for a mean or an sd, it is too skewed for integration's interval, "
                "or its error is too large."
            )
    variances = scores.details.get("waic_variance", np.zeros(len(problem.candidates)))
    if settings.criterion is WAIC and (variances[problem.contending] > policy.WAIC_VARIANCE).any():
        notes.append(
            f"Some pointwise variances exceed {policy.WAIC_VARIANCE}, so WAIC may stray from cross-validation. "
            "Prefer 'loo'."
        )
    return notes


def _evidence_notes(problem: Problem, scores: Scores) -> list[str]:
    grid = [c for c, contends in zip(problem.candidates, problem.contending) if contends]
    doubts, notes = [problem.log_integral(c)[1] for c in grid], []
    for doubt in dict.fromkeys(filter(None, doubts)):
        hit = [c for c, own in zip(grid, doubts) if own == doubt]
        where = "" if len(hit) == len(grid) else f" for {listing((describe(c.row) for c in hit), 3)}"
        mendable = not problem.settings.log_normalizer and doubt.reason is not Reason.CIRCULAR
        notes.append(FREE_ENERGY.note(f"NaN{where}: {doubt}.") + " If it is proper, give log_normalizer." * mendable)
    terms = grid[0].variant.terms
    if scores.columns[FREE_ENERGY].trusted.any() and any(rv.name in terms.priors for rv in terms.model.observed_RVs):
        notes.append("free_energy covers every observed variable, including those outside var_names.")
    if problem.settings.criterion is FREE_ENERGY:
        notes.append("dse is NaN: the free energy is not a sum over observations.")
    return notes


def unreliable(problem: Problem, scores: Scores) -> list[str]:
    """A message, if any candidates of the grid are unreliable, with the commonest reasons."""
    status = scores.columns[problem.settings.criterion].status
    texts = [str(status[i] or "") for i in problem.places(problem.rows)]
    common, messages = Counter(filter(None, texts)).most_common(), []
    for text, count in common[:4]:
        hit = [c for c, own in zip(problem.rows, texts) if own == text]
        shown = " | ".join(describe(c.row) for c in hit[:2]) + (" | …" if count > 2 else "")
        messages.append(f"{counted(count, 'candidate')} ({shown}): {text}")
    if len(common) > 4:
        messages.append(f"{counted(sum(count for _, count in common[4:]), 'other')}: see diagnostics")
    return [f"Unreliable, and so unable to win: {'; '.join(messages)}."] if messages else []
