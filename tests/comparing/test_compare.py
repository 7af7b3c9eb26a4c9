"""compare, back_transform and forecasts by horizon, against the closed forms of Gaussian regressions."""

import pickle

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import stats
from scipy.optimize import minimize_scalar
from support import DATA, FULL, as_fit, quietly

import pymc_priorcv as pcv

RNG = np.random.default_rng(3)
X = np.c_[np.ones(48), RNG.normal(size=(48, 2))]
Y = X @ [0.5, 0.6, 0.5] + RNG.normal(size=48)
PEOPLE = np.array([f"p{number}" for number in range(48)])
FIRST, SECOND, BOTH = [0, 1], [0, 2], [0, 1, 2]


def linear(columns, y=Y, order=slice(None), name="y", labels=PEOPLE):
    with pm.Model(coords={"person": labels[order]}) as model:
        mean = X[order][:, columns] @ pm.Normal("b", 0, 2, shape=len(columns))
        pm.Normal(name, mean, 1, observed=y[order], dims="person")
    return model


def exact(columns, y=Y, folds=None):
    """Each observation's log density, given those outside its fold."""
    covariance, result = 4 * X[:, columns] @ X[:, columns].T + np.eye(48), np.full(48, np.nan)
    for train, test in folds or [(np.arange(48) != i, [i]) for i in range(48)]:
        slope = np.linalg.solve(covariance[np.ix_(train, train)], covariance[np.ix_(train, test)])
        variance = (covariance[np.ix_(test, test)] - covariance[np.ix_(test, train)] @ slope).diagonal()
        result[test] = stats.norm.logpdf(y[test], y[train] @ slope, np.sqrt(variance))
    return result


def compare(models, **options):
    return quietly(pcv.compare, models, **FULL | {"method": "auto"} | options)


def validate(model, *args, **options):
    return quietly(pcv.cross_validate, model, *args, **FULL | {"method": "auto"} | options)


@pytest.fixture(scope="module")
def three():
    return compare(
        {"<b>one": linear(FIRST), "other": linear(SECOND, order=Y.argsort(), name="z"), "both": linear(BOTH)}
    )


def test_units_are_paired_by_their_labels(three):
    gaps = np.array([exact(FIRST), exact(SECOND)]) - exact(BOTH)
    table, dse = three.table.loc[["<b>one", "other"]], gaps.std(axis=1) * 48**0.5
    assert three.table.index[0] == "both"
    np.testing.assert_allclose(table[["elpd_diff", "dse"]], np.c_[gaps.sum(axis=1), dse], rtol=1e-5)
    np.testing.assert_allclose(table["p_worse"], stats.norm.cdf(-gaps.sum(axis=1) / dse), atol=1e-4)
    assert table["rmse"].tolist() == [three.validations[name].scores["rmse"].item() for name in table.index]


def test_stacking_weights():
    a, b = np.exp([exact(FIRST), exact(SECOND)])
    best = minimize_scalar(lambda w: -np.log(w * a + (1 - w) * b).sum(), bounds=(0, 1)).x
    found = compare({"a": linear(FIRST), "b": linear(SECOND)})
    assert found.table.loc["a", "weight"] == pytest.approx(best, abs=0.005) and 0.1 < best < 0.9
    assert "leads, but the data cannot tell it from" in str(found)


def test_a_clear_winner_and_the_few_units_that_carry_a_lead():
    strong = Y + X[:, 2]
    assert "both predicts clearly better than one" in str(
        compare({"one": linear(FIRST, strong), "both": linear(BOTH, strong)})
    )
    y = np.where(np.arange(48) == 7, 12, Y)
    with pm.Model(coords={"person": PEOPLE}) as robust:
        pm.StudentT("y", nu=4, mu=X @ pm.Normal("b", 0, 2, shape=3), observed=y, dims="person")
    found = compare({"normal": linear(BOTH, y), "robust": robust})
    gaps = found.validations["robust"].table["elpd"] - found.validations["normal"].table["elpd"]
    assert "comes from y[p7]. On the other 47" in str(found) and f"by {abs(gaps.drop('y[p7]').sum()):.1f}" in str(found)


def test_by_takes_what_groups_takes(three):
    side, gaps = np.where(X[:, 1] > 0, "high", "low"), exact(SECOND) - exact(BOTH)
    for labels in (side, list(side), pd.Series(side, PEOPLE)[::-1], pd.Series(side)):
        row = three.by(labels).loc[("high", "other")]
        assert row[["elpd_diff", "dse"]].tolist() == pytest.approx(
            [gaps[side == "high"].sum(), gaps[side == "high"].std() * row["units"] ** 0.5]
        )
    assert len(three.by("person")) == 3 * 48
    with pytest.raises(ValueError, match="each of the 48"):
        three.by(side[1:])


