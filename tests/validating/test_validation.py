"""cross_validate, against closed forms. The user's fits are drawn exactly, so that few tests wait for a sampler."""

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from scipy import stats
from scipy.special import expit, logsumexp, softmax
from support import DATA, EffectPerCount, Linear, as_fit, regression, regression_data, sweep, validate

import pymc_priorcv as pcv
from pymc_priorcv.core import policy
from pymc_priorcv.upstream import compat


def with_outlier():
    X, y = regression_data(25, 10)
    return Linear(X, y + 8 * (np.arange(25) == 3), 1)


GROUP = np.arange(48) % 6


def in_groups():
    rng = np.random.default_rng(0)
    y = rng.normal(0, 1.5, 6)[GROUP] + rng.normal(0, 0.5, 48)
    return Linear(np.c_[np.ones(48), np.eye(6)[GROUP]], y, np.append(3, np.full(6, 1.5)), 0.5)


@pytest.mark.parametrize("given", [True, False], ids=["from a fit", "alone"])
def test_an_outlier_of_high_leverage_needs_no_fit(given, no_sampling):
    case = with_outlier()
    found = validate(case.model, case.fit() if given else None)
    case.assert_held_out(found, np.arange(25), nats=1e-6)
    assert set(found.table["how"]) == {"normal parameters integrated" if given else "integration"}
    most = found.influence.loc[found.influence["shift"].abs().idxmax()]
    assert f"{most['quantity']} moves most without {most['unit']!r}, by {most['shift']:+.2f} sd" in str(found)


@pytest.mark.parametrize("method", ["auto", pytest.param("reweight", marks=pytest.mark.slow)])
def test_a_new_group_has_the_spread_between_groups(method):
    case = in_groups()
    case.assert_held_out(validate(case.model, case.fit(), groups=GROUP, method=method), GROUP, nats=0.4)


@pytest.mark.parametrize("given", [True, pytest.param(False, marks=pytest.mark.slow)], ids=["from a fit", "alone"])
def test_an_effect_for_each_count_is_drawn_again(given):
    case = EffectPerCount(0)
    found = validate(case.model, case.fit() if given else None, max_fits=0 if given else None)
    assert found.table["elpd"].sum() == pytest.approx(case.elpd(), abs=0.1) and found.table["reliable"].all()
    assert set(found.table["how"]) == {"own parameters integrated"}
    effects, terms, masses = case._masses(0.5, 1)
    levels = softmax(masses[:, None] - terms, axis=0)
    np.testing.assert_allclose(found.influence["mean"], case.LEVELS @ levels, atol=0.02)
    below = levels.T @ effects @ stats.poisson.cdf(12, np.exp(case.LOG_RATES))
    np.testing.assert_allclose((found.predictions(4000)["y"] <= 12).mean(["chain", "draw"]), below, atol=0.04)


def test_a_rough_unit_is_integrated_even_if_the_total_is_too_imprecise_for_that(no_sampling, monkeypatch):
    monkeypatch.setattr(policy, "INTEGRATION_ERROR", -1)
    monkeypatch.setattr(policy, "UNIT_ERROR_WANTED", 0.005)
    case = EffectPerCount(0, nu=np.inf, first=300)
    found = validate(case.model, case.fit())
    assert list(found.table["how"]) == ["integration"] + 11 * ["own parameters integrated"]
    effects, terms, masses = case._masses(0.5, 1)
    exact = logsumexp(masses) - logsumexp(masses[:, None] - terms, axis=0)
    np.testing.assert_allclose(found.table["elpd"], exact, atol=0.03)
    assert list(np.isnan(found.elpd().pareto_k.to_numpy())) == [True] + 11 * [False]
    levels = softmax(masses[:, None] - terms, axis=0)
    np.testing.assert_allclose(found.influence["mean"], case.LEVELS @ levels, atol=0.02)
    below = levels.T @ effects @ stats.poisson.cdf(12, np.exp(case.LOG_RATES))
    np.testing.assert_allclose((found.predictions(4000)["y"] <= 12).mean(["chain", "draw"]), below, atol=0.04)


