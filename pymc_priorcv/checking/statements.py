"""The sentences on each claim, estimate and scenario, which the summary and the report share."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import xarray as xr

from pymc_priorcv.core.grid import number_label
from pymc_priorcv.core.policy import LARGE_MOVE, WIDER
from pymc_priorcv.output.estimates import Moves, interval_name, probability_label, told_apart

from . import conclusions
from .layout import PENDING, Role, rows_with
from .tipping import Tipping, varied_keys

#: An estimate's range is not spelt out if it is below this many sds.
_UNMOVED = 0.01


class Statements:
    """Words the conclusions of one dataset of scenarios. ``conflicts`` has the keys of the priors in conflict."""

    def __init__(self, data: xr.Dataset, conflicts: Sequence[str]) -> None:
        self.data, self.conflicts = data, conflicts
        self.moves, self.tipping = conclusions.counted_moves(data), Tipping.of(data)
        self.names = data["scenario"].values[data["counts"].values]
        #: The priors over which a range runs. Those that were scored only in search of a tipping point are not among
        #: them.
        self.tried = "the nearby priors" if data["problem"].values[1] == PENDING else "the nearby and weak priors"
        self.tried += f"{' and your scenarios' if len(rows_with(data, Role.ASKED)) else ''} that the data allow"

    def on(self, quantity: int) -> str:
        """Describe one claim or estimate, with its range over the priors tried and its nearest tipping point."""
        moves = self.moves
        if np.isnan(moves.centre[0, quantity]):
            why = self.data["problem"].values[0] or "it is too imprecise"
            return f"{moves.labels[quantity]} is withheld: {why}"
        sentences = self._claim(quantity) if moves.is_claim[quantity] else self._estimate(quantity)
        if self.conflicts:
            sentences.insert(1, f"It is in doubt while the prior {self.conflicts[0]} is in conflict with the data")
        elif not moves.on_threshold[0, quantity]:
            sentences.append(self._tipping(quantity))
        return ". ".join(filter(None, sentences))

    def _claim(self, quantity: int) -> list[str]:
        moves, threshold = self.moves, self.moves.threshold[quantity]
        values = moves.centre[:, quantity]
        now, low, high = (probability_label(p, threshold) for p in (values[0], np.nanmin(values), np.nanmax(values)))
        verb = "holds" if moves.holds[0, quantity] else "fails"
        state = "sits on its threshold" if moves.on_threshold[0, quantity] else verb
        sentences = [f"{moves.labels[quantity]} {state}: its probability is {now}, and it needs {threshold:g}"]
        span = low if low == high else f"from {low} to {high}"
        robust = conclusions.robust(moves)[quantity]
        sentences.append(f"It is {span} under {self.tried}")
        margins = np.where(moves.is_known[:, quantity], moves.margins[:, quantity, 0], np.nan)
        if robust is not pd.NA and robust:
            return [*sentences, f"It {verb} under all of them"]
        if robust is not pd.NA:
            worst = self.names[np.nanargmin(margins * np.sign(margins[0]))]
            return [
                *sentences,
                f"That depends on the priors: it {'fails' if moves.holds[0, quantity] else 'holds'} under {worst!r}",
            ]
        if np.isnan(margins).any():
            return [*sentences, f"It is not known under {self.names[np.isnan(margins).argmax()]!r}"]
        nearest = np.abs(margins).argmin()
        return [
            *sentences,
            f"Under {self.names[nearest]!r} it is too close to the threshold to tell" if nearest else "",
        ]

    def _estimate(self, quantity: int) -> list[str]:
        moves, null = self.moves, self.moves.null_label(quantity)
        now = estimate(self.data, 0, quantity).replace("(", f"({interval_name(self.data)} ")
        sentences = [f"{moves.labels[quantity]} is {now}"]
        known = np.isfinite(moves.centre[:, quantity])
        is_whole = (known | (self.data["problem"].values[self.data["counts"].values] == PENDING)).all()
        if known[1:].any():
            span = moves.span(quantity) if moves.size[quantity] > _UNMOVED else "about the same"
            centre = "Its mean" if self._uses_means(quantity) else "Its median"
            sentences.append(f"{centre} is {span} under {self.tried}{'' if is_whole else ', but some are withheld'}")
        if moves.on_threshold[0, quantity] and self.data["can_tip"][quantity]:
            sentences.append(f"The interval ends almost at {null}, so the least change decides whether it covers that")
        weak = Moves.of(self.data, np.arange(2), 0)
        if weak.flips[1, quantity] or weak.size[quantity] > LARGE_MOVE or weak.widening[quantity] > WIDER:
            flip = f", which {'excludes' if weak.holds[1, quantity] else 'covers'} {null}" * bool(
                weak.flips[1, quantity]
            )
            sentences.append(f"With every prior weak it is {estimate(self.data, 1, quantity)}{flip}")
        return sentences

    def _uses_means(self, quantity: int) -> bool:
        means = self.data["estimate"].sel(statistic="mean").values[self.data["counts"].values, quantity]
        return np.array_equal(means, self.moves.centre[:, quantity], equal_nan=True)

    def _tipping(self, quantity: int) -> str:
        """Say where a conclusion tips. Until the search is complete, only as far as every key has been followed."""
        moves, tipping = self.moves, self.tipping
        if not (self.data["can_tip"][quantity] and moves.is_known[0, quantity] and varied_keys(self.data)):
            return ""
        holds, searched = moves.holds[0, quantity], tipping.searched[quantity]
        change = f"The interval would {'cover' if holds else 'exclude'} {moves.null_label(quantity)}"
        if moves.is_claim[quantity]:
            change = f"It would {'fail' if holds else 'hold'}"
        if tipping.key[quantity] and (self.data.attrs["is_complete"] or abs(tipping.step[quantity]) <= searched):
            return f"{change} once {self.place(quantity)}"
        if searched < 1:
            return ""
        return f"No one prior tips it within a factor of {number_label(2**searched)} of its scale"

    def place(self, quantity: int) -> str:
        """Say where a quantity's tipping point lies, as in "effect.sigma falls to 0.41 (it is 1)"."""
        tipping = self.tipping
        value, present, mark = tipping.value[quantity], tipping.present[quantity], tipping.mark[quantity]
        verb = "rises" if value > present else "falls"
        now = number_label(present) + mark
        return f"{tipping.key[quantity]} {verb} to {tipping_label(tipping, quantity)} (it is {now})"

    def under_scenario(self, row: int, quantity: int) -> str:
        """Describe one conclusion under one of the user's scenarios, and say if the data contradict that scenario."""
        data, moves = self.data, Moves.of(self.data, np.array([0, row]), 0)
        name, label = data["scenario"].values[row], moves.labels[quantity]
        if moves.is_claim[quantity] and moves.is_known[1, quantity]:
            verb = "holds" if moves.holds[1, quantity] else "fails"
            state = "sits on its threshold" if moves.on_threshold[1, quantity] else verb
            text = f"{name}: {label} {state}, with a probability of {estimate(data, row, quantity)}"
        else:
            text = f"{name}: {label} is {estimate(data, row, quantity)}"
            if moves.flips[1, quantity]:
                side = "lies above" if moves.margins[1, quantity, 0] > 0 else "lies below"
                verb = side if moves.holds[1, quantity] else "covers"
                text += f", so the interval {verb} {moves.null_label(quantity)}, unlike now"
        if data["conflict"][row] == 1:
            text += f". The data contradict this prior (log Bayes factor {data['log_bayes_factor'].values[row]:.1f})"
        return text


def tipping_label(tipping: Tipping, quantity: int) -> str:
    """Write the value of a tipping point, with enough digits to tell it from the key's present value."""
    return told_apart(tipping.value[quantity], tipping.present[quantity])[0] + tipping.mark[quantity]


def estimate(data: xr.Dataset, row: int, quantity: int) -> str:
    """Format a claim's probability, or a mean and interval. The median replaces a mean that does not exist."""
    summary = data["estimate"][row, quantity].sel(statistic=["mean", "median", "lower", "upper"])
    (mean, median, lower, upper), threshold = summary.values, data["threshold"].values[quantity]
    if np.isnan(median):
        return "withheld"
    if np.isfinite(threshold):
        return probability_label(mean, threshold)
    centre = number_label(mean) if np.isfinite(mean) else f"median {number_label(median)}"
    return f"{centre} ({number_label(lower)} to {number_label(upper)})" if np.isfinite(upper) else centre
