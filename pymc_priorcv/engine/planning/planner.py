"""The planner: from the question, the scores so far and the budget, to the next piece of work."""

from collections.abc import Callable, Sequence

import numpy as np

from pymc_priorcv.core import policy
from pymc_priorcv.model.candidate import Candidate

from . import fits, lattices
from .progress import Budget, FitProgress, Progress, Question
from .work import Assess, Finish, Promote, Work

Rule = Callable[[Question, Sequence[Progress], Budget], Work | None]

_GOLDEN = (np.sqrt(5) - 1) / 2


def next_work(question: Question, groups: Sequence[Progress], budget: Budget) -> Work | None:
    """Return the work that the first applicable rule asks for, or None when all is done."""
    for rule in RULES:
        if work := rule(question, groups, budget):
            return work
    return None


def working_set(members: Sequence[Candidate], always: Sequence[Candidate]) -> list[Candidate]:
    """Return the candidates of a group for which its points are placed.

    In a small group that is all of them. In a large one it is the two ends, an even sample, and those in ``always``.
    """
    if len(members) <= policy.WORKING:
        return list(members)
    # Golden-ratio steps spread evenly, and do not fall in step with the rows of a product grid.
    spread = (np.arange(policy.WORKING_SAMPLE) * _GOLDEN % 1 * len(members)).astype(int)
    places = {0, len(members) - 1, *spread.tolist()}
    return [candidate for place, candidate in enumerate(members) if place in places or candidate in always]


def assess(question: Question, groups: Sequence[Progress], budget: Budget) -> Work | None:
    """Ask to score the groups whose scores are out of date.

    A search skips this for groups of draws, whose fits it places by their importance weights alone.
    """
    stale = [
        number
        for number, group in enumerate(groups)
        if group.scores is None and (question.needs_scores or not isinstance(group, FitProgress))
    ]
    return Assess(stale) if stale else None


def finish(question: Question, groups: Sequence[Progress], budget: Budget) -> Work | None:
    """Ask to complete the scores of all the candidates, in the groups where that is still to do."""
    unfinished = [number for number, group in enumerate(groups) if group.rest is None]
    return Finish(unfinished) if unfinished and question.needs_scores else None


def promote(question: Question, groups: Sequence[Progress], budget: Budget) -> Work | None:
    """Ask to add candidates to a group's working set, so that points are placed for them too.

    They are the best of the other candidates, if it beats the working ones, and a sample of those that are untrusted.
    """
    for number, group in enumerate(groups):
        if not (group.scores and group.rest) or group.promotions >= policy.MAX_PROMOTIONS:
            continue
        rest = sorted(group.rest, key=lambda score: score.loss)
        doubted = [score for score in rest if score.status]
        chosen = doubted[:: max(1, len(doubted) // policy.PROMOTED)]
        if rest[0].loss < min(score.loss for score in group.scores) - policy.REGRET:
            chosen.insert(0, rest[0])
        if chosen:
            return Promote(number, list(dict.fromkeys(score.candidate for score in chosen)))
    return None


#: In order of priority. Points are first placed to cover every candidate, then to cover what its score leaves out,
#: and last to cut the error.
RULES: list[Rule] = [
    fits.first_anchors,
    fits.cover,
    fits.add_wanted,
    assess,
    fits.serve,
    fits.integrate_own,
    fits.repair,
    fits.break_ties,
    lattices.cover,
    lattices.cover_unsampled,
    lattices.follow_ridges,
    lattices.double,
    finish,
    promote,
]
