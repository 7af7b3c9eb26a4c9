"""The evaluator against PyTensor and SciPy: kernels, branches, loops, memory and the keys of its caches."""

import ctypes
import tracemalloc

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from packaging.version import Version
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.mode import Mode
from pytensor.compile.ops import FromFunctionOp
from pytensor.graph.traversal import ancestors
from pytensor.scalar.loop import ScalarLoop
from pytensor.scalar.math import Sigmoid, Softplus
from pytensor.scan.op import Scan
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import Elemwise
from scipy import linalg, signal, special, stats

from pymc_priorcv.engine.sampling.native import Native
from pymc_priorcv.model.density.joint import gradient
from pymc_priorcv.model.editing.source import Source
from pymc_priorcv.model.graph import kernels, program
from pymc_priorcv.model.graph.degrees import bottlenecks, degrees
from pymc_priorcv.model.graph.digests import signature
from pymc_priorcv.model.graph.program import Program, building, fix_shapes, observed_value
from pymc_priorcv.model.graph.rewrites import placeholder, simplify
from pymc_priorcv.model.space import Space

Y = np.array([0.7, -1.2, 0.0, 0.4, 1.9, -0.3])
COUNTS = np.array([0, 2, 0, 4, 1, 0])
POINTS = np.random.default_rng(0).normal(0, 0.5, (40, 1))


def candidate_of(likelihood, row=None):
    with pm.Model() as model:
        likelihood(pm.Normal("b", 0, 1))
    return Space(Source(model), [row or {"b.sigma": 1.0}]).candidates[0]


def assert_matches(candidate, exact):
    """``exact`` gives (points, observations) from a column of b. Its slope is taken by differences."""
    density, hyper = candidate.density, candidate.hyper
    np.testing.assert_allclose(density.log_likelihood(POINTS, hyper), exact(POINTS), rtol=1e-7)
    slope = (exact(POINTS + 1e-6) - exact(POINTS - 1e-6)).sum(1, keepdims=True) / 2e-6
    np.testing.assert_allclose(density.likelihood_score(POINTS, hyper), slope, rtol=1e-5, atol=1e-6)


def root(x):
    return pt.switch(x > 0, pt.sqrt(x), 0)


def exact_root(x):
    return np.sqrt(x.clip(0))


def impossible_component(b):
    pm.Mixture("y", [0.4, 0.6], pm.Binomial.dist(4, pm.math.sigmoid(b) * np.array([0.0, 1.0])), observed=COUNTS)


def exact_impossible_component(b):
    return np.log(0.4 * (COUNTS == 0) + 0.6 * stats.binom.pmf(COUNTS, 4, special.expit(b)))


def wrapped_branch(b):
    x = pt.dscalar()
    pm.Normal("y", OpFromGraph([x], [root(x * Y)])(b), 1, observed=Y)


def recursion(b):
    def step(shock, older, old, b):
        return 0.5 * old - 0.2 * older + root(b * shock)

    past = {"initial": pt.zeros(2), "taps": [-2, -1]}
    pm.Normal("y", pytensor.scan(step, [pt.as_tensor(Y)], [past], [b], return_updates=False), 1, observed=Y)


def censored_gamma(b):
    pm.Censored("y", pm.Gamma.dist(pt.exp(b), 1), None, 3, observed=[0.5, 3.0])


def censored_beta(b):
    pm.Censored("y", pm.Beta.dist(pt.exp(b), 2), 0.3, None, observed=[0.3, 0.5])


BRANCHES = {
    "mixture": (impossible_component, exact_impossible_component),
    "switch": (lambda b: pm.Normal("y", root(b * Y), 1, observed=Y), lambda b: stats.norm.logpdf(Y, exact_root(b * Y))),
    "wrapped": (wrapped_branch, lambda b: stats.norm.logpdf(Y, exact_root(b * Y))),
}
LOOPS = {
    "scan": (recursion, lambda b: stats.norm.logpdf(Y, signal.lfilter([1], [1, -0.5, 0.2], exact_root(b * Y)))),
    "gamma": (censored_gamma, lambda b: np.c_[stats.gamma.logpdf(0.5, np.exp(b)), stats.gamma.logsf(3, np.exp(b))]),
    "beta": (
        censored_beta,
        lambda b: np.c_[stats.beta.logcdf(0.3, np.exp(b), 2), stats.beta.logpdf(0.5, np.exp(b), 2)],
    ),
}


