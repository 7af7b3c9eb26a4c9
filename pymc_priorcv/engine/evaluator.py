"""Score a problem along the routes that the planner picks. Every question comes here."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from pymc_priorcv.core import policy
from pymc_priorcv.core.clock import OutOfTime
from pymc_priorcv.core.criteria import DIC, Basis, Criterion, MeanOver, Need
from pymc_priorcv.core.errors import counted, listing, one_line
from pymc_priorcv.core.settings import Settings

from .methods.expanding import Expanding, refusal
from .methods.integrating import Integrating, Options
from .methods.reweighting import Reweighting
from .planning.routes import Route, Shortfall, along, next_route, unjudged, without_new_fits
from .problem import Problem
from .sampling.store import FitStore
from .scoring.assessment import Score
from .scoring.columns import gathered
from .scoring.scores import Method, Scores
from .scoring.units import UnitScores

_SAMPLING_FAILED = "Sampling was tried after integration, and could judge fewer candidates."
#: What a method's work is called, where the time ran out before it could begin.
_NOUNS = {Need.EXPANSION: "WAICR computation", Need.POSTERIOR: "integration"}


@dataclass
class _Outcome:
    """What came of trying some methods: the best scores, if any, and why others gave none."""

    method: Method | None = None
    scores: Scores | None = None
    obstacle: str = ""
    errors: list[Exception] = field(default_factory=list)
    stopped: bool = False


class Evaluator:
    """Chooses among the methods of one sweep, which share a store of fits. ``notes`` report those that failed."""

    def __init__(self, store: FitStore) -> None:
        options = Options()
        integrating = [Integrating(store, options, rank) for rank in (0, 1)]
        #: In order of preference, within each need.
        self.methods: list[Method] = [Expanding(store), *integrating, Reweighting(store)]
        self.clock = store.runner.clock
        self.notes: list[str] = []

    def _wanted(self, settings: Settings, need: Need) -> list[Method]:
        """Return the methods for a need that ``method=`` allows, in order of preference."""
        allowed = [m for m in self.methods if settings.automatic or not m.names or settings.method in m.names]
        return [method for method in allowed if method.need is need]

    def integrates(self, problem: Problem) -> bool:
        """Whether the first method to be tried for the posterior is integration."""
        with contextlib.suppress(OutOfTime, Exception), self.clock.limit():
            methods = self._wanted(problem.settings, Need.POSTERIOR)
            return any(isinstance(method, Integrating) and not method.check(problem) for method in methods)
        return False

    def best(self, problem: Problem, need: Need) -> tuple[Method | None, Scores]:
        """Return the first method that can judge every contender, or else the one that judges most, with its scores.

        If no method gives scores, raise where the problem cannot do without them, and otherwise return empty columns.
        The columns are also empty if the time ran out.
        """
        settings, outcome = problem.settings, self._tried(problem, need, self._wanted(problem.settings, need))
        if outcome.scores is None and outcome.stopped:
            return None, unreached(problem, need)
        is_needed = need is Need.POSTERIOR or settings.criterion.need is need
        if outcome.scores is None and outcome.errors and is_needed:
            raise outcome.errors[0]
        if outcome.scores is not None:
            self._note(outcome.errors)
            outcome = self._finer(problem, outcome)
            assert outcome.scores is not None
            return outcome.method, outcome.scores
        if need is Need.POSTERIOR:
            if settings.max_fits == 0 and settings.method != "integrate":
                raise ValueError("max_fits=0 needs a usable idata, or integration. Pass a fit, or allow one.")
            raise ValueError(f"method={settings.method!r} does not apply: {outcome.obstacle}. Use method='auto'.")
        if is_needed:
            raise refusal(settings.criterion, outcome.obstacle)
        why = outcome.obstacle or f"computing it failed ({one_line(outcome.errors[0])})"
        return None, Scores.withheld(problem, settings.columns_with(need), why)

    def _finer(self, problem: Problem, outcome: _Outcome) -> _Outcome:
        """Return the scores from the user's draws in place of rough ones by integration, if they are more precise."""
        settings = problem.settings
        may_choose = settings.automatic and settings.warm_start and problem.goal.seeks_winner
        if not (may_choose and isinstance(outcome.method, Integrating)):
            return outcome
        if (error := _largest_error(problem, outcome)) <= policy.TOTAL_ERROR_WANTED:
            return outcome
        by_draws = self._tried(without_new_fits(problem), Need.POSTERIOR, self.methods[-1:])
        return by_draws if _largest_error(problem, by_draws) < error else outcome

    def unit_scores(self, problem: Problem) -> tuple[Scores, UnitScores]:
        """Score each unit under the problem's one candidate.

        1. Try the routes from the cheapest, and stop at the first that is precise enough.
        2. Wherever a unit's score is imprecise, take integration's if that is precise.
        3. If no route is precise enough, keep the best.
        """
        results: list[tuple[Scores, UnitScores]] = []
        route, lack, integrated = None, Shortfall(), None
        while route := next_route(problem, route, lack):
            if (scores := self._by_route(route, along(route, problem, lack))) is None:
                continue
            found = UnitScores.of(problem, scores.first, bool(scores.columns[problem.settings.target].trusted[0]))
            if route is not Route.INTEGRATION:
                results.append((scores, found.mended_by(integrated)))
            else:
                # Even if the total is too imprecise, some units are not.
                integrated = None if problem.scheme else UnitScores.of(problem, scores.first, not scores.first.status)
                [(by_draws, units_by_draws)] = results
                results = [(scores, found), (by_draws, units_by_draws.mended_by(integrated))]
                if not unjudged(problem, scores, Need.POSTERIOR):
                    break
            lack = _shortfall(problem, results[-1][1])
        return min(reversed(results), key=lambda result: result[1].badness)

    def _by_route(self, route: Route, problem: Problem) -> Scores | None:
        """Return the best scores that a route's methods give.

        Integration and refits are tried only after another route, so they return None if all their methods fail.
        """
        if route is Route.OWN_PARAMETERS:  # No draws are added for the estimates' sake.
            problem = replace(problem, quantities=None)
        if route in (Route.OWN_PARAMETERS, Route.ANY_METHOD):
            return self.best(problem, Need.POSTERIOR)[1]
        kind = Integrating if route is Route.INTEGRATION else Reweighting
        outcome = self._tried(problem, Need.POSTERIOR, [method for method in self.methods if isinstance(method, kind)])
        self._note(outcome.errors)
        return outcome.scores

    def _note(self, errors: Sequence[Exception]) -> None:
        """Add a note on each method's error, without repeating any."""
        notes = (f"One method failed, and another's results are given: {one_line(error)}." for error in errors)
        self.notes = list(dict.fromkeys([*self.notes, *notes]))

    def _tried(self, problem: Problem, need: Need, methods: Sequence[Method]) -> _Outcome:
        """Try the methods in turn, until one judges every contender. One that raises is passed over."""
        outcome, fewest = _Outcome(), len(problem.candidates)
        for method in methods:
            try:
                with self.clock.limit():
                    if reason := method.check(problem):
                        outcome.obstacle = outcome.obstacle or reason
                        continue
                    scores = method.score(problem)
            except OutOfTime:
                outcome.stopped = True
                continue
            except Exception as error:
                outcome.errors.append(error)
                continue
            left = unjudged(problem, scores, need)
            if outcome.scores and self.clock.is_up and left >= fewest:
                break
            if left <= fewest:
                outcome.method, outcome.scores, fewest = method, scores, left
            elif outcome.scores and isinstance(method, Reweighting):
                outcome.scores = replace(outcome.scores, notes=[*outcome.scores.notes, _SAMPLING_FAILED])
            if not left:
                break
        if outcome.stopped and fewest and not self.clock.missed.total():
            self.clock.miss(_NOUNS[need])
        return outcome

    def evaluate(self, problem: Problem) -> Scores:
        """Score the problem's candidates by all its criteria."""
        scores = Scores()
        for need in Need:
            if problem.settings.columns_with(need):
                _, more = self.best(replace(problem, peak=scores.peak) if scores.peak else problem, need)
                scores |= more
        return scores


