"""The free energy: differences from the pool, and the level from bridge sampling."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse.csgraph import connected_components

from ... import policy
from ...numerics.pooling import normalise
from .pooled import Pooled


@dataclass(frozen=True)
class Levels:
    """For each fit in a pool: the anchor that fixes its level, that level, and its error."""

    anchor: np.ndarray
    offset: np.ndarray
    error: np.ndarray

    def apply(self, pooled: Pooled, weights: np.ndarray, log_z: np.ndarray) -> tuple[np.ndarray, ...]:
        """Each candidate's log evidence, its influence by point, and its errors from the bridges."""
        pool = pooled.pool
        anchors = self.anchor[(np.nan_to_num(weights) @ pool.responsibility.T).argmax(1)]
        own = {k: normalise(pool.log_density[k] + pool.log_base) for k in set(anchors)}
        level = np.array([self.offset[k] - own[k][1] for k in anchors])
        influence = weights - np.array([own[k][0] for k in anchors])
        return (log_z + level, influence, (anchors[:, None] == np.unique(self.anchor)) * self.error[anchors, None])


def levels(pooled: Pooled) -> Levels:
    fits = pooled.fits
    full = np.array([k for k, fit in enumerate(fits) if fit.state.fold.whole])
    _, labels = connected_components(pooled.pool.overlap[np.ix_(full, full)] > policy.LINKED, directed=False)
    anchor = np.zeros(len(fits), dtype=int)
    offset, error = np.full(len(fits), np.nan), np.zeros(len(fits))
    for label in np.unique(labels):
        k = max(full[labels == label], key=lambda k: fits[k].ess)
        anchor[full[labels == label]] = k
        offset[k], error[k] = fits[k].log_evidence
    for k in set(range(len(fits))) - set(full):
        anchor[k] = anchor[full[pooled.pool.overlap[k, full].argmax()]]
    return Levels(anchor, offset, error)
