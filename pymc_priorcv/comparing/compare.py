"""Compare models by how well they predict."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor
from pathlib import Path
from typing import Any

import numpy as np

from pymc_priorcv.core import policy
from pymc_priorcv.core.clock import Clock
from pymc_priorcv.core.errors import PriorSelectionWarning, unknown
from pymc_priorcv.core.settings import make_settings
from pymc_priorcv.engine.sweep import PathLike
from pymc_priorcv.engine.targets.forecasts import Future
from pymc_priorcv.model.graph.digests import digest
from pymc_priorcv.model.graph.program import building
from pymc_priorcv.model.quantities import Quantities, by_label
from pymc_priorcv.model.space import Space
from pymc_priorcv.validating.cross_validate import space_of, validator_of
from pymc_priorcv.validating.result import Validation, result_of
from pymc_priorcv.validating.validator import Validator

from .pairing import SameFolds, paired, plain_labels
from .result import Comparison


def compare(
    models: Mapping[str, Any],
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
) -> Comparison:
    """Find which of some models of the same data predicts best, or that the data cannot tell.

    Each model is cross-validated on the same folds, and its units are paired with the others' by their labels.

    Parameters
    ----------
    models
        ``{name: model}``, where each may also be ``(model, idata)``, or a :class:`Validation`, which is taken as it is.
    groups, cv, var_names, ci_prob
        As in :func:`cross_validate`, for every model.
    quantities
        As in :func:`cross_validate`. Each model estimates those that it has.
    back_transform
        ``{name: function}``, for the models of a transformed response. A function alone serves all of them.
    method, max_time, executor, checkpoint, random_seed, progressbar
        As in :func:`select_prior`. The time is that of the whole call.
    max_refits, max_fits, draws, tune, chains, cores, target_accept
        As in :func:`select_prior`, for each model.

    Returns
    -------
    Comparison
        Print it for a summary.

    Raises
    ------
    ValueError
        If the models have other data, units or folds, or if one gives a mass where another gives a density.

    Examples
    --------
    >>> import numpy as np
    >>> import pymc as pm
    >>> import pymc_priorcv as pcv
    >>> x = np.linspace(-1, 1, 40)
    >>> def build(has_slope):
    ...     with pm.Model() as model:
    ...         pm.Normal("y", has_slope * pm.Normal("b", 0, 5) * x, 1, observed=2 * x + np.sin(40 * x))
    ...     return model
    >>> pcv.compare({"flat": build(0), "line": build(1)}, progressbar=False).table.index[0]
    'line'
    """
    clock = Clock(max_time)
    if not (isinstance(models, Mapping) and len(models) > 1 and all(isinstance(name, str) for name in models)):
        raise TypeError(
            "models must be {name: model} for two or more, where each may be (model, idata) or a Validation."
        )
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
    given = {name: own for name, own in models.items() if isinstance(own, Validation)}
    pairs = {name: _with_fit(name, own) for name, own in models.items() if name not in given}
    if not pairs and any(x is not None for x in (groups, cv, var_names, quantities, back_transform)):
        raise ValueError("Validations are compared as they are. Pass groups, cv and the like to cross_validate.")
    functions = _by_model(back_transform, list(pairs))
    cv = list(cv) if isinstance(cv, Iterator) else cv
    spaces = {name: space_of(model, idata, var_names, groups, cv) for name, (model, idata) in pairs.items()}
    wanted = _available(quantities, spaces)

    live: dict[str, Validator] = {}
    for name, space in spaces.items():
        folder = None if checkpoint is None else Path(checkpoint) / f"model_{digest(name)[:12]}"
        options = {"executor": executor, "checkpoint": folder, "cv": cv, "quantities": wanted[name], "clock": clock}
        live[name] = validator_of(space, settings, pairs[name][1], functions.get(name), **options)
        if (scheme := live[name].problem.scheme) and not isinstance(cv, Future | SameFolds):
            cv = SameFolds(scheme, plain_labels(np.array(space.observations.layout.labels)), cv)
    # A mismatch is found before any work.
    orders = paired({name: live.get(name) or given[name] for name in models})
    estimated = [own.problem.quantities for own in live.values()]
    named = list(dict.fromkeys(label for own in estimated if own and own.are_named for label in own.owners))

    def result() -> Comparison:
        return Comparison({name: given.get(name) or result_of(live[name]) for name in models}, orders, named)

    pending = list(live)
    for number in range(1 + policy.RANKING_ROUNDS):
        for name in pending:
            live[name].run(progressbar, more_draws=number > 0)
        pending = [
            name for name in result()._ranking.in_doubt() if name in live and not clock.is_up and max_fits is None
        ]
    for name, own in live.items():
        for doubt in own.doubts:
            warnings.warn(f"{name}: {doubt}", PriorSelectionWarning, stacklevel=2)
    return result()


def _with_fit(name: str, given: Any) -> tuple[Any, Any]:
    if not isinstance(given, tuple | list):
        return given, None
    if len(given) != 2:
        raise TypeError(f"{name!r} must be a model, (model, idata) or a Validation.")
    return given[0], given[1]


def _by_model(back_transform: Any, names: list[str]) -> Mapping[str, Any]:
    """Return each model's ``back_transform`` by its name."""
    if not isinstance(back_transform, Mapping):
        return dict.fromkeys(names, back_transform)
    for name in back_transform.keys() - set(names):
        raise unknown("model in back_transform", name, names)
    return back_transform


def _available(quantities: Any, spaces: Mapping[str, Space]) -> dict[str, Any]:
    """Return, by model, those of the user's quantities that it has. Raise for one that none has."""
    result: dict[str, dict[str, Any]] = {name: {} for name in spaces}
    for label, quantity in ({} if quantities is None else by_label(quantities)).items():
        errors = []
        for name, space in spaces.items():
            try:
                with building():
                    Quantities(space, {label: quantity}, 1)
                result[name][label] = quantity
            except ValueError as error:
                errors.append(error)
        if len(errors) == len(spaces):
            raise errors[0]
    return {name: own or None for name, own in result.items()}
