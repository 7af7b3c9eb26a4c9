"""Find scored terms that depend on observed values other than their own."""

import numpy as np
from pytensor.compile import SharedVariable
from pytensor.graph.basic import Constant
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.shape import Shape, Shape_i

from ... import policy
from ...aliases import Model, Variable
from ...errors import listing
from ..graph.program import Program, evaluate
from ..graph.rewrites import as_tensors, simplify
from .normalizer import is_normalised, nested_nodes
from .terms import Terms

#: A shorter series is not searched for its own lags.
_SHORTEST_SERIES = 10


def dependence_notes(terms: Terms, forecast: bool) -> list[str]:
    """A note for each scored variable whose terms are conditional on observed values."""
    if terms.elliptical:
        return [f"{next(iter(terms.observed))!r} is one joint term. Each entry is scored given those in training."]
    notes = []
    for name in terms.observed:
        if sources := observed_sources(terms, name):
            start = f"The terms of {name!r} depend on observed values of {listing(map(repr, sources))}. Each is scored "
            leaving = (
                "given those values. Leaving out a step drops its term, while its value still enters the terms that "
                "depend on it, so this is neither a forecast nor a full leave-one-out. Use cv=pcv.future to score "
                "forecasts, or groups= to leave dependent terms out together."
            )
            notes.append(start + ("given those values." if forecast else leaving))
    return notes


def observed_sources(terms: Terms, name: str, lags: bool = True) -> list[str]:
    """The observed variables on which a scored one's terms depend. With ``lags``, its own shifted copies count."""
    model = terms.model
    rv = model.named_vars[name]
    inputs, data = _inputs(model, rv), evaluate(as_tensors([model.rvs_to_values[rv]]))[0]
    sources = [other.name for other in model.observed_RVs if not inputs.isdisjoint(_holders(model, other))]
    if name in sources:
        return sources
    copied = lags and data.ndim == 1 and _has_lagged_copy(predictors(model, rv, data.shape), data)
    return sources + [name] * (name in terms.series or copied or _terms_interact(terms, name, data))


def predictors(model: Model, rv: Variable, shape: tuple[int, ...]) -> list[np.ndarray]:
    """The arrays in the variable's parameters that have a value or a row for each entry, as (entries, columns)."""
    inputs = _inputs(model, rv)
    arrays = [x.data for x in inputs if isinstance(x, Constant)]
    arrays += [x.get_value(borrow=True) for x in inputs if isinstance(x, SharedVariable)]
    arrays = [x for x in arrays if isinstance(x, np.ndarray) and x.size]
    arrays += [np.moveaxis(x, 0, -1) for x in arrays if x.shape[1:] == shape]
    return [x.reshape(int(np.prod(shape)), -1) for x in arrays if x.shape[: len(shape)] == shape]


def _inputs(model: Model, rv: Variable) -> set[Variable]:
    """What the variable's parameters are computed from, apart from shapes."""
    shapes = [x for x in ancestors([rv]) if x.owner and isinstance(x.owner.op, Shape | Shape_i)]
    return set(ancestors(rv.owner.inputs, blockers=[*model.basic_RVs, *shapes]))


def _holders(model: Model, rv: Variable) -> list[Variable]:
    """An observed variable, and the containers of its data."""
    return [rv, *(x for x in ancestors([model.rvs_to_values[rv]]) if isinstance(x, SharedVariable) and x.ndim)]


def _has_lagged_copy(tables: list[np.ndarray], data: np.ndarray) -> bool:
    """Whether a predictor is the series itself, shifted, as in an autoregression written as a regression."""
    if len(data) < _SHORTEST_SERIES:
        return False
    for lag in range(1, min(policy.LONGEST_LAG, len(data) // 3) + 1):
        earlier = data[:-lag]
        # A series that hardly changes matches an indicator or an intercept by chance.
        if np.count_nonzero(earlier[1:] != earlier[:-1]) < _SHORTEST_SERIES // 2:
            continue
        for table in tables:
            if any(np.array_equal(table[lag:, j], earlier) for j in np.flatnonzero(table[lag] == earlier[0])):
                return True
    return False


def _terms_interact(terms: Terms, name: str, data: np.ndarray) -> bool:
    """Whether changing one value changes several terms, where the density is not one of PyMC's own."""
    model = terms.model
    rv = model.named_vars[name]
    derived = any(getattr(node.op, "inline_logprob", False) for node in nested_nodes(model, rv))
    is_distribution = isinstance(rv.owner.op, RandomVariable) or hasattr(rv.owner.op, "inline_logprob")
    if data.size < 2 or (is_distribution and not derived and is_normalised(model, rv)):
        return False
    stand_in = terms.observed[name][0]
    stand_ins = [x for x, _ in terms.observed.values()]
    program = Program([*terms.values, *terms.thetas.values(), *stand_ins], simplify([terms.pointwise[name]]))
    thetas = [np.asarray(x.get_value()) for x in terms.shared]
    observed = dict(zip(stand_ins, terms.data(thetas)))
    # At the start a coefficient is often zero, which hides what it multiplies.
    rng = np.random.default_rng(0)
    point = [x + rng.uniform(0.05, 0.2, x.shape).astype(x.dtype) for x in terms.start]

    def pointwise(values: np.ndarray) -> np.ndarray:
        return program(*point, *thetas, *(observed | {stand_in: values}).values())[0]

    before = pointwise(data)
    for place in {0, data.size // 2, data.size - 1}:
        changed = data.copy()
        changed.flat[place] = data.max() if data.flat[place] < data.max() else data.min()
        if np.count_nonzero(~np.isclose(pointwise(changed), before, rtol=1e-12, atol=0, equal_nan=True)) > 1:
            return True
    return False
