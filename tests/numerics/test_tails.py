"""Diagnostics of weights and of chains, against Pareto quantiles and against ArviZ on all the values."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import signal

from pymc_priorcv.numerics import tails
from pymc_priorcv.upstream import compat


def pareto_weights(k, count=4000):
    """Evenly spaced quantiles of a Pareto distribution, shuffled and normalised."""
    weights = np.random.default_rng(0).permutation((np.arange(count) + 0.5) / count) ** -k
    return weights / weights.sum()


def test_equal_weights_count_in_full():
    assert_allclose(tails.effective_size(np.array([[0.25, 0.25, 0.25, 0.25], [0.5, 0.5, 0, 0]])), [4, 2])


def test_the_limit_on_k_grows_with_the_draws():
    assert_allclose([tails.k_limit(draws) for draws in (10, 100, 1000, 10**5)], [0.5, 0.5, 2 / 3, 0.7])


@pytest.mark.parametrize("count", [100, 4000])
def test_smoothing_the_largest_weights_equals_smoothing_all(count):
    weights = np.random.default_rng(0).pareto(1 / 0.6, count)
    weights /= weights.sum()
    log_smoothed, exact_k = compat.pareto_smooth(np.log(weights), 1.0)
    factor, k = tails.smooth(weights)
    assert_allclose(k, exact_k)
    assert_allclose(weights * factor / (weights @ factor), np.exp(log_smoothed))


def test_danger_is_k_only_where_a_weight_stands_out():
    assert_allclose(tails.danger(pareto_weights(0.9)), 0.9, atol=0.05)
    assert np.isnan(tails.danger(pareto_weights(0.1)))
    assert tails.danger(np.eye(100)[7]) == tails.danger(np.full(100, np.nan)) == np.inf
    assert tails.smooth(np.full(100, 0.01)) == (None, 0)


def test_hill_recovers_k_and_half_the_mass_beyond_the_sample():
    k = np.array([0.2, 0.5, 1.0])
    weights = np.array([pareto_weights(index) for index in k])
    found, hidden = tails.hill(weights)
    assert_allclose(found, k, rtol=0.02)
    # With u uniform, w = c u⁻ᵏ. The excess over the quantile at u = 1 / S is S c ∫ (u⁻ᵏ - Sᵏ) du, up to there.
    excess = weights[:2].min(1) * 4000 ** k[:2] * (1 / (1 - k[:2]) - 1)
    assert_allclose(hidden[:2], excess / 2, rtol=0.05)


def test_hill_sees_a_few_weights_that_tower_over_the_rest():
    weights = np.ones(4000)
    weights[:5] = 100
    k, _ = tails.hill(weights[None] / weights.sum())
    assert k > 0.7


@pytest.mark.parametrize("fault", ["location", "scale", "autocorrelation"])
def test_convergence_finds_the_one_bad_quantity(fault):
    draws = np.random.default_rng(0).normal(size=(4, 200, 12))
    draws[..., 0] = 1
    if fault == "location":
        draws[0, :, 5] += 1
    elif fault == "scale":
        # Signs that alternate hide this fault from the chains' means and from the autocorrelation.
        draws[..., 5] = np.abs(draws[..., 5]) * np.resize([1, -1], 200)
        draws[0, :, 5] *= 4
    else:
        draws[..., 5] = signal.lfilter([1], [1, -0.9], draws[..., 5])
    exact_rhat, exact_size = compat.rhat_and_ess(draws[..., 5])
    rhat, size = tails.convergence(draws)
    assert_allclose(rhat, exact_rhat)
    assert size <= exact_size


def test_chains_that_never_move_have_not_converged():
    assert tails.convergence(np.ones((2, 100, 3))) == (np.inf, 0)
