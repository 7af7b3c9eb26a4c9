"""The inside of PyTensor's numba backend. It is imported on use, since only the fast path of NUTS needs it."""

from collections.abc import Callable

from numba.core.dispatcher import Dispatcher
from pytensor.compile import Function


def jitted(function: Function) -> tuple[Dispatcher, str | None]:
    """Return the numba function inside a PyTensor function compiled in numba mode, and its disk cache key, if any."""
    from pytensor.link.numba.cache import CACHED_SRC_FUNCTIONS

    inner = function.vm.jit_fn
    return inner, CACHED_SRC_FUNCTIONS.get(inner.py_func)


def from_source(source: str, name: str, scope: dict[str, object], cache_key: str | None) -> Callable:
    """Compile ``source``, and return the function ``name`` that it defines.

    With a key, numba can keep it in PyTensor's disk cache.
    """
    from pytensor.link.numba.cache import compile_numba_function_src

    return compile_numba_function_src(source, name, scope, cache_key=cache_key)
