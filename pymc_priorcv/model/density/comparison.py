"""Whether two models have the same log-density, with the same support."""

from collections.abc import Collection, Iterator

import numpy as np

from ...aliases import Model
from ...errors import listing
from ..editing.clone import copy_model
from .probes import Point, Probe, near_start
from .splitting import Split
from .terms import Terms, build_terms

#: The sds of the points about the start, in unconstrained space.
_SPREADS = (0, 0.3, 1, 3)
#: Values agree to this relative and absolute difference. PyMC computes the logarithm of a small integer
#: parameter in single precision.
_TOLERANCE = 1e-5


def difference(built: Model, scored: Model, names: Collection[str]) -> str:
    """How ``built`` differs from ``scored``, in words, or an empty string if it does not.

    At a few unconstrained points, each free variable must have the same value, which compares transforms and so
    supports. Each prior, Potential and observation must have the same log-density. The priors of ``names`` must be
    finite at one of the points, or their agreement would show nothing.
    """
    ours, theirs = _terms(built), _terms(scored)
    our_shapes, their_shapes = _shapes(ours), _shapes(theirs)
    if other := [name for name in their_shapes | our_shapes if our_shapes.get(name) != their_shapes.get(name)]:
        return f"{listing(map(repr, other))} would be missing or new, or have another shape or support"

    free = [rv.name for rv in scored.free_RVs]
    owners = list(theirs.priors | theirs.pointwise)
    order = [free.index(rv.name) for rv in built.free_RVs]
    changes = [f"{name!r} would have another support or transform" for name in free]
    changes += [f"{name!r} would have another log-density" for name in owners]
    our_probe, their_probe = _probe(ours, free, owners), _probe(theirs, free, owners)
    never_finite = set(names) & set(free)
    for point in _points(theirs):
        try:
            wanted = their_probe(point)
        except (ValueError, IndexError, np.linalg.LinAlgError):  # The scored model is not defined here.
            continue
        for change, got, want in zip(changes, our_probe([point[i] for i in order]), wanted):
            if got.shape != want.shape or not np.allclose(got, want, _TOLERANCE, _TOLERANCE, equal_nan=True):
                return change
        never_finite -= {name for name, term in zip(owners, wanted[len(free) :]) if np.isfinite(term).all()}
    if never_finite:
        return f"the prior of {listing(map(repr, sorted(never_finite)))} is finite at no point at which it was compared"
    return ""


def _terms(model: Model) -> Terms:
    return build_terms(copy_model(model), {}, [rv.name for rv in model.observed_RVs], Split.NONE)


def _shapes(terms: Terms) -> dict[str, tuple]:
    """By the name of each term, the shapes of its free variable, if any: unconstrained and on its own scale."""
    shapes: dict[str, tuple] = dict.fromkeys(terms.priors | terms.pointwise, ())
    for rv, start, natural in zip(terms.model.free_RVs, terms.start, terms.naturals):
        shapes[rv.name] = (start.shape, natural.type.shape, start.dtype.kind)
    return shapes


def _probe(terms: Terms, free: list[str], owners: list[str]) -> Probe:
    """The free variables on their own scale and then the terms, in the order of these names."""
    values = {rv.name: graph for rv, graph in zip(terms.model.free_RVs, terms.backward)}
    densities = terms.priors | terms.pointwise
    return Probe(terms, [*(values[name] for name in free), *(densities[name] for name in owners)])


def _points(terms: Terms) -> Iterator[Point]:
    """Points ever further from the start. The last two move the discrete variables instead."""
    rng = np.random.default_rng(0)
    for spread in _SPREADS:
        yield near_start(terms, spread, rng)
    if any(x.dtype.kind != "f" for x in terms.start):
        for step in (-1, 1):
            yield [x if x.dtype.kind == "f" else np.asarray(x + step, x.dtype) for x in terms.start]
