"""Pooled draws as points, with nothing integrated out or with a conditional."""

import copy
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Self

import numpy as np

from pymc_priorcv.core import policy
from pymc_priorcv.core.criteria import Basis
from pymc_priorcv.core.errors import counted, listing
from pymc_priorcv.core.status import Reason, Status
from pymc_priorcv.engine.conditionals.base import Conditional
from pymc_priorcv.engine.conditionals.hard_units import UnitConditional
from pymc_priorcv.engine.points.base import Points, PointTerms, Review, Sample
from pymc_priorcv.engine.points.posteriors import Posteriors
from pymc_priorcv.engine.points.solved import Solved, without_draws
from pymc_priorcv.engine.problem import Problem
from pymc_priorcv.engine.sampling.fit import State
from pymc_priorcv.engine.sampling.history import History
from pymc_priorcv.model.candidate import Candidate
from pymc_priorcv.model.density.joint import Density

from .evidence import Levels
from .folds import FoldReview, review_folds
from .leave_out import LeaveOutReview, Smoothing, review_leave_out
from .lines import Lines
from .modes import Mode
from .pooled import Coverage, Pooled
from .terms import IntegratedTerms, PlainTerms
from .unseen import Unseen, unseen_mass, unseen_points

#: In nats. Mass that the draws lack changes a loss that leaves nothing out by at most this many times its size.
_EFFECT_PER_MASS = 100
#: A posterior can draw on about this many thinned fits at once.
_CLOSE_FITS = 4


@dataclass(frozen=True)
class FitNeeds:
    """What further fits one candidate needs, for the planner.

    Attributes
    ----------
    covered
        Whether the draws cover its own posterior, whatever holds for those that leave something out.
    in_modes
        The relative mass of the modes that no fit has visited.
    heavy
        Pareto k of the units whose leave-out weights cannot be trusted.
    bounds_a_parameter
        Whether impossible parameters become likely without some unit, which no further fit can correct.
    bridges
        For the units whose leave-out fit is poorly linked to the rest: the fits that would link it.
    unreached, noisiest
        Under ``cv``: the columns of ``Splits.log_ratios`` that its weights do not reach, the worst first,
        and the folds where further fits would most cut its error.
    distance
        In a check: how far its posterior is from the current one. For close priors it is the sd of their log ratio.
    followed
        In a check: a function that gives :meth:`Lines.changes` for those of some units that rest on plain
        importance sampling.
    """

    covered: bool = False
    in_modes: float = 0.0
    heavy: Mapping[int, float] = field(default_factory=dict)
    bounds_a_parameter: bool = False
    bridges: Mapping[int, Sequence[State]] = field(default_factory=dict)
    unreached: Sequence[int] = ()
    noisiest: Sequence[int] = ()
    distance: float = np.inf
    followed: Callable[[Sequence[int]], Mapping[int, float]] = lambda units: {}


