"""The time that a call may take, and what was left undone when it ran out.

Work is stopped by an exception. Code that can give a partial answer catches it:

    try:
        with clock.limit():
            work()
    except OutOfTime:
        clock.miss("fit", 3)

Within such a block, :func:`check_time` raises once the time is up. Every evaluation of a graph calls it, and so does
the wait for a sampler. So the algorithms know nothing of the clock, and without ``max_time`` or Ctrl-C it has no say.
"""

import contextlib
import math
import numbers
import os
import signal
import threading
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from statistics import fmean
from time import monotonic
from types import FrameType, MappingProxyType

from .errors import counted

#: The *grace* is the time for which scoring may go on after ``max_time``: this share of it, or this many seconds if
#: that is more. Draws and nodes are of no use until they are scored.
_GRACE_SHARE, _LEAST_GRACE = 0.2, 2.0
#: Durations are given in seconds up to this many, then in minutes up to this many, and then in hours.
_MOST_UNITS = 120
_ON_CTRL_C = b"\nStopping, and scoring what is finished. Press Ctrl-C again to abort.\n"

#: The clocks whose limits are in force, and whether each allows its grace. A study's holds within each of its sweeps.
_LIMITS: ContextVar[Mapping["Clock", bool]] = ContextVar("limits", default=MappingProxyType({}))


class OutOfTime(BaseException):
    """Raised to stop work when the time is up.

    Like KeyboardInterrupt it is no Exception, so that it is never taken for a failure of the model.
    """


def check_time() -> None:
    """Raise OutOfTime if a limit is in force and has passed."""
    for clock, grace in _LIMITS.get().items():
        if clock.grace_is_over if grace else clock.is_up:
            raise OutOfTime


class Clock:
    """The time limit of one call, with a record of the work that was finished and of that left undone.

    It starts when it is made. ``missed`` counts the work that was left undone, by its noun, such as "fit".
    """

    def __init__(self, max_time: float | None = None) -> None:
        self.max_time = math.inf if max_time is None else _checked(max_time)
        self.interrupted = False
        self.missed: Counter[str] = Counter()
        self._start = monotonic()
        self._grace = max(_LEAST_GRACE, _GRACE_SHARE * self.max_time)
        self._reserved = 0.0
        self._durations: defaultdict[str, list[float]] = defaultdict(list)

    @property
    def elapsed(self) -> float:
        return monotonic() - self._start

    @property
    def remaining(self) -> float:
        """The seconds in which new work may still be done: infinity without ``max_time``, and none after Ctrl-C."""
        if self.interrupted:
            return 0.0
        return max(0.0, self.max_time - self._reserved - self.elapsed)

    @property
    def is_up(self) -> bool:
        return self.remaining == 0

    @property
    def grace_is_over(self) -> bool:
        """Whether the extra time for scoring after ``max_time`` has passed too.

        Ctrl-C does not shorten the grace, since the user can press it again.
        """
        return self.elapsed >= self.max_time + self._grace

    @contextlib.contextmanager
    def limit(self, grace: bool = False) -> Iterator[None]:
        """Let :func:`check_time` stop this block when the time is up, or with ``grace`` a little later."""
        token = _LIMITS.set({**_LIMITS.get(), self: grace})
        try:
            yield
        finally:
            _LIMITS.reset(token)

    def reserve(self, seconds: float) -> None:
        """Set time aside for scoring that is expected to take ``seconds``.

        New work then ends early, by as much as that exceeds the grace.
        """
        self._reserved = max(self._reserved, seconds - self._grace)

    @contextlib.contextmanager
    def catching_ctrl_c(self) -> Iterator[None]:
        """In this block a first Ctrl-C ends the time, and a second aborts. A program's own handler is left alone."""
        in_main_thread = threading.current_thread() is threading.main_thread()
        if not in_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
            yield
            return
        signal.signal(signal.SIGINT, self._interrupt)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, signal.default_int_handler)

    def _interrupt(self, _signal: int, _frame: FrameType | None) -> None:
        self.interrupted = True
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with contextlib.suppress(OSError):
            os.write(2, _ON_CTRL_C)  # ``print`` fails if the signal came during another write.

    # --- What is missing, and what it would cost.

    def record(self, noun: str, seconds: float, count: int = 1) -> None:
        """Note that so many pieces of work were finished in so many seconds."""
        self._durations[noun].append(seconds / count)

    def miss(self, noun: str, count: int = 1) -> None:
        """Note that so many pieces of work were left undone."""
        self.missed[noun] += count

    def cost(self, noun: str) -> float | None:
        """Return the mean seconds that one piece of this kind of work took, or None if none was finished.

        The first record may include compilation, so it is left out if there are others.
        """
        durations = self._durations[noun]
        return fmean(durations[1:] or durations) if durations else None

    def warnings(self) -> list[str]:
        """Return a list with one message on the work left undone and its likely cost, or an empty list if none was."""
        missed = +self.missed
        if not missed:
            return []
        costs = {noun: cost for noun in missed if (cost := self.cost(noun)) is not None}
        parts = []
        for noun, count in missed.items():
            price = f" (about {_duration(count * costs[noun])})" if noun in costs else ""
            parts.append(counted(count, noun) + price)
        cause = "Ctrl-C" if self.interrupted else f"max_time={self.max_time:g}"
        message = f"Stopped by {cause} after {_duration(self.elapsed)}. Still to do, at least: {', '.join(parts)}."
        return [message if costs else f"{message} No such work was finished, so its cost is unknown."]


def _checked(max_time: object) -> float:
    if isinstance(max_time, bool) or not isinstance(max_time, numbers.Real) or not float(max_time) > 0:
        raise ValueError(f"max_time must be a positive number of seconds, or None; got {max_time!r}.")
    return float(max_time)


def _duration(seconds: float) -> str:
    if seconds < 10:
        return f"{max(seconds, 0.1):.1f} s"
    if seconds < _MOST_UNITS:
        return f"{seconds:.0f} s"
    if seconds < 60 * _MOST_UNITS:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.0f} h"
