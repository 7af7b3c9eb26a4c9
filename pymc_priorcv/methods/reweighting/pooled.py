"""The pooled fits of one block, and the weights that take them to each candidate."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from ... import policy
from ...model.candidate import Candidate
from ...model.folds import Fold
from ...numerics import controls, tails
from ...numerics.pooling import Design, Pool, normalise, resistance
from ...sampling.fit import Fit, State
from ...sampling.frames import Frame, root_of


class Pooled:
    """The pooled points of some fits. All that is derived from them is computed once."""

    def __init__(self, fits: Sequence[Fit]) -> None:
        self.fits, self.candidate = list(fits), fits[0].state.candidate
        self._firsts = np.cumsum([0, *(len(fit.points) for fit in fits[:-1])])
        self.density, self.theta = fits[0].density, fits[0].theta
        self.points = np.concatenate([fit.points for fit in fits])
        self.low, self.high = np.min([f.low for f in fits], axis=0), np.max([f.high for f in fits], axis=0)
        self.anchors = {fit.state.candidate.key for fit in fits if fit.state.fold.whole}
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
        partial = [k for k, fit in enumerate(fits) if not fit.state.fold.whole]
        for k, column in zip(partial, self.dropped([fits[k].state.fold for k in partial])):
            log_density[k] -= (1 - fits[k].state.fold.weight) * column
        guess = np.array([fit.rough_log_z for fit in fits])
        self.pool = Pool(log_density, np.concatenate([fit.mass for fit in fits]), design, guess)
        #: The fits whose draws contradict the others'.
        self.disputed = self._disputed()
        self._calibrated = False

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

    def torn(self, shares: np.ndarray) -> np.ndarray:
        """The same among the fits over which each row of shares is spread."""
        return shares @ np.diag(self._resistance) - self.looseness(shares, 0 * shares)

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
        heavy = sizes < policy.COVERAGE * draws
        for row in np.flatnonzero(~heavy):
            ks[row] = tails.danger(weights[row])
        rows = np.flatnonzero(~np.isnan(ks))
        heavy[rows] = (ks[rows] > tails.k_limit(draws)) | (tails.hill(weights[rows])[0] > policy.HILL_LIMIT)
        fitted, shares = np.array([c.key in self.anchors for c in candidates]), self.shares(weights)
        return (fitted | ~heavy) & (self.torn(shares) <= policy.LOOSEST) & self.pool.solved, sizes, ks

    def stream(self) -> Iterator[tuple[slice, np.ndarray]]:
        offset = 0
        for fit in self.fits:
            yield from fit.stream(offset)
            offset += len(fit.points)

    def dropped(self, folds: Sequence[Fold]) -> np.ndarray:
        """(folds, points): the log-likelihood of what each fold drops."""
        return np.concatenate([fit.dropped(folds) for fit in self.fits], axis=1)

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

    def calibrated(self, candidates: Sequence[Candidate], draws: int) -> "Pooled":
        """The same points with control variates at a few candidates that span the rest. They are applied once."""
        if self._calibrated:
            return self
        pooled = copy.copy(self)
        pooled._calibrated = True
        rough = any(fit.has_edge or fit.fault or not fit.density.differentiable for fit in self.fits)
        if rough or not self.density.smooth or not self.density.cheap_scores or not self.pool.solved:
            return pooled
        usable = [c for c in candidates if c.density.differentiable]
        weights = self.weights(usable)[0]
        rows = np.flatnonzero(tails.effective_size(weights) >= policy.WELL_SERVED * draws)
        if not len(rows):
            return pooled
        likelihood_score = np.concatenate([fit.likelihood_score for fit in self.fits])
        terms = []
        for row in rows[controls.spanning(weights[rows], int(np.clip(draws // 500, 1, 6)))]:
            score = likelihood_score + usable[row].density.prior_score(self.points, usable[row].theta)
            terms.append(controls.stein(weights[row], self.points, likelihood_score, score))
        pooled.pool = self.pool.calibrated(np.concatenate(terms))
        return pooled

    def frame(self, state: State) -> Frame:
        """Coordinates that whiten a posterior: from its weights, or else from the nearest fit."""
        logs, fold = self.log_weights([state.candidate])[0][0], state.fold
        whole, enough = np.exp(logs), max(100, 10 * self.points.shape[1])
        weights = whole if fold.whole else normalise(logs - (1 - fold.weight) * self.dropped([fold])[0])[0]
        accurate = bool(tails.effective_size(weights) >= enough)
        if not accurate:
            nearest = int(np.argmax(self.pool.responsibility @ np.nan_to_num(weights)))
            weights = self.pool.responsibility[nearest] * self.pool.mass / self.pool.counts[nearest]
            if not fold.whole and self.fits[nearest].state.fold != replace(
                fold, weight=self.fits[nearest].state.fold.weight
            ):
                weights = whole
        center = weights @ self.points / weights.sum()
        rows = (self.points - center) * np.sqrt(weights)[:, None]
        return Frame(center, root_of(rows, accurate or not fold.whole), accurate)

    def bridge(self, candidate: Candidate, unit: int) -> list[State]:
        """Fits that bridge to the leave-out fit on which a candidate rests, if the link is loose, or else its own."""
        fold = Fold.without(unit)
        log_weights, column = self.log_weights([candidate])[0], self.dropped([fold])[0]
        whole, left = (self.shares(normalise(logs)[0])[0] for logs in (log_weights, log_weights - column))
        far = self.fits[int(left.argmax())].state
        if far.fold != fold or not self.density.factorised or self.looseness(left, whole) <= policy.LOOSEST:
            return [State(candidate, fold)]
        ladder = [(k, fit.state) for k, fit in enumerate(self.fits) if fit.state.candidate.key == far.candidate.key]
        rungs = {state.fold.weight: k for k, state in ladder if state.fold.unit == unit}
        steps = [*sorted(rungs), 1.0]
        places = np.r_[np.eye(len(self.fits))[[rungs[step] for step in steps[:-1]]], whole[None]]
        gaps = self.looseness(places[1:], places[:-1])
        # At a weight below this, the unit hardly moves the posterior from that without it.
        least = 1 / np.abs(np.median(self.fits[rungs[0.0]].dropped([fold])) - self.high[unit]).clip(16, 1e7)
        wide = np.flatnonzero(gaps >= min(gaps.max(), policy.LOOSEST / 3))
        halves = [float(np.sqrt((steps[i] or min(least, steps[1] / 4)) * steps[i + 1])) for i in wide]
        return [State(far.candidate, Fold.without(unit, weight)) for weight in halves]
