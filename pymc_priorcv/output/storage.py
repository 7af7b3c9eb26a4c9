"""Write and read netCDF files, and the dataset of a sweep, which every result's file holds."""

import contextlib
import io
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import h5netcdf
import numpy as np
import xarray as xr

from pymc_priorcv.core import files
from pymc_priorcv.core.criteria import CRITERIA

from .view import View

FORMAT, CHECK_FORMAT, VALIDATION_FORMAT = "pymc_priorcv result", "pymc_priorcv check", "pymc_priorcv validation"
STUDY_FORMAT, COMPARISON_FORMAT = "pymc_priorcv study", "pymc_priorcv comparison"
BAYES_FACTOR_FORMAT = "pymc_priorcv Bayes factor"
#: Each version adds variables and attributes, which readers take as optional.
VERSIONS = {
    FORMAT: 4,
    CHECK_FORMAT: 2,
    VALIDATION_FORMAT: 2,
    STUDY_FORMAT: 1,
    COMPARISON_FORMAT: 1,
    BAYES_FACTOR_FORMAT: 1,
}

#: A sweep's dataset and notes.
Saved = tuple[xr.Dataset, Sequence[str]]


def write(path: str | os.PathLike, data: xr.Dataset, notes: Sequence[str]) -> None:
    """Save a result's dataset and notes. An interrupted call leaves any earlier file as it was."""
    write_groups(files.writable(path), {"/": stamped(data, notes)})


def stamped(data: xr.Dataset, notes: Sequence[str]) -> xr.Dataset:
    """Return a sweep's dataset with the file format, its version and the notes added as attributes."""
    return data.assign_attrs(format=FORMAT, format_version=VERSIONS[FORMAT], notes=json.dumps(list(notes)))


def write_groups(path: Path, groups: Mapping[str, xr.Dataset]) -> None:
    """Write some datasets as the groups of one netCDF file, with checksums on the numbers.

    The file is built in memory first, since HDF5 does not survive a write that fails.
    """
    buffer = io.BytesIO()
    with h5netcdf.File(buffer, "w") as file:
        for group, data in groups.items():
            # The checksums turn a damaged file into an error, where it would give wrong numbers.
            numeric = [
                name
                for name, variable in data.items()
                if variable.dtype.kind in "fi" and variable.size and variable.ndim
            ]
            checksums = {name: {"fletcher32": True} for name in numeric}
            store = xr.backends.H5NetCDFStore(file if group == "/" else file.create_group(group), mode="a")
            data.drop_encoding().dump_to_store(store, encoding=checksums)
    files.write(path, buffer.getvalue())


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Check that a file exists, and report any failure to read it inside this context as damage to the file."""
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}.")
    try:
        yield
    except (OSError, ValueError, KeyError, RuntimeError, TypeError) as error:
        raise ValueError(f"{path} is truncated, damaged, or not a netCDF file. Save the result again.") from error


def read_group(path: Path, group: str) -> xr.Dataset:
    # Given a path, xarray may reuse an open handle, and so read a file that has since been replaced.
    with reading(path), path.open("rb") as file:
        return xr.load_dataset(file, group=group, engine="h5netcdf", decode_times=False, decode_timedelta=False)


def unstamp(path: Path, data: xr.Dataset, expected: str) -> None:
    """Remove the format and version from a dataset's attributes, and raise unless this release can read them."""
    if data.attrs.pop("format", None) != expected:
        raise ValueError(f"{path} is a netCDF file, but not one written by a save method of pymc_priorcv.")
    version = data.attrs.pop("format_version", None)
    if version not in range(1, VERSIONS[expected] + 1):
        raise ValueError(
            f"{path} has format version {version}, and this release reads up to version {VERSIONS[expected]}. "
            "Upgrade pymc_priorcv."
        )


def format_of(path: str | os.PathLike) -> str | None:
    return read_group(Path(path).expanduser(), "/").attrs.get("format")


def read(path: str | os.PathLike, group: str = "/") -> tuple[xr.Dataset, list[str]]:
    """Read the dataset and notes of a saved result, and convert those of an older version to the present layout."""
    path = Path(path).expanduser()
    data = read_group(path, group)
    unstamp(path, data, FORMAT)
    _check_criteria(path, data)
    with reading(path):
        View(data)  # Raises if a variable or an attribute that every result has is missing.
        notes = json.loads(data.attrs.pop("notes"))
        if "estimate" in data and "null" not in data:
            data = _with_null_of_zero(data)
        if "estimate" in data and "threshold" not in data:
            data = with_no_claims(data)
        if "generalization" in data["criterion"] and "tested" not in data.attrs:
            return _over_test_points(data, notes)
        return data, notes


def _with_null_of_zero(data: xr.Dataset) -> xr.Dataset:
    """Add what a file of version 2 lacks: a ``null`` of zero, and ``p_above`` as a copy of ``p_positive``."""
    statistics = list(data["statistic"].values)
    data = data.sel(statistic=[*statistics, "p_positive"]).assign_coords(statistic=[*statistics, "p_above"])
    return data.assign(null=("quantity", np.zeros(data.sizes["quantity"])))


def with_no_claims(data: xr.Dataset) -> xr.Dataset:
    """Add what the estimates of a sweep of version 3 or a check of version 1 lack: 95% intervals, and no claims."""
    data = data.reindex(statistic=[*data["statistic"].values, "p_mcse"])
    return data.assign(threshold=("quantity", np.full(data.sizes["quantity"], np.nan)), ci_prob=0.95)


def _check_criteria(path: Path, data: xr.Dataset) -> None:
    """Raise if the file names a criterion that is not registered.

    A file has only the names of its criteria, and the verdict needs their properties.
    """
    for name in data.indexes.get("criterion", ()):
        if name not in CRITERIA:
            raise ValueError(
                f"{path} has the criterion {name!r}, which is not registered here. Import the module that "
                "registers it, or upgrade pymc_priorcv."
            )


def _over_test_points(data: xr.Dataset, notes: list[str]) -> tuple[xr.Dataset, list[str]]:
    """Rescale the generalization loss of an older file from the size of the training set to that of the test set.

    Such a file lacks the attribute ``tested``. If the size of its test set cannot be told, the loss gets no differences
    in nats, and a note says so.
    """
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
