"""Run independent tasks here or on an executor, with one progress bar, a checkpoint, a clock, and no lost work."""

import contextlib
import threading
import uuid
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, wait
from dataclasses import dataclass
from typing import Any

import cloudpickle

from pymc_priorcv.core import policy
from pymc_priorcv.core.clock import Clock, OutOfTime, check_time
from pymc_priorcv.core.errors import counted, listing, one_line

from .checkpoint import Checkpoint
from .display import Display
from .job import Arrays

#: In a worker: the subjects that it unpacked last, so that their compiled functions are reused.
_UNPACKED: OrderedDict[str, Any] = OrderedDict()
_UNPACKING = threading.Lock()
#: How many of them a worker keeps. Each holds a model's data in memory.
_KEPT_SUBJECTS = 2
#: A warning gives only this many causes of failure, the commonest, so that it stays short.
_LISTED_CAUSES = 3
#: In seconds. Neither the clock nor a closed Dask client wakes anybody, so they are looked at this often.
_POLL = 0.1

#: A task's result, or the text of its error.
_Outcome = Arrays | str


@dataclass(frozen=True)
class Task:
    """One call of ``function(subject, job)``. Tasks share a large subject, and ``name`` is a file in a checkpoint."""

    name: str
    function: Callable[[Any, Any], Arrays]
    subject: Any
    job: Any


def _attempt(function: Callable[[Any, Any], Arrays], subject: Any, job: Any) -> _Outcome:
    """Call the function, and return its result or the text of its error."""
    try:
        return function(subject, job)
    except Exception as error:
        return one_line(error)


def _in_worker(
    function: Callable[[Any, Any], Arrays], token: str, packed: bytes, job: Any, seconds: float
) -> _Outcome | None:
    """Attempt a task whose subject comes pickled. ``token`` is the same whenever the subject is.

    A running task cannot be cancelled, so it gives up by itself after the ``seconds`` that its caller had left.
    """
    clock = Clock(seconds)
    with _UNPACKING:
        if token not in _UNPACKED:
            _UNPACKED[token] = cloudpickle.loads(packed)
            while len(_UNPACKED) > _KEPT_SUBJECTS:
                _UNPACKED.popitem(last=False)
        subject = _UNPACKED[token]
    with contextlib.suppress(OutOfTime), clock.limit():
        return _attempt(function, subject, job)
    return None


