"""Choose where to centre lattices: on the modes of the outer parameters, where nodes are few, and along ridges.

A *peak* is a mode with its normal approximation, and to *climb* is to maximise the log posterior from a start. A
*summit* of a scan is a point of it that is higher than its neighbours. A *patch* is a normal approximation to part of a
ridge or plateau.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from pymc_priorcv.core import policy
from pymc_priorcv.core.criteria import Basis
from pymc_priorcv.core.settings import Stream
from pymc_priorcv.engine.conditionals.base import Conditional
from pymc_priorcv.engine.points.posteriors import Posteriors
from pymc_priorcv.model import probing
from pymc_priorcv.model.candidate import Candidate
from pymc_priorcv.model.editing.start import prior_draws
from pymc_priorcv.model.graph.program import building
from pymc_priorcv.model.implied import mixture_centres
from pymc_priorcv.numerics import tails
from pymc_priorcv.numerics.frames import Frame
from pymc_priorcv.numerics.latent.ascent import Level, ascend, follow_ridge, patch_at, profiles

from .lattices import Lattices
from .scans import Scan, Scanner

#: In unconstrained units: a climb's first guess at the posterior's width, and how far out some climbs start.
_FIRST_WIDTH, _FAR = 0.3, 4.0
#: The first guess at the width of a mixture's part. It grows quickly if it is too small.
_NARROW = 1e-4
#: In standard deviations. Peaks are distinct beyond the first distance, and a centre is taken within the second.
_DISTINCT, _TAKEN = 2.0, 0.1
#: With fewer effective nodes than this, a posterior's weighted moments mean nothing, and its peak is climbed to.
_FEWEST_FOR_MOMENTS = 3

#: So many of a candidate's peaks get lattices. So many summits of a dense scan start a climb, or are trial nodes.
_MOST_PEAKS, _CLIMBED_SUMMITS, _CHECKED_SUMMITS = 8, 16, 32
#: So many summits of the first, quick scan are climbed from.
_FIRST_SUMMITS = 2
#: Under the grid's two ends, ridges are followed from so many peaks, in up to so many dimensions. More would cost
#: more than the nodes.
_PROFILED_PEAKS, _MOST_PROFILED = 2, 4
#: The evidence counts as mostly flat if it is flat at this share of a scan's points.
_MOSTLY = 0.5

Family = Sequence[Candidate]
#: Peaks with their log masses, the heaviest first.
Summits = dict[Frame, float]


class _Effort(NamedTuple):
    """The budget of a scan: as many points as about ``seconds`` allow, between ``fewest`` and ``most``."""

    seconds: float
    fewest: int
    most: int

    def points(self, conditional: Conditional) -> int:
        return int(np.clip(self.seconds / conditional.costs.solve, self.fewest, self.most))


_QUICK, _DENSE = _Effort(0.005, 16, 256), _Effort(0.3, 256, 16384)


@dataclass(frozen=True)
class Landmarks:
    """The results of the search for modes, which say where a family's first nodes go.

    Attributes
    ----------
    peaks, backgrounds
        Each gets a lattice. A background spans a prior, for the mass that is spread over many lesser peaks.
    places
        (k,) points that become trial nodes.
    ignored
        The outer parameters along which the evidence was flat wherever it was evaluated.
    """

    peaks: list[Frame] = field(default_factory=list)
    backgrounds: list[Frame] = field(default_factory=list)
    places: list[np.ndarray] = field(default_factory=list)
    ignored: frozenset[int] = frozenset()


def find_peaks(conditional: Conditional, families: Sequence[Family]) -> list[Landmarks]:
    """Search for the modes of the outer parameters' posterior, and return each family's :class:`Landmarks`.

    The search uses all the data. Under ``cv`` it is repeated for the fold with the smallest training set.
    """
    landmarks = _landmarks(conditional, families, None)
    if not conditional.problem.scheme:
        return landmarks
    smallest = int(conditional.problem.splits.trained.sum(axis=1).argmin())
    return [
        replace(
            own,
            peaks=own.peaks + _apart(more.peaks, own.peaks) if own.peaks else [],
            backgrounds=own.backgrounds or more.backgrounds,
            places=own.places + more.places,
        )
        for own, more in zip(landmarks, _landmarks(conditional, families, smallest))
    ]


def _landmarks(conditional: Conditional, families: Sequence[Family], fold: int | None) -> list[Landmarks]:
    """Return each family's :class:`Landmarks`, given all the data or one fold's training set.

    The search runs under the grid's middle and ends.

    Every family then climbs from all the peaks found, since one that is slight at one end may lead at the other.
    """
    search = _Search(conditional, middle_and_ends([candidate for family in families for candidate in family]), fold)
    search.from_afar(shares_starts=len(families) == 1)
    for axis in range(len(conditional.outer)):
        search.along(axis)
    if len(conditional.outer) <= policy.PLAIN_DIMENSIONS and search.may_hide_peaks:
        search.densely()
    if 1 < len(conditional.outer) <= _MOST_PROFILED:
        search.on_crests()

    found = _apart([peak for own in search.reached.values() for peak in _weighty(own)], [])
    common = Landmarks(found, _apart(search.backgrounds, []), search.places, frozenset(search.ignored))
    if len(families) == 1 or not found:
        return [common] * len(families)
    climbed = _climb(conditional, {family[len(family) // 2]: found for family in families}, fold)
    return [replace(common, peaks=_weighty(own)) for own in climbed]


class _Search:
    """A search for modes under a few candidates. It holds the peaks ``reached`` and the other :class:`Landmarks`."""

    def __init__(self, conditional: Conditional, candidates: Sequence[Candidate], fold: int | None) -> None:
        self.conditional, self.fold = conditional, fold
        self._rng = np.random.default_rng(conditional.problem.settings.stream(Stream.PEAKS))
        self._scanners = {candidate: Scanner(conditional, candidate, fold, self._rng) for candidate in candidates}
        self.reached: dict[Candidate, Summits] = {}
        self.backgrounds: list[Frame] = []
        self.places: list[np.ndarray] = []
        self.ignored: list[int] = []

    @property
    def may_hide_peaks(self) -> bool:
        """Whether there are signs of further modes, so that a dense scan of all the parameters is worthwhile.

        The signs are that the evidence was flat along several parameters, or that many peaks were reached. Two peaks
        are common: one explains the data as signal, and one as noise.
        """
        peaks = max((len(_apart(list(own), [])) for own in self.reached.values()), default=0)
        return peaks > min(2, len(self.conditional.outer)) or len(self.ignored) > 1

    def from_afar(self, shares_starts: bool) -> None:
        """Climb from far out, from a draw of the prior, from its mixtures' parts, and from a quick scan's summits.

        Candidates with one evidence can share the far starts out. One parameter is scanned by :meth:`along`.
        """
        conditional, starts = self.conditional, {}
        far_starts = _far_starts(conditional.start[conditional.outer], self._rng)
        frame = _FIRST_WIDTH * np.eye(len(conditional.outer))
        for number, (candidate, scanner) in enumerate(self._scanners.items()):
            own = far_starts[number :: len(self._scanners)] if shares_starts else far_starts
            starts[candidate] = [
                Frame(start, frame) for start in (_prior_draw(conditional, candidate, self._rng), *own)
            ]
            starts[candidate] += _at_parts_of_mixtures(conditional, candidate)
            if len(conditional.outer) > 1:
                starts[candidate] += scanner.everywhere(2 * _QUICK.points(conditional)).summits[:_FIRST_SUMMITS]
        self._climb_from(starts)

    def along(self, axis: int) -> None:
        """Scan one parameter densely, if a quick scan shows that narrow peaks may lie between its points.

        They may where the posterior has several, as for a period, and where the evidence is mostly flat, as for
        the place of a bump that a vague prior seldom puts among the data.
        """

        def scans(count: int) -> dict[Candidate, Scan]:
            return {c: self._scanners[c].along(axis, next(iter(own)), count) for c, own in self.reached.items() if own}

        quick = scans(_QUICK.points(self.conditional)).values()
        is_multimodal = any(len(scan.summits) > 1 for scan in quick)
        if not quick or not (is_multimodal or all(scan.level > _MOSTLY for scan in quick)):
            return
        dense = scans(_DENSE.points(self.conditional))
        if all(scan.level == 1 for scan in dense.values()):
            self.ignored.append(axis)
        else:
            self._take_in(dense)

    def densely(self) -> None:
        """Scan all the outer parameters densely over their prior, and climb from the highest summits."""
        scans = {c: scanner.everywhere(_DENSE.points(self.conditional)) for c, scanner in self._scanners.items()}
        self._take_in(scans)

    def on_crests(self) -> None:
        """Add trial nodes along the ridges that leave the heaviest peaks, under the grid's two ends.

        A narrow ridge that curves is missed by ordinary nodes, and by straight rays.
        """
        for candidate, own in list(self.reached.items())[-2:]:
            for peak in _weighty(own)[:_PROFILED_PEAKS]:
                self.places += list(profiles(_log_posterior(self.conditional, [candidate], self.fold), peak))

    def _take_in(self, scans: Mapping[Candidate, Scan]) -> None:
        """Climb from the scans' highest summits, and keep their regions as backgrounds and summits as trial nodes."""
        self._climb_from({c: [*self.reached.get(c, []), *scan.summits[:_CLIMBED_SUMMITS]] for c, scan in scans.items()})
        self.backgrounds += [scan.region for scan in scans.values()]
        self.places += [summit.centre for scan in scans.values() for summit in scan.summits[:_CHECKED_SUMMITS]]

    def _climb_from(self, starts: Mapping[Candidate, Sequence[Frame]]) -> None:
        if any(starts.values()):
            self.reached |= dict(zip(starts, _climb(self.conditional, starts, self.fold)))


