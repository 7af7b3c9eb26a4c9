"""A validation as one netCDF file, with its draws under the user's names and labels."""

import contextlib
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import xarray as xr

from pymc_priorcv.output.storage import (
    VALIDATION_FORMAT,
    VERSIONS,
    read,
    read_group,
    reading,
    stamped,
    unstamp,
    write_groups,
)


def write_validation(path: Path, data: xr.Dataset, notes: Sequence[str], parts: Mapping[str, xr.Dataset]) -> None:
    write_groups(path, groups_of(data, notes, parts))


def groups_of(
    data: xr.Dataset, notes: Sequence[str], parts: Mapping[str, xr.Dataset], root: str = ""
) -> dict[str, xr.Dataset]:
    """Lay a validation out as netCDF groups under ``root``: ``units`` like a saved result, and one for each part."""
    attrs = {
        "format": VALIDATION_FORMAT,
        "format_version": VERSIONS[VALIDATION_FORMAT],
        "parts": json.dumps(list(parts)),
    }
    groups = {name: _with_plain_names(part) if name == "predictions" else part for name, part in parts.items()}
    groups = {"units": stamped(data, notes)} | groups
    return {root or "/": xr.Dataset(attrs=attrs)} | {f"{root}/{name}": own for name, own in groups.items()}


def read_validation(path: str | os.PathLike, root: str = "") -> tuple[xr.Dataset, list[str], dict[str, xr.Dataset]]:
    """Read a saved validation, and return its dataset of units, its notes and its parts by name."""
    path = Path(path).expanduser()
    head = read_group(path, root or "/")
    unstamp(path, head, VALIDATION_FORMAT)
    with reading(path):
        parts = {name: read_group(path, f"{root}/{name}") for name in json.loads(head.attrs["parts"])}
        if "predictions" in parts:
            parts["predictions"] = _with_own_names(parts["predictions"])
        if "tests" in parts and "obstacle" not in parts["tests"]:
            parts["tests"] = _with_obstacles(parts["tests"])
    data, notes = read(path, f"{root}/units")
    if "design" not in parts:
        parts["design"] = _design_of_version_1(data, parts["tests"])
    if "estimates" not in parts and "influence" in parts:
        parts["estimates"] = parts["influence"][["whole"]]
    return data, notes, parts


def _design_of_version_1(data: xr.Dataset, tests: xr.Dataset) -> xr.Dataset:
    """Describe the tested values of a file of version 1, with each unit as one observation.

    A variable whose predictions are all whole numbers is taken to have masses.
    """
    cells = tests.to_dataframe().drop_duplicates(["variable", "place"])
    is_whole = (cells[["lower", "upper"]] % 1 == 0).all(axis=1).groupby(cells["variable"]).transform("all")
    numbers = np.arange(data.sizes["unit"])
    by_unit = {"label": data["unit"].to_numpy().astype(object), "unit_number": numbers, "row": numbers}
    by_value = {"value": cells["observed"], "is_mass": np.where(is_whole, 1, np.nan), "of": cells["unit"]}
    variables = {name: ("observation", own) for name, own in by_unit.items()}
    return xr.Dataset(
        variables | {name: ("entry", np.asarray(own)) for name, own in by_value.items()}, attrs={"rows": len(numbers)}
    )


def _with_obstacles(tests: xr.Dataset) -> xr.Dataset:
    """Add to the ``tests`` of a file of version 1 the variables that describe each value, which it lacks.

    That version took a predictive mean not to exist if its Monte Carlo error rivals the CRPS.
    """
    is_false = xr.zeros_like(tests["nominal"])
    has_no_mean = tests["sd"] ** 2 / tests.attrs["draws"] > 0.05 * tests["crps"] ** 2
    is_undrawn = tests["variable"].isin(tests["variable"][tests["mean"].isnull()])
    obstacle = xr.where(is_undrawn, "some of its predictions could not be drawn", "")
    obstacle = xr.where(tests["nominal"], "its values are categories", obstacle)
    tail = xr.where(has_no_mean, np.inf, 0)
    return tests.assign(obstacle=obstacle, tail=tail, censored=is_false.astype(int), certain=is_false, angle=is_false)


def _with_plain_names(draws: xr.Dataset) -> xr.Dataset:
    """Return the draws with names and labels that netCDF can store.

    Variables and dimensions are numbered, since a name may have a slash. Dates become numbers, and other labels that
    are not numbers become text. Attributes keep the names and the dates' types.
    """
    names = {name: f"name_{number}" for number, name in enumerate([*draws.data_vars, *draws.dims])}
    plain, dates = draws.rename(names), {}
    for dim, labels in plain.indexes.items():
        if isinstance(labels, pd.DatetimeIndex):
            dates[dim] = [labels.unit, labels.tz and _zone_name(labels)]
            plain = plain.assign_coords({dim: labels.asi8})
        elif labels.dtype.kind not in "iufb":
            plain = plain.assign_coords({dim: np.array(list(map(str, labels)), dtype=object)})
    return plain.assign_attrs(names=json.dumps(list(names)), dates=json.dumps(dates))


def _zone_name(dates: pd.DatetimeIndex) -> str:
    """Return the name or the offset of these dates' time zone, or "UTC" for one that has neither."""
    try:
        return pa.array(dates).type.tz
    except (pa.ArrowException, TypeError, ValueError):
        return "UTC"


def _with_own_names(plain: xr.Dataset) -> xr.Dataset:
    """Restore the names and the dates that :func:`_with_plain_names` replaced."""
    names = json.loads(plain.attrs.pop("names"))
    for dim, (unit, zone) in json.loads(plain.attrs.pop("dates")).items():
        dates = pd.DatetimeIndex(plain[dim].to_numpy().astype(f"datetime64[{unit}]"))
        if zone:
            dates = dates.tz_localize("UTC")
            with contextlib.suppress(KeyError, ValueError):  # A zone that is not known here leaves them in UTC.
                dates = dates.tz_convert(zone)
        plain = plain.assign_coords({dim: dates})
    return plain.rename({f"name_{number}": name for number, name in enumerate(names)})


def first_draws(saved: xr.Dataset, count: int) -> xr.Dataset:
    """Return a copy of ``count`` of the saved draws: the first of each chain, or in one chain if they do not divide."""
    chains, length = saved.sizes["chain"], saved.sizes["draw"]
    if count > chains * length:
        raise ValueError(f"This file has {chains * length:,} draws of each prediction. Pass draws={chains * length}.")
    if count % chains == 0:
        return saved.isel(draw=slice(count // chains)).copy(deep=True)
    in_one_chain = xr.concat([saved.isel(chain=[chain]).assign_coords(chain=[0]) for chain in range(chains)], "draw")
    return in_one_chain.isel(draw=slice(count)).assign_coords(draw=np.arange(count))
