"""Generated analyses with an effect ``b`` and one more parameter ``s``, whose posteriors are sums over a grid."""

import re
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import stats
from scipy.special import log_expit, logsumexp, ndtr

#: Each family's distribution in SciPy, from its parameters as a check names them.
FAMILIES = {
    "Normal": lambda mu, sigma: stats.norm(mu, sigma),
    "StudentT": lambda nu, mu, sigma: stats.t(nu, mu, sigma),
    "Laplace": lambda mu, b: stats.laplace(mu, b),
    "Cauchy": lambda alpha, beta: stats.cauchy(alpha, beta),
    "Uniform": lambda lower, upper: stats.uniform(lower, upper - lower),
    "TruncatedNormal": lambda mu, sigma, lower=-np.inf, upper=np.inf: stats.truncnorm(
        (lower - mu) / sigma, (upper - mu) / sigma, mu, sigma
    ),
    "HalfNormal": lambda sigma: stats.halfnorm(0, sigma),
    "HalfCauchy": lambda beta: stats.halfcauchy(0, beta),
    "Exponential": lambda lam: stats.expon(0, 1 / lam),
    "LogNormal": lambda mu, sigma: stats.lognorm(sigma, 0, np.exp(mu)),
    "Gamma": lambda alpha, beta: stats.gamma(alpha, 0, 1 / beta),
    "Interpolated": lambda mu, sigma: stats.truncnorm(-6, 6, mu, sigma),
}


@dataclass(frozen=True)
class Prior:
    family: str
    values: dict

    def make(self, name):
        if self.family == "Interpolated":
            points = self.values["mu"] + self.values["sigma"] * np.linspace(-6, 6, 601)
            return pm.Interpolated(name, points, self._parts[0][1].pdf(points))
        return getattr(pm, self.family)(name, **self.values)

    @cached_property
    def _parts(self):
        if self.family != "NormalMixture":
            return [(1, FAMILIES[self.family](**self.values))]
        return [(w, stats.norm(mu, sigma)) for w, mu, sigma in zip(*(self.values[x] for x in ("w", "mu", "sigma")))]

    def cdf(self, x):
        return sum(w * part.cdf(x) for w, part in self._parts)

    def masses(self, edges):
        """The mass of each cell, from the tail in which it keeps its digits."""
        return sum(
            w * np.where(part.cdf(edges[1:]) < 0.5, np.diff(part.cdf(edges)), -np.diff(part.sf(edges)))
            for w, part in self._parts
        )

    @property
    def variance(self):
        mean = sum(w * part.mean() for w, part in self._parts)
        return np.nan_to_num(sum(w * (part.var() + part.mean() ** 2) for w, part in self._parts) - mean**2, nan=np.inf)

    def value(self, name):
        """A key's number, as a check gives it: a multiple for an array, and the first of a mixture's weights."""
        if self.family == "Gamma" and name == "sigma":
            return self.values["alpha"] ** 0.5 / self.values["beta"]
        return self.values[name][0] if name == "w" else 1.0 if np.ndim(self.values[name]) else self.values[name]

    def with_value(self, name, value):
        if self.family == "Gamma" and name == "sigma":
            mean = self.values["alpha"] / self.values["beta"]
            return Prior("Gamma", {"alpha": (mean / value) ** 2, "beta": mean / value**2})
        if name == "w":
            value = np.array([value, 1 - value])
        elif np.ndim(self.values[name]) and not np.ndim(value):
            value = value * self.values[name]
        return replace(self, values=self.values | {name: np.array(value) if np.ndim(value) else value})


def rebuilt(priors, text):
    """The priors that a report describes by a text such as "b.sigma = 2, s = Uniform(lower=0, upper=9)"."""
    names = {family: lambda family=family, **values: Prior(family, values) for family in FAMILIES} | {"inf": np.inf}
    result = dict(priors)
    for name, parameter, value in re.findall(r"\b([bs])(?:\.(\w+))? = (\w+\(.*?\)|\[.*?\]|[^,×]+)", text):
        value = eval(value, names)
        result[name] = result[name].with_value(parameter, value) if parameter else value
    return result


