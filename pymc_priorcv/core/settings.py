"""The options of a sweep, checked once."""

import numbers
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any

import numpy as np

from . import policy
from .criteria import CRITERIA, CV, ESTIMATES, GENERALIZATION, LOO, Criterion, Need
from .errors import unknown
from .goal import RANKING, Goal

METHODS = ("auto", "integrate", "reweight", "refit", "asymptotic")
#: The least value of each option that counts something. Shorter chains cannot be checked, or tuned.
_LEAST = {"draws": 50, "tune": 20, "chains": 1, "cores": 1, "max_refits": 0, "max_fits": 0}


class Stream(IntEnum):
    """The uses of randomness, each of which has seeds of its own. Checkpoints rest on these numbers."""

    FITS = 0
    MODES = 1
    FIT_APART = 2
    SIMULATION = 3
    DATA = 4
    LATTICES = 5
    PEAKS = 6
    PREDICTIONS = 7
    SPLITTER = 20


@dataclass(frozen=True)
class Settings:
    """The checked options of one call, with the settings that the package derives from them.

    See :func:`pymc_priorcv.select_prior` for the meaning of each field.
    """

    criterion: Criterion = LOO
    include: tuple[Criterion, ...] = ()
    method: str = "auto"
    log_normalizer: Callable[[dict[str, Any]], float] | None = None
    draws: int = 1000
    tune: int | None = None
    chains: int = 4
    cores: int | None = None
    target_accept: float = 0.8
    max_refits: int = 100
    max_fits: int | None = None
    ci_prob: float = policy.INTERVAL
    seed: int = 0
    #: Whether the user chose the seed. If not, a checkpoint's own seed is taken over.
    seeded: bool = True
    goal: Goal = RANKING
    #: Whether a full fit of the current prior is at hand. Further fits then start from its draws, and tune briefly.
    warm_start: bool = False
    #: The limit on the depth of their trees, so that no posterior costs far more than the user's did.
    depth: int = policy.DEPTH
    #: Whether draws may have their hard units' own parameters integrated out, as the automatic method allows.
    integrates_own: bool = False
    #: About how many anchors sampling would need, for the choice of method.
    anchors: int = 5
    simulation_error: float = policy.SIMULATION_ERROR

    @property
    def needs_posterior(self) -> bool:
        return self.method != "asymptotic"

    @property
    def automatic(self) -> bool:
        return self.method == "auto"

    def by_sampling(self) -> "Settings":
        """Return these settings with ``method="auto"`` replaced by ``"reweight"``. Any other method is kept."""
        return replace(self, method="reweight") if self.automatic else self

    @property
    def total_draws(self) -> int:
        """The number of draws in one fit, over all its chains."""
        return self.chain_length * self.chains

    @property
    def chain_length(self) -> int:
        """The number of draws in each chain of a fit.

        Chains are short where a full fit of the current prior is at hand, and the goal is a comparison with it.
        """
        return self.short_draws if self.warm_start and self.goal.compares_with_current else self.draws

    @property
    def short_draws(self) -> int:
        """The length of a short fit's chains."""
        return max(int(policy.PARTIAL_SHARE * self.draws), min(self.draws, policy.PARTIAL_DRAWS))

    @property
    def asked(self) -> tuple[Criterion, ...]:
        """The criteria that were asked for, with the ranking one first."""
        return self.criterion, *self.include

    @property
    def columns(self) -> list[Criterion]:
        """The criteria in the result's table: those asked for, and the default ones that the method can give.

        The default ones are left out where each unit's own score is wanted. The loss on held-out data comes last.
        """
        if self.criterion is ESTIMATES:
            return [ESTIMATES]
        usual = [c for c in CRITERIA.values() if c.default and (self.needs_posterior or c.asymptotic)]
        chosen = [c for c in CRITERIA.values() if c in self.asked or (c in usual and not self.goal.wants_each_unit)]
        return sorted(chosen, key=lambda criterion: criterion is GENERALIZATION)

    def columns_with(self, need: Need) -> list[Criterion]:
        return [c for c in self.columns if c.need is need]

    @property
    def target(self) -> Criterion:
        """The criterion on which effort is spent: the first one asked for that needs a posterior, or else LOO."""
        return next((c for c in self.asked if not c.asymptotic), LOO)

    def stream(self, use: Stream, *path: int) -> int:
        """Derive a seed from the call's seed, a different one for each ``use`` and each ``path`` of integers."""
        return int(np.random.SeedSequence([self.seed, int(use), *path]).generate_state(1)[0])