class Draws(Points):
    """The pooled MCMC draws of one block's fits, as points that importance weights take to each candidate.

    ``history`` has every attempt at a fit, and ``modes`` are those that a search found besides the draws' own.

    With a ``conditional`` for the family of ``example``, the weights stay those of the full draws, and the
    terms are solved at their outer parameters. Fits to part of the data then add nothing. Without one, the hard
    units' ``own`` parameters may be integrated out, and a check follows the rest along ``lines``.
    """

    def __init__(
        self,
        problem: Problem,
        name: str,
        example: Candidate,
        pooled: Pooled,
        history: History,
        modes: Sequence[Mode] = (),
        conditional: Conditional | None = None,
        own: Mapping[Density, UnitConditional] | None = None,
        lines: Lines | None = None,
    ) -> None:
        self.problem, self.name, self.example = problem, name, example
        self.pooled, self.history, self.modes, self.conditional = pooled, history, modes, conditional
        self.count, self.strata = len(pooled.points), pooled.firsts
        self.own, self.lines = own or {}, lines
        self.fit_size = fit_size(problem, pooled, thinned=conditional is not None)
        if conditional is None:
            self.terms = PlainTerms(problem, pooled)
        else:
            outer = pooled.points[:, conditional.outer]
            normals = np.random.default_rng(0).standard_normal((self.count, 1, len(conditional.inner)))
            solution = without_draws(conditional.solve(example, outer, normals))
            self.terms = Solved(conditional, example, outer, solution, self.strata)
        self._smoothing: Smoothing | None = None

    def with_terms(self, terms: PointTerms) -> Self:
        other = copy.copy(self)
        other.terms = terms
        return other

    def families(self, candidates: Sequence[Candidate]) -> Iterator[tuple[Self, Sequence[Candidate]]]:
        families: dict[tuple[Density, str] | None, list[Candidate]] = {}
        for candidate in candidates:
            own = self.own.get(candidate.density)
            families.setdefault((candidate.density, own.family(candidate)) if own else None, []).append(candidate)
        for family, members in families.items():
            if family:
                yield self.with_terms(IntegratedTerms(self.problem, self.pooled, self.own[family[0]], members)), members
            else:
                yield self, members

    def reference_weights(self) -> np.ndarray | None:
        """Return the current prior's weights, if this is a check and these draws include a fit of that prior."""
        current = self.problem.current
        if not (self.problem.goal.compares_with_current and current and current.block == self.example.block):
            return None
        # Under a conditional or "refit", the current prior may be scored on other draws.
        return self.pooled.weights([current])[0] if self.history.anchors_at(current) else None

    def moved_to(self, candidate: Candidate) -> Self:
        return type(self)(self.problem, self.name, candidate, self.pooled, self.history, self.modes, self.conditional)

    def log_weights(self, candidates: Sequence[Candidate]) -> np.ndarray:
        return self.pooled.log_weights(candidates)

    def errors(self, influence: np.ndarray) -> np.ndarray:
        return self.pooled.pool.errors(influence)

    def log_evidence(self, posteriors: Posteriors) -> tuple[np.ndarray, np.ndarray]:
        return self._levels.log_evidence(posteriors.weights)

    @cached_property
    def _levels(self) -> Levels:
        return Levels(self.pooled)

    def smoothed_leave_out(self, posteriors: Posteriors) -> np.ndarray:
        """Return the (candidates, units) leave-out losses after Pareto smoothing.

        The candidates of the first call decide the smoothing, so that it is the same for all.
        """
        if self._smoothing is None:
            self._smoothing = Smoothing(self.pooled, posteriors)
        return self._smoothing.losses(posteriors)

    # --- The points are themselves draws of all the parameters.

    @property
    def draws(self) -> np.ndarray:
        return self.pooled.points

    @property
    def locations(self) -> np.ndarray:
        return self.pooled.points

    def draw_weights(self, weights: np.ndarray) -> np.ndarray:
        return weights

    def by_point(self, values: np.ndarray) -> np.ndarray:
        return values

    def sample(self, posteriors: Posteriors) -> Sample:
        def errors(influence: np.ndarray, _whole: np.ndarray) -> np.ndarray:
            return np.linalg.norm(self.errors(influence), axis=1)

        beyond = unseen_points(self.pooled, posteriors, self.modes)
        return Sample(self.draws, posteriors.weights.values, errors, beyond=beyond)

    # --- Whether the draws suffice.

    def review(self, posteriors: Posteriors, basis: Basis) -> Review:
        """Diagnose whether the draws cover each candidate's posteriors, and say which further fits it needs.

        The weights of each posterior are judged by their tails and by the overlap of the fits. Probes then look for
        mass where there are no draws.
        """
        pooled, weights, plain = self.pooled, posteriors.weights.values, self.conditional is None
        coverage = pooled.coverage(posteriors.candidates, weights, self.fit_size)
        lack_a_tail = pooled.lack_a_tail(posteriors.candidates, self.problem.long_tailed)
        if not self.problem.predicts:
            has_no_fit = [not self.history.anchors_at(candidate) for candidate in posteriors.candidates]
            lack_a_tail |= (coverage.pareto_k > policy.FINITE_KURTOSIS) & has_no_fit
        coverage = replace(coverage, covered=coverage.covered & ~lack_a_tail)
        leave_out = review_leave_out(pooled, posteriors, coverage.covered)
        unseen = unseen_mass(pooled, posteriors, self.modes, leave_out.refitted)
        folds = review_folds(pooled, posteriors, coverage.covered, self.modes, probe=plain)
        bias = self._bias(unseen, leave_out, folds)

        doubts: dict[Basis, list[Status]] = {Basis.POSTERIOR: [], Basis.LEAVE_OUT: [], Basis.FOLDS: []}
        needs, distances = [], self._distances(posteriors)
        served = {*pooled.refitted, *posteriors.terms.integrated} if plain else range(self.problem.observations.count)
        for row, candidate in enumerate(posteriors.candidates):
            # A check counts a little unseen mass in the errors of a gain and of an estimate, and judges by those.
            beyond = unseen.beyond[row]
            is_counted = self.problem.goal.has_threshold and basis is not Basis.FOLDS and beyond < policy.COUNTED
            allowed = np.full(self.problem.observations.count, policy.UNSEEN + (2 * beyond if is_counted else 0))
            # A unit's own fit is short, and has a narrow range. What lies beyond that goes into the error.
            allowed[list(pooled.refitted)] += policy.COUNTED * is_counted
            # A conditional has integrated over the places where the plain leave-out posteriors lack mass.
            lacking = np.flatnonzero(unseen.without[row] > allowed).tolist() if plain else []
            has_unseen = beyond > policy.UNSEEN or (bias[basis][row, 0] > policy.UNSEEN_EFFECT and not lacking)
            own: Status = None
            if not (coverage.covered[row] and self.history.fits):
                own = unserved(self.history, candidate)
            elif unseen.in_modes[row] > policy.IN_MODES:
                own = Reason.OTHER_MODE()
            elif has_unseen and not is_counted:
                own = Reason.UNSEEN_MASS()
            heavy = leave_out.heavy[row] | dict.fromkeys([] if own else lacking, np.inf)
            bounding = [unit for unit in lacking if unseen.bounding[row, unit]]
            doubts[Basis.POSTERIOR].append(own)
            doubts[Basis.LEAVE_OUT].append(
                self._leave_out_doubt(heavy, bounding) or (Reason.UNSEEN_MASS() if has_unseen else None)
            )
            doubts[Basis.FOLDS].append(self._fold_doubt(folds.unreached[row], folds.hidden[row]))
            unreached = [] if own else folds.unreached[row]
            needs.append(
                FitNeeds(
                    covered=not own,
                    in_modes=unseen.in_modes[row],
                    heavy=heavy,
                    bounds_a_parameter=bool(bounding),
                    bridges=leave_out.bridges[row],
                    unreached=unreached,
                    noisiest=folds.noisiest[row],
                    distance=distances[row],
                    followed=partial(_followed, self.lines, candidate, served),
                )
            )
        return Review(doubts, bias, self._diagnostics(posteriors, coverage, leave_out), needs)

    def _distances(self, posteriors: Posteriors) -> np.ndarray:
        """Return each candidate's distance from the current posterior, or infinity without reference weights.

        It is the root of the Jeffreys divergence, Σ (w - w₀) log(w / w₀).
        """
        if (reference := self.reference_weights()) is None:
            return np.full(len(posteriors.candidates), np.inf)
        log_ratios = posteriors.weights.logs - np.log(reference.clip(np.finfo(float).tiny))
        return np.sqrt(np.abs(((posteriors.weights.values - reference) * log_ratios).sum(axis=1)))

    def _bias(self, unseen: Unseen, leave_out: LeaveOutReview, folds: FoldReview) -> dict[Basis, np.ndarray]:
        """Return, by basis, the (candidates, 2) nats that unseen mass and heavy tails may add to a loss.

        These are biases, and so enter the error with one sign for all candidates.
        """
        lacking = unseen.beyond + unseen.in_modes
        effect, nothing = np.minimum(unseen.effect, _EFFECT_PER_MASS * lacking), np.zeros(len(lacking))
        return {
            Basis.POSTERIOR: np.column_stack([effect, nothing]),
            Basis.HOLDOUT: np.column_stack([effect, nothing]),
            Basis.EVIDENCE: np.column_stack([np.log1p(lacking), nothing]),
            Basis.LEAVE_OUT: np.column_stack([effect if self.conditional else unseen.effect, leave_out.hidden]),
            Basis.FOLDS: np.column_stack([effect, folds.hidden]),
        }

    def _leave_out_doubt(self, heavy: Mapping[int, float], bounding: Sequence[int]) -> Status:
        """Return why a leave-out score is withheld, given the units with heavy tails or that bound a parameter."""
        labels = self.problem.observations.labels
        if bounding:
            return Reason.BOUNDS_A_PARAMETER(listing([labels[unit] for unit in bounding]))
        if not heavy:
            return None
        names = listing([labels[unit] for unit in heaviest_first(heavy)])
        if self.conditional:
            return Reason.FEW_NODES(f"the posterior without {names}")
        faults = [fault for state, fault in self.history.tried.items() if fault and state.fold.unit in heavy]
        return Reason.LEAVE_OUT_FIT(names, faults[0]) if faults else Reason.HEAVY_TAILS(names)

    def _fold_doubt(self, unreached: Sequence[int], hidden: float) -> Status:
        """Return why a score on folds is withheld, given the untrusted columns and the nats that the draws may hide."""
        if not unreached:
            return Reason.UNSEEN_MASS() if hidden > policy.UNSEEN_EFFECT + policy.CLEARLY_WORSE else None
        folds = counted(len(np.unique(self.problem.splits.owners[unreached])), "fold")
        if self.conditional:
            return Reason.FEW_NODES(folds)
        faults = [fault for state, fault in self.history.tried.items() if fault and state.fold.by_observation]
        return Reason.FOLD_FIT(folds, faults[0]) if faults else Reason.FOLD_TAILS(folds)

    def _diagnostics(
        self, posteriors: Posteriors, coverage: Coverage, leave_out: LeaveOutReview
    ) -> dict[str, np.ndarray]:
        """Return each candidate's diagnostics by name, such as its effective sample size and Pareto k.

        R-hat and divergences are those of the fits on which a candidate's weights rest.
        """
        shares = posteriors.weights.values @ self.pooled.pool.responsibility.T
        rests = shares >= np.minimum(policy.REPORTS, np.nan_to_num(shares).max(axis=1, keepdims=True))
        rhats, divergences = np.array([(fit.rhat, fit.divergences) for fit in self.pooled.fits]).T
        diagnostics = {
            "ess": coverage.ess,
            "pareto_k": coverage.pareto_k,
            "loo_pareto_k": leave_out.worst,
            "rhat": np.where(rests, rhats, 1).max(axis=1, initial=1),
            "divergences": rests @ divergences,
            "fits": np.array([len(self.history.anchors_at(c)) for c in posteriors.candidates]),
        }
        if self.problem.goal.compares_with_current:
            values, diagnostics["log_evidence_mcse"] = self._comparable_evidence(posteriors)
            diagnostics["log_evidence"] = np.where(coverage.covered, values, np.nan)
        return diagnostics

    def _comparable_evidence(self, posteriors: Posteriors) -> tuple[np.ndarray, np.ndarray]:
        """Return each candidate's log evidence, and the standard error of its difference from the current prior's.

        The values are up to a constant that all the candidates share. The pool gives them if it has all the candidates
        and its fits are linked. Otherwise bridge sampling is needed.
        """
        pooled, weights, reference = self.pooled, posteriors.weights, self.reference_weights()
        anchors = np.eye(len(pooled.fits))[[fit.state.fold.whole for fit in pooled.fits]]
        linked = pooled.variance_between(anchors, anchors[0]).max() <= policy.LINK_VARIANCE
        if reference is not None and linked and all(c.block == self.name for c in self.problem.candidates):
            return weights.log_total, np.linalg.norm(self.errors(np.nan_to_num(weights.values - reference)), axis=1)
        values, errors = posteriors.log_evidence
        return values, np.sqrt(2) * np.linalg.norm(errors, axis=1)


