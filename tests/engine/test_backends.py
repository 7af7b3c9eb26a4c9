"""The two ways to run a density, numba's and NumPy's, against SciPy."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from pytensor.graph.basic import Apply
from pytensor.graph.op import Op
from scipy import stats
from scipy.special import expit
from support import regression, regression_data

from pymc_priorcv.engine.sampling import nuts
from pymc_priorcv.model.editing.source import Source
from pymc_priorcv.model.graph.program import Program
from pymc_priorcv.model.space import Space


def draw(model, scale, native, left_out=None):
    [candidate] = Space(Source(model), [{"beta.sigma": scale}]).candidates
    size = candidate.density.layout.size
    frame = np.full(size, 0.1), 0.3 * np.tril(np.ones((size, size)))
    weights = np.where(np.arange(candidate.density.observations.count) == left_out, 0.25, 1)
    job = nuts.Job(candidate.hyper, weights, *frame, 1, 500, 200, 2, None, 0.8, native)
    found = nuts.sample(candidate.density, job)
    return found["points"].reshape(-1, size), found["lp"].ravel()


@pytest.mark.slow
@pytest.mark.parametrize("native", [True, False])
def test_each_model_gets_its_own_density_from_the_caches(native):
    for seed, scale in ((0, 0.5), (1, 0.5), (0, 2.0)):
        nuts._COMPILED.clear()
        X, y = regression_data(seed=seed)
        beta, level = draw(regression(X, y), scale, native, left_out=4)
        weights = np.where(np.arange(len(y)) == 4, 0.25, 1)
        expected = stats.norm.logpdf(y, beta @ X.T) @ weights + stats.norm.logpdf(beta, 0, scale).sum(1)
        np.testing.assert_allclose(level, expected, rtol=1e-7)


class Positive(Op):
    """The identity, which numba cannot compile, and which raises below zero."""

    def make_node(self, x):
        return Apply(self, [x], [x.type()])

    def perform(self, node, inputs, outputs):
        if inputs[0] < 0:
            raise ValueError("negative")
        outputs[0][0] = np.array(inputs[0])

    def L_op(self, inputs, outputs, slopes):
        return slopes

    pullback = L_op


@pytest.mark.slow
@pytest.mark.parametrize("native", [True, False])
def test_an_error_inside_the_density_is_a_rejection(native):
    with pm.Model() as model:
        pm.Normal("y", Positive()(pm.Normal("beta", 0, 1, initval=0.5)), 1, observed=[0.3, 0.1])
    beta, level = draw(model, 1.0, native)
    assert beta.min() >= 0
    np.testing.assert_allclose(level, stats.norm.logpdf([0, 0.3, 0.1], beta).sum(1), rtol=1e-7)


def test_batches_of_values_and_gradients():
    x = pt.tensor(shape=(3000,))
    values = np.random.default_rng(0).normal(0, 20, (3000, 7)).T
    [got] = Program([x], [pt.softplus(x)]).map([values])
    np.testing.assert_allclose(got, np.logaddexp(0, values), rtol=1e-13)
    [got] = Program([x], [pt.grad(pt.softplus(x).sum(), x)]).map([values])
    np.testing.assert_allclose(got, expit(values), rtol=1e-13)
