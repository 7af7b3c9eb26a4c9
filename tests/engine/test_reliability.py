"""Inputs on which sampling invites a confident, wrong answer. What is marked reliable must be right."""

import numpy as np
import pymc as pm
import pytest
from scipy import stats
from scipy.special import softmax
from support import FULL, as_fit, assert_exact, gaussian, linear, quadrature, regression, regression_data, sweep

from benchmarks import generated, problems
from pymc_priorcv.core.status import Reason
from pymc_priorcv.engine.points.draws import modes
from pymc_priorcv.engine.sampling import nuts
from pymc_priorcv.output.estimates import Moves

X, Y = regression_data()
NODES = np.linspace(-12, 12, 24001)
N = stats.norm.logpdf


def judged(model, grid, exact, **options):
    """The result, after checking its reliable candidates."""
    result = sweep(model, grid, **FULL | {"method": "reweight"} | options)
    table = result.table.assign(exact=exact).query("reliable")
    if len(table):
        errors = table["elpd_diff"] + table["exact"] - table["exact"][table["elpd_diff"].idxmax()]
        np.testing.assert_array_less(errors.abs(), np.minimum(4 * table["mcse"] + 0.05, 1.5))
    return result


def answered(*args, **options):
    assert judged(*args, **options).table["reliable"].all()


@pytest.mark.slow
@pytest.mark.parametrize("kind", problems.KINDS)
def test_generated_problems(kind):
    """The seed follows from the kind's name, so that no case changes when a kind is added."""
    seed = 600 + sum(kind.__name__.encode()) % 100
    trial = generated.trial(kind, seed, "auto" if seed % 4 else "reweight")
    assert trial["excess"] <= generated.SLACK and trial["column_error"] <= 1
    assert trial["reliable"] > 0.5


@pytest.mark.slow
def test_a_row_with_a_parameter_of_its_own():
    design, scales = np.c_[X[:, :2], np.arange(30) == 7], np.geomspace(0.3, 300, 5)
    answered(regression(design, Y), {"beta.sigma": scales}, linear(design, Y, scales)[0])


@pytest.mark.slow
def test_large_groups_with_their_own_effect():
    group, scales = np.repeat(np.arange(3), 200), [1, 5, 50]
    y = 2.0 * group - 2 + np.random.default_rng(0).normal(size=600)
    design = np.eye(3)[group]
    answered(regression(design, y), {"beta.sigma": scales}, linear(design, y, scales, group)[0], groups=group)


def test_anchors_that_are_far_apart():
    scales = [1e-9, 1e-4, 0.3, 1e3]
    answered(regression(X, Y), {"beta.sigma": scales}, linear(X, Y, scales)[0])


@pytest.mark.slow
def test_a_wall_that_hides_mass_from_every_fit():
    y, floors = Y[:15] - 1, [-2.5, -0.5, -0.3, -0.1, 0]
    with pm.Model() as model:
        m = pm.Normal("m")
        pm.Potential("wall", -2000 * pm.math.maximum(pm.Data("floor", -0.3) - m, 0) ** 2)
        pm.Normal("y", m, observed=y)
    priors = [N(NODES) - 2000 * np.maximum(floor - NODES, 0) ** 2 for floor in floors]
    answered(model, {"floor": floors}, quadrature(priors, N(y, NODES[:, None]))[0])


@pytest.mark.slow
def test_a_certain_inclusion_beside_an_uncertain_one():
    y = Y[:20] - Y[:20].mean()
    with pm.Model() as model:
        pm.Normal("y", pm.Bernoulli("on", 0.5) * pm.Normal("m"), observed=y)
    slab = stats.norm.pdf(NODES) / stats.norm.pdf(NODES).sum()
    priors = np.log([np.r_[1 - p, p * slab] + 1e-300 for p in (0.5, 1)])
    exact = quadrature(priors, N(y, np.r_[0, NODES][:, None]))[0]
    answered(model, {"on.p": [0.5, 1]}, exact, draws=1500, tune=300, chains=2)


@pytest.mark.slow
def test_a_model_of_indicators_alone():
    y, chances = np.random.default_rng(3).normal(0.6, 1, 14), np.array([0, 0.05, 0.5])
    with pm.Model() as model:
        pm.Normal("y", pm.Bernoulli("z", 0.5), 1, observed=y)
    log_priors = stats.bernoulli.logpmf([0, 1], chances[:, None])
    exact = quadrature(log_priors, stats.norm.logpdf(y, np.array([[0], [1]])))[0]
    result = sweep(model, {"z.p": chances}, draws=2000)
    assert_exact(result, exact)
    assert result.idata(0).posterior["z"].max() == 0
    moves = Moves.of(result._view.data, np.arange(3), 0)
    chance = result.estimates["mean"].to_numpy()
    assert moves.size == pytest.approx(chance.max() / np.sqrt(chance * (1 - chance)).max())


@pytest.mark.slow
def test_a_mode_that_no_chain_visits():
    y, centres = np.r_[0.3 * Y[:8] - 5, 0.3 * Y[8:16] + 5], np.linspace(-8, 8, 5)
    with pm.Model() as model:
        pm.StudentT("y", nu=2, mu=pm.Normal("m", 0, 3), sigma=0.3, observed=y)
    exact = quadrature([N(NODES, c, 3) for c in centres], stats.t.logpdf(y, 2, NODES[:, None], 0.3))[0]
    result = judged(model, {"m.mu": centres}, exact)
    assert "another mode" in result.diagnostics["problem"][2]


