"""What the sweep along one prior's scale says about that prior."""

from dataclasses import dataclass
from enum import Enum

import numpy as np

from .. import policy
from ..grid import number_label
from .estimates import Moves
from .verdict import nats
from .view import View


class Kind(Enum):
    """In the order in which a summary lists them."""

    CONFLICT = "conflict"
    CHANGE = "change"
    SENSITIVE = "sensitive"
    UNKNOWN = "unknown"
    HARMLESS = "harmless"


@dataclass(frozen=True)
class Finding:
    """``shift`` is NaN where some estimates are withheld, and ``least_shift`` is then what the others show."""

    kind: Kind
    shift: float
    mcse: float
    least_shift: float
    quantity: str
    gain: float
    dse: float
    advice: str


def finding(view: View, steps: list[int], evidence: np.ndarray) -> Finding:
    """The rows have the scale times two to the ``steps``. ``evidence`` is their log evidence, up to a constant."""
    here, beside = steps.index(0), [steps.index(-1), steps.index(1)]
    evidence = evidence - evidence[here]
    moves = [Moves.of(view, np.array([here, row]), here) for row in beside]
    sizes = np.array([np.where(np.isnan(x.centre).any(0), np.nan, x.size) for x in moves])
    least = float(np.nanmax(sizes, initial=0))
    shift = np.nan if np.isnan(sizes).any() else least
    side, most = np.unravel_index(np.nan_to_num(sizes).argmax(), sizes.shape)
    quantity, mcse = str(moves[0].labels[most]) * bool(np.isfinite(sizes).any()), moves[side].noise[most] + 0 * shift
    judged = view.reliable[here] and view.kind.predictive
    gain, dse = (view.gap[here], view.dse[here]) if judged else (np.nan, np.nan)
    better = bool(gain > np.fmax(policy.CLEARLY_WORSE, dse))

    def result(kind: Kind, advice: str) -> Finding:
        return Finding(kind, shift, float(mcse), least, quantity, float(gain), float(dse), advice)

    def moved(row: int) -> str:
        change = Moves.of(view, np.array([here, row]), here)
        if not np.nanmax(change.size, initial=0) > policy.SLIGHT_MOVE:
            return f"moves no estimate by over {policy.SLIGHT_MOVE} sd" if np.isfinite(change.size).all() else ""
        most = int(np.nanargmax(change.size))
        return f"moves {change.labels[most]} from {' to '.join(number_label(x) for x in change.centre[:, most])}"

    gains = f"predicts {nats(gain)} nats better (± {nats(dse)})" if better else ""
    wider = np.where(np.array(steps) > 0, np.nan_to_num(evidence), 0)
    if wider.max() > policy.CONFLICT:
        row = view.best if better and steps[view.best] > 0 else int(wider.argmax())
        effects = " and ".join(filter(None, [gains if row == view.best else "", moved(row)])) or "suits the data better"
        return result(
            Kind.CONFLICT, f"in conflict with the data: check its centre, or widen it. {view.name(row)} {effects}"
        )
    worth = f"worth changing for prediction: {view.name(view.best)} {gains}"
    if better and gain > 2 * dse:
        return result(Kind.CHANGE, worth)
    doubts = []
    for row, change, size, verb in zip(beside, moves, sizes, ("Halving", "Doubling")):
        loses = (
            view.reliable[row] and judged and view.gap[row] - gain > np.fmax(policy.CLEARLY_WORSE, 2 * view.dse[row])
        )
        if loses or evidence[row] < -policy.CONFLICT:
            continue
        doubts += [row] * bool(np.isnan(size).any())
        if effect := _effect(change, np.nan_to_num(size)):
            return result(
                Kind.SENSITIVE, f"the conclusion depends on it, and the data cannot decide. {verb} its scale {effect}"
            )
    if better:
        return result(Kind.CHANGE, f"perhaps {worth}")
    problems = view.data["problem"].to_numpy()
    if doubts:
        return result(Kind.UNKNOWN, f"could not be judged: {problems[doubts[0]] or 'some estimates are withheld'}")
    why = problems[here] or "one term of the likelihood leaves nothing to predict"
    unjudged = "" if judged else f" to the estimates. Prediction could not be judged: {why}"
    return result(Kind.HARMLESS, "harmless" + unjudged)


def _effect(change: Moves, size: np.ndarray) -> str:
    """The largest change that matters, in words."""
    if (clear := size - change.noise).max() > policy.LARGE_MOVE:
        return f"moves {change.labels[clear.argmax()]} by {number_label(size[clear.argmax()], 2)} sd"
    if (crossing := change.uncovers & (size > policy.LARGE_MOVE / 2)).any():
        return f"changes whether the interval of {change.labels[crossing.argmax()]} covers zero"
    # An interval's ends are several times noisier than the mean.
    if (clear := change.widening / (1 + 6 * change.noise)).max() > policy.WIDER:
        widest = clear.argmax()
        return (
            f"changes the width of the interval of {change.labels[widest]} by a factor of {change.widening[widest]:.1f}"
        )
    return ""
