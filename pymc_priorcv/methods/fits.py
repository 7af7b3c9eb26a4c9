"""One fit, checked and mirrored, ready to be pooled."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..model.candidate import Candidate
from ..model.density import chunks
from ..model.sampler import Arrays
from ..numerics import tails
from ..numerics.pooling import mirror_share

#: A fit past any of these is not used. R-hat above RHAT_NOTE only earns a note.
RHAT_LIMIT, DIVERGENT_LIMIT, FEWEST_EFFECTIVE = 1.05, 0.005, 100
RHAT_NOTE = 1.01
_REMEMBERED = 140


@dataclass(frozen=True)
class State:
    """A posterior: a candidate's, with the log-likelihood of the unit ``left_out`` multiplied by ``kept``."""

    candidate: Candidate
    left_out: int | None = None
    kept: float = 0.0

    @property
    def name(self) -> tuple[str, int | None, float]:
        return self.candidate.key, self.left_out, self.kept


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
        #: How often each unit alone made an otherwise likely point impossible.
        self.walls = np.zeros(units, dtype=int)
        self.has_edge = False
        keep = 2 * self.count * units <= room
        parts = zip(*self._mirrored(arrays["points"].reshape(-1, size), keep))
        self.points, self.mass, self.origin, self.total, level, values = map(np.concatenate, parts)
        self._cache = values if keep else None
        self._priors: dict[str, np.ndarray] = {}
        self._columns: dict[int, np.ndarray] = {}

        self.finite = bool(np.isfinite(self.total).all() and np.isfinite(level).all())
        watched = np.concatenate([arrays["points"], level.reshape(self.chains, self.length, 1)], axis=2)
        self.rhat, self.ess = tails.convergence(watched) if self.finite else (np.inf, 0.0)
        self.divergences = int(arrays["diverging"].sum())

    def _mirrored(self, draws: np.ndarray, keep: bool) -> Iterator[tuple[np.ndarray, ...]]:
        """For each chunk of draws: points, masses, origins, total log-likelihoods, the draws' log posterior, and
        with ``keep`` each unit's log-likelihood. Images are made only where a pilot shows that they carry weight."""
        center, pilot = draws.mean(0), draws[:: max(1, self.count // 64)]
        useful = self.density.smooth and self._weigh(pilot, 2 * center - pilot)[1][len(pilot) :].mean() > 0.1
        for part in chunks(self.count, 2 * self.density.observations.layout.size):
            own = draws[part]
            points, mass, values, level = self._weigh(own, 2 * center - own if useful else own[:0])
            used = mass > 0
            values = values if used.all() else values[used]
            self.low, self.high = np.minimum(self.low, values.min(0)), np.maximum(self.high, values.max(0))
            origin = np.resize(np.arange(part.start, part.stop), len(points))
            yield points[used], mass[used], origin[used], values.sum(1), level, values if keep else np.zeros(0)

    def _weigh(self, draws: np.ndarray, images: np.ndarray) -> tuple[np.ndarray, ...]:
        """Draws then images: the points, their masses and log-likelihoods, and the draws' log posterior."""
        points, state, count = np.r_[draws, images], self.state, len(draws)
        values = self.density.log_likelihood(points, self.theta)
        prior = self.density.log_prior(points, [self.theta])[0]
        with np.errstate(invalid="ignore"):
            level = prior + values.sum(1)
            if state.left_out is not None:
                level -= (1 - state.kept) * values[:, state.left_out]
            level[~np.isfinite(level)] = -np.inf
            if not len(images):
                return points, np.ones(count), values, level
            share = mirror_share(level[:count], level[count:])
        for row in count + np.flatnonzero(np.isinf(level[count:])):
            self.has_edge, bad = True, ~np.isfinite(values[row])
            if (
                bad.sum() == 1
                and prior[row] + values[row, ~bad].sum() > prior[row - count] + values[row - count, ~bad].sum() - 5
            ):
                self.walls[bad] += 1
        return points, np.r_[1 - share, share], values, level[:count]

    @property
    def divergent(self) -> bool:
        return self.divergences > DIVERGENT_LIMIT * self.count

    @property
    def problem(self) -> str:
        """Why the fit cannot be used, or an empty string."""
        if not self.finite:
            return "its log-likelihood is not finite at some draws"
        if self.divergent:
            return f"{self.divergences / self.count:.1%} of its transitions diverged"
        # In short runs R-hat exceeds the limit by chance alone.
        if self.rhat > max(RHAT_LIMIT, 1 + 25 / self.length):
            return f"its chains disagree (R-hat {self.rhat:.2f})"
        if self.ess < min(FEWEST_EFFECTIVE, self.count / 25):
            return f"its chains mix slowly (effective sample size {self.ess:.0f})"
        return ""

    @property
    def cached(self) -> int:
        return 0 if self._cache is None else self._cache.size

    def forget(self) -> None:
        self._cache, self._priors = None, {}

    def log_prior(self, candidates: Sequence[Candidate]) -> np.ndarray:
        """(candidates, points). The first few candidates asked for are remembered."""
        found = dict(self._priors)
        for density in dict.fromkeys(c.density for c in candidates):
            if new := [c for c in candidates if c.density is density and c.key not in found]:
                found.update(zip((c.key for c in new), density.log_prior(self.points, [c.theta for c in new])))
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
                else self.density.log_likelihood(self.points[part], self.theta)
            )
            yield slice(part.start + offset, part.stop + offset), values

    def columns(self, units: list[int]) -> np.ndarray:
        """(units, points): the log-likelihood of a few units."""
        if self._cache is not None:
            return self._cache[:, units].T
        if new := [unit for unit in units if unit not in self._columns]:
            self._columns.update(zip(new, np.concatenate([values[:, new] for _, values in self.stream(0)]).T))
        return np.array([self._columns[unit] for unit in units]).reshape(len(units), len(self.points))

    @cached_property
    def likelihood_score(self) -> np.ndarray:
        return self.density.likelihood_score(self.points, self.theta)

    @cached_property
    def tracked(self) -> np.ndarray:
        return self.density.tracked(self.points, self.theta)
