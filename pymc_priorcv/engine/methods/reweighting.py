"""``method="reweight"`` and ``"refit"``: the points are pooled draws, and nothing is integrated out."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from pymc_priorcv.core import policy
from pymc_priorcv.core.criteria import FREE_ENERGY, Basis
from pymc_priorcv.core.errors import counted, listing
from pymc_priorcv.engine.problem import Problem
from pymc_priorcv.engine.sampling.fit import Fit
from pymc_priorcv.engine.scoring.assessment import Score
from pymc_priorcv.engine.scoring.columns import gathered
from pymc_priorcv.engine.scoring.scores import Scores
from pymc_priorcv.model.candidate import Candidate

from .groups import FitGroup, Group
from .loop import Engine


class Reweighting(Engine):
    """Scores candidates by importance sampling from the pooled draws of some fits."""

    names = ("reweight", "refit")

    def check(self, problem: Problem) -> str:
        if problem.settings.max_fits == 0 and not self.store.fits:
            return "there are no draws"
        return ""

    def groups(self, problem: Problem, candidates: Sequence[Candidate]) -> Iterator[list[Group]]:
        """Yield one list with a group for each block. They are planned together, as they share a budget of fits."""
        blocks: dict[str, list[Candidate]] = {}
        for candidate in candidates:
            blocks.setdefault(self.store.block(candidate), []).append(candidate)
        frugal = len(blocks) > policy.KEPT_POOLS
        with self.clock.limit(grace=bool(self.store.fits)):
            groups = [
                FitGroup(problem, members, self.store, self.block(members[0]), self.store.size, frugal=frugal)
                for members in blocks.values()
            ]
        if all(group.obstacle for group in groups):
            raise ValueError(
                f"No candidate can be fitted: {groups[0].obstacle}. Correct the data or the likelihood, "
                "or set an initval."
            )
        yield list(groups)

    def score(self, problem: Problem) -> Scores:
        by_key = self.scores(problem, problem.candidates)
        scores = [by_key[c.key] for c in problem.candidates]
        result = gathered(problem, scores)
        each_alone = len({c.block for c in problem.contenders}) == len({c.key for c in problem.contenders}) > 1
        details = result.details.drop_vars("approximation", errors="ignore")
        details.attrs["method"] = "refit" if each_alone else problem.settings.by_sampling().method
        examples = {self.store.block(c): c for c in problem.candidates}.values()
        fits = [fit for example in examples for fit in self.store.history(example).fits]
        grid = [score for score, contends in zip(scores, problem.contending) if contends]
        return replace(result, details=details, notes=_notes(problem, grid, fits))


def _notes(problem: Problem, grid: Sequence[Score], fits: Sequence[Fit]) -> list[str]:
    """Return notes on the fits in use: refits, high Pareto k, divergences, R-hat and the evidence's error."""
    labels, notes = problem.observations.labels, []
    if (blocks := len({c.block for c in problem.contenders})) > 1:
        notes.append(
            "The swept values reach the likelihood or move a support, so a ratio of priors does not connect them: "
            f"they were fitted in {blocks} separate sets."
        )
    if refitted := sorted({fit.state.fold.unit for fit in fits if fit.state.fold.unit is not None}):
        notes.append(f"High Pareto k was repaired by fits without {listing(labels[i] for i in refitted)}.")
    heavy = sorted({unit for score in grid if score.needs for unit in score.needs.heavy})
    if heavy and not problem.settings.target.leaves_out and len(labels) > 1:
        notes.append(
            f"loo and iscv are inaccurate for {listing(labels[i] for i in heavy)}, whose Pareto k is "
            "high. They are repaired only under criterion='loo'."
        )
    if divergences := sum(fit.divergences for fit in fits):
        notes.append(
            f"The fits in use had {counted(divergences, 'divergence')}. A higher target_accept may remove them."
        )
    if (rhat := max(score.diagnostics.get("rhat", 1) for score in grid)) > policy.RHAT_NOTE:
        notes.append(f"R-hat reaches {rhat:.3f} in the fits in use. More draws would lower it.")
    covered = [score for score in grid if not score.doubts.get(Basis.POSTERIOR)]
    if errors := [s.diagnostics["free_energy_mcse"] for s in covered if np.isfinite(s.totals.get(FREE_ENERGY, np.nan))]:
        notes.append(
            f"The level of free_energy, from bridge sampling, has a Monte Carlo error of up to {max(errors):.2g} nats."
        )
    return notes
