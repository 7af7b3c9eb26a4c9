"""check_priors: which priors it finds, what it measures, and what it advises."""

import numpy as np
import pymc as pm
import pytest
from scipy import stats
from support import FULL, gaussian, quietly, regression_data, sweep

import pymc_priorcv as pcv
from pymc_priorcv.checking.audit import chosen_priors
from pymc_priorcv.engine.points.lattices import precision
from pymc_priorcv.model.editing.source import Source

X, Y = regression_data(60)
GROUP = np.arange(60) % 6


def check(*args, **options):
    return quietly(pcv.check_priors, *args, **{"method": "auto"} | options)


def three(scales, centre=0, design=X, y=Y):
    with pm.Model() as model:
        weights = [pm.Normal(name, centre * (name == "a"), scale) for name, scale in zip("abc", scales)]
        pm.Normal("y", design @ pm.math.stack(weights), observed=y)
    return model


def posterior(scales):
    covariance = np.linalg.inv(X.T @ X + np.diag(1 / np.square(scales)))
    return covariance @ X.T @ Y, np.sqrt(np.diag(covariance))


@pytest.mark.slow
@pytest.mark.parametrize("method", ["integrate", "reweight"])
def test_shift_and_gain_are_exact(method):
    scales = np.array([0.05, 5, 5])
    found = check(three(scales), method=method, **FULL)
    (mean, sd), within = posterior(scales), 1e-3 if method == "integrate" else 0.1
    for i, key in enumerate(("a.sigma", "b.sigma", "c.sigma")):
        shift = max(np.abs((posterior(scales * f ** np.eye(3)[i])[0] - mean) / sd).max() for f in (0.5, 2))
        assert found.table.loc[key, "shift"] == pytest.approx(shift, rel=within, abs=within / 50)
    losses = [
        gaussian(Y, X * np.square([s, 5, 5]) @ X.T + np.eye(60))[0] for s in (0.05, found["a.sigma"].best["a.sigma"])
    ]
    assert found.table.index[0] == "a.sigma" and list(found.table["finding"]) == ["conflict", "harmless", "harmless"]
    assert found.table["gain"].iloc[0] == pytest.approx(losses[0] - losses[1], rel=within)
    assert pcv.hyperparameters(found["a.sigma"].best_model)["b.sigma"] == 5


def test_each_kind_of_finding():
    assert check(three([0.3, 5, 5], centre=3)).table["finding"].iloc[0] == "conflict"
    rare = np.c_[np.arange(60) < 2, X[:, 1:]]
    assert (
        check(three([0.7, 5, 5], design=rare, y=np.where(rare[:, 0], 1.5, Y))).table["finding"].iloc[0] == "sensitive"
    )
    design = np.random.default_rng(0).normal(size=(60, 30))
    with pm.Model() as wide:
        pm.Normal("y", design @ pm.Normal("beta", 0, 100, shape=30), observed=Y)
    found = check(wide)
    assert found.table["finding"].item() == "change" and found["beta.sigma"].best["beta.sigma"] < 0.2
    assert found["beta.sigma"]._view.name(found["beta.sigma"]._view.best) in found.table["advice"].item()


@pytest.mark.slow
def test_the_users_fit_serves_harmless_priors_and_a_cap_withholds(monkeypatch):
    models = [three([5, 5, 5]), three([0.05, 5, 5])]
    fits = [sweep(model, {"b.sigma": [5]}, method="auto", **FULL).idata(0) for model in models]
    monkeypatch.setattr("pymc_priorcv.engine.sampling.nuts.sample", None)
    found = check(models[0], fits[0], method="reweight", **FULL)
    assert "with 0 fits" in str(found) and set(found.table["finding"]) == {"harmless"}
    capped = check(models[1], fits[1], max_fits=0, **FULL).table
    assert (
        capped.index[0] == "a.sigma" and np.isnan(capped["shift"].iloc[0]) and capped["finding"].iloc[0] != "harmless"
    )


