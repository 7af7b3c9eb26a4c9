import numpy as np
import pymc as pm
import pytest
from support import regression, regression_data, slides_model, sweep

import pymc_priorcv as pcv

pytestmark = pytest.mark.usefixtures("no_sampling")
X, Y = regression_data()
GOOD = {"beta.sigma": [1, 2]}


@pytest.fixture(scope="module")
def model():
    with pm.Model() as model:
        pm.Data("unused", 1.0)
        beta = pm.Normal("beta", 0, pm.Data("scale", 10.0), shape=3)
        a = pm.Normal("a", 0, pm.Gamma("tau", 2, 2))
        u = pm.Uniform("u", 0, 3)
        pm.Normal("y", pm.Deterministic("mean", X @ beta + a), u, observed=pm.Data("data", Y))
    return model


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ({"beta.sgima": [1]}, "Did you mean 'beta.sigma'"),
        ({"scael": [1]}, "Did you mean 'scale'"),
        ({}, "empty"),
        ([], "empty"),
        ({"beta.sigma": []}, "empty"),
        ({"beta.sigma": [1, np.nan]}, "NaN"),
        ({"beta.sigma": [np.inf]}, "infinite"),
        ({"beta.sigma": [1, -1]}, "beta.sigma = -1 is outside.*sigma > 0"),
        ({"scale": [0, 1]}, "scale = 0 is outside"),
        ({"tau.alpha": [-1, 1]}, "outside"),
        ({"tau.sigma": [-1]}, "must be positive"),
        ({"u.upper": [-1]}, "outside"),
        ({"beta.sigma": [[1, 2]]}, r"shape \(2,\).*shape \(3,\)"),
        ({"scale": [[1, 2]]}, "single numbers"),
        ({"unused": [1, 2]}, "no effect"),
        ({"scale": [1, 2], "beta.sigma": [1]}, "no effect"),
        ({"a.sigma": [1]}, "itself random.*'tau.alpha'"),
        ({"mean.sigma": [1]}, "no prior of its own"),
        ({"data": [Y]}, "observed data"),
        ({"beta.sigma": [1], "beta.tau": [1]}, "Sweep one form"),
        ({"beta.sigma": 1.0}, "list or array"),
        ({"beta.sigma": ["wide"]}, "takes numbers"),
        ({"beta": [1, 2]}, "'beta.sigma'"),
        ({"beta": [pm.Normal.dist(0, [1, 2])]}, "does not fit"),
        ({"beta": [pm.Normal.dist(0, -1)]}, "outside|not finite"),
        ({"beta.mu": pcv.times([2])}, "non-zero"),
        ([{"beta.sigma": 1}, {"beta.sigmma": 2}], "Unknown key"),
        ("beta.sigma", "must be a dict"),
        (dict.fromkeys(["beta.sigma", "beta.mu", "a.mu"], range(1, 1001)), "1,000,000,000.*optimize_prior"),
        ({"beta.sigma": range(1, 10**9)}, "optimize_prior"),
        ({"beta.sigma": range(1, 10_002)}, "limits for sampled"),
    ],
)
def test_bad_grids(model, grid, message):
    with pytest.raises((ValueError, TypeError), match=message):
        sweep(model, grid)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"criterion": "wiac"}, "Did you mean 'waic'"),
        ({"include": ["bic"]}, "Unknown criterion"),
        ({"method": "fast"}, "Unknown method.*'reweight'"),
        ({"method": "asymptotic"}, "needs posterior draws"),
        ({"criterion": "generalization"}, "holdout="),
        ({"var_names": ["beta"]}, "Unknown observed variable"),
        ({"groups": [1, 2]}, "2 labels for 30"),
        ({"groups": [1] * 30}, "single label"),
        ({"groups": [1, 2, None] * 10}, r"no label for y\[2\]"),
        ({"holdout": {"dta": Y}}, "Did you mean 'data'"),
        ({"holdout": {"unused": 2.0}}, "leaves the observed values"),
        ({"holdout": {"data": Y[:5]}}, "do not fit the model"),
        ({"draws": 0}, "draws must be"),
        ({"target_accept": 1.5}, "between 0 and 1"),
        ({"random_seed": "x"}, "random_seed"),
        ({"executor": 4}, "Executor"),
        ({"idata": {}}, "posterior group"),
    ],
)
def test_bad_options(model, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        sweep(model, GOOD, **options)


def test_bad_models():
    with pm.Model() as unobserved:
        pm.Normal("beta")
    with pytest.raises(ValueError, match="nothing observed"):
        sweep(unobserved, GOOD)
    with pytest.raises(TypeError, match="must be a pm.Model"):
        sweep("model", GOOD)
    with pytest.raises(TypeError, match="must return a pm.Model"):
        sweep(lambda scale: None, {"scale": [1]})
    with pytest.raises(ValueError, match="Did you mean 'scale'"):
        sweep(lambda scale: regression(X, Y, scale), {"scal": [1]})
    with pytest.raises(ValueError, match="no effect"):
        sweep(lambda scale: regression(X, Y), {"scale": [1, 2]})
    with pytest.raises(ValueError, match="different data"):
        sweep(lambda scale: regression(X, Y * scale), {"scale": [1.0, 2.0]})
    with pytest.raises(ValueError, match="undefined.*log_normalizer"):
        sweep(slides_model(Y), {"mu": [0, 1]}, criterion="free_energy")


def test_minibatches_are_refused():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("beta"), observed=pm.Minibatch(Y, batch_size=5), total_size=30)
    with pytest.raises(ValueError, match="minibatches.*full data"):
        sweep(model, GOOD)


def test_accidental_broadcasting_is_refused():
    with pm.Model() as model:
        mean = pm.math.dot(pm.Data("X", X), pm.Normal("beta", shape=3))
        pm.Normal("y", mean, observed=Y[:, None])
    with pytest.raises(ValueError, match=r"\(30, 1\).*\(30, 30\).*broadcast"):
        sweep(model, GOOD)


@pytest.mark.parametrize("family", ["normal", "logistic"])
def test_a_nan_predictor_names_its_observation(family):
    spoilt = np.where(np.arange(30)[:, None] == 7, np.nan, X)
    with pm.Model() as model:
        mean = spoilt @ pm.Normal("beta", shape=3)
        pm.Normal("y", mean, observed=Y) if family == "normal" else pm.Bernoulli("y", logit_p=mean, observed=Y > 0)
    with pytest.raises(ValueError, match=r"of y\[7\] is NaN or infinite"):
        sweep(model, GOOD)


@pytest.mark.parametrize(
    ("bounds", "options", "message"),
    [
        ({"beta.sigma": (2, 1)}, {}, "low below high"),
        ({"beta.sigma": (1, 2, 3)}, {}, r"\(low, high\)"),
        ({"beta.sigma": (0, 2)}, {}, "outside"),
        ({"beta.sigma": (1, 2)}, {"criterion": "dic"}, "criterion for optimize_prior"),
        ({"beta.sigma": (1, 2)}, {"drws": 5}, "drws"),
    ],
)
def test_bad_bounds(bounds, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        pcv.optimize_prior(regression(X, Y), bounds, **options)
