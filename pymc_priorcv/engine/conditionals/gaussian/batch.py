"""Evaluate a structure's graphs at many nodes, and read matrices off those that are linear in x.

References
----------
Curtis, Powell and Reid (1974), On the estimation of sparse Jacobian matrices.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from pymc_priorcv.model.density.joint import chunks
from pymc_priorcv.model.graph.layout import join
from pymc_priorcv.model.graph.program import Program
from pymc_priorcv.model.graph.rewrites import depends
from pymc_priorcv.numerics.latent.designs import Dense, Pattern, Sparse

from .structure import Structure

#: A linear function is probed this far out, so that its value at zero rounds away.
_FAR = 2.0**40
#: From this many values per node, nodes are run one at a time, and what x does not enter is computed once for each.
_MANY_VALUES = 8000
#: A density that is slow at each point is run in that way too, if a node has more than this many values of x.
_FEW_ROWS = 2


@dataclass(frozen=True)
class Batch:
    """Values of the outer parameters and hyperparameters at many nodes, at which programs can be run.

    ``outer`` is (nodes, k). The hyperparameters that are ``varying`` have a row for each node.
    """

    structure: Structure
    outer: np.ndarray
    hypers: Sequence[np.ndarray]
    varying: Sequence[bool]

    def __len__(self) -> int:
        return len(self.outer)

    def take(self, nodes: np.ndarray | slice) -> "Batch":
        return replace(self, outer=self.outer[nodes], hypers=self._hypers_at(nodes))

    def _hypers_at(self, nodes: np.ndarray | slice | int) -> list[np.ndarray]:
        return [hyper[nodes] if varies else hyper for hyper, varies in zip(self.hypers, self.varying)]

    def points(self, x: np.ndarray) -> np.ndarray:
        """Assemble (nodes, rows, parameters) vectors of all the parameters, from (nodes or 1, rows, d) values of x."""
        points = np.tile(self.structure.start, (len(self), x.shape[1], 1))
        points[..., self.structure.outer] = self.outer[:, None]
        points[..., self.structure.latent] = x
        return points

    def run(
        self, program: Program, x: np.ndarray | None, more: Sequence[np.ndarray] = (), width: int = 1
    ) -> np.ndarray:
        """Evaluate a program at each node and row, and return its concatenated outputs as (nodes, rows, values).

        Parameters
        ----------
        x
            (nodes or 1, rows, d) values of x, or None if the program does not read it.
        more
            The program's further inputs, each (nodes, rows, ...).
        width
            About how many values one row gives. It decides only how the work is divided.
        """
        if x is None:
            rows = more[0].shape[1]
            points = self.points(np.zeros((1, 1, len(self.structure.latent))))
        else:
            rows = x.shape[1]
            points = self.points(x)
        if rows * width >= _MANY_VALUES or (x is not None and rows > _FEW_ROWS and self.structure.density.slow):
            return self._run_by_node(program, points, more, x_varies=x is not None)
        return self._run_at_once(program, points, more, rows)

    def _run_at_once(self, program: Program, points: np.ndarray, more: Sequence[np.ndarray], rows: int) -> np.ndarray:
        """Evaluate the program in one call, with every row of every node as a point of its own."""
        layout = self.structure.density.layout
        values = layout.split(np.broadcast_to(points, (len(self), rows, layout.size)).reshape(-1, layout.size))
        hypers = self._hypers_at(np.repeat(np.arange(len(self)), rows))
        further = [array.reshape(-1, *array.shape[2:]) for array in more]
        batched = [*(True for _ in values), *self.varying, *(True for _ in further)]
        return _map(program, [*values, *hypers, *further], batched).reshape(len(self), rows, -1)

    def _run_by_node(
        self, program: Program, points: np.ndarray, more: Sequence[np.ndarray], x_varies: bool
    ) -> np.ndarray:
        """Evaluate the program in one call for each node, in which only x and the further inputs have rows."""
        layout = self.structure.density.layout
        has_rows = [x_varies and part.start in self.structure.latent for part in layout.slices]
        batched = [*has_rows, *(False for _ in self.hypers), *(True for _ in more)]
        results = []
        for node, node_points in enumerate(points):
            values = [value if rows else value[0] for value, rows in zip(layout.split(node_points), has_rows)]
            further = [array[node] for array in more]
            results.append(_map(program, [*values, *self._hypers_at(node), *further], batched))
        return np.array(results)


def _map(program: Program, arguments: Sequence[np.ndarray], batched: Sequence[bool]) -> np.ndarray:
    """Map a program over the leading axis of the ``batched`` arguments, and join its outputs as (rows, values)."""
    return join(program.map(*([argument] for argument in arguments), over=np.flatnonzero(batched).tolist()))


class Linear:
    """Reads A and c off a program that computes A x + c.

    c is its value at zero. A *probe* is an x that is far out on one axis, and so shows that column of A.
    Where A is sparse, columns that share no row have one probe between them.
    """

    def __init__(self, program: Program, example: Batch, sparse_too: bool = True) -> None:
        self.program, self.size = program, len(example.structure.latent)
        #: Whether A and c are the same at all nodes.
        self.constant = not _depends_on_node(program, example)
        offset = example.run(program, np.zeros((1, 1, self.size)))[0]
        #: The number of rows of A.
        self.width = offset.shape[1]
        colouring = _colour(self._reached(example, offset)) if sparse_too and self.size else None
        #: Where A has entries, or None if it is dense.
        self.pattern: Pattern | None = None
        probe_of_column = np.arange(self.size)
        if colouring is not None:
            self.pattern, probe_of_column = colouring
        #: (1 + probes, d): zero, and then the probes.
        self.probes = np.zeros((probe_of_column.max(initial=-1) + 2, self.size))
        self.probes[1 + probe_of_column, np.arange(self.size)] = _FAR
        self._last: tuple[Dense, np.ndarray] | None = None

    def _reached(self, example: Batch, offset: np.ndarray) -> sparse.csr_array:
        """Return a sparse (d, n) mask of the rows in which each column of A may have a nonzero entry."""
        # An entry that is zero at one node need not be at another. NaN shows all that a column can reach.
        probes = np.diag(np.full(self.size, _FAR if self.constant else np.nan))
        parts = []
        for columns in chunks(self.size, self.width):
            values = example.run(self.program, probes[None, columns], width=self.width)[0]
            parts.append(sparse.csr_array(values != offset))
        return sparse.vstack(parts, format="csr")

    def __call__(self, batch: Batch) -> tuple[Dense, np.ndarray]:
        """Return the matrix A and the (nodes, n) offset c at a batch's nodes."""
        if not self.constant:
            self._last = self._read(batch)
        elif self._last is None:
            self._last = self._read(batch.take(slice(1)))
        design, offset = self._last
        return design, np.broadcast_to(offset, (len(batch), self.width))

    def _read(self, batch: Batch) -> tuple[Dense, np.ndarray]:
        """Evaluate the program at zero and at the probes, and return A and c from the differences."""
        values = batch.run(self.program, self.probes[None], width=self.width)
        entries = np.ascontiguousarray((values[:, 1:] - values[:, :1]).mT) / _FAR
        design = Dense(entries) if self.pattern is None else Sparse(entries, self.pattern)
        return design, values[:, 0].copy()


