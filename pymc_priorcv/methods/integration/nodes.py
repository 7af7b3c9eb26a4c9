"""The nodes of one family: candidates that differ only in the prior of the outer parameters, and share every solve."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy.spatial import cKDTree
from scipy.special import ndtri
from scipy.stats import qmc

from ... import policy
from ...conditionals.base import Solved, Solver
from ...model.candidate import Candidate
from ...numerics.folds.splits import Splits
from ...numerics.latent import cubature
from ...numerics.latent.cubature import COSETS, Lattice, Peak
from ...numerics.pooling import normalise
from .mixing import ESTIMATORS, Mixture, ratios
from .peaks import Ridges, climb


@dataclass(frozen=True)
class Cloud:
    """(points, parameters) draws for what has no closed form, each with its node and its share of that node.

    Each ``pair`` mirrors its draw. ``log_ratio`` takes a draw from the Gaussian to the true posterior at its node.
    """

    points: np.ndarray
    node: np.ndarray
    share: np.ndarray
    pair: np.ndarray
    log_ratio: np.ndarray


@dataclass(frozen=True)
class Nodes:
    """(nodes, k) points, and all that was solved there. Where a solve ``failed``, its nearest node's stands in.

    Add a candidate's outer prior to ``log_base``, (nodes, orders), to get its log weights. ``errors``
    turns (estimates, nodes) influences into the terms of each estimate's error.
    """

    outer: np.ndarray
    solved: Solved
    failed: np.ndarray
    log_base: np.ndarray
    errors: Callable[[np.ndarray], np.ndarray]
    cloud: Cloud
    splits: Splits | None
    #: Whether a ridge was found that the limits left without nodes.
    bare_ridge: bool = False

    def mixtures(self, priors: np.ndarray) -> list[Mixture]:
        """Under (candidates, nodes) outer priors: one for each order of approximation, the best last."""
        return [Mixture(priors + base, self.solved, order, self.splits) for order, base in enumerate(self.log_base.T)]

    def unsettled(self, weights: np.ndarray) -> np.ndarray:
        """(candidates,): the largest error in an outer parameter's mean, as a multiple of what estimates can bear."""
        worst = np.full(len(weights), np.inf if self.bare_ridge else 0.0)
        for values in self.outer.T if 2 < self.outer.shape[1] <= policy.MAX_OUTER else ():
            offsets = values - (weights @ values)[:, None]
            sd = np.sqrt((weights * offsets**2).sum(1))
            worst = np.fmax(worst, np.linalg.norm(self.errors(weights * offsets), axis=1) / sd)
        return worst / policy.UNSETTLED_MEAN


