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


def test_nuts_takes_over_where_the_steps_would_be_too_short(monkeypatch):
    monkeypatch.setattr(nuts, "sample", lambda density, job: "by NUTS")
    assert sampled(np.ones(5), np.array([[1e3]])) == "by NUTS"
