"""Whether a Gaussian can stand in for the posterior of x."""

from typing import TYPE_CHECKING

import numpy as np

from pymc_priorcv.core import policy
from pymc_priorcv.model.candidate import Candidate
from pymc_priorcv.model.density.joint import chunks
from pymc_priorcv.numerics.frames import Frame
from pymc_priorcv.numerics.latent.ascent import RAY, rays_from
from pymc_priorcv.numerics.latent.designs import Latent, Normal
from pymc_priorcv.numerics.latent.propagation import tilt

from .batch import Batch

if TYPE_CHECKING:
    from .latent import LatentGaussian

#: The restarts of the search for a second mode: how many sites each trusts, as multiples of the number of parameters.
_RESTARTS = np.array([0, 1, 1, 1, 1, 1, 1, 2, 2, 4, np.inf])
#: The other sites start with this share of a typical precision. A site's own peak is sought under a
#: cavity of this multiple of a typical variance, which is as good as flat.
_DISTRUSTED, _FLAT = 1e-6, 1e4
#: Values of θ with this share of the largest weight are likely enough to be searched.
_LIKELY = 0.02
#: The log of the multiple of s⁻⁵ above which a density is too high: a twentieth of the variance would lie past six sds.
_SLOWEST_FALL = np.log(5)
#: Rays may cost about so many values of the likelihood. Where that is too few, the widest parameters get them.
_RAY_VALUES = 20_000_000
#: Two log-densities agree to within this share of the sizes of their terms, to which some nats are added.
_AGREEMENT, _LEAST_SIZE = 1e-6, 100


def is_the_models_density(
    conditional: "LatentGaussian", batch: Batch, latent: Latent, gaussian: Normal, x: np.ndarray
) -> np.ndarray:
    """Return a (points,) mask of where the model's own log-density at a draw x is the one its structure implies.

    The structure was read at one value of θ, and a switch in the graph could break it at another.
    """
    values = batch.run(conditional.structure.prior, np.stack([gaussian.mean, x], axis=1))
    prior_at_mean, true = values[:, 0, 0], values[:, 1, 1]
    # A quadratic changes by the step times its slope at the midpoint.
    step, midpoint = x - gaussian.mean, (x + gaussian.mean) / 2
    pull = latent.precision.times(midpoint[..., None])[..., 0]
    predictors = latent.design.times(x[..., None])[..., 0] + latent.offset
    log_likelihood = conditional.likelihood.values(batch, predictors).sum(axis=1)
    implied = prior_at_mean + (step * (latent.shift - pull)).sum(axis=1) + log_likelihood
    size = np.abs(step * pull).sum(axis=1) + np.abs(log_likelihood) + _AGREEMENT * gaussian.condition + _LEAST_SIZE
    return (implied == true) | (np.abs(implied - true) < _AGREEMENT * size)


