"""Put a model of a transformed response in the data's own units.

If the model observes z, and y = f(z) is what was measured, then log p(y) = log p(z) - log |f′(z)|. A probability mass,
as of a count or a censored value, stays as it is.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from pymc_priorcv.core.aliases import Model
from pymc_priorcv.core.errors import unknown
from pymc_priorcv.model.editing.holders import target_scale

from .predictions import Observed

Function = Callable[[np.ndarray], Any]
#: The slope is a central difference over this share of a value's size.
_STEP = 1e-6


class OwnUnits:
    """The function from each scored variable to the data's own units, for those that have one.

    ``back_transform`` is a function for all of them, ``{variable: function}``, or None. An MMM's own scale comes first.
    """

    def __init__(self, back_transform: Any, model: Model, variables: Sequence[Observed]) -> None:
        self.variables, names = variables, [variable.name for variable in variables]
        given = dict.fromkeys(names, back_transform) if callable(back_transform) else back_transform or {}
        if not (isinstance(given, Mapping) and all(map(callable, given.values()))):
            raise TypeError("back_transform must be a function, such as np.exp, or {observed variable: function}.")
        if back_transform is not None and not names:
            raise ValueError("Only Potentials are scored, and they have no values for back_transform.")
        for name in given.keys() - set(names):
            raise unknown("scored variable in back_transform", name, names)
        scales = {name: factors for name, factors in target_scale(model).items() if name in names}
        self.functions: dict[str, Function] = {
            name: partial(_composed, given.get(name, np.asarray), scales.get(name, 1)) for name in {**scales, **given}
        }

    def __call__(self, cells: pd.DataFrame, values: np.ndarray) -> np.ndarray:
        """Transform (rows, cells) values. A function gets whole arrays of its variable's shape, after a first axis."""
        if not self.functions:
            return values
        result, place = values.copy(), cells["place"].to_numpy()
        turn = cells.groupby(["variable", "place"]).cumcount()
        for (number, _), columns in cells.groupby(["variable", turn]).indices.items():
            variable = self.variables[number]
            if function := self.functions.get(variable.name):
                whole = np.full((len(values), int(np.prod(variable.shape))), cells["observed"].iloc[columns[0]])
                whole[:, place[columns]] = values[:, columns]
                transformed = function(whole.reshape(len(values), *variable.shape))
                result[:, columns] = transformed.reshape(whole.shape)[:, place[columns]]
        return result

    def slopes(self, cells: pd.DataFrame) -> np.ndarray:
        """Return f′ at each cell's observed value, and raise unless each function is monotone over its data."""
        z = cells["observed"].to_numpy(float)
        typical = cells["observed"].abs().groupby(cells["variable"]).transform("mean").to_numpy()
        step = _STEP * np.where(z != 0, np.maximum(np.abs(z), _STEP**0.5 * typical), np.where(typical > 0, typical, 1))
        below, at, above = self(cells, z + step * np.array([[-1], [0], [1]]))
        # At the end of a function's domain, one side must do.
        ends = np.where(np.isfinite([below, above]), [below, above], at)
        slopes = (ends[1] - ends[0]) / (step * np.isfinite([below, above]).sum(axis=0).clip(1))
        for number, rows in cells.groupby("variable").indices.items():
            own = slopes[rows][cells["is_mass"].to_numpy()[rows] != 1]
            if not (np.isfinite(at[rows]).all() and ((own > 0).all() or (own < 0).all())):
                raise ValueError(
                    f"back_transform must be finite and strictly monotone over the values of "
                    f"{self.variables[number].name!r}. It goes from what the model observes to the data, as np.exp "
                    "does for a model of log y."
                )
        return np.where([self.variables[number].name in self.functions for number in cells["variable"]], slopes, 1)


@np.errstate(all="ignore")
def _composed(function: Function, scale: np.ndarray | float, values: np.ndarray) -> np.ndarray:
    try:
        return np.asarray(function(values * scale), dtype=float).reshape(values.shape)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"back_transform must take a NumPy array, and give one of the same shape ({error})."
        ) from error
