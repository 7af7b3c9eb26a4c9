"""The one engine behind ``integrate``, ``reweight`` and ``refit``.

Each method forms its own groups of candidates, and has the last word on their scores.
"""

import contextlib
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from pymc_priorcv.core import policy
from pymc_priorcv.core.clock import Clock, OutOfTime, check_time
from pymc_priorcv.core.criteria import Need
from pymc_priorcv.core.status import UNREFINED, UNSCORED
from pymc_priorcv.engine.planning import work as asked
from pymc_priorcv.engine.planning.planner import next_work
from pymc_priorcv.engine.planning.progress import Budget, Question
from pymc_priorcv.engine.points.base import Points
from pymc_priorcv.engine.points.draws.blocks import Block
from pymc_priorcv.engine.problem import Problem
from pymc_priorcv.engine.sampling.fit import State
from pymc_priorcv.engine.sampling.frames import Guess, root_of
from pymc_priorcv.engine.sampling.history import Purpose
from pymc_priorcv.engine.sampling.requests import guess_from
from pymc_priorcv.engine.sampling.store import FitStore
from pymc_priorcv.engine.scoring.assessment import Score
from pymc_priorcv.engine.scoring.scores import Method
from pymc_priorcv.engine.surface import Surface
from pymc_priorcv.model.candidate import Candidate, describe

from . import descent
from .groups import FitGroup, Group

#: Scoring new points is expected to take this multiple of the last assessment: they are more, and must be completed.
_RESCORING = 2
#: The work that may go on when the time is up. The runner starts no more fits then, but finished ones are taken in.
_IN_GRACE = (asked.RunFits, asked.Weigh, asked.Assess, asked.Finish, asked.Promote)


