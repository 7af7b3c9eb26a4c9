"""The options of a sweep, checked once."""

import numbers
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .errors import unknown

SAMPLED = ("loo", "iscv", "waic", "dic", "free_energy", "generalization")
ASYMPTOTIC = ("waicr", "waicrs")
CRITERIA = ("loo", "iscv", "waic", "dic", "free_energy", "waicr", "waicrs", "generalization")
OPTIONS = ("log_normalizer", "max_refits", "draws", "tune", "chains", "cores", "target_accept")
METHODS = ("auto", "reweight", "refit", "asymptotic")


@dataclass(frozen=True)
class Settings:
    """See :func:`pymc_priorcv.select_prior` for the meaning of each field."""

    criterion: str = "loo"
    include: tuple[str, ...] = ()
    method: str = "auto"
    log_normalizer: Callable[[dict[str, Any]], float] | None = None
    draws: int = 1000
    tune: int | None = None
    chains: int = 4
    cores: int | None = None
    target_accept: float = 0.8
    max_refits: int = 100
    seed: int = 0
    #: Whether the user chose the seed. If not, a checkpoint's own seed is taken over.
    seeded: bool = True

    @property
    def sampling(self) -> bool:
        return self.method != "asymptotic"

    @property
    def columns(self) -> list[str]:
        default = ("loo", "iscv", "waic", "dic", "waicr") if self.sampling else ("waicr",)
        return [name for name in CRITERIA if name in (self.criterion, *self.include, *default)]

    @property
    def target(self) -> str:
        """The sampled criterion on which fits are spent."""
        return next((name for name in (self.criterion, *self.include) if name in SAMPLED), "loo")

    def stream(self, *path: int) -> int:
        """A seed of its own for each path."""
        return int(np.random.SeedSequence([self.seed, *path]).generate_state(1)[0])


def make_settings(
    criterion: str,
    include: Iterable[str] | str,
    method: str,
    random_seed: Any,
    has_holdout: bool = False,
    **options: Any,
) -> Settings:
    """Check the user's options. An option that is None takes its default."""
    include = (include,) if isinstance(include, str) else tuple(include or ())
    for name in (criterion, *include):
        if name not in CRITERIA:
            raise unknown("criterion", name, CRITERIA)
    if method not in METHODS:
        raise unknown("method", method, METHODS)
    if has_holdout:
        include = (*include, "generalization")
    elif "generalization" in (criterion, *include):
        raise ValueError("'generalization' needs test data. Pass holdout={pm.Data name: test values}.")
    drawn = [name for name in (criterion, *include) if name in SAMPLED]
    if method == "asymptotic" and drawn:
        raise ValueError(
            f"{drawn[0]!r} needs posterior draws, and method='asymptotic' makes none. "
            "Use criterion='waicr', or method='auto'."
        )
    if method == "auto":
        method = "reweight" if drawn else "asymptotic"
    for name in set(options) - set(OPTIONS):
        raise TypeError(*unknown("argument", name, OPTIONS).args)
    given = {name: value for name, value in options.items() if value is not None}
    for name, least in (("draws", 50), ("tune", 20), ("chains", 1), ("cores", 1), ("max_refits", 0)):
        if name in given:
            given[name] = whole_number(name, given[name], least)
    settings = Settings(criterion, include, method, **given)
    if not isinstance(settings.target_accept, numbers.Real) or not 0 < settings.target_accept < 1:
        raise ValueError(f"target_accept must lie between 0 and 1; got {settings.target_accept!r}.")
    if settings.log_normalizer is not None and not callable(settings.log_normalizer):
        raise TypeError("log_normalizer must be a function from a candidate's dict to the log of its prior's integral.")
    return replace(settings, seed=_seed(random_seed), seeded=random_seed is not None)


def whole_number(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number of at least {least}; got {value!r}.")
    return int(value)


def _seed(random_seed: Any) -> int:
    if random_seed is None:
        return int.from_bytes(os.urandom(7))
    try:
        return int(np.random.default_rng(random_seed).integers(2**56))
    except (TypeError, ValueError) as error:
        raise ValueError(f"random_seed must be a non-negative integer or a Generator; got {random_seed!r}.") from error
