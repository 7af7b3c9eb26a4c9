"""What is handed back builds the density that was scored, or is refused."""

import numpy as np
import pymc as pm
import pytest
from pymc.distributions import transforms as tr
from support import regression, regression_data, sweep

from pymc_priorcv.model import exports
from pymc_priorcv.model.density.comparison import difference
from pymc_priorcv.model.editing import writing
from pymc_priorcv.model.editing.keys import Keys
from pymc_priorcv.model.graph.program import building

COORDS = {"row": ["a'; 1 / 0 #", "b"], "term": list("xyz")}
RISING = np.array([1.0, 2, 3])
#: Each has a family, and its keywords besides ``sigma``.
PRIORS = {
    "positive": ("Normal", {"transform": tr.Ordered(positive=True), "initval": RISING}),
    "descending": ("Normal", {"transform": tr.Ordered(ascending=False), "initval": RISING[::-1]}),
    "after the default": ("HalfNormal", {"transform": tr.ordered, "initval": RISING}),
    "for the default": ("HalfNormal", {"default_transform": tr.log_exp_m1}),
    "no default": ("HalfNormal", {"default_transform": None}),
    "interval": ("Normal", {"transform": tr.Interval(-1, 4)}),
    "chain": ("Normal", {"transform": tr.Chain([tr.Interval(0.5, None), tr.ordered]), "initval": RISING}),
    "zero sum": ("Normal", {"transform": tr.ZeroSumTransform([-1])}),
    "zero-sum family": ("ZeroSumNormal", {}),
    "truncated": ("TruncatedNormal", {"lower": np.array([-np.inf, -1, -2]), "upper": 5}),
}


def model_with(make, *args, **keywords):
    with pm.Model(coords=COORDS) as model:
        pm.Normal("y", make(*args, **keywords).sum(), observed=[0.3, 1.2])
    return model


def log_density(model, seed):
    """By PyMC's own functions, at a random unconstrained point."""
    rng, [value] = np.random.default_rng(seed), model.value_vars
    start = model.initial_point()[value.name]
    return model.compile_logp(mode="FAST_COMPILE")({value.name: start + rng.normal(0, 0.2, start.shape)})


@pytest.fixture(autouse=True)
def _no_compiler():
    with building():
        yield


@pytest.mark.parametrize(("seed", "name"), list(enumerate(PRIORS)))
def test_code_builds_the_prior_with_the_chosen_scale(seed, name):
    rng, (family, keywords) = np.random.default_rng(seed), PRIORS[name]
    keywords = keywords | [{"shape": 3}, {"dims": "term"}][rng.integers(2)]
    scale = np.asarray(rng.uniform(1.5, 4))
    original, truth = (model_with(getattr(pm, family), "b", sigma=x, **keywords) for x in (1.0, scale))
    text = exports.code(Keys(original).edit({"b.sigma": scale})[0], ["b"], original)

    def paste():
        namespace = {"pm": pm, "np": np}
        exec(text, namespace)
        return namespace["b"]

    assert log_density(model_with(paste), seed) == pytest.approx(log_density(truth, seed), rel=1e-9)


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({}, ""),
        ({"sigma": 1.01}, "'b' would have another log-density"),
        ({"transform": tr.Ordered(positive=True)}, "'b' would have another support"),
        ({"shape": (2, 3), "initval": [RISING, RISING]}, "another shape"),
    ],
)
def test_the_comparison_names_what_differs(keywords, cause):
    usual = {"sigma": 1.0, "shape": 3, "transform": tr.ordered, "initval": RISING}
    found = difference(model_with(pm.Normal, "b", **usual | keywords), model_with(pm.Normal, "b", **usual), ["b"])
    assert cause in found and bool(found) == bool(cause)


def test_code_that_is_wrong_is_refused_and_the_report_remains(monkeypatch):
    result = sweep(regression(*regression_data()), {"beta.sigma": [0.5]}, method="auto")
    monkeypatch.setattr(writing, "constant", lambda graph: np.asarray(7.0))
    with pytest.raises(ValueError, match="code.*'beta' would have another log-density. Use best_model"):
        result.code()
    assert "beta.sigma" in result.report() and "beta.sigma" in str(result)


def test_a_transform_of_ones_own_is_refused():
    class Own(tr.Ordered):
        pass

    model = model_with(pm.Normal, "b", shape=3, transform=Own(), initval=RISING)
    with pytest.raises(ValueError, match="transform of 'b', a Own.*best_model"):
        exports.code(model, ["b"], model)


@pytest.mark.parametrize("name", ["pm", "np", "x'); fail() #", "\N{MICRO SIGN}"])
def test_names_stay_text_and_a_parent_is_written_first(name):
    model = model_with(lambda: pm.Normal("b", RISING, pm.HalfNormal(name), dims=("row", "term")))
    first, second = exports.code(model, ["b", name], model).splitlines()
    assert f"HalfNormal({name!r}" in first and second.startswith("b = ")


def test_a_value_that_the_users_data_cannot_hold_is_refused():
    model = model_with(lambda: pm.Normal("b", 0, pm.Data("scale", np.array(2))))
    with pytest.raises(ValueError, match="best_model"):
        exports.code(Keys(model).edit({"scale": np.asarray(0.5)})[0], ["scale"], model)


@pytest.mark.parametrize("options", [{}, {"centered": False}, {"transform": "exp"}], ids=str)
def test_a_model_config_builds_the_prior_with_the_chosen_hyperprior(options):
    Prior = pytest.importorskip("pymc_extras.prior").Prior

    def prior(scale):
        return Prior("Normal", mu=0, sigma=Prior("HalfNormal", sigma=scale), dims="term", **options)

    model, scale = model_with(prior(1).create_variable, "b"), np.random.default_rng(0).uniform(2, 3)
    name = next(rv.name for rv in model.free_RVs if rv.name.endswith("sigma"))
    chosen = Keys(model).edit({f"{name}.sigma": np.asarray(scale)})[0]
    assert exports.model_config(chosen, [name], {"b": prior(1)})["b"] == prior(round(scale, 11))


def test_a_model_config_keeps_a_shape_and_refuses_a_transform():
    pytest.importorskip("pymc_extras")
    plain = model_with(pm.Normal, "b", shape=3)
    assert model_with(exports.model_config(plain, ["b"], {})["b"].create_variable, "b")["b"].type.shape == (3,)
    ordered = model_with(pm.Normal, "b", dims="term", transform=tr.ordered, initval=RISING)
    with pytest.raises(ValueError, match=r"'b' would have another support or transform. Use code\(\)"):
        exports.model_config(ordered, ["b"], {})


def test_a_constant_that_pytensor_rounds_is_no_difference():
    model = model_with(pm.Beta, "b", 2, 2)
    chosen = Keys(model).edit({"b.alpha": np.asarray(500.0), "b.beta": np.asarray(2000.0)})[0]
    assert exports.code(chosen, ["b"], model) == "b = pm.Beta('b', alpha=500.0, beta=2000.0)"
