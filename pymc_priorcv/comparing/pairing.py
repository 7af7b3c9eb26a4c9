"""Pair the observations of two models by their labels, and refuse models whose scores cannot be compared.

A *design* is the dataset of ``Validator.design``: the observations, their folds, and the observed values.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
import xarray as xr

from pymc_priorcv.core.errors import counted
from pymc_priorcv.core.grid import number_label
from pymc_priorcv.engine.targets.schemes import Scheme, from_masks, scheme_of
from pymc_priorcv.model.space import Space
from pymc_priorcv.validating.result import Validation
from pymc_priorcv.validating.validator import Validator

#: Two values are the same to this share of their size, or of the data's spread. That passes single precision.
_SAME = 1e-6


@dataclass(frozen=True)
class Side:
    """One model of a pair: its ``name``, its ``design``, its units' labels, and what it leaves out, in words."""

    name: str
    design: xr.Dataset
    units: list[str]
    left_out: str


def plain_labels(labels: np.ndarray) -> pd.Index:
    """Return labels such as "y[a]" without the variable's name, if all have the same, since it may be log_y."""
    parts = [re.fullmatch(r"(.*?)\[(.*)\]", str(label), re.DOTALL) for label in labels]
    has_one_name = all(parts) and len({part[1] for part in parts if part}) == 1
    return pd.Index([part[2] for part in parts if part] if has_one_name else list(map(str, labels)))


def order_of(labels: pd.Index, wanted: pd.Index) -> np.ndarray | None:
    """Return where each wanted label is among the labels, or None if they cannot be paired.

    Labels that are the same, or of which one set only numbers the rows, are paired by position.
    """
    if len(labels) != len(wanted):
        return None
    if labels.is_unique and set(labels) == set(wanted):
        return labels.get_indexer(wanted)
    numbers = pd.RangeIndex(len(labels)).astype(str)
    return np.arange(len(labels)) if labels.equals(wanted) or numbers.equals(labels) or numbers.equals(wanted) else None


def paired_units(first: Side, other: Side) -> np.ndarray:
    """Return, for each of the first model's units, the number of the same unit in the other. Raise if there is none."""
    both = f"{first.name!r} and {other.name!r}"
    if first.left_out != other.left_out:
        raise ValueError(
            f"{both} were tested differently: by {first.left_out}, and by {other.left_out}. Validate both with the "
            "same groups and cv, or give compare the models themselves."
        )
    labels = [plain_labels(np.array(side.units)) for side in (first, other)]
    if len(labels[0]) != len(labels[1]):
        raise ValueError(
            f"{both} are scored on other units: {counted(len(labels[0]), 'unit')} against {len(labels[1]):,}. Fit both "
            "to the same rows, as by dropping those with a missing value first."
        )
    if (order := order_of(labels[1], labels[0])) is None:
        raise ValueError(
            f"{both} label their units differently, as {labels[0][0]!r} against {labels[1][0]!r}, so they cannot be "
            "paired. Give both the same unique coords or groups."
        )
    _check_values(first, other, order)
    _check_folds(first, other, order)
    return order


def _values_by_unit(side: Side, rank: np.ndarray) -> pd.DataFrame:
    """Return the tested values, sorted by the ``rank`` of their unit and then by size."""
    design = side.design
    frame = pd.DataFrame({name: design[name].values for name in ("value", "is_mass")})
    frame["unit"] = design["unit_number"].values[design["of"].values]
    frame = frame[frame["unit"] >= 0]
    return frame.assign(rank=rank[frame["unit"]]).sort_values(["rank", "value"])


def _check_values(first: Side, other: Side, order: np.ndarray) -> None:
    """Raise unless paired units have the same values, each with a mass in both models or a density in both."""
    ours, theirs = _values_by_unit(first, np.arange(len(order))), _values_by_unit(other, np.argsort(order))
    if ours.empty or theirs.empty:  # A Potential has no values.
        return
    if not np.array_equal(ours["rank"], theirs["rank"]):
        raise ValueError(
            f"The units of {first.name!r} and {other.name!r} hold other numbers of values. Give both the same groups, "
            "each in the order of its own rows."
        )
    check_same_data(
        (first.name, other.name), ours, theirs, np.array(first.units)[ours["unit"]], "give it a back_transform"
    )


