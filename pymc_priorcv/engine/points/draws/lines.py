"""Estimate how a change of prior changes a hard unit's leave-out loss, using points beyond the range of the draws.

Leaving a unit out frees mainly one direction: Σ a, where a is the gradient of its log-likelihood and Σ is the posterior
covariance. Through each of some draws, nodes are laid on a line in that direction. With p the posterior's density and
l the unit's likelihood, the weights

    p(node) / (l(node) × the sum of p over the node's line)

then stand for the posterior without the unit. They reach as far as the line does, and so have a far lighter tail.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import logsumexp

from pymc_priorcv.core import policy
from pymc_priorcv.engine.sampling.fit import Fit
from pymc_priorcv.model import probing
from pymc_priorcv.model.candidate import Candidate
from pymc_priorcv.model.density.joint import chunks
from pymc_priorcv.numerics.pooling import normalise

#: The nodes, in posterior sds from the draw. They begin 0.8 apart, and end 600 away.
_NODES = 2 * np.sinh(0.4 * np.arange(-16, 17))
#: Each unit is followed through at least and at most so many draws.
_FEWEST_LINES, _MOST_LINES = 32, 128
#: A node whose log weight is below this, with and without the unit, is dropped.
_NEGLIGIBLE = -14
#: With this many draws for each parameter, Σ has correlations.
_DRAWS_PER_PARAMETER = 4
#: The step of a numerical gradient, in posterior sds.
_STEP = 1e-4


@dataclass(frozen=True)
class _Nodes:
    """(nodes, parameters) points, and their normalised log weights with and without a unit."""

    points: np.ndarray
    whole: np.ndarray
    without: np.ndarray


class Lines:
    """Quadrature nodes on lines through some draws of one fit, which reach the posterior without a hard unit."""

    def __init__(self, fit: Fit) -> None:
        self.fit, self.candidate = fit, fit.state.candidate
        width = len(_NODES) * (fit.density.observations.layout.size + fit.density.layout.size)
        count = np.clip(policy.LINE_VALUES // width, _FEWEST_LINES, _MOST_LINES)
        self._draws = fit.draws[:: max(1, fit.count // count)]
        self._nodes: dict[int, _Nodes] = {}
        self._changes: dict[tuple[str, int], float] = {}

    def changes(self, candidate: Candidate, units: Sequence[int]) -> dict[int, float]:
        """Return how much each unit's leave-out loss grows under another prior, or infinity if too costly to tell.

        With r the ratio of the priors, it is log E[r | without the unit] - log E[r].
        """
        density = self.fit.density
        if len(units) > policy.FOLLOWED_UNITS or not (density.smooth and density.cheap_scores):
            return dict.fromkeys(units, np.inf)
        for unit in units:
            if (candidate.key, unit) not in self._changes:
                self._changes[candidate.key, unit] = self._change(candidate, unit)
        return {unit: self._changes[candidate.key, unit] for unit in units}

    def _change(self, candidate: Candidate, unit: int) -> float:
        if unit not in self._nodes:
            self._nodes[unit] = self._lay(unit)
        nodes = self._nodes[unit]
        if not len(nodes.points):
            return np.inf
        _, log_ratio = probing.log_prior_ratios([self.candidate, candidate], nodes.points)
        return float(normalise(nodes.without + log_ratio)[1] - normalise(nodes.whole + log_ratio)[1])

    @np.errstate(all="ignore")
    def _lay(self, unit: int) -> _Nodes:
        """Place nodes on a line through each draw, and weight them for the posteriors with and without the unit."""
        lines = self._draws[:, None] + _NODES[:, None] * self._direction(unit)
        points = lines.reshape(-1, lines.shape[2])
        log_mass, own = probing.log_priors([self.candidate], points)[0], np.empty(len(points))
        for part in chunks(len(points), self.fit.density.observations.layout.size):
            terms = probing.unit_terms(self.candidate, points[part])
            log_mass[part] += probing.summed(self.candidate, points[part], terms)
            own[part] = terms[:, unit]
        log_mass = np.where(np.isfinite(log_mass), log_mass, -np.inf).reshape(lines.shape[:2])
        log_mass += np.log(np.gradient(_NODES))
        whole = (log_mass - logsumexp(log_mass, axis=1, keepdims=True)).ravel() - np.log(len(lines))
        without = np.where(whole > -np.inf, whole - own, -np.inf)
        without -= logsumexp(without)
        kept = np.maximum(whole, without) > _NEGLIGIBLE
        return _Nodes(points[kept], whole[kept], without[kept])

    def _direction(self, unit: int) -> np.ndarray:
        """Return the direction Σ a in which leaving the unit out frees the posterior, one posterior sd long.

        The gradient a is taken at the draw that fits the unit worst.
        """

        def own_term(points: np.ndarray) -> np.ndarray:
            parts = chunks(len(points), self.fit.density.observations.layout.size)
            return np.concatenate([probing.unit_terms(self.candidate, points[part])[:, unit] for part in parts])

        at_draws, steps = own_term(self._draws), _STEP * self.fit.spread
        rises = own_term(self._draws[at_draws.argmin()] + np.diag(steps)) - at_draws.min()
        slope = np.nan_to_num(rises / steps, posinf=0, neginf=0)
        direction = np.dot(self._covariance, slope) if self._covariance.ndim == 2 else self._covariance * slope
        return np.nan_to_num(direction / np.sqrt(np.abs(direction @ slope)))

    @cached_property
    def _covariance(self) -> np.ndarray:
        """The posterior covariance Σ or, with too few draws for each parameter, the diagonal of an approximation.

        For a normal posterior x - E[x] = -Σ ∇ log p, so a regression on the gradients gives Σ with no noise. The
        diagonal is 1 / V[∇ log p], which for a normal posterior is each parameter's variance given the others.
        """
        fit = self.fit
        scores = np.nan_to_num(probing.slopes([self.candidate], fit.draws), posinf=0, neginf=0) * fit.spread
        if fit.count < _DRAWS_PER_PARAMETER * len(fit.spread):
            return fit.spread**2 / scores.var(axis=0)
        scores -= scores.mean(axis=0)
        slopes, *_ = np.linalg.lstsq(scores.T @ scores, scores.T @ fit.draws)
        return -slopes.T * fit.spread
