"""The verdict's line on how the estimates move among the priors that predict well."""

import numpy as np

from pymc_priorcv.core.grid import number_label
from pymc_priorcv.core.policy import AS_GOOD, CLEARLY_WORSE
from pymc_priorcv.output.estimates import Moves, interval_name
from pymc_priorcv.output.view import View

#: A move of this many sds means that each prior holds the quantity constant. It is then not stated in sds.
_FIXED = 1e6


def estimate_line(view: View) -> list[tuple[str, str]]:
    """The verdict's line on how the estimates differ among the priors that predict about as well as the best."""
    if "estimate" not in view.data:
        return []
    circles = [(AS_GOOD, "among the priors that are as good"), (CLEARLY_WORSE, f"within {CLEARLY_WORSE:g} nats")]
    for limit, among in circles:
        rows = np.flatnonzero(view.reliable & (view.gap <= limit))
        if len(set(view.priors[rows])) > 1:
            return [
                ("Estimate", f"{among}, {_in_words(Moves.of(view.data, rows, view.best), interval_name(view.data))}")
            ]
    return []


def _in_words(moves: Moves, interval: str) -> str:
    """Say which quantity moves most, and whether any changes its sign or its interval's cover of the null value."""
    if np.isnan(moves.size).all():
        return "none can be trusted"
    most = int(np.nanargmax(moves.size))
    largest_move = f"{moves.labels[most]} moves most, {moves.span(most)}"
    if moves.size[most] < _FIXED:
        largest_move += f" ({number_label(moves.size[most], 2)} sd)"

    parts = [largest_move]
    if moves.changes_sign.any():
        first, others = _foremost(moves, moves.changes_sign)
        side = f"side of {moves.null_label(first)}" if moves.null[first] else "sign"
        parts.append(f"the {side} of {moves.labels[first]} changes{others}")
    if moves.changes_cover.any():
        first, others = _foremost(moves, moves.changes_cover)
        covers = f"the {interval} of {moves.labels[first]} covers {moves.null_label(first)}"
        holds = f"{moves.labels[first]} has a probability of {moves.threshold[first]:g}"
        parts.append(f"whether {holds if moves.is_claim[first] else covers} changes{others}")
    if not (moves.changes_sign | moves.changes_cover).any():
        parts.append(f"no sign or cover of {'the null value' if moves.null.any() else 'zero'} changes")
    if np.isnan(moves.centre).any() or not moves.is_known.all():
        parts.append("some estimates are withheld")
    return "; ".join(parts)


def _foremost(moves: Moves, changed: np.ndarray) -> tuple[int, str]:
    """The number of the changed quantity that moves most, and a phrase that counts the other changed ones."""
    others = int(changed.sum()) - 1
    return int(np.where(changed, moves.size, -1).argmax()), f" (likewise for {others} more)" if others else ""