def test_sound_weights_agree_with_arviz(no_sampling):
    case = Linear(*regression_data(80), 5)
    fit = case.fit()
    found = validate(case.model, fit)
    terms = stats.norm.logpdf(case.y, fit["posterior"]["b"].to_numpy().reshape(-1, 3) @ case.X.T)
    groups = {"posterior": compat.group(fit, "posterior"), "log_likelihood": compat.group(as_fit(y=terms), "posterior")}
    theirs, ours = az.loo(compat.container(groups), pointwise=True, reff=1), found.elpd()
    assert set(found.table["how"]) == {"importance sampling"} and not ours.warning
    # Ours is Hill's estimate, by which the units were judged. It is never negative, and is the less noisy.
    assert ours.pareto_k.max() < 0.5 and np.abs(ours.pareto_k.values - theirs.pareto_k.values.clip(0)).mean() < 0.1
    assert (
        float(ours.pareto_k.max()) == pytest.approx(float(theirs.pareto_k.max()), abs=0.2)
        and ours.pareto_k.max() > 0.15
    )
    assert az.compare({"ours": ours, "theirs": theirs})["elpd_diff"].abs().max() < 0.15
    assert "Pareto k" in str(ours)


def test_unreliable_units_are_named_and_never_passed_on_in_silence(no_sampling):
    X, y = regression_data(40)
    case = Linear(np.c_[X, np.arange(40) == 7], y, 5)
    with pytest.warns(pcv.PriorSelectionWarning, match=r"1 of 40 scores cannot be trusted \(y\[7\]\)"):
        found = pcv.cross_validate(case.model, case.fit(), method="reweight", max_fits=0, progressbar=False)
    assert list(found.table.index[~found.table["reliable"]]) == ["y[7]"]
    with pytest.warns(pcv.PriorSelectionWarning, match="neither can a comparison"):
        assert found.elpd().warning
    with pytest.warns(pcv.PriorSelectionWarning, match="1 prediction could not"):
        assert found.predictions()["y"].isnull().all(["chain", "draw"]).to_numpy().nonzero()[0].tolist() == [7]
    with pytest.warns(pcv.PriorSelectionWarning, match="cannot be trusted"):
        assert not found.scores["reliable"].item()
    assert set(found.influence["unit"][found.influence["mean"].isna()]) == {"y[7]"}


def test_scores_and_their_errors_by_group():
    case = in_groups()
    row = validate(case.model, groups=GROUP).scores.loc["y"]
    mean, sd = np.empty((2, 48))
    for group in range(6):
        mean[group == GROUP], covariance = case.predictive(group != GROUP, group == GROUP)
        sd[group == GROUP] = np.sqrt(covariance.diagonal())
    z = (case.y - mean) / sd
    crps = sd * (z * (2 * stats.norm.cdf(z) - 1) + 2 * stats.norm.pdf(z) - np.pi**-0.5)
    for name, losses in {"mae": np.abs(case.y - mean), "crps": crps}.items():
        by_group = np.bincount(GROUP, losses - losses.mean())
        assert row[[name, f"{name}_se"]].tolist() == pytest.approx([losses.mean(), np.linalg.norm(by_group) / 48], 0.08)
    assert row["rmse"] == pytest.approx(np.sqrt(np.mean((case.y - mean) ** 2)), rel=0.04)
    assert row["coverage"] == pytest.approx(np.mean(np.abs(z) < 1.645), abs=0.05) and np.isnan(row["brier"])


def test_binary_data_get_a_brier_score():
    x = np.linspace(-2, 2, 40)
    y = np.random.default_rng(0).random(40) < expit(2 * x)
    with pm.Model() as model:
        pm.Bernoulli("y", logit_p=pm.Normal("b", 0, 2) * x, observed=y)
    b = np.linspace(-5, 10, 1500)
    chances = expit(b[:, None] * x)
    terms = np.log(np.where(y, chances, 1 - chances))
    held_out = (softmax((terms.sum(1) - b**2 / 8)[:, None] - terms, axis=0) * chances).sum(0)
    found = validate(model)
    assert found.scores.loc["y", "brier"] == pytest.approx(np.mean((held_out - y) ** 2), abs=0.004)
    assert found.predictions()["y"].dtype.kind == "i"
    assert found.plot("calibration").get_ylabel() == "share of ones" and found.plot().patches


