"""The ways in which one hyperparameter is varied: as a scale, as a mixture's weight, or as a centre.

A *step* says how far along its path a key has moved. It is zero at the key's ``present`` value.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from scipy.special import expit, logit

Value = float | np.ndarray
#: Each step multiplies the odds of a mixture's first part by this, as doubling a scale does a variance.
ODDS_PER_STEP = 4


@dataclass(frozen=True)
class Path(ABC):
    """The values that one key takes as its prior is varied."""

    key: str

    @abstractmethod
    def value(self, present: Value, step: float) -> Value:
        """Return the key's value at a step."""

    def position(self, present: Value, step: float) -> float:
        """Return one number for a step: the key's value, or for an array its multiple of the present one."""
        return float(np.ravel(self.value(1.0 if np.ndim(present) else present, step))[0])

    def mark(self, present: Value) -> str:
        """Return what is written after a position that is not the key's value itself."""
        return "×" if np.ndim(present) else ""


@dataclass(frozen=True)
class Scale(Path):
    """Each step doubles a prior's scale, which multiplies the key by 2 to the ``power``.

    PyMC's density is then too high by 2 to the ``excess``. That is NaN where it lacks some other constant.
    """

    power: int
    excess: float = 0.0

    def value(self, present: Value, step: float) -> Value:
        return present * 2.0 ** (step * self.power)


@dataclass(frozen=True)
class Weight(Path):
    """Each step multiplies the odds of a mixture's first part by four. The other parts keep their proportions.

    The position is the first part's weight or, if the entries differ in that, the multiple of its odds.
    """

    def value(self, present: Value, step: float) -> Value:
        weights = np.array(present, dtype=float)
        weights[..., 0] *= float(ODDS_PER_STEP) ** step
        return weights / weights.sum(axis=-1, keepdims=True)

    def position(self, present: Value, step: float) -> float:
        return float(ODDS_PER_STEP) ** step if self.mark(present) else float(np.ravel(self.value(present, step))[0])

    def mark(self, present: Value) -> str:
        return "×" if np.ptp(np.asarray(present)[..., 0]) else ""


@dataclass(frozen=True)
class Shift(Path):
    """The steps move a centre by 1, 3, 7 and so on times the ``unit``. An array's position is what is added to it."""

    unit: float

    def value(self, present: Value, step: float) -> Value:
        return present + np.sign(step) * (2.0 ** abs(step) - 1) * self.unit

    def position(self, present: Value, step: float) -> float:
        return float(self.value(0.0 if np.ndim(present) else present, step))

    def mark(self, present: Value) -> str:
        return " added" if np.ndim(present) else ""


@dataclass(frozen=True)
class PositiveMean(Path):
    """Each step doubles the mean of a prior on the positive numbers."""

    def value(self, present: Value, step: float) -> Value:
        return present * 2.0**step


@dataclass(frozen=True)
class Proportion(Path):
    """Each step doubles the odds of the mean of a prior between 0 and 1. An array's position is that multiple."""

    def value(self, present: Value, step: float) -> Value:
        return expit(logit(present) + step * np.log(2))

    def position(self, present: Value, step: float) -> float:
        return 2.0**step if np.ndim(present) else float(self.value(present, step))
