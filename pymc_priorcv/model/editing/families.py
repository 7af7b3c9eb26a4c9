"""The parameter names that users write, and how PyMC's distributions store them.

An operation forgets its keywords: Gamma keeps 1 / beta, and ``tau`` arrives as a standard
deviation. Each family lists its stored parameters, and the other forms a user may have written.
"""

from collections.abc import Callable
from dataclasses import dataclass

import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.multivariate import LKJCorrRV

from pymc_priorcv.core.aliases import Op, Variable
from pymc_priorcv.upstream import compat
from pymc_priorcv.upstream.pymc import is_logit_normal

#: Hidden parameters that a user does write, under their name less the underscore.
WRITTEN = frozenset({"_n", "_W", "_K", "_c", "_lower", "_upper"})


@dataclass(frozen=True)
class Form:
    """Another parametrisation: ``read`` computes ``names`` from the ``stored`` parameters, and ``write`` inverts it."""

    names: tuple[str, ...]
    stored: tuple[str, ...]
    read: Callable[..., tuple]
    write: Callable[..., tuple]


@dataclass(frozen=True)
class Family:
    """A distribution's name and its stored parameters in order. Those that start with _ are hidden."""

    name: str
    stored: tuple[str, ...]
    forms: tuple[Form, ...] = ()


def _precision(name: str) -> Form:
    """Return the form for a precision 1 / sigma², where the standard deviation is stored."""
    return Form((name,), ("sigma",), lambda sigma: (sigma**-2.0,), lambda tau: (tau**-0.5,))


def _rate(name: str, stored: str) -> Form:
    """Return the form for a rate 1 / scale, where the scale is stored."""
    return Form((name,), (stored,), lambda scale: (1.0 / scale,), lambda rate: (1.0 / rate,))


def _square(name: str, stored: str) -> Form:
    """Return the form for a covariance L Lᵀ, where its Cholesky factor L is stored."""
    return Form((name,), (stored,), lambda chol: (chol @ chol.mT,), lambda cov: (pt.linalg.cholesky(cov),))


def _matrix(stored: str) -> tuple[Form, ...]:
    """Return the forms for the precision matrix and the Cholesky factor, where a covariance is stored."""

    def invert(matrix: Variable) -> tuple:
        return (pt.linalg.inv(matrix),)

    return (
        Form(("tau",), (stored,), invert, invert),
        Form(("chol",), (stored,), lambda cov: (pt.linalg.cholesky(cov),), lambda chol: (chol @ chol.mT,)),
    )


# Each pair of functions below turns stored parameters into those that a user writes, and back.


def _gamma_moments(alpha: Variable, scale: Variable) -> tuple:
    return alpha * scale, alpha**0.5 * scale


def _gamma_from_moments(mu: Variable, sigma: Variable) -> tuple:
    return (mu / sigma) ** 2, sigma**2 / mu


def _inverse_gamma_moments(alpha: Variable, beta: Variable) -> tuple:
    return beta / (alpha - 1.0), beta / (alpha - 1.0) / (alpha - 2.0) ** 0.5


def _inverse_gamma_from_moments(mu: Variable, sigma: Variable) -> tuple:
    return 2.0 + (mu / sigma) ** 2, mu * (1.0 + (mu / sigma) ** 2)


def _beta_moments(alpha: Variable, beta: Variable) -> tuple:
    return alpha / (alpha + beta), (alpha * beta / (alpha + beta + 1.0)) ** 0.5 / (alpha + beta)


def _beta_from_moments(mu: Variable, sigma: Variable) -> tuple:
    size = mu * (1.0 - mu) / sigma**2 - 1.0
    return mu * size, (1.0 - mu) * size


def _beta_mean_and_size(alpha: Variable, beta: Variable) -> tuple:
    return alpha / (alpha + beta), alpha + beta


def _beta_from_mean_and_size(mu: Variable, nu: Variable) -> tuple:
    return mu * nu, nu - mu * nu


def _negative_binomial_mean_and_shape(n: Variable, p: Variable) -> tuple:
    return n * (1.0 - p) / p, n


def _negative_binomial_from_mean_and_shape(mu: Variable, alpha: Variable) -> tuple:
    return alpha, alpha / (mu + alpha)


_TAU = (_precision("tau"),)
_LAM = (_precision("lam"),)
_GAMMA = (_rate("beta", "_scale"), Form(("mu", "sigma"), ("alpha", "_scale"), _gamma_moments, _gamma_from_moments))
_INVERSE_GAMMA = Form(("mu", "sigma"), ("alpha", "beta"), _inverse_gamma_moments, _inverse_gamma_from_moments)
_BETA = (
    Form(("mu", "sigma"), ("alpha", "beta"), _beta_moments, _beta_from_moments),
    Form(("mu", "nu"), ("alpha", "beta"), _beta_mean_and_size, _beta_from_mean_and_size),
)
_COUNTS = Form(("mu", "alpha"), ("n", "p"), _negative_binomial_mean_and_shape, _negative_binomial_from_mean_and_shape)
_RICE = (
    Form(("nu", "sigma"), ("_b", "_sigma"), lambda b, sigma: (b * sigma, sigma), lambda nu, sigma: (nu / sigma, sigma)),
    Form(("b", "sigma"), ("_b", "_sigma"), lambda b, sigma: (b, sigma), lambda b, sigma: (b, sigma)),
)
_WISHART = (
    Family("Wishart", ("nu", "scale_chol"), (_square("V", "scale_chol"),))
    if compat.WISHART_STORES_ROOT
    else Family("Wishart", ("nu", "V"))
)

