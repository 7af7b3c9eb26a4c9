"""Expectation propagation: stand in for each term of the likelihood by a Gaussian factor in its predictor.

With η's marginal mean e and variance v, a factor is exp(g u - t u² / 2) in u = η - e, and taking it
out leaves the *cavity* exp(-g u - (1 / v - t) u² / 2). The *tilted* density is the cavity times the term.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.polynomial.hermite_e import hermegauss

from ..pooling import normalise
from .designs import Latent

#: Given the numbers of some nodes and (nodes, points, sites) predictors, each term's log-likelihood.
Terms = Callable[[np.ndarray, np.ndarray], np.ndarray]
#: Points z and log weights, for the integral of a function that is roughly a standard normal.
Rule = tuple[np.ndarray, np.ndarray]

#: Rounds of updates. They stop when no marginal moves by _SETTLED of its width, and fail above _UNSETTLED.
_ROUNDS, _SETTLED, _UNSETTLED = 40, 2e-3, 0.05
#: The evidence is stationary in the factors, so for it alone they may stop sooner.
_ROUGHLY = 0.03
#: How often a rule is moved and resized to fit a tilted density.
_REFITS = 16


@cache
def hermite(count: int) -> Rule:
    z, weights = hermegauss(count)
    return z, np.log(weights) + z**2 / 2


@cache
def stretched(count: int) -> Rule:
    """The trapezoid rule in s for z = 2 sinh s, out to 12. It copes with kinks, steps and exponential tails."""
    s, step = np.linspace(-2.5, 2.5, count, retstep=True)
    return 2 * np.sinh(s), np.log(2 * np.cosh(s) * step)


@dataclass(frozen=True)
class Tilted:
    """(nodes, points, sites) offsets u, their normalised weights and the terms there; (nodes, sites) log integrals."""

    offsets: np.ndarray
    weights: np.ndarray
    terms: np.ndarray
    log_integral: np.ndarray

    def mean(self, values: np.ndarray) -> np.ndarray:
        return np.einsum("bqn,bqn->bn", self.weights, values)


def floored(variance: np.ndarray, mean: np.ndarray) -> np.ndarray:
    """A predictor that no parameter reaches has no variance. It gets one that rounding cannot tell from none."""
    return np.maximum(variance, np.square(1e-12 * mean) + 1e-100)


def tilt(
    terms: Terms, nodes: np.ndarray, e: np.ndarray, v: np.ndarray, t: np.ndarray, g: np.ndarray, rule: Rule
) -> Tilted:
    """Integrate cavity times term at each of the (nodes, sites). The rule moves from the marginal to the mass."""
    z, log_rule = rule[0][:, None], rule[1][:, None]
    cavity, centre, width = (1 / v - t).clip(0), np.zeros(e.shape), np.sqrt(v)
    offsets, weights, logs = np.empty((3, len(e), len(z), e.shape[1]))
    log_integral, rows = np.empty(e.shape), np.arange(len(e))
    for _ in range(_REFITS):
        u = centre[rows, None] + width[rows, None] * z
        values = np.fmax(terms(nodes[rows], e[rows, None] + u), -1e150)
        w, log_sum = normalise(values - u * (g[rows, None] + cavity[rows, None] / 2 * u) + log_rule, axis=1)
        offsets[rows], weights[rows], logs[rows], log_integral[rows] = u, w, values, log_sum + np.log(width[rows])
        shift = np.einsum("bqn,q->bn", w, rule[0])
        sd = np.sqrt((np.einsum("bqn,q->bn", w, rule[0] ** 2) - shift**2).clip(0))
        misplaced = (np.abs(shift) > 1) | (sd < 0.5) | (sd > 1.6)
        # Mass at the rule's edge lies beyond it, so the rule then grows.
        factor = np.where(np.abs(shift) > 0.7 * rule[0][-1], 3, sd.clip(0.25))
        centre[rows] += np.where(misplaced, shift * width[rows], 0)
        width[rows] *= np.where(misplaced, factor, 1)
        if not len(rows := rows[misplaced.any(1)]):
            break
    return Tilted(offsets, weights, logs, log_integral)


def matched(
    tilted: Tilted, e: np.ndarray, v: np.ndarray, t: np.ndarray, g: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The factors (t, ν) that give each marginal its tilted mean and variance. A negative t is held at zero."""
    cavity, mean = (1 / v - t).clip(0), tilted.mean(tilted.offsets)
    variance = tilted.mean(np.square(tilted.offsets - mean[:, None]))
    new = (1 / np.maximum(variance, 1e-12 * v) - cavity).clip(0)
    return new, g + mean * (cavity + new) + new * e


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
    """Update the factors of the ``approximated`` sites all at once until they settle. Gives t, ν and whether they did.

    ``t`` and ``nu`` are (nodes, n), and ``active`` marks the approximated sites that enter the fit. A node's
    steps shorten when its marginals move further than in the round before.
    """
    t, nu, nodes = t.copy(), nu.copy(), np.arange(len(t))
    step, change, last = np.ones(len(t)), np.full(len(t), np.inf), np.full((2, len(t), len(approximated)), np.nan)
    for round_ in range(_ROUNDS):
        part = latent if len(nodes) == len(t) else latent.take(nodes)
        gaussian, means = part.posterior(t[nodes], nu[nodes])
        e = means[:, approximated]
        v = floored(part.design.variances(gaussian)[:, approximated], e)
        if round_:
            moved = np.maximum(np.abs(e - last[0, nodes]) / np.sqrt(v), np.abs(np.log(v / last[1, nodes])) / 2)
            moved = moved.max(1) / step[nodes]
            step[nodes] = (step[nodes] * np.where(moved > 0.9 * change[nodes], 0.6, 1.15)).clip(0.15, 1)
            change[nodes] = moved
        last[:, nodes] = e, v
        going = (change[nodes] > (_ROUGHLY if roughly else _SETTLED)) & np.isfinite(gaussian.log_det)
        nodes, e, v = nodes[going], e[going], v[going]
        if not len(nodes):
            break
        place = np.ix_(nodes, approximated)
        slope = nu[place] - t[place] * e
        for old, new in zip((t, nu), matched(tilt(terms, nodes, e, v, t[place], slope, rule), e, v, t[place], slope)):
            old[place] += step[nodes, None] * (np.where(active, new, 0) - old[place])
    return t, nu, change < _UNSETTLED
