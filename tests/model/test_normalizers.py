"""Each distribution that counts as normalised is integrated, and the others get no free energy."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.graph.replace import vectorize_graph
from scipy import stats
from support import sweep

from pymc_priorcv.model.density import normalizer
from pymc_priorcv.model.graph.program import evaluate
from pymc_priorcv.upstream import compat

pytestmark = pytest.mark.usefixtures("no_sampling")
W = np.roll(np.eye(4), 1, 0) + np.roll(np.eye(4), -1, 0)
COV, NORMAL = np.array([[1, 0.3], [0.3, 0.6]]), {"mu": 0.3, "sigma": 0.8}
SCALAR = {
    pm.AsymmetricLaplace: {"kappa": 1.5, "b": 2, "mu": 0.2},
    pm.Beta: {"alpha": 2, "beta": 3},
    pm.Cauchy: {"alpha": 0, "beta": 0.7},
    pm.ExGaussian: NORMAL | {"nu": 2},
    pm.Exponential: {"lam": 2},
    pm.Gamma: {"alpha": 3, "beta": 2},
    pm.Gumbel: {"mu": 0, "beta": 2},
    pm.HalfCauchy: {"beta": 2},
    pm.HalfNormal: {"sigma": 2},
    pm.HalfStudentT: {"nu": 4, "sigma": 2},
    pm.Interpolated: {"x_points": np.arange(3.0), "pdf_points": np.array([1.0, 5, 2])},
    pm.InverseGamma: {"alpha": 3, "beta": 2},
    pm.Kumaraswamy: {"a": 2, "b": 3},
    pm.Laplace: {"mu": 0, "b": 2},
    pm.Logistic: {"mu": 0, "s": 2},
    pm.LogNormal: NORMAL,
    pm.Moyal: NORMAL,
    pm.Normal: NORMAL,
    pm.Pareto: {"alpha": 3, "m": 0.5},
    pm.Rice: {"nu": 1.5, "sigma": 0.7},
    pm.SkewNormal: NORMAL | {"alpha": 2},
    pm.SkewStudentT: NORMAL | {"a": 2, "b": 3},
    pm.StudentT: NORMAL | {"nu": 4},
    pm.Triangular: {"lower": 0, "c": 1, "upper": 3},
    pm.TruncatedNormal: NORMAL | {"lower": 0, "upper": 2},
    pm.Uniform: {"lower": 0, "upper": 2},
    pm.VonMises: {"mu": 0, "kappa": 2},
    pm.Wald: {"mu": 1.5, "lam": 2},
    pm.Weibull: {"alpha": 2, "beta": 3},
    pm.Bernoulli: {"p": 0.3},
    pm.BetaBinomial: {"n": 5, "alpha": 2, "beta": 3},
    pm.Binomial: {"n": 5, "p": 0.3},
    pm.Categorical: {"p": [0.2, 0.3, 0.5]},
    pm.DiscreteUniform: {"lower": 1, "upper": 4},
    pm.DiscreteWeibull: {"q": 0.7, "beta": 1.2},
    pm.Geometric: {"p": 0.3},
    pm.HyperGeometric: {"N": 20, "k": 8, "n": 5},
    pm.NegativeBinomial: {"mu": 3, "alpha": 2},
    pm.Poisson: {"mu": 3},
}
INIT = pm.Normal.dist(0, 0.7)
VECTOR = {
    "Dirichlet": lambda: pm.Dirichlet("x", [2, 3, 4]),
    "StickBreakingWeights": lambda: pm.StickBreakingWeights("x", alpha=2, K=2),
    "MvNormal": lambda: pm.MvNormal("x", 0, COV),
    "MvStudentT": lambda: pm.MvStudentT("x", nu=5, mu=np.zeros(2), scale=COV),
    "MatrixNormal": lambda: pm.MatrixNormal("x", np.zeros((2, 1)), rowcov=COV, colcov=2 * np.eye(1)),
    "KroneckerNormal": lambda: pm.KroneckerNormal("x", np.zeros(2), covs=[COV, 2 * np.eye(1)], sigma=0.5),
    "ZeroSumNormal": lambda: pm.ZeroSumNormal("x", 0.7, shape=3),
    "RandomWalk": lambda: pm.GaussianRandomWalk("x", sigma=0.6, init_dist=INIT, shape=2),
    "AR": lambda: pm.AR("x", [0.5], sigma=0.6, init_dist=INIT, shape=2),
    "GARCH11": lambda: pm.GARCH11("x", 0.5, 0.2, 0.1, 0.8, shape=2),
    "EulerMaruyama": lambda: pm.EulerMaruyama("x", 0.5, lambda x, a: (-a * x, 0.8), [0.3], init_dist=INIT, shape=2),
    "Truncated": lambda: pm.Truncated("x", pm.Laplace.dist(0, 1), lower=0.5),
    "Mixture": lambda: pm.NormalMixture("x", [0.3, 0.7], [-1, 1], 0.6),
}
if compat.MATRICES_ARE_NORMALISED:
    VECTOR |= {
        "LKJCorr": lambda: pm.LKJCorr("x", n=3, eta=3),
        "LKJCholeskyCov": lambda: pm.LKJCholeskyCov("x", n=2, eta=3, sd_dist=pm.LogNormal.dist(0, 0.5, shape=2)),
        "Wishart": lambda: pm.Wishart("x", 5, COV / 5),
    }


def test_every_scalar_distribution_integrates_to_one():
    assert {family.rv_type for family in SCALAR} == normalizer._UNIVARIATE
    edges = np.sinh(np.linspace(-9, 9, 60_001))
    for family, parameters in SCALAR.items():
        rv = family.dist(**parameters)
        nodes, widths = (edges[1:] + edges[:-1]) / 2, np.diff(edges)
        if rv.dtype.startswith("int"):
            nodes, widths = np.arange(-2, 150), 1
        density = np.exp(np.nan_to_num(evaluate([pm.logp(rv, nodes)])[0], nan=-np.inf))
        assert (density * widths).sum() == pytest.approx(1, abs=2e-3), family


def test_count_vectors_sum_to_one():
    counts = np.array([[i, j, 4 - i - j] for i in range(5) for j in range(5 - i)])
    for rv in (pm.Multinomial.dist(4, [0.2, 0.3, 0.5]), pm.DirichletMultinomial.dist(4, [1, 2, 3])):
        assert np.exp(evaluate([pm.logp(rv, counts)])[0]).sum() == pytest.approx(1)


@pytest.mark.slow
@pytest.mark.parametrize("name", VECTOR)
def test_vector_and_composed_distributions_integrate_to_one(name):
    with pm.Model() as model:
        VECTOR[name]()
    assert normalizer.is_normalised(model, model["x"])
    [value], shape = model.value_vars, {"LKJCorr": 3, "LKJCholeskyCov": 3, "Wishart": 3, "MatrixNormal": (2, 1)}
    shape = np.empty(shape.get(name, 2) if value.ndim else ()).shape
    uniform = stats.qmc.Sobol(int(np.prod(shape)), seed=0).random(1024).reshape(-1, *shape)
    points, batch = stats.t.ppf(uniform, 3), pt.tensor(shape=(None, *shape))
    levels = pytensor.function(
        [batch], vectorize_graph(model.logp(), {value: batch}), mode=pytensor.Mode("py", "merge")
    )
    with np.errstate(all="ignore"):
        ratios = np.exp(levels(points) - stats.t.logpdf(points, 3).reshape(1024, -1).sum(1))
    assert np.nan_to_num(ratios).mean() == pytest.approx(1, abs=0.06)


def own_density(name, **options):
    return pm.CustomDist(name, 0.0, logp=lambda x, mu: -((x - mu) ** 2), **options)


UNKNOWN = {
    "CAR": lambda: pm.CAR("x", np.zeros(4), W, 0.5, 1),
    "nested Flat": lambda: pm.GaussianRandomWalk("x", init_dist=pm.Flat.dist(), shape=3),
    "Flat in a CustomDist": lambda: pm.CustomDist("x", dist=lambda size: 2 * pm.Flat.dist(size=size)),
    "own density in a mixture": lambda: pm.Mixture(
        "x", [0.5, 0.5], [pm.Normal.dist(), pm.CustomDist.dist(0.0, logp=lambda x, mu: -(x**2))]
    ),
    "point masses": lambda: pm.Censored("x", pm.Normal.dist(), lower=-1, upper=1),
    "clipped": lambda: pm.CustomDist("x", dist=lambda size: pt.clip(pm.Normal.dist(size=size), -1, 1)),
    "observed CAR": lambda: pm.CAR("x", np.zeros(4), W, 0.5, 1, observed=np.arange(4.0)),
    "observed own density": lambda: own_density("x", observed=np.arange(4.0)),
}


@pytest.mark.parametrize("name", UNKNOWN)
def test_what_is_not_listed_has_no_free_energy(name):
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("m") + UNKNOWN[name]().sum(), observed=[0.0, 1.0])
    with pytest.raises(ValueError, match=r"undefined: .*'x' is (not known to integrate|improper).*log_normalizer"):
        sweep(model, {"m.sigma": [1, 2]}, criterion="free_energy")


def test_censored_data_and_derived_densities_are_normalised():
    with pm.Model() as model:
        scale = pm.CustomDist("scale", dist=lambda size: pm.Normal.dist(size=size).exp())
        mean = pm.Normal("mean", pt.maximum(scale, 1))
        pm.Censored("y", pm.Normal.dist(mean), lower=0, upper=None, observed=[0.0, 1.0])
        pm.HurdleGamma("z", 0.5, 2, scale, observed=[0.0, 1.0])
        pm.ZeroInflatedPoisson("k", 0.5, scale, observed=[0, 1])
        pm.LogitNormal("p", mean, 1, observed=[0.2, 0.4])
    assert all(normalizer.is_normalised(model, rv) for rv in model.basic_RVs)


def test_a_likelihood_without_its_constant_is_not_compared_with_one_that_has_it():
    def build(form):
        with pm.Model() as model:
            mean, data = pm.Normal("m") * np.ones(4), np.arange(4.0)
            if form == "car":
                pm.CAR("y", mean, W, 0.5, 1, observed=data)
            else:
                pm.MvNormal("y", mean, tau=2 * np.eye(4) - 0.5 * W, observed=data)
        return model

    with pytest.raises(ValueError, match="leave a constant out"):
        sweep(build, {"form": ["car", "normal"]})
