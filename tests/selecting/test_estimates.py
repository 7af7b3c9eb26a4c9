"""Estimates under each candidate, and the cap on fits, against closed forms and quadrature."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import stats
from scipy.special import log_expit, softmax
from support import DATA, FULL, linear, noted, quietly, regression, regression_data, sweep

import pymc_priorcv as pcv
from pymc_priorcv.core import policy

X, Y = regression_data()
SCALES, N = [0.05, 0.3, 5], stats.norm.logpdf
GRID = {"beta.sigma": SCALES}
ROUTES = pytest.mark.parametrize("method", ["integrate", "reweight"])


def posterior(scale, design=X, y=Y):
    covariance = np.linalg.inv(design.T @ design + np.eye(design.shape[1]) / scale**2)
    return covariance @ design.T @ y, covariance


def of(result, quantity):
    return result.estimates.query("quantity == @quantity and candidate < @result.table.shape[0]")


def assert_matches(got, exact, within=0.1):
    """``exact`` has the mean, sd, interval and probability of being positive, for each candidate."""
    mean, sd, lower, upper, positive = np.transpose(exact)
    for column, want, limit in (("mean", mean, 1), ("sd", sd, 1), ("lower", lower, 2), ("upper", upper, 2)):
        np.testing.assert_array_less(np.abs(got[column] - want) / sd, limit * within, err_msg=column)
    np.testing.assert_allclose(got["p_positive"], positive, atol=within / 4)
    np.testing.assert_array_less(np.abs(got["mean"] - mean), 5 * got["mcse"] + 0.01 * sd)


def summary(dist):
    return dist.mean(), dist.std(), *dist.ppf([0.025, 0.975]), dist.sf(0)


def on_nodes(values, log_mass):
    order = np.argsort(values)
    values, weights = values[order], softmax(log_mass)[order]
    mean, ends = weights @ values, np.interp([0.025, 0.975], np.cumsum(weights) - weights / 2, values)
    return mean, np.sqrt(weights @ (values - mean) ** 2), *ends, weights @ (values > 0)


@ROUTES
def test_parameters_functions_and_deterministics_that_follow_a_key(method):
    with pm.Model(coords={"term": list("abc")}) as model:
        scale = pm.Data("scale", 1.0)
        beta = pm.Normal("beta", 0, scale, dims="term")
        pm.Deterministic("standard", beta[0] / scale)
        pm.Normal("y", X @ beta, observed=Y)
    quantities = {
        "beta": "beta",
        "standard": "standard",
        "ratio": lambda draws: np.exp(draws["beta"].sel(term="a") - draws["beta"].sel(term="b")),
        "twice": lambda draws: 2 * draws["standard"],
    }
    result = sweep(model, {"scale": SCALES}, quantities=quantities, method=method, **FULL)
    statistics = ["mean", "sd", "lower", "upper", "p_positive", "mcse", "p_above"]
    assert list(result.estimates) == ["candidate", "quantity", *statistics]
    moments, contrast = [posterior(s) for s in SCALES], np.array([1, -1, 0])
    assert_matches(of(result, "beta[b]"), [summary(stats.norm(m[1], c[1, 1] ** 0.5)) for m, c in moments])
    for name, factor in (("standard", 1), ("twice", 2)):
        exact = [stats.norm(factor * m[0] / s, factor * c[0, 0] ** 0.5 / s) for (m, c), s in zip(moments, SCALES)]
        assert_matches(of(result, name), list(map(summary, exact)))
    ratios = [stats.lognorm((contrast @ c @ contrast) ** 0.5, scale=np.exp(contrast @ m)) for m, c in moments]
    assert_matches(of(result, "ratio"), list(map(summary, ratios)))


@ROUTES
def test_a_skewed_posterior(method):
    y, b = np.arange(9) > 0, np.linspace(-10, 25, 20001)
    with pm.Model() as model:
        pm.Bernoulli("y", logit_p=pm.Normal("beta"), observed=y)
    result = sweep(model, {"beta.sigma": [1, 3]}, method=method, **FULL)
    exact = [on_nodes(b, N(b, 0, s) + 8 * log_expit(b) + log_expit(-b)) for s in (1, 3)]
    assert_matches(of(result, "beta"), exact, 0.05 if method == "integrate" else 0.1)


def test_an_interval_that_integration_cannot_correct_is_withheld(monkeypatch):
    monkeypatch.setattr("pymc_priorcv.core.policy.REWEIGHTED_VALUES", 0)
    with pm.Model() as model:
        pm.Bernoulli("y", logit_p=pm.Normal("beta", 0, 3), observed=np.ones(9))
        pm.Normal("other", pm.Normal("m"), observed=Y)
    result, b = sweep(model, {"beta.sigma": [3]}, method="integrate"), np.linspace(-10, 25, 20001)
    assert of(result, "beta")["upper"].isna().all() and of(result, "m").notna().all(axis=None)
    exact = on_nodes(b, N(b, 0, 3) + 9 * log_expit(b))[0]
    assert abs(of(result, "beta")["mean"].item() - exact) < 2 * of(result, "beta")["mcse"].item() < 0.4


@pytest.mark.slow
@pytest.mark.parametrize("affordable", [True, False])
def test_a_curved_ridge_among_many_parameters(affordable, monkeypatch):
    """Far from saturation only the product of a curve's height and rate is known."""
    rng = np.random.default_rng(2)
    x = rng.uniform(size=30)
    y = 0.2 * np.tanh(x) + 0.012 * rng.normal(size=30)
    with pm.Model() as model:
        pm.Normal("y", pm.HalfNormal("height", 2) * pm.math.tanh(pm.Gamma("rate", 3, 2) * x), 0.012, observed=y)
        pm.Normal("apart", pm.Normal("level"), pm.HalfNormal("noise", shape=5), observed=rng.normal(size=(20, 5)))
    heights, rates = np.geomspace(0.05, 12, 1500), np.geomspace(0.005, 8, 300)
    curves = np.tanh(rates[:, None] * x)
    logs = (np.outer(heights, curves @ y) - np.outer(heights**2, (curves**2).sum(1)) / 2) / 0.012**2
    weights = softmax(logs + (np.log(heights) - heights**2 / 8)[:, None] + 3 * np.log(rates) - 2 * rates).sum(1)
    mean, upper = weights @ heights, np.interp(0.975, np.cumsum(weights), heights)
    if not affordable:
        monkeypatch.setattr(policy, "MAX_PATCHES", 0)
    found = sweep(model, {"level.sigma": [1]}, method="integrate", quantities=["height"]).estimates.iloc[0]
    if affordable:
        assert abs(found["mean"] - mean) < min(4 * found["mcse"], 0.02 * mean)
        assert found["upper"] == pytest.approx(upper, rel=0.08)
    else:
        assert np.isnan(found["mean"])


