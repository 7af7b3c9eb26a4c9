"""Problems drawn at random, with their exact leave-out losses in nats, by closed form or quadrature."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
import pymc as pm
from scipy import stats
from scipy.special import comb, expit, gammaln, log_expit, log_ndtr, logsumexp, ndtr, softmax

N = stats.norm.logpdf


@dataclass(frozen=True)
class Problem:
    """``evidence`` gives each candidate's log evidence of some rows, up to a constant.

    ``estimates`` has a :func:`summary` for some variables, by name. Of a vector, it is the first entry's.
    ``predictive`` gives, for a candidate's number, each observation's held-out mean and sd. ``constant`` is what
    ``exact`` lacks of the loss, and ``columns`` has the whole losses by other criteria. ``by_unit`` gives, for a
    candidate's number, each observation's elpd and, by name, each variable's mean and sd without it.
    """

    model: pm.Model
    grid: dict
    exact: np.ndarray
    options: dict = field(default_factory=dict)
    evidence: Callable | None = None
    estimates: dict = field(default_factory=dict)
    predictive: Callable | None = None
    constant: float = 0.0
    columns: dict = field(default_factory=dict)
    by_unit: Callable | None = None


def scales(rng, typical=1.0):
    """A grid around a scale: narrow, ordinary or very wide."""
    decades = rng.choice([0.3, 1.0, 1.5, 4.0], p=[0.25, 0.3, 0.25, 0.2])
    return typical * 10 ** (rng.uniform(-0.5, 0.5) + np.linspace(-decades, decades, rng.integers(4, 11)))


def over_nodes(log_masses, held_out):
    """The loss from (candidates, nodes) log posterior masses and (nodes, units) leave-out log densities."""
    return np.array([(logsumexp(m[:, None] - held_out, axis=0) - logsumexp(m)).sum() for m in log_masses])


def summary(log_masses, values, sds=0):
    """(3, candidates): the mean, sd and mass above zero of a variable that is normal, or known, at each node."""
    weights, values, sds = softmax(log_masses, axis=1), np.ravel(values), np.ravel(sds)
    mean = weights @ values
    variance = (weights * (np.square(values - mean[:, None]) + sds**2)).sum(1)
    if sds.any():
        positive = ndtr(values / sds)
    elif values.min() >= 0:
        positive = values > 0
    else:  # The node nearest to zero stands for values on both sides.
        positive = (0.5 + values / (values[values > 0].min() - values[values <= 0].max())).clip(0, 1)
    return np.array([mean, np.sqrt(variance), weights @ positive])


def mixture(log_masses, means, variances):
    """Each observation's mean and sd, from its (nodes, observations) held-out log masses and moments."""
    weights = softmax(log_masses, axis=0)
    means, variances = (np.where(weights > 1e-300, values, 0) for values in (means, variances))
    mean = (weights * means).sum(0)
    return mean, np.sqrt((weights * (variances + np.square(means - mean))).sum(0))


def normal_predictive(designs, noises, y, groups, log_priors):
    """``Problem.predictive`` of one candidate, where at each node y ~ N(0, design designᵀ + noise²)."""
    units = np.arange(len(y)) if groups is None else np.unique(groups, return_inverse=True)[1]
    masses, means, variances = np.empty((3, len(noises), len(y)))
    for node, (design, noise) in enumerate(zip(designs, noises)):
        evidence, held = linear_given(design, y, 1, noise, groups)
        vectors, sizes, _ = np.linalg.svd(design)
        precision = vectors / (np.r_[sizes**2, np.zeros(len(y) - len(sizes))] + noise**2) @ vectors.T
        covariance = np.linalg.inv(precision * (units[:, None] == units))
        masses[node] = log_priors[node] + evidence - held[units]
        means[node], variances[node] = y - covariance @ precision @ y, covariance.diagonal()
    return mixture(masses, means, variances)


def by_quadrature(model, grid, log_priors, terms, moments=None, **values):
    """A problem, from log prior masses, the (nodes, observations) log-likelihood, and variables' values by name.

    ``moments`` are each observation's mean and variance at each node.
    """
    priors = np.asarray(log_priors)
    masses = priors + terms.sum(1)
    estimates = {name: summary(masses, own) for name, own in values.items()}
    predictive = moments and (lambda row: mixture(masses[row][:, None] - terms, *moments))

    def evidence(rows):
        return logsumexp(priors + terms[:, rows].sum(1), axis=1)

    def by_unit(row):
        without = masses[row] - terms.T
        elpd = logsumexp(masses[row]) - logsumexp(without, axis=1)
        return elpd, {name: summary(without, own)[:2] for name, own in values.items()}

    columns = {"waic": np.array([waic(own, terms) for own in masses])}
    return Problem(model, grid, over_nodes(masses, terms), {}, evidence, estimates, predictive, 0.0, columns, by_unit)


