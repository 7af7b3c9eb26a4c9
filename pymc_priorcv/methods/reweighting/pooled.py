"""The fits that one set of candidates share, and the weights that take them to each candidate."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from ...model.candidate import Candidate
from ...numerics import controls, tails
from ...numerics.pooling import Design, Pool, normalise, resistance
from ...sampling.fit import Fit, State
from ...sampling.job import DENSE

#: A candidate needs this effective sample size, as a fraction of one fit's draws.
COVERAGE = 0.15
#: A posterior rests on each fit whose draws hold this share of its weights.
RESTS = 0.01
#: The largest variance, in nats², of the log ratio of normalising constants between the fits that
#: an estimate joins. It means an overlap of ten draws; with less, the errors are no longer linear.
LOOSEST = 0.1


def root_of(rows: np.ndarray, correlated: bool = True) -> np.ndarray:
    """A square root of the covariance ``rows.T @ rows``, or of its diagonal, in the form that a fit takes."""
    scale = np.maximum(np.linalg.norm(rows, axis=0), 1e-12)
    if len(scale) > DENSE or not correlated:
        return scale if len(scale) > DENSE else np.diag(scale)
    # The symmetric root keeps each coordinate close to its parameter, for nutpie's own adaptation.
    sizes, vectors = np.linalg.eigh((rows / scale).T @ (rows / scale))
    return scale[:, None] * (vectors * np.sqrt(sizes.clip(1e-10))) @ vectors.T


class Sample:
    """The pooled points of some fits. All that is derived from them is computed once."""

    def __init__(self, fits: Sequence[Fit]) -> None:
        self.fits, self.candidate = list(fits), fits[0].state.candidate
        self._firsts = np.cumsum([0, *(len(fit.points) for fit in fits[:-1])])
        self.density, self.theta = fits[0].density, fits[0].theta
        self.points = np.concatenate([fit.points for fit in fits])
        self.low, self.high = np.min([f.low for f in fits], axis=0), np.max([f.high for f in fits], axis=0)
        self.anchors = {fit.state.candidate.key for fit in fits if fit.state.left_out is None}
        batches = [fit.batches() for fit in fits]
        first_draw = np.cumsum([0, *(fit.count for fit in fits)])
        first_batch = np.cumsum([0, *(labels[-1] + 1 for labels in batches)])
        design = Design(
            np.concatenate([fit.origin + first for fit, first in zip(fits, first_draw)]),
            np.concatenate([labels + first for labels, first in zip(batches, first_batch)]),
            np.repeat(np.arange(len(fits)), np.diff(first_draw)),
        )
        fitted = {fit.state.candidate.key: fit.state.candidate for fit in fits}
        priors = dict(zip(fitted, self.log_prior(list(fitted.values()))))
        log_density = np.array([priors[fit.state.candidate.key] for fit in fits])
        partial = [k for k, fit in enumerate(fits) if fit.state.left_out is not None]
        for k, column in zip(partial, self.columns([int(fits[k].state.left_out or 0) for k in partial])):
            log_density[k] -= (1 - fits[k].state.kept) * column
        guess = np.array([fit.rough_log_z for fit in fits])
        self.pool = Pool(log_density, np.concatenate([fit.mass for fit in fits]), design, guess)
        #: The fits whose draws contradict the others'.
        self.disputed = self._disputed()
        self._calibrated = False
        #: The log weights at which heavy tails are smoothed for every candidate.
        self.reference: np.ndarray | None = None

    def log_prior(self, candidates: Sequence[Candidate]) -> np.ndarray:
        return np.concatenate([fit.log_prior(candidates) for fit in self.fits], axis=1)

    def weights(self, candidates: Sequence[Candidate]) -> tuple[np.ndarray, np.ndarray]:
        """(candidates, points) normalised weights, and log normalising constants on the pool's scale."""
        return normalise(self.log_prior(candidates) + self.pool.log_base)

    def log_weights(self, candidates: Sequence[Candidate]) -> tuple[np.ndarray, np.ndarray]:
        """The same, with the weights in logs."""
        logs = self.log_prior(candidates) + self.pool.log_base
        log_z = normalise(logs)[1]
        return logs - log_z[:, None], log_z

    def shares(self, weights: np.ndarray) -> np.ndarray:
        """(rows, fits): the part of each row of weights that lies on each fit's points."""
        return np.add.reduceat(weights, self._firsts, axis=1)

    def within(self, points: np.ndarray) -> np.ndarray:
        """(fits, points): whether each fit's range holds each point."""
        return np.array([fit.holds(points) for fit in self.fits])

    def looseness(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """The variance of the log ratio of constants between rows of (rows, fits) shares."""
        return ((first - second) @ self._resistance * (first - second)).sum(-1)

    @cached_property
    def _resistance(self) -> np.ndarray:
        """The pool's looseness, with the draws of slow chains discounted: ten of them may be one visit."""
        worth = np.array([min(1, 3 * fit.ess / fit.count) for fit in self.fits])
        return resistance(self.pool.overlap * np.minimum.outer(worth, worth))

    def _disputed(self) -> np.ndarray:
        """Pooling must leave each fit's means where its own draws put them, as it does not across modes."""
        if len(self.fits) == 1:
            return np.zeros(1, dtype=bool)
        first, pool = self.fits[0], self.pool
        values = np.arcsinh((self.points - first.draws.mean(0)) / first.spread.clip(1e-300))
        pooled = (pool.responsibility * pool.mass) @ values / pool.counts[:, None]
        disputed = []
        for fit, own, theirs in zip(self.fits, np.split(values, self._firsts[1:]), pooled):
            mean = fit.mass @ own / fit.count
            sd = np.sqrt(fit.mass @ np.square(own - mean) / fit.count) + 0.1 * self.density.discrete + 1e-9
            disputed.append((np.abs(theirs - mean) > sd * (0.1 + 6 / np.sqrt(fit.ess))).any())
        return np.array(disputed)

    def coverage(self, candidates: Sequence[Candidate], weights: np.ndarray, draws: float) -> tuple[np.ndarray, ...]:
        """Whether each candidate's weights can be trusted, their effective size, and their Pareto k."""
        sizes, ks = tails.effective_size(weights), np.full(len(weights), np.nan)
        heavy = sizes < COVERAGE * draws
        for row in np.flatnonzero(~heavy):
            ks[row] = tails.danger(weights[row])
        rows = np.flatnonzero(~np.isnan(ks))
        heavy[rows] = (ks[rows] > tails.k_limit(draws)) | (tails.hill(weights[rows])[0] > tails.HILL_LIMIT)
        fitted, shares = np.array([c.key in self.anchors for c in candidates]), self.shares(weights)
        torn = shares @ np.diag(self._resistance) - self.looseness(shares, 0 * shares)
        return (fitted | ~heavy) & (torn <= LOOSEST) & self.pool.solved, sizes, ks

    def stream(self) -> Iterator[tuple[slice, np.ndarray]]:
        offset = 0
        for fit in self.fits:
            yield from fit.stream(offset)
            offset += len(fit.points)

    def columns(self, units: list[int]) -> np.ndarray:
        return np.concatenate([fit.columns(units) for fit in self.fits], axis=1)

    @cached_property
    def total(self) -> np.ndarray:
        return np.concatenate([fit.total for fit in self.fits])

    @cached_property
    def tracked(self) -> np.ndarray:
        """The parameters and small Deterministics, as the first fit's density lays them out."""
        parts = [
            f.tracked if f.density is self.density else self.density.tracked(f.points, self.theta) for f in self.fits
        ]
        return np.concatenate(parts)

    def calibrate(self, candidates: Sequence[Candidate], draws: int) -> None:
        """Apply control variates, once, at a few candidates that span the rest."""
        done, self._calibrated = self._calibrated, True
        rough = any(fit.has_edge or fit.problem or not fit.density.differentiable for fit in self.fits)
        if done or rough or not self.density.smooth or not self.density.cheap_scores or not self.pool.solved:
            return
        usable = [c for c in candidates if c.density.differentiable]
        weights = self.weights(usable)[0]
        rows = np.flatnonzero(tails.effective_size(weights) >= 0.4 * draws)
        if not len(rows):
            return
        likelihood_score = np.concatenate([fit.likelihood_score for fit in self.fits])
        terms = []
        for row in rows[controls.spanning(weights[rows], int(np.clip(draws // 500, 1, 6)))]:
            score = likelihood_score + usable[row].density.prior_score(self.points, usable[row].theta)
            terms.append(controls.stein(weights[row], self.points, likelihood_score, score))
        self.pool = self.pool.calibrated(np.concatenate(terms))

    def frame(self, candidate: Candidate, unit: int | None, kept: float) -> tuple[np.ndarray, np.ndarray, bool]:
        """A centre and a root that whiten a posterior, and whether they are accurate."""
        logs, size = self.log_weights([candidate])[0][0], self.points.shape[1]
        whole, enough = np.exp(logs), max(100, 10 * size)
        weights = whole if unit is None else normalise(logs - (1 - kept) * self.columns([unit])[0])[0]
        accurate = bool(tails.effective_size(weights) >= enough)
        if not accurate:
            nearest = int(np.argmax(self.pool.responsibility @ np.nan_to_num(weights)))
            weights = self.pool.responsibility[nearest] * self.pool.mass / self.pool.counts[nearest]
        if not accurate and unit is not None and self.fits[nearest].state.left_out != unit:
            weights = whole
        center = weights @ self.points / weights.sum()
        return (
            center,
            root_of((self.points - center) * np.sqrt(weights)[:, None], accurate or unit is not None),
            accurate,
        )


class Block:
    """The fits of candidates that differ only by a ratio of priors."""

    def __init__(self, start: np.ndarray | None, blocked: str = "") -> None:
        self.start, self.blocked = start, blocked
        self.fits: list[Fit] = []
        #: A centre and a root for the first fit, where the posterior's shape is known beforehand.
        self.guess: tuple[np.ndarray, np.ndarray] | None = None
        #: Why each state that was tried gave no usable fit; empty where it did.
        self.tried: dict[tuple, str] = {}
        #: Raised by bad fits, so that later ones tune longer and take smaller steps.
        self.care = 0
        #: How many fits and attempts there were when the block was last scored.
        self.scored = -1
        #: Where the chains of unusable fits ended, the modes found, and the searches that found them.
        self.strays: list[np.ndarray] = []
        self.modes: list[Any] = []
        self.searched: set[str] = set()
        self._fallback: list[Fit] = []
        self._sample: Sample | None = None

    def add(self, fit: Fit) -> None:
        if not fit.problem:
            self.fits.append(fit)
        elif fit.finite:
            self.strays += list(fit.arrays["points"][:, -1])
            self._fallback = [fit] if fit.state.left_out is None else self._fallback

    def anchors_at(self, candidate: Candidate) -> list[Fit]:
        """The usable fits of this candidate to all the data."""
        return [fit for fit in self.fits if fit.state.name == State(candidate).name]

    @property
    def sample(self) -> Sample | None:
        """The usable fits pooled. Failing those, a bad one, whose scores are shown but never trusted."""
        fits, old = self.fits or self._fallback, self._sample
        if fits and (old is None or old.fits != fits):
            self._sample = Sample(fits)
        return self._sample

    def release(self) -> None:
        """Free everything that can be computed again."""
        self._sample = None
        for fit in self.fits + self._fallback:
            fit.forget()
