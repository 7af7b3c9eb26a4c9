"""Compile a log-density and its gradient with numba, into the C functions that nutpie calls.

``nutpie.compile_pymc_model`` does the same, but links its wrappers anew in every call, which takes
longer than sampling a small model. Here they go in PyTensor's disk cache with the graph. That needs
nutpie's model class, so the package pins nutpie's minor version.
"""

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import pytensor
from numba import types
from nutpie.compile_pymc import CompiledPyMCModel
from pytensor.link.numba.cache import CACHED_SRC_FUNCTIONS, compile_numba_function_src

from .. import compat
from ..model.graph.digests import digest, signature
from ..model.graph.program import building

#: The compilers' remarks on a graph that the user did not write.
_ABOUT_SPEED = r"Numba will use object mode|Cannot cache|Loop fusion failed|.*BLAS|.*np\.dot\(\) is faster"
_VECTOR = types.CPointer(types.double)
_DENSITY_TYPE = types.int64(types.uint64, _VECTOR, _VECTOR, _VECTOR, types.voidptr)
_COPY_TYPE = types.int64(types.uint64, types.uint64, _VECTOR, _VECTOR, types.voidptr)

# nutpie counts a positive status as a divergence. An error raised in object mode slips past numba's
# ``except``, and leaves the results empty.
_DENSITY = """
def call(size, point, slope, value, settings):
    try:
        level, gradient = graph(carray(point, {size}), carray(settings, {settings}, float64))
    except Exception:
        return 1
    if len(gradient) != {size}:
        return 1
    value[0] = level[0]
    for i in range({size}):
        slope[i] = gradient[i]
        if not isfinite(gradient[i]):
            return 3
    return 0 if isfinite(level[0]) else 4
"""
_COPY = """
def call(size, width, point, draw, settings):
    for i in range(size):
        draw[i] = point[i]
    return 0
"""


class Native:
    """``value``, of length one, and ``slope``, as functions of the vectors ``point`` and ``settings``."""

    def __init__(self, point: Any, settings: Any, value: Any, slope: Any) -> None:
        (self.size,) = point.type.shape
        # Fast math lets each inlined copy of a function round in its own way, and a process that has just
        # compiled calls other copies than one that read the cache: the same seed would give other draws.
        with warnings.catch_warnings(), building(), pytensor.config.change_flags(numba__fastmath=False):
            warnings.filterwarnings("ignore", _ABOUT_SPEED)
            graph = pytensor.function([point, settings], [value, slope], compat.numba_mode()).vm.jit_fn
            source = _DENSITY.format(size=self.size, settings=settings.type.shape[0])
            key = CACHED_SRC_FUNCTIONS.get(graph.py_func)
            key = key and digest(key, signature([point, settings], [value, slope]))
            self._density = _callback(source, _DENSITY_TYPE, key, graph=graph)
            self._copy = _callback(_COPY, _COPY_TYPE, "")

    def model(self, settings: np.ndarray, start: Callable[[int], np.ndarray]) -> CompiledPyMCModel:
        """What nutpie samples: one variable, ``v``, with these settings."""
        fields = dict.fromkeys(field.name for field in dataclasses.fields(CompiledPyMCModel))
        used = {
            "compiled_logp_func": self._density,
            "compiled_expand_func": self._copy,
            "initial_point_func": start,
            "user_data": np.array(settings, dtype=float),
            "n_expanded": self.size,
            "shape_info": (["v"], [slice(0, self.size)], [(self.size,)]),
            "_n_dim": self.size,
            "_shapes": {"v": (self.size,)},
        }
        return CompiledPyMCModel(**(fields | used))


def _callback(source: str, c_type: Any, key: str | None, **names: Any) -> Any:
    """A C function. ``key`` identifies the code in ``names``, and is None where PyTensor cannot cache it."""
    names |= {"carray": numba.carray, "float64": np.float64, "isfinite": np.isfinite, "__name__": __name__}
    cached = key is not None and pytensor.config.numba__cache
    # A cached function imports the module that made it, so one from a module that has since moved must not match.
    name = digest(source, key, __name__) if cached else None
    function = compile_numba_function_src(source, "call", names, cache_key=name)
    return numba.cfunc(c_type, cache=cached)(function)