def make_settings(
    criterion: str | None = None,
    include: Iterable[str] | str = (),
    method: str = "auto",
    random_seed: Any = None,
    has_holdout: bool = False,
    has_folds: bool = False,
    has_quantities: bool = False,
    **options: Any,
) -> Settings:
    """Check the user's options, and return them as ``Settings``. An option that is None takes its default."""
    include = (include,) if isinstance(include, str) else tuple(include or ())
    criterion = (CV if has_folds else LOO).name if criterion is None else criterion
    for name in (criterion, *include):
        if name not in CRITERIA:
            raise unknown("criterion", name, CRITERIA)
    if method not in METHODS:
        raise unknown("method", method, METHODS)
    asked = [CRITERIA[name] for name in (criterion, *include)]
    if has_folds:
        asked.append(CV)
    if has_holdout:
        asked.append(GENERALIZATION)
    if CV in asked and not has_folds:
        raise ValueError("'cv' needs folds. Pass cv=10, a splitter, or pcv.future(start).")
    if GENERALIZATION in asked and not has_holdout:
        raise ValueError("'generalization' needs test data. Pass holdout={pm.Data name: test values}.")
    drawn = [c.name for c in asked if not c.asymptotic]
    if has_quantities:
        drawn.append("quantities")
    if method == "asymptotic" and drawn:
        raise ValueError(
            f"{drawn[0]!r} needs posterior draws, and method='asymptotic' makes none. "
            "Use criterion='waicr', or method='auto'."
        )
    if method == "auto" and not drawn:
        method = "asymptotic"
    settings = Settings(asked[0], tuple(asked[1:]), method, integrates_own=method == "auto", **_checked(options))
    return replace(settings, seed=_seed(random_seed), seeded=random_seed is not None)


def _checked(options: dict[str, Any]) -> dict[str, Any]:
    """Validate the options, and return those that are not None."""
    given = {name: value for name, value in options.items() if value is not None}
    for name, least in _LEAST.items():
        if name in given:
            given[name] = whole_number(name, given[name], least)
    for name in ("target_accept", "ci_prob"):
        if name in given:
            given[name] = probability(name, given[name])
    if "log_normalizer" in given and not callable(given["log_normalizer"]):
        raise TypeError("log_normalizer must be a function from a candidate's dict to the log of its prior's integral.")
    return given


def probability(name: str, value: Any) -> float:
    """Return the option as a float. Raises ValueError unless it lies between 0 and 1."""
    if not isinstance(value, numbers.Real) or not 0 < float(value) < 1:
        raise ValueError(f"{name} must lie between 0 and 1; got {value!r}.")
    return float(value)


def whole_number(name: str, value: Any, least: int) -> int:
    """Return the option as an int. Raises ValueError unless it is an integer of at least ``least``."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number of at least {least}; got {value!r}.")
    return int(value)


def _seed(random_seed: Any) -> int:
    """Turn the user's ``random_seed`` into an integer of 56 bits. None gives a fresh one."""
    if random_seed is None:
        return int.from_bytes(os.urandom(7))
    try:
        return int(np.random.default_rng(random_seed).integers(2**56))
    except (TypeError, ValueError) as error:
        raise ValueError(f"random_seed must be a non-negative integer or a Generator; got {random_seed!r}.") from error
