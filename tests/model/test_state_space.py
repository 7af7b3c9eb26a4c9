"""State-space models of pymc-extras, against the joint normal distribution of their data."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import stats
from scipy.special import logsumexp
from support import quietly, sweep

import pymc_priorcv as pcv

statespace = pytest.importorskip("pymc_extras.statespace")
pytestmark = pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")

Y = np.random.default_rng(0).normal(0, 0.5, 24).cumsum()
DAYS = pd.date_range("2022-01-01", periods=24)


def local_level(y=Y, **options):
    """The options are those of the state-space model."""
    parts = statespace.structural.LevelTrend(order=1, innovations_order=1)
    system = (parts + statespace.structural.MeasurementError(name="obs")).build(verbose=False, **options)
    with pm.Model(coords=system.coords) as model:
        pm.Data("P0", np.eye(1))
        pm.Data("sigma_level_trend", np.array([0.5]))
        pm.Data("sigma_obs", 0.3)
        pm.Normal("initial_level_trend", 0, 2, shape=1)
        system.build_statespace_graph(pd.DataFrame({"y": y}, DAYS))
    return model


def one_step(y, t, scale=2):
    covariance = scale**2 + 1 + 0.25 * np.minimum.outer(*[np.arange(24)] * 2) + 0.09 * np.eye(24)
    past = np.flatnonzero(np.isfinite(y[:t]))
    weights = np.linalg.solve(covariance[np.ix_(past, past)], covariance[past, t])
    return stats.norm(weights @ y[past], np.sqrt(covariance[t, t] - weights @ covariance[past, t]))


@pytest.mark.slow
@pytest.mark.parametrize("marker", [None, -5.0])
def test_forecasts_skip_missing_times(marker):
    y = np.where(np.isin(np.arange(24), (1, 10)), np.nan, Y)
    found = quietly(pcv.cross_validate, local_level(y, missing_fill_value=marker), cv=pcv.future(2), method="auto")
    tested = [t for t in range(2, 24) if t != 10]
    exact = [one_step(y, t) for t in tested]
    np.testing.assert_allclose(found.table["elpd"], [own.logpdf(y[t]) for own, t in zip(exact, tested)], atol=1e-3)
    draws = found.predictions(4000)["obs"].squeeze()
    assert draws.indexes["time"].equals(DAYS) and draws[..., 10].isnull().all()
    np.testing.assert_allclose(draws[..., tested].mean(["chain", "draw"]), [own.mean() for own in exact], atol=0.05)
    np.testing.assert_allclose(draws[..., tested].std(["chain", "draw"]), [own.std() for own in exact], rtol=0.06)


@pytest.mark.slow
def test_a_sweep_a_check_and_what_is_refused():
    model, key = local_level(), "initial_level_trend.sigma"
    table = sweep(model, {key: [0.1, 10]}, cv=pcv.future(1), method="auto").table
    exact = [-np.mean([one_step(Y, t, scale).logpdf(Y[t]) for t in range(1, 24)]) for scale in (0.1, 10)]
    np.testing.assert_allclose(table["cv"], exact, atol=1e-5)
    assert quietly(pcv.check_priors, model, cv=pcv.future(4), method="auto").table["gain"].notna().all()
    with pytest.raises(ValueError, match="state-space model.*Use horizon=1"):
        pcv.cross_validate(model, cv=pcv.future(4, horizon=2))
    with pytest.raises(ValueError, match="state-space model, whose filter"):
        pcv.select_prior(model, {key: [1, 2]}, criterion="waicrs")


@pytest.mark.slow
def test_sarimax():
    y = np.diff(Y, prepend=0)
    system = statespace.BayesianSARIMAX(order=(1, 0, 0), stationary_initialization=True, verbose=False)
    with pm.Model(coords=system.coords) as model:
        pm.Uniform("ar_params", -0.9, 0.9, shape=1)
        pm.Data("sigma_state", 0.5)
        system.build_statespace_graph(pd.DataFrame({"y": y}, DAYS))
    rho = np.linspace(-0.9, 0.9, 1801)[:, None]
    terms = np.hstack(
        [stats.norm.logpdf(y[0], 0, 0.5 / np.sqrt(1 - rho**2)), stats.norm.logpdf(y[1:], rho * y[:-1], 0.5)]
    )
    exact = np.diff(logsumexp(terms.cumsum(axis=1), axis=0))[9:]
    found = quietly(pcv.cross_validate, model, cv=pcv.future(10), method="auto")
    np.testing.assert_allclose(found.table["elpd"], exact, atol=0.003)


@pytest.mark.slow
@pytest.mark.parametrize("filter_type", ["standard", "univariate"])
def test_two_series_have_their_joint_density(filter_type):
    y = np.column_stack([Y, Y[::-1]])[:10]
    names = {"observed_state_names": ["a", "b"]}
    parts = statespace.structural.LevelTrend(order=1, innovations_order=1, **names)
    system = (parts + statespace.structural.MeasurementError(name="obs", **names)).build(
        verbose=False, filter_type=filter_type
    )
    with pm.Model(coords=system.coords) as model:
        pm.Data("P0", np.eye(2))
        pm.Data("sigma_level_trend", np.full((2, 1), 0.5))
        pm.Data("sigma_obs", np.full(2, 0.3))
        pm.Normal("initial_level_trend", 0, 2, shape=(2, 1))
        system.build_statespace_graph(pd.DataFrame(y, DAYS[:10], ["a", "b"]))
    found = quietly(pcv.cross_validate, model, cv=pcv.future(4), method="auto")
    exact = [sum(one_step(own, t).logpdf(own[t]) for own in y.T) for t in range(4, 10)]
    np.testing.assert_allclose(found.table["elpd"], exact, atol=2e-3)
