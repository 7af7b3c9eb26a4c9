"""Recognise the fits of a checkpoint, by the log-density that each recorded at its own draws.

A run numbers its fits. Under the same plan, a resumed run asks for the same posteriors under the same numbers, and
finds them. Where it asks for another, as a later release may, it takes in all the further fits that it recognises.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from pymc_priorcv.model.candidate import Candidate
from pymc_priorcv.model.folds import WHOLE, Fold
from pymc_priorcv.numerics.folds.splits import Splits

from .checkpoint import Checkpoint
from .fit import State, is_same_density
from .job import Arrays
from .requests import Request

#: A fit is recognised by about so many of its draws.
_DRAWS = 50
_NAME = re.compile(r"(?P<number>\d+)-\w+-(?P<fold>\w+-[\d.]+(e-\d+)?)-(?P<care>\d+)(-\d+)?")


def file_name(number: int, request: Request) -> str:
    """Return a fit's name in a checkpoint, from its number, its fold, its care and any thinning."""
    name = f"{number}-fit-{request.state.fold.name}-{request.care}"
    return f"{name}-{request.thin}" if request.thin > 1 else name


@dataclass(frozen=True, eq=False)
class Stored:
    """What a file's name says of its fit, and a few of its draws with their recorded log-density."""

    name: str
    number: int
    fold: str
    care: int
    points: np.ndarray
    lp: np.ndarray

    def misfit(self, state: State) -> float:
        """Return the mean distance in nats between a state's log-density and the recorded one.

        It is infinite if the fit is of another posterior.
        """
        if state.fold.name != self.fold or state.candidate.density.layout.size != self.points.shape[1]:
            return np.inf
        _, level = state.evaluate(self.points)
        return float(np.abs(level - self.lp).mean()) if is_same_density(level, self.lp) else np.inf


class Resumption:
    """Matches the fits in a checkpoint with the posteriors that a resumed run asks for.

    A file that is taken in waits until its candidate is known, as those of a search are only later.
    """

    def __init__(self, checkpoint: Checkpoint | None) -> None:
        self._checkpoint = checkpoint
        self._ahead = sorted(_stored_fits(checkpoint), key=lambda fit: (fit.number, fit.name)) if checkpoint else []
        self._waiting: list[Stored] = []

    def replayed(self, first: int, requests: Sequence[Request]) -> dict[int, str] | None:
        """Return the names of the files that hold these requests, by place among the requests.

        The requests are numbered from ``first``. Return None if the checkpoint has other fits under those numbers.
        """
        due = [fit for fit in self._ahead if first <= fit.number < first + len(requests)]
        if any(np.isinf(fit.misfit(requests[fit.number - first].state)) for fit in due):
            return None
        self._ahead = [fit for fit in self._ahead if fit not in due]
        return {fit.number - first: fit.name for fit in due}

    def take_in(self) -> int:
        """Let all the further files wait to be :meth:`restored`, and give the highest of their numbers."""
        self._waiting, self._ahead = self._ahead, []
        return self._waiting[-1].number

    def restored(self, candidates: Iterable[Candidate], splits: Splits | None) -> Iterator[tuple[State, int, Arrays]]:
        """Yield the state, care and arrays of each waiting fit that belongs to one of these candidates."""
        folds = _folds_named({fit.fold for fit in self._waiting}, splits)
        for fit in [fit for fit in self._waiting if fit.fold in folds]:
            assert self._checkpoint is not None
            state = min((State(candidate, folds[fit.fold]) for candidate in candidates), key=fit.misfit, default=None)
            if state and np.isfinite(fit.misfit(state)) and (arrays := self._checkpoint.get(fit.name)):
                self._waiting.remove(fit)
                yield state, fit.care, arrays


def _stored_fits(checkpoint: Checkpoint) -> Iterator[Stored]:
    """Yield a short record of each fit in the checkpoint. A damaged file is passed over."""
    for name in checkpoint.names():
        if (parts := _NAME.fullmatch(name)) and (arrays := checkpoint.get(name)):
            points, lp = np.concatenate(arrays["points"]), arrays["lp"].ravel()
            kept = np.linspace(0, len(lp) - 1, _DRAWS).astype(int)
            yield Stored(name, int(parts["number"]), parts["fold"], int(parts["care"]), points[kept], lp[kept])


def _folds_named(names: set[str], splits: Splits | None) -> dict[str, Fold]:
    """Return folds by their ``Fold.name``, including all of ``names`` that can be recognised.

    A fold of ``cv`` is named by a digest, and so is sought among the splits.
    """
    folds = {WHOLE.name: WHOLE}
    for name in names:
        dropped, _, weight = name.partition("-")
        if dropped.isdigit():
            folds[name] = Fold.without(int(dropped), float(weight))
    for column in range(splits.width if splits else 0):
        if names <= folds.keys():
            break
        assert splits is not None
        fold = Fold.of_column(splits, column)
        folds[fold.name] = fold
    return folds
