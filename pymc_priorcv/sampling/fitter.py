"""Make fits: set up each one from those before it, run them, and repeat the bad ones with more care."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest

import numpy as np

from ..methods.reweighting.pooled import Block, root_of
from ..model.candidate import Candidate
from ..model.space import Space
from ..settings import Settings
from .fit import Fit, State
from .job import Arrays, Job, unit_root
from .runner import Runner, Task
from .samplers import sampler_for

#: Log-likelihood values kept between passes, over all fits. The rest are computed again.
_ROOM = 60_000_000
#: A sweep that may need no more iterations than this starts on NumPy, which has nothing to compile.
_FEW_ITERATIONS = 12_000
#: It moves to numba at this many leapfrog steps, which cost NumPy about as much as compiling does.
_INTERPRETED_STEPS = 30_000
#: Tuning steps: nutpie's default, and fewer where earlier fits give the posterior's shape.
_TUNE, _TUNE_WHITENED = 400, 200
#: The least target_accept at each level of care.
_ACCEPT = (0.0, 0.95, 0.99)
#: A fit that mixes slowly is run once more, this many times as long, and thinned.
_LONGER = 5


class Fitter:
    def __init__(self, space: Space, settings: Settings, runner: Runner, expected_fits: int) -> None:
        self.space, self.settings, self.runner = space, settings, runner
        iterations = expected_fits * settings.chains * (settings.draws + (settings.tune or _TUNE))
        self.native = iterations > _FEW_ITERATIONS or not space.candidates[0].density.cheap_scores
        self.made: list[Fit] = []
        self.count = 0
        #: Leapfrog steps: in all, and per iteration of the last fit.
        self._steps, self._length = 0.0, 5.0

    def fit(self, requests: Sequence[tuple[Block, State]], failed: Sequence[Fit] = (), thin: int = 1) -> None:
        """Add a fit of each state to its block. When they are repeats, ``failed`` holds the last attempts."""
        levels = [block.care for block, _ in requests]
        tasks = [
            self._task(block, state, block.care, old, thin) for (block, state), old in zip_longest(requests, failed)
        ]
        # Leave-out fits, repeats and long trajectories can make the work far larger than was expected.
        self._steps += self._length * sum(t.job.chains * (t.job.draws * thin + t.job.tune) for t in tasks)
        self.native |= self._steps > _INTERPRETED_STEPS
        results = self.runner.run([replace(t, job=replace(t.job, native=self.native)) for t in tasks])
        careful, longer = [], []
        for (block, state), care, arrays in zip(requests, levels, results):
            fit = None if arrays is None else self.adopt(block, state, arrays)
            if fit is None:
                block.tried[state.name] = "the sampler failed"
            elif fit.mixes_slowly and thin == 1 and (care or state.left_out is not None):
                longer.append((block, fit))
            elif thin == 1 and _worth_repeating(fit, care):
                block.care = care + 1
                careful.append((block, fit))
        for again, length in ((careful, 1), (longer, _LONGER)):
            if again:
                self.fit([(block, fit.state) for block, fit in again], [fit for _, fit in again], length)

    def adopt(self, block: Block, state: State, arrays: Arrays) -> Fit:
        fit = Fit(state, arrays, _ROOM - sum(fit.cached for fit in self.made))
        self.made.append(fit)
        if "n_steps" in arrays:
            self._length = float(arrays["n_steps"].mean())
        block.add(fit)
        block.tried[state.name] = fit.problem
        if fit.problem:
            fit.forget()
        return fit

    def draws_at(self, block: Block, candidate: Candidate) -> Fit:
        """A fit at a candidate, outside the sweep: it has the same seed whenever it is asked for."""
        state = State(candidate)
        for care in range(block.care, len(_ACCEPT)):
            task = self._task(block, state, care)
            job = replace(task.job, seed=self.settings.stream(2, int(candidate.key[:8], 16)))
            fit = Fit(state, task.function(task.subject, job), 0)
            if not _worth_repeating(fit, care):
                break
        return fit

    def _task(self, block: Block, state: State, care: int, failed: Fit | None = None, thin: int = 1) -> Task:
        settings, candidate = self.settings, state.candidate
        density = candidate.density
        assert block.start is not None
        center, root, accurate = block.start, unit_root(len(block.start)), False
        by_nuts = density.differentiable
        if failed and failed.mixes_slowly and by_nuts and density.smooth:
            center = failed.draws.mean(0)
            root = root_of((failed.draws - center) / failed.count**0.5, failed.count > 10 * len(center))
        elif by_nuts and block.fits and block.sample and density.smooth:
            center, root, accurate = block.sample.frame(candidate, state.left_out, state.kept)
            if not np.isfinite(density.log_prior(center[None], [candidate.theta])).all():
                center = block.start
        elif block.guess and not care:
            (center, root), accurate = block.guess, True
        tune = settings.tune or (1000 if not by_nuts else _TUNE_WHITENED if accurate else _TUNE)
        self.count += 1
        job = Job(
            theta=candidate.theta,
            weights=density.observations.mask(state.left_out, state.kept),
            center=center,
            root=root,
            seed=settings.stream(0, self.count),
            draws=settings.draws if state.left_out is None else max(settings.draws // 4, min(settings.draws, 250)),
            tune=max(2 * tune, 1000 * (settings.tune is None)) if care or thin > 1 else tune,
            thin=thin,
            correlated=not accurate and bool(block.fits or failed) and root.ndim == 2 and not care,
            chains=settings.chains,
            cores=settings.cores,
            target_accept=max(settings.target_accept, _ACCEPT[care]),
            native=self.native,
        )
        name = f"{self.count}-{candidate.key}-{state.left_out}-{state.kept}-{care}" + f"-{thin}" * (thin > 1)
        return Task(name, *sampler_for(self.space, candidate), job)


def _worth_repeating(fit: Fit, care: int) -> bool:
    """Longer tuning is tried for any problem, and still smaller steps only for divergences."""
    return bool(fit.problem) if care == 0 else fit.divergent and care + 1 < len(_ACCEPT)
