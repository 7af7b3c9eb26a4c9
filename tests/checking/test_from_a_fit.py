"""check_priors from the user's draws. They are drawn exactly here, so that no test waits for a sampler."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy.special import softmax
from support import FULL, EffectPerCount, as_fit, gaussian, quietly, regression, regression_data

import pymc_priorcv as pcv
from pymc_priorcv.checking.pulls import pulls
from pymc_priorcv.checking.suspicions import Suspicions
from pymc_priorcv.model import probing
from pymc_priorcv.model.editing.source import Source
from pymc_priorcv.model.space import Space


def check(model, idata, **options):
    return quietly(pcv.check_priors, model, idata, **FULL | {"method": "auto"} | options)


@pytest.mark.parametrize("seed", [0, 1])
def test_units_with_parameters_of_their_own_need_no_fit(seed, no_sampling):
    case = EffectPerCount(seed)
    grid = {"level.sigma": [0.25, 0.5, 0.7]}
    options = FULL | {"idata": case.fit(), "max_fits": 0}
    swept = quietly(pcv.select_prior, case.model, grid, method="auto", **options).table
    exact = np.array([case.elpd(scale) for scale in grid["level.sigma"]])
    assert swept["reliable"].all()
    np.testing.assert_allclose(-12 * swept["loo"], exact, atol=0.15)
    # Plain importance sampling is far off, and says so.
    plain = quietly(pcv.select_prior, case.model, grid, method="reweight", **options).table
    assert not plain["reliable"].any() and (-12 * plain["loo"] - exact).min() > 1


def normal_mean(y, centre, scale):
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("m", centre, scale), 1, observed=y)
    precision = len(y) + scale**-2
    mean = (y.sum() + centre / scale**2) / precision
    return model, as_fit(m=np.random.default_rng(0).normal(mean, precision**-0.5, 4000))


def wide_ridge(columns, scale):
    """Many coefficients for thirty observations, so that importance sampling fails at some or all of them."""
    X, y = regression_data(30, columns)
    covariance = np.linalg.inv(X.T @ X + np.eye(columns) / scale**2)
    draws = np.random.default_rng(0).multivariate_normal(covariance @ X.T @ y, covariance, 4000)
    return regression(X, y, scale), as_fit(beta=draws), lambda s: -gaussian(y, s**2 * X @ X.T + np.eye(30))[0]


@pytest.mark.parametrize(("columns", "scale"), [(12, 10), (16, 3)])
def test_a_gain_is_known_within_its_error_where_no_level_is(columns, scale, no_sampling):
    model, fit, elpd = wide_ridge(columns, scale)
    found = check(model, fit, method="reweight", max_fits=0)
    row, along = found.table.loc["beta.sigma"], found["beta.sigma"].table
    assert not along["reliable"].any()
    gains = [elpd(other) - elpd(scale) for other in along["beta.sigma"]]
    # The draws miss about a nat of each gain. The error must cover that, without being far larger.
    assert row["gain"] > 0 and 0.5 < abs(row["gain"] - max(gains)) / row["gain_mcse"] < 2.5


@pytest.mark.parametrize("columns", [20, 28])
def test_a_gain_that_lies_beyond_the_draws_is_no_comfort(columns, no_sampling):
    """The draws show a fifth of it."""
    model, fit, elpd = wide_ridge(columns, 10)
    assert elpd(1.25) - elpd(10) > 3
    advice = check(model, fit, method="reweight", max_fits=0).table["advice"].item()
    assert "it could also be" in advice or "Prediction could not be judged" in advice
    found = check(model, fit)
    exact = max(map(elpd, found["beta.sigma"].table["beta.sigma"])) - elpd(10)
    assert found.table["gain"].item() == pytest.approx(exact, abs=0.2 + 2 * found.table["gain_mcse"].item())


def test_the_data_are_not_said_to_be_undecided_on_what_was_not_scored(no_sampling, monkeypatch):
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("m", 0, 0.5), 1, observed=[0.9, 1.5, 0.6, 1.2])
    fit = as_fit(m=np.random.default_rng(0).normal(4.2 / 8, 8**-0.5, 4000))
    assert "the data cannot decide" in check(model, fit).table["advice"].item()
    monkeypatch.setattr("pymc_priorcv.checking.scales.policy.CLEARLY_WORSE", 1e-6)
    monkeypatch.setattr("pymc_priorcv.checking.scales.policy.DECISIVE", 1e6)
    assert "not known which predicts better" in check(model, fit, max_fits=0).table["advice"].item()


def test_harmless_priors_compile_nothing(no_sampling):
    model, fit = normal_mean(np.random.default_rng(0).normal(size=50), 0, 10)
    found = check(model, fit)
    assert found.table["finding"].item() == "harmless" and "with 0 fits" in str(found)
    assert found.table["gain_mcse"].item() < 0.2


def test_a_finding_within_its_error_of_a_limit_says_so(no_sampling):
    """Halving the scale moves this mean by just half an sd."""
    n, scale = 50, 1
    now, halved = n + scale**-2, n + 4 * scale**-2
    mean = 0.5 / np.sqrt(now) / (n / now - n / halved)
    noise = np.random.default_rng(0).normal(size=n)
    row = check(*normal_mean(noise - noise.mean() + mean, 0, scale), method="reweight").table.iloc[0]
    assert row["shift"] == pytest.approx(0.5, abs=2 * row["mcse"]) and "it could also be" in row["advice"]


@pytest.mark.slow
def test_a_sweep_along_one_prior_is_completed_when_it_is_opened():
    model, fit, elpd = wide_ridge(14, 30)
    along = check(model, fit)["beta.sigma"].table
    assert along["reliable"].all()
    np.testing.assert_allclose(-30 * along["loo"], [elpd(scale) for scale in along["beta.sigma"]], atol=0.5)


def test_rounding_is_told_from_a_high_density():
    def logp(t, size):
        return pt.gammaln(size + t) - pt.gammaln(size) - t * pt.log(size)

    with pm.Model() as model:
        pm.CustomDist("y", pm.LogNormal("size", 0, 10), logp=logp, observed=np.arange(1.0, 40))
    [candidate] = Space(Source(model), [{"size.sigma": 10}]).candidates
    assert probing.has_digits(candidate, np.log([[2], [1e6]])).all()
    assert not probing.has_digits(candidate, np.linspace(37, 50, 30)[:, None]).any()


def test_a_factor_of_a_symmetric_variable_has_no_bound_to_move(no_sampling):
    """With lam below zero and z negated, the product is the same."""
    y = np.array([0.1, -0.4, 0.3, 0.2])
    with pm.Model() as model:
        scale = pt.tanh(pm.HalfNormal("lam", 1, shape=4))
        pm.Normal("y", scale * pm.Normal("z", shape=4), 30, observed=y)
    rng = np.random.default_rng(0)
    fit = as_fit(lam=np.abs(rng.normal(size=(4000, 4))), z=rng.normal(size=(4000, 4)))
    audit = check(model, fit, max_fits=0)._live.audit
    signs = Suspicions(audit.sweep.space, audit.priors, audit.sample)
    assert signs.crowded_at_zero == ["lam"] and not list(signs.of_bounds({}, ()))


def test_the_data_pull_a_rate_no_further_than_to_zero():
    with pm.Model() as model:
        pm.Poisson("y", pm.Gamma("rate", 0.5, 0.5), observed=np.zeros(30, int))
    [candidate] = Space(Source(model), [{}]).candidates
    rates = np.random.default_rng(0).gamma(0.5, 1 / 30.5, (1000, 1))
    assert pulls(candidate, np.log(rates), ["rate"])["rate"].factor == 1


def test_a_wider_prior_reaches_the_ridge_of_a_ceiling_and_a_speed():
    """The data fix little but the product of the two, so wider priors give the ceiling a long tail."""
    x = np.linspace(0, 1, 20)
    y = np.tanh(x) + np.random.default_rng(0).normal(0, 0.15, 20)
    with pm.Model() as model:
        pm.Normal("y", pm.HalfNormal("top", 1) * pt.tanh(pm.LogNormal("speed", 0, 1) * x), 0.15, observed=y)
    top, speed = (own.ravel() for own in np.meshgrid(np.geomspace(0.2, 12, 500), np.geomspace(0.02, 30, 500)))
    fitted = -np.square(y - top[:, None] * np.tanh(speed[:, None] * x)).sum(axis=1) / 0.045 - np.log(speed) ** 2 / 2

    def masses(scale):
        return softmax(fitted + np.log(top) - (top / scale) ** 2 / 2)

    rng = np.random.default_rng(0)
    rows, jitter = rng.choice(len(top), 4000, p=masses(1)), np.exp(rng.uniform(-0.004, 0.004, (2, 4000)))
    fit = as_fit(top=top[rows] * jitter[0], speed=speed[rows] * jitter[1])
    found = check(model, fit, quantities=["top"], method="reweight", scenarios={"wide": {"top.sigma": 3}})
    row = found._record.scenarios["estimate"].sel(scenario="wide", quantity="top").to_series()
    assert row["mean"] == pytest.approx(masses(3) @ top, abs=4 * row["mcse"])
    assert row["mcse"] < (masses(3) - masses(1)) @ top / 8
