"""The density of some entries of a multivariate normal or Student-t, given others.

Throughout, a *distance* is a squared Mahalanobis distance.

References
----------
Bürkner, Gabry and Vehtari (2021), Efficient leave-one-out cross-validation for Bayesian
non-factorized normal and Student-t models.
"""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from scipy.linalg import lapack
from scipy.special import betaln, chdtri, gammaln

from pymc_priorcv.numerics.latent.gaussian import Gaussian

from .splits import Splits

#: Beyond this condition number too few digits are left, and the densities are NaN.
_WORST_CONDITION = 1e12
#: A fold that drops one entry in this many, or more, is factorised anew: inverting much of an inverse loses digits.
_REFACTORISE_FROM = 3


@dataclass(frozen=True)
class Elliptical:
    """A batch of multivariate normals or Student-t's, which gives the density of some entries given the others.

    It holds (rows, n) residuals r, their (rows, n, n) scale matrix, and (rows, 1) degrees of freedom or None for a
    normal.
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
        """The log density of ``size`` entries given others, from their distance and log determinant were they normal.

        Given m entries at the distance q, a Student-t with ν degrees of freedom has ν + m,
        and its scale matrix is the normal's conditional covariance times (ν + q) / (ν + m).
        """
        if self.freedom is None:
            return -(distance + log_det + size * np.log(2 * np.pi)) / 2
        freedom = self.freedom + given_size
        spread = self.freedom + given_distance
        # log Γ((ν + size) / 2) - log Γ(ν / 2), in a form that keeps its digits for large ν.
        log_gamma_ratio = gammaln(size / 2) - betaln(freedom / 2, size / 2)
        tail = (freedom + size) * np.log1p(distance / spread)
        return log_gamma_ratio - (size * np.log(np.pi * spread) + log_det + tail) / 2

    def _of_shocks(self, loadings: np.ndarray) -> np.ndarray:
        """Return what each independent unit shock adds to an entry's variance: the square of its loading.

        The loadings are (rows, entries, shocks). :class:`Replicated` overrides this to make draws.
        """
        return np.square(loadings)

    def _marginal(
        self, error: np.ndarray, variance: np.ndarray, given_distance: np.ndarray, given_size: np.ndarray | int
    ) -> np.ndarray:
        """The log density of single entries given others, from their distance from the mean and their variance."""
        return self._log_density(error**2 / variance, np.log(variance), 1, given_distance, given_size)

    @cached_property
    def _inverse(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The (rows, n, n) inverse Q of the scale, the (rows, n) Q r, and the (rows, 1) total distance rᵀQ r."""
        # A Gaussian whose precision is the scale has the covariance Q and the mean Q r.
        solved = Gaussian.of(self.scale, self.residual)
        Qr = np.where(solved.condition[:, None] < _WORST_CONDITION, solved.mean, np.nan)
        return solved.covariance, Qr, (Qr * self.residual).sum(1, keepdims=True)

    def singly(self) -> np.ndarray:
        """Return each entry's leave-one-out log density, given all the others, as (rows, n).

        For a normal, entry i is (Q r)ᵢ / Qᵢᵢ from its conditional mean, and has the variance 1 / Qᵢᵢ.
        """
        Q, Qr, total_distance = self._inverse
        precision = np.diagonal(Q, axis1=1, axis2=2)
        variance = self._of_shocks(precision[:, None] ** -0.5)[:, 0]
        return self._marginal(Qr / precision, variance, total_distance - Qr**2 / precision, Qr.shape[1] - 1)

    def without(self, entries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The log density of some entries given all the others: (rows,) jointly, and (rows, entries) marginally.

        For a normal, their precision is their block B of Q, and they are B⁻¹ (Q r)[entries] from their mean.
        """
        Q, Qr, total_distance = self._inverse
        errors = Gaussian.of(Q[:, entries[:, None], entries], Qr[:, entries])
        distance = (errors.mean * Qr[:, entries]).sum(1, keepdims=True)
        given_distance, given_size = total_distance - distance, Qr.shape[1] - len(entries)
        joint = self._log_density(distance, -errors.log_det[:, None], len(entries), given_distance, given_size)
        variance = self._of_shocks(errors.root).sum(2)
        marginal = self._marginal(errors.mean, variance, given_distance, given_size)
        return joint[:, 0], marginal

    def on_splits(self, splits: Splits) -> tuple[np.ndarray, np.ndarray]:
        """Return the log densities of held-out entries, given each fold's training entries.

        The first result is (rows, folds), for all that a fold drops, jointly. The second is (rows, tests), for each
        tested entry alone.
        """
        if splits.nested:
            return self._on_nested_splits(splits)
        dropped = np.empty((len(self.residual), splits.count))
        predicted = np.empty((len(self.residual), len(splits.tested)))
        for fold, trained in enumerate(splits.trained):
            tests = np.flatnonzero(splits.fold_of == fold)
            rest = np.flatnonzero(~trained)
            if _REFACTORISE_FROM * len(rest) < len(trained):
                dropped[:, fold], marginal = self.without(rest)
                predicted[:, tests] = marginal[:, rest.searchsorted(splits.tested[tests])]
            else:
                one_fold = Splits(trained[None], np.zeros_like(tests), splits.tested[tests])
                dropped[:, [fold]], predicted[:, tests] = self._on_nested_splits(one_fold)
        return dropped, predicted

    def _on_nested_splits(self, splits: Splits) -> tuple[np.ndarray, np.ndarray]:
        """Compute :meth:`on_splits` for nested training sets, from one Cholesky factor L.

        The entries are put in the order in which they join the training set.

        Write r = L z. Knowing the first m entries is knowing the first m of z. The rest then have the distance
        Σ zⱼ², and entry i has the error Σ Lᵢⱼ zⱼ and the variance Σ Lᵢⱼ², where each sum is over j ≥ m.
        """
        order = np.argsort(-splits.trained.sum(0), kind="stable")
        L, z = self.scale[:, order[:, None], order], self.residual[:, order]
        _factorise_and_whiten(L, z)

        trained_size = splits.trained.sum(1)
        dropped_size = len(order) - trained_size
        distances = _suffix_sums(z**2)
        distance = distances[:, trained_size]
        given_distance = distances[:, :1] - distance
        log_det = _suffix_sums(2 * np.log(np.diagonal(L, axis1=1, axis2=2)))[:, trained_size]
        dropped = self._log_density(distance, log_det, dropped_size.clip(1), given_distance, trained_size)
        dropped *= dropped_size > 0  # A fold that drops nothing has the log density zero, or NaN where L is.

        # Many folds may test the same entry, whose row of L is summed only once.
        positions, row_of_test = np.unique(np.argsort(order)[splits.tested], return_inverse=True)
        rows = L[:, positions]
        given_size = trained_size[splits.fold_of]
        error = _suffix_sums(rows * z[:, None])[:, row_of_test, given_size]
        variance = _suffix_sums(self._of_shocks(rows))[:, row_of_test, given_size]
        return dropped, self._marginal(error, variance, given_distance[:, splits.fold_of], given_size)


@dataclass(frozen=True)
class Replicated(Elliptical):
    """An :class:`Elliptical` that simulates held-out entries from their conditional distribution.

    In place of each single entry's log density, it gives a draw of that entry less its observed value.

    The entries that are held out together share their shocks, and so are drawn jointly.
    """

    rng: np.random.Generator = field(default_factory=np.random.default_rng)

    def _of_shocks(self, loadings: np.ndarray) -> np.ndarray:
        """Draw each shock, and return what it adds to each entry."""
        return loadings * self.rng.standard_normal((len(loadings), 1, loadings.shape[2]))

    def _marginal(
        self, error: np.ndarray, noise: np.ndarray, given_distance: np.ndarray, given_size: np.ndarray | int
    ) -> np.ndarray:
        """Return a draw of each entry less its observed value, from its normal ``noise``.

        A Student-t is the normal over the root of one χ² variable, which a row's entries share.
        """
        if self.freedom is None:
            return noise - error
        chi_squared = chdtri(self.freedom + given_size, self.rng.random((len(error), 1)))
        return noise * np.sqrt((self.freedom + given_distance) / chi_squared) - error


def _factorise_and_whiten(scales: np.ndarray, residuals: np.ndarray) -> None:
    """Overwrite each scale matrix with its Cholesky factor L, and each residual with L⁻¹ r; or both with NaN."""
    for scale, residual in zip(scales, residuals):
        if np.isfinite(scale).all():
            factor, failed = lapack.dpotrf(scale, lower=True)
            if not failed:
                scale[:] = factor
                residual[:] = lapack.dtrtrs(factor, residual, lower=True)[0]
                continue
        scale[:] = residual[:] = np.nan


def _suffix_sums(values: np.ndarray) -> np.ndarray:
    """Return the sums from each position to the end, as (..., n + 1): entry m is the sum of values[..., m:]."""
    sums = np.cumsum(values[..., ::-1], axis=-1)[..., ::-1]
    return np.concatenate([sums, 0 * values[..., :1]], axis=-1)
