"""The estimates under whole priors: the current one, all weak, the user's, and each prior's variations.

They need no leave-out, and so cost less than a finding does.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xarray as xr

from pymc_priorcv.core import policy
from pymc_priorcv.core.criteria import Need
from pymc_priorcv.core.errors import unknown
from pymc_priorcv.engine.planning.routes import without_new_fits
from pymc_priorcv.engine.problem import Problem
from pymc_priorcv.model.candidate import Candidate, describe
from pymc_priorcv.model.editing.paths import Scale, Weight
from pymc_priorcv.model.editing.scales import centres
from pymc_priorcv.model.graph.program import building
from pymc_priorcv.model.space import Space
from pymc_priorcv.numerics.summaries import STATISTICS

from . import tipping
from .audit import Audit
from .evidence import cost_of_width, log_constant
from .findings import Kind
from .layout import CURRENT, PENDING, WEAK, Role
from .ranges import Range, present_value
from .rounds import Round
from .tipping import FURTHEST
from .weak import is_within_reach

#: The search for tipping points goes out to these steps in turn, and fills in those between where a point may hide.
_RINGS: Sequence[Sequence[float]] = ((1, 2), (4,), (FURTHEST,))
#: It then looks at these shares of the way between two neighbours, for so many pairs of them, in so many rounds.
_BETWEEN, _MOST_REFINED, _REFINEMENTS = (0.25, 0.5, 0.75), 40, 3
#: A variation's name gives its value to the first of these numbers of digits that tells it from the others.
_DIGITS = range(3, 10)
#: A quantity that stays on one side of its null value with the draws this many times as far out, as a scale does, can
#: have no tipping point. That is tried with so many draws.
_FAR_OUT, _STRETCHED = (30, 1000), 100


@dataclass(frozen=True)
class Scenario:
    """One setting of all the model's priors. Its ``candidate`` is None if the model is not valid under it.

    One that varies a single key lies at a ``step`` of that key's ``range_``.
    """

    role: Role
    candidate: Candidate | None
    range_: Range | None = None
    step: float = np.nan

    @property
    def is_wider(self) -> bool:
        """Whether it only widens priors, so that the data cannot contradict it."""
        return self.role is Role.WEAK or (self.role is Role.SCALE and self.step > 0)


def asked_for(space: Space, scenarios: Any) -> tuple[dict[str, Candidate], list[str]]:
    """Check the user's ``scenarios``, and return their candidates by name and any notes. This builds graphs."""
    scenarios = {} if scenarios is None else scenarios
    is_valid = isinstance(scenarios, Mapping) and all(
        isinstance(name, str) and hasattr(values, "keys") and len(values) for name, values in scenarios.items()
    )
    if not is_valid:
        raise TypeError("scenarios must be {name: {key: value}}, such as {'sceptical': {'effect.sigma': 0.1}}.")
    if len(scenarios) > policy.MAX_SCENARIOS:
        raise ValueError(f"There may be {policy.MAX_SCENARIOS} scenarios. For more, give select_prior a grid.")
    candidates, notes = {}, []
    for name, values in scenarios.items():
        if name in (CURRENT, WEAK):
            raise ValueError(f"Every check has the scenario {name!r}. Give yours another name.")
        own = space.with_rows(space.source.parse([dict(values)]).rows)
        candidates[name] = own.candidates[0]
        notes += [note for note in own.notes if note not in space.notes]
    return candidates, notes


