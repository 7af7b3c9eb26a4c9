"""Read a result's dataset as arrays, and answer the questions that tables, verdicts and plots share."""

import json
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import xarray as xr

from pymc_priorcv.core.criteria import CRITERIA
from pymc_priorcv.core.errors import unknown
from pymc_priorcv.core.policy import AS_GOOD
from pymc_priorcv.numerics.folds.clusters import total_error

#: The relative difference up to which a value that the user types matches a stored one. It allows for float32.
_SAME_VALUE = 1e-6


class View:
    """A result's dataset, as NumPy arrays with a row for each candidate.

    Rows 0 to ``count - 1`` are the grid. A further row, if there is one, is the current prior.
    """

    def __init__(self, data: xr.Dataset) -> None:
        self.data = data
        #: The name of the criterion that ranks the candidates, and its row of the table of criteria.
        self.criterion: str = data.attrs["criterion"]
        self.kind = CRITERIA[self.criterion]
        self.integrated = data.attrs["method"] == "integrate"
        #: How many hyperparameters were optimised, or 0 for a grid.
        self.tuned = int(data.attrs["tuned"])

        self.count = int(data["in_grid"].sum())
        self.current = self.count if data.sizes["candidate"] > self.count else None
        self.best = int(data.attrs["best"])
        #: The row through which each axis is followed: the best of a grid, or the optimum of a search.
        self.center = int(data.attrs["center"])

        self.keys = _names(data, "key")
        self.axes = _names(data, "axis")
        self.criteria = _names(data, "criterion")
        #: (rows, axes): where a candidate is drawn, which is NaN for values without an order, and its text there.
        self.positions = data["position"].to_numpy()
        self.labels = data["label"].to_numpy()

        #: Nats worse than the best. Subtracting from zero, unlike negating, leaves no "-0.0" to be printed.
        self.gap = 0.0 - data["elpd_diff"].to_numpy()
        self.dse = data["dse"].to_numpy()
        self.mcse = data["mcse"].to_numpy()
        self.reliable = data["reliable"].to_numpy()
        #: Whether any candidate of the grid is reliable.
        self.decided = bool(self.reliable[: self.count].any())

    @cached_property
    def priors(self) -> np.ndarray:
        """An identifying number for each row's prior. Rows with the same prior have the same number."""
        return self.data["prior"].to_numpy()

    @cached_property
    def problems(self) -> np.ndarray:
        """Why each row is unreliable, or an empty string."""
        return self.data["problem"].to_numpy()

    @cached_property
    def as_good(self) -> np.ndarray:
        """Whether each row is reliable, and predicts practically as well as the best."""
        return self.reliable & (self.gap <= AS_GOOD)

    @cached_property
    def rows(self) -> np.ndarray:
        """The first row of each distinct prior in the grid."""
        _, first = np.unique(self.priors[: self.count], return_index=True)
        return np.sort(first)

    @cached_property
    def unreliable_rows(self) -> np.ndarray:
        return self.rows[~self.reliable[self.rows]]

    @cached_property
    def ranked(self) -> np.ndarray:
        """``rows`` from the best to the worst, with the unreliable ones last."""
        rows = self.rows
        # lexsort sorts by its last key first.
        return rows[np.lexsort((self.gap[rows], rows != self.best, ~self.reliable[rows]))]

    def total_error(self, parts: np.ndarray) -> np.ndarray:
        """Return the standard error over data sets of each row's total, from its (rows, units) pointwise values."""
        clusters = self.data["cluster"].to_numpy() if "cluster" in self.data else None
        return total_error(parts, clusters, int(self.data.attrs.get("horizon", 0)))

    @cached_property
    def _values_as_json(self) -> np.ndarray:
        return self.data["value"].to_numpy()

    def values(self, row: int) -> dict[str, Any]:
        """A candidate's values. Distributions and other objects appear as their labels."""
        values = {}
        for key, text in zip(self.keys, self._values_as_json[row]):
            value = json.loads(text)
            values[key] = np.array(value) if isinstance(value, list) else value
        return values

    def name(self, row: int, most: int = 4) -> str:
        """Name a candidate by its values, as in "mu.sigma = 1", along no more than ``most`` axes."""
        if row == self.current:
            return "current prior"
        parts = [f"{axis} = {label}" for axis, label in zip(self.axes, self.labels[row])]
        if len(parts) > most:
            parts = [*parts[:most], f"… (row {row})"]
        return ", ".join(parts)

    def ordered(self, axis: int) -> bool:
        """Whether the values along an axis are single numbers."""
        return bool(np.isfinite(self.positions[: self.count, axis]).all())

    def in_order(self, rows: np.ndarray, axis: int) -> np.ndarray:
        """Sort some rows by their position along an axis."""
        return rows[np.argsort(self.positions[rows, axis], kind="stable")]

    def line(self, axis: int) -> np.ndarray:
        """Return the rows that differ from the row ``center`` along this axis only, sorted along it."""
        as_at_center = self.labels[self.rows] == self.labels[self.center]
        on_line = np.delete(as_at_center, axis, axis=1).all(axis=1)
        return self.in_order(self.rows[on_line], axis)

    def unreliable_neighbours(self, axis: int) -> np.ndarray:
        """The unreliable rows next to the best along an axis. Values without an order are all next to each other."""
        neighbours = self.line(axis)
        if self.ordered(axis):
            if self.best not in neighbours:
                return neighbours[:0]
            place = neighbours.tolist().index(self.best)
            neighbours = neighbours[max(place - 1, 0) : place + 2]
        return neighbours[~self.reliable[neighbours]]

    @cached_property
    def by_elimination(self) -> bool:
        """Whether the best reliable candidate may lead only because its rivals could not be judged."""
        rivals = self.unreliable_rows
        if not self.decided or not len(rivals):
            return False
        if self.tuned:
            # Profiles reach past the fits, and a search by the expansion says so itself when it is stopped.
            return not self.kind.asymptotic and bool((self.gap[rivals] < -AS_GOOD).any())
        judged = len(self.rows) - len(rivals)
        if judged == 1:
            return True
        if self.kind.asymptotic:
            # Wide grids always hold priors too strong for the expansion. Only beside the best do their scores matter.
            rivals = np.concatenate([self.unreliable_neighbours(axis) for axis in range(len(self.axes))])
        elif judged < len(rivals):
            return True
        # A rival without a score has a gap of NaN, and may be better too.
        return not (self.gap[rivals] >= 0).all()

    @property
    def title(self) -> str:
        """What plots call the best reliable candidate."""
        return "leading" if self.by_elimination else "best"

    def totals(self, criterion: str) -> np.ndarray:
        """Each row's loss by a criterion, in nats."""
        column = self.data.sel(criterion=criterion)
        return (column["score"] * column["nats_per_score"]).to_numpy()

    def trusted(self, criterion: str) -> np.ndarray:
        """Whether each row's score by a criterion passed its checks."""
        return self.data["trusted"].sel(criterion=criterion).to_numpy()

    def gaps(self, criterion: str) -> np.ndarray:
        """Return how many nats worse each row is than the grid's best by this criterion, or NaN if untrusted."""
        if criterion not in self.criteria:
            raise unknown("column of this result", criterion, self.criteria)
        totals = np.where(self.trusted(criterion), self.totals(criterion), np.nan)
        in_grid = totals[: self.count]
        least = np.nanmin(in_grid) if np.isfinite(in_grid).any() else np.nan
        return totals - least

    def find(self, which: Any) -> int:
        """The row for a row number, a dict of values, a label from ``compare``, "best" or "current"."""
        if isinstance(which, Mapping):
            return self._find_values(which)
        if isinstance(which, str):
            return self._find_label(which)
        if isinstance(which, int | np.integer) and -self.count <= which < self.count:
            return int(which) % self.count
        raise ValueError(f"Name a candidate by its row (0 to {self.count - 1}), by a dict of values, or as 'current'.")

    def _find_values(self, asked: Mapping[str, Any]) -> int:
        for key in asked:
            if key not in self.keys:
                raise unknown("key", key, self.keys)
        matches = []
        for row in self.rows:
            stored = self.values(row)
            if all(_is_same(stored[key], value) for key, value in asked.items()):
                matches.append(int(row))
        if len(matches) != 1:
            raise ValueError(f"{len(matches)} candidates match {dict(asked)}. Give a row number of the table.")
        return matches[0]

    def _find_label(self, label: str) -> int:
        rows = {plain(self.name(row)): int(row) for row in self.rows}
        rows["best"] = self.best
        if self.current is not None:
            rows["current"] = self.current
        if label not in rows:
            # The message lists only the first few, so "current" and "best" go first.
            raise unknown("candidate", label, reversed(rows))
        return rows[label]


