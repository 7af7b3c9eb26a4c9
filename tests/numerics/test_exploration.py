"""Stretched draws, climbs and bumps, on densities whose masses and modes are known."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from pymc_priorcv.numerics.exploration import Bump, box, bump_at, climb, climb_by_trial, dips, stretch

MEAN, COVARIANCE = np.array([3.0, -40]), np.array([[0.01, 0.12], [0.12, 4]])
CONTINUOUS = np.zeros(2, bool)


def level(x):
    return np.atleast_1d(stats.multivariate_normal.logpdf(x, MEAN, COVARIANCE))


def slope(x):
    return (MEAN - x) @ np.linalg.inv(COVARIANCE)


def test_a_box_has_no_margin_for_whole_numbers():
    points = np.tile(np.linspace(0, 10, 101)[:, None], 2)
    low, high = box(points, np.array([False, True]))
    assert (low[1], high[1]) == (0, 10) and low[0] <= -1 and high[0] >= 11


def test_a_box_holds_nearly_all_of_a_normal_posterior_with_many_parameters():
    draws, fresh = np.random.default_rng(0).normal(size=(2, 1000, 500))
    low, high = box(draws, np.zeros(500, bool))
    assert ((fresh > low) & (fresh < high)).all(axis=1).mean() > 0.97


@pytest.mark.parametrize("distance", [8, 300])
def test_stretched_draws_weigh_a_mass_that_the_sample_never_saw(distance):
    rng = np.random.default_rng(0)
    # Each draw has a mirror image, since a chance slope between the parameters would be stretched too.
    draws = rng.normal(size=(10_000, 2))
    draws = np.concatenate([draws, draws * [1, -1]])
    points, source, log_volume = stretch(draws, np.array([0]), CONTINUOUS, 40_000, rng)
    unseen = stats.norm.logpdf(points, [distance, 0], [distance / 5, 1]).sum(1)
    assert_allclose(np.exp(log_volume + unseen - stats.norm.logpdf(draws[source]).sum(1)).sum(), 1, rtol=0.1)


def test_stretched_draws_follow_a_narrow_ridge():
    rng = np.random.default_rng(0)
    ridge = stats.multivariate_normal(cov=[[1, 0.999], [0.999, 1]])
    draws = ridge.rvs(20_000, random_state=rng)
    points, source, log_volume = stretch(draws, np.array([0]), CONTINUOUS, 40_000, rng)
    unseen = ridge.logpdf(points - 10)
    # Half of the moves follow the ridge, and the others cannot reach this mass.
    assert_allclose(np.exp(log_volume + unseen - ridge.logpdf(draws[source])).sum(), 0.5, rtol=0.15)


def test_steps_weigh_a_whole_number_that_the_sample_never_saw():
    rng = np.random.default_rng(0)
    draws = np.column_stack([np.zeros(100), rng.normal(size=100)])
    points, source, log_volume = stretch(draws, np.arange(2), np.array([True, False]), 20_000, rng)
    reached = points[:, 0] == 3
    assert_array_equal(points[reached, 1], draws[source[reached], 1])
    assert_allclose(np.exp(log_volume[reached]).sum(), 1, rtol=0.1)


def test_a_climb_reaches_the_mode():
    starts = np.array([[0.0, 0], [5, -60]])
    found = climb(slope, starts, np.array([1.0, 10]))
    assert_allclose((found - MEAN) / np.sqrt(np.diag(COVARIANCE)), 0, atol=0.1)


def test_a_climb_stays_in_the_spike_where_it_starts():
    def spike_and_slab(x):
        spike, slab = stats.norm.pdf(x, 0, 1e-4), stats.norm.pdf(x, 1, 1)
        return (-x / 1e-8 * spike + (1 - x) * slab) / (spike + slab)

    assert_allclose(climb(spike_and_slab, np.array([[-1e-4], [0.1]]), np.ones(1)), [[0], [1]], atol=1e-3)


def test_a_climb_by_trial_keeps_whole_numbers_whole():
    found = climb_by_trial(
        lambda x: -np.square(x - [2.5, 7.2]).sum(1), np.array([[0.0, 0], [9, 20]]), np.ones(2), np.array([False, True])
    )
    assert_allclose(found[:, 0], 2.5, atol=1e-3)
    assert_array_equal(found[:, 1], 7)


def test_only_a_dip_parts_two_modes():
    def three_modes(x):
        return np.log(stats.norm.pdf(x, [0, 6, -2], [1, 1, 1e-3]) @ [1, 1, 1e-4])

    ends = np.array([[6.0], [-2], [2], [-1]])
    assert_array_equal(dips(three_modes, ends, np.zeros(1), np.zeros(1, bool)), [True, True, False, False])


def test_a_bump_with_a_gradient_recovers_a_normal():
    bump = bump_at(level, slope, MEAN + np.array([0.02, -0.3]), np.ones(2), ~CONTINUOUS)
    assert_allclose(bump.centre, MEAN)
    assert_allclose(bump.root @ bump.root.T, COVARIANCE)


def test_a_bump_with_no_gradient_has_the_conditional_widths():
    bump = bump_at(level, None, MEAN, np.ones(2), ~CONTINUOUS)
    assert_allclose(np.diag(bump.root), np.diag(np.linalg.inv(COVARIANCE)) ** -0.5, rtol=0.1)


def test_a_bumps_draws_weigh_the_mass_in_its_ellipsoid():
    bump = Bump(np.array([*MEAN, 7]), np.linalg.cholesky(COVARIANCE), np.array([True, True, False]))
    points, log_volume = bump.draw(10_000, np.random.default_rng(0))
    assert_allclose(np.exp(log_volume + level(points[:, :2])).sum(), 0.95, atol=0.01)
    assert_array_equal(bump.holds(np.array([[*MEAN, 7], [*MEAN, 8]])), [True, False])
