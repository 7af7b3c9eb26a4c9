"""Predict what a latent Gaussian fit has not seen: held-out data, and each fold's tests."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from pymc_priorcv.core import policy
from pymc_priorcv.model.candidate import Candidate
from pymc_priorcv.model.density.joint import Density, Hyper
from pymc_priorcv.model.graph.program import building
from pymc_priorcv.numerics.folds.conditionals import Elliptical
from pymc_priorcv.numerics.folds.splits import Run
from pymc_priorcv.numerics.latent.designs import Dense, Latent, Normal
from pymc_priorcv.numerics.latent.gaussian import Gaussian
from pymc_priorcv.numerics.latent.propagation import floored, tilt
from pymc_priorcv.numerics.latent.removal import Corrections, Sites

from .batch import Batch, Linear
from .likelihood import SiteTerms
from .structure import Graphs, sites_of

if TYPE_CHECKING:
    from .latent import Factors, LatentGaussian


def holdout_likelihood(conditional: "LatentGaussian", density: Density, hyper: Hyper) -> SiteTerms:
    """The held-out data's terms as sites. Raises NotLatentError where they do not have the structure of the rest."""

    def make() -> SiteTerms:
        structure = conditional.structure
        graphs = Graphs(density, hyper, structure.start)
        x = [new for new, old in zip(density.values, structure.density.values) if old in structure.x]
        first = len(density.priors)
        with building():
            terms = graphs.simplified(density.raw[first : first + len(density.fitted)])
            return SiteTerms(density, sites_of(graphs, [(term, "holdout") for term in terms], x))

    return conditional.problem.space.derived((SiteTerms, "held out", density), make)


def of_holdout(
    conditional: "LatentGaussian", candidate: Candidate, batch: Batch, sites: Sites, corrections: Corrections | None
) -> np.ndarray:
    """Return the log predictive density of each holdout observation, as (points, orders, tests).

    It is log ∫ p(y | η) N(η | e, v) dη, for the observation's predictor η.

    The second order adds Σⱼ Σₖ hₖ hⱼₖ ρⱼᵏ / k!, as a further site would add to the evidence.
    """
    assert conditional.problem.tests is not None
    gaussian, results = sites.gaussian, []
    for density, hyper in conditional.problem.tests(candidate):
        likelihood = holdout_likelihood(conditional, density, hyper)
        own = replace(batch, hypers=hyper, varying=[False] * len(hyper))
        design, offset = Linear(likelihood.predictor, own.take(slice(1)), sparse_too=False)(own)
        e = design.times(gaussian.mean[..., None])[..., 0] + offset
        v, zero = floored(design.variances(gaussian), e), np.zeros(e.shape)
        if not corrections and not len(likelihood.approximated):
            t, nu = likelihood.exact_factors(own)
            results.append((likelihood.values(own, e) + _log_mean_factor(t, nu - t * e, v))[:, None])
            continue
        tilted = tilt(likelihood.terms(own), np.arange(len(e)), e, v, zero, zero, likelihood.rules[1])
        orders = [tilted.log_integral - np.log(2 * np.pi * v) / 2]
        if corrections:
            covariances = design.times(gaussian.times_covariance(sites.design.rows(corrections.partners.index)).mT)
            rho = covariances / corrections.sd / np.sqrt(v)[..., None]
            corrected = orders[0].copy()
            for k, departure in enumerate(tilted.hermite_means(v), start=1):
                corrected += departure * (rho**k * corrections.sources[k - 1]).sum(axis=2)
            orders.append(corrected)
        results.append(np.stack(orders, axis=1))
    return np.concatenate(results, axis=2)


def _log_mean_factor(t: np.ndarray, g: np.ndarray, v: np.ndarray) -> np.ndarray:
    """log E[exp(g u - t u² / 2)], for a normal u of mean zero and variance v."""
    return (np.square(g) * v / (1 + t * v) - np.log1p(t * v)) / 2


