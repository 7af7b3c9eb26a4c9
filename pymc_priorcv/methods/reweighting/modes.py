"""Look for modes that no chain has visited, by climbing from each candidate's own prior."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from scipy.special import logsumexp

from ... import policy
from ...model import probing
from ...model.candidate import Candidate
from ...model.editing.start import prior_draws
from ...numerics import exploration
from ...sampling.fit import Scouts
from .pooled import Pooled

#: Climbs per candidate from each of: its prior, crosses of prior and posterior, and far around the posterior.
_STARTS = 6
#: The most modes that one candidate's climbs may add, and the scouts that weigh each.
_MODES, _SCOUTS = 3, 128


@dataclass(frozen=True)
class Mode:
    """A peak other than the one that a candidate's draws surround, with scouts on an absolute scale."""

    bump: exploration.Bump
    scouts: Scouts


def unseen_level(
    mode: Mode, pooled: Pooled, candidates: Sequence[Candidate], log_weights: np.ndarray, log_evidence: np.ndarray
) -> np.ndarray:
    """(candidates,): the log normaliser under which a mode's scouts weigh only the mass that the pool lacks."""
    scouted = (
        logsumexp(probing.log_priors(candidates, mode.scouts.points) + mode.scouts.log_base, axis=1) - log_evidence
    )
    covered = logsumexp(np.where(mode.bump.holds(pooled.points), log_weights, -np.inf), axis=1)
    # Both are noisy, so only what exceeds twice the pool's own mass there counts as unseen.
    return log_evidence - np.log(np.nan_to_num(1 - 2 * np.exp(covered - scouted)).clip(1e-300))


def find_modes(
    pooled: Pooled, searched: Sequence[tuple[Candidate, Any]], strays: np.ndarray, rng: np.random.Generator
) -> list[Mode]:
    """Search under each candidate, given with its plain model. ``strays`` are further (starts, parameters)."""
    candidates, density = [candidate for candidate, _ in searched], pooled.density
    weights = pooled.weights(candidates)[0]
    if not np.isfinite(weights).all():
        searched = [pair for pair, row in zip(searched, weights) if np.isfinite(row).all()]
        return find_modes(pooled, searched, strays, rng) if searched else []
    typical = [pooled.points[rng.choice(len(row), 256, p=row)] for row in weights]
    starts = [np.r_[_starts(*pair, draws, rng), strays] for pair, draws in zip(searched, typical)]
    scale = np.maximum(np.min([fit.spread for fit in pooled.fits], axis=0), 1e-300)
    if all(c.density.differentiable and c.density.cheap_scores for c in candidates):
        reach = np.maximum(scale, 0.01 * np.abs(np.concatenate(starts) - np.mean(typical, axis=(0, 1))))
        ends = np.split(
            exploration.climb(partial(probing.slopes, candidates), np.concatenate(starts), reach), len(starts)
        )
    else:
        levels = (partial(probing.log_posterior, c) for c in candidates)
        ends = [exploration.climb_by_trial(f, x, scale, density.discrete) for f, x in zip(levels, starts)]
    return [mode for parts in zip(candidates, ends, typical) for mode in _rivals(*parts, scale, rng)]


def _starts(candidate: Candidate, model: Any, draws: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    density, own = candidate.density, draws[:_STARTS]
    naturals = prior_draws(model, 2 * _STARTS, rng)
    prior = probing.guarded(lambda x: density.unconstrained(x, candidate.theta), naturals, draws.shape[1])
    prior = np.where(np.isfinite(prior), prior, np.r_[own, own])
    # One parameter from the prior in the first cross, and more in each further one.
    ranks = rng.random(own.shape).argsort(1)
    crosses = np.where(ranks < np.geomspace(1, max(1, own.shape[1] / 2), _STARTS)[:, None], prior[_STARTS:], own)
    sides = rng.standard_normal((_STARTS // 2, own.shape[1])) * np.geomspace(5, 200, _STARTS // 2)[:, None]
    around = own + np.r_[sides, -sides] * draws.std(0)
    return np.r_[prior[:_STARTS], crosses, np.where(density.discrete, around.round(), around)]


def _rivals(
    candidate: Candidate, ends: np.ndarray, draws: np.ndarray, scale: np.ndarray, rng: np.random.Generator
) -> list[Mode]:
    """The highest ends that a dip parts from the draws, or that stand higher than their own peak would."""
    density, level = candidate.density, partial(probing.log_posterior, candidate)
    ends = np.where(density.periodic, np.arctan2(np.sin(ends), np.cos(ends)), ends)
    heights, usual = level(ends), level(draws[:64])
    order = np.argsort(-heights)[: np.count_nonzero(heights > usual.min() - policy.NEGLIGIBLE)]
    if not len(order):
        return []
    ends, heights = ends[order], heights[order]
    # Under a normal, the peak is above the mean log density by that log density's variance.
    spikes = heights > usual.mean() + 1.5 * usual.var() + 2
    ends = ends[spikes | exploration.dips(level, ends, draws[usual.argmax()], density.discrete)]
    slope = partial(probing.slopes, [candidate]) if density.differentiable else None
    modes: list[Mode] = []
    while len(ends) and len(modes) < _MODES:
        bump = exploration.bump_at(level, slope, ends[0], scale, ~density.discrete)
        modes.append(Mode(bump, Scouts.at(candidate, *bump.draw(_SCOUTS, rng))))
        ends = ends[1:][exploration.dips(level, ends[1:], ends[0], density.discrete)] if len(ends) > 1 else ends[:0]
    return modes
