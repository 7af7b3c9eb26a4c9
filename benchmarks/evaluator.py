"""The library's evaluator against PyTensor's linkers, and against itself with one kernel switched off."""

import multiprocessing
import os
import resource
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pytensor.compile.mode import Mode
from pytensor.graph.replace import vectorize_graph

from pymc_priorcv.model.density.joint import gradient, total
from pymc_priorcv.model.editing.source import Source
from pymc_priorcv.model.graph import kernels, program
from pymc_priorcv.model.graph.program import Program, building
from pymc_priorcv.model.graph.rewrites import UNSOUND_REWRITES
from pymc_priorcv.model.space import Space

DRAWS = 4000
#: A call of this many seconds is timed well enough to be scaled to all the draws.
LONG_ENOUGH = 0.2
RNG = np.random.default_rng(0)
X, Y, GROUP = RNG.normal(size=(500, 10)), RNG.normal(size=500), RNG.integers(30, size=500)


def regression(b):
    pm.Normal("y", X @ b, pm.HalfNormal("s"), observed=Y)


def logistic(b):
    pm.Bernoulli("y", logit_p=X @ b, observed=Y > 0)


def hierarchy(b):
    pm.Normal("y", X @ b + (pm.HalfNormal("s") * pm.Normal("z", shape=30))[GROUP], 1, observed=Y)


def wide_regression(b):
    pm.Normal("y", np.tile(X, 10) @ pm.Normal("w", shape=100) + b[0], 1, observed=Y)


def mixture(b):
    pm.NormalMixture("y", pm.Dirichlet("w", np.ones(3)), b[:3], pm.HalfNormal("s"), observed=Y[:200])


def multivariate(b):
    root = pm.LKJCholeskyCov("root", n=3, eta=2, sd_dist=pm.HalfNormal.dist())[0]
    pm.MvNormal("y", b[:3], chol=root, observed=X[:50, :3])


def ordered(b):
    cuts = pm.Normal("cuts", [-1, 0, 1], transform=pm.distributions.transforms.ordered)
    pm.OrderedLogistic("y", X[:100] @ b, cuts, observed=GROUP[:100] % 4, compute_p=False)


def censored(b):
    pm.Censored("y", pm.Gamma.dist(pt.exp(b[0]), pt.exp(b[1])), None, 2, observed=np.exp(Y[:30]).clip(max=2))


def recursion(b):
    level = pytensor.scan(lambda x, old, a: a * old + x, [X[:50, 0]], [pt.zeros(())], [b[0]], return_updates=False)
    pm.Normal("y", level, 1, observed=Y[:50])


#: Each likelihood, and whether its gradient is timed in place of its pointwise values.
CASES = {
    "regression": (regression, False),
    "100 predictors, gradient": (wide_regression, True),
    "logistic": (logistic, False),
    "mixture, gradient": (mixture, True),
    "hierarchy, gradient": (hierarchy, True),
    "MvNormal": (multivariate, False),
    "ordered, gradient": (ordered, True),
    "censored gamma, gradient": (censored, True),
    "scan": (recursion, False),
}
#: Compiling is slow, so C and numba take only these.
COMPILED = ("logistic", "hierarchy, gradient")
#: Single operations on a vector of 50, for the kernels that none of those densities depends on.
OPERATIONS = {
    "Add": lambda x: pt.add(x, x, x),
    "Mul": lambda x: pt.mul(x, x, x),
    "Cast": lambda x: x.astype("float32"),
    "Clip": lambda x: pt.clip(x, 0.5, 1),
    "Second": lambda x: pt.second(x, x[0]),
    "Log1mexp": lambda x: pt.log1mexp(-x),
    "TriGamma": pt.tri_gamma,
}


def graph(case):
    """The inputs, the outputs, and a (draw, ...) array for each input."""
    likelihood, differentiate = CASES[case]
    with pm.Model() as model:
        likelihood(pm.Normal("b", 0, 1, shape=10))
    with building():
        density = Space(Source(model), [{"b.sigma": 1.0}]).candidates[0].density
        outputs = gradient(total(density.fitted), density.values) if differentiate else density.fitted
    points = np.random.default_rng(1).normal(0, 0.3, (DRAWS, density.layout.size))
    return list(density.values), list(outputs), density.layout.split(points)


def own(inputs, outputs):
    return Program(inputs, outputs).map


def point_by_point(inputs, outputs):
    function = Program(inputs, outputs)
    return lambda draws: [function(*point) for point in zip(*draws)]