def waic(log_masses, terms):
    """Σ V[l] - log E[exp l], from (nodes,) log posterior masses and the (nodes, observations) log-likelihood l."""
    weights = softmax(log_masses)
    weights, terms = weights[weights > 1e-200], terms[weights > 1e-200]
    return (weights @ np.square(terms - weights @ terms) - logsumexp(terms, b=weights[:, None], axis=0)).sum()


def on_a_mesh(model, grid, log_priors, log_likelihood, **values):
    """A problem with every column, from normalised log prior masses and the (nodes, 1) values of all the parameters.

    ``log_likelihood`` takes those by name, and gives (nodes, observations) terms.
    """
    terms = log_likelihood(**values)
    problem, masses = by_quadrature(model, grid, log_priors, terms, **values), np.asarray(log_priors) + terms.sum(1)
    columns = problem.columns | {"free_energy": -logsumexp(masses, axis=1)}
    if not model.discrete_value_vars:
        weights = softmax(masses, axis=1)
        at_means = log_likelihood(**{name: weights @ own for name, own in values.items()})
        columns["dic"] = at_means.sum(1) - 2 * weights @ terms.sum(1)
    return replace(problem, columns=columns)


def with_further_data(problem, rng):
    """Three further parameters with data of their own, which change the route, and no answer but the evidence."""
    with problem.model:
        pm.Normal("apart", pm.Normal("level", shape=2), pm.HalfNormal("spread"), observed=rng.normal(size=(20, 2)))
    columns = {name: losses for name, losses in problem.columns.items() if name != "free_energy"}
    return replace(problem, options={"var_names": ["y"]}, columns=columns)


def normal_evidence(covariances, y, log_priors):
    """``Problem.evidence`` where y is normal with one of these covariances."""

    def evidence(rows):
        root = np.linalg.cholesky(covariances[:, rows[:, None], rows])
        white = np.linalg.solve(root, y[rows, None])[..., 0]
        return logsumexp(log_priors + (N(white) - np.log(np.diagonal(root, axis1=1, axis2=2))).sum(1), axis=1)

    return evidence


def linear_given(X, y, prior_sd, noise, groups):
    """The log evidence, and each group's log density given the rest, for y ~ N(X b, noise²), b ~ N(0, prior_sd²)."""
    vectors, sizes, _ = np.linalg.svd(X * prior_sd)
    variances = np.r_[sizes**2, np.zeros(len(y) - len(sizes))] + noise**2
    precision = vectors / variances @ vectors.T
    pull = precision @ y
    evidence = N(y @ vectors, 0, np.sqrt(variances)).sum()
    if groups is None:
        return evidence, N(pull / np.diag(precision), 0, np.diag(precision) ** -0.5)
    held = []
    for rows in (np.flatnonzero(groups == g) for g in np.unique(groups)):
        block = precision[np.ix_(rows, rows)]
        held.append((np.linalg.slogdet(block / (2 * np.pi))[1] - pull[rows] @ np.linalg.solve(block, pull[rows])) / 2)
    return evidence, np.array(held)


