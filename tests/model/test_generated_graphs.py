"""The evaluator against PyMC's own log-density, on models whose mean is a graph drawn at random."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.compile.mode import Mode

from pymc_priorcv.model.editing.source import Source
from pymc_priorcv.model.graph.program import building
from pymc_priorcv.model.space import Space

SIZE = 6
RAMP = np.linspace(-1, 1, SIZE)


def running(v, s):
    return pytensor.scan(lambda x, last, s: pt.tanh(x + s * last), [v], [v[0]], [s], return_updates=False)


def chosen_mean(v, s):
    """The number of entries depends on the values. The largest is always among them."""
    return v - v[(v >= pt.minimum(s, v.max())).nonzero()].mean()


def first_few(v, s):
    count = 1 + pt.sum(v[1:] > s)
    return v + v[:count].sum() / pt.ones(count).shape[0]


def untaken_branch_raises(v, s):
    place = pt.floor(pt.abs(s) * SIZE).astype("int64")
    return pytensor.ifelse(place < SIZE, v + v[place], v)


#: Each takes a vector and a scalar, and gives a vector.
STEPS = [
    lambda v, s: v * s + RAMP,
    lambda v, s: pt.softplus(v) - pt.sigmoid(s),
    lambda v, s: pt.switch(v > s, v**2, -v),
    lambda v, s: pt.clip(v, -1, pt.abs(s)),
    lambda v, s: pt.cumsum(v)[::-1] / SIZE,
    lambda v, s: pt.sort(v) + v[pt.argmax(v * s)],
    lambda v, s: v[np.array([0, 0, 2])].inc(s),
    lambda v, s: pt.special.softmax(v * s),
    lambda v, s: pt.linalg.solve(pt.outer(v, v) + np.eye(SIZE), RAMP * s),
    lambda v, s: v / pt.unique(pt.round(v + s)).shape[0],
    lambda v, s: v + pt.repeat(v, (v > s).astype("int64") + 1).mean(),
    lambda v, s: v - pt.arange(1 + pt.floor(3 * pt.sigmoid(s))).mean(),
    lambda v, s: pytensor.ifelse(s > 0, v, s * v),
    running,
    chosen_mean,
    first_few,
    untaken_branch_raises,
]


def generated(rng, steps):
    with pm.Model() as model:
        mean = pm.Normal("v", 0, 1, shape=SIZE)
        scalars = [pm.Normal("s", 0, 1), pm.Data("cut", 0.0), mean.mean()]
        mean = mean + scalars[0] * scalars[1]
        for step in steps:
            mean = pt.specify_shape(step(mean, scalars[rng.integers(3)]), SIZE)
        pm.StudentT("y", nu=4, mu=mean, sigma=1, observed=RAMP)
    return model


@pytest.mark.parametrize("seed", range(2 * len(STEPS)))
def test_each_term_is_that_of_pymc(seed):
    rng = np.random.default_rng(seed)
    model = generated(rng, rng.permutation([STEPS[seed % len(STEPS)], *rng.choice(STEPS, 2)]))
    cuts, points = [-0.5, 0.7], rng.normal(size=(12, SIZE + 1))
    with building():
        candidates = Space(Source(model), [{"cut": cut} for cut in cuts]).candidates
        mode = Mode(pytensor.link.vm.VMLinker(use_cloop=False, c_thunks=False), None)
        reference = pytensor.function(model.value_vars, model.logp(model["y"], sum=False)[0], mode)
    for cut, candidate in zip(cuts, candidates):
        model["cut"].set_value(cut)
        expected = [reference(point[:-1], point[-1]) for point in points]
        np.testing.assert_allclose(candidate.density.log_likelihood(points, candidate.hyper), expected, rtol=1e-6)
