"""The user's fit: its own data are scored, whichever step methods made it."""

import numpy as np
import pymc as pm
import pytest
import xarray as xr
from scipy import stats
from scipy.special import logsumexp
from support import FULL, Linear, as_fit, noted, sweep, validate

from pymc_priorcv.engine.points.draws.draws import Draws
from pymc_priorcv.engine.scoring.assessment import Assessment

pytestmark = pytest.mark.filterwarnings("ignore::pymc_priorcv.PriorSelectionWarning")
Y = np.random.default_rng(3).normal(1, 1, 20)


def sampled(model, **options):
    return pm.sample(1500, tune=500, chains=2, cores=1, random_seed=1, progressbar=False, model=model, **options)


def exact_elpd(log_prior, terms):
    joint = log_prior + terms.sum(1)
    return logsumexp(joint) - logsumexp(joint[:, None] - terms, axis=0)


def test_the_data_of_the_fit_are_scored_after_a_prediction(no_sampling):
    x = np.linspace(0, 1, 20)
    truth = Linear(x[:, None], Y, 1.0)
    with pm.Model() as model:
        held = pm.Data("x", x)
        pm.Normal("y", pm.Normal("b", shape=1) * held, 1, observed=pm.Data("seen", Y), shape=held.shape)
        data = pm.sample_prior_predictive(1)
        pm.set_data({"x": np.zeros(3), "seen": np.zeros(3)})
    fit = truth.fit()
    for group in ("constant_data", "observed_data"):
        fit[group] = data[group]
    found = validate(model, fit)
    np.testing.assert_allclose(found.table["elpd"], validate(truth.model).table["elpd"], atol=0.02)
    assert "the fit's were scored" in str(found) and len(held.get_value()) == 3

    pm.set_data({"x": np.zeros(3), "seen": Y}, model=model)
    with pytest.raises(ValueError, match="pm.set_data"):
        validate(model, truth.fit())


@pytest.mark.slow
def test_any_step_methods_serve_and_their_divergences_count():
    with pm.Model() as model:
        mean, log_sd = pm.Normal("mean", 0, 2), pm.Normal("log_sd", 0, 1)
        pm.Normal("y", mean, pm.math.exp(log_sd), observed=Y)
        steps = [pm.HamiltonianMC(path_length=1), [pm.NUTS([mean]), pm.Slice([log_sd])]]
        steps.append([pm.NUTS([mean]), pm.NUTS([log_sd])])
    m, s = (x.reshape(-1, 1) for x in np.meshgrid(np.linspace(-1, 3, 100), np.linspace(-1.5, 1.5, 100)))
    exact = exact_elpd(-(m**2 / 8 + s**2 / 2)[:, 0], stats.norm.logpdf(Y, m, np.exp(s)))
    for step in steps:
        fit = sampled(model, step=step)
        found = validate(model, fit, method="reweight", max_fits=0)
        assert found.table["elpd"].sum() == pytest.approx(exact.sum(), abs=0.3) and not noted(found, "not used")
    fit["sample_stats"]["diverging"].values[:, ::10, 1] = True
    assert noted(validate(model, fit), "diverg")


def test_a_fit_with_a_discrete_parameter_is_used_only_if_it_follows_the_posterior(no_sampling):
    levels = np.arange(10)
    with pm.Model() as model:
        pm.Normal("y", pm.Binomial("k", 9, 0.5) / 5 + pm.Normal("rest", 0, 0.1), 1, observed=Y)
    k, rest = (x.ravel() for x in np.meshgrid(levels, np.linspace(-0.5, 0.5, 2001)))
    terms, rng = stats.norm.logpdf(Y, (k / 5 + rest)[:, None]), np.random.default_rng(0)

    def fit_under(chance):
        joint = stats.binom.logpmf(k, 9, chance) - 50 * rest**2 + terms.sum(1)
        rows = rng.choice(len(k), 4000, p=np.exp(joint - logsumexp(joint)))
        return as_fit(k=k[rows], rest=rest[rows] + rng.uniform(-2.5e-4, 2.5e-4, 4000))

    found = validate(model, fit_under(0.5), max_fits=0)
    np.testing.assert_allclose(
        found.table["elpd"], exact_elpd(stats.binom.logpmf(k, 9, 0.5) - 50 * rest**2, terms), atol=0.02
    )
    with pytest.raises(ValueError, match="usable idata"):
        validate(model, fit_under(0.6), max_fits=0)


