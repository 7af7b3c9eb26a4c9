"""Pool the draws of several fits into one importance sample, and propagate its Monte Carlo error.

References
----------
Shirts and Chodera (2008), Statistically optimal analysis of samples from multiple equilibrium
states. Geyer (1994), Estimating normalizing constants and reweighting mixtures.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

#: In draws. Keeps the equations solvable when fits do not overlap; the errors then come out large.
_RIDGE = 1e-3
#: In draws. The constants are solved when each fit claims its own number of draws to within this.
_SETTLED = 1e-4
#: In nats. Where fits barely overlap, Newton's step is far too long.
_LONGEST_STEP = 10.0
#: The least share of its mass that calibration leaves a draw.
_FLOOR = 0.01
#: A sample variance misses the rare, large weights that the sample lacks. Against exact values, errors
#: without this margin were up to a third too small when tails were heavy.
_MARGIN = 1.2
#: Control variates can fit the few draws that carry an estimate, and so hide its error. They may cut it only this far.
_MOST_GAIN = 10


def normalise(log_weights: np.ndarray, axis: int = -1) -> tuple[np.ndarray, np.ndarray]:
    """Weights that sum to one along an axis, and the log of their former sum."""
    peak = np.nan_to_num(log_weights.max(axis, keepdims=True), neginf=0.0)
    weights = log_weights - peak
    np.exp(weights, out=weights)
    size = weights.sum(axis, keepdims=True)
    with np.errstate(divide="ignore", invalid="ignore"):
        weights /= size
        return weights, (peak + np.log(size)).squeeze(axis)


def antithetic_share(log_density: np.ndarray, log_mirrored: np.ndarray) -> np.ndarray:
    """(draws,): the part of each draw's weight that goes to its mirror image x', p(x') / (p(x) + p(x')).

    Rounding extreme shares to 0 or 1 treats both points alike, so the sample stays exact.
    """
    gap = np.nan_to_num(log_mirrored - log_density, nan=-np.inf)
    return np.where(np.abs(gap) > 7, gap > 0, 1 / (1 + np.exp(-np.clip(gap, -7, 7))))


@dataclass(frozen=True)
class Design:
    """Where each point comes from. A draw gives one point, or two when mirrored. Fits follow in order."""

    draw_of_point: np.ndarray
    batch_of_draw: np.ndarray
    fit_of_draw: np.ndarray

    @cached_property
    def _pairs(self) -> sparse.csr_array:
        """(draws, points): 1 where the point comes from the draw."""
        return _indicator(self.draw_of_point)

    @cached_property
    def counts(self) -> np.ndarray:
        """(fits,): the number of draws of each."""
        return np.bincount(self.fit_of_draw)

    def by_draw(self, values: np.ndarray, divisor: np.ndarray | None = None) -> np.ndarray:
        """Sum (points, columns) within draws and divide, then take off the mean of each fit."""
        summed = self._pairs @ values
        if divisor is not None:
            summed /= divisor[:, None]
        for block in np.split(summed, np.cumsum(self.counts)[:-1]):
            block -= block.mean(0)
        return summed

    def by_batch(self, values: np.ndarray) -> np.ndarray:
        """Sum (draws, columns) within batches. The squares add up to a Monte Carlo variance."""
        fit_of_batch = np.zeros(self.batch_of_draw.max() + 1, dtype=int)
        fit_of_batch[self.batch_of_draw] = self.fit_of_draw
        batches = np.bincount(fit_of_batch)[fit_of_batch]
        return np.sqrt(batches / (batches - 1))[:, None] * (_indicator(self.batch_of_draw) @ values)


def resistance(overlap: np.ndarray) -> np.ndarray:
    """(fits, fits): the inverse Laplacian of a network whose conductances are the overlaps."""
    return np.linalg.inv(np.diag(overlap.sum(1) + _RIDGE) - overlap)


def _indicator(labels: np.ndarray) -> sparse.csr_array:
    """(labels, items): 1 where the item has the label, so that a product with it sums by label."""
    return sparse.csr_array((np.ones(len(labels)), (labels, np.arange(len(labels)))))


class Pool:
    """The mixture of the fits' posteriors, with their normalising constants solved for.

    Parameters
    ----------
    log_density
        (fits, points): each fit's unnormalised log posterior, up to a term that all share.
    mass
        Each point's share of its draw.
    guess
        Each fit's log normalising constant, roughly. Fits that do not overlap stay near it.
    """

    def __init__(self, log_density: np.ndarray, mass: np.ndarray, design: Design, guess: np.ndarray) -> None:
        self.log_density, self.mass, self.design = log_density, mass, design
        self.counts = np.bincount(design.fit_of_draw[design.draw_of_point], mass)
        self.log_z = self._solve(guess)
        self.responsibility, log_mixture = self._mixture(self.log_z)
        #: Whether the constants were found. Nothing may be concluded from a pool where they were not.
        self.solved = bool(np.abs(self.responsibility @ mass - self.counts).max() < 100 * _SETTLED)
        #: Add a candidate's log prior to get its log weights.
        self.log_base = np.log(mass) - log_mixture
        #: (fits, fits), in draws.
        self.overlap = (self.responsibility * mass) @ self.responsibility.T
        #: After calibration: an orthonormal basis of the controls, and each draw's change of mass.
        self._controls: tuple[np.ndarray, np.ndarray] | None = None

    def _mixture(self, log_z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each fit's share (fits, points) of the mixture Σₖ nₖ pₖ / Zₖ, and the mixture's log (points,)."""
        return normalise(self.log_density + (np.log(self.counts) - log_z)[:, None], axis=0)

    def _solve(self, log_z: np.ndarray) -> np.ndarray:
        """Newton's method on the convex MBAR objective, after fixed-point steps while a fit is far off.

        The result is (fits,): the log Z that minimises Σ mass log(mixture) + Σₖ nₖ log Zₖ.
        """
        share, log_mixture = self._mixture(log_z)
        for _ in range(100):
            claimed = share @ self.mass
            if not np.abs(claimed - self.counts).max() > _SETTLED:
                break
            if (claimed < self.counts / 3).any():
                log_z = normalise(self.log_density + np.log(self.mass) - log_mixture)[1]
                share, log_mixture = self._mixture(log_z)
                continue
            hessian = np.diag(claimed + _RIDGE * _SETTLED) - (share * self.mass) @ share.T
            step = np.linalg.solve(hessian, claimed - self.counts)
            step /= max(1, np.abs(step).max() / _LONGEST_STEP)
            for _ in range(10):
                share, trial = self._mixture(log_z + step)
                if self.mass @ (trial - log_mixture) + self.counts @ step <= _SETTLED:
                    break
                step /= 2
            else:
                break
            log_z, log_mixture = log_z + step, trial
        return log_z

    @cached_property
    def log_z_covariance(self) -> np.ndarray:
        """(fits, fits). For contrasts a of the fits, aᵀ covariance a is the variance of a · log Z."""
        return resistance(self.overlap)

    def _as_drawn(self, values: np.ndarray) -> np.ndarray:
        """Sum (rows, points) by draw, at the masses that the draws had before any calibration."""
        factor = None if self._controls is None else self._controls[1]
        return self.design.by_draw(values.T, factor)

    @cached_property
    def _shares(self) -> np.ndarray:
        """(draws, fits): the mass of each draw that each fit claims, less its mean over the draw's own fit."""
        return self._as_drawn(self.responsibility * self.mass)

    def influence(self, direct: np.ndarray) -> np.ndarray:
        """(draws, estimates): each draw's part in the error of some estimates.

        ``direct`` is (estimates, points), each point's part when the constants are taken as known.
        """
        if len(self.counts) == 1:
            return self._as_drawn(direct)
        return self._as_drawn(direct) + self._shares @ (self.log_z_covariance @ (self.responsibility @ direct.T))

    def errors(self, direct: np.ndarray) -> np.ndarray:
        """(estimates, batches). The norm of a row, or of a difference of rows, is a standard error."""
        influence = self.influence(direct)
        plain = self.design.by_batch(influence).T
        if self._controls is None:
            return _MARGIN * plain
        # The jackknife of a regression estimator: each residual times its draw's weight, over 1 - leverage.
        basis, factor = self._controls
        influence -= basis @ (basis.T @ influence)
        influence *= (factor / (1 - np.square(basis).sum(1)).clip(0.1))[:, None]
        return _MARGIN * np.c_[self.design.by_batch(influence).T, plain / _MOST_GAIN]

    def calibrated(self, controls: np.ndarray) -> "Pool":
        """The pool with its draws reweighted so that sums whose expectation is zero come out zero.

        ``controls`` is (controls, points). This is the regression estimator with control variates,
        applied once for every quantity that the pool will be asked for.
        """
        sums, influence = controls.sum(1), self.influence(controls)
        spread = np.linalg.norm(self.design.by_batch(influence), axis=0)
        if not (np.isfinite(spread) & (np.abs(sums) < 6 * spread)).all():
            return self  # The density has an edge or a jump, so the expectations are not zero.
        basis, sizes, rotation = np.linalg.svd(influence / spread, full_matrices=False)
        kept = sizes > 1e-3 * sizes[0]
        basis, target = basis[:, kept], rotation[kept] @ (sums / spread) / sizes[kept]
        factor, free = np.ones(len(basis)), np.ones(len(basis), dtype=bool)
        # Masses must stay positive. Those that reach the floor are held there, and the rest make up for it.
        for _ in range(10):
            excess = target + (factor - 1) @ basis
            factor[free] -= basis[free] @ np.linalg.lstsq(basis[free].T @ basis[free], excess)[0]
            if factor.min() >= _FLOOR:
                break
            free &= factor >= _FLOOR
            factor = factor.clip(_FLOOR)
        pool = Pool(self.log_density, self.mass * factor[self.design.draw_of_point], self.design, self.log_z)
        pool._controls = basis, factor
        return pool
