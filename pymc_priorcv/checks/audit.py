"""Vary every prior's scale in turn, with one store of fits, and spend only on the findings that are in doubt.

The user's draws come first, and settle most priors with no new fit. Each later round scores the priors that are
left by the cheapest method, until none is in doubt.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import xarray as xr

from .. import compat, policy
from ..criteria import FREE_ENERGY, Criterion
from ..errors import listing
from ..grid import Grid
from ..model.candidate import Candidate
from ..model.density.observations import scored_names
from ..model.density.offsets import offsets
from ..model.density.splitting import Split
from ..model.density.terms import build_terms
from ..model.editing.clone import copy_model
from ..model.editing.keys import Keys
from ..model.editing.roles import terms_reached
from ..model.editing.scales import Coverage, Scale, find_scales
from ..model.space import Space
from ..presentation.findings import Finding, Kind, finding
from ..presentation.scales import Scales
from ..presentation.view import View
from ..problem import Problem
from ..questions import dataset, notes
from ..questions.sweep import Sweep
from ..scoring.scores import Scores
from ..settings import Settings
from .ranges import ALWAYS, Range


def chosen_priors(keys: Keys, var_names: Sequence[str] | None) -> Coverage:
    """The scales to vary, and what becomes of every other prior and of each Potential that is not scored."""
    scored = scored_names(keys, var_names)
    coverage = find_scales(keys, offsets(build_terms(copy_model(keys.model), {}, scored, Split.NONE)))
    potentials = {x.name: "a Potential has no scale" for x in keys.model.potentials if x.name not in scored}
    return replace(coverage, untested=coverage.untested | potentials)


def only_unscored(keys: Keys, scale: Scale, var_names: Sequence[str] | None) -> list[str]:
    """The terms that a prior reaches, if none of them is scored."""
    reached = terms_reached(keys.model, keys.target(scale.key).variable)
    return reached if set(reached).isdisjoint(scored_names(keys, var_names)) else []


def criterion_for(space: Space, settings: Settings) -> Criterion:
    """A likelihood of one term leaves nothing to predict. Its scales are then ranked by the evidence.

    No finding rests on that rank: a check reads the evidence only for conflicts, whatever the criterion.
    """
    return settings.criterion if space.observations.count > 1 else FREE_ENERGY


@dataclass(frozen=True)
class Outcome:
    """A finding, with the round that it rests on, and the ``rows``, ``grid`` and ``data`` of its prior's sweep."""

    finding: Finding
    problem: Problem
    scores: Scores
    rows: Sequence[Candidate]
    grid: Grid
    data: xr.Dataset


