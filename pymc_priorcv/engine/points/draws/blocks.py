"""What is derived from one block's fits, and kept from one list of candidates to the next."""

import contextlib
from collections.abc import Sequence

import numpy as np

from pymc_priorcv.core import policy
from pymc_priorcv.core.errors import NotLatentError
from pymc_priorcv.core.settings import Stream
from pymc_priorcv.engine.conditionals.gaussian.at_draws import GaussianPart
from pymc_priorcv.engine.conditionals.hard_units import UnitConditional
from pymc_priorcv.engine.conditionals.own import OwnParameters, Reach
from pymc_priorcv.engine.problem import Problem
from pymc_priorcv.engine.sampling.history import History
from pymc_priorcv.model.candidate import Candidate
from pymc_priorcv.model.density.joint import Density
from pymc_priorcv.model.graph.program import building

from .lines import Lines
from .modes import Mode, find_modes
from .pooled import Pooled

#: Control variates are centred on a few of about this many candidates.
_CONSIDERED = 64
#: The search for modes starts from where at most this many unusable chains ended.
_CHAIN_ENDS = 16


class Block:
    """The cache of one block: its pooled draws, its conditionals, and the modes found besides those of the draws."""

    def __init__(self) -> None:
        self.modes: list[Mode] = []
        self._pooled: Pooled | None = None
        #: The candidates under which modes were sought, and how many unusable fits have given starting points.
        self._searched: set[str] = set()
        self._followed = 0
        self._conditionals: dict[Density, UnitConditional] = {}
        self._lines: Lines | None = None

    def pooled(self, history: History) -> Pooled | None:
        """Return the pool of the usable fits, or None if there is nothing to pool.

        With no usable fit, it holds the last unusable fit to all the data, whose scores are shown but never trusted.
        """
        fits = history.fits or [fit for fit in history.unusable if fit.state.fold.whole][-1:]
        if not fits:
            return None
        if self._pooled is None or self._pooled.fits != fits:
            self._pooled = Pooled(fits)
        return self._pooled

    def calibrate(self, history: History, candidates: Sequence[Candidate], draws: int) -> None:
        """Give the pool control variates, chosen for these candidates, unless it has been calibrated already."""
        pooled = self.pooled(history)
        if pooled and not pooled.calibrated:
            self._pooled = pooled.with_controls(candidates[:: max(1, len(candidates) // _CONSIDERED)], draws)

    def conditional(
        self, problem: Problem, candidate: Candidate, history: History, hard: Sequence[int]
    ) -> UnitConditional:
        """Return the conditional with which to leave out some hard units, under a candidate's density.

        It integrates out the Gaussian part, or else the units' own parameters.
        """
        density = candidate.density
        if density not in self._conditionals:
            self._conditionals[density] = _first_conditional(problem, candidate, history.fits[0].draws, hard)
        if isinstance(last := self._conditionals[density], OwnParameters):
            self._conditionals[density] = last.serving(hard)
        return self._conditionals[density]

    def lines(self, problem: Problem, history: History) -> Lines | None:
        """Return the :class:`Lines` through the current prior's first fit, if this is a check and the block has one."""
        fits = history.anchors_at(problem.current) if problem.current and problem.goal.compares_with_current else []
        if fits and self._lines is None:
            self._lines = Lines(fits[0])
        return self._lines

    def release(self) -> None:
        """Free the memory of all that can be computed again."""
        for fit in self._pooled.fits if self._pooled else []:
            fit.forget()
        self._pooled, self._conditionals, self._lines = None, {}, None

    def seek_modes(self, problem: Problem, history: History, candidates: Sequence[Candidate], count: int) -> bool:
        """Search for modes that no chain has visited, add them to ``modes``, and return whether any was found.

        The search runs under ``count`` candidates spread over the list, and under one of each density, up to a limit.
        It also starts from where unusable chains ended, since those may have been in another mode.
        """
        ends = [end for fit in history.unusable[self._followed :] for end in fit.arrays["points"][:, -1]]
        spread = [candidates[i] for i in np.linspace(0, len(candidates) - 1, count).round().astype(int)]
        by_density = list({c.density: c for c in candidates}.values())[: policy.SEARCHED_AFTER_A_FIND]
        new = [c for c in dict.fromkeys(spread + by_density) if ends or c.key not in self._searched]
        if not new or not history.fits:
            return False
        pooled = self.pooled(history)
        assert pooled is not None
        with building():
            models = {c: problem.space.model(c) for c in new}
        rng = np.random.default_rng(problem.settings.stream(Stream.MODES, len(self._searched), len(history.tried)))
        found = find_modes(
            pooled, models, np.reshape(ends[-_CHAIN_ENDS:], (-1, pooled.density.layout.size)), self.modes, rng
        )
        self.modes = [*self.modes, *found]
        self._searched |= {c.key for c in new}
        self._followed = len(history.unusable)
        return bool(found)


def _first_conditional(
    problem: Problem, candidate: Candidate, draws: np.ndarray, hard: Sequence[int]
) -> UnitConditional:
    """Choose and build what is integrated out for the hard units of one density.

    It is the Gaussian part, if there is one, unless most of the hard units have parameters of their own outside it.
    """
    gaussian = None
    with contextlib.suppress(NotLatentError):
        gaussian = GaussianPart(problem, [candidate])
    if gaussian and 2 * len(gaussian.outer) < problem.observations.count:
        return gaussian
    own = OwnParameters(Reach(candidate, draws), hard, thorough=not problem.goal.has_threshold)
    serves_most = 2 * len(set(hard) & set(own.units)) > len(hard)
    if gaussian and not (serves_most and np.isin(np.concatenate(own.blocks), gaussian.outer).any()):
        return gaussian
    return own
