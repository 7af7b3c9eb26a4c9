"""The parameter names that users write, and how PyMC's distributions store them.

An operation forgets its keywords: Gamma keeps 1 / beta, and ``tau`` arrives as a standard
deviation. Each family lists its stored parameters, and the other forms a user may have written.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pytensor.tensor as pt


@dataclass(frozen=True)
class Form:
    """A way to write some stored parameters: ``read`` gives ``names`` from them, ``write`` goes back."""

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
    return Form((name,), ("sigma",), lambda sigma: (sigma**-2.0,), lambda tau: (tau**-0.5,))


def _rate(name: str, stored: str) -> Form:
    return Form((name,), (stored,), lambda scale: (1.0 / scale,), lambda rate: (1.0 / rate,))


def _matrix(stored: str) -> tuple[Form, ...]:
    def invert(matrix: Any) -> tuple:
        return (pt.linalg.inv(matrix),)

    return (
        Form(("tau",), (stored,), invert, invert),
        Form(("chol",), (stored,), lambda cov: (pt.linalg.cholesky(cov),), lambda chol: (chol @ chol.mT,)),
    )


def _beta_from_moments(mu: Any, sigma: Any) -> tuple:
    size = mu * (1.0 - mu) / sigma**2 - 1.0
    return mu * size, (1.0 - mu) * size


_TAU, _LAM = (_precision("tau"),), (_precision("lam"),)
_GAMMA = (
    _rate("beta", "_scale"),
    Form(
        ("mu", "sigma"),
        ("alpha", "_scale"),
        lambda alpha, scale: (alpha * scale, alpha**0.5 * scale),
        lambda mu, sigma: ((mu / sigma) ** 2, sigma**2 / mu),
    ),
)
_INVERSE_GAMMA = Form(
    ("mu", "sigma"),
    ("alpha", "beta"),
    lambda alpha, beta: (beta / (alpha - 1.0), beta / (alpha - 1.0) / (alpha - 2.0) ** 0.5),
    lambda mu, sigma: (2.0 + (mu / sigma) ** 2, mu * (1.0 + (mu / sigma) ** 2)),
)
_BETA = (
    Form(
        ("mu", "sigma"),
        ("alpha", "beta"),
        lambda a, b: (a / (a + b), (a * b / (a + b + 1.0)) ** 0.5 / (a + b)),
        _beta_from_moments,
    ),
    Form(("mu", "nu"), ("alpha", "beta"), lambda a, b: (a / (a + b), a + b), lambda m, n: (m * n, n - m * n)),
)

#: PyMC writes a chi-squared as a Gamma of scale 2.
CHI_SQUARED = Form(("nu",), ("alpha",), lambda alpha: (2.0 * alpha,), lambda nu: (nu / 2.0,))

#: By the name of the operation's class.
FAMILIES = {
    "NormalRV": Family("Normal", ("mu", "sigma"), _TAU),
    "HalfNormalRV": Family("HalfNormal", ("_loc", "sigma"), _TAU),
    "LogNormalRV": Family("LogNormal", ("mu", "sigma"), _TAU),
    "LogitNormal": Family("LogitNormal", ("mu", "sigma"), _TAU),
    "TruncatedNormalRV": Family("TruncatedNormal", ("mu", "sigma", "lower", "upper"), _TAU),
    "SkewNormalRV": Family("SkewNormal", ("mu", "sigma", "alpha"), _TAU),
    "StudentTRV": Family("StudentT", ("nu", "mu", "sigma"), _LAM),
    "HalfStudentTRV": Family("HalfStudentT", ("nu", "sigma"), _LAM),
    "CauchyRV": Family("Cauchy", ("alpha", "beta")),
    "HalfCauchyRV": Family("HalfCauchy", ("beta",)),
    "LaplaceRV": Family("Laplace", ("mu", "b")),
    "AsymmetricLaplaceRV": Family("AsymmetricLaplace", ("b", "kappa", "mu")),
    "LogisticRV": Family("Logistic", ("mu", "s")),
    "GumbelRV": Family("Gumbel", ("mu", "beta")),
    "ExponentialRV": Family("Exponential", ("scale",), (_rate("lam", "scale"),)),
    "GammaRV": Family("Gamma", ("alpha", "_scale"), _GAMMA),
    "InvGammaRV": Family("InverseGamma", ("alpha", "beta"), (_INVERSE_GAMMA,)),
    "WeibullBetaRV": Family("Weibull", ("alpha", "beta")),
    "ParetoRV": Family("Pareto", ("alpha", "m")),
    "WaldRV": Family("Wald", ("mu", "lam", "alpha")),
    "BetaRV": Family("Beta", ("alpha", "beta"), _BETA),
    "KumaraswamyRV": Family("Kumaraswamy", ("a", "b")),
    "UniformRV": Family("Uniform", ("lower", "upper")),
    "TriangularRV": Family("Triangular", ("lower", "c", "upper")),
    "VonMisesRV": Family("VonMises", ("mu", "kappa")),
    "BernoulliRV": Family("Bernoulli", ("p",)),
    "BinomialRV": Family("Binomial", ("_n", "p")),
    "PoissonRV": Family("Poisson", ("mu",)),
    "GeometricRV": Family("Geometric", ("p",)),
    "CategoricalRV": Family("Categorical", ("p",)),
    "DirichletRV": Family("Dirichlet", ("a",)),
    "MvNormalRV": Family("MvNormal", ("mu", "cov"), _matrix("cov")),
    "MvStudentTRV": Family("MvStudentT", ("nu", "mu", "scale"), _matrix("scale")),
    "ZeroSumNormalRV": Family("ZeroSumNormal", ("sigma", "_shape")),
    "LKJCorrRV": Family("LKJCorr", ("_n", "eta")),
    "ICARRV": Family("ICAR", ("_W", "sigma", "zero_sum_stdev")),
}
