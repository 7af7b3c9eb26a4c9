"""Every sampled criterion, with its errors and diagnostics, for the candidates of one block."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from ...errors import listing
from ...model.candidate import Candidate
from ...model.holdout import TestSet
from ...sampling.fit import State
from ...settings import Settings
from .estimates import POINTWISE, Estimates
from .generalization import held_out_loss
from .pooled import RESTS, Block, Sample

#: Candidates are scored in chunks of at least this many, so that few passes over the data are made.
_TALL = 104
#: The most mass, relative to that seen, that may lie in another mode, and beyond the fits' range.
_IN_MODES, _UNSEEN = 0.02, 0.05
#: In nats. A smaller effect of that mass on the loss goes into the error, and a larger one withholds the score.
_UNSEEN_EFFECT = 0.5
_OTHER_MODE = (
    "its posterior has another mode, in which chains disagree or which none visits; order or constrain the "
    "parameters, or choose priors that leave one mode"
)
_BEYOND = "its posterior has mass where no chain has been; reparametrise, or raise draws"


@dataclass
class Score:
    """One candidate's results. ``totals`` are in nats.

    ``pointwise`` and ``errors`` belong to the target criterion. Two candidates' errors are
    correlated, entry by entry, when they have the same ``block``.
    """

    block: str
    problem: str = ""
    totals: dict[str, float] = field(default_factory=dict)
    pointwise: np.ndarray | None = None
    errors: np.ndarray = field(default_factory=lambda: np.full(1, np.nan))
    covered: bool = False
    #: Pareto k of the units whose leave-out weights cannot be trusted.
    heavy: dict[int, float] = field(default_factory=dict)
    #: The units without which impossible parameters become likely.
    walls: tuple[int, ...] = ()
    #: The relative mass of the modes that no fit has visited.
    in_modes: float = 0.0
    #: Names the held-out points that have no finite log-likelihood, if any.
    impossible: str = ""
    diagnostics: dict[str, float] = field(default_factory=dict)
    paths: tuple[Sequence[str], np.ndarray, np.ndarray] | None = None

    def mcse(self, other: "Score") -> float:
        """The Monte Carlo error of the difference between two candidates."""
        if self.block == other.block and len(self.errors) == len(other.errors):
            return float(np.linalg.norm(self.errors - other.errors))
        return float(np.hypot(np.linalg.norm(self.errors), np.linalg.norm(other.errors)))


class Scorer:
    """Scores candidates from whatever fits their block has."""

    def __init__(
        self,
        settings: Settings,
        log_integral: Callable[[Candidate], float],
        test_set: Callable[[Candidate], TestSet] | None,
    ) -> None:
        self.settings, self.log_integral, self.test_set = settings, log_integral, test_set
        self.draws = settings.draws * settings.chains

    def __call__(self, name: str, block: Block, candidates: Sequence[Candidate]) -> list[Score]:
        sample = block.sample
        if sample is None:
            return [Score(name, block.blocked or _failure(block, c)) for c in candidates]
        sample.calibrate(candidates[:: max(1, len(candidates) // 64)], self.draws)
        step = max(1, min(11_000_000 // len(sample.low), max(_TALL, 6_000_000 // len(sample.points))))
        scores = []
        for first in range(0, len(candidates), step):
            with np.errstate(all="ignore"):
                scores += self._score(name, block, sample, candidates[first : first + step])
        return scores

    def _score(self, name: str, block: Block, sample: Sample, candidates: Sequence[Candidate]) -> list[Score]:
        found = Estimates(sample, candidates, self.draws, block.modes)
        target = self.settings.target
        totals = {criterion: found.pointwise(criterion).sum(1) for criterion in POINTWISE}
        pointwise, errors, impossible = None, None, ""
        level_errors = np.full((len(candidates), 1), np.nan)
        if target in POINTWISE:
            pointwise, errors = found.pointwise(target), sample.pool.errors(found.influence(target))
        if "free_energy" in self.settings.columns:
            totals["free_energy"], level_errors = self._free_energy(found, candidates)
        if self.test_set is not None:
            tests = self.test_set(candidates[0])
            losses, influence, impossible = held_out_loss(sample, found.weights, tests, target == "generalization")
            totals["generalization"] = losses.sum(1)
            if influence is not None:
                pointwise, errors = losses, sample.pool.errors(influence)

        diagnostics = _diagnostics(block, found, candidates)
        diagnostics["free_energy_mcse"] = np.linalg.norm(level_errors, axis=1)
        labels = sample.density.natural_layout.labels + sample.density.derived_layout.labels
        unseen, leaves_out = found.unseen, target in ("loo", "iscv")
        # What the sample lacks is a bias, and so enters the error with one sign for all candidates.
        effect = unseen.effect if leaves_out else np.minimum(unseen.effect, 100 * (unseen.beyond + unseen.in_modes))
        effect = np.log1p(unseen.beyond + unseen.in_modes) if target == "free_energy" else effect
        errors = np.c_[level_errors if errors is None else errors, effect, found.tails.hidden * leaves_out]
        disputed = sample.shares(found.weights) @ sample.disputed > RESTS
        scores = []
        for i, candidate in enumerate(candidates):
            lacking = np.flatnonzero(unseen.without[i] > _UNSEEN).tolist()
            gap = (
                _OTHER_MODE if unseen.in_modes[i] > _IN_MODES or disputed[i]
                else _BEYOND if unseen.beyond[i] > _UNSEEN or (effect[i] > _UNSEEN_EFFECT and not lacking)
                else ""
            )  # fmt: skip
            covered = bool(found.covered[i] and block.fits)
            score = Score(
                block=name,
                totals={criterion: float(values[i]) for criterion, values in totals.items()},
                pointwise=None if pointwise is None else pointwise[i],
                errors=errors[i],
                covered=covered and not gap,
                heavy=found.tails.heavy[i] | dict.fromkeys(lacking if covered and not gap else (), np.inf),
                walls=tuple(unit for unit in lacking if unseen.walls[i, unit]),
                in_modes=float(np.inf if disputed[i] else unseen.in_modes[i]),
                impossible=impossible,
                diagnostics={column: values[i] for column, values in diagnostics.items()},
                paths=(labels, found.mean[i], found.sd[i]),
            )
            score.problem = gap if covered and gap else self._problem(block, candidate, score)
            scores.append(score)
        return scores

    def _free_energy(self, found: Estimates, candidates: Sequence[Candidate]) -> tuple[np.ndarray, ...]:
        """Each candidate's free energy, and the terms of its error: the pool's batches, then the bridges."""
        sample = found.sample
        log_evidence, influence, bridge = found.evidence
        values = np.array([self.log_integral(c) for c in candidates]) - log_evidence
        return values, np.c_[sample.pool.errors(np.nan_to_num(-influence)), bridge]

    def _problem(self, block: Block, candidate: Candidate, score: Score) -> str:
        target, observations = self.settings.target, candidate.density.observations
        if not score.covered:
            return _failure(block, candidate)
        if target in ("loo", "iscv") and score.walls:
            return (
                f"{listing(observations.labels[i] for i in score.walls)} limits the parameters' support, which "
                "importance sampling cannot undo; use criterion='waic' or holdout="
            )
        if target in ("loo", "iscv") and score.heavy:
            names = listing(observations.labels[i] for i in sorted(score.heavy, key=lambda i: -score.heavy[i]))
            failed = [text for (_, unit, _), text in block.tried.items() if text and unit in score.heavy]
            fix = f"a leave-out fit is unusable: {failed[0]}" if failed else "raise max_refits or draws"
            return f"leaving out {names} gives heavy-tailed weights; {fix}"
        if not np.isfinite(score.totals[target]):
            return score.impossible if score.impossible and target == "generalization" else f"its {target} is undefined"
        return ""


def _diagnostics(block: Block, found: Estimates, candidates: Sequence[Candidate]) -> dict[str, np.ndarray]:
    """R-hat and divergences are those of the fits on which a candidate's weights rest."""
    shares = found.weights @ found.sample.pool.responsibility.T
    used = shares >= np.minimum(0.05, np.nan_to_num(shares).max(1, keepdims=True))
    rhats, divergences = np.array([(fit.rhat, fit.divergences) for fit in found.sample.fits]).T
    return {
        "ess": found.ess,
        "pareto_k": found.pareto_k,
        "loo_pareto_k": found.tails.worst,
        "rhat": np.where(used, rhats, 1).max(1, initial=1),
        "divergences": used @ divergences,
        "fits": np.array([len(block.anchors_at(c)) for c in candidates]),
        "waic_variance": found.moments.variance.max(1),
    }


def _failure(block: Block, candidate: Candidate) -> str:
    own = block.tried.get(State(candidate).name)
    if own or not block.fits:
        cause = own or next((text for text in block.tried.values() if text), "no fit was made")
        return f"{'its own' if own else 'the nearest'} fit is unusable: {cause}"
    return "no fit lies near enough to reweight; narrow the grid or use method='refit'"
