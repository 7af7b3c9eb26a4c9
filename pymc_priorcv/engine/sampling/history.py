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
    """One try at fitting a posterior.

    ``number`` is its place in the store, ``fit`` is None where the sampler raised, and ``care`` indexes
    ``policy.ACCEPT``.
    """

    number: int
    state: State
    purpose: Purpose
    fault: Status = None
    fit: Fit | None = None
    care: int = 0

    def counts_as(self, purpose: Purpose) -> bool:
        """Whether this attempt is charged to the budget of ``purpose``.

        A checkpoint does not say why a fit was made, so a restored one counts against each budget that it could.
        """
        if self.purpose is not Purpose.RESTORED:
            return self.purpose is purpose
        return purpose in (Purpose.EXTRA, Purpose.ANCHOR if self.state.fold.whole else Purpose.REPAIR)


@dataclass(frozen=True)
class History:
    """Every attempt at fitting one block. Those from number ``since`` on count against the present budget."""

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
        """Each state that was tried, with the fault of its last attempt or None.

        A faulty fit from the user is left out, since it is no reason not to try.
        """
        return {a.state: a.fault for a in self.attempts if a.purpose is not Purpose.GIVEN or not a.fault}

    @property
    def care(self) -> int:
        """The highest ``care`` so far. Bad fits raise it, so that later ones tune longer and take smaller steps."""
        return max((a.care for a in self.attempts), default=0)

    def charged(self, purpose: Purpose) -> list[State]:
        """Return the states of the attempts that count against the present budget of ``purpose``."""
        return [a.state for a in self.attempts if a.number >= self.since and a.counts_as(purpose)]

    def anchors_at(self, candidate: Candidate) -> list[Fit]:
        """The usable fits of this candidate to all the data."""
        return [fit for fit in self.fits if fit.state == State(candidate)]
