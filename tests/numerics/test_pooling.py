"""Pooled samples, control variates and bridge sampling, on densities whose constants and moments are known."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.optimize import brentq
from scipy.special import expit, gammaln

from pymc_priorcv.numerics.bridge import log_evidence
from pymc_priorcv.numerics.controls import spanning, stein
from pymc_priorcv.numerics.pooling import Design, Pool, antithetic_share, normalise, resistance

#: Errors are widened by this factor on purpose.
MARGIN = 1.2


def pool_of(log_density, counts, guess=None):
    """Independent draws, in batches of ten."""
    draws = np.arange(sum(counts))
    design = Design(draws, draws // 10, np.repeat(np.arange(len(counts)), counts))
    return Pool(log_density, np.ones(len(draws)), design, np.zeros(len(counts)) if guess is None else guess)


def test_normalising_survives_extreme_logs():
    weights, log_sums = normalise(np.array([[1000, 1000 + np.log(3)], [-np.inf, -2000], [-np.inf, -np.inf]]))
    assert_allclose(weights[:2], [[0.25, 0.75], [0, 1]])
    assert_allclose(log_sums, [1000 + np.log(4), -2000, -np.inf])


def test_sharing_with_a_reflection_leaves_a_distribution_as_it_is():
    x = np.linspace(-6, 6, 121)
    density = np.exp(2 * x - np.exp(x))
    share = antithetic_share(np.log(density), np.log(density[::-1]))
    assert ((share == 0) | (share == 1)).any()
    moved = density * (1 - share) + (density * share)[::-1]
    assert_allclose(moved, density, atol=1e-3 * density.max())
    assert_allclose(share + share[::-1], 1)
    assert antithetic_share(np.zeros(1), np.array([np.nan])) == 0


def test_resistances_add_in_series_and_conductances_in_parallel():
    R = resistance(np.array([[0, 50, 5], [50, 0, 20], [5, 20, 0]]))
    assert_allclose(R[0, 0] + R[2, 2] - 2 * R[0, 2], 1 / (5 + 1 / (1 / 50 + 1 / 20)), rtol=1e-3)


@pytest.mark.parametrize("guess", [0, 300, -300])
def test_two_fits_give_bennetts_acceptance_ratio(guess):
    rng = np.random.default_rng(0)
    x = np.concatenate([rng.normal(0, 1, 300), rng.normal(2, 2, 100)])
    log_density = np.array([-(x**2) / 2, 5 - (x - 2) ** 2 / 8])
    exact = brentq(lambda gap: expit(log_density[1] - log_density[0] - gap + np.log(1 / 3)).sum() - 100, -50, 50)
    pool = pool_of(log_density, [300, 100], np.array([0.0, guess]))
    assert pool.solved
    assert_allclose(np.diff(pool.log_z), exact, atol=1e-5)


def test_the_error_of_one_fit_is_that_of_batch_means():
    x = np.random.default_rng(0).normal(size=200)
    errors = pool_of(-(x[None] ** 2) / 2, [200]).errors(x[None] / 200)
    assert_allclose(np.linalg.norm(errors), MARGIN * stats.sem(x.reshape(20, 10).mean(1)))


def test_errors_allow_for_the_unknown_constants():
    """The fits overlap little, so most of the error in a ratio of evidences comes from their constants."""
    rng, centres, found, claimed = np.random.default_rng(0), np.array([[0.0], [3.0]]), [], []
    for _ in range(200):
        x = rng.normal(centres, size=(2, 200)).ravel()
        log_density = -((x - centres) ** 2) / 2
        pool = pool_of(log_density, [200, 200])
        weights, log_z = normalise(pool.log_base + log_density)
        found.append(log_z[1] - log_z[0])
        claimed.append(np.linalg.norm(pool.errors(np.diff(weights, axis=0))))
    assert_allclose(np.mean(claimed), MARGIN * np.sqrt(np.mean(np.square(found))), rtol=0.15)


def test_calibration_is_the_regression_estimator():
    x = np.random.default_rng(0).normal(size=400)
    controls, values = np.array([x, x**2 - 1]), np.exp(x / 2)
    pool = pool_of(-(x[None] ** 2) / 2, [400])
    calibrated = pool.calibrated(np.concatenate([controls, 2 * controls[:1]]) / 400)
    weights = calibrated.mass / 400
    intercept = np.linalg.lstsq(np.column_stack([np.ones(400), *controls]), values)[0][0]
    assert_allclose(weights @ values, intercept)
    # The controls explain a control wholly, and yet a tenth of its error is kept.
    before, after = pool.errors(x[None] / 400), calibrated.errors((weights * x)[None])
    assert_allclose(np.linalg.norm(after), np.linalg.norm(before) / 10)


def test_calibration_keeps_masses_positive():
    x = np.random.default_rng(0).normal(size=60)
    control = x - x.mean() + 0.55
    mass = pool_of(-(x[None] ** 2) / 2, [60]).calibrated(control[None] / 60).mass
    assert 0 < mass.min() < 0.02
    # The draws above the floor make up for those on it.
    assert_allclose(mass @ (x - x.mean()), -control.sum())


def test_a_control_with_another_expectation_is_refused():
    x = np.abs(np.random.default_rng(0).normal(size=400))
    pool = pool_of(-(x[None] ** 2) / 2, [400])
    assert pool.calibrated(x[None] / 400) is pool


@pytest.mark.parametrize("size", [3, 15])
def test_stein_controls_have_no_expectation_under_a_normal(size):
    """They are quadratics, for which two points on each axis are an exact rule."""
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(20, size)), rng.normal(size=20)
    covariance = np.linalg.inv(X.T @ X + 4 * np.eye(size))
    axes = np.sqrt(size) * np.linalg.cholesky(covariance).T
    points = covariance @ X.T @ y + np.concatenate([axes, -axes])
    likelihood_score = (y - points @ X.T) @ X
    weights = np.full(2 * size, 1 / (2 * size))
    assert_allclose(stein(weights, points, likelihood_score, likelihood_score - 4 * points).sum(1), 0, atol=1e-10)
    # Under another prior, none of them vanishes.
    assert (np.abs(stein(weights, points, likelihood_score, likelihood_score - points).sum(1)) > 0.01).all()


def test_spanning_rows_leave_out_what_the_others_give():
    first, second, third = np.random.default_rng(0).random((3, 50))
    weights = np.array([first, first, (first + second) / 2, second, third])
    chosen = spanning(weights, most=5)
    assert len(chosen) == np.linalg.matrix_rank(weights[chosen]) == 3
    assert len(spanning(weights, most=2)) == 2


def test_a_bridge_over_discrete_and_bounded_parameters_is_as_good_as_it_says():
    def log_density(points):
        count, rate = points.T
        with np.errstate(invalid="ignore"):
            return count * np.log(2) - gammaln(count + 1) + 2 * np.log(rate) - rate

    rng, errors, claimed = np.random.default_rng(0), [], []
    for _ in range(100):
        draws = np.stack([rng.poisson(2, (2, 400)), rng.gamma(3, size=(2, 400))], axis=2)
        found, error = log_evidence(draws, log_density, np.array([True, False]), rng)
        errors.append(found - (2 + np.log(2)))
        claimed.append(error)
    assert_allclose(np.sqrt(np.mean(np.square(errors))), np.mean(claimed), rtol=0.2)
    assert np.mean(claimed) < 0.02
