import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from scipy import stats
from support import (
    FULL,
    QUICK,
    assert_exact,
    gaussian,
    linear,
    noted,
    quadrature,
    regression,
    regression_data,
    slides_cv,
    slides_dic,
    slides_log_normalizer,
    slides_log_z,
    slides_model,
    sweep,
)

import pymc_priorcv as pcv
from pymc_priorcv.__main__ import stock_returns
from pymc_priorcv.core import policy
from pymc_priorcv.core.policy import MAX_ANCHORS, MAX_EXTRA
from pymc_priorcv.engine.sampling import nuts
from pymc_priorcv.upstream import compat

X, Y = regression_data()
SCALES = [0.1, 0.3, 1, 5]


def test_loo_and_free_energy_are_exact(ridge):
    result, X, y, scales = ridge
    loo, free_energy = linear(X, y, scales)
    assert_exact(result, loo)
    assert loo[np.argmax(result.table["elpd_diff"])] - loo.min() < 0.005
    assert result.diagnostics["fits"].sum() <= MAX_ANCHORS + MAX_EXTRA
    errors = result.diagnostics["free_energy_mcse"]
    assert errors.max() < 0.1
    np.testing.assert_array_less(np.abs(result.table["free_energy"] - free_energy), 5 * errors)


def test_dse_is_the_paired_error(ridge):
    result, X, y, scales = ridge

    def pointwise(scale):
        precision = np.linalg.inv(scale**2 * X @ X.T + np.eye(len(y)))
        return stats.norm.logpdf(precision @ y / np.diag(precision), scale=np.diag(precision) ** -0.5)

    exact = [np.std(pointwise(s) - pointwise(result.best["beta.sigma"])) * np.sqrt(len(y)) for s in scales]
    np.testing.assert_allclose(result.table["dse"], exact, rtol=0.1)


@pytest.mark.slow
def test_mcse_is_honest_over_seeds():
    exact, scores = linear(X, Y, SCALES)[0], []
    for seed in range(20):
        table = sweep(regression(X, Y), {"beta.sigma": SCALES}, random_seed=seed, **FULL).table
        best = table["elpd_diff"].argmax()
        scores += list(((-table["elpd_diff"] - exact + exact[best]) / table["mcse"]).drop(best))
    assert 0.45 < np.sqrt(np.mean(np.square(scores))) < 1.5


@pytest.mark.slow
def test_mcse_stays_tight_with_many_anchors_and_leave_out_fits():
    returns = stock_returns()
    X, y, scales = returns.drop(columns="MSFT").to_numpy(), 2 * returns["MSFT"].to_numpy(), np.geomspace(0.02, 10, 20)
    for seed in (1, 2):
        result = sweep(regression(X, y), {"beta.sigma": scales}, random_seed=seed, **FULL)
        assert_exact(result, linear(X, y, scales)[0])
        assert (result.table["mcse"] < 0.15 - 0.02 * result.table["elpd_diff"]).all()


@pytest.mark.slow
def test_contenders_do_not_rest_on_a_few_draws():
    """Near-collinear predictors: the loss is flat up to the widest prior, whose posterior is far wider."""
    rng, scales = np.random.default_rng(0), np.geomspace(0.2, 10, 15)
    X = rng.normal(size=(60, 4))
    X[:, 3] = X[:, 2] + 0.15 * X[:, 3]
    y = X @ [0.5, -0.3, -2, 2] + rng.normal(size=60)
    for seed in (1, 2, 3):
        result = sweep(regression(X, y), {"beta.sigma": scales}, random_seed=seed, **FULL)
        assert_exact(result, linear(X, y, scales)[0])
        assert not (result.diagnostics["pareto_k"][result.table["elpd_diff"] > -0.5] > 0).any()


@pytest.mark.slow
def test_further_fits_sharpen_a_close_contest(monkeypatch):
    (X, y), scales = regression_data(20, 8), np.geomspace(0.15, 0.6, 7)

    def typical_error():
        results = [sweep(regression(X, y), {"beta.sigma": scales}, random_seed=seed, **FULL) for seed in (1, 2, 3)]
        return np.mean([result.table["mcse"] for result in results])

    with_further_fits = typical_error()
    monkeypatch.setattr(policy, "MAX_EXTRA", 0)
    assert with_further_fits < 0.9 * typical_error()


