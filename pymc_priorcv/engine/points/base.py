"""The base classes for the weighted points that represent a posterior: lattice nodes, or pooled draws.

``Points`` gives each candidate's weights. ``PointTerms`` gives the *terms*, which are the log-likelihood values at each
point from which the criteria are computed.
"""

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
    """The diagnosis of whether a set of points is adequate for each candidate.

    Each array and list has an entry for each candidate.

    Attributes
    ----------
    doubts
        By basis, why the points do not cover it. A doubt under ``Basis.POSTERIOR`` holds for every basis.
    bias
        By basis, (candidates, terms): how many nats the mass that the points miss may add to a loss.
    needs
        What the planner must know to place further points.
    """

    doubts: Mapping[Basis, Sequence[Status]] = field(default_factory=dict)
    bias: Mapping[Basis, np.ndarray] = field(default_factory=dict)
    diagnostics: Mapping[str, np.ndarray] = field(default_factory=dict)
    needs: Sequence[Any] = ()


class PointTerms(ABC):
    """The log-likelihood values at each point, from which the criteria are computed.

    Six methods stream them in chunks of points. Each is named after the matching field of a conditional's ``Solution``.
    """

    #: (units,): the largest mean log-likelihood at any point.
    highest: np.ndarray
    #: Lower and upper bounds on ``held_out`` and ``log_mean``, if they are worth using.
    bounds: tuple[np.ndarray, np.ndarray] | None = None
    #: The units that are left out by integrals at some of the draws. The stream ``held_out`` is constant for them.
    integrated: Sequence[int] = ()
    #: What is integrated out at each point, for all the units or for the ``integrated`` ones, if that is a conditional.
    conditional_kind: type[Conditional] | None = None

    @abstractmethod
    def held_out(self) -> Chunks:
        """Yield each unit's log-density given the point and the other units, in (points, units) chunks."""

    @abstractmethod
    def log_mean(self) -> Chunks:
        """Yield log E[exp l] at each point, for each unit's log-likelihood l, in (points, units) chunks."""

    @abstractmethod
    def mean(self) -> Chunks:
        """Yield the mean of each unit's log-likelihood at each point, in (points, units) chunks."""

    @abstractmethod
    def variance(self) -> Chunks:
        """Yield the variance of each unit's log-likelihood at each point, or nothing if it is zero everywhere."""

    @abstractmethod
    def folds(self) -> Chunks:
        """Yield the log ratios of :meth:`Splits.log_ratios` at each point, in (points, width) chunks."""

    @abstractmethod
    def holdout(self) -> Chunks:
        """Yield the log predictive density of each holdout observation at each point, in (points, tests) chunks."""

    def log_ratios(self, basis: Basis, columns: Sequence[int], points: int) -> Iterator[tuple[int, np.ndarray]]:
        """Yield each of these columns with its (points,) log importance ratios.

        A column is one of the basis's posteriors, such as that without one unit. The ratio is of that posterior to the
        one given all the data.
        """
        stream = {Basis.LEAVE_OUT: self.held_out, Basis.FOLDS: self.folds, Basis.HOLDOUT: self.holdout}[basis]
        sign = -1 if basis is Basis.LEAVE_OUT else 1
        step = max(1, _GATHERED // points)
        for first in range(0, len(columns), step):
            chosen = list(columns[first : first + step])
            gathered = np.concatenate([values[:, chosen].T for _, values in stream()], axis=1)
            yield from zip(chosen, sign * gathered)

    def log_sampling_factors(self, unit: int) -> np.ndarray | float:
        """Return the part of a unit's (points,) log ratios that only corrects for subsampling the points."""
        return 0.0

    def with_integrals(self, plain: Means) -> Means:
        """Return the leave-out means of all the units, given the ``plain`` ones of the ``held_out`` stream.

        Only those of the ``integrated`` units are replaced.
        """
        return plain

    def serves(self, candidate: Candidate) -> bool:
        """Return whether these terms also hold for another candidate with the same likelihood."""
        return True

    def review(self, posteriors: "Posteriors") -> Review:
        """Diagnose faults in the terms themselves, regardless of how the points were placed."""
        return Review()

    def doubt(self, posteriors: "Posteriors") -> Status:
        """Return why the terms cannot be trusted, or None, by a check too slow to repeat while points are placed."""
        return None

    @property
    def other_order(self) -> "tuple[PointTerms, float] | None":
        """The terms to another order of approximation, and the share of the difference that counts as error.

        It is None for exact terms.
        """
        return None


@dataclass(frozen=True)
class Sample:
    """A weighted sample of all the parameters, from which estimates are computed.

    ``draws`` is (draws, parameters), and ``weights`` is (candidates, draws).

    Attributes
    ----------
    unsettled
        (candidates,): whether the sample may have missed some mass.
    errors_of_signs
        (candidates, 2 × quantities): the error of the masses above zero and the null value, if few points decide them.
    skewness
        (candidates, quantities): the skewness that the draws lack.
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
    errors_of_signs: np.ndarray | None = None
    skewness: np.ndarray | None = None
    other_weights: np.ndarray | None = None
    beyond: tuple[np.ndarray, np.ndarray] | None = None
    known: tuple[np.ndarray, np.ndarray] | None = None


class Points(ABC):
    """Weighted points that represent the posteriors of several candidates.

    They never change: refining them gives new ones.

    Attributes
    ----------
    name
        Errors from points with one name are paired, and largely cancel in differences.
    example
        One of the candidates that share them.
    count
        The number of points.
    fit_size
        The effective number of points of a posterior that they cover well.
    strata
        The index of the first point from each source, such as a fit.
    undrawn
        The indices of the parameters that the draws hold at arbitrary values.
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
        """Split the candidates into sets that have the same terms, and yield (points under those terms, set)."""
        yield self, candidates

    def reference_weights(self) -> np.ndarray | None:
        """Return the current prior's (draws,) weights in a check, if these are random draws that cover it, or None."""
        return None

    @abstractmethod
    def log_weights(self, candidates: Sequence[Candidate]) -> np.ndarray:
        """Return each candidate's unnormalised log weight at each point, as (candidates, points)."""

    @abstractmethod
    def errors(self, influence: np.ndarray) -> np.ndarray:
        """Return the (rows, terms) components of the numerical error of some estimates.

        ``influence`` is (rows, points): the derivatives of each estimate in the log weights.

        The norm of a row, or of the difference of two rows, is a standard error.
        """

    @abstractmethod
    def log_evidence(self, posteriors: "Posteriors") -> tuple[np.ndarray, np.ndarray]:
        """Return the (candidates,) log evidence, log ∫ prior × likelihood, and its (candidates, terms) error."""

    @abstractmethod
    def review(self, posteriors: "Posteriors", basis: Basis) -> Review:
        """Diagnose whether the points cover each candidate's posteriors.

        ``basis`` is the one that further points would be placed for.
        """

    @abstractmethod
    def with_terms(self, terms: PointTerms) -> Self:
        """Return a copy of these points that has other terms."""

    def smoothed_leave_out(self, posteriors: "Posteriors") -> np.ndarray:
        """Return the (candidates, units) leave-out losses, Pareto smoothed where the points are random draws."""
        return posteriors.leave_out.values

    # --- Draws of all the parameters.

    @property
    @abstractmethod
    def draws(self) -> np.ndarray:
        """The (draws, parameters) values of all the parameters. Each draw belongs to one point."""

    @abstractmethod
    def draw_weights(self, weights: np.ndarray) -> np.ndarray:
        """Convert (rows, points) weights of the points into (rows, draws) weights of their draws."""

    def draw_log_weights(self, logs: np.ndarray) -> np.ndarray:
        """Convert log weights of the points into unnormalised log weights of their draws.

        This default holds where the points are the draws.
        """
        return logs

    def draw_means(self, weights: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Return the (rows, columns) means of (draws, columns) values, under (rows, points) weights."""
        return self.draw_weights(weights) @ values

    def apart(self, posteriors: "Posteriors") -> Iterator[tuple[np.ndarray, "Posteriors"]]:
        """Split the candidates into sets that share draws, and so one :meth:`sample`. Yield (rows, posteriors)."""
        yield np.arange(len(posteriors.candidates)), posteriors

    @abstractmethod
    def by_point(self, values: np.ndarray) -> np.ndarray:
        """Sum (rows, draws) values over the draws of each point, giving (rows, points)."""

    @abstractmethod
    def sample(self, posteriors: "Posteriors") -> Sample:
        """Return a weighted sample of all the parameters, for the estimates under these posteriors."""

    @cached_property
    def tracked(self) -> np.ndarray:
        """The (draws, values) of the parameters on their own scale, followed by the small Deterministics."""
        density, hyper = self.example.density, self.example.hyper
        width = density.natural_layout.size + density.derived_layout.size
        values = probing.guarded(lambda draws: density.tracked(draws, hyper), self.draws, width)
        return np.where(np.isnan(values), 0, values.clip(-LARGEST, LARGEST))

    # --- For a search.

    @property
    @abstractmethod
    def locations(self) -> np.ndarray:
        """A parameter vector for each point, as (points, parameters).

        The part of the prior that is in the weights can be evaluated at these.
        """

    @abstractmethod
    def moved_to(self, candidate: Candidate) -> Self:
        """Return points at the same locations, solved again for a candidate that the present terms do not hold for."""
