"""The fits that one set of candidates share, and the weights that take them to each candidate."""

import itertools
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from ..model.candidate import Candidate
from ..model.sampler import DENSE
from ..numerics import controls, tails
from ..numerics.pooling import Design, Pool, normalise
from .fits import Fit, State

#: A candidate needs this effective sample size, as a fraction of one fit's draws.
COVERAGE = 0.15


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

    def __init__(self, fits: Sequence[Fit], guess: np.ndarray) -> None:
        self.fits = list(fits)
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
        self.pool = Pool(log_density, np.concatenate([fit.mass for fit in fits]), design, guess)
        self._calibrated = False
        #: The weights at which heavy tails are smoothed for every candidate.
        self.reference: np.ndarray | None = None

    def log_prior(self, candidates: Sequence[Candidate]) -> np.ndarray:
        return np.concatenate([fit.log_prior(candidates) for fit in self.fits], axis=1)

    def weights(self, candidates: Sequence[Candidate]) -> tuple[np.ndarray, np.ndarray]:
        """(candidates, points) normalised weights, and log normalising constants on the pool's scale."""
        return normalise(self.log_prior(candidates) + self.pool.log_base)

    def coverage(self, candidates: Sequence[Candidate], weights: np.ndarray, draws: float) -> tuple[np.ndarray, ...]:
        """Whether each candidate's weights can be trusted, their effective size, and their Pareto k."""
        sizes, ks = tails.effective_size(weights), np.full(len(weights), np.nan)
        for row in np.flatnonzero(sizes >= COVERAGE * draws):
            ks[row] = tails.danger(weights[row])
        fitted = np.array([c.key in self.anchors for c in candidates])
        return fitted | ((sizes >= COVERAGE * draws) & ~(ks > tails.k_limit(draws))), sizes, ks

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
        if done or rough or not self.density.smooth:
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

    def frame(self, candidate: Candidate) -> tuple[np.ndarray, np.ndarray, bool]:
        """A centre and a root that whiten the candidate's posterior, and whether they are accurate."""
        weights, size = self.weights([candidate])[0][0], self.points.shape[1]
        accurate = bool(tails.effective_size(weights) >= max(100, 10 * size))
        if not accurate:
            nearest = int(np.argmax(self.pool.responsibility @ np.nan_to_num(weights)))
            weights = self.pool.responsibility[nearest] * self.pool.mass / self.pool.counts[nearest]
        center = weights @ self.points / weights.sum()
        return center, root_of((self.points - center) * np.sqrt(weights)[:, None], accurate), accurate

    def ladder(self, unit: int) -> list[tuple[float, float, float]]:
        """Neighbouring weights of a unit among the fits, from 0 to 1, with their overlap in draws."""
        rungs: dict[float, list[int]] = {}
        for k, fit in enumerate(self.fits):
            if fit.state.left_out in (None, unit):
                rungs.setdefault(1.0 if fit.state.left_out is None else fit.state.kept, []).append(k)
        steps = sorted(rungs)
        others = [k for k, fit in enumerate(self.fits) if fit.state.left_out != unit]
        found = []
        for low, high in itertools.pairwise(steps):
            below = [k for step in steps if step <= low for k in rungs[step]]
            above = [k for step in steps[:-1] if step >= high for k in rungs[step]] + others
            found.append((low, high, float(self.pool.overlap[np.ix_(below, above)].sum())))
        return found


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
        self._fallback: list[Fit] = []
        self._sample: Sample | None = None

    def add(self, fit: Fit) -> None:
        if not fit.problem:
            self.fits.append(fit)
        elif fit.finite and fit.state.left_out is None:
            self._fallback = [fit]

    def anchors_at(self, candidate: Candidate) -> list[Fit]:
        """The usable fits of this candidate to all the data."""
        return [fit for fit in self.fits if fit.state.name == State(candidate).name]

    @property
    def sample(self) -> Sample | None:
        """The usable fits pooled. Failing those, a bad one, whose scores are shown but never trusted."""
        fits, old = self.fits or self._fallback, self._sample
        if fits and (old is None or old.fits != fits):
            extends = old is not None and old.fits == fits[: len(old.fits)]
            self._sample = Sample(fits, old.pool.log_z if old and extends else np.zeros(0))
        return self._sample

    def release(self) -> None:
        """Free everything that can be computed again."""
        self._sample = None
        for fit in self.fits + self._fallback:
            fit.forget()
