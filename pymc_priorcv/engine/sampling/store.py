"""Every fit of a sweep. This is the only state that scoring depends on, and it only grows."""

import sys
from collections.abc import Container, Sequence
from dataclasses import replace

import numpy as np

from pymc_priorcv.core import policy
from pymc_priorcv.core.clock import OutOfTime
from pymc_priorcv.core.errors import listing
from pymc_priorcv.core.settings import Settings, Stream
from pymc_priorcv.core.status import Reason, Status
from pymc_priorcv.model.candidate import Candidate
from pymc_priorcv.model.density.domain import feasible_start
from pymc_priorcv.model.density.joint import Density
from pymc_priorcv.model.space import Space
from pymc_priorcv.numerics.folds.splits import Splits

from . import ensemble
from .fit import Fit, State
from .history import Attempt, History, Purpose
from .job import Arrays, has_diverged
from .requests import Guesser, Request, frame_for, job_for
from .resuming import Resumption, file_name
from .runner import Runner, Task
from .samplers import sampler_for

#: Before any fit, a sweep is expected to need so many fits, and so many more for each block.
_USUAL_FITS, _FITS_PER_BLOCK = 4, 2
#: Before any fit, an iteration is expected to take so many leapfrog steps.
_USUAL_LEAPFROGS = 5.0


