"""Bayes factors against closed forms and quadrature."""

import pickle
import re

import numpy as np
import pymc as pm
import pytest
from scipy import stats
from scipy.optimize import brentq
from scipy.special import betaln, logsumexp
from support import FULL, as_fit, quietly

import pymc_priorcv as pcv
from benchmarks import analyses, factors

Y = np.linspace(-1, 1, 20) + 0.55


def factor(*args, **options):
    return quietly(pcv.bayes_factor, *args, **FULL | {"method": "auto"} | options)


def mean_of(prior=lambda: pm.Normal("mu", 0, 1), y=Y, family=pm.Normal):
    with pm.Model() as model:
        family("y", prior(), 1, observed=y)
    return model


def exact(scale, null=0):
    return stats.norm.logpdf(0.55, 0, np.hypot(scale, 20**-0.5)) - stats.norm.logpdf(0.55, null, 20**-0.5)


@pytest.fixture(scope="module")
def found():
    return factor(mean_of(), against={"mu": 0})


def test_the_factor_its_curve_and_where_it_changes_sides(found):
    assert (found.log_value, found.value) == pytest.approx((exact(1), np.exp(exact(1))), rel=1e-3)
    scales = found.table["mu.sigma"]
    np.testing.assert_allclose(found.table["log_bayes_factor"], exact(scales), atol=1e-3)
    assert scales.max() / scales.min() >= 30 and "moderate evidence for the model" in str(found)
    said = re.search(r"changes sides at about mu.sigma = (\S+)", str(found))[1]
    assert float(said) == pytest.approx(brentq(exact, 1, 8), rel=0.02)
    ends = re.search(r"from (\S+) at .* to (\S+) at", str(found)).groups()
    assert list(map(float, ends)) == pytest.approx(np.exp([exact(scales).min(), exact(scales).max()]), rel=0.01)
    np.testing.assert_allclose(found.estimates["mean"], 11 / (20 + scales**-2), atol=1e-3)


def test_it_is_shown_and_kept(found, tmp_path):
    found.save(tmp_path / "factor.nc")
    text = found.report(tmp_path / "factor.html")
    for copy in (pcv.load(tmp_path / "factor.nc"), pickle.loads(pickle.dumps(found))):
        assert copy.table.equals(found.table) and copy.report() == text and copy.value == found.value
    np.testing.assert_allclose(found.plot().lines[0].get_ydata(), found.table["log_bayes_factor"])
    assert "<table" in found._repr_html_()


def test_a_null_far_in_the_tail_from_the_draws_alone(no_sampling):
    fit = as_fit(mu=np.random.default_rng(0).normal(11 / 21, 21**-0.5, 4000))
    far = factor(mean_of(), fit, against={"mu": 9}, max_fits=0)
    assert far.log_value == pytest.approx(exact(1, 9), abs=4 * far.mcse + 0.01) and "10^309.4" in str(far)


def test_a_uniform_is_narrowed_towards_the_null():
    with pm.Model() as model:
        pm.Binomial("y", 40, pm.Uniform("p"), observed=29)
    table = factor(model, against={"p": 0.5}).table
    lower, upper = table["p.lower"], table["p.upper"]
    mass = (stats.beta.cdf(upper, 30, 12) - stats.beta.cdf(lower, 30, 12)) / (upper - lower)
    np.testing.assert_allclose(table["log_bayes_factor"], betaln(30, 12) + np.log(mass) + 40 * np.log(2), atol=0.02)


@pytest.mark.parametrize("is_centred", [False, True])
def test_no_spread_however_the_hierarchy_is_written(is_centred):
    y, errors, tau = np.array([0.1, 0.9, -0.3, 0.6, 1.2]), 0.4, np.arange(0.001, 6, 0.002)
    with pm.Model() as model:
        mu, spread = pm.Normal("mu", 0, 2), pm.HalfNormal("tau", 1)
        own = pm.Normal("own", mu, spread, shape=5) if is_centred else mu + spread * pm.Normal("z", shape=5)
        pm.Normal("y", own, errors, observed=y)
    logs = [stats.multivariate_normal.logpdf(y, cov=4 + (errors**2 + t**2) * np.eye(5)) for t in (0, *tau)]
    wanted = logsumexp(logs[1:] + stats.halfnorm.logpdf(tau)) + np.log(0.002) - logs[0]
    assert factor(model, against={"tau": 0}).log_value == pytest.approx(wanted, abs=0.01)


