"""Classify one prior from the sweep along its scale: conflict, change, sensitive, unknown or harmless.

A *neighbour* is a variation of the prior whose estimates count for the finding, such as half or twice its scale.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum

import numpy as np

from pymc_priorcv.core import policy
from pymc_priorcv.core.errors import listing
from pymc_priorcv.core.grid import number_label
from pymc_priorcv.core.status import Reason
from pymc_priorcv.output.estimates import Moves, probability_label, told_apart
from pymc_priorcv.output.view import View
from pymc_priorcv.output.words import nats

from .scales import Neighbour, Scales, Variation


class Kind(Enum):
    """The kinds of finding, from the most serious to the least, which is the order in which a summary lists them."""

    CONFLICT = "conflict"
    CHANGE = "change"
    SENSITIVE = "sensitive"
    UNKNOWN = "unknown"
    HARMLESS = "harmless"


@dataclass(frozen=True)
class Finding:
    """What the check found about one prior: one row of ``PriorCheck.table``."""

    kind: Kind
    #: The largest move of any quantity when the scale is halved or doubled, in sds, and its Monte Carlo error.
    #: Both are NaN where some estimates are withheld.
    shift: float
    mcse: float
    #: The largest move among the estimates that are not withheld, and whose it is.
    least_shift: float
    quantity: str
    #: How many nats better the best scale predicts than the current one. Then the standard errors of that: over
    #: data sets, and of its computation.
    gain: float
    dse: float
    gain_mcse: float
    advice: str
    #: The largest log Bayes factor of a wider prior.
    support: float = 0.0
    #: The other findings that are within the numerical error.
    rivals: Sequence[Kind] = ()
    #: Whether a variation that the data allow flips a claim, or an interval's cover of its null value.
    flips: bool = False

    @property
    def gaps(self) -> int:
        """How many of the kind, the shift and the gain are unknown."""
        return (self.kind is Kind.UNKNOWN) + int(np.isnan([self.shift, self.gain]).sum())


@dataclass(frozen=True)
class OpenQuestions:
    """What is not yet known of a finding.

    Attributes
    ----------
    exists
        Whether a part is missing, or a smaller error could change the finding.
    is_material
        Whether a part is missing, or a smaller error could decide if the prior is harmless.
    imprecise
        The steps whose errors are too large to decide if the prior is harmless.
    """

    exists: bool = False
    is_material: bool = False
    imprecise: Sequence[int] = ()


def gravest(first: Finding, *others: Finding) -> Finding:
    """Merge some findings on one prior: keep the first one's figures, with the kind and advice of the most serious."""
    worst = (
        min(first, *others, key=lambda found: (list(Kind).index(found.kind), -found.flips, -found.support))
        if others
        else first
    )
    if worst.kind is Kind.HARMLESS:
        return first
    return replace(
        first, kind=worst.kind, advice=worst.advice, support=worst.support, rivals=worst.rivals, flips=worst.flips
    )


def ordered(findings: Mapping[str, Finding]) -> dict[str, Finding]:
    """Sort the findings: conflicts by falling log Bayes factor, and then the rest by falling shift.

    Each conflict after the first gets a caution in its advice. When a prior holds a coefficient far from the data, the
    noise scale grows to make up for it, so the noise's own prior then conflicts too, but by less.
    """
    conflicts = [key for key, found in findings.items() if found.kind is Kind.CONFLICT]
    conflicts.sort(key=lambda key: -findings[key].support)
    others = sorted((key for key in findings if key not in conflicts), key=lambda key: -findings[key].least_shift)
    result = {key: findings[key] for key in conflicts + others}
    for key in conflicts[1:]:
        advice = f"{result[key].advice}. It may only cover for {conflicts[0]}: mend that first, and check again"
        result[key] = replace(result[key], advice=advice)
    return result


def unbinding(view: View) -> Finding:
    """Return the finding "harmless" for a Uniform whose bounds cut nothing off.

    Within those bounds, a wider Uniform is the same prior.
    """
    advice = "harmless: its bounds cut off nothing that the data ask for. Its flat shape was not varied"
    gain = 0.0 if view.kind.predictive else np.nan
    return Finding(Kind.HARMLESS, 0.0, 0.0, 0.0, "", gain, gain, gain, advice)


