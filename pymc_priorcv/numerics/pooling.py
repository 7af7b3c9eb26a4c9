"""Pool the draws of several fits into one importance sample, and propagate its Monte Carlo error.

Fit k has nₖ draws of an unnormalised density pₖ. Together they are a sample of the mixture Σₖ nₖ pₖ / Zₖ. The
unknown constants Zₖ follow from MBAR, which is also known as reverse logistic regression.

A fit's *responsibility* for a point is the probability that the point came from that fit. The sum of these over the
points, weighted by their masses, is the number of draws that the fit *claims*.

References
----------
Shirts and Chodera (2008), Statistically optimal analysis of samples from multiple equilibrium
states. Geyer (1994), Estimating normalizing constants and reweighting mixtures.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

#: In nats. Beyond this log ratio the lighter point of an antithetic pair has under a thousandth, and is dropped.
_LOPSIDED = 7

#: In draws. Keeps the equations solvable when fits do not overlap; the errors then come out large.
_RIDGE = 1e-3
#: In draws. The search for the constants ends when each fit claims its own number of draws to within the first.
#: They count as found within the second, since rounding may end it early.
_SETTLED, _SOLVED = 1e-4, 1e-2
#: The most steps of that search, and the most halvings of one step.
_ROUNDS, _HALVINGS = 100, 10
#: A fit that claims under one in this many of its draws is too far off for Newton's method.
_FAR_OFF = 3
#: In nats. Where fits barely overlap, Newton's step is far too long.
_LONGEST_STEP = 10.0
#: A sample variance misses the rare, large weights that the sample lacks. Against exact values, errors
#: without this margin were up to a third too small when tails were heavy.
_MARGIN = 1.2

#: A control whose sum is this many standard errors from zero does not have the expectation zero.
_BIASED_CONTROL = 6
#: Combinations of the controls with a singular value below this share of the largest are dropped as redundant.
_LEAST_SINGULAR_VALUE = 1e-3
#: The least share of its mass that calibration leaves a draw, and the rounds in which draws may reach that floor.
_FLOOR, _FLOOR_ROUNDS = 0.01, 10
#: The jackknife divides by 1 - leverage, which is kept above this.
_LEAST_RESIDUAL_SHARE = 0.1
#: Control variates can fit the few draws that carry an estimate, and so hide its error. They may cut it only this far.
_MOST_GAIN = 10


def normalise(log_weights: np.ndarray, axis: int = -1) -> tuple[np.ndarray, np.ndarray]:
    """Turn log weights into weights that sum to one along an axis, and return those and the log of the former sum."""
    peak = log_weights.max(axis, keepdims=True)
    if not np.isfinite(peak).all():
        peak = np.nan_to_num(peak, neginf=0.0)
    weights = log_weights - peak
    np.exp(weights, out=weights)
    total = weights.sum(axis, keepdims=True)
    with np.errstate(divide="ignore", invalid="ignore"):
        weights /= total
        return weights, (peak + np.log(total)).squeeze(axis)


def antithetic_share(log_density: np.ndarray, log_reflected: np.ndarray) -> np.ndarray:
    """Return the share of each draw's weight that goes to its reflection x': p(x') / (p(x) + p(x')), as (draws,).

    Rounding extreme shares to 0 or 1 treats both points alike, so the sample stays exact.
    """
    log_ratio = np.nan_to_num(log_reflected - log_density, nan=-np.inf)
    share = 1 / (1 + np.exp(-np.clip(log_ratio, -_LOPSIDED, _LOPSIDED)))
    return np.where(np.abs(log_ratio) > _LOPSIDED, share.round(), share)


@dataclass(frozen=True)
class Design:
    """The draw, batch and fit that each point of a pooled sample comes from.

    A draw gives one point, or an antithetic pair. Fits follow in order.

    A *batch* is a stretch of one fit's draws, long enough to be nearly independent of the others.
    """

    draw_of_point: np.ndarray
    batch_of_draw: np.ndarray
    fit_of_draw: np.ndarray

    @cached_property
    def _sum_by_draw(self) -> sparse.csr_array:
        """The (draws, points) matrix that sums points by draw: it is 1 where the point comes from the draw."""
        return _indicator(self.draw_of_point)

    @cached_property
    def counts(self) -> np.ndarray:
        """The number of draws of each fit, as (fits,)."""
        return np.bincount(self.fit_of_draw)

    def by_draw(self, values: np.ndarray, divisor: np.ndarray | None = None) -> np.ndarray:
        """Sum (points, columns) values within each draw, and centre the sums within each fit.

        Before centring, they are divided by the (draws,) ``divisor``, if one is given.
        """
        summed = self._sum_by_draw @ values
        if divisor is not None:
            summed /= divisor[:, None]
        for of_one_fit in np.split(summed, np.cumsum(self.counts)[:-1]):
            of_one_fit -= of_one_fit.mean(0)
        return summed

    def by_batch(self, values: np.ndarray) -> np.ndarray:
        """Sum centred (draws, columns) within batches, so that the squares add up to a Monte Carlo variance.

        A fit with B batches gets the factor √(B / (B - 1)), which makes up for its centring.
        """
        fit_of_batch = np.zeros(self.batch_of_draw.max() + 1, dtype=int)
        fit_of_batch[self.batch_of_draw] = self.fit_of_draw
        batches = np.bincount(fit_of_batch)[fit_of_batch]
        return np.sqrt(batches / (batches - 1))[:, None] * (_indicator(self.batch_of_draw) @ values)


def resistance(overlap: np.ndarray) -> np.ndarray:
    """Return the (fits, fits) inverse Laplacian R of a network whose conductances are the overlaps between fits.

    The resistance between two fits, Rᵢᵢ + Rⱼⱼ - 2 Rᵢⱼ, bounds the variance of log(Zᵢ / Zⱼ) for independent draws.
    """
    return np.linalg.inv(np.diag(overlap.sum(1) + _RIDGE) - overlap)


def _indicator(labels: np.ndarray) -> sparse.csr_array:
    """Return the (labels, items) matrix that is 1 where the item has the label. A product with it sums by label."""
    return sparse.csr_array((np.ones(len(labels)), (labels, np.arange(len(labels)))))


class _Calibration(NamedTuple):
    """How control variates have reweighted a pool's draws."""

    #: (draws, controls): an orthonormal basis of the controls.
    basis: np.ndarray
    #: (draws,): what each draw's mass was multiplied by.
    factor: np.ndarray


