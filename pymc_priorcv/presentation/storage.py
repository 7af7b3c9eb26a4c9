"""A result as one netCDF file."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import xarray as xr

from ..criteria import CRITERIA
from ..files import atomic
from .view import View

FORMAT = "pymc_priorcv result"
#: Each version adds variables and attributes, which readers take as optional.
FORMAT_VERSION = 2


def write(path: str | os.PathLike, data: xr.Dataset, notes: Sequence[str]) -> None:
    """Save a result's dataset and notes. An interrupted call leaves any earlier file as it was."""
    path = Path(path).expanduser()
    if path.is_dir() or not path.parent.is_dir():
        raise ValueError(f"Cannot save to {path}: name a file in a folder that exists.")
    stored = data.assign_attrs(format=FORMAT, format_version=FORMAT_VERSION, notes=json.dumps(list(notes)))
    # The checksums turn a damaged file into an error, where it would give wrong numbers.
    numeric = [name for name, variable in data.items() if variable.dtype.kind in "fi" and variable.size]
    checksums = {name: {"fletcher32": True} for name in numeric}
    with atomic(path) as scratch:
        stored.drop_encoding().to_netcdf(scratch, engine="h5netcdf", encoding=checksums)


def read(path: str | os.PathLike) -> tuple[xr.Dataset, list[str]]:
    """The dataset and the notes of a file of any format so far, in the present layout."""
    path = Path(path).expanduser()
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}.")
    damaged = f"{path} is truncated, damaged, or not a netCDF file. Save the result again."
    try:
        data = xr.load_dataset(path, engine="h5netcdf", decode_times=False, decode_timedelta=False)
    except (OSError, ValueError, KeyError, RuntimeError) as error:
        raise ValueError(damaged) from error
    if data.attrs.pop("format", None) != FORMAT:
        raise ValueError(f"{path} is a netCDF file, but not one written by PriorSelection.save.")
    version = data.attrs.pop("format_version", None)
    if version not in range(1, FORMAT_VERSION + 1):
        raise ValueError(
            f"{path} has format version {version}, and this release reads up to version {FORMAT_VERSION}. "
            "Upgrade pymc_priorcv."
        )
    _check_criteria(path, data)
    try:
        View(data)  # Raises if a variable or an attribute that every result has is missing.
        notes = json.loads(data.attrs.pop("notes"))
        if "generalization" in data["criterion"] and "tested" not in data.attrs:
            return _over_test_points(data, notes)
        return data, notes
    except (KeyError, ValueError) as error:
        raise ValueError(damaged) from error


def _check_criteria(path: Path, data: xr.Dataset) -> None:
    """A file has only the names of its criteria, and the verdict needs their properties."""
    for name in data.indexes.get("criterion", ()):
        if name not in CRITERIA:
            raise ValueError(
                f"{path} has the criterion {name!r}, which is not registered here. Import the module that "
                "registers it, or upgrade pymc_priorcv."
            )


def _over_test_points(data: xr.Dataset, notes: list[str]) -> tuple[xr.Dataset, list[str]]:
    """A file without ``tested`` has the generalization loss scaled to the training set. Undo that."""
    column = {"criterion": "generalization"}
    if data.attrs["criterion"] != "generalization" or "pointwise" not in data:
        data["nats_per_score"].loc[column] = np.nan
        unknown = "This file does not record the size of the test set, so generalization has no differences in nats."
        return data.assign_attrs(tested=0), [*notes, unknown]
    tested = data.sizes["unit"]
    factor = tested / data["nats_per_score"].sel(column).item()
    data["nats_per_score"].loc[column] = tested
    totals = {name: factor * data[name] for name in ("elpd_diff", "dse", "mcse", "pointwise")}
    return data.assign(totals).assign_attrs(tested=tested), notes
