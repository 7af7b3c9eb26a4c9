"""The pieces of work that the planner can ask for. A ``group`` is a place in the list that it was given."""

from collections.abc import Sequence
from dataclasses import dataclass

from pymc_priorcv.core.criteria import Basis
from pymc_priorcv.engine.sampling.fit import State
from pymc_priorcv.engine.sampling.history import Purpose
from pymc_priorcv.model.candidate import Candidate


class Work:
    pass


@dataclass(frozen=True)
class RunFits(Work):
    """Sample these posteriors, and charge the fits to a budget."""

    states: Sequence[State]
    purpose: Purpose


@dataclass(frozen=True)
class Weigh(Work):
    """Find the working candidates that the weights do not reach. That is far quicker than scoring them."""

    groups: Sequence[int]


@dataclass(frozen=True)
class Assess(Work):
    """Score the working candidates by the target criterion."""

    groups: Sequence[int]


@dataclass(frozen=True)
class IntegrateOwn(Work):
    """Integrate out the own parameters of these units, the hardest first, at each draw."""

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
    """Lay a lattice over the unsampled place that a trial node shows, where a node would hold this ``share``."""

    group: int
    node: int
    candidate: Candidate
    share: float


@dataclass(frozen=True)
class DoubleLattices(Work):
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
