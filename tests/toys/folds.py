"""Folds of consecutive observations."""

from dataclasses import dataclass

import numpy as np

from pymc_priorcv.engine.targets.schemes import from_masks


@dataclass
class Stretches:
    length: int


def stretches(cv, space):
    stretch = np.arange(space.observations.layout.size) // cv.length
    return from_masks(((stretch != own, stretch == own) for own in np.unique(stretch)), space)
