"""Write a prior as a person would: to read, as PyMC code, or as an entry of a ``model_config``."""

import copy
import keyword
import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
import xarray as xr
from pymc.distributions import transforms
from pytensor.graph.traversal import ancestors, toposort
from pytensor.tensor.elemwise import DimShuffle

from pymc_priorcv.core.aliases import Model, Transform, Variable
from pymc_priorcv.core.errors import listing
from pymc_priorcv.core.grid import number_label
from pymc_priorcv.model.graph.program import evaluate
from pymc_priorcv.model.graph.rewrites import as_tensors, is_random
from pymc_priorcv.upstream.pymc import default_transform

from .clone import added_transform
from .distributions import written_names
from .families import WRITTEN
from .keys import Keys
from .parameters import family_name, parameters, take_apart
from .roles import imputed

_OPERATORS = {ps.Add: "+", ps.Sub: "-", ps.Mul: "*", ps.TrueDiv: "/", ps.Pow: "**"}
_FUNCTIONS = {ps.Exp: "exp", ps.Log: "log", ps.Sqrt: "sqrt", ps.Abs: "abs", ps.Sigmoid: "sigmoid", ps.Sqr: "sqr"}
#: Written numbers keep this many digits, which hides the rounding of a round trip such as 1 / (1 / rate).
_DIGITS = 12
#: Where code finds PyMC's transforms, and the names there of those that take no options.
_TRANSFORMS = "pm.distributions.transforms"
_PLAIN_TRANSFORMS = ("log", "logodds", "log_exp_m1", "simplex", "circular")
#: The names that code needs for itself. A variable that has one of them is reached as ``model[name]``.
_RESERVED = ("pm", "pmd", "np", "xr", "model", "__builtins__", "__debug__")


class Text(str):
    """A string that a notebook shows as plain lines, without quotes or escapes."""

    __repr__ = str.__str__


def arguments(rv: Variable) -> tuple[str, dict[str, Any]]:
    """Return the name of the variable's family, and by keyword its parameters and the distributions inside it."""
    parts = take_apart(rv)
    if parts is None:
        return family_name(rv), {}
    family, named = parts.family.name, parameters(rv)
    if not family:
        return arguments(parts.inner[""])
    stored = dict(zip(parts.family.stored, parts.stored))
    own = {name.removeprefix("_"): x for name, x in stored.items() if name in WRITTEN} | parts.fixed
    if not parts.inner:
        return family, own | {name: named[name].expression for name in written_names(rv)}
    inner: dict[str, Any] = {prefix.rstrip("."): x for prefix, x in parts.inner.items()}
    if family == "Mixture":
        inner = {"comp_dists": inner.get("", list(inner.values()))}
    elif family.startswith("Hurdle"):
        inner = arguments(inner[""])[1]
    elif "" in inner:
        argument = "innovation_dist" if family == "RandomWalk" else "dist"
        inner[argument] = inner.pop("")
    return family, own | stored | inner


