"""The planner's rules for fits. Each rule returns the work that it asks for, or None.

An *anchor* is a fit of a candidate to all the data. A *repair* is a fit to part of the data, made where importance
sampling cannot leave out a unit or a fold. A unit is *hard* if the Pareto k of its leave-out weights is too high.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from scipy.stats import norm

from pymc_priorcv.core import policy
from pymc_priorcv.core.criteria import Basis
from pymc_priorcv.engine.points.draws.draws import heaviest_first
from pymc_priorcv.engine.sampling.fit import State
from pymc_priorcv.engine.sampling.history import History, Purpose
from pymc_priorcv.engine.scoring.assessment import Score
from pymc_priorcv.engine.scoring.gains import is_in_doubt
from pymc_priorcv.model.candidate import Candidate
from pymc_priorcv.model.folds import WHOLE, Fold
from pymc_priorcv.numerics.folds.splits import Splits

from .progress import Budget, FitProgress, Progress, Question
from .work import IntegrateOwn, RunFits, Weigh, Work

#: A candidate is given up if it needs more than this multiple of the fits that are left: one fit seldom covers more.
_HOPELESS = 2
#: A nested fold's fit also covers its neighbours, so this many are fitted at first, and one more in each round.
_FIRST_NESTED = 2
#: Other modes have most of a candidate's mass from this relative mass on.
_MOSTLY_ELSEWHERE = 0.5


def _fittable(groups: Sequence[Progress], budget: Budget) -> Iterator[tuple[int, FitProgress]]:
    """Yield the groups that are scored from draws and can be fitted, with their indices, while any fits are left."""
    for number, group in enumerate(groups):
        if budget.fits and isinstance(group, FitProgress) and group.fittable:
            yield number, group


def unanchored(history: History, candidates: Sequence[Candidate]) -> list[Candidate]:
    """Return the candidates that have had no anchor, or none if too many anchors were made or have failed."""
    charged = history.charged(Purpose.ANCHOR) + history.charged(Purpose.EXTRA)
    anchors = {state for state in charged if state.fold.whole}
    bad = [state for state, fault in history.tried.items() if fault and state.fold.whole]
    if len(anchors) >= policy.MAX_ANCHORS or len(bad) >= policy.MAX_BAD_ANCHORS:
        return []
    return [c for c in candidates if State(c) not in history.tried]


def first_anchors(question: Question, groups: Sequence[Progress], budget: Budget) -> Work | None:
    """Ask for an anchor at the middle candidate of each group in which no fit has been tried."""
    fresh = [group.working for _, group in _fittable(groups, budget) if not group.history.tried]
    return RunFits([State(working[len(working) // 2]) for working in fresh], Purpose.ANCHOR) if fresh else None


def cover(question: Question, groups: Sequence[Progress], budget: Budget) -> Work | None:
    """Before any scoring, ask for an anchor at the candidate with the fewest effective draws, if they are too few.

    This repeats until reweighting covers every working candidate. Where the effective sample sizes are out of date, it
    asks for those first.
    """
    unweighed = []
    for number, group in _fittable(groups, budget):
        untried = [] if group.assessed else unanchored(group.history, group.working)
        if not untried:
            continue
        if not group.history.fits:  # All fits so far were bad, so the two ends of the grid are tried in turn.
            end = untried[-1] if len(group.history.tried) % 2 else untried[0]
            return RunFits([State(end)], Purpose.ANCHOR)
        if group.uncovered is None:
            unweighed.append(number)
        elif sizes := {c: group.uncovered[c] for c in untried if c in group.uncovered}:
            return RunFits([State(min(sizes, key=sizes.__getitem__))], Purpose.ANCHOR)
    return Weigh(unweighed) if unweighed else None


def add_wanted(question: Question, groups: Sequence[Progress], budget: Budget) -> Work | None:
    """Ask for one further fit of each candidate in ``question.wanted``, within the budget of extra fits."""
    states = []
    for _, group in _fittable(groups, budget):
        made = group.history.charged(Purpose.ANCHOR) + group.history.charged(Purpose.EXTRA)
        wanted = [State(candidate) for candidate in group.working if candidate.key in question.wanted]
        states += [state for state in wanted if state not in made and not group.history.tried.get(state)]
    return RunFits(states[: budget.extras], Purpose.EXTRA) if states and budget.extras > 0 else None


def serve(question: Question, groups: Sequence[Progress], budget: Budget) -> Work | None:
    """After scoring, ask for an anchor at the candidate with the fewest effective draws of those in doubt.

    Scoring can find posterior mass that the importance weights alone cannot show.
    """
    for _, group in _fittable(groups, budget):
        sizes = {s.candidate: s.diagnostics.get("ess", 0) for s in group.scores or [] if _anchor_may_help(group, s)}
        if untried := unanchored(group.history, list(sizes)):
            return RunFits([State(min(untried, key=sizes.__getitem__))], Purpose.ANCHOR)
    return None


def _anchor_may_help(group: FitProgress, score: Score) -> bool:
    """Whether a fit of this candidate to all the data might remove the doubt about its score.

    It might if the draws do not cover its posterior. Under a conditional, an anchor is also the only way to cover the
    posteriors that leave data out.
    """
    if score.needs.covered:
        return not group.plain and bool(score.status)
    # No chain can be relied on to cross between modes, so few fits are spent on that.
    return score.needs.in_modes < _MOSTLY_ELSEWHERE or len(group.history.fits) < policy.FITS_ACROSS_MODES


def worth_mending(question: Question, groups: Sequence[Progress], scores: Sequence[Score]) -> list[Score]:
    """Return those of the scores that are worth more work.

    Where the goal has a threshold, they are those whose gain is in doubt, and with them the current prior's. Otherwise
    all are.
    """
    current = next((s for group in groups for s in group.scores or [] if s.candidate.key == question.current), None)
    if current is None:
        return list(scores)
    in_doubt = {s.candidate for group in groups for s in group.scores or [] if _may_be_decided(question, s, current)}
    return [score for score in scores if score.candidate in in_doubt or (in_doubt and score is current)]


def _may_be_decided(question: Question, score: Score, current: Score) -> bool:
    """Whether work on left-out data could decide if this candidate's gain exceeds the threshold.

    It cannot help a candidate whose own posterior is not covered, or that the data reject.
    """
    log_bayes_factor = score.diagnostics.get("log_evidence", np.nan) - current.diagnostics.get("log_evidence", np.nan)
    if score.doubts.get(Basis.POSTERIOR) or log_bayes_factor < -policy.CONFLICT:
        return False
    return is_in_doubt(score, current, question.basis, question.threshold)


def integrate_own(question: Question, groups: Sequence[Progress], budget: Budget) -> Work | None:
    """Ask to integrate out the parameters that each hard unit has to itself. This precedes fits without it."""
    if not question.integrates_own or question.basis is not Basis.LEAVE_OUT:
        return None
    for number, group in enumerate(groups):
        if not (isinstance(group, FitProgress) and group.plain and len(group.offered) < policy.OWN_ROUNDS):
            continue
        heavy: dict[int, float] = {}
        for score in worth_mending(question, groups, group.scores or []):
            heavy |= {unit: max(k, heavy.get(unit, 0)) for unit, k in score.needs.heavy.items()}
        known = group.offered[-1] if group.offered else []
        if new := [unit for unit in heaviest_first(heavy) if unit not in known]:
            return IntegrateOwn(number, [*known, *new])
    return None


def repair(question: Question, groups: Sequence[Progress], budget: Budget) -> Work | None:
    """Ask for fits without the folds or units that reweighting cannot leave out.

    The group with the least loss goes first.
    """
    scored = [(group, group.scores) for _, group in _fittable(groups, budget) if group.scores and group.plain]
    rounds = policy.CHECK_REPAIR_ROUNDS if question.current and not question.splits else policy.REPAIR_ROUNDS
    for group, scores in sorted(scored, key=lambda pair: min(score.loss for score in pair[1])):
        if group.repair_rounds >= rounds:
            continue
        states, scores = [], worth_mending(question, groups, scores)
        if question.splits:
            states = fold_fits(group.history, scores, question.splits, budget.refits, group.repair_rounds)
        if not states and question.basis is Basis.LEAVE_OUT:
            worst_first = group.repair_rounds % 2 == 1
            states = leave_out_fits(group.history, scores, budget.refits, worst_first, question.current)
        if states:
            return RunFits(states, Purpose.REPAIR)
    return None


def leave_out_fits(
    history: History, scores: Sequence[Score], most: int, worst_first: bool, current: str | None = None
) -> list[State]:
    """Choose up to ``most`` fits that each leave out a unit whose leave-out weights are heavy-tailed.

    Where such a fit overlaps poorly with the rest, choose the *bridges*, the fits in between that link it to them.

    Each unit is fitted under the best candidate that needs it or, with ``worst_first``, under the one whose tail is
    worst: that fit often suffices for all the rest. Where only differences from the ``current`` prior matter, that
    comes before the best. The link between two fits cancels in those differences, and so needs no bridge.
    """
    needy: dict[int, list[Score]] = {}
    for score in sorted(scores, key=lambda score: (score.candidate.key != current, score.loss)):
        if len(score.needs.heavy) <= _HOPELESS * most and not score.needs.bounds_a_parameter:
            for unit in heaviest_first(score.needs.heavy):
                needy.setdefault(unit, []).append(score)
    failed = [state.fold.unit for state, fault in history.tried.items() if fault]
    states: list[State] = []
    for unit, in_need in needy.items():
        if failed.count(unit) >= policy.MAX_BAD_REPAIRS:
            continue
        if worst_first:
            in_need.sort(key=lambda score: -score.needs.heavy[unit])
        for score in in_need:
            bridge = None if current else score.needs.bridges.get(unit)
            remedy = bridge or [State(score.candidate, Fold.without(unit))]
            if untried := [state for state in remedy if state not in history.tried]:
                states += untried
                break
    return states[:most]


def fold_fits(history: History, scores: Sequence[Score], splits: Splits, most: int, round_: int) -> list[State]:
    """Choose up to ``most`` fits to the folds that reweighting does not cover.

    Each is made under the middle one of the candidates that need it.
    """
    failed = [state.fold for state, fault in history.tried.items() if fault and state.fold.by_observation]
    if len(failed) >= policy.MAX_BAD_ANCHORS:
        return []
    needy: dict[int, list[Candidate]] = {}
    for score in scores:
        if splits.nested or len(score.needs.unreached) <= _HOPELESS * most:
            for column in score.needs.unreached:
                needy.setdefault(column, []).append(score.candidate)
    states = []
    for column in sorted(needy, key=splits.owners.__getitem__):
        fold = Fold.of_column(splits, column)
        untried = [State(c, fold) for c in needy[column] if State(c, fold) not in history.tried]
        if untried and failed.count(fold) < policy.MAX_BAD_REPAIRS:
            states.append(untried[len(untried) // 2])
    states = list(dict.fromkeys(states))
    if splits.nested and states:
        states = states[:: math.ceil(len(states) / (_FIRST_NESTED + round_))]
    return states[:most]


def break_ties(question: Question, groups: Sequence[Progress], budget: Budget) -> Work | None:
    """Ask for the further fits that would most help to find the winner.

    The first of these that applies is fitted: the best untrusted candidate that may beat the leader; a close candidate
    with a positive Pareto k; the leader and its strongest rival, if Monte Carlo error leaves their order in doubt; the
    leader, if it has few effective draws.
    """
    group_of = {
        score.candidate: group
        for _, group in _fittable(groups, budget)
        for score in group.scores or []
        if group.plain and score.candidate.key in question.contenders
    }
    scores = [s for _, group in _fittable(groups, budget) for s in group.scores or [] if s.candidate in group_of]
    trusted = [score for score in scores if not score.status]
    if not trusted or budget.extras <= 0:
        return None
    best = min(trusted, key=lambda score: score.loss)
    untried = [score for score in scores if State(score.candidate) not in group_of[score.candidate].history.tried]

    doubted = [score for score in untried if _anchor_may_help(group_of[score.candidate], score)]
    may_be_better = [score for score in doubted if score.loss < best.loss + policy.CLEARLY_WORSE]
    # Where a few weights stand out, still larger ones are missing, and the errors are too small.
    close = [score for score in untried if not score.status and score.loss < best.loss + policy.AS_GOOD]
    stretched = [score for score in close if score.diagnostics["pareto_k"] > 0]
    has_few_draws = best.diagnostics["ess"] < policy.WELL_SERVED * question.draws
    if may_be_better:
        states = [State(min(may_be_better, key=lambda score: score.loss).candidate)]
    elif stretched:
        states = [State(min(stretched, key=lambda score: score.diagnostics["ess"]).candidate)]
    elif contested := _contested(best, trusted):
        states = [State(score.candidate, _noisiest(question, score, turn)) for turn, score in enumerate(contested)]
        states = [state for state in states if not group_of[state.candidate].history.tried.get(state)]
    elif has_few_draws and any(score is best for score in untried):
        states = [State(best.candidate)]
    else:
        states = []
    return RunFits(states[: budget.extras], Purpose.EXTRA) if states else None


def _contested(best: Score, trusted: Sequence[Score]) -> list[Score]:
    """Return the best score and its strongest rival, in turn for each fit to make, or none if no rival is in doubt.

    A rival with the gap g and the error s has the expected gain E[max(0, s z - g)] = s φ(g / s) - g Φ(-g / s)
    over the best. It is in doubt if that is too large, or if it is as good as the best and s is too large.
    """
    gaps = np.array([score.loss - best.loss for score in trusted])
    errors = np.array([score.error.against(best.error) for score in trusted]) + 1e-12
    gains = errors * norm.pdf(gaps / errors) - gaps * norm.sf(gaps / errors)
    excess = np.maximum(gains / policy.REGRET, np.where(gaps < policy.AS_GOOD, errors / policy.PRECISION, 0))
    if excess.max() <= 1:
        return []
    pair = [best, trusted[int(excess.argmax())]]
    # One more fit of each cannot halve an error, so then the whole budget goes at once.
    return pair if excess.max() < 2 else pair * (policy.MAX_EXTRA // 2)


def _noisiest(question: Question, score: Score, turn: int) -> Fold:
    """Return the training data for a further fit of a candidate: all of it, or under ``cv`` a noisy fold's."""
    if question.basis is not Basis.FOLDS or question.splits is None:
        return WHOLE
    return Fold.of_column(question.splits, score.needs.noisiest[turn % len(score.needs.noisiest)])
