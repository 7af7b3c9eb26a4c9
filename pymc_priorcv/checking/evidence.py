"""The evidence of another prior: whether it can be compared, what its width costs, and a lower bound on it."""

import numpy as np
from scipy.optimize import minimize

from pymc_priorcv.core import policy
from pymc_priorcv.model import probing
from pymc_priorcv.model.candidate import Candidate
from pymc_priorcv.model.density.normalizer import log_share_in_order, unnormalised
from pymc_priorcv.model.graph.layout import join
from pymc_priorcv.model.graph.rewrites import depends
from pymc_priorcv.model.implied import entropy
from pymc_priorcv.model.space import Space

#: The shift is fitted on so many draws, in at most so many steps. The bound is then read on so many.
_FITTED_ON, _STEPS, _READ_ON = 16, 100, 200
#: A transform's slope is read over this step.
_STEP = 1e-6


def log_constant(space: Space, current: Candidate, candidate: Candidate) -> float:
    """Return the log of the ratio of two priors' integrals, or NaN if that is not known.

    An unknown integral cancels only if it does not depend on any prior that the candidate changes.
    """
    assert space.source.keys is not None
    changed = [space.source.keys.target(key).variable.name for key in candidate.row]
    both = current.variant.terms, candidate.variant.terms
    for terms in both:
        named = terms.model.named_vars
        if depends([named[name] for name in unnormalised(terms)], [named[name] for name in changed]):
            return np.nan
    return log_share_in_order(both[1]) - log_share_in_order(both[0])


def cost_of_width(space: Space, current: Candidate, candidate: Candidate) -> float:
    """Return the log evidence that a prior loses merely by being wider than the current one: its added entropy."""
    return float(np.fmax(entropy(space, candidate) - entropy(space, current), 0))


@np.errstate(all="ignore")
def least_log_bayes_factor(current: Candidate, candidate: Candidate, sample: np.ndarray) -> float:
    """Return a lower bound on a candidate's log Bayes factor, from (draws, parameters) of the current posterior.

    For any invertible map T, Jensen's inequality gives

        log Z / Z₀ ≥ E₀[log p(T θ) + log |T′(θ)| - log p₀(θ)],

    with p and p₀ the unnormalised posteriors. Here T is the shift that makes the bound largest. Two Monte Carlo errors
    are taken off.
    """
    draws = sample[:: max(1, len(sample) // _READ_ON)]
    points, log_slopes = draws, np.zeros(len(draws))
    if candidate.block != current.block:
        step = _STEP * ~current.density.discrete
        points, moved = (_carried(current, candidate, x) for x in (draws, draws + step))
        log_slopes = np.log(np.abs(moved - points)[:, step > 0] / _STEP).sum(axis=1)
    shift = _best_shift(candidate, points[:: max(1, len(points) // _FITTED_ON)], points.std(axis=0))
    terms = probing.log_posterior(candidate, points + shift) + log_slopes - probing.log_posterior(current, draws)
    return float(terms.mean() - policy.DECISIVE * terms.std() / np.sqrt(len(terms)))


def _carried(current: Candidate, candidate: Candidate, points: np.ndarray) -> np.ndarray:
    """Return the same values of the variables, as points of the candidate's unconstrained space."""
    return candidate.density.unconstrained(join(current.density.natural(points, current.hyper)), candidate.hyper)


def _best_shift(candidate: Candidate, points: np.ndarray, units: np.ndarray) -> np.ndarray:
    """Return the shift of some points that maximises their mean log posterior, or zero where there is no gradient."""
    if not (candidate.density.smooth and candidate.density.differentiable):
        return np.zeros(len(units))

    def loss(x: np.ndarray) -> tuple[float, np.ndarray]:
        shifted = points + x * units
        value, slope = (
            probing.log_posterior(candidate, shifted).mean(),
            probing.slopes([candidate], shifted).mean(axis=0),
        )
        return -value, -np.nan_to_num(slope) * units

    options = {"maxiter": _STEPS, "ftol": 0, "gtol": 0}
    return units * minimize(loss, np.zeros(len(units)), jac=True, method="L-BFGS-B", options=options).x