def python(inputs, outputs):
    batch = [pt.tensor(dtype=x.dtype, shape=(None, *x.type.shape)) for x in inputs]
    mode = Mode("py", "fast_run").excluding("fusion", "cxx_only", *UNSOUND_REWRITES)
    with building():
        function = pytensor.function(
            batch, vectorize_graph(outputs, dict(zip(inputs, batch))), mode, on_unused_input="ignore"
        )
    return lambda draws: function(*draws)


def compiled(linker):
    def link(inputs, outputs):
        function = pytensor.function(inputs, outputs, linker, on_unused_input="ignore", trust_input=True)
        return lambda draws: [function(*(x[i, ...] for x in draws)) for i in range(len(draws[0]))]

    return link


def cpu():
    """Seconds of CPU, with those of the C compiler."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def measure(link, inputs, outputs, draws):
    """Seconds to build, and for all the draws. A slow function is timed on fewer, and scaled."""
    start = cpu()
    function = link(inputs, outputs)
    function([x[:3] for x in draws])
    build = cpu() - start

    def seconds(count):
        start = cpu()
        with np.errstate(all="ignore"):
            function([x[:count] for x in draws])
        return cpu() - start

    for count in (4, 100, DRAWS):
        taken = seconds(count)
        if taken > LONG_ENOUGH:
            return build, taken * DRAWS / count
    return build, min(taken, seconds(DRAWS), seconds(DRAWS))


def compile_cold():
    warnings.simplefilter("ignore")
    return {case: [measure(compiled(linker), *graph(case)) for linker in ("CVM", "NUMBA")] for case in COMPILED}


def without(name, owner=kernels):
    return mock.patch.object(owner, name, lambda *_: None)


def without_scalar(name):
    return mock.patch.object(kernels, "_SCALAR", {op: f for op, f in kernels._SCALAR.items() if op.__name__ != name})


def without_ufuncs():
    make = kernels._elemwise
    return mock.patch.object(
        kernels, "_elemwise", lambda node: make(node) if type(node.op.scalar_op) in kernels._SCALAR else None
    )


SWITCHES = [
    ("softplus", without_scalar("Softplus"), "logistic"),
    ("matrix product", without("_batched_dot"), "100 predictors, gradient"),
    ("scatter", without("_batched_scatter"), "hierarchy, gradient"),
    ("assignment", without("_batched_assignment"), "ordered, gradient"),
    ("triangular solve", without("_batched_substitution"), "MvNormal"),
    ("scalar loops", without("loop_kernel", program), "censored gamma, gradient"),
    ("scan", without("loop_kernel", program), "scan"),
    ("inner graphs", without("loop_kernel", program), "mixture, gradient"),
]


def compare_linkers(graphs):
    # PyTensor reads the place of its cache on import, so an empty cache needs a new process.
    with (
        tempfile.TemporaryDirectory() as cache,
        mock.patch.dict(os.environ, PYTENSOR_FLAGS=f"base_compiledir={cache}"),
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
    ):
        cold = pool.submit(compile_cold).result()
    print("| Density | Library | Python linker | C | numba |\n|---|---|---|---|---|")
    for case, parts in graphs.items():
        times = [measure(own, *parts), measure(python, *parts), *cold.get(case, [])]
        cells = [f"{build:.2f} + {call:.3f}" for build, call in times]
        if case not in COMPILED:
            cells += ["", ""]
        print(f"| {case} | {' | '.join(cells)} |", flush=True)


def compare_kernels(graphs):
    def row(name, switch, label, link, parts):
        on = measure(link, *parts)[1]
        with switch:
            off = measure(link, *parts)[1]
        print(f"| {name} | {label} | {1000 * on:,.2f} | {1000 * off:,.2f} |", flush=True)

    print("\n| Kernel | Graph | With, ms | Without, ms |\n|---|---|---|---|")
    for name, switch, case in SWITCHES:
        row(name, switch, case, own, graphs[case])
    row("direct calls of NumPy", without_ufuncs(), "regression, point by point", point_by_point, graphs["regression"])
    x, draws = pt.dvector(), RNG.uniform(0.1, 2, (DRAWS, 50))
    for name, operation in OPERATIONS.items():
        row(name, without_scalar(name), "alone", own, ([x], [operation(x)], [draws]))


def run():
    graphs = {case: graph(case) for case in CASES}
    compare_linkers(graphs)
    compare_kernels(graphs)
