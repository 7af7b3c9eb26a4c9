"""Compile a log-density and its gradient with numba, into the C functions that nutpie calls.

``nutpie.compile_pymc_model`` does the same, but links its wrappers anew in every call, which takes
longer than sampling a small model. Here they go in PyTensor's disk cache with the graph. That needs
private names of both libraries.
"""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import numba
import numpy as np
import pytensor
from numba.core.ccallback import CFunc
from numba.core.typing import Signature

from pymc_priorcv.core.aliases import Variable
from pymc_priorcv.model.graph.digests import digest, signature
from pymc_priorcv.model.graph.layout import join
from pymc_priorcv.model.graph.program import building
from pymc_priorcv.upstream import compat
from pymc_priorcv.upstream.nutpie import DENSITY_TYPE, EXPAND_TYPE, compiled_model
from pymc_priorcv.upstream.pytensor import from_source, jitted

from .job import Job, unit_root

if TYPE_CHECKING:
    from nutpie.sample import CompiledModel

#: The compilers' remarks on a graph that the user did not write.
_ABOUT_SPEED = r"Numba will use object mode|Cannot cache|Loop fusion failed|.*BLAS|.*np\.dot\(\) is faster"

#: nutpie panics at a gradient of exactly zero, which a flat stretch of the density has. This is added to each entry.
LEAST_SLOPE = 1e-100
#: Writes the log density and its gradient through nutpie's pointers, and returns 0. A positive code rejects the point:
#: 1 for an error, 3 for a gradient that is not finite, and 4 for such a density. An error raised in object mode
#: slips past numba's ``except`` and leaves the results empty, which the test of their length catches.
#: The products with the root are loops, since numba takes seconds to compile its own.
_DENSITY = """
def call(size, moves, slope, value, data):
    numbers = carray(data, {numbers}, float64)
    point = empty({size})
    for i in range({size}):
        point[i] = numbers[{centre} + i]
        slope[i] = {least_slope}
    for j in range({size}):
        for i in {partners}:
            point[i] += numbers[{columns} + {stride} * j + i] * moves[j]
    try:
        level, gradient = graph(point, carray(data, {centre}, float64))
    except Exception:
        return 1
    if len(gradient) != {size}:
        return 1
    for j in range({size}):
        if not isfinite(gradient[j]):
            return 3
        for i in {partners}:
            slope[i] += numbers[{rows} + {stride} * j + i] * gradient[j]
    value[0] = level[0]
    return 0 if isfinite(level[0]) else 4
"""
#: nutpie's step from a point to the draw that it stores, which here is the point itself.
_COPY = """
def call(size, width, point, draw, settings):
    for i in range(size):
        draw[i] = point[i]
    return 0
"""


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Run numba quietly, and without fast math.

    Fast math lets each inlined copy of a function round in its own way, and a process that has just
    compiled calls other copies than one that read the cache: the same seed would give other draws.
    """
    with warnings.catch_warnings(), building(), pytensor.config.change_flags(numba__fastmath=False):
        warnings.filterwarnings("ignore", _ABOUT_SPEED)
        yield


class Native:
    """A log density compiled by numba, which any number of fits can use.

    The graphs ``value``, of length one, and ``slope`` are functions of the vectors ``point`` and ``settings``.
    """

    def __init__(self, point: Variable, settings: Variable, value: Variable, slope: Variable) -> None:
        (self.size,) = point.type.shape
        with compiling():
            inputs, outputs = [point, settings], [value, slope]
            graph, key = jitted(pytensor.function(inputs, outputs, compat.numba_mode()))
            if key:
                key = digest(key, signature(inputs, outputs))
            source = _source(self.size, settings.type.shape[0])
            self._density = _callback(source, DENSITY_TYPE, key, graph=graph)
            self._copy = _callback(_COPY, EXPAND_TYPE, "")

    def model(self, settings: np.ndarray, job: Job, start: Callable[[int], np.ndarray]) -> "CompiledModel":
        """Return the model that nutpie samples: one variable, ``v``, for which the point is ``centre + root @ v``."""
        numbers = join([settings, job.centre, job.root.T, job.root], 0)
        return compiled_model(self._density, self._copy, self.size, numbers, start)


def _source(size: int, settings: int) -> str:
    """Return the source code of the density's wrapper: ``_DENSITY``, with its sizes and offsets filled in.

    The numbers that it reads are the settings, the centre, the root's columns and its rows, end to end.
    """
    root = unit_root(size)
    is_dense = root.ndim == 2
    return _DENSITY.format(
        size=size,
        least_slope=LEAST_SLOPE,
        centre=settings,
        columns=settings + size,
        rows=settings + size + root.size,
        numbers=settings + size + 2 * root.size,
        stride=size if is_dense else 0,
        partners=f"range({size})" if is_dense else "range(j, j + 1)",
    )


def _callback(source: str, c_type: Signature, key: str | None, **names: object) -> CFunc:
    """Compile the function ``call`` in ``source`` into a C callback.

    ``key`` identifies the code in ``names``, and is None where PyTensor cannot cache it.
    """
    names |= {"carray": numba.carray, "empty": np.empty, "float64": np.float64, "isfinite": np.isfinite}
    names["__name__"] = __name__
    cached = key is not None and pytensor.config.numba__cache
    # A cached function imports the module that made it, so one from a module that has since moved must not match.
    cache_key = digest(source, key, __name__) if cached else None
    return numba.cfunc(c_type, cache=cached)(from_source(source, "call", names, cache_key))
