"""Every fit of a sweep. This is the only state that scoring depends on, and it only grows."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from .. import policy
from ..errors import listing
from ..model.candidate import Candidate
from ..model.density.domain import feasible_start
from ..model.folds import Fold
from ..model.space import Space
from ..settings import Settings
from ..status import Reason, Status
from .fit import Fit, State
from .frames import Frame, root_of
from .history import Attempt, History, Purpose
from .job import Arrays, Job, unit_root
from .runner import Runner, Task
from .samplers import sampler_for

#: Gives what earlier fits say of a state's posterior, if anything.
Framer = Callable[[State], Frame | None]


@dataclass(frozen=True)
class _Request:
    """``failed`` is the attempt that this one repeats, and ``thin`` how many times as long it runs."""

    state: State
    care: int
    failed: Fit | None = None
    thin: int = 1
    short: bool = False


class FitStore:
    """Makes fits, repeats the bad ones with more care, and keeps every attempt by block.

    ``repeats`` is how many stores like it will use the same compiled sampler.
    """

    def __init__(self, space: Space, settings: Settings, runner: Runner, repeats: int = 1) -> None:
        self.space, self.settings, self.runner = space, settings, runner
        self._attempts: dict[str, tuple[Attempt, ...]] = {}
        self._starts: dict[str, tuple[np.ndarray | None, list[str]]] = {}
        #: How many attempts there are, and how many jobs were set up. Each job's number decides its seed.
        self.size = self._jobs = 0
        expected = repeats * (4 + 2 * len({self.block(c) for c in space.candidates}))
        self._iterations = expected * settings.chains * (settings.draws + (settings.tune or policy.TUNE))
        #: Leapfrog steps: in all, and per iteration of the last fit.
        self._steps, self._length = 0.0, 5.0

    def block(self, candidate: Candidate) -> str:
        """Names the candidates that share fits: those that differ by a ratio of priors, unless each is refitted."""
        return candidate.key if self.settings.method == "refit" else candidate.block

    def history(self, candidate: Candidate, since: int = 0) -> History:
        return History(self._attempts.get(self.block(candidate), ()), since)

    @property
    def fits(self) -> list[Fit]:
        """All fits, usable or not."""
        return [a.fit for attempts in self._attempts.values() for a in attempts if a.fit]

    @property
    def remaining(self) -> int:
        """How many more fits ``max_fits`` allows."""
        return sys.maxsize if self.settings.max_fits is None else max(0, self.settings.max_fits - self.runner.asked)

    def obstacle(self, candidate: Candidate) -> Status:
        """Why the candidate's block cannot be fitted at all."""
        start, blamed = self._start(candidate)
        return Reason.NO_START(listing(blamed)) if start is None else None

    def adopt(self, candidate: Candidate, arrays: Arrays) -> Status:
        """Use the user's fit as an anchor. Returns what is wrong with it."""
        return self._record(State(candidate), Purpose.GIVEN, arrays).fault

    def fit(self, states: Sequence[State], purpose: Purpose, framer: Framer) -> None:
        short = purpose is Purpose.SKETCH
        self._run([_Request(s, self.history(s.candidate).care, short=short) for s in states], purpose, framer)

    def fit_apart(self, candidate: Candidate) -> Fit:
        """An anchor, or else a fit that joins no pool and has the same seed whenever it is asked for."""
        history = self.history(candidate)
        if obstacle := self.obstacle(candidate):
            raise ValueError(f"This candidate cannot be fitted: {obstacle}.")
        for fit in history.anchors_at(candidate):
            if fit.length >= self.settings.draws or not self._jobs:
                return fit
        for care in range(history.care, len(policy.ACCEPT)):
            task = self._task(_Request(State(candidate), care), lambda _: None)
            job = replace(task.job, seed=self.settings.stream(2, int(candidate.key[:8], 16)))
            fit = Fit(State(candidate), task.function(task.subject, job), 0)
            if not _worth_repeating(fit, care):
                break
        return fit

    def _start(self, candidate: Candidate) -> tuple[np.ndarray | None, list[str]]:
        if (block := self.block(candidate)) not in self._starts:
            self._starts[block] = feasible_start(candidate.density, candidate.theta)
        return self._starts[block]

    def _record(self, state: State, purpose: Purpose, arrays: Arrays | None, care: int = 0) -> Attempt:
        fit = None if arrays is None else Fit(state, arrays, policy.KEPT_VALUES - sum(f.cached for f in self.fits))
        attempt = Attempt(self.size, state, purpose, fit.fault if fit else Reason.SAMPLER_FAILED(), fit, care)
        if fit and "n_steps" in fit.arrays:
            self._length = float(fit.arrays["n_steps"].mean())
        if fit and fit.fault:
            fit.forget()
        self._attempts[self.block(state.candidate)] = (*self.history(state.candidate).attempts, attempt)
        self.size += 1
        return attempt

    def _run(self, requests: Sequence[_Request], purpose: Purpose, framer: Framer) -> None:
        requests = requests[: self.remaining]
        tasks = [self._task(request, framer) for request in requests]
        if self._restore(tasks):
            return self.fit(
                [r.state for r in requests if r.state not in self.history(r.state.candidate).tried], purpose, framer
            )
        # Leave-out fits, repeats and long trajectories can make the work far larger than was expected.
        self._steps += self._length * sum(t.job.chains * (t.job.draws * t.job.thin + t.job.tune) for t in tasks)
        results = self.runner.run([replace(t, job=replace(t.job, native=self._compiles)) for t in tasks])
        careful, longer = [], []
        for request, arrays in zip(requests, results):
            fit = self._record(request.state, purpose, arrays, request.care).fit
            if fit is None or request.thin > 1:
                continue
            if fit.mixes_slowly and (request.care or not fit.state.fold.whole):
                longer.append(fit)
            elif _worth_repeating(fit, request.care):
                careful.append(_Request(fit.state, request.care + 1, fit))
        if careful:
            self._run(careful, Purpose.REPEAT, framer)
        if longer:
            again = [_Request(fit.state, self.history(fit.state.candidate).care, fit, policy.LONGER) for fit in longer]
            self._run(again, Purpose.REPEAT, framer)

    def _restore(self, tasks: Sequence[Task]) -> bool:
        """Take in all of a checkpoint's further fits, if it went on in another way, as another release's may."""
        checkpoint = self.runner.checkpoint
        if checkpoint is None or not tasks:
            return False
        first = self._jobs - len(tasks) + 1
        stored = sorted((int(name.partition("-")[0]), name) for name in checkpoint.names())
        stored = [(number, name) for number, name in stored if number >= first]
        if all(number > self._jobs or name == tasks[number - first].name for number, name in stored):
            return False
        known = {c.key: c for c in [*self.space.candidates, self.space.current] if c}
        for _, name in stored:
            _, key, unit, rest = name.split("-", 3)
            weight, care = rest.replace("e-", "e_").split("-")[:2]
            if key in known and not unit.startswith("x") and (arrays := checkpoint.get(name)):
                fold = Fold() if unit == "None" else Fold.without(int(unit), float(weight.replace("_", "-")))
                self._record(State(known[key], fold), Purpose.RESTORED, arrays, int(care))
                self.runner.asked += 1
        self._jobs = stored[-1][0]
        return True

    @property
    def _compiles(self) -> bool:
        long = self._iterations > policy.FEW_ITERATIONS or self._steps > policy.INTERPRETED_STEPS
        return long or not self.space.candidates[0].density.cheap_scores

    def _frame(self, request: _Request, framer: Framer) -> Frame:
        candidate, failed = request.state.candidate, request.failed
        density, start = candidate.density, self._start(candidate)[0]
        assert start is not None
        if not (density.differentiable and density.smooth):
            return Frame(start, unit_root(len(start)))
        if failed and failed.mixes_slowly:
            center = failed.draws.mean(0)
            return Frame(center, root_of((failed.draws - center) / failed.count**0.5, failed.count > 10 * len(center)))
        frame = framer(request.state) or Frame(start, unit_root(len(start)))
        possible = np.isfinite(density.log_prior(frame.center[None], [candidate.theta])).all()
        return frame if possible else replace(frame, center=start)

    def _task(self, request: _Request, framer: Framer) -> Task:
        settings, candidate, fold = self.settings, request.state.candidate, request.state.fold
        frame, care, thin = self._frame(request, framer), request.care, request.thin
        tune = policy.TUNE_WHITENED if frame.accurate else policy.TUNE
        tune = settings.tune or (tune if candidate.density.differentiable else policy.TUNE_LONG)
        partial = max(int(policy.PARTIAL_SHARE * settings.draws), min(settings.draws, policy.PARTIAL_DRAWS))
        informed = bool(self.history(candidate).fits or request.failed)
        self._jobs += 1
        job = Job(
            theta=candidate.theta,
            weights=fold.weights(candidate.density.observations),
            center=frame.center,
            root=frame.root,
            seed=settings.stream(0, self._jobs),
            draws=partial if fold.unit is not None or request.short else settings.draws,
            tune=max(2 * tune, policy.TUNE_LONG * (settings.tune is None)) if care or thin > 1 else tune,
            chains=settings.chains,
            cores=settings.cores,
            target_accept=max(settings.target_accept, policy.ACCEPT[care]),
            native=self._compiles,
            thin=thin,
            correlated=informed and not frame.accurate and frame.root.ndim == 2 and not care,
        )
        name = f"{self._jobs}-{candidate.key}-{fold.name}-{care}" + f"-{thin}" * (thin > 1)
        return Task(name, *sampler_for(self.space, candidate), job)


def _worth_repeating(fit: Fit, care: int) -> bool:
    """Longer tuning is tried for any fault, and still smaller steps only for divergences."""
    return bool(fit.fault) if care == 0 else fit.divergent and care + 1 < len(policy.ACCEPT)
