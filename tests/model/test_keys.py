import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from support import regression, regression_data, sweep

import pymc_priorcv as pcv
from pymc_priorcv.core.grid import parse
from pymc_priorcv.model.editing.source import Source
from pymc_priorcv.model.graph.program import building, evaluate
from pymc_priorcv.model.space import Space

COV = np.array([[2.0, 0.5], [0.5, 1.0]])
RING = 1 - np.eye(3, dtype=int)
FORMS = [
    *((name, {"mu": 1, scale: 2}) for name in ("Normal", "LogNormal", "LogitNormal") for scale in ("sigma", "tau")),
    *(("HalfNormal", {scale: 2}) for scale in ("sigma", "tau")),
    *(("TruncatedNormal", {"mu": 1, scale: 2, "lower": 1, "upper": 4}) for scale in ("sigma", "tau")),
    *(("SkewNormal", {"mu": 1, scale: 2, "alpha": 3}) for scale in ("sigma", "tau")),
    *(("StudentT", {"nu": 4, "mu": 1, scale: 2}) for scale in ("sigma", "lam")),
    *(("HalfStudentT", {"nu": 4, scale: 2}) for scale in ("sigma", "lam")),
    *((name, {"alpha": 3, "beta": 2}) for name in ("Cauchy", "Gamma", "InverseGamma", "Weibull", "Beta")),
    *((name, {"mu": 0.4, "sigma": 0.2}) for name in ("Gamma", "InverseGamma", "Beta")),
    *(("Exponential", {name: 2}) for name in ("lam", "scale")),
    *((name, {"p": 0.3}) for name in ("Bernoulli", "Geometric")),
    *(("MvNormal", {"mu": np.ones(2), name: m}) for name, m in (("cov", COV), ("tau", COV), ("chol", np.tril(COV)))),
    ("MvStudentT", {"nu": 4, "mu": np.ones(2), "scale": COV}),
    ("HalfCauchy", {"beta": 2}),
    ("ChiSquared", {"nu": 3}),
    ("Laplace", {"mu": 1, "b": 2}),
    ("AsymmetricLaplace", {"kappa": 2, "mu": 1, "b": 3}),
    ("Logistic", {"mu": 1, "s": 2}),
    ("Gumbel", {"mu": 1, "beta": 2}),
    ("Pareto", {"alpha": 3, "m": 2}),
    ("Wald", {"mu": 1, "lam": 2}),
    ("Kumaraswamy", {"a": 2, "b": 3}),
    ("Uniform", {"lower": 1, "upper": 4}),
    ("Triangular", {"lower": 1, "c": 2, "upper": 4}),
    ("VonMises", {"mu": 1, "kappa": 2}),
    ("Poisson", {"mu": 3}),
    ("Dirichlet", {"a": np.array([1.0, 2, 3])}),
]
SPECIAL = {
    "Beta nu": (lambda v: pm.Beta("x", mu=0.4, nu=v), "nu"),
    "Binomial": (lambda v: pm.Binomial("x", 5, v / 4), "p"),
    "Categorical": (lambda v: pm.Categorical("x", [v / 4, 1 - v / 4]), "p"),
    "ZeroSumNormal": (lambda v: pm.ZeroSumNormal("x", v, shape=(2, 3)), "sigma"),
    "LKJCorr": (lambda v: pm.LKJCorr("x", n=3, eta=v), "eta"),
    "ICAR": (lambda v: pm.ICAR("x", W=RING, sigma=v), "sigma"),
    "LKJ eta": (lambda v: pm.LKJCholeskyCov("x", n=2, eta=v, sd_dist=pm.Exponential.dist(1))[0], "eta"),
    "LKJ sd": (lambda v: pm.LKJCholeskyCov("x", n=2, eta=2, sd_dist=pm.HalfCauchy.dist(v))[0], "sd_dist.beta"),
    "walk": (lambda v: pm.GaussianRandomWalk("x", 0, v, init_dist=pm.Normal.dist(0, 3), shape=4), "sigma"),
    "walk start": (lambda v: pm.GaussianRandomWalk("x", init_dist=pm.Normal.dist(0, v), steps=3), "init_dist.sigma"),
    "AR": (lambda v: pm.AR("x", [0.5], v, init_dist=pm.Normal.dist(0, 3), shape=4), "sigma"),
    "truncated": (lambda v: pm.Truncated("x", pm.Cauchy.dist(0, v), lower=0, shape=2), "beta"),
    "truncation": (lambda v: pm.Truncated("x", pm.Laplace.dist(0, 1), lower=v), "lower"),
    "mixture": (lambda v: pm.Mixture("x", [0.5, 0.5], [pm.Normal.dist(), pm.Laplace.dist(0, v)]), "comp_dists.1.b"),
    "mixed normals": (lambda v: pm.NormalMixture("x", [0.5, 0.5], mu=[0, 1], sigma=v), "sigma"),
    "random partner": (lambda v: pm.Gamma("x", mu=pm.HalfNormal("m"), sigma=v), "sigma"),
    "integer data": (lambda v: pm.HalfCauchy("x", pm.Data("x.beta", v)), "beta"),
}


def around(prior):
    with pm.Model() as model:
        pm.Normal("y", prior().sum(), 1, observed=[0.5, 1.5])
    return model


