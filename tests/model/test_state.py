"""What comes in is checked and copied, and what goes out is what was scored."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
import xarray as xr
from scipy import stats
from support import noted, quietly, regression, regression_data, sweep

import pymc_priorcv as pcv
from pymc_priorcv.model.graph.program import evaluate
from pymc_priorcv.numerics.invariance import is_invariant
from pymc_priorcv.upstream import compat

X, Y = regression_data(100)


def mean_of(model, beta):
    mean = model.replace_rvs_by_values([model["mean"]])[0]
    return mean.eval({model.rvs_to_values[model["beta"]]: beta}, mode="FAST_COMPILE")


@pytest.mark.parametrize("function", [False, True])
def test_later_changes_do_not_reach_a_result(function):
    x, y, shift = X.copy(), Y.copy(), pytensor.shared(0.0)

    def build(scale=5.0):
        with pm.Model() as model:
            beta = pm.Normal("beta", 0, pm.Data("scale", scale), shape=3)
            mean = pm.Deterministic("mean", pt.constant(x) @ beta * pm.Data("gain", 1.0) + shift)
            pm.Normal("y", mean, 1, observed=pm.Data("data", y))
        return model

    model = build()
    result = sweep(build if function else model, {"scale": [0.5, 2.0]}, criterion="waicr")
    pm.set_data({"data": -Y, "gain": 3.0}, model=model)
    shift.set_value(7.0)
    x *= 2
    y += 1
    pm.set_data({"gain": 4.0}, model=result.model(0))
    chosen, idata = result.best_model, result.best_idata
    np.testing.assert_array_equal(chosen["data"].get_value(), Y)
    np.testing.assert_array_equal(idata.observed_data["y"], Y)
    np.testing.assert_allclose(mean_of(chosen, np.ones(3)), X.sum(1))
    np.testing.assert_allclose(idata.posterior["mean"], idata.posterior["beta"].values @ X.T)
    assert chosen["scale"].get_value() == idata.constant_data["scale"] == result.best["scale"] == 0.5
    assert result.model(1)["scale"].get_value() == 2


def test_a_family_may_refer_to_the_users_variables():
    with pm.Model() as model:
        scale = pm.Data("scale", 0.7)
        pm.Normal("y", X @ pm.Normal("beta", 0, 1, shape=3), 1, observed=Y)
    result = sweep(model, {"beta": [pm.Normal.dist(0, scale)]}, criterion="waicr")
    scale.set_value(9.0)
    chosen = result.best_model
    chosen["scale"].set_value(2 * chosen["scale"].get_value())
    assert evaluate([chosen["beta"].owner.inputs[-1]])[0] == pytest.approx(1.4)


def test_the_posterior_predictive_uses_the_posterior():
    with pm.Model() as model:
        beta = pm.Normal("beta", 0, pm.Data("scale", 10.0), shape=3)
        pm.Normal("y", pm.math.dot(pm.Data("X", X), beta), 1, observed=Y)
    result = sweep(model, {"scale": [5, 20]}, criterion="waicr")
    options = {"progressbar": False, "random_seed": 1, "compile_kwargs": {"mode": "FAST_COMPILE"}}
    drawn = pm.sample_posterior_predictive(result.best_idata, result.best_model, **options).posterior_predictive["y"]
    assert drawn.std(("chain", "draw")).mean() == pytest.approx(np.sqrt(1 + 3 / 100), abs=0.03)


def gaussian_trace(design, change):
    """Exact draws of a regression, changed, with the log-density that belongs to them."""
    cov = np.linalg.inv(design.T @ design + np.eye(3) / 100)
    mean, rng = cov @ design.T @ Y, np.random.default_rng(0)
    beta = change(rng.multivariate_normal(mean, cov, 2000), rng).reshape(2, 1000, 3)
    posterior = xr.Dataset({"beta": (("chain", "draw", "k"), beta)})
    lp = xr.Dataset({"lp": (("chain", "draw"), stats.multivariate_normal.logpdf(beta, mean, cov))})
    return compat.container({"posterior": posterior, "sample_stats": lp})


@pytest.mark.parametrize(
    ("change", "used"),
    [
        (lambda x, rng: x, True),
        (lambda x, rng: rng.permuted(x, axis=0), False),
        (lambda x, rng: x.mean(0) + 0.85 * (x - x.mean(0)), False),
        (lambda x, rng: x + 0.3 * x.std(0), False),
        (lambda x, rng: rng.normal(0, 10, x.shape), False),
        (lambda x, rng: np.tile(x[:500], (4, 1)), False),
    ],
    ids=["exact", "mean field", "narrowed", "shifted", "prior", "copied"],
)
def test_only_posterior_draws_are_used(change, used, no_sampling):
    design = X + X[:, :1]
    idata = gaussian_trace(design, change)
    result = sweep(regression(design, Y), {"beta.sigma": [3, 5]}, idata=idata, criterion="waicr")
    assert noted(result, "idata was not used") != used
    assert len(result._sweep.store.fits) == used


def test_a_gaussian_with_the_right_moments_is_told_from_a_skewed_posterior():
    rng, target = np.random.default_rng(0), stats.loggamma(5)

    def log_density(points):
        return target.logpdf(points).sum(1)

    assert is_invariant(target.rvs((4, 1000, 2), rng), log_density)
    assert not is_invariant(rng.normal(target.mean(), target.std(), (4, 1000, 2)), log_density)


@pytest.mark.slow
def test_a_studys_checkpoint_notices_its_functions(tmp_path):
    x, y = regression_data()

    def study(constant=0.0, later=0.0):
        calls = []

        def simulate(rng):
            calls.append(None)
            return {"y": x[:, 0] + rng.normal(size=30) + later * (len(calls) > 1)}

        options = {"datasets": 1, "test_size": 30, "draws": 100, "log_normalizer": lambda _: constant}
        return quietly(
            pcv.simulation_study, regression(x, y), {"beta.sigma": [1]}, simulate, checkpoint=tmp_path, **options
        )

    first = study()
    with pytest.raises(ValueError, match="another log_normalizer"):
        study(constant=1.0)
    with pytest.raises(ValueError, match="another simulate"):
        study(later=1.0)
    xr.testing.assert_equal(study().scores, first.scores)


def test_paths_may_start_at_home(tmp_path, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.chdir(tmp_path)
    result = sweep(regression(X, Y), {"beta.sigma": [1, 2]}, criterion="waicr", checkpoint="~/fits")
    result.save("~/result.nc")
    assert pcv.load("~/result.nc").best == result.best
    assert {path.name for path in tmp_path.iterdir()} == {"fits", "result.nc"}
