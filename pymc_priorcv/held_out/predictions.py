"""Draws of each observed value, with its unit or its fold held out.

A *cell* is one value in one test. A multivariate observation has several, and so has one that several folds test.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr

from ..model.candidate import Candidate
from ..model.density.conditional import ConditionalDensity
from ..model.density.joint import chunks
from ..model.density.replicates import Drawer, drawer
from ..model.graph.program import building
from ..model.quantities import labelled
from ..problem import Problem
from .samples import Part, systematic

#: A part's replicates are at most so many values, and at most so many times the draws that are asked for.
_REPLICATED_VALUES, _MOST_COPIES = 25_000_000, 10
#: Draws are laid out as so many chains, if they divide evenly.
_CHAINS = 4


@dataclass(frozen=True)
class Observed:
    """A scored variable: the ``name`` and ``shape`` that the user gave it, and its name among the terms."""

    name: str
    term: str
    shape: tuple[int, ...]
    dtype: np.dtype
    is_categorical: bool


class Predictor:
    """``cells`` has a row for each: its ``variable``'s number, its ``position`` in the scored data and its ``place`` in
    the whole variable, its ``observed`` value, and the numbers of its ``observation``, ``test`` and ``posterior``."""

    def __init__(self, problem: Problem, candidate: Candidate) -> None:
        self.problem, self.candidate, self.variables = problem, candidate, []
        terms, observations = candidate.variant.terms, problem.observations
        data = dict(zip(terms.observed, terms.data(candidate.hyper)))
        frames: list[pd.DataFrame] = []
        layout, rows = observations.layout, observations.rows
        for term, span, whole, rows_span in zip(terms.pointwise, layout.slices, rows.entries, rows.slices):
            if term not in data:
                continue
            present, values = np.flatnonzero(observations.present[rows_span]), data[term]
            is_whole = len(present) == whole.size or term in terms.filtered
            entries = values.size // whole.size if is_whole else 1
            place = (present[:, None] * entries + np.arange(entries)).ravel()
            frame = pd.DataFrame({"variable": len(frames), "place": place})
            frame["position"] = place if is_whole else np.arange(len(place))
            frame["observation"] = np.arange(span.start, span.stop).repeat(entries)
            frame["observed"] = values.ravel()[frame["position"]].astype(float)
            frames.append(frame[terms.filtered[term].ravel()[place]] if term in terms.filtered else frame)
            is_categorical = isinstance(terms.model[term].owner.op, pm.Categorical.rv_type)
            shape = values.shape if is_whole else whole.shape
            self.variables.append(Observed(whole.name, term, shape, values.dtype, is_categorical))

        tested = problem.splits.tested if problem.scheme else np.arange(layout.size)
        posterior = problem.splits.fold_of if problem.scheme else observations.unit_of
        tests = pd.DataFrame({"observation": tested, "test": np.arange(len(tested)), "posterior": posterior})
        columns = ["variable", "place", "position", "observation", "observed"]
        self.cells = (pd.concat(frames) if frames else pd.DataFrame(columns=columns, dtype=int)).merge(tests)
        self._drawers: dict[int, Drawer] = {}

    def predict(self, parts: Iterable[Part], count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """(count, cells) draws, and (cells,) whether the weights that they came from can be trusted.

        The posteriors of a part share replicates. Those are made at draws that are resampled by their largest weight
        under any of the posteriors, and are then resampled for each.
        """
        result, trusted = np.full((count, len(self.cells)), np.nan), np.zeros(len(self.cells), bool)
        cells_of = self.cells.groupby("posterior").indices
        for part in parts:
            own = [cells_of.get(number, np.zeros(0, int)) for number in part.numbers]
            if not (width := sum(map(len, own))):
                continue
            largest = np.max([weights.max(axis=0) for _, weights in part.weights()], axis=0)
            most = np.clip(_REPLICATED_VALUES // width, count, _MOST_COPIES * count)
            sources = systematic(largest, int(np.clip(count * largest.sum(), count, most)), rng)
            replicates = self._replicates(part.draws[sources], np.concatenate(own), rng)
            by_posterior = np.split(replicates, np.cumsum(list(map(len, own)))[:-1], axis=1)
            for rows, weights in part.weights():
                for cells, values, row, is_trusted in zip(own[rows], by_posterior[rows], weights, part.trusted[rows]):
                    if row.any():
                        chosen = rng.permutation(systematic(row[sources] / largest[sources], count, rng))
                        result[:, cells], trusted[cells] = values[chosen], is_trusted
        return result, trusted

    def _replicates(self, points: np.ndarray, cells: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """(points, cells). They are NaN for a variable that cannot be drawn."""
        density, hyper, own = self.candidate.density, self.candidate.hyper, self.cells.iloc[cells]
        if isinstance(density, ConditionalDensity):
            distinct = self.problem.splits if self.problem.scheme else None
            return own["observed"].to_numpy() + density.replicated(points, hyper, distinct, rng)[:, own["test"]]
        result, positions = np.full((len(points), len(cells)), np.nan), own["position"].to_numpy()
        for variable, columns in own.groupby("variable").indices.items():
            if variable not in self._drawers:
                with building():
                    self._drawers[variable] = drawer(self.candidate.variant.terms, self.variables[variable].term, hyper)
            try:
                for part in chunks(len(points), density.observations.layout.size // _MOST_COPIES):
                    naturals = density.natural(points[part], hyper)
                    result[part, columns] = self._drawers[variable](naturals, positions[columns], rng)
            except (NotImplementedError, ValueError):  # It has no random method, or a draw overflows.
                result[:, columns] = np.nan
        return result

    def as_dataset(self, draws: np.ndarray) -> xr.Dataset:
        """From (count, cells) draws. A value that several folds test takes its draws from each of them in turn."""
        count, arrays = len(draws), {}
        chains = 1 if count % _CHAINS else _CHAINS
        by_value = self.cells.groupby(["variable", "place"])["test"]
        turn, repeats = by_value.cumcount().to_numpy(), by_value.transform("size").to_numpy()
        for number, variable in enumerate(self.variables):
            values = np.full((count, int(np.prod(variable.shape))), np.nan)
            own = self.cells[self.cells["variable"] == number]
            for (first, step), cells in own.groupby([turn[own.index], repeats[own.index]]):
                values[first::step, cells["place"]] = draws[first::step, cells.index]
            if np.isfinite(values).all() and (values == values.round()).all():
                values = values.astype(variable.dtype)
            arrays[variable.name] = values.reshape(chains, -1, *variable.shape)
        return labelled(self.candidate.variant.terms.model, arrays, ("chain", "draw"))
