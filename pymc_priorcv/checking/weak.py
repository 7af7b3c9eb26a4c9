"""Build the scenario in which every prior is weak at once.

Varying one prior at a time is not enough: where the data fix only a sum, no single prior seems to matter.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytensor.tensor as pt

from pymc_priorcv.core import policy
from pymc_priorcv.core.aliases import Variable
from pymc_priorcv.core.grid import Row
from pymc_priorcv.model import probing
from pymc_priorcv.model.candidate import Candidate
from pymc_priorcv.model.editing.alternatives import weakened
from pymc_priorcv.model.editing.parameters import family_name, with_parameters
from pymc_priorcv.model.editing.scales import CheckedPriors, scale_hyperpriors, widened
from pymc_priorcv.model.space import Space
from pymc_priorcv.numerics import tails
from pymc_priorcv.numerics.pooling import normalise

from .ranges import Range
from .suspicions import Alternative

#: These priors are flat already.
_FLAT = ("Flat", "HalfFlat", "Uniform", "DiscreteUniform")


@dataclass(frozen=True)
class Weak:
    """The scenario "all weak". Its ``candidate`` is None if the model is not valid under it.

    ``kept`` names the priors and Potentials that it leaves as they are, although they are not flat.
    """

    candidate: Candidate | None
    kept: list[str]


def all_weak(space: Space, priors: CheckedPriors, ranges: Sequence[Range], alternatives: Sequence[Alternative]) -> Weak:
    """Widen every scale, and move every bound that is in question. This builds graphs."""
    keys = space.source.keys
    assert keys is not None
    row: Row = {}
    families = _with_bounds_moved(alternatives)
    covered = {*families, *priors.indirect}
    for own in ranges:
        values = weakened(keys, own.key, partial(_beyond_the_furthest, own))
        row |= {key: value for key, value in values.items() if not np.array_equal(value, keys.current(key))}
        name = keys.target(own.key).variable.name
        if name in families and own.is_scale:
            families[name] = widened(families[name], policy.WEAK * 2 ** max(own.far, default=0))
        if values:
            covered.add(name)
    model = keys.model
    # An untested variable whose scale is another's is as weak as that one.
    kept = [
        name
        for name in priors.reaching
        if name not in covered and family_name(model[name]) not in _FLAT and not scale_hyperpriors(model, model[name])
    ]
    kept += [x.name for x in model.potentials if x.name in priors.untested]
    return Weak(space.beside(row, families), kept)


def _with_bounds_moved(alternatives: Sequence[Alternative]) -> dict[str, Variable]:
    """Return, by name, each prior that has a bound in question, with all such bounds moved."""
    priors: dict[str, Variable] = {}
    for own in alternatives:
        if own.end is None:
            continue
        side, end = own.end
        if own.name in priors and end is not None:
            priors[own.name] = with_parameters(priors[own.name], {side: pt.constant(end)})
        else:
            priors[own.name] = own.rows[-1].row[own.name]
    return priors


def _beyond_the_furthest(range_: Range, factor: float) -> float | np.ndarray:
    """Return the key's value at ``factor`` times the widest far scale, or times the current one if none is far."""
    return range_.value(max(range_.far, default=0) + np.log2(factor))


def is_within_reach(candidate: Candidate, current: Candidate, sample: np.ndarray) -> bool:
    """Whether reweighting a sample of the current posterior leaves enough effective draws."""
    if candidate.block != current.block:
        return False
    with np.errstate(all="ignore"):
        weights, _ = normalise(probing.log_prior_ratios([current, candidate], sample)[1])
    return bool(tails.effective_size(weights) > policy.WELL_SERVED * len(sample))