def test_pareto_smoothing_cuts_the_error_of_heavy_tailed_leave_out_weights(no_sampling):
    """Each unit has an effect of its own, so its weights have k = 0.66. The draws are exact, and so is p(yᵢ)."""
    rng, scale, units = np.random.default_rng(0), 1.4, 300
    y, shrinkage = 0.5 * rng.normal(size=units), scale**2 / (1 + scale**2)
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("effect", 0, scale, shape=units), 1, observed=y)
    draws = rng.normal(shrinkage * y, np.sqrt(shrinkage), (2, 500, units))
    idata = compat.container({"posterior": xr.Dataset({"effect": (("chain", "draw", "unit"), draws)})})
    exact = -stats.norm.logpdf(y, 0, np.hypot(1, scale))

    def typical_error(criterion):
        result = sweep(model, {"effect.sigma": [scale]}, idata=idata, max_fits=0, criterion=criterion)
        return np.sqrt(np.mean(np.square(result._view.data["pointwise"].to_numpy()[0] - exact)))

    assert typical_error("loo") < 0.065 < typical_error("iscv")


def test_agreement_with_arviz(ridge):
    result = ridge[0]
    idata, row = result.best_idata, result.table.loc[result.table["elpd_diff"].idxmax()]
    tolerance = 5 * np.sqrt(2 * 3 / 2000)
    theirs = az.loo(idata)
    assert abs(30 * row["loo"] + (theirs.elpd if compat.ARVIZ_1 else theirs.elpd_loo)) < tolerance
    if not compat.ARVIZ_1:
        assert abs(30 * row["waic"] + az.waic(idata).elpd_waic) < tolerance
    beta = idata.posterior["beta"].values
    np.testing.assert_allclose(idata.log_likelihood["y"], stats.norm.logpdf(Y, beta @ X.T), rtol=1e-7)


@pytest.mark.slow
def test_reweighting_agrees_with_refitting_which_compiles_once(monkeypatch):
    compiled, original = [], nuts._compile
    monkeypatch.setattr(nuts, "_compile", lambda *args: compiled.append(1) or original(*args))
    nuts._COMPILED.clear()
    refit, reweight = (sweep(regression(X, Y), {"beta.sigma": SCALES}, method=m, **FULL) for m in ("refit", "reweight"))
    assert len(compiled) == 1
    assert (refit.diagnostics["fits"] == 1).all()
    assert_exact(refit, linear(X, Y, SCALES)[0])
    error = np.hypot(refit.table["mcse"], reweight.table["mcse"])
    assert (np.abs(refit.table["elpd_diff"] - reweight.table["elpd_diff"]) <= 5 * error).all()


def test_the_same_seed_gives_the_same_table():
    grid = {"beta.sigma": [0.3, 1]}
    first, second, other = (sweep(regression(X, Y), grid, random_seed=seed, **FULL).table for seed in (3, 3, 4))
    pd.testing.assert_frame_equal(first, second, check_exact=True)
    assert not first.equals(other)


@pytest.mark.parametrize("criterion", ["iscv", "dic", "free_energy", "generalization"])
def test_the_improper_example(criterion):
    x, mus, test = Y[:25] + 1, [0, 1, 2], np.linspace(-1, 3, 9)
    exact = {
        "iscv": lambda mu: slides_cv(x, mu),
        "dic": lambda mu: slides_dic(x, mu),
        "free_energy": lambda mu: slides_log_normalizer({"mu": mu}) - slides_log_z(x, mu),
        "generalization": lambda mu: sum(slides_log_z(x, mu) - slides_log_z(np.r_[x, t], mu) for t in test),
    }[criterion]
    options = {"criterion": criterion, "holdout": {"x": test}, "log_normalizer": slides_log_normalizer, **FULL}
    assert_exact(sweep(slides_model(x), {"mu": mus}, **options), [exact(mu) for mu in mus], criterion)


