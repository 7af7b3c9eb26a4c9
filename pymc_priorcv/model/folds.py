"""Which data a posterior is fitted to, and which it is tested on."""

from dataclasses import dataclass, field

import numpy as np

from .density.observations import Observations
from .graph.digests import digest


@dataclass(frozen=True)
class Fold:
    """The units in ``dropped`` enter the fit with ``weight``, and the rest in full. ``tested`` are predicted.

    Folds that train alike are equal, and share their fits. A weight above zero is a step of a bridge.
    """

    dropped: tuple[int, ...] = ()
    weight: float = 0.0
    tested: tuple[int, ...] = field(default=(), compare=False)

    @classmethod
    def without(cls, unit: int, weight: float = 0.0) -> "Fold":
        return cls((unit,), weight, (unit,))

    @property
    def whole(self) -> bool:
        return not self.dropped

    @property
    def unit(self) -> int | None:
        """The unit that is dropped, if it is the only one."""
        return self.dropped[0] if len(self.dropped) == 1 else None

    @property
    def name(self) -> str:
        """Its part of a checkpoint's file names."""
        return f"{self.unit if len(self.dropped) < 2 else 'x' + digest(np.array(self.dropped))}-{self.weight}"

    def weights(self, observations: Observations) -> np.ndarray:
        """(observations,): each one's weight in the fit."""
        return np.where(np.isin(observations.unit_of, self.dropped), self.weight, 1.0)


#: All the data. A holdout tests this fold on data from outside the model.
WHOLE = Fold()
