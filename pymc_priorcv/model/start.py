"""A model's starting point, found without compiling anything."""

import warnings
from typing import Any

import numpy as np
import pytensor
from pymc.initial_point import make_initial_point_expression
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.type import RandomGeneratorType

from .graphs import as_tensors, substitute
from .program import evaluate


def natural_start(model: Any) -> list[np.ndarray]:
    """Each free variable's ``initval`` or support point, on its own scale. The same on every call."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(Support point|Moment) not defined")
        graphs = make_initial_point_expression(
            free_rvs=model.free_RVs, rvs_to_transforms={}, initval_strategies=model.rvs_to_initial_values
        )
    generators = [x for x in ancestors(graphs) if x.owner is None and isinstance(x.type, RandomGeneratorType)]
    seeded = {x: pytensor.shared(np.random.default_rng(i)) for i, x in enumerate(generators)}
    return evaluate(as_tensors(substitute(graphs, seeded)))
