"""The likelihoods that people have."""

import numpy as np
import pymc as pm
import pytest
from numpy.polynomial import Polynomial
from scipy import stats
from scipy.special import expit, log_softmax
from support import FULL, QUICK, assert_exact, gaussian, noted, quadrature, regression_data, sweep

import pymc_priorcv as pcv

Y = regression_data()[1][:16] + 0.8
M = np.linspace(-6, 6, 3000)[:, None]
SCALES = [0.3, 1.5]
GRID = {"m.sigma": SCALES}
PRIORS = [stats.norm.logpdf(M[:, 0], 0, scale) for scale in SCALES]
CLASSES, COUNTS = np.digitize(Y, [0, 1]), np.array([0, 0, 3, 1, 0, 4, 2, 0, 0, 5, 2, 0, 1, 3, 0, 2])


def with_location(observe):
    with pm.Model() as model:
        observe(pm.Normal("m", 0, 1))
    return model


def exact_loo(pointwise, priors=PRIORS):
    return quadrature(priors, pointwise)[0]


def expansion_by_differences(pointwise, scale):
    """WAICR of a normal prior, from a polynomial through each term around the MLE."""
    peak = pointwise.sum(1).argmax()
    near = slice(peak - 40, peak + 41)
    terms = [Polynomial.fit(M[near, 0], column, 6).convert() for column in pointwise[near].T]
    mle = min(sum(terms).deriv().roots(), key=lambda root: abs(root - M[peak, 0])).real
    first, second, third = (np.array([term.deriv(order)(mle) for term in terms]) for order in (1, 2, 3))
    g = -1 / second.mean()
    B = (g + g**2 * np.mean(first**2)) / 2
    C = g * (g * np.mean(first * second) + third.mean() * B)
    slope = -mle / scale**2
    return (g / 2 * slope**2 - B / scale**2 + C * slope) / len(terms) ** 2


