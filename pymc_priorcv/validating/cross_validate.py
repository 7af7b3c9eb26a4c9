"""Cross-validate a model as it stands."""

from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import replace
from typing import Any

from pymc_priorcv.core.clock import Clock
from pymc_priorcv.core.goal import UNIT_SCORES
from pymc_priorcv.core.settings import Settings, make_settings
from pymc_priorcv.engine.sweep import PathLike, Sweep
from pymc_priorcv.engine.targets.forecasts import split_for
from pymc_priorcv.model.editing.source import Source
from pymc_priorcv.model.graph.program import building
from pymc_priorcv.model.space import Space

from .result import Validation, validate
from .validator import Validator


def cross_validate(
    model: Any,
    idata: Any = None,
    *,
    groups: Any = None,
    cv: Any = None,
    var_names: Sequence[str] | None = None,
    quantities: Any = None,
    ci_prob: float = 0.95,
    back_transform: Any = None,
    method: str = "auto",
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
) -> Validation:
    """Find how well a model predicts what it has not seen: each observation, each group, or the future.

    A unit is left out by importance sampling where that is sound. Otherwise the parameters that depend on it most are
    integrated out, and a new fit is the last resort.

    Parameters
    ----------
    model
        As in :func:`select_prior`. A function is called with its defaults.
    idata
        An MCMC fit of the model. It needs no ``log_likelihood``.
    groups, cv, var_names
        What is left out and what is scored, as in :func:`select_prior`. By default, each observation in turn.
    quantities
        What ``influence`` follows: names of variables, or ``{label: function}``. By default, the top-level parameters.
    ci_prob
        The mass of the equal-tailed intervals in ``influence``.
    back_transform
        For a model of a transformed response: the monotone function from what it observes to the data's own units, such
        as ``np.exp``, or ``{variable: function}``. An MMM's own scale is undone unasked, before this function.
    method, max_time, executor, checkpoint, random_seed, progressbar
        As in :func:`select_prior`.
    max_refits, max_fits, draws, tune, chains, cores, target_accept
        As in :func:`select_prior`.

    Returns
    -------
    Validation
        Print it for a summary.

    Raises
    ------
    ValueError, TypeError
        For bad input, such as a fit of another model or of other data.

    Examples
    --------
    How well would this model predict a new group?

    >>> import pymc as pm
    >>> import pymc_priorcv as pcv
    >>> group = [0, 0, 1, 1, 2, 2, 3, 3]
    >>> with pm.Model() as model:
    ...     effect = pm.Normal("effect", pm.Normal("mu", 0, 5), 1, shape=4)
    ...     y = pm.Normal("y", effect[group], 0.5, observed=[0.3, -0.4, 1.1, 0.6, 2.2, 1.9, -0.1, 0.5])
    >>> pcv.cross_validate(model, groups=group, progressbar=False).table.round(2)
          elpd  mcse  reliable          how  observations
    unit
    0    -2.56   0.0      True  integration             2
    ...
    """
    clock = Clock(max_time)
    settings = make_settings(
        method=method,
        random_seed=random_seed,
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
    space = space_of(model, idata, var_names, groups, cv)
    options = {"executor": executor, "checkpoint": checkpoint, "cv": cv, "quantities": quantities, "clock": clock}
    return validate(validator_of(space, settings, idata, back_transform, **options), progressbar)


def space_of(model: Any, idata: Any, var_names: Sequence[str] | None, groups: Any, cv: Any) -> Space:
    """Return the space whose one candidate is the model's current prior."""
    source = Source.of_one_model(model, idata)
    with building():
        return Space(source, [{}], var_names, groups, split=split_for(cv))


def validator_of(space: Space, settings: Settings, idata: Any, back_transform: Any, **options: Any) -> Validator:
    """Check a request, and return its validator, which has yet to be run. The ``options`` are those of a ``Sweep``."""
    sweep = Sweep(space, replace(settings, goal=UNIT_SCORES), idata=idata, **options)
    # The one candidate is the current prior, so there is no other to compare it with.
    return Validator(sweep, replace(sweep.problem, current=None), back_transform)
