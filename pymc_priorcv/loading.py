"""Open whatever was saved."""

import os

from .checking.result import PriorCheck
from .checking.saving import read_check
from .comparing.evidence.result import BayesFactor, read_bayes_factor
from .comparing.result import Comparison, read_comparison
from .output import storage
from .selecting.result import PriorSelection
from .selecting.study.result import PriorStudy, read_study
from .validating.result import Validation
from .validating.saving import read_validation


def load(path: str | os.PathLike) -> PriorSelection | PriorCheck | Validation | PriorStudy | Comparison | BayesFactor:
    """Read a result that any ``save`` method wrote, on either PyMC stack.

    Parameters
    ----------
    path : str or path
        A file from this release or an earlier one.

    Returns
    -------
    PriorSelection, PriorCheck, Validation, PriorStudy, Comparison or BayesFactor
        With its tables, verdict and plots, but no model or posterior.

    Examples
    --------
    >>> import pymc as pm
    >>> import pymc_priorcv as pcv
    >>> with pm.Model() as model:
    ...     mu = pm.Normal("mu", 0, 10)
    ...     y = pm.Normal("y", mu, 1, observed=[0.3, -0.4, 1.1, 0.6, 0.2, 0.9, -0.1, 0.5, 1.4, 2.0])
    >>> result = pcv.select_prior(model, {"mu.sigma": [0.1, 0.3, 1, 3]}, progressbar=False)
    >>> result.save("result.nc")
    >>> pcv.load("result.nc").table.equals(result.table)
    True
    """
    kind = storage.format_of(path)
    if kind == storage.VALIDATION_FORMAT:
        return Validation(*read_validation(path))
    if kind == storage.COMPARISON_FORMAT:
        return read_comparison(path)
    if kind == storage.BAYES_FACTOR_FORMAT:
        return read_bayes_factor(path)
    if kind == storage.STUDY_FORMAT:
        return read_study(path)
    if kind == storage.CHECK_FORMAT:
        record, sweeps = read_check(path)
        return PriorCheck(record, {key: PriorSelection(*sweep) for key, sweep in zip(record.findings, sweeps)})
    return PriorSelection(*storage.read(path))
