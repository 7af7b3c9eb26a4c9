"""Posteriors that are far from Gaussian. Each score and estimate is held against a sum over a mesh."""

import numpy as np
import pymc as pm
import pytest
from scipy import stats
from scipy.special import expit, logsumexp, softmax
from support import FULL, noted, quadrature, sweep

from benchmarks import curved, generated, problems
from benchmarks.problems import summary
from pymc_priorcv.core import policy
from pymc_priorcv.engine.conditionals import choice, effects
from pymc_priorcv.model.editing.start import prior_draws

N = stats.norm.logpdf


def assert_right(model, grid, log_priors, terms, values, **options):
    """The swept variable's estimates, and the scores."""
    name = next(iter(grid)).partition(".")[0]
    result = sweep(model, grid, method="auto", quantities=[name], **options)
    count = len(log_priors)
    assert result.table["reliable"].all()
    np.testing.assert_allclose(terms.shape[1] * result.table["loo"], quadrature(log_priors, terms)[0], atol=0.04)
    mean, sd, p_positive = summary(np.array(log_priors) + terms.sum(1), values)
    given = result.estimates[:count]
    np.testing.assert_array_less(np.abs(given["mean"] - mean), 0.05 * sd)
    np.testing.assert_allclose(given["sd"], sd, rtol=0.05)
    np.testing.assert_allclose(given["p_positive"], p_positive, atol=0.02)


def floor_model():
    """The plateau has under a hundredth of the mass, and most of the variance."""
    y, b = np.resize([2, 3, 1, 2, 2], 20), np.linspace(-200, 5, 20001)[:, None]
    with pm.Model() as model:
        pm.Binomial("y", 20, 0.05 + 0.9 * pm.math.sigmoid(pm.Normal("b", 0, 20)), observed=y)
    return model, b, stats.binom.logpmf(y, 20, 0.05 + 0.9 * expit(b))


def test_a_plateau_far_from_the_peak(no_sampling):
    model, b, terms = floor_model()
    assert_right(model, {"b.sigma": [2, 20]}, [N(b[:, 0], 0, s) for s in (2, 20)], terms, b)


def test_a_gaussian_does_not_stand_in_for_a_plateau(no_sampling, monkeypatch):
    monkeypatch.setattr(policy, "PLAIN_DIMENSIONS", 0)
    result = sweep(floor_model()[0], {"b.sigma": [20]}, method="integrate")
    assert "plateau" in result.diagnostics["problem"][0]
    assert result.estimates["mean"].isna().all()


@pytest.mark.slow
def test_draws_that_miss_a_plateau_give_no_sd():
    model, b, terms = floor_model()
    _, [exact], _ = summary([N(b[:, 0], 0, 20) + terms.sum(1)], b)
    for seed in (1, 2, 3):
        [sd] = sweep(model, {"b.sigma": [20]}, random_seed=seed).estimates["sd"]
        assert np.isnan(sd) or sd == pytest.approx(exact, rel=0.15)


def test_a_narrow_mode_among_many(no_sampling):
    rng, frequencies = np.random.default_rng(0), np.linspace(-10, 20, 60001)[:, None]
    t = rng.uniform(0, 300, 30)
    y = np.sin(3.3 * t) + rng.normal(0, 0.7, 30)
    with pm.Model() as model:
        pm.Normal("y", pm.math.sin(pm.Normal("f", 5, 2) * t), 0.7, observed=y)
    priors = [N(frequencies[:, 0], 5, s) for s in (1, 3)]
    assert_right(model, {"f.sigma": [1, 3]}, priors, N(y, np.sin(frequencies * t), 0.7), frequencies)


def bump(place_scale):
    years = np.arange(2000.0, 2021)
    y = 3 * np.exp(-((years - 2012) ** 2) / 8) + np.random.default_rng(0).normal(0, 0.5, 21)
    with pm.Model() as model:
        pm.Normal("y", 3 * pm.math.exp(-((years - pm.Normal("at", 0, place_scale)) ** 2) / 8), 0.5, observed=y)
    return model, years, y