def has_plateau(conditional: "LatentGaussian", candidate: Candidate, outer: np.ndarray) -> bool:
    """Whether the true density of x, at one value of θ, stays high far along any ray from the Gaussian's centre.

    At s standard deviations it must have fallen to a few times s⁻⁵ of its height, as a Student-t with four degrees of
    freedom does. A slower fall leaves variance that no factor sees, since each looks only near its own predictor.
    """
    batch = conditional.batch([candidate], outer[None])
    latent = conditional.latent(batch)
    gaussian, _ = latent.posterior(*conditional.factors(batch, latent))
    peak = Frame(gaussian.mean[0], gaussian.root[0])
    if not np.isfinite(peak.root).all():
        return False
    most = max(1, _RAY_VALUES // (len(RAY) * 4 * conditional.likelihood.size))
    x = np.vstack([peak.centre, *rays_from(peak, np.argsort(-np.square(peak.root).sum(axis=1))[:most])])
    heights = np.concatenate(
        [
            batch.run(conditional.structure.prior, x[None, part], width=conditional.likelihood.size)[0, :, 1]
            for part in chunks(len(x), conditional.likelihood.size)
        ]
    )
    return bool((heights[1:] - heights[0] + 5 * np.log(peak.distance(x[1:])) > _SLOWEST_FALL).any())


def has_second_mode(
    conditional: "LatentGaussian", candidate: Candidate, outer: np.ndarray, weights: np.ndarray
) -> bool:
    """Whether x has a second mode at the likeliest or the outermost values of θ, on all the data or on some folds.

    A second mode shows first where the noise is least, which may be at either end of any outer parameter.
    """
    likely = np.flatnonzero((weights > _LIKELY * weights.max(axis=1, keepdims=True)).any(axis=0))
    outermost = np.append(likely[outer[likely].argmin(axis=0)], likely[outer[likely].argmax(axis=0)])
    places = np.union1d(weights.argmax(axis=1), outermost[: policy.RIVAL_NODES])
    fits = [conditional]
    if conditional.problem.scheme:
        trained = conditional.problem.splits.trained
        stride = int(np.ceil(len(trained) / policy.RIVAL_FOLDS))
        fits += [conditional.trained_on(mask) for mask in trained[::stride]]
    return any(_settles_elsewhere(fit, candidate, outer[place]) for fit in fits for place in places)


def _settles_elsewhere(conditional: "LatentGaussian", candidate: Candidate, outer: np.ndarray) -> bool:
    """Return whether expectation propagation has another fixed point of non-negligible evidence, at one θ.

    Row 0 is the usual fit. Each other row restarts from a few random sites, each centred on its own peak.
    """
    likelihood, approximated = conditional.likelihood, conditional.likelihood.approximated
    batch = conditional.batch([candidate], np.tile(outer, (1 + len(_RESTARTS), 1)))
    latent = conditional.latent(batch)
    t, nu = conditional.factors(batch, latent)
    sites, e = conditional.sites(latent, t, nu)

    typical = max(t[0, approximated].max(), np.median(1 / sites.v[0, approximated]) / len(approximated))
    usual, zero = e[:1, approximated], np.zeros((1, len(approximated)))
    terms = likelihood.non_gaussian.terms(batch)
    alone = tilt(terms, np.zeros(1, int), usual, zero + _FLAT / typical, zero, zero, likelihood.rules[1])
    ranks = np.random.default_rng(0).random((len(_RESTARTS), len(approximated))).argsort(axis=1)
    trusted = ranks < len(conditional.inner) * _RESTARTS[:, None]
    t[1:, approximated] = np.where(trusted, typical, _DISTRUSTED * typical)
    t *= conditional.active
    nu[1:, approximated] = t[1:, approximated] * (usual + alone.mean(alone.offsets))

    t, nu, settled = conditional.propagate(batch, latent, t, nu)
    sites, e = conditional.sites(latent, t, nu)
    log_evidence = conditional.evidence(batch, sites, e)
    moved = np.abs(e - e[0]) / np.sqrt(np.minimum(sites.v, sites.v[0]))
    resized = np.abs(np.log(sites.v / sites.v[0]))
    apart = (moved + resized).max(axis=1) > 1
    return bool((settled & apart & (log_evidence > log_evidence[0] - policy.RIVAL)).any())


def skewness(conditional: "LatentGaussian", candidate: Candidate, outer: np.ndarray) -> np.ndarray:
    """Return the (quantities,) skewness, to first order, that the Gaussian approximation lacks at one value of θ.

    It is |Σᵢ γᵢ ρᵢ³|, where γᵢ is the skewness of site i's tilted density, and ρᵢ its predictor's correlation with
    the quantity.
    """
    quantities = conditional.problem.quantities
    assert quantities is not None
    batch = conditional.batch([candidate], outer[None])
    latent = conditional.latent(batch)
    sites, e = conditional.sites(latent, *conditional.factors(batch, latent))
    mean, root = sites.gaussian.mean, sites.gaussian.root
    above = quantities.at(candidate, batch.points(mean + root.mT)[0])
    below = quantities.at(candidate, batch.points(mean - root.mT)[0])
    directions = (above - below) / np.linalg.norm(above - below, axis=0).clip(1e-300)
    correlations = sites.design.times(root @ directions)[0] / np.sqrt(sites.v[0, :, None])
    _, corrections, _ = conditional.refine(batch, sites, e)
    return np.abs(corrections.third[0] @ correlations**3)
