"""Draws of each observed value, with its unit or its fold held out.

A *cell* is one value in one test. A multivariate observation has several, and so has one that several folds test.
"""

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd
import xarray as xr
from pytensor.tensor import TensorType

from pymc_priorcv.core.aliases import Variable
from pymc_priorcv.engine.problem import Problem
from pymc_priorcv.model.candidate import Candidate
from pymc_priorcv.model.density import outcomes
from pymc_priorcv.model.density.conditional import ConditionalDensity
from pymc_priorcv.model.density.joint import chunks
from pymc_priorcv.model.density.outcomes import Censoring
from pymc_priorcv.model.density.replicates import Drawer, drawer
from pymc_priorcv.model.graph.program import Program, building
from pymc_priorcv.model.graph.rewrites import is_random
from pymc_priorcv.model.readers import labelled

from .samples import Part, systematic

#: A part's replicates are at most so many values, and at most so many times the draws that are asked for.
_REPLICATED_VALUES, _MOST_COPIES = 25_000_000, 10
#: Draws are laid out as so many chains, if they divide evenly.
_CHAINS = 4
#: A log-likelihood this near zero is that of a certainty.
_CERTAIN = 1e-9


@dataclass(frozen=True)
class Observed:
    """A scored variable: the ``name`` and ``shape`` that the user gave it, and its name among the terms.

    ``graph`` draws its values before any ``censoring``, and ``family`` is the type of that distribution.
    """

    name: str
    term: str
    shape: tuple[int, ...]
    dtype: np.dtype
    graph: Variable
    censoring: Censoring | None

    @property
    def family(self) -> type:
        return type((self.censoring.distribution if self.censoring else self.graph).owner.op)

    @property
    def is_categorical(self) -> bool:
        return outcomes.is_categorical(self.graph)

    @property
    def is_angle(self) -> bool:
        return outcomes.is_angle(self.graph)


class Predictor:
    """Draws held-out predictions of the scored values under one candidate.

    ``cells`` has a row for each cell: its ``variable``'s number, its ``position`` in the scored data and its ``place``
    in the whole variable, its ``observed`` value, and the numbers of its ``observation``, ``test`` and ``posterior``.
    It also says whether its likelihood ``is_mass``. ``values`` has a row for each observed value, tested or not.
    """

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
            with building():
                graph = outcomes.simulation_graph(terms, term, candidate.hyper)
                censoring = outcomes.censoring(terms, graph, values, candidate.hyper)
                frame["is_mass"] = outcomes.is_mass(terms, term, values, censoring)[frame["position"]]
            frames.append(frame[terms.filtered[term].ravel()[place]] if term in terms.filtered else frame)
            shape = values.shape if is_whole else whole.shape
            graph = censoring.latent if censoring else graph
            self.variables.append(Observed(whole.name, term, shape, values.dtype, graph, censoring))

        tested = problem.splits.tested if problem.scheme else np.arange(layout.size)
        posterior = problem.splits.fold_of if problem.scheme else observations.unit_of
        tests = pd.DataFrame({"observation": tested, "test": np.arange(len(tested)), "posterior": posterior})
        columns = ["variable", "place", "position", "observation", "observed", "is_mass"]
        self.values = pd.concat(frames, ignore_index=True) if frames else pd.DataFrame(columns=columns, dtype=int)
        self.cells = self.values.merge(tests)
        self._drawers: dict[int, Drawer] = {}

    def predict(self, parts: Iterable[Part], count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Draw ``count`` predictions of each cell from its held-out posterior.

        Return the (count, cells) draws, and as (cells,) whether the weights that they came from can be trusted.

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
        """Simulate these cells once at each point, as (points, cells). A variable that cannot be drawn gets NaN."""
        density, hyper, own = self.candidate.density, self.candidate.hyper, self.cells.iloc[cells]
        if isinstance(density, ConditionalDensity):
            distinct = self.problem.splits if self.problem.scheme else None
            return own["observed"].to_numpy() + density.replicated(points, hyper, distinct, rng)[:, own["test"]]
        result = np.full((len(points), len(cells)), np.nan)
        positions, posteriors = own["position"].to_numpy(), own["posterior"].to_numpy()
        for number, columns in own.groupby("variable").indices.items():
            # A distribution may have no way to draw, or fail to, in any way of its own. That costs only its draws.
            with contextlib.suppress(Exception):
                result[:, columns] = self._drawn(number, points, positions[columns], posteriors[columns], rng)
        return np.where(np.isfinite(result), result, np.nan)

    def _drawn(
        self, number: int, points: np.ndarray, positions: np.ndarray, posteriors: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """Simulate one variable at each point, as (points, positions), censored at any bounds known in advance."""
        variable, density, hyper = self.variables[number], self.candidate.density, self.candidate.hyper
        if number not in self._drawers:
            with building():
                self._drawers[number] = drawer(self.candidate.variant.terms, variable.term, variable.graph, hyper)
        parts = chunks(len(points), density.observations.layout.size // _MOST_COPIES)
        draws = np.concatenate(
            [self._drawers[number](density.natural(points[part], hyper), positions, posteriors, rng) for part in parts]
        )
        if censoring := variable.censoring:
            return draws.clip(censoring.lower[positions], censoring.upper[positions])
        return draws

    @property
    def joint(self) -> np.ndarray:
        """Whether each cell is drawn jointly with all that is held out beside it, as (cells,).

        A state-space model draws each time given the observed past, even where that is held out too.
        """
        is_filtered = np.array([x.term in self.candidate.variant.terms.filtered for x in self.variables], dtype=bool)
        times = self.cells.groupby(["variable", "posterior"])["observation"].transform("nunique").to_numpy()
        return ~(is_filtered[self.cells["variable"].to_numpy(int)] & (times > 1))

    def certain(self, points: np.ndarray) -> np.ndarray:
        """Return whether each cell has only one possible value, like a count with no exposure, as (cells,).

        Its likelihood is then one at all these (points, parameters), and at the model's starting point.
        """
        density = self.candidate.density
        terms = density.log_likelihood_by_point(np.vstack([points, density.start]), self.candidate.hyper)
        return (np.abs(terms) < _CERTAIN).all(axis=0)[self.cells["observation"].to_numpy(int)]

    def parameters(self, variable: Observed, point: np.ndarray) -> list[np.ndarray]:
        """The parameters of a censored variable's distribution at one point, each with an entry for every value."""
        assert variable.censoring is not None
        terms, node, hyper = self.candidate.variant.terms, variable.censoring.distribution.owner, self.candidate.hyper
        graphs = [x for x in node.inputs if isinstance(x.type, TensorType) and not is_random([x])]
        program = Program([*terms.naturals, *terms.hypers.values()], graphs)
        values = program.map(self.candidate.density.natural(point[None], hyper), hyper[: len(terms.hypers)])
        return [own.ravel() for own in values if own.size == len(variable.censoring.side)]

    def as_dataset(self, draws: np.ndarray) -> xr.Dataset:
        """Lay out (count, cells) draws as a dataset, in the variables' own shapes and with ``chain`` and ``draw``.

        A value that several folds test takes its draws from each of them in turn.
        """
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