class Audit:
    """``unscored`` has an entry for each scale to vary: the terms that its prior reaches, if none of them is scored."""

    def __init__(self, sweep: Sweep, unscored: dict[Scale, list[str]]) -> None:
        self.sweep, self.unscored, self.base = sweep, unscored, sweep.space.candidates[0]
        self.outcomes: dict[Scale, Outcome] = {}
        self._clock = sweep.store.runner.clock
        self._ordered = ""

    def run(self) -> None:
        """Give each scale its outcome."""
        sample, settings = self._sample(), self.sweep.problem.settings
        pending = [Range(self.sweep.space, scale, sample) for scale in self.unscored]
        if settings.brief and settings.method in ("auto", "reweight"):
            no_fits = replace(settings.by_sampling(), max_fits=0)
            pending = self._left_by(replace(no_fits, integrates_own=False), pending)
            if settings.integrates_own and not any(map(self._expected_fits, pending)):
                pending = self._left_by(no_fits, pending)

        refinements = dict.fromkeys(pending, policy.REFINEMENTS)
        wanted: set[str] = set()
        while pending:
            outcomes = self._round(pending, replace(self._problem(pending), wanted=frozenset(wanted)))
            pending, wanted = [], set()
            for own, outcome in outcomes.items():
                can_refine = refinements[own] and self.sweep.store.remaining and not View(outcome.data).integrated
                if self._extend(own, outcome):
                    pending.append(own)
                elif outcome.finding.imprecise and can_refine:
                    refinements[own] -= 1
                    pending.append(own)
                    wanted |= {own.candidate(step).key for step in outcome.finding.imprecise}

    def _left_by(self, settings: Settings, ranges: Sequence[Range]) -> list[Range]:
        """The priors that rounds with no new fit leave for a dearer method. The others' ranges are extended."""
        left = []
        while ranges:
            outcomes = self._round(ranges, replace(self._problem(ranges), settings=settings))
            for own, outcome in outcomes.items():
                if outcome.finding.worth_fits if settings.integrates_own else outcome.finding.in_doubt:
                    left.append(own)
            ranges = [own for own, outcome in outcomes.items() if own not in left and self._extend(own, outcome)]
        return left

    def _round(self, ranges: Sequence[Range], problem: Problem) -> dict[Range, Outcome]:
        """Score some priors. Once the time is up, those that have an outcome keep it, and none is returned."""
        if self._clock.is_up and self.outcomes:
            self._clock.miss("round")
            return {}
        start, scores = self._clock.elapsed, self.sweep.evaluator.evaluate(problem)
        self._clock.record("round", self._clock.elapsed - start)
        outcomes = {range_: self._outcome(range_, problem, scores) for range_ in ranges}
        self.sweep.store.runner.show(self._so_far())
        return outcomes

    def _so_far(self) -> list[str]:
        """A line for each kind of finding, with its keys."""
        keys: dict[str, list[str]] = {}
        for scale, outcome in self.outcomes.items():
            heading = "in doubt" if outcome.finding.in_doubt else outcome.finding.kind.value
            keys.setdefault(heading, []).append(scale.key)
        return [f"So far {heading}: {listing(own)}" for heading, own in keys.items()]

    def _extend(self, range_: Range, outcome: Outcome) -> bool:
        """Where a scale may cost a new fit beside the user's, they come singly, until the prior must change."""
        found, view = outcome.finding, View(outcome.data)
        if view.integrated or not self.sweep.problem.settings.brief:
            return range_.extend(Scales(view, range_.steps), stride=2)
        is_settled = found.kind in (Kind.CONFLICT, Kind.CHANGE) and not found.rivals
        return not is_settled and range_.extend(Scales(view, range_.steps), stride=1)

    def _sample(self) -> np.ndarray | None:
        """(draws, parameters) from the current posterior, if it can be had."""
        if fits := self.sweep.store.history(self.base).anchors_at(self.base):
            return fits[0].draws[:: max(1, fits[0].count // policy.RESAMPLED)]
        alone = replace(self._problem([]), contenders=[self.base], quantities=None)
        return self.sweep.evaluator.evaluate(alone).sample

    def _problem(self, ranges: Sequence[Range]) -> Problem:
        problem, rows = self.sweep.problem, [candidate for range_ in ranges for candidate in range_.rows]
        anchors = sum(map(self._expected_fits, ranges)) + (not self.sweep.store.history(self.base).fits)
        settings = replace(problem.settings, anchors=anchors)
        needed = {range_.candidate(step).key for range_ in ranges for step in ALWAYS}
        optional = frozenset(candidate.key for candidate in rows) - needed
        return replace(problem, contenders=rows, current=self.base, settings=settings, optional=optional, sparing=True)

    def _expected_fits(self, range_: Range) -> int:
        """For the choice of method: a fit for each scale that has not been covered, or two for a strong prior."""
        if not (outcome := self.outcomes.get(range_.scale)):
            return 2 * range_.strong
        covered = np.isfinite(outcome.data["log_evidence"][: len(outcome.rows)])
        return len(range_.steps) - int(covered.sum())

    def _outcome(self, range_: Range, problem: Problem, scores: Scores) -> Outcome:
        """What a round says of one prior. It replaces an earlier outcome, unless that told more."""
        scale, rows, grid = range_.scale, range_.rows, range_.grid()
        data = _comparable(scale, dataset.assemble(problem, rows, scores, grid, self.sweep.store.runner.asked))
        outcome = Outcome(finding(View(data), range_.steps, self.unscored[scale]), problem, scores, rows, grid, data)
        earlier = self.outcomes.get(scale)
        if earlier is None or outcome.finding.gaps <= earlier.finding.gaps:
            self.outcomes[scale] = outcome
        return outcome

    def finish(self) -> tuple[xr.Dataset, list[str], list[str]]:
        """End the check. Gives the dataset of one round, the notes, and the doubts that deserve a warning."""
        rounds = {id(outcome.scores): outcome for outcome in self.outcomes.values()}
        # The summary says that integration was used if any round used it.
        last = max(rounds.values(), key=lambda outcome: View(outcome.data).integrated)
        scores = replace(
            last.scores,
            notes=[note for outcome in rounds.values() for note in outcome.scores.notes],
            warnings=[doubt for outcome in rounds.values() for doubt in outcome.scores.warnings],
        )
        data, remarks, doubts = self.sweep.finish(last.problem, scores, Grid([{}] * len(last.problem.contenders), []))
        self._ordered = data.attrs["ordered"]
        return data, list(dict.fromkeys(remarks)), list(dict.fromkeys(doubts))

    def sweep_along(self, scale: Scale, progressbar: bool) -> tuple[xr.Dataset, list[str]]:
        """One prior's dataset and its notes, with any work that the finding did not need."""
        outcome, settings = self.outcomes[scale], self.sweep.problem.settings
        view = View(outcome.data)
        is_limited = settings.max_fits is not None or self._clock.max_time < np.inf or self._clock.interrupted
        if view.reliable.all() or view.integrated or is_limited:
            data = outcome.data.drop_vars(dataset.FOR_FINDINGS).assign_attrs(ordered=self._ordered)
            return data, notes.unreliable(outcome.problem, outcome.scores, outcome.rows)
        problem = replace(
            outcome.problem, contenders=outcome.rows, settings=settings, sparing=False, wanted=frozenset()
        )
        with self.sweep.store.runner.showing(progressbar):
            scores = self.sweep.evaluator.evaluate(problem)
        data, remarks, doubts = self.sweep.finish(problem, scores, outcome.grid)
        return data, doubts + remarks


def _comparable(scale: Scale, data: xr.Dataset) -> xr.Dataset:
    """A prior's dataset with all that its finding reads, and NaN or infinity for what cannot be compared."""
    unknown = xr.full_like(data["dse"], np.nan)
    is_normalised = compat.MATRICES_ARE_NORMALISED or not scale.key.endswith(".eta")
    evidence = data.get("log_evidence", unknown) if is_normalised else unknown
    gain_mcse = data["gain_mcse"]
    if data.attrs["method"] == "integrate":  # It withholds a score whose own error is in doubt.
        gain_mcse = gain_mcse.where(data["reliable"] & data["reliable"][-1], np.inf)
    evidence_mcse = data.get("log_evidence_mcse", unknown).fillna(0)
    return data.assign(log_evidence=evidence, log_evidence_mcse=evidence_mcse, gain_mcse=gain_mcse)
