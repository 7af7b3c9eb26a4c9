"""The library's warning and exception classes, and the wording that errors share."""

from collections.abc import Iterable
from difflib import get_close_matches

#: The similarity from which a name is suggested. It is below difflib's 0.6, since keys are short.
_SIMILAR = 0.5
#: The error for an unknown name lists this many options, which fill about a line or two.
_OPTIONS_SHOWN = 12
#: An error's text is cut to this many characters, since PyTensor's go on to print a whole graph.
_LONGEST_MESSAGE = 200


class PriorSelectionWarning(UserWarning):
    """A doubt about a result. Its text also stays in the result's ``notes``."""


class NotRegularError(ValueError):
    """The higher-order expansion does not hold for this model. The message is the reason."""


class NotLatentError(ValueError):
    """The model has no Gaussian part that can be integrated out. The message is the reason."""


def listing(items: Iterable[object], most: int = 8) -> str:
    """Join items for a message, and count those past the first few."""
    texts = [str(item) for item in items]
    rest = f" and {len(texts) - most} more" if len(texts) > most else ""
    return ", ".join(texts[:most]) + rest


def one_line(error: BaseException) -> str:
    """An error's type and the start of its text."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:_LONGEST_MESSAGE]}"


def counted(number: int, noun: str) -> str:
    """A number with its noun: "1 fit", "2 fits"."""
    return f"{number:,} {noun}" + ("" if number == 1 else "s")


def unknown(what: str, name: object, options: Iterable[str]) -> ValueError:
    """Return the error for a name that is not among the options. It suggests the nearest one."""
    options = list(options)
    near = get_close_matches(str(name), options, n=1, cutoff=_SIMILAR)
    hint = f" Did you mean {near[0]!r}?" if near else ""
    choices = f" Choose from {listing(map(repr, options), _OPTIONS_SHOWN)}." if options else ""
    return ValueError(f"Unknown {what} {name!r}.{hint}{choices}")
