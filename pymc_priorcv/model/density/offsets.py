"""Find the offsets: the standard variables of non-centred forms, whose priors nobody chose.

In mu + tau * z, with z ~ Normal(0, 1), a wider z is the same model as a larger tau. So the prior of tau *carries* the
scale of z. That is a symmetry of the terms l of the log-density that z enters: at every point,

    dl / d log(scale of z) = sum_j c_j dl / d log(scale of tau_j),

with the same constants c. It is tested by least squares at a few points. It holds for a standard deviation, a
variance, a log-scale or a Cholesky factor. It fails for amplitude * exp(-rate * t), for a product of two
coefficients, and for a multiple of the noise.
"""

from collections.abc import Sequence

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.traversal import toposort

from pymc_priorcv.core.aliases import Model, Node, Variable
from pymc_priorcv.model.editing.parameters import family_name, parameters
from pymc_priorcv.model.editing.roles import imputed
from pymc_priorcv.model.graph.program import Program, evaluate
from pymc_priorcv.model.graph.rewrites import as_tensors, depends, is_random, substitute
from pymc_priorcv.upstream import compat

from .probes import Point, Probe, near_start
from .terms import Terms

#: The parameters of a standard variable.
_STANDARD = {
    "Normal": {"mu": 0, "sigma": 1},
    "StudentT": {"mu": 0, "sigma": 1},
    "Laplace": {"mu": 0, "b": 1},
    "Logistic": {"mu": 0, "s": 1},
    "Cauchy": {"alpha": 0, "beta": 1},
    "ZeroSumNormal": {"sigma": 1},
    "ICAR": {"sigma": 1},
}
#: Matrices that are scales, though some of their entries are negative.
_MATRIX_SCALES = ("LKJCholeskyCov", "Wishart")
#: The sd of the points about the start: enough to expose a curve, and too little to overflow.
_SPREAD = 0.5
#: The step of the central differences, on the log scale. Single precision still resolves it.
_STEP = 1e-3
#: The symmetry must hold to this share of each derivative, which is a hundred times the error of those differences.
_TOLERANCE = 1e-4
#: The same where a matrix is factorised, since the jitter of a Gaussian process does not grow with its scale.
_TOLERANCE_WITH_JITTER = 0.01
#: The offset's own effect must be this many times the tolerance, or it is lost in rounding and shows nothing.
_LEAST_EFFECT = 10
#: A term is taken to be exact to this many units in its last place.
_LAST_PLACES = 10
#: A constant c_j below this is no part of the symmetry. That of a standard deviation is 1, and of a variance 2.
_LEAST_POWER = 0.1
#: At plus and minus this unconstrained value, a variable is at the ends of its support.
_FAR = 30.0


def offsets(terms: Terms) -> dict[str, list[str]]:
    """Find the model's offsets, and return by the name of each the free variables that carry its scale.

    A single number is never an offset: its product with a scale is also just a product of two coefficients.
    """
    model = terms.model
    sizes = {rv: start.size for rv, start in zip(model.free_RVs, terms.start)}
    missing = imputed(model)
    continuous = [rv for rv in model.free_RVs if rv.dtype.startswith("float") and rv.name not in missing]
    standard = [rv for rv in continuous if sizes[rv] > 1 and _is_standard(rv)]
    if not standard:
        return {}
    partners = _partners(model)
    found = {}
    for rv in standard:
        scales = [x for x in continuous if x in partners[rv]]
        carriers = _carriers(terms, rv, scales, [])
        if not carriers:
            # One number may be the scale of several offsets, which then widen together.
            scales = [x for x in scales if sizes[x] == 1]
            siblings = [x for x in standard if x is not rv and x not in partners[rv] and partners[x] & set(scales)]
            carriers = _carriers(terms, rv, scales, siblings) if siblings else []
        if carriers:
            found[rv.name] = carriers
    return found


def _is_standard(rv: Variable) -> bool:
    """Whether the variable has a family of ``_STANDARD``, with the constant parameters listed there."""
    named = parameters(rv)
    # A variable of pymc.dims may be the transpose of its distribution, and then has no family of its own.
    family = family_name(rv) or next((parameter.family for parameter in named.values()), "")
    if family not in _STANDARD:
        return False
    standard = _STANDARD[family]
    graphs = [named[name].expression for name in standard]
    if is_random(graphs):
        return False
    values = evaluate(as_tensors(graphs))
    return all((value == expected).all() for value, expected in zip(values, standard.values()))


def _partners(model: Model) -> dict[Variable, set[Variable]]:
    """Return for each free variable the others that might scale it.

    They are those that it is combined with by any operation other than a sum, a difference or a distribution.
    """
    random = set(model.basic_RVs)
    sources = {rv: {rv} for rv in model.free_RVs}
    partners: dict[Variable, set[Variable]] = {rv: set() for rv in model.free_RVs}
    for node in toposort(model.basic_RVs + model.potentials):
        if random.intersection(node.outputs):
            continue
        by_input = [sources[x] for x in node.inputs if sources.get(x)]
        everything = set().union(*by_input)
        sources |= dict.fromkeys(node.outputs, everything)
        if not isinstance(getattr(node.op, "scalar_op", None), ps.Add | ps.Sub):
            for own in by_input:
                for rv in own:
                    partners[rv] |= everything - own
    return partners


