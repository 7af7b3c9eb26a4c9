"""A check as one netCDF file."""

import os
from collections.abc import Sequence
from pathlib import Path

from pymc_priorcv.output.storage import (
    CHECK_FORMAT,
    VERSIONS,
    Saved,
    read,
    read_group,
    reading,
    stamped,
    unstamp,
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
        record = Record.of_dataset(root, overall)
    return record, [read(path, f"sweep_{number}") for number in range(len(record.findings))]
