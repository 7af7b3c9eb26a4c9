"""WAIC with the first penalty of Gelman, Hwang and Vehtari (2014)."""

from pymc_priorcv.core.criteria import Criterion
from pymc_priorcv.engine.scoring.estimators import Loss

WAIC1 = Criterion("waic1", "WAIC1")


def waic1(posteriors):
    """log E[exp lᵢ] - 2 E[lᵢ]."""
    predictive, moments = posteriors.predictive, posteriors.moments
    return Loss(predictive.values - 2 * moments.mean, lambda: predictive.influence() - 2 * moments.mean_influence())