def of_folds(
    conditional: "LatentGaussian", batch: Batch, latent: Latent, factors: "Factors", log_evidence: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the folds' (points, orders, width) ``Splits.log_ratios``, and how much they magnify rounding, (points,).

    ``factors`` and the (points, orders) ``log_evidence`` belong to all the data. No fold is reached by taking factors
    out, which loses digits.
    """
    splits = conditional.problem.splits
    evidence = np.empty((*log_evidence.shape, splits.count))
    predicted = np.empty((*log_evidence.shape, len(splits.tested)))
    magnified = np.zeros(len(batch))
    if conditional.exact:
        fits = _updated_fits if conditional.updates_folds else _fresh_fits
        for run, fit in zip(conditional.runs, fits(conditional, batch, latent, factors)):
            evidence[:, 0, run.folds], predicted[:, 0, run.tests], size = _exactly(fit, latent.design, run)
            magnified += size
    else:
        near = factors
        # Nested folds go from the largest down, each starting from the last.
        for run in reversed(conditional.runs):
            own = conditional.trained_on(splits.trained[run.folds.start])
            near = own.factors(batch, latent, near if splits.nested else factors)
            evidence[:, :, run.folds.start], predicted[:, :, run.tests] = _approximately(own, batch, latent, near, run)
    dropped = (log_evidence[..., None] - evidence).reshape(-1, splits.count)
    log_ratios = splits.log_ratios(dropped, predicted.reshape(len(dropped), -1))
    return log_ratios.reshape(*log_evidence.shape, -1), magnified


def _approximately(
    conditional: "LatentGaussian", batch: Batch, latent: Latent, factors: "Factors", run: Run
) -> tuple[np.ndarray, np.ndarray]:
    """Return one fold's log evidence and its tests' log densities, from its own approximate factors.

    They are (points, orders) and (points, orders, tests).
    """
    sites, e = conditional.sites(latent, *factors)
    # A site that is not active has no factor, so its height is its predictive density.
    heights, corrections, _ = conditional.refine(batch, sites, e)
    pairs, tested = corrections.by_site, run.involved[run.part.tested]
    corrected = conditional.log_volume(batch, sites.gaussian) + (heights + pairs / 2)[:, conditional.active].sum(axis=1)
    evidence = np.column_stack([conditional.evidence(batch, sites, e), corrected])
    return evidence, np.stack([heights, heights + pairs], axis=1)[..., tested]


class _Fit(NamedTuple):
    """The posterior of x under a run's first fold, and its (points,) log evidence, with the size of that sum.

    The rest are (points, involved): the factors exp(height + g u - t u² / 2) of what the run adds or tests.
    """

    gaussian: Normal
    log_evidence: np.ndarray
    size: np.ndarray | float
    heights: np.ndarray
    g: np.ndarray
    t: np.ndarray


def _fresh_fits(conditional: "LatentGaussian", batch: Batch, latent: Latent, factors: "Factors") -> Iterator[_Fit]:
    """Yield the fit to the first fold of each run of folds, solving each from scratch."""
    t, nu = factors
    for run in conditional.runs:
        active, index = conditional.trained_on(conditional.problem.splits.trained[run.folds.start]).active, run.involved
        gaussian, e = latent.posterior(t * active, nu * active)
        heights = conditional.likelihood.values(batch, e)
        log_evidence = conditional.log_volume(batch, gaussian) + heights[:, active].sum(axis=1)
        yield _Fit(gaussian, log_evidence, 0, heights[:, index], (nu - t * e)[:, index], t[:, index])


def _updated_fits(conditional: "LatentGaussian", batch: Batch, latent: Latent, factors: "Factors") -> Iterator[_Fit]:
    """Yield the fit to the first fold of each run of nested folds, by adding observations to the previous fit.

    Write x = x̂ + δ, about the mean under all the data. A fold's log density is c + sᵀδ - δᵀP δ / 2, to which a site
    adds its height, g a and t a aᵀ. The fold's mean is then x̂ + P⁻¹s, and its log evidence

        c + (sᵀP⁻¹s + d log 2π - log |P|) / 2.
    """
    t, nu = factors
    centre, e = latent.posterior(t, nu)
    heights, g = conditional.likelihood.values(batch, e), nu - t * e
    P, s = latent.precision.rows(slice(None)), latent.shift - latent.precision.times(centre.mean[..., None])[..., 0]
    c = conditional.log_prior(batch, centre.mean) + len(conditional.inner) * np.log(2 * np.pi) / 2
    before = np.zeros(conditional.likelihood.size, dtype=bool)
    for run in conditional.runs:
        active, index = conditional.trained_on(conditional.problem.splits.trained[run.folds.start]).active, run.involved
        added, before = np.flatnonzero(active & ~before), active
        rows = Dense(latent.design.rows(added))
        P, s, c = P + rows.gram(t[:, added]), s + rows.transposed_times(g[:, added]), c + heights[:, added].sum(axis=1)
        step = Gaussian.of(P, s)
        gain = (s * step.mean).sum(axis=1) / 2
        log_evidence = np.where(step.condition < policy.WORST_CONDITION, c + gain - step.log_det / 2, np.nan)

        u = (latent.design.rows(index) @ step.mean[..., None])[..., 0]
        own_g, own_t = g[:, index], t[:, index]
        moved = heights[:, index] + u * (own_g - own_t * u / 2), own_g - own_t * u
        yield _Fit(replace(step, mean=centre.mean + step.mean), log_evidence, step.condition * gain, *moved, own_t)


def _exactly(fit: _Fit, design: Dense, run: Run) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the exact log evidence of a run's folds and its tests' log densities, from the fit to its first fold.

    The third result is the magnitude of the sums involved, which bounds their rounding.

    A factor exp(g u - t u² / 2) is, up to a constant, the density of a reading z = g / √t of √t u, with unit
    noise. The readings that the run adds or tests are jointly N(0, I + √T C √T), where C is the covariance of
    their u under the first fold. Later folds are conditionals of that normal.
    """
    gaussian, first, size, heights, g, t = fit
    index = run.involved
    size = size + gaussian.condition * len(index) + np.abs(heights).sum(axis=1)
    if not run.part.nested:
        v = design.blocks(gaussian, index[:, None])[..., 0, 0]
        return first[:, None], (heights + _log_mean_factor(t, g, v))[:, run.part.tested], size

    root = np.sqrt(t)
    readings = np.where(t > 0, g / root, np.where(g == 0, 0, np.nan))
    signal = design.blocks(gaussian, index[None])[:, 0] * root[:, None] * root[..., None]
    covariance = np.eye(len(index)) + signal
    dropped, predicted = Elliptical(readings, covariance).on_splits(run.part)
    constants = heights + (readings**2 + np.log(2 * np.pi)) / 2
    gained = dropped[:, :1] - dropped + constants @ run.part.trained.T
    size = size + np.trace(covariance, axis1=1, axis2=2)
    return first[:, None] + gained, predicted + constants[:, run.part.tested], size
