"""Writes that either finish or leave the old file alone."""

import os
import shutil
import uuid
from pathlib import Path


def writable(path: str | os.PathLike) -> Path:
    """Return the path with ``~`` expanded. Raises ValueError if it is a folder, or its folder does not exist."""
    path = Path(path).expanduser()
    if path.is_dir() or not path.parent.is_dir():
        raise ValueError(f"Cannot save to {path}: name a file in a folder that exists.")
    return path


def write(path: Path, content: bytes) -> None:
    """Write a file atomically: write a scratch file, and move it into place once it is on disk.

    A link is followed, and a file that is replaced keeps its permissions. A device is written to, never replaced.
    """
    if path.exists() and not path.is_file():
        path.write_bytes(content)
        return
    path = path.resolve()
    scratch = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        with scratch.open("wb") as file:
            if path.exists():
                path.open("ab").close()  # Raises if the file may not be written.
                shutil.copymode(path, scratch)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)
