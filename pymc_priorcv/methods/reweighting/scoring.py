"""Judge the estimates of some candidates: their totals, their errors, and whether they can be trusted."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ... import policy
from ...criteria import CV, GENERALIZATION, Criterion, Need
from ...errors import counted, listing
from ...model.candidate import Candidate
from ...model.folds import WHOLE, Fold
from ...sampling.fit import State
from ...sampling.history import History
from ...scoring.scores import Error, Path
from ...status import Reason, Status
from .estimates import Estimates
from .estimators import ESTIMATORS


@dataclass(frozen=True)
class Score:
    """One candidate's results, in nats. ``error``, ``status``, ``loss`` and ``pointwise`` belong to the target."""

    candidate: Candidate
    error: Error
    status: Status = None
    loss: float = np.inf
    totals: Mapping[Criterion, float] = field(default_factory=dict)
    pointwise: np.ndarray | None = None
    #: Whether its own posterior is served, whatever holds for those that leave a unit out.
    covered: bool = False
    #: Pareto k of the units whose leave-out weights cannot be trusted.
    heavy: Mapping[int, float] = field(default_factory=dict)
    #: The units without which impossible parameters become likely.
    walls: tuple[int, ...] = ()
    #: The targets of ``cv`` that its weights do not reach, the worst first, and the doubt that follows.
    needy: Sequence[int] = ()
    fold_doubt: Status = None
    #: Where further fits would most cut its error.
    noisiest: Sequence[Fold] = (WHOLE,)
    #: The relative mass of the modes that no fit has visited.
    in_modes: float = 0.0
    #: Names the held-out points that have no finite log-likelihood.
    impossible: Status = None
    diagnostics: Mapping[str, float] = field(default_factory=dict)
    path: Path | None = None
    summary: np.ndarray | None = None

    @property
    def heaviest(self) -> list[int]:
        return sorted(self.heavy, key=lambda unit: -self.heavy[unit])

    def tail_doubt(self, history: History) -> Status:
        """Why its leave-out estimates cannot be trusted."""
        labels = self.candidate.density.observations.labels
        if self.walls:
            return Reason.WALL(listing(labels[i] for i in self.walls))
        if not self.heavy:
            return None
        names = listing(labels[i] for i in self.heaviest)
        faults = [fault for state, fault in history.tried.items() if fault and state.fold.unit in self.heavy]
        return Reason.LEAVE_OUT_FIT(names, faults[0]) if faults else Reason.HEAVY_TAILS(names)


def score_chunk(estimates: Estimates, history: History, block: str) -> list[Score]:
    pooled, unseen, settings = estimates.pooled, estimates.unseen, estimates.problem.settings
    target = settings.target
    criteria = [c for c in settings.columns_with(Need.POSTERIOR) if c is target or c is not GENERALIZATION]
    results = {criterion: ESTIMATORS[criterion](estimates) for criterion in criteria}
    totals = {criterion: result.parts.sum(1) for criterion, result in results.items()}

    # What the sample lacks is a bias, and so enters the error with one sign for all candidates.
    lacking_mass = unseen.beyond + unseen.in_modes
    effect = unseen.effect if target.leaves_out else np.minimum(unseen.effect, 100 * lacking_mass)
    effect = effect if target.pointwise else np.log1p(lacking_mass)
    hidden = estimates.folds.hidden if target is CV else estimates.tails.hidden * target.leaves_out
    errors = np.c_[results[target].errors(), effect, hidden]
    disputed = pooled.shares(estimates.weights) @ pooled.disputed > policy.RESTS

    diagnostics = _diagnostics(history, estimates)
    for result in results.values():
        diagnostics |= result.diagnostics
    labels = pooled.density.natural_layout.labels + pooled.density.derived_layout.labels
    scores = []
    for i, candidate in enumerate(estimates.candidates):
        lacking = np.flatnonzero(unseen.without[i] > policy.UNSEEN).tolist()
        status = None
        if not (estimates.covered[i] and history.fits):
            status = unserved(history, candidate)
        elif unseen.in_modes[i] > policy.IN_MODES or disputed[i]:
            status = Reason.OTHER_MODE()
        elif unseen.beyond[i] > policy.UNSEEN or (effect[i] > policy.UNSEEN_EFFECT and not lacking):
            status = Reason.UNSEEN_MASS()
        loss = float(totals[target][i])
        score = Score(
            candidate=candidate,
            error=Error(block, errors[i]),
            loss=loss if np.isfinite(loss) else np.inf,
            totals={criterion: float(values[i]) for criterion, values in totals.items()},
            pointwise=results[target].parts[i] if target.pointwise else None,
            covered=not status,
            heavy=estimates.tails.heavy[i] | dict.fromkeys(() if status else lacking, np.inf),
            walls=tuple(unit for unit in lacking if unseen.walls[i, unit]),
            needy=() if status else estimates.folds.needy[i],
            fold_doubt=_fold_doubt(estimates, i, history),
            noisiest=estimates.folded.noisiest(i) if estimates.folded and target is CV else (WHOLE,),
            in_modes=float(np.inf if disputed[i] else unseen.in_modes[i]),
            impossible=results[target].impossible,
            diagnostics={column: values[i] for column, values in diagnostics.items()},
            path=(labels, estimates.mean[i], estimates.sd[i]),
        )
        status = status or (score.tail_doubt(history) if target.leaves_out else None)
        status = status or (score.fold_doubt if target is CV else None)
        status = status or (None if np.isfinite(loss) else score.impossible or Reason.UNDEFINED(target.name))
        scores.append(replace(score, status=status))
    return scores


def _fold_doubt(estimates: Estimates, row: int, history: History) -> Status:
    if not (needy := estimates.folds.needy[row]):
        return (
            Reason.UNSEEN_MASS() if estimates.folds.hidden[row] > policy.UNSEEN_EFFECT + policy.CLEARLY_WORSE else None
        )
    folds = counted(len(np.unique(estimates.problem.splits.owners[needy])), "fold")
    faults = [fault for state, fault in history.tried.items() if fault and state.fold.by_observation]
    return Reason.FOLD_FIT(folds, faults[0]) if faults else Reason.FOLD_TAILS(folds)


def unserved(history: History, candidate: Candidate) -> Status:
    """Why no fit serves a candidate."""
    if own := history.tried.get(State(candidate)):
        return Reason.OWN_FIT(own)
    if history.fits:
        return Reason.OUT_OF_REACH()
    return Reason.NEAREST_FIT(next(filter(None, history.tried.values()), "no fit was made"))


def _diagnostics(history: History, estimates: Estimates) -> dict[str, np.ndarray]:
    """R-hat and divergences are those of the fits on which a candidate's weights rest."""
    shares = estimates.weights @ estimates.pooled.pool.responsibility.T
    used = shares >= np.minimum(policy.REPORTS, np.nan_to_num(shares).max(1, keepdims=True))
    rhats, divergences = np.array([(fit.rhat, fit.divergences) for fit in estimates.pooled.fits]).T
    return {
        "ess": estimates.ess,
        "pareto_k": estimates.pareto_k,
        "loo_pareto_k": estimates.tails.worst,
        "rhat": np.where(used, rhats, 1).max(1, initial=1),
        "divergences": used @ divergences,
        "fits": np.array([len(history.anchors_at(c)) for c in estimates.candidates]),
        "waic_variance": estimates.moments.variance.max(1),
        "free_energy_mcse": np.full(len(shares), np.nan),
        "log_evidence": np.where(estimates.covered, estimates.log_z, np.nan),
        "training_loss": estimates.moments.training_loss().sum(1),
    }
