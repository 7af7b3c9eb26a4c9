"""The three things that a user may pass as a model."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import pymc as pm

from ...aliases import Model
from ...errors import unknown
from ...grid import Grid, Row, parse
from . import bambi_models
from .clone import Snapshot
from .distributions import label
from .keys import Keys


class Source:
    """What the user passed as the model: a PyMC model, a Bambi model, or a function that builds one.

    A model is copied on entry, and a function's result when it is built.
    """

    def __init__(self, model: Any) -> None:
        self.bambi: bambi_models.Priors | None = None
        self._arrays: dict[str, np.ndarray] = {}
        self.keys: Keys | None = None
        self.function: Callable[..., Any] | None = None
        if isinstance(model, pm.Model) or hasattr(model, "free_RVs"):
            self.keys = self._snapshot(model, {})
        elif bambi_models.is_bambi(model):
            built = bambi_models.built(model)
            self.bambi = bambi_models.Priors(built)
            self.keys = self._snapshot(built.backend.model, bambi_models.aliases(built))
        elif callable(model):
            self.function = model
        else:
            raise TypeError(
                "model must be a pm.Model, a Bambi model, or a function that returns a pm.Model; "
                f"got {type(model).__name__}."
            )

    def _snapshot(self, model: Model, aliases: dict[str, str]) -> Keys:
        snapshot = Snapshot(model.root, self._arrays)
        return Keys(snapshot.model, aliases, snapshot.adopt)

    def defaults(self) -> dict[str, Any]:
        """The arguments of the building function, with their defaults or None."""
        assert self.function is not None
        arguments = inspect.signature(self.function).parameters.values()
        named = [p for p in arguments if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        return {p.name: None if p.default is p.empty else p.default for p in named}

    def current(self, key: str) -> Any:
        return self.keys.current(key) if self.keys else self.defaults().get(key)

    def parse(self, grid: Any) -> Grid:
        """A model's keys hold reals. A function gets integers as they were given, since it may count with them."""
        parsed = parse(grid, self.current, label)
        if self.keys is None:
            return parsed
        rows = [{key: float(v) if type(v) is int else v for key, v in row.items()} for row in parsed.rows]
        return Grid(rows, parsed.axes)

    def build(self, row: Row) -> Model:
        """Call the building function, shielded from any model in whose block we were called."""
        assert self.function is not None
        signature = inspect.signature(self.function)
        if not any(p.kind == p.VAR_KEYWORD for p in signature.parameters.values()):
            for key in set(row) - set(self.defaults()):
                raise unknown("argument of the model function", key, self.defaults())
        with pm.Model(model=None):
            model = self.function(**row)
        if bambi_models.is_bambi(model):
            model = bambi_models.built(model).backend.model
        if not isinstance(model, pm.Model):
            raise TypeError(f"The model function must return a pm.Model; it returned {type(model).__name__}.")
        return Snapshot(model.root, self._arrays).model
