"""The verdict: a few plain lines on which prior predicts best, and whether it matters."""

import itertools
from collections.abc import Sequence

import numpy as np

from pymc_priorcv.core.criteria import CRITERIA
from pymc_priorcv.core.errors import counted, listing
from pymc_priorcv.core.grid import number_label
from pymc_priorcv.core.policy import AS_GOOD, CLEARLY_WORSE, MANY_HYPERPARAMETERS
from pymc_priorcv.output import html, remarks
from pymc_priorcv.output.view import View, is_multiple
from pymc_priorcv.output.words import Line, basis, nats, on_nats, stop_line, time_line, without_a_say, worth_reading

from .cautions import cautions
from .estimates import estimate_line

#: A set of candidates is described along this many axes, by this many runs of values along each.
_AXES_NAMED, _RUNS_NAMED = 3, 4
#: In a notebook, the folded table has room for this many candidates.
_LEADING = 10


def verdict(view: View, notes: Sequence[str]) -> list[Line]:
    """Return the printed summary of a sweep or a search, as (heading, text) lines."""
    scored = "a search" if view.tuned else counted(view.count, "candidate")
    has_winner = view.decided and not view.by_elimination

    lines = [("Scored", f"{scored} {basis(view)}"), *stop_line(view), *remarks.lines(view)]
    if has_winner:
        lines.append(("Best", _best(view)))
        lines += _good_and_bad(view)
        lines += _current(view)
        lines += estimate_line(view)
        lines += _other_criteria(view)
    elif view.by_elimination:
        judged = int(view.reliable[view.rows].sum())
        lines.append(("Leading", f"{view.name(view.best)}, but only {judged} of {len(view.rows)} could be judged"))
        lines += _current(view)
    lines += [("Warning", text) for text in cautions(view)]
    lines += time_line(view)
    if has_winner:
        lines.append(("Caution", _caveats(view)))
    lines += on_nats(lines)
    if worth_reading(view, notes):
        lines.append(("Notes", f"{len(notes)} in .notes"))
    return lines


def _with_a_say(view: View) -> list[str]:
    """Return the names of the criteria that the verdict takes into account, the ranking one among them."""
    silent = without_a_say(view)
    return [name for name in view.criteria if CRITERIA[name] not in silent]


def _best(view: View) -> str:
    """Name the winner, and say how many others lie within two numerical errors of it."""
    others = view.rows[view.rows != view.best]
    ties = int((view.reliable[others] & (np.abs(view.gap[others]) < 2 * view.mcse[others])).sum())
    if not ties:
        return view.name(view.best)
    error = "the error of integration" if view.integrated else "Monte Carlo error"
    return f"{view.name(view.best)} ({error} cannot tell it from {counted(ties, 'other')})"


def is_clearly_worse(gap: np.ndarray | float, dse: np.ndarray | float) -> np.ndarray:
    """Whether a loss of ``gap`` nats is large both in itself and beside its standard error, which may be NaN."""
    return gap > np.fmax(CLEARLY_WORSE, 2 * dse)


def _good_and_bad(view: View) -> list[Line]:
    """Return the lines "As good" and "Avoid": the candidates that predict as well as the best, and clearly worse."""
    if len(view.rows) > 1 and view.as_good[view.rows].all() and not view.tuned:
        text = f"every candidate, to within {AS_GOOD} nats: within this grid, the prior does not matter for prediction"
        return [("As good", text), ("Avoid", "none")]
    bad = view.reliable & is_clearly_worse(view.gap, view.dse)
    if bad[view.rows].any():
        avoid = f"{_describe(view, bad)} (worse by over {CLEARLY_WORSE:g} nats and 2 standard errors)"
    else:
        avoid = "none is clearly worse"
    return [("As good", f"{_describe(view, view.as_good)} (within {AS_GOOD} nats)"), ("Avoid", avoid)]


def _describe(view: View, chosen: np.ndarray) -> str:
    """Describe the candidates of a (rows,) mask in words, by their values along each axis through the best."""
    parts = []
    for axis, name in enumerate(view.axes):
        if runs := _runs(view, axis, chosen):
            parts.append(f"{name} = {listing(runs, _RUNS_NAMED)}")
    if len(parts) > _AXES_NAMED:
        parts = [*parts[:_AXES_NAMED], "…"]
    along_axes = "; ".join(parts)

    if len(view.axes) == 1:
        return along_axes
    if view.tuned:
        return f"one at a time, {along_axes}"
    share = f"{int(chosen[view.rows].sum())} of {len(view.rows)} candidates"
    return f"{share}; one key at a time, {along_axes}" if parts else share


