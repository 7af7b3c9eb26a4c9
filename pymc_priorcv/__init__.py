"""Prior sensitivity, cross-validation and prior selection for PyMC models.

``check_priors`` finds which of a model's priors matter, and ``cross_validate`` how well it predicts. ``compare`` and
``bayes_factor`` weigh models against each other. ``select_prior`` compares the priors of a grid, and ``optimize_prior``
searches ranges. ``simulation_study`` shows how such a choice varies between data sets. ``describe_priors`` and
``hyperparameters`` list what a model has to vary.
"""

from .checking.check_priors import check_priors
from .checking.result import PriorCheck
from .comparing.compare import compare
from .comparing.evidence.bayes_factor import bayes_factor
from .comparing.evidence.result import BayesFactor
from .comparing.result import Comparison
from .core.errors import PriorSelectionWarning
from .core.grid import times
from .engine.targets.forecasts import future
from .loading import load
from .selecting.optimize_prior import optimize_prior
from .selecting.result import PriorSelection
from .selecting.select_prior import describe_priors, hyperparameters, select_prior
from .selecting.study.result import PriorStudy
from .selecting.study.simulation_study import simulation_study
from .validating.cross_validate import cross_validate
from .validating.result import Validation

__version__ = "0.2.0"

__all__ = [
    "BayesFactor",
    "Comparison",
    "PriorCheck",
    "PriorSelection",
    "PriorSelectionWarning",
    "PriorStudy",
    "Validation",
    "bayes_factor",
    "check_priors",
    "compare",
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
