"""Priors that do harm although no nearby scale shows it, and sound ones that must raise no alarm."""

import re

import numpy as np
import pymc as pm
import pytest
from scipy import stats
from support import FULL, as_fit, quietly, regression_data

import pymc_priorcv as pcv
from pymc_priorcv.checking.pulls import pulls
from pymc_priorcv.model.editing.source import Source
from pymc_priorcv.model.space import Space

X, Y = regression_data(80)


def check(*args, **options):
    return quietly(pcv.check_priors, *args, **FULL | {"method": "auto"} | options)


def normal_posterior(design, y, scales, noise=1):
    covariance = np.linalg.inv(design.T @ design / noise**2 + np.diag(1 / np.square(scales)))
    return stats.multivariate_normal(covariance @ design.T @ y / noise**2, covariance, allow_singular=True)


def test_the_pull_is_that_of_the_likelihood_with_the_others_following():
    design, scales = X + np.array([[3], [0]]).repeat(40, axis=0), np.array([1e-3, 10, 10])
    with pm.Model() as model:
        pm.Normal("y", design @ pm.Normal("b", 0, scales), observed=Y)
    [candidate] = Space(Source(model), [{"b.mu": 0}]).candidates
    exact = normal_posterior(design, Y, scales)
    pull = pulls(candidate, exact.rvs(1000, random_state=0), ["b"])["b"]
    free = normal_posterior(design, Y, [np.inf, 10, 10])
    assert pull.curvature[0] == pytest.approx(1 / free.cov[0, 0], rel=0.01)
    assert pull.mean[0] + pull.slope[0] / pull.curvature[0] == pytest.approx(free.mean[0], rel=0.01)


@pytest.mark.parametrize("given", [False, True], ids=["alone", "from a fit"])
def test_a_prior_in_the_wrong_units_shuts_a_confounder_out(given):
    design = np.c_[X[:, 0] + X[:, 1] > 0, X[:, 0]]
    y = 500 * (X[:, 0] + np.random.default_rng(1).normal(size=80))
    with pm.Model() as model:
        weights = pm.math.stack([pm.Normal("treated", 0, 1e4), pm.Normal("confounder", 0, 0.1)])
        pm.Normal("y", design @ weights, 500, observed=y)
    draws = normal_posterior(design, y, [1e4, 0.1], 500).rvs(4000, random_state=0)
    found = check(model, as_fit(treated=draws[:, 0], confounder=draws[:, 1]) if given else None)
    assert found.table["finding"].to_dict() == {"confounder.sigma": "conflict", "treated.sigma": "harmless"}
    assert found.table.index[0] == "confounder.sigma" and found.table["shift"].max() < 0.1
    free = normal_posterior(design, y, [np.inf, np.inf], 500)
    weak = found.estimates.query("scenario == 'all weak'")
    np.testing.assert_allclose(weak["mean"], free.mean, atol=0.15 * np.sqrt(free.cov.diagonal().min()))
    assert "in doubt while the prior confounder.sigma is in conflict" in str(found)


def test_the_cause_is_named_before_the_noise_that_covers_for_it():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("slope", 0, 1) * X[:, 0], pm.HalfNormal("noise", 50), observed=900 * X[:, 0] + 40 * Y)
    table = check(model).table
    assert table.index[0] == "slope.sigma" and table["finding"].iloc[0] == "conflict"
    assert "It may only cover for slope.sigma" in table.loc["noise.sigma", "advice"]


@pytest.mark.parametrize(
    ("prior", "key", "side"),
    [
        (lambda: pm.HalfNormal("b", 2), "b.sigma", "lower bound of 0"),
        (lambda: pm.Uniform("b", -0.1, 3), "b", "lower bound of -0.1"),
        (lambda: pm.TruncatedNormal("b", -1, 5, upper=-1.2), "b.sigma", "upper bound of -1.2"),
    ],
    ids=["half normal", "uniform", "truncated"],
)
def test_a_bound_that_binds(prior, key, side):
    with pm.Model() as model:
        pm.Normal("y", prior() * X[:, 0], observed=-Y)
    row = check(model).table.loc[key]
    assert row["finding"] == "conflict" and f"beyond its {side}" in row["advice"]


