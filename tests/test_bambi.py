import numpy as np
import pandas as pd
import pymc as pm
import pytest
from support import FULL, assert_exact, gaussian, regression_data, sweep

import pymc_priorcv as pcv

bmb = pytest.importorskip("bambi")
X, Y = regression_data(40, 2)
DATA = pd.DataFrame({"y": Y + 3, "x": X[:, 0] + 5, "z": X[:, 1], "county": np.arange(40) % 5})


def test_terms_are_keys_and_scores_are_exact():
    priors = {"sigma": 1.0, "Intercept": bmb.Prior("Normal", mu=0, sigma=5)}
    model = bmb.Model("y ~ x", DATA, priors=priors)
    scale = pcv.hyperparameters(model)["x.sigma"]
    result = sweep(model, {"x.sigma": pcv.times([0.05, 1])})
    centred = X[:, 0] - X[:, 0].mean()
    exact = [gaussian(Y + 3, 25 + (k * scale) ** 2 * np.outer(centred, centred) + np.eye(40))[0] for k in (0.05, 1)]
    assert_exact(result, exact)
    assert not model.built


def test_group_scales_go_back_to_bambi():
    model = bmb.Model("y ~ x + z + (1|county)", DATA)
    model.set_alias({"x": "slope"})
    grid = {"1|county.sigma.sigma": [0.2], "x.tau": [4], "z": [pm.Laplace.dist(0, 0.7)], "sigma.nu": [7]}
    result = sweep(model, grid, target_accept=0.95, **FULL)
    again = bmb.Model("y ~ x + z + (1|county)", DATA, priors=result.bambi_priors)
    again.set_alias({"x": "slope"})
    chosen, rebuilt = pcv.hyperparameters(result.best_model), pcv.hyperparameters(again)
    assert rebuilt == pytest.approx(chosen)
    assert [rebuilt[key] for key in ("1|county_sigma.sigma", "slope.sigma", "z.b")] == pytest.approx([0.2, 0.5, 0.7])
    assert pcv.hyperparameters(model)["1|county_sigma.sigma"] != 0.2
    with pytest.raises(TypeError, match=r"'1\|county.sigma.sigma'"):
        sweep(model, {"1|county.sigma": [1, 2]})


def test_a_trace_with_bambis_shifted_intercept_is_refused():
    model = bmb.Model("y ~ x", DATA)
    trace = model.fit(draws=200, tune=200, chains=1, random_seed=1, progressbar=False)
    with pytest.raises(ValueError, match="shifts the intercept"):
        sweep(model, {"x.sigma": [1, 2]}, idata=trace)
