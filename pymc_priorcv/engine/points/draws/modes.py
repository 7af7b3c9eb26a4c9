"""Look for modes that no chain has visited, by maximising each candidate's log posterior from scattered starts.

A *climb* is one such local maximisation. A *spike* is an end of a climb that is far higher than the draws suggest. The
mass of a mode is estimated by importance sampling, from *probes* drawn around it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from pymc_priorcv.core import policy
from pymc_priorcv.engine.sampling.probes import Probes
from pymc_priorcv.model import probing
from pymc_priorcv.model.candidate import Candidate
from pymc_priorcv.model.editing.start import prior_draws
from pymc_priorcv.model.implied import mixture_centres
from pymc_priorcv.numerics import exploration

from .pooled import Pooled

#: Climbs per candidate from each of: its prior, crosses of prior and posterior, and far around the posterior.
_STARTS = 6
#: In standard deviations, the nearest and furthest of the starts around the posterior.
_NEAREST, _FURTHEST = 5, 200
#: A climb's scale is at least this share of its distance from the posterior, so that it can cover that distance.
_LEAST_REACH = 0.01
#: The draws that stand for a candidate's posterior, and those of them at which its density is read.
_RESAMPLED, _READ = 256, 64
#: Under a normal, the peak is above the mean log density by that log density's variance. An end is a spike
#: if it is higher by this multiple of the variance, plus these nats.
_SPIKE_VARIANCES, _SPIKE_NATS = 1.5, 2
#: Over the probes of a normal mode, the log density falls by about 0.4 in each dimension. With less than this, the
#: probes are too close together to weigh it.
_LEAST_FALL = 0.2
#: The most modes that one candidate's climbs may add, and the probes that weigh each.
_MODES, _PROBES = 3, 128
#: The probes that weigh a mode again.
_MANY_PROBES = 2048


@dataclass(frozen=True)
class Mode:
    """A mode other than the one that a ``candidate``'s draws surround.

    ``bump`` is its normal approximation. The weights of the ``probes`` are absolute, not relative to a fit.
    """

    bump: exploration.Bump
    probes: Probes
    candidate: Candidate

    @cached_property
    def many_probes(self) -> Probes:
        """The original probes pooled with many more, for a more precise estimate of the mode's mass.

        A probe that was heavy by luck is diluted, and real mass stays.
        """
        more = _probes(self.candidate, self.bump, _MANY_PROBES - _PROBES, np.random.default_rng(0))
        return self.probes.pooled_with(more, _PROBES / _MANY_PROBES)


def _probes(candidate: Candidate, bump: exploration.Bump, count: int, rng: np.random.Generator) -> Probes:
    return Probes.at(candidate, *bump.draw(count, rng)).with_digits(candidate)


def find_modes(
    pooled: Pooled,
    models: Mapping[Candidate, Any],
    further_starts: np.ndarray,
    known: Sequence[Mode],
    rng: np.random.Generator,
) -> list[Mode]:
    """Search for modes under each candidate, and return those that are not already ``known``.

    ``models`` gives each candidate's plain model, whose prior is drawn from. ``further_starts`` is
    (starts, parameters).
    """
    draws = {
        candidate: pooled.points[rng.choice(len(weights), _RESAMPLED, p=weights)]
        for candidate, weights in zip(models, pooled.weights(list(models)))
        if np.isfinite(weights).all()
    }
    if not draws:
        return []
    candidates = list(draws)
    starts = [np.concatenate([_starts(c, models[c], draws[c], rng), further_starts]) for c in candidates]
    # Each candidate needs as many as the others, which may have more for a mixture.
    starts = [np.resize(own, (max(map(len, starts)), own.shape[1])) for own in starts]
    scale = np.maximum(np.min([fit.spread for fit in pooled.fits], axis=0), 1e-300)
    if all(c.density.cheap_scores for c in candidates):
        every, centre = np.concatenate(starts), np.mean(list(draws.values()), axis=(0, 1))
        reach = np.maximum(scale, _LEAST_REACH * np.abs(every - centre))
        ends = np.split(exploration.climb(partial(probing.slopes, candidates), every, reach), len(candidates))
    else:
        ends = [
            exploration.climb_by_trial(partial(probing.log_posterior, c), own, scale, pooled.density.discrete)
            for c, own in zip(candidates, starts)
        ]
    found: list[Mode] = []
    for candidate, own in zip(candidates, ends):
        found += _modes_among(candidate, _new(candidate, own, [*known, *found]), draws[candidate], scale, rng)
    return found


def _new(candidate: Candidate, ends: np.ndarray, known: Sequence[Mode]) -> np.ndarray:
    """Return the ends of climbs, without those that a known mode accounts for.

    An end is dropped if it lies within such a mode, unless under this prior the end is much higher than the mode's
    centre, or the mode is much wider than its probes.
    """
    log_density = partial(probing.log_posterior, candidate)
    for mode in known:
        if (within := mode.bump.holds(ends)).any() and len(mode.probes.points):
            [centre] = log_density(mode.bump.centre[None])
            if centre - log_density(mode.probes.points).mean() >= _LEAST_FALL * len(mode.bump.root):
                within[within] = log_density(ends[within]) < centre + _SPIKE_NATS
                ends = ends[~within]
    return ends


def _starts(candidate: Candidate, model: Any, draws: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return starts for climbs: prior draws, their crosses with the posterior, far points and mixtures' parts."""
    density, own, size = candidate.density, draws[:_STARTS], draws.shape[1]
    naturals = prior_draws(model, 2 * _STARTS, rng)
    prior = probing.guarded(partial(density.unconstrained, hyper=candidate.hyper), naturals, size)
    prior = np.where(np.isfinite(prior), prior, np.concatenate([own, own]))
    # The first cross takes one parameter from the prior, and the last takes half of them.
    from_prior = np.geomspace(1, max(1, size / 2), _STARTS)[:, None]
    crosses = np.where(rng.random(own.shape).argsort(axis=1) < from_prior, prior[_STARTS:], own)
    steps = rng.standard_normal((_STARTS // 2, size)) * np.geomspace(_NEAREST, _FURTHEST, _STARTS // 2)[:, None]
    around = own + np.concatenate([steps, -steps]) * draws.std(axis=0)
    centres = mixture_centres(candidate)
    at_parts = np.tile(own[0], (len(centres), 1))
    for start, (span, centre) in zip(at_parts, centres):
        start[span] = centre
    return np.concatenate([prior[:_STARTS], crosses, np.where(density.discrete, around.round(), around), at_parts])


def _modes_among(
    candidate: Candidate, ends: np.ndarray, draws: np.ndarray, scale: np.ndarray, rng: np.random.Generator
) -> list[Mode]:
    """Return the highest few ends of climbs that are separate modes, each with its probes.

    An end counts if a dip in the density parts it from the draws, or if it is higher than the draws' peak would be.
    """
    density, log_density = candidate.density, partial(probing.log_posterior, candidate)
    ends = np.where(density.periodic, np.arctan2(np.sin(ends), np.cos(ends)), ends)
    heights, usual = log_density(ends), log_density(draws[:_READ])
    order = np.argsort(-heights)
    order = order[heights[order] > usual.min() - policy.NEGLIGIBLE]
    order = order[probing.has_digits(candidate, ends[order])]
    if not len(order):
        return []
    ends, heights = ends[order], heights[order]
    spikes = heights > usual.mean() + _SPIKE_VARIANCES * usual.var() + _SPIKE_NATS
    ends = ends[spikes | exploration.dips(log_density, ends, draws[usual.argmax()], density.discrete)]
    slope = partial(probing.slopes, [candidate]) if density.differentiable else None
    modes: list[Mode] = []
    while len(ends) and len(modes) < _MODES:
        highest, ends = ends[0], ends[1:]
        bump = exploration.bump_at(log_density, slope, highest, scale, ~density.discrete)
        modes.append(Mode(bump, _probes(candidate, bump, _PROBES, rng), candidate))
        if len(ends):
            ends = ends[exploration.dips(log_density, ends, highest, density.discrete)]
    return modes
