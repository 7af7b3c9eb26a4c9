from inspect import signature

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import stats
from support import assert_exact, gaussian, quietly, regression_data, sweep

import pymc_priorcv as pcv
from pymc_priorcv.model import exports
from pymc_priorcv.model.editing.source import Source
from pymc_priorcv.model.graph.program import building, evaluate

bmb = pytest.importorskip("bambi")
X, Y = regression_data(40, 2)
DATA = pd.DataFrame({"y": Y + 3, "x": X[:, 0] + 5, "z": X[:, 1], "county": np.arange(40) % 5})


@pytest.mark.slow
def test_terms_are_keys_and_scores_are_exact():
    priors = {"sigma": 1.0, "Intercept": bmb.Prior("Normal", mu=0, sigma=5)}
    model = bmb.Model("y ~ x", DATA, priors=priors)
    scale = pcv.hyperparameters(model)["x.sigma"]
    result = sweep(model, {"x.sigma": pcv.times([0.05, 1])})
    centred = X[:, 0] - X[:, 0].mean()
    exact = [gaussian(Y + 3, 25 + (k * scale) ** 2 * np.outer(centred, centred) + np.eye(40))[0] for k in (0.05, 1)]
    assert_exact(result, exact)
    assert not model.built


@pytest.mark.slow
def test_group_scales_go_back_to_bambi():
    model = bmb.Model("y ~ x + z + (1|county)", DATA)
    model.set_alias({"x": "slope"})
    grid = {"1|county.sigma.sigma": [0.2], "x.tau": [4], "z": [pm.Laplace.dist(0, 0.7)], "sigma.nu": [7]}
    result = sweep(model, grid, method="integrate")
    again = bmb.Model("y ~ x + z + (1|county)", DATA, priors=result.bambi_priors)
    again.set_alias({"x": "slope"})
    chosen, rebuilt = pcv.hyperparameters(result.best_model), pcv.hyperparameters(again)
    assert rebuilt == pytest.approx(chosen)
    assert [rebuilt[key] for key in ("1|county_sigma.sigma", "slope.sigma", "z.b")] == pytest.approx([0.2, 0.5, 0.7])
    assert pcv.hyperparameters(model)["1|county_sigma.sigma"] != 0.2
    with pytest.raises(TypeError, match=r"'1\|county.sigma.sigma'"):
        sweep(model, {"1|county.sigma": [1, 2]})


