"""Prior sensitivity, cross-validation and prior selection for PyMC models.

``check_priors`` finds which of a model's priors matter, and ``cross_validate`` how well it predicts. ``select_prior``
compares the priors of a grid, and ``optimize_prior`` searches ranges. ``simulation_study`` shows how such a choice
varies between data sets. ``describe_priors`` and ``hyperparameters`` list what a model has to vary.
"""

from .checking import check_priors
from .errors import PriorSelectionWarning
from .grid import times
from .loading import load
from .optimization import optimize_prior
from .prior_check import PriorCheck
from .result import PriorSelection
from .selection import describe_priors, hyperparameters, select_prior
from .study import PriorStudy, simulation_study
from .targets.forecasts import future
from .validating import cross_validate
from .validation import Validation

__version__ = "0.2.0"

__all__ = [
    "PriorCheck",
    "PriorSelection",
    "PriorSelectionWarning",
    "PriorStudy",
    "Validation",
    "check_priors",
    "cross_validate",
    "describe_priors",
    "future",
    "hyperparameters",
    "load",
    "optimize_prior",
    "select_prior",
    "simulation_study",
    "times",
]
