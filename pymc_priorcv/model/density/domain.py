"""Refuse hyperparameter values that make no sense, before anything is sampled."""

from collections.abc import Callable, Sequence

import numpy as np
import pytensor.tensor as pt

from ...errors import listing
from ..graph.layout import join
from ..graph.rewrites import checks, depends, unchecked
from .joint import Density, Theta, chunks


def stack(thetas: Sequence[Theta]) -> list[np.ndarray]:
    """One array per hyperparameter, with a row for each candidate."""
    return [np.stack(column) for column in zip(*thetas)]


def check_domain(density: Density, thetas: Sequence[Theta], describe: Callable[[int], str]) -> None:
    """Raise for the first candidate that breaks one of PyMC's parameter checks, or has no finite prior."""
    priors = checks(density.raw[: len(density.priors)])
    # A check on the likelihood that involves the parameters may fail only at the starting point.
    nodes = [n for n in checks(density.raw) if n in priors or not depends(n.inputs[1:], density.values)]
    nodes = [node for node in nodes if depends(node.inputs[1:], density.thetas)]
    program = density.program(unchecked([pt.all([pt.all(x) for x in node.inputs[1:]]) for node in nodes]))
    start = density.layout.split(density.start)
    for part in chunks(len(thetas), density.layout.size):
        stacked = stack(thetas[part])
        for node, passed in zip(nodes, program.map(start, stacked, over=(1,))):
            if not passed.all():
                raise ValueError(
                    f"{describe(part.start + int(np.argmin(passed)))} is outside the distribution's domain: "
                    f"PyMC needs {node.op.msg}. Remove that value."
                )
        points = np.tile(density.start, (part.stop - part.start, 1))
        for row in np.flatnonzero(~np.isfinite(density.log_prior_at(points, stacked))) + part.start:
            if not np.isfinite(density.log_prior(trial_points(density), [thetas[row]])).any():
                values = density.program(list(density.priors.values()))(*start, *thetas[row])
                names = [name for name, value in zip(density.priors, values) if not np.isfinite(value)]
                raise ValueError(
                    f"With {describe(int(row))} the log prior of {listing(map(repr, names))} is not finite at or "
                    "near the model's starting point. Remove that value, or set an initval."
                )


def trial_points(density: Density) -> np.ndarray:
    """The starting point, then points ever further from it."""
    noise = np.random.default_rng(0).uniform(-1, 1, (48, len(density.start)))
    noise *= np.r_[0, np.geomspace(0.01, 8, 47)][:, None]
    return density.start + np.where(density.discrete, np.round(noise), noise)


def feasible_start(density: Density, theta: Theta) -> tuple[np.ndarray | None, list[str]]:
    """A point of finite posterior density, or None and the observations that prevent one."""
    points = trial_points(density)
    points = points[np.isfinite(density.log_prior(points, [theta])[0])]
    for point in points:
        if np.isfinite(density.log_likelihood(point[None], theta)).all():
            return point, []
    # A failed check spoils every term of its variable, so the culprits show best without the checks.
    first = len(density.priors)
    bare = density.program(unchecked(density.raw[first : first + len(density.fitted)]))
    bad = ~np.isfinite(join(bare.map(density.layout.split(points), theta)))
    if not bad.any(1).all() or not density.factorised:
        bad = ~np.isfinite(density.log_likelihood_by_point(points, theta))
    return None, [density.observations.layout.labels[i] for i in np.flatnonzero(bad[bad.sum(1).argmin()])]
