"""Copy a model, replacing some of its variables on the way.

PyMC's ``clone_model`` refuses initial values, reorders variables, and shares raw shared
variables with the original, so the copy is made here.
"""

import copy
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

import numpy as np
import pymc as pm
from pymc.distributions.transforms import ChainedTransform, Ordered
from pymc.model.fgraph import deepcopy_shared_variable
from pytensor.compile import SharedVariable
from pytensor.graph.traversal import toposort
from scipy.sparse import issparse

from pymc_priorcv.core.aliases import Model, Node, Transform, Variable
from pymc_priorcv.model.graph.digests import digest
from pymc_priorcv.model.graph.precision import (
    data_in_double,
    has_single_precision,
    in_precision_of,
    is_single,
    node_in_double,
)
from pymc_priorcv.model.graph.rewrites import depends
from pymc_priorcv.upstream.pymc import default_transform, set_dims

from .parameters import rebuilt

#: Given a function that copies any graph of the old model, returns the replacement.
Edit = Callable[[Callable[[Variable], Variable]], Variable]


@dataclass(frozen=True)
class Annotations:
    """Facts about a model that its graph does not record. Copies of the model keep them.

    ``centring`` has, for each intercept of centred predictors, their means by the name of their coefficients.
    ``renamed`` has the new name of each variable that keys still call by its old one.
    """

    centring: Mapping[str, Mapping[str, np.ndarray]] = field(default_factory=dict)
    renamed: dict[str, str] = field(default_factory=dict)


def annotations(model: Model) -> Annotations:
    return vars(model).get("priorcv_annotations", Annotations())


def copy_model(
    model: Model,
    edits: Mapping[Variable, Edit] | None = None,
    observed: Mapping[Variable, Variable] | None = None,
    new_families: tuple[Variable, ...] = (),
) -> Model:
    """Return a copy of ``model`` that shares no mutable state with it.

    ``edits`` replaces variables, ``observed`` gives observed variables new values, and the
    variables in ``new_families`` have a new family and so get a new default transform.
    """
    return _copy_with(_Copier(edits or {}), model, observed or {}, new_families)


def without(model: Model, edits: Mapping[Variable, Edit], idle: Collection[Variable]) -> Model:
    """Return a copy in which some free variables are replaced by other graphs, and so are no longer its variables.

    The ``idle`` variables are left out too, with the Deterministics that are computed from them.
    """
    gone = {*edits, *idle, *(x for x in model.deterministics if depends([x], idle))}
    new = _copy_with(_Copier(edits), model, {}, (), gone)
    new.priorcv_annotations = Annotations(renamed=annotations(model).renamed)
    return new


def model_in_double(model: Model) -> Model:
    """The model itself, or a copy in float64 if it has any single precision. PyMC's step methods need a model."""
    if not has_single_precision(model):
        return model
    return _copy_with(_DoublingCopier({}), model, {}, ())


def copy_of(graph: Variable) -> Edit:
    """The edit that puts a copy of ``graph`` in a variable's place."""
    return lambda copy_graph: copy_graph(graph)


def grafted(model: Model, parts: Model) -> Model:
    """A copy of ``model`` in which each variable of ``parts``, with its transform, replaces that of the same name."""
    if unknown := [rv.name for rv in parts.free_RVs if rv.name not in model.named_vars]:
        raise ValueError(f"the model has no variable {unknown[0]!r}")
    shared = [name for name in parts.named_vars if name in model.named_vars]
    new = copy_model(model, {model[name]: copy_of(parts[name]) for name in shared})
    for rv in parts.free_RVs:
        new.create_value_var(new[rv.name], default_transform=None, transform=parts.rvs_to_transforms[rv])
    return new


class Snapshot:
    """A copy of a model that nothing done later to the user's data or arrays can change.

    Constants may be views of the user's arrays. ``arrays`` holds one private copy of each, by its
    content, so that many snapshots of the same data cost its memory once.
    """

    def __init__(self, model: Model, arrays: dict[str, np.ndarray]) -> None:
        #: Copies a graph over the user's variables into one over the snapshot's.
        self.adopt = _Copier({}, arrays)
        self.model = _copy_with(self.adopt, model, {}, ())
        self.adopt.copies |= {own: own for own in self.model.named_vars.values()}


def _copy_with(
    copier: "_Copier",
    model: Model,
    observed: Mapping[Variable, Variable],
    new_families: tuple[Variable, ...],
    gone: Collection[Variable] = (),
) -> Model:
    """Build a new model from the copier's copies of the variables, with their dims, transforms and initial values."""
    new = pm.Model(name=model.name, model=None, check_bounds=model.check_bounds)
    new.priorcv_annotations = annotations(model)
    set_dims(new, model.coords, {dim: copier(length) for dim, length in model.dim_lengths.items()})
    for name, variable in model.named_vars.items():
        if variable not in gone:
            copier(variable).name = name
            new.named_vars[name] = copier(variable)
    new.named_vars_to_dims.update({name: x for name, x in model.named_vars_to_dims.items() if name in new.named_vars})
    for group in ("free_RVs", "observed_RVs", "potentials", "deterministics", "data_vars"):
        members = dict.fromkeys(getattr(model, group))  # CausalPy lists one twice.
        getattr(new, group).extend(copier(x) for x in members if x not in gone)

    for rv in model.observed_RVs:
        value = observed[rv] if rv in observed else copier(model.rvs_to_values[rv])
        new.create_value_var(copier(rv), default_transform=None, transform=None, value_var=value)
        copier(rv).tag.observations = value
    for rv in (rv for rv in model.free_RVs if rv not in gone):
        transform, initval = model.rvs_to_transforms[rv], model.rvs_to_initial_values.get(rv)
        default = None
        if rv in new_families:
            if added := added_transform(model, rv):
                # The start stays, since a transform such as ``ordered`` needs it.
                default, transform = default_transform(copier(rv)), added
            else:
                transform, initval = default_transform(copier(rv)), None
        with in_precision_of(copier(rv)):
            new.create_value_var(copier(rv), default_transform=default, transform=transform)
        new.rvs_to_initial_values[copier(rv)] = copier(initval) if hasattr(initval, "owner") else copy.copy(initval)
    return new