class Engine(Method):
    """The base of the methods that score from weighted points: it does the work that the planner asks for."""

    need = Need.POSTERIOR

    def __init__(self, store: FitStore) -> None:
        super().__init__(store)
        self._blocks: dict[str, Block] = {}
        self._leader: Score | None = None
        #: When the last group or the last fits were finished.
        self._scoring_since = 0.0

    @property
    def clock(self) -> Clock:
        return self.store.runner.clock

    @abstractmethod
    def groups(self, problem: Problem, candidates: Sequence[Candidate]) -> Iterator[list[Group]]:
        """Split some of a problem's candidates into groups, and yield the lists of groups that are planned together."""

    def block(self, candidate: Candidate) -> Block:
        """Return the :class:`Block` of the candidates that share this one's fits, making it on first use."""
        return self._blocks.setdefault(self.store.block(candidate), Block())

    def scores(self, problem: Problem, candidates: Sequence[Candidate]) -> dict[str, Score]:
        """Score the candidates in full, and return the scores by key. Those that the clock stopped are withheld."""
        scores: dict[str, Score] = {}
        question = _question(problem)
        with self.clock.limit(grace=True), contextlib.suppress(OutOfTime):
            self.store.expect(problem.candidates, question.splits)
        self._leader, self._scoring_since = None, self.clock.elapsed
        self.store.runner.show_work("Locating the posteriors")
        with np.errstate(all="ignore"), self.clock.limit(), contextlib.suppress(OutOfTime):
            for groups in self.groups(problem, candidates):
                try:
                    self._settle(problem, question, groups)
                except OutOfTime:
                    self._wrap_up(groups)
                results = [score for group in groups for score in group.results()]
                scores |= {score.candidate.key: score for score in results}
                self._leader = self._leading(results)
                self._record_time(results)
                check_time()
        scores = {c.key: scores.get(c.key) or Score.unreached(c) for c in candidates}
        self.clock.miss("candidate", sum(score.status in (UNSCORED, UNREFINED) for score in scores.values()))
        return scores

    def descend(self, surface: Surface, start: np.ndarray) -> np.ndarray:
        # The design spans the box, so that a conditional for it knows which hyperparameters vary.
        problem = surface.at(surface.box.design())
        with np.errstate(all="ignore"):
            return descent.descend(surface, start, partial(self.points_near, problem))

    def points_near(self, problem: Problem, candidate: Candidate) -> Points | None:
        """Return points that cover this candidate's posterior, for a search to reweight, or None if none can be had."""
        question = replace(_question(problem), needs_scores=False, needs_estimates=False, reach=descent.WITHIN_REACH)
        self.store.expect([candidate], question.splits)
        [[group]] = self.groups(problem, [candidate])
        self._settle(problem, question, [group])
        if isinstance(group, FitGroup) and not group.history.fits:
            return None
        return group.points()

    def _settle(self, problem: Problem, question: Question, groups: Sequence[Group]) -> None:
        """Do what the planner asks, until it asks for nothing."""
        since = self.store.size
        while work := next_work(question, [group.progress() for group in groups], self._budget(problem, since)):
            start = self.clock.elapsed
            self.store.runner.show_work(work.doing)
            with self.clock.limit(grace=isinstance(work, _IN_GRACE)):
                check_time()
                self._perform(work, problem, question, groups)
            if isinstance(work, asked.Assess) and question.needs_scores:
                self.clock.reserve(_RESCORING * (self.clock.elapsed - start))
                self._show_leader(problem, groups)

    def _wrap_up(self, groups: Sequence[Group]) -> None:
        """Once the time is up, score the groups from the points that they have, while the grace period lasts."""
        for group in groups:
            group.stopped = True
        with self.clock.limit(grace=True), contextlib.suppress(OutOfTime):
            for group in groups:
                check_time()
                group.wrap_up()

    def _record_time(self, scores: Sequence[Score]) -> None:
        """Tell the clock how long the completed scores took. Their fits are timed by the runner."""
        if completed := sum(bool(score.totals) and score.status != UNREFINED for score in scores):
            self.clock.record("candidate", self.clock.elapsed - self._scoring_since, completed)
        self._scoring_since = self.clock.elapsed

    def _leading(self, scores: Sequence[Score]) -> Score | None:
        """Return the trusted score with the least loss, among these and the leader of the earlier groups."""
        trusted = [score for score in [self._leader, *scores] if score and not score.status]
        return min(trusted, key=lambda score: score.loss, default=None)

    def _show_leader(self, problem: Problem, groups: Sequence[Group]) -> None:
        if not problem.goal.seeks_winner or not self.store.runner.is_shown:
            return
        if leader := self._leading([score for group in groups for score in group.scores or []]):
            self.store.runner.show([f"Leading so far: {describe(leader.candidate.row)}"])

    def _budget(self, problem: Problem, since: int) -> Budget:
        """Return how many fits of each kind are left, counting the attempts from number ``since`` on as spent."""
        fits = 0 if problem.settings.max_fits == 0 else self.store.remaining
        refits = problem.settings.max_refits
        if problem.goal.has_threshold and problem.settings.warm_start and not problem.scheme:
            refits = min(refits, policy.CHECK_REFITS)
        refits -= self.store.spent(Purpose.REPAIR, since)
        return Budget(fits, min(fits, refits), policy.MAX_EXTRA - self.store.spent(Purpose.EXTRA, since))

    def _perform(self, work: asked.Work, problem: Problem, question: Question, groups: Sequence[Any]) -> None:
        """Carry out one piece of work that the planner asked for."""
        match work:
            case asked.RunFits(states, purpose):
                once = problem.optional if problem.settings.warm_start else ()
                for_tail = [state for state in states if self._lacks_a_tail(problem, state)]
                persist = problem.predicts or not problem.settings.warm_start
                try:
                    self.store.fit(states, purpose, partial(self._frame, problem), once, for_tail, persist)
                finally:
                    self._scoring_since = self.clock.elapsed
                    for group in groups:
                        group.notice_fits(purpose)
            case asked.Weigh(numbers):
                for number in numbers:
                    groups[number].weigh(question.reach)
            case asked.Assess(numbers):
                for number in numbers:
                    groups[number].assess()
            case asked.IntegrateOwn(number, units):
                groups[number].integrate_own(units)
            case asked.AddLattice():
                groups[work.group].add_lattice(work)
            case asked.CoverUnsampled():
                groups[work.group].cover_unsampled(work)
            case asked.FollowRidge():
                groups[work.group].follow_ridge(work)
            case asked.DoubleLattices():
                groups[work.group].double(work)
            case asked.Finish(numbers):
                for number in numbers:
                    groups[number].finish()
            case asked.Promote(number, candidates):
                groups[number].promote(candidates)
            case _:
                raise NotImplementedError(work)

    def _lacks_a_tail(self, problem: Problem, state: State) -> bool:
        """Whether a posterior of all the data has a long tail that the fits so far have cut off."""
        history = self.store.history(state.candidate)
        if not (problem.long_tailed and state.fold.whole and history.fits):
            return False
        pooled = self.block(state.candidate).pooled(history)
        return bool(pooled and pooled.lack_a_tail([state.candidate], problem.long_tailed)[0])

    def _frame(self, problem: Problem, state: State) -> Guess | None:
        """Guess the centre and covariance of a posterior that is to be sampled, or return None.

        The guess comes from earlier fits, even one that diverged, or else from the maximum of the likelihood.
        """
        history = self.store.history(state.candidate)
        if history.fits and (pooled := self.block(state.candidate).pooled(history)):
            return pooled.frame(state)
        for fit in history.unusable:
            if fit.state.fold.whole and fit.divergent and fit.rhat < policy.HOPELESS_RHAT:
                return guess_from(fit)
        if problem.peak and not history.attempts:
            candidate, centre, rows = problem.peak
            if candidate.block == state.candidate.block:
                return Guess(centre, root_of(rows), accurate=True)
        return None


def _question(problem: Problem) -> Question:
    """Return what the planner needs to know of a problem."""
    settings = problem.settings
    breaks_ties = settings.method != "refit" and not problem.goal.compares_with_current
    return Question(
        basis=settings.target.basis,
        splits=problem.splits if problem.scheme else None,
        contenders=frozenset(c.key for c in problem.contenders) if breaks_ties else frozenset(),
        needs_estimates=problem.needed_statistic is not None,
        draws=settings.total_draws,
        threshold=problem.goal.threshold or policy.CLEARLY_WORSE,
        current=problem.current.key if problem.goal.has_threshold and problem.current else None,
        wanted=problem.wanted,
        integrates_own=settings.integrates_own,
    )
