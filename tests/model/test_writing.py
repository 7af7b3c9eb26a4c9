"""Every distribution's keys, and priors written out: each line is run, and must give the same density."""

import inspect
import re

import numpy as np
import pymc as pm
import pytest
from support import linear, regression, regression_data, sweep

import pymc_priorcv as pcv
from pymc_priorcv.model.editing import writing
from pymc_priorcv.model.editing.keys import Keys
from pymc_priorcv.model.graph.program import building, evaluate
from pymc_priorcv.model.graph.rewrites import simplify

X, Y = regression_data()
EYE, NORMAL = np.eye(2), pm.Normal.dist
PAIR = pm.MvNormal.dist([0, 0], EYE)
SCALES = {"mu": 0.5, "sigma": 2}
#: The keywords of each distribution. The last is the one that is swept.
EXAMPLES = {
    **dict.fromkeys(["Normal", "LogNormal", "Lognormal", "LogitNormal", "Moyal"], SCALES),
    **{name: {"alpha": 3, "beta": 2} for name in ["Beta", "Cauchy", "Gamma", "InverseGamma", "Weibull"]},
    **{name: {"p": 0.4} for name in ["Bernoulli", "Geometric"]},
    **{name: {"mu": 3} for name in ["Poisson", "Wald"]},
    "HalfNormal": {"sigma": 2},
    "HalfStudentT": {"nu": 4, "sigma": 2},
    "AsymmetricLaplace": {"kappa": 2, "mu": 0.5, "b": 3},
    "BetaBinomial": {"n": 5, "alpha": 3, "beta": 2},
    "Binomial": {"n": 5, "p": 0.4},
    "CAR": {"mu": np.zeros(2), "W": 1 - EYE, "alpha": 0.5, "tau": 2},
    "Categorical": {"p": [0.4, 0.6]},
    "Censored": {"dist": NORMAL(0, 2), "lower": -1, "upper": 3},
    "ChiSquared": {"nu": 3},
    "Dirichlet": {"a": [2, 3]},
    "DirichletMultinomial": {"n": 4, "a": [2, 3]},
    "DiscreteWeibull": {"beta": 2, "q": 0.5},
    "ExGaussian": SCALES | {"nu": 3},
    "Exponential": {"lam": 2},
    "GaussianRandomWalk": {"init_dist": NORMAL(), "shape": 3} | SCALES,
    "Gumbel": {"mu": 0.5, "beta": 2},
    "HalfCauchy": {"beta": 2},
    "HurdleGamma": {"alpha": 3, "beta": 2, "psi": 0.7},
    "HurdleLogNormal": {"psi": 0.7} | SCALES,
    "HurdleNegativeBinomial": {"psi": 0.7, "mu": 3, "alpha": 2},
    "HurdlePoisson": {"mu": 3, "psi": 0.7},
    "ICAR": {"W": 1 - EYE.astype(int), "sigma": 2},
    "Kumaraswamy": {"a": 2, "b": 3},
    "LKJCholeskyCov": {"n": 2, "sd_dist": pm.Exponential.dist(2, shape=2), "eta": 3},
    "LKJCorr": {"n": 3, "eta": 3},
    "Laplace": {"mu": 0.5, "b": 2},
    "Logistic": {"mu": 0.5, "s": 2},
    "MatrixNormal": {"mu": 0 * EYE, "colcov": 3 * EYE, "rowcov": EYE + 1},
    "Mixture": {"comp_dists": [NORMAL(), pm.Laplace.dist(1, 2)], "w": [0.4, 0.6]},
    "Multinomial": {"n": 3, "p": [0.4, 0.6]},
    "MvGaussianRandomWalk": {"init_dist": PAIR, "shape": (3, 2), "mu": [0, 1], "cov": EYE + 1},
    "MvNormal": {"mu": [0, 1], "cov": EYE + 1},
    "MvStudentT": {"mu": [0, 1], "nu": 4, "scale": EYE + 1},
    "MvStudentTRandomWalk": {"init_dist": PAIR, "shape": (3, 2), "mu": [0, 1], "nu": 4, "scale": EYE},
    "NegativeBinomial": {"mu": 3, "alpha": 2},
    "NormalMixture": {"w": [0.4, 0.6], "mu": [0, 1], "sigma": 2},
    "Pareto": {"m": 1, "alpha": 3},
    "Rice": {"nu": 3, "sigma": 2},
    "SkewNormal": SCALES | {"alpha": 3},
    "SkewStudentT": {"a": 2, "b": 3} | SCALES,
    "StickBreakingWeights": {"K": 2, "alpha": 2},
    "StudentT": {"nu": 4} | SCALES,
    "Triangular": {"lower": 0, "upper": 3, "c": 2},
    "Truncated": {"dist": pm.Laplace.dist(0, 2), "lower": -1, "upper": 3},
    "TruncatedNormal": {"lower": -1} | SCALES,
    "Uniform": {"lower": 0, "upper": 3},
    "VonMises": {"mu": 0.5, "kappa": 2},
    "Wishart": {"nu": 4, "V": EYE + 1},
    "ZeroSumNormal": {"shape": 3, "sigma": 2},
    "AR": {"init_dist": NORMAL(shape=1), "shape": 4, "rho": [0.5], "sigma": 2},
}  # fmt: skip
#: These are written with another of the examples, or have no parameter that a prior would sweep.
OTHERS = {
    *("Continuous", "Discrete", "Distribution", "SymbolicRandomVariable", "CustomDist", "DensityDist", "Simulator"),
    *("Flat", "HalfFlat", "DiracDelta", "Interpolated", "DiscreteUniform", "HyperGeometric", "RandomWalk"),
    *("OrderedLogistic", "OrderedMultinomial", "OrderedProbit", "GARCH11", "EulerMaruyama", "KroneckerNormal"),
    *("ZeroInflatedBinomial", "ZeroInflatedNegativeBinomial", "ZeroInflatedPoisson"),
    "PolyaGamma",  # Its density needs another package.
}


