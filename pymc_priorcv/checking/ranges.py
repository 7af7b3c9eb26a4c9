"""The scales that a check tries for each prior: a first range that the posterior suggests, and its extensions."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pymc_priorcv.core import policy
from pymc_priorcv.core.grid import Axis, Grid, Row, number_label
from pymc_priorcv.model import probing
from pymc_priorcv.model.candidate import Candidate
from pymc_priorcv.model.editing.keys import Keys
from pymc_priorcv.model.editing.parameters import family_name
from pymc_priorcv.model.editing.paths import Path, Scale, Value, Weight
from pymc_priorcv.model.space import Space
from pymc_priorcv.numerics import tails
from pymc_priorcv.numerics.pooling import normalise

from .pulls import Pull
from .scales import Change, Scales, Variation

#: The steps that are always tried, and those that are built in advance where each scale needs its own graph.
ALWAYS, _PREBUILT = (-1, 0, 1), (-2, -1, 1, 2)
#: Those of a mixture's weights. The outer two can show a conflict.
_OF_WEIGHTS = (-3, -1, 0, 1, 3)
#: A mixture's scales are halved at most twice.
_LEAST_OF_MIXTURES = -2
#: Doubling a weak Normal prior's scale removes the share _TAKEN_OFF of its effect on a mean. The step _NEARLY_FLAT
#: removes nearly all of it.
_TAKEN_OFF, _NEARLY_FLAT = 0.75, 3
#: No scale is multiplied by more than two to this power.
_FURTHEST = 40


def first_rows(keys: Keys, scales: Sequence[Path]) -> list[Row]:
    """Return the grid rows to build in advance: the current prior, then other scales that each need their own graph."""
    base = {scale.key: present_value(keys, scale.key) for scale in scales}
    fixed = [scale for scale in scales if keys.needs_constant(scale.key)]
    return [base, *(base | {s.key: s.value(base[s.key], step)} for s in fixed for step in _PREBUILT)]


def present_value(keys: Keys, key: str) -> float | np.ndarray:
    """Return a key's current value. An array is given as the float value of the parameter's own expression."""
    current, parameter = keys.current(key), keys.target(key).parameter
    return current if parameter is None or np.ndim(current) == 0 else keys.value(parameter.expression).astype(float)


class Range:
    """The values to try for one prior's scale, or for a mixture's weights.

    ``steps`` has their places along the key's ``path``, in order. For a scale, each step is a doubling.

    A ``strong`` prior is one whose neighbours are expected to need fits of their own. Only such a prior can hold a
    parameter far from the data, and it is ``blind`` until the data's pull on that parameter has been estimated. The
    ``far`` steps are those beyond a doubling whose estimates count for the finding.

    Unless it ``may_narrow``, a scale is no more than halved.
    """

    def __init__(self, space: Space, path: Path, sample: np.ndarray | None = None, may_narrow: bool = True) -> None:
        self.space, self.path, self.base, self.may_narrow = space, path, space.candidates[0], may_narrow
        self.key, self.present = path.key, self.base.row[path.key]
        self.is_scale, self._symbolic = isinstance(path, Scale), path.key in self.base.variant.terms.hypers
        self.steps, self.strong, self._extensions = list(ALWAYS), False, 0
        self.far: list[int] = []
        if isinstance(path, Weight):
            self.steps = list(_OF_WEIGHTS)
        elif not self._symbolic:
            self.steps = sorted({*ALWAYS, *_PREBUILT})
        elif sample is not None:
            self._narrow(sample)
        self.blind = self.strong

    @property
    def least_step(self) -> int:
        """The lowest step that is tried. Below it a mixture's parts are separate spikes, and no longer one belief."""
        assert self.space.source.keys is not None
        is_mixture = family_name(self.space.source.keys.target(self.key).variable) == "Mixture"
        return _LEAST_OF_MIXTURES if self.is_scale and is_mixture else -policy.MOST_HALVINGS

    def value(self, step: float) -> Value:
        return self.path.value(self.present, step)

    def position(self, step: float) -> float:
        return self.path.position(self.present, step)

    def label(self, step: float, digits: int = 3) -> str:
        """Write a step's position. A weight gets the digits that tell it from 1."""
        position = self.position(step)
        if isinstance(self.path, Weight) and 0.9 < position < 1:
            digits += int(-np.log10(1 - position))
        return number_label(position, digits) + self.path.mark(self.present)

    def candidate(self, step: float) -> Candidate:
        """Return the candidate at a step. Where each needs its own graph, it must be one of ``steps``."""
        value = self.value(step)
        if self._symbolic:
            place = list(self.base.variant.terms.hypers).index(self.key)
            made = self.base.with_values({self.key: np.asarray(self.path.value(self.base.hyper[place], step))})
        else:
            made = next(c for c in self.space.candidates if c.row[self.key] == value)
        return replace(made, row={self.key: value if np.ndim(value) == 0 else np.squeeze(value)})

    def candidate_at_any(self, step: float) -> Candidate | None:
        """Return the candidate at any step, or None if the model is not valid there. This may build graphs."""
        if self._symbolic or step in self.steps:
            return self.candidate(step)
        return self.space.beside({self.key: self.value(step)})

    @property
    def rows(self) -> list[Candidate]:
        return [self.candidate(step) for step in self.steps]

    @property
    def needed(self) -> list[Candidate]:
        """The candidates to score by a second method if the first fails: steps -1, 0 and 1, and the far ones."""
        return [self.candidate(step) for step in (*ALWAYS, *self.far)]

    def grid(self) -> Grid:
        positions, labels = np.array(list(map(self.position, self.steps))), list(map(self.label, self.steps))
        return Grid([c.row for c in self.rows], [Axis(self.key, positions, labels, self.position(0))])

    def variation(self) -> Variation:
        """Describe how this prior was varied, with the changes that count for its finding."""
        if not self.is_scale:
            changes = [Change(step, f"A weight of {self.label(step)} for its first part") for step in (-1, 1)]
            tried = f"a weight of {self.label(-1)} or {self.label(1)} for its first part changes little"
            return Variation(self.steps, changes, "move weight to the part that suits them", tried, either_way=True)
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
        if added := self.is_scale and self._symbolic and not self.far and is_allowed and could_matter:
            self._add_far(_NEARLY_FLAT)
        return bool(added)

    def _narrow(self, sample: np.ndarray) -> None:
        """Add the two narrowest scales that differ from the current one, and that reweighting its draws can reach.

        Also set ``strong``, if the log ratios of the doubled prior to the current one have a large variance.
        """
        halvings = -np.arange(1, 1 - self.least_step if self.may_narrow else 2)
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

        An end at which the gain still rises gets ``stride`` more steps. So does the wide end if the evidence still
        rises there.
        """
        if not (self.is_scale and self._symbolic) or self._extensions == policy.EXTENSIONS:
            return False
        further = set()
        for end, direction in ((self.steps[0], -1), (self.steps[-1], 1)):
            if (direction > 0 or self.may_narrow) and scales.gain_still_rises(direction):
                further |= {end + direction * (1 + step) for step in range(stride)}
        if scales.evidence_still_rises and np.isfinite(scales.log_bayes_factors[-1]):
            further |= {self.steps[-1] + 1 + step for step in range(stride)}
        self.steps = sorted({*self.steps, *further})
        self._extensions += bool(further)
        return bool(further)
