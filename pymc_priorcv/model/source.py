"""The three things that a user may pass as a model."""

import inspect
from collections.abc import Callable
from typing import Any

import pymc as pm

from ..errors import unknown
from ..grid import Grid, Row, parse
from . import bambi_models
from .clone import copy_model
from .distributions import label
from .keys import Keys


class Source:
    """What the user passed as the model: a PyMC model, a Bambi model, or a function that builds one."""

    def __init__(self, model: Any) -> None:
        self.bambi: Any = None
        self.keys: Keys | None = None
        self.function: Callable[..., Any] | None = None
        if isinstance(model, pm.Model) or hasattr(model, "free_RVs"):
            self.keys = Keys(model.root)
        elif bambi_models.is_bambi(model):
            self.bambi = bambi_models.built(model)
            self.keys = Keys(self.bambi.backend.model.root, bambi_models.aliases(self.bambi))
        elif callable(model):
            self.function = model
        else:
            raise TypeError(
                "model must be a pm.Model, a Bambi model, or a function that returns a pm.Model; "
                f"got {type(model).__name__}."
            )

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

    def build(self, row: Row) -> Any:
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
        return copy_model(model.root)
