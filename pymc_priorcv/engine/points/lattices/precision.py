"""Whether each lattice is fine enough for estimates, under some weights."""

from typing import TYPE_CHECKING

import numpy as np

from pymc_priorcv.core import policy

if TYPE_CHECKING:
    from .lattices import Lattices

#: The outer parameters decide a sign if opposite draws of the inner ones differ in it with less than this chance.
_DECIDED = 0.15
#: An sd is allowed twice the error of a mean.
_SD_WEIGHT = 0.5


def moments(weights: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The (rows, k) means and standard deviations of (nodes, k) values."""
    mean = weights @ values
    return mean, np.sqrt([row @ np.square(values - centre) for row, centre in zip(weights, mean)])


def of_moments(points: "Lattices", weights: np.ndarray) -> np.ndarray:
    """Return the quadrature error in the worst outer parameter's mean or sd, as a multiple of the tolerance.

    The result is (rows, lattices), with the part of the error that is due to each lattice.

    The weights w are (rows, nodes). A node z standard deviations out has the influence w z on the mean, and
    w (z² - 1) / 2 on the sd, both in sds.
    """
    worst = np.zeros((len(weights), len(points.lattices)))
    if points.problem.quantities is None:
        return worst
    mean, sd = moments(weights, points.nodes.outer)
    for axis, values in enumerate(points.nodes.outer.T):
        z = (values - mean[:, axis, None]) / sd[:, axis, None]
        for influence in (weights * z, _SD_WEIGHT * weights * (np.square(z) - 1) / 2):
            errors = np.linalg.norm(points.nodes.errors(influence).reshape(*worst.shape, -1), axis=2)
            larger = np.linalg.norm(errors, axis=1) > np.linalg.norm(worst, axis=1)
            worst[larger] = errors[larger]
    return worst / policy.UNSETTLED


def of_signs(points: "Lattices", weights: np.ndarray) -> np.ndarray:
    """Return the quadrature error in the probability p of each of :attr:`Lattices.signs`.

    The weights are (rows, points), and the result is (rows, lattices, signs).

    Where the outer parameters alone decide the sign, a node falls wholly on one side. The error is then about
    4 p (1 - p) times the heaviest node's weight. The nodes of a single line are regular, so that any quantity but a
    claim can be interpolated between them.
    """
    quantities, count = points.problem.quantities, len(points.lattices)
    if quantities is None or not quantities.owners:
        return np.zeros((len(weights), count, 2))
    has_error = np.tile(quantities.is_claim | (points.dimensions * count > 1), 2) & bool(points.dimensions)
    if not has_error.any():
        return np.zeros((len(weights), count, len(has_error)))
    first, opposite = points.signs
    decided, p = weights @ (first != opposite) < _DECIDED, weights @ first
    by_node = points.by_node(weights)
    heaviest = np.column_stack([by_node[:, points.nodes.lattice == number].max(axis=1) for number in range(count)])
    return heaviest[..., None] * (has_error * decided * 4 * p * (1 - p))[:, None]
