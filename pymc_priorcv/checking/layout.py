"""The layout of a check's dataset of scenarios: the role of each row, and which rows a reader is shown."""

from enum import Enum

import numpy as np
import xarray as xr

#: The scenarios that every check has. They are its first two.
CURRENT, WEAK = "current", "all weak"
#: The text of ``problem`` for a scenario that has not been scored.
PENDING = "it was not computed"


class Role(Enum):
    """The kind of a scenario: the current prior, all priors weak, one that the user asked for, or a variation."""

    CURRENT = "current"
    WEAK = "weak"
    ASKED = "asked"
    #: One variable has another family or bound.
    OTHER = "other"
    #: One prior has another scale.
    SCALE = "scale"
    #: One mixture has other weights.
    WEIGHT = "weight"
    #: One prior has another centre. These are tried only on request.
    CENTRE = "centre"


def rows_with(data: xr.Dataset, *roles: Role) -> np.ndarray:
    """Return the row numbers of the scenarios that have any of these roles."""
    return np.flatnonzero(np.isin(data["role"], [role.value for role in roles]))


def shown_rows(data: xr.Dataset) -> np.ndarray:
    """Return the rows of the scenarios that a reader is shown.

    Those are all but the scales that were scored only for a gain or a tipping point.
    """
    return np.flatnonzero(data["shown"])