def test_every_distribution_of_pymc_is_accounted_for():
    classes = {name for name in pm.distributions.__all__ if inspect.isclass(getattr(pm, name))}
    assert classes - OTHERS == set(EXAMPLES)


def density(model, value):
    return evaluate(simplify([pm.logp(model["x"], value)]))[0]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("family", EXAMPLES)
def test_a_key_sets_what_its_keyword_does_and_the_line_of_code_runs(family):
    def build(keywords):
        with pm.Model() as model:
            getattr(pm, family)("x", **keywords)
        return model

    given = EXAMPLES[family]
    name = list(given)[-1]
    value = np.array(given[name][::-1] if name in ("p", "w") and np.ndim(given[name]) else 0.75 * np.array(given[name]))
    with building():
        keys = Keys(build(given))
        np.testing.assert_allclose(keys.sweepable()[f"x.{name}"], given[name])
        edited, direct = keys.edit({f"x.{name}": value})[0], build(given | {name: value})
        point = Keys(direct).start[direct["x"]]
        point = {"Censored": value, "ICAR": np.array([1.0, -1]), "Multinomial": np.array([3, 0])}.get(family, point)
        with pm.Model() as pasted:
            exec(writing.code(edited, ["x"]), {"pm": pm, "np": np})
        want = density(direct, point)
        np.testing.assert_allclose([density(edited, point), density(pasted, point)], [want, want], rtol=1e-6)
        assert not np.allclose(density(keys.model, point), want)


def test_priors_are_described_one_to_a_line():
    with pm.Model(coords={"term": list("abc")}) as model:
        sigma = pm.Exponential("sigma", 2)
        tau = pm.HalfCauchy("tau", 0.1 * sigma)
        pm.Normal("y", X @ pm.Normal("beta", pm.Data("centre", 0.0), tau, dims="term"), sigma, observed=Y)
    assert pcv.describe_priors(model).splitlines() == [
        "sigma ~ Exponential(lam=2)",
        "tau ~ HalfCauchy(beta=0.1 * sigma)",
        "beta ~ Normal(mu=centre, sigma=tau, dims=('term',))",
    ]


