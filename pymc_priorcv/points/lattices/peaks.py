"""Where to centre lattices: on the peaks of the outer parameters' posterior, where cover is thin, and along ridges."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from ... import policy
from ...conditionals.base import Conditional
from ...criteria import Basis
from ...model import probing
from ...model.candidate import Candidate
from ...model.editing.start import prior_draws
from ...model.graph.program import building
from ...numerics import tails
from ...numerics.latent.ascent import Level, Peak, ascend, follow_ridge
from ...settings import Stream
from ..posteriors import Posteriors
from .lattices import Lattices

#: In unconstrained units: a climber's first guess at the posterior's width, and how far out some climbers start.
_FIRST_WIDTH, _FAR = 0.3, 4.0
#: In standard deviations. Peaks are distinct beyond the first distance, and a centre is taken within the second.
_DISTINCT, _TAKEN = 2.0, 0.1
#: With fewer effective nodes than this, a posterior's weighted moments mean nothing, and its peak is climbed to.
_FEWEST_FOR_MOMENTS = 3

Family = Sequence[Candidate]


def find_peaks(conditional: Conditional, families: Sequence[Family]) -> list[list[Peak]]:
    """Each family's peaks, under all the data and under the fold that has least of them."""
    peaks = _peaks(conditional, families, None)
    if not conditional.problem.scheme:
        return peaks
    smallest = int(conditional.problem.splits.trained.sum(axis=1).argmin())
    further = _peaks(conditional, families, smallest)
    return [own + _apart(more, own) if own else [] for own, more in zip(peaks, further)]


def _peaks(conditional: Conditional, families: Sequence[Family], fold: int | None) -> list[list[Peak]]:
    """The grid's middle and ends are searched from far out, and from a draw of their own priors.

    Every family then climbs from all that those found, since a peak that is slight at one end may lead at the other.
    """
    every = [candidate for family in families for candidate in family]
    searched = list(dict.fromkeys([every[len(every) // 2], every[0], every[-1]]))
    rng = np.random.default_rng(conditional.problem.settings.stream(Stream.PEAKS))
    far_starts = _far_starts(conditional.start[conditional.outer], rng)
    frame = _FIRST_WIDTH * np.eye(len(conditional.outer))
    owners, starts = [], []
    for number, candidate in enumerate(searched):
        # One family has one evidence, so its candidates can share the starts out.
        own = far_starts if len(families) > 1 else far_starts[number :: len(searched)]
        for start in (_prior_draw(conditional, candidate, rng), *own):
            owners.append(candidate)
            starts.append(Peak(start, frame))
    found = _apart([peak for own in _climb(conditional, owners, starts, fold) for peak in own], [])
    if len(families) == 1 or not found:
        return [found] * len(families)
    middles = [family[len(family) // 2] for family in families]
    return _climb(conditional, middles * len(found), [peak for peak in found for _ in middles], fold)


def _far_starts(home: np.ndarray, rng: np.random.Generator) -> list[np.ndarray]:
    """The model's own start, then far out with every parameter large, every one small, and some of each."""
    starts, signs = [home, home + _FAR, home - _FAR], rng.choice([-1, 1], len(home))
    if np.ptp(signs):
        starts.append(home + _FAR * signs)
    return starts


def _prior_draw(conditional: Conditional, candidate: Candidate, rng: np.random.Generator) -> np.ndarray:
    """(k,): the outer parameters from their prior, and at the start where it cannot be drawn from."""
    with building():
        naturals = prior_draws(conditional.problem.space.model(candidate), 1, rng)
    unconstrain = partial(candidate.density.unconstrained, hyper=candidate.hyper)
    [drawn] = probing.guarded(unconstrain, naturals, len(conditional.start))
    return np.where(np.isfinite(drawn), drawn, conditional.start)[conditional.outer]


def _level(conditional: Conditional, candidates: Sequence[Candidate], fold: int | None = None) -> Level:
    """The log posterior of the outer parameters, for climbers with a candidate each."""

    def level(climbers: np.ndarray, points: np.ndarray) -> np.ndarray:
        each = [candidates[climber] for climber in climbers for _ in range(points.shape[1])]
        return conditional.log_posterior(each, points.reshape(len(each), -1), fold).reshape(points.shape[:2])

    return level


def _climb(
    conditional: Conditional, candidates: Sequence[Candidate], starts: Sequence[Peak], fold: int | None = None
) -> list[list[Peak]]:
    """Climb from each start under its candidate. Gives each distinct candidate's weighty peaks, heaviest first."""
    numbers = {candidate: number for number, candidate in enumerate(dict.fromkeys(candidates))}
    owners = np.array([numbers[candidate] for candidate in candidates])
    reached = ascend(_level(conditional, candidates, fold), starts, owners)
    peaks: list[list[Peak]] = [[] for _ in numbers]
    heaviest: dict[int, float] = {}
    for owner, peak, log_mass in sorted(reached, key=lambda result: -result[2]):
        if log_mass > heaviest.setdefault(owner, log_mass) - policy.NEGLIGIBLE:
            peaks[owner].append(peak)
    return peaks


def _apart(peaks: Sequence[Peak], known: Sequence[Peak]) -> list[Peak]:
    """Those of the peaks that are distinct from the known ones, and from each other."""

    def gap(first: Peak, second: Peak) -> float:
        return max(first.distance(second.centre[None])[0], second.distance(first.centre[None])[0])

    new: list[Peak] = []
    for peak in peaks:
        if all(gap(peak, other) > _DISTINCT for other in [*known, *new]):
            new.append(peak)
    return new


def centre_for(points: Lattices, candidate: Candidate, basis: Basis, column: int) -> Peak:
    """For a further lattice over a thinly covered posterior: its weighted mean and covariance, or else its peak."""
    own = Posteriors(points, [candidate]).weights
    [weights] = own.values
    if basis is not Basis.POSTERIOR:
        [(_, log_ratio)] = points.terms.log_ratios(basis, [column], points.count)
        [weights] = own.tilted(np.zeros(1, int), log_ratio)
    outer, heaviest = points.nodes.outer, weights.argmax()
    nearest = Peak(outer[heaviest], points.lattices[points.nodes.lattice[heaviest]].peak.root)
    if tails.effective_size(own.values[0]) < _FEWEST_FOR_MOMENTS:
        [peaks] = _climb(points.conditional, [candidate], [nearest])
        if peaks and all(lattice.peak.distance(peaks[0].centre[None])[0] >= _TAKEN for lattice in points.lattices):
            return peaks[0]
    # The fewer the nodes that carry the weights, the more of the nearest lattice's covariance is mixed in.
    mixed_in = min(1, points.dimensions / tails.effective_size(weights)) ** 2 / 2
    centre = weights @ outer
    rows = np.concatenate([(outer - centre) * np.sqrt(weights)[:, None], np.sqrt(mixed_in) * nearest.root.T])
    return Peak(centre, np.transpose(np.linalg.qr(rows, mode="r")))


def ridge_patches(points: Lattices, candidate: Candidate, node: int) -> list[Peak]:
    """New patches along a curved ridge through this node, as where only a product of parameters is well known."""
    towards, covered = points.nodes.outer[node], [lattice.peak for lattice in points.lattices]
    start = min(covered, key=lambda peak: peak.distance(towards[None])[0])
    least = Posteriors(points, [candidate]).weights.log_total[0] + policy.RIDGE_MASS
    patches = follow_ridge(_level(points.conditional, [candidate]), start, towards, least, policy.RIDGE_PATCHES)
    return _apart(patches, [*covered, *points.uncovered])
