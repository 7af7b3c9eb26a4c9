"""What a user should know about sampled scores."""

import numpy as np

from ...errors import counted, listing
from ...model.candidate import Candidate, describe
from ...model.space import Space
from ...sampling.fit import RHAT_NOTE
from ...settings import Settings
from .method import Engine
from .scoring import Score


def sampling_notes(space: Space, engine: Engine, grid: list[tuple[Candidate, Score]]) -> list[str]:
    settings, observations, notes = engine.settings, space.observations, []
    blocks = {c.block for c, _ in grid}
    if len(blocks) > 1:
        notes.append(
            "The swept values reach the likelihood or move a support, so a ratio of priors does not connect them: "
            f"they were fitted in {len(blocks)} separate sets."
        )
    if observations.count < 2:
        return [*notes, "The pointwise criteria are NaN: the likelihood is a single joint term."]
    data = grid[0][0].variant.terms.observed
    singles = [item.name for item in observations.layout.entries if item.size == 1 and item.name in data]
    if joint := [name for name in singles if np.prod(data[name][0].type.shape) > 1]:
        notes.append(f"{listing(map(repr, joint))} is one joint term, and counts as a single observation.")
    if not grid[0][0].density.smooth:
        notes.append("dic is NaN: discrete or circular parameters have no usable posterior mean.")
    used = [fit for block in engine.blocks.values() for fit in block.fits]
    if left := sorted({fit.state.left_out for fit in used if fit.state.left_out is not None}):
        notes.append(f"High Pareto k was repaired by fits without {listing(observations.labels[i] for i in left)}.")
    heavy = sorted({unit for _, s in grid for unit in s.heavy})
    if heavy and settings.target not in ("loo", "iscv"):
        notes.append(
            f"loo and iscv are inaccurate for {listing(observations.labels[i] for i in heavy)}, whose Pareto k is "
            "high. They are repaired only under criterion='loo'."
        )
    if settings.criterion == "waic" and max(s.diagnostics.get("waic_variance", 0) for _, s in grid) > 0.4:
        notes.append("Some pointwise variances exceed 0.4, so WAIC may stray from cross-validation. Prefer 'loo'.")
    if divergences := sum(fit.divergences for fit in used):
        notes.append(
            f"The fits in use had {counted(divergences, 'divergence')}. A higher target_accept may remove them."
        )
    if (rhat := max((fit.rhat for fit in used if fit.state.left_out is None), default=1)) > RHAT_NOTE:
        notes.append(f"R-hat reaches {rhat:.3f} in the fits in use. More draws would lower it.")
    return notes


def evidence_notes(space: Space, settings: Settings, grid: list[tuple[Candidate, Score]]) -> list[str]:
    reasons = [(c, space.log_integral(c, settings.log_normalizer)[1]) for c, _ in grid]
    notes = []
    for reason in dict.fromkeys(reason for _, reason in reasons if reason):
        hit = [c for c, own in reasons if own == reason]
        where = "" if len(hit) == len(grid) else f" for {listing((describe(c.row) for c in hit), 3)}"
        fix = "" if settings.log_normalizer or "circular" in reason else " If it is proper, give log_normalizer."
        notes.append(f"free_energy is NaN{where}: {reason}.{fix}")
    errors = [s.diagnostics["free_energy_mcse"] for _, s in grid if s.covered and np.isfinite(s.totals["free_energy"])]
    if errors:
        notes.append(
            f"The level of free_energy, from bridge sampling, has a Monte Carlo error of up to {max(errors):.2g} nats."
        )
    terms = grid[0][0].variant.terms
    if errors and any(rv.name in terms.priors for rv in terms.model.observed_RVs):
        notes.append("free_energy covers every observed variable, including those outside var_names.")
    if settings.criterion == "free_energy":
        notes.append("dse is NaN: the free energy is not a sum over observations.")
    return notes
