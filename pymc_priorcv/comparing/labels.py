"""Read the labels by which a comparison is broken down."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from pymc_priorcv.validating.result import Validation

from .pairing import plain_labels


def labels_of_units(validation: Validation, labels: Any) -> np.ndarray:
    """Return the user's label of each unit, from labels of the observations, or from a mapping of the units' names."""
    design, units = validation._part("design"), validation._view.data["unit"].values
    unit_of = design["unit_number"].values
    has_groups = len(units) < np.count_nonzero(unit_of >= 0)
    if isinstance(labels, Mapping | pd.Series):
        # Row numbers are no names, and a Series is then taken in its order, as groups takes it.
        by_position = isinstance(labels, pd.Series) and not has_groups
        labels = pd.Series(labels)
        if (of_units := _matched(labels, units, by_position)) is not None:
            return _complete(of_units, len(unit_of))
        if (of_observations := _matched(labels, design["label"].values, by_position=True)) is not None:
            return _of_units(pd.Series(of_observations), unit_of, units)
    flat = pd.Series(np.ravel(np.asarray(_looked_up(validation, labels))))
    if len(flat) == design.attrs["rows"]:
        flat = flat.iloc[design["row"].values]
    if len(flat) == len(unit_of):
        return _of_units(flat, unit_of, units)
    if len(flat) == len(units) and has_groups:
        raise ValueError(
            "A list with a label for each group does not say which group is which. Give a dict from the groups' names, "
            f"such as {{{str(units[0])!r}: ...}}, or a label for each observation."
        )
    return _complete(flat.to_numpy() if len(flat) == len(units) else np.array([None]), len(unit_of))


def _matched(labels: pd.Series, names: np.ndarray, by_position: bool) -> np.ndarray | None:
    """Return the labels in the order of these names, or None unless the index has just those names.

    With ``by_position``, names that only number the rows match nothing.
    """
    wanted, index = plain_labels(names), labels.index.map(str)
    if by_position and wanted.equals(pd.RangeIndex(len(names)).astype(str)):
        return None
    return labels.set_axis(index)[wanted].to_numpy() if index.is_unique and set(wanted) == set(index) else None


def _looked_up(validation: Validation, labels: Any) -> Any:
    """Return the labels, with a column's or a dimension's name replaced by its values."""
    if not (isinstance(labels, str) or np.ndim(labels) > 1):
        return labels
    if live := validation._live:
        return live.problem.observations.lined_up(live.problem.space.source.column(labels), "labels")
    if isinstance(labels, str):
        raise ValueError(f"A loaded comparison has no model in which to look {labels!r} up. Pass the labels.")
    return labels


def _of_units(labels: pd.Series, unit_of: np.ndarray, units: np.ndarray) -> np.ndarray:
    """Return each unit's label from those of its observations. Raise if a group has several."""
    by_unit = labels[unit_of >= 0].groupby(unit_of[unit_of >= 0])
    if (is_split := by_unit.nunique() > 1).any():
        raise ValueError(f"The group {units[is_split.argmax()]!r} has several labels, and its score is one number.")
    return _complete(by_unit.first().to_numpy(), len(unit_of))


def _complete(labels: np.ndarray, observations: int) -> np.ndarray:
    if pd.isna(labels).any():
        raise ValueError(f"Give a label for each of the {observations:,} observations, or a dict with every unit's.")
    return labels