class Scenarios:
    """Collects and scores the scenarios of a finished audit, which it keeps by name in ``named``.

    Their estimates are read from the audit's rounds, which have already scored the variations that the findings needed.
    """

    def __init__(self, audit: Audit, asked: Mapping[str, Candidate]) -> None:
        self.audit, self.sweep = audit, audit.sweep
        self.named = {CURRENT: Scenario(Role.CURRENT, audit.base), WEAK: Scenario(Role.WEAK, audit.weak.candidate)}
        self.named |= {name: Scenario(Role.ASKED, candidate) for name, candidate in asked.items()}
        self.ranges = {own.key: own for own in audit.ranges}
        #: Whether "all weak" waits until it is asked for.
        self.weak_is_pending = False
        #: By key and step, the names of the variations.
        self._names: dict[tuple[str, float], str] = {}
        self._own_rounds: list[Round] = []
        self._sharpened: set[str] = set()
        self._widths: dict[str, float] = {}
        self.can_tip = self._reaches_null()
        for trial, outcome in audit.outcomes.items():
            if isinstance(trial, Range):
                self._variations([(trial, step) for step in outcome.variation.steps if step])
            else:
                for candidate in outcome.rows[1:]:
                    self.named[self._unused([describe(candidate.row)])] = Scenario(Role.OTHER, candidate)

    def _unused(self, names: Iterable[str]) -> str:
        """Return the first of these names that no scenario has, or else the last with a suffix."""
        for name in names:
            if name not in self.named:
                return name
        return self._unused([f"{name} (tried)"])

    def _variations(self, steps: Sequence[tuple[Range, float]]) -> list[str]:
        """Add a scenario for each (range, step) that has none, and return all their names."""
        for range_, step in steps:
            if (range_.key, step) not in self._names:
                name = self._unused(f"{range_.key} = {range_.label(step, digits)}" for digits in _DIGITS)
                role = {Scale: Role.SCALE, Weight: Role.WEIGHT}.get(type(range_.path), Role.CENTRE)
                with building():
                    self.named[name] = Scenario(role, range_.candidate_at_any(step), range_, step)
                self._names[range_.key, step] = name
        return [self._names[range_.key, step] for range_, step in steps]

    def _reaches_null(self) -> np.ndarray:
        """Return whether each quantity can equal its null value or lie on both sides of it, as (quantities,).

        It is tried at some draws, at their negatives, and at the draws stretched far from their mean. Every claim is
        taken to be able to, and with no draws every quantity.
        """
        quantities, sample = self.sweep.problem.quantities, self.audit.sample
        assert quantities is not None
        if sample is None:
            return np.ones(len(quantities.owners), bool)
        few, is_fixed = sample[:: max(1, len(sample) // _STRETCHED)], self.audit.base.density.discrete
        stretched = [np.where(is_fixed, few, few + factor * (few - few.mean(axis=0))) for factor in _FAR_OUT]
        points = np.concatenate([few, np.where(is_fixed, few, -few), *stretched])
        with np.errstate(all="ignore"):
            excess = quantities.at(self.audit.base, points) - quantities.null
        has_atom = (excess[: len(few)] == 0).any(axis=0)
        return quantities.is_claim | has_atom | ((excess > 0).any(axis=0) & (excess < 0).any(axis=0))

    def sources(self) -> dict[str, Round]:
        """Return, by name, the round that gives each scenario's estimates, for those that have been scored.

        It is the one with the fewest gaps, and with precise claims. Among equals the audit's rounds by integration come
        first, and then the earliest, so that later work changes no figure that was already given.
        """
        rounds = sorted(self.audit.rounds.agreeing(), key=lambda own: own in self._own_rounds or not own.integrated)
        result = {}
        for name, scenario in self.named.items():
            key = scenario.candidate.key if scenario.candidate else ""
            if scoring := [own for own in rounds if key in own.by_key]:
                ranks = [(int(own.gaps(key)), own.is_rough(key), own.gaps(key)) for own in scoring]
                result[name] = scoring[ranks.index(min(ranks))]
        return result

    def _lacking(self, names: Iterable[str]) -> list[Candidate]:
        """Return the candidates of those of the named scenarios for which some conclusion is not known."""
        sources, candidates = self.sources(), {name: self.named[name].candidate for name in names}
        return [c for name, c in candidates.items() if c and (name not in sources or sources[name].gaps(c.key) >= 1)]

    def _sharpen(self, names: Iterable[str]) -> None:
        """Compute again those of the named scenarios whose estimates are too rough."""
        sources, candidates = self.sources(), {name: self.named[name].candidate for name in names}
        rough = [c for name, c in candidates.items() if c and name in sources and sources[name].is_rough(c.key)]
        if rough := [candidate for candidate in rough if candidate.key not in self._sharpened]:
            self._sharpened |= {candidate.key for candidate in rough}
            self._round(replace(self._problem(rough), wanted=frozenset(candidate.key for candidate in rough)))

    def _score(self, names: Sequence[str], *, fits: bool, required: bool = True) -> None:
        """Score those of the named scenarios that lack estimates, with new fits only if ``fits``.

        If they are not ``required``, no second method or repeated fit is tried. They are scored once more if the first
        round had to be set aside.
        """
        for _ in range(2):
            if not (candidates := self._lacking(names)):
                return
            optional = frozenset(() if required else (candidate.key for candidate in candidates))
            problem = replace(self._problem(candidates), optional=optional, wanted=self._needing_own_fit(candidates))
            if self._round(problem if fits else without_new_fits(problem)):
                return

    def _needing_own_fit(self, candidates: Sequence[Candidate]) -> frozenset[str]:
        """Return the key of "all weak", if it is among the candidates and the current draws serve it poorly.

        The priors' share rests on its variance, which reweighting to a wider posterior understates.
        """
        weak, sample = self.audit.weak.candidate, self.audit.sample
        if weak is None or weak not in candidates or sample is None or is_within_reach(weak, self.audit.base, sample):
            return frozenset()
        return frozenset([weak.key])

    def _problem(self, candidates: Sequence[Candidate]) -> Problem:
        """Return the problem of estimating the quantities under some candidates, with nothing left out."""
        problem = self.sweep.problem.without_scores()
        settings = replace(problem.settings, anchors=len(candidates))
        return replace(problem, settings=settings, contenders=candidates, current=self.audit.base)

    def _round(self, problem: Problem) -> bool:
        """Score a problem unless the time is up, and return whether all rounds that stood before still agree with it.

        If not, the audit mends its findings.
        """
        rounds = self.audit.rounds
        if self.sweep.store.runner.clock.is_up:
            return True
        before = len(rounds.agreeing())
        self._own_rounds.append(rounds.add(problem, self.sweep.evaluator.best(problem, Need.POSTERIOR)[1]))
        if not (agrees := len(rounds.agreeing()) == before + 1):
            self.audit.reconcile()
        return agrees

    def score_first(self) -> None:
        """Do what the summary needs: score the user's scenarios and "all weak", and place the near tipping points.

        "All weak" may need a new fit, so it waits if the check started from a fit, some finding is not harmless, and
        there is no claim. For claims, the search goes as far as it can with no new fit.
        """
        quantities = self.sweep.problem.quantities
        assert quantities is not None
        self._score([name for name, own in self.named.items() if own.role is Role.ASKED], fits=True)
        is_calm = all(found.kind is Kind.HARMLESS for found in self.audit.findings().values())
        if is_calm or quantities.is_claim.any() or not self.sweep.problem.settings.warm_start:
            self._score([WEAK], fits=True)
        else:
            self.weak_is_pending = bool(self._lacking([WEAK]))
        if quantities.is_claim.any():
            if self.sweep.problem.settings.max_fits != 0:
                self._sharpen([name for name, own in self.named.items() if not abs(own.step) > 1])
            self.search(list(self.ranges), fits=False)
        else:
            self._refine(list(self.ranges), fits=False, within=1)

    def score_weak(self, fits: bool) -> None:
        """Score "all weak", if that has waited."""
        if self.weak_is_pending:
            self.weak_is_pending = False
            self._score([WEAK], fits=fits)

    def search_all(self, fits: bool) -> None:
        """Search for each quantity's nearest tipping point along the scales and weights.

        The search first goes as far as it can with no new fit. For quantities that the user named, it then follows the
        lines that head for a tipping point, a step at a time.
        """
        keys, quantities = [own.key for own in self.audit.ranges], self.sweep.problem.quantities
        assert quantities is not None
        if fits:
            self._sharpen([WEAK])
        self.search(keys, fits=False)
        if not (fits and quantities.are_named):
            return
        tried: set[tuple[str, float]] = set()
        while steps := [own for own in tipping.promising_steps(self.dataset(), keys) if own not in tried]:
            tried |= set(steps)
            self._score_steps(steps, fits=True)
        self._refine(keys, fits=True)

    def add_range(self, key: str) -> None:
        """Make a centre's path, if the key is one and has none yet. Raise if the key has no path."""
        keys, space = self.audit.keys, self.sweep.space
        if key in self.ranges:
            return
        with building():
            paths = {path.key: path for name in self.audit.priors.reaching for path in centres(keys, keys.model[name])}
            if key not in paths:
                raise unknown("scale, centre or weight", key, [*self.ranges, *paths])
            row = self.audit.base.row | {key: present_value(keys, key)}
            self.ranges[key] = Range(space.with_rows([row]), paths[key])

    def search(self, keys: Sequence[str], fits: bool) -> None:
        """Follow these keys outwards both ways, until each quantity has tipped along one, and refine those places."""
        for before, ring in zip([(0,), *_RINGS], _RINGS):
            lines = tipping.lines_to_follow(self.dataset(), keys, beyond=before[-1])
            self._score_steps([(line.key, line.direction * step) for line in lines for step in ring], fits)
            self._score_steps(tipping.steps_to_fill(self.dataset(), keys), fits)
        self._refine(keys, fits)

    def _score_steps(self, steps: Sequence[tuple[str, float]], fits: bool) -> None:
        """Score some (key, step) pairs. With no ``fits``, those that were tried before are not tried again."""
        wanted = [(self.ranges[key], step) for key, step in steps if fits or (key, step) not in self._names]
        self._score(
            self._variations([(own, step) for own, step in wanted if step >= own.least_step]), fits=fits, required=False
        )

    def _refine(self, keys: Sequence[str], fits: bool, within: float = np.inf) -> None:
        """Score further steps between those that enclose a tipping point, for the points ``within`` so many steps."""
        brackets = None
        for _ in range(_REFINEMENTS):
            earlier, brackets = brackets, tipping.brackets(self.dataset(), keys, within)[:_MOST_REFINED]
            if not brackets or brackets == earlier:
                return
            self._score_steps([(key, near + x * (far - near)) for key, near, far in brackets for x in _BETWEEN], fits)

    def _conflict(self, scenario: Scenario, log_bayes_factor: float) -> float:
        """Return 1 if the data contradict a scenario, 0 if they do not, and NaN if that is not known.

        They do if its evidence is far below the current prior's, by more than its greater width explains.
        """
        if scenario.is_wider or log_bayes_factor >= -policy.CONFLICT:
            return 0.0
        if np.isnan(log_bayes_factor) or scenario.candidate is None:
            return np.nan
        if scenario.role not in (Role.ASKED, Role.OTHER):
            return 1.0
        if (key := scenario.candidate.key) not in self._widths:
            self._widths[key] = cost_of_width(self.sweep.space, self.audit.base, scenario.candidate)
        return float(log_bayes_factor + self._widths[key] < -policy.CONFLICT)

    def evidence(self, sources: Mapping[str, Round]) -> dict[str, tuple[float, float, float]]:
        """Return, by name, each scenario's log Bayes factor against the current prior, its error, and any conflict."""
        result, constants = {}, {}
        for name, scenario in self.named.items():
            value = error = np.nan
            if (candidate := scenario.candidate) and name in sources:
                changed = (candidate.variant, *candidate.row)
                if changed not in constants:
                    constants[changed] = log_constant(self.sweep.space, self.audit.base, candidate)
                value, error = sources[name].evidence[sources[name].by_key[candidate.key]]
                value = 0.0 if candidate.key == self.audit.base.key else value - constants[changed]
            result[name] = value, error if np.isfinite(value) else np.nan, self._conflict(scenario, value)
        return result

    def dataset(self, with_evidence: bool = False) -> xr.Dataset:
        """Return all the scenarios as one dataset, whose variables docs/reference/files.md describes.

        The variations of single keys come last, sorted by key and step.
        """
        quantities, observations = self.sweep.problem.quantities, self.sweep.problem.observations
        assert quantities is not None
        names = [name for name, own in self.named.items() if not own.range_]
        names += [name for _, name in sorted(self._names.items())]
        sources, blank = self.sources(), np.full((len(quantities.owners), len(STATISTICS)), np.nan)
        rows = [self._row(name, sources.get(name)) for name in names]
        variables: dict[str, Any] = {
            column: ("scenario", np.array([row[column] for row in rows], object if isinstance(first, str) else float))
            for column, first in rows[0].items()
        }
        estimates = [
            sources[name].summaries[sources[name].by_key[c.key]] if name in sources and c else blank
            for name, c in ((name, self.named[name].candidate) for name in names)
        ]
        variables |= {
            "estimate": (("scenario", "quantity", "statistic"), estimates),
            "owner": ("quantity", np.array(list(quantities.owners.values()), dtype=object)),
            "null": ("quantity", quantities.null),
            "threshold": ("quantity", quantities.threshold),
            "can_tip": ("quantity", self.can_tip),
            "ci_prob": ((), self.sweep.problem.settings.ci_prob),
        }
        if with_evidence:
            variables |= self._judged(names, self.evidence(sources))
        labels = {"scenario": names, "quantity": list(quantities.owners), "statistic": STATISTICS}
        coords = {name: np.array(own, dtype=object) for name, own in labels.items()}
        attrs = {"units": observations.count, "unit_noun": observations.noun, "lacks_null": int(quantities.lacks_null)}
        return xr.Dataset(variables, coords, attrs)

    def _row(self, name: str, source: Round | None) -> dict[str, str | float]:
        """Describe one scenario: its role, where it lies along its key, and why any estimate is missing."""
        scenario = self.named[name]
        range_, candidate, problem = scenario.range_, scenario.candidate, ""
        if candidate is None:
            problem = "the model is not valid under it"
        elif source is None or (name == WEAK and self.weak_is_pending):
            problem = PENDING
        elif source.gaps(candidate.key) >= 1:
            problem = str(source.status(candidate.key) or "some estimates are too imprecise to give")
        return {
            "role": scenario.role.value,
            "problem": problem,
            "prior": describe(candidate.row) if candidate and scenario.role in (Role.WEAK, Role.ASKED) else "",
            "key": range_.key if range_ else "",
            "mark": range_.path.mark(range_.present) if range_ else "",
            "step": scenario.step,
            "value": range_.position(scenario.step) if range_ else np.nan,
            "present": range_.position(0) if range_ else np.nan,
        }

    def _judged(self, names: Sequence[str], evidence: Mapping[str, tuple[float, float, float]]) -> dict[str, Any]:
        """Return the variables that hold each scenario's evidence, and whether it is shown and counts for the ranges.

        A variation is shown if it counts for a finding, and counts if the data also allow it.
        """
        shown, allowed = set(), set()
        for outcome in self.audit.outcomes.values():
            keys = {step: candidate.key for step, candidate in zip(outcome.variation.steps, outcome.rows)}
            shown |= {keys[change.step] for change in outcome.variation.changes}
            allowed |= {keys[step] for step in outcome.allowed}
        values, errors, conflict = np.transpose([evidence[name] for name in names])
        scenarios = [self.named[name] for name in names]
        is_whole = np.array([own.role in (Role.CURRENT, Role.WEAK, Role.ASKED) for own in scenarios])
        of_candidates = [own.candidate.key if own.candidate else "" for own in scenarios]
        variables = {
            "log_bayes_factor": values,
            "log_bayes_factor_mcse": errors,
            "conflict": conflict,
            "shown": is_whole | np.isin(of_candidates, list(shown)),
            "counts": np.where(is_whole, conflict != 1, np.isin(of_candidates, list(allowed))),
        }
        return {name: ("scenario", own) for name, own in variables.items()}
