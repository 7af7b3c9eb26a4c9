"""Models, and exact answers that share no code with the library."""

import re
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pymc as pm
import xarray as xr
from scipy import stats
from scipy.special import digamma, gammaln, logsumexp, softmax

import pymc_priorcv as pcv
from pymc_priorcv.upstream import compat

ROOT = Path(__file__).parents[1]
DATA = ROOT / "tests/data"
BLOCK = re.compile(r"^```(?:\{code-cell\} )?python\n(.*?)^```", re.DOTALL | re.MULTILINE)
#: Chains this short run on NumPy, which saves compiling a model that needs only a few fits.
QUICK = {"draws": 400, "tune": 150, "chains": 2, "random_seed": 1, "progressbar": False}
#: The defaults, which compile. That is sooner done for many fits, or for a model that tests share.
FULL = {"draws": 1000, "chains": 4, "tune": None}


def quietly(function, *args, **options):
    """Call with short fits, by sampling unless a method is named. Warnings are left to the result's notes."""
    if not str(options.get("criterion")).startswith("waicr"):
        options = {"method": "reweight"} | options
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", pcv.PriorSelectionWarning)
        return function(*args, **(QUICK | options))


def sweep(*args, **options):
    return quietly(pcv.select_prior, *args, **options)


def as_fit(**draws):
    """Independent draws of each variable, as four chains."""
    variables = {}
    for name, values in draws.items():
        dims = ["chain", "draw", *(f"{name}_dim_{axis}" for axis in range(values.ndim - 1))]
        variables[name] = (dims, values.reshape(4, -1, *values.shape[1:]))
    return compat.container({"posterior": xr.Dataset(variables)})


def run_page(page):
    """Run the code on a page of the manual, and give the names that it defines."""
    names = {}
    for block in BLOCK.findall(page.read_text("utf-8")):
        exec(block, names)
    return names


def noted(result, text):
    return any(text in note for note in result.notes)


def assert_exact(result, exact, column="loo", within=0.25, level=0.6):
    """Differences from the best are right to ``within`` nats and 5%, and the best's level to ``level`` nats.

    The library has no say in these limits. Its own mcse must cover each error as well.
    """
    table, exact = result.table, np.asarray(exact, dtype=float)
    assert table["reliable"].all(), result.notes
    best = table["elpd_diff"].argmax()
    gaps = exact - exact[best]
    errors = np.abs(table["elpd_diff"] + gaps).to_numpy()
    # The second limit fails a table of zeros, however close the candidates are.
    np.testing.assert_array_less(errors, np.minimum(within + 0.05 * np.abs(gaps), 0.7 * np.ptp(exact)))
    np.testing.assert_array_less(errors, 5 * table["mcse"] + 0.02)
    per = result._view.data["nats_per_score"].sel(criterion=column).item()
    assert abs(per * table[column][best] - exact[best]) < level


def regression_data(n=30, d=3, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, d))
    return X, X @ np.resize([0.5, -0.3, 0.1], d) + rng.normal(size=n)


def regression(X, y, scale=10):
    with pm.Model() as model:
        pm.Normal("y", X @ pm.Normal("beta", 0, scale, shape=X.shape[1]), 1, observed=y)
    return model


def gaussian(y, cov, groups=None):
    """Leave-out loss and free energy, in nats, when y ~ N(0, cov) with the parameters integrated out."""
    groups = np.arange(len(y)) if groups is None else np.asarray(groups)

    def log_z(kept):
        return stats.multivariate_normal.logpdf(y[kept], cov=cov[np.ix_(kept, kept)])

    whole = log_z(np.ones(len(y), bool))
    return sum(log_z(groups != g) - whole for g in np.unique(groups)), -whole


def linear(X, y, prior_covs, groups=None):
    """Both for y ~ N(X beta, 1), at each prior covariance or scale."""
    covs = [c if np.ndim(c) == 2 else np.diag(np.broadcast_to(np.square(c), X.shape[1])) for c in prior_covs]
    return np.transpose([gaussian(y, X @ c @ X.T + np.eye(len(y)), groups) for c in covs])


def quadrature(log_priors, log_likelihood):
    """Both from (priors, nodes) log masses and a (nodes, observations) log-likelihood."""
    total = np.asarray(log_priors) + log_likelihood.sum(1)
    whole = logsumexp(total, axis=1)
    rest = logsumexp(total[:, :, None] - log_likelihood, axis=1)
    return (rest - whole[:, None]).sum(1), logsumexp(log_priors, axis=1) - whole


def slides_model(x, **precision_options):
    """Watanabe's example: a normal in its mean and precision, under an improper prior."""
    with pm.Model() as model:
        mu, lam, data = pm.Data("mu", 0.0), pm.Data("lam", 0.01), pm.Data("x", x)
        m, s = pm.Flat("m"), pm.HalfFlat("s", **precision_options)
        pm.Potential("prior", mu * pm.math.log(s) - lam * s * (m**2 + 1) / 2)
        pm.Normal("y", m, tau=s, observed=data, shape=data.shape)
    return model


def _normal_gamma(x, mu, lam):
    weight = len(x) + lam
    return weight, mu + (len(x) + 1) / 2, (x @ x + lam - x.sum() ** 2 / weight) / 2


def slides_log_z(x, mu, lam=0.01):
    weight, shape, rate = _normal_gamma(x, mu, lam)
    return gammaln(shape) - shape * np.log(rate) - (np.log(weight) + (len(x) - 1) * np.log(2 * np.pi)) / 2


