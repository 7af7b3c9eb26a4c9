"""The table of criteria. Code asks a criterion for its properties, and never compares its name."""

from dataclasses import dataclass
from enum import Enum, auto


class Need(Enum):
    """What a method must provide. Methods run in this order, so that a quick refusal comes first."""

    EXPANSION = auto()
    POSTERIOR = auto()


class MeanOver(Enum):
    """What a column of the table is a mean over."""

    UNITS = auto()
    TEST_POINTS = auto()
    FOLDS = auto()
    TOTAL = auto()


class Basis(Enum):
    """What the points must cover for a criterion to hold, besides the candidate's own posterior."""

    POSTERIOR = auto()
    #: The posterior's total mass.
    EVIDENCE = auto()
    #: The posterior without each unit.
    LEAVE_OUT = auto()
    #: Each fold's posterior, and that with each of its tests added.
    FOLDS = auto()
    #: The posterior with each held-out point added.
    HOLDOUT = auto()


_BASES = {MeanOver.TOTAL: Basis.EVIDENCE, MeanOver.FOLDS: Basis.FOLDS, MeanOver.TEST_POINTS: Basis.HOLDOUT}


@dataclass(frozen=True)
class Criterion:
    """A criterion by which priors are scored, and the properties that decide how it is computed and shown."""

    name: str
    title: str
    need: Need = Need.POSTERIOR
    mean_over: MeanOver = MeanOver.UNITS
    #: Whether every table has it, given a method that provides its need.
    default: bool = False
    #: Whether it rests on each unit's leave-out posterior.
    leaves_out: bool = False
    #: Whether minimising it aims at prediction.
    predictive: bool = True
    #: Whether ``optimize_prior`` takes it.
    searchable: bool = True

    def __reduce__(self) -> tuple:
        """Pickle by name, so that a worker process gets the object in its own ``CRITERIA``."""
        return named, (self.name,)

    @property
    def basis(self) -> Basis:
        """Which posteriors the draws or nodes must cover for this criterion to be trusted."""
        return Basis.LEAVE_OUT if self.leaves_out else _BASES.get(self.mean_over, Basis.POSTERIOR)

    @property
    def pointwise(self) -> bool:
        """Whether it is a sum with one part for each unit or test point."""
        return self.need is Need.POSTERIOR and self.mean_over is not MeanOver.TOTAL and self is not ESTIMATES

    @property
    def asymptotic(self) -> bool:
        return self.need is Need.EXPANSION

    def note(self, state: str) -> str:
        """Return the note "<name> is <state>" on this criterion's column.

        Saved results keep notes as text, so the verdict knows these by how they begin.
        """
        return f"{self.name} is {state}"


CV = Criterion("cv", "Cross-validation", mean_over=MeanOver.FOLDS)
LOO = Criterion("loo", "LOO", default=True, leaves_out=True)
ISCV = Criterion("iscv", "ISCV", default=True, leaves_out=True)
WAIC = Criterion("waic", "WAIC", default=True)
DIC = Criterion("dic", "DIC", default=True, predictive=False, searchable=False)
FREE_ENERGY = Criterion("free_energy", "Free energy", mean_over=MeanOver.TOTAL, predictive=False)
WAICR = Criterion("waicr", "WAICR", Need.EXPANSION, default=True)
WAICRS = Criterion("waicrs", "WAICRS", Need.EXPANSION)
GENERALIZATION = Criterion("generalization", "Generalization loss", mean_over=MeanOver.TEST_POINTS, searchable=False)
#: It stands for a criterion where only the estimates are wanted, so that nothing is computed for each unit.
ESTIMATES = Criterion("estimates", "Estimates", predictive=False)

#: By name, in the order of the table's columns.
CRITERIA = {c.name: c for c in (CV, LOO, ISCV, WAIC, DIC, FREE_ENERGY, WAICR, WAICRS, GENERALIZATION)}


def named(name: str) -> Criterion:
    return ESTIMATES if name == ESTIMATES.name else CRITERIA[name]