def _runs(view: View, axis: int, chosen: np.ndarray) -> list[str]:
    """The chosen values along an axis. Neighbouring numbers are joined, as in "0.1 to 3"."""
    line, labels = view.line(axis), view.labels[:, axis]
    if not view.ordered(axis):
        return [labels[row] for row in line if chosen[row]]
    texts = []
    for is_chosen, run in itertools.groupby(line, lambda row: chosen[row]):
        if is_chosen:
            first, *rest = run
            texts.append(f"{labels[first]} to {labels[rest[-1]]}" if rest else labels[first])
    return texts


def _current(view: View) -> list[Line]:
    if view.current is None:
        return []
    return [("Current", _advice_on_current(view, view.current))]


def _advice_on_current(view: View, row: int) -> str:
    """Say how the current prior compares with the best, and whether to keep or change it."""
    if not view.reliable[row]:
        return f"could not be compared: {view.problems[row] or 'it has no score'}"

    name = "your prior"
    if len(view.axes) == 1 and np.isfinite(view.positions[row, 0]) and not is_multiple(view.labels[0, 0]):
        name = f"{view.axes[0]} = {number_label(view.positions[row, 0])}"
    if view.priors[row] == view.priors[view.best]:
        return f"{name} is the one that leads" if view.by_elimination else f"{name} is the best: keep it"

    gap, dse = view.gap[row], view.dse[row]
    comparison = f"{name} is {nats(abs(gap))} nats {'worse' if gap > 0 else 'better'}"
    if np.isfinite(dse):
        comparison += f" (± {nats(dse)})"
    if view.by_elimination:
        return f"{comparison} than the one that leads"
    if gap <= AS_GOOD:
        return f"{comparison}: keep it"
    if view.tuned >= MANY_HYPERPARAMETERS:
        return f"{comparison}, but only on the data that did the tuning"
    if is_clearly_worse(gap, dse):
        return f"{comparison}: change it"
    return f"{comparison}: a change may help, but the evidence is weak"


def _other_criteria(view: View) -> list[Line]:
    """Return a line on which other criteria agree with the choice, which prefer another, and which cannot tell."""
    agreeing, undecided = [], []
    preferring: dict[int, list[str]] = {}
    for name in _with_a_say(view):
        gaps = view.gaps(name)[: view.count]
        # Without smoothing, iscv is loo, and its agreement says nothing.
        if np.array_equal(view.totals(name), view.totals(view.criterion), equal_nan=True):
            continue
        if not np.isfinite(gaps[view.best]):
            continue
        its_best = int(np.nanargmin(gaps))
        rejects_ours = gaps[view.best] > AS_GOOD
        we_reject_its = view.reliable[its_best] and view.gap[its_best] > AS_GOOD
        if rejects_ours or we_reject_its:
            preferring.setdefault(its_best, []).append(name)
        elif _can_agree(view, name, gaps):
            agreeing.append(name)
        else:
            unjudged = int(np.isnan(gaps[view.rows]).sum())
            undecided.append(f"{name} cannot tell, being unreliable for {unjudged} of {len(view.rows)}")

    parts = []
    if agreeing:
        verb = "agree" if len(agreeing) > 1 else "agrees"
        parts.append(f"{', '.join(agreeing)} {verb} to within {AS_GOOD} nats")
    for row, names in preferring.items():
        verbs = "disagree with that, and prefer" if len(names) > 1 else "disagrees, and prefers"
        parts.append(f"{', '.join(names)} {verbs} {view.name(row, most=2)}")
    parts += undecided
    return [("Criteria", "; ".join(parts))] if parts else []


def _can_agree(view: View, criterion: str, gaps: np.ndarray) -> bool:
    """Whether a column judged at least half of the rivals, and prefers none of those that it could not judge."""
    totals = view.totals(criterion)
    if (totals[view.rows] < totals[view.best] - AS_GOOD).any():
        return False
    rivals = view.rows[view.reliable[view.rows] & (view.rows != view.best)]
    return bool(np.isfinite(gaps[rivals]).sum() >= len(rivals) / 2)


def _caveats(view: View) -> str:
    """Say that the winner's score is optimistic, and name any criteria that do not aim at prediction."""
    text = "the winner's score is optimistic, since these data chose it"
    not_predictive = [name for name in _with_a_say(view) if not CRITERIA[name].predictive]
    if not_predictive:
        verb = "do" if len(not_predictive) > 1 else "does"
        text += f"; {' and '.join(not_predictive)} {verb} not aim at prediction"
    return text


def as_html(view: View, lines: list[tuple[str, str]], notes: Sequence[str]) -> str:
    """Return a sweep's HTML for notebooks: the verdict's lines, a table of the leading candidates, and the notes."""
    table = [["candidate", "elpd_diff", "dse", "mcse", "reliable"]]
    for row in view.ranked[:_LEADING]:
        numbers = [f"{x:.3f}" for x in (0.0 - view.gap[row], view.dse[row], view.mcse[row])]
        table.append([view.name(row), *numbers, "yes" if view.reliable[row] else "no"])
    return html.page(lines, "Leading candidates", table, notes)
