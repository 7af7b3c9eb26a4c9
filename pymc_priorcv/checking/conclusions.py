"""Compute how each quantity depends on the priors, from a check's dataset of scenarios.

A *step* is the power of two by which a prior's scale is multiplied. An interval's *clearance* is its distance from the
null value in posterior sds, and is negative if it covers that value. A *tipping point* is a scale at which the
clearance changes sign.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum

import numpy as np
import pandas as pd
import xarray as xr

from pymc_priorcv.core import policy
from pymc_priorcv.output.estimates import COLUMNS, Moves

#: The scenarios that every check has. They are its first two.
CURRENT, WEAK = "current", "all weak"
#: The text of ``problem`` for a scenario that has not been scored.
PENDING = "it was not computed"

_FURTHEST = np.log2(policy.TIPPING_FACTOR)
#: Steps that differ by less than this are the same.
_ROUNDING = 1e-9
#: The variance of a quantity that only the priors fix grows as the square of their scales. Half of that is taken as
#: a sign of it, on both sides of the median.
_ALL_PRIOR = 1 - 2 / policy.WEAK**2


class Role(Enum):
    """The kind of a scenario: the current prior, all priors weak, one that the user asked for, or a variation."""

    CURRENT = "current"
    WEAK = "weak"
    ASKED = "asked"
    #: One variable has another family or bound.
    OTHER = "other"
    #: One prior has another scale.
    SCALE = "scale"


def rows_with(data: xr.Dataset, *roles: Role) -> np.ndarray:
    """Return the row numbers of the scenarios that have any of these roles."""
    return np.flatnonzero(np.isin(data["role"], [role.value for role in roles]))


def estimates(data: xr.Dataset) -> pd.DataFrame:
    """Return the data frame of ``PriorCheck.estimates``, with a row for each scenario and quantity."""
    values = data["estimate"].sel(statistic=COLUMNS).to_numpy().reshape(-1, len(COLUMNS))
    labels = {name: list(map(str, data[name].values)) for name in ("scenario", "quantity")}
    return pd.DataFrame(values, pd.MultiIndex.from_product(labels.values(), names=labels), COLUMNS).reset_index()


def table(data: xr.Dataset) -> pd.DataFrame:
    """Return the data frame of ``PriorCheck.conclusions``, with a row for each quantity."""
    current, share, points = data["estimate"].sel(scenario=CURRENT), prior_share(data), Tipping.of(data)
    with np.errstate(divide="ignore"):
        worth = data.attrs["units"] * share / (1 - share)
    columns = {name: current.sel(statistic=name).to_numpy() for name in ("mean", "lower", "upper")}
    columns |= {"prior_share": share, "worth": worth, "tipping_key": points.key.tolist(), "tipping_value": points.value}
    columns["searched"] = np.round(2**points.searched, 6)
    return pd.DataFrame(columns, pd.Index(list(map(str, data["quantity"].values)), name="quantity"))


def prior_share(data: xr.Dataset) -> np.ndarray:
    """Return the share of each quantity's posterior precision that comes from the priors, as (quantities,).

    It is 1 - (variance now) / (variance with every prior weak). Interval widths replace sds that are withheld. It is
    exactly 1 for a quantity that only the priors determine.
    """
    sd = data["estimate"].sel(statistic="sd").to_numpy()[:2]
    now, weak = np.where(np.isnan(sd).any(axis=0), Moves.of(data, np.arange(2), 0).width, sd)
    with np.errstate(all="ignore"):
        share = np.where(now == weak, 0, 1 - np.square(now / weak))
        # A long tail alone, as of an odds ratio, can raise the variance as much.
        median, lower, upper = data["estimate"].sel(statistic=["median", "lower", "upper"]).to_numpy()[:2].T
        sides = np.array([median - lower, upper - median])
        by_sides = 1 - np.square(sides[..., 0] / sides[..., 1]).max(axis=0)
    return np.where((share > _ALL_PRIOR) & (by_sides > _ALL_PRIOR), 1, share)


def along(data: xr.Dataset, key: str, direction: int) -> np.ndarray:
    """Return the current prior's row, then the rows that narrow (-1) or widen (1) one scale, nearest first.

    The list ends before the first gap of more than one doubling.
    """
    distance = direction * data["step"].to_numpy()
    rows = np.flatnonzero((data["key"].to_numpy() == key) & (distance > 0) & (distance < _FURTHEST + _ROUNDING))
    rows = rows[np.argsort(distance[rows])]
    unbroken = np.logical_and.accumulate(np.diff(distance[rows], prepend=0) < 1 + _ROUNDING)
    return np.append(0, rows[unbroken])


@dataclass(frozen=True)
class Tipping:
    """For each quantity: the nearest scale of one prior at which its interval starts or stops covering its null value.

    Attributes
    ----------
    key, value
        Empty and NaN where none was found.
    step, near, far
        The power of two by which the scale is multiplied there, and those of the scored scales on either side.
    searched
        The power of two up to which every scale was followed, both ways.
    """

    key: np.ndarray
    value: np.ndarray
    step: np.ndarray
    near: np.ndarray
    far: np.ndarray
    searched: np.ndarray

    @classmethod
    def of(cls, data: xr.Dataset, keys: Sequence[str] | None = None) -> "Tipping":
        """Find each quantity's nearest tipping point along these keys, or by default along all that were varied.

        Between two scored scales, the interval's clearance of the null value is taken as linear in the log scale.
        """
        count, can_tip = data.sizes["quantity"], data["can_tip"].to_numpy()
        unknown = {name: np.full(count, np.nan) for name in ("value", "step", "near", "far")}
        found = cls(key=np.full(count, "", dtype=object), searched=np.full(count, _FURTHEST), **unknown)
        for key, rows, clearance in _lines(data, keys):
            steps, values = np.append(0, data["step"][rows[1:]]), data["value"].to_numpy()[rows]
            judged = np.isfinite(clearance)
            found.searched[can_tip] = np.minimum(found.searched, (np.abs(steps)[:, None] * judged).max(axis=0))[can_tip]
            tipped = judged & ((clearance > 0) != (clearance[0] > 0))
            for quantity in np.flatnonzero(tipped.any(axis=0)):
                far = tipped[:, quantity].argmax()
                before, after = clearance[far - 1 : far + 1, quantity]
                step = steps[far - 1] + before / (before - after) * (steps[far] - steps[far - 1])
                if not abs(step) >= abs(found.step[quantity]):
                    present = float(data["present"][rows[far]])
                    found.key[quantity], found.step[quantity] = key, step
                    found.value[quantity] = present * (values[far] / present) ** (step / steps[far])
                    found.near[quantity], found.far[quantity] = steps[far - 1 : far + 1]
        return found


def varied_keys(data: xr.Dataset) -> list[str]:
    return [str(key) for key in dict.fromkeys(data["key"].values) if key]


def is_multiple(data: xr.Dataset, key: str) -> bool:
    """Whether a key holds an array, so that its values are given as multiples of that."""
    return str(data["scenario"][data["key"] == key][0].item()).endswith("×")


def _lines(data: xr.Dataset, keys: Sequence[str] | None) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Yield (key, rows, clearance) for each key, first as its scale narrows and then as it widens.

    The clearance is (rows, quantities), and is NaN from the first withheld interval on.
    """
    clearance = Moves.of(data, np.arange(data.sizes["scenario"]), 0).clearance
    for key in varied_keys(data) if keys is None else keys:
        for direction in (-1, 1):
            rows = along(data, key, direction)
            yield key, rows, np.where(np.logical_and.accumulate(np.isfinite(clearance[rows])), clearance[rows], np.nan)