@pytest.mark.parametrize("kind", BRANCHES)
def test_a_branch_not_taken_adds_nothing_to_the_gradient(kind):
    likelihood, exact = BRANCHES[kind]
    candidate = candidate_of(likelihood)
    assert_matches(candidate, exact)
    assert candidate.density.cheap_scores


def test_a_hyperparameter_of_zero_cuts_the_gradient():
    def likelihood(b):
        pm.Normal("y", b + pt.sqrt(pm.Data("share", 1.0) * pt.exp(b)), 1, observed=Y)

    assert_matches(candidate_of(likelihood, {"share": 0.0}), lambda b: stats.norm.logpdf(Y, b))
    assert_matches(candidate_of(likelihood, {"share": 4.0}), lambda b: stats.norm.logpdf(Y, b + 2 * np.exp(b / 2)))


@pytest.mark.parametrize("kind", LOOPS)
def test_loops_run_for_all_points_at_once(kind, monkeypatch):
    likelihood, exact = LOOPS[kind]
    candidate = candidate_of(likelihood)
    assert_matches(candidate, exact)
    assert candidate.density.differentiable
    assert not candidate.density.cheap_scores

    def refuse(*_, **__):
        pytest.fail("a loop ran for one point")

    for owner, method in ((ScalarLoop, "perform"), (Scan, "perform"), (pytensor.compile.Function, "__call__")):
        monkeypatch.setattr(owner, method, refuse)
    assert_matches(candidate, exact)


def test_the_compiled_gradient_is_finite_and_compiled_without_fast_math():
    point, settings = placeholder(np.zeros(1)), placeholder(np.zeros(1))
    with building():
        value = pt.sqrt(settings[0] * point[0]) + root(point[0] * Y).sum()
        native = Native(point, settings, value[None], gradient(value, [point])[0])
    at, slope, level = np.array([0.8]), np.zeros(1), np.zeros(1)
    numbers = np.array([0.0, 0, 1, 1])  # The setting, then a centre and a root that leave the point as it is.
    pointers = [x.ctypes.data_as(ctypes.POINTER(ctypes.c_double)) for x in (at, slope, level)]
    assert native._density.ctypes(1, *pointers, numbers.ctypes.data) == 0
    np.testing.assert_allclose([level[0], slope[0]], exact_root(0.8 * Y).sum() * np.array([1, 1 / 1.6]))
    # With fast math, rounding depends on whether the code came from the cache.
    assert not native._density._pyfunc.__globals__["graph"].targetoptions["fastmath"]


@pytest.mark.parametrize("lower", [True, False])
def test_batched_triangular_systems_and_assignments(lower):
    rng = np.random.default_rng(0)
    matrices, vectors = rng.normal(size=(9, 3, 3)) + 3 * np.eye(3), rng.normal(size=(9, 3))
    a, b = placeholder(matrices[0]), placeholder(vectors[0])
    outputs = [pt.linalg.solve_triangular(a, b, lower=lower), a[1:, ::-1].inc(b), a[0].set(b[1])]
    solved, added, replaced = Program([a, b], outputs).map([matrices, vectors])
    np.testing.assert_allclose(solved, [linalg.solve_triangular(*x, lower=lower) for x in zip(matrices, vectors)])
    np.testing.assert_allclose(added, matrices + np.array([[0], [1], [1]]) * vectors[:, None, ::-1])
    np.testing.assert_allclose(replaced, np.where([[1], [0], [0]], vectors[:, 1, None, None], matrices))


