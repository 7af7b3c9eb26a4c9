"""Expectation propagation: stand in for each term of the likelihood by a Gaussian factor in its predictor η.

The symbols, each a (nodes, sites) array:

- e, v: the mean and variance of η's marginal, under the prior and all the factors.
- t, ν: the factor exp(ν η - t η² / 2).
- g = ν - t e: the slope of the factor's log at e. In u = η - e the factor is exp(g u - t u² / 2).

Dividing the marginal by its own factor leaves the *cavity* exp(-g u - (1 / v - t) u² / 2). The *tilted* density is
the cavity times the true term. At a fixed point, each marginal has the mean and variance of its tilted density.

References
----------
Minka (2001), Expectation propagation for approximate Bayesian inference.
Rasmussen and Williams (2006), Gaussian processes for machine learning, section 3.6.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.polynomial.hermite_e import hermegauss

from pymc_priorcv.numerics.pooling import normalise

from .designs import Latent

#: Given the indices of some nodes and (nodes, points, sites) predictors, each term's log-likelihood.
Terms = Callable[[np.ndarray, np.ndarray], np.ndarray]
#: Points z and log weights, with ∫ f(z) dz ≈ Σ weight f(z) for an f that is roughly a standard normal density.
Rule = tuple[np.ndarray, np.ndarray]

#: Rounds of updates. They stop when no marginal moves by _SETTLED of its width, and fail above _UNSETTLED.
_ROUNDS, _SETTLED, _UNSETTLED = 40, 2e-3, 0.05
#: The evidence is stationary in the factors, so for it alone they may stop sooner.
_SETTLED_FOR_EVIDENCE = 0.03
#: A run for the evidence alone is used only to find modes. So it gives a node up after so many rounds without progress,
#: at steps shorter than the second number.
_PATIENCE, _SHORT_STEP = 4, 0.25
#: Simultaneous updates can oscillate. They have stalled if a round moves more than this share of the one before.
_STALLED = 0.9
#: The step is then cut by the first factor, and otherwise grows by the second, between the third and a full step.
_STEP_CUT, _STEP_GROWTH, _SHORTEST_STEP = 0.6, 1.15, 0.15

#: How often a rule is moved and resized to fit a tilted density.
_REFITS = 15
#: A rule fits while the density's mean and standard deviation in z are within these limits.
_FURTHEST_MEAN, _LEAST_SD, _MOST_SD = 1, 0.5, 1.6
#: A mean past this share of the last point shows mass beyond the rule, which then grows by the second number.
_RULE_EDGE, _RULE_GROWTH = 0.7, 3
#: A density that falls between two points seems to have no width, so a rule shrinks by no more than this at a time.
_RULE_SHRINKAGE = 0.25
#: The range of s in the stretched rule. It reaches z = 2 sinh(2.5) ≈ 12.
_STRETCHED_RANGE = 2.5

#: Stands for the log-likelihood of an impossible value. Its square is finite, so a weight of zero cancels it.
_IMPOSSIBLE = -1e150
#: A standard deviation below this share of its mean is lost in rounding. The second number is for a mean of zero.
_RESOLUTION, _LEAST_VARIANCE = 1e-12, 1e-100
#: One update narrows a marginal's variance by at most this factor, so that t stays finite.
_MOST_NARROWING = 1e-12


@cache
def hermite(count: int) -> Rule:
    """Return the Gauss-Hermite rule of ``count`` points.

    It is exact for a standard normal density times a polynomial of degree below 2 count.
    """
    z, weights = hermegauss(count)
    return z, np.log(weights) + z**2 / 2


@cache
def stretched(count: int) -> Rule:
    """The trapezoid rule in s for z = 2 sinh s. It copes with kinks, steps and exponential tails."""
    s, step = np.linspace(-_STRETCHED_RANGE, _STRETCHED_RANGE, count, retstep=True)
    return 2 * np.sinh(s), np.log(2 * np.cosh(s) * step)


@dataclass(frozen=True)
class Tilted:
    """The tilted densities, as weighted points."""

    #: (nodes, points, sites): the points u, their normalised weights, and the log-likelihood there.
    offsets: np.ndarray
    weights: np.ndarray
    terms: np.ndarray
    #: (nodes, sites): log ∫ cavity(u) term(e + u) du, with the cavity equal to one at u = 0.
    log_integral: np.ndarray

    def mean(self, values: np.ndarray) -> np.ndarray:
        """Return the expectation of (nodes, points, sites) values under each tilted density, as (nodes, sites)."""
        return np.einsum("bqn,bqn->bn", self.weights, values)

    def hermite_means(self, v: np.ndarray) -> np.ndarray:
        """Return the means of the first four Hermite polynomials under each tilted density, as (4, nodes, sites).

        They are E[Heₖ(z)] for k = 1 to 4, where z = u / √v. All are zero if the density equals its Gaussian marginal.
        """
        z = self.offsets / np.sqrt(v)[:, None]
        weighted, moments = self.weights.copy(), []
        for _ in range(4):
            weighted *= z
            moments.append(weighted.sum(axis=1))
        first, second, third, fourth = moments
        return np.array([first, second - 1, third - 3 * first, fourth - 6 * second + 3])


def floored(variance: np.ndarray, mean: np.ndarray) -> np.ndarray:
    """Return the variance, raised to a tiny positive floor that is at the scale of rounding in the mean.

    A predictor that depends on no parameter would otherwise have the variance zero.
    """
    return np.maximum(variance, np.square(_RESOLUTION * mean) + _LEAST_VARIANCE)


def _cavity_precision(v: np.ndarray, t: np.ndarray) -> np.ndarray:
    return (1 / v - t).clip(0)


def tilt(
    terms: Terms, nodes: np.ndarray, e: np.ndarray, v: np.ndarray, t: np.ndarray, g: np.ndarray, rule: Rule
) -> Tilted:
    """The tilted density of each of the (nodes, sites), by adaptive quadrature.

    The points are u = centre + width z. They start on the marginal. Where the tilted density proves to lie
    elsewhere, they move to its mean and take its standard deviation, and that node is integrated again.
    """
    z, log_rule_weights = rule
    cavity_precision = _cavity_precision(v, t)
    centre, width = np.zeros(e.shape), np.sqrt(v)

    def integrated(rows: np.ndarray | slice) -> Tilted:
        u = width[rows, None] * z[:, None]
        u += centre[rows, None]
        log_term = np.fmax(terms(nodes[rows], e[rows, None] + u), _IMPOSSIBLE)
        # The cavity's log is -u (g + precision u / 2). The arrays are large, so the sum is made in place.
        logs = -cavity_precision[rows, None] / 2 * u
        logs -= g[rows, None]
        logs *= u
        logs += log_term
        logs += log_rule_weights[:, None]
        weights, log_sum = normalise(logs, axis=1)
        return Tilted(u, weights, log_term, log_sum + np.log(width[rows]))

    tilted = latest = integrated(slice(None))
    rows = np.arange(len(e))
    for _ in range(_REFITS):
        misplaced, move, resize = _refit(latest.weights, z)
        centre[rows] += np.where(misplaced, move * width[rows], 0)
        width[rows] *= np.where(misplaced, resize, 1)
        rows = rows[misplaced.any(1)]
        if not len(rows):
            break
        latest = integrated(rows)
        tilted.offsets[rows], tilted.weights[rows] = latest.offsets, latest.weights
        tilted.terms[rows], tilted.log_integral[rows] = latest.terms, latest.log_integral
    return tilted


def _refit(weights: np.ndarray, z: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return whether each rule misses its density, and the move in z and the factor on its width that would fit.

    Each result is (nodes, sites).
    """
    mean = z @ weights
    sd = np.sqrt((z**2 @ weights - mean**2).clip(0))
    misplaced = (np.abs(mean) > _FURTHEST_MEAN) | (sd < _LEAST_SD) | (sd > _MOST_SD)
    at_edge = np.abs(mean) > _RULE_EDGE * z[-1]
    return misplaced, mean, np.where(at_edge, _RULE_GROWTH, sd.clip(_RULE_SHRINKAGE))


