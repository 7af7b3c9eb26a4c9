"""The scales that a check tries for each prior: a first range that the posterior suggests, and its extensions."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from .. import policy
from ..grid import Axis, Grid, Row, number_label
from ..model import probing
from ..model.candidate import Candidate
from ..model.editing.keys import Keys
from ..model.editing.scales import Scale
from ..model.space import Space
from ..numerics import tails
from ..numerics.pooling import normalise
from ..presentation.scales import Scales

#: A scale is multiplied by two to these powers: always, and where each needs its own graph.
ALWAYS, _PREBUILT = (-1, 0, 1), (-2, -1, 1, 2)


def first_rows(keys: Keys, scales: Sequence[Scale]) -> list[Row]:
    """The current prior, then the values that the space must build in advance."""
    base = {scale.key: _present(keys, scale.key) for scale in scales}
    fixed = [scale for scale in scales if keys.needs_constant(scale.key)]
    return [base, *(base | {s.key: base[s.key] * 2.0 ** (step * s.power)} for s in fixed for step in _PREBUILT)]


def _present(keys: Keys, key: str) -> float | np.ndarray:
    current, parameter = keys.current(key), keys.target(key).parameter
    return current if parameter is None or np.ndim(current) == 0 else keys.value(parameter.expression).astype(float)


class Range:
    """``steps`` has the powers of two by which one prior's scale is multiplied, in order.

    A ``strong`` prior is one whose neighbours are expected to need fits of their own.
    """

    def __init__(self, space: Space, scale: Scale, sample: np.ndarray | None) -> None:
        self.space, self.scale, self.base = space, scale, space.candidates[0]
        self._symbolic = scale.key in self.base.variant.terms.hypers
        self.steps, self.strong, self._extensions = list(ALWAYS), False, 0
        if not self._symbolic:
            self.steps = sorted({*ALWAYS, *_PREBUILT})
        elif sample is not None:
            self._narrow(sample)

    def candidate(self, step: int) -> Candidate:
        key, factor = self.scale.key, 2.0 ** (step * self.scale.power)
        value = self.base.row[key] * factor
        if self._symbolic:
            place = list(self.base.variant.terms.hypers).index(key)
            made = self.base.with_values({key: self.base.hyper[place] * factor})
        else:
            made = next(c for c in self.space.candidates if c.row[key] == value)
        return replace(made, row={key: value if np.ndim(value) == 0 else np.squeeze(value)})

    @property
    def rows(self) -> list[Candidate]:
        return [self.candidate(step) for step in self.steps]

    def grid(self) -> Grid:
        """Along the key's own values, or along multiples where those are arrays."""
        key, present = self.scale.key, self.base.row[self.scale.key]
        if np.ndim(present):
            unit, suffix = 1.0, "×"
        else:
            unit, suffix = float(present), ""
        positions = unit * 2.0 ** (self.scale.power * np.array(self.steps))
        labels = [number_label(x) + suffix for x in positions]
        return Grid([c.row for c in self.rows], [Axis(key, positions, labels, unit)])

    def _narrow(self, sample: np.ndarray) -> None:
        """Add the two narrowest scales that differ from the current one, and that its draws still reach."""
        halvings = -np.arange(1, policy.MOST_HALVINGS + 1)
        with np.errstate(all="ignore"):
            log_ratios = probing.log_prior_ratios([self.candidate(step) for step in (0, 1, *halvings)], sample)
            doubled, halved = log_ratios[1], log_ratios[2:]
            weights, _ = normalise(halved)
            different = halved.var(axis=1) > policy.NO_DIFFERENT
            self.strong = bool(doubled.var() > policy.STRONG)
        # The reach ends at the first halving that leaves too few effective draws.
        reached = np.logical_and.accumulate(tails.effective_size(weights) > policy.WITHIN_REACH * len(sample))
        self.steps = sorted({*self.steps, *halvings[reached & different][-2:].tolist()})

    def extend(self, scales: Scales, stride: int) -> bool:
        """Add so many steps where an end still gains, and two where the wide end still raises the evidence.

        Tells whether any was added.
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
