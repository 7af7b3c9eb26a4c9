"""One sweep: its candidates, its fits, and the datasets and models that come out of them."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from pymc_priorcv.core import policy
from pymc_priorcv.core.clock import Clock
from pymc_priorcv.core.criteria import CV, LOO
from pymc_priorcv.core.goal import UNIT_SCORES
from pymc_priorcv.core.grid import Grid, Row
from pymc_priorcv.core.settings import Settings, Stream
from pymc_priorcv.core.status import Status
from pymc_priorcv.model.candidate import Candidate
from pymc_priorcv.model.editing.source import Source
from pymc_priorcv.model.graph.digests import digest
from pymc_priorcv.model.graph.program import building
from pymc_priorcv.model.quantities import Quantities
from pymc_priorcv.model.space import Space

from .evaluator import Evaluator, check_request, check_size
from .problem import Problem
from .results import dataset, notes
from .results.ordering import sign_of_time
from .sampling import traces
from .sampling.checkpoint import Checkpoint, stored_seed
from .sampling.fit import Fit
from .sampling.job import Arrays, has_diverged
from .sampling.runner import Runner, as_executor
from .sampling.store import FitStore
from .scoring.scores import Scores
from .targets.holdout import Holdout
from .targets.schemes import make_scheme

PathLike = str | os.PathLike
#: With more candidates than this, a model function is first built once to count the observations.
_QUICKLY_BUILT = 50


def check_grid(source: Source, rows: Sequence[Row], settings: Settings, var_names: Any, groups: Any) -> None:
    """Refuse a grid that is too large before its models are built."""
    if settings.needs_posterior and len(rows) > (_QUICKLY_BUILT if source.function else policy.MAX_SCORED):
        observations = Space(source, rows[:1], var_names, groups).observations
        check_size(len(rows), observations.count, observations.noun)


def open_checkpoint(
    path: PathLike | None, space: Space, settings: Settings, more: Sequence[Any], parts: dict[str, Any] | None = None
) -> tuple[Checkpoint | None, Settings]:
    """Open or create the checkpoint at ``path``, and return it and the settings with its seed.

    ``more`` has further settings that a later call must share, and ``parts`` is as in :class:`Checkpoint`.
    """
    if path is None:
        return None, settings
    candidates = [*space.candidates, *filter(None, [space.current])] if settings.needs_posterior else []
    names = [c.name for c in settings.columns]
    method = settings.by_sampling().method
    options = [names, settings.criterion.name, method, settings.draws, settings.tune, settings.chains]
    setting = digest(options, settings.target_accept, settings.max_refits, space.observations.group_of, more)
    parts = {"setting": setting, **(parts or {})}
    checkpoint = Checkpoint(path, candidates, parts, settings.seed, settings.seeded, settings.automatic)
    if checkpoint.names() and not checkpoint.automatic:
        settings = settings.by_sampling()  # Fits that were asked and paid for are used.
    return checkpoint, replace(settings, seed=checkpoint.seed)


class Sweep:
    """One call's problem, with its store of fits and the evaluator that scores from them.

    Making one checks the request, opens any checkpoint, and takes the user's ``idata`` as the first fit.
    """

    def __init__(
        self,
        space: Space,
        settings: Settings,
        *,
        holdout: Any = None,
        idata: Any = None,
        executor: Any = None,
        checkpoint: PathLike | None = None,
        cv: Any = None,
        quantities: Any = None,
        clock: Clock | None = None,
        null: Any = None,
        claims: Any = None,
        threshold: Any = None,
    ) -> None:
        if checkpoint is not None and not settings.seeded:  # The folds may rest on the seed.
            settings = replace(settings, seed=stored_seed(checkpoint, settings.seed))
        with building():
            scheme = None if cv is None else make_scheme(cv, space, settings.stream(Stream.SPLITTER))
        problem = Problem(space, settings, space.candidates, space.current, scheme=scheme)
        check_request(problem)
        executor = as_executor(executor)
        with building():
            tests = None if holdout is None else Holdout(space, holdout)
            count = len(problem.contenders)
            wanted = (
                Quantities(space, quantities, count, settings.goal.compares_with_current, null, claims, threshold)
                if settings.needs_posterior
                else None
            )
            given, unused = (_checked(space, idata), []) if idata is not None else _own_fit(space)
        folds = [scheme.splits.trained, scheme.splits.fold_of, scheme.splits.tested] if scheme else []
        stored, settings = open_checkpoint(checkpoint, space, settings, folds)
        if given and settings.max_fits == 0:
            settings = settings.by_sampling()
        self.space, self.problem = space, replace(problem, settings=settings, tests=tests, quantities=wanted)
        self.store = FitStore(space, settings, Runner(executor, stored, clock=clock))
        self.evaluator = Evaluator(self.store)
        self.notes, self.warnings = space.notes + (wanted.notes if wanted else []), space.warnings + unused
        self.warnings += scheme.warnings if scheme else []
        #: The user's own fit, if it is used.
        self.given: Fit | None = None
        if given and space.current:
            if doubt := self._adopt(space.current, given):
                self.warnings.append(f"idata was not used: {doubt}.")
            else:
                self.given = self.store.history(space.current).anchors_at(space.current)[-1]
                self.lean_on_fit()

    def _adopt(self, current: Candidate, given: Arrays) -> str:
        """Put the user's fit in the store, and return why it cannot be used, or an empty string.

        One that diverged is stored in any case, since it still guides the next.
        """
        if has_diverged(given):
            return f"{self.store.adopt(current, given)}{traces.place_of_divergences(current, given)}"
        doubt = traces.doubt_about(current, given["points"])
        return doubt or str(self.store.adopt(current, traces.with_jumps(current, given)) or "")

    def lean_on_fit(self) -> None:
        """If the current prior has a usable fit, change the settings so that further fits start from it."""
        current = self.space.current
        if current and (fits := self.store.history(current).anchors_at(current)):
            self.store.settings = _beside_a_fit(self.problem.settings, fits[0].arrays)
            self.problem = replace(self.problem, settings=self.store.settings)

    def leave_fit(self) -> None:
        """Change the settings so that no further work prefers the draws at hand, or starts from them."""
        self.store.settings = replace(self.problem.settings, warm_start=False)
        self.problem = replace(self.problem, settings=self.store.settings)

    def finish(
        self, problem: Problem, scores: Scores, grid: Grid, head_start: float = 0.0
    ) -> tuple[xr.Dataset, list[str], list[str]]:
        """End the sweep, and return its dataset, its notes, and the doubts that deserve a warning.

        The first row wins unless another leads it by more than ``head_start`` nats, which only a search sets. Where the
        goal has a threshold or is each unit's score, the caller itself reports what could not be judged.
        It ends with :meth:`release`.
        """
        runner = self.store.runner
        data = dataset.assemble(problem, problem.contenders, scores, grid, runner.asked, head_start)
        data = data.drop_vars(dataset.FOR_FINDINGS, errors="ignore")
        data.attrs["ordered"] = sign_of_time(problem, data)
        remarks = [*self.notes, *self.evaluator.notes, *scores.notes, *notes.model_notes(problem, scores)]
        stops = runner.clock.warnings()
        if stops:
            data.attrs["stopped"] = stops[0]
        doubts = [*stops, *self.warnings, *runner.warnings(), *scores.warnings]
        # Wide grids always hold priors too strong for the expansion, and profiles reach past the fits.
        goal = problem.goal
        unreliable = [] if goal.has_threshold or goal.wants_each_unit else notes.unreliable(problem, scores)
        if problem.settings.criterion.asymptotic or not goal.seeks_winner or head_start:
            remarks += unreliable
        else:
            doubts += unreliable
        self.release()
        return data, remarks, doubts

    def validation_of(self, candidate: Candidate) -> Problem:
        """Return the problem of scoring each unit under one candidate, on the sweep's folds and with its fits."""
        problem, settings = self.problem, self.problem.settings
        method = settings.method if settings.needs_posterior else "auto"
        settings = replace(settings, criterion=CV if problem.scheme else LOO, include=(), method=method)
        settings = replace(settings, goal=UNIT_SCORES, warm_start=bool(self.store.history(candidate).fits))
        quantities = problem.quantities
        if not (quantities and quantities.owners):
            with building():
                quantities = Quantities(self.space, None, 1)
        result = Problem(self.space, settings, [candidate], scheme=problem.scheme, quantities=quantities)
        check_request(result)
        return result

    def release(self) -> None:
        """Drop the executor and all that was derived from the draws, so that a result keeps only the draws."""
        self.store.runner = Runner()
        self.evaluator = Evaluator(self.store)
        for fit in self.store.fits:
            fit.forget()

    def idata(self, candidate: Candidate) -> tuple[Any, Status]:
        """Return a candidate's posterior for ArviZ, from an existing or a new fit, and any fault of that fit."""
        fit = self.store.fit_apart(candidate)
        return traces.to_idata(candidate, fit.arrays), fit.fault


