"""The pieces of work that the planner can ask for. A ``group`` is an index into its list of groups."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from pymc_priorcv.core.criteria import Basis
from pymc_priorcv.engine.sampling.fit import State
from pymc_priorcv.engine.sampling.history import Purpose
from pymc_priorcv.model.candidate import Candidate


class Work:
    """The base class of all that the planner can ask for."""

    #: What the progress display says meanwhile.
    doing: ClassVar[str] = "Scoring"


@dataclass(frozen=True)
class RunFits(Work):
    """Sample these posteriors, and charge the fits to a budget."""

    doing = "Sampling"
    states: Sequence[State]
    purpose: Purpose


@dataclass(frozen=True)
class Weigh(Work):
    """Find the working candidates that reweighting does not cover. That is far quicker than scoring them."""

    groups: Sequence[int]


@dataclass(frozen=True)
class Assess(Work):
    """Score the working candidates by the target criterion."""

    groups: Sequence[int]


@dataclass(frozen=True)
class IntegrateOwn(Work):
    """Integrate out the own parameters of these units, the hardest first, at each draw."""

    doing = "Leaving out the hard units"
    group: int
    units: Sequence[int]


@dataclass(frozen=True)
class AddLattice(Work):
    """Lay a lattice over one of the posteriors that a candidate's score rests on."""

    group: int
    candidate: Candidate
    basis: Basis
    column: int


@dataclass(frozen=True)
class FollowRidge(Work):
    """Lay small lattices along the first ridge that any of these nodes shows, each under its candidate."""

    group: int
    hints: Sequence[tuple[int, Candidate]]


@dataclass(frozen=True)
class CoverUnsampled(Work):
    """Lay a lattice over a region that the trial ``node`` shows to lack nodes.

    A node there would hold this ``share`` of a posterior's mass or variance.
    """

    group: int
    node: int
    candidate: Candidate
    share: float


@dataclass(frozen=True)
class DoubleLattices(Work):
    """Double the number of nodes in these lattices of a group."""

    doing = "Refining the integration"
    group: int
    lattices: Sequence[int]


@dataclass(frozen=True)
class Finish(Work):
    """Complete the scores of all the candidates."""

    groups: Sequence[int]


@dataclass(frozen=True)
class Promote(Work):
    """Let these candidates join the working ones."""

    group: int
    candidates: Sequence[Candidate]
