"""Integrate out effects that are independent given the rest, by quadrature over each.

Term i reads one effect, through ηᵢ = cᵢ + aᵢ xⱼ, and xⱼ is normal. With Lⱼ the likelihood of effect j's terms,

    p(y | θ) = Πⱼ ∫ p(xⱼ | θ) Lⱼ dxⱼ.

No Gaussian stands in for a posterior, so this is exact however few the data of each effect are.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.special import ndtr

from pymc_priorcv.core import policy
from pymc_priorcv.core.errors import NotLatentError
from pymc_priorcv.engine.problem import Problem
from pymc_priorcv.model.candidate import Candidate
from pymc_priorcv.model.density.joint import FLOOR
from pymc_priorcv.model.graph.program import Program
from pymc_priorcv.numerics import effects
from pymc_priorcv.numerics.latent.designs import scatter
from pymc_priorcv.numerics.pooling import normalise

from .base import Costs, Solution
from .gaussian.batch import Batch
from .gaussian.likelihood import SiteTerms
from .gaussian.structure import Structure
from .structured import Structured, structure_of

#: A linear function is probed this far out, so that its value at zero rounds away.
_FAR = 2.0**40
#: Two readings of a slope that agree to this share differ only by rounding.
_ROUNDING = 1e-6


class Effects(Structured):
    """Integrates out conditionally independent effects, each by one-dimensional quadrature.

    The effects are the model's largest Gaussian variable. A *cell* is the terms that one unit has of one effect.
    """

    #: The other order has half the points, and the error falls exponentially with their number.
    order_doubt = 0.1

    @staticmethod
    def suits(problem: Problem, candidates: Sequence[Candidate]) -> bool:
        structure = structure_of(problem, candidates)
        return not problem.tests and not all(site.gaussian for site in structure.sites)

    def _structure(self, candidates: Sequence[Candidate]) -> Structure:
        return structure_of(self.problem, candidates).of_largest

    def __init__(self, problem: Problem, candidates: Sequence[Candidate]) -> None:
        super().__init__(problem, candidates)
        structure, size = self.structure, len(self.inner)
        self.likelihood = problem.space.derived(
            (SiteTerms, structure), lambda: SiteTerms(self.density, structure.sites)
        )
        if self.likelihood.size != len(self.trained) or size < 2 or len(self.outer) > policy.MAX_OUTER:
            raise NotLatentError("it is not a model of effects and a few other parameters")

        # Where a term reads effect j alone, its slope along (1, 2, 3, …) is j + 1 times that along (1, 1, 1, …).
        example = self.batch(candidates[:1], structure.graphs.start[None, self.outer])
        directions = np.array([np.zeros(size), np.ones(size), 1 + np.arange(size)])
        offset, even, rising = example.run(self.likelihood.predictor, _FAR * directions[None])[0]
        self.effect_of = np.nan_to_num((rising - offset) / (even - offset) - 1).round().clip(0, size - 1).astype(int)
        if any(np.isnan(values).any() for values in self._coefficients(example)):
            raise NotLatentError("its effects are not independent")

        cells, self.cell_of = np.unique([problem.observations.unit_of, self.effect_of], axis=1, return_inverse=True)
        self.unit_of_cell, self.effect_of_cell = cells

    @property
    def _values_per_point(self) -> int:
        return 4 * effects.POINTS * len(self.trained)

    @property
    def costs(self) -> Costs:
        n, folds = len(self.trained), self.problem.splits.count if self.problem.scheme else 0
        return Costs(
            solve=2e-5 + effects.POINTS * (n * (8e-8 + 2e-8 * folds) + 2e-7 * len(self.inner)), leapfrog=3e-6 + 4e-8 * n
        )

    def _line(self, program: Program, batch: Batch, effect_of: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the (points, outputs) intercepts c and slopes a of a program that computes c + a xⱼ.

        ``effect_of`` gives each output's j. The slope is NaN where the program does not have this form.
        """
        uneven = np.random.default_rng(0).uniform(1, 2, len(self.inner))
        directions = np.array([np.zeros(len(uneven)), np.ones(len(uneven)), uneven])
        values = batch.run(program, _FAR * directions[None], width=len(effect_of))
        slope, again = np.moveaxis(values[:, 1:] - values[:, :1], 1, 0) / _FAR
        return values[:, 0], np.where(np.isclose(again, slope * uneven[effect_of], _ROUNDING, 0), slope, np.nan)

    def _coefficients(self, batch: Batch) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Return each effect's prior mean and standard deviation, and each term's intercept c and slope a."""
        pull, curvature = self._line(self.structure.prior_slope, batch, np.arange(len(self.inner)))
        sd = np.where(curvature < 0, -curvature, np.nan) ** -0.5
        return pull * sd**2, sd, *self._line(self.likelihood.predictor, batch, self.effect_of)

    def _by_effect(self, terms: np.ndarray) -> np.ndarray:
        """Sum the training observations' terms for each effect, along the last axis."""
        return _summed(np.where(self.trained, terms, 0), self.effect_of, len(self.inner))

    def _quadrature(self, batch: Batch) -> tuple[effects.Rule, np.ndarray, np.ndarray, tuple[np.ndarray, np.ndarray]]:
        """Fit a quadrature rule to each effect's posterior.

        Return the rules, the terms at their nodes, the log of the prior's integral, and the prior's means and sds.
        """
        mean, sd, offset, slope = self._coefficients(batch)
        offset, slope = offset + slope * mean[:, self.effect_of], slope * sd[:, self.effect_of]
        at_predictors = self.likelihood.terms(batch)

        def terms(rows: np.ndarray, u: np.ndarray) -> np.ndarray:
            return np.maximum(
                at_predictors(rows, offset[rows, None] + slope[rows, None] * u[..., self.effect_of]), FLOOR
            )

        # A link changes over about one unit of its predictor.
        steepest = np.ones(mean.shape)
        np.maximum.at(steepest.T, self.effect_of, np.abs(slope).T)
        rule, values = effects.fitted_rule(terms, self._by_effect, 1 / steepest)
        log_height = batch.run(self.structure.prior, mean[:, None])[:, 0, 0]
        return rule, values, log_height + np.log(np.sqrt(2 * np.pi) * sd).sum(axis=1), (mean, sd)

    def _log_evidence(self, batch: Batch) -> np.ndarray:
        rule, terms, log_constant, _ = self._quadrature(batch)
        return log_constant + _log_integral(rule.log_prior + self._by_effect(terms)).sum(axis=1)

    def _solve(self, candidate: Candidate, batch: Batch, normals: np.ndarray) -> Solution:
        rule, terms, log_constant, prior = self._quadrature(batch)
        log_prior, x = rule.log_prior, self._quantiles(rule, terms, prior, normals)
        coarse = self._integrals(log_prior[:, ::2] + np.log(2), terms[:, ::2], log_constant, x[:, :0])
        return replace(self._integrals(log_prior, terms, log_constant, x), other_order=coarse)

    def _draws(self, batch: Batch, normals: np.ndarray) -> np.ndarray:
        rule, terms, _, prior = self._quadrature(batch)
        return self._quantiles(rule, terms, prior, normals)

    def _quantiles(
        self, rule: effects.Rule, terms: np.ndarray, prior: tuple[np.ndarray, np.ndarray], normals: np.ndarray
    ) -> np.ndarray:
        """Turn standard normal draws into posterior draws of the effects, by matching their quantiles."""
        mean, sd = prior
        weights, _ = normalise(rule.log_prior + self._by_effect(terms), axis=1)
        return mean[:, None] + sd[:, None] * rule.quantiles(weights, ndtr(normals))

    def _integrals(self, log_prior: np.ndarray, terms: np.ndarray, log_constant: np.ndarray, x: np.ndarray) -> Solution:
        """Compute the evidence and each unit's terms by quadrature, and return them as a solution with the draws x.

        Cells of different effects are independent, so a unit's logs, means and variances are sums over its cells.
        """
        log_joint = log_prior + self._by_effect(terms)
        weights, log_evidence = normalise(log_joint, axis=1)
        cells = _summed(terms, self.cell_of, len(self.effect_of_cell))
        log_posterior = (log_joint - log_evidence[:, None])[..., self.effect_of_cell]
        weights = weights[..., self.effect_of_cell]
        mean = (weights * cells).sum(axis=1)
        variance = (weights * np.square(cells - mean[:, None])).sum(axis=1)
        by_cell = -_log_integral(log_posterior - cells), _log_integral(log_posterior + cells), mean, variance
        by_unit = (_summed(values, self.unit_of_cell, self.problem.observations.count) for values in by_cell)
        folds = self._of_folds(log_prior, terms, log_evidence) if self.problem.scheme else None
        return Solution(log_constant + log_evidence.sum(axis=1), *by_unit, x, folds)  # type: ignore[call-arg, arg-type]

    def _of_folds(self, log_prior: np.ndarray, terms: np.ndarray, log_evidence: np.ndarray) -> np.ndarray:
        """Return the (points, width) ``Splits.log_ratios``, by quadrature over each fold's training set."""
        splits = self.problem.splits
        dropped, predicted = np.empty((len(terms), splits.count)), np.empty((len(terms), len(splits.tested)))
        for fold, trained in enumerate(splits.trained):
            log_joint = log_prior + self.trained_on(trained)._by_effect(terms)
            own, tests = _log_integral(log_joint), splits.fold_of == fold
            tested = splits.tested[tests]
            log_posterior = (log_joint - own[:, None])[..., self.effect_of[tested]]
            dropped[:, fold] = (log_evidence - own).sum(axis=1)
            predicted[:, tests] = _log_integral(log_posterior + terms[..., tested])
        return splits.log_ratios(dropped, predicted)


def _log_integral(log_masses: np.ndarray) -> np.ndarray:
    """Return the log of the sum of the masses over the quadrature nodes, which are on axis 1."""
    return normalise(log_masses, axis=1)[1]


def _summed(values: np.ndarray, labels: np.ndarray, count: int) -> np.ndarray:
    """Sum the values that share a label along the last axis, for each of ``count`` labels."""
    rows = values.reshape(-1, len(labels))
    return (scatter(labels, count) @ rows.T).T.reshape(*values.shape[:-1], count)
