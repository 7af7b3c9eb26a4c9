"""Coordinates in which a posterior has nearly unit covariance, for its chains to move in."""

from dataclasses import dataclass

import numpy as np

from pymc_priorcv.numerics.frames import Frame

from .job import DENSE

#: A parameter that never moved gets this standard deviation, so that it can be divided by.
_LEAST_SD = 1e-12
#: The correlation matrix's eigenvalues are raised to this, so that collinear draws leave no direction closed.
_LEAST_EIGENVALUE = 1e-10


@dataclass(frozen=True, eq=False)
class Guess(Frame):
    """A guess at a posterior's centre and covariance, the latter as a square root in the form of ``Job.root``.

    Tuning is shorter where the guess is ``accurate``.

    ``draws`` is (draws, parameters), from about that posterior and in a random order.
    """

    accurate: bool = False
    draws: np.ndarray | None = None


def root_of(rows: np.ndarray, correlated: bool = True) -> np.ndarray:
    """A square root of the covariance ``rows.T @ rows``, or of its diagonal, in the form of ``Job.root``.

    With S the standard deviations and R the correlations, it is S √R. The symmetric √R keeps each
    coordinate close to its parameter, which suits nutpie's own adaptation.
    """
    sd = np.maximum(np.linalg.norm(rows, axis=0), _LEAST_SD)
    if len(sd) > DENSE:
        return sd
    if not correlated:
        return np.diag(sd)
    correlation = (rows / sd).T @ (rows / sd)
    eigenvalues, eigenvectors = np.linalg.eigh(correlation)
    return sd[:, None] * (eigenvectors * np.sqrt(eigenvalues.clip(_LEAST_EIGENVALUE))) @ eigenvectors.T