def middle_and_ends(candidates: Sequence[Candidate]) -> list[Candidate]:
    """Return the middle, first and last candidates, without repeats."""
    return list(dict.fromkeys([candidates[len(candidates) // 2], candidates[0], candidates[-1]]))


def _far_starts(home: np.ndarray, rng: np.random.Generator) -> list[np.ndarray]:
    """Return starts for climbs: the model's own, then far out with every parameter large, small, and some of each."""
    starts, signs = [home, home + _FAR, home - _FAR], rng.choice([-1, 1], len(home))
    if np.ptp(signs):
        starts.append(home + _FAR * signs)
    return starts


def _prior_draw(conditional: Conditional, candidate: Candidate, rng: np.random.Generator) -> np.ndarray:
    """Return a (k,) prior draw of the outer parameters. Any that cannot be drawn keep their starting values."""
    with building():
        naturals = prior_draws(conditional.problem.space.model(candidate), 1, rng)
    unconstrain = partial(candidate.density.unconstrained, hyper=candidate.hyper)
    [drawn] = probing.guarded(unconstrain, naturals, len(conditional.start))
    return np.where(np.isfinite(drawn), drawn, conditional.start)[conditional.outer]


def _at_parts_of_mixtures(conditional: Conditional, candidate: Candidate) -> list[Frame]:
    """Return a start at the centre of each part of a mixture prior, since a narrow part makes a mode of its own."""
    starts, outer = [], conditional.outer
    for span, centre in mixture_centres(candidate):
        if (is_own := (span.start <= outer) & (outer < span.stop)).any():
            widths = np.where(is_own, _NARROW, _FIRST_WIDTH)
            starts.append(Frame(np.where(is_own, centre, conditional.start[outer]), np.diag(widths)))
    return starts


def _log_posterior(conditional: Conditional, candidates: Sequence[Candidate], fold: int | None = None) -> Level:
    """Return the outer parameters' log posterior as a function for ``ascend``, with a candidate for each climb."""

    def log_posterior(climbers: np.ndarray, points: np.ndarray) -> np.ndarray:
        each = [candidates[climber] for climber in climbers for _ in range(points.shape[1])]
        return conditional.log_posterior(each, points.reshape(len(each), -1), fold).reshape(points.shape[:2])

    return log_posterior


def _climb(
    conditional: Conditional, starts: Mapping[Candidate, Sequence[Frame]], fold: int | None = None
) -> list[Summits]:
    """Maximise each candidate's log posterior from its starts, and return its peaks with their log masses."""
    candidates = [candidate for candidate, own in starts.items() for _ in own]
    owners = np.repeat(np.arange(len(starts)), [len(own) for own in starts.values()])
    reached = ascend(
        _log_posterior(conditional, candidates, fold), [peak for own in starts.values() for peak in own], owners
    )
    summits: list[Summits] = [{} for _ in starts]
    for owner, peak, log_mass in sorted(reached, key=lambda result: -result[2]):
        summits[owner][peak] = log_mass
    return summits


def _weighty(summits: Summits) -> list[Frame]:
    """Return the heaviest few peaks, without those whose mass is negligible beside the heaviest."""
    heaviest = max(summits.values(), default=0)
    return [peak for peak, log_mass in summits.items() if log_mass > heaviest - policy.NEGLIGIBLE][:_MOST_PEAKS]


def _apart(peaks: Sequence[Frame], known: Sequence[Frame]) -> list[Frame]:
    """Return those of the peaks that are distinct from the ``known`` ones, and from each other."""

    def gap(first: Frame, second: Frame) -> float:
        return max(first.distance(second.centre[None])[0], second.distance(first.centre[None])[0])

    new: list[Frame] = []
    for peak in peaks:
        if all(gap(peak, other) > _DISTINCT for other in [*known, *new]):
            new.append(peak)
    return new


def centre_for(points: Lattices, candidate: Candidate, basis: Basis, column: int) -> Frame:
    """Return the centre and spread of a further lattice, for a posterior that has too few effective nodes.

    They are its weighted mean and covariance. Where the candidate has too few nodes even for those, they are those of
    its mode, unless a lattice is centred there already.
    """
    points = points.of_family(points.family_of([candidate])[0])
    own = Posteriors(points, [candidate]).weights
    [weights] = own.values
    if basis is not Basis.POSTERIOR:
        [(_, log_ratio)] = points.terms.log_ratios(basis, [column], points.count)
        [weights] = own.tilted(np.zeros(1, int), log_ratio)
    outer, heaviest = points.nodes.outer, weights.argmax()
    nearest = Frame(outer[heaviest], points.lattices[points.nodes.lattice[heaviest]].peak.root)
    if tails.effective_size(own.values[0]) < _FEWEST_FOR_MOMENTS:
        [summits] = _climb(points.conditional, {candidate: [nearest]})
        peaks = list(summits)
        if peaks and all(lattice.peak.distance(peaks[0].centre[None])[0] >= _TAKEN for lattice in points.lattices):
            return peaks[0]
    # The fewer the nodes that carry the weights, the more of the nearest lattice's covariance is mixed in.
    mixed_in = min(1, points.dimensions / tails.effective_size(weights)) ** 2 / 2
    centre = weights @ outer
    rows = np.concatenate([(outer - centre) * np.sqrt(weights)[:, None], np.sqrt(mixed_in) * nearest.root.T])
    return Frame(centre, np.transpose(np.linalg.qr(rows, mode="r")))


def ridge_patches(points: Lattices, candidate: Candidate, node: int) -> list[Frame]:
    """Follow a curved ridge through this node, and return the patches along it that are not yet known.

    Such a ridge arises where only a product of parameters is well determined.
    """
    towards, covered = points.nodes.outer[node], [lattice.peak for lattice in points.lattices]
    start = min(covered, key=lambda peak: peak.distance(towards[None])[0])
    least = Posteriors(points, [candidate]).weights.log_total[0] + policy.RIDGE_MASS
    patches = follow_ridge(_log_posterior(points.conditional, [candidate]), start, towards, least, policy.RIDGE_PATCHES)
    return _apart(patches, [*covered, *points.uncovered])


def patches_for(points: Lattices, candidate: Candidate, node: int, is_multimodal: bool) -> list[Frame]:
    """Return the centres and spreads of lattices that would cover the missed mass at a trial node.

    They are a patch over the node and, if ``is_multimodal``, any new peak that a climb from it reaches.
    """
    place, known = points.nodes.outer[node], [lattice.peak for lattice in points.lattices]
    nearest = known[points.nodes.lattice[node]]
    [summits] = _climb(points.conditional, {candidate: [Frame(place, nearest.root)]}) if is_multimodal else [{}]
    patch = patch_at(_log_posterior(points.conditional, [candidate]), nearest, place)
    return _apart(list(summits), known) + ([patch] if patch else [])


def in_nodes(points: Lattices, candidate: Candidate, node: int, patches: Sequence[Frame]) -> float:
    """Return the patches' mass, by Laplace's approximation, as a multiple of an ordinary node's at this trial node."""
    places = np.array([points.nodes.outer[node], *(patch.centre for patch in patches)])
    heights = points.conditional.log_posterior([candidate] * len(places), places)
    log_volumes = [np.linalg.slogdet(np.sqrt(2 * np.pi) * patch.root)[1] for patch in patches]
    return float(np.exp(heights[1:] + log_volumes - heights[0] - points.nodes.log_spacings[node]).sum())
