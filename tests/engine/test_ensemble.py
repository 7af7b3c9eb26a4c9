"""Short fits by many chains at once."""

import numpy as np
import pymc as pm
import pytest
from scipy import stats

from pymc_priorcv.engine.sampling import ensemble, nuts
from pymc_priorcv.engine.sampling.job import Job
from pymc_priorcv.model.editing.source import Source
from pymc_priorcv.model.space import Space

Y = np.array([0, 2, 1, 0, 30])


def sampled(weights, root):
    """The log rate of some counts. The chains start from the posterior of all of them."""
    with pm.Model() as model:
        pm.Poisson("y", pm.Gamma("rate", 2, 1), observed=Y)
    [candidate] = Space(Source(model), [{"rate.alpha": 2}]).candidates
    starts = np.log(stats.gamma(35, scale=1 / 6).rvs((4 * ensemble.MEMBERS, 1), random_state=0))
    options = {"draws": 1000, "tune": 100, "chains": 4, "cores": 1, "target_accept": 0.8, "native": False}
    job = Job(candidate.hyper, weights, starts.mean(axis=0), root, seed=1, starts=starts, **options)
    return ensemble.sample(candidate.density, job)


def test_the_chains_forget_their_starts(monkeypatch):
    monkeypatch.setattr(nuts, "sample", None)
    rates = np.exp(sampled(1.0 * (Y < 30), np.array([[0.17]]))["points"])
    exact, probabilities = stats.gamma(5, scale=1 / 5), [0.025, 0.25, 0.5, 0.75, 0.975]
    assert rates.shape == (4, 1000, 1)
    assert exact.cdf(np.quantile(rates, probabilities)) == pytest.approx(probabilities, abs=0.025)


def test_nuts_takes_over_where_too_many_steps_are_needed(monkeypatch):
    monkeypatch.setattr(nuts, "sample", lambda density, job: "by NUTS")
    monkeypatch.setattr(ensemble.policy, "ENSEMBLE_STEPS", 100)
    assert sampled(np.ones(5), np.array([[0.17]])) == "by NUTS"


def test_a_narrow_ridge_is_whitened_from_a_poor_guess(monkeypatch):
    monkeypatch.setattr(nuts, "sample", None)
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("b", shape=2).sum(), 0.01, observed=[1.0])
    [candidate] = Space(Source(model), [{"b.sigma": 1}]).candidates
    covariance = np.linalg.inv(np.eye(2) + 1e4)
    starts = np.random.default_rng(0).multivariate_normal([0.5, 0.5], covariance, 4 * ensemble.MEMBERS)
    job = Job(
        candidate.hyper, np.ones(1), starts.mean(axis=0), np.eye(2), 1, 1000, 100, 4, 1, 0.8, False, starts=starts
    )
    first, second = ensemble.sample(candidate.density, job)["points"].reshape(-1, 2).T
    assert [np.std(first + second), np.std(first - second)] == pytest.approx([0.01, 2**0.5], rel=0.08)


def test_a_long_tail_is_reached_by_running_on(monkeypatch):
    """The log of a rate with no events has a wall on one side and a long tail on the other."""
    monkeypatch.setattr(nuts, "sample", None)
    with pm.Model() as model:
        pm.Poisson("y", pm.Gamma("rate", 0.05, 0.05), observed=[0, 0])
    [candidate] = Space(Source(model), [{"rate.alpha": 0.05}]).candidates
    starts = np.log(stats.gamma(0.5, scale=0.4).rvs((4 * ensemble.MEMBERS, 1), random_state=0))
    job = Job(
        candidate.hyper, np.ones(2), starts.mean(axis=0), np.eye(1), 1, 250, 100, 4, 1, 0.97, False, starts=starts
    )
    probabilities = [0.1, 0.5, 0.9]
    found = np.exp(np.quantile(ensemble.sample(candidate.density, job)["points"], probabilities))
    assert stats.gamma(0.05, scale=1 / 2.05).cdf(found) == pytest.approx(probabilities, abs=0.07)
