"""Other packages' objects, as their users hold them. CI runs this file beside each of those packages."""

import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from support import FULL, ROOT, assert_exact, linear, noted, quietly, regression, regression_data, run_page, sweep

import pymc_priorcv as pcv

X, Y = regression_data()
GRID = {"beta.sigma": [0.05, 0.3, 5]}
SAMPLING = {"draws": 500, "tune": 500, "chains": 2, "random_seed": 1, "progressbar": False, "nuts_sampler": "nutpie"}
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


class Holder:
    def __init__(self, model, idata=None):
        self.inner, self.idata = model, idata


@pytest.mark.slow
def test_any_object_with_one_model_is_taken_with_its_fit_and_its_fits_data():
    with pm.Model(coords={"row": np.arange(30)}) as model:
        x, y = pm.Data("x", X, dims=("row", "term")), pm.Data("data", Y, dims="row")
        pm.Normal("y", x @ pm.Normal("beta", 0, 5, shape=3), observed=y, dims="row")
    fit = sweep(model, GRID, method="auto", **FULL).idata("current")
    pm.set_data({"x": X[:4], "data": np.zeros(4)}, model, coords={"row": np.arange(4)})
    result = sweep(Holder(model, fit), GRID, **FULL)
    assert_exact(result, linear(X, Y, GRID["beta.sigma"])[0])
    assert noted(result, "Its fit's were used") and len(model["x"].get_value()) == 4
    assert "with 0 fits" in str(sweep(Holder(model, fit), {"beta.sigma": [3]}, max_fits=0))
    assert noted(sweep(Holder(regression(X, Y, 0.1), fit), GRID, method="auto"), "own fit was not used")
    with pytest.raises(ValueError, match="other observations than its own fit"):
        sweep(Holder(regression(X, 2 * Y), fit), GRID)
    with pytest.raises(ValueError, match="holds several models"):
        sweep(Holder(model, regression(X, Y)), GRID)


def test_groups_and_time_by_a_coordinates_name():
    with pm.Model(coords={"shop": list("abc"), "week": np.arange(10)[::-1]}) as model:
        pm.Normal("y", pm.Normal("beta"), observed=Y.reshape(3, 10), dims=("shop", "week"))
    shop, week = np.indices((3, 10))
    for by_name, by_value in (
        ({"groups": "shop"}, {"groups": shop}),
        ({"cv": pcv.future(6, time="week")}, {"cv": pcv.future(6, time=9 - week)}),
    ):
        tables = (sweep(model, GRID, method="auto", **options).table for options in (by_name, by_value))
        pd.testing.assert_frame_equal(*tables)


def test_a_causalpy_experiment():
    cp = pytest.importorskip("causalpy")
    frame = pd.DataFrame({"y": np.r_[Y, Y[:8] + 3], "x": np.resize(X[:, 0], 38), "z": np.resize(X[:, 1], 38)})
    inner = cp.pymc_models.LinearRegression(sample_kwargs=SAMPLING)
    experiment = cp.InterruptedTimeSeries(frame, 30, formula="y ~ 1 + x + z", model=inner)
    with pm.Model() as plain:
        mean = np.c_[np.ones(30), X[:, :2]] @ pm.Normal("beta", 0, 50, shape=3)
        pm.Normal("y", mean, pm.HalfNormal("sigma", 1), observed=Y)
    result = sweep(experiment, GRID, method="auto")
    np.testing.assert_allclose(result.table["loo"], sweep(plain, GRID, method="auto").table["loo"], atol=1e-3)
    found = quietly(pcv.check_priors, experiment, max_fits=0)
    assert set(found.table.index) == {"beta.sigma", "y_hat_sigma.sigma"} and found.table["shift"].notna().all()
    again = cp.pymc_models.LinearRegression(sample_kwargs=SAMPLING, priors=result.model_config)
    assert again.priors["beta"].parameters == {"mu": 0, "sigma": result.best["beta.sigma"]}


@pytest.mark.filterwarnings("ignore::pymc_priorcv.PriorSelectionWarning")
def test_a_marketing_mix_model():
    pytest.importorskip("pymc_marketing.mmm")
    page = run_page(ROOT / "docs" / "how-to" / "marketing-mix.md")
    make, mmm, found, frame, sales = (page[name] for name in ("make", "mmm", "check", "spend", "sales"))
    with pytest.raises(TypeError, match="Build or fit it first"):
        pcv.check_priors(make())
    names = {"adstock_alpha.nu", "saturation_lam.sigma", "saturation_beta.sigma", "y_sigma.sigma"}
    assert set(found.table.index) == names | {"intercept_contribution.sigma"}
    assert found.table["finding"]["y_sigma.sigma"] == "harmless" and found.table["finding"].iloc[0] == "sensitive"
    assert not any("not used" in note for note in found.notes) and "cv=pcv.future" in str(found)

    grid = {"intercept_contribution.sigma": [1.5], "y_sigma.sigma": [1.0], "saturation_lam.sigma": [1.5]}
    result = sweep(mmm, grid, criterion="waic", max_fits=0)
    again = make(result.model_config)
    again.build_model(frame, sales)
    chosen, rebuilt = pcv.hyperparameters(result.best_model), pcv.hyperparameters(again)
    assert rebuilt.keys() == chosen.keys() and rebuilt["y_sigma.sigma"] == 1
    for key, value in chosen.items():
        np.testing.assert_allclose(rebuilt[key], value)
    assert "saturation_lam ~ Gamma(alpha=3, beta=1" in pcv.describe_priors(mmm)


@pytest.mark.slow
def test_importing_writes_nothing_to_the_compile_folder_that_pymc_does_not(tmp_path):
    script = """
import os, sys, pymc
def refuse(event, args):
    writes = event == "os.mkdir" or (event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR))
    if writes and str(args[0]).startswith(sys.argv[1]):
        raise PermissionError(args[0])
sys.addaudithook(refuse)
import pymc_priorcv
"""
    env = os.environ | {"PYTENSOR_FLAGS": f"base_compiledir={tmp_path}"}
    done = subprocess.run([sys.executable, "-c", script, str(tmp_path)], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
