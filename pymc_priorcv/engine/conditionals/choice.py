"""The conditionals that integration can use."""

from collections.abc import Sequence

from pymc_priorcv.core.errors import NotLatentError
from pymc_priorcv.engine.problem import Problem
from pymc_priorcv.model.candidate import Candidate

from .base import Conditional
from .effects import Effects
from .gaussian.latent import LatentGaussian
from .plain import Plain

CONDITIONALS: list[type[Conditional]] = [Plain, LatentGaussian, Effects]


def conditionals_for(problem: Problem, candidates: Sequence[Candidate]) -> list[Conditional]:
    """Build every conditional that applies to some candidates with one density.

    If none does, the first NotLatentError is raised.
    """
    conditionals, obstacles = [], []
    for kind in CONDITIONALS:
        try:
            if kind.suits(problem, candidates):
                conditionals.append(kind(problem, candidates))
        except NotLatentError as obstacle:
            obstacles.append(obstacle)
    if not conditionals:
        raise obstacles[0]
    return conditionals
