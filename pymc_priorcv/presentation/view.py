"""Questions that tables, verdicts and plots all ask of a result's dataset."""

import json
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import xarray as xr

from ..criteria import CRITERIA
from ..errors import unknown
from ..numerics.folds.clusters import total_error
from ..policy import AS_GOOD


class View:
    """Rows 0 to ``count - 1`` are the grid. A further row, if there is one, is the current prior."""

    def __init__(self, data: xr.Dataset) -> None:
        self.data = data
        self.criterion: str = data.attrs["criterion"]
        #: The ranking criterion's row of the table of criteria.
        self.kind = CRITERIA[self.criterion]
        self.best, self.center = int(data.attrs["best"]), int(data.attrs["center"])
        self.count = int(data["in_grid"].sum())
        self.current = self.count if data.sizes["candidate"] > self.count else None
        self.keys, self.axes, self.criteria = (list(map(str, data[n].to_numpy())) for n in ("key", "axis", "criterion"))
        self.positions, self.labels = data["position"].to_numpy(), data["label"].to_numpy()
        self.reliable, self.dse, self.mcse = (data[name].to_numpy() for name in ("reliable", "dse", "mcse"))
        #: Nats worse than the best.
        self.gap = 0.0 - data["elpd_diff"].to_numpy()
        self.decided = bool(self.reliable[: self.count].any())
        self.integrated = data.attrs["method"] == "integrate"
        #: How many hyperparameters were optimised, or 0 for a grid.
        self.tuned = int(data.attrs["tuned"])

    @cached_property
    def rows(self) -> np.ndarray:
        """The first row of each distinct prior in the grid."""
        return np.sort(np.unique(self.data["prior"].to_numpy()[: self.count], return_index=True)[1])

    @cached_property
    def ranked(self) -> np.ndarray:
        """Those rows from the best to the worst, with the unreliable ones last."""
        return self.rows[np.lexsort((self.gap[self.rows], self.rows != self.best, ~self.reliable[self.rows]))]

    def total_error(self, parts: np.ndarray) -> np.ndarray:
        """The standard error over data sets of the total of each row of (rows, units) parts."""
        clusters = self.data["cluster"].to_numpy() if "cluster" in self.data else None
        return total_error(parts, clusters, int(self.data.attrs.get("horizon", 0)))

    @cached_property
    def _texts(self) -> np.ndarray:
        return self.data["value"].to_numpy()

    def values(self, row: int) -> dict[str, Any]:
        """A candidate's values. Distributions and other objects appear as their labels."""
        found = map(json.loads, self._texts[row])
        return {key: np.array(value) if isinstance(value, list) else value for key, value in zip(self.keys, found)}

    def name(self, row: int, most: int = 4) -> str:
        if row == self.current:
            return "current prior"
        parts = [f"{axis} = {label}" for axis, label in zip(self.axes, self.labels[row])]
        return ", ".join(parts[:most]) + (f", … (row {row})" if len(parts) > most else "")

    def ordered(self, axis: int) -> bool:
        return bool(np.isfinite(self.positions[: self.count, axis]).all())

    def in_order(self, rows: np.ndarray, axis: int) -> np.ndarray:
        return rows[np.argsort(self.positions[rows, axis], kind="stable")]

    def line(self, axis: int) -> np.ndarray:
        """The rows that differ from the central one along this axis only, in order."""
        same = np.delete(self.labels[self.rows] == self.labels[self.center], axis, axis=1).all(1)
        return self.in_order(self.rows[same], axis)

    @cached_property
    def beside(self) -> dict[str, np.ndarray]:
        """By axis, the unreliable rows next to the best. Values without an order are all next to each other."""
        found = {}
        for axis, name in enumerate(self.axes):
            line = self.line(axis)
            if self.ordered(axis):
                place = np.flatnonzero(line == self.best)
                line = line[max(place[0] - 1, 0) : place[0] + 2] if len(place) else line[:0]
            found[name] = line[~self.reliable[line]]
        return found

    @cached_property
    def by_elimination(self) -> bool:
        """Whether the best reliable candidate may lead only because its rivals could not be judged."""
        doubted = self.rows[~self.reliable[self.rows]]
        if not self.decided or not len(doubted):
            return False
        expansion = self.kind.asymptotic
        if self.tuned:
            # Profiles reach past the fits, and a search by the expansion says so itself when it is stopped.
            return not expansion and bool((self.gap[doubted] < -AS_GOOD).any())
        # Wide grids always hold priors too strong for the expansion. Only beside the best do their scores matter.
        rivals = np.concatenate(list(self.beside.values())) if expansion else doubted
        judged = len(self.rows) - len(doubted)
        outnumbered = not expansion and judged < len(doubted)
        return judged == 1 or outnumbered or not (self.gap[rivals] >= 0).all()

    @property
    def title(self) -> str:
        """What plots call the best reliable candidate."""
        return "leading" if self.by_elimination else "best"

    def gaps(self, criterion: str) -> np.ndarray:
        """Nats worse than that criterion's own best, and NaN where it is not trusted."""
        if criterion not in self.criteria:
            raise unknown("column of this result", criterion, self.criteria)
        column = self.data.sel(criterion=criterion)
        nats = (column["score"] * column["nats_per_score"]).where(column["trusted"]).to_numpy()
        grid = nats[: self.count]
        return nats - (np.nanmin(grid) if np.isfinite(grid).any() else np.nan)

    def find(self, which: Any) -> int:
        """The row for a row number, a dict of values, a label from ``compare``, "best" or "current"."""
        if isinstance(which, Mapping):
            for key in set(which) - set(self.keys):
                raise unknown("key", key, self.keys)
            rows = [r for r in self.rows if all(_same(self.values(r)[k], v) for k, v in which.items())]
            if len(rows) != 1:
                raise ValueError(f"{len(rows)} candidates match {dict(which)}. Give a row number of the table.")
            return int(rows[0])
        if isinstance(which, str):
            named = {plain(self.name(row)): int(row) for row in self.rows} | {"best": self.best}
            named |= {} if self.current is None else {"current": self.current}
            if which not in named:
                raise unknown("candidate", which, reversed(named))
            return named[which]
        if isinstance(which, int | np.integer) and -self.count <= which < self.count:
            return int(which) % self.count
        raise ValueError(f"Name a candidate by its row (0 to {self.count - 1}), by a dict of values, or as 'current'.")


def plain(text: str) -> str:
    """Text that matplotlib will not read as mathematics."""
    return text.replace("$", r"\$")


def is_geometric(values: np.ndarray) -> bool:
    """Whether sorted, distinct values are spaced more evenly on a log scale."""
    if len(values) < 3 or values[0] <= 0:
        return False
    steps, logs = np.diff(values), np.diff(np.log(values))
    return bool(logs.std() / logs.mean() < steps.std() / steps.mean())


def _same(stored: Any, asked: Any) -> bool:
    if isinstance(stored, str | None) or np.asarray(asked).dtype.kind not in "biuf":
        return bool(isinstance(asked, str | None) and stored == asked)
    return np.shape(stored) == np.shape(asked) and bool(np.allclose(stored, asked, rtol=1e-6, atol=0))
