"""One sweep: its candidates, its fits, and the datasets and models that come out of them."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import xarray as xr

from ..grid import Grid, Row
from ..model.candidate import Candidate
from ..model.editing.source import Source
from ..model.graph.digests import digest
from ..model.graph.program import building
from ..model.holdout import Holdout
from ..model.space import Space
from ..numerics.expansion import Expansion
from ..sampling import traces
from ..sampling.checkpoint import Checkpoint
from ..sampling.runner import Runner, as_executor
from ..settings import ASYMPTOTIC, Settings
from . import dataset
from .expansion.asymptotics import Asymptotics, Tools
from .outcome import MAX_CELLS, MAX_SAMPLED, Outcome, add_asymptotic, add_sampled, check_request, distinct
from .reweighting.method import Engine
from .reweighting.pooled import root_of

PathLike = str | os.PathLike
#: Observations times parameters, from which the first fit starts at the MLE.
_LARGE = 1_000_000
#: With more candidates than this, a model function is first built once to count the observations.
_QUICKLY_BUILT = 50


def check_size(source: Source, rows: Sequence[Row], settings: Settings, var_names: Any, groups: Any) -> None:
    """Refuse a grid that is too large to sample before its models are built."""
    if not settings.sampling:
        return
    too_many = len(rows) > MAX_SAMPLED
    if not too_many and source.function and len(rows) > _QUICKLY_BUILT:
        too_many = len(rows) * Space(source, rows[:1], var_names, groups).observations.count > MAX_CELLS
    if too_many:
        raise ValueError(
            f"{len(rows):,} candidates exceed the limits for sampled criteria: {MAX_SAMPLED:,} candidates, and "
            f"{MAX_CELLS:,} candidates times observations. Use fewer candidates, criterion='waicr', or optimize_prior."
        )


def open_checkpoint(
    path: PathLike | None, space: Space, settings: Settings, *more: Any, optional: dict[str, str] | None = None
) -> tuple[Checkpoint | None, Settings]:
    """The checkpoint at ``path``, and the settings with its seed. Older checkpoints may lack ``optional`` parts."""
    if path is None:
        return None, settings
    candidates, observations = distinct(space.candidates), space.observations
    options = [settings.columns, settings.criterion, settings.method, settings.draws, settings.tune, settings.chains]
    parts = {
        "model or data set": digest(sorted({c.density.identity for c in candidates})),
        "grid": digest([c.key for c in candidates], space.current and space.current.key),
        "setting": digest(options, settings.target_accept, settings.max_refits, observations.group_of, *more),
    }
    checkpoint = Checkpoint(path, parts, settings.seed, settings.seeded, optional)
    return checkpoint, replace(settings, seed=checkpoint.seed)


class Sweep:
    """Checks a request, and holds the fits made for it."""

    def __init__(
        self,
        space: Space,
        settings: Settings,
        holdout: Any = None,
        idata: Any = None,
        executor: Any = None,
        checkpoint: PathLike | None = None,
    ) -> None:
        check_request(space, settings)
        executor = as_executor(executor)
        self.notes, self.warnings = list(space.notes), list(space.warnings)
        with building():
            test_set = None if holdout is None else Holdout(space, holdout)
            given = None if idata is None else _checked(space, idata)
        marks = [given and given["points"], test_set and test_set(space.candidates[0])[0][0].identity]
        stored, settings = open_checkpoint(checkpoint, space, settings, marks)
        self.space, self.settings, self.tools = space, settings, Tools()
        self.runner = Runner(executor, stored)
        self.engine = Engine(space, settings, self.runner, test_set)
        self.tested = sum(d.observations.layout.size for d, _ in test_set(space.candidates[0])) if test_set else 0
        if given and space.current:
            problem = traces.doubt_about(space.current, given["points"]) or self.engine.adopt(space.current, given)
            if problem:
                self.warnings.append(f"idata was not used: {problem}.")

    def score(
        self,
        rows: Sequence[Candidate],
        asymptotics: Asymptotics | None = None,
        expansions: dict[str, Sequence[Expansion]] | None = None,
    ) -> Outcome:
        """Score the rows and the current prior. The expansion goes first, since it may refuse."""
        current = self.space.current
        outcome = Outcome(distinct([*rows, *([current] if current else [])]), asymptotics=asymptotics)
        contenders = {c.key for c in rows}
        add_asymptotic(outcome, self.settings, contenders, self.tools, expansions)
        if self.settings.sampling:
            self._start_from_mle(outcome.asymptotics)
            add_sampled(outcome, self.space, self.engine, contenders)
        return outcome

    def _start_from_mle(self, found: Asymptotics | None) -> None:
        """On large data, finding the posterior from dispersed starts costs more than sampling it."""
        if (
            found
            and found.derivatives.width * len(found.mle) >= _LARGE
            and len(found.mle) == len(found.base.density.start)
        ):
            self.engine.block(found.base).guess = found.mle, root_of(found.expansion.directions.T / found.count**0.5)

    def finish(
        self, outcome: Outcome, grid: Grid, rows: Sequence[Candidate], searched: bool = False
    ) -> tuple[xr.Dataset, list[str], list[str]]:
        """The dataset, the notes, and the doubts that deserve a warning."""
        current, fits = self.space.current, self.runner.asked
        data = dataset.assemble(outcome, grid, rows, current, self.settings, fits, searched, self.tested)
        for block in self.engine.blocks.values():
            block.release()
        failures = self.runner.warnings()
        self.engine.fitter.runner = self.runner = Runner()
        notes, doubts = self.notes + outcome.notes, self.warnings + failures
        if impossible := next((s.impossible for s in outcome.scores if s.impossible), ""):
            doubts.append(f"generalization is not finite: {impossible}.")
        # Wide grids always hold priors too strong for the expansion, and profiles reach past the fits.
        expected = self.settings.criterion in ASYMPTOTIC or searched
        (notes if expected else doubts).extend(dataset.unreliable(data, rows))
        return data, notes, doubts

    def idata(self, candidate: Candidate) -> tuple[Any, str]:
        """A candidate's posterior, from an anchor or a new fit, and what is wrong with it, if anything."""
        block = self.engine.block(candidate)
        if block.blocked:
            raise ValueError(f"This candidate cannot be fitted: {block.blocked}.")
        own = block.anchors_at(candidate)
        fit = own[0] if own else self.engine.fitter.draws_at(block, candidate)
        return traces.to_idata(candidate, fit.arrays), fit.problem


def _checked(space: Space, idata: Any) -> Any:
    if space.current is None:
        raise ValueError(
            "idata must be a fit of the model's current prior, and this model has none that can be scored. "
            "For a function, give every key a default; or leave idata out."
        )
    try:
        return traces.from_idata(space.current, idata)
    except ValueError as error:
        if space.source.bambi is None:
            raise
        raise ValueError(
            f"{error} A trace from Bambi's fit() drops the offsets and shifts the intercept, so it is not a fit of "
            "the underlying PyMC model."
        ) from None
