"""Each score of the held-out predictions is right, or is withheld with its reason."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats
from scipy.special import log_expit, logsumexp, softmax
from support import Linear, validate

import pymc_priorcv as pcv
from pymc_priorcv.engine.methods.integrating import Integrating
from pymc_priorcv.numerics.censoring import WeightedCrps


def lifetimes(mean, observed, upper):
    with pm.Model() as model:
        latent = pm.Exponential.dist(scale=pm.LogNormal("mean", np.log(mean), 0.01))
        pm.Censored("t", latent, upper=upper, observed=observed)
    return validate(model)


def test_the_weighted_crps_is_that_of_the_uncensored_values():
    rng = np.random.default_rng(0)
    times, bounds = rng.uniform(0, 1, 4000), rng.uniform(0.2, 2, 4000)
    y, is_censored = np.minimum(times, bounds), times > bounds
    found = WeightedCrps(y, is_censored)(rng.uniform(0, 1, (200, 4000)), y, is_censored)
    assert found.mean() == pytest.approx(1 / 6, rel=0.03)


def test_bounds_that_tell_the_outcome_do_not_favour_a_wrong_model():
    rng = np.random.default_rng(1)
    times, ends = rng.exponential(4, 400), rng.exponential(6, 400)
    found = [lifetimes(m, np.minimum(times, ends), np.where(times > ends, ends, np.inf)) for m in (4, 2, 9)]
    true, short, long = (own.scores.loc["t"] for own in found)
    assert true["crps"] < min(short["crps"], long["crps"])
    assert np.isnan(true["rmse"]) and "weighted for censoring" in str(found[0])
    right, wrong = (np.abs(own.plot("calibration").lines[0].get_ydata()).max() for own in found[:2])
    assert right < 0.05 < 0.12 < wrong


def test_angles_have_only_an_elpd():
    with pm.Model() as model:
        pm.VonMises("y", np.pi, pm.LogNormal("k", 2, 1), observed=[3.0, -3.0, 2.8, -2.9, 3.1])
    found = validate(model)
    assert found.scores.loc["y", ["rmse", "mae", "crps", "coverage"]].isna().all()
    assert "its values are angles" in str(found)


def test_rare_counts_keep_their_rmse_and_certain_zeros_do_not_count():
    y, exposure = np.zeros(300, int), np.repeat([1.0, 0.0], 150)
    y[:9] = 1
    with pm.Model() as model:
        pm.Poisson("y", exposure * pm.Gamma("rate", 1, 1), observed=y)
    scores, without = validate(model).scores.loc["y"], (10 - y[:150]) / 150
    assert scores["rmse"] == pytest.approx(np.sqrt(np.mean((y[:150] - without) ** 2)), rel=0.02)
    assert "150 values that could have been no other" in scores["note"]


def test_a_draw_that_fails_costs_only_the_scores(tmp_path):
    with pm.Model() as model:
        counts = pm.Poisson.dist(np.array([1e-6, 2, 2, 2]) * pm.LogNormal("rate", 0, 0.5))
        pm.Truncated("y", counts, lower=1, observed=[1, 2, 3, 1])
    found = validate(model)
    found.save(tmp_path / "found.nc")
    assert "could not be drawn" in str(found) and str(pcv.load(tmp_path / "found.nc")) == str(found)


def test_a_held_out_stretch_of_a_joint_term_is_drawn_jointly():
    kernel = 0.9 ** np.abs(np.subtract.outer(*[np.arange(12)] * 2))
    with pm.Model() as model:
        pm.MvNormal("y", pm.Normal("level", 0, 0.5) * np.ones(12), kernel, observed=np.sin(np.arange(12) / 3))
    draws = validate(model, groups=np.arange(12) // 4).predictions(8000)["y"].to_numpy().reshape(-1, 12)
    exact = np.linalg.inv(np.linalg.inv(kernel + 0.25)[8:, 8:])
    np.testing.assert_allclose(np.cov(draws[:, 8:].T), exact, atol=0.04)


def test_a_held_out_stretch_of_a_series_is_simulated_forward():
    y = np.random.default_rng(0).normal(size=12).cumsum()
    with pm.Model() as model:
        drift = pm.Normal("drift", 0, 0.001)
        pm.GaussianRandomWalk("y", drift, 1, init_dist=pm.Normal.dist(0, 1), observed=y)
    draws = validate(model, groups=np.arange(12) // 4).predictions(4000)["y"].to_numpy().reshape(-1, 12)
    np.testing.assert_allclose(np.cov(draws[:, 8:].T), np.minimum.outer(*[np.arange(1, 5)] * 2), rtol=0.12)


def test_the_only_event_in_its_arm():
    y, a = np.arange(60) < 1, np.linspace(-150, 5, 20001)
    with pm.Model() as model:
        pm.Bernoulli("y", logit_p=pm.Normal("a", 0, 25), observed=y)
    without = stats.norm.logpdf(a, 0, 25) + 59 * log_expit(-a)
    found = validate(model)
    assert found.table["reliable"].all()
    assert found.table["elpd"].iloc[0] == pytest.approx(
        logsumexp(without + log_expit(a)) - logsumexp(without), abs=0.15
    )
    assert found.influence["mean"].iloc[0] == pytest.approx(softmax(without) @ a, abs=2)


@pytest.mark.slow
def test_a_route_that_raises_is_passed_over(monkeypatch):
    monkeypatch.setattr(Integrating, "score", lambda *_: 1 / 0)
    y = np.array([0.3, -0.4, 1.1, 0.6])
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("m", 0, 1), 1, observed=y)
    found = validate(model, draws=400, chains=2, tune=150)
    np.testing.assert_allclose(found.table["elpd"], stats.norm.logpdf(y, (y.sum() - y) / 4, 1.25**0.5), atol=0.05)
    assert any("ZeroDivisionError" in note for note in found.notes)


@pytest.mark.slow
def test_a_rate_with_no_event_and_a_parameter_that_checks_itself():
    with pm.Model() as model:
        share = pm.logprob.utils.CheckParameterValue("0 < share", can_be_replaced_by_ninf=False)
        rate = pm.Gamma("rate", 1, 2)
        pm.Poisson("y", 0.01 * share(rate, pt.all(rate > 0)), observed=np.zeros(5, int))
    check = pcv.check_priors(model, random_seed=1, progressbar=False)
    assert check.conclusions.loc["rate", "mean"] == pytest.approx(1 / 2.05, abs=0.03)


@pytest.mark.parametrize(
    ("family", "parameters", "zeros", "mean"),
    [
        (pm.ZeroInflatedPoisson, {"mu": 2}, 0.3 + 0.7 * np.exp(-2), 1.4),
        (pm.HurdlePoisson, {"mu": 0.5}, 0.3, 0.7 * 0.5 / (1 - np.exp(-0.5))),
        (pm.HurdleNegativeBinomial, {"mu": 2, "alpha": 1}, 0.3, 0.7 * 3),
        (pm.HurdleGamma, {"alpha": 3, "beta": 2}, 0.3, 1.05),
    ],
)
def test_mixtures_are_drawn_in_batches(family, parameters, zeros, mean, monkeypatch, no_sampling):
    monkeypatch.setattr("pymc_priorcv.model.density.replicates._point_by_point", None)
    with pm.Model() as model:
        family("y", psi=pm.Beta("psi", 7e4, 3e4), **parameters, observed=[0, 1, 2, 0, 1, 3])
    draws = validate(model).predictions(4000)["y"].values
    assert [(draws == 0).mean(), draws.mean()] == pytest.approx([zeros, mean], rel=0.04)


def test_the_printed_influence_is_the_largest_of_the_table(no_sampling):
    X = np.random.default_rng(0).normal(size=(30, 6))
    truth = Linear(X, X[:, 3] * np.where(np.arange(30) == 11, 6, 0), 1.0)
    found = validate(truth.model, truth.fit())
    text = str(found)
    most = found.influence.loc[found.influence["shift"].abs().idxmax()]
    assert f"{most['quantity']} moves most without {most['unit']!r}, by {most['shift']:+.2f} sd" in text
    assert str(found) == text
