"""Choose the sampler for a candidate."""

from typing import Any, Protocol

from pymc_priorcv.model.candidate import Candidate
from pymc_priorcv.model.space import Space

from . import nuts, step_methods
from .job import Arrays, Job


class Sampler(Protocol):
    """Draws from the posterior that a job describes. ``subject`` is the large part, which many jobs share."""

    def __call__(self, subject: Any, job: Job, /) -> Arrays: ...


def sampler_for(space: Space, candidate: Candidate) -> tuple[Sampler, Any]:
    """The sampler and its subject: NUTS where the density has a gradient, and otherwise PyMC's step methods."""
    if candidate.density.differentiable:
        return nuts.sample, candidate.density
    return step_methods.sample_with_pymc, (candidate.density, space.model(candidate))
