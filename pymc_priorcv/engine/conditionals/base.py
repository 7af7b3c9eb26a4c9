"""The base class of conditionals, and the solutions that they return.

A conditional splits the parameters into *inner* ones, x, which it integrates out, and *outer* ones, θ.
At any value of θ it gives the evidence p(y | θ), and each test's log-density. It does not know where
the values of θ come from.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import cached_property

import numpy as np

from pymc_priorcv.core import policy
from pymc_priorcv.core.status import Status
from pymc_priorcv.engine.problem import Problem
from pymc_priorcv.model.candidate import Candidate


@dataclass(frozen=True)
class Solution:
    """The result of integrating x out, as arrays with a row for each value of θ.

    Below, lᵢ is a unit's log-likelihood, and E and V are the mean and variance over x, given y and θ.

    Attributes
    ----------
    log_evidence
        log p(y | θ), with x's prior normalised as in the model.
    held_out, log_mean, mean, variance
        (points, units): log p(yᵢ | the other units, θ), log E[exp lᵢ], E[lᵢ] and V[lᵢ].
    inner
        (points, draws, d): draws of x.
    folds
        (points, width), under ``cv``: see :meth:`Splits.log_ratios`.
    holdout
        (points, tests), with a holdout: the log predictive density of each of its points.
    rounding
        A bound in nats on what rounding does to a total, where that may matter.
    skewness, log_ratios
        Where the draws of x are Gaussian and its posterior is not: the largest skewness of a predictor, and
        the (points, draws) log ratios of the true density to the Gaussian, which are zero where not computed.
    other_order
        Where the solution is approximate: the solution to another order. The difference shows the error.
    """

    log_evidence: np.ndarray
    held_out: np.ndarray
    log_mean: np.ndarray
    mean: np.ndarray
    variance: np.ndarray
    inner: np.ndarray
    folds: np.ndarray | None = None
    holdout: np.ndarray | None = None
    rounding: np.ndarray | None = None
    skewness: np.ndarray | None = None
    log_ratios: np.ndarray | None = None
    other_order: "Solution | None" = None

    @classmethod
    def joined(cls, parts: Sequence["Solution"]) -> "Solution":
        """Concatenate solutions along their axis of points."""
        return parts[0] if len(parts) == 1 else cls._combined(np.concatenate, parts)

    def take(self, rows: np.ndarray) -> "Solution":
        return self._combined(lambda arrays: arrays[0][rows], [self])

    @classmethod
    def _combined(cls, combine: Callable[[list[np.ndarray]], np.ndarray], parts: Sequence["Solution"]) -> "Solution":
        """Build a solution by applying ``combine`` to the parts' arrays, field by field."""
        combined: dict = {}
        for name in (field.name for field in fields(cls)):
            values = [getattr(part, name) for part in parts]
            if isinstance(values[0], Solution):
                combined[name] = cls._combined(combine, values)
            elif values[0] is not None:
                combined[name] = combine(values)
        return cls(**combined)

    @property
    def failed(self) -> np.ndarray:
        """A (points,) mask of the solves that failed: a value is not finite, or is lost in rounding.

        ``holdout`` is not checked, since a held-out point may really be impossible.
        """
        failed = ~np.isfinite(self.log_evidence)
        if self.rounding is not None:
            failed |= ~(self.rounding < policy.MOST_ROUNDING)
        for values in (self.held_out, self.log_mean, self.mean, self.variance, self.folds):
            if values is not None:
                failed |= ~np.isfinite(values).all(axis=1)
        return failed if self.other_order is None else failed | self.other_order.failed


@dataclass(frozen=True)
class Costs:
    """Approximate seconds on one core for a solve at one point, and for a sampler's leapfrog step.

    They are predicted from the model's sizes alone.
    """

    solve: float = 1e-4
    leapfrog: float = 1e-5
    #: Whether solves converge quickly from any start, as they do where every term is concave in x.
    settles: bool = True
    #: The overhead of a call, whatever its number of points, as a multiple of that of a model with few variables.
    overhead: float = 1.0


