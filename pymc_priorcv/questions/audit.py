"""Vary every prior's scale in turn, over ranges that the posterior suggests, with one store of fits."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from .. import policy
from ..grid import Axis, Grid, Row, number_label
from ..model import probing
from ..model.candidate import Candidate
from ..model.density.observations import scored_names
from ..model.density.offsets import offsets
from ..model.density.splitting import Split
from ..model.density.terms import build_terms
from ..model.editing.clone import copy_model
from ..model.editing.keys import Keys
from ..model.editing.scales import Scale, find_scales
from ..numerics import tails
from ..numerics.pooling import normalise
from ..problem import Problem
from ..scoring.scores import Scores
from .sweep import Sweep

#: A scale is multiplied by two to these powers: always, and where each needs its own graph.
_ALWAYS, _PREBUILT = (-1, 0, 1), (-2, -1, 1, 2)


def chosen_priors(keys: Keys, var_names: Sequence[str] | None) -> tuple[list[Scale], dict[str, str]]:
    """The scales to vary, and by name why each other prior cannot be."""
    scored = scored_names(keys, var_names)
    scales, untested = find_scales(keys, offsets(build_terms(copy_model(keys.model), {}, scored, Split.NONE)))
    return scales, untested | {
        x.name: "a Potential has no scale" for x in keys.model.potentials if x.name not in scored
    }


def first_rows(keys: Keys, scales: Sequence[Scale]) -> list[Row]:
    """The current prior, then the values that the space must build in advance."""
    base = {scale.key: _present(keys, scale.key) for scale in scales}
    fixed = [scale for scale in scales if keys.needs_constant(scale.key)]
    return [base, *(base | {s.key: base[s.key] * 2.0 ** (step * s.power)} for s in fixed for step in _PREBUILT)]


def _present(keys: Keys, key: str) -> float | np.ndarray:
    current, parameter = keys.current(key), keys.target(key).parameter
    return current if parameter is None or np.ndim(current) == 0 else keys.value(parameter.expression).astype(float)


class Audit:
    """``steps`` has the powers of two by which each scale is multiplied."""

    def __init__(self, sweep: Sweep, scales: Sequence[Scale]) -> None:
        self.sweep, self.base = sweep, sweep.space.candidates[0]
        self.steps = {scale: set(_ALWAYS) for scale in scales}
        self._symbolic = self.base.variant.terms.thetas

    def candidate(self, scale: Scale, step: int) -> Candidate:
        key, factor = scale.key, 2.0 ** (step * scale.power)
        value = self.base.row[key] * factor
        if key in self._symbolic:
            made = self.base.with_values({key: self.base.theta[list(self._symbolic).index(key)] * factor})
        else:
            made = next(c for c in self.sweep.space.candidates if c.row[key] == value)
        return replace(made, row={key: value if np.ndim(value) == 0 else np.squeeze(value)})

    def rows(self, scale: Scale) -> list[Candidate]:
        return [self.candidate(scale, step) for step in sorted(self.steps[scale])]

    def grid(self, scale: Scale) -> Grid:
        """Along the key's own values, or along multiples where those are arrays."""
        rows, present = [c.row for c in self.rows(scale)], self.base.row[scale.key]
        unit, suffix = (1.0, "×") if np.ndim(present) else (float(present), "")
        positions = unit * 2.0 ** (scale.power * np.array(sorted(self.steps[scale])))
        return Grid(rows, [Axis(scale.key, positions, [number_label(x) + suffix for x in positions], unit)])

    def run(self) -> tuple[Problem, Scores]:
        """Score every step, and go on where a range's end still gains."""
        sample, strong = self._sample(), 0
        for scale, steps in self.steps.items():
            if scale.key not in self._symbolic:
                steps.update(_PREBUILT)
            elif sample is not None:
                narrower, is_strong = self._suggested(scale, sample)
                steps.update(narrower)
                strong += is_strong
        for round_ in range(policy.EXTENSIONS + 1):
            problem = self._problem([c for scale in self.steps for c in self.rows(scale)], 2 * strong + round_)
            scores = self.sweep.evaluator.evaluate(problem)
            further = {scale: self._further(scale, problem, scores) for scale in self.steps}
            if round_ == policy.EXTENSIONS or not any(further.values()):
                break
            for scale, steps in further.items():
                self.steps[scale] |= steps
        return problem, scores

    def _problem(self, rows: Sequence[Candidate], anchors: int) -> Problem:
        problem = self.sweep.problem
        settings = replace(problem.settings, anchors=anchors + (not self.sweep.store.history(self.base).fits))
        needed = {self.candidate(scale, step).key for scale in self.steps for step in _ALWAYS}
        optional = frozenset(c.key for c in rows) - needed
        return replace(problem, rows=rows, current=self.base, settings=settings, optional=optional)

    def _sample(self) -> np.ndarray | None:
        if fits := self.sweep.store.history(self.base).anchors_at(self.base):
            return fits[0].draws[:: max(1, fits[0].count // policy.RESAMPLED)]
        return self.sweep.evaluator.evaluate(replace(self._problem([self.base], 0), quantities=None)).sample

    def _suggested(self, scale: Scale, sample: np.ndarray) -> tuple[list[int], bool]:
        """Narrower scales that differ from the current one and are within its reach; and whether it is strong."""
        steps = np.array([0, 1, *range(-1, -policy.MOST_HALVINGS - 1, -1)])
        with np.errstate(all="ignore"):
            logs = probing.log_priors([self.candidate(scale, step) for step in steps], sample)
            variance, weights = (logs - logs[0]).var(1), normalise(logs - logs[0])[0]
        near = np.cumprod(tails.effective_size(weights[2:]) > policy.WITHIN_REACH * len(sample)).astype(bool)
        narrower = steps[2:][near & (variance[2:] > policy.NO_DIFFERENT)]
        return narrower[-2:].tolist(), bool(variance[1] > policy.STRONG)

    def _further(self, scale: Scale, problem: Problem, scores: Scores) -> set[int]:
        """Two more steps where an end of the range still gains, or at the wide end still raises the evidence."""
        steps, places = sorted(self.steps[scale]), problem.places(self.rows(scale))
        if scale.key not in self._symbolic:
            return set()
        losses, further = scores.columns[problem.settings.criterion].losses[places], set()
        evidence = scores.details.get("log_evidence", np.zeros(len(problem.candidates)))[places]
        for end, inner, direction in ((0, 1, -1), (-1, -2, 1)):
            with np.errstate(invalid="ignore"):
                total, last = losses[[steps.index(0), inner]] - losses[end]
            gains = policy.PROMISING < total < np.inf and last > policy.RISING
            if gains or (direction > 0 and evidence[end] - evidence[inner] > policy.RISING):
                further |= {steps[end] + direction, steps[end] + 2 * direction}
        return further
