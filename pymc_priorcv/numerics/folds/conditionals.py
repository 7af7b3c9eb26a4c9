"""The density of some entries of a multivariate normal or Student-t, given others.

References
----------
Bürkner, Gabry and Vehtari (2021), Efficient leave-one-out cross-validation for Bayesian
non-factorized normal and Student-t models.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.linalg import lapack
from scipy.special import betaln, gammaln

from ..latent.designs import Gaussian
from .splits import Splits

#: Beyond this condition number too few digits are left, and the densities are NaN.
_WORST_CONDITION = 1e12


@dataclass(frozen=True)
class Elliptical:
    """(rows, n) residuals, their (rows, n, n) scale matrix, and (rows, 1) degrees of freedom or None for a normal.

    Throughout, a *distance* is a squared Mahalanobis distance.
    """

    residual: np.ndarray
    scale: np.ndarray
    freedom: np.ndarray | None = None

    def _log_density(
        self,
        distance: np.ndarray,
        log_det: np.ndarray,
        size: np.ndarray | int,
        given_distance: np.ndarray,
        given_size: np.ndarray | int,
    ) -> np.ndarray:
        if self.freedom is None:
            return -(distance + log_det + size * np.log(2 * np.pi)) / 2
        freedom, spread = self.freedom + given_size, self.freedom + given_distance
        tail = (freedom + size) * np.log1p(distance / spread)
        return gammaln(size / 2) - betaln(freedom / 2, size / 2) - (size * np.log(np.pi * spread) + log_det + tail) / 2

    @cached_property
    def _inverse(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The inverse Q of the scale, Q times the residual, and the (rows, 1) whole distance."""
        inverse = Gaussian.of(self.scale, self.residual)
        pull = np.where(inverse.condition[:, None] < _WORST_CONDITION, inverse.mean, np.nan)
        return inverse.covariance, pull, (pull * self.residual).sum(1, keepdims=True)

    def singly(self) -> np.ndarray:
        """(rows, n): each entry's log density given all the others."""
        inverse, pull, whole = self._inverse
        precision = np.diagonal(inverse, axis1=1, axis2=2)
        distance = pull**2 / precision
        return self._log_density(distance, -np.log(precision), 1, whole - distance, pull.shape[1] - 1)

    def without(self, entries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Given all the others, the log density of some entries: (rows,) together, and (rows, entries) each."""
        inverse, pull, whole = self._inverse
        given = Gaussian.of(inverse[:, entries[:, None], entries], pull[:, entries])
        distance, rest = (given.mean * pull[:, entries]).sum(1, keepdims=True), pull.shape[1] - len(entries)
        variance = np.square(given.root).sum(2)
        together = self._log_density(distance, -given.log_det[:, None], len(entries), whole - distance, rest)
        return together[:, 0], self._log_density(given.mean**2 / variance, np.log(variance), 1, whole - distance, rest)

    def on_splits(self, splits: Splits) -> tuple[np.ndarray, np.ndarray]:
        """Given each fold's training entries: the (rows, folds) log density of the rest, and that of each test."""
        if splits.nested:
            return self._in_order(splits)
        dropped, predicted = (np.empty((len(self.residual), size)) for size in (splits.count, len(splits.tested)))
        for fold, trained in enumerate(splits.trained):
            tests, rest = np.flatnonzero(splits.fold_of == fold), np.flatnonzero(~trained)
            if 3 * len(rest) < len(trained):
                dropped[:, fold], each = self.without(rest)
                predicted[:, tests] = each[:, rest.searchsorted(splits.tested[tests])]
            else:  # Inverting most of an inverse would lose digits.
                alone = Splits(trained[None], 0 * tests, splits.tested[tests])
                dropped[:, [fold]], predicted[:, tests] = self._in_order(alone)
        return dropped, predicted

    def _in_order(self, splits: Splits) -> tuple[np.ndarray, np.ndarray]:
        """With the entries in the order in which they join the training set, one factorisation serves all folds."""
        order, counts = np.argsort(-splits.trained.sum(0), kind="stable"), splits.trained.sum(1)
        root, white = self.scale[:, order[:, None], order], self.residual[:, order]
        for matrix, vector in zip(root, white):
            factor, failed = lapack.dpotrf(matrix, lower=True) if np.isfinite(matrix).all() else (matrix, 1)
            matrix[:], vector[:] = (
                (np.nan, np.nan) if failed else (factor, lapack.dtrtrs(factor, vector, lower=True)[0])
            )
        distance, log_det = _from_each(white**2), _from_each(2 * np.log(np.diagonal(root, axis1=1, axis2=2)))
        known = distance[:, :1] - distance[:, counts]
        rest = len(order) - counts
        dropped = self._log_density(distance[:, counts], log_det[:, counts], rest.clip(1), known, counts) * (rest > 0)
        places, row = np.unique(np.argsort(order)[splits.tested], return_inverse=True)
        rows, first = root[:, places], counts[splits.fold_of]
        miss, variance = (_from_each(x)[:, row, first] for x in (rows * white[:, None], rows**2))
        return dropped, self._log_density(miss**2 / variance, np.log(variance), 1, known[:, splits.fold_of], first)


def _from_each(values: np.ndarray) -> np.ndarray:
    """The sums from each place on along the last axis, and then zero."""
    return np.concatenate([np.cumsum(values[..., ::-1], axis=-1)[..., ::-1], 0 * values[..., :1]], axis=-1)