def added_transform(model: Model, rv: Variable) -> Transform | None:
    """The transform that the user put on ``rv`` beyond its distribution's own, such as ``ordered``."""
    transform = model.rvs_to_transforms[rv]
    if transform is None:
        return None
    if hasattr(rv.type, "dims"):
        # pymc.dims cannot be asked for a default, but its own transforms only map onto a distribution's support.
        is_stock = type(transform).__module__.startswith("pymc.") and not isinstance(transform, Ordered)
        return None if is_stock else transform
    default = default_transform(rv)
    if isinstance(transform, ChainedTransform) and type(transform.transform_list[0]) is type(default):
        rest = transform.transform_list[1:]
        return rest[0] if len(rest) == 1 else ChainedTransform(rest)
    if type(transform) is not type(default):
        return transform
    # An interval that the user made gets its bounds from another function than the distribution's own does.
    return None if _module_of_bounds(transform) == _module_of_bounds(default) else transform


def _module_of_bounds(transform: Transform | None) -> str | None:
    """Where the function that gives an interval transform's bounds is defined. None for other transforms."""
    bounds = getattr(transform, "args_fn", None)
    return getattr(bounds, "__module__", None)


class _Copier:
    """Copies graphs, each variable once."""

    def __init__(self, edits: Mapping[Variable, Edit], arrays: dict[str, np.ndarray] | None = None) -> None:
        self.edits, self.arrays = dict(edits), arrays
        self.copies: dict[Variable, Variable] = {}
        self.editing: set[Variable] = set()

    def __call__(self, variable: Variable) -> Variable:
        if variable in self.copies:
            return self.copies[variable]
        if variable in self.edits:
            self.copies[variable] = self._edit(variable)
        elif variable.owner is None:
            self.copies[variable] = self._leaf(variable)
        else:
            for node in list(toposort([variable], blockers=[*self.copies, *self.edits])):
                if node.outputs[0] not in self.copies:
                    self._copy(node)
        return self.copies[variable]

    def _leaf(self, variable: Variable) -> Variable:
        """Copy a variable that has no inputs, such as a constant or a shared variable."""
        if isinstance(variable, SharedVariable):
            return deepcopy_shared_variable(variable)
        new, data = copy.copy(variable), getattr(variable, "data", None)
        if self.arrays is not None and isinstance(data, np.ndarray):
            new.data = self.arrays.setdefault(digest(data), data.copy(order="K"))
        elif self.arrays is not None and issparse(data):
            new.data = copy.deepcopy(data)
        return new

    def _edit(self, variable: Variable) -> Variable:
        """Return the replacement for a variable. Refuse one that depends on the variable that it replaces."""
        if variable in self.editing:
            raise ValueError(f"The new prior of {variable.name!r} depends on {variable.name!r} itself.")
        self.editing.add(variable)

        def copy_graph(graph: Variable) -> Variable:
            if graph is not variable:
                return self(graph)
            node = graph.owner
            return _remake(node, [self(x) for x in node.inputs])[graph.index]

        return self.edits[variable](copy_graph)

    def _copy(self, node: Node) -> None:
        for old, new in zip(node.outputs, _remake(node, [self(x) for x in node.inputs])):
            if old not in self.edits:
                self.copies[old] = new


class _DoublingCopier(_Copier):
    """Copies graphs into double precision."""

    def _leaf(self, variable: Variable) -> Variable:
        return data_in_double(variable) if is_single(variable.type) else super()._leaf(variable)

    def _copy(self, node: Node) -> None:
        inputs = [self(x) for x in node.inputs]
        has_single = any(is_single(x.type) for x in [*node.inputs, *node.outputs])
        if has_single and isinstance(node.op, pm.SymbolicRandomVariable) and (new := rebuilt(node, inputs)) is not None:
            outputs = new.owner.outputs
        else:
            outputs = node_in_double(node, inputs)
        self.copies.update(zip(node.outputs, outputs))


def _remake(node: Node, inputs: list[Variable]) -> list[Variable]:
    """The outputs of the node's operation on other inputs."""
    old_dtypes = [getattr(x.type, "dtype", None) for x in node.inputs]
    new_dtypes = [getattr(x.type, "dtype", None) for x in inputs]
    if old_dtypes == new_dtypes:
        return node.clone_with_new_inputs(inputs).outputs
    # An integer became a float. A symbolic distribution has its input types built in.
    if isinstance(node.op, pm.SymbolicRandomVariable) and (new := rebuilt(node, inputs)) is not None:
        return new.owner.outputs
    return node.op.make_node(*inputs).outputs