def test_a_bump_that_a_vague_prior_seldom_finds(no_sampling):
    model, years, y = bump(1e4)
    steps = np.linspace(-13, 13, 8001)[:, None]
    at = 2012 + np.sinh(steps)
    priors = [(N(at, 0, s) + np.log(np.cosh(steps)))[:, 0] for s in (1e4, 2e4)]
    assert_right(model, {"at.sigma": [1e4, 2e4]}, priors, N(y, 3 * np.exp(-((years - at) ** 2) / 8), 0.5), at)


def test_a_bump_that_cannot_be_found_is_warned_of(no_sampling):
    model, _, _ = bump(1e9)
    with model:
        pm.HalfNormal("unused")
    assert noted(sweep(model, {"at.sigma": [1e9, 2e9]}, method="auto"), "did not change with at wherever")


@pytest.mark.parametrize("seed", [1, 2])
def test_the_cross_of_a_product(seed, no_sampling):
    x = np.linspace(-2, 2, 12)
    y = 0.6 * x + np.random.default_rng(1).normal(size=12)
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("a", 0.3, 1) * pm.Normal("b", 0, 2) * x, observed=y)
    steps = np.linspace(-6, 6, 300)
    a, b = (v.reshape(-1, 1) for v in np.meshgrid(0.07 * np.sinh(steps), 0.07 * np.sinh(steps)))
    priors = [(N(a, 0.3, s) + N(b, 0, 2) + np.log(np.hypot(a, 0.07) * np.hypot(b, 0.07)))[:, 0] for s in (0.5, 2)]
    assert_right(model, {"a.sigma": [0.5, 2]}, priors, N(y, a * b * x), a, random_seed=seed)


def test_an_observation_that_bounds_a_parameter_smoothly(no_sampling):
    """Without the least observation, the threshold has mass where all the data allow none."""
    y, thresholds = np.array([1.1, 2.4, 2.9, 3.3, 2.6, 4.5, 3.0]), np.linspace(-8, 4, 24000)[:, None]
    with pm.Model() as model:
        start = pm.Normal("start", 0, 1)
        pm.CustomDist("y", start, logp=lambda v, at: pm.logp(pm.Gamma.dist(3, 1), v - at), observed=y)
    priors = [N(thresholds[:, 0], 0, s) for s in (0.5, 2)]
    terms = stats.gamma.logpdf(y - thresholds, 3).clip(-1e8)
    assert_right(model, {"start.sigma": [0.5, 2]}, priors, terms, thresholds)


def test_priors_whose_draws_overflow():
    with pm.Model() as model:
        variance = pm.InverseGamma("variance", 0.001, 0.001)
        pm.Poisson("count", variance)
        pm.Flat("flat")
        pm.Normal("plain")
    draws = prior_draws(model, 40, np.random.default_rng(0))
    assert draws.shape == (40, 4)
    assert len(np.unique(draws[:, 3])) > 5


GENERATED = {
    "a narrow crest": (curved.positive_curves, 115),
    "the mass above zero": (curved.mixtures, 100),
    "switched labels": (curved.mixtures, 1144),
    "a few heavy nodes": (curved.modes, 1029),
    "skewed effects": (curved.sparse_groups, 2033),
    "gaps between two lattices": (problems.rates, 1620),
}


@pytest.mark.parametrize("kind, seed", GENERATED.values(), ids=GENERATED)
@pytest.mark.slow
def test_generated_curves(kind, seed, no_sampling):
    trial = generated.trial(kind, seed, source=curved if kind in curved.KINDS else problems)
    assert trial["excess"] <= generated.SLACK and trial["estimate_error"] < 0.5
    assert trial["reliable"] == trial["given"] == 1


