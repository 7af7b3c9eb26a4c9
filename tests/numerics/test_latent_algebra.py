"""Gaussians, designs and the removal of factors, against dense linear algebra and refits."""

import numpy as np
import pytest
from numpy.polynomial.hermite_e import hermegauss, hermeval
from numpy.testing import assert_allclose

from pymc_priorcv.numerics.latent.designs import Dense, Latent, Packing, Pattern, Sparse
from pymc_priorcv.numerics.latent.gaussian import Gaussian
from pymc_priorcv.numerics.latent.removal import Blocks, NestedBlocks, Nesting, Partners, Sites, hermite_moments

SITES, PARAMETERS = 12, 5


def random_precisions(rng, nodes, size):
    factors = rng.normal(size=(nodes, size, size + 3))
    return factors @ factors.mT


def assert_is_the_inverse(gaussian, precision, shift):
    covariance = np.linalg.inv(precision)
    assert_allclose(gaussian.covariance, covariance, atol=1e-10)
    assert_allclose(gaussian.root @ gaussian.root.mT, covariance, atol=1e-10)
    assert_allclose(gaussian.mean, np.einsum("bij,bj->bi", covariance, shift), atol=1e-10)
    assert_allclose(gaussian.log_det, np.linalg.slogdet(precision)[1])
    assert_allclose(gaussian.condition, np.einsum("bii,bii->bi", covariance, precision).max(1))


@pytest.mark.parametrize("nodes", [3, 60])
def test_a_gaussian_equals_the_inverse_of_its_precision(nodes):
    rng = np.random.default_rng(0)
    precision, shift = random_precisions(rng, nodes, 6), rng.normal(size=(nodes, 6))
    assert_is_the_inverse(Gaussian.of(precision, shift), precision, shift)


def test_crossed_effects_are_solved_as_an_arrow():
    """Thirty effects crossed with five, which some rows lack. The prior links the first two of the thirty."""
    rng, size, sites = np.random.default_rng(0), 36, 200
    columns = np.column_stack([rng.integers(30, size=sites), np.full(sites, 30), rng.integers(31, 36, size=sites)])
    empty = rng.random(columns.shape) < 0.2
    pattern = Pattern(np.where(empty, 4, columns), size, empty)
    partner = np.r_[1, 0, np.full(size - 2, -1)]
    prior_columns = np.column_stack([np.arange(size), partner])
    prior_pattern = Pattern(prior_columns.clip(0), size, prior_columns < 0)
    prior = Sparse(np.column_stack([np.full(size, 2), 0.5 * (partner >= 0)])[None], prior_pattern)
    design = Sparse(rng.normal(size=(2, sites, 3)) * ~empty, pattern, Packing.of(pattern, prior_pattern))
    t, shift = rng.random((2, sites)), rng.normal(size=(2, size))

    gaussian, _ = Latent(prior, shift, design, 0 * t).posterior(t, 0 * t)
    assert len(gaussian.arrow.leaves) == 29
    A = design.rows(slice(None))
    precision = prior.rows(slice(None)) + A.mT @ (t[..., None] * A)
    assert_is_the_inverse(gaussian, precision, shift)
    covariances = A @ np.linalg.inv(precision) @ A.mT
    assert_allclose(design.variances(gaussian), np.einsum("bii->bi", covariances), atol=1e-12)
    for index in (np.array([[0, 7, 3], [11, 2, 5]]), np.flatnonzero(pattern.columns[:, 0] == 4)[None, :1]):
        assert_allclose(design.blocks(gaussian, index), covariances[:, index[:, :, None], index[:, None]], atol=1e-12)


@pytest.mark.parametrize("copies", [1, 10])
def test_a_node_with_no_gaussian_spoils_only_itself(copies):
    precision = np.array([[[1, 2], [2, 1]], [[2, 0], [0, 4]], [[1, np.nan], [np.nan, 1]]] * copies)
    mean = Gaussian.of(precision, np.ones((3 * copies, 2))).mean
    assert_allclose(mean, [[np.nan, np.nan], [0.5, 0.25], [np.nan, np.nan]] * copies)


def design_and_matrix(kind, rng, sites=SITES):
    """A design at two nodes and its full matrix. Some rows name one column twice."""
    columns, values = rng.integers(PARAMETERS, size=(sites, 3)), rng.normal(size=(2, sites, 3))
    matrix = np.einsum("bnk,nkd->bnd", values, np.eye(PARAMETERS)[columns])
    design = Dense(matrix) if kind == "dense" else Sparse(values, Pattern(columns, PARAMETERS))
    return design, matrix


