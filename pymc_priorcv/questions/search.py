"""Minimise a criterion over a box of hyperparameters."""

from dataclasses import dataclass, replace

import numpy as np

from .. import policy
from ..problem import Problem
from ..scoring.scores import Scores
from ..surface import Surface
from .evaluation import Evaluator

#: A point's neighbours lie within this multiple of the distance to its nearest: on a square grid, the diagonals too.
_NEIGHBOURHOOD = 1.5


@dataclass(frozen=True)
class Optimum:
    """The first of the (points, hyperparameters) is the optimum, and the rest are its profiles."""

    points: np.ndarray
    problem: Problem
    scores: Scores
    limited: bool


def tolerance(hyperparameters: int) -> float:
    """An optimum stands unless a point on its profiles is better by this many nats."""
    return policy.SEARCH_TOLERANCE * hyperparameters**0.5


def search(evaluator: Evaluator, surface: Surface) -> Optimum:
    """Descend from each valley of a coarse pass, then again from any better point on the optimum's profiles."""
    box, criterion = surface.box, surface.problem.settings.criterion

    if box.size > policy.SEARCH_BY_DIFFERENCES:
        by_reweighting = surface.problem.settings.by_sampling()
        surface = replace(surface, problem=replace(surface.problem, settings=by_reweighting))

    def losses(problem: Problem, scores: Scores) -> np.ndarray:
        return scores.columns[criterion].losses[problem.places(problem.contenders)]

    design = box.design()
    coarse = surface.at(design)
    method, scores = evaluator.best(coarse, criterion.need)
    assert method is not None
    starts = design[_valleys(design, losses(coarse, scores))]
    ends = np.array([*(method.descend(surface, start) for start in starts), starts[0]])
    optimum = ends[0]
    # In one dimension, the profile through a single end already shows any better point.
    if len(starts) > 1 or box.size > 1:
        finals = surface.at(ends)
        optimum = ends[losses(finals, method.score(finals)).argmin()]
    for attempt in range(policy.SEARCH_RESTARTS + 1):
        points = box.profiles(optimum)
        problem = replace(surface.at(points), current=surface.problem.current, quantities=surface.problem.quantities)
        scores = evaluator.evaluate(problem)
        profile = losses(problem, scores)
        if attempt == policy.SEARCH_RESTARTS or profile[0] <= profile.min() + tolerance(box.size):
            break
        optimum = method.descend(surface, points[profile.argmin()])
    return Optimum(points, problem, scores, method.is_limited(surface, points[0]))


def _valleys(design: np.ndarray, losses: np.ndarray) -> list[int]:
    """The best few points that no neighbour beats. Where none is trusted, the last, which is the weakest prior."""
    distances = np.linalg.norm(design[:, None] - design, axis=2)
    to_the_nearest = np.sort(distances, axis=1)[:, 1:2]
    nearest = distances <= _NEIGHBOURHOOD * to_the_nearest
    valleys = [i for i in np.argsort(losses) if np.isfinite(losses[i]) and losses[i] <= losses[nearest[i]].min()]
    return valleys[: policy.SEARCH_STARTS] or [len(design) - 1]
