"""``method="integrate"``: integrate out the inner parameters, on lattices over the outer ones or, if many, at draws."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from pymc_priorcv.core import policy
from pymc_priorcv.core.errors import NotLatentError, listing
from pymc_priorcv.core.status import Reason
from pymc_priorcv.engine.conditionals.base import Conditional
from pymc_priorcv.engine.conditionals.choice import conditionals_for
from pymc_priorcv.engine.points.lattices.neighbours import neighbours
from pymc_priorcv.engine.points.lattices.peaks import Landmarks, find_peaks
from pymc_priorcv.engine.problem import Problem
from pymc_priorcv.engine.sampling.store import FitStore
from pymc_priorcv.engine.scoring.assessment import Score
from pymc_priorcv.engine.scoring.columns import gathered
from pymc_priorcv.engine.scoring.scores import Column, Scores
from pymc_priorcv.model import probing
from pymc_priorcv.model.candidate import Candidate

from . import costs
from .groups import FitGroup, Group, LatticeGroup
from .loop import Engine


class Options:
    """A cache of the conditionals that apply to each density of the last problem, cheapest first.

    Making them reads the whole design.
    """

    def __init__(self) -> None:
        self._last: tuple[Problem, list[list[Conditional]]] | None = None

    def __call__(self, problem: Problem) -> list[list[Conditional]]:
        """Return a list of conditionals for each density. Raises NotLatentError where a density has none."""
        if self._last is None or self._last[0] is not problem:
            densities = dict.fromkeys(c.density for c in problem.candidates)
            options = [_cheapest_first(problem, [c for c in problem.candidates if c.density is d]) for d in densities]
            self._last = problem, options
        return self._last[1]


class Integrating(Engine):
    """Scores candidates by numerical integration.

    Where several conditionals apply to a model, ``rank`` picks one by cost, with 0 for the cheapest. The second is
    tried where the cheapest leaves candidates unjudged.
    """

    names = ("integrate",)

    def __init__(self, store: FitStore, options: Options, rank: int) -> None:
        super().__init__(store)
        self._options, self._rank = options, rank
        #: The scores with estimates, by key. They are reused when a later problem widens the grid.
        self._known: dict[str, Score] = {}
        self._warnings: list[str] = []

    def check(self, problem: Problem) -> str:
        """Return why integration does not apply or, under ``method="auto"``, does not pay; or an empty string."""
        try:
            conditionals = self._conditionals(problem)
        except NotLatentError as obstacle:
            return str(obstacle)
        needs_draws = any(map(_needs_draws, conditionals))
        if problem.settings.max_fits == 0:
            return "integration needs the draws of a fit" if needs_draws and not self.store.fits else ""
        if not problem.settings.automatic:
            return ""
        if needs_draws:
            # The fits are needed anyway, so a conditional saves only the leave-out fits.
            own_effects = 2 * len(conditionals[0].inner) > problem.observations.count
            return "" if own_effects and problem.settings.target.leaves_out else "it needs the same fits"
        cost = sum(costs.integration(own, len(_families(own, problem.candidates))) for own in conditionals)
        # Where a good sample is at hand, or integration has failed once, nodes that may never suffice are not risked.
        if problem.settings.warm_start or self._rank:
            cost *= 2 ** max(0, len(conditionals[0].outer) - policy.DENSE_DIMENSIONS)
        return "" if cost <= costs.sampling(problem, conditionals[0]) else "sampling is cheaper"

    def _conditionals(self, problem: Problem) -> list[Conditional]:
        """One conditional for each density. Raises NotLatentError where there is none."""
        options = self._options(problem)
        if max(map(len, options)) <= self._rank:
            raise NotLatentError("there is no other way to integrate it")
        return [own[min(self._rank, len(own) - 1)] for own in options]

    def groups(self, problem: Problem, candidates: Sequence[Candidate]) -> Iterator[list[Group]]:
        """Yield a group for each family, or for a few neighbours, one at a time to keep few solves in memory."""
        best = np.inf
        for conditional in self._conditionals(problem):
            families = _families(conditional, candidates)
            if _needs_draws(conditional):
                for family in families:
                    yield [FitGroup(problem, family, self.store, self.block(family[0]), self.store.size, conditional)]
            elif families:
                peaks = find_peaks(conditional, families) if len(conditional.outer) else [Landmarks() for _ in families]
                self._warnings += _on_ignored(conditional, families[0][0], peaks[0])
                runs = neighbours(conditional, families, peaks, costs.most_neighbours(conditional))
                for run in _middle_first(runs):
                    own, middle = [families[number] for number in run], run[len(run) // 2]
                    group = LatticeGroup(conditional, own, peaks[middle], len(families), best)
                    yield [group]
                    best = min(best, _least_loss(problem, group.results()))

    def score(self, problem: Problem) -> Scores:
        """Score the candidates, and mark as untrusted those whose integration error is too large."""
        known = self._known if problem.quantities and problem.predicts else {}
        known |= self.scores(problem, [c for c in problem.candidates if c.key not in known])
        result = gathered(problem, [known[c.key] for c in problem.candidates])
        imprecise = _imprecise(problem, result.columns[problem.settings.target])
        columns = {criterion: _withheld_where(imprecise, column) for criterion, column in result.columns.items()}
        details, warnings = result.details.assign_attrs(method="integrate"), dict.fromkeys(self._warnings)
        return replace(result, columns=columns, details=details, warnings=[*result.warnings, *warnings])


def _cheapest_first(problem: Problem, candidates: Sequence[Candidate]) -> list[Conditional]:
    """Return the usable conditionals for candidates with one density, cheapest first, or raise NotLatentError."""
    with np.errstate(all="ignore"):
        conditionals = conditionals_for(problem, candidates)
    families = {own: len(_families(own, candidates)) for own in conditionals}
    usable = [own for own in conditionals if not _needs_draws(own) or families[own] <= policy.MAX_DRAWN_FAMILIES]
    if not usable:
        raise NotLatentError(
            f"{conditionals[0].describe_outer()}. Beyond {policy.MAX_OUTER}, only their own priors can be swept"
        )

    def rank(own: Conditional) -> tuple[bool, float]:
        """Return a sort key: the cost, doubled for each outer dimension beyond those that lattices fill densely.

        A conditional that integrates nothing out comes last, since it has the noisiest nodes.
        """
        sparse = max(0, len(own.outer) - policy.DENSE_DIMENSIONS)
        return not len(own.inner), costs.integration(own, families[own]) * 2**sparse

    return sorted(usable, key=rank)


def _middle_first(runs: Sequence[list[int]]) -> list[list[int]]:
    """Order the runs of neighbouring families from the middle of the grid outwards.

    The middle is likelier than the ends to be near the best, and so to show which others are far behind.
    """
    return [runs[place] for place in sorted(range(len(runs)), key=lambda place: abs(place - len(runs) // 2))]


def _least_loss(problem: Problem, scores: Sequence[Score]) -> float:
    """Return the least loss of the trusted contenders, or infinity if there are none.

    It is also infinite where the goal is to compare with the current prior, since being far behind the best then
    excuses no error.
    """
    if problem.goal.compares_with_current:
        return np.inf
    current = problem.current and problem.current.key
    return min((s.loss for s in scores if not s.status and s.candidate.key != current), default=np.inf)


def _on_ignored(conditional: Conditional, candidate: Candidate, landmarks: Landmarks) -> list[str]:
    """Return a warning that names the parameters which the likelihood reads, but was never seen to change with.

    It reads a parameter if setting that to NaN leaves it not finite.
    """
    names = []
    for axis in sorted(landmarks.ignored):
        spoilt = np.where(np.arange(len(conditional.outer)) == axis, np.nan, landmarks.peaks[0].centre)
        point = conditional.parameters(spoilt[None], conditional.start[None, None, conditional.inner])[0]
        if not np.isfinite(probing.log_likelihood(candidate, point)[0]):
            names.append(conditional.density.layout.labels[conditional.outer[axis]])
    if not names:
        return []
    return [
        f"The likelihood did not change with {listing(names)} wherever it was tried. If it does so in a very narrow "
        "range, that was missed and the scores are wrong: narrow the prior to that range."
    ]


def _needs_draws(conditional: Conditional) -> bool:
    """Whether the outer parameters are too many for lattices, so that they must be sampled."""
    return len(conditional.outer) > policy.MAX_OUTER


def _families(conditional: Conditional, candidates: Sequence[Candidate]) -> list[list[Candidate]]:
    """Those of the candidates that have the conditional's density, by family."""
    families: dict[str, list[Candidate]] = {}
    for candidate in candidates:
        if candidate.density is conditional.density:
            families.setdefault(conditional.family(candidate), []).append(candidate)
    return list(families.values())


def _imprecise(problem: Problem, column: Column) -> np.ndarray:
    """Return a mask of the candidates whose integration error is larger than sampling's would be.

    Both the error of the score itself and that of its difference from the best are tested.
    """
    allowed = policy.INTEGRATION_ERROR + policy.INTEGRATION_SHARE * np.abs(column.nats - column.losses.min())
    tested = len(problem.splits.tested) if problem.scheme else problem.observations.layout.size
    total_is_precise = np.array([error.size for error in column.errors]) <= allowed + policy.LEVEL_ERROR * np.sqrt(
        tested
    )
    best = int(np.where(total_is_precise & problem.contending, column.losses, np.inf).argmin())
    return ~(total_is_precise & (column.mcse(best) <= allowed))


def _withheld_where(imprecise: np.ndarray, column: Column) -> Column:
    """Return the column with the ``imprecise`` rows marked as untrusted, unless they already have a doubt."""
    status = [own or (Reason.IMPRECISE() if withheld else None) for own, withheld in zip(column.status, imprecise)]
    return replace(column, status=status)