def test_it_finds_the_priors_that_a_person_chose():
    with pm.Model() as model:
        sigma, flat = pm.Exponential("sigma", 1), pm.Flat("flat")
        centred = pm.Normal("centred", 0, pm.HalfCauchy("spread", 1), shape=6)
        chol = pm.LKJCholeskyCov("chol", n=2, eta=2, sd_dist=pm.HalfNormal.dist(1, shape=2))[0]
        effects = pm.Normal("z", shape=(6, 2)) @ chol.T
        walk = (pm.Normal("steps", shape=60) * pm.HalfNormal("drift", tau=100)).cumsum()
        curve = pm.Normal("unit", 0, 1) * pm.math.exp(-pm.Gamma("decay", 4, 4) * X[:, 1] ** 2)
        slope = pm.Normal("slope", 0, 2 * sigma) * pm.Uniform("box", 1, 2)
        mean = flat + centred[GROUP] + effects[GROUP, 0] + (effects[GROUP, 1] + slope) * X[:, 0] + walk + curve
        pm.Normal("y", mean, sigma, observed=Y)
    coverage = chosen_priors(Source(model).keys, None)
    keys = {"sigma.lam", "spread.beta", "chol.eta", "chol.sd_dist.sigma", "drift.sigma", "unit.sigma", "decay.sigma"}
    assert {scale.key for scale in coverage.scales} == keys | {"slope.sigma"}
    assert set(coverage.untested) == {"flat"} and coverage.bounded == ["box"]
    assert coverage.indirect == {"centred": ["spread"], "z": ["chol"], "steps": ["drift"]}


@pytest.mark.slow
def test_a_correlation_prior_a_multiple_of_the_noise_and_a_flat_prior():
    with pm.Model() as model:
        chol = pm.LKJCholeskyCov("chol", n=2, eta=4, sd_dist=pm.LogNormal.dist(0, 0.2, shape=2))[0]
        pm.Normal("y", X[:, :2] @ (chol @ pm.Normal("z", shape=2)) + pm.Flat("m"), observed=Y)
    found = check(model, max_fits=0)
    assert {1, 4, 16} <= set(found["chol.eta"].table["chol.eta"])
    assert found.table["shift"].notna().all() and "m (a flat prior has no scale)" in str(found)

    def build(factor=0.1):
        with pm.Model() as model:
            sigma = pm.HalfNormal("sigma", 3)
            pm.Normal("y", X @ pm.Normal("beta", 0, factor * sigma, shape=3), sigma, observed=Y)
        return model

    along = check(build)["beta.sigma"].table
    direct = sweep(build, {"factor": 0.1 * along["beta.sigma"]}, method="auto").table
    np.testing.assert_allclose(60 * along["loo"], 60 * direct["loo"], atol=0.01)


@pytest.mark.parametrize(
    ("prior", "key", "doubled"),
    [
        (lambda: pm.Gamma("p", 8, 16), "p.sigma", stats.gamma(2, scale=0.25)),
        (lambda: pm.InverseGamma("p", 10, 4.5), "p.sigma", stats.invgamma(4, scale=1.5)),
        (lambda: pm.Beta("p", 8, 12), "p.nu", stats.beta(2, 3)),
        (lambda: pm.Dirichlet("p", [8, 12])[0], "p.a", stats.beta(2, 3)),
    ],
    ids=["gamma", "inverse gamma", "beta", "dirichlet"],
)
def test_scales_vary_about_a_fixed_centre(prior, key, doubled):
    with pm.Model() as model:
        pm.Normal("y", prior() + pm.Normal("m", 0, 0.1), observed=Y[:10] + 0.5)
    result = check(model, quantities={"p": lambda d: d["p"][..., 0] if d["p"].ndim > 2 else d["p"]})[key]
    p = np.linspace(1e-4, 12, 200_000)
    mass = doubled.pdf(p) * stats.norm.pdf(Y[:10].mean() + 0.5, p, np.sqrt(0.11))
    row = result._view.find("current")
    row = list(result._view.data["prior"].to_numpy()).index(result._view.data["prior"][row]) + 1
    assert result.estimates["mean"][row] == pytest.approx(mass @ p / mass.sum(), abs=0.003)


