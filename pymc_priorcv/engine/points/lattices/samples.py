"""One family's draws as a weighted sample for estimates, with what that sample may lack."""

from typing import TYPE_CHECKING

import numpy as np

from pymc_priorcv.core import policy
from pymc_priorcv.engine.points.base import Sample
from pymc_priorcv.engine.points.posteriors import Posteriors
from pymc_priorcv.engine.points.solved import Solved
from pymc_priorcv.numerics.mixtures import summarise_mixtures
from pymc_priorcv.numerics.pooling import normalise

from . import precision, trials
from .inner import enough_draws

if TYPE_CHECKING:
    from .lattices import Lattices

#: For speed, estimates leave out a draw that has a smaller share of the mass and the variance under every candidate.
_WEIGHTLESS = 1e-9


def sample(points: "Lattices", posteriors: Posteriors) -> Sample:
    """Return one family's draws as a weighted sample, with its errors and flags for what it may have missed.

    Heavy nodes get more draws if they need them, and draws of negligible weight are dropped.
    """
    [inner], outer = points.inner, points.nodes.outer
    sound = np.where(points.terms.failed, 0, posteriors.weights.values)
    if not points.conditional.gives_marginals:
        inner = enough_draws(points.conditional, points.example, outer, inner, sound)
    weights, reweighted = inner.reweighted(inner.weights(sound))
    masses = inner.by_node(weights)

    mean, sd = precision.moments(np.nan_to_num(masses), outer)
    squares = [(np.square(outer - m) / s**2).sum(axis=1) for m, s in zip(mean, sd)]
    weighty = (weights * (1 + np.nan_to_num(squares))[:, inner.node] > _WEIGHTLESS).any(axis=0)
    weighty[0] = True  # Never an empty sample, even where all weights are undefined.
    kept = np.flatnonzero(weighty)
    weights = weights.take(kept, axis=1)

    imprecise = np.linalg.norm(precision.of_moments(points, masses), axis=1) > 1
    lacks_variance = trials.shares(points, posteriors, without_data=False).lacks_variance
    return Sample(
        draws=inner.values[kept],
        weights=weights,
        errors=inner.errors(kept, points.nodes.errors, np.nan_to_num(masses).max()),
        unsettled=imprecise | lacks_variance | _misses_a_ridge(points, posteriors),
        errors_of_signs=precision.of_signs(points, masses).max(axis=1, initial=0),
        skewness=_skewness(points, posteriors, masses, reweighted),
        other_weights=_under_other_order(points.terms, weights, inner.node[kept]),
        known=_from_marginals(points, masses) if points.conditional.gives_marginals else None,
    )


def _from_marginals(points: "Lattices", masses: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Summarise the quantities that are entries of x as mixtures of normals, under (rows, nodes) masses.

    Return their indices and their summaries.
    """
    entries = points.conditional.estimated_entries
    numbers = np.flatnonzero(entries >= 0)
    above, below = points.draws[::2, entries[numbers]], points.draws[1::2, entries[numbers]]
    assert points.problem.quantities is not None
    null = points.problem.quantities.null[numbers]
    means, sds = (above + below) / 2, (above - below) / 2
    return numbers, summarise_mixtures(masses, means, sds, points.nodes.errors, null, points.problem.settings.ci_prob)


def _misses_a_ridge(points: "Lattices", posteriors: Posteriors) -> np.ndarray:
    """Return whether each candidate has mass on a part of a ridge that has no lattice, by Laplace's approximation."""
    if not points.uncovered:
        return np.zeros(len(posteriors.candidates), dtype=bool)
    centres = np.array([patch.centre for patch in points.uncovered])
    log_volumes = np.array([np.linalg.slogdet(np.sqrt(2 * np.pi) * patch.root)[1] for patch in points.uncovered])
    heights = [points.conditional.log_posterior([c] * len(centres), centres) for c in posteriors.candidates]
    return (heights + log_volumes).max(axis=1) - posteriors.weights.log_total > policy.RIDGE_MASS


def _under_other_order(terms: Solved, weights: np.ndarray, nodes: np.ndarray) -> np.ndarray | None:
    """Return the (rows, draws) weights as they would be if the approximate evidence were off by its error.

    That error is a share of the difference between the two orders of approximation, at each draw's node in ``nodes``.
    The result is None for exact terms.
    """
    if terms.other_order is None:
        return None
    other, share = terms.other_order
    change = other.solution.log_evidence - terms.solution.log_evidence
    return normalise(np.log(weights) + share * change[nodes])[0]


def _skewness(
    points: "Lattices", posteriors: Posteriors, masses: np.ndarray, reweighted: np.ndarray
) -> np.ndarray | None:
    """Return the (candidates, quantities) skewness that Gaussian draws of x lack, or None if that does not apply.

    It is measured at a candidate's heaviest node, if its predictors are skewed and its draws were not reweighted.
    Otherwise it is zero.
    """
    of_predictors, quantities = points.terms.solution.skewness, points.problem.quantities
    if of_predictors is None or quantities is None:
        return None
    skewed = (masses @ of_predictors > policy.SKEWED) & ~reweighted
    result, heaviest = np.zeros((len(masses), len(quantities.owners))), masses.argmax(axis=1)
    for node in np.unique(heaviest[skewed]):
        rows = np.flatnonzero(skewed & (heaviest == node))
        result[rows] = points.conditional.skewness(posteriors.candidates[rows[0]], points.nodes.outer[node])
    return result
