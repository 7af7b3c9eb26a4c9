"""Search continuous ranges for the best prior."""

import itertools
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from typing import Any

import numpy as np

from .box import Box
from .criteria import CRITERIA
from .errors import unknown
from .model.editing.source import Source
from .model.graph.program import building
from .model.space import Space
from .questions.search import search, tolerance
from .questions.sweep import PathLike, Sweep
from .result import PriorSelection, conclude
from .settings import make_settings
from .surface import Surface
from .targets.forecasts import split_for

#: Where there is no gradient: the points per axis of the grid that stands in, by number of axes.
_FALLBACK = {1: 25, 2: 7}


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
    holdout: Mapping[str, Any] | None = None,
    idata: Any = None,
    executor: Executor | None = None,
    checkpoint: PathLike | None = None,
    random_seed: Any = None,
    progressbar: bool = True,
    **options: Any,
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
    **options
        ``log_normalizer``, ``max_refits``, ``max_fits``, ``draws``, ``tune``, ``chains``, ``cores`` and
        ``target_accept``. These and the other arguments are as in :func:`select_prior`.

    Returns
    -------
    PriorSelection
        The first row of its table is the optimum, and the rest move one hyperparameter at a time.
    """
    settings = make_settings(
        criterion, include, method, random_seed, holdout is not None, cv is not None, quantities is not None, **options
    )
    if not settings.criterion.searchable:
        raise unknown("criterion for optimize_prior", criterion, [c.name for c in CRITERIA.values() if c.searchable])
    box, source = Box(bounds), Source(model)
    with building():
        current = [source.current(keys[0]) for keys in box.groups]
        points = box.design()
        space = (
            Space(source, box.grid(points, current).rows, var_names, groups, split=split_for(cv))
            if source.keys
            else None
        )
        smooth = space is not None and _has_gradient(space)
        if space is None or not smooth:
            points = _fallback(box)
            space = Space(source, box.grid(points, current).rows, var_names, groups, split=split_for(cv))
    sweep = Sweep(space, settings, holdout, idata, executor, checkpoint, cv, quantities)
    with sweep.store.runner.showing(progressbar and settings.sampling):
        if smooth:
            optimum = search(sweep.evaluator, Surface(sweep.problem, box))
            points, problem, scores = optimum.points, optimum.problem, optimum.scores
            extra = {"tuned": box.size, "center": 0, "limited": int(optimum.limited)}
        else:
            sweep.notes.append(
                f"These keys have no usable gradient, so a grid of {len(points)} points stood in for the search."
            )
            problem, scores, extra = sweep.problem, sweep.evaluator.evaluate(sweep.problem), {}
    data, notes, doubts = sweep.finish(problem, scores, box.grid(points, current), smooth * tolerance(box.size))
    return conclude(sweep, problem.rows, data.assign_attrs(extra), notes, doubts)


def _has_gradient(space: Space) -> bool:
    """Whether one density serves the whole box, with the keys as real inputs of the prior alone."""
    first = space.candidates[0]
    shared = len({(c.variant, c.block) for c in space.candidates}) == 1
    return shared and first.density.differentiable and all(x.dtype.kind == "f" for x in first.theta)


def _fallback(box: Box) -> np.ndarray:
    if box.size not in _FALLBACK:
        raise ValueError(
            "These keys have no usable gradient: they belong to a model function, reach the likelihood or move a "
            f"support, or the model is discrete. A grid stands in for up to {max(_FALLBACK)} of them, not "
            f"{box.size}. Pass the model itself with keys of its priors, or use select_prior."
        )
    return np.array(list(itertools.product(np.linspace(0, 1, _FALLBACK[box.size]), repeat=box.size)))