class Writer:
    """Writes a model's priors. With ``exact`` it writes code, and raises where it cannot. Otherwise it abbreviates."""

    def __init__(self, model: Model, exact: bool) -> None:
        self.keys, self.exact = Keys(model), exact
        self.named = list(model.named_vars.values())

    def line(self, rv: Variable) -> str:
        """Write one variable's prior, as a line of PyMC code or as ``name ~ Family(...)``."""
        family, given = arguments(rv)
        texts = self._keywords(given) + self._shape_keywords(rv, family)
        transform = added_transform(self.keys.model, rv)
        if not self.exact:
            if transform:
                texts.append(f"transform={transform.name}")
            return f"{rv.name} ~ {family}({', '.join(texts)})"
        if not given:
            raise ValueError(f"The prior of {rv.name!r} cannot be written as one line. Use best_model.")
        texts += self._transform_keywords(rv, transform)
        module = "pmd" if hasattr(rv.type, "dims") else "pm"
        call = f"{module}.{family}({', '.join([repr(rv.name), *texts])})"
        # LKJCholeskyCov returns a tuple, and not the variable of this name.
        return f"{rv.name} = {call}" if _is_identifier(rv.name) and family != "LKJCholeskyCov" else call

    def _shape_keywords(self, rv: Variable, family: str) -> list[str]:
        """Write the keywords, such as ``dims`` and ``shape``, that give the variable its shape."""
        if family in ("LKJCholeskyCov", "LKJCorr"):  # Their ``n`` gives their shape.
            return []
        shape, dims = self.keys.start[rv].shape, self.keys.model.named_vars_to_dims.get(rv.name)
        if not shape:
            return []
        texts = [f"dims={tuple(dims)!r}"] if dims and all(dims) else []
        # A dimension with no labels may get its length from this very line.
        is_labelled = dims and all(self.keys.model.coords.get(dim) is not None for dim in dims)
        if not texts or (self.exact and not is_labelled and not hasattr(rv.type, "dims")):
            texts.append(f"shape={shape}")
        if family == "ZeroSumNormal" and rv.ndim > 1:
            texts.append(f"n_zerosum_axes={getattr(rv.owner.op, 'ndim_supp', 1)}")
        return texts

    def _transform_keywords(self, rv: Variable, added: Transform | None) -> list[str]:
        """Write the keywords that give the variable its transform, and the ``initval`` for one that the user added.

        ``transform`` follows a distribution's own transform, and ``default_transform`` replaces it.
        """
        whole = self.keys.model.rvs_to_transforms[rv]
        has_default = not hasattr(rv.type, "dims") and default_transform(rv) is not None
        if added is None:
            return ["default_transform=None"] if whole is None and has_default else []
        argument = "default_transform" if added is whole and has_default else "transform"
        return [f"{argument}={self._transform(rv, added)}", f"initval={_literal(self.keys.start[rv])}"]

    def _transform(self, rv: Variable, transform: Transform) -> str:
        """Code for one of PyMC's own transforms, with its options."""
        kind = type(transform)
        for name in _PLAIN_TRANSFORMS:
            if kind is type(getattr(transforms, name)):
                return f"{_TRANSFORMS}.{name}"
        if kind is transforms.Ordered:
            positive, ascending = bool(transform.positive), bool(transform.ascending)
            if ascending and not positive:
                return f"{_TRANSFORMS}.ordered"
            return f"{_TRANSFORMS}.Ordered(positive={positive}, ascending={ascending})"
        if kind is transforms.Chain:
            return f"{_TRANSFORMS}.Chain([{', '.join(self._transform(rv, x) for x in transform.transform_list)}])"
        if kind is transforms.ZeroSumTransform:
            return f"{_TRANSFORMS}.ZeroSumTransform({transform.zerosum_axes})"
        if kind is transforms.Interval:
            bounds = [None if x is None else pt.as_tensor(x) for x in transform.args_fn(*rv.owner.inputs)]
            if not is_random([x for x in bounds if x is not None]):
                return f"{_TRANSFORMS}.Interval({', '.join(map(self._argument, bounds))})"
        raise ValueError(f"The transform of {rv.name!r}, a {kind.__name__}, cannot be written as code. Use best_model.")

    def _keywords(self, given: Mapping[str, Any]) -> list[str]:
        """Write ``name=value`` for each argument but the infinite bounds, which are defaults."""
        texts = {name: self._argument(x) for name, x in given.items()}
        return [f"{name}={text}" for name, text in texts.items() if text not in ("np.inf", "-np.inf", "inf", "-inf")]

    def _argument(self, value: Any) -> str:
        """Write one argument of a distribution: a plain value, an expression, an inner distribution, or a list."""
        if isinstance(value, list):
            return f"[{', '.join(map(self._argument, value))}]"
        if not isinstance(value, Variable):
            return repr(value)
        if value in self.named or not value.owner or take_apart(value) is None:
            return self._expression(value)
        family, given = arguments(value)
        texts = self._keywords(given)
        if not self.exact:
            return f"{family}({', '.join(texts)})"
        shape = tuple(self.keys.value(value.shape).tolist())
        if shape:
            texts.append(f"shape={shape}")
        return f"pm.{family}.dist({', '.join(texts)})"

    def _expression(self, graph: Variable, nested: bool = False) -> str:
        """Write a graph as a formula in the model's named variables. With ``nested``, arithmetic gets parentheses."""
        if graph in self.named:
            return graph.name if _is_identifier(graph.name) or not self.exact else f"model[{graph.name!r}]"
        parents = [x for x in ancestors([graph], self.named) if x in self.named]
        if not parents or (self.exact and not is_random(parents)):
            return self._number(graph)
        op, inputs = graph.owner.op, graph.owner.inputs
        kind = type(getattr(op, "scalar_op", None))
        if kind in (ps.Cast, ps.Identity) or (isinstance(op, DimShuffle) and op.is_left_expand_dims):
            return self._expression(inputs[0], nested)
        if kind in _OPERATORS:
            text = f" {_OPERATORS[kind]} ".join(self._expression(x, nested=True) for x in inputs)
            return f"({text})" if nested else text
        if kind in _FUNCTIONS:
            call = f"{_FUNCTIONS[kind]}({self._expression(inputs[0])})"
            return f"pm.math.{call}" if self.exact else call
        if self.exact:
            raise ValueError(
                f"A parameter made from {listing(repr(x.name) for x in parents)} cannot be written out. Use best_model."
            )
        return f"f({', '.join(x.name for x in parents)})"

    def _number(self, graph: Variable) -> str:
        """Write the value of a graph that is not random."""
        value = constant(graph)
        if not self.exact:
            return number_label(value)
        if isinstance(value, xr.DataArray):
            return f"xr.DataArray({_literal(value.values)}, dims={value.dims})"
        return f"np.array({_literal(value)})" if value.ndim else _literal(value)