def test_memory_does_not_grow_with_the_number_of_points(monkeypatch):
    monkeypatch.setattr(program, "_BATCH_BYTES", 2**20)
    x, points = np.linspace(0, 5, 40), np.linspace(-1, 1, 1000)[:, None]

    def likelihood(b):
        process = pm.gp.Marginal(cov_func=pm.gp.cov.ExpQuad(1, pt.exp(b)))
        process.marginal_likelihood("y", x[:, None], np.sin(x), sigma=0.5, jitter=0.0)

    candidate = candidate_of(likelihood)
    assert not candidate.density.cheap_scores
    candidate.density.log_likelihood(points[:3], candidate.hyper)
    tracemalloc.start()
    try:
        values = candidate.density.log_likelihood(points, candidate.hyper)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 4 * 2**20  # One covariance matrix for each point would take 12 MiB.
    for row in (0, 501, 999):
        covariance = np.exp(-(((x[:, None] - x) / np.exp(points[row])) ** 2) / 2) + np.eye(40) / 4
        whole, rest = (stats.multivariate_normal.logpdf(np.sin(x[i:]), cov=covariance[i:, i:]) for i in (0, 1))
        np.testing.assert_allclose(values[row, 0], whole - rest)


def test_the_signature_tells_types_and_shapes_apart():
    inputs = [placeholder(x) for x in (np.zeros(2), np.zeros(2), np.zeros(3), np.zeros(2, int), np.zeros(2, "f"))]
    signatures = [signature([x], [x * x]) for x in inputs]
    assert signatures[0] == signatures[1]
    assert len(set(signatures)) == 4


def test_candidates_that_differ_in_an_operations_state_stay_apart(monkeypatch):
    # In a notebook, such an operation is pickled by its name alone.
    monkeypatch.setattr(FromFunctionOp, "__reduce__", lambda self: (str, ("scaled",)))

    def build(factor):
        op = FromFunctionOp(lambda x: np.asarray(factor * x), [pt.dscalar], [pt.dscalar], None)
        with pm.Model() as model:
            pm.Normal("y", op(pm.Normal("b")), 1, observed=Y)
        return model

    candidates = Space(Source(build), [{"factor": 1.0}, {"factor": 2.0}]).candidates
    assert len({c.key for c in candidates}) == len({c.block for c in candidates}) == 2
    for factor, c in zip((1, 2), candidates):
        np.testing.assert_allclose(c.density.log_likelihood(POINTS, c.hyper), stats.norm.logpdf(Y, factor * POINTS))


def two_traces(v, m):
    def step(x, older, old, m):
        return 0.5 * old - 0.2 * older + x * m[0, 0], pt.sin(x * old)

    return pytensor.scan(step, [v], [{"initial": v[:2], "taps": [-2, -1]}, None], [m], return_updates=False)


def wrapped(v, m):
    x = v.type()
    return OpFromGraph([x], [x.sum(), pt.exp(x)])(v)


def shared_work(v, m):
    """Repeated nodes, constant nodes, a shared variable, and outputs that are inputs, constants or used again."""
    scaled = pt.exp(v) * pt.log(pytensor.shared(np.arange(1.0, 5)))
    return [scaled, scaled + pt.exp(v), scaled, v, pt.constant(2.0) + 1, *pt.linalg.eigh(m @ m.T)]


