"""Every round of scoring in a check, and the one current posterior on which all its figures must rest.

Each round scores the current prior beside some others. If the user's fit has missed a mode or a tail, the rounds that
reweight it disagree with later ones. They are then set aside.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pymc_priorcv.core import policy
from pymc_priorcv.core.grid import number_label
from pymc_priorcv.core.status import Reason, Status
from pymc_priorcv.engine.problem import Problem
from pymc_priorcv.engine.sampling.fit import Fit
from pymc_priorcv.engine.scoring.scores import Scores
from pymc_priorcv.numerics.summaries import STATISTICS, independent_errors, summarise, unit_of_errors
from pymc_priorcv.output.estimates import Moves

_MEAN, _SD, _UPPER, _MCSE = (STATISTICS.index(name) for name in ("mean", "sd", "upper", "mcse"))
#: Two estimates of one posterior disagree if their means are a quarter of an sd apart, plus so many Monte Carlo errors,
#: or if their sds differ by this factor. That is seven times the largest error that an sd may have.
_ERRORS, _SD_FACTOR = 3, 1.5
#: A difference below this share of a mean is rounding.
_ROUNDING = 1e-9


@dataclass(frozen=True, eq=False)
class Round:
    """One call of the evaluator. ``by_key`` has the row of each candidate that it scored."""

    problem: Problem
    scores: Scores

    @cached_property
    def by_key(self) -> dict[str, int]:
        return {candidate.key: row for row, candidate in enumerate(self.problem.candidates)}

    @property
    def integrated(self) -> bool:
        return self.scores.details.attrs.get("method") == "integrate"

    @cached_property
    def summaries(self) -> np.ndarray:
        """The estimates, as (candidates, quantities, statistics)."""
        return self.scores.details["estimate"].to_numpy()

    def status(self, key: str) -> Status:
        return self.scores.columns[self.problem.settings.target].status[self.by_key[key]]

    def gaps(self, key: str) -> float:
        """How incomplete a candidate's estimates are: the number of unknown conclusions, plus the share of NaN."""
        assert self.problem.quantities is not None
        summary = self.summaries[self.by_key[key]]
        deciding = np.where(self.problem.quantities.is_claim, summary[:, _MEAN], summary[:, _UPPER])
        return np.isnan(deciding).sum() + np.isnan(summary).mean()

    def is_rough(self, key: str) -> bool:
        """Whether a candidate's errors are in doubt, or too large for some claim's distance from its threshold.

        They are in doubt where it has no fit of its own, and its importance weights have no fourth moment.
        """
        details, row = self.scores.details, self.by_key[key]
        if "pareto_k" in details and details["pareto_k"][row] > policy.FINITE_KURTOSIS and not details["fits"][row]:
            return True
        if not (self.problem.quantities and self.problem.quantities.is_claim.any()):
            return False
        margins, errors = self._margins_of_claims[:, row]
        return bool(((errors > policy.MARGIN_ERROR) & (np.abs(margins) < _ERRORS * errors)).any())

    @cached_property
    def _margins_of_claims(self) -> np.ndarray:
        """The claims' margins and their errors, as (2, candidates, claims)."""
        moves = Moves.of(self.scores.details, np.arange(len(self.by_key)), self.by_key[self.current_key])
        return np.array([moves.margins[..., 0], moves.margin_errors])[..., moves.is_claim]

    @property
    def current_key(self) -> str:
        assert self.problem.current is not None
        return self.problem.current.key

    @property
    def current(self) -> np.ndarray:
        """The estimates under the current prior."""
        return self.summaries[self.by_key[self.current_key]]

    @cached_property
    def evidence(self) -> np.ndarray:
        """Each candidate's log evidence less the current prior's, and the error of that, as (candidates, 2)."""
        details, unknown = self.scores.details, np.full(len(self.by_key), np.nan)
        values, errors = (np.asarray(details.get(name, unknown)) for name in ("log_evidence", "log_evidence_mcse"))
        return np.column_stack([values - values[self.by_key[self.current_key]], errors])


class Rounds:
    """The rounds of one check, in order."""

    def __init__(self) -> None:
        self.all: list[Round] = []

    def add(self, problem: Problem, scores: Scores) -> Round:
        self.all.append(Round(problem, scores))
        return self.all[-1]

    @property
    def best(self) -> Round:
        """The round that knows the current posterior best.

        That is the first by integration, or else the last, which has the most fits. A round with no estimates counts
        only if it has found a mode that no fit has visited.
        """
        known = [own for own in self.all if np.isfinite(own.current).any() or _lacks_a_mode(own)] or self.all
        return next((own for own in known if own.integrated), known[-1])

    def agreeing(self) -> list[Round]:
        """Return the rounds whose current posterior is that of the best one."""
        best = self.best
        if _lacks_a_mode(best):
            return [own for own in self.all if _lacks_a_mode(own)]
        assert best.problem.quantities is not None
        is_claim = best.problem.quantities.is_claim
        return [own for own in self.all if not (_disagreement(own.current, best.current, is_claim) > 1).any()]

    def fault_of(self, fit: Fit) -> str:
        """Return a warning with both figures if the user's fit disagrees with the best round, or an empty string."""
        best, quantities = self.best.current, self.best.problem.quantities
        assert quantities is not None

        def errors(influence: np.ndarray, whole: np.ndarray) -> np.ndarray:
            return independent_errors(influence, whole) * np.sqrt(max(1, fit.count / fit.ess))

        with np.errstate(all="ignore"):
            values = quantities.at(fit.state.candidate, fit.draws)
            [own] = summarise(np.full((1, fit.count), 1 / fit.count), values, errors)
        sizes = np.nan_to_num(_disagreement(own, best, quantities.is_claim))
        if not sizes.max() > 1:
            return ""
        worst = int(sizes.argmax())
        label, figures = (
            list(quantities.owners)[worst],
            [_in_words(x[worst], quantities.is_claim[worst]) for x in (own, best)],
        )
        return (
            f"Your fit misses part of the posterior. It gives {label} {figures[0]}, where the check finds "
            f"{figures[1]}. Fit again, with more chains or a higher target_accept."
        )


def _lacks_a_mode(round_: Round) -> bool:
    status = round_.status(round_.current_key)
    return status is not None and status.reason is Reason.OTHER_MODE


@np.errstate(all="ignore")
def _disagreement(first: np.ndarray, second: np.ndarray, is_claim: np.ndarray) -> np.ndarray:
    """Return how far two (quantities, statistics) summaries of one posterior differ, in multiples of the limit."""
    sds = unit_of_errors(np.array([first[:, _SD], second[:, _SD]]), is_claim)
    noise = _ERRORS * np.hypot(first[:, _MCSE], second[:, _MCSE]) + _ROUNDING * np.abs(second[:, _MEAN])
    of_means = np.abs(first[:, _MEAN] - second[:, _MEAN]) / (policy.ESTIMATE_ERROR * np.fmax(*sds) + noise)
    # The sd of a claim, or of any rare count, is as noisy as its mean.
    of_sds = np.abs(sds[0] - sds[1]) / ((_SD_FACTOR - 1) * sds.min(axis=0) + noise)
    return np.fmax(of_means, np.where(is_claim | (sds.min(axis=0) == 0), 0, of_sds))


def _in_words(summary: np.ndarray, is_claim: bool) -> str:
    if is_claim:
        return f"a probability of {number_label(summary[_MEAN])}"
    sd = f" (sd {number_label(summary[_SD], 2)})" if np.isfinite(summary[_SD]) else ""
    return f"a mean of {number_label(summary[_MEAN])}{sd}"
