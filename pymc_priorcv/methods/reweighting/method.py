"""Reweighting as a method: cover the grid, repair heavy tails, then resolve the contenders."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from ... import policy
from ...criteria import Need
from ...model.candidate import Candidate
from ...problem import Problem
from ...sampling.fit import State
from ...sampling.frames import Frame, root_of
from ...sampling.history import History, Purpose
from ...sampling.store import FitStore
from ...scoring.scores import Method, Scores, resampled
from ...status import Reason
from ...surface import Surface, minimise
from . import planning
from .descent import coverage_at, objective
from .report import report
from .scoring import Score
from .survey import Survey

_MENDABLE = (Reason.OUT_OF_REACH, Reason.NEAREST_FIT, Reason.UNSEEN_MASS, Reason.HEAVY_TAILS, Reason.FOLD_TAILS)


class Reweighting(Method):
    need, names = Need.POSTERIOR, ("reweight", "refit")

    def __init__(self, store: FitStore) -> None:
        super().__init__(store)
        self._surveys: dict[str, Survey] = {}

    def check(self, problem: Problem) -> str:
        return "there are no draws" * (problem.settings.max_fits == 0 and not self.store.fits)

    def score(self, problem: Problem) -> Scores:
        return _Pass(self, problem).run()

    def descend(self, surface: Surface, start: np.ndarray) -> np.ndarray:
        """Add an anchor whenever the search leaves the reach of the fits."""
        point, problem = start, surface.problem
        for _ in range(policy.SEARCH_MOVES):
            survey = self.survey(problem.rows[0])
            if not survey.history.fits:
                break
            point = minimise(partial(objective, surface, survey.pooled), point, 60)
            state = State(surface.candidate(point))
            if (
                coverage_at(surface, survey.pooled, point) > 1.05 * policy.SEARCH_REACH
                or state in survey.history.tried
                or not self.store.remaining
            ):
                break
            self.fit(problem, [state], Purpose.ANCHOR)
        return point

    def survey(self, candidate: Candidate) -> Survey:
        """What is known of a candidate's block, up to date with the store."""
        survey = self._surveys.get(self.store.block(candidate), Survey())
        return self.keep(candidate, survey.after(self.store.history(candidate)))

    def keep(self, candidate: Candidate, survey: Survey) -> Survey:
        self._surveys[self.store.block(candidate)] = survey
        return survey

    def fit(self, problem: Problem, states: Sequence[State], purpose: Purpose) -> None:
        def frame(state: State) -> Frame | None:
            survey = self.survey(state.candidate)
            if survey.history.fits:
                return survey.pooled.frame(state)
            if problem.peak and not survey.history.attempts and problem.peak[0].block == state.candidate.block:
                return Frame(problem.peak[1], root_of(problem.peak[2]), accurate=True)
            return None

        self.store.fit(states, purpose, frame)


