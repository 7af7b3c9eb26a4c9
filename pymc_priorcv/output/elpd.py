"""Pointwise scores as ArviZ's ``ELPDData``."""

import json
from typing import Any

import numpy as np
import xarray as xr

from pymc_priorcv.core.criteria import MeanOver
from pymc_priorcv.upstream import compat

from .view import View


def elpd_data(view: View, row: int, pareto_k: np.ndarray | None = None) -> Any:
    """Return one candidate's pointwise scores as ArviZ's ``ELPDData``."""
    data, attrs = view.data, view.data.attrs
    if "pointwise" not in data or not view.kind.predictive:
        raise ValueError(f"{view.criterion!r} has no pointwise predictive scores. Use criterion='loo', or cv=.")
    scores = -data["pointwise"].to_numpy()[row]
    effective_parameters = np.nan
    if view.kind.mean_over is MeanOver.UNITS:
        effective_parameters = -scores.sum() - data["training_loss"][row].item()
    # To ArviZ, a holdout is a single fold.
    folds = 1 if view.kind.mean_over is MeanOver.TEST_POINTS else int(attrs.get("folds", 0))
    forecast = (int(attrs["start"]), int(attrs["horizon"])) if attrs.get("horizon") else None
    error = view.total_error(scores[None])[0]
    ks = None if pareto_k is None else _like_observations(data, pareto_k)
    return compat.elpd_data(
        _like_observations(data, scores), error, effective_parameters, not view.reliable[row], folds, forecast, ks
    )


def _like_observations(data: xr.Dataset, scores: np.ndarray) -> xr.DataArray:
    """Reshape (units,) scores like the observed variable if it has several dimensions and they fill it.

    Otherwise they are labelled by unit. The shape matters since ArviZ pairs the scores of two models by position.
    """
    units, shape = data["unit"].to_numpy(), json.loads(data.attrs.get("shape", "[]"))
    each_tested_once = np.prod(shape) == len(scores) == len(set(units))
    if len(shape) > 1 and each_tested_once:
        return xr.DataArray(scores.reshape(shape))
    return xr.DataArray(scores, {"unit": units})
