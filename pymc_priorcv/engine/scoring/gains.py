"""How well the difference between two priors' losses is known, even where neither loss is.

With r the ratio of the two priors, leaving out unit i adds δᵢ = log E[r] - log E[r | without i] to the difference.
The unit's own predictive density, which is what importance sampling misses at a hard unit, has cancelled.
"""

import numpy as np

from pymc_priorcv.core import policy
from pymc_priorcv.core.criteria import Basis
from pymc_priorcv.engine.points.draws.draws import FitNeeds

from .assessment import Score


def gain_error(score: Score, current: Score, basis: Basis) -> float:
    """The standard error of a candidate's gain over the current prior, or infinity where nothing bounds it.

    To the usual error it adds what the draws may have missed of δ at the hard units, in three ways.

    1. Where a unit can be followed beyond the draws along a line, the δ found there less the draws' own.
    2. A share of the draws' own δ, which grows with Pareto k from nothing to all of it.
    3. At h units that the draws hardly reach, they may show nothing. The squared influences of all units on log r
       sum to about its posterior variance s², so those of h units sum to about s √h at most. That counts as two errors.
    """
    if not (score.status or current.status):
        return score.error.against(current.error)
    if basis is not Basis.LEAVE_OUT or not (_has_only_hard_units(score) and _has_only_hard_units(current)):
        return np.inf
    assert score.pointwise is not None and current.pointwise is not None
    hard = sorted({*score.needs.heavy, *current.needs.heavy})
    ks = np.array([max(score.needs.heavy.get(unit, 0), current.needs.heavy.get(unit, 0)) for unit in hard])
    severity = np.interp(ks, [policy.FINITE_VARIANCE, policy.HILL_UNREACHED], [0, 1])
    seen = score.pointwise - current.pointwise
    beyond = np.array([change - seen[unit] for unit, change in score.needs.followed(hard).items()])
    missed = severity * seen[hard]
    unreached = np.count_nonzero(severity == 1)
    bound = score.needs.distance * np.sqrt(unreached) if unreached else 0
    terms = [score.error.against(current.error), beyond.sum(), *beyond, missed.sum(), *missed, bound / policy.DECISIVE]
    return float(np.nan_to_num(np.linalg.norm(terms), nan=np.inf, posinf=np.inf))


def _has_only_hard_units(score: Score) -> bool:
    """Whether a score is finite, comes from draws, and is in doubt at most for some units' high Pareto k."""
    sound = isinstance(score.needs, FitNeeds) and not score.doubts.get(Basis.POSTERIOR)
    return sound and not score.needs.bounds_a_parameter and bool(np.isfinite(score.loss))


def is_in_doubt(score: Score, current: Score, basis: Basis, threshold: float) -> bool:
    """Whether more work could decide if a candidate gains more than ``threshold`` nats over the current prior."""
    error, gain = gain_error(score, current, basis), current.loss - score.loss
    return error > policy.PRECISE_SHARE * threshold and not abs(gain - threshold) > policy.DECISIVE * error