def test_improper_priors_have_no_free_energy():
    options = {"include": ["free_energy"], **FULL}
    result = sweep(slides_model(Y[:25] + 1), {"mu": [-1, 1]}, **options)
    assert result.table["free_energy"].isna().all()
    assert noted(result, "free_energy is NaN")
    partly = sweep(slides_model(Y[:25] + 1), {"mu": [-1, 1]}, log_normalizer=slides_log_normalizer, **options)
    assert list(partly.table["free_energy"].isna()) == [True, False]


@pytest.mark.slow
def test_free_energy_under_a_restricting_transform():
    y, nodes = np.array([[-0.5, 0.8], [0.1, 0.2], [-1.0, 0.4]]), np.linspace(-6, 6, 500)

    def build(mean):
        with pm.Model() as model:
            x = pm.Normal("x", mean, 1, shape=2, transform=pm.distributions.transforms.ordered, initval=[-1, 1])
            pm.Normal("y", x, 1, observed=y)
        return model

    pairs = np.array([(a, b) for a in nodes for b in nodes if a < b])
    priors = [stats.norm.logpdf(pairs, 0, s).sum(1) for s in (0.5, 1)]
    exact = quadrature(priors, stats.norm.logpdf(y[None], pairs[:, None]).reshape(len(pairs), -1))[1]
    assert_exact(sweep(build(0), {"x.sigma": [0.5, 1]}, criterion="free_energy"), exact, "free_energy")
    with pytest.raises(ValueError, match="restricts its support"):
        sweep(build([0, 1]), {"x.sigma": [0.5, 1]}, criterion="free_energy")


def test_a_very_tight_prior_does_not_win():
    scales = [1e-5, 1e-3, 0.4, 10]
    result = sweep(regression(X, Y), {"beta.sigma": scales}, criterion="free_energy", **FULL)
    loo, free_energy = linear(X, Y, scales)
    assert_exact(result, free_energy, "free_energy")
    given = result.table["loo"].notna()
    assert given[:3].all()
    np.testing.assert_allclose(30 * result.table["loo"][given], loo[given], atol=0.2)
    assert result.best == {"beta.sigma": 0.4}


@pytest.mark.slow
def test_a_large_grid_is_as_exact():
    scales = np.geomspace(0.05, 10, 300)
    result = sweep(regression(X, Y), {"beta.sigma": scales}, **FULL)
    assert_exact(result, linear(X, Y, scales)[0])
    assert len(result.compare()) == 20


def test_the_paths_for_large_data_are_as_exact(monkeypatch):
    """No cached log-likelihood, and a first fit that starts at the MLE."""
    for name in ("KEPT_VALUES", "START_AT_MLE"):
        monkeypatch.setattr(f"pymc_priorcv.core.policy.{name}", 0)
    assert_exact(sweep(regression(X, Y), {"beta.sigma": SCALES}, **FULL), linear(X, Y, SCALES)[0])


@pytest.mark.slow
def test_a_hyperparameter_in_the_likelihood():
    scales = [0.1, 0.4, 2]
    with pm.Model() as model:
        pm.Normal("y", X @ (pm.Data("scale", 1) * pm.Normal("z", shape=3)), 1, observed=Y)
    result = sweep(model, {"scale": scales}, method="reweight")
    assert_exact(result, linear(X, Y, scales)[0])
    assert noted(result, "reach the likelihood")
    assert result.table["waicr"].isna().all()


@pytest.mark.slow
def test_a_hyperparameter_that_moves_the_support():
    nodes, uppers, y = np.linspace(-1, 3, 4001), [0.3, 1, 3], Y[:12] + 1
    with pm.Model() as model:
        pm.Normal("y", pm.Uniform("m", -1, 1), 1, observed=y)
    priors = [np.where(nodes <= upper, 0, -np.inf) for upper in uppers]
    assert_exact(sweep(model, {"m.upper": uppers}), quadrature(priors, stats.norm.logpdf(y, nodes[:, None]))[0])