CASES = {
    "censored": (
        lambda m: pm.Censored("y", pm.Normal.dist(m, 1), lower=None, upper=1, observed=Y.clip(max=1)),
        lambda: np.where(Y < 1, stats.norm.logpdf(Y, M), stats.norm.logsf(1, M)),
    ),
    "truncated": (
        lambda m: pm.TruncatedNormal("y", m, 1, lower=0, observed=np.abs(Y)),
        lambda: stats.norm.logpdf(np.abs(Y), M) - stats.norm.logsf(0, M),
    ),
    "ordinal": (
        lambda m: pm.OrderedLogistic("y", eta=m, cutpoints=np.array([0.0, 1.0]), observed=CLASSES),
        lambda: np.log(np.diff(expit(np.array([-np.inf, 0, 1, np.inf]) - M)))[:, CLASSES],
    ),
    "categorical": (
        lambda m: pm.Categorical("y", logit_p=m * np.arange(3), observed=CLASSES),
        lambda: log_softmax(M * np.arange(3), axis=1)[:, CLASSES],
    ),
    "zero-inflated": (
        lambda m: pm.ZeroInflatedPoisson("y", 0.7, pm.math.exp(m), observed=COUNTS),
        lambda: np.log(0.3 * (COUNTS == 0) + 0.7 * stats.poisson.pmf(COUNTS, np.exp(M)) + 1e-300),
    ),
    "mixture": (
        lambda m: pm.NormalMixture("y", [0.7, 0.3], mu=m * np.ones(2), sigma=[1, 3], observed=Y),
        lambda: np.log(0.7 * stats.norm.pdf(Y, M) + 0.3 * stats.norm.pdf(Y, M, 3)),
    ),
    "logistic": (
        lambda m: pm.Bernoulli("y", logit_p=m * np.ones(16), observed=Y > 0),
        lambda: np.log(expit(np.where(Y > 0, M, -M))),
    ),
    "rows of a multivariate": (
        lambda m: pm.MvNormal("y", m * np.ones(2), np.eye(2) + 0.5, observed=Y.reshape(8, 2)),
        lambda: stats.multivariate_normal.logpdf(Y.reshape(8, 2) - M[..., None], cov=np.eye(2) + 0.5),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_likelihood_families(name):
    observe, pointwise = CASES[name]
    result = sweep(with_location(observe), GRID)
    assert_exact(result, exact_loo(pointwise()))
    assert f"on {pointwise().shape[1]} observations" in str(result)
    waicr = sweep(with_location(observe), {"m.sigma": [3]}, criterion="waicr").table["waicr"][0]
    assert waicr == pytest.approx(expansion_by_differences(pointwise(), 3), rel=0.01)


@pytest.mark.slow
def test_several_observed_variables():
    model = with_location(lambda m: [pm.Normal("a", m, observed=Y[:4]), pm.Normal("b", m, 2, observed=Y[4:10])])
    pointwise = stats.norm.logpdf(Y[:10], M, np.repeat([1, 2], [4, 6]))
    result = sweep(model, GRID)
    assert "on 10 observations" in str(result)
    assert_exact(result, exact_loo(pointwise))
    given_a = np.array(PRIORS) + pointwise[:, :4].sum(1)
    assert_exact(sweep(model, GRID, var_names=["b"]), exact_loo(pointwise[:, 4:], given_a))


@pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
def test_only_what_was_observed_is_scored():
    present = np.arange(16) % 5 != 1
    model = with_location(lambda m: pm.Normal("y", m, observed=np.where(present, Y, np.nan)))
    result = sweep(model, GRID, var_names=["y"])
    assert_exact(result, exact_loo(stats.norm.logpdf(Y[present], M)))
    assert list(result._view.data["unit"][:2]) == ["y[0]", "y[2]"]
    complete = sweep(with_location(lambda m: pm.Normal("y", m, observed=Y[present])), GRID, criterion="waicr")
    np.testing.assert_allclose(result.table["waicr"], complete.table["waicr"])
    assert "on 8 groups" in str(sweep(model, GRID, criterion="waicr", groups=np.arange(16) // 2))

    rows = np.where(present, Y, np.nan).reshape(8, 2)
    with pytest.raises(ValueError, match="multivariate with missing"):
        sweep(with_location(lambda m: pm.MvNormal("y", m * np.ones(2), np.eye(2) + 1, observed=rows)), GRID)


def test_potentials():
    model = with_location(lambda m: [pm.Potential("fit", pm.logp(pm.Normal.dist(m), Y)), pm.Potential("tilt", -m)])
    with pytest.warns(pcv.PriorSelectionWarning) as caught:
        result = pcv.select_prior(model, GRID, var_names=["fit"], **QUICK)
    assert any("the Potential 'tilt'" in str(w.message) for w in caught)
    assert_exact(result, exact_loo(stats.norm.logpdf(Y, M), np.array(PRIORS) - M[:, 0]))

    swept = with_location(lambda m: [pm.Normal("y", m, observed=Y), pm.Potential("tilt", -pm.Data("k", 1.0) * m)])
    assert not noted(sweep(swept, {"k": [0, 1]}, criterion="waicr"), "Potential")


@pytest.mark.slow
def test_discrete_latent_variables():
    y, chances = Y[:12] - 0.2, [0.1, 0.6]
    with pm.Model() as model:
        pm.Normal("y", pm.Bernoulli("on", 0.5) * pm.Normal("m", 0, 1), 1, observed=y)
    result = sweep(model, {"on.p": chances}, include=["free_energy"], draws=1500, tune=300)
    nodes = np.r_[0, M[:, 0]]
    slab = stats.norm.pdf(M[:, 0]) / stats.norm.pdf(M[:, 0]).sum()
    priors = np.log([np.r_[1 - p, p * slab] for p in chances])
    loo, free_energy = quadrature(priors, stats.norm.logpdf(y, nodes[:, None]))
    assert_exact(result, loo)
    errors = np.abs(result.table["free_energy"] - free_energy)
    assert (errors < 5 * result.diagnostics["free_energy_mcse"]).all()
    # A large mcse would excuse anything, so it must be small beside the gap between the candidates.
    assert (result.diagnostics["free_energy_mcse"] < 0.5 * np.ptp(free_energy)).all()
    assert result.table[["dic", "waicr"]].isna().all(axis=None)
    assert noted(result, "'on' is discrete")


def test_an_impossible_observation_is_named_and_its_candidate_never_wins():
    with pm.Model() as model:
        pm.TruncatedNormal("y", pm.Normal("m"), 1, upper=pm.Data("top", 9.0), observed=Y)
    result = sweep(model, {"top": [Y.max() - 0.01, 9]})
    assert list(result.table["reliable"]) == [False, True]
    assert result.best == {"top": 9}
    assert noted(result, f"y[{Y.argmax()}] is NaN or infinite")


def test_an_observation_that_bounds_the_parameter_leaves_no_candidate_reliable():
    y = np.array([0.2, 0.5, 0.3, 0.9, 0.1, 0.4])
    with pm.Model() as model:
        pm.Uniform("y", 0, pm.HalfNormal("top", 2), observed=y)
    result = sweep(model, {"top.sigma": [1, 2]}, **FULL)
    assert not result.table["reliable"].any()


@pytest.mark.slow
def test_holdout_with_predictors_and_dims():
    X, y = regression_data(40)
    with pm.Model(coords={"row": range(30)}) as model:
        mean = pm.Data("X", X[:30], dims=("row", None)) @ pm.Normal("m", shape=3)
        pm.Normal("y", mean, 1, observed=pm.Data("data", y[:30], dims="row"), dims="row")
    result = sweep(model, GRID, criterion="generalization", holdout={"X": X[30:], "data": y[30:]})

    def free_energy(rows, scale):
        return gaussian(y[rows], scale**2 * X[rows] @ X[rows].T + np.eye(len(rows)))[1]

    train = list(range(30))
    exact = [sum(free_energy([*train, i], s) - free_energy(train, s) for i in range(30, 40)) for s in SCALES]
    assert_exact(result, exact, "generalization")
