"""The priors and containers that people have."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats
from scipy.interpolate import BSpline
from scipy.special import logsumexp
from support import FULL, assert_exact, gaussian, linear, quadrature, regression, regression_data, sweep

import pymc_priorcv as pcv

X, Y = regression_data()
NODES = np.linspace(-4, 4, 4000)


def location_model(y):
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("m", 0, 2), 1, observed=y)
    return model


def test_families_with_other_supports():
    y = Y[:10] + 0.5
    families = [pm.Normal.dist(0, 1), pm.Laplace.dist(0, 0.5), pm.StudentT.dist(4, sigma=0.3), pm.Exponential.dist(3)]
    truth = [stats.norm(), stats.laplace(0, 0.5), stats.t(4, 0, 0.3), stats.expon(0, 1 / 3)]
    result = sweep(location_model(y), {"m": families})
    exact = quadrature([d.logpdf(NODES) for d in truth], stats.norm.logpdf(y, NODES[:, None]))[0]
    assert_exact(result, exact)
    labels = ["Normal(mu=0, sigma=1)", "Laplace(mu=0, b=0.5)", "StudentT(nu=4, mu=0, sigma=0.3)", "Exponential(lam=3)"]
    assert list(result.table["m"]) == labels
    assert result.best["m"] is families[exact.argmin()]
    assert result.model(3).value_vars[0].name == "m_log__"
    assert (result.idata({"m": families[3]}).posterior["m"] > 0).all()


@pytest.mark.slow
def test_preliz_distributions():
    preliz = pytest.importorskip("preliz")
    result = sweep(regression(X, Y), {"beta": [preliz.Normal(0, 0.3), preliz.Normal(0, 2)]})
    assert_exact(result, linear(X, Y, [0.3, 2])[0])
    assert list(result.table["beta"]) == ["Normal(mu=0, sigma=0.3)", "Normal(mu=0, sigma=2)"]


@pytest.mark.slow
def test_pymc_extras_priors():
    Prior = pytest.importorskip("pymc_extras.prior").Prior
    result = sweep(regression(X, Y), {"beta": [Prior("Normal", mu=0, sigma=s, dims="k") for s in (0.3, 2)]})
    assert_exact(result, linear(X, Y, [0.3, 2])[0])
    with pytest.raises(ValueError, match="hyperprior"):
        sweep(regression(X, Y), {"beta": [Prior("Normal", sigma=Prior("HalfNormal"))]})


@pytest.mark.slow
def test_a_function_that_builds_the_model():
    def build(scale=1.0, columns=3):
        return regression(X[:, :columns], Y, scale)

    result = sweep(build, {"columns": [2, 3], "scale": [0.3, 0.7, 2.0]})
    assert_exact(result, np.concatenate([linear(X[:, :k], Y, [0.3, 0.7, 2])[0] for k in (2, 3)]))
    assert len({c.density for c in result._rows}) <= 4
    assert pcv.hyperparameters(build) == {"scale": 1.0, "columns": 3}


@pytest.mark.slow
def test_vectors_shared_values_and_multiples():
    with pm.Model() as model:
        beta = pt.concatenate([pm.Normal("a", 0, np.array([1.0, 0.5])), pm.Normal("b", 0, 2, shape=1)])
        pm.Normal("y", X @ beta, 1, observed=Y)
    result = sweep(model, {("a.sigma", "b.sigma"): pcv.times([0.3, 1])})
    assert_exact(result, linear(X, Y, [np.array([1, 0.5, 2]) * k for k in (0.3, 1)])[0])
    np.testing.assert_allclose(result.table["a.sigma"][0], [0.3, 0.15])


def _spline():
    x = np.linspace(0, 1, 30)
    return BSpline.design_matrix(x, np.r_[0, 0, 0, 0.5, 1, 1, 1], 2).toarray()


WALK = np.minimum.outer(np.arange(4), np.arange(4))
GAUSSIAN = {
    "zero sum": (X, lambda: pm.ZeroSumNormal("b", 1, shape=3), "b.sigma", lambda v: v**2 * (np.eye(3) - 1 / 3)),
    "multivariate": (X, lambda: pm.MvNormal("b", np.zeros(3), np.eye(3) + 1), "b.cov", lambda v: v * (np.eye(3) + 1)),
    "spline with a random walk": (
        _spline(),
        lambda: pm.GaussianRandomWalk("b", 0, 1, init_dist=pm.Normal.dist(0, 1), shape=4),
        "b.sigma",
        lambda v: 1 + v**2 * WALK,
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", GAUSSIAN)
def test_structured_gaussian_priors(name):
    design, prior, key, cov = GAUSSIAN[name]
    with pm.Model() as model:
        pm.Normal("y", design @ prior(), 1, observed=Y)
    result = sweep(model, {key: pcv.times([0.2, 2])}, include=["free_energy"])
    loo, free_energy = linear(design, Y, [cov(0.2), cov(2.0)])
    assert_exact(result, loo)
    assert (np.abs(result.table["free_energy"] - free_energy) < 5 * result.diagnostics["free_energy_mcse"]).all()


@pytest.mark.slow
def test_dirichlet():
    y, values = np.array([0, 0, 0, 1, 0, 2, 0, 0, 1, 0, 0, 0, 2, 0]), [0.7, 2, 8]
    with pm.Model() as model:
        pm.Categorical("y", pm.Dirichlet("p", np.ones(3)), observed=y)
    counts = np.bincount(y)
    exact = [-np.log((counts[y] - 1 + a) / (len(y) - 1 + 3 * a)).sum() for a in values]
    assert_exact(sweep(model, {"p.a": values}, **FULL), exact)


@pytest.mark.slow
def test_lkj():
    y, nodes = np.c_[Y[:12], 0.6 * Y[:12] + 0.8 * X[:12, 2]], np.linspace(-0.999, 0.999, 1000)
    with pm.Model() as model:
        _, corr, _ = pm.LKJCholeskyCov("c", n=2, eta=2, sd_dist=pm.LogNormal.dist(0, 0.3))
        pm.Normal("y", corr[0, 1] * y[:, 0], pt.sqrt(1 - corr[0, 1] ** 2), observed=y[:, 1])
    pointwise = stats.norm.logpdf(y[:, 1], nodes[:, None] * y[:, 0], np.sqrt(1 - nodes[:, None] ** 2))
    exact = quadrature([(eta - 1) * np.log1p(-(nodes**2)) for eta in (2, 8)], pointwise)[0]
    assert_exact(sweep(model, {"c.eta": [2, 8]}), exact)


def test_a_truncated_prior():
    y = Y[:10] + 0.5
    with pm.Model() as model:
        pm.Normal("y", pm.Truncated("m", pm.Logistic.dist(0, 1), lower=0), 1, observed=y)
    priors = [np.where(NODES > 0, stats.logistic.logpdf(NODES, 0, s), -np.inf) for s in (0.1, 0.5)]
    assert_exact(sweep(model, {"m.s": [0.1, 0.5]}), quadrature(priors, stats.norm.logpdf(y, NODES[:, None]))[0])


def mixed_over_scale(y, covariance, log_priors, scales):
    """Exact loo when y is Gaussian given one scale, on a grid of that scale."""

    def log_z(kept):
        terms = [stats.multivariate_normal.logpdf(y[kept], cov=covariance(s)[np.ix_(kept, kept)]) for s in scales]
        return logsumexp(np.asarray(log_priors) + terms, axis=1)

    everything = np.arange(len(y))
    return sum(log_z(everything != i) for i in everything) - len(y) * log_z(everything >= 0)


@pytest.mark.slow
def test_a_horseshoe():
    y, x, scales = Y[:15] - 0.4 * X[:15, 0], X[:15, 0], np.geomspace(1e-5, 1e3, 200)
    with pm.Model() as model:
        pm.Normal("y", x * pm.HalfCauchy("local", 0.1) * pm.Normal("z"), 1, observed=y)
    priors = [stats.halfcauchy.logpdf(scales, 0, b) + np.log(scales) for b in (0.02, 0.2)]
    exact = mixed_over_scale(y, lambda s: s**2 * np.outer(x, x) + np.eye(15), priors, scales)
    assert_exact(sweep(model, {"local.beta": [0.02, 0.2]}, target_accept=0.99, **FULL), exact)


@pytest.mark.slow
def test_hsgp():
    x, scales = np.linspace(-1, 1, 15), np.geomspace(1e-3, 10, 150)
    y = np.sin(2 * x) + Y[:15] / 2
    with pm.Model() as model:
        kernel = pm.HalfNormal("eta", 1) ** 2 * pm.gp.cov.ExpQuad(1, 0.7)
        pm.Normal("y", pm.gp.HSGP(m=[4], L=[2.0], cov_func=kernel).prior("f", x[:, None]), 1, observed=y)
    omega = np.pi * np.arange(1, 5) / 4
    basis = np.sin(omega * (x[:, None] + 2)) / np.sqrt(2)
    gram = basis * (np.sqrt(2 * np.pi) * 0.7 * np.exp(-((0.7 * omega) ** 2) / 2)) @ basis.T
    priors = [stats.halfnorm.logpdf(scales, 0, s) + np.log(scales) for s in (0.2, 1)]
    exact = mixed_over_scale(y, lambda s: s**2 * gram + np.eye(15), priors, scales)
    assert_exact(sweep(model, {"eta.sigma": [0.2, 1]}, target_accept=0.9), exact)


@pytest.mark.slow
def test_nested_models_odd_names_coords_and_strided_arrays():
    name, strided = "β 1|é.x", np.asfortranarray(np.repeat(X, 2, axis=0))[::2]
    with pm.Model("outer", coords={"k": list("abc"), "row": range(100, 130)}) as model:
        with pm.Model("inner"):
            beta = pm.Normal(name, 0, 1, dims="k", initval=np.full(3, 0.1))
        mean = pm.Deterministic("mean", pt.dot(pm.Data("X", strided), beta), dims="row")
        pm.Normal("y", mean, 1, observed=Y[::-1].copy()[::-1], dims="row")
        names = list(model.named_vars)
        result = sweep(model, {f"{name}.sigma": [0.3, 1]})
        idata = result.best_idata
        sweep(lambda scale: regression(X, Y, scale), {"scale": [1.0, 2.0]}, criterion="waicr")
    assert list(model.named_vars) == list(result.best_model.named_vars) == names
    assert_exact(result, linear(X, Y, [0.3, 1])[0])
    assert list(idata.posterior[f"outer::inner::{name}"]["k"]) == list("abc")
    assert idata.posterior["outer::mean"].dims == idata.log_likelihood["outer::y"].dims == ("chain", "draw", "row")
    assert result.expansion["coordinate"][0] == f"outer::inner::{name}[a]"


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*experimental")
def test_pymc_dims():
    import pymc.dims as pmd

    with pm.Model(coords={"k": list("abc"), "row": range(30)}) as model:
        beta = pmd.Normal("beta", 0, 10, dims="k")
        pmd.HalfCauchy("spare", 2)
        mean = (pmd.Data("X", X, dims=("row", "k")) * beta).sum("k")
        pmd.Normal("y", mean, 1, observed=pmd.as_xtensor(Y, dims=("row",)))
    scales = [0.3, np.array([1, 0.5, 0.2])]
    result = sweep(model, {"beta.sigma": scales, "spare.beta": [2.5]})
    assert_exact(result, linear(X, Y, scales)[0])
    assert result.best_idata.posterior["beta"].dims == ("chain", "draw", "k")
    assert pcv.hyperparameters(result.best_model)["spare.beta"] == 2.5


@pytest.mark.slow
def test_a_marginal_gp_has_a_free_energy():
    x, scales = np.linspace(0, 3, 12), np.geomspace(1e-3, 10, 400)
    gram = np.exp(-(np.subtract.outer(x, x) ** 2) / 2)
    with pm.Model() as model:
        gp = pm.gp.Marginal(cov_func=pm.HalfNormal("eta", 1) ** 2 * pm.gp.cov.ExpQuad(1, 1.0))
        gp.marginal_likelihood("y", x[:, None], Y[:12], sigma=1.0)
    result = sweep(model, {"eta.sigma": [0.3, 2]}, criterion="free_energy")
    joint = np.array([[-gaussian(Y[:12], s**2 * gram + np.eye(12))[1]] for s in scales])
    exact = quadrature([stats.halfnorm.logpdf(scales, 0, s) + np.log(scales) for s in (0.3, 2)], joint)[1]
    assert_exact(result, exact, "free_energy")


def test_a_joint_term_that_cannot_be_split_has_only_a_free_energy():
    with pm.Model() as model:
        pm.Multinomial("y", 10, pm.Dirichlet("p", np.ones(3)), observed=[2, 3, 5])
    with pytest.raises(ValueError, match="single joint term.*free_energy"):
        sweep(model, {"p.a": [1, 2]})


def test_a_mixture_is_not_taken_for_its_wide_part(no_sampling):
    """Far from its narrow part, the log density is a parabola to the last digit."""
    y, b = np.array([7.0, 9.5, 8.0, 10.5]), np.linspace(-10, 25, 7001)
    with pm.Model() as model:
        pm.Normal("y", pm.NormalMixture("b", [0.1, 0.9], [9, 0], [0.2, 3], initval=-40), 3, observed=y)
    found = sweep(model, {"b.w": [[0.1, 0.9]]}, method="integrate", quantities=["b"])
    masses = (0.1 * stats.norm.pdf(b, 9, 0.2) + 0.9 * stats.norm.pdf(b, 0, 3)) * stats.norm.pdf(b, y.mean(), 1.5)
    assert found.estimates["mean"].iloc[0] == pytest.approx(masses @ b / masses.sum(), abs=0.03)