class Answers:
    """Two binary answers from each of some people, with their exact evidence on a mesh of (tau, a)."""

    scales = (1, 6)
    tau, a = (v.reshape(-1, 1) for v in np.meshgrid(np.geomspace(1e-3, 40, 70), np.linspace(-6, 6, 49)))

    def __init__(self, people):
        self.y = np.resize([0, 0, 1, 1, 1, 1, 0, 1, 0, 0, 1, 1], 2 * people)
        self.person = np.arange(people).repeat(2)
        with pm.Model() as self.model:
            own = pm.Normal("own", pm.Normal("a", 0, 1.5), pm.HalfNormal("tau", 3), shape=people)
            pm.Bernoulli("y", logit_p=own[self.person], observed=self.y)
        z = np.linspace(-6, 6, 601)
        p, mass = expit(self.a + self.tau * z), softmax(N(z))
        self.logs = np.log([[p**yes * (1 - p) ** no @ mass for no in range(3)] for yes in range(3)])
        self.priors = np.array([(N(self.tau, 0, s) + np.log(self.tau) + N(self.a, 0, 1.5))[:, 0] for s in self.scales])

    def masses(self, rows):
        yes, no = (
            np.bincount(self.person[rows][self.y[rows] == value], minlength=len(self.y) // 2) for value in (1, 0)
        )
        return self.priors + self.logs[yes, no].sum(0)

    def loss(self, trained, tested):
        return logsumexp(self.masses(trained), axis=1) - logsumexp(self.masses(np.r_[trained, tested]), axis=1)


@pytest.fixture(scope="module")
def answers():
    return Answers(12)


@pytest.mark.slow
@pytest.mark.parametrize("unit", ["answer", "person", "two people", "fold"])
def test_independent_effects_are_integrated_exactly(unit, answers, no_sampling, monkeypatch):
    monkeypatch.setattr(choice, "CONDITIONALS", [effects.Effects])
    rows = np.arange(24)
    labels = {"answer": rows, "person": rows // 2, "two people": rows // 4, "fold": rows // 3 % 4}[unit]
    pairs = [(rows[labels != label], rows[labels == label]) for label in np.unique(labels)]
    if unit == "fold":
        options, exact = {"cv": pairs}, sum(answers.loss(trained, row) for trained, tested in pairs for row in tested)
    else:
        options, exact = {"groups": labels}, sum(answers.loss(*pair) for pair in pairs)
    grid = {"tau.sigma": list(answers.scales)}
    result = sweep(answers.model, grid, method="integrate", quantities=["tau", "own"], **options)
    np.testing.assert_allclose(result.table["elpd_diff"], exact.min() - exact, atol=0.03)
    given = result.estimates.query("quantity == 'tau'")[:2]
    np.testing.assert_allclose(given[["mean", "sd"]].T, summary(answers.masses(rows), answers.tau)[:2], rtol=0.02)

    # The second person said yes twice.
    own = answers.a + answers.tau * np.linspace(-6, 6, 601)
    given_nodes = softmax(N(np.linspace(-6, 6, 601)) + 2 * np.log(expit(own)), axis=1)
    mean = softmax(answers.masses(rows), axis=1) @ (given_nodes * own).sum(1)
    np.testing.assert_allclose(result.estimates.query("quantity == 'own[1]'")["mean"][:2], mean, rtol=0.06)


@pytest.mark.slow
def test_the_error_of_an_estimate_covers_the_gaussians_bias(no_sampling, monkeypatch):
    """The bias adds up over the people. What it spoils may be withheld."""
    answers = Answers(132)
    monkeypatch.setattr(choice, "CONDITIONALS", [choice.LatentGaussian])
    given = sweep(answers.model, {"tau.sigma": list(answers.scales)}, method="integrate", quantities=["tau"]).estimates[
        :2
    ]
    exact, _, _ = summary(answers.masses(np.arange(264)), answers.tau)
    assert not ((given["mean"] - exact).abs() > 3 * given["mcse"]).any()


@pytest.mark.slow
def test_a_vague_variance_is_sampled():
    y, (v, mu) = (
        np.array([0.3, 2.1, -1.2, 1.7, 0.4, 3.0]),
        np.meshgrid(np.geomspace(0.05, 3000, 200), np.r_[-30:30:0.1]),
    )
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mu", 0, 10), pm.math.sqrt(pm.InverseGamma("v", 0.001, 0.001)), observed=y)
    priors = [(stats.invgamma.logpdf(v, 0.001, scale=0.001) + np.log(v) + N(mu, 0, s)).ravel() for s in (0.3, 10)]
    exact, _ = quadrature(priors, N(y, mu.reshape(-1, 1), np.sqrt(v).reshape(-1, 1)))
    table = sweep(model, {"mu.sigma": [0.3, 10]}, **FULL).table
    np.testing.assert_allclose(6 * table["loo"], exact, atol=0.25)
