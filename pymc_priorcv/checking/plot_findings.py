"""Each prior's effect on the estimates, beside what a change would gain in prediction."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from pymc_priorcv.core.policy import CLEARLY_WORSE, LARGE_MOVE
from pymc_priorcv.output.canvas import ink, legend, panels
from pymc_priorcv.output.view import plain

from .findings import Finding, Kind

_COLORS = {Kind.CONFLICT: "C3", Kind.CHANGE: "C1", Kind.SENSITIVE: "C4", Kind.UNKNOWN: "0.6", Kind.HARMLESS: "C0"}
#: There is room for this many priors.
_SHOWN = 40
#: The axis of shifts is this much longer than the longest bar, to make room for the quantity's name.
_ROOM_FOR_NAME = 1.35


def plot_findings(findings: Mapping[str, Finding], ax: Any) -> np.ndarray:
    """Plot a row for each prior: a bar for its shift on the left, and a dot for its gain on the right."""
    if not findings:
        raise ValueError("No prior of this model has a scale or a bound, so there is no finding to plot.")
    keys = list(findings)[:_SHOWN]
    shown = [findings[key] for key in keys]
    y = -np.arange(len(shown))
    shift = np.array([finding.least_shift for finding in shown])
    gain = np.array([finding.gain for finding in shown])
    dse = np.array([finding.dse for finding in shown])

    axes = panels(ax, 2, size=(4.6, 1.6 + 0.28 * len(shown)), sharey=True)
    left, right = axes
    for kind in Kind:
        of_kind = np.array([finding.kind is kind for finding in shown])
        if of_kind.any():
            left.barh(y[of_kind], shift[of_kind], height=0.6, color=_COLORS[kind], label=kind.value)
            right.errorbar(gain[of_kind], y[of_kind], xerr=dse[of_kind], fmt="o", color=_COLORS[kind])
    for height, finding in zip(y.tolist(), shown):
        _write_beside(left, _bar_label(finding), finding.least_shift, height)
        if np.isnan(finding.gain):
            _write_beside(right, "not judged", 0, height)

    left.axvline(LARGE_MOVE, color=ink(), linestyle=":", linewidth=1)
    right.axvline(CLEARLY_WORSE, color=ink(), linestyle=":", linewidth=1)
    right.axvline(0, color=ink(), linewidth=0.5, alpha=0.4)
    right.set_yticks(y)
    right.tick_params(labelleft=False)
    left.set_yticks(y, [plain(key) for key in keys], size="small")
    left.set(
        xlim=(0, _ROOM_FOR_NAME * max(LARGE_MOVE, shift.max())), xlabel="shift when halved, doubled or replaced (sd)"
    )
    right.set(ylim=left.get_ylim(), xlabel="gain at the best scale (nats ± 1 standard error)")
    legend(axes)
    return axes


def _bar_label(finding: Finding) -> str:
    """Return the text beside a bar: the quantity that moves most, marked if the shift is only a lower bound."""
    if not finding.quantity:
        return "not known" if np.isnan(finding.shift) else ""
    return f"at least, {finding.quantity}" if np.isnan(finding.shift) else finding.quantity


def _write_beside(ax: Any, text: str, x: float, y: float) -> None:
    ax.annotate(plain(text), (x, y), xytext=(3, 0), textcoords="offset points", va="center", size="small")
