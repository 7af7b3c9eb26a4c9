"""The attempts at fitting one block, as a planner sees them."""

from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property

from pymc_priorcv.core.status import Status
from pymc_priorcv.model.candidate import Candidate

from .fit import Fit, State


class Purpose(Enum):
    """The budget that a fit is charged to. A repeat of a bad fit, and the user's own, cost nothing."""

    ANCHOR = auto()
    REPAIR = auto()
    EXTRA = auto()
    REPEAT = auto()
    GIVEN = auto()
    RESTORED = auto()


@dataclass(frozen=True)
class Attempt:
    """``number`` is its place in the store, and ``fit`` is None where the sampler raised."""

    number: int
    state: State
    purpose: Purpose
    fault: Status = None
    fit: Fit | None = None
    care: int = 0

    def counts_as(self, purpose: Purpose) -> bool:
        """A checkpoint does not say why a fit was made, so a restored one counts against each budget that it could."""
        if self.purpose is not Purpose.RESTORED:
            return self.purpose is purpose
        return purpose in (Purpose.EXTRA, Purpose.ANCHOR if self.state.fold.whole else Purpose.REPAIR)


@dataclass(frozen=True)
class History:
    """The attempts from number ``since`` on count against the present budget."""

    attempts: tuple[Attempt, ...] = ()
    since: int = 0

    @cached_property
    def fits(self) -> list[Fit]:
        """The usable fits."""
        return [a.fit for a in self.attempts if a.fit and not a.fault]

    @cached_property
    def unusable(self) -> list[Fit]:
        """The faulty fits whose draws are at least finite."""
        return [a.fit for a in self.attempts if a.fit and a.fault and a.fit.finite]

    @cached_property
    def tried(self) -> dict[State, Status]:
        """How the last attempt at each state ended. A user's bad fit is no reason not to try."""
        return {a.state: a.fault for a in self.attempts if a.purpose is not Purpose.GIVEN or not a.fault}

    @property
    def care(self) -> int:
        """Raised by bad fits, so that later ones tune longer and take smaller steps."""
        return max((a.care for a in self.attempts), default=0)

    def charged(self, purpose: Purpose) -> list[State]:
        return [a.state for a in self.attempts if a.number >= self.since and a.counts_as(purpose)]

    def anchors_at(self, candidate: Candidate) -> list[Fit]:
        """The usable fits of this candidate to all the data."""
        return [fit for fit in self.fits if fit.state == State(candidate)]
