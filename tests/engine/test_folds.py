"""cv=, forecasts and joint terms, against brute force: one exact posterior for each fold."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytest
from scipy import stats
from scipy.special import log_expit, logsumexp
from support import FULL, assert_exact, noted, quietly, regression, regression_data, sweep

import pymc_priorcv as pcv
from pymc_priorcv.engine.targets.forecasts import split_for
from pymc_priorcv.engine.targets.schemes import make_scheme
from pymc_priorcv.model.editing.source import Source
from pymc_priorcv.model.graph.program import building
from pymc_priorcv.model.space import Space
from pymc_priorcv.numerics.folds.clusters import total_error
from pymc_priorcv.upstream import compat

X, Y = regression_data()
ROWS, N, SCALES = np.arange(30), stats.norm.logpdf, [0.05, 0.3, 5]
GRID = {"beta.sigma": SCALES}
FIVE = [(ROWS[k != ROWS % 5], ROWS[k == ROWS % 5]) for k in range(5)]
BUFFERED = [(ROWS[np.abs(ROWS - centre) > 7], ROWS[np.abs(ROWS - centre) <= 5]) for centre in (5, 12, 24)]
ROUTES = pytest.mark.parametrize("method", ["integrate", "reweight"])


def ahead(start, horizon=1, step=1, times=ROWS):
    origins = range(start, times.max() + 1, step)
    return [(np.flatnonzero(times < t), np.flatnonzero((times >= t) & (times < t + horizon))) for t in origins]


def brute(log_evidence, folds):
    """The total loss, from the log evidence of any set of rows. A row's tests are averaged."""
    repeats = Counter(j for _, test in folds for j in test)
    return sum(
        (log_evidence(train) - log_evidence(np.r_[train, j])) / repeats[j] for train, test in folds for j in test
    )


def singly(count):
    return [(np.delete(np.arange(count), j), [j]) for j in range(count)]


def linear(folds, design=X, y=Y):
    def under(cov):
        return lambda rows: stats.multivariate_normal.logpdf(y[rows], cov=cov[np.ix_(rows, rows)])

    return [brute(under(s**2 * design @ design.T + np.eye(len(y))), folds) for s in SCALES]


def by_nodes(priors, terms, folds):
    """From (priors, nodes) log masses and (nodes, observations) terms."""
    return brute(lambda rows: logsumexp(priors + terms[:, rows].sum(1), axis=1), folds)


def check(result, exact, method, within=1e-5, column="cv"):
    if method == "reweight":
        return assert_exact(result, exact, column)
    assert result.table["reliable"].all(), result.notes
    nats = result.table[column] * result._view.data["nats_per_score"].sel(criterion=column).item()
    np.testing.assert_allclose(nats, exact, rtol=0, atol=within)
    gaps = exact - np.array(exact)[result.table["elpd_diff"].argmax()]
    assert (np.abs(result.table["elpd_diff"] + gaps) <= 4 * result.table["mcse"] + 1e-3).all()


@pytest.mark.slow
@ROUTES
@pytest.mark.parametrize(
    ("cv", "folds"),
    [(FIVE, FIVE), (BUFFERED, BUFFERED), (pcv.future(10), ahead(10)), (pcv.future(4, 6, 4), ahead(4, 6, 4))],
    ids=["five", "buffered and overlapping", "one step", "overlapping horizons"],
)
def test_folds_of_a_linear_model(cv, folds, method):
    result = sweep(regression(X, Y), GRID, cv=cv, method=method, **FULL)
    check(result, linear(folds), method)
    assert "by cv on" in str(result) and list(result.table)[1] == "cv"


@pytest.mark.slow
def test_many_origins_share_few_fits_and_long_runs_restart(monkeypatch):
    assert sweep(regression(X, Y), GRID, cv=pcv.future(10), **FULL)._view.data.attrs["fits"] < 15
    monkeypatch.setattr("pymc_priorcv.core.policy.RUN", 5)
    check(sweep(regression(X, Y), GRID, cv=pcv.future(3, 3), method="integrate"), linear(ahead(3, 3)), "integrate")


