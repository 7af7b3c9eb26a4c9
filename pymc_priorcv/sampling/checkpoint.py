"""A folder of finished fits, from which a sweep resumes."""

import json
import os
import zipfile
from pathlib import Path

import numpy as np

from ..files import atomic
from .job import Arrays

FORMAT_VERSION = 1
_MANIFEST = "checkpoint.json"


class Checkpoint:
    """``parts`` are digests of what must not change between runs, by the name an error gives them.

    An older manifest may lack the ``optional`` parts. It then takes them over, and ``unchecked`` names them.
    """

    def __init__(
        self,
        path: str | os.PathLike,
        parts: dict[str, str],
        seed: int,
        seeded: bool,
        optional: dict[str, str] | None = None,
    ) -> None:
        self.folder = Path(path).expanduser()
        optional = optional or {}
        parts = optional | parts
        manifest = self.folder / _MANIFEST
        if not manifest.is_file():
            if self.folder.exists() and (self.folder.is_file() or any(self.folder.glob("[!.]*"))):
                raise ValueError(f"{self.folder} exists and is not a checkpoint. Name a new or empty folder.")
            self.folder.mkdir(parents=True, exist_ok=True)
            self._write_manifest(parts, seed)
        try:
            stored = json.loads(manifest.read_text())
            version, old, self.seed = stored["format_version"], dict(stored["parts"]), int(stored["seed"])
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{manifest} is damaged. Delete the folder, or name another.") from error
        if version != FORMAT_VERSION:
            raise ValueError(
                f"The checkpoint {self.folder} has format {version}, and this release reads {FORMAT_VERSION}. "
                "Upgrade pymc_priorcv, or name another folder."
            )
        self.unchecked = [name for name in optional if name not in old]
        changed = [name for name in parts if name not in self.unchecked and old.get(name) != parts[name]]
        if changed or (seeded and self.seed != seed):
            raise self.mismatch(changed[0] if changed else "random_seed")
        if self.unchecked:
            self._write_manifest(parts, self.seed)

    def mismatch(self, part: str) -> ValueError:
        return ValueError(
            f"The checkpoint {self.folder} was made with another {part}. "
            "Repeat that call exactly, or name another folder."
        )

    def _write_manifest(self, parts: dict[str, str], seed: int) -> None:
        with atomic(self.folder / _MANIFEST) as scratch:
            scratch.write_text(json.dumps({"format_version": FORMAT_VERSION, "parts": parts, "seed": seed}))

    def names(self) -> list[str]:
        """The numbered fits that are stored."""
        return [path.stem for path in self.folder.glob("[0-9]*-*-*-*-*.npz")]

    def get(self, name: str) -> Arrays | None:
        """A stored result. One that is missing or damaged will be made again."""
        try:
            with open(self.folder / f"{name}.npz", "rb") as file, np.load(file, allow_pickle=False) as stored:
                return dict(stored)
        except (OSError, ValueError, EOFError, zipfile.BadZipFile):
            return None

    def put(self, name: str, arrays: Arrays) -> None:
        with atomic(self.folder / f"{name}.npz") as scratch, scratch.open("wb") as file:
            np.savez(file, **arrays)  # type: ignore[arg-type]