def _edges(centres, width, positive=False):
    """Cells that are narrow near each centre, and grow to a thousand widths."""
    if positive:
        return np.append(0, np.unique([*width * np.geomspace(1e-5, 1e4, 500), *width * np.geomspace(0.2, 5, 200)]))
    first, *others = centres
    near = [centre + width / 100 * np.sinh(np.linspace(-6, 6, 121)) for centre in others]
    # A prior in conflict puts the posterior between the centres, where the likelihood is steep.
    between = [np.linspace(first, centre, int(5 * abs(centre - first) / width)) for centre in others]
    return np.unique(np.concatenate([first + width * np.sinh(np.linspace(-8, 8, 901)), *near, *between]))


def _prior_of_effect(rng, estimate, error):
    """From vague to strong, and now and then in the wrong place."""
    scale = float(f"{error * np.exp(rng.uniform(-0.7, 3)):.2g}")
    centre = float(f"{rng.choice([0, 0, estimate + rng.normal() * 2 * scale]):.2g}")
    low, high = np.round(estimate + error * np.array([-rng.uniform(0.3, 6), rng.uniform(0.3, 6)]), 3)
    weight = round(rng.uniform(0.2, 0.9), 2)
    earlier = np.array([[weight, 1 - weight], [estimate + 2 * error * rng.normal(), 0], [0.6 * error, 6 * error]])
    options = [
        Prior("Normal", {"mu": centre, "sigma": scale}),
        Prior("StudentT", {"nu": 4, "mu": centre, "sigma": scale}),
        Prior("Laplace", {"mu": centre, "b": scale}),
        Prior("Cauchy", {"alpha": centre, "beta": scale}),
        Prior("Uniform", {"lower": low, "upper": high}),
        Prior("TruncatedNormal", {"mu": centre, "sigma": 2 * scale, "lower": low}),
        Prior("NormalMixture", dict(zip(("w", "mu", "sigma"), earlier.round(3)))),
        Prior("Interpolated", {"mu": round(estimate + error * rng.normal(), 3), "sigma": scale}),
    ]
    return options[rng.choice([0, 0, 0, 1, 2, 3, 4, 5, 6, 6, 7])]


def _prior_of_positive(rng, size):
    scale = float(f"{size * np.exp(rng.uniform(-0.7, 2)):.2g}")
    options = [
        Prior("HalfNormal", {"sigma": scale}),
        Prior("HalfCauchy", {"beta": scale}),
        Prior("Exponential", {"lam": 1 / scale}),
        Prior("LogNormal", {"mu": round(np.log(scale), 2), "sigma": 1.0}),
        Prior("Gamma", {"alpha": 4.0, "beta": 4 / scale}),
        Prior("Uniform", {"lower": 0.0, "upper": 4 * scale}),
    ]
    return options[rng.integers(len(options))]


