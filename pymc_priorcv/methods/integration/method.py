"""Integration as a method."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import xarray as xr

from ... import policy
from ...conditionals.base import Solver
from ...conditionals.gaussian.latent import LatentSolver
from ...conditionals.gaussian.predictions import test_likelihood
from ...conditionals.gaussian.structure import Structure
from ...conditionals.plain import PlainSolver
from ...criteria import FREE_ENERGY, Criterion, Need
from ...errors import NotLatentError, listing
from ...model.candidate import Candidate
from ...model.graph.digests import digest
from ...model.graph.program import building
from ...model.graph.rewrites import depends
from ...numerics.latent.cubature import Peak, ascend
from ...problem import Problem
from ...sampling.store import FitStore
from ...scoring.scores import Column, Error, Method, Scores, diagnostic_details, estimate_details, path_details, stacked
from ...status import Reason, Status
from ...surface import Surface
from . import costs
from .drawn import drawn_nodes
from .nodes import Nodes, place_nodes, single_node
from .peaks import find_peaks, has_rival
from .scoring import Score, score_family

Family = list[Candidate]


class Integrating(Method):
    need, names = Need.POSTERIOR, ("integrate",)

    def __init__(self, store: FitStore) -> None:
        super().__init__(store)
        self._last: tuple[Problem, list[tuple[Solver, list[Family]]]] | None = None
        self._scored: dict[tuple[str, ...], list[Score]] = {}

    def check(self, problem: Problem) -> str:
        try:
            plans = self._plans(problem)
        except NotLatentError as error:
            return str(error)
        if problem.settings.max_fits == 0:
            unfitted = not self.store.fits and any(_needs_draws(solver) for solver, _ in plans)
            return "integration needs the draws of a fit" * unfitted
        if not problem.settings.automatic:
            return ""
        cost = sum(costs.integration(solver, len(families)) for solver, families in plans)
        if any(map(_needs_draws, (solver for solver, _ in plans))):
            # The fits are needed anyway, so nodes save only the leave-out fits.
            own_effects = 2 * plans[0][0].size > problem.observations.count and problem.settings.target.leaves_out
            return "" if own_effects else "it needs the same fits"
        return "" if cost <= costs.sampling(problem, plans[0][0]) else "sampling is cheaper"

    def score(self, problem: Problem) -> Scores:
        # A check of priors widens its grid, and a family that stays the same is not solved again.
        known = self._scored if problem.quantities else {}
        earlier = {name: score for key, scores in known.items() for name, score in zip(key, scores)}
        by_key: dict[str, Score] = {}
        with np.errstate(all="ignore"):
            for solver, families in self._plans(problem):
                keys = [tuple(c.key for c in family) for family in families]
                new = {key: family for key, family in zip(keys, families) if key not in known}
                lattice = new and len(solver.structure.outer) and not _needs_draws(solver)
                peaks = find_peaks(solver, list(new.values())) if lattice else [[]] * len(new)
                for (key, family), own in zip(new.items(), peaks):
                    scores = self._score(solver, family, self._nodes(solver, family, own, len(families)))
                    known[key] = [_keep_estimates(score, earlier.get(name)) for name, score in zip(key, scores)]
                by_key.update(pair for key in keys for pair in zip(key, known[key]))
        return _report(problem, [by_key[c.key] for c in problem.candidates])

    def descend(self, surface: Surface, start: np.ndarray) -> np.ndarray:
        """Newton's method on differences. Outside the cube the loss is mirrored, so a bound can be a minimum."""
        criterion = surface.problem.settings.criterion

        def inside(points: np.ndarray) -> np.ndarray:
            return 1 - np.abs(1 - points % 2)

        def level(_: np.ndarray, points: np.ndarray) -> np.ndarray:
            problem = surface.at(inside(points[0]))
            losses = self.score(problem).columns[criterion].losses[problem.places(problem.rows)]
            return -losses[None] / policy.SEARCH_TOLERANCE

        with np.errstate(all="ignore"):
            peaks = ascend(level, [Peak(start, 0.03 * np.eye(len(start)))], np.zeros(1, int), policy.SEARCH_MOVES)
        return inside(peaks[0][1].centre) if peaks else start

    def _plans(self, problem: Problem) -> list[tuple[Solver, list[Family]]]:
        """A solver for each density, with its families. Raises NotLatentError where one does not apply."""
        if self._last is None or self._last[0] is not problem:
            densities = dict.fromkeys(c.density for c in problem.candidates)
            with np.errstate(all="ignore"):
                plans = [_plan(problem, [c for c in problem.candidates if c.density is d]) for d in densities]
            self._last = problem, plans
        return self._last[1]

    def _nodes(self, solver: Solver, family: Family, peaks: Sequence[Peak], families: int) -> Nodes | None:
        if not len(solver.structure.outer):
            return single_node(solver, family[0])
        if _needs_draws(solver):
            return drawn_nodes(self.store, solver, family, costs.most_draws(solver))
        return place_nodes(solver, family, peaks, *costs.most_nodes(solver, families)) if peaks else None

    def _score(self, solver: Solver, family: Family, nodes: Nodes | None) -> list[Score]:
        if nodes is None or nodes.failed.all():
            return [Score(Error("", np.full(1, np.nan)), Reason.FAILED_NODES())] * len(family)
        scores = score_family(solver, family, nodes)
        if isinstance(solver, LatentSolver) and not solver.concave and _has_modes(solver, family, nodes):
            return [replace(score, status=Reason.SEVERAL_MODES(), summary=None, sample=None) for score in scores]
        return scores


