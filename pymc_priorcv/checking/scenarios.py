"""The estimates under whole priors: the current one, all weak, the user's, and each prior's variations.

They need no leave-out, and so cost less than a finding does.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xarray as xr

from pymc_priorcv.core import policy
from pymc_priorcv.core.criteria import FREE_ENERGY, WAIC, Need
from pymc_priorcv.engine.planning.routes import without_new_fits
from pymc_priorcv.engine.problem import Problem
from pymc_priorcv.engine.scoring.scores import Scores
from pymc_priorcv.model.candidate import Candidate, describe
from pymc_priorcv.model.graph.program import building
from pymc_priorcv.model.space import Space
from pymc_priorcv.numerics.summaries import STATISTICS
from pymc_priorcv.output.view import View

from . import conclusions
from .audit import Audit
from .conclusions import CURRENT, PENDING, WEAK, Role
from .findings import Kind
from .ranges import Range

#: The search for tipping points goes out to these powers of two in turn, and then looks between neighbours at these
#: shares of the way, for at most so many pairs of them.
_RINGS: Sequence[Sequence[float]] = ((1, 2), (3, 4), (5, 6, np.log2(policy.TIPPING_FACTOR)))
_BETWEEN, _MOST_REFINED = (0.25, 0.5, 0.75), 12
#: A quantity that stays on one side of its null value with the draws this many times as far out, as a scale does, can
#: have no tipping point. That is tried with so many draws.
_FAR_OUT, _STRETCHED = (30, 1000), 100


@dataclass(frozen=True)
class Scenario:
    """One setting of all the model's priors, with the estimates under it.

    One that varies a ``key`` has its scale times two to the ``step``, which takes the key from ``present`` to
    ``value``.

    ``summary`` is (quantities, statistics), and None until it has been scored. ``problem`` says why any is NaN.
    """

    role: Role
    candidate: Candidate | None
    key: str = ""
    step: float = np.nan
    value: float = np.nan
    present: float = np.nan
    summary: np.ndarray | None = None
    problem: str = PENDING

    @property
    def gaps(self) -> float:
        """How incomplete the estimates are, for comparing two summaries. It is infinite before scoring.

        It is the number of quantities with no interval, plus the share of all statistics that are missing.
        """
        if self.summary is None:
            return np.inf
        return np.isnan(self.summary[:, STATISTICS.index("upper")]).sum() + np.isnan(self.summary).mean()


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

    The audit's rounds have already scored the variations that the findings needed.
    """

    def __init__(self, audit: Audit, asked: Mapping[str, Candidate]) -> None:
        self.audit, self.sweep = audit, audit.sweep
        self.named = {CURRENT: Scenario(Role.CURRENT, audit.base), WEAK: Scenario(Role.WEAK, audit.weak)}
        self.named |= {name: Scenario(Role.ASKED, candidate) for name, candidate in asked.items()}
        #: A criterion that needs only the whole posterior, with nothing left out.
        self._criterion = WAIC if self.sweep.problem.observations.count > 1 else FREE_ENERGY
        self._can_tip = self._reaches_null()
        # Outcomes from integration come first, since they are more precise.
        for trial, outcome in sorted(audit.outcomes.items(), key=lambda pair: not View(pair[1].data).integrated):
            if isinstance(trial, Range):
                names = [self._variation(trial, step) for step in outcome.variation.steps]
            else:
                names = [CURRENT, *(self._add(describe(c.row), Scenario(Role.OTHER, c)) for c in outcome.rows[1:])]
            self._take(names, outcome.data["estimate"].to_numpy(), View(outcome.data).problems)
        self._take_from(*audit.first_round, [CURRENT, WEAK])

    def _add(self, name: str, scenario: Scenario) -> str:
        """Add a scenario unless it is there already, and return its name, with a suffix if the user took that name."""
        while name in self.named and self.named[name].role is Role.ASKED:
            name += " (tried)"
        self.named.setdefault(name, scenario)
        return name

    def _variation(self, range_: Range, step: float) -> str:
        """Return the name of the scenario for one step of a range, and add that scenario if it is new."""
        if not step:
            return CURRENT
        scenario = Scenario(Role.SCALE, None, range_.scale.key, step, range_.position(step), range_.position(0))
        return self._add(range_.name(step), scenario)

    def _take(self, names: Iterable[str], summaries: Iterable[np.ndarray], problems: Iterable[object]) -> None:
        """Store each scenario's new summary, if it has fewer gaps than the one that is stored."""
        for name, summary, problem in zip(names, summaries, problems):
            new = replace(self.named[name], summary=summary, problem="")
            if new.gaps >= 1:
                new = replace(new, problem=str(problem or "some estimates are too imprecise to give"))
            if new.gaps < self.named[name].gaps:
                self.named[name] = new

    def _reaches_null(self) -> np.ndarray:
        """Return whether each quantity can equal its null value or lie on both sides of it, as (quantities,).

        It is tried at some draws, at their negatives, and at the draws stretched far from their mean. With no draws,
        every quantity is taken to be able to.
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
        return has_atom | ((excess > 0).any(axis=0) & (excess < 0).any(axis=0))

    def _score(self, names: Sequence[str], *, fits: bool, required: bool = True) -> None:
        """Score those of the named scenarios that lack estimates, with new fits only if ``fits``.

        If they are not ``required``, no second method or repeated fit is tried.
        """
        lacking = {name: self.named[name].candidate for name in dict.fromkeys(names) if self.named[name].gaps >= 1}
        for name in [name for name, candidate in lacking.items() if candidate is None]:
            self.named[name] = replace(self.named[name], problem="the model is not valid under it")
        candidates = {name: candidate for name, candidate in lacking.items() if candidate}
        if not candidates or self.sweep.store.runner.clock.is_up:
            return
        settings = replace(self.sweep.problem.settings, criterion=self._criterion, include=(), anchors=len(candidates))
        problem = replace(
            self.sweep.problem,
            settings=settings,
            contenders=list(candidates.values()),
            current=self.audit.base,
            scheme=None,
            optional=frozenset(() if required else (candidate.key for candidate in candidates.values())),
            predicts=False,
        )
        _, scores = self.sweep.evaluator.best(problem if fits else without_new_fits(problem), Need.POSTERIOR)
        self._take_from(problem, scores, list(candidates))

    def _take_from(self, problem: Problem, scores: Scores, names: Sequence[str]) -> None:
        """Store a round's estimates for those of the named scenarios that it scored."""
        place_of = {candidate.key: place for place, candidate in enumerate(problem.candidates)}
        places = {name: place_of[c.key] for name in names if (c := self.named[name].candidate) and c.key in place_of}
        problems = [scores.columns[self._criterion].status[place] for place in places.values()]
        self._take(places, scores.details["estimate"].to_numpy()[list(places.values())], problems)

    def score_first(self) -> None:
        """Score the user's scenarios, and "all weak" unless that can wait until it is asked for.

        It may need a new fit, so it waits if the check started from a fit and some finding is not harmless.
        """
        self._score([name for name, own in self.named.items() if own.role is Role.ASKED], fits=True)
        has_fit = self.sweep.problem.settings.warm_start
        if not has_fit or all(found.kind is Kind.HARMLESS for found in self.audit.findings().values()):
            self._score([WEAK], fits=True)
        elif self.named[WEAK].gaps >= 1:
            self.named[WEAK] = replace(self.named[WEAK], problem=PENDING)

    def complete(self, fits: bool) -> None:
        """Score "all weak", and search for each quantity's nearest tipping point."""
        if self.named[WEAK].problem == PENDING:
            self.named[WEAK] = replace(self.named[WEAK], summary=None)
            self._score([WEAK], fits=fits)
        ranges = {own.scale.key: own for own in self.audit.ranges}
        for ring in _RINGS:
            lines = conclusions.lines_to_follow(self.dataset(), list(ranges), beyond=ring[0] - 1)
            steps = [(ranges[key], direction * step) for key, direction in lines for step in ring]
            self._score(self._variations(steps), fits=fits, required=ring is _RINGS[0])
        brackets = conclusions.brackets(self.dataset())[:_MOST_REFINED]
        steps = [(ranges[key], near + share * (far - near)) for key, near, far in brackets for share in _BETWEEN]
        self._score(self._variations(steps), fits=fits, required=False)

    def _variations(self, steps: Sequence[tuple[Range, float]]) -> list[str]:
        """Add a scenario with its candidate for each (range, step), and return their names."""
        names = [self._variation(range_, step) for range_, step in steps]
        with building():
            for name, (range_, step) in zip(names, steps):
                candidate = self.sweep.space.beside({range_.scale.key: range_.value(step)})
                self.named[name] = replace(self.named[name], candidate=candidate)
        return names

    def dataset(self) -> xr.Dataset:
        """Return all the scenarios as one dataset, whose variables docs/reference/files.md describes.

        The variations of scales come last, sorted by key and step.
        """
        quantities, observations = self.sweep.problem.quantities, self.sweep.problem.observations
        assert quantities is not None
        scales = sorted((own.key, own.step, name) for name, own in self.named.items() if own.role is Role.SCALE)
        names = [name for name, own in self.named.items() if own.role is not Role.SCALE] + [x[-1] for x in scales]
        rows, blank = [self.named[name] for name in names], np.full((len(quantities.owners), len(STATISTICS)), np.nan)
        whole = (Role.WEAK, Role.ASKED)
        texts = {
            "role": [own.role.value for own in rows],
            "key": [own.key for own in rows],
            "problem": [own.problem for own in rows],
            "prior": [describe(own.candidate.row) if own.candidate and own.role in whole else "" for own in rows],
        }
        variables: dict[str, Any] = {name: ("scenario", np.array(own, dtype=object)) for name, own in texts.items()}
        for name in ("step", "value", "present"):
            variables[name] = ("scenario", np.array([getattr(own, name) for own in rows], dtype=float))
        named_scales = {(own.scale.key, c.step) for own in self.audit.ranges for c in own.variation().changes}
        shown = [own.role is not Role.SCALE or (own.key, own.step) in named_scales for own in rows]
        estimates = [blank if own.summary is None else own.summary for own in rows]
        variables |= {
            "estimate": (("scenario", "quantity", "statistic"), estimates),
            "shown": ("scenario", shown),
            "owner": ("quantity", np.array(list(quantities.owners.values()), dtype=object)),
            "null": ("quantity", quantities.null),
            "can_tip": ("quantity", self._can_tip),
        }
        labels = {"scenario": names, "quantity": list(quantities.owners), "statistic": STATISTICS}
        coords = {name: np.array(own, dtype=object) for name, own in labels.items()}
        attrs = {"units": observations.count, "unit_noun": observations.noun, "lacks_null": int(quantities.lacks_null)}
        return xr.Dataset(variables, coords, attrs)