def _literal(numbers: np.ndarray) -> str:
    """A number, or nested lists of them, as code."""
    return re.sub("inf|nan", r"np.\g<0>", repr(numbers.tolist()))


def constant(graph: Variable) -> Any:
    """A parameter's value without the axes that broadcasting added. A vector keeps its length."""
    value = evaluate(as_tensors([graph]))[0]
    if value.dtype.kind == "f":
        # Single precision goes by way of its shortest decimal, so that 0.1 is written as 0.1.
        value = value.astype(str).astype(float)
        value = np.vectorize(lambda x: float(f"{x:.{_DIGITS}g}"))(value)
    if value.size > 1 and hasattr(graph.type, "dims"):
        return xr.DataArray(value, dims=graph.type.dims)
    while value.ndim and len(value) == 1:
        value = value.squeeze(0)
    return value


def _is_identifier(name: str) -> bool:
    return name.isidentifier() and not keyword.iskeyword(name) and unicodedata.normalize("NFKC", name) not in _RESERVED


def described(model: Model) -> Text:
    """One line for each prior, such as ``beta ~ Normal(mu=0, sigma=1)``."""
    writer, missing = Writer(model, exact=False), imputed(model)
    return Text("\n".join(writer.line(rv) for rv in model.free_RVs if rv.name not in missing))


def in_order(model: Model, names: Sequence[str]) -> list[str]:
    """The names, each once, with data first and every variable after those that it depends on."""
    variables = [x for x in model.data_vars if x.name in names]
    variables += [x for node in toposort(model.basic_RVs) for x in node.outputs if x in model.basic_RVs]
    return [x.name for x in variables if x.name in names]


