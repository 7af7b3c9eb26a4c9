"""Draw from one candidate's posterior by nutpie's NUTS, on all the data or a part of them.

The chains move in whitened coordinates v, the *moves*, with the point x = centre + root v. They sample

    log p(v) = log prior(x) + Σᵢ weightᵢ log likelihoodᵢ(x),    whose gradient is rootᵀ ∇ₓ log p.

The hyperparameters, the centre, the root and the weights are inputs of the density.
So one compilation suffices for every candidate and every fold.
"""

import contextlib
import math
from collections import OrderedDict
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import nutpie
import pytensor.tensor as pt
from nutpie.compiled_pyfunc import from_pyfunc
from threadpoolctl import threadpool_limits

from pymc_priorcv.core.aliases import Variable
from pymc_priorcv.core.clock import OutOfTime, check_time
from pymc_priorcv.model.density.joint import Density, gradient, total
from pymc_priorcv.model.graph.layout import join
from pymc_priorcv.model.graph.program import Program, building
from pymc_priorcv.model.graph.rewrites import placeholder, substitute
from pymc_priorcv.upstream import compat
from pymc_priorcv.upstream import nutpie as internals

from .job import Arrays, Job
from .native import LEAST_SLOPE, Native

if TYPE_CHECKING:
    from nutpie.sample import CompiledModel

#: The log posterior and its gradient, as a function of a point or of the moves v.
LogDensity = Callable[[np.ndarray], tuple[float, np.ndarray]]
_Compiled = TypeVar("_Compiled")

#: The densities used last. numba never frees machine code, so repeated calls must reuse it.
_COMPILED: OrderedDict[str, Any] = OrderedDict()
#: How many of them are kept. Each holds its model's data in memory.
_KEPT = 6
#: In seconds. The clock is looked at this often during a fit.
_POLL = 0.05
#: Our name for each statistic, and nutpie's.
_STATS = {"diverging": "diverging", "lp": "logp", "energy": "energy", "n_steps": "n_steps", "step_size": "step_size"}


def sample(density: Density, job: Job) -> Arrays:
    """Run nutpie. Gives ``points`` as (chain, draw, parameter), and the sampler's statistics.

    A compiled density is called from C, and its chains run at once. One in NumPy has nothing to compile.
    """
    if job.native:
        settings = _settings(job)
        native = _cached(density, "numba", lambda: _compile(density, settings))
        model = native.model(settings, job, _start(density.layout.size))
        cores = job.cores
    else:
        model = _python_model(_interpreted(density, job), density.layout.size)
        cores = 1
    trace = _run(model, job, cores)
    columns = internals.read_raw_trace(trace, job.draws * job.thin, _STATS.values())
    return _kept_draws(density, job, columns)


def _run(model: "CompiledModel", job: Job, cores: int | None) -> Any:
    """Sample until the chains end or the time is up, and give nutpie's raw trace."""
    adaptation = compat.low_rank_options() if job.correlated else {}
    # One BLAS thread per chain is faster, and rounds the same way in every process.
    with threadpool_limits(1, "blas"):
        running = nutpie.sample(
            model,
            draws=job.draws * job.thin,
            tune=job.tune,
            chains=job.chains,
            cores=cores,
            seed=job.seed,
            target_accept=job.target_accept,
            maxdepth=job.depth,
            progress_bar=False,
            blocking=False,  # A blocking call would swallow Ctrl-C and return a partial trace.
            **adaptation,
            **internals.RAW_TRACE,
        )
        try:
            while True:
                check_time()
                with contextlib.suppress(TimeoutError):
                    return running.wait(timeout=_POLL)
        except (KeyboardInterrupt, OutOfTime):
            running.cancel()
            raise
        except BaseException as error:  # A panic in Rust is no Exception, and cannot be imported.
            if type(error).__name__ != "PanicException":
                raise
            raise RuntimeError(f"nutpie stopped: {error}") from None


def _kept_draws(density: Density, job: Job, columns: Arrays) -> Arrays:
    """Thin nutpie's (chain, draw, ...) columns, and turn the moves v into the points ``centre + root @ v``."""
    kept = {name: job.thinned(column) for name, column in columns.items()}
    offsets = kept["v"] @ job.root.T if job.root.ndim == 2 else kept["v"] * job.root
    points = job.centre + offsets
    wrapped = np.arctan2(np.sin(points), np.cos(points))
    points = np.where(density.periodic, wrapped, points)
    return {"points": points} | {ours: kept[theirs] for ours, theirs in _STATS.items()}


