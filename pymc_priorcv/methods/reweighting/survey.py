"""All that is derived from one block's fits. Each step gives a new survey, and changes none."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ... import policy
from ...criteria import GENERALIZATION
from ...model.candidate import Candidate
from ...model.graph.program import building
from ...problem import Problem
from ...sampling.history import History
from ...scoring.scores import Error, summaries
from ...status import Status
from .estimates import Estimates
from .generalization import held_out_loss
from .modes import Mode, find_modes
from .pooled import Pooled
from .scoring import Score, score_chunk, unserved

#: Candidates are scored in chunks of at least this many, so that few passes over the data are made,
#: and otherwise of these many values per unit and per point.
_TALL, _BY_UNIT, _BY_POINT = 104, 11_000_000, 6_000_000
#: Control variates are chosen among this many candidates, and climbs start from this many ends of bad chains.
_CALIBRATED, _STRAYS = 64, 16


@dataclass(frozen=True)
class Survey:
    """``reference`` has the log weights at which tails are smoothed. ``followed`` counts the bad fits climbed from."""

    history: History = field(default_factory=History)
    pooling: Pooled | None = None
    reference: np.ndarray | None = None
    modes: tuple[Mode, ...] = ()
    searched: frozenset[str] = frozenset()
    followed: int = 0

    @property
    def pooled(self) -> Pooled:
        assert self.pooling is not None
        return self.pooling

    def after(self, history: History) -> "Survey":
        """With the usable fits pooled. Failing those, a bad one, whose scores are shown but never trusted."""
        fits = history.fits or [fit for fit in history.unusable if fit.state.fold.whole][-1:]
        if not fits or (self.pooling and self.pooling.fits == fits):
            return replace(self, history=history)
        return replace(self, history=history, pooling=Pooled(fits), reference=None)

    def with_modes(self, problem: Problem, working: Sequence[Candidate], count: int) -> "Survey":
        """Search under candidates spread over the grid, one of each family, and from where bad chains ended."""
        strays = [end for fit in self.history.unusable[self.followed :] for end in fit.arrays["points"][:, -1]]
        spread = [working[i] for i in np.linspace(0, len(working) - 1, count).round().astype(int)]
        families = list({c.density: c for c in working}.values())[: policy.SEARCHED_AFTER_A_FIND]
        new = [c for c in dict.fromkeys(spread + families) if strays or c.key not in self.searched]
        if not new or not self.history.fits:
            return self
        with building():
            models = [(c, problem.space.model(c)) for c in new]
        rng = np.random.default_rng(problem.settings.stream(1, len(self.searched), len(self.history.tried)))
        with np.errstate(all="ignore"):
            modes = find_modes(
                self.pooled, models, np.reshape(strays[-_STRAYS:], (-1, new[0].density.layout.size)), rng
            )
        searched = self.searched | {c.key for c in new}
        return replace(self, modes=(*self.modes, *modes), searched=searched, followed=len(self.history.unusable))

    def score(
        self, problem: Problem, candidates: Sequence[Candidate], block: str, obstacle: Status
    ) -> tuple["Survey", list[Score]]:
        """The scores, and the survey with the calibration and the reference that they used."""
        if self.pooling is None:
            error = Error(block, np.full(1, np.nan))
            return self, [Score(c, error, obstacle or unserved(self.history, c)) for c in candidates]
        pooled, reference, scores = self._calibrated(problem, candidates), self.reference, []
        step = _chunk(problem, pooled)
        for first in range(0, len(candidates), step):
            with np.errstate(all="ignore"):
                estimates = Estimates(problem, pooled, candidates[first : first + step], self.modes, reference)
                scores += score_chunk(estimates, self.history, block)
            reference = estimates.reference
        return replace(self, pooling=pooled, reference=reference), scores

    def tested(self, problem: Problem, working: Sequence[Candidate], scores: list[Score]) -> list[Score]:
        """The scores with their loss on held-out data. Unless that is the target, no plan needed it before."""
        if problem.tests is None or problem.settings.target is GENERALIZATION or self.pooling is None:
            return scores
        pooled, tests, result = self._calibrated(problem, working), problem.tests(working[0]), []
        for first in range(0, len(scores), _chunk(problem, pooled)):
            chunk = scores[first : first + _chunk(problem, pooled)]
            with np.errstate(all="ignore"):
                losses, _, impossible = held_out_loss(pooled, pooled.weights([s.candidate for s in chunk])[0], tests)
            for score, total in zip(chunk, losses.sum(1)):
                result.append(replace(score, totals={**score.totals, GENERALIZATION: total}, impossible=impossible))
        return result

    def estimated(self, problem: Problem, working: Sequence[Candidate], scores: list[Score]) -> list[Score]:
        """The scores with summaries of the quantities, for the candidates whose own posterior is served."""
        if not (problem.quantities and problem.quantities.owners) or self.pooling is None:
            return scores
        pooled, found = self._calibrated(problem, working), dict[Candidate, np.ndarray]()
        served, step = [s.candidate for s in scores if s.covered], _chunk(problem, pooled)

        def errors(influence: np.ndarray, _: np.ndarray) -> np.ndarray:
            return np.linalg.norm(pooled.pool.errors(influence), axis=1)

        for chunk in (served[first : first + step] for first in range(0, len(served), step)):
            with np.errstate(all="ignore"):
                found |= dict(zip(chunk, summaries(problem, chunk, pooled.points, pooled.weights(chunk)[0], errors)))
        return [replace(score, summary=found.get(score.candidate)) for score in scores]

    def _calibrated(self, problem: Problem, candidates: Sequence[Candidate]) -> Pooled:
        return self.pooled.calibrated(
            candidates[:: max(1, len(candidates) // _CALIBRATED)], problem.settings.total_draws
        )


def _chunk(problem: Problem, pooled: Pooled) -> int:
    width = len(pooled.low) + (problem.splits.width * len(pooled.fits) if problem.scheme else 0)
    return max(1, min(_BY_UNIT // width, max(_TALL, _BY_POINT // len(pooled.points))))
