"""Draw from one candidate's posterior, with or without one unit of the data."""

import inspect
import math
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import numpy as np
import nutpie
import pyarrow
import pytensor.tensor as pt
from nutpie.compiled_pyfunc import from_pyfunc
from threadpoolctl import threadpool_limits

from ..model.density.joint import Density, gradient, total
from ..model.graph.layout import join
from ..model.graph.program import Program, building
from ..model.graph.rewrites import placeholder, substitute
from .job import Arrays, Job, unit_root
from .native import Native

#: The samplers used last. numba never frees machine code, so repeated calls must reuse it.
_COMPILED: OrderedDict[str, Any] = OrderedDict()
_KEPT = 6
_LOW_RANK: dict[str, Any] = (
    {"adaptation": "low_rank"}
    if "adaptation" in inspect.signature(nutpie.sample).parameters
    else {"low_rank_modified_mass_matrix": True}
)
_STATS = {"diverging": "diverging", "lp": "logp", "energy": "energy", "n_steps": "n_steps", "step_size": "step_size"}


def sample(density: Density, job: Job) -> Arrays:
    """Run nutpie. Gives ``points`` as (chain, draw, parameter), and the sampler's statistics."""
    if job.native:
        settings = join([*job.theta, job.center, job.root, job.weights], 0)
        native = _cached(density, "numba", lambda: _compile(density, settings))
        compiled = native.model(settings, _start(density.layout.size))
    else:
        compiled = _interpreted(density, job)
    # One BLAS thread per chain is faster, and rounds the same way in every process.
    with threadpool_limits(1, "blas"):
        running = nutpie.sample(
            compiled,
            draws=job.draws * job.thin,
            tune=job.tune,
            chains=job.chains,
            cores=job.cores if job.native else 1,
            seed=job.seed,
            target_accept=job.target_accept,
            **(_LOW_RANK if job.correlated else {}),
            progress_bar=False,
            return_raw_trace=True,
            blocking=False,  # A blocking call would swallow Ctrl-C and return a partial trace.
        )
        try:
            draws, stats = running.wait().get_arrow_trace()
        except KeyboardInterrupt:
            running.cancel()
            raise

    def column(batches: list[Any], name: str) -> np.ndarray:
        arrays = [pyarrow.array(batch.column(name))[-job.draws * job.thin :] for batch in batches]
        flat = np.stack([(x.flatten() if name == "v" else x).to_numpy(zero_copy_only=False) for x in arrays])
        return flat.reshape(job.chains, job.draws, job.thin, -1)[:, :, -1]

    moves = column(draws, "v")
    points = job.center + (moves @ job.root.T if job.root.ndim == 2 else moves * job.root)
    points = np.where(density.periodic, np.arctan2(np.sin(points), np.cos(points)), points)
    return {"points": points} | {name: column(stats, source)[..., 0] for name, source in _STATS.items()}


def _cached(density: Density, kind: str, make: Callable[[], Any]) -> Any:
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


def _graph(density: Density) -> tuple[list[Any], list[Any]]:
    """Inputs for each observation's weight, and the weighted log posterior followed by its gradient."""
    masks = [placeholder(x) for x in density.observations.layout.split(np.ones(density.observations.layout.size))]
    log_density = total([*density.priors.values(), *(mask * term for mask, term in zip(masks, density.pointwise))])
    return masks, [log_density, *gradient(log_density, density.values)]


def _interpreted(density: Density, job: Job) -> Any:
    """A nutpie model that calls back into NumPy: nothing to compile, but slow steps."""
    masks, size = density.observations.layout.split(job.weights), density.layout.size

    def make() -> Program:
        inputs, outputs = _graph(density)
        return density.program(outputs, inputs)

    program, apply = _cached(density, "numpy", make), np.dot if job.root.ndim == 2 else np.multiply

    def value_and_slope(moves: np.ndarray) -> tuple[float, np.ndarray]:
        try:
            with np.errstate(all="ignore"):
                point = density.layout.split(job.center + apply(job.root, moves))
                value, *slopes = program(*point, *job.theta, *masks)
                return float(value), apply(np.concatenate([x.ravel() for x in slopes], dtype=float), job.root)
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


def _compile(density: Density, example: np.ndarray) -> Native:
    """The density of the moves v. All that changes between fits is one vector like ``example``."""
    size = density.layout.size
    moves, settings = placeholder(np.zeros(size)), placeholder(example)
    masks, outputs = _graph(density)
    frame = [placeholder(np.zeros(size)), placeholder(unit_root(size))]
    inputs = _unpack(settings, [*density.thetas, *frame, *masks])
    center, root = (inputs.pop(x) for x in frame)
    inputs |= _unpack(center + (root @ moves if root.ndim == 2 else root * moves), density.values)
    value, *slopes = substitute(outputs, inputs)
    slope = pt.concatenate([x.ravel() for x in slopes]).astype("float64")
    return Native(moves, settings, value[None], slope @ root if root.ndim == 2 else slope * root)


def _unpack(vector: Any, inputs: list[Any]) -> dict[Any, Any]:
    """The stretch of ``vector`` that stands for each of the inputs, laid end to end."""
    found, used = {}, 0
    for x in inputs:
        shape = x.type.shape
        first, used = used, used + math.prod(shape)
        if len(shape) == 1 and shape[0] > 1:
            part = vector[first:used]  # Each reshape adds to the time of compiling.
        else:
            part = vector[first:used].reshape(shape) if shape else vector[first]
        found[x] = part.astype(x.dtype)
    return found