INDEX = np.array([0, 3, 3, -1, 1, 0])
TALL = np.arange(20.0).reshape(5, 4)
#: Graphs of a vector of 4 and a 4 by 4 matrix, by the kernel that they need.
GRAPHS = {
    "arithmetic": lambda v, m: [pt.add(v, m, 2), pt.mul(v, m, v), v / m, pt.gammaln(m), v > m],
    "casts": lambda v, m: [v.astype("float32"), (3 * v).astype("int64"), pt.log((v > 0).astype("int8") + 2)],
    "copies": lambda v, m: [pt.identity(v), pt.second(m, v), pt.clip(m, -0.5, pt.abs(v))],
    "switch": lambda v, m: [pt.switch(v > 0, m, 0), pt.switch(v < 99, v, m), pt.switch(v < 99, v, -np.inf)],
    "special": lambda v, m: [pt.log1mexp(-(m**2)), pt.tri_gamma(pt.exp(v))],
    "softplus": lambda v, m: [pt.softplus(40 * v), pt.softplus(v[:, None] * np.linspace(-400, 400, 350))],
    "sum": lambda v, m: [v.sum(), m.sum(0), m.sum(), (v > 0).sum(), m.T[None].sum(2)],
    "dot": lambda v, m: [TALL @ v, v @ TALL.T, TALL @ m, m @ TALL.T, m @ m, m @ v, v @ v],
    "scatter": lambda v, m: [v[INDEX].inc(m.ravel()[:6]), v[INDEX].inc(m[0, 0]), v[INDEX[:2]].set(m[0, :2])],
    "assignment": lambda v, m: [m[1:, ::-1].inc(v), m[0].set(v[1]), v[1:].set(m[0, :3])],
    "substitution": lambda v, m: [
        pt.linalg.solve_triangular(m + 5 * np.eye(4), b, lower=lower, unit_diagonal=unit)
        for b, lower, unit in ((v, True, False), (m, False, False), (v, False, True))
    ],
    "scalar loop": lambda v, m: [pt.grad(pt.gammainc(pt.exp(v), pt.exp(m[0])).sum(), v)],
    "scan": two_traces,
    "scan gradient": lambda v, m: pt.grad(two_traces(v, m)[1].sum(), [v, m]),
    "wrapped": wrapped,
    "linker": shared_work,
}


def forbid_single_points(function):
    function._linked[()] = lambda *_: pytest.fail("it ran point by point")


@pytest.mark.parametrize("kind", GRAPHS)
def test_one_point_and_a_batch_agree_with_pytensor(kind):
    rng = np.random.default_rng(0)
    batch = [rng.normal(size=(7, 4)), rng.normal(size=(7, 4, 4))]
    inputs = [placeholder(x[0]) for x in batch]
    with building():
        outputs = list(GRAPHS[kind](*inputs))
        reference = pytensor.function(inputs, outputs, Mode("py", None), on_unused_input="ignore")
        expected = [np.stack(column) for column in zip(*map(reference, *batch))]
    ours = Program(inputs, outputs)
    single = ours(*(x[0] for x in batch))
    ours.map(batch)
    # A wrong batched kernel would otherwise hide behind the loop that takes its place.
    forbid_single_points(ours)
    for one, many, want in zip(single, ours.map(batch), expected, strict=True):
        assert (one.dtype, many.dtype, one.shape, many.shape) == (want.dtype, want.dtype, want.shape[1:], want.shape)
        tolerance = 1e-6 if want.dtype == "float32" else 1e-9
        np.testing.assert_allclose(one, want[0], rtol=tolerance, atol=1e-300)
        np.testing.assert_allclose(many, want, rtol=tolerance, atol=1e-300)


#: For each kernel, a graph of a vector of 4 and a 4 by 4 matrix that needs it.
KERNELS = {
    "NumPy": lambda v, m: pt.exp(v),
    "SciPy": lambda v, m: pt.gammaln(v),
    "sum of three": lambda v, m: pt.add(v, m, v),
    "product of three": lambda v, m: pt.mul(v, m, v),
    "cast": lambda v, m: (v > 0).astype("float64"),
    "clip": lambda v, m: pt.clip(v, 0, 1),
    "second": lambda v, m: pt.second(m, v),
    "softplus": lambda v, m: pt.softplus(v),
    "log1mexp": lambda v, m: pt.log1mexp(-v),
    "trigamma": lambda v, m: pt.tri_gamma(v),
    "dot": lambda v, m: TALL @ v,
    "scatter": lambda v, m: v[INDEX[:4]].inc(m[0]),
    "assignment": lambda v, m: m[0].set(v),
    "substitution": lambda v, m: pt.linalg.solve_triangular(m, v),
    "scalar loop": lambda v, m: GRAPHS["scalar loop"](v, m)[0],
    "scan": lambda v, m: two_traces(v, m)[1],
    "inner graph": lambda v, m: wrapped(v, m)[0],
}


