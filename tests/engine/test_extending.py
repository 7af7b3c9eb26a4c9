"""A new criterion, kind of fold or conditional is one module and one line, and then works with everything else."""

from unittest import mock

import numpy as np
import pymc as pm
import pytest
from scipy import stats
from scipy.special import logsumexp, softmax
from support import assert_exact, quadrature, quietly, sweep
from toys import conditional, criterion, folds

import pymc_priorcv as pcv
from pymc_priorcv.core import criteria, policy
from pymc_priorcv.engine.conditionals import choice
from pymc_priorcv.engine.scoring import estimators
from pymc_priorcv.engine.targets import schemes

X, COUNTS = conditional.X, conditional.Y
Y = 0.2 * X + 0.5 * np.random.default_rng(0).normal(size=24)
SCALES, BOUNDS = [0.03, 0.1, 0.3, 3], (0.02, 200)
#: Quadrature nodes for the slope, and for the log of the noise or of the rate. They hold every posterior below.
LOGS, SLOPES = (x.ravel() for x in np.meshgrid(np.linspace(-2, 2.2, 85), np.linspace(-1.2, 1.8, 201)))
METHODS = pytest.mark.parametrize("method", ["integrate", "reweight"])


@pytest.fixture(autouse=True)
def unregister():
    with (
        mock.patch.dict(criteria.CRITERIA),
        mock.patch.dict(estimators.ESTIMATORS),
        mock.patch.object(choice, "CONDITIONALS", list(choice.CONDITIONALS)),
    ):
        yield


def line():
    """A model with a lattice over its noise, and its (nodes, observations) log-likelihood."""
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("slope") * X, pm.Gamma("noise", 2, 1), observed=Y)
    return model, stats.norm.logpdf(Y, SLOPES[:, None] * X, np.exp(LOGS[:, None]))


def log_prior(scale):
    return stats.gamma.logpdf(np.exp(LOGS), 2) + LOGS + stats.norm.logpdf(SLOPES, 0, scale)


def assert_sweep_and_search(model, exact, column, **options):
    """The search must lose far less than the centre of its box would."""
    options = {"draws": 1000} | options
    result = sweep(model, {"slope.sigma": SCALES}, **options)
    assert_exact(result, [exact(scale) for scale in SCALES], column, within=0.1, level=0.2)
    least = min(exact(scale) for scale in np.geomspace(0.05, 1, 15))
    found = quietly(pcv.optimize_prior, model, {"slope.sigma": BOUNDS}, **options).best["slope.sigma"]
    assert exact(found) - least < 0.03 < (exact(np.sqrt(np.prod(BOUNDS))) - least) / 3
    return result


@pytest.mark.slow
@METHODS
def test_a_new_criterion(method):
    estimators.register(criterion.WAIC1, criterion.waic1)
    model, terms = line()

    def exact(scale):
        weights = softmax(log_prior(scale) + terms.sum(axis=1))
        return (np.log(weights @ np.exp(terms)) - 2 * weights @ terms).sum()

    result = assert_sweep_and_search(model, exact, "waic1", criterion="waic1", method=method)
    assert "by waic1 on 24 observations" in str(result)
    assert result.plot().lines
    options = {"include": ["waic1"], "datasets": 1, "method": method}
    study = quietly(pcv.simulation_study, model, {"slope.sigma": SCALES}, lambda rng: {"y": Y}, **options)
    np.testing.assert_allclose(24 * study.scores.sel(criterion="waic1")[0], [exact(s) for s in SCALES], atol=0.3)


@pytest.mark.slow
@METHODS
def test_a_new_kind_of_fold(method):
    schemes.scheme_of.register(folds.Stretches, folds.stretches)
    model, terms = line()

    def exact(scale):
        loss = 0
        for tested in np.arange(24).reshape(-1, 3):
            trained = log_prior(scale) + np.delete(terms, tested, axis=1).sum(axis=1)
            loss += (logsumexp(trained) - logsumexp(trained[:, None] + terms[:, tested], axis=0)).sum()
        return loss

    assert_sweep_and_search(model, exact, "cv", cv=folds.Stretches(3), method=method)


