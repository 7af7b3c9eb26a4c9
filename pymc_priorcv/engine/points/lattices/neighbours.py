"""Which families share their lattices."""

from collections.abc import Sequence

import numpy as np

from pymc_priorcv.engine.conditionals.base import Conditional
from pymc_priorcv.numerics.frames import Frame

from .peaks import Family, Landmarks

#: A neighbour's peak is within so many standard deviations of the first one's, and its widths within this factor.
#: A lattice is over twice as wide as its peak, so it covers them all about as well as their own would.
_FURTHEST, _MOST_RESIZE = 1.0, 1.3
#: The weights have a row for each candidate and a column for each family's nodes, so larger sets would cost more.
_MOST_CANDIDATES = 32


def neighbours(
    conditional: Conditional, families: Sequence[Family], landmarks: Sequence[Landmarks], most: int
) -> list[list[int]]:
    """Group consecutive families that can share lattices, and return the indices in each group.

    A group has at most ``most`` families, which have one likelihood and nearly the same mode.
    """
    runs: list[list[int]] = []
    candidates = 0
    for number, family in enumerate(families):
        candidates += len(family)
        has_room = runs and len(runs[-1]) < most and candidates <= _MOST_CANDIDATES
        if has_room and conditional.solves_families_together:
            first = runs[-1][0]
            is_near = not len(conditional.outer) or _are_near(landmarks[first], landmarks[number])
            if is_near and family[0].block == families[first][0].block:
                runs[-1].append(number)
                continue
        runs.append([number])
        candidates = len(family)
    return runs


def _are_near(first: Landmarks, second: Landmarks) -> bool:
    """Return whether two families each have one mode and no background lattice, and those modes are alike."""
    if any(len(own.peaks) != 1 or own.backgrounds for own in (first, second)):
        return False
    return _is_like(first.peaks[0], second.peaks[0])


def _is_like(peak: Frame, other: Frame) -> bool:
    """Return whether two normal approximations have nearly the same centre and widths."""
    resizes = np.linalg.svd(np.linalg.solve(peak.root, other.root), compute_uv=False)
    return peak.distance(other.centre[None])[0] < _FURTHEST and np.abs(np.log(resizes)).max() < np.log(_MOST_RESIZE)
