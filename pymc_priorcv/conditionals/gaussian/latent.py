"""Integrate x out at each node."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ... import policy
from ...model.candidate import Candidate
from ...numerics.latent.designs import Gaussian, Latent
from ...numerics.latent.propagation import Tilted, floored, matched, propagate, tilt
from ...numerics.latent.removal import Blocks, Corrections, NestedBlocks, Nesting, Sites, hermite_moments
from ...problem import Problem
from ..base import Solved, Solver
from . import predictions
from .batch import Batch, Linear
from .likelihood import Likelihood
from .structure import Structure

_EPSILON = np.finfo(float).eps


class LatentSolver(Solver):
    """Only the last factors are kept between calls, as a start for the next."""

    def __init__(self, problem: Problem, structure: Structure, candidates: Sequence[Candidate]) -> None:
        super().__init__(problem, structure, candidates)
        density = structure.density
        self.likelihood = problem.space.derived((Likelihood, density), lambda: Likelihood(density, structure.sites))
        example = self.batch(candidates[:1], structure.graphs.start[None, structure.outer])
        self.predictor, self.prior = Linear(self.likelihood.predictor, example), Linear(structure.prior_slope, example)
        self.exact = not len(self.likelihood.approximated)
        units = problem.observations.unit_of
        #: The units by size: their numbers, and their (units, size) observations.
        counts, order = np.bincount(units), np.argsort(units, kind="stable")
        firsts = np.cumsum(counts) - counts
        by_size = (np.flatnonzero(counts == size) for size in np.unique(counts))
        self.units = [(own, order[firsts[own, None] + np.arange(counts[own[0]])]) for own in by_size]
        self.nesting = None
        if self.exact and self.predictor.pattern and len(units) == self.likelihood.size > len(counts):
            nesting = Nesting(self.predictor.pattern, units)
            self.nesting = nesting if nesting.used.size < len(units) else None
        self.partners = min(len(self.likelihood.approximated), max(8, policy.CORRECTED_PAIRS // self.likelihood.size))
        self.concave, self.complete = self.likelihood.concave, self.partners == len(self.likelihood.approximated)
        self._warm: tuple[np.ndarray, np.ndarray] | None = None
        #: Whether the draws of x come with their true likelihood wherever it is skewed.
        self.reweighs = problem.settings.cloud * len(self.likelihood.approximated) <= policy.REWEIGHTED_VALUES
        self.runs = problem.splits.runs(policy.RUN * self.exact) if problem.scheme else []

    @property
    def active(self) -> np.ndarray:
        """(sites,): those of the trained observations, and all that stand for priors."""
        return np.r_[self.trained, np.ones(self.likelihood.size - len(self.trained), dtype=bool)]

    @property
    def _values(self) -> int:
        slots = len(self.predictor.probes)
        per_site = (slots**2 if self.predictor.pattern else slots) + (0 if self.exact else 30 + self.partners)
        per_site += sum(index.size * min(index.shape[1], self.size) for _, index in self.units) // self.likelihood.size
        runs = max((len(run.involved) ** 2 for run in self.runs if run.part.nested), default=0)
        return self.likelihood.size * per_site + 2 * self.size**2 + 4 * runs

    @property
    def seconds(self) -> tuple[float, float]:
        """A node forms and factorises the precision for each round of updates and each run of folds."""
        n, d, slots = self.likelihood.size, self.size, len(self.predictor.probes)
        per_site = 1e-8 * slots**2 if self.predictor.pattern else 1.5e-10 * d**2 + 5e-9 * d
        algebra, step = 2e-5 + n * per_site + 5e-11 * d**3 + 2e-8 * d**2, 3e-6 + n * (3e-8 + 1e-9 * slots) + 1e-8 * d
        if self.exact:
            return (algebra + 1e-7 * n) * (1 + len(self.runs)), step
        coarse, fine = (len(rule[0]) for rule in self.likelihood.rules)
        solve = 5 * algebra + 2e-7 * coarse * len(self.likelihood.approximated) + 1e-7 * n * (fine + self.partners)
        return solve * (1 + 0.6 * len(self.runs)), step

    def latent(self, batch: Batch) -> Latent:
        slopes, shift = self.prior(batch)
        return Latent(-slopes.rows(slice(None)), shift, *self.predictor(batch))

    def factors(
        self, batch: Batch, latent: Latent, near: tuple[np.ndarray, np.ndarray] | None = None, roughly: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """(nodes, n) t and ν, and NaN where they do not settle. They start ``near``, as they last were, or afresh."""
        approximated, nodes, active = self.likelihood.approximated, np.arange(len(batch)), self.active
        t, nu = (np.where(active, x, 0) for x in self.likelihood.exact_factors(batch))
        starts = [near and (near[0][:, approximated], near[1][:, approximated]), self._warm]
        for start in [] if self.exact else [*filter(None, starts), None]:
            part, place = batch.take(nodes), np.ix_(nodes, approximated)
            t[place], nu[place] = (x * active[approximated] for x in start or self._fresh(part))
            own = latent if len(nodes) == len(batch) else latent.take(nodes)
            t[nodes], nu[nodes], settled = self.propagate(part, own, t[nodes], nu[nodes], roughly)
            if not len(nodes := nodes[~settled]):
                break
        if not self.exact:
            t[nodes] = np.nan
        return t, nu

    def propagate(self, batch: Batch, latent: Latent, t: np.ndarray, nu: np.ndarray, roughly: bool = False) -> tuple:
        likelihood, approximated = self.likelihood, self.likelihood.approximated
        return propagate(
            latent,
            likelihood.non_gaussian.terms(batch),
            approximated,
            self.active[approximated],
            t,
            nu,
            likelihood.rules[0],
            roughly,
        )

    def _fresh(self, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        """Factors from a standard normal cavity. Under a wide prior the first step would overshoot."""
        zero = np.zeros((len(batch), len(self.likelihood.approximated)))
        terms, rule = self.likelihood.non_gaussian.terms(batch), self.likelihood.rules[0]
        return matched(tilt(terms, np.arange(len(batch)), zero, zero + 1, zero, zero, rule), zero, zero + 1, zero, zero)

    def heights(self, batch: Batch, sites: Sites, e: np.ndarray) -> np.ndarray:
        """(nodes, n): the log of each factor at e, such that it has the term's integral over the cavity."""
        likelihood, heights = self.likelihood, self.likelihood.values(batch, e)
        if not self.exact:
            mean, v, t, g = (x[:, likelihood.approximated] for x in (e, sites.v, sites.t, sites.g))
            tilted = tilt(
                likelihood.non_gaussian.terms(batch), np.arange(len(batch)), mean, v, t, g, likelihood.rules[0]
            )
            heights = heights.copy()
            heights[:, likelihood.approximated] = tilted.log_integral - np.log(2 * np.pi * v) / 2
        return heights

    def sites(self, latent: Latent, t: np.ndarray, nu: np.ndarray) -> tuple[Sites, np.ndarray]:
        gaussian, e = latent.posterior(t, nu)
        return Sites(latent.design, gaussian, floored(latent.design.variances(gaussian), e), t, nu - t * e), e

    def log_volume(self, batch: Batch, gaussian: Gaussian) -> np.ndarray:
        """(nodes,): the log evidence, but for the sum of the heights."""
        prior = batch.run(self.structure.prior, gaussian.mean[:, None])[:, 0, 0]
        volume = prior + (self.size * np.log(2 * np.pi) - gaussian.log_det) / 2
        return np.where(gaussian.condition < policy.WORST_CONDITION, volume, np.nan)

    def _level(self, batch: Batch) -> np.ndarray:
        latent = self.latent(batch)
        t, nu = self.factors(batch, latent, roughly=True)
        if self.exact:
            gaussian, e = latent.posterior(t, nu)
            return self.log_volume(batch, gaussian) + self.likelihood.values(batch, e)[:, self.active].sum(1)
        sites, e = self.sites(latent, t, nu)
        return self._remember(self.evidence(batch, sites, e), t, nu)

    def evidence(self, batch: Batch, sites: Sites, e: np.ndarray) -> np.ndarray:
        """(nodes,), with no corrections."""
        return self.log_volume(batch, sites.gaussian) + self.heights(batch, sites, e)[:, self.active].sum(1)

    def _remember(self, log_z: np.ndarray, t: np.ndarray, nu: np.ndarray) -> np.ndarray:
        if not self.exact and np.isfinite(log_z).any():
            best, approximated = np.nanargmax(log_z), self.likelihood.approximated
            self._warm = t[best, approximated], nu[best, approximated]
        return log_z

    def _solve(self, candidate: Candidate, batch: Batch, draws: np.ndarray) -> Solved:
        latent = self.latent(batch)
        t, nu = self.factors(batch, latent)
        sites, e = self.sites(latent, t, nu)
        heights, gaussian = self.heights(batch, sites, e)[:, None], sites.gaussian
        volume = self.log_volume(batch, gaussian)
        self._remember(volume + heights.sum((1, 2)), t, nu)
        corrections, excess, pairs = None, np.zeros((3, len(batch), 1, e.shape[1])), np.zeros((len(batch), 1))
        if not self.exact:
            fine, corrections, tilted = self.refine(batch, sites, e)
            excess = _excess(sites, fine, corrections, tilted)
            heights = np.stack([heights[:, 0], fine], axis=1)
            pairs = corrections.pairs.sum((1, 2))[:, None] * [0, 0.5]

        shape = (len(batch), heights.shape[1], self.problem.observations.count)
        held, moments, inflation = np.empty(shape), np.empty((3, *shape)), np.zeros(len(batch))
        if self.nesting:
            nested, level = NestedBlocks(sites, self.nesting), self.problem.observations.by_unit(heights)
            held, moments = level + nested.held_out[:, None], nested.moments()[:, :, None] + [level, 0 * level, level]
            inflation = nested.inflation.sum(1)
        for units, index in [] if self.nesting else self.units:
            blocks, level = Blocks(sites, index), heights[:, :, index].sum(3)
            held[:, :, units] = level + blocks.held_out[:, None]
            if corrections:
                held[:, 1, units] += corrections.held_out(blocks)
            own = blocks.moments()[:, :, None] + excess[..., index].sum(4)
            own[[0, 2]] += level
            if corrections and index.shape[1] > 1:
                # A group's moments are its factors', amended site by site. The amendment is their error.
                own[:, :, 0] -= excess[:, :, 0][..., index].sum(3)
            moments[..., units] = own
            inflation += blocks.inflation.sum(1)
        x = gaussian.mean[:, None] + draws @ gaussian.root.mT
        # An explicit inverse loses more digits than a root does.
        rounding = _EPSILON * (
            gaussian.condition * inflation
            if self.predictor.pattern
            else gaussian.condition * shape[2] + 100 * inflation
        )
        solved = {"log_z": volume[:, None] + heights.sum(2) + pairs, "held": held, "rounding": rounding, "x": x}
        solved |= dict(zip(("mean", "variance", "log_mean"), moments))
        solved["skew"] = np.abs(corrections.skewness).max(1) if corrections else np.zeros(len(batch))
        solved["log_ratio"] = np.zeros(x.shape[:2])
        if self.problem.quantities and self.reweighs and (solved["skew"] > policy.SKEWED).any():
            solved["log_ratio"] = self._log_ratios(batch, sites, e, heights[:, 1], x) - pairs[:, 1:]
        if self.problem.tests:
            solved["tests"] = predictions.held_out(self, candidate, batch, sites, corrections)
        if self.problem.scheme:
            solved["folds"], lost_digits = predictions.by_folds(self, batch, latent, (t, nu), solved["log_z"])
            solved["rounding"] = rounding + _EPSILON * lost_digits
        solved["log_z"][~self._agrees(batch, latent, gaussian, x[:, 0])] = np.nan
        return solved

    def _log_ratios(self, batch: Batch, sites: Sites, e: np.ndarray, heights: np.ndarray, x: np.ndarray) -> np.ndarray:
        """(nodes, draws): the log of the true terms over their factors, at (nodes, draws, d) values of x."""
        approximated = self.likelihood.approximated
        u = sites.design.times((x - sites.gaussian.mean[:, None]).mT)[:, approximated].mT
        factors = heights[:, None, approximated] + u * (
            sites.g[:, None, approximated] - sites.t[:, None, approximated] * u / 2
        )
        return (
            self.likelihood.non_gaussian.terms(batch)(np.arange(len(batch)), e[:, None, approximated] + u) - factors
        ).sum(2)

    def refine(self, batch: Batch, sites: Sites, e: np.ndarray) -> tuple[np.ndarray, Corrections, Tilted]:
        """By the finer rule: the heights, the corrections, and the tilted densities."""
        likelihood = self.likelihood
        tilted = tilt(likelihood.terms(batch), np.arange(len(batch)), e, sites.v, sites.t, sites.g, likelihood.rules[1])
        h = np.array([tilted.mean(polynomial) for polynomial in _polynomials(sites, tilted)])
        approximated = likelihood.approximated[self.active[likelihood.approximated]]
        corrections = Corrections(sites, h, *_partners(approximated, h, self.partners))
        return tilted.log_integral - np.log(2 * np.pi * sites.v) / 2, corrections, tilted

    def _agrees(self, batch: Batch, latent: Latent, gaussian: Gaussian, x: np.ndarray) -> np.ndarray:
        """(nodes,): whether the model's own density is the assumed one, at a draw from each node's posterior."""
        at_mean, at_draw = batch.run(self.structure.prior, np.stack([gaussian.mean, x], axis=1)).swapaxes(0, 1)
        step, middle = x - gaussian.mean, (x + gaussian.mean) / 2
        pull = (latent.precision @ middle[..., None])[..., 0]
        terms = self.likelihood.values(batch, latent.design.times(x[..., None])[..., 0] + latent.offset).sum(1)
        assumed = at_mean[:, 0] + (step * (latent.shift - pull)).sum(1) + terms
        scale = np.abs(step * pull).sum(1) + np.abs(terms) + gaussian.condition * 1e-6 + 100
        return (assumed == at_draw[:, 1]) | (np.abs(assumed - at_draw[:, 1]) < 1e-6 * scale)


