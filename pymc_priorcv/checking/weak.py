"""Build the scenario in which every prior is weak at once.

Varying one prior at a time is not enough: where the data fix only a sum, no single prior seems to matter.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np

from pymc_priorcv.core import policy
from pymc_priorcv.core.grid import Row
from pymc_priorcv.model import probing
from pymc_priorcv.model.candidate import Candidate
from pymc_priorcv.model.editing.alternatives import weakened
from pymc_priorcv.model.space import Space
from pymc_priorcv.numerics import tails
from pymc_priorcv.numerics.pooling import normalise

from .ranges import Range
from .suspicions import Alternative


def all_weak(space: Space, ranges: Sequence[Range], alternatives: Sequence[Alternative]) -> Candidate | None:
    """Return the candidate with every scale widened, and every bound that is in question moved.

    It is None if the model is not valid under it. This builds graphs.
    """
    keys = space.source.keys
    assert keys is not None
    row: Row = {}
    for own in ranges:
        values = weakened(keys, own.scale.key, partial(_beyond_the_furthest, own))
        row |= {key: value for key, value in values.items() if not np.array_equal(value, keys.current(key))}
    return space.beside(row, {own.name: own.rows[-1].row[own.name] for own in alternatives if own.moves_a_bound})


def _beyond_the_furthest(range_: Range, factor: float) -> float | np.ndarray:
    """Return the key's value at ``factor`` times the widest far scale, or times the current one if none is far."""
    return range_.value(max(range_.far, default=0) + np.log2(factor))


def is_within_reach(candidate: Candidate, current: Candidate, sample: np.ndarray) -> bool:
    """Whether reweighting a sample of the current posterior leaves enough effective draws."""
    if candidate.block != current.block:
        return False
    with np.errstate(all="ignore"):
        weights, _ = normalise(probing.log_prior_ratios([current, candidate], sample)[1])
    return bool(tails.effective_size(weights) > policy.COVERAGE * len(sample))
