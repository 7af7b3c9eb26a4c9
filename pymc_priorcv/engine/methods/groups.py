"""A group is some candidates that share their points. It holds those points, and the scores that they gave."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pymc_priorcv.core import policy
from pymc_priorcv.core.settings import Stream
from pymc_priorcv.core.status import UNFITTED, UNREFINED, Reason, Status
from pymc_priorcv.engine.conditionals.base import Conditional
from pymc_priorcv.engine.conditionals.hard_units import UnitConditional
from pymc_priorcv.engine.planning.lattices import first_nodes
from pymc_priorcv.engine.planning.planner import working_set
from pymc_priorcv.engine.planning.progress import FitProgress, LatticeProgress, Progress
from pymc_priorcv.engine.planning.work import AddLattice, CoverUnsampled, DoubleLattices, FollowRidge
from pymc_priorcv.engine.points.base import Points
from pymc_priorcv.engine.points.draws.blocks import Block
from pymc_priorcv.engine.points.draws.draws import Draws, FitNeeds, fit_size, unserved
from pymc_priorcv.engine.points.draws.pooled import Pooled
from pymc_priorcv.engine.points.lattices import peaks
from pymc_priorcv.engine.points.lattices.lattices import Lattices
from pymc_priorcv.engine.points.lattices.nodes import doubled
from pymc_priorcv.engine.problem import Problem
from pymc_priorcv.engine.sampling.history import History, Purpose
from pymc_priorcv.engine.sampling.store import FitStore
from pymc_priorcv.engine.scoring.assessment import Assessment, Score, assessments
from pymc_priorcv.model.candidate import Candidate
from pymc_priorcv.model.density.joint import Density
from pymc_priorcv.numerics.frames import Frame
from pymc_priorcv.numerics.latent.cubature import Lattice

from . import costs

#: The doubts that a further fit might remove.
_REMOVABLE_DOUBTS = (Reason.OUT_OF_REACH, Reason.UNSEEN_MASS, Reason.HEAVY_TAILS, Reason.FOLD_TAILS)
#: However many fits share the budget of solves, each keeps this many draws.
_FEWEST_THINNED = 200
#: Where nodes are cheap, a background gets this multiple of the first nodes. Few would miss its peaks, and agree.
_BACKGROUND_SHARE = 8


class Group(ABC):
    """Candidates that are scored from the same points.

    ``scores`` are those of the ``working`` candidates, for which the points are placed, and ``final`` the completed
    ones of all the ``members``.
    """

    def __init__(self, problem: Problem, members: Sequence[Candidate]) -> None:
        self.problem, self.members = problem, members
        self.working = working_set(members, always=[problem.current] if problem.current else [])
        self.scores: list[Score] | None = None
        self.final: dict[Candidate, Score] | None = None
        self._assessments: list[Assessment] = []
        self._rest: list[Score] | None = None
        self._promotions = 0
        #: Whether the time ran out while the planner still asked for work.
        self.stopped = False

    @abstractmethod
    def points(self) -> Points | None:
        """The points as they are now, if there are any."""

    @abstractmethod
    def progress(self) -> Progress:
        """Return the state of the group, as the planner reads it."""

    @abstractmethod
    def _withheld(self, candidate: Candidate) -> Score:
        """Return the withheld score that a candidate gets where there are no points."""

    def _common_progress(self) -> dict[str, Any]:
        return {"working": self.working, "scores": self.scores, "rest": self._rest, "promotions": self._promotions}

    def _points_changed(self) -> None:
        self.scores, self.final, self._rest, self._assessments = None, None, None, []

    def assess(self) -> None:
        """Score the working candidates by the target criterion, from the present points."""
        if points := self.points():
            self._assessments = list(assessments(points, self.working))
            self.scores = [score for assessment in self._assessments for score in assessment.scores]
        else:
            self.scores = [self._withheld(candidate) for candidate in self.working]

    def _complete_working(self) -> None:
        """Add the other criteria and the estimates to the working candidates' scores."""
        if self._assessments:
            self.scores = [score for assessment in self._assessments for score in assessment.completed()]
            self._assessments = []

    def finish(self) -> None:
        """Complete the scores of all the members, including those outside the working set, in ``final``."""
        self._complete_working()
        assert self.scores is not None
        working = set(self.working)
        # It is filled as the scores come, so that those which are complete outlast a stop.
        self.final = {score.candidate: score for score in self.scores}
        if rest := [candidate for candidate in self.members if candidate not in working]:
            if points := self.points():
                for assessment in assessments(points, rest):
                    self.final |= {score.candidate: score for score in assessment.completed()}
            else:
                self.final |= {candidate: self._withheld(candidate) for candidate in rest}
        self._rest = [self.final[candidate] for candidate in rest]

    def wrap_up(self) -> None:
        """Complete the scores from the points that there are, when there is no time for more."""
        if self.final is None:
            if self.scores is None:
                self.assess()
            self.finish()

    def promote(self, candidates: Sequence[Candidate]) -> None:
        """Add candidates to the working set. The final scores stand unless this leads to more points."""
        self.working, self.scores = [*self.working, *candidates], None
        self._rest = [score for score in self._rest or [] if score.candidate not in candidates]
        self._promotions += 1

    def results(self) -> list[Score]:
        """Return each member's final score, or an empty one where the time ran out first."""
        final = self.final or {}
        return [final.get(candidate) or Score.unreached(candidate) for candidate in self.members]


