"""What a check reads from one set of draws: small integrals, the errors of differences, and what to try next."""

from functools import partial

import numpy as np
import pytest
from scipy import integrate, stats

from pymc_priorcv.checking.scales import _may_rise_to
from pymc_priorcv.numerics import metropolis, own
from pymc_priorcv.numerics.frames import Frame
from pymc_priorcv.numerics.moves import move_errors
from pymc_priorcv.numerics.pooling import normalise


@pytest.mark.parametrize("count", [0, 3, 400])
def test_a_ratio_of_integrals_has_no_bias(count):
    """The density of a Poisson count whose log rate is N(0, 2²), from draws of that log rate given the count."""

    def prior(u):
        return stats.norm.logpdf(u[..., 0], 0, 2)

    def whole(u):
        return prior(u) + stats.poisson.logpmf(count, np.exp(u[..., 0].clip(max=30)))

    rng, grid, shape = np.random.default_rng(0), np.linspace(-14, 8, 200_001), (3000, 1, 1)
    density = np.exp(whole(grid[:, None]))
    drawn = rng.choice(grid, shape, p=density / density.sum())
    with np.errstate(all="ignore"):
        proposal = own.fitted(whole, Frame(np.full(shape, drawn.mean()), np.full((*shape, 1), drawn.std())))
        with_all = own.Integral(whole, proposal, own.probabilities(proposal, drawn)).log_value
        without = own.Integral(prior, own.fitted(prior, proposal), rng.random(shape)).log_value
    assert np.exp(without - with_all).mean() * integrate.trapezoid(density, grid) == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("size", [2, 3, 4])
def test_a_block_with_correlations_is_integrated(size):
    rng, shape = np.random.default_rng(size), (2000, 1, size)
    root = np.tril(rng.normal(size=(size, size))) + 2 * np.eye(size)
    normal = stats.multivariate_normal(np.arange(size), root @ root.T)

    def log_f(u):
        return 3 + normal.logpdf(u)[:, None]

    start = Frame(np.zeros(shape), np.tile(np.eye(size), (2000, 1, 1, 1)))
    estimates = own.Integral(log_f, own.fitted(log_f, start), rng.random(shape)).log_value
    assert np.exp(estimates - 3).mean() == pytest.approx(1, abs=0.02)


def test_the_few_draws_whose_block_lies_far_off_get_a_proposal_too():
    counts = np.where(np.arange(200) < 10, 8.0, 400.0)[:, None]

    def log_f(u):
        """Its integral is 1."""
        return stats.loggamma.logpdf(u[..., 0], counts)

    start = Frame(np.full((200, 1, 1), np.log(400)), np.full((200, 1, 1, 1), 0.05))
    estimates = own.Integral(log_f, own.fitted(log_f, start), np.random.default_rng(0).random((200, 1, 1))).log_value
    np.testing.assert_allclose(estimates, 0, atol=0.15)


def test_the_error_of_a_move_is_its_spread_over_samples():
    rng, moves, errors = np.random.default_rng(0), [], []
    for x in rng.normal(size=(300, 2000)):
        even, (tilted, _) = np.full(len(x), 1 / len(x)), normalise(0.2 * x - 0.2 * x**2)
        widths = [np.ptp(np.quantile(x, [0.025, 0.975], weights=w, method="inverted_cdf")) for w in (tilted, even)]
        moves.append([(tilted - even) @ x, np.log(widths[0] / widths[1])])
        errors.append(
            move_errors(tilted[None], x[:, None], even, x[:, None], lambda a: np.linalg.norm(a, axis=1), 0.95)
        )
    of_mean, of_width = np.mean(errors, axis=0).ravel() / np.std(moves, axis=0)
    assert 0.85 < of_mean < 1.15 and 0.85 < of_width < 1.4


@pytest.mark.parametrize(
    ("values", "may_rise"),
    [([-3, 0, 0.6], False), ([-2, 0, 1.9], True), ([-0.05, 0, 0.2], True), ([-1, 0, -0.1], False), ([0, 0.2], True)],
)
def test_a_range_grows_only_while_a_rise_may_reach_its_limit(values, may_rise):
    assert _may_rise_to(2, np.arange(len(values)), np.array(values), error=0) == may_rise


def test_metropolis_steps_restore_a_skewed_tail_and_far_whole_values():
    rng = np.random.default_rng(0)
    normal = np.abs(rng.normal(2, 1, (4000, 1)))
    skewed = metropolis.moved(normal, lambda x: stats.gamma.logpdf(x[:, 0], 2), metropolis.differences, rng)
    assert skewed.std() == pytest.approx(2**0.5, rel=0.06)
    masses, near = np.array([0.3, 0.3, 0.3, 0, 0, 0.1]), rng.integers(3, size=(4000, 1)).astype(float)
    log_mass = stats.rv_discrete(values=(np.arange(6), masses)).logpmf
    whole = metropolis.moved(near, lambda x: log_mass(x[:, 0]), partial(metropolis.jumps, np.array([True])), rng)
    assert np.mean(whole == 5) == pytest.approx(0.1, abs=0.02)
