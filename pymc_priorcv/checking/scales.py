"""The scales that were tried for one prior, each compared with the current one, and the errors of those comparisons."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pymc_priorcv.core import policy
from pymc_priorcv.output.estimates import Moves
from pymc_priorcv.output.view import View

#: The log of an interval's width is this many times noisier than a mean, where tails are heavy.
_NOISE_OF_WIDTH = 3


@dataclass(frozen=True)
class Change:
    """A variation of a prior whose estimates count for its finding, with the ``phrase`` that names it in advice.

    It does not count if its log Bayes factor against the current prior is below ``least_support``.
    """

    step: int
    phrase: str
    least_support: float = -policy.CONFLICT


@dataclass(frozen=True)
class Variation:
    """A description of how one prior was varied.

    Each row has the prior's scale times two to one of the ``steps``. Unless ``is_scale``, the steps are other priors.
    ``remedy`` is the advice for a conflict, and ``tried`` the text for a harmless prior. ``blind`` is true if far
    scales could not be looked for. A conflict is shown by a positive step, or by any if ``either_way``.
    """

    steps: list[int]
    changes: Sequence[Change]
    remedy: str
    tried: str
    is_scale: bool = False
    blind: bool = False
    either_way: bool = False


@dataclass(frozen=True)
class Neighbour:
    """How the estimates under one :class:`Change` differ from those under the current prior.

    Each array has an entry for each quantity.

    Attributes
    ----------
    shift_errors, width_errors
        The errors of the move in sds, and of the log of the factor by which the interval's width changes.
    crossing, crossing_errors
        Above zero where the conclusion differs between the two priors: by how much a margin would have to move for that
        to change. A slight move has no error, since only a conclusion that sits on its threshold could flip by it.
    """

    step: int
    phrase: str
    least_support: float
    row: int
    moves: Moves
    shift_errors: np.ndarray
    width_errors: np.ndarray
    crossing: np.ndarray
    crossing_errors: np.ndarray

    @property
    def shifts(self) -> np.ndarray:
        """Each quantity's move in sds, or NaN if its estimate is withheld at either scale."""
        return np.where(np.isnan(self.moves.centre).any(axis=0), np.nan, self.moves.size)

    @property
    def is_withheld(self) -> bool:
        """Whether some estimate is not known at either scale, or a conclusion that is known at the current one."""
        return bool(np.isnan(self.shifts).any() or (self.moves.is_known[0] & ~self.moves.is_known[1]).any())