def matched(
    tilted: Tilted, e: np.ndarray, v: np.ndarray, t: np.ndarray, g: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the updated factors (t', ν'), by matching moments.

    They give each marginal the mean m and variance s² that u has under the tilted density.

    With c the cavity's precision, t' = 1 / s² - c and ν' = g + m (c + t') + t' e. A negative t' is held at zero,
    and then only the mean is matched.
    """
    cavity_precision = _cavity_precision(v, t)
    mean = tilted.mean(tilted.offsets)
    variance = tilted.mean(np.square(tilted.offsets - mean[:, None]))
    new_t = (1 / np.maximum(variance, _MOST_NARROWING * v) - cavity_precision).clip(0)
    return new_t, g + mean * (cavity_precision + new_t) + new_t * e


def propagate(
    latent: Latent,
    terms: Terms,
    approximated: np.ndarray,
    active: np.ndarray,
    t: np.ndarray,
    nu: np.ndarray,
    rule: Rule,
    roughly: bool = False,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Run expectation propagation: update all the factors at once, with damping, until they converge.

    Each node stops on its own.

    Parameters
    ----------
    approximated
        The indices of the sites whose factors are updated. ``terms`` gives the log-likelihood of just these.
    active
        A mask of the approximated sites that enter the fit. The factors of the rest go to zero.
    t, nu
        (nodes, n): the factors of all sites, to start from.
    roughly
        Whether to stop as soon as the evidence is accurate.

    Returns
    -------
    The (nodes, n) t and ν, and (nodes,) whether they converged.
    """
    t, nu = t.copy(), nu.copy()
    tolerance = _SETTLED_FOR_EVIDENCE if roughly else _SETTLED
    nodes = np.arange(len(t))
    step, stuck = np.ones(len(t)), np.zeros(len(t), int)
    # How far a full step would have moved each node's marginals in its last round, and when it last made progress.
    change, least = np.full((2, len(t)), np.inf)
    last_e, last_v = np.full((2, len(t), len(approximated)), np.nan)
    for round_number in range(_ROUNDS):
        remaining = latent if len(nodes) == len(t) else latent.take(nodes)
        gaussian, means = remaining.posterior(t[nodes], nu[nodes])
        e = means[:, approximated]
        v = floored(remaining.design.variances(gaussian)[:, approximated], e)

        if round_number > 0:
            moved = _largest_move(e, v, last_e[nodes], last_v[nodes]) / step[nodes]
            stalled = moved > _STALLED * change[nodes]
            progressed = moved < _STALLED * least[nodes]
            stuck[nodes] = np.where(progressed, 0, stuck[nodes] + (step[nodes] < _SHORT_STEP))
            least[nodes[progressed]] = moved[progressed]
            step[nodes] = (step[nodes] * np.where(stalled, _STEP_CUT, _STEP_GROWTH)).clip(_SHORTEST_STEP, 1)
            change[nodes] = moved
        last_e[nodes], last_v[nodes] = e, v

        # No factor is more precise than its marginal, unless that is lost in rounding. It would then seem settled.
        is_lost = (t[np.ix_(nodes, approximated)] * v > 2).any(axis=1)
        change[nodes[is_lost]] = np.inf
        unsettled = (change[nodes] > tolerance) & np.isfinite(gaussian.log_det) & ~is_lost
        if roughly:
            unsettled &= stuck[nodes] < _PATIENCE
        nodes, e, v = nodes[unsettled], e[unsettled], v[unsettled]
        if not len(nodes):
            break

        updated = np.ix_(nodes, approximated)
        old_t, old_nu = t[updated], nu[updated]
        g = old_nu - old_t * e
        new_t, new_nu = matched(tilt(terms, nodes, e, v, old_t, g, rule), e, v, old_t, g)
        t[updated] = old_t + step[nodes, None] * (np.where(active, new_t, 0) - old_t)
        nu[updated] = old_nu + step[nodes, None] * (np.where(active, new_nu, 0) - old_nu)
    return t, nu, change < _UNSETTLED


def _largest_move(e: np.ndarray, v: np.ndarray, last_e: np.ndarray, last_v: np.ndarray) -> np.ndarray:
    """Return the largest change in any marginal since the last round, as (nodes,).

    A change is that of the mean, in standard deviations, or that of the log standard deviation.
    """
    return np.maximum(np.abs(e - last_e) / np.sqrt(v), np.abs(np.log(v / last_v)) / 2).max(1)
