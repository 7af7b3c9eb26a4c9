"""Writes that either finish or leave the old file alone."""

import contextlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path


def writable(path: str | os.PathLike) -> Path:
    """The path, after checking that a file can stand there."""
    path = Path(path).expanduser()
    if path.is_dir() or not path.parent.is_dir():
        raise ValueError(f"Cannot save to {path}: name a file in a folder that exists.")
    return path


@contextlib.contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path beside ``path``, and move it into place once it is on disk."""
    scratch = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)
