"""Vary each prior's scale in turn, sharing one store of fits, and do more work only where a finding is in doubt.

A *trial* is a set of priors to try for one variable: other scales (a ``Range``), or one other prior (an
``Alternative``). A *round* is one call of the evaluator, which scores some trials together.

The user's draws are used first, and decide most findings with no new fit. Each later round scores the priors that are
left by the cheapest method, until none is in doubt.
"""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

import numpy as np
import xarray as xr

from pymc_priorcv.core import policy
from pymc_priorcv.core.clock import OutOfTime
from pymc_priorcv.core.criteria import FREE_ENERGY, Criterion
from pymc_priorcv.core.errors import listing
from pymc_priorcv.core.grid import KEPT, Grid
from pymc_priorcv.core.settings import Settings
from pymc_priorcv.core.status import Reason
from pymc_priorcv.engine.planning.routes import Route, Shortfall, along, next_route
from pymc_priorcv.engine.problem import Problem
from pymc_priorcv.engine.results import dataset, notes
from pymc_priorcv.engine.scoring.assessment import Score
from pymc_priorcv.engine.scoring.columns import gathered
from pymc_priorcv.engine.sweep import Sweep
from pymc_priorcv.model.candidate import Candidate
from pymc_priorcv.model.density.observations import scored_names
from pymc_priorcv.model.density.offsets import offsets
from pymc_priorcv.model.density.splitting import Split
from pymc_priorcv.model.density.terms import build_terms
from pymc_priorcv.model.editing.clone import copy_model
from pymc_priorcv.model.editing.keys import Keys
from pymc_priorcv.model.editing.paths import Path, Scale
from pymc_priorcv.model.editing.roles import terms_reached
from pymc_priorcv.model.editing.scales import CheckedPriors, centres, find_scales, unvaried
from pymc_priorcv.model.graph.program import building
from pymc_priorcv.model.space import Space
from pymc_priorcv.output.view import View

from .evidence import least_log_bayes_factor
from .findings import Finding, Kind, OpenQuestions, finding, gravest, unbinding
from .pulls import pulls
from .ranges import Range
from .rounds import Round, Rounds
from .scales import Scales, Variation
from .suspicions import Alternative, Suspicions
from .weak import Weak, all_weak, is_within_reach


def chosen_priors(keys: Keys, var_names: Sequence[str] | None) -> CheckedPriors:
    """Return the scales to vary, and what becomes of every other prior and of each Potential that is not scored."""
    scored = scored_names(keys, var_names)
    standard = offsets(build_terms(copy_model(keys.model), {}, scored, Split.NONE))
    priors = find_scales(keys, standard)
    potentials = {x.name: "a Potential has no scale" for x in keys.model.potentials if x.name not in scored}
    return replace(priors, untested=priors.untested | potentials, unvaried=unvaried(keys, priors, standard))


def _only_unscored(keys: Keys, key: str, var_names: Sequence[str] | None) -> list[str]:
    """Return the likelihood terms that this key's prior affects if none of them is scored, and else an empty list."""
    reached = terms_reached(keys.model, keys.target(key).variable)
    return reached if set(reached).isdisjoint(scored_names(keys, var_names)) else []


def criterion_for(space: Space, settings: Settings) -> Criterion:
    """Return the criterion that ranks the scales: that of the settings, or the evidence if there is only one unit.

    A likelihood of one term leaves nothing to hold out and predict.

    No finding rests on that rank: a check reads the evidence only for conflicts, whatever the criterion.
    """
    return settings.criterion if space.observations.count > 1 else FREE_ENERGY


#: The priors that are tried for one variable: other scales, or one other prior.
Trial = Range | Alternative
_Trial = TypeVar("_Trial", bound=Trial)


