"""How the quantities move between priors."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import ndtri
from scipy.stats import norm

from pymc_priorcv.core.grid import number_label
from pymc_priorcv.core.policy import DECISIVE, NARROW_MARGIN, SLIGHT_MOVE

from .view import View

COLUMNS = ["mean", "sd", "lower", "upper", "p_positive", "mcse", "p_above"]

#: A spread below this share of a value is rounding.
_ROUNDING = 1e-9
#: The least spread, so that a quantity that is always zero moves by 0 sd and not by 0 / 0.
_LEAST_SPREAD = 1e-300
#: A move counts only beyond this many Monte Carlo errors of a mean. An interval's end is noisier, and needs more.
_ERRORS_OF_CENTRE, _ERRORS_OF_END = 2, 4
#: A claim's probability moves in units of this, the largest sd of an indicator.
_SPREAD_OF_CLAIM = 0.5
#: A probability is kept this far from 0 and 1, where its probit is infinite.
_LEAST_PROBABILITY = 1e-6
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


def sds_in(ci_prob: float) -> float:
    """Return how many sds wide a normal's central interval of this mass is."""
    return 2 * float(ndtri((1 + ci_prob) / 2))


def interval_name(data: xr.Dataset) -> str:
    """Return a name for a dataset's intervals, such as "95% interval"."""
    return f"{100 * data['ci_prob'].item():g}% interval"