@pytest.mark.slow
@ROUTES
@pytest.mark.parametrize(
    ("cv", "folds"), [(FIVE, FIVE), (pcv.future(12, 4, 3), ahead(12, 4, 3))], ids=["five", "ahead"]
)
def test_folds_of_a_logistic_model(cv, folds, method):
    sign, axis = np.sign(Y), np.linspace(-6, 6, 161)
    with pm.Model() as model:
        pm.Bernoulli("y", logit_p=X[:, :2] @ pm.Normal("beta", 0, 1, shape=2), observed=sign > 0)
    nodes = np.stack(np.meshgrid(axis, axis), -1).reshape(-1, 2)
    priors = np.array([N(nodes, 0, s).sum(1) for s in (0.15, 0.5, 1.5)])
    exact = by_nodes(priors, log_expit(nodes @ X[:, :2].T * sign), folds)
    check(sweep(model, {"beta.sigma": [0.15, 0.5, 1.5]}, cv=cv, method=method, **FULL), exact, method, 0.02)


@pytest.mark.slow
@ROUTES
def test_a_coefficient_that_only_the_test_rows_inform(method):
    design = np.c_[X[:, :2], ROWS >= 27]
    y, folds = Y + 2 * (ROWS >= 27), [(ROWS[:25], ROWS[25:])]
    result = sweep(regression(design, y), GRID, cv=folds, method=method, **FULL)
    check(result, linear(folds, design, y), method)
    if method == "reweight":
        starved = sweep(regression(design, y), GRID, cv=folds, max_refits=0, **FULL)
        assert not starved.table["reliable"][2] and "raise max_refits" in starved.diagnostics["problem"][2]


@pytest.mark.slow
def test_a_fold_without_the_point_that_bounds_a_parameter_is_withheld():
    y = np.r_[np.linspace(0.1, 1, 9), 3]
    with pm.Model() as model:
        pm.Uniform("y", 0, pm.LogNormal("top", 1.5, 1), observed=y)
    assert not sweep(model, {"top.sigma": [0.5, 1]}, cv=[(ROWS[:8], [8])], max_refits=4).table["reliable"].any()


@pytest.mark.slow
@ROUTES
def test_a_number_of_folds_keeps_groups_whole(method):
    group = ROWS % 6
    design = np.c_[X[:, :1], np.eye(6)[group]]
    result = sweep(regression(design, Y), GRID, cv=3, groups=group, method=method, **FULL)
    fold = result._view.data["fold"].to_numpy()
    assert all(len(set(fold[group == g])) == 1 for g in range(6)) and len(set(fold)) == 3
    check(result, linear([(ROWS[fold != k], ROWS[fold == k]) for k in range(3)], design), method)


class Splitter:
    def split(self, X, y=None, groups=None):
        assert len(X) == 30 and np.array_equal(y, Y)
        return iter(FIVE)


@pytest.mark.slow
def test_every_form_of_the_same_folds_gives_one_table():
    masks = [(np.isin(ROWS, a), np.isin(ROWS, b)) for a, b in FIVE]
    lists = ((pd.Series(a[::-1]), b.astype(float).tolist()) for a, b in FIVE)
    tables = [sweep(regression(X, Y), GRID, cv=cv, method="auto").table for cv in (FIVE, Splitter(), masks, lists)]
    for table in tables[1:]:
        pd.testing.assert_frame_equal(table, tables[0])
    ranked = sweep(regression(X, Y), GRID, cv=FIVE, criterion="loo", method="auto")
    assert "by loo" in str(ranked) and np.allclose(ranked.table["cv"], tables[0]["cv"])


@pytest.mark.parametrize(
    ("cv", "message"),
    [
        (1, "between 2 and"),
        (31, "between 2 and"),
        ("five", "cv must be a number"),
        (2.5, "cv must be a number"),
        ([], "no folds"),
        (ROWS % 5, "not a pair"),
        ([(ROWS, [])], "no test"),
        ([([], ROWS)], "no training"),
        ([(ROWS[:5], [30])], "index 30"),
        ([(ROWS[:5], [-1])], "index -1"),
        ([(ROWS[:5], [4, 5])], r"y\[4\], which is also"),
        ([([1, 1, 2], [5])], "more than once"),
        (pcv.future(30), "nothing to test"),
        (pcv.future(5, time=ROWS[:7]), "time has 7 labels"),
        (pcv.future(5, time=["Jan", "Feb"] * 15), "numbers, dates"),
        (pcv.future(5, time=np.where(ROWS == 3, np.nan, ROWS)), r"no label for y\[3\]"),
    ],
)
def test_bad_folds_are_refused_before_any_fit(cv, message, no_sampling):
    with pytest.raises((ValueError, TypeError), match=message):
        sweep(regression(X, Y), GRID, cv=cv)