def test_a_mean_that_does_not_exist_gets_no_rmse():
    with pm.Model() as model:
        pm.Cauchy("y", pm.Normal("m", 0, 5), 1, observed=regression_data()[1])
    row = validate(model).scores.loc["y"]
    assert row[["rmse", "mae"]].isna().all() and row["coverage"] == 1


@pytest.mark.parametrize("horizon", [1, 3])
def test_a_forecast_sees_no_future(horizon):
    y = np.random.default_rng(0).normal(size=20).cumsum()
    case = Linear(np.tri(20), y, 1, 0.3)
    found = validate(case.model, cv=pcv.future(11, horizon, step=horizon))
    draws = found.predictions(4000)["y"].stack(sample=["chain", "draw"])
    assert draws[:11].isnull().all() and list(found.table.index) == [f"y[{t}]" for t in range(11, 20)]
    for t in range(11, 20):
        [mean], [[variance]] = case.predictive(slice(t - (t - 11) % horizon), [t])
        assert found.table["elpd"][f"y[{t}]"] == pytest.approx(stats.norm.logpdf(y[t], mean, variance**0.5), abs=1e-6)
        assert [draws[t].mean(), draws[t].std()] == pytest.approx([mean, variance**0.5], abs=0.1 * variance**0.5)


def test_folds_from_a_fit_have_honest_errors(no_sampling):
    case = Linear(*regression_data(100, 2), 5)
    folds = [(np.flatnonzero(np.arange(100) % 10 != k), np.arange(k, 100, 10)) for k in range(10)]
    table, exact = validate(case.model, case.fit(), cv=folds, max_fits=0).table, np.empty(100)
    for train, test in folds:
        mean, covariance = case.predictive(train, test)
        exact[test] = stats.norm.logpdf(case.y[test], mean, np.sqrt(covariance.diagonal()))
    assert table["reliable"].all() and 0.3 < np.sqrt(np.mean(((table["elpd"] - exact) / table["mcse"]) ** 2)) < 2


def test_a_step_of_an_observed_series_is_drawn_given_its_past():
    y = np.random.default_rng(0).normal(size=30).cumsum()
    with pm.Model() as model:
        pm.AR("y", rho=pm.Normal("rho", 0, 1, shape=1), sigma=1, init_dist=pm.Normal.dist(0, 5), observed=y)
    draws = validate(model, cv=pcv.future(20)).predictions(4000)["y"]
    for t in range(20, 30):
        [mean], [[variance]] = Linear(y[:-1, None], y[1:], 1).predictive(slice(t - 1), [t - 1])
        assert [draws[..., t].mean(), draws[..., t].std()] == pytest.approx([mean, variance**0.5], abs=0.1)


