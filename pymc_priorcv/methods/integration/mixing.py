"""Average over the nodes: each criterion's parts, their errors, and how well each posterior is covered."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ... import criteria
from ...conditionals.base import Solved
from ...numerics.folds.splits import Splits
from ...numerics.moments import log_product
from ...numerics.pooling import normalise


class Mixture:
    """The nodes under (candidates, nodes) unnormalised log weights. ``order`` picks from each of the solved arrays."""

    def __init__(self, log_weights: np.ndarray, solved: Solved, order: int, splits: Splits | None) -> None:
        self.weights, self.log_evidence = normalise(log_weights)
        self.log_weights = log_weights - self.log_evidence[:, None]
        self.solved, self.order, self.splits = solved, order, splits

    def __getitem__(self, name: str) -> np.ndarray:
        return self.solved[name][:, self.order]

    def log_mean(self, logs: np.ndarray) -> np.ndarray:
        """(candidates, columns): log E[exp(logs)] for (nodes, columns)."""
        return logs + self.log_weights if len(logs) == 1 else log_product(self.log_weights, logs)

    def influence(self, logs: np.ndarray, log_mean: np.ndarray) -> np.ndarray:
        """(candidates, nodes): each node's first-order part in the error of that, summed over the columns."""
        return np.exp(self.log_weights + log_product(-log_mean, logs.T)) - logs.shape[1] * self.weights

    def effective_sizes(self, logs: np.ndarray) -> np.ndarray:
        """(candidates, columns): Kish's effective number of nodes, under each column's weights w exp(logs)."""
        return np.exp(2 * self.log_mean(logs) - log_product(2 * self.log_weights, 2 * logs))


@dataclass(frozen=True)
class Parts:
    """A criterion's (candidates, units) losses, and a function that gives their total's influence."""

    losses: np.ndarray
    influence: Callable[[], np.ndarray]


def _log_mean(mixture: Mixture, logs: np.ndarray, sign: int) -> Parts:
    means = mixture.log_mean(logs)
    return Parts(sign * means, lambda: sign * mixture.influence(logs, means))


def leave_out(mixture: Mixture) -> Parts:
    """log E[1 / p(y_i | the rest, θ)]."""
    return _log_mean(mixture, -mixture["held"], 1)


def by_folds(mixture: Mixture) -> Parts:
    splits, logs = mixture.splits, mixture["folds"]
    assert splits is not None
    means = mixture.log_mean(logs)

    def influence() -> np.ndarray:
        folds, tests = splits.fold_of, slice(splits.count, None)
        return mixture.influence(logs[:, folds], means[:, folds]) - mixture.influence(logs[:, tests], means[:, tests])

    return Parts(splits.losses(means), influence)


def training_loss(mixture: Mixture) -> Parts:
    return _log_mean(mixture, mixture["log_mean"], -1)


def variance(mixture: Mixture) -> Parts:
    """The posterior variance of each unit's log-likelihood: the mean of those at the nodes, and that between them."""
    weights = mixture.weights
    offsets = (mixture["mean"] - mixture["mean"][weights[0].argmax()]).clip(-1e100, 1e100)
    square, mean = mixture["variance"].clip(max=1e200) + offsets**2, weights @ offsets

    def influence() -> np.ndarray:
        each = square.sum(1) - 2 * mean @ offsets.T
        return weights * (each - (weights * each).sum(1, keepdims=True))

    return Parts(weights @ square - mean**2, influence)


def waic(mixture: Mixture) -> Parts:
    fit, penalty = training_loss(mixture), variance(mixture)
    return Parts(fit.losses + penalty.losses, lambda: fit.influence() + penalty.influence())


def deviance(mixture: Mixture) -> Parts:
    """DIC, but for the log-likelihood at the posterior mean."""
    losses, totals = -2 * mixture.weights @ mixture["mean"], -2 * mixture["mean"].sum(1)
    return Parts(losses, lambda: mixture.weights * (totals - losses.sum(1, keepdims=True)))


#: The free energy lacks the log of the prior's integral.
ESTIMATORS: dict[criteria.Criterion, Callable[[Mixture], Parts]] = {
    criteria.CV: by_folds,
    criteria.LOO: leave_out,
    criteria.ISCV: leave_out,
    criteria.WAIC: waic,
    criteria.DIC: deviance,
    criteria.FREE_ENERGY: lambda mixture: Parts(-mixture.log_evidence[:, None], lambda: -mixture.weights),
    criteria.GENERALIZATION: lambda mixture: _log_mean(mixture, mixture["tests"], -1),
}


def ratios(mixture: Mixture, criterion: criteria.Criterion) -> np.ndarray:
    """(nodes, posteriors): log ratios to the full posterior, of itself and each that a fold or the criterion needs."""
    own = np.zeros((len(mixture["log_z"]), 1))
    own = np.c_[own, mixture["folds"]] if mixture.splits else own
    if criterion is criteria.GENERALIZATION:
        return np.c_[own, mixture["tests"]]
    return np.c_[own, -mixture["held"]] if criterion.leaves_out else own