def test_other_refusals(no_sampling):
    with pytest.raises(ValueError, match="needs folds"):
        sweep(regression(X, Y), GRID, criterion="cv")
    with pytest.raises(ValueError, match="horizon must be"):
        pcv.future(5, 0)
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("beta"), observed=Y.reshape(10, 3))
    with pytest.raises(ValueError, match="which axis is time"):
        sweep(model, GRID, cv=pcv.future(5))
    with pytest.raises(ValueError, match="reach only 10 of 30"):
        sweep(model, GRID, cv=[(ROWS[:7], ROWS[7:10])])


def test_a_variable_that_is_not_scored_is_in_every_training_set():
    with pm.Model() as model:
        beta = pm.Normal("beta", shape=3)
        pm.Normal("y", X[:20] @ beta, observed=Y[:20])
        pm.Normal("other", X[20:] @ beta, observed=Y[20:])
    result = sweep(model, GRID, cv=pcv.future(12), var_names=["y"], method="integrate")
    check(result, linear([(np.r_[train, 20:30], test) for train, test in ahead(12, times=ROWS[:20])]), "integrate")
    assert "'other' is in the fit, but not scored" in str(result)


@pytest.mark.slow
def test_panels_unsorted_rows_and_dates():
    times = np.random.default_rng(0).permutation(ROWS // 3)
    dates, exact = pd.date_range("2020-01-31", periods=10, freq="ME")[times], linear(ahead(4, 2, 1, times))
    for time in (times * 2.5, dates, list(dates.strftime("%Y-%m-%d")), pd.Series(dates.to_period("M")), dates.date):
        check(sweep(regression(X, Y), GRID, cv=pcv.future(4, 2, time=time), method="auto"), exact, "integrate")
    with pm.Model(coords={"date": dates}) as model:
        pm.Normal("y", X @ pm.Normal("beta", shape=3), observed=Y, dims="date")
    result = sweep(model, GRID, cv=pcv.future(4, 2), method="auto")
    check(result, exact, "integrate")
    panel = result.plot_pointwise(0, 1)
    assert panel.get_xlabel() == "time" and sum(len(line.get_xdata()) for line in panel.lines[:2]) == 6


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
def test_indices_and_times_count_missing_rows():
    model, kept = regression(X, np.where(ROWS % 7 == 2, np.nan, Y)), ROWS[ROWS % 7 != 2]
    for cv, folds in ((FIVE, FIVE), (pcv.future(10, 2), ahead(10, 2))):
        exact = linear([(np.intersect1d(a, kept), np.intersect1d(b, kept)) for a, b in folds])
        check(sweep(model, GRID, cv=cv, method="auto"), exact, "integrate")


def gp(nu):
    x, y, scales = np.linspace(0, 6, 18), 0.5 * Y[:18] + np.sin(np.linspace(0, 6, 18)), [0.1, 0.4, 2]
    kernel = np.exp(-np.square(x[:, None] - x) / 2)
    with pm.Model() as model:
        eta = pm.HalfNormal("eta", 1)
        if nu is None:
            pm.gp.Marginal(cov_func=eta**2 * pm.gp.cov.ExpQuad(1, 1)).marginal_likelihood("y", x[:, None], y, sigma=0.5)
        else:
            pm.MvStudentT("y", nu, mu=np.zeros(18), scale=eta**2 * kernel + 0.25 * np.eye(18), observed=y)
    etas = np.geomspace(1e-5, 12, 120)
    priors = np.array([N(etas, 0, s) + np.log(etas) for s in scales])

    def log_evidence(rows):
        shapes = [e**2 * kernel[np.ix_(rows, rows)] + 0.25 * np.eye(len(rows)) for e in etas]
        levels = [stats.multivariate_t.logpdf(y[rows], shape=shape, df=nu or np.inf) for shape in shapes]
        return logsumexp(priors + np.ravel(levels), axis=1)

    return model, {"eta.sigma": scales}, log_evidence


@pytest.mark.slow
@ROUTES
@pytest.mark.parametrize("nu", [None, 5], ids=["gp", "student"])
def test_a_joint_term_is_scored_by_conditionals(nu, method):
    (model, grid, log_evidence), rows = gp(nu), ROWS[:18]
    result = sweep(model, grid, method=method, **FULL)
    check(result, brute(log_evidence, singly(18)), method, 0.015, "loo")
    assert noted(result, "one joint term") and result.table[["dic", "waicr"]].isna().all(axis=None)
    by_group = sum(log_evidence(rows[rows // 3 != g]) - log_evidence(rows) for g in range(6))
    check(sweep(model, grid, groups=rows // 3, method=method, **FULL), by_group, method, 0.015, "loo")
    blocks = [(rows[rows // 4 != 1], rows[4:8]), (rows[:6], rows[8:11]), (rows[9:], rows[5:9])]
    for cv, folds in ((blocks, blocks), (pcv.future(6, 2, 3), ahead(6, 2, 3, rows))):
        check(sweep(model, grid, cv=cv, method=method, **FULL), brute(log_evidence, folds), method, 0.015)


SERIES = np.array(pd.Series(Y).ewm(alpha=0.4, adjust=False).mean()) * 2.5


def series_model(kind):
    with pm.Model() as model:
        beta, start = pm.Normal("beta", 0, 1, shape=1), pm.Normal.dist(0, 3)
        if kind == "ar":
            pm.AR("y", beta, 1, init_dist=pm.Normal.dist(0, 3, shape=1), observed=SERIES)
        elif kind == "euler":
            pm.EulerMaruyama("y", 1, lambda x, b: ((b - 1) * x, 1), (beta[0],), init_dist=start, observed=SERIES)
        elif kind == "walk":
            pm.GaussianRandomWalk("y", beta[0], 1, init_dist=start, observed=SERIES)
        else:

            def dist(beta, size):
                def step(last, beta):
                    new = pm.Normal.dist(beta[0] * last)
                    return new, pm.pytensorf.collect_default_updates([new])

                return pytensor.scan(step, outputs_info=[SERIES[0]], non_sequences=[beta], n_steps=29)[0]

            pm.CustomDist("y", beta, dist=dist, observed=SERIES[1:])
    return model


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*(Scan|RNG|scan)")
@pytest.mark.parametrize(
    ("kind", "method"),
    [("ar", "integrate"), ("ar", "reweight"), ("walk", "integrate"), ("euler", "auto"), ("scan", "auto")],
)
def test_a_series_is_scored_step_by_step(kind, method):
    model, first = series_model(kind), int(kind == "scan")
    design, y = (np.ones(29), np.diff(SERIES)) if kind == "walk" else (SERIES[:-1], SERIES[1:])
    result = sweep(model, GRID, method=method, **FULL)
    route = "integrate" if result._view.integrated else "reweight"
    check(
        result, np.array(linear(singly(29), design[:, None], y)) - (1 - first) * N(SERIES[0], 0, 3), route, column="loo"
    )
    assert noted(result, "Leaving out a step") and "cv=pcv.future" in str(result)
    forecast = sweep(model, GRID, cv=pcv.future(10 - first), method=method, **FULL)
    check(forecast, linear(ahead(9, times=ROWS[:29]), design[:, None], y), route)
    assert "Time:" not in str(forecast)
    with pytest.raises(ValueError, match="would be no forecast"):
        sweep(model, GRID, cv=pcv.future(10, 2))


@pytest.mark.slow
def test_garch_steps_and_a_panel_of_series():
    with pm.Model() as model:
        pm.GARCH11("y", pm.HalfNormal("omega"), 0.2, 0.3, initial_vol=1, observed=Y)
    omegas = np.geomspace(0.01, 6, 200)
    variances = [np.ones(200)]
    for last in Y[:-1]:
        variances.append(omegas + 0.2 * last**2 + 0.3 * variances[-1])
    priors = np.array([N(omegas, 0, s) + np.log(omegas) for s in (0.04, 1)])
    exact = by_nodes(priors, N(Y, 0, np.sqrt(variances).T), singly(30))
    assert_exact(sweep(model, {"omega.sigma": [0.04, 1]}), exact)

    panel = SERIES.reshape(2, 15)
    with pm.Model() as model:
        pm.AR("y", pm.Normal("beta", shape=1), 1, init_dist=pm.Normal.dist(0, 3, shape=(2, 1)), observed=panel)
    exact = linear(ahead(7, times=np.tile(ROWS[:14], 2)), panel[:, :-1].reshape(-1, 1), panel[:, 1:].ravel())
    assert_exact(sweep(model, GRID, cv=pcv.future(8), **FULL), exact, "cv")


def test_lags_nearer_than_the_horizon_are_refused(no_sampling):
    rng = np.random.default_rng(1)
    frame = pd.DataFrame({"y": rng.lognormal(size=180), "unit": np.arange(180) // 60, "t": np.arange(180) % 60})
    lag = frame.groupby("unit")["y"].shift

    def run(column, horizon, order=slice(None)):
        rows = frame.assign(x=column).dropna().iloc[order]
        model = regression(np.c_[rows["t"] / 60, rows["x"]], rows["y"].to_numpy())
        return sweep(model, GRID, cv=pcv.future(40, horizon, time=rows["t"]), method="auto")

    for column in (lag(1), (lag(2) - 1) / 3, np.log(lag(1)), (lag(1) + lag(2) + lag(3)) / 3):
        with pytest.raises(ValueError, match="would be no forecast"):
            run(column, 3)
    with pytest.raises(ValueError, match="would be no forecast"):
        run(lag(1), 3, rng.permutation(177))
    for column, horizon in ((lag(1), 1), (lag(3), 3), (rng.normal(size=180), 5)):
        assert run(column, horizon).table["reliable"].all()


@pytest.mark.parametrize(
    "feature",
    [
        np.sqrt,
        lambda y: y.clip(upper=1.5),
        lambda y: y.rolling(9, 1).max(),
        lambda y: y.ewm(alpha=0.02, adjust=False).mean(),
        lambda y: y.cumsum() / 100,
        lambda y: (y**2).rolling(4, 1).mean(),
    ],
    ids=["root", "cap", "rolling maximum", "smoother", "running sum", "mean square"],
)
def test_features_of_the_past_must_end_before_the_horizon(feature, no_sampling):
    y = pd.Series(np.random.default_rng(2).gamma(2, size=100))

    def run(lag):
        model = regression(np.c_[np.arange(100) / 100, feature(y).shift(lag).bfill()], y)
        return sweep(model, GRID, cv=pcv.future(50, 3), method="auto")

    with pytest.raises(ValueError, match="would be no forecast"):
        run(2)
    assert run(3).table["reliable"].all()


@pytest.mark.parametrize(("slope", "horizon"), [(0, 1), (0.7, 1), (0, 6)])
def test_the_data_error_allows_for_correlation_in_time(slope, horizon):
    noise = np.random.default_rng(0).normal(size=(2000, 150))
    for t in range(1, 150):
        noise[:, t] += slope * noise[:, t - 1]
    # Each origin errs alike over its horizon.
    origins, leads = np.divmod(np.arange(100 * horizon), horizon)
    parts = noise[:, 50 + origins]
    ratio = total_error(parts, origins + leads, horizon) / parts.sum(1).std()
    assert 0.9 < np.median(ratio) < (1.2 if horizon == 1 else 1.6)


@pytest.mark.slow
def test_the_verdict_warns_of_time():
    wave = Y + 3 * np.sin(ROWS / 5)
    assert "Time:" not in str(sweep(regression(X, np.sort(wave)), GRID, method="auto"))
    with pm.Model(coords={"day": pd.date_range("2020-01-01", periods=30)}) as dated:
        pm.Normal("y", pm.Normal("beta"), observed=Y, dims="day")
    with pm.Model() as walk:
        pm.Normal("y", pm.Normal("beta", shape=30).cumsum(), observed=wave)
    for model, sign in ((dated, "'day' holds dates"), (walk, "running sum")):
        text = str(sweep(model, GRID, method="auto"))
        assert sign in text and "measures interpolation" in text and "cv=pcv.future" in text


@pytest.mark.slow
@ROUTES
def test_a_search_by_folds(method):
    result = quietly(pcv.optimize_prior, regression(X, Y), {"beta.sigma": (0.05, 200)}, cv=FIVE, method=method, **FULL)

    def loss(scale):
        return linear(FIVE, X * scale / SCALES[0])[0]

    least, at_the_centre = min(map(loss, np.geomspace(0.1, 1, 15))), loss(np.sqrt(0.05 * 200))
    assert loss(result.best["beta.sigma"]) - least < 0.03 < (at_the_centre - least) / 10


@pytest.mark.slow
def test_executors_checkpoints_and_saved_results(tmp_path, monkeypatch):
    options = {"cv": pcv.future(6, 3, 6), "checkpoint": tmp_path / "fits"}
    with ThreadPoolExecutor(2) as pool:
        first = sweep(regression(X, Y), GRID, executor=pool, **options)
    assert any("-x" in path.name for path in (tmp_path / "fits").iterdir())
    monkeypatch.setattr("pymc_priorcv.engine.sampling.nuts.sample", None)
    pd.testing.assert_frame_equal(sweep(regression(X, Y), GRID, **options).table, first.table)
    with pytest.raises(ValueError, match="another setting"):
        sweep(regression(X, Y), GRID, **options | {"cv": 5})
    first.save(tmp_path / "result.nc")
    loaded = pcv.load(tmp_path / "result.nc")
    assert str(loaded) == str(first) and loaded.plot_pointwise().get_xlabel() == "time"
    pd.testing.assert_frame_equal(loaded.compare(), first.compare())


@pytest.mark.parametrize("cv", [None, 5, pcv.future(10)], ids=["loo", "folds", "future"])
def test_arviz_compares_two_models(cv):
    wide, narrow = (sweep(regression(x, Y), GRID, cv=cv, method="auto") for x in (X, X[:, 1:]))
    frame = az.compare(
        {"wide": wide.elpd(1), "narrow": narrow.elpd(1)}, **({"round_to": "none"} if compat.ARVIZ_1 else {})
    )
    totals = [-(r.table.iloc[1, 1] * r._view.data.sizes["unit"]) for r in (wide, narrow)]
    np.testing.assert_allclose(frame.loc[["wide", "narrow"], "elpd" if compat.ARVIZ_1 else "elpd_loo"], totals)
    assert frame["dse"].max() > 0.3 and "elpd" in str(wide.elpd())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Estimated elpd_diff using observations")
def test_elpd_stands_beside_arviz_own_loo():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("beta", shape=3), observed=Y.reshape(10, 3))
    result = sweep(model, {"beta.sigma": [1]}, method="auto", **FULL)
    frame = az.compare({"ours": result.elpd(0), "theirs": az.loo(result.idata(0), pointwise=True)})
    assert frame["dse"].max() < 0.15 and frame["elpd_diff"].abs().max() < 0.3
    with pytest.raises(ValueError, match="no pointwise"):
        sweep(model, GRID, criterion="free_energy", method="auto").elpd()


DAYS = pd.date_range("2020-01-01", periods=30)
SHUFFLED = np.random.default_rng(0).permutation(30)


def labelled(labels, order=ROWS, **coords):
    """The regression with its rows in this order. ``labels`` are in the original order."""
    with pm.Model(coords={"when": [labels[row] for row in order], **coords}) as model:
        pm.Normal("y", X[order] @ pm.Normal("beta", shape=3), observed=Y[order], dims="when")
    return model


def integrated(model, **options):
    return sweep(model, GRID, method="integrate", **options)


def scheme(model, cv, seed=1, var_names=None):
    """The folds alone, which is quicker than scoring them."""
    with building():
        return make_scheme(cv, Space(Source(model), [{"beta.sigma": 1.0}], var_names, split=split_for(cv)), seed)


TIME_LABELS = {
    "years": 1990 + ROWS,
    "years as text": (1990 + ROWS).astype(str),
    "fractions": ROWS / 4,
    "dates": DAYS.date,
    "with a zone": DAYS.tz_localize("Europe/Paris"),
    "periods": DAYS.to_period(),
    "durations": DAYS - DAYS[0],
    "days": DAYS.strftime("%Y-%m-%d"),
    "hours": pd.date_range("2020-01-01", periods=30, freq="h").strftime("%Y-%m-%dT%H:%M"),
    "months": pd.period_range("2020-03", periods=30, freq="M").astype(str),
    "quarters": pd.period_range("2020Q2", periods=30, freq="Q").astype(str),
    "quarters first": pd.period_range("2020Q2", periods=30, freq="Q").strftime("Q%q %Y"),
    "weeks": pd.date_range("2020-11-02", periods=30, freq="7D").strftime("%G-W%V"),
    "stacked": [("shop", day) for day in DAYS],
}


@pytest.mark.parametrize("kind", TIME_LABELS)
def test_forecasts_follow_the_labels(kind):
    folds = scheme(labelled(TIME_LABELS[kind], SHUFFLED), pcv.future(20))
    np.testing.assert_array_equal(folds.splits.trained, np.arange(20, 30)[:, None] > SHUFFLED)


@pytest.mark.parametrize(
    "labels",
    [ROWS, [f"week {row}" for row in ROWS], DAYS.strftime("%d/%m/%Y"), (DAYS + pd.Timedelta(days=9)).strftime("%b %d")],
    ids=["numbers", "numbered text", "day first", "month names"],
)
def test_labels_that_may_be_times_must_agree_with_the_rows(labels):
    assert scheme(labelled(labels), pcv.future(20)).splits.trained[0].tolist() == (ROWS < 20).tolist()
    with pytest.raises(ValueError, match="pass time='when'"):
        scheme(labelled(labels, ROWS[::-1]), pcv.future(20))


def test_names_leave_the_rows_in_order_and_a_missing_date_does_not():
    names = [f"{first}{second}" for first in "zyxwvu" for second in "edcba"]
    assert scheme(labelled(names), pcv.future(20)).splits.trained[0].tolist() == (ROWS < 20).tolist()
    with pytest.raises(ValueError, match="order in time is unknown"):
        scheme(labelled([*DAYS[:29], pd.NaT], ROWS[::-1]), pcv.future(20))


def wide_panel():
    with pm.Model(coords={"shop": list("abc"), "year": 2009 - np.arange(10)}) as model:
        mean = (X @ pm.Normal("beta", shape=3)).reshape((3, 10))
        pm.Normal("y", mean, observed=Y.reshape(3, 10), dims=("shop", "year"))
    return model


def test_panels_by_year():
    exact = linear(ahead(4, 2, times=9 - ROWS % 10))
    for model in (wide_panel(), labelled(2009 - ROWS % 10)):
        check(integrated(model, cv=pcv.future(4, 2)), exact, "integrate")


def test_rows_are_not_taken_for_times_that_the_model_has_elsewhere():
    def indexed(days, index):
        with pm.Model(coords={"day": days}) as model:
            pm.Normal("y", pm.Normal("beta", dims="day")[index], observed=Y)
        return model

    with pm.Model() as by_data:
        pm.Normal("y", pm.Normal("beta") * (pm.Data("year", 2020 - ROWS) - 2000), observed=Y)
    for model in (indexed(DAYS[:10], ROWS // 3), indexed(DAYS, ROWS[::-1]), indexed(DAYS[::-1], ROWS), by_data):
        with pytest.raises(ValueError, match="repeat or go back"):
            scheme(model, pcv.future(5))
    assert scheme(indexed(DAYS[::-1], ROWS[::-1]), pcv.future(5)).splits.count == 25
    assert scheme(indexed(DAYS[:10], ROWS // 3), pcv.future(5, time=ROWS // 3)).splits.count == 5


@pytest.mark.parametrize("kind", ["observed", "latent", "running sum", "logp", "column", "counts", "slice"])
def test_a_series_that_runs_against_its_labels_is_refused(kind):
    def model(years):
        with pm.Model(coords={"year": years}) as model:
            beta, start = pm.Normal("beta"), pm.Normal.dist(0, 3)
            if kind == "observed":
                pm.GaussianRandomWalk("y", beta, init_dist=start, observed=Y, dims="year")
            elif kind == "latent":
                pm.Normal("y", pm.GaussianRandomWalk("x", beta, init_dist=start, dims="year"), observed=Y, dims="year")
            elif kind == "running sum":
                pm.Normal("y", (beta * pm.Normal("steps", dims="year")).cumsum(), observed=Y, dims="year")
            elif kind == "logp":

                def logp(value, beta):
                    return -((value - beta * pm.math.concatenate([[0.0], value[:-1]])) ** 2)

                pm.CustomDist("y", beta, logp=logp, observed=Y, dims="year")
            elif kind == "slice":
                data = pm.Data("data", np.r_[0, Y])
                pm.Normal("y", beta * data[:-1], observed=data[1:], dims="year")
            else:
                y = Y.round() if kind == "counts" else Y
                pm.Normal("y", beta * np.r_[0, y[:-1]], observed=y, dims="year")
        return model

    assert scheme(model(1990 + ROWS), pcv.future(10)).splits.count == 20
    with pytest.raises(ValueError, match="Sort the data"):
        scheme(model(2020 - ROWS), pcv.future(10))


def test_lags_that_follow_the_labels_may_be_in_any_order():
    with pm.Model(coords={"day": DAYS[SHUFFLED]}) as model:
        pm.Normal("y", pm.Normal("beta") * np.r_[0, Y[:-1]][SHUFFLED], observed=Y[SHUFFLED], dims="day")
    assert scheme(model, pcv.future(10)).splits.count == 20


@pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
@pytest.mark.parametrize(
    ("kind", "sign"),
    [
        ("shared", "shares the dimension 'day'"),
        ("imputed", "shares the dimension 'day'"),
        ("weekly", "times of its own"),
        ("unnamed", "a value for each time"),
        ("thinned", "depends on 'steps'"),
        ("earlier", None),
        ("unrelated", None),
    ],
)
def test_the_future_of_an_unscored_variable_is_not_trained_on(kind, sign):
    coords = {"day": DAYS, "week": DAYS[::7], "before": DAYS[:4].strftime("%Y-%m-%d")}
    with pm.Model(coords=coords) as model:
        beta, level = pm.Normal("beta"), pm.Normal("steps", dims="day").cumsum()
        pm.Normal("y", beta + level, observed=Y, dims="day")
        mean, data, dims = {
            "shared": (level, X[:, 0], "day"),
            "imputed": (level, np.where(ROWS == 3, np.nan, X[:, 0]), "day"),
            "weekly": (beta, X[:5, 0], "week"),
            "unnamed": (beta, X[:, 0], None),
            "thinned": (level[::2], X[::2, 0], None),
            "earlier": (level[:4], X[:4, 0], "before"),
            "unrelated": (pm.Normal("own"), X[:, 0], "day"),
        }[kind]
        pm.Normal("other", mean, observed=data, dims=dims)
    if sign is None:
        assert scheme(model, pcv.future(10), var_names=["y"]).splits.count == 20
        return
    for cv in (pcv.future(10), Expanding()):
        with pytest.raises(ValueError, match=f"'other' is outside var_names and .*{sign}"):
            scheme(model, cv, var_names=["y"])


def test_two_series_are_forecast_together_or_one_by_pairs():
    with pm.Model(coords={"year": 2014 - ROWS[:15]}) as model:
        beta = pm.Normal("beta", shape=3)
        pm.Normal("y", X[:15] @ beta, observed=Y[:15], dims="year")
        pm.Normal("other", X[15:] @ beta, observed=Y[15:], dims="year")
    both = ahead(5, times=14 - ROWS % 15)
    check(integrated(model, cv=pcv.future(5)), linear(both), "integrate")
    first = [(train, test[test < 15]) for train, test in both]
    check(integrated(model, cv=first), linear(first), "integrate")


class Expanding:
    """Like scikit-learn's TimeSeriesSplit."""

    def split(self, X, y=None, groups=None):
        return ahead(10, 5, 5, np.arange(len(X)))


def test_a_splitter_for_time_series_needs_rows_that_are_times():
    for model in (labelled(DAYS), regression(X, Y)):
        assert scheme(model, Expanding()).splits.count == 4
    for model in (labelled(DAYS, ROWS[::-1]), labelled(DAYS[ROWS // 3]), wide_panel()):
        for cv in (Expanding(), Expanding().split(X)):
            with pytest.raises(ValueError, match="no later than their training data"):
                scheme(model, cv)
    with pytest.raises(ValueError, match="Use pcv.future, or pairs"):
        scheme(labelled(ROWS[::-1]), Expanding())
    assert scheme(labelled(ROWS[::-1]), Expanding().split(X)).splits.count == 4


def test_overlapping_tests_count_each_observation_once():
    result, exact = integrated(regression(X, Y), cv=BUFFERED), linear(BUFFERED)
    check(result, exact, "integrate")
    assert "33 tests in 3 folds (averaged for each of 29 observations)" in str(result)
    scores = [result.elpd(row)["elpd_i" if compat.ARVIZ_1 else "loo_i"].to_numpy() for row in range(3)]
    np.testing.assert_allclose(np.sum(scores, axis=1), -np.array(exact))
    differences = np.array(scores) - scores[np.argmin(exact)]
    np.testing.assert_allclose(result.table["dse"], np.sqrt(29) * differences.std(axis=1))


class Shuffling:
    """Like scikit-learn's ShuffleSplit, which draws from NumPy's global generator if it has no seed."""

    def __init__(self, random_state=None):
        self.random_state = random_state

    def split(self, X, y=None, groups=None):
        rng = np.random if self.random_state is None else self.random_state
        rng = np.random.RandomState(rng) if isinstance(rng, int) else rng
        return (np.split(rng.permutation(len(X)), [20]) for _ in range(3))


class Wrapping:
    def split(self, X, y=None, groups=None):
        return Shuffling().split(X)


def test_a_splitter_without_a_seed_follows_random_seed():
    model, before = regression(X, Y), str(np.random.get_state())

    def trained(cv, seed):
        return scheme(model, cv, seed).splits.trained.tolist()

    unseeded, with_generator = Shuffling(), Shuffling(np.random.RandomState(3))
    for cv in (unseeded, Wrapping()):
        assert trained(cv, 1) == trained(cv, 1) != trained(cv, 2)
    assert trained(with_generator, 1) == trained(with_generator, 2) == trained(Shuffling(3), 1)
    assert unseeded.random_state is None and str(np.random.get_state()) == before


def test_a_checkpoint_keeps_the_folds_of_a_splitter_without_a_seed(tmp_path):
    first, again = (
        integrated(regression(X, Y), cv=Shuffling(), checkpoint=tmp_path, random_seed=seed) for seed in (5, None)
    )
    pd.testing.assert_frame_equal(first.table, again.table)
