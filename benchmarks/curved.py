"""Problems drawn at random whose posteriors are far from Gaussian, with exact answers by a sum over a fine mesh."""

import numpy as np
import pymc as pm
from scipy import stats
from scipy.special import expit, log_expit, softmax

from .problems import N, Problem, by_quadrature, mesh, over_nodes, sinh_axis, summary, with_further_data


def _scales(rng, typical):
    return typical * rng.uniform(0.7, 1.4) * np.array([0.3, 1, rng.choice([2, 4])])


def _curve(rng, shape, x, truth, centre, typical, axis):
    """y = height × shape(t, x) + noise. The height is integrated in closed form, and the prior of t is swept."""
    noise, known, grid = rng.choice([0.1, 0.3, 0.7]), rng.random() < 0.5, _scales(rng, typical)
    y = rng.choice([0.5, 1, 2]) * shape(np, truth, x) + noise * rng.normal(size=len(x))
    with pm.Model() as model:
        sigma = noise if known else pm.LogNormal("sigma", np.log(noise), 0.3)
        pm.Normal("y", pm.Normal("height", 0, 2) * shape(pm.math, pm.Normal("t", centre, 1), x), sigma, observed=y)
    logs = np.zeros(1) if known else np.linspace(-1.5, 2.5, 61)
    t, log_noise, volume = mesh(sinh_axis(centre, *axis(9 * grid[-1])), (logs, N(logs, 0, 0.3)))
    with np.errstate(over="ignore"):
        f, variance = shape(np, t, x), np.square(noise * np.exp(log_noise))
    precision, pull = 1 / 4 + (f**2).sum(1, keepdims=True) / variance, f @ y[:, None] / variance
    evidence = N(y, 0, np.sqrt(variance)).sum(1) + (pull**2 / precision - np.log(4 * precision))[:, 0] / 2
    without, pull_without = precision - f**2 / variance, pull - f * y / variance
    held_out = N(y, f * pull_without / without, np.sqrt(variance + f**2 / without))
    masses = np.array([evidence + volume + N(t[:, 0], centre, scale) for scale in grid])
    estimates = {"t": summary(masses, t), "height": summary(masses, pull / precision, precision**-0.5)}
    return Problem(model, {"t.sigma": grid}, over_nodes(masses, held_out), estimates=estimates)


def nonlinear_means(rng):
    """A decay, a saturation or a step, whose rate or place the data may bound on one side only."""
    shape = rng.choice(
        [
            lambda math, t, x: math.exp(-math.exp(t) * x),
            lambda math, t, x: x / (math.exp(t) + x),
            lambda math, t, x: 1 / (1 + math.exp(3 * (t + 1 - x))),
            lambda math, t, x: math.tanh(math.exp(t) * x),
        ]
    )
    x = rng.uniform(0.05, 3, rng.integers(12, 50))
    return _curve(rng, shape, x, rng.normal(), 0, 1.5, lambda reach: (1, reach, 2000))


def positive_curves(rng):
    """A saturation with no Gaussian parameter, along whose ridge only a ratio is known."""
    x, grid, noise = rng.uniform(0.05, 3, rng.integers(10, 30)), _scales(rng, 0.5), rng.choice([0.1, 0.3])
    y = 2 * x / (np.exp(rng.normal(0.5)) + x) + noise * rng.normal(size=len(x))
    with pm.Model() as model:
        pm.Normal("y", pm.HalfNormal("top", 10) * x / (pm.LogNormal("half", 0, 1) + x), noise, observed=y)
    # The second axis is the log of the curve at x = 1, which the data fix.
    log_half, level, volume = mesh(
        sinh_axis(0, 2, 8 * grid[-1], 400), sinh_axis(np.log(max(y.mean(), 0.1)), 0.3, 14, 400)
    )
    top = np.exp(level) * (np.exp(log_half) + 1)
    priors = [(N(log_half, 0, scale) + N(top, 0, 10) + np.log(top))[:, 0] + volume for scale in grid]
    terms = N(y, top * x / (np.exp(log_half) + x), noise).clip(-1e8)
    return by_quadrature(model, {"half.sigma": grid}, priors, terms, top=top, half=np.exp(log_half))


