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


def stored_seed(path: str | os.PathLike, default: int) -> int:
    """The seed of the checkpoint at ``path``, if there is one. Opening it reports any damage."""
    try:
        return int(json.loads((Path(path).expanduser() / _MANIFEST).read_text())["seed"])
    except (OSError, ValueError, KeyError, TypeError):
        return default


class Checkpoint:
    """Open a checkpoint, or make one in a new or empty folder. Raises ValueError if it belongs to another call.

    The folder holds a manifest, and one ``.npz`` file for each finished task.

    Parameters
    ----------
    parts
        Digests of what must not change between runs, by the name that an error gives them.
    seed, seeded
        The call's seed, and whether the user chose it. If not, the stored ``seed`` takes its place.
    automatic
        Whether the call leaves the method to the library. The attribute says so of the call that made the folder.
    optional
        Further parts, which an older manifest may lack. It then takes them over, and ``unchecked`` names them.
    """

    def __init__(
        self,
        path: str | os.PathLike,
        parts: dict[str, str],
        seed: int,
        seeded: bool,
        automatic: bool = False,
        optional: dict[str, str] | None = None,
    ) -> None:
        self.folder = Path(path).expanduser()
        optional = optional or {}
        parts = optional | parts
        if not (self.folder / _MANIFEST).is_file():
            self._make_folder()
            self._write_manifest(parts, seed, automatic)
        stored_parts, self.seed, self.automatic = self._read_manifest()

        self.unchecked = [name for name in optional if name not in stored_parts]
        for name, digest in parts.items():
            if name not in self.unchecked and stored_parts.get(name) != digest:
                raise self.mismatch(name)
        if seeded and self.seed != seed:
            raise self.mismatch("random_seed")
        if self.unchecked:
            self._write_manifest(parts, self.seed, self.automatic)

    def _make_folder(self) -> None:
        """A folder with only hidden files counts as empty."""
        if self.folder.is_file() or any(self.folder.glob("[!.]*")):
            raise ValueError(f"{self.folder} exists and is not a checkpoint. Name a new or empty folder.")
        self.folder.mkdir(parents=True, exist_ok=True)

    def _read_manifest(self) -> tuple[dict[str, str], int, bool]:
        """The stored parts and seed, and whether the method was automatic, which a manifest need not say."""
        manifest = self.folder / _MANIFEST
        try:
            stored = json.loads(manifest.read_text())
            version, parts, seed = stored["format_version"], dict(stored["parts"]), int(stored["seed"])
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{manifest} is damaged. Delete the folder, or name another.") from error
        if version != FORMAT_VERSION:
            raise ValueError(
                f"The checkpoint {self.folder} has format {version}, and this release reads {FORMAT_VERSION}. "
                "Upgrade pymc_priorcv, or name another folder."
            )
        return parts, seed, bool(stored.get("automatic"))

    def mismatch(self, part: str) -> ValueError:
        """The error to raise when this part of the call differs from the stored one."""
        return ValueError(
            f"The checkpoint {self.folder} was made with another {part}. "
            "Repeat that call exactly, or name another folder."
        )

    def _write_manifest(self, parts: dict[str, str], seed: int, automatic: bool) -> None:
        manifest = {"format_version": FORMAT_VERSION, "parts": parts, "seed": seed, "automatic": automatic}
        with atomic(self.folder / _MANIFEST) as scratch:
            scratch.write_text(json.dumps(manifest))

    def names(self) -> list[str]:
        """The numbered fits that are stored."""
        return [path.stem for path in self.folder.glob("[0-9]*-*-*-*-*.npz")]

    def get(self, name: str) -> Arrays | None:
        """A stored result, or None if it is missing or damaged, and so must be made again."""
        try:
            with open(self.folder / f"{name}.npz", "rb") as file, np.load(file, allow_pickle=False) as stored:
                return dict(stored)
        except (OSError, ValueError, EOFError, zipfile.BadZipFile):
            return None

    def put(self, name: str, arrays: Arrays) -> None:
        """Store a result. An interruption leaves the whole file or none."""
        with atomic(self.folder / f"{name}.npz") as scratch, scratch.open("wb") as file:
            np.savez(file, **arrays)  # type: ignore[arg-type]
