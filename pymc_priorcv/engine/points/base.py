"""What every kind of points is. A posterior is a set of weighted points, at each of which some terms are known."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from pymc_priorcv.core.criteria import Basis
from pymc_priorcv.core.status import Status
from pymc_priorcv.engine.conditionals.base import Conditional
from pymc_priorcv.engine.problem import Problem
from pymc_priorcv.model import probing
from pymc_priorcv.model.candidate import Candidate
from pymc_priorcv.numerics.averages import Means
from pymc_priorcv.numerics.summaries import Errors

if TYPE_CHECKING:
    from .posteriors import Posteriors

#: Slices of the points, each with its (points, columns) values.
Chunks = Iterator[tuple[slice, np.ndarray]]

#: Columns are gathered from a pass over the points in groups of about this many values: 80 MB.
_GATHERED = 10_000_000
#: Far points may overflow. They have no weight, so their values are clipped to this, whose square is finite.
LARGEST = 1e150


@dataclass(frozen=True)
class Review:
    """What the points say of their own fitness. Each array and list has an entry for each candidate.

    Attributes
    ----------
    doubts
        By basis, why it is not covered. A doubt under ``Basis.POSTERIOR`` holds for every basis.
    bias
        By basis, (candidates, terms) nats that what the points lack may add to a loss.
    needs
        What the planner must know to place further points.
    """

    doubts: Mapping[Basis, Sequence[Status]] = field(default_factory=dict)
    bias: Mapping[Basis, np.ndarray] = field(default_factory=dict)
    diagnostics: Mapping[str, np.ndarray] = field(default_factory=dict)
    needs: Sequence[Any] = ()


class PointTerms(ABC):
    """What is known of the data at each point. The streams are those of a conditional's ``Solution``."""

    #: (units,): the largest mean log-likelihood at any point.
    highest: np.ndarray
    #: Lower and upper bounds on ``held_out`` and ``log_mean``, if they are worth using.
    bounds: tuple[np.ndarray, np.ndarray] | None = None
    #: The units that are left out by integrals at some of the draws. The stream ``held_out`` is constant for them.
    integrated: Sequence[int] = ()
    #: What is integrated out at each point, for all the units or for the ``integrated`` ones, if that is a conditional.
    conditional_kind: type[Conditional] | None = None

    @abstractmethod
    def held_out(self) -> Chunks: ...

    @abstractmethod
    def log_mean(self) -> Chunks: ...

    @abstractmethod
    def mean(self) -> Chunks: ...

    @abstractmethod
    def variance(self) -> Chunks: ...

    @abstractmethod
    def folds(self) -> Chunks: ...

    @abstractmethod
    def holdout(self) -> Chunks: ...

    def log_ratios(self, basis: Basis, columns: Sequence[int], points: int) -> Iterator[tuple[int, np.ndarray]]:
        """For each of these columns: the (points,) log ratio of one of a basis's posteriors to that of all the data."""
        stream = {Basis.LEAVE_OUT: self.held_out, Basis.FOLDS: self.folds, Basis.HOLDOUT: self.holdout}[basis]
        sign = -1 if basis is Basis.LEAVE_OUT else 1
        step = max(1, _GATHERED // points)
        for first in range(0, len(columns), step):
            chosen = list(columns[first : first + step])
            gathered = np.concatenate([values[:, chosen].T for _, values in stream()], axis=1)
            yield from zip(chosen, sign * gathered)

    def log_sampling_factors(self, unit: int) -> np.ndarray | float:
        """(points,): the part of a unit's log ratio that only makes up for its being known at a subsample."""
        return 0.0

    def with_integrals(self, plain: Means) -> Means:
        """The leave-out means of all the units, from those of the ``held_out`` stream."""
        return plain

    def serves(self, candidate: Candidate) -> bool:
        """Whether a candidate with the same likelihood has these terms too."""
        return True

    def review(self, posteriors: "Posteriors") -> Review:
        """What is wrong with the terms, wherever the points came from."""
        return Review()

    def doubt(self, posteriors: "Posteriors") -> Status:
        """The result of a check that is too slow to repeat while points are being placed."""
        return None

    @property
    def other_order(self) -> "tuple[PointTerms, float] | None":
        """For approximate terms: the same to another order, and the share of the difference that counts as error."""
        return None


@dataclass(frozen=True)
class Sample:
    """(draws, parameters) values of all the parameters, with (candidates, draws) weights, for estimates.

    Attributes
    ----------
    unsettled
        (candidates,): whether the sample may have missed some mass.
    coarse, skewness
        (candidates, quantities): whether too few points decide the mass above zero, and the skewness that they lack.
    other_weights
        The weights if approximate terms are off by their error.
    beyond
        Points outside the range of the draws, and their (candidates, points) weights.
    known
        Some quantities that need no draws: their numbers, and their (candidates, numbers, statistics) summaries.
    """

    draws: np.ndarray
    weights: np.ndarray
    errors: Errors
    unsettled: np.ndarray | None = None
    coarse: np.ndarray | None = None
    skewness: np.ndarray | None = None
    other_weights: np.ndarray | None = None
    beyond: tuple[np.ndarray, np.ndarray] | None = None
    known: tuple[np.ndarray, np.ndarray] | None = None


class Points(ABC):
    """Points that some candidates share. They never change: refining them gives new ones.

    Attributes
    ----------
    name
        Errors from points with one name are paired, and largely cancel in differences.
    example
        One of the candidates that they serve.
    count
        The number of points.
    fit_size
        The effective number of points of a posterior that they serve well.
    strata
        The first point of each stretch that has a source of its own.
    undrawn
        The places of the parameters that the draws hold at arbitrary values.
    """

    problem: Problem
    name: str
    example: Candidate
    terms: PointTerms
    count: int
    fit_size: float
    strata: Sequence[int] = (0,)
    undrawn: np.ndarray = np.zeros(0, int)

    def families(self, candidates: Sequence[Candidate]) -> Iterator[tuple[Self, Sequence[Candidate]]]:
        """The candidates in sets that have the same terms, each with these points under its terms."""
        yield self, candidates

    def reference_weights(self) -> np.ndarray | None:
        """(draws,): in a check, the weights of the current prior, if these points are random and serve it too."""
        return None

    @abstractmethod
    def log_weights(self, candidates: Sequence[Candidate]) -> np.ndarray:
        """(candidates, points), not normalised."""

    @abstractmethod
    def errors(self, influence: np.ndarray) -> np.ndarray:
        """(rows, terms), from each of (rows, points) derivatives of some estimates in the log weights.

        The norm of a row, or of the difference of two rows, is a standard error.
        """

    @abstractmethod
    def log_evidence(self, posteriors: "Posteriors") -> tuple[np.ndarray, np.ndarray]:
        """(candidates,): log ∫ prior × likelihood, and the (candidates, terms) error of that."""

    @abstractmethod
    def review(self, posteriors: "Posteriors", basis: Basis) -> Review:
        """Whether they cover each candidate. ``basis`` is the one that further points would be placed for."""

    @abstractmethod
    def with_terms(self, terms: PointTerms) -> Self:
        """The same points under other terms."""

    def smoothed_leave_out(self, posteriors: "Posteriors") -> np.ndarray:
        """(candidates, units) leave-out losses, with heavy tails smoothed where the points are random."""
        return posteriors.leave_out.values

    # --- Draws of all the parameters.

    @property
    @abstractmethod
    def draws(self) -> np.ndarray:
        """(draws, parameters), of which each belongs to one point."""

    @abstractmethod
    def draw_weights(self, weights: np.ndarray) -> np.ndarray:
        """(rows, draws), from (rows, points) weights."""

    def draw_log_weights(self, logs: np.ndarray) -> np.ndarray:
        """The same in logs, and not normalised. This serves where the points are the draws."""
        return logs

    def draw_means(self, weights: np.ndarray, values: np.ndarray) -> np.ndarray:
        """(rows, columns): the means of (draws, columns) values, under (rows, points) weights."""
        return self.draw_weights(weights) @ values

    def apart(self, posteriors: "Posteriors") -> Iterator[tuple[np.ndarray, "Posteriors"]]:
        """The candidates that have the same draws, and so one :meth:`sample`: their rows, and their posteriors."""
        yield np.arange(len(posteriors.candidates)), posteriors

    @abstractmethod
    def by_point(self, values: np.ndarray) -> np.ndarray:
        """(rows, points): the sums of (rows, draws) values."""

    @abstractmethod
    def sample(self, posteriors: "Posteriors") -> Sample: ...

    @cached_property
    def tracked(self) -> np.ndarray:
        """(draws, values): the parameters on their own scale, then the small Deterministics."""
        density, hyper = self.example.density, self.example.hyper
        width = density.natural_layout.size + density.derived_layout.size
        values = probing.guarded(lambda draws: density.tracked(draws, hyper), self.draws, width)
        return np.where(np.isnan(values), 0, values.clip(-LARGEST, LARGEST))

    # --- For a search.

    @property
    @abstractmethod
    def locations(self) -> np.ndarray:
        """(points, parameters), at which the part of the prior that is in the weights can be evaluated."""

    @abstractmethod
    def moved_to(self, candidate: Candidate) -> Self:
        """Points at the same places, solved again for a candidate that their terms do not serve."""
