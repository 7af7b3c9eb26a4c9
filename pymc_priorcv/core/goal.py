"""What a call wants to find out, and how precisely. The engine knows nothing else about its caller."""

from dataclasses import dataclass
from enum import Enum, auto

from . import policy


class Reference(Enum):
    """What each candidate's loss is compared with."""

    #: The best candidate's, so that a winner is sought.
    BEST = auto()
    #: The current prior's. The evidence and the estimates are then compared with it too.
    CURRENT = auto()
    #: Nothing: each unit's own score is wanted.
    NONE = auto()


@dataclass(frozen=True)
class Goal:
    """What the losses are compared with, and how precisely the differences are wanted.

    With a ``threshold`` in nats, a difference is wanted only until it is known to lie above or below that.
    """

    reference: Reference
    threshold: float | None = None

    @property
    def seeks_winner(self) -> bool:
        return self.reference is Reference.BEST

    @property
    def compares_with_current(self) -> bool:
        return self.reference is Reference.CURRENT

    @property
    def wants_each_unit(self) -> bool:
        return self.reference is Reference.NONE

    @property
    def has_threshold(self) -> bool:
        return self.threshold is not None

    @property
    def most_k(self) -> float:
        """The Pareto k above which a unit is *hard*, so that importance sampling alone cannot leave it out.

        A unit's own score needs weights of finite variance. In a difference, most of its error cancels.
        """
        return policy.FINITE_VARIANCE if self.wants_each_unit else policy.HILL_LIMIT


#: Which candidate predicts best?
RANKING = Goal(Reference.BEST)
#: Does any candidate predict clearly better than the current prior, or move its estimates?
GAINS = Goal(Reference.CURRENT, policy.CLEARLY_WORSE)
#: What is each candidate's evidence? None may be rough for being far behind.
EVIDENCE = Goal(Reference.CURRENT)
#: How well is each unit predicted?
UNIT_SCORES = Goal(Reference.NONE)