def test_groups_folds_views_and_refusals():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("<b>$a$", 0, 0.02) * X[:, 0], observed=Y)
    assert "on 6 groups" in str(check(model, groups=GROUP))
    found = check(model, cv=pcv.future(30))
    assert "30 forecasts" in str(found) and "<b>" not in found._repr_html_() and "&lt;b&gt;" in found._repr_html_()
    left, _ = found.plot()
    left.figure.canvas.draw()
    assert left.patches[0].get_width() == found.table["shift"].item()
    with pytest.raises(KeyError, match="Unknown key"):
        found["other"]
    with pm.Model() as flat:
        pm.Normal("y", pm.Flat("m"), observed=Y)
    found = check(flat)
    assert found.table.empty and "m (a flat prior has no scale)" in str(found)
    assert found.conclusions.loc["m", ["mean", "prior_share"]].tolist() == pytest.approx([Y.mean(), 0], abs=1e-3)


@pytest.mark.slow
def test_a_range_that_grows_keeps_the_estimates_that_it_had(monkeypatch, no_sampling):
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("level", 0, 10), pm.HalfNormal("sigma", 0.05), observed=Y)
    before = quietly(pcv.check_priors, model, method="auto")

    # Only the first round's lattices settle.
    def unsettled(lattices, weights):
        keys = {key for candidate in lattices.problem.contenders for key in candidate.row}
        return np.full((len(weights), len(lattices.lattices)), 2.0 * (keys == {"sigma.sigma"}))

    monkeypatch.setattr(precision, "of_moments", unsettled)
    after = quietly(pcv.check_priors, model, method="auto", max_fits=0)
    assert after["sigma.sigma"].estimates["mean"].isna().any()
    np.testing.assert_allclose(after.table["shift"], before.table["shift"], rtol=0.02, atol=0.01)


@pytest.mark.slow
def test_a_single_count_is_checked_for_its_estimates_alone():
    with pm.Model() as model:
        pm.Binomial("y", 20, pm.Beta("p", 10, 10), observed=15)
    with pytest.raises(ValueError, match="There is one observation"):
        pcv.select_prior(model, {"p.alpha": [1, 2]})
    row = quietly(pcv.check_priors, model, draws=1000).table.loc["p.nu"]
    current, *others = (stats.beta(15 + a, 5 + a) for a in (10, 2.5, 40))
    assert row["shift"] == pytest.approx(max(abs(x.mean() - current.mean()) for x in others) / current.std(), abs=0.15)
    assert row["finding"] == "sensitive" and np.isnan(row["gain"])


def test_a_single_term_is_checked_under_an_improper_prior():
    with pm.Model() as model:
        pm.Flat("unused_level")
        pm.Normal("y", pm.Normal("m", 0, 100), observed=0.3)
        pm.Potential("level", -(model["unused_level"] ** 2))
    row = check(model).table.loc["m.sigma"]
    assert row["finding"] == "harmless" and "one term of the likelihood leaves nothing to predict" in row["advice"]


def standard(name="z", size=6):
    return pm.Normal(name, shape=size)


def regularised_horseshoe():
    tau, local, slab = pm.HalfCauchy("s", 1), pm.HalfCauchy("local", 1, shape=6), pm.InverseGamma("slab", 2, 8)
    return (standard() * tau * local * pm.math.sqrt(slab / (slab + (tau * local) ** 2)))[GROUP]


def gaussian_process():
    kernel = pm.HalfNormal("s") ** 2 * pm.gp.cov.ExpQuad(1, pm.Gamma("length", 4, 4))
    return pm.gp.Latent(cov_func=kernel).prior("f", X[:, :1])


def shared_scale():
    scale = pm.HalfNormal("s")
    return (scale * standard())[GROUP] + (scale * standard("other"))[GROUP] * X[:, 0]


