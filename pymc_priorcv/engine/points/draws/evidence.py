"""Estimate the log evidence from pooled draws: differences by the pool, and absolute values by bridge sampling."""

import numpy as np
from scipy.sparse.csgraph import connected_components

from pymc_priorcv.core import policy
from pymc_priorcv.numerics.averages import Weights

from .pooled import Pooled


class Levels:
    """Converts the pool's relative normalising constants into absolute log evidence.

    Fits that overlap well form a set. Bridge sampling is run once in each, on the fit with most effective draws.

    A candidate c then has log Z(c) = log Z(bridged fit) + the log ratio of their constants in the pool.
    """

    def __init__(self, pooled: Pooled) -> None:
        self.pool, fits = pooled.pool, pooled.fits
        whole = np.flatnonzero([fit.state.fold.whole for fit in fits])
        count, sets = connected_components(self.pool.overlap[np.ix_(whole, whole)] > policy.LINKED, directed=False)
        bridged = [max(whole[sets == number], key=lambda k: fits[k].ess) for number in range(count)]
        #: Each fit's set. One to part of the data goes with the fit that it overlaps most.
        self.set_of_fit = sets[self.pool.overlap[:, whole].argmax(axis=1)]
        self.set_of_fit[whole] = sets
        self.log_z, self.errors = np.array([fits[k].log_evidence for k in bridged]).T
        self.weights = Weights.normalised(self.pool.log_density[bridged] + self.pool.log_base)

    def log_evidence(self, weights: Weights) -> tuple[np.ndarray, np.ndarray]:
        """Return the (candidates,) log evidence and its (candidates, terms) error.

        The terms are those of the pool's batches, then one for each run of bridge sampling.
        """
        own = self.set_of_fit[(np.nan_to_num(weights.values) @ self.pool.responsibility.T).argmax(axis=1)]
        values = self.log_z[own] + weights.log_total - self.weights.log_total[own]
        of_pool = self.pool.errors(np.nan_to_num(weights.values - self.weights.values[own]))
        of_bridges = np.where(own[:, None] == np.arange(len(self.errors)), self.errors, 0)
        return values, np.column_stack([of_pool, of_bridges])
