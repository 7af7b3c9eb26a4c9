"""The verdict: a few plain lines on which prior predicts best, and whether it matters."""

import itertools
from collections.abc import Sequence

import numpy as np

from ..criteria import CRITERIA, DIC, WAICR, Scale
from ..errors import counted, listing
from ..grid import number_label
from ..policy import AS_GOOD, CLEARLY_WORSE, MANY_HYPERPARAMETERS
from . import estimates
from .view import View, is_geometric


def tested(view: View) -> str:
    """What the criterion was computed on."""
    attrs = view.data.attrs
    if view.kind.scale is Scale.FOLDS:
        return _tests(view)
    if view.kind.scale is Scale.TEST_POINTS and attrs.get("tested"):
        return counted(int(attrs["tested"]), "test point")
    return "one term of the likelihood" if attrs["units"] == 1 else counted(int(attrs["units"]), attrs["unit_noun"])


def basis(view: View) -> str:
    """The criterion, what it was computed on, and with what effort."""
    fits = int(view.data.attrs["fits"])
    effort = counted(fits, "fit") if view.data.attrs["method"] != "asymptotic" else "no sampling"
    if view.integrated:
        effort = f"integration and {effort if fits else 'no sampling'}"
    return f"by {view.criterion} on {tested(view)}, with {effort}"


def _unasked(view: View) -> tuple[str, ...]:
    """The columns that are in every table, and never change the advice."""
    return tuple(
        c.name for c in (DIC, WAICR) if c.name not in [view.criterion, *view.data.attrs.get("asked", "").split()]
    )


def worth_reading(view: View, notes: Sequence[str]) -> list[str]:
    return [note for note in notes if not note.startswith(tuple(CRITERIA[name].note("") for name in _unasked(view)))]


def verdict(view: View, notes: Sequence[str]) -> list[tuple[str, str]]:
    """Headings with their text."""
    lines = [("Scored", f"{'a search' if view.tuned else counted(view.count, 'candidate')} {basis(view)}")]
    if view.by_elimination:
        judged = f"{int(view.reliable[view.rows].sum())} of {len(view.rows)}"
        lines += [("Leading", f"{view.name(view.best)}, but only {judged} could be judged"), *_current(view)]
    elif view.decided:
        lines += [("Best", view.name(view.best) + _resolution(view)), *_ranges(view), *_current(view)]
        lines += [*estimates.line(view), *_criteria(view)]
    lines += [("Warning", text) for text in cautions(view)]
    lines += time_line(view)
    if view.decided and not view.by_elimination:
        caveat = "the winner's score is optimistic, since these data chose it"
        if aimless := [name for name in view.criteria if not CRITERIA[name].predictive and name not in _unasked(view)]:
            caveat += f"; {' and '.join(aimless)} {'do' if len(aimless) > 1 else 'does'} not aim at prediction"
        lines.append(("Mind", caveat))
    if worth_reading(view, notes):
        lines.append(("Notes", f"{len(notes)} in .notes"))
    return lines


def time_line(view: View) -> list[tuple[str, str]]:
    advice = f"so {view.criterion} measures interpolation. To score forecasts, pass cv=pcv.future(start)"
    return [("Time", f"{sign}, {advice}")] if (sign := view.data.attrs.get("ordered")) else []


def _tests(view: View) -> str:
    attrs, count = view.data.attrs, int(view.data["nats_per_score"].sel(criterion=view.criterion))
    if not attrs["horizon"]:
        return f"{counted(count, 'test')} in {counted(int(attrs['folds']), 'fold')}"
    ahead = f"{'up to ' * int(attrs['horizon'] > 1)}{counted(int(attrs['horizon']), 'step')} ahead"
    return f"{counted(count, 'forecast')} {ahead} from {counted(int(attrs['folds']), 'origin')}"


def as_text(lines: list[tuple[str, str]]) -> str:
    return "\n".join(f"{heading + ':':<9} {text}" for heading, text in lines)


