"""Every difference between PyMC 5 with ArviZ 0.23 and PyMC 6 with ArviZ 1, and between releases of nutpie."""

import inspect
from collections.abc import Mapping, Sequence
from functools import cache
from typing import TypeAlias

import arviz as az
import numpy as np
import nutpie
import pandas as pd
import pymc as pm
import pytensor.gradient
import pytensor.tensor as pt
import xarray as xr
from pymc.pytensorf import rewrite_pregrad
from pymc.step_methods import STEP_METHODS
from pymc.step_methods.compound import BlockedStep
from pytensor.compile.mode import Mode, get_mode
from pytensor.graph.basic import Apply
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.utils import rewrite_graph

from pymc_priorcv.core.aliases import Variable
from pymc_priorcv.core.policy import FINITE_MEAN

#: What ArviZ keeps a trace in.
Container: TypeAlias = "xr.DataTree | az.InferenceData"

ARVIZ_1 = int(az.__version__.split(".")[0]) >= 1
_PYMC_RELEASE = tuple(map(int, pm.__version__.split(".")[:2]))
PYMC_6 = _PYMC_RELEASE >= (6, 0)
#: Whether the slice sampler steps out without end unless it is given a limit. Later releases have their own.
SLICE_IS_UNBOUNDED = "iter_limit" in inspect.signature(pm.Slice.__init__).parameters

if ARVIZ_1:
    from arviz_stats import utils
    from arviz_stats.base import array_stats

#: (family, parameter) pairs whose log-density PyMC can only build from a constant.
CONSTANT_ONLY = frozenset() if _PYMC_RELEASE >= (6, 5) else frozenset({("LKJCorr", "eta"), ("LKJCholeskyCov", "eta")})
#: Whether LKJ and Wishart densities integrate to one. Before PyMC 6.5, LKJ's constant is not known to be right.
MATRICES_ARE_NORMALISED = _PYMC_RELEASE >= (6, 5)
#: Whether a Wishart stores the Cholesky factor of its scale matrix, and not the matrix.
WISHART_STORES_ROOT = issubclass(pm.Wishart.rv_type, pm.SymbolicRandomVariable)
#: The operation that factorises a matrix. PyTensor 3 moved it to another module.
Cholesky = pt.linalg.Cholesky if PYMC_6 else pt.slinalg.Cholesky
#: The lazy choice between branches. PyTensor 3 moved it too.
IfElse = type(pytensor.ifelse(pt.bscalar(), pt.dscalar(), pt.dscalar()).owner.op)
#: In PyTensor 2 this rewrite never stops on 0 / x with an x of fixed shape.
_ENDLESS = () if PYMC_6 else ("local_zero_div",)

if ARVIZ_1:

    class _KFoldByPosition(utils.ELPDDataLOOSubsample):
        """Scores by folds that ``az.compare`` pairs by flat position. See :func:`elpd_data`."""

        kind = "loo_kfold"


def low_rank_options() -> dict[str, str | bool]:
    """The options of ``nutpie.sample`` with which tuning finds correlations."""
    if "low_rank_modified_mass_matrix" in inspect.signature(nutpie.sample).parameters:
        return {"low_rank_modified_mass_matrix": True}
    return {"adaptation": "low_rank"}


def step_methods() -> set[type[BlockedStep]]:
    """The registered step methods. On PyMC 5 a package may rebind the list in the root namespace."""
    return {*STEP_METHODS, *vars(pm).get("STEP_METHODS", ())}


def stabilize(graph: FunctionGraph) -> None:
    """Apply, in place, the rewrites that PyMC applies to a log-density before differentiating it."""
    if PYMC_6:
        rewrite_pregrad(graph)
    else:
        rewrite_graph(graph, include=("canonicalize", "stabilize"), exclude=_ENDLESS)


def infer_shape(node: Apply, input_shapes: Sequence[tuple | None]) -> list[tuple | None]:
    """The shapes of a node's outputs, as graphs. Raises where its operation cannot say."""
    arguments = (node, list(input_shapes))
    takes_a_graph = "fgraph" in inspect.signature(node.op.infer_shape).parameters
    return node.op.infer_shape(None, *arguments) if takes_a_graph else node.op.infer_shape(*arguments)


def numba_mode() -> Mode:
    """Return PyTensor's numba mode, without any rewrite that never stops."""
    return get_mode("NUMBA").excluding(*_ENDLESS)


def pushforward(output: Variable, inputs: Sequence[Variable], directions: Sequence[Variable]) -> Variable:
    """The derivative of ``output`` along ``directions``."""
    forward = pytensor.gradient.pushforward if PYMC_6 else pytensor.gradient.Rop
    return forward(output, list(inputs), list(directions), disconnected_outputs="ignore")