def plateaus(rng):
    """A guessing floor or a background rate, with or without a slope, or a knot that may lie past the data."""
    if rng.random() < 0.3:
        x, hinge = np.linspace(0, 1, rng.integers(15, 50)), lambda math, t, x: 2 * math.maximum(x - t, 0)
        return _curve(rng, hinge, x, rng.uniform(0.3, 0.9), 0.5, 1, lambda reach: (0.5, reach, 3000))
    x, grid, sloped = np.linspace(-1, 1, rng.integers(8, 20)), _scales(rng, 3), rng.random() < 0.5
    eta, size = rng.uniform(-3.5, -1) + sloped * x, rng.choice([5, 20, 50])
    binomial = rng.random() < 0.5
    y = rng.binomial(size, 0.1 + 0.9 * expit(eta)) if binomial else rng.poisson(size * (0.2 + np.exp(eta)))
    with pm.Model() as model:
        eta = pm.Normal("a", 0, 3) + (pm.Normal("b", 0, 2) * x if sloped else 0 * x)
        if binomial:
            pm.Binomial("y", size, 0.1 + 0.9 * pm.math.sigmoid(eta), observed=y)
        else:
            pm.Poisson("y", size * (0.2 + pm.math.exp(eta)), observed=y)
    slopes = sinh_axis(0.5, 1, 15, 201) if sloped else (np.zeros(1), np.zeros(1))
    a, b, volume = mesh(sinh_axis(-2, 1, 9 * grid[-1], 600), slopes)
    eta = (a + b * x).clip(max=15)
    if binomial:
        terms = stats.binom.logpmf(y, size, 0.1 + 0.9 * expit(eta))
    else:
        terms = stats.poisson.logpmf(y, size * (0.2 + np.exp(eta)))
    priors = [(N(a, 0, scale) + N(b, 0, 2))[:, 0] + volume for scale in grid]
    return by_quadrature(model, {"a.sigma": grid}, priors, terms, a=a)


def modes(rng):
    """A frequency, the place of a narrow line, or a factor whose sign the data do not fix."""
    x = np.sort(rng.uniform(0, 10, rng.integers(20, 50)))
    shape, truth, centre, typical = [
        (lambda math, t, x: math.sin(t * (x - 5)), rng.uniform(1, 4), 2, 1),
        (lambda math, t, x: math.exp(-4 * (x - t) ** 2), rng.uniform(2, 8), 5, 2),
        (lambda math, t, x: t * (x - 5) / 10, rng.uniform(0, 2), rng.choice([0, 0.2]), 1),
        (lambda math, t, x: (t**2 - 1) * (x - 5) / 5, rng.uniform(0, 2), 0.3, 1),
    ][rng.integers(4)]
    return _curve(rng, shape, x, truth, centre, typical, lambda reach: (3, reach, 5000))


def mixtures(rng):
    """The two means of a mixture, whose labels can switch."""
    n, share, grid = rng.integers(10, 40), rng.choice([0.3, 0.5]), _scales(rng, 2)
    y = rng.normal(size=n) + rng.choice([0, 2, 4]) * (rng.random(n) < share)
    with pm.Model() as model:
        pm.NormalMixture("y", [share, 1 - share], [pm.Normal("a", 0, 2), pm.Normal("b", 0, 2)], 1, observed=y)
    a, b, volume = mesh(sinh_axis(1, 3, 8 * grid[-1], 400), sinh_axis(1, 3, 16, 250))
    terms = np.logaddexp(np.log(share) + N(y, a), np.log1p(-share) + N(y, b))
    priors = [(N(a, 0, scale) + N(b, 0, 2))[:, 0] + volume for scale in grid]
    return by_quadrature(model, {"a.sigma": grid}, priors, terms, a=a, b=b)


def sparse_groups(rng):
    """A few binary answers from each of many people, left out by answer or by person."""
    people, answers, grid = int(rng.choice([20, 60, 150])), int(rng.integers(1, 5)), _scales(rng, 1.5)
    y = rng.random((people, answers)) < expit(rng.normal(rng.normal(), rng.choice([0.5, 2.5]), (people, 1)))
    person, by_person = np.arange(people).repeat(answers), answers > 1 and rng.random() < 0.4
    with pm.Model() as model:
        own = pm.HalfNormal("tau", 2) * pm.Normal("z", shape=people)
        pm.Bernoulli("y", logit_p=pm.Normal("a", 0, 1.5) + own[person], observed=y.ravel())
    log_taus, z = np.linspace(-10, 4, 141), np.linspace(-7, 7, 561)
    log_tau, a, volume = mesh((log_taus, log_taus), sinh_axis(0, 2, 8, 81))
    eta = a + np.exp(log_tau) * z

    def by_total(count):
        chances = (np.exp(k * eta + count * log_expit(-eta)) @ softmax(N(z)) for k in range(count + 1))
        return np.log(np.column_stack(list(chances)))

    totals, each = y.sum(1), by_total(answers)
    held_out = each[:, totals]
    if not by_person:
        held_out = held_out[:, person] - by_total(answers - 1)[:, totals[person] - y.ravel()]
    priors = np.array([(N(np.exp(log_tau), 0, scale) + N(a, 0, 1.5))[:, 0] + volume for scale in grid])
    masses = priors + each[:, totals].sum(1)
    estimates = {"tau": summary(masses, np.exp(log_tau)), "a": summary(masses, a)}
    options = {"groups": person} if by_person else {}
    return Problem(model, {"tau.sigma": grid}, over_nodes(masses, held_out), options, estimates=estimates)


KINDS = [nonlinear_means, positive_curves, plateaus, modes, mixtures, sparse_groups]


def generate(kind, seed):
    """One in five gets further data."""
    rng = np.random.default_rng(seed)
    problem = kind(rng)
    return problem if rng.random() > 0.2 or problem.options else with_further_data(problem, rng)
