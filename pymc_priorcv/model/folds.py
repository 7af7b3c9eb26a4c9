"""Which data a posterior is fitted to."""

from dataclasses import dataclass

import numpy as np

from pymc_priorcv.numerics.folds.splits import Splits

from .density.observations import Observations
from .graph.digests import digest


@dataclass(frozen=True)
class Fold:
    """The units in ``dropped`` enter the fit with ``weight``, and the rest in full.

    Folds that train alike are equal, and share their fits. A weight above zero is a step of a bridge.
    With ``by_observation``, ``dropped`` numbers observations, whatever the groups.
    """

    dropped: tuple[int, ...] = ()
    weight: float = 0.0
    by_observation: bool = False

    @classmethod
    def without(cls, unit: int, weight: float = 0.0) -> "Fold":
        return cls((unit,), weight)

    @classmethod
    def on(cls, trained: np.ndarray) -> "Fold":
        """The fold that trains on the observations in an (observations,) mask."""
        return cls(tuple(np.flatnonzero(~trained).tolist()), by_observation=not trained.all())

    @classmethod
    def of_column(cls, splits: Splits, column: int) -> "Fold":
        """For a column of :meth:`Splits.log_ratios`: a fold's training set, or that with one of its tests."""
        trained = splits.trained[splits.owners[column]].copy()
        if column >= splits.count:
            trained[splits.tested[column - splits.count]] = True
        return cls.on(trained)

    @property
    def whole(self) -> bool:
        return not self.dropped

    @property
    def unit(self) -> int | None:
        """The unit that is dropped, if it is the only one."""
        return self.dropped[0] if len(self.dropped) == 1 and not self.by_observation else None

    @property
    def name(self) -> str:
        """Its part of a checkpoint's file names."""
        if self.by_observation:
            return f"x{digest(np.array(self.dropped))}-{self.weight}"
        return f"{self.unit}-{self.weight}"

    def weights(self, observations: Observations) -> np.ndarray:
        """(observations,): each one's weight in the fit."""
        numbers = np.arange(observations.layout.size) if self.by_observation else observations.unit_of
        return np.where(np.isin(numbers, self.dropped), self.weight, 1.0)


#: All the data. A holdout tests this fold on data from outside the model.
WHOLE = Fold()
