"""Weighted draws of all the parameters from each held-out posterior: that without a unit, or that of a fold.

Each posterior takes the first of these that serves it well.

1. The draws of the whole posterior, weighted by 1 / p(what is left out | draw).
2. The same, with the unit's own parameters drawn again without it.
3. New draws of all that a conditional integrates out, given the training data, at resampled points.

The scores have been checked already. So weights serve only if they give the same score again.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np

from .. import policy
from ..conditionals.base import Conditional
from ..conditionals.own import OwnParameters, Reach
from ..criteria import Basis
from ..model import probing
from ..model.density.joint import chunks
from ..numerics import metropolis, tails
from ..numerics.folds.splits import Splits
from ..numerics.pooling import normalise
from ..points.draws.draws import Draws
from ..points.posteriors import Posteriors
from .units import tilted

#: The plain log ratios of all the posteriors are kept at as many draws as make this many values.
_KEPT_VALUES = 25_000_000
#: Weights give a score again if they are off by less than this many nats, plus so many standard errors.
_AGREEMENT, _ERRORS = 0.1, 3
#: A conditional draws at no fewer points than this. If that takes over so many seconds in all, it is not used.
_FEWEST_POINTS, _MOST_SECONDS = 64, 120
#: Seconds to compute one observation's distribution at one draw.
_PER_VALUE = 1e-8
#: Metropolis steps mix within their number only up to so many parameters.
_FEW_PARAMETERS = 6


@dataclass(frozen=True)
class Part:
    """The posteriors with these ``numbers``, as (posteriors, draws) log weights on shared (draws, parameters).

    Attributes
    ----------
    trusted
        (posteriors,): whether the weights can be.
    sources
        (draws,): draws with the same number are not independent.
    before, own
        Where units' own parameters were drawn again: the draws as they were, and each posterior's places in them.
    """

    numbers: np.ndarray
    draws: np.ndarray
    log_weights: np.ndarray
    trusted: np.ndarray
    sources: np.ndarray | None = None
    before: np.ndarray | None = None
    own: Sequence[list[int]] = field(default_factory=list)

    def weights(self) -> Iterator[tuple[slice, np.ndarray]]:
        """Some rows at a time, normalised."""
        for rows in chunks(len(self.numbers), len(self.draws)):
            yield rows, np.nan_to_num(normalise(self.log_weights[rows])[0])


def systematic(weights: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """(count,) numbers in order, each as often as its weight asks, to within one."""
    totals = np.cumsum(weights)
    return totals[:-1].searchsorted(totals[-1] * (np.arange(count) + rng.random()) / count)


class Samples:
    """For the ``wanted`` among one candidate's ``posteriors``, or for all of them.

    ``draws`` and ``weights`` are a sample of the whole posterior.
    """

    def __init__(self, posteriors: Posteriors, wanted: np.ndarray | None = None) -> None:
        self.posteriors, self.problem, [self.candidate] = posteriors, posteriors.problem, posteriors.candidates
        self.basis = self.problem.settings.target.basis
        self.count = self.problem.splits.count if self.problem.scheme else self.problem.observations.count
        self.wanted = np.ones(self.count, bool) if wanted is None else wanted
        sample = posteriors.points.sample(posteriors)
        self.is_settled = sample.unsettled is None or not sample.unsettled.any()
        draws, logs = sample.draws, np.log(sample.weights[0])
        if isinstance(posteriors.points, Draws) or not self._conditional:
            # A point may have too little weight for a float, and yet carry a held-out posterior.
            draws, [logs] = posteriors.points.draws, posteriors.points.draw_log_weights(posteriors.weights.logs)
        kept = np.flatnonzero(logs > -np.inf)
        if len(kept) > (most := max(policy.FEWEST_SCORED_DRAWS, _KEPT_VALUES // self.count)):
            kept = np.sort(np.random.default_rng(0).choice(kept, most, replace=False))
        self.draws, (self.weights, log_total) = draws[kept], normalise(logs[kept])
        self._log_weights = logs[kept] - log_total
        #: For draws of chains, the batch of each. Those of one batch are not independent.
        self.sources = posteriors.points.pooled.batches[kept] if isinstance(posteriors.points, Draws) else None
        #: (posteriors,): log E[1 / p(what is left out | draw)], as the scores have it.
        self._log_means = posteriors.tilted(self.basis).values[0, : self.count]

    def parts(self) -> Iterator[Part]:
        """Each wanted posterior is in one. Those that nothing serves well come last, with their plain weights."""
        yield from self._shared
        left = np.setdiff1d(np.flatnonzero(self.wanted), np.concatenate([part.numbers for part in self._shared]))
        if self._conditional and len(left) and (size := self._affordable_points(len(left))):
            for number, weights in tilted(self.posteriors, self.basis, left.tolist()):
                yield self._drawn_anew(self._conditional, number, weights, size)
        elif len(left):
            terms = self.posteriors.terms
            was_plain = ~np.isin(left, terms.integrated) & bool(terms.integrated or not self._conditional)
            log_weights = self._plain_log_weights[left]
            trusted = was_plain & _serve(log_weights, self._log_means[left], 0, np.inf)
            yield Part(left, self.draws, log_weights, trusted, self.sources)

    @cached_property
    def _shared(self) -> list[Part]:
        """The parts whose draws serve many posteriors."""
        least = policy.COVERAGE * min(float(tails.effective_size(self.weights)), self.problem.settings.total_draws)
        is_served = _serve(self._plain_log_weights, self._log_means, least, policy.SMOOTH_FROM)
        served, hard = np.flatnonzero(self.wanted & is_served), np.flatnonzero(self.wanted & ~is_served)
        log_weights = self._plain_log_weights[served] if len(served) < self.count else self._plain_log_weights
        parts = [Part(served, self.draws, log_weights, np.ones(len(served), bool), self.sources)]
        may_integrate = self.problem.settings.integrates_own or self._conditional
        if len(hard) and may_integrate and self.basis is Basis.LEAVE_OUT:
            parts += self._with_own_parameters(hard.tolist())
        return parts

    @cached_property
    def _plain_log_weights(self) -> np.ndarray:
        """(posteriors, draws)."""
        result = np.empty((self.count, len(self.draws)))
        for part in chunks(len(self.draws), self.problem.observations.layout.size):
            if self.problem.scheme:
                folds = Splits(self.problem.splits.trained)
                result[:, part] = probing.log_ratios(self.candidate, self.draws[part], folds).T
            else:
                result[:, part] = -probing.unit_terms(self.candidate, self.draws[part]).T
        result += self._log_weights
        return np.nan_to_num(result, copy=False, nan=-np.inf, posinf=-np.inf)

    # --- A unit's own parameters.

    def _with_own_parameters(self, hard: list[int]) -> Iterator[Part]:
        rng = np.random.default_rng(0)
        draws = rng.permutation(self.draws[systematic(self.weights, self.problem.settings.total_draws, rng)])
        conditional = OwnParameters(Reach(self.candidate, draws), hard, thorough=True)
        if not conditional.units:
            return
        draws = self.draws[systematic(self.weights, min(conditional.most_points, len(draws)), rng)]
        held_out, redrawn = conditional.redrawn(self.candidate, draws)
        units, log_weights = np.array(conditional.units), -held_out.T - np.log(len(draws))
        least = policy.LEAVE_OUT_COVERAGE * self.problem.settings.total_draws
        is_served = _serve(log_weights, self._log_means[units], least, policy.HILL_LIMIT)
        if not self._conditional:
            is_served |= np.isin(units, self.posteriors.terms.integrated)
        row_of = {unit: row for row, unit in enumerate(conditional.units)}
        for layer in _layers({unit: redrawn[unit] for unit in units[is_served & np.isin(units, hard)].tolist()}):
            moved = draws.copy()
            for unit in layer:
                moved[:, list(redrawn[unit])] = np.transpose(list(redrawn[unit].values()))
            rows, own = [row_of[unit] for unit in layer], [list(redrawn[unit]) for unit in layer]
            yield Part(units[rows], moved, log_weights[rows], np.ones(len(rows), bool), before=draws, own=own)

    # --- A conditional.

    @cached_property
    def _conditional(self) -> Conditional | None:
        """That of the scores, if it integrates anything out, for no task but drawing."""
        if (kind := self.posteriors.terms.conditional_kind) is None:
            return None
        conditional = kind(replace(self.problem, scheme=None, quantities=None), [self.candidate])
        return conditional if len(conditional.inner) else None

    @cached_property
    def _corrects_skewness(self) -> bool:
        """Whether the conditional's draws are approximate, and in few enough dimensions for Metropolis steps."""
        values = self.count * metropolis.STEPS * policy.SCORED_DRAWS * self.problem.observations.layout.size
        is_small = self.draws.shape[1] <= _FEW_PARAMETERS and values * _PER_VALUE < _MOST_SECONDS
        return is_small and self.posteriors.terms.other_order is not None

    def _affordable_points(self, posteriors: int) -> int:
        """For each of so many posteriors, or zero if even the fewest take too long."""
        assert self._conditional is not None
        solving = posteriors * self._conditional.costs.solve
        predicting = posteriors * policy.SCORED_DRAWS * self.problem.observations.layout.size * _PER_VALUE
        if _FEWEST_POINTS * solving + predicting > _MOST_SECONDS:
            return 0
        return int(np.clip(policy.NODE_SECONDS / solving, _FEWEST_POINTS, policy.SCORED_DRAWS // 2))

    def _drawn_anew(self, conditional: Conditional, number: int, weights: np.ndarray, size: int) -> Part:
        """From the (points,) weights of one posterior: antithetic pairs of draws, at no more than ``size`` points."""
        rng = np.random.default_rng(number)
        chosen = systematic(weights, size if np.count_nonzero(weights) > size else policy.SCORED_DRAWS, rng)
        locations = self.posteriors.points.locations[chosen][:, conditional.outer]
        outer, copies = np.unique(locations, axis=0, return_counts=True)
        normals = rng.standard_normal((len(outer), -(-policy.SCORED_DRAWS // len(outer)), len(conditional.inner)))
        observations = self.problem.observations
        trained = self.problem.splits.trained[number] if self.problem.scheme else observations.unit_of != number
        inner = conditional.draws_given(trained, self.candidate, outer, np.concatenate([normals, -normals], axis=1))

        is_solved = np.isfinite(inner).all(axis=(1, 2))
        if copies[~is_solved].sum() > policy.LOST * copies.sum():
            return Part(np.array([number]), self.draws, self._plain_log_weights[[number]], np.zeros(1, bool))
        draws = conditional.parameters(outer[is_solved], inner[is_solved]).reshape(-1, len(conditional.start))
        if self._corrects_skewness:
            exact = partial(probing.weighted_log_posterior, self.candidate.density, self.candidate.hyper, 1.0 * trained)
            draws = metropolis.moved(draws, exact, metropolis.differences, rng)
        log_weights = np.log(copies[is_solved]).repeat(inner.shape[1])
        is_resampled = np.count_nonzero(weights) > size and len(outer) > 1
        sources = np.arange(is_solved.sum()).repeat(inner.shape[1]) if is_resampled else None
        return Part(np.array([number]), draws, log_weights[None], np.ones(1, bool), sources)


def _serve(log_weights: np.ndarray, log_means: np.ndarray, least: float, most_k: float) -> np.ndarray:
    """(posteriors,): whether the weights have enough effective draws, a light tail, and the sum that they should."""
    result = np.zeros(len(log_weights), bool)
    for rows in chunks(*log_weights.shape):
        weights, log_totals = normalise(log_weights[rows])
        sizes = tails.effective_size(weights)
        agrees = np.abs(log_totals - log_means[rows]) < _AGREEMENT + _ERRORS / np.sqrt(sizes)
        is_light = weights.max(axis=1) <= tails.SLIGHT
        is_light[~is_light] = tails.hill(weights[~is_light])[0] <= most_k
        result[rows] = agrees & is_light & (sizes >= least)
    return result


def _layers(places: Mapping[int, Mapping[int, object]]) -> list[list[int]]:
    """The units in sets that share none of their own parameters, and so can share one array of draws."""
    layers: list[tuple[list[int], set[int]]] = []
    for unit, own in places.items():
        layer = next((layer for layer in layers if layer[1].isdisjoint(own)), None)
        if layer is None:
            layers.append(layer := ([], set()))
        layer[0].append(unit)
        layer[1].update(own)
    return [units for units, _ in layers]
