"""A folder of finished fits, from which a sweep resumes."""

import io
import json
import os
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pymc_priorcv.core import files
from pymc_priorcv.model import probing
from pymc_priorcv.model.candidate import Candidate
from pymc_priorcv.model.density.domain import feasible_start

from .job import Arrays

FORMAT_VERSION = 2
_MANIFEST = "checkpoint.json"
#: Numbers that agree this closely are the same. Processors and releases of PyMC differ by far less.
_SAME = 1e-6
#: A model is recognised by its densities at points that lie about so far from its start, in unconstrained space.
_DISTANCES = (0.01, 0.1, 0.5, 1, 1, 2, 4, 8)


def stored_seed(path: str | os.PathLike, default: int) -> int:
    """Return the seed of the checkpoint at ``path``, or else ``default``. Opening it reports any damage."""
    try:
        return int(json.loads((Path(path).expanduser() / _MANIFEST).read_text())["seed"])
    except (OSError, ValueError, KeyError, TypeError):
        return default


def checksum(values: np.ndarray) -> float:
    """A weighted sum of the finite values, which changes with any of them and with their order."""
    flat = np.nan_to_num(np.ravel(values).astype(float), posinf=0, neginf=0)
    return float(np.arcsinh(flat) @ (2 + np.cos(np.arange(len(flat)))))


def is_same(stored: Any, present: Any) -> bool:
    """Whether two texts are equal, or two lists of numbers are but for rounding."""
    if isinstance(present, str):
        return stored == present
    return np.shape(stored) == np.shape(present) and np.allclose(stored, present, _SAME, _SAME, equal_nan=True)


class Checkpoint:
    """Open a checkpoint, or make one in a new or empty folder. Raises ValueError if it belongs to another call.

    The folder holds a manifest, and one ``.npz`` file for each finished task. The manifest has some points, and
    checksums of the candidates' densities there. So it belongs to what a model computes, however that is written.

    Parameters
    ----------
    parts
        What else must not change between runs, as a text or a list of numbers, by the name that an error gives it.
    seed, seeded
        The call's seed, and whether the user chose it. If not, the stored ``seed`` takes its place.
    automatic
        Whether the call leaves the method to the library. The attribute says so of the call that made the folder.

    Attributes
    ----------
    is_checked
        False for format 1, whose manifest has digests of graphs. Only its files can show whose they are.
    """

    def __init__(
        self,
        path: str | os.PathLike,
        candidates: Sequence[Candidate],
        parts: Mapping[str, Any],
        seed: int,
        seeded: bool,
        automatic: bool,
    ) -> None:
        self.folder = Path(path).expanduser()
        if not (self.folder / _MANIFEST).is_file():
            self._make_folder()
            points = _trial_points(candidates)
            manifest = {"format_version": FORMAT_VERSION, "seed": seed, "automatic": automatic, "points": points}
            manifest["parts"] = {**_densities(candidates, points), **parts}
            files.write(self.folder / _MANIFEST, json.dumps(manifest).encode())
        version, stored, points, self.seed, self.automatic = self._read_manifest()

        self.is_checked = version > 1
        if self.is_checked:
            for name, present in {**_densities(candidates, points), **parts}.items():
                if not is_same(stored.get(name), present):
                    raise self.mismatch(name)
        if seeded and self.seed != seed:
            raise self.mismatch("random_seed")

    def _make_folder(self) -> None:
        """Create the folder, and refuse a path that is in use. A folder with only hidden files counts as empty."""
        if self.folder.is_file() or any(self.folder.glob("[!.]*")):
            raise ValueError(f"{self.folder} exists and is not a checkpoint. Name a new or empty folder.")
        self.folder.mkdir(parents=True, exist_ok=True)

    def _read_manifest(self) -> tuple[int, dict[str, Any], dict[str, list], int, bool]:
        """The version, the parts, the points and the seed, and whether the method was automatic."""
        manifest = self.folder / _MANIFEST
        try:
            stored = json.loads(manifest.read_text())
            version, parts, seed = stored["format_version"], dict(stored["parts"]), int(stored["seed"])
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{manifest} is damaged. Delete the folder, or name another.") from error
        if version not in range(1, FORMAT_VERSION + 1):
            raise ValueError(
                f"The checkpoint {self.folder} has format {version}, and this release reads up to {FORMAT_VERSION}. "
                "Upgrade pymc_priorcv, or name another folder."
            )
        return version, parts, stored.get("points", {}), seed, bool(stored.get("automatic"))

    def mismatch(self, part: str) -> ValueError:
        """The error to raise when this part of the call differs from the stored one."""
        return ValueError(
            f"The checkpoint {self.folder} was made with another {part}. "
            "Repeat that call exactly, or name another folder."
        )

    def names(self) -> list[str]:
        """Return the names of the stored fits' files, without their extension."""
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
        buffer = io.BytesIO()
        np.savez(buffer, **arrays)  # type: ignore[arg-type]
        files.write(self.folder / f"{name}.npz", buffer.getvalue())


def _trial_points(candidates: Sequence[Candidate]) -> dict[str, list]:
    """Return the points at which a model's densities are checksummed, for each number of parameters.

    They are random, with a fixed seed, about a start of finite density.
    """
    rng, points = np.random.default_rng(0), {}
    for size, candidate in {c.density.layout.size: c for c in candidates}.items():
        density = candidate.density
        start, _ = feasible_start(density, candidate.hyper)
        moves = np.array(_DISTANCES)[:, None] * rng.standard_normal((len(_DISTANCES), size))
        moves = np.where(density.discrete, moves.round(), moves)
        points[str(size)] = ((density.start if start is None else start) + moves).tolist()
    return points


def _densities(candidates: Sequence[Candidate], points: Mapping[str, list]) -> dict[str, list[float]]:
    """Checksums at these points of the first candidate's likelihood, and of every candidate's likelihood and prior."""

    def at(candidate: Candidate) -> np.ndarray:
        size = candidate.density.layout.size
        return np.array(points.get(str(size), np.zeros((1, size))))

    with np.errstate(all="ignore"):
        by_block = {b: checksum(probing.unit_terms(c, at(c))) for b, c in {c.block: c for c in candidates}.items()}
        priors = [checksum(probing.log_priors([c], at(c))) for c in candidates]
    likelihoods = [by_block[c.block] for c in candidates]
    return {"model or data set": likelihoods[:1], "grid": likelihoods + priors}