def test_groups_are_not_split():
    groups = np.arange(48) // 4
    found = compare({"a": linear(FIRST), "b": linear(SECOND)}, groups=groups)
    by_name = {group: group % 2 for group in reversed(range(12))}
    assert found.by(groups % 2).equals(found.by(by_name)) and found.by(by_name).equals(found.by(pd.Series(by_name)))
    with pytest.raises(ValueError, match="which group is which"):
        found.by(np.arange(12) % 2)
    with pytest.raises(ValueError, match="several labels"):
        found.by(np.arange(48) % 2)


def test_models_in_another_order_get_the_same_folds():
    found = compare({"a": linear(FIRST), "b": linear(FIRST, order=Y.argsort())}, cv=4)
    assert found.table["dse"].max() < 1e-6 and found.table["elpd_diff"].min() > -1e-6
    with pytest.raises(ValueError, match="other folds"):
        pcv.compare({"a": validate(linear(FIRST), cv=4), "b": validate(linear(FIRST, order=Y.argsort()), cv=4)})


def counts(family):
    with pm.Model() as model:
        family("y", mu=pm.math.exp(pm.Normal("m")), observed=np.arange(9) % 4)
    return model


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (lambda: linear(FIRST), lambda: linear(FIRST, np.exp(Y)), "other data.*back_transform"),
        (lambda: linear(FIRST), lambda: linear(FIRST, order=slice(47)), "48 units against 47"),
        (lambda: linear(FIRST), lambda: linear(FIRST, labels=np.char.upper(PEOPLE)), "label their units differently"),
        (
            lambda: linear(FIRST, labels=np.arange(48)),
            lambda: linear(FIRST, Y[::-1], labels=np.arange(48)),
            "another order",
        ),
        (lambda: counts(pm.Poisson), lambda: counts(pm.Normal), "'a' gives a probability mass and 'b' a density"),
        (lambda: linear(FIRST), lambda: validate(linear(FIRST), groups=np.arange(48) // 4), "tested differently"),
    ],
)
def test_what_cannot_be_compared_is_refused(first, second, message):
    with pytest.raises(ValueError, match=message):
        compare({"a": first(), "b": second()})


def test_an_unreliable_model_never_wins(no_sampling):
    with pm.Model(coords={"person": PEOPLE}) as saturated:
        pm.Normal("y", pm.Normal("own", 0, 3, shape=48), 0.2, observed=Y, dims="person")
    fit = as_fit(own=np.random.default_rng(0).normal(Y * 25 / (25 + 1 / 9), (25 + 1 / 9) ** -0.5, (4000, 48)))
    hopeful = validate(saturated, fit, method="reweight", max_fits=0)
    found = pcv.compare({"saturated": hopeful, "one": validate(linear(FIRST)), "both": validate(linear(BOTH))})
    assert found.table["elpd"].idxmax() == found.table.index[-1] == "saturated"
    assert found.table.loc["saturated", ["elpd_diff", "weight", "p_worse"]].isna().all()
    assert "saturated is not ranked" in str(found) and "of those that could be judged" in str(found)


def test_a_close_ranking_is_computed_again(monkeypatch, no_sampling):
    monkeypatch.setattr("pymc_priorcv.core.policy.RANKING_ERROR", 0.005)
    covariance = np.linalg.inv(X.T @ X + np.eye(3) / 4)
    fits = [
        as_fit(b=np.random.default_rng(seed).multivariate_normal(covariance @ X.T @ Y, covariance, 4000))
        for seed in (0, 1)
    ]
    models = {"a": (linear(BOTH), fits[0]), "b": (linear(BOTH), fits[1])}
    assert compare(models, max_fits=0).table["mcse"].max() > 0.005
    assert compare(models).table["elpd_diff"].min() == pytest.approx(0, abs=1e-6)


def test_estimates_under_each_model_that_has_them():
    quantities = {"level": lambda draws: draws["b"][..., 0], "third": lambda draws: draws["b"][..., 2]}
    found = compare({"one": linear(FIRST), "both": linear(BOTH)}, quantities=quantities)
    means = found.estimates.set_index(["model", "quantity"])["mean"]
    one, both = (np.linalg.solve(X[:, c].T @ X[:, c] + np.eye(len(c)) / 4, X[:, c].T @ Y) for c in (FIRST, BOTH))
    assert means.to_dict() == pytest.approx(
        {("both", "level"): both[0], ("both", "third"): both[2], ("one", "level"): one[0]}, abs=0.003
    )
    assert "level runs from" in str(found)
    only = compare({"one": linear(FIRST), "both": linear(BOTH)}, quantities={"third": quantities["third"]})
    assert only.estimates[["model", "quantity"]].values.tolist() == [["both", "third"]]
    strong = {"one": linear(FIRST, Y + X[:, 2]), "both": linear(BOTH, Y + X[:, 2])}
    text = str(compare(strong, quantities=quantities))
    assert "under one (a clearly worse model)" in text and "both (a clearly" not in text
    with pytest.raises(ValueError, match="Unknown quantity"):
        compare({"one": linear(FIRST), "both": linear(BOTH)}, quantities=["c"])


