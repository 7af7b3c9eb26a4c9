"""Score a family's candidates from its nodes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from ... import policy
from ...conditionals.base import Solver
from ...criteria import CV, DIC, FREE_ENERGY, Criterion, Need
from ...errors import counted, listing
from ...model import probing
from ...model.candidate import Candidate
from ...model.density.joint import chunks
from ...scoring.scores import Error, Path, resampled
from ...status import Reason, Status
from . import mixing
from .estimates import estimates
from .mixing import ESTIMATORS
from .nodes import Nodes


@dataclass(frozen=True)
class Score:
    """One candidate's results, in nats. ``pointwise`` and ``error`` belong to the target criterion."""

    error: Error
    status: Status = None
    totals: Mapping[Criterion, float] = field(default_factory=dict)
    pointwise: np.ndarray | None = None
    diagnostics: Mapping[str, float] = field(default_factory=dict)
    path: Path | None = None
    summary: np.ndarray | None = None
    sample: np.ndarray | None = None
    #: Why some criteria cannot be trusted, where the rest can.
    thin: Mapping[Criterion, Status] = field(default_factory=dict)


def score_family(solver: Solver, family: Sequence[Candidate], nodes: Nodes) -> list[Score]:
    rows = chunks(len(family), max(solver.problem.width, len(nodes.cloud.node)) // 10)
    tracked = _tracked(solver, family[0], nodes)
    return [score for part in rows for score in _score(solver, family[0].key, family[part], nodes, tracked)]


def _score(
    solver: Solver, name: str, candidates: Sequence[Candidate], nodes: Nodes, tracked: np.ndarray
) -> list[Score]:
    problem, density = solver.problem, solver.structure.density
    target, mixtures = problem.settings.target, nodes.mixtures(solver.outer_priors(candidates, nodes.outer))
    # A correction from a sample of the sites is too noisy to apply. It still shows the size of the error.
    complete = solver.complete
    mixture = mixtures[-1 if complete else 0]
    parts = {criterion: ESTIMATORS[criterion](mixture) for criterion in problem.settings.columns_with(Need.POSTERIOR)}
    losses = {criterion: own.losses for criterion, own in parts.items()}

    weights = mixture.weights[:, nodes.cloud.node] * nodes.cloud.share * ~nodes.failed[nodes.cloud.node]
    weights /= weights.sum(1, keepdims=True)
    origin = tracked[weights[0].argmax()]
    mean = origin + weights @ (tracked - origin)
    sd = np.sqrt((weights @ np.square(tracked - origin) - np.square(mean - origin)).clip(0))
    if DIC in losses and not (density.smooth and density.factorised):
        losses[DIC] = losses[DIC] * np.nan
    elif DIC in losses:
        points = density.unconstrained(mean[:, : density.natural_layout.size], candidates[0].theta)
        at_mean = np.concatenate(
            [probing.unit_terms(candidates[0], points[p]) for p in chunks(len(points), len(solver.trained))]
        )
        losses[DIC] = losses[DIC] + at_mean
    if FREE_ENERGY in losses:
        losses[FREE_ENERGY] = losses[FREE_ENERGY] + [[problem.log_integral(c)[0]] for c in candidates]
    mean[:, solver.structure.follows_idle(lambda x: density.tracked(x, candidates[0].theta))] = np.nan

    def errors(criterion: Criterion) -> tuple[np.ndarray, np.ndarray]:
        """The terms that are a family's own, and those of the approximation."""
        first, last = (
            parts[criterion] if m is mixture else ESTIMATORS[criterion](m) for m in (mixtures[0], mixtures[-1])
        )
        change = last.losses - first.losses
        size = np.abs(change)
        # Small corrections err alike under neighbouring priors. A large one says only that the series has failed.
        doubt = np.c_[change.sum(1), size.sum(1)] * (policy.CORRECTION_DOUBT if complete else 1)
        failing = (size * (size / policy.LARGE_CORRECTION).clip(max=1)).sum(1)
        return np.c_[nodes.errors(parts[criterion].influence()), rounding, policy.LOST_EFFECT * lost, failing], doubt

    sizes = mixture.effective_sizes(np.c_[np.zeros(len(nodes.outer)), -mixture["held"]])
    fewest = min(len(nodes.outer) - 0.01, policy.FEWEST_NODES * (1 + nodes.outer.shape[1]))
    lost, drawn = mixture.weights @ nodes.failed, len(nodes.outer) * (nodes.outer.shape[1] > policy.MAX_OUTER)
    fold_doubts = _fold_doubts(mixture, nodes, max(fewest, policy.FOLD_COVERAGE * drawn))
    rounding = mixture.weights @ nodes.solved["rounding"].clip(max=1e3)
    own, common = errors(target)
    diagnostics = {
        "nodes": np.full(len(candidates), len(nodes.outer)),
        "approximation": np.linalg.norm(common, axis=1),
        "log_evidence": np.where(sizes[:, 0] >= fewest, mixture.log_evidence, np.nan),
        "training_loss": mixing.training_loss(mixture).losses.sum(1),
        "waic_variance": mixing.variance(mixture).losses.max(1),
        "free_energy_mcse": np.linalg.norm(np.hstack(errors(FREE_ENERGY)), axis=1)
        if FREE_ENERGY in parts
        else lost * np.nan,
    }
    labels, units = density.natural_layout.labels + density.derived_layout.labels, problem.observations.labels
    summaries = (
        estimates(solver, candidates, nodes, weights)
        if problem.quantities and problem.quantities.owners
        else [None] * len(candidates)
    )
    scores = []
    for i in range(len(candidates)):
        thin = [units[unit] for unit in np.flatnonzero(~(sizes[i, 1:] >= fewest)).tolist()]
        leaving = Reason.FEW_NODES(f"the posterior without {listing(thin)}") if thin else None
        status = Reason.FAILED_NODES() if not lost[i] < policy.LOST else None
        status = status or (None if sizes[i, 0] >= fewest else Reason.FEW_NODES("its posterior"))
        scores.append(
            Score(
                error=Error(name, own[i], common[i]),
                status=status,
                summary=None if status else summaries[i],
                sample=resampled(nodes.cloud.points, weights[i]) if len(problem.candidates) == 1 else None,
                totals={criterion: float(values[i].sum()) for criterion, values in losses.items()},
                pointwise=losses[target][i] if target.pointwise else None,
                diagnostics={column: values[i] for column, values in diagnostics.items()},
                path=(labels, mean[i], np.where(np.isnan(mean[i]), np.nan, sd[i])),
                thin={c: leaving for c in losses if c.leaves_out} | {CV: fold_doubts[i]},
            )
        )
    return scores


def _fold_doubts(mixture: mixing.Mixture, nodes: Nodes, fewest: float) -> list[Status]:
    """Why each candidate's ``cv`` cannot be trusted."""
    if mixture.splits is None:
        return [None] * len(mixture.weights)
    logs, folds = mixture["folds"], mixture.splits.owners
    lost = np.exp(mixture.log_mean(np.where(nodes.failed[:, None], logs, logs - 50)) - mixture.log_mean(logs))
    thin = [len(np.unique(folds[~(row >= fewest)])) for row in mixture.effective_sizes(logs)]
    return [
        Reason.FEW_NODES(counted(count, "fold")) if count else None if most < policy.LOST else Reason.FAILED_NODES()
        for count, most in zip(thin, lost.max(1))
    ]


def _tracked(solver: Solver, candidate: Candidate, nodes: Nodes) -> np.ndarray:
    """(points, quantities). A far node may overflow, and has no weight."""
    density = solver.structure.density
    width = density.natural_layout.size + density.derived_layout.size
    values = probing.guarded(lambda x: density.tracked(x, candidate.theta), nodes.cloud.points, width)
    return np.nan_to_num(values).clip(-1e150, 1e150)
