"""Take over the fits of a checkpoint that was written under another plan, as another release's may be.

A run numbers its fits, and names each file by that number and the posterior. Under the same plan, a resumed run asks
for the same names, and finds them. Where it asks for another, all the further files of that *series* are taken over,
and its own fits begin the next series. So a later run parts at the same place, and then finds its names again.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from ..model.candidate import Candidate
from ..model.folds import WHOLE, Fold
from ..numerics.folds.splits import Splits
from .checkpoint import Checkpoint
from .fit import State
from .job import Arrays

#: A series spans this many numbers, which is more fits than any run makes.
_SERIES = 1_000_000
_NAME = re.compile(r"(?P<number>\d+)-(?P<key>\w+)-(?P<dropped>\w+)-(?P<weight>[\d.]+(e-\d+)?)-(?P<care>\d+)(-\d+)?")


def file_name(number: int, state: State, care: int, thin: int) -> str:
    name = f"{number}-{state.candidate.key}-{state.fold.name}-{care}"
    return f"{name}-{thin}" if thin > 1 else name


@dataclass(frozen=True)
class Restored:
    state: State
    care: int
    arrays: Arrays


class Resumption:
    """A file that is taken over waits until its candidate is known, as those of a search are only later."""

    def __init__(self, checkpoint: Checkpoint | None) -> None:
        self._checkpoint = checkpoint
        names = [match for name in (checkpoint.names() if checkpoint else []) if (match := _NAME.fullmatch(name))]
        self._stored = sorted(names, key=lambda name: (int(name["number"]), name.string))
        self._waiting: list[re.Match] = []

    def part_at(self, first: int, planned: Sequence[str]) -> int | None:
        """If the files from number ``first`` on are not the ``planned`` ones: the number after which to go on."""
        series_end = (first // _SERIES + 1) * _SERIES
        further = [name for name in self._stored if first <= int(name["number"]) < series_end]
        due = [name.string for name in further if int(name["number"]) < first + len(planned)]
        if set(due) <= set(planned):
            return None
        self._waiting += further
        return series_end

    def restored(self, candidates: Mapping[str, Candidate], splits: Splits | None) -> Iterator[Restored]:
        """The waiting fits of these candidates, which are given by key. A damaged file is passed over."""
        ready = [name for name in self._waiting if name["key"] in candidates]
        self._waiting = [name for name in self._waiting if name["key"] not in candidates]
        folds = _folds_named({f"{name['dropped']}-{name['weight']}" for name in ready}, splits)
        for name in ready:
            assert self._checkpoint is not None
            fold, arrays = folds.get(f"{name['dropped']}-{name['weight']}"), self._checkpoint.get(name.string)
            if fold and arrays:
                yield Restored(State(candidates[name["key"]], fold), int(name["care"]), arrays)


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
