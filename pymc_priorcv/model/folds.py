"""Which data a posterior is fitted to."""

from dataclasses import dataclass

import numpy as np

from pymc_priorcv.numerics.folds.splits import Splits

from .density.observations import Observations
from .graph.digests import digest


@dataclass(frozen=True)
class Fold:
    """A training set: the units in ``dropped`` enter the fit with ``weight``, and the rest in full.

    Folds that train alike are equal, and share their fits. A weight above zero tempers the dropped units' likelihood,
    which gives a step of a bridge between the full posterior and the one without them.
    With ``by_observation``, ``dropped`` numbers observations, whatever the groups.
    """

    dropped: tuple[int, ...] = ()
    weight: float = 0.0
    by_observation: bool = False

    @classmethod
    def without(cls, unit: int, weight: float = 0.0) -> "Fold":
        """Return the fold that leaves out one unit, or gives its log-likelihood this weight."""
        return cls((unit,), weight)

    @classmethod
    def on(cls, trained: np.ndarray) -> "Fold":
        """The fold that trains on the observations in an (observations,) mask."""
        return cls(tuple(np.flatnonzero(~trained).tolist()), by_observation=not trained.all())

    @classmethod
    def of_column(cls, splits: Splits, column: int) -> "Fold":
        """Return the fold that a column of :meth:`Splits.log_ratios` stands for.

        That is a fold's training set, or that set with one of its tests added.
        """
        trained = splits.trained[splits.owners[column]].copy()
        if column >= splits.count:
            trained[splits.tested[column - splits.count]] = True
        return cls.on(trained)

    @property
    def whole(self) -> bool:
        """Whether the fold trains on all the data."""
        return not self.dropped

    @property
    def unit(self) -> int | None:
        """The unit that is dropped, if it is the only one."""
        return self.dropped[0] if len(self.dropped) == 1 and not self.by_observation else None

    @property
    def name(self) -> str:
        """The text that identifies this fold in the names of checkpoint files."""
        if self.by_observation:
            return f"x{digest(np.array(self.dropped))}-{self.weight}"
        return f"{self.unit}-{self.weight}"

    def weights(self, observations: Observations) -> np.ndarray:
        """Return the weight of each observation's log-likelihood in the fit, as (observations,)."""
        numbers = np.arange(observations.layout.size) if self.by_observation else observations.unit_of
        return np.where(np.isin(numbers, self.dropped), self.weight, 1.0)


#: All the data. A holdout tests this fold on data from outside the model.
WHOLE = Fold()
