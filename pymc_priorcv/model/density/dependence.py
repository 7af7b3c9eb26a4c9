"""Find scored terms that depend on observed values other than their own."""

from collections.abc import Iterable, Iterator

import numpy as np
from pytensor.compile import SharedVariable
from pytensor.graph.basic import Constant
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.shape import Shape, Shape_i

from pymc_priorcv.core import policy
from pymc_priorcv.core.aliases import Model, Variable
from pymc_priorcv.core.errors import listing
from pymc_priorcv.model.graph.program import Program, observed_value
from pymc_priorcv.model.graph.rewrites import simplify

from .normalizer import is_normalised, nested_nodes
from .terms import Terms

#: A shorter series is not searched for its own lags.
_SHORTEST_SERIES = 10
#: A series that changes less often than this can match an indicator or an intercept by chance.
_FEWEST_CHANGES = 5
#: A lag is tried only if the series is this many times as long, so that most of its values are compared.
_LENGTH_PER_LAG = 3
#: Parameters are moved by an amount in this range: at the start a coefficient is often zero, which hides
#: what it multiplies.
_JITTER = (0.05, 0.2)
#: A term that changes by less than this share of itself has only been rounded differently.
_ROUNDING = 1e-12


def dependence_notes(terms: Terms, forecast: bool) -> list[str]:
    """A note for each scored variable whose terms are conditional on observed values."""
    if terms.elliptical:
        return [f"{next(iter(terms.observed))!r} is one joint term. Each entry is scored given those in training."]
    notes = []
    for name in terms.observed:
        sources = observed_sources(terms, name)
        if not sources:
            continue
        note = (
            f"The terms of {name!r} depend on observed values of {listing(map(repr, sources))}. Each is scored "
            "given those values."
        )
        if not forecast:
            note += (
                " Leaving out a step drops its term, while its value still enters the terms that "
                "depend on it, so this is neither a forecast nor a full leave-one-out. Use cv=pcv.future to score "
                "forecasts, or groups= to leave dependent terms out together."
            )
        notes.append(note)
    return notes


def observed_sources(terms: Terms, name: str, lags: bool = True) -> list[str]:
    """The observed variables on which a scored one's terms depend. With ``lags``, its own shifted copies count."""
    model = terms.model
    rv = model.named_vars[name]
    inputs = _inputs(model, rv)
    data = observed_value(model, rv)
    sources = [other.name for other in model.observed_RVs if not inputs.isdisjoint(_holders(model, other))]
    if name in sources:
        return sources
    copied = lags and data.ndim == 1 and _has_lagged_copy(predictors(model, rv, data.shape), data)
    if name in terms.series or copied or terms_interact(terms, name, data):
        sources.append(name)
    return sources


def predictors(model: Model, rv: Variable, shape: tuple[int, ...]) -> list[np.ndarray]:
    """The arrays in the variable's parameters that have a value or a row for each entry, as (entries, columns)."""
    inputs = _inputs(model, rv)
    arrays = [x.data for x in inputs if isinstance(x, Constant)]
    arrays += [x.get_value(borrow=True) for x in inputs if isinstance(x, SharedVariable)]
    arrays = [x for x in arrays if isinstance(x, np.ndarray) and x.size]
    # A design matrix may be stored transposed, with a column for each entry.
    arrays += [np.moveaxis(x, 0, -1) for x in arrays if x.shape[1:] == shape]
    return [x.reshape(int(np.prod(shape)), -1) for x in arrays if x.shape[: len(shape)] == shape]


def _inputs(model: Model, rv: Variable) -> set[Variable]:
    """What the variable's parameters are computed from, apart from shapes."""
    shapes = [x for x in ancestors([rv]) if x.owner and isinstance(x.owner.op, Shape | Shape_i)]
    return set(ancestors(rv.owner.inputs, blockers=[*model.basic_RVs, *shapes]))


def _holders(model: Model, rv: Variable) -> list[Variable]:
    """Return an observed variable and the shared arrays that hold its data."""
    return [rv, *(x for x in ancestors([model.rvs_to_values[rv]]) if isinstance(x, SharedVariable) and x.ndim)]


def _has_lagged_copy(tables: list[np.ndarray], data: np.ndarray) -> bool:
    """Whether a predictor is the series itself, shifted, as in an autoregression written as a regression."""
    if len(data) < _SHORTEST_SERIES:
        return False
    for lag in range(1, min(policy.LONGEST_LAG, len(data) // _LENGTH_PER_LAG) + 1):
        earlier = data[:-lag]
        if np.count_nonzero(earlier[1:] != earlier[:-1]) < _FEWEST_CHANGES:
            continue
        for table in tables:
            starting_alike = np.flatnonzero(table[lag] == earlier[0])
            if any(np.array_equal(table[lag:, column], earlier) for column in starting_alike):
                return True
    return False


def _has_known_density(model: Model, rv: Variable) -> bool:
    """Whether the variable is one of PyMC's own distributions, with no part whose density PyMC has to derive."""
    derived = any(getattr(node.op, "inline_logprob", False) for node in nested_nodes(model, rv))
    is_distribution = isinstance(rv.owner.op, RandomVariable) or hasattr(rv.owner.op, "inline_logprob")
    return is_distribution and not derived and is_normalised(model, rv)


def terms_interact(terms: Terms, name: str, data: np.ndarray) -> bool:
    """Whether changing one observed value changes several terms. The first, middle and last values are tried."""
    moved = moved_terms(terms, name, data, {0, data.size // 2, data.size - 1})
    return any(np.count_nonzero(mask) > 1 for mask in moved)


def moved_terms(terms: Terms, name: str, data: np.ndarray, places: Iterable[int]) -> Iterator[np.ndarray]:
    """Change the observed value at each flat index in turn, and yield a mask of the terms that change with it.

    Nothing is yielded for one of PyMC's own distributions, or for a single value.
    """
    if data.size < 2 or _has_known_density(terms.model, terms.model.named_vars[name]):
        return
    stand_in = terms.observed[name][0]
    stand_ins = [x for x, _ in terms.observed.values()]
    program = Program([*terms.values, *terms.hypers.values(), *stand_ins], simplify([terms.pointwise[name]]))
    hypers = terms.hyper_values()
    observed = dict(zip(stand_ins, terms.data(hypers)))
    rng = np.random.default_rng(0)
    point = [x + rng.uniform(*_JITTER, x.shape).astype(x.dtype) for x in terms.start]

    def pointwise(values: np.ndarray) -> np.ndarray:
        all_data = observed | {stand_in: values}
        return program(*point, *hypers, *all_data.values())[0]

    before = pointwise(data)
    for place in places:
        # Another of the observed values is likely to be in the support.
        changed = data.copy()
        changed.flat[place] = data.max() if data.flat[place] < data.max() else data.min()
        yield ~np.isclose(pointwise(changed), before, rtol=_ROUNDING, atol=0, equal_nan=True)
