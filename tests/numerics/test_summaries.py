"""Weighted summaries, against distributions whose moments and quantiles are known."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from pymc_priorcv.numerics.mixtures import summarise_mixtures
from pymc_priorcv.numerics.summaries import STATISTICS, summarise

PROBABILITIES = (np.arange(4000) + 0.5) / 4000


def independent(influence, _):
    return np.linalg.norm(influence, axis=1)


def exactly(influence, _):
    return np.zeros(len(influence))


def summary(values, weights=None, errors=exactly):
    weights = np.ones(len(values)) if weights is None else np.asarray(weights)
    return dict(
        zip(STATISTICS, summarise(weights[None] / weights.sum(), np.array(values, float)[:, None], errors)[0, 0])
    )


def exact_summary(distribution):
    lower, upper = distribution.interval(0.95)
    above = distribution.sf(0)
    return [distribution.mean(), distribution.std(), lower, upper, above, 0, distribution.median(), above, 0]


def test_each_row_and_quantity_has_its_own_summary():
    x, means, multiples = np.linspace(-10, 10, 4000), np.array([-0.5, 1]), np.linspace(-3.5, 3.5, 20)
    weights = stats.norm.pdf(x, means[:, None])
    found = summarise(weights / weights.sum(1, keepdims=True), x[:, None] * multiples, exactly)
    exact = [[exact_summary(stats.norm(mean * multiple, abs(multiple))) for multiple in multiples] for mean in means]
    assert_allclose(found, exact, atol=1e-4)


def test_a_few_nodes_give_the_quantiles_of_a_normal():
    x = np.arange(-6.1, 7, 0.5)
    found = summary(x, stats.norm.pdf(x, 0.8))
    assert_allclose(list(found.values()), exact_summary(stats.norm(0.8)), atol=0.05)


def test_atoms_are_not_interpolated():
    counts = np.arange(40)
    found = summary(np.tile(counts, 2), np.tile(stats.poisson.pmf(counts, 4.2), 2))
    assert_allclose(list(found.values()), exact_summary(stats.poisson(4.2)))
    spike_and_slab = summary([-1.5, 0, 0.7, 2.5], [0.1, 0.6, 0.2, 0.1])
    assert_allclose([spike_and_slab["median"], spike_and_slab["p_positive"]], [0, 0.3])


def test_the_error_of_a_mean_decides_whether_it_is_given():
    values = np.random.default_rng(0).normal(size=100)
    assert_allclose(summary(values, errors=independent)["mcse"], values.std() / 10)
    assert np.isnan(list(summary(values[:8], errors=independent).values())).all()
    assert_allclose(summary(np.full(7, 0.1), errors=independent)["mean"], 0.1)


@pytest.mark.parametrize(("k", "missing"), [(0.4, set()), (0.6, {"sd"}), (1.2, {"mean", "sd", "mcse"})])
def test_a_heavy_tail_has_only_its_lower_moments(k, missing):
    sizes = PROBABILITIES**-k
    found = summary(np.concatenate([sizes, -sizes]))
    assert {name for name, value in found.items() if np.isnan(value)} == missing
    assert_allclose(found["upper"], 0.05**-k, rtol=1e-3)


@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e200])
def test_values_that_are_not_finite_matter_only_with_mass(bad):
    assert_allclose(summary([bad, 1.5, 2.5], [1e-9, 1, 1])["mean"], 2)
    assert np.isnan(list(summary([bad, 1.5, 2.5], [1e-3, 1, 1]).values())).all()


def mixture(weights, means, sds):
    weights, means, sds = np.broadcast_arrays(weights, means, sds)
    found = summarise_mixtures(weights[None] / weights.sum(), means[:, None], sds[:, None], lambda x: x[:, :0])
    return found[0, 0]


def student_as_mixture(freedom):
    precisions = np.exp(np.linspace(-40, 4, 200))
    return mixture(precisions * stats.gamma.pdf(precisions, freedom / 2, scale=2 / freedom), 1.0, precisions**-0.5)


def test_a_mixture_of_normals_is_summarised_without_draws():
    assert_allclose(student_as_mixture(5), exact_summary(stats.t(5, loc=1)), rtol=1e-5)
    # The ends of the interval lie in different components, with a gap between them where the density is zero.
    _, _, lower, upper, p_positive, _, median, *_ = mixture([0.9, 0.1], [-50.0, 80.0], [0.1, 2.0])
    ends = stats.norm.ppf([0.025 / 0.9, 0.5 / 0.9, 0.75], [-50, -50, 80], [0.1, 0.1, 2])
    assert_allclose([lower, median, upper, p_positive], [*ends, 0.1], rtol=1e-4)


@pytest.mark.parametrize(("freedom", "missing"), [(3, []), (1.7, ["sd"]), (1, ["mean", "sd", "mcse"])])
def test_a_mixture_with_heavy_tails_has_quantiles_but_no_moments(freedom, missing):
    found = dict(zip(STATISTICS, student_as_mixture(freedom)))
    assert [name for name, value in found.items() if np.isnan(value)] == missing
    assert_allclose(found["upper"], stats.t.ppf(0.975, freedom, loc=1), rtol=1e-3)


def test_any_mass_of_the_interval():
    x = np.linspace(-10, 10, 4000)
    weights = stats.norm.pdf(x, 1)[None] / stats.norm.pdf(x, 1).sum()
    by_points = summarise(weights, x[:, None], exactly, ci_prob=0.8)
    by_formula = summarise_mixtures(np.ones((1, 1)), np.ones((1, 1)), np.ones((1, 1)), lambda x: x[:, :0], ci_prob=0.8)
    for found in (by_points, by_formula):
        assert_allclose(found[0, 0, 2:4], stats.norm.interval(0.8, 1), atol=1e-3)


def test_the_error_of_a_mass_is_about_a_binomials():
    found = summary(np.random.default_rng(0).normal(1, 1, 4000), errors=independent)
    assert found["p_mcse"] == pytest.approx(np.sqrt(0.84 * 0.16 / 4000), rel=0.2)