def lines_to_follow(data: xr.Dataset, keys: Sequence[str], beyond: float) -> list[tuple[str, int]]:
    """Return the (key, direction) pairs along which the search for tipping points should go further out.

    They have an interval at the step ``beyond`` or further, for some quantity with no tipping point up to that step.
    """
    is_open = data["can_tip"].to_numpy() & ~(np.abs(Tipping.of(data).step) <= beyond)
    lines = []
    for (key, rows, clearance), direction in zip(_lines(data, keys), (-1, 1) * len(keys)):
        far_enough = np.abs(np.append(0, data["step"][rows[1:]])) >= beyond
        if (np.isfinite(clearance[far_enough]) & is_open).any():
            lines.append((key, direction))
    return lines


def brackets(data: xr.Dataset) -> list[tuple[str, float, float]]:
    """Return (key, near step, far step) for each pair of scales with a tipping point between them.

    The pairs that hold the tipping points of the most quantities come first.
    """
    found = Tipping.of(data)
    counts = Counter(bracket for bracket in zip(found.key, found.near, found.far) if bracket[0])
    return [bracket for bracket, _ in counts.most_common()]


def by_stake(data: xr.Dataset) -> np.ndarray:
    """Return the quantities' numbers, ordered from the one that the priors move most.

    The measure is the largest move of an end of its interval, in sds, under any scenario that a reader is shown.
    """
    moves = Moves.of(data, shown_rows(data), 0)
    ends = np.fmax(np.abs(moves.lower - moves.lower[0]), np.abs(moves.upper - moves.upper[0])) / moves.spread
    return np.argsort(-np.nan_to_num(ends).max(axis=0), kind="stable")


def shown_rows(data: xr.Dataset) -> np.ndarray:
    """Return the rows of the scenarios that a reader is shown.

    Those are all but the scales that were scored only for a gain or a tipping point.
    """
    return np.flatnonzero(data["shown"])