@dataclass(frozen=True)
class Outcome:
    """The finding on one trial, with what is still in doubt and the round that gave it.

    ``variation``, ``rows``, ``grid`` and ``data`` describe the trial as a sweep. ``allowed`` has the steps that count
    for the finding, and that the data allow.
    """

    finding: Finding
    round: Round
    variation: Variation
    rows: Sequence[Candidate]
    grid: Grid
    data: xr.Dataset
    open: OpenQuestions = field(default_factory=OpenQuestions)
    allowed: Sequence[int] = ()


class Audit:
    """Scores the variations of every prior of a model, and keeps the finding on each.

    After :meth:`run`, each of the ``ranges`` and ``alternatives`` has an outcome, unless the time ran out.

    ``sample`` is (draws, parameters) from the current posterior, if it can be had. ``untested`` gains the Uniforms
    that could not be checked after all.
    """

    def __init__(self, sweep: Sweep, priors: CheckedPriors) -> None:
        assert sweep.space.source.keys is not None
        long_tailed = (*priors.spreads, *sweep.space.candidates[0].density.on_log_scale)
        sweep.problem = replace(sweep.problem, long_tailed=tuple(dict.fromkeys(long_tailed)))
        self.sweep, self.priors, self.base = sweep, priors, sweep.space.candidates[0]
        self.keys, self.untested = sweep.space.source.keys, dict(priors.untested)
        self.ranges: list[Range] = []
        self.alternatives: list[Alternative] = []
        self.outcomes: dict[Trial, Outcome] = {}
        self.sample: np.ndarray | None = None
        self.weak = Weak(None, [])
        self.rounds = Rounds()
        #: By a candidate's key, a lower bound on its log Bayes factor, where that alone shows a conflict.
        self._least_evidence: dict[str, float] = {}
        self._clock = sweep.store.runner.clock
        self._ordered = ""
        #: The Uniforms whose bounds cut nothing off.
        self._clear: list[str] = []

    def run(self) -> None:
        """Get draws of the current posterior, choose from them the priors to try, and score those priors."""
        self.sample = self._sample()
        self.ranges = [
            Range(self.sweep.space, path, self.sample, self._may_narrow(path)) for path in self.priors.scales
        ]
        if self.sample is not None:
            with contextlib.suppress(OutOfTime), self._clock.limit(grace=True):
                self._suspect(self.sample)
        with building():
            self.weak = all_weak(self.sweep.space, self.priors, self.ranges, self.alternatives)
        self._vary_scales()
        for alternative in self.alternatives:
            if not self._round([alternative], self._problem([alternative])):
                self.untested[alternative.name] = f"{alternative.remedy}, perhaps: there was no time to try"
        if not self.rounds.all:
            problem = replace(self._problem([]), contenders=[self.base])
            self.rounds.add(problem, self.sweep.evaluator.evaluate(problem))
        self.reconcile()
        with contextlib.suppress(OutOfTime), self._clock.limit():
            self._bound_evidence()
        self._conclude_on_uniforms()

    def _may_narrow(self, path: Path) -> bool:
        """Whether a far narrower prior is a model worth advising: one that shrinks many numbers, or pools groups.

        On one number it would only pin that number at the prior's centre, which is arbitrary if the prior is vague.
        """
        rv = self.keys.target(path.key).variable
        return self.keys.start[rv].size > 1 or (rv.name in self.priors.spreads and not centres(self.keys, rv))

    def reconcile(self) -> bool:
        """Score again each trial whose round disagrees with the best one, and return whether any round does.

        A trial that still disagrees is withheld.
        """
        if len(self.rounds.agreeing()) == len(self.rounds.all):
            return False
        if self.rounds.best.integrated:
            self.sweep.leave_fit()
        if stale := self._stale():
            self._round(stale, self._problem(stale))
        for trial in self._stale():
            problem = self._problem([trial])
            withheld = [Score.withheld(c, "", Reason.DISAGREES(), needs=None) for c in problem.candidates]
            self._outcome(trial, self.rounds.add(problem, gathered(problem, withheld)))
        return True

    def _stale(self) -> list[Trial]:
        """Return the trials whose findings rest on a round that has been set aside."""
        agreeing = self.rounds.agreeing()
        return [trial for trial, own in self.outcomes.items() if own.round not in agreeing and len(own.rows) > 1]

    def _bound_evidence(self) -> None:
        """Where the evidence of a wider prior is not known, see whether a lower bound on it shows a conflict."""
        for trial, outcome in list(self.outcomes.items()):
            if self.sample is None or outcome.finding.kind is Kind.CONFLICT:
                continue
            wider = {change.step for change in outcome.variation.changes if change.step > 0}
            for step, candidate, known in zip(outcome.variation.steps, outcome.rows, outcome.data["log_evidence"]):
                if step in wider and np.isnan(known):
                    bound = least_log_bayes_factor(self.base, candidate, self.sample)
                    if bound > policy.CONFLICT:
                        self._least_evidence[candidate.key] = bound
                        self._outcome(trial, outcome.round)

    def _variable(self, trial: Trial) -> str:
        """Return the name of the variable whose prior a trial changes."""
        return self.keys.target(trial.key).variable.name if isinstance(trial, Range) else trial.name

    def _suspect(self, sample: np.ndarray) -> None:
        """Use the current draws to choose far scales, moved bounds and heavier tails to try.

        A bounded prior that gets no alternative is noted as untested if its posterior fills its range, and else as
        clear.
        """
        with building():
            signs = Suspicions(self.sweep.space, self.priors, sample)
            strong = {own: self._variable(own) for own in self.ranges if own.strong}
            found = pulls(self.base, sample, list(dict.fromkeys([*strong.values(), *signs.crowded_at_zero])))
            for own, name in strong.items():
                if name in found:
                    own.follow(found[name])
            self.alternatives = [*signs.of_bounds(found, strong.values()), *signs.of_tails()]
        tried = {alternative.name for alternative in self.alternatives}
        for name in (name for name in self.priors.bounded if name not in tried):
            if signs.fills_its_range(name):
                self.untested[name] = "it fills its range, which cannot grow; write it as a Beta to vary it"
            else:
                self._clear.append(name)

    def _conclude_on_uniforms(self) -> None:
        """Record as harmless each Uniform whose bounds cut nothing off, and as untested any left with no outcome.

        The harmless ones need no round of their own: their sweep is the current prior alone.
        """
        best = self.rounds.best
        for name in self._clear:
            trial = Alternative(name, [replace(self.base, row={name: KEPT})])
            data = self._assembled(trial, best)
            found = unbinding(View(data))
            self.outcomes[trial] = Outcome(found, best, Variation([0], [], "", ""), trial.rows, trial.grid(), data)
        with_outcome = set(map(self._variable, self.outcomes))
        for name in (name for name in self.priors.bounded if name not in with_outcome):
            self.untested.setdefault(name, "the posterior could not be computed")

    def trials_by_key(self) -> dict[str, list[Trial]]:
        """Return the trials behind each row of the table, by the row's key.

        An alternative is listed under its variable's scale, if there is one. It is left out if it has no outcome, or if
        it is harmless and its variable's prior is not a bounded one.
        """
        trials: dict[str, list[Trial]] = {own.key: [own] for own in self.ranges}
        key_of = {self._variable(own): own.key for own in self.ranges}
        for trial, outcome in self.outcomes.items():
            is_news = outcome.finding.kind is not Kind.HARMLESS
            if isinstance(trial, Alternative) and (is_news or trial.name in self.priors.bounded):
                trials.setdefault(key_of.get(trial.name, trial.name), []).append(trial)
        return trials

    def findings(self) -> dict[str, Finding]:
        """Return the finding for each row of the table, which has the most serious kind among the row's trials."""
        return {key: gravest(*(self.outcomes[x].finding for x in own)) for key, own in self.trials_by_key().items()}

    def _vary_scales(self) -> None:
        """Score each prior's scales by the cheapest route that settles its finding."""
        pending, route = self.ranges, None
        while pending:
            lack = Shortfall(anchors=sum(map(self._expected_fits, pending)))
            if (route := next_route(self.sweep.problem, route, lack)) is Route.ANY_METHOD or route is None:
                return self._settle(pending)
            pending = self._unsettled_by(route, pending)

    def _unsettled_by(self, route: Route, ranges: Sequence[Range]) -> list[Range]:
        """Score these priors with no new fit, widening their ranges as needed, and return those still in doubt.

        They need a more costly route.
        """
        unsettled = []
        while ranges:
            problem = along(route, replace(self._problem(ranges), settings=self.sweep.problem.settings), Shortfall())
            outcomes = self._round(ranges, problem if self.rounds.all else self._with_all_weak(problem))
            for own, outcome in outcomes.items():
                if outcome.open.is_material if route is Route.OWN_PARAMETERS else outcome.open.exists:
                    unsettled.append(own)
            ranges = [own for own, x in outcomes.items() if own not in unsettled and self._add_further_scales(own, x)]
        return unsettled

    def _settle(self, pending: Sequence[Range]) -> None:
        """Score these priors by any method, until no range grows and no further fit could settle a finding."""
        refinements = dict.fromkeys(pending, policy.REFINEMENTS)
        wanted: set[str] = set()
        while pending:
            outcomes = self._round(pending, replace(self._problem(pending), wanted=frozenset(wanted)))
            pending, wanted = [], set()
            for own, outcome in outcomes.items():
                can_refine = refinements[own] and self.sweep.store.remaining and not View(outcome.data).integrated
                if self._add_further_scales(own, outcome):
                    pending.append(own)
                elif outcome.open.imprecise and can_refine:
                    refinements[own] -= 1
                    pending.append(own)
                    wanted |= {own.candidate(step).key for step in outcome.open.imprecise}

    def _with_all_weak(self, problem: Problem) -> Problem:
        """Add the scenario "all weak" to a problem as an optional candidate, if reweighting can reach it.

        One more candidate adds little to a round of reweighting, and a round of its own would cost much.
        """
        weak = self.weak.candidate
        if weak is None or self.sample is None or not is_within_reach(weak, self.base, self.sample):
            return problem
        return replace(problem, contenders=[*problem.contenders, weak], optional=problem.optional | {weak.key})

    def _round(self, trials: Sequence[_Trial], problem: Problem) -> dict[_Trial, Outcome]:
        """Score some trials together, show the progress, and return the outcome of each.

        Once the time is up and some outcome exists, nothing is scored or returned, and earlier outcomes stand.
        """
        if self._clock.is_up and self.outcomes:
            self._clock.miss("round")
            return {}
        start, scores = self._clock.elapsed, self.sweep.evaluator.evaluate(problem)
        self._clock.record("round", self._clock.elapsed - start)
        round_ = self.rounds.add(problem, scores)
        outcomes = {trial: self._outcome(trial, round_) for trial in trials}
        self.sweep.store.runner.show(self._so_far())
        return outcomes

    def _so_far(self) -> list[str]:
        """Return the progress messages: one for each kind of finding so far, listing its keys."""
        keys: dict[str, list[str]] = {}
        for (key, found), trials in zip(self.findings().items(), self.trials_by_key().values()):
            keys.setdefault("in doubt" if self.outcomes[trials[0]].open.exists else found.kind.value, []).append(key)
        return [f"So far {heading}: {listing(own)}" for heading, own in keys.items()]

    def _add_further_scales(self, range_: Range, outcome: Outcome) -> bool:
        """Extend this prior's range if its ends call for that, and tell whether it grew.

        Beside the user's fit a scale may cost a new one. Scales are then added singly, until the prior must change.
        A sensitive prior gets none while another is in conflict, since that has to be mended first.
        """
        found, view = outcome.finding, View(outcome.data)
        scales = Scales(view, range_.variation())
        if found.kind is Kind.HARMLESS and range_.look_further(scales):
            return True
        if view.integrated or not self.sweep.problem.settings.warm_start:
            return range_.extend(scales, stride=2)
        is_settled = found.kind in (Kind.CONFLICT, Kind.CHANGE) and not found.rivals
        if found.kind is Kind.SENSITIVE:
            is_settled = any(other.finding.kind is Kind.CONFLICT for other in self.outcomes.values())
        return not is_settled and range_.extend(scales, stride=1)

    def _sample(self) -> np.ndarray | None:
        """Return (draws, parameters) from the current posterior, or None if they cannot be had.

        They come from a fit of the current prior if there is one. Otherwise the current prior is scored alone, or,
        where the check is quicker from a fit, that fit is made first, as if the user had brought it.
        """
        sweep = self.sweep
        if not sweep.store.history(self.base).anchors_at(self.base):
            alone = replace(self._problem([]), contenders=[self.base], quantities=None)
            if not self._is_quicker_from_a_fit():
                return sweep.evaluator.evaluate(alone).sample
            sweep.evaluator.evaluate(replace(alone, settings=alone.settings.by_sampling()).without_scores())
            sweep.lean_on_fit()
        fits = sweep.store.history(self.base).anchors_at(self.base)
        return fits[0].draws[:: max(1, fits[0].count // policy.RESAMPLED)] if fits else None

    def _is_quicker_from_a_fit(self) -> bool:
        """Whether a first round by integration would cost more than the short fits that can follow a full one."""
        problem = self._problem([Range(self.sweep.space, path) for path in self.priors.scales])
        settings = replace(problem.settings, warm_start=True, max_refits=policy.CHECK_REFITS)
        may_choose = settings.automatic and settings.max_fits != 0 and bool(problem.contenders)
        return may_choose and not self.sweep.evaluator.integrates(replace(problem, settings=settings))

    def _problem(self, trials: Sequence[Trial]) -> Problem:
        """Return the problem that scores these trials' candidates against the current prior.

        Candidates that no trial lists as ``needed`` are marked optional.
        """
        problem, rows = self.sweep.problem, [candidate for trial in trials for candidate in trial.rows]
        anchors = sum(map(self._expected_fits, trials)) + (not self.sweep.store.history(self.base).fits)
        settings = replace(problem.settings, anchors=anchors)
        optional = frozenset(c.key for c in rows) - {c.key for trial in trials for c in trial.needed}
        return replace(problem, contenders=rows, current=self.base, settings=settings, optional=optional)

    def _expected_fits(self, trial: Trial) -> int:
        """Estimate how many fits a trial needs, for the choice of method.

        Before it is scored: two for a strong prior and one for each far scale, or one for an alternative. Afterwards:
        one for each row that still has no estimates.
        """
        if not (outcome := self.outcomes.get(trial)):
            return 2 * trial.strong + len(trial.far) if isinstance(trial, Range) else 1
        covered = np.isfinite(outcome.data["estimate"].to_numpy()[: len(outcome.rows)]).any(axis=(1, 2))
        return len(trial.rows) - int(covered.sum())

    def _assembled(self, trial: Trial, round_: Round) -> xr.Dataset:
        """Return one trial's part of a round's scores, laid out as the dataset of a sweep."""
        return dataset.assemble(round_.problem, trial.rows, round_.scores, trial.grid(), self.sweep.store.runner.asked)

    def _outcome(self, trial: Trial, round_: Round) -> Outcome:
        """Derive a trial's outcome from a round's scores, store it, and return it.

        An earlier outcome stays stored instead if it covers the same changes, has fewer missing parts, and still
        stands.
        """
        variation, data = trial.variation(), self._assembled(trial, round_)
        excess = trial.path.excess if isinstance(trial, Range) and isinstance(trial.path, Scale) else 0.0
        bounds = [self._least_evidence.get(candidate.key, np.nan) for candidate in [*trial.rows, self.base]]
        data = _comparable(data, np.array(bounds), excess * np.log(2) * np.append(variation.steps, 0))
        unscored = _only_unscored(self.keys, self._variable(trial), round_.problem.space.var_names)
        found, questions, allowed = finding(View(data), variation, unscored)
        outcome = Outcome(found, round_, variation, trial.rows, trial.grid(), data, questions, allowed)
        earlier = self.outcomes.get(trial)
        is_outdated = earlier is None or earlier.variation.changes != variation.changes or earlier.round is round_
        if is_outdated or found.gaps <= self.outcomes[trial].finding.gaps or trial in self._stale():
            self.outcomes[trial] = outcome
        return outcome

    def finish(self) -> tuple[xr.Dataset, list[str], list[str]]:
        """End the check, and return the dataset of one round, the notes, and the doubts that deserve a warning."""
        rounds = list(dict.fromkeys([self.rounds.all[0], *(outcome.round for outcome in self.outcomes.values())]))
        # The summary says that integration was used if any round used it.
        chosen = max(rounds, key=lambda own: own.integrated)
        problem = chosen.problem
        scores = replace(
            chosen.scores,
            notes=[note for own in rounds for note in own.scores.notes],
            warnings=[doubt for own in rounds for doubt in own.scores.warnings],
        )
        data, remarks, doubts = self.sweep.finish(problem, scores, Grid([{}] * len(problem.contenders), []))
        self._ordered = data.attrs["ordered"]
        return data, list(dict.fromkeys(remarks)), list(dict.fromkeys(doubts))

    @property
    def is_limited(self) -> bool:
        """Whether the user set a limit, after which no fit is made on request."""
        has_cap = self.sweep.problem.settings.max_fits is not None
        return has_cap or self._clock.max_time < np.inf or self._clock.interrupted

    def sweep_so_far(self, trial: Trial) -> tuple[xr.Dataset, list[str]]:
        """Return one trial's dataset and its notes as they stand, with no further work."""
        outcome = self.outcomes[trial]
        data = outcome.data.drop_vars(dataset.FOR_FINDINGS, errors="ignore").assign_attrs(ordered=self._ordered)
        return data, notes.unreliable(outcome.round.problem, outcome.round.scores, outcome.rows)

    def sweep_along(self, trial: Trial, progressbar: bool) -> tuple[xr.Dataset, list[str]]:
        """Return one trial's dataset and its notes, after scoring it again in full if some scores are unreliable.

        The finding may not have needed that work. It is skipped under integration, or if the user set a limit.
        """
        outcome, settings = self.outcomes[trial], self.sweep.problem.settings
        view = View(outcome.data)
        if view.reliable.all() or view.integrated or self.is_limited:
            return self.sweep_so_far(trial)
        in_full = replace(settings, goal=replace(settings.goal, threshold=None))
        problem = replace(outcome.round.problem, contenders=outcome.rows, settings=in_full, wanted=frozenset())
        with self.sweep.store.runner.showing(progressbar):
            scores = self.sweep.evaluator.evaluate(problem)
        data, remarks, doubts = self.sweep.finish(problem, scores, outcome.grid)
        return data, doubts + remarks


def _comparable(data: xr.Dataset, bounds: np.ndarray, excess: np.ndarray) -> xr.Dataset:
    """Return a trial's dataset with the log evidence and the errors that its finding reads.

    What cannot be compared between rows is NaN, or has an infinite error.

    ``bounds`` stand in for log Bayes factors that are not known, and ``excess`` is the log of the integral of each
    row's prior. The last row is the current prior.
    """
    unknown = xr.full_like(data["dse"], np.nan)
    evidence = data.get("log_evidence", unknown)
    evidence = evidence.fillna(bounds + evidence[-1].item()) - excess
    gain_mcse = data["gain_mcse"]
    if data.attrs["method"] == "integrate":  # It withholds a score whose own error is in doubt.
        gain_mcse = gain_mcse.where(data["reliable"] & data["reliable"][-1], np.inf)
    evidence_mcse = data.get("log_evidence_mcse", unknown).fillna(0)
    return data.assign(log_evidence=evidence, log_evidence_mcse=evidence_mcse, gain_mcse=gain_mcse)
