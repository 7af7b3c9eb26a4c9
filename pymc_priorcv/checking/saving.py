"""A check as one netCDF file."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import xarray as xr

from pymc_priorcv.output.storage import (
    CHECK_FORMAT,
    VERSIONS,
    Saved,
    read,
    read_group,
    reading,
    stamped,
    unstamp,
    with_no_claims,
    write_groups,
)

from .record import Record


def write_check(path: Path, record: Record, sweeps: Sequence[Saved]) -> None:
    """Write a check to one netCDF file, with the record at the root and each sweep as a group like a saved result."""
    root = record.as_dataset().assign_attrs(format=CHECK_FORMAT, format_version=VERSIONS[CHECK_FORMAT])
    groups = {f"sweep_{number}": stamped(*sweep) for number, sweep in enumerate(sweeps)}
    write_groups(path, {"/": root, "overall": stamped(record.overall, [])} | groups)


def read_check(path: str | os.PathLike) -> tuple[Record, list[Saved]]:
    """Read a saved check, and return its record and the sweep of each finding."""
    path = Path(path).expanduser()
    root = read_group(path, "/")
    unstamp(path, root, CHECK_FORMAT)
    overall, _ = read(path, "overall")
    with reading(path):
        record = Record.of_dataset(root if "threshold" in root else _from_version_1(root), overall)
    return record, [read(path, f"sweep_{number}") for number in range(len(record.findings))]


def _from_version_1(data: xr.Dataset) -> xr.Dataset:
    """Add what a check of version 1 lacks. It has no evidence, so every scenario that it shows counts."""
    data = with_no_claims(data)
    unknown = xr.full_like(data["step"], np.nan)
    marks = np.array(["×" if name.endswith("×") else "" for name in data["scenario"].values], dtype=object)
    data = data.assign(log_bayes_factor=unknown, log_bayes_factor_mcse=unknown, conflict=unknown, counts=data["shown"])
    data = data.assign(
        mark=("scenario", marks), implied=xr.full_like(data["estimate"][0], np.nan).drop_vars("scenario")
    )
    return data.assign_attrs(not_weakened="", fault_of_fit="", methods="", from_a_fit=0, is_complete=1)
