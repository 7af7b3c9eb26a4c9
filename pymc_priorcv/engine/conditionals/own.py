"""Integrate out the few parameters that a unit has nearly to itself, at each draw of the rest.

Importance sampling cannot leave such a unit out, because the draws know those parameters only through it. Let u be a
block of them, r all the other parameters, and B the terms of the prior and the likelihood that read u. Then

    p(unit | r, the rest of B) = ∫ Π_B p du / ∫ Π_(B − unit) p du

takes the place of the unit's likelihood. No term reads two blocks, so all are integrated at once. Nothing need be
Gaussian or linear.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property, partial

import numpy as np
from scipy import sparse

from pymc_priorcv.core import policy
from pymc_priorcv.model import probing
from pymc_priorcv.model.candidate import Candidate
from pymc_priorcv.model.density.joint import FLOOR, chunks
from pymc_priorcv.model.graph.rewrites import depends
from pymc_priorcv.numerics import own
from pymc_priorcv.numerics.frames import Frame
from pymc_priorcv.numerics.latent.designs import scatter

from .hard_units import UnitConditional

#: Which terms a parameter reaches is tried at so many draws, since a term may be flat at one.
_TRIALS = 3
#: A term that changes by less than this share of its size, plus one, has only been rounded differently.
_ROUNDING = 1e-11
#: A parameter that reaches more than this share of the units is no unit's own.
_SHARED = 0.5
#: The independence of the blocks is verified at so many draws, each with a random half of them moved.
_VERIFIED = 64
#: A unit is nearly hard from this posterior variance of its log-likelihood on, as a normal one of leverage 0.4 has.
#: That is read from so many draws.
_INFLUENTIAL, _READ = 0.3, 200
#: From this variance on, plain weights are slightly optimistic, which adds up in a score's absolute value.
_NOTICEABLE = 0.05
#: Moving a block's parameter costs about as much as evaluating so many terms.
_TERMS_PER_PARAMETER = 5


class Reach:
    """Finds which terms each parameter enters, by moving it and seeing which change.

    The terms are the observations' log-likelihoods, followed by the entries of the log prior.
    """

    def __init__(self, candidate: Candidate, draws: np.ndarray) -> None:
        self.candidate, self.density, self.draws = candidate, candidate.density, draws
        size, width = draws.shape[1], self.density.observations.layout.size + self.density.prior_entries
        movable = np.flatnonzero(~(self.density.discrete | self.density.periodic))
        if not self.density.factorised or _TRIALS * size * width > policy.PROBED_TERMS:
            movable = movable[:0]

        #: (parameters, terms)
        self.pattern = sparse.csr_array((size, width), dtype=bool)
        for trial, draw in enumerate(draws[:: max(1, len(draws) // _TRIALS)][:_TRIALS]):
            before, steps = self.terms(draw[None]), (-2) ** trial * draws.std(axis=0)
            for part in chunks(len(movable), width):
                places = movable[part]
                moved = np.tile(draw, (len(places), 1))
                moved[np.arange(len(places)), places] += steps[places]
                rows, columns = np.nonzero(_differ(self.terms(moved), before))
                self.pattern += sparse.csr_array((np.ones(len(rows), bool), (places[rows], columns)), (size, width))

    def terms(self, points: np.ndarray) -> np.ndarray:
        return np.column_stack([_likelihood_terms(self.candidate, points), _prior_terms(self.candidate, points)])

    @cached_property
    def variances(self) -> np.ndarray:
        """The (units,) posterior variance of each unit's log-likelihood, which is large for hard units."""
        return probing.unit_terms(self.candidate, self.draws[:: max(1, len(self.draws) // _READ)]).var(axis=0)

    def blocks(self, units: Sequence[int]) -> list[list[int]]:
        """Return the indices of some units' own parameters, grouped into blocks that share no term.

        The parameters that enter the fewest units are taken first. One is skipped if it would make a block too large.
        """
        observations = self.density.observations
        by_unit = scatter(observations.unit_of, observations.count)
        reached = self.pattern[:, : observations.layout.size] @ by_unit.T > 0
        counts = reached.sum(axis=1)
        eligible = (reached[:, list(units)].sum(axis=1) > 0) & (counts <= _SHARED * observations.count)

        blocks: dict[int, list[int]] = {}
        block_of_term = np.full(self.pattern.shape[1], -1)
        for parameter in sorted(np.flatnonzero(eligible).tolist(), key=counts.__getitem__):
            touched = set(block_of_term[self.pattern[[parameter]].indices].tolist()) - {-1}
            members = [parameter, *(other for block in sorted(touched) for other in blocks[block])]
            if len(members) <= own.LARGEST_BLOCK:
                for block in touched:
                    del blocks[block]
                blocks[parameter] = members
                block_of_term[self.pattern[members].indices] = parameter
        return list(blocks.values())


class OwnParameters(UnitConditional):
    """Leaves out some ``hard`` units, given the hardest first, by integrating over their own parameters at each draw.

    A *cell* is the terms that one unit has in one block. Each *turn* leaves out one cell of every block. A turn costs
    the same however many blocks take part, so other units fill the places that are left. With ``thorough`` it handles
    more units at more draws, as the absolute value of a score needs.
    """

    def __init__(self, reach: Reach, hard: Sequence[int], thorough: bool = False) -> None:
        super().__init__()
        self.reach, self.density, self._thorough = reach, reach.density, thorough
        self.blocks = reach.blocks(
            [*hard, *np.flatnonzero(reach.variances > (_NOTICEABLE if thorough else _INFLUENTIAL))]
        )
        #: (terms,): the number of each one's block, or -1.
        self._block_of = np.full(reach.pattern.shape[1], -1)
        for number, block in enumerate(self.blocks):
            self._block_of[reach.pattern[block].indices] = number

        self.units: list[int] = []
        #: For each turn, the unit that each block leaves out.
        self._turns: list[dict[int, int]] = []
        if self.blocks and self._are_independent():
            self._take_turns(hard)
            self.most_points, self.reaching = self._affordable(thorough), self._hyperparameters()

    def serving(self, hard: Sequence[int]) -> "OwnParameters":
        """Return a new conditional if it would handle hard units that this one does not, and else this one.

        Keeping this one keeps the integrals that it has computed.
        """
        if not (unserved := set(hard) - set(self.units)):
            return self
        new = OwnParameters(self.reach, hard, self._thorough)
        return new if unserved & set(new.units) else self

    def _take_turns(self, hard: Sequence[int]) -> None:
        """Fill ``units`` and ``_turns``: assign the hard units to turns, then others to the places left free."""
        blocks_of: dict[int, set[int]] = {}
        for unit, block in zip(self.density.observations.unit_of.tolist(), self._block_of.tolist()):
            if block >= 0:
                blocks_of.setdefault(unit, set()).add(block)
        others = sorted(blocks_of.keys() - set(hard), key=lambda unit: -self.reach.variances[unit])
        taken = np.zeros(len(self.blocks), int)
        for rank, unit in enumerate([*hard, *others]):
            blocks = list(blocks_of.get(unit, ()))
            if blocks and taken[blocks].max() < (policy.MAX_TURNS if rank < len(hard) else len(self._turns)):
                self.units.append(unit)
                self._turns += [{} for _ in range(taken[blocks].max() + 1 - len(self._turns))]
                for block in blocks:
                    self._turns[taken[block]][block] = unit
                taken[blocks] += 1

    def _are_independent(self) -> bool:
        """Whether moving some blocks to other draws' values leaves the terms of all the others as they were."""
        rng, draws = np.random.default_rng(0), self.reach.draws
        here, there = draws[rng.integers(len(draws), size=(2, _VERIFIED))]
        # The last column stands for the terms in no block.
        is_moved = np.column_stack([rng.random((_VERIFIED, len(self.blocks))) < 0.5, np.zeros(_VERIFIED, bool)])
        moved = here.copy()
        for number, block in enumerate(self.blocks):
            entries = np.ix_(is_moved[:, number], np.asarray(block))
            moved[entries] = there[entries]
        changed = _differ(self.reach.terms(moved), self.reach.terms(here))
        return not (changed & ~is_moved[:, self._block_of]).any()

    @cached_property
    def _places(self) -> np.ndarray:
        """The (blocks, m) indices of each block's parameters.

        A smaller block is padded with -1, which stands for a standard normal that nothing reads.
        """
        size = max(map(len, self.blocks))
        return np.array([block + [-1] * (size - len(block)) for block in self.blocks])

    def _affordable(self, thorough: bool) -> int:
        """Return the number of draws at which the integrals can be afforded."""
        width = len(self._block_of) + _TERMS_PER_PARAMETER * self._places.size
        values = own.evaluations(self._places.shape[1]) * (1 + len(self._turns)) * width
        return max(policy.OWN_DRAWS, (policy.THOROUGH_VALUES if thorough else policy.OWN_VALUES) // values)

    def _hyperparameters(self) -> list[int]:
        """Return the indices of the hyperparameters in the prior terms that the blocks' variables enter."""
        density, places = self.density, self._places.ravel()
        spans = density.layout.slices
        values = [x for x, at in zip(density.values, spans) if ((places >= at.start) & (places < at.stop)).any()]
        terms = [term for term in density.priors.values() if depends([term], values)]
        return [place for place, x in enumerate(density.hypers) if depends(terms, [x])]

    def held_out(self, candidate: Candidate, points: np.ndarray) -> np.ndarray:
        return self.redrawn(candidate, points)[0]

    def predicted(self, candidate: Candidate, points: np.ndarray) -> np.ndarray:
        return self.redrawn(candidate, points, of_a_refit=True)[0]

    def redrawn(
        self, candidate: Candidate, points: np.ndarray, of_a_refit: bool = False
    ) -> tuple[np.ndarray, dict[int, dict[int, np.ndarray]]]:
        """Return :meth:`held_out`, and draws of each unit's own parameters from the posterior without that unit.

        The draws are (points,) arrays, keyed by unit and then by the parameter's index. ``of_a_refit`` says that the
        points come from a fit without the unit.
        """
        rng, column = np.random.default_rng(0), {unit: place for place, unit in enumerate(self.units)}
        result = np.empty((len(points), len(self.units)))
        drawn, choices = np.empty((len(self._turns), len(points), *self._places.shape)), np.random.default_rng(1)
        observations = self.density.observations
        outside = self._block_of[: observations.layout.size] < 0
        for part in chunks(len(points), len(self._block_of)):
            terms = _likelihood_terms(candidate, points[part])
            result[part] = observations.by_unit(np.where(outside, terms, 0))[:, self.units]
            with_all, *by_turn = self._integrals(candidate, points[part], rng, of_a_refit)
            for turn, without, values in zip(self._turns, by_turn, drawn):
                values[part], log_ratios = without.draw(choices), with_all.log_value - without.log_value
                for block, unit in turn.items():
                    result[part, column[unit]] += log_ratios[:, block]

        by_unit: dict[int, dict[int, np.ndarray]] = {unit: {} for unit in self.units}
        for turn, values in zip(self._turns, drawn):
            for block, unit in turn.items():
                by_unit[unit] |= dict(zip(self.blocks[block], values[:, block].T))
        return np.nan_to_num(result, nan=FLOOR).clip(FLOOR, -FLOOR), by_unit

    def _integrals(
        self, candidate: Candidate, points: np.ndarray, rng: np.random.Generator, of_a_refit: bool
    ) -> Iterator[own.Integral]:
        """Yield ∫ Π_B p du and then, for each turn, ∫ Π_(B − cell) p du, each for every point and block.

        The lattice passes through the point in the integral whose integrand the point was drawn from.
        """
        places, draws, padding = self._places, self.reach.draws, self._places < 0
        shape = (len(points), *places.shape)

        def log_density(adders: tuple[sparse.csr_array, sparse.csr_array], u: np.ndarray) -> np.ndarray:
            moved = points.copy()
            moved[:, places[~padding]] = u[:, ~padding]
            result = -np.square(u * padding) @ np.full(shape[2], 0.5)
            for adder, terms in zip(adders, (_likelihood_terms, _prior_terms)):
                if adder.nnz:  # Without its group, an effect has only its prior.
                    result += (adder @ terms(candidate, moved).T).T
            return np.where(result < np.inf, result, -np.inf)

        # The proposal must not depend on the draw's own u, so Newton's method starts from the mean of all draws.
        mean, sd = np.where(padding, 0, draws.mean(axis=0)[places]), np.where(padding, 1, draws.std(axis=0)[places])
        root = np.tile(sd[..., None] * np.eye(shape[2]), (len(points), 1, 1, 1))
        whole = partial(log_density, self._adders({}))
        proposal = own.fitted(whole, Frame(np.broadcast_to(mean, shape), root))
        drawn = np.where(padding, rng.standard_normal(shape), points[:, places])
        yield own.Integral(whole, proposal, rng.random(shape) if of_a_refit else own.probabilities(proposal, drawn))
        for turn in self._turns:
            without = partial(log_density, self._adders(turn))
            wider = own.fitted(without, proposal)
            yield own.Integral(without, wider, own.probabilities(wider, drawn) if of_a_refit else rng.random(shape))

    def _adders(self, turn: dict[int, int]) -> tuple[sparse.csr_array, sparse.csr_array]:
        """Return the matrices that sum each block's terms, without those of the unit that it leaves out in this turn.

        Both are (blocks, terms): one for the likelihood's terms, and one for the prior's.
        """
        unit_of = self.density.observations.unit_of
        left_out = np.array([turn.get(block, -1) for block in range(len(self.blocks))])
        kept = self._block_of >= 0
        kept[: len(unit_of)] &= left_out[self._block_of[: len(unit_of)]] != unit_of
        terms = np.flatnonzero(kept)
        adder = sparse.csr_array((np.ones(len(terms)), (self._block_of[terms], terms)), (len(self.blocks), len(kept)))
        return adder[:, : len(unit_of)], adder[:, len(unit_of) :]


def _likelihood_terms(candidate: Candidate, points: np.ndarray) -> np.ndarray:
    density = candidate.density
    evaluated = partial(density.log_likelihood_by_point, hyper=candidate.hyper)
    return probing.guarded(evaluated, points, density.observations.layout.size)


def _prior_terms(candidate: Candidate, points: np.ndarray) -> np.ndarray:
    density = candidate.density
    evaluated = partial(density.log_prior_by_entry, hyper=candidate.hyper)
    return probing.guarded(evaluated, points, density.prior_entries)


def _differ(after: np.ndarray, before: np.ndarray) -> np.ndarray:
    """Return a mask of the finite terms that changed by more than rounding, or that have become undefined."""
    return np.isfinite(before) & ~(np.abs(after - before) <= _ROUNDING * (1 + np.abs(before)))