class LatticeGroup(Group):
    """One family, or a few neighbouring ones, scored on lattices that are first laid at their ``landmarks``.

    ``families`` is the number of families in all that share the budget of nodes. ``best`` is the least loss of the
    contenders that were scored earlier.
    """

    def __init__(
        self,
        conditional: Conditional,
        neighbours: Sequence[peaks.Family],
        landmarks: peaks.Landmarks,
        families: int,
        best: float = np.inf,
    ) -> None:
        super().__init__(conditional.problem, [candidate for family in neighbours for candidate in family])
        self._best = best
        self.dimensions = len(conditional.outer)
        self._most, self._utmost = costs.most_nodes(conditional, families)
        self._rng = np.random.default_rng(self.problem.settings.stream(Stream.LATTICES))
        self._followed: frozenset[int] = frozenset()
        self._ridges_sought, self._patches = False, 0
        self._is_multimodal = bool(landmarks.backgrounds)
        self._points: Lattices | None = None
        if landmarks.peaks or not self.dimensions:
            lattices = [self._lattice(peak) for peak in landmarks.peaks]
            are_cheap = self._most >= policy.MAX_NODES and self.dimensions <= policy.DENSE_DIMENSIONS
            share = _BACKGROUND_SHARE if are_cheap else 1
            lattices += [self._lattice(background, share) for background in landmarks.backgrounds]
            extremes = [peaks.middle_and_ends(family) for family in neighbours]
            laid = Lattices.laid(conditional, extremes, lattices, landmarks.places)
            self._points = None if laid.terms.failed.all() else laid

    def _lattice(self, peak: Frame, share: float = 1) -> Lattice:
        """Return a randomly shifted lattice about ``peak``, with ``share`` times the usual first number of nodes."""
        return Lattice(peak, self._rng.random(self.dimensions), int(share * first_nodes(self.dimensions)))

    def points(self) -> Lattices | None:
        return self._points

    def progress(self) -> LatticeProgress:
        return LatticeProgress(
            **self._common_progress(),
            dimensions=self.dimensions,
            counts=[lattice.count for lattice in self._points.lattices] if self._points else [],
            most=self._most,
            utmost=self._utmost,
            followed=self._followed,
            ridges_sought=self._ridges_sought,
            best=self._best,
        )

    def _withheld(self, candidate: Candidate) -> Score:
        return Score.withheld(candidate, "", Reason.FAILED_NODES(), needs=None)

    def _replace_points(self, points: Lattices, ridges_sought: bool = False) -> None:
        self._points, self._ridges_sought = points, ridges_sought
        self._points_changed()

    def add_lattice(self, work: AddLattice) -> None:
        """Add a lattice centred on the posterior that ``work`` names."""
        assert self._points is not None
        centre = peaks.centre_for(self._points, work.candidate, work.basis, work.column)
        self._replace_points(self._points.refined([*self._points.lattices, self._lattice(centre)]))

    def cover_unsampled(self, work: CoverUnsampled) -> None:
        """Add lattices over the region around a trial node, or clear that node if the region's share is slight."""
        points, self._followed = self._points, self._followed | {work.node}
        assert points is not None
        patches = peaks.patches_for(points, work.candidate, work.node, self._is_multimodal)
        if not patches:
            return
        if work.share * peaks.in_nodes(points, work.candidate, work.node, patches) < policy.SLIGHT_REGION:
            self._replace_points(replace(points, cleared=[*points.cleared, work.node]), self._ridges_sought)
        else:
            self._replace_points(points.refined([*points.lattices, *map(self._lattice, patches)]))

    def double(self, work: DoubleLattices) -> None:
        assert self._points is not None
        self._replace_points(self._points.refined(doubled(self._points.lattices, work.lattices)))

    def follow_ridge(self, work: FollowRidge) -> None:
        """Add small lattices along the first ridge that is found from the nodes in ``work.hints``.

        A ridge that cannot be afforded is recorded as uncovered, and the candidates with mass on it lose their
        estimates.
        """
        points, self._ridges_sought = self._points, True
        assert points is not None
        for node, candidate in work.hints:
            self._followed |= {node}
            if patches := peaks.ridge_patches(points, candidate, node):
                lattices = [*points.lattices, *(self._lattice(patch, share=0.5) for patch in patches)]
                nodes = sum(lattice.count for lattice in lattices)
                if self._patches + len(patches) <= policy.MAX_PATCHES and nodes <= self._utmost:
                    self._patches += len(patches)
                    self._replace_points(points.refined(lattices))
                else:
                    self._replace_points(replace(points, uncovered=[*points.uncovered, *patches]), ridges_sought=True)
                return

    def results(self) -> list[Score]:
        """Return the members' scores, all marked as untrusted if the time ran out.

        Lattices are checked by refining them, so no score is trusted unless the refinement came to its end.
        """
        scores = super().results()
        if not self.stopped:
            return scores
        return [score.provisional(UNREFINED) if score.totals else score for score in scores]


