"""A result as one netCDF file."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

import xarray as xr

from ..files import atomic
from .view import View

FORMAT = "pymc_priorcv result"
FORMAT_VERSION = 1


def write(path: str | os.PathLike, data: xr.Dataset, notes: Sequence[str]) -> None:
    path = Path(path)
    if path.is_dir() or not path.parent.is_dir():
        raise ValueError(f"Cannot save to {path}: name a file in a folder that exists.")
    stored = data.assign_attrs(format=FORMAT, format_version=FORMAT_VERSION, notes=json.dumps(list(notes)))
    # The checksums turn a damaged file into an error, where it would give wrong numbers.
    checked = {name: {"fletcher32": True} for name, x in data.items() if x.dtype.kind in "fi" and x.size}
    with atomic(path) as scratch:
        stored.drop_encoding().to_netcdf(scratch, engine="h5netcdf", encoding=checked)


def read(path: str | os.PathLike) -> tuple[xr.Dataset, list[str]]:
    if not Path(path).is_file():
        raise FileNotFoundError(f"There is no file {path}.")
    damaged = f"{path} is truncated, damaged, or not a netCDF file. Save the result again."
    try:
        data = xr.load_dataset(path, engine="h5netcdf", decode_times=False, decode_timedelta=False)
    except (OSError, ValueError, KeyError, RuntimeError) as error:
        raise ValueError(damaged) from error
    if data.attrs.pop("format", None) != FORMAT:
        raise ValueError(f"{path} is a netCDF file, but not one written by PriorSelection.save.")
    version = data.attrs.pop("format_version", None)
    if version != FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version}, and this release reads version {FORMAT_VERSION}. "
            "Upgrade pymc_priorcv."
        )
    try:
        View(data)
        return data, json.loads(data.attrs.pop("notes"))
    except (KeyError, ValueError) as error:
        raise ValueError(damaged) from error