@pytest.mark.slow
def test_fits_in_different_modes_are_not_pooled():
    """The pool would weigh each mode by its number of fits."""
    y = np.r_[0.3 * Y[:8] - 5, 5 - 0.3 * Y[:8], 0.4]
    with pm.Model() as model:
        pm.StudentT("y", nu=2, mu=pm.Normal("m", 0, 5), sigma=0.3, observed=y)
    result = sweep(model, {"m.mu": [-3, 3]}, **FULL)
    assert result.diagnostics["problem"].str.contains("another mode").all()
    assert result.estimates["mean"].isna().all()


@pytest.mark.slow
def test_bridges_link_a_leave_out_fit_that_is_far_from_the_rest():
    trial = generated.trial(problems.group_effects, 18, "reweight")
    assert trial["excess"] <= generated.SLACK
    assert trial["reliable"] == 1


@pytest.mark.slow
def test_an_observation_that_bounds_a_discrete_parameter():
    with pm.Model() as model:
        pm.Binomial("y", pm.Poisson("n", 20, initval=40), 0.9, observed=[4, 5, 3, 19])
    result = sweep(model, {"n.mu": [5, 20]}, draws=1000, tune=300)
    assert not result.table["reliable"].any()
    assert str(Reason.BOUNDS_A_PARAMETER("y[3]")) in result.diagnostics["problem"].tolist()


@pytest.mark.slow
def test_an_integer_grid_leaves_no_sampler_behind():
    y = Y[:6] + 0.5
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("m", pm.Data("centre", np.array(1)), 0.4), observed=y)
    for centres in ([0, 1], [0.3, 0.6, 0.9]):
        answered(model, {"centre": centres}, [gaussian(y - c, 0.16 + np.eye(6))[0] for c in centres])


def test_draws_from_another_density_are_not_used(monkeypatch):
    original = nuts.sample

    def shifted(density, job):
        arrays = original(density, job)
        return arrays | {"points": arrays["points"] + 0.05}

    monkeypatch.setattr(nuts, "sample", shifted)
    result = sweep(regression(X, Y), {"beta.sigma": [0.5, 1]}, **FULL, method="reweight")
    assert not result.table["reliable"].any()
    assert "log-density differs" in str(result)


def test_a_leave_out_fit_that_mixes_slowly_is_run_longer(monkeypatch):
    original, lengths = nuts.sample, []

    def sticky(density, job):
        arrays = original(density, job)
        lengths.append(job.thin)
        stuck = np.arange(job.draws) // 125 * 125
        return {name: x[:, stuck] for name, x in arrays.items()} if job.draws < 1000 and job.thin == 1 else arrays

    monkeypatch.setattr(nuts, "sample", sticky)
    design = np.c_[X[:, :2], np.arange(30) == 7]
    answered(regression(design, Y), {"beta.sigma": [3, 5]}, linear(design, Y, [3, 5])[0])
    assert max(lengths) > 1


@pytest.mark.slow
def test_a_spike_is_weighed_at_its_width_under_each_prior():
    """Probes that were laid for the narrowest spike see a tenth of a wider one."""
    y, steps, scales = Y - Y.mean() + 0.9, np.linspace(-24, 24, 24001), np.geomspace(1e-4, 1, 9)
    nodes = 1e-9 * np.sinh(steps)
    with pm.Model() as model:
        pm.Normal("y", pm.Cauchy("m", 0, 1), 1, observed=y)
    priors = [stats.cauchy.logpdf(nodes, 0, scale) + np.log(np.cosh(steps)) for scale in scales]
    assert judged(model, {"m.beta": scales}, quadrature(priors, N(y, nodes[:, None]))[0]).table["reliable"].iloc[-1]


def test_one_lucky_probe_does_not_make_a_slight_mode_heavy(monkeypatch):
    """The mode near -2 has a few millionths of the mass. In many dimensions, one probe can overstate that so much."""
    draw, y = modes._probes, np.array([3.4, 4.6])

    def with_luck(candidate, bump, count, rng):
        probes = draw(candidate, bump, count, rng)
        probes.log_base[0] += np.log(30_000) * (count == modes._PROBES)
        return probes

    monkeypatch.setattr(modes, "_probes", with_luck)
    with pm.Model() as model:
        m = pm.Normal("m", 0, 3)
        pm.Normal("y", m**2, 1.4, observed=y)
        pm.Normal("z", m, 3, observed=np.full(12, 2.5))
    nodes = np.linspace(0, 4, 4001)
    weights = softmax(N(nodes, 0, 3) + 12 * N(2.5, nodes, 3) + N(y, nodes[:, None] ** 2, 1.4).sum(axis=1))
    fit = as_fit(m=np.random.default_rng(0).choice(nodes, 4000, p=weights))
    found = sweep(model, {"m.sigma": [3]}, idata=fit, **FULL).estimates
    assert found["sd"].item() == pytest.approx(np.sqrt(np.cov(nodes, aweights=weights)), rel=0.05)


def test_a_column_with_no_error_is_empty_where_a_correction_is_large():
    found = generated.trial(problems.counts, 13014, criterion="waic")
    assert found["reliable"] == 1 and found["column_error"] <= 1
