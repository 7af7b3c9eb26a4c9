"""What every method is, and what it gives."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np
import xarray as xr

from .. import policy
from ..criteria import Criterion, Need
from ..model.candidate import Candidate
from ..numerics.folds.clusters import total_error
from ..numerics.summaries import STATISTICS, Errors, summarise
from ..problem import Problem
from ..sampling.store import FitStore
from ..status import Doubt, Reason, Status
from ..surface import Surface

#: Labels of parameters, with their posterior means and standard deviations.
Path = tuple[Sequence[str], np.ndarray, np.ndarray]


@dataclass(frozen=True)
class Error:
    """The terms of an estimate's error. Two errors' are paired if they share a ``source``; ``common`` always."""

    source: str
    terms: np.ndarray
    common: np.ndarray | float = 0.0

    @property
    def size(self) -> float:
        return float(np.hypot(np.linalg.norm(self.terms), np.linalg.norm(self.common)))

    def against(self, other: "Error") -> float:
        """The standard error of the difference."""
        paired = self.source == other.source and len(self.terms) == len(other.terms)
        terms = self.terms - other.terms if paired else np.r_[self.terms, other.terms]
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
        """The error of each difference from ``best``, against the exact value on these data."""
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
    """``details`` joins the result's dataset as it is: diagnostics and paths along ``candidate``, and the rest."""

    columns: Mapping[Criterion, Column] = field(default_factory=dict)
    details: xr.Dataset = field(default_factory=xr.Dataset)
    notes: Sequence[str] = ()
    warnings: Sequence[str] = ()
    #: See :class:`Problem`. It is passed on to the methods that follow.
    peak: tuple[Candidate, np.ndarray, np.ndarray] | None = None
    #: Where one candidate alone was scored: (draws, parameters) from its posterior.
    sample: np.ndarray | None = None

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
        """Empty columns, and a note on each."""
        count = len(problem.candidates)
        column = Column(np.full(count, np.nan), [Doubt(Reason.NOT_APPLICABLE, (why,))] * count)
        return cls(dict.fromkeys(criteria, column), notes=[c.note(f"NaN: {why}.") for c in criteria])


class Method(ABC):
    """One way of scoring. An instance serves one sweep or search, and may keep what it derives from the store."""

    need: ClassVar[Need]
    #: The values of ``method=`` that ask for it. With none, it serves whenever its need arises.
    names: ClassVar[tuple[str, ...]] = ()

    def __init__(self, store: FitStore) -> None:
        self.store = store

    @abstractmethod
    def check(self, problem: Problem) -> str:
        """Why the method does not apply, or an empty string."""

    @abstractmethod
    def score(self, problem: Problem) -> Scores:
        """A column for each criterion of the problem that has this method's ``need``."""

    @abstractmethod
    def descend(self, surface: Surface, start: np.ndarray) -> np.ndarray:
        """A point of the unit cube near ``start`` where the ranking criterion is least."""

    def is_limited(self, surface: Surface, point: np.ndarray) -> bool:
        """Whether the criterion would go on falling, were it reliable further out."""
        return False


def stacked(rows: Sequence[np.ndarray | None]) -> np.ndarray | None:
    """The rows as one array, with NaN for those that are missing, or None if all are."""
    blank = next((row * np.nan for row in rows if row is not None), None)
    return None if blank is None else np.array([blank if row is None else row for row in rows])


def diagnostic_details(rows: Sequence[Mapping[str, float]]) -> xr.Dataset:
    """Each candidate's diagnostics, and NaN for those that it lacks."""
    names = dict.fromkeys(["training_loss", *(name for row in rows for name in row)])
    return xr.Dataset({name: ("candidate", [float(row.get(name, np.nan)) for row in rows]) for name in names})


def path_details(paths: Sequence[Path | None]) -> xr.Dataset:
    """Each candidate's posterior means and standard deviations, and NaN for parameters that it lacks."""
    layouts = {id(path[0]): path[0] for path in paths if path}
    names = list(dict.fromkeys(name for labels in layouts.values() for name in labels))[
        : policy.MAX_PATHS // len(paths)
    ]
    column = {name: i for i, name in enumerate(names)}
    places = {key: np.array([column.get(name, len(names)) for name in labels]) for key, labels in layouts.items()}
    values = np.full((2, len(paths), len(names) + 1), np.nan)
    for row, path in enumerate(paths):
        if path:
            values[:, row, places[id(path[0])]] = path[1:]
    dims = ("candidate", "parameter")
    variables = {"posterior_mean": (dims, values[0, :, :-1]), "posterior_sd": (dims, values[1, :, :-1])}
    return xr.Dataset(variables, {"parameter": np.array(names, dtype=object)})


def summaries(
    problem: Problem, candidates: Sequence[Candidate], points: np.ndarray, weights: np.ndarray, errors: Errors
) -> np.ndarray:
    """(candidates, quantities, statistics), under their (candidates, points) weights."""
    assert problem.quantities is not None
    result = np.empty((len(candidates), len(problem.quantities.owners), len(STATISTICS)))
    for rows in problem.quantities.alike(candidates) if result.size else ():
        result[rows] = summarise(weights[rows], problem.quantities.at(candidates[rows[0]], points), errors)
    return result


def estimate_details(problem: Problem, rows: Sequence[np.ndarray | None]) -> xr.Dataset:
    """Each candidate's summaries, and NaN for those that it lacks."""
    if problem.quantities is None or not (owners := problem.quantities.owners):
        return xr.Dataset()
    blank = np.full((len(owners), len(STATISTICS)), np.nan)
    variables = {
        "estimate": (("candidate", "quantity", "statistic"), [blank if row is None else row for row in rows]),
        "owner": ("quantity", np.array(list(owners.values()), dtype=object)),
    }
    return xr.Dataset(variables, {"quantity": np.array(list(owners), dtype=object), "statistic": list(STATISTICS)})


def resampled(points: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """A systematic sample of a thousand of the weighted points."""
    return points[np.cumsum(weights)[:-1].searchsorted((np.arange(1000) + 0.5) / 1000)]