@pytest.mark.slow
def test_an_outlier_is_repaired_or_named():
    x, mus = np.r_[Y[:24], 14.0], [-1, 0, 1]
    result = sweep(slides_model(x), {"mu": mus}, **FULL)
    assert noted(result, "repaired by fits without y[24]")
    assert_exact(result, [slides_cv(x, mu) for mu in mus], within=0.6, level=1.5)
    with pytest.warns(pcv.PriorSelectionWarning) as caught:
        unrepaired = pcv.select_prior(slides_model(x), {"mu": mus}, max_refits=0, method="reweight", **QUICK | FULL)
    assert any("y[24]" in str(w.message) for w in caught)
    assert not unrepaired.table["reliable"].any()
    assert unrepaired.table["mcse"].isna().all()
    with pytest.raises(ValueError, match="No candidate is reliable"):
        _ = unrepaired.best


@pytest.mark.slow
def test_groups_with_their_own_effect():
    rng, group, scales = np.random.default_rng(2), np.repeat(np.arange(6), 15), [0.5, 1, 2]
    y = rng.normal(size=6)[group] + rng.normal(size=90)
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("m", 0, 2) + pm.Normal("a", 0, 1, shape=6)[group], 1, observed=y)
    result = sweep(model, {"a.sigma": scales}, groups=np.array(list("abcdef"))[group], **FULL)
    exact = [gaussian(y, 4 + s**2 * (group[:, None] == group) + np.eye(90), group)[0] for s in scales]
    assert_exact(result, exact, within=0.5, level=1)
    assert noted(result, "repaired")


@pytest.mark.slow
def test_a_bad_posterior_is_never_trusted():
    with pm.Model() as model:
        x = pm.Normal("x", 0, 3)
        pm.Normal("y", x**2, 0.05, observed=1 + 0.05 * Y[:10])
    result = sweep(model, {"x.sigma": [2, 3]}, chains=12, draws=100, tune=100)
    assert not result.table["reliable"].any()
    assert "chains disagree" in str(result)


@pytest.mark.slow
def test_the_users_fit_is_reused_after_a_check(ridge):
    model = regression(X, Y)
    idata = pm.sample(model=model, nuts_sampler="nutpie", chains=2, random_seed=1, progressbar=False)
    grid = {"beta.sigma": [3, 5]}
    result = sweep(model, grid, idata=idata)
    assert "with 0 fits" in str(result)
    assert_exact(result, linear(X, Y, [3, 5])[0])
    with pytest.raises(ValueError, match="another prior"):
        sweep(regression(X, Y, 2), grid, idata=idata)
    with pytest.raises(ValueError, match="other values of 'y'"):
        sweep(regression(X, Y + 1), grid, idata=idata)
    with pytest.raises(ValueError, match="has shape"):
        sweep(regression(X[:, :2], Y), grid, idata=idata)

    bare = compat.container({"posterior": compat.group(idata, "posterior")})
    assert "with 0 fits" in str(sweep(model, grid, idata=bare))
    with pytest.raises(ValueError, match="another prior"):
        sweep(regression(X, Y, 0.2), grid, idata=bare)


def test_one_progress_bar_and_no_logs(capfd, caplog):
    sweep(regression(X, Y), {"beta.sigma": [0.3, 1]}, progressbar=True, **FULL)
    out, err = capfd.readouterr()
    assert (out, err.count("Fits"), len(err.strip().splitlines()), caplog.text) == ("", 1, 1, "")


@pytest.mark.slow
@pytest.mark.skipif(not compat.PYMC_6, reason="its limits were measured on the draws of PyMC 6")
def test_antithetic_points_and_control_variates_each_cut_the_error():
    """Without control variates the level is off by 0.05 nats, and without antithetic points a gap by 0.0002."""
    X, y = regression_data(400)
    scales, exact = [0.5, 1, 5], []
    for scale in scales:
        precision = np.linalg.inv(scale**2 * X @ X.T + np.eye(400))
        exact.append(-stats.norm.logpdf(precision @ y / np.diag(precision), scale=np.diag(precision) ** -0.5).sum())
    options = FULL | {"max_fits": 1}
    tables = [sweep(regression(X, y), {"beta.sigma": scales}, random_seed=seed, **options).table for seed in range(8)]
    errors = np.array([400 * table["iscv"] - exact for table in tables])
    assert np.sqrt(np.mean(np.square(errors))) < 0.005
    assert np.sqrt(np.mean(np.square(np.diff(errors)))) < 0.00013
