"""Integrate over many independent effects, each by a quadrature rule of its own.

An effect u has a standard normal prior. Its rule is the trapezoid rule in s, for u = centre + width sinh s. The points
are close together at the centre, where the likelihood changes fast, and still span the whole prior. So one rule
integrates the effect's posterior with all of its data, with part of them, and with none.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np

from .pooling import normalise

#: The number of points. It is odd, so that every other point makes a rule too.
POINTS = 65
#: A rule reaches this many of the prior's standard deviations beyond zero, and beyond its centre.
_REACH = 7.5
#: A rule is moved, at most so many times, while one point has more than this share of the posterior.
_MOVES, _HEAVIEST = 10, 0.2
#: It is also moved while an outermost point has more than this.
_AT_EDGE = 1e-6
#: A moved rule's width is the first number times the posterior's sd. That sd is taken as at least the second number
#: times the spacing of the nodes, since a posterior that falls between two nodes seems to have no width.
_WIDTH, _SHARE_OF_GAP = 1.5, 0.2


@dataclass(frozen=True)
class Rule:
    """A quadrature rule for each effect: its nodes u in ``values``, and the width of each node's cell in ``gaps``.

    Both are (rows, points, effects).
    """

    values: np.ndarray
    gaps: np.ndarray

    @classmethod
    def around(cls, centre: np.ndarray, width: np.ndarray) -> Self:
        """Build rules with nodes u = centre + width sinh s that span the prior, from (rows, effects) arrays."""
        first = np.arcsinh((-_REACH - centre.clip(0)) / width)
        last = np.arcsinh((_REACH - centre.clip(max=0)) / width)
        s, step = np.linspace(first, last, POINTS, axis=1), (last - first) / (POINTS - 1)
        return cls(centre[:, None] + width[:, None] * np.sinh(s), (width * step)[:, None] * np.cosh(s))

    @property
    def log_prior(self) -> np.ndarray:
        """Each point's log mass under the prior."""
        return np.log(self.gaps) - (np.square(self.values) + np.log(2 * np.pi)) / 2

    def quantiles(self, weights: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
        """Return the quantiles of u under ``weights``, at (rows, draws, effects) probabilities.

        Each point's weight is spread evenly over its cell.
        """
        cdf = np.cumsum(weights, axis=1)
        cell = (cdf[:, None, :-1] < probabilities[:, :, None]).sum(axis=2)
        value, gap, weight, top = (np.take_along_axis(x, cell, 1) for x in (self.values, self.gaps, weights, cdf))
        return value + gap * (0.5 - np.nan_to_num((top - probabilities) / weight).clip(0, 1))


def fitted_rule(
    terms: Callable[[np.ndarray, np.ndarray], np.ndarray],
    by_effect: Callable[[np.ndarray], np.ndarray],
    width: np.ndarray,
) -> tuple[Rule, np.ndarray]:
    """Move and resize each effect's quadrature rule until it resolves that effect's posterior.

    Return the rules, and the (rows, points, terms) log-likelihood at their points.

    ``terms`` gives that for the indices of some rows and their values of u, and ``by_effect`` sums it by effect.
    ``width`` is (rows, effects): a first guess at the distance over which the likelihood changes.
    """
    rows, centre, width = np.arange(len(width)), np.zeros(width.shape), width.copy()
    rule = Rule.around(centre, width)
    result = latest = terms(rows, rule.values)
    for _ in range(_MOVES):
        weights, _ = normalise(rule.log_prior + by_effect(latest), axis=1)
        misplaced = (weights.max(axis=1) > _HEAVIEST) | (weights[:, 0] + weights[:, -1] > _AT_EDGE)
        if not misplaced.any():
            break
        mean = (weights * rule.values).sum(axis=1)
        sd = np.sqrt((weights * np.square(rule.values - mean[:, None])).sum(axis=1))
        least = _SHARE_OF_GAP * (weights * rule.gaps).sum(axis=1)
        centre[rows] = np.where(misplaced, mean, centre[rows])
        width[rows] = np.where(misplaced, _WIDTH * np.maximum(sd, least), width[rows])
        rows = rows[misplaced.any(axis=1)]
        rule = Rule.around(centre[rows], width[rows])
        result[rows] = latest = terms(rows, rule.values)
    return Rule.around(centre, width), result