@pytest.mark.slow
def test_times_scales_an_expression():
    def build(factor=0.5):
        with pm.Model() as model:
            sigma = pm.HalfNormal("sigma", 2)
            pm.Normal("y", X @ pm.Normal("beta", 0, factor * sigma, shape=3), sigma, observed=Y)
        return model

    result = sweep(build(), {"beta.sigma": pcv.times([0.1, 4])}, method="auto")
    np.testing.assert_allclose(
        result.table["loo"], sweep(build, {"factor": [0.05, 2]}, method="auto").table["loo"], atol=1e-4
    )
    with pm.Model() as pasted:
        exec(result.code(0), {"pm": pm, "sigma": pm.HalfNormal("sigma", 2)})
    assert pasted["beta"].owner.inputs[-1].eval({pasted["sigma"]: 3.0}, mode="FAST_COMPILE") == pytest.approx(0.15)
    with pytest.raises(ValueError, match=r"comes from 'sigma'\. To scale that expression, use .*times"):
        sweep(build(), {"beta.sigma": [1, 2]})


@pytest.mark.slow
def test_a_key_that_a_candidate_leaves_out_keeps_its_value():
    result = sweep(regression(X, Y, 0.3), [{"beta.mu": 0}, {}, {"beta.sigma": 5}], method="auto")
    np.testing.assert_allclose(30 * result.table["loo"], linear(X, Y, [0.3, 0.3, 5])[0])
    result = sweep(regression(X, Y, 0.3), [{"beta": NORMAL(0, 5)}, {}], method="auto")
    np.testing.assert_allclose(30 * result.table["loo"], linear(X, Y, [5, 0.3])[0])
    assert result.best == {"beta": "current"} and "sigma=0.3" in result.code()


def test_code_for_data_and_awkward_names_runs():
    name = "a'\n; b|*c*"
    with pm.Model() as model:
        pm.Normal("y", pm.Normal(name, pm.Data("centre", 0.0), 1), observed=Y)
    result = sweep(model, {f"{name}.sigma": [0.25], "centre": [0.5]}, method="auto")
    with pm.Model() as pasted:
        exec(result.code(), {"pm": pm, "centre": pm.Data("centre", 0.0)})
    assert pcv.hyperparameters(pasted).items() >= result.best.items()
    rows = result.report().partition("\n\n")[2].splitlines()
    assert {len(re.findall(r"(?<!\\)\|", row)) for row in rows} == {4} and "*c*" not in rows[0]


@pytest.mark.slow
def test_a_model_config_rebuilds_the_prior():
    pytest.importorskip("pymc_extras")
    with pm.Model(coords={"term": list("abc")}) as model:
        pm.Normal("y", X @ pm.Laplace("beta", 0, 1, dims="term"), observed=Y)
    result = sweep(model, {"beta.b": [[0.1, 0.2, 0.3]]}, method="auto")
    with pm.Model(coords=model.coords) as pasted:
        result.model_config["beta"].create_variable("beta")
    np.testing.assert_allclose(pcv.hyperparameters(pasted)["beta.b"], [0.1, 0.2, 0.3])


@pytest.mark.slow
def test_the_report_claims_what_was_done():
    grid = {"beta.sigma": [0.05, 0.3, 5]}
    result = sweep(regression(X, Y, 5), grid, quantities={"first": lambda d: d["beta"][..., 0]}, method="auto")
    text, row = result.report(), result.estimates.iloc[2]
    assert (
        "3 settings of beta.sigma by leave-one-out" in text and "numerical integration" in text and "MCMC" not in text
    )
    assert f"| beta.sigma = 5 (current) | {result.table['elpd_diff'][2]:.2f}" in text
    assert f"{row['mean']:.3g} ({row['lower']:.3g} to {row['upper']:.3g})" in text
    capped = sweep(regression(X, Y, 5), grid, max_fits=1).report()
    assert "importance sampling" in capped and "failed its checks" in capped and capped.count("\n|") < 5


@pytest.mark.slow
def test_the_verdict_is_quiet_on_what_nobody_asked_for():
    grid = {"beta.sigma": [0.01, 0.3, 5]}
    result = sweep(regression(X, Y), grid, method="auto")
    assert not re.search("dic\\b|waicr|Notes", str(result) + result._repr_html_()) and result.table["dic"].notna().all()
    asked = str(sweep(regression(X, Y), {"beta.sigma": [1, 5]}, include=["dic", "waicr"], method="auto"))
    assert "dic, waicr agree" in asked
    scaled = sweep(regression(X, 10 * Y), {"beta.sigma": np.geomspace(0.01, 5, 12)}, method="auto").plot(["dic"])
    assert any(line.get_marker() == "^" and line.get_color() == "C2" for line in scaled.lines)