def test_an_outer_parameter_and_the_default_quantities():
    group, taus = np.arange(30) % 6, np.geomspace(1e-4, 8, 1500)
    y = Y + group / 2
    with pm.Model() as model:
        effect = pm.HalfNormal("tau") * pm.Normal("z", shape=6)
        pm.Normal("y", pm.Normal("mu", 0, 3) + effect[group], observed=y)
    levels = [stats.multivariate_normal.logpdf(y, cov=9 + t**2 * (group[:, None] == group) + np.eye(30)) for t in taus]
    masses = [levels + N(taus, 0, s) + np.log(taus) for s in (0.3, 1)]
    result = sweep(model, {"tau.sigma": [0.3, 1]}, method="integrate")
    assert set(result.estimates["quantity"]) == {"tau", "mu"}
    assert_matches(of(result, "tau"), [on_nodes(taus, mass) for mass in masses])
    result = sweep(model, {"tau.sigma": [0.3, 1]}, method="integrate", quantities={"large": lambda d: d["tau"] > 0.7})
    errors = of(result, "large")["mean"] - [softmax(mass) @ (taus > 0.7) for mass in masses]
    assert (errors.abs() < 2 * of(result, "large")["mcse"]).all() and errors.abs().max() < 0.1


@ROUTES
def test_what_has_no_mean_or_no_value_is_withheld(method):
    quantities = {"inverse": lambda d: 1 / d["beta"][..., 2], "log": lambda d: np.log(d["beta"][..., 2])}
    result = sweep(regression(X, Y), {"beta.sigma": [0.05, 0.1]}, quantities=quantities, method=method, **FULL)
    assert of(result, "inverse")[["mean", "sd"]].isna().all(axis=None) and of(result, "inverse")["upper"].notna().all()
    assert of(result, "log").iloc[:, 2:].isna().all(axis=None) and noted(result, "Some estimates of 'inverse', 'log'")


@pytest.mark.parametrize(
    ("quantities", "message"),
    [
        ("betta", "Unknown quantity"),
        (["y"], "Unknown quantity"),
        ([], "quantities must be"),
        (lambda d: d["beta"], "quantities must be"),
        ({"q": lambda d: d["gamma"]}, "failed on the posterior"),
        ({"q": lambda d: d["beta"].mean("draw")}, "keeps chain and draw"),
        ({"q": lambda d: d["beta"] - d["beta"].mean("draw")}, "mixes draws"),
    ],
)
def test_bad_quantities_are_refused_before_any_fit(quantities, message, no_sampling):
    with pytest.raises((ValueError, TypeError), match=message):
        sweep(regression(X, Y), GRID, quantities=quantities)


