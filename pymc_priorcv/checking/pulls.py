"""Estimate where the data would take a parameter if it had no prior of its own. This is called the data's *pull*.

A prior that is far too tight looks flat nearby, since halving or doubling it changes nothing. The slope g and the
curvature h of the rest of the log posterior still show it. For w ~ N(m, s²), the log evidence at the scale s exceeds
that at s = 0 by about

    g² s² / (2 (1 + h s²)) - log(1 + h s²) / 2,    which peaks at s² = (g² - h) / h².

Both are taken along the line on which the other parameters adjust to w, as a slope adjusts to an uncentred intercept.
The estimate only says which scale to try: that scale is then scored like any other.
"""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from pymc_priorcv.core import policy
from pymc_priorcv.core.aliases import Variable
from pymc_priorcv.model import probing
from pymc_priorcv.model.candidate import Candidate
from pymc_priorcv.model.density.joint import NO_DERIVATIVE, chunks, gradient
from pymc_priorcv.model.density.joint import total as summed
from pymc_priorcv.model.editing.clone import added_transform
from pymc_priorcv.model.graph.layout import join
from pymc_priorcv.model.graph.program import building

#: A function from (points, parameters) to an array of the same shape.
Field = Callable[[np.ndarray], np.ndarray]

#: The regressions take so many draws for each parameter, but at least the second number.
_DRAWS_PER_PARAMETER, _FEWEST_DRAWS = 10, 100
#: The curvature is read at so many draws, over a step of so many posterior sds.
_CURVATURE_DRAWS, _STEP = 16, 0.1
#: Of more entries than this, only those whose mean slope is largest relative to its sd are examined.
_MOST_ENTRIES = 300
#: Collinear scores are what the regressions are for, so only directions that are lost in rounding are dropped.
_ROUNDING = 1e-13


@dataclass(frozen=True)
class Pull:
    """The slope and curvature of the log posterior without a variable's own prior, for each entry of the variable.

    All are on the variable's own (constrained) scale. Entries that were not examined have NaN.

    Attributes
    ----------
    mean, sd
        The posterior mean and sd.
    slope, curvature
        g and h. The curvature is negative far out, where a noise scale grows to make up for the entry, and for the
        scale of effects that the data find larger than their noise.
    held_still
        The curvature where the other parameters do not follow.
    is_positive
        Whether the entry cannot fall below zero.
    """

    mean: np.ndarray
    sd: np.ndarray
    slope: np.ndarray
    curvature: np.ndarray
    held_still: np.ndarray
    is_positive: np.ndarray

    @property
    def _notable(self) -> float:
        """The threshold of z² above which an entry's gain in likelihood counts, allowing for the number of entries."""
        return 2 * (policy.PULL + np.log(len(self.mean)))

    @property
    def information(self) -> np.ndarray:
        """The data's information on each entry, which is |h|.

        For a scale, whose slope at zero says nothing, it is the information of its effects, ``held_still``.
        """
        has_slope = self.slope**2 > self._notable * np.abs(self.curvature)
        return np.where((self.curvature > 0) | has_slope, np.abs(self.curvature), self.held_still)

    @property
    @np.errstate(all="ignore")
    def factor(self) -> float:
        """By how much the data would widen the prior's scale for the entry that needs it most, or 1."""
        excess = self.slope**2 - self.curvature
        notable = (self.information > 0) & (1 + excess / self.information > self._notable)
        room = np.where(self.is_positive & (self.slope < 0), self.mean, np.inf)
        return float(np.max(np.minimum(np.sqrt(excess) / self.information, room) / self.sd, where=notable, initial=1))

    def passes(self, bound: np.ndarray, outwards: int) -> np.ndarray:
        """Return whether the likelihood still rises notably at a bound, going outwards, as (entries,)."""
        slope_there = outwards * (self.slope + self.curvature * (self.mean - bound))
        return (slope_there > 0) & (slope_there**2 > self._notable * self.information)


