"""Integrate out the parameters x that are Gaussian given the rest.

Term i of the likelihood reads x through ηᵢ = aᵢᵀx + cᵢ. A Gaussian *factor* exp(νᵢ ηᵢ - tᵢ ηᵢ² / 2) stands in for
it: exactly for a Normal term, and by expectation propagation for others. The posterior of x is then normal,
with precision Q + Aᵀ diag(t) A, where Q is the prior's.

A site's *cavity* is the distribution of its ηᵢ without its factor, and its *tilted* density is the cavity times the
true term. Its *height* is the log of its scaled factor at the posterior mean of ηᵢ.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pymc_priorcv.core import policy
from pymc_priorcv.core.errors import NotLatentError
from pymc_priorcv.core.status import Reason, Status
from pymc_priorcv.engine.conditionals.base import Costs, Solution
from pymc_priorcv.engine.conditionals.structured import Structured, structure_of
from pymc_priorcv.engine.problem import Problem
from pymc_priorcv.model.candidate import Candidate
from pymc_priorcv.model.graph.rewrites import depends
from pymc_priorcv.numerics.latent.designs import Latent, Normal, Packing, Sparse
from pymc_priorcv.numerics.latent.propagation import Tilted, floored, matched, propagate, tilt
from pymc_priorcv.numerics.latent.removal import Corrections, Sites

from . import adequacy, predictions
from .batch import Batch, Linear
from .likelihood import SiteTerms
from .unit_sites import UnitSites

#: The (points, sites) t and ν.
Factors = tuple[np.ndarray, np.ndarray]

_EPSILON = np.finfo(float).eps
#: However many the sites, each is corrected against at least this many others.
_FEWEST_PARTNERS = 8
#: With a root of the covariance, removing a unit loses about this multiple of its inflation in rounding errors.
_ROOT_ROUNDING = 100
#: Past so many variables, a call's overhead grows with their number. It counts only up to a limit, for memory.
_FEW_VARIABLES, _MOST_OVERHEAD = 10, 8
#: Starting a run of folds from the last costs about as much as a run of so many observations.
_SHORT_RUN = 24


class LatentGaussian(Structured):
    """Integrates out the Gaussian parameters x: exactly for Normal terms, and else by expectation propagation.

    Only the last factors are kept between calls, as a start for the next.
    """

    @staticmethod
    def suits(problem: Problem, candidates: Sequence[Candidate]) -> bool:
        """Return whether the model has Gaussian variables, and either has only concave terms or is not small.

        Terms that are not concave can give x a plateau or a second mode. A small model is spared that risk, since nodes
        can cover all of its parameters.
        """
        structure = structure_of(problem, candidates)
        return bool(structure.x) and (all(site.concave for site in structure.sites) or not structure.is_small)

    def __init__(self, problem: Problem, candidates: Sequence[Candidate]) -> None:
        super().__init__(problem, candidates)
        structure, density = self.structure, self.density
        if len(self.inner) > policy.MAX_LATENT:
            raise NotLatentError(
                f"it has {len(self.inner):,} Gaussian parameters, and the limit is {policy.MAX_LATENT:,}"
            )
        self.likelihood = problem.space.derived((SiteTerms, density), lambda: SiteTerms(density, structure.sites))
        example = self.batch(candidates[:1], structure.graphs.start[None, self.outer])
        self.predictor = Linear(self.likelihood.predictor, example)
        self.prior_slope = Linear(structure.prior_slope, example)
        if self.likelihood.size * len(self.predictor.probes) > policy.MAX_DESIGN:
            raise NotLatentError(f"its design matrix has over {policy.MAX_DESIGN:,} entries")
        self.packing = Packing.of(self.predictor.pattern, self.prior_slope.pattern)
        if problem.tests:
            for held_out_density, hyper in problem.tests(candidates[0]):
                predictions.holdout_likelihood(self, held_out_density, hyper)

        approximated = len(self.likelihood.approximated)
        self.exact = not approximated
        self.solves_families_together = self.likelihood.concave
        entries = problem.quantities.entries(candidates[0], structure.x) if problem.quantities else np.zeros(0, int)
        if self.exact and entries is not None and self._marginals_suffice:
            self.gives_marginals, self.estimated_entries = True, entries
        self.units = UnitSites(problem.observations, self.predictor.pattern, self.exact, self.likelihood.size)
        #: Each site's correction sums over this many other sites. If they are only a sample, the correction
        #: is too noisy to apply, though it still shows the size of the error.
        self.partners = min(approximated, max(_FEWEST_PARTNERS, policy.CORRECTED_PAIRS // self.likelihood.size))
        self.corrects = self.partners == approximated
        self.order_doubt = policy.CORRECTION_DOUBT if self.corrects else 1.0
        #: Whether each run of folds starts from the last. A large, sparse model is solved sooner anew.
        self.updates_folds = (
            bool(problem.scheme) and problem.splits.nested and self.exact and not self.predictor.pattern
        )
        #: Stretches of folds that share one solve.
        self.runs = problem.splits.runs(self._longest_run if self.exact else 0) if problem.scheme else []
        self._last_factors: Factors | None = None

    @property
    def _marginals_suffice(self) -> bool:
        """Whether the marginal mean and sd of each entry of x can replace draws of x.

        Every parameter and Deterministic must be either a variable of x itself, or independent of x. Draws are still
        used for a single candidate, which is asked for them, and over several outer parameters, where they cost less
        than mixtures would.
        """
        if len(self.outer) > 1 or len(self.problem.candidates) == 1:
            return False
        x = self.structure.x
        return not depends([graph for graph in self.density.backward + self.density.derived if graph not in x], x)

    @property
    def _longest_run(self) -> int:
        """The most observations that a run of folds, which shares one solve, may add or test.

        A run costs the square of its length, so it is kept short where the next costs little to start.
        """
        if not self.updates_folds:
            return policy.RUN
        horizon = int(np.bincount(self.problem.splits.fold_of).max())
        return min(policy.RUN, max(_SHORT_RUN, 2 * len(self.inner), 2 * horizon))

    @property
    def active(self) -> np.ndarray:
        """A (sites,) mask of those in the fit: the sites of the training data, and all that stand for priors."""
        return np.append(self.trained, np.ones(self.likelihood.size - len(self.trained), dtype=bool))

    @property
    def _values_per_point(self) -> int:
        sites, size, slots = self.likelihood.size, len(self.inner), len(self.predictor.probes)
        design = sites * (slots**2 if self.predictor.pattern else slots)
        quadrature = 0 if self.exact else sites * (30 + self.partners)
        longest_run = max((len(run.involved) for run in self.runs if run.part.nested), default=0)
        # Groups, folds and a holdout may need the covariance of two leaves, and so the whole matrix.
        is_packed = self.problem.observations.group_of is None and not self.runs and not self.problem.tests
        matrix = self.packing.arrow.length if self.packing and is_packed else size**2
        return design + quadrature + self.units.values(size) + 2 * matrix + 4 * longest_run**2

    @property
    def costs(self) -> Costs:
        """The predicted seconds of a solve and of a leapfrog step.

        A solve forms and factorises the precision for each round of updates and each run of folds.

        The constants are seconds per operation, fitted to timings.
        """
        n, d, slots = self.likelihood.size, len(self.inner), len(self.predictor.probes)
        per_site = 1e-8 * slots**2 if self.predictor.pattern else 1.5e-10 * d**2 + 5e-9 * d
        dense = len(self.packing.arrow.hubs) if self.packing else d
        algebra = 2e-5 + n * per_site + 5e-11 * d * dense**2 + 2e-8 * d * dense
        leapfrog = 3e-6 + n * (3e-8 + 1e-9 * slots) + 1e-8 * d
        overhead = float(np.clip(len(self.density.values) / _FEW_VARIABLES, 1, _MOST_OVERHEAD))
        if self.exact:
            whole = algebra + 1e-7 * n
            restart = algebra - n * per_site if self.updates_folds else whole
            return Costs(whole + len(self.runs) * restart, leapfrog, overhead=overhead)
        coarse, fine = (len(nodes) for nodes, _ in self.likelihood.rules)
        solve = 5 * algebra + 2e-7 * coarse * len(self.likelihood.approximated) + 1e-7 * n * (fine + self.partners)
        return Costs(solve * (1 + 0.6 * len(self.runs)), leapfrog, self.likelihood.concave, overhead)

    def doubt(self, candidate: Candidate, outer: np.ndarray, weights: np.ndarray) -> Status:
        """Return a doubt if x has a plateau or a second mode, which only terms that are not concave can cause."""
        if self.likelihood.concave:
            return None
        if any(adequacy.has_plateau(self, candidate, outer[place]) for place in np.unique(weights.argmax(axis=1))):
            return Reason.PLATEAU()
        if adequacy.has_second_mode(self, candidate, outer, weights):
            return Reason.SEVERAL_MODES()
        return None

    def skewness(self, candidate: Candidate, outer: np.ndarray) -> np.ndarray:
        return adequacy.skewness(self, candidate, outer)

    # --- The factors.

    def latent(self, batch: Batch) -> Latent:
        """Return the Gaussian prior of x, and the design matrix and offset of the predictors, at each point."""
        slopes, shift = self.prior_slope(batch)
        design, offset = self.predictor(batch)
        if isinstance(design, Sparse):
            design = replace(design, packing=self.packing)
        return Latent(replace(slopes, values=-slopes.values), shift, design, offset)

    def factors(self, batch: Batch, latent: Latent, near: Factors | None = None, roughly: bool = False) -> Factors:
        """Return the (points, sites) t and ν of the Gaussian factors, with NaN in t where they do not converge.

        Expectation propagation starts from ``near``. Points that fail are tried from the last factors, then afresh.
        """
        t, nu = (np.where(self.active, values, 0) for values in self.likelihood.exact_factors(batch))
        if self.exact:
            return t, nu
        approximated = self.likelihood.approximated
        starts: list[Factors | None] = []
        if near is not None:
            starts.append((near[0][:, approximated], near[1][:, approximated]))
        if self._last_factors is not None:
            starts.append(self._last_factors)
        unsettled = np.arange(len(batch))
        for start in [*starts, None]:
            part, place = batch.take(unsettled), np.ix_(unsettled, approximated)
            first_t, first_nu = start or self._fresh_factors(part)
            t[place] = first_t * self.active[approximated]
            nu[place] = first_nu * self.active[approximated]
            own = latent if len(unsettled) == len(batch) else latent.take(unsettled)
            t[unsettled], nu[unsettled], settled = self.propagate(part, own, t[unsettled], nu[unsettled], roughly)
            unsettled = unsettled[~settled]
            if not len(unsettled):
                break
        t[unsettled] = np.nan
        return t, nu

    def propagate(self, batch: Batch, latent: Latent, t: np.ndarray, nu: np.ndarray, roughly: bool = False) -> tuple:
        """Run expectation propagation from these factors. Return t, ν, and whether it converged at each point."""
        approximated, rule = self.likelihood.approximated, self.likelihood.rules[0]
        terms = self.likelihood.non_gaussian.terms(batch)
        return propagate(latent, terms, approximated, self.active[approximated], t, nu, rule, roughly)

    def _fresh_factors(self, batch: Batch) -> Factors:
        """Return starting factors for the approximated sites, by matching moments under a standard normal cavity.

        Under a wide prior the first step would overshoot.
        """
        zero = np.zeros((len(batch), len(self.likelihood.approximated)))
        standard = (zero, zero + 1, zero, zero)
        terms = self.likelihood.non_gaussian.terms(batch)
        return matched(tilt(terms, np.arange(len(batch)), *standard, self.likelihood.rules[0]), *standard)

    def _remember(self, log_evidence: np.ndarray, t: np.ndarray, nu: np.ndarray) -> None:
        """Keep the factors of the point with most evidence."""
        if not self.exact and np.isfinite(log_evidence).any():
            best, approximated = np.nanargmax(log_evidence), self.likelihood.approximated
            self._last_factors = t[best, approximated], nu[best, approximated]

    def sites(self, latent: Latent, t: np.ndarray, nu: np.ndarray) -> tuple[Sites, np.ndarray]:
        """The posterior under these factors, and the (points, sites) means e of the predictors."""
        gaussian, e = latent.posterior(t, nu)
        return Sites(latent.design, gaussian, floored(latent.design.variances(gaussian), e), t, nu - t * e), e

    # --- The evidence: log p(y | θ) = log volume + Σᵢ heightᵢ.

    def heights(self, batch: Batch, sites: Sites, e: np.ndarray) -> np.ndarray:
        """Return the (points, sites) log of each factor at the predictor's mean e.

        Each factor is scaled so that it has the same integral over the cavity as the true term.
        """
        heights = self.likelihood.values(batch, e)
        if self.exact:
            return heights
        approximated, terms = self.likelihood.approximated, self.likelihood.non_gaussian.terms(batch)
        mean, v, t, g = (values[:, approximated] for values in (e, sites.v, sites.t, sites.g))
        tilted = tilt(terms, np.arange(len(batch)), mean, v, t, g, self.likelihood.rules[0])
        heights = heights.copy()
        heights[:, approximated] = tilted.log_integral - np.log(2 * np.pi * v) / 2
        return heights

    def log_prior(self, batch: Batch, x: np.ndarray) -> np.ndarray:
        """Return the (points,) Gaussian log prior log p(x | θ), at (points, d) values of x."""
        return batch.run(self.structure.prior, x[:, None])[:, 0, 0]

    def log_volume(self, batch: Batch, gaussian: Normal) -> np.ndarray:
        """Return the (points,) part of the log evidence that is not the sites' heights.

        It is log p(x̂ | θ) + ½ d log 2π - ½ log |precision|, at the posterior mean x̂, and NaN where the precision is
        too ill-conditioned.
        """
        volume = self.log_prior(batch, gaussian.mean) + (len(self.inner) * np.log(2 * np.pi) - gaussian.log_det) / 2
        return np.where(gaussian.condition < policy.WORST_CONDITION, volume, np.nan)

    def evidence(self, batch: Batch, sites: Sites, e: np.ndarray) -> np.ndarray:
        """Return the (points,) log evidence of the active sites, with no corrections."""
        return self.log_volume(batch, sites.gaussian) + self.heights(batch, sites, e)[:, self.active].sum(axis=1)

    def _log_evidence(self, batch: Batch) -> np.ndarray:
        latent = self.latent(batch)
        t, nu = self.factors(batch, latent, roughly=True)
        if self.exact:  # The predictors' variances are not needed.
            gaussian, e = latent.posterior(t, nu)
            return self.log_volume(batch, gaussian) + self.likelihood.values(batch, e)[:, self.active].sum(axis=1)
        log_evidence = self.evidence(batch, *self.sites(latent, t, nu))
        self._remember(log_evidence, t, nu)
        return log_evidence

    def refine(self, batch: Batch, sites: Sites, e: np.ndarray) -> tuple[np.ndarray, Corrections, Tilted]:
        """Return the heights, the first-order corrections and the tilted densities, by the finer quadrature rule."""
        likelihood = self.likelihood
        tilted = tilt(likelihood.terms(batch), np.arange(len(batch)), e, sites.v, sites.t, sites.g, likelihood.rules[1])
        departures = tilted.hermite_means(sites.v)
        approximated = likelihood.approximated[self.active[likelihood.approximated]]
        corrections = Corrections(sites, departures, *_partners(approximated, departures, self.partners))
        return tilted.log_integral - np.log(2 * np.pi * sites.v) / 2, corrections, tilted

    # --- A full solve. Arrays have an axis of orders: one where all is exact, else without and with corrections.

    def _solve(self, candidate: Candidate, batch: Batch, normals: np.ndarray) -> Solution:
        latent = self.latent(batch)
        t, nu = self.factors(batch, latent)
        sites, e = self.sites(latent, t, nu)
        gaussian, heights = sites.gaussian, self.heights(batch, sites, e)[:, None]
        log_volume = self.log_volume(batch, gaussian)
        log_evidence = log_volume[:, None] + heights.sum(axis=2)
        self._remember(log_evidence[:, 0], t, nu)
        x = gaussian.mean[:, None] + gaussian.deviations(normals)

        corrections = tilted = skewness = log_ratios = None
        if not self.exact:
            fine, corrections, tilted = self.refine(batch, sites, e)
            heights = np.stack([heights[:, 0], fine], axis=1)
            correction = corrections.by_site.sum(axis=1) / 2
            log_evidence = np.column_stack([log_evidence, log_volume + fine.sum(axis=1) + correction])
            skewness, log_ratios = np.abs(corrections.skewness).max(axis=1), np.zeros(x.shape[:2])
            if self._reweights_draws and (skewness > policy.SKEWED).any():
                log_ratios = self._log_ratios(batch, sites, e, fine, x) - correction[:, None]

        units = self.units.terms(sites, heights, corrections, tilted)
        if self.predictor.pattern:  # A sparse design uses an explicit inverse, which loses more digits than a root.
            magnified = gaussian.condition * units.inflation
        else:
            magnified = gaussian.condition * self.problem.observations.count + _ROOT_ROUNDING * units.inflation
        magnified = magnified + np.abs(log_evidence[:, 0])
        folds = holdout = None
        if self.problem.tests:
            holdout = predictions.of_holdout(self, candidate, batch, sites, corrections)
        if self.problem.scheme:
            folds, magnified_by_folds = predictions.of_folds(self, batch, latent, (t, nu), log_evidence)
            magnified = magnified + magnified_by_folds
        log_evidence[~adequacy.is_the_models_density(self, batch, latent, gaussian, x[:, 0])] = np.nan
        if self.gives_marginals:
            x = gaussian.mean[:, None] + np.array([[1], [-1]]) * np.sqrt(gaussian.variances)[:, None]

        def of_order(order: int, inner: np.ndarray) -> Solution:
            by_unit = (values[:, order] for values in (units.held_out, units.log_mean, units.mean, units.variance))
            tests = (None if values is None else values[:, order] for values in (folds, holdout))
            return Solution(log_evidence[:, order], *by_unit, inner, *tests)  # type: ignore[arg-type, call-arg]

        used = 1 if self.corrects and not self.exact else 0
        return replace(
            of_order(used, x),
            rounding=_EPSILON * magnified,
            skewness=skewness,
            log_ratios=log_ratios,
            other_order=None if self.exact else of_order(1 - used, x[:, :0]),
        )

    def _draws(self, batch: Batch, normals: np.ndarray) -> np.ndarray:
        latent = self.latent(batch)
        gaussian, _ = latent.posterior(*self.factors(batch, latent))
        return gaussian.mean[:, None] + gaussian.deviations(normals)

    @property
    def _reweights_draws(self) -> bool:
        """Whether estimates are wanted, and the true likelihood of every draw of x can be afforded."""
        values = policy.INNER_DRAWS * len(self.likelihood.approximated)
        return self.problem.quantities is not None and values <= policy.REWEIGHTED_VALUES

    def _log_ratios(self, batch: Batch, sites: Sites, e: np.ndarray, heights: np.ndarray, x: np.ndarray) -> np.ndarray:
        """Return (points, draws) log importance ratios from the Gaussian approximation to the true posterior of x.

        Each is the log of the true terms over their factors, at (points, draws, d) values of x.
        """
        approximated = self.likelihood.approximated
        height, g, t, mean = (values[:, None, approximated] for values in (heights, sites.g, sites.t, e))
        u = sites.design.times((x - sites.gaussian.mean[:, None]).mT)[:, approximated].mT
        true = self.likelihood.non_gaussian.terms(batch)(np.arange(len(batch)), mean + u)
        return (true - (height + u * (g - t * u / 2))).sum(axis=2)


def _partners(approximated: np.ndarray, departures: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Choose the sites over which each site's correction is summed, and return them with their weights.

    They are all the approximated sites or, beyond ``count``, a systematic sample in proportion to their departures from
    normality. The Horvitz-Thompson weight of each is the inverse of its chance of being chosen.
    """
    if len(approximated) <= count:
        return approximated, np.ones(len(approximated))
    size = np.nan_to_num(np.nanmedian(np.abs(departures[:, :, approximated]).sum(axis=0), axis=0)) + 1e-300
    chance = count * size / size.sum()
    chosen, hits = np.unique(np.searchsorted(np.cumsum(chance), np.arange(count) + 0.5), return_counts=True)
    return approximated[chosen], np.where(chance[chosen] >= 1, 1, hits / chance[chosen])