class Pool:
    """The mixture of the fits' posteriors, with their normalising constants solved for.

    Parameters
    ----------
    log_density
        (fits, points): each fit's unnormalised log posterior, up to a term that all share.
    mass
        (points,): each point's share of its draw.
    guess
        (fits,): a first value of each log normalising constant. Fits that do not overlap stay near it.
    """

    def __init__(self, log_density: np.ndarray, mass: np.ndarray, design: Design, guess: np.ndarray) -> None:
        self.log_density, self.mass, self.design = log_density, mass, design
        #: (fits,): the mass of each fit's own points.
        self.counts = np.bincount(design.fit_of_draw[design.draw_of_point], mass)
        self.log_z = self._solve(guess)
        responsibility, log_mixture = self._mixture(self.log_z)
        #: (fits, points): the probability that each point came from each fit.
        self.responsibility = responsibility
        #: Whether the constants were found. Nothing may be concluded from a pool where they were not.
        self.solved = bool(np.abs(responsibility @ mass - self.counts).max() < _SOLVED)
        #: Add a candidate's log prior to get its log weights.
        self.log_base = np.log(mass) - log_mixture
        #: (fits, fits), in draws.
        self.overlap = (responsibility * mass) @ responsibility.T
        self._calibration: _Calibration | None = None

    def _mixture(self, log_z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each fit's share (fits, points) of the mixture Σₖ nₖ pₖ / Zₖ, and the mixture's log (points,)."""
        return normalise(self.log_density + (np.log(self.counts) - log_z)[:, None], axis=0)

    def _solve(self, log_z: np.ndarray) -> np.ndarray:
        """Solve for the (fits,) log normalising constants, starting from ``log_z``.

        They minimise the convex MBAR objective, Σ mass log(mixture) + Σₖ nₖ log Zₖ.

        At the minimum each fit *claims* its own number of draws: Σ mass responsibilityₖ = nₖ. The search is
        Newton's method, after fixed-point steps while a fit is far off.
        """
        responsibility, log_mixture = self._mixture(log_z)
        for _ in range(_ROUNDS):
            claimed = responsibility @ self.mass
            if not np.abs(claimed - self.counts).max() > _SETTLED:  # NaN ends the search too.
                break
            if (claimed < self.counts / _FAR_OFF).any():
                # Zₖ = Σ mass pₖ / mixture.
                _, log_z = normalise(self.log_density + np.log(self.mass) - log_mixture)
                responsibility, log_mixture = self._mixture(log_z)
                continue
            hessian = np.diag(claimed + _RIDGE * _SETTLED) - (responsibility * self.mass) @ responsibility.T
            step = np.linalg.solve(hessian, claimed - self.counts)
            step /= max(1, np.abs(step).max() / _LONGEST_STEP)
            accepted = self._backtrack(log_z, log_mixture, step)
            if accepted is None:
                break
            log_z, responsibility, log_mixture = accepted
        return log_z

    def _backtrack(
        self, log_z: np.ndarray, log_mixture: np.ndarray, step: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
        """Halve a step until the objective does not rise. Returns the new log Z and its mixture, or None."""
        for _ in range(_HALVINGS):
            responsibility, new_log_mixture = self._mixture(log_z + step)
            rise = self.mass @ (new_log_mixture - log_mixture) + self.counts @ step
            if rise <= _SETTLED:
                return log_z + step, responsibility, new_log_mixture
            step = step / 2
        return None

    @cached_property
    def log_z_covariance(self) -> np.ndarray:
        """The (fits, fits) inverse Hessian of the MBAR objective. It turns errors in claims into errors in log Z."""
        return resistance(self.overlap)

    def _by_draw(self, values: np.ndarray) -> np.ndarray:
        """Sum (rows, points) values within each draw and centre them within each fit, giving (draws, rows).

        The sums are at the masses that the draws had before any calibration.
        """
        if self._calibration is None:
            return self.design.by_draw(values.T)
        return self.design.by_draw(values.T, self._calibration.factor)

    @cached_property
    def _claims(self) -> np.ndarray:
        """The mass of each draw that each fit claims, less its mean over the draw's own fit, as (draws, fits)."""
        return self._by_draw(self.responsibility * self.mass)

    def influence(self, direct: np.ndarray) -> np.ndarray:
        """Return each draw's contribution to the error of some estimates, by the delta method, as (draws, estimates).

        ``direct`` is (estimates, points), each point's part when the constants are taken as known. A draw
        also moves the constants through its claims, and they move each estimate.
        """
        if len(self.counts) == 1:
            return self._by_draw(direct)
        slope_in_log_z = self.responsibility @ direct.T
        return self._by_draw(direct) + self._claims @ (self.log_z_covariance @ slope_in_log_z)

    def errors(self, direct: np.ndarray) -> np.ndarray:
        """Return the terms of each estimate's Monte Carlo error, from ``direct`` as in :meth:`influence`.

        The result is (estimates, batches), with twice the columns after calibration. The norm of a row, or of a
        difference of rows, is a standard error.
        """
        influence = self.influence(direct)
        uncalibrated = self.design.by_batch(influence).T
        if self._calibration is None:
            return _MARGIN * uncalibrated
        # The jackknife of a regression estimator: each residual times its draw's weight, over 1 - leverage.
        basis, factor = self._calibration
        leverage = np.square(basis).sum(1)
        influence -= basis @ (basis.T @ influence)
        influence *= (factor / (1 - leverage).clip(_LEAST_RESIDUAL_SHARE))[:, None]
        jackknife = self.design.by_batch(influence).T
        return _MARGIN * np.concatenate([jackknife, uncalibrated / _MOST_GAIN], axis=1)

    def calibrated(self, controls: np.ndarray) -> "Pool":
        """Return the pool with its draws reweighted so that the control variates sum to their expectation, zero.

        The pool is returned unchanged if some sum is too far from zero for that to be its expectation.

        ``controls`` is (controls, points). This is the regression estimator with control variates,
        applied once for every quantity that the pool will be asked for.
        """
        sums, influence = controls.sum(1), self.influence(controls)
        errors = np.linalg.norm(self.design.by_batch(influence), axis=0)
        if not (np.isfinite(errors) & (np.abs(sums) < _BIASED_CONTROL * errors)).all():
            return self  # The density has an edge or a jump, so the expectations are not zero.
        basis, singular_values, rotation = np.linalg.svd(influence / errors, full_matrices=False)
        kept = singular_values > _LEAST_SINGULAR_VALUE * singular_values[0]
        basis = basis[:, kept]
        factor = _cancelling_factors(basis, rotation[kept] @ (sums / errors) / singular_values[kept])
        pool = Pool(self.log_density, self.mass * factor[self.design.draw_of_point], self.design, self.log_z)
        pool._calibration = _Calibration(basis, factor)
        return pool


def _cancelling_factors(basis: np.ndarray, sums: np.ndarray) -> np.ndarray:
    """Return the (draws,) factors for the draws' masses that bring the controls' sums to zero.

    They are the f nearest to one with sums + (f - 1) basis = 0, for a (draws, controls) basis.

    Masses must stay positive. Factors that reach the floor are held there, and the rest make up for it.
    """
    factor = np.ones(len(basis))
    free = np.ones(len(basis), dtype=bool)
    for _ in range(_FLOOR_ROUNDS):
        remainder = sums + (factor - 1) @ basis
        factor[free] -= basis[free] @ np.linalg.lstsq(basis[free].T @ basis[free], remainder)[0]
        if factor.min() >= _FLOOR:
            break
        free &= factor >= _FLOOR
        factor = factor.clip(_FLOOR)
    return factor
