"""The generalization loss on test data."""

from collections.abc import Iterator

import numpy as np

from ...errors import listing
from ...model.density.joint import Density, Theta, chunks
from ...model.holdout import TestSet
from ...numerics import moments as criteria
from .pooled import Sample


def held_out_loss(
    sample: Sample, weights: np.ndarray, tests: TestSet, with_influence: bool = False
) -> tuple[np.ndarray, np.ndarray | None, str]:
    """Each test point's part of the loss in nats, the influence if asked for, and any impossible points."""
    influence = np.zeros_like(weights) if with_influence else None
    losses, impossible = [], []
    for density, theta in tests:
        labels = density.observations.layout.labels
        predictive, peak = np.zeros((len(weights), len(labels))), np.full(len(labels), -1e300)
        for part, values in _stream(sample, density, theta):
            higher = np.maximum(peak, values.max(0))
            predictive = predictive * np.exp(peak - higher) + weights[:, part] @ np.exp(values - higher)
            peak = higher
        if influence is not None:
            for part, values in _stream(sample, density, theta):
                influence[:, part] -= weights[:, part] * (1 / predictive @ np.exp(values - peak).T)
        losses.append(-(np.log(predictive) + peak))
        impossible += [labels[i] for i in np.flatnonzero(~np.isfinite(losses[-1]).any(0))]
    return (
        np.concatenate(losses, axis=1),
        None if influence is None else criteria.centered(influence, weights),
        f"the held-out {listing(impossible)} has no finite log-likelihood" if impossible else "",
    )


def _stream(sample: Sample, density: Density, theta: Theta) -> Iterator[tuple[slice, np.ndarray]]:
    for part in chunks(len(sample.points), density.observations.layout.size):
        yield part, density.log_likelihood_by_point(sample.points[part], theta)
