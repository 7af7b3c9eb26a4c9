"""Doubts about the winner that only the whole grid shows. Each becomes a warning, and a line of the verdict."""

import numpy as np

from pymc_priorcv.core.errors import counted, listing
from pymc_priorcv.core.grid import number_label
from pymc_priorcv.core.policy import AS_GOOD, MANY_HYPERPARAMETERS
from pymc_priorcv.output.view import View, is_geometric, is_multiple

#: A message names this many axes, and counts the rest.
_AXES_NAMED = 3
#: The factor by which to extend a positive range that ends too soon.
_EXTENSION = 10
#: Keeps a value that is exactly a factor of ten from the best inside that neighbourhood, whatever the rounding.
_ROUNDING = 1e-9


def cautions(view: View) -> list[str]:
    """Return a short warning for each doubt about the winner, such as its lying at the edge of the grid."""
    if not view.decided:
        problems = [problem for problem in view.problems[[view.best, *view.rows]] if problem]
        reason = problems[0] if problems else "no score is finite"
        return [f"No candidate is reliable, so none is chosen: {reason}."]

    found = [] if view.by_elimination else _at_edge(view)
    if view.data.attrs.get("limited"):
        found.append(
            f"The search stopped where {view.criterion} ceases to be reliable, and a stronger prior may be "
            "better. Use criterion='loo' to look further."
        )
    elif not view.tuned:
        found += _beside_unreliable(view)
    if view.by_elimination:
        found.append(_no_winner(view))
    if view.tuned >= MANY_HYPERPARAMETERS:
        found.append(
            f"Tuning {view.tuned} hyperparameters overfits: the apparent gain can be a loss on new data. "
            "Check with holdout=, or share one value or a hyperprior."
        )
    return found


def _beside_unreliable(view: View) -> list[str]:
    """Return a warning if the best candidate is next to an unreliable one along an ordered axis."""
    names = [
        name for axis, name in enumerate(view.axes) if view.ordered(axis) and len(view.unreliable_neighbours(axis))
    ]
    if not names:
        return []
    if "stopped" in view.data.attrs:
        fix = "Allow more time"
    elif view.kind.asymptotic:
        fix = "Use criterion='loo' there"
    elif view.integrated:
        fix = "See diagnostics"
    else:
        fix = "See diagnostics, or raise draws"
    return [
        f"The best value of {listing(names, _AXES_NAMED)} is next to an unreliable one, which may be better. {fix}."
    ]


def _no_winner(view: View) -> str:
    """Return the warning that unreliable candidates leave the winner open, with advice on what to do."""
    unjudged = view.unreliable_rows
    reason = f"{len(unjudged)} of {counted(len(view.rows), 'candidate')} could not be judged"
    if "stopped" in view.data.attrs:
        fix = "Allow more time"
    elif view.kind.asymptotic:
        fix = "Use criterion='loo', which holds for strong priors too"
    else:
        better = int((view.gap[unjudged] < 0).sum())
        if better:
            reason += f", and {better} of them scored better"
        never_sampled = view.integrated and not view.data.attrs["fits"]
        remedy = "method='reweight'" if never_sampled else "more draws or max_refits, or method='refit',"
        fix = f"Mend the problem that diagnostics gives for each: {remedy} may do"
    return f"No winner is named: {reason}. best is only the best of the rest. {fix}."


def _at_edge(view: View) -> list[str]:
    """Return advice to extend the grid, if the best is at its edge and the loss still falls there.

    For a search that ends at a bound where the loss is flat, say that instead.
    """
    falling, flat = [], []
    for axis, name in enumerate(view.axes):
        grid = np.unique(view.positions[: view.count, axis])
        best = view.positions[view.best, axis]
        if not view.ordered(axis) or len(grid) < 2 or best not in (grid[0], grid[-1]):
            continue
        upwards = best == grid[-1]
        unit = "×" if is_multiple(view.labels[view.best, axis]) else ""
        beyond = f"{name} {'above' if upwards else 'below'} {number_label(best)}{unit}"
        if _is_flat(view, axis, grid):
            flat.append(beyond)
        else:
            falling.append(f"{beyond} (say to {number_label(_further_end(grid, upwards))}{unit})")

    if falling:
        where = "optimum runs off to a bound" if view.tuned else "best value is at the edge of the grid"
        return [f"The {where}. If the domain allows, extend {listing(falling, _AXES_NAMED)}."]
    if flat and view.tuned:
        directions = listing(flat, _AXES_NAMED)
        return [f"The optimum runs off to a bound, where the curve is flat: nothing suggests a gain with {directions}."]
    return []


def _is_flat(view: View, axis: int, grid: np.ndarray) -> bool:
    """Whether every candidate near the best along an axis is as good as it.

    Near is within a factor of ten on a positive axis, and otherwise within half of the axis. The nearest
    candidate counts however far it is.
    """
    line = view.line(axis)
    others = line[(line != view.best) & view.reliable[line]]
    if not len(others):
        return bool((view.gap[view.rows] <= AS_GOOD).all())
    positions, best = view.positions[others, axis], view.positions[view.best, axis]
    if grid[0] > 0:
        distance = np.abs(np.log10(positions / best))
    else:
        half_axis = np.ptp(grid) / 2
        distance = np.abs(positions - best) / half_axis
    near = others[distance <= max(1 + _ROUNDING, distance.min())]
    return bool((view.gap[near] <= AS_GOOD).all())


def _further_end(grid: np.ndarray, upwards: bool) -> float:
    """Suggest a new end for sorted values: a factor further on a log scale, or else as far again as they span."""
    positive = grid[0] > 0
    if not upwards:
        # Positive values stay positive, however they are spaced.
        return grid[0] / _EXTENSION if positive else grid[0] - np.ptp(grid)
    if positive and (len(grid) < 3 or is_geometric(grid)):
        return grid[-1] * _EXTENSION
    return grid[-1] + np.ptp(grid)