def finding(view: View, variation: Variation, unscored: Sequence[str] = ()) -> tuple[Finding, OpenQuestions, list[int]]:
    """Return the finding on a prior, what is still in doubt about it, and the steps that the data allow.

    The rules are applied to the numbers as they are, and again with each moved up and down by its numerical error. Any
    other kind that results is a rival.

    ``unscored`` has the terms that the prior reaches, if it reaches no scored one.
    """
    scales = Scales(view, variation)
    reading = _Reading(scales, unscored)
    kind, advice = reading.judge()
    leanings = [replace(reading, errors=sign * policy.DECISIVE) for sign in (1, -1)]
    rivals = [other for other in dict.fromkeys(leaning.judge()[0] for leaning in leanings) if other is not kind]
    unjudged = ~scales.judged & ~(scales.log_bayes_factors < -policy.CONFLICT)
    unjudged_could_gain = view.kind.predictive and unjudged.any() and kind not in (Kind.CONFLICT, Kind.CHANGE)
    if unjudged_could_gain and reading.prediction_judged and Kind.CHANGE not in rivals:
        rivals.append(Kind.CHANGE)
    if rivals:
        advice += f". Within its numerical error, it could also be {' or '.join(repr(k.value) for k in rivals)}"
    # These are still open if only the errors that more work would cut are counted.
    open_kinds = {kind, *(replace(leaning, least_error=policy.PRECISE_SHARE).judge()[0] for leaning in leanings)}
    may_be_harmless = len(open_kinds) > 1 and not open_kinds.isdisjoint({Kind.HARMLESS, Kind.UNKNOWN})

    shifts = np.array([neighbour.shifts for neighbour in scales.nearest])
    side, most = np.unravel_index(np.nan_to_num(shifts).argmax(), shifts.shape)
    neighbour = scales.nearest[side]
    least_shift = float(np.nanmax(shifts, initial=0))
    complete = not np.isnan(shifts).any()
    # A gain of zero says nothing of the data that the prior does reach.
    gain_is_telling = reading.prediction_judged and (not unscored or reading.may_gain)
    lacks_a_part = bool(unjudged_could_gain or not complete or reading.withheld)
    found = Finding(
        kind=kind,
        shift=least_shift if complete else np.nan,
        mcse=float(neighbour.shift_errors[most]) if complete else np.nan,
        least_shift=least_shift,
        quantity=str(neighbour.moves.labels[most]) if np.isfinite(shifts).any() else "",
        gain=float(scales.gains[scales.best]) if gain_is_telling else np.nan,
        dse=float(scales.dse[scales.best]) if gain_is_telling else np.nan,
        gain_mcse=scales.error_of_best if gain_is_telling else np.nan,
        advice=advice,
        support=float(reading.for_wider.max()),
        rivals=rivals,
        flips=any(neighbour.moves.flips.any() for neighbour in reading.plausible),
    )
    imprecise = scales.imprecise() if may_be_harmless else ()
    questions = OpenQuestions(len(open_kinds) > 1 or lacks_a_part, may_be_harmless or lacks_a_part, imprecise)
    return found, questions, [neighbour.step for neighbour in reading.plausible]


