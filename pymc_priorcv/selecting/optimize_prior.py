"""Search continuous ranges for the best prior."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from typing import Any

import numpy as np

from pymc_priorcv.core.box import Box
from pymc_priorcv.core.clock import Clock
from pymc_priorcv.core.criteria import CRITERIA
from pymc_priorcv.core.errors import unknown
from pymc_priorcv.core.settings import make_settings
from pymc_priorcv.engine.surface import Surface
from pymc_priorcv.engine.sweep import PathLike, Sweep
from pymc_priorcv.engine.targets.forecasts import split_for
from pymc_priorcv.model.editing.source import Source
from pymc_priorcv.model.graph.program import building
from pymc_priorcv.model.space import Space

from .result import PriorSelection, conclude
from .search import Found, search, tolerance

#: Where there is no gradient: the points per axis of the grid that replaces the search, by number of axes.
_STAND_IN = {1: 25, 2: 7}


def optimize_prior(
    model: Any,
    bounds: Mapping[Any, tuple[Any, Any]],
    *,
    criterion: str | None = None,
    include: Sequence[str] = (),
    method: str = "auto",
    var_names: Sequence[str] | None = None,
    groups: Any = None,
    cv: Any = None,
    quantities: Any = None,
    null: Any = None,
    ci_prob: float = 0.95,
    holdout: Mapping[str, Any] | None = None,
    idata: Any = None,
    log_normalizer: Callable[[dict[str, Any]], float] | None = None,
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
) -> PriorSelection:
    """Find the best prior within bounds, by descent in the hyperparameters.

    Parameters
    ----------
    model
        As in :func:`select_prior`.
    bounds
        ``{key: (low, high)}``. Arrays give each entry of a key its own value. A positive range
        is searched on a log scale.
    criterion
        ``loo``, ``cv``, ``iscv``, ``waic``, ``free_energy``, ``waicr`` or ``waicrs``.
    include, method, var_names, groups, cv, quantities, null, ci_prob, holdout, idata
        As in :func:`select_prior`.
    executor, checkpoint, random_seed, progressbar
        As in :func:`select_prior`.
    max_time
        As in :func:`select_prior`. A search that is stopped before it has scored an optimum returns its first,
        coarse pass as a grid.
    log_normalizer, max_refits, max_fits, draws, tune, chains, cores, target_accept
        As in :func:`select_prior`.

    Returns
    -------
    PriorSelection
        The first row of its table is the optimum, and the rest move one hyperparameter at a time.

    Examples
    --------
    >>> import pymc as pm
    >>> import pymc_priorcv as pcv
    >>> with pm.Model() as model:
    ...     mu = pm.Normal("mu", 0, 10)
    ...     y = pm.Normal("y", mu, 1, observed=[0.3, -0.4, 1.1, 0.6, 0.2, 0.9, -0.1, 0.5, 1.4, 2.0])
    >>> result = pcv.optimize_prior(model, {"mu.sigma": (0.05, 5)}, criterion="free_energy", progressbar=False)
    >>> round(result.best["mu.sigma"], 2)
    0.57
    """
    clock = Clock(max_time)
    settings = make_settings(
        criterion,
        include,
        method,
        random_seed,
        has_holdout=holdout is not None,
        has_folds=cv is not None,
        has_quantities=quantities is not None or null is not None,
        log_normalizer=log_normalizer,
        ci_prob=ci_prob,
        max_refits=max_refits,
        max_fits=max_fits,
        draws=draws,
        tune=tune,
        chains=chains,
        cores=cores,
        target_accept=target_accept,
    )
    if not settings.criterion.searchable:
        searchable = [name for name, known in CRITERIA.items() if known.searchable]
        raise unknown("criterion for optimize_prior", criterion, searchable)
    source = Source(model, idata)
    with building():
        box = Box(bounds, source.align)

    def space_at(points: np.ndarray) -> Space:
        return Space(source, box.grid(points, current).rows, var_names, groups, split=split_for(cv))

    with building():
        current = [source.current(keys[0]) for keys in box.groups]
        # The arguments of a function that builds the model never have a gradient.
        space = space_at(box.design()) if source.keys else None
        stand_in = None
        if space is None or not _has_gradient(space):
            stand_in = _points_of_stand_in(box)
            space = space_at(stand_in)

    sweep = Sweep(
        space,
        settings,
        holdout=holdout,
        idata=idata,
        executor=executor,
        checkpoint=checkpoint,
        cv=cv,
        quantities=quantities,
        clock=clock,
        null=null,
    )
    with sweep.store.runner.showing(progressbar and settings.needs_posterior):
        if stand_in is None:
            found = search(sweep.evaluator, Surface(sweep.problem, box))
        else:
            note = f"These keys have no usable gradient, so a grid of {len(stand_in)} points stood in for the search."
            found = Found(stand_in, sweep.problem, sweep.evaluator.evaluate(sweep.problem), notes=[note])
    sweep.notes += found.notes
    head_start, of_search = 0.0, {}
    if found.has_optimum:
        # The optimum is the first row, and stays the best unless a point on its profiles is clearly better.
        head_start = tolerance(box.size)
        of_search = {"tuned": box.size, "center": 0, "limited": int(found.limited)}
    data, notes, doubts = sweep.finish(found.problem, found.scores, box.grid(found.points, current), head_start)
    return conclude(sweep, found.problem.contenders, data.assign_attrs(of_search), notes, doubts)


def _has_gradient(space: Space) -> bool:
    """Whether a descent by gradient is possible over the whole box.

    All candidates must share one differentiable density, whose keys are real-valued inputs of the prior alone.
    """
    first = space.candidates[0]
    shared = len({(candidate.variant, candidate.block) for candidate in space.candidates}) == 1
    return shared and first.density.differentiable and all(value.dtype.kind == "f" for value in first.hyper)


def _points_of_stand_in(box: Box) -> np.ndarray:
    """Return an even grid over the unit cube, which is scored in place of a search where there is no gradient."""
    if box.size not in _STAND_IN:
        raise ValueError(
            "These keys have no usable gradient: they belong to a model function, reach the likelihood or move a "
            f"support, or the model is discrete. A grid stands in for up to {max(_STAND_IN)} of them, not "
            f"{box.size}. Pass the model itself with keys of its priors, or use select_prior."
        )
    along_axis = np.linspace(0, 1, _STAND_IN[box.size])
    return np.array(list(itertools.product(along_axis, repeat=box.size)))
