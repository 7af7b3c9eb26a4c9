"""What the sweep along one prior's scale says about that prior."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum

import numpy as np

from .. import policy
from ..errors import listing
from ..grid import number_label
from ..status import Reason
from .estimates import Moves
from .verdict import is_clearly_worse, nats
from .view import View

#: An interval's width is several times noisier than a mean, so a change in it must pass this many of a mean's errors.
_ERRORS_OF_WIDTH = 6


class Kind(Enum):
    """In the order in which a summary lists them."""

    CONFLICT = "conflict"
    CHANGE = "change"
    SENSITIVE = "sensitive"
    UNKNOWN = "unknown"
    HARMLESS = "harmless"


@dataclass(frozen=True)
class Finding:
    """One row of ``PriorCheck.table``."""

    kind: Kind
    #: The largest move of any quantity when the scale is halved or doubled, in sds, and its Monte Carlo error.
    #: Both are NaN where some estimates are withheld.
    shift: float
    mcse: float
    #: The largest move among the estimates that are not withheld, and whose it is.
    least_shift: float
    quantity: str
    #: How many nats better the best scale predicts than the current one, and the standard error of that.
    gain: float
    dse: float
    advice: str


@dataclass(frozen=True)
class _Neighbour:
    """The current scale halved or doubled."""

    verb: str
    row: int
    moves: Moves

    @property
    def shifts(self) -> np.ndarray:
        """(quantities,): each one's move in sds, or NaN if its estimate is withheld at either scale."""
        return np.where(np.isnan(self.moves.centre).any(axis=0), np.nan, self.moves.size)


def finding(view: View, steps: list[int], evidence: np.ndarray, unscored: Sequence[str] = ()) -> Finding:
    """The finding on a prior, from rows that have its scale times two to the ``steps``.

    ``evidence`` is their log evidence, up to a constant. ``unscored`` has the terms that the prior reaches, if it
    reaches no scored one.
    """
    scales = _Scales(view, steps, evidence, unscored)
    kind, advice = scales.judge()

    shifts = np.array([neighbour.shifts for neighbour in scales.neighbours])
    side, most = np.unravel_index(np.nan_to_num(shifts).argmax(), shifts.shape)
    moves = scales.neighbours[side].moves
    least_shift = float(np.nanmax(shifts, initial=0))
    complete = not np.isnan(shifts).any()
    # A gain of zero says nothing of the data that the prior does reach.
    gain_is_telling = not unscored or scales.may_gain
    return Finding(
        kind=kind,
        shift=least_shift if complete else np.nan,
        mcse=float(moves.noise[most]) if complete else np.nan,
        least_shift=least_shift,
        quantity=str(moves.labels[most]) if np.isfinite(shifts).any() else "",
        gain=scales.gain if gain_is_telling else np.nan,
        dse=scales.dse if gain_is_telling else np.nan,
        advice=advice,
    )