class Runner:
    """Runs tasks, and keeps count of them. ``noun`` is what the progress bar and the warnings call one.

    Attributes
    ----------
    asked
        The number of tasks so far, with those that the checkpoint held, and without those that the clock stopped.
    failures
        The text of the error of each task that failed.
    lost
        The kind of error for each task that the executor did not finish, and that then ran in this process.
    """

    def __init__(
        self, executor: Any = None, checkpoint: Checkpoint | None = None, noun: str = "fit", clock: Clock | None = None
    ) -> None:
        self.executor, self.checkpoint, self.noun = executor, checkpoint, noun
        self.clock = clock or Clock()
        self.failures: list[str] = []
        self.lost: list[str] = []
        self.asked = self._expected = 0
        #: By a subject's id: the subject, which keeps that id in use, then its token and its pickle.
        self._packed: dict[int, tuple[Any, str, bytes]] = {}
        self._display: Display | None = None

    @contextlib.contextmanager
    def showing(self, shown: bool, total: int = 0) -> Iterator[None]:
        """Within this block, show one progress bar if ``shown``, and let Ctrl-C stop the clock."""
        self._expected = total
        with self.clock.catching_ctrl_c():
            if not shown:
                yield
                return
            self._display = display = Display(self.noun, total)
            with display:
                try:
                    yield
                finally:
                    self.show([])
                    self.show_work("")
                    display.update(display.bar, visible=bool(self.asked))
                    self._display = None

    @property
    def is_shown(self) -> bool:
        return self._display is not None

    def show(self, lines: Sequence[str]) -> None:
        """Replace the lines of plain text under the progress bar, if there is one. They go when the call ends."""
        if self._display:
            self._display.lines = list(lines)

    def show_work(self, work: str) -> None:
        """Say under the progress bar, if there is one, what is being done now."""
        if self._display:
            self._display.work = work

    def run(self, tasks: Sequence[Task]) -> dict[int, Arrays | None]:
        """Run the tasks, and return each one's result by its index in the list.

        The result is None where a task failed, and absent where the clock stopped it.

        A result comes from the checkpoint if it is there, or else from the executor, or else from this process.
        """
        self.asked += len(tasks)
        self._announce(len(tasks))
        results: dict[int, Arrays | None] = {}

        def unfinished() -> dict[int, Task]:
            return {number: task for number, task in enumerate(tasks) if number not in results}

        def finish(number: int, outcome: _Outcome) -> None:
            results[number] = self._record(tasks[number], outcome)
            self._advance()

        if self.checkpoint:
            for number, task in enumerate(tasks):
                stored = self.checkpoint.get(task.name)
                if stored is not None:
                    results[number] = stored
                    self._advance()
        with contextlib.suppress(OutOfTime), self.clock.limit():
            if self.executor is not None:
                self._spread(unfinished(), finish)
            for number, task in unfinished().items():
                check_time()
                start = self.clock.elapsed
                finish(number, _attempt(task.function, task.subject, task.job))
                self.clock.record(self.noun, self.clock.elapsed - start)
        self.asked -= len(unfinished())
        self.clock.miss(self.noun, len(unfinished()))
        return dict(sorted(results.items()))

    def _record(self, task: Task, outcome: _Outcome) -> Arrays | None:
        """Note a failure, or put a result in the checkpoint."""
        if isinstance(outcome, str):
            self.failures.append(outcome)
            return None
        if self.checkpoint:
            self.checkpoint.put(task.name, outcome)
        return outcome

    def _announce(self, count: int) -> None:
        """Lengthen the progress bar for some new tasks, and say so if they are many and were not expected."""
        if not self._display or not count:
            return
        self._display.update(self._display.bar, total=max(self.asked, self._expected))
        if count >= policy.LONG_RUN and not self._expected:
            self._display.console.print(f"{counted(count, self.noun)} planned next.", highlight=False)

    def _advance(self) -> None:
        if self._display:
            self._display.advance(self._display.bar)

    def _spread(self, tasks: dict[int, Task], finish: Callable[[int, _Outcome], None]) -> None:
        """Run numbered tasks on the executor. Whatever it loses is left unfinished, for the caller to run here."""
        futures: dict[Future, int] = {}
        start, seconds = self.clock.elapsed, self.clock.remaining
        finished_at: list[float] = []
        if not seconds:
            return
        try:
            for number, task in tasks.items():
                token, packed = self._pack(task.subject)
                try:
                    future = self.executor.submit(_in_worker, task.function, token, packed, task.job, seconds)
                    futures[future] = number
                except Exception as error:  # Each kind of executor has its own error for being closed.
                    self.lost.append(type(error).__name__)
            for future in self._completed(list(futures)):
                if (outcome := self._outcome(future)) is not None:
                    finish(futures[future], outcome)
                    finished_at.append(self.clock.elapsed)
        finally:
            for future in futures:
                future.cancel()
            if finished_at:
                self.clock.record(self.noun, finished_at[-1] - start, len(finished_at))

    def _outcome(self, future: Future) -> _Outcome | None:
        """Return a future's outcome, or None for a task that was stopped or lost.

        A terminal sends Ctrl-C to the workers too, which does not count as a loss.
        """
        try:
            return future.result()
        except (Exception, CancelledError) as error:
            if not self.clock.is_up:
                self.lost.append(type(error).__name__)
        except KeyboardInterrupt:
            if not self.clock.interrupted:
                raise
        return None

    def _completed(self, pending: list[Future]) -> Iterator[Future]:
        """Yield each future as it ends. Those of a Dask client that was closed never would, so they are cancelled."""
        while pending:
            wait(pending, timeout=_POLL, return_when=FIRST_COMPLETED)
            dask_client = getattr(self.executor, "_client", None)
            if getattr(dask_client, "status", None) == "closed":
                for future in pending:
                    future.cancel()
            for future in [future for future in pending if future.done()]:
                pending.remove(future)
                yield future
            check_time()

    def _pack(self, subject: Any) -> tuple[str, bytes]:
        """The subject's token and its pickle, which is made only once."""
        if id(subject) not in self._packed:
            try:
                self._packed[id(subject)] = (subject, uuid.uuid4().hex, cloudpickle.dumps(subject))
            except (TypeError, cloudpickle.pickle.PicklingError) as error:
                raise TypeError(f"The model cannot be sent to a worker ({error}). Leave executor out.") from error
        _, token, packed = self._packed[id(subject)]
        return token, packed

    def warnings(self) -> list[str]:
        """Return at most one warning, which sums up the tasks that failed or that the executor lost."""
        parts = []
        if self.failures:
            commonest_first = Counter(self.failures).most_common()
            causes = listing((f"{text} ({count}×)" for text, count in commonest_first), _LISTED_CAUSES)
            parts.append(f"{len(self.failures)} of {counted(self.asked, self.noun)} failed: {causes}.")
        if self.lost:
            parts.append(
                f"The executor lost {counted(len(self.lost), self.noun)} ({listing(sorted(set(self.lost)))}), "
                "which then ran in this process."
            )
        return [" ".join(parts)] if parts else []


def as_executor(executor: Any) -> Any:
    """Check and return the ``executor=`` argument. For a Dask client, return its executor."""
    if hasattr(executor, "get_executor"):
        executor = executor.get_executor()
    if executor is not None and (isinstance(executor, type) or not hasattr(executor, "submit")):
        raise TypeError(f"executor must be a concurrent.futures.Executor; got {executor!r}.")
    return executor