def test_a_key_that_both_models_have_changes_both_and_an_improper_prior_cancels():
    x = np.cos(np.arange(20))

    def build(has_slope):
        with pm.Model() as model:
            slope = pm.Normal("slope", 0, 1) * x if has_slope else 0
            pm.Normal("y", pm.Flat("level") + pm.Normal("wave", 0, 1) * x**2 + slope, 1, observed=Y)
        return model

    def evidence(slope, wave):
        covariance = 1e8 + slope**2 * np.outer(x, x) + wave**2 * np.outer(x**2, x**2) + np.eye(20)
        return -(np.linalg.slogdet(covariance)[1] + Y @ np.linalg.solve(covariance, Y)) / 2

    grid = {"slope.sigma": [0.5, 2], "wave.sigma": [0.1, 3]}
    for against in ({"slope": 0}, build(False)):
        found = factor(build(True), against=against, grid=grid)
        wanted = [evidence(slope, wave) - evidence(0, wave) for slope, wave in found.table[list(grid)].to_numpy()]
        np.testing.assert_allclose(found.table["log_bayes_factor"], wanted, atol=1e-3)
        assert len(found.plot()) == 2


def custom(name, mu, _, observed):
    return pm.CustomDist(name, mu, logp=lambda value, mu: -((value - mu) ** 2) / 2, observed=observed)


def test_a_missing_constant_that_both_share_cancels():
    assert factor(mean_of(family=custom), against={"mu": 0}).log_value == pytest.approx(exact(1), abs=0.01)
    narrow = mean_of(lambda: pm.Normal("mu", 0, 0.1), family=custom)
    assert factor(mean_of(family=custom), against=narrow).log_value == pytest.approx(exact(1) - exact(0.1), abs=0.01)


def penalised():
    mu = pm.Normal("mu")
    pm.Potential("penalty", -(mu**2))
    return mu


@pytest.mark.parametrize(
    ("model", "against", "message"),
    [
        (lambda: mean_of(lambda: pm.Flat("mu")), {"mu": 0}, "arbitrary.*'mu' is improper"),
        (lambda: mean_of(lambda: pm.Normal("mu", pm.Flat("centre"))), {"mu": 0}, "arbitrary.*'centre' is improper"),
        (lambda: mean_of(penalised), {"mu": 0}, "arbitrary.*'penalty'"),
        (mean_of, lambda: mean_of(lambda: pm.Flat("mu")), "in the null.*'mu' is improper"),
        (mean_of, lambda: mean_of(family=custom), "'y' is not known to integrate"),
        (mean_of, lambda: mean_of(y=2 * Y), "other data"),
        (mean_of, lambda: mean_of(y=Y[1:]), "20 values, and the null 19"),
        (mean_of, {"nu": 0}, "Unknown free variable"),
        (mean_of, {"mu": [0, 1]}, "shape"),
        (mean_of, {}, "must fix"),
    ],
)
def test_an_arbitrary_ratio_is_refused(model, against, message):
    with pytest.raises(ValueError, match=message):
        factor(model(), against=against() if callable(against) else against)


def test_the_users_model_is_left_as_it_is():
    model = mean_of()
    factor(model, against={"mu": 0})
    assert list(model.named_vars) == ["mu", "y"]


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "seed"), [(analyses.Arms, 2), (analyses.Survival, 3)])
def test_generated_factors(kind, seed):
    reliable, excess = factors.trial(kind, seed, "alone")
    assert reliable == 1 and excess < 0.05
