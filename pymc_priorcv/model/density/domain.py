"""Refuse hyperparameter values that make no sense, before anything is sampled."""

from collections.abc import Callable, Sequence

import numpy as np
import pytensor.tensor as pt

from pymc_priorcv.core.aliases import Node
from pymc_priorcv.core.errors import listing
from pymc_priorcv.model.graph.layout import join
from pymc_priorcv.model.graph.rewrites import checks, depends, unchecked

from .joint import Density, Hyper, chunks

#: Trial points are the start and this many others, within distances that grow geometrically over this range.
#: The near ones suit a narrow support, and the far ones a start that lies outside it.
_TRIALS, _NEAREST, _FARTHEST = 47, 0.01, 8


def stack(hypers: Sequence[Hyper]) -> list[np.ndarray]:
    """Stack the candidates' hyperparameters into one array per hyperparameter, with a row for each candidate."""
    return [np.stack(column) for column in zip(*hypers)]


def check_domain(density: Density, hypers: Sequence[Hyper], describe: Callable[[int], str]) -> None:
    """Raise for the first candidate that breaks one of PyMC's parameter checks, or has no finite prior.

    ``describe`` gives the words for a candidate, from its place in ``hypers``.
    """
    nodes = _hyperparameter_checks(density)
    conditions = [pt.all([pt.all(x) for x in node.inputs[1:]]) for node in nodes]
    program = density.program(unchecked(conditions))
    start = density.layout.split(density.start)
    for part in chunks(len(hypers), density.layout.size):
        stacked = stack(hypers[part])
        for node, passed in zip(nodes, program.map(start, stacked, over=(1,))):
            if not passed.all():
                raise ValueError(
                    f"{describe(part.start + int(np.argmin(passed)))} is outside the distribution's domain: "
                    f"PyMC needs {node.op.msg}. Remove that value."
                )
        starts = np.tile(density.start, (part.stop - part.start, 1))
        finite_at_start = np.isfinite(density.log_prior_at(starts, stacked))
        for row in part.start + np.flatnonzero(~finite_at_start):
            if np.isfinite(density.log_prior(trial_points(density), [hypers[row]])).any():
                continue
            values = density.program(list(density.priors.values()))(*start, *hypers[row])
            names = [name for name, value in zip(density.priors, values) if not np.isfinite(value)]
            raise ValueError(
                f"With {describe(int(row))} the log prior of {listing(map(repr, names))} is not finite at or "
                "near the model's starting point. Remove that value, or set an initval."
            )


def _hyperparameter_checks(density: Density) -> list[Node]:
    """PyMC's parameter checks that a hyperparameter can break. A check's conditions are its inputs after the first."""
    in_prior = checks(density.raw[: len(density.priors)])
    found = []
    for node in checks(density.raw):
        conditions = node.inputs[1:]
        # A check on the likelihood that involves the parameters may fail only at the starting point.
        if node not in in_prior and depends(conditions, density.values):
            continue
        if depends(conditions, density.hypers):
            found.append(node)
    return found


def trial_points(density: Density) -> np.ndarray:
    """Return the starting point and then random points ever further from it, as (points, parameters)."""
    distances = np.concatenate([[0], np.geomspace(_NEAREST, _FARTHEST, _TRIALS)])
    moves = np.random.default_rng(0).uniform(-1, 1, (len(distances), len(density.start))) * distances[:, None]
    return density.start + np.where(density.discrete, np.round(moves), moves)


def feasible_start(density: Density, hyper: Hyper) -> tuple[np.ndarray | None, list[str]]:
    """Search the trial points for one of finite posterior density.

    Return that point and an empty list, or else None and the labels of the observations that prevent one.
    """
    points = trial_points(density)
    points = points[np.isfinite(density.log_prior(points, [hyper])[0])]
    for point in points:
        if np.isfinite(density.log_likelihood(point[None], hyper)).all():
            return point, []
    return None, _impossible_observations(density, hyper, points)


def _impossible_observations(density: Density, hyper: Hyper, points: np.ndarray) -> list[str]:
    """The labels of the observations whose log-likelihood is not finite, at the point where they are fewest."""
    # A failed check spoils every term of its variable, so the observations at fault show best without the checks.
    first = len(density.priors)
    without_checks = density.program(unchecked(density.raw[first : first + len(density.fitted)]))
    impossible = ~np.isfinite(join(without_checks.map(density.layout.split(points), hyper)))
    explains_every_point = impossible.any(axis=1).all()
    if not explains_every_point or not density.factorised:
        impossible = ~np.isfinite(density.log_likelihood_by_point(points, hyper))
    fewest = impossible[impossible.sum(axis=1).argmin()]
    return [density.observations.layout.labels[i] for i in np.flatnonzero(fewest)]
