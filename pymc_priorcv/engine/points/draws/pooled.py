"""The fits of one block as one importance sample, and the weights that take it to each candidate."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from pymc_priorcv.core import policy
from pymc_priorcv.engine.sampling.fit import Fit, State
from pymc_priorcv.engine.sampling.frames import Guess, root_of
from pymc_priorcv.model import probing
from pymc_priorcv.model.candidate import Candidate
from pymc_priorcv.model.folds import Fold
from pymc_priorcv.numerics import controls, tails
from pymc_priorcv.numerics.averages import Weights
from pymc_priorcv.numerics.exploration import Bump
from pymc_priorcv.numerics.pooling import Design, Pool, normalise, resistance

#: A chain's draws count in full towards an overlap while at least this share of them is effective.
_MIXES_WELL = 1 / 3
#: The rise of a log ratio of priors is measured over this share of the draws, at which it is highest. It is due to the
#: fit's own prior if that falls by the second number for each unit of the rise.
_TOP, _FALL = 0.1, 0.4
#: Control variates are centred on one candidate for so many draws of a fit, and on at most so many. More would overfit.
_DRAWS_PER_CENTRE, _MOST_CENTRES = 500, 6
#: Weights give a posterior's covariance once they have this many effective draws, and this many for each parameter.
_FRAME_DRAWS, _FRAME_DRAWS_PER_PARAMETER = 100, 10


@dataclass(frozen=True)
class Coverage:
    """For each candidate: whether its weights can be trusted, their effective size, and their Pareto k."""

    covered: np.ndarray
    ess: np.ndarray
    pareto_k: np.ndarray


class Pooled:
    """The draws of several fits, combined into one importance sample from the mixture of their posteriors.

    A point x has the weight prior(x) / Σₖ nₖ pₖ(x) / Zₖ, over the fits k. The likelihood that they share cancels. Fits
    are *linked* if they overlap enough for the ratios of their constants Zₖ to be well estimated.

    ``firsts`` has the index of each fit's first point.
    """

    def __init__(self, fits: Sequence[Fit]) -> None:
        self.fits, self.candidate, self.density = list(fits), fits[0].state.candidate, fits[0].density
        self.firsts = np.cumsum([0, *(len(fit.points) for fit in fits[:-1])]).tolist()
        self.points = np.concatenate([fit.points for fit in fits])
        masses, guess = np.concatenate([fit.mass for fit in fits]), np.array([fit.rough_log_z for fit in fits])
        self.pool = Pool(self._log_densities(), masses, _design(fits), guess)
        self.calibrated = False
        self._in_bumps: dict[Bump, np.ndarray] = {}
        #: The units that have fits without them.
        self.refitted = {fit.state.fold.unit for fit in fits if fit.state.fold.unit is not None}

    def _log_densities(self) -> np.ndarray:
        """Return each fit's log posterior at each point, less the log-likelihood of all the data: (fits, points)."""
        candidates = {fit.state.candidate.key: fit.state.candidate for fit in self.fits}
        priors = dict(zip(candidates, self.log_prior(list(candidates.values()))))
        result = np.array([priors[fit.state.candidate.key] for fit in self.fits])
        partial = [k for k, fit in enumerate(self.fits) if not fit.state.fold.whole]
        for k, dropped in zip(partial, self.dropped([self.fits[k].state.fold for k in partial])):
            result[k] -= (1 - self.fits[k].state.fold.weight) * dropped
        return result

    def log_prior(self, candidates: Sequence[Candidate]) -> np.ndarray:
        return np.concatenate([fit.log_prior(candidates) for fit in self.fits], axis=1)

    def log_weights(self, candidates: Sequence[Candidate]) -> np.ndarray:
        """Return each candidate's unnormalised log importance weights, as (candidates, points).

        The weights of a row sum to the candidate's normalising constant, on the pool's scale.
        """
        return self.log_prior(candidates) + self.pool.log_base

    def weights(self, candidates: Sequence[Candidate]) -> np.ndarray:
        """Return each candidate's normalised importance weights, as (candidates, points)."""
        return normalise(self.log_weights(candidates))[0]

    def dropped(self, folds: Sequence[Fold]) -> np.ndarray:
        """Return the log-likelihood of the data that each fold drops, as (folds, points)."""
        return np.concatenate([fit.dropped(folds) for fit in self.fits], axis=1)

    def within(self, points: np.ndarray) -> np.ndarray:
        """Return a (fits, points) mask of whether each fit's range holds each of these points."""
        return np.array([fit.holds(points) for fit in self.fits])

    @property
    def batches(self) -> np.ndarray:
        """(points,): a number for each stretch of a chain. Different stretches are nearly independent."""
        numbers = [fit.batches()[fit.origin] for fit in self.fits]
        firsts = np.cumsum([0, *(own.max() + 1 for own in numbers)])
        return np.concatenate([first + own for first, own in zip(firsts, numbers)])

    def in_bump(self, bump: Bump) -> np.ndarray:
        """Return a (points,) mask of the pooled draws that lie in the ellipsoid of a mode's normal approximation."""
        if bump not in self._in_bumps:
            self._in_bumps[bump] = bump.holds(self.points)
        return self._in_bumps[bump]

    # --- How well the fits are linked. Their constants Zₖ are known only as well as they overlap.

    def shares(self, weights: np.ndarray) -> np.ndarray:
        """Sum (rows, points) weights over each fit's points, giving the (rows, fits) shares."""
        return np.add.reduceat(weights, self.firsts, axis=1)

    def variance_between(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """The variance of the log ratio of two posteriors' constants, from their (..., fits) shares."""
        contrast = first - second
        return (contrast @ self._log_z_covariance * contrast).sum(axis=-1)

    def variance_within(self, shares: np.ndarray) -> np.ndarray:
        """The mean variance of log Zₖ about its average, over the fits on which one posterior is spread."""
        of_average = (shares @ self._log_z_covariance * shares).sum(axis=-1)
        return shares @ np.diag(self._log_z_covariance) - of_average

    @cached_property
    def _log_z_covariance(self) -> np.ndarray:
        """The covariance of the estimates of log Zₖ, from the overlap of the fits.

        The draws of slowly mixing chains are discounted, since ten of them may be one visit.
        """
        worth = np.array([min(1, fit.ess / fit.count / _MIXES_WELL) for fit in self.fits])
        return resistance(self.pool.overlap * np.minimum.outer(worth, worth))

    def coverage(self, candidates: Sequence[Candidate], weights: np.ndarray, draws: float) -> Coverage:
        """Judge whether each candidate's (candidates, points) importance weights can be trusted.

        A candidate is covered by a fit of its own, or by enough effective draws with a light tail. Either way the fits
        that hold its weight must be linked. ``draws`` is the size of one fit.
        """
        sizes, ks = tails.effective_size(weights), np.full(len(weights), np.nan)
        sound = sizes >= policy.COVERAGE * draws
        for row in np.flatnonzero(sound):
            ks[row] = tails.danger(weights[row])
        rows = np.flatnonzero(~np.isnan(ks))
        hill_ks, _ = tails.hill(weights[rows])
        sound[rows] = (ks[rows] <= tails.k_limit(draws)) & (hill_ks <= policy.HILL_LIMIT)
        fitted_states = {fit.state for fit in self.fits}
        fitted = np.array([State(candidate) in fitted_states for candidate in candidates])
        linked = self.variance_within(self.shares(weights)) <= policy.LINK_VARIANCE
        return Coverage((fitted | sound) & linked & self.pool.solved, sizes, ks)

    def lack_a_tail(self, candidates: Sequence[Candidate], names: Sequence[str]) -> np.ndarray:
        """Return whether each candidate's prior has a tail, in a named variable, that every anchor's prior cut off.

        The likelihood of a scale or a ceiling falls only as a power, or not at all. So where the ratio of the priors
        still rises at the last draws, much mass may lie beyond them, along a curved ridge that no probe follows.
        """
        lacking = np.full(len(candidates), bool(names))
        for fit in (fit for fit in self.fits if fit.state.fold.whole):
            rows, is_cut_off = np.flatnonzero(lacking), np.zeros(len(candidates), bool)
            in_question = [candidates[row] for row in rows.tolist()]
            for name in names if in_question else ():
                own, *others = probing.log_priors_of(name, [fit.state.candidate, *in_question], fit.draws)
                is_cut_off[rows] |= [other is not own and _is_cut_off(other - own, own) for other in others]
            lacking &= is_cut_off
        return lacking

    def with_controls(self, candidates: Sequence[Candidate], draws: int) -> Self:
        """Return a copy whose weights are calibrated by control variates, where the model and the fits allow it.

        They are centred on a few of these candidates that span the rest.
        """
        pooled = copy.copy(self)
        pooled.calibrated = True
        unsuited = any(fit.has_edge or fit.fault or not fit.density.differentiable for fit in self.fits)
        if unsuited or not (self.density.smooth and self.density.cheap_scores and self.pool.solved):
            return pooled
        usable = [c for c in candidates if c.density.differentiable]
        weights = self.weights(usable)
        served = np.flatnonzero(tails.effective_size(weights) >= policy.WELL_SERVED * draws)
        if not len(served):
            return pooled
        likelihood_score = np.concatenate([fit.likelihood_score for fit in self.fits])
        count, terms = int(np.clip(draws // _DRAWS_PER_CENTRE, 1, _MOST_CENTRES)), []
        for row in served[controls.spanning(weights[served], count)]:
            score = likelihood_score + usable[row].density.prior_score(self.points, usable[row].hyper)
            terms.append(controls.stein(weights[row], self.points, likelihood_score, score))
        pooled.pool = self.pool.calibrated(np.concatenate(terms))
        return pooled

    def frame(self, state: State) -> Guess:
        """Return coordinates that whiten a posterior for the sampler.

        They come from its importance weights, or from the nearest fit if too few draws are effective.
        """
        fold, whole = state.fold, Weights.normalised(self.log_weights([state.candidate]))
        [weights] = whole.values
        if not fold.whole:
            [weights] = whole.tilted(np.zeros(1, int), (fold.weight - 1) * self.dropped([fold])[0])
        enough = max(_FRAME_DRAWS, _FRAME_DRAWS_PER_PARAMETER * self.points.shape[1])
        accurate = bool(tails.effective_size(weights) >= enough)
        if not accurate:
            nearest = int(np.argmax(self.pool.responsibility @ np.nan_to_num(weights)))
            drops_the_same = replace(self.fits[nearest].state.fold, weight=fold.weight) == fold
            if fold.whole or drops_the_same:
                weights = self.pool.responsibility[nearest] * self.pool.mass / self.pool.counts[nearest]
            else:
                [weights] = whole.values
        centre = weights @ self.points / weights.sum()
        rows = (self.points - centre) * np.sqrt(weights)[:, None]
        chosen = np.random.default_rng(0).choice(len(weights), policy.RESAMPLED, p=weights / weights.sum())
        return Guess(centre, root_of(rows, accurate or not fold.whole), accurate, self.points[chosen])


def _is_cut_off(log_ratios: np.ndarray, log_priors: np.ndarray) -> bool:
    """Whether a log ratio to a fit's prior still rises at the last draws, because that prior falls there."""
    top = np.argsort(log_ratios)[-int(_TOP * len(log_ratios)) - 2 :]
    if not np.ptp(log_ratios[top]) > policy.RISING_RATIO:
        return False
    (variance, covariance), _ = np.cov(log_ratios[top], log_priors[top])
    return bool(covariance < -_FALL * variance)


def _design(fits: Sequence[Fit]) -> Design:
    """Label the pooled points by draw, and the draws by batch and fit, numbering on from one fit to the next."""
    batches = [fit.batches() for fit in fits]
    first_draws = np.cumsum([0, *(fit.count for fit in fits)])
    first_batches = np.cumsum([0, *(labels[-1] + 1 for labels in batches)])
    return Design(
        np.concatenate([fit.origin + first for fit, first in zip(fits, first_draws)]),
        np.concatenate([labels + first for labels, first in zip(batches, first_batches)]),
        np.repeat(np.arange(len(fits)), np.diff(first_draws)),
    )
