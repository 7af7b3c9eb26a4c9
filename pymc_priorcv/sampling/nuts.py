"""Draw from one candidate's posterior, on all the data or a part of them."""

import contextlib
import math
import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import nutpie
import pytensor
import pytensor.tensor as pt
from nutpie.compiled_pyfunc import from_pyfunc
from threadpoolctl import threadpool_limits

from .. import compat
from ..aliases import Variable
from ..model.density.joint import Density, gradient, total
from ..model.graph.layout import join
from ..model.graph.program import Program, building
from ..model.graph.rewrites import placeholder, substitute
from ..upstream import nutpie as internals
from .job import Arrays, Job, unit_root
from .native import Native, compiling

if TYPE_CHECKING:
    from nutpie.sample import CompiledModel

#: The log posterior and its gradient, as a function of the moves v.
LogDensity = Callable[[np.ndarray], tuple[float, np.ndarray]]
_Compiled = TypeVar("_Compiled")

#: The densities used last. numba never frees machine code, so repeated calls must reuse it.
_COMPILED: OrderedDict[str, Any] = OrderedDict()
_KEPT = 6
#: Our name for each statistic, and nutpie's.
_STATS = {"diverging": "diverging", "lp": "logp", "energy": "energy", "n_steps": "n_steps", "step_size": "step_size"}


def sample(density: Density, job: Job) -> Arrays:
    """Run nutpie. Gives ``points`` as (chain, draw, parameter), and the sampler's statistics."""
    return (sample_fast if internals.is_known() else sample_public)(density, job)


def sample_fast(density: Density, job: Job) -> Arrays:
    """The sampler that uses nutpie's private names: a compiled density is called from C, and chains run at once."""
    if job.native:
        settings = _settings(job)
        native = _cached(density, "numba", lambda: _compile(density, settings))
        model, cores = native.model(settings, _start(density.layout.size)), job.cores
    else:
        model, cores = _python_model(_interpreted(density, job), density.layout.size), 1
    trace = _run(model, job, cores, **internals.RAW_TRACE)
    return _kept_draws(density, job, internals.read_raw_trace(trace, job.draws * job.thin, _STATS.values()))


def sample_public(density: Density, job: Job) -> Arrays:
    """The sampler for any nutpie, on public interfaces only. Each step calls Python, so chains run in turn."""
    log_density = _through_pytensor(density, job) if job.native else _interpreted(density, job)
    trace = _run(_python_model(log_density, density.layout.size), job, 1, save_warmup=False)
    posterior, stats = compat.group(trace, "posterior"), compat.group(trace, "sample_stats")
    assert posterior is not None and stats is not None
    columns = {"v": posterior["v"].to_numpy()} | {name: stats[name].to_numpy() for name in _STATS.values()}
    return _kept_draws(density, job, columns)


def _run(model: "CompiledModel", job: Job, cores: int | None, **options: bool) -> Any:
    """nutpie's trace, in the form that ``options`` ask for."""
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
            progress_bar=False,
            blocking=False,  # A blocking call would swallow Ctrl-C and return a partial trace.
            **(compat.low_rank_options() if job.correlated else {}),
            **options,
        )
        try:
            return running.wait()
        except KeyboardInterrupt:
            running.cancel()
            raise


def _kept_draws(density: Density, job: Job, columns: Arrays) -> Arrays:
    """Thin nutpie's (chain, draw, ...) columns, and turn the moves v into the points ``center + root @ v``."""
    kept = {name: x[:, job.thin - 1 :: job.thin] for name, x in columns.items()}
    points = job.center + (kept["v"] @ job.root.T if job.root.ndim == 2 else kept["v"] * job.root)
    points = np.where(density.periodic, np.arctan2(np.sin(points), np.cos(points)), points)
    return {"points": points} | {ours: kept[theirs] for ours, theirs in _STATS.items()}


def _cached(density: Density, kind: str, make: Callable[[], _Compiled]) -> _Compiled:
    key = f"{kind} {density.signature}"
    with building():
        if key not in _COMPILED:
            _COMPILED[key] = make()
            while len(_COMPILED) > _KEPT:
                _COMPILED.popitem(last=False)
        _COMPILED.move_to_end(key)
        return _COMPILED[key]


def _start(size: int) -> Callable[[int], np.ndarray]:
    return lambda seed: np.random.default_rng(seed).uniform(-1, 1, size)


