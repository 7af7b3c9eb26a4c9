"""Weighted draws of all the parameters from each held-out posterior: that without a unit, or that of a fold.

Each posterior takes the first of these ways that is accurate for it.

1. The draws of the whole posterior, weighted by 1 / p(what is left out | draw).
2. The same, with the unit's own parameters drawn again without it.
3. New draws of all that a conditional integrates out, given the training data, at resampled points.

The scores have been checked already. So weights are used only if they reproduce the same score.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np

from pymc_priorcv.core import policy
from pymc_priorcv.core.criteria import Basis
from pymc_priorcv.engine.conditionals.base import Conditional
from pymc_priorcv.engine.conditionals.own import OwnParameters, Reach
from pymc_priorcv.engine.points.draws.draws import Draws
from pymc_priorcv.engine.points.posteriors import Posteriors
from pymc_priorcv.engine.scoring.units import tilted
from pymc_priorcv.model import probing
from pymc_priorcv.model.density.joint import chunks
from pymc_priorcv.numerics import metropolis, tails
from pymc_priorcv.numerics.folds.splits import Splits
from pymc_priorcv.numerics.pooling import normalise

#: Draws are thinned so that the (posteriors, draws) log ratios have about this many values at most.
_KEPT_VALUES = 25_000_000
#: Weights reproduce a score if they are off by less than this many nats, plus so many standard errors.
_AGREEMENT, _ERRORS = 0.1, 3
#: A conditional draws at no fewer points than this. If that takes over so many seconds in all, it is not used.
_FEWEST_POINTS, _MOST_SECONDS = 64, 120
#: Seconds to compute one observation's distribution at one draw.
_PER_VALUE = 1e-8
#: Metropolis steps mix within their number only up to so many parameters.
_FEW_PARAMETERS = 6


@dataclass(frozen=True)
class Part:
    """Some held-out posteriors that share one set of draws, each with its own weights.

    ``numbers`` says which posteriors. ``draws`` is (draws, parameters), and ``log_weights`` is (posteriors, draws).

    Attributes
    ----------
    trusted
        (posteriors,): whether each posterior's weights can be trusted.
    batches
        (draws,): draws with the same number are not independent.
    before, own
        Where units' own parameters were drawn again: the draws as they were, and each posterior's places in them.
    """

    numbers: np.ndarray
    draws: np.ndarray
    log_weights: np.ndarray
    trusted: np.ndarray
    batches: np.ndarray | None = None
    before: np.ndarray | None = None
    own: Sequence[list[int]] = field(default_factory=list)

    def weights(self) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield (rows, their normalised weights) for a few posteriors at a time, to bound memory."""
        for rows in chunks(len(self.numbers), len(self.draws)):
            yield rows, np.nan_to_num(normalise(self.log_weights[rows])[0])