class Scales:
    """Compares each scale that was tried for one prior with the current one, in prediction, evidence and estimates.

    Each array has an entry for each of the variation's steps.

    Attributes
    ----------
    judged
        Whether the gain is known: to within half of the limit, or as clearly above or below it.
    gains, gain_errors, dse
        The nats by which it predicts better, which are NaN if not judged; their numerical error; and that over
        data sets.
    rough_gains
        The same gains wherever their error is finite, however large.
    best
        The row with the largest gain.
    """

    def __init__(self, view: View, variation: Variation) -> None:
        steps = variation.steps
        self.view, self.variation, self.steps, self.current = view, variation, steps, steps.index(0)
        rows = view.data.isel(candidate=slice(len(steps)))
        evidence = rows["log_evidence"].to_numpy()
        self.log_bayes_factors = evidence - evidence[self.current]
        self.evidence_errors = rows["log_evidence_mcse"].to_numpy()
        self.neighbours = list(map(self._neighbour, variation.changes))
        #: The neighbours one step away, on which a finding's ``shift`` is measured.
        self.nearest = [neighbour for neighbour in self.neighbours if abs(neighbour.step) == 1]

        self.gain_errors = rows["gain_mcse"].to_numpy()
        gains = view.gap[self.current] - view.gap[: len(steps)]
        decided = np.abs(gains - policy.CLEARLY_WORSE) > policy.DECISIVE * self.gain_errors
        self.judged = (decided | (self.gain_errors < policy.CLEARLY_WORSE / 2)) & view.kind.predictive
        self.gains, self.dse = np.where(self.judged, gains, np.nan), np.full(len(steps), np.nan)
        bounded = np.isfinite(self.gain_errors) & view.kind.predictive
        self.rough_gains = np.where(bounded, gains, np.nan)
        if bounded.any():
            pointwise = rows["pointwise"].to_numpy()
            self.dse[bounded] = view.total_error(pointwise[bounded] - pointwise[self.current])
        self.best = int(np.nan_to_num(self.gains, nan=-np.inf).argmax())

    @property
    def error_of_best(self) -> float:
        """The error of the largest gain: that of its own scale, or of one that could overtake it if that is more."""
        reach = self.gain_errors + (self.rough_gains - self.gains[self.best]) / policy.DECISIVE
        return float(np.nanmax(reach))

    @property
    def evidence_still_rises(self) -> bool:
        """Whether the evidence still rises at the widest scale at which it is known, and may reach a conflict."""
        known = np.flatnonzero(np.isfinite(self.log_bayes_factors))
        if not self.variation.is_scale or len(known) < 2 or known[-1] <= self.current:
            return False
        steps, error = np.array(self.steps)[known], self.evidence_errors[known[-1]]
        return _may_rise_to(policy.CONFLICT, steps, self.log_bayes_factors[known], error)

    def gain_still_rises(self, direction: int) -> bool:
        """Whether the gain is promising at the narrowest (-1) or widest (1) scale, and may grow enough to matter."""
        steps, gains, errors = (np.asarray(x)[::direction] for x in (self.steps, self.gains, self.gain_errors))
        return bool(gains[-1] > policy.PROMISING) and _may_rise_to(policy.CLEARLY_WORSE, steps, gains, errors[-1])

    def moves_to(self, row: int) -> Moves:
        """Return the quantities under the current prior and under this row's, in sds of the current posterior."""
        return Moves.of(self.view.data, np.array([self.current, row]), self.current)

    def _neighbour(self, change: Change) -> Neighbour:
        """Compare the estimates under one change with the current ones, and work out the errors of the comparison.

        Where the two scales share their draws, the errors are those of the differences themselves.
        """
        row = self.steps.index(change.step)
        data, moves = self.view.data, self.moves_to(row)
        means = data["estimate"].sel(statistic="mean")[[self.current, row]]
        of_mean, of_width = data["move_mcse"][row].to_numpy().T
        paired = np.isfinite(of_mean) & means.notnull().all("candidate").to_numpy()

        margins = moves.margins
        nearest = np.abs(margins).min(axis=(0, 2))
        # An end of exactly zero is that of a count, and is not in doubt.
        may_err = (nearest > 0) & (np.abs(margins[1] - margins[0]).max(axis=1) > policy.SLIGHT_MOVE)
        return Neighbour(
            change.step,
            change.phrase,
            change.least_support,
            row,
            moves,
            shift_errors=np.where(paired, of_mean / moves.spread, moves.noise),
            width_errors=np.where(np.isfinite(of_width), of_width, _NOISE_OF_WIDTH * moves.noise),
            crossing=np.where(moves.flips[1], 1, -1) * nearest.clip(np.finfo(float).tiny),
            crossing_errors=np.where(may_err, np.nan_to_num(moves.margin_errors).max(axis=0), 0),
        )

    def imprecise(self) -> list[int]:
        """Return the steps at which some finite error is above the share ``policy.PRECISE_SHARE`` of its limit."""
        shares = np.fmax(self.gain_errors / policy.CLEARLY_WORSE, self.evidence_errors / policy.CONFLICT)
        shares[self.gains + policy.DECISIVE * self.gain_errors < policy.CLEARLY_WORSE] = 0
        for neighbour in self.neighbours:
            may_cross = np.abs(neighbour.crossing) < policy.DECISIVE * neighbour.crossing_errors
            of_moves = np.fmax(neighbour.shift_errors, may_cross * neighbour.crossing_errors) / policy.LARGE_MOVE
            of_widths = neighbour.width_errors / np.log(policy.WIDER)
            of_gain = self.gain_errors[neighbour.row] / policy.CLEARLY_WORSE
            shares[neighbour.row] = np.nanmax([shares[neighbour.row], of_gain, *of_moves, *of_widths])
        return [step for step, share in zip(self.steps, shares) if np.inf > share > policy.PRECISE_SHARE]

    def why_unjudged(self) -> str:
        """Say in words why the gain of the current scale or of a neighbour is not known."""
        rows = [self.current, *(neighbour.row for neighbour in self.neighbours if not self.judged[neighbour.row])]
        return next((why for why in self.view.problems[rows] if why), "its numerical error is too large; raise draws")


def _may_rise_to(limit: float, steps: np.ndarray, values: np.ndarray, error: float) -> bool:
    """Whether values that rise in their last step may pass a limit further on. ``error`` is that of the last value.

    Along a log scale, such a rise speeds up and then dies away. Once each step adds a share ρ < 1 of the one before,
    the rest adds at most the geometric sum d ρ / (1 - ρ), where d is the last step's rise.
    """
    *earlier, rise = np.diff(values) / np.abs(np.diff(steps))
    if not rise > policy.RISING + error:
        return False
    rise += error
    if not (earlier and earlier[-1] > rise):
        return True
    ratio = rise / earlier[-1]
    return bool(values[-1] + error + rise * ratio / (1 - ratio) > limit)
