"""Draws of the inner parameters at each node, for the estimates that have no closed form."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Self

import numpy as np
from scipy.special import ndtri
from scipy.stats import qmc

from pymc_priorcv.core import policy
from pymc_priorcv.engine.conditionals.base import Conditional, Solution
from pymc_priorcv.engine.points.solved import without_draws
from pymc_priorcv.model.candidate import Candidate
from pymc_priorcv.numerics import tails
from pymc_priorcv.numerics.latent.designs import scatter
from pymc_priorcv.numerics.summaries import Errors

#: The log of a density ratio is clipped to this, so that its exponential is finite.
_LARGEST_LOG = 300
#: From this many draws at a node, their ratios can be normalised among themselves.
_MANY_DRAWS = 16
#: So many effective pairs give an sd to 6% up to a kurtosis of 15, were they random. With fewer, at most so many
#: nodes get more draws.
_EFFECTIVE_PAIRS, _MOST_HEAVY = 1000, 256
#: A node is heavy if each of its pairs has this share of the weight that so many equal pairs would have.
_HEAVY = 0.25


@dataclass(frozen=True)
class InnerDraws:
    """Draws of the inner parameters at the nodes, each stored as a vector of all the parameters.

    ``values`` is (draws, parameters). Each draw has its ``node``, and its ``share`` of that node's weight.

    They come in antithetic pairs, which ``pair`` numbers. ``log_ratio`` takes a draw from the conditional's
    Gaussian to the true posterior at its node.
    """

    values: np.ndarray
    node: np.ndarray
    share: np.ndarray
    pair: np.ndarray
    log_ratio: np.ndarray

    def followed_by(self, more: Self) -> Self:
        """Return these draws with those of further nodes appended. ``more`` numbers its nodes and pairs from zero."""
        offsets = {"node": self.node[-1] + 1, "pair": len(self.pair) // 2}
        names = (field.name for field in fields(self))
        return type(self)(*(np.concatenate([getattr(self, x), getattr(more, x) + offsets.get(x, 0)]) for x in names))

    def replaced_at(self, nodes: np.ndarray, more: Self) -> Self:
        """Return these draws with those at some nodes replaced by ``more``, which numbers those nodes from zero."""
        more = replace(more, node=nodes[more.node], pair=more.pair + self.pair.max() + 1)
        kept = ~np.isin(self.node, nodes)
        order = np.argsort(np.append(self.node[kept], more.node), kind="stable")
        names = (field.name for field in fields(self))
        return type(self)(*(np.concatenate([getattr(self, x)[kept], getattr(more, x)])[order] for x in names))

    def weights(self, of_nodes: np.ndarray) -> np.ndarray:
        """Convert (rows, nodes) weights of the nodes into normalised (rows, draws) weights of the draws."""
        result = of_nodes[:, self.node] * self.share
        return result / result.sum(axis=1, keepdims=True)

    def by_node(self, values: np.ndarray) -> np.ndarray:
        """Sum (rows, draws) values over the draws of each node, giving (rows, nodes)."""
        return np.add.reduceat(values, np.searchsorted(self.node, np.arange(self.node[-1] + 1)), axis=1)

    def reweighted(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Correct (rows, draws) weights from the Gaussian approximation to the true posterior, by importance ratios.

        A row is corrected only if enough draws stay effective. Return the weights, and a mask of the corrected rows.
        """
        if not self.log_ratio.any():
            return weights, np.zeros(len(weights), dtype=bool)
        ratios = np.exp(np.nan_to_num(self.log_ratio, nan=-np.inf).clip(max=_LARGEST_LOG))
        # A node's evidence is better known than its mean ratio, which lacks the rare large ones. So it keeps its mass.
        means, has_many = np.bincount(self.node, self.share * ratios), np.bincount(self.node) >= _MANY_DRAWS
        true = weights * ratios / np.where(has_many & (means > 0), means, 1)[self.node]
        true /= true.sum(axis=1, keepdims=True)
        usable = tails.effective_size(true) > policy.REWEIGHTED_SHARE * tails.effective_size(weights)
        return np.where(usable[:, None], true, weights), usable

    def errors(self, kept: np.ndarray, of_nodes: Callable[[np.ndarray], np.ndarray], heaviest: float) -> Errors:
        """Return a function that gives the standard errors of means over the ``kept`` draws.

        Three variances add up. The first is the lattice's, which ``of_nodes`` gives, and the second is that between
        the pairs at a node. The third is for a quantity with integer values: its step can fall anywhere between two
        nodes, and sub-lattices may agree by luck, so it may be off by the weight of the ``heaviest`` node.
        """
        used, first, pair = np.unique(self.pair[kept], return_index=True, return_inverse=True)
        by_pair, by_node = scatter(pair, len(used)), scatter(self.node[kept[first]], self.node[-1] + 1)
        pairs_per_node = np.bincount(self.node) / 2

        def errors(influence: np.ndarray, whole: np.ndarray) -> np.ndarray:
            at_pairs = by_pair @ influence.T
            at_nodes = (by_node @ at_pairs).T
            between = np.square(of_nodes(at_nodes)).sum(axis=1)
            within = np.einsum("pr,pr->r", at_pairs, at_pairs) - np.square(at_nodes) @ (1 / pairs_per_node)
            step = np.where(whole, heaviest * np.abs(at_nodes).sum(axis=1), 0)
            return np.sqrt(between + within.clip(0) + np.square(step))

        return errors


