"""How much of each posterior, with and without each unit, lies where no fit has been."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import logsumexp

from ... import policy
from ...model import probing
from ...model.candidate import Candidate
from ...model.density.joint import FLOOR, chunks
from ...numerics.moments import log_product
from ...sampling.fit import Scouts
from .modes import Mode, unseen_level
from .pooled import Pooled

#: The log of a weight that is not worth a pass over the data.
_TRIFLE = -14.0


@dataclass(frozen=True)
class Unseen:
    """Masses relative to those that the pool has seen. Each array has one row per candidate.

    ``beyond`` is outside the fits' range, and ``in_modes`` at peaks that they lack. ``without`` is
    (candidates, units), for the leave-out posteriors. ``walls`` marks the units without which
    impossible points become likely. ``effect`` is the change in the total leave-out loss, in nats.
    """

    beyond: np.ndarray
    in_modes: np.ndarray
    without: np.ndarray
    walls: np.ndarray
    effect: np.ndarray


def scouted(
    pooled: Pooled,
    fits: Sequence[int],
    modes: Sequence[Mode],
    candidates: Sequence[Candidate],
    log_weights: np.ndarray,
    log_z: np.ndarray,
    log_evidence: np.ndarray,
) -> Iterator[tuple[Scouts, np.ndarray, np.ndarray | None]]:
    """The scouts of some fits, then of the modes, with their (candidates, scouts) log weights against the seen mass.

    Those of a fit come with a (fits, scouts) mask of the fits whose range holds them.
    """

    def weighed(scouts: Scouts, log_scale: np.ndarray) -> np.ndarray:
        return probing.log_priors(candidates, scouts.points) + scouts.log_base - log_scale[:, None]

    for k in fits:
        if len((scouts := pooled.fits[k].scouts).points):
            yield scouts, weighed(scouts, log_z - pooled.pool.log_z[k]), pooled.within(scouts.points)
    for mode in modes:
        yield mode.scouts, weighed(mode.scouts, unseen_level(mode, pooled, candidates, log_weights, log_evidence)), None


def unseen_mass(
    pooled: Pooled,
    candidates: Sequence[Candidate],
    log_weights: np.ndarray,
    log_z: np.ndarray,
    losses: np.ndarray,
    refitted: dict[int, np.ndarray],
    modes: Sequence[Mode],
    log_evidence: Callable[[], np.ndarray],
) -> Unseen:
    """The largest finding of any anchor's scouts or any mode's.

    ``losses`` is (candidates, units) leave-out losses. ``refitted`` has, for each unit with fits of
    its own, the (candidates, fits) shares of its leave-out weights. A scout of weight w adds w to
    a posterior's mass, and w exp(-l_i - loss_i) to that without unit i.
    """
    count = len(candidates)
    rests = pooled.shares(np.exp(log_weights)) >= policy.RESTS
    beyond, in_modes, effect = np.zeros((3, count))
    without, walls = np.zeros(losses.shape), np.zeros(losses.shape, dtype=bool)

    anchors = [k for k, fit in enumerate(pooled.fits) if fit.state.fold.whole]
    levels = log_evidence() if modes else np.zeros(count)
    for scouts, logs, seen in scouted(pooled, anchors, modes, candidates, log_weights, log_z, levels):
        if seen is not None:
            logs[rests @ seen] = -np.inf
        mass = np.exp(logsumexp(logs, axis=1).clip(max=50)) if logs.size else np.zeros(count)
        ratios, bound = np.zeros(losses.shape), np.zeros(losses.shape, dtype=bool)
        worthy = np.flatnonzero((logs - scouts.worst - losses.min(1, keepdims=True) > _TRIFLE).any(0))
        for part in chunks(len(worthy), pooled.density.observations.layout.size):
            rows = worthy[part]
            values = probing.unit_terms(pooled.candidate, scouts.points[rows])
            impossible = ~np.isfinite(values)
            values = np.where(impossible, FLOOR, values)
            summed = log_product(logs[:, rows], -values)
            for unit, shares in refitted.items() if seen is not None else ():
                kept = np.where((shares >= policy.RESTS) @ seen[:, rows], -np.inf, logs[:, rows])  # type: ignore[index]
                summed[:, unit] = logsumexp(kept - values[:, unit], axis=1)
            found = np.nan_to_num(np.exp((summed - losses).clip(max=50)))
            ratios += found
            bound |= impossible.any(0) & (found > 0.01)
        largest = in_modes if seen is None else beyond
        np.fmax(largest, mass, out=largest)
        without, walls = np.fmax(without, ratios), walls | bound
        effect = np.fmax(effect, np.abs((np.log1p(ratios) - np.log1p(mass)[:, None]).sum(1)))
    in_modes[~np.isfinite(levels)] = np.inf
    return Unseen(beyond, in_modes, without, walls, effect)