def _cached(density: Density, kind: str, make: Callable[[], _Compiled]) -> _Compiled:
    """Return the density's function of this ``kind``, calling ``make`` only if it is not among those used last."""
    key = f"{kind} {density.signature}"
    with building():
        if key not in _COMPILED:
            _COMPILED[key] = make()
            while len(_COMPILED) > _KEPT:
                _COMPILED.popitem(last=False)
        _COMPILED.move_to_end(key)
        return _COMPILED[key]


def _start(size: int) -> Callable[[int], np.ndarray]:
    """Return a function from a chain's seed to its first v, within about one standard deviation of the centre."""
    return lambda seed: np.random.default_rng(seed).uniform(-1, 1, size)


def _graph(density: Density) -> tuple[list[Variable], list[Variable]]:
    """Build the graph of the log posterior with weighted observations.

    Return the inputs for the weights, and the outputs: the log posterior, followed by its gradient.
    """
    layout = density.observations.layout
    masks = [placeholder(ones) for ones in layout.split(np.ones(layout.size))]
    log_density = total([*density.priors.values(), *density.weighted(masks)])
    return masks, [log_density, *gradient(log_density, density.values)]


def numpy_program(density: Density) -> Program:
    """Return a NumPy program for the log posterior and its gradient.

    Its inputs are a point, the hyperparameters and the observations' weights.
    """

    def make() -> Program:
        inputs, outputs = _graph(density)
        return density.program(outputs, inputs)

    return _cached(density, "numpy", make)


def _interpreted(density: Density, job: Job) -> LogDensity:
    """Return the job's log density in the moves v, run by NumPy: it needs no compiling, but its steps are slow."""
    program, masks = numpy_program(density), density.observations.layout.split(job.weights)

    def log_density(point: np.ndarray) -> tuple[float, np.ndarray]:
        value, *slopes = program(*density.layout.split(point), *job.hyper, *masks)
        return float(value), np.concatenate([part.ravel() for part in slopes], dtype=float)

    return _in_moves(log_density, job)


def _in_moves(of_point: LogDensity, job: Job) -> LogDensity:
    """Turn a log density and gradient in the point x into one in the moves v, where x = centre + root v."""
    times = np.dot if job.root.ndim == 2 else np.multiply

    def log_density(moves: np.ndarray) -> tuple[float, np.ndarray]:
        value, slope = of_point(job.centre + times(job.root, moves))
        return value, times(slope, job.root) + LEAST_SLOPE

    return log_density


def _python_model(log_density: LogDensity, size: int) -> "CompiledModel":
    """A nutpie model of one vector, ``v``, that calls back into Python."""

    def value_and_slope(moves: np.ndarray) -> tuple[float, np.ndarray]:
        try:
            with np.errstate(all="ignore"):
                return log_density(moves)
        except Exception:  # A rejection, as in the compiled density. nutpie would turn it into a panic.
            return -np.inf, np.zeros(size)

    def as_draw(moves: np.ndarray) -> Arrays:
        return {"v": np.array(moves)}

    # nutpie asks for a factory of each function, and then for the types, shapes and names in a draw.
    return from_pyfunc(
        size,
        lambda: value_and_slope,
        lambda *_: as_draw,
        [np.dtype("float64")],
        [(size,)],
        ["v"],
        make_initial_point_fn=_start(size),
    )


def _settings(job: Job) -> np.ndarray:
    """The hyperparameters and the weights, as one vector."""
    return join([*job.hyper, job.weights], 0)


def _compile(density: Density, example: np.ndarray) -> Native:
    return Native(*_flat_graph(density, example))


def _flat_graph(density: Density, example: np.ndarray) -> tuple[Variable, Variable, Variable, Variable]:
    """Build the log posterior's graph as a function of two vectors: a point, and settings like ``example``.

    Return those two inputs, the log posterior with shape (1,), and its gradient.
    """
    point, settings = placeholder(np.zeros(density.layout.size)), placeholder(example)
    masks, outputs = _graph(density)
    value, *slopes = substitute(outputs, _unpack(settings, [*density.hypers, *masks]) | _unpack(point, density.values))
    return point, settings, value[None], pt.concatenate([part.ravel() for part in slopes]).astype("float64")


def _unpack(vector: Variable, inputs: list[Variable]) -> dict[Variable, Variable]:
    """Map each input to the slice of ``vector`` that holds it, where the inputs lie end to end."""
    parts = {}
    first = 0
    for variable in inputs:
        shape = variable.type.shape
        stop = first + math.prod(shape)
        if not shape:
            part = vector[first]
        elif len(shape) == 1 and shape[0] > 1:
            part = vector[first:stop]  # Each reshape adds to the time of compiling.
        else:
            part = vector[first:stop].reshape(shape)
        parts[variable] = part.astype(variable.dtype)
        first = stop
    return parts
