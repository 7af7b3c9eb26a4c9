"""Which observations each fold trains on, and which it tests.

A fold's loss at a test observation y is a ratio of two expectations under the posterior of all the data.
With D the likelihood of all that the fold drops,

    -log p(y | the training set) = log E[1 / D] - log E[p(y | parameters) / D].

The two ratios inside lead to the fold's own posterior, and to that with y added. So a score rests on one
posterior for each fold, followed by one for each test: ``Splits.width`` in all.

An observation is one piece of evidence however often it is tested, so its loss is the mean over its tests.
"""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from scipy import sparse


@dataclass(frozen=True, eq=False)
class Splits:
    """The training set of each fold, and the observations that it predicts.

    A *test* is an observation that one fold predicts. Several folds may test the same observation.
    """

    #: (folds, observations): a mask of each fold's training set.
    trained: np.ndarray
    #: (tests,): the fold of each test, and its observation.
    fold_of: np.ndarray = field(default_factory=lambda: np.zeros(0, int))
    tested: np.ndarray = field(default_factory=lambda: np.zeros(0, int))

    @property
    def count(self) -> int:
        """The number of folds."""
        return len(self.trained)

    @property
    def width(self) -> int:
        """The number of posteriors that a score rests on: each fold's, and each with one test point more."""
        return self.count + len(self.tested)

    @property
    def owners(self) -> np.ndarray:
        """The fold that each of the ``width`` posteriors belongs to, as (width,)."""
        return np.concatenate([np.arange(self.count), self.fold_of])

    @cached_property
    def nested(self) -> bool:
        """Whether each fold trains on all that the one before it does, as forecasts do."""
        forgotten = self.trained[:-1] & ~self.trained[1:]
        return self.count > 1 and not forgotten.any()

    @cached_property
    def _changes(self) -> sparse.csr_array:
        """How each fold's dropped set differs from that of the fold before it, as (folds, observations).

        It is 1 where a fold drops what the one before it did not, and -1 for the reverse.
        """
        is_dropped = (~self.trained).view(np.int8)
        return sparse.csr_array(np.diff(is_dropped, axis=0, prepend=np.int8(0)))

    def dropped(self, terms: np.ndarray) -> np.ndarray:
        """Sum finite (rows, observations) terms over the observations that each fold drops, giving (rows, folds)."""
        # Neighbouring folds differ in few observations, so adding up the changes is cheap.
        return np.cumsum(self._changes @ terms.T, axis=0).T

    def log_ratios(self, dropped: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        """Return the log ratio of each of the ``width`` posteriors to that of all the data, up to a constant.

        The result is (rows, width).

        ``dropped`` is the (rows, folds) log D, and ``predicted`` the (rows, tests) log p(y | parameters).
        """
        return np.concatenate([-dropped, predicted - dropped[:, self.fold_of]], axis=1)

    @cached_property
    def first_tests(self) -> np.ndarray:
        """The index of each tested observation's first test, in the observations' order."""
        return np.unique(self.tested, return_index=True)[1]

    @cached_property
    def _averaging(self) -> sparse.csr_array:
        """The (tested observations, tests) matrix that averages over tests: 1 / m at each of an observation's m."""
        _, row, repeats = np.unique(self.tested, return_inverse=True, return_counts=True)
        return sparse.csr_array((1 / repeats[row], (row, np.arange(len(row)))))

    def losses(self, log_means: np.ndarray) -> np.ndarray:
        """Return each tested observation's loss, averaged over its tests, as (rows, tested observations).

        ``log_means`` is (rows, width): the logs of the posterior means of the ratios in :meth:`log_ratios`.
        """
        by_test = log_means[:, self.fold_of] - log_means[:, self.count :]
        return np.ascontiguousarray((self._averaging @ by_test.T).T)

    @cached_property
    def multiples(self) -> np.ndarray:
        """The coefficient in the total loss of each log mean that :meth:`losses` takes, as (width,)."""
        shares = self._averaging.sum(axis=0)
        return np.concatenate([np.bincount(self.fold_of, shares, minlength=self.count), -shares])

    def runs(self, most: int) -> list["Run"]:
        """Group the folds into consecutive runs, each of which can be predicted from a fit to its first fold.

        Nested folds share a run while they add or test at most ``most`` observations. Other folds are alone.
        """
        order = np.argsort(self.fold_of, kind="stable")
        tests_of_fold = np.split(order, np.searchsorted(self.fold_of[order], np.arange(1, self.count)))
        runs = []
        first = 0
        while first < self.count:
            stop, involved = self._longest_run(first, tests_of_fold, most)
            tests = np.concatenate(tests_of_fold[first:stop])
            part = Splits(
                trained=self.trained[first:stop, involved],
                fold_of=self.fold_of[tests] - first,
                tested=involved.searchsorted(self.tested[tests]),
            )
            runs.append(Run(slice(first, stop), tests, involved, part))
            first = stop
        return runs

    def _longest_run(self, first: int, tests_of_fold: list[np.ndarray], most: int) -> tuple[int, np.ndarray]:
        """Find the longest run that starts at fold ``first``, and adds or tests at most ``most`` observations.

        Return the index of the fold after it, and those observations. A run always holds its first fold.
        """
        involved = np.zeros(self.trained.shape[1], bool)
        involved[self.tested[tests_of_fold[first]]] = True
        stop = first + 1
        while self.nested and stop < self.count:
            wider = involved | (self.trained[stop] & ~self.trained[first])
            wider[self.tested[tests_of_fold[stop]]] = True
            if wider.sum() > most:
                break
            involved = wider
            stop += 1
        return stop, np.flatnonzero(involved)


@dataclass(frozen=True)
class Run:
    """Consecutive folds that are predicted from one fit, with their tests.

    ``part`` states them on the observations in ``involved`` alone.
    """

    folds: slice
    tests: np.ndarray
    involved: np.ndarray
    part: Splits