class FitGroup(Group):
    """A block of candidates, scored by reweighting the pooled draws of its fits.

    With a ``conditional`` it is one family, scored on the thinned draws of its fits to all the data. Attempts from
    number ``since`` on count against the budget. A ``frugal`` group frees its memory after each use.
    """

    def __init__(
        self,
        problem: Problem,
        members: Sequence[Candidate],
        store: FitStore,
        block: Block,
        since: int,
        conditional: Conditional | None = None,
        frugal: bool = False,
    ) -> None:
        super().__init__(problem, members)
        self.store, self.block, self.conditional = store, block, conditional
        self._since, self._frugal = since, frugal
        self.obstacle = store.obstacle(members[0])
        self.name = members[0].key if conditional else store.block(members[0])
        self.history = self._read_history()
        self._points: Draws | None = None
        self._uncovered: dict[Candidate, float] | None = None
        self._assessed, self._repair_rounds = False, 0
        self._offered: list[Sequence[int]] = []
        self._own: dict[Density, UnitConditional] = {}

    def _read_history(self) -> History:
        """Return the block's attempts at fits or, under a conditional, only this family's on all the data."""
        history, conditional = self.store.history(self.members[0], self._since), self.conditional
        if conditional is None:
            return history
        family = conditional.family(self.members[0])
        anchors = [
            a for a in history.attempts if a.state.fold.whole and a.state.candidate.density is conditional.density
        ]
        return replace(history, attempts=tuple(a for a in anchors if conditional.family(a.state.candidate) == family))

    def notice_fits(self, purpose: Purpose) -> None:
        """Take in the store's new fits, if any are this group's."""
        history = self._read_history()
        if len(history.attempts) > len(self.history.attempts):
            self.history, self._points, self._uncovered = history, None, None
            self._repair_rounds = self._repair_rounds + 1 if purpose is Purpose.REPAIR else 0
            self._points_changed()

    def progress(self) -> FitProgress:
        return FitProgress(
            **self._common_progress(),
            history=self.history,
            fittable=not self.obstacle,
            plain=self.conditional is None,
            uncovered=self._uncovered,
            assessed=self._assessed,
            repair_rounds=self._repair_rounds,
            offered=self._offered,
        )

    def integrate_own(self, units: Sequence[int]) -> None:
        """Integrate out the parameters that these units have to themselves, where they have any.

        The scores stand unless this changes what is integrated out.
        """
        self._offered = [*self._offered, units]
        examples = {candidate.density: candidate for candidate in self.members}
        found = {
            density: self.block.conditional(self.problem, c, self.history, units) for density, c in examples.items()
        }
        found = {density: own for density, own in found.items() if own.units}
        if found != self._own:
            self._own, self._points = found, None
            self._points_changed()

    def _pooled(self) -> Pooled | None:
        """Return the pooled draws of the usable fits, thinned under a conditional, or None if there are none."""
        if self.conditional is None:
            return self.block.pooled(self.history)
        if not self.history.fits:
            return None
        each = max(_FEWEST_THINNED, costs.most_draws(self.conditional) // len(self.history.fits))
        return Pooled([fit.thinned(each) for fit in self.history.fits])

    def points(self) -> Draws | None:
        if self._points is None and (pooled := self._pooled()):
            example = self.members[0] if self.conditional else pooled.candidate
            modes, lines = self.block.modes, self.block.lines(self.problem, self.history)
            self._points = Draws(
                self.problem, self.name, example, pooled, self.history, modes, self.conditional, self._own, lines
            )
        return self._points

    def _withheld(self, candidate: Candidate) -> Score:
        return Score.withheld(candidate, self.name, self.obstacle or unserved(self.history, candidate), FitNeeds())

    def weigh(self, reach: float) -> None:
        """Find the working candidates whose share of effective draws is below ``reach``, or whose Pareto k is high."""
        pooled = self._pooled()
        assert pooled is not None
        draws = fit_size(self.problem, pooled, thinned=self.conditional is not None) * reach / policy.COVERAGE
        coverage = pooled.coverage(self.working, pooled.weights(self.working), draws)
        self._uncovered = {self.working[row]: coverage.ess[row] for row in np.flatnonzero(~coverage.covered)}

    def assess(self) -> None:
        """Search for modes that the chains missed, and then score the working candidates.

        If such modes hold more than a trace of mass, search more widely, and score again if that finds more.
        """
        self._assessed = True
        self._seek_modes(policy.SEARCHED)
        self._calibrate()
        super().assess()
        has_modes = any(score.needs.in_modes > policy.FIND for score in self.scores or [])
        if has_modes and self._seek_modes(policy.SEARCHED_AFTER_A_FIND):
            super().assess()
        if self._frugal:
            self._complete_working()
            self._release()

    def _seek_modes(self, count: int) -> bool:
        """Search for unvisited modes, and return whether any was found. If so, the points and scores are reset."""
        found = self.block.seek_modes(self.problem, self.history, self.working, count)
        if found:
            self._points = None
            self._points_changed()
        return found

    def _calibrate(self) -> None:
        """Set up the control variates, unless there is a conditional.

        They need the gradient at every point, which is worth it only where points are cheap.
        """
        if self.conditional is None:
            self.block.calibrate(self.history, self.working, self.problem.settings.total_draws)

    def _release(self) -> None:
        self._points = None
        self.block.release()

    def finish(self) -> None:
        if len(self.members) > len(self.working):
            self._calibrate()
        super().finish()
        if self._frugal:
            self._release()

    def promote(self, candidates: Sequence[Candidate]) -> None:
        super().promote(candidates)
        self._assessed, self._uncovered = False, None

    def results(self) -> list[Score]:
        """Return the members' scores.

        Where the time or ``max_fits`` ran out, that is named as the cause of the doubts that a fit might remove.
        """
        scores = super().results()
        if self.store.remaining and not self.stopped:
            return scores
        return [replace(s, doubts={basis: self._capped(doubt) for basis, doubt in s.doubts.items()}) for s in scores]

    def _capped(self, doubt: Status) -> Status:
        """Replace a doubt that a further fit might remove by the reason why none was made: time or ``max_fits``."""
        if doubt and (
            doubt.reason in _REMOVABLE_DOUBTS or (doubt.reason is Reason.NEAREST_FIT and not self.history.tried)
        ):
            if self.store.remaining:
                return UNFITTED
            return Reason.NO_FITS_LEFT(self.problem.settings.max_fits)
        return doubt
