"""The conditionals that integration can use."""

from collections.abc import Sequence

from ..model.candidate import Candidate
from ..problem import Problem
from .base import Conditional
from .gaussian.latent import LatentGaussian
from .joint import JointTerm

#: A model gets the first of these that suits it.
CONDITIONALS: list[type[Conditional]] = [JointTerm, LatentGaussian]


def conditional_for(problem: Problem, candidates: Sequence[Candidate]) -> Conditional:
    """For candidates with one density. Raises NotLatentError at an obstacle."""
    kind = next(kind for kind in CONDITIONALS if kind.suits(candidates[0]))
    return kind(problem, candidates)
