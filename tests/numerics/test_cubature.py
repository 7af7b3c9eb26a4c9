"""Peaks, ridges and lattices, on densities whose integrals are known."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import gammaln
from scipy.stats import multivariate_normal

from pymc_priorcv.numerics.frames import Frame
from pymc_priorcv.numerics.latent.ascent import ascend, follow_ridge
from pymc_priorcv.numerics.latent.cubature import COSETS, Lattice, contrasts, log_volumes

COVARIANCE = np.array([[4.0, -0.5], [-0.5, 0.1]])


def starts_at(*centres):
    return [Frame(np.array(centre, float), np.eye(len(centre))) for centre in centres]


def level_of(log_density):
    return lambda _, points: np.reshape(log_density(points), points.shape[:2])


def two_modes(x):
    """Masses of 0.7 and 0.3."""
    first, second = multivariate_normal([-8, 0], COVARIANCE), multivariate_normal([9, 3], 0.25)
    return np.logaddexp(np.log(0.7) + first.logpdf(x), np.log(0.3) + second.logpdf(x))


def test_an_ascent_finds_a_normal_from_far_away():
    level = level_of(multivariate_normal([30, -20], COVARIANCE).logpdf)
    [(_, peak, log_mass)] = ascend(level, starts_at([0, 0]), np.zeros(1, int))
    assert_allclose(peak.centre, [30, -20], atol=1e-6)
    assert_allclose(peak.root @ peak.root.T, COVARIANCE, rtol=1e-6)
    assert_allclose(log_mass + np.log(2 * np.pi), 0, atol=1e-6)


def test_climbers_merge_only_on_the_same_peak_of_the_same_density():
    starts = starts_at([-7, 0], [-10, 1], [8, 3], [-7, 0])
    found = ascend(level_of(two_modes), starts, np.array([0, 0, 0, 1]))
    assert [owner for owner, _, _ in found] == [0, 0, 1]
    assert_allclose([2 * np.pi * np.exp(log_mass) for _, _, log_mass in found], [0.7, 0.3, 0.7], rtol=1e-6)


def test_an_ascent_starts_beside_an_edge_but_not_beyond_it():
    level = level_of(lambda x: np.where(x > 0, -(((x - 0.3) / 0.05) ** 2) / 2, -np.inf))
    [(owner, peak, _)] = ascend(level, starts_at([-1], [0.01]), np.arange(2))
    assert owner == 1
    assert_allclose([peak.centre.item(), peak.root.item()], [0.3, 0.05], rtol=1e-6)


def test_patches_follow_a_curved_ridge_until_its_mass_is_spent():
    level = level_of(lambda x: -((x[..., 0] / 10) ** 2) / 2 - ((x[..., 1] - np.sin(x[..., 0] / 5)) / 0.3) ** 2 / 2)
    start = Frame(np.zeros(2), np.array([[1, 0], [0.2, 0.3]]))
    patches = follow_ridge(level, start, np.array([5.0, 1]), least=-4, most=50)
    along, across = np.array([patch.centre for patch in patches]).T
    assert (np.diff(along) > 0).all()
    assert_allclose(across, np.sin(along / 5), atol=0.1)
    # A patch of unit length at x has the log mass log(2π × 0.3) - x² / 200, which is -4 at x = 30.4.
    assert 30.4 - 4 < along[-1] < 30.4
    assert len(follow_ridge(level, start, np.array([5.0, 1]), least=-4, most=2)) == 2


def weighted_values(lattices, log_density):
    points = np.concatenate([lattice.points() for lattice in lattices])
    owners = np.repeat(np.arange(len(lattices)), [lattice.count for lattice in lattices])
    return np.exp(log_volumes(lattices, points, owners) + log_density(points))


def log_gamma(x):
    """The density of the logs of independent Gamma(4) variables."""
    return (4 * x - np.exp(x.clip(max=50)) - gammaln(4)).sum(1)


def lattice_on_log_gamma(size, count, rng):
    return Lattice(Frame(np.full(size, np.log(4)), np.eye(size) / 2), rng.random(size), count)


@pytest.mark.parametrize(
    ("size", "count", "within"), [(1, 32, 1e-6), (2, 256, 1e-3), (3, 1024, 2e-3), (5, 4096, 0.01), (8, 8192, 0.03)]
)
def test_a_lattice_integrates_a_skewed_density(size, count, within):
    lattice = lattice_on_log_gamma(size, count, np.random.default_rng(0))
    assert_allclose(weighted_values([lattice], log_gamma).sum(), 1, atol=within)


def test_doubling_a_lattice_keeps_its_points():
    small, large = (lattice_on_log_gamma(3, count, np.random.default_rng(0)) for count in (16, 32))
    assert_array_equal(large.points(), np.concatenate([small.points(), large.points(first=16)]))


def test_overlapping_lattices_count_each_place_once():
    rng = np.random.default_rng(0)
    wide, narrow = Frame(np.array([-8.0, 0]), np.linalg.cholesky(COVARIANCE)), Frame(np.array([9.0, 3]), np.eye(2) / 2)
    lattices = [Lattice(peak, rng.random(2), count) for peak, count in [(wide, 512), (wide, 1024), (narrow, 512)]]
    assert_allclose(weighted_values(lattices, two_modes).sum(), 1, atol=1e-4)


def true_and_claimed_errors(size, count):
    """Root mean squares, over random shifts."""
    rng, errors, claimed = np.random.default_rng(0), [], []
    for _ in range(60):
        values = weighted_values([lattice_on_log_gamma(size, count, rng)], log_gamma)
        errors.append(values.sum() - 1)
        claimed.append(np.linalg.norm(values.reshape(COSETS, -1).sum(1) @ contrasts(size)))
    return np.sqrt(np.mean(np.square([errors, claimed]), axis=1))


def test_in_few_dimensions_the_claimed_error_is_that_of_half_the_lattice():
    error, claimed = true_and_claimed_errors(2, 64)
    error_of_half, _ = true_and_claimed_errors(2, 32)
    assert error < claimed
    assert_allclose(claimed, error_of_half, rtol=0.2)


def test_in_many_dimensions_the_claimed_error_has_a_margin():
    error, claimed = true_and_claimed_errors(5, 256)
    assert 1.5 < claimed / error < 5