def _beside_a_fit(settings: Settings, given: Arrays) -> Settings:
    """Return the settings for further fits, adapted to the sampler statistics of the user's fit.

    The target acceptance rate is raised to what that fit achieved, and trajectories may be about twice as long.
    """
    accepted = float(given["accepted"].mean()) if "accepted" in given else 0.0
    target_accept = max(settings.target_accept, min(accepted, policy.ACCEPT[-1]))
    steps = float(np.mean(given.get("user_steps", given.get("n_steps", np.inf))))
    depth = int(np.clip(np.ceil(np.log2(1 + steps)) + 1, policy.LEAST_DEPTH, policy.DEPTH))
    return replace(settings, warm_start=True, target_accept=target_accept, depth=depth)


def _checked(space: Space, idata: Any) -> Arrays:
    """Return the draws of the user's ``idata``, and raise unless it is a fit of the current prior."""
    if space.current is None:
        raise ValueError(
            "idata must be a fit of the model's current prior, and this model has none that can be scored. "
            "For a function, give every key a default; or leave idata out."
        )
    return traces.from_idata(space.current, idata)


def _own_fit(space: Space) -> tuple[Arrays | None, list[str]]:
    """Return the draws of any fit that came with the model's object, and a warning if it cannot be used.

    The user did not pass that fit, so a fault in it raises no error.
    """
    if space.source.fit is None or space.current is None:
        return None, []
    try:
        return traces.from_idata(space.current, space.source.fit), []
    except (ValueError, TypeError) as error:
        return None, [f"The model's own fit was not used: {str(error).removesuffix(traces.ADVICE).strip()}"]