#: The mean of the data, and whether the first standard vector in it is an offset.
MEANS = {
    "log-scale": (lambda: (standard() * pm.math.exp(pm.Normal("s")))[GROUP], True),
    "precision": (lambda: (standard() / pm.math.sqrt(pm.Gamma("s", 2, 2)))[GROUP], True),
    "shared scale": (shared_scale, True),
    "regularised horseshoe": (regularised_horseshoe, True),
    "gaussian process": (gaussian_process, True),
    "decay": (lambda: standard()[GROUP] * pm.math.exp(-pm.HalfNormal("s") * X[:, 0] ** 2), False),
    "two coefficients": (lambda: standard()[GROUP] * pm.Normal("s", 3, 1), False),
    "two numbers": (lambda: standard(size=()) * pm.HalfNormal("s") * X[:, 0], False),
    "fraction": (lambda: standard()[GROUP] * pm.Beta("s", 2, 2), False),
    "threshold": (lambda: pm.HalfNormal("s") * (X[:, 0] - standard()[GROUP]), False),
    "item response": (
        lambda: pm.LogNormal("s", shape=6)[GROUP] * (standard()[GROUP] - standard("ability", 10).repeat(6)),
        False,
    ),
}


@pytest.mark.parametrize("name", MEANS)
def test_an_offset_is_a_variable_whose_scale_another_prior_carries(name):
    mean, is_offset = MEANS[name]
    with pm.Model() as model:
        pm.Normal("y", mean(), pm.HalfNormal("noise"), observed=Y)
    coverage = chosen_priors(Source(model).keys, None)
    varied = {scale.key.partition(".")[0] for scale in coverage.scales}
    assert varied | set(coverage.indirect) == {rv.name for rv in model.free_RVs}
    assert bool(coverage.indirect) == is_offset and varied.isdisjoint(coverage.indirect)
    assert all("s" in carriers for carriers in coverage.indirect.values())


@pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
def test_every_prior_is_accounted_for_whatever_its_name():
    with pm.Model() as model:
        noise, box = pm.HalfNormal("noise"), pm.Uniform("box", 0, 5)
        effects = box * standard() + pm.Normal("centred", 0, box, shape=6) + noise * standard("in_noise_units")
        x = pm.Normal("x", observed=np.where(GROUP, X[:, 0], np.nan))
        bounded = pm.Uniform("bounded", 0, pm.HalfNormal("top"))
        pm.Normal("forecast", pm.Normal("unused"), noise)
        pm.Normal("y", effects[GROUP] + bounded * x + pm.Normal("y_unobserved"), noise, observed=Y)
    coverage = chosen_priors(Source(model).keys, None)
    varied = {scale.key.partition(".")[0] for scale in coverage.scales}
    assert varied == {"noise", "in_noise_units", "top", "y_unobserved", "centred"}
    assert coverage.indirect == {"z": ["box"]} and coverage.bounded == ["box"]
    assert set(coverage.untested) == {"bounded", "forecast", "unused"}
    assert "reaches no data" in coverage.untested["unused"]
    assert "y_unobserved ~" in pcv.describe_priors(model) and "x_unobserved ~" not in pcv.describe_priors(model)


def test_a_prior_that_reaches_no_scored_data_is_called_that():
    with pm.Model() as model:
        pm.Normal("unused")
        pm.Normal("y", pm.Normal("y_unobserved", 0, 10), observed=Y)
        pm.Normal("other", pm.Normal("aside", 0, 10), observed=Y)
    found = check(model, var_names=["y"])
    assert "unused (it reaches no data" in str(found) and set(found.table["finding"]) == {"harmless"}
    row = found.table.loc["aside.sigma"]
    assert np.isnan(row["gain"]) and "reaches no scored data, only 'other'" in row["advice"]
    assert found.table.loc["y_unobserved.sigma", "advice"].startswith("harmless: halving or doubling")
