"""Estimate how much of each posterior, with and without each unit, lies where no fit has draws.

The estimates come from *probes*: importance-weighted points beyond a fit's range, or around a mode that it missed. A
posterior *rests* on the fits that hold a sizeable share of its weight.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import logsumexp

from pymc_priorcv.core import policy
from pymc_priorcv.engine.points.posteriors import Posteriors
from pymc_priorcv.engine.sampling.probes import Probes
from pymc_priorcv.model import probing
from pymc_priorcv.model.density.joint import FLOOR, chunks
from pymc_priorcv.numerics.averages import log_product
from pymc_priorcv.numerics.pooling import normalise

from .modes import Mode
from .pooled import Pooled

#: A probe whose log weight is below this, even without its worst unit, is not worth a pass over the data.
_NEGLIGIBLE_LOG_WEIGHT = -14.0
#: A unit bounds a parameter if, without it, points that it makes impossible add this relative mass.
_BOUNDING_MASS = 0.01
#: Relative masses are clipped to this log, so that their sums are finite.
_LARGEST_LOG_MASS = 50
#: A mode's mass counts as unseen only where it exceeds this multiple of the pool's there, since both are noisy.
#: It is first lowered by the error of its own log, which is near one where a single probe carries it.
_NOISE_MARGIN = 2
#: Seven sds out, this relative mass adds 5% to a variance.
_NOTICEABLE_MASS = 0.001


@dataclass(frozen=True)
class Unseen:
    """The posterior mass that the draws miss, relative to the mass that they cover, with a row for each candidate.

    ``beyond`` is outside the fits' range, and ``in_modes`` at peaks that they lack. ``without`` is
    (candidates, units), for the leave-out posteriors. ``bounding`` marks the units without which
    impossible points become likely. ``effect`` is the change in the total leave-out loss, in nats.
    """

    beyond: np.ndarray
    in_modes: np.ndarray
    without: np.ndarray
    bounding: np.ndarray
    effect: np.ndarray


def relative_mass(log_mass: np.ndarray) -> np.ndarray:
    """Exponentiate log masses, clipping large ones and turning NaN into zero."""
    return np.nan_to_num(np.exp(log_mass.clip(max=_LARGEST_LOG_MASS)))


def weighted_probes(
    pooled: Pooled, posteriors: Posteriors, fits: Sequence[int], modes: Sequence[Mode]
) -> Iterator[tuple[Probes, np.ndarray, np.ndarray | None]]:
    """Yield (probes, log weights, mask) for each of some fits, and then for each mode.

    The (candidates, probes) log weights are relative to the mass seen. A mode's are lowered for the part of its mass
    that the draws already have.

    The (fits, probes) mask marks the fits whose range holds each probe. It is None for a mode.
    """
    candidates, weights = posteriors.candidates, posteriors.weights
    for k in fits:
        probes = pooled.fits[k].probes
        if len(probes.points):
            log_seen = weights.log_total - pooled.pool.log_z[k]
            log_weights = probing.log_priors(candidates, probes.points) + probes.log_base - log_seen[:, None]
            yield probes, log_weights, pooled.within(probes.points)
    for mode in modes:
        probes, log_weights = _of_mode(mode, posteriors)
        in_pool = logsumexp(np.where(pooled.in_bump(mode.bump), weights.logs, -np.inf), axis=1)
        shares, in_mode = normalise(log_weights)
        log_error = np.linalg.norm(shares, axis=1)
        unseen_share = 1 - _NOISE_MARGIN * np.exp(in_pool + policy.DECISIVE * log_error - in_mode)
        yield probes, log_weights + np.log(np.nan_to_num(unseen_share).clip(1e-300))[:, None], None


def _of_mode(mode: Mode, posteriors: Posteriors) -> tuple[Probes, np.ndarray]:
    """Return a mode's probes and their (candidates, probes) log weights, relative to the mass seen.

    Many more probes are used if a single one has most of a mass that would matter.
    """
    log_seen, _ = posteriors.log_evidence

    def weighed(probes: Probes) -> tuple[Probes, np.ndarray]:
        return probes, probing.log_priors(posteriors.candidates, probes.points) + probes.log_base - log_seen[:, None]

    probes, log_weights = weighed(mode.probes)
    shares, log_mass = normalise(log_weights)
    may_be_luck = (shares.max(axis=1, initial=0) > 0.5) & (log_mass > np.log(_NOTICEABLE_MASS))
    return weighed(mode.many_probes) if may_be_luck.any() else (probes, log_weights)


def unseen_mass(
    pooled: Pooled, posteriors: Posteriors, modes: Sequence[Mode], refitted: Mapping[int, np.ndarray]
) -> Unseen:
    """Estimate the mass that the draws miss, with all the data and without each unit, and its effect on the loss.

    Each figure is the largest that the probes of any one anchor or mode give.

    Probes of total weight m add m to a posterior's mass, and mᵢ to that without unit i. That unit's
    loss then changes by log(1 + mᵢ) - log(1 + m). ``refitted`` is as in :class:`LeaveOutReview`.
    """
    rests = pooled.shares(posteriors.weights.values) >= policy.RESTS
    beyond, in_modes, effect = np.zeros((3, len(rests)))
    shape = len(rests), posteriors.problem.observations.count
    without, bounding = np.zeros(shape), np.zeros(shape, dtype=bool)
    anchors = [k for k, fit in enumerate(pooled.fits) if fit.state.fold.whole]
    for probes, log_weights, within in weighted_probes(pooled, posteriors, anchors, modes):
        if within is not None:  # A probe in the range of a fit on which a candidate rests shows nothing new.
            log_weights[rests @ within] = -np.inf
        mass = relative_mass(logsumexp(log_weights, axis=1)) if log_weights.size else np.zeros(len(rests))
        if within is None:
            in_modes = np.fmax(in_modes, mass)
        else:
            beyond = np.fmax(beyond, mass)
        if not posteriors.problem.predicts:
            continue
        masses, found_bounding = _without_each_unit(pooled, posteriors, probes, log_weights, within, refitted)
        # Probes know nothing of an integral, which has covered the places where the plain leave-out posterior lies.
        integrated = list(posteriors.terms.integrated)
        masses[:, integrated], found_bounding[:, integrated] = mass[:, None], False
        without, bounding = np.fmax(without, masses), bounding | found_bounding
        effect = np.fmax(effect, np.abs((np.log1p(masses) - np.log1p(mass)[:, None]).sum(axis=1)))
    if modes:  # Without the evidence, a mode cannot be weighed.
        in_modes[~np.isfinite(posteriors.log_evidence[0])] = np.inf
    return Unseen(beyond, in_modes, without, bounding, effect)


def unseen_points(pooled: Pooled, posteriors: Posteriors, modes: Sequence[Mode]) -> tuple[np.ndarray, np.ndarray]:
    """Return the probes of non-negligible weight, and their (candidates, probes) weights relative to the mass seen.

    Each anchor's probes estimate the same mass, and so count as much as the candidate rests on that anchor.
    """
    shares = pooled.shares(posteriors.weights.values)
    anchors = [k for k, fit in enumerate(pooled.fits) if fit.state.fold.whole and len(fit.probes.points)]
    of_anchors = iter((shares[:, anchors] / shares[:, anchors].sum(axis=1, keepdims=True)).T)
    points, weights = [pooled.points[:0]], [shares[:, :0]]
    for probes, log_weights, within in weighted_probes(pooled, posteriors, anchors, modes):
        if within is not None:
            log_weights[(shares >= policy.RESTS) @ within] = -np.inf
            log_weights += np.log(next(of_anchors))[:, None]
        weighty = (log_weights > _NEGLIGIBLE_LOG_WEIGHT).any(axis=0)
        points.append(probes.points[weighty])
        weights.append(relative_mass(log_weights[:, weighty]))
    return np.concatenate(points), np.concatenate(weights, axis=1)


def _without_each_unit(
    pooled: Pooled,
    posteriors: Posteriors,
    probes: Probes,
    log_weights: np.ndarray,
    within: np.ndarray | None,
    refitted: Mapping[int, np.ndarray],
) -> tuple[np.ndarray, np.ndarray]:
    """Return the relative mass that these probes add to the posterior without each unit, and a mask of units.

    Both are (candidates, units). The mass is mᵢ = Σ w exp(-lᵢ - lossᵢ) over the probes. The mask marks the units that
    bound a parameter: without them, impossible points become likely.
    """
    losses = posteriors.leave_out.values
    masses, bounding = np.zeros(losses.shape), np.zeros(losses.shape, dtype=bool)
    at_most = log_weights - probes.worst - losses.min(axis=1, keepdims=True)
    weighty = np.flatnonzero((at_most > _NEGLIGIBLE_LOG_WEIGHT).any(axis=0))
    for part in chunks(len(weighty), pooled.density.observations.layout.size):
        chosen = weighty[part]
        terms = probing.unit_terms(pooled.candidate, probes.points[chosen])
        impossible = ~np.isfinite(terms)
        terms = np.where(impossible, FLOOR, terms)
        log_sums = log_product(log_weights[:, chosen], -terms)
        if within is not None:  # A unit's own fits have a range of their own.
            for unit, shares in refitted.items():
                new = np.where((shares >= policy.RESTS) @ within[:, chosen], -np.inf, log_weights[:, chosen])
                log_sums[:, unit] = logsumexp(new - terms[:, unit], axis=1)
        added = relative_mass(log_sums - losses)
        masses += added
        for unit in np.flatnonzero(impossible.any(axis=0)).tolist():
            at_impossible = logsumexp(log_weights[:, chosen[impossible[:, unit]]] - FLOOR, axis=1)
            mass = np.minimum(added[:, unit], relative_mass(at_impossible - losses[:, unit]))
            bounding[:, unit] |= mass > _BOUNDING_MASS
    return masses, bounding
