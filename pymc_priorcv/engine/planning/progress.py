"""What the planner is told. None of it holds arrays of draws."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pymc_priorcv.core import policy
from pymc_priorcv.core.criteria import Basis
from pymc_priorcv.engine.sampling.history import History
from pymc_priorcv.engine.scoring.assessment import Score
from pymc_priorcv.model.candidate import Candidate
from pymc_priorcv.numerics.folds.splits import Splits


@dataclass(frozen=True)
class Question:
    """What the scores are for.

    Attributes
    ----------
    basis
        The basis of the criterion on which effort is spent.
    splits
        The folds of ``cv``.
    contenders
        The keys of the candidates among which a winner is sought. It is empty under ``method="refit"``, and where the
        goal is to compare with the current prior.
    needs_estimates
        Whether estimates that are withheld are worth more points.
    needs_scores
        Whether the candidates are to be scored. A search needs only the points.
    reach
        The share of effective draws that every candidate should get. It is above the share that is needed,
        so that candidates stay covered when more fits join the pool.
    draws
        The size of one fit.
    current, threshold
        Where it only matters whether a candidate gains so many nats: the key of the prior that it is compared with.
    wanted
        The keys of the candidates that should get a further fit.
    integrates_own
        Whether the own parameters of hard units may be integrated out.
    """

    basis: Basis = Basis.LEAVE_OUT
    splits: Splits | None = None
    contenders: frozenset[str] = frozenset()
    needs_estimates: bool = False
    needs_scores: bool = True
    reach: float = policy.ANCHOR_MARGIN * policy.COVERAGE
    draws: int = 4000
    current: str | None = None
    threshold: float = policy.CLEARLY_WORSE
    wanted: frozenset[str] = frozenset()
    integrates_own: bool = False


@dataclass(frozen=True)
class Budget:
    """How many more fits may be made: in all, to part of the data, and to break ties."""

    fits: int
    refits: int
    extras: int


@dataclass(frozen=True, kw_only=True)
class Progress:
    """How far the work has come on one group: candidates that share their points.

    Attributes
    ----------
    working
        The candidates on which the points are planned.
    scores, rest
        Their scores, and the completed scores of the other candidates. Each is None until it is up to date.
    promotions
        How often some of the others have joined the working candidates.
    """

    working: Sequence[Candidate]
    scores: Sequence[Score] | None = None
    rest: Sequence[Score] | None = None
    promotions: int = 0


@dataclass(frozen=True, kw_only=True)
class FitProgress(Progress):
    """For a group whose points are draws.

    Attributes
    ----------
    fittable
        Whether a sampler can start at all.
    plain
        Whether nothing is integrated out, so that fits to part of the data can join the pool.
    uncovered
        The effective sample sizes of the candidates that reweighting does not cover, or None until it is up to date.
    assessed
        Whether the working candidates have ever been scored.
    repair_rounds
        The rounds of fits to part of the data, since the last fit of another kind.
    offered
        The lists of hard units for which own parameters have been sought.
    """

    history: History
    fittable: bool = True
    plain: bool = True
    uncovered: Mapping[Candidate, float] | None = None
    assessed: bool = False
    repair_rounds: int = 0
    offered: Sequence[Sequence[int]] = ()


@dataclass(frozen=True, kw_only=True)
class LatticeProgress(Progress):
    """For a group whose points are lattices.

    Attributes
    ----------
    counts
        Each lattice's number of nodes.
    most, utmost
        The most nodes in all: as a rule, and where the scores would otherwise be withheld.
    followed, ridges_sought
        The nodes from which patches have been sought, and whether ridges were since the last nodes were added.
    best
        The least trusted loss among the contenders of the groups that are done.
    """

    dimensions: int
    counts: Sequence[int]
    most: int
    utmost: int
    followed: frozenset[int] = frozenset()
    ridges_sought: bool = False
    best: float = float("inf")
