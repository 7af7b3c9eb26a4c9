"""What a validation keeps of its data and folds, so that it can be paired with another."""

import numpy as np
import xarray as xr

from pymc_priorcv.engine.problem import Problem
from pymc_priorcv.engine.scoring import units
from pymc_priorcv.model.graph.digests import digest


def unit_of_observations(problem: Problem) -> np.ndarray:
    """Return each observation's row in the table of units, or -1 if it is not tested, as (observations,)."""
    if not problem.scheme:
        return problem.observations.unit_of
    result = np.full(problem.observations.layout.size, -1)
    result[problem.splits.tested] = units.unit_of_tests(problem)
    return result


def design(problem: Problem) -> xr.Dataset:
    """Describe each observation: its ``label``, its ``unit_number``, its ``row`` among the data, and its ``folds``.

    The last is a digest of which folds train on it, and which test it.
    """
    observations = problem.observations
    variables = {
        "label": np.array(observations.layout.labels, dtype=object),
        "unit_number": unit_of_observations(problem),
        "row": np.flatnonzero(observations.present),
    }
    result = xr.Dataset({name: ("observation", own) for name, own in variables.items()})
    if problem.scheme:
        splits = problem.splits
        roles = splits.trained.astype(np.int8)
        roles[splits.fold_of, splits.tested] = 2
        result["folds"] = ("observation", np.array([digest(own)[:8] for own in roles.T], dtype=object))
    return result.assign_attrs(rows=observations.rows.size)