class Analysis:
    """``estimate`` and ``error`` say roughly where the data put b, and ``size`` where they put s."""

    def __init__(self, rng):
        self.simulate(rng)
        self.priors = {"b": _prior_of_effect(rng, self.estimate, self.error), "s": self.prior_of_second(rng)}
        values = self.priors["b"].values
        centres = np.ravel([values.get(name, []) for name in ("mu", "alpha") if name in values])
        bounds = [values[name] for name in ("lower", "upper") if name in values]
        self.edges = {"b": _edges([self.estimate, *centres, *bounds], self.error), "s": self.edges_of_second()}
        self.points = {name: (edges[1:] + edges[:-1]) / 2 for name, edges in self.edges.items()}
        with np.errstate(all="ignore"):
            logs = np.nan_to_num(self.log_likelihood(self.points["b"][:, None], self.points["s"]), nan=-np.inf)
        self.level = logs.max()
        self.likelihood = np.exp(logs - self.level)

    def prior_of_second(self, rng):
        return _prior_of_positive(rng, self.size)

    def edges_of_second(self):
        return _edges([], self.size, positive=True)

    def model(self):
        with pm.Model() as model:
            self.observe(self.priors["b"].make("b"), self.priors["s"].make("s"))
        return model

    def posterior(self, priors):
        """The log evidence up to a constant, and each parameter's mass in each of its cells."""
        b, s = (priors[name].masses(self.edges[name]) for name in "bs")
        of_b, of_s = b * (self.likelihood @ s), s * (b @ self.likelihood)
        return np.log(of_b.sum()), {"b": of_b / of_b.sum(), "s": of_s / of_s.sum()}

    def log_bayes_factor(self, priors, name, value):
        """For these priors, against the null that fixes one parameter."""
        [other] = set("bs") - {name}
        points = self.points | {name: np.array([value], float)}
        with np.errstate(all="ignore"):
            logs = np.nan_to_num(self.log_likelihood(points["b"][:, None], points["s"]).ravel(), nan=-np.inf)
        return self.posterior(priors)[0] + self.level - logsumexp(logs, b=priors[other].masses(self.edges[other]))

    def draws(self, rng, count=4000):
        """Independent draws from the posterior."""
        b, s = (self.priors[name].masses(self.edges[name]) for name in "bs")
        joint = (b[:, None] * self.likelihood * s).ravel()
        cells = np.unravel_index(rng.choice(len(joint), count, p=joint / joint.sum()), self.likelihood.shape)
        result = {}
        for name, cell in zip("bs", cells):
            low, high = self.priors[name]._parts[0][1].support()
            edges = self.edges[name].clip(low, high)
            result[name] = rng.uniform(edges[cell], edges[cell + 1])
        return result | self.latent(rng, **result)

    def latent(self, rng, b, s):
        return {}


class Sample(Analysis):
    """A mean, with unknown noise."""

    def simulate(self, rng):
        count = rng.choice([6, 15, 60])
        self.y = 10 ** rng.uniform(-1, 1) * rng.normal(rng.uniform(-4, 4) / count**0.5, 1, count)
        self.estimate, self.size = self.y.mean(), self.y.std()
        self.error = self.size / count**0.5

    def observe(self, b, s):
        pm.Normal("y", b, s, observed=self.y)

    def log_likelihood(self, b, s):
        return -len(self.y) * (np.log(s) + (self.size**2 + (b - self.estimate) ** 2) / (2 * s**2))


class Slope(Analysis):
    """A regression through the origin, with unknown noise."""

    def simulate(self, rng):
        self.x = rng.normal(size=200)
        self.y = rng.uniform(0, 0.3) * self.x + rng.normal(size=200)
        self.estimate, self.error, self.size = self.x @ self.y / (self.x @ self.x), 200**-0.5, 1.0

    def observe(self, b, s):
        pm.Normal("y", b * self.x, s, observed=self.y)

    def log_likelihood(self, b, s):
        squares = self.y @ self.y - 2 * b * (self.x @ self.y) + b**2 * (self.x @ self.x)
        return -len(self.y) * np.log(s) - squares / (2 * s**2)


class Studies(Analysis):
    """A meta-analysis of few studies."""

    def simulate(self, rng):
        self.errors, self.size = rng.uniform(0.1, 0.35, rng.integers(4, 9)), 0.25
        self.y = rng.normal(rng.uniform(-0.5, 0.5), np.hypot(self.errors, rng.uniform(0, 0.4)))
        self.estimate, self.error = self.y.mean(), 0.3 / len(self.y) ** 0.5

    def observe(self, b, s):
        pm.Normal("y", b + s * pm.Normal("z", shape=len(self.y)), self.errors, observed=self.y)

    def log_likelihood(self, b, s):
        return sum(stats.norm.logpdf(y, b, np.hypot(s, error)) for y, error in zip(self.y, self.errors))

    def latent(self, rng, b, s):
        precision = 1 + (s[:, None] / self.errors) ** 2
        return {"z": rng.normal(s[:, None] * (self.y - b[:, None]) / self.errors**2 / precision, precision**-0.5)}