def _polynomials(sites: Sites, tilted: Tilted) -> list[np.ndarray]:
    return hermite_moments(tilted.offsets / np.sqrt(sites.v)[:, None], -1.0)


def _excess(sites: Sites, heights: np.ndarray, corrections: Corrections, tilted: Tilted) -> np.ndarray:
    """(3, nodes, orders, n): what each term's moments add to its factor's."""
    departure = sum(
        felt[:, None] * polynomial for felt, polynomial in zip(corrections.felt, _polynomials(sites, tilted))
    )
    stand_in = Blocks(sites, np.arange(heights.shape[1])[:, None]).moments()
    stand_in[[0, 2]] += heights
    terms, excess = np.where(tilted.weights > 0, tilted.terms, heights[:, None]), []
    for weights in (tilted.weights, tilted.weights * np.maximum(1 + departure, 0.05)):
        own = replace(tilted, weights=weights / weights.sum(1, keepdims=True))
        mean, peak = own.mean(terms), terms.max(1)
        log_mean = np.log(own.mean(np.exp(terms - peak[:, None]))) + peak
        excess.append([mean, own.mean(np.square(terms - mean[:, None])), log_mean] - stand_in)
    return np.stack(excess, axis=2)


def _partners(approximated: np.ndarray, h: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """All the approximated sites, or a systematic sample in proportion to their departures; and their weights."""
    if len(approximated) <= count:
        return approximated, np.ones(len(approximated))
    size = np.nan_to_num(np.nanmedian(np.abs(h[:, :, approximated]).sum(0), axis=0)) + 1e-300
    chance = count * size / size.sum()
    chosen, hits = np.unique(np.searchsorted(np.cumsum(chance), np.arange(count) + 0.5), return_counts=True)
    return approximated[chosen], np.where(chance[chosen] >= 1, 1, hits / chance[chosen])
