"""What the package assumes of other libraries. A failure here means that one of them has moved."""

import ast
import dataclasses
import importlib
from pathlib import Path

import numpy as np
import nutpie
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pymc.logprob.transforms import LogTransform
from pymc.step_methods.compound import Competence

from pymc_priorcv.model.editing.families import FAMILIES
from pymc_priorcv.upstream import compat, optional
from pymc_priorcv.upstream import nutpie as nutpie_internals
from pymc_priorcv.upstream import pymc as pymc_internals
from pymc_priorcv.upstream import pytensor as pytensor_internals

PACKAGE = Path(compat.__file__).parents[1]
LIBRARIES = ("nutpie", "pymc", "pytensor")
#: Internal, though they have no underscore.
INTERNAL_MODULES = ("nutpie.compile_pymc", "pytensor.link.numba")
INTERNAL_ATTRIBUTES = {"jit_fn", "get_arrow_trace", "_coords", "_dim_lengths", "_competence"}
OPTIONAL = [x for x in vars(optional).values() if isinstance(x, optional.OptionalClass)]


def private_uses(source):
    """The private upstream names that a module imports, or reaches as attributes."""
    nodes = list(ast.walk(ast.parse(source)))
    imported = {}
    for node in nodes:
        if isinstance(node, ast.Import):
            imported |= {x.asname or x.name: x.name for x in node.names}
        elif isinstance(node, ast.ImportFrom) and not node.level:
            imported |= {x.asname or x.name: f"{node.module}.{x.name}" for x in node.names}
    paths, uses = list(imported.values()), []
    for node in nodes:
        if isinstance(node, ast.Attribute):
            root, _, rest = ast.unparse(node).partition(".")
            paths.append(f"{imported.get(root)}.{rest}")
            uses += [node.attr] if node.attr in INTERNAL_ATTRIBUTES else []
    for path in paths:
        library, *parts = path.split(".")
        hidden = any(part.startswith("_") and not part.endswith("__") for part in parts)
        if library in LIBRARIES and (hidden or f"{path}.".startswith(tuple(f"{x}." for x in INTERNAL_MODULES))):
            uses.append(path)
    return uses


def test_private_names_are_used_only_in_upstream():
    for use in ("from pymc.a import _b", "import pymc as pm; pm.a._b", "import nutpie.compile_pymc", "model._coords"):
        assert private_uses(use)
    for path in PACKAGE.rglob("*.py"):
        if path.parent.name != "upstream":
            assert not private_uses(path.read_text("utf-8")), f"{path} must go through pymc_priorcv/upstream"


def test_pymc_distributions_have_the_expected_classes():
    scales = pm.Exponential.dist(1, size=2)
    packed = pm.LKJCholeskyCov.dist(n=2, eta=2, sd_dist=scales, compute_corr=False)
    assert type(packed.owner.op) is pymc_internals.PackedLKJ.rv_type
    assert type(pm.HurdleGamma.dist(0.5, 1, 1).owner.op) is pymc_internals.Hurdle.rv_type
    assert pymc_internals.is_logit_normal(pm.LogitNormal.dist().owner.op)
    assert all(isinstance(kind, type) for kind in FAMILIES)


def test_pymc_gives_default_transforms_and_competence():
    assert isinstance(pymc_internals.default_transform(pm.HalfNormal.dist()), LogTransform)
    assert pymc_internals.default_transform(pm.Normal.dist()) is None
    assert pymc_internals.competence(pm.NUTS, pm.Normal.dist()) > Competence.INCOMPATIBLE
    assert pymc_internals.competence(pm.NUTS, pm.Poisson.dist(1)) == Competence.INCOMPATIBLE


def test_pymc_models_take_dimensions():
    model, length = pm.Model(), pytensor.shared(2)
    pymc_internals.set_dims(model, {"city": ("a", "b")}, {"city": length})
    assert model.coords == {"city": ("a", "b")} and model.dim_lengths["city"] is length


def test_pytensor_exposes_its_numba_function_and_cache():
    x = pt.dvector()
    inner, key = pytensor_internals.jitted(pytensor.function([x], [x + 1], compat.numba_mode()))
    assert inner(np.ones(1))[0] == 2
    assert isinstance(key, str) or not pytensor.config.numba__cache
    assert pytensor_internals.from_source("def f():\n    return one", "f", {"one": 1}, None)() == 1


def test_nutpie_has_the_fields_of_a_compiled_model():
    fields = {field.name for field in dataclasses.fields(nutpie.compile_pymc.CompiledPyMCModel)}
    assert {"compiled_logp_func", "compiled_expand_func", "user_data", "shape_info", "_n_dim", "_shapes"} <= fields


def test_nutpie_raw_trace_holds_the_ordinary_one():
    model = nutpie.compiled_pyfunc.from_pyfunc(
        2, lambda: lambda v: (-v @ v / 2, -v), lambda *_: lambda v: {"v": v.copy()}, [np.dtype(float)], [(2,)], ["v"]
    )
    options = {"draws": 20, "tune": 30, "chains": 2, "cores": 1, "seed": 1, "progress_bar": False}
    options |= compat.low_rank_options()
    raw = nutpie_internals.read_raw_trace(nutpie.sample(model, **options, **nutpie_internals.RAW_TRACE), 20, ["logp"])
    ordinary = nutpie.sample(model, **options)
    np.testing.assert_array_equal(raw["v"], compat.group(ordinary, "posterior")["v"])
    np.testing.assert_array_equal(raw["logp"], compat.group(ordinary, "sample_stats")["logp"])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", OPTIONAL, ids=lambda kind: kind.name)
def test_optional_classes_are_where_they_are_looked_for(kind):
    pytest.importorskip(kind.module.partition(".")[0])
    if kind is optional.DIMS_CIRCULAR and pm.__version__.startswith(("5.", "6.3.")):
        pytest.skip("newer than this PyMC")
    assert isinstance(getattr(importlib.import_module(kind.module), kind.name), type)


@pytest.mark.parametrize("sign", [1, -1])
def test_psis_keeps_the_order_of_weights_whichever_sign_arviz_expects(sign, monkeypatch, request):
    original = compat._psislw
    monkeypatch.setattr(compat, "_psislw", lambda values, efficiency: original(sign * values, efficiency))
    compat._psis_sign.cache_clear()
    request.addfinalizer(compat._psis_sign.cache_clear)
    log_weights = np.random.default_rng(0).normal(size=500)
    assert np.corrcoef(compat.pareto_smooth(log_weights, 1.0)[0], log_weights)[0, 1] > 0.99
