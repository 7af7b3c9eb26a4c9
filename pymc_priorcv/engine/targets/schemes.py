"""Turn ``cv=`` into folds of the observations."""

import numbers
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import singledispatch
from typing import Any

import numpy as np
import pandas as pd

from pymc_priorcv.core import policy
from pymc_priorcv.core.errors import listing
from pymc_priorcv.model.density.observations import Observations
from pymc_priorcv.model.graph.layout import join
from pymc_priorcv.model.space import Space
from pymc_priorcv.numerics.folds.splits import Splits

from .forecasts import Future
from .lags import check_lags
from .leaks import check_direction, check_latent_series, check_unscored
from .splitters import is_splitter, seeded
from .times import UnclearTimeError, contradicted, timeline

_FORMS = "a number of folds, a splitter, pairs of (train, test) indices, or pcv.future(...)"

#: One fold: (observations,) masks of what it trains on, and what it tests.
Masks = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True, eq=False)
class Scheme:
    """The folds, with each tested observation's cluster for the data error. Forecasts also have its time."""

    splits: Splits
    clusters: np.ndarray
    times: np.ndarray | None = None
    future: Future | None = None
    warnings: Sequence[str] = ()
    #: For forecasts, how many time points each test looks ahead.
    ahead: np.ndarray | None = None

    @property
    def horizon(self) -> int:
        return self.future.horizon if self.future else 0


def make_scheme(cv: Any, space: Space, seed: int) -> Scheme:
    """Turn ``cv`` into folds, and raise, before any work, if they cannot be scored.

    ``seed`` is for a splitter that has none.
    """
    observations = space.observations
    if observations.count < 2:
        raise ValueError(f"cv needs several observations, and {listing(observations.labels)} is one joint term.")
    with seeded(cv, seed) as stand_in:
        return scheme_of(stand_in, space)


@singledispatch
def scheme_of(cv: Any, space: Space) -> Scheme:
    """Return the folds that ``cv`` describes.

    Each kind of fold is registered here by the type of ``cv``. This default handles splitters, and pairs of indices.
    """
    scheme = from_masks(_checked(_pairs(cv, space), space.observations), space)
    rows = np.arange(space.observations.layout.size)
    origins = {int(rows[trained].max()) for trained in scheme.splits.trained}
    if len(origins) > 1 and _looks_ahead(scheme.splits, rows):
        _check_rows_are_times(scheme.splits, space, by_splitter=is_splitter(cv))
    return scheme


def _looks_ahead(splits: Splits, order: np.ndarray) -> bool:
    """Whether every test comes after all that its fold trains on, by this (observations,) order."""
    last_trained = np.array([order[trained].max() for trained in splits.trained])
    return bool((order[splits.tested] > last_trained[splits.fold_of]).all())


def _check_rows_are_times(splits: Splits, space: Space, by_splitter: bool) -> None:
    """Refuse folds that move forward through the rows, unless they are valid as forecasts.

    Such folds, as a ``TimeSeriesSplit``'s, are meant as forecasts, but a splitter sees only row numbers. Whoever writes
    out pairs may know more than the model says, so those are not refused merely because the order in time is unclear.
    """
    cause = "cv trains on earlier rows and tests on later ones, as for a time series"
    try:
        line = timeline(space)
    except UnclearTimeError as error:
        if by_splitter:
            raise ValueError(f"{cause}. Use pcv.future, or pairs of indices, instead. {error}") from None
        return
    if not _looks_ahead(splits, line.ranks):
        raise ValueError(
            f"{cause}, but by the model's labels some tests are no later than their training data. The rows are a "
            "panel's, or are not sorted by time. Use pcv.future(start, horizon, step), which follows the labels."
        )
    if by_splitter:
        check_unscored(space, line, int(line.ranks[splits.tested].min()))
    check_lags(splits, space, line.ranks)


def from_masks(masks: Iterable[Masks], space: Space) -> Scheme:
    """Build a scheme from each fold's training and test masks. The tests of one unit form a cluster."""
    splits = _splits(masks)
    return Scheme(splits, space.observations.unit_of[splits.tested[splits.first_tests]])


def _splits(pairs: Iterable[Masks]) -> Splits:
    """Build the splits from each fold's two masks.

    Tests are in the order of the observations, so that results line up.
    """
    trained, tested = [], []
    for train, test in pairs:
        trained.append(train)
        tested.append(np.flatnonzero(test))
        if len(trained) * len(train) > policy.MAX_FOLD_CELLS:
            raise ValueError(
                f"cv has over {len(trained) - 1:,} folds of {len(train):,} observations, and the limit on the product "
                f"is {policy.MAX_FOLD_CELLS:,}. Use fewer folds, or a larger step."
            )
    if not trained:
        raise ValueError("cv gives no folds. A generator can be used only once: make it a list.")
    fold_of, flat = np.repeat(range(len(tested)), [len(x) for x in tested]), np.concatenate(tested)
    order = np.argsort(flat, kind="stable")
    return Splits(np.array(trained), fold_of[order], flat[order])