class Arms(Analysis):
    """Events in two arms, with a log odds ratio b and a baseline s."""

    def simulate(self, rng):
        self.arm = np.arange(rng.choice([60, 200])) % 2
        self.y = rng.random(len(self.arm)) < rng.uniform(0.2, 0.5) * rng.uniform(0.4, 1.3) ** self.arm
        self.y[:4] = True
        self.events, self.others = (np.bincount(self.arm, own) for own in (self.y, ~self.y))
        self.baseline, treated = np.log(self.events / self.others)
        self.estimate, self.error = treated - self.baseline, np.sqrt((1 / self.events + 1 / self.others).sum())

    def prior_of_second(self, rng):
        return Prior("Normal", {"mu": 0.0, "sigma": float(rng.choice([0.5, 1.5, 10]))})

    def edges_of_second(self):
        return _edges([self.baseline, 0], self.error / 2)

    def observe(self, b, s):
        pm.Bernoulli("y", logit_p=s + b * self.arm, observed=self.y)

    def log_likelihood(self, b, s):
        by_arm = zip((s, s + b), self.events, self.others)
        return sum(events * log_expit(x) + others * log_expit(-x) for x, events, others in by_arm)


class Survival(Analysis):
    """Censored exponential times, with a log hazard ratio b and a baseline hazard s."""

    def simulate(self, rng):
        self.arm = np.arange(rng.choice([30, 120])) % 2
        times = rng.exponential(rng.uniform(0.7, 2.5) ** self.arm)
        self.time, self.died = np.minimum(times, 2), times < 2
        self.deaths, self.exposure = np.bincount(self.arm, self.died), np.bincount(self.arm, self.time)
        self.size, treated = self.deaths / self.exposure
        self.estimate, self.error = np.log(treated / self.size), np.sqrt((1 / self.deaths).sum())

    def observe(self, b, s):
        pm.Poisson("y", self.time * s * pt.exp(b * self.arm), observed=self.died.astype(int))

    def log_likelihood(self, b, s):
        return (
            self.deaths.sum() * np.log(s) + self.deaths[1] * b - s * (self.exposure[0] + self.exposure[1] * np.exp(b))
        )


class Counts(Analysis):
    """Counts in few groups, whose log rates have the mean b and the sd s."""

    def simulate(self, rng):
        self.group = np.arange(3 * rng.integers(5, 9)) // 3
        rates = np.exp(rng.normal(rng.uniform(0, 1.2), rng.uniform(0.2, 0.9), self.group.max() + 1))
        self.y = np.maximum(rng.poisson(rates[self.group]), np.arange(len(self.group)) % 3 == 0)
        self.totals = np.bincount(self.group, self.y)
        self.estimate, self.error, self.size = np.log(self.totals / 3).mean(), 0.25, 0.6
        self.own = np.linspace(-9, 5, 281)
        middle = (self.own[1:] + self.own[:-1]) / 2
        self.terms = stats.poisson.pmf(self.totals, 3 * np.exp(middle)[:, None])

    def edges_of_second(self):
        return np.append(0, np.geomspace(1e-3, 300, 150))

    def observe(self, b, s):
        pm.Poisson("y", pt.exp(b + s * pm.Normal("z", shape=len(self.totals)))[self.group], observed=self.y)

    def log_likelihood(self, b, s):
        # The cells of a group's own log rate add their own variance, which is taken off s.
        blurred = np.sqrt(np.maximum(s**2 - 0.05**2 / 12, s**2 / 4))
        return np.transpose([np.log(np.diff(ndtr((self.own - b) / x)) @ self.terms).sum(axis=1) for x in blurred])

    def latent(self, rng, b, s):
        z = np.linspace(-6, 6, 601)
        rates = b[:, None] + s[:, None] * z
        by_group = (total * rates - 3 * np.exp(rates.clip(max=50)) - z**2 / 2 for total in self.totals)
        chosen = np.transpose([z[(logs + rng.gumbel(size=logs.shape)).argmax(axis=1)] for logs in by_group])
        return {"z": chosen + rng.uniform(-0.01, 0.01, chosen.shape)}


KINDS = [Sample, Studies, Arms, Survival, Counts]
