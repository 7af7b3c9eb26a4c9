"""Score candidates from weighted points: first the target criterion alone, for the planner, and at last in full."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from pymc_priorcv.core import policy
from pymc_priorcv.core.clock import check_time
from pymc_priorcv.core.criteria import FREE_ENERGY, Basis, Criterion, Need
from pymc_priorcv.core.errors import counted, listing
from pymc_priorcv.core.status import UNSCORED, Reason, Status
from pymc_priorcv.engine.points.base import Points
from pymc_priorcv.engine.points.posteriors import Posteriors
from pymc_priorcv.model.candidate import Candidate

from .estimators import ESTIMATORS, Loss
from .quantities import errors_of_moves, parameter_paths, resampled, summaries
from .scores import Error, Path

#: Candidates are scored together while an array by unit, or one by draw, has at most this many values.
_VALUES_BY_UNIT, _VALUES_BY_DRAW = 11_000_000, 6_000_000
#: The second limit yields to this many candidates, since each chunk costs passes over the data.
_FEWEST_TOGETHER = 104
#: The bases on which data are predicted by a posterior that has not seen them.
_HELD_OUT = (Basis.LEAVE_OUT, Basis.FOLDS, Basis.HOLDOUT)


@dataclass(frozen=True)
class Score:
    """One candidate's results, in nats. ``loss``, ``error``, ``status`` and ``pointwise`` belong to the target.

    Attributes
    ----------
    doubts
        By basis, why the points do not cover it.
    noise
        The terms of the error that more points would reduce.
    needs
        Where the candidate lacks fits or nodes: see :class:`Review`.
    misapproximated
        The units at which an approximation has failed. They are the only cause of a doubt for that reason.
    impossible
        Names the held-out points that have no finite log-likelihood.
    posteriors
        Where the goal is each unit's score: the weighted points that the score came from.
    """

    candidate: Candidate
    error: Error
    status: Status = None
    loss: float = np.inf
    doubts: Mapping[Basis, Status] = field(default_factory=dict)
    noise: np.ndarray = field(default_factory=lambda: np.zeros(0))
    needs: Any = None
    diagnostics: Mapping[str, float] = field(default_factory=dict)
    pointwise: np.ndarray | None = None
    # Only a completed score has the rest.
    totals: Mapping[Criterion, float] = field(default_factory=dict)
    misapproximated: Sequence[int] = ()
    impossible: Status = None
    path: Path | None = None
    summary: np.ndarray | None = None
    move_errors: np.ndarray | None = None
    sample: np.ndarray | None = None
    posteriors: Posteriors | None = None

    @classmethod
    def withheld(cls, candidate: Candidate, source: str, why: Status, needs: Any) -> "Score":
        """Return a score with no value, for the reason ``why``."""
        return cls(candidate, Error(source, np.full(1, np.nan)), why, doubts={Basis.POSTERIOR: why}, needs=needs)

    @classmethod
    def unreached(cls, candidate: Candidate) -> "Score":
        """Return the empty score of a candidate for which the time ran out."""
        return cls.withheld(candidate, "", UNSCORED, needs=None)

    def provisional(self, why: Status) -> "Score":
        """Return this score marked as untrusted for the reason ``why``.

        It keeps its totals, and loses the estimates and the evidence, which are given only if trusted.
        """
        diagnostics = {**self.diagnostics, "log_evidence": np.nan}
        doubts = {**self.doubts, Basis.POSTERIOR: why}
        return replace(self, status=why, doubts=doubts, diagnostics=diagnostics, summary=None, sample=None)

    def status_under(self, criterion: Criterion) -> Status:
        """Why a completed score cannot be trusted under this criterion, or None."""
        if doubt := _doubt(self.doubts, criterion.basis):
            return doubt
        if np.isfinite(self.totals[criterion]):
            return None
        impossible = self.impossible if criterion.basis is Basis.HOLDOUT else None
        return impossible or Reason.UNDEFINED(criterion.name)


def _doubt(doubts: Mapping[Basis, Status], basis: Basis) -> Status:
    """Return the doubt about the full posterior, which affects every criterion, or else the one about this basis."""
    return doubts.get(Basis.POSTERIOR) or doubts.get(basis)


def assessments(points: Points, candidates: Sequence[Candidate]) -> Iterator["Assessment"]:
    """Assess the candidates, in chunks that fit in memory."""
    problem = points.problem
    width = problem.observations.count + (problem.splits.width * len(points.strata) if problem.scheme else 0)
    step = min(_VALUES_BY_UNIT // width, max(_FEWEST_TOGETHER, _VALUES_BY_DRAW // len(points.draws)))
    step = max(1, step)
    for own_points, family in points.families(candidates):
        for first in range(0, len(family), step):
            check_time()
            yield Assessment(own_points, family[first : first + step])


class Assessment:
    """Scores some candidates by the target criterion. ``scores`` has each one's loss, its error and any doubt.

    The error's terms are the points' own noise, then the biases that the reviews allow for.
    """

    def __init__(self, points: Points, candidates: Sequence[Candidate]) -> None:
        self.points, self.posteriors = points, Posteriors(points, candidates)
        self.target = target = points.problem.settings.target
        self.reviews = points.terms.review(self.posteriors), points.review(self.posteriors, target.basis)
        self.loss = ESTIMATORS[target](self.posteriors)
        noise = self._noise(self.loss)
        terms, totals = np.column_stack([noise, self._bias(target.basis)]), self.loss.parts.sum(axis=1)
        diagnostics = {name: values for review in self.reviews for name, values in review.diagnostics.items()}
        self.scores = []
        for row, candidate in enumerate(candidates):
            doubts, finite = self._doubts(row), np.isfinite(totals[row])
            self.scores.append(
                Score(
                    candidate=candidate,
                    error=Error(points.name, terms[row]),
                    status=_doubt(doubts, target.basis) or (None if finite else Reason.UNDEFINED(target.name)),
                    loss=float(totals[row]) if finite else np.inf,
                    doubts=doubts,
                    noise=noise[row],
                    needs=self.reviews[-1].needs[row],
                    diagnostics={name: values[row] for name, values in diagnostics.items()},
                    pointwise=self.loss.parts[row] if target.pointwise else None,
                )
            )

    def _noise(self, loss: Loss) -> np.ndarray:
        """Return the (candidates, terms) error of a loss that comes from having only finitely many points."""
        return self.points.errors(loss.influence()) if loss.errors is None else loss.errors

    def _bias(self, basis: Basis) -> np.ndarray:
        """Return the (candidates, terms) biases that the reviews allow for on this basis."""
        nothing = np.zeros((len(self.posteriors.candidates), 0))
        return np.column_stack([review.bias.get(basis, nothing) for review in self.reviews])

    def _doubts(self, row: int) -> dict[Basis, Status]:
        """The first doubt that any review has about each basis."""
        doubts: dict[Basis, Status] = {}
        for review in self.reviews:
            for basis, statuses in review.doubts.items():
                doubts[basis] = doubts.get(basis) or statuses[row]
        return doubts

    def completed(self) -> list[Score]:
        """Return the scores in full.

        They gain every criterion, the error of any approximation, the parameters' means and sds, and the estimates.
        """
        posteriors, problem, target = self.posteriors, self.points.problem, self.target
        losses = {
            criterion: self.loss if criterion is target else ESTIMATORS[criterion](posteriors)
            for criterion in problem.settings.columns_with(Need.POSTERIOR)
        }
        totals = {criterion: loss.parts.sum(axis=1) for criterion, loss in losses.items()}
        impossible = next((loss.impossible for loss in losses.values() if loss.impossible), None)
        unpaired, paired = self._approximation(target, self.loss)
        # Criteria with one basis rest on the same posteriors, and the target speaks for its own.
        predictive = {c.basis: c for c in [*losses, target] if c.basis in _HELD_OUT}
        # Only the target's total has an error, which can allow for a large correction.
        limits = {} if problem.goal.wants_each_unit else {target: policy.FAILED_CORRECTION}
        failed = {
            basis: np.abs(self._change(c, losses[c])) > limits.get(c, policy.LARGE_CORRECTION)
            for basis, c in predictive.items()
        }
        diagnostics = {
            "approximation": np.linalg.norm(paired, axis=1),
            "free_energy_mcse": self._free_energy_error(losses.get(FREE_ENERGY)),
        }
        paths: Sequence[Path | None] = [None] * len(self.scores)
        if problem.predicts:
            diagnostics["training_loss"] = -posteriors.predictive.values.sum(axis=1)
            diagnostics["waic_variance"] = posteriors.moments.variance.max(axis=1)
            labels, means, sds = parameter_paths(posteriors)
            paths = [(labels, mean, sd) for mean, sd in zip(means, sds)]
        estimates = summaries(posteriors) if problem.quantities and problem.quantities.owners else None
        moves = errors_of_moves(posteriors) if estimates is not None and problem.predicts else None
        late_doubt = self.points.terms.doubt(posteriors)

        scores = []
        for row, score in enumerate(self.scores):
            own_doubt = late_doubt or score.doubts.get(Basis.POSTERIOR)
            units = {basis: np.flatnonzero(own[row]).tolist() for basis, own in failed.items()}
            doubts = {basis: score.doubts.get(basis) or self._not_gaussian(basis, own) for basis, own in units.items()}
            score = replace(
                score,
                misapproximated=units.get(target.basis, ()),
                error=Error(score.error.source, np.append(score.error.terms, unpaired[row]), paired[row]),
                doubts={**score.doubts, **doubts, Basis.POSTERIOR: own_doubt},
                diagnostics={**score.diagnostics, **{name: values[row] for name, values in diagnostics.items()}},
                totals={criterion: float(values[row]) for criterion, values in totals.items()},
                impossible=impossible,
                path=paths[row],
            )
            if estimates is not None and not own_doubt:
                score = replace(score, summary=estimates[row], move_errors=None if moves is None else moves[row])
            if len(problem.candidates) == 1 and not own_doubt:
                score = replace(score, sample=resampled(self.points.draws, posteriors.draw_weights[row]))
            if problem.goal.wants_each_unit:
                score = replace(score, posteriors=posteriors)
            scores.append(replace(score, status=score.status_under(target)))
        return scores

    @cached_property
    def _at_other_order(self) -> Posteriors | None:
        """The posteriors with the approximation taken to another order, or None if the terms have no other."""
        if (other_order := self.points.terms.other_order) is None:
            return None
        return Posteriors(self.points.with_terms(other_order[0]), self.posteriors.candidates)

    def _change(self, criterion: Criterion, loss: Loss) -> np.ndarray:
        """Return the (candidates, parts) change in a loss when the approximation is taken to its other order."""
        if self._at_other_order is None:
            return np.zeros(loss.parts.shape)
        return ESTIMATORS[criterion](self._at_other_order).parts - loss.parts

    def _not_gaussian(self, basis: Basis, units: Sequence[int]) -> Status:
        """Return the doubt that names the units at which the Gaussian approximation has failed, or None.

        Their correction is so large that its series has failed, and bounds no error.
        """
        if not units:
            return None
        if basis is Basis.LEAVE_OUT:
            return Reason.NOT_GAUSSIAN(listing(self.points.problem.observations.labels[unit] for unit in units))
        return Reason.NOT_GAUSSIAN(counted(len(units), "test"))

    def _approximation(self, criterion: Criterion, loss: Loss) -> tuple[np.ndarray, np.ndarray]:
        """Return the unpaired and the paired error of approximate terms, from each part's change δ at the other order.

        Small changes err alike under neighbouring priors, so the (candidates, 2) terms Σδ and Σ|δ| are paired
        in all differences. A large change says only that the series has failed, and (candidates,) sums of
        those count in full.
        """
        count = len(loss.parts)
        if (other_order := self.points.terms.other_order) is None:
            return np.zeros(count), np.zeros((count, 2))
        _, share = other_order
        change = self._change(criterion, loss)
        size = np.abs(change)
        large = (size * (size / policy.LARGE_CORRECTION).clip(max=1)).sum(axis=1)
        return large, share * np.column_stack([change.sum(axis=1), size.sum(axis=1)])

    def _free_energy_error(self, free_energy: Loss | None) -> np.ndarray:
        """Return the (candidates,) standard error of the free energy itself, or NaN if it was not asked for."""
        if free_energy is None:
            return np.full(len(self.scores), np.nan)
        terms = [self._noise(free_energy), self._bias(Basis.EVIDENCE), *self._approximation(FREE_ENERGY, free_energy)]
        return np.linalg.norm(np.column_stack(terms), axis=1)