@scheme_of.register
def _k_fold(count: numbers.Integral, space: Space) -> Scheme:
    """Split the units into ``count`` folds.

    They are dealt out in one fixed shuffled order, so that two models of the same data get the same folds.
    """
    if isinstance(count, bool):
        raise TypeError(f"cv must be {_FORMS}; got {count!r}.")
    observations, folds = space.observations, int(count)
    if not 2 <= folds <= observations.count:
        raise ValueError(f"cv={count} must lie between 2 and the number of {observations.noun}s, {observations.count}.")
    fold_of = (np.random.default_rng(0).permutation(observations.count) % folds)[observations.unit_of]
    return from_masks(((fold_of != fold, fold_of == fold) for fold in range(folds)), space)


def _pairs(cv: Any, space: Space) -> Iterable[Any]:
    """Return the (train, test) pairs of row indices: those that a splitter makes, or ``cv`` itself."""
    if isinstance(cv, str | bytes | type) or not (hasattr(cv, "split") or isinstance(cv, Iterable)):
        raise TypeError(f"cv must be {_FORMS}; got {cv!r}.")
    if not hasattr(cv, "split"):
        return cv
    observations, candidate = space.observations, space.candidates[0]
    data = candidate.variant.terms.data(candidate.hyper)
    values = join(data, 0) if sum(x.size for x in data) == observations.layout.size else None
    groups = {}
    if observations.group_of is not None:
        groups["groups"] = np.array(observations.group_names)[observations.group_of]
    # A splitter sees the observations alone, and its indices are taken back to the rows.
    rows, places = np.flatnonzero(observations.present), np.arange(observations.layout.size)[:, None]
    return ((rows[train], rows[test]) for train, test in cv.split(places, values, **groups))


def _checked(pairs: Iterable[Any], observations: Observations) -> Iterator[Masks]:
    """Check each (train, test) pair of indices or masks over the rows, and yield it as masks over the observations."""
    size, reached = observations.rows.size, np.zeros(observations.rows.size, bool)
    for number, pair in enumerate(pairs):
        sides = list(pair) if isinstance(pair, Iterable) and not isinstance(pair, str) else []
        if len(sides) != 2:
            raise TypeError(f"cv must be {_FORMS}, and its item {number} is not a pair.")
        train = _mask(sides[0], size, f"The training set of fold {number}")
        test = _mask(sides[1], size, f"The test set of fold {number}")
        if (train & test).any():
            raise ValueError(
                f"Fold {number} tests {observations.rows.labels[int((train & test).argmax())]}, which is also in its "
                "training set. Take it out of one."
            )
        reached |= train | test
        train, test = train[observations.present], test[observations.present]
        if not train.any() or not test.any():
            raise ValueError(f"Fold {number} has no {'test' if train.any() else 'training'} observations. Drop it.")
        yield train, test
    # Indices that stop at the length of the first axis were meant for whole rows of a matrix.
    shape = observations.rows.entries[0].shape
    first = shape[0] if shape else 1
    if first < size and reached.any() and not reached[first:].any():
        sizes = listing(f"{item.name}: {item.shape}" for item in observations.rows.entries)
        raise ValueError(
            f"The indices of cv reach only {first} of {size} observations ({sizes}), which they number end to end. "
            "To keep whole rows together, use groups= with a number of folds."
        )


def _mask(indices: Any, size: int, what: str) -> np.ndarray:
    """Convert indices or a mask to a mask of ``size`` entries, and raise if they are invalid.

    Errors name them ``what``.
    """
    given = np.asarray(list(indices) if isinstance(indices, set) else indices)
    if given.dtype == bool and given.size == size:
        return given.ravel()
    if given.ndim > 1 or given.dtype.kind not in "iuf" or not np.array_equal(given, np.round(given)):
        raise TypeError(f"{what} must be whole numbers, or a mask with {size} entries.")
    if (outside := given[(given < 0) | (given >= size)]).size:
        raise ValueError(f"{what} has the index {outside.flat[0]:g}. Indices are positions, from 0 to {size - 1}.")
    counts = np.bincount(given.astype(int).ravel(), minlength=size)
    if counts.max() > 1:
        raise ValueError(f"{what} has the index {counts.argmax()} more than once. List each once.")
    return counts > 0


@scheme_of.register
def _forecasts(future: Future, space: Space) -> Scheme:
    """Build a fold for each forecast origin, and refuse a model that would see data from after an origin."""
    line = timeline(space, future.time)
    ranks, labels = line.ranks, line.labels
    start = line.count_before(future.start) if isinstance(future.start, pd.Timestamp) else future.start
    if start > ranks.max() or start <= ranks.min():
        raise ValueError(
            f"future(start={future.start}) leaves nothing to {'test' if start > ranks.max() else 'train on'}. "
            f"The data have {len(labels)} time points, so start must lie between {ranks.min() + 1} and {ranks.max()}."
        )
    check_direction(space, ranks)
    warnings = [] if future.time is None else contradicted(space, ranks)
    if future.time is None:
        check_latent_series(space)
    check_unscored(space, line, start)
    origins = [
        x for x in range(start, ranks.max() + 1, future.step) if ((ranks >= x) & (ranks < x + future.horizon)).any()
    ]
    pairs = ((ranks < origin, (ranks >= origin) & (ranks < origin + future.horizon)) for origin in origins)
    splits = _splits(pairs)
    check_lags(splits, space, ranks, future.known_ahead)
    ahead = ranks[splits.tested] - np.array(origins)[splits.fold_of] + 1
    tested_ranks = ranks[splits.tested[splits.first_tests]]
    return Scheme(splits, tested_ranks, labels[tested_ranks], replace(future, start=start), warnings, ahead)