@pytest.mark.slow
@pytest.mark.parametrize("points", ["lattices", "draws"])
def test_a_new_conditional(points, monkeypatch):
    choice.CONDITIONALS.insert(0, conditional.GammaPoisson)
    monkeypatch.delattr(choice.LatentGaussian, "_solve")
    if points == "draws":
        monkeypatch.setattr(policy, "MAX_OUTER", 0)
    with pm.Model() as model:
        rate, slope = pm.Gamma("rate", conditional.SHAPE, conditional.RATE), pm.Normal("slope")
        pm.Poisson("y", rate * pm.math.exp(slope * X), observed=COUNTS)
    terms = stats.poisson.logpmf(COUNTS, np.exp(LOGS[:, None] + SLOPES[:, None] * X))

    def exact(scale):
        return quadrature([log_prior(scale)], terms)[0].item()

    result = assert_sweep_and_search(model, exact, "loo", method="integrate", chains=4)
    assert bool(result._sweep.store.fits) == (points == "draws")
    rates = result.estimates.query("quantity == 'rate'")["mean"][: len(SCALES)]
    weights = softmax([log_prior(scale) + terms.sum(axis=1) for scale in SCALES], axis=1)
    np.testing.assert_allclose(rates, weights @ np.exp(LOGS), atol=0.03)


def exact_elpd(terms, folds):
    """Of each observation, given those outside its fold, under the model's own prior."""
    result = np.empty(terms.shape[1])
    for tested in folds:
        trained = log_prior(1) + np.delete(terms, tested, axis=1).sum(axis=1)
        result[tested] = logsumexp(trained[:, None] + terms[:, tested], axis=0) - logsumexp(trained)
    return result


def assert_check(found, terms):
    """Its estimate of the slope, under the current prior and under half of its scale."""
    means = found.estimates.set_index(["quantity", "scenario"])["mean"]["slope"][["current", "slope.sigma = 0.5"]]
    exact = [softmax(log_prior(scale) + terms.sum(axis=1)) @ SLOPES for scale in (1, 0.5)]
    np.testing.assert_allclose(means, exact, atol=0.003)
    assert found.table["gain"].notna().all()


def test_a_new_kind_of_fold_reaches_checks_and_validations(no_sampling):
    schemes.scheme_of.register(folds.Stretches, folds.stretches)
    (model, terms), options = line(), {"cv": folds.Stretches(3), "method": "auto"}
    found = quietly(pcv.cross_validate, model, **options)
    np.testing.assert_allclose(found.table["elpd"], exact_elpd(terms, np.arange(24).reshape(-1, 3)), atol=0.01)
    check = quietly(pcv.check_priors, model, **options)
    assert "24 tests in 8 folds" in str(check)
    assert_check(check, terms)


def test_a_new_conditional_reaches_checks_and_validations(no_sampling, monkeypatch):
    choice.CONDITIONALS.insert(0, conditional.GammaPoisson)
    monkeypatch.delattr(choice.LatentGaussian, "_solve")
    with pm.Model() as model:
        rate, slope = pm.Gamma("rate", conditional.SHAPE, conditional.RATE), pm.Normal("slope")
        pm.Poisson("y", rate * pm.math.exp(slope * X), observed=COUNTS)
    terms = stats.poisson.logpmf(COUNTS, np.exp(LOGS[:, None] + SLOPES[:, None] * X))
    found = quietly(pcv.cross_validate, model, method="integrate")
    np.testing.assert_allclose(found.table["elpd"], exact_elpd(terms, np.arange(24)[:, None]), atol=0.01)
    assert found.scores["reliable"].all() and found.influence["mean"].notna().all()
    assert_check(quietly(pcv.check_priors, model, quantities=["slope"], method="integrate"), terms)


def test_a_new_criterion_leaves_a_sweeps_validation_as_it_is(no_sampling):
    estimators.register(criterion.WAIC1, criterion.waic1)
    model, terms = line()
    found = sweep(model, {"slope.sigma": [1]}, criterion="waic1", method="auto").validation()
    np.testing.assert_allclose(found.table["elpd"], exact_elpd(terms, np.arange(24)[:, None]), atol=0.01)