#: PyMC writes a chi-squared as a Gamma of scale 2.
CHI_SQUARED = Form(("nu",), ("alpha",), lambda alpha: (2.0 * alpha,), lambda nu: (nu / 2.0,))

LOGIT_NORMAL = Family("LogitNormal", ("mu", "sigma"), _TAU)

#: By the exact class of the operation: a subclass may store other parameters.
FAMILIES: dict[type[Op], Family] = {
    pm.Normal.rv_type: Family("Normal", ("mu", "sigma"), _TAU),
    pm.HalfNormal.rv_type: Family("HalfNormal", ("_loc", "sigma"), _TAU),
    pm.LogNormal.rv_type: Family("LogNormal", ("mu", "sigma"), _TAU),
    pm.TruncatedNormal.rv_type: Family("TruncatedNormal", ("mu", "sigma", "lower", "upper"), _TAU),
    pm.SkewNormal.rv_type: Family("SkewNormal", ("mu", "sigma", "alpha"), _TAU),
    pm.StudentT.rv_type: Family("StudentT", ("nu", "mu", "sigma"), _LAM),
    pm.HalfStudentT.rv_type: Family("HalfStudentT", ("nu", "sigma"), _LAM),
    pm.Cauchy.rv_type: Family("Cauchy", ("alpha", "beta")),
    pm.HalfCauchy.rv_type: Family("HalfCauchy", ("beta",)),
    pm.Laplace.rv_type: Family("Laplace", ("mu", "b")),
    pm.AsymmetricLaplace.rv_type: Family("AsymmetricLaplace", ("b", "kappa", "mu")),
    pm.Logistic.rv_type: Family("Logistic", ("mu", "s")),
    pm.Gumbel.rv_type: Family("Gumbel", ("mu", "beta")),
    pm.Exponential.rv_type: Family("Exponential", ("scale",), (_rate("lam", "scale"),)),
    pm.Gamma.rv_type: Family("Gamma", ("alpha", "_scale"), _GAMMA),
    pm.InverseGamma.rv_type: Family("InverseGamma", ("alpha", "beta"), (_INVERSE_GAMMA,)),
    pm.Weibull.rv_type: Family("Weibull", ("alpha", "beta")),
    pm.Pareto.rv_type: Family("Pareto", ("alpha", "m")),
    pm.Wald.rv_type: Family("Wald", ("mu", "lam", "alpha")),
    pm.Beta.rv_type: Family("Beta", ("alpha", "beta"), _BETA),
    pm.Kumaraswamy.rv_type: Family("Kumaraswamy", ("a", "b")),
    pm.Uniform.rv_type: Family("Uniform", ("lower", "upper")),
    pm.Triangular.rv_type: Family("Triangular", ("lower", "c", "upper")),
    pm.VonMises.rv_type: Family("VonMises", ("mu", "kappa")),
    pm.SkewStudentT.rv_type: Family("SkewStudentT", ("a", "b", "mu", "sigma"), _LAM),
    pm.ExGaussian.rv_type: Family("ExGaussian", ("mu", "sigma", "nu")),
    pm.Rice.rv_type: Family("Rice", ("_b", "_sigma"), _RICE),
    pm.Moyal.rv_type: Family("Moyal", ("mu", "sigma")),
    pm.PolyaGamma.rv_type: Family("PolyaGamma", ("h", "z")),
    pm.NegativeBinomial.rv_type: Family("NegativeBinomial", ("n", "p"), (_COUNTS,)),
    pm.BetaBinomial.rv_type: Family("BetaBinomial", ("_n", "alpha", "beta")),
    pm.DiscreteWeibull.rv_type: Family("DiscreteWeibull", ("q", "beta")),
    pm.Multinomial.rv_type: Family("Multinomial", ("_n", "p")),
    pm.DirichletMultinomial.rv_type: Family("DirichletMultinomial", ("_n", "a")),
    pm.DiscreteUniform.rv_type: Family("DiscreteUniform", ("_lower", "_upper")),
    pm.DiracDelta.rv_type: Family("DiracDelta", ("_c",)),
    pm.StickBreakingWeights.rv_type: Family("StickBreakingWeights", ("alpha", "_K")),
    pm.MatrixNormal.rv_type: Family(
        "MatrixNormal", ("mu", "rowchol", "colchol"), (_square("rowcov", "rowchol"), _square("colcov", "colchol"))
    ),
    pm.Wishart.rv_type: _WISHART,
    pm.CAR.rv_type: Family("CAR", ("mu", "_W", "alpha", "tau", "_valid")),
    pm.Bernoulli.rv_type: Family("Bernoulli", ("p",)),
    pm.Binomial.rv_type: Family("Binomial", ("_n", "p")),
    pm.Poisson.rv_type: Family("Poisson", ("mu",)),
    pm.Geometric.rv_type: Family("Geometric", ("p",)),
    pm.Categorical.rv_type: Family("Categorical", ("p",)),
    pm.Dirichlet.rv_type: Family("Dirichlet", ("a",)),
    pm.MvNormal.rv_type: Family("MvNormal", ("mu", "cov"), _matrix("cov")),
    pm.MvStudentT.rv_type: Family("MvStudentT", ("nu", "mu", "scale"), _matrix("scale")),
    pm.ZeroSumNormal.rv_type: Family("ZeroSumNormal", ("sigma", "_shape")),
    LKJCorrRV: Family("LKJCorr", ("_n", "eta")),
    pm.ICAR.rv_type: Family("ICAR", ("_W", "sigma", "zero_sum_stdev")),
}


def family_of(op: Op) -> Family | None:
    return LOGIT_NORMAL if is_logit_normal(op) else FAMILIES.get(type(op))
