"""Predict what a latent Gaussian fit has not seen: held-out data, and each fold's tests."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from ...model.candidate import Candidate
from ...model.density.joint import Density, Theta
from ...model.graph.program import building
from ...numerics.folds.conditionals import Elliptical
from ...numerics.folds.splits import Run
from ...numerics.latent.designs import Latent
from ...numerics.latent.propagation import floored, tilt
from ...numerics.latent.removal import Corrections, Sites, hermite_moments
from .batch import Batch, Linear
from .likelihood import Likelihood
from .structure import Graphs, sites_of

if TYPE_CHECKING:
    from .latent import LatentSolver

Factors = tuple[np.ndarray, np.ndarray]


def test_likelihood(solver: "LatentSolver", density: Density, theta: Theta) -> Likelihood:
    """Raises NotLatentError where held-out data do not have the structure of the rest."""

    def make() -> Likelihood:
        graphs, known = Graphs(density, theta, solver.structure.start), solver.structure
        x = [new for new, old in zip(density.values, known.density.values) if old in known.x]
        with building():
            terms = graphs.bare(density.raw[len(density.priors) :][: len(density.fitted)])
            return Likelihood(density, sites_of(graphs, [(term, "holdout") for term in terms], x))

    return solver.problem.space.derived((Likelihood, "held out", density), make)


def held_out(
    solver: "LatentSolver", candidate: Candidate, batch: Batch, sites: Sites, corrections: Corrections | None
) -> np.ndarray:
    """(nodes, orders, test points): the log predictive density of each held-out point."""
    assert solver.problem.tests is not None
    gaussian, results = sites.gaussian, []
    for density, theta in solver.problem.tests(candidate):
        likelihood = test_likelihood(solver, density, theta)
        own = replace(batch, thetas=theta, varying=[False] * len(theta))
        design, offset = Linear(likelihood.predictor, own.take(slice(1)), sparse_too=False)(own)
        e = design.times(gaussian.mean[..., None])[..., 0] + offset
        v, zero = floored(design.variances(gaussian), e), np.zeros(e.shape)
        if len(likelihood.approximated) or corrections:
            tilted = tilt(likelihood.terms(own), np.arange(len(e)), e, v, zero, zero, likelihood.rules[1])
            plain = tilted.log_integral - np.log(2 * np.pi * v) / 2
        else:
            t, nu = likelihood.exact_factors(own)
            plain = likelihood.values(own, e) + _widening(t, nu - t * e, v)
        result = np.repeat(plain[:, None], 2 if corrections else 1, axis=1)
        if corrections:
            cross = design.times(gaussian.covariance @ sites.design.rows(corrections.partners.index).mT)
            rho = cross / corrections.sd / np.sqrt(v)[..., None]
            for k, polynomial in enumerate(hermite_moments(tilted.offsets / np.sqrt(v)[:, None], -1.0)):
                result[:, 1] += tilted.mean(polynomial) * (rho ** (k + 1) * corrections.sources[k]).sum(2)
        results.append(result)
    return np.concatenate(results, axis=2)


def _widening(t: np.ndarray, g: np.ndarray, v: np.ndarray) -> np.ndarray:
    """log E[exp(g u - t u² / 2)], for a normal u of mean zero and variance v."""
    return (np.square(g) * v / (1 + t * v) - np.log1p(t * v)) / 2


def by_folds(
    solver: "LatentSolver", batch: Batch, latent: Latent, factors: Factors, log_z: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """(nodes, orders, width) ``Splits.log_ratios``, and (nodes,) factors by which they magnify rounding.

    ``factors`` and ``log_z`` belong to all the data. Each fold is solved anew: taking many factors out loses digits.
    """
    splits, near = solver.problem.splits, factors
    evidence, predicted = (np.empty((*log_z.shape, size)) for size in (splits.count, len(splits.tested)))
    lost_digits = np.zeros(len(batch))
    for run in reversed(solver.runs):
        own = solver.trained_on(splits.trained[run.folds.start])
        if solver.exact:
            evidence[:, 0, run.folds], predicted[:, 0, run.tests], scale = _exactly(own, batch, latent, factors, run)
            lost_digits += scale
            continue
        near = own.factors(batch, latent, near if splits.nested else factors)
        sites, e = own.sites(latent, *near)
        heights, corrections, _ = own.refine(batch, sites, e)
        pairs, tested = corrections.pairs.sum(2), run.involved[run.part.tested]
        corrected = own.log_volume(batch, sites.gaussian) + (heights + pairs / 2)[:, own.active].sum(1)
        evidence[:, :, run.folds.start] = np.c_[own.evidence(batch, sites, e), corrected]
        predicted[:, :, run.tests] = np.stack([heights, heights + pairs], axis=1)[..., tested]
    dropped = (log_z[..., None] - evidence).reshape(-1, splits.count)
    return splits.log_ratios(dropped, predicted.reshape(len(dropped), -1)).reshape(*log_z.shape, -1), lost_digits


def _exactly(
    solver: "LatentSolver", batch: Batch, latent: Latent, factors: Factors, run: Run
) -> tuple[np.ndarray, ...]:
    """From a solve of the run's first fold: its folds' log evidence, its tests' log densities, and their scale.

    Scaled by √t, the sites to come are noisy readings of η, whose joint distribution is normal.
    """
    active, index = solver.active, run.involved
    gaussian, e = latent.posterior(*(x * active for x in factors))
    values, t = solver.likelihood.values(batch, e), factors[0][:, index]
    first = solver.log_volume(batch, gaussian) + values[:, active].sum(1)
    values, g = values[:, index], factors[1][:, index] - t * e[:, index]
    scale = gaussian.condition * len(index) + np.abs(values).sum(1)
    if not run.part.nested:
        v = latent.design.blocks(gaussian, index[:, None])[..., 0, 0]
        return first[:, None], (values + _widening(t, g, v))[:, run.part.tested], scale
    root = np.sqrt(t)
    readings = np.where(t > 0, g / root, np.where(g == 0, 0, np.nan))
    covariance = latent.design.blocks(gaussian, index[None])[:, 0] * root[:, None] * root[..., None] + np.eye(
        len(index)
    )
    dropped, predicted = Elliptical(readings, covariance).on_splits(run.part)
    constants = values + (readings**2 + np.log(2 * np.pi)) / 2
    gained = dropped[:, :1] - dropped + constants @ run.part.trained.T
    return (
        first[:, None] + gained,
        predicted + constants[:, run.part.tested],
        scale + np.trace(covariance, axis1=1, axis2=2),
    )