def _graph(density: Density) -> tuple[list[Variable], list[Variable]]:
    """Inputs for each observation's weight, and the weighted log posterior followed by its gradient."""
    masks = [placeholder(x) for x in density.observations.layout.split(np.ones(density.observations.layout.size))]
    log_density = total([*density.priors.values(), *density.weighted(masks)])
    return masks, [log_density, *gradient(log_density, density.values)]


def _interpreted(density: Density, job: Job) -> LogDensity:
    """The density in NumPy: nothing to compile, but slow steps."""
    masks = density.observations.layout.split(job.weights)

    def make() -> Program:
        inputs, outputs = _graph(density)
        return density.program(outputs, inputs)

    program, apply = _cached(density, "numpy", make), np.dot if job.root.ndim == 2 else np.multiply

    def log_density(moves: np.ndarray) -> tuple[float, np.ndarray]:
        point = density.layout.split(job.center + apply(job.root, moves))
        value, *slopes = program(*point, *job.theta, *masks)
        return float(value), apply(np.concatenate([x.ravel() for x in slopes], dtype=float), job.root)

    return log_density


def _through_pytensor(density: Density, job: Job) -> LogDensity:
    """The density as a ``pytensor.function`` in numba mode."""
    settings = _settings(job)

    def make() -> tuple[Callable, contextlib.AbstractContextManager]:
        moves, vector, value, slope = _graph_of_moves(density, settings)
        with compiling():
            function = pytensor.function([moves, vector], [value, slope], compat.numba_mode())
            with contextlib.suppress(Exception):  # numba compiles in the first call, whose point may be rejected.
                function(np.zeros(density.layout.size), settings)
        return function, threading.Lock()

    function, lock = _cached(density, "function", make)

    def log_density(moves: np.ndarray) -> tuple[float, np.ndarray]:
        with lock:  # A function holds its arguments, and fits in other threads share it.
            value, slope = function(moves, settings)
        return float(value[0]), np.ascontiguousarray(slope)

    return log_density


def _python_model(log_density: LogDensity, size: int) -> "CompiledModel":
    """A nutpie model of one vector, ``v``, that calls back into Python."""

    def value_and_slope(moves: np.ndarray) -> tuple[float, np.ndarray]:
        try:
            with np.errstate(all="ignore"):
                return log_density(moves)
        except Exception:  # A rejection, as in the compiled density. nutpie would turn it into a panic.
            return -np.inf, np.zeros(size)

    return from_pyfunc(
        size,
        lambda: value_and_slope,
        lambda *_: lambda moves: {"v": np.array(moves)},
        [np.dtype("float64")],
        [(size,)],
        ["v"],
        make_initial_point_fn=_start(size),
    )


def _settings(job: Job) -> np.ndarray:
    """All that changes between fits of one compiled density, as one vector."""
    return join([*job.theta, job.center, job.root, job.weights], 0)


def _compile(density: Density, example: np.ndarray) -> Native:
    return Native(*_graph_of_moves(density, example))


def _graph_of_moves(density: Density, example: np.ndarray) -> tuple[Variable, Variable, Variable, Variable]:
    """Inputs for the moves v and for settings like ``example``; then the log posterior, (1,), and its gradient in v."""
    size = density.layout.size
    moves, settings = placeholder(np.zeros(size)), placeholder(example)
    masks, outputs = _graph(density)
    frame = [placeholder(np.zeros(size)), placeholder(unit_root(size))]
    inputs = _unpack(settings, [*density.thetas, *frame, *masks])
    center, root = (inputs.pop(x) for x in frame)
    inputs |= _unpack(center + (root @ moves if root.ndim == 2 else root * moves), density.values)
    value, *slopes = substitute(outputs, inputs)
    slope = pt.concatenate([x.ravel() for x in slopes]).astype("float64")
    return moves, settings, value[None], slope @ root if root.ndim == 2 else slope * root


def _unpack(vector: Variable, inputs: list[Variable]) -> dict[Variable, Variable]:
    """The stretch of ``vector`` that stands for each of the inputs, laid end to end."""
    parts, used = {}, 0
    for x in inputs:
        shape = x.type.shape
        first, used = used, used + math.prod(shape)
        if len(shape) == 1 and shape[0] > 1:
            part = vector[first:used]  # Each reshape adds to the time of compiling.
        else:
            part = vector[first:used].reshape(shape) if shape else vector[first]
        parts[x] = part.astype(x.dtype)
    return parts