def _keep_estimates(score: Score, earlier: Score | None) -> Score:
    """A family that has grown spreads its nodes thinner. What it then withholds stands as it was found before."""
    if earlier is None or earlier.summary is None or score.summary is None:
        return score
    withheld = np.isnan(score.summary).all(1, keepdims=True)
    return replace(score, summary=np.where(withheld, earlier.summary, score.summary))


def _has_modes(solver: LatentSolver, family: Family, nodes: Nodes) -> bool:
    weights = nodes.mixtures(solver.outer_priors([family[0], family[-1]], nodes.outer))[0].weights
    # A second mode in x shows first where the noise is least, which may be at either end of the nodes.
    likely = np.flatnonzero((weights > 0.02 * weights.max(1, keepdims=True)).any(0))
    ends = [likely[pick(nodes.outer[likely], axis=0)] for pick in (np.argmin, np.argmax)]
    places = {*weights.argmax(1).tolist(), *np.ravel(ends).tolist()[: policy.RIVAL_NODES]}
    folds = nodes.splits.trained[:: -(-nodes.splits.count // policy.RIVAL_FOLDS)] if nodes.splits else ()
    solvers = [solver, *map(solver.trained_on, folds)]
    return any(has_rival(own, family[0], nodes.outer[place]) for own in solvers for place in places)


def _needs_draws(solver: Solver) -> bool:
    return len(solver.structure.outer) > policy.MAX_OUTER


def _structure(candidate: Candidate) -> Structure | str:
    try:
        with building():
            return Structure(candidate)
    except NotLatentError as error:
        return str(error)


def _latent_solver(problem: Problem, structure: Structure, candidates: list[Candidate]) -> Solver:
    if len(structure.latent) > policy.MAX_LATENT:
        raise NotLatentError(
            f"it has {len(structure.latent):,} Gaussian parameters, and the limit is {policy.MAX_LATENT:,}"
        )
    solver = LatentSolver(problem, structure, candidates)
    if solver.likelihood.size * len(solver.predictor.probes) > policy.MAX_DESIGN:
        raise NotLatentError(f"its design matrix has over {policy.MAX_DESIGN:,} entries")
    for density, theta in problem.tests(candidates[0]) if problem.tests else ():
        test_likelihood(solver, density, theta)
    return solver


def _plan(problem: Problem, candidates: list[Candidate]) -> tuple[Solver, list[Family]]:
    density = candidates[0].density
    structure = problem.space.derived((Structure, density), lambda: _structure(candidates[len(candidates) // 2]))
    if isinstance(structure, str):
        raise NotLatentError(structure)
    solver = (_latent_solver if density.factorised else PlainSolver)(problem, structure, candidates)
    inner = [i for i, x in enumerate(density.thetas) if solver.varying[i] and depends(structure.prior.outputs, [x])]
    families: dict[str, Family] = {}
    for candidate in candidates:
        families.setdefault(digest(candidate.block, [candidate.theta[i] for i in inner]), []).append(candidate)
    if _needs_draws(solver) and (len(families) > policy.MAX_DRAWN_FAMILIES or FREE_ENERGY in problem.settings.columns):
        names = listing((f"{name!r} ({structure.obstacles[name]})" for name in structure.outer_names), 3)
        raise NotLatentError(
            f"{len(structure.outer)} parameters are not Gaussian: {names}. Beyond {policy.MAX_OUTER}, only their own "
            "priors can be swept, and there is no free energy"
        )
    return solver, list(families.values())


def _report(problem: Problem, scores: Sequence[Score]) -> Scores:
    target = problem.settings.target
    nats = {
        c: np.array([s.totals.get(c, np.nan) for s in scores]) for c in problem.settings.columns_with(Need.POSTERIOR)
    }

    def status(criterion: Criterion, imprecise: Sequence[Status]) -> list[Status]:
        return [
            s.status
            or s.thin.get(criterion)
            or doubt
            or (None if np.isfinite(total) else Reason.UNDEFINED(criterion.name))
            for s, total, doubt in zip(scores, nats[criterion], imprecise)
        ]

    errors = [s.error for s in scores]
    imprecise = _imprecise(problem, Column(nats[target], status(target, [None] * len(scores)), errors))
    columns = {criterion: Column(totals, status(criterion, imprecise)) for criterion, totals in nats.items()}
    columns[target] = replace(columns[target], errors=errors, pointwise=stacked([s.pointwise for s in scores]))
    details: xr.Dataset = diagnostic_details([s.diagnostics for s in scores]).merge(
        path_details([s.path for s in scores])
    )
    details = details.merge(estimate_details(problem, [s.summary for s in scores]))
    return Scores(columns, details.assign_attrs(method="integrate"), sample=scores[0].sample)


def _imprecise(problem: Problem, column: Column) -> list[Status]:
    """Withhold where the error is larger than sampling's would be: that of the level, then that against the best."""
    gaps = np.abs(column.nats - column.losses.min())
    tested = len(problem.splits.tested) if problem.scheme else problem.observations.layout.size
    levels = np.array([error.size for error in column.errors])
    allowed = policy.INTEGRATION_ERROR + policy.INTEGRATION_SHARE * gaps
    sound = levels <= allowed + policy.LEVEL_ERROR * np.sqrt(tested)
    best = int(np.where(sound & problem.contending, column.losses, np.inf).argmin())
    errors = np.where(sound, column.mcse(best), levels)
    return [None if ok and error <= limit else Reason.IMPRECISE() for ok, error, limit in zip(sound, errors, allowed)]
