"""Describe each held-out prediction beside the value that it tests, and say which scores do not suit its variable."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from pymc_priorcv.core import policy
from pymc_priorcv.model.density.joint import chunks
from pymc_priorcv.numerics import censoring, scoring_rules

from .predictions import Observed, Predictor

#: Censoring depends on a predictor when its test statistic is beyond this, which has a chance of 1 in 1,000.
_DEPENDENT = 3.3


def described(
    predictor: Predictor, draws: np.ndarray, points: np.ndarray, observed: np.ndarray, signs: np.ndarray
) -> pd.DataFrame:
    """Summarise each cell's predictions beside its observed value, as a data frame with a row for each cell.

    ``draws`` is (draws, cells), and ``points`` is a few (points, parameters) of the posterior. The draws and the
    ``observed`` values are in the data's own units, and ``signs`` is -1 where the function to those units decreases.

    ``obstacle`` says why its variable has no score but the elpd, and is otherwise empty.
    """
    cells = predictor.cells
    parts = [
        pd.DataFrame(scoring_rules.describe(draws[:, part], observed[part], policy.PREDICTION_INTERVAL))
        for part in chunks(max(len(cells), 1), len(draws))
    ]
    frame = pd.concat(parts, ignore_index=True).assign(observed=observed, obstacle="", censored=0)
    frame = frame.assign(nominal=False, angle=False, certain=predictor.certain(points))
    frame["zero_or_one"] = np.isin(observed, (0, 1)) & ((draws == 0) | (draws == 1)).all(axis=0)
    for number, rows in cells.groupby("variable").indices.items():
        variable, positions = predictor.variables[number], cells["position"].to_numpy()[rows]
        own = frame.iloc[rows].assign(angle=variable.is_angle)
        own["nominal"] = variable.is_categorical and not own["zero_or_one"].all()
        own["obstacle"] = _obstacle(variable, own, predictor.variables)
        if variable.censoring and (side := variable.censoring.side[positions] * signs[rows]).any():
            predictors = [values[positions] for values in predictor.parameters(variable, points[0])]
            own = _under_censoring(own.assign(censored=side), draws[:, rows], predictors)
        frame.iloc[rows] = own
    return frame


def _obstacle(variable: Observed, cells: pd.DataFrame, variables: Sequence[Observed]) -> str:
    """Say why no score but the elpd suits a variable, or return an empty string if the others do."""
    if cells["nominal"].any():
        return "its values are categories"
    if variable.is_angle:
        return "its values are angles"
    for other in variables:
        if other.censoring and other.censoring.is_whole and other.family is variable.family:
            return f"the censored values stand apart from the others, in {other.name!r}. Write them as one pm.Censored"
    if undrawn := int((cells["mean"].isna() & ~cells["certain"]).sum()):
        return f"{undrawn:,} of its {len(cells):,} predictions could not be drawn"
    return ""


def _under_censoring(cells: pd.DataFrame, draws: np.ndarray, predictors: Sequence[np.ndarray]) -> pd.DataFrame:
    """Return a censored variable's cells with a CRPS that is proper under censoring, or with why there is none.

    A censored value's rank is known on one side only, so ``below`` becomes 0 or ``at_most`` becomes 1.
    """
    side = cells["censored"].to_numpy()
    is_drawn = cells["mean"].notna()
    cells = cells.assign(
        below=cells["below"].mask((side < 0) & is_drawn, 0), at_most=cells["at_most"].mask((side > 0) & is_drawn, 1)
    )
    # Censoring from below is censoring of the negative from above.
    sign, is_censored = np.sign(side.sum()), side != 0
    y = sign * cells["observed"].to_numpy()
    if side.min() < 0 < side.max():
        obstacle = "its values are censored on both sides, at bounds that are given only for the censored ones"
    elif any(abs(censoring.dependence(y, is_censored, own)) > _DEPENDENT for own in predictors):
        obstacle = "its censoring depends on the predictors. Give every row its bound, whether or not it was reached"
    else:
        crps = censoring.WeightedCrps(y, is_censored)
        parts = [crps(sign * draws[:, part], y[part], is_censored[part]) for part in chunks(len(y), len(draws))]
        return cells.assign(crps=np.where(is_drawn, np.concatenate(parts), np.nan))
    return cells.assign(crps=np.nan, obstacle=cells["obstacle"].iloc[0] or obstacle)
