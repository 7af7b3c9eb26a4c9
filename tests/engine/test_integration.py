"""Scores by integration, against closed forms and quadrature."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats
from scipy.special import log_expit, logsumexp
from support import (
    assert_exact,
    gaussian,
    linear,
    quadrature,
    quietly,
    regression,
    regression_data,
    slides_cv,
    slides_model,
    sweep,
)
from test_likelihoods import CASES, GRID, PRIORS, with_location

import pymc_priorcv as pcv
from benchmarks import problems
from pymc_priorcv.core import policy

X, Y = regression_data()
GROUP, N = np.arange(30) % 6, stats.norm.logpdf
SAME, TIMES = 1.0 * (GROUP[:, None] == GROUP), np.arange(30)
TAUS = np.geomspace(1e-6, 30, 90)


def integrate(*args, **options):
    return sweep(*args, **{"method": "integrate"} | options)


def assert_close(result, exact, within=1e-6, column="loo"):
    table, data = result.table, result._view.data
    assert table["reliable"].all(), result.notes
    nats = table[column] * data["nats_per_score"].sel(criterion=column).item()
    np.testing.assert_allclose(nats, exact, rtol=0, atol=within)
    assert (table["mcse"] < policy.INTEGRATION_ERROR).all()


def over_scale(covariance, scales, groups=None, y=Y):
    """Exact loo and free energy where y ~ N(0, covariance(τ)) and τ is half-normal."""
    units = np.arange(len(y)) if groups is None else groups
    kept = [units >= 0, *(units != unit for unit in np.unique(units))]
    levels = np.array(
        [[stats.multivariate_normal.logpdf(y[k], cov=covariance(t)[np.ix_(k, k)]) for k in kept] for t in TAUS]
    )
    priors = np.array([N(TAUS, 0, scale) + np.log(TAUS) for scale in scales])
    log_z = logsumexp(priors[:, :, None] + levels, axis=1) - logsumexp(priors, axis=1)[:, None]
    return (log_z[:, 1:] - log_z[:, :1]).sum(1), -log_z[:, 0]


@pytest.mark.parametrize("groups", [None, GROUP, TIMES // 2], ids=["points", "large groups", "small groups"])
def test_every_criterion_of_a_linear_model(groups, no_sampling):
    scales, units = [0.05, 0.4, 20], TIMES if groups is None else groups
    result = integrate(regression(X, Y), {"beta.sigma": scales}, include=["free_energy"], groups=groups)
    for column, exact in zip(("loo", "free_energy"), linear(X, Y, scales, groups)):
        assert_close(result, exact, column=column)
    waic, dic = [], []
    for row, scale in enumerate(scales):
        covariance = np.linalg.inv(X.T @ X + np.eye(3) / scale**2)
        mean = covariance @ X.T @ Y
        waic.append(0)
        for rows in (units == unit for unit in np.unique(units)):
            C, r = X[rows] @ covariance @ X[rows].T, Y[rows] - X[rows] @ mean
            waic[-1] += r @ C @ r + np.trace(C @ C) / 2 - stats.multivariate_normal.logpdf(r, cov=C + np.eye(len(r)))
        dic.append(np.trace(X @ covariance @ X.T) - N(Y, X @ mean).sum())
        np.testing.assert_allclose(result._view.data["posterior_mean"][row], mean, rtol=1e-6)
        np.testing.assert_allclose(result._view.data["posterior_sd"][row], np.diag(covariance) ** 0.5, rtol=0.01)
    assert_close(result, waic, column="waic")
    assert_close(result, dic, column="dic")
    assert "integration and no sampling" in str(result)


def _walk(tau):
    return pm.GaussianRandomWalk("f", 0, tau, init_dist=pm.Normal.dist(0, 1), shape=30)


def _gp(tau):
    return pm.gp.Latent(cov_func=tau**2 * pm.gp.cov.ExpQuad(1, 4.0)).prior("f", TIMES[:, None] * 1.0)


#: The mean, given a scale τ, and its prior covariance.
STRUCTURES = {
    "centred": (lambda t: pm.Normal("a", pm.Normal("m"), t, shape=6)[GROUP], lambda t: 1 + t**2 * SAME),
    "by precision": (lambda t: pm.Normal("a", tau=t**-2.0, shape=6)[GROUP], lambda t: t**2 * SAME),
    "non-centred": (
        lambda t: pm.Deterministic("a", pm.Normal("m") + t * pm.Normal("z", shape=6))[GROUP],
        lambda t: 1 + t**2 * SAME,
    ),
    "zero sum": (lambda t: pm.ZeroSumNormal("a", t, shape=6)[GROUP], lambda t: t**2 * (SAME - 1 / 6)),
    "multivariate": (
        lambda t: X @ pm.MvNormal("b", np.zeros(3), t**2 * (np.eye(3) + 1)),
        lambda t: t**2 * X @ (np.eye(3) + 1) @ X.T,
    ),
    "random walk": (_walk, lambda t: 1 + t**2 * np.minimum.outer(TIMES, TIMES)),
    "cumulative sum": (
        lambda t: t * pm.Normal("z", shape=30).cumsum(),
        lambda t: t**2 * (1 + np.minimum.outer(TIMES, TIMES)),
    ),
    "latent gp": (_gp, lambda t: t**2 * np.exp(-(np.subtract.outer(TIMES, TIMES) ** 2) / 32)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", STRUCTURES)
def test_gaussian_structures(name, no_sampling):
    mean, covariance = STRUCTURES[name]
    with pm.Model() as model:
        pm.Normal("y", mean(pm.HalfNormal("tau", 1)), 1, observed=Y)
    scales, groups = [0.1, 0.5, 3], GROUP if "centred" in name else None
    result = integrate(model, {"tau.sigma": scales}, include=["free_energy"], groups=groups)
    for column, exact in zip(("loo", "free_energy"), over_scale(lambda t: covariance(t) + np.eye(30), scales, groups)):
        assert_close(result, exact, 0.01, column)


@pytest.mark.slow
def test_many_groups_are_sparse(no_sampling):
    group, rng = np.arange(120) % 40, np.random.default_rng(1)
    x, y = rng.normal(size=(2, 120))
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("b") * x + (pm.HalfNormal("tau") * pm.Normal("z", shape=40))[group], observed=y)
    exact = over_scale(
        lambda t: np.outer(x, x) + t**2 * (group[:, None] == group) + np.eye(120), [0.2, 2], group // 10, y
    )
    assert_close(integrate(model, {"tau.sigma": [0.2, 2]}, groups=group // 10), exact[0], 0.01)
    pairs = [gaussian(y, np.outer(x, x) + s**2 * (group[:, None] == group) + np.eye(120), group)[0] for s in (0.2, 2)]
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("b") * x + (pm.Data("s", 1.0) * pm.Normal("z", shape=40))[group], observed=y)
    assert_close(integrate(model, {"s": [0.2, 2]}, groups=group), pairs)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in CASES if name not in ("categorical", "rows of a multivariate")])
def test_likelihoods(name, no_sampling):
    observe, pointwise = CASES[name]
    result = integrate(
        with_location(lambda m: observe(m + 1e-9 * Y[:16] if name in ("ordinal", "zero-inflated") else m)),
        GRID,
        include=["free_energy"],
    )
    terms = pointwise()
    loo, free_energy = quadrature(PRIORS, terms)
    within = 0.02
    assert_close(result, loo, within)
    assert_close(result, free_energy, within, "free_energy")
    weights = np.exp(PRIORS + terms.sum(1) - logsumexp(PRIORS + terms.sum(1), axis=1, keepdims=True))
    assert_close(
        result,
        (weights @ terms**2 - (weights @ terms) ** 2 - np.log(weights @ np.exp(terms))).sum(1),
        1.5 * within,
        "waic",
    )


def test_many_random_intercepts_by_group(no_sampling):
    """So many are solved for as a diagonal with a border."""
    rng = np.random.default_rng(0)
    group, x = np.r_[np.arange(220), rng.integers(220, size=600)], rng.normal(size=820)
    y = x + rng.normal(size=220)[group] + rng.normal(size=820)
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("b") * x + pm.Normal("u", 0, 1, shape=220)[group], observed=y)
    exact = []
    for scale in (0.3, 1):
        Q = np.linalg.inv(np.outer(x, x) + scale**2 * (group[:, None] == group) + np.eye(820))
        inverses = [(np.linalg.inv(Q[np.ix_(group == g, group == g)]), (Q @ y)[group == g]) for g in range(220)]
        exact.append(-sum(stats.multivariate_normal.logpdf(C @ pull, cov=C) for C, pull in inverses))
    assert_close(integrate(model, {"u.sigma": [0.3, 1]}, groups=group), exact)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["NegativeBinomial", "Gamma"])
def test_a_likelihood_with_a_parameter_of_its_own(family, no_sampling):
    y = np.random.default_rng(0).poisson(np.exp(1 + Y / 2)) + (family == "Gamma")
    with pm.Model() as model:
        mean, k = pm.math.exp(pm.Normal("m")), pm.LogNormal("k", 1, 0.5)
        pm.Gamma("y", k, k / mean, observed=y) if family == "Gamma" else pm.NegativeBinomial("y", mean, k, observed=y)
    m, k = (x.reshape(-1, 1) for x in np.meshgrid(np.linspace(-1, 3, 200), np.geomspace(0.2, 40, 80)))
    terms = (
        stats.gamma.logpdf(y, k, scale=np.exp(m) / k)
        if family == "Gamma"
        else stats.nbinom.logpmf(y, k, k / (k + np.exp(m)))
    )
    priors = [(N(m, 0, s) + N(np.log(k), 1, 0.5))[:, 0] for s in GRID["m.sigma"]]
    assert_close(integrate(model, GRID), quadrature(priors, terms)[0], 0.02)


def test_laplace_priors(no_sampling):
    a, b = (x.reshape(-1, 1) for x in np.meshgrid(*[np.linspace(-1.5, 1.5, 401)] * 2))
    with pm.Model() as model:
        pm.Normal("y", X[:, :2] @ pm.Laplace("beta", 0, 1, shape=2), observed=Y)
    priors = [-(np.abs(a) + np.abs(b))[:, 0] / scale for scale in (0.1, 0.3, 2)]
    assert_close(
        integrate(model, {"beta.b": [0.1, 0.3, 2]}), quadrature(priors, N(Y, a * X[:, 0] + b * X[:, 1]))[0], 0.05
    )


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
def test_missing_values_and_several_observed_variables(no_sampling):
    m, counts = np.linspace(-4, 4, 2001)[:, None], np.array([1, 0, 3, np.nan, 2, 1])
    with pm.Model() as model:
        mean = pm.Normal("m")
        pm.Normal("a", mean, observed=np.r_[Y[:5], np.nan])
        pm.Poisson("b", pm.math.exp(mean), observed=counts)
    first, second = N(Y[:5], m), stats.poisson.logpmf(np.delete(counts, 3), np.exp(m))
    priors = np.array([N(m[:, 0], 0, s) for s in GRID["m.sigma"]])
    assert_close(integrate(model, GRID), quadrature(priors, np.c_[first, second])[0], 0.02)
    assert_close(integrate(model, GRID, var_names=["a"]), quadrature(priors + second.sum(1), first)[0], 0.01)


def test_a_flat_prior_a_potential_and_an_outlier(no_sampling):
    x = np.r_[Y[:24], 14.0]
    assert_close(integrate(slides_model(x), {"mu": [-1, 1]}), [slides_cv(x, mu) for mu in (-1, 1)], 0.01)


@pytest.mark.slow
def test_correlated_effects_under_an_lkj_prior():
    with pm.Model() as model:
        chol = pm.LKJCholeskyCov("c", n=2, eta=2, sd_dist=pm.HalfNormal.dist(1, shape=2))[0]
        effects = pm.MvNormal("e", np.zeros(2), chol=chol, shape=(6, 2))
        pm.Normal("y", effects[GROUP, 0] + effects[GROUP, 1] * X[:, 0], observed=Y)
    result, exact = integrate(model, {"c.sd_dist.sigma": [0.3, 1]}), []
    u = stats.qmc.Sobol(3, rng=0).random(2048)
    for scale in (0.3, 1):
        (a, b), rho = (
            stats.halfnorm.ppf(u[:, :2], 0, scale).T[..., None, None],
            2 * stats.beta.ppf(u[:, 2:, None], 2, 2) - 1,
        )
        Q = np.linalg.inv(
            SAME * (a**2 + rho * a * b * np.add.outer(X[:, 0], X[:, 0]) + b**2 * np.outer(X[:, 0], X[:, 0]))
            + np.eye(30)
        )
        q = np.diagonal(Q, axis1=1, axis2=2)
        exact += [*problems.over_nodes([(np.linalg.slogdet(Q)[1] - Q @ Y @ Y) / 2], N(Q @ Y / q, 0, q**-0.5))]
    assert_close(result, exact, 0.06)


@pytest.mark.parametrize("logistic", [False, True])
def test_held_out_data(logistic, no_sampling):
    y, b = 1 * (Y > 0) if logistic else Y, np.linspace(-5, 5, 2001)[:, None]
    with pm.Model() as model:
        eta, data = pm.Data("x", X[:20, 0]) * pm.Normal("m"), pm.Data("data", y[:20])
        pm.Bernoulli("y", logit_p=eta, observed=data) if logistic else pm.Normal("y", eta, observed=data)
    terms = log_expit((2 * y - 1) * b * X[:, 0]) if logistic else N(y, b * X[:, 0])
    masses = [N(b[:, 0], 0, s) + terms[:, :20].sum(1) for s in GRID["m.sigma"]]
    exact = [(logsumexp(m) - logsumexp(m[:, None] + terms[:, 20:], axis=0)).sum() for m in masses]
    result = integrate(model, GRID, criterion="generalization", holdout={"x": X[20:, 0], "data": y[20:]})
    assert_close(result, exact, 0.005, "generalization")


@pytest.mark.slow
def test_draws_are_the_nodes_where_the_rest_are_many(monkeypatch):
    monkeypatch.setattr(policy, "MAX_OUTER", 0)
    with pm.Model() as model:
        pm.Normal("y", pm.HalfNormal("tau") * pm.Normal("z", shape=30), observed=1.3 * Y)
    result = integrate(model, {"tau.sigma": [0.5, 1]}, draws=1000, chains=4)
    assert_exact(result, over_scale(lambda t: (1 + t**2) * np.eye(30), [0.5, 1], y=1.3 * Y)[0], level=0.25)
    assert all(fit.state.fold.whole for fit in result._sweep.store.fits)


@pytest.mark.slow
def test_both_modes_of_the_noise_are_found(no_sampling):
    """A tight prior far from the data: either the noise is large, or the prior is overruled."""
    y, scales = 6 + 0.2 * Y[:12], np.geomspace(0.3, 1.5, 9)
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("m"), pm.LogNormal("s", 0, 2), observed=y)
    m, log_s = (x.reshape(-1, 1) for x in np.meshgrid(np.linspace(-4, 8, 1201), np.linspace(-4, 4, 161)))
    exact = quadrature([(N(m, 0, s) + N(log_s, 0, 2))[:, 0] for s in scales], N(y, m, np.exp(log_s)))[0]
    table = integrate(model, {"m.sigma": scales}).table
    assert table["reliable"].all()
    np.testing.assert_array_less(np.abs(12 * table["loo"] - exact), 0.02 + 0.002 * (exact - exact.min()))


def test_posteriors_that_lie_apart_each_get_a_lattice(no_sampling):
    y, centres = Y[:20], np.linspace(-1, 1, 9)
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("m"), pm.LogNormal("s", 0, 0.02), observed=y)
    m, log_s = (x.reshape(-1, 1) for x in np.meshgrid(np.linspace(-2, 2, 161), np.linspace(-1.2, 1.2, 481)))
    exact = quadrature([(N(m) + N(log_s, c, 0.02))[:, 0] for c in centres], N(y, m, np.exp(log_s)))[0]
    assert_exact(integrate(model, {"s.mu": centres}), exact, within=0.02, level=0.02)


@pytest.mark.slow
def test_what_no_gaussian_can_stand_in_for_is_withheld(monkeypatch):
    monkeypatch.setattr(policy, "PLAIN_DIMENSIONS", 0)
    with pm.Model() as model:
        pm.StudentT("y", nu=2, mu=pm.Normal("m", 0, 3), sigma=0.3, observed=np.r_[0.3 * Y[:8] - 5, 0.3 * Y[8:16] + 5])
    assert not integrate(model, {"m.mu": [-0.5, 0.5]}).table["reliable"].any()
    with pm.Model() as model:
        pm.Bernoulli("y", logit_p=pm.Normal("b") * X[:, 0], observed=X[:, 0] > 0)
    assert list(integrate(model, {"b.sigma": [0.3, 30]}).table["reliable"]) == [True, False]
    assert "integration" not in str(sweep(model, {"b.sigma": [0.3, 30]}, method="auto", draws=1000, chains=4))


@pytest.mark.parametrize(
    ("observe", "reason"),
    [
        (lambda m: pm.Normal("y", pt.tanh(m * X[:, 0]) + m, pm.Poisson("k", 3) + 1, observed=Y), "'k' is discrete"),
        (lambda m: pm.Poisson("y", m + 1, observed=[3, 1, 0]), "'m': 'y' does not depend on it through one"),
        (lambda m: [pm.Potential("wall", -(pt.abs(m) ** 3)), pm.Normal("y", m, observed=Y)], "'wall' is not Gaussian"),
    ],
)
def test_the_obstacle_is_named(observe, reason, no_sampling, monkeypatch):
    monkeypatch.setattr(policy, "PLAIN_DIMENSIONS", 0)
    with pytest.raises(ValueError, match=reason):
        integrate(with_location(observe), GRID)


@pytest.mark.slow
def test_a_search_a_study_and_a_fit_on_request():
    found = quietly(pcv.optimize_prior, regression(X, Y), {"beta.sigma": (0.01, 30)}, method="auto")
    scales = np.geomspace(0.1, 1, 60)
    assert linear(X, Y, [found.best["beta.sigma"]])[0] < linear(X, Y, scales)[0].min() + 1e-3
    assert "no sampling" in str(found)
    assert found.best_idata.posterior["beta"].shape == (2, 400, 3)
    drawn = []

    def simulate(rng):
        drawn.append(X[:, 0] + rng.normal(size=30))
        return {"y": drawn[-1]}

    study = quietly(
        pcv.simulation_study, regression(X, Y), {"beta.sigma": [0.1, 1]}, simulate, datasets=1, method="auto"
    )
    np.testing.assert_allclose(30 * study.scores[0].sel(criterion="loo"), linear(X, drawn[1], [0.1, 1])[0])
    assert study.table["generalization"]["loo"] == pytest.approx(1.47, abs=0.12)


@pytest.mark.slow
def test_hsgp_and_bambi_are_seen_through(no_sampling):
    bmb = pytest.importorskip("bambi")
    import pandas as pd

    frame = pd.DataFrame({"y": 1 * (Y > 0), "x": X[:, 0], "g": GROUP})
    result = integrate(bmb.Model("y ~ x + (1|g)", frame, family="bernoulli"), {"1|g_sigma.sigma": [0.1, 0.5]})
    assert result.table["reliable"].all()
    with pm.Model() as model:
        kernel = pm.HalfNormal("eta") ** 2 * pm.gp.cov.ExpQuad(1, 0.7)
        pm.Normal(
            "y", pm.gp.HSGP(m=[4], L=[2.0], cov_func=kernel).prior("f", np.linspace(-1, 1, 30)[:, None]), observed=Y
        )
    omega = np.pi * np.arange(1, 5) / 4
    basis = np.sin(omega * np.linspace(1, 3, 30)[:, None]) / np.sqrt(2)
    gram = basis * (np.sqrt(2 * np.pi) * 0.7 * np.exp(-((0.7 * omega) ** 2) / 2)) @ basis.T
    assert_close(
        integrate(model, {"eta.sigma": [0.2, 1]}), over_scale(lambda t: t**2 * gram + np.eye(30), [0.2, 1])[0], 0.01
    )


@pytest.mark.parametrize("functions", [False, True], ids=["marginals", "draws"])
def test_neighbouring_families_on_shared_lattices(functions, no_sampling):
    scales, sigmas = np.geomspace(0.02, 5, 12), np.geomspace(0.3, 8, 120)
    with pm.Model() as model:
        pm.Normal("y", X @ pm.Normal("beta", 0, 1, shape=3), pm.HalfNormal("sigma", 1), observed=3 * Y)
    grid = {"beta.sigma": scales, "sigma.sigma": [1.0, 5.0]}
    quantities = {"slope": lambda draws: draws["beta"].isel(beta_dim_0=0)} if functions else None
    result = integrate(model, grid, quantities=quantities)
    found = result.estimates[result.estimates["quantity"] == ("slope" if functions else "beta[0]")]

    losses, means, sds = [], [], []
    for scale in scales:
        Q = np.linalg.inv(scale**2 * X @ X.T + sigmas[:, None, None] ** 2 * np.eye(len(Y)))
        pull, precision = Q @ (3 * Y), np.einsum("bii->bi", Q)
        evidence = (np.linalg.slogdet(Q)[1] - pull @ (3 * Y)) / 2
        held_out = N(pull / precision, 0, precision**-0.5)
        mean, variance = scale**2 * pull @ X[:, 0], scale**2 - scale**4 * Q @ X[:, 0] @ X[:, 0]
        for width in grid["sigma.sigma"]:
            logs = evidence + N(sigmas, 0, width) + np.log(sigmas)
            logs -= logsumexp(logs)
            losses.append(logsumexp(logs[:, None] - held_out, axis=0).sum())
            means.append(np.exp(logs) @ mean)
            sds.append(np.sqrt(np.exp(logs) @ (variance + (mean - means[-1]) ** 2)))
    assert_close(result, losses, within=2e-3)
    np.testing.assert_allclose(found["mean"][: len(means)], means, rtol=1e-3)
    np.testing.assert_allclose(found["sd"][: len(sds)], sds, rtol=0.04 if functions else 1e-3)
