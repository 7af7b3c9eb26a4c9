"""The Bayes factor of a model against a null, and its curve along the prior."""

import warnings
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from pymc_priorcv.core.clock import Clock
from pymc_priorcv.core.criteria import FREE_ENERGY
from pymc_priorcv.core.errors import PriorSelectionWarning
from pymc_priorcv.core.goal import EVIDENCE
from pymc_priorcv.core.grid import Grid
from pymc_priorcv.core.settings import make_settings
from pymc_priorcv.engine.sweep import PathLike, Sweep, check_grid
from pymc_priorcv.model.candidate import describe
from pymc_priorcv.model.density.normalizer import log_share_in_order
from pymc_priorcv.model.density.splitting import Split
from pymc_priorcv.model.editing.source import Source
from pymc_priorcv.model.graph.program import building
from pymc_priorcv.model.space import Space

from .constants import check_constants, check_keys, check_likelihoods
from .curves import default_grid, shared
from .nulls import fixed_values, null_model
from .result import BayesFactor


def bayes_factor(
    model: Any,
    idata: Any = None,
    *,
    against: Any,
    grid: Any = None,
    var_names: Sequence[str] | None = None,
    ci_prob: float = 0.95,
    method: str = "auto",
    max_fits: int | None = None,
    max_time: float | None = None,
    executor: Executor | None = None,
    checkpoint: PathLike | None = None,
    random_seed: Any = None,
    progressbar: bool = True,
    draws: int = 1000,
    tune: int | None = None,
    chains: int = 4,
    cores: int | None = None,
    target_accept: float = 0.8,
) -> BayesFactor:
    """Weigh the evidence for a model against a null, and find how that depends on the prior.

    The Bayes factor is the ratio of the two marginal likelihoods. Each is integrated numerically, or bridge sampled.

    Parameters
    ----------
    model
        As in :func:`select_prior`. A function is called with its defaults.
    idata
        An MCMC fit of the model.
    against
        ``{variable: value}``, which fixes those variables and leaves every other prior as it is. Or a second model of
        the same data, which may be ``(model, idata)``.
    grid
        As in :func:`select_prior`. A key that both models have changes both. By default, the scale of each prior that
        only the model has runs from an eighth to eight times its own.
    var_names
        The Potentials that are likelihoods, if any, beside the observed variables.
    ci_prob, method, max_time, executor, checkpoint, random_seed, progressbar
        As in :func:`select_prior`.
    max_fits, draws, tune, chains, cores, target_accept
        As in :func:`select_prior`, for each of the two models.

    Returns
    -------
    BayesFactor
        Print it for a summary.

    Raises
    ------
    ValueError
        If the ratio is arbitrary, as under an improper prior that only one of the models has.

    Examples
    --------
    >>> import pymc as pm
    >>> import pymc_priorcv as pcv
    >>> with pm.Model() as model:
    ...     mu = pm.Normal("mu", 0, 1)
    ...     y = pm.Normal("y", mu, 1, observed=[0.3, -0.4, 1.1, 0.6, 0.2, 0.9, -0.1, 0.5, 1.4, 2.0])
    >>> round(pcv.bayes_factor(model, against={"mu": 0}, progressbar=False).value, 2)
    2.06
    """
    clock = Clock(max_time)
    settings = make_settings(
        criterion=FREE_ENERGY.name,
        method=method,
        random_seed=random_seed,
        # Which integrals cancel is checked here, so the engine takes each prior as it is written.
        log_normalizer=lambda _: 0.0,
        ci_prob=ci_prob,
        max_fits=max_fits,
        draws=draws,
        tune=tune,
        chains=chains,
        cores=cores,
        target_accept=target_accept,
    )
    settings = replace(settings, goal=EVIDENCE)
    source = Source.of_one_model(model, idata)
    assert source.keys is not None
    with building():
        values = fixed_values(source.keys, against) if isinstance(against, Mapping) else {}
        null, null_fit = against if isinstance(against, tuple) and len(against) == 2 else (against, None)
        null = null_model(source.keys, values) if values else null
    null_source = Source.of_one_model(null, null_fit)
    assert null_source.keys is not None
    tested = [rv.name for rv in source.keys.model.free_RVs if rv.name not in null_source.keys.model.named_vars]

    with building():
        as_written = [Space(own, [{}], var_names, split=Split.NONE).candidates[0] for own in (source, null_source)]
        check_constants(*as_written)
        if not values:
            check_likelihoods(*as_written)
        parsed = default_grid(source.keys, tested, values, var_names) if grid is None else source.parse(grid)
        check_grid(source, parsed.rows, settings, var_names, None)
        space = Space(source, parsed.rows, var_names, split=Split.NONE)
        null_space = Space(null_source, shared(parsed.rows, source, null_source), var_names, split=Split.NONE)
        check_keys(space, null_space)
    folders = [None if checkpoint is None else Path(checkpoint) / name for name in ("model", "null")]
    quantities = [rv.name for rv in values] or tested or None
    sweep = Sweep(
        space, settings, idata=idata, executor=executor, checkpoint=folders[0], quantities=quantities, clock=clock
    )
    of_null = Sweep(null_space, settings, idata=null_fit, executor=executor, checkpoint=folders[1], clock=clock)
    of_null.problem = replace(of_null.problem, quantities=None)

    # The null comes first, since without it a call that is stopped could give nothing.
    null_data, null_notes, null_doubts = _scored(of_null, Grid([{}] * len(parsed.rows), []), progressbar)
    data, notes, doubts = _scored(sweep, parsed, progressbar)
    name = describe({key: np.squeeze(np.asarray(x, float)) for key, x in against.items()}) if values else ""
    data = _with_factors(data, null_data).assign_attrs(null=name)
    doubts = list(dict.fromkeys([*doubts, *null_doubts]))
    if problem := data["problem"].values[-1]:
        doubts.append(f"The Bayes factor is withheld: {problem}.")
    for doubt in doubts:
        warnings.warn(doubt, PriorSelectionWarning, stacklevel=2)
    return BayesFactor(data, list(dict.fromkeys([*doubts, *notes, *null_notes])))