def test_a_sign_that_the_data_leave_open_rests_on_the_bound_unless_it_means_nothing():
    y = Y - Y.mean() + 1e-3

    def finding(mean):
        with pm.Model() as model:
            pm.Normal("y", mean(pm.HalfNormal("b", 5)), observed=y)
        return check(model).table.iloc[0]

    assert "Moving its lower bound of 0 makes the interval of b cover zero" in finding(lambda b: b)["advice"]
    assert finding(lambda b: b**2)["finding"] == "harmless"


def test_wide_uniforms_and_flat_priors_are_harmless():
    with pm.Model() as model:
        pm.Normal("y", pm.Flat("a") + pm.Uniform("b", -50, 50) * X[:, 0], pm.Uniform("noise", 0, 50), observed=Y)
    found = check(model)
    assert found.table["finding"].to_dict() == {"b": "harmless", "noise": "harmless"}
    assert "its bounds cut off nothing" in found.table.loc["b", "advice"]


@pytest.mark.slow
def test_light_tails_that_shrink_an_outlying_effect():
    y = np.append(np.random.default_rng(0).normal(0, 1.4, 11), 9)
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("effect", 0, 1, shape=12), 1, observed=y)
    found = check(model)
    effect = np.linspace(-5, 20, 5001)
    mass = stats.t.pdf(effect, 4) * stats.norm.pdf(9, effect)
    heavy = found.estimates.query("scenario.str.contains('StudentT') and quantity == 'effect[11]'")
    assert heavy["mean"].item() == pytest.approx(mass @ effect / mass.sum(), abs=0.15)
    assert found.table["finding"].item() == "conflict"


def test_an_icar_at_its_true_scale_is_in_no_conflict():
    rng, line = np.random.default_rng(1), np.eye(25, k=1, dtype=int) + np.eye(25, k=-1, dtype=int)
    field = rng.normal(0, 2, 25).cumsum()

    def finding(scale):
        with pm.Model() as model:
            pm.Normal("y", pm.ICAR("field", W=line, sigma=scale), 0.5, observed=field - field.mean())
        return check(model).table["finding"].item()

    assert finding(2) != "conflict" and finding(0.5) == "conflict"


def test_where_the_data_fix_only_a_sum_its_parts_rest_on_the_priors():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("a", 0, 2) + pm.Normal("b", 0, 3), observed=Y)
    found = check(model, quantities={"a": "a", "sum": lambda draws: draws["a"] + draws["b"]})
    assert found.conclusions["prior_share"].to_dict() == pytest.approx({"a": 1, "sum": 0}, abs=0.01)
    weak = 1.96 * 16 / np.sqrt(1 / 4 + 1 / 9)
    ends = re.search(r"With every prior weak it is \S+ \((\S+) to (\S+)\)", str(found)).groups()
    assert list(map(float, ends)) == pytest.approx([-weak, weak], abs=0.2)


def test_a_long_tail_is_no_sign_that_the_data_say_nothing():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("a", 0, 0.5), 1, observed=[1.2])
    found = check(model, quantities={"ratio": lambda draws: np.exp(1.5 * draws["a"])})
    assert not found.conclusions["prior_share"].item() >= 1 and not np.isinf(found.conclusions["worth"].item())


def test_a_likelihood_in_a_potential_is_checked_once_it_is_named():
    with pm.Model() as model:
        pm.Potential("likelihood", -((Y - pm.Normal("m", 0, 0.1)) ** 2).sum() / 2)
    with pytest.raises(ValueError, match="name the Potential"):
        check(model)
    found = check(model, var_names=["likelihood"])
    assert found.conclusions.loc["m", "prior_share"] == pytest.approx(1 - (80 + 100 / 16**2) / 180, abs=0.01)
    assert found.table["finding"].item() == "sensitive" and np.isnan(found.table["gain"].item())