def code(chosen: Model, names: Sequence[str]) -> Text:
    """Write a line of code for each of these variables or ``pm.Data`` of the model that has the chosen prior."""
    writer, lines = Writer(chosen, exact=True), []
    for variable in (chosen.named_vars[name] for name in in_order(chosen, names)):
        if variable in chosen.observed_RVs or variable.name in imputed(chosen):
            raise ValueError(f"{variable.name!r} is observed, and has no prior to write. Put the values of best in it.")
        if variable in chosen.data_vars:
            lines.append(f"pm.set_data({{{variable.name!r}: {_literal(variable.get_value())}}})")
        else:
            lines.append(writer.line(variable))
    return Text("\n".join(lines))


def model_config(chosen: Model, names: Sequence[str], config: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of ``config``, with pymc-extras' ``Prior`` objects for these variables as they are in ``chosen``."""
    config = copy.deepcopy(dict(config))
    belongs_to_package = bool(config)
    for name in in_order(chosen, names):
        holder, key, _ = config_place(chosen, config, name)
        old = holder.get(key)
        # The package would not read an entry that is new to its config.
        is_foreign = old is None and belongs_to_package
        new = None if is_foreign else _config_entry(chosen, name, old)
        if new is None:
            raise ValueError(
                f"The chosen value of {name!r} cannot be written as an entry of a model_config. Use code()."
            )
        holder[key] = new
    return config


def config_place(model: Model, config: dict[str, Any], name: str) -> tuple[dict, str, str]:
    """The dict in ``config`` that holds a variable's prior, its key there, and the name under which it is built."""
    places = _config_places(model, config)
    # A prior with a transform is sampled as a variable whose name ends in _raw.
    for built_as in (name, name.removesuffix("_raw")):
        if built_as in places:
            return *places[built_as], built_as
    return config, name, name


def _config_places(model: Model, config: dict[str, Any]) -> dict[str, tuple[dict, str]]:
    """By the name of a variable, the dict in ``config`` that holds its prior or hyperprior, and its key there."""
    places: dict[str, tuple[dict, str]] = {}

    def visit(holder: dict, key: str, name: str) -> None:
        places.setdefault(name, (holder, key))
        inner = getattr(holder[key], "parameters", {})
        sampled_as = f"{name}_raw" if getattr(holder[key], "transform", None) else name
        for argument in inner:
            visit(inner, argument, f"{sampled_as}_{argument}")

    for key in config:
        # pymc-marketing names two of its variables otherwise than their entries.
        names = [rv.name for rv in model.observed_RVs] if key == "likelihood" else [key, f"{key}_contribution"]
        for name in names:
            visit(config, key, name)
    return places


def _config_entry(chosen: Model, name: str, old: Any) -> Any:
    """The variable's ``Prior``, with the hyperpriors and options of ``old``. None if it cannot be written."""
    from pymc_extras.prior import Prior

    rv = chosen.named_vars[name]
    if rv not in chosen.free_RVs or not isinstance(old, Prior | None):
        return None
    family, given = arguments(rv)
    values = {}
    for argument, graph in given.items():
        if isinstance(graph, Variable) and not is_random([graph]):
            value = constant(graph)
            values[argument] = value.item() if value.ndim == 0 else value
    for argument, hyperprior in getattr(old, "parameters", {}).items():
        if isinstance(hyperprior, Prior):
            values.setdefault(argument, hyperprior)
    if not given or set(given) != set(values):
        return None
    options = {"centered": old.centered, "transform": old.transform} if old else {}
    if core_dims := getattr(old, "core_dims", None):
        options["core_dims"] = core_dims
    dims = old.dims if old else chosen.named_vars_to_dims.get(name)
    shape = Keys(chosen).start[rv].shape
    is_entrywise = all(parameter.core_ndim == 0 for parameter in parameters(rv).values())
    if is_entrywise and not dims and not old and np.broadcast_shapes(*map(np.shape, values.values())) != shape:
        # With no dimensions, a Prior takes its shape from its parameters.
        first = next(iter(values))
        values[first] = np.broadcast_to(values[first], shape).copy()
    try:
        return Prior(family, dims=tuple(dims) if dims else None, **options, **values)
    except Exception:  # pymc-extras has an exception of its own for each thing that a Prior cannot state.
        return None