@pytest.mark.parametrize(("kind", "sites"), [("dense", 12), ("dense", 5000), ("sparse", 12)])
def test_a_design_acts_as_its_matrix(kind, sites):
    rng = np.random.default_rng(0)
    design, A = design_and_matrix(kind, rng, sites)
    x, t = rng.normal(size=(2, PARAMETERS, 4)), rng.random((2, sites))
    gaussian = Gaussian.of(random_precisions(rng, 2, PARAMETERS), np.zeros((2, PARAMETERS)))
    index = np.array([[0, 7, 3], [11, 2, 5]])
    assert_allclose(design.times(x), A @ x)
    assert_allclose(design.transposed_times(t), np.einsum("bnd,bn->bd", A, t))
    assert_allclose(design.gram(t), np.einsum("bnd,bn,bne->bde", A, t, A))
    assert_allclose(design.rows(index), A[:, index])
    assert_allclose(design.take(np.array([1])).rows(index), A[1:, index])
    assert_allclose(design.variances(gaussian), np.einsum("bnd,bde,bne->bn", A, gaussian.covariance, A))
    assert_allclose(design.blocks(gaussian, index), A[:, index] @ gaussian.covariance[:, None] @ A[:, index].mT)


class Regression:
    """y ~ N(A x + offset, 1 / t) with x ~ N(0, I). The answers condition y's joint normal, at the first node."""

    def __init__(self, kind):
        rng = np.random.default_rng(1)
        design, A = design_and_matrix(kind, rng)
        y, offset = rng.normal(size=(2, 2, SITES))
        t = rng.uniform(0.5, 2, (2, SITES))
        latent = Latent(Dense(np.eye(PARAMETERS)[None]), np.zeros((2, PARAMETERS)), design, offset)
        latent.posterior(t, 0 * y)  # The next posterior must not be taken for this one.
        gaussian, self.means = latent.posterior(t, t * y)
        self.sites = Sites(design, gaussian, design.variances(gaussian), t, t * (y - self.means))
        self.y, self.offset, self.t, self.prior = y[0], offset[0], t[0], A[0] @ A[0].T
        self.heights = (np.log(self.t / (2 * np.pi)) - self.t * (self.y - self.means[0]) ** 2) / 2

    def predictor_without(self, block):
        kept = np.delete(np.arange(SITES), block)
        gain = self.prior[:, kept] @ np.linalg.inv(self.prior[np.ix_(kept, kept)] + np.diag(1 / self.t[kept]))
        return self.offset + gain @ (self.y - self.offset)[kept], self.prior - gain @ self.prior[kept]

    def log_predictive(self, block, without):
        mean, covariance = self.predictor_without(without)
        covariance = covariance[np.ix_(block, block)] + np.diag(1 / self.t[block])
        error = (self.y - mean)[block]
        return -(error @ np.linalg.solve(covariance, error) + np.linalg.slogdet(2 * np.pi * covariance)[1]) / 2


@pytest.mark.parametrize("kind", ["dense", "sparse"])
@pytest.mark.parametrize("block_size", [1, 3, PARAMETERS + 1])
def test_removing_a_block_equals_a_refit(kind, block_size):
    case, index = Regression(kind), np.random.default_rng(0).permutation(SITES).reshape(-1, block_size)
    blocks, partners = Blocks(case.sites, index), np.array([1, 4, 9])
    shift, widening = blocks.effect(Partners.of(case.sites, partners))
    mean_log, variance_log, log_mean = blocks.moments()[:, 0]
    mean, covariance = case.predictor_without([])
    assert_allclose(case.means[0], mean)
    for number, block in enumerate(index):
        height = case.heights[block].sum()
        assert_allclose(blocks.held_out[0, number] + height, case.log_predictive(block, without=block))
        assert_allclose(log_mean[number] + height, case.log_predictive(block, without=[]))

        new_mean, new_covariance = case.predictor_without(block)
        assert_allclose(shift[0, number], (new_mean - mean)[partners])
        assert_allclose(widening[0, number], np.diag(new_covariance - covariance)[partners])

        # Along the axes of the whitened residual, the log-likelihood is a sum of noncentral chi-squares.
        root_t = np.sqrt(case.t[block])
        variances, axes = np.linalg.eigh(covariance[np.ix_(block, block)] * np.outer(root_t, root_t))
        centres = (root_t * (case.y - mean)[block]) @ axes
        assert_allclose(mean_log[number], -variances.sum() / 2)
        assert_allclose(variance_log[number], (variances**2 / 2 + variances * centres**2).sum())


def test_removing_groups_of_any_sizes_equals_a_refit():
    case, group_of = Regression("sparse"), np.array([0, 1, 2, 1, 1, 2, 1, 1, 3, 1, 2, 1])
    held_out = NestedBlocks(case.sites, Nesting(case.sites.design.pattern, group_of)).held_out[0]
    for group, found in enumerate(held_out):
        block = np.flatnonzero(group_of == group)
        assert_allclose(found + case.heights[block].sum(), case.log_predictive(block, without=block))


@pytest.mark.parametrize("excess", [-1, 0, 0.8])
def test_hermite_moments_equal_quadrature(excess):
    z, weights = hermegauss(10)
    exact = [weights @ hermeval(0.7 + np.sqrt(1 + excess) * z, order) / weights.sum() for order in np.eye(5)[1:]]
    assert_allclose(hermite_moments(np.array(0.7), excess), exact)
