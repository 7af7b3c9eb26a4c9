"""One progress bar, with the work at hand and a few lines of findings under it."""

import contextlib
from collections.abc import Iterable, Sequence

from rich.console import Console, RenderableType
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.text import Text


class Display(Progress):
    """A progress bar that counts tasks, which it calls by ``noun``, with ``lines`` of text under it.

    The lines are shown without markup, since they hold the user's names.
    """

    lines: Sequence[str] = ()
    #: What is being done now.
    work = ""

    def __init__(self, noun: str, total: int) -> None:
        columns = (TextColumn(f"{noun.capitalize()}s"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
        super().__init__(*columns, console=Console(stderr=True), redirect_stdout=False)
        self.bar = self.add_task("", total=total or None)

    def get_renderables(self) -> Iterable[RenderableType]:
        yield from super().get_renderables()
        for line in filter(None, [self.work, *self.lines]):
            yield Text(line, no_wrap=True, overflow="ellipsis")


def waiting(work: str, is_shown: bool) -> contextlib.AbstractContextManager:
    """Return a context in which a line says what is being done. It leaves no trace."""
    return Console(stderr=True).status(work) if is_shown else contextlib.nullcontext()