def pareto_smooth(log_weights: np.ndarray, efficiency: float) -> tuple[np.ndarray, float]:
    """Pareto-smoothed, normalised log weights and their k. The tail must not be tied.

    ArviZ fits the largest 3 * sqrt(size / efficiency) weights, and at most a fifth of them.
    """
    smoothed, k = _psislw(_psis_sign() * log_weights, efficiency)
    return np.asarray(smoothed), float(k)


def _psislw(values: np.ndarray, efficiency: float) -> tuple[np.ndarray, float]:
    return array_stats.psislw(values, r_eff=efficiency) if ARVIZ_1 else az.psislw(values, efficiency)


@cache
def _psis_sign() -> int:
    """1 if ArviZ's PSIS takes log weights, and -1 if it takes their negatives. It documents neither."""
    smoothed, _ = _psislw(np.linspace(-1, 1, 200), 1.0)
    return 1 if smoothed[-1] > smoothed[0] else -1


def rhat_and_ess(draws: np.ndarray) -> tuple[float, float]:
    """Rank-normalised R-hat and bulk effective sample size of a (chain, draw) array."""
    if len(draws) == 1:  # R-hat needs two chains, so the halves of the one stand in.
        half = draws.shape[1] // 2
        draws = draws[0, : 2 * half].reshape(2, half)
    stats = array_stats if ARVIZ_1 else az
    return float(stats.rhat(draws)), float(stats.ess(draws, method="bulk"))


def container(groups: Mapping[str, xr.Dataset]) -> Container:
    """The installed ArviZ's container for these groups."""
    return xr.DataTree.from_dict(dict(groups)) if ARVIZ_1 else az.InferenceData(**groups)


def group(idata: Container, name: str) -> xr.Dataset | None:
    """One group of an ArviZ container, or None when it is absent."""
    if isinstance(idata, xr.DataTree):
        return idata[name].to_dataset() if name in idata.children else None
    dataset = getattr(idata, name, None)
    return dataset if isinstance(dataset, xr.Dataset) else None


def comparison(frame: pd.DataFrame) -> pd.DataFrame:
    """Rename a comparison with ArviZ 1's columns and signs for the installed ArviZ."""
    if ARVIZ_1:
        return frame
    renamed = frame.rename(columns={"elpd": "elpd_loo", "p": "p_loo"})
    return renamed.assign(elpd_diff=0.0 - frame["elpd_diff"], scale="log")


def stacking_weights(scores: Mapping[str, object]) -> pd.Series:
    """Return ArviZ's stacking weight of each of some results of :func:`elpd_data`. ArviZ 1 rounds them by default."""
    return az.compare(dict(scores), method="stacking", **({"round_to": "none"} if ARVIZ_1 else {}))["weight"]


def elpd_data(
    pointwise: xr.DataArray,
    error: float,
    penalty: float,
    warning: bool,
    folds: int,
    forecast: tuple[int, int] | None,
    pareto_k: xr.DataArray | None = None,
) -> object:
    """Wrap pointwise elpd values in the result class that the installed ``az.compare`` takes.

    With no ``folds`` it is a leave-one-out. A ``forecast`` has a start and a horizon.
    """
    total = float(pointwise.sum(skipna=False))
    shared = {"n_samples": 0, "n_data_points": pointwise.size, "warning": warning}
    if not ARVIZ_1:
        fields = {"elpd_loo": total, "se": error, "p_loo": penalty, **shared, "loo_i": pointwise}
        fields |= {"pareto_k": 0 * pointwise if pareto_k is None else pareto_k, "scale": "log", "good_k": FINITE_MEAN}
        return az.ELPDData(list(fields.values()), index=list(fields))
    fields = {"elpd": total, "se": error, "p": penalty, **shared, "scale": "log", "good_k": None, "elpd_i": pointwise}
    if pareto_k is not None:
        fields |= {"pareto_k": pareto_k, "good_k": FINITE_MEAN}
    if forecast:
        start, horizon = forecast
        return utils.ELPDDataLFO(
            **fields, refits=np.arange(0), n_refits=0, min_observations=start, forecast_horizon=horizon
        )
    if pointwise.ndim > 1:
        # az.compare subtracts plain results as arrays, so a column is broadcast against a flat one, and az.loo may
        # give either. It flattens both if one is a subsample, and a subsample of all the observations is exact.
        whole = {"subsample_size": pointwise.size, "loo_subsample_observations": np.arange(pointwise.size)}
        kind = _KFoldByPosition if folds else utils.ELPDDataLOOSubsample
        scores = kind(**fields, **whole, subsampling_se=0.0, elpd_loo_approx=pointwise)
        if folds:
            scores.n_folds = folds
        return scores
    return utils.ELPDDataLOOKFold(**fields, n_folds=folds) if folds else utils.ELPDDataLOO(**fields)