def _depends_on_node(program: Program, batch: Batch) -> bool:
    """Whether the program reads an outer parameter, or a hyperparameter that varies."""
    structure, density = batch.structure, batch.structure.density
    values, hypers = program.inputs[: len(density.values)], program.inputs[len(density.values) :]
    varying = [hyper for hyper, varies in zip(hypers, batch.varying) if varies]
    outer = [value for value, part in zip(values, density.layout.slices) if part.start in structure.outer]
    return depends(program.outputs, [*varying, *outer])


def _colour(reached: sparse.csr_array) -> tuple[Pattern, np.ndarray] | None:
    """Colour the columns greedily, so that those of one colour share no row. None if that takes too many colours.

    ``reached`` is (d, n). The result is the pattern, with a slot for each colour, and the (d,) colours.
    """
    size, rows = reached.shape
    # A sparse row with k slots costs about k² products, and a dense one about d at a faster rate.
    most_colours = max(int(np.sqrt(2 * size)) - 2, 0)
    # (colours, n): the column of each colour that reaches each row, or -1.
    column_at = np.full((most_colours, rows), -1)
    colours = np.empty(size, dtype=int)
    for column, own_rows in enumerate(np.split(reached.indices, reached.indptr[1:-1])):
        free = np.flatnonzero((column_at[:, own_rows] < 0).all(1))
        if not len(free):
            return None
        colours[column] = free[0]
        column_at[free[0], own_rows] = column
    # An empty slot reads as zero, so it may point at any column.
    columns = column_at[: colours.max() + 1].T
    return Pattern(columns.clip(0), size, empty=columns < 0), colours
