"""Leave units out with the whole Gaussian part integrated at each draw, where that is exact and cheap."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pymc_priorcv.core import policy
from pymc_priorcv.core.errors import NotLatentError
from pymc_priorcv.engine.conditionals.hard_units import UnitConditional
from pymc_priorcv.engine.conditionals.structured import structure_of
from pymc_priorcv.engine.problem import Problem
from pymc_priorcv.model import probing
from pymc_priorcv.model.candidate import Candidate
from pymc_priorcv.model.graph.rewrites import depends

from .latent import LatentGaussian


class GaussianPart(UnitConditional):
    """Leaves units out by integrating out all the Gaussian parameters, exactly, at each draw of the others.

    It handles every unit, also those that share their parameters, as the steps of a random walk do. The constructor
    raises NotLatentError where the model has no such part, or one that is too large.
    """

    kind = LatentGaussian

    def __init__(self, problem: Problem, candidates: Sequence[Candidate]) -> None:
        super().__init__()
        structure = structure_of(problem, candidates)
        if not (structure.x and all(site.gaussian for site in structure.sites)):
            raise NotLatentError("its likelihood is not Normal")
        self._problem = replace(problem, scheme=None, tests=None, quantities=None)
        seconds = LatentGaussian(self._problem, candidates[:1]).costs.solve
        if seconds * policy.FEWEST_GAUSSIAN_DRAWS > policy.NODE_SECONDS:
            raise NotLatentError("its Gaussian part is too large")
        #: The indices of the parameters that are not integrated out.
        self.outer = structure.outer
        self.units = list(range(problem.observations.count))
        self.most_points = max(policy.FEWEST_GAUSSIAN_DRAWS, int(policy.GAUSSIAN_SECONDS / seconds))
        hypers = structure.density.hypers
        self.reaching = [place for place, x in enumerate(hypers) if depends(structure.prior.outputs, [x])]

    def held_out(self, candidate: Candidate, points: np.ndarray) -> np.ndarray:
        """Return each unit's leave-out log-density at each draw, with the Gaussian part integrated out.

        Where a solve fails, the unit's plain log-likelihood is used, whose importance ratio has the same mean.
        """
        conditional = LatentGaussian(self._problem, [candidate])
        normals = np.zeros((len(points), 1, len(conditional.inner)))
        solution = conditional.solve(candidate, points[:, conditional.outer], normals)
        return np.where(solution.failed[:, None], probing.unit_terms(candidate, points), solution.held_out)