class Solves:
    """Solves nodes for a family in rounds, and keeps them."""

    def __init__(self, solver: Solver, candidate: Candidate) -> None:
        self.solver, self.candidate = solver, candidate
        self.outer = np.zeros((0, len(solver.structure.outer)))
        self._solved: Solved = {}
        self._clouds: list[Cloud] = []

    def add(self, outer: np.ndarray) -> None:
        solver, count = self.solver, len(outer)
        pairs = max(1, solver.problem.settings.cloud // (2 * (len(self.outer) + count)))
        half = solver.problem.space.derived(
            (ndtri, solver.size, count * pairs), lambda: _normals(count * pairs, solver.size)
        )
        half = half.reshape(count, pairs, solver.size)
        solved = solver.solve(self.candidate, outer, np.concatenate([half, -half], axis=1))
        points = solver.batch([self.candidate], outer).points(solved.pop("x")).reshape(2 * pairs * count, -1)
        node = len(self.outer) + np.arange(count).repeat(2 * pairs)
        pair = sum(len(c.pair) for c in self._clouds) // 2 + np.tile(np.arange(count * pairs).reshape(count, pairs), 2)
        share = np.full(len(node), 0.5 / pairs)
        self._clouds.append(Cloud(points, node, share, pair.ravel(), solved.pop("log_ratio").ravel()))
        self._solved = {name: np.concatenate([self._solved.get(name, x[:0]), x]) for name, x in solved.items()}
        self.outer = np.r_[self.outer, outer]

    def nodes(self, log_volume: np.ndarray, errors: Callable[[np.ndarray], np.ndarray], drawn: bool = False) -> Nodes:
        """Nodes that were ``drawn`` from a posterior already carry their evidence."""
        problem = self.solver.problem
        needed = [x.reshape(len(x), -1) for name, x in self._solved.items() if name != "tests"]
        failed = ~np.all([np.isfinite(x).all(1) for x in needed], axis=0)
        solved, good = self._solved, np.flatnonzero(~failed)
        if failed.any() and len(good):
            white = self.outer / (np.subtract(*np.percentile(self.outer, [75, 25], axis=0)) + 1e-300)
            source = np.arange(len(failed))
            source[failed] = good[cKDTree(white[good]).query(white[failed])[1]]
            solved = {name: x[source] for name, x in solved.items()}
        evidence = np.zeros(solved["log_z"].shape) if drawn else solved["log_z"]
        cloud = Cloud(
            *(np.concatenate([getattr(c, name) for c in self._clouds]) for name in Cloud.__dataclass_fields__)
        )
        return Nodes(
            self.outer,
            solved,
            failed,
            evidence + log_volume[:, None],
            errors,
            cloud,
            problem.splits if problem.scheme else None,
        )


def _normals(count: int, size: int) -> np.ndarray:
    """(count, size) quasi-random normal draws, each column scaled to a mean square of one."""
    if not size:
        return np.zeros((count, 0))
    draws = ndtri(qmc.Sobol(size, rng=0).random_base2(max(1, count - 1).bit_length())[:count].clip(1e-9))
    return draws / np.sqrt(np.square(draws).mean(0))


def single_node(solver: Solver, candidate: Candidate) -> Nodes:
    """Where every parameter is in x."""
    solves = Solves(solver, candidate)
    solves.add(np.zeros((1, 0)))
    return solves.nodes(np.zeros(1), lambda influence: np.zeros((len(influence), 0)))


def place_nodes(solver: Solver, family: Sequence[Candidate], peaks: Sequence[Peak], most: int, utmost: int) -> Nodes:
    """Lay a lattice over each peak. Add one where cover is thin or a ridge leaves, or else double the worst.

    It stops when the error is small. Past ``most`` nodes it goes on only while the scores would be withheld,
    and ``utmost`` nodes could save them.
    """
    size, settings = len(solver.structure.outer), solver.problem.settings
    rng, solves = np.random.default_rng(settings.stream(5)), Solves(solver, family[0])
    watched = [family[i] for i in np.unique(np.linspace(0, len(family) - 1, policy.WORKING_SAMPLE).round().astype(int))]
    count = policy.FIRST_NODES[min(size, len(policy.FIRST_NODES)) - 1]
    lattices: list[Lattice] = []
    owner, rank = np.zeros((2, 0), dtype=int)
    priors = np.zeros((len(watched), 0))
    wanted = [Lattice(peak, rng.random(size), count) for peak in peaks]
    ridges, bare_ridge = Ridges(solver, watched), False
    while True:
        firsts = [old.count for old in lattices] + [0] * (len(wanted) - len(lattices))
        solves.add(np.concatenate([lattice.points(first) for lattice, first in zip(wanted, firsts)]))
        for number, (lattice, first) in enumerate(zip(wanted, firsts)):
            owner, rank = (
                np.r_[owner, [number] * (lattice.count - first)].astype(int),
                np.r_[rank, first : lattice.count],
            )
        lattices = wanted
        cosets = rank * COSETS // np.array([lattice.count for lattice in lattices])[owner]
        terms = (np.eye(len(lattices))[owner, :, None] * cubature.contrasts(size)[cosets, None]).reshape(len(owner), -1)
        nodes = solves.nodes(cubature.log_volumes(lattices, solves.outer, owner), partial(_times, terms))
        if nodes.failed.all():
            return nodes
        priors = np.c_[priors, solver.outer_priors(watched, nodes.outer[priors.shape[1] :])]
        mixture = nodes.mixtures(priors)[-1]
        logs = ratios(mixture, settings.target)
        sizes = np.nan_to_num(mixture.effective_sizes(logs), nan=np.inf)
        row, column = np.unravel_index(sizes.argmin(), sizes.shape)
        if (
            sizes.min() < policy.THIN_NODES * count
            and len(lattices) < policy.MAX_LATTICES
            and len(owner) + count <= most
        ):
            weights = normalise(mixture.log_weights[row] + logs[:, column])[0]
            near = Peak(nodes.outer[weights.argmax()], lattices[owner[weights.argmax()]].peak.root)
            summits = climb(solver, [watched[row]], [near])[0] if sizes[row, 0] < 3 else []
            if not summits or any(lattice.peak.distance(summits[0].centre[None]) < 0.1 for lattice in lattices):
                summits = [_matched(nodes.outer, weights, near, sizes.min())]
            wanted = [*lattices, Lattice(summits[0], rng.random(size), count)]
            continue
        if size > 2 and (patches := ridges.uncovered(nodes.outer, mixture, [x.peak for x in lattices])):
            wanted = [*lattices, *(Lattice(patch, rng.random(size), count // 2) for patch in patches)]
            if len(wanted) <= policy.MAX_PATCHES and sum(x.count for x in wanted) <= utmost:
                continue
            bare_ridge = True
        nodes = replace(nodes, bare_ridge=bare_ridge)
        parts = ESTIMATORS[settings.target](mixture)
        losses = np.nan_to_num(parts.losses.sum(1), nan=np.inf)
        # In many dimensions a thin tail shows only late, so cheap nodes are spent on a smaller error.
        allowed = policy.CUBATURE_ERROR[size > 2 and 4 * len(owner) > most] + policy.CUBATURE_SHARE * (
            losses - losses.min()
        )
        errors = np.nan_to_num(nodes.errors(parts.influence()) / allowed[:, None]).reshape(
            len(losses), len(lattices), -1
        )
        blame = np.linalg.norm(errors, axis=2).max(0)
        wanted = [replace(x, count=2 * x.count) if own > blame.max() / 3 else x for x, own in zip(lattices, blame)]
        excess, total = np.linalg.norm(errors, axis=(1, 2)), sum(lattice.count for lattice in wanted)
        bearable = policy.INTEGRATION_ERROR + policy.INTEGRATION_SHARE * (losses - losses.min())
        shortfall, settled = excess * allowed / bearable, excess.max() <= 1
        if solver.problem.quantities and solver.problem.quantities.needed:
            shortfall = np.fmax(shortfall, nodes.unsettled(mixture.weights))
        savable = (shortfall > 1) & (shortfall < (utmost / len(owner)) ** 0.75)
        if total > utmost or ((settled or total > most) and not savable.any()):
            return nodes


def _times(terms: np.ndarray, influence: np.ndarray) -> np.ndarray:
    return influence @ terms


def _matched(points: np.ndarray, weights: np.ndarray, near: Peak, size: float) -> Peak:
    """The weighted mean and covariance. The fewer nodes carry them, the more of the nearest lattice's is kept."""
    centre, kept = weights @ points, min(1, len(near.centre) / size) ** 2
    offsets = np.r_[(points - centre) * np.sqrt(weights)[:, None], np.sqrt(kept / 2) * near.root.T]
    return Peak(centre, np.transpose(np.linalg.qr(offsets, mode="r")))