class _Pass:
    """Scores one list of candidates, with a budget of its own. It fits whatever ``planning`` asks for."""

    def __init__(self, method: Reweighting, problem: Problem) -> None:
        self.method, self.store, self.problem, self.since = method, method.store, problem, method.store.size
        self.contenders = {c.key for c in problem.rows}
        self.members: dict[str, list[Candidate]] = {}
        for candidate in problem.candidates:
            self.members.setdefault(self.store.block(candidate), []).append(candidate)
        self.working = {block: planning.working_set(group, self.contenders) for block, group in self.members.items()}
        self.scores: dict[str, Score] = {}
        #: How many attempts each block had when it was last scored.
        self.scored: dict[str, int] = {}

    def run(self) -> Scores:
        obstacles = {block: self.store.obstacle(group[0]) for block, group in self.members.items()}
        if all(obstacles.values()):
            raise ValueError(
                f"No candidate can be fitted: {next(iter(obstacles.values()))}. Correct the data or the "
                "likelihood, or set an initval."
            )
        fresh = [g for block, g in self.members.items() if not obstacles[block] and not self.history(block).tried]
        self.fit([State(group[len(group) // 2]) for group in fresh], Purpose.ANCHOR)
        for round_ in range(policy.PLANNING_ROUNDS):
            before = self.store.size
            self.plan([block for block in self.members if not obstacles[block]])
            if round_ and self.store.size == before:
                break
            promoted = {block: self.score_the_rest(block) for block in self.members}
            if round_ + 1 == policy.PLANNING_ROUNDS or not any(promoted.values()):
                break
            self.working = {block: group + promoted[block] for block, group in self.working.items()}
        for block, group in self.members.items():
            survey, working = self.method.survey(group[0]), self.working[block]
            self.keep(
                survey.estimated(self.problem, working, survey.tested(self.problem, working, self.current(group)))
            )
            self.release(block)
        fits = [fit for block in self.members for fit in self.history(block).fits]
        scores = [self.capped(score) for score in self.current(self.problem.candidates)]
        result = report(self.problem, scores, fits)
        if len(scores) > 1 or not scores[0].covered:
            return result
        pooled = self.method.survey(scores[0].candidate).pooled
        return replace(result, sample=resampled(pooled.points, pooled.weights([scores[0].candidate])[0][0]))

    def capped(self, score: Score) -> Score:
        """Name the true remedy for a doubt that a further fit might have removed."""
        if self.store.remaining or not score.status or score.status.reason not in _MENDABLE:
            return score
        if score.status.reason is Reason.NEAREST_FIT and self.store.history(score.candidate).tried:
            return score
        return replace(score, status=Reason.NO_FITS_LEFT(self.problem.settings.max_fits))

    def plan(self, fittable: list[str]) -> None:
        for block in self.members:
            while block in fittable and self.store.remaining and (states := self.uncovered(block)):
                self.fit(states, self.anchor_size(block, states[0].candidate))
            self.refresh(block)
            # Scouts find mass that the weights cannot show, and control variates change the weights a little.
            while (
                block in fittable
                and self.store.remaining
                and (states := planning.worst_served(self.history(block), self.of(block)))
            ):
                self.fit(states, Purpose.ANCHOR)
                self.refresh(block)
        for block in sorted(fittable, key=lambda block: min(s.loss for s in self.of(block))):
            self.repair(block)
        while self.problem.settings.method != "refit" and not self.problem.settings.auditing and self.store.remaining:
            contenders = [s for block in fittable for s in self.of(block) if s.candidate.key in self.contenders]
            histories = {block: self.history(block) for block in fittable}
            states = planning.tie_breakers(histories, contenders, self.problem.settings.total_draws)
            if not (states := states[: policy.MAX_EXTRA - self.spent(Purpose.EXTRA)]):
                break
            self.fit(states, Purpose.EXTRA)
            for block in dict.fromkeys(self.store.block(state.candidate) for state in states):
                self.refresh(block)
                self.repair(block)

    def uncovered(self, block: str) -> list[State]:
        """An anchor at the worst-served candidate, judged by the weights alone, which is quicker than scoring."""
        history = self.history(block)
        if not (untried := planning.fittable(history, self.working[block])):
            return []
        if not history.fits:
            return [State(untried[-(len(history.tried) % 2)])]
        pooled, draws = self.method.survey(untried[0]).pooled, self.problem.settings.total_draws
        covered, sizes, _ = pooled.coverage(untried, pooled.weights(untried)[0], policy.ANCHOR_MARGIN * draws)
        return [] if covered.all() else [State(untried[int(np.where(covered, np.inf, sizes).argmin())])]

    def anchor_size(self, block: str, candidate: Candidate) -> Purpose:
        if not self.history(block).fits:
            return Purpose.ANCHOR
        pooled, working = self.method.survey(candidate).pooled, self.working[block]
        return planning.anchor_size(pooled.weights(working)[0] @ pooled.total, working.index(candidate))

    def repair(self, block: str) -> None:
        settings = self.problem.settings
        for round_ in range(policy.REPAIR_ROUNDS if self.problem.scheme else 0):
            budget = self.refits
            if not (
                states := planning.fold_fits(self.history(block), self.of(block), self.problem.splits, budget, round_)
            ):
                break
            self.fit(states, Purpose.REPAIR)
            self.refresh(block)
        for round_ in range(policy.REPAIR_ROUNDS * settings.target.leaves_out):
            states = planning.repairs(
                self.history(block),
                self.of(block),
                self.refits,
                bool(round_ % 2),
                lambda candidate, unit: self.method.survey(candidate).pooled.bridge(candidate, unit),
            )
            if not states:
                return
            self.fit(states, Purpose.REPAIR)
            self.refresh(block)

    def refresh(self, block: str) -> None:
        """Score a block's working candidates, unless its fits are as they were."""
        working, attempts = self.working[block], len(self.history(block).attempts)
        if self.scored.get(block) != attempts or any(c.key not in self.scores for c in working):
            self.scored[block] = attempts
            self.seek_modes(working, policy.SEARCHED)
            self.score(working)
            found = any(s.in_modes > policy.FIND for s in self.of(block))
            if found and self.seek_modes(working, policy.SEARCHED_AFTER_A_FIND):
                self.score(working)
        self.release(block)

    def release(self, block: str) -> None:
        if len(self.members) > policy.KEPT_POOLS:
            survey = self.method.survey(self.members[block][0])
            self.method.keep(self.members[block][0], replace(survey, pooling=None))
            for fit in survey.history.fits:
                fit.forget()

    def score_the_rest(self, block: str) -> list[Candidate]:
        """Returns those that should join the planning."""
        working = set(self.working[block])
        if rest := [c for c in self.members[block] if c not in working]:
            self.score(rest)
        return planning.promotions(self.of(block), self.current(rest))

    def seek_modes(self, working: list[Candidate], count: int) -> bool:
        before = self.method.survey(working[0])
        return len(self.method.keep(working[0], before.with_modes(self.problem, working, count)).modes) > len(
            before.modes
        )

    def score(self, candidates: list[Candidate]) -> None:
        first = candidates[0]
        survey, scores = self.method.survey(first).score(
            self.problem, candidates, self.store.block(first), self.store.obstacle(first)
        )
        self.method.keep(first, survey)
        self.keep(scores)

    def keep(self, scores: Sequence[Score]) -> None:
        self.scores.update((score.candidate.key, score) for score in scores)

    def fit(self, states: Sequence[State], purpose: Purpose) -> None:
        self.method.fit(self.problem, states, purpose)

    def history(self, block: str) -> History:
        return self.store.history(self.members[block][0], self.since)

    @property
    def refits(self) -> int:
        """How many more fits to part of the data may be made."""
        return min(self.problem.settings.max_refits - self.spent(Purpose.REPAIR), self.store.remaining)

    def spent(self, purpose: Purpose) -> int:
        return sum(len(self.history(block).charged(purpose)) for block in self.members)

    def current(self, candidates: Sequence[Candidate]) -> list[Score]:
        return [self.scores[c.key] for c in candidates]

    def of(self, block: str) -> list[Score]:
        return self.current(self.working[block])
