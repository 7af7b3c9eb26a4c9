"""nutpie's model class and raw trace. They are private, which is why the package asks for one series of nutpie."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import numpy as np
import pyarrow
from numba import types
from numba.core.ccallback import CFunc
from nutpie.compile_pymc import CompiledPyMCModel

if TYPE_CHECKING:
    from nutpie._lib import PyTrace
    from nutpie.sample import CompiledModel

_VECTOR = types.CPointer(types.double)
#: (size, point, gradient, value, settings) gives a status. A positive one counts as a divergence.
DENSITY_TYPE = types.int64(types.uint64, _VECTOR, _VECTOR, _VECTOR, types.voidptr)
#: (size, width, point, draw, settings) gives a status.
EXPAND_TYPE = types.int64(types.uint64, types.uint64, _VECTOR, _VECTOR, types.voidptr)


def compiled_model(
    density: CFunc, expand: CFunc, size: int, settings: np.ndarray, start: Callable[[int], np.ndarray]
) -> "CompiledModel":
    """Build a nutpie model from compiled C functions for the log density and for expanding a draw.

    Its only variable is one vector, ``v``. Both C functions get a pointer to a copy of ``settings``.
    """
    fields = dict.fromkeys(field.name for field in dataclasses.fields(CompiledPyMCModel))
    used = {
        "compiled_logp_func": density,
        "compiled_expand_func": expand,
        "initial_point_func": start,
        "user_data": np.array(settings, dtype=float),
        "n_expanded": size,
        "shape_info": (["v"], [slice(0, size)], [(size,)]),
        "_n_dim": size,
        "_shapes": {"v": (size,)},
    }
    return CompiledPyMCModel(**(fields | used))


#: Options of ``nutpie.sample`` that skip building an ArviZ container.
RAW_TRACE = {"return_raw_trace": True}


def read_raw_trace(trace: "PyTrace", count: int, statistics: Iterable[str]) -> dict[str, np.ndarray]:
    """The last ``count`` draws of ``v``, as (chain, draw, size), and of each statistic, as (chain, draw)."""
    draws, stats = trace.get_arrow_trace()

    def column(chains: list[pyarrow.RecordBatch], name: str) -> np.ndarray:
        arrays = [pyarrow.array(chain.column(name))[-count:] for chain in chains]
        if name == "v":  # Each draw is a list of numbers.
            arrays = [x.flatten() for x in arrays]
        return np.stack([x.to_numpy(zero_copy_only=False) for x in arrays])

    points = column(draws, "v").reshape(len(draws), count, -1)
    return {"v": points} | {name: column(stats, name) for name in statistics}
