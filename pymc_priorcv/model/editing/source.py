"""Accept any kind of model that a user may pass, and give the rest of the package one interface to it."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pymc as pm
import pytensor

from pymc_priorcv.core.aliases import Model
from pymc_priorcv.core.errors import listing, unknown
from pymc_priorcv.core.grid import KEPT, Grid, Row, Times, key_groups, parse

from . import alignment, bambi_models, holders
from .clone import Snapshot
from .distributions import label
from .keys import Keys


def _pymc_model(given: Any) -> Model:
    """The object itself if it is a model, and otherwise the model that it holds."""
    model = given if hasattr(given, "free_RVs") else holders.held_model(given)
    if model is None:
        hint = " Build or fit it first." if hasattr(given, "fit") else ""
        raise TypeError(
            "model must be a pm.Model, a Bambi model, an object that holds a pm.Model, or a function that returns "
            f"one; got {type(given).__name__}.{hint}"
        )
    return model


class Source:
    """What the user passed as the model: a PyMC model, a Bambi model, an object that holds one, or a function.

    A model is copied on entry, and a function's result when it is built. ``fit`` and ``priors`` are those
    that came with the object. The copy gets the data of ``idata``, or else of that fit, and ``restored`` names those
    that differed.
    """

    def __init__(self, model: Any, idata: Any = None) -> None:
        self.bambi: bambi_models.Priors | None = None
        self.keys: Keys | None = None
        self.function: Callable[..., Any] | None = None
        self.fit: Any = None
        self.priors: dict[str, Any] = {}
        self.restored: list[str] = []
        self._arrays: dict[str, np.ndarray] = {}
        self._frame: Any = None
        self._last_built: Any = None
        #: The labelled values that a function has been given by position, to be checked against its next model.
        self._unchecked: list[tuple[str, Any]] = []
        #: A function builds its models under the user's own setting, though it is called under the library's.
        self._float_type = pytensor.config.floatX
        if bambi_models.is_bambi(model):
            built = bambi_models.built(model)
            self.bambi, self._frame = bambi_models.Priors(built), built.data
            self.keys = self._snapshot(built.backend.model, bambi_models.aliases(built))
        elif callable(model) and not hasattr(model, "free_RVs"):
            self.function = model
        else:
            held = _pymc_model(model)
            self.keys = self._snapshot(held, {})
            self.fit = holders.held_fit(held, model)
            self.priors = dict(holders.held_priors(held, model))
            if (fit := self.fit if idata is None else idata) is not None:
                self.restored = holders.restore_data(self.keys.model, fit)

    @classmethod
    def of_one_model(cls, model: Any, idata: Any) -> "Source":
        """Return the source of the model as it stands. A function is called with its defaults."""
        source = cls(model, idata)
        return source if source.function is None else cls(source.function(), idata)

    @property
    def notes(self) -> list[str]:
        """A note for the user that names the data which were reset to those of the fit, if any were."""
        if not self.restored:
            return []
        return [f"The model held other values of {listing(map(repr, self.restored))}. Its fit's were used."]

    def _snapshot(self, model: Model, aliases: dict[str, str]) -> Keys:
        """Take a private copy of the model, and return the ``Keys`` of that copy."""
        snapshot = Snapshot(model.root, self._arrays)
        return Keys(snapshot.model, aliases, snapshot.adopt)

    def defaults(self) -> dict[str, Any]:
        """The arguments of the building function, with their defaults or None."""
        assert self.function is not None
        arguments = inspect.signature(self.function).parameters.values()
        named = [p for p in arguments if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        return {p.name: None if p.default is p.empty else p.default for p in named}

    def current(self, key: str) -> Any:
        """Return the key's value in the model, or its default in the building function. None if it has neither."""
        return self.keys.current(key) if self.keys else self.defaults().get(key)

    def kept(self, key: str) -> Any:
        """Return the value for a key that a candidate leaves out: its current value, or ``KEPT`` for a variable."""
        if self.keys:
            target = self.keys.target(key)
            if target.parameter is None and target.variable in self.keys.model.free_RVs:
                return KEPT
        value = self.current(key)
        if value is None and not self._has_default(key):
            raise ValueError(f"A candidate leaves out {key!r}, which has no current value. Give it in every candidate.")
        return value

    def _has_default(self, key: str) -> bool:
        if not self.function:
            return False
        argument = inspect.signature(self.function).parameters.get(key)
        return argument is not None and argument.default is not argument.empty

    def align(self, key: str, value: Any) -> Any:
        """A key's value, as an array in the model's order if it has labels."""
        if not alignment.is_labelled(value):
            return value
        if self.keys:
            return alignment.for_key(self.keys, key, value)
        self._unchecked.append((key, value))
        return value

    def columns(self) -> dict[str, np.ndarray]:
        """The data of a Bambi model, by the name of each column and of each level of the index."""
        if self._frame is None:
            return {}
        index = self._frame.index
        levels = {str(name): index.get_level_values(name).to_numpy() for name in index.names if name is not None}
        return levels | {str(name): column.to_numpy() for name, column in self._frame.items()}

    def column(self, labels: Any) -> Any:
        """Return the labels that a column, data or coordinate name stands for, when given as ``groups`` or ``time``.

        The name of an observed variable's dimension, and anything that is not a name, is returned as it is.

        For a function, the name is looked up in the model that it built last.
        """
        if not isinstance(labels, str):
            return labels
        if labels in (columns := self.columns()):
            return columns[labels]
        keys = self.keys or Keys(self._last_built)
        model = keys.model
        if any(labels in (model.named_vars_to_dims.get(rv.name) or ()) for rv in model.observed_RVs):
            return labels
        if (data := keys.named(labels)) in model.data_vars:
            return data.get_value()
        if model.coords.get(labels) is not None:
            return list(model.coords[labels])
        error = unknown("column or coordinate", labels, [*columns, *model.coords, *(x.name for x in model.data_vars)])
        if any(values and isinstance(values[0], tuple) for values in model.coords.values()):
            advice = f"PyMC drops the names of a MultiIndex's levels, so pass index.get_level_values({labels!r})."
            raise ValueError(f"{error} {advice}")
        raise error

    def parse(self, grid: Any) -> Grid:
        """Validate the user's grid, and return it as a ``Grid``.

        For a model, integers become floats. A building function gets them as given, since it may count with them.
        """
        if self.keys is None:
            return parse(grid, self.current, label, self.kept, self.align)
        if isinstance(grid, Mapping):
            for names, values in zip(key_groups(grid), grid.values()):
                if isinstance(values, Times):
                    for key in names:
                        self.keys.take_as_multiple(key)
        parsed = parse(grid, self.current, label, self.kept, self.align)
        rows = [{key: float(v) if type(v) is int else v for key, v in row.items()} for row in parsed.rows]
        return Grid(rows, parsed.axes)

    def build(self, row: Row) -> Model:
        """Call the building function with the row's values, and return a private copy of the model that it builds.

        The call is isolated from any enclosing ``with pm.Model()`` block.
        """
        assert self.function is not None
        signature = inspect.signature(self.function)
        if not any(p.kind == p.VAR_KEYWORD for p in signature.parameters.values()):
            accepted = self.defaults()
            for key in row:
                if key not in accepted:
                    raise unknown("argument of the model function", key, accepted)
        with pytensor.config.change_flags(floatX=self._float_type):
            with pm.Model(model=None):
                model = self.function(**row)
            if bambi_models.is_bambi(model):
                built = bambi_models.built(model)
                model, self._frame = built.backend.model, built.data
        if not isinstance(model, pm.Model):
            model = holders.held_model(model) or model
        if not isinstance(model, pm.Model):
            raise TypeError(f"The model function must return a pm.Model; it returned {type(model).__name__}.")
        while self._unchecked:
            alignment.check_argument(model, *self._unchecked.pop())
        self._last_built = Snapshot(model.root, self._arrays).model
        return self._last_built
