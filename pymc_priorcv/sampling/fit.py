"""One fit, checked and mirrored, ready to be pooled."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from .. import policy
from ..model import probing
from ..model.candidate import Candidate
from ..model.density.joint import FLOOR, chunks
from ..model.folds import WHOLE, Fold
from ..model.graph.digests import digest
from ..numerics import bridge, exploration, tails
from ..numerics.folds.splits import Splits
from ..numerics.pooling import antithetic_share
from ..status import Reason, Status
from .job import Arrays

#: The log priors of this many candidates are kept.
_REMEMBERED = 140
#: In nats. A scout whose likelihood is this far below its draw's, even without its worst unit, is dropped.
_HOPELESS = 40


@dataclass(frozen=True, eq=False)
class State:
    """A posterior: a candidate's, on a fold's training data."""

    candidate: Candidate
    fold: Fold = WHOLE

    def __eq__(self, other: object) -> bool:
        return isinstance(other, State) and (self.candidate.key, self.fold) == (other.candidate.key, other.fold)

    def __hash__(self) -> int:
        return hash((self.candidate.key, self.fold))


@dataclass(frozen=True)
class Scouts:
    """Points where no chain has been. Add a candidate's log prior to ``log_base`` to get their log weights.

    ``worst`` is the lowest log-likelihood of any unit at each.
    """

    points: np.ndarray
    log_base: np.ndarray
    worst: np.ndarray

    @classmethod
    def at(cls, candidate: Candidate, points: np.ndarray, log_volume: np.ndarray) -> "Scouts":
        """An impossible unit counts as ``FLOOR``, so that leaving it out restores the point."""
        total, worst = np.zeros((2, len(points)))
        for part in chunks(len(points), candidate.density.observations.layout.size):
            values = probing.unit_terms(candidate, points[part])
            values = np.where(np.isfinite(values), values, FLOOR)
            total[part], worst[part] = probing.summed(candidate, points[part], values), values.min(1)
        return cls(points, total + log_volume, worst)


class Fit:
    """The draws of one state.

    ``points`` holds the draws and their mirror images, ``mass`` each one's share of its draw, and
    ``origin`` that draw's number. ``room`` is how many log-likelihood values it may keep.
    """

    def __init__(self, state: State, arrays: Arrays, room: int) -> None:
        self.state, self.arrays = state, arrays
        self.density, self.theta = state.candidate.density, state.candidate.theta
        self.chains, self.length, size = arrays["points"].shape
        self.count = self.chains * self.length
        units = self.density.observations.count
        #: Bounds on each unit's log-likelihood over the points.
        self.low, self.high = np.full(units, np.inf), np.full(units, -np.inf)
        self.has_edge = False
        keep = 2 * self.count * units <= room
        parts = zip(*self._mirrored(arrays["points"].reshape(-1, size), keep))
        self.points, self.mass, self.origin, self.total, level, values = map(np.concatenate, parts)
        self._cache = values if keep else None
        self._priors: dict[str, np.ndarray] = {}
        self._dropped: dict[Fold, np.ndarray] = {}
        self._ratios: dict[Splits, list[tuple[slice, np.ndarray]]] = {}

        self.finite = bool(np.isfinite(self.total).all() and np.isfinite(level).all())
        watched = np.concatenate([arrays["points"], level.reshape(self.chains, self.length, 1)], axis=2)
        if not state.fold.whole:
            # The direction that leaving out frees can be stuck while every parameter mixes along others.
            watched = np.dstack([watched, self._dropped_at_draws().reshape(self.chains, self.length)])
        self.rhat, self.ess = tails.convergence(watched) if self.finite else (np.inf, 0.0)
        self.divergences = int(arrays["diverging"].sum())
        #: The draws, their log posterior, and each parameter's standard deviation.
        self.draws, self.level = arrays["points"].reshape(-1, size), level
        self.spread = np.maximum(self.draws.std(0), 0.4 * self.density.discrete)
        self.box = exploration.box(self.points, self.density.discrete)

    def _dropped_at_draws(self) -> np.ndarray:
        draws = self.arrays["points"].reshape(self.count, -1)
        parts = chunks(self.count, self.density.observations.layout.size)
        return np.concatenate([probing.dropped(self.state.candidate, draws[p], [self.state.fold])[0] for p in parts])

    def _mirrored(self, draws: np.ndarray, keep: bool) -> Iterator[tuple[np.ndarray, ...]]:
        """For each chunk of draws: points, masses, origins, total log-likelihoods, the draws' log posterior, and
        with ``keep`` each unit's log-likelihood. Images are made only where a pilot shows that they carry weight."""
        center, pilot = draws.mean(0), draws[:: max(1, self.count // 64)]
        useful = self.density.smooth and self._weigh(pilot, 2 * center - pilot)[1][len(pilot) :].mean() > 0.1
        for part in chunks(self.count, 2 * self.density.observations.layout.size):
            own = draws[part]
            points, mass, values, total, level = self._weigh(own, 2 * center - own if useful else own[:0])
            used = mass > 0
            values = values if used.all() else values[used]
            self.low, self.high = np.minimum(self.low, values.min(0)), np.maximum(self.high, values.max(0))
            origin = np.resize(np.arange(part.start, part.stop), len(points))
            yield points[used], mass[used], origin[used], total[used], level, values if keep else np.zeros(0)

    def _weigh(self, draws: np.ndarray, images: np.ndarray) -> tuple[np.ndarray, ...]:
        """Draws then images: the points, their masses, log-likelihoods and total, and the draws' log posterior."""
        points, state, count = np.r_[draws, images], self.state, len(draws)
        values = probing.unit_terms(state.candidate, points)
        prior = probing.log_priors([state.candidate], points)[0]
        with np.errstate(invalid="ignore"):
            total = probing.summed(state.candidate, points, values)
            level = prior + total
            if not state.fold.whole:
                level -= (1 - state.fold.weight) * probing.dropped(state.candidate, points, [state.fold], values)[0]
            level[~np.isfinite(level)] = -np.inf
            if not len(images):
                return points, np.ones(count), values, total, level
            share = antithetic_share(level[:count], level[count:])
        self.has_edge |= bool(np.isinf(level[count:]).any())
        return points, np.r_[1 - share, share], values, total, level[:count]

    @property
    def divergent(self) -> bool:
        return self.divergences > policy.DIVERGENT_LIMIT * self.count

    @property
    def mixes_slowly(self) -> bool:
        """Whether its only fault is one that longer chains may mend."""
        return self.fault is not None and self.fault.reason in (Reason.CHAINS_DISAGREE, Reason.MIXES_SLOWLY)

    @cached_property
    def fault(self) -> Status:
        """Why the fit cannot be used."""
        if not self.finite:
            return Reason.NOT_FINITE()
        recorded = self.arrays["lp"].ravel() if "lp" in self.arrays else self.level
        if not np.std(self.level - recorded) < 1e-3 + 1e-6 * np.abs(self.level).max():
            return Reason.WRONG_DENSITY()
        if self.divergent:
            return Reason.DIVERGED(self.divergences / self.count)
        # In short runs R-hat exceeds the limit by chance alone.
        if self.rhat > max(policy.RHAT_LIMIT, 1 + 25 / self.length):
            return Reason.CHAINS_DISAGREE(self.rhat)
        if self.ess < min(policy.FEWEST_EFFECTIVE, self.count / 25):
            return Reason.MIXES_SLOWLY(self.ess)
        return None

    @property
    def cached(self) -> int:
        return 0 if self._cache is None else self._cache.size

    def forget(self) -> None:
        self._cache, self._priors, self._ratios = None, {}, {}

    def log_prior(self, candidates: Sequence[Candidate]) -> np.ndarray:
        """(candidates, points). The first few candidates asked for are remembered."""
        new = [c for c in candidates if c.key not in self._priors]
        found = self._priors | dict(zip((c.key for c in new), probing.log_priors(new, self.points)))
        if len(found) <= _REMEMBERED:
            self._priors = found
        return np.array([found[c.key] for c in candidates]).reshape(len(candidates), len(self.points))

    def batches(self) -> np.ndarray:
        """Each draw's batch: a stretch of one chain, long beside the autocorrelation time."""
        longest = max(100, 5 * self.count / max(self.ess, 1))
        each = int(np.clip(self.length // longest, -(-8 // self.chains), 10))
        return (np.arange(self.chains)[:, None] * each + np.arange(self.length) * each // self.length).ravel()

    def stream(self, offset: int) -> Iterator[tuple[slice, np.ndarray]]:
        """The log-likelihood of the points, in chunks, with their places in a pool."""
        for part in chunks(len(self.points), self.density.observations.layout.size):
            values = (
                self._cache[part]
                if self._cache is not None
                else probing.unit_terms(self.state.candidate, self.points[part])
            )
            yield slice(part.start + offset, part.stop + offset), values

    def dropped(self, folds: Sequence[Fold]) -> np.ndarray:
        """(folds, points): the log-likelihood of what each fold drops."""
        if self._cache is not None and all(fold.unit is not None for fold in folds):
            return self._cache[:, [fold.dropped[0] for fold in folds]].T
        if new := [fold for fold in folds if fold not in self._dropped]:
            parts = [probing.dropped(self.state.candidate, self.points[p], new, known) for p, known in self._known(0)]
            self._dropped.update(zip(new, np.concatenate(parts, axis=1)))
        return np.array([self._dropped[fold] for fold in folds]).reshape(len(folds), len(self.points))

    def _known(self, width: int) -> Iterator[tuple[slice, np.ndarray | None]]:
        """Chunks of the points, with their log-likelihood if it was kept."""
        for part in chunks(len(self.points), max(width, self.density.observations.layout.size)):
            yield part, None if self._cache is None else self._cache[part]

    def ratios(self, splits: Splits) -> Iterable[tuple[slice, np.ndarray]]:
        """Chunks of the points, with their ``Splits.log_ratios``. A joint term's are slow to compute, and so kept."""
        if splits in self._ratios:
            return self._ratios[splits]
        candidate = self.state.candidate
        parts = ((p, probing.log_ratios(candidate, self.points[p], splits, x)) for p, x in self._known(splits.width))
        if self.density.factorised or self._cache is None or splits.width > 2 * len(self.low):
            return parts
        return self._ratios.setdefault(splits, list(parts))

    def _rng(self) -> np.random.Generator:
        """A generator that the draws decide, so that what is derived from a fit needs no seed of its own."""
        return np.random.default_rng(int(digest(self.draws[:8]), 16))

    @cached_property
    def rough_log_z(self) -> float:
        """The log normalising constant, were the posterior normal."""
        size, spread = len(self.spread), self.spread.clip(1e-300)
        volume = np.log(spread).sum() + size * np.log(2 * np.pi * np.exp(1)) / 2
        if self.count > 5 * size:
            white = (self.draws - self.draws.mean(0))[:, ~self.density.discrete] / spread[~self.density.discrete]
            volume += np.log(np.linalg.eigvalsh(white.T @ white / self.count).clip(1e-12)).sum() / 2
        return float(self.level.mean() + volume)

    @cached_property
    def log_evidence(self) -> tuple[float, float]:
        """The log normalising constant of an anchor, and its standard error."""
        level = partial(probing.log_posterior, self.state.candidate)
        return bridge.log_evidence(self.arrays["points"], level, self.density.discrete, self._rng())

    @cached_property
    def scouts(self) -> Scouts:
        """The draws, stretched beyond their range. Their weights are relative to its normalising constant."""
        axes, candidate = np.flatnonzero(~self.density.periodic), self.state.candidate
        if not len(axes):
            return Scouts(self.draws[:0], np.zeros(0), np.zeros(0))
        count = int(np.clip(40 * len(axes), 400, 3000))
        points, source, log_volume = exploration.stretch(self.draws, axes, self.density.discrete, count, self._rng())
        new = ~self.holds(points)
        found = Scouts.at(candidate, points[new], log_volume[new] - self.level[source[new]])
        prior = probing.log_priors([candidate], self.draws[source[new]])[0]
        if self.state.fold.by_observation:
            freed = -probing.dropped(candidate, found.points, [self.state.fold])[0]
        else:
            freed = self.high.max() - found.worst
        kept = found.log_base + prior + freed > -_HOPELESS
        return Scouts(found.points[kept], found.log_base[kept], found.worst[kept])

    def holds(self, points: np.ndarray) -> np.ndarray:
        """Whether each point is within the range of this fit's."""
        return np.asarray(((points >= self.box[0]) & (points <= self.box[1])).all(1))

    @cached_property
    def likelihood_score(self) -> np.ndarray:
        return self.density.likelihood_score(self.points, self.theta)

    @cached_property
    def tracked(self) -> np.ndarray:
        return self.density.tracked(self.points, self.theta)
