"""Look for every peak: of the outer parameters' posterior, and of x's where the terms are not concave."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from ... import policy
from ...conditionals.base import Solver
from ...conditionals.gaussian.latent import LatentSolver
from ...model import probing
from ...model.candidate import Candidate
from ...model.editing.start import prior_draws
from ...model.graph.program import building
from ...numerics import tails
from ...numerics.latent.cubature import Level, Peak, ascend, follow_ridge
from ...numerics.latent.propagation import tilt
from .mixing import Mixture

#: A climber's first frame, in each unconstrained parameter, and how far out some climbers start.
_FIRST_WIDTH, _FAR = 0.3, 4.0
#: Starts from the data for x: the sites that each keeps, as multiples of the number of parameters.
_SUBSETS = (0, 1, 1, 1, 1, 1, 1, 2, 2, 4, np.inf)


def _level(solver: Solver, candidates: Sequence[Candidate]) -> Level:
    """The log posterior of the outer parameters, for climbers with a candidate each."""

    def level(rows: np.ndarray, points: np.ndarray) -> np.ndarray:
        each = [candidates[row] for row in rows for _ in range(points.shape[1])]
        return solver.level(solver.batch(each, points.reshape(len(each), -1))).reshape(points.shape[:2])

    return level


def climb(solver: Solver, candidates: Sequence[Candidate], starts: Sequence[Peak]) -> list[list[Peak]]:
    """Climb from each start under its candidate. Gives each distinct candidate's weighty peaks, heaviest first."""
    distinct = list(dict.fromkeys(candidates))
    owners = np.array([distinct.index(candidate) for candidate in candidates])

    peaks: list[list[tuple[Peak, float]]] = [[] for _ in distinct]
    for owner, peak, mass in sorted(ascend(_level(solver, candidates), starts, owners), key=lambda result: -result[2]):
        peaks[owner].append((peak, mass))
    return [[peak for peak, mass in own if mass > own[0][1] - policy.NEGLIGIBLE] for own in peaks]


def find_peaks(solver: Solver, families: Sequence[Sequence[Candidate]]) -> list[list[Peak]]:
    """Each family's peaks, under all the data and under the fold that has least of them."""
    peaks = _peaks(solver, families)
    if not solver.problem.scheme:
        return peaks
    trained = solver.problem.splits.trained
    further = _peaks(solver.trained_on(trained[trained.sum(1).argmin()]), families)
    return [own and _distinct([*own, *more]) for own, more in zip(peaks, further)]