def check_same_data(
    names: tuple[str, str], ours: pd.DataFrame, theirs: pd.DataFrame, places: np.ndarray, if_transformed: str
) -> None:
    """Raise unless two tables have the same ``value`` and ``is_mass`` row by row. ``places`` names the rows."""
    a, b, both = ours["value"].to_numpy(), theirs["value"].to_numpy(), f"{names[0]!r} and {names[1]!r}"
    if not (is_same := _are_same(a, b)).all():
        row = int(is_same.argmin())
        remedy = f"Fit both to the same data. If one models a transformed response, {if_transformed}."
        if _are_same(np.sort(a), np.sort(b)).all():
            remedy = "The values are the same in another order. Sort the rows alike, or label them with coords."
        values = f"{number_label(a[row], 6)} against {number_label(b[row], 6)}"
        raise ValueError(f"{both} observe other data: {values} at {str(places[row])!r}. {remedy}")
    differences = ours["is_mass"].to_numpy() - theirs["is_mass"].to_numpy()
    if (differs := np.abs(differences) == 1).any():
        row = int(differs.argmax())
        mass, density = names if differences[row] > 0 else names[::-1]
        raise ValueError(
            f"At {str(places[row])!r}, {mass!r} gives a probability mass and {density!r} a density, which cannot be "
            "compared. Make both discrete, as by rounding the continuous one, and censor both alike."
        )


def _are_same(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.isclose(a, b, rtol=_SAME, atol=_SAME * a.std())


def _check_folds(first: Side, other: Side, order: np.ndarray) -> None:
    """Raise unless each pair of units has the same part in every fold."""
    if "folds" not in first.design or "folds" not in other.design:
        return
    ours, theirs = (
        side.design["folds"].to_series().groupby(side.design["unit_number"].values).first().drop(-1, errors="ignore")
        for side in (first, other)
    )
    if not np.array_equal(ours, theirs.iloc[order]):
        raise ValueError(
            f"{first.name!r} and {other.name!r} were tested on other folds. Give compare the models themselves, or "
            "validate both with the same cv and random_seed, and the rows in the same order."
        )


@dataclass(frozen=True, eq=False)
class SameFolds:
    """The folds of a first model, as ``cv=`` for another whose observations may be in another order.

    If they cannot be paired, ``cv`` is used, and the pairing then says why.
    """

    scheme: Scheme
    labels: pd.Index
    cv: object


@scheme_of.register
def _same_folds(folds: SameFolds, space: Space) -> Scheme:
    order = order_of(folds.labels, plain_labels(np.array(space.observations.layout.labels)))
    if order is None:
        return scheme_of(folds.cv, space)
    splits = folds.scheme.splits
    tested = np.zeros(splits.trained.shape, bool)
    tested[splits.fold_of, splits.tested] = True
    return from_masks(zip(splits.trained[:, order], tested[:, order]), space)


def paired(models: Mapping[str, Validation | Validator]) -> dict[str, np.ndarray]:
    """Return, by model, the number of its unit for each unit of the first. Raise if they cannot be compared."""
    first, *others = (_side(name, own) for name, own in models.items())
    return {first.name: np.arange(len(first.units))} | {other.name: paired_units(first, other) for other in others}


def _side(name: str, model: Validation | Validator) -> Side:
    """Describe a validation, or one that has yet to be run, for the pairing."""
    if isinstance(model, Validation):
        design, data = model._part("design"), model._view.data
        units, attrs = list(map(str, data["unit"].values)), data.attrs
        noun, folds, horizon = attrs["unit_noun"], attrs["folds"], attrs["horizon"]
    else:
        design, problem, scheme = model.design(), model.problem, model.problem.scheme
        units = (
            design["label"].values[design["unit_number"] >= 0].tolist() if scheme else list(problem.observations.labels)
        )
        noun, folds, horizon = problem.observations.noun, scheme and scheme.splits.count, scheme and scheme.horizon
    left_out = f"leaving out each {noun}"
    if folds:
        left_out = (
            f"forecasts of {counted(horizon, 'step')} from {counted(folds, 'origin')}"
            if horizon
            else counted(folds, "fold")
        )
    return Side(name, design, units, left_out)