@np.errstate(all="ignore")
def pulls(candidate: Candidate, sample: np.ndarray, names: Sequence[str]) -> dict[str, Pull]:
    """Estimate the data's pull on each of some continuous variables, from (draws, parameters) of the posterior.

    The result is by name. It is empty if there is no gradient, or if too few draws have a finite one.
    """
    density, size = candidate.density, sample.shape[1]
    if not names or not (scores := _scores(candidate, names)):
        return {}
    total_score, own_score = scores
    draws = sample[:: max(1, len(sample) // max(_FEWEST_DRAWS, _DRAWS_PER_PARAMETER * size))]
    at_all = total_score(draws)
    finite = np.isfinite(at_all).all(axis=1)
    draws, total = draws[finite], at_all[finite]
    if len(draws) < _CURVATURE_DRAWS:
        return {}
    steps = _STEP * draws.std(axis=0) * ~density.discrete
    natural = partial(_natural, candidate)

    def slopes(points: np.ndarray, total: np.ndarray) -> np.ndarray:
        """Return the slope of the log posterior less each parameter's own log prior, on that parameter's own scale."""
        return (total - own_score(points)) * 2 * steps / (natural(points + steps) - natural(points - steps))

    spans = {name: density.layout.slices[_place(candidate, name)] for name in names}
    entries = np.concatenate([np.arange(size)[span] for span in spans.values()])
    at_draws = np.nan_to_num(slopes(draws, total), posinf=0, neginf=0)[:, entries]
    steadiest = np.argsort(-np.nan_to_num(np.abs(at_draws.mean(axis=0)) / at_draws.std(axis=0)))[:_MOST_ENTRIES]
    entries, at_draws = entries[steadiest], at_draws[:, steadiest]
    followers = _regressions(total, at_draws, entries)

    few = slice(None, None, len(draws) // _CURVATURE_DRAWS)
    start, count = draws[few], len(draws[few])
    moves = (natural(start + steps) - natural(start))[:, entries]

    def curvatures(followers: np.ndarray) -> np.ndarray:
        """Return h for each entry by finite differences: minus the change in slope along its line, over its move."""
        moved = start - moves.T[..., None] * followers[:, None]
        moved[np.arange(len(entries)), :, entries] += steps[entries, None]
        flat = moved.reshape(-1, size)
        total_after = total_score(flat)
        own_after = slopes(flat, total_after).reshape(moved.shape)[np.arange(len(entries)), :, entries]
        of_others = np.einsum("edp,ep->ed", total_after.reshape(-1, count, size) - total[few], followers)
        return -(own_after - at_draws[few].T - of_others).sum(axis=1) / moves.sum(axis=0)

    # A score has mean zero, so this is the mean slope with the noise that the others explain taken out.
    slope, curvature, held_still = np.full((3, size), np.nan)
    slope[entries] = at_draws.mean(axis=0) - followers @ total.mean(axis=0)
    curvature[entries], held_still[entries] = curvatures(followers), curvatures(0 * followers)
    values = natural(draws)
    columns = values.mean(axis=0), values.std(axis=0), slope, curvature, held_still, density.positive
    return {name: Pull(*(column[span] for column in columns)) for name, span in spans.items()}


def _regressions(scores: np.ndarray, slopes: np.ndarray, entries: np.ndarray) -> np.ndarray:
    """Regress each entry's (draws,) slopes on the other parameters' scores, and return the coefficients B.

    A score here is the gradient of the log posterior. B is (entries, parameters), and is zero if there are fewer than
    two draws for each parameter.

    For a normal posterior it is exact: as the entry grows by one, the others fall by B.
    """
    if 2 * scores.shape[1] > len(scores):
        return np.zeros((len(entries), scores.shape[1]))
    units = np.where(scores.std(axis=0) > 0, scores.std(axis=0), np.inf)
    standard = (scores - scores.mean(axis=0)) / units
    inverse = np.linalg.pinv(standard.T @ standard, _ROUNDING, hermitian=True)
    with_own = slopes.T @ standard @ inverse
    # This takes the entry's own score out of its regression.
    own = np.nan_to_num(with_own[np.arange(len(entries)), entries] / inverse[entries, entries])
    return (with_own - own[:, None] * inverse[entries]) / units


def _place(candidate: Candidate, name: str) -> int:
    """Return a variable's position among the model's free variables."""
    return [item.name for item in candidate.density.natural_layout.entries].index(name)


def _natural(candidate: Candidate, points: np.ndarray) -> np.ndarray:
    """Transform unconstrained points to each variable's own scale, except where a transform mixes the entries."""
    density, model = candidate.density, candidate.variant.terms.model
    pairs = zip(model.free_RVs, density.natural(points, candidate.hyper), density.layout.split(points))
    return join([x if x.shape == u.shape and added_transform(model, rv) is None else u for rv, x, u in pairs])


def _scores(candidate: Candidate, names: Sequence[str]) -> tuple[Field, Field] | None:
    """Return functions for the gradient of the log posterior, and for that of each named variable's own log prior.

    Both are in the continuous parameters. The result is None if a derivative is not available.
    """
    density = candidate.density
    continuous = [x for x in density.values if x.dtype.startswith("float")]

    def field(slopes: dict[Variable, Variable]) -> Field:
        program = density.program(list(slopes.values()))
        spans = [density.layout.slices[density.values.index(x)] for x in slopes]
        columns = np.concatenate([np.arange(span.start, span.stop) for span in spans])

        def evaluated(points: np.ndarray) -> np.ndarray:
            result = np.zeros(points.shape)
            for part in chunks(len(points), density.observations.layout.size):
                result[part, columns] = join(program.map(density.layout.split(points[part]), candidate.hyper))
            return result

        return lambda points: probing.guarded(evaluated, points, density.layout.size)

    with building(), contextlib.suppress(*NO_DERIVATIVE):
        values = [density.values[_place(candidate, name)] for name in names]
        own = field({x: gradient(density.priors[name], [x])[0] for name, x in zip(names, values)})
        if density.differentiable:
            return partial(probing.slopes, [candidate]), own
        whole = summed([*density.priors.values(), *density.fitted])
        return field(dict(zip(continuous, gradient(whole, continuous)))), own
    return None
