"""The printed summary of a validation."""

from collections import Counter

import numpy as np
import pandas as pd
import xarray as xr

from pymc_priorcv.core import policy
from pymc_priorcv.core.errors import counted, listing
from pymc_priorcv.core.grid import number_label
from pymc_priorcv.output import remarks, words
from pymc_priorcv.output.view import View
from pymc_priorcv.output.words import Line

from .tables import by_interest, influence, table

#: The summary has a line for so many variables.
_VARIABLES = 4


def _largest_move(data: xr.Dataset) -> str:
    """Say which unit's removal moves the leading quantity most, and by how many sds."""
    moves = influence(data)
    own = moves[moves["quantity"] == by_interest(data)[0]]
    if own["shift"].isna().all():
        return "not known, since the posterior could not be computed precisely enough"
    most = own.loc[own["shift"].abs().idxmax()]
    text = f"{most['quantity']} moves most without {most['unit']!r}, by {most['shift']:+.2f} sd"
    if len(unknown := own["unit"][own["shift"].isna()]):
        text += f". Some of its moves are not known, without {listing(unknown)}"
    return text


def lines(
    view: View, scored: pd.DataFrame | None, ahead: pd.DataFrame | None, moves: xr.Dataset | None, doubts: list[str]
) -> list[Line]:
    """Return a validation's printed summary as (heading, text) lines, with scores and influence if they are given."""
    frame, fits = table(view), int(view.data.attrs["fits"])
    counts = Counter(frame["how"]).most_common()
    ways = ", ".join(f"{how} for {count:,}" for how, count in counts) if len(counts) > 1 else counts[0][0]
    effort = counted(fits, "new fit") if fits else "no new fit"
    result = [("Held out", f"{words.tested(view)}, with {effort} ({ways})")]
    result += [*words.stop_line(view), *remarks.lines(view)]
    total = f"{frame['elpd'].sum(skipna=False):.1f} ± {view.total_error(frame['elpd'].to_numpy()[None])[0]:.1f}"
    if frame["reliable"].all():
        result.append(("elpd", f"{total} (numerical error {view.data.attrs['level_mcse']:.2f})"))
    elif frame["elpd"].notna().all():
        result.append(("elpd", f"{total}, which cannot be trusted and is probably too high"))
    if scored is None:
        result.append(("Scores", "not computed yet. .scores does that"))
    else:
        result += [("Scores", _scores_in_words(name, row)) for name, row in scored.head(_VARIABLES).iterrows()]
    if ahead is not None:
        result += [("Ahead", text) for name, own in ahead.groupby("variable") if (text := _by_horizon(name, own))]
    if moves is not None and moves.sizes["quantity"]:
        result.append(("Influence", _largest_move(moves)))
    result += [("Warning", doubt) for doubt in doubts if doubt != view.data.attrs.get("stopped")]
    return result + words.time_line(view)


def _by_horizon(name: object, rows: pd.DataFrame) -> str:
    """Give a variable's CRPS at its nearest and furthest horizon, or return "" if it has only one."""
    crps = rows["crps"].droplevel("variable").dropna()
    if len(crps) < 2:
        return ""
    first, last = (f"{number_label(crps[steps])} at {counted(steps, 'step')}" for steps in crps.index[[0, -1]])
    return f"{name}: CRPS {first}, and {last}. .horizons has the rest"


def _scores_in_words(name: object, row: pd.Series) -> str:
    """Format one variable's row of the table of scores as a line of text."""
    if not row["reliable"]:
        return f"{name}: they cannot be trusted"
    names = {"brier": "Brier"} if np.isfinite(row["brier"]) else {"rmse": "RMSE", "mae": "MAE", "crps": "CRPS"}
    parts = [
        f"{label} {number_label(row[score])} ± {number_label(row[f'{score}_se'], 2)}"
        for score, label in names.items()
        if np.isfinite(row[score])
    ]
    if np.isfinite(row["coverage"]) and np.isnan(row["brier"]):
        parts.append(f"{policy.PREDICTION_INTERVAL:.0%} intervals cover {row['coverage']:.0%}")
    if not parts:
        return f"{name}: {row['note']}"
    return f"{name}: {', '.join(parts)}" + (f" ({row['note']})" if row["note"] else "")
