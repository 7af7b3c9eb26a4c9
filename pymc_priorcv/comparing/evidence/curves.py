"""The priors along which a Bayes factor is followed."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from pymc_priorcv.checking.audit import chosen_priors
from pymc_priorcv.checking.ranges import present_value
from pymc_priorcv.core.aliases import Variable
from pymc_priorcv.core.grid import Axis, Grid, Row, number_label
from pymc_priorcv.model.editing.keys import Keys
from pymc_priorcv.model.editing.parameters import parameters
from pymc_priorcv.model.editing.paths import Scale
from pymc_priorcv.model.editing.source import Source
from pymc_priorcv.model.graph.rewrites import depends

#: The curve has these powers of two times the prior's scale. A Uniform is only narrowed, since it may fill its domain.
_STEPS, _OF_UNIFORMS = np.arange(-6, 7) / 2, np.arange(-10, 1) / 2
#: It runs along at most so many keys.
_MOST_KEYS = 6


class _Curve(NamedTuple):
    """The priors along one axis, by their positions on it. The current one is at ``present``."""

    rows: dict[float, Row]
    present: float
    mark: str


def default_grid(
    keys: Keys, tested: Collection[str], values: Mapping[Variable, np.ndarray], var_names: Sequence[str] | None
) -> Grid:
    """Return the grid that varies the scale of each tested variable's prior in turn.

    A Uniform is narrowed towards the null value. If nothing can be varied, the grid has the current prior alone.
    """
    priors, curves = chosen_priors(keys, var_names), {}
    paths = [x for x in priors.scales if isinstance(x, Scale) and keys.target(x.key).variable.name in tested]
    for path in paths[:_MOST_KEYS]:
        now = present_value(keys, path.key)
        rows: dict[float, Row] = {path.position(now, step): {path.key: path.value(now, step)} for step in _STEPS}
        curves[path.key] = _Curve(rows, path.position(now, 0), path.mark(now))
    for rv, value in values.items():
        if rv.name in priors.bounded:
            centre, ends = (
                value.mean(),
                {key: present_value(keys, key) for key in (f"{rv.name}.lower", f"{rv.name}.upper")},
            )
            rows = {f: {key: end + (f - 1) * (end - centre) for key, end in ends.items()} for f in 2**_OF_UNIFORMS}
            curves[f"width of {rv.name}"] = _Curve(rows, 1.0, "×")

    current = {key: value for curve in curves.values() for key, value in curve.rows[curve.present].items()}
    # The current prior lies on every curve, and gets one row.
    by_place = {
        tuple(position if other is curve else other.present for other in curves.values()): current | row
        for curve in curves.values()
        for position, row in curve.rows.items()
    }
    axes = [
        Axis(name, column, [number_label(x) + curve.mark for x in column], curve.present)
        for (name, curve), column in zip(curves.items(), np.transpose(list(by_place)))
    ]
    return Grid(list(by_place.values()) or [{}], axes)


def shared(rows: Sequence[Row], source: Source, null: Source) -> list[Row]:
    """Return each row with only the keys that the null has too."""
    assert source.keys is not None and null.keys is not None
    keys, terms = [], null.keys.model.basic_RVs + null.keys.model.potentials
    for key in rows[0]:
        target = source.keys.target(key)
        own = null.keys.named(target.variable.name)
        if own is not None and depends(terms, [own]) and (target.path is None or target.path in parameters(own)):
            keys.append(key)
            if key in source.keys.multiples:
                null.keys.take_as_multiple(key)
    return [{key: row[key] for key in keys} for row in rows]