def _linear(rng, X, groups=None, unit=1.0, outliers=0):
    """The coefficients' scale is swept. The noise is known in half of the problems."""
    noise = unit * rng.choice([0.3, 1.0])
    y = X @ rng.normal(0, 0.6 * unit, X.shape[1]) + rng.normal(0, noise, len(X))
    y[:outliers] += noise * rng.uniform(4, 9, outliers)
    grid, known = scales(rng, 0.6 * unit), rng.random() < 0.5
    with pm.Model() as model:
        sigma = noise if known else pm.LogNormal("sigma", np.log(noise), 0.5)
        pm.Normal("y", X @ pm.Normal("b", 0, grid[len(grid) // 2], shape=X.shape[1]), sigma, observed=y)
    logs, exact = np.zeros(1) if known else np.linspace(-3, 7, 251), []
    noises, first = noise * np.exp(logs)[:, None], []
    for scale in grid:
        evidence, held = map(np.array, zip(*(linear_given(X, y, scale, noise * np.exp(x), groups) for x in logs)))
        exact.append(over_nodes([evidence + N(logs, 0, 0.5)], held)[0])
        first.append(summary([evidence + N(logs, 0, 0.5)], *_first_coefficient(X, y, scale, noises)))

    def of_rows(rows):
        vectors, sizes, _ = np.linalg.svd(X[rows])
        signal = np.square(grid[:, None, None] * np.r_[sizes, np.zeros(len(rows) - len(sizes))])
        spread = np.sqrt(signal + np.square(noise * np.exp(logs))[:, None])
        return logsumexp(N(y[rows] @ vectors, 0, spread).sum(2) + N(logs, 0, 0.5), axis=1)

    def predictive(row):
        return normal_predictive([X * grid[row]] * len(logs), noises[:, 0], y, groups, N(logs, 0, 0.5))

    def by_unit(row):
        units = np.arange(len(y)) if groups is None else groups
        evidence, held = map(np.array, zip(*(linear_given(X, y, grid[row], x, groups) for x in noises[:, 0])))
        masses, moments = evidence + N(logs, 0, 0.5), []
        for unit, without in enumerate(masses - held.T):
            moments.append(
                summary([without], *_first_coefficient(X[units != unit], y[units != unit], grid[row], noises))
            )
        return logsumexp(masses) - logsumexp(masses - held.T, axis=1), {"b": np.hstack(moments)[:2]}

    options = {} if groups is None else {"groups": groups}
    estimates = {"b": np.hstack(first)}
    return Problem(model, {"b.sigma": grid}, np.array(exact), options, of_rows, estimates, predictive, by_unit=by_unit)


def _first_coefficient(X, y, scale, noises):
    """Its posterior mean and sd at each of the (nodes, 1) noises."""
    left, sizes, right = np.linalg.svd(X)
    sizes, pulls = (np.r_[v, np.zeros(X.shape[1] - len(sizes))] for v in (sizes, sizes * (y @ left)[: len(sizes)]))
    variances = 1 / (scale**-2 + (sizes / noises) ** 2)
    return (variances * pulls / noises**2) @ right[:, 0], np.sqrt(variances @ right[:, 0] ** 2)


def _design(rng):
    n, d = rng.integers(20, 80), rng.integers(1, 7)
    return rng.normal(size=(n, d)) + rng.choice([0, 1, 3]) * rng.normal(size=(n, 1))


def regression(rng):
    return _linear(rng, _design(rng), outliers=rng.choice([0, 0, 1, 2]))


def rare_columns(rng):
    X = _design(rng)
    rare = [np.isin(np.arange(len(X)), rng.choice(len(X), rng.integers(1, 4))) for _ in range(rng.integers(1, 4))]
    return _linear(rng, np.c_[X, np.transpose(rare)])


def odd_units(rng):
    X = _design(rng)
    return _linear(rng, X * 10 ** rng.uniform(-1.5, 1.5, X.shape[1]), unit=10 ** rng.uniform(-5, 5))


def more_columns_than_rows(rng):
    n = rng.integers(6, 14)
    d = n + rng.integers(1, 8)
    return _linear(rng, rng.normal(size=(n, d)) / np.sqrt(d))


def group_effects(rng):
    count = rng.integers(3, 9)
    group = np.repeat(np.arange(count), rng.integers(1, 15, count))
    X = np.c_[np.eye(count)[group], rng.normal(size=len(group))]
    return _linear(rng, X, group if rng.random() < 0.6 else None)


def hierarchy(rng):
    count = int(rng.integers(5, 13))
    group = np.repeat(np.arange(count), rng.integers(1, 8, count))
    y = rng.normal(0, rng.choice([0.2, 1.0]), count)[group] + rng.normal(size=len(group))
    grid, groups, centred = scales(rng, 0.7), group if rng.random() < 0.4 else None, rng.random() < 0.25
    with pm.Model() as model:
        tau = pm.HalfNormal("tau", 1)
        effect = pm.Normal("a", 0, tau, shape=count) if centred else tau * pm.Normal("z", shape=count)
        pm.Normal("y", pm.Normal("m", 0, 2) + effect[group], 1, observed=y)
    X, taus = np.c_[np.ones(len(y)), np.eye(count)[group]], np.geomspace(1e-10, 1e4, 400)
    evidence, held = map(np.array, zip(*(linear_given(X, y, np.r_[2, [t] * count], 1, groups) for t in taus)))
    masses = [evidence + N(taus, 0, s) + np.log(taus) for s in grid]
    covariances = 4 + taus[:, None, None] ** 2 * (group[:, None] == group) + np.eye(len(y))
    of_rows = normal_evidence(covariances, y, np.array([N(taus, 0, s) + np.log(taus) for s in grid]))
    options, estimates = {} if groups is None else {"groups": groups}, {"tau": summary(masses, taus)}

    def predictive(row):
        designs = [X * np.r_[2, [t] * count] for t in taus]
        return normal_predictive(designs, np.ones(len(taus)), y, groups, N(taus, 0, grid[row]) + np.log(taus))

    return Problem(model, {"tau.sigma": grid}, over_nodes(masses, held), options, of_rows, estimates, predictive)


def _line(count=20001, finest=1e-8):
    """Nodes that are dense near zero and reach a million, with the log of their spacing."""
    steps = np.linspace(-1, 1, count) * np.arcsinh(1e6 / finest)
    return finest * np.sinh(steps), np.log(np.cosh(steps))


def heavy_tails(rng):
    """A location with a heavy-tailed prior, likelihood or both, perhaps in conflict."""
    nu, centre = rng.choice([2, 4, 30]), rng.choice([0, 0.7, 2, 6])
    y, grid = centre + rng.standard_t(nu, rng.integers(5, 30)), scales(rng)
    prior_nu = rng.choice([1, 3, 30])
    with pm.Model() as model:
        pm.StudentT("y", nu=float(nu), mu=pm.StudentT("m", nu=float(prior_nu), sigma=1), sigma=1, observed=y)
    m, spacing = _line()
    priors = [stats.t.logpdf(m, prior_nu, 0, s) + spacing for s in grid]
    moments = (m[:, None], nu / (nu - 2)) if nu > 4 else None
    return by_quadrature(model, {"m.sigma": grid}, priors, stats.t.logpdf(y, nu, m[:, None]), moments, m=m)


def conflict(rng):
    """A location and a scale, where the prior's centre moves away from the data, which may form two clusters."""
    n, nu, width = rng.integers(6, 25), rng.choice([3, 30]), rng.choice([0.3, 1.0, 3.0])
    y = rng.normal(size=n) + rng.choice([0, 0, 8]) * (np.arange(n) < n // 2)
    grid = np.linspace(-1, 1, rng.integers(4, 9)) * rng.choice([1, 4, 10])
    with pm.Model() as model:
        pm.StudentT("y", nu=float(nu), mu=pm.Normal("m", 0, width), sigma=pm.LogNormal("s", 0, 0.7), observed=y)
    m, log_s = (x.ravel() for x in np.meshgrid(np.linspace(-20, 20, 800), np.linspace(-3, 4.5, 101)))
    terms = stats.t.logpdf(y, nu, m[:, None], np.exp(log_s)[:, None])
    return by_quadrature(model, {"m.mu": grid}, [N(m, c, width) + N(log_s, 0, 0.7) for c in grid], terms, m=m)


def bounds(rng):
    """A bound on a location, hard or soft, that cuts into the posterior for some candidates."""
    y, stiffness = rng.normal(1, 1, rng.integers(5, 30)), rng.choice([0, 30, 300, 3000])
    grid, m = np.sort(rng.uniform(-0.3, 2.5, rng.integers(3, 7))), np.linspace(-5, 7, 48001)
    with pm.Model() as model:
        cap = pm.Data("cap", 0.5)
        if stiffness:
            location = pm.Normal("m", 0, 1)
            pm.Potential("wall", -float(stiffness) * pm.math.maximum(location - cap, 0) ** 2)
        else:
            location = pm.TruncatedNormal("m", 0, 1, upper=cap)
        pm.Normal("y", location, 1, observed=y)
    priors = [N(m) - (stiffness or 1e15) * np.maximum(m - c, 0) ** 2 for c in grid]
    return by_quadrature(model, {"cap": grid}, priors, N(y, m[:, None]), (m[:, None], 1), m=m)


def counts(rng):
    """A Poisson or logistic regression on one predictor, which may be rare or separate the data."""
    n, poisson, grid = rng.integers(8, 40), rng.random() < 0.5, scales(rng)
    x = rng.normal(size=n) if rng.random() < 0.6 else 1.0 * (np.arange(n) < rng.integers(1, 4))
    mean = x * rng.normal(0, 0.7 if poisson else 3)
    y = rng.poisson(np.exp(mean)) if poisson else mean + rng.logistic(size=n) > 0
    with pm.Model() as model:
        eta = x * pm.Normal("b", 0, 1)
        pm.Poisson("y", pm.math.exp(eta), observed=y) if poisson else pm.Bernoulli("y", logit_p=eta, observed=y)
    b, spacing = _line()
    eta = b[:, None] * x
    if poisson:
        terms = y * eta - np.exp(eta.clip(max=20)) - eta.clip(20) ** 2 + 400 - gammaln(y + 1)
    else:
        terms = log_expit(np.where(y, eta, -eta))
    # A held-out count's moments may rest on rates that no sample reaches.
    moments = None if poisson else (expit(eta), expit(eta) * expit(-eta))
    return by_quadrature(model, {"b.sigma": grid}, [N(b, 0, s) + spacing for s in grid], terms, moments, b=b)


def separation(rng):
    """A binary regression with an intercept, on few rows that its predictor nearly or quite separates."""
    n, probit, grid = rng.integers(10, 70), rng.random() < 0.3, scales(rng).clip(0.01, 30)
    x = rng.normal(size=n)
    y = rng.normal(0, 1) + x * rng.choice([0.5, 2, 6]) + rng.logistic(size=n) > 0
    with pm.Model() as model:
        eta = pm.Normal("a", 0, 2) + x * pm.Normal("b", 0, 1)
        pm.Bernoulli("y", pm.math.invprobit(eta) if probit else pm.math.sigmoid(eta), observed=y)
    steps = np.linspace(-10.5, 10.5, 421)
    a, b = (v.reshape(-1, 1) for v in np.meshgrid(np.linspace(-11, 11, 147), 0.01 * np.sinh(steps)))
    terms = (log_ndtr if probit else log_expit)(np.where(y, 1, -1) * (a + b * x))
    priors = [(N(a, 0, 2) + N(b, 0, s) + np.log(np.hypot(b, 0.01)))[:, 0] for s in np.unique(grid)]
    chances = (ndtr if probit else expit)(a + b * x)
    return by_quadrature(model, {"b.sigma": np.unique(grid)}, priors, terms, (chances, chances * (1 - chances)), b=b)


def random_effects(rng):
    """Binomial or Poisson counts with an effect for each small group, left out by row or by group."""
    count, size, trials = int(rng.integers(5, 20)), rng.choice([1, 1, 3]), rng.choice([0, 1, 5, 40])
    eta = np.repeat(rng.normal(rng.normal(0, 1), rng.choice([0.2, 1.0]), count), size)
    y, grid = rng.binomial(trials, expit(eta)) if trials else rng.poisson(np.exp(eta)), scales(rng, 0.5).clip(1e-3, 3)
    group, by_group, grid = np.repeat(np.arange(count), size), size > 1 and rng.random() < 0.5, np.unique(grid)
    with pm.Model() as model:
        eta = pm.Normal("m", 0, 1.5) + (pm.HalfNormal("tau", 1) * pm.Normal("z", shape=count))[group]
        pm.Binomial("y", trials, logit_p=eta, observed=y) if trials else pm.Poisson("y", pm.math.exp(eta), observed=y)
    means, steps = np.linspace(-6, 6, 161), np.linspace(-3.4, 1.7, 120)
    taus = np.exp(np.sinh(steps) - 0.3)
    evidence, held = [], []
    for tau in taus:
        z = np.linspace(-14, 14, int(np.clip(300 * tau, 41, 467)))
        eta = (means[:, None] + tau * z)[..., None]
        terms = trials * log_expit(-eta) + y * eta if trials else y * eta - np.exp(eta)
        terms, weights = terms.reshape(*eta.shape[:2], count, size), (N(z) + np.log(z[1] - z[0]))[:, None]
        whole = logsumexp(terms.sum(3) + weights, axis=1)
        evidence.append(whole.sum(1) + N(means, 0, 1.5))
        held.append(
            whole
            if by_group or size == 1
            else whole[:, group] - logsumexp((terms @ (1 - np.eye(size))).reshape(*eta.shape[:2], -1) + weights, axis=1)
        )
    masses = [(np.array(evidence) + (N(taus, 0, s) + np.log(taus * np.cosh(steps)))[:, None]).ravel() for s in grid]
    options, estimates = {"groups": group} if by_group else {}, {"tau": summary(masses, taus.repeat(len(means)))}
    held, constant = np.concatenate(held), (-np.log(comb(trials, y)) if trials else gammaln(y + 1)).sum()

    def predictive(row):
        """Of binomial counts whose effect is held out with them."""
        z = stats.norm.ppf(np.arange(0.5, 200) / 200)
        p = expit(np.tile(means, len(taus))[:, None] + taus.repeat(len(means))[:, None] * z)
        variances = trials * (p * (1 - p)).mean(1) + trials**2 * p.var(1)
        return mixture((masses[row][:, None] - held)[:, group], trials * p.mean(1)[:, None], variances[:, None])

    known = predictive if trials and (by_group or size == 1) else None
    return Problem(model, {"tau.sigma": grid}, over_nodes(masses, held), options, None, estimates, known, constant)


def rates(rng):
    """Positive parameters under Gamma priors, from a spike at zero to a tight peak."""
    y, grid = rng.gamma(2, rng.choice([0.1, 1, 10]), rng.integers(4, 30)), scales(rng, 2).clip(0.01, 3000)
    with pm.Model() as model:
        pm.Weibull("y", pm.LogNormal("shape", 0, 0.4), 1 / pm.Gamma("rate", 2, 1), observed=y)
    rate, shape = (x.reshape(-1, 1) for x in np.meshgrid(np.geomspace(1e-5, 1e4, 2000), np.geomspace(0.02, 12, 200)))
    terms = (np.log(shape * rate) + (shape - 1) * np.log(y * rate) - (y * rate) ** shape).clip(-1e8)
    priors = [(a * np.log(rate) - rate + N(np.log(shape), 0, 0.4))[:, 0] for a in grid]
    return by_quadrature(model, {"rate.alpha": grid}, priors, terms, rate=rate)


def discrete(rng):
    """A changepoint whose range is swept, or an effect whose chance of inclusion is."""
    n = rng.integers(15, 40)
    if rng.random() < 0.5:
        t, grid = np.arange(n), np.sort(rng.choice(np.arange(3, n), 4, replace=False))
        y = rng.poisson(np.where(t < rng.integers(3, n), 3.0, 1.0))
        with pm.Model() as model:
            at = pm.DiscreteUniform("at", 0, pm.Data("upper", n // 2))
            pm.Poisson("y", pm.math.switch(t < at, 3.0, 1.0), observed=y)
        means, priors = np.where(t < t[:, None], 3.0, 1.0), [np.where(t <= u, 0, -np.inf) for u in grid]
        return by_quadrature(model, {"upper": grid}, priors, stats.poisson.logpmf(y, means), (means, means), at=t)
    y, grid = rng.normal(rng.choice([0, 0.4, 0.8]), 1, n), np.sort(rng.choice([0, 0.01, 0.1, 0.5, 0.9, 1], 3, False))
    with pm.Model() as model:
        pm.Normal("y", pm.Bernoulli("on", 0.5) * pm.Normal("m", 0, 1), 1, observed=y)
    m = np.linspace(-6, 6, 2001)
    with np.errstate(divide="ignore"):
        priors = [np.r_[np.log(1 - p), np.log(p) + N(m) - logsumexp(N(m))] for p in grid]
    return by_quadrature(model, {"on.p": grid}, priors, N(y, np.r_[0, m][:, None]), (np.r_[0, m][:, None], 1))


def sinh_axis(centre, finest, reach, count):
    """Nodes that are dense near the centre, with the log of the length that each stands for."""
    steps, step = np.linspace(-np.arcsinh(reach / finest), np.arcsinh(reach / finest), count, retstep=True)
    return centre + finest * np.sinh(steps), np.log(finest * np.cosh(steps) * step)


def mesh(first, second):
    """Two (nodes, 1) columns, and the (nodes,) log areas."""
    a, b = np.meshgrid(first[0], second[0], indexing="ij")
    return a.reshape(-1, 1), b.reshape(-1, 1), np.add.outer(first[1], second[1]).ravel()


def rare_events(rng):
    """Two arms, one of which has at most three events. Without its only one, the prior alone bounds that arm's risk."""
    size, poisson, few = rng.integers(15, 50), rng.random() < 0.4, rng.choice([0, 1, 1, 1, 2, 3])
    arm, grid = np.repeat([0.0, 1.0], size), rng.choice([1, 3, 10]) * np.array([0.3, 1, 3])
    y = 1 * np.r_[np.arange(size) < rng.integers(5, 12), np.arange(size) < few]
    with pm.Model() as model:
        eta = pm.Normal("a", 0, 3) + pm.Normal("b", 0, 1) * arm
        pm.Poisson("y", pm.math.exp(eta), observed=y) if poisson else pm.Bernoulli("y", logit_p=eta, observed=y)

    def log_likelihood(a, b):
        eta = a + b * arm
        return y * eta - np.exp(eta.clip(max=15)) if poisson else log_expit(np.where(y, eta, -eta))

    a, b, area = mesh(sinh_axis(-1.5, 1, 6, 91), sinh_axis(-1, 1, 8 * grid[-1], 401))
    priors = [(N(a, 0, 3) + N(b, 0, scale))[:, 0] + area for scale in grid]
    problem = on_a_mesh(model, {"b.sigma": grid}, priors, log_likelihood, a=a, b=b)
    return with_further_data(problem, rng) if rng.random() < 0.4 else problem


def censoring(rng):
    """Lifetimes with a ceiling, or with a time of leaving for each, in two arms of which one may have few deaths."""
    size, grid = rng.integers(8, 30), rng.choice([0.5, 2]) * np.array([0.3, 1, 3])
    arm = np.repeat([0.0, 1.0], size)
    times = rng.exponential(np.exp(rng.choice([0, 1, 2.5]) * arm))
    ends = np.full(2 * size, 1.5) if rng.random() < 0.5 else rng.uniform(0.3, 3, 2 * size)
    y, died = np.minimum(times, ends), times < ends
    with pm.Model() as model:
        rate = pm.math.exp(pm.Normal("a", 0, 2) + pm.Normal("b", 0, 1) * arm)
        upper = np.where(died, np.inf, y) if rng.random() < 0.5 else ends
        pm.Censored("y", pm.Exponential.dist(rate), lower=None, upper=upper, observed=y)

    def log_likelihood(a, b):
        eta = (a + b * arm).clip(max=15)
        return died * eta - np.exp(eta) * y

    a, b, area = mesh(sinh_axis(0, 1, 8, 121), sinh_axis(-1, 1, 8 * grid[-1] + 2, 301))
    priors = [(N(a, 0, 2) + N(b, 0, scale))[:, 0] + area for scale in grid]
    problem = on_a_mesh(model, {"b.sigma": grid}, priors, log_likelihood, a=a, b=b)
    return with_further_data(problem, rng) if rng.random() < 0.3 else problem


def switch_points(rng):
    """Counts whose unknown rate changes by a known factor at an unknown time."""
    n, factor, grid = rng.integers(15, 40), rng.choice([0.4, 0.7]), rng.uniform(0.3, 1) * np.array([0.5, 1, 2])
    t = np.arange(n)
    y = rng.poisson(3 * np.where(t < rng.integers(3, n), 1, factor))
    with pm.Model() as model:
        rate = pm.Exponential("rate", grid[1])
        pm.Poisson("y", pm.math.switch(t < pm.DiscreteUniform("at", 1, n - 1), rate, factor * rate), observed=y)

    def log_likelihood(at, rate):
        return stats.poisson.logpmf(y, np.where(t < at, 1, factor) * rate)

    rates = np.arange(0.025, 20, 0.05)
    at, rate, area = mesh((t[1:], np.full(n - 1, -np.log(n - 1))), (rates, np.full(len(rates), np.log(0.05))))
    priors = [stats.expon.logpdf(rate[:, 0], scale=1 / lam) + area for lam in grid]
    return on_a_mesh(model, {"rate.lam": grid}, priors, log_likelihood, at=at, rate=rate)


KINDS = [
    regression, rare_columns, odd_units, more_columns_than_rows, group_effects, hierarchy, heavy_tails, conflict,
    bounds, counts, rates, discrete, separation, random_effects, rare_events, censoring, switch_points,
]  # fmt: skip


def generate(kind, seed):
    return kind(np.random.default_rng(seed))
