"""The figure of a simulation study: each criterion's curve on each data set."""

from typing import Any

import numpy as np
import xarray as xr

from ...criteria import DIC, FREE_ENERGY, GENERALIZATION, ISCV, WAIC, WAICR
from ..view import plain
from .canvas import ink, legend, panels, scale_x

TITLES = {c.name: c.title for c in (ISCV, WAIC, WAICR, DIC, FREE_ENERGY, GENERALIZATION)}


def plot_study(data: xr.Dataset, reference: int, ax: Any) -> np.ndarray:
    data = data.assign(score=data["score"] - data["score"].isel(candidate=reference))
    data = data.isel(candidate=np.argsort(data["position"].to_numpy(), kind="stable"))
    axes = panels(ax, len(TITLES), size=(4.0, 3.4))
    alpha = float(np.clip(12 / data.sizes["dataset"], 0.05, 0.5))
    improper = data["improper"].to_numpy()
    for panel, (name, title) in zip(axes, TITLES.items()):
        x = scale_x(panel, data.attrs["axis"], data["position"].to_numpy(), data["label"].to_numpy())
        curves = data["score"].sel(criterion=name)
        panel.set_title(title)
        if np.isfinite(curves).any():
            panel.plot(x, curves.T, color="C0", alpha=alpha, linewidth=0.7)
            panel.plot([], [], color="C0", linewidth=0.7, label="one data set")
            mean = curves.mean("dataset").to_numpy()
            panel.plot(x, mean, color="C1", linewidth=2.2, label="mean")
            panel.plot(
                x[np.nanargmin(mean)], np.nanmin(mean), "*", color=ink(), markersize=11, label="minimum of the mean"
            )
            low, high = np.nanquantile(curves, [0.005, 0.99])
            if high > low:
                panel.set_ylim(min(low, np.nanmin(mean)) - 0.08 * (high - low), high + 0.08 * (high - low))
        else:
            panel.text(0.5, 0.5, "undefined at the reference", transform=panel.transAxes, ha="center")
        if improper.any():
            edges = np.r_[x[0], np.repeat((x[1:] + x[:-1]) / 2, 2), x[-1]]
            panel.fill_between(
                edges,
                0,
                1,
                where=np.repeat(improper, 2),
                color="0.5",
                alpha=0.18,
                linewidth=0,
                transform=panel.get_xaxis_transform(),
                label="improper prior",
            )
    name = plain(data.attrs["reference_label"])
    for panel in axes[::3]:
        panel.set_ylabel(f"difference from {name}")
    legend(axes)
    return axes
