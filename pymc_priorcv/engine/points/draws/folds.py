"""Check whether importance weights can take the pooled draws to the posterior of each fold.

A test's loss is log E[r] - log E[r p], where r turns the posterior into its fold's, and p is its likelihood.
Each of the two is a column of ``Splits.log_ratios``, with weights that must be checked.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import logsumexp

from pymc_priorcv.core import policy
from pymc_priorcv.core.criteria import Basis
from pymc_priorcv.engine.points.posteriors import Posteriors
from pymc_priorcv.model import probing
from pymc_priorcv.model.candidate import Candidate
from pymc_priorcv.model.density.joint import chunks
from pymc_priorcv.numerics import tails
from pymc_priorcv.numerics.averages import log_product
from pymc_priorcv.numerics.folds.splits import Splits

from .modes import Mode
from .pooled import Pooled
from .unseen import relative_mass, weighted_probes

#: Probes that add less relative mass than this are not worth checking against the ranges of the fits.
_NEGLIGIBLE_MASS = 1e-4


@dataclass(frozen=True)
class FoldReview:
    """The diagnosis of the folds' importance weights, with an entry for each candidate.

    ``unreached`` has the columns that cannot be trusted, the worst first. ``hidden`` is the nats by which heavy tails
    and unseen mass may bias the loss. ``noisiest`` has the folds with the fewest effective draws per test.
    """

    unreached: list[list[int]]
    hidden: np.ndarray
    noisiest: list[list[int]]


def review_folds(
    pooled: Pooled, posteriors: Posteriors, covered: np.ndarray, modes: Sequence[Mode], probe: bool
) -> FoldReview:
    """Find the columns of ``Splits.log_ratios`` whose importance weights cannot be trusted, for each candidate.

    A column needs enough effective draws and a light tail, unless that very posterior was fitted. It also needs linked
    fits, and with ``probe`` no mass beyond their range.
    """
    if not posteriors.problem.scheme:
        return FoldReview([[] for _ in covered], np.zeros(len(covered)), [[] for _ in covered])
    splits, means = posteriors.problem.splits, posteriors.folds
    folds, tests = slice(splits.count), slice(splits.count, None)
    sizes = np.nan_to_num(means.effective_sizes)
    least_share = np.full(splits.width, policy.LEAVE_OUT_COVERAGE)
    least_share[folds] = policy.FOLD_COVERAGE
    fitted = _fitted(pooled, splits, posteriors.candidates)
    bad = ~fitted & (sizes < least_share * posteriors.points.fit_size)

    hidden = np.zeros(sizes.shape)
    suspects = covered[:, None] & ~fitted & ~bad & ~(means.largest_weights <= tails.SLIGHT)
    columns = np.flatnonzero(suspects.any(axis=0)).tolist()
    for column, log_ratio in posteriors.terms.log_ratios(Basis.FOLDS, columns, len(pooled.points)):
        rows = np.flatnonzero(suspects[:, column])
        k, hidden[rows, column] = tails.hill(posteriors.weights.tilted(rows, log_ratio))
        bad[rows, column] = k > policy.HILL_LIMIT

    bad |= ~(pooled.variance_within(means.shares) <= policy.LINK_VARIANCE)
    to_own_fold = pooled.variance_between(means.shares[:, splits.fold_of], means.shares[:, tests])
    bad[:, tests] |= ~(to_own_fold <= policy.LINK_VARIANCE)
    unseen = _unseen(pooled, posteriors, modes) if probe else np.zeros(sizes.shape)
    bad |= unseen > policy.UNSEEN
    # A fit to a fold often covers its tests too, so those wait.
    bad[:, tests] &= ~bad[:, splits.fold_of]

    return FoldReview(
        unreached=[sorted(np.flatnonzero(row).tolist(), key=size.__getitem__) for row, size in zip(bad, sizes)],
        hidden=np.abs(hidden @ splits.multiples) + np.abs(np.log1p(unseen) @ splits.multiples),
        noisiest=np.argsort(sizes[:, folds] / splits.multiples[folds], axis=1)[:, : policy.MAX_EXTRA].tolist(),
    )


def _fitted(pooled: Pooled, splits: Splits, candidates: Sequence[Candidate]) -> np.ndarray:
    """Return a (candidates, columns) mask of the posteriors that were themselves fitted, which bounds their weights."""
    fitted, sizes = np.zeros((len(candidates), splits.width), dtype=bool), splits.trained.sum(axis=1)
    for state in {fit.state for fit in pooled.fits if fit.state.fold.unit is None}:
        trained = state.fold.weights(state.candidate.density.observations) > 0
        contains = ~(splits.trained & ~trained).any(axis=1)
        is_fold = contains & (trained.sum() == sizes)
        has_one_more = contains & (trained.sum() == sizes + 1)
        is_test = has_one_more[splits.fold_of] & trained[splits.tested]
        fitted[[c.key == state.candidate.key for c in candidates]] |= np.append(is_fold, is_test)
    return fitted


def _unseen(pooled: Pooled, posteriors: Posteriors, modes: Sequence[Mode]) -> np.ndarray:
    """Estimate the mass of each column's posterior that lies beyond its fits, relative to the mass seen.

    The result is (candidates, columns), and is the largest that any one set of probes finds.
    """
    splits, means = posteriors.problem.splits, posteriors.folds
    rests, largest = means.shares >= policy.RESTS, np.zeros(means.values.shape)
    fits = [k for k, fit in enumerate(pooled.fits) if fit.state.fold.unit is None]
    for probes, log_weights, within in weighted_probes(pooled, posteriors, fits, modes):
        mass = np.zeros(largest.shape)
        for part in chunks(len(probes.points), splits.width):
            log_ratios = probing.log_ratios(pooled.candidate, probes.points[part], splits)
            added = relative_mass(log_product(log_weights[:, part], log_ratios) - means.values)
            if within is not None:  # A probe in the range of a fit on which a column rests shows nothing new.
                for column in np.flatnonzero((added > _NEGLIGIBLE_MASS).any(axis=0)):
                    new = np.where(rests[:, column] @ within[:, part], -np.inf, log_weights[:, part])
                    log_mass = logsumexp(new + log_ratios[:, column], axis=1)
                    added[:, column] = relative_mass(log_mass - means.values[:, column])
            mass += added
        largest = np.fmax(largest, mass)
    return largest