def assert_same_density(model, row, by_hand):
    """The swept density, and the plain model handed out, against PyMC's own graph of the hand-edited one."""
    with building():
        space = Space(Source(model), [row])
        [candidate] = space.candidates
        density = candidate.density
        point = density.start + ~density.discrete * np.linspace(0.1, 0.4, len(density.start))
        values = dict(zip((x.name for x in density.values), density.layout.split(point)))
        expected, handed_out = (
            m.compile_fn(m.logp(), inputs=m.value_vars, mode=pytensor.compile.Mode("py", "merge"))(values)
            for m in (by_hand, space.model(candidate))
        )
    found = density.log_prior(point[None], [candidate.hyper]) + density.total_log_likelihood(
        point[None], candidate.hyper
    )
    assert np.isfinite(expected)
    # PyMC keeps some literals in single precision.
    np.testing.assert_allclose([found.item(), handed_out], expected, rtol=2e-6)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "written"), FORMS, ids=[f"{f}-{'-'.join(w)}" for f, w in FORMS])
def test_each_parameter_equals_the_model_edited_by_hand(family, written):
    model = around(lambda: getattr(pm, family)("x", **written))
    listed = pcv.hyperparameters(model)
    for name, value in written.items():
        np.testing.assert_allclose(listed[f"x.{name}"], value, rtol=1e-6)
        changed = {name: 1.3 * value}
        by_hand = around(lambda changed=changed: getattr(pm, family)("x", **(written | changed)))
        assert_same_density(model, {f"x.{name}": changed[name]}, by_hand)


@pytest.mark.slow
@pytest.mark.parametrize("name", SPECIAL)
def test_nested_and_special_parameters(name):
    prior, path = SPECIAL[name]
    value = {"Binomial": 2.7 / 4, "Categorical": np.array([2.7 / 4, 1 - 2.7 / 4])}.get(name, 2.7)
    assert_same_density(around(lambda: prior(2)), {f"x.{path}": value}, around(lambda: prior(2.7)))


def test_one_constant_in_two_variables():
    def build(first):
        shared = pytensor.tensor.constant(2.0)
        return around(lambda: pm.Normal("a", 0, first or shared) + pm.Normal("b", 0, shared))

    assert_same_density(build(None), {"a.sigma": 0.3}, build(0.3))


def test_a_vector_for_a_scalar_and_a_scalar_for_a_vector():
    scales = np.array([1.0, 2, 3])
    vector, scalar = around(lambda: pm.Normal("x", 0, scales)), around(lambda: pm.Normal("x", 0, 0.5, shape=3))
    assert_same_density(vector, {"x.sigma": 0.5}, scalar)
    assert_same_density(scalar, {"x.sigma": scales}, vector)


def test_the_users_model_is_untouched_and_independent():
    raw = pytensor.shared(1.0)
    with pm.Model() as model:
        m = pm.Normal("m", pm.Data("center", 0.0), 5, initval=0.25)
        pm.Normal("y", m, raw, observed=regression_data()[1])
    before = pytensor.dprint(model.basic_RVs, file="str"), dict(model.named_vars), dict(model.rvs_to_values)
    best = sweep(model, {"center": [1, 2], "m.sigma": [2, 3]}, criterion="waicr").best_model
    assert before == (pytensor.dprint(model.basic_RVs, file="str"), dict(model.named_vars), dict(model.rvs_to_values))
    pm.set_data({"center": 9.0}, model=best)
    raw.set_value(7.0)
    assert model["center"].get_value() == 0
    assert evaluate([best["y"].owner.inputs[-1]])[0] == 1
    assert best.rvs_to_initial_values[best["m"]] == model.rvs_to_initial_values[m] == 0.25


def rows(grid):
    return parse(grid, lambda key: np.array([1.0, 2.0]) if key == "v" else 2.0, str, float).rows


def test_grid_shapes():
    assert rows({"a": [1, 2], "b": [3, 4]}) == [{"a": a, "b": b} for a in (1, 2) for b in (3, 4)]
    assert rows({("a", "b"): [1, 2]}) == rows([{"a": 1, "b": 1}, {"b": 2, "a": 2}])
    [row] = rows({("a", "v"): pcv.times([10])})
    assert (row["a"], list(row["v"])) == (20, [10, 20])


@settings(derandomize=True, max_examples=30, deadline=None, database=None)
@given(st.lists(st.integers(1, 9999).map(lambda k: k / 100), min_size=1, max_size=6))
def test_containers_give_the_same_values(values):
    kinds = (tuple, np.array, np.float32, pd.Series, pd.Index, xr.DataArray, iter)
    assert all(rows({"a": kind(values)}) == rows({"a": values}) for kind in kinds)


@pytest.mark.slow
def test_order_repeats_and_types_leave_the_scores_alone():
    model = regression(*regression_data())
    plain = sweep(model, {"beta.sigma": range(1, 4)}).table
    mixed = sweep(model, {"beta.sigma": pd.Series([3, 1, 2, 1], dtype="float32")}).table
    pd.testing.assert_frame_equal(mixed, plain.iloc[[2, 0, 1, 0]].reset_index(drop=True), check_exact=True)
