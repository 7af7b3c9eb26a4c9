"""What the priors alone imply: draws from them, the quantities' summaries under them, their entropy and modes."""

import contextlib

import numpy as np
from pymc.distributions.shape_utils import change_dist_size
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.type import RandomType

from pymc_priorcv.core.aliases import Model, Variable
from pymc_priorcv.numerics.summaries import STATISTICS, independent_errors, summarise

from . import probing
from .candidate import Candidate
from .density.normalizer import is_restricted, unnormalised
from .editing.keys import Keys
from .editing.parameters import family_name, parameters
from .editing.start import prior_draws
from .graph.program import Program, building
from .graph.rewrites import as_tensors, depends
from .quantities import Quantities
from .space import Space

#: The draws of priors that are independent of each other, within so many values in all. A hierarchy is drawn one draw
#: at a time, and gets the last number.
_DRAWS, _VALUES, _FEW_DRAWS = 20_000, 10_000_000, 1000
#: The draws for an entropy. Two priors are drawn with the same random numbers, so their difference needs few.
_FOR_ENTROPY = 200
#: So many of a mixture's parts have their centres listed.
_MOST_PARTS = 8


@np.errstate(all="ignore")
def implied(
    candidate: Candidate, model: Model, quantities: Quantities, sample: np.ndarray, ci_prob: float
) -> np.ndarray:
    """Summarise each quantity under the priors alone, as (quantities, statistics).

    ``model`` has the candidate's prior, and ``sample`` is (draws, parameters) from its posterior. A quantity is NaN if
    it rests on a prior that cannot be drawn from, and all are if the prior has a Potential.
    """
    density, doubts = candidate.density, unnormalised(candidate.variant.terms)
    unknown = np.full((len(quantities.owners), len(STATISTICS)), np.nan)
    if any(x.name in doubts for x in model.potentials):
        return unknown
    faulty = [rv for rv in model.free_RVs if rv.name in doubts or is_restricted(model, rv)]
    needed = [model.named_vars[name] for name in quantities.variables(candidate)]
    drawn = _draws(model, candidate, [rv for rv in needed if not depends([rv], faulty)])
    if not drawn:
        return unknown
    count = len(next(iter(drawn.values())))
    of_posterior = density.natural(sample, candidate.hyper)

    def values(first: int) -> np.ndarray:
        """Evaluate the quantities, with the other variables at posterior draws from number ``first`` on."""
        rows = np.arange(first, first + count) % len(sample)
        parts = [drawn.get(rv.name, x[rows]).reshape(count, -1) for rv, x in zip(model.free_RVs, of_posterior)]
        return quantities.at(candidate, density.unconstrained(np.hstack(parts), candidate.hyper))

    at_draws = values(0)
    [summary] = summarise(np.full((1, count), 1 / count), at_draws, independent_errors, quantities.null, ci_prob)
    if len(drawn) < len(needed):
        summary[~np.isclose(at_draws, values(len(sample) // 2), atol=0, equal_nan=True).all(axis=0)] = np.nan
    return quantities.without_intervals_of_claims(summary)


def _draws(model: Model, candidate: Candidate, wanted: list[Variable]) -> dict[str, np.ndarray]:
    """Draw some free variables from their prior, and return by name those that could be drawn."""
    rng, layout = np.random.default_rng(0), candidate.density.natural_layout
    if any(depends(rv.owner.inputs, model.basic_RVs) for rv in wanted):
        arrays = dict(zip(model.free_RVs, layout.split(prior_draws(model, _FEW_DRAWS, rng))))
        return {rv.name: arrays[rv] for rv in wanted if np.ptp(arrays[rv], axis=0).any()}
    count, result = int(np.clip(_VALUES // layout.size, _FEW_DRAWS, _DRAWS)), {}
    for rv in wanted:
        with building(), contextlib.suppress(Exception):  # A CustomDist may raise anything.
            graphs = as_tensors([change_dist_size(rv, count, expand=True)])
            generators = [x for x in ancestors(graphs) if x.owner is None and isinstance(x.type, RandomType)]
            [result[rv.name]] = Program(generators, graphs)(*rng.spawn(len(generators)))
    return result


@np.errstate(all="ignore")
def entropy(space: Space, candidate: Candidate) -> float:
    """Estimate the entropy of a candidate's prior, -E[log prior]. It grows by log f when one scale grows f times."""
    with building():
        model = space.model(candidate)
    naturals = prior_draws(model, _FOR_ENTROPY, np.random.default_rng(0))
    [logs] = probing.log_priors([candidate], candidate.density.unconstrained(naturals, candidate.hyper))
    return -float(logs[np.isfinite(logs)].mean()) if np.isfinite(logs).any() else np.nan


def mixture_centres(candidate: Candidate) -> list[tuple[slice, float]]:
    """Return the centre of each part of each mixture prior on the real line, with its variable's place in a point."""
    keys, result = Keys(candidate.variant.terms.model), []
    for rv, span in zip(keys.model.free_RVs, candidate.density.layout.slices):
        with building():
            if family_name(rv) == "Mixture" and keys.model.rvs_to_transforms[rv] is None:
                centres = [keys.value(own.expression).ravel() for own in parameters(rv).values() if own.name == "mu"]
                result += [(span, centre) for centre in np.unique(np.concatenate([[], *centres]))[:_MOST_PARTS]]
    return result
