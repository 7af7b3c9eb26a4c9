"""The generalization loss on test data."""

from collections.abc import Iterator

import numpy as np

from ...errors import listing
from ...model.density.joint import Density, Theta, chunks
from ...numerics.moments import centered
from ...status import Reason, Status
from ...targets.holdout import TestSet
from .pooled import Pooled


def held_out_loss(
    pooled: Pooled, weights: np.ndarray, tests: TestSet, with_influence: bool = False
) -> tuple[np.ndarray, np.ndarray | None, Status]:
    """Each test point's part of the loss in nats, the influence if asked for, and any impossible points."""
    influence = np.zeros_like(weights) if with_influence else None
    losses, impossible = [], []
    for density, theta in tests:
        labels = density.observations.layout.labels
        predictive, peak = np.zeros((len(weights), len(labels))), np.full(len(labels), -1e300)
        for part, values in _stream(pooled, density, theta):
            higher = np.maximum(peak, values.max(0))
            predictive = predictive * np.exp(peak - higher) + weights[:, part] @ np.exp(values - higher)
            peak = higher
        if influence is not None:
            for part, values in _stream(pooled, density, theta):
                influence[:, part] -= weights[:, part] * (1 / predictive @ np.exp(values - peak).T)
        losses.append(-(np.log(predictive) + peak))
        impossible += [labels[i] for i in np.flatnonzero(~np.isfinite(losses[-1]).any(0))]
    return (
        np.concatenate(losses, axis=1),
        None if influence is None else centered(influence, weights),
        Reason.IMPOSSIBLE_TEST(listing(impossible)) if impossible else None,
    )


def _stream(pooled: Pooled, density: Density, theta: Theta) -> Iterator[tuple[slice, np.ndarray]]:
    for part in chunks(len(pooled.points), density.observations.layout.size):
        yield part, density.log_likelihood_by_point(pooled.points[part], theta)
