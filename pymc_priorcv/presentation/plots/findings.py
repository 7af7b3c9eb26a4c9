"""Each prior's effect on the estimates, beside what a change would gain in prediction."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ...policy import CLEARLY_WORSE, LARGE_MOVE
from ..findings import Finding, Kind
from ..view import plain
from .canvas import ink, legend, panels

_COLORS = {Kind.CONFLICT: "C3", Kind.CHANGE: "C1", Kind.SENSITIVE: "C4", Kind.UNKNOWN: "0.6", Kind.HARMLESS: "C0"}
#: There is room for this many priors.
_SHOWN = 40


def plot_findings(findings: Mapping[str, Finding], ax: Any) -> np.ndarray:
    keys, found = list(findings)[:_SHOWN], list(findings.values())[:_SHOWN]
    left, right = axes = panels(ax, 2, size=(4.6, 1.6 + 0.28 * len(keys)), sharey=True)
    y, (shift, gain, dse) = -np.arange(len(keys)), np.transpose([(x.least_shift, x.gain, x.dse) for x in found])
    for kind in Kind:
        if (rows := np.array([x.kind is kind for x in found])).any():
            left.barh(y[rows], shift[rows], 0.6, color=_COLORS[kind], label=kind.value)
            right.errorbar(gain[rows], y[rows], xerr=dse[rows], fmt="o", color=_COLORS[kind])
    for height, x in zip(y, found):
        text = "at least, " * bool(np.isnan(x.shift) and x.quantity) + (x.quantity or "not known")
        left.annotate(
            plain(text), (x.least_shift, height), (3, 0), textcoords="offset points", va="center", size="small"
        )
        if np.isnan(x.gain):
            right.annotate("not judged", (0, height), (3, 0), textcoords="offset points", va="center", size="small")
    for panel, limit in ((left, LARGE_MOVE), (right, CLEARLY_WORSE)):
        panel.axvline(limit, color=ink(), linestyle=":", linewidth=1)
    right.axvline(0, color=ink(), linewidth=0.5, alpha=0.4)
    right.set_yticks(y)
    right.tick_params(labelleft=False)
    left.set_yticks(y, [plain(key) for key in keys], size="small")
    left.set(xlim=(0, 1.35 * max(LARGE_MOVE, shift.max())), xlabel="shift when halved or doubled (sd)")
    right.set(ylim=left.get_ylim(), xlabel="gain at the best scale (nats ± 1 dse)")
    legend(axes)
    return axes