def _largest_error(problem: Problem, outcome: _Outcome) -> float:
    """Return the largest numerical error of any candidate's own score, or infinity if a contender is unjudged."""
    if outcome.scores is None or unjudged(problem, outcome.scores, Need.POSTERIOR):
        return np.inf
    return max(error.size for error in outcome.scores.columns[problem.settings.target].errors)


def _shortfall(problem: Problem, found: UnitScores) -> Shortfall:
    """Return what the units' scores lack: how many refits they may need, and whether they are imprecise.

    Each unreliable unit counts as one refit. Where folds or all the units are in doubt, the number is not known, and
    ``max_refits`` stands for it.
    """
    doubted = int((~found.reliable).sum())
    is_known = not doubted or (found.reliable.any() and not problem.scheme)
    return Shortfall(
        refits=doubted if is_known else max(1, problem.settings.max_refits), is_imprecise=found.is_imprecise
    )


def unreached(problem: Problem, need: Need) -> Scores:
    """Return empty columns for the criteria of a need, marked as unscored because the time ran out."""
    if need is Need.POSTERIOR:
        return gathered(problem, [Score.unreached(candidate) for candidate in problem.candidates])
    return Scores.unreached(problem, problem.settings.columns_with(need))


def winner(nats: np.ndarray, trusted: np.ndarray, contending: np.ndarray, head_start: float = 0.0) -> int:
    """Return the contending row with the least trusted loss or, if none is trusted, the least finite loss.

    A trusted first row stands unless another beats it by more than ``head_start``.
    """
    eligible = contending & trusted
    if not eligible.any():
        eligible = contending & np.isfinite(nats)
    best = int(np.where(eligible, nats, np.inf).argmin())
    return 0 if trusted[0] and nats[0] <= nats[best] + head_start else best


