"""Where the outer parameters are too many for a lattice, the draws of a few fits are the nodes."""

from collections.abc import Sequence

import numpy as np

from ... import policy
from ...conditionals.base import Solver
from ...model.candidate import Candidate
from ...numerics import tails
from ...numerics.pooling import Design, Pool, normalise
from ...sampling.fit import Fit, State
from ...sampling.history import Purpose
from ...sampling.store import FitStore
from .nodes import Nodes, Solves


def drawn_nodes(store: FitStore, solver: Solver, family: Sequence[Candidate], most: int) -> Nodes | None:
    """Fit at the worst-served candidate until all are served. Gives None where no fit is usable.

    Within a family the evidence cancels, so the weights are ratios of outer priors.
    """
    keys, wanted = {c.key for c in family}, family[len(family) // 2]
    for _ in range(policy.MAX_ANCHORS):
        history = store.history(family[0])
        if fits := [fit for fit in history.fits if fit.state.fold.whole and fit.state.candidate.key in keys]:
            outer, pool = _pooled(solver, fits, most)
            priors = solver.outer_priors(family, outer)
            sizes = tails.effective_size(normalise(priors + pool.log_base)[0])
            sizes[[State(c) in history.tried for c in family]] = np.inf
            if sizes.min() > policy.WELL_SERVED * len(outer) / np.sqrt(len(fits)) or not store.remaining:
                break
            wanted = family[int(sizes.argmin())]
        elif State(wanted) in history.tried or not store.remaining:
            return None
        store.fit([State(wanted)], Purpose.ANCHOR, lambda _: None)
    if not pool.solved:
        return None
    solves = Solves(solver, family[0])
    solves.add(outer)
    return solves.nodes(pool.log_base, pool.errors, drawn=True)


def _pooled(solver: Solver, fits: Sequence[Fit], most: int) -> tuple[np.ndarray, Pool]:
    """The fits thinned to about ``most`` draws in all, and their mixture."""
    parts, batches = [], [np.full(1, -1)]
    for fit in fits:
        kept = np.linspace(0, fit.count - 1, min(fit.count, max(200, most // len(fits)))).astype(int)
        parts.append(fit.draws[kept][:, solver.structure.outer])
        batches.append(np.unique(fit.batches()[kept], return_inverse=True)[1] + batches[-1][-1] + 1)
    outer = np.concatenate(parts)
    design = Design(
        np.arange(len(outer)), np.concatenate(batches[1:]), np.repeat(range(len(fits)), [len(x) for x in parts])
    )
    levels = solver.outer_priors([fit.state.candidate for fit in fits], outer)
    return outer, Pool(levels, np.ones(len(outer)), design, np.zeros(len(fits)))
