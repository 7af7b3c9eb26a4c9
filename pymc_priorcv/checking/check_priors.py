"""Check every prior of a model, with no grid."""

import numbers
import secrets
import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from typing import Any

from pymc_priorcv.core.clock import Clock
from pymc_priorcv.core.errors import PriorSelectionWarning
from pymc_priorcv.core.goal import GAINS
from pymc_priorcv.core.settings import make_settings
from pymc_priorcv.engine.sweep import PathLike, Sweep
from pymc_priorcv.engine.targets.forecasts import split_for
from pymc_priorcv.model.editing.source import Source
from pymc_priorcv.model.graph.program import building
from pymc_priorcv.model.space import Space

from .audit import Audit, chosen_priors, criterion_for
from .live import LiveCheck
from .ranges import first_rows
from .result import PriorCheck
from .scenarios import Scenarios, asked_for


def check_priors(
    model: Any,
    idata: Any = None,
    quantities: Any = None,
    *,
    claims: Mapping[str, Callable[[Any], Any]] | None = None,
    threshold: Any = None,
    null: Any = None,
    ci_prob: float = 0.95,
    scenarios: Mapping[str, Mapping[str, Any]] | None = None,
    method: str = "auto",
    var_names: Sequence[str] | None = None,
    groups: Any = None,
    cv: Any = None,
    max_refits: int = 100,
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
) -> PriorCheck:
    """Find which priors matter: for the conclusions, and for prediction.

    Each prior's scale is varied about its centre, one prior at a time. Far scales, moved bounds and heavier tails are
    tried where the posterior points to them, and then all the priors are made weak together.

    Parameters
    ----------
    model
        As in :func:`select_prior`. A function is called with its defaults.
    idata
        An MCMC fit of the model. The check starts from its draws, which settle most priors with no new fit.
    quantities
        The conclusions: names of variables, or ``{label: name or function}``. By default, the top-level parameters.
    claims
        ``{label: function}``. A function gets the draws, as a quantity's does, and gives true or false for each.
    threshold
        The probability that a claim needs: a number, or ``{label: number}``. By default 0.95.
    null
        The value that means no effect: a number, or ``{label: number}``. By default 0.
    ci_prob
        The mass of every interval, which is equal-tailed.
    scenarios
        ``{name: {key: value}}``: whole priors to show beside the current one. Keys and values are those of a grid.
        They count for each claim's range unless the data contradict them, and have no part in the findings.
    method, var_names, groups, cv, max_time, executor, checkpoint, random_seed, progressbar
        As in :func:`select_prior`.
    max_refits, max_fits, draws, tune, chains, cores, target_accept
        As in :func:`select_prior`.

    Returns
    -------
    PriorCheck
        A finding on each prior, and what each conclusion rests on. Print it for a summary.

    Examples
    --------
    This prior is narrow, and far from the data.

    >>> import pymc as pm
    >>> import pymc_priorcv as pcv
    >>> with pm.Model() as model:
    ...     mu = pm.Normal("mu", -1, 0.2)
    ...     y = pm.Normal("y", mu, 1, observed=[0.3, -0.4, 1.1, 0.6, 0.2, 0.9, -0.1, 0.5, 1.4, 2.0])
    >>> print(pcv.check_priors(model, progressbar=False))
    Estimate: mu is -0.529 (95% interval -0.86 to -0.197). It is in doubt while the prior mu.sigma is in conflict ...
    Conflict: mu.sigma: in conflict with the data: check its centre, or widen it. ...
    """
    clock = Clock(max_time)
    # A report states its seed, so one is drawn here if the user gave none.
    seed = secrets.randbits(31) if random_seed is None else random_seed
    settings = make_settings(
        method=method,
        random_seed=seed,
        has_folds=cv is not None,
        has_quantities=True,
        ci_prob=ci_prob,
        max_refits=max_refits,
        max_fits=max_fits,
        draws=draws,
        tune=tune,
        chains=chains,
        cores=cores,
        target_accept=target_accept,
    )
    settings = replace(settings, goal=GAINS, seeded=random_seed is not None)
    source = Source.of_one_model(model, idata)
    assert source.keys is not None
    with building():
        priors = chosen_priors(source.keys, var_names)
        space = Space(source, first_rows(source.keys, priors.scales), var_names, groups, split=split_for(cv))
        asked, notes = asked_for(space, scenarios)
    settings = replace(settings, criterion=criterion_for(space, settings))
    sweep = Sweep(
        space,
        settings,
        idata=idata,
        executor=executor,
        checkpoint=checkpoint,
        cv=cv,
        quantities=quantities,
        clock=clock,
        null=null,
        claims=claims,
        threshold=threshold,
    )
    if not (sweep.problem.quantities and sweep.problem.quantities.owners):
        raise ValueError("The model's parameters are too many to follow. Name some quantities.")

    audit = Audit(sweep, priors)
    with sweep.store.runner.showing(progressbar):
        audit.run()
        live = LiveCheck(audit, Scenarios(audit, asked), progressbar)
        live.scenarios.score_first()
    is_known = isinstance(seed, numbers.Integral) and sweep.problem.settings.seed == settings.seed
    record, doubts = live.finish(f"random_seed={seed}" if is_known else "from a generator or a checkpoint", notes)
    for doubt in doubts:
        warnings.warn(doubt, PriorSelectionWarning, stacklevel=2)
    return PriorCheck(record, sweeps={}, live=live)
