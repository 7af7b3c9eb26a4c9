"""Find the entries of a variable on which no data depend, such as the coefficient of a reference class."""

import numpy as np

from . import probing
from .candidate import Candidate
from .density.domain import trial_points
from .editing.clone import added_transform
from .editing.keys import random_parents
from .editing.parameters import parameters

#: Each entry is changed at this many trial points, from near the start to far from it.
_POINTS = 6


def unused_entries(candidate: Candidate, name: str) -> np.ndarray:
    """Return the flat indices of a free variable's entries whose posterior is their prior.

    Changing such an entry changes neither the likelihood nor another variable's prior. Only independent entries with no
    hyperprior count, since the others learn from their neighbours. If no entry is used, none is returned: the user who
    names such a variable wants its prior.
    """
    model, density = candidate.variant.terms.model, candidate.density
    rv, none = model.named_vars[name], np.zeros(0, int)
    if (
        rv not in model.free_RVs
        or getattr(rv.owner.op, "ndim_supp", None) != 0
        or added_transform(model, rv) is not None
    ):
        return none
    span = density.layout.slices[model.free_RVs.index(rv)]
    if span.stop - span.start == 1 or any(random_parents(model, x) for x in parameters(rv).values()):
        return none
    others = tuple(other for other in density.priors if other != name)

    @np.errstate(all="ignore")
    def rest(points: np.ndarray) -> np.ndarray:
        priors = [probing.log_priors_of(other, [candidate], points)[0] for other in others]
        return np.sum([probing.log_likelihood(candidate, points), *priors], axis=0)

    trials = trial_points(density)
    trials = trials[np.isfinite(rest(trials))]
    if len(trials) < _POINTS:
        return none
    entries = np.arange(span.start, span.stop)
    for point in trials[:: len(trials) // _POINTS]:
        for step in (1, -1):
            changed = np.tile(point, (len(entries) + 1, 1))
            changed[np.arange(len(entries)), entries] += step * (1 + np.abs(point[entries]))
            values = rest(changed)
            entries = entries[values[:-1] == values[-1]]
        if not len(entries):
            break
    return none if len(entries) == span.stop - span.start else entries - span.start
