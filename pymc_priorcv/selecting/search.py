"""Minimise a criterion over a box of hyperparameters.

The *profiles* of a point are the points that differ from it in one hyperparameter only.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from pymc_priorcv.core import policy
from pymc_priorcv.core.clock import OutOfTime
from pymc_priorcv.core.criteria import Need
from pymc_priorcv.engine.evaluator import Evaluator, unreached
from pymc_priorcv.engine.problem import Problem
from pymc_priorcv.engine.scoring.scores import Method, Scores
from pymc_priorcv.engine.surface import Surface
from pymc_priorcv.model.candidate import describe

#: A point's neighbours lie within this multiple of the distance to its nearest: on a square grid, the diagonals too.
_NEIGHBOURHOOD = 1.5


@dataclass(frozen=True)
class Found:
    """The result of a search: some (points, hyperparameters), and their scores.

    If ``has_optimum``, the first point is the optimum and the rest are its profiles. ``limited`` is true if the search
    stopped where the criterion ceases to be reliable.
    """

    points: np.ndarray
    problem: Problem
    scores: Scores
    has_optimum: bool = False
    limited: bool = False
    notes: Sequence[str] = ()


def tolerance(hyperparameters: int) -> float:
    """Return the nats by which a point on an optimum's profiles must be better in order to replace it."""
    return policy.SEARCH_TOLERANCE * hyperparameters**0.5


def search(evaluator: Evaluator, surface: Surface) -> Found:
    """Find the hyperparameters in a box that minimise the criterion, and score them and their profiles.

    Score a coarse design, descend from its best local minima, and then descend again from any better point on the
    optimum's profiles.

    If the time runs out, the last of these passes that was scored stands.
    """
    box, criterion, clock = surface.box, surface.problem.settings.criterion, evaluator.clock

    if box.size > policy.SEARCH_BY_DIFFERENCES:
        by_reweighting = surface.problem.settings.by_sampling()
        surface = replace(surface, problem=replace(surface.problem, settings=by_reweighting))

    design = box.design()
    coarse = surface.at(design)
    method, scores = evaluator.best(coarse, criterion.need)
    found = _as_grid(design, coarse, scores)
    if method is None or clock.is_up:
        clock.miss("descent")
        return found
    try:
        optimum = _best_descent(evaluator, method, surface, design[_valleys(design, _losses(coarse, scores))])
        for attempt in range(policy.SEARCH_RESTARTS + 1):
            points, given = box.profiles(optimum), surface.problem
            problem = replace(surface.at(points), current=given.current, quantities=given.quantities)
            scores = evaluator.evaluate(problem)
            profile = _losses(problem, scores)
            if clock.is_up and np.isinf(profile[0]):
                note = f"The search had reached {describe(box.row(optimum))}, but had no time to score it."
                return replace(found, notes=[note])
            found = Found(points, problem, scores, has_optimum=True, limited=method.is_limited(surface, points[0]))
            if attempt == policy.SEARCH_RESTARTS or profile[0] <= profile.min() + tolerance(box.size):
                break
            optimum = _descend(evaluator, method, surface, points[profile.argmin()])
    except OutOfTime:
        clock.miss("descent")
    return found


def _losses(problem: Problem, scores: Scores) -> np.ndarray:
    """Return each contender's loss by the ranking criterion."""
    return scores.columns[problem.settings.criterion].losses[problem.places(problem.contenders)]


def _as_grid(design: np.ndarray, coarse: Problem, scores: Scores) -> Found:
    """Return the coarse pass as a result, with empty columns for the criteria that it did not need."""
    settings = coarse.settings
    for need in Need:
        if need is not settings.criterion.need and settings.columns_with(need):
            scores |= unreached(coarse, need)
    return Found(design, coarse, scores, notes=["The table holds only the search's first, coarse pass."])


def _best_descent(evaluator: Evaluator, method: Method, surface: Surface, starts: np.ndarray) -> np.ndarray:
    """Descend from each start, and return the best among the end points and the first start."""
    ends = np.array([*(_descend(evaluator, method, surface, start) for start in starts), starts[0]])
    # In one dimension, the profile through a single end already shows any better point.
    if len(starts) == 1 and surface.box.size == 1:
        return ends[0]
    finals = surface.at(ends)
    with evaluator.clock.limit():
        return ends[_losses(finals, method.score(finals)).argmin()]


def _descend(evaluator: Evaluator, method: Method, surface: Surface, start: np.ndarray) -> np.ndarray:
    """Run one descent within the time limit, record how long it took, and return its end point."""
    clock = evaluator.clock
    began = clock.elapsed
    with clock.limit():
        end = method.descend(surface, start)
    clock.record("descent", clock.elapsed - began)
    return end


def _valleys(design: np.ndarray, losses: np.ndarray) -> list[int]:
    """Return the numbers of the design's best few local minima, which are the points that no neighbour beats.

    Where no loss is trusted, return the last point, which is the weakest prior.
    """
    distances = np.linalg.norm(design[:, None] - design, axis=2)
    to_the_nearest = np.sort(distances, axis=1)[:, 1:2]
    nearest = distances <= _NEIGHBOURHOOD * to_the_nearest
    valleys = [i for i in np.argsort(losses) if np.isfinite(losses[i]) and losses[i] <= losses[nearest[i]].min()]
    return valleys[: policy.SEARCH_STARTS] or [len(design) - 1]