def test_a_comparison_is_shown_and_kept(three, tmp_path):
    three.save(tmp_path / "models.nc")
    text = three.report(tmp_path / "models.html")
    assert "<b>one" not in (tmp_path / "models.html").read_text("utf-8") + three._repr_html_()
    for copy in (pcv.load(tmp_path / "models.nc"), pickle.loads(pickle.dumps(three))):
        assert copy.table.equals(three.table) and copy.estimates.equals(three.estimates) and copy.report() == text
        assert copy.by(X[:, 1] > 0).equals(three.by(X[:, 1] > 0))
    np.testing.assert_allclose(three.plot().lines[0].get_xdata().astype(float), three.table["elpd_diff"])
    assert three.plot("units").lines[0].get_ydata()[-1] == pytest.approx(three.table["elpd_diff"].iloc[1])
    assert len(three.plot(by=X[:, 1] > 0).get_yticklabels()) == 2


def test_validations_of_version_1_are_compared():
    old = pcv.load(DATA / "validation1.nc")
    assert pcv.compare({"a": old, "b": pcv.load(DATA / "validation1.nc")}).table["elpd_diff"].tolist() == [0, 0]


@pytest.mark.parametrize(
    ("function", "log_slopes"), [(np.exp, Y), (lambda z: 5 - 1000 * z, np.log(1000))], ids=["log", "decreasing"]
)
def test_a_back_transform_gives_the_datas_own_units(function, log_slopes):
    found = validate(linear(BOTH), back_transform=function)
    np.testing.assert_allclose(found.table["elpd"], exact(BOTH) - log_slopes, atol=1e-6)
    plain = validate(linear(BOTH)).predictions(400)["y"]
    np.testing.assert_allclose(found.predictions(400)["y"], function(plain))
    assert found.scores["mae"].item() == pytest.approx(
        np.abs(function(plain.values).mean((0, 1)) - function(Y)).mean(), rel=0.1
    )
    assert "own units" in str(found)


def test_a_log_model_equals_a_lognormal_one_even_under_censoring():
    upper, models = np.quantile(Y, 0.8), {}
    for name, family, function in (("normal", pm.Normal, np.asarray), ("lognormal", pm.LogNormal, np.exp)):
        with pm.Model() as models[name]:
            latent = family.dist(pm.Normal("m"), 1)
            pm.Censored("y", latent, lower=None, upper=function(upper), observed=function(np.minimum(Y, upper)))
    table = compare(models, back_transform={"normal": np.exp}).table
    assert table["elpd_diff"].min() == pytest.approx(0, abs=0.02)


@pytest.mark.parametrize(
    ("function", "message"), [(np.square, "monotone"), (np.log, "monotone"), ("exp", "a function")]
)
def test_a_bad_back_transform_is_refused(function, message):
    with pytest.raises((ValueError, TypeError), match=message):
        validate(linear(BOTH), back_transform=function)


def test_the_scale_of_a_marketing_mix_is_undone():
    sales, scales = 3000 + 500 * Y.reshape(24, 2) * [1, 2], np.array([4000.0, 6000.0])
    models = {}
    for name in ("scaled", "raw"):
        with pm.Model(coords={"date": range(24), "geo": ["n", "s"]}) as models[name]:
            level = pm.Normal("level", 0.6, 1)
            if name == "raw":
                pm.Normal("y", level * scales, 0.2 * scales, observed=sales, dims=("date", "geo"))
                continue
            scaled = pm.Data("target_data", sales, dims=("date", "geo")) / pm.Data("target_scale", scales, dims="geo")
            pm.Normal("y", level, 0.2, observed=scaled, dims=("date", "geo"))
    table = compare(models).table
    assert table["elpd_diff"].min() == pytest.approx(0, abs=1e-4) and table["rmse"].min() > 500


def test_forecasts_start_at_a_date_and_are_scored_by_how_far_they_look():
    dates = pd.date_range("2024-01-01", periods=48, freq="W", tz="Europe/Rome")
    model = linear(BOTH, labels=dates)
    found = validate(model, cv=pcv.future(str(dates[30].date()), horizon=3, step=6))
    assert found.table.equals(validate(model, cv=pcv.future(30, horizon=3, step=6)).table)
    folds = [(np.arange(origin), np.arange(origin, origin + 3)) for origin in (30, 36, 42)]
    by_step = exact(BOTH, folds=folds)[30:].reshape(3, 6)[:, :3]
    np.testing.assert_allclose(found.horizons["elpd"], by_step.mean(axis=0), atol=1e-6)
    assert found.horizons["crps"].mean() == pytest.approx(found.scores["crps"].item()) and "at 3 steps" in str(found)
    with pytest.raises(ValueError, match="start is a date"):
        validate(linear(BOTH, labels=np.arange(48)), cv=pcv.future("2024-06-01"))