def test_the_verdict_shows_a_conclusion_that_prediction_cannot_decide():
    treated = np.arange(30) < 4
    noise = Y - X @ [0.5, -0.3, 0.1]
    y = np.where(treated, 1.2 + np.resize([1.8, -1.8], 30), noise)
    result = sweep(regression(1.0 * treated[:, None], y, 0.7), {"beta.sigma": [0.01, 0.2, 0.9]}, method="auto")
    means = [posterior(s, 1.0 * treated[:, None], y)[0][0] for s in (0.2, 0.9)]
    assert f"beta[0] moves most, from {means[0]:.2g} to {means[1]:.2g}" in str(result)
    assert "whether the 95% interval of beta[0] covers zero changes" in str(result)


@pytest.mark.slow
def test_estimates_are_saved_and_searched_and_old_files_say_that_they_have_none(tmp_path):
    result = quietly(pcv.optimize_prior, regression(X, Y), {"beta.sigma": (0.02, 5)}, method="auto")
    assert of(result, "beta[0]")["mean"].iloc[0] == pytest.approx(posterior(result.best["beta.sigma"])[0][0])
    result.save(tmp_path / "result.nc")
    pd.testing.assert_frame_equal(pcv.load(tmp_path / "result.nc").estimates, result.estimates)
    with pytest.raises(ValueError, match="format 1"):
        _ = pcv.load(DATA / "format1-pymc6.nc").estimates


def test_paths_of_64_coefficients():
    design, y = regression_data(100, 64)
    result = sweep(regression(design, y, 1), {"beta.sigma": np.geomspace(0.03, 3, 7)}, method="integrate")
    panel = result.plot_paths()
    panel.figure.canvas.draw()
    np.testing.assert_allclose(panel.lines[63].get_ydata()[0], posterior(0.03, design, y)[0][63])
    assert len(panel.texts) == len(panel.collections) == 5
    assert {"current prior", "predicts as well"} <= set(panel.get_legend_handles_labels()[1])


@pytest.mark.slow
def test_max_fits_marks_what_the_fits_do_not_reach(monkeypatch):
    model, grid = regression(X, Y, 5), {"beta.sigma": [0.01, 0.05, 1, 5]}
    exact = linear(X, Y, grid["beta.sigma"])[0]
    assert sweep(model, grid, max_fits=1, **FULL)._view.data.attrs["fits"] == 1
    idata = sweep(model, grid, method="integrate", **FULL).idata("current")
    monkeypatch.setattr("pymc_priorcv.engine.sampling.nuts.sample", None)
    result = sweep(model, grid, idata=idata, max_fits=0, method="auto", **FULL)
    assert list(result.table["reliable"]) == [False, False, True, True] and "with 0 fits" in str(result)
    assert "max_fits=0" in result.diagnostics["problem"][0] and of(result, "beta[0]")["mean"].isna().sum() == 2
    assert np.diff(result.table["elpd_diff"][2:]) == pytest.approx(exact[2] - exact[3], abs=0.02)
    assert sweep(model, grid, max_fits=0, method="auto").table["reliable"].all()
    with pytest.raises(ValueError, match="max_fits=0 needs"):
        sweep(model, grid, max_fits=0)


def test_a_long_run_is_announced(capsys):
    sweep(regression(X, Y), {"beta.sigma": [1, 2, 3, 4]}, method="refit", progressbar=True, **FULL)
    assert "5 fits planned" in capsys.readouterr().err


def test_a_hierarchy_with_a_deterministic_has_every_sd(no_sampling):
    """Its inner parameters are drawn. Without the Deterministic, their marginals have a closed form."""
    rng, school = np.random.default_rng(3), np.repeat(np.arange(8), 10)
    hours = rng.normal(size=80)
    score = 0.5 * hours + rng.normal(0, 0.7, 8)[school] + rng.normal(size=80)
    with pm.Model() as model:
        effect = pm.Deterministic("effect", pm.HalfNormal("tau", 1) * pm.Normal("z", shape=8))
        mean = pm.Normal("intercept", 0, 2) + pm.Normal("slope", 0, 2) * hours + effect[school]
        pm.Normal("score", mean, pm.HalfNormal("sigma", 2), observed=score)
    options = {"grid": {"tau.sigma": np.geomspace(0.03, 2, 15)}, "groups": school, "method": "auto"}
    drawn = quietly(pcv.select_prior, model, **options).estimates
    exact = quietly(pcv.select_prior, model, quantities=["intercept", "slope"], **options).estimates
    assert drawn["sd"].notna().all()
    np.testing.assert_allclose(drawn.loc[drawn["quantity"].isin(exact["quantity"]), "sd"], exact["sd"], rtol=0.08)
