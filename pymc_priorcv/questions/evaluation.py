"""Choose the methods for a problem, run them, and pick the winner. Sweeps, searches and studies all come here."""

import contextlib
from dataclasses import replace

import numpy as np

from .. import policy
from ..clock import OutOfTime
from ..criteria import DIC, Basis, Criterion, Need, Scale
from ..engine.integrating import Integrating, Options
from ..engine.reweighting import Reweighting
from ..errors import counted, listing
from ..expansion.method import Expanding, refusal
from ..problem import Problem
from ..sampling.store import FitStore
from ..scoring.assessment import Score
from ..scoring.columns import gathered
from ..scoring.scores import Method, Scores
from ..settings import Settings

_SAMPLING_FAILED = "Sampling was tried after integration, and could judge fewer candidates."
#: What a method's work is called, where the time ran out before it could begin.
_NOUNS = {Need.EXPANSION: "WAICR computation", Need.POSTERIOR: "integration"}


class Evaluator:
    """The methods of one sweep, over one store of fits."""

    def __init__(self, store: FitStore) -> None:
        options = Options()
        integrating = [Integrating(store, options, rank) for rank in (0, 1)]
        #: In order of preference, within each need.
        self.methods: list[Method] = [Expanding(store), *integrating, Reweighting(store)]
        self.clock = store.runner.clock

    def _wanted(self, settings: Settings, need: Need) -> list[Method]:
        """In order of preference: the methods for a need that ``method=`` allows."""
        allowed = [m for m in self.methods if settings.automatic or not m.names or settings.method in m.names]
        return [method for method in allowed if method.need is need]

    def integrates(self, problem: Problem) -> bool:
        """Whether the first method to be tried for the posterior is integration."""
        with contextlib.suppress(OutOfTime), self.clock.limit():
            methods = self._wanted(problem.settings, Need.POSTERIOR)
            return any(isinstance(method, Integrating) and not method.check(problem) for method in methods)
        return False

    def best(self, problem: Problem, need: Need, kind: type = object) -> tuple[Method | None, Scores]:
        """The first method of a ``kind`` that can judge every contender, or else the one that judges most."""
        settings, obstacle, stopped = problem.settings, "", False
        chosen: tuple[Method, Scores] | None = None
        fewest = len(problem.candidates)
        for method in (method for method in self._wanted(settings, need) if isinstance(method, kind)):
            try:
                with self.clock.limit():
                    if reason := method.check(problem):
                        obstacle = obstacle or reason
                        continue
                    scores = method.score(problem)
            except OutOfTime:
                stopped = True
                continue
            left = unjudged(problem, scores, need)
            if chosen and self.clock.is_up and left >= fewest:
                break
            if left <= fewest:
                chosen, fewest = (method, scores), left
            elif chosen and isinstance(method, Reweighting):
                chosen = chosen[0], replace(chosen[1], notes=[*chosen[1].notes, _SAMPLING_FAILED])
            if not left:
                break
        if stopped and fewest and not self.clock.missed.total():
            self.clock.miss(_NOUNS[need])
        if chosen:
            return chosen
        if stopped:
            return None, unreached(problem, need)
        if need is Need.POSTERIOR:
            if settings.max_fits == 0 and settings.method != "integrate":
                raise ValueError("max_fits=0 needs a usable idata, or integration. Pass a fit, or allow one.")
            raise ValueError(f"method={settings.method!r} does not apply: {obstacle}. Use method='auto'.")
        if settings.criterion.need is need:
            raise refusal(settings.criterion, obstacle)
        return None, Scores.withheld(problem, settings.columns_with(need), obstacle)

    def evaluate(self, problem: Problem) -> Scores:
        """Score the problem's candidates by all its criteria."""
        scores = Scores()
        for need in Need:
            if problem.settings.columns_with(need):
                _, more = self.best(replace(problem, peak=scores.peak) if scores.peak else problem, need)
                scores |= more
        return scores


def unreached(problem: Problem, need: Need) -> Scores:
    """The columns of a need for which there was no time."""
    if need is Need.POSTERIOR:
        return gathered(problem, [Score.unreached(candidate) for candidate in problem.candidates])
    return Scores.unreached(problem, problem.settings.columns_with(need))


def unjudged(problem: Problem, scores: Scores, need: Need) -> int:
    """The number of contenders for which another method is worth trying."""
    settings, details = problem.settings, scores.details
    criterion = settings.target if need is Need.POSTERIOR else settings.columns_with(need)[0]
    doubted = ~scores.columns[criterion].trusted & problem.predicts
    if problem.sparing and details.attrs.get("method") != "integrate" and "gain_mcse" in details:
        doubted &= np.isinf(details["gain_mcse"].to_numpy())
    if settings.auditing and "approximation" in details:
        # A check is mainly of the estimates, so a lattice's own error in prediction is let stand.
        doubted &= details["approximation"].to_numpy() > policy.LARGE_CORRECTION
    if problem.quantities and problem.quantities.needed and "estimate" in details:
        doubted |= details["estimate"].sel(statistic=problem.quantities.needed).isnull().any("quantity").to_numpy()
    required = np.array([candidate.key not in problem.optional for candidate in problem.candidates])
    return int((doubted & required & problem.contending).sum())


def winner(nats: np.ndarray, trusted: np.ndarray, contending: np.ndarray, head_start: float = 0.0) -> int:
    """The row with the least trusted loss, or failing that the least finite one.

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
    if observations.count < 2 and criterion.scale is Scale.UNITS:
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
    if criterion.basis is Basis.EVIDENCE and not problem.settings.auditing:
        doubts = [problem.log_integral(candidate)[1] for candidate in problem.contenders]
        if all(doubts):
            raise ValueError(
                f"The free energy is undefined: {doubts[0]}. Give log_normalizer if the prior is proper, "
                "or use criterion='loo', which needs no normalised prior."
            )