def systematic(weights: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Draw ``count`` indices by systematic resampling: in order, each as often as its weight asks, to within one."""
    totals = np.cumsum(weights)
    return totals[:-1].searchsorted(totals[-1] * (np.arange(count) + rng.random()) / count)


class Samples:
    """Makes weighted draws from the ``wanted`` held-out posteriors of one candidate, or by default from all.

    ``draws`` and ``weights`` are a sample of the whole posterior.
    """

    def __init__(self, posteriors: Posteriors, wanted: np.ndarray | None = None) -> None:
        self.posteriors, self.problem, [self.candidate] = posteriors, posteriors.problem, posteriors.candidates
        self.basis = self.problem.settings.target.basis
        self.count = self.problem.splits.count if self.problem.scheme else self.problem.observations.count
        self.wanted = np.ones(self.count, bool) if wanted is None else wanted
        sample = posteriors.points.sample(posteriors)
        self.is_settled = sample.unsettled is None or not sample.unsettled.any()
        if isinstance(posteriors.points, Draws) or not self._conditional:
            # A point may have too little weight for a float, and yet carry a held-out posterior.
            draws, [logs] = posteriors.points.draws, posteriors.points.draw_log_weights(posteriors.weights.logs)
        else:
            draws, logs = sample.draws, np.log(sample.weights[0])
        kept = np.flatnonzero(logs > -np.inf)
        if len(kept) > (most := max(policy.FEWEST_SCORED_DRAWS, _KEPT_VALUES // self.count)):
            kept = np.sort(np.random.default_rng(0).choice(kept, most, replace=False))
        self.draws, (self.weights, log_total) = draws[kept], normalise(logs[kept])
        self._log_weights = logs[kept] - log_total
        #: For draws of chains, the batch of each. Those of one batch are not independent.
        self.batches = posteriors.points.pooled.batches[kept] if isinstance(posteriors.points, Draws) else None
        #: (posteriors,): log E[1 / p(what is left out | draw)], as the scores have it.
        self._log_means = posteriors.tilted(self.basis).values[0, : self.count]

    def parts(self) -> Iterator[Part]:
        """Yield the draws and weights of the wanted posteriors, each posterior in exactly one part.

        Those for which no way is accurate come last, with their plain importance weights.
        """
        yield from self._shared
        left = self._left
        if self._conditional and len(left) and (size := self._affordable_points(len(left))):
            for number, weights in tilted(self.posteriors, self.basis, left.tolist()):
                yield self._drawn_anew(self._conditional, number, weights, size)
        elif len(left):
            terms = self.posteriors.terms
            was_plain = ~np.isin(left, terms.integrated) & bool(terms.integrated or not self._conditional)
            log_weights = self.plain_log_weights[left]
            trusted = was_plain & _are_accurate(log_weights, self._log_means[left], 0, np.inf)
            yield Part(left, self.draws, log_weights, trusted, self.batches)

    @property
    def _left(self) -> np.ndarray:
        """The numbers of the wanted posteriors that no shared draws serve."""
        return np.setdiff1d(np.flatnonzero(self.wanted), np.concatenate([part.numbers for part in self._shared]))

    @property
    def seconds_to_draw(self) -> float:
        """About how long it takes to draw those that are left anew, from sizes alone."""
        if not (self._conditional and (count := len(self._left))):
            return 0.0
        return self._seconds(count, self._affordable_points(count))

    @cached_property
    def _shared(self) -> list[Part]:
        """The parts in which many posteriors share draws: by plain weights, or with units' own parameters redrawn."""
        least = policy.COVERAGE * min(float(tails.effective_size(self.weights)), self.problem.settings.total_draws)
        is_accurate = _are_accurate(self.plain_log_weights, self._log_means, least, self.problem.goal.most_k)
        easy, hard = np.flatnonzero(self.wanted & is_accurate), np.flatnonzero(self.wanted & ~is_accurate)
        log_weights = self.plain_log_weights[easy] if len(easy) < self.count else self.plain_log_weights
        parts = [Part(easy, self.draws, log_weights, np.ones(len(easy), bool), self.batches)]
        may_integrate = self.problem.settings.integrates_own or self._conditional
        if len(hard) and may_integrate and self.basis is Basis.LEAVE_OUT:
            parts += self._with_own_parameters(hard.tolist())
        return parts

    @cached_property
    def plain_log_weights(self) -> np.ndarray:
        """The log importance weights from the whole posterior to each held-out one, as (posteriors, draws).

        Each is the draw's own log weight minus log p(what is left out | draw), with no smoothing.
        """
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
        """Yield parts for the ``hard`` units, in which each unit's own parameters are redrawn without its data.

        A hard unit is one whose plain weights are not accurate enough. It is skipped if the new weights fail too.
        """
        rng = np.random.default_rng(0)
        points, count = self.posteriors.points, self.problem.settings.total_draws
        of_scores = points.own.get(self.candidate.density) if isinstance(points, Draws) else None
        if isinstance(of_scores, OwnParameters):
            conditional = of_scores.serving(hard)
        else:
            draws = rng.permutation(self.draws[systematic(self.weights, count, rng)])
            conditional = OwnParameters(Reach(self.candidate, draws), hard, thorough=True)
        if not conditional.units:
            return
        draws = self.draws[systematic(self.weights, min(conditional.most_points, count), rng)]
        held_out, redrawn = conditional.redrawn(self.candidate, draws)
        units, log_weights = np.array(conditional.units), -held_out.T - np.log(len(draws))
        least = policy.LEAVE_OUT_COVERAGE * self.problem.settings.total_draws
        is_accurate = _are_accurate(log_weights, self._log_means[units], least, self.problem.goal.most_k)
        if not self._conditional:
            is_accurate |= np.isin(units, self.posteriors.terms.integrated)
        row_of = {unit: row for row, unit in enumerate(conditional.units)}
        for layer in _layers({unit: redrawn[unit] for unit in units[is_accurate & np.isin(units, hard)].tolist()}):
            moved = draws.copy()
            for unit in layer:
                moved[:, list(redrawn[unit])] = np.transpose(list(redrawn[unit].values()))
            rows, own = [row_of[unit] for unit in layer], [list(redrawn[unit]) for unit in layer]
            yield Part(units[rows], moved, log_weights[rows], np.ones(len(rows), bool), before=draws, own=own)

    # --- A conditional.

    @cached_property
    def _conditional(self) -> Conditional | None:
        """A conditional of the kind that gave the scores, set up only to draw, or None if nothing is integrated out."""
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
        """Return how many points there is time to solve for each of so many posteriors, or 0 if too few."""
        assert self._conditional is not None
        if self._seconds(posteriors, _FEWEST_POINTS) > _MOST_SECONDS:
            return 0
        in_time = policy.NODE_SECONDS / (posteriors * self._conditional.costs.solve)
        return int(np.clip(in_time, _FEWEST_POINTS, policy.SCORED_DRAWS // 2))

    def _seconds(self, posteriors: int, points: int) -> float:
        """Estimate the seconds to solve so many points for each of so many posteriors, and to predict from them."""
        assert self._conditional is not None
        predicting = policy.SCORED_DRAWS * self.problem.observations.layout.size * _PER_VALUE
        return posteriors * (points * self._conditional.costs.solve + predicting)

    def _drawn_anew(self, conditional: Conditional, number: int, weights: np.ndarray, size: int) -> Part:
        """Draw one held-out posterior anew: resample the outer parameters, and draw the inner ones given them.

        ``weights`` is (points,), and at most ``size`` distinct points are used. The inner draws are antithetic pairs,
        given the training data. If too many points cannot be solved, the plain weights are returned, as untrusted.
        """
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
            return Part(np.array([number]), self.draws, self.plain_log_weights[[number]], np.zeros(1, bool))
        draws = conditional.parameters(outer[is_solved], inner[is_solved]).reshape(-1, len(conditional.start))
        if self._corrects_skewness:
            exact = partial(probing.weighted_log_posterior, self.candidate.density, self.candidate.hyper, 1.0 * trained)
            draws = metropolis.moved(draws, exact, metropolis.differences, rng)
        log_weights = np.log(copies[is_solved]).repeat(inner.shape[1])
        is_resampled = np.count_nonzero(weights) > size and len(outer) > 1
        batches = np.arange(is_solved.sum()).repeat(inner.shape[1]) if is_resampled else None
        return Part(np.array([number]), draws, log_weights[None], np.ones(1, bool), batches)


def _are_accurate(log_weights: np.ndarray, log_means: np.ndarray, least: float, most_k: float) -> np.ndarray:
    """Return whether each posterior's importance weights are accurate enough to use, as (posteriors,).

    They need an effective sample size of ``least``, a Pareto k of at most ``most_k`` unless every weight is slight, and
    a log sum that agrees with ``log_means``, which the scores imply.
    """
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
    """Split the units into sets within which no two have an own parameter in common.

    The units of a set can then share one array of draws.
    """
    layers: list[tuple[list[int], set[int]]] = []
    for unit, own in places.items():
        layer = next((layer for layer in layers if layer[1].isdisjoint(own)), None)
        if layer is None:
            layers.append(layer := ([], set()))
        layer[0].append(unit)
        layer[1].update(own)
    return [units for units, _ in layers]
