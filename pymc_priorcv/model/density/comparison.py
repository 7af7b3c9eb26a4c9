"""Whether two models have the same log-density, with the same support."""

import contextlib
from collections.abc import Collection, Iterator

import numpy as np
import pytensor

from pymc_priorcv.core.aliases import Model
from pymc_priorcv.core.errors import listing
from pymc_priorcv.model.editing.clone import copy_model
from pymc_priorcv.model.graph.rewrites import simplify

from .probes import Point, Probe, near_start
from .splitting import Split
from .terms import Terms, build_terms

#: The sds of the points about the start, in unconstrained space.
_SPREADS = (0, 0.3, 1, 3)
#: Values agree to this relative and absolute difference, in double and in single precision.
_TOLERANCE, _TOLERANCE_IN_SINGLE = 1e-5, 1e-3
#: A log-density may also be off by this constant. PyTensor takes a literal such as 500.0 for single precision, and
#: then rounds a normalising constant such as log Γ(500).
_ROUNDED_CONSTANT = 0.01


def difference(built: Model, scored: Model, names: Collection[str]) -> str:
    """How ``built`` differs from ``scored``, in words, or an empty string if it does not.

    At a few unconstrained points, each free variable must have the same value, which compares transforms and so
    supports. Each prior, Potential and observation must have the same log-density. The priors of ``names`` must be
    finite at one of the points, or their agreement would show nothing.
    """
    ours, theirs = _terms(built), _terms(scored)
    our_shapes, their_shapes = _shapes(ours), _shapes(theirs)
    if unlike := [name for name in their_shapes | our_shapes if our_shapes.get(name) != their_shapes.get(name)]:
        return f"{listing(map(repr, unlike))} would be missing or new, or have another shape or support"

    free = [rv.name for rv in scored.free_RVs]
    owners = list(theirs.priors | theirs.pointwise)
    order = [free.index(rv.name) for rv in built.free_RVs]
    our_probe, their_probe = _probe(ours, free, owners), _probe(theirs, free, owners)
    got: list[list[np.ndarray]] = []
    wanted: list[list[np.ndarray]] = []
    for point in _points(theirs):
        with contextlib.suppress(ValueError, IndexError):  # The scored model may be undefined at a point.
            wanted.append(their_probe(point))
        if len(wanted) > len(got):
            got.append(our_probe([point[i] for i in order]))
    if not wanted:
        return "the scored model could not be evaluated, to compare them"

    is_single = pytensor.config.floatX == "float32" or any(x.dtype == "float32" for x in theirs.start)
    tolerance = _TOLERANCE_IN_SINGLE if is_single else _TOLERANCE
    for place, name in enumerate(free + owners):
        one, other = (np.array([values[place] for values in side], float) for side in (got, wanted))
        if place < len(free):
            if not _agree(one, other, tolerance):
                return f"{name!r} would have another support or transform"
        elif not _agree(one, other, tolerance, _ROUNDED_CONSTANT):
            return f"{name!r} would have another log-density"
        elif name in names and not np.isfinite(other).any():
            return f"the prior of {name!r} is finite at no point at which it was compared"
    return ""


def _agree(got: np.ndarray, wanted: np.ndarray, tolerance: float, largest_constant: float = 0) -> bool:
    """Whether two arrays with a row for each point are the same, but for a small constant."""
    if got.shape != wanted.shape:
        return False
    with np.errstate(invalid="ignore"):
        constant = np.clip(np.nan_to_num(got[0] - wanted[0]), -largest_constant, largest_constant)
    return np.allclose(got - constant, wanted, rtol=tolerance, atol=tolerance, equal_nan=True)


def _terms(model: Model) -> Terms:
    return build_terms(copy_model(model), {}, [rv.name for rv in model.observed_RVs], Split.NONE)


def _shapes(terms: Terms) -> dict[str, tuple]:
    """By the name of each term, the shapes of its free variable, if any: unconstrained and on its own scale."""
    shapes: dict[str, tuple] = dict.fromkeys(terms.priors | terms.pointwise, ())
    for rv, start, natural in zip(terms.model.free_RVs, terms.start, terms.naturals):
        shapes[rv.name] = (start.shape, natural.type.shape, start.dtype.kind)
    return shapes


def _probe(terms: Terms, free: list[str], owners: list[str]) -> Probe:
    """Return a function of a point that gives the ``free`` variables on their own scale, then the ``owners``' terms."""
    values = {rv.name: graph for rv, graph in zip(terms.model.free_RVs, terms.backward)}
    densities = terms.priors | terms.pointwise
    return Probe(terms, simplify([*(values[name] for name in free), *(densities[name] for name in owners)]))


def _points(terms: Terms) -> Iterator[Point]:
    """Yield points ever further from the start. If there are discrete variables, two more points move just those."""
    rng = np.random.default_rng(0)
    for spread in _SPREADS:
        yield near_start(terms, spread, rng)
    if any(x.dtype.kind != "f" for x in terms.start):
        for step in (-1, 1):
            yield [x if x.dtype.kind == "f" else np.asarray(x + step, x.dtype) for x in terms.start]