def _carriers(terms: Terms, offset: Variable, scales: Sequence[Variable], siblings: Sequence[Variable]) -> list[str]:
    """Return the names of those ``scales`` that carry the scale of ``offset``, or an empty list if none do.

    The symmetry in the module's docstring is tested by least squares. ``siblings`` are other offsets, which may widen
    together with this one.
    """
    if not scales:
        return []
    model, moved = terms.model, [offset, *scales, *siblings]
    own = terms.values[model.free_RVs.index(offset)]
    observed = {rv.name for rv in model.observed_RVs}
    graphs = list(terms.pointwise.values())
    for name, term in terms.priors.items():
        if name in observed or (name != offset.name and depends([term], [own])):
            graphs.append(term)
    factors = [node for node in toposort(graphs) if _is_cholesky(node)]
    tolerance = _TOLERANCE_WITH_JITTER if factors else _TOLERANCE
    probe, growth = Probe(terms, _well_conditioned(graphs, factors)), _Growth(terms, [offset, *siblings])

    # With more points than constants, even a single term cannot fit by chance.
    rng = np.random.default_rng(0)
    points = [_trial_point(terms, rng) for _ in range(len(moved) + 1)]
    try:
        slopes = np.vstack([_slopes(probe, growth, moved, point, tolerance) for point in points])
    except (ValueError, IndexError, np.linalg.LinAlgError):  # What cannot be shown to be an offset is checked.
        return []
    if not slopes.size or not np.isfinite(slopes).all():
        return []
    of_offset, of_others = slopes[:, 0], slopes[:, 1:]
    powers = np.linalg.lstsq(of_others, of_offset, rcond=_STEP)[0]
    if np.abs(of_offset).max() < _LEAST_EFFECT * tolerance or np.abs(of_offset - of_others @ powers).max() > tolerance:
        return []
    return [rv.name for rv, power in zip(scales, powers) if abs(power) > _LEAST_POWER]


def _is_cholesky(node: Node) -> bool:
    return isinstance(getattr(node.op, "core_op", node.op), compat.Cholesky)


def _well_conditioned(graphs: Sequence[Variable], factors: Sequence[Node]) -> list[Variable]:
    """The graphs with the diagonal doubled in each matrix that is factorised.

    That matrix grows in proportion exactly when the original does, but its factor hardly depends on the jitter.
    """
    doubled: dict[Variable, Variable] = {}
    for node in factors:
        [matrix] = substitute(node.inputs, doubled)
        doubled[node.outputs[0]] = node.op(matrix + matrix * pt.eye(matrix.shape[-1], dtype=matrix.dtype))
    return substitute(graphs, doubled)


def _trial_point(terms: Terms, rng: np.random.Generator) -> Point:
    """Return a random point near the start, with each discrete zero set to one.

    An indicator at zero would hide what it multiplies.
    """
    point = near_start(terms, _SPREAD, rng)
    return [x if x.dtype.kind == "f" else np.where(x == 0, 1, x).astype(x.dtype) for x in point]


def _slopes(probe: Probe, growth: "_Growth", moved: Sequence[Variable], point: Point, tolerance: float) -> np.ndarray:
    """Return the central difference of each finite term as each variable grows, as (terms, moved).

    A row is in units of its first entry plus the typical such entry, so that no single term outweighs the rest.
    The unit is large enough for rounding to stay within ``tolerance``.
    """

    def flat(at: Point) -> np.ndarray:
        return np.concatenate([np.ravel(term) for term in probe(at)])

    log_densities = flat(point)
    changes = [flat(growth(point, rv, _STEP)) - flat(growth(point, rv, -_STEP)) for rv in moved]
    finite = np.isfinite(log_densities)
    slopes = np.column_stack(changes)[finite].astype(float)
    size = np.abs(slopes[:, 0])
    typical = np.median(size[size > 0]) if (size > 0).any() else 0
    precision = max(np.finfo(x.dtype).eps for x in point if x.dtype.kind == "f")
    rounding = _LAST_PLACES * precision * (1 + np.abs(log_densities[finite]))
    return slopes / (size + typical + rounding / tolerance)[:, None]


class _Growth:
    """Moves one variable of a point by a step on the log scale.

    An offset, a positive variable or a matrix scale is multiplied by exp(step). Any other is shifted by the step in
    unconstrained space, as a log-scale or the log-odds of a share of variance would be.
    """

    def __init__(self, terms: Terms, standard: Sequence[Variable]) -> None:
        self._free, self._hyper = terms.model.free_RVs, terms.hyper_values()
        self._backward = Probe(terms, terms.backward)
        self._forward = Program([*terms.naturals, *terms.hypers.values()], terms.forward)
        self._start = terms.start
        self._multiplied = dict.fromkeys(standard, True)

    def __call__(self, point: Point, rv: Variable, step: float) -> Point:
        place, moved = self._free.index(rv), list(point)
        if rv not in self._multiplied:
            self._multiplied[rv] = family_name(rv) in _MATRIX_SCALES or self._is_positive(place)
        if self._multiplied[rv]:
            naturals = self._backward(point)
            naturals[place] = np.asarray(naturals[place] * np.exp(step), naturals[place].dtype)
            moved[place] = self._forward(*naturals, *self._hyper)[place]
        else:
            moved[place] = np.asarray(point[place] + step, point[place].dtype)
        return moved

    def _is_positive(self, place: int) -> bool:
        """Whether the variable's support has no negative numbers, and it is no proportion. A Uniform may be a scale."""
        ends = []
        for far in (-_FAR, _FAR):
            point = list(self._start)
            point[place] = np.full_like(point[place], far)
            ends.append(self._backward(point)[place])
        return bool(np.min(ends) >= 0 and (np.max(ends) > 1 or family_name(self._free[place]) == "Uniform"))
