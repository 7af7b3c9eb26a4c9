"""A validation, written up for a paper."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import pandas as pd

from pymc_priorcv.output import words
from pymc_priorcv.output.document import Block, Figure, Heading, Items, table_of
from pymc_priorcv.output.view import View

TITLE = "Cross-validation"
#: So many of the units that are predicted worst are listed.
_WORST = 5


def blocks(
    view: View,
    lines: Sequence[words.Line],
    units: pd.DataFrame,
    scores: pd.DataFrame,
    plot: Callable[[str], Any] | None,
) -> list[Block]:
    """Return a validation's report as document blocks, from the summary's ``lines`` and the two tables.

    ``plot`` draws a kind of plot, and is None if there are no predictions to show.
    """
    method = (
        f"We assessed the model by {words.criterion_in_words(view)}, on {words.tested(view)}, with pymc_priorcv. "
        "The elpd is the sum of the log predictive densities of what was held out, so that higher is better. "
        "A figure after ± is a standard error over data sets."
    )
    result: list[Block] = [Heading(TITLE, 1), method, Items([f"{heading}: {text}" for heading, text in lines])]
    result += [Heading("Scores"), table_of(scores.dropna(axis=1, how="all"))]
    if plot:
        result.append(Figure(partial(plot, "predictions"), "The held-out predictions against the observations."))
        result.append(Figure(partial(plot, "calibration"), "Their calibration."))
    return [*result, Heading("The units that are predicted worst"), table_of(units.sort_values("elpd").head(_WORST))]
