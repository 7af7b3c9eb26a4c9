"""Every sampled criterion, with its errors and diagnostics, for the candidates of one block."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import numpy as np

from ..errors import listing
from ..model.candidate import Candidate
from ..model.density import chunks
from ..model.holdout import TestSet
from ..numerics import criteria
from . import evidence
from .block import Block, Sample
from .heavy_tails import review_tails
from .held_out import held_out_loss
from .settings import Settings

#: Candidates are scored in chunks of at least this many, so that few passes over the data are made.
_TALL = 104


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
        self._levels: WeakKeyDictionary[Sample, evidence.Levels] = WeakKeyDictionary()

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
        target, density = self.settings.target, sample.density
        weights, log_z = sample.weights(candidates)
        covered, sizes, ks = sample.coverage(candidates, weights, self.draws)
        moments = criteria.Moments(weights, sample.stream(), sample.low, sample.high)
        mean = weights @ sample.tracked
        spread = np.sqrt(
            (weights @ np.square(sample.tracked - sample.tracked[0]) - np.square(mean - sample.tracked[0])).clip(0)
        )

        totals: dict[str, np.ndarray] = {}
        chosen: dict[str, np.ndarray] = {}

        def record(criterion: str, pointwise: np.ndarray) -> None:
            totals[criterion] = pointwise.sum(1)
            if criterion == target:
                chosen["pointwise"] = pointwise

        record("iscv", moments.iscv())
        record("waic", moments.waic())
        totals["training"] = moments.training_loss().sum(1)
        plug_in = self._plug_in(sample, mean)
        at_mean = [density.log_likelihood(plug_in[p], sample.theta) for p in chunks(len(plug_in), len(sample.low))]
        record("dic", moments.dic(np.concatenate(at_mean) + (0 if density.smooth else np.nan)))
        if sample.reference is None:
            sample.reference = weights[
                np.where(covered, np.nan_to_num(totals["iscv"], nan=np.inf), np.inf).argmin()
            ].copy()
        loo = moments.iscv()
        heavy, worst = review_tails(sample, moments, covered, self.draws, loo)
        record("loo", loo)

        extra = np.zeros((len(candidates), 0))
        direct = None
        level_error = np.full(len(candidates), np.nan)
        if "free_energy" in self.settings.columns:
            if sample not in self._levels:
                self._levels[sample] = evidence.levels(sample, self.settings.stream(1, int(name[:8], 16)))
            log_evidence, influence, bridge = self._levels[sample].apply(sample, weights, log_z)
            totals["free_energy"] = np.array([self.log_integral(c) for c in candidates]) - log_evidence
            level_error = np.linalg.norm(np.c_[sample.pool.errors(np.nan_to_num(influence)), bridge], axis=1)
            if target == "free_energy":
                direct, extra = -influence, bridge
        impossible = ""
        if self.test_set is not None:
            losses, on_test, impossible = held_out_loss(
                sample, weights, self.test_set(candidates[0]), target == "generalization"
            )
            record("generalization", losses)
            direct = direct if on_test is None else on_test
        if target == "dic":
            slope = (
                np.zeros_like(plug_in)
                if not density.differentiable
                else density.likelihood_score(plug_in, sample.theta)
            )
            direct = criteria.centered(weights * (np.nan_to_num(slope) @ sample.points.T - 2 * sample.total), weights)
        elif direct is None:
            direct = moments.influence(target, sample.stream())
        errors = np.c_[sample.pool.errors(direct), extra]

        shares = weights @ sample.pool.responsibility.T
        rhats, divergences = np.array([(fit.rhat, fit.divergences) for fit in sample.fits]).T
        labels = density.natural_layout.labels + density.derived_layout.labels
        walls = np.flatnonzero(sum(fit.walls for fit in sample.fits) >= 3)
        scores = []
        for i, candidate in enumerate(candidates):
            used = shares[i] >= min(0.05, np.nan_to_num(shares[i]).max())
            score = Score(
                block=name,
                totals={criterion: float(values[i]) for criterion, values in totals.items()},
                pointwise=chosen["pointwise"][i] if chosen else None,
                errors=errors[i],
                covered=bool(covered[i] and block.fits),
                heavy=heavy[i],
                impossible=impossible,
                diagnostics={
                    "ess": sizes[i],
                    "pareto_k": ks[i],
                    "loo_pareto_k": worst[i],
                    "rhat": rhats[used].max(initial=1),
                    "divergences": divergences[used].sum(),
                    "fits": sum(f.state.name == (candidate.key, None, 0.0) for f in block.fits),
                    "waic_variance": moments.variance[i].max(),
                    "free_energy_mcse": level_error[i],
                },
                paths=(labels, mean[i], spread[i]),
            )
            score.problem = self._problem(block, candidate, score, walls)
            scores.append(score)
        return scores

    @staticmethod
    def _plug_in(sample: Sample, mean: np.ndarray) -> np.ndarray:
        """The posterior means on the parameters' own scale, as unconstrained points."""
        density = sample.density
        if not density.smooth:
            return np.tile(sample.points[0], (len(mean), 1))  # No such mean exists, and DIC is left NaN.
        return density.unconstrained(mean[:, : density.natural_layout.size], sample.theta)

    def _problem(self, block: Block, candidate: Candidate, score: Score, walls: np.ndarray) -> str:
        target, observations = self.settings.target, candidate.density.observations
        if not score.covered:
            return _failure(block, candidate)
        if target in ("loo", "iscv") and len(walls):
            return (
                f"{listing(observations.labels[i] for i in walls)} limits the parameters' support, which "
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


def _failure(block: Block, candidate: Candidate) -> str:
    own = block.tried.get((candidate.key, None, 0.0))
    if own or not block.fits:
        cause = own or next((text for text in block.tried.values() if text), "no fit was made")
        return f"{'its own' if own else 'the nearest'} fit is unusable: {cause}"
    return "no fit lies near enough to reweight; narrow the grid or use method='refit'"
