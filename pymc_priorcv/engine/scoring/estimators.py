"""Each criterion, as a function of weighted points. It holds for any points and any conditional.

E and V are a candidate's posterior mean and variance, and lᵢ is a unit's log-likelihood.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pymc_priorcv.core import criteria
from pymc_priorcv.core.criteria import Criterion
from pymc_priorcv.core.errors import listing
from pymc_priorcv.core.status import Reason, Status
from pymc_priorcv.engine.points.posteriors import Posteriors
from pymc_priorcv.model import probing
from pymc_priorcv.model.density.joint import chunks


@dataclass(frozen=True)
class Loss:
    """A criterion for some candidates.

    Attributes
    ----------
    parts
        (candidates, units) nats, which sum to the total.
    influence
        Gives the (candidates, points) derivatives of the total in the log weights. They yield its error, and
        its gradient in a search.
    errors
        The (candidates, terms) error, if the influence alone does not give it.
    impossible
        Why some parts are not finite, if that is known.
    """

    parts: np.ndarray
    influence: Callable[[], np.ndarray]
    errors: np.ndarray | None = None
    impossible: Status = None


Estimator = Callable[[Posteriors], Loss]


def iscv(posteriors: Posteriors) -> Loss:
    """Estimate each unit's leave-one-out loss by importance sampling: log E[exp(-lᵢ)]."""
    return Loss(posteriors.leave_out.values, posteriors.leave_out.influence)


def loo(posteriors: Posteriors) -> Loss:
    """Estimate each unit's leave-one-out loss as ``iscv`` does, with Pareto smoothing of heavy-tailed weights."""
    if not posteriors.smoothing:
        return iscv(posteriors)
    return Loss(posteriors.points.smoothed_leave_out(posteriors), posteriors.leave_out.influence)


def waic(posteriors: Posteriors) -> Loss:
    """Compute each unit's WAIC loss: V[lᵢ] - log E[exp lᵢ]."""
    moments, predictive = posteriors.moments, posteriors.predictive
    return Loss(moments.variance - predictive.values, lambda: moments.variance_influence() - predictive.influence())


def dic(posteriors: Posteriors) -> Loss:
    """Compute each unit's DIC loss: lᵢ(E[w]) - 2 E[lᵢ], with the mean of the parameters w on their own scale.

    It is NaN unless the posterior is smooth, and so has a mean, and the likelihood factorises.
    """
    points, moments = posteriors.points, posteriors.moments
    density, hyper = points.example.density, points.example.hyper
    if not (density.smooth and density.factorised):
        return Loss(np.full(moments.mean.shape, np.nan), lambda: np.full(posteriors.weights.values.shape, np.nan))
    natural_means, _ = posteriors.parameters
    means = density.unconstrained(natural_means[:, : density.natural_layout.size], hyper)
    rows = chunks(len(means), density.observations.layout.size)
    at_means = np.concatenate([probing.unit_terms(points.example, means[part]) for part in rows])

    def influence() -> np.ndarray:
        result = -2 * moments.mean_influence()
        if density.differentiable:  # A draw also moves the mean, and so lᵢ(E[w]).
            linear = np.nan_to_num(density.likelihood_score(means, hyper) @ points.draws.T)
            result += posteriors.weights.centred(points.by_point(posteriors.draw_weights * linear))
        return result

    return Loss(at_means - 2 * moments.mean, influence)


def free_energy(posteriors: Posteriors) -> Loss:
    """Compute minus the log marginal likelihood: log ∫ prior - log ∫ prior × likelihood."""
    log_evidence, errors = posteriors.log_evidence
    log_integrals = np.array([posteriors.problem.log_integral(c)[0] for c in posteriors.candidates])
    return Loss((log_integrals - log_evidence)[:, None], lambda: -posteriors.weights.values, -errors)


def total_weight(posteriors: Posteriors) -> Loss:
    """Compute minus the log of the sum of the weights, which is the free energy up to the points' own constant."""
    return Loss(-posteriors.weights.log_total[:, None], lambda: -posteriors.weights.values)


def by_folds(posteriors: Posteriors) -> Loss:
    """Compute each tested observation's cross-validation loss under the folds of ``cv``.

    It is the mean over its tests of log E[r] - log E[r p], where the ratio r turns the posterior into the fold's and p
    is the observation's likelihood.
    """
    splits, means = posteriors.problem.splits, posteriors.folds
    return Loss(splits.losses(means.values), lambda: means.influence(splits.multiples))


def generalization(posteriors: Posteriors) -> Loss:
    """Compute the loss on each point of the holdout: -log E[p], where p is its likelihood."""
    means, tests = posteriors.holdout, posteriors.problem.tests
    assert tests is not None
    impossible = None
    if len(places := np.flatnonzero(~np.isfinite(means.values).any(axis=0))):
        densities = [density for density, _ in tests(posteriors.points.example)]
        labels = [label for density in densities for label in density.observations.layout.labels]
        impossible = Reason.IMPOSSIBLE_TEST(listing([labels[place] for place in places]))
    return Loss(-means.values, lambda: -means.influence(), impossible=impossible)


ESTIMATORS: dict[Criterion, Estimator] = {
    criteria.CV: by_folds,
    criteria.LOO: loo,
    criteria.ISCV: iscv,
    criteria.WAIC: waic,
    criteria.DIC: dic,
    criteria.FREE_ENERGY: free_energy,
    criteria.GENERALIZATION: generalization,
    criteria.ESTIMATES: total_weight,
}


def register(criterion: Criterion, estimator: Estimator) -> None:
    """Add a criterion, which ``criterion=`` and ``include=`` then take by its name."""
    criteria.CRITERIA[criterion.name] = criterion
    ESTIMATORS[criterion] = estimator
