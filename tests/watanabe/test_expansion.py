"""WAICR and WAICRS, the search for the MLE, and the models for which they are refused."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from pytensor.sparse import as_sparse_variable, structured_dot
from scipy import stats
from scipy.optimize import approx_fprime, curve_fit, minimize_scalar
from scipy.sparse import csr_matrix
from scipy.special import expit
from support import linear, noted, regression, regression_data, slides_cv, slides_model, sweep

from pymc_priorcv.core.criteria import WAICR, Need
from pymc_priorcv.core.errors import NotRegularError
from pymc_priorcv.core.settings import make_settings
from pymc_priorcv.engine.evaluator import Evaluator
from pymc_priorcv.engine.methods.expansion_descent import _curvature_penalty, _shift_penalty
from pymc_priorcv.engine.problem import Problem
from pymc_priorcv.engine.sampling.runner import Runner
from pymc_priorcv.engine.sampling.store import FitStore
from pymc_priorcv.model.editing.source import Source
from pymc_priorcv.model.space import Space
from pymc_priorcv.numerics.mle import Likelihood, find_mle
from pymc_priorcv.watanabe.derivatives import Derivatives
from pymc_priorcv.watanabe.tensors import expand

pytestmark = pytest.mark.usefixtures("no_sampling")
DATA = np.random.default_rng(1).normal(1, 1, 25)


def waicr(model, grid, **options):
    return sweep(model, grid, criterion="waicr", **options)


def test_tensors_equal_the_closed_forms():
    found = waicr(slides_model(DATA), {"mu": [0, 1]}).expansion
    s, m3, m4 = 1 / DATA.var(), *(np.mean((DATA - DATA.mean()) ** k) for k in (3, 4))
    assert list(found["coordinate"].values) == ["m", "s"]
    np.testing.assert_allclose(found["mle"], [DATA.mean(), s], rtol=1e-9)
    np.testing.assert_allclose(found["A"], np.diag([1 / (2 * s), s**2]), atol=1e-8)
    cross = -(s**2) * m3 / 2
    np.testing.assert_allclose(found["B"], [[1 / s, cross], [cross, (s**2 + s**4 * m4) / 2]], atol=1e-8)
    np.testing.assert_allclose(found["C"], [0, s + s**3 * m4], atol=1e-8)


def logistic(X, y):
    with pm.Model() as model:
        pm.Bernoulli("y", logit_p=X @ pm.Normal("beta", 0, 10, shape=X.shape[1]), observed=y)
    return model


@pytest.mark.parametrize("group_size", [1, 4])
def test_matrix_free_c_equals_the_dense_definition(group_size):
    X, y = regression_data(200, 4)
    n = len(y) // group_size
    groups = np.arange(len(y)) // group_size if group_size > 1 else None
    found = waicr(logistic(X, y > 0), {"beta.sigma": [1, 2]}, groups=groups).expansion
    p = expit(X @ found["mle"].values)
    scores = (X * ((y > 0) - p)[:, None]).reshape(n, group_size, 4).sum(1)
    hessians = -np.einsum("i,ia,ib->iab", p * (1 - p), X, X).reshape(n, group_size, 4, 4).sum(1)
    third = np.einsum("i,ia,ib,ic->abc", p * (1 - p) * (1 - 2 * p), X, X, X) / n
    g = np.linalg.inv(-hessians.mean(0))
    B = (g + g @ scores.T @ scores @ g / n) / 2
    C = g @ (np.einsum("iab,bc,ic->a", hessians, g, scores) / n - np.einsum("abc,bc->a", third, B))
    np.testing.assert_allclose(scores.sum(0), 0, atol=1e-8)
    np.testing.assert_allclose(found["B"], B, rtol=1e-8)
    np.testing.assert_allclose(found["C"], C, rtol=1e-7)


def test_the_remainder_shrinks_like_one_over_n():
    remainders = []
    for repeats in (4, 16, 64):  # Repeating the data keeps every sample moment, and so M, the same.
        x = np.tile(DATA, repeats)
        found = waicr(slides_model(x), {"mu": [-1.5, 0]}).table["waicr"][0]
        exact = (slides_cv(x, -1.5) - slides_cv(x, 0, 1e-12)) / len(x)
        remainders.append(len(x) ** 2 * (exact - found))
    np.testing.assert_allclose(np.divide(remainders[:-1], remainders[1:]), 4, rtol=0.15)


@pytest.mark.slow
def test_the_transform_does_not_matter():
    tables = [
        waicr(slides_model(DATA, default_transform=transform), {"mu": [-2, 0, 2]}).table["waicr"]
        for transform in (pm.distributions.transforms.log, pm.distributions.transforms.log_exp_m1, None)
    ]
    np.testing.assert_allclose(tables[1:], [tables[0]] * 2, atol=1e-10)


@pytest.mark.slow
def test_waicrs_matches_its_closed_form():
    mus, n = np.array([-2.0, -1, 0, 1]), len(DATA)
    table = sweep(slides_model(DATA), {"mu": mus, "lam": [0]}, criterion="waicrs").table
    exact = (mus**2 + 2 * mus) / n
    assert table["mcse"].max() < 0.01
    errors = np.abs(-table["elpd_diff"] - exact + exact[1])
    np.testing.assert_array_less(errors, 5 * table["mcse"] + 1e-9)
    # The smallest gap between candidates is 0.04, which five times the largest mcse allowed would hide.
    assert errors.max() < 0.02


def test_groups_follow_exact_group_cv():
    X, y = regression_data(600)
    groups, scales = np.arange(600) // 3, [0.3, 1, 10]
    table = waicr(regression(X, y), {"beta.sigma": scales}, groups=groups).table

    def cv(scale):
        def log_z(kept):
            precision, pull = X[kept].T @ X[kept] + np.eye(3) / scale**2, X[kept].T @ y[kept]
            return (pull @ np.linalg.solve(precision, pull) - np.linalg.slogdet(precision)[1]) / 2

        return sum(log_z(groups != g) - log_z(groups >= 0) for g in range(200))

    exact = np.array([cv(scale) - cv(1e6) for scale in scales])
    np.testing.assert_allclose(200 * table["waicr"], exact, rtol=0.15)  # The next order is a few times d / n.


def test_strong_priors_are_marked_and_never_win():
    X, y = regression_data(100)
    scales = [0.01, 0.4, 1, 10]
    result = waicr(regression(X, y), {"beta.sigma": scales})
    assert list(result.table["reliable"]) == [False, True, True, True]
    assert result.best == {"beta.sigma": scales[linear(X, y, scales)[0].argmin()]}


def test_a_kink_near_the_mle_is_marked():
    X, y = regression_data(100)
    y = y - X @ np.linalg.lstsq(X, y)[0] + X @ [0.02, 0.6, 0.6]
    with pm.Model() as model:
        pm.Normal("y", X @ pm.Laplace("beta", 0, 1, shape=3), 1, observed=y)
    assert list(waicr(model, {"beta.b": [0.3, 30]}).diagnostics["problem"]) == [
        "the prior is not smooth near the maximum of the likelihood; use criterion='loo'",
        "",
    ]


@pytest.mark.parametrize("family", ["normal", "logistic"])
def test_badly_scaled_predictors(family):
    X, y = regression_data(200)
    build = regression if family == "normal" else lambda X, y: logistic(X, y > 0)
    units, scales = np.array([1e6, 1e-3, 1]), [0.7, 3]
    plain = waicr(build(X, y), {"beta.sigma": scales}).table
    scaled = waicr(build(X * units, y), {"beta.sigma": [scale / units for scale in scales]}).table
    assert scaled["reliable"].all()
    np.testing.assert_allclose(scaled["waicr"], plain["waicr"], rtol=1e-6)


def test_an_exactly_zero_residual():
    y, scales = np.arange(-7.0, 8), np.array([5, 9])
    with pm.Model() as model:
        pm.StudentT("y", nu=5, mu=pm.Normal("m", 1, 5), sigma=4, observed=y)
    # By symmetry, the MLE and C are zero. Here nu sigma² is 80.
    J, F = np.mean(6 * (80 - y**2) / (80 + y**2) ** 2), np.mean((6 * y / (80 + y**2)) ** 2)
    A, B = 1 / (2 * J), (1 / J + F / J**2) / 2
    exact = (A / scales**4 - B / scales**2) / len(y) ** 2
    np.testing.assert_allclose(waicr(model, {"m.sigma": scales}).table["waicr"], exact, rtol=1e-6)


def irregular(kind):
    X, y = regression_data(40)
    group = np.arange(40) % 4
    X = {"collinear": np.c_[X, X[:, 0] - X[:, 1]], "wide": regression_data(40, 45)[0]}.get(kind, X)
    with pm.Model() as model:
        mean = X @ pm.Normal("beta", 0, 10, shape=X.shape[1])
        if kind == "centred":
            mean += pm.Normal("a", 0, pm.HalfNormal("tau"), shape=4)[group]
        if kind == "non-centred":
            mean += pm.HalfNormal("tau") * pm.Normal("z", shape=4)[group]
        if kind == "separated":
            pm.Bernoulli("y", logit_p=mean, observed=X[:, 0] > 0)
        elif kind == "quasi-separated":
            pm.Bernoulli("y", logit_p=mean + pm.Normal("a") * (group == 0), observed=(y > 0) | (group == 0))
        elif kind == "boundary":
            pm.Normal("y", mean, pt.sqrt(9 + pm.HalfNormal("extra")), observed=y)
        elif kind == "laplace":
            pm.Laplace("y", mean, pm.HalfNormal("b"), observed=y)
        elif kind == "no derivative":
            gamma = pm.Gamma.dist(pm.HalfNormal("shape", 3), pt.exp(mean))
            pm.Censored("y", gamma, lower=None, upper=2, observed=np.exp(y).clip(max=2))
        else:
            pm.Normal("y", mean, 1, observed=y)
    return model


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        ("centred", "does not involve 'tau'"),
        ("non-centred", "does not identify .*'z'"),
        ("wide", "45 parameters and only 40"),
        ("collinear", "collinear"),
        ("separated", "separated"),
        ("quasi-separated", "separated"),
        ("boundary", "boundary"),
        ("laplace", "not smooth"),
        ("no derivative", "cannot differentiate"),
    ],
)
def test_irregular_models_are_refused_with_the_reason(kind, reason):
    with pytest.raises(ValueError, match=f"{reason}.*criterion='loo'"):
        waicr(irregular(kind), {"beta.sigma": [1, 2]})


def test_a_potential_cannot_simulate():
    with pm.Model() as model:
        pm.Potential("fit", -((DATA - pm.Normal("m", 0, 5)) ** 2) / 2)
    result = waicr(model, {"m.sigma": [1, 2]}, var_names=["fit"], include=["waicrs"])
    assert result.table["waicrs"].isna().all()
    assert noted(result, "cannot simulate")


def test_a_growth_curve_from_a_poor_start():
    age = np.geomspace(1, 30, 40)
    y = 2.7 - 0.87**age + 0.1 * np.random.default_rng(0).normal(size=40)
    with pm.Model() as model:
        curve = pm.Normal("a", 0, 1000) - pm.Normal("b", 0, 1000) * pm.Uniform("rate", 0.5, 1) ** age
        pm.Normal("y", curve, tau=pm.Gamma("tau", 1e-4, 1e-4), observed=y)
    expected = curve_fit(lambda x, a, b, rate: a - b * rate**x, age, y, [2.7, 1, 0.87])[0]
    np.testing.assert_allclose(waicr(model, {"tau.beta": [1e-3]}).expansion["mle"][:3], expected, rtol=1e-4)


def test_sparse_predictors():
    X, y = regression_data(100)
    with pm.Model() as model:
        mean = structured_dot(as_sparse_variable(csr_matrix(X)), pm.Normal("beta", 0, 10, shape=3)[:, None])
        pm.Normal("y", mean[:, 0], 1, observed=y)
    dense, sparse = (waicr(m, {"beta.sigma": [1, 2]}).table["waicr"] for m in (regression(X, y), model))
    np.testing.assert_allclose(sparse, dense)


@pytest.mark.slow
def test_a_component_that_is_impossible_for_some_data():
    y = np.tile([0, 2, 0, 3, 1, 0, 2, 4], 10)
    with pm.Model() as model:
        seen = pm.Beta("seen", 2, 2)
        pm.Mixture("y", [0.4, 0.6], pm.Binomial.dist(4, seen * np.array([0.0, 1.0])), observed=y)

    def loss(p):
        return -np.log(0.4 * (y == 0) + 0.6 * stats.binom.pmf(y, 4, p)).sum()

    expected = minimize_scalar(loss, bounds=(0.1, 0.9), options={"xatol": 1e-9}).x
    np.testing.assert_allclose(waicr(model, {"seen.alpha": [1, 2]}).expansion["mle"], [expected], rtol=1e-6)


def beside_loo(model, **options):
    """The waicr column and the notes of a sweep whose criterion is loo."""
    space = Space(Source(model), [{"beta.sigma": 1.0}, {"beta.sigma": 2.0}])
    problem = Problem(space, make_settings("loo", options.get("include", ()), "auto", 1), space.candidates)
    scores = Evaluator(FitStore(space, problem.settings, Runner())).best(problem, Need.EXPANSION)[1]
    return scores.columns[WAICR].nats, " ".join(scores.notes)


def with_python_code(kind):
    with pm.Model() as model:
        mean = pm.Normal("beta", 0, 1) * np.linspace(-1, 1, 25)
        if kind == "interpolated":
            knots = np.linspace(-3, 3, 25)
            mean += pm.Interpolated("a", knots, np.exp(-np.abs(knots - 0.5)))
        else:
            decay = pm.ode.DifferentialEquation(
                lambda y, t, p: -p[0] * y[0], np.arange(1, 26) / 25, n_states=1, n_theta=1
            )
            mean += decay([2.0], [pm.HalfNormal("rate")])[:, 0]
        pm.Normal("y", mean, 1, observed=DATA)
    return model


@pytest.mark.parametrize("kind", ["interpolated", "ode"])
def test_python_code_is_expanded_only_on_request(kind):
    column, notes = beside_loo(with_python_code(kind))
    assert np.isnan(column).all()
    assert "only when asked for" in notes


def test_an_operation_that_fails_under_differentiation_is_refused():
    with pytest.raises(ValueError, match=r"does not hold.*criterion='loo'"):
        waicr(with_python_code("interpolated"), {"beta.sigma": [1, 2]})


@pytest.mark.parametrize("stage", ["likelihood", "third_order", "on_own_scale", "prior_terms"])
def test_any_error_in_the_derivatives_only_empties_the_column(stage, monkeypatch):
    def fail(*_):
        raise KeyError("out of order")

    monkeypatch.setattr(Derivatives, stage, fail)
    column, notes = beside_loo(regression(*regression_data()))
    assert np.isnan(column).all()
    assert "KeyError: 'out of order'" in notes


def poisson_regression(X, counts):
    def value_and_slope(beta):
        rate = np.exp(X @ beta)
        return np.mean(rate - counts * (X @ beta)), X.T @ (rate - counts) / len(X)

    def hessian(beta):
        return X.T * np.exp(X @ beta) @ X / len(X)

    def outer_scores(beta):
        return X.T * (counts - np.exp(X @ beta)) ** 2 @ X / len(X)

    return Likelihood(len(X), list("abc")[: X.shape[1]], value_and_slope, hessian, outer_scores, discrete=True)


def mle_of(likelihood):
    with np.errstate(all="ignore"):
        return find_mle(likelihood, np.zeros(len(likelihood.names)), lambda x: (0.0, np.zeros_like(x)))


INDICATORS = np.repeat(np.eye(2), 6, axis=0)
COUNTS = np.array([3, 0, 2, 5, 1, 4, 30, 22, 41, 27, 35, 19])


@pytest.mark.parametrize("units", [(1, 1), (1e5, 1e-4)])
def test_the_mle_of_two_poisson_rates_in_any_units(units):
    mle, J, F = mle_of(poisson_regression(INDICATORS * units, COUNTS))
    by_group = COUNTS.reshape(2, 6)
    np.testing.assert_allclose(mle * units, np.log(by_group.mean(1)), rtol=1e-9)
    np.testing.assert_allclose(J, np.diag(by_group.mean(1) * np.square(units)) / 2, rtol=1e-8)
    np.testing.assert_allclose(F, np.diag(by_group.var(1) * np.square(units)) / 2, rtol=1e-8)


def test_the_search_for_the_mle_names_only_the_parameters_at_fault():
    with pytest.raises(NotRegularError, match="does not identify 'b', 'c', as in"):
        mle_of(poisson_regression(INDICATORS[:, [0, 1, 1]], COUNTS))
    with pytest.raises(NotRegularError, match="maximum in 'b': .*separated"):
        mle_of(poisson_regression(INDICATORS, COUNTS * INDICATORS[:, 0]))


def test_the_penalties_of_a_descent_and_their_derivatives():
    J = np.array([[2, 0.6], [0.6, 1]])
    expansion = expand(10, J, np.diag([1.0, 3]), lambda *_: np.zeros(2), np.zeros(2))
    slope, hessian = np.array([4.0, -3]), np.array([[-15.0, 2], [2, 9]])

    value, derivative = _shift_penalty(expansion, slope, 1)
    assert value == pytest.approx((np.sqrt(slope @ np.linalg.solve(10 * J, slope)) - 0.97) ** 2)
    np.testing.assert_allclose(derivative, approx_fprime(slope, lambda g: _shift_penalty(expansion, g, 1)[0]), 1e-5)

    value, derivative = _curvature_penalty(expansion, hessian, 1)
    assert value == pytest.approx(((np.abs(np.linalg.eigvals(np.linalg.solve(10 * J, hessian))) - 0.485) ** 2).sum())
    change = 1e-6 * np.array([[1, -2], [-2, 3]])
    moved, _ = _curvature_penalty(expansion, hessian + change, 1)
    assert moved - value == pytest.approx((derivative * change).sum(), rel=1e-4)

    assert _shift_penalty(expansion, slope / 10, 1)[0] == _curvature_penalty(expansion, hessian / 10, 1)[0] == 0
