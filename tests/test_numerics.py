import arviz as az
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import logsumexp

from pymc_priorcv import compat, policy
from pymc_priorcv.numerics import moments as criteria
from pymc_priorcv.numerics import tails
from pymc_priorcv.numerics.bridge import log_evidence
from pymc_priorcv.numerics.pooling import Design, Pool, normalise


def moments(weights, values, step=7):
    stream = ((slice(i, i + step), values[i : i + step]) for i in range(0, len(values), step))
    return criteria.Moments(np.log(weights), stream, values.min(0), values.max(0))


@settings(derandomize=True, max_examples=25, deadline=None, database=None)
@given(st.integers(0, 10**6), st.sampled_from([0.1, 5, 40, 2000]))
def test_streamed_criteria_equal_their_definitions(seed, spread):
    rng = np.random.default_rng(seed)
    values, weights = rng.normal(-3, [1, spread, spread], (30, 3)), rng.dirichlet(np.ones(30), 2)
    found, b = moments(weights, values), weights[:, :, None]
    variance = weights @ values**2 - (weights @ values) ** 2
    np.testing.assert_allclose(found.iscv(), logsumexp(-values[None], axis=1, b=b), atol=1e-5)
    np.testing.assert_allclose(found.waic(), variance - logsumexp(values[None], axis=1, b=b), atol=1e-5)


def test_loo_and_waic_equal_arviz_on_the_same_draws():
    rng = np.random.default_rng(0)
    values = -((rng.normal(size=(4000, 1)) * 0.6 - [0, 1, 4]) ** 2) / 2
    weights = np.full((1, 4000), 1 / 4000)
    data = {"posterior": {"m": values[None, :, 0]}, "log_likelihood": {"y": values[None]}}
    idata = az.from_dict(data) if compat.ARVIZ_1 else az.from_dict(**data)
    theirs = az.loo(idata, pointwise=True, reff=1.0)
    ours = criteria.smoothed_loss(weights, np.log(weights[0]), values[:, 2], 0)
    assert -ours.item() == pytest.approx((theirs.elpd_i if compat.ARVIZ_1 else theirs.loo_i).values[2], abs=1e-3)
    [left] = moments(weights, values, 500).leave_out_weights(np.array([0]), values[:, 2])
    assert tails.danger(left) == pytest.approx(theirs.pareto_k.values[2], abs=0.02)
    if not compat.ARVIZ_1:
        assert -moments(weights, values, 500).waic().sum() == pytest.approx(az.waic(idata).elpd_waic, abs=1e-5)


@pytest.mark.parametrize("weights", [np.ones(1000), np.repeat([1.0, 3.0], 500), np.repeat([1.0, 30.0], [980, 20])])
def test_constant_or_tied_weights_are_no_alarm(weights):
    assert not tails.danger(weights / weights.sum()) > policy.K_LIMIT


def test_a_heavy_tail_is_an_alarm():
    weights = np.random.default_rng(0).pareto(1 / 1.2, 4000)
    assert tails.danger(weights / weights.sum()) > policy.K_LIMIT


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
