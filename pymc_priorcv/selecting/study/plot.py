"""The figure of a simulation study: each criterion's curve on each data set."""

from typing import Any

import numpy as np
import xarray as xr

from pymc_priorcv.core.criteria import (
    CRITERIA,
    DIC,
    FREE_ENERGY,
    GENERALIZATION,
    ISCV,
    LOO,
    WAIC,
    WAICR,
    WAICRS,
    Criterion,
)
from pymc_priorcv.output.canvas import ink, legend, panels, scale_x
from pymc_priorcv.output.view import plain

#: The six panels that every study has, in their order.
_FIRST_PANELS = (ISCV, WAIC, WAICR, DIC, FREE_ENERGY, GENERALIZATION)
#: These are variants of ISCV and WAICR, and get no panels of their own. Any other criterion follows the six.
_VARIANTS = (LOO, WAICRS)
_COLUMNS = 3
#: The y axis spans these quantiles of the curves, so that a few wild data sets do not flatten the rest.
_QUANTILES_SHOWN = (0.005, 0.99)


def plot_study(data: xr.Dataset, reference: int, ax: Any) -> np.ndarray:
    """Plot a panel for each criterion, with each data set's curve of differences from the ``reference`` candidate."""
    data = data.assign(score=data["score"] - data["score"].isel(candidate=reference))
    data = data.isel(candidate=np.argsort(data["position"].to_numpy(), kind="stable"))
    improper = data["improper"].to_numpy()
    criteria = _criteria_shown(data)

    axes = panels(ax, len(criteria), _COLUMNS, size=(4.0, 3.4))
    for panel, criterion in zip(axes, criteria):
        x = scale_x(panel, data.attrs["axis"], data["position"].to_numpy(), data["label"].to_numpy())
        curves = data["score"].sel(criterion=criterion.name)
        panel.set_title(criterion.title)
        if np.isfinite(curves).any():
            _curves(panel, x, curves)
        else:
            panel.text(0.5, 0.5, "undefined at the reference", transform=panel.transAxes, ha="center")
        if improper.any():
            _shade_improper(panel, x, improper)
    for panel in axes[::_COLUMNS]:
        panel.set_ylabel(f"difference from {plain(data.attrs['reference_label'])}")
    legend(axes)
    return axes


def _criteria_shown(data: xr.Dataset) -> list[Criterion]:
    scored = [CRITERIA[name] for name in data["criterion"].to_numpy()]
    others = [criterion for criterion in scored if criterion not in _FIRST_PANELS + _VARIANTS]
    return [*_FIRST_PANELS, *others]


def _curves(panel: Any, x: np.ndarray, curves: xr.DataArray) -> None:
    """Draw a line for each row of (dataset, candidate) curves, fainter the more there are, and their mean."""
    alpha = float(np.clip(12 / curves.sizes["dataset"], 0.05, 0.5))
    panel.plot(x, curves.T, color="C0", alpha=alpha, linewidth=0.7)
    panel.plot([], [], color="C0", linewidth=0.7, label="one data set")
    mean = curves.mean("dataset").to_numpy()
    least = np.nanargmin(mean)
    panel.plot(x, mean, color="C1", linewidth=2.2, label="mean")
    panel.plot(x[least], mean[least], "*", color=ink(), markersize=11, label="minimum of the mean")
    low, high = np.nanquantile(curves, _QUANTILES_SHOWN)
    if high > low:
        margin = 0.08 * (high - low)
        panel.set_ylim(min(low, mean[least]) - margin, high + margin)


def _shade_improper(panel: Any, x: np.ndarray, improper: np.ndarray) -> None:
    """Shade each improper candidate's stretch of the axis, which reaches halfway to its neighbours."""
    midpoints = (x[1:] + x[:-1]) / 2
    left_and_right_ends = np.concatenate([x[:1], np.repeat(midpoints, 2), x[-1:]])
    panel.fill_between(
        left_and_right_ends,
        0,
        1,
        where=np.repeat(improper, 2),
        transform=panel.get_xaxis_transform(),
        color="0.5",
        alpha=0.18,
        linewidth=0,
        label="improper prior",
    )