def plain(text: str) -> str:
    """Escape the dollar signs in a text, so that matplotlib does not read it as mathematics."""
    return text.replace("$", r"\$")


def is_geometric(values: np.ndarray) -> bool:
    """Whether sorted, distinct values are spaced more evenly on a log scale, by the steps' coefficient of variation."""
    if len(values) < 3 or values[0] <= 0:
        return False
    steps, log_steps = np.diff(values), np.diff(np.log(values))
    return bool(log_steps.std() / log_steps.mean() < steps.std() / steps.mean())


def is_multiple(label: str) -> bool:
    """Whether a label along an axis is that of a multiple of the current value, as ``times`` makes them."""
    return str(label).endswith("×")


def _names(data: xr.Dataset, dimension: str) -> list[str]:
    return [str(name) for name in data[dimension].to_numpy()]


def _is_same(stored: Any, asked: Any) -> bool:
    """Whether a value that the user gave matches a stored one: numbers up to rounding, and text or None exactly."""
    both_numeric = not isinstance(stored, str | None) and np.asarray(asked).dtype.kind in "biuf"
    if not both_numeric:
        return bool(isinstance(asked, str | None) and stored == asked)
    return np.shape(stored) == np.shape(asked) and bool(np.allclose(stored, asked, rtol=_SAME_VALUE, atol=0))
