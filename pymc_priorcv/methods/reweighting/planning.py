"""Where to fit next. Pure functions of the scores so far, the history of attempts, and the budget."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from scipy.stats import norm

from ... import policy
from ...model.candidate import Candidate
from ...numerics.folds.splits import Splits
from ...sampling.fit import State
from ...sampling.history import History, Purpose
from .folded import fold_of_target
from .scoring import Score


def working_set(group: Sequence[Candidate], contenders: set[str]) -> list[Candidate]:
    """The candidates of a block on which fits are planned."""
    if len(group) <= policy.WORKING:
        return list(group)
    # Golden-ratio steps spread evenly, and do not fall in step with the rows of a product grid.
    spread = np.arange(policy.WORKING_SAMPLE) * 0.6180339887 % 1 * len(group)
    compared = [i for i, c in enumerate(group) if c.key not in contenders]
    return [group[i] for i in sorted({0, len(group) - 1, *spread.astype(int).tolist(), *compared})]


def promotions(working: Sequence[Score], rest: Sequence[Score]) -> list[Candidate]:
    """Those of a block's other candidates that lead or lack support, and so should join the planning."""
    rest = sorted(rest, key=lambda s: s.loss)
    doubted = [s for s in rest if s.status]
    leading = [s for s in rest[:1] if s.loss < min(w.loss for w in working) - policy.REGRET]
    return list(dict.fromkeys(s.candidate for s in leading + doubted[:: max(1, len(doubted) // policy.PROMOTED)]))


def fittable(history: History, candidates: Sequence[Candidate]) -> list[Candidate]:
    """Those that have had no fit, while the block's budget of anchors lasts."""
    anchors = set(history.charged(Purpose.ANCHOR, Purpose.SKETCH, Purpose.EXTRA))
    bad = sum(bool(fault) for state, fault in history.tried.items() if state.fold.whole)
    spent = len(anchors) >= policy.MAX_ANCHORS or bad >= policy.MAX_BAD_ANCHORS
    return [] if spent else [c for c in candidates if State(c) not in history.tried]


def anchor_size(fits: np.ndarray, chosen: int) -> Purpose:
    """A short fit for a candidate that is far behind, since an error of a nat will do there.

    ``fits`` has each candidate's posterior mean log-likelihood. Reweighting overrates those that it serves ill.
    """
    return Purpose.SKETCH if fits[chosen] < np.nanmax(fits) - policy.FAR_BEHIND else Purpose.ANCHOR


def worst_served(history: History, scores: Sequence[Score]) -> list[State]:
    """An anchor for the candidate with the fewest effective draws, of those that one could mend."""
    sizes = {s.candidate: s.diagnostics.get("ess", 0) for s in scores if _anchor_may_help(history, s)}
    return [State(c) for c in sorted(fittable(history, list(sizes)), key=sizes.__getitem__)[:1]]


def repairs(
    history: History,
    scores: Sequence[Score],
    budget: int,
    worst_first: bool,
    bridge: Callable[[Candidate, int], list[State]],
) -> list[State]:
    """At most ``budget`` fits without the units whose leave-out weights are heavy-tailed.

    Each unit is fitted under the best candidate that needs it or, with ``worst_first``, the one
    whose tail is worst: that fit often serves all the rest. ``bridge`` gives the states that would
    serve a candidate without a unit.
    """
    failed = [state.fold.unit for state, fault in history.tried.items() if fault]
    needy: dict[int, list[Score]] = {}
    for score in sorted(scores, key=lambda s: s.loss):
        # Beyond twice the budget, or behind a wall, no fits could make the candidate reliable.
        if len(score.heavy) <= 2 * budget and not score.walls:
            for unit in score.heaviest:
                needy.setdefault(unit, []).append(score)
    states: list[State] = []
    for unit, group in needy.items():
        if worst_first:
            group.sort(key=lambda s: -s.heavy[unit])
        if failed.count(unit) < policy.MAX_BAD_REPAIRS and len(states) < budget:
            untried = ([state for state in bridge(s.candidate, unit) if state not in history.tried] for s in group)
            states += next(filter(None, untried), [])
    return states[:budget]


def fold_fits(history: History, scores: Sequence[Score], splits: Splits, budget: int, round_: int) -> list[State]:
    """At most ``budget`` fits to the folds that the weights do not reach.

    Each is made under the middle one of the candidates that need it. Nested folds serve their
    neighbours, so only a few of them are fitted at first, and more in each round.
    """
    failed = [state.fold for state, fault in history.tried.items() if fault and state.fold.by_observation]
    if len(failed) >= policy.MAX_BAD_ANCHORS:
        return []
    needy: dict[int, list[Candidate]] = {}
    for score in scores:
        # Beyond twice the budget, no fits could make the candidate reliable.
        for target in score.needy if splits.nested or len(score.needy) <= 2 * budget else ():
            needy.setdefault(target, []).append(score.candidate)
    targets = sorted(needy, key=splits.owners.__getitem__)
    states = []
    for target in targets:
        fold = fold_of_target(splits, target)
        untried = [state for c in needy[target] if (state := State(c, fold)) not in history.tried]
        if untried and failed.count(fold) < policy.MAX_BAD_REPAIRS:
            states.append(untried[len(untried) // 2])
    states = list(dict.fromkeys(states))
    return (states[:: max(1, -(-len(states) // (2 + round_)))] if splits.nested else states)[:budget]


def tie_breakers(histories: Mapping[str, History], contenders: Sequence[Score], draws: int) -> list[State]:
    """The further fits that would most help to find the winner. ``histories`` is by block.

    In turn: a doubted candidate that may be better; a close one whose weights rest on a few draws;
    then the best and the rival with the largest expected gain E[max(0, error - gap)].
    """
    trusted = [s for s in contenders if not s.status]
    if not trusted:
        return []
    best = min(trusted, key=lambda s: s.loss)
    untried = [s for s in contenders if State(s.candidate) not in histories[s.error.source].tried]
    unserved = [
        s
        for s in untried
        if _anchor_may_help(histories[s.error.source], s) and s.loss < best.loss + policy.CLEARLY_WORSE
    ]
    if unserved:
        return [State(min(unserved, key=lambda s: s.loss).candidate)]
    # Where a few weights stand out, still larger ones are missing, and the errors below are too small.
    close = [s for s in untried if not s.status and s.loss - best.loss < policy.AS_GOOD]
    if stretched := [s for s in close if s.diagnostics["pareto_k"] > 0]:
        return [State(min(stretched, key=lambda s: s.diagnostics["ess"]).candidate)]
    gaps = np.array([s.loss - best.loss for s in trusted])
    errors = np.array([s.error.against(best.error) for s in trusted]) + 1e-12
    regret = errors * norm.pdf(gaps / errors) - gaps * norm.sf(gaps / errors)
    need = np.maximum(regret / policy.REGRET, np.where(gaps < policy.AS_GOOD, errors / policy.PRECISION, 0))
    if need.max() <= 1:
        thin = best.diagnostics["ess"] < policy.WELL_SERVED * draws and not best.diagnostics["fits"]
        return [State(best.candidate)] if thin and any(s is best for s in untried) else []
    wanted = [best, trusted[int(need.argmax())]] * (1 if need.max() < 2 else policy.MAX_EXTRA // 2)
    states = [(s, State(s.candidate, s.noisiest[i % len(s.noisiest)])) for i, s in enumerate(wanted)]
    return [state for s, state in states if not histories[s.error.source].tried.get(state)]


def _anchor_may_help(history: History, score: Score) -> bool:
    """No chain can be relied on to cross between modes."""
    return not score.covered and (score.in_modes < 0.5 or len(history.fits) < policy.FITS_ACROSS_MODES)
