"""Choose the methods for a problem, run them, and pick the winner. Sweeps, searches and studies all come here."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from .. import policy
from ..criteria import DIC, FREE_ENERGY, Criterion, Need, Scale
from ..engine.integrating import Integrating
from ..engine.reweighting import Reweighting
from ..errors import counted, listing
from ..expansion.method import Expanding, refusal
from ..problem import Problem
from ..sampling.store import FitStore
from ..scoring.scores import Method, Scores

#: In order of preference, within each need.
METHODS: tuple[type[Method], ...] = (Expanding, Integrating, Reweighting)


class Evaluator:
    """The methods of one sweep, over one store of fits."""

    def __init__(self, store: FitStore) -> None:
        self.methods = [kind(store) for kind in METHODS]

    def applicable(self, problem: Problem, need: Need) -> Iterator[Method]:
        """The methods that apply, in order. Raises if none does."""
        settings, why, none = problem.settings, "", True
        for method in self.methods:
            wanted = settings.automatic or not method.names or settings.method in method.names
            if method.need is need and wanted and not (why := method.check(problem)):
                none = False
                yield method
        if none:
            raise _Inapplicable(why)

    def best(self, problem: Problem, need: Need) -> tuple[Method | None, Scores]:
        """The first method that can judge every contender, or else the one that judges most, with its scores."""
        settings, results = problem.settings, []
        criteria = settings.columns_with(need)
        try:
            for method in self.applicable(problem, need):
                scores = method.score(problem)
                doubted = ~scores.columns.get(settings.target, scores.columns[criteria[0]]).trusted
                if settings.auditing and "approximation" in scores.details:
                    # A check is mainly of the estimates, so a lattice's own error in prediction is let stand.
                    doubted &= scores.details["approximation"].to_numpy() > policy.LARGE_CORRECTION
                if problem.quantities and (needed := problem.quantities.needed) and "estimate" in scores.details:
                    doubted |= scores.details["estimate"].sel(statistic=needed).isnull().any("quantity").to_numpy()
                doubted &= [c.key not in problem.optional for c in problem.candidates]
                results.append((int(doubted[problem.contending].sum()), method, scores))
                if not results[-1][0]:
                    break
        except _Inapplicable as why:
            if need is Need.POSTERIOR:
                if settings.max_fits == 0 and settings.method != "integrate":
                    raise ValueError(
                        "max_fits=0 needs a usable idata, or integration. Pass a fit, or allow one."
                    ) from None
                raise ValueError(f"method={settings.method!r} does not apply: {why}. Use method='auto'.") from None
            if settings.criterion in criteria:
                raise refusal(settings.criterion, str(why)) from None
            return None, Scores.withheld(problem, criteria, str(why))
        return min(reversed(results), key=lambda result: result[0])[1:]

    def evaluate(self, problem: Problem) -> Scores:
        """Score the problem's candidates by all its criteria."""
        scores = Scores()
        for need in (need for need in Need if problem.settings.columns_with(need)):
            scores |= self.best(replace(problem, peak=scores.peak) if scores.peak else problem, need)[1]
        return scores


class _Inapplicable(Exception):
    pass


def winner(nats: np.ndarray, trusted: np.ndarray, contending: np.ndarray, head_start: float = 0.0) -> int:
    """The row with the least trusted loss, or failing that the least finite one.

    A trusted first row stands unless another beats it by more than ``head_start``.
    """
    eligible = contending & (trusted if (trusted & contending).any() else np.isfinite(nats))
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
    if problem.settings.sampling:
        check_size(len(problem.rows), observations.count, observations.noun)
    if problem.scheme:
        check_size(len(problem.rows), len(problem.splits.tested), "test")
    if observations.count < 2 and criterion.scale is Scale.UNITS:
        data = problem.rows[0].variant.terms.observed.values()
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
    if criterion is DIC and not all(c.density.smooth for c in problem.rows):
        raise ValueError("DIC needs the posterior mean, which discrete or circular parameters lack. Use 'loo'.")
    if criterion is DIC and not problem.rows[0].density.factorised:
        raise ValueError("DIC needs a likelihood that factorises, and this is one joint term. Use 'loo'.")
    if criterion is FREE_ENERGY and all(doubts := [problem.log_integral(c)[1] for c in problem.rows]):
        raise ValueError(
            f"The free energy is undefined: {doubts[0]}. Give log_normalizer if the prior is proper, "
            "or use criterion='loo', which needs no normalised prior."
        )