def _followed(
    lines: Lines | None, candidate: Candidate, served: Container[int], units: Sequence[int]
) -> Mapping[int, float]:
    """Return :meth:`Lines.changes` for the units that are not in ``served``, or infinities without ``lines``.

    The ``served`` units have a fit or an integral of their own, and do not rest on plain importance sampling.
    """
    plain = [unit for unit in units if unit not in served]
    return lines.changes(candidate, plain) if lines else dict.fromkeys(plain, np.inf)


def fit_size(problem: Problem, pooled: Pooled, thinned: bool) -> float:
    """Return the number of draws that counts as one fit, against which effective sample sizes are judged.

    Thinned fits share one budget of draws, of which each posterior gets less as the fits become more numerous.
    """
    if not thinned:
        return problem.settings.total_draws
    return len(pooled.points) * min(1, np.sqrt(_CLOSE_FITS / len(pooled.fits)))


def heaviest_first(heavy: Mapping[int, float]) -> list[int]:
    """Return the units in descending order of their Pareto k."""
    return sorted(heavy, key=lambda unit: -heavy[unit])


def unserved(history: History, candidate: Candidate) -> Status:
    """Return the reason why no fit covers a candidate's posterior."""
    if own := history.tried.get(State(candidate)):
        return Reason.OWN_FIT(own)
    if history.fits:
        return Reason.OUT_OF_REACH()
    faults = [fault for fault in history.tried.values() if fault]
    return Reason.NEAREST_FIT(faults[0] if faults else "no fit was made")
