"""Integrate nothing out: every parameter is an outer one, and a solve is one evaluation of the density.

That suits a joint likelihood, whose Gaussian part the model has already integrated out, and a model with so few
parameters that nodes can cover them all, whatever the posterior's shape.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np

from pymc_priorcv.engine.problem import Problem
from pymc_priorcv.model import probing
from pymc_priorcv.model.candidate import Candidate
from pymc_priorcv.model.density.joint import FLOOR, Hyper
from pymc_priorcv.numerics.folds.splits import Splits

from .base import Costs, Solution
from .gaussian.batch import Batch
from .gaussian.structure import Structure
from .structured import Structured, structure_of


class Plain(Structured):
    """The conditional with no inner parameters, whose solution is the log-likelihood at each point."""

    @staticmethod
    def suits(problem: Problem, candidates: Sequence[Candidate]) -> bool:
        structure = structure_of(problem, candidates)
        return not structure.x or (structure.is_small and not all(site.gaussian for site in structure.sites))

    def _structure(self, candidates: Sequence[Candidate]) -> Structure:
        return structure_of(self.problem, candidates).of_none

    @property
    def _values_per_point(self) -> int:
        return 4 * len(self.trained)

    @property
    def costs(self) -> Costs:
        """The predicted seconds of a solve and of a leapfrog step.

        A joint term costs two Cholesky factors for all the data, and more for the folds.
        """
        n = len(self.trained)
        if self.density.factorised:
            return Costs(solve=1e-5 + 1e-7 * self.problem.width, leapfrog=3e-6 + 3e-8 * n)
        factorising = 3e-5 + 2e-8 * n**2 + 4e-11 * n**3
        for_folds = 0.0
        if self.problem.scheme:
            splits = self.problem.splits
            for_folds = 2 if splits.nested else splits.count / 4
        return Costs(solve=(2 + for_folds) * factorising, leapfrog=2 * factorising)

    def _log_evidence(self, batch: Batch) -> np.ndarray:
        points, result = self._points(batch), np.empty(len(batch))
        hypers = [self._hyper_at(batch, row) for row in range(len(batch))]
        changes = [row for row in range(1, len(batch)) if not all(map(np.array_equal, hypers[row], hypers[row - 1]))]
        for rows in np.split(np.arange(len(batch)), changes):
            log_likelihood = partial(self._trained_log_likelihood, hypers[rows[0]])
            result[rows] = probing.guarded(log_likelihood, points[rows], 1)[:, 0]
        return result

    def _trained_log_likelihood(self, hyper: Hyper, points: np.ndarray) -> np.ndarray:
        """Return the (points, 1) log-likelihood of the training observations.

        It is that of all the data, less that of the rest given the training observations.
        """
        total = self.density.total_log_likelihood(points, hyper)[:, None]
        if self.trained.all():
            return total
        of_the_rest, _ = self.density.on_splits(points, hyper, Splits(self.trained[None]))
        return total - of_the_rest

    def _hyper_at(self, batch: Batch, row: int) -> Hyper:
        return tuple(values[row] if varies else values for values, varies in zip(batch.hypers, self.varying))

    def _points(self, batch: Batch) -> np.ndarray:
        return batch.points(np.zeros((1, 1, 0)))[:, 0]

    def _solve(self, candidate: Candidate, batch: Batch, normals: np.ndarray) -> Solution:
        points, problem = self._points(batch), self.problem
        terms = probing.unit_terms(candidate, points)
        if self.density.factorised:  # Without the one unit that rules it out, a point is possible.
            terms = np.maximum(terms, FLOOR)
        log_evidence = probing.summed(candidate, points, terms)
        folds = holdout = None
        if problem.scheme:
            folds = probing.log_ratios(candidate, points, problem.splits)
            log_evidence[(folds == FLOOR).any(axis=1)] = np.nan
        if problem.tests:
            parts = [density.log_likelihood_by_point(points, hyper) for density, hyper in problem.tests(candidate)]
            holdout = np.concatenate(parts, axis=1)
        return Solution(log_evidence, terms, terms, terms, np.zeros(terms.shape), normals, folds, holdout)
