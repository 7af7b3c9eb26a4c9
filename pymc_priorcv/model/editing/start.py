"""A model's starting point and draws from its prior, found without compiling anything."""

import contextlib
import warnings

import numpy as np
import pytensor
from pymc.initial_point import make_initial_point_expression
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.type import RandomType

from pymc_priorcv.core.aliases import Model, Variable
from pymc_priorcv.model.graph.layout import join
from pymc_priorcv.model.graph.precision import in_precision_of
from pymc_priorcv.model.graph.program import Program, building, evaluate
from pymc_priorcv.model.graph.rewrites import as_tensors, substitute


def natural_start(model: Model) -> list[np.ndarray]:
    """Each free variable's ``initval`` or support point, on its own scale. The same on every call."""
    graphs, generators = _initial_point(model, model.rvs_to_initial_values)
    seeded = {x: pytensor.shared(np.random.default_rng(i)) for i, x in enumerate(generators)}
    return evaluate(substitute(graphs, seeded))


def prior_draws(model: Model, count: int, rng: np.random.Generator) -> np.ndarray:
    """Draw the free variables from their prior, on their own scale, as (count, parameters).

    Potentials are ignored, and a variable that cannot be drawn stays at its starting value.

    A draw may overflow, and so need not be finite.
    """
    with building():
        draws = _draws(model, model.free_RVs, count, rng)
        if not draws:
            drawable: list[Variable] = []
            for rv in model.free_RVs:
                if _draws(model, [*drawable, rv], count, rng):
                    drawable.append(rv)
            draws = _draws(model, drawable, count, rng)
        if len(draws) < count:
            draws += [join(natural_start(model), batch=0)] * (count - len(draws))
    return np.array(draws)


def _draws(model: Model, drawn: list[Variable], attempts: int, rng: np.random.Generator) -> list[np.ndarray]:
    """Try ``attempts`` times to draw the variables in ``drawn`` from their prior, and return the successes.

    A flat prior always raises, a vague one sometimes does, and a CustomDist may raise anything.
    """
    draws = []
    with contextlib.suppress(Exception):
        graphs, generators = _initial_point(model, model.rvs_to_initial_values | dict.fromkeys(drawn, "prior"))
        program = Program(generators, graphs)
        for _ in range(attempts):
            with contextlib.suppress(Exception), np.errstate(all="ignore"):
                draws.append(join(program(*rng.spawn(len(generators))), batch=0))
    return draws


def _initial_point(
    model: Model, strategies: dict[Variable, np.ndarray | Variable | str | None]
) -> tuple[list[Variable], list[Variable]]:
    """Return the graph of each free variable's initial value, and the random generators in those graphs."""
    with warnings.catch_warnings(), in_precision_of(*model.free_RVs):
        warnings.filterwarnings("ignore", "(Support point|Moment) not defined")
        graphs = make_initial_point_expression(
            free_rvs=model.free_RVs, rvs_to_transforms={}, initval_strategies=strategies
        )
    generators = [x for x in ancestors(graphs) if x.owner is None and isinstance(x.type, RandomType)]
    return as_tensors(graphs), generators