@pytest.mark.slow
def test_a_fitted_glmm_goes_both_ways():
    data = DATA.assign(won=Y + DATA["county"] / 3 > 0.3, kind=list("abcd") * 10, week=np.arange(40)[::-1] // 4)
    priors = {"1|county": bmb.Prior("Normal", mu=0, sigma=bmb.Prior("HalfNormal", sigma=1))}
    model = bmb.Model("won ~ x + kind + (1|county)", data, family="bernoulli", priors=priors)
    trace = model.fit(draws=1000, chains=2, cores=1, target_accept=0.95, random_seed=1, progressbar=False)
    assert "1|county_offset" not in trace.posterior
    grid = {"x.sigma": pcv.times([1]), "Intercept.sigma": pcv.times([1])}
    theirs = trace.posterior["Intercept"]
    for options in ({"max_fits": 0}, {"method": "integrate"}):
        result = sweep(model, grid, idata=trace, **options)
        assert "with 0 fits" in str(result) or "no sampling" in str(result)
        ours = result.estimates.query("quantity == 'Intercept'")["mean"].item()
        assert abs(ours - theirs.mean()) < 0.15 * theirs.std()

    best, chosen = result.best_idata, result.best_model
    chances = best.posterior["p"].mean(("chain", "draw")).to_numpy()
    np.testing.assert_allclose(
        model.predict(best, data=data, inplace=False).posterior["p"].mean(("chain", "draw")), chances
    )
    again = pm.compute_deterministics(
        best.posterior.to_dataset(), model=chosen, progressbar=False, compile_kwargs={"mode": "FAST_COMPILE"}
    )
    np.testing.assert_allclose(again["p"].mean(("chain", "draw")), chances)
    assert pcv.hyperparameters(chosen).keys() == pcv.hyperparameters(model).keys()
    assert "with 0 fits" in str(sweep(model, grid, idata=best, max_fits=0))

    found = quietly(pcv.check_priors, model, trace, groups="county", method="integrate")
    assert set(found.table.index) == {"Intercept.sigma", "x.sigma", "kind.sigma", "1|county_sigma.sigma"}
    by_name, by_value = (sweep(model, grid, cv=pcv.future(7, time=t), method="auto") for t in ("week", data["week"]))
    pd.testing.assert_frame_equal(by_name.table, by_value.table)
    with pytest.raises(ValueError, match="Did you mean 'county'"):
        sweep(model, grid, groups="country")


def test_an_unsupported_version_is_named(monkeypatch):
    monkeypatch.setattr(bmb, "__version__", "0.17.2")
    with pytest.raises(ValueError, match="Bambi 0.17.2 is not supported"):
        pcv.hyperparameters(bmb.Model("y ~ x", DATA))


def log_prior(model, name):
    return evaluate([pm.logp(model[name], np.array([0.3, 0.8]))])[0]


@pytest.mark.parametrize(
    ("prior", "key", "value", "truth"),
    [
        (bmb.Prior("Gamma", alpha=4, beta=2), "mu", 1, stats.gamma(1)),
        (bmb.Prior("Gamma", mu=2, sigma=1), "alpha", 3, stats.gamma(3, scale=0.5)),
        (bmb.Prior("InverseGamma", mu=1, sigma=1), "beta", 4, stats.invgamma(3, scale=4)),
        (bmb.Prior("Exponential", lam=2), "scale", 3, stats.expon(scale=3)),
        (bmb.Prior("Wald", mu=2, phi=2), "lam", 1, stats.invgauss(2)),
        (bmb.Prior("Own", dist=lambda name, a, **_: pm.HalfNormal(name, 2 * a), a=1), "sigma", 3, stats.halfnorm(0, 3)),
    ],
)
def test_any_parametrisation_rebuilds_as_the_chosen_prior(prior, key, value, truth):
    data = pd.DataFrame({"y": regression_data(400)[1]})
    model = bmb.Model("y ~ 1", data, priors={"sigma": prior})
    result = sweep(model, {f"sigma.{key}": [value]}, criterion="waicr")
    model.set_priors({"Intercept": bmb.Prior("Normal", mu=50, sigma=1)})
    again = bmb.Model("y ~ 1", data, priors=result.bambi_priors)
    again.build()
    np.testing.assert_allclose(log_prior(again.backend.model, "sigma"), truth.logpdf([0.3, 0.8]), rtol=1e-6)
    assert pcv.hyperparameters(again) == pytest.approx(pcv.hyperparameters(result.best_model))


@pytest.mark.slow
def test_a_prior_with_its_own_dist_is_scored_as_that():
    def own(name, scale, dims, shape=None):
        return pm.Cauchy(name, 0, scale, dims=dims, shape=shape)

    result = sweep(bmb.Model("y ~ x", DATA), {"x": [bmb.Prior("Normal", dist=own, scale=3)]}, criterion="waicr")
    np.testing.assert_allclose(log_prior(result.model(0), "x"), stats.cauchy.logpdf([0.3, 0.8], 0, 3))
    assert result.table["x"][0] == "Cauchy(alpha=0, beta=3)"


def exported(model, key, value):
    """``bambi_priors`` for one value of a key, with no scoring."""
    source = Source(model)
    target = source.keys.target(key)
    with building():
        chosen = source.keys.edit({key: np.asarray(value)})[0]
        return exports.bambi_priors(chosen, {(target.variable.name, target.path): value}, source.bambi)


@pytest.mark.slow
@pytest.mark.skipif("drop_first" not in signature(pm.gp.HSGP).parameters, reason="Bambi cannot build one on this PyMC")
def test_an_hsgp_term_is_rebuilt_as_it_was_scored_or_refused():
    def model(options="", priors=None):
        return bmb.Model(f"y ~ z + hsgp(x, m=4, c=1.5{options})", DATA, priors=priors)

    original = model()
    with pytest.raises(ValueError, match="Write scale=True"):
        exported(original, "hsgp(x, m=4, c=1.5)_sigma.lam", 0.2)
    assert original.parameters["mu"].terms["hsgp(x, m=4, c=1.5)"].hsgp is None
    # A term that is left alone keeps Bambi's own priors, and with them its scaled predictors.
    assert set(exported(original, "z.sigma", 0.2)) == {"Intercept", "z", "sigma"}
    key = "hsgp(x, m=4, c=1.5, scale=True)_sigma.lam"
    again = model(", scale=True", exported(model(", scale=True"), key, 0.2))
    assert pcv.hyperparameters(again)[key] == pytest.approx(0.2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("formulas", "family", "key"),
    [
        (("y ~ x", "sigma ~ z"), "gaussian", "sigma_z.sigma"),
        (("kind ~ x",), "categorical", "Intercept.sigma"),
        (("kind ~ x",), "categorical", "x.sigma"),
        (("kind ~ x",), "cumulative", "threshold.sigma"),
        (("y ~ kind + (x|county)",), "t", "x|county_sigma.sigma"),
    ],
)
def test_other_terms_and_families_are_rebuilt(formulas, family, key):
    data = DATA.assign(kind=pd.Categorical(list("abcd") * 10, ordered=True))
    model = bmb.Model(bmb.Formula(*formulas), data, family=family)
    again = bmb.Model(bmb.Formula(*formulas), data, family=family, priors=exported(model, key, 0.37))
    rebuilt = pcv.hyperparameters(again)
    for name, value in (pcv.hyperparameters(model) | {key: 0.37}).items():
        if name == key or not name.startswith(key.removesuffix("sigma")):
            np.testing.assert_allclose(rebuilt[name], value)


def test_a_column_of_dates_exposes_a_wrong_time_and_a_missing_one():
    months = pd.date_range("2020-01-01", periods=40, freq="MS")
    model = bmb.Model("y ~ z", DATA.assign(date=months, month=months.month, step=np.arange(40)))
    wrong = quietly(pcv.cross_validate, model, cv=pcv.future(6, time="month"), method="auto")
    assert "pass time='date'" in str(wrong)
    right = quietly(pcv.cross_validate, model, cv=pcv.future(30, time="step"), method="auto")
    assert "Warning" not in str(right) and right.plot().get_xlabel() == "time"
    assert "the column 'date' holds dates" in str(quietly(pcv.cross_validate, model, method="auto"))
