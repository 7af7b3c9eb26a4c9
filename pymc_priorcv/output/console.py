"""Text that can be printed whatever the console's encoding, as under Windows with its output redirected."""

import sys

_IN_ASCII = {"±": "+/-", "×": "x", "…": "..."}


def printable(text: str) -> str:
    """The text, with each character that standard output cannot encode spelt out or escaped."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    missing = {sign: plain for sign, plain in _IN_ASCII.items() if not sign.encode(encoding, "ignore")}
    return text.translate(str.maketrans(missing)).encode(encoding, "backslashreplace").decode(encoding)


class Report(str):
    """Markdown that can be printed anywhere, and shows as it is in a notebook."""

    def __str__(self) -> str:
        return printable(self)

    __repr__ = __str__