class Conditional(ABC):
    """Integrates the inner parameters x out at given outer parameters θ, for some candidates with one density.

    The constructor raises NotLatentError, with the reason, if the model does not have the structure that it needs.

    ``inner`` and ``outer`` are indices into the model's vector of unconstrained parameters, and ``start`` is one such
    vector at which the density is finite. Parameters that are in neither integrate to one, and are never drawn.
    """

    inner: np.ndarray
    outer: np.ndarray
    start: np.ndarray
    #: The share of the difference between a solution's two orders that counts as its error.
    order_doubt = 1.0
    #: Whether families with one likelihood may share their nodes. A conditional that has a :meth:`doubt` may not.
    solves_families_together = False
    #: Whether x is normal given θ, and is only ever read one entry at a time. In place of draws, a solution then has
    #: each entry's mean plus and minus its standard deviation.
    gives_marginals = False
    #: With marginals, (quantities,): the index of each that is an entry of x, and -1 for the others.
    estimated_entries: np.ndarray = np.zeros(0, int)

    def __init__(self, problem: Problem, candidates: Sequence[Candidate]) -> None:
        self.problem, self.density = problem, candidates[0].density

    @staticmethod
    @abstractmethod
    def suits(problem: Problem, candidates: Sequence[Candidate]) -> bool:
        """Whether this is the kind of conditional to try for the candidates' model."""

    @abstractmethod
    def outer_log_prior(self, candidate: Candidate, outer: np.ndarray) -> np.ndarray:
        """Return the (points,) log prior log p(θ) at (points, k) values, and minus infinity where it is undefined."""

    @abstractmethod
    def solve(self, candidate: Candidate, outer: np.ndarray, normals: np.ndarray) -> Solution:
        """Integrate x out at (points, k) values of θ, and return the evidence, each test's terms and draws of x.

        The draws of x are made from the (points, draws, d) standard ``normals``.
        """

    def outer_log_priors(self, candidates: Sequence[Candidate], outer: np.ndarray) -> np.ndarray:
        """Return :meth:`outer_log_prior` for each candidate, as (candidates, points)."""
        return np.array([self.outer_log_prior(candidate, outer) for candidate in candidates])

    def solve_each(self, candidates: Sequence[Candidate], outer: np.ndarray, normals: np.ndarray) -> Solution:
        """Solve for each candidate in turn, and join the solutions. The candidates must have one likelihood."""
        return Solution.joined([self.solve(candidate, outer, normals) for candidate in candidates])

    @cached_property
    def undrawn(self) -> np.ndarray:
        """The indices of the parameters that are neither inner nor outer."""
        return np.setdiff1d(np.arange(len(self.start)), np.append(self.inner, self.outer))

    def family(self, candidate: Candidate) -> str:
        """Return a key that is equal for candidates that differ only in p(θ), and so share every solve."""
        return candidate.key

    def log_posterior(self, candidates: Sequence[Candidate], outer: np.ndarray, fold: int | None = None) -> np.ndarray:
        """Return the (points,) unnormalised log posterior log p(θ) p(y | θ), with a candidate for each point.

        y is all the data, or a fold's training set. The value is used only to find modes, so a conditional may give a
        quicker and less accurate one.
        """
        result = np.empty(len(outer))
        for candidate in dict.fromkeys(candidates):
            rows = np.flatnonzero([other is candidate for other in candidates])
            solution = self.solve(candidate, outer[rows], np.zeros((len(rows), 1, len(self.inner))))
            result[rows] = self.outer_log_prior(candidate, outer[rows]) + solution.log_evidence
            if fold is not None and solution.folds is not None:
                result[rows] += solution.folds[:, fold]
        return np.where(np.isfinite(result), result, -np.inf)

    @property
    def costs(self) -> Costs:
        return Costs()

    def draws_given(
        self, trained: np.ndarray, candidate: Candidate, outer: np.ndarray, normals: np.ndarray
    ) -> np.ndarray:
        """Return (points, draws, d) draws of x, given θ and only the observations in the mask ``trained``.

        They are as in ``Solution.inner``, and NaN where they cannot be drawn.
        """
        return np.full(normals.shape, np.nan)

    def doubt(self, candidate: Candidate, outer: np.ndarray, weights: np.ndarray) -> Status:
        """Return why the solutions at (points, k) values of θ cannot be trusted, or None if they can.

        ``weights`` is (posteriors, points).
        """
        return None

    def skewness(self, candidate: Candidate, outer: np.ndarray) -> np.ndarray | float:
        """Return the (quantities,) posterior skewness that the draws of x lack, at one value of θ."""
        return 0.0

    def describe_outer(self) -> str:
        """Describe the outer parameters in a phrase, for a message to the user."""
        return f"{len(self.outer)} parameters are not integrated out"

    def parameters(self, outer: np.ndarray, inner: np.ndarray) -> np.ndarray:
        """Assemble (points, draws, parameters) vectors from (points, k) values of θ and (points, draws, d) of x."""
        result = np.tile(self.start, (len(outer), inner.shape[1], 1))
        result[..., self.outer] = outer[:, None]
        result[..., self.inner] = inner
        return result
