"""Evaluate a structure's graphs at many nodes, and read matrices off those that are linear in x."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from ...model.density.joint import chunks
from ...model.graph.layout import join
from ...model.graph.program import Program
from ...model.graph.rewrites import depends
from ...numerics.latent.designs import Dense, Pattern, Sparse
from .structure import Structure

#: A linear function is probed this far out, so that its value at zero rounds away.
_FAR = 2.0**40
#: From this many values per node, nodes are run one at a time, and what x does not enter is computed once for each.
_HEAVY = 8000


@dataclass(frozen=True)
class Batch:
    """(nodes, k) values of the outer parameters. The hyperparameters that are ``varying`` have a row for each node."""

    structure: Structure
    outer: np.ndarray
    thetas: Sequence[np.ndarray]
    varying: Sequence[bool]

    def __len__(self) -> int:
        return len(self.outer)

    def take(self, nodes: np.ndarray | slice) -> "Batch":
        thetas = [x[nodes] if varies else x for x, varies in zip(self.thetas, self.varying)]
        return replace(self, outer=self.outer[nodes], thetas=thetas)

    def points(self, x: np.ndarray) -> np.ndarray:
        """(nodes, rows, parameters), from (nodes or 1, rows, d) values of x."""
        structure = self.structure
        points = np.tile(structure.start, (len(self), x.shape[1], 1))
        points[..., structure.outer], points[..., structure.latent] = self.outer[:, None], x
        return points

    def run(
        self, program: Program, x: np.ndarray | None, more: Sequence[np.ndarray] = (), width: int = 1
    ) -> np.ndarray:
        """(nodes, rows, values): the outputs end to end, at rows of x, or at (nodes, rows, ...) further inputs."""
        layout, rows = self.structure.density.layout, more[0].shape[1] if x is None else x.shape[1]
        points = self.points(np.zeros((1, 1, len(self.structure.latent))) if x is None else x)
        moving = [x is not None and part.start in self.structure.latent for part in layout.slices]
        if rows * width < _HEAVY and not (rows > 2 and x is not None and self.structure.density.slow):
            flat = np.broadcast_to(points, (len(self), rows, layout.size)).reshape(-1, layout.size)
            thetas = [np.repeat(x, rows, 0) if varies else x for x, varies in zip(self.thetas, self.varying)]
            args = [*layout.split(flat), *thetas, *(x.reshape(-1, *x.shape[2:]) for x in more)]
            batched = [True] * len(moving) + [*self.varying] + [True] * len(more)
            return _map(program, args, batched).reshape(len(self), rows, -1)
        results = []
        for node, own in enumerate(points):
            values = [value if moves else value[0] for value, moves in zip(layout.split(own), moving)]
            thetas = [x[node] if varies else x for x, varies in zip(self.thetas, self.varying)]
            args = [*values, *thetas, *(x[node] for x in more)]
            results.append(_map(program, args, moving + [False] * len(thetas) + [True] * len(more)))
        return np.array(results)


def _map(program: Program, args: Sequence[np.ndarray], batched: Sequence[bool]) -> np.ndarray:
    return join(program.map(*([x] for x in args), over=np.flatnonzero(batched).tolist()))


class Linear:
    """A program that is A x + c. Columns of A that share no row are probed together."""

    def __init__(self, program: Program, example: Batch, sparse_too: bool = True) -> None:
        structure, density = example.structure, example.structure.density
        self.program, self.size = program, len(structure.latent)
        changing = [x for x, varies in zip(program.inputs[len(density.values) :], example.varying) if varies]
        changing += [x for x, part in zip(program.inputs, density.layout.slices) if part.start in structure.outer]
        self.constant = not depends(program.outputs, changing)
        base = example.run(program, np.zeros((1, 1, self.size)))[0]
        self.width = base.shape[1]
        # An entry that is zero at one node need not be at another. NaN shows all that a column can reach.
        parts, probes = [], np.diag(np.full(self.size, _FAR if self.constant else np.nan))
        for part in chunks(self.size, self.width) if sparse_too else ():
            parts.append(sparse.csr_array(example.run(program, probes[None, part], width=self.width)[0] != base))
        self.pattern, self.probes = _colour(sparse.vstack(parts, format="csr")) if parts else _one_by_one(self.size)
        self._kept: tuple[Dense, np.ndarray] | None = None

    def __call__(self, batch: Batch) -> tuple[Dense, np.ndarray]:
        """A, and the (nodes, n) offset c."""
        if self._kept is None or not self.constant:
            values = (batch.take(slice(1)) if self.constant else batch).run(
                self.program, self.probes[None], width=self.width
            )
            entries = np.ascontiguousarray((values[:, 1:] - values[:, :1]).mT) / _FAR
            self._kept = Sparse(entries, self.pattern) if self.pattern else Dense(entries), values[:, 0].copy()
        return self._kept[0], np.broadcast_to(self._kept[1], (len(batch), self.width))


def _one_by_one(size: int) -> tuple[None, np.ndarray]:
    return None, _FAR * np.eye(size + 1, size, -1)


def _colour(reached: sparse.csr_array) -> tuple[Pattern | None, np.ndarray]:
    """From the (d, n) rows that each column reaches: a pattern if A is sparse enough, then zero and the probes."""
    size, most = reached.shape[0], int(np.sqrt(2 * reached.shape[0])) - 2
    columns, colours = np.full((max(most, 0), reached.shape[1]), -1), []
    for column, rows in enumerate(np.split(reached.indices, reached.indptr[1:-1])):
        if not len(free := np.flatnonzero((columns[:, rows] < 0).all(1))):
            return _one_by_one(size)
        columns[free[0], rows] = column
        colours.append(free[0])
    count = max(colours) + 1
    return Pattern(columns[:count].T.clip(0), size), _FAR * (np.arange(-1, count)[:, None] == colours)
