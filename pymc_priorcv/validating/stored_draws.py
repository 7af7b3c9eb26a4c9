"""Draws under a user's names and labels, in a form that netCDF can hold."""

import contextlib
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import xarray as xr


def with_plain_names(draws: xr.Dataset) -> xr.Dataset:
    """Variables and dimensions are numbered, since a name may have a slash. Dates become numbers, and other labels that
    are no numbers become text. Attributes keep the names and the dates' types."""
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
    """The name or the offset of their time zone, or UTC for one that has neither."""
    try:
        return pa.array(dates).type.tz
    except (pa.ArrowException, TypeError, ValueError):
        return "UTC"


def with_own_names(plain: xr.Dataset) -> xr.Dataset:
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
    """A copy of so many of some saved draws."""
    chains, length = saved.sizes["chain"], saved.sizes["draw"]
    if count > chains * length:
        raise ValueError(f"This file has {chains * length:,} draws of each prediction. Pass draws={chains * length}.")
    if count % chains == 0:
        return saved.isel(draw=slice(count // chains)).copy(deep=True)
    in_one_chain = xr.concat([saved.isel(chain=[chain]).assign_coords(chain=[0]) for chain in range(chains)], "draw")
    return in_one_chain.isel(draw=slice(count)).assign_coords(draw=np.arange(count))
