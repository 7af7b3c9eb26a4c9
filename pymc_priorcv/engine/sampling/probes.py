"""Importance samples from places where no chain has been."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from pymc_priorcv.model import probing
from pymc_priorcv.model.candidate import Candidate
from pymc_priorcv.model.density.joint import FLOOR, chunks


@dataclass(frozen=True)
class Probes:
    """Importance samples, as (probes, parameters) ``points``, from where no chain has been.

    Add a candidate's log prior to ``log_base`` to get their log weights. ``worst`` is the lowest log-likelihood of any
    unit at each.
    """

    points: np.ndarray
    log_base: np.ndarray
    worst: np.ndarray

    @classmethod
    def at(cls, candidate: Candidate, points: np.ndarray, log_volume: np.ndarray) -> Self:
        """Make probes at these points, whose ``log_base`` is the log-likelihood plus ``log_volume``.

        An impossible unit's log-likelihood counts as ``FLOOR``, so that leaving it out restores the point.
        """
        total, worst = np.zeros((2, len(points)))
        for part in chunks(len(points), candidate.density.observations.layout.size):
            terms = probing.unit_terms(candidate, points[part])
            terms = np.where(np.isfinite(terms), terms, FLOOR)
            total[part], worst[part] = probing.summed(candidate, points[part], terms), terms.min(axis=1)
        return cls(points, total + log_volume, worst)

    def with_digits(self, candidate: Candidate) -> Self:
        """Drop the probes whose log posterior is lost in rounding error. A probe with an impossible unit stays."""
        return self.take((self.worst <= FLOOR) | probing.has_digits(candidate, self.points))

    def pooled_with(self, other: Self, share: float) -> Self:
        """Merge two sets of probes that estimate the same mass. This one had that ``share`` of all the proposals."""
        return type(self)(
            np.concatenate([self.points, other.points]),
            np.append(self.log_base + np.log(share), other.log_base + np.log1p(-share)),
            np.append(self.worst, other.worst),
        )

    def take(self, kept: np.ndarray) -> Self:
        return type(self)(self.points[kept], self.log_base[kept], self.worst[kept])