class _Scales:
    """The scales that were tried for one prior, each compared with the current one."""

    def __init__(self, view: View, steps: list[int], evidence: np.ndarray, unscored: Sequence[str]) -> None:
        self.view, self.steps = view, steps
        #: Why the scores may be blind to this prior, or an empty string.
        self.blind = ""
        if unscored:
            self.blind = f"it reaches no scored data, only {listing(map(repr, unscored))}: to score that, use var_names"
        self.current = steps.index(0)
        self.log_bayes_factor = evidence - evidence[self.current]
        halved, doubled = steps.index(-1), steps.index(1)
        self.neighbours = [
            _Neighbour("Halving", halved, self._moves_to(halved)),
            _Neighbour("Doubling", doubled, self._moves_to(doubled)),
        ]
        self.prediction_judged = bool(view.reliable[self.current] and view.kind.predictive)
        self.gain = float(view.gap[self.current]) if self.prediction_judged else np.nan
        self.dse = float(view.dse[self.current]) if self.prediction_judged else np.nan
        #: Whether the best scale gains enough to mention, though perhaps by only one standard error.
        self.may_gain = bool(self.gain > np.fmax(policy.CLEARLY_WORSE, self.dse))

    def judge(self) -> tuple[Kind, str]:
        """The first finding that applies, with its advice."""
        if conflict := self._conflict():
            return Kind.CONFLICT, conflict
        if self.may_gain and self.gain > 2 * self.dse:
            return Kind.CHANGE, self._worth_changing()

        plausible = [neighbour for neighbour in self.neighbours if not self._data_reject(neighbour.row)]
        for neighbour in plausible:
            if effect := _effect(neighbour):
                advice = f"the conclusion depends on it, and {self.blind or 'the data cannot decide'}."
                return Kind.SENSITIVE, f"{advice} {neighbour.verb} its scale {effect}"
        if self.may_gain:
            return Kind.CHANGE, f"perhaps {self._worth_changing()}"
        for neighbour in plausible:
            if np.isnan(neighbour.shifts).any():
                why = self.view.problems[neighbour.row] or "some estimates are withheld"
                return Kind.UNKNOWN, f"could not be judged: {why}"

        if self.blind:
            return Kind.HARMLESS, f"harmless to the estimates. Prediction could not be judged: {self.blind}"
        if self.prediction_judged:
            return Kind.HARMLESS, "harmless"
        why = self.view.problems[self.current] if self.view.kind.predictive else Reason.ONE_TERM()
        return Kind.HARMLESS, f"harmless to the estimates. Prediction could not be judged: {why}"

    def _moves_to(self, row: int) -> Moves:
        return Moves.of(self.view, np.array([self.current, row]), self.current)

    def _data_reject(self, row: int) -> bool:
        """Whether a scale predicts clearly worse than the current one, or has far less evidence."""
        view = self.view
        comparable = self.prediction_judged and view.reliable[row]
        if comparable and is_clearly_worse(view.gap[row] - self.gain, view.dse[row]):
            return True
        return bool(self.log_bayes_factor[row] < -policy.CONFLICT)

    def _conflict(self) -> str:
        """The advice if a wider prior has far more evidence, and otherwise an empty string."""
        view = self.view
        for_wider = np.where(np.array(self.steps) > 0, np.nan_to_num(self.log_bayes_factor), 0)
        if for_wider.max() <= policy.CONFLICT:
            return ""
        # The example is the scale that predicts best if that is a wider one, or else the one with most evidence.
        example = view.best if self.may_gain and self.steps[view.best] > 0 else int(for_wider.argmax())
        effects = []
        if self.may_gain and example == view.best:
            effects.append(self._predicts_better())
        if move := self._largest_move(example):
            effects.append(move)
        effect = " and ".join(effects) or "suits the data better"
        return f"in conflict with the data: check its centre, or widen it. {view.name(example)} {effect}"

    def _predicts_better(self) -> str:
        return f"predicts {nats(self.gain)} nats better (± {nats(self.dse)})"

    def _worth_changing(self) -> str:
        return f"worth changing for prediction: {self.view.name(self.view.best)} {self._predicts_better()}"

    def _largest_move(self, row: int) -> str:
        """What a scale does to the estimates, or an empty string if that is not known."""
        moves = self._moves_to(row)
        if np.nanmax(moves.size, initial=0) > policy.SLIGHT_MOVE:
            most = int(np.nanargmax(moves.size))
            before, after = moves.centre[:, most]
            return f"moves {moves.labels[most]} from {number_label(before)} to {number_label(after)}"
        if np.isfinite(moves.size).all():
            return f"moves no estimate by over {policy.SLIGHT_MOVE} sd"
        return ""


def _effect(neighbour: _Neighbour) -> str:
    """The largest change that matters and that Monte Carlo error cannot explain, in words; or an empty string."""
    moves, shifts = neighbour.moves, np.nan_to_num(neighbour.shifts)

    certain_shifts = shifts - moves.noise
    if certain_shifts.max() > policy.LARGE_MOVE:
        most = certain_shifts.argmax()
        return f"moves {moves.labels[most]} by {number_label(shifts[most], 2)} sd"

    crossing = moves.changes_cover & (shifts > policy.LARGE_MOVE / 2)
    if crossing.any():
        return f"changes whether the interval of {moves.labels[crossing.argmax()]} covers zero"

    certain_widening = moves.widening / (1 + _ERRORS_OF_WIDTH * moves.noise)
    if certain_widening.max() > policy.WIDER:
        most = certain_widening.argmax()
        return f"changes the width of the interval of {moves.labels[most]} by a factor of {moves.widening[most]:.1f}"
    return ""