@pytest.mark.parametrize("kind", KERNELS)
def test_a_batch_is_not_left_to_pytensors_loops(kind, monkeypatch):
    rows, perform, left = 7, kernels._perform, []

    def watched(node):
        function = perform(node)

        def apply(*args):
            has_batch = any(np.shape(x)[:1] == (rows,) for x in args)
            if isinstance(node.op, OpFromGraph) or (has_batch and isinstance(node.op, Elemwise | Blockwise)):
                left.append(node)
            return function(*args)

        return apply

    monkeypatch.setattr(kernels, "_perform", watched)
    batch = [np.ones((rows, 4)), np.ones((rows, 4, 4))]
    inputs = [placeholder(x[0]) for x in batch]
    function = Program(inputs, [KERNELS[kind](*inputs)])
    function.map(batch)
    forbid_single_points(function)
    function.map(batch)
    assert not left


def test_softplus_of_a_large_array_works_in_blocks():
    x = np.linspace(-50, 50, 400_000)
    tracemalloc.start()
    try:
        values = kernels._softplus(x)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    np.testing.assert_allclose(values, np.logaddexp(0, x), rtol=1e-14)
    assert peak < 1.5 * x.nbytes  # Whole arrays for the intermediate values would take four times x.


def test_a_logistic_likelihood_takes_one_exponential():
    logit, y = placeholder(Y), (COUNTS > 0).astype(int)
    with building():
        [graph] = simplify([pm.logp(pm.Bernoulli.dist(logit_p=logit), y)])
    ops = [type(getattr(x.owner.op, "scalar_op", None)) for x in ancestors([graph]) if x.owner]
    # Before 3.4, PyTensor keeps a sigmoid for the check that it is not negative.
    assert (ops.count(Softplus), ops.count(Sigmoid)) == (1, int(Version(pytensor.__version__) < Version("3.4")))
    np.testing.assert_allclose(Program([logit], [graph])(500 * Y)[0], special.log_expit((2 * y - 1) * 500 * Y))


def test_a_binomial_likelihood_is_finite_at_large_logits():
    values = np.array([-50.0, 50.0])
    logit = placeholder(values)
    with building():
        [graph] = simplify([pm.logp(pm.Binomial.dist(3, logit_p=logit), np.array([1, 1]))])
    expected = np.log(3) + special.log_expit(values) + 2 * special.log_expit(-values)
    np.testing.assert_allclose(Program([logit], [graph])(values)[0], expected)


def test_degrees_and_bottlenecks():
    x, setting = pt.dvector(), pt.dscalar()
    predictor = TALL @ x
    expected = {
        predictor / setting + 1: 1,
        x @ x: 2,
        (predictor - 1).sum() ** 2: 2,
        x * pt.sqr(x): 3,
        setting / x: np.inf,
        x**3.5: np.inf,
        x.max(): np.inf,
        x > 0: np.inf,
        pt.linalg.solve(np.eye(4), x): 1,
        pt.linalg.inv(pt.outer(x, x)): np.inf,
    }
    found = degrees(list(expected), [x])
    assert [found[graph] for graph in expected] == list(expected.values())
    mean = pt.exp(x)
    both = pt.sin(mean) + pt.cos(mean)
    assert bottlenecks(both, [x]) == [x, mean, both]
    assert bottlenecks(both, [setting]) == []


def test_observed_values_follow_their_data():
    with pm.Model() as model:
        rv = pm.Normal("y", observed=pm.Data("data", Y))
        pm.set_data({"data": 2 * Y})
    np.testing.assert_array_equal(observed_value(model, rv), 2 * Y)


def test_fixed_shapes_need_no_input():
    x = pt.dvector()
    size, ones = fix_shapes([x], [2 * pt.exp(x).shape[0], pt.ones_like(pt.exp(x))], [np.zeros(3)])
    assert size.data == 6
    assert x not in ancestors([ones])
    np.testing.assert_array_equal(program.evaluate([ones])[0], np.ones(3))