def solve_with_draws(
    conditional: Conditional, candidates: Sequence[Candidate], outer: np.ndarray, pairs: int
) -> tuple[Solution, list[InnerDraws]]:
    """Solve at (nodes, k) points for each candidate in turn, with so many antithetic pairs of draws at each point."""
    nodes, size = len(outer), len(conditional.inner)
    space = conditional.problem.space
    normals = space.derived((_quasi_normals, nodes * pairs, size), lambda: _quasi_normals(nodes * pairs, size))
    # Sobol points and lattices follow the same order, which would tie a node's draws to its place.
    normals = np.random.default_rng(0).permutation(normals.reshape(nodes, pairs, size))
    solution = conditional.solve_each(candidates, outer, np.concatenate([normals, -normals], axis=1))

    shape = len(candidates), 2 * pairs * nodes
    values = conditional.parameters(np.tile(outer, (len(candidates), 1)), solution.inner).reshape(*shape, -1)
    log_ratios = np.zeros(shape) if solution.log_ratios is None else solution.log_ratios.reshape(shape)
    node, share = np.arange(nodes).repeat(2 * pairs), np.full(shape[1], 0.5 / pairs)
    pair = np.tile(np.arange(nodes * pairs).reshape(nodes, pairs), 2).ravel()
    return without_draws(solution), [InnerDraws(x, node, share, pair, ratio) for x, ratio in zip(values, log_ratios)]


def enough_draws(
    conditional: Conditional, candidate: Candidate, outer: np.ndarray, draws: InnerDraws, weights: np.ndarray
) -> InnerDraws:
    """Solve the heaviest nodes again with more draws, if any of the (rows, nodes) weights rest on too few pairs.

    Nodes got their draws before their weights were known, and where there are many lattices a few may hold most.
    """
    pairs = np.bincount(draws.node) / 2
    of_each_pair = np.nan_to_num(weights) / pairs
    too_few = (weights * of_each_pair).sum(axis=1) > 1 / _EFFECTIVE_PAIRS
    if not (too_few.any() and len(conditional.inner)):
        return draws
    heaviest = of_each_pair[too_few].max(axis=0)
    nodes = np.argsort(-heaviest)[: min(_MOST_HEAVY, (heaviest > _HEAVY / _EFFECTIVE_PAIRS).sum())]
    # Quasi-random draws are even in blocks whose length is a power of two.
    wanted = 2 ** int(np.log2(policy.INNER_DRAWS / len(nodes)))
    nodes = nodes[pairs[nodes] < wanted]
    if not len(nodes):
        return draws
    solution, [more] = solve_with_draws(conditional, [candidate], outer[nodes], wanted)
    return draws if solution.failed.any() else draws.replaced_at(nodes, more)


def _quasi_normals(count: int, size: int) -> np.ndarray:
    """(count, size) normal draws from a scrambled Sobol sequence, each column scaled to a mean square of one."""
    if not size:
        return np.zeros((count, 0))
    exponent = max(1, count - 1).bit_length()
    draws = ndtri(qmc.Sobol(size, rng=0).random_base2(exponent)[:count].clip(1e-9))
    return draws / np.sqrt(np.square(draws).mean(axis=0))
