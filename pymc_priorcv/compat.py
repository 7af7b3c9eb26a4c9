"""Every difference between PyMC 5 with ArviZ 0.23 and PyMC 6 with ArviZ 1."""

from collections.abc import Mapping, Sequence
from typing import Any

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytensor.gradient
import xarray as xr
from pymc.distributions.multivariate import _LKJCholeskyCov
from pymc.pytensorf import rewrite_pregrad
from pytensor.compile.mode import get_mode
from pytensor.graph.rewriting.utils import rewrite_graph

ARVIZ_1 = int(az.__version__.split(".")[0]) >= 1
_PYMC_RELEASE = tuple(map(int, pm.__version__.split(".")[:2]))
PYMC_6 = _PYMC_RELEASE >= (6, 0)

if ARVIZ_1:
    from arviz_stats.base import array_stats

#: (family, parameter) pairs whose log-density PyMC can only build from a constant.
CONSTANT_ONLY = frozenset() if PYMC_6 else frozenset({("LKJCorr", "eta"), ("LKJCholeskyCov", "eta")})
#: Distributions of matrices that integrate to one. Before PyMC 6.5, LKJ's constant is not known to be right.
NORMALISED_MATRICES = (pm.LKJCorr, _LKJCholeskyCov, pm.Wishart) if _PYMC_RELEASE >= (6, 5) else ()
#: In PyTensor 2 this rewrite never stops on 0 / x with an x of fixed shape.
_ENDLESS = () if PYMC_6 else ("local_zero_div",)


def stabilize(graph: Any) -> None:
    """Apply, in place, the rewrites that PyMC applies to a log-density before differentiating it."""
    if PYMC_6:
        rewrite_pregrad(graph)
    else:
        rewrite_graph(graph, include=("canonicalize", "stabilize"), exclude=_ENDLESS)


def numba_mode() -> Any:
    return get_mode("NUMBA").excluding(*_ENDLESS)


def pushforward(output: Any, inputs: Sequence[Any], directions: Sequence[Any]) -> Any:
    """The derivative of ``output`` along ``directions``."""
    forward = pytensor.gradient.pushforward if PYMC_6 else pytensor.gradient.Rop
    return forward(output, list(inputs), list(directions), disconnected_outputs="ignore")


def pareto_smooth(log_weights: np.ndarray, efficiency: float) -> tuple[np.ndarray, float]:
    """Pareto-smoothed, normalised log weights and their k. The tail must not be tied.

    ArviZ fits the largest 3 * sqrt(size / efficiency) weights, and at most a fifth of them.
    """
    if ARVIZ_1:
        smoothed, k = array_stats.psislw(-log_weights, r_eff=efficiency)
    else:
        smoothed, k = az.psislw(log_weights.copy(), efficiency)
    return np.asarray(smoothed), float(k)


def rhat_and_ess(draws: np.ndarray) -> tuple[float, float]:
    """Rank-normalised R-hat and bulk effective sample size of a (chain, draw) array."""
    if len(draws) == 1:
        draws = draws[0, : draws.shape[1] // 2 * 2].reshape(2, -1)
    stats = array_stats if ARVIZ_1 else az
    return float(stats.rhat(draws)), float(stats.ess(draws, method="bulk"))


def container(groups: Mapping[str, xr.Dataset]) -> Any:
    """The installed ArviZ's container for these groups."""
    return xr.DataTree.from_dict(dict(groups)) if ARVIZ_1 else az.InferenceData(**groups)


def group(idata: Any, name: str) -> xr.Dataset | None:
    """One group of an ArviZ container, or None when it is absent."""
    if isinstance(idata, xr.DataTree):
        return idata[name].to_dataset() if name in idata.children else None
    found = getattr(idata, name, None)
    return found if isinstance(found, xr.Dataset) else None


def comparison(frame: pd.DataFrame) -> pd.DataFrame:
    """Rename a comparison with ArviZ 1's columns and signs for the installed ArviZ."""
    if ARVIZ_1:
        return frame
    renamed = frame.rename(columns={"elpd": "elpd_loo", "p": "p_loo"})
    return renamed.assign(elpd_diff=0.0 - frame["elpd_diff"], scale="log")
