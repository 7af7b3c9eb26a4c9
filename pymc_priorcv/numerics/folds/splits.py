"""Which observations each fold trains on, and which it tests."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from scipy import sparse


@dataclass(frozen=True, eq=False)
class Splits:
    """``trained`` is a (folds, observations) mask. A *test* is an observation in ``tested``, with its ``fold_of``."""

    trained: np.ndarray
    fold_of: np.ndarray = field(default_factory=lambda: np.zeros(0, int))
    tested: np.ndarray = field(default_factory=lambda: np.zeros(0, int))

    @property
    def count(self) -> int:
        return len(self.trained)

    @property
    def width(self) -> int:
        """The number of posteriors that a score rests on: each fold's, and each with one test point more."""
        return self.count + len(self.tested)

    @property
    def owners(self) -> np.ndarray:
        """(width,): the fold of each of those posteriors."""
        return np.r_[: self.count, self.fold_of]

    @cached_property
    def nested(self) -> bool:
        """Whether each fold trains on all that the one before it does, as forecasts do."""
        return self.count > 1 and not (self.trained[:-1] & ~self.trained[1:]).any()

    @cached_property
    def _steps(self) -> sparse.csr_array:
        return sparse.csr_array(np.diff((~self.trained).view(np.int8), axis=0, prepend=np.int8(0)))

    def dropped(self, terms: np.ndarray) -> np.ndarray:
        """(rows, folds): the sums of finite (rows, observations) terms outside each training set."""
        return np.cumsum(self._steps @ terms.T, axis=0).T

    def log_ratios(self, dropped: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        """(rows, width): the log ratio of each of those posteriors to that of all the data."""
        return np.concatenate([-dropped, predicted - dropped[:, self.fold_of]], axis=1)

    def losses(self, log_means: np.ndarray) -> np.ndarray:
        """(rows, tests), from the logs of those ratios' posterior means."""
        return log_means[:, self.fold_of] - log_means[:, self.count :]

    @cached_property
    def multiples(self) -> np.ndarray:
        """(width,): how often each of those logs enters the total loss."""
        return np.r_[np.bincount(self.fold_of, minlength=self.count), -np.ones(len(self.tested))]

    def runs(self, most: int) -> list["Run"]:
        """Stretches of nested folds that each add or test at most so many observations, or else single folds."""
        runs, first = [], 0
        order = np.argsort(self.fold_of, kind="stable")
        tests = np.split(order, np.searchsorted(self.fold_of[order], np.arange(1, self.count)))
        while first < self.count:
            involved, last = np.zeros(self.trained.shape[1], bool), first
            for fold in range(first, self.count if self.nested else first + 1):
                wider = involved | (self.trained[fold] & ~self.trained[first])
                wider[self.tested[tests[fold]]] = True
                if fold > first and wider.sum() > most:
                    break
                involved, last = wider, fold + 1
            own, index = np.concatenate(tests[first:last]), np.flatnonzero(involved)
            part = Splits(
                self.trained[first:last, index], self.fold_of[own] - first, index.searchsorted(self.tested[own])
            )
            runs.append(Run(slice(first, last), own, index, part))
            first = last
        return runs


@dataclass(frozen=True)
class Run:
    """Some folds and their tests. ``part`` states them on the observations in ``involved`` alone."""

    folds: slice
    tests: np.ndarray
    involved: np.ndarray
    part: Splits
