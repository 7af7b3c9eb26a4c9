"""The method that scores WAICR and WAICRS, by Watanabe's asymptotic expansion about the maximum likelihood estimate."""

from collections.abc import Sequence

import numpy as np
import xarray as xr

from pymc_priorcv.core import policy
from pymc_priorcv.core.clock import OutOfTime
from pymc_priorcv.core.criteria import WAICR, Criterion, Need
from pymc_priorcv.core.errors import NotRegularError, counted
from pymc_priorcv.core.settings import Stream
from pymc_priorcv.core.status import Reason
from pymc_priorcv.engine.problem import Problem
from pymc_priorcv.engine.sampling.store import FitStore
from pymc_priorcv.engine.scoring.scores import Column, Error, Method, Scores
from pymc_priorcv.engine.surface import Surface
from pymc_priorcv.model.candidate import Candidate
from pymc_priorcv.watanabe.tensors import Expansion
from pymc_priorcv.watanabe.waicr import Asymptotics, PriorTerms, derivatives_of

from .expansion_descent import Descent


class Expanding(Method):
    """Scores WAICR and WAICRS. A model for which they do not hold is refused only if one is the criterion."""

    need = Need.EXPANSION

    def __init__(self, store: FitStore) -> None:
        super().__init__(store)
        #: A search scores many lists of candidates, under one likelihood.
        self._asymptotics: Asymptotics | None = None
        self._simulated: Sequence[Expansion] = ()

    def check(self, problem: Problem) -> str:
        try:
            if self._asymptotics is None:
                _check_work(problem)
                self._asymptotics = Asymptotics(_comparable(problem), problem.space)
        except NotRegularError as error:
            return str(error)
        return ""

    def score(self, problem: Problem) -> Scores:
        scores = Scores()
        for criterion in problem.settings.columns_with(self.need):
            try:
                scores |= self._score(problem, criterion)
            except NotRegularError as error:
                if criterion is problem.settings.criterion:
                    raise refusal(criterion, str(error)) from None
                scores |= Scores.withheld(problem, [criterion], str(error))
            except OutOfTime:
                self.store.runner.clock.miss("expansion")
                scores |= Scores.unreached(problem, [criterion])
        return scores

    def descend(self, surface: Surface, start: np.ndarray) -> np.ndarray:
        return self.descent(surface).run(start)

    def is_limited(self, surface: Surface, point: np.ndarray) -> bool:
        return self.descent(surface).is_limited(point)

    def descent(self, surface: Surface) -> Descent:
        return Descent(surface, *self._expansions(surface.problem, surface.problem.settings.criterion))

    def _expansions(self, problem: Problem, criterion: Criterion) -> tuple[Asymptotics, Sequence[Expansion]]:
        """Return the asymptotics with WAICR's one expansion, from the data, or WAICRS's several, from simulations."""
        asymptotics, settings = self._asymptotics, problem.settings
        assert asymptotics is not None
        if criterion is WAICR:
            return asymptotics, [asymptotics.expansion]
        if not self._simulated:
            seed = settings.stream(Stream.SIMULATION)
            self._simulated = asymptotics.self_averaged(_comparable(problem), seed, settings.simulation_error)
        return asymptotics, self._simulated

    def _score(self, problem: Problem, criterion: Criterion) -> Scores:
        """Score every candidate by WAICR or WAICRS. WAICR also gives each prior's shift and curvature as details."""
        asymptotics, expansions = self._expansions(problem, criterion)
        scored = _comparable(problem)
        terms = asymptotics.prior_terms(scored, expansions)
        is_own = np.array([used is candidate for used, candidate in zip(scored, problem.candidates)])
        column = _column(terms, asymptotics.expansion, is_own)
        notes = []
        doubted = int((~column.trusted & problem.contending).sum())
        if doubted and criterion is not problem.settings.criterion:
            why = "where the prior is strong or not smooth: see waicr_reliable in diagnostics."
            notes.append(criterion.note(f"inaccurate for {counted(doubted, 'candidate')}, {why}"))
        if criterion is not WAICR:
            return Scores({criterion: column}, notes=notes)
        strength = xr.Dataset({"shift": ("candidate", terms.shift), "curvature": ("candidate", terms.curvature)})
        return Scores({criterion: column}, strength.merge(asymptotics.tensors), notes, peak=asymptotics.peak)


def _column(terms: PriorTerms, expansion: Expansion, is_own: np.ndarray) -> Column:
    """Return the column of the candidates' losses M / n, with their errors.

    ``is_own`` is False where a stand-in was scored, and that loss is withheld.
    """
    count, batches = expansion.count, terms.relation.shape[1]
    nats = terms.relation.mean(1) / count
    # Scaled so that the norm of a row, or of the difference of two, is the standard error of the batches' mean.
    deviations = (terms.relation / count - nats[:, None]) / np.sqrt(max(1, batches * (batches - 1)))
    # A prior of gradient g changes unit i's loss by about -gᵀJ⁻¹∇l_i / n. The sum of their squares is
    # gᵀJ⁻¹FJ⁻¹g / n, which is the squared norm of a row here.
    spread = terms.slope @ expansion.directions * np.sqrt(expansion.kappa.clip(min=0) / count)
    return Column(
        nats=np.where(is_own, nats, np.nan),
        status=[doubt if own else Reason.OTHER_SUPPORT() for own, doubt in zip(is_own, terms.status())],
        errors=[Error("simulation", row) for row in deviations],
        spread=spread,
    )


def refusal(criterion: Criterion, why: str) -> NotRegularError:
    """Return the error to raise where the expansion behind a criterion does not hold for the model."""
    return NotRegularError(f"{criterion.name!r} does not hold for this model: {why}. Use criterion='loo'.")


def _comparable(problem: Problem) -> list[Candidate]:
    """Return the candidates, with a contender standing in for a current prior of another likelihood or support.

    Such a prior would make the expansion fail.
    """
    blocks = {c.block for c in problem.contenders}
    stand_in = problem.candidates[int(problem.contending.argmax())]
    return [c if c.block in blocks else stand_in for c in problem.candidates]


def _check_work(problem: Problem) -> None:
    """Raise NotRegularError for an expansion that is too slow or of no use, unless the user asked for it.

    It would only hold up the criterion that was asked for. That of a state-space model is always refused.
    """
    if problem.contenders[0].variant.terms.filtered:
        raise NotRegularError("it is a state-space model, whose filter has no third derivative that can be afforded")
    if any(criterion.asymptotic for criterion in problem.settings.asked):
        return
    on_request = "so it is tried only when asked for with include=['waicr']"
    if not problem.goal.seeks_winner:
        raise NotRegularError("it only ranks priors")
    if problem.contenders[0].variant.terms.series:
        raise NotRegularError(f"the model is a time series, {on_request}")
    for density in dict.fromkeys(c.density for c in _comparable(problem)):
        if density.observations.layout.size * density.layout.size**2 > policy.UNASKED_WORK:
            raise NotRegularError(f"the model is large, {on_request}")
        if density.factorised and density.slow:
            derivatives_of(problem.space, density)  # Gives the better reason where asking would not help.
            raise NotRegularError(f"the model has a loop, Python code or a large matrix to factorise, {on_request}")