def cautions(view: View) -> list[str]:
    """Doubts about the winner that only the whole grid shows."""
    if not view.decided:
        problems = [p for p in view.data["problem"].to_numpy()[[view.best, *view.rows]] if p]
        return [f"No candidate is reliable, so none is chosen: {problems[0] if problems else 'no score is finite'}."]
    found = [] if view.by_elimination else _edges(view)
    beside = [name for axis, name in enumerate(view.axes) if view.ordered(axis) and len(view.beside[name])]
    if view.data.attrs.get("limited"):
        found.append(
            f"The search stopped where {view.criterion} ceases to be reliable, and a stronger prior may be "
            "better. Use criterion='loo' to look further."
        )
    elif beside and not view.tuned:
        fix = "See diagnostics" + ", or raise draws" * (not view.integrated)
        fix = "Use criterion='loo' there" if view.kind.asymptotic else fix
        found.append(
            f"The best value of {listing(beside, 3)} is next to an unreliable one, which may be better. {fix}."
        )
    if view.by_elimination:
        found.append(_unjudged(view))
    if view.tuned >= MANY_HYPERPARAMETERS:
        found.append(
            f"Tuning {view.tuned} hyperparameters overfits: the apparent gain can be a loss on new data. "
            "Check with holdout=, or share one value or a hyperprior."
        )
    return found


def _unjudged(view: View) -> str:
    doubted = view.rows[~view.reliable[view.rows]]
    if view.kind.asymptotic:
        better, fix = "", "Use criterion='loo', which holds for strong priors too"
    else:
        count = int((view.gap[doubted] < 0).sum())
        better = f", and {count} of them scored better" if count else ""
        remedy = "method='reweight'" if view.integrated else "more draws or max_refits, or method='refit',"
        fix = f"Mend the problem that diagnostics gives for each: {remedy} may do"
    return (
        f"No winner is named: {len(doubted)} of {counted(len(view.rows), 'candidate')} could not be judged{better}. "
        f"best is only the best of the rest. {fix}."
    )


def _edges(view: View) -> list[str]:
    """Advice to extend the grid, where the best is at its edge and the curve still falls there."""
    moves: list[str] = []
    flat: list[str] = []
    for axis, name in enumerate(view.axes):
        grid, here = np.unique(view.positions[: view.count, axis]), view.positions[view.best, axis]
        if view.ordered(axis) and len(grid) > 1 and here in (grid[0], grid[-1]):
            move = f"{name} {_further(view, axis, grid, here == grid[-1])}"
            (flat if _is_flat(view, axis, grid) else moves).append(move)
    if moves:
        where = "optimum runs off to a bound" if view.tuned else "best value is at the edge of the grid"
        return [f"The {where}. If the domain allows, extend {listing(moves, 3)}."]
    if flat and view.tuned:
        beyond = listing((move.rpartition(" (say")[0] for move in flat), 3)
        return [f"The optimum runs off to a bound, where the curve is flat: nothing suggests a gain with {beyond}."]
    return []


def _is_flat(view: View, axis: int, grid: np.ndarray) -> bool:
    """Whether all is as good as the best within a factor of ten of it, or else in its half of the axis."""
    line = view.line(axis)
    others, here = line[(line != view.best) & view.reliable[line]], view.positions[view.best, axis]
    if not len(others):
        return bool((view.gap[view.rows] <= AS_GOOD).all())
    positions = view.positions[others, axis]
    distance = np.abs(np.log10(positions / here)) if grid[0] > 0 else 2 * np.abs(positions - here) / np.ptp(grid)
    return bool((view.gap[others[distance <= max(1 + 1e-9, distance.min())]] <= AS_GOOD).all())


def _further(view: View, axis: int, grid: np.ndarray, upwards: bool) -> str:
    end = grid[-1] if upwards else grid[0]
    if grid[0] > 0 and (not upwards or len(grid) < 3 or is_geometric(grid)):
        target = end * (10 if upwards else 0.1)
    else:
        target = end + np.ptp(grid) * (1 if upwards else -1)
    suffix = "×" if view.labels[view.best, axis].endswith("×") else ""
    return f"{'above' if upwards else 'below'} {number_label(end)}{suffix} (say to {number_label(target)}{suffix})"


def _resolution(view: View) -> str:
    rows = view.rows[view.rows != view.best]
    close = rows[view.reliable[rows] & (np.abs(view.gap[rows]) < 2 * view.mcse[rows])]
    error = "the error of integration" if view.integrated else "Monte Carlo error"
    return f" ({error} cannot tell it from {counted(len(close), 'other')})" if len(close) else ""


def _ranges(view: View) -> list[tuple[str, str]]:
    good = view.reliable & (view.gap <= AS_GOOD)
    bad = view.reliable & (view.gap > np.fmax(CLEARLY_WORSE, 2 * view.dse))
    if len(view.rows) > 1 and good[view.rows].all() and not view.tuned:
        return [
            ("As good", f"every candidate, to within {AS_GOOD} nats: here the prior does not matter for prediction"),
            ("Avoid", "none"),
        ]
    avoid = f"{_describe(view, bad)} (worse by over {CLEARLY_WORSE:g} nats and 2 standard errors)"
    return [
        ("As good", f"{_describe(view, good)} (within {AS_GOOD} nats)"),
        ("Avoid", avoid if bad[view.rows].any() else "none is clearly worse"),
    ]