def test_a_far_switch_point_that_the_chains_missed_is_restored(no_sampling):
    t, y = np.arange(30), np.repeat([5, 2, 1], [3, 23, 4])
    with pm.Model() as model:
        rate = pm.Exponential("rate", 0.3)
        pm.Poisson("y", pm.math.switch(t < pm.DiscreteUniform("at", 1, 29), rate, rate / 3), observed=y)
    exposure = np.array([np.where(t < at, 1, 1 / 3) for at in range(1, 30)])
    shape, rates = 1 + y.sum(), 0.3 + exposure.sum(axis=1)
    log_masses = np.log(exposure) @ y - shape * np.log(rates)
    masses, rng = np.exp(log_masses - logsumexp(log_masses)), np.random.default_rng(0)
    late = rng.choice(np.arange(15, 29), 4000, p=masses[15:] / masses[15:].sum())
    fit = as_fit(at=late + 1, rate=rng.gamma(shape, 1 / rates[late]))
    result = sweep(model, {"rate.lam": [0.3]}, idata=fit, max_fits=0, quantities=["at"], **FULL)
    assert masses[:15].sum() > 0.1
    assert result.estimates["mean"].iloc[0] == pytest.approx(masses @ np.arange(1, 30), abs=0.5)


@pytest.mark.parametrize("is_placed", [True, False])
def test_a_divergent_fit_says_where_it_diverged(is_placed, no_sampling):
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("m"), pm.HalfNormal("tau"), observed=Y)
    rng = np.random.default_rng(0)
    m, tau = (x.ravel() for x in np.meshgrid(np.linspace(-0.5, 2.5, 900), np.linspace(0.4, 3, 900)))
    joint = -(m**2 + tau**2) / 2 - 20 * np.log(tau) - (20 * (m - Y.mean()) ** 2 + 20 * Y.var()) / (2 * tau**2)
    rows = rng.choice(len(m), 4000, p=np.exp(joint - logsumexp(joint)))
    fit = as_fit(m=m[rows], tau=tau[rows])
    diverging = (tau[rows] < np.quantile(tau[rows], 0.02)) if is_placed else rng.random(4000) < 0.02
    fit["sample_stats"] = xr.Dataset({"diverging": (("chain", "draw"), diverging.reshape(4, -1))})
    text = str(validate(model, fit))
    assert "transitions diverged" in text and ("mostly at low values of tau" in text) == ("mostly" in text) == is_placed


def test_a_sweep_keeps_the_draws_where_integration_is_rougher(no_sampling, monkeypatch):
    truth = Linear(np.linspace(0, 1, 20)[:, None], Y, 1.0)
    options = FULL | {"idata": truth.fit(), "method": "auto"}
    exact = sweep(truth.model, {"b.sigma": [0.8, 1]}, **options)
    monkeypatch.setattr(Assessment, "_approximation", rough_integration)
    found = sweep(truth.model, {"b.sigma": [0.8, 1]}, **options)
    assert "integration" in str(exact) and "integration" not in str(found)
    np.testing.assert_allclose(20 * found.table["loo"], 20 * exact.table["loo"], atol=0.05)


def rough_integration(assessment, _, loss):
    """An error of 0.3 nats that all the candidates share."""
    count = len(loss.parts)
    return np.zeros(count), np.full((count, 2), 0.22 * (not isinstance(assessment.points, Draws)))
