"""yᵢ ~ Poisson(rate × exp(slope × xᵢ)), with rate ~ Gamma(2, 1), which is conjugate given the slope."""

import numpy as np
from scipy import stats
from scipy.special import digamma, gammaln, polygamma

from pymc_priorcv.engine.conditionals.base import Conditional, Solution
from pymc_priorcv.model import probing

SHAPE, RATE = 2.0, 1.0
X = np.linspace(-1, 1, 24)
Y = np.array([2, 3, 2, 3, 4, 3, 1, 2, 2, 4, 5, 4, 3, 1, 3, 6, 6, 1, 3, 5, 2, 5, 3, 4])


class GammaPoisson(Conditional):
    """The parameters are the log of the rate, then the slope."""

    inner, outer, start = np.array([0]), np.array([1]), np.zeros(2)

    @staticmethod
    def suits(problem, candidates):
        return candidates[0].density.natural_layout.labels == ["rate", "slope"]

    def family(self, candidate):
        return "the rate's prior is never varied"

    def outer_log_prior(self, candidate, outer):
        [at_unit_rate] = probing.log_priors([candidate], np.column_stack([np.zeros(len(outer)), outer]))
        return at_unit_rate - stats.gamma.logpdf(1, SHAPE, scale=1 / RATE)

    def solve(self, candidate, outer, normals):
        exposure = np.exp(outer * X)
        shape, rate = SHAPE + Y.sum(), RATE + exposure.sum(axis=1, keepdims=True)
        constants = Y * np.log(exposure) - gammaln(Y + 1)
        log_evidence = constants.sum(axis=1) + _log_integral(shape, rate[:, 0]) - _log_integral(SHAPE, RATE)
        held_out = constants + _log_integral(shape, rate) - _log_integral(shape - Y, rate - exposure)
        log_mean = constants + _log_integral(shape + Y, rate + exposure) - _log_integral(shape, rate)
        mean = constants + Y * (digamma(shape) - np.log(rate)) - exposure * shape / rate
        variance = Y**2 * polygamma(1, shape) - 2 * Y * exposure / rate + exposure**2 * shape / rate**2
        log_rates = np.log(stats.gamma.ppf(stats.norm.cdf(normals), shape) / rate[:, None])
        return Solution(log_evidence, held_out, log_mean, mean, variance, log_rates)


def _log_integral(shape, rate):
    return gammaln(shape) - shape * np.log(rate)
