"""The interface of a scoring method, and the containers for its results: errors, columns and scores."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import xarray as xr

from pymc_priorcv.core.criteria import Criterion, Need
from pymc_priorcv.core.status import UNSCORED, Doubt, Reason, Status
from pymc_priorcv.engine.problem import Problem
from pymc_priorcv.engine.sampling.store import FitStore
from pymc_priorcv.engine.surface import Surface
from pymc_priorcv.model.candidate import Candidate
from pymc_priorcv.numerics.folds.clusters import total_error

#: Labels of parameters, with their posterior means and standard deviations.
Path = tuple[Sequence[str], np.ndarray, np.ndarray]


@dataclass(frozen=True)
class Error:
    """The terms of an estimate's error, whose norm is its standard error.

    In a difference, ``terms`` are subtracted one by one if the two estimates share a ``source``, and are otherwise
    independent. The ``common`` terms are always subtracted.
    """

    source: str
    terms: np.ndarray
    common: np.ndarray | float = 0.0

    @property
    def size(self) -> float:
        return float(np.hypot(np.linalg.norm(self.terms), np.linalg.norm(self.common)))

    def against(self, other: "Error") -> float:
        """The standard error of the difference."""
        if self.source == other.source and len(self.terms) == len(other.terms):
            terms = self.terms - other.terms
        else:
            terms = np.append(self.terms, other.terms)
        return Error("", terms, self.common - other.common).size


@dataclass(frozen=True)
class Column:
    """One criterion, in nats, with a row for each of a problem's candidates.

    The ranking criterion also has ``errors``, and either ``pointwise`` as (candidates, units) or a
    ``spread`` whose rows differ by the data error in length.
    """

    nats: np.ndarray
    status: Sequence[Status]
    errors: Sequence[Error] = ()
    pointwise: np.ndarray | None = None
    spread: np.ndarray | None = None

    @property
    def trusted(self) -> np.ndarray:
        return np.array([status is None for status in self.status]) & np.isfinite(self.nats)

    @property
    def losses(self) -> np.ndarray:
        """The totals, and infinity where they are not trusted."""
        return np.where(self.trusted, self.nats, np.inf)

    def mcse(self, best: int) -> np.ndarray:
        """Return the numerical error of each difference from row ``best``, against the exact value on these data."""
        return np.array([0.0 if i == best else e.against(self.errors[best]) for i, e in enumerate(self.errors)])

    def dse(self, best: int, clusters: np.ndarray | None = None, horizon: int = 0) -> np.ndarray:
        """The standard error of each difference from ``best``, over data sets."""
        with np.errstate(invalid="ignore"):
            if self.pointwise is not None:
                return total_error(self.pointwise - self.pointwise[best], clusters, horizon)
            if self.spread is not None:
                return np.linalg.norm(self.spread - self.spread[best], axis=1)
        return np.full(len(self.nats), np.nan)


@dataclass(frozen=True)
class Scores:
    """A method's results: a column for each criterion, with details, notes and warnings.

    ``details`` joins the result's dataset as it is: diagnostics and posterior moments along ``candidate``, and the
    rest.
    """

    columns: Mapping[Criterion, Column] = field(default_factory=dict)
    details: xr.Dataset = field(default_factory=xr.Dataset)
    notes: Sequence[str] = ()
    warnings: Sequence[str] = ()
    #: See :class:`Problem`. It is passed on to the methods that follow.
    peak: tuple[Candidate, np.ndarray, np.ndarray] | None = None
    #: Where one candidate alone was scored: (draws, parameters) from its posterior.
    sample: np.ndarray | None = None
    #: The first candidate's own ``Score``, for where the goal is each unit's score.
    first: Any = None

    def __or__(self, other: "Scores") -> "Scores":
        return Scores(
            {**self.columns, **other.columns},
            self.details.merge(other.details, combine_attrs="no_conflicts"),
            [*self.notes, *other.notes],
            [*self.warnings, *other.warnings],
            other.peak or self.peak,
            other.sample,
        )

    @classmethod
    def withheld(cls, problem: Problem, criteria: Sequence[Criterion], why: str) -> "Scores":
        """Return columns of NaN for criteria that do not apply, with a note on each that says ``why``."""
        count = len(problem.candidates)
        column = Column(np.full(count, np.nan), [Doubt(Reason.NOT_APPLICABLE, (why,))] * count)
        return cls(dict.fromkeys(criteria, column), notes=[c.note(f"NaN: {why}.") for c in criteria])

    @classmethod
    def unreached(cls, problem: Problem, criteria: Sequence[Criterion]) -> "Scores":
        """Return columns of NaN for criteria that there was no time to compute."""
        count = len(problem.candidates)
        column = Column(np.full(count, np.nan), [UNSCORED] * count, [Error("", np.full(1, np.nan))] * count)
        return cls(dict.fromkeys(criteria, column))


class Method(ABC):
    """One way of scoring. An instance lasts for one sweep or search, and may keep what it derives from the store."""

    need: ClassVar[Need]
    #: The values of ``method=`` that ask for it. With none, it is used whenever its need arises.
    names: ClassVar[tuple[str, ...]] = ()

    def __init__(self, store: FitStore) -> None:
        self.store = store

    @abstractmethod
    def check(self, problem: Problem) -> str:
        """Why the method does not apply, or an empty string."""

    @abstractmethod
    def score(self, problem: Problem) -> Scores:
        """Score the candidates, with a column for each criterion of the problem that has this method's ``need``."""

    @abstractmethod
    def descend(self, surface: Surface, start: np.ndarray) -> np.ndarray:
        """Search from ``start``, and return a nearby point of the unit cube where the ranking criterion is least."""

    def is_limited(self, surface: Surface, point: np.ndarray) -> bool:
        """Whether the criterion would go on falling, were it reliable further out."""
        return False