@pytest.mark.parametrize("options", [{}, {"groups": np.arange(12) // 3}, {"cv": pcv.future(6, 2, 2)}], ids=str)
def test_an_entry_of_a_joint_term_is_drawn_given_those_in_training(options):
    y, places = np.sin(np.arange(12)), np.arange(12)
    K = np.exp(-np.abs(places - places[:, None]) / 3)
    with pm.Model() as model:
        pm.MvNormal("y", pm.Normal("m", 0, 2) * np.ones(12), K, observed=y)
    draws, whole = validate(model, **options).predictions(4000)["y"], K + 4
    for t in range(6, 12):
        kept = places < t - t % 2 if "cv" in options else places // 3 != t // 3 if options else places != t
        weights = np.linalg.solve(whole[np.ix_(kept, kept)], whole[kept, t])
        exact = [weights @ y[kept], np.sqrt(whole[t, t] - weights @ whole[kept, t])]
        assert [draws[..., t].mean(), draws[..., t].std()] == pytest.approx(exact, abs=0.07)


@pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
def test_predictions_have_the_models_own_shapes_and_labels(tmp_path):
    coords = {"day": pd.date_range("2024-03-01", periods=6, tz="Europe/Oslo"), "a/b": ["<i>", "$x$", "z"]}
    counts = np.random.default_rng(0).multinomial(9, [0.2, 0.3, 0.5], 6)
    with pm.Model(coords=coords) as model:
        m = pm.Normal("m")
        seen = pm.Normal("seen", m, 0.01 + np.arange(6), observed=np.arange(6.0) - 1, dims="day")
        pm.Censored("follows", pm.Normal.dist(100 * seen, 1), -1e4, 1e4, observed=100.0 * np.arange(-1, 5), dims="day")
        pm.Multinomial("counts", 9, pm.math.softmax(m * np.arange(3)), observed=counts, dims=("day", "a/b"))
        pm.Normal("gaps", m + 50 * np.arange(6), observed=np.array([0, np.nan, 100, 150, 200, 250]), dims="day")
    found = validate(model)
    draws = found.predictions()
    assert draws["counts"].dims == ("chain", "draw", "day", "a/b") and (draws["counts"].sum("a/b") == 9).all()
    assert draws.indexes["day"].equals(coords["day"])
    np.testing.assert_allclose(draws["follows"].mean(["chain", "draw"]), 100 * np.arange(-1, 5), atol=0.2)
    np.testing.assert_allclose(draws["gaps"].mean(["chain", "draw"]), [-1, np.nan, 99, 149, 199, 249], atol=0.2)
    assert found.scores["elpd"].sum() == pytest.approx(found.table["elpd"].sum())

    found.save(tmp_path / "held_out.nc")
    loaded = pcv.load(tmp_path / "held_out.nc")
    for name in ("table", "scores", "influence"):
        pd.testing.assert_frame_equal(getattr(loaded, name), getattr(found, name), check_exact=True)
    xr.testing.assert_equal(loaded.predictions(), draws)
    assert loaded.predictions(7).sizes["draw"] == 7
    assert str(loaded) == str(found) and "<i>" not in loaded._repr_html_()
    for kind in ("predictions", "calibration", "scores", "influence"):
        np.ravel(loaded.plot(kind))[0].figure.canvas.draw()


def test_the_plot_of_scores_allows_for_the_size_of_a_group():
    found = validate(in_groups().model, groups=np.minimum(GROUP, 2))
    assert found.table["observations"].tolist() == [8, 8, 32]
    np.testing.assert_allclose(found.plot("scores").lines[0].get_ydata(), found.table["elpd"] / [8, 8, 32])


def test_a_likelihood_that_cannot_be_drawn_still_has_its_elpd():
    y = regression_data()[1]
    with pm.Model() as model:
        pm.CustomDist("y", pm.Normal("m"), logp=lambda y, m: pm.logp(pm.Normal.dist(m), y), observed=y)
    found = validate(model)
    exact = validate(Linear(np.ones((30, 1)), y, 1).model).scores.loc["y"]
    assert found.scores.loc["y", "elpd"] == pytest.approx(exact["elpd"]) and np.isnan(found.scores.loc["y", "rmse"])
    with pytest.warns(pcv.PriorSelectionWarning, match="30 predictions could not be drawn"):
        found.predictions()


@pytest.mark.parametrize("criterion", ["loo", "waicr"])
def test_a_swept_prior_gives_the_same_object(criterion):
    case = with_outlier()
    swept = sweep(regression(case.X, case.y), {"beta.sigma": [0.3, 1]}, criterion=criterion, method="auto")
    pd.testing.assert_frame_equal(swept.validation(1).table, validate(case.model).table, atol=1e-8)


def test_bad_requests(monkeypatch):
    case = with_outlier()
    with pytest.raises(ValueError, match="idata"):
        validate(Linear(case.X, -case.y, 1).model, case.fit())
    found = validate(case.model)
    with pytest.raises(ValueError, match="Pass draws=2000000 or fewer"):
        found.predictions(10**7)
    with pytest.raises(ValueError, match="Unknown kind of plot"):
        found.plot("pit")
    monkeypatch.setattr(policy, "MAX_INFLUENCE", 100)
    with pytest.raises(ValueError, match="Name fewer quantities"):
        _ = found.influence


def test_a_call_with_no_time_says_that_nothing_was_computed(tmp_path):
    found = validate(with_outlier().model, method="reweight", max_time=1e-9)
    assert set(found.table["how"]) == {"not computed"} and not found.table["reliable"].any()
    assert "Partial:" in str(found)
    found.save(tmp_path / "stopped.nc")
    assert pcv.load(tmp_path / "stopped.nc").influence["mean"].isna().all()


@pytest.mark.filterwarnings("ignore:The `pymc.dims` module is experimental")
def test_a_model_with_named_dimensions_has_its_noise():
    import pymc.dims as pmd

    y = np.random.default_rng(0).normal(size=(3, 4))
    with pm.Model(coords={"g": range(3), "t": range(4)}) as model:
        pmd.Normal(
            "y", pmd.Normal("a", 0, 1, dims="g"), 1, observed=pmd.as_xtensor(y, dims=("g", "t")), dims=("g", "t")
        )
    np.testing.assert_allclose(validate(model).predictions(4000)["y"].std(["chain", "draw"]), 1.25**0.5, rtol=0.06)


@pytest.mark.slow
def test_a_step_with_a_bound_is_not_drawn_as_a_normal():
    y = np.array([3, 2.5, 2.8, 3.4, 2.9, 3.1])

    def logp(value, rate):
        return pm.logp(pm.TruncatedNormal.dist(rate * pm.math.concatenate([[3.0], value[:-1]]), 2, lower=0), value)

    with pm.Model() as model:
        pm.CustomDist("y", pm.Normal("rate"), logp=logp, observed=y)
    with pytest.warns(pcv.PriorSelectionWarning, match="6 predictions could not be drawn"):
        validate(model).predictions()


def test_own_parameters_are_integrated_beside_a_normal_one_that_does_not_help():
    y, levels, logs = np.array([0, 2, 9, 40, 3, 150]), np.linspace(-4, 8, 121), np.linspace(-12, 12, 1201)
    with pm.Model() as model:
        pm.Poisson("y", pm.LogNormal("rate", pm.Normal("level", 2, 1), 1.5, shape=6), observed=y)
    joint = 0.02 * stats.norm.pdf(logs, levels[:, None, None], 1.5) * stats.poisson.pmf(y[:, None], np.exp(logs))
    held_out, rng = joint.sum(2), np.random.default_rng(0)
    masses = softmax(np.log(held_out).sum(1) + stats.norm.logpdf(levels, 2))
    chosen = rng.choice(121, 4000, p=masses)
    places = (joint.cumsum(2)[chosen] < (held_out[chosen] * rng.random((4000, 6)))[..., None]).sum(2)
    jitter = rng.uniform(-0.5, 0.5, (4000, 7))
    fit = as_fit(level=levels[chosen] + 0.1 * jitter[:, 0], rate=np.exp(logs[places] + 0.02 * jitter[:, 1:]))
    table = validate(model, fit, max_fits=0).table
    assert table["reliable"].all()
    np.testing.assert_allclose(table["elpd"], -np.log(masses @ (1 / held_out)), atol=0.06)


def test_a_potential_has_scores_and_no_draws(tmp_path):
    y = regression_data()[1]
    with pm.Model() as model:
        pm.Potential("y", pm.logp(pm.Normal.dist(pm.Normal("m")), y))
    validate(model, var_names=["y"]).save(tmp_path / "potential.nc")
    loaded = pcv.load(tmp_path / "potential.nc")
    exact = validate(Linear(np.ones((30, 1)), y, 1).model).table["elpd"].sum()
    assert loaded.scores.loc["y", "elpd"] == pytest.approx(exact)
    with pytest.raises(ValueError, match="has no predictions"):
        loaded.predictions()


def test_a_validation_of_format_1_opens():
    """It was saved from ``validate(in_groups().model, groups=GROUP)``."""
    case = in_groups()
    loaded = pcv.load(DATA / "validation1.nc")
    case.assert_held_out(loaded, GROUP, nats=1e-6, draws=1000)
    assert "6 groups" in str(loaded) and loaded.scores["crps"].item() > 0
