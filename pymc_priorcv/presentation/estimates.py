"""How the quantities move between priors."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import ndtri

from ..grid import number_label
from ..policy import AS_GOOD, CLEARLY_WORSE, INTERVAL, SLIGHT_MOVE
from .view import View

COLUMNS = ["mean", "sd", "lower", "upper", "p_positive", "mcse"]

#: A spread below this share of a value is rounding. A move of this many sds is that of a value which each prior fixes.
_ROUNDING, _FIXED = 1e-9, 1e6


def table(view: View) -> pd.DataFrame:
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
    priors = view.data["prior"].to_numpy()
    return frame[frame["candidate"] < view.count] if priors[-1] in priors[: view.count] else frame


@dataclass(frozen=True)
class Moves:
    """(rows, quantities) centres, intervals and widths, and the (quantities,) spread under a reference prior.

    Where a quantity's mean or sd is withheld, its median and its interval's width stand in.
    """

    labels: np.ndarray
    centre: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    width: np.ndarray
    spread: np.ndarray
    #: (quantities,): the error of a difference between two rows' centres, in sds, were they independent.
    noise: np.ndarray

    @classmethod
    def of(cls, view: View, rows: np.ndarray, reference: int) -> "Moves":
        mean, sd, lower, upper, mcse, median = (
            view.data["estimate"].sel(statistic=name).to_numpy()
            for name in ("mean", "sd", "lower", "upper", "mcse", "median")
        )
        meanless = (np.isnan(mean) & ~np.isnan(median))[[*rows, reference]].any(0)
        width = (upper - lower) / (2 * ndtri((1 + INTERVAL) / 2))
        spreads = np.where(np.isnan(sd), width, sd)
        # A quantity that the reference holds constant is measured by the others' spread.
        constant = spreads[reference] <= _ROUNDING * np.abs(median[reference])
        spread = np.where(constant, np.fmax.reduce(spreads[rows], axis=0), spreads[reference])
        width = np.where(np.isnan(width[rows]).any(0), sd[rows], width[rows])
        centre = np.where(meanless, median, mean)[rows]
        spread = np.maximum(spread, _ROUNDING * np.fmax.reduce(np.abs(median[[*rows, reference]]), axis=0) + 1e-300)
        # A median has no mcse of its own, and is about as noisy as the other means.
        errors = mcse[rows] / spread
        errors = np.where(np.isnan(errors), np.nanmax(errors, initial=0), errors)
        noise = np.linalg.norm(np.sort(errors, axis=0)[-2:], axis=0)
        return cls(view.data["quantity"].to_numpy(), centre, lower[rows], upper[rows], width, spread, noise)

    @property
    def size(self) -> np.ndarray:
        """(quantities,): the range of the centres, in standard deviations."""
        return _range(self.centre) / self.spread

    @property
    def widening(self) -> np.ndarray:
        """(quantities,): the widest interval over the narrowest."""
        with np.errstate(all="ignore"):
            return np.exp(np.nan_to_num(_range(np.log(self.width)), posinf=0))

    @property
    def flips(self) -> np.ndarray:
        """(quantities,): whether the sign changes."""
        return (self.centre > 0).any(0) & (self.centre < 0).any(0) & (self.size > SLIGHT_MOVE + 2 * self.noise)

    @property
    def uncovers(self) -> np.ndarray:
        """(quantities,): whether the interval covers zero under some priors and not under others."""
        moved = np.fmax(_range(self.lower), _range(self.upper)) / self.spread > SLIGHT_MOVE + 4 * self.noise
        return ((self.lower <= 0) & (self.upper >= 0)).any(0) & ((self.lower > 0) | (self.upper < 0)).any(0) & moved

    def span(self, quantity: int) -> str:
        ends = np.nanmin(self.centre[:, quantity]), np.nanmax(self.centre[:, quantity])
        digits = next((n for n in (2, 3, 4, 5) if number_label(ends[0], n - 1) != number_label(ends[1], n - 1)), 6)
        return f"from {number_label(ends[0], digits)} to {number_label(ends[1], digits)}"


def _range(values: np.ndarray) -> np.ndarray:
    return np.fmax.reduce(values, axis=0) - np.fmin.reduce(values, axis=0)


def line(view: View) -> list[tuple[str, str]]:
    """The verdict's line on the priors that predict about as well as the best."""
    if "estimate" not in view.data:
        return []
    priors = view.data["prior"].to_numpy()
    for limit, among in (
        (AS_GOOD, "among the priors that are as good"),
        (CLEARLY_WORSE, f"within {CLEARLY_WORSE:g} nats"),
    ):
        rows = np.flatnonzero(view.reliable & (view.gap <= limit))
        if len(set(priors[rows])) > 1:
            return [("Estimate", f"{among}, {_changes(Moves.of(view, rows, view.best))}")]
    return []


def _changes(moves: Moves) -> str:
    if np.isnan(moves.size).all():
        return "none can be trusted"
    most = int(np.nanargmax(moves.size))
    distance = f" ({number_label(moves.size[most], 2)} sd)" if moves.size[most] < _FIXED else ""
    parts = [f"{moves.labels[most]} moves most, {moves.span(most)}{distance}"]
    for changed, what in (
        (moves.flips, "the sign of {}"),
        (moves.uncovers, f"whether the {INTERVAL:.0%} interval of {{}} covers zero"),
    ):
        if changed.any():
            first = int(np.where(changed, moves.size, -1).argmax())
            others = f" (and of {changed.sum() - 1} more)" * int(changed.sum() > 1)
            parts.append(what.replace("{}", moves.labels[first]) + " changes" + others)
    parts += ["no sign or cover of zero changes"] * (len(parts) == 1)
    return "; ".join(parts + ["some estimates are withheld"] * bool(np.isnan(moves.centre + moves.upper).any()))
