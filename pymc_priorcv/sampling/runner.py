"""Run independent tasks here or on an executor, with one progress bar, a checkpoint, and no lost work."""

import contextlib
import threading
import uuid
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, wait
from dataclasses import dataclass
from typing import Any

import cloudpickle
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from .. import policy
from ..errors import counted, listing
from .checkpoint import Checkpoint
from .job import Arrays

#: In a worker: the subjects that it unpacked last, so that their compiled functions are reused.
_UNPACKED: OrderedDict[str, Any] = OrderedDict()
_UNPACKING = threading.Lock()


@dataclass(frozen=True)
class Task:
    """``function(subject, job)``. Tasks share a large subject, and ``name`` is their file in a checkpoint."""

    name: str
    function: Callable[[Any, Any], Arrays]
    subject: Any
    job: Any


def _attempt(function: Callable[[Any, Any], Arrays], subject: Any, job: Any) -> Arrays | str:
    try:
        return function(subject, job)
    except Exception as error:
        return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def _in_worker(function: Callable[[Any, Any], Arrays], token: str, packed: bytes, job: Any) -> Arrays | str:
    with _UNPACKING:
        if token not in _UNPACKED:
            _UNPACKED[token] = cloudpickle.loads(packed)
            while len(_UNPACKED) > 2:
                _UNPACKED.popitem(last=False)
        subject = _UNPACKED[token]
    return _attempt(function, subject, job)


class Runner:
    def __init__(self, executor: Any = None, checkpoint: Checkpoint | None = None, noun: str = "fit") -> None:
        self.executor, self.checkpoint, self.noun = executor, checkpoint, noun
        self.failures: list[str] = []
        self.lost: list[str] = []
        self.asked = self._expected = 0
        self._packed: dict[int, tuple[Any, str, bytes]] = {}
        self._bar: Progress | None = None

    @contextlib.contextmanager
    def showing(self, shown: bool, total: int = 0) -> Iterator[None]:
        """Show one progress bar over all the tasks run in this block."""
        self._expected = total
        if not shown:
            yield
            return
        columns = (TextColumn(f"{self.noun.capitalize()}s"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
        with Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as self._bar:
            self._bar.add_task("", total=total or None)
            try:
                yield
            finally:
                self._bar.update(self._bar.task_ids[0], visible=bool(self.asked))
                self._bar = None

    def run(self, tasks: Sequence[Task]) -> list[Arrays | None]:
        """Each task's result, or None where it failed."""
        self.asked += len(tasks)
        results: dict[int, Arrays | None] = {}
        if self._bar and tasks:
            self._bar.update(self._bar.task_ids[0], total=max(self.asked, self._expected))
            if len(tasks) >= policy.LONG_RUN and not self._expected:
                self._bar.console.print(f"{counted(len(tasks), self.noun)} planned next.", highlight=False)

        def finish(number: int, outcome: Arrays | str, store: bool = True) -> None:
            results[number] = None if isinstance(outcome, str) else outcome
            if isinstance(outcome, str):
                self.failures.append(outcome)
            elif self.checkpoint and store:
                self.checkpoint.put(tasks[number].name, outcome)
            if self._bar:
                self._bar.update(self._bar.task_ids[0], advance=1)

        for number, task in enumerate(tasks):
            if self.checkpoint and (stored := self.checkpoint.get(task.name)) is not None:
                finish(number, stored, store=False)
        if self.executor is not None:
            self._spread({i: task for i, task in enumerate(tasks) if i not in results}, finish)
        for number, task in enumerate(tasks):
            if number not in results:
                finish(number, _attempt(task.function, task.subject, task.job))
        return [results[number] for number in range(len(tasks))]

    def _spread(self, tasks: dict[int, Task], finish: Callable[[int, Arrays | str], None]) -> None:
        """Whatever the executor loses is left unfinished, for the caller to run here."""
        futures: dict[Future, int] = {}
        try:
            for number, task in tasks.items():
                packed = self._pack(task.subject)
                try:
                    futures[self.executor.submit(_in_worker, task.function, *packed, task.job)] = number
                except Exception as error:  # Each kind of executor has its own error for being closed.
                    self.lost.append(type(error).__name__)
            for future in self._completed(list(futures)):
                try:
                    outcome = future.result()
                except (Exception, CancelledError) as error:
                    self.lost.append(type(error).__name__)
                else:
                    finish(futures[future], outcome)
        finally:
            for future in futures:
                future.cancel()

    def _completed(self, pending: list[Future]) -> Iterator[Future]:
        """Each future as it ends. Those of a Dask client that was closed never would, so they are cancelled."""
        while pending:
            wait(pending, timeout=1, return_when=FIRST_COMPLETED)
            if getattr(getattr(self.executor, "_client", None), "status", None) == "closed":
                for future in pending:
                    future.cancel()
            for future in [future for future in pending if future.done()]:
                pending.remove(future)
                yield future

    def _pack(self, subject: Any) -> tuple[str, bytes]:
        if id(subject) not in self._packed:
            try:
                self._packed[id(subject)] = (subject, uuid.uuid4().hex, cloudpickle.dumps(subject))
            except (TypeError, cloudpickle.pickle.PicklingError) as error:
                raise TypeError(f"The model cannot be sent to a worker ({error}). Leave executor out.") from error
        return self._packed[id(subject)][1:]

    def warnings(self) -> list[str]:
        """At most one message, which sums up every failure."""
        parts = []
        if self.failures:
            causes = listing((f"{text} ({n}×)" for text, n in Counter(self.failures).most_common()), 3)
            parts.append(f"{len(self.failures)} of {counted(self.asked, self.noun)} failed: {causes}.")
        if self.lost:
            parts.append(
                f"The executor lost {counted(len(self.lost), self.noun)} ({listing(sorted(set(self.lost)))}), "
                "which then ran in this process."
            )
        return [" ".join(parts)] if parts else []


def as_executor(executor: Any) -> Any:
    """Check the argument. A Dask client stands for its executor."""
    executor = executor.get_executor() if hasattr(executor, "get_executor") else executor
    if executor is not None and (isinstance(executor, type) or not hasattr(executor, "submit")):
        raise TypeError(f"executor must be a concurrent.futures.Executor; got {executor!r}.")
    return executor