def _scored(sweep: Sweep, grid: Grid, progressbar: bool) -> tuple[xr.Dataset, list[str], list[str]]:
    """Score one model's priors, and return their dataset with each one's ``log_evidence``, its notes and its doubts."""
    problem = sweep.problem
    if problem.current is None:
        raise ValueError(f"The current prior cannot be compared with those of the grid. {' '.join(sweep.notes)}")
    with sweep.store.runner.showing(progressbar):
        scores = sweep.evaluator.evaluate(problem)
    data, notes, doubts = sweep.finish(problem, scores, grid)
    in_order = [log_share_in_order(c.variant.terms) for c in (*problem.contenders, problem.current)]
    log_evidence = -data["score"].sel(criterion=FREE_ENERGY.name, drop=True) - in_order
    return data.assign(log_evidence=log_evidence.where(data["reliable"])), notes, doubts


def _with_factors(data: xr.Dataset, null: xr.Dataset) -> xr.Dataset:
    """Add each prior's log Bayes factor and its error to the model's dataset. It is reliable if both evidences are."""
    unknown = xr.full_like(data["log_evidence"], np.nan)
    errors = np.hypot(*(own.get("free_energy_mcse", unknown).values for own in (data, null)))
    values = data["log_evidence"].values - null["log_evidence"].values
    pairs = zip(data["problem"].values, null["problem"].values)
    problems = [ours or (theirs and f"in the null, {theirs}") for ours, theirs in pairs]
    variables = {
        "log_bayes_factor": values,
        "log_bayes_factor_mcse": np.where(np.isfinite(values), errors, np.nan),
        "reliable": np.isfinite(values),
        "problem": np.array(problems, dtype=object),
    }
    attrs = {"null_method": null.attrs["method"], "fits": data.attrs["fits"] + null.attrs["fits"]}
    return data.assign({name: ("candidate", own) for name, own in variables.items()}).assign_attrs(attrs)