@dataclass(frozen=True)
class Moves:
    """The quantities under some priors, measured in posterior standard deviations under a reference prior.

    Where a quantity's mean or sd is withheld, its median and its interval's width stand in.

    Every conclusion has a signed *margin*, which is positive where it holds. A claim has one. Any other quantity has
    two: that its interval lies above its null value, and that it lies below.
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
    #: (quantities,): the probability that a claim needs, and NaN for the others.
    threshold: np.ndarray
    #: (rows, quantities): the error of a margin that is near zero, or NaN if the margin cannot change its sign.
    margin_errors: np.ndarray
    #: (rows, quantities): the mass above the null value.
    p_above: np.ndarray
    #: The mass of the intervals.
    ci_prob: float

    @classmethod
    def of(cls, data: xr.Dataset, rows: np.ndarray, reference: int) -> "Moves":
        """Collect the estimates in these ``rows`` of a dataset, with the ``reference`` row's sds as the unit.

        Any dataset with an ``estimate`` for each of some priors will do.
        """

        def statistic(name: str) -> np.ndarray:
            return data["estimate"].sel(statistic=name).to_numpy()

        mean, median, sd = statistic("mean"), statistic("median"), statistic("sd")
        lower, upper = statistic("lower"), statistic("upper")
        ci_prob, threshold = data["ci_prob"].item(), data["threshold"].to_numpy()
        is_claim, width = np.isfinite(threshold), (upper - lower) / sds_in(ci_prob)
        spread = _unit_of_moves(np.where(np.isnan(sd), width, sd), median, rows, reference)
        spread[is_claim] = _SPREAD_OF_CLAIM
        # A margin is the probit of a probability, less that of its threshold.
        errors = np.nan_to_num(np.where(is_claim, statistic("mcse"), statistic("p_mcse")))
        # A quantity that is always on one side of its null value may come as near to it as it likes.
        errors[~is_claim & np.isin(statistic("p_above"), (0, 1))] = np.nan
        slope = norm.pdf(ndtri(np.where(is_claim, threshold, (1 + ci_prob) / 2)))

        # A statistic stands in under all of the priors or under none, so that like is compared with like.
        lacks_mean = (np.isnan(mean) & ~np.isnan(median))[[*rows, reference]].any(axis=0)
        lacks_interval = np.isnan(width[rows]).any(axis=0)
        return cls(
            labels=data["quantity"].to_numpy(),
            null=data["null"].to_numpy(),
            centre=np.where(lacks_mean, median, mean)[rows],
            lower=lower[rows],
            upper=upper[rows],
            width=np.where(lacks_interval & ~is_claim, sd, width)[rows],
            spread=spread,
            noise=_error_of_difference(statistic("mcse")[rows] / spread),
            threshold=threshold,
            p_above=statistic("p_above")[rows],
            ci_prob=ci_prob,
            margin_errors=errors[rows] / slope,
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
    def is_claim(self) -> np.ndarray:
        return np.isfinite(self.threshold)

    @property
    def margins(self) -> np.ndarray:
        """The margin of each conclusion, as (rows, quantities, 2). It is NaN where it is not known.

        An interval's are (lower - null) / sd and (null - upper) / sd. A claim's is Φ⁻¹(probability) - Φ⁻¹(threshold),
        and is given twice.
        """
        of_intervals = np.stack([self.lower - self.null, self.null - self.upper], axis=-1) / self.spread[:, None]
        of_claims = ndtri(self.centre.clip(_LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY)) - ndtri(self.threshold)
        # A claim whose probability equals its threshold holds.
        return np.where(self.is_claim[:, None], of_claims[..., None] + _ROUNDING, of_intervals)

    @property
    def holds(self) -> np.ndarray:
        """Whether each claim holds, or each interval excludes its null value, as (rows, quantities)."""
        return np.asarray((self.margins > 0).any(axis=-1))

    @property
    def is_known(self) -> np.ndarray:
        """Whether each conclusion is known, as (rows, quantities)."""
        return np.isfinite(self.margins).all(axis=-1)

    @property
    def flips(self) -> np.ndarray:
        """Whether each conclusion is known to differ from that in the first row, as (rows, quantities)."""
        margins = self.margins
        return ((margins > 0) != (margins[0] > 0)).any(axis=-1) & self.is_known & self.is_known[0]

    @property
    def on_threshold(self) -> np.ndarray:
        """Whether each conclusion sits on its threshold, as (rows, quantities).

        A margin of exactly zero is that of a count whose interval ends at its null value, and is not in doubt.
        """
        nearest = np.abs(self.margins).min(axis=-1)
        # A skewed interval can end near its null value in sds, and yet have much mass between the two.
        in_probits = np.where(
            self.is_claim, nearest, np.abs(np.abs(ndtri(self.p_above)) - ndtri((1 + self.ci_prob) / 2))
        )
        return (nearest > 0) & (in_probits < np.maximum(NARROW_MARGIN, DECISIVE * self.margin_errors))

    def null_label(self, quantity: int) -> str:
        return number_label(self.null[quantity]) if self.null[quantity] else "zero"

    @property
    def changes_sign(self) -> np.ndarray:
        """Whether each quantity's centre is above the null value under some priors and below it under others.

        A move that is slight, or within the Monte Carlo error, does not count. The shape is (quantities,).
        """
        both_signs = (self.centre > self.null).any(axis=0) & (self.centre < self.null).any(axis=0) & ~self.is_claim
        return both_signs & (self.size > SLIGHT_MOVE + _ERRORS_OF_CENTRE * self.noise)

    @property
    def changes_cover(self) -> np.ndarray:
        """Whether each claim holds, or each interval excludes the null value, under some priors and not under others.

        A move that is slight, or within the Monte Carlo error, does not count. The shape is (quantities,).
        """
        fails, holds = ~self.holds & self.is_known, self.holds
        move = value_range(self.margins).max(axis=-1)
        noise = np.where(self.is_claim, self.margin_errors.max(axis=0), self.noise)
        return fails.any(axis=0) & holds.any(axis=0) & (move > SLIGHT_MOVE + _ERRORS_OF_END * noise)

    def span(self, quantity: int) -> str:
        """The least and the greatest centre in words, with one digit more than it takes to tell them apart."""
        low, high = told_apart(np.nanmin(self.centre[:, quantity]), np.nanmax(self.centre[:, quantity]))
        return f"from {low} to {high}"


def told_apart(first: float, second: float) -> tuple[str, str]:
    """Write two numbers with one digit more than it takes to tell them apart."""
    digits = 2
    while digits < _MOST_DIGITS and number_label(first, digits - 1) == number_label(second, digits - 1):
        digits += 1
    return number_label(first, digits), number_label(second, digits)


def probability_label(probability: float, threshold: float = 0.5) -> str:
    """Write a probability to three decimals, or to as many as keep it on its side of the threshold."""
    digits = 3
    while digits < _MOST_DIGITS and (round(probability, digits) >= threshold) != (probability >= threshold):
        digits += 1
    text = f"{probability:.{digits}f}"
    return {"0.000": "under 0.001", "1.000": "over 0.999"}.get(text, text)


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