@dataclass(frozen=True)
class _Reading:
    """Applies the rules of the findings to one prior's scales.

    Each number is first moved by ``errors`` times its numerical error, towards a more serious finding.

    An error counts only if it is above the share ``least_error`` of the limit that its number is held against.
    """

    scales: Scales
    unscored: Sequence[str]
    errors: float = 0.0
    least_error: float = 0.0

    def _allowance(self, error: np.ndarray, limit: float) -> np.ndarray:
        """Return the amount to add to each number: ``errors`` times its error, or 0 if that error does not count."""
        counts = np.isfinite(error) & (error > self.least_error * limit)
        return self.errors * np.where(counts, error, 0)

    @property
    def _gains(self) -> np.ndarray:
        return self.scales.gains + self._allowance(self.scales.gain_errors, policy.CLEARLY_WORSE)

    @property
    def _log_bayes_factors(self) -> np.ndarray:
        return self.scales.log_bayes_factors + self._allowance(self.scales.evidence_errors, policy.CONFLICT)

    def _gains_by(self, data_errors: float) -> bool:
        """Whether the best scale gains enough to mention, and by so many of its standard errors over data sets."""
        best = np.nan_to_num(self._gains, nan=-np.inf).argmax()
        return bool(self._gains[best] > np.fmax(policy.CLEARLY_WORSE, data_errors * self.scales.dse[best]))

    @property
    def may_gain(self) -> bool:
        """Whether the best scale gains enough to mention, and by more than one standard error over data sets."""
        return self._gains_by(1)

    @property
    def prediction_judged(self) -> bool:
        """Whether enough gains are known to say if another scale predicts better.

        The current scale must be judged. Unless some scale gains, so must each neighbour one step away that the data
        allow, since the absence of a gain proves nothing while one of those is unjudged.
        """
        judged, rows = self.scales.judged, [n.row for n in self.plausible if abs(n.step) == 1]
        return bool(judged[self.scales.current]) and (self.may_gain or bool(judged[rows].all()))

    @property
    def withheld(self) -> list[Neighbour]:
        """The neighbours that the data allow, and that lack some estimates."""
        return [neighbour for neighbour in self.plausible if neighbour.is_withheld]

    @property
    def for_wider(self) -> np.ndarray:
        """The log Bayes factors of the wider priors, and zero for the others."""
        is_wider = (np.array(self.scales.steps) > 0) | self.scales.variation.either_way
        return np.where(is_wider, np.nan_to_num(self._log_bayes_factors), 0)

    @property
    def plausible(self) -> list[Neighbour]:
        """The neighbours that neither predict clearly worse than the current scale, nor have far less evidence."""
        worse = -self._gains > np.fmax(policy.CLEARLY_WORSE, 2 * self.scales.dse)
        supports = self._log_bayes_factors
        return [n for n in self.scales.neighbours if not (worse[n.row] or supports[n.row] < n.least_support)]

    def judge(self) -> tuple[Kind, str]:
        """Return the kind and the advice of the first rule that applies."""
        view, blind = self.scales.view, ""
        if self.unscored:
            blind = f"it reaches no scored data, only {listing(map(repr, self.unscored))}: to score that, use var_names"
        if conflict := self._conflict():
            return Kind.CONFLICT, conflict
        if self._gains_by(2):
            return Kind.CHANGE, self._worth_changing()
        neighbours = sorted(self.plausible, key=lambda own: -np.nanmax(own.shifts, initial=0))
        for neighbour in neighbours:
            if flip := self._flip(neighbour):
                advice = f"a conclusion depends on it, and {blind or self._left_open(neighbour)}."
                return Kind.SENSITIVE, f"{advice} {neighbour.phrase} {flip}"
        for neighbour in neighbours:
            if move := self._move(neighbour):
                advice = f"it moves an estimate, and {blind or self._left_open(neighbour)}."
                return Kind.SENSITIVE, f"{advice} {neighbour.phrase} {move}{self._what_stands()}"
        if self.may_gain:
            return Kind.CHANGE, f"perhaps {self._worth_changing()}"
        for neighbour in self.withheld:
            why = view.problems[neighbour.row] or "some estimates are withheld"
            return Kind.UNKNOWN, f"could not be judged: {neighbour.phrase.lower()} may matter, but {why}"
        if self.scales.evidence_still_rises:
            return Kind.UNKNOWN, "could not be judged: the evidence still rises at the widest scale that was reached"
        if self.scales.variation.blind:
            why = "it outweighs the data, and with no gradient of the likelihood a far scale cannot be looked for"
            return Kind.UNKNOWN, f"could not be judged: {why}. Try wider scales with select_prior"

        if not blind and self.prediction_judged:
            return Kind.HARMLESS, f"harmless: {self.scales.variation.tried}"
        why = blind or (self.scales.why_unjudged() if view.kind.predictive else Reason.ONE_TERM())
        return Kind.HARMLESS, (
            f"harmless to the estimates: {self.scales.variation.tried}. Prediction could not be judged: {why}"
        )

    def _left_open(self, neighbour: Neighbour) -> str:
        """Say in words why the data do not rule out a neighbour."""
        if self.scales.judged[neighbour.row] or not self.scales.view.kind.predictive:
            return "the data cannot decide"
        return "it is not known which predicts better (select_prior works harder on that)"

    def _conflict(self) -> str:
        """Return the advice for a conflict if a wider prior has far more evidence, and otherwise an empty string."""
        scales, for_wider = self.scales, self.for_wider
        if for_wider.max() <= policy.CONFLICT:
            return ""
        # The example is the scale that predicts best if that is a wider one, or else the one with most evidence.
        example = scales.best if self.may_gain and scales.steps[scales.best] > 0 else int(for_wider.argmax())
        effects = []
        if self.may_gain and example == scales.best:
            effects.append(self._predicts_better())
        if move := self._largest_move(example):
            effects.append(move)
        effect = " and ".join(effects) or "suits the data better"
        return f"in conflict with the data: {scales.variation.remedy}. {scales.view.name(example)} {effect}"

    def _predicts_better(self) -> str:
        scales = self.scales
        return f"predicts {nats(scales.gains[scales.best])} nats better (± {nats(scales.dse[scales.best])})"

    def _worth_changing(self) -> str:
        effects = " and ".join(filter(None, [self._predicts_better(), self._largest_move(self.scales.best)]))
        return f"worth changing for prediction: {self.scales.view.name(self.scales.best)} {effects}"

    def _largest_move(self, row: int) -> str:
        """Say in words what the scale in this row does to the estimates, or return "" if that is not known."""
        moves = self.scales.moves_to(row)
        if np.nanmax(moves.size, initial=0) > policy.SLIGHT_MOVE:
            return _moving(moves, int(np.nanargmax(moves.size)))
        if moves.widening.max() > policy.WIDER:
            return _widening(moves, int(moves.widening.argmax()))
        if np.isfinite(moves.size).all():
            return f"moves no estimate by over {policy.SLIGHT_MOVE} sd"
        return ""

    def _flip(self, neighbour: Neighbour) -> str:
        """Say in words how a neighbour flips a conclusion, or return "" if it does not. Claims come first."""
        moves = neighbour.moves
        flipped = np.flatnonzero(neighbour.crossing + self._allowance(neighbour.crossing_errors, policy.LARGE_MOVE) > 0)
        if not len(flipped):
            return ""
        first = min(
            flipped.tolist(), key=lambda own: (not moves.is_claim[own], moves.on_threshold[0, own], -moves.size[own])
        )
        label, holds = moves.labels[first], moves.holds[1, first]
        if moves.is_claim[first]:
            before, after = (probability_label(p, moves.threshold[first]) for p in moves.centre[:, first])
            text = f"makes {label} {'hold' if holds else 'fail'}: its probability goes from {before} to {after}"
        else:
            side = "above" if moves.margins[1, first, 0] > 0 else "below"
            text = f"makes the interval of {label} {f'lie {side}' if holds else 'cover'} {moves.null_label(first)}"
        return text + (", but it sits on its threshold as it is" if moves.on_threshold[0, first] else "")

    def _what_stands(self) -> str:
        """Say that no conclusion flips, if that is known of every neighbour that the data allow."""
        if self.withheld or not all(neighbour.moves.is_known.all() for neighbour in self.plausible):
            return ""
        moves = self.plausible[0].moves
        if not moves.is_claim.any():
            return f". No interval starts or stops covering {'its null value' if moves.null.any() else 'zero'}"
        if not moves.holds[0, moves.is_claim].all():
            return ". No claim changes"
        return ". The claim holds all the same" if moves.is_claim.sum() == 1 else ". The claims hold all the same"

    def _move(self, neighbour: Neighbour) -> str:
        """Say in words how a neighbour makes a large change in an estimate or its interval's width, or return ""."""
        moves = neighbour.moves
        shifts = np.nan_to_num(neighbour.shifts + self._allowance(neighbour.shift_errors, policy.LARGE_MOVE))
        if shifts.max() > policy.LARGE_MOVE:
            return _moving(moves, int(shifts.argmax()))

        limit = np.log(policy.WIDER)
        log_widening = np.log(moves.widening) + self._allowance(neighbour.width_errors, limit)
        if log_widening.max() > limit:
            return _widening(moves, int(log_widening.argmax()))
        return ""


def _moving(moves: Moves, quantity: int) -> str:
    before, after = told_apart(*moves.centre[:, quantity])
    if moves.is_claim[quantity]:
        return f"moves the probability of {moves.labels[quantity]} from {before} to {after}"
    return f"moves {moves.labels[quantity]} from {before} to {after} ({number_label(moves.size[quantity], 2)} sd)"


def _widening(moves: Moves, quantity: int) -> str:
    return (
        f"changes the width of the interval of {moves.labels[quantity]} by a factor of {moves.widening[quantity]:.1f}"
    )
