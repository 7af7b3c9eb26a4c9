"""What a method is asked to score."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from pymc_priorcv.core.criteria import ESTIMATES
from pymc_priorcv.core.goal import Goal
from pymc_priorcv.core.grid import is_numeric
from pymc_priorcv.core.settings import Settings
from pymc_priorcv.core.status import Status
from pymc_priorcv.model.candidate import Candidate
from pymc_priorcv.model.density.observations import Observations
from pymc_priorcv.model.editing import distributions
from pymc_priorcv.model.quantities import Quantities
from pymc_priorcv.model.space import Space
from pymc_priorcv.numerics.folds.splits import Splits

from .targets.holdout import TestSet
from .targets.schemes import Scheme


@dataclass(frozen=True)
class Problem:
    """A snapshot of the model, the candidates, and what is scored.

    Attributes
    ----------
    contenders
        The candidates that may win, in the user's order.
    current
        The model's own prior, scored only for comparison.
    tests
        Returns a candidate's density on the holdout data.
    peak
        A centre, and (parameters, parameters) rows whose products are a covariance, if the likelihood's are known.
    scheme
        The folds of ``cv=``.
    quantities
        What is estimated under each candidate.
    optional
        The keys of candidates that are not worth a second method.
    wanted
        The keys of candidates whose draws are too few, and that should get a further fit.
    long_tailed
        The names of the variables whose likelihood may level off, as that of a hierarchy's scale or of a ceiling does.
    """

    space: Space
    settings: Settings
    contenders: Sequence[Candidate]
    current: Candidate | None = None
    tests: Callable[[Candidate], TestSet] | None = None
    peak: tuple[Candidate, np.ndarray, np.ndarray] | None = None
    scheme: Scheme | None = None
    quantities: Quantities | None = None
    optional: frozenset[str] = frozenset()
    wanted: frozenset[str] = frozenset()
    long_tailed: tuple[str, ...] = ()

    @cached_property
    def candidates(self) -> list[Candidate]:
        """The candidates to score: the contenders and the current prior, each distinct prior once."""
        return distinct([*self.contenders, *([self.current] if self.current else [])])

    @cached_property
    def contending(self) -> np.ndarray:
        """A (candidates,) mask of the candidates that may win."""
        keys = {c.key for c in self.contenders}
        return np.array([c.key in keys for c in self.candidates])

    @property
    def goal(self) -> Goal:
        return self.settings.goal

    @property
    def predicts(self) -> bool:
        """Whether any score is wanted, and not only the estimates."""
        return self.settings.criterion is not ESTIMATES

    @property
    def needed_statistic(self) -> str | None:
        """The statistic of each quantity for which a second method is tried, if the first gives none."""
        if self.quantities is None:
            return None
        if self.quantities.are_named:
            return "upper"
        return None if self.goal.seeks_winner else "median"

    @property
    def observations(self) -> Observations:
        return self.space.observations

    @property
    def tested(self) -> int:
        """The number of held-out points."""
        return (
            sum(density.observations.layout.size for density, _ in self.tests(self.contenders[0])) if self.tests else 0
        )

    @property
    def splits(self) -> Splits:
        assert self.scheme is not None
        return self.scheme.splits

    @property
    def width(self) -> int:
        """The number of posteriors, besides its own, on which a candidate's scores rest."""
        return self.observations.count + (self.splits.width if self.scheme else 0)

    def places(self, candidates: Sequence[Candidate]) -> np.ndarray:
        """Return each given candidate's index in ``self.candidates``, which is its row in the scores."""
        place = {c.key: i for i, c in enumerate(self.candidates)}
        return np.array([place[c.key] for c in candidates])

    def only(self, contenders: Sequence[Candidate]) -> "Problem":
        """Return the problem with only these contenders, no current prior and nothing to estimate."""
        return replace(self, contenders=contenders, current=None, quantities=None)

    def without_scores(self) -> "Problem":
        """Return the problem of the estimates alone."""
        return replace(self, settings=replace(self.settings, criterion=ESTIMATES, include=()), scheme=None, tests=None)

    def log_integral(self, candidate: Candidate) -> tuple[float, Status]:
        """Return the log normalising constant of a candidate's prior, and any reason why it is unknown."""
        return self.space.log_integral(candidate, self.settings.log_normalizer)


def distinct(candidates: Sequence[Candidate]) -> list[Candidate]:
    """Return the candidates without duplicates, in an order that does not depend on the grid's."""

    labels: dict[int, str] = {}

    def rank(value: Any) -> tuple:
        """Return a sort key: numbers first, by size, then distributions, by their labels, which are slow to write."""
        if is_numeric(value):
            return (0, *np.ravel(value).tolist())
        if id(value) not in labels:
            labels[id(value)] = distributions.label(value)
        return (1, labels[id(value)])

    unique = {c.key: c for c in reversed(candidates)}
    return sorted(unique.values(), key=lambda c: ([rank(c.row[key]) for key in sorted(c.row)], c.key))
