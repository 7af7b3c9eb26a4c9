"""Find the tipping points in a check's dataset of scenarios.

A *tipping point* is a value of one key at which a conclusion's margin changes sign. A *step* is a place along the
key's path: for a scale, the power of two by which it is multiplied. A *line* is one key, followed in one direction.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import xarray as xr

from pymc_priorcv.core import policy
from pymc_priorcv.output.estimates import Moves

from .layout import Role, rows_with

FURTHEST = float(np.log2(policy.TIPPING_FACTOR))
#: Steps that differ by less than this are the same.
_ROUNDING = 1e-9
#: A margin is taken as straight between two steps that are this close, if it changes by no more than the second number.
_CLOSE, _STRAIGHT = 0.25, 1.0
#: Over a longer gap, a margin that keeps this share of its size is taken not to have touched zero.
_KEPT = 0.75
#: A margin approaches zero only if it does so by more than this, which noise can give.
_NOTICEABLE = 0.02
_SD_OF_UNIFORM = 12**-0.5


@dataclass(frozen=True)
class Tipping:
    """For each quantity: the nearest value of one key at which its conclusion flips.

    Attributes
    ----------
    key, mark
        The key, and what is written after its values. They are empty where none was found, and the numbers NaN.
    value, present, error
        The key's value there and now, and the standard error of the first.
    step, near, far
        The step there, and those that were scored on either side.
    is_refined
        Whether those two are close enough to interpolate between.
    searched
        The step up to which every key was followed, both ways.
    """

    key: np.ndarray
    mark: np.ndarray
    value: np.ndarray
    present: np.ndarray
    error: np.ndarray
    step: np.ndarray
    near: np.ndarray
    far: np.ndarray
    is_refined: np.ndarray
    searched: np.ndarray

    @classmethod
    def of(cls, data: xr.Dataset, keys: Sequence[str] | None = None) -> "Tipping":
        """Find each quantity's nearest tipping point along these keys, or by default along all scales and weights.

        Between two scored steps, a margin is taken as linear in the key's value, or for a scale in its log.
        """
        count, can_tip = data.sizes["quantity"], data["can_tip"].to_numpy()
        texts = {name: np.full(count, "", dtype=object) for name in ("key", "mark")}
        numbers = {name: np.full(count, np.nan) for name in ("value", "present", "error", "step", "near", "far")}
        found = cls(is_refined=np.zeros(count, bool), searched=np.full(count, FURTHEST), **texts, **numbers)
        moves = Moves.of(data, np.arange(data.sizes["scenario"]), 0)
        for line in lines(data, keys):
            key, rows, margins = line.key, line.rows, line.margins
            found.searched[can_tip] = np.minimum(found.searched, line.reach)[can_tip]
            flipped = np.isfinite(margins) & ((margins > 0) != (margins[0] > 0))
            for quantity in np.flatnonzero(flipped.any(axis=(0, 2))).tolist():
                far = int(flipped[:, quantity].any(axis=1).argmax())
                pair = slice(far - 1, far + 1)
                # An interval that passes over its null value flips twice, and the first time counts.
                before, after = margins[pair, quantity][:, flipped[far, quantity]]
                side = (before / (before - after)).argmin()
                errors = np.nan_to_num(moves.margin_errors[rows[pair], quantity])
                found._take_if_nearer(quantity, key, data, rows[pair], (before[side], after[side]), errors.max())
        return found

    def _take_if_nearer(
        self, quantity: int, key: str, data: xr.Dataset, rows: np.ndarray, margins: tuple[float, float], error: float
    ) -> None:
        """Record the tipping point between two rows with these margins, unless a nearer one is known."""
        near, far = np.nan_to_num(data["step"].values[rows])
        rise = margins[1] - margins[0]
        share = -margins[0] / rise
        if abs(near + share * (far - near)) >= abs(self.step[quantity]):
            return
        present = data["present"].values[rows[1]]
        start, end = np.where(rows == 0, present, data["value"].values[rows])
        is_scale = data["role"].values[rows[1]] == Role.SCALE.value
        self.key[quantity], self.mark[quantity], self.present[quantity] = key, data["mark"].values[rows[1]], present
        self.value[quantity] = start * (end / start) ** share if is_scale else start + share * (end - start)
        self.step[quantity], self.near[quantity], self.far[quantity] = near + share * (far - near), near, far
        self.is_refined[quantity] = abs(far - near) < _CLOSE + _ROUNDING and abs(rise) <= _STRAIGHT
        # Where the margin may not be straight, the point could lie anywhere between the two rows.
        of_interpolation = 0 if self.is_refined[quantity] else _SD_OF_UNIFORM
        self.error[quantity] = abs(end - start) * np.hypot(error / rise, of_interpolation)


def varied_keys(data: xr.Dataset) -> list[str]:
    """Return the keys that every check varies: the scales, and the weights of mixtures."""
    return list(dict.fromkeys(map(str, data["key"].values[rows_with(data, Role.SCALE, Role.WEIGHT)])))


@dataclass(frozen=True)
class Line:
    """One key followed in one direction: the current prior's row and then the line's, with their steps.

    ``margins`` is (rows, quantities, 2). A quantity's are NaN from the first that is withheld on, and from the first
    pair of rows that is not ``is_clear``.

    Attributes
    ----------
    is_clear
        (rows - 1, quantities): whether no tipping point can hide between a row and the next. They are at most a step
        apart, or the conclusion flips, or each margin keeps most of its size.
    """

    key: str
    direction: int
    rows: np.ndarray
    steps: np.ndarray
    margins: np.ndarray
    is_clear: np.ndarray

    @property
    def reach(self) -> np.ndarray:
        """How many steps each quantity has been followed, as (quantities,)."""
        return (np.abs(self.steps)[:, None] * np.isfinite(self.margins).all(axis=2)).max(axis=0)

    @np.errstate(all="ignore")
    def expected_step(self, quantity: int) -> float:
        """Extrapolate from the last known margins to the number of steps at which a conclusion may first flip.

        A prior's effect grows at most fourfold with each halving of its scale, and does not grow as it is widened.
        """
        known = np.flatnonzero(np.isfinite(self.margins[:, quantity]).all(axis=1))[-2:]
        if len(known) < 2:
            return 1.0
        (before, last), (start, end) = self.margins[known, quantity], np.abs(self.steps[known])
        approach = np.abs(before) - np.abs(last)
        still_needed = np.min(np.abs(last) / (approach / (end - start)), where=approach > _NOTICEABLE, initial=np.inf)
        return end + (still_needed if self.direction > 0 else np.log(1 + 3 / 4 * still_needed) / np.log(4))


def lines(data: xr.Dataset, keys: Sequence[str] | None) -> Iterator[Line]:
    """Yield the two lines of each key. A step of which nothing is known is passed over."""
    moves = Moves.of(data, np.arange(data.sizes["scenario"]), 0)
    margins, is_known, of_rows, steps = moves.margins, moves.is_known, data["key"].values, data["step"].values
    for key in varied_keys(data) if keys is None else keys:
        for direction in (-1, 1):
            is_used = (direction * steps > 0) & (np.abs(steps) < FURTHEST + _ROUNDING) & is_known.any(axis=1)
            rows = np.flatnonzero((of_rows == key) & is_used)
            rows = np.append(0, rows[np.argsort(np.abs(steps[rows]))])
            own, before, after = np.append(0, steps[rows[1:]]), margins[rows[:-1]], margins[rows[1:]]
            flips = ((before > 0) != (after > 0)).any(axis=2)
            is_far_off = (np.abs(after) > _KEPT * np.abs(before)).all(axis=2)
            is_clear = (np.abs(np.diff(own)) < 1 + _ROUNDING)[:, None] | flips | is_far_off
            is_judged = np.logical_and.accumulate(is_known[rows] & np.vstack([is_known[:1], is_clear]))
            yield Line(key, direction, rows, own, np.where(is_judged[..., None], margins[rows], np.nan), is_clear)


def lines_to_follow(data: xr.Dataset, keys: Sequence[str], beyond: float) -> list[Line]:
    """Return the lines along which the search should go further out.

    They have a margin at the step ``beyond`` or further, for some quantity with no tipping point up to that step.
    """
    is_open = data["can_tip"].to_numpy() & ~(np.abs(Tipping.of(data, keys).step) <= beyond)
    is_open &= Moves.of(data, np.arange(1), 0).is_known[0]
    return [line for line in lines(data, keys) if (is_open & (line.reach >= beyond)).any()]


def steps_to_fill(data: xr.Dataset, keys: Sequence[str]) -> list[tuple[str, float]]:
    """Return (key, step) for the whole steps between two rows, wherever a nearer tipping point may hide there."""
    nearest, result = np.nan_to_num(np.abs(Tipping.of(data, keys).step), nan=np.inf), list[tuple[str, float]]()
    for line in lines(data, keys):
        for start, end, is_clear in zip(np.abs(line.steps), np.abs(line.steps[1:]), line.is_clear):
            if (data["can_tip"].values & ~is_clear & (line.reach == start) & (nearest > start)).any():
                result += [(line.key, line.direction * step) for step in range(int(start) + 1, int(np.ceil(end)))]
    return result


def promising_steps(data: xr.Dataset, keys: Sequence[str]) -> list[tuple[str, float]]:
    """Return (key, step) for the next whole step of each line that may hold some quantity's nearest tipping point."""
    nearest, every, result = np.abs(Tipping.of(data, keys).step), list(lines(data, keys)), []
    for quantity in np.flatnonzero(data["can_tip"].values & Moves.of(data, np.arange(1), 0).is_known[0]).tolist():
        limit = np.fmin(nearest[quantity], FURTHEST)
        expected = {
            number: line.expected_step(quantity) for number, line in enumerate(every) if line.reach[quantity] < limit
        }
        for number in (number for number, step in expected.items() if step < min(limit, min(expected.values()) + 1)):
            line = every[number]
            result.append((line.key, line.direction * min(int(line.reach[quantity]) + 1, FURTHEST)))
    return list(dict.fromkeys(result))


def brackets(data: xr.Dataset, keys: Sequence[str], within: float) -> list[tuple[str, float, float]]:
    """Return (key, near step, far step) for each pair of steps that holds a tipping point and is too far apart.

    Only the points ``within`` so many steps count. The pairs of claims come first, and then those that hold the most.
    """
    found, is_claim = Tipping.of(data, keys), data["threshold"].notnull().to_numpy()
    counts: Counter[tuple[str, float, float]] = Counter()
    for quantity in np.flatnonzero((np.abs(found.step) <= within) & ~found.is_refined):
        counts[found.key[quantity], found.near[quantity], found.far[quantity]] += 1 + len(is_claim) * is_claim[quantity]
    return [bracket for bracket, _ in counts.most_common()]