class FitStore:
    """Makes fits, repeats the bad ones with more care, and keeps every attempt by block.

    ``size`` is the number of attempts. ``repeats`` is how many stores like it will use the same compiled sampler.
    """

    def __init__(self, space: Space, settings: Settings, runner: Runner, repeats: int = 1) -> None:
        self.space, self.settings, self.runner = space, settings, runner
        self.size = 0
        self._attempts: dict[str, tuple[Attempt, ...]] = {}
        self._starts: dict[str, tuple[np.ndarray | None, list[str]]] = {}
        #: The number of the last job, which decides its seed.
        self._last_job = 0
        self._resumption = Resumption(runner.checkpoint)
        self._expected: dict[str, Candidate] = {}
        self._splits: Splits | None = None

        blocks = len({self.block(candidate) for candidate in space.candidates})
        expected_fits = repeats * (_USUAL_FITS + _FITS_PER_BLOCK * blocks)
        self._expected_iterations = expected_fits * settings.chains * (settings.draws + (settings.tune or policy.TUNE))
        self._leapfrogs, self._leapfrogs_per_iteration = 0.0, _USUAL_LEAPFROGS
        #: The densities for which NUTS was needed and compiled, so that an ensemble would save nothing.
        self._used_nuts: set[Density] = set()

    def block(self, candidate: Candidate) -> str:
        """Return the name of the block whose fits this candidate shares.

        A block's candidates differ by a ratio of priors. Under ``method="refit"`` each is a block of its own.
        """
        return candidate.key if self.settings.method == "refit" else candidate.block

    def history(self, candidate: Candidate, since: int = 0) -> History:
        return History(self._attempts.get(self.block(candidate), ()), since)

    @property
    def fits(self) -> list[Fit]:
        """All fits, usable or not."""
        return [attempt.fit for attempts in self._attempts.values() for attempt in attempts if attempt.fit]

    @property
    def remaining(self) -> int:
        """How many more fits ``max_fits`` allows."""
        return sys.maxsize if self.settings.max_fits is None else max(0, self.settings.max_fits - self.runner.asked)

    def spent(self, purpose: Purpose, since: int) -> int:
        """Count the attempts from number ``since`` on that are charged to the budget of ``purpose``."""
        return sum(len(History(attempts, since).charged(purpose)) for attempts in self._attempts.values())

    def obstacle(self, candidate: Candidate) -> Status:
        """Why the candidate's block cannot be fitted at all."""
        start, blamed = self._start(candidate)
        return Reason.NO_START(listing(blamed)) if start is None else None

    def adopt(self, candidate: Candidate, arrays: Arrays) -> Status:
        """Use the user's fit as an anchor, and return what is wrong with it.

        If it diverged, further fits aim at a higher acceptance rate than it had.
        """
        care = 0
        if has_diverged(arrays):
            accepted = np.mean(arrays.get("accepted", 0))
            care = 1 + int(accepted > policy.ACCEPT[1])
        return self._record(State(candidate), Purpose.GIVEN, arrays, care).fault

    def expect(self, candidates: Sequence[Candidate], splits: Splits | None) -> None:
        """Say what is about to be scored, so that a checkpoint's fits of it can be recognised."""
        self._expected |= {candidate.key: candidate for candidate in candidates}
        self._splits = splits
        self._restore()

    def fit(
        self,
        states: Sequence[State],
        purpose: Purpose,
        guesser: Guesser,
        once: Container[str] = (),
        for_tail: Container[State] = (),
        persist: bool = True,
    ) -> None:
        """Sample these posteriors. Where a checkpoint holds others in their place, those are taken in instead.

        A bad fit is not repeated if its candidate's key is in ``once``. Nor, unless it is to ``persist``, is one whose
        chains are far apart. If the time runs out, the finished fits are kept, and OutOfTime is raised.
        """
        requests = [
            Request(
                state,
                self.history(state.candidate).care,
                once=state.candidate.key in once,
                persists=persist,
                for_tail=state in for_tail,
            )
            for state in states
        ]
        self._run(requests, purpose, guesser)

    def fit_apart(self, candidate: Candidate) -> Fit:
        """Return a fit of the candidate to all the data: a stored one if it is long enough, or else a new one.

        A new one joins no pool, and has the same seed whenever it is asked for.
        """
        history, state = self.history(candidate), State(candidate)
        if obstacle := self.obstacle(candidate):
            raise ValueError(f"This candidate cannot be fitted: {obstacle}.")
        for fit in history.anchors_at(candidate):
            if fit.length >= self.settings.draws or not self._last_job:
                return fit
        seed = self.settings.stream(Stream.FIT_APART, int(candidate.key[:8], 16))
        for care in range(history.care, len(policy.ACCEPT)):
            task = self._task(Request(state, care), lambda _: None)
            fit = Fit(state, task.function(task.subject, replace(task.job, seed=seed, native=self._compiles)), 0)
            if not _worth_repeating(fit, care):
                break
        return fit

    def _start(self, candidate: Candidate) -> tuple[np.ndarray | None, list[str]]:
        """Return a point of finite density for the candidate's block, or None and the observations that prevent one."""
        if (block := self.block(candidate)) not in self._starts:
            self._starts[block] = feasible_start(candidate.density, candidate.hyper)
        return self._starts[block]

    def _record(self, state: State, purpose: Purpose, arrays: Arrays | None, care: int = 0) -> Attempt:
        """Add an attempt to its block's history, and return it. ``arrays`` is None where the sampler failed."""
        attempt = Attempt(self.size, state, purpose, Reason.SAMPLER_FAILED(), None, care)
        if arrays is not None:
            fit = Fit(state, arrays, room=policy.KEPT_VALUES - sum(other.cached for other in self.fits))
            attempt = replace(attempt, fit=fit, fault=fit.fault)
            if "n_steps" in arrays:
                self._leapfrogs_per_iteration = float(arrays["n_steps"].mean())
                self._used_nuts.add(fit.density)
            if fit.fault:
                fit.forget()
        self._attempts[self.block(state.candidate)] = (*self.history(state.candidate).attempts, attempt)
        self.size += 1
        return attempt

    def _restore(self) -> None:
        """Record the checkpoint's waiting fits that belong to the expected candidates."""
        for state, care, arrays in self._resumption.restored(self._expected.values(), self._splits):
            self._record(state, Purpose.RESTORED, arrays, care)
            self.runner.asked += 1

    def _run(self, requests: Sequence[Request], purpose: Purpose, guesser: Guesser) -> None:
        """Make and record the requested fits, and repeat the bad ones with more care or with longer chains."""
        requests, first = requests[: self.remaining], self._last_job + 1
        in_full = self.settings.goal.wants_each_unit and len(requests) <= policy.FULL_REFITS
        tasks = [
            self._task(replace(r, warm_start=self.settings.warm_start, in_full=in_full), guesser) for r in requests
        ]
        if (stored := self._resumption.replayed(first, requests)) is None:
            self._last_job = self._resumption.take_in()
            self._restore()
            return
        tasks = [replace(task, name=stored.get(place, task.name)) for place, task in enumerate(tasks)]
        # Leave-out fits, repeats and long trajectories can make the work far larger than was expected.
        iterations = sum(task.job.chains * (task.job.draws * task.job.thin + task.job.tune) for task in tasks)
        self._leapfrogs += self._leapfrogs_per_iteration * iterations
        results = self.runner.run([replace(task, job=replace(task.job, native=self._compiles)) for task in tasks])

        careful, slow = [], []
        for number, arrays in results.items():
            request = requests[number]
            fit = self._record(request.state, purpose, arrays, request.care).fit
            if (
                fit is None
                or request.thin > 1
                or request.once
                or (fit.rhat > policy.HOPELESS_RHAT and not request.persists)
            ):
                continue
            if fit.mixes_slowly and (request.care or not fit.state.fold.whole):
                slow.append(fit)
            elif _worth_repeating(fit, request.care):
                careful.append(
                    Request(fit.state, request.care + 1, fit, persists=request.persists, for_tail=request.for_tail)
                )
        if len(results) < len(tasks):
            raise OutOfTime
        if careful:
            self._run(careful, Purpose.REPEAT, guesser)
        if slow:
            longer = [Request(fit.state, self.history(fit.state.candidate).care, fit, policy.LONGER) for fit in slow]
            self._run(longer, Purpose.REPEAT, guesser)

    @property
    def _compiles(self) -> bool:
        """Whether to compile the density with numba: if much sampling is expected, or its gradients are not cheap."""
        long = self._expected_iterations > policy.FEW_ITERATIONS or self._leapfrogs > policy.INTERPRETED_STEPS
        return long or not self.space.candidates[0].density.cheap_scores

    def _task(self, request: Request, guesser: Guesser) -> Task:
        """Number the next job, choose its sampler, and return it as a task under its name in a checkpoint."""
        candidate = request.state.candidate
        start, _ = self._start(candidate)
        assert start is not None
        frame = frame_for(request, start, guesser)
        self._last_job += 1
        informed = bool(self.history(candidate).fits or request.failed)
        job = job_for(request, frame, self.settings, self.settings.stream(Stream.FITS, self._last_job), informed)
        name = file_name(self._last_job, request)
        suits_an_ensemble = (
            request.warm_start and candidate.density.cheap_scores and candidate.density not in self._used_nuts
        )
        if suits_an_ensemble and frame.draws is not None:
            starts = np.resize(frame.draws, (ensemble.MEMBERS * job.chains, len(start)))
            return Task(name, ensemble.sample, candidate.density, replace(job, starts=starts))
        return Task(name, *sampler_for(self.space, candidate), job)


def _worth_repeating(fit: Fit, care: int) -> bool:
    """Whether to repeat a fit with more care.

    Longer tuning is tried for any fault, and still smaller steps only for divergences.
    """
    if care == 0:
        return bool(fit.fault)
    return fit.divergent and care + 1 < len(policy.ACCEPT)