def _describe(view: View, chosen: np.ndarray) -> str:
    """A set of candidates, as runs along each axis through the best."""
    parts = []
    for axis, name in enumerate(view.axes):
        line, labels = view.line(axis), view.labels[:, axis]
        if view.ordered(axis):
            runs = [list(run) for inside, run in itertools.groupby(line, chosen.__getitem__) if inside]
            texts = [labels[run[0]] + (f" to {labels[run[-1]]}" if len(run) > 1 else "") for run in runs]
        else:
            texts = [labels[row] for row in line if chosen[row]]
        if texts:
            parts.append(f"{name} = {listing(texts, 4)}")
    if len(view.axes) == 1:
        return parts[0] if parts else ""
    if view.tuned:
        return f"one at a time, {'; '.join(parts[:3])}{'; …' * (len(parts) > 3)}"
    share = f"{int(chosen[view.rows].sum())} of {len(view.rows)} candidates"
    return share + (f"; one key at a time, {'; '.join(parts[:3])}{'; …' * (len(parts) > 3)}" if parts else "")


def _current(view: View) -> list[tuple[str, str]]:
    row = view.current
    if row is None:
        return []
    if not view.reliable[row]:
        return [("Current", f"could not be compared: {view.data['problem'].to_numpy()[row] or 'it has no score'}")]
    known = len(view.axes) == 1 and np.isfinite(view.positions[row, 0]) and not view.labels[0, 0].endswith("×")
    name = f"{view.axes[0]} = {number_label(view.positions[row, 0])}" if known else "your prior"
    gap, error = view.gap[row], view.dse[row]
    size = f"{nats(abs(gap))} nats {'worse' if gap > 0 else 'better'}" + (
        f" (± {nats(error)})" if np.isfinite(error) else ""
    )
    leads = view.data["prior"][row] == view.data["prior"][view.best]
    if view.by_elimination:
        return [("Current", f"{name} is the one that leads" if leads else f"{name} is {size} than the one that leads")]
    if leads:
        return [("Current", f"{name} is the best: keep it")]
    if gap <= AS_GOOD:
        return [("Current", f"{name} is {size}: keep it")]
    if view.tuned >= MANY_HYPERPARAMETERS:
        return [("Current", f"{name} is {size}, but only on the data that did the tuning")]
    if gap > np.fmax(CLEARLY_WORSE, 2 * error):
        return [("Current", f"{name} is {size}: change it")]
    return [("Current", f"{name} is {size}: a change may help, but the evidence is weak")]


def nats(value: float) -> str:
    return f"{value:.1f}" if value >= 0.995 else number_label(value, 2)


def _criteria(view: View) -> list[tuple[str, str]]:
    agree, differ = [], []
    others: dict[int, list[str]] = {}
    for name in view.criteria:
        gaps = view.gaps(name)[: view.count]
        if name not in (view.criterion, *_unasked(view)) and np.isfinite(gaps[view.best]):
            pick = int(np.nanargmin(gaps))
            if gaps[view.best] > AS_GOOD or (view.reliable[pick] and view.gap[pick] > AS_GOOD):
                others.setdefault(pick, []).append(name)
            elif _can_agree(view, name, gaps):
                agree.append(name)
            else:
                doubted = int(np.isnan(gaps[view.rows]).sum())
                differ.append(f"{name} cannot tell, being unreliable for {doubted} of {len(view.rows)}")
    parts = [f"{', '.join(agree)} {'agree' if len(agree) > 1 else 'agrees'} to within {AS_GOOD} nats"] * bool(agree)
    for pick, names in others.items():
        verbs = "disagree, and prefer" if len(names) > 1 else "disagrees, and prefers"
        parts.append(f"{', '.join(names)} {verbs} {view.name(pick, 2)}")
    return [("Criteria", "; ".join(parts + differ))] if parts or differ else []


def _can_agree(view: View, criterion: str, gaps: np.ndarray) -> bool:
    """Whether a column judged most of the rivals, and prefers none of those that it could not judge."""
    rivals = view.rows[view.reliable[view.rows] & (view.rows != view.best)]
    column = view.data.sel(criterion=criterion)
    totals = (column["score"] * column["nats_per_score"]).to_numpy()
    outscored = (totals[view.rows] < totals[view.best] - AS_GOOD).any()
    return not outscored and 2 * np.isfinite(gaps[rivals]).sum() >= len(rivals)
