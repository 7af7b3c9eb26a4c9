"""Expectation propagation and its corrections, against closed forms and sums over a fine grid."""

import numpy as np
import pytest
from numpy.polynomial.hermite_e import hermeval
from numpy.testing import assert_allclose
from scipy.special import log_expit, log_ndtr, logsumexp
from scipy.stats import norm

from pymc_priorcv.numerics.latent.designs import Dense, Latent
from pymc_priorcv.numerics.latent.propagation import hermite, matched, propagate, stretched, tilt
from pymc_priorcv.numerics.latent.removal import Blocks, Corrections, Sites

NODE = np.zeros(1, int)


def one_site(*values):
    return [np.full((1, 1), float(value)) for value in values]


@pytest.mark.parametrize("rule", [hermite(12), stretched(49)])
def test_a_rule_gives_the_moments_of_a_normal(rule):
    z, log_weights = rule
    assert_allclose(np.exp(log_weights) * norm.pdf(z) @ np.vander(z, 5), [3, 0, 1, 0, 1], atol=1e-10)


def test_a_tilted_probit_has_its_closed_form():
    """Rasmussen and Williams (2006), equation 3.58."""
    e, v, t, g = one_site(0.4, 0.8, 0.5, 0.3)
    cavity_variance = 1 / (1 / v - t)
    cavity_offset = -g * cavity_variance
    spread = np.sqrt(1 + cavity_variance)
    z = (e + cavity_offset) / spread
    hazard = norm.pdf(z) / norm.cdf(z)
    mean = e + cavity_offset + cavity_variance * hazard / spread
    variance = cavity_variance - (cavity_variance / spread) ** 2 * hazard * (z + hazard)

    tilted = tilt(lambda _, eta: log_ndtr(eta), NODE, e, v, t, g, stretched(81))
    assert_allclose(tilted.log_integral, log_ndtr(z) - norm.logpdf(0, cavity_offset, np.sqrt(cavity_variance)))
    new_t, new_nu = matched(tilted, e, v, t, g)
    assert_allclose(new_t, 1 / variance - 1 / cavity_variance)
    assert_allclose(new_nu, mean / variance - (e + cavity_offset) / cavity_variance)


@pytest.mark.parametrize(("y", "sd"), [(40, 1), (0.3, 0.01), (-25, 0.05)])
def test_the_rule_follows_a_term_that_is_far_off_or_narrow(y, sd):
    e, v, t, g = one_site(0, 1, 0, 0)
    tilted = tilt(lambda _, eta: norm.logpdf(y, eta, sd), NODE, e, v, t, g, stretched(49))
    assert_allclose(tilted.log_integral, norm.logpdf(y, 0, np.hypot(1, sd)) - norm.logpdf(0), atol=1e-5)
    assert_allclose(np.ravel(matched(tilted, e, v, t, g)), [1 / sd**2, y / sd**2], rtol=1e-4)


class Logistic:
    """A logistic regression on two parameters with normal priors, at two nodes that differ in the prior's scale."""

    scales = np.array([0.7, 2.0])

    def __init__(self, active=None):
        rng = np.random.default_rng(3)
        self.A = np.column_stack([np.ones(12), rng.normal(size=12)])
        self.signs = np.where(rng.logistic(size=12) < self.A @ [0.5, 1], 1, -1)
        precision = np.eye(2) / self.scales[:, None, None] ** 2
        self.latent = Latent(Dense(precision), np.zeros((2, 2)), Dense(self.A[None]), np.zeros((2, 12)))
        active = np.ones(12, bool) if active is None else active
        start = np.full((2, 12), 0.2)
        self.t, self.nu, self.settled = propagate(
            self.latent, self.terms, np.arange(12), active, start, start, stretched(33)
        )
        self.gaussian, self.e = self.latent.posterior(self.t, self.nu)
        self.v = self.latent.design.variances(self.gaussian)

    def terms(self, _, eta):
        return log_expit(self.signs * eta)

    def on_grid(self, node):
        """The grid's predictors, their log-likelihoods, and the normalised log posterior."""
        axis = np.linspace(-10, 10, 101)
        x = np.stack(np.meshgrid(axis, axis), axis=-1).reshape(-1, 2)
        eta = x @ self.A.T
        terms = self.terms(None, eta)
        log_posterior = terms.sum(1) - np.square(x / self.scales[node]).sum(1) / 2
        return eta, terms, log_posterior - logsumexp(log_posterior)


def test_propagation_ends_where_each_marginal_matches_its_tilted_density():
    active = np.arange(12) != 4
    case = Logistic(active)
    assert case.settled.all()
    assert_allclose([case.t[:, 4], case.nu[:, 4]], 0, atol=1e-12)
    eta = np.linspace(-20, 20, 801)[:, None, None]
    log_tilted = -((eta - case.e) ** 2) / (2 * case.v) - (case.nu - case.t * eta / 2) * eta + case.terms(None, eta)
    weights = np.exp(log_tilted - logsumexp(log_tilted, axis=0))
    mean = (weights * eta).sum(0)
    assert_allclose(mean[:, active], case.e[:, active], atol=2e-3)
    assert_allclose((weights * (eta - mean) ** 2).sum(0)[:, active], case.v[:, active], rtol=2e-3)


@pytest.mark.parametrize("block_size", [1, 3, 12])
def test_corrections_remove_most_of_the_error_in_held_out_densities(block_size):
    case, index = Logistic(), np.arange(12).reshape(-1, block_size)
    g = case.nu - case.t * case.e
    sites = Sites(case.latent.design, case.gaussian, case.v, case.t, g)
    tilted = tilt(case.terms, np.arange(2), case.e, case.v, case.t, g, stretched(81))
    white = tilted.offsets / np.sqrt(case.v)[:, None]
    departures = np.array([tilted.mean(hermeval(white, order)) for order in np.eye(5)[1:]])
    corrections = Corrections(sites, departures, np.arange(12), np.ones(12))
    heights = tilted.log_integral - np.log(2 * np.pi * case.v) / 2
    blocks = Blocks(sites, index)
    plain = blocks.held_out + heights[:, index].sum(2)
    corrected = plain + corrections.held_out(blocks)

    eta, terms, log_posterior = case.on_grid(node=0)
    exact = -logsumexp(log_posterior[:, None] - terms[:, index].sum(2), axis=0)
    assert np.linalg.norm(corrected[0] - exact) < 0.25 * np.linalg.norm(plain[0] - exact)
    weights = np.exp(log_posterior)
    offsets = eta - weights @ eta
    assert_allclose(corrections.skewness[0], weights @ offsets**3 / (weights @ offsets**2) ** 1.5, rtol=0.12, atol=1e-3)


def test_a_factor_that_is_lost_in_rounding_does_not_count_as_settled():
    """Two sites read one parameter, and the posterior's variance is at the floor that rounding sets."""
    latent = Latent(Dense(np.ones((1, 1, 1))), np.zeros((1, 1)), Dense(np.ones((1, 2, 1))), np.full((1, 2), 100.0))
    t = np.full((1, 2), 1e40)
    with np.errstate(all="ignore"):
        *_, settled = propagate(
            latent, lambda _, eta: 3 * eta - np.exp(eta), np.arange(2), np.ones(2, bool), t, 100 * t, stretched(33)
        )
    assert not settled.any()
