"""Integrate x out at each node."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ... import policy
from ...model.candidate import Candidate
from ...model.density.joint import Density, Theta
from ...model.graph.program import building
from ...model.problem import Problem
from ...numerics.latent.designs import Gaussian, Latent
from ...numerics.latent.propagation import floored, matched, propagate, tilt
from ...numerics.latent.removal import Blocks, Corrections, NestedBlocks, Nesting, Sites, hermite_moments
from .batch import Batch, Linear
from .likelihood import Likelihood
from .structure import Graphs, Structure, sites_of

#: By name, arrays with a row for each node. Those that approximation affects are (nodes, 2, ...), without and with the
#: first-order correction; where all is exact they are (nodes, 1, ...).
Solved = dict[str, np.ndarray]

_EPSILON = np.finfo(float).eps
#: Nodes are solved in chunks of about this many values.
_CHUNK = 1_500_000


class Solver:
    """For candidates with one density. Only the last factors are kept between calls, as a start for the next."""

    def __init__(self, problem: Problem, structure: Structure, candidates: Sequence[Candidate]) -> None:
        self.problem, self.structure, density = problem, structure, structure.density
        self.likelihood = problem.space.derived((Likelihood, density), lambda: Likelihood(density, structure.sites))
        thetas = list(zip(*(c.theta for c in candidates)))
        self.varying = [any(not np.array_equal(x, column[0]) for x in column[1:]) for column in thetas]
        example = self.batch(candidates[:1], structure.graphs.start[None, structure.outer])
        self.predictor, self.prior = Linear(self.likelihood.predictor, example), Linear(structure.prior_slope, example)
        self.exact = not len(self.likelihood.loose)
        self.size, units = len(structure.latent), problem.observations.unit_of
        #: The units by size: their numbers, and their (units, size) observations.
        counts, order = np.bincount(units), np.argsort(units, kind="stable")
        firsts = np.cumsum(counts) - counts
        by_size = (np.flatnonzero(counts == size) for size in np.unique(counts))
        self.units = [(own, order[firsts[own, None] + np.arange(counts[own[0]])]) for own in by_size]
        self.nesting = None
        if self.exact and self.predictor.pattern and len(units) == self.likelihood.size > len(counts):
            nesting = Nesting(self.predictor.pattern, units)
            self.nesting = nesting if nesting.used.size < len(units) else None
        self.witnesses = min(len(self.likelihood.loose), max(8, policy.CORRECTED_PAIRS // self.likelihood.size))
        self._warm: tuple[np.ndarray, np.ndarray] | None = None

    def batch(self, candidates: Sequence[Candidate], outer: np.ndarray) -> Batch:
        """One candidate for all the nodes, or one for each."""
        columns = zip(zip(*(c.theta for c in candidates)), self.varying)
        thetas = [np.broadcast_to(x, (len(outer), *x[0].shape)) if varies else x[0] for x, varies in columns]
        return Batch(self.structure, outer, thetas, self.varying)

    def chunks(self, batch: Batch) -> list[Batch]:
        slots = len(self.predictor.probes)
        per_site = (slots**2 if self.predictor.pattern else slots) + (0 if self.exact else 30 + self.witnesses)
        per_site += sum(index.size * min(index.shape[1], self.size) for _, index in self.units) // self.likelihood.size
        step = max(1, _CHUNK // (self.likelihood.size * per_site + 2 * self.size**2))
        return [batch.take(slice(first, first + step)) for first in range(0, len(batch), step)]

    def level(self, batch: Batch) -> np.ndarray:
        """(nodes,): the log posterior of the outer parameters, with no corrections."""
        levels = self.outer_prior(batch)
        possible = np.flatnonzero(np.isfinite(levels))
        parts = [self._level(part) for part in self.chunks(batch.take(possible))]
        levels[possible] += np.concatenate([np.zeros(0), *parts])
        return np.where(np.isfinite(levels), levels, -np.inf)

    def outer_prior(self, batch: Batch) -> np.ndarray:
        return batch.run(self.structure.outer_prior, np.zeros((1, 1, self.size)))[:, 0, 0].copy()

    def outer_priors(self, candidates: Sequence[Candidate], outer: np.ndarray) -> np.ndarray:
        """(candidates, nodes)."""
        priors = np.array([self.outer_prior(self.batch([c], outer)) for c in candidates])
        return np.where(np.isfinite(priors), priors, -np.inf)

    def solve(self, candidate: Candidate, outer: np.ndarray, draws: np.ndarray) -> Solved:
        """What the criteria need at each of the (nodes, k), and x at (nodes, draws, d) standard normal ``draws``."""
        parts, first = [], 0
        for batch in self.chunks(self.batch([candidate], outer)):
            parts.append(self._solve(candidate, batch, draws[first : first + len(batch)]))
            first += len(batch)
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    def latent(self, batch: Batch) -> Latent:
        slopes, shift = self.prior(batch)
        return Latent(-slopes.rows(slice(None)), shift, *self.predictor(batch))

    def factors(self, batch: Batch, latent: Latent) -> tuple[np.ndarray, np.ndarray]:
        """(nodes, n) t and ν, and NaN where they do not settle. They start as they last were, or else afresh."""
        t, nu = self.likelihood.exact_factors(batch)
        loose, nodes = self.likelihood.loose, np.arange(len(batch))
        for start in [] if self.exact else [*filter(None, [self._warm]), None]:
            part, place = batch.take(nodes), np.ix_(nodes, loose)
            t[place], nu[place] = start or self._fresh(part)
            own = latent if len(nodes) == len(batch) else latent.take(nodes)
            t[nodes], nu[nodes], settled = self.propagate(part, own, t[nodes], nu[nodes])
            if not len(nodes := nodes[~settled]):
                break
        if not self.exact:
            t[nodes] = np.nan
        return t, nu

    def propagate(
        self, batch: Batch, latent: Latent, t: np.ndarray, nu: np.ndarray, active: np.ndarray | bool = True
    ) -> tuple:
        likelihood = self.likelihood
        return propagate(latent, likelihood.rough.terms(batch), likelihood.loose, active, t, nu, likelihood.rules[0])

    def _fresh(self, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        """Factors from a standard normal cavity. Under a wide prior the first step would overshoot."""
        zero = np.zeros((len(batch), len(self.likelihood.loose)))
        terms, rule = self.likelihood.rough.terms(batch), self.likelihood.rules[0]
        return matched(tilt(terms, np.arange(len(batch)), zero, zero + 1, zero, zero, rule), zero, zero + 1, zero, zero)

    def heights(self, batch: Batch, sites: Sites, e: np.ndarray) -> np.ndarray:
        """(nodes, n): the log of each factor at e, such that it has the term's integral over the cavity."""
        likelihood, heights = self.likelihood, self.likelihood.values(batch, e)
        if not self.exact:
            mean, v, t, g = (x[:, likelihood.loose] for x in (e, sites.v, sites.t, sites.g))
            tilted = tilt(likelihood.rough.terms(batch), np.arange(len(batch)), mean, v, t, g, likelihood.rules[0])
            heights = heights.copy()
            heights[:, likelihood.loose] = tilted.log_integral - np.log(2 * np.pi * v) / 2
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
        t, nu = self.factors(batch, latent)
        if self.exact:
            gaussian, e = latent.posterior(t, nu)
            return self.log_volume(batch, gaussian) + self.likelihood.values(batch, e).sum(1)
        sites, e = self.sites(latent, t, nu)
        return self._remember(self.log_volume(batch, sites.gaussian) + self.heights(batch, sites, e).sum(1), t, nu)

    def _remember(self, log_z: np.ndarray, t: np.ndarray, nu: np.ndarray) -> np.ndarray:
        if not self.exact and np.isfinite(log_z).any():
            best, loose = np.nanargmax(log_z), self.likelihood.loose
            self._warm = t[best, loose], nu[best, loose]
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
            fine, corrections, excess = self.refine(batch, sites, e)
            heights = np.stack([heights[:, 0], fine], axis=1)
            pairs = corrections.pairs.sum((1, 2))[:, None] * [0, 0.5]

        shape = (len(batch), heights.shape[1], self.problem.observations.count)
        held, moments, looseness = np.empty(shape), np.empty((3, *shape)), np.zeros(len(batch))
        if self.nesting:
            nested, level = NestedBlocks(sites, self.nesting), self.problem.observations.by_unit(heights)
            held, moments = level + nested.held_out[:, None], nested.moments()[:, :, None] + [level, 0 * level, level]
            looseness = nested.looseness.sum(1)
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
            looseness += blocks.looseness.sum(1)
        x = gaussian.mean[:, None] + draws @ gaussian.root.mT
        # An explicit inverse loses more digits than a root does.
        rounding = _EPSILON * (
            gaussian.condition * looseness
            if self.predictor.pattern
            else gaussian.condition * shape[2] + 100 * looseness
        )
        solved = {"log_z": volume[:, None] + heights.sum(2) + pairs, "held": held, "rounding": rounding, "x": x}
        solved |= dict(zip(("mean", "variance", "log_mean"), moments))
        if self.problem.tests:
            solved["tests"] = self._tests(candidate, batch, gaussian, heights.shape[1], corrections, sites)
        solved["log_z"][~self._agrees(batch, latent, gaussian, x[:, 0])] = np.nan
        return solved

    def refine(self, batch: Batch, sites: Sites, e: np.ndarray, active: np.ndarray | bool = True) -> tuple:
        """By the finer rule: the heights, the corrections, and what each term's moments add to its factor's."""
        likelihood = self.likelihood
        tilted = tilt(likelihood.terms(batch), np.arange(len(batch)), e, sites.v, sites.t, sites.g, likelihood.rules[1])
        heights = tilted.log_integral - np.log(2 * np.pi * sites.v) / 2
        polynomials = hermite_moments(tilted.offsets / np.sqrt(sites.v)[:, None], -1.0)
        h = np.array([tilted.mean(polynomial) for polynomial in polynomials])
        loose = likelihood.loose[np.broadcast_to(active, likelihood.loose.shape)]
        corrections = Corrections(sites, h, *_witnesses(loose, h, self.witnesses))
        departure = sum(felt[:, None] * polynomial for felt, polynomial in zip(corrections.felt, polynomials))
        factor = np.maximum(1 + departure, 0.05)
        stand_in = Blocks(sites, np.arange(e.shape[1])[:, None]).moments()
        stand_in[[0, 2]] += heights
        terms, excess = np.where(tilted.weights > 0, tilted.terms, heights[:, None]), []
        for weights in (tilted.weights, tilted.weights * factor):
            own = replace(tilted, weights=weights / weights.sum(1, keepdims=True))
            mean, peak = own.mean(terms), terms.max(1)
            log_mean = np.log(own.mean(np.exp(terms - peak[:, None]))) + peak
            excess.append([mean, own.mean(np.square(terms - mean[:, None])), log_mean] - stand_in)
        return heights, corrections, np.stack(excess, axis=2)

    def _agrees(self, batch: Batch, latent: Latent, gaussian: Gaussian, x: np.ndarray) -> np.ndarray:
        """(nodes,): whether the model's own density is the assumed one, at a draw from each node's posterior."""
        at_mean, at_draw = batch.run(self.structure.prior, np.stack([gaussian.mean, x], axis=1)).swapaxes(0, 1)
        step, middle = x - gaussian.mean, (x + gaussian.mean) / 2
        pull = (latent.precision @ middle[..., None])[..., 0]
        terms = self.likelihood.values(batch, latent.design.times(x[..., None])[..., 0] + latent.offset).sum(1)
        assumed = at_mean[:, 0] + (step * (latent.shift - pull)).sum(1) + terms
        scale = np.abs(step * pull).sum(1) + np.abs(terms) + gaussian.condition * 1e-6 + 100
        return (assumed == at_draw[:, 1]) | (np.abs(assumed - at_draw[:, 1]) < 1e-6 * scale)

    def _tests(
        self,
        candidate: Candidate,
        batch: Batch,
        gaussian: Gaussian,
        orders: int,
        corrections: Corrections | None,
        sites: Sites,
    ) -> np.ndarray:
        """(nodes, orders, test points): the log predictive density of each held-out point."""
        assert self.problem.tests is not None
        results = []
        for density, theta in self.problem.tests(candidate):
            likelihood = self.test_likelihood(density, theta)
            own = replace(batch, thetas=theta, varying=[False] * len(theta))
            design, offset = Linear(likelihood.predictor, own.take(slice(1)), sparse_too=False)(own)
            e = design.times(gaussian.mean[..., None])[..., 0] + offset
            v, zero = floored(design.variances(gaussian), e), np.zeros(e.shape)
            if len(likelihood.loose) or corrections:
                tilted = tilt(likelihood.terms(own), np.arange(len(e)), e, v, zero, zero, likelihood.rules[1])
                plain = tilted.log_integral - np.log(2 * np.pi * v) / 2
            else:
                t, nu = likelihood.exact_factors(own)
                plain = likelihood.values(own, e) + (np.square(nu - t * e) * v / (1 + t * v) - np.log1p(t * v)) / 2
            result = np.repeat(plain[:, None], orders, axis=1)
            if corrections:
                cross = design.times(gaussian.covariance @ sites.design.rows(corrections.witnesses.index).mT)
                rho = cross / corrections.sd / np.sqrt(v)[..., None]
                for k, polynomial in enumerate(hermite_moments(tilted.offsets / np.sqrt(v)[:, None], -1.0)):
                    result[:, 1] += tilted.mean(polynomial) * (rho ** (k + 1) * corrections.sources[k]).sum(2)
            results.append(result)
        return np.concatenate(results, axis=2)

    def test_likelihood(self, density: Density, theta: Theta) -> Likelihood:
        """Raises NotLatentError where held-out data do not have the structure of the rest."""

        def make() -> Likelihood:
            graphs, known = Graphs(density, theta, self.structure.start), self.structure
            x = [new for new, old in zip(density.values, known.density.values) if old in known.x]
            with building():
                return Likelihood(
                    density,
                    sites_of(
                        graphs,
                        dict.fromkeys(
                            graphs.bare(density.raw[len(density.priors) :][: len(density.fitted)]), "holdout"
                        ),
                        x,
                    ),
                )

        return self.problem.space.derived((Likelihood, "held out", density), make)


def _witnesses(loose: np.ndarray, h: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """All the loose sites, or a systematic sample in proportion to their departures; and their weights."""
    if len(loose) <= count:
        return loose, np.ones(len(loose))
    size = np.nan_to_num(np.nanmedian(np.abs(h[:, :, loose]).sum(0), axis=0)) + 1e-300
    chance = count * size / size.sum()
    chosen, hits = np.unique(np.searchsorted(np.cumsum(chance), np.arange(count) + 0.5), return_counts=True)
    return loose[chosen], np.where(chance[chosen] >= 1, 1, hits / chance[chosen])
