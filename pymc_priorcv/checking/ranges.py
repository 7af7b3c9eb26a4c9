"""The scales that a check tries for each prior: a first range that the posterior suggests, and its extensions."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pymc_priorcv.core import policy
from pymc_priorcv.core.grid import Axis, Grid, Row, number_label
from pymc_priorcv.model import probing
from pymc_priorcv.model.candidate import Candidate
from pymc_priorcv.model.editing.keys import Keys
from pymc_priorcv.model.editing.scales import Scale
from pymc_priorcv.model.space import Space
from pymc_priorcv.numerics import tails
from pymc_priorcv.numerics.pooling import normalise

from .pulls import Pull
from .scales import Change, Scales, Variation

#: The steps that are always tried, and those that are built in advance where each scale needs its own graph.
ALWAYS, _PREBUILT = (-1, 0, 1), (-2, -1, 1, 2)
#: Doubling a weak Normal prior's scale removes the share _TAKEN_OFF of its effect on a mean. The step _NEARLY_FLAT
#: removes nearly all of it.
_TAKEN_OFF, _NEARLY_FLAT = 0.75, 3
#: No scale is multiplied by more than two to this power.
_FURTHEST = 40


def first_rows(keys: Keys, scales: Sequence[Scale]) -> list[Row]:
    """Return the grid rows to build in advance: the current prior, then other scales that each need their own graph."""
    base = {scale.key: _present(keys, scale.key) for scale in scales}
    fixed = [scale for scale in scales if keys.needs_constant(scale.key)]
    return [base, *(base | {s.key: base[s.key] * 2.0 ** (step * s.power)} for s in fixed for step in _PREBUILT)]


def _present(keys: Keys, key: str) -> float | np.ndarray:
    """Return a key's current value. An array is given as the float value of the parameter's own expression."""
    current, parameter = keys.current(key), keys.target(key).parameter
    return current if parameter is None or np.ndim(current) == 0 else keys.value(parameter.expression).astype(float)


class Range:
    """The scales to try for one prior.

    ``steps`` has the powers of two by which its scale is multiplied, in order.

    A ``strong`` prior is one whose neighbours are expected to need fits of their own. Only such a prior can hold a
    parameter far from the data, and it is ``blind`` until the data's pull on that parameter has been estimated. The
    ``far`` steps are those beyond a doubling whose estimates count for the finding.
    """

    def __init__(self, space: Space, scale: Scale, sample: np.ndarray | None) -> None:
        self.space, self.scale, self.base = space, scale, space.candidates[0]
        self._symbolic = scale.key in self.base.variant.terms.hypers
        self.steps, self.strong, self._extensions = list(ALWAYS), False, 0
        self.far: list[int] = []
        if not self._symbolic:
            self.steps = sorted({*ALWAYS, *_PREBUILT})
        elif sample is not None:
            self._narrow(sample)
        self.blind = self.strong

    def value(self, step: float) -> float | np.ndarray:
        """Return the key's value when the prior's scale is multiplied by two to the ``step``."""
        return self.base.row[self.scale.key] * 2.0 ** (step * self.scale.power)

    def position(self, step: float) -> float:
        """Return a step's place on an axis: the key's value, or for an array its multiple of the current one."""
        return 2.0 ** (step * self.scale.power) if np.ndim(self.value(0)) else float(self.value(step))

    def _label(self, step: float) -> str:
        return number_label(self.position(step)) + ("×" if np.ndim(self.value(0)) else "")

    def name(self, step: float) -> str:
        return f"{self.scale.key} = {self._label(step)}"

    def candidate(self, step: int) -> Candidate:
        """Return the candidate whose prior has this scale multiplied by two to the ``step``."""
        key, factor, value = self.scale.key, 2.0 ** (step * self.scale.power), self.value(step)
        if self._symbolic:
            place = list(self.base.variant.terms.hypers).index(key)
            made = self.base.with_values({key: self.base.hyper[place] * factor})
        else:
            made = next(c for c in self.space.candidates if c.row[key] == value)
        return replace(made, row={key: value if np.ndim(value) == 0 else np.squeeze(value)})

    @property
    def rows(self) -> list[Candidate]:
        return [self.candidate(step) for step in self.steps]

    @property
    def needed(self) -> list[Candidate]:
        """The candidates to score by a second method if the first fails: steps -1, 0 and 1, and the far ones."""
        return [self.candidate(step) for step in (*ALWAYS, *self.far)]

    def grid(self) -> Grid:
        positions, labels = np.array(list(map(self.position, self.steps))), list(map(self._label, self.steps))
        return Grid([c.row for c in self.rows], [Axis(self.scale.key, positions, labels, self.position(0))])

    def variation(self) -> Variation:
        """Describe how this prior was varied, with the changes that count for its finding."""
        changes = [Change(-1, "Halving its scale"), Change(1, "Doubling its scale")]
        changes += [Change(step, f"Multiplying its scale by {2**step:,}", least_support=-np.inf) for step in self.far]
        low, high = (number_label(2.0**step, 2) for step in (self.steps[0], self.steps[-1]))
        tried = f"halving or doubling it changes little, and no scale from {low} to {high} times it fits clearly better"
        return Variation(self.steps, changes, "check its centre, or widen it", tried, is_scale=True, blind=self.blind)

    def follow(self, pull: Pull) -> None:
        """Add the scale that the data pull towards as a far step, if it is more than twice the current one."""
        self.blind = False
        if (step := int(np.ceil(np.log2(pull.factor).clip(max=_FURTHEST)))) > 1:
            self._add_far(step)

    def _add_far(self, step: int) -> None:
        self.far, self.steps = [*self.far, step], sorted({*self.steps, step})

    def look_further(self, scales: Scales) -> bool:
        """Add a nearly flat scale if it could move an estimate enough to matter, and return whether it was added.

        Doubling a scale removes only three quarters of the prior's effect on a mean, so the rest could matter.
        """
        doubled = scales.neighbours[1]
        is_allowed = not scales.log_bayes_factors[doubled.row] < doubled.least_support
        could_matter = np.nanmax(doubled.shifts, initial=0) > _TAKEN_OFF * policy.LARGE_MOVE
        if added := self._symbolic and not self.far and is_allowed and could_matter:
            self._add_far(_NEARLY_FLAT)
        return bool(added)

    def _narrow(self, sample: np.ndarray) -> None:
        """Add the two narrowest scales that differ from the current one, and that reweighting its draws can reach.

        Also set ``strong``, if the log ratios of the doubled prior to the current one have a large variance.
        """
        halvings = -np.arange(1, policy.MOST_HALVINGS + 1)
        with np.errstate(all="ignore"):
            log_ratios = probing.log_prior_ratios([self.candidate(step) for step in (0, 1, *halvings)], sample)
            doubled, halved = log_ratios[1], log_ratios[2:]
            weights, _ = normalise(halved)
            different = halved.var(axis=1) > policy.NO_DIFFERENT
            self.strong = bool(doubled.var() > policy.STRONG)
        # Reweighting reaches no further than the first halving that leaves too few effective draws.
        reached = np.logical_and.accumulate(tails.effective_size(weights) > policy.WITHIN_REACH * len(sample))
        self.steps = sorted({*self.steps, *halvings[reached & different][-2:].tolist()})

    def extend(self, scales: Scales, stride: int) -> bool:
        """Extend the range where its ends call for that, and return whether any step was added.

        An end at which the gain still rises gets ``stride`` more steps. The wide end gets two if the evidence still
        rises there.
        """
        if not self._symbolic or self._extensions == policy.EXTENSIONS:
            return False
        further = set()
        for end, direction in ((self.steps[0], -1), (self.steps[-1], 1)):
            if scales.gain_still_rises(direction):
                further |= {end + direction * (1 + step) for step in range(stride)}
        if scales.evidence_still_rises and np.isfinite(scales.log_bayes_factors[-1]):
            further |= {self.steps[-1] + 1, self.steps[-1] + 2}
        self.steps = sorted({*self.steps, *further})
        self._extensions += bool(further)
        return bool(further)
