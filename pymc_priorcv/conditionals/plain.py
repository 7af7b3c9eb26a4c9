"""Where the likelihood is one joint term, its Gaussian part is already integrated out."""

import numpy as np

from ..model import probing
from ..model.candidate import Candidate
from ..model.density.joint import FLOOR
from ..numerics.folds.splits import Splits
from .base import Solved, Solver
from .gaussian.batch import Batch


class PlainSolver(Solver):
    """Every parameter is an outer one, and a node is one evaluation of the density."""

    @property
    def _values(self) -> int:
        return 4 * len(self.trained)

    @property
    def seconds(self) -> tuple[float, float]:
        n, splits = len(self.trained), self.problem.scheme and self.problem.splits
        factorising = 3e-5 + 2e-8 * n**2 + 4e-11 * n**3
        return factorising * (2 + (0 if not splits else 2 if splits.nested else splits.count / 4)), 2 * factorising

    def _level(self, batch: Batch) -> np.ndarray:
        density, points = self.structure.density, batch.points(np.zeros((1, 1, 0)))[:, 0]
        splits, levels = Splits(self.trained[None]), np.empty(len(batch))
        thetas = [
            tuple(x[i] if varies else x for x, varies in zip(batch.thetas, self.varying)) for i in range(len(batch))
        ]
        changes = [i for i in range(1, len(batch)) if not all(map(np.array_equal, thetas[i], thetas[i - 1]))]
        for rows in np.split(np.arange(len(batch)), changes):

            def level(x: np.ndarray, theta: tuple = thetas[rows[0]]) -> np.ndarray:
                total = density.total_log_likelihood(x, theta)[:, None]
                return total if self.trained.all() else total - density.on_splits(x, theta, splits)[0]

            levels[rows] = probing.guarded(level, points[rows], 1)[:, 0]
        return levels

    def _solve(self, candidate: Candidate, batch: Batch, draws: np.ndarray) -> Solved:
        points, problem = batch.points(np.zeros((1, 1, 0)))[:, 0], self.problem
        terms = probing.unit_terms(candidate, points)
        solved = dict.fromkeys(("held", "mean", "log_mean"), terms) | {"variance": 0 * terms}
        solved["log_z"] = probing.summed(candidate, points, terms)
        if problem.scheme:
            solved["folds"] = probing.log_ratios(candidate, points, problem.splits)
            solved["log_z"][(solved["folds"] == FLOOR).any(1)] = np.nan
        if problem.tests:
            parts = [density.log_likelihood_by_point(points, theta) for density, theta in problem.tests(candidate)]
            solved["tests"] = np.concatenate(parts, axis=1)
        extras = {"x": draws, "log_ratio": np.zeros(draws.shape[:2])} | dict.fromkeys(
            ("rounding", "skew"), 0 * terms[:, 0]
        )
        return {name: x[:, None] for name, x in solved.items()} | extras
