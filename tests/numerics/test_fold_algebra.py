"""Splits, conditional densities and clustered errors, against brute force."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import signal, stats
from scipy.special import betaln, logsumexp

from pymc_priorcv.numerics.folds.clusters import total_error
from pymc_priorcv.numerics.folds.conditionals import Elliptical
from pymc_priorcv.numerics.folds.splits import Splits

SIZE = 9
#: The order in time of the observations, which is not the order in which they are stored.
TIME = np.array([3, 0, 8, 1, 5, 2, 7, 4, 6])


def splits_of(*folds):
    """From each fold's training times and tested times."""
    trained = np.array([np.isin(TIME, times) for times, _ in folds])
    fold_of, tested = np.nonzero([np.isin(TIME, times) for _, times in folds])
    return Splits(trained, fold_of, tested)


FORECASTS = splits_of(*((range(origin), [origin, origin + 1]) for origin in range(2, 8)))
#: Folds that drop few observations and many, with a gap that is neither trained on nor tested.
BLOCKS = splits_of((range(2, 9), [0]), ([0, 1, 8], [4, 5]), (range(7), [7, 8]))


def test_only_growing_training_sets_are_nested():
    assert FORECASTS.nested
    assert not BLOCKS.nested
    assert not splits_of((range(3), [3])).nested


@pytest.mark.parametrize("splits", [FORECASTS, BLOCKS])
def test_losses_equal_the_predictions_of_a_beta_bernoulli_refit(splits):
    y = np.array([1, 0, 1, 1, 0, 1, 1, 1, 0])
    # Gauss-Legendre nodes are exact for these polynomials in p.
    nodes, weights = np.polynomial.legendre.leggauss(8)
    terms = stats.bernoulli.logpmf(y, (nodes[:, None] + 1) / 2)
    log_posterior = np.log(weights / 2) + terms.sum(1) - betaln(1 + y.sum(), 1 + SIZE - y.sum())
    log_ratios = splits.log_ratios(splits.dropped(terms), terms[:, splits.tested])
    log_means = logsumexp(log_posterior[:, None] + log_ratios, axis=0)

    chance = (1 + splits.trained @ y) / (2 + splits.trained.sum(1))
    by_test = -stats.bernoulli.logpmf(y[splits.tested], chance[splits.fold_of])
    exact = np.array([by_test[splits.tested == row].mean() for row in np.unique(splits.tested)])
    assert_allclose(splits.losses(log_means[None])[0], exact)
    assert_allclose(log_means @ splits.multiples, exact.sum())


@pytest.mark.parametrize(
    ("splits", "most", "lengths"), [(FORECASTS, 4, [3, 3]), (FORECASTS, 1, [1] * 6), (BLOCKS, 9, [1] * 3)]
)
def test_runs_restate_every_fold(splits, most, lengths):
    runs = splits.runs(most)
    assert [run.part.count for run in runs] == lengths
    assert_array_equal(np.concatenate([run.tests for run in runs]), np.arange(len(splits.tested)))
    for run in runs:
        trained = np.tile(splits.trained[run.folds.start], (run.part.count, 1))
        trained[:, run.involved] = run.part.trained
        assert_array_equal(trained, splits.trained[run.folds])
        assert_array_equal(run.involved[run.part.tested], splits.tested[run.tests])
        assert_array_equal(run.folds.start + run.part.fold_of, splits.fold_of[run.tests])


@pytest.fixture(params=[None, 3.5], ids=["normal", "student"])
def elliptical(request):
    rng = np.random.default_rng(0)
    factor = rng.normal(size=(1, SIZE, SIZE + 3))
    freedom = None if request.param is None else np.full((1, 1), request.param)
    return Elliptical(3 * rng.normal(size=(1, SIZE)), factor @ factor.mT, freedom)


def conditional(elliptical, entries, given):
    """A ratio of two of SciPy's marginal densities."""

    def marginal(index):
        residual, scale = elliptical.residual[0, index], elliptical.scale[0][np.ix_(index, index)]
        if elliptical.freedom is None:
            return stats.multivariate_normal.logpdf(residual, cov=scale)
        return stats.multivariate_t.logpdf(residual, shape=scale, df=elliptical.freedom.item())

    return marginal([*entries, *given]) - marginal(given)


def test_each_entry_given_the_others(elliptical):
    exact = [conditional(elliptical, [i], np.delete(np.arange(SIZE), i)) for i in range(SIZE)]
    assert_allclose(elliptical.singly()[0], exact)


@pytest.mark.parametrize("splits", [FORECASTS, BLOCKS])
def test_entries_given_each_training_set(elliptical, splits):
    dropped, predicted = elliptical.on_splits(splits)
    given = [np.flatnonzero(trained) for trained in splits.trained]
    rest = [np.flatnonzero(~trained) for trained in splits.trained]
    assert_allclose(dropped[0], [conditional(elliptical, *sets) for sets in zip(rest, given)])
    assert_allclose(
        predicted[0], [conditional(elliptical, [i], given[k]) for k, i in zip(splits.fold_of, splits.tested)]
    )


def test_a_nearly_singular_scale_gives_no_density():
    scales = np.array([[[1, correlation], [correlation, 1]] for correlation in (1 - 1e-9, 1 - 1e-14, 2)])
    assert_array_equal(np.isnan(Elliptical(np.ones((3, 2)), scales).singly()).all(1), [False, True, True])


def test_the_error_of_independent_parts_and_of_copies():
    parts = np.random.default_rng(0).normal(5, size=(2, 20))
    exact = np.sqrt(20) * parts.std(1)
    assert_allclose(total_error(parts), exact)
    assert_allclose(total_error(np.tile(parts, 3), clusters=np.tile(np.arange(20), 3)), 3 * exact)
    assert np.isnan(total_error(parts, clusters=np.zeros(20, int))).all()


@pytest.mark.parametrize(
    ("moving", "slope", "most"), [(1, 0, 1.1), (1, 0.7, 1.1), (4, 0, 1.35)], ids=["white", "persistent", "overlapping"]
)
def test_the_error_of_a_series_is_the_spread_of_its_sum(moving, slope, most):
    """Prewhitening takes a moving average for more persistent than it is, and so errs on the safe side."""
    noise = np.random.default_rng(0).normal(size=(1000, 250))
    series = signal.lfilter(np.ones(moving), [1, -slope], noise)[:, 50:]
    exact = np.sqrt(200) * moving / (1 - slope)
    errors = total_error(series, np.arange(200), horizon=moving)
    assert 0.97 < np.sqrt(np.mean(errors**2)) / exact < most


def test_the_error_of_a_short_series_makes_up_for_its_centring():
    series = np.random.default_rng(0).normal(size=(4000, 30))
    errors = total_error(series, np.arange(30), horizon=12)
    assert 1 < np.median(errors) / np.sqrt(30) < 1.2