def slides_log_normalizer(candidate):
    return slides_log_z(np.zeros(0), candidate["mu"]) if candidate["mu"] > -0.5 else np.inf


def slides_cv(x, mu, lam=0.01):
    return sum(slides_log_z(np.delete(x, i), mu, lam) for i in range(len(x))) - len(x) * slides_log_z(x, mu, lam)


def slides_dic(x, mu, lam=0.01):
    weight, shape, rate = _normal_gamma(x, mu, lam)
    mean = x.sum() / weight
    expected = digamma(shape) - np.log(2 * np.pi * rate) - shape / rate * (x - mean) ** 2 - 1 / weight
    return (stats.norm.logpdf(x, mean, np.sqrt(rate / shape)) - expected).sum()


def validate(*args, **options):
    return quietly(pcv.cross_validate, *args, **FULL | {"method": "auto"} | options)


class Linear:
    """y ~ N(X b, noise²) with independent normal priors on b."""

    def __init__(self, X, y, scales, noise=1.0):
        self.X, self.y, self.noise = X, y, noise
        self.scales = np.broadcast_to(scales, X.shape[1])
        with pm.Model() as self.model:
            pm.Normal("y", X @ pm.Normal("b", 0, self.scales), noise, observed=y)

    def posterior(self, kept):
        X = self.X[kept] / self.noise
        covariance = np.linalg.inv(X.T @ X + np.diag(self.scales**-2.0))
        return covariance @ X.T @ self.y[kept] / self.noise, covariance

    def fit(self):
        return as_fit(b=np.random.default_rng(0).multivariate_normal(*self.posterior(slice(None)), 4000))

    def predictive(self, kept, tested):
        mean, covariance = self.posterior(kept)
        X = self.X[tested]
        return X @ mean, X @ covariance @ X.T + self.noise**2 * np.eye(len(X))

    def assert_held_out(self, found, unit_of, nats, draws=4000):
        """Each unit's score, its predictions, and the posterior without it."""
        draws, influence = found.predictions(draws)["y"].stack(sample=["chain", "draw"]), found.influence
        _, whole = self.posterior(slice(None))
        assert found.table["reliable"].all()
        for unit, (label, row) in enumerate(found.table.iterrows()):
            own = unit_of == unit
            mean, covariance = self.predictive(~own, own)
            error = row["elpd"] - stats.multivariate_normal.logpdf(self.y[own], mean, covariance)
            assert abs(error) < min(nats, 5 * row["mcse"] + 0.01)
            sd = np.sqrt(covariance.diagonal())
            np.testing.assert_array_less(np.abs(draws[own].mean("sample") - mean) / sd, 0.15)
            np.testing.assert_allclose(draws[own].std("sample"), sd, rtol=0.1)
            mean, covariance = self.posterior(~own)
            rows, sd = influence[influence["unit"] == label], np.sqrt(covariance.diagonal())
            np.testing.assert_array_less(np.abs(rows["mean"] - mean) / sd, 0.2)
            shifts = (mean - self.posterior(slice(None))[0]) / np.sqrt(whole.diagonal())
            np.testing.assert_allclose(rows["shift"], shifts, atol=0.2, rtol=0.15)


class EffectPerCount:
    """Poisson counts whose log rates are Student-t about a level. Each count is a hard unit."""

    LEVELS, LOG_RATES = np.linspace(0, 5, 201), np.linspace(-8, 9, 1701)

    def __init__(self, seed, nu=7, first=0):
        """With ``nu=np.inf`` they are normal. ``first`` is added to the first count."""
        self.rng, self.nu = np.random.default_rng(seed), nu
        self.y = self.rng.poisson(np.exp(2.5 + self.rng.normal(size=12))) + first * (np.arange(12) == 0)
        family = pm.Normal if np.isinf(nu) else partial(pm.StudentT, nu=nu)
        with pm.Model() as self.model:
            log_rate = family("log_rate", mu=pm.Normal("level", 2, 0.5), sigma=1, shape=12)
            pm.Poisson("y", pm.math.exp(log_rate), observed=self.y)
        self.likelihood = stats.poisson.pmf(self.y[:, None], np.exp(self.LOG_RATES))

    def _masses(self, level_sd, spread):
        effects = 0.01 * stats.t.pdf(self.LOG_RATES, self.nu, self.LEVELS[:, None], spread)
        terms = np.log(effects @ self.likelihood.T)
        return effects, terms, stats.norm.logpdf(self.LEVELS, 2, level_sd) + terms.sum(1)

    def elpd(self, level_sd=0.5, spread=1):
        _, terms, masses = self._masses(level_sd, spread)
        return (logsumexp(masses) - logsumexp(masses[:, None] - terms, axis=0)).sum()

    def fit(self):
        effects, _, masses = self._masses(0.5, 1)
        levels = self.rng.choice(len(masses), 4000, p=softmax(masses))
        cdfs = (np.cumsum(effects[levels] * own, axis=1) for own in self.likelihood)
        places = np.transpose([(cdf < cdf[:, -1:] * self.rng.random((4000, 1))).sum(1) for cdf in cdfs])
        jitter = self.rng.uniform(-0.5, 0.5, (4000, 13))
        level, log_rate = self.LEVELS[levels] + 0.025 * jitter[:, 0], self.LOG_RATES[places] + 0.01 * jitter[:, 1:]
        return as_fit(level=level, log_rate=log_rate)
