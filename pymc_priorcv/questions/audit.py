"""Vary every prior's scale in turn, over ranges that the posterior suggests, with one store of fits."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import xarray as xr

from .. import compat, policy
from ..criteria import FREE_ENERGY, Criterion
from ..grid import Axis, Grid, Row, number_label
from ..model import probing
from ..model.candidate import Candidate
from ..model.density.observations import scored_names
from ..model.density.offsets import offsets
from ..model.density.splitting import Split
from ..model.density.terms import build_terms
from ..model.editing.clone import copy_model
from ..model.editing.keys import Keys
from ..model.editing.roles import terms_reached
from ..model.editing.scales import Coverage, Scale, find_scales
from ..model.space import Space
from ..numerics import tails
from ..numerics.pooling import normalise
from ..problem import Problem
from ..scoring.scores import Scores
from ..settings import Settings
from .sweep import Sweep

#: A scale is multiplied by two to these powers: always, and where each needs its own graph.
_ALWAYS, _PREBUILT = (-1, 0, 1), (-2, -1, 1, 2)


def chosen_priors(keys: Keys, var_names: Sequence[str] | None) -> Coverage:
    """The scales to vary, and what becomes of every other prior and of each Potential that is not scored."""
    scored = scored_names(keys, var_names)
    coverage = find_scales(keys, offsets(build_terms(copy_model(keys.model), {}, scored, Split.NONE)))
    potentials = {x.name: "a Potential has no scale" for x in keys.model.potentials if x.name not in scored}
    return replace(coverage, untested=coverage.untested | potentials)


def only_unscored(keys: Keys, scale: Scale, var_names: Sequence[str] | None) -> list[str]:
    """The terms that a prior reaches, if none of them is scored."""
    reached = terms_reached(keys.model, keys.target(scale.key).variable)
    return reached if set(reached).isdisjoint(scored_names(keys, var_names)) else []


def criterion_for(space: Space, settings: Settings) -> Criterion:
    """A likelihood of one term leaves nothing to predict. Its scales are then ranked by the evidence.

    No finding rests on that rank: a check reads the evidence only for conflicts, whatever the criterion.
    """
    return settings.criterion if space.observations.count > 1 else FREE_ENERGY


def log_evidence_along(scale: Scale, data: xr.Dataset) -> np.ndarray:
    """Each candidate's log evidence up to a constant, and NaN where the scale changes that constant."""
    unnormalised = scale.key.endswith(".eta") and not compat.MATRICES_ARE_NORMALISED
    if unnormalised or "log_evidence" not in data:
        return np.full(data.sizes["candidate"], np.nan)
    return data["log_evidence"].to_numpy()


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
        self._symbolic = self.base.variant.terms.hypers

    def candidate(self, scale: Scale, step: int) -> Candidate:
        key, factor = scale.key, 2.0 ** (step * scale.power)
        value = self.base.row[key] * factor
        if key in self._symbolic:
            made = self.base.with_values({key: self.base.hyper[list(self._symbolic).index(key)] * factor})
        else:
            made = next(c for c in self.sweep.space.candidates if c.row[key] == value)
        return replace(made, row={key: value if np.ndim(value) == 0 else np.squeeze(value)})

    def rows(self, scale: Scale) -> list[Candidate]:
        return [self.candidate(scale, step) for step in sorted(self.steps[scale])]

    def grid(self, scale: Scale) -> Grid:
        """Along the key's own values, or along multiples where those are arrays."""
        rows, present = [c.row for c in self.rows(scale)], self.base.row[scale.key]
        if np.ndim(present):
            unit, suffix = 1.0, "×"
        else:
            unit, suffix = float(present), ""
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
            # A strong prior is expected to need a fit on each side, and each further round one more.
            problem = self._problem([c for scale in self.steps for c in self.rows(scale)], anchors=2 * strong + round_)
            scores = self.sweep.evaluator.evaluate(problem)
            further = {scale: self._further(scale, problem, scores) for scale in self.steps}
            if round_ == policy.EXTENSIONS or not any(further.values()):
                break
            for scale, steps in further.items():
                self.steps[scale] |= steps
        return problem, scores

    def _problem(self, rows: Sequence[Candidate], anchors: int) -> Problem:
        problem = self.sweep.problem
        if not self.sweep.store.history(self.base).fits:
            anchors += 1
        settings = replace(problem.settings, anchors=anchors)
        needed = {self.candidate(scale, step).key for scale in self.steps for step in _ALWAYS}
        optional = frozenset(c.key for c in rows) - needed
        return replace(problem, contenders=rows, current=self.base, settings=settings, optional=optional)

    def _sample(self) -> np.ndarray | None:
        """(draws, parameters) from the current posterior, if it can be had."""
        if fits := self.sweep.store.history(self.base).anchors_at(self.base):
            return fits[0].draws[:: max(1, fits[0].count // policy.RESAMPLED)]
        return self.sweep.evaluator.evaluate(replace(self._problem([self.base], 0), quantities=None)).sample

    def _suggested(self, scale: Scale, sample: np.ndarray) -> tuple[list[int], bool]:
        """The two narrowest scales within reach that differ from the current one; and whether that is strong."""
        halvings = -np.arange(1, policy.MOST_HALVINGS + 1)
        with np.errstate(all="ignore"):
            logs = probing.log_priors([self.candidate(scale, step) for step in (0, 1, *halvings)], sample)
            current, doubled, halved = logs[0], logs[1], logs[2:]
            weights, _ = normalise(halved - current)
            different = (halved - current).var(axis=1) > policy.NO_DIFFERENT
            strong = bool((doubled - current).var() > policy.STRONG)
        # The reach ends at the first halving that leaves too few effective draws.
        reached = np.logical_and.accumulate(tails.effective_size(weights) > policy.WITHIN_REACH * len(sample))
        return halvings[reached & different][-2:].tolist(), strong

    def _further(self, scale: Scale, problem: Problem, scores: Scores) -> set[int]:
        """Two more steps where an end of the range still gains, or at the wide end still raises the evidence."""
        steps, places = sorted(self.steps[scale]), problem.places(self.rows(scale))
        if scale.key not in self._symbolic:
            return set()
        losses, further = scores.columns[problem.settings.criterion].losses[places], set()
        evidence = scores.details.get("log_evidence", np.zeros(len(problem.candidates)))[places]
        for end, inner, direction in ((0, 1, -1), (-1, -2, 1)):
            with np.errstate(invalid="ignore"):
                total_gain, last_gain = losses[steps.index(0)] - losses[end], losses[inner] - losses[end]
            gains = policy.PROMISING < total_gain < np.inf and last_gain > policy.RISING
            if gains or (direction > 0 and evidence[end] - evidence[inner] > policy.RISING):
                further |= {steps[end] + direction, steps[end] + 2 * direction}
        return further
