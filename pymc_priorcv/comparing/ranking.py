"""Rank models by their paired pointwise scores.

With dᵢ a model's elpd less the best one's at each unit, the difference is Σ dᵢ. Its standard error over data sets
respects groups and time, and p_worse = Φ(-Σ dᵢ / that error).

References
----------
Sivula, Magnusson, Matamoros and Vehtari (2025), Uncertainty in Bayesian leave-one-out cross-validation based model
comparison.
Yao, Vehtari, Simpson and Gelman (2018), Using stacking to average Bayesian predictive distributions.
"""

import warnings
from collections.abc import Mapping
from functools import cached_property

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import ndtr

from pymc_priorcv.core import policy
from pymc_priorcv.numerics.folds.clusters import total_error
from pymc_priorcv.output.view import View
from pymc_priorcv.upstream import compat

#: A few units are at most so many, and at most one in so many.
_FEW, _ONE_IN = 5, 20


class Ranking:
    """The models from the best to the worst, with the unreliable ones last.

    ``orders`` has, for each model, the number of its unit for each unit of the first model, whose order is kept.

    Attributes
    ----------
    elpd
        (models, units).
    gaps
        The same less the best model's, and NaN for a model that is unreliable.
    """

    def __init__(self, views: Mapping[str, View], orders: Mapping[str, np.ndarray]) -> None:
        self.first = next(iter(views.values()))
        elpd = {name: -view.data["pointwise"].values[0, orders[name]] for name, view in views.items()}
        trusted = {name: bool(view.data["unit_reliable"].all()) for name, view in views.items()}
        self.names = sorted(views, key=lambda name: (not trusted[name], -np.nan_to_num(elpd[name].sum(), nan=-np.inf)))
        self.elpd = np.array([elpd[name] for name in self.names])
        self.reliable = np.array([trusted[name] for name in self.names])
        self.errors = np.array([views[name].data.attrs["level_mcse"] for name in self.names])
        self.gaps = np.where(self.reliable[:, None], self.elpd - self.elpd[0], np.nan)

    @cached_property
    def table(self) -> pd.DataFrame:
        """Each model's elpd and its difference from the best, with their errors."""
        difference, dse = self.gaps.sum(axis=1), self.first.total_error(self.gaps)
        is_best = np.arange(len(self.names)) == 0
        mcse = np.where(self.reliable, np.hypot(self.errors, self.errors[0]) * ~is_best, np.nan)
        with np.errstate(all="ignore"):
            p_worse = np.where(is_best, np.nan, ndtr(np.nan_to_num(-difference / np.hypot(dse, mcse))))
        columns = {"elpd": self.elpd.sum(axis=1), "se": self.first.total_error(self.elpd), "elpd_diff": difference}
        columns |= {"dse": dse, "mcse": mcse, "p_worse": np.where(np.isfinite(dse), p_worse, np.nan)}
        return pd.DataFrame(columns, pd.Index(self.names, name="model"))

    def weights(self) -> np.ndarray:
        """Return the stacking weights of the reliable models, by ArviZ, and NaN for the others."""
        count = int(self.reliable.sum())
        result = np.where(self.reliable, 1.0, np.nan)
        if count > 1:
            # A unit's common level has no effect on the weights, and could underflow.
            scores = self.elpd[:count] - self.elpd[:count].max(axis=0)
            wrapped = {
                str(row): compat.elpd_data(xr.DataArray(own, dims="unit"), 0, 0, False, 0, None)
                for row, own in enumerate(scores)
            }
            with warnings.catch_warnings(action="ignore"):
                result[:count] = compat.stacking_weights(wrapped)[list(wrapped)]
        return result

    @property
    def is_clearly_worse(self) -> np.ndarray:
        """Whether each model is worse than the best by over four nats, and by over two errors."""
        table = self.table
        return (-table["elpd_diff"] > self._limits).to_numpy()

    @property
    def _limits(self) -> pd.Series:
        return np.maximum(policy.CLEAR_LEAD, policy.DECISIVE * np.hypot(self.table["dse"], self.table["mcse"]))

    def in_doubt(self) -> list[str]:
        """Return the models whose numerical error could change which is best, or whether another is clearly worse."""
        gap, mcse = -self.table["elpd_diff"], self.table["mcse"]
        could_turn = np.fmin(gap, np.abs(gap - self._limits)) < policy.DECISIVE * mcse
        rivals = np.flatnonzero(could_turn & (mcse > policy.RANKING_ERROR))
        rows = [0, *rivals] if len(rivals) else []
        return [self.names[row] for row in rows if self.errors[row] > policy.RANKING_ERROR / np.sqrt(2)]

    def by(self, labels: np.ndarray) -> pd.DataFrame:
        """Return the differences from the overall best within each set of units that share a label."""
        data, frames = self.first.data, {}
        clusters = data["cluster"].values if "cluster" in data else np.arange(len(labels))
        for label, units in pd.Series(labels).groupby(labels).indices.items():
            dse = total_error(self.gaps[:, units], clusters[units], int(data.attrs["horizon"]))
            columns = {"elpd_diff": self.gaps[:, units].sum(axis=1), "dse": dse, "units": len(units)}
            frames[label] = pd.DataFrame(columns, self.names)
        return pd.concat(frames, names=["label", "model"])

    def carriers(self, row: int) -> np.ndarray:
        """Return the few units that give over half of the best model's lead over another, or none."""
        order = np.argsort(self.gaps[row])[: int(np.clip(self.gaps.shape[1] // _ONE_IN, 1, _FEW))]
        has_half = np.cumsum(self.gaps[row, order]) < self.gaps[row].sum() / 2
        return order[: has_half.argmax() + 1] if has_half.any() else order[:0]
