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
        """The mean distance in nats between the state's log-density and the record, or infinity if it is another's."""
        if state.fold.name != self.fold or state.candidate.density.layout.size != self.points.shape[1]:
            return np.inf
        _, level = state.evaluate(self.points)
        return float(np.abs(level - self.lp).mean()) if is_same_density(level, self.lp) else np.inf


class Resumption:
    """A file that is taken in waits until its candidate is known, as those of a search are only later."""

    def __init__(self, checkpoint: Checkpoint | None) -> None:
        self._checkpoint = checkpoint
        self._ahead = sorted(_stored_fits(checkpoint), key=lambda fit: (fit.number, fit.name)) if checkpoint else []
        self._waiting: list[Stored] = []

    def replayed(self, first: int, requests: Sequence[Request]) -> dict[int, str] | None:
        """By place among the requests, the files that hold them. None if the checkpoint has others at their numbers."""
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
        """Each waiting fit of one of these candidates: its posterior, its care and its arrays."""
        folds = _folds_named({fit.fold for fit in self._waiting}, splits)
        for fit in [fit for fit in self._waiting if fit.fold in folds]:
            assert self._checkpoint is not None
            state = min((State(candidate, folds[fit.fold]) for candidate in candidates), key=fit.misfit, default=None)
            if state and np.isfinite(fit.misfit(state)) and (arrays := self._checkpoint.get(fit.name)):
                self._waiting.remove(fit)
                yield state, fit.care, arrays


def _stored_fits(checkpoint: Checkpoint) -> Iterator[Stored]:
    """A damaged file is passed over."""
    for name in checkpoint.names():
        if (parts := _NAME.fullmatch(name)) and (arrays := checkpoint.get(name)):
            points, lp = np.concatenate(arrays["points"]), arrays["lp"].ravel()
            kept = np.linspace(0, len(lp) - 1, _DRAWS).astype(int)
            yield Stored(name, int(parts["number"]), parts["fold"], int(parts["care"]), points[kept], lp[kept])


def _folds_named(names: set[str], splits: Splits | None) -> dict[str, Fold]:
    """The inverse of ``Fold.name``. A fold of ``cv`` is named by a digest, and so is sought among the splits."""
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
