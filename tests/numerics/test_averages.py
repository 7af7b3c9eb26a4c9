"""Expectations from weighted points, against their definitions and ArviZ."""

import arviz as az
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import logsumexp

from pymc_priorcv.core import policy
from pymc_priorcv.engine.points.draws.leave_out import smoothed_loss
from pymc_priorcv.numerics import tails
from pymc_priorcv.numerics.averages import BoundedLogMeans, LogMeans, Moments, Weights, log_product
from pymc_priorcv.numerics.bridge import log_evidence
from pymc_priorcv.numerics.pooling import Design, Pool, normalise
from pymc_priorcv.upstream import compat

quick = settings(derandomize=True, max_examples=25, deadline=None, database=None)
SEEDS, SPREADS = st.integers(0, 10**6), st.sampled_from([0.1, 5, 40, 2000])


def stream(values, step=7):
    return lambda: ((slice(i, min(i + step, len(values))), values[i : i + step]) for i in range(0, len(values), step))


def example(seed, spread):
    rng = np.random.default_rng(seed)
    return Weights.normalised(rng.normal(size=(2, 30))), rng.normal(-3, [1, spread, spread], (30, 3))


def both_log_means(weights, values, power):
    bounded = BoundedLogMeans(weights, stream(values), power, values.min(axis=0), values.max(axis=0))
    return LogMeans(weights, stream(values), power), bounded


def derivatives(total, weights):
    """Of (candidates,) totals in each point's log weight, by central differences."""
    steps = 1e-5 * np.eye(weights.logs.shape[1])
    rises = [total(Weights.normalised(weights.logs + h)) - total(Weights.normalised(weights.logs - h)) for h in steps]
    return np.transpose(rises) / 2e-5


@quick
@given(SEEDS, SPREADS, st.sampled_from([-1, 1]))
def test_log_means_and_their_influence_at_any_range(seed, spread, power):
    weights, values = example(seed, spread)

    def exact(weights):
        return logsumexp(weights.logs[:, :, None] + power * values, axis=1)

    for means in both_log_means(weights, values, power):
        np.testing.assert_allclose(means.values, exact(weights), atol=1e-5)
        np.testing.assert_allclose(means.influence(), derivatives(lambda w: exact(w).sum(axis=1), weights), atol=1e-4)


def test_effective_sizes_and_shares_of_tilted_weights():
    weights, values = example(0, 5)
    tilted, _ = normalise(weights.logs[:, None] - values.T)
    for means in both_log_means(weights, values, -1):
        np.testing.assert_allclose(means.effective_sizes, 1 / np.square(tilted).sum(axis=2), rtol=1e-4)
        assert (means.largest_weights >= tilted.max(axis=2) - 1e-6).all()
    shares = LogMeans(weights, stream(values), -1, strata=(0, 14)).shares
    np.testing.assert_allclose(shares[..., 0], tilted[..., :14].sum(axis=2))


def test_moments_add_the_variance_within_points():
    (weights, means), within = example(1, 5), np.random.default_rng(2).random((30, 3))

    def variance(weights):
        return weights.values @ (means**2 + within) - (weights.values @ means) ** 2

    found = Moments(weights, stream(means), stream(within), means.max(axis=0))
    np.testing.assert_allclose(found.mean, weights.values @ means)
    np.testing.assert_allclose(found.variance, variance(weights))
    np.testing.assert_allclose(
        found.mean_influence(), derivatives(lambda w: w.values @ means.sum(1), weights), atol=1e-6
    )
    np.testing.assert_allclose(
        found.variance_influence(), derivatives(lambda w: variance(w).sum(1), weights), atol=1e-6
    )


@quick
@given(SEEDS, SPREADS)
def test_products_in_logs(seed, spread):
    rng = np.random.default_rng(seed)
    left, right = rng.normal(0, spread, (4, 9)), rng.normal(0, spread, (9, 5))
    np.testing.assert_allclose(log_product(left, right), logsumexp(left[:, :, None] + right, axis=1), atol=1e-9)


def test_loo_and_waic_equal_arviz_on_the_same_draws():
    rng = np.random.default_rng(0)
    values = -((rng.normal(size=(4000, 1)) * 0.6 - [0, 1, 4]) ** 2) / 2
    weights = Weights.normalised(np.zeros((1, 4000)))
    data = {"posterior": {"m": values[None, :, 0]}, "log_likelihood": {"y": values[None]}}
    idata = az.from_dict(data) if compat.ARVIZ_1 else az.from_dict(**data)
    theirs = az.loo(idata, pointwise=True, reff=1.0)
    ours = smoothed_loss(weights.values, weights.logs[0], -values[:, 2], 0)
    assert -ours.item() == pytest.approx((theirs.elpd_i if compat.ARVIZ_1 else theirs.loo_i).values[2], abs=1e-3)
    [left] = weights.tilted(np.array([0]), -values[:, 2])
    assert tails.danger(left) == pytest.approx(theirs.pareto_k.values[2], abs=0.02)
    if not compat.ARVIZ_1:
        variance = Moments(weights, stream(values), lambda: (), values[0]).variance
        elpd = LogMeans(weights, stream(values)).values - variance
        assert elpd.sum() == pytest.approx(az.waic(idata).elpd_waic, abs=1e-5)


@pytest.mark.parametrize("weights", [np.ones(1000), np.repeat([1.0, 3.0], 500), np.repeat([1.0, 30.0], [980, 20])])
def test_constant_or_tied_weights_are_no_alarm(weights):
    assert not tails.danger(weights / weights.sum()) > policy.FINITE_MEAN


def test_a_heavy_tail_is_an_alarm():
    weights = np.random.default_rng(0).pareto(1 / 1.2, 4000)
    assert tails.danger(weights / weights.sum()) > policy.FINITE_MEAN


def test_pooled_constants_and_their_errors():
    scales, count, scores = np.array([1.0, 3.0, 9.0]), 1000, []
    design = Design(np.arange(3 * count), np.arange(3 * count) // 25, np.arange(3 * count) // count)
    for seed in range(60):
        x = (np.random.default_rng(seed).normal(size=(3, count)) * scales[:, None]).ravel()
        pool = Pool(-((x / scales[:, None]) ** 2) / 2, np.ones(len(x)), design, np.zeros(3))
        weights, log_z = normalise(pool.log_base - (x / np.array([[0.7], [6.0]])) ** 2 / 2)
        scores.append((np.diff(log_z).item() - np.log(6 / 0.7)) / np.linalg.norm(pool.errors(np.diff(weights, axis=0))))
    assert abs(np.mean(scores)) < 4 / np.sqrt(60)
    assert abs(np.std(scores) - 1) < 4 / np.sqrt(120)


def test_bridge_sampling_on_a_skewed_density():
    rng = np.random.default_rng(0)
    draws = np.log(rng.gamma(3, size=(4, 1000, 2)))
    found, error = log_evidence(draws, lambda u: (3 * u - np.exp(u)).sum(1), np.zeros(2, bool), rng)
    assert abs(found - 2 * np.log(2)) < 4 * error < 0.05