def _peaks(solver: Solver, families: Sequence[Sequence[Candidate]]) -> list[list[Peak]]:
    """The grid's ends and middle are searched from far and from their own priors.

    Every family then climbs from all that they found, since a peak that is slight at one end may lead at the other.
    """
    structure, every = solver.structure, [c for family in families for c in family]
    scouts = list(dict.fromkeys([every[len(every) // 2], every[0], every[-1]]))
    rng, outer = np.random.default_rng(solver.problem.settings.stream(6)), structure.outer
    home, signs = structure.start[outer], rng.choice([-1, 1], len(outer))
    around = [home, home + _FAR, home - _FAR, *([home + _FAR * signs] * bool(np.ptp(signs)))]
    starts = []
    for number, candidate in enumerate(scouts):
        with building():
            naturals = prior_draws(solver.problem.space.model(candidate), 1, rng)
        unconstrain = partial(candidate.density.unconstrained, theta=candidate.theta)
        drawn = probing.guarded(unconstrain, naturals, len(structure.start))
        # One family has one evidence, so its scouts can share out the starts.
        own = around if len(families) > 1 or len(scouts) == 1 else around[number :: len(scouts)]
        starts.append([np.where(np.isfinite(drawn[0, outer]), drawn[0, outer], home), *own])
    owners = [candidate for candidate, own in zip(scouts, starts) for _ in own]
    frame = _FIRST_WIDTH * np.eye(len(outer))
    found = _distinct(
        [p for own in climb(solver, owners, [Peak(x, frame) for own in starts for x in own]) for p in own]
    )
    if len(families) == 1 or not found:
        return [found] * len(families)
    leaders = [family[len(family) // 2] for family in families]
    return climb(solver, leaders * len(found), [peak for peak in found for _ in leaders])


def _distinct(peaks: Sequence[Peak], first: int = 0) -> list[Peak]:
    """The ``first`` peaks, and those of the rest that are apart from all before them."""
    kept = list(peaks[:first])
    for peak in peaks[first:]:
        if all(max(peak.distance(other.centre[None]), other.distance(peak.centre[None])) > 2 for other in kept):
            kept.append(peak)
    return kept


class Ridges:
    """Finds the curved ridges that leave a lattice sideways, as where only a product of parameters is well known.

    Few nodes fall on one, so the lattice's own error does not show it. Those that do are heavy, and far from a centre.
    """

    def __init__(self, solver: Solver, candidates: Sequence[Candidate]) -> None:
        self.solver, self.candidates = solver, candidates
        self._tried: list[int] = []

    def uncovered(self, outer: np.ndarray, mixture: Mixture, covered: Sequence[Peak]) -> list[Peak]:
        """Patches of the first new ridge that the (nodes, k) points show, under the candidates' mixture."""
        excess = np.nan_to_num(mixture.weights * tails.effective_size(mixture.weights)[:, None])
        excess[:, self._tried] = 0
        distances = np.array([peak.distance(outer) for peak in covered])
        heaviness = excess.max(0) * (distances.min(0) > policy.RIDGE_DISTANCE)
        for node in np.argsort(-heaviness)[: policy.RIDGE_TRIALS]:
            if not heaviness[node] > policy.RIDGE_WEIGHT:
                break
            self._tried.append(node)
            row, start = int(excess[:, node].argmax()), covered[int(distances[:, node].argmin())]
            level, least = _level(self.solver, [self.candidates[row]]), mixture.log_evidence[row] + policy.RIDGE_MASS
            patches = follow_ridge(level, start, outer[node], least, policy.RIDGE_PATCHES)
            if new := _distinct([*covered, *patches], len(covered))[len(covered) :]:
                return new
        return []


def has_rival(solver: LatentSolver, candidate: Candidate, outer: np.ndarray) -> bool:
    """Whether x has a second mode at this node. The factors restart from a few data, each taken at its word."""
    likelihood, rng = solver.likelihood, np.random.default_rng(0)
    batch = solver.batch([candidate], np.tile(outer, (len(_SUBSETS) + 1, 1)))
    latent, approximated = solver.latent(batch), likelihood.approximated
    t, nu = solver.factors(batch, latent)
    sites, e = solver.sites(latent, t, nu)
    typical = np.full(
        (1, len(approximated)),
        max(t[0, approximated].max(), np.median(1 / sites.v[0, approximated]) / len(approximated)),
    )
    flat = np.zeros(typical.shape)
    alone = tilt(
        likelihood.non_gaussian.terms(batch),
        np.zeros(1, int),
        e[:1, approximated],
        1e4 / typical,
        flat,
        flat,
        likelihood.rules[1],
    )
    ranks = rng.random((len(_SUBSETS), len(approximated))).argsort(1)
    t[1:, approximated] = np.where(ranks < solver.size * np.array(_SUBSETS)[:, None], typical, 1e-6 * typical)
    t *= solver.active
    nu[1:, approximated] = t[1:, approximated] * (e[:1, approximated] + alone.mean(alone.offsets))
    t, nu, settled = solver.propagate(batch, latent, t, nu)
    sites, e = solver.sites(latent, t, nu)
    levels = solver.evidence(batch, sites, e)
    apart = (np.abs(e - e[0]) / np.sqrt(np.minimum(sites.v, sites.v[0])) + np.abs(np.log(sites.v / sites.v[0]))).max(
        1
    ) > 1
    return bool((settled & apart & (levels > levels[0] - policy.RIVAL)).any())
