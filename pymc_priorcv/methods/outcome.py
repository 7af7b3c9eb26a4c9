"""Score candidates by every criterion asked for, and note what a user should know about the scores."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from ..errors import NotRegularError, counted, listing
from ..grid import is_numeric
from ..model.candidate import Candidate
from ..model.editing import distributions
from ..model.space import Space
from ..numerics.expansion import Expansion
from ..settings import ASYMPTOTIC, Settings
from .expansion.asymptotics import SIMULATION_ERROR, Asymptotics, PriorTerms, Tools, simulation_error
from .reweighting.method import Engine
from .reweighting.notes import evidence_notes, sampling_notes
from .reweighting.scoring import Score

MAX_SAMPLED, MAX_CELLS = 10_000, 50_000_000
#: The waicr column is computed unasked only while observations times parameters squared stay below this.
_UNASKED_WORK = 1e9


@dataclass
class Outcome:
    """The scores of distinct candidates. ``nats`` holds totals, and NaN where a criterion does not apply."""

    candidates: list[Candidate]
    nats: dict[str, np.ndarray] = field(default_factory=dict)
    #: By criterion, why each candidate's score cannot be trusted, or an empty string.
    problems: dict[str, list[str]] = field(default_factory=dict)
    scores: list[Score] = field(default_factory=list)
    asymptotics: Asymptotics | None = None
    prior_terms: dict[str, PriorTerms] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def places(self, candidates: Sequence[Candidate]) -> np.ndarray:
        """Where each of these candidates has its scores."""
        place = {c.key: i for i, c in enumerate(self.candidates)}
        return np.array([place[c.key] for c in candidates])

    def trusted(self, criterion: str) -> np.ndarray:
        return np.array([not problem for problem in self.problems[criterion]])

    def errors(self, criterion: str, best: int) -> tuple[np.ndarray, np.ndarray]:
        """The data error and the Monte Carlo error of each difference from ``best``."""
        if criterion in ASYMPTOTIC:
            assert self.asymptotics is not None
            terms = self.prior_terms[criterion]
            data = self.asymptotics.expansion.data_error(terms.slope - terms.slope[best])
            return data, simulation_error(terms.relation - terms.relation[best]) / self.asymptotics.count
        top = self.scores[best]
        with np.errstate(invalid="ignore"):
            data = np.array([
                np.nan if s.pointwise is None or top.pointwise is None
                else np.std(s.pointwise - top.pointwise) * np.sqrt(len(s.pointwise))
                for s in self.scores
            ])  # fmt: skip
        return data, np.array([0.0 if s is top else s.mcse(top) for s in self.scores])


def distinct(candidates: Sequence[Candidate]) -> list[Candidate]:
    """Each candidate once, in an order that does not depend on the grid's."""

    def place(candidate: Candidate) -> list[tuple]:
        values = [value for _, value in sorted(candidate.row.items())]
        return [(0, *np.ravel(v).tolist()) if is_numeric(v) else (1, names(v)) for v in values]

    known: dict[int, str] = {}

    def names(value: object) -> str:
        return known[id(value)] if id(value) in known else known.setdefault(id(value), distributions.label(value))

    unique = {c.key: c for c in reversed(candidates)}
    return sorted(unique.values(), key=lambda c: (place(c), c.key))


def check_request(space: Space, settings: Settings) -> None:
    """Refuse, before any sampling, a criterion that this model or grid cannot have."""
    criterion, observations, count = settings.criterion, space.observations, len(space.candidates)
    if settings.sampling and (count > MAX_SAMPLED or count * observations.count > MAX_CELLS):
        raise ValueError(
            f"{count:,} candidates and {counted(observations.count, observations.noun)} exceed the limits for sampled "
            f"criteria: {MAX_SAMPLED:,} candidates, and {MAX_CELLS:,} for the product. Use fewer candidates, "
            "criterion='waicr', or optimize_prior."
        )
    if observations.count < 2 and criterion not in ("free_energy", "generalization"):
        raise ValueError(
            f"The likelihood is a single joint term ({listing(observations.labels)}), as in a marginal GP or a time "
            f"series, so it has no pointwise split for {criterion!r}. Use criterion='free_energy', or write the "
            "model with one term per observation."
        )
    if criterion == "dic" and not all(c.density.smooth for c in space.candidates):
        raise ValueError("DIC needs the posterior mean, which discrete or circular parameters lack. Use 'loo'.")
    if criterion == "free_energy":
        integrals = [space.log_integral(c, settings.log_normalizer) for c in space.candidates]
        if all(np.isnan(value) for value, _ in integrals):
            raise ValueError(
                f"The free energy is undefined: {integrals[0][1]}. Give log_normalizer if the prior is proper, "
                "or use criterion='loo', which needs no normalised prior."
            )