def check_size(candidates: int, units: int, noun: str) -> None:
    """Refuse a grid that is too large for the criteria that need a posterior."""
    if candidates > policy.MAX_SCORED or candidates * units > policy.MAX_CELLS:
        raise ValueError(
            f"{candidates:,} candidates and {counted(units, noun)} exceed the limits for sampled criteria: "
            f"{policy.MAX_SCORED:,} candidates, and {policy.MAX_CELLS:,} for the product. Use fewer candidates, "
            "criterion='waicr', or optimize_prior."
        )


def check_request(problem: Problem) -> None:
    """Refuse, before any work, a criterion that this model or grid cannot have."""
    observations = problem.observations
    criterion: Criterion = problem.settings.criterion
    if problem.settings.needs_posterior:
        check_size(len(problem.contenders), observations.count, observations.noun)
    if problem.scheme:
        check_size(len(problem.contenders), len(problem.splits.tested), "test")
    if observations.count < 2 and criterion.mean_over is MeanOver.UNITS:
        data = problem.contenders[0].variant.terms.observed.values()
        if sum(np.prod(x.type.shape) for x, _ in data) == 1:
            raise ValueError(
                f"There is one observation, so {criterion.name!r} has nothing to predict it from. Use "
                "criterion='free_energy' or check_priors, or write a count of trials as one observation per trial."
            )
        raise ValueError(
            f"The likelihood is a single joint term ({listing(observations.labels)}), with no pointwise split for "
            f"{criterion.name!r}. Only a time series, or an MvNormal or MvStudentT of up to {policy.MAX_JOINT:,} "
            "entries, can be split, and not in a simulation study. Use criterion='free_energy', or write the model "
            "with one term per observation."
        )
    if criterion is DIC and not all(c.density.smooth for c in problem.contenders):
        raise ValueError("DIC needs the posterior mean, which discrete or circular parameters lack. Use 'loo'.")
    if criterion is DIC and not problem.contenders[0].density.factorised:
        raise ValueError("DIC needs a likelihood that factorises, and this is one joint term. Use 'loo'.")
    if criterion.basis is Basis.EVIDENCE and not problem.goal.compares_with_current:
        doubts = [problem.log_integral(candidate)[1] for candidate in problem.contenders]
        if all(doubts):
            raise ValueError(
                f"The free energy is undefined: {doubts[0]}. Give log_normalizer if the prior is proper, "
                "or use criterion='loo', which needs no normalised prior."
            )
