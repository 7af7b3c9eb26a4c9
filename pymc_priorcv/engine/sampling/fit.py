"""One fit, with its diagnostics and its antithetic points, ready to be pooled."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from pymc_priorcv.core import policy
from pymc_priorcv.core.status import Reason, Status
from pymc_priorcv.model import probing
from pymc_priorcv.model.candidate import Candidate
from pymc_priorcv.model.density.joint import chunks
from pymc_priorcv.model.folds import WHOLE, Fold
from pymc_priorcv.model.graph.digests import digest
from pymc_priorcv.numerics import bridge, exploration, tails
from pymc_priorcv.numerics.folds.splits import Splits
from pymc_priorcv.numerics.pooling import antithetic_share

from .job import Arrays, has_diverged
from .probes import Probes

#: The log priors of this many candidates are kept: a working set, and the anchors.
_REMEMBERED = 140
#: Reflections are made if, on a pilot of this many draws, they get this share of the weight.
_PILOT, _USEFUL_SHARE = 64, 0.1
#: A discrete parameter that never moved is given this standard deviation, about that of a rare jump to a neighbour.
_LEAST_DISCRETE_SD = 0.4
#: The sampler's log-density may differ from the model's by a constant, and by this rounding: absolute, and relative.
_DENSITY_NOISE, _RELATIVE_NOISE = 1e-3, 1e-6
#: In short runs R-hat exceeds its limit by chance alone, so it may reach 1 plus this over the length of a chain.
#: Likewise one effective draw in this many is enough.
_SHORT_RUN = 25
#: A batch spans at least this many draws, and this many autocorrelation times. There are at least so many
#: batches in all, and at most so many to a chain.
_BATCH_DRAWS, _BATCH_TIMES, _FEWEST_BATCHES, _MOST_PER_CHAIN = 100, 5, 8, 10
#: With this many draws for each parameter, their correlations are worth estimating.
_DRAWS_PER_PARAMETER = 5
#: Probes for each parameter, and the fewest and most in all.
_PROBES_PER_AXIS, _FEWEST_PROBES, _MOST_PROBES = 40, 400, 3000
#: In nats. A probe whose weight is this small, even without its worst unit, is dropped.
_HOPELESS = 40


@dataclass(frozen=True, eq=False)
class State:
    """Identifies a posterior: that of a candidate, given a fold's training data."""

    candidate: Candidate
    fold: Fold = WHOLE

    def __eq__(self, other: object) -> bool:
        return isinstance(other, State) and (self.candidate.key, self.fold) == (other.candidate.key, other.fold)

    def __hash__(self) -> int:
        return hash((self.candidate.key, self.fold))

    def evaluate(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The (points, units) log-likelihood, and the (points,) log posterior."""
        candidate, fold = self.candidate, self.fold
        terms = probing.unit_terms(candidate, points)
        with np.errstate(invalid="ignore"):
            level = probing.log_priors([candidate], points)[0] + probing.summed(candidate, points, terms)
            if not fold.whole:
                level -= (1 - fold.weight) * probing.dropped(candidate, points, [fold], terms)[0]
        return terms, np.where(np.isfinite(level), level, -np.inf)


def is_same_density(level: np.ndarray, recorded: np.ndarray) -> bool:
    """Whether a log posterior is the one that a sampler recorded at the same draws, up to a constant and rounding."""
    with np.errstate(invalid="ignore"):
        return bool(np.std(level - recorded) < _DENSITY_NOISE + _RELATIVE_NOISE * np.abs(level).max())


class Fit:
    """The draws of one state. ``room`` is how many log-likelihood values it may keep.

    Each draw x is paired with its antithetic point x' = 2 x̄ - x, and the two share the draw's weight in proportion
    to their densities. That leaves every expectation as it is, and cancels the noise that is odd in x.

    Attributes
    ----------
    draws, level
        (draws, parameters), and their log posterior.
    points, mass, origin
        The draws and their antithetic points, each one's share of its draw, and that draw's number.
    low, high
        (units,) bounds on the log-likelihood over the points.
    has_edge
        Whether some antithetic point is impossible, so that the density does not fall smoothly to zero.
    """

    def __init__(self, state: State, arrays: Arrays, room: int, antithetic: bool = True) -> None:
        self.state, self.arrays = state, arrays
        self.density, self.hyper = state.candidate.density, state.candidate.hyper
        self.chains, self.length, size = arrays["points"].shape
        self.count = self.chains * self.length
        self.draws = arrays["points"].reshape(self.count, size)
        self.spread = np.maximum(self.draws.std(axis=0), np.where(self.density.discrete, _LEAST_DISCRETE_SD, 0))
        self.divergences = int(arrays["diverging"].sum())
        self.has_edge = False
        self._make_points(
            antithetic and self.density.smooth and self._reflections_help(),
            keep=2 * self.count * self.density.observations.count <= room,
        )
        self.box = exploration.box(self.points, self.density.discrete)
        self.rhat, self.ess = tails.convergence(self._monitored()) if self.finite else (np.inf, 0.0)
        self._priors: dict[str, np.ndarray] = {}
        self._dropped: dict[Fold, np.ndarray] = {}
        self._ratios: dict[Splits, list[tuple[slice, np.ndarray]]] = {}

    def thinned(self, count: int) -> "Fit":
        """Return a fit of about ``count`` evenly spaced draws and no antithetic points, for when points are costly."""
        length = min(self.length, int(np.ceil(count / self.chains)))
        kept = np.linspace(0, self.length - 1, length).astype(int)
        return Fit(self.state, {name: self.arrays[name][:, kept] for name in ("points", "diverging")}, 0, False)

    def _paired(self, draws: np.ndarray, centre: np.ndarray) -> tuple[np.ndarray, ...]:
        """Reflect the draws about ``centre``, and return the points, their log-likelihood, log posterior and masses.

        The draws come first in each array, and then their reflections.
        """
        points = np.concatenate([draws, 2 * centre - draws])
        terms, level = self.state.evaluate(points)
        of_draws, of_reflections = np.split(level, 2)
        self.has_edge |= bool(np.isinf(of_reflections).any())
        with np.errstate(invalid="ignore"):
            share = antithetic_share(of_draws, of_reflections)
        return points, terms, level, np.append(1 - share, share)

    def _reflections_help(self) -> bool:
        """Whether antithetic points get enough of the weight, in a pilot sample, to be worth computing."""
        pilot = self.draws[:: max(1, self.count // _PILOT)]
        *_, mass = self._paired(pilot, self.draws.mean(axis=0))
        return bool(mass[len(pilot) :].mean() > _USEFUL_SHARE)

    def _make_points(self, antithetic: bool, keep: bool) -> None:
        """Compute the points, their masses and their densities, in one pass over the draws.

        With ``keep``, the pointwise log-likelihood is kept for later passes.
        """
        centre, units = self.draws.mean(axis=0), self.density.observations.count
        self.low, self.high = np.full(units, np.inf), np.full(units, -np.inf)
        self.level, kept, parts = np.empty(self.count), [], []
        for part in chunks(self.count, 2 * self.density.observations.layout.size):
            own = self.draws[part]
            if antithetic:
                points, terms, level, mass = self._paired(own, centre)
            else:
                points, mass = own, np.ones(len(own))
                terms, level = self.state.evaluate(own)
            self.level[part] = level[: len(own)]
            origin = np.resize(np.arange(part.start, part.stop), len(points))
            if not (used := mass > 0).all():
                points, terms, mass, origin = points[used], terms[used], mass[used], origin[used]
            self.low, self.high = np.minimum(self.low, terms.min(axis=0)), np.maximum(self.high, terms.max(axis=0))
            parts.append((points, mass, origin, terms.sum(axis=1)))
            if keep:
                kept.append(terms)
        self.points, self.mass, self.origin, self.total = map(np.concatenate, zip(*parts))
        self.finite = bool(np.isfinite(self.total).all() and np.isfinite(self.level).all())
        self._cache = np.concatenate(kept) if keep else None

    def _monitored(self) -> np.ndarray:
        """Return the values whose convergence is checked, as (chain, draw, quantity): parameters and log posterior.

        The direction that leaving out frees can be stuck while every parameter mixes along others, so the
        log-likelihood of what a fold drops is checked too.
        """
        columns = [self.draws, self.level]
        if not self.state.fold.whole:
            parts = chunks(self.count, self.density.observations.layout.size)
            dropped = [probing.dropped(self.state.candidate, self.draws[part], [self.state.fold])[0] for part in parts]
            columns.append(np.concatenate(dropped))
        return np.column_stack(columns).reshape(self.chains, self.length, -1)

    # --- Whether it can be used.

    @property
    def divergent(self) -> bool:
        return has_diverged(self.arrays)

    @property
    def mixes_slowly(self) -> bool:
        """Whether its fault is a high R-hat or too few effective draws, which longer chains may cure."""
        return self.fault is not None and self.fault.reason in (Reason.CHAINS_DISAGREE, Reason.MIXES_SLOWLY)

    @cached_property
    def fault(self) -> Status:
        """Why the fit cannot be used, or None if it can."""
        if not self.finite:
            return Reason.NOT_FINITE()
        if self.divergent:
            return Reason.DIVERGED(self.divergences / self.count)
        if "lp" in self.arrays and not is_same_density(self.level, self.arrays["lp"].ravel()):
            return Reason.WRONG_DENSITY()
        if self.rhat > max(policy.RHAT_LIMIT, 1 + _SHORT_RUN / self.length):
            return Reason.CHAINS_DISAGREE(self.rhat)
        if self.ess < min(policy.FEWEST_EFFECTIVE, self.count / _SHORT_RUN):
            return Reason.MIXES_SLOWLY(self.ess)
        return None

    def batches(self) -> np.ndarray:
        """Return each draw's batch number, for batch means.

        A batch is a stretch of one chain, long beside the autocorrelation time.
        """
        shortest = max(_BATCH_DRAWS, _BATCH_TIMES * self.count / max(self.ess, 1))
        per_chain = int(np.clip(self.length // shortest, np.ceil(_FEWEST_BATCHES / self.chains), _MOST_PER_CHAIN))
        within_chain = np.arange(self.length) * per_chain // self.length
        return (per_chain * np.arange(self.chains)[:, None] + within_chain).ravel()

    # --- Densities at the points.

    @property
    def cached(self) -> int:
        """The number of log-likelihood values that are kept in memory."""
        return 0 if self._cache is None else self._cache.size

    def forget(self) -> None:
        """Free the kept log-likelihoods, log priors and log ratios."""
        self._cache, self._priors, self._ratios = None, {}, {}

    def log_prior(self, candidates: Sequence[Candidate]) -> np.ndarray:
        """Return each candidate's log prior at the points, as (candidates, points). The first few are cached."""
        new = [c for c in candidates if c.key not in self._priors]
        found = self._priors | dict(zip((c.key for c in new), probing.log_priors(new, self.points)))
        if len(found) <= _REMEMBERED:
            self._priors = found
        return np.array([found[c.key] for c in candidates]).reshape(len(candidates), len(self.points))

    def _kept_terms(self, width: int = 0) -> Iterator[tuple[slice, np.ndarray | None]]:
        """Yield slices of the points, each with its pointwise log-likelihood if that was kept, and else None."""
        for part in chunks(len(self.points), max(width, self.density.observations.layout.size)):
            yield part, None if self._cache is None else self._cache[part]

    def unit_terms(self) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield slices of the points, each with its (points, units) log-likelihood."""
        for part, terms in self._kept_terms():
            yield part, probing.unit_terms(self.state.candidate, self.points[part]) if terms is None else terms

    def dropped(self, folds: Sequence[Fold]) -> np.ndarray:
        """Return the log-likelihood of the data that each fold leaves out, as (folds, points)."""
        if self._cache is not None and all(fold.unit is not None for fold in folds):
            return self._cache[:, [fold.dropped[0] for fold in folds]].T
        if new := [fold for fold in folds if fold not in self._dropped]:
            candidate = self.state.candidate
            parts = [probing.dropped(candidate, self.points[part], new, terms) for part, terms in self._kept_terms()]
            self._dropped.update(zip(new, np.concatenate(parts, axis=1)))
        return np.array([self._dropped[fold] for fold in folds]).reshape(len(folds), len(self.points))

    def log_ratios(self, splits: Splits) -> Iterable[tuple[slice, np.ndarray]]:
        """Return slices of the points, each with its ``Splits.log_ratios``.

        A joint term's are slow to compute, and so are kept.
        """
        if splits in self._ratios:
            return self._ratios[splits]
        parts = (
            (part, probing.log_ratios(self.state.candidate, self.points[part], splits, terms))
            for part, terms in self._kept_terms(splits.width)
        )
        fits_in_memory = self._cache is not None and splits.width <= 2 * len(self.low)
        if self.density.factorised or not fits_in_memory:
            return parts
        return self._ratios.setdefault(splits, list(parts))

    @cached_property
    def likelihood_score(self) -> np.ndarray:
        """The gradient of the log-likelihood at each point."""
        return self.density.likelihood_score(self.points, self.hyper)

    # --- Its normalising constant, and what lies beyond its draws.

    def _rng(self) -> np.random.Generator:
        """Return a generator seeded by the draws, so that what is derived from a fit needs no seed of its own."""
        return np.random.default_rng(int(digest(self.draws[:8]), 16))

    @cached_property
    def rough_log_z(self) -> float:
        """The log normalising constant, were the posterior normal: E[log density] + ½ log |2πe Σ|."""
        size, spread = len(self.spread), self.spread.clip(1e-300)
        entropy = np.log(spread).sum() + size * (1 + np.log(2 * np.pi)) / 2
        if self.count > _DRAWS_PER_PARAMETER * size:
            standard = ((self.draws - self.draws.mean(axis=0)) / spread)[:, ~self.density.discrete]
            entropy += np.log(np.linalg.eigvalsh(standard.T @ standard / self.count).clip(1e-12)).sum() / 2
        return float(self.level.mean() + entropy)

    @cached_property
    def log_evidence(self) -> tuple[float, float]:
        """The log normalising constant of a fit to all the data, by bridge sampling, and its standard error."""
        log_posterior = partial(probing.log_posterior, self.state.candidate)
        return bridge.log_evidence(self.arrays["points"], log_posterior, self.density.discrete, self._rng())

    @cached_property
    def probes(self) -> Probes:
        """Importance samples beyond the range of the draws, made by stretching the draws outwards.

        Their weights are relative to the fit's normalising constant.
        """
        axes, candidate, fold = np.flatnonzero(~self.density.periodic), self.state.candidate, self.state.fold
        if not len(axes):
            return Probes(self.draws[:0], np.zeros(0), np.zeros(0))
        count = int(np.clip(_PROBES_PER_AXIS * len(axes), _FEWEST_PROBES, _MOST_PROBES))
        points, source, log_volume = exploration.stretch(self.draws, axes, self.density.discrete, count, self._rng())
        beyond = ~self.holds(points)
        probes = Probes.at(candidate, points[beyond], log_volume[beyond] - self.level[source[beyond]])
        # Another candidate may give a probe as much prior density as this one gives its draw.
        log_weights = probes.log_base + probing.log_priors([candidate], self.draws[source[beyond]])[0]
        if fold.by_observation:
            gained_by_leaving_out = -probing.dropped(candidate, probes.points, [fold])[0]
        else:
            gained_by_leaving_out = self.high.max() - probes.worst
        return probes.take(log_weights + gained_by_leaving_out > -_HOPELESS).with_digits(candidate)

    def holds(self, points: np.ndarray) -> np.ndarray:
        """Return whether each point lies in ``box``: the range of this fit's points, with a margin."""
        low, high = self.box
        return np.asarray(((points >= low) & (points <= high)).all(axis=1))
