"""A model in float32 gets the route and the answer of the same model in float64."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.compile.ops import wrap_py
from scipy import stats
from support import QUICK, assert_exact, linear, quadrature, regression_data

import pymc_priorcv as pcv
from pymc_priorcv.engine.sampling.traces import from_idata
from pymc_priorcv.model.density.splitting import Split
from pymc_priorcv.model.density.terms import build_terms
from pymc_priorcv.model.editing.source import Source
from pymc_priorcv.model.graph.program import Program, building
from pymc_priorcv.model.readers import labelled
from pymc_priorcv.model.space import Space
from pymc_priorcv.upstream import compat

pytestmark = pytest.mark.filterwarnings("ignore::pymc_priorcv.PriorSelectionWarning")

X, Y = regression_data()
SCALES = [0.03, 0.1, 3]
GRID = {"beta.sigma": SCALES}
OPTIONS = {"progressbar": False, "random_seed": 1}
#: The data are rounded to seven digits, and the scores are sums of some tens of nats.
ROUNDING = 1e-4


def floats(dtype):
    return pytensor.config.change_flags(floatX=dtype)


def regression(data="float64", variables="floatX", scale=0.1):
    with pm.Model() as model:
        beta = pm.Normal("beta", 0, scale, shape=3, dtype=variables)
        pm.Normal("y", pt.as_tensor(X.astype(data)) @ beta, 1, observed=Y.astype(data), dtype=variables)
    return model


def with_containers():
    with pm.Model() as model:
        beta = pm.Normal("beta", 0, pm.Data("scale", 0.1), shape=3)
        noise = pm.HalfStudentT("noise", 4, 1)
        pm.Normal("y", pm.Data("X", X) @ beta, noise, observed=pm.Data("seen", Y))
    return model


def dtypes(model):
    return {name: variable.dtype for name, variable in model.named_vars.items()}


def assert_same(single, double):
    assert str(single) == str(double)
    columns = double.table.select_dtypes("number").columns
    np.testing.assert_allclose(single.table[columns], double.table[columns], atol=ROUNDING, rtol=ROUNDING)


@pytest.mark.parametrize("way", ["data", "variables", "flag, since unset", "flag"])
def test_a_regression_is_integrated_exactly(way, no_sampling):
    with floats("float32" if "flag" in way else "float64"):
        model = regression("float32", "float32" if way == "variables" else "floatX")
    before = dtypes(model)
    with floats("float32" if way == "flag" else "float64"):
        result = pcv.select_prior(model, GRID, **OPTIONS)
        assert dtypes(result.best_model) == dtypes(model) == before
    np.testing.assert_allclose(len(Y) * result.table["loo"], linear(X, Y, SCALES)[0], atol=ROUNDING)
    assert "with integration and no sampling" in str(result)
    assert result.table["waicr"].notna().all()


CALLS = {
    "waicr": lambda model: pcv.select_prior(
        model, {"scale": [0.5, 1, 3]}, criterion="waicr", include=["waicrs"], **OPTIONS
    ),
    "holdout": lambda model: pcv.select_prior(
        model, {"noise.sigma": [0.1, 1]}, holdout={"X": X[:9], "seen": -Y[:9]}, **OPTIONS
    ),
    "search": lambda model: pcv.optimize_prior(model, {"scale": (0.05, 5)}, **OPTIONS),
    "check": lambda model: pcv.check_priors(model, **OPTIONS),
    "function": lambda _: pcv.select_prior(lambda scale: regression(scale=scale), {"scale": SCALES}, **OPTIONS),
}


@pytest.mark.slow
@pytest.mark.parametrize("call", CALLS)
def test_every_call_agrees_with_float64(call, no_sampling):
    with floats("float32"):
        model = with_containers()
        single = CALLS[call](model)
    assert_same(single, CALLS[call](with_containers()))
    if call != "check":
        assert set(dtypes(single.best_model).values()) == {"float32"}


def autoregression(m):
    pm.AR("y", pt.stack([m / 2, 0.1]), sigma=1.3, init_dist=pm.Normal.dist(shape=2), observed=Y)


def volatility(m):
    pm.GARCH11("y", pt.exp(m), 0.2, 0.3, 1.0, observed=Y)


def correlated(m):
    chol, *_ = pm.LKJCholeskyCov("chol", n=3, eta=2, sd_dist=pm.Exponential.dist(1))
    pm.MvNormal("y", m + pm.ZeroSumNormal("shift", shape=3), chol=chol, observed=X)


def mixture(m):
    pm.NormalMixture("y", pm.Dirichlet("w", np.ones(2)), pt.stack([m, -m]), 1.1, observed=Y)


def truncated(m):
    pm.Truncated("y", pm.Logistic.dist(m, pm.Uniform("s", 0.1, 3)), -9, 9, observed=Y)


def ordinal(m):
    pm.OrderedLogistic("y", pt.einsum("ij,j->i", X, m * pt.ones(3)), np.array([-0.3, 0.4]), observed=np.arange(30) % 3)


@pytest.mark.parametrize(
    "add", [autoregression, volatility, pytest.param(correlated, marks=pytest.mark.slow), mixture, truncated, ordinal]
)
def test_no_step_from_the_parameters_is_in_single_precision(add):
    levels = []
    for dtype in ("float64", "float32"):
        with floats(dtype), pm.Model() as model:
            add(pm.Normal("m", 0.3, 0.7))
        with building():
            terms = build_terms(model, {}, ["y"], Split.NONE)
        graphs = terms.bound([*terms.priors.values(), terms.pointwise["y"].sum()])
        total = Program(terms.values, graphs)
        # A float32 anywhere on the way would lose a step as small as this.
        before, after = (np.array(total(*(x + step for x in terms.start))) for step in (0.2, 0.2 + 1e-9))
        levels.append([before, (after - before) / 1e-9])
        assert {x.dtype for x in terms.values} == {"float64"}
    np.testing.assert_allclose(*levels, rtol=1e-3, atol=1e-3)


def test_a_model_with_named_dimensions(no_sampling, caplog):
    pmd = pytest.importorskip("pymc.dims")
    with floats("float32"), pm.Model(coords={"row": range(30), "column": range(3)}) as model:
        mean = (pmd.Data("X", X, dims=("row", "column")) * pmd.Normal("beta", 0, 1, dims="column")).sum("column")
        pmd.Normal("y", mean, 1, observed=pmd.Data("seen", Y, dims="row"))
    result = pcv.select_prior(model, GRID, **OPTIONS)
    np.testing.assert_allclose(len(Y) * result.table["loo"], linear(X, Y, SCALES)[0], atol=ROUNDING)
    assert "Rewrite failure" not in caplog.text


def test_an_operation_with_its_own_types_keeps_them():
    twice = wrap_py([pt.fscalar], [pt.fscalar])(lambda x: np.asarray(2 * x))
    with floats("float32"), pm.Model() as model:
        pm.Normal("y", twice(pm.Normal("m")), observed=Y)
    with building():
        terms = build_terms(model, {}, ["y"], Split.NONE)
    [got] = Program(terms.values, terms.bound([terms.pointwise["y"]]))(np.array(0.3))
    np.testing.assert_allclose(got, stats.norm.logpdf(Y, 0.6), rtol=1e-5)


def test_a_fit_that_recorded_its_log_density_in_float32_is_accepted():
    y = np.random.default_rng(0).normal(size=100_000).astype("float32")
    with floats("float32"), pm.Model() as model:
        pm.Normal("y", pm.Normal("m"), observed=y)
    with building():
        [candidate] = Space(Source(model), [{"m.sigma": 1.0}]).candidates
    draws = np.random.default_rng(1).normal(y.mean(), len(y) ** -0.5, (1, 60))
    lp = stats.norm.logpdf(draws) + stats.norm.logpdf(y.astype(float), draws.T).sum(1)

    def fit(recorded):
        groups = {"posterior": {"m": draws}, "sample_stats": {"lp": recorded.astype("float32")}}
        return compat.container({name: labelled(model, group, ("chain", "draw")) for name, group in groups.items()})

    np.testing.assert_allclose(from_idata(candidate, fit(lp))["points"][..., 0], draws)
    with pytest.raises(ValueError, match="another prior"):
        from_idata(candidate, fit(lp + 100 * draws))


@pytest.mark.slow
def test_sampling():
    with floats("float32"):
        result = pcv.select_prior(regression("float32"), GRID, method="reweight", **QUICK)
    assert_exact(result, linear(X, Y, SCALES)[0])


@pytest.mark.slow
def test_step_methods():
    y, chances = Y[:12] + 0.4, [0.1, 0.6]
    with floats("float32"), pm.Model() as model:
        pm.Normal("y", pm.Bernoulli("on", 0.5) * pm.Normal("m", 0, 1), 1, observed=y)
    result = pcv.select_prior(model, {"on.p": chances}, **QUICK | {"draws": 1500})
    slab = np.linspace(-5, 5, 401)
    priors = np.log([np.r_[1 - p, p * stats.norm.pdf(slab) / stats.norm.pdf(slab).sum()] for p in chances])
    assert_exact(result, quadrature(priors, stats.norm.logpdf(y, np.r_[0, slab][:, None]))[0])