def add_asymptotic(
    outcome: Outcome,
    settings: Settings,
    contenders: set[str],
    tools: Tools,
    expansions: dict[str, Sequence[Expansion]] | None = None,
    tolerance: float = SIMULATION_ERROR,
) -> None:
    """Fill in the waicr and waicrs columns. ``expansions`` holds any that were made already."""
    candidates = outcome.candidates
    blocks = {c.block for c in candidates if c.key in contenders}
    # The current prior is only there for comparison, and must not make the expansion fail.
    shared = [c if c.block in blocks else None for c in candidates]
    stand_in = next(c for c in candidates if c.key in contenders)
    scored = [c or stand_in for c in shared]
    found, failure = outcome.asymptotics, None
    for criterion in (name for name in settings.columns if name in ASYMPTOTIC):
        try:
            if failure:
                raise failure
            if found is None:
                _check_work(scored, settings, tools)
                found = Asymptotics(scored, tools)
            made = (expansions or {}).get(criterion) or (
                [found.expansion]
                if criterion == "waicr"
                else found.self_averaged(scored, settings.stream(3), tolerance)
            )
            terms = found.prior_terms(scored, made)
        except NotRegularError as error:
            if criterion == settings.criterion:
                raise refusal(criterion, error) from None
            failure = error if found is None else None
            outcome.nats[criterion] = np.full(len(candidates), np.nan)
            outcome.problems[criterion] = [str(error)] * len(candidates)
            outcome.notes.append(f"{criterion} is NaN: {error}.")
            continue
        outcome.asymptotics, outcome.prior_terms[criterion] = found, terms
        outcome.nats[criterion] = np.where([c is None for c in shared], np.nan, terms.relation.mean(1) / found.count)
        outcome.problems[criterion] = [p if c else "its support differs" for c, p in zip(shared, terms.problems())]
        doubted = [c for c, p in zip(candidates, outcome.problems[criterion]) if p and c.key in contenders]
        if doubted and criterion != settings.criterion:
            outcome.notes.append(
                f"{criterion} is inaccurate for {counted(len(doubted), 'candidate')}, where the prior is strong or "
                "not smooth: see waicr_reliable in diagnostics."
            )


def refusal(criterion: str, error: NotRegularError) -> NotRegularError:
    return NotRegularError(f"{criterion!r} does not hold for this model: {error}. Use criterion='loo'.")


def _check_work(candidates: Sequence[Candidate], settings: Settings, tools: Tools) -> None:
    """Refuse an expansion that nobody asked for, where it would hold up the criterion that was."""
    if set(ASYMPTOTIC) & {settings.criterion, *settings.include}:
        return
    on_request = "so it is tried only when asked for with include=['waicr']"
    for density in dict.fromkeys(c.density for c in candidates):
        if density.observations.layout.size * density.layout.size**2 > _UNASKED_WORK:
            raise NotRegularError(f"the model is large, {on_request}")
        if density.slow:
            tools.derivatives(density)  # Gives the better reason where asking would not help.
            raise NotRegularError(f"the model has a loop, Python code or a large matrix to factorise, {on_request}")


def add_sampled(outcome: Outcome, space: Space, engine: Engine, contenders: set[str]) -> None:
    """Fill in the sampled columns."""
    settings, candidates = engine.settings, outcome.candidates
    by_key = engine.run(candidates, contenders)
    scores = outcome.scores = [by_key[c.key] for c in candidates]
    joint = space.observations.count < 2
    for criterion in (name for name in [*settings.columns, "training"] if name not in ASYMPTOTIC):
        applies = not joint or criterion in ("free_energy", "generalization")
        values = outcome.nats[criterion] = np.array(
            [s.totals.get(criterion, np.nan) if applies else np.nan for s in scores]
        )
        outcome.problems[criterion] = [
            s.problem if criterion == settings.target or not s.covered
            else "heavy tails" if s.heavy and criterion in ("loo", "iscv")
            else "" if np.isfinite(value) else "undefined"
            for s, value in zip(scores, values)
        ]  # fmt: skip
    grid = [(c, s) for c, s in zip(candidates, scores) if c.key in contenders]
    outcome.notes += sampling_notes(space, engine, grid)
    if "free_energy" in settings.columns:
        outcome.notes += evidence_notes(space, settings, grid)
