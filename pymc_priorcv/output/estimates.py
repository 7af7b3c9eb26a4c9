"""How the quantities move between priors."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import ndtri

from pymc_priorcv.core.grid import number_label
from pymc_priorcv.core.policy import INTERVAL, SLIGHT_MOVE

from .view import View

COLUMNS = ["mean", "sd", "lower", "upper", "p_positive", "mcse", "p_above"]

#: A spread below this share of a value is rounding.
_ROUNDING = 1e-9
#: The least spread, so that a quantity that is always zero moves by 0 sd and not by 0 / 0.
_LEAST_SPREAD = 1e-300
#: A move counts only beyond this many Monte Carlo errors of a mean. An interval's end is noisier, and needs more.
_ERRORS_OF_CENTRE, _ERRORS_OF_END = 2, 4
#: The most significant digits with which two values are told apart.
_MOST_DIGITS = 6


def table(view: View) -> pd.DataFrame:
    """Return the data frame of ``PriorSelection.estimates``, with a row for each candidate and quantity."""
    if "estimate" not in view.data:
        raise ValueError(
            "This result has no estimates: it has no posterior, is too large to have them unasked, or is from a "
            "file of format 1. Run the sweep with quantities=."
        )
    values = view.data["estimate"].sel(statistic=COLUMNS).to_numpy()
    index = pd.MultiIndex.from_product(
        [range(len(values)), view.data["quantity"].values], names=["candidate", "quantity"]
    )
    frame = pd.DataFrame(values.reshape(-1, len(COLUMNS)), index, COLUMNS).reset_index()
    # The current prior gets rows of its own only if the grid lacks it.
    if view.priors[-1] in view.priors[: view.count]:
        return frame[frame["candidate"] < view.count]
    return frame


@dataclass(frozen=True)
class Moves:
    """The quantities under some priors, measured in posterior standard deviations under a reference prior.

    Where a quantity's mean or sd is withheld, its median and its interval's width stand in.
    """

    #: (quantities,)
    labels: np.ndarray
    #: (quantities,): the value that means no effect.
    null: np.ndarray
    #: (rows, quantities): the mean or median, and the ends of the interval.
    centre: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    #: (rows, quantities): the sd of a normal whose interval is as wide.
    width: np.ndarray
    #: (quantities,): the sd under the reference prior, which is the unit of a move.
    spread: np.ndarray
    #: (quantities,): the error of a difference between two rows' centres, in sds, were they independent.
    noise: np.ndarray

    @classmethod
    def of(cls, data: xr.Dataset, rows: np.ndarray, reference: int) -> "Moves":
        """Collect the estimates in these ``rows`` of a dataset, with the ``reference`` row's sds as the unit.

        Any dataset with an ``estimate`` for each of some priors will do.
        """

        def statistic(name: str) -> np.ndarray:
            return data["estimate"].sel(statistic=name).to_numpy()

        mean, median, sd = statistic("mean"), statistic("median"), statistic("sd")
        lower, upper = statistic("lower"), statistic("upper")
        width = (upper - lower) / (2 * ndtri((1 + INTERVAL) / 2))
        spread = _unit_of_moves(np.where(np.isnan(sd), width, sd), median, rows, reference)

        # A statistic stands in under all of the priors or under none, so that like is compared with like.
        lacks_mean = (np.isnan(mean) & ~np.isnan(median))[[*rows, reference]].any(axis=0)
        lacks_interval = np.isnan(width[rows]).any(axis=0)
        return cls(
            labels=data["quantity"].to_numpy(),
            null=data["null"].to_numpy(),
            centre=np.where(lacks_mean, median, mean)[rows],
            lower=lower[rows],
            upper=upper[rows],
            width=np.where(lacks_interval, sd, width)[rows],
            spread=spread,
            noise=_error_of_difference(statistic("mcse")[rows] / spread),
        )

    @property
    def size(self) -> np.ndarray:
        """How far each quantity moves: the range of its centres over the priors, in sds, as (quantities,)."""
        return value_range(self.centre) / self.spread

    @property
    def widening(self) -> np.ndarray:
        """Each quantity's widest interval over its narrowest, or 1 where that is undefined, as (quantities,)."""
        with np.errstate(all="ignore"):
            log_ratio = value_range(np.log(self.width))
            return np.exp(np.nan_to_num(log_ratio, posinf=0))

    @property
    def clearance(self) -> np.ndarray:
        """Each interval's distance from the null value in sds, negative if it covers it, as (rows, quantities)."""
        return np.maximum(self.lower - self.null, self.null - self.upper) / self.spread

    def null_label(self, quantity: int) -> str:
        return number_label(self.null[quantity]) if self.null[quantity] else "zero"

    @property
    def changes_sign(self) -> np.ndarray:
        """Whether each quantity's centre is above the null value under some priors and below it under others.

        A move that is slight, or within the Monte Carlo error, does not count. The shape is (quantities,).
        """
        both_signs = (self.centre > self.null).any(axis=0) & (self.centre < self.null).any(axis=0)
        return both_signs & (self.size > SLIGHT_MOVE + _ERRORS_OF_CENTRE * self.noise)

    @property
    def changes_cover(self) -> np.ndarray:
        """Whether each quantity's interval covers the null value under some priors and not under others.

        A move that is slight, or within the Monte Carlo error, does not count. The shape is (quantities,).
        """
        covers, excludes = self.clearance <= 0, self.clearance > 0
        move_of_ends = np.fmax(value_range(self.lower), value_range(self.upper)) / self.spread
        return covers.any(axis=0) & excludes.any(axis=0) & (move_of_ends > SLIGHT_MOVE + _ERRORS_OF_END * self.noise)

    def span(self, quantity: int) -> str:
        """The least and the greatest centre in words, with one digit more than it takes to tell them apart."""
        low, high = np.nanmin(self.centre[:, quantity]), np.nanmax(self.centre[:, quantity])
        digits = 2
        while digits < _MOST_DIGITS and number_label(low, digits - 1) == number_label(high, digits - 1):
            digits += 1
        return f"from {number_label(low, digits)} to {number_label(high, digits)}"


def value_range(values: np.ndarray) -> np.ndarray:
    """The greatest minus the least of each column, ignoring NaN. Unlike ``np.nanmax``, it never warns."""
    return np.fmax.reduce(values, axis=0) - np.fmin.reduce(values, axis=0)


def _unit_of_moves(sd: np.ndarray, median: np.ndarray, rows: np.ndarray, reference: int) -> np.ndarray:
    """Return the sd in which each quantity's moves are measured, as (quantities,).

    It is the reference prior's sd, or the largest among the rows where the reference holds the quantity constant.
    """
    constant = sd[reference] <= _ROUNDING * np.abs(median[reference])
    unit = np.where(constant, np.fmax.reduce(sd[rows], axis=0), sd[reference])
    magnitude = np.fmax.reduce(np.abs(median[[*rows, reference]]), axis=0)
    return np.maximum(unit, _ROUNDING * magnitude + _LEAST_SPREAD)


def _error_of_difference(errors: np.ndarray) -> np.ndarray:
    """Return the largest error of a difference between two independent rows, as (quantities,).

    It is the root of the sum of the squares of the two largest of the (rows, quantities) errors.
    """
    # A median has no mcse of its own, and is about as noisy as the other means.
    errors = np.where(np.isnan(errors), np.nanmax(errors, initial=0), errors)
    two_largest = np.sort(errors, axis=0)[-2:]
    return np.linalg.norm(two_largest, axis=0)
